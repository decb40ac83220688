"""Fitting by L-BFGS: the prior and the raters to the evidence, then the cut points of grades.

Tensors are [items, traits] unless they say otherwise.
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from torchcrowd.data.ratings import Ratings
from torchcrowd.models.gp.likelihood import Observations, RaterLikelihood
from torchcrowd.models.gp.model import PriorGP, Steps, log_normal
from torchcrowd.models.gp.posterior import PosteriorGP
from torchcrowd.parallel import one_blas_thread
from torchcrowd.raters.confusion import cumulative_logit
from torchcrowd.raters.effects import rater_totals
from torchcrowd.raters.gaussian import (
    PRIOR_RATINGS,
    SLOPE_SPREAD,
    GaussianRaters,
    Normal,
    Pooled,
    midpoints,
)
from torchcrowd.raters.panels import Panels, unlike_panels

GRADIENT_TOLERANCE = 0.01  # nats per standard error
SAMPLE_TOLERANCE = 0.2  # the same, where the evidence is that of a sample
GROUP_FOLDS = 8
AMPLE_RATINGS = 300  # they give a rater's noise SD to 4%
SIGNAL_SHIFTS, SHIFT_TOLERANCE = (-3.0, 2.0), 0.45  # in the log of the signal's SD
MIN_RESIDUAL = 1e-3  # of the noise
MIN_PRECISION = 0.1  # of the median item's
GAIN_TOLERANCE = 1e-5  # of the whole gain so far
REJECTED = 1e6  # the loss of a step at which the objective is undefined

LOGISTIC_SD = math.pi / math.sqrt(3)
CROWD_SD, RATER_SD = 1.0, 0.25  # of the priors on the cut points' departures from rounding
CUT_MARGIN = 0.2  # of the gap between two grades
MAX_CUT_FITS, MAX_CUT_ITER = 5, 30


class NoiseInputs(NamedTuple):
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
    searched: Tensor,
    groups: np.ndarray | None = None,
    input_noise: bool,
    max_iter: int,
) -> tuple[PosteriorGP, NoiseInputs | None]:
    """Fit `prior` and `likelihood` in place, and condition on all the ratings.

    The evidence is maximised on the items at the positions `searched`, some or all of those
    `inducing`. If those leave a rater little known, or noise depends on the input, the raters are
    then refitted to all ratings, given each item's leave-one-out forecast. `groups` is [items].
    """
    points = x[inducing]
    sample = observed[searched]
    consensus = likelihood.estimate(observed)
    prior.start_from(points, Normal(consensus.mean[inducing], consensus.variance[inducing]))
    linked_biases = [raters.bias.clone() for raters in likelihood.raters]
    similarity = prior.similarity_among(x[searched])
    tolerance = SAMPLE_TOLERANCE if len(searched) < len(inducing) else GRADIENT_TOLERANCE

    def learn(fixed_biases: Collection[int] = ()) -> tuple[PosteriorGP, Pooled]:
        def objective() -> Tensor:
            evidence = prior.log_evidence(similarity(), likelihood.pool(sample))
            return evidence + prior.log_prior() + likelihood.log_prior()

        steps = prior.standard_errors(len(searched))
        steps |= _rater_steps(likelihood, sample, fixed_biases)
        maximise(objective, steps, max_iter, tolerance)
        if groups is not None and max_iter:
            at_points = likelihood.pool(observed[inducing])
            _fit_across_groups(prior, points, at_points, groups[inducing.cpu().numpy()])
        pooled = likelihood.pool(observed)
        return PosteriorGP(prior, points).condition(x, pooled), pooled

    posterior, pooled = learn()

    panels = {}
    for trait, (raters, ratings, _) in enumerate(likelihood.by_trait(observed)):
        if raters.bias.requires_grad and (unlike := unlike_panels(ratings)):
            panels[trait] = unlike
    if panels:
        forecast = posterior.held_out(x, pooled)
        for trait, unlike in panels.items():
            of_trait = Pooled(*(field[:, trait] for field in pooled))
            raters = likelihood.raters[trait]
            _restore_case_mix(
                raters, of_trait, unlike, linked_biases[trait], forecast.mean[:, trait]
            )
        posterior, pooled = learn(fixed_biases=panels)

    searched_all = pooled.precision.any(1).sum() == len(searched)
    well_known = all(rater_totals(ratings).min() >= AMPLE_RATINGS for ratings in sample.ratings)
    exact_labels = all(raters.fixed for raters in likelihood.raters)
    if exact_labels or ((searched_all or well_known) and not input_noise):
        return posterior, None

    forecast = posterior.held_out(x, pooled)
    inputs = NoiseInputs(x.mean(0), _spread(x), forecast.mean) if input_noise else None
    covariates = inputs.covariates(x) if inputs else None

    def raters_objective() -> Tensor:
        evidence = likelihood.pool(observed, covariates).log_evidence(forecast)
        return evidence.sum() + likelihood.log_prior()

    maximise(raters_objective, _rater_steps(likelihood, observed, panels), max_iter)
    return posterior.condition(x, likelihood.pool(observed, covariates)), inputs


class CutPoints(nn.Module):
    """How each rater turns the forecast of a rating into a grade: a cumulative logit.

    Raters seldom cut the scale halfway between the grades. For a batch of fits, `crowd`
    [fits, 1, classes] and `rater` [fits, annotators, classes] add up to a rater's departures from
    that: a shift in grades, the logs of the inner grades' widths, and the log of the inverse
    temperature.
    """

    def __init__(self, ratings: Ratings, fits: int = 1) -> None:
        super().__init__()
        zeros = ratings.count.new_zeros
        self.crowd = nn.Parameter(zeros(fits, 1, ratings.class_count))
        self.rater = nn.Parameter(zeros(fits, len(ratings.annotators), ratings.class_count))

    def forward(self, ratings: Ratings, forecast: Normal) -> Tensor:
        """[fits, ratings]: each rating's log probability, times its count.

        `forecast` is [ratings].
        """
        departure = self.crowd + self.rater
        edges = pad(_cuts(departure, ratings.levels), (1, 1)).flatten(1)
        inverse_temperature = departure[..., -1].exp().index_select(1, ratings.annotator)
        slope = inverse_temperature * (LOGISTIC_SD * forecast.variance.rsqrt())
        cell = ratings.annotator * (ratings.class_count + 1) + ratings.value
        lower = edges.index_select(1, cell) * slope
        upper = edges.index_select(1, cell + 1) * slope
        # The open ends go in after the product, whose gradient would be NaN at infinity.
        lower = lower.where(ratings.value > 0, -math.inf)
        upper = upper.where(ratings.value < ratings.class_count - 1, math.inf)
        return ratings.count * cumulative_logit(lower, upper, forecast.mean * slope)

    def of_crowd(self, levels: Tensor) -> Tensor:
        """[classes - 1]: the first fit's typical cut points, each between its two grades."""
        cuts = _cuts(self.crowd.detach()[0, 0], levels)
        margin = CUT_MARGIN * levels.diff()
        return cuts.clamp(levels[:-1] + margin, levels[1:] - margin)

    def fit(self, ratings: Ratings, forecast: Normal, training: Tensor | bool = True) -> Self:
        """`forecast` must not have seen these ratings.

        `training` [fits, ratings] masks each fit's ratings.
        """

        def objective() -> Tensor:
            log_prior = log_normal(self.crowd, CROWD_SD) + log_normal(self.rater, RATER_SD)
            return (self(ratings, forecast) * training).sum() + log_prior

        per_grade = rater_totals(ratings)[:, None] / ratings.class_count
        steps: Steps = {
            self.crowd: (per_grade.sum() + CROWD_SD**-2).rsqrt(),
            self.rater: (per_grade + RATER_SD**-2).rsqrt(),
        }
        maximise(objective, steps, MAX_CUT_ITER)
        return self


