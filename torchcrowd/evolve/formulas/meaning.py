"""What a formula means: its unit, how it depends on level, and a sentence of plain words."""

import math
from functools import lru_cache
from typing import NamedTuple

from torchcrowd.features.formulas.language import Formula, analyse
from torchcrowd.features.formulas.series import Constant

Unit = dict[str, float]
"""Symbols with their exponents; empty for a pure number."""

# What `{along}`, `{position}` and `{point}` stand for, by the kind of axis that the operator acts
# on.
AXIS_WORDS = {
    "time": {"along": "over time", "position": "time", "point": "time step"},
    "frequency": {"along": "across frequency", "position": "frequency", "point": "frequency bin"},
    "lag": {"along": "across lags", "position": "lag", "point": "lag"},
    "band": {"along": "across bands", "position": "band number", "point": "band"},
}

# `{v}` and `{w}` are the inputs; the other names are the operator's constants.
PHRASES = {
    "Abs": "the magnitude of {v}",
    "Rectify": "the positive part of {v}",
    "Sqrt": "the square root of {v}",
    "Square": "the square of {v}",
    "Power": "the power {exponent} of {v}",
    "Log10": "the logarithm of {v}",
    "Db": "the level in dB of {v}",
    "Inverse": "one over {v}",
    "Arcsin": "the inverse sine of {v}",
    "Tanh": "a softly limited copy of {v}",
    "Addition": "the sum of [{v}] and [{w}]",
    "Subtraction": "the difference between [{v}] and [{w}]",
    "Multiplication": "the product of [{v}] and [{w}]",
    "Division": "the ratio of [{v}] to [{w}]",
    "Correlation": "the correlation {along} of [{v}] with [{w}]",
    "Normalize": "the size, relative to its peak {along}, of {v}",
    "VMeanNormalization": "the departure from its mean {along} of {v}",
    "Standardize": "the z-score {along} of {v}",
    "Integration": "the running sum {along} of {v}",
    "Differentiation": "the change from one {point} to the next of {v}",
    "Smooth": "the moving average {along} of {v}",
    **dict.fromkeys(
        ["Hann", "Hamming", "Blackman", "Bartlett"], "a copy, faded at both ends {along}, of {v}"
    ),
    "Part": "the stretch from {begin} to {end} {along} of {v}",
    "Head": "the first {duration} of {v}",
    "Tail": "the last {duration} of {v}",
    "Band": "the {low} to {high} band of {v}",
    "LpFilter": "the part below {cutoff} of {v}",
    "HpFilter": "the part above {cutoff} of {v}",
    "BpFilter": "the {low} to {high} band of {v}",
    "Envelope": "the envelope of {v}",
    "SplitOverlap": "each {size}-point frame of {v}",
    "Split": "each {frame} frame of {v}",
    "Transpose": "{v}",  # the next phrase names its own axis
    "FilterBank": "each of {bands} equal bands of {v}",
    "MelFilterBank": "each of {bands} mel bands of {v}",
    "Fft": "the spectrum of {v}",
    "Spectrogram": "the spectrogram ({frame} frames) of {v}",
    "Spectrum": "the mean spectrum ({frame} frames) of {v}",
    "Autocorrelation": "the autocorrelation, up to {longest}, of {v}",
    "PitchPraat": "the pitch contour ({low} to {high}; 0 where unpitched) of {v}",
    "MelBands": "{bands} mel bands of {v}",
    "LinearBands": "{bands} equal bands of {v}",
    "Mfcc": "the first {terms} MFCCs of {v}",
    "Sum": "the sum {along} of {v}",
    "Mean": "the mean {along} of {v}",
    "Norm": "the root of the summed squares {along} of {v}",
    "Rms": "the RMS {along} of {v}",
    "Min": "the lowest value {along} of {v}",
    "Max": "the highest value {along} of {v}",
    "Range": "the range {along} of {v}",
    "Crest": "the ratio of peak to RMS {along} of {v}",
    "Variance": "the variance {along} of {v}",
    "Std": "the standard deviation {along} of {v}",
    "Skewness": "the skewness {along} of {v}",
    "Kurtosis": "the spikiness (kurtosis) {along} of {v}",
    "Median": "the median {along} of {v}",
    "Percentile": "the {share} quantile {along} of {v}",
    "Iqr": "the interquartile range {along} of {v}",
    "Flatness": "the flatness {along} of {v}",
    "Entropy": "the evenness (entropy) {along} of {v}",
    "Nth": "the value at {point} {index}, counted from 0, of {v}",
    "Length": "the extent {along} of {v}",
    "MaxPos": "the peak {position} of {v}",
    "MinPos": "the {position} of the lowest point of {v}",
    "Centroid": "the mean {position} of {v}",
    "Bandwidth": "the spread in {position} of {v}",
    "Rolloff": "the {position} that marks off the first {share} of {v}",
    "AttackTime": "the time to reach {share} of the peak of {v}",
    "Slope": "the slope {along} of {v}",
    "Zcr": "the rate of zero crossings {along} of {v}",
    "Cosine": "the ripple of {order} half-cycles {along} of {v}",
    "BandShare": "the share of energy from {low} to {high} in {v}",
    "SpectralCentroid": "the mean frequency of {v}",
    "SpectralSpread": "the spread in frequency of {v}",
    "SpectralSkewness": "the lean towards low frequencies (spectral skewness) of {v}",
    "SpectralKurtosis": "the peakedness in frequency (spectral kurtosis) of {v}",
    "SpectralFlatness": "the noisiness (spectral flatness) of {v}",
    "SpectralRolloff": "the frequency below which lies {share} of the spectrum of {v}",
    "Pitch": "the pitch ({low} to {high}; 0 if none) of {v}",
    "Harmonicity": "the tonality (at pitches of {low} to {high}) of {v}",
}
IN_TIME = {"Length": "the duration of {v}", "Part": "the stretch from {begin} to {end} of {v}"}
LOW_COSINES = {1: "the fall {along} of {v}", 2: "the dip in the middle, {along}, of {v}"}


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


