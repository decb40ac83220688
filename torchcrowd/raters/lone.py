"""Items with one rater and no anchor, which cannot show how often that rater is right.

Left to EM, such a rating confirms the label that it alone gave: raters drift to being certain, or
one class swallows the others. So EM learns from a fixed belief about these items, which then acts
as a prior. They keep their full weight: the items that were rated again are often chosen by their
first answer, so they are no fair sample.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings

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
