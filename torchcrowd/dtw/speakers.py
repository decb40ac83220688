"""Who speaks in each frame of a tape: as the recordings' groups say, or else guessed from the
frames.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.dtw.overlaps import rank_in_group
from torchcrowd.dtw.packed import Tape
from torchcrowd.errors import InputError
from torchcrowd.pca import principal_axes

# A passage is about this much of one recording's speech, and is taken to have one speaker.
PASSAGE_SECONDS = 4.0
PROBE_FRAMES, MIN_PASSAGES = 512, 40
# The count need not be right: the room is kept for passages that sound unlike one another.
VOICES = 4
CLUSTERING_ROUNDS = 20


def number_groups(groups: Sequence[Any] | None, recordings: int) -> np.ndarray:
    """A number from 0 for each recording's group, and -1 where it is blank or not given."""
    if groups is None:
        return np.full(recordings, -1)
    if isinstance(groups, str) or len(groups) != recordings:
        raise InputError(f"groups must name the speaker of each of the {recordings:,} recordings.")
    return pd.factorize(
        pd.Series([None if group == "" else group for group in groups], dtype=object)
    )[0]


def speakers_on_tape(
    tape: Tape, items: np.ndarray, groups: np.ndarray, rate: float, seed: int
) -> np.ndarray:
    """A speaker's number for each frame; a wall has that of the frame before it.

    `items` is each segment's recording, and `groups` each recording's number, or -1. The voices of
    those without one are guessed, and count as further speakers.
    """
    spoken = np.flatnonzero(~tape.is_wall())
    recording = items[tape.segment_at(spoken)]
    speakers = groups[recording]
    unknown = speakers < 0
    if unknown.any():
        passages = _passages(recording[unknown], PASSAGE_SECONDS * rate)
        voices = _guess_voices(
            tape.frames.cpu(), spoken[unknown], passages, np.random.default_rng(seed)
        )
        speakers[unknown] = groups.max() + 1 + voices[passages]
    return speakers[(np.searchsorted(spoken, np.arange(len(tape)), side="right") - 1).clip(0)]


def _passages(recording: np.ndarray, size: float) -> np.ndarray:
    """Each frame's passage. A recording is cut into equal parts of about `size` frames."""
    lengths = np.bincount(recording)[recording]
    part = rank_in_group(recording) * np.maximum(lengths // size, 1) // lengths
    return np.cumsum((np.diff(recording, prepend=-1) != 0) | (np.diff(part, prepend=0) != 0)) - 1


def _guess_voices(
    frames: Tensor, places: np.ndarray, passages: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A voice for each passage, by spectral clustering.

    A passage is described by how near it comes to each of some random frames. Whatever the words,
    it comes nearest to its own speaker's, even after its mean has been removed.
    """
    count = passages[-1] + 1
    if count < MIN_PASSAGES:
        return np.zeros(count, np.int64)
    probes = normalize(frames[rng.choice(places, PROBE_FRAMES)], dim=1)
    parts = np.split(places, np.flatnonzero(np.diff(passages)) + 1)
    nearness = np.stack(
        [(normalize(frames[part], dim=1) @ probes.T).amax(0).numpy() for part in parts]
    )
    table = torch.from_numpy(nearness - nearness.mean(0))
    table -= table.mean(1, keepdim=True)
    _, axes = principal_axes(table)
    return _k_means(table @ axes[:, : VOICES - 1], VOICES)


def _k_means(points: Tensor, count: int) -> np.ndarray:
    """By direction, starting from the points that are farthest from one another."""
    chosen = [int(points.norm(dim=1).argmax())]
    points = normalize(points, dim=1)
    while len(chosen) < count:
        chosen.append(int((points @ points[chosen].T).amax(1).argmin()))
    centres = points[chosen]
    for _ in range(CLUSTERING_ROUNDS):
        nearest = (points @ centres.T).argmax(1)
        centres = normalize(torch.zeros_like(centres).index_add_(0, nearest, points), dim=1)
    return nearest.numpy()
