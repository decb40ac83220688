"""What a model must beat: the plain vote's classifier, a guess from the files' metadata, and a constant."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeCV

from torchcrowd.data.dataset import Dataset
from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.folds import pool_folds
from torchcrowd.evaluation.metrics import Reference
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.logistic.estimators import MajorityLogistic
from torchcrowd.pipeline.auto import Learner, is_worth_tuning
from torchcrowd.pipeline.blend import Predictions
from torchcrowd.pipeline.extraction import clip_seconds
from torchcrowd.pipeline.preprocess import Combination, Examples, Inputs
from torchcrowd.pipeline.validation import MOST_REFITTED_FOLDS, NEVER_HELD_OUT, fold_rows
from torchcrowd.raters.gaussian import Normal, grade_probabilities

CONTROL, METADATA, CONSTANT = "control", "circumstances", "constant"  # their keys in metrics.json
DURATION_BINS = 8
MOST_FOLDERS = 200
UNTUNED_PENALTY = 1.0
TINY = float(np.finfo(np.float32).tiny)
RIDGE_PENALTIES = np.logspace(-2, 5, 15)


def baseline_predictions(
    learner: Learner, examples: Examples, dataset: Dataset, sets: Combination, fold: np.ndarray, *, leave_one_out: bool
) -> dict[str, Predictions]:
    """Each baseline's predictions for the items that `fold` holds out. The control reads the feature `sets`."""
    scored = fold != NEVER_HELD_OUT
    pooled = fold.copy()
    if leave_one_out or fold.max() >= MOST_REFITTED_FOLDS:
        pooled[scored] = pool_folds(examples.leading[scored], fold[scored], learner.seed)
    found = {}
    if learner.options.model != "majority":
        found[CONTROL] = _control(learner, examples, sets, pooled)
    if (metadata := _metadata(dataset)) is not None:
        without_sound = replace(examples, table=metadata, sets={METADATA: list(metadata)})
        found[METADATA] = _control(learner, without_sound, (METADATA,), pooled)
    # From all items: taken fold by fold, a constant would lean away from each held-out one.
    found[CONSTANT] = {trait: _constant(ratings, ratings[scored]) for trait, ratings in examples.traits.items()}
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
        "folder": folders.where(folders.isin(folders.value_counts().index[:MOST_FOLDERS])),
    }
    indicators = pd.get_dummies(pd.DataFrame(categories), columns=list(categories), dtype=float)
    return indicators.assign(seconds=np.log(seconds))


def control_is_ridge(ratings: Ratings) -> bool:
    """Numbers, and grades too many to treat as classes, are regressed on."""
    return ratings.scale != "nominal" and not is_worth_tuning(ratings)


def _control(learner: Learner, examples: Examples, sets: Combination, fold: np.ndarray) -> Predictions:
    """The plain vote, then logistic regression, whose penalty the first fold tunes; or the plain mean, then ridge."""
    rows = fold_rows(fold)
    parts: dict[str, list[Prediction]] = {trait: [] for trait in examples.traits}
    penalties = {trait: UNTUNED_PENALTY for trait, ratings in examples.traits.items() if not is_worth_tuning(ratings)}
    for number, held in enumerate(rows):
        training = examples[np.flatnonzero(fold != number)]
        test = examples[held]
        inputs = Inputs.fit(training, sets)
        x, test_x = inputs(training.table), inputs(test.table)
        for trait, ratings in training.traits.items():
            if control_is_ridge(ratings):
                prediction = _ridge(x, ratings, test_x, test.traits[trait])
            else:
                model = MajorityLogistic(penalties.get(trait), device=learner.device, random_state=learner.seed)
                prediction = model.fit(x, ratings, groups=training.groups).forecast(test_x, test.traits[trait])
                penalties[trait] = model.penalty_
            parts[trait].append(prediction)
    return {trait: Prediction.merge(found, rows) for trait, found in parts.items()}


def _ridge(x: np.ndarray, training: Ratings, test_x: np.ndarray, test: Ratings) -> Prediction:
    mean = training.mean().numpy()
    rated = ~np.isnan(mean)
    if rated.sum() < 2:
        return _constant(training, test)
    ridge = RidgeCV(RIDGE_PENALTIES).fit(x[rated], mean[rated])
    return _gaussian(ridge.predict(test_x), -ridge.best_score_, training, test)


def _constant(training: Ratings, test: Ratings) -> Prediction:
    """The classes' shares of the plain vote, or the mean."""
    if training.classes is None:
        mean = training.mean().numpy()
        return _gaussian(np.full(len(test), np.nanmean(mean)), float(np.nanvar(mean)), training, test)
    vote = Reference.of_raters(training)
    winners = np.bincount(np.asarray(vote.labels)[vote.known].astype(int), minlength=training.class_count)
    probabilities = np.tile(winners / winners.sum(), (len(test), 1))
    observed = training.votes().sum(0).numpy() + 0.5
    log_likelihood = test.votes().numpy() @ np.log(observed / observed.sum())
    return Prediction.of_classes(probabilities, training.classes, training.scale, log_likelihood)


def _gaussian(expected: np.ndarray, variance: float, training: Ratings, test: Ratings) -> Prediction:
    """`variance` is that of an item's mean about the forecast; single ratings scatter about that mean too."""
    scatter = (training.numbers - training.mean()[training.item]).square().mean().item()
    total = max(variance + scatter, TINY)
    sd = np.full(len(test), np.sqrt(variance))
    if training.classes is not None:
        of_truth, of_rating = (_grades(expected, spread, training) for spread in (max(variance, TINY), total))
        log_likelihood = (test.votes().numpy() * np.log(of_rating.clip(TINY))).sum(1)
        return Prediction(probabilities=of_truth, expected=expected, sd=sd, log_likelihood=log_likelihood)
    item = test.item.numpy()
    error = test.value.numpy() - expected[item]
    log_density = -0.5 * (error**2 / total + np.log(2 * np.pi * total))
    log_likelihood = np.bincount(item, log_density * test.count.numpy(), len(test))
    return Prediction(expected=expected, sd=sd, log_likelihood=log_likelihood)


def _grades(expected: np.ndarray, variance: float, ratings: Ratings) -> np.ndarray:
    mean = torch.from_numpy(expected)
    return grade_probabilities(Normal(mean, torch.full_like(mean, variance)), ratings.levels).numpy()
