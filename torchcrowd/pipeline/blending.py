"""Mixing the predictions of several models, with weights from their held-out scores."""

from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp, softmax

from torchcrowd.evaluation.prediction import Prediction

ROUNDS = 200
MIN_WEIGHT = 0.1  # a model with less would cost more time in `predict` than it adds


def stacking_weights(log_likelihoods: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[models]: the mixture that gives held-out ratings the highest probability, without its slightest members.

    `log_likelihoods` [models, items] is summed over each item's `counts` ratings.
    """
    rated = counts > 0
    per_rating, counts = log_likelihoods[:, rated] / counts[rated], counts[rated]
    weights = np.full(len(per_rating), 1 / len(per_rating))
    for _ in range(ROUNDS):
        weights = softmax(np.log(weights.clip(1e-12))[:, None] + per_rating, axis=0) @ counts / counts.sum()
    weights[weights < min(MIN_WEIGHT, weights.max())] = 0
    return weights / weights.sum()


def blend(parts: Sequence[Prediction], weights: Sequence[float], counts: np.ndarray | None = None) -> Prediction:
    """The mixture of the predictions.

    Its `log_likelihood` mixes each item's mean over its `counts` ratings. That is exact for one rating an item, and
    otherwise a lower bound (by Hölder's inequality), so it never flatters a blend.
    """
    if len(parts) == 1:
        return parts[0]
    share = np.asarray(weights)

    def stacked(name: str) -> np.ndarray:
        return np.stack([getattr(part, name) for part in parts])

    mixed = {}
    if parts[0].probabilities is not None:
        mixed["probabilities"] = np.tensordot(share, stacked("probabilities"), 1)
    if parts[0].expected is not None:
        mixed["expected"] = share @ stacked("expected")
        mixed["sd"] = np.sqrt(share @ (stacked("sd") ** 2 + (stacked("expected") - mixed["expected"]) ** 2))
    if counts is not None and parts[0].log_likelihood is not None:
        per_rating = stacked("log_likelihood") / np.where(counts > 0, counts, 1)
        mixed["log_likelihood"] = counts * logsumexp(per_rating, axis=0, b=share[:, None])
    return Prediction(**mixed)
