"""How well the raters agree with each other: Krippendorff's alpha, Fleiss' kappa and intraclass
correlations.

Each statistic is a function of a few sums over items, so its bootstrap is one matrix product.
"""

from typing import Any

import numpy as np
from scipy import sparse

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.dependence import Retests, find_retests, same_class_totals

DRAWS = 1000
# Past this many items, random blocks of them are resampled instead: the same interval, at a fixed
# cost.
MAX_BLOCKS = 400
MIN_ITEMS = 10  # with five, a 95% bootstrap interval of alpha holds the truth in 75% of studies

Statistics = dict[str, np.ndarray]


def measure_agreement(
    ratings: Ratings, *, seed: int = 0, retests: Retests | None = None
) -> dict[str, dict[str, Any]]:
    """By name, each statistic's `value` and 95% interval (`low`, `high`); all None, with a
    `reason`, if undefined.

    They use the items with two raters or more, and each rater's first rating of an item. Fleiss'
    kappa needs classes and the ICCs an order. `icc1` and `icc1k` are one-way, for one rater and for
    the mean of an item's raters. `icc2` and `icc2k` (absolute agreement of raters like these) and
    `icc3` and `icc3k` (consistency of these very raters) are added when the same raters rated every
    item.
    """
    ratings = ratings.to("cpu")
    sample = _Bootstrap(ratings, retests or find_retests(ratings), np.random.default_rng(seed))
    names = ["krippendorff_alpha"] + ["fleiss_kappa"] * (ratings.classes is not None)
    names += ["icc1", "icc1k"] * (ratings.scale != "nominal")
    if not len(sample.value):
        return {name: _undefined("no item has two raters") for name in names}
    if (sample.value == sample.value[0]).all():
        return {
            name: _undefined("all ratings of the items with two raters are the same")
            for name in names
        }

    statistics: Statistics = {}
    with np.errstate(divide="ignore", invalid="ignore"):
        if ratings.classes is not None:
            statistics |= _of_classes(sample, ratings.class_count)
        if ratings.scale != "nominal":
            numbers = (
                sample.value if ratings.classes is None else ratings.levels.numpy()[sample.value]
            )
            distances = _mid_ranks(sample) if ratings.scale == "ordinal" else numbers
            statistics |= {"krippendorff_alpha": _interval_alpha(sample, distances)} | _intraclass(
                sample, numbers
            )
    return {name: _with_interval(values, len(sample.sizes)) for name, values in statistics.items()}


def retest_reliability(
    ratings: Ratings, retests: Retests, seed: int = 0
) -> tuple[np.ndarray, dict[str, Any]]:
    """Intra-rater reliability, by rater and pooled: Krippendorff's alpha between a rater's repeats
    of an item.

    Chance is the disagreement among that rater's own answers, so an offset or a habit earns
    nothing. Ordered scales use the squared distance, as an ICC does. The pooled interval resamples
    the items.
    """
    annotator = ratings.annotator.numpy()
    given = np.bincount(annotator)[annotator]
    if ratings.scale == "nominal":
        value = ratings.value.numpy()
        observed = (value[retests.earlier] != value[retests.later]).astype(float)
        unlike = given - same_class_totals(ratings, annotator, np.ones(len(value)))
    else:
        value = ratings.numbers.numpy()
        observed = (value[retests.earlier] - value[retests.later]) ** 2
        squares = (value - np.bincount(annotator, value)[annotator] / given) ** 2
        unlike = given * squares + np.bincount(annotator, squares)[annotator]
    by_chance = np.bincount(annotator, unlike)[annotator] / (given * (given - 1))
    pairs = np.stack([observed, by_chance[retests.later]])

    own = [np.bincount(annotator[retests.later], part, len(ratings.annotators)) for part in pairs]
    block = np.unique(ratings.item.numpy()[retests.later], return_inverse=True)[1] % MAX_BLOCKS
    weights = _draws(block.max() + 1, np.random.default_rng(seed))
    pooled = [weights @ np.bincount(block, part) for part in pairs]
    return 1 - own[0] / own[1], _with_interval(1 - pooled[0] / pooled[1], block.max() + 1)


def _draws(blocks: int, rng: np.random.Generator) -> np.ndarray:
    """[1 + DRAWS, blocks]: the bootstrap's weights, after those of the sample itself."""
    return np.vstack([np.ones(blocks), rng.multinomial(blocks, np.full(blocks, 1 / blocks), DRAWS)])


