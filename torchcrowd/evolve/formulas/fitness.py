"""Scoring formulas by small trees, which are tested on the calls and on degraded copies of them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from numba import njit
from numpy import ndarray
from scipy.stats import rankdata
from torch import Tensor

from torchcrowd.parallel import share_out

TEAM = 4  # the first formulas are tuned as a set, since a reader may use no others
TRAIN_SHARE = 0.1
# scikit-learn treats closer values as equal, so a feature must not depend on finer ones.
SMALLEST_GAP = 1e-7
LEAF = -1
WORK_PER_CALL = 1000  # growing a tree on a call costs about as much as this many multiplications
MIN_TRAINING_CALLS = 5  # of each class
MAX_TRAINING_CALLS = 20
TIE_BREAK = 1e-7
LEVELS = 2_000  # that the trees can tell apart within a formula's range
# A prime, so that the nodes and features that cycle through them do not fall into step.
TIE_DRAWS = 1021

SNR_DB = (20, 30)
LARGEST_SHIFT = 0.1  # of the call's length, at each end
COPIED_SHARE, MIN_COPIES = 1 / 3, 10  # of each class


class TreeFitness:
    """Macro-F of entropy trees, trained on a few calls per class and tested on other groups.

    `labels` is [calls] of class positions. The `splits` draws are fixed, so all formulas meet the
    same ones. Values may go on past the calls, with a degraded copy of each of the `copied` rows. A
    copy never trains a tree, and is tested whenever its call is.
    """

    def __init__(
        self,
        labels: ndarray,
        groups: ndarray | None,
        splits: int,
        rng: np.random.Generator,
        copied: ndarray | None = None,
    ) -> None:
        calls = np.arange(len(labels))
        sources = calls if copied is None else np.r_[calls, copied]
        self.labels = labels[sources].astype(np.int64)
        units = calls if groups is None else pd.factorize(groups)[0]
        counts = training_counts(labels, TRAIN_SHARE, MIN_TRAINING_CALLS)
        counts = counts.clip(max=MAX_TRAINING_CALLS)
        self.train = np.empty((splits, counts.sum()), dtype=np.int64)
        self.test = []  # each split's rows
        for train in self.train:
            is_tested = rng.permutation(units.max() + 1)[units] % 2 == 0
            # A class that lies wholly in tested groups lends some of its calls to training.
            order = np.lexsort((rng.random(len(labels)), is_tested))
            train[:] = first_of_each_class(labels, order, counts)
            is_tested[train] = False
            self.test.append(np.flatnonzero(is_tested[sources]))
        # Tiny random numbers decide between equally good cuts.
        self.ties = rng.random((splits, TIE_DRAWS)) * TIE_BREAK

    def __call__(self, candidates: ndarray, chosen: ndarray | None = None) -> ndarray:
        """[candidates], from values [candidates, calls] and [chosen, calls]; -inf if not finite."""
        finite = np.isfinite(candidates).all(1)
        fitness = np.full(len(candidates), -np.inf)
        chosen = candidates[:0] if chosen is None else chosen
        fitness[finite] = self.by_split(candidates[finite], chosen).mean(1)
        return fitness

    def by_split(self, candidates: ndarray, chosen: ndarray) -> ndarray:
        """[candidates, splits]: the macro-F of a full tree on the `chosen` plus each candidate."""
        values = np.vstack([chosen, candidates], dtype=np.float32).astype(float)
        scores = np.empty((len(candidates), len(self.train)))

        def fill(start: int, stop: int) -> None:
            for k in range(start, stop):
                train = self.train[k]
                by_value = train[values[:, train].argsort(kind="stable")]
                scores[:, k] = _split_scores(
                    values, by_value, len(chosen), self.labels, self.test[k], self.ties[k]
                )

        share_out(fill, len(self.train), len(candidates) * self.train.size * WORK_PER_CALL)
        return scores


def training_counts(labels: np.ndarray, share: float, least: int = 1) -> np.ndarray:
    """[classes]: `share` of each class, but `least` calls if that leaves as many to test on."""
    sizes = np.bincount(labels)
    return np.maximum(np.rint(share * sizes).astype(int), np.minimum(least, (sizes + 1) // 2))


def first_of_each_class(labels: np.ndarray, order: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The rows of the first `counts[c]` calls of each class c, with the calls taken in `order`."""
    return np.concatenate(
        [order[labels[order] == label][:count] for label, count in enumerate(counts)]
    )


def coarsened(values: ndarray) -> ndarray:
    """[formulas, calls], rounded so that a tree cannot tell classes apart by rounding error."""
    with np.errstate(all="ignore"):
        step = np.ptp(np.quantile(values, [0.02, 0.98], axis=1, keepdims=True), axis=0) / LEVELS
        return np.where(step > 0, np.rint(values / step) * step, values).astype(values.dtype)


def rank_similarity(values: ndarray, others: ndarray) -> ndarray:
    """[formulas, others]: the size of Spearman's correlation; 0 for a constant or NaN row."""
    ranks = np.nan_to_num(rankdata(np.r_[values, others], axis=1) - (values.shape[1] + 1) / 2)
    directions = ranks / np.linalg.norm(ranks, axis=1, keepdims=True).clip(min=1e-12)
    return np.abs(directions[: len(values)] @ directions[len(values) :].T)


