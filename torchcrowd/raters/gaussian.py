"""Raters of a numeric truth: rating = truth + the rater's bias + Gaussian noise of the rater's variance."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.dependence import find_retests, has_retests
from torchcrowd.raters.effects import comparisons, rater_effects

PRIOR_RATINGS = 4.0  # each rater's variance is shrunk as if by this many ratings at the crowd's variance
RELATIVE_FLOOR = 1e-6  # the least variance, as a share of the ratings'
ANCHOR_CERTAINTY = 1e6  # an anchor's precision, as a multiple of the best that a rater can have
SLOPE_SPREAD = 0.5  # prior SD of a rater's noise slopes about the crowd's


class Normal(NamedTuple):
    """A Gaussian belief about each item's truth."""

    mean: Tensor
    variance: Tensor


class Pooled(NamedTuple):
    """All that an item's ratings say of its truth t: their log density is `log_fit - precision (t - mean)² / 2`.

    Each field is [items]. An unrated item has zeros throughout.
    """

    mean: Tensor
    precision: Tensor
    log_fit: Tensor

    def posterior(self, prior: Normal) -> Normal:
        variance = prior.variance / (1 + prior.variance * self.precision)
        return Normal(prior.mean + variance * self.precision * (self.mean - prior.mean), variance)

    def log_scatter(self, variance: Tensor) -> Tensor:
        """[items]: the ratings' log density, less that of one reading at `mean` whose `variance` is 1 / precision."""
        return self.log_fit + (2 * math.pi * variance).log() / 2

    def log_evidence(self, prior: Normal) -> Tensor:
        """[items]: the joint log density of each item's ratings, its truth being drawn from `prior`."""
        odds = prior.variance * self.precision
        return self.log_fit - (odds.log1p() + self.precision * (self.mean - prior.mean) ** 2 / (1 + odds)) / 2


