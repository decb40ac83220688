"""Scores of a prediction against known answers, with bootstrap intervals, and its calibration.

Every metric takes item weights of shape [resamples, items], so that all resamples are scored at once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Ratings, class_levels
from torchcrowd.evaluation.prediction import Prediction, median_grade, median_grades

RESAMPLES = 1000
FEWEST_RESAMPLES = 100
CELLS_IN_ALL = 20_000_000  # resamples x items x classes, which bounds the time
CELLS_AT_ONCE = 2_000_000  # resamples x items, which bounds the memory
CONFIDENCE_BINS = 10
LEAST_PROBABILITY = 1e-12

Metric = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Reference:
    """What predictions are scored against: a class position and a number per item, NaN where unknown.

    A nominal scale has no `numbers`, and a continuous one no `labels`. Where raters tie, `tied` [items, classes]
    marks the answers that share an item's credit, of which `labels` holds one.
    """

    name: str
    labels: np.ndarray | None
    numbers: np.ndarray | None
    tied: np.ndarray | None = None

    @classmethod
    def of_gold(cls, answers: Any, ratings: Ratings) -> Self:
        """`answers` is [items], as `data.labels.read_answers` gives them."""
        answers = np.asarray(answers, dtype=np.float64)
        if ratings.classes is None:
            return cls("gold", None, answers)
        levels = np.append(class_levels(ratings.classes), np.nan)
        numbers = levels[np.nan_to_num(answers, nan=-1).astype(int)] if ratings.scale == "ordinal" else None
        return cls("gold", answers, numbers)

    @classmethod
    def of_raters(cls, ratings: Ratings) -> Self:
        """The plain vote of classes or median of grades, and the plain mean, which owe nothing to any model."""
        totals = ratings.totals().cpu().numpy()
        labels = tied = None
        if ratings.classes is not None:
            votes = ratings.votes().cpu().numpy()
            ordered = ratings.scale == "ordinal"
            tied = median_grades(votes) if ordered else votes == votes.max(1, keepdims=True)
            labels = np.where(totals > 0, median_grade(votes) if ordered else votes.argmax(1), np.nan)
        numbers = None if ratings.scale == "nominal" else ratings.mean().cpu().numpy()
        plain = {"nominal": "vote", "ordinal": "median and mean", "continuous": "mean"}[ratings.scale]
        return cls("the labels" if totals.max() <= 1 else f"the raters' plain {plain}", labels, numbers, tied)

    def answers(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each right answer: its item's position among the `known`, its class, and its share of the credit."""
        if self.tied is None:
            truth = np.asarray(self.labels)[self.known].astype(int)
            return np.arange(len(truth)), truth, np.ones(len(truth))
        item, truth = self.tied[self.known].nonzero()
        return item, truth, 1 / np.bincount(item)[item]

    @property
    def known(self) -> np.ndarray:
        return ~np.isnan(self.numbers if self.labels is None else self.labels)  # type: ignore[arg-type]

    def only(self, kept: np.ndarray) -> Self:
        """The same answers, unknown outside the mask `kept`."""
        labels, numbers = (None if v is None else np.where(kept, v, np.nan) for v in (self.labels, self.numbers))
        return replace(self, labels=labels, numbers=numbers)


