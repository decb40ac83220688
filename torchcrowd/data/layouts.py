"""Which columns hold ratings, and whose: long, plain, wide or counts, in one table or in a table per rater."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.options import DatasetOptions, LabelOptions
from torchcrowd.data.paths import compose, item_of
from torchcrowd.data.spellings import marks_missing
from torchcrowd.data.table import NOT_A_NUMBER, Table, parse_numbers
from torchcrowd.errors import InputError, listing

ONLY_TRAIT = "label"

_NOT_A_RATER = re.compile(
    r"(?<![a-z])(age|sex|gender|date|duration|diagnosis|speaker|patient|subject|mean|average|avg|median|mode|sd|total"
    r"|sum|summary|consensus|majority|gold|truth)(?![a-z])",
    re.IGNORECASE,
)
_SEPARATORS = r"[\s_.:/\-]"
_SAMPLE_ROWS = 2000


@dataclass(frozen=True)
class RatingColumn:
    """A column of labels, or of vote counts for the class that heads it. With no rater it is anonymous."""

    table: Table
    column: str
    trait: str = ONLY_TRAIT
    rater: str | None = None
    rater_column: str | None = None
    counts: bool = False


def find_rating_columns(tables: list[Table], source: Path, options: LabelOptions) -> tuple[str, list[RatingColumn]]:
    """The layout, and every column of ratings. Among several plain tables, each is one rater's."""
    besides = []
    if isinstance(options, DatasetOptions):
        besides = [options.group or "group", *(options.ignore_columns or [])]
    chosen = None if options.raters is None else {compose(str(rater)) for rater in options.raters}
    several = len(tables) > 1
    if several and chosen and chosen <= {_table_rater(table, source) for table in tables}:
        tables = [table for table in tables if _table_rater(table, source) in chosen]
    if several and (strays := [str(table) for table in tables if table.find_item_column() is None]):
        raise InputError(f"{strays[0]}: no column of item ids. Add one, or leave it out with --raters or --sheet.")
    found = [_columns_of_table(table, options, besides) for table in tables]
    layouts = list(dict.fromkeys(layout for layout, _ in found))
    if len(layouts) > 1 or (several and layouts == ["wide"] and options.layout == "auto"):
        raise InputError(
            f"{source}: {listing(_table_rater(table, source) for table in tables)} are not one rater's labels each. "
            "Choose with --sheet or --raters, name the labels with --label_column or --traits, "
            "or pass --layout wide to pool sheets that have a column per rater."
        )
    columns = [rated for _, table_columns in found for rated in table_columns]
    if layouts == ["plain"] and not several:
        _refuse_repeats(tables[0])
    for table in tables:
        table.refuse_summary_row()
    if layouts == ["plain"] and several:
        if chosen is None:
            _refuse_unlikely_raters(source, [_table_rater(table, source) for table in tables])
        return "table per rater", [replace(rated, rater=_table_rater(rated.table, source)) for rated in columns]
    return layouts[0], columns


def choose_raters(source: object, raters: Collection[str], options: LabelOptions) -> list[str]:
    """Those that --raters names, each of whom must be among `raters`."""
    chosen = [compose(str(rater)) for rater in options.raters or []]
    if unknown := [rater for rater in chosen if rater not in raters]:
        known = listing(dict.fromkeys(raters))
        raise InputError(f"{source}: no rater is called {listing(unknown)}. Choose --raters from: {known}.")
    return chosen


def _table_rater(table: Table, source: Path) -> str:
    if table.path == source:
        return compose(table.sheet or source.stem)
    return item_of(table.path, source)


def _refuse_repeats(table: Table) -> None:
    table.keep((table.ids != "").to_numpy()).unique_ids(
        table.item_column(),
        "Keep one row for each, or name the raters' column with --annotator_column, "
        "or pass --layout long if the rows are votes by unknown raters.",
    )


def _columns_of_table(table: Table, options: LabelOptions, besides: list[str]) -> tuple[str, list[RatingColumn]]:
    """The layout's name, and the columns that hold ratings. `besides` names columns that do not."""
    item = table.item_column()
    rater_column = _rater_column(table, options, item)
    passed_over = {names.name_key(name) for name in (*names.BOOKKEEPING, *besides)}
    others = [
        column
        for column in table.columns
        if column not in (item, rater_column) and names.name_key(column) not in passed_over
    ]
    if options.layout == "counts":
        if options.traits:
            raise InputError(f"{table}: a table of vote counts holds one trait. Drop --traits or --layout counts.")
        return "counts", [RatingColumn(table, column, counts=True) for column in _named(table, others)]
    labels = {} if options.layout == "wide" else _label_columns(table, options, others)
    if labels:
        _refuse_doubtful_ids(table, [column for column in others if column not in labels.values()])
        layout = "long" if rater_column or options.layout == "long" else "plain"
        return layout, [RatingColumn(table, labels[trait], trait, rater_column=rater_column) for trait in labels]
    if rater_column or options.layout in ("long", "plain") or not others:
        raise InputError(
            f"{table}: no column is called {listing(options.traits or ['label'])}. "
            f"Choose --label_column or --traits from: {listing(table.columns)}."
        )
    return "wide", _wide_columns(table, options, _named(table, others))