class GaussianRaters(nn.Module):
    """A noise variance and a bias per rater, in the ratings' units, both shrunk toward the crowd's.

    `spread` is the variance of the ratings, which sets the starting values. With `covariates` above 0, a rater's log
    variance is linear in that many values per item, which the methods then take as [items, covariates].
    """

    floor: Tensor
    bias_variance: Tensor

    def __init__(self, annotators: int, *, spread: float = 1.0, bias: bool = True, covariates: int = 0) -> None:
        super().__init__()
        zeros = torch.zeros(annotators, dtype=torch.float64)
        self.log_excess = nn.Parameter(zeros + math.log(spread / 2))
        self.bias = nn.Parameter(zeros.clone(), requires_grad=bias)
        self.noise_slope = nn.Parameter(zeros.new_zeros(annotators, covariates))
        self.register_buffer("floor", zeros.new_tensor(RELATIVE_FLOOR * spread))
        self.register_buffer("bias_variance", zeros.new_tensor(spread / 4))

    @classmethod
    def for_ratings(cls, ratings: Ratings, *, bias: bool = True, covariates: int = 0) -> Self:
        """Starting values on the ratings' scale and device. Plain labels get a fixed rater who is exact."""
        spread = rating_spread(ratings)
        alone = len(ratings.annotator.unique()) == 1
        with ratings.device:
            raters = cls(len(ratings.annotators), spread=spread, bias=bias and not alone, covariates=covariates)
        if alone and ratings.totals().max() <= 1:
            raters.requires_grad_(False).log_excess.fill_(math.log(RELATIVE_FLOOR**2 * spread))
        elif ratings.class_count > 1:
            raters.floor.fill_(ratings.levels.diff().min() ** 2 / 12)  # the error of rounding to a grade
        return raters

    @property
    def fixed(self) -> bool:
        """Whether the ratings are taken as exact, so that there is nothing to learn."""
        return not self.log_excess.requires_grad

    @property
    def variance(self) -> Tensor:
        """[annotators]: the noise variance, at covariates of 0."""
        return self.floor + self.log_excess.exp()

    def forward(self, ratings: Ratings, anchors: Tensor | None = None, covariates: Tensor | None = None) -> Pooled:
        """Pool each item's ratings by their precision. `anchors` is [items]: the truth where known, else NaN."""
        variance = self._rating_variance(ratings, covariates)
        weight = ratings.count / variance
        unbiased = ratings.numbers - self.bias.index_select(0, ratings.annotator)
        precision = sum_by_item(ratings, weight)
        mean = sum_by_item(ratings, weight * unbiased) / precision.where(precision > 0, 1.0)
        if anchors is not None:
            mean = mean.where(anchors.isnan(), anchors)
            precision = precision.where(anchors.isnan(), ANCHOR_CERTAINTY / self.floor)
        log_fit = ratings.count * _log_density(unbiased - mean.index_select(0, ratings.item), variance)
        return Pooled(mean, precision, sum_by_item(ratings, log_fit))

    def log_prior(self) -> Tensor:
        """Up to a constant: variances are scaled inverse chi-squared about the crowd's; the rest is Gaussian."""
        variances = -PRIOR_RATINGS / 2 * (self.variance / self._crowd_variance()).log().sum()
        biases = -self.bias.square().sum() / (2 * self.bias_variance)
        crowd_slope = self.noise_slope.mean(0)
        slopes = ((self.noise_slope - crowd_slope) / SLOPE_SPREAD).square().sum() + crowd_slope.square().sum()
        return variances + biases - slopes / 2

    @torch.no_grad()
    def update(self, ratings: Ratings, truth: Normal) -> None:
        """An M-step for noise that has no covariates: first the best biases, then the best variances given them."""
        if self.fixed:
            return
        if self.bias.requires_grad:
            error = _sum_by_rater(ratings, ratings.numbers - truth.mean[ratings.item])
            self.bias.copy_(error / (self.counts(ratings) + self.variance / self.bias_variance))
        self.update_noise(ratings, truth)

    @torch.no_grad()
    def update_noise(self, ratings: Ratings, truth: Normal) -> None:
        error = ratings.numbers - truth.mean[ratings.item] - self.bias[ratings.annotator]
        squares = _sum_by_rater(ratings, error**2 + truth.variance[ratings.item])
        variance = (squares + PRIOR_RATINGS * self._crowd_variance()) / (self.counts(ratings) + PRIOR_RATINGS)
        self.log_excess.copy_(torch.maximum(variance - self.floor, self.floor / 100).log())

    @torch.no_grad()
    def compare(self, ratings: Ratings, times: Tensor | int, anchors: Tensor | None, tol: float) -> None:
        """Fit the biases to shared items and anchors alone, then how far they spread, which sets their shrinkage.

        `update` also reads a bias from how a rater's items differ from all items, which may be their mix of cases.
        `times` [ratings] is how often that rater rated that item.
        """
        weight = ratings.count / self.variance[ratings.annotator]
        self.bias.copy_(rater_effects(ratings, weight, 1 / self.bias_variance, anchors, self.bias, tol))
        uncertainty = 1 / (comparisons(ratings, weight, times, anchors) + 1 / self.bias_variance)
        # One imaginary rater, biased by half the crowd's noise, keeps the spread above 0.
        squares = (self.bias.square() + uncertainty).sum() + self._crowd_variance() / 4
        self.bias_variance.copy_(squares / (len(uncertainty) + 1))

    def counts(self, ratings: Ratings) -> Tensor:
        """[annotators]: how many ratings each gave."""
        return _sum_by_rater(ratings, torch.ones_like(ratings.count))

    def forecast(self, ratings: Ratings, truth: Normal, covariates: Tensor | None = None) -> Normal:
        """[ratings]: what each rater is expected to say, given a belief about the items."""
        mean = truth.mean[ratings.item] + self.bias[ratings.annotator]
        return Normal(mean, truth.variance[ratings.item] + self._rating_variance(ratings, covariates))

    def log_likelihood(self, ratings: Ratings, truth: Normal, covariates: Tensor | None = None) -> Tensor:
        """[items]: the summed log density of the ratings, each taken alone; for grades, their log probability."""
        mean, variance = self.forecast(ratings, truth, covariates)
        if ratings.classes is None:
            return sum_by_item(ratings, ratings.count * _log_density(ratings.value - mean, variance))
        edges = _edges(midpoints(ratings.levels))
        before_rounding = Normal(mean, variance - self.floor)
        log_mass = _log_mass(before_rounding, edges[ratings.value], edges[ratings.value + 1])
        return sum_by_item(ratings, ratings.count * log_mass)

    def _rating_variance(self, ratings: Ratings, covariates: Tensor | None) -> Tensor:
        if covariates is None:
            return self.variance.index_select(0, ratings.annotator)
        shift = (self.noise_slope[ratings.annotator] * covariates[ratings.item]).sum(1)
        return self.floor + (self.log_excess[ratings.annotator] + shift).exp()

    def _crowd_variance(self) -> Tensor:
        """The harmonic mean: the prior's centre that best explains the raters' variances."""
        return 1 / self.variance.reciprocal().mean()


