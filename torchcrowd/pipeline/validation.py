"""Outer cross-validation: predictions for items that nothing in the fit has seen."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from torchcrowd.data.dataset import Dataset
from torchcrowd.data.layouts import ONLY_TRAIT
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.folds import assign_folds, leaves_enough
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.parallel import Progress, map_tasks, no_progress
from torchcrowd.pipeline import baselines
from torchcrowd.pipeline.auto import Learner
from torchcrowd.pipeline.blend import Blend, Predictions
from torchcrowd.pipeline.preprocess import Examples

NEVER_HELD_OUT = -1
MOST_REFITTED_FOLDS = 30  # leave-one-out with more folds reuses the hyperparameters

MODEL = "model"


@dataclass(frozen=True)
class HeldOut:
    """Predictions for the items whose fold is not `NEVER_HELD_OUT`, and each fold's genetic selection, by trait."""

    predictions: Predictions
    selections: list[dict[str, np.ndarray]] = field(default_factory=list)


@dataclass(frozen=True)
class _Fold:
    learner: Learner
    examples: Examples
    held: np.ndarray
    checkpoints: Path | None
    progress: Progress


def outer_folds(
    ratings: Ratings, folds: int | Literal["loo"], groups: np.ndarray | None, seed: int, unseen: np.ndarray
) -> np.ndarray:
    """[items]: a fold for each item in the mask `unseen`; the others only ever train."""
    fold = np.full(len(ratings), NEVER_HELD_OUT)
    fold[unseen] = assign_folds(ratings[unseen], folds, None if groups is None else groups[unseen], seed)
    return fold


def check_folds(traits: dict[str, Ratings], fold: np.ndarray, warn: Callable[[str], None]) -> None:
    """Refuse folds that leave a trait nothing to train on, and name the classes that one fold has to itself."""
    for trait, ratings in traits.items():
        of_trait = "" if trait == ONLY_TRAIT else f" of {trait}"
        if not leaves_enough(ratings, fold):
            raise InputError(
                f"Holding out one of the folds leaves fewer than 2 items with a rating{of_trait} to train on. "
                "Rate items of more groups, pass more --folds, or pass --folds 0 to train without a score."
            )
        if ratings.classes is not None:
            spread = pd.Series(fold[ratings.item.numpy()]).groupby(ratings.value.numpy()).agg(["min", "max"])
            if len(lone := spread.index[(spread["min"] == spread["max"]) & (spread["min"] != NEVER_HELD_OUT)]):
                warn(
                    f"The classes {listing(ratings.classes[lone])}{of_trait} each occur in only one fold, so they are "
                    "unknown to the model that is scored on them. Add examples from other groups, or check --group."
                )


def reuses_hyperparameters(learner: Learner, fold: np.ndarray) -> bool:
    """Whether leave-one-out may. A genetic search makes too many choices to be reused without flattering the score."""
    evolves = learner.options.select == "genetic" or learner.options.model == "ensemble"
    return fold.max() >= MOST_REFITTED_FOLDS and not evolves


def reuse_fit(blend: Blend, examples: Examples, fold: np.ndarray) -> HeldOut:
    """Refit the weights and raters without each fold, keeping the scaling and hyperparameters of `blend`."""
    held = fold != NEVER_HELD_OUT
    return HeldOut({trait: prediction[held] for trait, prediction in blend.out_of_fold(examples, fold).items()})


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
    rows = [np.flatnonzero(fold == number) for number in range(fold.max() + 1)]

    def tasks() -> Iterator[_Fold]:
        for number, held in enumerate(rows):
            folder = None if checkpoints is None else checkpoints / f"fold-{number}"
            yield _Fold(learner, examples, held, folder, progress if executor is None else no_progress)

    results = []
    progress("Cross-validating", 0, len(rows))
    for result in map_tasks(_run_fold, tasks(), executor):
        results.append(result)
        progress("Cross-validating", len(results), len(rows))
    predictions = {
        trait: Prediction.merge([Prediction(**result["predictions"][trait]) for result in results], rows)
        for trait in examples.traits
    }
    return HeldOut(predictions, [result["selections"] for result in results])


def _run_fold(task: _Fold) -> dict[str, Any]:
    finished = None if task.checkpoints is None else task.checkpoints / "held-out.safetensors"
    if finished is not None and finished.exists():
        return load_bundle(finished)
    training = task.examples[np.setdiff1d(np.arange(len(task.examples)), task.held)]
    blend, held = task.learner.fit(training, task.checkpoints, task.progress), task.examples[task.held]
    result = {
        "predictions": {trait: asdict(found) for trait, found in blend.forecast(held.table, held.traits).items()},
        "selections": {trait: selector.get_support() for trait, selector in blend.selectors.items()},
    }
    if finished is not None:
        save_bundle(result, finished)
    return result


@dataclass(frozen=True)
class Training:
    """`held_out` has the predictions of the model and of each baseline, for the items that `fold` holds out.
    `selections` has each fold's genetic selection, by trait.
    """

    blend: Blend
    fold: np.ndarray | None = None
    held_out: dict[str, Predictions] = field(default_factory=dict)
    selections: list[dict[str, np.ndarray]] = field(default_factory=list)
    reused_hyperparameters: bool = False


def train(
    learner: Learner,
    examples: Examples,
    dataset: Dataset,
    fold: np.ndarray | None,
    *,
    leave_one_out: bool = False,
    checkpoints: Path | None = None,
    executor: Executor | None = None,
    progress: Progress = no_progress,
) -> Training:
    progress("Training on all items", 0, 1)
    blend = learner.fit(examples, checkpoints, progress)
    progress("Training on all items", 1, 1)
    if fold is None:
        return Training(blend)
    if reused := leave_one_out and reuses_hyperparameters(learner, fold):
        held = reuse_fit(blend, examples, fold)
    else:
        held = cross_validate(learner, examples, fold, checkpoints=checkpoints, executor=executor, progress=progress)

    progress("Scoring baselines", 0, 1)
    held_out, device, seed = {MODEL: held.predictions}, learner.device, learner.seed
    pooled = fold
    if leave_one_out or fold.max() >= MOST_REFITTED_FOLDS:
        pooled = baselines.balanced_folds(examples, fold, seed)
    if learner.options.model != "majority":
        sets = tuple(dict.fromkeys(name for member in blend.members for name in member.sets))
        held_out[baselines.CONTROL] = baselines.control(examples, pooled, sets, device, seed)
    if dataset.clips is not None and dataset.infos is not None:
        deaf = baselines.circumstances(examples, pooled, dataset.clips, dataset.infos, device, seed)
        held_out[baselines.CIRCUMSTANCES] = deaf
    held_out[baselines.CONSTANT] = baselines.constant(examples, fold)
    progress("Scoring baselines", 1, 1)
    return Training(blend, fold, held_out, held.selections, reused)
