"""The `mfcc` and `subband` sets, and MFCC frames."""

import torch
from torch import Tensor

from torchcrowd.errors import InputError
from torchcrowd.features.base import FeatureSet, FrameAnalysis, pooled, pooled_names
from torchcrowd.features.frontend import (
    POWER_FLOOR,
    Framing,
    FrontEnd,
    LogMel,
    SpectralSums,
    analysis_rate,
    by_blocks,
    frequencies,
    padded,
)
from torchcrowd.features.functional import create_dct
from torchcrowd.features.options import FeatureOptions, FrameOptions
from torchcrowd.features.ragged import Ragged

BARK_EDGES = [0, 100, 200, 300, 400, 510, 630, 770, 920, 1080, 1270, 1480, 1720, 2000, 2320, 2700, 3150, 3700, 4400]
BARK_EDGES += [5300, 6400, 7700, 9500]
FRAME_SECONDS, HOP_SECONDS = 512 / 22050, 384 / 22050
SHARE_FLOOR = 1e-12


def cosine_basis(count: int, bands: int) -> Tensor:
    """The orthonormal DCT-II's columns 1 to `count`: [bands, count]."""
    if not 0 < count < bands:
        raise InputError(f"{count} cepstral coefficients need more mel bands than {bands}. Raise --mel_bands.")
    return create_dct(count + 1, bands, "ortho")[:, 1:]


class MfccFrames(FrameAnalysis):
    """Each clip's frames: [frames, 3 (mfcc_count + 1)]. The first column is the log energy."""

    basis: Tensor
    first_value = 0

    def __init__(self, settings: FrameOptions) -> None:
        super().__init__()
        self.log_mel = LogMel(settings)
        self.framing = self.log_mel.framing
        self.reach = self.framing.fft_size
        self.per_second = analysis_rate(settings) / self.framing.hop
        self.key = ("mfcc", settings.rate, self.log_mel.key, settings.mfcc_count)
        static = ["energy", *(f"c{k + 1}" for k in range(settings.mfcc_count))]
        self.names = [prefix + name for prefix in ("", "d_", "dd_") for name in static]
        self.register_buffer("basis", cosine_basis(settings.mfcc_count, settings.mel_bands))

    def measure(self, front: FrontEnd) -> Ragged:
        log_mel = self.log_mel(front)
        return log_mel.like(torch.cat([log_mel.values[:, -1:], log_mel.values[:, :-1] @ self.basis], dim=1))

    def summarise(self, rows: Ragged) -> list[Tensor]:
        frames = rows.values.repeat(1, 3)
        _, deltas, second_deltas = frames.chunk(3, dim=1)
        rows.deltas(out=deltas).deltas(out=second_deltas)
        return rows.like(frames).split()


class Mfcc(FeatureSet):
    """The `mfcc` set: the frames' means, then their SDs."""

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.frames, self.pooling = MfccFrames(settings), settings.pooling
        self.framing, self.reach = self.frames.framing, self.frames.reach
        self.key = (*self.frames.key, self.pooling)
        self.names = pooled_names(self.frames.names, self.pooling)

    def measure(self, front: FrontEnd) -> Ragged:
        return self.frames.measure(front)

    def summarise(self, rows: Ragged) -> Tensor:
        deltas = rows.deltas()
        means, sds = zip(*(part.mean_and_sd() for part in (rows, deltas, deltas.deltas())), strict=True)
        return pooled(torch.cat(means, dim=1), torch.cat(sds, dim=1), self.pooling)


class Subband(FeatureSet):
    """The `subband` set: means, then SDs, of 24 contours.

    Silent frames are left out. A critical band that the analysis band or the frame's resolution leaves empty is NaN.
    """

    window: Tensor
    empty: Tensor

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.framing = Framing.of(settings, FRAME_SECONDS, HOP_SECONDS)
        self.reach = self.framing.fft_size
        rate, (low, high) = self.rate, self.band
        self.key = ("subband", rate, self.framing, low, high)
        self.names = pooled_names(["centroid", "bandwidth", *(f"band{k + 1}" for k in range(22))], "mean_sd")

        hertz, edges = frequencies(self.reach, rate)[:, None], torch.tensor(BARK_EDGES)
        in_band = (hertz >= low) & (hertz <= high)
        critical = (hertz >= edges[:-1]) & (hertz < edges[1:]) & in_band
        moments = hertz ** torch.arange(3) * in_band
        self.register_buffer("window", padded(torch.hann_window(self.framing.size), self.reach))
        self.sums = SpectralSums(torch.cat([moments, critical], dim=1))
        self.register_buffer("empty", ~critical.any(0))

    def measure(self, front: FrontEnd) -> Ragged:
        def sums(starts: Tensor) -> Tensor:
            return self.sums(front.frames(starts, self.reach).mul_(self.window))

        rows = by_blocks(sums, front.starts(self.framing), self.reach)
        energy = rows.values[:, :1]
        shares = rows.values[:, 1:] / energy.where(energy > POWER_FLOOR, torch.nan)
        centroid, bands = shares[:, 0], shares[:, 2:].clamp_min(SHARE_FLOOR).log()
        bandwidth = (shares[:, 1] - centroid.square()).clamp_min(0).sqrt()
        return rows.like(torch.column_stack([centroid, bandwidth, bands.masked_fill(self.empty, torch.nan)]))

    def summarise(self, rows: Ragged) -> Tensor:
        return pooled(*rows.known_mean_and_sd(), "mean_sd")
