"""Reading a table of features, and refusing columns that give the answer away."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.cells import Table, parse_numbers
from torchcrowd.data.groups import GROUPING, may_name_speakers
from torchcrowd.data.options import DatasetOptions, LabelOptions, TableOptions, as_texts
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.layouts import RatingColumn
from torchcrowd.data.sheets.spellings import (
    FEATURE_CODES,
    codes_in_feature,
    keys_of,
    missing_markers,
    refuse_codes,
)
from torchcrowd.errors import InputError, listing, number_of

# The answer must never pass for a feature, even when it is a number.
# fmt: off
_NOT_FEATURES = (
    "label", "class", *names.GOLD, "groundtruth", "target", "consensus",
    *GROUPING, *names.SPLIT, *names.FOLD, *names.REMARKS,
    "annotator", "held_out", "start", "end", "starttime", "endtime", "frametime", "frameindex",
    "row", "rowid", "rownumber", "index", "idx", "id", "unnamed:01",
)
# fmt: on

# A column can follow the labels by luck if it has few rows, or few that differ from the rest.
MIN_ROWS = 8
MIN_UNUSUAL_ROWS = 3
SCREENED_ROWS = 100
MAX_COUNTED_CLASSES = 50


def table_of_frame(frame: pd.DataFrame, options: TableOptions) -> Table:
    """A DataFrame as if it were a file. Its ids are in an `item` column, or else in its index."""
    frame = frame.rename(columns=str)
    if frame.empty or frame.columns.has_duplicates:
        raise InputError("The DataFrame of features is empty, or two of its columns have one name.")
    if not {"item", *options.item_columns} & set(frame.columns):
        frame = frame.assign(item=frame.index.to_flat_index())
    text = frame.select_dtypes(exclude=["number", "bool"]).columns
    frame = frame.astype(dict.fromkeys(text, "str"))
    return Table.from_frame(frame, Path("the DataFrame"), options).with_joined_ids()


def feature_columns(
    table: Table,
    rated: list[RatingColumn],
    parts: dict[str, str],
    options: DatasetOptions,
    notes: list[str],
) -> list[str]:
    """All, or --feature_columns; less ids, labels, groups and remarks, unless they are kept.

    The folds are never a feature. --by only sorts the scores, so its numbers stay one.
    """
    folds, by = (table.find([parts.get(flag)]) for flag in ("folds", "by"))
    excluded = [*_NOT_FEATURES, folds, options.group, options.label_column, *options.item_columns]
    excluded += as_texts(options.traits) + as_texts(options.ignore_columns) + as_texts(options.unit)
    try:
        table.numbers_or_nan(by)
    except InputError:
        excluded.append(by)
    for rating in rated:
        # A rater's or a class's name may be a feature's by chance; the label column's is not.
        is_label = not (rating.rater or rating.counts)
        if is_label or rating.table.path.resolve() == table.path.resolve():
            excluded.append(rating.column)
    kept = [table.require(name, "--keep_features") for name in options.keep_features or []]
    if folds in kept:
        raise InputError(
            f"{folds} holds the folds, so it cannot be a feature. Drop it from --keep_features."
        )
    item = table.item_column()
    columns = table.data_columns(item)
    wanted = table.choose(options.feature_columns or ["*"], "--feature_columns")
    chosen = {*kept, *names.without(wanted, excluded)}
    features = [column for column in columns if column in chosen]
    if not features:
        raise InputError(
            f"{table}: there is no feature column beside {item}. Check the file and its separator."
        )
    for column in filter(may_name_speakers, features):
        if options.group is None and column not in kept and not table.text(column).is_unique:
            raise InputError(
                f"{table}: the column {column} may say whose recording each is. If so, pass "
                f"--group '{column}'. If it is a measurement, add it to --keep_features."
            )
    notes += [
        *table.notes,
        f"{table}: item: {item or 'the first column'}; {number_of(len(features), 'features')}: "
        f"{listing(features)}.",
    ]
    if left_out := [column for column in columns if column not in chosen]:
        notes.append(f"{table}: not used as features: {listing(left_out, 40)}.")
    if by in features:
        notes.append(
            f"{by} is a feature as well as --by. If it should not be, pass --ignore_columns {by}."
        )
    return features


def read_features(
    table: Table, columns: list[str], options: LabelOptions, notes: list[str]
) -> pd.DataFrame:
    """float64 features indexed by item, NaN where blank or marked as missing."""
    respelt = pd.Index(columns).difference(table.columns, sort=False)
    table = table.renamed({table.find([name], besides=columns): name for name in respelt})
    if len(absent := respelt.difference(table.columns, sort=False)):
        raise InputError(
            f"{table}: it lacks {number_of(len(absent), 'columns')} that the model was trained on "
            f"({listing(absent)}). Add them, in any order."
        )
    ids = table.unique_ids()
    table.refuse_summary_row(table.ids)
    markers = missing_markers(options)
    words = [marker for marker in keys_of(markers) if isinstance(marker, str)]
    values = table.numbers(columns, words)

    # Blank the codes that --missing names, and refuse any other.
    named = parse_numbers(markers)
    suspects = [] if options.missing == [] else [*FEATURE_CODES, *named]
    coded = []
    for position in np.flatnonzero(np.isin(values, suspects).any(0)):
        column, heading = values[:, position], columns[position]
        codes = codes_in_feature(column, named)
        if unnamed := [code for code in codes if code not in named]:
            refuse_codes(unnamed, table.place((column == unnamed[0]).argmax(), heading), markers)
        if codes:
            column[np.isin(column, codes)] = np.nan
            coded.append(heading)
    if coded:
        notes.append(f"{table}: --missing marks values of {listing(coded)} as missing.")
    return pd.DataFrame(values, ids, columns, copy=False)


def refuse_leaks(
    features: pd.DataFrame, rows: np.ndarray, traits: dict[str, Ratings], options: DatasetOptions
) -> None:
    """`features` is the whole table, in which row numbers show best; `rows` are the rated ones."""
    leaks = dict.fromkeys(_row_numbers(features), "may number the rows")
    rated = features.iloc[rows]
    for ratings in traits.values():
        for what, target, ordered in _summaries(ratings):
            for column in copies_of(rated, target, ordered=ordered):
                leaks.setdefault(column, f"repeats {what}")
    refuse_columns(leaks, options)


def refuse_columns(leaks: dict[str, str], options: DatasetOptions) -> None:
    """`leaks` says what is wrong with each column. Only the user knows which are measurements."""
    facts = [f"{name} {leaks[name]}" for name in names.without(leaks, options.keep_features or [])]
    if facts:
        raise InputError(
            f"{options.features}: {listing(facts)}, which would give the answer away.\n"
            "Add such a column to --ignore_columns, or to --keep_features if it is a measurement."
        )


def copies_of(features: pd.DataFrame, target: np.ndarray, *, ordered: bool) -> list[str]:
    """The columns with one value for each value of `target` [items], in its order if `ordered`.

    A measurement, however strong, varies among the items of one label, and so is no copy.
    """
    known = np.flatnonzero(~np.isnan(target))
    target = target.astype(np.float32)  # means that differ by the order of their sums are equal
    for rows in (known[:SCREENED_ROWS], known):  # a few rows rule out nearly every column
        by_target = features.iloc[rows].groupby(target[rows])
        lowest = by_target.min()
        is_copy = np.isclose(lowest, by_target.max(), atol=0, equal_nan=True).all(0)
        if ordered:
            steps = lowest.ffill().diff().to_numpy()
            is_copy &= ~((steps > 0).any(0) & (steps < 0).any(0))
        features = features.loc[:, is_copy]
    if not ordered:  # in a class of one item, any column has one value
        known = known[pd.Index(target[known]).duplicated(keep=False)]
    return [
        name
        for name, column in features.iloc[known].items()
        if column.count() >= MIN_ROWS
        and column.count() - column.value_counts().max() >= MIN_UNUSUAL_ROWS
    ]


def _row_numbers(features: pd.DataFrame) -> Iterator[str]:
    """Columns that may count the rows, which predict the class in a file that is sorted by it.

    They hold distinct whole numbers, and are named as counters, rise down the table, are mostly
    evenly spaced, or end the ids.
    """
    if len(features) < MIN_ROWS:
        return
    is_whole = (features.to_numpy()[:SCREENED_ROWS] % 1 == 0).all(0)
    for name, column in features.loc[:, is_whole].items():
        if not column.is_unique:
            continue
        steps = np.diff(np.sort(column))
        in_ids = column.index.str.extract(r"([0-9]+)[^0-9]*$", expand=False).astype(float)
        if (
            names.name_key(name) in names.COUNTER
            or column.is_monotonic_increasing
            or np.median(steps) == steps.min()
            or np.array_equal(in_ids, column)
        ):
            yield name


def _summaries(ratings: Ratings) -> Iterator[tuple[str, np.ndarray, bool]]:
    """What people compute from ratings: its name, its [items] values, and if they have an order."""
    totals = ratings.totals().numpy()
    several = totals.max() > 1
    is_numeric = ratings.scale != "nominal" or pd.api.types.is_numeric_dtype(ratings.classes)
    if ratings.classes is not None:
        votes = ratings.votes().numpy()
        decided = (votes == votes.max(1, keepdims=True)).sum(1) == 1
        vote = np.where(decided, votes.argmax(1), np.nan)
        yield "the raters' vote" if several else "the label", vote, False
        if several and ratings.class_count <= MAX_COUNTED_CLASSES:
            for name, count in zip(ratings.classes, votes.T, strict=True):
                yield f"the votes for {name}", count, True
                yield f"the votes for {name}", count / totals.clip(1), True
    if is_numeric:
        yield "the raters' mean" if several else "the label", ratings.mean().numpy(), True
    if ratings.anonymous or not several:
        return
    given = pd.Series(ratings.numbers.numpy(), ratings.item.numpy())
    items = range(len(ratings))
    if is_numeric:
        yield "the raters' median", given.groupby(level=0).median().reindex(items).to_numpy(), True
    rater = ratings.annotator.numpy()
    for busy in np.flatnonzero(np.bincount(rater) >= len(ratings) / 2):
        first = given[rater == busy].groupby(level=0).first().reindex(items).to_numpy()
        yield f"the ratings of {ratings.annotators[busy]}", first, ratings.classes is None
