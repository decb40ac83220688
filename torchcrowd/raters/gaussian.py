"""Raters of a numeric truth: rating = centre + slope x (truth - centre) + bias + Gaussian noise.

Each rater has a slope, a bias and a noise variance. The centre is the mean of all ratings. A slope
near 0 marks a rater whose answers ignore the item, however little they scatter.
"""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import Buffer

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.effects import (
    compare_spreads,
    narrow_and_alone,
    of_item,
    of_rater,
    rater_effects,
    rater_totals,
    sum_by_item,
    sum_by_rater,
)

# Each rater's variance is shrunk as if by this many ratings at the crowd's variance.
PRIOR_RATINGS = 4.0
RELATIVE_FLOOR = 1e-6  # the least variance, as a share of the ratings'
ANCHOR_CERTAINTY = 1e6  # an anchor's precision, as a multiple of the best that a rater can have
SLOPE_SPREAD = 0.5  # prior SD of a rater's noise slopes about the crowd's

# Between these slopes, a rater's say in the crowd's scale and noise goes from none to full.
FLAT_SLOPE, FOLLOWING_SLOPE = 0.1, 0.3
MIN_BIAS_SHARE = 1e-3  # of the usual precision of a bias's prior
SLOPE_SD = 0.25  # of the prior; learning it from the crowd gains under 1% in RMSE
SLOPE_FREEDOM = 4.0  # of Student's t, whose tails let an odd slope escape the shrinkage
SLOPE_DAMPING = 0.7  # all raters step at once, so two of them would each close the whole gap
SLOPE_ROUNDS = 8  # later ones cost time, and gain nothing on public sets
NEGLIGIBLE = 1e-6  # of a rating or a degree of freedom


class Normal(NamedTuple):
    """A Gaussian belief about each item's truth."""

    mean: Tensor
    variance: Tensor


class Pooled(NamedTuple):
    """All that an item's ratings say of its truth t.

    Their log density is `log_fit - precision (t - mean)² / 2`. Each field is [items]. An unrated
    item has zeros throughout.
    """

    mean: Tensor
    precision: Tensor
    log_fit: Tensor

    def posterior(self, prior: Normal) -> Normal:
        variance = prior.variance / (1 + prior.variance * self.precision)
        return Normal(prior.mean + variance * self.precision * (self.mean - prior.mean), variance)

    def log_scatter(self, variance: Tensor) -> Tensor:
        """[items]: the ratings' log density, less that of one reading at `mean`.

        That reading's `variance` is 1 / precision.
        """
        return self.log_fit + (2 * math.pi * variance).log() / 2

    def log_evidence(self, prior: Normal) -> Tensor:
        """[items]: the joint log density of an item's ratings, if its truth is from `prior`."""
        odds = prior.variance * self.precision
        surprise = self.precision * (self.mean - prior.mean) ** 2 / (1 + odds)
        return self.log_fit - (odds.log1p() + surprise) / 2


