"""What a model must beat: the plain vote's classifier, a guess from the files' circumstances, and a constant."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV

from torchcrowd.data.audio import AudioInfo, Clip
from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.folds import pool_folds
from torchcrowd.evaluation.metrics import Reference
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.logistic.estimators import MajorityLogistic
from torchcrowd.pipeline.blend import Predictions
from torchcrowd.pipeline.catalogue import MOST_TUNED_CLASSES
from torchcrowd.pipeline.preprocess import Examples, Inputs
from torchcrowd.pipeline.validation import NEVER_HELD_OUT

CONTROL, CIRCUMSTANCES, CONSTANT = "control", "circumstances", "constant"
DURATION_BINS = 8
MOST_FOLDERS = 200
UNTUNED_PENALTY = 1.0
RIDGE_PENALTIES = np.logspace(-2, 5, 15)

Baseline = Callable[[Examples, Examples, str], Prediction]


def control(examples: Examples, fold: np.ndarray, sets: tuple[str, ...], device: str, seed: int) -> Predictions:
    """The plain vote, then logistic regression; on a continuous scale, the plain mean, then ridge regression."""
    return _held_out(partial(_plain_regression, sets=sets, device=device, seed=seed), examples, fold)


def circumstances(
    examples: Examples,
    fold: np.ndarray,
    clips: Sequence[Clip],
    infos: Sequence[AudioInfo],
    device: str,
    seed: int,
) -> Predictions:
    """The control, deaf: it sees only each clip's duration, sample rate and folder."""
    seconds = pd.Series([clip.seconds(info) for clip, info in zip(clips, infos, strict=True)])
    folders = pd.Series([str(clip.path.parent) for clip in clips])
    kinds = {
        "duration": pd.qcut(seconds, DURATION_BINS, labels=False, duplicates="drop"),
        "rate": [info.rate for info in infos],
        "folder": folders.where(folders.isin(folders.value_counts().index[:MOST_FOLDERS])),
    }
    table = pd.get_dummies(pd.DataFrame(kinds), columns=list(kinds), dtype=float).assign(seconds=np.log(seconds))
    deaf = replace(examples, table=table, sets={CIRCUMSTANCES: list(table)})
    return control(deaf, fold, (CIRCUMSTANCES,), device, seed)


def constant(examples: Examples, fold: np.ndarray) -> Predictions:
    """The commonest class, or the mean, of all items. Taken fold by fold, it would lean away from each held-out one."""
    scored = examples[np.flatnonzero(fold != NEVER_HELD_OUT)]
    return {trait: _commonest(examples, scored, trait) for trait in examples.traits}


def balanced_folds(examples: Examples, fold: np.ndarray, seed: int) -> np.ndarray:
    """The folds on which to score the controls, in place of leave-one-out or of very many."""
    scored, pooled = fold != NEVER_HELD_OUT, fold.copy()
    pooled[scored] = pool_folds(examples.leading[scored], fold[scored], seed)
    return pooled


def _held_out(baseline: Baseline, examples: Examples, fold: np.ndarray) -> Predictions:
    rows = [np.flatnonzero(fold == number) for number in range(fold.max() + 1)]
    parts: dict[str, list[Prediction]] = {trait: [] for trait in examples.traits}
    for number, held in enumerate(rows):
        training, test = examples[np.flatnonzero(fold != number)], examples[held]
        for trait in parts:
            parts[trait].append(baseline(training, test, trait))
    return {trait: Prediction.merge(found, rows) for trait, found in parts.items()}


def _plain_regression(
    training: Examples, test: Examples, trait: str, *, sets: tuple[str, ...], device: str, seed: int
) -> Prediction:
    inputs, ratings = Inputs.fit(training, sets), training.traits[trait]
    x, new = inputs(training.table), inputs(test.table)
    if ratings.classes is not None:
        penalty = UNTUNED_PENALTY if ratings.class_count > MOST_TUNED_CLASSES else None
        model = MajorityLogistic(penalty, device=device, random_state=seed)
        return model.fit(x, ratings, groups=training.groups).forecast(new, test.traits[trait])
    mean = ratings.mean().numpy()
    rated = ~np.isnan(mean)
    if rated.sum() < 2:
        return _commonest(training, test, trait)
    ridge = RidgeCV(RIDGE_PENALTIES).fit(x[rated], mean[rated])
    return _gaussian(ridge.predict(new), -ridge.best_score_, ratings, test.traits[trait])


def _commonest(training: Examples, test: Examples, trait: str) -> Prediction:
    ratings, held = training.traits[trait], test.traits[trait]
    reference = Reference.of_raters(ratings)
    if ratings.classes is None:
        mean = ratings.mean().numpy()
        return _gaussian(np.full(len(held), np.nanmean(mean)), float(np.nanvar(mean)), ratings, held)
    votes = np.bincount(np.asarray(reference.labels)[reference.known].astype(int), minlength=ratings.class_count)
    said = ratings.votes().sum(0).numpy() + 0.5
    likelihood = held.votes().numpy() @ np.log(said / said.sum())
    return Prediction.of_classes(
        np.tile(votes / votes.sum(), (len(held), 1)), ratings.classes, ratings.scale, likelihood
    )


def _gaussian(expected: np.ndarray, variance: float, training: Ratings, held: Ratings) -> Prediction:
    """`variance` is that of an item's mean about the forecast; single ratings scatter about that mean too."""
    scatter = (training.value - training.mean()[training.item]).square().mean().item()
    total = max(variance + scatter, float(np.finfo(np.float32).tiny))
    density = -0.5 * ((held.value.numpy() - expected[held.item.numpy()]) ** 2 / total + np.log(2 * np.pi * total))
    likelihood = np.bincount(held.item.numpy(), density * held.count.numpy(), len(held))
    return Prediction(expected=expected, sd=np.full(len(held), np.sqrt(variance)), log_likelihood=likelihood)
