import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError
from torchcrowd.evolve import selector as selector_module
from torchcrowd.evolve.options import EvolutionOptions
from torchcrowd.evolve.selector import GeneticSelector, SubsetScorer, score_baselines
from torchcrowd.models.lda import MIN_RIDGE, RIDGE_PER_RATIO, Discriminant
from torchcrowd.models.two_stage import Split, Truth
from torchcrowd.raters.simulate import simulate_ratings

PLANTED = [3, 17, 30, 44]
QUICK = {"population": 18, "generations": 8}


def planted(items=240, features=50, seed=0):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(items, features)), np.arange(items) % 4
    X[:, PLANTED] += 2 * np.eye(4)[y]
    return X, y


def discriminant_accuracy(X, y, splits):
    right = 0
    for split in splits:
        train, held = split.train.cpu().numpy(), split.held.cpu().numpy()
        z = (X - X[train].mean(0)) / X[train].std(0)
        means = np.array([z[train][y[train] == label].mean(0) for label in range(4)])
        residual = z[train] - means[y[train]]
        ridge = MIN_RIDGE + RIDGE_PER_RATIO * X.shape[1] / len(train)
        precision = np.linalg.inv(residual.T @ residual / len(train) + ridge * np.eye(X.shape[1]))
        for item in held:
            distance = np.array([(z[item] - mean) @ precision @ (z[item] - mean) for mean in means])
            right += (np.log(np.bincount(y[train])) - distance / 2).argmax() == y[item]
    return right / len(y)


def test_a_batch_of_subsets_scores_as_a_loop_of_discriminants(device, meta_default):
    X, y = planted(150)
    splits = Truth(Ratings.coerce(y).to(device)).inner_splits(3, None, 0)
    masks = np.random.default_rng(0).random((8, 50)) < np.linspace(0.1, 1, 8)[:, None]
    x, batch = torch.tensor(X, device=device), torch.tensor(masks)
    with meta_default:
        scores, (pca, whole) = SubsetScorer(x, splits)(batch), score_baselines(x, splits)
    expected = [discriminant_accuracy(X[:, mask], y, splits) for mask in masks]
    np.testing.assert_allclose(scores.cpu(), expected, atol=1e-6)
    assert whole == ("all", 50, pytest.approx(expected[-1]))
    assert 35 < pca[1] < 50


def test_numbers_are_fitted_by_ridge_regression():
    X, y = planted(100)
    X -= X.mean(0)
    model = Discriminant(torch.tensor(X), torch.tensor(y[:, None] * 1.0))
    ridge = Ridge(100 * MIN_RIDGE + RIDGE_PER_RATIO * 4).fit(X[:, PLANTED], y)
    predicted = model.predict(torch.tensor([[*PLANTED, 50, 50]]), torch.tensor(X))
    np.testing.assert_allclose(predicted[0, 0], ridge.predict(X[:, PLANTED]), atol=1e-6)


@pytest.mark.parametrize(
    "optimizer", ["nsga2", "spea", "spea2", "vega", "selfcomoga", "coevolution"]
)
def test_planted_features_are_recovered(optimizer, device):
    X, y = planted()
    selector = GeneticSelector(4, optimizer=optimizer, device=str(device), **QUICK).fit(X, y)
    assert selector.get_support(indices=True).tolist() == PLANTED
    np.testing.assert_array_equal(selector.transform(X), X[:, PLANTED])


def test_evolution_alone_recovers_planted_features():
    selector = GeneticSelector(6, seeding="random", generations=30).fit(*planted())
    assert set(PLANTED) <= set(selector.get_support(indices=True))


def test_the_front_rises_to_the_chosen_subset_and_lists_the_baselines():
    selector = GeneticSelector(**QUICK).fit(*planted())
    front = selector.front_
    genetic = front[:-2]
    assert front["method"].tolist() == ["genetic"] * len(genetic) + ["pca", "all"]
    assert (np.diff(genetic["features"]) > 0).all() and (np.diff(genetic["accuracy"]) > 0).all()
    assert genetic["features"].tolist() == selector.masks_.sum(1).tolist()
    assert (
        front["features"][front["chosen"]].tolist()
        == [selector.get_support().sum()]
        == [genetic["features"].max()]
    )


def test_noise_scores_at_chance_outside_the_search():
    X, y = np.random.default_rng(1).normal(size=(200, 150)), np.arange(200) % 2
    assert GeneticSelector(**QUICK).fit(X, y).front_["accuracy"].max() > 0.65
    assert (
        cross_val_score(make_pipeline(GeneticSelector(**QUICK), LogisticRegression()), X, y).mean()
        < 0.6
    )


def test_groups_stay_whole_in_the_inner_folds():
    rng = np.random.default_rng(0)
    groups = np.arange(240) // 6
    X, y = rng.normal(size=(40, 60))[groups] + 0.01 * rng.normal(size=(240, 60)), groups % 2
    leaky, honest = (
        GeneticSelector(**QUICK).fit(X, y, groups=given).front_.iloc[-1] for given in (None, groups)
    )
    assert leaky["accuracy"] > 0.95 and honest["accuracy"] < 0.7


