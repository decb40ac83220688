"""Labels, recordings and features, joined by id and checked.

Each finder gives [items]: the row of each item's first copy, which is its own row if it has none.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from torchcrowd.data import names
from torchcrowd.data.audio import AudioInfo, Clip, read_clips
from torchcrowd.data.feature_leaks import label_copies, row_numbers
from torchcrowd.data.groups import Source, find_groups, refuse_splits
from torchcrowd.data.labels import MAX_PIECES, Labels, cut_pieces, labels_from_tables, rating_tables, refuse_one_class
from torchcrowd.data.layouts import RatingColumn
from torchcrowd.data.manifest import (
    Manifest,
    check_recordings,
    find_silent,
    probe_audio_or_video,
    read_manifest,
    soundtrack_notes,
)
from torchcrowd.data.options import DatasetOptions, LabelOptions, TableOptions
from torchcrowd.data.paths import match_ids, near_matches
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.responses import tables_of
from torchcrowd.data.spellings import FEATURE_CODES, codes_in_feature, keys_of, missing_markers, refuse_codes
from torchcrowd.data.table import Table
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing

# The answer must never pass for a feature, even when it is a number.
_NOT_FEATURES = (
    *("label", "class", "gold", "truth", "truelabel", "groundtruth", "target", "consensus", "annotator"),
    *(*names.GROUP, *names.SPEAKER, *names.SPLIT, *names.FOLD, *names.REMARKS),
    *("held_out", "start", "end", "starttime", "endtime"),
)

TOLERANCE = 1e-3  # of a feature's interquartile range; batches and file formats round differently
NEIGHBOURS = 4
CHANCE_MATCHES = 0.1  # other rows expected to match a row, if the columns were independent
COMMON_SHARE, COMMON_ANSWER = 0.05, 0.2  # of the items, and of the distinct rows
MOST_WEIGHED_COLUMNS = 500


def table_of_frame(frame: pd.DataFrame, options: TableOptions) -> Table:
    """A DataFrame as if it were a file. Its ids are in an `item` column, or else in its index."""
    frame = frame.rename(columns=str)
    if frame.empty or frame.columns.has_duplicates:
        raise InputError("The DataFrame of features is empty, or two of its columns have one name.")
    if not {"item", options.item_column} & set(frame.columns):
        frame = frame.assign(item=frame.index.to_flat_index())
    text = frame.select_dtypes(exclude=["number", "bool"]).columns
    return Table.from_frame(frame.astype(dict.fromkeys(text, "str")), Path("the DataFrame"), options)


def find_features(table: Table, besides: Sequence[str], kept: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """The columns that are features, and those left out as labels, groups, remarks or `besides`, unless `kept`."""
    item = table.item_column()
    excluded = {names.name_key(name) for name in (*_NOT_FEATURES, *besides)}
    columns = table.data_columns([item])
    left_out = [column for column in columns if names.name_key(column) in excluded and column not in kept]
    if len(left_out) == len(columns):
        raise InputError(f"{table}: there is no feature column beside {item}. Check the file and its separator.")
    return [column for column in columns if column not in left_out], left_out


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
    markers, headings = keys_of(missing_markers(options)), [column for column in found if column]
    words = [marker for marker in markers if isinstance(marker, str)]
    values = (table.blanked(words) if words else table).numbers(headings)
    if options.missing != [] and (coded := _blank_codes(values, table, headings, options)):
        notes.append(f"{table}: --missing marks values of {listing(coded)} as missing.")
    return pd.DataFrame(values, ids, columns, copy=False)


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


@dataclass(frozen=True)
class Dataset:
    """Every field but `notes` has a row per item, in the order of `items`. `traits` is empty without labels."""

    items: pd.Index
    traits: dict[str, Ratings]
    clips: list[Clip] | None
    infos: list[AudioInfo] | None
    features: pd.DataFrame | None
    groups: np.ndarray | None
    notes: list[str]


def load_dataset(
    options: DatasetOptions, *, labelled: bool, frame: pd.DataFrame | None = None, columns: list[str] | None = None
) -> Dataset:
    """The items are the rated ones, under the labels' ids; without labels, the recordings or else the feature rows.

    `frame` stands in for the feature file. If `columns` is given, only those features are read, and all must exist.
    """
    sheet = None
    if frame is not None:
        sheet = table_of_frame(frame, options)
        options = replace(options, features=sheet.path)
    elif options.features is not None:
        sheet = open_table(options.features, options)
    if options.audio is None and sheet is None:
        raise InputError("There is no input. Pass --audio, --features or both.")
    if options.keep_features and sheet is None:
        raise InputError("--keep_features names columns of a feature table. Pass --features too, or drop it.")
    manifest = None if options.audio is None else read_manifest(options.audio, options)
    labels, rated = _read_labels(manifest, sheet, options) if labelled else (None, [])
    notes = list(labels.notes) if labels else []
    features = None
    if sheet is not None:
        wanted = _feature_columns(sheet, rated, options, notes) if columns is None else columns
        features = read_features(sheet, wanted, options, notes)
    offered = {"recording": manifest and manifest.items, "features": None if features is None else features.index}
    rows = _join(labels, {kind: ids for kind, ids in offered.items() if ids is not None}, options, notes)

    clips, infos = None, None
    if manifest is not None:
        listed = [replace(manifest.clips[row], item=item) for item, row in rows.recording.items()]
        checked = check_recordings(listed, options, probe_audio_or_video)
        clips, infos, rows = checked.clips, checked.infos, rows.iloc[checked.positions]
        notes += checked.notes + soundtrack_notes(clips, infos)

    items, inputs = rows.index, []
    traits = {trait: ratings.reindex(items) for trait, ratings in labels.traits.items()} if labels else {}
    if manifest is not None and manifest.source is not None:
        inputs.append(([manifest.source], manifest.items[rows.recording]))
    if labels is not None:
        inputs.append((tables_of(rated), items))
    sources = [Source(tables, ids, _taken(tables, rated, options)) for tables, ids in inputs]
    if sheet is not None and features is not None:
        taken = _taken([sheet], rated, options) | set(map(names.name_key, features.columns))
        sources.append(Source([sheet], features.index[rows.features], taken))
        if labelled:
            features = _without_leaks(features, rows.features.to_numpy(), traits, options, notes)
        features = features.iloc[rows.features].set_axis(items)
    if labelled:
        _check_ignored(sources, options)
        refuse_splits(sources, options.group)
    groups, origin = find_groups(options.group, items, sources, clips, next(iter(traits.values()), None))
    dataset = Dataset(items, traits, clips, infos, features, groups, notes)
    if options.clip_seconds is not None:
        dataset, origin = _cut(dataset, options.clip_seconds, options), origin if groups is not None else "recordings"
    for ratings in dataset.traits.values():
        refuse_one_class(ratings, options.labels or options.audio or options.features)
    if dataset.groups is not None:
        notes.append(f"{len(dataset.items):,} items in {len(set(dataset.groups)):,} groups, from {origin}.")
    elif labelled:
        notes.append(f"{len(dataset.items):,} items and no groups: scores assume that the items are independent.")
    return dataset


def _read_labels(
    manifest: Manifest | None, sheet: Table | None, options: DatasetOptions
) -> tuple[Labels, list[RatingColumn]]:
    """From --labels, or else from the label column of the manifest or the feature table."""
    if options.labels is not None:
        return labels_from_tables(rating_tables(options.labels, options), options.labels, options)
    wanted = options.traits or ([options.label_column] if options.label_column else names.MANIFEST_LABEL)
    for table in (manifest.source if manifest else None, sheet):
        if table is not None and (column := table.find(wanted)) is not None:
            named = options if options.traits else replace(options, label_column=column)
            return labels_from_tables([table], table.path, named)
    raise InputError(
        f"{options.audio or options.features}: no column is called {wanted[0]}, so there are no labels. "
        "Pass --labels, or name a column of the manifest with --label_column."
    )


def _feature_columns(sheet: Table, rated: list[RatingColumn], options: DatasetOptions, notes: list[str]) -> list[str]:
    besides = [name for name in (options.group, options.label_column, *(options.traits or [])) if name]
    besides += options.ignore_columns or []
    # A rater's or a class's name may be a feature's by chance; the label column's is not.
    besides += [source.column for source in rated if _is_in(source, sheet) or not (source.rater or source.counts)]
    kept = [sheet.require(name, "--keep_features") for name in options.keep_features or []]
    columns, left_out = find_features(sheet, besides, kept)
    if left_out:
        notes.append(f"{sheet}: not used as features: {listing(left_out)}.")
    return columns


def _is_in(rated: RatingColumn, table: Table) -> bool:
    return rated.table.path.resolve() == table.path.resolve()


def _taken(tables: list[Table], rated: list[RatingColumn], options: DatasetOptions) -> set[str]:
    """The keys of the columns that hold ratings or raters, or are to be ignored."""
    paths = {table.path for table in tables}
    own = [name for source in rated if source.table.path in paths for name in (source.column, source.rater_column)]
    return {names.name_key(name) for name in (*own, *(options.ignore_columns or [])) if name}


def _check_ignored(sources: list[Source], options: DatasetOptions) -> None:
    if unknown := [name for name in options.ignore_columns or [] if not any(s.holders(name) for s in sources)]:
        raise InputError(f"No input has a column called {listing(unknown)}. Correct --ignore_columns.")


def _without_leaks(
    features: pd.DataFrame, rows: np.ndarray, traits: dict[str, Ratings], options: DatasetOptions, notes: list[str]
) -> pd.DataFrame:
    """`features` is the whole table, in which row numbers show best; `rows` are those of the rated items."""
    leaks = dict.fromkeys(row_numbers(features), "numbers the rows")
    for ratings in traits.values():
        leaks |= {name: f"repeats {what}" for name, what in label_copies(features.iloc[rows], ratings).items()}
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


def _join(
    labels: Labels | None, offered: dict[str, pd.Index], options: DatasetOptions, notes: list[str]
) -> pd.DataFrame:
    """For each item that every input has, its row in each."""
    items = labels.items if labels else next(iter(offered.values()))
    owner, rated = (options.labels or options.audio or options.features, "rated ") if labels else (options.audio, "")
    rows = pd.DataFrame(index=items)
    for kind, ids in offered.items():
        source = options.audio if kind == "recording" else options.features
        positions = np.arange(len(ids)) if ids is items else match_ids(items, ids, options, source)
        missing, unused = items[positions < 0], ids.delete(positions[positions >= 0])
        if len(missing):
            fact = f"{owner}: {len(missing):,} {rated}items have no {kind} in {source} ({listing(missing)})"
            hint, others = near_matches(missing, unused, options), len(items) - len(missing)
            if not (options.skip_missing and others):
                skip = f", or pass --skip_missing true to go on with the other {others:,}" if others else ""
                raise InputError(f"{fact}.{hint}\nAdd them, correct the ids{skip}.")
            notes.append(f"{fact}, and are left out.{hint}")
        if len(unused):
            reason = "are not rated" if labels else "have no recording"
            notes.append(f"{source}: {len(unused):,} items {reason}, and are left out.")
        rows[kind] = positions
    rows = rows[(rows >= 0).all(axis=1)]
    if rows.empty:
        raise InputError(f"No item is in both {options.audio} and {options.features}. Check their ids.")
    return rows


def _cut(dataset: Dataset, seconds: float, options: DatasetOptions) -> Dataset:
    """Each piece inherits its recording's ratings, features and group, or has the recording as its group."""
    if dataset.clips is None or dataset.infos is None:
        raise InputError("--clip_seconds cuts recordings. Pass --audio too, or drop it.")
    sources = list(zip(dataset.clips, dataset.infos, strict=True))
    total = sum(clip.seconds(info) for clip, info in sources)
    shortest = max([total / MAX_PIECES, *(options.min_samples / info.rate for info in dataset.infos if info.rate)])
    if not shortest <= seconds < np.inf:
        raise InputError(
            f"--clip_seconds {seconds:g} is out of range: the limits are --min_samples and {MAX_PIECES:,} clips. "
            f"Pass at least {shortest:.3g}."
        )
    pieces = [(row, piece) for row, (clip, info) in enumerate(sources) for piece in cut_pieces(clip, info, seconds)]
    kept = []
    for _, run in groupby(pieces, lambda pair: pair[1].path):
        of_file = list(run)
        silent = find_silent([piece for _, piece in of_file], dataset.infos[of_file[0][0]])
        kept += [pair for pair, is_silent in zip(of_file, silent, strict=True) if not is_silent]
    if not kept:
        raise InputError(f"Every clip of {seconds:g} s is silent. Pass a longer --clip_seconds.")
    rows, clips = [row for row, _ in kept], [piece for _, piece in kept]
    items = pd.Index([clip.item for clip in clips], dtype="str", name="item")
    dataset.notes.append(
        f"{len(sources):,} recordings were cut into {len(clips):,} clips of {seconds:g} s, "
        f"leaving out {len(pieces) - len(kept):,} silent ones."
    )
    groups = dataset.items.to_numpy(object) if dataset.groups is None else dataset.groups
    return Dataset(
        items,
        {trait: replace(ratings[rows], items=items) for trait, ratings in dataset.traits.items()},
        clips,
        [dataset.infos[row] for row in rows],
        None if dataset.features is None else dataset.features.iloc[rows].set_axis(items),
        groups[rows],
        dataset.notes,
    )


