"""Reducers that say where along the last axis things happen, in its unit: seconds, Hz or band number."""

import math

import torch
from torch import Tensor

from torchcrowd.features.formulas.operators.base import TIME, count, fraction, reducer
from torchcrowd.features.formulas.series import Series
from torchcrowd.features.kernels import first_greatest


def weighted_moments(v: Series, *orders: int) -> list[Tensor]:
    """Central moments of position, weighted by magnitude; each is [clips, ...]."""
    weight = v.filled().abs()
    weight /= weight.sum(-1, keepdim=True)
    offset = v.positions - (weight @ v.positions)[..., None]
    squares = offset.square()
    weight *= squares
    factors: dict[int, Tensor | float] = {2: 1.0, 3: offset, 4: squares}
    return [(weight * factors[order]).sum(-1) for order in orders]


def _reaching(v: Series, level: Tensor, threshold: Tensor) -> Tensor:
    """The first position at which `level` is above 0 and at least `threshold`; NaN if there is none."""
    found = level >= threshold.clamp(min=torch.finfo(level.dtype).tiny)
    index = first_greatest(found)
    return torch.where(found.gather(-1, index[..., None])[..., 0], v.position_of(index), math.nan)


@reducer("Length")
def length(v: Series) -> Tensor:
    """Extent of the axis."""
    return (v.count[..., 0].to(v.values.dtype) * v.axis.step).expand(v.values.shape[:-1])


@reducer("MaxPos", cost=3)
def peak_position(v: Series) -> Tensor:
    """Position of the greatest value."""
    values = v.filled(-math.inf)
    return torch.where(values.amax(-1).isnan(), math.nan, v.position_of(first_greatest(values)))


@reducer("MinPos", cost=4)
def trough_position(v: Series) -> Tensor:
    """Position of the least value."""
    return peak_position(v.like(-v.values)).values


@reducer("Centroid", cost=2)
def centroid(v: Series) -> Tensor:
    """Mean position, weighted by magnitude."""
    weight = v.filled().abs()
    return weight @ v.positions / weight.sum(-1)


@reducer("Bandwidth", cost=5)
def bandwidth(v: Series) -> Tensor:
    """Standard deviation of position, weighted by magnitude."""
    return weighted_moments(v, 2)[0].sqrt()


@reducer("Rolloff", fraction("share"), cost=6)
def rolloff(v: Series, share: float) -> Tensor:
    """The position by which `share` of the summed magnitude is reached."""
    running = v.filled().abs().cumsum(-1)
    return _reaching(v, running, share * running[..., -1:])


@reducer("AttackTime", fraction("share"), on=TIME, cost=5)
def attack_time(v: Series, share: float) -> Tensor:
    """The time at which the magnitude first reaches `share` of its peak."""
    magnitude = v.filled().abs()
    return _reaching(v, magnitude, share * magnitude.amax(-1, keepdim=True))


@reducer("Slope", cost=4)
def slope(v: Series) -> Tensor:
    """Slope of the least-squares line."""
    points = v.count[..., 0].to(v.values.dtype)
    return v.centred() @ v.index / (points * (points.square() - 1) / 12 * v.axis.step)


@reducer("Zcr", cost=4)
def zero_crossing_rate(v: Series) -> Tensor:
    """Changes of sign, divided by `Length`."""
    negative = v.values < 0
    changed = negative != torch.cat([negative[..., :1], negative[..., :-1]], -1)
    return v.like(changed.to(v.values.dtype)).average()[..., 0] / v.axis.step


@reducer("Cosine", count("order", 1, 256, tuple(range(1, 13))), cost=3)
def cosine(v: Series, order: int) -> Tensor:
    """Mean product with `order` half-periods of a cosine (a DCT-II term): 1 is tilt, 2 is arch, more is ripple."""
    wave = torch.cos((v.index + 0.5) * (math.pi * order) / v.count)
    return v.like(v.values * wave).average()[..., 0]
