"""Ratings that are not independent evidence: retests, shared errors and singly rated items.

A rater's errors on one item have a correlation r, so m repeats count as m / (1 + (m - 1) r)
ratings. A copy has r = 1.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import cached, to_shares_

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

TWO_RATERS = 1.5  # an item's total count is below this if it has one rater, however often they rate
MIN_SINGLY_RATED = 0.1  # as a share of the rated items; fewer cannot steer EM
TRUST = 0.55  # the chance that a rating is more than a guess; over half, so that it stays the label
ITEMS_PER_CLASS = 30  # the most that singly rated items count for beside anchors


class Retests(NamedTuple):
    """Each is [ratings]. `origin` is the position of that rater's first rating of that item,
    `first` marks those ratings, and `times` is how often the rater rated the item.
    """

    origin: np.ndarray
    first: np.ndarray
    times: np.ndarray


@cached
def find_retests(ratings: Ratings) -> Retests:
    """Anonymous ratings have none."""
    rows = np.arange(len(ratings.item))
    pair = rows if ratings.anonymous else _pairs(ratings)
    _, firsts, cell = np.unique(pair, return_index=True, return_inverse=True)
    return Retests(firsts[cell], firsts[cell] == rows, np.bincount(cell)[cell])


def has_retests(ratings: Ratings) -> bool:
    return _retested(ratings) is not None


def first_ratings(ratings: Ratings) -> Ratings:
    """Without the retests."""
    if not has_retests(ratings):
        return ratings
    return ratings.where(torch.from_numpy(np.flatnonzero(find_retests(ratings).first)))


def discount_retests(ratings: Ratings, correlation: np.ndarray | None = None) -> Ratings:
    """The same ratings, each counting for its share of an independent one.

    `correlation` is [annotators], and by default measured.
    """
    if (retested := _retested(ratings)) is None:
        return ratings
    rows, subset = retested
    correlation = retest_correlation(ratings) if correlation is None else correlation
    repeats = find_retests(subset).times - 1
    share = ratings.count.new_tensor(1 / (1 + repeats * correlation[subset.annotator]))
    return replace(ratings, count=ratings.count.index_copy(0, rows, share))


def retest_correlation(ratings: Ratings) -> np.ndarray:
    """[annotators]: 1 if a rater's retests never differ; 0 if as much as another rater's rating.

    Both kinds of `differences` are measured on the items that have a retest.
    """
    raters = len(ratings.annotators)
    if (retested := _retested(ratings)) is None:
        return np.ones(raters)
    ratings = retested[1]
    origin, _, times = find_retests(ratings)
    item, weight = ratings.item.numpy(), 1 / times
    by_rater = partial(np.bincount, ratings.annotator, minlength=raters)

    co_raters = np.bincount(item, weight)[item].round() - 1
    from_self = differences(ratings, origin, weight)
    from_others = (differences(ratings, item, weight) - from_self) / co_raters.clip(1)
    from_self *= times / (times - 1).clip(1)

    repeated, shared = weight * (times > 1), weight * (co_raters > 0)
    within = by_rater(repeated * from_self)
    between = by_rater(shared * from_others) / by_rater(shared).clip(1)
    expected = between * (by_rater(repeated) + PRIOR_COPIES)
    return 1 - (within / np.where(expected > 0, expected, np.inf)).clip(0, 1)


def differences(ratings: Ratings, group: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """[ratings]: the weighted sum of each rating's differences from those of its `group`.

    A difference is 0 or 1 between classes, and the squared distance on an ordered scale.
    """
    size = np.bincount(group, weight)[group]
    if ratings.scale == "nominal":
        _, cell = np.unique(
            group * ratings.class_count + ratings.value.numpy(), return_inverse=True
        )
        return size - np.bincount(cell, weight)[cell]
    numbers = ratings.numbers.numpy()
    squares = (numbers - np.bincount(group, weight * numbers)[group] / size) ** 2
    return size * squares + np.bincount(group, weight * squares)[group]


def has_unlike(group: Tensor, value: Tensor, groups: int) -> np.ndarray:
    """[groups]: whether its values differ."""
    one_of_each = value.new_zeros(groups).scatter(0, group, value)
    return np.bincount(group, value != one_of_each[group], groups) > 0


@cached
def _retested(ratings: Ratings) -> tuple[Tensor, Ratings] | None:
    """The ratings of the items that have a retest: their positions, and a copy on the CPU.

    It takes one fast sort, so that a few retests in a large sheet cost little.
    """
    if ratings.anonymous:
        return None
    pair = _pairs(ratings)
    pair.sort()
    repeated = pair[1:][pair[1:] == pair[:-1]]
    if not len(repeated):
        return None
    is_retested = np.isin(ratings.item.cpu().numpy(), repeated // len(ratings.annotators))
    rows = ratings.item.new_tensor(np.flatnonzero(is_retested))
    return rows, ratings.where(rows).to("cpu")


def _pairs(ratings: Ratings) -> np.ndarray:
    """[ratings]: a number for each (item, annotator), in the type that sorts fastest."""
    raters = len(ratings.annotators)
    kind = torch.int32 if len(ratings) * raters < 2**31 else torch.int64
    pair = ratings.annotator.to(kind, copy=True).add_(ratings.item.to(kind), alpha=raters)
    return pair.cpu().numpy()


def sample_items(ratings: Ratings) -> tuple[Ratings, int]:
    """The ratings of evenly spaced items, enough to stand for a large set, and their stride."""
    stride = math.ceil(len(ratings.item) * ratings.class_count / SAMPLE_CELLS)
    return (_every(ratings, stride), stride) if stride > 1 else (ratings, 1)


@cached
def _every(ratings: Ratings, stride: int) -> Ratings:
    chosen = torch.arange(len(ratings), device=ratings.device) % stride == 0
    sample = ratings.where(chosen.index_select(0, ratings.item).nonzero()[:, 0])
    return replace(sample, item=sample.item // stride, items=ratings.items[::stride])


def residual_correlation(ratings: Ratings, posterior: Tensor, recall: Tensor) -> Tensor:
    """The correlation, given the truth, between two raters of an item being right.

    `posterior` is [items, classes] and `recall` [annotators, classes].
    """
    ratings = first_ratings(ratings)
    expected = recall.index_select(0, ratings.annotator)
    spread = (recall * (1 - recall)).clamp_min(0).sqrt().index_select(0, ratings.annotator)
    right = torch.nn.functional.one_hot(ratings.value, ratings.class_count)
    belief = posterior.index_select(0, ratings.item)

    def over_pairs(values: Tensor) -> Tensor:
        """The expected sum of products over the pairs of ratings of one item."""
        sums = torch.zeros_like(posterior).index_add_(0, ratings.item, values)
        return (posterior * sums**2).sum() - (belief * values**2).sum()

    # The added 1 is four pairs of uncorrelated coin tosses: it keeps tiny or unanimous sets near 0.
    return over_pairs(right - expected) / (over_pairs(spread) + 1)


def shared_error(ratings: Ratings, correlation: Tensor) -> Tensor:
    """The full correlation of raters' errors, from the part that `residual_correlation` sees."""
    totals = ratings.totals()
    unseen = UNSEEN_CORRELATION * (totals > 0).sum() / totals.sum().clamp_min(1)
    return harmful_correlation(correlation, HIDDEN_FACTOR) + unseen


