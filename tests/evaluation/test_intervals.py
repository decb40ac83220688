import numpy as np
import pandas as pd
import pytest
from scipy import stats
from studies.score_intervals import intervals, simulate

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.ceiling import beside_one_rater
from torchcrowd.evaluation.metrics import Reference, jackknife_prediction, score_prediction
from torchcrowd.evaluation.prediction import Prediction


def said(right):
    return Prediction(probabilities=np.eye(2)[right.astype(int)])


def test_with_equal_groups_a_difference_is_the_paired_t_test_of_their_means():
    one, other = np.random.default_rng(0).random((2, 6, 20)) < 0.7
    gold, groups = Reference("gold", np.ones(120), None), np.arange(120) // 20
    first, second = (jackknife_prediction(said(right.ravel()), gold, groups=groups) for right in (one, other))
    gap = first.minus(second)["accuracy"]
    assert (gap["low"], gap["high"]) == pytest.approx(stats.ttest_rel(one.mean(1), other.mean(1)).confidence_interval())


@pytest.mark.parametrize(("right", "items"), [(200, 200), (190, 200), (0, 200), (15_000, 20_000)])
def test_independent_items_get_wilsons_interval_even_with_a_perfect_score(right, items):
    score = score_prediction(said(np.arange(items) < right), Reference("gold", np.ones(items), None))["accuracy"]
    wilson = stats.binomtest(right, items).proportion_ci(method="wilson")
    assert (score["low"], score["high"]) == pytest.approx(wilson, abs=0.001)


def test_intervals_hold_their_level_with_six_groups():
    rng = np.random.default_rng(0)
    truth = intervals(simulate(rng, 600, 20))
    studies = [intervals(simulate(rng, 6, 20)) for _ in range(60)]
    covered = [study[key]["low"] <= truth[key]["value"] <= study[key]["high"] for study in studies for key in truth]
    assert 0.91 < np.mean(covered) < 0.98


def test_each_rating_meets_the_other_raters_and_never_its_own_retest():
    rng = np.random.default_rng(0)
    sheet = pd.DataFrame({"item": rng.integers(30, size=120), "annotator": rng.integers(4, size=120)})
    sheet["label"] = sheet["item"] + rng.normal(0, 5, 120)
    ratings = Ratings.from_frame(sheet, scale="continuous")
    rater, model = beside_one_rater(Prediction(expected=ratings.items.to_numpy(float)), ratings)
    errors, weights = [], []
    for rating in sheet.itertuples():
        panel = sheet[sheet["item"] == rating.item]
        if len(others := panel.label[panel.annotator != rating.annotator]):
            errors.append([rating.label - others.mean(), rating.item - others.mean()])
            weights.append(1 / len(panel))
    expected = np.sqrt(np.average(np.square(errors), 0, weights))
    assert [found.scores()["rmse"]["value"] for found in (rater, model)] == pytest.approx(expected)


def test_vote_counts_give_the_ceiling_of_the_ratings_that_they_count_and_lone_labels_none():
    named = Ratings.coerce(np.random.default_rng(0).integers(3, size=(40, 4)), scale="nominal")
    counts = named.to_frame().groupby(["item", "label"]).size().reset_index(name="count")
    prediction = Prediction(probabilities=np.eye(3)[np.arange(40) % 3])
    pooled = beside_one_rater(prediction, Ratings.from_frame(counts, scale="nominal"))
    for ours, theirs in zip(pooled, beside_one_rater(prediction, named), strict=True):
        assert ours.scores()["accuracy"] == pytest.approx(theirs.scores()["accuracy"])
    assert beside_one_rater(prediction, Ratings.coerce(np.arange(40) % 3)) is None
