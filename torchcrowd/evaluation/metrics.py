"""Scores of a prediction against known answers, with intervals, and its calibration.

Every metric takes item weights of shape [samples, items], so that all of the jackknife's samples
are scored at once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import stdtrit

from torchcrowd.data.ratings import Ratings, class_levels
from torchcrowd.evaluation.prediction import Prediction, median_grade, median_grades
from torchcrowd.raters.dependence import find_retests

MAX_BLOCKS, MIN_BLOCKS = 500, 100
CELLS_IN_ALL = 2_000_000  # blocks x rows x classes, which bounds the time
CELLS_AT_ONCE = 2_000_000  # blocks x rows, which bounds the memory
MIN_ITEMS = 5
ROUNDING = 1e-12
SIDES = np.array([-1, 1])

SHARES = ("accuracy", "macro_f", "auc")
RANGES = dict.fromkeys(SHARES, (0.0, 1.0)) | {
    "correlation": (-1.0, 1.0),
    "weighted_kappa": (-1.0, 1.0),
    "rmse": (0.0, math.inf),
    "log_likelihood": (-math.inf, math.inf),  # a density may pass 1
}

Metric = Callable[[np.ndarray], np.ndarray]  # from weights [samples, rows] to scores [samples]
Score = dict[str, float]  # `value`, `low` and `high`
Scores = dict[str, Score]


@dataclass(frozen=True)
class Jackknife:
    """By metric, [1 + blocks]: the score of all the `items`, then its value without each block of
    groups.

    `balanced_items` is the effective sample size of a mean over classes, which a rare class lowers.
    `ranges` holds each metric's lowest and highest possible value on this scale.
    """

    samples: dict[str, np.ndarray]
    items: int
    balanced_items: float = math.nan
    ranges: dict[str, tuple] = field(default_factory=RANGES.copy)

    @classmethod
    def of(
        cls,
        metrics: dict[str, Metric],
        group: np.ndarray,
        weight: np.ndarray,
        *,
        classes: int = 1,
        seed: int = 0,
    ) -> "Jackknife":
        """`group` numbers each row's group from 0. Very many groups are dealt at random into fewer
        blocks.
        """
        groups = group.max() + 1
        blocks = min(
            groups, int(np.clip(CELLS_IN_ALL // (len(group) * classes), MIN_BLOCKS, MAX_BLOCKS))
        )
        block = (np.random.default_rng(seed).permutation(groups) % blocks)[group]
        left_out = np.arange(-1, blocks)
        step = max(1, CELLS_AT_ONCE // len(group))
        batches: dict[str, list[np.ndarray]] = {name: [] for name in metrics}
        with np.errstate(divide="ignore", invalid="ignore"):
            for start in range(0, len(left_out), step):
                weights = (block != left_out[start : start + step, None]) * weight
                for name, metric in metrics.items():
                    batches[name].append(metric(weights))
        return cls(
            {name: np.concatenate(found) for name, found in batches.items()},
            math.ceil(weight.sum()),
        )

    def without(self, *metrics: str) -> "Jackknife":
        kept = {name: found for name, found in self.samples.items() if name not in metrics}
        return replace(self, samples=kept)

    def scores(self) -> Scores:
        with np.errstate(divide="ignore", invalid="ignore"):
            return {key: _score(own[0], self._interval(key)) for key, own in self.samples.items()}

    def minus(self, other: "Jackknife") -> Scores:
        """Paired differences from another prediction of the same items, on the metrics that both
        have.
        """
        differences = {}
        for name, own in self.samples.items():
            if name not in other.samples:
                continue
            widest = np.ptp(self.ranges[name])
            size = np.abs(own).max() if math.isinf(widest) else widest
            with np.errstate(invalid="ignore"):
                gaps = own - other.samples[name]
                margin = _margin(gaps, size) if self.items >= MIN_ITEMS else math.nan
            differences[name] = _score(gaps[0], (gaps[0] + SIDES * margin).clip(-widest, widest))
        return differences

    def _interval(self, metric: str) -> np.ndarray:
        samples = self.samples[metric]
        lowest, highest = self.ranges[metric]
        if metric in SHARES and np.ptp(samples[1:]) <= ROUNDING:  # such as a perfect score
            trials = self.items if metric == "accuracy" else self.balanced_items
            return _wilson(samples[0], _quantile(samples) ** 2 / trials, 1)
        if metric not in SHARES and self.items < MIN_ITEMS:
            return np.full(2, np.nan)
        if metric == "rmse":
            return np.sqrt(_bounded(samples**2, math.inf)).clip(max=highest)
        if math.isinf(highest):
            return samples[0] + SIDES * _margin(samples, np.abs(samples).max())
        return highest - _bounded(highest - samples, highest - lowest)[::-1]


def _score(value: float, interval: np.ndarray) -> Score:
    low, high = interval
    return {
        "value": float(value),
        "low": float(np.minimum(low, value)),
        "high": float(np.maximum(high, value)),
    }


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
    return _wilson(value, margin**2 / (value * (1 - value / limit)), limit)


def _wilson(value: float, pull: float, limit: float) -> np.ndarray:
    """The two roots of (x - value)² = pull x (1 - x / limit). `limit` may be infinite."""
    half_width = np.sqrt(pull * value * (1 - value / limit) + pull**2 / 4)
    return ((value + pull / 2 + SIDES * half_width) / (1 + pull / limit)).clip(0, limit)


CONFIDENCE_BINS = 10
MIN_PROBABILITY = 1e-12
MAX_DIGITS = 9


@dataclass(frozen=True)
class Reference:
    """What predictions are scored against: a class position and a number per item, NaN where
    unknown.

    A nominal scale has no `numbers`, and a continuous one no `labels`. Where raters tie, `tied`
    [items, classes] marks the answers that share an item's credit, of which `labels` holds one.
    `span` is the distance between the lowest and highest possible grade.
    """

    name: str
    labels: np.ndarray | None
    numbers: np.ndarray | None
    tied: np.ndarray | None = None
    span: float = np.inf

    @classmethod
    def of_gold(cls, answers: Any, ratings: Ratings) -> Self:
        """`answers` is [items], as `data.labels.read_answers` gives them."""
        answers = np.asarray(answers, dtype=np.float64)
        if ratings.classes is None:
            return cls("gold", None, answers)
        levels = np.append(class_levels(ratings.classes), np.nan)
        numbers = (
            levels[np.nan_to_num(answers, nan=-1).astype(int)]
            if ratings.scale == "ordinal"
            else None
        )
        return cls("gold", answers, numbers, span=np.ptp(levels[:-1]))

    @classmethod
    def of_raters(cls, ratings: Ratings) -> Self:
        """The plain vote of classes or median of grades, and the plain mean, which owe nothing to
        any model.
        """
        votes = None if ratings.classes is None else ratings.votes().cpu().numpy()
        mean = None if ratings.scale == "nominal" else ratings.mean().cpu().numpy()
        plain = {"nominal": "vote", "ordinal": "median and mean", "continuous": "mean"}[
            ratings.scale
        ]
        name = "the labels" if ratings.totals().max() <= 1 else f"the raters' plain {plain}"
        return cls.of_votes(name, votes, mean, ratings.classes)

    @classmethod
    def of_votes(
        cls, name: str, votes: np.ndarray | None, mean: np.ndarray | None, classes: Any
    ) -> Self:
        """`votes` is [items, classes] and `mean` [items]. Grades have both."""
        if votes is None:
            return cls(name, None, mean)
        ordered = mean is not None
        tied = median_grades(votes) if ordered else votes == votes.max(1, keepdims=True)
        labels = np.where(votes.any(1), median_grade(votes) if ordered else votes.argmax(1), np.nan)
        return cls(name, labels, mean, tied, np.ptp(class_levels(classes)))

    def __getitem__(self, rows: np.ndarray) -> Self:
        labels, numbers, tied = (
            None if v is None else v[rows] for v in (self.labels, self.numbers, self.tied)
        )
        return replace(self, labels=labels, numbers=numbers, tied=tied)

    def answers(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each right answer: its item's position among the `known`, its class, and its share of
        the credit.
        """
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
        labels, numbers = (
            None if v is None else np.where(kept, v, np.nan) for v in (self.labels, self.numbers)
        )
        return replace(self, labels=labels, numbers=numbers)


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
    seed: int = 0,
    median: bool = True,
    auc: bool = True,
) -> Jackknife:
    """Each metric that suits the scale, without each group in turn; within a single group, without
    each item.

    Items without an answer are left out. With `rating_counts`, the prediction's log likelihood per
    rating is scored too. `rating_counts`, `groups` and `weight` are [items]. `median` is as in
    `Prediction.labels`.
    """
    known = reference.known
    if not known.any():
        return Jackknife({}, 0)
    metrics = _metrics(prediction, reference, known, rating_counts, median)
    if not auc:
        metrics.pop("auc", None)
    group = np.zeros(known.sum(), int) if groups is None else pd.factorize(groups[known])[0]
    if not group.any():
        group = np.arange(len(group))
    weight = np.ones(len(group)) if weight is None else weight[known]
    classes = 1 if prediction.probabilities is None else prediction.probabilities.shape[1]
    jackknife = Jackknife.of(metrics, group, weight, classes=classes, seed=seed)
    if reference.labels is None:
        return jackknife
    sizes = np.bincount(pd.factorize(reference.labels[known])[0], weight)
    balanced_items = len(sizes) ** 2 / (1 / sizes).sum()
    ranges = jackknife.ranges | {"log_likelihood": (-np.inf, 0.0), "rmse": (0.0, reference.span)}
    return replace(jackknife, balanced_items=balanced_items, ranges=ranges)


