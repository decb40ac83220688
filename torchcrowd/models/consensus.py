"""The consensus of ratings without features: choosing a model, fitting it, and applying it."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from torchcrowd.data.ids import match_ids
from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.devices import Device, keep_freed_memory, resolve_device
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.options import check_choice, check_range
from torchcrowd.parallel import Progress, no_progress
from torchcrowd.raters.audit import SOUND, Audit, audit_raters, steering_anchors
from torchcrowd.raters.base import (
    RaterModel,
    add_to_rows_,
    anchor_numbers,
    filled,
    pin_anchors_,
    row_sums,
    softmax_,
    sparse_sum,
    to_shares_,
    vote_shares,
)
from torchcrowd.raters.categorical import RATER_MODELS, build_raters, default_name
from torchcrowd.raters.confusion import MIN_COUNT
from torchcrowd.raters.dependence import (
    TWO_RATERS,
    design_effect,
    discount_retests,
    find_singly_rated,
    harmful_correlation,
    residual_correlation,
    retest_correlation,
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

STAGE = "Finding the consensus"
# The prior is learnt in the first rounds only. After them EM climbs one fixed objective, and so
# converges.
ADAPTING_ROUNDS = 30
CORRELATION_ROUNDS = (3, 13, 23)
# In an item's belief, EM's first round weighs as much as this many of its ratings do for the last.
FIRST_ROUND_WEIGHT = 3.0
MAX_LEAD_LOST = 0.9  # of the likeliest class's lead over any other
SURE_TO_AGREE = 0.51  # over a half, with room for rounding
MIN_FORECAST = 1e-6  # so that features alone never rule out a class

GAUSSIAN, MAJORITY, ORDINAL = "gaussian", "majority", "ordinal"
PLAIN = "dawid_skene"  # which stays as it was published
# Their belief is mixed with the first round's. Ordinal raters have too few parameters to need it.
OVERFITTING = ("shrunk", "one_coin", "mace")
# These cannot lean toward a class, so learnt shares would take the crowd's lean for the truth.
EVEN_SHARES = ("one_coin", "glad")
MODELS = ("auto", *RATER_MODELS, GAUSSIAN)
# Items x classes. EM holds about five arrays of this size.
MAX_POSTERIOR_CELLS = 100_000_000


@dataclass(frozen=True)
class Fitting:
    """EM stops once the beliefs move by less than `tol` in a round.

    `calibrate` applies to hidden classes.
    """

    max_iter: int = 100
    tol: float = 1e-5
    calibrate: bool = True
    progress: Progress = no_progress


@dataclass(frozen=True)
class Consensus:
    """A fitted model, with the rater ids and classes that let it judge other ratings.

    `latent` holds one rater more than `annotators`. That one has no ratings, so it keeps the prior,
    and stands in for raters never seen. `retest_correlation` has an entry for each of those.
    `median` is as in `Prediction`.
    """

    model: str
    latent: LatentClass | LatentNumber | PlainMean
    annotators: pd.Index
    classes: pd.Index | None
    scale: Scale
    retest_correlation: np.ndarray
    median: bool = True

    @property
    def raters(self) -> Any:
        """The rater model, which a plain mean lacks."""
        return self.latent.raters

    @torch.no_grad()
    def predict(self, ratings: Ratings, anchors: Tensor | None = None) -> Prediction:
        """The belief about each item.

        Raters and classes are matched by name; `anchors` are in the fitted coding.
        """
        belief = self.latent.to(ratings.device).predict(self.recode(ratings), anchors)
        return replace(belief, median=self.median)

    @torch.no_grad()
    def audit(
        self,
        ratings: Ratings,
        belief: Prediction,
        *,
        anchors: np.ndarray | None = None,
        **options: Any,
    ) -> Audit:
        """`audit_raters` against this model's `belief`, with ordinal raters' cut points.

        `anchors` [items], in the fitted coding, screen the raters. The `options` are passed on.
        """
        ratings, known = ratings.to("cpu"), None
        if anchors is not None and self.model != MAJORITY:
            known = steering_anchors(ratings, torch.tensor(anchors)).numpy()
        audit = audit_raters(ratings, anchors=known, **belief.as_keywords(), **options)
        if anchors is not None:
            audit.screen(anchors)
        if self.model == ORDINAL and self.classes is not None and not ratings.anonymous:
            cuts = self.raters.cut_points[0, match_ids(ratings.annotators, self.annotators)]
            table = pd.DataFrame(cuts.cpu(), columns=self.classes[1:]).add_prefix("cut_")
            # Cut points mean nothing unless the answers rise with the truth.
            audit.annotators = audit.annotators.join(table[audit.annotators.verdict.isin(SOUND)])
        return audit

    def recode(self, ratings: Ratings) -> Ratings:
        """The same ratings with this model's classes, scale, retest counts and rater numbers."""
        position = match_ids(ratings.annotators, self.annotators)
        ratings = self.with_classes(discount_retests(ratings, self.retest_correlation[position]))
        raters = pd.RangeIndex(len(self.annotators) + 1)
        if not ratings.annotators.equals(self.annotators):
            # A stranger's -1 becomes the last rater.
            number = ratings.annotator.new_tensor(position % len(raters))
            ratings = replace(ratings, annotator=number[ratings.annotator])
        return replace(ratings, annotators=raters)

    def with_classes(self, ratings: Ratings) -> Ratings:
        """The same ratings with this model's classes and scale."""
        if (ratings.classes is None) != (self.classes is None):
            raise InputError(
                f"The model was fitted on a {self.scale} scale, not a {ratings.scale} one. Set "
                "the scale."
            )
        if self.classes is None or ratings.classes is None or self.classes.equals(ratings.classes):
            return replace(ratings, classes=self.classes, scale=self.scale)
        value = ratings.value.new_tensor(match_ids(ratings.classes, self.classes))[ratings.value]
        if (value < 0).any():
            unknown = ratings.classes[ratings.value[value < 0].unique().tolist()]
            raise InputError(
                f"The labels {listing(unknown)} are not among the fitted classes "
                f"({listing(self.classes)}). Correct them, or fit again."
            )
        return replace(ratings, value=value, classes=self.classes, scale=self.scale)

    def export_state(self) -> dict[str, Any]:
        """A tree for `data.storage`."""
        return {
            "model": self.model,
            "weights": dict(self.latent.state_dict()),
            "annotators": self.annotators.tolist(),
            "classes": None if self.classes is None else self.classes.tolist(),
            "scale": self.scale,
            "retest_correlation": self.retest_correlation.tolist(),
            "median": self.median,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Consensus:
        annotators = pd.Index(state["annotators"])
        classes = None if state["classes"] is None else pd.Index(state["classes"])
        latent = _new_latent(state["model"], annotators, classes)
        if isinstance(latent, LatentClass):
            latent.case_mix = state["weights"].get("case_mix")
            if "first_round.log_shares" in state["weights"]:
                latent.first_round = deepcopy(latent)
        latent.load_state_dict(state["weights"])
        # Format 1 took retests as independent, and the likeliest grade as the label.
        correlation = np.array(state.get("retest_correlation", [0.0] * (len(annotators) + 1)))
        median = state.get("median", False)
        return cls(state["model"], latent, annotators, classes, state["scale"], correlation, median)


@torch.no_grad()
def fit_consensus(
    ratings: Ratings, model: str = "auto", *, anchors: Tensor | None = None, **options: Any
) -> tuple[Consensus, Prediction]:
    """The fitted model, and its belief about these items.

    `anchors` is [items]: class positions or values, else NaN. The `options` are `Fitting`'s.
    """
    fitting = Fitting(**options)
    check_range("max_iter", fitting.max_iter, 1)
    check_range("tol", fitting.tol, 0)
    plain_numbers = model == "auto" and ratings.classes is None and anchors is None
    if plain_numbers and discount_retests(ratings).totals().max() < TWO_RATERS:
        model = MAJORITY  # nothing tells a rater's noise from the spread of their items
    model, scale = resolve_model(model, ratings)
    if len(ratings) * ratings.class_count > MAX_POSTERIOR_CELLS:
        raise InputError(
            f"{len(ratings):,} items x {ratings.class_count:,} classes is past the limit of "
            f"{MAX_POSTERIOR_CELLS:,} probabilities. Split the items, or --merge classes."
        )
    keep_freed_memory()
    latent = _new_latent(model, ratings.annotators, ratings.classes).to(ratings.device)
    correlation = np.append(retest_correlation(ratings), 1.0)
    if model == PLAIN:  # Dawid and Skene take repeats as independent
        correlation[:] = 0
    consensus = Consensus(model, latent, ratings.annotators, ratings.classes, scale, correlation)
    ratings = consensus.recode(ratings)
    latent.fit(ratings, anchors, fitting)
    return consensus, latent.predict(ratings, anchors)


def consensus_with_forecast(
    ratings: Ratings, forecast: np.ndarray, model: str = "auto", anchors: Tensor | None = None
) -> Prediction:
    """The consensus, updated by Bayes' rule with a `forecast` [items, classes] from features.

    A classifier's own consensus is too sure, since it has learnt the very labels that it confirms.
    """
    _, belief = fit_consensus(ratings, model, anchors=anchors)
    forecast = forecast.clip(MIN_FORECAST)
    joint = belief.probabilities * forecast / forecast.mean(0)
    joint /= joint.sum(1, keepdims=True)
    return Prediction.of_classes(joint, ratings.classes, ratings.scale)


def consensus_device(device: Device, ratings: Ratings) -> torch.device:
    """Where to fit. The work grows with the ratings and the classes."""
    return resolve_device(device, len(ratings.item) * max(ratings.class_count, 1) / 1e7)


def resolve_model(model: str, ratings: Ratings) -> tuple[str, Scale]:
    """The model that `auto` stands for, and its scale.

    Asking for an ordered model puts numeric classes in order.
    """
    check_choice("model", model, MODELS)
    scale = ratings.scale
    raters = len(ratings.annotators)
    if ratings.classes is None:
        if model not in ("auto", GAUSSIAN, MAJORITY):
            raise InputError(
                f"--model {model} needs classes, but the scale is continuous. Use gaussian or "
                "majority."
            )
        if model == "auto":
            model = GAUSSIAN if raters > 1 else MAJORITY
        return model, scale
    if model == "auto" or ratings.class_count == 1:
        return default_name(raters, ratings.class_count, scale), scale
    if ratings.anonymous and model != MAJORITY:
        raise InputError(
            f"--model {model} learns about raters, but these labels name none. Use auto or "
            "majority."
        )
    if model in (ORDINAL, GAUSSIAN) and scale == "nominal":
        is_numeric = pd.api.types.is_numeric_dtype(ratings.classes)
        if not (is_numeric and ratings.classes.is_monotonic_increasing):
            raise InputError(
                f"--model {model} needs ordered grades. Pass --scale ordinal, and the order in "
                "--classes."
            )
        scale = "ordinal"
    return model, scale


class LatentClass(nn.Module):
    """Truths are classes, whose prior is `log_shares` [classes].

    `shared_error` is the correlation by which confidence is tempered.

    Where panels see different cases, `case_mix` [annotators, classes] holds the shares in each
    rater's panel, and an item's prior is the mean over its raters.

    With few ratings an item, EM ends by trusting raters for agreeing with labels that they decided.
    So the belief is mixed with that of the `first_round`, which judged them by the plain vote.
    """

    case_mix: Tensor | None
    first_round: LatentClass | None

    def __init__(self, raters: RaterModel) -> None:
        super().__init__()
        self.raters = raters
        self.log_shares: Tensor = nn.Buffer(filled(0.0, raters.classes).log_softmax(0))
        self.shared_error: Tensor = nn.Buffer(filled(0.0))
        self.register_buffer("case_mix", None)
        self.register_module("first_round", None)

    @torch.no_grad()
    def fit(self, ratings: Ratings, anchors: Tensor | None, fitting: Fitting) -> None:
        """EM, from the plain vote. A sample of the items measures convergence and shared error."""
        name = self.raters.name
        posterior = pin_anchors_(vote_shares(ratings), anchors)
        if self.raters.fixed:
            self._update_shares(posterior, None)
            return
        sample, stride = sample_items(ratings)
        if stride > 1 and name == "shrunk":  # a large set's rounds then take half the time
            self.float()
            posterior = posterior.float()
        panels = singly_rated = inflation = None
        if name != PLAIN:
            panels = unlike_panels(ratings)
            singly_rated = find_singly_rated(ratings, posterior, anchors)
        sample_anchors = None if anchors is None else anchors[::stride]
        dependent = name == "shrunk"  # until the ratings show otherwise

        for done in range(1, fitting.max_iter + 1):
            previous = posterior[::stride].clone()
            # The M-step, which spoils `posterior`.
            if singly_rated:
                posterior.index_copy_(0, singly_rated.rows, singly_rated.belief)
            if name not in EVEN_SHARES:
                self._update_shares(posterior, panels)
            if singly_rated:
                posterior[singly_rated.anchored] *= singly_rated.anchor_weight
            self.raters.update(ratings, posterior[None], adapt=done <= ADAPTING_ROUNDS)

            if done == 1 and fitting.calibrate and name in OVERFITTING:
                self.first_round = deepcopy(self)
            if dependent and done in CORRELATION_ROUNDS:
                correlation = harmful_correlation(self._correlation(sample, sample_anchors))
                dependent = bool(correlation)
                inflation = design_effect(ratings, correlation) if dependent else None
            del posterior  # so that the next one takes its memory, which is still in the cache
            posterior = pin_anchors_(softmax_(self._log_joint(ratings, inflation)), anchors)
            fitting.progress(STAGE, done, fitting.max_iter)
            # The likelihood would be a poor guide: it is flat while EM leaves a tie between two
            # camps of raters.
            if fitting.tol and previous.dist(posterior[::stride], 1) < fitting.tol * len(sample):
                fitting.progress(STAGE, done, done)
                break

        self.double()
        # GLAD's ease already makes the raters of an item err together.
        if fitting.calibrate and name != "glad":
            self.shared_error = shared_error(sample, self._correlation(sample, sample_anchors))

    def predict(self, ratings: Ratings, anchors: Tensor | None) -> Prediction:
        if self.raters.fixed:
            posterior = self.raters.infer(ratings, self.log_shares)[0]
        else:
            inflation = design_effect(ratings, self.shared_error)
            posterior = softmax_(self._log_joint(ratings).div_(inflation))
            if self.first_round is not None:
                first = softmax_(self.first_round._log_joint(ratings).div_(inflation))
                weight = FIRST_ROUND_WEIGHT / (FIRST_ROUND_WEIGHT + ratings.totals())
                posterior = _mix_keeping_label(posterior, first, weight)
        probabilities = pin_anchors_(posterior, anchors).cpu().numpy()
        return Prediction.of_classes(probabilities, ratings.classes, ratings.scale)

    def _update_shares(self, posterior: Tensor, panels: Panels | None) -> None:
        pseudo_count = MIN_COUNT if self.raters.name == PLAIN else 1.0
        self.log_shares = (posterior.sum(0) + pseudo_count).log().log_softmax(0)
        if panels:
            cases = panels.case_totals(posterior[None])[0] + PRIOR_ITEMS * self.log_shares.exp()
            self.case_mix = to_shares_(cases)[panels.of_rater]

    def _log_joint(self, ratings: Ratings, inflation: Tensor | None = None) -> Tensor:
        """[items, classes]. `inflation` [items, 1] is the `design_effect` of an item's ratings."""
        likelihood = self.raters(ratings)[0]
        if inflation is not None:
            likelihood.div_(inflation)
        if self.case_mix is None:
            return add_to_rows_(likelihood, self.log_shares)
        shares = to_shares_(sparse_sum(ratings, "item", "rater", self.case_mix[None])[0])
        return likelihood.add_(shares.log().where(shares > 0, self.log_shares))

    def _correlation(self, ratings: Ratings, anchors: Tensor | None) -> Tensor:
        posterior = pin_anchors_(softmax_(self._log_joint(ratings)), anchors)
        return residual_correlation(ratings, posterior, self.raters.recall()[0])


class LatentNumber(nn.Module):
    """Truths are drawn from one Gaussian, whose mean and variance are `moments`."""

    def __init__(self, annotators: int) -> None:
        super().__init__()
        self.raters = GaussianRaters(annotators)
        self.moments: Tensor = nn.Buffer(filled(1.0, 2))

    def fit(self, ratings: Ratings, anchors: Tensor | None, fitting: Fitting) -> None:
        self.raters = GaussianRaters.for_ratings(ratings)
        if anchors is not None:
            anchors = steering_anchors(ratings, anchors)
        mean, variance = estimate_raters(
            self.raters, ratings, anchors, max_iter=fitting.max_iter, tol=fitting.tol
        )
        self.moments = torch.stack([mean.mean(), mean.var(correction=0) + variance.mean()])

    def predict(self, ratings: Ratings, anchors: Tensor | None) -> Prediction:
        return _of_normal(self.raters(ratings).posterior(Normal(*self.moments)), ratings, anchors)


class PlainMean(nn.Module):
    """Each item's mean rating, and its standard error.

    `moments` holds the overall mean and variance, and the variance within items.
    """

    def __init__(self) -> None:
        super().__init__()
        self.moments: Tensor = nn.Buffer(filled(1.0, 3))

    def fit(self, ratings: Ratings, anchors: Tensor | None, fitting: Fitting) -> None:
        within = variance_within_items(ratings)
        if ratings.totals().max() < TWO_RATERS:  # then the error of a rating is unknown
            within.fill_(torch.nan)
        spread = within.new_tensor(rating_spread(ratings))
        self.moments = torch.stack([ratings.value.mean(), spread, within])

    def predict(self, ratings: Ratings, anchors: Tensor | None) -> Prediction:
        centre, spread, within = self.moments
        totals = ratings.totals()
        mean = ratings.mean().where(totals > 0, centre)
        variance = (within / totals).where(totals > 0, spread)
        return _of_normal(Normal(mean, variance), ratings, anchors)


def _mix_keeping_label(belief: Tensor, other: Tensor, weight: Tensor) -> Tensor:
    """Both are [items, classes].

    `other` gets `weight` [items], or less if that would change the likeliest class.
    """
    weight = weight.clamp_max(MAX_LEAD_LOST)
    # Where the two are likelier to agree than not, they have the same likeliest class.
    contested = (row_sums(belief * other) < SURE_TO_AGREE).nonzero()[:, 0]
    ours, theirs = belief[contested], other[contested]
    top, label = ours.max(1, keepdim=True)
    lead = top - ours
    threat = (theirs - theirs.gather(1, label)).clamp_min(0)
    tipping_weight = (lead / (threat + lead)).nan_to_num(1.0).amin(1)
    weight[contested] = weight[contested].minimum(MAX_LEAD_LOST * tipping_weight)
    return belief.lerp_(other, weight[:, None])


def _of_normal(truth: Normal, ratings: Ratings, anchors: Tensor | None) -> Prediction:
    probabilities = None
    if ratings.classes is not None:
        grades = grade_probabilities(truth, ratings.levels)
        probabilities = pin_anchors_(grades, anchors).cpu().numpy()
    mean, sd = truth.mean, truth.variance.sqrt()
    if anchors is not None:
        mean = mean.where(anchors.isnan(), anchor_numbers(ratings, anchors))
        sd = sd.where(anchors.isnan(), 0.0)
    return Prediction(probabilities=probabilities, expected=mean.cpu().numpy(), sd=sd.cpu().numpy())


def _new_latent(
    model: str, annotators: pd.Index, classes: pd.Index | None
) -> LatentClass | LatentNumber | PlainMean:
    if model == GAUSSIAN:
        return LatentNumber(len(annotators) + 1)
    if classes is None:
        return PlainMean()
    return LatentClass(build_raters(model, len(annotators) + 1, len(classes)))
