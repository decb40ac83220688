import numpy as np
import pandas as pd
import pytest
from scipy import stats
from studies.score_intervals import intervals, simulate

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.metrics import (
    Reference,
    beside_one_rater,
    format_score,
    jackknife_prediction,
    score_prediction,
)
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.raters.agreement import measure_agreement


def said(right):
    return Prediction(probabilities=np.eye(2)[right.astype(int)])


def yes_or_no(answers):
    return Reference.of_gold(answers, Ratings.coerce([0, 1]))


def test_with_equal_groups_a_difference_is_the_paired_t_test_of_their_means():
    one, other = np.random.default_rng(0).random((2, 6, 20)) < 0.7
    gold, groups = yes_or_no(np.ones(120)), np.arange(120) // 20
    first, second = (
        jackknife_prediction(said(right.ravel()), gold, groups=groups) for right in (one, other)
    )
    gap = first.minus(second)["accuracy"]
    assert (gap["low"], gap["high"]) == pytest.approx(
        stats.ttest_rel(one.mean(1), other.mean(1)).confidence_interval()
    )


@pytest.mark.parametrize(("right", "items"), [(200, 200), (190, 200), (0, 200), (15_000, 20_000)])
def test_independent_items_get_wilsons_interval_even_with_a_perfect_score(right, items):
    score = score_prediction(said(np.arange(items) < right), yes_or_no(np.ones(items)))["accuracy"]
    wilson = stats.binomtest(right, items).proportion_ci(method="wilson")
    assert (score["low"], score["high"]) == pytest.approx(wilson, abs=0.001)


def test_intervals_hold_their_level_with_six_groups():
    rng = np.random.default_rng(0)
    truth = intervals(simulate(rng, 600, 20))
    studies = [intervals(simulate(rng, 6, 20)) for _ in range(60)]
    covered = [
        study[key]["low"] <= truth[key]["value"] <= study[key]["high"]
        for study in studies
        for key in truth
    ]
    assert 0.91 < np.mean(covered) < 0.98


