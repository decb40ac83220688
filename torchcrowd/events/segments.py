"""From whole recordings to a manifest of their sounds."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.in_memory import audio_on_disk, clip_places
from torchcrowd.data.options import DatasetOptions
from torchcrowd.errors import InputError, listing
from torchcrowd.events.repertoire import cluster_sounds, describe_sounds
from torchcrowd.events.segmenter import Band, Sounds, choose_time_scale, find_sounds
from torchcrowd.features.options import SegmentOptions
from torchcrowd.parallel import Progress, map_tasks, no_progress

MANIFEST_COLUMNS = ["item", "path", "start", "end", "label", "group", "channel"]
STRETCHES = 5  # as many as `train` has folds


@dataclass(frozen=True)
class Segments:
    """`table` is that of `sound_table`, with `label`, `group` and the `distance` from the cluster's
    centre.
    """

    table: pd.DataFrame
    time_scale: float

    @property
    def manifest(self) -> pd.DataFrame:
        return self.table.assign(item=self.table.event).filter(MANIFEST_COLUMNS)


def segment(
    audio: Any,
    *,
    rate: int | None = None,
    time_scale: float | None = None,
    band: Band | None = None,
    clusters: int | None = None,
    seed: int = 0,
    **flags: Any,
) -> pd.DataFrame:
    """The table of segments.csv. `flags` are the others of the `segment` command, such as
    `skip_bad`.

    `audio` is what `--audio` takes, a list of paths or `Clip`s, or waveforms sampled at `rate`,
    which have no `path`.
    """
    options = SegmentOptions(time_scale=time_scale, band=band, clusters=clusters)
    with audio_on_disk(audio, rate) as path:
        dataset = load_dataset(DatasetOptions(audio=path, **flags), labelled=False)
        manifest = find_segments(dataset, options, seed).manifest
    return manifest if rate is None else manifest.drop(columns="path")


def find_segments(
    dataset: Dataset,
    options: SegmentOptions,
    seed: int = 0,
    executor: Executor | None = None,
    progress: Progress = no_progress,
) -> Segments:
    time_scale = options.time_scale or choose_time_scale(audible_clips(dataset), options.band)
    found = scan(audible_clips(dataset), time_scale, options.band, None, executor, progress)
    table = sound_table(dataset, found)
    cluster, distance = np.zeros(0, int), np.zeros(0)
    if len(table):
        cluster, distance = cluster_sounds(describe_sounds(found), options.clusters, seed)
    labels = pd.array([f"type{number + 1:02d}" for number in cluster], "str")
    return Segments(
        table.assign(label=labels, group=_groups(table, dataset), distance=distance), time_scale
    )


def _groups(table: pd.DataFrame, dataset: Dataset) -> np.ndarray:
    """Each sound's recording or its group.

    One group could not be held out, so it is cut into stretches of time.
    """
    groups = (dataset.items.to_numpy() if dataset.groups is None else dataset.groups)[
        table.recording
    ]
    if len(set(groups)) != 1:
        return groups
    return np.array(
        [f"{groups[0]} part {k * STRETCHES // len(groups) + 1}" for k in range(len(groups))]
    )


def audible_clips(dataset: Dataset) -> list[Clip]:
    clips = dataset.clips or []
    if mute := [
        clip.item for clip, info in zip(clips, dataset.infos or [], strict=True) if not info.rate
    ]:
        raise InputError(
            f"{len(mute):,} videos have no soundtrack to scan ({listing(mute, 5)}). Leave them out."
        )
    return clips


def scan(
    clips: Sequence[Clip],
    time_scale: float,
    band: Band | None,
    shortest: float | None,
    executor: Executor | None = None,
    progress: Progress = no_progress,
) -> list[Sounds]:
    found = []
    progress("Finding sounds", 0, len(clips))
    for sounds in map_tasks(
        partial(find_sounds, time_scale=time_scale, band=band, shortest=shortest), clips, executor
    ):
        found.append(sounds)
        progress("Finding sounds", len(found), len(clips))
    return found


def sound_table(dataset: Dataset, found: Sequence[Sounds]) -> pd.DataFrame:
    """A row per sound. `recording` is a position in `dataset`, `item` its id, and `event` the
    sound's own id.

    `channel` counts from 1, and is there only if the recordings name one.
    """
    clips = dataset.clips or []
    recording = np.repeat(np.arange(len(clips)), [len(sounds.spans) for sounds in found])
    spans = np.concatenate([sounds.spans for sounds in found])
    boxes = np.concatenate([sounds.boxes for sounds in found]).round()
    events = [
        f"{clip.item}_{number + 1:04d}"
        for clip, sounds in zip(clips, found, strict=True)
        for number in range(len(sounds.spans))
    ]
    columns = {
        "recording": recording,
        "item": dataset.items[recording],
        "start": spans[:, 0],
        "end": spans[:, 1],
    }
    table = pd.DataFrame(
        columns | {"event": pd.array(events, "str"), "low_hz": boxes[:, 0], "high_hz": boxes[:, 1]}
    )
    places = clip_places(clips).drop(columns=["start", "end"]).iloc[recording]
    return table.join(places.reset_index(drop=True))


def as_spans(table: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """A `sound_table` as exports and pictures take it: with the file's length, and channels counted
    from 0.
    """
    spans = table.assign(
        seconds=np.array([info.seconds for info in dataset.infos or []])[table.recording]
    )
    return spans.assign(channel=spans.channel - 1) if "channel" in spans else spans


def sound_clips(table: pd.DataFrame, dataset: Dataset) -> list[Clip]:
    """A clip for each row of a `sound_table`."""
    clips = dataset.clips or []
    rows = zip(table.recording, table.event, table.start, table.end, strict=True)
    return [
        replace(clips[recording], item=event, start=start, end=end)
        for recording, event, start, end in rows
    ]