IGNORES_SCALE = names(
    "Normalize Standardize Crest Skewness Kurtosis Flatness Entropy MaxPos MinPos Centroid "
    "Bandwidth Rolloff AttackTime Zcr BandShare Autocorrelation Pitch PitchPraat Harmonicity "
    "SpectralCentroid SpectralSpread SpectralSkewness SpectralKurtosis SpectralFlatness "
    "SpectralRolloff"
)
IGNORES_OFFSET = names(
    "VMeanNormalization Standardize Differentiation Range Variance Std Skewness Kurtosis Iqr "
    "Slope MaxPos MinPos Autocorrelation Pitch Harmonicity"
)
KEEPS_OFFSET = names(
    "Mean Median Percentile Min Max Nth Smooth Part Head Tail Band Transpose MelBands LinearBands"
)
EXPONENTS = {"Sqrt": 0.5, "Square": 2.0, "Variance": 2.0, "Inverse": -1.0}
LOGARITHMS = {"Log10": 1.0, "Db": 20.0}
LIMITERS = names("Arcsin Tanh")

AXIS_UNITS = {"time": "s", "lag": "s", "frequency": "Hz", "band": "band"}
POSITIONS = names("Length MaxPos MinPos Centroid Bandwidth Rolloff AttackTime")
FIXED_UNITS = {
    **dict.fromkeys(
        ["SpectralCentroid", "SpectralSpread", "SpectralRolloff", "Pitch", "PitchPraat"], "Hz"
    ),
    **dict.fromkeys(["Db", "BandShare", "Mfcc"], "dB"),
    "Entropy": "nats",
    "Log10": "decades",
}
# On a measurement, such as a contour in Hz, these give a value that is no longer in the
# measurement's unit.
REWEIGHTS = LIMITERS | names(
    "Hann Hamming Blackman Bartlett LpFilter HpFilter BpFilter Envelope Integration Sum Norm Fft "
    "Spectrum Spectrogram"
)
# These take their input as weights. A contour's are all about equal, so they would measure its
# length.
NEEDS_WEIGHTS = names("Centroid Bandwidth Rolloff Entropy")
GROWS_WITH_LENGTH = names("Sum Norm Entropy")
MEASURES = (IGNORES_SCALE | {*LOGARITHMS, "Length", "Mfcc", "Correlation"}) - names(
    "Normalize Autocorrelation"
)


class Level(NamedTuple):
    """A gain g turns a value v into `g**power * v + offset * log10(g)`.

    At most one of the two is not 0.
    """

    power: float = 0.0
    offset: float = 0.0


UNMOVED = Level()
TANGLED = Level(math.nan, math.nan)  # it depends on level in some other way


def ignores_level(formula: Formula) -> bool:
    """Whether the value is the same at any gain, but for a logarithm's floor and tiny axes."""
    return _level(formula) == UNMOVED


def unit_of(formula: Formula, rate: int) -> str:
    """Such as `Hz`, `dB/s` or `Hamming(Hz)`; empty for a pure number."""
    return _spelled(_unit(formula, rate))


def adds_like_to_like(formula: Formula, rate: int) -> bool:
    sums = (node for node in formula.walk() if node.name in ("Addition", "Subtraction"))
    return all(_unit(node.inputs[0], rate) == _unit(node.inputs[1], rate) for node in sums)


def keeps_units(formula: Formula, rate: int) -> bool:
    """Whether every step gives a quantity that has a name, and none a duration in disguise."""
    return all(_step_keeps_units(node, rate) for node in formula.walk() if node.inputs)


def _step_keeps_units(node: Formula, rate: int) -> bool:
    name, inner = node.name, node.inputs[0]
    if name in LIMITERS or (name in REWEIGHTS | NEEDS_WEIGHTS and _is_measurement(inner)):
        return False
    if name in GROWS_WITH_LENGTH:
        return not any(axis.ragged for axis in analyse(inner, rate).shape[-1:])
    if name in ("Multiplication", "Division"):
        first, second = (_unit(child, rate) for child in node.inputs)
        symbols = {*first, *second}
        return first == second or symbols <= {"amplitude", "Hz", "s"}
    return True


