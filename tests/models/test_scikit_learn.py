"""scikit-learn's own checks, and its tools given ratings."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_validate
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchcrowd import (
    CrowdDiscriminant,
    CrowdGP,
    CrowdSoftmax,
    DawidSkene,
    FormulaEvolver,
    GeneticSelector,
    InputError,
    KernelLogistic,
    MajorityLogistic,
    MultiTaskGP,
    ParetoEnsemble,
    Ratings,
)


class OneTrait(MultiTaskGP):
    """The checks know no dict of traits."""

    def fit(self, X, y):
        return super().fit(X, {"trait": y})

    def predict(self, X):
        return super().predict(X)["trait"]


class ColumnsAsRaters(DawidSkene):
    """The checks pass a `y`, which DawidSkene refuses lest it be taken for known answers."""

    def fit(self, X, y=None):
        return super().fit(X)

    def fit_predict(self, X, y=None):
        return self.fit(X).predict(X)

    predict_proba = property()  # the checks' numbers are a continuous scale


class RowsAsCalls(FormulaEvolver):
    """The checks' rows are too short to be sounds, so each gives the amplitudes of a chord."""

    def fit(self, X, y, groups=None):
        return super().fit(self.chords(X), y)

    def transform(self, X):
        return super().transform(self.chords(X))

    @staticmethod
    def chords(X):
        amplitudes = check_array(X)
        return amplitudes @ np.sin(
            np.outer(np.linspace(0.3, 2.5, amplitudes.shape[1]), np.arange(512))
        )


SEARCH = {"population": 6, "generations": 1, "search_folds": 2}
ESTIMATORS = [
    CrowdSoftmax(1.0),
    KernelLogistic(gamma=0.5, penalty=0.1),
    CrowdDiscriminant(cv=2),
    MajorityLogistic(1.0),
    CrowdGP(max_iter=5),
    OneTrait(max_iter=2),
    GeneticSelector(**SEARCH),
    ParetoEnsemble(**SEARCH, max_neurons=4, max_iterations=20, weight_decays=(1.0,)),
    ColumnsAsRaters(scale="continuous", max_iter=3),
    RowsAsCalls(1, rate=8000, rounds=1, generations=1, population=8, max_operators=3),
]


def expected_failures(estimator):
    failures = {
        "check_dtype_object": (
            "A cell that is no number raises InputError, like all bad input, and not TypeError."
        ),
        "check_estimators_empty_data_messages": (
            "Empty input is refused, in other words than scikit-learn's."
        ),
        "check_supervised_y_2d": (
            "A column of labels is one rater's, so there is nothing to warn of."
        ),
    }
    if isinstance(estimator, CrowdGP):
        failures["check_non_transformer_estimators_n_iter"] = "The rounds of L-BFGS are not kept."
    if isinstance(estimator, DawidSkene | FormulaEvolver):
        reason = "Raters and calls are not features: their number or length may change after `fit`."
        failures |= dict.fromkeys(
            ["check_n_features_in", "check_n_features_in_after_fitting"], reason
        )
    if isinstance(estimator, FormulaEvolver):
        # `chords` reads X.
        del failures["check_dtype_object"], failures["check_estimators_empty_data_messages"]
        failures["check_transformer_general"] = "It wants calls of another length refused."
        failures["check_fit2d_1sample"] = "One call is refused, in other words than scikit-learn's."
    if isinstance(estimator, DawidSkene):
        failures["check_estimators_nan_inf"] = "NaN means `not rated`."
        failures["check_complex_data"] = "Labels may be of any type."
        failures |= dict.fromkeys(
            ["check_fit1d", "check_fit2d_predict1d"], "A vector is one label per item."
        )
    return failures


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


TRUTH = np.arange(60) % 2
X = np.random.default_rng(0).normal(size=(60, 2)) + 5 * TRUTH[:, None]
WIDE = np.tile(TRUTH[:, None], 3).astype(float)
GAPPED = np.where(np.arange(180).reshape(60, 3) % 7, WIDE, np.nan)


@pytest.mark.parametrize(
    "y",
    [WIDE, GAPPED, pd.DataFrame(WIDE), WIDE.tolist(), GAPPED[:, 0]],
    ids=["full", "gaps", "frame", "list", "unrated"],
)
@pytest.mark.parametrize(
    "model", [CrowdSoftmax(1.0), make_pipeline(StandardScaler(), CrowdGP(scale="ordinal"))]
)
def test_cross_validated_probabilities_refuse_a_recoded_table_and_the_remedy_works(model, y):
    if np.ndim(y) == 2:
        with pytest.raises(InputError, match=r"Ratings\.coerce"):
            cross_val_predict(model, X, y, cv=KFold(2), method="predict_proba")
    probabilities = cross_val_predict(
        model, X, Ratings.coerce(y), cv=KFold(2), method="predict_proba"
    )
    assert probabilities.shape == (60, 2) and (probabilities.argmax(1) == TRUTH).all()


def test_a_recoded_table_is_refused_in_other_processes_too():
    with pytest.raises(InputError, match=r"Ratings\.coerce"):
        cross_val_predict(
            CrowdSoftmax(1.0), X, GAPPED, cv=KFold(2), method="predict_proba", n_jobs=2
        )


@pytest.mark.parametrize(
    "y",
    [
        Ratings.coerce(GAPPED),
        GAPPED,
        GAPPED[:, 0],
        WIDE,
        WIDE[:, :2],
        pd.DataFrame(WIDE[:, :2] + 1),
    ],
    ids=["ratings", "gaps", "unrated", "full", "two raters", "frame"],
)
@pytest.mark.parametrize("scoring", ["accuracy", "neg_log_loss", "roc_auc"])
@pytest.mark.parametrize("model", [CrowdSoftmax(1.0), CrowdGP(scale="ordinal", max_iter=2)])
def test_a_named_scorer_gives_no_number_for_ratings(model, scoring, y):
    with pytest.warns(UserWarning, match="Scoring failed"):
        scores = cross_validate(model, X, y, scoring=scoring, cv=KFold(2))
    assert np.isnan(scores["test_score"]).all()


def test_a_full_table_is_still_fitted_and_searched():
    assert (CrowdSoftmax(1.0).fit(X, WIDE).predict_proba(X).argmax(1) == TRUTH).all()
    search = GridSearchCV(CrowdSoftmax(), {"penalty": [0.1, 1.0]}, cv=KFold(2)).fit(X, WIDE)
    assert search.best_score_ == 1


def test_one_of_several_outputs_is_a_plain_label():
    outputs = np.c_[TRUTH, 1 - TRUTH]
    model = MultiOutputClassifier(CrowdSoftmax(1.0))
    probabilities = cross_val_predict(model, X, outputs, cv=KFold(2), method="predict_proba")
    assert (outputs == np.argmax(probabilities, 2).T).all()


@pytest.mark.parametrize(
    ("y", "scoring"),
    [
        (TRUTH, "accuracy"),
        (Ratings.coerce(GAPPED), None),
        (Ratings.coerce(GAPPED), lambda model, x, ratings: model.score(x, ratings)),
        (
            Ratings.coerce(GAPPED),
            make_scorer(lambda ratings, predicted: np.mean(ratings.mean().numpy() == predicted)),
        ),
    ],
)
def test_scorers_that_can_read_y_are_left_to_work(y, scoring):
    search = GridSearchCV(
        CrowdSoftmax(), {"penalty": [0.1, 1.0]}, scoring=scoring, cv=KFold(2)
    ).fit(X, y)
    assert search.best_score_ == 1