def same_samples(dataset: Dataset) -> np.ndarray:
    """Clips that sound the same at 16 bits, whatever their files' formats. Only those of one length are decoded."""
    clips, infos, first = dataset.clips or [], dataset.infos or [], np.arange(len(dataset.items))
    lengths = pd.Series([round(clip.seconds(info), 2) for clip, info in zip(clips, infos, strict=True)])
    rows = [row for row in np.flatnonzero(lengths.duplicated(keep=False)) if infos[row].rate]
    alike: dict[bytes, list[int]] = {}
    for position, samples in read_clips([clips[row] for row in rows]):
        if (steps := np.rint(samples * 2**15).astype(np.int32)).any():
            alike.setdefault(hashlib.sha256(steps.tobytes()).digest(), []).append(int(rows[position]))
    for copies in alike.values():
        first[copies] = min(copies)
    return first


def same_rows(features: pd.DataFrame) -> np.ndarray:
    """Rows that are equal, and too detailed to be so by chance, as rows of a few yes-or-no answers are."""
    values, own = features.to_numpy(), np.arange(len(features))
    if not values.size:
        return own
    first = _equal_rows(values)
    originals, position, sizes = np.unique(first, return_inverse=True, return_counts=True)
    if len(originals) == len(values):
        return own
    distinct = values[originals, :: values.shape[1] // MOST_WEIGHED_COLUMNS + 1]
    shares = np.column_stack([_shares(column) for column in distinct.T])
    by_chance = len(distinct) * shares.prod(1) > CHANCE_MATCHES
    # Answers that go together, such as no symptom at all, are commoner than their shares suggest.
    common = (sizes > max(3, COMMON_SHARE * len(values))) & (np.median(shares, 1) > COMMON_ANSWER)
    return np.where((by_chance | common)[position], own, first)


def _shares(column: np.ndarray) -> np.ndarray:
    """[rows]: the share of rows that have each row's value. A gap shows nothing, so it is 1."""
    _, position, uses = np.unique(column, return_inverse=True, return_counts=True)
    return np.where(np.isnan(column), 1, uses[position] / len(column))


def _equal_rows(values: np.ndarray) -> np.ndarray:
    """Equal rows are neighbours along any direction, so one sort replaces comparing every pair."""
    gaps = np.isnan(values)
    filled = np.where(gaps, 0, values)
    low, high = np.percentile(filled[:: len(values) // 1000 + 1], [25, 75], axis=0)
    scaled = (filled - low) / np.where(high > low, high - low, TOLERANCE)
    order = np.argsort(scaled @ np.random.default_rng(0).normal(size=values.shape[1]))
    pairs = np.concatenate([np.c_[order[:-step], order[step:]] for step in range(1, NEIGHBOURS + 1)])
    for columns in (slice(8), slice(None)):  # the first few rule out most pairs
        one, other = (scaled[side, columns] for side in pairs.T)
        pairs = pairs[(np.abs(one - other) <= TOLERANCE).all(1)]
    return _first_linked(len(values), pairs[(gaps[pairs[:, 0]] == gaps[pairs[:, 1]]).all(1)])


def _first_linked(count: int, pairs: np.ndarray) -> np.ndarray:
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count))
    return _first_alike(connected_components(links, directed=False)[1])


def _first_alike(keys: np.ndarray) -> np.ndarray:
    codes = pd.factorize(keys)[0]
    return np.unique(codes, return_index=True)[1][codes]


def groups_with_copies(dataset: Dataset, found: list[np.ndarray], say: Callable[[str], None]) -> np.ndarray | None:
    """The data set's groups, joined wherever a finder has `found` copies in two of them."""
    items, own = dataset.items, np.arange(len(dataset.items))
    groups = items.to_numpy(object) if dataset.groups is None else dataset.groups
    pairs = np.concatenate([np.c_[first, own] for first in found])
    apart = np.unique(pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]], axis=0)
    if not len(apart):
        return dataset.groups
    joined = groups[_first_linked(len(own), np.r_[apart, np.c_[_first_alike(groups), own]])]
    examples = listing((f"{items[copy]} = {items[first]}" for first, copy in apart), 5)
    say(
        f"{len(set(apart[:, 1])):,} items are copies of others ({examples}). Copies are held out together, "
        f"which makes {len(set(joined)):,} groups."
    )
    return joined
