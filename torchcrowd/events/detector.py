"""What a model learns for scanning whole recordings: how to cut out sounds like its examples, and
what to reject.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import Dataset
from torchcrowd.errors import InputError
from torchcrowd.events.scoring import match_events
from torchcrowd.events.segmenter import SHORTEST_SOUND, Band, Sounds, find_sounds, typical_duration
from torchcrowd.events.segments import audible_clips, scan, sound_table
from torchcrowd.grading.blend import Blend
from torchcrowd.grading.extraction import Extraction
from torchcrowd.grading.preprocess import Scaler
from torchcrowd.parallel import Progress

USUAL = 0.99
DURATION_MARGIN = 2.0
LONGEST_STEADY = 30.0  # seconds; a longer recording without a sound that stands out is noise
# Learning where annotators put the edges.
COMPARED_RECORDINGS, COMPARED_SPANS, COMPARED_SECONDS = 20, 100, 60.0
MIN_MATCHES = 5
# Class regions.
FOLDS = 5
POOLED_SHARE, PRIOR_ITEMS = 0.3, 5  # how far a class's spread leans on that of all classes
MIN_VARIANCE = 0.3  # or a feature that a few examples happen to share would decide alone
REGION_MARGIN = 1.15
# These tell how far away a sound is, or how long it goes on, not what it is.
INCIDENTAL = r"mfcc\.energy_mean|emobase\.(?:intensity|loudness)|timing\."


@dataclass(frozen=True)
class Cutting:
    """All in seconds. `margins` are how far the training spans reach beyond the segmenter's, before
    and after.

    `longest` is None unless the model is of calls: a vowel is a vowel however long it is held.
    """

    time_scale: float
    shortest: float
    longest: float | None = None
    margins: Sequence[float] = (0.0, 0.0)

    @classmethod
    def fit(
        cls, seconds: np.ndarray, clips: Sequence[Clip], band: Band | None, *, of_calls: bool
    ) -> Self:
        """`seconds` [items] is how long each clip's sound lasts."""
        seconds = seconds[seconds > 0]
        scale = typical_duration(seconds)
        least, most = np.quantile(seconds, [1 - USUAL, USUAL]).tolist()
        shortest = min(least / DURATION_MARGIN, SHORTEST_SOUND * scale)
        cutting = cls(scale, shortest, most * DURATION_MARGIN if of_calls else None)
        return replace(cutting, margins=cutting._margins(clips, band))

    def cut(
        self, dataset: Dataset, band: Band | None, executor: Executor | None, progress: Progress
    ) -> pd.DataFrame:
        """The `sound_table` of the candidates."""
        clips = audible_clips(dataset)
        found = scan(clips, self.time_scale, band, self.shortest, executor, progress)
        lengths = [
            clip.seconds(info) for clip, info in zip(clips, dataset.infos or [], strict=True)
        ]
        return sound_table(dataset, list(map(self._as_trained, found, clips, lengths)))

    def _as_trained(self, sounds: Sounds, clip: Clip, seconds: float) -> Sounds:
        first = clip.start or 0.0
        last = first + seconds
        if not len(sounds.spans):
            if not self.shortest <= seconds <= (self.longest or LONGEST_STEADY):
                return sounds
            # A clip that is one steady sound has no floor to stand out from.
            return replace(
                sounds, spans=np.array([[first, last]]), boxes=np.array([[np.nan, np.nan]])
            )
        starts, ends = sounds.spans.T
        between = (ends[:-1] + starts[1:]) / 2
        before, after = self.margins
        wider = np.c_[
            (starts - before).clip(np.r_[first, between]),
            (ends + after).clip(max=np.r_[between, last]),
        ]
        return replace(sounds, spans=wider.round(6))

    def _margins(self, clips: Sequence[Clip], band: Band | None) -> list[float]:
        by_source = defaultdict(list)
        for clip in clips:
            if clip.start is not None and clip.end is not None:
                by_source[clip.path, clip.channel].append((clip.start, clip.end))
        beyond = np.zeros((0, 2))
        for (path, channel), spans in list(by_source.items())[:COMPARED_RECORDINGS]:
            drawn = np.array(spans)
            start = max(drawn.min() - COMPARED_SECONDS / 4, 0.0)
            with suppress(InputError):  # a film without sound, or a recording below the band
                stretch = Clip("", path, start, start + COMPARED_SECONDS, channel)
                found = find_sounds(stretch, self.time_scale, band, self.shortest).spans
                match = match_events(
                    *(
                        pd.DataFrame(t, columns=["start", "end"]).assign(item="")
                        for t in (found, drawn)
                    )
                )
                beyond = np.r_[beyond, (drawn[match[match >= 0]] - found[match >= 0]) * [-1, 1]]
            if len(beyond) >= COMPARED_SPANS:
                break
        return (
            np.median(beyond, axis=0).clip(0).round(6).tolist()
            if len(beyond) >= MIN_MATCHES
            else [0.0, 0.0]
        )


