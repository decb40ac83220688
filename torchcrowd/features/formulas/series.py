"""The formula language's types, the batches of values that carry them, and its operators' form."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from torchcrowd.errors import InputError
from torchcrowd.features.ragged import power_of_two

Kind = Literal["time", "frequency", "lag", "band"]

MAX_AXES = 3

Family = Literal[
    "pointwise",
    "pair",
    "curve",
    "window",
    "crop",
    "filter",
    "frames",
    "spectrum",
    "bands",
    "reducer",
]
Unit = Literal["Hz", "seconds", "fraction", "count", "number"]

ANY_AXIS = get_args(Kind)
TIME = ("time",)
FREQUENCY = ("frequency",)


class FormulaError(InputError):
    """A formula that is malformed, ill-typed or past a limit."""


class Axis(NamedTuple):
    """One axis of a value. Point `i` lies at `start + i * step`: seconds, Hz or a band number.

    A ragged axis has a different length in each clip. Its `size` is then an upper bound that
    depends only on the clip's own length, so that transform sizes, and with them the results, do
    not depend on the rest of the batch. An axis whose size follows from the clip's lists in
    `origin` how, so that equal axes are equally long in every clip.
    """

    kind: Kind
    size: int
    step: float = 1.0
    start: float = 0.0
    ragged: bool = False
    origin: tuple[object, ...] = ()

    @property
    def top(self) -> float:
        """The position of the last point."""
        return self.start + (self.size - 1) * self.step

    def then(self, *step: object) -> tuple[object, ...]:
        """The origin of an axis that is made from this one."""
        return (*self.origin, step) if self.origin else ()


Shape = tuple[Axis, ...]


def signal_shape(samples: int, rate: int) -> Shape:
    """The type of `x`."""
    return (Axis("time", power_of_two(samples), 1 / rate, ragged=True, origin=("x",)),)


def describe(shape: Shape) -> str:
    return " x ".join(axis.kind for axis in shape) or "a number"


@dataclass(frozen=True)
class Extent:
    """Each clip's length along the ragged axis, [clips], and the width to which all are padded."""

    lengths: Tensor
    width: int

    @cached_property
    def real_bits(self) -> Tensor:
        """[clips, width]: every bit set within a clip, none past its end."""
        is_real = torch.arange(self.width, device=self.lengths.device) < self.lengths[:, None]
        return -is_real.int()


@dataclass(frozen=True)
class Series:
    """Values [clips, *axes]. At most one axis is ragged, and its padding may hold anything."""

    values: Tensor
    shape: Shape
    extent: Extent

    @classmethod
    def from_signals(cls, signals: list[Tensor], rate: int) -> "Series":
        """Pad waveforms whose lengths round up to the same power of two."""
        values = torch.nn.utils.rnn.pad_sequence(signals, batch_first=True)
        lengths = torch.tensor([len(signal) for signal in signals], device=values.device)
        return cls(values, signal_shape(values.shape[1], rate), Extent(lengths, values.shape[1]))

    @property
    def axis(self) -> Axis:
        """The last axis, on which operators act."""
        return self.shape[-1]

    @property
    def width(self) -> int:
        return self.values.shape[-1]

    @property
    def count(self) -> Tensor:
        """Real points along the last axis, as [clips or 1, 1, ..., 1] to broadcast."""
        lengths = self.extent.lengths
        counts = lengths if self.axis.ragged else lengths.new_full((1,), self.width)
        return counts.view(-1, *[1] * len(self.shape))

    @property
    def points(self) -> Tensor:
        """`count` in the values' type, to broadcast once the last axis is reduced."""
        return self.count[..., 0].to(self.values.dtype)

    @property
    def index(self) -> Tensor:
        return torch.arange(self.width, device=self.values.device, dtype=self.values.dtype)

    @property
    def positions(self) -> Tensor:
        return self.position_of(self.index)

    def position_of(self, index: Tensor) -> Tensor:
        return self.axis.start + self.axis.step * index.to(self.values.dtype)

    def filled(self, fill: float = 0.0) -> Tensor:
        """The values, with `fill` past each clip's end on the last axis."""
        if not self.axis.ragged:
            return self.values
        # Masking the bits clears NaN too, as multiplying would not, and is seven times as fast as
        # torch.where on a CPU.
        whole = torch.int32 if self.values.dtype == torch.float32 else torch.int64
        real = self.extent.real_bits.view(-1, *[1] * (len(self.shape) - 1), self.width)
        bits = self.values.view(whole) & real
        if fill:
            bits |= self.values.new_full((1,), fill).view(whole) & ~real
        return bits.view(self.values.dtype)

    def magnitudes(self) -> Tensor:
        """The absolute values, zero in the padding."""
        return self.filled().abs()

    def like(self, values: Tensor) -> "Series":
        return Series(values, self.shape, self.extent)

    def average(self) -> Tensor:
        """The mean along the last axis, kept as an axis of size 1."""
        return self.filled().sum(-1, keepdim=True) / self.count

    def centred(self) -> Tensor:
        """The values less their mean, zero in the padding."""
        return self.like(self.values - self.average()).filled()


