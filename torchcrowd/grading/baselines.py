"""What a model must beat: the plain vote's classifier, a guess from the files' metadata, and a
constant.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import Ridge

from torchcrowd.data.dataset import Dataset
from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.folds import pool_folds
from torchcrowd.evaluation.metrics import Reference
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.grading.auto import INNER_FOLDS, Learner, is_worth_tuning
from torchcrowd.grading.blend import Predictions
from torchcrowd.grading.extraction import clip_seconds
from torchcrowd.grading.screening import MAX_ITEMS
from torchcrowd.grading.validation import MAX_REFITTED_FOLDS, NEVER_HELD_OUT, fold_rows
from torchcrowd.models.logistic.estimators import MajorityLogistic
from torchcrowd.models.logistic.search import inner_folds
from torchcrowd.models.predictors import held_out_errors
from torchcrowd.models.preprocess import Combination, Examples, Inputs
from torchcrowd.parallel import Progress, counter, no_progress
from torchcrowd.raters.gaussian import Normal, grade_probabilities

CONTROL, METADATA, CONSTANT = "control", "circumstances", "constant"  # their keys in metrics.json
DURATION_BINS = 8
MAX_FOLDERS = 200
UNTUNED_PENALTY = 1.0
TINY = float(np.finfo(np.float32).tiny)
RIDGE_PENALTIES = np.geomspace(0.01, 100, 7)  # times the number of features


def baseline_predictions(
    learner: Learner,
    examples: Examples,
    dataset: Dataset,
    sets: Combination,
    fold: np.ndarray,
    *,
    leave_one_out: bool,
    progress: Progress = no_progress,
) -> dict[str, Predictions]:
    """Each baseline's predictions for the items that `fold` holds out.

    The control reads the feature `sets`.
    """
    scored = fold != NEVER_HELD_OUT
    pooled = fold.copy()
    if leave_one_out or fold.max() >= MAX_REFITTED_FOLDS:
        pooled[scored] = pool_folds(examples.leading[scored], fold[scored], learner.seed)
    found = {}
    if learner.options.model != "majority":
        found[CONTROL] = _control(learner, examples, sets, pooled, progress)
    if (metadata := _metadata(dataset)) is not None:
        without_sound = replace(examples, table=metadata, sets={METADATA: list(metadata)})
        found[METADATA] = _control(learner, without_sound, (METADATA,), pooled, no_progress)
    # From all items: taken fold by fold, a constant would lean away from each held-out one.
    found[CONSTANT] = {
        trait: constant_prediction(ratings, ratings[scored])
        for trait, ratings in examples.traits.items()
    }
    return found


def _metadata(dataset: Dataset) -> pd.DataFrame | None:
    """Each clip's duration, sample rate and folder, as features."""
    if dataset.clips is None or dataset.infos is None:
        return None
    seconds = pd.Series(clip_seconds(dataset))
    folders = pd.Series([str(clip.path.parent) for clip in dataset.clips])
    categories = {
        "duration": pd.qcut(seconds, DURATION_BINS, labels=False, duplicates="drop"),
        "rate": [info.rate for info in dataset.infos],
        "folder": folders.where(folders.isin(folders.value_counts().index[:MAX_FOLDERS])),
    }
    indicators = pd.get_dummies(pd.DataFrame(categories), columns=list(categories), dtype=float)
    return indicators.assign(seconds=np.log(seconds))


def control_is_ridge(ratings: Ratings) -> bool:
    """Numbers, and grades too many to treat as classes, are regressed on."""
    return ratings.scale != "nominal" and not is_worth_tuning(ratings)


def _control(
    learner: Learner, examples: Examples, sets: Combination, fold: np.ndarray, progress: Progress
) -> Predictions:
    """The plain vote, then logistic regression; or the plain mean, then ridge regression.

    The first fold's training items choose the penalty for all folds, which can only flatter the
    baseline.
    """
    rows = fold_rows(fold)
    advance = counter(progress, "Scoring baselines", len(rows))
    parts: dict[str, list[Prediction]] = {trait: [] for trait in examples.traits}
    penalties = {
        trait: UNTUNED_PENALTY
        for trait, ratings in examples.traits.items()
        if not is_worth_tuning(ratings)
    }
    ridges: dict[str, _Ridge] = {}
    for number, held in enumerate(rows):
        training = examples[np.flatnonzero(fold != number)]
        test = examples[held]
        inputs = Inputs.fit(training, sets)
        x, test_x = inputs(training.table), inputs(test.table)
        for trait, ratings in training.traits.items():
            if control_is_ridge(ratings):
                if trait not in ridges:
                    ridges[trait] = _Ridge.tuned(x, ratings, training.groups, learner.seed)
                prediction = ridges[trait].forecast(x, ratings, test_x, test.traits[trait])
            else:
                model = MajorityLogistic(
                    penalties.get(trait), device=learner.device, random_state=learner.seed
                )
                prediction = model.fit(x, ratings, groups=training.groups).forecast(
                    test_x, test.traits[trait]
                )
                penalties[trait] = model.penalty_
            parts[trait].append(prediction)
        advance()
    return {trait: Prediction.merge(found, rows) for trait, found in parts.items()}