@dataclass(frozen=True)
class Regions:
    """Where each class's examples lie: `centres` and `spreads` are [classes, columns], in z-scores.

    A sound is in a class's region if its RMS distance from the centre, in spreads, is under
    `limits` [classes].
    """

    columns: list[str]
    scaler: Scaler
    centres: np.ndarray
    spreads: np.ndarray
    limits: np.ndarray

    @classmethod
    def fit(cls, table: pd.DataFrame, labels: np.ndarray) -> Self:
        """The limits come from examples held out in turn, since an example pulls its own class
        toward it.
        """
        columns = list(table.columns[~table.columns.str.match(INCIDENTAL)]) or list(table.columns)
        values = table[columns].to_numpy(np.float64)
        scaler = Scaler.fit(values)
        z = scaler.transform(values, limit=np.inf)
        kinds, labels = np.unique(labels, return_inverse=True)
        fold = np.argsort(np.argsort(labels, kind="stable")) % FOLDS
        own = np.zeros(len(z))
        for held in (fold == k for k in range(FOLDS)):
            centres, spreads = _moments(z[~held], labels[~held], len(kinds))
            own[held] = _distance(z[held], centres[labels[held]], spreads[labels[held]])
        sizes = np.bincount(labels)
        if (paired := sizes[labels] > 1).any():  # a class's only example had no centre to be near
            own[~paired] = np.median(own[paired])
        medians = pd.Series(own).groupby(labels).median().to_numpy()
        usual = ((sizes * medians + PRIOR_ITEMS * np.median(own)) / (sizes + PRIOR_ITEMS)).clip(
            1e-6
        )
        limits = usual * np.quantile(own / usual[labels], USUAL) * REGION_MARGIN
        return cls(columns, scaler, *_moments(z, labels, len(kinds)), limits)

    def outside(self, table: pd.DataFrame) -> np.ndarray:
        """[items]: whether each lies in no class's region."""
        z = self.scaler.transform(table[self.columns].to_numpy(np.float64), limit=np.inf)
        regions = zip(self.centres, self.spreads, self.limits, strict=True)
        return np.all(
            [_distance(z, centre, spread) > limit for centre, spread, limit in regions], axis=0
        )


@dataclass(frozen=True)
class Detector:
    cutting: Cutting
    regions: Regions

    @classmethod
    def fit(
        cls,
        blend: Blend,
        extraction: Extraction,
        table: pd.DataFrame,
        dataset: Dataset,
        seconds: np.ndarray,
    ) -> Self:
        """`table` holds all that was measured in training, and `extraction` what the `blend` needs
        of it.
        """
        belief = next(iter(blend.belief().values()))
        labels = np.zeros(len(table)) if belief.probabilities is None else belief.labels()
        # What grades a vowel need not tell it from speech, so the regions also use the MFCCs where
        # there are any.
        general = table.columns.str.startswith("mfcc.") & (extraction.settings is not None)
        regions = Regions.fit(table.loc[:, general | table.columns.isin(blend.columns)], labels)

        clips = dataset.clips or []
        drawn = extraction.clip_seconds is None and all(clip.end is not None for clip in clips)
        of_calls = drawn and belief.expected is None
        return cls(
            Cutting.fit(seconds, clips if drawn else [], extraction.band, of_calls=of_calls),
            regions,
        )

    def widened(self, extraction: Extraction) -> Extraction:
        """With the MFCCs, if only the regions need them."""
        needed = any(column.startswith("mfcc.") for column in self.regions.columns)
        if extraction.settings is None or "mfcc" in extraction.sets or not needed:
            return extraction
        return replace(
            extraction, settings=replace(extraction.settings, sets=[*extraction.sets, "mfcc"])
        )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        regions = state["regions"] | {"scaler": Scaler(**state["regions"]["scaler"])}
        return cls(Cutting(**state["cutting"]), Regions(**regions))


def _moments(z: np.ndarray, labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    membership = np.eye(count)[labels].T
    sizes = membership.sum(1, keepdims=True)
    centres = membership @ z / sizes.clip(1)
    squares = membership @ (z - centres[labels]) ** 2
    pooled = squares.sum(0) / max(len(z), 1) + MIN_VARIANCE
    share = np.maximum(POOLED_SHARE, PRIOR_ITEMS / (sizes + PRIOR_ITEMS))
    return centres, np.sqrt((1 - share) * squares / sizes.clip(1) + share * pooled)


def _distance(z: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    return np.sqrt((((z - centre) / spread) ** 2).mean(1))
