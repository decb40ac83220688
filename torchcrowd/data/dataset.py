"""Labels, recordings and features, joined by id and checked; and the items among them that are copies of others."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import compress, groupby

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from torchcrowd.data import names
from torchcrowd.data.audio import AudioInfo, Clip, read_clips
from torchcrowd.data.feature_table import feature_columns, read_features, refuse_leaks, table_of_frame
from torchcrowd.data.groups import Source, find_groups, find_parts, may_name_speakers, refuse_splits
from torchcrowd.data.labels import Labels, labels_from_table, read_labels
from torchcrowd.data.layouts import RatingColumn
from torchcrowd.data.manifest import (
    Manifest,
    find_silent,
    probe_audio_or_video,
    read_manifest,
    usable_clips,
)
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.paths import match_ids, near_matches
from torchcrowd.data.ratings import Ratings, refuse_one_class
from torchcrowd.data.responses import refuse_unknown_columns, tables_of
from torchcrowd.data.table import Table
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing

MAX_CUT_CLIPS = 10_000_000

# Finding equal rows of features.
TOLERANCE = 1e-3  # of a feature's interquartile range; batches and file formats round differently
NEIGHBOURS = 4
CHANCE_MATCHES = 0.1  # other rows expected to match a row, if the columns were independent
COMMON_SHARE, COMMON_ANSWER = 0.05, 0.2  # of the items, and of the distinct rows
MOST_WEIGHED_COLUMNS = 500


@dataclass(frozen=True)
class Dataset:
    """Every field but `notes` has a row per item, in the order of `items`. `traits` is empty without labels.

    `parts` has each item's value for the flags `folds` and `by`, where they name a column.
    """

    items: pd.Index
    traits: dict[str, Ratings]
    clips: list[Clip] | None
    infos: list[AudioInfo] | None
    features: pd.DataFrame | None
    groups: np.ndarray | None
    notes: list[str]
    parts: dict[str, np.ndarray] = field(default_factory=dict)


def load_dataset(
    options: DatasetOptions,
    *,
    labelled: bool,
    frame: pd.DataFrame | None = None,
    columns: list[str] | None = None,
    labels: Labels | None = None,
    parts: dict[str, str] | None = None,
) -> Dataset:
    """The items are the rated ones, under the labels' ids; without labels, the recordings or else the feature rows.

    `frame` stands in for the feature file. If `columns` is given, only those features are read, and all must exist.
    `labelled` reads the labels and checks them for training; `labels` that only score a model are given instead.
    `parts` has the columns that --folds and --by name.
    """
    parts = parts or {}
    sheet = None
    if frame is not None:
        sheet = table_of_frame(frame, options)
        options = replace(options, features=sheet.path)
    elif options.features is not None:
        sheet = open_table(options.features, options)
    if options.audio is None and sheet is None:
        raise InputError("There is no input. Pass --audio, --features or both.")
    for flag in ("keep_features", "feature_columns"):
        if getattr(options, flag) and sheet is None:
            raise InputError(f"--{flag} names columns of a feature table. Pass --features too, or drop it.")
    manifest = None if options.audio is None else read_manifest(options.audio, options)
    if labelled:
        labels = _read_labels(manifest, sheet, ignoring(options, parts.values()))
    rated = labels.columns if labels else []
    notes = list(labels.notes) if labels else []
    notes += manifest.notes if manifest else []
    offered = {} if manifest is None else {"recording": manifest.items}
    features = None
    if sheet is not None:
        wanted = _feature_columns(sheet, rated, parts, options, notes) if columns is None else columns
        features = read_features(sheet, wanted, options, notes)
        offered["features"] = features.index
    rows = _join(labels, offered, options, notes)
    clips, infos = None, None
    if manifest is not None:
        rows, clips, infos = _with_usable_clips(rows, manifest, options, notes)
    items = rows.index
    traits = {trait: ratings.reindex(items) for trait, ratings in labels.traits.items()} if labels else {}

    # Any input may have a column of groups.
    sources = []
    if manifest is not None and manifest.source is not None:
        sources.append(_source([manifest.source], manifest.items[rows.recording], rated, options))
    if labels is not None:
        sources.append(_source(tables_of(rated), items, rated, options))
    if sheet is not None and features is not None:
        sources.append(_source([sheet], features.index[rows.features], rated, options, features.columns))
        if labelled:
            refuse_leaks(features, rows.features.to_numpy(), traits, options)
        features = features.iloc[rows.features].set_axis(items)
    if labelled:
        refuse_unknown_columns([table for source in sources for table in source.tables], options)
        refuse_splits(sources, [options.group, parts.get("folds")])
    groups, origin = find_groups(
        options.group, items, sources, clips, next(iter(traits.values())) if labelled else None
    )
    values = {flag: find_parts(choice, flag, items, sources, clips)[0] for flag, choice in parts.items()}

    dataset = Dataset(items, traits, clips, infos, features, groups, notes, values)
    if options.clip_seconds is not None:
        dataset = _cut(dataset, options.clip_seconds, options)
        origin = "recordings" if groups is None else origin
    for ratings in dataset.traits.values() if labelled else []:
        refuse_one_class(ratings, options.labels_name or options.audio or options.features)
    if dataset.groups is not None:
        notes.append(f"{len(dataset.items):,} items in {len(set(dataset.groups)):,} groups, from {origin}.")
    elif labels is not None:
        notes.append(f"{len(dataset.items):,} items and no groups: scores assume that the items are independent.")
    return dataset


def ignoring(options: DatasetOptions, columns: Iterable[str]) -> DatasetOptions:
    """Options under which these columns pass for neither a rater nor a feature."""
    return replace(options, ignore_columns=[*(options.ignore_columns or []), *columns] or None)


def same_samples(dataset: Dataset) -> np.ndarray:
    """[items]: the first clip that sounds the same as each at 16 bits. Only clips that share a length are decoded."""
    clips, infos = dataset.clips or [], dataset.infos or []
    first = np.arange(len(dataset.items))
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
    """[items]: the first row equal to each. Rows that may be equal by chance, as yes-or-no answers are, stay apart."""
    values = features.to_numpy()
    own = np.arange(len(features))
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


def groups_with_copies(dataset: Dataset, found: list[np.ndarray], say: Callable[[str], None]) -> np.ndarray | None:
    """The data set's groups, joined wherever `same_samples` or `same_rows` has `found` copies in two."""
    items = dataset.items
    own = np.arange(len(items))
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


