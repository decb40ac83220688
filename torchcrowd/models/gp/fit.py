"""Fitting a `PriorGP` and a `RaterLikelihood` by L-BFGS on the evidence.

Tensors are [items, traits].
"""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize, minimize_scalar
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from torchcrowd.models.gp.kernels import LOG_SCALE_STEP, kernel_steps
from torchcrowd.models.gp.likelihood import Observations, RaterLikelihood
from torchcrowd.models.gp.model import PriorGP
from torchcrowd.models.gp.posterior import PosteriorGP
from torchcrowd.raters.effects import rater_totals
from torchcrowd.raters.gaussian import PRIOR_RATINGS, SLOPE_SPREAD, GaussianRaters, Normal, Pooled
from torchcrowd.raters.panels import Panels, unlike_panels

GRADIENT_TOLERANCE = 0.01  # nats per standard error
ROUGH_GRADIENT = 0.2
GROUP_FOLDS = 8
AMPLE_RATINGS = 300  # they give a rater's noise SD to 4%
SIGNAL_SHIFTS, SHIFT_TOLERANCE = (-3.0, 2.0), 0.45  # in the log of the signal's SD
MIN_RESIDUAL = 1e-3  # of the noise
MIN_PRECISION = 0.1  # of the median item's
GAIN_TOLERANCE = 1e-5  # of the whole gain so far
REJECTED = 1e6  # the loss of a step at which the objective is undefined

_LIMITS_LOCK = threading.Lock()
_limits: list[Any] = []

Steps = dict[Tensor, Tensor | float]


@dataclass(frozen=True)
class NoiseInputs:
    """What a rater's noise may depend on: how severe the item looks to the model, and each feature.

    `centre` and `scale` are [features]. `severity` holds the training items' leave-one-out
    forecasts.
    """

    centre: Tensor
    scale: Tensor
    severity: Tensor

    def covariates(self, x: Tensor, forecast: Tensor | None = None) -> list[Tensor]:
        """For each trait, [items, 1 + features].

        Severity weighs as much as all the features together.
        """
        forecast = self.severity if forecast is None else forecast
        severity = (forecast - self.severity.mean(0)) / _spread(self.severity)
        features = (x - self.centre) / (self.scale * x.shape[1] ** 0.5)
        return [torch.cat([column[:, None], features], 1) for column in severity.T]


@torch.no_grad()
def fit_gp(
    prior: PriorGP,
    likelihood: RaterLikelihood,
    x: Tensor,
    observed: Observations,
    inducing: Tensor,
    *,
    searched: Tensor | None = None,
    groups: np.ndarray | None = None,
    input_noise: bool,
    max_iter: int,
) -> tuple[PosteriorGP, NoiseInputs | None]:
    """Fit `prior` and `likelihood` in place, and condition on all the ratings.

    The evidence is maximised on the items at the positions `searched`, by default all those
    `inducing`. If those leave a rater little known, or noise depends on the input, the raters are
    then refitted to all ratings, given each item's leave-one-out forecast. `groups` is [items].
    """
    searched = inducing if searched is None else searched
    points, sample = x[inducing], observed[searched]
    consensus = likelihood.estimate(observed)
    prior.start_from(points, Normal(consensus.mean[inducing], consensus.variance[inducing]))
    linked_biases = [raters.bias.clone() for raters in likelihood.raters]
    similarity = prior.similarity_among(x[searched])
    folds = [] if prior.residual is None else _group_folds(groups, inducing)

    tolerance = ROUGH_GRADIENT if len(searched) < len(inducing) else GRADIENT_TOLERANCE

    def learn(fixed_biases: Collection[int] = ()) -> tuple[PosteriorGP, Pooled]:
        def objective() -> Tensor:
            evidence = prior.log_evidence(similarity(), likelihood.pool(sample))
            return evidence + prior.log_prior() + likelihood.log_prior()

        steps = _prior_steps(prior, len(searched)) | _rater_steps(likelihood, sample, fixed_biases)
        maximise(objective, steps, max_iter, tolerance)
        if folds and max_iter:
            at_points = likelihood.pool(observed[inducing])
            _fit_across_groups(prior, prior.similarity_among(points)(), at_points, folds)
        pooled = likelihood.pool(observed)
        return PosteriorGP(prior, points).condition(x, pooled), pooled

    posterior, pooled = learn()

    panels = {}
    for trait, (raters, ratings, _) in enumerate(likelihood.by_trait(observed)):
        if raters.bias.requires_grad and (found := unlike_panels(ratings)):
            panels[trait] = found
    if panels:
        forecast = posterior.held_out(x, pooled)
        for trait, found in panels.items():
            own = Pooled(*(field[:, trait] for field in pooled))
            _restore_case_mix(
                likelihood.raters[trait], own, found, linked_biases[trait], forecast.mean[:, trait]
            )
        posterior, pooled = learn(fixed_biases=panels)

    exact = pooled.precision.any(1).sum() == len(searched)
    well_known = all(rater_totals(ratings).min() >= AMPLE_RATINGS for ratings in sample.ratings)
    if all(raters.fixed for raters in likelihood.raters) or (
        (exact or well_known) and not input_noise
    ):
        return posterior, None

    forecast = posterior.held_out(x, pooled)
    inputs = NoiseInputs(x.mean(0), _spread(x), forecast.mean) if input_noise else None
    covariates = None if inputs is None else inputs.covariates(x)
    maximise(
        lambda: (
            likelihood.pool(observed, covariates).log_evidence(forecast).sum()
            + likelihood.log_prior()
        ),
        _rater_steps(likelihood, observed, fixed_biases=panels),
        max_iter,
    )
    return posterior.condition(x, likelihood.pool(observed, covariates)), inputs


