"""Scanning whole recordings with a model: cut out the sounds, classify each, and reject outliers.

Another way of finding events need only make a `Detections` to be written, scored and reported.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import Dataset
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.spans import BOX_COLUMNS, as_manifest, span_table
from torchcrowd.errors import InputError
from torchcrowd.evaluation.prediction import stack_traits
from torchcrowd.events import segmenter
from torchcrowd.events.scoring import match_events
from torchcrowd.events.segmenter import Band, Sounds
from torchcrowd.features.options import ScaleOptions
from torchcrowd.parallel import Progress, no_progress

Classify = Callable[[Dataset], tuple[pd.DataFrame, np.ndarray]]
"""From candidate sounds to their rows of predictions.csv, and a mask of the outliers."""

USUAL_DURATIONS = (0.01, 0.99)  # quantiles of the examples
DURATION_SLACK = 2.0  # a sound may be so many times shorter or longer
MAX_STEADY = 30.0  # seconds; a longer recording without a sound that stands out is noise
# Learning where annotators put the edges.
COMPARED_RECORDINGS, COMPARED_SPANS, COMPARED_SECONDS = 20, 100, 60.0
MIN_MATCHES = 5

BATCH = 8192  # sounds whose features are held at once
LEADING = ["item", "start", "end", "trait", "label", "confidence"]
TRAILING = ["event", "path", "channel"]


@dataclass(frozen=True)
class Segmentation:
    """How to cut out sounds like a model's examples, in seconds.

    `longest` is None unless the model is of calls: a vowel is a vowel however long it is held.
    `margins` are how far the training spans reach beyond the segmenter's, before and after.
    """

    time_scale: float
    shortest: float
    longest: float | None = None
    margins: Sequence[float] = (0.0, 0.0)

    @classmethod
    def fit(
        cls, seconds: np.ndarray, marks: Sequence[Clip], band: Band | None, *, of_calls: bool
    ) -> Self:
        """`seconds` is how long each example's sound lasts. `marks` are those that were drawn."""
        seconds = seconds[seconds > 0]
        scale = segmenter.typical_duration(seconds)
        least, most = np.quantile(seconds, USUAL_DURATIONS).tolist()
        shortest = min(least / DURATION_SLACK, segmenter.MIN_SOUND * scale)
        longest = most * DURATION_SLACK if of_calls else None
        return cls(scale, shortest, longest, _margins(marks, scale, band, shortest))

    @classmethod
    def from_limits(cls, least: float, most: float) -> Self:
        """A model of format 1 kept only the limits of its examples' durations."""
        return cls(float(np.sqrt(least * most)), least / DURATION_SLACK)

    def rescaled(self, time_scale: float | None) -> Self:
        if time_scale is None:
            return self
        ScaleOptions(time_scale=time_scale)  # checks its range
        ratio = time_scale / self.time_scale
        longest = self.longest and self.longest * ratio
        return replace(self, time_scale=time_scale, shortest=self.shortest * ratio, longest=longest)

    def as_marked(self, sounds: Sounds, first: float, seconds: float) -> Sounds:
        """With the edges where the annotators would put them, in `seconds` from `first`."""
        last = first + seconds
        if len(sounds.spans):
            starts, ends = sounds.spans.T
            limits = np.r_[first, (ends[:-1] + starts[1:]) / 2, last]
            before, after = self.margins
            wider = np.c_[(starts - before).clip(limits[:-1]), (ends + after).clip(max=limits[1:])]
            return replace(sounds, spans=wider.round(6))
        if self.shortest <= seconds <= (self.longest or MAX_STEADY):
            # A clip that is one steady sound has no floor to stand out from.
            return replace(sounds, spans=np.array([[first, last]]), boxes=np.full((1, 2), np.nan))
        return sounds


@dataclass(frozen=True)
class Detections:
    """What was found in the recordings `items`, by a model with these `classes` and `scales`.

    `events` and `rejected` are span tables with the columns of predictions.csv, and a row per sound
    and trait.
    """

    events: pd.DataFrame
    rejected: pd.DataFrame
    items: pd.Index
    classes: Mapping[str, list[Any] | None]
    scales: Mapping[str, str]

    @property
    def sounds(self) -> pd.DataFrame:
        """A row per sound, with `label` as text.

        Several traits share it, as in `G 2, R 1`, and have their least `confidence`.
        """
        sounds = self.events.astype({"label": str})
        measured = self._traits.map(self.scales) == "continuous"
        sounds.loc[measured, "label"] = [f"{value:.3g}" for value in self.events.label[measured]]
        if len(self.scales) > 1 and len(sounds):
            labels = sounds.trait + " " + sounds.label
            sounds["label"] = labels.groupby(sounds.event).transform(", ".join)
        if "confidence" in sounds:
            sounds["confidence"] = sounds.groupby("event").confidence.transform("min")
        return sounds.drop_duplicates("event").drop(columns="trait", errors="ignore")

    @property
    def recordings(self) -> pd.DataFrame:
        """A row per recording and trait: each class's count, or a summary of the sounds' grades."""
        summaries = {}
        for trait, scale in self.scales.items():
            events = self.events[self._traits == trait]
            seconds = (events.end - events.start).groupby(events["item"])
            summary = seconds.agg(sounds="size", seconds="sum").round(6)
            summary = summary.reindex(self.items, fill_value=0)
            if scale == "nominal":
                counts = pd.crosstab(events["item"], events.label)
                details = counts.reindex(self.items, columns=self.classes[trait], fill_value=0)
                details = details.add_prefix("n_")
            else:
                grades = events.reindex(columns=["expected"]).expected.groupby(events["item"])
                details = grades.agg(expected="mean", sd="std", lowest="min", highest="max")
            summaries[trait] = summary.join(details).reset_index(names="item")
        return stack_traits(summaries)

    @property
    def _traits(self) -> pd.Series:
        return self.events.reindex(columns=["trait"], fill_value=ONLY_TRAIT).trait


