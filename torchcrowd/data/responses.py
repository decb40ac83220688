"""Reading tables of ratings, in any layout, as one row per rating with numbered items and raters."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.layouts import RatingColumn, choose_raters, find_rating_columns
from torchcrowd.data.options import LabelOptions
from torchcrowd.data.paths import match_ids, visible_files, with_suffixes
from torchcrowd.data.spellings import Key, read_vocabulary
from torchcrowd.data.table import Table
from torchcrowd.data.tables import TABLE_SUFFIXES, read_sheets, sheets_with_items
from torchcrowd.errors import InputError, listing

MAX_VOTES = 10**9


@dataclass(frozen=True)
class TraitResponses:
    """[ratings] each. `item` and `annotator` are positions; `count` is None unless the table holds vote counts."""

    item: np.ndarray
    annotator: np.ndarray | None
    labels: pd.Categorical
    count: np.ndarray | None
    classes: list[Key] | None


@dataclass(frozen=True)
class Responses:
    """What `source` holds, and the `columns` that it came from. `notes` say what was inferred."""

    source: Path
    columns: list[RatingColumn]
    items: pd.Index
    annotators: pd.Index | None
    traits: dict[str, TraitResponses]
    notes: list[str]


@dataclass(frozen=True)
class _Cells:
    """The `rows` of a column that are filled. `raters` has the rater of every row of its table."""

    rated: RatingColumn
    raters: np.ndarray
    rows: np.ndarray
    spelling: pd.Series
    count: np.ndarray | None = None


def rating_tables(path: Path, options: LabelOptions) -> list[Table]:
    files = with_suffixes(visible_files(path), TABLE_SUFFIXES) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path}: the folder holds no table. Name a file, or a folder with one table per rater.")
    return [table for file in files for table in _sheets(file, options)]


def read_responses(tables: list[Table], source: Path, options: LabelOptions) -> Responses:
    """Items keep the order in which the tables first list them; those that nobody rated are left out."""
    layout, columns = find_rating_columns(tables, source, options)
    annotators, rater_codes = _number_raters(columns, source, options)
    item_codes, items = _number_items(tables_of(columns), options)
    blank = np.asarray(items == "")
    is_rated = np.zeros(len(items), bool)
    traits = {}
    for trait in dict.fromkeys(rated.trait for rated in columns):
        pairs = zip(columns, rater_codes, strict=True)
        parts = [_read_cells(rated, raters) for rated, raters in pairs if rated.trait == trait]
        labels, classes = _labels(parts, source, options)
        observed = labels.codes >= 0
        item = np.concatenate([_items_of(part, item_codes, blank) for part in parts])[observed]
        annotator = None if annotators is None else np.concatenate([p.raters[p.rows] for p in parts])[observed]
        counts = [part.count for part in parts if part.count is not None]
        count = np.concatenate(counts)[observed] if counts else None
        traits[trait] = TraitResponses(item, annotator, labels[observed], count, classes)
        is_rated[item] = True
    renumbered = np.cumsum(is_rated, dtype=np.int32) - 1
    for responses in traits.values():
        responses.item[:] = renumbered[responses.item]

    id_columns = [columns[0].table.item_column() or "the first", columns[0].rater_column]
    headings = [*dict.fromkeys(id_columns), *dict.fromkeys(rated.column for rated in columns)]
    notes = [f"{source}: {layout} layout, from the columns {listing(filter(None, headings))}."]
    if len(unrated := items[~is_rated & ~blank]):
        notes.append(f"{len(unrated):,} items have no rating and are left out ({listing(unrated, 5)}).")
    if annotators is not None and (twins := annotators.str.casefold().duplicated(keep=False)).any():
        notes.append(f"{listing(annotators[twins])} count as different raters; --ignore_case true would join them.")
    return Responses(source, columns, items[is_rated].rename("item"), annotators, traits, notes)


def tables_of(columns: list[RatingColumn]) -> list[Table]:
    return list({id(rated.table): rated.table for rated in columns}.values())


def _number_items(tables: list[Table], options: LabelOptions) -> tuple[dict[int, np.ndarray], pd.Index]:
    """Each table's rows as positions among the items. One rater's `a.wav` is another's `a`."""
    numbered = {}
    items = pd.Index([], dtype="str")
    for table in tables:
        codes, ids = pd.factorize(table.ids)
        positions = match_ids(ids, items, options, table) if len(items) else np.full(len(ids), -1)
        new = positions < 0
        positions[new] = len(items) + np.arange(new.sum())
        numbered[id(table)] = positions.astype(np.int32)[codes]
        items = items.append(ids[new])
    return numbered, items


