"""Formulas with their sample rate, as in formulas.json, and their evaluation on many clips."""

import hashlib
import json
import sys
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from torchcrowd.data.audio import Clip, probe, read_clips
from torchcrowd.data.cache import file_digest
from torchcrowd.data.storage import write_atomically
from torchcrowd.devices import Device, fixed_budget, memory_budget, resolve_device
from torchcrowd.errors import InputError, Say, listing, number_of
from torchcrowd.features.formulas.curves import band_pass, high_pass
from torchcrowd.features.formulas.language import Formula, analyse, check, parse
from torchcrowd.features.formulas.series import FormulaError, Series, power_of_two
from torchcrowd.features.options import HIGHEST_RATE
from torchcrowd.features.ragged import batches
from torchcrowd.parallel import Progress, no_progress

DIGEST_CHARACTERS = 16
FORMAT_VERSION = 1
MAX_FORMULAS = 1_000
MAX_FILE_BYTES = 2**25

TEMPORARIES = 16  # how many times its largest value an operator may hold while it works
CPU_BATCH_SAMPLES = 2**19  # larger batches fall out of the processor's cache
MAX_VALUES_PER_CLIP = 2**27
ENTRY_BYTES = 2**11  # a cache entry's Python objects, so that a flood of tiny values is bounded too


@dataclass(frozen=True)
class Provenance:
    """Digests of the searched clips' samples, of their files, and of their groups' names."""

    clips: tuple[str, ...] = ()
    recordings: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, clips: Sequence[Clip], groups: Any = None, waveforms: Sequence[Tensor] = ()
    ) -> "Provenance":
        """Of `clips`, or else of `waveforms`, which have no files."""
        samples, files, names = _digests(clips, groups)
        samples += [_samples_digest(waveform.cpu().numpy()) for waveform in waveforms]
        return cls(*(tuple(sorted(set(digests))) for digests in (samples, files, names)))


