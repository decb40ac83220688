"""Mel-frequency cepstral coefficients with log energy, deltas and second deltas."""

import torch
from torch import Tensor

from torchcrowd.errors import InputError
from torchcrowd.features.base import FeatureSet, FrameAnalysis, pooled, pooled_names
from torchcrowd.features.frontend import FrontEnd, LogMel, analysis_rate
from torchcrowd.features.functional import create_dct
from torchcrowd.features.options import FeatureOptions, FrameOptions
from torchcrowd.features.ragged import Ragged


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
