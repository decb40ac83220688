import itertools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

from torchcrowd.data.ratings import Ratings
from torchcrowd.data.storage import Checkpoint, load_bundle, save_bundle
from torchcrowd.errors import InputError
from torchcrowd.evolve.committee import GAMMA, KERNEL_SD, RIDGE, Committee, Fuser, NetworkInputs
from torchcrowd.evolve.ensemble import NetworkScorer, NetworkSpace, ParetoEnsemble, search_networks
from torchcrowd.evolve.options import EvolutionOptions
from torchcrowd.models.networks import Architecture
from torchcrowd.models.two_stage import Truth
from torchcrowd.parallel import no_progress
from torchcrowd.raters.simulate import simulate_ratings

QUICK = {"population": 12, "generations": 6, "max_neurons": 9, "max_iterations": 40}


def blobs(items=240, seed=0):
    y = np.arange(items) % 4
    return np.random.default_rng(seed).normal(size=(items, 8)) + 3 * np.eye(4, 8)[y], y


@pytest.fixture(scope="module")
def fitted():
    return ParetoEnsemble(**QUICK).fit(*blobs())


def scorer_of(space, device="cpu"):
    X, y = blobs(121)
    splits = Truth(Ratings.coerce(y).to(device)).inner_splits(2, None, 0)
    return torch.tensor(X, device=device).float(), splits, space, 0, Checkpoint(None)


def test_a_generation_scores_what_each_network_does_when_trained_alone(device, meta_default):
    space = NetworkSpace(range(2, 9), [0.0, 4.0], range(2, 13), [1.0, 2.0], [0.0], [3, 7])
    members = [Architecture(2, 0.0, 2, 1.0, 0.0, 3), Architecture(5, 4.0, 5, 2.0, 0.0, 7)]
    members += [Architecture(8, 0.0, 12, 1.0, 0.0, 3), Architecture(5, 4.0, 11, 2.0, 0.0, 7)]
    x, splits, *_ = arguments = scorer_of(space, device)
    with meta_default:
        scores = NetworkScorer(*arguments)(members)
    for member, score in zip(members, scores, strict=True):
        right = 0
        for split in splits:
            alone = Committee.fit([member], x[split.train], split.targets, 7, 0)
            right += int((alone(x[split.held])[0].argmax(0) == split.held % 4).sum())
        assert score == pytest.approx(right / 121)


def test_the_search_finds_the_true_front_of_a_small_space():
    space = NetworkSpace(
        [2, 3, 4, 6], [0.25, 1.0, 4.0, 16.0], [2, 3, 6, 12], [0.5, 1.0], [0.0, 1.0], [3, 5]
    )
    everyone = list(itertools.starmap(Architecture, itertools.product(*space)))
    scorer = NetworkScorer(*scorer_of(space))
    accuracy = (
        pd.Series(scorer(everyone)).groupby([member.neurons for member in everyone]).max().round(5)
    )
    front = accuracy[accuracy > accuracy.cummax().shift(fill_value=0)]
    assert len(front) > 1
    for seed in range(10):
        members, scores, met = search_networks(
            space, scorer, EvolutionOptions(max_networks=300), seed, no_progress
        )
        found = pd.Series(scores, [member.neurons for member in members])
        np.testing.assert_allclose(found[front.index], front, atol=2e-5)
        assert met < 0.7 * len(everyone)


def test_only_what_the_search_meets_is_trained_and_nothing_twice(monkeypatch, tmp_path):
    trained, curves = [], NetworkScorer.learning_curves
    monkeypatch.setattr(
        NetworkScorer,
        "learning_curves",
        lambda self, runs: trained.extend(runs) or curves(self, runs),
    )
    model = ParetoEnsemble(**QUICK, max_networks=30, checkpoint=tmp_path / "networks").fit(*blobs())
    clone(model).fit(*blobs())
    assert len(set(trained)) == len(trained) <= model.evaluations_ < 30 + QUICK["population"]
    assert all(len(set(values)) > 1 for values in zip(*trained, strict=True))


