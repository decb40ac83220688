"""Mutation and crossover.

Each proposal is simplified and type-checked, and drawn again if it fails.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torchcrowd.evolve.formulas.generation import Generator, exact_duration, operators_in, rounded
from torchcrowd.evolve.formulas.units import (
    IGNORES_OFFSET,
    IGNORES_SCALE,
    adds_like_to_like,
    ignores_level,
    keeps_units,
    names,
)
from torchcrowd.features.formulas.language import OPERATORS, Formula, X, analyse, check
from torchcrowd.features.formulas.series import Constant, FormulaError, Shape, points_in

ATTEMPTS = 20
NEWCOMER_PROBABILITY, CROSSOVER_PROBABILITY = 0.1, 0.2
TOURNAMENT = 3
INSERTED = "pointwise|curve|window|crop|filter|bands|Transpose"

Place = tuple[int, ...]
"""The inputs to follow from the root."""


# What `simplify` knows about the operators.
NEVER_NEGATIVE = names(
    "Abs Rectify Sqrt Square Power Fft Spectrum Spectrogram Envelope Norm Rms Range Crest "
    "Variance Std Iqr Flatness Entropy Length MaxPos MinPos Centroid Bandwidth Rolloff AttackTime "
    "Zcr Pitch PitchPraat Harmonicity SpectralCentroid SpectralSpread SpectralKurtosis "
    "SpectralFlatness SpectralRolloff"
)
KEEPS_SIGN = names(
    "Arcsin Tanh Normalize Integration Smooth Part Head Tail Band Split SplitOverlap Transpose "
    "MelBands LinearBands Sum Mean Min Max Median Percentile Nth"
)
IGNORES_SIGN = names(
    "Abs Sqrt Square Power Log10 Db Norm Rms Crest Flatness Entropy Centroid Bandwidth Rolloff "
    "AttackTime BandShare"
)
IGNORED_BY = {
    "Abs": IGNORES_SIGN,
    "Normalize": IGNORES_SCALE,
    "VMeanNormalization": IGNORES_OFFSET,
    "Standardize": IGNORES_SCALE & IGNORES_OFFSET,
}
CANCELLING = {("Transpose", "Transpose"), ("Inverse", "Inverse")}
MERGED = {
    ("Sqrt", "Square"): "Abs",
    ("Square", "Sqrt"): "Abs",
    ("Sqrt", "Variance"): "Std",
    ("Square", "Std"): "Variance",
}


class Breeder:
    """Makes formulas of at most `max_size` operators and `max_cost` operations per sample.

    If `robust`, they also ignore level and keep their units true.
    """

    def __init__(
        self, generator: Generator, max_size: int, max_cost: float, *, robust: bool = False
    ) -> None:
        self.robust = robust
        self.generator = generator
        self.max_size = max_size
        self.max_cost = max_cost
        self.rng, self.pick = generator.rng, generator.pick

    def offspring(self, parents: list[Formula], count: int) -> list[Formula]:
        """Up to `count` new formulas, from `parents` (fittest first) or, without any, from
        patterns.
        """

        def parent() -> Formula:
            return parents[int(self.rng.integers(len(parents), size=TOURNAMENT).min())]

        def child() -> Formula:
            draw = self.rng.random()
            if not parents or draw < NEWCOMER_PROBABILITY:
                return self.new()
            return (
                self.cross(parent(), parent())
                if draw > 1 - CROSSOVER_PROBABILITY
                else self.mutate(parent())
            )

        known = set(parents)
        return [
            formula
            for formula in dict.fromkeys(child() for _ in range(count))
            if formula not in known
        ]

    def new(self) -> Formula:
        return self._first_valid(self.generator.formula) or self.generator.wrap(
            X, operators_in("Length|Zcr" if self.robust else "Rms|Zcr")
        )

    def mutate(self, parent: Formula) -> Formula:
        """A formula that differs from `parent` in one step; `parent` if none was found."""
        moves = [
            self.tune,
            self.tune,
            self.tune,
            self.substitute,
            self.substitute,
            self.insert,
            self.insert,
        ]
        moves += [self.delete, self.regrow, self.regrow, self.contrast]
        return self._first_valid(lambda: self.pick(moves)(parent), parent) or parent

    def cross(self, mother: Formula, father: Formula) -> Formula:
        moves = [self.exchange, self.exchange, self.combine]
        return self._first_valid(lambda: self.pick(moves)(mother, father), mother, father) or mother

    def prunings(self, formula: Formula) -> list[Formula]:
        """Every allowed formula that is this one less an operator, or less one side of a pair."""
        shorter = [
            _grafted(formula, place, child)
            for place, node in _places(formula)
            for child in node.inputs
        ]
        return [pruned for pruned in dict.fromkeys(map(simplify, shorter)) if self.allows(pruned)]

    def allows(self, formula: Formula) -> bool:
        scale = self.generator.scale
        if formula.size > self.max_size or (self.robust and not ignores_level(formula)):
            return False
        try:
            check(formula, scale.rate)
        except FormulaError:
            return False
        if self.robust and not keeps_units(formula, scale.rate):
            return False
        cost = analyse(formula, scale.rate, scale.samples).cost
        return cost <= self.max_cost and adds_like_to_like(formula, scale.rate)

    def tune(self, parent: Formula) -> Formula:
        """Nudge one constant."""
        tunable = [(place, node) for place, node in _places(parent) if node.constants]
        if not tunable:
            return parent
        place, node = self.pick(tunable)
        assert node.operator is not None
        constants = list(node.constants)
        position = int(self.rng.integers(len(constants)))
        shape = self.generator.shape(node.inputs[0])
        constants[position] = self._nudged(
            constants[position], node.operator.constants[position], shape
        )
        return _grafted(parent, place, replace(node, constants=tuple(constants)))

    def substitute(self, parent: Formula) -> Formula:
        """Swap an operator for another of its family."""
        place, node = self._operator_in(parent)
        assert node.operator is not None
        family = operators_in(node.operator.family)
        if node.operator.arity == 2:
            return _grafted(parent, place, replace(node, operator=self.pick(family)))
        return _grafted(parent, place, self.generator.wrap(node.inputs[0], family))

    def insert(self, parent: Formula) -> Formula:
        place, node = self.pick(list(_places(parent))[1:])
        step = self.pick(INSERTED.split("|"))
        return _grafted(parent, place, self.generator.wrap(node, operators_in(step)))

    def delete(self, parent: Formula) -> Formula:
        place, node = self._operator_in(parent)
        return _grafted(parent, place, self.pick(node.inputs))

    def regrow(self, parent: Formula) -> Formula:
        """Keep an inner part, whose values are probably cached, and reduce it anew."""
        return self.generator.finish(self._operator_in(parent)[1].inputs[0])

    def contrast(self, parent: Formula) -> Formula:
        """Set a part against a variant of itself, such as one band against another."""
        place, node = self._operator_in(parent)
        variant = self.pick([self.tune, self.substitute])(node)
        pair = Formula(self.pick(operators_in("Subtraction|Division")), (node, variant))
        return parent if variant == node else _grafted(parent, place, pair)

    def exchange(self, mother: Formula, father: Formula) -> Formula:
        """Subtree crossover between parts with the same kinds of axes."""
        place, node = self.pick(list(_places(mother))[1:])
        matching = [branch for branch in father.walk() if self._kinds(branch) == self._kinds(node)]
        return _grafted(mother, place, self.pick(matching)) if matching else mother

    def combine(self, mother: Formula, father: Formula) -> Formula:
        """Join a part of each, of equal type, by arithmetic or correlation."""
        place, node = self.pick(list(_places(mother)))
        shape = self.generator.shape(node)
        matching = [
            branch
            for branch in father.walk()
            if branch != node and self.generator.shape(branch) == shape
        ]
        if not matching:
            return mother
        pair = Formula(self.pick(operators_in("pair")), (node, self.pick(matching)))
        if pair.operator is OPERATORS["Correlation"]:
            return self.generator.finish(pair)
        return _grafted(mother, place, pair)

    def _operator_in(self, formula: Formula) -> tuple[Place, Formula]:
        return self.pick([(place, node) for place, node in _places(formula) if node.operator])

    def _kinds(self, formula: Formula) -> list[str]:
        return [axis.kind for axis in self.generator.shape(formula)]

    def _nudged(self, value: float, constant: Constant, shape: Shape) -> float:
        if constant.unit == "fraction":
            value = round(value + self.pick([-0.2, -0.1, -0.05, 0.05, 0.1, 0.2]), 2)
        elif constant.unit == "count":
            value = int(self.pick([value - 1, value + 1, value * 3 // 4, value * 3 // 2]))
        elif constant.unit == "seconds":
            points = points_in(value, shape[-1]) * self.pick([0.5, 0.75, 1.5, 2])
            value = exact_duration(max(1, round(points)), shape[-1].step)
        else:
            value = rounded(value * 2 ** self.rng.normal(0, 0.4))
        return min(max(value, constant.low), constant.high)

    def _first_valid(self, propose: Callable[[], Formula], *parents: Formula) -> Formula | None:
        for _ in range(ATTEMPTS):
            try:
                formula = simplify(propose())
            except FormulaError:
                continue
            if formula not in parents and self.allows(formula):
                return formula
        return None


def simplify(formula: Formula) -> Formula:
    """Drop operators that have no effect, and merge those that have one name."""
    if formula.operator is None:
        return formula
    formula = replace(formula, inputs=tuple(map(simplify, formula.inputs)))
    inner = formula.inputs[0]
    if inner.operator is None:
        return formula
    outer_name, inner_name = formula.name, inner.name
    if outer_name in ("Abs", "Rectify") and _never_negative(inner):
        return inner
    if (outer_name, inner_name) in CANCELLING:
        return inner.inputs[0]
    if merged := MERGED.get((outer_name, inner_name)):
        return simplify(Formula(OPERATORS[merged], inner.inputs))
    ignores_values = outer_name == "Length" and inner.operator.family in (
        "pointwise",
        "curve",
        "window",
        "filter",
    )
    if ignores_values or outer_name in IGNORED_BY.get(inner_name, ()):
        return simplify(replace(formula, inputs=inner.inputs))
    return formula


def _never_negative(formula: Formula) -> bool:
    return formula.name in NEVER_NEGATIVE or (
        formula.name in KEEPS_SIGN and _never_negative(formula.inputs[0])
    )


def _places(formula: Formula, place: Place = ()) -> Iterator[tuple[Place, Formula]]:
    yield place, formula
    for position, child in enumerate(formula.inputs):
        yield from _places(child, (*place, position))


def _grafted(formula: Formula, place: Place, branch: Formula) -> Formula:
    if not place:
        return branch
    inputs = list(formula.inputs)
    inputs[place[0]] = _grafted(inputs[place[0]], place[1:], branch)
    return replace(formula, inputs=tuple(inputs))
