"""The `voice` set: clinical measures of voice quality.

Pitch, harmonicity and cycles come from `periodicity`; cepstral peak prominence, tilt and the
balance of the bands from the spectrum of a long Gaussian window.
"""

import math
from collections.abc import Iterable
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import Buffer
from torch.nn.utils.rnn import pad_sequence

from torchcrowd.errors import InputError
from torchcrowd.features.analysis import FeatureSet, to_host
from torchcrowd.features.frontend import Framing, FrontEnd, by_blocks, frequencies, power_spectrum
from torchcrowd.features.options import SAMPLES_PER_LONGEST_PERIOD, FeatureOptions
from torchcrowd.features.periodicity import (
    PERIODS_PER_FRAME,
    PERTURBATIONS,
    Harmonicity,
    PitchTracker,
    find_pulses,
    hnr_decibels,
    perturbation_sums,
    perturbations,
)
from torchcrowd.features.ragged import Ragged, take_logs

SPECTRAL = ("cpps", "tilt", "h1_h2", "low_share", "alpha_ratio", "high_ratio")
CONTOURS = ("f0", "semitone", "voiced_share", "level", "hnr", *SPECTRAL)
SDS = [f"{name}_sd" for name in CONTOURS]
MEASURES = (*CONTOURS, *SDS, *PERTURBATIONS, "semitone_iqr", "semitone_step")
PLAIN = ("f0_mean", "f0_sd", "voiced_share", "jitter_local", "shimmer_local", "hnr", *SPECTRAL)
# These span orders of magnitude between healthy and disordered voices, so a model does better with
# their logarithms.
LOGGED = ("jitter_ppq5", "shimmer_apq5", "semitone_sd", "semitone_iqr", "semitone_step", "level_sd")
LOG_FLOOR = 1e-5
HNR_SILENCE = 0.1  # Praat's default, as a share of the clip's peak
LONGEST_CYCLE = 1.5  # periods of the pitch floor
BIAS_STRIDE = 13
SPECTRAL_STRIDE = 2  # the spectral window is ten frames long, so every frame would add nothing

# Numerator and denominator, in Hz, of the last three SPECTRAL.
BAND_RATIOS = (((0, 250), (0, math.inf)), ((1000, 5000), (0, 1000)), ((4000, math.inf), (0, 4000)))
CEPSTRUM_HERTZ = 5000
# Clinical practice looks for the peak at 60-330 Hz and smooths over 1 ms. These give that for a
# range of 75-600 Hz.
FLOOR_SHARE, CEILING_SHARE, SMOOTHING_PERIODS, WINDOW_PERIODS = 0.8, 0.55, 0.6, 6
SMOOTHING_PASSES = 2  # with one, values are a further dB above Praat's
DECIBELS = 10 / math.log(10)


