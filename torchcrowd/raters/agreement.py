"""How well raters agree, with each other and with themselves.

Each statistic is a function of a few sums over items, so its bootstrap is one matrix product.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import may_be_undefined
from torchcrowd.raters.dependence import differences, find_retests, first_ratings

DRAWS = 1000
# Past this many items, random blocks of them are resampled instead: the same interval, at a fixed
# cost.
MAX_BLOCKS = 400
MIN_ITEMS = 10  # with five, a 95% bootstrap interval of alpha holds the truth in 75% of studies

Statistics = dict[str, np.ndarray]


@may_be_undefined
def measure_agreement(ratings: Ratings, *, seed: int = 0) -> dict[str, dict[str, Any]]:
    """Krippendorff's alpha, Fleiss' kappa and the intraclass correlations, by name.

    Each has a `value` and a 95% interval (`low`, `high`): all None, with a `reason`, if undefined.

    They use the items with two raters or more, and each rater's first rating of an item. Fleiss'
    kappa needs classes and the ICCs an order. `icc1` and `icc1k` are one-way, for one rater and for
    the mean of an item's raters. `icc2` and `icc2k` (absolute agreement of raters like these) and
    `icc3` and `icc3k` (consistency of these very raters) are added when the same raters rated every
    item.
    """
    ratings = first_ratings(ratings.to("cpu"))
    if not (is_paired := ratings.totals() >= 2).all():  # copying outlasts the statistics
        ratings = ratings[is_paired]
    has_classes, is_ordered = ratings.classes is not None, ratings.scale != "nominal"
    if (ratings.value == ratings.value[:1]).all():
        reason = "no item has two raters"
        if len(ratings):
            reason = "all ratings of the items with two raters are the same"
        suits = {
            "krippendorff_alpha": True,
            "fleiss_kappa": has_classes,
            "icc1": is_ordered,
            "icc1k": is_ordered,
        }
        return {name: _undefined(reason) for name in suits if suits[name]}

    sample = _Bootstrap(ratings, seed)
    statistics = _of_classes(sample) if has_classes else {}
    if is_ordered:
        positions = numbers = ratings.numbers.numpy()
        if has_classes:  # Krippendorff's ordinal distance is that between the mid-ranks
            totals = np.bincount(sample.value, sample.count)
            positions = (totals.cumsum() - totals / 2)[sample.value]
        statistics["krippendorff_alpha"] = _interval_alpha(sample, positions)
        statistics |= _intraclass(sample, numbers)
    return {name: _with_interval(values, len(ratings)) for name, values in statistics.items()}


def measure_retests(ratings: Ratings, seed: int) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The raters' agreement with themselves: a row for each, and the pooled alpha.

    The columns are the number of retests, the share that gave the same class, a retest's SD, and
    Krippendorff's alpha between a rater's repeats of an item.

    Chance is the disagreement among that rater's own answers, so an offset or a habit earns
    nothing. Ordered scales use the squared distance, as an ICC does. The pooled interval resamples
    the items.
    """
    item, annotator, *_ = ratings.arrays()
    retests = find_retests(ratings)
    repeated = pd.Series(ratings.numbers.numpy())[retests.times > 1]
    change = repeated.groupby(retests.origin[repeated.index]).diff().dropna()
    observed = change != 0 if ratings.scale == "nominal" else change**2
    given, rater = np.bincount(annotator), annotator[change.index]
    unlike = np.bincount(annotator, differences(ratings, annotator, np.ones(len(annotator))))
    by_chance = (unlike / (given * (given - 1)))[rater]

    by_rater = partial(np.bincount, rater, minlength=len(ratings.annotators))
    table = pd.DataFrame({"retests": by_rater()})
    if ratings.classes is not None:
        table["retest_agreement"] = by_rater(change == 0) / table.retests
    if ratings.scale != "nominal":
        table["retest_sd"] = np.sqrt(by_rater(observed) / table.retests / 2)
    table["retest_alpha"] = 1 - by_rater(observed) / by_rater(by_chance)
    return table, ratio_score(by_chance - observed, by_chance, item[change.index], seed)


@may_be_undefined
def ratio_score(above: Any, below: Any, unit: np.ndarray, seed: int = 0) -> dict[str, Any]:
    """The ratio of two sums, with an interval that resamples the `unit` of each term."""
    block = np.unique(unit, return_inverse=True)[1] % MAX_BLOCKS
    blocks = block.max() + 1
    weights = _draws(blocks, np.random.default_rng(seed))
    ratio = (weights @ np.bincount(block, above)) / (weights @ np.bincount(block, below))
    return _with_interval(ratio, blocks)


