"""Scoring predictions of unseen items, beside one rater and the baselines that a model must beat.

The baselines are the plain vote's classifier (the control), a guess from the files' metadata, and a
constant.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import Ridge

from torchcrowd.data.dataset import Dataset
from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.folds import INNER_FOLDS, NEVER_HELD_OUT, fold_rows, inner_folds
from torchcrowd.evaluation.metrics import (
    Jackknife,
    Reference,
    Scores,
    beside_one_rater,
    jackknife_prediction,
    take,
)
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.grading.auto import MAX_SCREENED_ITEMS, Learner, is_worth_tuning
from torchcrowd.grading.blend import Predictions
from torchcrowd.models.logistic.estimators import MajorityLogistic
from torchcrowd.models.predictors import best_ridge
from torchcrowd.models.preprocess import Combination, Examples, Inputs
from torchcrowd.raters.gaussian import Normal, grade_probabilities, summed_log_likelihood

# Their keys in metrics.json and prefixes in held_out.csv.
MODEL, CONTROL, METADATA, CONSTANT = "model", "control", "circumstances", "constant"
CLUSTERS = "the clusters' names"
MAX_REFITTED_FOLDS = 30  # with more, the baselines pool folds, and leave-one-out reuses its fit
POOLED_FOLDS = 10
SUSPICIOUS_SHARE = 0.5  # of the model's gain over a constant, for the metadata to give
DURATION_BINS = 8
MAX_FOLDERS = 200
UNTUNED_PENALTY = 1.0
RIDGE_PENALTIES = np.geomspace(0.01, 100, 7)  # times the number of features
TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Evaluation:
    """One trait's predictions for items that the model has not learnt from, and their scores.

    Arrays are [items]. `parts` is as in `Dataset`.
    """

    prediction: Prediction
    baselines: dict[str, Prediction]
    ratings: Ratings
    reference: Reference
    groups: np.ndarray | None
    parts: dict[str, np.ndarray]

    @classmethod
    def of(
        cls,
        prediction: Prediction,
        baselines: dict[str, Prediction],
        dataset: Dataset,
        trait: str,
        gold: dict[str, np.ndarray],
        rows: np.ndarray,
    ) -> Self:
        """The predictions are of these `rows` of the `dataset`. Any `gold` is the reference.

        Recordings that share their ratings are scored as one, by their mean prediction.
        """
        scored = dataset[rows]
        rated = scored.by_unit()
        ratings = rated.traits[trait]
        reference = Reference.of_raters(ratings)
        if trait in gold:
            reference = Reference.of_gold(gold[trait][rows][scored.leaders], ratings)
        elif dataset.from_clusters:
            reference = replace(reference, name=CLUSTERS)
        prediction = prediction.pooled(scored.units)
        baselines = {name: each.pooled(scored.units) for name, each in baselines.items()}
        return cls(prediction, baselines, ratings, reference, rated.groups, rated.parts)

    @cached_property
    def jackknives(self) -> dict[str, Jackknife]:
        return {name: self.jackknife(name) for name in (MODEL, *self.baselines)}

    @cached_property
    def scores(self) -> dict[str, Scores]:
        """Of the model and each baseline: by metric, its `value`, `low` and `high`."""
        return {name: jackknife.scores() for name, jackknife in self.jackknives.items()}

    def differences(self) -> dict[str, Scores]:
        """The model's scores minus each baseline's."""
        return {
            name: self.jackknives[MODEL].minus(self.jackknives[name]) for name in self.baselines
        }

    def ceiling(self) -> dict[str, Scores] | None:
        """The scores of one `rater` and of the `model` in their place, and their `difference`."""
        gold = self.reference if self.reference.name == "gold" else None
        pair = beside_one_rater(self.prediction, self.ratings, gold, self.groups)
        if pair is None:
            return None
        rater, model = pair
        return {"rater": rater.scores(), MODEL: model.scores(), "difference": model.minus(rater)}

    def jackknife(self, name: str = MODEL, rows: Any = slice(None)) -> Jackknife:
        """Of the model or a baseline, on the items in `rows`."""
        prediction = self.prediction if name == MODEL else self.baselines[name]
        return jackknife_prediction(
            prediction[rows],
            self.reference[rows],
            rating_counts=self.ratings.totals().numpy()[rows],
            groups=take(self.groups, rows),
            # A constant cannot rank items; whatever it scored would be an artefact of the folds.
            skip=["auc", "correlation"] if name == CONSTANT else [],
        )

    def digest(self) -> str:
        """Equal for two evaluations whose scores can be paired."""
        columns = {
            "item": self.ratings.items,
            "group": None if self.groups is None else pd.factorize(self.groups)[0],
            "ratings": self.ratings.totals().numpy(),
            "label": self.reference.labels,
            "number": self.reference.numbers,
        }
        rows = pd.util.hash_pandas_object(pd.DataFrame(columns), index=False).to_numpy()
        return hashlib.sha256(rows.tobytes() + str(self.ratings.class_count).encode()).hexdigest()

    def metadata_predicts(self) -> bool:
        """Whether duration, rate and folder alone give much of the model's skill."""
        metadata, model = self.scores.get(METADATA), self.scores[MODEL]
        if not metadata:
            return False
        metric, chance = ("auc", 0.5) if metadata.get("auc") else ("correlation", 0)
        constant = self.scores[CONSTANT]["log_likelihood"]["value"]
        gain, model_gain = (
            each["log_likelihood"]["value"] - constant for each in (metadata, model)
        )
        is_suspicious = gain > SUSPICIOUS_SHARE * max(model_gain, 0)
        # A model also gains likelihood by knowing the raters' biases, which would hide it.
        if "correlation" in metadata:
            r, model_r = (max(each["correlation"]["value"], 0) for each in (metadata, model))
            is_suspicious |= r**2 > SUSPICIOUS_SHARE * model_r**2
        return is_suspicious and metadata[metric]["low"] > chance

    def to_frame(self) -> pd.DataFrame:
        """The table of held_out.csv, less its `drivers`."""
        items, classes, reference = self.ratings.items, self.ratings.classes, self.reference
        columns = {"fold": self.parts.get("folds"), "group": self.groups}
        if classes is None:
            columns["reference"] = reference.numbers
        else:
            positions = np.nan_to_num(np.asarray(reference.labels), nan=-1).astype(int)
            columns["reference"] = np.array([*classes, None], object)[positions]
            columns["reference_mean"] = reference.numbers
        present = {name: values for name, values in columns.items() if values is not None}
        frames = [self.prediction.to_frame(items, classes).assign(**present)]
        for name, prediction in self.baselines.items():
            shown = "^(label$|expected$|p_)" if name == CONTROL else "^(label|expected)$"
            baseline = prediction.to_frame(items, classes)
            frames.append(baseline.filter(regex=shown).add_prefix(f"{name}_"))
        return pd.concat(frames, axis=1)


