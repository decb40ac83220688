"""Operators on spectra, and those that find a period."""

import math

import numpy as np
import torch
from torch import Tensor

from torchcrowd.features.formulas import statistics
from torchcrowd.features.formulas.curves import (
    MAX_FRAME,
    band,
    below_nyquist,
    decibels,
    division,
    fast_size,
    framed_shape,
    hann,
    mel_edges,
    split_overlap,
    swapped_shape,
)
from torchcrowd.features.formulas.series import (
    FREQUENCY,
    TIME,
    Axis,
    FormulaError,
    Operator,
    Series,
    Shape,
    count,
    hertz,
    operator,
    points_in,
    power_of_two,
    reducer,
    seconds,
)
from torchcrowd.features.ragged import first_greatest, magnitude

FFT_COST = 5
MFCC_BANDS = 26

_BANDS = count("bands", 2, 128, (4, 6, 8, 12, 16, 24, 32))

PERIODS_PER_FRAME = 3
WEAKEST_PEAK = 0.05  # lower peaks are noise or rounding error, not a period
# A multiple of the period may fall nearer a sample, and so peak a little higher.
NEARLY_HIGHEST = 0.9

_PITCH_RANGE = (hertz("low", default=75), hertz("high", default=600))  # Praat's defaults


def _spectrum_shape(shape: Shape) -> Shape:
    axis, size = shape[-1], power_of_two(shape[-1].size)
    bins = Axis("frequency", size // 2 + 1, 1 / (size * axis.step), origin=axis.then("fft"))
    return (*shape[:-1], bins)


@operator("Fft", "spectrum", on=TIME, rule=_spectrum_shape, cost=FFT_COST)
def fft(v: Series) -> Tensor:
    """Magnitude spectrum, after padding with zeros to a power of two."""
    return magnitude(torch.fft.rfft(v.filled(), power_of_two(v.axis.size)))


def _spectrogram_shape(shape: Shape, duration: float) -> Shape:
    return _spectrum_shape(framed_shape(shape, points_in(duration, shape[-1]), 0.5))


@operator(
    "Spectrogram", "spectrum", seconds("frame"), on=TIME, rule=_spectrogram_shape, cost=2 * FFT_COST
)
def spectrogram(v: Series, duration: float) -> Series:
    """`Fft` of half-overlapping Hann frames: time x frequency."""
    return fft(hann(split_overlap(v, points_in(duration, v.axis), 0.5)))


def _welch_shape(shape: Shape, duration: float) -> Shape:
    return (*shape[:-1], _spectrogram_shape(shape, duration)[-1])


@operator(
    "Spectrum", "spectrum", seconds("frame"), on=TIME, rule=_welch_shape, cost=2 * FFT_COST + 2
)
def average_spectrum(v: Series, duration: float) -> Tensor:
    """Root mean square of `Spectrogram` over time (Welch's method): a smooth spectrum."""
    frames = spectrogram(v, duration)
    powers = Series(frames.values.mT.square(), swapped_shape(frames.shape), frames.extent)
    return powers.average()[..., 0].sqrt_()


def _banded_shape(shape: Shape, bands: int) -> Shape:
    return (*shape[:-1], Axis("band", bands))


def _pool(v: Series, edges: list[float]) -> Tensor:
    """Weighted mean under triangles with these corners (Hz).

    Each side is at least a bin wide, so none is empty.
    """
    corners = v.values.new_tensor(edges)
    centre = corners[1:-1].clamp(min=v.axis.start)
    sides = corners.diff().clamp(min=v.axis.step)
    offset = v.positions[:, None] - centre
    weights = (1 + torch.minimum(offset / sides[:-1], -offset / sides[1:])).clamp_(min=0)
    return v.values @ (weights / weights.sum(0))


@operator("MelBands", "bands", _BANDS, on=FREQUENCY, rule=_banded_shape, cost=2)
def mel_bands(v: Series, bands: int) -> Tensor:
    """Means under triangles that are evenly spaced in mels, from 0 Hz to the last bin."""
    return _pool(v, mel_edges(v.axis.top, bands + 2))


@operator("LinearBands", "bands", _BANDS, on=FREQUENCY, rule=_banded_shape, cost=2)
def linear_bands(v: Series, bands: int) -> Tensor:
    """Means under triangles that are evenly spaced from the first bin to the last."""
    return _pool(v, np.linspace(v.axis.start, v.axis.top, bands + 2).tolist())


@operator(
    "Mfcc",
    "bands",
    count("terms", 2, MFCC_BANDS, (4, 8, 13)),
    on=FREQUENCY,
    rule=_banded_shape,
    cost=3,
)
def mfcc(v: Series, terms: int) -> Tensor:
    """The first terms of the orthonormal DCT-II of `Db(MelBands(v, 26))`."""
    levels = decibels(mel_bands(v, MFCC_BANDS))
    basis = torch.cos((levels.index[:, None] + 0.5) * levels.index[:terms] * (math.pi / MFCC_BANDS))
    return levels.values @ (basis / torch.linalg.vector_norm(basis, dim=0))


@reducer("BandShare", hertz("low"), hertz("high"), on=FREQUENCY, cost=2)
def band_share(v: Series, low: float, high: float) -> Series:
    """The part of the spectrum's energy that lies in `Band(v, low, high)`, in dB."""
    return decibels(division(statistics.norm(band(v, low, high)), statistics.norm(v)))


def _of_spectrum(name: str, statistic: Operator, cost: float) -> Operator:
    """Shorthand for `statistic(Fft(v))`. Its `cost` is on top of the transform's."""
    declare = reducer(name, *statistic.constants, on=TIME, cost=FFT_COST + cost)
    return declare(lambda v, *constants: statistic(fft(v), *constants))


spectral_centroid = _of_spectrum("SpectralCentroid", statistics.centroid, cost=1)
spectral_spread = _of_spectrum("SpectralSpread", statistics.bandwidth, cost=3)


@reducer("SpectralSkewness", on=TIME, cost=FFT_COST + 4)
def spectral_skewness(v: Series) -> Tensor:
    """Skewness of frequency, weighted by `Fft(v)`."""
    second, third = statistics.weighted_moments(fft(v), 2, 3)
    return third / second**1.5


@reducer("SpectralKurtosis", on=TIME, cost=FFT_COST + 4)
def spectral_kurtosis(v: Series) -> Tensor:
    """Kurtosis of frequency, weighted by `Fft(v)`; 3 for a bell curve."""
    second, fourth = statistics.weighted_moments(fft(v), 2, 4)
    return fourth / second.square()


spectral_flatness = _of_spectrum("SpectralFlatness", statistics.flatness, cost=2)
spectral_rolloff = _of_spectrum("SpectralRolloff", statistics.rolloff, cost=3)


def _lags(longest: float, axis: Axis) -> int:
    lags = points_in(longest, axis) + 1
    if lags > MAX_FRAME:
        raise FormulaError(f"would need {lags} lags; the limit is {MAX_FRAME}")
    return lags


def _correlate(v: Series, lags: int) -> Tensor:
    """Autocorrelation of the centred values at lags 0 to `lags - 1`, over that at lag 0."""
    size = fast_size(v.width + lags)
    spectrum = torch.fft.rfft(v.centred(), size)
    products = torch.fft.irfft(spectrum * spectrum.conj(), size)[..., :lags]
    return products / products[..., :1]


def _lag_shape(shape: Shape, longest: float) -> Shape:
    return (*shape[:-1], Axis("lag", _lags(longest, shape[-1]), shape[-1].step))


@operator("Autocorrelation", "spectrum", seconds("longest"), on=TIME, rule=_lag_shape, cost=14)
def autocorrelation(v: Series, longest: float) -> Tensor:
    """Autocorrelation about the mean, 1 at lag 0, up to the longest lag."""
    return _correlate(v, _lags(longest, v.axis))


def _best_period(v: Series, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Frequency and height of the autocorrelation peak that gives the period; 0 if none does."""
    shortest = points_in(1 / high, v.axis)
    longest = max(shortest, min(points_in(1 / low, v.axis), v.width))
    curve = _correlate(v, longest + 2)[..., shortest - 1 :]
    before, middle, after = curve[..., :-2], curve[..., 1:-1], curve[..., 2:]
    is_peak = (middle > before) & (middle >= after) & (middle > WEAKEST_PEAK)
    heights = torch.where(is_peak, middle, 0)
    index = first_greatest(heights >= NEARLY_HIGHEST * heights.amax(-1, keepdim=True))[..., None]
    left, height, right = (side.gather(-1, index) for side in (before, heights, after))
    # Vertex of the parabola.
    lag = shortest + index + (left - right) / (2 * (left - 2 * height + right))
    return torch.where(height > 0, 1 / (lag * v.axis.step), 0)[..., 0], height[..., 0]


def _period_shape(shape: Shape, low: float, high: float) -> Shape:
    below_nyquist(shape, low, high)
    _lags(1 / low, shape[-1])
    return shape[:-1]


@operator("Pitch", "reducer", *_PITCH_RANGE, on=TIME, rule=_period_shape, cost=16)
def pitch(v: Series, low: float, high: float) -> Tensor:
    """Frequency of the first autocorrelation peak in range with 90% of the top height, or 0."""
    return _best_period(v, low, high)[0]


@operator("Harmonicity", "reducer", *_PITCH_RANGE, on=TIME, rule=_period_shape, cost=16)
def harmonicity(v: Series, low: float, high: float) -> Tensor:
    """Height of the peak that `Pitch` finds, from 0 to 1."""
    return _best_period(v, low, high)[1]


def _pitch_frame(low: float, axis: Axis) -> int:
    return math.ceil(PERIODS_PER_FRAME / (low * axis.step) - 1e-9)


def _contour_shape(shape: Shape, low: float, high: float) -> Shape:
    return _period_shape(framed_shape(shape, _pitch_frame(low, shape[-1]), 0.5), low, high)


@operator("PitchPraat", "spectrum", *_PITCH_RANGE, on=TIME, rule=_contour_shape, cost=32)
def pitch_contour(v: Series, low: float, high: float) -> Series:
    """`Pitch` of half-overlapping frames, each three periods of `low` long: a contour in time."""
    return pitch(split_overlap(v, _pitch_frame(low, v.axis), 0.5), low, high)
