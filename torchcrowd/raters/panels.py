"""Panels: sets of raters who mostly share their items with each other, as at two clinics.

Panels may see different cases. A model with one prior for all items would take that for the raters'
bias, so each panel gets its own mix of cases, and only shared items compare one panel's raters with
another's.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import cached, sparse_sum
from torchcrowd.raters.dependence import sample_items
from torchcrowd.raters.gaussian import GaussianRaters, estimate_raters, rating_spread

# Raters with a larger share of their co-raters elsewhere are part of a larger panel. Half of a
# random crowd has 1/2.
MAX_OUTSIDE = 0.35
MAX_CO_RATERS = 30
MIXING_STEPS, FADED = 20, 1e-8
CLEAR = 3.0  # standard errors
# A panel's mix of cases is shrunk toward the overall one, as if by this many items.
PRIOR_ITEMS = 2.0


def find_panels(ratings: Ratings) -> np.ndarray:
    """[annotators]: each one's panel, numbered from 0. A rater without ratings is a panel alone.

    From single raters up, each set with too many co-raters outside it joins the set that it is
    closest to. It joins only one, so that a rater who visits two panels does not make them one.
    """
    rated = _who_rated(ratings)
    co_raters = (rated.sum(1) - 1).clip(1)
    panel = np.arange(rated.shape[1])
    size = rated.sum(0)
    if _is_one_crowd(rated, co_raters, size):
        return pd.factorize(np.where(size, -1, panel))[0]
    links = sparse.coo_array(rated.T @ (rated / co_raters[:, None]))
    while True:
        apart = links.row != links.col
        one, other, weight = links.row[apart], links.col[apart], links.data[apart]
        is_open = np.bincount(one, weight, len(size)) > MAX_OUTSIDE * size
        if not is_open.any():
            return panel
        closeness = sparse.csr_array((weight / size[other], (one, other)), links.shape)
        joining = np.flatnonzero(is_open)
        closest = closeness.argmax(1)[joining]
        joins = sparse.csr_array((np.ones(len(joining)), (joining, closest)), links.shape)
        sets, merged = connected_components(joins, directed=False)
        links = sparse.csr_array((weight, (merged[one], merged[other])), (sets, sets)).tocoo()
        panel = merged[panel]
        size = np.bincount(merged, size)


def link_strength(ratings: Ratings, panel: np.ndarray) -> np.ndarray:
    """[panels]: how many ratings' worth of evidence compares each panel with the others."""
    item, annotator, _, count = ratings.arrays()
    inside = sparse.csr_array((count, (item, panel[annotator]))).tocoo()
    outside = 1 - inside.data / np.bincount(inside.row, inside.data)[inside.row]
    return np.bincount(inside.col, inside.data * outside, panel.max() + 1)


@dataclass(frozen=True)
class Panels:
    """`of_rater` [annotators] holds positions among the `count` panels."""

    ratings: Ratings
    of_rater: Tensor
    count: int

    def total(self, values: Tensor) -> Tensor:
        """From [fits, annotators, width] to the same shape: the sum over each rater's panel."""
        sums = values.new_zeros(len(values), self.count, values.shape[2])
        return sums.index_add_(1, self.of_rater, values)[:, self.of_rater]

    def case_totals(self, beliefs: Tensor) -> Tensor:
        """From [fits, items, classes] to [fits, panels, classes]: each panel's sum."""
        return sparse_sum(self._as_raters, "rater", "item", beliefs)

    def for_items(self, values: Tensor) -> Tensor:
        """From [fits, panels, classes] to [fits, items, classes]: the mean of an item's panels."""
        return sparse_sum(self._as_raters, "item", "rater", values)

    @cached_property
    def offsets(self) -> Tensor:
        """[annotators]: how many grades above the others their panel rates the items it shares."""
        positions = self.ratings.value.double()
        ranks = replace(self.ratings, value=positions, classes=None, scale="continuous")
        raters = GaussianRaters.for_ratings(ranks)
        estimate_raters(raters, ranks, tol=1e-3)
        bias = raters.bias.detach()[None, :, None]
        return (self.total(bias) / self.total(torch.ones_like(bias)))[0, :, 0]

    @cached_property
    def _as_raters(self) -> Ratings:
        """The ratings with each panel as one rater, and with counts that sum to 1 for an item."""
        ratings = self.ratings
        return replace(
            ratings,
            annotator=self.of_rater[ratings.annotator],
            annotators=pd.RangeIndex(self.count),
            count=ratings.count / ratings.totals()[ratings.item],
        )


@cached
def unlike_panels(ratings: Ratings) -> Panels | None:
    """The panels, if there are several and their answers differ."""
    sample = sample_items(ratings)[0]
    # Where all raters answer alike there is nothing to take for a bias, and a sample shows that at
    # little cost.
    if not _answers_differ(sample, np.arange(len(ratings.annotators))):
        return None
    panel = find_panels(ratings)
    if not _answers_differ(sample, panel):
        return None
    of_rater = ratings.annotator.new_tensor(panel)
    # A copy of the ratings, or the cache would keep them alive.
    return Panels(replace(ratings), of_rater, int(panel.max()) + 1)


def _answers_differ(ratings: Ratings, group: np.ndarray) -> bool:
    """Whether the `group`s [annotators] answer differently: Pearson's test, or an F test."""
    _, annotator, value, count = ratings.arrays()
    group = group[annotator]
    sizes = np.bincount(group, count)
    freedom = int(np.count_nonzero(sizes)) - 1
    if freedom < 1:
        return False
    if ratings.classes is None:
        centred = value - np.average(value, weights=count)
        between = (np.bincount(group, count * centred) ** 2 / sizes.clip(1e-9)).sum()
        statistic = between / rating_spread(ratings)
    else:
        cells = sparse.coo_array((count, (group, value))).toarray()
        totals = cells.sum(0)
        statistic = count.sum() * ((cells**2 / np.outer(sizes, totals).clip(1e-9)).sum() - 1)
        freedom *= max(int(np.count_nonzero(totals)) - 1, 1)
    return statistic > freedom + CLEAR * np.sqrt(2 * freedom)


def _is_one_crowd(rated: sparse.csr_array, co_raters: np.ndarray, size: np.ndarray) -> bool:
    """Whether the raters mix too well to form two panels. This is far quicker than their pairs.

    A step gives each rater the mean of their co-raters' values. If there are two panels, some
    contrast keeps 1 - 2 * MAX_OUTSIDE of itself in each step (Cheeger's inequality), and a random
    one holds a part of it. So there are none if a random contrast fades faster than that.
    """
    own_weight = rated.T @ (rated.sum(1) / co_raters)
    contrast = np.random.default_rng(0).normal(size=len(size))
    for _ in range(MIXING_STEPS):
        contrast -= size @ contrast / max(size.sum(), 1)
        if size @ contrast**2 < FADED:
            return True
        pull = rated.T @ (rated @ contrast / co_raters) - own_weight * contrast
        contrast += pull / size.clip(1)
        contrast /= 1 - 2 * MAX_OUTSIDE
    return False


def _who_rated(ratings: Ratings) -> sparse.csr_array:
    """[parts of items, annotators], 1 or 0.

    An item that a whole crowd rated is dealt into parts, or its pairs would not fit in memory.
    """
    item, annotator, *_ = ratings.arrays()
    parts = -(-np.bincount(item) // MAX_CO_RATERS)
    part = (parts.cumsum() - parts)[item] + np.random.default_rng(0).integers(parts[item])
    shape = parts.sum(), len(ratings.annotators)
    return sparse.csr_array((np.ones(len(item), bool), (part, annotator)), shape).astype(float)
