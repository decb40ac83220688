"""A plain verdict on each rater."""

from statistics import NormalDist

import numpy as np
import pandas as pd
import torch

from torchcrowd.raters.skill import Skill, Z

INFORMATIVE = "informative"
TOO_FEW = "too few ratings to say"
UNINFORMATIVE = "uninformative"
SWAPPED = "systematically swapped"
HARSH, LENIENT = "harsh", "lenient"
ALERTS = (SWAPPED, UNINFORMATIVE, HARSH, LENIENT)

LEAST_EVIDENCE = 5
# Standard errors. Wider than a 95% interval, because a crowd holds many raters and each verdict is an accusation.
CLEAR = 3.0
SWAP_FALSE_ALARMS, DEPENDENCE_FALSE_ALARMS = 0.005, 1e-4
# An uninformative rater has under this share of the typical rater's signal, or of LEAST_TYPICAL_SIGNAL if that is more.
WEAK_SHARE, LEAST_TYPICAL_SIGNAL, NEGLIGIBLE_SIGNAL = 0.4, 0.4, 0.1
# In standard deviations of the consensus.
NOTABLE_BIAS = 0.25

# Who the verdict fits [annotators], the verdict, and its explanation: one for all, or one each.
Finding = tuple[np.ndarray, str, str | np.ndarray]


def judge(
    skill: Skill, constant: np.ndarray, counts: np.ndarray | None, classes: pd.Index | None, biases: list[Finding]
) -> pd.DataFrame:
    """`verdict` and `detail` by rater, from the first finding that fits. `constant` marks one-answer raters.

    `counts` [annotators, truth, said] is given where classes may have been swapped.
    """
    signal, error = np.nan_to_num(skill.signal), np.nan_to_num(skill.error, nan=np.inf, posinf=np.inf)
    judged = skill.evidence >= LEAST_EVIDENCE
    typical = max(np.median(signal[judged]) if judged.any() else 0, LEAST_TYPICAL_SIGNAL)
    best_case = signal + Z * error
    weak = signal < WEAK_SHARE * typical
    like_chance = (weak & (signal < CLEAR * error) & (best_case < typical)) | (best_case < NEGLIGIBLE_SIGNAL)
    swaps: list[Finding] = []
    if counts is not None and classes is not None:
        misnames = weak & _sorts_but_misnames(counts, skill.evidence)
        swaps = [_find_swaps(counts, classes), (misnames, SWAPPED, _worst_mistake(counts, classes))]
    findings: list[Finding] = [
        (constant, UNINFORMATIVE, "always gives the same answer"),
        (~judged, TOO_FEW, ""),
        *swaps,
        (signal < -CLEAR * error, SWAPPED, "answers run against the consensus"),
        (like_chance, UNINFORMATIVE, "answers are about as good as chance"),
        *biases,
        (signal < Z * error, TOO_FEW, ""),
    ]
    fits, verdicts, details = zip(*findings, strict=True)
    return pd.DataFrame({"verdict": np.select(fits, verdicts, INFORMATIVE), "detail": np.select(fits, details, "")})


def _find_swaps(counts: np.ndarray, classes: pd.Index) -> Finding:
    """Raters who mostly give one class the name of another, and clearly more often than they give it to its owner.

    The second test clears a rater who merely says one class too often. `counts` is [annotators, truth, said].
    """
    totals = counts.sum(-1, keepdims=True)
    owner_said, owner_totals = counts.diagonal(axis1=1, axis2=2)[:, None], totals.transpose(0, 2, 1)
    pooled = (counts + owner_said + 0.5) / (totals + owner_totals + 1)
    error = np.sqrt(pooled * (1 - pooled) * (1 / totals + 1 / owner_totals))
    score = np.nan_to_num((counts / totals - owner_said / owner_totals) / error) * (counts > totals / 2)
    clear = score.max((1, 2)) > -NormalDist().inv_cdf(SWAP_FALSE_ALARMS / len(classes) ** 2)
    return clear, SWAPPED, _worst_mistake(score, classes)


def _sorts_but_misnames(counts: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """[annotators]: who tells groups of classes apart, by Pearson's test, but mostly gives some class a wrong name.

    Such a rater may be right hardly more often than by chance, and is still far from uninformative.
    """
    mostly = counts > counts.sum(2, keepdims=True) / 2
    misnames = (mostly & ~np.eye(counts.shape[1], dtype=bool)).any((1, 2)) & (mostly.any(1).sum(1) > 1)
    shares = counts / counts.sum((1, 2), keepdims=True)
    by_chance = shares.sum(2, keepdims=True) * shares.sum(1, keepdims=True)
    statistic = evidence * np.nansum((shares - by_chance) ** 2 / by_chance, (1, 2))
    freedom = np.full_like(statistic, (counts.shape[1] - 1) ** 2)
    tail = torch.special.gammaincc(torch.from_numpy(freedom / 2), torch.from_numpy(statistic / 2))  # chi-squared's
    return misnames & (tail.numpy() < DEPENDENCE_FALSE_ALARMS)


def _worst_mistake(score: np.ndarray, classes: pd.Index) -> np.ndarray:
    """[annotators]: in words, the mistake with the highest `score` [annotators, truth, said]."""
    mistakes = np.where(np.eye(len(classes), dtype=bool), -np.inf, score)
    truth, said = np.divmod(mistakes.reshape(len(score), -1).argmax(1), len(classes))
    return np.array([f"says {b} for {a}" for a, b in zip(classes[truth], classes[said], strict=True)])


def find_biases(table: pd.DataFrame, spread: float, higher_is_better: bool) -> list[Finding]:
    """Raters whose bias is both clear and a notable part of the consensus' `spread`."""
    bias = table["bias"].to_numpy()
    error = (table["bias_high"].to_numpy() - bias) / Z
    notable = np.abs(bias) > np.maximum(NOTABLE_BIAS * spread, CLEAR * error)
    details = np.array([f"rates {abs(size):.2g} {'above' if size > 0 else 'below'} the consensus" for size in bias])
    harsh = (bias > 0) != higher_is_better
    return [(notable & harsh, HARSH, details), (notable & ~harsh, LENIENT, details)]
