"""How a data set becomes a feature table: planned at training, and repeated for new items."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from torchcrowd.data.dataset import Dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.errors import InputError, listing
from torchcrowd.features.extract import assemble_features, extract_features
from torchcrowd.features.formulas.formula_set import FormulaSet
from torchcrowd.features.options import (
    AUDIO_SETS,
    EXTENT,
    TIMING,
    FeatureOptions,
    StoredSettings,
    is_birdnet,
)
from torchcrowd.features.settings import (
    analysis_of,
    bandwidth_warnings,
    describe_settings,
    encoder_advice,
    narrowing_notes,
    resolve_settings,
)
from torchcrowd.grading.options import ModelOptions
from torchcrowd.models.preprocess import Combination, Examples, normalise_groups
from torchcrowd.options import subset
from torchcrowd.parallel import Runtime

FORMULAS, TABLE = "formulas", "table"
ENCODER_GAIN = "is usually more accurate: on acted emotions it makes a third fewer errors"

# When no set is named, a named model takes the first, and `auto` compares them all.
DEFAULT_COMBINATIONS: list[Combination] = [
    ("mfcc", "voice"),
    ("mfcc",),
    ("voice",),
    ("emobase",),
    ("mfcc", "voice", "emobase"),
    (TIMING,),  # it only ever joins another
]


@dataclass(frozen=True)
class Extraction:
    """The feature sets (`settings`, or None), the `formulas`, and the columns `given` in a table.

    `remarks` tell what narrowed the band and what an encoder would gain. They are not stored.
    """

    settings: FeatureOptions | None
    formulas: FormulaSet | None
    given: list[str]
    clip_seconds: float | None = None
    normalise_groups: bool = False
    remarks: tuple[str, ...] = ()

    @property
    def sets(self) -> list[str]:
        return list(self.settings.sets or []) if self.settings else []

    @property
    def needs_audio(self) -> bool:
        return bool(self.sets or self.formulas)

    @property
    def audio_settings(self) -> FeatureOptions | None:
        """`settings`, unless the sets are all of faces."""
        return self.settings if set(self.sets) & set(AUDIO_SETS) else None

    @property
    def band(self) -> tuple[float, float] | None:
        """The frequencies that the model hears."""
        if self.settings and self.settings.band:
            return self.settings.band
        source = self.formulas or self.settings
        return (0.0, source.rate / 2) if source and source.rate else None

    @property
    def hears_only_sound(self) -> bool:
        return not self.given and bool(self.audio_settings or self.formulas)

    def analysis(self) -> dict[str, Any]:
        """What metrics.json records of how recordings are analysed, if they are."""
        if not self.audio_settings:
            return {}
        return {"analysis": analysis_of(self.audio_settings)}

    def notes(self) -> list[str]:
        notes = []
        if self.audio_settings:
            notes += [describe_settings(self.audio_settings), *self.remarks]
        if self.normalise_groups:
            notes.append(
                "Features are normalised within each group, so each new speaker needs several "
                "varied clips."
            )
        return notes

    def columns_by_set(self, table: pd.DataFrame) -> dict[str, list[str]]:
        measured = table.columns.difference(self.given, sort=False)
        sets = {
            name: [column for column in measured if column.startswith(f"{name}.")]
            for name in self.sets
        }
        sets |= {FORMULAS: self.formulas.names if self.formulas else [], TABLE: self.given}
        return {name: columns for name, columns in sets.items() if columns}

    def examples(self, dataset: Dataset, runtime: Runtime) -> Examples:
        table = self.measure(dataset, runtime)
        return Examples(table, self.columns_by_set(table), dataset.traits, dataset.groups)

    def only(self, columns: Iterable[str]) -> Self:
        """Without the sets and the table's columns that a model does not use."""
        used = set(columns)
        prefixes = {column.partition(".")[0] for column in used - set(self.given)}
        sets = [name for name in self.sets if name in prefixes]
        settings = replace(self.settings, sets=sets) if self.settings and sets else None
        given = [column for column in self.given if column in used]
        return replace(self, settings=settings, given=given)

    def reading(self, options: DatasetOptions, has_frame: bool = False) -> DatasetOptions:
        """`options` for new items, checked against what the model needs."""
        if options.audio is None and self.needs_audio:
            raise InputError(
                f"The model measures recordings ({listing(self.sets or [FORMULAS])}). Pass --audio."
            )
        if options.features is None and not has_frame and self.given:
            raise InputError(
                f"The model needs a table with the columns {listing(self.given, 5)}. Pass "
                "--features."
            )
        inherited = self.clip_seconds if options.audio else None
        return replace(options, clip_seconds=options.clip_seconds or inherited)

    def measure(self, dataset: Dataset, runtime: Runtime) -> pd.DataFrame:
        """Items x features, with NaN for undefined values."""
        table = dataset.features[self.given]
        if self.needs_audio:
            settings = self.settings
            if self.audio_settings:
                self.warn_of_band(dataset, runtime)
                # While the audio is decoded anyway; `extent` then finds it in the cache.
                settings = replace(self.audio_settings, sets=[*self.sets, EXTENT])
            with_given = replace(dataset, features=table)
            table = assemble_features(with_given, settings, self.formulas, runtime)
            extent = table.filter(regex=rf"^{EXTENT}\.").columns.difference(self.given)
            table = table.drop(columns=extent)
        table = table.astype(np.float64).replace([np.inf, -np.inf], np.nan)
        return normalise_groups(table, dataset.groups) if self.normalise_groups else table

    def warn_of_band(self, dataset: Dataset, runtime: Runtime) -> None:
        if self.audio_settings:
            for warning in bandwidth_warnings(self.audio_settings, dataset.clips, dataset.infos):
                runtime.warn(warning)

    def extent(
        self, dataset: Dataset, *, device: str
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """[items] seconds and [items, bands] levels in dB of what the model hears, or None.

        If pauses are left out, a clip is as long as its longest stretch of sound.
        """
        if self.audio_settings:
            settings = replace(self.audio_settings, sets=[EXTENT])
        elif self.formulas:
            settings = FeatureOptions(rate=self.formulas.rate, sets=[EXTENT], keep_pauses=True)
        else:
            return (dataset.seconds if dataset.clips else None), None
        values = extract_features(dataset.clips, settings, device=device).to_numpy()
        seconds = dataset.seconds if settings.keep_pauses or self.formulas else values[:, 0]
        return seconds, values[:, 1:]

    def export_state(self) -> dict[str, Any]:
        stored = vars(self).copy()
        del stored["remarks"]
        return stored | {
            "settings": self.settings and asdict(subset(self.settings, StoredSettings)),
            "formulas": self.formulas.to_dict() if self.formulas else None,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        settings = formulas = None
        if state["settings"] is not None:
            settings = TypeAdapter(StoredSettings).validate_python(state["settings"])
        if state["formulas"] is not None:
            formulas = FormulaSet.from_dict(state["formulas"])
        return replace(cls(**state), settings=settings, formulas=formulas)


def plan_features(
    dataset: Dataset, features: FeatureOptions, formula_file: Path | None, model: ModelOptions
) -> tuple[Extraction, list[Combination]]:
    """The formulas and the user's own table are part of every combination."""
    given = list(dataset.features)
    clips, infos = dataset.clips, dataset.infos
    if not clips:
        if formula_file or replace(features, sets=features.sets or None) != FeatureOptions():
            raise InputError(
                "Feature sets, their settings and formulas apply to recordings. Pass --audio, or "
                "drop them."
            )
        return Extraction(None, None, given), [(TABLE,)]

    formulas = None if formula_file is None else FormulaSet.read(formula_file)
    combinations = _measured_combinations(features, model, has_formulas=formulas is not None)
    sets = list(dict.fromkeys(name for combination in combinations for name in combination))
    if not (sets or formulas or given):
        raise InputError(
            "--sets is empty, so there are no features. Name a set, or pass --formulas or "
            "--features."
        )
    settings, remarks = None, []
    if sets:
        options = replace(features, sets=sets)
        settings = resolve_settings(options, clips, infos)
        remarks = narrowing_notes(options, settings, clips, infos)
        if features.sets is None:
            remarks += encoder_advice(ENCODER_GAIN, settings, clips, infos)

    required = [name for name, source in ((FORMULAS, formulas), (TABLE, given)) if source]
    candidates = [(*combination, *required) for combination in combinations]
    if len(combinations) > 1 and (TIMING,) in combinations:  # it joins one that has the required
        candidates[combinations.index((TIMING,))] = (TIMING,)
    return Extraction(settings, formulas, given, remarks=tuple(remarks)), candidates


def _measured_combinations(
    features: FeatureOptions, model: ModelOptions, *, has_formulas: bool
) -> list[Combination]:
    if features.sets is not None:
        return [tuple(features.sets)]
    compares = model.model == "auto" and model.select is None
    if features.encoder is not None:
        if compares and not has_formulas and not is_birdnet(features.encoder):
            return [*DEFAULT_COMBINATIONS, ("encoder",)]
        return [("encoder",)]
    if has_formulas:
        return [()]
    return DEFAULT_COMBINATIONS if compares else DEFAULT_COMBINATIONS[:1]
