"""Leakage through evolved formulas: which items they have learnt from.

No score may count those as held out.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from torchcrowd.data.dataset import Dataset
from torchcrowd.data.ids import match_ids
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.tables import open_table, write_table

if TYPE_CHECKING:
    from torchcrowd.features.formulas.formula_set import FormulaSet

RECORD = "evolved_on.csv"
REMEDY = (
    "Add recordings that `evolve` has not seen. In a table of formula values, an item counts as "
    f"seen unless the {RECORD} beside the table clears it, so keep the two together, with their "
    "ids."
)


def no_score_warning(unseen: np.ndarray) -> str:
    """For `unseen`, [items] bool, that are too few to split into folds."""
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


def write_record(formulas: FormulaSet, dataset: Dataset, folder: Path) -> None:
    """To lie beside a table of formula values, which cannot be traced to the calls' samples."""
    seen = formulas.evolved_on(dataset.clips or [], dataset.groups)
    write_table(
        pd.DataFrame({"item": dataset.items, "evolved_on": np.where(seen, "yes", "no")}),
        folder / RECORD,
    )


def searched_items(
    dataset: Dataset, options: DatasetOptions, formulas: FormulaSet | None = None
) -> np.ndarray:
    """[items] bool, for `formulas` and for any formula values in the feature table.

    It holds for whole groups.
    """
    seen = np.zeros(len(dataset.items), dtype=bool)
    if formulas is not None and dataset.clips is not None:
        seen |= formulas.evolved_on(dataset.clips, dataset.groups)
    columns = [] if dataset.features is None else dataset.features.columns
    if options.features is not None and any(
        re.fullmatch(r"formula\.\d+", column) for column in columns
    ):
        seen |= ~_cleared(dataset.items, options.features.with_name(RECORD), options)
    return seen if dataset.groups is None else pd.Index(dataset.groups).isin(dataset.groups[seen])


def _cleared(items: pd.Index, path: Path, options: DatasetOptions) -> np.ndarray:
    if not path.is_file():
        return np.zeros(len(items), dtype=bool)
    record = open_table(path, DatasetOptions())
    is_new = np.asarray(record.text(record.require("evolved_on", "--features")) == "no")
    return match_ids(items, record.unique_ids(record.item_column())[is_new], options, path) >= 0