def _read_labels(manifest: Manifest | None, sheet: Table | None, options: DatasetOptions) -> Labels:
    """From --labels, or else from the label column of the manifest or the feature table."""
    if options.labels is not None:
        return read_labels(options.labels, options, keep_columns=True)
    wanted = options.traits or ([options.label_column] if options.label_column else names.MANIFEST_LABEL)
    for table in (manifest.source if manifest else None, sheet):
        if table is not None and (column := table.find(wanted)) is not None:
            named = options if options.traits else replace(options, label_column=column)
            return labels_from_table(table, named)
    raise InputError(
        f"{options.audio or options.features}: no column is called {wanted[0]}, so there are no labels. "
        "Pass --labels, or name a column of the manifest with --label_column."
    )


def _feature_columns(
    sheet: Table, rated: list[RatingColumn], parts: dict[str, str], options: DatasetOptions, notes: list[str]
) -> list[str]:
    """The folds are never a feature. --by only sorts the scores, so a column of numbers stays one."""
    named = {flag: column for flag, choice in parts.items() if (column := sheet.find([choice])) is not None}
    by = named.get("by")
    if by is not None and _holds_numbers(sheet, by):
        del named["by"]
    features = feature_columns(sheet, rated, ignoring(options, named.values()), notes)
    if named.get("folds") in features:
        raise InputError(f"{named['folds']} holds the folds, so it cannot be a feature. Drop it from --keep_features.")
    if by in features:
        notes.append(f"{by} is a feature as well as --by. If it should not be, pass --ignore_columns {by}.")
    return features


def _holds_numbers(sheet: Table, column: str) -> bool:
    try:
        sheet.numbers([column])
    except InputError:
        return False
    return True


def _source(
    tables: list[Table], ids: pd.Index, rated: list[RatingColumn], options: DatasetOptions, features: Iterable[str] = ()
) -> Source:
    paths = {table.path for table in tables}
    ratings = [name for r in rated if r.table.path in paths for name in (r.column, r.rater_column, r.trait_column)]
    measured = filter(may_name_speakers, options.keep_features or [])
    taken = (*ratings, *features, *measured, *(options.ignore_columns or []))
    return Source(tables, ids, {names.name_key(name) for name in taken if name})


