"""Analyses of short-time spectra: MFCC frames, the mfcc, subband and timing sets, and extent."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import Buffer
from torch.nn.functional import pad

from torchcrowd.errors import InputError
from torchcrowd.features.analysis import (
    FeatureSet,
    FrameAnalysis,
    PooledFrames,
    pooled_names,
    to_host,
)
from torchcrowd.features.frontend import (
    POWER_FLOOR,
    Framing,
    FrontEnd,
    LogMel,
    SpectralSums,
    create_dct,
    frequencies,
    power_spectrum,
)
from torchcrowd.features.options import TIMING, FeatureOptions, FrameOptions
from torchcrowd.features.ragged import Ragged, moments, sd_of

BARK_EDGES = [0, 100, 200, 300, 400, 510, 630, 770, 920, 1080, 1270, 1480, 1720, 2000, 2320, 2700,
              3150, 3700, 4400, 5300, 6400, 7700, 9500]  # fmt: skip
SUBBAND_FRAME, SUBBAND_HOP = 512 / 22050, 384 / 22050  # seconds
SHARE_FLOOR = 1e-12

LEVEL_FRAME, LEVEL_BANDS = 256, 32
KAISER_BETA = 12.0  # so that a strong band leaks nothing into an empty one

STEPS_PER_SECOND = 100
# The timing set's lengths, in steps.
WINDOW, LOUDEST_WINDOW, SHORTEST_PAUSE, CLICK = 2, 20, 15, 7
# Of the loudest power. Room tone can flicker about the lower threshold of `pauses`, and so pass for
# many segments.
FAINT = 10 ** (-18 / 10)


class MfccFrames(FrameAnalysis):
    """Each clip's frames: [frames, 3 (mfcc_count + 1)]. The first column is the log energy."""

    first_value = 0
    differentiable = True

    def __init__(self, settings: FrameOptions) -> None:
        super().__init__(settings)
        self.log_mel = LogMel(settings)
        self.framing = self.log_mel.framing
        self.reach = self.framing.fft_size
        self.per_second = self.rate / self.framing.hop
        self.key = ("mfcc", settings.rate, self.log_mel.key, settings.mfcc_count)
        static = ["energy", *(f"c{k + 1}" for k in range(settings.mfcc_count))]
        self.names = [prefix + name for prefix in ("", "d_", "dd_") for name in static]
        self.basis = Buffer(cosine_basis(settings.mfcc_count, settings.mel_bands))

    def measure(self, front: FrontEnd) -> Ragged:
        log_mel = self.log_mel(front)
        bands, energy = log_mel.values[:, :-1], log_mel.values[:, -1:]
        return log_mel.like(torch.hstack([energy, bands @ self.basis]))

    def summarise(self, rows: Ragged) -> list[Tensor]:
        deltas = rows.deltas()
        return rows.like(torch.hstack([rows.values, deltas.values, deltas.deltas().values])).split()


class Mfcc(PooledFrames):
    """The `mfcc` set."""

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings, MfccFrames(settings))

    def measure(self, front: FrontEnd) -> Ragged:
        return self.frames.measure(front)

    def summarise(self, rows: Ragged) -> Tensor:
        deltas = rows.deltas()
        sums = [part.sums_and_squares() for part in (rows, deltas, deltas.deltas())]
        mean, sd = moments(rows.lengths[:, None], *map(torch.hstack, zip(*sums, strict=True)))
        return self.pooled(mean, sd).to(rows.values.dtype)


class Subband(FeatureSet):
    """The `subband` set: means, then SDs, of 24 contours.

    Silent frames are left out. A critical band that the analysis band or the frame's resolution
    leaves empty is NaN.
    """

    differentiable = True

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.framing = Framing.of(settings, SUBBAND_FRAME, SUBBAND_HOP)
        self.reach = self.framing.fft_size
        low, high = self.band
        self.key = ("subband", self.rate, self.framing, low, high)
        bands = [f"band{k}" for k in range(1, len(BARK_EDGES))]
        self.names = pooled_names(["centroid", "bandwidth", *bands], "mean_sd")

        hertz = frequencies(self.reach, self.rate)[:, None]
        edges = torch.tensor(BARK_EDGES)
        in_band = (hertz >= low) & (hertz <= high)
        critical = (hertz >= edges[:-1]) & (hertz < edges[1:]) & in_band
        powers = hertz ** torch.arange(3) * in_band
        window = torch.hann_window(self.framing.size)
        self.sums = SpectralSums(window, torch.hstack([powers, critical]))
        self.empty = Buffer(pad(~critical.any(0), (2, 0)))

    def measure(self, front: FrontEnd) -> Ragged:
        rows = front.map_frames(self.sums, front.starts(self.framing), self.reach)
        energy = rows.values[:, :1]
        silent = energy <= POWER_FLOOR
        shares = rows.values[:, 1:] / energy.masked_fill(silent, 1)
        centroid = shares[:, 0]
        bandwidth = sd_of(shares[:, 1] - centroid.square())
        bands = shares[:, 2:].clamp_min(SHARE_FLOOR).log()
        contours = torch.column_stack([centroid, bandwidth, bands])
        # NaN comes in last, where it cannot reach the gradient.
        return rows.like(contours.masked_fill(silent | self.empty, torch.nan))

    def summarise(self, rows: Ragged) -> Tensor:
        return torch.hstack(rows.finite_mean_and_sd()).to(rows.values.dtype)


