"""A constant predictor times a rater model, fitted by EM: the truth is a hidden class, or a hidden number."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.execution import Progress, no_progress
from torchcrowd.raters.base import RaterModel, add_to_rows_, filled, softmax_, vote_shares
from torchcrowd.raters.competence import Glad, OneCoin
from torchcrowd.raters.confusion import LEAST_COUNT, MatrixRaters, PlainConfusion, ShrunkConfusion
from torchcrowd.raters.dependence import (
    design_effect,
    harmful_correlation,
    residual_correlation,
    sample_items,
    shared_error,
)
from torchcrowd.raters.gaussian import (
    GaussianRaters,
    Normal,
    estimate_raters,
    grade_probabilities,
    rating_spread,
    variance_within_items,
)
from torchcrowd.raters.panels import PRIOR_ITEMS, Panels, unlike_panels
from torchcrowd.raters.tally import mean_over_raters, multiply, tally

STAGE = "Finding the consensus"
# The prior is learnt in the first rounds only. After them EM climbs one fixed objective, and so converges.
ADAPTING_ROUNDS = 30
CORRELATION_ROUNDS = (3, 13, 23)


@dataclass(frozen=True)
class Fitting:
    """EM stops once the beliefs move by less than `tol` in a round. `calibrate` applies to hidden classes."""

    max_iter: int = 100
    tol: float = 1e-5
    calibrate: bool = True
    progress: Progress = no_progress


class Latent(nn.Module, ABC):
    """Throughout, `anchors` is [items]: the class position or value where it is known, else NaN."""

    @abstractmethod
    def fit(self, ratings: Ratings, anchors: Tensor | None, fitting: Fitting) -> None: ...

    @abstractmethod
    def predict(self, ratings: Ratings, anchors: Tensor | None) -> Prediction: ...


class LatentClass(Latent):
    """`log_shares` [classes] is the prior; `shared_error` is the correlation by which confidence is tempered.

    Where panels see different cases, `case_mix` [annotators, classes] holds the shares in each rater's panel, and an
    item's prior is the mean over its raters.
    """

    log_shares: Tensor
    case_mix: Tensor | None
    shared_error: Tensor

    def __init__(self, raters: RaterModel) -> None:
        super().__init__()
        self.raters = raters
        self.register_buffer("log_shares", filled(0.0, raters.classes).log_softmax(0))
        self.register_buffer("shared_error", filled(0.0))
        self.register_buffer("case_mix", None)

    @torch.no_grad()
    def fit(self, ratings: Ratings, anchors: Tensor | None, fitting: Fitting) -> None:
        known = _KnownClasses(anchors, ratings.class_count)
        sample, rows = sample_items(ratings)
        known_in_sample = _KnownClasses(None if anchors is None else anchors[rows], ratings.class_count)
        posterior, worth = known.fix(self._vote_shares(ratings)), None
        dependent = self.raters.name == ShrunkConfusion.name  # until the ratings show otherwise
        panels = None if self.raters.fixed else unlike_panels(ratings, sample)
        for done in range(1, fitting.max_iter + 1):
            self._update_shares(posterior, panels)
            if self.raters.fixed:
                return
            self.raters.update(ratings, posterior[None], adapt=done <= ADAPTING_ROUNDS)
            if done in CORRELATION_ROUNDS and dependent:
                correlation = harmful_correlation(self._correlation(sample, known_in_sample))
                dependent = bool(correlation)
                worth = 1 / design_effect(ratings, correlation)[:, None] if dependent else None
            previous = posterior[rows].clone()
            del posterior  # so that the next one takes its memory, which is still in the cache
            posterior = known.fix(softmax_(self._log_joint(ratings, worth)))
            fitting.progress(STAGE, done, fitting.max_iter)
            # The likelihood would be a poor guide: it is flat while EM leaves a tie between two camps of raters.
            if fitting.tol and previous.sub_(posterior[rows]).abs_().sum() < fitting.tol * len(sample):
                fitting.progress(STAGE, done, done)
                break
        # GLAD's ease already makes the raters of an item err together.
        if fitting.calibrate and not isinstance(self.raters, Glad):
            self.shared_error = shared_error(self._correlation(sample, known_in_sample))

    def predict(self, ratings: Ratings, anchors: Tensor | None) -> Prediction:
        if self.raters.fixed:
            posterior = self.raters.infer(ratings, self.log_shares)[0]
        else:
            log_joint = self._log_joint(ratings)
            if self.shared_error:
                log_joint.div_(design_effect(ratings, self.shared_error)[:, None])
            posterior = softmax_(log_joint)
        posterior = _KnownClasses(anchors, ratings.class_count).fix(posterior)
        return Prediction.of_classes(posterior.cpu().numpy(), ratings.classes, ratings.scale)

    def _vote_shares(self, ratings: Ratings) -> Tensor:
        if not isinstance(self.raters, MatrixRaters):
            return vote_shares(ratings)
        # These raters need the tally anyway, and it counts votes in a third of the time.
        as_said = self.log_shares.new_ones(ratings.class_count).diag().repeat(len(ratings.annotators), 1)
        votes = multiply(tally(ratings).matrix, as_said[None])[0]
        return votes.div_(votes.sum(-1, keepdim=True).clamp_min(torch.finfo(votes.dtype).tiny))

    def _update_shares(self, posterior: Tensor, panels: Panels | None) -> None:
        # These raters cannot lean toward a class, so learnt shares would take the crowd's lean for the truth.
        if isinstance(self.raters, OneCoin | Glad):
            return
        plain = isinstance(self.raters, PlainConfusion)
        self.log_shares = (posterior.sum(0) + (LEAST_COUNT if plain else 1.0)).log().log_softmax(0)
        if panels is not None and not plain:
            cases = panels.case_totals(posterior[None])[0] + PRIOR_ITEMS * self.log_shares.exp()
            self.case_mix = (cases / cases.sum(1, keepdim=True))[panels.of_rater]

    def _log_joint(self, ratings: Ratings, worth: Tensor | None = None) -> Tensor:
        """`worth` [items, 1] is the share of an independent rating that each of an item's ratings counts for."""
        likelihood = self.raters(ratings)[0]
        likelihood = likelihood if worth is None else likelihood.mul_(worth)
        if self.case_mix is None:
            return add_to_rows_(likelihood, self.log_shares)
        shares = mean_over_raters(ratings, self.case_mix)
        return likelihood.add_(shares.log().where(shares > 0, self.log_shares))

    def _correlation(self, ratings: Ratings, known: "_KnownClasses") -> Tensor:
        return residual_correlation(ratings, known.fix(softmax_(self._log_joint(ratings))), self.raters.recall()[0])


