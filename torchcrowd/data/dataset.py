"""Labels, recordings and features, joined by id and checked."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.audio import AudioInfo, Clip, keeping_samples
from torchcrowd.data.cells import Table
from torchcrowd.data.checks import find_silent, probe_audio_or_video, usable_clips
from torchcrowd.data.feature_table import (
    feature_columns,
    read_features,
    refuse_leaks,
    table_of_frame,
)
from torchcrowd.data.groups import (
    Source,
    find_groups,
    find_parts,
    may_name_speakers,
    refuse_parted_units,
    refuse_splits,
)
from torchcrowd.data.ids import match_ids, near_matches
from torchcrowd.data.manifest import Manifest, read_manifest
from torchcrowd.data.options import DatasetOptions, as_texts
from torchcrowd.data.ratings import Ratings, ratings_by_trait, refuse_one_class
from torchcrowd.data.sheets.labels import Coding, Labels, labels_in, read_answers, read_labels
from torchcrowd.data.sheets.layouts import RatingColumn, Reserved, find_rating_columns
from torchcrowd.data.sheets.long_table import refuse_unknown_columns, tables_of, to_long_table
from torchcrowd.data.sheets.spellings import twins_among
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, Say, listing, number_of

MAX_CUT_CLIPS = 10_000_000
MIN_NAMED_BY_CLUSTER = 0.9  # of the rows; a listener corrects some


@dataclass(frozen=True)
class Dataset:
    """The inputs, with a row for each of the `items`. `traits` is empty without labels.

    `clips` and `infos` are empty without recordings, and `features` has no columns without a table.
    `parts` has each item's value for the flags `folds` and `by`, where they name a column.
    `from_clusters` says that the labels name the clusters of `segment` or `discover`. `rated` has
    the traits as they were read, before any item was cut or left out. Items of the same one of the
    `units` share their ratings, whose id that is.
    """

    items: pd.Index
    traits: dict[str, Ratings]
    clips: list[Clip]
    infos: list[AudioInfo]
    features: pd.DataFrame
    groups: np.ndarray | None
    notes: list[str]
    parts: dict[str, np.ndarray]
    from_clusters: bool
    rated: dict[str, Ratings]
    units: np.ndarray | None

    def __getitem__(self, rows: Any) -> Self:
        """Some items, by position or mask."""
        rows = np.arange(len(self.items))[rows]
        return replace(
            self,
            items=self.items[rows],
            traits={trait: ratings[rows] for trait, ratings in self.traits.items()},
            clips=self.clips and [self.clips[row] for row in rows],
            infos=self.infos and [self.infos[row] for row in rows],
            features=self.features.iloc[rows],
            groups=None if self.groups is None else self.groups[rows],
            parts={flag: values[rows] for flag, values in self.parts.items()},
            units=None if self.units is None else self.units[rows],
        )

    def renamed(self, ids: Any) -> Self:
        items = pd.Index(ids, dtype="str", name="item")
        return replace(
            self,
            items=items,
            traits={trait: replace(ratings, items=items) for trait, ratings in self.traits.items()},
            features=self.features.set_axis(items),
        )

    @property
    def leaders(self) -> np.ndarray:
        """[items] bool: the first of each unit."""
        return ~pd.Index(self.items if self.units is None else self.units).duplicated()

    def by_unit(self) -> Self:
        """One item of each unit, under the id that its ratings have."""
        return self if self.units is None else self[self.leaders].renamed(pd.unique(self.units))

    @property
    def seconds(self) -> np.ndarray:
        """[items]: each clip's duration."""
        return np.array(list(map(Clip.seconds, self.clips, self.infos)))

    def read_answers(
        self, path: Path | None, options: DatasetOptions, say: Say
    ) -> dict[str, np.ndarray]:
        """By trait, the known answers in a file, if one is given."""
        items = self.items
        if self.units is not None:
            items, options = pd.Index(self.units), options.of_units
        elif options.clip_seconds is not None:  # a cut clip has its recording's answer
            items = recordings_of(items)
        return {
            trait: read_answers(path, replace(ratings, items=items), trait, options, say).numpy()
            for trait, ratings in self.traits.items()
            if path is not None
        }


