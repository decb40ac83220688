"""Scores of a prediction against known answers, with 95% intervals, and the human ceiling.

Every metric takes item weights of shape [samples, items], so that all the samples of the
delete-a-group jackknife are scored at once. With G groups, the variance is (G - 1) / G times the
summed squared deviations of the scores that leave one group out, and the quantile is Student's with
G - 1 degrees of freedom. Unlike bootstrap percentiles, this holds its level with a handful of
groups, and with groups of unequal size.

Wilson's form keeps an interval within its metric's range. It is NaN if the score hangs on one
group. Except for shares, it is also NaN if the items are few or no group changes the score.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, eye_array
from scipy.special import stdtrit

from torchcrowd.data.ratings import Ratings, class_levels
from torchcrowd.evaluation.prediction import Prediction, median_grade, median_grades
from torchcrowd.raters.base import may_be_undefined
from torchcrowd.raters.dependence import find_retests
from torchcrowd.raters.skill import wilson

MAX_BLOCKS, MIN_BLOCKS = 500, 100
CELLS_IN_ALL = 2_000_000  # blocks x rows x classes, which bounds the time
CELLS_AT_ONCE = 2_000_000  # blocks x rows, which bounds the memory
MIN_ITEMS = 5
ROUNDING = 1e-12
SIDES = np.array([-1, 1])
CONFIDENCE_BINS = 10
MIN_PROBABILITY = 1e-12
MAX_DIGITS = 9
# For the human ceiling.
MAX_RATINGS = 20_000  # a random sample of this many stands for more
MAX_CELLS = 2_000_000  # ratings x classes

PLAIN_ANSWERS = {"nominal": "vote", "ordinal": "median and mean", "continuous": "mean"}
SHARES = ("accuracy", "macro_f", "auc", "coverage")
UNBOUNDED = (-math.inf, math.inf)
RANGES = dict.fromkeys(SHARES, (0.0, 1.0)) | {
    "correlation": (-1.0, 1.0),
    "weighted_kappa": (-1.0, 1.0),
    "rmse": (0.0, math.inf),
    "log_likelihood": UNBOUNDED,  # a density may pass 1
}

Metric = Callable[[np.ndarray], np.ndarray]  # from weights [samples, rows] to scores [samples]
Score = dict[str, float]  # `value`, `low` and `high`
Scores = dict[str, Score]


@dataclass(frozen=True)
class Jackknife:
    """`samples` holds, by metric, the score of all the `items`, then without each block of groups.

    `balanced_items` is the effective sample size of a mean over classes, which a rare class lowers.
    `ranges` holds each metric's lowest and highest possible value on this scale.
    """

    samples: dict[str, np.ndarray]
    items: int
    balanced_items: float = math.nan
    ranges: dict[str, tuple] = field(default_factory=RANGES.copy)

    @may_be_undefined
    def scores(self) -> Scores:
        return {name: _score(self.samples[name][0], self._interval(name)) for name in self.samples}

    @may_be_undefined
    def minus(self, other: Self) -> Scores:
        """Paired differences from another prediction of the same items, on the metrics of both."""
        differences = {}
        for name, samples in self.samples.items():
            if name not in other.samples:
                continue
            widest = np.ptp(self.ranges[name])
            size = np.abs(samples).max() if math.isinf(widest) else widest
            gaps = samples - other.samples[name]
            margin = _margin(gaps, size) if self.items >= MIN_ITEMS else math.nan
            differences[name] = _score(gaps[0], (gaps[0] + SIDES * margin).clip(-widest, widest))
        return differences

    def _interval(self, metric: str) -> np.ndarray:
        samples = self.samples[metric]
        lowest, highest = self.ranges.get(metric, UNBOUNDED)
        if metric in SHARES and np.ptp(samples[1:]) <= ROUNDING:  # such as a perfect score
            trials = self.balanced_items if metric in ("macro_f", "auc") else self.items
            return wilson(samples[0], trials / _quantile(samples) ** 2)
        if metric not in SHARES and self.items < MIN_ITEMS:
            return np.full(2, np.nan)
        if metric == "rmse":
            return np.sqrt(_bounded(samples**2, math.inf)).clip(max=highest)
        if math.isinf(highest):
            return samples[0] + SIDES * _margin(samples, np.abs(samples).max())
        return highest - _bounded(highest - samples, highest - lowest)[::-1]


def _score(value: float, interval: np.ndarray) -> Score:
    low, high = interval
    return {"value": float(value), "low": float(min(low, value)), "high": float(max(high, value))}


def _quantile(samples: np.ndarray) -> float:
    return stdtrit(len(samples) - 2, 0.975)


def _margin(samples: np.ndarray, size: float) -> float:
    """Student's half-width. NaN if the samples differ only as numbers of this `size` round."""
    if np.ptp(samples[1:]) <= ROUNDING * size:
        return math.nan
    return _quantile(samples) * np.sqrt((len(samples) - 2) * samples[1:].var())


