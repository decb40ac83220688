"""Columns of ratings to one row per rating, with numbered items and raters."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.layouts import RatingColumn, choose_raters
from torchcrowd.data.options import LabelOptions
from torchcrowd.data.paths import match_ids
from torchcrowd.data.spellings import Key, read_vocabulary
from torchcrowd.data.table import Table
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
    items: pd.Index
    annotators: pd.Index | None
    traits: dict[str, TraitResponses]
    notes: list[str]


@dataclass(frozen=True)
class _Cells:
    """The rows of a column that say something."""

    rated: RatingColumn
    rows: np.ndarray
    spelling: pd.Series
    count: np.ndarray | None = None


def gather_responses(columns: list[RatingColumn], source: Path, options: LabelOptions) -> Responses:
    """Items keep the order in which the tables first list them; those that nobody rated are left out."""
    annotators, rater_codes = _number_raters(columns, source, options)
    item_codes, items = _number_items(tables_of(columns), options)
    traits, blank = {}, np.asarray(items == "")
    for trait in dict.fromkeys(rated.trait for rated in columns):
        own = [(rated, raters) for rated, raters in zip(columns, rater_codes, strict=True) if rated.trait == trait]
        parts = [_read_cells(rated, raters >= 0) for rated, raters in own]
        labels, classes = _labels(parts, source, options)
        said = labels.codes >= 0
        item = np.concatenate([_items_of(part, item_codes[id(part.rated.table)], blank) for part in parts])[said]
        annotator = np.concatenate([raters[part.rows] for part, (_, raters) in zip(parts, own, strict=True)])[said]
        counts = [part.count for part in parts if part.count is not None]
        count = np.concatenate(counts)[said] if counts else None
        traits[trait] = TraitResponses(item, None if annotators is None else annotator, labels[said], count, classes)
    rated_items = np.zeros(len(items), bool)
    for responses in traits.values():
        rated_items[responses.item] = True
    notes = []
    if len(unrated := items[~rated_items & ~blank]):
        notes.append(f"{len(unrated):,} items have no rating and are left out ({listing(unrated, 5)}).")
    if annotators is not None and (twins := annotators.str.casefold().duplicated(keep=False)).any():
        notes.append(f"{listing(annotators[twins])} count as different raters; --ignore_case true would join them.")
    renumbered = np.cumsum(rated_items, dtype=np.int32) - 1
    for responses in traits.values():
        responses.item[:] = renumbered[responses.item]
    return Responses(items[rated_items].rename("item"), annotators, traits, notes)


def tables_of(columns: list[RatingColumn]) -> list[Table]:
    return list({id(rated.table): rated.table for rated in columns}.values())


def _number_items(tables: list[Table], options: LabelOptions) -> tuple[dict[int, np.ndarray], pd.Index]:
    """Each table's rows as positions among the items. One rater's `a.wav` is another's `a`."""
    numbered, items = {}, pd.Index([], dtype="str")
    for table in tables:
        codes, ids = pd.factorize(table.ids)
        positions = match_ids(ids, items, options, table) if len(items) else np.full(len(ids), -1)
        new = positions < 0
        positions[new] = len(items) + np.arange(new.sum())
        numbered[id(table)], items = positions.astype(np.int32)[codes], items.append(ids[new])
    return numbered, items


def _number(texts: list[pd.Series]) -> tuple[list[np.ndarray], pd.Index]:
    """Each series' cells as positions among the distinct cells of them all."""
    codes, distinct = pd.factorize(pd.concat(texts, ignore_index=True))
    return np.split(codes.astype(np.int32), np.cumsum([len(text) for text in texts[:-1]], dtype=int)), distinct


def _number_raters(
    columns: list[RatingColumn], source: Path, options: LabelOptions
) -> tuple[pd.Index | None, list[np.ndarray]]:
    """The raters, and for each column the rater of each row: -1 for one whom --raters leaves out."""
    named = [rated.rater is not None or rated.rater_column is not None for rated in columns]
    if not all(named):
        if options.raters is not None or any(named):
            raise InputError(f"{source}: some ratings name no rater. Drop --raters, or see --annotator_column.")
        return None, [np.broadcast_to(np.int32(0), len(rated.table)) for rated in columns]
    codes, raters = _number([_raters_of(rated) for rated in columns])
    if options.ignore_case:
        first = pd.Series(np.arange(len(raters))).groupby(raters.str.casefold()).transform("min").to_numpy()
    else:
        first = np.arange(len(raters))
    kept = (raters != "") & (first == np.arange(len(raters)))
    if options.raters is not None:
        kept &= raters.isin(choose_raters(source, raters, options))
    renumbered = np.where(kept, np.cumsum(kept) - 1, -1).astype(np.int32)[first]
    return raters[kept], [
        np.broadcast_to(renumbered[own], len(rated.table)) for own, rated in zip(codes, columns, strict=True)
    ]


def _raters_of(rated: RatingColumn) -> pd.Series:
    if rated.rater_column is None:
        return pd.Series([rated.rater], dtype="str")
    raters = rated.table.text(rated.rater_column)
    if (blank := raters == "").any():
        rated.table.refuse_blanks(rated.rater_column, np.flatnonzero(blank & (rated.table.text(rated.column) != "")))
    return raters


def _read_cells(rated: RatingColumn, wanted: np.ndarray) -> _Cells:
    table = rated.table
    if not rated.counts:
        cells = table.text(rated.column)
        said = (cells != "").to_numpy() & wanted
        return _Cells(rated, np.flatnonzero(said).astype(np.int32), cells if said.all() else cells[said])
    count = np.nan_to_num(table.numbers([rated.column])[:, 0])
    if len(wrong := np.flatnonzero((count < 0) | (count % 1 != 0) | (count > MAX_VOTES))):
        raise InputError(
            f"{table.place(wrong[0], rated.column)}: {count[wrong[0]]:g} is not a number of votes. "
            f"Counts are whole numbers from 0 to {MAX_VOTES:,}."
        )
    rows = np.flatnonzero(count)
    return _Cells(rated, rows, pd.Series(rated.column, range(len(rows)), dtype="str"), count[rows])


def _items_of(part: _Cells, codes: np.ndarray, blank: np.ndarray) -> np.ndarray:
    table, items = part.rated.table, codes[part.rows]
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
            labels, classes = labels.astype(int), classes and [int(label) for label in classes]
    return pd.Categorical.from_codes(positions.astype(np.int32)[codes], labels), classes