def held_out_grades(ratings: Ratings, forecast: Normal, fold: Tensor) -> Tensor:
    """[ratings]: log probabilities under cut points learnt without the item's `fold` [items]."""
    left_out = (fold % MAX_CUT_FITS)[ratings.item]
    fits = torch.arange(int(left_out.max()) + 1, device=fold.device)[:, None]
    cut_points = CutPoints(ratings, len(fits)).fit(ratings, forecast, left_out != fits)
    return cut_points(ratings, forecast).gather(0, left_out[None])[0]


def _cuts(departure: Tensor, levels: Tensor) -> Tensor:
    """[..., classes - 1], from departures [..., classes] as in `CutPoints`."""
    halfway = midpoints(levels)
    widths = halfway.diff() * departure[..., 1:-1].exp()
    cuts = pad(widths, (1, 0)).cumsum(-1)
    centre = halfway.mean() + departure[..., :1] * levels.diff().mean()
    return cuts - cuts.mean(-1, keepdim=True) + centre


def maximise(
    objective: Callable[[], Tensor],
    steps: Steps,
    max_iter: int,
    tolerance: float = GRADIENT_TOLERANCE,
) -> None:
    """Move parameters, in place, to the maximum of a log density.

    `steps` maps each to its rough standard error. In those units a rater of five ratings and one
    of five thousand converge together. SciPy's L-BFGS stands in for torch.optim's, whose first use
    takes longer, importing the compiler, than a small fit does.
    """
    parameters = [parameter for parameter in steps if parameter.requires_grad and parameter.numel()]
    if not parameters or not max_iter:
        return
    errors = [torch.ones_like(parameter) * steps[parameter] for parameter in parameters]
    step = parameters_to_vector(errors).detach()
    start = parameters_to_vector(parameters).detach()
    # The parameters become views of one vector, so that one operation moves them all.
    current = start.clone()
    vector_to_parameters(current, parameters)
    first_value = None

    def move_to(position: np.ndarray) -> None:
        torch.add(start, step * start.new_tensor(position), out=current)

    @torch.enable_grad()
    def loss(position: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal first_value
        move_to(position)
        value = objective()
        if not value.isfinite():
            return REJECTED, np.zeros_like(position)
        if first_value is None:
            first_value = value.item()
        gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in gradients])
        return first_value - value.item(), (-step * gradient).cpu().numpy()

    options = {"maxiter": max_iter, "gtol": tolerance, "ftol": GAIN_TOLERANCE, "maxcor": 30}
    with one_blas_thread():
        result = minimize(loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options)
    move_to(result.x)


