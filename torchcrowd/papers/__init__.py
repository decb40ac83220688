"""The experiments of the source papers, each a command, and the steps that they share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import call
from typing import Any

import pandas as pd

from torchcrowd.data.copies import fingerprints, groups_with_copies, same_rows, same_sounds
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError, listing
from torchcrowd.features.options import FeatureOptions
from torchcrowd.grading.extraction import plan_features
from torchcrowd.grading.leakage import REMEDY, evolved_on
from torchcrowd.grading.options import ModelOptions
from torchcrowd.models.preprocess import Examples
from torchcrowd.options import subset
from torchcrowd.parallel import counted, map_tasks
from torchcrowd.runs.context import Context


def load_classes(options: DatasetOptions) -> tuple[Dataset, Ratings]:
    """The data set, with copies in one group, and the ratings of its one trait."""
    dataset = load_dataset(options, labelled=True)
    ratings = next(iter(dataset.traits.values()))
    if len(dataset.traits) > 1:
        raise InputError(
            f"Methods are compared on one trait, not {listing(dataset.traits)}. Name one in "
            "--traits."
        )
    if ratings.classes is None:
        raise InputError(
            "Classifiers are compared, and the scale is continuous. Pass --scale nominal or "
            "ordinal."
        )
    searched = evolved_on(dataset, options)
    if searched.any():
        raise InputError(
            f"{options.features}: its formulas were evolved on {searched.sum():,} of these items, "
            f"which would flatter every score. Leave those out. {REMEDY}"
        )
    copies = [same_sounds(fingerprints(dataset), dataset)] if dataset.clips else []
    copies.append(same_rows(dataset.features))
    groups = groups_with_copies(dataset, copies, dataset.notes.append)
    return replace(dataset, groups=groups), ratings


def measure_examples(
    dataset: Dataset, config: FeatureOptions, default_set: str, context: Context
) -> tuple[Examples, dict[str, Any]]:
    """The examples, and what metrics.json records of the analysis."""
    features = subset(config, FeatureOptions)
    if features.sets is None and dataset.clips:
        features = replace(features, sets=[default_set])
    extraction, _ = plan_features(dataset, features, None, ModelOptions())
    context.say_all([*dataset.notes, *extraction.notes()])
    return extraction.examples(dataset, context), extraction.analysis()


def run_all(tasks: Sequence[Callable], stage: str, context: Context) -> pd.DataFrame:
    """One table of the rows that each task gives."""
    results = counted(map_tasks(call, tasks, context.executor), context.progress, stage, len(tasks))
    return pd.DataFrame(row for rows in results for row in rows)
