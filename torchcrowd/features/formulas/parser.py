"""Reading formulas from text, by recursive descent. Nothing is ever passed to `eval`."""

import difflib
import re

from torchcrowd.features.formulas.language import MAX_DEPTH, Formula, X
from torchcrowd.features.formulas.operators.base import Constant, Operator
from torchcrowd.features.formulas.operators.catalogue import OPERATORS
from torchcrowd.features.formulas.series import FormulaError

MAX_CHARACTERS = 4_000

_NAME = re.compile(r"\s*([A-Za-z][A-Za-z0-9]*)")
_NUMBER = re.compile(r"\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)")
_OPEN, _CLOSE, _END = re.compile(r"\s*(\()"), re.compile(r"\s*(\))"), re.compile(r"\s*()\Z")
_SEPARATOR = re.compile(r"\s*([,_])")  # EDS prints underscores between arguments


def parse(text: str) -> Formula:
    """The formula that `text` spells. This checks names, arguments and depth; `language.check` checks types."""
    if len(text) > MAX_CHARACTERS:
        raise FormulaError(f"it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Simplify it")
    reader = _Reader(text)
    formula = reader.formula(depth=0)
    reader.expect(_END, "the end")
    return formula


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0

    def accept(self, pattern: re.Pattern[str]) -> str | None:
        if (match := pattern.match(self.text, self.position)) is None:
            return None
        self.position = match.end()
        return match[1]

    def expect(self, pattern: re.Pattern[str], wanted: str) -> str:
        if (token := self.accept(pattern)) is None:
            found = repr(self.text[self.position : self.position + 12]) if self.text[self.position :] else "the end"
            raise FormulaError(f"expected {wanted} at character {self.position + 1}, but found {found}")
        return token

    def formula(self, depth: int) -> Formula:
        name = self.expect(_NAME, "x or an operator")
        if name == "x":
            return X
        if depth >= MAX_DEPTH:
            raise FormulaError(f"it nests more than {MAX_DEPTH} operators deep, which is the limit. Simplify it")
        operator = _operator(name)
        self.expect(_OPEN, f"( after {name}")
        inputs = [self.formula(depth + 1)]
        while len(inputs) < operator.arity:
            self.expect(_SEPARATOR, f"a comma and {name}'s second input")
            inputs.append(self.formula(depth + 1))
        constants = tuple(self.constant(operator, constant) for constant in operator.constants)
        self.expect(_CLOSE, f") to close {name}")
        return Formula(operator, tuple(inputs), constants)

    def constant(self, operator: Operator, constant: Constant) -> float:
        role = f"{operator.name}'s {constant.name}"
        if constant.default is not None and _CLOSE.match(self.text, self.position):
            return constant.default
        self.expect(_SEPARATOR, f"a comma and {role}")
        value = float(self.expect(_NUMBER, f"a number for {role}"))
        whole = constant.unit == "count"
        if not constant.low <= value <= constant.high or (whole and not value.is_integer()):
            wanted = f"{'a whole number ' if whole else ''}from {constant.low:g} to {constant.high:g}"
            raise FormulaError(f"{role} must be {wanted}, not {value:g}")
        return int(value) if whole else value


def _operator(name: str) -> Operator:
    if name not in OPERATORS:
        similar = difflib.get_close_matches(name[:1].upper() + name[1:], OPERATORS, n=1)
        raise FormulaError(f"{name} is not an operator" + (f"; did you mean {similar[0]}" if similar else ""))
    return OPERATORS[name]
