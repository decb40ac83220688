"""One contract for every rater model."""

import copy
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from torchcrowd import InputError, Ratings, simulate_ratings
from torchcrowd.raters.base import tally, vote_shares
from torchcrowd.raters.categorical import RATER_MODELS, build_raters, default_name, make_raters

LEARNT = [name for name, model in RATER_MODELS.items() if not model.fixed]


@pytest.fixture(scope="module")
def ratings():
    truth = np.random.default_rng(0).integers(4, size=60)
    noise, bias = [0.3, 0.5, 0.8, 2.0], [0, 0.4, -0.3, 0]
    return simulate_ratings(
        truth, noise=noise, bias=bias, classes=range(4), missing=0.4, retest=0.2
    )


def run_em(raters, ratings, weight, rounds, adapt=False):
    """EM under a uniform class prior; returns the objective after each round, [rounds, fits]."""
    posterior, history = vote_shares(ratings), []
    log_prob = posterior.new_zeros(1, 1, ratings.class_count).log_softmax(-1)
    for _ in range(rounds):
        raters.update(ratings, (posterior * weight[..., None]).detach(), adapt=adapt)
        posterior, evidence = raters.infer(ratings, log_prob)
        history.append((weight * evidence).sum(-1) + raters.log_prior())
    return torch.stack(history)


def fold_weights(ratings, fits=3):
    return (
        (torch.arange(len(ratings)) % fits != torch.arange(fits)[:, None])
        .double()
        .to(ratings.device)
    )


@pytest.mark.parametrize("name", [name for name in LEARNT if name != "glad"])
def test_the_likelihood_is_a_product_over_ratings(name, ratings):
    raters = make_raters(name, ratings, 3)
    run_em(raters, ratings, fold_weights(ratings), 2)
    confusion, wanted = (
        raters.confusion().detach(),
        torch.zeros(3, len(ratings), 4, dtype=torch.float64),
    )
    for item, annotator, answers in zip(
        ratings.item, ratings.annotator, ratings.value, strict=True
    ):
        wanted[:, item] += confusion[:, annotator, :, answers].log()
    torch.testing.assert_close(raters(ratings), wanted)


def test_glad_shares_one_ease_among_the_ratings_of_an_item():
    ratings = Ratings.coerce([[0, 0, 2]], classes=[0, 1, 2])
    raters = make_raters("glad", ratings)
    odds = np.exp(raters.usual_ability * raters.ease.numpy().ravel())
    weights = raters.log_level_weights.exp().numpy().ravel()
    wanted = [(weights * odds**hits / (odds + 2) ** 3).sum() for hits in (2, 0, 1)]
    np.testing.assert_allclose(raters(ratings).exp().detach().ravel(), wanted)


@pytest.mark.parametrize("name", RATER_MODELS)
def test_answer_chances_sum_to_one(name, ratings, device):
    ratings = ratings.to(device)
    raters = make_raters(name, ratings, 3)
    run_em(raters, ratings, fold_weights(ratings), 3, adapt=True)
    assert raters.confusion().shape == (3, 4, 4, 4)
    assert (raters.confusion().sum(-1) - 1).abs().max() < 1e-12


@pytest.mark.parametrize("name", LEARNT)
def test_the_objective_never_falls_and_ends_where_autograd_sees_no_slope(name, ratings):
    raters, weight = make_raters(name, ratings, 3), fold_weights(ratings)
    run_em(raters, ratings, weight, 3, adapt=True)
    history = run_em(raters, ratings, weight, 250)
    assert history.diff(dim=0).min() > -1e-9
    evidence = raters.infer(ratings, torch.zeros(1))[1]
    ((weight * evidence).sum() + raters.log_prior().sum()).backward()
    assert max(parameter.grad.abs().max() for parameter in raters.parameters()) < 0.02


@pytest.mark.parametrize("name", RATER_MODELS)
def test_a_batch_of_folds_equals_each_fold_alone(name, ratings):
    weight, batch = fold_weights(ratings), make_raters(name, ratings, 3)
    run_em(batch, ratings, weight, 4, adapt=True)
    part = ratings[weight[1].bool()]
    alone = make_raters(name, part)
    run_em(alone, part, torch.ones(1, len(part)), 4, adapt=True)
    torch.testing.assert_close(batch.confusion()[1], alone.confusion()[0])


@pytest.mark.parametrize("name", RATER_MODELS)
def test_tensors_follow_their_inputs(name, ratings, meta_default):
    ratings = ratings[:]
    raters, weight = make_raters(name, ratings, 3), fold_weights(ratings)
    with meta_default:
        assert run_em(raters, ratings, weight, 2, adapt=True).isfinite().all()
        assert raters.confusion().isfinite().all()


@pytest.mark.parametrize("name", RATER_MODELS)
def test_state_survives_a_round_trip(name, ratings):
    raters, fresh = make_raters(name, ratings), make_raters(name, ratings)
    run_em(raters, ratings, torch.ones(1, len(ratings)), 2, adapt=True)
    fresh.load_state_dict(raters.state_dict())
    torch.testing.assert_close(fresh(ratings), raters(ratings))
    torch.testing.assert_close(fresh.log_prior(), raters.log_prior())


def test_vote_counts_are_soft_labels():
    counts = Ratings.coerce([["a", "a", "a", "b"], [None] * 4])
    log_prob = torch.tensor([[[0.4, 0.6], [0.1, 0.9]]], dtype=torch.float64).log()
    posterior, evidence = make_raters("majority", counts).infer(counts, log_prob)
    np.testing.assert_allclose(posterior[0], [[0.75, 0.25], [0.1, 0.9]])
    np.testing.assert_allclose(evidence[0], [0.75 * np.log(0.4) + 0.25 * np.log(0.6), 0])


def test_ordinal_raters_recover_cut_points_and_noise():
    truth = np.random.default_rng(1).integers(4, size=3000)
    noise, bias = np.array([0.4, 0.6, 0.9]), np.array([0.0, 0.3, -0.3])
    ratings = simulate_ratings(truth, noise=noise, bias=bias, classes=range(4))
    raters = make_raters("ordinal", ratings)
    for _ in range(15):
        raters.update(ratings, torch.eye(4, dtype=torch.float64)[None, truth], adapt=True)
    np.testing.assert_allclose(
        raters.cut_points[0].detach(), np.arange(0.5, 3) - bias[:, None], atol=0.12
    )
    np.testing.assert_allclose(np.pi / 3**0.5 / raters.slope[0, :, 0].detach(), noise, rtol=0.12)


def test_the_default_follows_the_ratings():
    assert default_name(4, 4, "ordinal") == "ordinal"
    assert default_name(2, 2, "nominal") == "shrunk"
    assert default_name(1, 2, "nominal") == "majority"
    assert default_name(5000, 1000, "nominal") == "one_coin"
    with pytest.raises(InputError, match="one_coin"):
        build_raters("dawid_skene", 5000, 1000)


def test_a_tally_belongs_to_one_set_of_ratings_and_goes_with_it(ratings):
    ratings = replace(ratings)
    axes = "item", "rater x class"
    counts = tally(ratings, *axes).to_dense()
    assert tally(ratings, *axes) is tally(ratings, *axes)
    doubled = replace(ratings, count=2 * ratings.count)
    torch.testing.assert_close(tally(doubled, *axes).to_dense(), 2 * counts)
    for copied in (copy.deepcopy(ratings), pickle.loads(pickle.dumps(ratings))):
        torch.testing.assert_close(tally(copied, *axes).to_dense(), counts)
    kept = weakref.ref(tally(ratings, *axes))
    del ratings
    assert kept() is None
