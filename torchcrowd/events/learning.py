"""Training a detector from marks, and choosing its threshold on recordings that are held out."""

import warnings
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchcrowd.data.audio import probe, read_clips
from torchcrowd.data.cache import file_digest
from torchcrowd.data.checks import usable_clips
from torchcrowd.data.copies import joined_groups
from torchcrowd.data.groups import Source, find_groups
from torchcrowd.data.manifest import NO_LABEL, read_listing, read_marks
from torchcrowd.data.options import AudioOptions, DatasetOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.spans import overlaps, span_clips, span_table
from torchcrowd.data.storage import Checkpoint
from torchcrowd.devices import CPU, Device, resolve_device
from torchcrowd.errors import InputError, Say, listing, number_of
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.events.detector import (
    RATE_TO_REACH,
    Detector,
    Probe,
    embed,
    join_candidates,
    name_candidates,
)
from torchcrowd.events.fitting import UNKNOWN, Fit, Frames, fit_together, seeded
from torchcrowd.events.marks import EDGES, with_matched_marks
from torchcrowd.events.network import CallDetector
from torchcrowd.events.scoring import BACKGROUND, UNHEARD, match_events, middles
from torchcrowd.features.frontend import Spectrogram
from torchcrowd.parallel import Progress, counted, no_progress

FIELD_IOU = 0.3  # as in DCASE's bioacoustic task, since marks in field audio are loose
PAUSE_CALLS, PAUSE_SECONDS, MARKS_OF_A_RUN = 64, 10.0, 5
MARKS_HEARD, BAND_SLACK = 300, 2.5
STEP_SECONDS = 0.15  # of a core
ENOUGH_HELD_OUT, MAX_CPU_FOLDS = 500, 2
# The first of each is the default, from which the held-out marks must argue a choice away.
THRESHOLDS = np.r_[0.45, np.arange(0.1, 0.9, 0.025).round(3)]
OVERLAPS = (0.2, 0.05, 0.4)


@dataclass(frozen=True)
class DetectorTraining:
    """What `train_detector` gives. The tables are span tables.

    `known` has the stretches that were learnt from, and whether each was `held_out`. `marks` and
    `candidates` lie in those that were. A candidate is `kept` or not by a threshold that other
    recordings chose, is `found` if it matches a mark, and `right` if it also has the mark's label.
    """

    detector: Detector
    known: pd.DataFrame
    candidates: pd.DataFrame
    marks: pd.DataFrame
    steps: int

    @property
    def hours(self) -> float:
        """Of held-out audio."""
        return (self.known.end - self.known.start)[self.known.held_out].sum() / 3600

    @property
    def scores(self) -> dict[str, float]:
        """Of all calls, whatever their class; and `labelled_event_f`."""
        events, count = self.candidates.query("kept"), len(self.marks)
        labelled = self._score(events.right, count)["event_f"]
        return self._score(events.found, count) | {"labelled_event_f": labelled}

    @property
    def classes(self) -> pd.DataFrame:
        """The scores of each class that has held-out marks, the commonest first."""
        events = self.candidates.query("kept")
        return pd.DataFrame(
            {"label": label, "marks": count}
            | self._score(events.right[events.label == label], count)
            for label, count in self.marks.label.value_counts().items()
        )

    @property
    def misses(self) -> pd.DataFrame:
        events = self.candidates.query("kept")
        return self.marks[match_events(self.marks, events, ["item"], FIELD_IOU) < 0]

    def _score(self, hits: pd.Series, marks: int) -> dict[str, float]:
        return {
            "precision": hits.mean(),
            "recall": hits.sum() / marks,
            "event_f": 2 * hits.sum() / (len(hits) + marks),
            "false_alarms_an_hour": (~hits).sum() / self.hours,
        }


