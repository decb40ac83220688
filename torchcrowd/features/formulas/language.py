"""Formulas as trees: parsing, printing, type checking and cost."""

import difflib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from torchcrowd.features.formulas import curves, spectra, statistics
from torchcrowd.features.formulas.series import (
    Constant,
    FormulaError,
    Operator,
    Shape,
    describe,
    signal_shape,
)

# A seeded search draws from these in this order.
OPERATORS: dict[str, Operator] = {
    value.name: value
    for module in (curves, statistics, spectra)
    for value in vars(module).values()
    if isinstance(value, Operator)
}

MAX_DEPTH = 32
MAX_OPERATORS = 128
# Pointwise operations per sample; the dearest of the paper's formulas takes about 200.
MAX_COST = 20_000
REFERENCE_SAMPLES = 2**16
MAX_CHARACTERS = 4_000

_NAME = r"[A-Za-z][A-Za-z0-9]*"
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_SEPARATOR = r"[,_]"  # EDS prints underscores between arguments


@dataclass(frozen=True, eq=False)
class Formula:
    """An operator applied to formulas and constants; with no operator, the waveform `x`.

    Equal if printed alike.
    """

    operator: Operator | None = None
    inputs: tuple["Formula", ...] = ()
    constants: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        """The outermost operator's."""
        return "x" if self.operator is None else self.operator.name

    @cached_property
    def text(self) -> str:
        if self.operator is None:
            return "x"
        numbers = [repr(float(constant)).removesuffix(".0") for constant in self.constants]
        return f"{self.operator.name}({', '.join([*map(str, self.inputs), *numbers])})"

    @cached_property
    def size(self) -> int:
        """Operators in all."""
        return 0 if self.operator is None else 1 + sum(child.size for child in self.inputs)

    def walk(self) -> Iterator["Formula"]:
        """This formula, then every formula inside it."""
        yield self
        for child in self.inputs:
            yield from child.walk()

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __reduce__(self) -> tuple:
        """Operators cannot be pickled, and are compared by identity, so a copy is parsed anew."""
        return parse, (self.text,)


X = Formula()


class Profile(NamedTuple):
    """A formula's type, its work and its largest intermediate value; both in values per sample."""

    shape: Shape
    cost: float
    peak: float


@lru_cache(maxsize=2**12)
def analyse(formula: Formula, rate: int, samples: int = REFERENCE_SAMPLES) -> Profile:
    """Type-check a formula for clips of this rate.

    Whether it is well typed does not depend on `samples`.
    """
    signal = signal_shape(samples, rate)
    if formula.operator is None:
        return Profile(signal, 0, 1)
    inputs = [analyse(child, rate, samples) for child in formula.inputs]
    shape = formula.operator.result_shape([child.shape for child in inputs], formula.constants)
    handled = max(_values(shape), _values(inputs[0].shape)) / signal[0].size
    cost = formula.operator.cost * handled + sum(child.cost for child in inputs)
    return Profile(shape, cost, max(handled, *(child.peak for child in inputs)))


def check(formula: Formula, rate: int) -> None:
    """Raise `FormulaError` unless the formula gives one number per clip, within the limits."""
    if formula.size > MAX_OPERATORS:
        raise FormulaError(
            f"it may nest {MAX_DEPTH} deep and have {MAX_OPERATORS} operators. Simplify it"
        )
    shape, cost, _ = analyse(formula, rate)
    if shape:
        raise FormulaError(
            f"it gives {describe(shape)}, not one number. Wrap it in a reducer, such as Mean"
        )
    if cost > MAX_COST:
        raise FormulaError(
            f"it costs {cost:,.0f} operations per sample; the limit is {MAX_COST:,}. Use fewer "
            "bands or frames"
        )


def _values(shape: Shape) -> int:
    return math.prod(axis.size for axis in shape)


def parse(text: str) -> Formula:
    """The formula that `text` spells.

    This checks names, arguments and depth; `check` checks types.
    """
    if len(text) > MAX_CHARACTERS:
        raise FormulaError(
            f"it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Simplify it"
        )
    rest = text

    def expect(pattern: str, wanted: str) -> str:
        nonlocal rest
        match = re.match(rf"\s*({pattern})", rest)
        if match is None:
            seen = repr(rest[:12]) if rest else "the end"
            raise FormulaError(
                f"expected {wanted} at character {len(text) - len(rest) + 1}, but found {seen}"
            )
        rest = rest[match.end() :]
        return match[1]

    def read_formula(depth: int) -> Formula:
        name = expect(_NAME, "x or an operator")
        if name == "x":
            return X
        if depth >= MAX_DEPTH:
            raise FormulaError(
                f"it nests more than {MAX_DEPTH} operators deep, which is the limit. Simplify it"
            )
        if name not in OPERATORS:
            similar = difflib.get_close_matches(name[:1].upper() + name[1:], OPERATORS, n=1)
            hint = f"; did you mean {similar[0]}" if similar else ""
            raise FormulaError(f"{name} is not an operator{hint}")
        operator = OPERATORS[name]
        expect(r"\(", f"( after {name}")
        inputs = [read_formula(depth + 1)]
        while len(inputs) < operator.arity:
            expect(_SEPARATOR, f"a comma and {name}'s second input")
            inputs.append(read_formula(depth + 1))
        constants = tuple(read_constant(name, constant) for constant in operator.constants)
        expect(r"\)", f") to close {name}")
        return Formula(operator, tuple(inputs), constants)

    def read_constant(owner: str, constant: Constant) -> float:
        role = f"{owner}'s {constant.name}"
        if constant.default is not None and rest.lstrip().startswith(")"):
            return constant.default
        expect(_SEPARATOR, f"a comma and {role}")
        value = float(expect(_NUMBER, f"a number for {role}"))
        whole = constant.unit == "count"
        if not constant.low <= value <= constant.high or (whole and not value.is_integer()):
            kind = "a whole number " if whole else ""
            raise FormulaError(
                f"{role} must be {kind}from {constant.low:g} to {constant.high:g}, not {value:g}"
            )
        return int(value) if whole else value

    formula = read_formula(depth=0)
    expect(r"\Z", "the end")
    return formula
