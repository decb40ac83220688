"""Each rater's accuracy, slope, bias and noise, with intervals.

A rating helped to make the consensus that judges it, so it is worth less than one test against a
known answer. The intervals use that smaller, effective number of ratings: the observed information
of Louis (1982). Throughout, a rater's ratings of one item have counts that sum to 1.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import sparse_sum
from torchcrowd.raters.dependence import find_retests, has_retests
from torchcrowd.raters.effects import (
    ROUNDING,
    centre_by_rater,
    item_total,
    of_item,
    of_rater,
    rater_effects,
    rater_totals,
    sum_by_rater,
)
from torchcrowd.raters.gaussian import (
    FLAT_SLOPE,
    SLOPE_ROUNDS,
    GaussianRaters,
    Normal,
    estimate_raters,
)
from torchcrowd.raters.panels import link_strength

Z = 1.959964
MAX_SELF_WEIGHT = 0.98
SLOPE_TOLERANCE = 0.02  # of the ratings' SD; slopes are shown to two digits
MIN_RIDGE = 1e-4  # only centres the effects of raters whom no item links

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Skill:
    """`columns` are for annotators.csv.

    The rest is [annotators]: `evidence`, the effective number of ratings; `signal`, how closely the
    answers follow the truth (0 by chance, 1 at best); its standard `error`; and whose numbers vary
    far less than others', in `barely_moves`.
    """

    columns: Columns
    evidence: np.ndarray
    signal: np.ndarray
    error: np.ndarray
    barely_moves: np.ndarray | bool = False


def class_skill(ratings: Ratings, probabilities: np.ndarray) -> Skill:
    """Accuracy, and for two classes sensitivity and specificity. The signal is Cohen's kappa."""
    true_totals = sparse_sum(ratings, "rater", "item", torch.tensor(probabilities)[None])[0].numpy()
    item, annotator, observed, weight = ratings.arrays()
    right = probabilities[item, observed]
    cell = annotator * ratings.class_count + observed
    answers, hits, variances = (
        np.bincount(cell, weight * values, true_totals.size).reshape(true_totals.shape)
        for values in (1, right, right * (1 - right))
    )
    total = answers.sum(1)

    accuracy = hits.sum(1) / total
    evidence = _effective_trials(total, hits.sum(1), variances.sum(1))
    columns = proportion("accuracy", accuracy, evidence)
    if ratings.class_count == 2:
        for name, truth in ("sensitivity", 1), ("specificity", 0):
            trials, right = true_totals[:, truth], hits[:, truth]
            share = right / trials
            # An item of uncertain class moves the numerator and the denominator together.
            hidden = variances[:, truth] * (1 - share) ** 2 + variances[:, 1 - truth] * share**2
            columns |= proportion(name, share, _effective_trials(trials, right, hidden))
    if ratings.scale == "nominal":
        excess = (answers - true_totals) / total[:, None]
        favoured = np.array(ratings.classes, object)[excess.argmax(1)]
        columns |= {"bias": excess.max(1), "favours": np.where(total > 0, favoured, np.nan)}

    chance = (answers * true_totals).sum(1) / total**2
    kappa = (accuracy - chance) / (1 - chance)
    return Skill(columns, evidence, kappa, np.sqrt(chance / (1 - chance) / evidence))