@dataclass(frozen=True)
class FormulaSet:
    """Formulas, best first.

    Recordings of another rate are resampled to `rate`, so a formula keeps its meaning.
    """

    formulas: tuple[Formula, ...]
    rate: int
    provenance: Provenance = field(default=Provenance(), repr=False)

    @classmethod
    def parse(cls, texts: Iterable[str], rate: int) -> "FormulaSet":
        """From formulas written by hand."""
        return cls.from_dict({"version": FORMAT_VERSION, "rate": rate, "formulas": list(texts)})

    @classmethod
    def read(cls, path: str | Path) -> "FormulaSet":
        """From a formulas.json, or the run folder that holds one."""
        path = Path(path, "formulas.json") if Path(path).is_dir() else Path(path)
        if not path.is_file():
            raise InputError(
                f"{path}: no such file. Give the formulas.json that `torchcrowd evolve` wrote."
            )
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path}: a formula file may have {MAX_FILE_BYTES // 2**20} MB. Is it the right "
                "file?"
            )
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}: not JSON ({error}). Correct it, or evolve the formulas again."
            ) from error
        return cls.from_dict(content, source=str(path))

    @classmethod
    def from_dict(cls, content: Any, source: str = "Formulas") -> "FormulaSet":
        """The inverse of `to_dict`. Everything is checked; messages start with `source`."""
        version = content.get("version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{source}: format {version} is from a later torchcrowd. Upgrade to read it."
            )
        try:
            valid = _Content.model_validate(content)
        except ValidationError as error:
            faults = [
                f"{'.'.join(map(str, fault['loc'])) or 'file'}: {fault['msg']}"
                for fault in error.errors()
            ]
            raise InputError(
                f"{source}: not a formula file ({listing(faults, 3)}). "
                'It should be like {"version": 1, "rate": 44100, "formulas": ["Rms(x)"]}.'
            ) from None
        formulas = []
        for number, text in enumerate(valid.formulas, 1):
            try:
                formulas.append(parse(text))
                check(formulas[-1], valid.rate)
            except FormulaError as error:
                raise InputError(f"{source}: formula {number}, {text[:80]!r}: {error}.") from None
        return cls(tuple(formulas), valid.rate, valid.evolved_on)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "rate": self.rate,
            "formulas": self.texts,
            "evolved_on": asdict(self.provenance),
        }

    def write(self, path: str | Path) -> None:
        write_atomically(Path(path), (json.dumps(self.to_dict(), indent=2) + "\n").encode())

    def __len__(self) -> int:
        return len(self.formulas)

    @property
    def texts(self) -> list[str]:
        return [formula.text for formula in self.formulas]

    @property
    def names(self) -> list[str]:
        """Column names, by position in the file."""
        return [f"formula.{number}" for number in range(1, len(self) + 1)]

    def evaluate(
        self,
        clips: Sequence[Clip],
        *,
        device: Device = "auto",
        progress: Progress = no_progress,
        warn: Say = warnings.warn,
    ) -> pd.DataFrame:
        """A row per clip, indexed by item, and a column per formula; NaN is undefined."""
        paths = sorted({clip.path for clip in clips})
        if slower := [path.name for path in paths if probe(path).rate < self.rate]:
            warn(
                f"The formulas were made for {self.rate} Hz, but "
                f"{number_of(len(slower), 'recordings have', 'recording has')} a lower rate "
                f"({listing(slower, 3)}). They lack high frequencies that the formulas may rely "
                "on."
            )
        values = self._values(_read_calls(clips, self.rate), len(clips), device, progress)
        items = pd.Index([clip.item for clip in clips], name="item")
        return pd.DataFrame(values, items, self.names)

    def apply(self, waveforms: Sequence[Tensor], *, device: Device = "auto") -> np.ndarray:
        """As `evaluate`, for 1-D tensors at `rate`: [waveforms, formulas]."""
        return self._values(enumerate(waveforms), len(waveforms), device, no_progress)

    def evolved_on(self, clips: Sequence[Clip], groups: Any = None) -> np.ndarray:
        """[clips] bool: which clips, or their recordings or groups, the search saw.

        A chain of shared files and groups counts as well. Ids and paths play no part.
        """
        searched = self.provenance
        if not searched.clips:
            return np.zeros(len(clips), dtype=bool)
        samples, files, names = _digests(clips, groups)
        names = names or files
        seen = np.isin(samples, searched.clips) | np.isin(files, searched.recordings)
        seen |= np.isin(names, searched.groups)
        while (linked := _sharing(files, seen) | _sharing(names, seen)).sum() > seen.sum():
            seen = linked
        return seen

    def _values(
        self, calls: Iterable[tuple[int, Tensor]], count: int, device: Device, progress: Progress
    ) -> np.ndarray:
        """In float64, so that no value depends on how the calls were batched."""
        device = resolve_device(device)
        values = np.empty((count, len(self)))
        done = 0
        for block in batches(calls, sys.maxsize, memory_budget(device) // (TEMPORARIES * 8)):
            signals = [signal.to(device, torch.float64) for signal in block.values()]
            values[list(block)] = Evaluator(signals, self.rate)(self.formulas).T.cpu().numpy()
            done += len(block)
            progress("Evaluating formulas", done, count)
        return np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)


class _Content(BaseModel):
    version: int = Field(ge=1)
    rate: int = Field(ge=1, le=HIGHEST_RATE)
    formulas: list[str] = Field(min_length=1, max_length=MAX_FORMULAS)
    evolved_on: Provenance = Provenance()


def _read_calls(clips: Sequence[Clip], rate: int) -> Iterator[tuple[int, Tensor]]:
    """(position in `clips`, float32 samples on the CPU), file by file."""
    for position, samples in read_clips(clips, rate):
        clip = clips[position]
        if not len(samples):
            raise InputError(
                f"{clip.path}: the span of {clip.item} holds no samples. Correct its start and end."
            )
        yield position, _inside_box(torch.from_numpy(samples), clip, rate)


def call_list(clips: Sequence[Clip], rate: int) -> list[Tensor]:
    """Every call at once, in the order of `clips`."""
    calls = dict(_read_calls(clips, rate))
    return [calls[position] for position in range(len(clips))]


def _inside_box(samples: Tensor, clip: Clip, rate: int) -> Tensor:
    low, high = clip.low or 0.0, min(clip.high or rate, rate / 2)
    if low >= high:
        raise InputError(
            f"{clip.path}: the box of {clip.item} starts at {low:g} Hz, which is not below "
            f"{high:g} Hz, its top at a rate of {rate} Hz. Correct the selection, or evolve "
            "formulas at a higher --rate."
        )
    if not low and high == rate / 2:
        return samples
    signal = Series.from_signals([samples], rate)
    if high == rate / 2:
        return high_pass(signal, low).values[0]
    return band_pass(signal, low, high).values[0].clone()


