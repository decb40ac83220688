"""Tables of ratings, in any layout, as one row per rating with numbered items and raters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.cells import Table
from torchcrowd.data.ids import match_ids
from torchcrowd.data.options import DatasetOptions, LabelOptions, Scale
from torchcrowd.data.paths import UNREAD_TABLE_SUFFIXES, visible_files, with_suffixes
from torchcrowd.data.sheets import answers, wide
from torchcrowd.data.sheets.layouts import (
    ONLY_TRAIT,
    RatingColumn,
    choose_raters,
    describe_columns,
    find_rating_columns,
    rater_of_file,
)
from torchcrowd.data.sheets.spellings import (
    TAG_CLASSES,
    Key,
    Locate,
    find_separator,
    missing_markers,
    plain_spelling,
    read_vocabulary,
    refuse_lists,
    refuse_missing_words,
    refuse_row_per_tick,
    tag_table,
)
from torchcrowd.data.tables import TABLE_SUFFIXES, read_sheets, sheets_with_items
from torchcrowd.errors import InputError, listing

MAX_VOTES = 10**9


@dataclass(frozen=True)
class TraitResponses:
    """[ratings] each. `item` and `annotator` are positions; `count` is None unless the table holds
    vote counts.
    """

    item: np.ndarray
    annotator: np.ndarray | None
    labels: pd.Categorical
    count: np.ndarray | None
    classes: list[Key] | None

    def followed_by(self, more: "TraitResponses") -> "TraitResponses":
        """For single ratings of the same classes."""
        item = np.concatenate([self.item, more.item])
        annotator = None if self.annotator is None else np.r_[self.annotator, more.annotator]
        labels = pd.Categorical([*self.labels, *more.labels], self.labels.categories)
        return replace(self, item=item, annotator=annotator, labels=labels)


@dataclass(frozen=True)
class Responses:
    """What `source` holds, and the `columns` that it came from. `notes` say what was inferred.

    `scale` is the one that a flag, or the name of the labels' column, gives.
    """

    source: object
    columns: list[RatingColumn]
    items: pd.Index
    annotators: pd.Index | None
    traits: dict[str, TraitResponses]
    notes: list[str]
    scale: Scale | None


@dataclass(frozen=True)
class _Cells:
    """The `rows` of a column that are filled. `raters` has the rater of every row of its table."""

    rated: RatingColumn
    raters: np.ndarray
    rows: np.ndarray
    spelling: pd.Series
    count: np.ndarray | None = None


def read_responses(labels: str | Path | Sequence[str | Path], options: LabelOptions) -> Responses:
    """A file, a folder with a table per rater, or several of either, each in its own layout."""
    paths = [Path(labels)] if isinstance(labels, str | Path) else list(map(Path, labels))
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise InputError("--labels names no file, or one file twice. Name each once.")
    saved = [file for path in paths for file in answers.answer_files(path)]
    if len(paths) == 1 and not saved:
        columns = find_rating_columns(_rating_tables(paths[0], options), paths[0], options)
    else:
        columns = [rated for path in paths for rated in _columns_to_merge(path, paths, options)]
        _refuse_unrelated_counts([rated for rated in columns if rated.counts])
        columns += answers.answer_columns(saved, options, columns)
    if not isinstance(options, DatasetOptions):  # whose other inputs may have the column
        refuse_unknown_columns(tables_of(columns), options)
    return responses_in(columns, listing(paths), options)


def refuse_unknown_columns(tables: list[Table], options: LabelOptions) -> None:
    known = [column for table in tables for column in (*table.columns, *table.headings)]
    for flag in ("ignore_columns", "label_column", "annotator_column", "trait_column"):
        given = getattr(options, flag) or []
        given = [given] if isinstance(given, str) else given
        if unknown := names.without(given, known):
            raise InputError(f"No input has a column called {listing(unknown)}. Correct --{flag}.")


def responses_in(columns: list[RatingColumn], source: object, options: LabelOptions) -> Responses:
    """Items keep the order in which the tables first list them; those that nobody rated are left
    out.
    """
    tables = tables_of(columns)
    notes = _describe_tables(columns)
    is_mushra = names.among([rated.column for rated in columns], [names.MUSHRA_SCORE])
    if is_mushra and not (options.scale or options.classes or options.merge):
        options = replace(options, scale="continuous")
    named = [rated for rated in columns if rated.rater or rated.rater_column]
    only_pages_name = 0 < len(named) < len(columns) and all(
        answers.is_saved(rated) for rated in named
    )
    if only_pages_name or (named and any(rated.counts for rated in columns)):
        notes.append("Vote counts name no raters, so all the ratings are pooled as votes.")
        columns = [replace(rated, rater=None, rater_column=None) for rated in columns]
    annotators, rater_codes = _number_raters(columns, source, options)
    item_codes, items = _number_items(tables, options)
    blank = np.asarray(items == "")
    is_rated = np.zeros(len(items), bool)
    traits: dict[str, TraitResponses] = {}
    for trait in dict.fromkeys(rated.trait for rated in columns):
        pairs = zip(columns, rater_codes, strict=True)
        parts = [_read_cells(rated, raters) for rated, raters in pairs if rated.trait == trait]
        item = np.concatenate([_items_of(part, item_codes, blank) for part in parts])
        annotator = (
            None
            if annotators is None
            else np.concatenate([part.raters[part.rows] for part in parts])
        )
        # A page asks about each ticked tag on its own.
        if trait in traits and answers.is_saved(parts[0].rated):
            yes_or_no = replace(options, ticks=False, classes=TAG_CLASSES, merge=None)
            more = _trait_responses(parts, item, annotator, source, yes_or_no, notes)
            traits[trait] = traits[trait].followed_by(more[trait])
        else:
            traits |= _trait_responses(parts, item, annotator, source, options, notes)
    if len(traits) > 1 and not options.traits:  # such as a checkbox that nobody ticked
        constant = [
            trait for trait, responses in traits.items() if len(responses.labels.unique()) < 2
        ]
        if 0 < len(constant) < len(traits):
            notes.append(f"Left out, since every answer is the same: {listing(constant)}.")
            traits = {
                trait: responses for trait, responses in traits.items() if trait not in constant
            }
    for responses in traits.values():
        is_rated[responses.item] = True
    renumbered = np.cumsum(is_rated, dtype=np.int32) - 1
    for responses in traits.values():
        responses.item[:] = renumbered[responses.item]

    if len(unrated := items[~is_rated & ~blank]):
        notes.append(
            f"{len(unrated):,} items have no rating and are left out ({listing(unrated, 5)})."
        )
    items = items[is_rated].rename("item")
    return Responses(source, columns, items, annotators, traits, notes, options.scale)


def tables_of(columns: list[RatingColumn]) -> list[Table]:
    return list({id(rated.table): rated.table for rated in columns}.values())


def _rating_tables(path: Path, options: LabelOptions) -> list[Table]:
    """All but those that a listening page saved."""
    saved = answers.answer_files(path)
    if not path.is_dir():
        return [] if saved else _sheets(path, options)
    files = [file for file in visible_files(path) if file not in saved]
    files = with_suffixes(files, (*TABLE_SUFFIXES, *UNREAD_TABLE_SUFFIXES))
    if not files and not saved:
        raise InputError(
            f"{path}: the folder holds no table. Name a file, or a folder with one table per rater."
        )
    by_rater = {file: rater_of_file(file, path) for file in files}
    if options.raters and set(options.raters) <= set(by_rater.values()):
        files = [file for file in files if by_rater[file] in options.raters]
    try:
        return [table for file in files for table in _sheets(file, options)]
    except InputError as error:
        raise InputError(f"{error} If the file is no rater's, move it away.") from error


def _columns_to_merge(path: Path, paths: list[Path], options: LabelOptions) -> list[RatingColumn]:
    """One of several inputs. A plain table is one rater's."""
    if not (tables := _rating_tables(path, options)):
        return []
    table = tables[0]
    raters = [name for name in options.raters or [] if table.find([str(name)])]
    own = replace(options, raters=raters or None)
    # A table whose names say what it is does not need the flags that are meant for the others.
    has_labels = table.find(["label"]) or (table.find(names.LABEL) and table.find(names.ANNOTATOR))
    is_clear = has_labels or options.layout == "by_rater" or options.items
    is_chosen = options.layout == "long" or table.find([options.label_column or ""])
    if table.find(names.CLEAR_ITEM) and is_clear and not is_chosen:
        own = replace(own, layout="auto", items=None, label_column=None, annotator_column=None)
    rater = path.stem if [other.stem for other in paths].count(path.stem) == 1 else str(path)
    columns = find_rating_columns(tables, path, own)
    return [replace(rated, rater=rater) if rated.layout == "plain" else rated for rated in columns]


