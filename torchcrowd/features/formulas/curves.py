"""Operators that remove no axis: arithmetic, scaling, windows, crops, frames and filters."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchcrowd.features.formulas import statistics
from torchcrowd.features.formulas.series import (
    FREQUENCY,
    TIME,
    Axis,
    Constant,
    Extent,
    FormulaError,
    Operator,
    Series,
    Shape,
    count,
    fraction,
    hertz,
    operator,
    points_in,
    power_of_two,
    seconds,
)
from torchcrowd.features.ragged import take

FLOOR = 1e-10  # keeps the logarithm of digital silence finite
_SLACK = 1e-6  # so that 0.3 of 10 points is 3, however the product rounds

PERIODS = 4  # a kernel reaches this many periods of its lowest edge or narrowest band to each side
FILTER_COST = 10

_BANDS = count("bands", 2, 64, (3, 4, 6, 8))
MAX_FRAME = 2**16


def _pointwise(name: str, function: Callable[[Tensor], Tensor], cost: float = 1) -> Operator:
    """An operator that takes any value, even a single number."""
    return Operator(name, "pointwise", lambda v: function(v.values), on=(), cost=cost)


def _arithmetic(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return Operator(name, "pair", lambda a, b: function(a.values, b.values), on=(), arity=2)


absolute = _pointwise("Abs", torch.abs)
rectify = _pointwise("Rectify", lambda values: values.clamp(min=0))
square_root = _pointwise("Sqrt", lambda values: values.abs().sqrt_())
square = _pointwise("Square", torch.square)


@operator(
    "Power",
    "pointwise",
    Constant("exponent", "number", -8, 8, (0.1, 0.25, 0.75, 1.5, 3, 4)),
    on=(),
    cost=4,
)
def power(v: Series, exponent: float) -> Tensor:
    """The magnitude to a power."""
    return v.values.abs().pow_(exponent)


def _floored_log10(values: Tensor) -> Tensor:
    return values.abs().clamp_(min=FLOOR).log10_()


log10 = _pointwise("Log10", _floored_log10, cost=2)
decibels = _pointwise("Db", lambda values: _floored_log10(values).mul_(20), cost=2)
inverse = _pointwise("Inverse", torch.reciprocal)
arcsin = _pointwise("Arcsin", lambda values: values.clamp(-1, 1).asin_(), cost=2)
tanh = _pointwise("Tanh", torch.tanh, cost=2)

addition = _arithmetic("Addition", torch.add)
subtraction = _arithmetic("Subtraction", torch.sub)
multiplication = _arithmetic("Multiplication", torch.mul)
division = _arithmetic("Division", torch.div)


@operator("Normalize", "curve", cost=2)
def normalize(v: Series) -> Tensor:
    """Divide by the peak magnitude."""
    return v.values / v.magnitudes().amax(-1, keepdim=True)


@operator("VMeanNormalization", "curve", cost=2)
def remove_mean(v: Series) -> Tensor:
    """Subtract the mean."""
    return v.values - v.average()


@operator("Standardize", "curve", cost=5)
def standardize(v: Series) -> Tensor:
    """Subtract the mean and divide by the standard deviation."""
    return (v.values - v.average()) / statistics.deviation(v).values[..., None]


@operator("Integration", "curve", cost=2)
def integration(v: Series) -> Tensor:
    """Running sum."""
    return v.values.cumsum(-1)


@operator("Differentiation", "curve", cost=2)
def differentiation(v: Series) -> Tensor:
    """Change from the previous point; 0 at the first."""
    return v.values.diff(dim=-1, prepend=v.values[..., :1])


@operator("Smooth", "curve", count("radius", 1, 16, (1, 2, 3, 5)), cost=8)
def smooth(v: Series, radius: int) -> Tensor:
    """Mean of the points within `radius` of each point."""
    padded = torch.nn.functional.pad(v.filled(), (radius, radius))
    total = padded[..., : v.width].clone()
    for shift in range(1, 2 * radius + 1):
        total += padded[..., shift : shift + v.width]
    return total / (torch.minimum(v.index + radius + 1, v.count) - (v.index - radius).clamp(min=0))


def _window(name: str, taper: Callable[[Tensor], Tensor], cost: float = 2) -> Operator:
    """`taper` takes positions from -1 at the first point to 1 at the last; 0 for a single point."""

    def apply(v: Series) -> Tensor:
        last = v.count - 1
        return v.values * taper((2 * v.index - last) / last.clamp(min=1))

    return Operator(name, "window", apply, cost=cost)


hann = _window("Hann", lambda t: 0.5 + 0.5 * torch.cos(math.pi * t))
hamming = _window("Hamming", lambda t: 0.54 + 0.46 * torch.cos(math.pi * t))
blackman = _window(
    "Blackman",
    lambda t: 0.42 + 0.5 * torch.cos(math.pi * t) + 0.08 * torch.cos(math.tau * t),
    cost=3,
)
bartlett = _window("Bartlett", lambda t: 1 - t.abs())


def _narrowed(shape: Shape, first: int, stop: int, *crop: object) -> Shape:
    """A crop's type. Frequencies keep their positions; other axes count from 0 again."""
    axis = shape[-1]._replace(origin=shape[-1].then(*crop))
    if not axis.ragged:
        start = axis.start + first * axis.step if axis.kind == "frequency" else 0.0
        axis = axis._replace(size=stop - first, start=start)
    return (*shape[:-1], axis)


