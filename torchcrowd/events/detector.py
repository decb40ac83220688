"""A learnt `Detector`, its file, and its scan of whole recordings into `Detections`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from torchcrowd.data.audio import Clip, stream_clip
from torchcrowd.data.cache import file_digest
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.in_memory import audio_path
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.spans import BOX_COLUMNS, as_manifest, overlaps, with_times
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.devices import CPU, Device, resolve_device
from torchcrowd.errors import InputError, listing, number_of
from torchcrowd.evaluation.prediction import stack_traits
from torchcrowd.events import segmenter
from torchcrowd.events.network import CallDetector, propose, stream_levels, windows
from torchcrowd.features import birdnet
from torchcrowd.features.options import BIRDNET_RATE
from torchcrowd.parallel import PLAIN_RUNTIME, Runtime

LEADING = ["item", "start", "end", "trait", "label", "confidence"]
TRAILING = ["event", "path", "channel"]

DETECTOR_FILE, DETECTOR_FORMAT = "detector.safetensors", 1
RATE_TO_REACH = 1.8  # times the top of the band; a lower sample rate leaves part of it silent
NEAR_MISS = 0.5  # of the threshold
FRAME_SECONDS = 1.5e-5  # of a core, to scan one
PROBE_HOP, PROBE_PENALTY = 2, 0.3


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
            total += PROBE_PENALTY * slopes.square().sum()
            total.backward()
            return total

        optimiser.step(loss)
        weights = torch.vstack([slopes, bias - centre @ slopes]).detach()
        return cls(str(Path(model).resolve()), file_digest(Path(model)), weights)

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
        with audio_path(audio, rate) as path:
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
        clips, infos = segmenter.audible_clips(dataset), dataset.infos
        top = self.network.settings["band"][1]
        if len(dull := dataset.items[[info.rate < RATE_TO_REACH * top for info in infos]]):
            runtime.warn(
                f"The detector hears up to {top:.0f} Hz, which "
                f"{number_of(len(dull), 'recordings do', 'recording does')} not reach "
                f"({listing(dull, 5)}). Train on such recordings too, or with a lower --band."
            )
        if self.probe:
            file = Path(self.probe.model)
            if not file.is_file() or file_digest(file) != self.probe.digest:
                raise InputError(
                    f"The detector was trained with BirdNET, and {file} is missing or has changed. "
                    "Copy the original, under that name, into the run's folder model/."
                )

        frames = sum(map(Clip.seconds, clips, infos)) * self.network.rate / self.network.hop
        device = resolve_device(self.device, frames * FRAME_SECONDS)
        if runtime.executor is None:  # before the threads, which share the network
            self.network.to(device)
        work = partial(self._scan_clip, device, NEAR_MISS * threshold)
        tables, presence = zip(*segmenter.scan(clips, work, runtime, device), strict=True)

        found = pd.concat(tables, keys=dataset.items, names=["item"]).reset_index(0)
        found[BOX_COLUMNS] = np.nan
        found = segmenter.with_sources(join_candidates(found, self.overlap), dataset)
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
        state = {
            "format": DETECTOR_FORMAT,
            "labels": self.labels,
            "threshold": self.threshold,
            "overlap": self.overlap,
            "probe": self.probe and vars(self.probe),
            "settings": self.network.settings,
            "weights": self.network.state_dict(),
        }
        save_bundle(state, folder / DETECTOR_FILE)

    def _scan_clip(
        self, device: torch.device, least: float, clip: Clip
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Weaker candidates than `least` go. A bare `cuda` is each worker's own GPU."""
        network = self.network.to(device)
        batches = stream_levels(network, stream_clip(clip, network.rate))
        proposed = torch.cat([propose(network, *batch).cpu() for batch in batches])
        heard = self.probe(embed(self.probe.model, clip)) if self.probe else None
        return name_candidates(proposed, self.labels, heard, least, clip.offset)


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
    starts, ends = (first + proposed[:, :2]).numpy().round(6).T
    columns = {
        "start": starts,
        "end": ends,
        "label": pd.Index(labels, dtype="str")[kind.numpy()],
        "confidence": confidence.numpy().round(4),
        "label_confidence": share.numpy().round(4),
    }
    table = pd.DataFrame(columns)[confidence.numpy() >= least]
    return table, scores.numpy().max(0, initial=0).round(6)


def join_candidates(candidates: pd.DataFrame, overlap: float) -> pd.DataFrame:
    """In order of time, those that share no more than `overlap` with a more confident one."""
    ranked = candidates.sort_values("confidence", ascending=False, kind="stable", ignore_index=True)
    pairs = overlaps(ranked, ranked)
    is_outvoted = (pairs["first"] < pairs.second) & (pairs.shared > overlap * pairs.union)
    return ranked.drop(pairs.second[is_outvoted]).sort_values(["item", "start"])


def event_table(events: pd.DataFrame) -> pd.DataFrame:
    """As events.csv has it. Its box stays even where it is blank."""
    table = as_manifest(with_times(events).drop(columns=["recording", "seconds", *BOX_COLUMNS]))
    middle = table.columns.difference(LEADING + TRAILING, sort=False)
    return table.filter([*LEADING, *middle, *TRAILING]).join(events[BOX_COLUMNS])
