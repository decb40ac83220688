import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import make_blobs, make_circles
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import linear_kernel, polynomial_kernel, rbf_kernel

from torchcrowd import (
    CrowdSoftmax,
    InputError,
    KernelLogistic,
    MajorityLogistic,
    Ratings,
    simulate_ratings,
)
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.models.logistic.em import SoftmaxProblem, climb_penalties, hold_out, solve
from torchcrowd.models.logistic.solver import Basis
from torchcrowd.models.predictors import Kernel, couple

KERNELS = {
    "rbf": ({"gamma": 0.3}, lambda a, b: rbf_kernel(a, b, gamma=0.3)),
    "polynomial": (
        {"gamma": 0.5, "degree": 3},
        lambda a, b: polynomial_kernel(a, b, gamma=0.5, degree=3),
    ),
    "linear": ({}, linear_kernel),
}


def blobs(items=90, classes=3, features=4, seed=0):
    x, y = make_blobs(items, features, centers=classes, center_box=(-1.5, 1.5), random_state=seed)
    return x, y


def reference(penalty):
    return LogisticRegression(C=1 / penalty, solver="newton-cg", tol=1e-10)


@pytest.mark.parametrize(("classes", "features"), [(2, 4), (4, 4), (3, 120)])
def test_plain_labels_give_logistic_regression(classes, features, device):
    x, y = blobs(classes=classes, features=features)
    x = x * np.geomspace(0.1, 10, features) + 3
    ours, theirs = CrowdSoftmax(2.0, device=str(device)).fit(x, y), reference(2.0).fit(x, y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-3)
    np.testing.assert_allclose(
        ours.predict_proba(x + 0.2), theirs.predict_proba(x + 0.2), atol=1e-4
    )


def test_vote_counts_are_soft_labels_and_the_control_takes_the_vote():
    x, y = blobs()
    ratings = simulate_ratings(y, accuracy=[0.7] * 4)
    votes, (item, label) = ratings.votes().numpy(), np.indices((90, 3)).reshape(2, -1)
    frame = pd.DataFrame({"item": item, "label": label, "count": votes.ravel()})
    counts = Ratings.from_frame(frame, items=ratings.items)
    soft = reference(1.0).fit(x[item], label, sample_weight=votes.ravel() / 4)
    np.testing.assert_allclose(CrowdSoftmax(1.0).fit(x, counts).coef_, soft.coef_, atol=1e-4)
    leaders = votes == votes.max(1, keepdims=True)
    hard = reference(1.0).fit(
        x[item], label, sample_weight=(leaders / leaders.sum(1, keepdims=True)).ravel()
    )
    np.testing.assert_allclose(MajorityLogistic(1.0).fit(x, ratings).coef_, hard.coef_, atol=1e-4)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("classes", "penalty"), [(2, 0.5), (3, 0.5), (3, 1e-3)])
def test_klr_meets_its_optimality_condition(kernel, classes, penalty, device):
    """At the optimum, penalty * alpha = y - p, and any logits are K alpha plus an intercept."""
    (x, y), (settings, gram) = blobs(60, classes), KERNELS[kernel]
    model = KernelLogistic(kernel, penalty=penalty, tol=1e-12, device=str(device), **settings).fit(
        x, y
    )
    alpha = (np.eye(classes)[y] - model.predict_proba(x)) / penalty
    everywhere = np.r_[x, x[:10] + 0.3]
    log_probs, scores = np.log(model.predict_proba(everywhere)), gram(everywhere, x) @ alpha
    scores = scores / 2 if classes == 2 else scores  # one function, not two opposite ones
    intercept = np.diff(log_probs - scores)
    assert penalty * np.ptp(intercept, axis=0).max() < 1e-5 * gram(x, x).max()
    assert np.abs(penalty * alpha.sum(0)).max() < 1e-3


def test_coupling_reproduces_the_worked_example():
    probabilities = couple(
        torch.tensor([[0.9], [0.4], [0.7]]).double().logit(), torch.full((3,), 10.0).double()
    )
    np.testing.assert_allclose(probabilities[:, 0], [0.4811, 0.2416, 0.2773], atol=1e-4)