def _draws(blocks: int, rng: np.random.Generator) -> np.ndarray:
    """[1 + DRAWS, blocks]: the bootstrap's weights, after those of the sample itself."""
    return np.vstack([np.ones(blocks), rng.multinomial(blocks, np.full(blocks, 1 / blocks), DRAWS)])


class _Bootstrap:
    """Ratings as arrays, and the bootstrap's weights on their items.

    Draw 0 is the sample itself. `sizes` [items] counts the ratings; `ratings` and `items` [draws]
    are the totals.
    """

    def __init__(self, ratings: Ratings, seed: int) -> None:
        self.item, self.annotator, self.value, self.count = ratings.arrays()
        self.sizes = ratings.totals().numpy()
        self.rng = np.random.default_rng(seed)
        self.block = self.rng.permutation(len(ratings)) % MAX_BLOCKS
        self.weights = _draws(self.block.max() + 1, self.rng)
        self.ratings, self.items = self.total(self.sizes), self.total(None)

    def total(self, per_item: np.ndarray | None) -> np.ndarray:
        """[draws]: the sum over the items of each draw; with None, their number."""
        return self.weights @ np.bincount(self.block, per_item)

    def totals_by(self, column: np.ndarray, values: np.ndarray) -> np.ndarray:
        """[draws, columns]: the sums of the ratings' `values`, split by `column`."""
        return self.weights @ sparse.coo_array((values, (self.block[self.item], column))).toarray()

    def squares(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sums of squares: about each item's mean [items], and about the grand mean [draws]."""
        centred = numbers - numbers.mean()
        sums, squares = (np.bincount(self.item, self.count * centred**power) for power in (1, 2))
        overall = self.total(squares) - self.total(sums) ** 2 / self.ratings
        return squares - sums**2 / self.sizes, overall


def _of_classes(sample: _Bootstrap) -> Statistics:
    votes = sparse.csr_array((sample.count, (sample.item, sample.value)))
    sizes, ratings = sample.sizes, sample.ratings
    unlike_by_chance = ratings**2 - (sample.totals_by(sample.value, sample.count) ** 2).sum(1)
    unlike = (sizes**2 - votes.power(2).sum(1)) / (sizes - 1)
    disagreement = sample.total(unlike / sizes) / sample.items
    return {
        "krippendorff_alpha": 1 - (ratings - 1) * sample.total(unlike) / unlike_by_chance,
        "fleiss_kappa": 1 - disagreement * ratings**2 / unlike_by_chance,
    }


def _interval_alpha(sample: _Bootstrap, numbers: np.ndarray) -> np.ndarray:
    within, overall = sample.squares(numbers)
    observed = sample.total(within * sample.sizes / (sample.sizes - 1))
    return 1 - observed / overall * (sample.ratings - 1) / sample.ratings


def _intraclass(sample: _Bootstrap, numbers: np.ndarray) -> Statistics:
    """Shrout and Fleiss' coefficients. The one-way pair allows unequal numbers of raters."""
    within_items, overall = sample.squares(numbers)
    within, ratings, items = sample.total(within_items), sample.ratings, sample.items
    between, noise = (overall - within) / (items - 1), within / (ratings - items)
    size = (ratings - sample.total(sample.sizes**2) / ratings) / (items - 1)
    statistics = {
        "icc1": (between - noise) / (between + (size - 1) * noise),
        "icc1k": 1 - noise / between,
    }

    rater, active = pd.factorize(sample.annotator)
    raters = len(active)  # 1 if they have no names
    if (sample.sizes != raters).any():
        return statistics
    means = sample.totals_by(rater, numbers) / items[:, None]
    of_raters = items * raters * means.var(1)
    residual = (within - of_raters) / ((items - 1) * (raters - 1))
    # The raters are a sample too, but too few to resample: their mean square is drawn by its
    # chi-squared pivot.
    pivot = np.append(raters - 1, sample.rng.chisquare(raters - 1, DRAWS))
    offsets = of_raters[0] / items[0] / pivot - residual / items
    signal = between - residual
    return statistics | {
        "icc2": signal / (signal + raters * (residual + offsets)),
        "icc2k": signal / (between + offsets).clip(0),  # or it would pass 1
        "icc3": signal / (signal + raters * residual),
        "icc3k": signal / between,
    }


def _with_interval(values: np.ndarray, items: int) -> dict[str, Any]:
    """The interval is NaN if the items are few, or if every draw gives the same."""
    if not np.isfinite(values[0]):
        return _undefined("the items do not differ")
    low, high = np.quantile(values[np.isfinite(values)], [0.025, 0.975])
    if items < MIN_ITEMS or high - low < 1e-12:
        low = high = np.nan
    return {"value": float(values[0]), "low": float(low), "high": float(high)}


def _undefined(reason: str) -> dict[str, Any]:
    return {"value": None, "low": None, "high": None, "reason": reason}