class GaussianRaters(nn.Module):
    """Each rater's slope, bias and noise variance, shrunk toward the crowd's.

    The slopes are buffers, which `estimate_raters` fits. Were they trained with a predictor, the
    scale of its output would be free to drift.

    `spread` is the variance of the ratings, which sets the starting values. With `covariates` above
    0, a rater's log variance is linear in that many values per item, which the methods then take as
    [items, covariates].
    """

    def __init__(
        self, annotators: int, *, spread: float = 1.0, bias: bool = True, covariates: int = 0
    ) -> None:
        super().__init__()
        zeros = torch.zeros(annotators, dtype=torch.float64)
        self.log_excess = nn.Parameter(zeros + math.log(spread / 2))
        self.bias = nn.Parameter(zeros.clone(), requires_grad=bias)
        self.noise_slope = nn.Parameter(zeros.new_zeros(annotators, covariates))
        self.floor = Buffer(zeros.new_tensor(RELATIVE_FLOOR * spread))
        self.bias_variance = Buffer(zeros.new_tensor(spread / 4))
        self.slope = Buffer(zeros + 1)
        self.centre = Buffer(zeros.new_zeros(()))
        # The rest serves only the fit, and is not stored.
        working = partial(Buffer, persistent=False)
        self.expected_slope = working(zeros + 1)
        self.slope_error = working(zeros + SLOPE_SD)
        self.usual_variance = working(zeros.new_tensor(spread / 2))
        self.added_floor = working(zeros.clone())
        self.bias_freedom = working(zeros.clone())  # the degrees of freedom that the fit took
        self.slope_freedom = working(zeros.clone())

    @classmethod
    def for_ratings(cls, ratings: Ratings, *, bias: bool = True, covariates: int = 0) -> Self:
        """Starting values on the ratings' scale and device.

        Plain labels get a fixed rater who is exact. Without `bias`, the slopes too stay at 1.
        """
        spread = rating_spread(ratings)
        alone = bool(ratings.annotator.min() == ratings.annotator.max())
        bias = bias and not alone
        with ratings.device:
            raters = cls(len(ratings.annotators), spread=spread, bias=bias, covariates=covariates)
        raters.centre.copy_(ratings.numbers.mean())
        if alone and ratings.totals().max() <= 1:
            raters.requires_grad_(False).log_excess.fill_(math.log(RELATIVE_FLOOR**2 * spread))
        elif ratings.class_count > 1:
            # The error of rounding to a grade.
            raters.floor.fill_(ratings.levels.diff().min() ** 2 / 12)
        return raters

    @classmethod
    def for_predictor(cls, ratings: Ratings, **options: Any) -> Self:
        """`for_ratings`, where the raters will be trained with a predictor.

        A flat predictor fits a lazy rater exactly, and without shared items no slope shows the
        fault. So such a rater's noise variance is kept above the variance of all ratings.
        """
        raters = cls.for_ratings(ratings, **options)
        if raters.bias.requires_grad:
            raters.added_floor.masked_fill_(narrow_and_alone(ratings), rating_spread(ratings))
        return raters

    @property
    def fixed(self) -> bool:
        """Whether the ratings are taken as exact, so that there is nothing to learn."""
        return not self.log_excess.requires_grad

    @property
    def variance(self) -> Tensor:
        """[annotators]: the noise variance, at covariates of 0."""
        return self.floor + self.added_floor + self.log_excess.exp()

    @property
    def following(self) -> Tensor:
        """[annotators]: 1 if a rater's answers rise with the truth; 0 if they are flat or fall."""
        return ((self.slope - FLAT_SLOPE) / (FOLLOWING_SLOPE - FLAT_SLOPE)).clamp(0, 1)

    @property
    def slope_is_measured(self) -> Tensor:
        """[annotators]: whether other raters or anchors have shown anything of the slope."""
        return self.slope_freedom > NEGLIGIBLE

    def forward(
        self,
        ratings: Ratings,
        anchors: Tensor | None = None,
        covariates: Tensor | None = None,
        *,
        with_fit: bool = True,
    ) -> Pooled:
        """Pool each item's ratings by their precision.

        `anchors` is [items]: the truth where known, else NaN. EM does not need `log_fit`, and saves
        half the time by leaving it at 0.
        """
        variance = self._rating_variance(ratings, covariates)
        slope, intercept = self.line(ratings)
        weight = ratings.count * slope / variance
        unbiased = ratings.numbers - intercept
        precision = sum_by_item(ratings, weight * slope)
        mean = sum_by_item(ratings, weight * unbiased) / precision.where(precision > 0, 1.0)
        if anchors is not None:
            mean = mean.where(anchors.isnan(), anchors)
            precision = precision.where(anchors.isnan(), ANCHOR_CERTAINTY / self.floor)
        if not with_fit:
            return Pooled(mean, precision, torch.zeros_like(mean))
        log_fit = _log_density(unbiased - slope * of_item(ratings, mean), variance)
        return Pooled(mean, precision, sum_by_item(ratings, ratings.count * log_fit))

    def log_prior(self) -> Tensor:
        """Up to a constant. Variances are scaled inverse chi-squared, and the rest Gaussian."""
        # Raters who do not follow the truth are drawn to the crowd's noise, but must not move it.
        variance = self.variance
        if_following = (variance / self._crowd_variance()).log()
        if_not = variance.log() + self.usual_variance / variance
        variances = -PRIOR_RATINGS / 2 * if_not.lerp(if_following, self.following).sum()
        biases = -(self.bias.square() * self.bias_precision()).sum() / 2
        crowd_slope = self.noise_slope.mean(0)
        departures = (self.noise_slope - crowd_slope) / SLOPE_SPREAD
        slopes = departures.square().sum() + crowd_slope.square().sum()
        return variances + biases - slopes / 2

    def bias_precision(self) -> Tensor:
        """[annotators]: of the biases' prior, by which those of rising slopes average 0."""
        share = (self.slope > 0) / self.slope.clamp_min(FOLLOWING_SLOPE)
        return share.clamp_min(MIN_BIAS_SHARE) / self.bias_variance

    def shared_bias(self) -> Tensor:
        """How far the truth must rise, and the biases fall with it, to suit their prior best."""
        pull = self.bias_precision() * self.slope
        return pull @ self.bias / (pull @ self.slope)

    @torch.no_grad()
    def update_noise(self, ratings: Ratings, truth: Normal) -> None:
        """The M-step for noise that has no covariates."""
        errors = sum_by_rater(ratings, self._residuals(ratings, truth.mean) ** 2)
        squares = errors + self.slope**2 * sum_by_rater(ratings, of_item(ratings, truth.variance))
        # Fitting the line shrank the residuals, and the line's own error adds as much again.
        squares += 2 * (self.bias_freedom + self.slope_freedom) * self.variance
        self.usual_variance.copy_(self._crowd_variance())
        squares += PRIOR_RATINGS * self.usual_variance
        variance = squares / (rater_totals(ratings) + PRIOR_RATINGS)
        excess = variance - self.floor - self.added_floor
        self.log_excess.copy_(excess.maximum(self.floor / 100).log())

    @torch.no_grad()
    def update_biases(self, ratings: Ratings, anchors: Tensor | None, tol: float) -> Tensor:
        """Fit the biases to shared items and anchors alone, then how far they spread.

        How a rater's items differ from all items may be their mix of cases, so it is not used.
        Returns the share of each rating that was compared, [ratings].
        """
        known = None if anchors is None else anchors - self.centre
        numbers = ratings.numbers - self.centre
        precision, ridge = 1 / self.variance, self.bias_precision()
        bias, compared = rater_effects(
            ratings, numbers, self.slope, precision, ridge, known, self.bias, tol
        )
        self.bias.copy_(bias)
        information = precision * sum_by_rater(ratings, compared)
        uncertainty = 1 / (information + 1 / self.bias_variance)
        self.bias_freedom.copy_(information * uncertainty)
        # One imaginary rater, biased by half the crowd's noise, keeps the spread above 0.
        squares = (self.bias.square() + uncertainty).sum() + self._crowd_variance() / 4
        self.bias_variance.copy_(squares / (len(uncertainty) + 1))
        return compared

    @torch.no_grad()
    def update_slopes(
        self, ratings: Ratings, compared: Tensor, anchors: Tensor | None, prior: Normal
    ) -> None:
        """A damped Newton step on the slopes, whose prior is Student's t about `expected_slope`.

        Ratings are set only against the item's other ratings, or its anchor: a rater whose cases
        are all alike is no lazier for it. `compared` is from `update_biases`.
        """
        pooled = self(ratings, anchors, with_fit=False)
        truth = of_item(ratings, pooled.posterior(prior).mean)
        # A line that turns about the mean of its rater's cases leaves their offset as it is.
        pivot = sum_by_rater(ratings, compared * truth) / sum_by_rater(ratings, compared)
        pivot = pivot.where(pivot.isfinite(), self.centre)
        lever = truth - of_rater(ratings, pivot)
        moments = lever * self._residuals(ratings, pooled.mean)
        score = sum_by_rater(ratings, moments) / self.variance
        information = sum_by_rater(ratings, compared * lever**2) / self.variance

        # Where errors grow at the scale's ends, the score varies more than its information says.
        score_variance = sum_by_rater(ratings, moments**2) / self.variance**2
        trust = (information / score_variance).nan_to_num(1.0).clamp_max(1)
        ridge = self._student_weight() / SLOPE_SD**2
        gradient = trust * score - ridge * (self.slope - self.expected_slope)
        curvature = trust * information + ridge
        step = SLOPE_DAMPING * gradient / curvature
        self.slope.add_(step)
        self.bias.sub_(step * (pivot - self.centre))
        self.slope_error.copy_(curvature.rsqrt())
        self.slope_freedom.copy_(1 - ridge / curvature)

    @torch.no_grad()
    def rescale(self, ratings: Ratings, truth: Normal) -> Normal:
        """Make the typical slope 1. Returns `truth` on that scale."""
        say = self.expected_slope * self.following
        vote = self.slope_is_measured * say * self._student_weight() * rater_totals(ratings)
        typical = (vote @ self.slope + NEGLIGIBLE) / (vote.sum() + NEGLIGIBLE)
        self.slope.copy_((self.slope / typical).where(self.slope_is_measured, self.expected_slope))
        mean = self.centre + typical * (truth.mean - self.centre)
        return Normal(mean, typical**2 * truth.variance)

    def line(self, ratings: Ratings) -> tuple[Tensor, Tensor]:
        """[ratings]: the slope and the intercept with which each one's rater answers."""
        intercept = self.bias + (1 - self.slope) * self.centre
        return of_rater(ratings, self.slope), of_rater(ratings, intercept)

    def forecast(self, ratings: Ratings, truth: Normal, covariates: Tensor | None = None) -> Normal:
        """[ratings]: what each rater is expected to say, given a belief about the items."""
        slope, intercept = self.line(ratings)
        noise = self._rating_variance(ratings, covariates)
        variance = slope**2 * truth.variance[ratings.item] + noise
        return Normal(intercept + slope * truth.mean[ratings.item], variance)

    def log_likelihood(
        self, ratings: Ratings, truth: Normal, covariates: Tensor | None = None
    ) -> Tensor:
        """[items]: the `summed_log_likelihood` of the ratings, given a belief about the items."""
        mean, variance = self.forecast(ratings, truth, covariates)
        if ratings.classes is not None:
            variance = variance - self.floor  # which is the error of rounding to a grade
        return summed_log_likelihood(ratings, Normal(mean, variance))

    def _residuals(self, ratings: Ratings, truth: Tensor) -> Tensor:
        slope, intercept = self.line(ratings)
        return ratings.numbers - intercept - slope * of_item(ratings, truth)

    def _rating_variance(self, ratings: Ratings, covariates: Tensor | None) -> Tensor:
        if covariates is None:
            return of_rater(ratings, self.variance)
        shift = (of_rater(ratings, self.noise_slope) * of_item(ratings, covariates)).sum(1)
        excess = (of_rater(ratings, self.log_excess) + shift).exp()
        return of_rater(ratings, self.floor + self.added_floor) + excess

    def _crowd_variance(self) -> Tensor:
        """The harmonic mean: the prior's centre that best explains the raters' variances."""
        weight = self.following + NEGLIGIBLE
        return weight.sum() / (weight / self.variance).sum()

    def _student_weight(self) -> Tensor:
        """[annotators]: what makes Student's t a Gaussian; near 0 for an odd slope."""
        squares = (self.slope - self.expected_slope) ** 2 + self.slope_error**2
        return (SLOPE_FREEDOM + 1) / (SLOPE_FREEDOM + squares / SLOPE_SD**2)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Formats 1 and 2 had no slopes, which is to say slopes of 1."""
        state_dict.setdefault(f"{prefix}slope", torch.ones_like(self.slope))
        state_dict.setdefault(f"{prefix}centre", self.centre)
        super()._load_from_state_dict(state_dict, prefix, *args)


@torch.no_grad()
def estimate_raters(
    raters: GaussianRaters,
    ratings: Ratings,
    anchors: Tensor | None = None,
    *,
    max_iter: int = 100,
    tol: float = 1e-5,
) -> Normal:
    """Fit `raters` in place by EM, with no features, and return the consensus.

    All truths come from one Gaussian, which is learnt too. EM stops once no item moves by `tol` of
    the ratings' SD.
    """
    spread = rating_spread(ratings)
    rated = ratings.totals() > 0
    if anchors is not None and (rated & anchors.isnan()).any():
        # Many anchors of one value would shrink the prior's variance to nothing.
        rated &= anchors.isnan()
    share = rated.double() / rated.sum()
    prior = Normal(ratings.numbers.mean(), ratings.count.new_tensor(spread))
    within = variance_within_items(ratings)
    if within and not raters.fixed:
        # Singly rated items say nothing of noise, and where they abound EM hardly leaves its start.
        raters.log_excess.copy_((within - raters.floor).maximum(raters.floor).log())
    shows_slopes = False
    if raters.bias.requires_grad:
        barely_moves, shows_slopes = compare_spreads(ratings)
        # From 1, one who barely moves could pass for an exact rater of items that are all alike.
        raters.expected_slope.copy_(~barely_moves)
        raters.slope.copy_(~barely_moves)
    truth = raters(ratings, anchors, with_fit=False).posterior(prior)
    for done in range(max_iter):
        if not raters.fixed:
            raters.update_noise(ratings, truth)
        if raters.bias.requires_grad:
            compared = raters.update_biases(ratings, anchors, tol)
            if shows_slopes and done < SLOPE_ROUNDS:
                raters.update_slopes(ratings, compared, anchors, prior)
                truth = raters.rescale(ratings, truth)
        centre = share @ truth.mean
        variance = share @ ((truth.mean - centre) ** 2 + truth.variance)
        # One imaginary item stops a small study from concluding that its items are all alike.
        prior = Normal(centre, variance + (spread - variance) / (rated.sum() + 1))
        previous, truth = truth, raters(ratings, anchors, with_fit=False).posterior(prior)
        if (truth.mean - previous.mean).abs().max() < tol * math.sqrt(spread):
            break
    return truth


def variance_within_items(ratings: Ratings) -> Tensor:
    """The pooled variance of ratings about their item's mean; 0 if no item has two."""
    squares = ratings.count @ (ratings.numbers - of_item(ratings, ratings.mean())) ** 2
    return squares / (ratings.totals() - 1).clamp_min(0).sum().clamp_min(1)


