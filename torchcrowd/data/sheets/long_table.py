"""Files of ratings, in any layout, as one long table: a row per rating.

The files are opened, `layouts` finds their columns of ratings, those are stacked, and `spellings`
reads their cells as labels.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from torchcrowd.data import names, paths
from torchcrowd.data.cells import Table
from torchcrowd.data.ids import match_ids, refuse_two_spellings
from torchcrowd.data.options import OTHER_ANSWERS, LabelOptions, Scale, as_texts
from torchcrowd.data.sheets import answers, spellings
from torchcrowd.data.sheets.layouts import (
    ONLY_TRAIT,
    RatingColumn,
    Reserved,
    choose_raters,
    find_rating_columns,
)
from torchcrowd.data.sheets.spellings import TAG_CLASSES
from torchcrowd.data.tables import TABLE_SUFFIXES, read_sheets, sheets_with_items
from torchcrowd.errors import InputError, listing, number_of

MAX_VOTES = 10**9

_SAMPLE_ITEMS = 2000
_MIN_REPEATS = 3
# By column, the values that mark a row as nobody's answer. Qualtrics' Status is a word or its code.
_VOID = {
    "status": r".*(preview|survey test|spam).*|1|2|8|9|12|17|40",
    "distributionchannel": "preview|test",
    "assignmentstatus": "rejected",  # Mechanical Turk
    "assignment:status": "rejected",  # Toloka
}

Paths = str | Path | Sequence[str | Path]
# Each trait's rows, and its classes if a flag orders them.
Traits = dict[str, tuple[pd.DataFrame, list | None]]


@dataclass(frozen=True)
class LongTable:
    """The ratings in the `columns` of `source`. `notes` say what was inferred.

    A trait's rows have `item` and `label`, and `annotator` or `count` if the files do. Items and
    annotators are given as positions in `items` and `annotators`, which all traits share. `scale`
    is the one that a flag, or the name of the labels' column, gives.
    """

    source: object
    columns: list[RatingColumn]
    traits: Traits
    items: pd.Index
    annotators: pd.Index | None
    scale: Scale | None
    notes: list[str]

    def answers(self, trait: str) -> pd.DataFrame:
        """A trait's rows, with ids in place of positions."""
        rows, _ = self.traits[trait]
        rows = rows.assign(item=self.items[rows["item"]])
        if self.annotators is not None:
            rows["annotator"] = self.annotators[rows.annotator]
        return rows


def read_long_table(
    labels: Paths, options: LabelOptions, reserved: Reserved = (), other_inputs: bool = False
) -> LongTable:
    """From a file, a folder with a table per rater, or several of either, each in its own layout.

    With `other_inputs`, a flag may name a column that only those have.
    """
    sources = paths.as_paths(labels)
    if not sources or len(set(map(Path.resolve, sources))) < len(sources):
        raise InputError("--labels names no file, or one file twice. Name each once.")
    saved = answers.answer_files(sources)
    merging = len(sources) > 1 or saved
    stems = [path.stem for path in sources]
    columns = []
    for path in sources:
        if tables := _rating_tables(path, options):
            tables, options = _with_pairs(tables, options)
            applied = _options_among_others(tables[0], options) if merging else options
            for rated in find_rating_columns(tables, path, applied, reserved):
                if merging and rated.layout == "plain":  # then the table is one rater's
                    rater = path.stem if stems.count(path.stem) == 1 else str(path)
                    rated = replace(rated, rater=rater)
                columns.append(rated)
    if merging:
        _refuse_unrelated_counts(columns)
    columns += answers.answer_columns(saved, options, columns)
    if not other_inputs:
        refuse_unknown_columns(tables_of(columns), options)
    return to_long_table(columns, listing(sources), options)


