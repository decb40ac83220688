"""Report sections and spectrograms of span tables that have a `label`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.spans import span_clips
from torchcrowd.errors import length_of, number_of
from torchcrowd.report.excerpts import MIN_WIDTH, Spectrogram
from torchcrowd.report.figures import BLUE, MAX_NAMED_ROWS, Picture, new_figure, short_label
from torchcrowd.report.page import MAX_TABLE_ROWS, Card, Section

if TYPE_CHECKING:
    from torchcrowd.events.learning import DetectorTraining

CURVES_A_PICTURE = 6
STRETCHES_DRAWN = 3
# A stretch lasts as long as so many typical spans, within a limit that keeps words legible.
SPANS_PER_STRETCH, MAX_STRETCH = 40, 8.0
CLOSE_UP_MARGIN = 0.5  # as a share of the span
CLOSE_UPS = 3  # in a card: a row on a laptop
MAX_PLAYED, MAX_DRAWN = 12, 24
HOUR = 3600  # seconds
MAX_PLOTTED = 6  # labels
PREDICTED = ("label", "confidence", "sd", "unfamiliar")
NOTHING = "Nothing was found."


def label_table(sounds: pd.DataFrame) -> pd.DataFrame:
    """A row per label, with its sounds' medians."""
    sounds = sounds.assign(seconds=sounds.end - sounds.start)
    by_label = sounds.groupby("label")
    counts = by_label["item"].agg(sounds="size", recordings="nunique")
    measured = list(sounds.filter(["seconds", "low_hz", "high_hz", "confidence"]))
    medians = by_label[measured].median().dropna(axis=1, how="all")
    return counts.join(medians.add_prefix("median_")).reset_index()


def repertoire_sections(sounds: pd.DataFrame) -> list[Section]:
    if sounds.empty:
        advice = (
            "For faint sounds, run again with their band, in Hz:\n"
            "  torchcrowd run $RUN/config.yaml --band LOW HIGH --out $RUN --overwrite true"
        )
        return [Section("Repertoire", [NOTHING], NOTHING, advice)]
    cards = [
        span_card(label, spans[:CLOSE_UPS], len(spans), number < MAX_DRAWN)
        for number, (label, spans) in enumerate(sounds.sort_values("distance").groupby("label"))
    ]
    finding = (
        f"{number_of(len(sounds), 'sounds were', 'sound was')} found, in "
        f"{number_of(len(cards), 'clusters')}."
    )
    advice = (
        "Once the clusters in segments.csv have names, give that file to `train` as `--audio`. "
        "Type the names into it, or choose them by ear:\n  torchcrowd listen $RUN --out $RUN-page"
    )
    legend = (
        "Each cluster's most typical sounds. To name a cluster, replace its label in segments.csv; "
        "give two clusters one name to join them, and delete the rows of those that are noise."
    )
    table = label_table(sounds)
    clusters = Section("Repertoire", [table, legend, *cards[:MAX_TABLE_ROWS]], finding, advice)
    return [clusters, event_section(sounds)]


