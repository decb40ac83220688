"""Learning the GP and its raters from the ratings of one or more traits. Tensors are [items, traits]."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.models.gp.optimise import maximise
from torchcrowd.models.gp.posterior import InducingBasis, Posterior
from torchcrowd.models.gp.prior import RELEVANCE_SD, TruthPrior
from torchcrowd.raters.gaussian import PRIOR_RATINGS, SLOPE_SPREAD, GaussianRaters, Normal, Pooled, estimate_raters

START_ROUNDS, START_TOLERANCE = 30, 1e-3


@dataclass(frozen=True)
class Trait:
    """One trait's ratings and raters. `anchors` is [items]: the truth as a number where it is known, else NaN."""

    ratings: Ratings
    raters: GaussianRaters
    anchors: Tensor | None = None

    def pool(self, covariates: Tensor | None = None) -> Pooled:
        return self.raters(self.ratings, self.anchors, covariates)

    def take(self, rows: Tensor) -> "Trait":
        return Trait(self.ratings[rows], self.raters, None if self.anchors is None else self.anchors[rows])


@dataclass(frozen=True)
class NoiseInputs:
    """What a rater's noise may depend on: how severe the item looks to the model, and each feature.

    `centre` and `scale` are [features]. `severity` holds the training items' leave-one-out forecasts.
    """

    centre: Tensor
    scale: Tensor
    severity: Tensor

    def covariates(self, x: Tensor, forecast: Tensor | None = None) -> list[Tensor]:
        """For each trait, [items, 1 + features]. Severity weighs as much as all the features together."""
        forecast = self.severity if forecast is None else forecast
        severity = (forecast - self.severity.mean(0)) / _spread(self.severity)
        features = (x - self.centre) / (self.scale * x.shape[1] ** 0.5)
        return [torch.cat([column[:, None], features], 1) for column in severity.T]


def pool_traits(traits: Sequence[Trait], x: Tensor, inputs: NoiseInputs | None = None) -> Pooled:
    covariates = [None] * len(traits) if inputs is None else inputs.covariates(x)
    pooled = [trait.pool(values) for trait, values in zip(traits, covariates, strict=True)]
    return Pooled(*(torch.stack(parts, 1) for parts in zip(*pooled, strict=True)))


@torch.no_grad()
def fit_gp(
    prior: TruthPrior, x: Tensor, traits: Sequence[Trait], inducing: Tensor, *, input_noise: bool, max_iter: int
) -> tuple[Posterior, NoiseInputs | None]:
    """Fit `prior` and the raters in place, and condition on all the ratings.

    The evidence is maximised on the items at the positions `inducing`. If rated items remain, or noise depends on the
    input, the raters are then refitted to all ratings, given each item's leave-one-out forecast.
    """
    starts = [
        estimate_raters(trait.raters, trait.ratings, trait.anchors, max_iter=START_ROUNDS, tol=START_TOLERANCE)
        for trait in traits
    ]
    consensus = Normal(*(torch.stack(parts, 1)[inducing] for parts in zip(*starts, strict=True)))
    prior.start_from(x[inducing], consensus)
    _maximise_evidence(prior, x[inducing], [trait.take(inducing) for trait in traits], max_iter)

    basis, pooled = InducingBasis(prior, x[inducing]), pool_traits(traits, x)
    posterior = Posterior.condition(basis, x, prior.observe(pooled))
    exact = pooled.precision.any(1).sum() == len(inducing)
    if all(trait.raters.fixed for trait in traits) or (exact and not input_noise):
        return posterior, None

    forecast = posterior.held_out(x, prior.observe(pooled), torch.arange(len(x), device=x.device))
    inputs = NoiseInputs(x.mean(0), _spread(x), forecast.mean) if input_noise else None
    maximise(
        lambda: pool_traits(traits, x, inputs).log_evidence(forecast).sum() + _raters_log_prior(traits),
        _rater_steps(traits),
        max_iter,
    )
    return Posterior.condition(basis, x, prior.observe(pool_traits(traits, x, inputs))), inputs


def _maximise_evidence(prior: TruthPrior, x: Tensor, traits: Sequence[Trait], max_iter: int) -> None:
    per_item = len(x) ** -0.5
    lengths = prior.kernel.raw_lengthscale
    steps: dict[Tensor, Tensor | float] = {
        lengths: 0.2 if lengths.numel() == 1 else RELEVANCE_SD / 2,
        prior.mean: prior.unit / 3,
        prior.signal.log_scale: 0.2,
        prior.signal.mixing: 0.2,
    }
    if prior.residual is not None:
        steps |= {prior.residual.log_scale: per_item, prior.residual.mixing: per_item}
    maximise(
        lambda: prior.log_evidence(x, pool_traits(traits, x)) + prior.log_prior() + _raters_log_prior(traits),
        steps | _rater_steps(traits),
        max_iter,
    )


def _rater_steps(traits: Sequence[Trait]) -> dict[Tensor, Tensor | float]:
    """The standard errors that the raters' parameters would have if the truth were known."""
    steps: dict[Tensor, Tensor | float] = {}
    for trait in traits:
        raters, counts = trait.raters, trait.raters.counts(trait.ratings)
        variance = raters.variance.maximum(raters.variance.median())
        steps[raters.log_excess] = (2 / (counts + PRIOR_RATINGS)).sqrt()
        steps[raters.bias] = (counts / variance + 1 / raters.bias_variance).rsqrt()
        steps[raters.noise_slope] = (counts[:, None] / 10 + SLOPE_SPREAD**-2).rsqrt()
    return steps


def _raters_log_prior(traits: Sequence[Trait]) -> Tensor:
    return torch.stack([trait.raters.log_prior() for trait in traits]).sum()


def _spread(values: Tensor) -> Tensor:
    spread = (values - values[0]).std(0, correction=0)
    return spread.where(spread > 0, 1.0)
