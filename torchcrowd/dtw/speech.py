"""Telling sound from pauses by energy: the speech in a recording, and the extent of a spoken query."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchcrowd.errors import InputError

LEVEL_SECONDS = 10.0
FLOOR_QUANTILE, PEAK_QUANTILE = 0.05, 0.98
# In natural-log units of energy: 50 dB and 10 dB.
WIDEST_RANGE, NARROWEST_RANGE = 11.5, 2.3
# A sound counts while it is above the first level, if it reaches the second.
SPEECH_LEVEL, PEAK_LEVEL = 0.3, 0.5
LONGEST_GAP_SECONDS, SHORTEST_SOUND_SECONDS = 0.25, 0.04

# A pause's least frames, least depth below the peak, and widest spread between its quartiles, both
# in dB.
# The shorter or less steady it is, the quieter it must be, or a word's fading end would pass for
# one.
PAUSES = ((24, 6, 1.5), (24, 20, 10), (24, 35, np.inf), (8, 15, 1))
SOUND_OVER_NOISE = 4  # dB
CLICK_FRAMES = 6


def loudness(log_energy: Any, frames_per_second: float) -> np.ndarray:
    """Each frame's level, from 0 at the nearby noise floor to 1 at the nearby peak. Energies are
    natural logs.

    A recording with no quieter parts is all at 1. In one that has them, a stretch of plain noise is
    near 0.
    """
    energy = np.asarray(log_energy, np.float32)
    if not len(energy):
        return energy
    stretches = np.array_split(
        energy, max(round(len(energy) / (LEVEL_SECONDS * frames_per_second)), 1)
    )
    floors, peaks = np.array([_quantiles(stretch) for stretch in stretches]).T
    if peaks.max() - floors.min() < NARROWEST_RANGE:
        return np.ones_like(energy)
    floors = np.maximum(floors, np.maximum(peaks, np.median(peaks)) - WIDEST_RANGE)
    ranges = np.maximum(peaks - floors, max(np.max(peaks - floors) / 2, NARROWEST_RANGE))
    sizes = [len(stretch) for stretch in stretches]
    return ((energy - floors.repeat(sizes)) / ranges.repeat(sizes)).clip(0, 1)


def speech_mask(log_energy: Any, frames_per_second: float = 100.0) -> np.ndarray:
    """Which frames are speech, or any other sound well above the noise.

    Gaps as short as a stop's closure count too.
    """
    levels = loudness(log_energy, frames_per_second)
    runs = runs_of(levels > SPEECH_LEVEL)
    loud_so_far = np.r_[0, np.cumsum(levels > PEAK_LEVEL)]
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


def speech_segments(
    lengths: Sequence[int], speech: Sequence[Any] | None, shortest: int
) -> np.ndarray:
    """[segments, 3]: the recording, start and end of every run of speech that could hold a match."""
    masks = (
        [np.ones(length, bool) for length in lengths]
        if speech is None
        else [np.asarray(m) for m in speech]
    )
    if [mask.shape for mask in masks] != [(length,) for length in lengths]:
        raise InputError(
            "speech must hold one mask for each recording, with one true or false value for each "
            "frame."
        )
    runs = [
        (item, *run)
        for item, mask in enumerate(masks)
        for run in runs_of(mask.astype(bool)).tolist()
    ]
    segments = np.array(runs, np.int64).reshape(-1, 3)
    return segments[segments[:, 2] - segments[:, 1] >= shortest]


def sound_extent(log_spectrum: np.ndarray) -> tuple[int, int]:
    """The sound's first frame, and the one after its last, from log energies [frames, bands].

    `speech_mask` will not do: where no silence surrounds a word, it takes the word's weakest sounds
    for the noise. Here a pause is a quiet, steady stretch at an edge. Lengths count frames, which
    are shorter for short calls.
    """
    digital_silence = (log_spectrum == log_spectrum.min()).all(1)
    if digital_silence.all():
        return 0, len(log_spectrum)
    heard = _without_clicks(runs_of(~digital_silence))
    first, end = int(heard[0, 0]), int(heard[-1, 1])
    power = np.exp(log_spectrum[first:end], dtype=np.float64)
    before, after = _opening_pause(power), _opening_pause(power[::-1])
    return (first + before, end - after) if before + after < len(power) else (first, end)


def runs_of(mask: np.ndarray) -> np.ndarray:
    """[runs, 2]: the start and end of each run of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _quantiles(energy: np.ndarray) -> np.ndarray:
    return np.sort(energy)[[int(FLOOR_QUANTILE * len(energy)), int(PEAK_QUANTILE * len(energy))]]


def _opening_pause(power: np.ndarray) -> int:
    """How many frames come before the sound.

    Each band has its own noise, so that hiss hides no vowel.
    """
    total = power.sum(1)
    for frames, depth, spread in PAUSES:
        noise = np.median(power[:frames], axis=0)
        levels = _decibels((power / noise).mean(1))
        runs = _without_clicks(runs_of(levels > SOUND_OVER_NOISE))
        if (
            not len(runs)
            or _decibels(max(total[start:end].max() for start, end in runs) / noise.sum()) < depth
        ):
            continue
        peaks = np.array([levels[start:end].max() for start, end in runs])
        onset = runs[peaks >= SPEECH_LEVEL * peaks.max()][0, 0]
        if onset >= frames and np.ptp(np.quantile(levels[:onset], [0.25, 0.75])) <= spread:
            return int(onset)
    return 0


def _decibels(ratio: np.ndarray) -> np.ndarray:
    return 10 * np.log10(ratio)


def _without_clicks(runs: np.ndarray) -> np.ndarray:
    """A click is brief, and under a third as long as the longest sound.

    So a call that is made of clicks stays.
    """
    lengths = runs[:, 1] - runs[:, 0]
    return runs[(lengths > CLICK_FRAMES) | (3 * lengths >= lengths.max(initial=0))]
