"""Operators that make spectra, pool them into bands, or describe a signal's spectrum in one number."""

import math

import torch
from torch import Tensor

from torchcrowd.features.formulas.operators import positions, statistics
from torchcrowd.features.formulas.operators.base import (
    FREQUENCY,
    TIME,
    count,
    fraction,
    hertz,
    operator,
    points_in,
    reducer,
    require_ordered,
    seconds,
)
from torchcrowd.features.formulas.operators.curves import band, hann
from torchcrowd.features.formulas.operators.filters import mel_edges
from torchcrowd.features.formulas.operators.frames import framed_shape, split_overlap, with_extent
from torchcrowd.features.formulas.operators.pointwise import decibels
from torchcrowd.features.formulas.series import Axis, Extent, Series, Shape, power_of_two
from torchcrowd.features.kernels import magnitude

FFT_COST = 5
MFCC_BANDS = 26

_BANDS = count("bands", 2, 128, (4, 6, 8, 12, 16, 24, 32))


def _spectrum_shape(shape: Shape) -> Shape:
    axis, size = shape[-1], power_of_two(shape[-1].size)
    return (*shape[:-1], Axis("frequency", size // 2 + 1, 1 / (size * axis.step), origin=axis.then("fft")))


@operator("Fft", "spectrum", on=TIME, rule=_spectrum_shape, cost=FFT_COST)
def fft(v: Series) -> Tensor:
    """Magnitude spectrum, after padding with zeros to a power of two."""
    return magnitude(torch.fft.rfft(v.filled(), power_of_two(v.axis.size)))


def _spectrogram_shape(shape: Shape, duration: float) -> Shape:
    return _spectrum_shape(framed_shape(shape, points_in(duration, shape[-1]), 0.5))


@operator("Spectrogram", "spectrum", seconds("frame"), on=TIME, rule=_spectrogram_shape, cost=2 * FFT_COST)
def spectrogram(v: Series, duration: float) -> tuple[Tensor, Extent]:
    """`Fft` of half-overlapping Hann frames: time x frequency."""
    return with_extent(fft(hann(split_overlap(v, points_in(duration, v.axis), 0.5))))


def _welch_shape(shape: Shape, duration: float) -> Shape:
    return (*shape[:-1], _spectrogram_shape(shape, duration)[-1])


@operator("Spectrum", "spectrum", seconds("frame"), on=TIME, rule=_welch_shape, cost=2 * FFT_COST + 2)
def average_spectrum(v: Series, duration: float) -> Tensor:
    """Root mean square of `Spectrogram` over time (Welch's method): a smooth spectrum."""
    frames = spectrogram(v, duration)
    by_bin = Series(frames.values.transpose(-1, -2), (*frames.shape[:-2], frames.axis, frames.shape[-2]), frames.extent)
    return (by_bin.like(by_bin.values.square()).average()[..., 0]).sqrt_()


def _banded_shape(shape: Shape, bands: int) -> Shape:
    return (*shape[:-1], Axis("band", bands))


def _pool(v: Series, edges: list[float]) -> Tensor:
    """Weighted mean under triangles with these corners (Hz). Each side is at least a bin wide, so none is empty."""
    corners = v.values.new_tensor(edges)
    centre, sides = corners[1:-1].clamp(min=v.axis.start), corners.diff().clamp(min=v.axis.step)
    offset = v.positions[:, None] - centre
    weights = (1 + torch.minimum(offset / sides[:-1], -offset / sides[1:])).clamp_(min=0)
    return v.values @ (weights / weights.sum(0))


def _top(axis: Axis) -> float:
    return axis.start + (axis.size - 1) * axis.step


@operator("MelBands", "bands", _BANDS, on=FREQUENCY, rule=_banded_shape, cost=2)
def mel_bands(v: Series, bands: int) -> Tensor:
    """Means under triangles that are evenly spaced in mels, from 0 Hz to the last bin."""
    return _pool(v, mel_edges(_top(v.axis), bands + 2))


@operator("LinearBands", "bands", _BANDS, on=FREQUENCY, rule=_banded_shape, cost=2)
def linear_bands(v: Series, bands: int) -> Tensor:
    """Means under triangles that are evenly spaced from the first bin to the last."""
    span = _top(v.axis) - v.axis.start
    return _pool(v, [v.axis.start + span * step / (bands + 1) for step in range(bands + 2)])


@operator("Mfcc", "bands", count("terms", 2, MFCC_BANDS, (4, 8, 13)), on=FREQUENCY, rule=_banded_shape, cost=3)
def mfcc(v: Series, terms: int) -> Tensor:
    """The first terms of the orthonormal DCT-II of `Db(MelBands(v, 26))`."""
    levels = decibels(mel_bands(v, MFCC_BANDS))
    basis = torch.cos((levels.index[:, None] + 0.5) * levels.index[:terms] * (math.pi / MFCC_BANDS))
    return levels.values @ (basis / torch.linalg.vector_norm(basis, dim=0))


def _share_shape(shape: Shape, low: float, high: float) -> Shape:
    require_ordered(low, high)
    return shape[:-1]


@operator("BandShare", "reducer", hertz("low"), hertz("high"), on=FREQUENCY, rule=_share_shape, cost=2)
def band_share(v: Series, low: float, high: float) -> Tensor:
    """The part of the spectrum's energy that lies in `Band(v, low, high)`, in dB."""
    inside = statistics.norm(band(v, low, high))
    return decibels(inside.like(inside.values / statistics.norm(v).values)).values


@reducer("SpectralCentroid", on=TIME, cost=FFT_COST + 1)
def spectral_centroid(v: Series) -> Tensor:
    """`Centroid(Fft(v))`."""
    return positions.centroid(fft(v)).values


@reducer("SpectralSpread", on=TIME, cost=FFT_COST + 3)
def spectral_spread(v: Series) -> Tensor:
    """`Bandwidth(Fft(v))`."""
    return positions.bandwidth(fft(v)).values


@reducer("SpectralSkewness", on=TIME, cost=FFT_COST + 4)
def spectral_skewness(v: Series) -> Tensor:
    """Skewness of frequency, weighted by `Fft(v)`."""
    second, third = positions.weighted_moments(fft(v), 2, 3)
    return third / second**1.5


@reducer("SpectralKurtosis", on=TIME, cost=FFT_COST + 4)
def spectral_kurtosis(v: Series) -> Tensor:
    """Kurtosis of frequency, weighted by `Fft(v)`; 3 for a bell curve."""
    second, fourth = positions.weighted_moments(fft(v), 2, 4)
    return fourth / second.square()


@reducer("SpectralFlatness", on=TIME, cost=FFT_COST + 2)
def spectral_flatness(v: Series) -> Tensor:
    """`Flatness(Fft(v))`."""
    return statistics.flatness(fft(v)).values


@reducer("SpectralRolloff", fraction("share"), on=TIME, cost=FFT_COST + 3)
def spectral_rolloff(v: Series, share: float) -> Tensor:
    """`Rolloff(Fft(v), share)`."""
    return positions.rolloff(fft(v), share).values
