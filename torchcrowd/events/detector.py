"""What a model learns for scanning whole recordings: how to cut out sounds like its examples, and
what to reject.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import Dataset
from torchcrowd.errors import InputError
from torchcrowd.events.scoring import match_events
from torchcrowd.events.segmenter import SHORTEST_SOUND, Band, Sounds, find_sounds, typical_duration
from torchcrowd.events.segments import audible_clips, scan, sound_table
from torchcrowd.parallel import Progress

USUAL = 0.99
DURATION_MARGIN = 2.0
LONGEST_STEADY = 30.0  # seconds; a longer recording without a sound that stands out is noise
# Learning where annotators put the edges.
COMPARED_RECORDINGS, COMPARED_SPANS, COMPARED_SECONDS = 20, 100, 60.0
MIN_MATCHES = 5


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
