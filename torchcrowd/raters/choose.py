"""The rater models by name, and the one that suits a set of ratings."""

import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError
from torchcrowd.options import check_choice
from torchcrowd.raters.base import RaterModel, filled, finite_log, vote_shares
from torchcrowd.raters.competence import Glad, Mace, OneCoin
from torchcrowd.raters.confusion import MatrixRaters, PlainConfusion, ShrunkConfusion
from torchcrowd.raters.ordinal import OrdinalRaters

# Annotators x classes x classes. EM holds about ten arrays of this size.
MAX_MATRIX_CELLS = 20_000_000


class ExactLabels(RaterModel):
    """The posterior is the share of votes, and the evidence is minus the cross-entropy against it."""

    name = "majority"
    fixed = True
    zero: Tensor

    def __init__(self, annotators: int, classes: int, fits: int = 1) -> None:
        super().__init__(annotators, classes, fits)
        self.register_buffer("zero", filled(0.0, fits))

    def forward(self, ratings: Ratings) -> Tensor:
        shares = vote_shares(ratings)
        return torch.where(shares.any(-1, keepdim=True), finite_log(shares), 0.0).expand(
            self.fits, -1, -1
        )

    def rating_terms(self, annotator: Tensor, observed: Tensor) -> Tensor:
        same = observed[:, None] == torch.arange(self.classes, device=observed.device)
        return finite_log(same.double()).expand(self.fits, -1, -1)

    def infer(self, ratings: Ratings, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        shares = vote_shares(ratings)
        posterior = torch.where(shares.any(-1, keepdim=True), shares, log_prob.exp())
        return posterior, torch.where(shares > 0, shares * log_prob, 0.0).sum(-1)

    def update(self, ratings: Ratings, posterior: Tensor, adapt: bool = False) -> None:
        """There is nothing to learn."""

    def log_prior(self) -> Tensor:
        return self.zero


RATER_MODELS: dict[str, type[RaterModel]] = {
    model.name: model
    for model in (ExactLabels, OneCoin, PlainConfusion, ShrunkConfusion, Glad, Mace, OrdinalRaters)
}


def default_name(annotators: int, classes: int, scale: str) -> str:
    """Exact labels where there are no raters to tell apart; else ordinal raters or shrunk confusion
    matrices, by the scale; else, where the matrices would not fit in memory, one accuracy per
    rater.
    """
    if annotators == 1 or classes == 1:
        return ExactLabels.name
    # A consensus adds one rater, to stand in for new ones.
    if (annotators + 1) * classes**2 > MAX_MATRIX_CELLS:
        return OneCoin.name
    return OrdinalRaters.name if scale == "ordinal" else ShrunkConfusion.name


def make_raters(name: str, ratings: Ratings, fits: int = 1) -> RaterModel:
    """A fresh model for these ratings, on their device."""
    return build_raters(name, len(ratings.annotators), ratings.class_count, fits).to(ratings.device)


def build_raters(name: str, annotators: int, classes: int, fits: int = 1) -> RaterModel:
    check_choice("raters", name, RATER_MODELS)
    if issubclass(RATER_MODELS[name], MatrixRaters) and annotators * classes**2 > MAX_MATRIX_CELLS:
        raise InputError(
            f"A {classes:,} x {classes:,} matrix for each of {annotators:,} raters is past the "
            f"limit of {MAX_MATRIX_CELLS:,} cells. Use --model one_coin or mace."
        )
    return RATER_MODELS[name](annotators, classes, fits)
