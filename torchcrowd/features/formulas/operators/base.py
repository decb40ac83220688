"""How an operator is declared: a batched function, a type rule, constants and a cost."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from torchcrowd.features.formulas.series import Axis, Extent, FormulaError, Kind, Series, Shape, describe

MAX_AXES = 3

Family = Literal["pointwise", "pair", "curve", "window", "crop", "filter", "frames", "spectrum", "bands", "reducer"]
Unit = Literal["Hz", "seconds", "fraction", "count", "number"]
Function = Callable[..., Tensor | tuple[Tensor, Extent]]
Rule = Callable[..., Shape]


class Constant(NamedTuple):
    """A tunable argument, legal from `low` to `high`. A search draws from `usual`, or else from the calls' scale."""

    name: str
    unit: Unit
    low: float
    high: float
    usual: tuple[float, ...] = ()
    default: float | None = None


def hertz(name: str, default: float | None = None) -> Constant:
    return Constant(name, "Hz", 0.01, 1e7, default=default)


def seconds(name: str) -> Constant:
    return Constant(name, "seconds", 1e-7, 3600)


def fraction(name: str) -> Constant:
    return Constant(name, "fraction", 0, 1, tuple(step / 20 for step in range(21)))


def count(name: str, low: int, high: int, usual: tuple[int, ...]) -> Constant:
    return Constant(name, "count", low, high, usual)


def same(shape: Shape, *constants: float) -> Shape:
    return shape


def reduced(shape: Shape, *constants: float) -> Shape:
    return shape[:-1]


def points_in(duration: float, axis: Axis) -> int:
    return max(1, round(duration / axis.step))


@dataclass(frozen=True, eq=False)
class Operator:
    """`function(*series, *constants)` gives the values, and a new extent if clip lengths change; `rule` their type.

    `on` lists the kinds of last axis that it accepts; empty means any value, even a single number. `cost` is its work
    per value, where a pointwise operator has 1.
    """

    name: str
    family: Family
    function: Function
    rule: Rule
    on: tuple[Kind, ...]
    constants: tuple[Constant, ...]
    cost: float
    arity: int

    def result_shape(self, shapes: list[Shape], constants: tuple[float, ...]) -> Shape:
        shape = shapes[0]
        if any(other != shape for other in shapes[1:]):
            raise FormulaError(f"{self.name} needs two values with the same axes and lengths")
        if self.on and not (shape and shape[-1].kind in self.on):
            raise FormulaError(f"{self.name} acts on a {' or '.join(self.on)} axis, but is given {describe(shape)}")
        try:
            result = self.rule(shape, *constants)
        except FormulaError as error:
            raise FormulaError(f"{self.name} {error}") from None
        if len(result) > MAX_AXES:
            raise FormulaError(f"{self.name} would give {len(result)} axes; the limit is {MAX_AXES}")
        return result

    def __call__(self, *arguments: Any) -> Series:
        """Apply to `arity` series, followed by the constants."""
        inputs, constants = arguments[: self.arity], arguments[self.arity :]
        shape = self.result_shape([series.shape for series in inputs], constants)
        result = self.function(*arguments)
        values, extent = result if isinstance(result, tuple) else (result, inputs[0].extent)
        return Series(values, shape, extent)


ANY_AXIS: tuple[Kind, ...] = ("time", "frequency", "lag", "band")
TIME: tuple[Kind, ...] = ("time",)
FREQUENCY: tuple[Kind, ...] = ("frequency",)


def operator(
    name: str,
    family: Family,
    *constants: Constant,
    on: tuple[Kind, ...] = ANY_AXIS,
    rule: Rule = same,
    cost: float = 1,
    arity: int = 1,
) -> Callable[[Function], Operator]:
    return lambda function: Operator(name, family, function, rule, on, constants, cost, arity)


def reducer(
    name: str, *constants: Constant, on: tuple[Kind, ...] = ANY_AXIS, cost: float = 1
) -> Callable[[Function], Operator]:
    """An operator that removes the last axis."""
    return operator(name, "reducer", *constants, on=on, rule=reduced, cost=cost)


def require_ordered(low: float, high: float) -> None:
    if low >= high:
        raise FormulaError(f"needs its first limit ({low:g}) below its second ({high:g})")