def to_long_table(columns: list[RatingColumn], source: object, options: LabelOptions) -> LongTable:
    """Items keep the order in which the tables first list them. Unrated ones are left out."""
    notes = list(_describe_tables(columns))
    columns = [answers.without_rejected(rated, options) for rated in columns]
    options = replace(options, scale=options.scale or answers.stated_scale(columns, options))
    named = [rated for rated in columns if rated.names_raters]
    cannot_name_all = any(rated.counts for rated in columns) or all(map(answers.is_saved, named))
    if 0 < len(named) < len(columns) and cannot_name_all:
        notes.append("Vote counts name no raters, so all the ratings are pooled as votes.")
        columns = [replace(rated, rater=None, rater_column=None) for rated in columns]
    annotators, rater_codes = _number_raters(columns, source, options)
    items, item_codes = _number_items(tables_of(columns), options)

    traits: Traits = {}
    for trait in dict.fromkeys(rated.trait for rated in columns):
        stacked = {
            rated: _filled_cells(rated, item_codes[rated.table], rater_codes.get(rated))
            for rated in columns
            if rated.trait == trait
        }
        if options.scale in OTHER_ANSWERS:
            traits[trait] = _as_typed(stacked, options), None
        elif trait in traits and answers.is_saved(next(iter(stacked))):
            # A listening page asks about each tag of a multi-label answer on its own.
            yes_or_no = replace(options, ticks=False, classes=TAG_CLASSES, merge=None)
            later, _ = _read_cells(stacked, source, yes_or_no, notes)[trait]
            traits[trait] = pd.concat([traits[trait][0], later]), TAG_CLASSES
        else:
            traits |= _read_cells(stacked, source, options, notes)

    # Such as a checkbox that nobody ticked.
    constant = [trait for trait, (rows, _) in traits.items() if rows.label.nunique() < 2]
    if 0 < len(constant) < len(traits) and not options.traits:
        notes.append(f"Left out, since every answer is the same: {listing(constant)}.")
        for trait in constant:
            del traits[trait]

    is_rated = np.zeros(len(items), bool)
    for rows, _ in traits.values():
        is_rated[rows["item"]] = True
    positions = is_rated.cumsum(dtype=np.int32) - 1
    for rows, _ in traits.values():
        rows["item"] = positions[rows["item"]]
    if len(unrated := items[~is_rated]):
        notes.append(
            f"{number_of(len(unrated), 'items are', 'item is')} left out for lack of a rating "
            f"({listing(unrated, 5)})."
        )
    items = items[is_rated].rename("item")
    return LongTable(source, columns, traits, items, annotators, options.scale, notes)


def tables_of(columns: list[RatingColumn]) -> dict[Table, list[RatingColumn]]:
    """Each table, with its columns. Those always come together."""
    return {table: list(own) for table, own in groupby(columns, lambda rated: rated.table)}


def refuse_unknown_columns(tables: Iterable[Table], options: LabelOptions) -> None:
    known = [column for table in tables for column in (*table.columns, *table.headings)]
    for flag in "ignore_columns", "label_column", "annotator_column", "trait_column":
        if unknown := names.without(as_texts(getattr(options, flag)), known):
            raise InputError(f"No input has a column called {listing(unknown)}. Correct --{flag}.")


def _rating_tables(path: Path, options: LabelOptions) -> list[Table]:
    """All but those that a listening page saved."""
    saved = answers.answer_files(path)
    if not path.is_dir():
        return [] if saved else _sheets(path, options)
    suffixes = TABLE_SUFFIXES + paths.UNREAD_TABLE_SUFFIXES
    files = paths.with_suffixes(paths.visible_files(path), suffixes)
    if not files:
        raise InputError(
            f"{path}: the folder holds no table. Name a file, or a folder with one table per rater."
        )
    raters = {
        file: paths.item_of(paths.unpacked_name(file), path) for file in files if file not in saved
    }
    if options.raters and set(options.raters).issubset(raters.values()):
        raters = {file: rater for file, rater in raters.items() if rater in options.raters}
    try:
        return [table for file in raters for table in _sheets(file, options)]
    except InputError as error:
        raise InputError(f"{error} If the file is no rater's, move it away.") from error


def _sheets(path: Path, options: LabelOptions) -> list[Table]:
    tables = read_sheets(path, options, options.columns, ask_layout=options.layout == "auto")
    tables = [_without_void_rows(table, options) for table in tables]
    if options.sheet is None:
        return sheets_with_items(tables)
    if chosen := [table for table in tables if table.sheet == options.sheet]:
        return chosen
    sheets = listing(table.sheet or "none" for table in tables)
    raise InputError(
        f"{path}: no sheet called {options.sheet} holds data. Correct --sheet (sheets: {sheets})."
    )


