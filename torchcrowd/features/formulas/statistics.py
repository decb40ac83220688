"""Operators that reduce an axis: to a statistic of its values, or to a position on it."""

import math

import torch
from torch import Tensor

from torchcrowd.features.formulas.series import (
    TIME,
    Series,
    count,
    fraction,
    operator,
    reduced,
    reducer,
)
from torchcrowd.features.ragged import first_greatest, quantiles, take

SORT_COST = 40


@operator("Correlation", "pair", rule=reduced, cost=6, arity=2)
def correlation(a: Series, b: Series) -> Tensor:
    """Pearson's correlation along the last axis, which it removes."""
    first, second = a.centred(), b.centred()
    norms = torch.linalg.vector_norm(first, dim=-1) * torch.linalg.vector_norm(second, dim=-1)
    return (first * second).sum(-1) / norms


@reducer("Sum")
def total(v: Series) -> Tensor:
    """Sum."""
    return v.filled().sum(-1)


@reducer("Mean")
def mean(v: Series) -> Tensor:
    """Mean."""
    return v.average()[..., 0]


@reducer("Norm")
def norm(v: Series) -> Tensor:
    """Euclidean norm."""
    return torch.linalg.vector_norm(v.filled(), dim=-1)


@reducer("Rms")
def rms(v: Series) -> Tensor:
    """Root mean square."""
    return norm(v).values / v.points.sqrt()


@reducer("Min")
def minimum(v: Series) -> Tensor:
    """Least value."""
    return v.filled(math.inf).amin(-1)


@reducer("Max")
def maximum(v: Series) -> Tensor:
    """Greatest value."""
    return v.filled(-math.inf).amax(-1)


@reducer("Range", cost=2)
def value_range(v: Series) -> Tensor:
    """`Max` less `Min`."""
    return maximum(v).values - minimum(v).values


@reducer("Crest", cost=3)
def crest(v: Series) -> Tensor:
    """Peak magnitude over `Rms`."""
    return v.magnitudes().amax(-1) / rms(v).values


def _moment(v: Series, order: int) -> Tensor:
    return v.centred().pow_(order).sum(-1) / v.points


@reducer("Variance", cost=3)
def variance(v: Series) -> Tensor:
    """Population variance."""
    return _moment(v, 2)


@reducer("Std", cost=3)
def deviation(v: Series) -> Tensor:
    """Population standard deviation."""
    return _moment(v, 2).sqrt_()


@reducer("Skewness", cost=4)
def skewness(v: Series) -> Tensor:
    """Third standardised moment."""
    return _moment(v, 3) / _moment(v, 2) ** 1.5


@reducer("Kurtosis", cost=4)
def kurtosis(v: Series) -> Tensor:
    """Fourth standardised moment, less 3."""
    return _moment(v, 4) / _moment(v, 2) ** 2 - 3


def _quantiles(v: Series, *shares: float) -> Tensor:
    return quantiles(v.filled(math.nan), v.count, *shares)


@reducer("Median", cost=SORT_COST)
def median(v: Series) -> Tensor:
    """Median."""
    return _quantiles(v, 0.5)[..., 0]


@reducer("Percentile", fraction("share"), cost=SORT_COST)
def percentile(v: Series, share: float) -> Tensor:
    """The value below which `share` of the points lie."""
    return _quantiles(v, share)[..., 0]


@reducer("Iqr", cost=SORT_COST)
def interquartile_range(v: Series) -> Tensor:
    """Upper quartile less lower quartile."""
    return _quantiles(v, 0.25, 0.75).diff(dim=-1)[..., 0]


@reducer("Flatness", cost=4)
def flatness(v: Series) -> Tensor:
    """Geometric over arithmetic mean of the magnitudes."""
    magnitude = v.like(v.values.abs())
    return (v.like(magnitude.values.log()).average().exp() / magnitude.average())[..., 0]