class LatentNumber(Latent):
    """Truths are drawn from one Gaussian, whose mean and variance are `moments`."""

    moments: Tensor

    def __init__(self, annotators: int) -> None:
        super().__init__()
        self.raters = GaussianRaters(annotators)
        self.register_buffer("moments", filled(1.0, 2))

    def fit(self, ratings: Ratings, anchors: Tensor | None, fitting: Fitting) -> None:
        self.raters = GaussianRaters.for_ratings(ratings)
        values = _anchor_values(anchors, ratings)
        truth = estimate_raters(self.raters, ratings, values, max_iter=fitting.max_iter, tol=fitting.tol)
        self.moments = torch.stack([truth.mean.mean(), truth.mean.var(correction=0) + truth.variance.mean()])

    def predict(self, ratings: Ratings, anchors: Tensor | None) -> Prediction:
        return _of_normal(self.raters(ratings).posterior(Normal(*self.moments)), ratings, anchors)


class PlainMean(Latent):
    """Each item's mean rating, and its standard error. `moments`: overall mean and variance, variance within items."""

    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", filled(1.0, 3))

    def fit(self, ratings: Ratings, anchors: Tensor | None, fitting: Fitting) -> None:
        within = variance_within_items(ratings)
        self.moments = torch.stack([ratings.value.mean(), within.new_tensor(rating_spread(ratings)), within])

    def predict(self, ratings: Ratings, anchors: Tensor | None) -> Prediction:
        (centre, spread, within), totals = self.moments, ratings.totals()
        truth = Normal(ratings.mean().where(totals > 0, centre), (within / totals).where(totals > 0, spread))
        return _of_normal(truth, ratings, anchors)


class _KnownClasses:
    def __init__(self, anchors: Tensor | None, classes: int) -> None:
        self.known: tuple[Tensor, Tensor] | None = None
        if anchors is not None:
            rows = anchors.isfinite().nonzero()[:, 0]
            self.known = rows, (anchors[rows, None] == torch.arange(classes, device=anchors.device)).double()

    def fix(self, posterior: Tensor) -> Tensor:
        """Overwrites the anchored rows of `posterior` [items, classes]."""
        return posterior if self.known is None else posterior.index_copy_(0, *self.known)


def _anchor_values(anchors: Tensor | None, ratings: Ratings) -> Tensor | None:
    if anchors is None or ratings.classes is None:
        return anchors
    return ratings.levels[anchors.nan_to_num().long()].where(anchors.isfinite(), anchors)


def _of_normal(truth: Normal, ratings: Ratings, anchors: Tensor | None) -> Prediction:
    chances = None
    if ratings.classes is not None:
        known = _KnownClasses(anchors, ratings.class_count)
        chances = known.fix(grade_probabilities(truth, ratings.levels)).cpu().numpy()
    if (values := _anchor_values(anchors, ratings)) is not None:
        truth = Normal(truth.mean.where(values.isnan(), values), truth.variance.where(values.isnan(), 0.0))
    return Prediction(probabilities=chances, expected=truth.mean.cpu().numpy(), sd=truth.variance.sqrt().cpu().numpy())
