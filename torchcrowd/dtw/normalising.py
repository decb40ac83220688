"""Taking the speaker and the microphone out of frames, without knowing where either changes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcrowd.dtw.sequences import as_sequences

# The sliding mean moves in steps of this many frames.
STEP = 10
CHUNK_FRAMES = STEP * 2**12
# The corpus's mean counts as this much speech, so that a clip of one word does not lose the word with its own mean.
PRIOR_SECONDS = 1.0
SMALLEST_SD = 1e-6


@dataclass(frozen=True)
class Normaliser:
    """The corpus's `mean` and its `sd` about the sliding means, each [dims]; `window` and `prior` count frames."""

    mean: Tensor
    sd: Tensor
    window: float
    prior: float

    @classmethod
    def fit_in_place(
        cls, recordings: Sequence[Tensor], speech: Sequence[np.ndarray], frames_per_second: float, seconds: float
    ) -> Normaliser:
        """Normalise the recordings, overwriting them, since a copy of ten hours would not fit the memory limit."""
        count = max(sum(int(mask.sum()) for mask in speech), 1)

        def speech_parts() -> Iterator[Tensor]:
            return (part for pair in zip(recordings, speech, strict=True) for part in _masked_chunks(*pair))

        mean = torch.stack([part.sum(0) for part in speech_parts()]).sum(0) / count
        fitted = cls(mean, torch.ones_like(mean), seconds * frames_per_second, PRIOR_SECONDS * frames_per_second)
        for frames, mask in zip(recordings, speech, strict=True):
            fitted.apply_in_place(frames, mask)
        variance = torch.stack([part.square().sum(0) for part in speech_parts()]).sum(0) / count
        fitted.sd.copy_(torch.where(variance > SMALLEST_SD**2, variance.sqrt(), 1))
        for frames in recordings:
            frames /= fitted.sd
        return fitted

    def apply_in_place(self, frames: Tensor, speech: np.ndarray) -> None:
        """Subtract the mean of the nearest `window` frames of speech, however long the pauses between them; scale."""
        if not len(frames):
            return
        spoken = np.r_[0, np.add.reduceat(speech, np.arange(0, len(speech), STEP), dtype=np.int64).cumsum()]
        lowest = ((spoken[:-1] + spoken[1:] - self.window) / 2).clip(0, max(spoken[-1] - self.window, 0))
        first = np.searchsorted(spoken, lowest, side="right") - 1
        last = np.searchsorted(spoken, lowest + self.window).clip(max=len(spoken) - 1)
        sums = frames.new_zeros(len(spoken), frames.shape[1], dtype=torch.float64)
        for number, part in enumerate(_masked_chunks(frames, speech)):
            steps = torch.arange(len(part), device=part.device) // STEP + number * (CHUNK_FRAMES // STEP) + 1
            sums.index_add_(0, steps, part.double())
        sums.cumsum_(0)
        ranges = torch.as_tensor(np.stack([first, last, spoken[last] - spoken[first]], 1), device=frames.device)
        for part, limits in zip(frames.split(CHUNK_FRAMES), ranges.split(CHUNK_FRAMES // STEP), strict=True):
            means = (sums[limits[:, 1]] - sums[limits[:, 0]] + self.prior * self.mean) / (limits[:, 2:] + self.prior)
            part.sub_(means.to(part.dtype).repeat_interleave(STEP, 0)[: len(part)]).div_(self.sd)


def normalise(
    recordings: Iterable[Any],
    speech: Sequence[np.ndarray] | None = None,
    *,
    frames_per_second: float = 100.0,
    seconds: float = 6.0,
) -> list[Tensor]:
    """Copies of the [frames, dims] recordings, less the mean of the nearest `seconds` of speech, at unit variance."""
    copies = [frames.clone() for frames in as_sequences(recordings, "recording")]
    masks = [np.ones(len(frames), bool) for frames in copies] if speech is None else speech
    Normaliser.fit_in_place(copies, masks, frames_per_second, seconds)
    return copies


def _masked_chunks(frames: Tensor, speech: np.ndarray) -> Iterator[Tensor]:
    weights = torch.as_tensor(speech, device=frames.device)[:, None]
    return (part * kept for part, kept in zip(frames.split(CHUNK_FRAMES), weights.split(CHUNK_FRAMES), strict=True))