def recordings_of(clips: Any) -> Any:
    """The ids of the recordings that --clip_seconds cut these clips from."""
    return clips.str.replace("@[0-9]+$", "", regex=True)


def load_dataset(
    options: DatasetOptions,
    *,
    labelled: bool,
    frame: pd.DataFrame | None = None,
    columns: list[str] | None = None,
    labels: Labels | None = None,
    parts: dict[str, str] | None = None,
    keep_samples: bool = False,
    code: Coding = ratings_by_trait,
) -> Dataset:
    """The rated items under the labels' ids, or else the recordings, or else the feature rows.

    `frame` stands in for the feature file. If `columns` is given, only those features are read, and
    all must exist. `labelled` reads the labels and checks them for training; `labels` that only
    score a model are given instead. `parts` has the columns that --folds and --by name.
    With `keep_samples`, the clips carry their samples from the checks on. `code` turns the table of
    --labels into ratings.
    """
    parts = parts or {}
    sheet = None
    if frame is not None:
        sheet = table_of_frame(frame, options)
        options = replace(options, features=sheet.path)
    elif options.features:
        sheet = open_table(options.features, options)
    elif not options.audio:
        raise InputError("There is no input. Pass --audio, --features or both.")
    manifest = read_manifest(options.audio, options) if options.audio else Manifest([])
    if keep_samples:
        manifest = replace(manifest, clips=keeping_samples(manifest.clips))
    listed = manifest.source
    if labelled:
        labels = _read_labels(listed, sheet, options, [options.group, *parts.values()], code)
    as_read = labels or Labels({}, [], [])
    rated, notes = as_read.columns, as_read.notes + manifest.notes

    # Which items every input has.
    offered = {"recording": manifest.items} if options.audio else {}
    if sheet:
        if columns is None:
            columns = feature_columns(sheet, rated, parts, options, notes)
        features = read_features(sheet, columns, options, notes)
        offered["features"] = features.index
    kind, ids = next(iter(offered.items()))
    unit_of = _find_units(labels, ids, listed or sheet, manifest.clips, options)
    if labels and unit_of is not None:
        labels, unit_of = _shared(labels, unit_of, kind, options, notes)
    rows = _join(labels, offered, options, notes)
    clips, infos = list[Clip](), list[AudioInfo]()
    if options.audio:
        rows, clips, infos = _with_usable_clips(rows, manifest, options, notes)
    items = rows.index
    units = None if unit_of is None else unit_of[items].to_numpy(object)

    # Each input's part of those items. Any may have a column of groups.
    sources, traits = [], {}
    taken = as_texts(options.ignore_columns)
    taken += filter(may_name_speakers, options.keep_features or [])
    if listed:
        sources.append(Source([listed], manifest.items[rows.recording], taken, rated))
    if labels:
        traits = {trait: ratings.reindex(items) for trait, ratings in labels.traits.items()}
        ids = items if units is None else pd.Index(units)
        of_ratings = Source([*tables_of(rated)], ids, taken, rated)
        sources.append(of_ratings)
    if sheet:
        sources.append(Source([sheet], features.index[rows.features], [*taken, *features], rated))
        if labelled:
            refuse_leaks(features, rows.features.to_numpy(), traits, options)
        features = features.iloc[rows.features].set_axis(items)
    else:
        features = pd.DataFrame(index=items)

    # Which of them belong together.
    to_score = None
    if labelled:
        refuse_unknown_columns([table for source in sources for table in source.tables], options)
        refuse_splits(sources, [options.group, parts.get("folds")])
        to_score = next(iter(traits.values()))
    groups, origin = find_groups(options.group, items, sources, clips, to_score)
    values = {flag: find_parts(parts[flag], flag, items, sources, clips)[0] for flag in parts}
    if units is not None:
        if groups is None or origin == "source files":
            if labelled and options.group is None:
                raise InputError(
                    "No column says whose each --unit is, so one patient's visits could lie in "
                    "different folds. Name the patient in --group, or pass --group none if each "
                    "unit is of another patient."
                )
            groups, origin = units, "the units"
        if labels:
            refuse_parted_units(of_ratings, {"group": groups} | values, sources)

    dataset = Dataset(
        items,
        traits,
        clips,
        infos,
        features,
        groups,
        notes,
        values,
        any(map(_names_clusters, rated)),
        as_read.traits,
        units,
    )
    if options.clip_seconds is not None:
        if groups is None:
            dataset, origin = replace(dataset, groups=items.to_numpy(object)), "recordings"
        dataset = _cut(dataset, options.clip_seconds, options)
    if labelled:
        for ratings in dataset.traits.values():
            refuse_one_class(ratings, options.labels_name or options.audio or options.features)
    if dataset.groups is not None:
        notes.append(
            f"{number_of(len(dataset.items), 'items')} in "
            f"{number_of(len(set(dataset.groups)), 'groups')}, from {origin}."
        )
    elif labels:
        notes.append(
            f"{len(dataset.items):,} items and no groups: scores assume that the items are "
            "independent."
        )
    return dataset


