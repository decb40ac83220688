"""Ratings that are not independent: a rater's retests, and errors that raters share.

A rater's errors on one item have a correlation r, so m repeats count as m / (1 + (m - 1) r)
ratings. A copy has r = 1.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import cached

# Until retests show otherwise a rater is taken to repeat themselves, as if seen to on this many
# items.
PRIOR_COPIES = 2.0

# The consensus absorbs the errors that most raters share, so residuals show only part of the
# correlation, and with few ratings an item hardly any. These were chosen on public sets
# (scripts/studies/consensus.py).
HARMLESS_CORRELATION = 0.03
HIDDEN_FACTOR, HARMFUL_FACTOR = 8.0, 2.0
MAX_CORRELATION = 0.35
UNSEEN_CORRELATION = 0.4  # divided by the ratings an item
SAMPLE_CELLS = 250_000


@dataclass(frozen=True)
class Retests:
    """`later` [retests] holds the positions of the retests, and `earlier` those of the ratings that
    they repeat.

    The rest is [ratings]: `first` marks the others, `times` is how often that rater rated that
    item, and `origin` is the position of their first rating of it.
    """

    earlier: np.ndarray
    later: np.ndarray
    first: np.ndarray
    times: np.ndarray
    origin: np.ndarray

    def mean(self, values: np.ndarray) -> np.ndarray:
        """[ratings]: the mean of `values` over that rater's ratings of that item."""
        return np.bincount(self.origin, values)[self.origin] / self.times


def find_retests(ratings: Ratings) -> Retests:
    """Anonymous ratings have none."""
    count = len(ratings.item)
    pair = np.arange(count) if ratings.anonymous else _pairs(ratings)
    order = np.argsort(pair, kind="stable")
    repeats = np.flatnonzero(np.diff(pair[order]) == 0)
    earlier, later = order[repeats], order[repeats + 1]
    first = np.ones(count, dtype=bool)
    first[later] = False
    starts_run = first[order]
    origin = np.empty_like(order)
    origin[order] = order[starts_run][starts_run.cumsum() - 1]
    return Retests(earlier, later, first, np.bincount(origin)[origin], origin)


def has_retests(ratings: Ratings) -> bool:
    return _retested(ratings) is not None


def first_ratings(ratings: Ratings) -> Ratings:
    """Without the retests."""
    if (found := _retested(ratings)) is None:
        return ratings
    first = torch.ones_like(ratings.item, dtype=torch.bool)
    first[found.rows] = torch.from_numpy(found.retests.first).to(ratings.device)
    return ratings.where(first.nonzero()[:, 0])


def discount_retests(ratings: Ratings, correlation: np.ndarray | None = None) -> Ratings:
    """The same ratings, each with its worth as its `count`.

    `correlation` is [annotators], and by default measured.
    """
    if (found := _retested(ratings)) is None:
        return ratings
    correlation = retest_correlation(ratings) if correlation is None else correlation
    worth = 1 / (1 + (found.retests.times - 1) * correlation[found.ratings.annotator.numpy()])
    count = ratings.count.index_copy(0, found.rows, torch.from_numpy(worth).to(ratings.device))
    return replace(ratings, count=count)


def retest_correlation(ratings: Ratings) -> np.ndarray:
    """[annotators]: 0 for one who differs from themselves as much as from another rater, and 1 for
    one who never does.

    A difference is 0 or 1 between classes, and the squared distance on an ordered scale. Both are
    measured on the items that have a retest.
    """
    raters = len(ratings.annotators)
    if (found := _retested(ratings)) is None:
        return np.ones(raters)
    ratings, retests = found.ratings, found.retests
    item, annotator = ratings.item.numpy(), ratings.annotator.numpy()
    weight = 1 / retests.times
    panel = np.bincount(item, weight)[item].round()
    from_self = _differences(ratings, retests.origin, weight)
    from_others = (_differences(ratings, item, weight) - from_self) / (panel - 1).clip(1)
    from_self *= retests.times / (retests.times - 1).clip(1)

    repeated, shared = weight * (retests.times > 1), weight * (panel > 1)
    within = np.bincount(annotator, repeated * from_self, raters)
    between = np.bincount(annotator, shared * from_others, raters) / np.bincount(
        annotator, shared, raters
    ).clip(1)
    # Half of the usual difference is the other rater's doing, so a noisy rater would differ more
    # from their own like.
    usual = shared @ from_others / max(shared.sum(), 1)
    expected = np.maximum(between, 2 * between - usual) * (
        np.bincount(annotator, repeated, raters) + PRIOR_COPIES
    )
    return 1 - np.divide(within, expected, out=np.zeros(raters), where=expected > 0).clip(0, 1)