def detect(
    dataset: Dataset,
    segmentation: Segmentation,
    classify: Classify,
    *,
    band: Band | None = None,
    batched: bool = True,
    reject: bool = True,
    executor: Executor | None = None,
    progress: Progress = no_progress,
    warn: Callable[[str], None] = warnings.warn,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The `events` and the `rejected` of `Detections`.

    Unless `batched`, `classify` gets all the sounds at once, as it must to normalise by group.
    """
    clips, infos = segmenter.audible_clips(dataset), dataset.infos or []
    scanned = segmenter.scan(
        clips, segmentation.time_scale, band, segmentation.shortest, executor, progress
    )
    recordings = [
        segmentation.as_marked(sounds, clip.start or 0.0, clip.seconds(info))
        for sounds, clip, info in zip(scanned, clips, infos, strict=True)
    ]
    sounds = segmenter.as_span_table(recordings, dataset)
    if sounds.empty:
        nothing = sounds.assign(label="", confidence=np.nan)
        return nothing, nothing

    too_long = sounds.end - sounds.start > (segmentation.longest or np.inf)
    parts = []
    for _, batch in sounds.groupby(sounds.index // (BATCH if batched else len(sounds))):
        candidates = replace(
            dataset,
            items=pd.Index(batch.event, name="item"),
            clips=[
                replace(clips[row.recording], item=row.event, start=row.start, end=row.end)
                for row in batch.itertuples()
            ],
            infos=[infos[recording] for recording in batch.recording],
            groups=segmenter.sound_groups(batch, dataset),
        )
        predictions, outliers = classify(candidates)
        batch["rejected"] = (too_long[batch.index] | outliers) & reject
        parts.append(batch.merge(predictions.rename(columns={"item": "event"}), on="event"))
    events = pd.concat(parts, ignore_index=True)
    rejected = events.pop("rejected")
    count = events.event[rejected].nunique()
    if count > len(sounds) / 2:
        warn(
            f"{count:,} of {len(sounds):,} sounds are unlike every class, and are rejected. If "
            "they are the model's sounds, train on recordings like these too, or pass --reject "
            "false."
        )
    return events[~rejected].reset_index(drop=True), events[rejected].reset_index(drop=True)


def event_table(events: pd.DataFrame) -> pd.DataFrame:
    """As events.csv has it. Its box stays even where it is blank."""
    table = as_manifest(events.drop(columns=["recording", "seconds", *BOX_COLUMNS]))
    middle = table.columns.difference(LEADING + TRAILING, sort=False)
    return table.filter([*LEADING, *middle, *TRAILING]).join(events[BOX_COLUMNS])


def _margins(
    marks: Sequence[Clip], time_scale: float, band: Band | None, shortest: float
) -> list[float]:
    """The median reach of the marks beyond the segmenter's spans, before and after."""
    timed = span_table(marks).dropna(subset=["start", "end"]).assign(item="")
    sources = timed.groupby(["path", "channel"], sort=False, dropna=False)
    beyond = np.zeros((0, 2))
    for _, drawn in islice(sources, COMPARED_RECORDINGS):
        start = max(drawn.start.min() - COMPARED_SECONDS / 4, 0.0)
        stretch = replace(marks[drawn.index[0]], start=start, end=start + COMPARED_SECONDS)
        with suppress(InputError):  # a film without sound, or a recording below the band
            spans = segmenter.find_sounds(stretch, time_scale, band, shortest).spans
            match = match_events(
                pd.DataFrame(spans, columns=["start", "end"]).assign(item=""), drawn
            )
            matched = drawn[["start", "end"]].to_numpy()[match[match >= 0]]
            beyond = np.r_[beyond, (matched - spans[match >= 0]) * [-1, 1]]
        if len(beyond) >= COMPARED_SPANS:
            break
    if len(beyond) < MIN_MATCHES:
        return [0.0, 0.0]
    return np.median(beyond, axis=0).clip(0).round(6).tolist()