class Voice(FeatureSet):
    """A measure that a clip does not define, such as the jitter of a whisper, is NaN."""

    sample_seconds = 1e-7
    # Silence is judged against the loudest moment of a piece, so it should hold some speech.
    piece_samples = 2**22

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        floor, ceiling = map(float, settings.pitch_range)
        least, most = self.rate / 10_000, self.rate / SAMPLES_PER_LONGEST_PERIOD
        top = self.band[1] / 2
        if not (least <= floor <= most and 1.6 * floor <= ceiling <= top):
            raise InputError(
                f"--pitch_range [{floor:g},{ceiling:g}] cannot be tracked at {self.rate} Hz. The "
                f"floor must be from {least:g} to {most:g} Hz, and the ceiling from 1.6 times the "
                f"floor to {top:g} Hz (half the --band)."
            )
        size = round(PERIODS_PER_FRAME * self.rate / floor)
        self.framing = Framing(size, Framing.of(settings).hop)
        self.pitch = PitchTracker(self.rate, floor, ceiling, self.framing)
        self.harmonicity = Harmonicity(self.rate, floor, ceiling)
        self.spectrum = _SpectralMeasures(self.rate, floor, ceiling, self.band)
        self.reach = max(self.pitch.width, self.harmonicity.width, self.spectrum.width)
        self.key = ("voice", self.rate, self.framing, floor, ceiling, self.band)
        self.names = [*PLAIN, *(f"log_{name}" for name in LOGGED)]

    def measure(self, front: FrontEnd) -> Ragged:
        """For each frame: CONTOURS, then the perturbation sums of the cycles in it."""
        starts = front.starts(self.framing)
        periods, peaks, level = self.pitch(front, starts)
        f0 = self.rate / periods
        contours = [
            f0,
            12 * f0.log2(),
            periods.isfinite().float(),
            20 * peaks.log10(),
            self._hnr(front, starts, level),
        ]
        waves = to_host(front.waves)
        biases = list(map(_bias, waves))
        frame_bias = starts.spread(peaks.new_tensor(biases)) * (peaks > 0)
        spectral = self._spectral(front, starts, periods, frame_bias)
        cycles = self._cycles(map(np.subtract, waves, biases), starts.like(periods))
        return starts.like(torch.column_stack([*contours, spectral, cycles]))

    def summarise(self, rows: Ragged) -> Tensor:
        contours, cycles = map(rows.like, rows.values.tensor_split([len(CONTOURS)], dim=1))
        spread = _robust_spread(rows.like(rows.values[:, CONTOURS.index("semitone")]))
        measures = [*contours.finite_mean_and_sd(), perturbations(cycles.sum()), *spread]
        values = dict(zip(MEASURES, torch.column_stack(measures).T, strict=True))
        plain = [values[name.removesuffix("_mean")] for name in PLAIN]
        logged = [values[name].clamp_min(LOG_FLOOR).log10() for name in LOGGED]
        return torch.column_stack(plain + logged).float()

    def _hnr(self, front: FrontEnd, starts: Ragged, level: Tensor) -> Tensor:
        """A frame counts if its correlation outweighs its quietness, voiced or not."""
        centred = starts.like(starts.values + (self.framing.size - self.harmonicity.span) // 2)
        correlation = front.map_frames(self.harmonicity, centred, self.harmonicity.width).values
        quietness = (2 - level / HNR_SILENCE).clamp_min(0)
        return hnr_decibels(correlation).where(correlation > quietness, torch.nan)

    def _spectral(self, front: FrontEnd, starts: Ragged, periods: Tensor, bias: Tensor) -> Tensor:
        """NaN for the frames that are skipped, and where the window does not fit in the clip."""
        width, shift = self.spectrum.width, self.spectrum.width // 40
        centres = starts.positions() * self.framing.hop + self.framing.size // 2
        sizes = starts.spread(centres.new_tensor(front.sizes))
        room_before = centres - width // 2 - shift
        fits = (room_before >= 0) & (centres + width // 2 + shift <= sizes)
        chosen = (fits & (room_before // self.framing.hop % SPECTRAL_STRIDE == 0)).nonzero()[:, 0]
        offsets = centres.new_tensor([-shift, shift]) + self.framing.size // 2 - width // 2

        def measure(frames: Tensor) -> Tensor:
            windows = front.frames((starts.values[frames, None] + offsets).flatten(), width)
            pairs = windows.view(-1, 2, width).sub_(bias[frames, None, None])
            return self.spectrum(pairs, periods[frames])

        result = periods.new_full((len(periods), len(SPECTRAL)), torch.nan)
        if len(chosen):
            result[chosen] = by_blocks(measure, Ragged(chosen, [len(chosen)]), 2 * width).values
        return result

    def _cycles(self, waves: Iterable[np.ndarray], periods: Ragged) -> Tensor:
        """Walking from cycle to cycle is sequential, so it runs on the CPU."""
        clips = zip(waves, to_host(periods.split()), periods.firsts.tolist(), strict=True)
        pulses = [find_pulses(*clip, self.framing.size // 2, self.framing.hop) for clip in clips]
        frame, lengths, amplitudes = torch.from_numpy(np.vstack(pulses)).to(periods.values.device).T
        is_cycle = lengths <= LONGEST_CYCLE * self.pitch.longest
        sums = perturbation_sums(lengths.where(is_cycle, torch.nan), amplitudes)
        by_frame = sums.new_zeros(len(periods.values), sums.shape[1])
        return by_frame.index_add_(0, frame.long(), sums).float()


def _bias(samples: np.ndarray) -> float:
    """A recorder's constant offset, which would hide shimmer and raise the CPPS.

    It moves both the mean and the median; a lopsided cycle moves only one. So this is the nearer of
    them to zero.
    """
    wave = torch.from_numpy(samples)
    if not len(wave):
        return 0.0
    return median([0.0, wave.mean().item(), wave[::BIAS_STRIDE].median().item()])


def _robust_spread(contour: Ragged) -> tuple[Tensor, Tensor]:
    """Each [clips]: the interquartile range and median step, which no octave error moves."""
    semitones = contour.values
    changes = (semitones - semitones.roll(1)).abs().where(contour.positions() > 0, torch.nan)
    pitches, steps = (
        pad_sequence(contour.like(values).split(), True, torch.nan)
        for values in (semitones, changes)
    )
    return pitches.nanquantile(0.75, 1) - pitches.nanquantile(0.25, 1), steps.nanmedian(1).values


class _SpectralMeasures(nn.Module):
    """All in dB; the tilt in dB per kHz."""

    def __init__(self, rate: int, floor: float, ceiling: float, band: tuple[float, float]) -> None:
        super().__init__()
        low, high = band
        lowest = FLOOR_SHARE * floor
        self.width = 2 * round(WINDOW_PERIODS * rate / lowest / 2)
        self.bins = int(min(high, max(CEPSTRUM_HERTZ, 8 * ceiling)) * self.width / rate) + 1
        step = self.width / rate / (2 * (self.bins - 1))  # seconds of quefrency
        self.smoothing = max(round(SMOOTHING_PERIODS / ceiling / step), 1)
        lost = SMOOTHING_PASSES * (self.smoothing - 1)  # bins, to smoothing
        positions = torch.arange(self.bins - 1 - lost, dtype=torch.float32)
        quefrency = (positions + 1 + lost / 2) * step
        too_high, not_too_low = quefrency < 1 / (CEILING_SHARE * ceiling), quefrency <= 1 / lowest
        self.searched = slice(int(too_high.sum()), int(not_too_low.sum()))

        position = (torch.arange(self.width) - (self.width - 1) / 2) / (self.width + 1)
        hertz = frequencies(self.width, rate)
        in_band = (hertz >= max(low, lowest)) & (hertz < high)
        bands = [
            (hertz >= start) & (hertz < end) & in_band
            for ratio in BAND_RATIOS
            for start, end in ratio
        ]
        self.window = Buffer(torch.exp(-48 * position.square()) - math.exp(-12))
        self.bands = Buffer(torch.stack(bands).float())
        self.tilt = Buffer(_line_fit(hertz / 1000, in_band)[1])
        self.trend = Buffer(_line_fit(positions, quefrency >= self.smoothing * step))

    def forward(self, pairs: Tensor, periods: Tensor) -> Tensor:
        """[frames, SPECTRAL], from windows just before and after each: [frames, 2, width]."""
        power = power_spectrum(pairs.mul_(self.window))
        energies = (self.bands @ power[:, 0].T).T
        levels = take_logs(power)
        cepstrum = torch.fft.irfft(levels[..., : self.bins])[..., 1 : self.bins].square().sum(1)
        measures = [
            self._prominence(cepstrum),
            levels[:, 0] @ self.tilt,
            self._h1_h2(levels[:, 0], periods),
            (energies[:, ::2] / energies[:, 1::2]).log(),
        ]
        has_energy = energies.sum(1, keepdim=True) > 0
        return DECIBELS * torch.column_stack(measures).where(has_energy, torch.nan)

    def _prominence(self, cepstrum: Tensor) -> Tensor:
        """The smoothed power cepstrum's peak above its least-squares line."""
        cepstrum = cepstrum.T.contiguous()  # sums over rows are several times faster
        for _ in range(SMOOTHING_PASSES):
            cepstrum = cepstrum.unfold(0, self.smoothing, 1).sum(2)
        levels = take_logs(cepstrum)
        peak, position = levels[self.searched].max(0)
        intercept, slope = self.trend @ levels
        return peak - intercept - slope * (position + self.searched.start)

    def _h1_h2(self, levels: Tensor, periods: Tensor) -> Tensor:
        """The first harmonic's level over the second's, each the top bin within a tenth of F0."""
        first = (self.width / periods).nan_to_num(0)[:, None, None]
        multiples = torch.arange(1, 3, device=levels.device)[:, None]
        near = multiples + torch.linspace(-0.1, 0.1, 9, device=levels.device)
        bins = (first * near).round().long().clamp_max(levels.shape[1] - 1)
        harmonics = levels.gather(1, bins.flatten(1)).view_as(bins).amax(2)
        return (harmonics[:, 0] - harmonics[:, 1]).where(periods.isfinite(), torch.nan)


def _line_fit(x: Tensor, used: Tensor) -> Tensor:
    """[2, points]: this times the values is the intercept and slope of the `used` ones' line."""
    weights = used / used.sum()
    mean = x @ weights
    slope = weights * (x - mean) / ((x - mean).square() @ weights)
    return torch.stack([weights - mean * slope, slope])
