"""The kernel ridge regression that ranks feature combinations, and the rule for keeping a blend."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.folds import is_clear_gain
from torchcrowd.grading.auto import Learner, Screen
from torchcrowd.grading.blend import blend_or_best
from torchcrowd.grading.options import ModelOptions
from torchcrowd.models.predictors import held_out_errors
from torchcrowd.models.preprocess import Examples


def test_one_inverse_gives_the_error_of_a_refit_for_each_fold():
    rng = np.random.default_rng(0)
    x, y, fold = rng.normal(size=(20, 50)), rng.normal(size=(20, 2)), np.arange(20) % 3
    refitted = cross_val_predict(Ridge(7.0, fit_intercept=False), x, y, cv=PredefinedSplit(fold))
    errors, _ = held_out_errors(torch.tensor(x @ x.T + 7 * np.eye(20)), torch.tensor(y), fold)
    np.testing.assert_allclose(errors, y - refitted)


@pytest.mark.parametrize("scale", ["nominal", "ordinal"])
def test_the_telling_set_comes_first_though_some_items_are_unrated(scale):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 30))).add_prefix("f")
    labels = np.where(np.arange(90) % 9, table.iloc[:, :10].sum(axis=1) > 0, np.nan)
    names = list(table)
    sets = {"voice": names[20:], "emobase": names[10:20], "mfcc": names[:10]}
    examples = Examples(table, sets, {"label": Ratings.coerce(labels, scale=scale)})
    best, *_ = Screen(examples, np.arange(90) % 5, 0).finalists([(name,) for name in sets])
    assert best.sets == ("mfcc",)


@pytest.mark.parametrize(("tells", "pauses", "joins"), [(1, 1, True), (0, 1, False), (1, 0, False)])
def test_timing_joins_only_where_clips_have_pauses_and_it_tells(tells, pauses, joins):
    rng = np.random.default_rng(0)
    voice, seconds = rng.normal(size=(2, 100))
    table = pd.DataFrame(
        {"f": voice, "timing.log_seconds": seconds, "timing.log_stretches": 0.3 * pauses}
    )
    truth = Ratings.coerce(voice + tells * seconds + rng.normal(0, 0.3, 100), scale="continuous")
    examples = Examples(table, {"voice": ["f"], "timing": list(table)[1:]}, {"label": truth})
    finalists = Screen(examples, np.arange(100) % 5, 0).finalists([("voice",), ("timing",)])
    assert [choice.sets for choice in finalists] == [("voice", "timing") if joins else ("voice",)]


@pytest.mark.parametrize(
    ("voice", "encoder", "weights"),
    [(1, 1, {"voice": 0.5, "encoder": 0.5}), (1, 0, {"voice": 1}), (0, 1, {"encoder": 1})],
)
def test_an_encoder_and_other_features_are_averaged_unless_one_is_clearly_better(
    voice, encoder, weights
):
    truth, *errors = np.random.default_rng(0).normal(size=(4, 150))
    tells = {"voice": voice, "encoder": encoder, "mfcc": 0}
    table = pd.DataFrame(
        np.outer(truth, list(tells.values())) + np.transpose(errors), columns=tells
    )
    ratings = Ratings.coerce(truth, scale="continuous")
    examples = Examples(table, {name: [name] for name in tells}, {"label": ratings})
    blend = Learner(ModelOptions(), [(name,) for name in tells], "cpu").fit(examples)
    assert {part.sets[0]: weight for part, weight in blend.components_of("label")} == weights
    assert blend.leaderboard.weight.sum() == 1


def test_a_gain_is_not_clear_if_one_group_has_it_all():
    gains = np.r_[np.ones(20), np.full(80, -0.1)]
    assert is_clear_gain(gains, None) and not is_clear_gain(gains, np.arange(100) // 20)


@pytest.mark.parametrize(("repeats", "members"), [(1, 1), (100, 2)])
def test_a_blend_stays_only_once_there_is_evidence_for_it(repeats, members):
    observed = np.repeat([0, 1], [12 * repeats, 8 * repeats])
    log_likelihoods = np.log([[0.7, 0.3], [0.3, 0.7]])[:, observed]
    weights = blend_or_best(log_likelihoods, np.ones(len(observed)), None)
    assert np.count_nonzero(weights) == members and weights.argmax() == 0


@pytest.mark.parametrize(("mirrored", "fitted"), [(False, {"lda"}), (True, {"lda", "klr"})])
def test_only_a_rival_that_does_well_on_a_sample_is_fitted_to_all_items(mirrored, fitted):
    rng, label = np.random.default_rng(0), np.arange(720) % 12
    # No linear model can tell classes that lie on both sides of the origin.
    side = rng.choice([-1, 1], (720, 1)) if mirrored else 1
    x = rng.normal(0, 0.7, (12, 20))[label] * side + rng.normal(size=(720, 20))
    table = pd.DataFrame(x).add_prefix("f")
    examples = Examples(table, {"table": list(table)}, {"label": Ratings.coerce(label)})
    blend = Learner(ModelOptions(), [("table",)], "cpu").fit(examples)
    assert set(blend.leaderboard.model) - {""} == fitted
    assert blend.components_of("label")[0][0].model == ("klr" if mirrored else "lda")