def detection_sections(
    sounds: pd.DataFrame, rejected: pd.DataFrame, recordings: pd.DataFrame
) -> list[Section]:
    finding = "" if len(sounds) else NOTHING
    advice = "Check that these recordings are like those that the model learnt from."
    sections = [Section("Recordings", [recordings], finding, advice)]
    if len(sounds):
        counts = sounds.label.value_counts()
        finding = (
            f"{number_of(len(sounds), 'sounds were', 'sound was')} found, in "
            f"{number_of(sounds['item'].nunique(), 'recordings')}."
        )
        advice = "Listen to the least certain in the report, before you rely on events.csv."
        if "confidence" in sounds:
            finding += (
                f" The commonest label is “{counts.index[0]}” "
                f"({number_of(counts.iloc[0], 'sounds')})."
            )
            advice = "Check some of events.csv by ear:\n  torchcrowd listen $RUN --out $RUN-page"
        uncertainty = -sounds.confidence if "confidence" in sounds else sounds.sd
        least_certain = sounds.loc[uncertainty.nlargest(MAX_PLAYED).index]
        sections[:0] = [
            Section("Labels", [label_table(sounds)], finding, advice),
            event_section(sounds),
            Section("The least certain", [playable(least_certain, *PREDICTED)]),
        ]
    if len(rejected):
        sample = rejected[:: len(rejected) // MAX_PLAYED + 1]
        finding = f"rejected.csv lists {len(rejected):,} more that matched no class well enough."
        players = playable(sample, *PREDICTED)
        sections.append(Section("Some of the rejected", [players, *close_ups(sample)], finding))
    return sections


def span_card(label: object, spans: pd.DataFrame, count: int, drawn: bool) -> Card:
    """Plays the `spans`, which stand for `count` sounds. If `drawn`, it shows the first too."""
    pictures = close_ups(spans.head(CLOSE_UPS)) if drawn else []
    return Card(str(label), [*pictures, playable(spans, "kind", "score")], f"{count:,} found")


def playable(spans: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Each span's place, those of the `columns` that it has, and a player."""
    decimals = 3 if (spans.end - spans.start).min() < 0.1 else 2
    times = [f"{span.start:.{decimals}f}–{span.end:.{decimals}f}" for span in spans.itertuples()]
    table = spans.filter(["item", *columns]).assign(listen=span_clips(spans))
    table.insert(1, "seconds", times)
    return table


def event_section(events: pd.DataFrame, count: int = STRETCHES_DRAWN) -> Section:
    """The busiest stretches of `count` recordings, or several of each if there are fewer."""
    if events.empty:
        return Section("Spectrograms", [NOTHING])
    typical = (events.end - events.start).median()
    seconds = max(min(SPANS_PER_STRETCH * typical, MAX_STRETCH), 3 * typical)
    keys = list(events.filter(["path", "channel"]))
    source = events.groupby(keys, sort=False, dropna=False).ngroup()
    chosen = np.unique(np.linspace(0, source.max(), count).round())
    pictures = []
    for number in chosen:
        spans = events[source == number].sort_values("start")
        for start in _busiest(spans.start.to_numpy(), seconds, count // len(chosen)):
            first = max(start - typical, 0.0)
            shown = spans[(spans.start < first + seconds) & (spans.end > first)]
            marks = span_clips(shown.assign(item=shown.label.astype(str)))
            stretch = replace(span_clips(shown)[0], start=first, end=first + seconds)
            pictures.append(Spectrogram(stretch, marks, _caption(stretch)))
    return Section("Spectrograms", pictures)


def close_ups(spans: pd.DataFrame) -> list[Spectrogram]:
    """A small picture of each span, with a little of what surrounds it.

    A span's `kind`, if it has one, begins its caption.
    """
    pictures = []
    for clip, span in zip(span_clips(spans), spans.itertuples(), strict=True):
        margin = CLOSE_UP_MARGIN * (span.end - span.start)
        stretch = replace(clip, start=max(span.start - margin, 0.0), end=span.end + margin)
        caption = f"{span.kind}: {_caption(clip)}" if "kind" in spans else _caption(clip)
        mark = replace(clip, item=str(span.label))
        pictures.append(Spectrogram(stretch, [mark], caption, MIN_WIDTH))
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


def activity_table(sounds: pd.DataFrame, scanned: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """A row for each value of the `keys` and each label: `hours` scanned, `sounds` and `per_hour`.

    Both are span tables with those columns. The key `hour` is that of the day in `recorded_at`.
    """
    scanned = scanned.assign(hours=(scanned.end - scanned.start) / HOUR)
    if "hour" in keys:
        sounds = sounds.assign(hour=sounds.recorded_at.dt.hour)
        scanned = _by_the_hour(scanned.dropna(subset="recorded_at"))
    effort = scanned.groupby(keys, as_index=False).hours.sum()
    table = effort.merge(sounds.label.drop_duplicates().sort_values(), "cross")
    counts = sounds.value_counts([*keys, "label"]).reset_index(name="sounds")
    table["sounds"] = table.merge(counts, "left").sounds.fillna(0).astype(int)
    return table.assign(per_hour=table.sounds / table.hours)


def _by_the_hour(scanned: pd.DataFrame) -> pd.DataFrame:
    """A row for each span and each `hour` of the day that it reaches, with its `hours` in that."""
    first = (scanned.recorded_at - scanned.recorded_at.dt.normalize()).dt.total_seconds()
    last = first + (scanned.end - scanned.start)
    reached = list(map(np.arange, first // HOUR, last / HOUR))
    parts = scanned.assign(start=first, end=last, hour=reached).explode("hour")
    hour = parts.hour.astype(int)
    seconds = np.minimum(parts.end, HOUR * (hour + 1)) - np.maximum(parts.start, HOUR * hour)
    return parts.assign(hour=hour % 24, hours=seconds / HOUR)


def activity_pictures(activity: pd.DataFrame, by: str | None) -> list[Picture]:
    """For each of the commonest labels, its sounds an hour by the values of `by` and by `hour`."""
    pictures = []
    for label in activity.groupby("label").sounds.sum().nlargest(MAX_PLOTTED).index:
        rows = activity[activity.label == label]
        site, sites = pd.factorize(rows[by] if by else pd.Series("all", rows.index))
        step = len(sites) // MAX_NAMED_ROWS + 1
        figure, axes = new_figure(height=1.5 + 0.2 * len(sites[::step]))
        caption = f"{label}: sounds in an hour of recording."
        if "hour" in rows:
            rates = np.full((len(sites), 24), np.nan)
            rates[site, rows.hour] = rows.per_hour
            cells = axes.pcolormesh(np.arange(25), np.arange(len(sites) + 1) - 0.5, rates, vmin=0)
            figure.colorbar(cells, aspect=10).ax.tick_params(labelsize=8)
            axes.set(xlabel="hour of the day", xticks=range(0, 25, 6))
            caption += " Nothing was recorded where it is blank."
        else:
            axes.barh(site, rows.per_hour, color=BLUE)
            axes.set_xlabel("sounds an hour")
        axes.set_yticks(range(0, len(sites), step), sites[::step].map(short_label))
        axes.set_title(short_label(label), fontsize=10)
        axes.invert_yaxis()
        pictures.append(Picture(figure, caption, str(label)))
    return pictures


def detector_sections(
    training: "DetectorTraining", stretches: pd.DataFrame, *, scored: bool
) -> list[Section]:
    finding = f"The detector keeps the calls of confidence {training.detector.threshold:g} or more."
    advice = "Scan new recordings:\n  torchcrowd predict $RUN --detect true --audio NEW_RECORDINGS"
    used = Section("Stretches that were used", [stretches], finding, advice)
    if not scored:
        return [used]
    candidates, scores, classes = training.candidates, training.scores, training.classes
    pictures = []
    for k, label, count in classes[["label", "marks"]].itertuples():
        if k % CURVES_A_PICTURE == 0:
            figure, axes = new_figure()
            axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
            pictures.append(Picture(figure))
        hits = candidates.right[candidates.label == label].cumsum().to_numpy()
        axes.plot(hits / count, hits / np.arange(1, len(hits) + 1), ".-", label=short_label(label))
        axes.legend(fontsize=8, loc="lower left")

    events, misses = candidates.query("kept"), training.misses
    finding = (
        f"In {length_of(HOUR * training.hours)} of held-out audio, the detector finds "
        f"{scores['recall']:.0%} of {len(training.marks):,} marked calls, with "
        f"{scores['false_alarms_an_hour']:,.0f} false alarms an hour."
    )
    if len(training.detector.labels) > 1:
        finding += f" {events.right.sum() / len(training.marks):.0%} also get the right label."
    legend = (
        "An event is right if it shares 30% of its union with a mark of its class. Each half of "
        "this audio has the threshold that the other half chose, and a curve shows all thresholds."
    )
    sections = [Section("Held-out scores", [legend, classes, *pictures], finding)]
    errors = {
        "Misses": misses[:: len(misses) // MAX_PLAYED + 1],
        "The most confident false alarms": events[~events.found].head(MAX_PLAYED),
    }
    for title, spans in errors.items():
        if len(spans):
            stems = [Path(path).stem for path in spans.path]
            named = spans.drop(columns="kind", errors="ignore").assign(item=stems)
            players = playable(named, "label", "confidence")
            sections.append(Section(title, [players, *close_ups(named)]))
    return [*sections, used]