def _join(
    labels: Labels | None, offered: dict[str, pd.Index], options: DatasetOptions, notes: list[str]
) -> pd.DataFrame:
    """For each item that every input has, its row in each."""
    items = labels.items if labels else next(iter(offered.values()))
    owner = (options.labels_name or options.audio or options.features) if labels else options.audio
    rated = "rated " if labels else ""
    rows = pd.DataFrame(index=items)
    for kind, ids in offered.items():
        source = options.audio if kind == "recording" else options.features
        positions = np.arange(len(ids)) if ids is items else match_ids(items, ids, options, source)
        missing = items[positions < 0]
        unused = ids.delete(positions[positions >= 0])
        if len(missing):
            fact = f"{owner}: {len(missing):,} {rated}items have no {kind} in {source} ({listing(missing)})"
            hint = near_matches(missing, unused, options)
            others = len(items) - len(missing)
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


def _with_usable_clips(
    rows: pd.DataFrame, manifest: Manifest, options: DatasetOptions, notes: list[str]
) -> tuple[pd.DataFrame, list[Clip], list[AudioInfo]]:
    """The rows whose clips can be read, those clips under the items' ids, and their files' headers."""
    clips = [replace(manifest.clips[row], item=item) for item, row in rows.recording.items()]
    infos = usable_clips(clips, options, notes.append, probe_audio_or_video)
    if mute := [clips[position].item for position, info in infos.items() if not info.rate]:
        notes.append(f"{len(mute):,} videos have no soundtrack, so no audio features ({listing(mute, 5)}).")
    return rows.iloc[list(infos)], [clips[position] for position in infos], list(infos.values())


def _cut(dataset: Dataset, seconds: float, options: DatasetOptions) -> Dataset:
    """Each cut clip inherits its recording's ratings, features and group, or has the recording as its group."""
    if dataset.clips is None or dataset.infos is None:
        raise InputError("--clip_seconds cuts recordings. Pass --audio too, or drop it.")
    sources = list(zip(dataset.clips, dataset.infos, strict=True))
    total = sum(clip.seconds(info) for clip, info in sources)
    shortest = max([total / MAX_CUT_CLIPS, *(options.min_samples / info.rate for info in dataset.infos if info.rate)])
    if not shortest <= seconds < np.inf:
        raise InputError(
            f"--clip_seconds {seconds:g} is out of range: the limits are --min_samples and {MAX_CUT_CLIPS:,} clips. "
            f"Pass at least {shortest:.3g}."
        )
    cuts = [(row, cut) for row, (clip, info) in enumerate(sources) for cut in _consecutive_clips(clip, info, seconds)]
    rows, clips = [], []
    for _, run in groupby(cuts, lambda pair: pair[1].path):
        file_rows, file_clips = zip(*run, strict=True)
        audible = np.logical_not(find_silent(file_clips, dataset.infos[file_rows[0]]))
        rows += list(compress(file_rows, audible))
        clips += list(compress(file_clips, audible))
    if not clips:
        raise InputError(f"Every clip of {seconds:g} s is silent. Pass a longer --clip_seconds.")
    items = pd.Index([clip.item for clip in clips], dtype="str", name="item")
    dataset.notes.append(
        f"{len(sources):,} recordings were cut into {len(clips):,} clips of {seconds:g} s, "
        f"leaving out {len(cuts) - len(clips):,} silent ones."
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
        {flag: values[rows] for flag, values in dataset.parts.items()},
    )


def _consecutive_clips(clip: Clip, info: AudioInfo, seconds: float) -> list[Clip]:
    """`item@1`, `item@2`, ... The remainder is dropped, unless it is all there is."""
    length = clip.seconds(info)
    count = max(1, int(length / seconds + 1e-9))
    starts = [(clip.start or 0.0) + number * seconds for number in range(count)]
    return [
        replace(clip, item=f"{clip.item}@{number}", start=start, end=start + min(seconds, length))
        for number, start in enumerate(starts, 1)
    ]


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
