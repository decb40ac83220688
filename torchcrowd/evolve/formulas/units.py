"""The physical unit of a formula's value. Left alone, a search adds seconds to Hz, to pack two features into one."""

from torchcrowd.features.formulas.language import Formula, analyse

AXIS_UNITS = {"time": "s", "lag": "s", "frequency": "Hz", "band": "band"}
POSITIONS = {"Length", "MaxPos", "MinPos", "Centroid", "Bandwidth", "Rolloff", "AttackTime"}
FIXED_UNITS = {
    **dict.fromkeys(["SpectralCentroid", "SpectralSpread", "SpectralRolloff", "Pitch", "PitchPraat"], "Hz"),
    **dict.fromkeys(["Db", "BandShare", "Mfcc"], "dB"),
}
# Each of these gives a quantity of its own kind, comparable only with another of that kind.
OWN_UNITS = {
    *("Sqrt", "Square", "Power", "Log10", "Inverse", "Arcsin", "Tanh", "Multiplication", "Division", "Correlation"),
    *("Variance", "Skewness", "Kurtosis", "Crest", "Flatness", "Entropy", "Slope", "Zcr", "Normalize", "Standardize"),
    *("SpectralSkewness", "SpectralKurtosis", "SpectralFlatness", "Autocorrelation", "Harmonicity"),
}


def unit_of(formula: Formula, rate: int) -> str:
    """Such as `Hz`, `dB` or `Slope(Hz)`."""
    if formula.operator is None:
        return "amplitude"
    name = formula.operator.name
    if name in POSITIONS:
        return AXIS_UNITS[analyse(formula.inputs[0], rate).shape[-1].kind]
    units = [unit_of(child, rate) for child in formula.inputs]
    return f"{name}({', '.join(units)})" if name in OWN_UNITS else FIXED_UNITS.get(name, units[0])


def adds_like_to_like(formula: Formula, rate: int) -> bool:
    sums = (node for node in formula.walk() if node.operator and node.operator.name in ("Addition", "Subtraction"))
    return all(unit_of(node.inputs[0], rate) == unit_of(node.inputs[1], rate) for node in sums)
