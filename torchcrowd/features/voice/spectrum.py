"""Measures of a long Gaussian window's spectrum: cepstral peak prominence, tilt and the balance of its bands."""

import math

import torch
from torch import Tensor, nn

from torchcrowd.features.frontend import power_spectrum

MEASURES = ("cpps", "tilt", "h1_h2", "low_share", "alpha_ratio", "high_ratio")
# Numerator and denominator, in Hz, of the last three.
BAND_RATIOS = (((0, 250), (0, math.inf)), ((1000, 5000), (0, 1000)), ((4000, math.inf), (0, 4000)))
CEPSTRUM_HERTZ = 5000
# Clinical practice looks for the peak at 60-330 Hz and smooths over 1 ms. These give that for a range of 75-600 Hz.
FLOOR_SHARE, CEILING_SHARE, SMOOTHING_PERIODS, WINDOW_PERIODS = 0.8, 0.55, 0.6, 6
SMOOTHING_PASSES = 2  # with one, values are a further dB above Praat's
DECIBELS = 10 / math.log(10)


class SpectralMeasures(nn.Module):
    """All in dB; the tilt in dB per kHz."""

    window: Tensor
    bands: Tensor
    tilt: Tensor
    trend: Tensor

    def __init__(self, rate: int, floor: float, ceiling: float, band: tuple[float, float]) -> None:
        super().__init__()
        (low, high), lowest = band, FLOOR_SHARE * floor
        self.width = 2 * round(WINDOW_PERIODS * rate / lowest / 2)
        self.bins = int(min(high, max(CEPSTRUM_HERTZ, 8 * ceiling)) * self.width / rate) + 1
        step = self.width / rate / (2 * (self.bins - 1))  # seconds of quefrency
        self.smoothing = max(round(SMOOTHING_PERIODS / ceiling / step), 1)
        places = torch.arange(self.bins - 1 - SMOOTHING_PASSES * (self.smoothing - 1), dtype=torch.float32)
        quefrency = (places + 1 + SMOOTHING_PASSES * (self.smoothing - 1) / 2) * step
        too_high, not_too_low = quefrency < 1 / (CEILING_SHARE * ceiling), quefrency <= 1 / lowest
        self.searched = slice(int(too_high.sum()), int(not_too_low.sum()))

        position = (torch.arange(self.width) - (self.width - 1) / 2) / (self.width + 1)
        hertz = torch.fft.rfftfreq(self.width, 1 / rate)
        in_band = (hertz >= max(low, lowest)) & (hertz < high)
        bands = [(hertz >= start) & (hertz < end) & in_band for ratio in BAND_RATIOS for start, end in ratio]
        self.register_buffer("window", torch.exp(-48 * position.square()) - math.exp(-12))
        self.register_buffer("bands", torch.column_stack(bands).float())
        self.register_buffer("tilt", _line_fit(hertz / 1000, in_band)[:, 1])
        self.register_buffer("trend", _line_fit(places, quefrency >= self.smoothing * step))

    def forward(self, pairs: Tensor, periods: Tensor) -> Tensor:
        """Windows a little before and after each frame, [frames, 2, width], and its period, to [frames, MEASURES]."""
        power = power_spectrum(pairs.mul_(self.window))
        energies = power[:, 0] @ self.bands
        levels = power.clamp_min_(1e-30).log_()
        cepstrum = torch.fft.irfft(levels[..., : self.bins])[..., 1 : self.bins].square().sum(1)
        measures = [
            self._prominence(cepstrum),
            levels[:, 0] @ self.tilt,
            self._h1_h2(levels[:, 0], periods),
            (energies[:, ::2] / energies[:, 1::2]).log(),
        ]
        return DECIBELS * torch.column_stack(measures).where(energies.sum(1, keepdim=True) > 0, torch.nan)

    def _prominence(self, cepstrum: Tensor) -> Tensor:
        """The smoothed power cepstrum's peak above its least-squares line."""
        for _ in range(SMOOTHING_PASSES):
            running = nn.functional.pad(cepstrum, (1, 0)).cumsum(1, dtype=torch.float64)
            cepstrum = running[:, self.smoothing :] - running[:, : -self.smoothing]
        levels = cepstrum.float().clamp_min_(1e-30).log_()
        peak, place = levels[:, self.searched].max(1)
        intercept, slope = (levels @ self.trend).unbind(1)
        return peak - intercept - slope * (place + self.searched.start)

    def _h1_h2(self, levels: Tensor, periods: Tensor) -> Tensor:
        """The first harmonic's level over the second's: the highest bins within a tenth of the pitch of each."""
        first = (self.width / periods).nan_to_num(0)[:, None, None]
        near = torch.linspace(-0.1, 0.1, 9, device=levels.device) + torch.arange(1, 3, device=levels.device)[:, None]
        bins = (first * near).round().long().clamp_max(levels.shape[1] - 1)
        harmonics = levels.gather(1, bins.flatten(1)).view_as(bins).amax(2)
        return (harmonics[:, 0] - harmonics[:, 1]).where(periods.isfinite(), torch.nan)


def _line_fit(x: Tensor, used: Tensor) -> Tensor:
    """[points, 2]: multiplying values by it gives the intercept and slope of the line through the `used` ones."""
    weights = used / used.sum()
    mean = x @ weights
    slope = weights * (x - mean) / ((x - mean).square() @ weights)
    return torch.column_stack([weights - mean * slope, slope])