def _fit_across_groups(prior: PriorGP, x: Tensor, pooled: Pooled, groups: np.ndarray) -> None:
    """Size the signal and the residual so that groups are best forecast from other groups.

    The evidence also rewards forecasting a clip from others by its speaker, which says nothing of a
    new speaker. The forecasts depend only on the ratio of signal to noise, so that is searched;
    their errors then size both. With too few or too small groups, the evidence's sizes stay.
    """
    codes, names = pd.factorize(groups, use_na_sentinel=False)
    if prior.residual is None or not GROUP_FOLDS <= len(names) <= len(codes) / 2:
        return
    similarity = prior.similarity_among(x)()
    rated = _well_rated(pooled)
    count = rated.sum(0).clamp_min(1)
    rater_noise = pooled.precision.reciprocal().where(rated, 0.0).sum(0) / count
    start = prior.signal.log_scale.clone()
    # With many features the evidence leaves no residual, and any signal would then be too much.
    prior.residual.resize(prior.unit**2 / 4)
    inflations = {}

    def loss(log_factor: float) -> float:
        prior.signal.log_scale.copy_(start + log_factor)
        error, variance = prior.held_out_errors(similarity, pooled, codes % GROUP_FOLDS)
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
    """Move each panel's mean bias back toward that of `linked` [annotators].

    Those are the biases that shared items give. The evidence blames the raters for all that the
    features miss of a panel's mean. It may as well be the cases, which can differ between panels as
    much as between items. The `forecast` [items] shows how much features miss.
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
