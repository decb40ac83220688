"""Frames as the kernels take them: checked, concatenated, and factored for their distances."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.dtw.options import Distance
from torchcrowd.errors import InputError
from torchcrowd.parallel import side_by_side

# The distance to a separator between recordings. Not truly infinite, to avoid inf - inf.
INFINITE = 1e30
# Any cost above this has crossed a separator or has no path.
UNREACHABLE = 1e29
SMALLEST_DOT = 1e-10
MIN_NORM = 1e-12  # that of torch's `normalize`

# A slope-limited step can skip one frame, but not two.
SEPARATOR_FRAMES = 2
# Packed frames are padded to a multiple of this, so that costs can be viewed as whole blocks.
BLOCK = 32
UPLOAD_VALUES = 2**22


def as_sequences(arrays: Iterable[Any], role: str, *, check: bool = True) -> list[Tensor]:
    """Arrays, tensors or lists as float32 [frames, dims] tensors, sharing memory where they can.

    Without `check`, the caller must see that they are finite.
    """
    if isinstance(arrays, np.ndarray | Tensor) and arrays.ndim < 3:
        raise InputError(
            f"Expected a list with one [frames, dims] array per {role}. Put a single array in a "
            "list."
        )
    sequences = []
    for position, array in enumerate(arrays):
        name = f"{role} {position}"
        sequences.append(torch.from_numpy(array) if _is_ready(array) else as_frames(array, name))
        if check:
            check_finite(sequences[-1], name)
    return sequences


def as_frames(frames: Any, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """One sequence. A flat one is read as frames of one value."""
    try:
        if not isinstance(frames, Tensor):
            # A reversed axis of length 1 counts as contiguous, but torch refuses its stride.
            array = np.require(frames, requirements="W")
            frames = torch.from_numpy(array.ravel()).view(array.shape)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} is not an array of numbers. Pass [frames, dims] values."
        ) from error
    if frames.requires_grad or frames.dtype != dtype:
        frames = frames.detach().to(dtype)
    if frames.ndim not in (1, 2) or 0 in frames.shape[1:]:
        raise InputError(f"{name} has shape {tuple(frames.shape)}. Pass [frames, dims] values.")
    return frames[:, None] if frames.ndim == 1 else frames


def check_finite(frames: Tensor, name: str) -> None:
    if not is_finite(frames):
        worst = int(frames.abs().amax(1).nan_to_num(torch.inf).argmax())
        raise InputError(
            f"{name}: frame {worst} is NaN, infinite or too large to square. Remove or fill it."
        )


def on_host(sequences: list[Tensor]) -> list[Tensor]:
    """Sequences of one device on the CPU, by one copy."""
    if all(frames.is_cpu for frames in sequences):
        return sequences
    flat = torch.cat([frames.flatten() for frames in sequences]).cpu()
    parts = flat.split([frames.numel() for frames in sequences])
    return [part.view(frames.shape) for part, frames in zip(parts, sequences, strict=True)]


def common_width(sequences: Iterable[Tensor]) -> int:
    """The number of values in a frame, which every sequence that has frames must share."""
    widths = sorted({frames.shape[1] for frames in sequences if frames.numel()})
    if len(widths) > 1:
        raise InputError(
            f"Frames differ in width ({widths[0]} and {widths[-1]}). Each array must be [frames, "
            "dims]."
        )
    return widths[0] if widths else 0


def choose_distance(distance: Distance | None, sequences: Sequence[Tensor]) -> Distance:
    """The one asked for, if it suits the frames; else cosine, unless frames have one value."""
    if distance == "log_dot" and any((frames < 0).any() for frames in sequences):
        raise InputError(
            "log_dot compares probabilities, but some frames hold negative values. Use cosine."
        )
    return distance or ("euclidean" if common_width(sequences[:1]) == 1 else "cosine")


def origin_for(frames: Tensor, distance: Distance) -> Tensor | None:
    """A point to take from all frames: far from zero, Euclidean products lose precision.

    It is rounded, so that whole numbers stay exact.
    """
    return frames.mean(0).round() if distance == "euclidean" else None


def is_finite(frames: Tensor) -> bool:
    """In one pass. On a CPU, torch would take longer to wake its threads than to add."""
    if frames.is_cpu:
        values = frames.numpy()
        return math.isfinite(np.einsum("ij,ij->", values, values))
    return math.isfinite(torch.linalg.vector_norm(frames))


def left_factors(frames: Tensor, distance: Distance) -> Tensor:
    """Turn [..., dims] frames into the rows of the product.

    The last column is 1, which picks up separators.
    """
    ones = frames.new_ones(*frames.shape[:-1], 1)
    if distance == "cosine":
        return torch.cat([-normalize(frames, dim=-1), ones], -1)
    if distance == "euclidean":
        return torch.cat([-2 * frames, frames.square().sum(-1, keepdim=True), ones], -1)
    return torch.cat([frames, ones], -1)


def right_factors(frames: Tensor, distance: Distance) -> Tensor:
    """Turn [..., dims] frames into the columns of the product, still one frame a row."""
    ones = frames.new_ones(*frames.shape[:-1], 1)
    if distance == "cosine":
        return torch.cat([normalize(frames, dim=-1), ones], -1)
    if distance == "euclidean":
        return torch.cat([frames, ones, frames.square().sum(-1, keepdim=True)], -1)
    return torch.cat([frames, torch.zeros_like(ones)], -1)


def link(products: Tensor, distance: Distance) -> Tensor:
    """Distances from products of left and right factors. Separators stay separators."""
    if distance == "cosine":
        return products
    if distance == "euclidean":
        distances = products.clamp_min(0).sqrt()
    else:
        distances = -products.clamp_min(SMALLEST_DOT).log()
    return torch.where(products > UNREACHABLE, products, distances)


def frame_distances(x: Tensor, y: Tensor, distance: Distance = "cosine") -> Tensor:
    """Distances [..., n, m] between frames [..., n, dims] and [..., m, dims].

    `log_dot` is -log(x . y), for posteriorgrams. Under `cosine` an all-zero frame is at distance 1
    from everything.
    """
    return link(left_factors(x, distance) @ right_factors(y, distance).mT, distance)


@dataclass(frozen=True)
class PackedFrames:
    """Concatenated `frames` [length, dims]. Segment k is `starts[k]:ends[k]`; the rest separates.

    Discovery gives each frame a number in `speakers` [length], which are otherwise all 0. With
    cosine distances, it may also give each a `penalty` [length] that multiplies its distances.
    """

    frames: Tensor
    starts: np.ndarray
    ends: np.ndarray
    speakers: np.ndarray
    penalty: Tensor | None = None

    @classmethod
    def join(
        cls,
        segments: Sequence[Tensor],
        origin: Tensor | None = None,
        device: torch.device | None = None,
    ) -> Self:
        """Lay out one or more segments, less `origin`, on `device` or else their own."""
        starts, ends, length = lay_out(segments)
        padding = segments[0].new_zeros(length - ends[-1], segments[0].shape[1])
        separator = padding[:SEPARATOR_FRAMES]
        parts = [separator] * (2 * len(segments)) + [padding]
        parts[1::2] = segments
        device = device or padding.device
        if padding.is_cpu and device.type == "cuda":
            edges = np.r_[0, np.column_stack([starts, ends]).ravel(), length]
            frames = _upload(parts, np.diff(edges), device)
        else:
            frames = torch.cat(parts).to(device)
        if origin is not None:
            frames -= origin.to(device)
        return cls(frames, starts, ends, np.zeros(length, np.int8))

    def __len__(self) -> int:
        return len(self.frames)

    def to(self, device: torch.device) -> Self:
        penalty = None if self.penalty is None else self.penalty.to(device)
        return replace(self, frames=self.frames.to(device), penalty=penalty)

    def section(self, start: int, stop: int) -> Self:
        """A copy of `start:stop`, in which positions count from `start`."""
        frames = self.frames[start:stop].clone()
        inside = (self.ends > start) & (self.starts < stop)
        starts = (self.starts[inside] - start).clip(0)
        ends = (self.ends[inside] - start).clip(max=len(frames))
        penalty = None if self.penalty is None else self.penalty[start:stop].clone()
        return type(self)(frames, starts, ends, self.speakers[start:stop], penalty)

    def segment_at(self, positions: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(positions, "right") - 1

    def positions(self) -> np.ndarray:
        """Those of the segments' frames."""
        return ranges(self.starts, self.ends)

    def rows(self, distance: Distance) -> Tensor:
        """Left factors. They hold no separators: rows are always taken from inside one segment."""
        factors = left_factors(self.frames, distance)
        return factors if self.penalty is None else factors.mul_(self.penalty[:, None])

    def columns(self, distance: Distance) -> Tensor:
        """Right factors, in which a separator is at distance `INFINITE` from every row."""
        factors = right_factors(self.frames, distance)
        if self.penalty is not None:
            factors *= self.penalty[:, None]
        separators = ranges(np.r_[0, self.ends], np.r_[self.starts, len(self)])
        factors[separators, -1] = INFINITE
        return factors


