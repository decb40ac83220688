"""The formula language again, one clip at a time in NumPy and SciPy: the tests' oracle and the
benchmark's rival.

It shares only the parsed tree with the library.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft, signal, special


class Axis(NamedTuple):
    kind: str
    step: float = 1.0
    start: float = 0.0
    # On the axis that follows the clip: its length were the clip padded to a power of two.
    room: int | None = None


class Value(NamedTuple):
    data: np.ndarray
    axes: tuple[Axis, ...]

    @property
    def n(self):
        return self.data.shape[-1]

    @property
    def step(self):
        return self.axes[-1].step

    @property
    def where(self):
        return self.axes[-1].start + self.step * np.arange(self.n)

    @property
    def fft_size(self):
        return padded(self.axes[-1].room or self.n)

    def along(self, data, *last):
        return Value(data, (*self.axes[:-1], *last))

    def points(self, seconds):
        return max(1, round(seconds / self.step))


def padded(size):
    return max(2, 2 ** math.ceil(math.log2(size)))


def decibels(data):
    return 20 * np.log10(np.maximum(np.abs(data), 1e-10))


def shares(data):
    return np.abs(data) / np.abs(data).sum(-1, keepdims=True)


def centred(data):
    return data - data.mean(-1, keepdims=True)


def standard_moment(data, order):
    deviation = centred(data)
    squares = deviation * deviation
    return (squares * (deviation if order == 3 else squares)).mean(-1) / squares.mean(-1) ** (
        order / 2
    )


def position_moment(v, order):
    weight = shares(v.data)
    offset = v.where - (weight @ v.where)[..., None]
    return (weight * np.abs(offset) ** order * np.sign(offset) ** (order % 2)).sum(-1)


def first_position(v, level, threshold):
    found = (level >= threshold) & (level > 0)
    return np.where(found.any(-1), v.where[found.argmax(-1)], np.nan)


def rolloff(v, share):
    running = np.abs(v.data).cumsum(-1)
    return first_position(v, running, share * running[..., -1:])


def peak_position(v, sign):
    return np.where(np.isnan(v.data).any(-1), np.nan, v.where[(sign * v.data).argmax(-1)])


def flatness(data):
    return np.exp(np.log(np.abs(data)).mean(-1)) / np.abs(data).mean(-1)


def smooth(v, radius):
    box = np.ones(2 * radius + 1)
    total = np.lib.stride_tricks.sliding_window_view(pad(v.data, radius, radius), len(box), -1).sum(
        -1
    )
    return total / np.convolve(np.ones(v.n), box)[radius:-radius]


def pad(data, before, after):
    return np.pad(data, [(0, 0)] * (data.ndim - 1) + [(before, after)])


def crop(v, first, stop):
    axis = v.axes[-1]
    return v.along(
        v.data[..., first:stop],
        axis._replace(start=v.where[first] if axis.kind == "frequency" else 0),
    )


def part(v, begin, end):
    first = min(math.floor(round(v.n * begin, 6)), v.n - 1)
    return crop(v, first, max(math.floor(round(v.n * end, 6)), first + 1))


def band(v, low, high):
    first, last = (
        int(np.clip(round((edge - v.axes[-1].start) / v.step), 0, v.n - 1)) for edge in (low, high)
    )
    return crop(v, first, last + 1)


def frames(v, size, overlap):
    hop, room = max(1, round(size * (1 - overlap))), v.axes[-1].room
    data = v.data if v.n >= size else pad(v.data, 0, size - v.n)
    outer = Axis("time", v.step * hop, room=room and max(room - size, 0) // hop + 1)
    return v.along(
        np.lib.stride_tricks.sliding_window_view(data, size, -1)[..., ::hop, :],
        outer,
        Axis("time", v.step),
    )


def spectrum(v):
    return v.along(
        np.abs(fft.rfft(v.data, v.fft_size)), Axis("frequency", 1 / (v.fft_size * v.step))
    )


def spectrogram(v, seconds):
    cut = frames(v, v.points(seconds), 0.5)
    return spectrum(Value(cut.data * np.hanning(cut.n).astype(cut.data.dtype), cut.axes))


def welch(v, seconds):
    full = spectrogram(v, seconds)
    return v.along(np.sqrt(np.square(full.data).mean(-2)), full.axes[-1])


@lru_cache(maxsize=256)
def filter_kernel(rate, low, high, narrowest):
    taps = 2 * math.ceil(4 * rate / narrowest - 1e-9) + 1
    edges = [edge for edge in (low, high) if 0 < edge < rate / 2 * (1 - 1e-9)]
    return signal.firwin(taps, edges, pass_zero=bool(low == 0), scale=False, fs=rate)


def filtered(v, low, high, narrowest):
    kernel = filter_kernel(1 / v.step, low, high, narrowest).astype(v.data.dtype)
    return signal.fftconvolve(
        v.data, kernel.reshape([1] * (v.data.ndim - 1) + [-1]), "same", axes=-1
    )


def bank(v, edges):
    signals = [
        filtered(v, edges[k], edges[k + 1], np.diff(edges).min()) for k in range(len(edges) - 1)
    ]
    return v.along(np.stack(signals, -2), Axis("band"), v.axes[-1])


def mels(top, count):
    return 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + top / 700), count) / 2595) - 1)


@lru_cache(maxsize=256)
def triangle_weights(edges, axis, bins):
    where = axis.start + axis.step * np.arange(bins)
    sides, centres = np.maximum(np.diff(edges), axis.step), np.maximum(edges[1:-1], axis.start)
    rows = [
        np.interp(where, [c - sides[k], c, c + sides[k + 1]], [0, 1, 0])
        for k, c in enumerate(centres)
    ]
    return shares(np.array(rows)).T


def triangles(v, edges):
    return v.along(
        v.data @ triangle_weights(tuple(edges), v.axes[-1], v.n).astype(v.data.dtype), Axis("band")
    )


def mel_bands(v, count):
    return triangles(v, mels(v.where[-1], count + 2))


def autocorrelation(v, lags):
    size = fft.next_fast_len(v.n + lags, real=True)
    products = fft.irfft(np.abs(fft.rfft(centred(v.data), size)) ** 2, size)[..., :lags]
    return products / products[..., :1]


def period(v, low, high):
    """(frequency, height) on the last axis."""
    shortest, longest = v.points(1 / high), v.points(1 / low)
    curve = autocorrelation(v, longest + 2)
    left, middle, right = (
        curve[..., shortest + shift : longest + 1 + shift] for shift in (-1, 0, 1)
    )
    heights = np.where((middle > left) & (middle >= right) & (middle > 0.05), middle, 0)
    best = (heights >= 0.9 * heights.max(-1, keepdims=True)).argmax(-1)[..., None]
    a, b, c = (np.take_along_axis(side, best, -1)[..., 0] for side in (left, heights, right))
    lag = shortest + best[..., 0] + 0.5 * (a - c) / (a - 2 * b + c)
    return np.where(b > 0, 1 / (lag * v.step), 0), b


def pitch_contour(v, low, high):
    cut = frames(v, math.ceil(3 / (low * v.step) - 1e-9), 0.5)
    return cut.along(period(cut, low, high)[0])


SAME_TYPE = {
    "Abs": lambda v: np.abs(v.data),
    "Rectify": lambda v: np.maximum(v.data, 0),
    "Sqrt": lambda v: np.sqrt(np.abs(v.data)),
    "Square": lambda v: np.square(v.data),
    "Power": lambda v, exponent: np.abs(v.data) ** exponent,
    "Log10": lambda v: decibels(v.data) / 20,
    "Db": lambda v: decibels(v.data),
    "Inverse": lambda v: 1 / v.data,
    "Arcsin": lambda v: np.arcsin(np.clip(v.data, -1, 1)),
    "Tanh": lambda v: np.tanh(v.data),
    "Addition": lambda a, b: a.data + b.data,
    "Subtraction": lambda a, b: a.data - b.data,
    "Multiplication": lambda a, b: a.data * b.data,
    "Division": lambda a, b: a.data / b.data,
    "Normalize": lambda v: v.data / np.abs(v.data).max(-1, keepdims=True),
    "VMeanNormalization": lambda v: centred(v.data),
    "Standardize": lambda v: centred(v.data) / v.data.std(-1, keepdims=True),
    "Integration": lambda v: v.data.cumsum(-1),
    "Differentiation": lambda v: np.diff(v.data, prepend=v.data[..., :1]),
    "Smooth": smooth,
    "Hann": lambda v: v.data * np.hanning(v.n),
    "Hamming": lambda v: v.data * np.hamming(v.n),
    "Blackman": lambda v: v.data * np.blackman(v.n),
    "Bartlett": lambda v: v.data * np.bartlett(v.n),
    "LpFilter": lambda v, cutoff: filtered(v, 0, cutoff, cutoff),
    "HpFilter": lambda v, cutoff: filtered(v, cutoff, np.inf, cutoff),
    "BpFilter": lambda v, low, high: filtered(v, low, high, min(low, high - low)),
    "Envelope": lambda v: np.abs(signal.hilbert(v.data, v.fft_size))[..., : v.n],
}

REDUCERS = {
    "Correlation": lambda a, b: (
        (centred(a.data) * centred(b.data)).mean(-1) / (a.data.std(-1) * b.data.std(-1))
    ),
    "Sum": lambda v: v.data.sum(-1),
    "Mean": lambda v: v.data.mean(-1),
    "Norm": lambda v: np.linalg.norm(v.data, axis=-1),
    "Rms": lambda v: np.sqrt(np.square(v.data).mean(-1)),
    "Min": lambda v: v.data.min(-1),
    "Max": lambda v: v.data.max(-1),
    "Range": lambda v: np.ptp(v.data, -1),
    "Crest": lambda v: np.abs(v.data).max(-1) / np.sqrt(np.square(v.data).mean(-1)),
    "Variance": lambda v: v.data.var(-1),
    "Std": lambda v: v.data.std(-1),
    "Skewness": lambda v: standard_moment(v.data, 3),
    "Kurtosis": lambda v: standard_moment(v.data, 4) - 3,
    "Median": lambda v: np.median(v.data, -1),
    "Percentile": lambda v, share: np.quantile(v.data, share, axis=-1),
    "Iqr": lambda v: np.diff(np.quantile(v.data, [0.25, 0.75], axis=-1), axis=0)[0],
    "Flatness": lambda v: flatness(v.data),
    "Entropy": lambda v: special.entr(shares(v.data)).sum(-1),
    "Nth": lambda v, index: v.data[..., min(index, v.n - 1)],
    "Length": lambda v: np.full(v.data.shape[:-1], v.n * v.step),
    "MaxPos": lambda v: peak_position(v, 1),
    "MinPos": lambda v: peak_position(v, -1),
    "Centroid": lambda v: shares(v.data) @ v.where,
    "Bandwidth": lambda v: np.sqrt(position_moment(v, 2)),
    "Rolloff": rolloff,
    "AttackTime": lambda v, share: first_position(
        v, np.abs(v.data), share * np.abs(v.data).max(-1, keepdims=True)
    ),
    "Slope": lambda v: v.data @ centred(v.where) / np.square(centred(v.where)).sum(),
    "Zcr": lambda v: np.diff(v.data < 0).sum(-1) / (v.n * v.step),
    "Cosine": lambda v, order: (
        v.data * np.cos(np.pi * order * (2 * np.arange(v.n) + 1) / (2 * v.n))
    ).mean(-1),
    "BandShare": lambda v, *edges: decibels(
        np.sqrt(np.square(band(v, *edges).data).sum(-1) / np.square(v.data).sum(-1))
    ),
    "SpectralCentroid": lambda v: REDUCERS["Centroid"](spectrum(v)),
    "SpectralSpread": lambda v: np.sqrt(position_moment(spectrum(v), 2)),
    "SpectralSkewness": lambda v: (
        position_moment(s := spectrum(v), 3) / position_moment(s, 2) ** 1.5
    ),
    "SpectralKurtosis": lambda v: position_moment(s := spectrum(v), 4) / position_moment(s, 2) ** 2,
    "SpectralFlatness": lambda v: flatness(spectrum(v).data),
    "SpectralRolloff": lambda v, share: rolloff(spectrum(v), share),
    "Pitch": lambda v, low, high: period(v, low, high)[0],
    "Harmonicity": lambda v, low, high: period(v, low, high)[1],
}

NEW_TYPE = {
    "Part": part,
    "Head": lambda v, seconds: crop(v, 0, v.points(seconds)),
    "Tail": lambda v, seconds: crop(v, max(0, v.n - v.points(seconds)), v.n),
    "Band": band,
    "SplitOverlap": frames,
    "Split": lambda v, seconds: frames(v, v.points(seconds), 0),
    "Transpose": lambda v: Value(v.data.swapaxes(-1, -2), (*v.axes[:-2], v.axes[-1], v.axes[-2])),
    "FilterBank": lambda v, count: bank(v, np.linspace(0, 0.5 / v.step, count + 1)),
    "MelFilterBank": lambda v, count: bank(v, mels(0.5 / v.step, count + 1)),
    "Fft": spectrum,
    "Spectrogram": spectrogram,
    "Spectrum": welch,
    "MelBands": mel_bands,
    "LinearBands": lambda v, count: triangles(v, np.linspace(v.where[0], v.where[-1], count + 2)),
    "Mfcc": lambda v, terms: v.along(
        fft.dct(decibels(mel_bands(v, 26).data), norm="ortho")[..., :terms], Axis("band")
    ),
    "Autocorrelation": lambda v, longest: v.along(
        autocorrelation(v, v.points(longest) + 1), Axis("lag", v.step)
    ),
    "PitchPraat": pitch_contour,
}


def value_of(formula, samples, rate):
    if formula.operator is None:
        return Value(samples, (Axis("time", 1 / rate, room=padded(len(samples))),))
    name, inputs = (
        formula.operator.name,
        [value_of(child, samples, rate) for child in formula.inputs],
    )
    if name in SAME_TYPE:
        return Value(SAME_TYPE[name](*inputs, *formula.constants), inputs[0].axes)
    if name in REDUCERS:
        return inputs[0].along(REDUCERS[name](*inputs, *formula.constants))
    return NEW_TYPE[name](*inputs, *formula.constants)


def evaluate_by_clip(formulas, signals, rate):
    """[formulas, clips]."""
    with np.errstate(all="ignore"):
        return np.array(
            [[value_of(formula, samples, rate).data for samples in signals] for formula in formulas]
        )
