"""Growing well-typed formulas from patterns, with constants that suit the calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from torchcrowd.features.formulas.language import OPERATORS, Formula, X, analyse, parse
from torchcrowd.features.formulas.series import (
    Constant,
    FormulaError,
    Operator,
    Shape,
    power_of_two,
)

Choice = TypeVar("Choice")

ATTEMPTS = 8
OPTIONAL_PROBABILITY = 0.35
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

# What a bioacoustician would measure first. An evolved formula gives way to one of these that does
# about as well.
PLAIN = (
    "Length(x)",
    "Centroid(Square(x))",
    "MaxPos(Spectrum(x, {frame}))",
    "Centroid(Spectrum(x, {frame}))",
    "Bandwidth(Spectrum(x, {frame}))",
    "Entropy(Spectrum(x, {frame}))",
    "Flatness(Spectrum(x, {frame}))",
    *(
        f"Rolloff(Square(Spectrum(x, {{frame}})), {share})"
        for share in (0.05, 0.25, 0.5, 0.75, 0.95)
    ),
    *(
        f"{summary}({contour}(Spectrogram(x, {{frame}})))"
        for contour in ("MaxPos", "Centroid", "Entropy")
        for summary in ("Mean", "Std", "Slope")
    ),
)
FRAMES_PER_CALL, LONGEST_FRAME = 16, 1024  # of the plain formulas; in samples


@dataclass(frozen=True)
class CallScale:
    """The calls' rate, their median length in samples, and frequencies (Hz) at which they have
    energy.
    """

    rate: int
    samples: int
    frequencies: tuple[float, ...]


class Generator:
    """Every random choice comes from `rng`."""

    def __init__(self, scale: CallScale, rng: np.random.Generator) -> None:
        self.scale = scale
        self.rng = rng

    def pick(self, choices: Sequence[Choice]) -> Choice:
        return choices[int(self.rng.integers(len(choices)))]

    def shape(self, formula: Formula) -> Shape:
        return analyse(formula, self.scale.rate, self.scale.samples).shape

    def formula(self) -> Formula:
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
            formula = self.follow(
                formula, f"{'Transpose? ' * (len(shape) > 1)}crop|curve|pointwise? reducer"
            )
        return formula

    def wrap(self, formula: Formula, operators: Sequence[Operator]) -> Formula:
        """One of the operators applied to the formula; the formula itself if none fits."""
        shape = self.shape(formula)
        unary = [operator for operator in operators if operator.arity == 1]
        fitting = [
            operator
            for operator in unary
            if not operator.on or (shape and shape[-1].kind in operator.on)
        ]
        for _ in range(ATTEMPTS if fitting else 0):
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
        are_limits = len({constant.unit for constant in operator.constants}) == 1
        return tuple(sorted(drawn) if are_limits else drawn)

    def constant(self, constant: Constant, shape: Shape) -> float:
        if constant.usual:
            return self.pick(constant.usual)
        drawn = self._frequency(shape) if constant.unit == "Hz" else self._duration(shape)
        return min(max(drawn, constant.low), constant.high)

    def _frequency(self, shape: Shape) -> float:
        axis = shape[-1]
        top = axis.start + axis.step * axis.size if axis.kind == "frequency" else 0.5 / axis.step
        energetic = [frequency for frequency in self.scale.frequencies if frequency < top]
        if energetic and self.rng.random() < 0.5:
            return rounded(self.pick(energetic))
        return rounded(top * 2 ** -self.rng.uniform(0, 6))

    def _duration(self, shape: Shape) -> float:
        """A power of two of the axis's points, up to half of it, since those make the fastest
        frames.
        """
        axis = shape[-1]
        most = min(max(axis.size // 4, 2), 2**13)
        least = min(SHORTEST_FRAME, power_of_two(most // 8))
        points = 2 ** int(self.rng.integers(least.bit_length() - 1, most.bit_length()))
        return exact_duration(points, axis.step)


def rounded(value: float) -> float:
    """Two significant digits: easy to read, and formulas that agree on a constant share its cached
    result.
    """
    return float(f"{value:.2g}")


def operators_in(step: str) -> list[Operator]:
    wanted = step.split("|")
    return [
        member for member in OPERATORS.values() if member.name in wanted or member.family in wanted
    ]


def exact_duration(points: int, step: float) -> float:
    """The duration with the fewest digits that spans exactly so many points."""
    roundings = (float(f"{points * step:.{digits}g}") for digits in range(1, 17))
    return next(duration for duration in roundings if round(duration / step) == points)


def plain_formulas(scale: CallScale) -> list[Formula]:
    points = min(max(power_of_two(scale.samples // FRAMES_PER_CALL), SHORTEST_FRAME), LONGEST_FRAME)
    return [parse(text.format(frame=exact_duration(points, 1 / scale.rate))) for text in PLAIN]
