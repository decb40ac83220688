"""A track: frames that know their times, and the merging of neighbouring frames that makes those
times uneven.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.dtw.packed import as_sequences

QUIETEST_WEIGHT, FULL_WEIGHT_LOUDNESS = 0.2, 2 / 3
# A merged frame is at most this many times the usual length.
LONGEST_STRETCH = 2.5
ACTIVITY_CHUNK = 2**15


@dataclass(frozen=True, eq=False)
class Track:
    """Frame k of `frames` [frames, dims] lasts from `times[k]` to `times[k + 1]`, in seconds of its
    recording.

    `speech` [frames] is false in pauses. `per_second` is None if the frames are unevenly spaced.
    Tracks that are cut from one recording share their `source`.
    """

    frames: Tensor
    times: np.ndarray
    speech: np.ndarray
    per_second: float | None
    source: object = field(default_factory=object, repr=False)

    def cut(self, start: float | None = None, end: float | None = None) -> Track:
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
    """The frames of arrays or of tracks, as `as_sequences` gives them; and the tracks, if that is
    what they are.
    """
    listed: Any = given if isinstance(given, np.ndarray | Tensor) else list(given)
    if isinstance(listed, list) and all(isinstance(each, Track) for each in listed):
        return as_sequences([track.frames for track in listed], role, check=check), listed
    return as_sequences(listed, role, check=check), []


def in_seconds(
    spans: pd.DataFrame, tracks: Sequence[Track], suffixes: Sequence[str] = ("",)
) -> pd.DataFrame:
    """`spans` with start and end turned from frames of the track `item` into seconds.

    Without tracks they stay.
    """
    if not tracks:
        return spans
    times = np.concatenate([track.times for track in tracks])
    offsets = np.cumsum([0, *(len(track.times) for track in tracks)])
    seconds = {
        edge + suffix: times[offsets[spans["item" + suffix]] + spans[edge + suffix].to_numpy()]
        for suffix in suffixes
        for edge in ("start", "end")
    }
    return spans.assign(**seconds)


def speech_once(tracks: Sequence[Track]) -> list[np.ndarray]:
    """Each track's speech, less what an earlier cut of its recording covers: that would match
    itself.
    """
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
    """How much happens in each frame: its change of direction from the one before, counting less
    when quiet.
    """
    changes = frames.new_zeros(len(frames))
    for start in range(1, len(frames), ACTIVITY_CHUNK):
        directions = normalize(frames[start - 1 : start + ACTIVITY_CHUNK], dim=1)
        changes[start : start + ACTIVITY_CHUNK] = directions.diff(dim=0).norm(dim=1)
    weights = (loudness / FULL_WEIGHT_LOUDNESS).clip(QUIETEST_WEIGHT, 1)
    return changes.cpu().numpy() * weights


def activity_edges(activities: np.ndarray, typical: float, stride: int) -> np.ndarray:
    """Edges at equal steps of activity, `stride` frames apart where it is `typical`.

    Transitions keep all their frames, while long vowels and pauses shrink and no longer outweigh
    the consonants.
    """
    shares = (activities / (stride * typical or 1)).clip(1 / (stride * LONGEST_STRETCH), 1)
    merged = shares.cumsum(dtype=np.float64).astype(np.int64)
    return np.r_[np.flatnonzero(np.diff(merged, prepend=-1)), len(activities)]


def merge_frames(frames: Tensor, edges: np.ndarray) -> Tensor:
    if len(edges) > len(frames):
        return frames
    return torch.segment_reduce(
        frames, "mean", offsets=torch.as_tensor(edges, device=frames.device)
    )
