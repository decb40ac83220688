"""What every estimator that learns from features must do."""

import copy
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from torchcrowd import (
    CrowdDiscriminant,
    CrowdGP,
    CrowdSoftmax,
    InputError,
    KernelLogistic,
    MajorityLogistic,
    Ratings,
    simulate_ratings,
)
from torchcrowd.data.storage import load_bundle, save_bundle

GRADES = ["mild", "moderate", "severe"]
ESTIMATORS = {
    "softmax": CrowdSoftmax(1.0, scale="ordinal"),
    "klr": KernelLogistic(gamma=0.1, penalty=0.1, scale="ordinal"),
    "pairwise": KernelLogistic("polynomial", penalty=0.3, multiclass="pairwise", scale="ordinal"),
    "nystrom": KernelLogistic(gamma=0.1, penalty=0.1, max_centres=30, scale="ordinal"),
    "lda": CrowdDiscriminant(scale="ordinal"),
    "majority": MajorityLogistic(1.0, scale="ordinal"),
    "gp": CrowdGP(scale="ordinal"),
    "inducing": CrowdGP(
        kernel="matern", ard=True, input_noise=True, max_points=50, scale="ordinal"
    ),
}


def graded(items, seed):
    x = np.random.default_rng(seed).normal(size=(items, 3))
    severity = 1 + x[:, 0]
    ratings = simulate_ratings(
        severity, noise=[0.2, 0.4, 0.8], classes=GRADES, missing=0.1, seed=seed
    )
    return x, ratings, severity.round().clip(0, 2)


X, RATINGS, _ = graded(90, 0)
NEW_X, NEW_RATINGS, NEW_TRUTH = graded(60, 1)
FOLD = np.arange(90) % 3
WIDE = np.full((90, 3), np.nan)
WIDE[RATINGS.item, RATINGS.annotator] = RATINGS.value


@pytest.fixture(params=ESTIMATORS, scope="module")
def fitted(request):
    return clone(ESTIMATORS[request.param]).fit(X, RATINGS)


def assert_same(one, other, atol=1e-9):
    for name in ("probabilities", "expected", "sd"):
        np.testing.assert_allclose(getattr(one, name), getattr(other, name), atol=atol)


def test_forecasts_are_accurate_and_score_the_ratings(fitted):
    forecast = fitted.forecast(NEW_X, NEW_RATINGS)
    np.testing.assert_allclose(forecast.probabilities.sum(1), 1)
    assert (forecast.probabilities.argmax(1) == NEW_TRUTH).mean() > 0.75
    assert np.log(1 / 3) < forecast.log_likelihood.sum() / len(NEW_RATINGS.item) < 0
    assert_same(forecast, fitted.forecast(NEW_X))
    assert fitted.score(NEW_X, NEW_RATINGS) > 0.6


def test_the_consensus_has_the_columns_of_the_file(fitted):
    columns = ["item", "label", "confidence", *(f"p_{grade}" for grade in GRADES), "expected", "sd"]
    assert list(fitted.consensus_) == columns
    assert list(fitted.classes_) == sorted(GRADES) and fitted.scale_ == "ordinal"
    assert (fitted.consensus_.label == np.array(GRADES)[RATINGS.votes().argmax(1)]).mean() > 0.8


def test_a_forecast_does_not_depend_on_the_other_rows(fitted):
    assert_same(fitted.forecast(NEW_X[:4]), fitted.forecast(NEW_X[:5])[:4])


def test_a_small_memory_budget_changes_nothing(fitted, monkeypatch):
    expected = fitted.forecast(NEW_X), fitted.out_of_fold(X, RATINGS, FOLD)
    monkeypatch.setattr("torchcrowd.devices.CPU_BUDGET", 20_000)
    assert_same(fitted.forecast(NEW_X), expected[0])
    assert_same(fitted.out_of_fold(X, RATINGS, FOLD), expected[1], atol=0.01)


def test_out_of_fold_never_sees_the_folds_own_ratings(fitted):
    before = fitted.forecast(NEW_X)
    reversed_fold = replace(
        RATINGS, value=RATINGS.value.where(RATINGS.item % 3 != 0, 2 - RATINGS.value)
    )
    honest, tampered = (
        fitted.out_of_fold(X, ratings, FOLD) for ratings in (RATINGS, reversed_fold)
    )
    assert_same(honest[FOLD == 0], tampered[FOLD == 0], atol=0.01)
    assert abs(honest.expected - tampered.expected)[FOLD != 0].mean() > 0.1
    assert tampered.log_likelihood[FOLD == 0].sum() < honest.log_likelihood[FOLD == 0].sum()
    assert_same(fitted.forecast(NEW_X), before, atol=0)


