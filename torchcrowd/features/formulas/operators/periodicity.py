"""Operators built on the autocorrelation."""

import math

import torch
from torch import Tensor

from torchcrowd.features.formulas.operators.base import TIME, hertz, operator, points_in, seconds
from torchcrowd.features.formulas.operators.filters import below_nyquist, fast_size
from torchcrowd.features.formulas.operators.frames import MAX_FRAME, framed_shape, split_overlap, with_extent
from torchcrowd.features.formulas.series import Axis, Extent, FormulaError, Series, Shape
from torchcrowd.features.kernels import first_greatest

PERIODS_PER_FRAME = 3
WEAKEST_PEAK = 0.05  # lower peaks are noise or rounding error, not a period
NEARLY_HIGHEST = 0.9  # a multiple of the period may fall nearer a sample, and so peak a little higher

_PITCH_RANGE = (hertz("low", default=75), hertz("high", default=600))  # Praat's defaults


def _lags(longest: float, axis: Axis) -> int:
    if (lags := points_in(longest, axis) + 1) > MAX_FRAME:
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
    """Frequency and height of the autocorrelation peak that is taken for the period; both 0 where there is none."""
    shortest = points_in(1 / high, v.axis)
    longest = max(shortest, min(points_in(1 / low, v.axis), v.width))
    curve = _correlate(v, longest + 2)[..., shortest - 1 :]
    before, middle, after = curve[..., :-2], curve[..., 1:-1], curve[..., 2:]
    is_peak = (middle > before) & (middle >= after) & (middle > WEAKEST_PEAK)
    heights = torch.where(is_peak, middle, 0)
    index = first_greatest(heights >= NEARLY_HIGHEST * heights.amax(-1, keepdim=True))[..., None]
    left, height, right = (side.gather(-1, index) for side in (before, heights, after))
    lag = shortest + index + (left - right) / (2 * (left - 2 * height + right))  # vertex of the parabola
    return torch.where(height > 0, 1 / (lag * v.axis.step), 0)[..., 0], height[..., 0]


def _period_shape(shape: Shape, low: float, high: float) -> Shape:
    below_nyquist(shape, low, high)
    _lags(1 / low, shape[-1])
    return shape[:-1]


@operator("Pitch", "reducer", *_PITCH_RANGE, on=TIME, rule=_period_shape, cost=16)
def pitch(v: Series, low: float, high: float) -> Tensor:
    """Frequency of the first autocorrelation peak in the range that reaches 90% of the highest; 0 if there is none."""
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
def pitch_contour(v: Series, low: float, high: float) -> tuple[Tensor, Extent]:
    """`Pitch` of half-overlapping frames, each three periods of `low` long: a contour in time."""
    return with_extent(pitch(split_overlap(v, _pitch_frame(low, v.axis), 0.5), low, high))