@njit(cache=True, nogil=True)
def _split_scores(
    values: ndarray, by_value: ndarray, chosen: int, labels: ndarray, test: ndarray, ties: ndarray
) -> ndarray:
    """Of the first `chosen` features with each later one. `by_value` sorts the training rows."""
    rows = by_value.shape[1]
    n_log_n = np.zeros(rows + 1)
    for n in range(1, rows + 1):
        n_log_n[n] = n * np.log(n)
    classes = labels.max() + 1
    features = np.arange(chosen + 1)
    scores = np.empty(len(values) - chosen)
    for candidate in range(len(scores)):
        features[-1] = chosen + candidate
        used = values[features]
        nodes, thresholds = _grow(used, by_value[features], labels, classes, n_log_n, ties)
        scores[candidate] = _macro_f(used, labels, classes, test, nodes, thresholds)
    return scores


@njit(cache=True)
def _grow(
    values: ndarray,
    by_value: ndarray,
    labels: ndarray,
    classes: int,
    n_log_n: ndarray,
    ties: ndarray,
) -> tuple[ndarray, ndarray]:
    """Each node's (feature, left child) or (LEAF, class), and its threshold.

    The right child follows the left. A node owns the columns `spans[node]` of `by_value`, which
    stay sorted as they are divided.
    """
    features, rows = by_value.shape
    nodes, spans = np.empty((2 * rows, 2), np.int64), np.empty((2 * rows, 2), np.int64)
    thresholds, spare = np.empty(2 * rows), np.empty(rows, np.int64)
    counts, left = np.empty(classes, np.int64), np.empty(classes, np.int64)
    spans[0, 0], spans[0, 1] = 0, rows
    node, made = 0, 1
    while node < made:
        first, stop = spans[node, 0], spans[node, 1]
        counts.fill(0)
        for rank in range(first, stop):
            counts[labels[by_value[0, rank]]] += 1
        nodes[node, 0], nodes[node, 1] = LEAF, counts.argmax()
        least, middle = np.inf, first
        is_pure = counts[nodes[node, 1]] == stop - first
        for feature in range(0 if is_pure else features):
            left.fill(0)
            entropy = ties[(node * features + feature) % len(ties)]  # less a constant of the node
            for rank in range(first + 1, stop):
                label = labels[by_value[feature, rank - 1]]
                moved, waiting = left[label], counts[label] - left[label]
                entropy += (
                    n_log_n[moved] - n_log_n[moved + 1] + n_log_n[waiting] - n_log_n[waiting - 1]
                )
                left[label] += 1
                cost = entropy + n_log_n[rank - first] + n_log_n[stop - rank]
                if cost < least - 1e-11:
                    below = values[feature, by_value[feature, rank - 1]]
                    above = values[feature, by_value[feature, rank]]
                    if above > below + SMALLEST_GAP:
                        least, middle = cost, rank
                        thresholds[node] = (below + above) / 2
                        nodes[node, 0], nodes[node, 1] = feature, made
        if nodes[node, 0] != LEAF:
            _divide(by_value, first, stop, values[nodes[node, 0]], thresholds[node], spare)
            spans[made, 0], spans[made, 1] = first, middle
            spans[made + 1, 0], spans[made + 1, 1] = middle, stop
            made += 2
        node += 1
    return nodes, thresholds


@njit(cache=True)
def _divide(
    by_value: ndarray, first: int, stop: int, values: ndarray, threshold: float, spare: ndarray
) -> None:
    """Move the rows that go left to the front of the span, keeping their order.

    Branch-free, for speed.
    """
    for feature in range(len(by_value)):
        kept, moved = first, 0
        for rank in range(first, stop):
            row = by_value[feature, rank]
            by_value[feature, kept], spare[moved] = row, row
            goes_right = values[row] > threshold
            kept, moved = kept + 1 - goes_right, moved + goes_right
        for rank in range(moved):
            by_value[feature, kept + rank] = spare[rank]


@njit(cache=True)
def _macro_f(
    values: ndarray,
    labels: ndarray,
    classes: int,
    test: ndarray,
    nodes: ndarray,
    thresholds: ndarray,
) -> float:
    right, true, predicted = np.zeros(classes), np.zeros(classes), np.zeros(classes)
    for row in test:
        node = 0
        while nodes[node, 0] != LEAF:
            node = nodes[node, 1] + (values[nodes[node, 0], row] > thresholds[node])
        predicted_class = nodes[node, 1]
        right[predicted_class] += predicted_class == labels[row]
        true[labels[row]] += 1
        predicted[predicted_class] += 1
    f = 2 * right / np.maximum(true + predicted, 1)
    return f.sum() / max(np.count_nonzero(true), 1)


def rows_to_copy(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A share of each class, since a copy costs as much as a call; all of a small class."""
    counts = np.maximum(np.rint(COPIED_SHARE * np.bincount(labels)).astype(int), MIN_COPIES)
    return first_of_each_class(labels, rng.permutation(len(labels)), counts)


def degraded(signals: Sequence[Tensor], rng: np.random.Generator) -> list[Tensor]:
    """Each call with its two ends moved in or out, under white noise."""
    copies = []
    for signal in signals:
        samples = signal.cpu().numpy()
        margin = int(LARGEST_SHIFT * len(samples))
        start, stop = rng.integers(2 * margin + 1, size=2) + np.array([0, len(samples)])
        shifted = np.pad(samples, margin)[start:stop]
        noise_rms = samples.std() * 10 ** (-rng.uniform(*SNR_DB) / 20)
        copies.append(torch.from_numpy(shifted + rng.normal(0, noise_rms, len(shifted))).to(signal))
    return copies
