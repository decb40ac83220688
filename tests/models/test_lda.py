import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.metrics import log_loss

from torchcrowd import CrowdDiscriminant
from torchcrowd.models.lda import MIN_RIDGE, RIDGE_PER_RATIO


def gaussians(items, features, seed):
    labels = np.arange(items) % 4 % 3
    return 7 + 3 * (
        np.random.default_rng(seed).normal(size=(items, features)) + np.eye(3, features)[labels]
    ), labels


@pytest.mark.parametrize("features", [5, 100, 200])
def test_it_equals_tempered_gaussian_densities(features):
    (x, y), (new, _) = gaussians(60, features, 0), gaussians(20, features, 1)
    model = CrowdDiscriminant().fit(x, y)
    means = np.stack([x[y == label].mean(0) for label in range(3)])
    ridge = (MIN_RIDGE + RIDGE_PER_RATIO * features / 60) * x.var(0).mean()
    covariance = np.cov((x - means[y]).T, ddof=0) + ridge * np.eye(features)
    densities = np.stack([multivariate_normal(mean, covariance).logpdf(new) for mean in means], 1)
    freedom = np.trace(np.linalg.solve(covariance, covariance - ridge * np.eye(features)))
    densities += 60 * freedom / (60 - 3 - freedom) / np.bincount(y) / 2  # the means' sampling error
    wanted = softmax(model.sharpness_ * densities + np.log(np.bincount(y)), 1)
    np.testing.assert_allclose(model.predict_proba(new), wanted, atol=1e-4)


def test_a_rare_class_is_predicted_despite_many_features():
    rng, y = np.random.default_rng(0), (np.arange(1200) % 20 == 0).astype(int)
    x = rng.normal(size=(1200, 600)) + 0.25 * y[:, None]
    predicted = CrowdDiscriminant().fit(x[:200], y[:200]).predict(x[200:])
    assert predicted[y[200:] == 1].mean() > 0.7
    assert predicted[y[200:] == 0].mean() < 0.02


def test_it_is_not_confident_about_noise():
    x, y = np.random.default_rng(0).normal(size=(400, 150)), np.arange(400) % 2
    assert (
        log_loss(y[200:], CrowdDiscriminant().fit(x[:200], y[:200]).predict_proba(x[200:])) < 0.71
    )


@pytest.mark.parametrize(
    "x", [np.ones((6, 2)), np.ones((2, 9)), np.eye(2, 9)], ids=["constant", "wide", "two items"]
)
def test_degenerate_features_give_finite_chances(x):
    assert np.isfinite(CrowdDiscriminant().fit(x, np.arange(len(x)) % 2).predict_proba(x)).all()