def fit_baselines(
    learner: Learner,
    examples: Examples,
    dataset: Dataset,
    fold: np.ndarray,
    leave_one_out: bool,
    sets: Combination,
) -> dict[str, dict[str, Prediction]]:
    """By trait and baseline, for the items that `fold` holds out. The control reads `sets`."""
    scored = fold != NEVER_HELD_OUT
    if not scored.any():
        return {}
    pooled = fold.copy()
    if leave_one_out or fold.max() >= MAX_REFITTED_FOLDS:
        # Leaving out one item, or one patient, makes its class the rarer in training. A model that
        # has little but the classes' shares to go by is then wrong every time.
        pooled[scored] = inner_folds(
            examples.leading[scored], POOLED_FOLDS, fold[scored], learner.seed
        )
    fitted = {}
    if learner.options.model != "majority":
        fitted[CONTROL] = _control(learner, examples, sets, pooled)
    if dataset.clips:
        metadata = _metadata(dataset)
        without_sound = replace(examples, table=metadata, sets={METADATA: list(metadata)})
        fitted[METADATA] = _control(learner, without_sound, (METADATA,), pooled)
    baselines = {}
    for trait, ratings in examples.traits.items():
        baselines[trait] = {name: predictions[trait] for name, predictions in fitted.items()}
        # From all items: taken fold by fold, a constant would lean away from each held-out one.
        baselines[trait][CONSTANT] = constant_prediction(ratings, ratings[scored])
    return baselines


def constant_prediction(training: Ratings, test: Ratings) -> Prediction:
    """The classes' shares of the plain vote, or the mean."""
    if training.classes is None:
        mean = training.mean().numpy()
        return _gaussian(np.full(len(test), np.nanmean(mean)), np.nanvar(mean), training, test)
    vote: Any = Reference.of_raters(training)
    winners = np.bincount(vote.labels[vote.known].astype(int), minlength=training.class_count)
    probabilities = np.tile(winners / winners.sum(), (len(test), 1))
    observed = training.votes().sum(0).numpy() + 0.5
    log_likelihood = test.votes().numpy() @ np.log(observed / observed.sum())
    shares = Prediction.of_classes(probabilities, training.classes, training.scale, log_likelihood)
    return replace(shares, median=False)