def train_detector(
    audio: str | Path,
    *,
    verdicts: pd.DataFrame | None = None,
    folds: int = 5,
    group: str | None = None,
    band: tuple[float, float] | None = None,
    encoder: str | Path | None = None,
    steps: int | None = None,
    device: Device = "auto",
    seed: int = 0,
    checkpoints: Path | None = None,
    progress: Progress = no_progress,
    say: Say = lambda _: None,
    warn: Say = warnings.warn,
    **flags: Any,
) -> DetectorTraining:
    """Do the work of `train --detect true`. `flags` say how to read `audio`, such as `tier`.

    `verdicts` is a span table with a `label`, and a `verdict` of yes or no.
    """
    with TemporaryDirectory() as scratch:
        options = DatasetOptions(audio=Path(audio), **flags)
        options = with_matched_marks(options, Path(scratch), say, detect=True)
        rows = _read(options, group, verdicts, say, warn)
    marks = rows.dropna(subset="start")
    calls = marks[marks.kind > 0]
    if len(calls) < 2:
        raise InputError(f"{audio}: a detector needs at least 2 marked calls. Mark some more.")
    labels = sorted(set(calls.label))
    seconds = float((calls.end - calls.start).median())
    known = _with_folds(_known_stretches(rows, seconds, say), calls, folds or 5, seed, say)
    calls = _within(calls, known)

    # Longer training learns a few marks by heart.
    steps = steps or int(np.clip(3 * len(calls) ** 0.75, 100, 2000))
    chosen = resolve_device(device, 3 * steps * STEP_SECONDS)
    counts = calls.fold.value_counts().sort_index()
    if chosen.type == "cpu":
        counts = counts[counts.cumsum() - counts < ENOUGH_HELD_OUT].head(MAX_CPU_FOLDS)
    known["held_out"] = known.fold.isin(counts.index)

    rate = int(calls.rate.quantile(0.5, "lower"))
    low, high = band or _band_of(calls, rate)
    if not low < (high := min(high, rate / 2)):
        raise InputError(f"The recordings hold nothing above {rate / 2:g} Hz. Lower --band.")
    if len(dull := rows.path[rows.rate < RATE_TO_REACH * high].unique()):
        warn(
            f"The detector hears up to {high:.0f} Hz, which some recordings do not reach "
            f"({listing(dull, 5)}). It may learn their sample rate instead of their sounds. "
            "Replace them, or lower --band."
        )
    with seeded(seed, CPU):
        network = CallDetector(len(labels), rate, seconds, [low, high]).to(chosen)
    say(
        f"A typical call lasts {seconds:.3g} s, so the detector hears {low:.0f} to {high:.0f} Hz "
        f"in frames of {1000 * network.hop / rate:.3g} ms."
    )

    def fit(fits: list[Fit], stage: str) -> None:
        inputs = marks.to_csv(), known.to_csv(), network.settings, steps, seed
        checkpoint = Checkpoint(checkpoints and checkpoints / stage, *inputs)
        fit_together(fits, seed, checkpoint, stage, progress)

    def probe_without(fold: int) -> Probe | None:
        seen, stretches = calls[calls.fold != fold], known[known.fold != fold]
        return Probe.fit(encoder, embeddings, seen, stretches, len(labels)) if encoder else None

    embeddings: dict[Any, torch.Tensor] = {}
    if checkpoints:  # a killed run's spectrograms then go with its checkpoints
        checkpoints.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=checkpoints) as scratch:
        frames = Frames(Path(scratch, "levels"))
        recordings = known.groupby("item")
        for item, stretches in counted(recordings, progress, "Reading recordings", len(recordings)):
            last = stretches.end.max() + PAUSE_SECONDS
            clip = replace(span_clips(stretches)[0], start=None, end=last)
            frames.add(network, clip, marks[marks["item"] == item], stretches)
            if encoder:
                embeddings[item] = embed(encoder, clip)
        frames.finish(chosen)

        fits = [Fit(deepcopy(network), frames, fold, steps) for fold in counts.index]
        fit(fits, "Training")
        tables = []
        for each in fits:
            listener = probe_without(each.held_out)
            found = []
            for item, proposed in frames.candidates(each.network, each.held_out).items():
                heard = listener(embeddings[item]) if listener else None
                found.append(name_candidates(proposed, labels, heard)[0].assign(item=item))
            tables.append(_within(pd.concat(found), known[known.fold == each.held_out]))
        # The first fold's network goes on to learn from all the marks.
        network = fits[0].network
        fit([Fit(network, frames, UNKNOWN, steps // 2 + 1)], "Training on all marks")

    candidates = pd.concat(tables, ignore_index=True)
    held = calls[calls.fold.isin(counts.index)]
    threshold, overlap = _choose(candidates, held)
    listener = probe_without(UNKNOWN)
    detector = Detector(network.cpu().eval(), labels, threshold, overlap, listener, device)
    sources = known.drop_duplicates("item")[["item", "path", "channel"]]
    scored = _judged_by_others(candidates, held).merge(sources, on="item")
    return DetectorTraining(detector, known, scored, held, steps)


def _read(
    options: AudioOptions,
    group: str | None,
    verdicts: pd.DataFrame | None,
    say: Say,
    warn: Say,
) -> pd.DataFrame:
    """A row for each mark, verdict and empty recording. `item` numbers the recordings."""
    assert options.audio
    listed = read_listing(options.audio, options)
    rows, notes = read_marks(options.audio, options)
    for note in notes:
        say(note)
    assert listed.source
    if "verdict" in listed.source or (rows.groupby("path").annotator.nunique() > 1).any():
        raise InputError(
            f"{options.audio} holds verdicts, or several annotators' marks of one recording. Give "
            "one set of marks, and pass verdicts as --labels."
        )
    source = Source([listed.source], listed.items)
    groups, _ = find_groups(group, listed.items, [source], listed.clips, None)
    if groups is not None:
        paths = span_table(listed.clips).path
        rows["group"] = rows.path.map(dict(zip(paths, joined_groups(groups, paths), strict=True)))
    rows = pd.concat([rows.assign(verdict=""), verdicts], ignore_index=True)
    rows["label"] = rows.label.mask(rows.label.isin(NO_LABEL), "call")

    # A blank or unheard row is checked by a mark beside it, lest a whole night be held in memory.
    times = rows[EDGES].mask(rows.label == UNHEARD, axis=0)
    times = times.fillna(times.groupby(rows.path).transform("first"))
    clips = span_clips(rows.assign(**times, item=rows.label))
    infos = usable_clips(clips, replace(options, min_samples=1), warn, probe)
    rows = rows.iloc[list(infos)]
    rows[["seconds", "rate"]] = [(info.seconds, info.rate) for info in infos.values()]
    content = rows.path.map({path: file_digest(Path(path)) for path in set(rows.path)})
    rows["item"] = rows.groupby([content, "channel"], dropna=False, sort=False).ngroup()
    # Copies of a recording, its channels and all who speak in it are held out together.
    rows["group"] = joined_groups(rows.get("group", content).fillna(content), content)

    drawn, judged = rows[rows.verdict == ""].dropna(subset="start"), rows[rows.verdict != ""]
    if len(judged):
        yes, no = sum(judged.verdict == "yes"), sum(judged.verdict == "no")
        say(
            f"Listeners' verdicts add {number_of(yes, 'calls')} and {number_of(no, 'spans')} of "
            "background."
        )
    overruled = drawn.index[match_events(drawn, judged, ["item", "label"]) >= 0]
    is_background = rows.label.str.casefold().isin(BACKGROUND) | (rows.verdict == "no")
    is_sound = rows.start.notna() & (rows.label != UNHEARD)
    is_call = is_sound & ~is_background & ~rows.index.isin(overruled)
    return rows.assign(kind=pd.factorize(rows.label.where(is_call), sort=True)[0] + 1)


def _known_stretches(rows: pd.DataFrame, typical: float, say: Say) -> pd.DataFrame:
    """Where all calls are marked: a verdict's own span, and a recording but for long unmarked ends.

    An end is long if it outlasts `pause`, and twice every gap between the recording's marks.
    Stretches that are marked `unheard` are left out too.
    """
    pause = min(PAUSE_CALLS * typical, PAUSE_SECONDS)
    drawn = rows[rows.verdict == ""].sort_values("start")
    ended = drawn.groupby("item").end.cummax().groupby(drawn["item"]).shift()
    by_recording = drawn.assign(gap=drawn.start - ended).groupby("item")
    known = by_recording.first()
    first, last, count = known.start, by_recording.end.max(), by_recording.start.count()
    limit = np.fmax(pause, 2 * by_recording.gap.max())
    limit[count < by_recording.size()] = np.inf  # a blank row says that all of it was checked
    known["start"] = first.where((first > limit) & (count >= MARKS_OF_A_RUN), 0)
    known["end"] = last.where(known.seconds - last > limit, known.seconds)

    partial = known[known.end - known.start < known.seconds]
    if len(partial):
        names = [
            f"{Path(row.path).name} {row.start:.1f}-{row.end:.1f} s" for row in partial.itertuples()
        ]
        say(
            f"{number_of(len(partial), 'recordings have', 'recording has')} a long end without "
            "marks, which is not learnt as background. Only these stretches are used: "
            f"{listing(names, 5)}. If you checked all of a recording, give it a row with blank "
            "times too."
        )
    for item, start, end in drawn[drawn.label == UNHEARD][["item", *EDGES]].to_numpy():
        is_own = known.index == item
        before = known.assign(end=known.end.mask(is_own & (known.end > start), start))
        after = known.assign(start=known.start.clip(end))[is_own]
        known = pd.concat([before, after]).query("start < end")
    known = pd.concat([known.reset_index(), rows[rows.verdict != ""]], ignore_index=True)
    return known[["item", "path", "start", "end", "channel", "group"]]


def _with_folds(
    known: pd.DataFrame, calls: pd.DataFrame, folds: int, seed: int, say: Say
) -> pd.DataFrame:
    """With each stretch's `fold`, and the `half` of the held-out groups that it is in."""
    if calls.group.nunique() < 2:
        say("All calls are in one recording or group, so parts of it are held out in turn.")
        size = max(len(calls) // folds, 1)
        cuts = np.unique(calls.start)[size::size]
        parts = [
            row._replace(start=start, end=end)
            for row in known.itertuples(index=False)
            for start, end in pairwise(
                [row.start, *cuts[(cuts > row.start) & (cuts < row.end)], row.end]
            )
        ]
        known = pd.DataFrame(parts)
        # Channels and verdicts are held out with the part in which they lie.
        part = cuts.searchsorted(known.start, "right")
        known["group"] = known.groupby(["path", part], sort=False).ngroup()
    calls = _within(calls, known)
    if calls.group.nunique() < 2:
        raise InputError("All marks start at one time. Mark some more calls.")
    # The groups with calls are dealt first, so that each fold has some to learn from.
    ratings = Ratings.from_frame(calls[["label"]].reset_index(names="item"), scale="nominal")
    dealt = assign_folds(ratings, folds, calls.group, seed, at_most=True)
    fold = known.group.map(dict(zip(calls.group, dealt, strict=True)))
    fold = fold.fillna(pd.Series(pd.factorize(known.group)[0] % (dealt.max() + 1))).astype(int)
    half = known.groupby([fold, "group"]).ngroup() % 2
    return known.assign(fold=fold, half=half)


def _within(spans: pd.DataFrame, known: pd.DataFrame) -> pd.DataFrame:
    """The spans whose middle is in a known stretch, with its group, fold and half."""
    pairs = overlaps(middles(spans), known).drop_duplicates("first")
    parts = known.filter(["group", "fold", "half"]).iloc[pairs.second]
    return spans.iloc[pairs["first"]].assign(**parts.to_dict("list")).reset_index(drop=True)


def _band_of(calls: pd.DataFrame, rate: int) -> tuple[float, float]:
    """Wide around the frequencies at which each class's marks stand out from their surroundings."""
    # A confirmed hit has no frequency box, so it counts only for a class without drawn marks.
    calls = calls[calls.verdict == calls.groupby("label").verdict.transform("min")]
    calls = calls.groupby("label").head(MARKS_HEARD // calls.label.nunique() + 3)
    lengths = calls.end - calls.start
    around = calls.assign(start=(calls.start - 2 * lengths).clip(0), end=calls.end + 2 * lengths)
    leads, peaks = calls.start - around.start, pd.Series(0.0, calls.index)
    for k, samples in read_clips(span_clips(around), rate):
        size = max(round(lengths.iloc[k] * rate / 8), 16)
        power = Spectrogram(size, pad_mode="constant")(torch.tensor(samples)).numpy() + 1e-20
        inside = power[:, int(leads.iloc[k] * rate / (size // 2)) :][:, :16].mean(1)
        noise = np.maximum(np.quantile(power, 0.3, axis=1), 1e-4 * power.max())
        peaks.iloc[k] = (inside / noise).argmax() * rate / size
    low = calls.low_hz.fillna(peaks / BAND_SLACK).groupby(calls.label)
    high = calls.high_hz.fillna(peaks * BAND_SLACK).groupby(calls.label)
    return 0.8 * float(low.quantile(0.1).min()), 1.25 * float(high.quantile(0.9).max()) or rate / 2


def _matched(candidates: pd.DataFrame, marks: pd.DataFrame, overlap: float) -> pd.DataFrame:
    events = join_candidates(candidates, overlap)
    return events.assign(
        found=match_events(events, marks, ["item"], FIELD_IOU) >= 0,
        right=match_events(events, marks, ["item", "label"], FIELD_IOU) >= 0,
    )


def _choose(candidates: pd.DataFrame, marks: pd.DataFrame) -> tuple[float, float]:
    """The threshold and the overlap with the best event F, with labels and without."""
    merits = []
    for overlap in OVERLAPS:
        events = _matched(candidates, marks, overlap)
        kept = events.confidence.to_numpy() >= THRESHOLDS[:, None]
        hits = kept @ events[["found", "right"]].sum(axis=1).to_numpy()
        doubt = np.abs(THRESHOLDS - THRESHOLDS[0]) + abs(overlap - OVERLAPS[0])
        merits.append(hits / (kept.sum(1) + len(marks) + 1) - 2 * doubt / np.sqrt(len(marks) + 1))
    row, column = np.unravel_index(np.argmax(merits), np.shape(merits))
    return float(THRESHOLDS[column]), OVERLAPS[row]


def _judged_by_others(candidates: pd.DataFrame, marks: pd.DataFrame) -> pd.DataFrame:
    """The events in each half of the held-out groups, as the other half would have them."""
    halves = []
    for half in (0, 1):
        threshold, overlap = _choose(candidates[candidates.half != half], marks[marks.half != half])
        events = _matched(candidates[candidates.half == half], marks[marks.half == half], overlap)
        halves.append(events.assign(kept=events.confidence >= threshold))
    return pd.concat(halves).sort_values("confidence", ascending=False)