def score_prediction(
    prediction: Prediction,
    reference: Reference,
    *,
    rating_counts: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    seed: int = 0,
    median: bool = True,
) -> dict[str, dict[str, float]]:
    """Each metric that suits the scale, as `value` with a 95% interval from `low` to `high`.

    Items without an answer are left out. Whole groups are resampled. With `rating_counts` ([items]), the
    prediction's log likelihood per rating is scored too. `median` is as in `Prediction.labels`.
    """
    known = reference.known
    if not known.any():
        return {}
    metrics = _metrics(prediction, reference, known, rating_counts, median)
    units = np.arange(known.sum()) if groups is None else pd.factorize(groups[known])[0]
    width = len(units) * (1 if prediction.probabilities is None else prediction.probabilities.shape[1])
    resamples = int(np.clip(CELLS_IN_ALL // width, FEWEST_RESAMPLES, RESAMPLES))
    draws: dict[str, list[np.ndarray]] = {name: [] for name in metrics}
    with np.errstate(divide="ignore", invalid="ignore"):
        for weights in _bootstrap_weights(units, resamples, seed):
            for name, metric in metrics.items():
                draws[name].append(metric(weights))
        everything = np.ones((1, len(units)))
        return {name: _interval(metrics[name](everything)[0], np.concatenate(draws[name])) for name in metrics}


def format_score(score: dict[str, float]) -> str:
    """Such as `0.712 (0.65 to 0.77)`; blank for a score that is undefined."""
    if np.isnan(score["value"]):
        return ""
    return f"{score['value']:z.3f} ({score['low']:z.2f} to {score['high']:z.2f})"


def reliability_table(
    probabilities: np.ndarray, truth: np.ndarray, predicted: np.ndarray | None = None
) -> pd.DataFrame:
    """By tenth of confidence: the number of `items`, their mean `confidence`, and their `accuracy`.

    `predicted` [items] holds the labels given, by default the likeliest classes.
    """
    predicted = probabilities.argmax(1) if predicted is None else predicted
    confidence = probabilities[np.arange(len(predicted)), predicted]
    tenth = np.minimum(confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int)
    bins = pd.DataFrame({"confidence": confidence, "accuracy": predicted == truth}).groupby(tenth)
    return bins.mean().assign(items=bins.size())[["items", "confidence", "accuracy"]]


def calibration_scores(
    probabilities: np.ndarray, truth: np.ndarray, predicted: np.ndarray | None = None
) -> dict[str, float]:
    """Log loss and expected calibration error of `probabilities` [items, classes], given class positions [items]."""
    table = reliability_table(probabilities, truth, predicted)
    of_truth = probabilities[np.arange(len(truth)), truth]
    log_loss = -np.log(of_truth.clip(LEAST_PROBABILITY)).mean()
    gaps = (table["confidence"] - table["accuracy"]).abs()
    return {"log_loss": float(log_loss), "calibration_error": float(np.average(gaps, weights=table["items"]))}


def accuracy(weights: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return _mean(weights, truth == predicted)


def macro_f(weights: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The mean F over the classes that occur or are predicted."""
    classes = int(max(truth.max(), predicted.max())) + 1
    both = _class_totals(weights, truth, classes) + _class_totals(weights, predicted, classes)
    right = _class_totals(weights * (truth == predicted), truth, classes)
    return np.nan_to_num(2 * right / both).sum(1) / (both > 0).sum(1)


def hand_till_auc(weights: np.ndarray, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The mean, over ordered pairs of classes present, of how often one outranks the other. Ties count half."""
    classes = probabilities.shape[1]
    totals = _class_totals(weights, truth, classes)
    summed = np.zeros(len(weights))
    for own in np.unique(truth):
        members = np.flatnonzero(truth == own)
        members = members[np.argsort(probabilities[members, own])]
        below = np.pad(weights[:, members].cumsum(1), ((0, 0), (1, 0))) / totals[:, [own]]
        scores = probabilities[:, own]
        left = scores[members].searchsorted(scores, "left")
        right = scores[members].searchsorted(scores, "right")
        outranked = 1 - (below[:, left] + below[:, right]) / 2
        by_class = _class_totals(weights * outranked, truth, classes) / totals
        summed += np.nansum(np.delete(by_class, own, axis=1), axis=1)
    present = (totals > 0).sum(1)
    return summed / (present * (present - 1))


def quadratic_kappa(weights: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    squares = _mean(weights, truth**2) + _mean(weights, predicted**2)
    by_chance = squares - 2 * _mean(weights, truth) * _mean(weights, predicted)
    return 1 - _mean(weights, (truth - predicted) ** 2) / by_chance


def rmse(weights: np.ndarray, truth: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.sqrt(_mean(weights, (truth - expected) ** 2))


def correlation(weights: np.ndarray, truth: np.ndarray, expected: np.ndarray) -> np.ndarray:
    a, b = (values - _mean(weights, values)[:, None] for values in (truth, expected))
    return (weights * a * b).sum(1) / np.sqrt((weights * a * a).sum(1) * (weights * b * b).sum(1))


def _bootstrap_weights(units: np.ndarray, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Batches of [resamples, items]: how often each item's unit was drawn."""
    rng = np.random.default_rng(seed)
    count = units.max() + 1
    step = max(1, CELLS_AT_ONCE // len(units))
    for start in range(0, resamples, step):
        picks = rng.integers(count, size=(min(step, resamples - start), count))
        yield np.stack([np.bincount(row, minlength=count) for row in picks]).astype(float)[:, units]


def _metrics(
    prediction: Prediction, reference: Reference, known: np.ndarray, rating_counts: np.ndarray | None, median: bool
) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    if reference.labels is not None and prediction.probabilities is not None:
        item, truth, credit = reference.answers()
        probabilities = prediction.probabilities[known][item]
        predicted = prediction.labels(median)[known][item]

        def shared(weights: np.ndarray) -> np.ndarray:
            return weights if len(item) == weights.shape[1] else weights[:, item] * credit

        metrics["accuracy"] = lambda weights: accuracy(shared(weights), truth, predicted)
        metrics["macro_f"] = lambda weights: macro_f(shared(weights), truth, predicted)
        metrics["auc"] = lambda weights: hand_till_auc(shared(weights), truth, probabilities)
        if reference.numbers is not None:
            metrics["weighted_kappa"] = lambda weights: quadratic_kappa(shared(weights), truth, predicted)
    if reference.numbers is not None and prediction.expected is not None:
        numbers, expected = reference.numbers[known], prediction.expected[known]
        metrics["rmse"] = lambda weights: rmse(weights, numbers, expected)
        metrics["correlation"] = lambda weights: correlation(weights, numbers, expected)
    if rating_counts is not None and prediction.log_likelihood is not None:
        summed, counts = prediction.log_likelihood[known], rating_counts[known]
        metrics["log_likelihood"] = lambda weights: (weights @ summed) / (weights @ counts)
    return metrics


def _mean(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return weights @ values / weights.sum(1)


def _class_totals(weights: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    return np.stack([np.bincount(labels, row, classes) for row in weights])


def _interval(value: float, draws: np.ndarray) -> dict[str, float]:
    finite = draws[np.isfinite(draws)]
    low, high = np.percentile(finite, [2.5, 97.5]) if len(finite) else (np.nan, np.nan)
    return {"value": float(value), "low": float(low), "high": float(high)}
