"""Rewriting formulas into shorter ones with the same value."""

from dataclasses import replace

from torchcrowd.features.formulas.language import Formula
from torchcrowd.features.formulas.operators.catalogue import OPERATORS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


NEVER_NEGATIVE = _names(
    "Abs Rectify Sqrt Square Power Fft Spectrum Spectrogram Envelope Norm Rms Range Crest Variance Std Iqr Flatness "
    "Entropy Length MaxPos MinPos Centroid Bandwidth Rolloff AttackTime Zcr Pitch PitchPraat Harmonicity "
    "SpectralCentroid SpectralSpread SpectralKurtosis SpectralFlatness SpectralRolloff"
)
KEEPS_SIGN = _names(
    "Arcsin Tanh Normalize Integration Smooth Part Head Tail Band Split SplitOverlap Transpose MelBands LinearBands "
    "Sum Mean Min Max Median Percentile Nth"
)
IGNORES_SIGN = _names(
    "Abs Sqrt Square Power Log10 Db Norm Rms Crest Flatness Entropy Centroid Bandwidth Rolloff AttackTime BandShare"
)
IGNORES_SCALE = _names(
    "Normalize Standardize Crest Skewness Kurtosis Flatness Entropy MaxPos MinPos Centroid Bandwidth Rolloff "
    "AttackTime Zcr BandShare Autocorrelation Pitch PitchPraat Harmonicity SpectralCentroid SpectralSpread "
    "SpectralSkewness SpectralKurtosis SpectralFlatness SpectralRolloff"
)
IGNORES_OFFSET = _names(
    "VMeanNormalization Standardize Differentiation Range Variance Std Skewness Kurtosis Iqr Slope MaxPos MinPos "
    "Autocorrelation Pitch Harmonicity"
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


def simplify(formula: Formula) -> Formula:
    """Drop operators that have no effect, and merge those that have one name."""
    if formula.operator is None:
        return formula
    formula = replace(formula, inputs=tuple(map(simplify, formula.inputs)))
    inner = formula.inputs[0]
    if inner.operator is None:
        return formula
    outer_name, inner_name = formula.operator.name, inner.operator.name  # type: ignore[union-attr]
    if outer_name in ("Abs", "Rectify") and _never_negative(inner):
        return inner
    if (outer_name, inner_name) in CANCELLING:
        return inner.inputs[0]
    if merged := MERGED.get((outer_name, inner_name)):
        return simplify(Formula(OPERATORS[merged], inner.inputs))
    ignores_values = outer_name == "Length" and inner.operator.family in ("pointwise", "curve", "window", "filter")
    if ignores_values or outer_name in IGNORED_BY.get(inner_name, ()):
        return simplify(replace(formula, inputs=inner.inputs))
    return formula


def _never_negative(formula: Formula) -> bool:
    name = formula.operator.name if formula.operator else ""
    return name in NEVER_NEGATIVE or (name in KEEPS_SIGN and _never_negative(formula.inputs[0]))
