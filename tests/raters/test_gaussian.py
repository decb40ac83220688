import copy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from torchcrowd import Ratings, simulate_ratings
from torchcrowd.raters.gaussian import GaussianRaters, Normal, estimate_raters, grade_probabilities

NOISE, BIAS = np.array([0.2, 0.4, 0.8, 1.5]), np.array([0.5, -0.5, 0.3, -0.3])
SLOPE = np.array([1.2, 0.8, 0.1, -0.5])


def rate(items, **design):
    truth = np.random.default_rng(1).normal(3, 1.5, items)
    return truth, simulate_ratings(truth, noise=NOISE, bias=BIAS, **design)


def true_raters(ratings):
    raters = GaussianRaters.for_ratings(ratings)
    with torch.no_grad():
        raters.log_excess.copy_((ratings.count.new_tensor(NOISE**2) - raters.floor).log())
        raters.bias.copy_(ratings.count.new_tensor(BIAS))
    return raters


def sloped_raters(ratings):
    raters = true_raters(ratings)
    raters.slope.copy_(ratings.count.new_tensor(SLOPE))
    return raters


def belief(ratings, mean, variance):
    return Normal(*(ratings.count.new_full((len(ratings),), value) for value in (mean, variance)))


def test_pooling_equals_the_joint_gaussian_of_an_items_ratings(device):
    _, ratings = rate(30, missing=0.6, retest=0.3)
    moved = ratings.to(device)
    pooled, prior = sloped_raters(moved)(moved), belief(moved, 2.0, 0.7)
    evidence, posterior = pooled.log_evidence(prior), pooled.posterior(prior)
    assert (ratings.totals() == 0).any()
    centre = ratings.value.mean().item()
    for item in range(30):
        who, answers = (
            ratings.annotator[ratings.item == item].numpy(),
            ratings.value[ratings.item == item].numpy(),
        )
        mean = centre + SLOPE[who] * (2 - centre) + BIAS[who]
        covariance = 0.7 * np.outer(SLOPE[who], SLOPE[who]) + np.diag(NOISE[who] ** 2)
        gain = np.linalg.solve(covariance, 0.7 * SLOPE[who])
        density = stats.multivariate_normal(mean, covariance).logpdf(answers) if len(who) else 0
        assert evidence[item].item() == pytest.approx(density)
        assert posterior.mean[item].item() == pytest.approx(2 + gain @ (answers - mean))
        assert posterior.variance[item].item() == pytest.approx(0.7 * (1 - gain @ SLOPE[who]))


def test_the_noise_step_never_lowers_the_evidence_and_ends_where_its_gradient_is_zero():
    _, ratings = rate(40, missing=0.3, retest=0.5)
    raters, prior = sloped_raters(ratings), belief(ratings, 3.0, 2.0)
    gains = []

    def objective():
        return raters(ratings).log_evidence(prior).sum() + raters.log_prior()

    for _ in range(400):
        raters.usual_variance.copy_(raters._crowd_variance().detach())
        before = objective()
        raters.update_noise(ratings, raters(ratings).posterior(prior))
        gains.append((objective() - before).item())
    assert min(gains) > -1e-10
    assert torch.autograd.grad(objective(), raters.log_excess)[0].abs().max() < 1e-2


@pytest.mark.parametrize("anchored", [0, 5])
def test_the_bias_step_lands_where_the_gradient_is_zero(anchored):
    truth, ratings = rate(40, missing=0.3, retest=0.5)
    anchors = torch.tensor(np.where(np.arange(40) < anchored, truth, np.nan))
    raters = sloped_raters(ratings)
    spread = raters.bias_variance.clone()
    raters.update_biases(ratings, anchors, 1e-12)
    raters.bias_variance.copy_(spread)
    objective = raters(ratings, anchors).log_fit.sum() + raters.log_prior()
    assert torch.autograd.grad(objective, raters.bias)[0].abs().max() < 1e-7