def _without_void_rows(table: Table, options: LabelOptions) -> Table:
    """Leave out what the tool marked as a preview, a test, spam or rejected."""
    for column in names.without(names.among(table.columns, _VOID), options.ignore_columns or []):
        key, cells = names.name_key(column), table.text(column)
        void = cells.str.fullmatch(_VOID[key], case=False)
        if void.any() and (key != "status" or _is_qualtrics(table, cells)):
            note = (
                f"{table}: {column} marks {void.sum():,} of {len(table):,} rows as previews, "
                "tests, spam or rejected. They are left out, unless you pass "
                f"{options.also_ignoring([column])}."
            )
            if void.all():
                raise InputError(note)
            table = table.keep(~void).with_note(note)
    return table


def _is_qualtrics(table: Table, status: pd.Series) -> bool:
    """Another table's Status may be anything."""
    ids = table.find(["responseid"])
    has_its_ids = ids and table.text(ids).str.startswith("R_").any()
    return has_its_ids or "recordeddate" in table or (status == "Survey Preview").any()


def _with_pairs(tables: list[Table], options: LabelOptions) -> tuple[list[Table], LabelOptions]:
    """Where the headings are those of comparisons, the pair is the item, and the scale is pairs."""
    first = tables[0]
    has_choice = first.find(names.CHOICE) or not first.find_item_column()
    if options.scale not in (None, "pairs") or options.item_column or not has_choice:
        return tables, options
    for sides in names.SIDES:
        if len(names.among(first.columns, sides)) == 2:
            options = replace(options, scale="pairs", item_column=list(sides))
            return [replace(table, options=options).with_joined_ids() for table in tables], options
    return tables, options


def _options_among_others(table: Table, options: LabelOptions) -> LabelOptions:
    """A table whose names say what it is does not need the flags that are meant for the others."""
    raters = [name for name in options.raters or [] if str(name) in table]
    options = replace(options, raters=raters or None)
    has_labels = "label" in table or (table.find(names.LABEL) and table.find(names.ANNOTATOR))
    is_clear = has_labels or options.layout == "by_rater" or options.items
    is_chosen = options.layout == "long" or table.find([options.label_column])
    if table.find(names.CLEAR_ITEM) and is_clear and not is_chosen:
        return replace(options, layout="auto", items=None, label_column=None, annotator_column=None)
    return options


def _refuse_unrelated_counts(columns: list[RatingColumn]) -> None:
    """--layout counts would take the raters of a wide table for classes."""
    counts = [rated for rated in columns if rated.counts]
    classes = {rated.column for rated in counts if rated.table is counts[0].table}
    for table, its_columns in tables_of(counts).items():
        if classes.isdisjoint(rated.column for rated in its_columns):
            raise InputError(
                f"{table}: as vote counts, it shares no class with {counts[0].table}. Give the "
                "classes the same headings or, if its columns are raters, save it with a row per "
                "rating."
            )


def _describe_tables(columns: list[RatingColumn]) -> Iterator[str]:
    """The role of each column. Tables that are read alike, as in a folder, are described once."""
    by_table = tables_of(columns)
    alike: dict[tuple, list[Table]] = {}
    for table, (first, *_) in by_table.items():
        alike.setdefault((first.layout, *table.columns, *table.headings), []).append(table)
    for table, *others in alike.values():
        yield from table.notes
        if not table.headings:  # a survey has noted its roles already
            first = by_table[table][0]
            role = {"wide": "raters", "counts": "classes"}.get(first.layout, "label")
            roles = {
                "item": table.item_column(),
                "rater": first.rater_column,
                "trait": first.trait_column,
                role: dict.fromkeys(rated.column for rated in by_table[table]),
            }
            yield table.describe_roles(f"ratings in the {first.layout} layout", roles)
        if others:
            yield f"Read in the same way: {listing(others)}."


