"""A trained model with everything that it needs to grade new recordings, and its files."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn

from torchcrowd import __version__
from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.in_memory import audio_path, feature_frame
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.ratings import Scale
from torchcrowd.data.sheets.labels import Labels
from torchcrowd.data.spans import BOX_COLUMNS, as_manifest, span_table
from torchcrowd.data.storage import check_tensors, digest_of, join_tensors, split_tensors
from torchcrowd.devices import Device, resolve_device
from torchcrowd.errors import InputError, Say, listing
from torchcrowd.evaluation.prediction import stack_traits
from torchcrowd.events.detector import Detections, event_table, load_detector
from torchcrowd.grading.blend import Blend, Predictions
from torchcrowd.grading.detection import Segmentation, SoundFinder, detect
from torchcrowd.grading.explain import Clusters, Explainer
from torchcrowd.grading.extraction import Extraction
from torchcrowd.models.ood import ClassRegions, TrainingRange
from torchcrowd.models.preprocess import as_float64
from torchcrowd.parallel import PLAIN_RUNTIME, Runtime

FORMAT_VERSION = 3
DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"


@dataclass(eq=False, repr=False)
class Grader(nn.Module):
    """A blend of predictors, with how their features are measured. `load` gives one.

    `classes` and `scales` are by trait; a continuous trait's classes are None. `median` is as in
    `Prediction`. `detector` is None for a model that reads a table, and for one of format 1.
    `intervals` has the table of `fit_intervals` for each ordered trait, since format 3.
    """

    blend: Blend
    extraction: Extraction
    familiarity: TrainingRange
    classes: dict[str, list[Any] | None]
    scales: dict[str, Scale]
    device: str
    detector: SoundFinder | None
    clusters: Clusters
    intervals: dict[str, np.ndarray]
    median: bool = True

    def __post_init__(self) -> None:
        super().__init__()
        self.predictors = nn.ModuleList(part.estimator.predictor_ for part in self.blend.components)

    @classmethod
    def of(
        cls,
        blend: Blend,
        clusters: Clusters,
        intervals: dict[str, np.ndarray],
        extraction: Extraction,
        table: pd.DataFrame,
        dataset: Dataset,
        device: str,
    ) -> Self:
        """From a `blend` that was fitted on `table`, which `extraction` made of `dataset`."""
        seconds, levels = extraction.extent(dataset, device=device)
        familiarity = TrainingRange.fit(table[blend.columns], seconds, levels)
        extraction = extraction.only(blend.columns)
        detector = None
        if extraction.hears_only_sound and seconds is not None and (seconds > 0).any():
            detector = SoundFinder.fit(blend, extraction, table, dataset, seconds)
        classes, scales = {}, {}
        for trait, ratings in dataset.traits.items():
            classes[trait] = None if ratings.classes is None else ratings.classes.tolist()
            scales[trait] = ratings.scale
        clusters = {column: clusters[column] for column in blend.columns}
        return cls(
            blend, extraction, familiarity, classes, scales, device, detector, clusters, intervals
        )

    @property
    def columns(self) -> list[str]:
        """The features that the model reads: those that it measures, then the user's own."""
        given = self.extraction.given
        return [*pd.Index(self.blend.columns).difference(given, sort=False), *given]

    def forward(self, x: Tensor) -> Tensor | dict[str, Tensor]:
        """Logits [items, classes] on a nominal scale, and otherwise the expected value [items].

        `x` is [items, columns], and NaN where undefined. Several traits give a dict by trait.
        """
        columns = pd.Index(self.columns)
        if x.ndim != 2 or x.shape[1] != len(columns):
            raise InputError(
                f"x has shape {tuple(x.shape)}. Give items x the model's {len(columns):,} "
                f"`columns` ({listing(columns, 5)})."
            )
        x = x.to(next(chain(self.parameters(), self.buffers())).device, torch.float64)
        inputs = [
            part.prepare(x[:, columns.get_indexer(part.inputs.columns)])
            for part in self.blend.components
        ]
        outputs = self.blend.differentiable(inputs)
        for trait, limits in self.blend.limits.items():
            outputs[trait] = outputs[trait].clamp(*limits)
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def predict(
        self, audio: Any = None, features: Any = None, *, rate: int | None = None, **flags: Any
    ) -> pd.DataFrame:
        """The table of predictions.csv. `flags` are those of the command, such as `skip_bad`.

        `audio` is what `--audio` takes, a list of paths or `Clip`s, or waveforms sampled at `rate`.
        `features` is a file, a DataFrame, or an array [items, features]; for a model of a table
        alone, it may come first. With `unit`, the table is that of groups.csv.
        """
        with self._reading(audio, features, rate, flags) as dataset:
            predictions = self.grade(dataset)
        return predictions if rate is None else predictions.drop(columns="path", errors="ignore")

    def detect(
        self,
        audio: Any,
        *,
        rate: int | None = None,
        time_scale: float | None = None,
        reject: bool = True,
        threshold: float | None = None,
        **flags: Any,
    ) -> pd.DataFrame:
        """The table of events.csv, from whole recordings in any form that `predict` takes."""
        with audio_path(audio, rate) as path:
            dataset = load_dataset(DatasetOptions(audio=path, **flags), labelled=False)
            found = self.scan(dataset, time_scale=time_scale, reject=reject, threshold=threshold)
            events = event_table(found.events)
        return events if rate is None else events.drop(columns="path")

    def scan(
        self,
        dataset: Dataset,
        *,
        time_scale: float | None = None,
        reject: bool = True,
        threshold: float | None = None,
        runtime: Runtime = PLAIN_RUNTIME,
    ) -> Detections:
        """All that `predict --detect` finds in whole recordings."""
        extraction, detector, durations = self.extraction, self.detector, self.familiarity.seconds
        if not extraction.hears_only_sound or durations is None:
            raise InputError(
                "--detect needs a model of sound alone: a table has no rows for the sounds that it "
                "finds. Train on --audio without --features."
            )
        if threshold and set(self.scales.values()) == {"continuous"}:
            raise InputError("Continuous grades have no confidence to compare. Drop --threshold.")
        extraction.warn_of_band(dataset, runtime)
        segmentation = detector.cutting if detector else Segmentation.from_limits(*durations)
        widened = detector.widened(extraction) if detector else extraction

        # Warnings about a file would be repeated for each of its sounds.
        quietly = replace(runtime, device=self.device, warn=lambda _: None)

        def classify(sounds: Dataset) -> tuple[pd.DataFrame, np.ndarray]:
            table = widened.measure(sounds, quietly)
            predictions, _ = self.grade_table(table, sounds, quietly.warn, brief=True)
            if detector:
                return predictions, detector.regions.outside(table)
            return predictions, self.familiarity.reasons(table, None) != ""

        events, rejected = detect(
            dataset,
            segmentation.rescaled(time_scale),
            classify,
            band=extraction.band,
            batched=not extraction.normalise_groups,
            reject=reject,
            threshold=threshold,
            runtime=runtime,
        )
        return Detections(events, rejected, dataset.items, self.classes, self.scales)

    def measure(
        self, audio: Any = None, features: Any = None, *, rate: int | None = None, **flags: Any
    ) -> Tensor:
        """[items, columns]: what `forward` takes, from what `predict` takes."""
        with self._reading(audio, features, rate, flags) as dataset:
            table = self.extraction.measure(dataset, Runtime(device=self.device))
        return as_float64(table[self.columns])

    def read(
        self,
        options: DatasetOptions,
        frame: pd.DataFrame | None = None,
        by: str | None = None,
        labels: Labels | None = None,
    ) -> Dataset:
        """The items to grade, cut as in training. `frame` stands in for a feature file."""
        options = self.extraction.reading(options, frame is not None)
        columns, parts = self.extraction.given, {"by": by} if by else {}
        return load_dataset(
            options, labelled=False, frame=frame, columns=columns, labels=labels, parts=parts
        )

    def grade(self, dataset: Dataset, warn: Say = warnings.warn) -> pd.DataFrame:
        table = self.extraction.measure(dataset, Runtime(device=self.device, warn=warn))
        units = dataset.units
        by_item, by_unit = self.grade_table(table, dataset, warn, units, brief=units is not None)
        return by_item if by_unit is None else by_unit

    def forecast(self, table: pd.DataFrame) -> Predictions:
        predictions = self.blend.forecast(table)
        return {
            trait: replace(each, median=self.median).bounded(self.intervals.get(trait))
            for trait, each in predictions.items()
        }

    def grade_table(
        self,
        table: pd.DataFrame,
        dataset: Dataset,
        warn: Say,
        units: np.ndarray | None = None,
        *,
        brief: bool = False,
    ) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """A row for each item; and for each of any `units` [items], its items' mean prediction.

        `table` holds the features of `dataset`. A `brief` row has no drivers, file or times.
        """
        seconds, levels = self.extraction.extent(dataset, device=self.device)
        reasons = self.familiarity.reasons(table, seconds, levels, self.blend.is_noisy(table))
        odd = dataset.items[reasons != ""]
        if len(odd):
            warn(
                f"{len(odd):,} of {len(reasons):,} items are unlike the training data "
                f"({listing(odd, 5)}), so their predictions may mean little; the column "
                "`unfamiliar` says in what. Record and cut them as the training data was."
            )
        forecasts = self.forecast(table)

        def frames_of(units: np.ndarray | None, ids: Any, **details: Any) -> dict:
            return {
                trait: each.pooled(units).to_frame(ids, self.classes[trait]).assign(**details)
                for trait, each in forecasts.items()
            }

        frames, pooled = frames_of(None, dataset.items, unfamiliar=reasons), None
        if units is not None:
            by_unit = pd.Series(reasons).groupby(units, sort=False)
            details = {"unfamiliar": by_unit.max().array, "recordings": by_unit.size().array}
            pooled = stack_traits(frames_of(units, pd.unique(units), **details))
        if brief:
            return stack_traits(frames), pooled
        explainer = Explainer(self.blend, self.clusters)
        for trait, attributions in explainer.attributions(table).items():
            frames[trait]["drivers"] = explainer.drivers(attributions)
        return _with_spans(stack_traits(frames), dataset.clips), pooled

    def save(self, folder: Path) -> None:
        """Into a new folder, which `load` opens."""
        state = {
            "format": FORMAT_VERSION,
            "torchcrowd": __version__,
            "classes": self.classes,
            "scales": self.scales,
            "median": self.median,
            "measuring": self.extraction.export_state(),
            "familiarity": asdict(self.familiarity),
            "blend": self.blend.export_state(),
            "measures": self.clusters,
            "intervals": self.intervals,
            "detector": self.detector and asdict(self.detector),
        }
        tensors: dict[str, Tensor] = {}
        tree = split_tensors(state, tensors)
        tree["digest"] = digest_of(tensors)
        description = json.dumps(tree, indent=1, ensure_ascii=False)
        folder.mkdir()
        (folder / DESCRIPTION).write_text(description, encoding="utf-8")
        (folder / WEIGHTS).write_bytes(safetensors.torch.save(tensors))

    @contextmanager
    def _reading(
        self, audio: Any, features: Any, rate: int | None, flags: dict[str, Any]
    ) -> Iterator[Dataset]:
        is_array = isinstance(audio, pd.DataFrame | np.ndarray | Tensor)
        if is_array and not self.extraction.needs_audio and features is None and rate is None:
            audio, features = None, audio
        with audio_path(audio, rate) as path:
            options = DatasetOptions(audio=path, **flags)
            if isinstance(features, str | PathLike):
                yield self.read(replace(options, features=Path(features)))
            else:
                yield self.read(options, feature_frame(features, self.extraction.given, options))