def _rater_column(table: Table, options: LabelOptions, item: str) -> str | None:
    if options.annotator_column is not None:
        if options.layout not in ("auto", "long"):
            raise InputError(f"--annotator_column belongs to the long layout, not to --layout {options.layout}.")
        return table.require(options.annotator_column, "--annotator_column")
    return table.find(names.ANNOTATOR, [item]) if options.layout in ("auto", "long") else None


def _label_columns(table: Table, options: LabelOptions, others: list[str]) -> dict[str, str]:
    """The column of each trait; empty if the table has no such columns, and so may be wide."""
    if options.traits:
        if not any(table.find([trait]) for trait in options.traits):
            return {}
        return {trait: table.require(trait, "--traits") for trait in options.traits}
    if options.label_column is not None:
        return {ONLY_TRAIT: table.require(options.label_column, "--label_column")}
    candidates = [column for column in others if not names.is_index(column)]
    usual = [column for column in candidates if names.name_key(column) in names.ANSWER]
    if (column := table.find(["label"])) is None and len(usual) > 1:
        raise InputError(f"{table}: any of {listing(usual)} could hold the labels. Choose with --label_column.")
    if column is None and len(usual) == 1 and (len(candidates) == 1 or names.name_key(usual[0]) in names.LABEL):
        column = usual[0]
    if column is None and len(candidates) == 1:
        column = candidates[0]
    return {} if column is None else {ONLY_TRAIT: column}


def _refuse_doubtful_ids(table: Table, unused: list[str]) -> None:
    """Ids taken from the wrong column would silently pool or scatter the ratings."""
    item = table.item_column()
    if table.options.item_column is not None or names.name_key(item) == "item":
        return
    rivals = [column for column in unused if not names.is_index(column)]
    vague = names.is_index(item) or names.name_key(item) in names.VAGUE_ITEM
    if not (vague and table.ids.str.isdigit().all() and table.ids.is_unique):  # not row numbers
        rivals = [column for column in rivals if names.name_key(column) in set(names.ITEM) - set(names.VAGUE_ITEM)]
    if rivals:
        raise InputError(
            f"{table}: the items could be named by {item or 'the unnamed first column'} or by {listing(rivals)}. "
            "Choose with --item_column."
        )


def _named(table: Table, columns: list[str]) -> list[str]:
    return table.data_columns(besides=set(table.columns) - set(columns))


def _wide_columns(table: Table, options: LabelOptions, columns: list[str]) -> list[RatingColumn]:
    if not options.traits:
        found = [RatingColumn(table, column, rater=column) for column in columns]
    else:
        found = [rated for trait in options.traits for rated in _trait_columns(table, columns, trait)]
    if options.raters is not None:
        chosen = choose_raters(table, [rated.rater or "" for rated in found], options)
        return [rated for rated in found if rated.rater in chosen]
    _refuse_unlikely_raters(table, [rated.rater or "" for rated in found])
    for trait in options.traits or [ONLY_TRAIT]:
        _refuse_lookalikes(table, [rated.column for rated in found if rated.trait == trait], options)
    return found


def _trait_columns(table: Table, columns: list[str], trait: str) -> list[RatingColumn]:
    """Headings such as `Anna G`, `G_rater1` or `G1`."""
    name = re.escape(trait)
    forms = re.compile(f"{name}{_SEPARATORS}+(.+)|(.+?){_SEPARATORS}+{name}|{name}([0-9]+)", re.IGNORECASE)
    matches = [match for column in columns if (match := forms.fullmatch(column))]
    if not matches:
        raise InputError(
            f"{table}: no heading is {trait}, or joins it to a rater as in rater1_{trait}. "
            f"Correct --traits; the headings are {listing(columns)}."
        )
    return [RatingColumn(table, match.string, trait, rater=match[match.lastindex or 0]) for match in matches]


