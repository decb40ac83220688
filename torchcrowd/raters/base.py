"""The contract of every rater model for classes."""

import copy
import math
from abc import ABC, abstractmethod
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from torchcrowd.data.ratings import Ratings

# What is assumed of a rater before any evidence: worth two ratings, of which 70% are right.
PRIOR_ACCURACY = 0.7
PRIOR_STRENGTH = 2.0
BITS_PER_NAT = math.log2(math.e)
UNDERFLOW = -600.0
ROWS_AT_ONCE = 64


class RaterModel(nn.Module, ABC):
    """The likelihood of ratings for each possible truth. Every parameter and buffer is float64 and leads with `fits`.

    EM maximises `(weight * evidence).sum(-1) + log_prior()`, where `weight` [fits, items] is a fold's 0/1 mask and
    `evidence` comes from `infer`. A `fixed` model has nothing to learn, and its posterior needs no iteration.
    """

    name: ClassVar[str]
    fixed: ClassVar[bool] = False

    def __init__(self, annotators: int, classes: int, fits: int = 1) -> None:
        super().__init__()
        self.annotators, self.classes, self.fits = annotators, classes, fits

    @abstractmethod
    def forward(self, ratings: Ratings) -> Tensor:
        """[fits, items, classes]: the log-likelihood of all of an item's ratings; 0 for an unrated item."""

    @abstractmethod
    def rating_terms(self, annotator: Tensor, said: Tensor) -> Tensor:
        """[fits, ratings, classes]: the log-likelihood of single ratings, each taken alone."""

    @abstractmethod
    def update(self, ratings: Ratings, posterior: Tensor, adapt: bool = False) -> None:
        """The M-step, in place. `posterior` [fits, items, classes] is already times the fold's weight.

        It never lowers the objective, unless `adapt` first re-learns the prior from the crowd, which redefines it.
        """

    @abstractmethod
    def log_prior(self) -> Tensor:
        """[fits], up to a constant."""

    def infer(self, ratings: Ratings, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """The E-step: from a belief `log_prob` [fits, items, classes], the posterior and log evidence [fits, items]."""
        return normalise(self(ratings) + log_prob)

    def confusion(self) -> Tensor:
        """[fits, annotators, truth, said]: the chance of each answer."""
        cell = torch.arange(self.annotators * self.classes, device=self.log_prior().device)
        terms = self.rating_terms(cell // self.classes, cell % self.classes)
        return terms.exp().unflatten(1, (self.annotators, self.classes)).mT

    def recall(self) -> Tensor:
        """[fits, annotators, truth]: the diagonal of `confusion`."""
        return self.confusion().diagonal(dim1=-2, dim2=-1)

    def select(self, index: Tensor) -> Self:
        """A copy that holds the fits at these positions, which may repeat."""
        chosen = copy.deepcopy(self)
        for values in (*chosen.parameters(), *chosen.buffers()):
            values.data = values.data[index]
        chosen.fits = len(index)
        return chosen


def normalise(log_joint: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax and logsumexp of the last axis. On a short axis this is four times faster than torch's own."""
    top = log_joint.detach().amax(-1, keepdim=True)
    weights = (log_joint - top).exp_()
    total = weights.sum(-1, keepdim=True)
    chances = weights / total if weights.requires_grad else weights.div_(total)
    return chances, (total.log() + top).squeeze(-1)


def softmax_(log_joint: Tensor) -> Tensor:
    """`normalise`'s softmax, in place. For many items, paging in a fresh array takes longer than the arithmetic."""
    # Log probabilities cannot overflow, so the slow shift is needed only against underflow. A GPU would wait to ask.
    if not (log_joint.is_cpu and log_joint.numel() and log_joint.amin() > UNDERFLOW):
        log_joint.sub_(log_joint.amax(-1, keepdim=True))
    weights = log_joint.mul_(BITS_PER_NAT).exp2_()  # thrice as fast as exp
    return weights.mul_(weights.sum(-1, keepdim=True).reciprocal_())


def add_to_rows_(matrix: Tensor, row: Tensor) -> Tensor:
    """`matrix += row`, many rows at a time: torch does not vectorise a short last axis."""
    matrix, whole = matrix.contiguous(), len(matrix) // ROWS_AT_ONCE * ROWS_AT_ONCE
    matrix[:whole].view(-1, ROWS_AT_ONCE * len(row)).add_(row.repeat(ROWS_AT_ONCE))
    matrix[whole:].add_(row)
    return matrix


def vote_shares(ratings: Ratings) -> Tensor:
    """[items, classes]: the share of an item's ratings that each class got; zeros for an unrated item."""
    votes = ratings.votes()
    return votes.div_(votes.sum(-1, keepdim=True).clamp_min(torch.finfo(votes.dtype).tiny))


def filled(value: float, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=torch.float64)
