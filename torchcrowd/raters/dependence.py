"""Raters of one item err together, so their ratings are worth fewer independent ones."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.retests import first_ratings

# The consensus absorbs the errors that most raters share, so residuals show only part of the correlation.
# The factors were chosen on public sets with gold (scripts/studies/consensus.py).
HIDDEN_FACTOR = 5.0
MOST_CORRELATION = 0.5
HARMLESS_CORRELATION, HARMFUL_FACTOR = 0.03, 2.0
SAMPLE_CELLS = 250_000


def sample_items(ratings: Ratings) -> tuple[Ratings, slice]:
    """The ratings of evenly spaced items, enough to stand for a large set, and those items' positions."""
    stride = math.ceil(len(ratings.item) * ratings.class_count / SAMPLE_CELLS)
    if stride <= 1:
        return ratings, slice(None)
    chosen = torch.arange(len(ratings), device=ratings.device) % stride == 0
    sample = ratings.where(chosen.index_select(0, ratings.item).nonzero()[:, 0])
    return replace(sample, item=sample.item // stride, items=ratings.items[::stride]), slice(None, None, stride)


def residual_correlation(ratings: Ratings, posterior: Tensor, recall: Tensor) -> Tensor:
    """The correlation, given the truth, between two raters of an item being right; near 0 if they are independent.

    `posterior` is [items, classes] and `recall` [annotators, classes].
    """
    ratings = first_ratings(ratings)
    item, chance = ratings.item, recall.index_select(0, ratings.annotator)
    spread = (recall * (1 - recall)).clamp_min(0).sqrt().index_select(0, ratings.annotator)
    right = ratings.value[:, None] == torch.arange(ratings.class_count, device=ratings.device)
    belief = posterior.index_select(0, item)

    def over_pairs(values: Tensor) -> Tensor:
        """The expected sum of products over the pairs of ratings of one item."""
        sums = torch.zeros_like(posterior).index_add_(0, item, values)
        return (posterior * sums**2).sum() - (belief * values**2).sum()

    # The added 1 is four pairs of uncorrelated coin tosses: it keeps tiny or unanimous sets near 0.
    return over_pairs(right.double() - chance) / (over_pairs(spread) + 1)


def shared_error(correlation: Tensor, factor: float = HIDDEN_FACTOR) -> Tensor:
    """The full correlation between raters' errors, from the part that `residual_correlation` sees."""
    return (factor * correlation).clamp(0, MOST_CORRELATION)


def harmful_correlation(correlation: Tensor) -> Tensor:
    """The part of `residual_correlation` that EM must allow for. Left alone, EM explains raters who err together by
    moving the hard items of a common class into a rare one.
    """
    return shared_error(correlation - HARMLESS_CORRELATION, HARMFUL_FACTOR)


def design_effect(ratings: Ratings, correlation: Tensor | float) -> Tensor:
    """[items]: how many of an item's ratings are worth one independent rating (Kish)."""
    return 1 + (ratings.totals() - 1).clamp_min(0) * correlation
