"""Labels taken at their word: plain labels, and vote counts as soft labels."""

import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import RaterModel, filled, vote_shares


class GivenLabels(RaterModel):
    """The posterior is the share of votes, and the evidence is minus the cross-entropy against it."""

    name = "majority"
    fixed = True
    zero: Tensor

    def __init__(self, annotators: int, classes: int, fits: int = 1) -> None:
        super().__init__(annotators, classes, fits)
        self.register_buffer("zero", filled(0.0, fits))

    def forward(self, ratings: Ratings) -> Tensor:
        shares = vote_shares(ratings)
        return torch.where(shares.any(-1, keepdim=True), _log(shares), 0.0).expand(self.fits, -1, -1)

    def rating_terms(self, annotator: Tensor, said: Tensor) -> Tensor:
        same = said[:, None] == torch.arange(self.classes, device=said.device)
        return _log(same.double()).expand(self.fits, -1, -1)

    def infer(self, ratings: Ratings, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        shares = vote_shares(ratings)
        posterior = torch.where(shares.any(-1, keepdim=True), shares, log_prob.exp())
        return posterior, torch.where(shares > 0, shares * log_prob, 0.0).sum(-1)

    def update(self, ratings: Ratings, posterior: Tensor, adapt: bool = False) -> None:
        """There is nothing to learn."""

    def log_prior(self) -> Tensor:
        return self.zero


def _log(chances: Tensor) -> Tensor:
    """Finite, so that a weight of 0 can switch a term off."""
    return chances.clamp_min(torch.finfo(chances.dtype).tiny).log()
