"""Operators on single values, and on pairs of equal type."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchcrowd.features.formulas.series import Constant, Operator, Series, operator, reduced

FLOOR = 1e-10  # keeps the logarithm of digital silence finite


def _pointwise(name: str, function: Callable[[Tensor], Tensor], cost: float = 1) -> Operator:
    """An operator that takes any value, even a single number."""
    return Operator(name, "pointwise", lambda v: function(v.values), on=(), cost=cost)


def _arithmetic(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return Operator(name, "pair", lambda a, b: function(a.values, b.values), on=(), arity=2)


absolute = _pointwise("Abs", torch.abs)
rectify = _pointwise("Rectify", lambda values: values.clamp(min=0))
square_root = _pointwise("Sqrt", lambda values: values.abs().sqrt_())
square = _pointwise("Square", torch.square)


@operator(
    "Power",
    "pointwise",
    Constant("exponent", "number", -8, 8, (0.1, 0.25, 0.75, 1.5, 3, 4)),
    on=(),
    cost=4,
)
def power(v: Series, exponent: float) -> Tensor:
    """The magnitude to a power."""
    return v.values.abs().pow_(exponent)


def _floored_log10(values: Tensor) -> Tensor:
    return values.abs().clamp_(min=FLOOR).log10_()


log10 = _pointwise("Log10", _floored_log10, cost=2)
decibels = _pointwise("Db", lambda values: _floored_log10(values).mul_(20), cost=2)
inverse = _pointwise("Inverse", torch.reciprocal)
arcsin = _pointwise("Arcsin", lambda values: values.clamp(-1, 1).asin_(), cost=2)
tanh = _pointwise("Tanh", torch.tanh, cost=2)

addition = _arithmetic("Addition", torch.add)
subtraction = _arithmetic("Subtraction", torch.sub)
multiplication = _arithmetic("Multiplication", torch.mul)
division = _arithmetic("Division", torch.div)


@operator("Correlation", "pair", rule=reduced, cost=6, arity=2)
def correlation(a: Series, b: Series) -> Tensor:
    """Pearson's correlation along the last axis, which it removes."""
    first, second = a.centred(), b.centred()
    norms = torch.linalg.vector_norm(first, dim=-1) * torch.linalg.vector_norm(second, dim=-1)
    return (first * second).sum(-1) / norms