def rating_spread(ratings: Ratings) -> float:
    """The variance of all ratings; 1 if they are all equal."""
    numbers = ratings.numbers - ratings.numbers[0]
    return float(numbers.cov(aweights=ratings.count, correction=0)) or 1.0


def summed_log_likelihood(ratings: Ratings, expected: Normal) -> Tensor:
    """[items]: the log density of the ratings, each taken alone and `expected` [ratings].

    For grades, it is the log probability of rounding to them.
    """
    if ratings.classes is None:
        terms = _log_density(ratings.value - expected.mean, expected.variance)
    else:
        edges = _edges(midpoints(ratings.levels))
        terms = _log_mass(expected, edges[ratings.value], edges[ratings.value + 1])
    return sum_by_item(ratings, ratings.count * terms)


def grade_probabilities(truth: Normal, levels: Tensor) -> Tensor:
    """[items, classes]: the mass that lies nearest to each of `levels`."""
    return mass_between(truth, midpoints(levels))


def mass_between(truth: Normal, cuts: Tensor) -> Tensor:
    """[items, cuts + 1]: the mass in each of the ranges that the rising `cuts` mark off."""
    edges = _edges(cuts)
    belief = Normal(truth.mean[:, None], truth.variance[:, None])
    return _log_mass(belief, edges[:-1], edges[1:]).exp()


def midpoints(levels: Tensor) -> Tensor:
    return (levels[1:] + levels[:-1]) / 2


def _edges(cuts: Tensor) -> Tensor:
    infinity = cuts.new_full((1,), math.inf)
    return torch.cat([-infinity, cuts, infinity])


def _log_mass(belief: Normal, low: Tensor, high: Tensor) -> Tensor:
    low, high = ((edge - belief.mean) / belief.variance.sqrt() for edge in (low, high))
    # Mirrored into the lower tail, where the normal CDF keeps its digits.
    near = torch.special.log_ndtr(high.minimum(-low))
    far = torch.special.log_ndtr(low.minimum(-high))
    return near + (-(far - near).expm1()).log()


def _log_density(error: Tensor, variance: Tensor) -> Tensor:
    return -(error**2 / variance + (2 * math.pi * variance).log()) / 2
