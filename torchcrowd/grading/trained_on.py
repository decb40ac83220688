"""What a run was trained on, so that no later score counts it as a test.

The record lies beside `model/`, not in it: a model that is shared names no item.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from torchcrowd.data.copies import Fingerprints, alike_sounds, same_rows
from torchcrowd.data.storage import load_bundle, save_bundle

RECORD = "trained_on.safetensors"
MAX_COLUMNS = 64
SAMPLED_ROWS = 500


@dataclass(frozen=True)
class TrainedOn:
    """The `items`' ids, their `values` [items, columns], the names of their `groups`, and the run's
    --group.

    Ids alone would not do: copies get renamed, and two studies may both have a 1.wav.
    `sounds` holds the fields of the clips' `Fingerprints`, which a run of 0.2.0 lacks.
    """

    items: list[str]
    columns: list[str]
    values: np.ndarray
    groups: list[str]
    group_flag: str | None
    sounds: Sequence[np.ndarray] = ()

    @classmethod
    def of(
        cls,
        table: pd.DataFrame,
        sounds: Fingerprints,
        groups: np.ndarray | None,
        group_flag: str | None,
    ) -> Self:
        """Keeps the columns of `table` that best tell its items apart."""
        distinct = table.iloc[:: len(table) // SAMPLED_ROWS + 1].nunique()
        kept = table[distinct.nlargest(MAX_COLUMNS).index]
        names = [] if groups is None else sorted(set(groups))
        return cls(
            list(table.index), list(kept.columns), kept.to_numpy(), names, group_flag, sounds
        )

    @classmethod
    def read(cls, run: Path) -> Self | None:
        """From a run's folder or its `model/`.

        None for a model that was moved alone, or that 0.1.0 trained.
        """
        folder = run if (run / "model").is_dir() else run.resolve().parent
        is_its_run = folder == run or run.resolve().name == "model"
        return (
            cls(**load_bundle(folder / RECORD))
            if is_its_run and (folder / RECORD).is_file()
            else None
        )

    def save(self, run: Path) -> None:
        save_bundle(vars(self), run / RECORD)

    def copies(self, table: pd.DataFrame, sounds: Fingerprints) -> np.ndarray:
        """[items] bool: the rows of `table` that were trained on, under any id or in any format."""
        values = table[self.columns].to_numpy()
        original = same_rows(pd.DataFrame(np.r_[self.values, values]))[len(self.values) :]
        # Coarse features can be equal by chance, so `same_rows` passes over them; with an equal id
        # they are not.
        namesake = pd.Index(self.items).get_indexer(table.index)
        alike = np.isclose(values, self.values[namesake], rtol=1e-4, atol=0, equal_nan=True).all(1)
        seen = (original < len(self.values)) | ((namesake >= 0) & alike)
        if self.sounds:
            seen[alike_sounds(sounds, Fingerprints(*self.sounds))[:, 0]] = True
        return seen