def _number_items(
    tables: Iterable[Table], options: LabelOptions
) -> tuple[pd.Index, dict[Table, np.ndarray]]:
    """The items, and each table's rows as positions in them, or -1 for a blank id.

    One table's `a.wav` is another's `a`.
    """
    items = pd.Index([], dtype="str")
    numbered = {}
    for table in tables:
        codes, ids = table.ids.replace("", None).factorize()
        refuse_two_spellings(ids, table)
        positions = match_ids(ids, items, options, table)
        new = positions < 0
        positions[new] = len(items) + np.arange(new.sum())
        numbered[table] = np.append(positions, -1)[codes]
        items = items.append(ids[new])
    return items, numbered


def _number_raters(
    columns: list[RatingColumn], source: object, options: LabelOptions
) -> tuple[pd.Index | None, dict[RatingColumn, np.ndarray]]:
    """The raters, and each column's: one for each row, or one for all. -1 is left out."""
    named = [rated.names_raters for rated in columns]
    if not all(named):
        if options.raters is not None or any(named):
            raise InputError(
                f"{source}: some ratings name no rater. Drop --raters, or see --annotator_column."
            )
        return None, {}
    cells = list(map(_raters_of, columns))
    codes, written = pd.concat(cells).factorize()
    raters = written
    for twin, rater in spellings.twins_among(written).items():
        if options.ignore_case:
            raters = raters.where(raters != twin, rater)
        elif options.raters is None:
            raise InputError(
                f"{source}: the raters {rater} and {twin} differ only in case or typing. Join "
                "them with --ignore_case true, or keep both by listing every rater in --raters."
            )
    kept = raters[raters != ""].unique()
    if options.raters is not None:
        kept = kept[kept.isin(choose_raters(source, written, options))]
    ends = np.cumsum(list(map(len, cells)))
    by_column = np.split(kept.get_indexer(raters)[codes], ends)
    return kept, dict(zip(columns, by_column, strict=False))


def _raters_of(rated: RatingColumn) -> pd.Series:
    if rated.rater_column is None:
        return pd.Series([rated.rater])
    table = rated.table
    raters = table.text(rated.rater_column)
    table.refuse_blanks(rated.rater_column, (raters == "") & (table.text(rated.column) != ""))
    return raters


def _filled_cells(rated: RatingColumn, item: np.ndarray, rater: np.ndarray | None) -> pa.Table:
    """One column's part of the long table. `label` is as typed, and `row` is its position."""
    table = rated.table
    cells = {"item": item, "row": np.arange(len(table))}
    if rated.counts:
        count = _vote_counts(table, rated.column)
        cells |= {"label": pa.repeat(rated.column, len(table)), "count": count}
        filled = count > 0
    else:
        cells["label"] = labels = table.text(rated.column).array
        filled = labels != ""
    if rater is not None:
        cells["annotator"] = np.broadcast_to(rater, len(table))
        filled &= rater >= 0
    filled &= rated.rows
    table.refuse_blanks(table.ids.name, filled & (item < 0))
    return pa.table(cells) if filled.all() else pa.table(cells).filter(filled)


def _vote_counts(table: Table, column: str) -> np.ndarray:
    choice = "If this column is no class, list those that are in --classes."
    try:
        count = np.nan_to_num(table.numbers_or_nan(column))
    except InputError as error:
        raise InputError(f"{error} {choice}") from error
    is_wrong = (count < 0) | (count % 1 != 0) | (count > MAX_VOTES)
    table.refuse(
        is_wrong,
        f"{count[is_wrong.argmax()]:g} is not a number of votes. Counts are whole numbers from 0 "
        f"to {MAX_VOTES:,}. {choice}",
        column,
    )
    return count


def _as_typed(stacked: dict[RatingColumn, pa.Table], options: LabelOptions) -> pd.DataFrame:
    """One trait's preferences or transcripts, indexed by their rows in the files."""
    parts = []
    for rated, cells in stacked.items():
        table, rows = rated.table, cells.to_pandas()
        if options.scale == "pairs":
            for role, side in zip(["left", "right"], options.item_columns, strict=False):
                rows[role] = table.text(table.require(side, "--item_column")).array[rows.row]
            if tie := table.find(names.TIE):
                rows["tie"] = table.text(tie).array[rows.row]
        parts.append(rows.set_axis(table.rows[rows.pop("row")]))
    rows = pd.concat(parts)
    return rows[~rows.label.isin(spellings.missing_markers(options))]


