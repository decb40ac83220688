"""Labels, recordings and features, joined by id and checked."""

from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import pandas as pd

from torchcrowd.data.audio import AudioInfo, Clip
from torchcrowd.data.feature_leaks import label_copies, row_numbers
from torchcrowd.data.feature_table import find_features, read_features, table_of_frame
from torchcrowd.data.groups import Source, find_groups, refuse_splits
from torchcrowd.data.ids import match_ids, near_matches
from torchcrowd.data.labelling.layouts import RatingColumn
from torchcrowd.data.labelling.responses import tables_of
from torchcrowd.data.labels import Labels, labels_from_tables, rating_tables, refuse_one_class
from torchcrowd.data.manifest import Manifest, read_manifest
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.pieces import MAX_PIECES, cut_pieces
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.recordings import check_recordings, find_silent, probe_audio_or_video, soundtrack_notes
from torchcrowd.data.tables import open_table
from torchcrowd.data.tabular import names
from torchcrowd.data.tabular.table import Table
from torchcrowd.errors import InputError, listing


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