def control_is_ridge(ratings: Ratings) -> bool:
    """Numbers, and grades too many to treat as classes, are regressed on."""
    return ratings.scale != "nominal" and not is_worth_tuning(ratings)


def _metadata(dataset: Dataset) -> pd.DataFrame:
    """Each clip's duration, sample rate and folder, as features."""
    seconds = pd.Series(dataset.seconds)
    folders = pd.Series([str(clip.path.parent) for clip in dataset.clips])
    categories = {
        "duration": pd.qcut(seconds, DURATION_BINS, labels=False, duplicates="drop"),
        "rate": [info.rate for info in dataset.infos],
        "folder": folders.where(folders.isin(folders.value_counts().index[:MAX_FOLDERS])),
    }
    indicators = pd.get_dummies(pd.DataFrame(categories), columns=list(categories), dtype=float)
    return indicators.assign(seconds=np.log(seconds))


def _control(
    learner: Learner, examples: Examples, sets: Combination, fold: np.ndarray
) -> Predictions:
    """The plain vote, then logistic regression; or the plain mean, then ridge regression.

    The first fold's training items choose the penalty for all folds, which can only flatter it.
    """
    rows = fold_rows(fold)
    parts: dict[str, list[Prediction]] = {trait: [] for trait in examples.traits}
    tuned: dict[str, Any] = {}
    for number, held in enumerate(rows):
        training, test = examples[fold != number], examples[held]
        inputs = Inputs.fit(training, sets)
        x, test_x = inputs(training.table), inputs(test.table)
        for trait, ratings in training.traits.items():
            if control_is_ridge(ratings):
                if trait not in tuned:
                    tuned[trait] = _tune_ridge(x, ratings, training.groups, learner.seed)
                variance, penalty = tuned[trait]
                mean = ratings.mean().numpy()
                rated = np.isfinite(mean)
                expected = Ridge(penalty).fit(x[rated], mean[rated]).predict(test_x)
                expected = expected.clip(*map(float, ratings.numbers.aminmax()))
                parts[trait].append(_gaussian(expected, variance, ratings, test.traits[trait]))
            else:
                penalty = tuned.get(trait) if is_worth_tuning(ratings) else UNTUNED_PENALTY
                model = MajorityLogistic(penalty, device=learner.device, random_state=learner.seed)
                tuned[trait] = model.fit(x, ratings, groups=training.groups).penalty_
                parts[trait].append(model.forecast(test_x, test.traits[trait]))
    return {trait: Prediction.merge(predictions, rows) for trait, predictions in parts.items()}


def _tune_ridge(
    x: np.ndarray, ratings: Ratings, groups: np.ndarray | None, seed: int
) -> tuple[float, float]:
    """The least held-out mean squared error of the plain mean, and the penalty that gives it."""
    rated = np.flatnonzero(ratings.totals())
    rows = np.random.default_rng(seed).permutation(rated)[:MAX_SCREENED_ITEMS]
    ratings = ratings[rows]
    fold = inner_folds(ratings, INNER_FOLDS, take(groups, rows), seed)
    centred = torch.from_numpy(x[rows] - x[rows].mean(0))
    target = (ratings.mean() - ratings.mean().mean())[:, None]
    penalties = RIDGE_PENALTIES * x.shape[1]
    errors, penalty = best_ridge(centred @ centred.T, target, fold, penalties)
    return errors.mean().item(), penalty


def _gaussian(expected: np.ndarray, variance: Any, training: Ratings, test: Ratings) -> Prediction:
    """`variance` is that of an item's mean about `expected`. Single ratings scatter further."""
    scatter = (training.numbers - training.mean()[training.item]).square().mean()
    mean = torch.from_numpy(expected)
    truth = Normal(mean, torch.full_like(mean, max(variance, TINY)))
    of_rating = Normal(mean[test.item], truth.variance[test.item] + scatter)
    probabilities = None
    if training.classes is not None:
        probabilities = grade_probabilities(truth, training.levels).numpy()
    return Prediction(
        probabilities=probabilities,
        expected=expected,
        sd=truth.variance.sqrt().numpy(),
        log_likelihood=summed_log_likelihood(test, of_rating).numpy(),
    )