def test_saved_models_forecast_the_same_in_a_new_process(tmp_path):
    models = [
        clone(model).set_params(class_weight="balanced").fit(X, RATINGS)
        for model in ESTIMATORS.values()
    ]
    saved = [[type(model).__name__, model.get_params(), model.export_state()] for model in models]
    save_bundle({"models": saved, "x": NEW_X}, tmp_path / "bundle")
    script = """
import dataclasses, pathlib, sys, torchcrowd
from torchcrowd.data.storage import load_bundle, save_bundle
path = pathlib.Path(sys.argv[1])
saved = load_bundle(path)
results = []
for name, params, state in saved["models"]:
    model = getattr(torchcrowd, name)(**params).load_state(state)
    results.append([model.classes_, dataclasses.asdict(model.forecast(saved["x"]))])
save_bundle(results, path)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "bundle"], check=True)
    for model, (classes, forecast) in zip(models, load_bundle(tmp_path / "bundle"), strict=True):
        assert classes == sorted(GRADES)
        for name, values in asdict(model.forecast(NEW_X)).items():
            assert forecast[name] == pytest.approx(values, abs=1e-9)


def test_all_forms_of_input_agree_and_are_left_unchanged(fitted, device):
    ids = pd.Index([f"clip{k}" for k in range(90)])
    x, wide = torch.tensor(X), WIDE.copy()
    from_arrays = clone(fitted).set_params(device=str(device)).fit(x, wide)
    assert_same(from_arrays.forecast(torch.tensor(NEW_X)), fitted.forecast(NEW_X), atol=1e-4)
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(wide, WIDE)

    table, named = pd.DataFrame(X, ids, ["a", "b", "c"]), replace(RATINGS, items=ids)[::-1]
    from_frame = clone(fitted).fit(table, named)
    assert_same(from_frame.forecast(table[["c", "a", "b"]]), fitted.forecast(X), atol=1e-4)
    with pytest.raises(InputError, match="lacks the features b"):
        from_frame.forecast(table[["a", "c"]])


@pytest.mark.parametrize("y", [RATINGS, WIDE, (X[:, 0] > 0) * 1], ids=["ratings", "wide", "plain"])
def test_it_cross_validates_in_a_pipeline(fitted, y):
    if getattr(fitted, "input_noise", False) and y is not RATINGS:
        fitted = clone(fitted).set_params(input_noise=False)
    predicted = cross_val_predict(make_pipeline(StandardScaler(), clone(fitted)), X, y, cv=KFold(2))
    numbers = [GRADES.index(label) if label in GRADES else label for label in predicted]
    assert np.corrcoef(numbers, X[:, 0])[0, 1] > 0.6


def test_ratings_survive_the_default_splitter_and_cross_validated_probabilities(fitted):
    pipeline = make_pipeline(StandardScaler(), clone(fitted))
    probabilities = cross_val_predict(pipeline, X, RATINGS, cv=2, method="predict_proba")
    np.testing.assert_allclose(
        probabilities[45:], pipeline.fit(X[:45], RATINGS[:45]).predict_proba(X[45:])
    )


def test_anchors_stay_fixed_and_unrated_items_get_their_forecast(fitted):
    anchors = np.full(90, np.nan)
    anchors[:2] = 2 - RATINGS.mean()[:2].round()
    model = clone(fitted).fit(X, RATINGS.where(RATINGS.item < 85), anchors=anchors)
    np.testing.assert_allclose(
        model.belief_.probabilities[:2], np.eye(3)[anchors[:2].astype(int)], atol=1e-9
    )
    assert_same(model.belief_[85:], model.forecast(X[85:]), atol=1e-6)


def test_a_class_that_training_lacks_keeps_its_column(fitted):
    model = (
        clone(fitted).set_params(class_weight="balanced").fit(X, RATINGS.where(RATINGS.value < 2))
    )
    probabilities = model.predict_proba(NEW_X)
    assert probabilities.shape == (60, 3) and (probabilities[NEW_TRUTH < 2].argmax(1) < 2).all()


def test_an_empty_rater_column_and_a_rater_who_always_says_0_do_no_harm(fitted):
    model = clone(fitted).fit(X, np.c_[WIDE, np.full(90, np.nan), np.zeros(90)])
    assert np.corrcoef(model.forecast(NEW_X).expected, NEW_TRUTH)[0, 1] > 0.8


def test_vote_counts_are_learnt_from(fitted):
    item, grade = np.indices((90, 3)).reshape(2, -1)
    counts = RATINGS.votes().flatten().numpy()
    frame = pd.DataFrame({"item": item, "label": grade, "count": counts})
    votes = Ratings.from_frame(frame, scale="ordinal", items=RATINGS.items)
    assert (clone(fitted).fit(X, votes).predict_proba(NEW_X).argmax(1) == NEW_TRUTH).mean() > 0.7


def test_class_weights_favour_the_rare_grade_and_spare_the_consensus(fitted):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 2))
    truth = (x[:, 0] + rng.normal(0, 0.8, 150)).clip(0, 2).round()
    ratings = simulate_ratings(truth, noise=[0.3] * 3, classes=[0, 1, 2])
    plain, balanced, listed = (
        clone(fitted).set_params(class_weight=weight).fit(x, ratings)
        for weight in (None, "balanced", {2: 5.0})
    )
    recall = [
        (model.predict_proba(x).argmax(1) == 2)[truth == 2].mean() for model in (plain, balanced)
    ]
    assert recall[1] > recall[0]
    assert_same(plain.belief_, balanced.belief_)
    weighted = plain.predict_proba(x) * [1, 1, 5]
    np.testing.assert_allclose(listed.predict_proba(x), weighted / weighted.sum(1, keepdims=True))


def test_bad_input_is_refused(fitted):
    fresh = clone(fitted)
    with pytest.raises(NotFittedError):
        fresh.predict(X)
    for work, message in [
        (lambda: fresh.fit(np.where(X > 2, np.nan, X), RATINGS), "Impute"),
        (lambda: fresh.fit(X[:50], WIDE), "50 rows"),
        (lambda: fresh.fit(X, RATINGS, anchors=np.full(90, 7)), "anchors"),
        (lambda: copy.copy(fresh).set_params(class_weight={"grave": 2}).fit(X, RATINGS), "grave"),
        (lambda: fitted.predict(X[:, :2]), "2 features"),
        (lambda: fitted.out_of_fold(X, RATINGS, np.zeros(90)), "two folds"),
        (lambda: fitted.forecast(X, Ratings.coerce(WIDE[:, :2])), "training annotators"),
    ]:
        with pytest.raises(InputError, match=message):
            work()
