"""Spectrograms for tables of spans: item, path, start, end and label, and perhaps channel, low_hz
and high_hz.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.report.page import Section
from torchcrowd.report.spectrogram import Mark, Spectrogram

STRETCHES_DRAWN = 3
# A stretch lasts as long as so many typical spans, within a limit that keeps words legible.
SPANS_PER_STRETCH, LONGEST_STRETCH = 40, 8.0
CLOSE_UP_MARGIN, CLOSE_UP_WIDTH = 0.5, 240  # as a share of the span; in pixels


def event_section(
    events: pd.DataFrame, title: str = "Spectrograms", count: int = STRETCHES_DRAWN
) -> Section:
    """The busiest stretches of `count` recordings, spread over the table; or several stretches, if
    they are fewer.
    """
    if events.empty:
        return Section(title, ["Nothing was found."])
    typical = float((events.end - events.start).median())
    seconds = max(min(SPANS_PER_STRETCH * typical, LONGEST_STRETCH), 3 * typical)
    colours = {label: number for number, label in enumerate(events.label.unique())}
    sources = list(
        events.groupby(
            list(events.filter(["path", "channel"])), sort=False, dropna=False
        ).indices.values()
    )
    chosen = np.unique(np.linspace(0, len(sources) - 1, count).round().astype(int))
    pictures = []
    for source in chosen:
        spans = events.iloc[sources[source]].sort_values("start")
        for start in _busiest(spans.start.to_numpy(), seconds, count // len(chosen)):
            first = max(start - typical, 0.0)
            shown = spans[(spans.start < first + seconds) & (spans.end > first)]
            rows = list(shown.itertuples())
            marks = [_mark(row, colours[row.label]) for row in rows]
            pictures.append(
                Spectrogram(_clip(rows[0], first, first + seconds), marks, _caption(rows[0]))
            )
    return Section(title, pictures)


def close_ups(spans: pd.DataFrame, colour: int = 0) -> list[Spectrogram]:
    """A small picture of each span, with a little of what surrounds it.

    Neighbours sit side by side.
    """
    pictures = []
    for row in spans.itertuples():
        margin = CLOSE_UP_MARGIN * (row.end - row.start)
        clip = _clip(row, max(row.start - margin, 0.0), row.end + margin)
        pictures.append(Spectrogram(clip, [_mark(row, colour)], _caption(row), CLOSE_UP_WIDTH))
    return pictures


def _busiest(starts: np.ndarray, seconds: float, count: int) -> list[float]:
    """Where the stretches that hold most of the sorted `starts` begin. They do not overlap."""
    held = np.searchsorted(starts, starts + seconds) - np.arange(len(starts))
    found: list[float] = []
    while len(found) < count and held.any():
        found.append(starts[held.argmax()])
        held[np.abs(starts - found[-1]) < seconds] = 0
    return sorted(found)


def _mark(row: Any, colour: int) -> Mark:
    return Mark(
        row.start,
        row.end,
        str(row.label),
        _optional(row, "low_hz"),
        _optional(row, "high_hz"),
        colour,
    )


def _clip(row: Any, start: float, end: float) -> Clip:
    channel = _optional(row, "channel")
    return Clip(
        str(row.item), Path(row.path), start, end, None if channel is None else int(channel)
    )


def _caption(row: Any) -> str:
    channel = _optional(row, "channel")
    return str(row.item) if channel is None else f"{row.item}, channel {int(channel) + 1}"


def _optional(row: Any, name: str) -> float | None:
    value: Any = getattr(row, name, None)
    return None if pd.isna(value) else float(value)
