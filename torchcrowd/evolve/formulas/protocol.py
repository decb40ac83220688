"""Scoring formulas on held-out calls, by decision trees and against MFCCs.

The parrot paper's protocol trains each tree on a tenth of the calls, and tests it on the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from statistics import median_low
from typing import Self

import numpy as np
import pandas as pd
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor

from torchcrowd.devices import CPU, batch_slices
from torchcrowd.features.formulas.series import power_of_two
from torchcrowd.features.frontend import WORK_BYTES_PER_SAMPLE
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.spectral import Mfcc

TRAIN_SHARE = 0.1
REPEATS = 50
FEATURE_COUNTS = (4, 5, 10, 20)

CEPSTRAL_TERMS, MEL_BANDS = 9, 26
FRAMES_PER_CALL, SHORTEST_FRAME, LONGEST_FRAME_SECONDS = 16, 128, 0.02


@dataclass(frozen=True)
class TreeScores:
    """`confusions` is [repeats, true class, predicted class], over test calls only."""

    confusions: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, predicted: np.ndarray, classes: int) -> Self:
        """Of one classifier, from its test calls' class positions."""
        confusion = np.zeros((classes, classes))
        np.add.at(confusion, (labels, predicted), 1)
        return cls(confusion[None])

    @property
    def confusion(self) -> np.ndarray:
        return self.confusions.mean(0)

    @property
    def accuracy(self) -> float:
        return float(np.trace(self.confusion) / self.confusion.sum())

    @property
    def macro_f(self) -> np.ndarray:
        """[repeats]: the mean F of the classes that have test calls."""
        true, predicted = self.confusions.sum(2), self.confusions.sum(1)
        f = 2 * self.confusions.diagonal(axis1=1, axis2=2) / np.maximum(true + predicted, 1)
        return f.sum(1) / (true > 0).sum(1)

    def by_class(self, classes: pd.Index) -> pd.DataFrame:
        """Precision, recall and F of the mean confusion matrix; NaN where undefined."""
        right, true, predicted = (
            self.confusion.diagonal(),
            self.confusion.sum(1),
            self.confusion.sum(0),
        )
        with np.errstate(invalid="ignore"):
            scores = {
                "precision": right / predicted,
                "recall": right / true,
                "f": 2 * right / (true + predicted),
            }
        return pd.DataFrame({"class": classes, "test_calls": true.round(6), **scores})


@dataclass(frozen=True)
class ReadableTree:
    """Rules as indented text, and their scores on the held-out calls (None if there are none)."""

    text: str
    scores: TreeScores | None


def tree_protocol(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    *,
    train_share: float = TRAIN_SHARE,
    repeats: int = REPEATS,
    seed: int = 0,
) -> TreeScores:
    """`features` is [calls, columns], `labels` [calls] of class positions.

    One seed gives every set the same splits.
    """
    rng = np.random.default_rng(seed)
    counts = training_counts(labels, train_share)
    confusions = []
    for _ in range(repeats):
        is_tested = np.ones(len(labels), dtype=bool)
        is_tested[first_of_each_class(labels, rng.permutation(len(labels)), counts)] = False
        confusions.append(
            one_tree(features, labels, classes, is_tested, int(rng.integers(2**31))).confusion
        )
    return TreeScores(np.array(confusions))


def one_tree(
    features: np.ndarray, labels: np.ndarray, classes: int, is_tested: np.ndarray, seed: int
) -> TreeScores:
    """A full tree, trained on every call that is not tested."""
    tree = _new_tree(seed).fit(features[~is_tested], labels[~is_tested])
    return TreeScores.of(labels[is_tested], tree.predict(features[is_tested]), classes)


def readable_tree(
    features: pd.DataFrame, labels: np.ndarray, classes: pd.Index, held_out: np.ndarray, seed: int
) -> ReadableTree:
    """A tree with few more leaves than classes, grown on every call that is not `held_out`."""
    values = features.to_numpy()
    max_leaves = len(np.unique(labels[~held_out])) * 4 // 3
    model = _new_tree(seed, max_leaves).fit(values[~held_out], labels[~held_out])
    tree = model.tree_
    sides = tree.children_left, tree.children_right

    def verdicts(node: int) -> set[int]:
        left, right = (side[node] for side in sides)
        return {tree.value[node, 0].argmax()} if left < 0 else verdicts(left) | verdicts(right)

    def rules(node: int) -> list[str]:
        if len(verdicts(node)) == 1:  # a question that cannot change the answer is left out
            shares, calls = tree.value[node, 0], tree.n_node_samples[node]
            return [
                f"{classes[model.classes_[shares.argmax()]]}  ({round(shares.max() * calls)} of "
                f"{calls} calls)"
            ]
        below, above = ([f"    {line}" for line in rules(side[node])] for side in sides)
        return [
            f"if {features.columns[tree.feature[node]]} <= {tree.threshold[node]:.5g}:",
            *below,
            "else:",
            *above,
        ]

    scores = (
        TreeScores.of(labels[held_out], model.predict(values[held_out]), len(classes))
        if held_out.any()
        else None
    )
    return ReadableTree("\n".join(rules(0)), scores)


def training_counts(labels: np.ndarray, share: float, least: int = 1) -> np.ndarray:
    """[classes]: `share` of each class, but at least `least` calls as long as that leaves as many
    to test on.
    """
    sizes = np.bincount(labels)
    return np.maximum(np.rint(share * sizes).astype(int), np.minimum(least, (sizes + 1) // 2))


def first_of_each_class(labels: np.ndarray, order: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The rows of the first `counts[c]` calls of each class c, with the calls taken in `order`."""
    return np.concatenate(
        [order[labels[order] == label][:count] for label, count in enumerate(counts)]
    )


def _new_tree(seed: int, max_leaves: int | None = None) -> DecisionTreeClassifier:
    return DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=max_leaves, random_state=seed)


def mfcc_statistics(signals: Sequence[Tensor], rate: int) -> np.ndarray:
    """[calls, 20]: mean and SD of the log energy and of 9 MFCCs, on frames that are sized to the
    calls.
    """
    typical = median_low(map(len, signals))
    frame = max(
        SHORTEST_FRAME,
        power_of_two(min(typical // FRAMES_PER_CALL, round(LONGEST_FRAME_SECONDS * rate))),
    )
    settings = FeatureOptions(
        rate=rate,
        band=(_lowest_resolved(rate, frame), rate / 2),
        frame=frame / rate,
        hop=frame / rate / 4,
        mfcc_count=CEPSTRAL_TERMS,
        mel_bands=MEL_BANDS,
        keep_pauses=True,  # as the formulas do
    )
    analysis = Mfcc(settings)
    batches = batch_slices(len(signals), max(map(len, signals)) * WORK_BYTES_PER_SAMPLE, CPU)
    values = torch.cat([analysis(signals[rows]) for rows in batches])
    return values[:, [not name.startswith(("d_", "dd_")) for name in analysis.names]].numpy()


def _lowest_resolved(rate: int, frame: int) -> float:
    """Where the mel bands must start for the first and narrowest of them to hold a bin of so short
    a frame.
    """

    def first_width(low: float) -> float:
        return (700 + low) * (((700 + rate / 2) / (700 + low)) ** (2 / (MEL_BANDS + 1)) - 1)

    return next(low for low in count(0.0, rate / frame) if first_width(low) > rate / frame)
