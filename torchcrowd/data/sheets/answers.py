"""Ratings saved by a listening page.

They have one layout, whatever the flags say of the files beside them.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.cells import Table
from torchcrowd.data.options import LabelOptions
from torchcrowd.data.paths import compose, visible_files, with_suffixes
from torchcrowd.data.sheets.layouts import ONLY_TRAIT, RatingColumn
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing

PAGE_COLUMN = "listen_page"
COLUMNS = ("item", "annotator", "trait", "label", PAGE_COLUMN, "timestamp")
HEADER_BYTES = 1000


def answer_files(path: Path) -> list[Path]:
    """The saved pages at a path, which may be a folder."""
    files = with_suffixes(visible_files(path) if path.is_dir() else [path], (".csv",))
    return [file for file in files if file.is_file() and _is_saved_page(file)]


def is_saved(rated: RatingColumn) -> bool:
    return PAGE_COLUMN in rated.table.columns


def answer_columns(
    files: Sequence[Path], options: LabelOptions, beside: Sequence[RatingColumn]
) -> list[RatingColumn]:
    """A column for each file and trait. `beside` are the other ratings."""
    columns = []
    for table in _latest_answers(files, options):
        traits, trait_column = _traits_of(table), table.find(["trait"])
        # The tags that are ticked for a trait are called `trait tag`.
        tag_prefixes = tuple(f"{trait} " for trait in options.traits or [] if beside)
        wanted = traits.isin(options.traits or traits) | traits.str.startswith(tag_prefixes)
        if not wanted.any():
            raise InputError(
                f"{table}: its answers are about {listing(traits.unique())}. Correct --traits."
            )
        for trait in traits[wanted & (table.text("label") != "")].unique():
            rows = (traits == trait).to_numpy()
            columns.append(
                RatingColumn(table, "label", trait, None, "annotator", "long", trait_column, rows)
            )
    if not columns and not beside:
        raise InputError(f'{listing(files)}: every answer is "cannot tell". Add some ratings.')
    return columns


def undecided(labels: Sequence[Path], annotator: str) -> set[str]:
    """The items of which this rater said "cannot tell", to every question."""
    items: set[str] = set()
    for table in _latest_answers(
        [file for path in labels for file in answer_files(path)], LabelOptions()
    ):
        own = table.text("annotator") == compose(annotator).strip()
        blank = (table.text("label") == "")[own].groupby(table.ids[own]).all()
        items.update(blank.index[blank])
    return items


def _is_saved_page(file: Path) -> bool:
    with file.open("rb") as content:
        beginning = names.name_key(content.read(HEADER_BYTES).decode("ascii", "ignore"))
    return names.name_key(PAGE_COLUMN) in beginning and "timestamp" in beginning


def _open_page(file: Path, options: LabelOptions) -> Table:
    """With the headings spelt as the page wrote them."""
    table = open_table(file, replace(options, item_column=None))
    spelling = {table.find([column]): column for column in COLUMNS}
    headings = [spelling.get(column, column) for column in table.columns]
    if absent := [column for column in COLUMNS if column not in (*headings, "trait")]:
        raise InputError(
            f"{file}: a listening page saved it, but it lacks {listing(absent)}. Save it again."
        )
    table = replace(table, cells=table.cells.rename_columns(headings))
    # Under the --decimal comma of another file, 1.125 would be a thousand; 1.1250 cannot be.
    labels = table.text("label").str.replace(r"^(-?\d+\.\d{3})$", r"\g<1>0", regex=True)
    return table.with_text("label", labels)


def _latest_answers(files: Sequence[Path], options: LabelOptions) -> list[Table]:
    """A rater may save a page half-way and again at the end.

    Each answer then counts once, as it was last given.
    """
    tables = [_open_page(file, options) for file in files]
    if not tables:
        return []
    keys = ["item", "annotator", PAGE_COLUMN]
    frames = [table.frame([*keys, "timestamp"]) for table in tables]
    rows = pd.concat(frames, ignore_index=True).assign(
        trait=np.concatenate([_traits_of(table) for table in tables])
    )
    is_latest = (
        ~rows.sort_values("timestamp", kind="stable")
        .duplicated([*keys, "trait"], keep="last")
        .sort_index()
    )
    by_table = np.split(
        is_latest.to_numpy(), np.cumsum([len(table) for table in tables[:-1]], dtype=int)
    )
    return [table.keep(kept) for table, kept in zip(tables, by_table, strict=True) if kept.any()]


def _traits_of(table: Table) -> pd.Series:
    return (
        table.filled("trait")
        if "trait" in table.columns
        else pd.Series(ONLY_TRAIT, range(len(table)), dtype="str")
    )