class _Bootstrap:
    """The ratings that can be paired, and the bootstrap's weights on their items.

    Draw 0 is the sample itself.
    """

    def __init__(self, ratings: Ratings, retests: Retests, rng: np.random.Generator) -> None:
        item, count = ratings.item.numpy(), ratings.count.numpy() * retests.first
        sizes = np.bincount(item, count, len(ratings))
        paired = sizes >= 2
        kept = paired[item] & retests.first
        self.item = (np.cumsum(paired) - 1)[item[kept]]
        self.annotator, self.value = ratings.annotator.numpy()[kept], ratings.value.numpy()[kept]
        self.count, self.sizes, self.anonymous = count[kept], sizes[paired], ratings.anonymous
        blocks = max(1, min(len(self.sizes), MAX_BLOCKS))
        self.block = rng.permutation(len(self.sizes)) % blocks
        self.weights, self.rng = _draws(blocks, rng), rng

    def per_item(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.item, self.count * values)

    def total(self, per_item: np.ndarray) -> np.ndarray:
        """[draws]: the sum over the items of each draw."""
        return self.weights @ np.bincount(self.block, per_item)

    def totals_by(self, column: np.ndarray, values: np.ndarray) -> np.ndarray:
        """[draws, columns]: the sums of the ratings' `values`, split by `column`."""
        blocks, width = self.weights.shape[1], column.max() + 1
        sums = np.bincount(self.block[self.item] * width + column, values, blocks * width)
        return self.weights @ sums.reshape(blocks, width)

    def squares(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sums of squares: about each item's mean [items], and about the grand mean [draws]."""
        centred = numbers - numbers.mean()
        sums, squares = self.per_item(centred), self.per_item(centred**2)
        return squares - sums**2 / self.sizes, self.total(squares) - self.total(
            sums
        ) ** 2 / self.total(self.sizes)


def _of_classes(sample: _Bootstrap, classes: int) -> Statistics:
    votes = sparse.csr_array(
        (sample.count, (sample.item, sample.value)), (len(sample.sizes), classes)
    )
    sizes, ratings = sample.sizes, sample.total(sample.sizes)
    unlike_pairs = sizes**2 - votes.power(2).sum(1)
    unlike_by_chance = ratings**2 - (sample.totals_by(sample.value, sample.count) ** 2).sum(1)
    disagreement = sample.total(unlike_pairs / (sizes * (sizes - 1))) / sample.total(
        np.ones_like(sizes)
    )
    return {
        "krippendorff_alpha": 1
        - (ratings - 1) * sample.total(unlike_pairs / (sizes - 1)) / unlike_by_chance,
        "fleiss_kappa": 1 - disagreement * ratings**2 / unlike_by_chance,
    }


def _mid_ranks(sample: _Bootstrap) -> np.ndarray:
    """Krippendorff's ordinal distance is the interval distance between these."""
    totals = np.bincount(sample.value, sample.count)
    return (totals.cumsum() - totals / 2)[sample.value]


def _interval_alpha(sample: _Bootstrap, numbers: np.ndarray) -> np.ndarray:
    within, overall = sample.squares(numbers)
    ratings = sample.total(sample.sizes)
    return (
        1
        - sample.total(within * sample.sizes / (sample.sizes - 1))
        / overall
        * (ratings - 1)
        / ratings
    )


def _intraclass(sample: _Bootstrap, numbers: np.ndarray) -> Statistics:
    """Shrout and Fleiss' coefficients from mean squares; the one-way pair allows items unequal
    numbers of raters.
    """
    within_items, overall = sample.squares(numbers)
    within, ratings, items = (
        sample.total(part) for part in (within_items, sample.sizes, np.ones_like(sample.sizes))
    )
    between, noise = (overall - within) / (items - 1), within / (ratings - items)
    size = (ratings - sample.total(sample.sizes**2) / ratings) / (items - 1)
    statistics = {
        "icc1": (between - noise) / (between + (size - 1) * noise),
        "icc1k": 1 - noise / between,
    }

    active = np.bincount(sample.annotator) > 0
    raters = active.sum()
    if sample.anonymous or (sample.sizes != raters).any():
        return statistics
    means = sample.totals_by((np.cumsum(active) - 1)[sample.annotator], numbers) / items[:, None]
    of_raters = items * raters * means.var(1)
    residual = (within - of_raters) / ((items - 1) * (raters - 1))
    # The raters are a sample too, but too few to resample: their mean square is drawn by its
    # chi-squared pivot.
    pivot = np.append(raters - 1, sample.rng.chisquare(raters - 1, DRAWS))
    offsets = (of_raters[0] / items[0] / pivot) - residual / items
    return statistics | {
        "icc2": (between - residual) / (between + (raters - 1) * residual + raters * offsets),
        "icc2k": (between - residual) / (between + offsets).clip(0),  # or it would pass 1
        "icc3": (between - residual) / (between + (raters - 1) * residual),
        "icc3k": 1 - residual / between,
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
