import numpy as np
import pandas as pd
import pytest

from torchcrowd import InputError, simulate_ratings

TRUTH = np.random.default_rng(0).integers(3, size=6000)


def with_truth(ratings, truth=TRUTH):
    frame = ratings.to_frame()
    return frame.assign(truth=pd.Series(truth)[frame.item].to_numpy())


def test_confusion_raters_follow_their_matrices():
    confusion = np.random.default_rng(1).dirichlet(np.ones(3), (2, 3))
    frame = with_truth(simulate_ratings(TRUTH, confusion=confusion))
    shares = pd.crosstab([frame.annotator, frame.truth], frame.label, normalize="index")
    np.testing.assert_allclose(shares, confusion.reshape(6, 3), atol=0.035)


def test_accuracy_raters_keep_ids_and_class_names():
    truth = pd.Series(
        np.array(["cat", "dog", "eel"])[TRUTH], [f"clip{k}" for k in range(len(TRUTH))]
    )
    frame = with_truth(simulate_ratings(truth, accuracy=[1.0, 0.6, 0.0]), truth)
    np.testing.assert_allclose(
        (frame.label == frame.truth).groupby(frame.annotator).mean(), [1, 0.6, 0], atol=0.02
    )


def test_gaussian_raters_have_their_bias_and_noise():
    frame = with_truth(simulate_ratings(TRUTH, noise=[0.1, 2], bias=[1, -1]))
    errors = (frame.label - frame.truth).groupby(frame.annotator)
    np.testing.assert_allclose(errors.agg(["mean", "std"]), [[1, 0.1], [-1, 2]], atol=0.06)


def test_ordinal_raters_say_the_nearest_grade():
    grades = ["mild", "moderate", "severe"]
    ratings = simulate_ratings([0.2, 0.7, 2.9], noise=[0, 0], bias=[0, 0.4], classes=grades)
    assert ratings.scale == "ordinal"
    assert list(ratings.to_frame().label) == [
        "mild",
        "moderate",
        "moderate",
        "moderate",
        "severe",
        "severe",
    ]
    assert (
        list(simulate_ratings(grades[::-1], noise=[0], classes=grades).to_frame().label)
        == grades[::-1]
    )


def test_panels_gaps_and_retests():
    panels = simulate_ratings(TRUTH, accuracy=[0.8] * 10, per_item=4).to_frame()
    assert (panels.groupby("item").annotator.nunique() == 4).all()
    np.testing.assert_allclose(panels.annotator.value_counts(), 2400, rtol=0.05)
    times = (
        simulate_ratings(TRUTH, accuracy=[0.8] * 2, missing=0.25, retest=0.1)
        .to_frame()
        .value_counts(["item", "annotator"])
    )
    assert len(times) / 12000 == pytest.approx(0.75, abs=0.02)
    assert (times == 2).mean() == pytest.approx(0.1, abs=0.02)


def test_the_seed_decides():
    first, again, other = (
        simulate_ratings(TRUTH, accuracy=[0.5], seed=seed).value for seed in (1, 1, 2)
    )
    assert first.equal(again) and not first.equal(other)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"accuracy": [0.5], "noise": [1]},
        {"accuracy": [0.5], "bias": [1]},
        {"accuracy": [1.5]},
        {"accuracy": [0.5], "per_item": 2},
        {"accuracy": [0.5], "missing": 1},
        {"accuracy": [0.5], "classes": [0, 1]},
        {"confusion": np.ones((1, 3, 3))},
        {"noise": [-1]},
        {"noise": [1, 1], "bias": [0, 0, 0]},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError):
        simulate_ratings(TRUTH, **settings)