def test_the_papers_space_is_width_by_iterations():
    options = EvolutionOptions(network_space="paper", weight_decays=[0])
    assert list(map(len, NetworkSpace.of(options, 988, 8))) == [49, 1, 199, 1, 1, 1]


@pytest.mark.parametrize("fusion", ["mean", "svm"])
def test_the_predictor_is_a_module_with_gradients(fitted, fusion):
    X, model = blobs(20)[0], fitted.with_fusion(fusion)
    x = torch.tensor(X, requires_grad=True)
    logits = model.predictor_(x)
    np.testing.assert_allclose(logits.detach().softmax(1), model.predict_proba(X))
    assert all(
        part.any()
        for part in torch.autograd.grad(logits[:, 0].sum(), [x, *model.predictor_.parameters()])
    )


@pytest.mark.parametrize("features", [2, 30])
def test_constant_features_give_the_prior(features):
    model = ParetoEnsemble(**QUICK | {"generations": 1}).fit(
        np.ones((12, features)), np.arange(12) % 2
    )
    np.testing.assert_allclose(model.predict_proba(np.ones((1, features))), 0.5, atol=0.1)


def test_members_stop_at_their_own_iteration():
    X, y = blobs(60)
    x, targets = torch.tensor(X).float(), torch.eye(4)[y]
    members = [Architecture(2, 1.0, 15), Architecture(5, 0.0, 3)]
    alone = [Committee.fit([member], x, targets, 9, 0)(x) for member in members]
    torch.testing.assert_close(
        Committee.fit(members, x, targets, 9, 0)(x).float(), torch.cat(alone).float()
    )


def test_the_projection_keeps_a_faint_direction_that_tells_the_classes_apart():
    y = torch.arange(400) % 2
    x = torch.randn(400, 30, generator=torch.Generator().manual_seed(0))
    x[:, 7] = 0.1 * x[:, 7] + y
    discriminants = NetworkInputs.fit(x, torch.eye(2)[y], 5)(x)[:, :3]
    assert abs(np.corrcoef(discriminants[:, 2], y)[0, 1]) > 0.9


def test_the_kernel_discriminants_are_scikit_learns_kernel_ridge():
    X, y = blobs(200)
    z = (X - X[:120].mean(0)) / X[:120].var(0).mean() ** 0.5
    kernel = 1 / (1 + GAMMA * cdist(z, z[:120], "sqeuclidean") / 8)
    ridge = KernelRidge(RIDGE, kernel="precomputed").fit(kernel[:120], np.eye(4)[y[:120]] - 1 / 4)
    expected = ridge.predict(kernel)
    inputs = NetworkInputs.fit(torch.tensor(X[:120]), torch.eye(4)[y[:120]], 9)(torch.tensor(X))
    np.testing.assert_allclose(
        inputs[:, :4], KERNEL_SD * expected / expected[:120].std(), atol=0.05
    )


def test_a_few_centres_serve_many_items_with_a_curved_boundary(monkeypatch):
    monkeypatch.setattr("torchcrowd.evolve.committee.MAX_CENTRES", 60)
    x = torch.randn(1200, 6, generator=torch.Generator().manual_seed(0))
    y = (x.norm(dim=1) > x.norm(dim=1).median()).long()
    projection = NetworkInputs.fit(x[:800], torch.eye(2)[y[:800]], 3)
    assert len(projection.centres) == 60
    assert (projection(x[800:])[:, :2].argmax(1) == y[800:]).double().mean() > 0.9


def test_vote_and_mean_by_hand():
    outputs = torch.tensor([[0.9, 0.1], [0.45, 0.55], [0.45, 0.55]])[..., None]
    torch.testing.assert_close(
        Fuser("mean")(outputs).softmax(1).float(), torch.tensor([[0.6, 0.4]])
    )
    assert Fuser("vote")(outputs).argmax() == 1
    assert Fuser("vote")(outputs[:2].flip(1)).argmax() == 1  # a tie goes to the mean


