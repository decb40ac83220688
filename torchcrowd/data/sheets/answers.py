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
from torchcrowd.data.paths import visible_files, with_suffixes
from torchcrowd.data.sheets.layouts import ONLY_TRAIT, RatingColumn
from torchcrowd.data.spans import latest
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing

PAGE_COLUMN = "listen_page"
COLUMNS = ("item", "annotator", "trait", "label", PAGE_COLUMN, "timestamp")
MAX_HEADER_BYTES = 1000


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
    if not files:
        return []
    pages = [_open_page(file, options) for file in files]
    columns = []
    for number, answers in _latest_answers(pages).groupby(level=0):
        table = pages[number].keep(np.isin(range(len(pages[number])), answers.droplevel(0).index))
        trait_column = table.find(["trait"])
        traits = table.filled("trait") if trait_column else pd.Series([ONLY_TRAIT] * len(table))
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


def undecided(options: LabelOptions) -> list[tuple[str, str]]:
    """Each item and rater whose answer, to every question, is "cannot tell"."""
    files = [file for path in as_paths(options.labels) for file in answer_files(path)]
    if not files:
        return []
    answers = _latest_answers([_open_page(file, options) for file in files])
    labels = answers.groupby(["item", "annotator"]).label.max()
    return list(labels.index[labels == ""])


def as_paths(paths: Path | list[Path] | None) -> list[Path]:
    return [paths] if isinstance(paths, Path) else paths or []


def _is_saved_page(file: Path) -> bool:
    with file.open("rb") as content:
        beginning = names.name_key(content.read(MAX_HEADER_BYTES).decode("ascii", "ignore"))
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


def _latest_answers(pages: list[Table]) -> pd.DataFrame:
    """By file and row. A page that is saved half-way and again at the end counts once."""
    frames = [page.frame([name for name in COLUMNS if name in page.columns]) for page in pages]
    answers = pd.concat(frames, keys=range(len(pages))).reindex(columns=[*COLUMNS, "start", "end"])
    in_order = answers.sort_values("timestamp", kind="stable")
    return latest(in_order, ["item", "annotator", "trait", PAGE_COLUMN])
