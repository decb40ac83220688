"""scikit-learn's tools read the columns of `predict_proba` in np.unique's order."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score

from torchcrowd import (
    CrowdDiscriminant,
    CrowdGP,
    CrowdSoftmax,
    DawidSkene,
    KernelLogistic,
    MajorityLogistic,
    MultiTaskGP,
    ParetoEnsemble,
    Ratings,
)

SEARCH = {
    "population": 6,
    "generations": 1,
    "search_folds": 2,
    "max_neurons": 4,
    "max_iterations": 30,
}
CLASSIFIERS = [
    CrowdSoftmax(1.0, scale="ordinal"),
    KernelLogistic(gamma=0.1, penalty=0.1, multiclass="pairwise", scale="ordinal"),
    CrowdDiscriminant(cv=2, scale="ordinal"),
    MajorityLogistic(1.0, scale="ordinal"),
    ParetoEnsemble(**SEARCH, weight_decays=(0.1,), scale="ordinal"),
]
# No order is its own inverse but the second, so a permutation applied backwards shows.
ORDERS = [["soft", "firm", "hard"], ["well", "ill"], [30, 10, 20], ["2", "9", "10"]]


def study(grades, items=90):
    rank = np.arange(items) % len(grades)
    x = np.random.default_rng(0).normal(0, 0.3, (items, 2)) + rank[:, None] - 1
    return x, pd.Series(pd.Categorical.from_codes(rank, grades, ordered=True))


def named(model):
    return type(model).__name__


@pytest.mark.parametrize("grades", ORDERS, ids=str)
@pytest.mark.parametrize("model", [*CLASSIFIERS, CrowdGP(scale="ordinal", max_iter=10)], ids=named)
def test_columns_are_sorted_and_forecasts_keep_the_declared_order(model, grades):
    x, y = study(grades)
    model = clone(model).fit(x, y)
    for each in (model, clone(model).load_state(model.export_state())):
        assert list(each.classes_) == list(np.unique(y))
        assert list(each.declared_classes_) == grades
        assert (each.classes_[each.predict_proba(x).argmax(1)] == y).mean() > 0.85
        assert (each.forecast(x).probabilities.argmax(1) == y.cat.codes).mean() > 0.85
    assert list(model.consensus_.filter(like="p_")) == [f"p_{grade}" for grade in grades]
    assert (model.consensus_["label"] == y.to_numpy()).mean() > 0.85


@pytest.mark.parametrize("grades", ORDERS[:2], ids=str)
@pytest.mark.parametrize("model", CLASSIFIERS[:4], ids=named)
def test_scorers_searches_and_calibration_read_the_right_columns(model, grades):
    x, y = study(grades)
    auc = "roc_auc" if len(grades) == 2 else "roc_auc_ovr"
    assert cross_val_score(model, x, y, cv=2, scoring=auc).min() > 0.95
    search = GridSearchCV(model, {"class_weight": [None, "balanced"]}, scoring="neg_log_loss", cv=2)
    assert search.fit(x, y).best_score_ > -0.45
    assert search.score(x, y) > -0.45
    assert (search.predict(x) == y).mean() > 0.9
    for ensemble in (True, False):
        assert CalibratedClassifierCV(model, cv=2, ensemble=ensemble).fit(x, y).score(x, y) > 0.85
    for given in (y, Ratings.coerce(y, scale="ordinal")):
        probabilities = cross_val_predict(model, x, given, cv=2, method="predict_proba")
        assert (np.unique(y)[probabilities.argmax(1)] == y).mean() > 0.9


def test_a_search_in_other_processes_scores_as_logistic_regression_does():
    x, y = study(ORDERS[1])
    options = {"scoring": "neg_log_loss", "cv": 2}
    ours = GridSearchCV(CLASSIFIERS[0], {"penalty": [0.1, 10]}, n_jobs=2, **options)
    theirs = GridSearchCV(LogisticRegression(tol=1e-9), {"C": [10, 0.1]}, **options)
    scores = [search.fit(x, y).cv_results_["mean_test_score"] for search in (ours, theirs)]
    np.testing.assert_allclose(*scores, atol=1e-3)


@pytest.mark.parametrize("grades", ORDERS, ids=str)
def test_coefficients_are_those_of_logistic_regression(grades):
    x, y = study(grades)
    ours = CrowdSoftmax(1.0, scale="ordinal").fit(x, y)
    theirs = LogisticRegression(tol=1e-9).fit(x, y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-3)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-2)
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-3)
    logits = ours.predictor_(torch.tensor(x).to(ours.device_)).detach().cpu()
    np.testing.assert_allclose(logits.softmax(1), ours.forecast(x).probabilities)


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
def test_a_fold_that_lacks_a_class_keeps_every_column_in_its_place():
    x, y = study(ORDERS[0])
    first = (y == "firm") | (np.arange(90) < 45)  # the rest has no firm item
    splits = [(np.flatnonzero(rows), np.flatnonzero(~rows)) for rows in (first, ~first)]
    for given in (y, Ratings.coerce(y, scale="ordinal")):
        probabilities = cross_val_predict(
            CLASSIFIERS[0], x, given, cv=splits, method="predict_proba"
        )
        assert probabilities[first, 0].max() < 0.01
        assert (np.unique(y)[probabilities.argmax(1)] == y)[y != "firm"].mean() > 0.9


def test_a_consensus_and_several_traits_sort_their_classes_too():
    x, y = study(ORDERS[0])
    wide = pd.DataFrame(dict.fromkeys("ABC", y))
    ratings = Ratings.coerce(wide, scale="ordinal", classes=ORDERS[0])
    consensus = DawidSkene().fit(ratings)
    assert roc_auc_score(y, consensus.predict_proba(ratings), multi_class="ovr") == 1
    traits = MultiTaskGP(max_iter=2).fit(x, {"texture": ratings})
    assert list(consensus.classes_) == list(traits.classes_["texture"]) == ["firm", "hard", "soft"]
    assert (
        list(consensus.declared_classes_) == list(traits.declared_classes_["texture"]) == ORDERS[0]
    )


def test_numbers_among_words_can_be_classes():
    x, y = study(["none", 2, 1])
    model = CrowdSoftmax(1.0, scale="ordinal").fit(x, y)
    assert (model.classes_[model.predict_proba(x).argmax(1)] == y).mean() > 0.9