def _sharing(keys: list[str], marked: np.ndarray) -> np.ndarray:
    return np.isin(keys, np.array(keys)[marked])


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_CHARACTERS]


def _samples_digest(samples: np.ndarray) -> str:
    """At 16 bits, so that a call is still known once it is exported to a file of its own."""
    return _digest(np.rint(samples * 2**15).astype("<i8").tobytes())


def _digests(clips: Sequence[Clip], groups: Any) -> tuple[list[str], ...]:
    """Of each clip's samples, of its file, and of its group's name if there are groups."""
    samples = {position: _samples_digest(wave) for position, wave in read_clips(clips)}
    digest_once = cache(file_digest)
    return (
        [samples[position] for position in range(len(clips))],
        [digest_once(clip.path)[:DIGEST_CHARACTERS] for clip in clips],
        [] if groups is None else [_digest(str(name).encode()) for name in groups],
    )


class Evaluator:
    """Holds waveforms, batched by length, and a least-recently-used cache of at most `cache_bytes`.

    `signals` are 1-D tensors of one rate, dtype and device, each with at least one sample.
    """

    def __init__(
        self, signals: Sequence[Tensor], rate: int, *, cache_bytes: int | None = None
    ) -> None:
        self._no_values = signals[0].new_empty(0, len(signals))
        device = signals[0].device
        cache_bytes = memory_budget(device) if cache_bytes is None else cache_bytes
        by_length = sorted(range(len(signals)), key=lambda row: len(signals[row]))
        # Batches change the rounding, which steers a search, so they ignore the free memory.
        most_samples = fixed_budget(device) // (TEMPORARIES * signals[0].itemsize)
        if device.type == "cpu":
            most_samples = min(most_samples, CPU_BATCH_SAMPLES)
        samples = sum(map(len, signals))
        self._batches = []
        for capacity, alike in groupby(by_length, key=lambda row: power_of_two(len(signals[row]))):
            rows, step = list(alike), max(1, most_samples // capacity)
            for first in range(0, len(rows), step):
                batch = [signals[row] for row in rows[first : first + step]]
                share = cache_bytes * sum(map(len, batch)) // samples
                self._batches.append(_Batch(batch, rate, share))
        self._restore = torch.tensor(by_length, device=device).argsort()

    def __call__(self, formulas: Sequence[Formula]) -> Tensor:
        """[formulas, clips], for formulas that pass `language.check`."""
        if not formulas:
            return self._no_values
        with torch.inference_mode():
            columns = [
                torch.stack([batch.evaluate(formula) for formula in formulas])
                for batch in self._batches
            ]
        return torch.cat(columns, 1)[:, self._restore]


class _Batch:
    """Clips whose lengths round up to one power of two, with their share of the cache."""

    def __init__(self, signals: list[Tensor], rate: int, allowance: int) -> None:
        self.signal = Series.from_signals(signals, rate)
        self.rate = rate
        self.allowance, self.used = allowance, 0
        self.cache: OrderedDict[Formula, Series] = OrderedDict()

    def evaluate(self, formula: Formula) -> Tensor:
        """[clips]. If intermediate values are large, the clips are halved until they fit."""
        capacity, values = self.signal.axis.size, self.signal.values
        peak = analyse(formula, self.rate, capacity).peak * capacity
        if peak > MAX_VALUES_PER_CLIP:
            raise InputError(
                f"A clip of {self.signal.width / self.rate:.0f} s is too long for {formula}, which "
                f"would hold {peak:,.0f} values (the limit is {MAX_VALUES_PER_CLIP:,}). Give the "
                "calls' spans in a manifest."
            )
        needed = len(values) * peak * values.element_size() * TEMPORARIES / 2
        if len(values) == 1 or needed <= fixed_budget(values.device):
            return self._series(formula).values
        lengths = self.signal.extent.lengths.tolist()
        signals = [row[:length] for row, length in zip(values, lengths, strict=True)]
        halves = signals[: len(signals) // 2], signals[len(signals) // 2 :]
        return torch.cat([_Batch(half, self.rate, 0).evaluate(formula) for half in halves])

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
