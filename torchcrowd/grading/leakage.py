"""Which items a model has already seen, so that no score counts them as held out.

It may have seen an item as a copy, through its evolved formulas, or in an earlier run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from torchcrowd.data.copies import (
    Fingerprints,
    alike_sounds,
    fingerprints,
    groups_with_copies,
    same_rows,
    same_sounds,
)
from torchcrowd.data.dataset import Dataset
from torchcrowd.data.feature_table import copies_of, refuse_columns
from torchcrowd.data.ids import match_ids
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.data.tables import open_table, write_table
from torchcrowd.errors import InputError, Say, listing, number_of

if TYPE_CHECKING:
    from torchcrowd.features.formulas.formula_set import FormulaSet
    from torchcrowd.grading.options import TrainOptions

TRAINED_ON, EVOLVED_ON = "trained_on.safetensors", "evolved_on.csv"
MAX_COLUMNS = 64
SAMPLED_ROWS = 500
REMEDY = (
    "Add recordings that `evolve` has not seen. In a table of formula values, an item counts as "
    f"seen unless the {EVOLVED_ON} beside the table clears it, so keep the two together, with "
    "their ids."
)


def refuse_copied_gold(
    dataset: Dataset, gold: dict[str, np.ndarray], options: TrainOptions
) -> None:
    """Gold may stop a run, but never steer one."""
    for trait, answers in gold.items():
        copies = copies_of(dataset.features, answers, ordered=dataset.traits[trait].classes is None)
        refuse_columns(dict.fromkeys(copies, f"repeats the answers in {options.gold}"), options)


def group_copies(
    dataset: Dataset,
    table: pd.DataFrame,
    sounds: Fingerprints,
    options: TrainOptions,
    say: Say,
) -> np.ndarray | None:
    """The groups, joined where they hold copies. The user's own folds may not part any."""
    given = dataset.features.columns
    searches = [same_rows(table[given]), same_rows(table.drop(columns=given))]
    folds = dataset.parts.get("folds")
    # Versions of a recording may be what is rated, with a fold for each codec or system.
    if dataset.clips and (folds is None or options.group != "none"):
        searches.append(same_sounds(sounds, dataset))
    groups = groups_with_copies(dataset, searches, say)
    if folds is None:
        return groups
    for original in searches:
        apart = np.flatnonzero(folds != folds[original])
        pairs = [f"{dataset.items[copy]} = {dataset.items[original[copy]]}" for copy in apart]
        if pairs:
            raise InputError(
                f"--folds {options.folds} parts "
                f"{number_of(len(pairs), 'items from their copies', 'item from its copy')} "
                f"({listing(pairs, 5)}), so the model would be scored on what it has learnt. "
                "Remove the copies, or put them in one fold. Only if they are versions that are "
                "rated for their differences, pass --group none."
            )
    return groups


def write_evolved_on(formulas: FormulaSet, dataset: Dataset, folder: Path) -> None:
    """To lie beside a table of formula values, which cannot be traced to the calls' samples."""
    seen = formulas.evolved_on(dataset.clips, dataset.groups)
    record = pd.DataFrame({"item": dataset.items, "evolved_on": np.where(seen, "yes", "no")})
    write_table(record, folder / EVOLVED_ON)


def evolved_on(
    dataset: Dataset, options: DatasetOptions, formulas: FormulaSet | None = None
) -> np.ndarray:
    """[items] bool, in whole groups: for `formulas`, and any formula values in the table."""
    seen = np.zeros(len(dataset.items), dtype=bool)
    if formulas is not None and dataset.clips:
        seen |= formulas.evolved_on(dataset.clips, dataset.groups)
    if options.features and not dataset.features.filter(regex=r"^formula\.\d+$").empty:
        path = options.features.with_name(EVOLVED_ON)
        if not path.is_file():
            return np.ones_like(seen)
        record = open_table(path, DatasetOptions())
        is_new = np.asarray(record.text(record.require("evolved_on", "--features")) == "no")
        cleared = record.unique_ids()[is_new]
        seen |= match_ids(dataset.items, cleared, options, path) < 0
    return seen if dataset.groups is None else pd.Index(dataset.groups).isin(dataset.groups[seen])


