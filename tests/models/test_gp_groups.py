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
    torch.testing.assert_close(prior.similarity_among(x)(), prior.similarity(x, x), atol=1e-6, rtol=0)


@torch.no_grad()
def test_held_out_density_equals_a_refit_for_each_fold():
    rng = np.random.default_rng(0)
    x, y, fold = torch.tensor(rng.normal(size=(12, 2))), rng.normal(size=12), np.arange(12) % 3
    ratings, prior = Ratings.coerce(y, scale="continuous"), PriorGP()
    pooled = RaterLikelihood.for_ratings(ratings).pool(ratings)
    similarity = prior.similarity(x, x)
    covariance = similarity.numpy() + np.diag(1 + 1 / pooled.precision[:, 0].numpy())
    expected = 0.0
    for held in (fold == number for number in range(3)):
        gain = covariance[held][:, ~held] @ np.linalg.inv(covariance[~held][:, ~held])
        variance = np.diag(covariance[held][:, held] - gain @ covariance[~held][:, held])
        expected -= ((y[held] - gain @ y[~held]) ** 2 / variance + np.log(variance)).sum() / 2
    folds = [torch.tensor(np.flatnonzero(fold == number)) for number in range(3)]
    assert prior.log_held_out(similarity, pooled, folds).item() == pytest.approx(expected, rel=1e-6)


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