def format_score(score: Score, *, signed: bool = False) -> str:
    """Such as `0.712 (0.65 to 0.77)`, or `+0.021 (-0.002 to +0.044)`. What is undefined is left
    out.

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
    predicted: np.ndarray | None = None,
    credit: np.ndarray | None = None,
) -> pd.DataFrame:
    """By tenth of confidence: the number of `items`, their mean `confidence`, and their `accuracy`.

    `predicted` [items] holds the labels given, by default the likeliest classes. `credit` is as in
    `Reference.answers`.
    """
    predicted = probabilities.argmax(1) if predicted is None else predicted
    confidence = probabilities[np.arange(len(predicted)), predicted]
    tenth = np.minimum(confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int)
    rows = pd.DataFrame(
        {"items": 1.0, "confidence": confidence, "accuracy": (predicted == truth).astype(float)}
    )
    sums = rows.mul(1 if credit is None else credit, axis=0).groupby(tenth).sum()
    return sums.div(sums["items"], axis=0).assign(items=sums["items"].round().astype(int))


def calibration_scores(
    probabilities: np.ndarray, truth: np.ndarray, predicted: np.ndarray | None = None
) -> dict[str, float]:
    """Log loss and expected calibration error of `probabilities` [items, classes], given class
    positions [items].
    """
    table = reliability_table(probabilities, truth, predicted)
    of_truth = probabilities[np.arange(len(truth)), truth]
    log_loss = -np.log(of_truth.clip(MIN_PROBABILITY)).mean()
    gaps = (table["confidence"] - table["accuracy"]).abs()
    return {
        "log_loss": float(log_loss),
        "calibration_error": float(np.average(gaps, weights=table["items"])),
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
    a, b = truth - truth.mean(), expected - expected.mean()
    mean_a, mean_b, square_a, square_b, product = weights.dot(
        np.c_[a, b, a * a, b * b, a * b]
    ).T / weights.sum(1)
    variance_a, variance_b = square_a - mean_a**2, square_b - mean_b**2
    varies = (variance_a > ROUNDING * square_a) & (variance_b > ROUNDING * square_b)
    return np.where(
        varies, (product - mean_a * mean_b) / np.sqrt(variance_a * variance_b), np.nan
    ).clip(-1, 1)


def _metrics(
    prediction: Prediction,
    reference: Reference,
    known: np.ndarray,
    rating_counts: np.ndarray | None,
    median: bool,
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
            metrics["weighted_kappa"] = lambda weights: quadratic_kappa(
                shared(weights), truth, predicted
            )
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
    """[samples, classes]: the summed weights of each class."""
    rows = len(labels)
    return weights @ csr_array((np.ones(rows), labels, np.arange(rows + 1)), (rows, classes))


MAX_RATINGS = 20_000  # a random sample of this many stands for more
MAX_CELLS = 2_000_000  # ratings x classes


def beside_one_rater(
    prediction: Prediction,
    ratings: Ratings,
    gold: Reference | None = None,
    groups: np.ndarray | None = None,
    median: bool = True,
) -> tuple[Jackknife, Jackknife] | None:
    """The scores of single ratings, and of the model in their place; None if no rating can be
    scored.

    Each rating is scored against `gold`, or else against the other raters of its item: a rater's
    own retests would flatter them. Every item weighs the same, however many ratings it has.
    """
    item, count = ratings.item.numpy(), ratings.count.numpy()
    totals = ratings.totals().numpy()
    origin = find_retests(ratings).origin
    # One vote of a count is one rater's.
    own_count = np.minimum(count, 1) if ratings.anonymous else count
    others = totals[item] - np.bincount(origin, own_count)[origin]
    rows = np.flatnonzero(others >= 1 if gold is None else gold.known[item])
    # A lone column of labels may be a consensus, not a rater.
    if len(rows) < 2 or (ratings.anonymous and totals.max() <= 1):
        return None
    most = min(MAX_RATINGS, MAX_CELLS // max(ratings.class_count, 1))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:most])
    reference = (
        _other_raters(ratings, origin, own_count, rows) if gold is None else gold[item[rows]]
    )

    single = Prediction(
        expected=None if ratings.scale == "nominal" else ratings.numbers.numpy()[rows]
    )
    if ratings.classes is not None:
        answers = ratings.value.numpy()[rows, None] == np.arange(ratings.class_count)
        single = Prediction(probabilities=answers.astype(float), expected=single.expected)
    units = item[rows] if groups is None or len(set(groups[item[rows]])) < 2 else groups[item[rows]]
    weight = count[rows] / totals[item[rows]]
    rater, model = (
        jackknife_prediction(
            answer, reference, groups=units, weight=weight, median=median, auc=False
        )
        for answer in (single, prediction[item[rows]])
    )
    return rater, model


def _other_raters(
    ratings: Ratings, origin: np.ndarray, own_count: np.ndarray, rows: np.ndarray
) -> Reference:
    """For each of the ratings in `rows`, the plain vote and mean of its item without that rater."""
    item = ratings.item.numpy()[rows]
    votes = mean = None
    if ratings.classes is not None:
        own_votes = csr_array(
            (own_count, (origin, ratings.value.numpy())), (len(origin), ratings.class_count)
        )
        votes = ratings.votes().numpy()[item] - own_votes[origin[rows]].toarray()
    if ratings.scale != "nominal":
        totals = ratings.totals().numpy()[item]
        own_sum = np.bincount(origin, own_count * ratings.numbers.numpy())[origin[rows]]
        own_total = np.bincount(origin, own_count)[origin[rows]]
        mean = (ratings.mean().numpy()[item] * totals - own_sum) / (totals - own_total)
    return Reference.of_votes("the other raters", votes, mean, ratings.classes)
