from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as oracle

from torchcrowd import Ratings
from torchcrowd.evaluation import metrics
from torchcrowd.evaluation.metrics import Reference, score_prediction
from torchcrowd.evaluation.prediction import Prediction


@pytest.mark.parametrize("seed", range(6))
def test_weighted_metrics_equal_scikit_learn_on_the_resample(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(4, size=80)
    tied = rng.integers(1, 4, size=(80, 4)) + np.eye(4)[truth]
    probabilities = tied / tied.sum(1, keepdims=True)
    answers, expected = probabilities.argmax(1), probabilities @ np.arange(4)
    rows = rng.integers(80, size=80)
    weights = np.bincount(rows, minlength=80)[None].astype(float)
    t, s = truth[rows], answers[rows]
    pairs = [
        (metrics.accuracy(weights, truth, answers), oracle.accuracy_score(t, s)),
        (metrics.macro_f(weights, truth, answers), oracle.f1_score(t, s, average="macro")),
        (
            metrics.hand_till_auc(weights, truth, probabilities),
            oracle.roc_auc_score(t, probabilities[rows], multi_class="ovo"),
        ),
        (
            metrics.quadratic_kappa(weights, truth, answers),
            oracle.cohen_kappa_score(t, s, weights="quadratic"),
        ),
        (metrics.rmse(weights, truth, expected), oracle.root_mean_squared_error(t, expected[rows])),
        (metrics.correlation(weights, truth, expected), np.corrcoef(t, expected[rows])[0, 1]),
    ]
    for ours, theirs in pairs:
        assert ours[0] == pytest.approx(theirs)


def test_auc_averages_only_the_classes_present():
    probabilities = np.array([[0.7, 0.1, 0.2], [0.4, 0.3, 0.3], [0.5, 0.1, 0.4], [0.1, 0.1, 0.8]])
    with np.errstate(invalid="ignore"):
        assert metrics.hand_till_auc(np.ones((1, 4)), np.array([0, 0, 2, 2]), probabilities)[
            0
        ] == pytest.approx(0.875)


def test_the_interval_is_the_binomial_one_and_widens_with_groups():
    right = np.repeat([True, True, True, False] * 5, 20)
    prediction = Prediction(probabilities=np.eye(2)[right.astype(int)])
    reference = Reference.of_gold(np.ones(400), Ratings.coerce([0, 1]))
    alone = score_prediction(prediction, reference)["accuracy"]
    grouped = score_prediction(prediction, reference, groups=np.arange(400) // 20)["accuracy"]
    assert alone["value"] == 0.75
    assert alone["high"] - alone["low"] == pytest.approx(
        2 * 1.96 * (0.75 * 0.25 / 400) ** 0.5, rel=0.15
    )
    assert grouped["high"] - grouped["low"] > 3 * (alone["high"] - alone["low"])


def test_the_reference_is_the_plain_median_and_mean_and_skips_unrated_items():
    ratings = Ratings.coerce([[0, 3, 3], [0, 0, 1], [None, None, None]], scale="ordinal")
    reference = Reference.of_raters(ratings)
    np.testing.assert_array_equal(reference.labels, [2, 0, np.nan])
    np.testing.assert_allclose(reference.numbers, [2, 1 / 3, np.nan])
    prediction = Prediction.of_classes(
        np.eye(3)[[2, 0, 1]], pd.Index([0, 1, 3]), "ordinal", np.array([-3.0, -9, 0])
    )
    scores = score_prediction(prediction, reference, rating_counts=ratings.totals().numpy())
    assert scores["accuracy"]["value"] == 1
    assert scores["log_likelihood"]["value"] == -2


@pytest.mark.parametrize("scale", ["nominal", "ordinal"])
def test_tied_raters_share_the_credit(scale):
    reference = Reference.of_raters(Ratings.coerce([[0, 1], [2, 2], [1, 2], [2, 1]], scale=scale))
    for answers in ([0, 2, 1, 1], [1, 2, 2, 2]):
        prediction = Prediction.of_classes(np.eye(3)[answers], pd.RangeIndex(3), scale)
        assert score_prediction(prediction, reference)["accuracy"]["value"] == 2.5 / 4


def test_grades_are_labelled_by_their_median_and_classes_by_the_likeliest():
    probabilities, classes = (
        np.array([[0.4, 0.25, 0.35, 0], [0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5]]),
        pd.RangeIndex(4),
    )
    graded = Prediction.of_classes(probabilities, classes, "ordinal")
    assert graded.to_frame(pd.RangeIndex(3), classes).label.tolist() == [1, 1, 2]
    assert (
        replace(graded, median=False).labels()[0]
        == Prediction.of_classes(probabilities, classes, "nominal").labels()[0]
        == 0
    )
