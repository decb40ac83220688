"""Spectrograms of span tables that have a `label`."""

from dataclasses import replace

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.spans import span_clips
from torchcrowd.report.excerpts import Spectrogram
from torchcrowd.report.page import Section

STRETCHES_DRAWN = 3
# A stretch lasts as long as so many typical spans, within a limit that keeps words legible.
SPANS_PER_STRETCH, MAX_STRETCH = 40, 8.0
CLOSE_UP_MARGIN, CLOSE_UP_WIDTH = 0.5, 240  # as a share of the span; in pixels


def event_section(events: pd.DataFrame, count: int = STRETCHES_DRAWN) -> Section:
    """The busiest stretches of `count` recordings, or several of each if there are fewer."""
    if events.empty:
        return Section("Spectrograms", ["Nothing was found."])
    typical = float((events.end - events.start).median())
    seconds = max(min(SPANS_PER_STRETCH * typical, MAX_STRETCH), 3 * typical)
    events = events.assign(colour=pd.factorize(events.label)[0])
    keys = list(events.filter(["path", "channel"]))
    source = events.groupby(keys, sort=False, dropna=False).ngroup()
    chosen = np.unique(np.linspace(0, source.max(), count).round())
    pictures = []
    for number in chosen:
        spans = events[source == number].sort_values("start")
        for start in _busiest(spans.start.to_numpy(), seconds, count // len(chosen)):
            first = max(start - typical, 0.0)
            shown = spans[(spans.start < first + seconds) & (spans.end > first)]
            clips = span_clips(shown)
            marks = {
                replace(clip, item=str(label)): colour
                for clip, label, colour in zip(clips, shown.label, shown.colour, strict=True)
            }
            stretch = replace(clips[0], start=first, end=first + seconds)
            pictures.append(Spectrogram(stretch, marks, _caption(stretch)))
    return Section("Spectrograms", pictures)


def close_ups(spans: pd.DataFrame, colour: int = 0) -> list[Spectrogram]:
    """A small picture of each span, with a little of what surrounds it."""
    pictures = []
    for clip, span in zip(span_clips(spans), spans.to_dict("records"), strict=True):
        margin = CLOSE_UP_MARGIN * (span["end"] - span["start"])
        stretch = replace(clip, start=max(span["start"] - margin, 0.0), end=span["end"] + margin)
        marks = {replace(clip, item=str(span["label"])): colour}
        pictures.append(Spectrogram(stretch, marks, _caption(clip), CLOSE_UP_WIDTH))
    return pictures


def _busiest(starts: np.ndarray, seconds: float, count: int) -> list[float]:
    """Where the stretches that hold most of the sorted `starts` begin. They do not overlap."""
    held = np.searchsorted(starts, starts + seconds) - np.arange(len(starts))
    firsts: list[float] = []
    while len(firsts) < count and held.any():
        firsts.append(starts[held.argmax()])
        held[np.abs(starts - firsts[-1]) < seconds] = 0
    return sorted(firsts)


def _caption(clip: Clip) -> str:
    return clip.item if clip.channel is None else f"{clip.item}, channel {clip.channel + 1}"
