"""Each rater's accuracy, noise and bias against a consensus, with intervals that allow for its uncertainty.

A rating helped to make the consensus that judges it, so it is worth less than one test against a known answer. The
intervals use that smaller, effective number of ratings: the observed information of Louis (1982).
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.retests import Retests

Z = 1.959964
MOST_SELF_WEIGHT = 0.98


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
    item, annotator, said = ratings.item.numpy(), ratings.annotator.numpy(), ratings.value.numpy()
    raters, classes = true_totals.shape
    right = probabilities[item, said]
    doubt = right * (1 - right)
    # Repeats share one hidden truth: equal answers are right together, and different ones never both.
    earlier, later = retests.earlier, retests.later
    doubt[later] += retests.times[later] * right[later] * ((said[earlier] == said[later]) - right[earlier])
    cell = annotator * classes + said
    answers, hits, doubts = (
        np.bincount(cell, values, raters * classes).reshape(raters, classes) for values in (None, right, doubt)
    )
    total = answers.sum(1)

    accuracy = hits.sum(1) / total
    evidence = _effective_trials(total, hits.sum(1), doubts.sum(1))
    columns = _proportion("accuracy", accuracy, evidence)
    if classes == 2:
        for name, truth in ("sensitivity", 1), ("specificity", 0):
            trials, share = true_totals[:, truth], hits[:, truth] / true_totals[:, truth]
            # An item of doubtful class moves the numerator and the denominator together.
            hidden = doubts[:, truth] * (1 - share) ** 2 + doubts[:, 1 - truth] * share**2
            columns |= _proportion(name, share, _effective_trials(trials, hits[:, truth], hidden))
    if ratings.scale == "nominal":
        excess = (answers - true_totals) / total[:, None]
        favoured = pd.Series(ratings.classes, dtype=object).iloc[excess.argmax(1)]
        columns |= {"bias": excess.max(1), "favours": favoured.where(total > 0).to_numpy()}

    chance = (answers * true_totals).sum(1) / total**2
    return Skill(
        pd.DataFrame(columns), evidence, (accuracy - chance) / (1 - chance), np.sqrt(chance / (1 - chance) / evidence)
    )


def number_skill(ratings: Ratings, retests: Retests, expected: np.ndarray, sd: np.ndarray) -> Skill:
    """Bias and noise, in the scale's units; the signal is the correlation with what the other raters make of it."""
    item, annotator, said = ratings.item.numpy(), ratings.annotator.numpy(), ratings.numbers.numpy()

    def total(values: np.ndarray | None) -> np.ndarray:
        return np.bincount(annotator, values, len(ratings.annotators))

    count, residual, uncertainty = total(None), said - expected[item], sd[item] ** 2
    bias = total(residual) / count
    residual -= bias[annotator]
    variance = total(residual**2 + uncertainty) / count
    # A rater's weight in the consensus cannot pass their share of its ratings' precision, however wide `sd` is made.
    precision = 1 / variance[annotator].clip(np.finfo(np.float32).tiny)
    own = precision * retests.times * np.minimum(uncertainty, 1 / np.bincount(item, precision)[item])
    free = 1 - own.clip(max=MOST_SELF_WEIGHT)
    evidence, freedom = total(free), total(free**2 + (retests.times - 1) * free * (1 - free) / retests.times)

    # The bias took one degree of freedom.
    noise = np.sqrt(variance * (1 + 1 / freedom))
    # A bias is measured from the raters' average, of which it is itself a part.
    margin = Z * noise / np.sqrt(evidence) * (1 - 1 / np.count_nonzero(count))
    factor = np.exp(Z / np.sqrt(2 * freedom))
    columns = {"bias": bias, "bias_low": bias - margin, "bias_high": bias + margin}
    columns |= {"noise": noise, "noise_low": noise / factor, "noise_high": noise * factor}

    others = expected[item] - residual * (1 / free - 1)
    x, y = (values - (total(free * values) / evidence)[annotator] for values in (said, others))
    correlation = total(free * x * y) / np.sqrt(total(free * x**2) * total(free * y**2))
    return Skill(pd.DataFrame(columns), evidence, correlation, 1 / np.sqrt(total(free / retests.times)))


def _effective_trials(trials: np.ndarray, hits: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """`trials`, less the information lost because the successes, of summed variance `hidden`, are only inferred."""
    share = (hits + 0.5) / (trials + 1)
    return (trials - hidden / (share * (1 - share))).clip(0, trials)


def _proportion(name: str, share: np.ndarray, trials: np.ndarray) -> dict[str, np.ndarray]:
    """A share with Wilson's interval."""
    centre = (trials * share + Z**2 / 2) / (trials + Z**2)
    margin = Z * np.sqrt(trials * (share * (1 - share)).clip(0) + Z**2 / 4) / (trials + Z**2)
    return {name: share, f"{name}_low": (centre - margin).clip(0), f"{name}_high": (centre + margin).clip(max=1)}