def retest_table(ratings: Ratings, retests: Retests) -> pd.DataFrame:
    """By rater: the number of retests, the share that gave the same class, and the SD of a repeated
    rating.
    """
    annotator = ratings.annotator.numpy()[retests.later]
    pairs = pd.DataFrame(index=annotator)
    if ratings.classes is not None:
        pairs["retest_agreement"] = (
            ratings.value[retests.earlier] == ratings.value[retests.later]
        ).numpy()
    if ratings.scale != "nominal":
        numbers = ratings.numbers.numpy()
        pairs["retest_sd"] = (numbers[retests.earlier] - numbers[retests.later]) ** 2 / 2
    table = pairs.groupby(level=0).mean().reindex(range(len(ratings.annotators)))
    if "retest_sd" in table:
        table["retest_sd"] **= 0.5
    table.insert(0, "retests", np.bincount(annotator, minlength=len(table)))
    return table


def same_class_totals(ratings: Ratings, group: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """[ratings]: the summed `weight` of those in the same `group` that name the same class."""
    cell = np.unique(group * ratings.class_count + ratings.value.numpy(), return_inverse=True)[1]
    return np.bincount(cell, weight)[cell]


def sample_items(ratings: Ratings) -> tuple[Ratings, slice]:
    """The ratings of evenly spaced items, enough to stand for a large set, and those items'
    positions.
    """
    stride = math.ceil(len(ratings.item) * ratings.class_count / SAMPLE_CELLS)
    if stride <= 1:
        return ratings, slice(None)
    chosen = torch.arange(len(ratings), device=ratings.device) % stride == 0
    sample = ratings.where(chosen.index_select(0, ratings.item).nonzero()[:, 0])
    return replace(sample, item=sample.item // stride, items=ratings.items[::stride]), slice(
        None, None, stride
    )


def residual_correlation(ratings: Ratings, posterior: Tensor, recall: Tensor) -> Tensor:
    """The correlation, given the truth, between two raters of an item being right; near 0 if they
    are independent.

    `posterior` is [items, classes] and `recall` [annotators, classes].
    """
    ratings = first_ratings(ratings)
    item = ratings.item
    expected = recall.index_select(0, ratings.annotator)
    spread = (recall * (1 - recall)).clamp_min(0).sqrt().index_select(0, ratings.annotator)
    right = ratings.value[:, None] == torch.arange(ratings.class_count, device=ratings.device)
    belief = posterior.index_select(0, item)

    def over_pairs(values: Tensor) -> Tensor:
        """The expected sum of products over the pairs of ratings of one item."""
        sums = torch.zeros_like(posterior).index_add_(0, item, values)
        return (posterior * sums**2).sum() - (belief * values**2).sum()

    # The added 1 is four pairs of uncorrelated coin tosses: it keeps tiny or unanimous sets near 0.
    return over_pairs(right.double() - expected) / (over_pairs(spread) + 1)


def shared_error(ratings: Ratings, correlation: Tensor, factor: float = HIDDEN_FACTOR) -> Tensor:
    """The full correlation of raters' errors, from the part that `residual_correlation` sees."""
    totals = ratings.totals()
    unseen = UNSEEN_CORRELATION * (totals > 0).sum() / totals.sum().clamp_min(1)
    return harmful_correlation(correlation, factor) + unseen


def harmful_correlation(correlation: Tensor, factor: float = HARMFUL_FACTOR) -> Tensor:
    """The part of `residual_correlation` that EM must allow for.

    Left alone, EM explains raters who err together by moving the hard items of a common class into
    a rare one.
    """
    return (factor * (correlation - HARMLESS_CORRELATION)).clamp(0, MAX_CORRELATION)


def design_effect(ratings: Ratings, correlation: Tensor | float) -> Tensor:
    """[items]: how many of an item's ratings are worth one independent rating (Kish)."""
    return 1 + (ratings.totals() - 1).clamp_min(0) * correlation


@dataclass(frozen=True)
class _Retested:
    """The `ratings` of the items that have a retest, on the CPU, and their `rows` among all the
    ratings.
    """

    rows: Tensor
    ratings: Ratings
    retests: Retests


def _retested(ratings: Ratings) -> _Retested | None:
    return (
        None if ratings.anonymous else cached(ratings, "retested", lambda: _find_retested(ratings))
    )


def _find_retested(ratings: Ratings) -> _Retested | None:
    """By one fast sort, so that a few retests in a large sheet cost little."""
    pair = _pairs(ratings)
    pair.sort()
    items = np.unique(pair[1:][pair[1:] == pair[:-1]] // len(ratings.annotators))
    if not len(items):
        return None
    item = ratings.item.cpu().numpy()
    marked = np.zeros(len(ratings), dtype=bool)
    marked[items] = True
    found = np.flatnonzero(marked.take(item))
    rows = torch.from_numpy(found).to(ratings.device)
    renumbered = torch.from_numpy(items.searchsorted(item[found]))
    some = replace(ratings.where(rows).to("cpu"), item=renumbered, items=pd.RangeIndex(len(items)))
    return _Retested(rows, some, find_retests(some))


def _differences(ratings: Ratings, group: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """[ratings]: the weighted sum of each rating's differences from those of its `group`."""
    size = np.bincount(group, weight)[group]
    if ratings.scale == "nominal":
        return size - same_class_totals(ratings, group, weight)
    numbers = ratings.numbers.numpy()
    squares = (numbers - np.bincount(group, weight * numbers)[group] / size) ** 2
    return size * squares + np.bincount(group, weight * squares)[group]


def _pairs(ratings: Ratings) -> np.ndarray:
    """[ratings]: a number for each (item, annotator), in the type that sorts fastest."""
    raters = len(ratings.annotators)
    kind = torch.int32 if len(ratings) * raters < 2**31 else torch.int64
    return (
        ratings.item.to(kind, copy=True).mul_(raters).add_(ratings.annotator.to(kind)).cpu().numpy()
    )


MIN_SHARE = 0.1  # of the rated items; fewer cannot steer EM
TRUST = 0.55  # the chance that a rating is more than a guess; over half, so that it stays the label
GUESS_REACH = 2.0  # grades, over which a guess becomes e times less likely
ITEMS_PER_CLASS = 30  # the most that they count for beside anchors, which do show skill


@dataclass(frozen=True)
class LoneItems:
    """`belief` [lone items, classes] belongs to the items at `rows`.

    In judging raters, each of the `anchored` items counts for `anchor_weight`.
    """

    rows: Tensor
    belief: Tensor
    anchored: Tensor
    anchor_weight: float

    def hold_(self, posterior: Tensor) -> None:
        """Overwrites these items' rows of `posterior` [items, classes]."""
        posterior.index_copy_(0, self.rows, self.belief)

    def weigh_anchors_(self, posterior: Tensor) -> None:
        posterior[self.anchored] *= self.anchor_weight


def find_lone_items(ratings: Ratings, votes: Tensor, anchors: Tensor | None) -> LoneItems | None:
    """None if they are too few to matter.

    `votes` [items, classes] holds each item's shares of the votes.
    """
    totals = ratings.totals()
    rated = totals > 0
    lone = rated & (totals < 1.5)  # one rater's retests add up to about 1
    anchored = torch.zeros_like(lone) if anchors is None else anchors.isfinite()
    lone &= ~anchored
    if lone.sum() <= MIN_SHARE * rated.sum():
        return None
    rows = lone.nonzero()[:, 0]
    answers = votes[rows]
    guesses = answers @ _guesses(votes.sum(0) + 1, ordered=ratings.scale == "ordinal")
    belief = TRUST * answers + (1 - TRUST) * guesses
    anchor_weight = max(1.0, len(rows) / (ITEMS_PER_CLASS * ratings.class_count))
    return LoneItems(rows, belief, anchored.nonzero()[:, 0], anchor_weight)


def _guesses(class_totals: Tensor, *, ordered: bool) -> Tensor:
    """[answer, truth]: behind a guess, a class is as likely as it is common, and a near grade
    likelier than a far.
    """
    ranks = torch.arange(len(class_totals), dtype=class_totals.dtype, device=class_totals.device)
    distance = (ranks[:, None] - ranks).abs() * ordered
    chances = class_totals * (-distance / GUESS_REACH).exp()
    return chances / chances.sum(1, keepdim=True)
