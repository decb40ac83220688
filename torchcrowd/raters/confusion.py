"""Raters described by a confusion matrix each (Dawid and Skene), plain or shrunk toward the crowd."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import RaterModel
from torchcrowd.raters.prior import CrowdPrior
from torchcrowd.raters.tally import confusion_counts, multiply, tally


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
        counts = confusion_counts(ratings, posterior)
        if adapt:
            self._adapt(counts)
        counts += self.prior.pseudo_counts()
        self.logits.copy_((counts / counts.sum(-1, keepdim=True)).log())

    def log_prior(self) -> Tensor:
        return self.prior.log_density(self.log_confusion())

    def _adapt(self, counts: Tensor) -> None:
        self.prior.adapt(counts)


class PlainConfusion(ShrunkConfusion):
    """Maximum likelihood, but for a `pseudo_count` in every cell."""

    name = "dawid_skene"

    def __init__(self, annotators: int, classes: int, fits: int = 1, pseudo_count: float = 1e-10) -> None:
        super().__init__(annotators, classes, fits)
        self.prior.strength.fill_(pseudo_count * classes)

    def _adapt(self, counts: Tensor) -> None:
        """Nothing is learnt. A rater without ratings keeps the usual accuracy, so that a newcomer still counts."""
        self.prior.pattern.masked_fill_(counts.sum((2, 3), keepdim=True) > 0, 1 / self.classes)