def _refuse_unrelated_counts(columns: list[RatingColumn]) -> None:
    """--layout counts would take the raters of a wide table for classes."""
    tables = tables_of(columns)
    classes = [{rated.column for rated in columns if rated.table is table} for table in tables]
    for table, own in zip(tables, classes, strict=True):
        if own.isdisjoint(classes[0]):
            raise InputError(
                f"{table}: as vote counts, it shares no class with {tables[0]}. Give the classes "
                "the same headings or, if its columns are raters, save it with a row per rating."
            )


def _describe_tables(columns: list[RatingColumn]) -> list[str]:
    """Tables that are read alike, as in a folder, are described once."""
    by_table: dict[int, list[RatingColumn]] = {}
    for rated in columns:
        by_table.setdefault(id(rated.table), []).append(rated)
    alike: dict[tuple[str, ...], list[list[RatingColumn]]] = {}
    for own in by_table.values():
        alike.setdefault((own[0].layout, *own[0].table.columns, *own[0].table.headings), []).append(
            own
        )
    notes = []
    for first, *others in alike.values():
        notes += describe_columns(first)
        if others:
            notes.append(f"Read in the same way: {listing(own[0].table for own in others)}.")
    return notes


def _trait_responses(
    parts: list[_Cells],
    item: np.ndarray,
    annotator: np.ndarray | None,
    source: object,
    options: LabelOptions,
    notes: list[str],
) -> dict[str, TraitResponses]:
    """One trait or, if its answers tick several tags, a yes/no trait for each tag."""
    trait = parts[0].rated.trait
    codes, spellings = pd.factorize(pd.concat([part.spelling for part in parts], ignore_index=True))
    if not len(codes):
        raise InputError(
            f"{source}: every cell of {listing(part.rated.column for part in parts)} is blank."
        )
    count = None
    if any(part.count is not None for part in parts):
        count = np.concatenate(
            [np.ones(len(part.rows)) if part.count is None else part.count for part in parts]
        )

    def locate(spelling: str) -> str:
        part = next(part for part in parts if (part.spelling == spelling).any())
        return part.rated.table.place(
            part.rows[np.argmax(part.spelling == spelling)], part.rated.column
        )

    if not options.ticks or count is not None:
        if options.ticks is None and count is None:
            refuse_lists(spellings, options, locate)
        labels, classes = _labels(codes, spellings, source, options, locate)
        observed = labels.codes >= 0
        item = item[observed]
        annotator, count = (
            None if values is None else values[observed] for values in (annotator, count)
        )
        if options.ticks is None and annotator is not None and options.scale in (None, "nominal"):
            refuse_row_per_tick(item, annotator, codes[observed], spellings, source)
        return {trait: TraitResponses(item, annotator, labels[observed], count, classes)}

    refuse_missing_words(spellings, options, locate)
    answered = ~spellings.isin(missing_markers(options, spellings))[codes]
    item, annotator = item[answered], None if annotator is None else annotator[answered]
    ticked = tag_table(spellings, options, source).iloc[codes[answered]]
    names_raters = annotator is not None or parts[0].rated.layout == "plain"
    if names_raters and find_separator(spellings) is None:  # a row per tick
        ticked = ticked.groupby(
            [item, np.zeros_like(item) if annotator is None else annotator]
        ).any()
        item = ticked.index.get_level_values(0).to_numpy()
        annotator = None if annotator is None else ticked.index.get_level_values(1).to_numpy()
    if not (ticked.nunique() > 1).any():
        raise InputError(
            f"{source}: every answer ticks the same tags. Check --label_column, --classes and "
            "--ticks."
        )
    notes.append(f"Each tag is a yes/no trait: {listing(ticked)}.")
    return {
        f"{trait} {tag}" if trait != ONLY_TRAIT or tag == ONLY_TRAIT else tag: TraitResponses(
            item.copy(),
            annotator,
            pd.Categorical.from_codes(ticked[tag].astype(int), TAG_CLASSES),
            None,
            [*TAG_CLASSES],
        )
        for tag in ticked
    }