@dataclass(frozen=True)
class _Ridge:
    """Ridge regression of the plain mean. `variance` is its held-out mean squared error."""

    penalty: float
    variance: float

    @classmethod
    def tuned(cls, x: np.ndarray, ratings: Ratings, groups: np.ndarray | None, seed: int) -> Self:
        rated = np.flatnonzero(ratings.totals().numpy() > 0)
        rows = np.random.default_rng(seed).permutation(rated)[:MAX_ITEMS]
        ratings = ratings[rows]
        fold = inner_folds(ratings, INNER_FOLDS, None if groups is None else groups[rows], seed)
        folds = [torch.from_numpy(held) for held in fold_rows(fold)]
        centred = torch.from_numpy(x[rows] - x[rows].mean(0))
        gram = centred @ centred.T
        target = (ratings.mean() - ratings.mean().mean())[:, None]

        def variance(penalty: float) -> float:
            errors, _ = held_out_errors(
                gram.diagonal_scatter(gram.diagonal() + penalty), target, folds
            )
            return float(errors.square().mean())

        least, penalty = min(
            (variance(penalty), penalty) for penalty in RIDGE_PENALTIES * x.shape[1]
        )
        return cls(penalty, least)

    def forecast(
        self, x: np.ndarray, training: Ratings, test_x: np.ndarray, test: Ratings
    ) -> Prediction:
        mean = training.mean().numpy()
        rated = ~np.isnan(mean)
        expected = Ridge(self.penalty).fit(x[rated], mean[rated]).predict(test_x)
        expected = expected.clip(training.numbers.min().item(), training.numbers.max().item())
        return _gaussian(expected, self.variance, training, test)


def constant_prediction(training: Ratings, test: Ratings) -> Prediction:
    """The classes' shares of the plain vote, or the mean."""
    if training.classes is None:
        mean = training.mean().numpy()
        return _gaussian(
            np.full(len(test), np.nanmean(mean)), float(np.nanvar(mean)), training, test
        )
    vote = Reference.of_raters(training)
    winners = np.bincount(
        np.asarray(vote.labels)[vote.known].astype(int), minlength=training.class_count
    )
    probabilities = np.tile(winners / winners.sum(), (len(test), 1))
    observed = training.votes().sum(0).numpy() + 0.5
    log_likelihood = test.votes().numpy() @ np.log(observed / observed.sum())
    return Prediction.of_classes(probabilities, training.classes, training.scale, log_likelihood)


def _gaussian(
    expected: np.ndarray, variance: float, training: Ratings, test: Ratings
) -> Prediction:
    """`variance` is that of an item's mean about the forecast; single ratings scatter about that
    mean too.
    """
    scatter = (training.numbers - training.mean()[training.item]).square().mean().item()
    total = max(variance + scatter, TINY)
    sd = np.full(len(test), np.sqrt(variance))
    if training.classes is not None:
        of_truth, of_rating = (
            _grades(expected, spread, training) for spread in (max(variance, TINY), total)
        )
        log_likelihood = (test.votes().numpy() * np.log(of_rating.clip(TINY))).sum(1)
        return Prediction(
            probabilities=of_truth, expected=expected, sd=sd, log_likelihood=log_likelihood
        )
    item = test.item.numpy()
    error = test.value.numpy() - expected[item]
    log_density = -0.5 * (error**2 / total + np.log(2 * np.pi * total))
    log_likelihood = np.bincount(item, log_density * test.count.numpy(), len(test))
    return Prediction(expected=expected, sd=sd, log_likelihood=log_likelihood)


def _grades(expected: np.ndarray, variance: float, ratings: Ratings) -> np.ndarray:
    mean = torch.from_numpy(expected)
    return grade_probabilities(
        Normal(mean, torch.full_like(mean, variance)), ratings.levels
    ).numpy()