def _part_bounds(points: int, begin: float, end: float) -> tuple[int, int]:
    first = min(int(points * begin + _SLACK), points - 1)
    return first, max(int(points * end + _SLACK), first + 1)


def _part_shape(shape: Shape, begin: float, end: float) -> Shape:
    return _narrowed(shape, *_part_bounds(shape[-1].size, begin, end), "part", begin, end)


def _ragged_crop(v: Series, first: Tensor, stop: Tensor, width: int) -> Series:
    index = first + torch.arange(width, device=first.device)
    values = take(v.values, index.clamp_(max=v.width - 1))
    return Series(values, v.shape, Extent((stop - first).flatten(), width))


@operator("Part", "crop", fraction("begin"), fraction("end"), rule=_part_shape, cost=2)
def part(v: Series, begin: float, end: float) -> Tensor | Series:
    """The stretch between two fractions of the axis; at least one point."""
    if not v.axis.ragged:
        return v.values[..., slice(*_part_bounds(v.width, begin, end))]
    first = torch.minimum((v.count.double() * begin + _SLACK).long(), v.count - 1)
    stop = torch.maximum((v.count.double() * end + _SLACK).long(), first + 1)
    return _ragged_crop(v, first, stop, min(v.width, int(v.width * (end - begin)) + 2))


def _end_shape(shape: Shape, duration: float) -> Shape:
    points = points_in(duration, shape[-1])
    return _narrowed(shape, 0, min(shape[-1].size, points), "end", points)


@operator("Head", "crop", seconds("duration"), on=TIME, rule=_end_shape)
def head(v: Series, duration: float) -> Tensor | Series:
    """The first seconds."""
    width = min(v.width, points_in(duration, v.axis))
    values = v.values[..., :width]
    if not v.axis.ragged:
        return values
    return Series(values, v.shape, Extent(v.extent.lengths.clamp(max=width), width))


@operator("Tail", "crop", seconds("duration"), on=TIME, rule=_end_shape, cost=2)
def tail(v: Series, duration: float) -> Tensor | Series:
    """The last seconds."""
    width = min(v.width, points_in(duration, v.axis))
    if not v.axis.ragged:
        return v.values[..., -width:]
    return _ragged_crop(v, (v.count - width).clamp(min=0), v.count, width)


def _band_bounds(axis: Axis, low: float, high: float) -> tuple[int, int]:
    first, last = (
        min(max(round((edge - axis.start) / axis.step), 0), axis.size - 1) for edge in (low, high)
    )
    return first, last + 1


def _band_shape(shape: Shape, low: float, high: float) -> Shape:
    return _narrowed(shape, *_band_bounds(shape[-1], low, high), "band", low, high)


@operator("Band", "crop", hertz("low"), hertz("high"), on=FREQUENCY, rule=_band_shape)
def band(v: Series, low: float, high: float) -> Tensor:
    """The bins from the one nearest `low` to the one nearest `high`."""
    return v.values[..., slice(*_band_bounds(v.axis, low, high))]


def _hop(size: int, overlap: float) -> int:
    return max(1, round(size * (1 - overlap)))


def framed_shape(shape: Shape, size: int, overlap: float) -> Shape:
    if not 2 <= size <= MAX_FRAME:
        raise FormulaError(f"would make frames of {size} points; they must have 2 to {MAX_FRAME}")
    axis, hop = shape[-1], _hop(size, overlap)
    frame_count = max(axis.size - size, 0) // hop + 1
    frames = axis._replace(
        size=frame_count, step=axis.step * hop, origin=axis.then("frames", size, hop)
    )
    return (*shape[:-1], frames, Axis("time", size, axis.step))


@operator(
    "SplitOverlap",
    "frames",
    count("size", 2, MAX_FRAME, (8, 16, 32, 64, 128, 256, 512)),
    Constant("overlap", "fraction", 0, 0.95, (0.25, 0.5, 0.75)),
    on=TIME,
    rule=framed_shape,
)
def split_overlap(v: Series, size: int, overlap: float) -> Tensor | Series:
    """Whole frames of `size` points; a shorter axis gives one frame, padded with zeros.

    Adds an axis.
    """
    hop, values = _hop(size, overlap), v.filled()
    if v.width < size:
        values = torch.nn.functional.pad(values, (0, size - v.width))
    frames = values.unfold(-1, size, hop)
    if not v.axis.ragged:
        return frames
    counts = (v.extent.lengths - size).clamp(min=0) // hop + 1
    return Series(frames, v.shape, Extent(counts, frames.shape[-2]))


