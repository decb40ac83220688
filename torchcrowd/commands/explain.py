"""The part of a `train` run that says what its model reads, and why it grades as it does."""

from dataclasses import asdict, replace

import pandas as pd

from torchcrowd.grading.blend import Blend
from torchcrowd.grading.extraction import Extraction
from torchcrowd.grading.importance import effect_curves, join_folds
from torchcrowd.grading.measures import Measures
from torchcrowd.grading.validation import HeldOut, fold_rows
from torchcrowd.models.preprocess import PART, Examples
from torchcrowd.report.importance import WITHOUT_FOLDS, importance_section
from torchcrowd.runs.context import Outcome, TraitResults

LISTED = 10  # in metrics.json


def add_explanation(
    found: TraitResults,
    trait: str,
    held_out: HeldOut,
    blend: Blend,
    examples: Examples,
    measures: Measures,
    seed: int,
) -> None:
    """`found` already has the trait's held_out.csv. `blend` is the model of all the items."""
    if not held_out.explained:
        found.sections.append(WITHOUT_FOLDS)
        return
    explanation = join_folds(
        held_out.explained, fold_rows(held_out.fold), examples, trait, measures
    )
    table = explanation.table
    found.tables["importance.csv"] = table
    found.tables["held_out.csv"] = found.tables["held_out.csv"].assign(drivers=explanation.drivers)
    found.metrics["importance"] = table.head(LISTED).set_index("feature").importance.to_dict()
    helpful = table.feature[table.importance > 0].tolist()
    curves = effect_curves(blend, examples.table, trait, helpful, measures, seed)
    ratings = examples.traits[trait]
    classes = pd.Index(ratings.classes) if ratings.scale == "nominal" else None
    found.sections.append(importance_section(explanation, curves, classes))


def with_features(outcome: Outcome, extraction: Extraction, examples: Examples) -> Outcome:
    """Record how many `columns` each feature set has, and the `settings` that they were measured
    with.
    """
    columns = {name: len(own) for name, own in examples.sets.items() if PART not in name}
    settings = extraction.settings and asdict(extraction.settings)
    return replace(outcome, metrics=outcome.metrics | {"columns": columns, "settings": settings})