def _number_items(
    tables: list[Table], options: LabelOptions
) -> tuple[dict[int, np.ndarray], pd.Index]:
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
    columns: list[RatingColumn], source: object, options: LabelOptions
) -> tuple[pd.Index | None, list[np.ndarray]]:
    """The raters, and for each column the rater of each row: -1 for whom --raters leaves out."""
    named = [rated.rater is not None or rated.rater_column is not None for rated in columns]
    if not all(named):
        if options.raters is not None or any(named):
            raise InputError(
                f"{source}: some ratings name no rater. Drop --raters, or see --annotator_column."
            )
        return None, [np.broadcast_to(np.int32(0), len(rated.table)) for rated in columns]
    cells = [_raters_of(rated) for rated in columns]
    codes, raters = pd.factorize(pd.concat(cells, ignore_index=True))
    own = np.arange(len(raters))
    first = pd.Series(own).groupby(raters.map(plain_spelling)).transform("min").to_numpy()
    if not options.ignore_case:
        if options.raters is None and len(twins := np.flatnonzero(first != own)):
            raise InputError(
                f"{source}: the raters {raters[first[twins[0]]]} and {raters[twins[0]]} differ "
                "only in case or typing. Join them with --ignore_case true, "
                "or keep both by listing every rater in --raters."
            )
        first = own
    kept = (raters != "") & (first == own)
    if options.raters is not None:
        kept &= raters.isin(choose_raters(source, raters, options))
    renumbered = np.where(kept, np.cumsum(kept) - 1, -1).astype(np.int32)[first]
    by_column = np.split(
        renumbered[codes], np.cumsum([len(column) for column in cells[:-1]], dtype=int)
    )
    by_row = [
        np.broadcast_to(part, len(rated.table))
        for part, rated in zip(by_column, columns, strict=True)
    ]
    return raters[kept], by_row


