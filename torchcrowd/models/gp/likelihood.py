"""The raters as a GPyTorch likelihood, and the marginal likelihood that trains them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor, nn

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError
from torchcrowd.models.inputs import anchor_tensor
from torchcrowd.raters.base import anchor_numbers
from torchcrowd.raters.dependence import discount_retests
from torchcrowd.raters.gaussian import GaussianRaters, Normal, Pooled, estimate_raters

START_ROUNDS = 30
START_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Observations:
    """By trait: the ratings, with retests discounted, and the anchors.

    Anchors are [items]: the truth as a number on the ratings' scale where known, else NaN.
    """

    ratings: Sequence[Ratings]
    anchors: Sequence[Tensor | None]

    @classmethod
    def of(cls, observed: "Observed", answers: Sequence[Any] = ()) -> "Observations":
        """`answers` has each trait's anchors, in a form that `anchor_tensor` reads."""
        if isinstance(observed, Observations):
            return observed
        traits = [observed] if isinstance(observed, Ratings) else list(observed)
        if not all(isinstance(ratings, Ratings) for ratings in traits):
            raise InputError(
                "The likelihood takes Ratings, or a list with one for each trait. See "
                "Ratings.coerce."
            )
        anchors = []
        for ratings, answer in zip_longest(traits, answers):
            known = anchor_tensor(answer, ratings)
            anchors.append(None if known is None else anchor_numbers(ratings, known))
        return cls([discount_retests(ratings) for ratings in traits], anchors)

    def __getitem__(self, rows: Tensor) -> "Observations":
        anchors = [None if known is None else known[rows] for known in self.anchors]
        return Observations([ratings[rows] for ratings in self.ratings], anchors)


Observed = Ratings | Sequence[Ratings] | Observations


class RaterLikelihood(gpytorch.likelihoods._GaussianLikelihoodBase):
    """The ratings given the truth, with a `GaussianRaters` for each trait.

    `likelihood(truth, ratings)` is the distribution of the ratings' `numbers`, trait after trait.
    That takes a row per rating; `pool` says the same of the truth in a row per item.
    """

    __call__ = nn.Module.__call__  # GPyTorch's skips the hooks

    def __init__(self, raters: Iterable[GaussianRaters]) -> None:
        super().__init__(noise_covar=None)
        self.raters: Any = nn.ModuleList(raters)

    @classmethod
    def for_ratings(cls, observed: Observed, *, bias: bool = True, covariates: int = 0) -> Self:
        traits = Observations.of(observed).ratings
        return cls(
            GaussianRaters.for_predictor(ratings, bias=bias, covariates=covariates)
            for ratings in traits
        )

    def estimate(self, observed: Observed) -> Normal:
        """Fit the slopes and start the rest, from the ratings alone.

        Returns that consensus, [items, traits].
        """
        consensus = [
            estimate_raters(raters, ratings, anchors, max_iter=START_ROUNDS, tol=START_TOLERANCE)
            for raters, ratings, anchors in self.by_trait(observed)
        ]
        return Normal(*_as_columns(consensus))

    def pool(self, observed: Observed, covariates: Sequence[Tensor] | None = None) -> Pooled:
        """[items, traits]. `covariates` holds, by trait, what the noise depends on."""
        pooled = [
            raters(ratings, anchors, covariates[trait] if covariates else None)
            for trait, (raters, ratings, anchors) in enumerate(self.by_trait(observed))
        ]
        return Pooled(*_as_columns(pooled))

    def log_prior(self) -> Tensor:
        return torch.stack([raters.log_prior() for raters in self.raters]).sum()

    def by_trait(self, observed: Observed) -> list[tuple[GaussianRaters, Ratings, Tensor | None]]:
        observed = Observations.of(observed)
        return list(zip(self.raters, observed.ratings, observed.anchors, strict=True))

    def forward(self, truth: Any, observed: Observed) -> torch.distributions.Distribution:
        """[..., ratings], from a `truth` of [..., items] or [..., items, traits], or a belief."""
        if isinstance(truth, MultivariateNormal):
            return self.marginal(truth, observed)
        cell, slope, intercept, noise = self._by_rating(observed)
        cells = truth.flatten(-2) if len(self.raters) > 1 else truth
        return torch.distributions.Normal(intercept + slope * cells[..., cell], noise.sqrt())

    def marginal(self, truth: MultivariateNormal, observed: Observed) -> MultivariateNormal:
        cell, slope, intercept, noise = self._by_rating(observed)
        covariance = slope.outer(slope) * truth.covariance_matrix[cell][:, cell] + noise.diag()
        return MultivariateNormal(intercept + slope * truth.loc[cell], covariance)

    def expected_log_prob(
        self, numbers: Tensor, truth: MultivariateNormal, observed: Observed
    ) -> Tensor:
        """[ratings], for GPyTorch's variational objectives."""
        cell, slope, intercept, noise = self._by_rating(observed)
        error = numbers - intercept - slope * truth.loc[cell]
        squared_error = error**2 + slope**2 * truth.variance.flatten()[cell]
        return -(squared_error / noise + (2 * math.pi * noise).log()) / 2

    def _by_rating(self, observed: Observed) -> list[Tensor]:
        """Each rating's cell in the flattened [items, traits], slope, intercept and variance."""
        traits = []
        for trait, (raters, ratings, _) in enumerate(self.by_trait(observed)):
            cell = ratings.item * len(self.raters) + trait
            noise = raters.variance[ratings.annotator] / ratings.count
            traits.append((cell, *raters.line(ratings), noise))
        return [torch.cat(field) for field in zip(*traits, strict=True)]


class CrowdMarginalLogLikelihood(gpytorch.mlls.MarginalLogLikelihood):
    """What `CrowdGP` maximises: the log evidence of all the ratings, plus the log priors.

    Call it as `mll(model(x), ratings)`. Like GPyTorch's own it is divided by items x traits. Unlike
    it, it takes a row per item, and stays exact above 800 rows.
    """

    __call__ = nn.Module.__call__  # GPyTorch's skips the hooks

    def forward(self, truth: MultivariateNormal, observed: Observed) -> Tensor:
        pooled = self.likelihood.pool(observed)
        reading = self.model.observe(pooled)
        covariance = truth.lazy_covariance_matrix.add_diagonal(reading.variance.flatten())
        pooled_mean = (reading.mean + self.model.mean).flatten()
        with gpytorch.settings.fast_computations(False, False, False):
            density = MultivariateNormal(truth.loc, covariance).log_prob(pooled_mean)
        evidence = density + pooled.log_scatter(reading.variance).sum()
        return (evidence + self.model.log_prior() + self.likelihood.log_prior()) / len(truth.loc)


def _as_columns(traits: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    """Each field of the traits' tuples, as [items, traits]."""
    return [torch.stack(field, 1) for field in zip(*traits, strict=True)]
