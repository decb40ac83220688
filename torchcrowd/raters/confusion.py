"""Raters described by a confusion matrix each (Dawid and Skene), plain or shrunk toward the crowd."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import RaterModel
from torchcrowd.raters.prior import CrowdPrior
from torchcrowd.raters.tally import confusion_counts, multiply, tally

LEAST_COUNT = 1e-10


class MatrixRaters(RaterModel):
    """A model whose raters each have a full matrix of answer chances."""

    @abstractmethod
    def log_confusion(self) -> Tensor:
        """[fits, annotators, truth, said]."""

    def forward(self, ratings: Ratings) -> Tensor:
        return multiply(tally(ratings).matrix, self.log_confusion().mT.flatten(1, 2))

    def rating_terms(self, annotator: Tensor, said: Tensor) -> Tensor:
        return self.log_confusion().mT.flatten(1, 2).index_select(1, annotator * self.classes + said)


class ShrunkConfusion(MatrixRaters):
    """A free matrix per rater, under a `CrowdPrior`: one who rated little is taken to err as the crowd does."""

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
    """Maximum likelihood. The prior only speaks for a rater without ratings, so that a newcomer still counts."""

    name = "dawid_skene"

    def __init__(self, annotators: int, classes: int, fits: int = 1) -> None:
        super().__init__(annotators, classes, fits)
        self.prior.strength.fill_(LEAST_COUNT)

    def _smooth(self, counts: Tensor, adapt: bool) -> Tensor:
        """The floors fill the rows of classes that a rater never met, and so steer a sparse crowd. These give
        crowd-kit's answers.
        """
        given = counts.sum(2, keepdim=True) > 0
        floored = counts.clamp_min(LEAST_COUNT).where(given, LEAST_COUNT**2)
        return floored.where(given.any(3, keepdim=True), self.prior.pattern)
