"""Making well-typed formulas: from patterns, by mutation and by crossover.

Each proposal is type-checked, and drawn again if it fails.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from torchcrowd.evolve.formulas.meaning import adds_like_to_like, ignores_level, keeps_units
from torchcrowd.evolve.options import FormulaSearchOptions
from torchcrowd.features.formulas.language import OPERATORS, Formula, X, analyse, check, parse
from torchcrowd.features.formulas.series import (
    Constant,
    FormulaError,
    Operator,
    Shape,
    power_of_two,
)

Choice = TypeVar("Choice")

WRAP_ATTEMPTS = 8
OPTIONAL_PROBABILITY = 0.35
OCTAVES = 6  # below the top of an axis, within which frequencies are drawn
SHORTEST_FRAME = 32  # samples

# A pattern lists steps from `x` outwards. A step names operators or families, joined by `|`; `?`
# makes it optional.
_CALL, _LEVEL, _SHAPE = "Part|Head|Tail?", "Db|Sqrt|Square?", "crop? curve|window? pointwise?"
_TREND = "Part? Slope|Cosine|Mean|Std"
PATTERNS = (
    f"Spectrogram Band? Square? Centroid|MaxPos {_TREND}",
    f"Spectrogram Band? Centroid|Bandwidth|Flatness|Entropy|Rms Db? {_TREND}",
    f"crop? filter|curve? {_SHAPE} reducer",
    f"{_CALL} Spectrum|Fft Band? {_LEVEL} curve? reducer",
    f"{_CALL} Spectrum Band? bands Db crop|curve? reducer",
    f"{_CALL} Spectrum Band? Db Cosine|Slope",
    f"{_CALL} Spectrum BandShare",
    f"{_CALL} Autocorrelation {_SHAPE} reducer",
    f"filter|curve? Split|SplitOverlap reducer {_SHAPE} reducer",
    f"filter? Split Rms Db|Sqrt? {_SHAPE} reducer",
    f"Spectrogram Band? {_LEVEL} reducer {_SHAPE} reducer",
    f"Spectrogram BandShare {_SHAPE} reducer",
    f"Spectrogram Band? bands Db? crop|curve? reducer {_SHAPE} reducer",
    f"Spectrogram bands Db? curve? Transpose crop? curve? reducer {_SHAPE} reducer",
    f"Spectrogram Band? {_LEVEL} Transpose crop? curve? reducer {_SHAPE} reducer",
    f"filter? PitchPraat {_SHAPE} reducer",
    f"pointwise? FilterBank|MelFilterBank reducer {_SHAPE} reducer",
)

# What a bioacoustician would measure first. An evolved formula gives way to one that does as well.
PLAIN = (
    "Length(x)",
    "Centroid(Square(x))",
    "MaxPos(Spectrum(x, {frame}))",
    "Centroid(Spectrum(x, {frame}))",
    "Bandwidth(Spectrum(x, {frame}))",
    "Entropy(Spectrum(x, {frame}))",
    "Flatness(Spectrum(x, {frame}))",
    "Rolloff(Square(Spectrum(x, {frame})), 0.05)",
    "Rolloff(Square(Spectrum(x, {frame})), 0.25)",
    "Rolloff(Square(Spectrum(x, {frame})), 0.5)",
    "Rolloff(Square(Spectrum(x, {frame})), 0.75)",
    "Rolloff(Square(Spectrum(x, {frame})), 0.95)",
    *(
        f"{summary}({contour}(Spectrogram(x, {{frame}})))"
        for contour in ("MaxPos", "Centroid", "Entropy")
        for summary in ("Mean", "Std", "Slope")
    ),
)
FRAMES_PER_CALL, LONGEST_FRAME = 16, 1024  # of the plain formulas; in samples

ATTEMPTS = 20
NEWCOMER_PROBABILITY, CROSSOVER_PROBABILITY = 0.1, 0.2
TOURNAMENT = 3
INSERTED = "pointwise|curve|window|crop|filter|bands|Transpose"

NodePath = tuple[int, ...]
"""The inputs to follow from the root."""


@dataclass
class Breeder:
    """Makes formulas within the `options`' limits of size and cost, with constants for the calls.

    In a robust search, they also ignore level and keep their units true.
    """

    rate: int
    samples: int  # in a typical call
    rng: np.random.Generator
    options: FormulaSearchOptions

    def pick(self, choices: Sequence[Choice]) -> Choice:
        return choices[int(self.rng.integers(len(choices)))]

    def shape(self, formula: Formula) -> Shape:
        return analyse(formula, self.rate, self.samples).shape

    def from_pattern(self) -> Formula:
        """A new formula that gives one number."""
        return self.finish(self.follow(X, self.pick(PATTERNS)))

    def follow(self, formula: Formula, pattern: str) -> Formula:
        for step in pattern.split():
            if not step.endswith("?") or self.rng.random() < OPTIONAL_PROBABILITY:
                formula = self.wrap(formula, operators_in(step.removesuffix("?")))
        return formula

    def finish(self, formula: Formula) -> Formula:
        """Reduce whatever axes are left."""
        while shape := self.shape(formula):
            if len(shape) > 1:
                formula = self.follow(formula, "Transpose?")
            formula = self.follow(formula, "crop|curve|pointwise? reducer")
        return formula

    def wrap(self, formula: Formula, operators: Sequence[Operator]) -> Formula:
        """One of the operators applied to the formula; the formula itself if none fits."""
        shape = self.shape(formula)
        fitting = [each for each in operators if each.arity == 1 and each.accepts(shape)]
        for _ in range(WRAP_ATTEMPTS if fitting else 0):
            operator = self.pick(fitting)
            wrapped = Formula(operator, (formula,), self.constants(operator, shape))
            try:
                self.shape(wrapped)
            except FormulaError:
                continue
            return wrapped
        return formula

    def constants(self, operator: Operator, shape: Shape) -> tuple[float, ...]:
        drawn = [self.constant(constant, shape) for constant in operator.constants]
        return tuple(sorted(drawn) if operator.takes_limits else drawn)

    def constant(self, constant: Constant, shape: Shape) -> float:
        if constant.usual:
            return self.pick(constant.usual)
        axis = shape[-1]
        if constant.unit == "Hz":
            top = axis.top if axis.kind == "frequency" else 0.5 / axis.step
            # Two digits are easy to read, and formulas with one constant share its cache.
            drawn = float(f"{top * 2 ** -self.rng.uniform(0, OCTAVES):.2g}")
        else:  # a power of two of the axis's points: those make the fastest frames
            most = min(max(axis.size // 4, 2), 2**13)
            least = min(SHORTEST_FRAME, power_of_two(most // 8))
            points = 2 ** int(self.rng.integers(least.bit_length() - 1, most.bit_length()))
            drawn = exact_duration(points, axis.step)
        return min(max(drawn, constant.low), constant.high)

    def offspring(self, parents: list[Formula], count: int) -> list[Formula]:
        """Up to `count` new formulas, from `parents` (fittest first), or else from patterns."""

        def parent() -> Formula:
            return parents[self.rng.integers(len(parents), size=TOURNAMENT).min()]

        def child() -> Formula:
            draw = self.rng.random()
            if not parents or draw < NEWCOMER_PROBABILITY:
                return self.new()
            if draw > 1 - CROSSOVER_PROBABILITY:
                return self.cross(parent(), parent())
            return self.mutate(parent())

        children = dict.fromkeys(child() for _ in range(count))
        known = set(parents)
        return [formula for formula in children if formula not in known]

    def new(self) -> Formula:
        fallbacks = operators_in("Length|Zcr" if self.options.robust else "Rms|Zcr")
        return self._first_valid(self.from_pattern) or self.wrap(X, fallbacks)

    def mutate(self, parent: Formula) -> Formula:
        """A formula that differs from `parent` in one step; `parent` if none was found."""
        moves = [self.tune, self.substitute, self.insert, self.regrow] * 2 + [
            self.tune,
            self.delete,
        ]
        return self._first_valid(lambda: self.pick(moves)(parent), parent) or parent

    def cross(self, mother: Formula, father: Formula) -> Formula:
        moves = [self.exchange, self.exchange, self.combine]
        return self._first_valid(lambda: self.pick(moves)(mother, father), mother, father) or mother

    def shortenings(self, formula: Formula) -> list[Formula]:
        """The shorter formulas that may take its place: plain ones, and itself less an operator."""
        points = min(max(self.samples // FRAMES_PER_CALL, SHORTEST_FRAME), LONGEST_FRAME)
        frame = exact_duration(power_of_two(points), 1 / self.rate)
        rivals = [parse(text.format(frame=frame)) for text in PLAIN]
        for path, node in _subtrees(formula):
            rivals += [_grafted(formula, path, child) for child in node.inputs]
        return [rival for rival in rivals if rival.size < formula.size and self.allows(rival)]

    def allows(self, formula: Formula) -> bool:
        options, rate = self.options, self.rate
        if formula.size > options.max_operators or (options.robust and not ignores_level(formula)):
            return False
        try:
            check(formula, rate)
        except FormulaError:
            return False
        if options.robust and not keeps_units(formula, rate):
            return False
        cost = analyse(formula, rate, self.samples).cost
        return cost <= options.max_cost and adds_like_to_like(formula, rate)

    def tune(self, parent: Formula) -> Formula:
        """Draw one constant anew."""
        tunable = [(path, node) for path, node in _subtrees(parent) if node.constants]
        if not tunable:
            return parent
        path, node = self.pick(tunable)
        assert node.operator is not None
        constants = list(node.constants)
        position = self.rng.integers(len(constants))
        constant = node.operator.constants[position]
        constants[position] = self.constant(constant, self.shape(node.inputs[0]))
        return _grafted(parent, path, replace(node, constants=tuple(constants)))

    def substitute(self, parent: Formula) -> Formula:
        """Swap an operator for another of its family."""
        path, node = self._operator_in(parent)
        assert node.operator is not None
        family = operators_in(node.operator.family)
        if node.operator.arity == 2:
            return _grafted(parent, path, replace(node, operator=self.pick(family)))
        return _grafted(parent, path, self.wrap(node.inputs[0], family))

    def insert(self, parent: Formula) -> Formula:
        path, node = self.pick(_subtrees(parent)[1:])
        step = self.pick(INSERTED.split("|"))
        return _grafted(parent, path, self.wrap(node, operators_in(step)))

    def delete(self, parent: Formula) -> Formula:
        path, node = self._operator_in(parent)
        return _grafted(parent, path, self.pick(node.inputs))

    def regrow(self, parent: Formula) -> Formula:
        """Keep an inner part, whose values are probably cached, and reduce it anew."""
        return self.finish(self._operator_in(parent)[1].inputs[0])

    def exchange(self, mother: Formula, father: Formula) -> Formula:
        """Subtree crossover between parts with the same kinds of axes."""
        path, node = self.pick(_subtrees(mother)[1:])
        matching = [branch for branch in father.walk() if self._kinds(branch) == self._kinds(node)]
        return _grafted(mother, path, self.pick(matching)) if matching else mother

    def combine(self, mother: Formula, father: Formula) -> Formula:
        """Join a part of each, of equal type, by arithmetic or correlation."""
        path, node = self.pick(_subtrees(mother))
        shape = self.shape(node)
        matching = [
            branch for branch in father.walk() if branch != node and self.shape(branch) == shape
        ]
        if not matching:
            return mother
        pair = Formula(self.pick(operators_in("pair")), (node, self.pick(matching)))
        if pair.operator is OPERATORS["Correlation"]:
            return self.finish(pair)
        return _grafted(mother, path, pair)

    def _operator_in(self, formula: Formula) -> tuple[NodePath, Formula]:
        return self.pick([(path, node) for path, node in _subtrees(formula) if node.operator])

    def _kinds(self, formula: Formula) -> list[str]:
        return [axis.kind for axis in self.shape(formula)]

    def _first_valid(self, propose: Callable[[], Formula], *parents: Formula) -> Formula | None:
        for _ in range(ATTEMPTS):
            try:
                formula = propose()
            except FormulaError:
                continue
            if formula not in parents and self.allows(formula):
                return formula
        return None


def operators_in(step: str) -> list[Operator]:
    wanted = step.split("|")
    return [each for each in OPERATORS.values() if each.name in wanted or each.family in wanted]


def exact_duration(points: int, step: float) -> float:
    """The duration with the fewest digits that spans exactly so many points."""
    roundings = (float(f"{points * step:.{digits}g}") for digits in range(1, 17))
    return next(duration for duration in roundings if round(duration / step) == points)


def _subtrees(formula: Formula, path: NodePath = ()) -> list[tuple[NodePath, Formula]]:
    subtrees = [(path, formula)]
    for position, child in enumerate(formula.inputs):
        subtrees += _subtrees(child, (*path, position))
    return subtrees


def _grafted(formula: Formula, path: NodePath, branch: Formula) -> Formula:
    if not path:
        return branch
    inputs = list(formula.inputs)
    inputs[path[0]] = _grafted(inputs[path[0]], path[1:], branch)
    return replace(formula, inputs=tuple(inputs))
