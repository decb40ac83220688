"""Scoring the sounds that `segment` and `predict --detect` find against --gold."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.dataset import Dataset
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.events import score_events
from torchcrowd.jobs.context import Context
from torchcrowd.jobs.schema import EventOptions
from torchcrowd.options import subset


def read_annotated(config: EventOptions, dataset: Dataset, context: Context) -> pd.DataFrame | None:
    """The spans of --gold whose middles lie in the recordings: item, start, end and perhaps label."""
    if config.gold is None:
        return None
    # An annotation file's recording is also sought in this folder.
    folder = config.audio if config.audio and config.audio.is_dir() else (dataset.clips or [])[0].path.parent
    manifest = read_manifest(config.gold, replace(subset(config, AudioOptions), audio=folder))
    if untimed := [clip.item for clip in manifest.clips if clip.start is None or clip.end is None]:
        raise InputError(
            f"{config.gold}: {len(untimed):,} items have no start or end ({listing(untimed, 5)}). Give "
            "--gold a manifest with times, or annotation files, such as 'marks/*.TextGrid'."
        )
    spans = manifest.table.filter(["label"]).assign(
        start=[clip.start for clip in manifest.clips], end=[clip.end for clip in manifest.clips]
    )
    middles = ((spans.start + spans.end) / 2).to_numpy()
    channels = np.array([clip.channel for clip in manifest.clips], float)
    rows = _rows_by_recording([clip.path for clip in manifest.clips], [clip.path for clip in dataset.clips or []])
    parts = []
    for clip in dataset.clips or []:
        own = np.array(rows[clip.path], int)
        inside = (middles[own] >= (clip.start or 0)) & (middles[own] < (clip.end or np.inf))
        if clip.channel is not None:
            inside &= np.isnan(channels[own]) | (channels[own] == clip.channel)
        parts.append(spans.iloc[own[inside]].assign(item=clip.item))
    truth = pd.concat(parts, ignore_index=True)
    if truth.empty:
        raise InputError(f"{config.gold}: no span lies in a recording of --audio. Check the paths.")
    if len(bare := dataset.items.difference(truth["item"])):
        context.say(f"{len(bare):,} recordings have no annotation, and are not scored ({listing(bare, 5)}).")
    return truth


def score(found: pd.DataFrame, truth: pd.DataFrame | None, *, labelled: bool) -> dict[str, float]:
    """`labelled_event_f` is added if both sides have labels."""
    if truth is None:
        return {}
    found = found[found["item"].isin(truth["item"])]
    scores = score_events(found, truth)
    if labelled and "label" in truth and (truth.label != "").any():
        scores["labelled_event_f"] = score_events(found, truth, labelled=True)["event_f"]
    return scores


def _rows_by_recording(annotated: list[Path], recordings: list[Path]) -> dict[Path, list[int]]:
    """A recording that is not annotated itself takes the rows of its copy: the one file of its name and size."""
    real = {path: path.resolve() for path in {*annotated, *recordings}}
    rows = defaultdict(list)
    for row, path in enumerate(annotated):
        rows[real[path]].append(row)
    alike = defaultdict(list)
    for path in filter(Path.is_file, rows.keys() - {real[path] for path in recordings}):
        alike[path.name, path.stat().st_size].append(rows[path])
    copies = {key: found[0] for key, found in alike.items() if len(found) == 1}
    return {path: rows[real[path]] or copies.get((path.name, path.stat().st_size), []) for path in recordings}
