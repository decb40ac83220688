"""Formulas as trees: printing, type checking and cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from torchcrowd.features.formulas.operators.base import Operator
from torchcrowd.features.formulas.series import FormulaError, Shape, describe, signal_shape

MAX_DEPTH = 32
MAX_OPERATORS = 128
MAX_COST = 20_000  # pointwise operations per sample; the dearest of the paper's formulas takes about 200
REFERENCE_SAMPLES = 2**16


@dataclass(frozen=True, eq=False)
class Formula:
    """An operator applied to formulas and constants; with no operator, the waveform `x`. Equal if printed alike."""

    operator: Operator | None = None
    inputs: tuple["Formula", ...] = ()
    constants: tuple[float, ...] = ()

    @cached_property
    def text(self) -> str:
        if self.operator is None:
            return "x"
        numbers = [repr(float(constant)).removesuffix(".0") for constant in self.constants]
        return f"{self.operator.name}({', '.join([*map(str, self.inputs), *numbers])})"

    @cached_property
    def depth(self) -> int:
        """Operators on the longest path from `x`."""
        return max((child.depth + 1 for child in self.inputs), default=0)

    @cached_property
    def size(self) -> int:
        """Operators in all."""
        return 0 if self.operator is None else 1 + sum(child.size for child in self.inputs)

    def walk(self) -> Iterator["Formula"]:
        """This formula, then every formula inside it."""
        yield self
        for child in self.inputs:
            yield from child.walk()

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __deepcopy__(self, memo: dict) -> "Formula":
        return self  # immutable, and operators are compared by identity


X = Formula()


class Analysis(NamedTuple):
    """A formula's type; its work and its largest intermediate value, both in values per sample of the clip."""

    shape: Shape
    cost: float
    peak: float


@lru_cache(maxsize=2**12)
def analyse(formula: Formula, rate: int, samples: int = REFERENCE_SAMPLES) -> Analysis:
    """Type-check a formula for clips of this rate. Whether it is well typed does not depend on `samples`."""
    signal = signal_shape(samples, rate)
    if formula.operator is None:
        return Analysis(signal, 0, 1)
    inputs = [analyse(child, rate, samples) for child in formula.inputs]
    shape = formula.operator.result_shape([child.shape for child in inputs], formula.constants)
    handled = max(_values(shape), _values(inputs[0].shape)) / signal[0].size
    cost = formula.operator.cost * handled + sum(child.cost for child in inputs)
    return Analysis(shape, cost, max(handled, *(child.peak for child in inputs)))


def check(formula: Formula, rate: int) -> None:
    """Raise `FormulaError` unless the formula gives one number per clip, within the limits."""
    if formula.depth > MAX_DEPTH or formula.size > MAX_OPERATORS:
        raise FormulaError(f"it may nest {MAX_DEPTH} deep and have {MAX_OPERATORS} operators. Simplify it")
    shape, cost, _ = analyse(formula, rate)
    if shape:
        raise FormulaError(f"it gives {describe(shape)}, not one number. Wrap it in a reducer, such as Mean")
    if cost > MAX_COST:
        raise FormulaError(
            f"it costs {cost:,.0f} operations per sample; the limit is {MAX_COST:,}. Use fewer bands or frames"
        )


def _values(shape: Shape) -> int:
    return math.prod(axis.size for axis in shape)