def test_the_stored_svm_decides_as_scikit_learns(device, meta_default):
    outputs = torch.rand(3, 4, 90, generator=torch.Generator().manual_seed(0)).softmax(1)
    labels, inputs = outputs.sum(0)[:3].argmax(0), outputs.flatten(0, 1).T.double().numpy()
    targets, outputs = torch.eye(4)[labels].to(device), outputs.to(device)
    with meta_default:
        scores = Fuser.fit("svm", outputs, targets).scores(outputs).cpu()
    np.testing.assert_allclose(
        scores[:, :3], OneVsRestClassifier(SVC()).fit(inputs, labels).decision_function(inputs)
    )
    assert (scores.argmax(1) < 3).all()


@pytest.mark.parametrize("fusion", ["vote", "mean", "svm"])
def test_each_fusion_is_accurate_calibrated_and_survives_saving(fitted, fusion, tmp_path):
    (X, y), model = blobs(1000, seed=1), fitted.with_fusion(fusion)
    probabilities = model.predict_proba(X)
    assert model.score(X, y) > 0.9 and fitted.fusion == "mean"
    assert probabilities.max(1).mean() == pytest.approx(model.score(X, y), abs=0.04)
    save_bundle(model.export_state(), tmp_path / "model")
    loaded = ParetoEnsemble(**json.loads(json.dumps(model.get_params()))).load_state(
        load_bundle(tmp_path / "model")
    )
    np.testing.assert_array_equal(loaded.predict_proba(X), probabilities)


def test_changing_the_fusion_equals_fitting_with_it(fitted):
    X, y = blobs()
    refit = clone(fitted).set_params(fusion="svm").fit(X, y)
    np.testing.assert_array_equal(
        fitted.with_fusion("svm").predict_proba(X), refit.predict_proba(X)
    )


def test_the_papers_front_rises_and_one_objective_gives_one_network():
    front = ParetoEnsemble(network_space="paper", **QUICK).fit(*blobs()).front_
    assert len(front) > 1 and (np.diff(front[["neurons", "accuracy"]], axis=0) > 0).all()
    assert len(ParetoEnsemble(optimizer="coevolution", **QUICK).fit(*blobs()).front_) == 1


def test_a_wider_network_stays_unless_it_is_clearly_beaten(fitted):
    assert (np.diff(fitted.front_["neurons"]) > 0).all()
    assert (np.diff(fitted.front_["accuracy"]) <= 0).any()


def test_networks_too_narrow_for_the_classes_are_left_out():
    y = np.arange(360) % 12
    X = np.random.default_rng(0).normal(size=(360, 12)) + 4 * np.eye(12)[y]
    wide, paper = (
        ParetoEnsemble(network_space=space, **QUICK).fit(X, y).front_ for space in ("wide", "paper")
    )
    assert np.ptp(wide["accuracy"]) < 0.05 < np.ptp(paper["accuracy"])


def test_it_learns_what_no_linear_model_can(device):
    X = np.random.default_rng(0).normal(size=(600, 2))
    y = np.where(X[:, 0] * X[:, 1] > 0, "same", "opposite")
    model = ParetoEnsemble(
        **QUICK | {"max_iterations": 150, "weight_decays": [0.1]}, device=str(device)
    )
    assert model.fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.85


