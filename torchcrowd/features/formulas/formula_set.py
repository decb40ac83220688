"""An ordered list of formulas with their sample rate: the content of formulas.json."""

import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from torchcrowd.data.audio import Clip, probe
from torchcrowd.data.bundles import write_atomically
from torchcrowd.devices import Device, memory_budget, resolve_device
from torchcrowd.errors import InputError, listing
from torchcrowd.execution import Progress, no_progress
from torchcrowd.features.formulas.calls import read_calls
from torchcrowd.features.formulas.evaluator import TEMPORARIES, Evaluator
from torchcrowd.features.formulas.language import Formula, check
from torchcrowd.features.formulas.parser import parse
from torchcrowd.features.formulas.provenance import Provenance
from torchcrowd.features.formulas.series import FormulaError

FORMAT_VERSION = 1
MAX_FORMULAS = 1_000
MAX_RATE = 2_000_000
MAX_FILE_BYTES = 2**25


class _Content(BaseModel):
    version: int = Field(ge=1)
    rate: int = Field(ge=1, le=MAX_RATE)
    formulas: list[str] = Field(min_length=1, max_length=MAX_FORMULAS)
    evolved_on: Provenance = Provenance()


@dataclass(frozen=True)
class FormulaSet:
    """Formulas, best first. Recordings of another rate are resampled to `rate`, so a formula keeps its meaning."""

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
            raise InputError(f"{path}: no such file. Give the formulas.json that `torchcrowd evolve` wrote.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: a formula file may have {MAX_FILE_BYTES // 2**20} MB. Is it the right file?")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not JSON ({error}). Correct it, or evolve the formulas again.") from error
        return cls.from_dict(content, source=str(path))

    @classmethod
    def from_dict(cls, content: Any, source: str = "Formulas") -> "FormulaSet":
        """The inverse of `to_dict`. Everything is checked; messages start with `source`."""
        if (
            isinstance(content, dict)
            and isinstance(content.get("version"), int)
            and content["version"] > FORMAT_VERSION
        ):
            raise InputError(f"{source}: format {content['version']} is from a later torchcrowd. Upgrade to read it.")
        try:
            valid = _Content.model_validate(content)
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc'])) or 'file'}: {fault['msg']}" for fault in error.errors()]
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
        seen = {kind: list(digests) for kind, digests in asdict(self.provenance).items()}
        return {"version": FORMAT_VERSION, "rate": self.rate, "formulas": self.texts, "evolved_on": seen}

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
        warn: Callable[[str], None] = warnings.warn,
    ) -> pd.DataFrame:
        """A row per clip, indexed by item, and a column per formula; NaN where a value is undefined."""
        if slower := [path.name for path in sorted({clip.path for clip in clips}) if probe(path).rate < self.rate]:
            warn(
                f"The formulas were made for {self.rate} Hz, but {len(slower)} recordings have a lower rate "
                f"({listing(slower, 3)}). They lack high frequencies that the formulas may rely on."
            )
        values = self._values(read_calls(clips, self.rate), len(clips), resolve_device(device), progress)
        return pd.DataFrame(values, index=pd.Index([clip.item for clip in clips], name="item"), columns=self.names)

    def apply(self, waveforms: Sequence[Tensor], *, device: Device = "auto") -> np.ndarray:
        """As `evaluate`, for 1-D tensors at `rate`: [waveforms, formulas]."""
        return self._values(enumerate(waveforms), len(waveforms), resolve_device(device), no_progress)

    def evolved_on(self, clips: Sequence[Clip], groups: Any = None) -> np.ndarray:
        """[clips] bool: which clips, or their recordings or groups, the search saw. Ids and paths play no part."""
        return self.provenance.covers(clips, groups)

    def _values(
        self, calls: Iterable[tuple[int, Tensor]], count: int, device: torch.device, progress: Progress
    ) -> np.ndarray:
        """A block of calls at a time. In float64, so that no value depends on how the calls were batched."""
        values, block_samples = np.empty((count, len(self))), memory_budget(device) // (TEMPORARIES * 8)
        block: dict[int, Tensor] = {}
        samples = 0
        for done, (position, signal) in enumerate(calls, 1):
            block[position] = signal.to(device, torch.float64)
            samples += len(signal)
            if samples >= block_samples or done == count:
                values[list(block)] = Evaluator(list(block.values()), self.rate)(self.formulas).T.cpu().numpy()
                block, samples = {}, 0
                progress("Evaluating formulas", done, count)
        return np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)