def harmful_correlation(correlation: Tensor, factor: float = HARMFUL_FACTOR) -> Tensor:
    """The part of `residual_correlation` that EM must allow for.

    Left alone, EM explains raters who err together by moving the hard items of a common class into
    a rare one.
    """
    return (factor * (correlation - HARMLESS_CORRELATION)).clamp(0, MAX_CORRELATION)


def design_effect(ratings: Ratings, correlation: Tensor) -> Tensor:
    """[items, 1]: how many of an item's ratings are worth one independent rating (Kish)."""
    return 1 + (ratings.totals()[:, None] - 1).clamp_min(0) * correlation


class SinglyRated(NamedTuple):
    """Items with one rater and no anchor, which cannot show how often that rater is right.

    Left to EM, such a rating confirms the label that it alone gave: raters drift to being certain,
    or one class swallows the others. So EM learns from a fixed `belief` [rows, classes] about the
    items at `rows`, which then acts as a prior. They keep their full weight: the items that were
    rated again are often chosen by their first answer, so they are no fair sample.

    Anchors do show skill, so in judging raters each `anchored` item counts for `anchor_weight`.
    """

    rows: Tensor
    belief: Tensor
    anchored: Tensor
    anchor_weight: float


def find_singly_rated(
    ratings: Ratings, votes: Tensor, anchors: Tensor | None
) -> SinglyRated | None:
    """None if they are too few to matter. `votes` [items, classes] holds the vote shares."""
    totals = ratings.totals()
    rated = totals > 0
    anchored = torch.zeros_like(rated) if anchors is None else anchors.isfinite()
    rows = (rated & (totals < TWO_RATERS) & ~anchored).nonzero()[:, 0]
    if len(rows) <= MIN_SINGLY_RATED * rated.sum():
        return None
    # Behind a guess, a class is as likely as it is common.
    belief = to_shares_(votes.sum(0) + 1).lerp(votes[rows], TRUST)
    anchor_weight = max(1.0, len(rows) / (ITEMS_PER_CLASS * ratings.class_count))
    return SinglyRated(rows, belief, anchored.nonzero()[:, 0], anchor_weight)
