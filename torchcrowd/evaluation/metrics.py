"""Scores of a prediction against known answers, with bootstrap intervals.

Every metric takes item weights of shape [resamples, items], so that all resamples are scored at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Ratings, class_levels
from torchcrowd.evaluation.prediction import Prediction, median_grade, median_grades

RESAMPLES, FEWEST_RESAMPLES = 1000, 100
CELLS_IN_ALL, CELLS_AT_ONCE = 20_000_000, 2_000_000

Metric = Callable[[np.ndarray], np.ndarray]

BINS = 10
LEAST_PROBABILITY = 1e-12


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
        totals, labels, tied = ratings.totals().cpu().numpy(), None, None
        if ratings.classes is not None:
            votes, ordered = ratings.votes().cpu().numpy(), ratings.scale == "ordinal"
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
    rng, count, step = np.random.default_rng(seed), units.max() + 1, max(1, CELLS_AT_ONCE // len(units))
    draws: dict[str, list[np.ndarray]] = {name: [] for name in metrics}
    with np.errstate(divide="ignore", invalid="ignore"):
        for start in range(0, resamples, step):
            picks = rng.integers(count, size=(min(step, resamples - start), count))
            weights = np.stack([np.bincount(row, minlength=count) for row in picks]).astype(float)[:, units]
            for name, metric in metrics.items():
                draws[name].append(metric(weights))
        everything = np.ones((1, len(units)))
        return {name: _interval(metrics[name](everything)[0], np.concatenate(draws[name])) for name in metrics}


def format_score(score: dict[str, float]) -> str:
    """Such as `0.712 (0.65 to 0.77)`; blank for a score that is undefined."""
    if np.isnan(score["value"]):
        return ""
    return f"{score['value']:z.3f} ({score['low']:z.2f} to {score['high']:z.2f})"


def accuracy(weights: np.ndarray, truth: np.ndarray, said: np.ndarray) -> np.ndarray:
    return _mean(weights, truth == said)


def macro_f(weights: np.ndarray, truth: np.ndarray, said: np.ndarray) -> np.ndarray:
    """The mean F over the classes that occur or are predicted."""
    classes = int(max(truth.max(), said.max())) + 1
    both = _class_totals(weights, truth, classes) + _class_totals(weights, said, classes)
    right = _class_totals(weights * (truth == said), truth, classes)
    return np.nan_to_num(2 * right / both).sum(1) / (both > 0).sum(1)


def hand_till_auc(weights: np.ndarray, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The mean, over ordered pairs of classes present, of the chance that one outranks the other. Ties count half."""
    classes = probabilities.shape[1]
    totals = _class_totals(weights, truth, classes)
    summed = np.zeros(len(weights))
    for own in np.unique(truth):
        members = np.flatnonzero(truth == own)
        members = members[np.argsort(probabilities[members, own])]
        below = np.pad(weights[:, members].cumsum(1), ((0, 0), (1, 0))) / totals[:, [own]]
        scores = probabilities[:, own]
        left, right = scores[members].searchsorted(scores, "left"), scores[members].searchsorted(scores, "right")
        outranked = 1 - (below[:, left] + below[:, right]) / 2
        by_class = _class_totals(weights * outranked, truth, classes) / totals
        summed += np.nansum(np.delete(by_class, own, axis=1), axis=1)
    present = (totals > 0).sum(1)
    return summed / (present * (present - 1))


def quadratic_kappa(weights: np.ndarray, truth: np.ndarray, said: np.ndarray) -> np.ndarray:
    by_chance = _mean(weights, truth**2) + _mean(weights, said**2) - 2 * _mean(weights, truth) * _mean(weights, said)
    return 1 - _mean(weights, (truth - said) ** 2) / by_chance


def rmse(weights: np.ndarray, truth: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.sqrt(_mean(weights, (truth - expected) ** 2))


def correlation(weights: np.ndarray, truth: np.ndarray, expected: np.ndarray) -> np.ndarray:
    a, b = (values - _mean(weights, values)[:, None] for values in (truth, expected))
    return (weights * a * b).sum(1) / np.sqrt((weights * a * a).sum(1) * (weights * b * b).sum(1))


def _metrics(
    prediction: Prediction, reference: Reference, known: np.ndarray, rating_counts: np.ndarray | None, median: bool
) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    if reference.labels is not None and prediction.probabilities is not None:
        item, truth, credit = reference.answers()
        chances, said = prediction.probabilities[known][item], prediction.labels(median)[known][item]

        def shared(weights: np.ndarray) -> np.ndarray:
            return weights if len(item) == weights.shape[1] else weights[:, item] * credit

        metrics["accuracy"] = lambda weights: accuracy(shared(weights), truth, said)
        metrics["macro_f"] = lambda weights: macro_f(shared(weights), truth, said)
        metrics["auc"] = lambda weights: hand_till_auc(shared(weights), truth, chances)
        if reference.numbers is not None:
            metrics["weighted_kappa"] = lambda weights: quadratic_kappa(shared(weights), truth, said)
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


def reliability_table(probabilities: np.ndarray, truth: np.ndarray, said: np.ndarray | None = None) -> pd.DataFrame:
    """By tenth of confidence: the number of `items`, their mean `confidence`, and their `accuracy`.

    `said` [items] holds the labels given, by default the likeliest classes.
    """
    said = probabilities.argmax(1) if said is None else said
    answers = pd.DataFrame({"confidence": probabilities[np.arange(len(said)), said], "accuracy": said == truth})
    bins = answers.groupby(np.minimum(answers["confidence"] * BINS, BINS - 1).astype(int).to_numpy())
    return bins.mean().assign(items=bins.size())[["items", "confidence", "accuracy"]]


def calibration_scores(
    probabilities: np.ndarray, truth: np.ndarray, said: np.ndarray | None = None
) -> dict[str, float]:
    """Log loss and expected calibration error of `probabilities` [items, classes], given class positions [items]."""
    table = reliability_table(probabilities, truth, said)
    of_truth = probabilities[np.arange(len(truth)), truth]
    return {
        "log_loss": float(-np.log(of_truth.clip(LEAST_PROBABILITY)).mean()),
        "calibration_error": float(np.average((table["confidence"] - table["accuracy"]).abs(), weights=table["items"])),
    }
