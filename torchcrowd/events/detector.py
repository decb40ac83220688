"""Scanning whole recordings with a model, into `Detections`.

A `Detector` has learnt where calls are. For a grader, `detect` cuts out the sounds by their level,
classifies each, and rejects outliers.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from torchcrowd.data.audio import Clip, stream_clip
from torchcrowd.data.cache import file_digest
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.in_memory import audio_on_disk
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.spans import BOX_COLUMNS, as_manifest, overlaps, span_table, with_times
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.devices import CPU, Device, resolve_device
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import stack_traits
from torchcrowd.events import segmenter
from torchcrowd.events.network import CallDetector, propose, stream_levels, windows
from torchcrowd.events.scoring import match_events
from torchcrowd.events.segmenter import Band, Sounds
from torchcrowd.features import birdnet
from torchcrowd.features.options import BIRDNET_RATE, ScaleOptions
from torchcrowd.parallel import PLAIN_RUNTIME, Runtime, counter, map_tasks, side_by_side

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

DETECTOR_FILE, DETECTOR_FORMAT = "detector.safetensors", 1
NEAR_MISS = 0.5  # of the threshold
FRAME_SECONDS = 1.5e-5  # of a core, to scan one
PROBE_HOP, PROBE_PENALTY = 2, 0.3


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
    and trait. `presence` [items, classes] is how likely each recording is to hold each class.
    """

    events: pd.DataFrame
    rejected: pd.DataFrame
    items: pd.Index
    classes: Mapping[str, list[Any] | None]
    scales: Mapping[str, str]
    presence: pd.DataFrame | None = None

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
                presence = self.presence
                if presence is None:
                    chances = events.reindex(columns=[f"p_{name}" for name in details])
                    presence = chances.groupby(events["item"]).max()
                details = details.add_prefix("n_").join(presence).fillna(0)
            else:
                grades = events.reindex(columns=["expected"]).expected.groupby(events["item"])
                details = grades.agg(expected="mean", sd="std", lowest="min", highest="max")
            summaries[trait] = summary.join(details).reset_index(names="item")
        return stack_traits(summaries)

    @property
    def _traits(self) -> pd.Series:
        return self.events.reindex(columns=["trait"], fill_value=ONLY_TRAIT).trait


