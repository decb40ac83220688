"""Evaluating many formulas on many clips, sharing the subexpressions that they have in common."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from torchcrowd.devices import fixed_budget, memory_budget
from torchcrowd.errors import InputError
from torchcrowd.features.formulas.language import Formula, analyse
from torchcrowd.features.formulas.series import Series, power_of_two

TEMPORARIES = 16  # how many times its largest value an operator may hold while it works
CPU_BATCH_SAMPLES = 2**19  # larger batches fall out of the processor's cache
MAX_VALUES_PER_CLIP = 2**27
ENTRY_BYTES = 2**11  # a cache entry's Python objects, so that a flood of tiny values is bounded too


class Evaluator:
    """Holds waveforms, batched by length, and a least-recently-used cache of at most `cache_bytes`.

    `signals` are 1-D tensors of one rate, dtype and device, each with at least one sample.
    """

    def __init__(
        self, signals: Sequence[Tensor], rate: int, *, cache_bytes: int | None = None
    ) -> None:
        self.rate, self.count = rate, len(signals)
        self.device, self.dtype = signals[0].device, signals[0].dtype
        cache_bytes = memory_budget(self.device) if cache_bytes is None else cache_bytes
        by_length = sorted(range(len(signals)), key=lambda row: len(signals[row]))
        # Batches change the rounding, which steers a search, so they must not follow the free
        # memory.
        most_samples = fixed_budget(self.device) // (TEMPORARIES * self.dtype.itemsize)
        if self.device.type == "cpu":
            most_samples = min(most_samples, CPU_BATCH_SAMPLES)
        samples = sum(map(len, signals))
        self._batches = []
        for capacity, alike in groupby(by_length, key=lambda row: power_of_two(len(signals[row]))):
            rows, step = list(alike), max(1, most_samples // capacity)
            for first in range(0, len(rows), step):
                members = [signals[row] for row in rows[first : first + step]]
                share = cache_bytes * sum(map(len, members)) // samples
                self._batches.append(_Batch(members, rate, share))
        self._restore = torch.tensor(by_length, device=self.device).argsort()

    @property
    def cached_bytes(self) -> int:
        return sum(batch.used for batch in self._batches)

    def __call__(self, formulas: Sequence[Formula]) -> Tensor:
        """[formulas, clips], for formulas that pass `language.check`."""
        if not formulas:
            return torch.empty(0, self.count, device=self.device, dtype=self.dtype)
        budget = fixed_budget(self.device)
        with torch.inference_mode():
            columns = [
                torch.stack([batch.evaluate(formula, budget) for formula in formulas])
                for batch in self._batches
            ]
        return torch.cat(columns, 1)[:, self._restore]


class _Batch:
    """Clips whose lengths round up to one power of two, with their share of the cache."""

    def __init__(self, signals: list[Tensor], rate: int, allowance: int) -> None:
        self.signal = Series.from_signals(signals, rate)
        self.rate = rate
        self.lengths = [len(signal) for signal in signals]
        self.allowance, self.used = allowance, 0
        self.cache: OrderedDict[Formula, Series] = OrderedDict()

    def evaluate(self, formula: Formula, budget: int) -> Tensor:
        """[clips]. A formula with large intermediate values runs on half of the clips at a time,
        and so on.
        """
        capacity, values = self.signal.axis.size, self.signal.values
        peak = analyse(formula, self.rate, capacity).peak * capacity
        if peak > MAX_VALUES_PER_CLIP:
            raise InputError(
                f"A clip of {self.lengths[-1] / self.rate:.0f} s is too long for {formula}, which "
                f"would hold {peak:,.0f} values (the limit is {MAX_VALUES_PER_CLIP:,}). Give the "
                "calls' spans in a manifest."
            )
        if (
            len(values) == 1
            or len(values) * peak * values.element_size() * TEMPORARIES / 2 <= budget
        ):
            return self._series(formula).values
        signals = [row[:length] for row, length in zip(values, self.lengths, strict=True)]
        halves = signals[: len(signals) // 2], signals[len(signals) // 2 :]
        return torch.cat([_Batch(half, self.rate, 0).evaluate(formula, budget) for half in halves])

    def _series(self, formula: Formula) -> Series:
        if formula.operator is None:
            return self.signal
        if formula in self.cache:
            self.cache.move_to_end(formula)
            return self.cache[formula]
        series = formula.operator(*map(self._series, formula.inputs), *formula.constants)
        if _bytes(series) <= self.allowance:
            self.cache[formula] = series
            self.used += _bytes(series)
            while self.used > self.allowance:
                self.used -= _bytes(self.cache.popitem(last=False)[1])
        return series


def _bytes(series: Series) -> int:
    """A view counts as its whole storage, which it keeps alive."""
    return series.values.untyped_storage().nbytes() + ENTRY_BYTES