def test_pairwise_couples_binary_fits_as_hastie_and_tibshirani_do():
    x, y = blobs(100, 4)
    x, y = x[(y > 0) | (np.arange(100) < 40)], y[(y > 0) | (np.arange(100) < 40)]
    ratio, sizes = (
        np.zeros((5, 4, 4)),
        np.add.outer(np.bincount(y), np.bincount(y)) * (1 - np.eye(4)),
    )
    for first, second in zip(*np.triu_indices(4, 1), strict=True):
        pair = np.isin(y, (first, second))
        binary = KernelLogistic(gamma=0.2, penalty=0.5).fit(x[pair], y[pair])
        ratio[:, first, second], ratio[:, second, first] = binary.predict_proba(x[:5]).T
    probabilities = np.full((5, 4), 0.25)
    for label in list(range(4)) * 500:
        modelled = probabilities[:, [label]] / (probabilities[:, [label]] + probabilities)
        probabilities[:, label] *= (ratio[:, label] @ sizes[label]) / (modelled @ sizes[label])
        probabilities /= probabilities.sum(1, keepdims=True)
    model = KernelLogistic(gamma=0.2, penalty=0.5, multiclass="pairwise").fit(x, y)
    np.testing.assert_allclose(model.predict_proba(x[:5]), probabilities, atol=1e-4)


@pytest.mark.parametrize("model", [CrowdSoftmax(0.01), KernelLogistic(gamma=0.2, penalty=0.01)])
@pytest.mark.parametrize("raters", ["shrunk", "ordinal", "dawid_skene", "one_coin"])
def test_the_objective_never_falls(model, raters):
    x, y = blobs()
    fitted = clone(model).set_params(raters=raters, tol=0, max_iter=40)
    objective = fitted.fit(x, simulate_ratings(y, accuracy=[0.8, 0.6, 0.4], missing=0.2)).objective_
    assert (
        fitted.n_iter_ == 40 and np.diff(objective).min() > -1e-9 and objective[-1] > objective[0]
    )


def test_em_ends_where_autograd_finds_no_gradient():
    x, y = blobs()
    ratings = simulate_ratings(y, accuracy=[0.8, 0.7, 0.6], missing=0.2)
    model = CrowdSoftmax(3.0, tol=1e-13, max_iter=1000).fit(x, ratings)
    slope, intercept = (
        torch.tensor(values, requires_grad=True) for values in (model.coef_, model.intercept_)
    )
    joint = (torch.tensor(x) @ slope.T + intercept).log_softmax(1) + model.raters_(ratings)[0]
    objective = (
        joint.logsumexp(1).sum() + model.raters_.log_prior()[0] - 3.0 / 2 * slope.square().sum()
    )
    assert objective.item() == pytest.approx(model.objective_[-1], abs=1e-3)
    for gradient in torch.autograd.grad(objective, [slope, intercept, *model.raters_.parameters()]):
        assert gradient.abs().max() < 1e-3


def test_sensitivity_and_specificity_are_recovered():
    x, y = blobs(3000, 2)
    sensitivity, specificity = np.array([0.9, 0.6, 0.8, 0.3]), np.array([0.6, 0.95, 0.8, 0.3])
    confusion = np.array(
        [[specificity, 1 - specificity], [1 - sensitivity, sensitivity]]
    ).transpose(2, 0, 1)
    model = CrowdSoftmax(1.0).fit(x, simulate_ratings(y, confusion=confusion, per_item=3))
    np.testing.assert_allclose(model.confusion_, confusion, atol=0.05)
    np.testing.assert_allclose(
        [model.sensitivity_, model.specificity_], [sensitivity, specificity], atol=0.05
    )


