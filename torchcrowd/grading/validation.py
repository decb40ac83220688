"""Outer cross-validation: predictions for items that nothing in the fit has seen."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.storage import Checkpoint
from torchcrowd.devices import CPU
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.folds import NEVER_HELD_OUT, leaves_enough
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.grading.auto import Learner
from torchcrowd.grading.blend import Blend, Predictions
from torchcrowd.grading.importance import Explained, explain_fold
from torchcrowd.grading.measures import Measures
from torchcrowd.models.preprocess import Examples
from torchcrowd.parallel import Progress, map_tasks, no_progress, side_by_side

MAX_REFITTED_FOLDS = 30  # leave-one-out with more folds reuses the hyperparameters
MODEL = "model"  # its name beside the baselines


@dataclass(frozen=True)
class HeldOut:
    """Predictions for the items that `fold` [items] holds out, and each fold's genetic selection,
    by trait.
    """

    fold: np.ndarray
    predictions: Predictions
    selections: list[dict[str, np.ndarray]] = field(default_factory=list)
    reused_hyperparameters: bool = False
    explained: list[Explained] = field(default_factory=list)  # by fold


def cross_validate(
    learner: Learner,
    examples: Examples,
    fold: np.ndarray,
    *,
    measures: Callable[[], Measures | None] = lambda: None,
    checkpoints: Path | None = None,
    executor: Executor | None = None,
    progress: Progress = no_progress,
    early: Sequence[Callable[[], object]] = (),
    late: Sequence[Callable[[], object]] = (),
) -> HeldOut:
    """Run the whole learner once per fold. Folds finished under `checkpoints` are not run again.

    Each fold's model is explained in the terms that `measures` gives, if any. If the folds run side
    by side on a CPU, `measures` and the `early` work share the cores with the first of them, and
    the `late` work with the last. All of these must keep their own results, as `parallel.once`
    does.
    """
    rows = fold_rows(fold)
    numbers = range(len(rows))
    # An evolutionary search is long, shows its own progress, and keeps every core busy by itself.
    in_turn = executor is None and learner.options.evolves
    if (
        executor is None
        and not in_turn
        and (learner.device == "cpu" or not torch.cuda.device_count())
    ):
        run_fold = partial(_run_fold, learner, examples, fold, measures, checkpoints, no_progress)
        tasks: list[Callable[[], Any]] = [
            measures,
            *early,
            *(partial(run_fold, number) for number in numbers),
            *late,
        ]
        finished: Iterator[Any] = islice(
            side_by_side(lambda task: task(), tasks, CPU), 1 + len(early), None
        )
    else:
        found = partial(_given, measures())  # a worker is sent the result
        run_fold = partial(
            _run_fold,
            learner,
            examples,
            fold,
            found,
            checkpoints,
            progress if in_turn else no_progress,
        )
        finished = map_tasks(run_fold, numbers, executor)
    results: list[Any] = []
    progress("Cross-validating", 0, len(rows))
    for result in finished:
        if len(results) < len(rows):
            results.append(result)
            progress("Cross-validating", len(results), len(rows))
    predictions = {}
    for trait in examples.traits:
        parts = [Prediction(**result["predictions"][trait]) for result in results]
        predictions[trait] = Prediction.merge(parts, rows)
    explained = [result["explained"] for result in results if "explained" in result]
    return HeldOut(
        fold, predictions, [result["selections"] for result in results], explained=explained
    )


def may_reuse_fit(learner: Learner, fold: np.ndarray) -> bool:
    """Whether leave-one-out may.

    A genetic search makes too many choices to be reused without flattering the score.
    """
    return fold.max() >= MAX_REFITTED_FOLDS and not learner.options.evolves


def reuse_fit(blend: Blend, examples: Examples, fold: np.ndarray) -> HeldOut:
    """Refit the weights and raters without each fold, keeping the scaling and hyperparameters of
    `blend`.
    """
    held = fold != NEVER_HELD_OUT
    predictions = {
        trait: prediction[held] for trait, prediction in blend.out_of_fold(examples, fold).items()
    }
    return HeldOut(fold, predictions, reused_hyperparameters=True)


def fold_rows(fold: np.ndarray) -> list[np.ndarray]:
    """The positions of the items that each fold holds out."""
    return [np.flatnonzero(fold == number) for number in range(fold.max() + 1)]


def check_folds(traits: dict[str, Ratings], fold: np.ndarray, warn: Callable[[str], None]) -> None:
    """Refuse folds that leave a trait nothing to train on, and name the classes that one fold has
    to itself.
    """
    for trait, ratings in traits.items():
        of_trait = "" if trait == ONLY_TRAIT else f" of {trait}"
        if not leaves_enough(ratings, fold):
            raise InputError(
                f"Holding out one of the folds leaves fewer than 2 items with a rating{of_trait} "
                "to train on. Rate items of more groups, pass more --folds, or pass --folds 0 to "
                "train without a score."
            )
        if ratings.classes is None:
            continue
        folds_by_class = pd.Series(fold[ratings.item.numpy()]).groupby(ratings.value.numpy())
        in_one_fold = (folds_by_class.nunique() == 1) & (folds_by_class.min() != NEVER_HELD_OUT)
        if len(lone := in_one_fold.index[in_one_fold]):
            warn(
                f"The classes {listing(ratings.classes[lone])}{of_trait} each occur in only one "
                "fold, so they are unknown to the model that is scored on them. Add examples from "
                "other groups, or check --group."
            )


def _given(measures: Measures | None) -> Measures | None:
    return measures


def _run_fold(
    learner: Learner,
    examples: Examples,
    fold: np.ndarray,
    measures: Callable[[], Measures | None],
    checkpoints: Path | None,
    progress: Progress,
    number: int,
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
        "selections": {
            trait: selector.get_support() for trait, selector in blend.selectors.items()
        },
    }
    if (terms := measures()) is not None:
        held = np.flatnonzero(fold == number)
        result["explained"] = explain_fold(blend, examples, held, predictions, terms, learner.seed)
    checkpoint.save(result)
    return result
