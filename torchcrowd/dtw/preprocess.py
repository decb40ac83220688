"""From raw frames to those that are compared: finding the speech, trimming, normalising and merging.

`speech_mask` will not do: where no silence surrounds a word, it takes the word's weakest sounds for the noise.
Here a pause is a quiet, steady stretch at an edge of the file. Lengths count frames, which are shorter for short calls.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.dtw.packed import as_sequences

LEVEL_SECONDS = 10.0
FLOOR_QUANTILE, PEAK_QUANTILE = 0.05, 0.98
# In natural-log units of energy: 50 dB and 10 dB.
WIDEST_RANGE, NARROWEST_RANGE = 11.5, 2.3
# A sound counts while it is above the first level, if it reaches the second.
SPEECH_LEVEL, PEAK_LEVEL = 0.3, 0.5
LONGEST_GAP_SECONDS, SHORTEST_SOUND_SECONDS = 0.25, 0.04

# The sliding mean moves in steps of this many frames.
STEP = 10
CHUNK_FRAMES = STEP * 2**12
# The corpus's mean counts as this much speech, so that a clip of one word does not lose the word with its own mean.
PRIOR_SECONDS = 1.0
SMALLEST_SD = 1e-6

QUIETEST_WEIGHT, FULL_WEIGHT_LOUDNESS = 0.2, 2 / 3
# A merged frame is at most this many times the usual length.
LONGEST_STRETCH = 2.5
ACTIVITY_CHUNK = 2**15

# A pause's least frames, least depth below the peak, and widest spread between its quartiles, both in dB.
# The shorter or less steady it is, the quieter it must be, or a word's fading end would pass for one.
PAUSES = ((24, 6, 1.5), (24, 20, 10), (24, 35, np.inf), (8, 15, 1))
SOUND_OVER_NOISE = 4  # dB
CLICK_FRAMES = 6


def loudness(log_energy: Any, frames_per_second: float) -> np.ndarray:
    """Each frame's level, from 0 at the nearby noise floor to 1 at the nearby peak. Energies are natural logs.

    A recording with no quieter parts is all at 1. In one that has them, a stretch of plain noise is near 0.
    """
    energy = np.asarray(log_energy, np.float32)
    if not len(energy):
        return energy
    stretches = np.array_split(energy, max(round(len(energy) / (LEVEL_SECONDS * frames_per_second)), 1))
    floors, peaks = np.array([_quantiles(stretch) for stretch in stretches]).T
    if peaks.max() - floors.min() < NARROWEST_RANGE:
        return np.ones_like(energy)
    floors = np.maximum(floors, np.maximum(peaks, np.median(peaks)) - WIDEST_RANGE)
    ranges = np.maximum(peaks - floors, max(np.max(peaks - floors) / 2, NARROWEST_RANGE))
    sizes = [len(stretch) for stretch in stretches]
    return ((energy - floors.repeat(sizes)) / ranges.repeat(sizes)).clip(0, 1)


def speech_mask(log_energy: Any, frames_per_second: float = 100.0) -> np.ndarray:
    """Which frames are speech, or any other sound well above the noise. Gaps as short as a stop's closure count too."""
    levels = loudness(log_energy, frames_per_second)
    runs, loud_so_far = runs_of(levels > SPEECH_LEVEL), np.r_[0, np.cumsum(levels > PEAK_LEVEL)]
    starts, ends = runs[loud_so_far[runs[:, 1]] > loud_so_far[runs[:, 0]]].T
    mask = np.zeros(len(log_energy), bool)
    if len(starts):
        pause = starts[1:] - ends[:-1] > LONGEST_GAP_SECONDS * frames_per_second
        for start, end in zip(starts[np.r_[True, pause]], ends[np.r_[pause, True]], strict=True):
            mask[start:end] = end - start >= SHORTEST_SOUND_SECONDS * frames_per_second
    return mask