@dataclass(frozen=True)
class Probe:
    """Logistic regression on the embeddings of the BirdNET file `model`, whose content is `digest`.

    `weights` [1024 + 1, 1 + classes] give the logit of any call in a window, and of each class.
    """

    model: str
    digest: str
    weights: Tensor

    @classmethod
    def fit(
        cls,
        model: str | Path,
        embeddings: Mapping[Any, Tensor],
        calls: pd.DataFrame,
        known: pd.DataFrame,
        classes: int,
    ) -> Self:
        """On the windows that touch a `known` stretch. `embeddings` are by `item`."""
        starts = [
            (item, PROBE_HOP * k) for item in embeddings for k in range(len(embeddings[item]))
        ]
        heard = pd.DataFrame(starts, columns=["item", "start"])
        heard["end"] = heard.start + birdnet.WINDOW_SECONDS
        holds, pairs = np.zeros((len(heard), 1 + classes), np.float32), overlaps(heard, calls)
        holds[pairs["first"], 0] = holds[pairs["first"], calls.kind.iloc[pairs.second]] = 1
        used = np.unique(overlaps(heard, known)["first"])
        inputs, targets = torch.cat([*embeddings.values()])[used], torch.tensor(holds[used])

        centre = inputs.mean(0)
        slopes = torch.zeros(birdnet.DIMS, 1 + classes, requires_grad=True)
        bias = torch.zeros(1 + classes, requires_grad=True)
        optimiser = torch.optim.LBFGS([slopes, bias], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            logits = (inputs - centre) @ slopes + bias
            total = nn.BCEWithLogitsLoss(reduction="sum")(logits, targets)
            total = total + PROBE_PENALTY * slopes.square().sum()
            total.backward()
            return total

        optimiser.step(loss)
        weights = torch.vstack([slopes, bias - centre @ slopes]).detach()
        return cls(str(Path(model).resolve()), file_digest(Path(model)), weights)

    def check(self) -> None:
        file = Path(self.model)
        if not file.is_file() or file_digest(file) != self.digest:
            raise InputError(
                f"The detector was trained with BirdNET, and {file} is missing or has changed. "
                "Copy the original, under that name, into the run's folder model/."
            )

    def __call__(self, embeddings: Tensor) -> Tensor:
        return (embeddings @ self.weights[:-1] + self.weights[-1]).sigmoid()


@dataclass(frozen=True)
class Detector:
    """A trained `network`, with how its candidates become events. `load` gives one.

    An event has a confidence of `threshold` or more. Candidates whose intersection over union is
    above `overlap` are one event.
    """

    network: CallDetector
    labels: list[str]
    threshold: float
    overlap: float
    probe: Probe | None = None
    device: Device = "auto"

    def detect(
        self, audio: Any, *, rate: int | None = None, threshold: float | None = None, **flags: Any
    ) -> pd.DataFrame:
        """The table of events.csv, from what `--audio` takes, paths, or waveforms at `rate`."""
        with audio_on_disk(audio, rate) as path:
            dataset = load_dataset(DatasetOptions(audio=path, **flags), labelled=False)
            events = event_table(self.scan(dataset, threshold=threshold).events)
        return events if rate is None else events.drop(columns="path")

    def scan(
        self,
        dataset: Dataset,
        *,
        threshold: float | None = None,
        runtime: Runtime = PLAIN_RUNTIME,
    ) -> Detections:
        """All that `predict --detect` finds. Its `rejected` are the near misses."""
        threshold = self.threshold if threshold is None else threshold
        clips, infos = segmenter.audible_clips(dataset), dataset.infos or []
        top = self.network.settings["band"][1]
        if len(dull := dataset.items[[info.rate < 1.8 * top for info in infos]]):
            runtime.warn(
                f"The detector hears up to {top:.0f} Hz, which {len(dull):,} recordings do not "
                f"reach ({listing(dull, 5)}). Train on such recordings too, or with a lower --band."
            )
        if self.probe:
            self.probe.check()

        frames = sum(map(Clip.seconds, clips, infos)) * self.network.rate / self.network.hop
        work = partial(self._scan_clip, frames * FRAME_SECONDS, NEAR_MISS * threshold)
        results = map_tasks(work, clips, runtime.executor)
        if runtime.executor is None:
            device = resolve_device(self.device, frames * FRAME_SECONDS)
            self.network.to(device)
            results = side_by_side(work, clips, device)
        advance, tables, presence = counter(runtime.progress, "Finding calls", len(clips)), [], []
        for table, chances in results:
            tables.append(table)
            presence.append(chances)
            advance()

        sources = span_table(clips).drop(columns=["start", "end"])
        sources = sources.assign(
            seconds=[info.seconds for info in infos], low_hz=np.nan, high_hz=np.nan
        )
        found = pd.concat(tables, keys=range(len(clips)), names=["recording"]).reset_index(0)
        found = join_candidates(found.join(sources, on="recording"), self.overlap)
        numbers = found.groupby("recording").cumcount() + 1
        found["event"] = found["item"] + "_" + numbers.astype(str).str.zfill(4)
        is_kept = found.confidence >= threshold
        return Detections(
            found[is_kept].reset_index(drop=True),
            found[~is_kept].reset_index(drop=True),
            dataset.items,
            {ONLY_TRAIT: self.labels},
            {ONLY_TRAIT: "nominal"},
            pd.DataFrame(presence, dataset.items, self.labels).add_prefix("p_"),
        )

    def save(self, folder: Path) -> None:
        state = {name: vars(self)[name] for name in ("labels", "threshold", "overlap")}
        state["probe"] = self.probe and vars(self.probe)
        state |= {"settings": self.network.settings, "weights": self.network.state_dict()}
        save_bundle({"format": DETECTOR_FORMAT} | state, folder / DETECTOR_FILE)

    def _scan_clip(self, work: float, least: float, clip: Clip) -> tuple[pd.DataFrame, np.ndarray]:
        """`work` is the whole scan's, in seconds of a core. Weaker candidates than `least` go."""
        network = self.network.to(resolve_device(self.device, work))
        batches = stream_levels(network, stream_clip(clip, network.rate))
        proposed = torch.cat([propose(network, *batch).cpu() for batch in batches])
        heard = self.probe(embed(self.probe.model, clip)) if self.probe else None
        return name_candidates(proposed, self.labels, heard, least, clip.start or 0.0)


def load_detector(path: str | Path, device: Device = "auto") -> Detector | None:
    """The detector of a `train --detect true` run, or of its `model/`; None if it holds none."""
    file = next(
        filter(Path.is_file, [Path(path, part, DETECTOR_FILE) for part in ("", "model")]), None
    )
    if file is None:
        return None
    state = load_bundle(file)
    if state["format"] > DETECTOR_FORMAT:
        raise InputError(f"{file} has format {state['format']}, from a later torchcrowd. Upgrade.")
    network = CallDetector(**state["settings"]).eval()
    network.load_state_dict(state["weights"])
    probe = state["probe"] and Probe(**state["probe"])
    if probe and (beside := file.with_name(PureWindowsPath(probe.model).name)).is_file():
        probe = replace(probe, model=str(beside.absolute()))
    return Detector(network, state["labels"], state["threshold"], state["overlap"], probe, device)


def embed(model: str | Path, clip: Clip) -> Tensor:
    """[windows, 1024]: BirdNET's embeddings, `PROBE_HOP` seconds apart."""
    blocks = stream_clip(clip, BIRDNET_RATE)
    waves = windows(blocks, birdnet.WINDOW, PROBE_HOP * BIRDNET_RATE, 1, CPU)
    return torch.cat([birdnet.embed_windows(model, wave[0]) for wave in waves])


def name_candidates(
    proposed: Tensor,
    labels: list[str],
    heard: Tensor | None,
    least: float = 0.0,
    first: float = 0.0,
) -> tuple[pd.DataFrame, np.ndarray]:
    """A recording's candidates as a table, and how likely it is to hold each class.

    `heard` is what a `Probe` gives for its windows, and `first` the time at which it starts.
    """
    confidence, shares = proposed[:, 2], proposed[:, 3:]
    scores = confidence[:, None] * shares
    if heard is not None:
        lead = proposed[:, :2].mean(1) - birdnet.WINDOW_SECONDS / 2
        nearest = heard[(lead / PROBE_HOP).round().clamp(0, len(heard) - 1).long()]
        confidence = confidence * nearest[:, 0] ** 0.25
        shares = nn.functional.normalize(shares * nearest[:, 1:], 1, eps=1e-300)
        scores = (scores * nearest[:, 1:]).sqrt()
    share, kind = shares.max(1)
    columns = {
        "start": (first + proposed[:, 0]).numpy().round(6),
        "end": (first + proposed[:, 1]).numpy().round(6),
        "label": pd.Index(labels, dtype="str")[kind.numpy()],
        "confidence": confidence.numpy().round(4),
        "label_confidence": share.numpy().round(4),
    }
    kept = confidence.numpy() >= least
    table = pd.DataFrame({name: values[kept] for name, values in columns.items()})
    return table, scores.numpy().max(0, initial=0).round(6)


def join_candidates(candidates: pd.DataFrame, overlap: float) -> pd.DataFrame:
    """In order of time, those that share no more than `overlap` with a more confident one."""
    ranked = candidates.sort_values("confidence", ascending=False, kind="stable", ignore_index=True)
    pairs = overlaps(ranked, ranked)
    is_outvoted = (pairs["first"] < pairs.second) & (pairs.shared > overlap * pairs.union)
    return ranked.drop(pairs.second[is_outvoted]).sort_values(["item", "start"])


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
    clips, infos = segmenter.audible_clips(dataset), dataset.infos or []
    scale, shortest = segmentation.time_scale, segmentation.shortest
    find = partial(segmenter.find_sounds, time_scale=scale, band=band, shortest=shortest)
    scanned = segmenter.scan(clips, find, runtime.executor, runtime.progress)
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
        runtime.warn(
            f"{count:,} of {len(sounds):,} sounds are unlike every class, and are rejected. If "
            "they are the model's sounds, train on recordings like these too, or pass --reject "
            "false."
        )
    if threshold:
        rejected |= events.event.isin(events.event[events.confidence < threshold])
    return events[~rejected].reset_index(drop=True), events[rejected].reset_index(drop=True)


def event_table(events: pd.DataFrame) -> pd.DataFrame:
    """As events.csv has it. Its box stays even where it is blank."""
    table = as_manifest(with_times(events).drop(columns=["recording", "seconds", *BOX_COLUMNS]))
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