def _split_shape(shape: Shape, duration: float) -> Shape:
    return framed_shape(shape, points_in(duration, shape[-1]), 0)


@operator("Split", "frames", seconds("frame"), on=TIME, rule=_split_shape)
def split(v: Series, duration: float) -> Series:
    """Frames of so many seconds, end to end. Adds an axis."""
    return split_overlap(v, points_in(duration, v.axis), 0)


def swapped_shape(shape: Shape) -> Shape:
    if len(shape) < 2:
        raise FormulaError("needs two axes, but is given one")
    return (*shape[:-2], shape[-1], shape[-2])


@operator("Transpose", "frames", rule=swapped_shape, cost=2)
def transpose(v: Series) -> Tensor:
    """Swap the last two axes, so that the next operator acts along the other."""
    return v.values.mT.contiguous()


def fast_size(size: int) -> int:
    """A length of at least `size` for which the FFT is quick."""
    eighth = max(1, power_of_two(size) // 8)
    return -(-size // eighth) * eighth


def mel_edges(top: float, edges: int) -> list[float]:
    """Frequencies from 0 to `top` Hz, evenly spaced on the HTK mel scale."""
    return [700 * ((1 + top / 700) ** (step / (edges - 1)) - 1) for step in range(edges)]


def _band_passed(v: Series, edges: list[float]) -> Tensor:
    """The signal between each two successive edges (Hz), as [clips, ..., bands, points]."""
    cycles = [edge * v.axis.step for edge in edges]
    gaps = [high - low for low, high in zip([0, *cycles], cycles, strict=False) if high > low]
    radius = math.ceil(PERIODS / min(gaps) - 1e-9)
    reach = min(radius, v.width - 1)  # taps further out never meet the signal
    offset = torch.arange(-reach, reach + 1, device=v.values.device, dtype=torch.float64)
    twice = 2 * torch.tensor(cycles, device=offset.device, dtype=offset.dtype)[:, None]
    window = 0.54 + 0.46 * torch.cos(math.pi * offset / radius)
    kernels = (twice * torch.sinc(twice * offset)).diff(dim=0) * window
    size = fast_size(v.width + reach)
    responses = torch.fft.rfft(kernels.to(v.values.dtype), size)
    spectrum = torch.fft.rfft(v.filled(), size)[..., None, :] * responses
    return torch.fft.irfft(spectrum, size)[..., reach : reach + v.width]


def below_nyquist(shape: Shape, *edges: float) -> Shape:
    top, nyquist = edges[-1], 0.5 / shape[-1].step
    if top >= nyquist:
        raise FormulaError(
            f"needs frequencies below half the rate of its input ({nyquist:g} Hz), not {top:g}"
        )
    return shape


_filter = partial(operator, on=TIME, rule=below_nyquist, cost=FILTER_COST)


@_filter("LpFilter", "filter", hertz("cutoff"))
def low_pass(v: Series, cutoff: float) -> Tensor:
    """Keep what lies below `cutoff`."""
    return _band_passed(v, [0, cutoff])[..., 0, :]


@_filter("HpFilter", "filter", hertz("cutoff"))
def high_pass(v: Series, cutoff: float) -> Tensor:
    """Keep what lies above `cutoff`."""
    return v.values - low_pass(v, cutoff).values


@_filter("BpFilter", "filter", hertz("low"), hertz("high"))
def band_pass(v: Series, low: float, high: float) -> Tensor:
    """Keep what lies between `low` and `high`."""
    return _band_passed(v, [low, high])[..., 0, :]


def _bank_shape(shape: Shape, bands: int) -> Shape:
    return (*shape[:-1], Axis("band", bands), shape[-1])


@operator("FilterBank", "frames", _BANDS, on=TIME, rule=_bank_shape, cost=FILTER_COST / 2)
def filter_bank(v: Series, bands: int) -> Tensor:
    """One signal for each of `bands` equally wide bands. Adds an axis."""
    return _band_passed(v, [0.5 / v.axis.step * step / bands for step in range(bands + 1)])


@operator("MelFilterBank", "frames", _BANDS, on=TIME, rule=_bank_shape, cost=FILTER_COST / 2)
def mel_filter_bank(v: Series, bands: int) -> Tensor:
    """One signal for each of `bands` bands, equally wide in mels. Adds an axis."""
    return _band_passed(v, mel_edges(0.5 / v.axis.step, bands + 1))


@operator("Envelope", "filter", on=TIME, cost=FILTER_COST)
def envelope(v: Series) -> Tensor:
    """Magnitude of the analytic signal, at the size that `Fft` uses."""
    size, signal = power_of_two(v.axis.size), v.filled()
    spectrum = torch.fft.rfft(signal, size) * -1j
    # The first and last bins are now imaginary. A CPU's inverse ignores that, but cuFFT's does not
    # at some sizes.
    spectrum[..., :: max(size // 2, 1)] = 0
    quadrature = torch.fft.irfft(spectrum, size)[..., : v.width]
    return signal.square().addcmul_(quadrature, quadrature).sqrt_()
