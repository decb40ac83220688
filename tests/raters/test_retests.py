import numpy as np
import pandas as pd
import pytest

from torchcrowd import CrowdGP, CrowdSoftmax, DawidSkene, Ratings, simulate_ratings
from torchcrowd.raters.dependence import retest_correlation


def pasted(ratings):
    return Ratings.from_frame(pd.concat([ratings.to_frame()] * 2), scale=ratings.scale)


@pytest.mark.parametrize("classes", [2, 3, 6])
def test_repeating_ones_mistakes_earns_nothing(classes):
    truth = np.random.default_rng(classes).integers(classes, size=600)
    sheet = simulate_ratings(truth, accuracy=[0.8] * 4 + [0.65]).to_frame()
    sheet["annotator"] //= 2  # two raters answer twice, afresh
    table = DawidSkene().fit(pd.concat([sheet, sheet[sheet.annotator == 2]])).audit().annotators
    np.testing.assert_allclose(table.accuracy, [0.8, 0.8, 0.65], atol=0.06)
    assert set(table.verdict) == {"informative"}


def test_the_correlation_of_a_raters_errors_is_recovered():
    rng, correlation = np.random.default_rng(0), np.array([0, 0.5, 0.9])[:, None]
    lasting, passing = rng.normal(size=(2000, 3, 1)), rng.normal(size=(2000, 3, 2))
    answers = (
        rng.normal(size=(2000, 1, 1))
        + np.sqrt(correlation) * lasting
        + np.sqrt(1 - correlation) * passing
    )
    item, annotator, _ = np.indices(answers.shape).reshape(3, -1)
    ratings = Ratings.from_frame(
        pd.DataFrame({"item": item, "annotator": annotator, "label": answers.ravel()})
    )
    np.testing.assert_allclose(retest_correlation(ratings), correlation[:, 0], atol=0.06)


@pytest.mark.parametrize("scale", ["nominal", "ordinal", "continuous"])
def test_a_sheet_pasted_twice_adds_no_evidence(scale):
    truth, classes = np.arange(90) % 3, None if scale == "continuous" else range(3)
    frame = simulate_ratings(truth, noise=[0.4, 0.6, 0.9], classes=classes).to_frame()
    ratings, x = (
        Ratings.from_frame(frame, scale=scale),
        np.random.default_rng(0).normal(truth)[:, None],
    )
    once, twice = DawidSkene().fit(ratings), DawidSkene().fit(pasted(ratings))
    pd.testing.assert_frame_equal(once.consensus_, twice.consensus_, atol=1e-4)
    judged = once.audit().annotators.drop(columns="ratings")
    pd.testing.assert_frame_equal(twice.audit().annotators[judged.columns], judged, atol=1e-4)
    assert (
        twice.audit().notes[0].startswith("270 of 540 ratings")
        and "pasted twice" in twice.audit().notes[0]
    )

    model = CrowdSoftmax(1.0) if scale == "nominal" else CrowdGP()
    pd.testing.assert_frame_equal(
        model.fit(x, ratings).consensus_, model.fit(x, pasted(ratings)).consensus_, atol=0.02
    )
