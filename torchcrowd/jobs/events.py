"""What `segment` and `predict --detect` do with the sounds that they find: score them, and export them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.annotations.writing import write_annotations
from torchcrowd.data.dataset import Dataset
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.events import score_events
from torchcrowd.jobs.context import Context
from torchcrowd.jobs.schema import EventOptions
from torchcrowd.options import subset


def read_annotated(config: EventOptions, dataset: Dataset, context: Context) -> pd.DataFrame | None:
    """The spans of --annotations whose middles lie in the recordings: item, start, end and perhaps label."""
    if config.annotations is None:
        return None
    manifest = read_manifest(config.annotations, replace(subset(config, AudioOptions), audio=None))
    if untimed := [clip.item for clip in manifest.clips if clip.start is None or clip.end is None]:
        raise InputError(
            f"{config.annotations}: {len(untimed):,} items have no start or end ({listing(untimed, 5)}). Give "
            "--annotations a manifest with times, or annotation files, such as 'marks/*.TextGrid'."
        )
    spans = manifest.table.filter(["label"]).assign(
        start=[clip.start for clip in manifest.clips], end=[clip.end for clip in manifest.clips]
    )
    middles = ((spans.start + spans.end) / 2).to_numpy()
    channels = np.array([clip.channel for clip in manifest.clips], float)
    rows = _rows_by_recording([clip.path for clip in manifest.clips], [clip.path for clip in dataset.clips or []])
    parts = []
    for clip in dataset.clips or []:
        own = rows[clip.path]
        inside = (middles[own] >= (clip.start or 0)) & (middles[own] < (clip.end or np.inf))
        if clip.channel is not None:
            inside &= np.isnan(channels[own]) | (channels[own] == clip.channel)
        parts.append(spans.iloc[own[inside]].assign(item=clip.item))
    truth = pd.concat(parts, ignore_index=True)
    if truth.empty:
        raise InputError(f"{config.annotations}: no span lies in a recording of --audio. Check the paths.")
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


def export(table: pd.DataFrame, dataset: Dataset, config: EventOptions, context: Context) -> None:
    """`table` is a `sound_table` with `label`, and perhaps `score`."""
    if not config.export or table.empty:
        return
    spans = table.assign(seconds=np.array([info.seconds for info in dataset.infos or []])[table.recording])
    if "channel" in spans:
        spans["channel"] -= 1
    # The run's folder is renamed at the end, and ELAN's relative link needs its final place.
    home = config.out and config.out / "annotations"
    write_annotations(spans, context.folder / "annotations", config.export, home=home)


def _rows_by_recording(annotated: list[Path], recordings: list[Path]) -> dict[Path, np.ndarray]:
    """A recording that is not annotated itself takes the rows of the one other file of its name, as a copy would."""
    rows = pd.Series(annotated).groupby(annotated).indices
    by_path = {path.resolve(): np.asarray(found) for path, found in rows.items() if isinstance(path, Path)}
    scanned = {path: path.resolve() for path in recordings}
    others = pd.Series({path: path.name for path in by_path.keys() - scanned.values()}, dtype=object)
    by_name = {name: by_path[path] for path, name in others.drop_duplicates(keep=False).items()}  # type: ignore[index]
    names = pd.Series([path.name for path in scanned]).value_counts()
    copies = {name: found for name, found in by_name.items() if names.get(name) == 1}
    return {path: by_path.get(real, copies.get(path.name, np.zeros(0, int))) for path, real in scanned.items()}
