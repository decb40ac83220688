"""Items with one rater and no anchor, which cannot show how often that rater is right.

Left to EM, such a rating confirms the label that it alone gave: raters drift to being certain, or one class swallows
the others. So EM learns from a fixed belief about these items, which then acts as a prior.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings

LEAST_SHARE = 0.1  # of the rated items; fewer cannot steer EM
TRUST = 0.55  # the chance that a rating is more than a guess; over half, so that it stays the label
GUESS_REACH = 2.0  # grades, over which a guess becomes e times less likely
ITEMS_PER_CLASS = 30  # the most that they count for beside items that do show skill


@dataclass(frozen=True)
class LoneItems:
    """`belief` [lone items, classes] belongs to the items at `rows`. In judging raters, each counts for `weight`."""

    rows: Tensor
    belief: Tensor
    weight: float

    def hold_(self, posterior: Tensor, weight: float = 1.0) -> None:
        """Overwrites these items' rows of `posterior` [items, classes]."""
        posterior.index_copy_(0, self.rows, weight * self.belief)


def find_lone_items(ratings: Ratings, votes: Tensor, anchors: Tensor | None) -> LoneItems | None:
    """None if they are too few to matter. `votes` [items, classes] holds each item's shares of the votes."""
    totals = ratings.totals()
    rated = totals > 0
    lone = rated & (totals < 1.5)  # one rater's retests add up to about 1
    if anchors is not None:
        lone &= anchors.isnan()
    count, rated_count = int(lone.sum()), int(rated.sum())
    if count <= LEAST_SHARE * rated_count:
        return None
    rows = lone.nonzero()[:, 0]
    answers = votes[rows]
    guesses = answers @ _guesses(votes.sum(0) + 1, ordered=ratings.scale == "ordinal")
    weight = 1.0 if count == rated_count else min(1.0, ITEMS_PER_CLASS * ratings.class_count / count)
    return LoneItems(rows, TRUST * answers + (1 - TRUST) * guesses, weight)


def _guesses(class_totals: Tensor, *, ordered: bool) -> Tensor:
    """[answer, truth]: behind a guess, a class is as likely as it is common, and a near grade likelier than a far."""
    ranks = torch.arange(len(class_totals), dtype=class_totals.dtype, device=class_totals.device)
    distance = (ranks[:, None] - ranks).abs() * ordered
    chances = class_totals * (-distance / GUESS_REACH).exp()
    return chances / chances.sum(1, keepdim=True)
