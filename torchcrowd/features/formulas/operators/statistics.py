"""Reducers that treat the last axis as a sample of values."""

import math

import torch
from torch import Tensor

from torchcrowd.features.formulas.operators.base import count, fraction, reducer
from torchcrowd.features.formulas.series import Series
from torchcrowd.features.kernels import ascending

SORT_COST = 40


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
    return norm(v).values / v.count[..., 0].to(v.values.dtype).sqrt()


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
    return v.filled().abs().amax(-1) / rms(v).values


@reducer("Variance", cost=3)
def variance(v: Series) -> Tensor:
    """Population variance."""
    return v.centred().square_().sum(-1) / v.count[..., 0]


@reducer("Std", cost=3)
def deviation(v: Series) -> Tensor:
    """Population standard deviation."""
    return variance(v).values.sqrt_()


@reducer("Skewness", cost=4)
def skewness(v: Series) -> Tensor:
    """Third standardised moment."""
    centred, points = v.centred(), v.count[..., 0]
    squares = centred.square()
    return (centred.mul_(squares).sum(-1) / points) / (squares.sum(-1) / points) ** 1.5


@reducer("Kurtosis", cost=4)
def kurtosis(v: Series) -> Tensor:
    """Fourth standardised moment, less 3."""
    squares = v.centred().square_()
    spread = squares.sum(-1)
    return v.count[..., 0] * squares.square_().sum(-1) / spread.square() - 3


def _quantiles(v: Series, *shares: float) -> Tensor:
    """Linearly interpolated quantiles, [clips, ..., shares]; NaN if any real value is."""
    ordered = v.like(ascending(v.filled(math.nan)))
    last = v.count - 1
    rank = torch.cat([last.double() * share for share in shares], -1)
    below = rank.long()
    lower, upper = ordered.take(below), ordered.take(torch.minimum(below + 1, last))
    return torch.where(ordered.take(last).isnan(), math.nan, lower.lerp(upper, (rank - below).to(lower.dtype)))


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
    share = v.filled().abs()
    share /= share.sum(-1, keepdim=True)
    return -(share * share.clamp(min=torch.finfo(share.dtype).tiny).log_()).sum(-1)


@reducer("Nth", count("index", 0, 2**20, tuple(range(16))))
def nth(v: Series, index: int) -> Tensor:
    """The value at an index, counted from 0; the last one if there are fewer."""
    return v.take((v.count - 1).clamp(max=index))[..., 0]