def load(path: str | Path, device: Device = "auto") -> Any:
    """Open the `Grader` or `Detector` of a `train` run, from the run folder or its `model/`.

    Loading runs no code from the files.
    """
    if learnt := load_detector(path, device):
        return learnt
    folder = Path(path) if Path(path, DESCRIPTION).is_file() else Path(path, "model")
    if not (folder / DESCRIPTION).is_file():
        raise InputError(
            f"{path} holds no model. Give the --out folder of a `train` or `demo` run."
        )
    resolve_device(device)  # a mistyped device is no fault of the model
    chosen = str(device or "auto")
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        if description["format"] > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format {description['format']}, from a later torchcrowd. Upgrade "
                "to read it."
            )
        tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes())
        check_tensors(tensors, description["digest"] if description["format"] > 1 else None)
        state = join_tensors(description, tensors)
        if detector := state.get("detector"):
            regions = ClassRegions.from_state(detector["regions"])
            detector = SoundFinder(Segmentation(**detector["cutting"]), regions)
        return Grader(
            blend=Blend.from_state(state["blend"], chosen),
            extraction=Extraction.from_state(state["measuring"]),
            familiarity=TrainingRange.from_state(state["familiarity"]),
            classes=state["classes"],
            scales=state["scales"],
            device=chosen,
            median=state.get("median", False),  # format 1 labelled grades by the likeliest
            detector=detector,
            clusters=state.get("measures", {}),  # format 1 kept no correlations
            intervals=state.get("intervals", {}),
        )
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{folder}: the model is damaged ({error!r}). Copy the whole folder again."
        ) from error


def _with_spans(predictions: pd.DataFrame, clips: list[Clip]) -> pd.DataFrame:
    """Where the items are parts of recordings, add their files and times."""
    if all(clip.start is None and clip.end is None for clip in clips):
        return predictions
    spans = span_table(replace(clip, path=clip.path.absolute()) for clip in clips)
    return predictions.merge(as_manifest(spans.drop(columns=BOX_COLUMNS)), on="item")
