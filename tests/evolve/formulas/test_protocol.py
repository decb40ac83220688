import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
from sklearn.tree import DecisionTreeClassifier

from torchcrowd.evolve.formulas.protocol import TreeScores, readable_tree, tree_protocol

# As the parrot paper prints it: rows are predicted, columns are the expert's.
PAPER = [
    [523, 4, 2, 0, 62],
    [26, 1043, 27, 0, 81],
    [3, 6, 382, 1, 0],
    [4, 5, 0, 182, 0],
    [18, 2, 1, 0, 99],
]


def test_the_papers_matrix_gives_its_scores():
    scores = TreeScores(np.array(PAPER).T[None])
    table = scores.by_class(pd.Index(["C1", "C57", "C77", "C106", "C113"]))
    assert [scores.accuracy, *scores.macro_f] == pytest.approx([0.902, 0.860], abs=1e-3)
    assert list(table.f) == pytest.approx([0.898, 0.932, 0.950, 0.973, 0.547], abs=1e-3)
    assert [table.recall[4], table.precision[4]] == pytest.approx([0.409, 0.825], abs=1e-3)


def test_the_protocol_agrees_with_scikit_learns_cross_validation():
    features, labels = load_wine(return_X_y=True)
    splits, tree = (
        StratifiedShuffleSplit(80, train_size=18, random_state=0),
        DecisionTreeClassifier(criterion="entropy"),
    )
    theirs = cross_val_score(
        tree.set_params(random_state=0), features, labels, cv=splits, scoring="f1_macro"
    )
    ours = tree_protocol(features, labels, 3, repeats=80)
    assert ours.macro_f.mean() == pytest.approx(
        theirs.mean(), abs=0.03
    ) and ours.confusion.sum() == pytest.approx(160)


def test_rare_and_absent_classes_keep_their_rows():
    labels = np.array([0] * 10 + [2] * 10 + [3])
    scores = tree_protocol(labels[:, None].astype(float), labels, 5, repeats=3)
    np.testing.assert_array_equal(scores.confusion, np.diag([9, 0, 9, 0, 0]))
    assert list(scores.macro_f) == [1, 1, 1]


def test_the_readable_tree_learns_only_from_calls_that_are_not_held_out():
    features, labels = pd.DataFrame({"f": [1, 2, 4, 5, 0, 9.0]}), np.array([0, 0, 2, 2, 0, 1])
    tree = readable_tree(
        features, labels, pd.Index(["low", "odd", "high"]), np.arange(6) >= 4, seed=0
    )
    assert tree.text == "if f <= 3:\n    low  (2 of 2 calls)\nelse:\n    high  (2 of 2 calls)"
    assert tree.scores.accuracy == 0.5


def test_the_readable_tree_asks_nothing_that_leaves_the_answer_unchanged():
    labels = np.array([0] * 8 + [1, 0, 0] + [1] * 9 + [2] * 20)
    tree = readable_tree(
        pd.DataFrame({"f": np.arange(40.0)}), labels, pd.Index(list("abc")), labels < 0, seed=0
    )
    assert tree.text.count("if ") == 2 and "a  (10 of 11 calls)" in tree.text
