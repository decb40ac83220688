"""Outer cross-validation: predictions for items that nothing in the fit has seen."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.layouts import ONLY_TRAIT
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.storage import Checkpoint
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.folds import NEVER_HELD_OUT, leaves_enough
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.parallel import Progress, map_tasks, no_progress
from torchcrowd.pipeline.auto import Learner
from torchcrowd.pipeline.blend import Blend, Predictions
from torchcrowd.pipeline.preprocess import Examples

MOST_REFITTED_FOLDS = 30  # leave-one-out with more folds reuses the hyperparameters
MODEL = "model"  # its name beside the baselines


@dataclass(frozen=True)
class HeldOut:
    """Predictions for the items that `fold` [items] holds out, and each fold's genetic selection, by trait."""

    fold: np.ndarray
    predictions: Predictions
    selections: list[dict[str, np.ndarray]] = field(default_factory=list)
    reused_hyperparameters: bool = False


def cross_validate(
    learner: Learner,
    examples: Examples,
    fold: np.ndarray,
    *,
    checkpoints: Path | None = None,
    executor: Executor | None = None,
    progress: Progress = no_progress,
) -> HeldOut:
    """Run the whole learner once per fold. Folds finished under `checkpoints` are not run again."""
    rows = fold_rows(fold)
    run_fold = partial(_run_fold, learner, examples, fold, checkpoints, progress if executor is None else no_progress)
    results = []
    progress("Cross-validating", 0, len(rows))
    for result in map_tasks(run_fold, range(len(rows)), executor):
        results.append(result)
        progress("Cross-validating", len(results), len(rows))
    predictions = {}
    for trait in examples.traits:
        parts = [Prediction(**result["predictions"][trait]) for result in results]
        predictions[trait] = Prediction.merge(parts, rows)
    return HeldOut(fold, predictions, [result["selections"] for result in results])


def may_reuse_fit(learner: Learner, fold: np.ndarray) -> bool:
    """Whether leave-one-out may. A genetic search makes too many choices to be reused without flattering the score."""
    return fold.max() >= MOST_REFITTED_FOLDS and not learner.options.evolves


def reuse_fit(blend: Blend, examples: Examples, fold: np.ndarray) -> HeldOut:
    """Refit the weights and raters without each fold, keeping the scaling and hyperparameters of `blend`."""
    held = fold != NEVER_HELD_OUT
    predictions = {trait: prediction[held] for trait, prediction in blend.out_of_fold(examples, fold).items()}
    return HeldOut(fold, predictions, reused_hyperparameters=True)


def fold_rows(fold: np.ndarray) -> list[np.ndarray]:
    """The positions of the items that each fold holds out."""
    return [np.flatnonzero(fold == number) for number in range(fold.max() + 1)]


def check_folds(traits: dict[str, Ratings], fold: np.ndarray, warn: Callable[[str], None]) -> None:
    """Refuse folds that leave a trait nothing to train on, and name the classes that one fold has to itself."""
    for trait, ratings in traits.items():
        of_trait = "" if trait == ONLY_TRAIT else f" of {trait}"
        if not leaves_enough(ratings, fold):
            raise InputError(
                f"Holding out one of the folds leaves fewer than 2 items with a rating{of_trait} to train on. "
                "Rate items of more groups, pass more --folds, or pass --folds 0 to train without a score."
            )
        if ratings.classes is None:
            continue
        folds_by_class = pd.Series(fold[ratings.item.numpy()]).groupby(ratings.value.numpy())
        in_one_fold = (folds_by_class.nunique() == 1) & (folds_by_class.min() != NEVER_HELD_OUT)
        if len(lone := in_one_fold.index[in_one_fold]):
            warn(
                f"The classes {listing(ratings.classes[lone])}{of_trait} each occur in only one fold, so they are "
                "unknown to the model that is scored on them. Add examples from other groups, or check --group."
            )


def _run_fold(
    learner: Learner, examples: Examples, fold: np.ndarray, checkpoints: Path | None, progress: Progress, number: int
) -> dict[str, Any]:
    folder = None if checkpoints is None else checkpoints / f"fold-{number}"
    checkpoint = Checkpoint(folder and folder / "held-out.safetensors", fold.tolist())
    if (finished := checkpoint.load()) is not None:
        return finished
    blend = learner.fit(examples[np.flatnonzero(fold != number)], folder, progress)
    test = examples[np.flatnonzero(fold == number)]
    predictions = blend.forecast(test.table, test.traits)
    result = {
        "predictions": {trait: asdict(prediction) for trait, prediction in predictions.items()},
        "selections": {trait: selector.get_support() for trait, selector in blend.selectors.items()},
    }
    checkpoint.save(result)
    return result