def number_skill(
    ratings: Ratings, consensus: Normal, panel: np.ndarray, anchors: Tensor | None
) -> Skill:
    """Slope, bias and noise. The signal is the correlation with the other raters' consensus."""
    raters = GaussianRaters.for_ratings(ratings)
    estimate_raters(raters, ratings, anchors, max_iter=SLOPE_ROUNDS, tol=SLOPE_TOLERANCE)
    slope = of_rater(ratings, raters.slope)
    truth, uncertainty = of_item(ratings, consensus.mean), of_item(ratings, consensus.variance)

    def about_line(slope: Tensor | float) -> tuple[Tensor, Tensor]:
        """The residuals [ratings], and their variance [annotators] if the truth were known."""
        residual = centre_by_rater(ratings, ratings.numbers - slope * truth)
        squares = sum_by_rater(ratings, residual**2 + slope**2 * uncertainty)
        return residual, squares / rater_totals(ratings)

    residual, variance = about_line(slope)
    # A rater's weight in the consensus cannot pass their share of its ratings' precision, however
    # wide the consensus is made.
    precision = slope**2 / of_rater(ratings, variance.clamp_min(torch.finfo(torch.float32).tiny))
    self_weight = precision * uncertainty.minimum(1 / item_total(ratings, precision))
    free = 1 - self_weight.clamp_max(MAX_SELF_WEIGHT)
    freedom = sum_by_rater(ratings, free**2)

    inflation = 1 + 1 / freedom  # the bias took one degree of freedom
    bias_noise = about_line(1.0)[1] * inflation
    columns = _bias(ratings, bias_noise, raters.following, panel, anchors)
    noise = (variance * inflation).sqrt().numpy()
    factor = np.exp(Z / np.sqrt(2 * freedom.numpy()))
    columns |= {"noise": noise, "noise_low": noise / factor, "noise_high": noise * factor}
    measured_slope = raters.slope.where(raters.slope_is_measured, torch.nan)
    columns |= interval("slope", measured_slope.numpy(), Z * raters.slope_error.numpy())

    if has_retests(ratings):
        origin, _, times = find_retests(ratings)
        residual = torch.from_numpy(np.bincount(origin, residual)[origin] / times)
    others = truth - residual * (1 / free - 1) / slope.where(slope != 0, 1)
    # With no anchor and no other rater who tells items apart, `others` is only an echo of the
    # rating, and often runs against it.
    tells_apart = slope.abs() > FLAT_SLOPE
    is_tested = item_total(ratings, tells_apart).round() > tells_apart
    if anchors is not None:
        is_tested |= of_item(ratings, anchors.isfinite())
    weight = free * is_tested
    evidence = sum_by_rater(ratings, weight).numpy()
    x, y = (centre_by_rater(ratings, values, weight) for values in (ratings.numbers, others))
    xy, xx, yy = (sum_by_rater(ratings, weight * term).numpy() for term in (x * y, x**2, y**2))
    barely_moves = raters.expected_slope.numpy() == 0
    return Skill(columns, evidence, xy / np.sqrt(xx * yy), 1 / np.sqrt(evidence), barely_moves)


def _bias(
    ratings: Ratings, variance: Tensor, following: Tensor, panel: np.ndarray, anchors: Tensor | None
) -> Columns:
    """Least-squares effects, with intervals given the raters' `variance` [annotators].

    They are measured from the raters who are `following` the truth. A rater who meets no other
    rater and no anchor gets NaN.
    """
    ridge = MIN_RIDGE * following.clamp_min(MIN_RIDGE)
    ones = torch.ones_like(ridge)
    bias, compared = rater_effects(ratings, ratings.numbers, ones, ones, ridge, anchors, 0 * ones)
    compared = compared.where(compared > ROUNDING, 0.0)

    noise = of_rater(ratings, variance)
    others_noise = item_total(ratings, noise) - noise
    scatter = sum_by_rater(ratings, compared**2 * noise + (1 - compared) ** 2 * others_noise)
    comparisons = sum_by_rater(ratings, compared).numpy()
    squared_error = scatter.numpy() / comparisons**2
    if anchors is None or of_item(ratings, anchors).isnan().all():
        # A bias is measured from the raters' average, of which it and its panel are a part.
        links, sizes = link_strength(ratings, panel), np.bincount(panel, comparisons > 0)
        peers = np.where(links > 0, sizes.sum(), sizes)
        usual = variance.nanmean().item()
        of_panel = np.where((links > 0) & (sizes > 1), usual / links * (1 - sizes / peers) ** 2, 0)
        squared_error = squared_error * (1 - 1 / peers[panel]) ** 2 + of_panel[panel]
    measured = np.where(comparisons > 0, bias.numpy(), np.nan)
    return interval("bias", measured, Z * np.sqrt(squared_error))


def _effective_trials(trials: np.ndarray, hits: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """`trials`, less what is lost since the hits, of summed variance `hidden`, are inferred."""
    share = (hits + 0.5) / (trials + 1)
    return (trials - hidden / (share * (1 - share))).clip(0, trials)


def interval(name: str, value: np.ndarray, margin: np.ndarray) -> Columns:
    return {name: value, f"{name}_low": value - margin, f"{name}_high": value + margin}


def proportion(name: str, share: np.ndarray, trials: np.ndarray) -> Columns:
    """A share with Wilson's interval."""
    low, high = wilson(share, trials / Z**2)
    return {name: share, f"{name}_low": low, f"{name}_high": high}


def wilson(value: np.ndarray, weight: np.ndarray | float, limit: float = 1) -> np.ndarray:
    """[2, ...]: the roots of weight (x - value)² = x (1 - x / limit). `limit` may be infinite."""
    centre = weight * value + 1 / 2
    margin = np.sqrt(weight * (value * (1 - value / limit)).clip(0) + 1 / 4)
    return (np.stack([centre - margin, centre + margin]) / (weight + 1 / limit)).clip(0, limit)