@reducer("Entropy", cost=5)
def entropy(v: Series) -> Tensor:
    """Entropy, in nats, of the magnitudes scaled to sum to 1."""
    share = v.magnitudes()
    share /= share.sum(-1, keepdim=True)
    return -(share * share.clamp(min=torch.finfo(share.dtype).tiny).log_()).sum(-1)


@reducer("Nth", count("index", 0, 2**20, tuple(range(16))))
def nth(v: Series, index: int) -> Tensor:
    """The value at an index, counted from 0; the last one if there are fewer."""
    return take(v.values, (v.count - 1).clamp(max=index))[..., 0]


def weighted_moments(v: Series, *orders: int) -> list[Tensor]:
    """Central moments of position, weighted by magnitude; each is [clips, ...]."""
    weight = v.magnitudes()
    weight /= weight.sum(-1, keepdim=True)
    offset = v.positions - (weight @ v.positions)[..., None]
    return [(weight * offset**order).sum(-1) for order in orders]


def _reaching(v: Series, level: Tensor, threshold: Tensor) -> Tensor:
    """The first position at which `level` is above 0 and at least `threshold`, or NaN."""
    reached = level >= threshold.clamp(min=torch.finfo(level.dtype).tiny)
    index = first_greatest(reached)
    return torch.where(reached.gather(-1, index[..., None])[..., 0], v.position_of(index), math.nan)


@reducer("Length")
def length(v: Series) -> Tensor:
    """Extent of the axis."""
    return (v.points * v.axis.step).expand(v.values.shape[:-1])


@reducer("MaxPos", cost=3)
def peak_position(v: Series) -> Tensor:
    """Position of the greatest value."""
    values = v.filled(-math.inf)
    return torch.where(values.amax(-1).isnan(), math.nan, v.position_of(first_greatest(values)))


@reducer("MinPos", cost=4)
def trough_position(v: Series) -> Series:
    """Position of the least value."""
    return peak_position(v.like(-v.values))


@reducer("Centroid", cost=2)
def centroid(v: Series) -> Tensor:
    """Mean position, weighted by magnitude."""
    weight = v.magnitudes()
    return weight @ v.positions / weight.sum(-1)


@reducer("Bandwidth", cost=5)
def bandwidth(v: Series) -> Tensor:
    """Standard deviation of position, weighted by magnitude."""
    return weighted_moments(v, 2)[0].sqrt()


@reducer("Rolloff", fraction("share"), cost=6)
def rolloff(v: Series, share: float) -> Tensor:
    """The position by which `share` of the summed magnitude is reached."""
    running = v.magnitudes().cumsum(-1)
    return _reaching(v, running, share * running[..., -1:])


@reducer("AttackTime", fraction("share"), on=TIME, cost=5)
def attack_time(v: Series, share: float) -> Tensor:
    """The time at which the magnitude first reaches `share` of its peak."""
    magnitude = v.magnitudes()
    return _reaching(v, magnitude, share * magnitude.amax(-1, keepdim=True))


@reducer("Slope", cost=4)
def slope(v: Series) -> Tensor:
    """Slope of the least-squares line."""
    points = v.points
    return v.centred() @ v.index / (points * (points.square() - 1) / 12 * v.axis.step)


@reducer("Zcr", cost=4)
def zero_crossing_rate(v: Series) -> Tensor:
    """Changes of sign, divided by `Length`."""
    negative = v.values < 0
    changed = negative != torch.cat([negative[..., :1], negative[..., :-1]], -1)
    return v.like(changed.to(v.values.dtype)).average()[..., 0] / v.axis.step


@reducer("Cosine", count("order", 1, 256, tuple(range(1, 13))), cost=3)
def cosine(v: Series, order: int) -> Tensor:
    """Mean product with `order` half-periods of a cosine (DCT-II): 1 is tilt, 2 is arch."""
    wave = torch.cos((v.index + 0.5) * (math.pi * order) / v.count)
    return v.like(v.values * wave).average()[..., 0]