def no_score_warning(unseen: np.ndarray) -> str:
    """For items `unseen` by the formulas, [items] bool, that are too few to split into folds."""
    if not unseen.any():
        return (
            "There is no held-out score: the formulas were evolved on these items or their "
            f"groups. {REMEDY}"
        )
    return (
        f"There is no held-out score: the formulas were not evolved on {unseen.sum():,} of these "
        f"{len(unseen):,} items, but those are one group, and cross-validation needs two. Add "
        "another group that `evolve` has not seen, or evolve with a larger --holdout."
    )


@dataclass(frozen=True)
class TrainedOn:
    """A run's `items`, their `values` [items, columns] and `groups`, and its --group.

    Ids alone would not do: copies get renamed, and two studies may both have a 1.wav. `sounds`
    holds the fields of the clips' `Fingerprints`, which a run of 0.2.0 lacks. The record lies
    beside `model/`, not in it, so that a model which is shared names no item.
    """

    items: list[str]
    columns: list[str]
    values: np.ndarray
    groups: list[str]
    group_flag: str | None
    sounds: Sequence[np.ndarray] = ()

    @classmethod
    def of(
        cls, table: pd.DataFrame, sounds: Fingerprints, groups: np.ndarray | None, flag: str | None
    ) -> Self:
        """Keeps the columns of `table` that best tell its items apart."""
        distinct = table.iloc[:: len(table) // SAMPLED_ROWS + 1].nunique()
        kept = table[distinct.nlargest(MAX_COLUMNS).index]
        names = [] if groups is None else sorted(set(groups))
        return cls(list(table.index), list(kept), kept.to_numpy(), names, flag, sounds)

    @classmethod
    def read(cls, run: Path) -> Self | None:
        """From a run's folder or its `model/`. None if that was moved alone, or is of 0.1.0."""
        if not (run / "model").is_dir() and run.resolve().name == "model":
            run = run.resolve().parent
        return cls(**load_bundle(run / TRAINED_ON)) if (run / TRAINED_ON).is_file() else None

    def save(self, run: Path) -> None:
        save_bundle(vars(self), run / TRAINED_ON)

    def unseen(
        self, table: pd.DataFrame, dataset: Dataset, by_group: bool, warn: Say
    ) -> np.ndarray:
        """[items] bool: not a training item in any id or format, nor, `by_group`, akin to one."""
        values = table[self.columns].to_numpy()
        count = len(self.values)
        seen = same_rows(pd.DataFrame(np.r_[self.values, values]))[count:] < count
        # `same_rows` passes over coarse features, which can be equal by chance. An equal id cannot.
        namesake = pd.Index(self.items).get_indexer(table.index)
        rounding = 0.01 * pd.DataFrame(self.values).std().fillna(0).to_numpy()  # another CPU's
        is_equal = np.isclose(values, self.values[namesake], 1e-4, rounding, equal_nan=True)
        seen |= (namesake >= 0) & is_equal.all(1)
        if self.sounds:
            seen[alike_sounds(fingerprints(dataset), Fingerprints(*self.sounds))[:, 0]] = True

        facts = ""
        if seen.any():
            facts += (
                f"{number_of(seen.sum(), 'test items were', 'test item was')} trained on, perhaps "
                f"as a copy ({listing(table.index[seen], 5)}). "
            )
        if by_group and dataset.groups is not None:
            groups = pd.Index(dataset.groups)
            related = groups.isin([*self.groups, *groups[seen]]) & ~seen
            if related.any():
                facts += (
                    f"{number_of(related.sum(), 'test items are', 'test item is')} of groups that "
                    f"were trained on ({listing(groups[related].unique(), 5)}); rename groups "
                    "that only share a name, or pass --group none if that is the design. "
                )
            seen |= related
        elif by_group and self.groups:
            warn(
                "The model was trained with groups, but the test items name none. Pass --group, "
                "or check yourself that no speaker or patient is in both sets."
            )
        if seen.all():
            raise InputError(
                f"{facts}That leaves nothing to score. Give new items, or score with `train`."
            )
        if facts:
            warn(f"{facts}Only the other {(~seen).sum():,} are scored.")
        return ~seen
