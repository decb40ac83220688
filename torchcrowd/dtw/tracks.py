"""Tracks: frames that know their times and their pauses, and the merging of neighbouring frames."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.dtw.packed import as_sequences
from torchcrowd.errors import InputError

MIN_WEIGHT, FULL_WEIGHT_LOUDNESS = 0.2, 2 / 3
# A merged frame is at most this many times the usual length.
MAX_STRETCH = 2.5
ACTIVITY_CHUNK = 2**15

LEVEL_SECONDS = 10.0
LEVEL_QUANTILES = np.array([0.05, 0.98])  # of the noise floor and of the peak
# In natural-log units of energy: 50 dB and 10 dB.
MAX_RANGE, MIN_RANGE = 11.5, 2.3
# A sound counts while it is above the first level, if it reaches the second.
SPEECH_LEVEL, PEAK_LEVEL = 0.3, 0.5
MAX_GAP_SECONDS, MIN_SOUND_SECONDS = 0.25, 0.04

# A pause's least frames, its least depth below the peak (dB) and its widest interquartile range
# (dB). The shorter or less steady it is, the quieter it must be, or a fading word would pass.
PAUSES = ((24, 6, 1.5), (24, 20, 10), (24, 35, np.inf), (8, 15, 1))
SOUND_OVER_NOISE = 4  # dB
CLICK_FRAMES = 6


@dataclass(frozen=True, eq=False)
class Track:
    """Frame k of `frames` [frames, dims] lasts from `times[k]` to `times[k + 1]` of its recording.

    `speech` [frames] is false in pauses. `per_second` is None if the frames are unevenly spaced.
    Tracks that are cut from one recording share their `source`.
    """

    frames: Tensor
    times: np.ndarray
    speech: np.ndarray
    per_second: float | None
    source: object = field(default_factory=object, repr=False)

    def cut(self, start: float | None = None, end: float | None = None) -> Self:
        """The frames whose middles lie between these seconds."""
        if (start is None and end is None) or not len(self.frames):
            return self
        limits = np.array([start or 0.0, np.inf if end is None else end])
        after = np.searchsorted(self.times, limits).clip(1, len(self.times) - 1)
        earlier_is_nearer = limits - self.times[after - 1] < self.times[after] - limits
        first, stop = np.maximum.accumulate(after - earlier_is_nearer)
        times = self.times[first : stop + 1]
        return replace(
            self, frames=self.frames[first:stop], times=times, speech=self.speech[first:stop]
        )


def frames_and_tracks(
    given: Iterable[Any], role: str, *, check: bool = True
) -> tuple[list[Tensor], list[Track]]:
    """The frames of arrays or of tracks, as `as_sequences` gives them; and the tracks, if any."""
    listed: Any = given if isinstance(given, np.ndarray | Tensor) else list(given)
    if isinstance(listed, list) and all(isinstance(each, Track) for each in listed):
        return as_sequences([track.frames for track in listed], role, check=check), listed
    return as_sequences(listed, role, check=check), []


def in_seconds(spans: pd.DataFrame, tracks: Sequence[Track]) -> pd.DataFrame:
    """With start and end turned from frames of the track `item` into seconds, if there are any."""
    if not tracks:
        return spans
    times = np.concatenate([track.times for track in tracks])
    firsts = np.cumsum([0, *(len(track.times) for track in tracks)])[spans["item"]]
    return spans.assign(start=times[firsts + spans.start], end=times[firsts + spans.end])


def speech_once(tracks: Sequence[Track]) -> list[np.ndarray]:
    """Each track's speech, less what an earlier cut of its recording covers and would match."""
    masks = [track.speech for track in tracks]
    covered_until = defaultdict[object, float](float)
    for k in np.argsort([track.times[0] for track in tracks], kind="stable"):
        source, times = tracks[k].source, tracks[k].times
        masks[k] = masks[k] & (times[:-1] >= covered_until[source])
        covered_until[source] = max(covered_until[source], times[-1])
    return masks


def even_edges(length: int, stride: int) -> np.ndarray:
    return np.r_[0:length:stride, length]


def activity(frames: Tensor, loudness: np.ndarray) -> np.ndarray:
    """Each frame's change of direction from the one before, which counts less when quiet."""
    changes = frames.new_zeros(len(frames))
    for start in range(1, len(frames), ACTIVITY_CHUNK):
        directions = normalize(frames[start - 1 : start + ACTIVITY_CHUNK])
        changes[start : start + ACTIVITY_CHUNK] = directions.diff(dim=0).norm(dim=1)
    weights = (loudness / FULL_WEIGHT_LOUDNESS).clip(MIN_WEIGHT, 1)
    return changes.cpu().numpy() * weights


def activity_edges(activities: np.ndarray, typical: float, stride: int) -> np.ndarray:
    """Edges at equal steps of activity, `stride` frames apart where it is `typical`.

    Transitions keep all their frames, while long vowels and pauses shrink and no longer outweigh
    the consonants.
    """
    shares = (activities / (stride * typical or 1)).clip(1 / (stride * MAX_STRETCH), 1)
    merged = shares.cumsum(dtype=np.float64).astype(np.int64)
    return np.r_[np.flatnonzero(np.diff(merged, prepend=-1)), len(activities)]