@torch.no_grad()
def estimate_raters(
    raters: GaussianRaters, ratings: Ratings, anchors: Tensor | None = None, *, max_iter: int = 100, tol: float = 1e-5
) -> Normal:
    """Fit `raters` in place by EM, with no features, and return the consensus.

    All truths come from one Gaussian, which is learnt too. EM stops once no item moves by `tol` of the ratings' SD.
    """
    spread = rating_spread(ratings)
    rated = ratings.totals() > 0
    if anchors is not None and (rated & anchors.isnan()).any():
        rated &= anchors.isnan()  # many anchors of one value would shrink the prior's variance to nothing
    share = rated.double() / rated.sum()
    prior = Normal(ratings.numbers.mean(), ratings.count.new_tensor(spread))
    times = torch.from_numpy(find_retests(ratings).times).to(ratings.device) if has_retests(ratings) else 1
    if not raters.fixed and (within := variance_within_items(ratings)):
        # Items of one rating say nothing of noise, and where they abound EM hardly leaves its start.
        raters.log_excess.copy_((within - raters.floor).maximum(raters.floor).log().expand_as(raters.log_excess))
    truth = raters(ratings, anchors).posterior(prior)
    for _ in range(max_iter):
        if not raters.fixed:
            raters.update_noise(ratings, truth)
        if raters.bias.requires_grad:
            raters.compare(ratings, times, anchors, tol)
        centre = share @ truth.mean
        variance = share @ ((truth.mean - centre) ** 2 + truth.variance)
        prior = Normal(centre, variance.clamp_min(RELATIVE_FLOOR * spread))
        previous, truth = truth, raters(ratings, anchors).posterior(prior)
        if (truth.mean - previous.mean).abs().max() < tol * math.sqrt(spread):
            break
    return truth


def variance_within_items(ratings: Ratings) -> Tensor:
    """The pooled variance of ratings about their item's mean; 0 if no item has two."""
    squares = ratings.count @ (ratings.numbers - ratings.mean()[ratings.item]) ** 2
    return squares / (ratings.totals() - 1).clamp_min(0).sum().clamp_min(1)


def rating_spread(ratings: Ratings) -> float:
    """The variance of all ratings; 1 if they are all equal."""
    numbers = ratings.numbers - ratings.numbers[0]
    share = ratings.count / ratings.count.sum()
    return float(share @ (numbers - share @ numbers) ** 2) or 1.0


def grade_probabilities(truth: Normal, levels: Tensor) -> Tensor:
    """[items, classes]: the mass that lies nearest to each of `levels`."""
    return mass_between(truth, midpoints(levels))


def mass_between(truth: Normal, cuts: Tensor) -> Tensor:
    """[items, cuts + 1]: the mass in each of the ranges into which the rising `cuts` part the scale."""
    edges = _edges(cuts)
    return _log_mass(Normal(truth.mean[:, None], truth.variance[:, None]), edges[:-1], edges[1:]).exp()


def midpoints(levels: Tensor) -> Tensor:
    return (levels[1:] + levels[:-1]) / 2


def sum_by_item(ratings: Ratings, values: Tensor) -> Tensor:
    return values.new_zeros(len(ratings)).index_add(0, ratings.item, values)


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


def _sum_by_rater(ratings: Ratings, values: Tensor) -> Tensor:
    return values.new_zeros(len(ratings.annotators)).index_add(0, ratings.annotator, ratings.count * values)
