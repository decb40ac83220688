"""Report sections and spectrograms of span tables that have a `label`."""

from dataclasses import replace

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.spans import span_clips
from torchcrowd.report.excerpts import Spectrogram
from torchcrowd.report.page import Card, Section, Tabular

STRETCHES_DRAWN = 3
# A stretch lasts as long as so many typical spans, within a limit that keeps words legible.
SPANS_PER_STRETCH, MAX_STRETCH = 40, 8.0
CLOSE_UP_MARGIN, CLOSE_UP_WIDTH = 0.5, 240  # as a share of the span; in pixels
EXAMPLES = 3  # of a cluster
MAX_PLAYED, MAX_DRAWN = 12, 24


def label_table(sounds: pd.DataFrame) -> pd.DataFrame:
    """A row per label, with its sounds' medians."""
    sounds = sounds.assign(seconds=sounds.end - sounds.start)
    by_label = sounds.groupby(list(sounds.filter(["trait", "label"])))
    counts = by_label["item"].agg(sounds="size", recordings="nunique")
    measured = list(sounds.filter(["seconds", "low_hz", "high_hz", "confidence"]))
    return counts.join(by_label[measured].median()).reset_index()


def repertoire_sections(sounds: pd.DataFrame) -> list[Section]:
    typical = sounds.sort_values(["label", "distance"]).groupby("label").head(EXAMPLES)
    players = typical.assign(clip=span_clips(typical), rank=typical.groupby("label").cumcount() + 1)
    examples = players.pivot(index="label", columns="rank", values="clip").add_prefix("example ")
    advice = (
        "Each cluster's most typical sounds. To name a cluster, replace its label in segments.csv; "
        "give two clusters one name to join them, and delete the rows of those that are noise."
    )
    clusters = list(typical.groupby("label"))[:MAX_DRAWN]
    cards = [Card(str(label), close_ups(spans, k)) for k, (label, spans) in enumerate(clusters)]
    repertoire = Tabular(label_table(sounds).join(examples, on="label"))
    return [Section("Repertoire", [advice, repertoire, *cards]), event_section(sounds)]


def detection_sections(
    sounds: pd.DataFrame, rejected: pd.DataFrame, recordings: pd.DataFrame
) -> list[Section]:
    sections = [Section("Recordings", [Tabular(recordings)])]
    if len(sounds):
        uncertainty = -sounds.confidence if "confidence" in sounds else sounds.sd
        least_certain = sounds.loc[uncertainty.nlargest(MAX_PLAYED).index]
        sections += [
            event_section(sounds),
            Section("Labels", [Tabular(label_table(sounds))]),
            Section("The least certain", [_playable(least_certain)]),
        ]
    if len(rejected):
        sample = rejected[:: len(rejected) // MAX_PLAYED + 1]
        count = (
            f"{len(rejected):,} sounds are unlike every class, and are in rejected.csv. Here are "
            "some."
        )
        sections.append(Section("Rejected", [count, _playable(sample), *close_ups(sample)]))
    return sections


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


def _playable(sounds: pd.DataFrame) -> Tabular:
    shown = sounds.filter(["item", "start", "end", "label", "confidence", "sd", "unfamiliar"])
    return Tabular(shown.assign(listen=span_clips(sounds)))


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
