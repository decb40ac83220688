"""Scoring formulas on held-out calls, by decision trees and against MFCCs.

The parrot paper's protocol trains each tree on a tenth of the calls, and tests it on the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from statistics import median_low
from textwrap import indent
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.metrics import confusion_matrix
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor

from torchcrowd.data.dataset import Dataset
from torchcrowd.errors import InputError, number_of
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.evolve.formulas.fitness import (
    TEAM,
    TRAIN_SHARE,
    first_of_each_class,
    training_counts,
)
from torchcrowd.evolve.formulas.transformer import call_types
from torchcrowd.features.formulas.series import power_of_two
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.spectral import Mfcc

REPEATS = 50
FEATURE_COUNTS = (TEAM, 5, 10, 20)

CEPSTRAL_TERMS, MEL_BANDS = 9, 26
FRAMES_PER_CALL, SHORTEST_FRAME, LONGEST_FRAME_SECONDS = 16, 128, 0.02


class CallSplit(NamedTuple):
    """Each call's position in `classes`, and two masks of the calls that the search does not get.

    `distinct` is `held_out` without copies, which a random split would put on both of its sides.
    """

    labels: np.ndarray
    classes: pd.Index
    held_out: np.ndarray
    distinct: np.ndarray


@dataclass(frozen=True)
class TreeScores:
    """`confusions` is [repeats, true class, predicted class], over test calls only."""

    confusions: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, predicted: np.ndarray, classes: int) -> Self:
        """Of one classifier, from its test calls' class positions."""
        return cls(confusion_matrix(labels, predicted, labels=range(classes))[None])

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
        right = self.confusion.diagonal()
        true, predicted = self.confusion.sum(1), self.confusion.sum(0)
        table = pd.DataFrame({"class": classes, "test_calls": true.round(6)})
        with np.errstate(invalid="ignore"):
            return table.assign(
                precision=right / predicted, recall=right / true, f=2 * right / (true + predicted)
            )


@dataclass(frozen=True)
class ProtocolScores(TreeScores):
    """Beside the protocol's trees, the macro-F of one that is trained on all searched calls."""

    macro_f_trained_on_searched: float

    def metrics(self, classes: pd.Index) -> dict:
        return {
            "macro_f": self.macro_f.mean(),
            "macro_f_sd": self.macro_f.std(),
            "accuracy": self.accuracy,
            "macro_f_trained_on_searched": self.macro_f_trained_on_searched,
            "by_class": self.by_class(classes).to_dict("records"),
            "confusion": {"rows": "labelled", "columns": "predicted", "mean_calls": self.confusion},
        }


class ReadableTree(NamedTuple):
    """Rules as indented text, and their scores on the held-out calls (None if there are none)."""

    text: str
    scores: TreeScores | None


def split_calls(
    dataset: Dataset, first_copy: np.ndarray, share: float, seed: int, source: object
) -> CallSplit:
    """Hold out the first fold that leaves the search every class, and has two calls of two classes.

    `first_copy` is each call's first row with the same sound, and `source` names the labels.
    """
    (ratings,) = dataset.traits.values()
    labels, classes = call_types(ratings), pd.Index(ratings.classes)
    if not share:
        none = np.zeros(len(labels), dtype=bool)
        return CallSplit(labels, classes, none, none)
    folds = assign_folds(ratings, round(1 / share), dataset.groups, seed, at_most=True)
    for fold in np.unique(folds):
        held_out = folds == fold
        distinct = held_out & (first_copy == np.arange(len(labels)))
        testable = np.bincount(labels[distinct]) >= 2
        if np.isin(labels, labels[~held_out]).all() and testable.sum() >= 2:
            return CallSplit(labels, classes, held_out, distinct)
    raise InputError(
        f"{source}: no groups can be kept out that hold two calls of two types, and leave the "
        "search every type. Label more calls, choose another --group (or none), or pass --holdout "
        "0 for no score."
    )


def score_formulas(
    values: np.ndarray,
    baseline: np.ndarray,
    split: CallSplit,
    train_share: float,
    repeats: int,
    seed: int,
) -> dict[str, ProtocolScores]:
    """Of the first 4, 5, 10 and 20 formulas' `values`, of all, and then of `mfcc_statistics`."""
    sets = {}
    for most in (*FEATURE_COUNTS, None):
        columns = values[:, :most]
        sets[number_of(columns.shape[1], "formulas")] = columns
    sets["20 MFCC statistics"] = baseline

    labels, classes, held_out, distinct = split
    scores = {}
    for name, columns in sets.items():
        trees = tree_protocol(
            columns[distinct], labels[distinct], len(classes), train_share, repeats, seed
        )
        full_tree = _full_tree(columns, labels, len(classes), held_out, seed)
        scores[name] = ProtocolScores(trees.confusions, full_tree.macro_f[0])
    return scores


def tree_protocol(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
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
        scores = _full_tree(features, labels, classes, is_tested, int(rng.integers(2**31)))
        confusions.append(scores.confusion)
    return TreeScores(np.array(confusions))


def _full_tree(
    features: np.ndarray, labels: np.ndarray, classes: int, is_tested: np.ndarray, seed: int
) -> TreeScores:
    """Of a tree that is trained on every call that is not tested."""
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

    def answers(node: int) -> set[int]:
        if tree.children_left[node] < 0:
            return {tree.value[node, 0].argmax()}
        return answers(tree.children_left[node]) | answers(tree.children_right[node])

    def rules(node: int) -> str:
        if len(answers(node)) == 1:  # a question that cannot change the answer is left out
            shares, calls = tree.value[node, 0], tree.n_node_samples[node]
            answer = classes[model.classes_[shares.argmax()]]
            return f"{answer}  ({round(shares.max() * calls)} of {calls} calls)"
        below = indent(rules(tree.children_left[node]), "    ")
        above = indent(rules(tree.children_right[node]), "    ")
        question = f"{features.columns[tree.feature[node]]} <= {tree.threshold[node]:.5g}"
        return f"if {question}:\n{below}\nelse:\n{above}"

    scores = None
    if held_out.any():
        scores = TreeScores.of(labels[held_out], model.predict(values[held_out]), len(classes))
    return ReadableTree(rules(0), scores)


def _new_tree(seed: int, max_leaves: int | None = None) -> DecisionTreeClassifier:
    return DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=max_leaves, random_state=seed)


def mfcc_statistics(signals: Sequence[Tensor], rate: int) -> np.ndarray:
    """[calls, 20]: mean and SD of the log energy and 9 MFCCs, on frames sized to the calls."""
    typical = median_low(map(len, signals))
    wanted = min(typical // FRAMES_PER_CALL, round(LONGEST_FRAME_SECONDS * rate))
    frame = max(SHORTEST_FRAME, power_of_two(wanted))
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
    values = analysis(signals)
    return values[:, [not name.startswith(("d_", "dd_")) for name in analysis.names]].numpy()


def _lowest_resolved(rate: int, frame: int) -> float:
    """Where the mel bands must start for the narrowest to hold a bin of so short a frame."""

    def first_width(low: float) -> float:
        return (700 + low) * (((700 + rate / 2) / (700 + low)) ** (2 / (MEL_BANDS + 1)) - 1)

    return next(low for low in count(0.0, rate / frame) if first_width(low) > rate / frame)
