"""Panels: sets of raters who mostly share their items with each other, as at two clinics.

Panels may see different cases. A model with one prior for all items would take that for the raters'
bias, so each panel gets its own mix of cases, and only shared items compare one panel's raters with
another's.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import cached, multiply, sparse_matrix
from torchcrowd.raters.dependence import sample_items
from torchcrowd.raters.gaussian import GaussianRaters, estimate_raters

# Raters with a larger share of their co-raters elsewhere are part of a larger panel. Half of a
# random crowd has 1/2.
MAX_OUTSIDE = 0.35
MAX_CO_RATERS = 30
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
    links = sparse.coo_array(rated.T @ rated.multiply(1 / co_raters[:, None]))
    panel = np.arange(rated.shape[1])
    size = rated.sum(0)
    while True:
        apart = links.row != links.col
        own, other, weight = links.row[apart], links.col[apart], links.data[apart]
        is_open = np.bincount(own, weight, len(size)) > MAX_OUTSIDE * size
        if not is_open.any():
            return panel
        closeness = sparse.csr_array((weight / size[other], (own, other)), links.shape)
        joining = np.flatnonzero(is_open)
        joins = sparse.csr_array(
            (np.ones(len(joining)), (joining, closeness.argmax(1)[joining])), links.shape
        )
        sets, merged = connected_components(joins, directed=False)
        links = sparse.csr_array((weight, (merged[own], merged[other])), (sets, sets)).tocoo()
        panel = merged[panel]
        size = np.bincount(merged, size)


def link_strength(ratings: Ratings, panel: np.ndarray) -> np.ndarray:
    """[panels]: how many ratings' worth of evidence compares each panel with the others; 0 if no
    item is shared.
    """
    cells = ratings.item.numpy(), panel[ratings.annotator.numpy()]
    inside = sparse.csr_array(
        (ratings.count.numpy(), cells), (len(ratings), panel.max() + 1)
    ).tocoo()
    outside = 1 - inside.data / np.bincount(inside.row, inside.data)[inside.row]
    return np.bincount(inside.col, inside.data * outside, inside.shape[1])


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
        return multiply(self._membership[1], beliefs)

    def for_items(self, values: Tensor) -> Tensor:
        """From [fits, panels, classes] to [fits, items, classes]: the mean over each item's panels;
        0 if unrated.
        """
        return multiply(self._membership[0], values)

    @cached_property
    def offsets(self) -> Tensor:
        """[annotators]: how many grades above the others each one's panel rates, as far as shared
        items show.
        """
        ranks = replace(
            self.ratings, value=self.ratings.value.double(), classes=None, scale="continuous"
        )
        raters = GaussianRaters.for_ratings(ranks)
        estimate_raters(raters, ranks, tol=1e-3)
        bias = raters.bias.detach()[None, :, None]
        return (self.total(bias) / self.total(torch.ones_like(bias)))[0, :, 0]

    @cached_property
    def _membership(self) -> tuple[Tensor, Tensor]:
        """Each panel's share of each item's ratings, [items, panels], and its transpose."""
        item, panel = self.ratings.item, self.of_rater[self.ratings.annotator]
        share = self.ratings.count / self.ratings.totals()[item]
        shape = (len(self.ratings), self.count)
        return sparse_matrix(share, item, panel, shape), sparse_matrix(
            share, panel, item, shape[::-1]
        )


def unlike_panels(ratings: Ratings, sample: Ratings | None = None) -> Panels | None:
    """The panels, if there are several and their answers differ.

    `sample` is `sample_items`', if that is at hand.
    """
    return cached(ratings, "panels", lambda: _unlike_panels(ratings, sample))


def _unlike_panels(ratings: Ratings, sample: Ratings | None) -> Panels | None:
    sample = (sample_items(ratings)[0] if sample is None else sample).to("cpu")
    # Where all raters answer alike there is nothing to take for a bias, and a sample shows that at
    # little cost.
    if not _answers_differ(sample, np.arange(len(ratings.annotators))):
        return None
    panel = find_panels(ratings)
    if not _answers_differ(sample, panel):
        return None
    # A copy of the ratings, or they would hold a reference to themselves and be freed late.
    return Panels(
        replace(ratings), torch.from_numpy(panel).long().to(ratings.device), int(panel.max()) + 1
    )


def _answers_differ(ratings: Ratings, group: np.ndarray) -> bool:
    """Whether the `group`s [annotators] differ in their answers: by Pearson's test, or by an F test
    of numbers.
    """
    member, count, value = (
        group[ratings.annotator.numpy()],
        ratings.count.numpy(),
        ratings.value.numpy(),
    )
    sizes = np.bincount(member, count)
    freedom = int(np.count_nonzero(sizes)) - 1
    if freedom < 1:
        return False
    if ratings.classes is None:
        centred = value - np.average(value, weights=count)
        between = (np.bincount(member, count * centred) ** 2 / sizes.clip(1e-9)).sum()
        statistic = between / (np.average(centred**2, weights=count) or 1.0)
    else:
        totals = np.bincount(value, count)
        cells = np.bincount(member * len(totals) + value, count, len(sizes) * len(totals)).reshape(
            -1, len(totals)
        )
        statistic = count.sum() * ((cells**2 / np.outer(sizes, totals).clip(1e-9)).sum() - 1)
        freedom *= max(int(np.count_nonzero(totals)) - 1, 1)
    return bool(statistic > freedom + CLEAR * np.sqrt(2 * freedom))


def _who_rated(ratings: Ratings) -> sparse.csr_array:
    """[items, annotators], 0 or 1. An item that a whole crowd rated is dealt into parts, or its
    pairs would not fit.
    """
    cells = ratings.item.cpu().numpy(), ratings.annotator.cpu().numpy()
    rated = sparse.csr_array(
        (np.ones(len(cells[0])), cells), (len(ratings), len(ratings.annotators))
    ).tocoo()
    parts = -(-np.bincount(rated.row) // MAX_CO_RATERS)
    part = (parts.cumsum() - parts)[rated.row] + np.random.default_rng(0).integers(parts[rated.row])
    return sparse.csr_array((np.ones(len(part)), (part, rated.col)), (parts.sum(), rated.shape[1]))