def test_slope_steps_end_where_the_gradient_is_zero(monkeypatch):
    _, ratings = rate(60, missing=0.3)
    raters, flat = sloped_raters(ratings), belief(ratings, 3.0, 1e12)
    monkeypatch.setattr("torchcrowd.raters.gaussian.SLOPE_SD", 1e6)
    with torch.no_grad():
        for _ in range(200):
            compared = raters.update_biases(ratings, None, 1e-12)
            raters.update_slopes(ratings, compared, None, flat)
            raters.bias_variance.fill_(1e12)
    raters.slope.requires_grad_()
    gradients = torch.autograd.grad(raters(ratings).log_fit.sum(), [raters.slope, raters.bias])
    assert torch.cat(gradients).abs().max() < 1e-4


def test_simulated_raters_are_recovered_and_beat_the_plain_mean():
    truth, ratings = rate(3000, per_item=3)
    raters = GaussianRaters.for_ratings(ratings)
    consensus = estimate_raters(raters, ratings)
    np.testing.assert_allclose(raters.variance.detach().sqrt(), NOISE, atol=0.06)
    np.testing.assert_allclose(raters.bias.detach(), BIAS, atol=0.06)
    error = consensus.mean.numpy() - truth
    assert error.std() < 0.6 * (ratings.mean().numpy() - truth).std()
    assert 0.93 < (abs(error) < 1.96 * consensus.variance.sqrt().numpy()).mean() < 0.97


def test_anchors_reveal_a_bias_that_the_whole_crowd_shares():
    truth = np.random.default_rng(0).normal(size=200)
    ratings = simulate_ratings(truth, noise=[0.3] * 3, bias=[1.0] * 3)
    anchors = torch.tensor(np.where(np.arange(200) < 60, truth, np.nan))
    consensus = estimate_raters(GaussianRaters.for_ratings(ratings), ratings, anchors).mean.numpy()
    np.testing.assert_allclose(consensus[:60], truth[:60], atol=1e-8)
    assert abs((consensus - truth).mean()) < 0.05


def test_a_count_is_that_many_ratings():
    frame = pd.DataFrame({"item": [0, 0, 1], "label": [1.0, 2.5, 0.5]})
    counted = Ratings.from_frame(frame.assign(count=[2, 1, 3]), scale="continuous")
    repeated = Ratings.from_frame(frame.loc[frame.index.repeat([2, 1, 3])], scale="continuous")
    torch.testing.assert_close(
        *(GaussianRaters.for_ratings(each)(each) for each in (counted, repeated))
    )


def test_grade_probabilities_are_the_mass_between_midpoints():
    mean, sd = np.array([0.2, 2.6, -9.0]), np.array([0.5, 1.0, 0.4])
    probabilities = grade_probabilities(
        Normal(torch.tensor(mean), torch.tensor(sd**2)), torch.tensor([0.0, 1, 4]).double()
    )
    above = stats.norm.sf([-np.inf, 0.5, 2.5, np.inf], mean[:, None], sd[:, None])
    np.testing.assert_allclose(probabilities, -np.diff(above), rtol=1e-9)


def test_the_probabilities_of_a_raters_grades_sum_to_one():
    ratings = Ratings.coerce(np.arange(4)[:, None].repeat(2, 1), scale="ordinal")
    raters, first = GaussianRaters.for_ratings(ratings), ratings.where(ratings.annotator == 0)
    assert raters.log_likelihood(
        first, belief(ratings, 1.3, 0.2)
    ).exp().sum().item() == pytest.approx(1)


def test_tensors_follow_the_ratings_device(meta_default):
    _, ratings = rate(20)
    raters = GaussianRaters.for_ratings(ratings)
    expected = estimate_raters(copy.deepcopy(raters), ratings)
    with meta_default:
        truth = estimate_raters(GaussianRaters.for_ratings(ratings), ratings)
        assert raters.log_likelihood(ratings, truth).isfinite().all()
    torch.testing.assert_close(truth, expected)