def _number_raters(
    columns: list[RatingColumn], source: Path, options: LabelOptions
) -> tuple[pd.Index | None, list[np.ndarray]]:
    """The raters, and for each column the rater of each row: -1 for one whom --raters leaves out."""
    named = [rated.rater is not None or rated.rater_column is not None for rated in columns]
    if not all(named):
        if options.raters is not None or any(named):
            raise InputError(f"{source}: some ratings name no rater. Drop --raters, or see --annotator_column.")
        return None, [np.broadcast_to(np.int32(0), len(rated.table)) for rated in columns]
    cells = [_raters_of(rated) for rated in columns]
    codes, raters = pd.factorize(pd.concat(cells, ignore_index=True))
    own = np.arange(len(raters))
    first = pd.Series(own).groupby(raters.str.casefold()).transform("min").to_numpy() if options.ignore_case else own
    kept = (raters != "") & (first == own)
    if options.raters is not None:
        kept &= raters.isin(choose_raters(source, raters, options))
    renumbered = np.where(kept, np.cumsum(kept) - 1, -1).astype(np.int32)[first]
    by_column = np.split(renumbered[codes], np.cumsum([len(column) for column in cells[:-1]], dtype=int))
    by_row = [np.broadcast_to(part, len(rated.table)) for part, rated in zip(by_column, columns, strict=True)]
    return raters[kept], by_row


def _raters_of(rated: RatingColumn) -> pd.Series:
    if rated.rater_column is None:
        return pd.Series([rated.rater], dtype="str")
    raters = rated.table.text(rated.rater_column)
    if (blank := raters == "").any():
        rated.table.refuse_blanks(rated.rater_column, np.flatnonzero(blank & (rated.table.text(rated.column) != "")))
    return raters


def _read_cells(rated: RatingColumn, raters: np.ndarray) -> _Cells:
    table = rated.table
    if not rated.counts:
        cells = table.text(rated.column)
        filled = (cells != "").to_numpy() & (raters >= 0)
        return _Cells(rated, raters, np.flatnonzero(filled).astype(np.int32), cells if filled.all() else cells[filled])
    count = np.nan_to_num(table.numbers([rated.column])[:, 0])
    if len(wrong := np.flatnonzero((count < 0) | (count % 1 != 0) | (count > MAX_VOTES))):
        raise InputError(
            f"{table.place(wrong[0], rated.column)}: {count[wrong[0]]:g} is not a number of votes. "
            f"Counts are whole numbers from 0 to {MAX_VOTES:,}."
        )
    rows = np.flatnonzero(count)
    return _Cells(rated, raters, rows, pd.Series(rated.column, range(len(rows)), dtype="str"), count[rows])


def _items_of(part: _Cells, codes: dict[int, np.ndarray], blank: np.ndarray) -> np.ndarray:
    table = part.rated.table
    items = codes[id(table)][part.rows]
    if blank[items].any():
        table.refuse_blanks(table.item_column(), part.rows[blank[items]])
    return items


def _labels(parts: list[_Cells], source: Path, options: LabelOptions) -> tuple[pd.Categorical, list[Key] | None]:
    def locate(spelling: str) -> str:
        part = next(part for part in parts if (part.spelling == spelling).any())
        return part.rated.table.place(part.rows[np.argmax(part.spelling == spelling)], part.rated.column)

    codes, spellings = pd.factorize(pd.concat([part.spelling for part in parts], ignore_index=True))
    if not len(codes):
        raise InputError(f"{source}: every cell of {listing(part.rated.column for part in parts)} is blank.")
    vocabulary = read_vocabulary(spellings, np.bincount(codes), options, source, locate)
    positions, labels = pd.factorize(vocabulary.labels)
    classes = vocabulary.classes
    labels = labels.infer_objects()
    if pd.api.types.is_float_dtype(labels) and options.scale != "continuous":
        numbers = np.concatenate([labels, np.array(classes or [], float)])
        if not (numbers % 1).any() and np.abs(numbers).max() < 2**53:
            labels = labels.astype(int)
            classes = classes and [int(label) for label in classes]
    return pd.Categorical.from_codes(positions.astype(np.int32)[codes], labels), classes


def _sheets(path: Path, options: LabelOptions) -> list[Table]:
    tables = read_sheets(path, options, options.columns)
    if options.sheet is None:
        return sheets_with_items(tables)
    if not (chosen := [table for table in tables if table.sheet == options.sheet]):
        sheets = listing(table.sheet for table in tables if table.sheet) or "none"
        raise InputError(f"{path}: no sheet called {options.sheet} holds data. Correct --sheet (sheets: {sheets}).")
    return chosen
