"""Each rater's accuracy, slope, bias and noise, with intervals that allow for the consensus'
uncertainty.

A rating helped to make the consensus that judges it, so it is worth less than one test against a
known answer. The intervals use that smaller, effective number of ratings: the observed information
of Louis (1982). Throughout, a rater's ratings of one item have counts that sum to 1.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.dependence import Retests, same_class_totals
from torchcrowd.raters.effects import rater_effects
from torchcrowd.raters.gaussian import FLAT_SLOPE, SLOPE_ROUNDS, GaussianRaters, estimate_raters
from torchcrowd.raters.panels import link_strength

Z = 1.959964
MAX_SELF_WEIGHT = 0.98
SLOPE_TOLERANCE = 0.02  # of the ratings' SD; slopes are shown to two digits
MIN_RIDGE = 1e-4  # only centres the effects of raters whom no item links


@dataclass(frozen=True)
class Skill:
    """`table` has a row per rater.

    The rest is [annotators]: `evidence`, the effective number of ratings; `signal`, how closely the
    answers follow the truth (0 by chance, 1 at best); its standard `error`; and whose numbers vary
    far less than others', in `barely_moves`.
    """

    table: pd.DataFrame
    evidence: np.ndarray
    signal: np.ndarray
    error: np.ndarray
    barely_moves: np.ndarray | bool = False


def class_skill(
    ratings: Ratings, retests: Retests, probabilities: np.ndarray, true_totals: np.ndarray
) -> Skill:
    """Accuracy, and for two classes sensitivity and specificity; the signal is Cohen's kappa
    against the truth.

    `true_totals` [annotators, classes] is the expected number of a rater's ratings whose truth is
    each class.
    """
    item, annotator, observed = (
        ratings.item.numpy(),
        ratings.annotator.numpy(),
        ratings.value.numpy(),
    )
    raters, classes = true_totals.shape
    weight = ratings.count.numpy()
    right = probabilities[item, observed]
    doubt = right * (1 - right)
    if len(retests.later):
        # Repeats share one hidden truth: equal answers are right together, and different ones never
        # both.
        doubt = right * (same_class_totals(ratings, retests.origin, weight) - retests.mean(right))
    cell = annotator * classes + observed
    answers, hits, doubts = (
        np.bincount(cell, weight * values, raters * classes).reshape(raters, classes)
        for values in (1, right, doubt)
    )
    total = answers.sum(1)

    accuracy = hits.sum(1) / total
    evidence = _effective_trials(total, hits.sum(1), doubts.sum(1))
    columns = proportion("accuracy", accuracy, evidence)
    if classes == 2:
        for name, truth in ("sensitivity", 1), ("specificity", 0):
            trials, share = true_totals[:, truth], hits[:, truth] / true_totals[:, truth]
            # An item of doubtful class moves the numerator and the denominator together.
            hidden = doubts[:, truth] * (1 - share) ** 2 + doubts[:, 1 - truth] * share**2
            columns |= proportion(name, share, _effective_trials(trials, hits[:, truth], hidden))
    if ratings.scale == "nominal":
        excess = (answers - true_totals) / total[:, None]
        favoured = pd.Series(ratings.classes, dtype=object).iloc[excess.argmax(1)]
        columns |= {"bias": excess.max(1), "favours": favoured.where(total > 0).to_numpy()}

    chance = (answers * true_totals).sum(1) / total**2
    kappa = (accuracy - chance) / (1 - chance)
    return Skill(pd.DataFrame(columns), evidence, kappa, np.sqrt(chance / (1 - chance) / evidence))


def number_skill(
    ratings: Ratings,
    retests: Retests,
    expected: np.ndarray,
    sd: np.ndarray,
    panel: np.ndarray,
    anchors: np.ndarray | None,
) -> Skill:
    """Slope, bias and noise; the signal is the correlation with what the other raters make of an
    item.
    """
    item, annotator, observed = (
        ratings.item.numpy(),
        ratings.annotator.numpy(),
        ratings.numbers.numpy(),
    )
    weight = ratings.count.numpy()

    def total(values: np.ndarray | float) -> np.ndarray:
        return np.bincount(annotator, weight * values, len(ratings.annotators))

    def about_line(slope: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """The residuals [ratings], and their variance [annotators] if the truth were known."""
        residual = observed - slope * expected[item]
        residual -= (total(residual) / total(1))[annotator]
        return residual, total(residual**2 + (slope * sd[item]) ** 2) / total(1)

    known = None if anchors is None else torch.tensor(anchors)
    raters = GaussianRaters.for_ratings(ratings)
    estimate_raters(raters, ratings, known, max_iter=SLOPE_ROUNDS, tol=SLOPE_TOLERANCE)
    slope = raters.slope.numpy()[annotator]
    residual, variance = about_line(slope)
    # A rater's weight in the consensus cannot pass their share of its ratings' precision, however
    # wide `sd` is made.
    precision = 1 / variance[annotator].clip(np.finfo(np.float32).tiny)
    pooled_precision = np.bincount(item, weight * precision * slope**2)[item]
    own = precision * slope**2 * np.minimum(sd[item] ** 2, 1 / pooled_precision)
    free = 1 - np.where(slope == 0, 0, own).clip(max=MAX_SELF_WEIGHT)
    freedom = total(free**2)

    # The bias took one degree of freedom.
    noise = np.sqrt(variance * (1 + 1 / freedom))
    factor = np.exp(Z / np.sqrt(2 * freedom))
    bias_noise = about_line(1.0)[1] * (1 + 1 / freedom)
    columns = _interval("bias", *_bias(ratings, bias_noise, raters.following, panel, known))
    columns |= {"noise": noise, "noise_low": noise / factor, "noise_high": noise * factor}

    measured_slope = raters.slope.where(raters.slope_is_measured, torch.nan)
    columns |= _interval("slope", measured_slope.numpy(), raters.slope_error.numpy())

    own_pull = retests.mean(residual) * (1 / free - 1) / np.where(slope == 0, 1, slope)
    others = expected[item] - own_pull
    # With no anchor and no other rater who tells items apart, `others` is only an echo of the
    # rating, and often runs against it.
    tells_apart = (np.abs(slope) > FLAT_SLOPE).astype(float)
    is_tested = np.bincount(item, weight * tells_apart)[item].round() > tells_apart
    if anchors is not None:
        is_tested |= ~np.isnan(anchors[item])
    worth = free * is_tested
    evidence = total(worth)
    x, y = (values - (total(worth * values) / evidence)[annotator] for values in (observed, others))
    correlation = total(worth * x * y) / np.sqrt(total(worth * x**2) * total(worth * y**2))
    barely_moves = raters.expected_slope.numpy() == 0
    return Skill(pd.DataFrame(columns), evidence, correlation, 1 / np.sqrt(evidence), barely_moves)


def _bias(
    ratings: Ratings,
    variance: np.ndarray,
    following: torch.Tensor,
    panel: np.ndarray,
    anchors: torch.Tensor | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Least-squares effects, and their standard errors given the raters' `variance`.

    They are measured from the raters who are `following` the truth. All are [annotators]. A rater
    who meets no other rater and no anchor gets NaN.
    """
    item, annotator, weight = ratings.item.numpy(), ratings.annotator.numpy(), ratings.count.numpy()
    anchored = (
        np.zeros(len(item), dtype=bool) if anchors is None else ~anchors.isnan().numpy()[item]
    )
    ridge = MIN_RIDGE * following.clamp_min(MIN_RIDGE)
    bias = rater_effects(ratings, ratings.numbers, 1.0, ratings.count, ridge, anchors)

    share = np.where(anchored, 0, 1 / np.bincount(item, weight)[item].round())
    own = variance[annotator]
    of_others = np.bincount(item, weight * own)[item] - own
    compared = np.bincount(annotator, weight * (1 - share), len(variance))
    scatter = np.bincount(
        annotator, weight * ((1 - share) ** 2 * own + share**2 * of_others), len(variance)
    )
    squared_error = scatter / compared**2
    if not anchored.any():
        # A bias is measured from the raters' average, of which it and its panel are a part.
        links, sizes = link_strength(ratings, panel), np.bincount(panel, compared > 0)
        peers = np.where(links > 0, sizes.sum(), sizes)
        usual = pd.Series(variance).mean()  # skips NaN, and is silent if there is nothing else
        of_panel = np.where((links > 0) & (sizes > 1), usual / links * (1 - sizes / peers) ** 2, 0)
        squared_error = squared_error * (1 - 1 / peers[panel]) ** 2 + of_panel[panel]
    return np.where(compared > 0, bias.numpy(), np.nan), np.sqrt(squared_error)


def _interval(name: str, value: np.ndarray, error: np.ndarray) -> dict[str, np.ndarray]:
    return {name: value, f"{name}_low": value - Z * error, f"{name}_high": value + Z * error}


def _effective_trials(trials: np.ndarray, hits: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """`trials`, less the information lost because the successes, of summed variance `hidden`, are
    only inferred.
    """
    share = (hits + 0.5) / (trials + 1)
    return (trials - hidden / (share * (1 - share))).clip(0, trials)


def proportion(name: str, share: np.ndarray, trials: np.ndarray) -> dict[str, np.ndarray]:
    """A share with Wilson's interval."""
    centre = (trials * share + Z**2 / 2) / (trials + Z**2)
    margin = Z * np.sqrt(trials * (share * (1 - share)).clip(0) + Z**2 / 4) / (trials + Z**2)
    return {
        name: share,
        f"{name}_low": (centre - margin).clip(0),
        f"{name}_high": (centre + margin).clip(max=1),
    }
