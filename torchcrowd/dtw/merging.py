"""Averaging neighbouring frames. Merged frame k is the mean of frames `edges[k]:edges[k + 1]`."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

QUIETEST_WEIGHT, FULL_WEIGHT_LOUDNESS = 0.2, 2 / 3
# A merged frame is at most this many times the usual length.
LONGEST_STRETCH = 2.5
CHUNK_FRAMES = 2**15


def even_edges(length: int, stride: int) -> np.ndarray:
    return np.r_[0:length:stride, length]


def activity(frames: Tensor, loudness: np.ndarray) -> np.ndarray:
    """How much happens in each frame: its change of direction from the one before, counting less when quiet."""
    changes = [
        normalize(frames[max(start - 1, 0) : start + CHUNK_FRAMES], dim=1).diff(dim=0).norm(dim=1)
        for start in range(0, len(frames), CHUNK_FRAMES)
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
