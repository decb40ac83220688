"""Rows of many clips in one tensor, without padding, and small functions on tensors."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Key = TypeVar("Key")
Wave = TypeVar("Wave", bound=Sized)


@dataclass(frozen=True)
class Ragged:
    """`values` is [rows, dims]: the first `counts[0]` rows are the first clip's, and so on.

    No clip is empty. Where pauses were cut out, `segment_counts` has the rows of each unbroken
    segment of each clip, in turn.
    """

    values: Tensor
    counts: list[int]
    segment_counts: list[int] | None = None

    @classmethod
    def join(cls, clips: Iterable[Tensor]) -> "Ragged":
        """The inverse of `split`."""
        clips = list(clips)
        return cls(torch.cat(clips), list(map(len, clips)))

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor(self.counts, device=self.values.device)

    @cached_property
    def firsts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    def like(self, values: Tensor) -> "Ragged":
        """Other rows for the same clips."""
        return Ragged(values, self.counts, self.segment_counts)

    def by_segment(self) -> "Ragged":
        """The same rows, with each segment as a clip of its own."""
        return self if self.segment_counts is None else Ragged(self.values, self.segment_counts)

    def positions(self) -> Tensor:
        """[rows]: how many rows of its segment come before each."""
        segments = self.by_segment()
        rows = torch.arange(len(self.values), device=self.values.device)
        return rows - segments.spread(segments.firsts)

    def split(self) -> list[Tensor]:
        return list(self.values.split(self.counts))

    def spread(self, per_clip: Tensor) -> Tensor:
        """[clips, ...] to [rows, ...], each row taking its clip's value."""
        return per_clip.repeat_interleave(self.lengths, dim=0, output_size=len(self.values))

    def sum(self) -> Tensor:
        """[clips, dims], in float64 since a clip may have millions of rows."""
        if len(self.counts) == 1:  # several times faster
            return self.values.sum(0, keepdim=True, dtype=torch.float64)
        return torch.segment_reduce(self.values.double(), "sum", lengths=self.lengths, unsafe=True)

    def max(self) -> Tensor:
        """[clips, ...]."""
        return torch.segment_reduce(self.values, "max", lengths=self.lengths, unsafe=True)

    def sums_and_squares(self) -> tuple[Tensor, Tensor]:
        """The sums of the values and of their squares: each [clips, dims], float64."""
        values = self.values.double()
        return self.like(values).sum(), self.like(values.square()).sum()

    def finite_mean_and_sd(self) -> tuple[Tensor, Tensor]:
        """Of the finite values: each [clips, dims], float64. NaN where a clip has none."""
        count = self.like(self.values.isfinite()).sum()
        return moments(count, *self.like(self.values.nan_to_num(0, 0, 0)).sums_and_squares())

    def filtered(self, taps: tuple[float, ...]) -> "Ragged":
        """Each row becomes the sum of its neighbours times `taps`. A segment's end rows repeat."""
        segments = self.by_segment()
        first = segments.spread(segments.firsts)
        rows = first + self.positions()
        last = first + segments.spread(segments.lengths - 1)
        result = torch.zeros_like(self.values)
        for shift, tap in enumerate(taps, -(len(taps) // 2)):
            if tap:
                neighbours = self.values.index_select(0, (rows + shift).clamp(first, last))
                result.add_(neighbours, alpha=tap)
        return self.like(result)

    def deltas(self) -> "Ragged":
        """The regression slope over two rows either side."""
        return self.filtered((-0.2, -0.1, 0.0, 0.1, 0.2))


def batches(
    waves: Iterable[tuple[Key, Wave]], longest: int, full: int
) -> Iterator[dict[Key, Wave]]:
    """Group waves into about `full` samples at a time. One of over `longest` comes alone."""
    batch, held = {}, 0
    for key, wave in waves:
        if len(wave) > longest:
            yield {key: wave}
            continue
        batch[key] = wave
        held += len(wave)
        if held >= full:
            yield batch
            batch, held = {}, 0
    if batch:
        yield batch


def moments(count: Tensor, total: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the population SD, from sums."""
    mean = total / count
    return mean, sd_of(squares / count - mean.square())


def sd_of(variance: Tensor) -> Tensor:
    """The square root, of a variance that rounding may have made negative.

    At 0 its gradient is 0, not infinite.
    """
    constant = variance <= 0
    return variance.masked_fill(constant, 1).sqrt().masked_fill(constant, 0)


def take(values: Tensor, index: Tensor) -> Tensor:
    """The values at `index`, which broadcasts, on the last axis. Faster than `take_along_dim`."""
    return values.gather(-1, index.expand(*values.shape[:-1], -1))


def quantiles(values: Tensor, count: Tensor, *shares: float) -> Tensor:
    """Linearly interpolated quantiles, [..., shares], of the first `count` values on the last axis.

    The rest must be NaN, and `count` is [..., 1]. The quantiles are NaN if a counted value is.
    """
    # Both put NaN last, and on a CPU NumPy is the faster.
    ordered = torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values
    last = count - 1
    rank = torch.cat([last.double() * share for share in shares], -1)
    below = rank.long()
    above = torch.minimum(below + 1, last)
    lower, upper, highest = (take(ordered, index) for index in (below, above, last))
    between = lower.lerp(upper, (rank - below).to(values.dtype))
    return between.masked_fill(highest.isnan(), torch.nan)


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`, and at least 2."""
    return max(2, 1 << (size - 1).bit_length())


# On a CPU, NumPy is the faster at these three.
def take_logs(power: Tensor) -> Tensor:
    """In place, and finite for silence."""
    power.clamp_min_(1e-30)
    if not power.is_cpu:
        return power.log_()
    np.log(power.numpy(), out=power.numpy())
    return power


def magnitude(spectrum: Tensor) -> Tensor:
    return torch.from_numpy(np.abs(spectrum.numpy())) if spectrum.is_cpu else spectrum.abs()


def first_greatest(values: Tensor) -> Tensor:
    """The index of the first maximum, or of the first NaN, along the last axis."""
    return torch.from_numpy(values.numpy().argmax(-1)) if values.is_cpu else values.max(-1).indices
