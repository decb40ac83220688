"""Which features a training run measures, and which combinations of them it compares."""

from dataclasses import replace
from pathlib import Path

from torchcrowd.data.dataset import Dataset
from torchcrowd.errors import InputError
from torchcrowd.features.options import FeatureOptions
from torchcrowd.pipeline.learner import View
from torchcrowd.pipeline.measuring import FORMULAS, TABLE, Measuring
from torchcrowd.pipeline.options import ModelOptions

# When no set is named, a named model takes the first, and `auto` compares them all.
DEFAULT_VIEWS: list[View] = [("mfcc", "voice"), ("mfcc",), ("voice",), ("emobase",), ("mfcc", "voice", "emobase")]


def plan_features(
    dataset: Dataset, features: FeatureOptions, formula_file: Path | None, model: ModelOptions
) -> tuple[Measuring, list[View]]:
    """The formulas and the user's own table are part of every view."""
    given = [] if dataset.features is None else list(dataset.features.columns)
    if dataset.clips is None or dataset.infos is None:
        if formula_file is not None or replace(features, sets=features.sets or None) != FeatureOptions():
            raise InputError(
                "Feature sets, their settings and formulas apply to recordings. Pass --audio, or drop them."
            )
        return Measuring(None, None, given), [(TABLE,)]

    # Imported here, since a model on a table alone has no use for torchaudio and numba.
    from torchcrowd.features.formulas.formula_set import FormulaSet
    from torchcrowd.features.settings import narrowing_notes, resolve_settings

    formulas = None if formula_file is None else FormulaSet.read(formula_file)
    views = _measured_views(features, model, has_formulas=formulas is not None)
    sets = list(dict.fromkeys(name for view in views for name in view))
    if not (sets or formulas or given):
        raise InputError("--sets is empty, so there are no features. Name a set, or pass --formulas or --features.")
    options = replace(features, sets=sets)
    settings = resolve_settings(options, dataset.clips, dataset.infos) if sets else None
    narrowing = narrowing_notes(options, settings, dataset.clips, dataset.infos) if settings else []
    always = (FORMULAS,) * (formulas is not None) + (TABLE,) * bool(given)
    return Measuring(settings, formulas, given, narrowing=tuple(narrowing)), [view + always for view in views]


def _measured_views(features: FeatureOptions, model: ModelOptions, *, has_formulas: bool) -> list[View]:
    if features.sets is not None:
        return [tuple(features.sets)]
    compares = model.model == "auto" and model.select is None
    if features.encoder is not None:
        return [*DEFAULT_VIEWS, ("encoder",), ("voice", "encoder")] if compares and not has_formulas else [("encoder",)]
    if has_formulas:
        return [()]
    return DEFAULT_VIEWS if compares else DEFAULT_VIEWS[:1]