@pytest.mark.parametrize(
    "model",
    [
        CrowdSoftmax(0.5, raters="dawid_skene"),
        KernelLogistic(gamma=0.2, penalty=0.1, multiclass="pairwise", raters="dawid_skene"),
        MajorityLogistic(0.5),
    ],
)
def test_a_batch_of_folds_equals_the_same_fits_alone(model):
    x, y = blobs(60)
    ratings, fold = simulate_ratings(y, accuracy=[0.9, 0.7, 0.6]), np.arange(60) % 3
    model = clone(model).set_params(tol=1e-10)
    batched = model.fit(x, ratings).out_of_fold(x, ratings, fold)
    for left in range(3):
        alone = (
            clone(model)
            .fit(x[fold != left], ratings[fold != left])
            .forecast(x[fold == left], ratings[fold == left])
        )
        np.testing.assert_allclose(
            batched[fold == left].probabilities, alone.probabilities, atol=1e-3
        )
        np.testing.assert_allclose(
            batched[fold == left].log_likelihood, alone.log_likelihood, atol=5e-3
        )


@pytest.mark.parametrize("raters", ["shrunk", "ordinal"])
def test_em_on_a_batch_of_widths_folds_and_penalties_equals_each_fit_alone(raters):
    x, y = blobs(40)
    x, ratings = torch.tensor(x), simulate_ratings(y, accuracy=[0.9, 0.7, 0.6])
    problem = SoftmaxProblem(
        ratings=ratings, anchors=None, raters=raters, pairwise=False, tol=0, max_iter=12
    )
    design = Basis.of_kernel(Kernel("rbf", x, x.new_tensor([0.1, 0.5]))).design(x)
    penalty, training = (
        x.new_tensor([[1, 0.01], [0.1, 3]]),
        torch.arange(40) % 3 != torch.arange(2)[:, None],
    )
    together = solve(problem, design, penalty, training).log_probs.unflatten(0, (2, 2))
    for width, fit in np.ndindex(2, 2):
        alone = solve(problem, design[[width]], penalty[width, fit].view(1, 1), training[[fit]])
        torch.testing.assert_close(together[width, fit], alone.log_probs[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("budget", [2**29, 50_000])
def test_a_grid_scores_as_its_fits_do_alone_on_whole_groups(budget, monkeypatch):
    monkeypatch.setattr("torchcrowd.devices.CPU_BUDGET", budget)
    (x, y), groups = blobs(), np.arange(90) // 10
    model = KernelLogistic(gamma=[0.03, 0.3], penalty=[1.0, 1e-3], cv=3).fit(x, y, groups=groups)
    fold, results = assign_folds(Ratings.coerce(y), 3, groups), model.cv_results_
    assert len(results["params"]) == 4
    for settings, score in zip(results["params"], results["mean_test_score"], strict=True):
        total = 0
        for left in range(3):
            probabilities = (
                KernelLogistic(**settings).fit(x[fold != left], y[fold != left]).predict_proba(x)
            )
            total += np.log(probabilities[np.arange(90), y])[fold == left].sum()
        assert score == pytest.approx(total / 90, abs=2e-3)
    best = results["params"][results["mean_test_score"].argmax()]
    assert model.best_params_ == best == {"gamma": model.gamma_, "penalty": model.penalty_}


def test_the_default_penalty_follows_the_signal_and_the_units():
    x, y = blobs(200, features=10)
    clear, noise = (
        CrowdSoftmax().fit(x, y),
        CrowdSoftmax().fit(x, np.random.default_rng(0).permutation(y)),
    )
    assert noise.penalty_ > 100 * clear.penalty_
    assert np.abs(noise.predict_proba(x) - 1 / 3).max() < 0.15
    np.testing.assert_allclose(
        CrowdSoftmax().fit(1e3 * x, y).predict_proba(1e3 * x), clear.predict_proba(x), atol=1e-4
    )


@pytest.mark.parametrize(("items", "max_centres"), [(200, 1500), (6000, 40)])
def test_the_default_kernel_learns_rings_from_noisy_raters(items, max_centres):
    (x, y), new = (
        make_circles(count, noise=0.1, factor=0.4, random_state=count) for count in (items, 300)
    )
    model = KernelLogistic(max_centres=max_centres, cv=2).fit(
        x, simulate_ratings(y, accuracy=[0.85, 0.7, 0.5])
    )
    assert model.score(*new) > 0.95
    np.testing.assert_allclose(model.sensitivity_, [0.85, 0.7, 0.5], atol=0.1)
    assert any("Nyström" in note for note in model.notes_) == (items > max_centres)


def test_a_thousand_classes_need_no_hessian():
    """Theirs would have 65,000² entries: 34 GB."""
    rng = np.random.default_rng(0)
    centres, y = rng.normal(size=(1000, 64)), np.arange(1000)
    assert (
        CrowdSoftmax(10.0, tol=1e-2)
        .fit(centres + rng.normal(0, 0.3, centres.shape), y)
        .score(centres, y)
        > 0.99
    )


@pytest.mark.parametrize("coding", [[0, 1], [False, True], ["a", "b"], [10, -3]])
def test_the_coding_of_labels_does_not_matter(coding):
    x, y = blobs(classes=2)
    observed = simulate_ratings(y, accuracy=[0.9, 0.7, 0.6]).value.view(90, 3).numpy()
    plain, coded = (
        CrowdSoftmax(1.0).fit(x, observed),
        CrowdSoftmax(1.0).fit(x, np.array(coding)[observed]),
    )
    column = list(coded.classes_).index(coding[1])
    np.testing.assert_allclose(
        coded.belief_.probabilities[:, column], plain.belief_.probabilities[:, 1], atol=1e-9
    )
    assert [(label, type(label)) for label in coded.predict(x).tolist()] == [
        (coding[k], type(coding[k])) for k in plain.predict(x)
    ]


def test_anchors_settle_which_of_two_opposed_raters_is_right():
    x, y = blobs(classes=2)
    anchors = np.full(90, np.nan)
    anchors[[(y == 0).argmax(), (y == 1).argmax()]] = 0, 1
    np.testing.assert_array_equal(
        CrowdSoftmax().fit(x, np.c_[y, 1 - y], anchors=anchors).consensus_.label, y
    )


@pytest.mark.parametrize("model", [CrowdSoftmax(), KernelLogistic(), KernelLogistic("polynomial")])
def test_constant_features_forecast_the_class_shares(model):
    y = np.arange(20) % 4 == 0
    probabilities = (
        clone(model)
        .fit(np.full((20, 30), 0.1, np.float32), y, groups=np.zeros(20))
        .predict_proba(np.ones((1, 30)))
    )
    np.testing.assert_allclose(probabilities, [[0.75, 0.25]], atol=1e-3)


@pytest.mark.parametrize("pairwise", [False, True])
def test_tensors_follow_the_input_device(pairwise, meta_default):
    x, y = blobs(30)
    x, fold, anchors = (
        torch.tensor(x),
        torch.arange(30) % 2,
        torch.tensor(np.where(np.arange(30) < 3, y, np.nan)),
    )
    ratings = Ratings.coerce(y)
    problem = SoftmaxProblem(
        ratings=ratings, anchors=anchors, raters="shrunk", pairwise=pairwise, tol=1e-3, max_iter=3
    )
    with meta_default:
        design = Basis.of_kernel(Kernel("rbf", x, x.new_tensor([0.1, 0.2]))).design(x)
        assert climb_penalties(problem, design, fold, range(2))[1].isfinite().all()
        assert (
            hold_out(problem, Basis.of_features(x).design(x), 1.0, fold, ratings)[1]
            .isfinite()
            .all()
        )


def test_bad_settings_are_refused():
    x, y = blobs(202)
    for model, labels, message in [
        (CrowdSoftmax(0), y, "penalty is 0"),
        (CrowdSoftmax(raters="wise"), y, "raters is 'wise'"),
        (CrowdSoftmax(), 0 * y, "only one class, 0"),
        (CrowdSoftmax(), x[:, 0], "continuous"),
        (KernelLogistic("sigmoid"), y, "linear, polynomial, rbf"),
        (KernelLogistic(gamma=[]), y, "gamma is"),
        (KernelLogistic("linear", gamma=1.0), y, "no width"),
        (KernelLogistic(multiclass="ovr"), y, "multinomial, pairwise"),
        (KernelLogistic(multiclass="pairwise"), np.arange(202) // 2, "at most 100"),
    ]:
        with pytest.raises(InputError, match=message):
            model.fit(x, labels)