def _bounded(samples: np.ndarray, limit: float) -> np.ndarray:
    """Wilson's interval with the jackknife's variance, for a score from 0 to `limit`."""
    value = samples[0]
    margin = _margin(samples, value if math.isinf(limit) else limit)
    spread = value * (1 - value / limit) or np.nan
    return wilson(value, spread / margin**2, limit)


@dataclass(frozen=True)
class Reference:
    """What predictions are scored against: a class position and a number per item, or NaN.

    A nominal scale has no `numbers`, and a continuous one no `labels`. `tied` [items, classes]
    marks the answers that share an item's credit, of which `labels` holds one.
    `span` is the distance between the lowest and highest possible grade.
    """

    name: str
    labels: np.ndarray | None
    numbers: np.ndarray | None
    tied: np.ndarray | None = None
    span: float = np.inf

    @classmethod
    def of_gold(cls, answers: Any, ratings: Ratings, anchors: Any = None) -> Self:
        """Both are [items], as `read_answers` gives them. An anchored item is not scored."""
        answers = np.asarray(answers, dtype=np.float64)
        if anchors is not None:
            answers = np.where(np.isnan(anchors), answers, np.nan)
        if ratings.classes is None:
            return cls("gold", None, answers)
        votes = answers[:, None] == np.arange(ratings.class_count)
        numbers = None
        if ratings.scale == "ordinal":
            numbers = pd.Series(class_levels(ratings.classes)).reindex(answers).to_numpy()
        return cls.of_votes("gold", votes, numbers, ratings.classes)

    @classmethod
    def of_raters(cls, ratings: Ratings) -> Self:
        """The plain vote of classes or median of grades, and the plain mean: no model's work."""
        votes = None if ratings.classes is None else ratings.votes().cpu().numpy()
        mean = None if ratings.scale == "nominal" else ratings.mean().cpu().numpy()
        name = "the labels"
        if ratings.totals().max() > 1:
            name = f"the raters' plain {PLAIN_ANSWERS[ratings.scale]}"
        return cls.of_votes(name, votes, mean, ratings.classes)

    @classmethod
    def of_votes(
        cls, name: str, votes: np.ndarray | None, mean: np.ndarray | None, classes: Any
    ) -> Self:
        """`votes` is [items, classes] and `mean` [items]. Grades have both."""
        if votes is None:
            return cls(name, None, mean)
        if mean is None:
            tied, best = votes == votes.max(1, keepdims=True), votes.argmax(1)
        else:
            tied, best = median_grades(votes), median_grade(votes)
        labels = np.where(votes.any(1), best, np.nan)
        return cls(name, labels, mean, tied, np.ptp(class_levels(classes)))

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            labels=take(self.labels, rows),
            numbers=take(self.numbers, rows),
            tied=take(self.tied, rows),
        )

    def answers(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each right answer: its item's place among the `known`, its class, and its credit."""
        item, truth = np.asarray(self.tied)[self.known].nonzero()
        return item, truth, 1 / np.bincount(item)[item]

    @property
    def known(self) -> np.ndarray:
        return ~pd.isna(self.numbers if self.labels is None else self.labels)


def score_prediction(prediction: Prediction, reference: Reference, **options: Any) -> Scores:
    """Each metric that suits the scale, as `value` with a 95% interval from `low` to `high`.

    The `options` are those of `jackknife_prediction`.
    """
    return jackknife_prediction(prediction, reference, **options).scores()


def jackknife_prediction(
    prediction: Prediction,
    reference: Reference,
    *,
    rating_counts: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    weight: np.ndarray | None = None,
    skip: Collection[str] = (),
) -> Jackknife:
    """Each metric that suits the scale, without each group in turn; or, of one group, each item.

    Items without an answer are left out. With `rating_counts`, the prediction's log likelihood per
    rating is scored too. `rating_counts`, `groups` and `weight` are [items]. `skip` names metrics
    to leave out.
    """
    known = reference.known
    if not known.any():
        return Jackknife({}, 0)
    metrics = _metrics(prediction[known], reference[known], take(rating_counts, known))
    metrics = {name: metric for name, metric in metrics.items() if name not in skip}
    weight = np.ones(known.sum()) if weight is None else weight[known]
    classes = 1 if prediction.probabilities is None else prediction.probabilities.shape[1]
    samples = _leave_out_blocks(metrics, take(groups, known), weight, classes)
    items = math.ceil(weight.sum())
    if reference.labels is None:
        return Jackknife(samples, items)
    sizes = np.bincount(pd.factorize(reference.labels[known])[0], weight)
    ranges = RANGES | {"log_likelihood": (-np.inf, 0.0), "rmse": (0.0, reference.span)}
    return Jackknife(samples, items, len(sizes) ** 2 / (1 / sizes).sum(), ranges)


def mean_scores(columns: pd.DataFrame, groups: np.ndarray | None) -> Scores:
    """Each column's mean, with a 95% interval over the rows' `groups`. A `p_` is a probability."""
    metrics: Any = {name: partial(_mean, values=columns[name].to_numpy()) for name in columns}
    samples = _leave_out_blocks(metrics, groups, np.ones(len(columns)))
    ranges: Any = dict.fromkeys(columns.filter(regex="^p_"), (0.0, 1.0))
    return Jackknife(samples, len(columns), ranges=ranges).scores()


def take(values: np.ndarray | None, rows: Any) -> Any:
    return None if values is None else values[rows]


@may_be_undefined
def _leave_out_blocks(
    metrics: dict[str, Metric], names: Any, weight: np.ndarray, classes: int = 1
) -> dict[str, np.ndarray]:
    """`names` has each row's group, if any. Very many are dealt at random into fewer blocks."""
    is_grouped = names is not None and len(set(names)) > 1
    group = pd.factorize(names)[0] if is_grouped else np.arange(len(weight))
    groups = group.max() + 1
    affordable = CELLS_IN_ALL // (len(group) * classes)
    blocks = min(groups, MAX_BLOCKS, max(affordable, MIN_BLOCKS))
    block = (np.random.default_rng(0).permutation(groups) % blocks)[group]
    parts = []
    for left_out in np.array_split(np.arange(-1, blocks), blocks * len(group) // CELLS_AT_ONCE + 1):
        weights = (block != left_out[:, None]) * weight
        parts.append([metric(weights) for metric in metrics.values()])
    return dict(zip(metrics, np.hstack(parts), strict=True))


def format_score(score: Score, *, signed: bool = False) -> str:
    """Such as `0.712 (0.65 to 0.77)`, or `+0.021 (-0.002 to +0.044)`, less what is undefined.

    A narrow interval gets as many decimals as tell its ends apart.
    """
    if np.isnan(score["value"]):
        return ""
    sign = "+" if signed else ""
    for digits in range(3 if signed else 2, MAX_DIGITS + 1):
        low, high = (f"{score[end]:{sign}z.{digits}f}" for end in ("low", "high"))
        if low != high:
            return f"{score['value']:{sign}z.{max(digits, 3)}f} ({low} to {high})"
    return f"{score['value']:{sign}z.3f}"


def reliability_table(
    probabilities: np.ndarray,
    truth: np.ndarray,
    predicted: np.ndarray,
    credit: np.ndarray | None = None,
) -> pd.DataFrame:
    """By tenth of confidence: the number of `items`, their mean `confidence`, and their `accuracy`.

    `predicted` [items] holds the labels given. `credit` is as in `Reference.answers`.
    """
    confidence = probabilities[np.arange(len(predicted)), predicted]
    tenth = np.minimum(confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int)
    rows = pd.DataFrame({"items": 1.0, "confidence": confidence, "accuracy": predicted == truth})
    sums = rows.mul(1.0 if credit is None else credit, axis=0).groupby(tenth).sum()
    return sums.div(sums["items"], axis=0).assign(items=sums["items"].round().astype(int))


def calibration_scores(
    probabilities: np.ndarray, truth: np.ndarray, predicted: np.ndarray | None = None
) -> dict[str, float]:
    """Log loss and expected calibration error, given the true class positions [items]."""
    predicted = probabilities.argmax(1) if predicted is None else predicted
    table = reliability_table(probabilities, truth, predicted)
    of_truth = probabilities[np.arange(len(truth)), truth]
    gaps = (table["confidence"] - table["accuracy"]).abs()
    return {
        "log_loss": -np.log(of_truth.clip(MIN_PROBABILITY)).mean(),
        "calibration_error": np.average(gaps, weights=table["items"]),
    }


def accuracy(weights: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return _mean(weights, truth == predicted)


def macro_f(weights: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The mean F over the classes that occur or are predicted."""
    classes = int(max(truth.max(), predicted.max())) + 1
    both = _class_totals(weights, truth, classes) + _class_totals(weights, predicted, classes)
    right = _class_totals(weights * (truth == predicted), truth, classes)
    return np.nan_to_num(2 * right / both).sum(1) / (both > 0).sum(1)


def hand_till_auc(weights: np.ndarray, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The mean, over ordered pairs of classes present, of how often one outranks the other.

    Ties count half.
    """
    classes = probabilities.shape[1]
    totals = _class_totals(weights, truth, classes)
    summed = np.zeros(len(weights))
    for label in np.unique(truth):
        members = np.flatnonzero(truth == label)
        members = members[np.argsort(probabilities[members, label])]
        below = np.pad(weights[:, members].cumsum(1), ((0, 0), (1, 0))) / totals[:, [label]]
        scores = probabilities[:, label]
        left = scores[members].searchsorted(scores, "left")
        right = scores[members].searchsorted(scores, "right")
        outranked = 1 - (below[:, left] + below[:, right]) / 2
        by_class = _class_totals(weights * outranked, truth, classes) / totals
        summed += np.nansum(np.delete(by_class, label, axis=1), axis=1)
    present = (totals > 0).sum(1)
    return summed / (present * (present - 1))


def quadratic_kappa(weights: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    squares = _mean(weights, truth**2) + _mean(weights, predicted**2)
    by_chance = squares - 2 * _mean(weights, truth) * _mean(weights, predicted)
    return 1 - _mean(weights, (truth - predicted) ** 2) / by_chance


def rmse(weights: np.ndarray, truth: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.sqrt(_mean(weights, (truth - expected) ** 2))


def correlation(weights: np.ndarray, truth: np.ndarray, expected: np.ndarray) -> np.ndarray:
    a, b = truth - truth.mean(), expected - expected.mean()
    means = weights @ np.c_[a, b, a * a, b * b, a * b] / weights.sum(1)[:, None]
    mean_a, mean_b, square_a, square_b, product = means.T
    variance_a, variance_b = square_a - mean_a**2, square_b - mean_b**2
    varies = (variance_a > ROUNDING * square_a) & (variance_b > ROUNDING * square_b)
    pearson = (product - mean_a * mean_b) / np.sqrt(variance_a * variance_b)
    return np.where(varies, pearson.clip(-1, 1), np.nan)


def _metrics(
    prediction: Prediction, reference: Reference, counts: np.ndarray | None
) -> dict[str, Metric]:
    """For items that all have an answer. `counts` [items] is the number of their ratings."""
    metrics: dict[str, Metric] = {}
    numbers, expected = reference.numbers, prediction.expected
    if reference.labels is not None and prediction.probabilities is not None:
        item, truth, credit = reference.answers()
        predicted = prediction.labels()[item]

        def of_answers(metric: Callable, forecast: np.ndarray) -> Metric:
            return lambda weights: metric(weights[:, item] * credit, truth, forecast)

        metrics["accuracy"] = of_answers(accuracy, predicted)
        metrics["macro_f"] = of_answers(macro_f, predicted)
        metrics["auc"] = of_answers(hand_till_auc, prediction.probabilities[item])
        if numbers is not None:
            metrics["weighted_kappa"] = of_answers(quadratic_kappa, predicted)
    if numbers is not None and expected is not None:
        metrics["rmse"] = lambda weights: rmse(weights, numbers, expected)
        metrics["correlation"] = lambda weights: correlation(weights, numbers, expected)
        if prediction.low is not None and np.isfinite(prediction.low).all():
            covered = np.isclose(numbers.clip(prediction.low, prediction.high), numbers)
            metrics["coverage"] = partial(_mean, values=covered)
    summed = prediction.log_likelihood
    if counts is not None and summed is not None:
        metrics["log_likelihood"] = lambda weights: (weights @ summed) / (weights @ counts)
    return metrics


def _mean(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return weights @ values / weights.sum(1)


def _class_totals(weights: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """[samples, classes]: the summed weights of each class."""
    return weights @ eye_array(classes, format="csr")[labels]


def beside_one_rater(
    prediction: Prediction,
    ratings: Ratings,
    gold: Reference | None = None,
    groups: np.ndarray | None = None,
) -> tuple[Jackknife, Jackknife] | None:
    """The human ceiling: the scores of single ratings, and of the model in their place, or None.

    Each rating is scored against `gold`, or else against the other raters of its item: a rater's
    own retests would flatter them. Every item weighs the same, however many ratings it has.
    """
    item, _, value, count = ratings.arrays()
    totals = ratings.totals().numpy()
    origin = find_retests(ratings).origin
    # One vote of a count is one rater's.
    given = np.minimum(count, 1)
    others = totals[item] - np.bincount(origin, given)[origin]
    rows = np.flatnonzero(others >= 1 if gold is None else gold.known[item])
    # A single column of labels may be a consensus, not a rater.
    if len(rows) < 2 or (ratings.anonymous and totals.max() <= 1):
        return None
    most = min(MAX_RATINGS, MAX_CELLS // max(ratings.class_count, 1))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:most])
    scored = item[rows]

    # Each rating as a prediction, and the plain vote and mean of its item without that rater.
    certain = votes = number = mean = None
    if ratings.classes is not None:
        said = eye_array(ratings.class_count, format="csr")[value]
        certain = said[rows].toarray()
        by_rater = csr_array((given, (origin, value)), said.shape)
        votes = ratings.votes().numpy()[scored] - by_rater[origin[rows]].toarray()
    if ratings.scale != "nominal":
        numbers = ratings.numbers.numpy()
        number = numbers[rows]
        sums = np.bincount(item, count * numbers)[scored]
        mean = (sums - np.bincount(origin, given * numbers)[origin[rows]]) / others[rows].clip(1)
    if gold is None:
        reference = Reference.of_votes("the other raters", votes, mean, ratings.classes)
    else:
        reference = gold[scored]

    units = scored if groups is None or len(set(groups[scored])) < 2 else groups[scored]
    weight = count[rows] / totals[scored]
    rater, model = (
        jackknife_prediction(
            forecast, reference, groups=units, weight=weight, skip=["auc", "coverage"]
        )
        for forecast in (Prediction(probabilities=certain, expected=number), prediction[scored])
    )
    return rater, model
