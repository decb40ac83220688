"""Many sequences laid end to end, with walls between them that no warping path can cross."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from torchcrowd.dtw.distances import WALL, left_factors, right_factors
from torchcrowd.dtw.options import Distance
from torchcrowd.threads import side_by_side

# A slope-limited step can skip one frame, but not two.
WALL_FRAMES = 2
# A tape's length is a multiple of this, so that its costs can be viewed as whole blocks.
BLOCK = 32
UPLOAD_VALUES = 2**22


@dataclass(frozen=True)
class Tape:
    """`frames` is [length, dims]. Piece k fills `starts[k]:ends[k]`, and the rest is wall.

    With cosine distances, each frame may carry a `penalty` [length] that multiplies all of its distances.
    """

    frames: Tensor
    starts: np.ndarray
    ends: np.ndarray
    penalty: Tensor | None = None

    @classmethod
    def join(cls, pieces: Sequence[Tensor], origin: Tensor | None = None, device: torch.device | None = None) -> Tape:
        """Lay out one or more pieces, less `origin`, on `device` or else their own. Each has a wall on both sides."""
        lengths = np.array([piece.shape[0] for piece in pieces], np.int64)
        ends = np.cumsum(lengths + WALL_FRAMES)
        padding = pieces[0].new_zeros(-(int(ends[-1]) + WALL_FRAMES) % BLOCK + WALL_FRAMES, pieces[0].shape[1])
        wall = padding[:WALL_FRAMES]
        parts = [*(part for piece in pieces for part in (wall, piece)), padding]
        device = device or wall.device
        frames = _upload(parts, device) if wall.is_cpu and device.type == "cuda" else torch.cat(parts).to(device)
        return cls(frames if origin is None else frames.sub_(origin.to(frames.device)), ends - lengths, ends)

    def __len__(self) -> int:
        return len(self.frames)

    def to(self, device: torch.device) -> Tape:
        penalty = None if self.penalty is None else self.penalty.to(device)
        return replace(self, frames=self.frames.to(device), penalty=penalty)

    def section(self, start: int, stop: int) -> Tape:
        """A copy of `start:stop`, in which positions count from `start`."""
        frames = self.frames[start:stop].clone()
        inside = (self.ends > start) & (self.starts < stop)
        starts, ends = (self.starts[inside] - start).clip(0), (self.ends[inside] - start).clip(max=len(frames))
        return Tape(frames, starts, ends, None if self.penalty is None else self.penalty[start:stop].clone())

    def piece_at(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, positions, side="right") - 1

    def is_wall(self) -> np.ndarray:
        edges = np.zeros(len(self) + 1, np.int8)
        edges[self.starts] += 1
        edges[self.ends] -= 1
        return edges.cumsum()[:-1] == 0

    def rows(self, distance: Distance) -> Tensor:
        """Left factors. They hold no walls: rows are always taken from inside one piece."""
        factors = left_factors(self.frames, distance)
        return factors if self.penalty is None else factors.mul_(self.penalty[:, None])

    def columns(self, distance: Distance) -> Tensor:
        """Right factors, in which a wall is at distance `WALL` from every row."""
        factors = right_factors(self.frames, distance)
        if self.penalty is not None:
            factors *= self.penalty[:, None]
        firsts, counts = np.r_[0, self.ends], np.r_[self.starts, len(self)] - np.r_[0, self.ends]
        places = np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)
        walls = torch.as_tensor(places, device=factors.device)
        factors[walls, -1] = WALL
        return factors


def _upload(parts: list[Tensor], device: torch.device) -> Tensor:
    """`torch.cat(parts).to(device)`, several times as fast: threads fill pinned buffers while the card reads others."""
    width = parts[0].shape[1]
    rows = max(UPLOAD_VALUES // width, 1)
    parts = [cut for part in parts for cut in (part.split(rows) if part.shape[0] > rows else (part,))]
    tops = np.cumsum([0, *(part.shape[0] for part in parts)])
    frames = torch.empty(tops[-1], width, dtype=parts[0].dtype, device=device)

    def send(group: tuple[int, int]) -> None:
        target = frames[tops[group[0]] : tops[group[1]]]
        pinned = torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=True)
        target.copy_(torch.cat(parts[group[0] : group[1]], out=pinned), non_blocking=True)

    firsts = np.flatnonzero(np.diff(tops[:-1] // rows, prepend=-1)).tolist()
    for _ in side_by_side(send, pairwise([*firsts, len(parts)]), device):
        pass
    return frames
