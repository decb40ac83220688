"""Learning the GP and its raters from the ratings of one or more traits. Tensors are [items, traits]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from torchcrowd.data.ratings import Ratings
from torchcrowd.models.gp.model import RELEVANCE_SD, InducingBasis, Posterior, TruthPrior
from torchcrowd.raters.gaussian import PRIOR_RATINGS, SLOPE_SPREAD, GaussianRaters, Normal, Pooled, estimate_raters
from torchcrowd.raters.panels import Panels, unlike_panels

GRADIENT_TOLERANCE = 0.01  # nats per standard error
GAIN_TOLERANCE = 1e-5  # of the whole gain so far
REJECTED = 1e6

START_ROUNDS, START_TOLERANCE = 30, 1e-3

Steps = dict[Tensor, Tensor | float]


def maximise(objective: Callable[[], Tensor], steps: dict[Tensor, Tensor | float], max_iter: int) -> None:
    """Move parameters, in place, to the maximum of a log density. `steps` maps each to its rough standard error.

    In those units a rater of five ratings and one of five thousand converge together. SciPy's L-BFGS stands in for
    torch.optim's, whose first use takes longer, importing the compiler, than a small fit does.
    """
    parameters = [parameter for parameter in steps if parameter.requires_grad and parameter.numel()]
    if not parameters or not max_iter:
        return
    start = parameters_to_vector(parameters).detach()
    step = parameters_to_vector(torch.ones_like(parameter) * steps[parameter] for parameter in parameters).detach()
    first: list[float] = []

    def move_to(position: np.ndarray) -> None:
        vector_to_parameters(start + step * start.new_tensor(position), parameters)

    @torch.enable_grad()
    def loss(position: np.ndarray) -> tuple[float, np.ndarray]:
        move_to(position)
        value = objective()
        if not value.isfinite():
            return REJECTED, np.zeros_like(position)
        if not first:
            first.append(value.item())
        gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in gradients])
        return first[0] - value.item(), (-step * gradient).cpu().numpy()

    options = {"maxiter": max_iter, "gtol": GRADIENT_TOLERANCE, "ftol": GAIN_TOLERANCE, "maxcor": 30}
    with _scipy_blas().limit(limits=1):
        move_to(minimize(loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options).x)


@cache
def _scipy_blas() -> ThreadpoolController:
    """Between L-BFGS's tiny products its idle threads spin on torch's cores, which makes a fit four times as long."""
    return ThreadpoolController().select(prefix="libscipy_openblas")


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
    linked = [trait.raters.bias.clone() for trait in traits]

    def learn(held: Sequence[int] = ()) -> tuple[Posterior, Pooled]:
        some = [trait.take(inducing) for trait in traits]
        _maximise_evidence(prior, x[inducing], some, _rater_steps(some, held), max_iter)
        pooled = pool_traits(traits, x)
        return Posterior.condition(InducingBasis(prior, x[inducing]), x, prior.observe(pooled)), pooled

    posterior, pooled = learn()
    each_alone = torch.arange(len(x), device=x.device)
    panels = {
        k: found
        for k, trait in enumerate(traits)
        if trait.raters.bias.requires_grad and (found := unlike_panels(trait.ratings))
    }
    if panels:
        forecast = posterior.held_out(x, prior.observe(pooled), each_alone)
        for k in panels:
            _restore_case_mix(traits[k], panels[k], linked[k], forecast.mean[:, k])
        posterior, pooled = learn(held=list(panels))
    exact = pooled.precision.any(1).sum() == len(inducing)
    if all(trait.raters.fixed for trait in traits) or (exact and not input_noise):
        return posterior, None

    forecast = posterior.held_out(x, prior.observe(pooled), each_alone)
    inputs = NoiseInputs(x.mean(0), _spread(x), forecast.mean) if input_noise else None
    maximise(
        lambda: pool_traits(traits, x, inputs).log_evidence(forecast).sum() + _raters_log_prior(traits),
        _rater_steps(traits, list(panels)),
        max_iter,
    )
    return Posterior.condition(posterior.basis, x, prior.observe(pool_traits(traits, x, inputs))), inputs


def _restore_case_mix(trait: Trait, panels: Panels, linked: Tensor, forecast: Tensor) -> None:
    """Move each panel's mean bias back toward that of the `linked` biases [annotators], which shared items give.

    The evidence blames the raters for all that the features miss of a panel's mean. It may as well be the cases,
    which can differ between panels as much as between items. The `forecast` [items] shows how much features miss.
    """
    raters, pooled = trait.raters, trait.pool()
    rated = pooled.precision > 0
    missed = (pooled.mean - forecast)[rated].square().mean()
    explained = (1 - missed / pooled.mean[rated].var().clamp_min(raters.floor)).clamp_min(0)
    moved = (raters.bias - linked)[None, :, None]
    size = panels.total(torch.ones_like(moved))
    kept = explained * raters.bias_variance / (raters.bias_variance + size * missed)
    raters.bias.sub_(((1 - kept) * panels.total(moved) / size)[0, :, 0])


def _maximise_evidence(
    prior: TruthPrior, x: Tensor, traits: Sequence[Trait], rater_steps: Steps, max_iter: int
) -> None:
    per_item = len(x) ** -0.5
    lengths = prior.kernel.raw_lengthscale
    steps: Steps = {
        lengths: 0.2 if lengths.numel() == 1 else RELEVANCE_SD / 2,
        prior.mean: prior.unit / 3,
        prior.signal.log_scale: 0.2,
        prior.signal.mixing: 0.2,
    }
    if prior.residual is not None:
        steps |= {prior.residual.log_scale: per_item, prior.residual.mixing: per_item}
    maximise(
        lambda: prior.log_evidence(x, pool_traits(traits, x)) + prior.log_prior() + _raters_log_prior(traits),
        steps | rater_steps,
        max_iter,
    )


def _rater_steps(traits: Sequence[Trait], held: Sequence[int]) -> Steps:
    """The standard errors that the raters' parameters would have if the truth were known.

    The traits at the positions `held` keep their biases.
    """
    steps: Steps = {}
    for k, trait in enumerate(traits):
        raters, counts = trait.raters, trait.raters.counts(trait.ratings)
        variance = raters.variance.maximum(raters.variance.median())
        steps[raters.log_excess] = (2 / (counts + PRIOR_RATINGS)).sqrt()
        if k not in held:
            steps[raters.bias] = (counts / variance + 1 / raters.bias_variance).rsqrt()
        steps[raters.noise_slope] = (counts[:, None] / 10 + SLOPE_SPREAD**-2).rsqrt()
    return steps


def _raters_log_prior(traits: Sequence[Trait]) -> Tensor:
    return torch.stack([trait.raters.log_prior() for trait in traits]).sum()


def _spread(values: Tensor) -> Tensor:
    spread = (values - values[0]).std(0, correction=0)
    return spread.where(spread > 0, 1.0)
