"""Operators on single values, and on pairs of equal type."""

from functools import partial

import torch
from torch import Tensor

from torchcrowd.features.formulas.series import Constant, Series, operator, reduced

FLOOR = 1e-10  # keeps the logarithm of digital silence finite

# These take any value, even a single number.
_pointwise = partial(operator, family="pointwise", on=())
_arithmetic = partial(operator, family="pair", on=(), arity=2)


@_pointwise("Abs")
def absolute(v: Series) -> Tensor:
    """Magnitude."""
    return v.values.abs()


@_pointwise("Rectify")
def rectify(v: Series) -> Tensor:
    """Negative values become 0."""
    return v.values.clamp(min=0)


@_pointwise("Sqrt")
def square_root(v: Series) -> Tensor:
    """Square root of the magnitude."""
    return v.values.abs().sqrt_()


@_pointwise("Square")
def square(v: Series) -> Tensor:
    """Square."""
    return v.values.square()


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


@_pointwise("Log10", cost=2)
def log10(v: Series) -> Tensor:
    """Logarithm of the magnitude, floored at -10."""
    return v.values.abs().clamp_(min=FLOOR).log10_()


@_pointwise("Db", cost=2)
def decibels(v: Series) -> Tensor:
    """Twenty times `Log10`."""
    return log10(v).values.mul_(20)


@_pointwise("Inverse")
def inverse(v: Series) -> Tensor:
    """Reciprocal."""
    return v.values.reciprocal()


@_pointwise("Arcsin", cost=2)
def arcsin(v: Series) -> Tensor:
    """Inverse sine, after clamping to [-1, 1]."""
    return v.values.clamp(-1, 1).asin_()


@_pointwise("Tanh", cost=2)
def tanh(v: Series) -> Tensor:
    """Hyperbolic tangent: a soft limiter."""
    return v.values.tanh()


@_arithmetic("Addition")
def addition(a: Series, b: Series) -> Tensor:
    """Sum of the two."""
    return a.values + b.values


@_arithmetic("Subtraction")
def subtraction(a: Series, b: Series) -> Tensor:
    """The first less the second."""
    return a.values - b.values


@_arithmetic("Multiplication")
def multiplication(a: Series, b: Series) -> Tensor:
    """Product of the two."""
    return a.values * b.values


@_arithmetic("Division")
def division(a: Series, b: Series) -> Tensor:
    """The first over the second."""
    return a.values / b.values


@operator("Correlation", "pair", rule=reduced, cost=6, arity=2)
def correlation(a: Series, b: Series) -> Tensor:
    """Pearson's correlation along the last axis, which it removes."""
    first, second = a.centred(), b.centred()
    norms = torch.linalg.vector_norm(first, dim=-1) * torch.linalg.vector_norm(second, dim=-1)
    return (first * second).sum(-1) / norms
