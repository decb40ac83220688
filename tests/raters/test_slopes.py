"""Raters who use the scale in their own way: lazy, compressed, stretched or reversed."""

import numpy as np
import pytest
import torch

from torchcrowd import CrowdGP, DawidSkene, Ratings
from torchcrowd.nn import CrowdLoss, GaussianRaters

# Each rater's slope, answer to an item of 50, and noise.
HONEST, LAZY, STUCK = (1, 50, 15), (0, 85, 1), (0, 0, 0)
REVERSED, COMPRESSED, STRETCHED = (-1, 70, 10), (0.3, 50, 2), (2, 50, 15)
ODD_CROWDS = {
    "lazy": [HONEST] * 3 + [LAZY],
    "constant": [HONEST] * 3 + [STUCK],
    "one lazy of three": [HONEST] * 2 + [LAZY],
    "most are lazy": [HONEST] * 2 + [LAZY, LAZY, STUCK],
    "one lazy of two": [HONEST, LAZY],
    "reversed": [HONEST] * 2 + [REVERSED],
    "compressed": [HONEST] * 3 + [COMPRESSED],
    "stretched": [HONEST] * 3 + [STRETCHED],
}


def rate(crowd, items=300, per_item=None, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.uniform(10, 90, items)
    slope, level, noise = np.array(crowd, dtype=float).T
    answers = rng.normal(level + slope * (truth[:, None] - 50), noise)
    if per_item:
        answers[rng.random(answers.shape).argsort(1) >= per_item] = np.nan
    return truth, answers


def fit(answers, **arguments):
    return DawidSkene().fit(Ratings.coerce(answers, scale="continuous"), **arguments)


def rmse(found, truth):
    return np.sqrt(np.mean((found - truth) ** 2))


def coverage(belief, truth):
    return np.mean(np.abs(belief.expected - truth) < 1.96 * belief.sd)


@pytest.mark.parametrize("name", ODD_CROWDS)
@pytest.mark.parametrize("seed", range(3))
def test_the_consensus_is_as_good_as_the_honest_raters_mean_and_knows_its_error(name, seed):
    crowd = ODD_CROWDS[name]
    truth, answers = rate(crowd, seed=seed)
    belief = fit(answers).belief_
    assert rmse(belief.expected, truth) < 1.1 * rmse(
        answers[:, : crowd.count(HONEST)].mean(1), truth
    )
    assert 0.89 < coverage(belief, truth) < 0.99


@pytest.mark.parametrize("items", [15, 40])
def test_a_lazy_rater_does_not_take_over_a_small_study(items):
    for seed in range(10):
        truth, answers = rate(ODD_CROWDS["one lazy of three"], items, seed=seed)
        assert fit(answers).belief_.expected.std() > 0.6 * truth.std()


@pytest.mark.parametrize("per_item", [2, 4])
def test_a_sparse_crowd_is_near_the_best_that_known_raters_allow(per_item):
    rng = np.random.default_rng(0)
    honest = [(rng.normal(1, 0.15), rng.normal(50, 4), rng.uniform(6, 18)) for _ in range(50)]
    slope, level, noise = np.array(honest + [LAZY] * 10).T
    truth, answers = rate(honest + [LAZY] * 10, 900, per_item)
    precision = np.isfinite(answers) @ (slope / noise) ** 2 + 1 / truth.var()
    best = 50 + np.nansum((answers - level) * slope / noise**2, 1) / precision
    belief = fit(answers).belief_
    assert rmse(belief.expected, truth) < 1.15 * rmse(best, truth)
    assert 0.91 < coverage(belief, truth) < 0.97


@pytest.mark.parametrize(
    ("pair", "share"),
    [([(1, 50, 5), (1, 50, 20)], 0.65), ([(1.35, 50, 10), (0.65, 50, 5)], 1.05)],
    ids=["noisier", "steeper"],
)
def test_of_two_raters_the_one_who_varies_more(pair, share):
    truth, answers = rate(pair)
    assert rmse(fit(answers).belief_.expected, truth) < share * rmse(answers.mean(1), truth)


def test_a_clinic_whose_cases_are_alike_is_not_taken_for_lazy():
    rng = np.random.default_rng(0)
    truth = np.r_[rng.normal(15, 4, 100), rng.normal(60, 20, 100)]
    answers = rng.normal(truth[:, None], 4, (200, 6))
    answers[:100, 3:] = answers[100:, :3] = np.nan
    model = fit(answers)
    assert rmse(model.belief_.expected, truth) < 1.05 * rmse(np.nanmean(answers, 1), truth)
    np.testing.assert_allclose(model.audit().annotators.slope, 1, atol=0.15)


def test_anchors_say_which_of_two_camps_is_reversed():
    truth, answers = rate([HONEST] * 2 + [REVERSED] * 2)
    model = fit(answers, anchors=np.where(np.arange(300) < 20, truth, np.nan))
    assert rmse(model.belief_.expected, truth) < 8


def test_retests_do_not_help_a_lazy_rater():
    _, answers = rate(ODD_CROWDS["lazy"])
    frame = Ratings.coerce(answers, scale="continuous").to_frame()
    repeated = frame.loc[frame.index.repeat(np.where(frame.annotator == 3, 4, 1))]
    np.testing.assert_allclose(
        fit(repeated).belief_.expected, fit(answers).belief_.expected, atol=0.1
    )


@pytest.mark.parametrize("model", ["gaussian", "majority"])
def test_the_audit_names_the_odd_raters_and_clears_the_others(model):
    crowd = [HONEST] * 4 + [COMPRESSED, LAZY, STUCK, REVERSED]
    table = DawidSkene(model, scale="continuous").fit(rate(crowd)[1]).audit().annotators
    verdicts = ["informative"] * 5 + ["uninformative"] * 2 + ["systematically swapped"]
    assert table.verdict.tolist() == verdicts
    assert table.detail[5] == "answers barely change from item to item"
    np.testing.assert_allclose(table.slope, np.array(crowd)[:, 0], atol=0.1)
    np.testing.assert_allclose(table.bias[:4], 0, atol=2.5)


def test_the_one_honest_rater_of_two_is_not_blamed():
    table = fit(rate([HONEST, LAZY])[1]).audit().annotators
    assert table.verdict.tolist() == ["too few ratings to say", "uninformative"]


def test_slope_intervals_cover_the_truth():
    rng = np.random.default_rng(0)
    slope = rng.normal(1, 0.2, 300)
    crowd = np.c_[slope, rng.normal(50, 4, 300), rng.uniform(6, 18, 300)]
    table = fit(rate(crowd, 2000, 5)[1]).audit().annotators
    assert 0.9 < np.mean((table.slope_low < slope) & (slope < table.slope_high)) < 0.99


@pytest.mark.parametrize("name", ["lazy", "constant", "one lazy of two", "reversed"])
def test_the_gp_learns_from_the_honest_raters(name, device):
    truth, answers = rate(ODD_CROWDS[name], 200)
    x = np.random.default_rng(1).normal(truth, 5)[:, None]
    model = CrowdGP(device=device).fit(x, answers)
    assert rmse(model.predict(x), truth) < 6
    assert rmse(model.belief_.expected, truth) < 6
    assert model.annotators_.slope.iloc[-1] == pytest.approx(ODD_CROWDS[name][-1][0], abs=0.1)


def network_forecast(truth, answers):
    """A line through a perfect feature, trained from 0 by `CrowdLoss`."""
    loss = CrowdLoss(answers / 25, scale="continuous")
    x = torch.tensor(np.c_[truth / 25 - 2, np.ones(len(truth))])
    weights = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.Adam([weights, *loss.parameters()], lr=0.05)
    for _ in range(300):
        optimiser.zero_grad()
        loss(x @ weights, torch.arange(len(truth))).backward()
        optimiser.step()
    return 25 * (x @ weights).detach().numpy()


@pytest.mark.parametrize("name", ["lazy", "constant", "reversed"])
def test_a_network_learns_from_the_honest_raters(name):
    truth, answers = rate(ODD_CROWDS[name])
    assert rmse(network_forecast(truth, answers), truth) < 2.5


@pytest.mark.parametrize("honest", [1, 3])
def test_a_lazy_rater_who_shares_no_items_does_no_more_harm_than_in_a_plain_regression(honest):
    truth, answers = rate([HONEST] * honest + [(0, 50, 1)], per_item=1)
    plain = np.polyval(np.polyfit(truth, np.nansum(answers, 1), 1), truth)
    x = truth[:, None]
    for forecast in CrowdGP().fit(x, answers).predict(x), network_forecast(truth, answers):
        assert rmse(forecast, truth) < 1.05 * rmse(plain, truth)


def test_a_state_from_before_slopes_loads_with_slopes_of_one():
    raters = fit(rate(ODD_CROWDS["lazy"])[1]).model_.latent.raters
    old = {
        name: value
        for name, value in GaussianRaters(5).state_dict().items()
        if name not in ("slope", "centre")
    }
    raters.load_state_dict(old)
    assert (raters.slope == 1).all()


@pytest.mark.parametrize("seed", [0, 2])
def test_items_that_only_lazy_raters_heard_do_not_spoil_a_grouped_gp(seed):
    truth, answers = rate([HONEST] * 3 + [LAZY] * 2, 240, per_item=2, seed=seed)
    x = np.random.default_rng(1).normal(truth, 10)[:, None]
    forecast = CrowdGP().fit(x, answers, groups=np.arange(240) // 6).forecast(x)
    assert rmse(forecast.expected, truth) < 11
    assert forecast.sd.mean() == pytest.approx(
        CrowdGP().fit(x, answers).forecast(x).sd.mean(), rel=0.2
    )


def test_sd_holds_its_level_in_small_studies_of_similar_items():
    studies = [rate([(1, 50, 45)] * 3, 20, seed=seed) for seed in range(40)]
    assert np.mean([coverage(fit(answers).belief_, truth) for truth, answers in studies]) > 0.9


def test_raters_who_never_move_are_averaged():
    np.testing.assert_allclose(
        fit(np.tile([0.1, 0.5, 3.0], (20, 1))).belief_.expected, 1.2, atol=0.01
    )
