"""A formula as one sentence of plain words."""

from torchcrowd.features.formulas.language import Formula, analyse
from torchcrowd.features.formulas.series import Constant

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