def _read_labels(
    manifest: Table | None,
    sheet: Table | None,
    options: DatasetOptions,
    reserved: Reserved,
    code: Coding,
) -> Labels:
    """From --labels, or else from the label column of the manifest or the feature table."""
    if options.labels is not None:
        return read_labels(options.labels, options.of_units, reserved, code=code)
    wanted = options.traits or as_texts(options.label_column) or names.MANIFEST_LABEL
    for table in manifest, sheet:
        if table and (column := table.find(wanted)):
            named = options if options.traits else replace(options, label_column=column)
            columns = find_rating_columns([table], table.path, named, reserved)
            return labels_in(to_long_table(columns, table.path, named), named)
    raise InputError(
        f"{options.audio or options.features}: no column is called {wanted[0]}, so there are no "
        "labels. Pass --labels, or name a column of the manifest with --label_column."
    )


def _names_clusters(rated: RatingColumn) -> bool:
    """Whether nearly all labels are the commonest of their cluster, such as type01 or term0001."""
    column = rated.table.find(["cluster"])
    if column is None or rated.column not in rated.table.columns:
        return False
    labels, clusters = rated.table.text(rated.column), rated.table.text(column)
    is_labelled = labels != ""
    clusters = clusters[is_labelled & clusters.str.fullmatch(r"(type|term)\d+")]
    agreeing = labels.groupby(clusters).value_counts().groupby(level=0).max().sum()
    return bool(agreeing > MIN_NAMED_BY_CLUSTER * is_labelled.sum())


def _find_units(
    labels: Labels | None,
    ids: pd.Index,
    table: Table | None,
    clips: list[Clip],
    options: DatasetOptions,
) -> pd.Series | None:
    """By id: what --unit names, or else the groups, if the ratings name them and no recording."""
    sources = [Source([table], ids)] if table else []
    if options.unit:
        columns = [
            find_parts(name, "unit", ids, sources, clips)[0] for name in as_texts(options.unit)
        ]
        units = pd.Series(map("/".join, zip(*columns, strict=True)), ids)
        root = options.audio or Path()  # a folder is named as it is seen from --audio
        return units.str.removeprefix((root if root.is_dir() else root.parent).as_posix() + "/")
    with suppress(InputError):  # the join says more clearly what is wrong
        if labels and (match_ids(labels.items, ids, options) < 0).all():
            units = pd.Series(find_groups(options.group, ids, sources, clips, None)[0], ids)
            if units.isin(labels.items).any():
                return units
    return None


def _shared(
    labels: Labels, units: pd.Series, kind: str, options: DatasetOptions, notes: list[str]
) -> tuple[Labels, pd.Series]:
    """Each recording with its unit's ratings, and the rated `units`, under the labels' ids."""
    distinct = pd.Index(units.unique())
    for twin, unit in twins_among(distinct).items():  # it would pass for one that is not rated
        raise InputError(
            f"The units {unit} and {twin} differ only in case or typing. Correct one in "
            f"{options.audio or options.features}."
        )
    found = _join(labels, {kind: distinct}, options, notes)[kind]
    units = units.map(pd.Series(found.index, distinct[found])).dropna()
    notes.append(f"{len(units):,} items share the ratings of {len(found):,} units.")
    traits = {
        trait: replace(ratings.reindex(pd.Index(units)), items=units.index)
        for trait, ratings in labels.traits.items()
    }
    return replace(labels, traits=traits), units


