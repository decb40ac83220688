"""Telling speech from pauses by its energy."""

from typing import Any

import numpy as np

LEVEL_SECONDS = 10.0
FLOOR_QUANTILE, PEAK_QUANTILE = 0.05, 0.98
# In natural-log units of energy: 50 dB and 10 dB.
WIDEST_RANGE, NARROWEST_RANGE = 11.5, 2.3
# A sound counts while it is above the first level, if it reaches the second.
SPEECH_LEVEL, PEAK_LEVEL = 0.3, 0.5
LONGEST_GAP_SECONDS, SHORTEST_SOUND_SECONDS = 0.25, 0.04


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