def test_good_raters_outweigh_bad_ones_and_unrated_items_are_ignored():
    X, y = planted(400)
    ratings = simulate_ratings(y, accuracy=[0.9, 0.9, 0.25, 0.25, 0.25, 0.25], seed=0)
    ratings = ratings.where(ratings.item < 360)
    truth = Truth(ratings)
    assert (truth.targets.argmax(1).numpy() == y[:360]).mean() > (
        ratings.votes().argmax(1).numpy() == y
    )[:360].mean()
    assert GeneticSelector(4, **QUICK).fit(X, ratings).get_support(indices=True).tolist() == PLANTED


def test_continuous_ratings_are_scored_by_r2():
    X, _ = planted()
    selector = GeneticSelector(4, **QUICK).fit(
        X, simulate_ratings(X[:, PLANTED].sum(1), noise=[0.3, 0.5, 3.0])
    )
    assert selector.get_support(indices=True).tolist() == PLANTED
    assert 0.9 < selector.front_["r2"].max() <= 1


def test_an_interrupted_fit_resumes_to_the_same_front(tmp_path, monkeypatch):
    def interrupt(stage, done, total):
        if done == 3:
            raise KeyboardInterrupt

    X, y = planted()
    whole, selector = (
        GeneticSelector(**QUICK).fit(X, y),
        GeneticSelector(checkpoint=tmp_path / "search", **QUICK),
    )
    with pytest.raises(KeyboardInterrupt):
        selector.fit(X, y, progress=interrupt)
    batches, score = [], SubsetScorer.__call__
    monkeypatch.setattr(
        SubsetScorer, "__call__", lambda self, masks: batches.append(1) or score(self, masks)
    )
    pd.testing.assert_frame_equal(selector.fit(X, y).front_, whole.front_)
    assert len(batches) == QUICK["generations"] - 3
    other = planted(seed=1)
    pd.testing.assert_frame_equal(
        selector.fit(*other).front_, GeneticSelector(**QUICK).fit(*other).front_
    )


def test_frames_tensors_constant_columns_and_units():
    X, y = planted()
    X[:, 0], X[:, 1] = 0.1, X[:, 2]
    frame = pd.DataFrame(X * np.logspace(-6, 6, 50)).add_prefix("f").assign(item=range(len(X)))
    before = frame.copy()
    selector = GeneticSelector(4, **QUICK).fit(frame, np.array(list("abcd"))[y])
    assert selector.get_feature_names_out().tolist() == [f"f{column}" for column in PLANTED]
    assert selector.transform(frame).shape == selector.transform(torch.tensor(X)).shape == (240, 4)
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("features", [1, 3])
def test_tiny_tables(features):
    X, y = planted(8)
    selector = GeneticSelector().fit(X[:, :features], y)
    assert selector.evaluations_ <= 2**features - 1 and selector.get_support().any()


def test_very_wide_tables_are_screened_and_say_so(monkeypatch):
    monkeypatch.setattr(selector_module, "MAX_SEARCHED", 10)
    selector = GeneticSelector(4, **QUICK).fit(*planted())
    assert selector.get_support(indices=True).tolist() == PLANTED
    assert "10 of 50" in selector.notes_[0]


def test_options_become_parameters():
    selector = clone(
        GeneticSelector.from_options(EvolutionOptions(max_features=7, mutation=0.5), random_state=4)
    )
    assert (selector.max_features, selector.operators["mutation"], selector.random_state) == (
        7,
        0.5,
        4,
    )
    assert GeneticSelector()._checked_options() == EvolutionOptions()


@pytest.mark.parametrize(
    ("settings", "fitting", "message"),
    [
        ({"max_features": 0}, {}, "--max_features 0"),
        ({"optimizer": "nsga3"}, {}, "Choose from nsga2"),
        ({"population": 10**7}, {}, "from 6 to 5000"),
        ({"operators": {"mutate": 1}}, {}, "no setting mutate"),
        ({}, {"groups": np.zeros(240)}, "only one"),
        ({}, {"groups": [1, 2]}, "2 groups for 240 items"),
        ({}, {"y": np.zeros(240)}, "nothing to learn"),
    ],
)
def test_bad_input_is_refused(settings, fitting, message):
    X, y = planted()
    with pytest.raises(InputError, match=message):
        GeneticSelector(**settings).fit(X, **({"y": y} | fitting))


def test_a_near_tie_is_shared_with_the_runner_up():
    truth = torch.eye(3)[[0, 0, 0, 0]]
    logits = torch.tensor([[[3.0, 0.5, 0.0, 0.0], [0.0, 0.0, 0.5, 0.5], [-9.0, -9.0, -9.0, 0.6]]])
    split = Split(torch.arange(0), torch.arange(4), truth[:0], truth, 4)
    assert split.credit(logits).item() == 0.5
    assert split.credit(logits, tie_margin=1.0).item() == (1 + 0.75 + 0.25 + 0) / 4