def _join(
    labels: Labels | None, offered: dict[str, pd.Index], options: DatasetOptions, notes: list[str]
) -> pd.DataFrame:
    """For each item that every input has, its row in each."""
    items = labels.items if labels else next(iter(offered.values()))
    owner = options.labels_name or options.audio or options.features
    rated = "rated " if labels else ""
    rows = pd.DataFrame(index=items)
    for kind, ids in offered.items():
        source = options.audio if kind == "recording" else options.features
        positions = np.arange(len(ids)) if ids is items else match_ids(items, ids, options, source)
        missing = items[positions < 0]
        unused = ids.delete(positions[positions >= 0])
        if len(missing):
            fact = (
                f"{owner}: {number_of(len(missing), rated + 'items have', rated + 'item has')} no "
                f"{kind} in {source} ({listing(missing)})"
            )
            hint = near_matches(missing, unused)
            others = len(items) - len(missing)
            if not (options.skip_missing and others):
                skip = f", or pass --skip_missing true to go on with the other {others:,}"
                unit = ", or pass --unit if several recordings share each id"
                raise InputError(
                    f"{fact}.{hint}\nAdd them, correct the ids{skip if others else unit}."
                )
            notes.append(f"{fact}, and are left out.{hint}")
        if len(unused):
            reason = "a rating" if labels else "a recording"
            notes.append(
                f"{source}: {number_of(len(unused), 'items are', 'item is')} left out for lack of "
                f"{reason}."
            )
        rows[kind] = positions
    rows = rows[(rows >= 0).all(axis=1)]
    if rows.empty:
        raise InputError(
            f"No item is in both {options.audio} and {options.features}. Check their ids."
        )
    return rows


def _with_usable_clips(
    rows: pd.DataFrame, manifest: Manifest, options: DatasetOptions, notes: list[str]
) -> tuple[pd.DataFrame, list[Clip], list[AudioInfo]]:
    """The rows whose clips can be read, those clips under the items' ids, and their headers."""
    clips = [replace(manifest.clips[row], item=item) for item, row in rows.recording.items()]
    infos = usable_clips(clips, options, notes.append, probe_audio_or_video)
    if mute := [clips[position].item for position, info in infos.items() if not info.rate]:
        notes.append(
            f"{number_of(len(mute), 'videos have', 'video has')} no soundtrack, so no audio "
            f"features ({listing(mute, 5)})."
        )
    return rows.iloc[list(infos)], [clips[position] for position in infos], list(infos.values())


def _cut(dataset: Dataset, seconds: float, options: DatasetOptions) -> Dataset:
    """Into `item@1`, `item@2`, ..., which inherit their recording's ratings, features and group.

    Silent clips are dropped, and so is a recording's remainder, unless that is all there is.
    """
    if not dataset.clips:
        raise InputError("--clip_seconds cuts recordings. Pass --audio too, or drop it.")
    lengths = dataset.seconds
    briefest = [options.min_samples / info.rate for info in dataset.infos if info.rate]
    shortest = max([lengths.sum() / MAX_CUT_CLIPS, *briefest])
    if not shortest <= seconds < np.inf:
        raise InputError(
            f"--clip_seconds {seconds:g} is out of range: the limits are --min_samples and "
            f"{MAX_CUT_CLIPS:,} clips. Pass at least {shortest:.3g}."
        )
    rows, clips = [], []
    for row, length in enumerate(lengths.tolist()):
        whole = dataset.clips[row]
        for number in range(max(1, int(length / seconds + 1e-9))):
            start = whole.offset + number * seconds
            end = start + min(seconds, length)
            rows.append(row)
            clips.append(replace(whole, item=f"{whole.item}@{number + 1}", start=start, end=end))
    by_file = groupby(clips, lambda clip: clip.path)
    silent = np.concatenate(
        [find_silent(list(of_file), probe_audio_or_video(path)) for path, of_file in by_file]
    )
    if silent.all():
        raise InputError(f"Every clip of {seconds:g} s is silent. Pass a longer --clip_seconds.")
    dataset.notes.append(
        f"{number_of(len(lengths), 'recordings were', 'recording was')} cut into {sum(~silent):,} "
        f"clips of {seconds:g} s, leaving out {number_of(silent.sum(), 'silent ones')}."
    )
    return replace(dataset[rows].renamed([clip.item for clip in clips]), clips=clips)[~silent]
