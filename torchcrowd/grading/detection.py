"""How a grader detects: it cuts out sounds by their level, labels each, and rejects outliers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Self

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import Dataset
from torchcrowd.data.spans import span_table
from torchcrowd.errors import InputError
from torchcrowd.events import segmenter
from torchcrowd.events.scoring import match_events
from torchcrowd.events.segmenter import Band, Sounds
from torchcrowd.features.options import ScaleOptions
from torchcrowd.grading.blend import Blend
from torchcrowd.grading.extraction import Extraction
from torchcrowd.models.ood import ClassRegions
from torchcrowd.parallel import PLAIN_RUNTIME, Runtime

Classify = Callable[[Dataset], tuple[pd.DataFrame, np.ndarray]]
"""From candidate sounds to their rows of predictions.csv, and a mask of the outliers."""

USUAL_DURATIONS = (0.01, 0.99)  # quantiles of the examples
DURATION_SLACK = 2.0  # a sound may be so many times shorter or longer
MAX_STEADY = 30.0  # seconds; a longer recording without a sound that stands out is noise
# Learning where annotators put the edges.
COMPARED_RECORDINGS, COMPARED_SPANS, COMPARED_SECONDS = 20, 100, 60.0
MIN_MATCHES = 5

BATCH = 8192  # sounds whose features are held at once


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

    def find(self, band: Band | None, clip: Clip) -> Sounds:
        return segmenter.find_sounds(clip, self.time_scale, band, self.shortest)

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
class SoundFinder:
    """How to cut sounds like the examples out of whole recordings, and which of them to reject."""

    cutting: Segmentation
    regions: ClassRegions

    @classmethod
    def fit(
        cls,
        blend: Blend,
        extraction: Extraction,
        table: pd.DataFrame,
        dataset: Dataset,
        seconds: np.ndarray,
    ) -> Self:
        """`table` has all the training features, and `extraction` those that `blend` reads.

        `seconds` is how long each example's sound lasts.
        """
        belief = next(iter(blend.belief().values()))
        labels = np.zeros(len(table)) if belief.probabilities is None else belief.labels()
        # What grades a vowel need not tell it from speech, so the regions also use any MFCCs.
        is_mfcc = table.columns.str.startswith("mfcc.") & (extraction.settings is not None)
        is_used = is_mfcc | table.columns.isin(blend.columns)
        regions = ClassRegions.fit(table.loc[:, is_used], labels)

        seconds = seconds[seconds > 0]
        scale = segmenter.typical_duration(seconds)
        least, most = np.quantile(seconds, USUAL_DURATIONS).tolist()
        cutting = Segmentation(scale, min(least / DURATION_SLACK, segmenter.MIN_SOUND * scale))
        clips = dataset.clips
        if extraction.clip_seconds is None and all(clip.end is not None for clip in clips):
            longest = most * DURATION_SLACK if belief.expected is None else None
            margins = _margins(clips, cutting, extraction.band)
            cutting = replace(cutting, longest=longest, margins=margins)
        return cls(cutting, regions)

    def widened(self, extraction: Extraction) -> Extraction:
        """With the MFCCs, if only the regions need them."""
        needed = any(column.startswith("mfcc.") for column in self.regions.columns)
        if extraction.settings is None or "mfcc" in extraction.sets or not needed:
            return extraction
        settings = replace(extraction.settings, sets=[*extraction.sets, "mfcc"])
        return replace(extraction, settings=settings)


def detect(
    dataset: Dataset,
    segmentation: Segmentation,
    classify: Classify,
    *,
    band: Band | None = None,
    batched: bool = True,
    reject: bool = True,
    threshold: float | None = None,
    runtime: Runtime = PLAIN_RUNTIME,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The `events` and the `rejected` of `Detections`.

    Unless `batched`, `classify` gets all the sounds at once, as it must to normalise by group.
    """
    clips, infos = segmenter.audible_clips(dataset), dataset.infos
    scanned = segmenter.scan(clips, partial(segmentation.find, band), runtime)
    recordings = [
        segmentation.as_marked(sounds, clip.offset, clip.seconds(info))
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
            dataset[batch.recording].renamed(batch.event),
            clips=[
                replace(clips[row.recording], item=row.event, start=row.start, end=row.end)
                for row in batch.itertuples()
            ],
            groups=segmenter.sound_groups(batch, dataset),
        )
        predictions, outliers = classify(candidates)
        batch["rejected"] = (too_long[batch.index] | outliers) & reject
        parts.append(batch.merge(predictions.rename(columns={"item": "event"}), on="event"))
    events = pd.concat(parts, ignore_index=True)
    rejected = events.pop("rejected")
    count = events.event[rejected].nunique()
    if count > len(sounds) / 2:
        runtime.warn(
            f"{count:,} of {len(sounds):,} sounds are unlike every class, and are rejected. If "
            "they are the model's sounds, train on recordings like these too, or pass --reject "
            "false."
        )
    if threshold:
        rejected |= events.event.isin(events.event[events.confidence < threshold])
    return events[~rejected].reset_index(drop=True), events[rejected].reset_index(drop=True)


def _margins(marks: list[Clip], cutting: Segmentation, band: Band | None) -> list[float]:
    """The median reach of the marks beyond the segmenter's spans, before and after.

    Without it, a model of loosely drawn marks would be given tighter cuts than it learnt from.
    """
    timed = span_table(marks).dropna(subset="start").assign(item="")
    sources = timed.groupby(["path", "channel"], sort=False, dropna=False)
    beyond = np.zeros((0, 2))
    for _, drawn in islice(sources, COMPARED_RECORDINGS):
        start = max(drawn.start.min() - COMPARED_SECONDS / 4, 0.0)
        stretch = replace(marks[drawn.index[0]], start=start, end=start + COMPARED_SECONDS)
        with suppress(InputError):  # a film without sound, or a recording below the band
            spans = cutting.find(band, stretch).spans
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
