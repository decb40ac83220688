"""The `emobase` set: 26 contours and their deltas, 19 statistics of each."""

import math

import torch
from torch import Tensor

from torchcrowd.features.base import FeatureSet
from torchcrowd.features.emobase.cepstral_pitch import pitch_and_envelope, voicing_and_pitch
from torchcrowd.features.emobase.functionals import FUNCTIONALS, functionals
from torchcrowd.features.emobase.line_spectrum import ORDER, line_spectral_frequencies
from torchcrowd.features.frontend import (
    Framing,
    FrontEnd,
    LogMel,
    SpectralSums,
    by_blocks,
    padded,
    power_of_two,
)
from torchcrowd.features.mfcc import cosine_basis
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.ragged import Ragged

CONTOURS = (
    *("intensity", "loudness", *(f"mfcc{k}" for k in range(1, 13)), *(f"lsp{k}" for k in range(ORDER))),
    *("zcr", "voiceProb", "F0", "F0env"),
)
PITCH_FRAME_RATIO = 40 / 25
LIFTER = 22
LOG_MEL_FLOOR = -2 * math.log(32767)  # HTK's: one step of 16-bit audio
REFERENCE_INTENSITY = 1e-6


class Emobase(FeatureSet):
    """Columns are `<contour>_<functional>`, then `<contour>_de_<functional>`, in openSMILE's order."""

    sample_seconds = 6e-8
    weights: Tensor
    box: Tensor
    liftered_basis: Tensor
    pitch_window: Tensor

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.log_mel = LogMel(settings)
        size = self.log_mel.framing.size
        self.framing = Framing(round(size * PITCH_FRAME_RATIO), self.log_mel.framing.hop)
        self.reach = self.framing.fft_size
        self.key = ("emobase", self.rate, self.log_mel.key)
        self.names = [f"{name}{delta}_{each}" for delta in ("", "_de") for name in CONTOURS for each in FUNCTIONALS]

        window, width = torch.hamming_window(size, periodic=False), power_of_two(size + ORDER)
        # The first lags of the autocorrelation are cosine sums over the power spectrum.
        cosines = torch.cos(2 * math.pi * torch.fft.rfftfreq(width)[:, None] * torch.arange(ORDER + 1))
        cosines[1:-1] *= 2
        lifter = 1 + LIFTER / 2 * torch.sin(math.pi * torch.arange(1, 13) / LIFTER)
        pitch_window = torch.hamming_window(self.framing.size, periodic=False)
        self.register_buffer("weights", window / window.sum())
        self.register_buffer("box", padded(torch.ones(size), width))
        self.lags = SpectralSums(cosines)
        self.register_buffer("liftered_basis", cosine_basis(12, settings.mel_bands) * lifter)
        self.register_buffer("pitch_window", padded(pitch_window, self.reach))

    def measure(self, front: FrontEnd) -> Ragged:
        """The contours before smoothing, with the raw pitch last and no envelope: [frames, 25]."""

        def short_frames(starts: Tensor) -> Tensor:
            frames = front.frames(starts, len(self.weights))
            crossings = _zero_crossing_rate(frames)
            lags = self.lags(front.emphasised_frames(starts, len(self.box)).mul_(self.box))
            return torch.column_stack([frames.square_() @ self.weights, crossings, lags])

        def pitch_frames(starts: Tensor) -> Tensor:
            return voicing_and_pitch(front.frames(starts, self.reach).mul_(self.pitch_window), self.rate)

        starts = front.starts(self.framing)
        intensity, crossings, lags = by_blocks(short_frames, starts, len(self.box)).values.split([1, 1, ORDER + 1], 1)
        log_mel = self.log_mel(front).head(starts.counts).values[:, :-1]
        contours = [
            intensity,
            (intensity / REFERENCE_INTENSITY) ** 0.3,
            log_mel.clamp_min(LOG_MEL_FLOOR) @ self.liftered_basis,
            line_spectral_frequencies(lags),
            crossings,
            by_blocks(pitch_frames, starts, 2 * self.reach).values,
        ]
        return starts.like(torch.cat(contours, dim=1))

    def contours(self, rows: Ragged) -> Ragged:
        """The 26 smoothed contours, from what `measure` gave."""
        pitch = pitch_and_envelope(rows.like(rows.values[:, -1]).by_stretch())
        return rows.like(torch.cat([rows.values[:, :-1], pitch], dim=1)).filtered((1 / 3, 1 / 3, 1 / 3))

    def summarise(self, rows: Ragged) -> Tensor:
        contours = self.contours(rows)
        return torch.cat([functionals(contours), functionals(contours.deltas())], dim=1).flatten(1)


def _zero_crossing_rate(frames: Tensor) -> Tensor:
    """A sample of exactly zero counts as a crossing unless its neighbours are on one side, as in openSMILE."""
    signs = frames.sign()
    before, here, after = signs[:, :-2], signs[:, 1:-1], signs[:, 2:]
    strict = -(before * here).clamp_max_(0).sum(1)
    through_zero = (before * after).clamp_min_(0).sub_(1).mul_(here.abs().sub_(1)).sum(1)
    return (strict + through_zero) / frames.shape[1]