class DurationAndBands(FeatureSet):
    """The seconds of the longest segment, then the dB of equal bands up to the band's top."""

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.framing = Framing(LEVEL_FRAME, LEVEL_FRAME)
        self.reach = LEVEL_FRAME
        high = self.band[1]
        self.key = ("extent", self.rate, self.band)
        self.names = ["seconds", *(f"band{k + 1}" for k in range(LEVEL_BANDS))]
        centres = (torch.arange(LEVEL_BANDS) + 0.5) * high / LEVEL_BANDS
        half_width = max(high / LEVEL_BANDS, self.rate / LEVEL_FRAME) / 2
        in_band = (frequencies(LEVEL_FRAME, self.rate)[:, None] - centres).abs() <= half_width
        window = torch.kaiser_window(LEVEL_FRAME, True, KAISER_BETA)
        self.bands = SpectralSums(window, in_band / in_band.sum(0).clamp_min(1))

    def measure(self, front: FrontEnd) -> Ragged:
        return front.map_frames(self.bands, front.starts(self.framing), self.reach)

    def summarise(self, rows: Ragged) -> Tensor:
        frames = rows.like(rows.positions() + 1.0).max()
        levels = 10 * (rows.sum() / rows.lengths[:, None]).clamp_min(POWER_FLOOR).log10()
        return torch.column_stack([frames * LEVEL_FRAME / self.rate, levels.float()])


def cosine_basis(count: int, bands: int) -> Tensor:
    """The orthonormal DCT-II's columns 1 to `count`: [bands, count]."""
    if not 0 < count < bands:
        raise InputError(
            f"{count} cepstral coefficients need more mel bands than {bands}. Raise --mel_bands."
        )
    return create_dct(count + 1, bands, "ortho")[:, 1:]


class Timing(FeatureSet):
    """The `timing` set: log10 of a clip's seconds of loud sound, and of its count of segments.

    The other sets lose these by leaving pauses out, though hesitant speech is long and broken.
    """

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        step = max(self.rate // STEPS_PER_SECOND, 1)
        self.reach = WINDOW * step
        self.framing = Framing(self.reach, step)
        self.faint = 0.0 if self.keep_pauses else FAINT
        self.key = (TIMING, self.rate, self.band, self.faint)
        self.names = ["log_seconds", "log_stretches"]

    def measure(self, front: FrontEnd) -> Ragged:
        """Each step's power within the band."""
        window = torch.hann_window(self.reach, device=front.signal.device)
        low, high = (round(hertz * self.reach / self.rate) for hertz in self.band)

        def power(frames: Tensor) -> Tensor:
            spectrum = power_spectrum((frames - frames.mean(1, keepdim=True)) * window)
            return spectrum[:, low : high + 1].sum(1)

        return front.map_frames(power, front.starts(self.framing), self.reach)

    def summarise(self, rows: Ragged) -> Tensor:
        powers = to_host(rows.like(rows.values.nan_to_num()).split())
        beginnings = to_host(rows.like(rows.positions() == 0).split())
        counts = list(map(self._seconds_and_segments, powers, beginnings))
        return rows.values.new_tensor(counts).log10().float()

    def _seconds_and_segments(self, power: np.ndarray, begins: np.ndarray) -> tuple[float, int]:
        """Of one clip. Both are [steps]; a pause was cut out before each step that `begins`."""
        width = min(LOUDEST_WINDOW, len(power))
        loudest = np.convolve(power, np.full(width, 1 / width), "valid").max()
        loud = np.flatnonzero(power >= self.faint * loudest)
        is_pause = (np.diff(loud) > SHORTEST_PAUSE) | (np.diff(begins.cumsum()[loud]) > 0)
        firsts, lasts = loud[np.r_[True, is_pause]], loud[np.r_[is_pause, True]]
        steps = lasts - firsts + WINDOW
        steps = steps[steps >= min(CLICK, steps.max())]
        return steps.sum() * self.framing.hop / self.rate, len(steps)