def lay_out(segments: Sequence[Tensor]) -> tuple[np.ndarray, np.ndarray, int]:
    """Their starts and ends once each has a separator on both sides, and the padded length."""
    lengths = np.array([segment.shape[0] for segment in segments], np.int64)
    ends = np.cumsum(lengths + SEPARATOR_FRAMES)
    return ends - lengths, ends, math.ceil((ends[-1] + SEPARATOR_FRAMES) / BLOCK) * BLOCK


def ranges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Every `arange(start, end)`, concatenated."""
    counts = ends - starts
    return np.arange(counts.sum()) + (ends - counts.cumsum()).repeat(counts)


def _is_ready(array: Any) -> bool:
    """The usual case skips `as_frames`, whose checks of many recordings outlast a GPU's scan."""
    is_table = type(array) is np.ndarray and array.ndim == 2 and min(array.shape) > 1
    return is_table and array.dtype == np.float32 and array.flags.carray


def _upload(parts: list[Tensor], sizes: np.ndarray, device: torch.device) -> Tensor:
    """`torch.cat(parts).to(device)`, several times as fast. `sizes` are the parts' lengths.

    Threads fill pinned buffers while the card reads others.
    """
    width = parts[0].shape[1]
    rows = max(UPLOAD_VALUES // width, 1)
    if sizes.max() > rows:
        parts = [
            cut for part in parts for cut in (part.split(rows) if len(part) > rows else [part])
        ]
        sizes = np.array([part.shape[0] for part in parts])
    tops = np.r_[0, sizes.cumsum()]
    frames = torch.empty(tops[-1], width, dtype=parts[0].dtype, device=device)

    def send(group: tuple[int, int]) -> None:
        first, end = group
        target = frames[tops[first] : tops[end]]
        pinned = torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=True)
        target.copy_(torch.cat(parts[first:end], out=pinned), non_blocking=True)

    firsts = np.flatnonzero(np.diff(tops[:-1] // rows, prepend=-1)).tolist()
    list(side_by_side(send, pairwise([*firsts, len(parts)]), device))
    return frames
