"""Reading a table of features, without the columns that give the answer away: labels, their copies, row numbers."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import gammaln

from torchcrowd.data import names
from torchcrowd.data.layouts import RatingColumn
from torchcrowd.data.options import DatasetOptions, LabelOptions, TableOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.spellings import FEATURE_CODES, codes_in_feature, keys_of, missing_markers, refuse_codes
from torchcrowd.data.table import Table
from torchcrowd.errors import InputError, listing

# The answer must never pass for a feature, even when it is a number.
_NOT_FEATURES = (
    *("label", "class", "gold", "truth", "truelabel", "groundtruth", "target", "consensus", "annotator"),
    *(*names.GROUP, *names.SPEAKER, *names.SPLIT, *names.FOLD, *names.REMARKS),
    *("held_out", "start", "end", "starttime", "endtime", "frametime", "frameindex"),
)

ODDS = 1e4  # against any column of a table matching the labels by chance
SCREENED_ITEMS = 100
FINE_SCALE = 20  # distinct values; no measurement puts that many in perfect order
SAME_CORRELATION = 0.9999
CORRECTED_SHARE = 0.03  # of the labels may have changed since a copy was made
MOST_COMPARED_CLASSES = 50
FEWEST_NUMBERED_ROWS = 8


def table_of_frame(frame: pd.DataFrame, options: TableOptions) -> Table:
    """A DataFrame as if it were a file. Its ids are in an `item` column, or else in its index."""
    frame = frame.rename(columns=str)
    if frame.empty or frame.columns.has_duplicates:
        raise InputError("The DataFrame of features is empty, or two of its columns have one name.")
    if not {"item", *options.item_columns} & set(frame.columns):
        frame = frame.assign(item=frame.index.to_flat_index())
    text = frame.select_dtypes(exclude=["number", "bool"]).columns
    return Table.from_frame(frame.astype(dict.fromkeys(text, "str")), Path("the DataFrame"), options).with_joined_ids()


def feature_columns(table: Table, rated: list[RatingColumn], options: DatasetOptions, notes: list[str]) -> list[str]:
    """All, or --feature_columns; but not ids, labels, groups and remarks, unless --keep_features names them."""
    flagged = [options.group, options.label_column, *(options.traits or []), *(options.ignore_columns or [])]
    flagged += options.item_columns
    # A rater's or a class's name may be a feature's by chance; the label column's is not.
    own_path = table.path.resolve()
    ratings = [r.column for r in rated if r.table.path.resolve() == own_path or not (r.rater or r.counts)]
    excluded = {names.name_key(name) for name in (*_NOT_FEATURES, *filter(None, flagged), *ratings)}
    kept = [table.require(name, "--keep_features") for name in options.keep_features or []]
    item = table.item_column()
    columns = table.data_columns([item])
    left_out = [column for column in columns if names.name_key(column) in excluded and column not in kept]
    if options.feature_columns is not None:
        chosen = {*table.choose(options.feature_columns, "--feature_columns"), *kept}
        left_out = [column for column in columns if column in left_out or column not in chosen]
    if len(left_out) == len(columns):
        raise InputError(f"{table}: there is no feature column beside {item}. Check the file and its separator.")
    features = [column for column in columns if column not in left_out]
    notes += [
        *table.notes,
        f"{table}: item: {item or 'the first column'}; {len(features):,} features: {listing(features)}.",
    ]
    if left_out:
        notes.append(f"{table}: not used as features: {listing(left_out, 40)}.")
    return features


def read_features(table: Table, columns: list[str], options: LabelOptions, notes: list[str]) -> pd.DataFrame:
    """float64 features indexed by item, NaN where blank or marked as missing."""
    present = set(table.columns)
    found = [column if column in present else table.find([column], besides=columns) for column in columns]
    if absent := [column for column, match in zip(columns, found, strict=True) if match is None]:
        raise InputError(
            f"{table}: it lacks {len(absent):,} columns that the model was trained on ({listing(absent)}). "
            "Add them, in any order."
        )
    ids = table.unique_ids(table.item_column())
    table.refuse_summary_row()
    headings = [column for column in found if column]
    words = [marker for marker in keys_of(missing_markers(options)) if isinstance(marker, str)]
    values = (table.blanked(words) if words else table).numbers(headings)
    if options.missing != [] and (coded := _blank_codes(values, table, headings, options)):
        notes.append(f"{table}: --missing marks values of {listing(coded)} as missing.")
    return pd.DataFrame(values, ids, columns, copy=False)


def without_leaks(
    features: pd.DataFrame, rows: np.ndarray, traits: dict[str, Ratings], options: DatasetOptions, notes: list[str]
) -> pd.DataFrame:
    """`features` is the whole table, in which row numbers show best; `rows` are those of the rated items."""
    leaks = dict.fromkeys(_row_numbers(features), "numbers the rows")
    for ratings in traits.values():
        leaks |= {name: f"repeats {what}" for name, what in _label_copies(features.iloc[rows], ratings).items()}
    kept = set(map(names.name_key, options.keep_features or []))
    leaks = {name: reason for name, reason in leaks.items() if names.name_key(name) not in kept}
    if not leaks:
        return features
    reasons = listing(f"{name} {reason}" for name, reason in leaks.items())
    remedy = "Name any that is a real measurement in --keep_features."
    if len(leaks) == features.shape[1]:
        raise InputError(f"{options.features}: no feature is left, since {reasons}. {remedy}")
    notes.append(f"{options.features}: not used as features, since they give the answer away: {reasons}. {remedy}")
    return features.drop(columns=list(leaks))


def copies_of(features: pd.DataFrame, target: np.ndarray, *, ordered: bool) -> list[str]:
    """The columns that are a function of `target` [items]: any function of classes, a monotonic one of numbers.

    A measurement, however strong, varies among items of one label, and so is none.
    """
    known = np.flatnonzero(~np.isnan(target))
    if len(known) < 3 or not (spread := np.ptp(target[known])):
        return []
    target = np.round(target / spread, 9)  # means that differ only by the order of their sums are equal
    values = features.to_numpy()
    # A few items rule out nearly every column.
    sample = np.random.default_rng(0).permutation(known)[:SCREENED_ITEMS]
    screened = values[sample]
    present = ~np.isnan(screened)
    if ordered:
        suspects = np.abs(_correlations(screened, target[sample])) > 0.5
    else:
        usual = pd.DataFrame(screened).groupby(target[sample]).transform("median").to_numpy()
        suspects = ((usual == screened) | ~present).mean(0) > 0.8
    copies = []
    evidence = _follows_numbers if ordered else _follows_classes
    for position in np.flatnonzero(suspects | (present.sum(0) < 3)):
        rows = known[~np.isnan(values[known, position])]
        if len(rows) >= 3 and evidence(values[rows, position], target[rows]) > np.log(ODDS * len(suspects)):
            copies.append(features.columns[position])
    return copies


def _blank_codes(values: np.ndarray, table: Table, headings: list[str], options: LabelOptions) -> list[str]:
    """Blank the codes that --missing names, in place, and refuse any other. Gives the columns that had some."""
    markers = missing_markers(options)
    named = [marker for marker in keys_of(markers) if isinstance(marker, float)]
    coded = []
    unnamed: dict[float, str] = {}
    for position in np.flatnonzero(np.isin(values, [*FEATURE_CODES, *named]).any(0)):
        column = values[:, position]
        for code in codes_in_feature(column, named):
            if code in named:
                column[column == code] = np.nan
                coded.append(headings[position])
            else:
                unnamed.setdefault(code, table.place(int(np.argmax(column == code)), headings[position]))
    refuse_codes(list(unnamed), unnamed.__getitem__, markers)
    return list(dict.fromkeys(coded))


def _row_numbers(features: pd.DataFrame) -> list[str]:
    """The columns that number the rows, in any order. Files are often sorted by class, so these predict it."""
    values = features.to_numpy()
    if len(values) < FEWEST_NUMBERED_ROWS:
        return []
    whole = features.loc[:, (values[:SCREENED_ITEMS] % 1 == 0).all(0)]
    serial = [name for name, column in whole.items() if column.is_unique and _is_serial(column)]
    if len(serial) > max(1, features.shape[1] / 2):  # a table of ranks
        return [str(name) for name in serial if (features[name].diff().iloc[1:] == 1).all()]
    return list(map(str, serial))


def _is_serial(column: pd.Series) -> bool:
    """For distinct numbers: named as a counter, taken from the ids, or too crowded to be distinct by chance."""
    if (column % 1 != 0).any():
        return False
    in_ids = pd.to_numeric(column.index.astype("str").str.extract(r"([0-9]+)[^0-9]*$", expand=False), errors="coerce")
    if names.name_key(str(column.name)) in names.ROW_NUMBER or np.array_equal(in_ids, column):
        return True
    steps = np.diff(np.sort(column))
    places = steps.sum() / steps.min() + 1
    expected_repeats = len(column) * (len(column) - 1) / (2 * places)
    return bool(places == len(column) or expected_repeats > np.log(ODDS))


def _label_copies(features: pd.DataFrame, ratings: Ratings) -> dict[str, str]:
    """Each column that repeats the ratings, however it is renamed, rescaled or rounded, and what it repeats."""
    copies: dict[str, str] = {}
    for what, target, ordered in _summaries(ratings):
        copies = dict.fromkeys(copies_of(features, target, ordered=ordered), what) | copies
    if _is_numeric(ratings):
        copies = dict.fromkeys(_beyond_reliability(features, ratings), "the raters' mean") | copies
    return copies


def _is_numeric(ratings: Ratings) -> bool:
    return ratings.scale != "nominal" or pd.api.types.is_numeric_dtype(ratings.classes)


def _summaries(ratings: Ratings) -> Iterator[tuple[str, np.ndarray, bool]]:
    """What people compute from ratings: its name, its [items] values (NaN where undefined), and if they have order."""
    totals = ratings.totals().numpy()
    several = totals.max() > 1
    if ratings.classes is not None:
        votes = ratings.votes().numpy()
        decided = (votes == votes.max(1, keepdims=True)).sum(1) == 1
        yield "the raters' vote" if several else "the label", np.where(decided, votes.argmax(1), np.nan), False
        if several and ratings.class_count <= MOST_COMPARED_CLASSES:
            for name, count in zip(ratings.classes, votes.T, strict=True):
                yield f"the votes for {name}", count, True
                yield f"the votes for {name}", count / totals.clip(1), True
    if _is_numeric(ratings):
        mean = ratings.mean().numpy()
        yield "the raters' mean" if several else "the label", mean, True
        if several:
            yield "the raters' sum", mean * totals, True
    if several and not ratings.anonymous:
        long = _long_frame(ratings)
        if _is_numeric(ratings):
            median = long.groupby("item").number.median().reindex(range(len(ratings)))
            yield "the raters' median", median.to_numpy(), True
        long = long.drop_duplicates(["item", "rater"])
        for rater in np.flatnonzero(np.bincount(long.rater) >= len(ratings) / 2):
            own = long[long.rater == rater].set_index("item").number.reindex(range(len(ratings)))
            yield f"the ratings of {ratings.annotators[rater]}", own.to_numpy(), ratings.classes is None


def _long_frame(ratings: Ratings) -> pd.DataFrame:
    columns = {"item": ratings.item, "rater": ratings.annotator, "number": ratings.numbers}
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()})


def _follows_classes(column: np.ndarray, target: np.ndarray) -> float:
    """The log odds against the column having one value per class by chance; 0 if it has not."""
    usual = pd.Series(column).groupby(target).transform("median").to_numpy()
    misses = (column != usual).sum()
    uses = np.unique(column, return_counts=True)[1]
    if misses > CORRECTED_SHARE * (len(column) - uses.max()):
        return 0
    choices = (len(np.unique(target)) + misses) * np.log(len(uses)) + misses * np.log(len(column))
    return float(_log_arrangements(uses) - choices)


def _follows_numbers(column: np.ndarray, target: np.ndarray) -> float:
    """The log odds against the column rising or falling with the target by chance; 0 if it does not."""
    order = np.argsort(target)
    _, starts, sizes = np.unique(target[order], return_index=True, return_counts=True)
    lows = np.minimum.reduceat(column[order], starts)
    highs = np.maximum.reduceat(column[order], starts)
    is_function = bool((highs - lows <= 1e-9 * np.ptp(column)).all())
    uses = np.unique(column, return_counts=True)[1]
    if abs(_correlations(column[:, None], target)[0]) > SAME_CORRELATION:
        return _log_arrangements(sizes)
    monotonic = (highs[:-1] <= lows[1:]).all() or (lows[:-1] >= highs[1:]).all()
    # An honest yes or no can part the high ratings from the low.
    if monotonic and len(uses) > 2 and (is_function or len(sizes) >= FINE_SCALE):
        return min(_log_arrangements(uses), _log_arrangements(sizes))
    return 0


def _log_arrangements(counts: np.ndarray) -> float:
    return float(gammaln(counts.sum() + 1) - gammaln(counts + 1).sum())


def _correlations(values: np.ndarray, target: np.ndarray) -> np.ndarray:
    """[columns], each over the rows where it has a value; NaN for a constant column."""
    present = ~np.isnan(values)
    count = present.sum(0)
    target = target - target.mean()
    with np.errstate(all="ignore"):
        centred = np.where(present, values - np.nansum(values, 0) / count, 0)
        target_squares = target**2 @ present - (target @ present) ** 2 / count
        return target @ centred / np.sqrt((centred**2).sum(0) * target_squares)


def _beyond_reliability(features: pd.DataFrame, ratings: Ratings) -> list[str]:
    """The columns that follow the mean far more closely than the raters' own errors allow, as a weighted mean does."""
    mean, totals = ratings.mean().numpy(), ratings.totals().numpy()
    repeated = totals > 1
    if ratings.anonymous or repeated.sum() < FINE_SCALE:
        return []
    long = _long_frame(ratings)
    long = long[repeated[long["item"]]]
    deviation = long.number - mean[long["item"]]
    error = deviation - deviation.groupby(long.rater).transform("mean")
    error_of_mean = (error**2).sum() / (totals[repeated] - 1).sum() * (1 / totals[repeated]).mean()
    values = features.to_numpy()[repeated]
    unexplained = 1 - _correlations(values, mean[repeated]) ** 2
    too_close = (unexplained < 0.02) & (unexplained * mean[repeated].var() < error_of_mean / 10)
    return list(features.columns[too_close & ((~np.isnan(values)).sum(0) >= FINE_SCALE)])