@pytest.mark.parametrize(("groups", "size"), [(2, 30), (10, 1)])
def test_intervals_hold_their_level_in_the_smallest_studies(groups, size):
    rng = np.random.default_rng(0)
    truth = simulate(rng, 20_000 // size, size).jackknife().scores()
    studies = [simulate(rng, groups, size).jackknife().scores() for _ in range(150)]
    for metric, true in truth.items():
        estimates = pd.DataFrame([study[metric] for study in studies]).dropna()
        assert len(estimates) > 140
        assert (
            (estimates["low"] <= true["value"]) & (true["value"] <= estimates["high"])
        ).mean() > 0.86


@pytest.mark.parametrize("noise", [0, 0.01, 0.3, 5])
@pytest.mark.parametrize(
    ("items", "groups"), [(1, 1), (2, 2), (3, 3), (5, 5), (6, 2), (40, 2), (40, 40)]
)
def test_an_interval_is_blank_or_has_width_within_its_range(items, groups, noise):
    ranges = dict.fromkeys(["accuracy", "macro_f", "auc"], (0, 1))
    ranges |= dict.fromkeys(["correlation", "weighted_kappa"], (-1, 1))
    ranges |= {"rmse": (0, 3), "log_likelihood": (-np.inf, 0)}
    rng = np.random.default_rng(0)
    for _ in range(20):
        grade = rng.integers(4, size=items)
        reference = Reference.of_raters(Ratings.coerce(grade, scale="ordinal", classes=range(4)))
        jackknives = []
        for _ in range(2):
            probabilities = np.eye(4)[grade] + noise * rng.exponential(size=(items, 4)) ** 3
            probabilities /= probabilities.sum(1, keepdims=True)
            scored = np.log(probabilities[np.arange(items), grade])
            prediction = Prediction.of_classes(probabilities, pd.RangeIndex(4), "ordinal", scored)
            options = {"rating_counts": np.ones(items), "groups": np.arange(items) % groups}
            jackknives.append(jackknife_prediction(prediction, reference, **options))
        scores, gaps = jackknives[0].scores(), jackknives[0].minus(jackknives[1])
        for metric, (lowest, highest) in ranges.items():
            widest = highest - lowest
            for score, least, most in [
                (scores[metric], lowest, highest),
                (gaps[metric], -widest, widest),
            ]:
                if (items < 5 and highest - lowest > 1) or np.isnan(score["low"]):
                    assert np.isnan([score["low"], score["high"]]).all()
                    assert "(" not in format_score(score)
                else:
                    assert least <= score["low"] <= score["value"] <= score["high"] <= most
                    assert score["high"] - score["low"] > 1e-13


def test_one_error_gives_a_useful_interval_and_two_groups_a_finite_one():
    truth = np.arange(100.0) % 4
    guess = np.r_[1, truth[1:]]
    prediction = Prediction(probabilities=np.eye(4)[guess.astype(int)], expected=guess)
    scores = score_prediction(
        prediction, Reference.of_raters(Ratings.coerce(truth, scale="ordinal"))
    )
    assert 0.95 < scores["weighted_kappa"]["low"] < scores["weighted_kappa"]["high"] < 1
    assert 0.95 < scores["correlation"]["low"] < scores["correlation"]["high"] < 1
    assert scores["rmse"]["high"] < 0.3
    halves = score_prediction(
        prediction, Reference("gold", None, truth), groups=np.arange(100) // 50
    )
    assert halves["rmse"]["high"] < 2


def test_a_perfect_score_of_a_rare_class_is_as_unsure_as_that_class_is_small():
    rare = np.arange(200) < 2
    scores = score_prediction(said(rare), yes_or_no(rare))
    assert scores["accuracy"]["low"] > 0.97
    assert 0.5 < scores["auc"]["low"] < 0.75
    assert 0.5 < scores["macro_f"]["low"] < 0.75


def test_a_log_density_may_be_above_zero():
    densities = np.random.default_rng(0).normal(2, 1, 30)
    prediction = Prediction(expected=densities, log_likelihood=densities)
    score = score_prediction(
        prediction, Reference("gold", None, densities), rating_counts=np.ones(30)
    )
    wanted = stats.ttest_1samp(densities, 0).confidence_interval()
    assert (score["log_likelihood"]["low"], score["log_likelihood"]["high"]) == pytest.approx(
        wanted
    )


@pytest.mark.parametrize(
    ("score", "text"),
    [
        ((0.712, 0.651, 0.768), "0.712 (0.65 to 0.77)"),
        ((0.9991, 0.9987, 0.9994), "0.9991 (0.9987 to 0.9994)"),
        ((1, np.nan, np.nan), "1.000"),
    ],
)
def test_rounding_never_shows_an_interval_without_width(score, text):
    assert format_score(dict(zip(["value", "low", "high"], score, strict=True))) == text


@pytest.mark.parametrize("noise", [0, 0.5, 5])
@pytest.mark.parametrize("items", [2, 3, 10])
def test_an_interval_of_agreement_is_blank_or_has_width_below_one(items, noise):
    rng = np.random.default_rng(0)
    for _ in range(20):
        sheet = rng.normal(size=(items, 1)) + noise * rng.normal(size=(items, 3))
        for score in measure_agreement(Ratings.coerce(sheet, scale="continuous")).values():
            if score["value"] is not None:
                assert score["value"] <= 1 + 1e-9
                assert np.isnan(score["low"]) == (items < 10 or not noise)
                assert np.isnan(score["low"]) or score["low"] < score["high"] <= 1


def test_each_rating_meets_the_other_raters_and_never_its_own_retest():
    rng = np.random.default_rng(0)
    sheet = pd.DataFrame(
        {"item": rng.integers(30, size=120), "annotator": rng.integers(4, size=120)}
    )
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
    assert [estimates.scores()["rmse"]["value"] for estimates in (rater, model)] == pytest.approx(
        expected
    )


def test_vote_counts_give_the_ceiling_of_the_ratings_that_they_count_and_plain_labels_none():
    named = Ratings.coerce(np.random.default_rng(0).integers(3, size=(40, 4)), scale="nominal")
    counts = named.to_frame().groupby(["item", "label"]).size().reset_index(name="count")
    prediction = Prediction(probabilities=np.eye(3)[np.arange(40) % 3])
    pooled = beside_one_rater(prediction, Ratings.from_frame(counts, scale="nominal"))
    for ours, theirs in zip(pooled, beside_one_rater(prediction, named), strict=True):
        assert ours.scores()["accuracy"] == pytest.approx(theirs.scores()["accuracy"])
    assert beside_one_rater(prediction, Ratings.coerce(np.arange(40) % 3)) is None