def test_noise_scores_at_chance():
    X, y = np.random.default_rng(1).normal(size=(200, 300)), np.arange(200) % 2
    model = ParetoEnsemble(fusion="svm", **QUICK)
    assert cross_val_score(model, X, y, cv=3).mean() < 0.6
    assert (
        model.fit(X, y).out_of_fold(X, y, np.arange(200) // 50).probabilities.argmax(1) == y
    ).mean() < 0.62


def test_groups_stay_whole_in_the_inner_folds():
    rng, groups = np.random.default_rng(0), np.arange(240) // 4
    X, y = rng.normal(size=(60, 80))[groups], groups % 2
    leaky, honest = (
        ParetoEnsemble(**QUICK).fit(X, y, given).front_["accuracy"].max()
        for given in (None, groups)
    )
    assert leaky > 0.95 and honest < 0.75


def test_raters_features_and_anchors_all_shape_the_consensus():
    X, y = blobs(400)
    ratings = simulate_ratings(y, accuracy=[0.85, 0.8, 0.3, 0.25, 0.25], per_item=3, seed=0)
    ratings, anchors = ratings.where(ratings.item < 380), np.full(400, np.nan)
    anchors[0] = 3
    model = ParetoEnsemble(**QUICK).fit(X, ratings, anchors=anchors)
    right = model.consensus_["label"] == y
    assert (
        right.mean() > (ratings.votes().argmax(1).numpy() == y)[:380].mean() + 0.15
        and right[380:].mean() > 0.7
    )
    assert model.belief_.probabilities[0].tolist() == [0, 0, 0, 1]
    for prediction in (
        model.forecast(X, ratings),
        model.out_of_fold(X, ratings, np.arange(400) % 3, anchors),
    ):
        assert prediction.log_likelihood.sum() > len(ratings.item) * np.log(1 / 4)
        assert (prediction.log_likelihood[380:] == 0).all()


def test_an_interrupted_fit_resumes_to_the_same_model(fitted, tmp_path):
    def interrupt(stage, done, total):
        if done:
            raise KeyboardInterrupt

    (X, y), model = blobs(), ParetoEnsemble(checkpoint=tmp_path / "networks", **QUICK)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y, progress=interrupt)
    assert (tmp_path / "networks").exists()
    model.fit(X, y)
    pd.testing.assert_frame_equal(model.front_, fitted.front_)
    np.testing.assert_array_equal(model.predict_proba(X), fitted.predict_proba(X))


def test_a_declared_class_without_items_and_class_weights():
    X, y = blobs(80)
    ratings = Ratings.coerce(y, scale="ordinal", classes=[0, 1, 2, 3, 4])
    plain, weighted = (
        ParetoEnsemble(class_weight=weights, **QUICK).fit(X, ratings)
        for weights in (None, {0: 50.0})
    )
    prediction = plain.forecast(X)
    assert (
        prediction.probabilities.shape == (80, 5)
        and np.corrcoef(prediction.expected, y)[0, 1] > 0.8
    )
    assert (weighted.predict(X) == 0).sum() > (plain.predict(X) == 0).sum()


def test_the_smallest_space_and_data():
    model = ParetoEnsemble(max_neurons=2, max_iterations=2, weight_decays=[0]).fit(
        [[0.0], [1], [0], [1]], [0, 1, 0, 1]
    )
    assert model.front_[["neurons", "iterations"]].to_numpy().tolist() == [[2, 2]]


def test_defaults_are_those_of_the_flags():
    assert (
        ParetoEnsemble(weight_decays=list(ParetoEnsemble().weight_decays))._checked_options()
        == EvolutionOptions()
    )


def test_bad_input_is_refused(fitted):
    X, y = blobs()
    with pytest.raises(InputError, match="--model gp"):
        ParetoEnsemble().fit(X, X[:, 0])
    with pytest.raises(InputError, match="--weight_decays is empty"):
        ParetoEnsemble(weight_decays=[]).fit(X, y)
    with pytest.raises(InputError, match="fusion is 'median'"):
        fitted.with_fusion("median")


def test_of_networks_that_tie_the_longest_trained_is_kept():
    X, y = blobs(80)
    model = ParetoEnsemble(max_neurons=2, max_iterations=30, generations=5).fit(
        X + 10 * (y[:, None] % 2), y % 2
    )
    assert model.front_[["iterations", "accuracy"]].to_numpy().tolist() == [[30, 1]]


def test_the_predictor_includes_the_class_weights():
    x = np.random.default_rng(0).normal(size=(60, 3))
    sizes = {"generations": 1, "population": 6, "max_neurons": 3, "max_iterations": 5}
    model = ParetoEnsemble(**sizes, class_weight="balanced").fit(x, x[:, 0] > 0.8)
    logits = model.predictor_(torch.tensor(x)).detach()
    np.testing.assert_allclose(logits.softmax(1), model.predict_proba(x), atol=1e-5)
