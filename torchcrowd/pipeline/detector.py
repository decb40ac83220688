"""What a model learns for scanning whole recordings: how to cut out sounds like its examples, and what to reject."""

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
from torchcrowd.evaluation.events import match_events
from torchcrowd.features.segmenter import SHORTEST_SOUND, Band, Sounds, find_sounds, typical_duration
from torchcrowd.parallel import Progress
from torchcrowd.pipeline.segments import audible_clips, scan, sound_table

USUAL = 0.99
DURATION_MARGIN = 2.0
# Learning where annotators put the edges.
COMPARED_RECORDINGS, COMPARED_SPANS, COMPARED_SECONDS = 20, 100, 60.0
FEWEST_MATCHES = 5
# Class regions.
FOLDS = 5
POOLED_SHARE, PRIOR_ITEMS = 0.3, 5  # how far a class's spread leans on that of all classes
LEAST_VARIANCE = 0.05
REGION_MARGIN = 1.2


@dataclass(frozen=True)
class Cutting:
    """All in seconds. `margins` are how far the training spans reach beyond the segmenter's, before and after."""

    time_scale: float
    shortest: float
    longest: float
    margins: Sequence[float] = (0.0, 0.0)

    @classmethod
    def fit(cls, seconds: np.ndarray, clips: Sequence[Clip], band: Band | None) -> Self:
        """`seconds` [items] is how long each clip's sound lasts."""
        seconds = seconds[seconds > 0]
        scale = typical_duration(seconds)
        least, most = np.quantile(seconds, [1 - USUAL, USUAL]).tolist()
        cutting = cls(scale, min(least / DURATION_MARGIN, SHORTEST_SOUND * scale), most * DURATION_MARGIN)
        return replace(cutting, margins=cutting._margins(clips, band))

    def cut(self, dataset: Dataset, band: Band | None, executor: Executor | None, progress: Progress) -> pd.DataFrame:
        """The `sound_table` of the candidates."""
        clips = audible_clips(dataset)
        found = scan(clips, self.time_scale, band, self.shortest, executor, progress)
        lengths = [clip.seconds(info) for clip, info in zip(clips, dataset.infos or [], strict=True)]
        return sound_table(dataset, list(map(self._as_trained, found, clips, lengths)))

    def _as_trained(self, sounds: Sounds, clip: Clip, seconds: float) -> Sounds:
        first = clip.start or 0.0
        last = first + seconds
        if not len(sounds.spans):
            if not self.shortest <= seconds <= self.longest:
                return sounds
            # A clip that is one steady sound has no floor to stand out from.
            return replace(sounds, spans=np.array([[first, last]]), boxes=np.array([[np.nan, np.nan]]))
        starts, ends = sounds.spans.T
        between = (ends[:-1] + starts[1:]) / 2
        before, after = self.margins
        wider = np.c_[(starts - before).clip(np.r_[first, between]), (ends + after).clip(max=np.r_[between, last])]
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
                match = match_events(*(pd.DataFrame(t, columns=["start", "end"]).assign(item="") for t in (found, drawn)))
                beyond = np.r_[beyond, (drawn[match[match >= 0]] - found[match >= 0]) * [-1, 1]]
            if len(beyond) >= COMPARED_SPANS:
                break
        return np.median(beyond, axis=0).clip(0).round(6).tolist() if len(beyond) >= FEWEST_MATCHES else [0.0, 0.0]


@dataclass(frozen=True)
class Regions:
    """Where each class's examples lie: `centres` and `spreads` are [classes, features], in z-scores.

    A sound is in a class's region if its RMS distance from the centre, in spreads, is under `limits` [classes].
    """

    centres: np.ndarray
    spreads: np.ndarray
    limits: np.ndarray

    @classmethod
    def fit(cls, z: np.ndarray, labels: np.ndarray) -> Self:
        """The limits come from examples held out in turn, since an example pulls its own class toward it."""
        kinds, labels = np.unique(labels, return_inverse=True)
        fold = np.argsort(np.argsort(labels, kind="stable")) % FOLDS
        own = np.zeros(len(z))
        for held in (fold == k for k in range(FOLDS)):
            centres, spreads = _moments(z[~held], labels[~held], len(kinds))
            own[held] = _distance(z[held], centres[labels[held]], spreads[labels[held]])
        sizes = np.bincount(labels)
        medians = pd.Series(own).groupby(labels).median().to_numpy()
        usual = ((sizes * medians + PRIOR_ITEMS * np.median(own)) / (sizes + PRIOR_ITEMS)).clip(1e-6)
        return cls(*_moments(z, labels, len(kinds)), usual * np.quantile(own / usual[labels], USUAL) * REGION_MARGIN)

    def outside(self, z: np.ndarray) -> np.ndarray:
        """[items]: whether each lies in no class's region."""
        regions = zip(self.centres, self.spreads, self.limits, strict=True)
        return np.all([_distance(z, centre, spread) > limit for centre, spread, limit in regions], axis=0)


@dataclass(frozen=True)
class Detector:
    cutting: Cutting
    regions: Regions

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(Cutting(**state["cutting"]), Regions(**state["regions"]))


def _moments(z: np.ndarray, labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    membership = np.eye(count)[labels].T
    sizes = membership.sum(1, keepdims=True)
    centres = membership @ z / sizes.clip(1)
    squares = membership @ (z - centres[labels]) ** 2
    pooled = squares.sum(0) / max(len(z), 1) + LEAST_VARIANCE
    share = np.maximum(POOLED_SHARE, PRIOR_ITEMS / (sizes + PRIOR_ITEMS))
    return centres, np.sqrt((1 - share) * squares / sizes.clip(1) + share * pooled)


def _distance(z: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    return np.sqrt((((z - centre) / spread) ** 2).mean(1))