def _raters_of(rated: RatingColumn) -> pd.Series:
    if rated.rater_column is None:
        return pd.Series([rated.rater], dtype="str")
    raters = rated.table.text(rated.rater_column)
    if (blank := raters == "").any():
        rated.table.refuse_blanks(
            rated.rater_column, np.flatnonzero(blank & (rated.table.text(rated.column) != ""))
        )
    return raters


def _read_cells(rated: RatingColumn, raters: np.ndarray) -> _Cells:
    table = rated.table
    if not rated.counts:
        cells = table.text(rated.column)
        filled = (cells != "").to_numpy() & (raters >= 0)
        filled = filled if rated.rows is None else filled & rated.rows
        return _Cells(
            rated,
            raters,
            np.flatnonzero(filled).astype(np.int32),
            cells if filled.all() else cells[filled],
        )
    choice = "If this column is no class, list those that are in --classes."
    try:
        count = np.nan_to_num(table.numbers([rated.column])[:, 0])
    except InputError as error:
        raise InputError(f"{error} {choice}") from error
    if len(wrong := np.flatnonzero((count < 0) | (count % 1 != 0) | (count > MAX_VOTES))):
        raise InputError(
            f"{table.place(wrong[0], rated.column)}: {count[wrong[0]]:g} is not a number of votes. "
            f"Counts are whole numbers from 0 to {MAX_VOTES:,}. {choice}"
        )
    count = count if rated.rows is None else count * rated.rows
    rows = np.flatnonzero(count)
    return _Cells(
        rated, raters, rows, pd.Series(rated.column, range(len(rows)), dtype="str"), count[rows]
    )


def _items_of(part: _Cells, codes: dict[int, np.ndarray], blank: np.ndarray) -> np.ndarray:
    table = part.rated.table
    items = codes[id(table)][part.rows]
    if blank[items].any():
        table.refuse_blanks(table.item_column(), part.rows[blank[items]])
    return items


def _labels(
    codes: np.ndarray,
    spellings: pd.Index,
    source: object,
    options: LabelOptions,
    locate: Locate,
) -> tuple[pd.Categorical, list[Key] | None]:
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
    tables = [wide.without_void_rows(table, options) for table in tables]
    if options.sheet is None:
        return sheets_with_items(tables)
    if not (chosen := [table for table in tables if table.sheet == options.sheet]):
        sheets = listing(table.sheet for table in tables if table.sheet) or "none"
        raise InputError(
            f"{path}: no sheet called {options.sheet} holds data. Correct --sheet (sheets: "
            f"{sheets})."
        )
    return chosen