def maximise(
    objective: Callable[[], Tensor],
    steps: Steps,
    max_iter: int,
    tolerance: float = GRADIENT_TOLERANCE,
) -> None:
    """Move parameters, in place, to the maximum of a log density. `steps` maps each to its rough
    standard error.

    In those units a rater of five ratings and one of five thousand converge together. SciPy's
    L-BFGS stands in for torch.optim's, whose first use takes longer, importing the compiler, than a
    small fit does.
    """
    parameters = [parameter for parameter in steps if parameter.requires_grad and parameter.numel()]
    if not parameters or not max_iter:
        return
    start = parameters_to_vector(parameters).detach()
    step = parameters_to_vector(
        torch.ones_like(parameter) * steps[parameter] for parameter in parameters
    ).detach()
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

    options = {"maxiter": max_iter, "gtol": tolerance, "ftol": GAIN_TOLERANCE, "maxcor": 30}
    with _one_blas_thread():
        move_to(
            minimize(loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options).x
        )


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Between L-BFGS's tiny products SciPy's idle threads spin on torch's cores, so a fit takes
    four times as long.

    The limit holds for the whole process, so of fits that run side by side the first sets it and
    the last lifts it.
    """
    with _LIMITS_LOCK:
        _limits.append(_limits[0] if _limits else _scipy_blas().limit(limits=1))
    try:
        yield
    finally:
        with _LIMITS_LOCK:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


@cache
def _scipy_blas() -> ThreadpoolController:
    return ThreadpoolController().select(prefix="libscipy_openblas")


def _group_folds(groups: np.ndarray | None, inducing: Tensor) -> list[Tensor]:
    """Positions among the `inducing` items, with no group in two folds.

    Too few or too small groups give no folds.
    """
    if groups is None:
        return []
    codes, names = pd.factorize(groups[inducing.cpu().numpy()], use_na_sentinel=False)
    if not GROUP_FOLDS <= len(names) <= len(codes) / 2:
        return []
    return [
        inducing.new_tensor(np.flatnonzero(codes % GROUP_FOLDS == fold))
        for fold in range(GROUP_FOLDS)
    ]


def _fit_across_groups(
    prior: PriorGP, similarity: Tensor, pooled: Pooled, folds: list[Tensor]
) -> None:
    """Size the signal and the residual so that groups are best forecast from other groups.

    The evidence also rewards forecasting a clip from others by its speaker, which says nothing of a
    new speaker. The forecasts depend only on the ratio of signal to noise, so that is searched;
    their errors then size both.
    """
    assert prior.residual is not None
    rated = _well_rated(pooled)
    count = rated.sum(0).clamp_min(1)
    rater_noise = pooled.precision.reciprocal().where(rated, 0.0).sum(0) / count
    start = prior.signal.log_scale.clone()
    # With many features the evidence leaves no residual, and any signal would then be too much.
    prior.residual.resize(prior.unit**2 / 4)
    inflations = {}

    def loss(log_factor: float) -> float:
        prior.signal.log_scale.copy_(start + log_factor)
        error, variance = prior.held_out_errors(similarity, pooled, folds)
        inflation = (error.square() / variance).where(rated, 0.0).sum(0) / count
        inflations[log_factor] = inflation = inflation.clamp_min(MIN_RESIDUAL)
        return float(variance[rated].log().sum() + count.double() @ inflation.log())

    best = minimize_scalar(
        loss, bounds=SIGNAL_SHIFTS, method="bounded", options={"xatol": SHIFT_TOLERANCE}
    ).x
    prior.signal.log_scale.copy_(start + best + inflations[best].log() / 2)
    noise = inflations[best] * (prior.residual().diagonal() + rater_noise)
    prior.residual.resize((noise - rater_noise).maximum(MIN_RESIDUAL * noise))


def _restore_case_mix(
    raters: GaussianRaters, pooled: Pooled, panels: Panels, linked: Tensor, forecast: Tensor
) -> None:
    """Move each panel's mean bias back toward that of the `linked` biases [annotators], which
    shared items give.

    The evidence blames the raters for all that the features miss of a panel's mean. It may as well
    be the cases, which can differ between panels as much as between items. The `forecast` [items]
    shows how much features miss.
    """
    rated = _well_rated(pooled)
    missed = (pooled.mean - forecast)[rated].square().mean()
    explained = (1 - missed / pooled.mean[rated].var().clamp_min(raters.floor)).clamp_min(0)
    moved = (raters.bias - linked)[None, :, None]
    size = panels.total(torch.ones_like(moved))
    kept = explained * raters.bias_variance / (raters.bias_variance + size * missed)
    raters.bias.sub_(((1 - kept) * panels.total(moved) / size)[0, :, 0])


def _well_rated(pooled: Pooled) -> Tensor:
    """Not the items that only lazy raters heard, whose vast errors would swamp a plain average."""
    precision = pooled.precision.where(pooled.precision > 0, torch.nan)
    return precision > MIN_PRECISION * precision.nanquantile(0.5, dim=0)


def _prior_steps(prior: PriorGP, items: int) -> Steps:
    steps = kernel_steps(prior.kernel)
    steps[prior.mean] = prior.unit / 3
    steps |= dict.fromkeys(prior.signal.parameters(), LOG_SCALE_STEP)
    if prior.residual is not None:
        steps |= dict.fromkeys(prior.residual.parameters(), items**-0.5)
    return steps


def _rater_steps(
    likelihood: RaterLikelihood, observed: Observations, fixed_biases: Collection[int]
) -> Steps:
    """The standard errors that the raters' parameters would have if the truth were known.

    The traits at the positions `fixed_biases` keep their biases.
    """
    steps: Steps = {}
    for trait, (raters, ratings, _) in enumerate(likelihood.by_trait(observed)):
        counts = rater_totals(ratings)
        variance = raters.variance.maximum(raters.variance.median())
        steps[raters.log_excess] = (2 / (counts + PRIOR_RATINGS)).sqrt()
        if trait not in fixed_biases:
            steps[raters.bias] = (counts / variance + raters.bias_precision()).rsqrt()
        steps[raters.noise_slope] = (counts[:, None] / 10 + SLOPE_SPREAD**-2).rsqrt()
    return steps


def _spread(values: Tensor) -> Tensor:
    spread = (values - values[0]).std(0, correction=0)
    return spread.where(spread > 0, 1.0)