def _is_measurement(formula: Formula) -> bool:
    """As against an amplitude of some kind."""
    return any(node.name in MEASURES for node in formula.walk())


def _exponent(formula: Formula) -> float:
    return formula.constants[0] if formula.name == "Power" else EXPONENTS.get(formula.name, 1.0)


@lru_cache(maxsize=2**12)
def _level(formula: Formula) -> Level:
    if formula.operator is None:
        return Level(power=1)
    name, inputs = formula.name, [_level(child) for child in formula.inputs]
    if name == "Length" or all(level == UNMOVED for level in inputs):
        return UNMOVED
    if any(level is TANGLED for level in inputs):
        return TANGLED
    if len(inputs) == 2:
        return _level_of_pair(name, *inputs)
    (level,) = inputs
    if level.offset:
        if name in IGNORES_OFFSET or name == "Cosine":
            return UNMOVED
        return level if name in KEEPS_OFFSET else TANGLED
    if name in IGNORES_SCALE:
        return UNMOVED
    if name in LOGARITHMS:
        return Level(offset=level.power * LOGARITHMS[name])
    if name in LIMITERS or name == "Mfcc":
        return TANGLED
    return Level(power=level.power * _exponent(formula))


def _level_of_pair(name: str, first: Level, second: Level) -> Level:
    if name == "Correlation":
        return UNMOVED
    sign = -1 if name in ("Subtraction", "Division") else 1
    if name in ("Addition", "Subtraction"):
        if first.power == second.power:
            return Level(first.power, first.offset + sign * second.offset)
    elif not first.offset and not second.offset:
        return Level(power=first.power + sign * second.power)
    return TANGLED


@lru_cache(maxsize=2**12)
def _unit(formula: Formula, rate: int) -> Unit:
    if formula.operator is None:
        return {"amplitude": 1}
    name, inner = formula.name, formula.inputs[0]
    if name in FIXED_UNITS:
        return {FIXED_UNITS[name]: 1}
    unit = _unit(inner, rate)
    if name in POSITIONS or name in ("Slope", "Zcr"):
        axis: Unit = {AXIS_UNITS[analyse(inner, rate).shape[-1].kind]: 1}
        if name in POSITIONS:
            return axis
        return _product(unit if name == "Slope" else {}, axis, -1)
    if name in IGNORES_SCALE or name == "Correlation":
        return {}
    if name in ("Multiplication", "Division"):
        return _product(unit, _unit(formula.inputs[1], rate), -1 if name == "Division" else 1)
    if unit and (name in LIMITERS or (name in REWEIGHTS and _is_measurement(inner))):
        return {f"{name}({_spelled(unit)})": 1}
    return _product({}, unit, _exponent(formula))


def _product(first: Unit, second: Unit, exponent: float) -> Unit:
    """`first` times `second` to the `exponent`."""
    powers = {key: first.get(key, 0) + exponent * second.get(key, 0) for key in first | second}
    return {symbol: power for symbol, power in powers.items() if power}


def _spelled(unit: Unit) -> str:
    def raised(symbol: str) -> str:
        power = abs(unit[symbol])
        return symbol if power == 1 else f"{symbol}^{power:g}"

    above = " ".join(raised(symbol) for symbol in sorted(unit) if unit[symbol] > 0)
    below = [raised(symbol) for symbol in sorted(unit) if unit[symbol] < 0]
    return "/".join([above or "1", *below]) if below else above


def in_words(formula: Formula, rate: int) -> str:
    phrase = _phrase(formula, rate)
    return f"{phrase[0].upper()}{phrase[1:]}."


def _phrase(formula: Formula, rate: int) -> str:
    if formula.operator is None:
        return "the call"
    shape = analyse(formula.inputs[0], rate).shape
    words = dict(AXIS_WORDS[shape[-1].kind]) if shape else {}
    words |= {key: _phrase(child, rate) for key, child in zip("vw", formula.inputs, strict=False)}
    for constant, value in zip(formula.operator.constants, formula.constants, strict=True):
        words[constant.name] = _amount(value, constant)
    template = PHRASES[formula.name]
    if formula.name == "Cosine":
        template = LOW_COSINES.get(int(formula.constants[0]), template)
    if formula.name in IN_TIME and shape[-1].kind == "time":
        template = IN_TIME[formula.name]
    return template.format(**words)


def _amount(value: float, constant: Constant) -> str:
    if constant.unit == "Hz":
        return f"{value / 1000:g} kHz" if value >= 1000 else f"{value:g} Hz"
    if constant.unit == "seconds":
        return f"{value:.3g} s" if value >= 1 else f"{value * 1000:.3g} ms"
    return f"{value:.0%}" if constant.unit == "fraction" else f"{value:g}"