def _read_cells(
    stacked: dict[RatingColumn, pa.Table], source: object, options: LabelOptions, notes: list[str]
) -> Traits:
    """One trait's cells as labels or, if its answers are multi-label, a yes/no trait per tag."""
    first = next(iter(stacked))
    cells = pa.concat_tables(stacked.values(), promote_options="permissive")
    rows = cells.drop_columns("row").to_pandas(split_blocks=True, use_threads=False)
    if rows.empty:
        raise InputError(
            f"{source}: every cell of {listing(rated.column for rated in stacked)} is blank."
        )

    def locate(spelling: str) -> str:
        return next(
            rated.table.place(row, rated.column)
            for rated, part in stacked.items()
            for row in part["row"].to_numpy()[part["label"].to_numpy() == spelling]
        )

    codes, typed = rows.label.factorize()
    if all(answers.holds_names(rated, options) for rated in stacked):  # 007 is not 7
        spellings.refuse_missing_words(typed, options, locate)
        return {first.trait: (rows, None)}
    rows = rows.fillna({"count": 1})  # a single rating among vote counts
    ticks = False if "count" in rows else options.ticks
    if ticks:
        spellings.refuse_missing_words(typed, options, locate)
        traits = _read_tags(rows, first, source, options)
        notes.append(f"Each tag is a yes/no trait: {listing(traits)}.")
        return traits

    if ticks is None:
        spellings.refuse_lists(typed, options, locate)
    labels, classes = spellings.read_vocabulary(typed, np.bincount(codes), options, source, locate)
    is_answer = labels.notna().to_numpy()[codes]
    if ticks is None and first.names_raters and options.scale in (None, "nominal"):
        _refuse_row_per_tag(rows[is_answer & (rows["item"] < _SAMPLE_ITEMS)], source)
    rows["label"] = pd.Categorical.from_codes(*labels.factorize())[codes]
    return {first.trait: (rows[is_answer], classes)}


def _read_tags(
    rows: pd.DataFrame, first: RatingColumn, source: object, options: LabelOptions
) -> Traits:
    codes, typed = rows.label.factorize()
    is_answer = ~typed.isin(spellings.missing_markers(options, typed))[codes]
    ids = pd.MultiIndex.from_frame(rows.drop(columns="label"))
    tags = spellings.tag_table(typed, options, source).iloc[codes].set_axis(ids)[is_answer]
    is_one_rater_each = first.names_raters or first.layout == "plain"
    if is_one_rater_each and spellings.tag_separator(typed) is None:  # a row per tag
        tags = tags.groupby(ids.names).any()
    if (tags.nunique() < 2).all():
        raise InputError(
            f"{source}: every answer ticks the same tags. Check --label_column, --classes and "
            "--ticks."
        )
    traits: Traits = {}
    for tag in tags:
        is_only_trait = first.trait == ONLY_TRAIT and tag != ONLY_TRAIT
        name = tag if is_only_trait else f"{first.trait} {tag}"
        labels = pd.Categorical.from_codes(tags[tag].astype(int), TAG_CLASSES)
        traits[name] = tags.index.to_frame(index=False).assign(label=labels), TAG_CLASSES
    return traits


def _refuse_row_per_tag(rows: pd.DataFrame, source: object) -> None:
    """Stop if raters answer again and never alike, as retests would."""
    if all(map(spellings.LOOSE_NUMBER.fullmatch, rows.label.unique()[: spellings.MAX_TAGS])):
        return
    repeats = rows.duplicated(["item", "annotator"]).sum()
    if repeats >= _MIN_REPEATS and not rows.duplicated().any():
        raise InputError(
            f"{source}: raters answer an item again {repeats} times, and never alike. Pass "
            "--ticks true if each row is one of several ticks, or --ticks false if they are "
            "retests."
        )