def speech_level(log_energy: np.ndarray, frames_per_second: float) -> float:
    """A recording's mean log energy, pauses aside."""
    mask = speech_mask(log_energy, frames_per_second)
    return float(log_energy[mask].mean() if mask.any() else log_energy.max())


def runs_of(mask: np.ndarray) -> np.ndarray:
    """[runs, 2]: the start and end of each run of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _quantiles(energy: np.ndarray) -> np.ndarray:
    return np.sort(energy)[[int(FLOOR_QUANTILE * len(energy)), int(PEAK_QUANTILE * len(energy))]]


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


def even_edges(length: int, stride: int) -> np.ndarray:
    return np.r_[0:length:stride, length]


def activity(frames: Tensor, loudness: np.ndarray) -> np.ndarray:
    """How much happens in each frame: its change of direction from the one before, counting less when quiet."""
    changes = [
        normalize(frames[max(start - 1, 0) : start + ACTIVITY_CHUNK], dim=1).diff(dim=0).norm(dim=1)
        for start in range(0, len(frames), ACTIVITY_CHUNK)
    ]
    weights = (loudness / FULL_WEIGHT_LOUDNESS).clip(QUIETEST_WEIGHT, 1)
    return torch.cat([frames.new_zeros(min(len(frames), 1)), *changes]).cpu().numpy() * weights


def activity_edges(activities: np.ndarray, typical: float, stride: int) -> np.ndarray:
    """Edges at equal steps of activity, `stride` frames apart where it is `typical`.

    Transitions keep all their frames, while long vowels and pauses shrink and no longer outweigh the consonants.
    """
    shares = (activities / (stride * typical or 1)).clip(1 / (stride * LONGEST_STRETCH), 1)
    merged = shares.cumsum(dtype=np.float64).astype(np.int64)
    return np.r_[np.flatnonzero(np.diff(merged, prepend=-1)), len(activities)]


def merge_frames(frames: Tensor, edges: np.ndarray) -> Tensor:
    if len(edges) > len(frames):
        return frames
    return torch.segment_reduce(frames, "mean", offsets=torch.as_tensor(edges, device=frames.device))


def sound_extent(log_spectrum: np.ndarray) -> tuple[int, int]:
    """The sound's first frame, and the one after its last, from log energies [frames, bands]."""
    digital_silence = (log_spectrum == log_spectrum.min()).all(1)
    if digital_silence.all():
        return 0, len(log_spectrum)
    heard = _without_clicks(runs_of(~digital_silence))
    first, end = int(heard[0, 0]), int(heard[-1, 1])
    power = np.exp(log_spectrum[first:end], dtype=np.float64)
    before, after = _opening_pause(power), _opening_pause(power[::-1])
    return (first + before, end - after) if before + after < len(power) else (first, end)


def _opening_pause(power: np.ndarray) -> int:
    """How many frames come before the sound. Each band has its own noise, so that hiss hides no vowel."""
    total = power.sum(1)
    for frames, depth, spread in PAUSES:
        noise = np.median(power[:frames], axis=0)
        levels = _decibels((power / noise).mean(1))
        runs = _without_clicks(runs_of(levels > SOUND_OVER_NOISE))
        if not len(runs) or _decibels(max(total[start:end].max() for start, end in runs) / noise.sum()) < depth:
            continue
        peaks = np.array([levels[start:end].max() for start, end in runs])
        onset = runs[peaks >= SPEECH_LEVEL * peaks.max()][0, 0]
        if onset >= frames and np.ptp(np.quantile(levels[:onset], [0.25, 0.75])) <= spread:
            return int(onset)
    return 0


def _decibels(ratio: np.ndarray) -> np.ndarray:
    return 10 * np.log10(ratio)


def _without_clicks(runs: np.ndarray) -> np.ndarray:
    """A click is brief, and under a third as long as the longest sound. So a call that is made of clicks stays."""
    lengths = runs[:, 1] - runs[:, 0]
    return runs[(lengths > CLICK_FRAMES) | (3 * lengths >= lengths.max(initial=0))]
