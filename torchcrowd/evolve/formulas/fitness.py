"""Scoring formulas by the tree that is built on them, alone or beside those already chosen."""

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from torchcrowd.evaluation.tree_protocol import TRAIN_SHARE, first_of_each_class, training_counts
from torchcrowd.evolve.formulas.trees import tree_scores

LEAST_TRAINING_CALLS = 5  # of each class
MOST_TRAINING_CALLS = 20
TIE_BREAK = 1e-7
LEVELS = 2_000  # that the trees can tell apart within a formula's range


class TreeFitness:
    """Macro-F of small entropy trees, each trained on a few calls per class and tested on calls of other groups.

    `labels` is [calls] of class positions. The `splits` draws are fixed, so all formulas meet the same ones.
    """

    def __init__(self, labels: np.ndarray, groups: np.ndarray | None, splits: int, rng: np.random.Generator) -> None:
        self.labels = labels.astype(np.int64)
        units = np.arange(len(labels)) if groups is None else pd.factorize(groups)[0]
        counts = training_counts(labels, TRAIN_SHARE, LEAST_TRAINING_CALLS).clip(max=MOST_TRAINING_CALLS)
        self.train = np.empty((splits, counts.sum()), dtype=np.int64)
        self.test = np.full((splits, len(labels)), -1)
        for train, test in zip(self.train, self.test, strict=True):
            is_tested = rng.permutation(units.max() + 1)[units] % 2 == 0
            # A class that lies wholly in tested groups lends some of its calls to training.
            train[:] = first_of_each_class(labels, np.lexsort((rng.random(len(labels)), is_tested)), counts)
            is_tested[train] = False
            test[: is_tested.sum()] = np.flatnonzero(is_tested)
        self.ties = rng.random((splits, 1021)) * TIE_BREAK

    def __call__(self, candidates: np.ndarray, chosen: np.ndarray | None = None) -> np.ndarray:
        """[candidates], from values [candidates, calls] and [chosen, calls]; -inf where a value is not finite."""
        chosen = candidates[:0] if chosen is None else chosen
        finite, fitness = np.isfinite(candidates).all(1), np.full(len(candidates), -np.inf)
        chosen, candidates = (np.ascontiguousarray(values, np.float32) for values in (chosen, candidates[finite]))
        fitness[finite] = tree_scores(chosen, candidates, self.labels, self.train, self.test, self.ties).mean(1)
        return fitness


def coarsened(values: np.ndarray) -> np.ndarray:
    """[formulas, calls], rounded so that a tree cannot tell classes apart by the rounding error in equal values."""
    with np.errstate(all="ignore"):
        step = np.ptp(np.quantile(values, [0.02, 0.98], axis=1, keepdims=True), axis=0) / LEVELS
        return np.where(step > 0, np.rint(values / step) * step, values).astype(values.dtype)


def rank_similarity(values: np.ndarray) -> np.ndarray:
    """[formulas, formulas]: the size of Spearman's correlation; 0 for a row that is constant or has NaN."""
    ranks = np.nan_to_num(rankdata(values, axis=1) - (values.shape[1] + 1) / 2)
    directions = ranks / np.linalg.norm(ranks, axis=1, keepdims=True).clip(min=1e-12)
    return np.abs(directions @ directions.T)
