"""Raters described by a confusion matrix each (Dawid and Skene), plain or shrunk toward the crowd."""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import (
    PRIOR_ACCURACY,
    PRIOR_STRENGTH,
    RaterModel,
    confusion_counts,
    filled,
    multiply,
    tally,
)

# In the crowd's pattern a rater counts for at most this many ratings a class, so that no prolific
# one dictates it.
MAX_WEIGHT = 5.0
MAX_ERROR = 0.98
# With many classes the crowd's pattern is itself thinly observed. So each possible mistake counts
# as seen once, and each class's error rate is shrunk toward the overall one, as if by this many
# ratings.
OVERALL_ERROR_WEIGHT = 5.0
# A Gamma prior on the strength keeps it finite when the raters are few or rate little.
STRENGTH_SHAPE, STRENGTH_RATE = 2.0, 0.5
STRENGTH_RATERS = 500  # of a larger crowd, evenly spaced raters suffice to learn that one number
MIN_COUNT = 1e-10


class MatrixRaters(RaterModel):
    """A model whose raters each have a full matrix of answer probabilities."""

    @abstractmethod
    def log_confusion(self) -> Tensor:
        """[fits, annotators, truth, observed]."""

    def forward(self, ratings: Ratings) -> Tensor:
        return multiply(tally(ratings).matrix, self.log_confusion().mT.flatten(1, 2))

    def rating_terms(self, annotator: Tensor, observed: Tensor) -> Tensor:
        return (
            self.log_confusion()
            .mT.flatten(1, 2)
            .index_select(1, annotator * self.classes + observed)
        )


class ShrunkConfusion(MatrixRaters):
    """A free matrix per rater, under a `CrowdPrior`: one who rated little is taken to err as the
    crowd does.
    """

    name = "shrunk"

    def __init__(self, annotators: int, classes: int, fits: int = 1) -> None:
        super().__init__(annotators, classes, fits)
        self.prior = CrowdPrior(annotators, classes, fits)
        self.logits = nn.Parameter(self.prior.pattern.log())

    def log_confusion(self) -> Tensor:
        return self.logits - self.logits.logsumexp(-1, keepdim=True)

    @torch.no_grad()
    def update(self, ratings: Ratings, posterior: Tensor, adapt: bool = False) -> None:
        counts = self._smooth(confusion_counts(ratings, posterior), adapt)
        self.logits.copy_((counts / counts.sum(-1, keepdim=True)).log())

    def log_prior(self) -> Tensor:
        return self.prior.log_density(self.log_confusion())

    def _smooth(self, counts: Tensor, adapt: bool) -> Tensor:
        if adapt:
            self.prior.adapt(counts)
        return counts + self.prior.pseudo_counts()


class PlainConfusion(ShrunkConfusion):
    """Maximum likelihood.

    The prior only speaks for a rater without ratings, so that a newcomer still counts.
    """

    name = "dawid_skene"

    def __init__(self, annotators: int, classes: int, fits: int = 1) -> None:
        super().__init__(annotators, classes, fits)
        self.prior.strength.fill_(MIN_COUNT)

    def _smooth(self, counts: Tensor, adapt: bool) -> Tensor:
        """The floors fill the rows of classes that a rater never met, and so steer a sparse crowd.

        These give crowd-kit's answers.
        """
        used = counts.sum(2, keepdim=True) > 0
        floored = counts.clamp_min(MIN_COUNT).where(used, MIN_COUNT**2)
        return floored.where(used.any(3, keepdim=True), self.prior.pattern)


class CrowdPrior(nn.Module):
    """`strength` [fits, 1, 1, 1] imaginary ratings of each true class, spread as `pattern`
    [fits, annotators, truth, observed]. Once adapted, a rater's pattern is the crowd's, with its
    errors scaled by that rater's error rate.
    """

    pattern: Tensor
    strength: Tensor

    def __init__(
        self, annotators: int, classes: int, fits: int, strength: float = PRIOR_STRENGTH
    ) -> None:
        super().__init__()
        pattern = filled((1 - PRIOR_ACCURACY) / max(classes - 1, 1), classes, classes)
        pattern.fill_diagonal_(PRIOR_ACCURACY if classes > 1 else 1.0)
        self.register_buffer("pattern", pattern.repeat(fits, annotators, 1, 1))
        self.register_buffer("strength", filled(strength, fits, 1, 1, 1))

    def pseudo_counts(self) -> Tensor:
        return self.strength * self.pattern

    def log_density(self, log_confusion: Tensor) -> Tensor:
        """[fits]: a Dirichlet whose mode is `pattern`, up to a constant."""
        return (self.pseudo_counts() * log_confusion).sum((1, 2, 3))

    def adapt(self, counts: Tensor) -> None:
        """One step of empirical Bayes on expected `counts` [fits, annotators, truth, observed]."""
        totals = counts.sum(-1, keepdim=True)
        self.pattern = _scaled_crowd_pattern(counts, totals)
        # Minka's fixed point for the precision of a Dirichlet-multinomial whose mean is known.
        some = slice(None, None, math.ceil(counts.shape[1] / STRENGTH_RATERS))
        counts, totals = counts[:, some], totals[:, some]
        strength = self.strength
        pseudo = strength * self.pattern[:, some]
        gain = (pseudo * ((counts + pseudo).digamma() - pseudo.digamma())).sum(
            (1, 2, 3), keepdim=True
        )
        cost = ((totals + strength).digamma() - strength.digamma()).sum((1, 2, 3), keepdim=True)
        self.strength = (gain + STRENGTH_SHAPE) / (cost + STRENGTH_RATE)


def _scaled_crowd_pattern(counts: Tensor, totals: Tensor) -> Tensor:
    classes = counts.shape[-1]
    right = torch.eye(classes, dtype=counts.dtype, device=counts.device)
    crowd = (
        (counts * (MAX_WEIGHT / (totals + MAX_WEIGHT))).sum(1, keepdim=True) + right + 1 / classes
    )
    wrong = (crowd * (1 - right)).sum(-1, keepdim=True)
    answers = crowd.sum(-1, keepdim=True)
    overall = wrong.sum(2, keepdim=True) / answers.sum(2, keepdim=True)
    crowd_error = (wrong + OVERALL_ERROR_WEIGHT * overall) / (answers + OVERALL_ERROR_WEIGHT)
    mistakes = (crowd + 1) * (1 - right) * crowd_error / (wrong + classes - 1)
    made = (counts * (1 - right)).sum((2, 3), keepdim=True)
    expected = (totals * crowd_error).sum((2, 3), keepdim=True)
    scale = torch.minimum((made + 1) / (expected + 1), MAX_ERROR / crowd_error)
    return scale * mistakes + (1 - scale * crowd_error) * right