def _refuse_unlikely_raters(source: object, raters: list[str]) -> None:
    """`Subject 3` may well be a listener, so numbered names pass."""
    unnumbered = [rater for rater in dict.fromkeys(raters) if not rater[-1:].isdigit()]
    if unlikely := [rater for rater in unnumbered if _NOT_A_RATER.search(rater)]:
        raise _not_raters(source, unlikely, "their names", raters)


def _not_raters(source: object, unlikely: list[str], reason: str, raters: list[str]) -> InputError:
    likely = [rater for rater in dict.fromkeys(raters) if rater not in unlikely] or ["Ann", "Ben"]
    example = ",".join(likely if len(likely) <= 20 else [*likely[:3], "..."])
    return InputError(
        f"{source}: going by {reason}, these are not raters: {listing(unlikely)}. List the raters, "
        f'as in --raters "[{example}]", or name the labels with --label_column or --traits.'
    )


def _refuse_lookalikes(table: Table, columns: list[str], options: LabelOptions) -> None:
    """Stop at vote counts, at a column of something else, and at traits taken for raters."""
    sample = table.keep(np.arange(len(table)) < _SAMPLE_ROWS)
    cells = pd.concat([sample.text(column) for column in columns], ignore_index=True)
    codes, spellings = pd.factorize(cells)
    numbers = parse_numbers(pd.Series(spellings), options.decimal, table)
    absent = spellings.isin(["", *NOT_A_NUMBER]) | marks_missing(spellings, numbers, options)
    codes = codes.reshape(len(columns), -1)
    rated = ~absent[codes]
    values = np.where(absent, np.nan, numbers)[codes]
    if options.layout == "auto" and not options.traits:
        if np.array_equal(rated, ~np.isnan(values)) and _look_like_counts(values, columns):
            raise InputError(
                f"{table}: the columns {listing(columns)} may be classes with vote counts, or raters who disagree. "
                "Pass --layout counts or --layout wide."
            )
        if traits := _repeated_traits(columns):
            raise InputError(
                f"{table}: the headings {listing(columns, 4)} seem to cross raters with traits. Name the traits, "
                f'perhaps --traits "[{",".join(traits)}]", or pass --layout wide if each column is a rater.'
            )
    if odd := [columns[k] for k in _odd_columns(codes, rated, values)]:
        raise _not_raters(table, odd, "their values", columns)


def _look_like_counts(values: np.ndarray, columns: list[str]) -> bool:
    """Raters rise and fall together; a vote for one class is a vote less for another. `values` is [columns, rows]."""
    counts = np.nan_to_num(values)
    blanks_are_unrated = np.isnan(values).any() and (values == 0).any()
    if len(columns) < 2 or blanks_are_unrated or (counts < 0).any() or (counts % 1).any():
        return False
    numbered = all(re.fullmatch(r"\D+[0-9]+", column) for column in columns)
    if numbered and np.isnan(values).any():
        return False
    return bool(counts.sum(0).var() < (0.5 if numbered else 1) * counts.var(1).sum())


def _repeated_traits(columns: list[str]) -> list[str]:
    """If two-part headings form a full grid, the part without digits, or else the last."""
    parts = [re.fullmatch(f"(.+){_SEPARATORS}(.+)", column) for column in columns]
    if not all(parts):
        return []
    first, last = (list(dict.fromkeys(part[k] for part in parts if part)) for k in (1, 2))
    if min(len(first), len(last)) < 2 or len(first) * len(last) != len(columns):
        return []
    return first if any(character.isdigit() for character in "".join(last)) else last


def _odd_columns(codes: np.ndarray, rated: np.ndarray, values: np.ndarray) -> list[int]:
    """Columns that vary, yet mostly hold what no other column does. All three are [columns, rows]."""
    used = [np.unique(column[mask]) for column, mask in zip(codes, rated, strict=True)]
    users = np.bincount(np.concatenate(used), minlength=codes.max() + 1)
    lows, highs = np.fmin.reduce(values, 1), np.fmax.reduce(values, 1)
    if rated.any(1).sum() < 2:
        return []
    odd = []
    for k in np.flatnonzero(rated.sum(1) >= 3):
        foreign = users[codes[k]] == 1
        low = np.fmin.reduce(np.delete(lows, k))
        high = np.fmax.reduce(np.delete(highs, k))
        # On a fine scale no two raters give the same number, so any within reach of the others' range is at home.
        margin = (high - low) / 2 if high > low else 2
        foreign &= ~((values[k] >= low - margin) & (values[k] <= high + margin))
        if len(used[k]) > 1 and foreign[rated[k]].mean() > 0.7:
            odd.append(int(k))
    return odd
