import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.grading.blend import mix_predictions, stacking_weights
from torchcrowd.models.ood import TrainingRange
from torchcrowd.models.preprocess import (
    Scaler,
    normal_scores,
    principal_axes,
    rank_knots,
    set_balance,
)


def test_scaling_equals_scikit_learn_and_ignores_columns_without_information():
    rng = np.random.default_rng(0)
    old, new = (
        np.where(rng.random((50, 3)) < 0.2, np.nan, rng.uniform(5, 9, (50, 3))) for _ in range(2)
    )
    wanted = (
        make_pipeline(SimpleImputer(strategy="median"), StandardScaler()).fit(old).transform(new)
    )
    scaler = Scaler.fit(np.c_[old, np.full(50, 0.1), np.full(50, np.nan)])
    np.testing.assert_allclose(
        scaler.transform(np.c_[new, np.ones((50, 2))]), np.c_[wanted, np.zeros((50, 2))]
    )


def test_principal_axes_equal_scikit_learn():
    x = np.random.default_rng(0).normal(size=(60, 8)) * np.arange(1, 9)
    np.testing.assert_allclose(
        abs(principal_axes(x, 0.9, None).T), abs(PCA(0.9).fit(x).components_), atol=1e-8
    )
    assert principal_axes(x, 0.9, 2).shape == (8, 2)


def test_each_set_gets_the_same_total_variance():
    squares = set_balance([2, 8]) ** 2
    assert (squares[:2].sum(), squares[2:].sum()) == pytest.approx((5, 5))


def test_stacking_recovers_a_mixture_and_drops_a_poor_model():
    models = np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.05, 0.05, 0.9]])
    observed = np.random.default_rng(0).choice(3, 20_000, p=0.7 * models[0] + 0.3 * models[1])
    assert stacking_weights(np.log(models[:, observed]), np.ones(20_000)) == pytest.approx(
        [0.7, 0.3, 0], abs=0.02
    )


def test_a_blend_has_the_mixtures_moments_and_never_overstates_its_likelihood():
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(0.05, 1, (2, 40, 3))  # models, items, ratings
    parts = [
        Prediction(expected=np.full(40, mean), sd=np.ones(40), log_likelihood=np.log(each).sum(1))
        for mean, each in zip((0.0, 4.0), probabilities, strict=True)
    ]
    mixed = mix_predictions(parts, [0.75, 0.25], np.full(40, 3.0))
    assert (mixed.expected[0], mixed.sd[0]) == pytest.approx((1, 2))
    assert (
        mixed.log_likelihood <= np.log(0.75 * probabilities[0] + 0.25 * probabilities[1]).sum(1)
    ).all()


@pytest.mark.parametrize(("items", "features"), [(30, 200), (300, 20), (100, 3)])
def test_new_items_from_the_training_population_are_familiar_and_shifted_ones_are_not(
    items, features
):
    rng = np.random.default_rng(0)
    old, new = (pd.DataFrame(rng.normal(size=(count, features))) for count in (items, 500))
    familiarity = TrainingRange.fit(old, None)
    assert (familiarity.reasons(new, None) != "").mean() < 0.02
    assert (familiarity.reasons(new + 3, None) == "features").mean() > 0.8


def test_normal_scores_follow_the_ranks_and_keep_ties_together():
    rng = np.random.default_rng(0)
    gaussian = rng.normal(size=5000)
    x = np.c_[np.exp(gaussian), np.zeros(5000), gaussian > 0]
    scores = normal_scores(torch.tensor(x), torch.tensor(rank_knots(x))).numpy()
    np.testing.assert_allclose(scores[:, 0], gaussian.clip(-2.5, 2.5), atol=0.1)
    assert not scores[:, 1].any() and len(set(scores[:, 2])) == 2 and abs(scores[:, 2].mean()) < 0.1


def test_the_gradient_of_ranks_stays_small_at_ties():
    x = torch.tensor([[0.0] * 60 + [1.0] * 40], dtype=torch.float64).T.requires_grad_()
    scores = normal_scores(x, torch.tensor(rank_knots(x.detach().numpy())))
    assert torch.autograd.grad(scores.sum(), x)[0].abs().max() < 1
