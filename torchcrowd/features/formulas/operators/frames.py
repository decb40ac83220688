"""Operators that cut a time axis into frames, or swap axes."""

import torch
from torch import Tensor

from torchcrowd.features.formulas.operators.base import TIME, Constant, count, operator, points_in, seconds
from torchcrowd.features.formulas.series import Axis, Extent, FormulaError, Series, Shape

MAX_FRAME = 2**16


def _hop(size: int, overlap: float) -> int:
    return max(1, round(size * (1 - overlap)))


def framed_shape(shape: Shape, size: int, overlap: float) -> Shape:
    if not 2 <= size <= MAX_FRAME:
        raise FormulaError(f"would make frames of {size} points; they must have 2 to {MAX_FRAME}")
    axis, hop = shape[-1], _hop(size, overlap)
    frame_count = max(axis.size - size, 0) // hop + 1
    frames = axis._replace(size=frame_count, step=axis.step * hop, origin=axis.then("frames", size, hop))
    return (*shape[:-1], frames, Axis("time", size, axis.step))


@operator(
    "SplitOverlap",
    "frames",
    count("size", 2, MAX_FRAME, (8, 16, 32, 64, 128, 256, 512)),
    Constant("overlap", "fraction", 0, 0.95, (0.25, 0.5, 0.75)),
    on=TIME,
    rule=framed_shape,
)
def split_overlap(v: Series, size: int, overlap: float) -> Tensor | tuple[Tensor, Extent]:
    """Whole frames of `size` points; a shorter axis gives one frame, padded with zeros. Adds an axis."""
    hop, values = _hop(size, overlap), v.filled()
    if v.width < size:
        values = torch.nn.functional.pad(values, (0, size - v.width))
    frames = values.unfold(-1, size, hop)
    if not v.axis.ragged:
        return frames
    return frames, Extent((v.extent.lengths - size).clamp(min=0) // hop + 1, frames.shape[-2])


def with_extent(series: Series) -> tuple[Tensor, Extent]:
    """The result of an operator that is written in terms of others which change clip lengths."""
    return series.values, series.extent


def _split_shape(shape: Shape, duration: float) -> Shape:
    return framed_shape(shape, points_in(duration, shape[-1]), 0)


@operator("Split", "frames", seconds("frame"), on=TIME, rule=_split_shape)
def split(v: Series, duration: float) -> tuple[Tensor, Extent]:
    """Frames of so many seconds, end to end. Adds an axis."""
    return with_extent(split_overlap(v, points_in(duration, v.axis), 0))


def _swapped(shape: Shape) -> Shape:
    if len(shape) < 2:
        raise FormulaError("needs two axes, but is given one")
    return (*shape[:-2], shape[-1], shape[-2])


@operator("Transpose", "frames", rule=_swapped, cost=2)
def transpose(v: Series) -> Tensor:
    """Swap the last two axes, so that the next operator acts along the other."""
    return v.values.transpose(-1, -2).contiguous()
