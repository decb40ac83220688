"""Operators that reshape, taper or crop the last axis without changing its kind."""

import math

import torch
from torch import Tensor

from torchcrowd.features.formulas.operators.base import (
    FREQUENCY,
    TIME,
    count,
    fraction,
    hertz,
    operator,
    points_in,
    require_ordered,
    seconds,
)
from torchcrowd.features.formulas.operators.statistics import deviation
from torchcrowd.features.formulas.series import Axis, Extent, Series, Shape

_SLACK = 1e-6  # so that 0.3 of 10 points is 3, however the product rounds


@operator("Normalize", "curve", cost=2)
def normalize(v: Series) -> Tensor:
    """Divide by the peak magnitude."""
    return v.values / v.filled().abs().amax(-1, keepdim=True)


@operator("VMeanNormalization", "curve", cost=2)
def remove_mean(v: Series) -> Tensor:
    """Subtract the mean."""
    return v.values - v.average()


@operator("Standardize", "curve", cost=5)
def standardize(v: Series) -> Tensor:
    """Subtract the mean and divide by the standard deviation."""
    return (v.values - v.average()) / deviation(v).values[..., None]


@operator("Integration", "curve", cost=2)
def integration(v: Series) -> Tensor:
    """Running sum."""
    return v.values.cumsum(-1)


@operator("Differentiation", "curve", cost=2)
def differentiation(v: Series) -> Tensor:
    """Change from the previous point; 0 at the first."""
    return v.values.diff(dim=-1, prepend=v.values[..., :1])


@operator("Smooth", "curve", count("radius", 1, 16, (1, 2, 3, 5)), cost=8)
def smooth(v: Series, radius: int) -> Tensor:
    """Mean of the points within `radius` of each point."""
    padded = torch.nn.functional.pad(v.filled(), (radius, radius))
    total = padded[..., : v.width].clone()
    for shift in range(1, 2 * radius + 1):
        total += padded[..., shift : shift + v.width]
    return total / (torch.minimum(v.index + radius + 1, v.count) - (v.index - radius).clamp(min=0))


def _from_centre(v: Series) -> Tensor:
    """Runs from -1 at the first point to 1 at the last; 0 for a single point."""
    return (2 * v.index - (v.count - 1)) / (v.count - 1).clamp(min=1)


@operator("Hann", "window", cost=2)
def hann(v: Series) -> Tensor:
    """Hann window."""
    return v.values * (0.5 + 0.5 * torch.cos(math.pi * _from_centre(v)))


@operator("Hamming", "window", cost=2)
def hamming(v: Series) -> Tensor:
    """Hamming window."""
    return v.values * (0.54 + 0.46 * torch.cos(math.pi * _from_centre(v)))


@operator("Blackman", "window", cost=3)
def blackman(v: Series) -> Tensor:
    """Blackman window."""
    angle = math.pi * _from_centre(v)
    return v.values * (0.42 + 0.5 * torch.cos(angle) + 0.08 * torch.cos(2 * angle))


@operator("Bartlett", "window", cost=2)
def bartlett(v: Series) -> Tensor:
    """Triangular window that is 0 at both ends."""
    return v.values * (1 - _from_centre(v).abs())


def _narrowed(shape: Shape, first: int, stop: int, *crop: object) -> Shape:
    """A crop's type. Frequencies keep their positions; other axes count from 0 again."""
    axis = shape[-1]._replace(origin=shape[-1].then(*crop))
    if axis.ragged:
        return (*shape[:-1], axis)
    start = axis.start + first * axis.step if axis.kind == "frequency" else 0.0
    return (*shape[:-1], axis._replace(size=stop - first, start=start))


def _part_bounds(points: int, begin: float, end: float) -> tuple[int, int]:
    first = min(int(points * begin + _SLACK), points - 1)
    return first, max(int(points * end + _SLACK), first + 1)


def _part_shape(shape: Shape, begin: float, end: float) -> Shape:
    require_ordered(begin, end)
    return _narrowed(shape, *_part_bounds(shape[-1].size, begin, end), "part", begin, end)


def _ragged_crop(v: Series, first: Tensor, stop: Tensor, width: int) -> tuple[Tensor, Extent]:
    index = first + torch.arange(width, device=first.device)
    return v.take(index.clamp_(max=v.width - 1)), Extent((stop - first).flatten(), width)


@operator("Part", "crop", fraction("begin"), fraction("end"), rule=_part_shape, cost=2)
def part(v: Series, begin: float, end: float) -> Tensor | tuple[Tensor, Extent]:
    """The stretch between two fractions of the axis; at least one point."""
    if not v.axis.ragged:
        return v.values[..., slice(*_part_bounds(v.width, begin, end))]
    first = torch.minimum((v.count.double() * begin + _SLACK).long(), v.count - 1)
    stop = torch.maximum((v.count.double() * end + _SLACK).long(), first + 1)
    return _ragged_crop(v, first, stop, min(v.width, int(v.width * (end - begin)) + 2))


def _end_shape(shape: Shape, duration: float) -> Shape:
    points = points_in(duration, shape[-1])
    return _narrowed(shape, 0, min(shape[-1].size, points), "end", points)


@operator("Head", "crop", seconds("duration"), on=TIME, rule=_end_shape)
def head(v: Series, duration: float) -> Tensor | tuple[Tensor, Extent]:
    """The first seconds."""
    width = min(v.width, points_in(duration, v.axis))
    values = v.values[..., :width]
    return (values, Extent(v.extent.lengths.clamp(max=width), width)) if v.axis.ragged else values


@operator("Tail", "crop", seconds("duration"), on=TIME, rule=_end_shape, cost=2)
def tail(v: Series, duration: float) -> Tensor | tuple[Tensor, Extent]:
    """The last seconds."""
    width = min(v.width, points_in(duration, v.axis))
    if not v.axis.ragged:
        return v.values[..., -width:]
    return _ragged_crop(v, (v.count - width).clamp(min=0), v.count, width)


def _band_bounds(axis: Axis, low: float, high: float) -> tuple[int, int]:
    first, last = (min(max(round((edge - axis.start) / axis.step), 0), axis.size - 1) for edge in (low, high))
    return first, last + 1


def _band_shape(shape: Shape, low: float, high: float) -> Shape:
    require_ordered(low, high)
    return _narrowed(shape, *_band_bounds(shape[-1], low, high), "band", low, high)


@operator("Band", "crop", hertz("low"), hertz("high"), on=FREQUENCY, rule=_band_shape)
def band(v: Series, low: float, high: float) -> Tensor:
    """The bins from the one nearest `low` to the one nearest `high`."""
    return v.values[..., slice(*_band_bounds(v.axis, low, high))]