Function = Callable[..., Tensor | Series]
Rule = Callable[..., Shape]


class Constant(NamedTuple):
    """A tunable argument, legal from `low` to `high`.

    A search draws from `usual`, or else from the calls' scale.
    """

    name: str
    unit: Unit
    low: float
    high: float
    usual: tuple[float, ...] = ()
    default: float | None = None


def hertz(name: str, default: float | None = None) -> Constant:
    return Constant(name, "Hz", 0.01, 1e7, default=default)


def seconds(name: str) -> Constant:
    return Constant(name, "seconds", 1e-7, 3600)


def fraction(name: str) -> Constant:
    return Constant(name, "fraction", 0, 1, tuple(step / 20 for step in range(21)))


def count(name: str, low: int, high: int, usual: tuple[int, ...]) -> Constant:
    return Constant(name, "count", low, high, usual)


def same(shape: Shape, *constants: float) -> Shape:
    return shape


def reduced(shape: Shape, *constants: float) -> Shape:
    return shape[:-1]


def points_in(duration: float, axis: Axis) -> int:
    return max(1, round(duration / axis.step))


@dataclass(frozen=True, eq=False)
class Operator:
    """`function(*series, *constants)` gives the values, and `rule` their type.

    The function must give a `Series` if clips' lengths change.
    `on` lists the kinds of last axis that it accepts; empty means any value, even a single number.
    `cost` is its work per value, where a pointwise operator has 1.
    """

    name: str
    family: Family
    function: Function
    constants: tuple[Constant, ...] = ()
    on: tuple[Kind, ...] = ANY_AXIS
    rule: Rule = same
    cost: float = 1
    arity: int = 1

    @cached_property
    def takes_limits(self) -> bool:
        """Whether its constants are the two ends of a range, which must come in order."""
        return len(self.constants) == 2 and self.constants[0].unit == self.constants[1].unit

    def accepts(self, shape: Shape) -> bool:
        return not self.on or (bool(shape) and shape[-1].kind in self.on)

    def result_shape(self, shapes: list[Shape], constants: tuple[float, ...]) -> Shape:
        shape = shapes[0]
        if any(other != shape for other in shapes[1:]):
            raise FormulaError(f"{self.name} needs two values with the same axes and lengths")
        if not self.accepts(shape):
            raise FormulaError(
                f"{self.name} acts on a {' or '.join(self.on)} axis, but is given {describe(shape)}"
            )
        if self.takes_limits:
            low, high = constants
            if low >= high:
                raise FormulaError(
                    f"{self.name} needs its first limit ({low:g}) below its second ({high:g})"
                )
        try:
            result = self.rule(shape, *constants)
        except FormulaError as error:
            raise FormulaError(f"{self.name} {error}") from None
        if len(result) > MAX_AXES:
            raise FormulaError(
                f"{self.name} would give {len(result)} axes; the limit is {MAX_AXES}"
            )
        return result

    def __call__(self, *arguments: Any) -> Series:
        """Apply to `arity` series, followed by the constants."""
        inputs, constants = arguments[: self.arity], arguments[self.arity :]
        shape = self.result_shape([series.shape for series in inputs], constants)
        result = self.function(*arguments)
        if isinstance(result, Series):
            return Series(result.values, shape, result.extent)
        return Series(result, shape, inputs[0].extent)


def operator(
    name: str, family: Family, *constants: Constant, **fields: Any
) -> Callable[[Function], Operator]:
    """Declare an `Operator` with these other `fields`."""
    return lambda function: Operator(name, family, function, constants, **fields)


def reducer(name: str, *constants: Constant, **fields: Any) -> Callable[[Function], Operator]:
    """An operator that removes the last axis."""
    return operator(name, "reducer", *constants, rule=reduced, **fields)
