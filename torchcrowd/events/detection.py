"""Scanning whole recordings with a model: cut out the sounds, grade each, and reject what is none
of the classes.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from torchcrowd.data.dataset import Dataset
from torchcrowd.errors import InputError
from torchcrowd.evaluation.prediction import stack_traits
from torchcrowd.events.detector import DURATION_MARGIN, Cutting
from torchcrowd.events.segments import sound_clips
from torchcrowd.features.options import ScaleOptions
from torchcrowd.features.settings import bandwidth_warnings
from torchcrowd.parallel import Progress, no_progress

if TYPE_CHECKING:
    from torchcrowd.grading.grader import Grader

BATCH = 8192  # sounds whose features are held at once
LEADING = ["item", "start", "end", "trait", "label", "confidence"]
TRAILING = ["event", "path", "channel", "low_hz", "high_hz"]


@dataclass(frozen=True)
class Detections:
    """Each is a `sound_table` with the columns of predictions.csv, by sound and trait."""

    found: pd.DataFrame
    rejected: pd.DataFrame


def detect(
    grader: Grader,
    dataset: Dataset,
    *,
    time_scale: float | None = None,
    reject: bool = True,
    executor: Executor | None = None,
    progress: Progress = no_progress,
    warn: Callable[[str], None] = warnings.warn,
) -> Detections:
    cutting = _cutting(grader, time_scale)
    sounds = cutting.cut(dataset, grader.extraction.band, executor, progress)
    for warning in _band_warnings(grader, dataset):
        warn(warning)
    extraction = (
        grader.detector.widened(grader.extraction) if grader.detector else grader.extraction
    )
    size = len(sounds) if grader.extraction.normalise_groups else BATCH
    parts = []
    for first in range(0, len(sounds), size or 1):
        batch = sounds.iloc[first : first + size]
        candidates = _candidates(batch, dataset)
        # Warnings about a file would be repeated for each of its sounds.
        table = extraction.measure(
            candidates,
            device=grader.device,
            executor=executor,
            progress=progress,
            warn=lambda _: None,
        )
        predictions = grader.grade_table(table, candidates, warn=lambda _: None, explain=False)
        predictions = predictions.rename(columns={"item": "event"})
        foreign = (
            _foreign(grader, table)
            | (batch.end - batch.start > (cutting.longest or np.inf)).to_numpy()
        )
        parts.append(batch.assign(rejected=foreign & reject).merge(predictions, on="event"))
    if not parts:
        parts = [sounds.assign(label="", confidence=np.nan, rejected=False)]
    events = pd.concat(parts, ignore_index=True)
    rejected = events.pop("rejected")
    if (count := events.event[rejected].nunique()) > len(sounds) / 2:
        warn(
            f"{count:,} of {len(sounds):,} sounds are unlike every class, and are rejected. If "
            "they are the model's sounds, train on recordings like these too, or pass --reject "
            "false."
        )
    return Detections(
        events[~rejected].reset_index(drop=True), events[rejected].reset_index(drop=True)
    )


def event_table(events: pd.DataFrame) -> pd.DataFrame:
    """The columns of events.csv, in order."""
    middle = events.columns.difference([*LEADING, *TRAILING, "recording"], sort=False)
    return events.filter([*LEADING, *middle, *TRAILING])


def summarise_recordings(found: pd.DataFrame, grader: Grader, items: pd.Index) -> pd.DataFrame:
    """A row per recording and trait: the count of each class, or the mean, SD and range of the
    sounds' grades.
    """
    frames = {}
    for trait, scale in grader.scales.items():
        own = found[found.trait == trait] if "trait" in found else found
        seconds = (own.end - own.start).groupby(own["item"])
        summary = seconds.agg(sounds="size", seconds="sum").round(6).reindex(items, fill_value=0)
        if scale == "nominal":
            for name in grader.classes[trait] or []:
                summary[f"n_{name}"] = (
                    own["item"][own.label == name].value_counts().reindex(items, fill_value=0)
                )
        else:
            grades = own.reindex(columns=["expected"]).expected.groupby(own["item"])
            summary = summary.join(
                grades.agg(expected="mean", sd="std", lowest="min", highest="max")
            )
        frames[trait] = summary.rename_axis("item").reset_index()
    return stack_traits(frames)


def _band_warnings(grader: Grader, dataset: Dataset) -> list[str]:
    settings = grader.extraction.settings
    if settings is None or not grader.extraction.has_audio_sets:
        return []
    return bandwidth_warnings(settings, dataset.clips or [], dataset.infos or [])


def _cutting(grader: Grader, time_scale: float | None) -> Cutting:
    usual = grader.familiarity.seconds
    if not grader.extraction.hears_only_sound or usual is None:
        raise InputError(
            "--detect needs a model of sound alone: a table has no rows for the sounds that it "
            "finds. Train on --audio without --features."
        )
    if grader.detector is not None:
        cutting = grader.detector.cutting
    else:  # format 1 kept only the limits of its clips' durations
        cutting = Cutting(float(np.sqrt(usual[0] * usual[1])), usual[0] / DURATION_MARGIN)
    if time_scale is None:
        return cutting
    ScaleOptions(time_scale=time_scale)  # checks its range
    ratio = time_scale / cutting.time_scale
    return Cutting(
        time_scale,
        cutting.shortest * ratio,
        cutting.longest and cutting.longest * ratio,
        cutting.margins,
    )


def _candidates(sounds: pd.DataFrame, dataset: Dataset) -> Dataset:
    groups = dataset.items.to_numpy() if dataset.groups is None else dataset.groups
    return replace(
        dataset,
        items=pd.Index(sounds.event, name="item"),
        clips=sound_clips(sounds, dataset),
        infos=[(dataset.infos or [])[recording] for recording in sounds.recording],
        groups=groups[sounds.recording],
    )


def _foreign(grader: Grader, table: pd.DataFrame) -> np.ndarray:
    """[sounds]. A model of format 1 has no regions, so it goes by its distance from all the
    examples.
    """
    if grader.detector is None:
        return grader.familiarity.reasons(table, None) != ""
    return grader.detector.regions.outside(table)
