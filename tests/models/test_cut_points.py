import numpy as np
import pytest
import torch
from scipy.special import expit

from torchcrowd import CrowdGP, Ratings
from torchcrowd.models.gp.fit import LOGISTIC_SD, CutPoints, held_out_grades
from torchcrowd.raters.gaussian import Normal

CUTS = np.array([[0.2, 1.6, 2.0], [0.9, 1.3, 2.9]])


def grade(severity, rng):
    """Two raters who cut the scale unevenly, each in their own way."""
    perceived = severity[:, None] + rng.logistic(0, 0.4 / LOGISTIC_SD, (len(severity), 2))
    return Ratings.coerce((perceived[..., None] > CUTS).sum(-1), scale="ordinal")


def believed(ratings, severity, sd):
    mean = torch.tensor(severity)[ratings.item]
    return Normal(mean, torch.full_like(mean, sd**2))


@pytest.mark.parametrize("levels", [[0, 1], [0, 1, 4, 5]])
def test_unfitted_cut_points_round_to_the_nearest_grade(levels, meta_default):
    ratings = Ratings.coerce(levels, scale="ordinal")
    forecast = believed(ratings, np.full(len(levels), 1.3), 0.8)
    edges = np.r_[-np.inf, np.convolve(levels, [0.5, 0.5], "valid"), np.inf]
    with meta_default:
        probabilities = CutPoints(ratings)(ratings, forecast)[0].detach().exp()
    np.testing.assert_allclose(probabilities, np.diff(expit((edges - 1.3) / 0.8 * LOGISTIC_SD)))


def test_held_out_grades_are_as_likely_as_under_the_true_cut_points():
    rng = np.random.default_rng(0)
    severity = rng.uniform(0, 3, 1000)
    ratings = grade(severity, rng)
    edges = np.pad(CUTS, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    probabilities = np.diff(expit((edges - severity[:, None, None]) / 0.4 * LOGISTIC_SD))
    best = np.log(probabilities[ratings.item, ratings.annotator, ratings.value]).mean()
    scores = held_out_grades(ratings, believed(ratings, severity, 0.6), torch.arange(1000))
    assert scores.mean().item() == pytest.approx(best, abs=0.01)


def test_the_gp_scores_grades_better_than_rounding_does():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, (400, 1))
    ratings = grade(x[:, 0], rng)
    model = CrowdGP().fit(x[:200], ratings[:200])
    forecast = model.forecast(x[200:], ratings[200:])
    belief = Normal(torch.tensor(forecast.expected), torch.tensor(forecast.sd) ** 2)
    rounded = model.raters_.log_likelihood(ratings[200:], belief).sum().item()
    assert forecast.log_likelihood.sum() > rounded + 0.1 * 400


def test_the_crowds_cut_points_are_found_and_stay_between_their_grades():
    severity = np.random.default_rng(0).uniform(0, 3, 1000)
    perceived = severity[:, None] + np.random.default_rng(1).logistic(0, 0.2, (1000, 4))
    ratings = Ratings.coerce((perceived[..., None] > [0.7, 1.4, 1.9]).sum(-1), scale="ordinal")
    cuts = (
        CutPoints(ratings).fit(ratings, believed(ratings, severity, 0.4)).of_crowd(ratings.levels)
    )
    np.testing.assert_allclose(cuts, [0.7, 1.4, 2.2], atol=0.06)
