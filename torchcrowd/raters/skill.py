"""Each rater's accuracy, noise and bias against a consensus, with intervals that allow for its uncertainty.

A rating helped to make the consensus that judges it, so it is worth less than one test against a known answer. The
intervals use that smaller, effective number of ratings: the observed information of Louis (1982). Throughout, a rater's
ratings of one item have counts that sum to 1.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.dependence import Retests, same_class_totals
from torchcrowd.raters.effects import rater_effects
from torchcrowd.raters.panels import link_strength

Z = 1.959964
MOST_SELF_WEIGHT = 0.98
LEAST_RIDGE = 1e-4  # only centres the effects of raters whom no item links


@dataclass(frozen=True)
class Skill:
    """`table` has a row per rater. The rest is [annotators]: `evidence`, the effective number of ratings; `signal`,
    how closely the answers follow the truth (0 by chance, 1 at best); and its standard `error`.
    """

    table: pd.DataFrame
    evidence: np.ndarray
    signal: np.ndarray
    error: np.ndarray


def class_skill(ratings: Ratings, retests: Retests, probabilities: np.ndarray, true_totals: np.ndarray) -> Skill:
    """Accuracy, and for two classes sensitivity and specificity; the signal is Cohen's kappa against the truth.

    `true_totals` [annotators, classes] is the expected number of a rater's ratings whose truth is each class.
    """
    item, annotator, observed = ratings.item.numpy(), ratings.annotator.numpy(), ratings.value.numpy()
    raters, classes = true_totals.shape
    weight = ratings.count.numpy()
    right = probabilities[item, observed]
    doubt = right * (1 - right)
    if len(retests.later):
        # Repeats share one hidden truth: equal answers are right together, and different ones never both.
        doubt = right * (same_class_totals(ratings, retests.origin, weight) - retests.mean(right))
    cell = annotator * classes + observed
    answers, hits, doubts = (
        np.bincount(cell, weight * values, raters * classes).reshape(raters, classes) for values in (1, right, doubt)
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
    """Bias and noise, in the scale's units; the signal is the correlation with what the other raters make of it."""
    item, annotator, observed = ratings.item.numpy(), ratings.annotator.numpy(), ratings.numbers.numpy()
    weight = ratings.count.numpy()

    def total(values: np.ndarray | float) -> np.ndarray:
        return np.bincount(annotator, weight * values, len(ratings.annotators))

    count = total(1)
    uncertainty = sd[item] ** 2
    residual = observed - expected[item]
    residual -= (total(residual) / count)[annotator]
    variance = total(residual**2 + uncertainty) / count
    # A rater's weight in the consensus cannot pass their share of its ratings' precision, however wide `sd` is made.
    precision = 1 / variance[annotator].clip(np.finfo(np.float32).tiny)
    own = precision * np.minimum(uncertainty, 1 / np.bincount(item, weight * precision)[item])
    free = 1 - own.clip(max=MOST_SELF_WEIGHT)
    freedom = total(free**2)

    # The bias took one degree of freedom.
    noise = np.sqrt(variance * (1 + 1 / freedom))
    factor = np.exp(Z / np.sqrt(2 * freedom))
    bias, error = _bias(ratings, noise**2, panel, anchors)
    columns = {"bias": bias, "bias_low": bias - Z * error, "bias_high": bias + Z * error}
    columns |= {"noise": noise, "noise_low": noise / factor, "noise_high": noise * factor}

    others = expected[item] - retests.mean(residual) * (1 / free - 1)
    # With no other rater and no anchor, `others` is only an echo of the rating, and often runs against it.
    is_tested = np.bincount(item, weight)[item].round() > 1
    if anchors is not None:
        is_tested |= ~np.isnan(anchors[item])
    worth = free * is_tested
    evidence = total(worth)
    x, y = (values - (total(worth * values) / evidence)[annotator] for values in (observed, others))
    correlation = total(worth * x * y) / np.sqrt(total(worth * x**2) * total(worth * y**2))
    return Skill(pd.DataFrame(columns), evidence, correlation, 1 / np.sqrt(evidence))


def _bias(
    ratings: Ratings, variance: np.ndarray, panel: np.ndarray, anchors: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Least-squares effects, which owe nothing to a model, and their standard errors given the raters' `variance`.

    All are [annotators]. A rater who meets no other rater and no anchor gets NaN.
    """
    item, annotator, weight = ratings.item.numpy(), ratings.annotator.numpy(), ratings.count.numpy()
    anchored = np.zeros(len(item), dtype=bool) if anchors is None else ~np.isnan(anchors[item])
    bias = rater_effects(ratings, ratings.count, LEAST_RIDGE, None if anchors is None else torch.tensor(anchors))

    share = np.where(anchored, 0, 1 / np.bincount(item, weight)[item].round())
    own = variance[annotator]
    of_others = np.bincount(item, weight * own)[item] - own
    compared = np.bincount(annotator, weight * (1 - share), len(variance))
    scatter = np.bincount(annotator, weight * ((1 - share) ** 2 * own + share**2 * of_others), len(variance))
    squared_error = scatter / compared**2
    if not anchored.any():
        # A bias is measured from the raters' average, of which it and its panel are a part.
        links, sizes = link_strength(ratings, panel), np.bincount(panel, compared > 0)
        peers = np.where(links > 0, sizes.sum(), sizes)
        of_panel = np.where((links > 0) & (sizes > 1), np.nanmean(variance) / links * (1 - sizes / peers) ** 2, 0)
        squared_error = squared_error * (1 - 1 / peers[panel]) ** 2 + of_panel[panel]
    return np.where(compared > 0, bias.numpy(), np.nan), np.sqrt(squared_error)


def _effective_trials(trials: np.ndarray, hits: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """`trials`, less the information lost because the successes, of summed variance `hidden`, are only inferred."""
    share = (hits + 0.5) / (trials + 1)
    return (trials - hidden / (share * (1 - share))).clip(0, trials)


def proportion(name: str, share: np.ndarray, trials: np.ndarray) -> dict[str, np.ndarray]:
    """A share with Wilson's interval."""
    centre = (trials * share + Z**2 / 2) / (trials + Z**2)
    margin = Z * np.sqrt(trials * (share * (1 - share)).clip(0) + Z**2 / 4) / (trials + Z**2)
    return {name: share, f"{name}_low": (centre - margin).clip(0), f"{name}_high": (centre + margin).clip(max=1)}
