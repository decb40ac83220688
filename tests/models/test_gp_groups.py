"""The GP on items that come in groups, and its shortcuts for many features."""

import numpy as np
import pytest
import torch

from torchcrowd import CrowdGP, Ratings
from torchcrowd.models.gp.likelihood import RaterLikelihood
from torchcrowd.models.gp.model import PriorGP


@pytest.mark.parametrize("kernel", ["rbf", "matern"])
def test_the_kernel_from_distances_is_gpytorchs(kernel):
    x, prior = torch.tensor(np.random.default_rng(0).normal(size=(9, 3))), PriorGP(kernel)
    prior.kernel.lengthscale = 1.7
    for ours in (prior.similarity_among(x)(), prior.similarity(x, x)):
        torch.testing.assert_close(ours, prior.kernel(x).to_dense(), atol=1e-6, rtol=0)


@torch.no_grad()
def test_held_out_density_equals_a_refit_for_each_fold():
    rng = np.random.default_rng(0)
    x, y, fold = torch.tensor(rng.normal(size=(12, 2))), rng.normal(size=12), np.arange(12) % 3
    ratings, prior = Ratings.coerce(y, scale="continuous"), PriorGP()
    pooled = RaterLikelihood.for_ratings(ratings).pool(ratings)
    similarity = prior.similarity(x, x)
    covariance = similarity.numpy() + np.diag(1 + 1 / pooled.precision[:, 0].numpy())
    errors = prior.held_out_errors(similarity, pooled, fold)
    for held in (fold == number for number in range(3)):
        gain = covariance[held][:, ~held] @ np.linalg.inv(covariance[~held][:, ~held])
        variance = np.diag(covariance[held][:, held] - gain @ covariance[~held][:, held])
        np.testing.assert_allclose(
            errors.mean[held, 0].detach(), y[held] - gain @ y[~held], atol=1e-6
        )
        np.testing.assert_allclose(errors.variance[held, 0].detach(), variance, rtol=1e-6)


def test_groups_stop_it_from_trusting_what_only_recognises_a_speaker():
    rng = np.random.default_rng(0)
    speaker = np.arange(480) // 8
    x = rng.normal(size=(60, 12))[speaker] + 0.1 * rng.normal(size=(480, 12))
    y = x[:, 0] + rng.normal(size=60)[speaker] + 0.1 * rng.normal(size=480)
    seen = speaker < 24

    def surprise(groups):
        mean, sd = CrowdGP().fit(x[seen], y[seen], groups=groups).predict(x[~seen], return_std=True)
        return np.mean(((y[~seen] - mean) / sd) ** 2 / 2 + np.log(sd))

    assert surprise(speaker[seen]) < surprise(None)


def test_a_search_on_some_points_forecasts_nearly_as_a_search_on_all():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    ratings = np.sin(2 * x[:, :1]) + rng.normal(size=(300, 3)) * [0.2, 0.4, 0.8]
    whole, quick = (CrowdGP(search_points=points).fit(x, ratings) for points in (None, 80))
    assert np.abs(whole.predict(x) - quick.predict(x)).mean() < 0.03
    np.testing.assert_allclose(quick.annotators_.noise, whole.annotators_.noise, atol=0.04)


def test_outlying_items_pull_a_robust_fit_less_and_keep_their_consensus():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 1))
    ratings = x + rng.normal(0, 0.2, (120, 3)) - 8 * (np.arange(120) < 4)[:, None]
    plain, robust = (CrowdGP(robust=flag).fit(x, ratings) for flag in (False, True))
    errors = [np.abs(model.predict(x) - x[:, 0]).mean() for model in (plain, robust)]
    assert errors[1] < 0.7 * errors[0]
    np.testing.assert_allclose(robust.belief_.expected, plain.belief_.expected)