def merge_frames(frames: Tensor, edges: np.ndarray) -> Tensor:
    offsets = torch.as_tensor(edges, device=frames.device)
    return torch.segment_reduce(frames, "mean", offsets=offsets)


def loudness(log_energy: Any, frames_per_second: float) -> np.ndarray:
    """Each frame's level, from 0 at the nearby noise floor to 1 at the nearby peak.

    Energies are natural logs. A recording with no quieter parts is all at 1. In one that has them,
    plain noise is near 0.
    """
    energy = np.asarray(log_energy, np.float32)
    if not len(energy):
        return energy
    count = round(len(energy) / (LEVEL_SECONDS * frames_per_second))
    parts = np.array_split(energy, max(count, 1))
    floors, peaks = np.transpose(
        [np.sort(part)[(LEVEL_QUANTILES * len(part)).astype(int)] for part in parts]
    )
    if peaks.max() - floors.min() < MIN_RANGE:
        return np.ones_like(energy)
    floors = np.maximum(floors, np.maximum(peaks, np.median(peaks)) - MAX_RANGE)
    ranges = np.maximum(peaks - floors, max(np.max(peaks - floors) / 2, MIN_RANGE))
    sizes = list(map(len, parts))
    return ((energy - floors.repeat(sizes)) / ranges.repeat(sizes)).clip(0, 1)


def speech_mask(log_energy: Any, frames_per_second: float = 100.0) -> np.ndarray:
    """Which frames are speech, or any other sound well above the noise.

    Gaps as short as a stop's closure count too.
    """
    levels = loudness(log_energy, frames_per_second)
    runs = runs_of(levels > SPEECH_LEVEL)
    loud_so_far = np.r_[0, np.cumsum(levels > PEAK_LEVEL)]
    runs = runs[loud_so_far[runs[:, 1]] > loud_so_far[runs[:, 0]]]
    gap, shortest = MAX_GAP_SECONDS * frames_per_second, MIN_SOUND_SECONDS * frames_per_second
    mask = np.zeros(len(log_energy), bool)
    for start, end in joined_runs(runs, gap, shortest):
        mask[start:end] = True
    return mask


def speech_segments(
    corpus: list[Tensor], speech: Sequence[Any] | None, shortest: int
) -> np.ndarray:
    """[segments, 3]: the recording, start and end of each run of speech that could hold a match."""
    if speech is None:
        speech = [np.ones(len(frames)) for frames in corpus]
    if list(map(np.shape, speech)) != [frames.shape[:1] for frames in corpus]:
        raise InputError(
            "speech must hold one mask for each recording, with one true or false value for each "
            "frame."
        )
    segments = [
        (item, start, end)
        for item, mask in enumerate(speech)
        for start, end in runs_of(np.asarray(mask, bool)).tolist()
        if end - start >= shortest
    ]
    return np.array(segments, np.int64).reshape(-1, 3)


def sound_extent(log_spectrum: np.ndarray) -> tuple[int, int]:
    """The sound's first frame, and the one after its last, from log energies [frames, bands].

    Where no silence surrounds a word, `speech_mask` takes its weakest sounds for the noise. The
    pause finder of the feature sets hears no bands, and trims queries worse. Here a pause is quiet,
    steady and at an edge. Lengths count frames, which are shorter for short calls.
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
    padded = np.concatenate([[False], mask, [False]])
    return np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2)


def joined_runs(runs: np.ndarray, gap: float, shortest: float) -> np.ndarray:
    """The runs, joined across gaps up to `gap`, that then last `shortest` or more."""
    closed = np.flatnonzero(runs[1:, 0] - runs[:-1, 1] <= gap)
    joined = np.delete(runs, np.add.outer(2 * closed, [1, 2])).reshape(-1, 2)
    return joined[joined[:, 1] - joined[:, 0] >= shortest]


def _opening_pause(power: np.ndarray) -> int:
    """How many frames come before the sound.

    Each band has its own noise, so that hiss hides no vowel.
    """
    total = power.sum(1)
    for frames, depth, spread in PAUSES:
        noise = np.median(power[:frames], axis=0)
        levels = 10 * np.log10((power / noise).mean(1))
        runs = _without_clicks(runs_of(levels > SOUND_OVER_NOISE))
        loudest = max((total[start:end].max() for start, end in runs), default=0)
        if loudest < noise.sum() * 10 ** (depth / 10):
            continue
        peaks = np.array([levels[start:end].max() for start, end in runs])
        onset = runs[peaks >= SPEECH_LEVEL * peaks.max()][0, 0]
        if onset >= frames and np.ptp(np.quantile(levels[:onset], [0.25, 0.75])) <= spread:
            return int(onset)
    return 0


def _without_clicks(runs: np.ndarray) -> np.ndarray:
    """A click is brief, and under a third as long as the longest sound.

    So a call that is made of clicks stays.
    """
    lengths = runs[:, 1] - runs[:, 0]
    return runs[(lengths > CLICK_FRAMES) | (3 * lengths >= lengths.max(initial=0))]
