"""The types of the formula language, and the batches of values that carry them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchcrowd.errors import InputError

Kind = Literal["time", "frequency", "lag", "band"]


class FormulaError(InputError):
    """A formula that is malformed, ill-typed or past a limit."""


class Axis(NamedTuple):
    """One axis of a value. Point `i` lies at `start + i * step`: seconds, Hz or a band number.

    A ragged axis has a different length in each clip. Its `size` is then an upper bound that depends only on the clip's
    own length, so that transform sizes, and with them the results, do not depend on the rest of the batch.
    An axis whose size follows from the clip's lists in `origin` how, so that equal axes are equally long in every clip.
    """

    kind: Kind
    size: int
    step: float = 1.0
    start: float = 0.0
    ragged: bool = False
    origin: tuple[object, ...] = ()

    def then(self, *step: object) -> tuple[object, ...]:
        """The origin of an axis that is made from this one."""
        return (*self.origin, step) if self.origin else ()


Shape = tuple[Axis, ...]


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`, and at least 2."""
    return max(2, 1 << (size - 1).bit_length())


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
        return (torch.arange(self.width, device=self.lengths.device) < self.lengths[:, None]).int().neg_()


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
        """Real points along the last axis, shaped [clips or 1, 1, ..., 1] to broadcast against the values."""
        counts = self.extent.lengths if self.axis.ragged else self.extent.lengths.new_full((1,), self.width)
        return counts.view(-1, *[1] * len(self.shape))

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
        # Masking the bits clears NaN too, as multiplying would not, and is seven times as fast as torch.where on a CPU.
        whole = torch.int32 if self.values.dtype == torch.float32 else torch.int64
        real = self.extent.real_bits.view(len(self.values), *[1] * (len(self.shape) - 1), self.width)
        bits = self.values.view(whole) & real
        if fill:
            bits |= self.values.new_full((1,), fill).view(whole) & ~real
        return bits.view(self.values.dtype)

    def like(self, values: Tensor) -> "Series":
        return Series(values, self.shape, self.extent)

    def average(self) -> Tensor:
        """The mean along the last axis, kept as an axis of size 1."""
        return self.filled().sum(-1, keepdim=True) / self.count

    def centred(self) -> Tensor:
        """The values less their mean, zero in the padding."""
        return self.like(self.values - self.average()).filled()

    def take(self, index: Tensor) -> Tensor:
        """The points at `index`, [clips or 1, 1, ..., points], along the last axis."""
        return self.values.gather(-1, index.expand(*self.values.shape[:-1], -1))
