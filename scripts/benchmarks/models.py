"""The estimators on features, beside scikit-activeml, scikit-learn and plain GPyTorch."""

from functools import partial

import numpy as np
import torch
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale

from benchmarks.harness import Measurement, timed
from torchcrowd import (
    CrowdDiscriminant,
    CrowdGP,
    CrowdSoftmax,
    KernelLogistic,
    MultiTaskGP,
    simulate_ratings,
)

NEW = 1000  # items held back to compare the answers on
LIMIT_SECONDS = 120


def classes(items, features, count, clusters=1):
    """Training features and labels, then new ones."""
    shape = {
        "n_informative": features // 2,
        "n_redundant": features // 4,
        "n_clusters_per_class": clusters,
    }
    x, y = make_classification(
        items + NEW, features, n_classes=count, class_sep=1.5, random_state=0, **shape
    )
    x = scale(x)
    return x[NEW:], y[NEW:], x[:NEW], y[:NEW]


def grades(items, features, raters=4, per_item=4):
    """Training features and ratings, then new features and their truth."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(items + NEW, 5))
    x = scale(latent @ rng.normal(size=(5, features)) + rng.normal(size=(items + NEW, features)))
    truth = np.sin(latent[:, 0]) + latent[:, 1] * latent[:, 2] / 3 + rng.normal(0, 0.3, items + NEW)
    ratings = simulate_ratings(truth[NEW:], noise=rng.uniform(0.2, 1.0, raters), per_item=per_item)
    return x[NEW:], ratings, x[:NEW], truth[:NEW]


def race(name, ours, theirs, peer_name, data, *, quick):
    """Fit two classifiers to the same data. Ours must be about as good on new items."""
    x, y, new_x, new_y = data
    repeats = {"repeats": 5} if quick else {"repeats": 1, "warm": False}
    their_seconds, _ = timed(lambda: theirs.fit(x, y), **repeats)
    our_seconds, _ = timed(lambda: ours.fit(x, y), **repeats)
    losses = [
        log_loss(new_y, model.predict_proba(new_x), labels=model.classes_)
        for model in (ours, theirs)
    ]
    assert losses[0] <= 1.03 * losses[1] + 0.01, (
        f"{name}: log loss {losses[0]:.3f} against {losses[1]:.3f}"
    )
    return Measurement(name, our_seconds, their_seconds, peer_name)


def em_softmax(device):
    from skactiveml.classifier.multiannotator import AnnotatorLogisticRegression

    for items, features, count, raters in (150, 8, 3, 3), (700, 120, 10, 40):
        x, y, new_x, new_y = classes(items, features, count)
        ratings = simulate_ratings(y, accuracy=np.linspace(0.9, 0.5, raters), per_item=3)
        wide = np.full((items, raters), np.nan)
        wide[ratings.item, ratings.annotator] = ratings.value
        ours = CrowdSoftmax(30.0, device=str(device))
        peer = AnnotatorLogisticRegression(n_annotators=raters, weights_prior=30)
        their_seconds, _ = timed(partial(peer.fit, x, wide), 1, warm=False)
        our_seconds, _ = timed(partial(ours.fit, x, wide))
        assert ours.score(new_x, new_y) >= (peer.predict(new_x) == new_y).mean() - 0.02, (
            "EM-softmax is less accurate"
        )
        name = f"CrowdSoftmax, {items} x {features}, {count} classes, {raters} raters"
        yield Measurement(name, our_seconds, their_seconds, "scikit-activeml")


def plain_softmax(device):
    for items, features, count in (300, 20, 3), (20_000, 200, 10), (2000, 64, 300):
        name = f"CrowdSoftmax, plain labels, {items:,} x {features}, {count:,} classes"
        models = CrowdSoftmax(1.0, device=str(device)), LogisticRegression(max_iter=1000)
        yield race(
            name, *models, "LogisticRegression", classes(items, features, count), quick=items < 1000
        )
    penalties = np.geomspace(0.1, 1000, 9)
    ours = CrowdSoftmax(list(penalties), device=str(device))
    peer = LogisticRegressionCV(Cs=1 / penalties, max_iter=1000, scoring="neg_log_loss")
    name = "CrowdSoftmax, 9 penalties x 5 folds, 1,500 x 500, 8 classes"
    yield race(name, ours, peer, "LogisticRegressionCV", classes(1500, 500, 8), quick=False)


def klr_grid(device):
    gammas, penalties = [0.003, 0.01, 0.03, 0.1], [1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5]
    grid = {
        "nystroem__gamma": gammas,
        "logisticregression__C": [1 / penalty for penalty in penalties],
    }
    exact = make_pipeline(Nystroem(n_components=450), LogisticRegression(max_iter=1000))
    ours = KernelLogistic(gamma=gammas, penalty=penalties, device=str(device))
    peer, data = GridSearchCV(exact, grid, scoring="neg_log_loss"), classes(450, 48, 3, clusters=3)
    return [
        race(
            "KernelLogistic, 24 settings x 5 folds, 450 items",
            ours,
            peer,
            "GridSearchCV",
            data,
            quick=False,
        )
    ]


def klr_single(device):
    for items, centres in (450, 450), (30_000, 500):
        ours = KernelLogistic(gamma=0.02, penalty=0.01, max_centres=centres, device=str(device))
        nystrom = Nystroem(gamma=0.02, n_components=centres, random_state=0)
        peer = make_pipeline(nystrom, LogisticRegression(C=100, max_iter=1000))
        name, data = (
            f"KernelLogistic, {items:,} items, {centres} centres",
            classes(items, 20, 3, clusters=3),
        )
        yield race(name, ours, peer, "Nystroem and LogisticRegression", data, quick=items < 1000)


def gp_against_means(device):
    """The peer sees only each item's plain mean, and so has much less to learn."""
    for items, raters in (290, 4), (1500, 100):
        x, ratings, new_x, truth = grades(items, 64, raters)
        ours, repeats = (
            CrowdGP(device=str(device)),
            {"repeats": 5 if items < 1000 else 1, "warm": items < 1000},
        )
        peer = GaussianProcessRegressor(
            ConstantKernel() * RBF(8.0) + WhiteKernel(0.3), normalize_y=True
        )
        their_seconds, _ = timed(partial(peer.fit, x, ratings.mean().numpy()), **repeats)
        our_seconds, _ = timed(partial(ours.fit, x, ratings), **repeats)
        assert ours.score(new_x, truth) >= peer.score(new_x, truth) - 0.01, (
            "the GP is less accurate"
        )
        name = f"CrowdGP, {items:,} items, {raters} raters"
        yield Measurement(name, our_seconds, their_seconds, "GaussianProcessRegressor on the means")


def gp_gradient(device):
    """One gradient of the same evidence: pooled, and in GPyTorch with a row per rating."""
    import gpytorch

    x, ratings, _, _ = grades(290, 64, 7, 7)
    model = CrowdGP(residual=False, bias=False, max_iter=1, device=str(device)).fit(x, ratings)
    prior, raters, x, ratings = (
        model.prior_,
        model.raters_,
        torch.tensor(x, device=device),
        ratings.to(device),
    )

    def pooled():
        return prior.log_evidence(prior.similarity(x, x), model.likelihood_.pool(ratings))

    def row_per_rating():
        covariance = (prior.kernel(x[ratings.item]) * prior.signal()[0, 0]).add_diagonal(
            raters.variance[ratings.annotator]
        )
        normal = gpytorch.distributions.MultivariateNormal(
            prior.mean.expand(len(ratings.item)), covariance
        )
        with gpytorch.settings.fast_computations(False, False, False):
            return normal.log_prob(ratings.value)

    def gradient(evidence):
        return torch.autograd.grad(evidence(), [raters.log_excess, prior.kernel.raw_lengthscale])

    (ours, found), (theirs, wanted) = (
        timed(partial(gradient, evidence)) for evidence in (pooled, row_per_rating)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    return [
        Measurement(
            "CrowdGP gradient, 290 items x 7 ratings", ours, theirs, "GPyTorch, a row per rating"
        )
    ]


def large_defaults(device):
    x, ratings, new_x, truth = grades(50_000, 20, 500, 3)
    seconds, model = timed(lambda: CrowdGP(device=str(device)).fit(x, ratings), 1, warm=False)
    assert model.score(new_x, truth) > 0.6, "the GP has not learnt"
    yield Measurement(
        "CrowdGP, defaults, 50,000 items, 500 raters", seconds, LIMIT_SECONDS, "limit"
    )
    x, y, new_x, new_y = classes(100_000, 20, 3, clusters=3)
    seconds, model = timed(lambda: KernelLogistic(device=str(device)).fit(x, y), 1, warm=False)
    assert model.score(new_x, new_y) > 0.9, "KLR has not learnt"
    yield Measurement("KernelLogistic, defaults, 100,000 items", seconds, LIMIT_SECONDS, "limit")


def classifier_check(name, model, items, raters):
    """The search, the fit and the held-out refits."""

    def check(device):
        x, y, _, _ = classes(items, 48, 4, clusters=2)
        y = simulate_ratings(y, accuracy=np.linspace(0.9, 0.5, raters)) if raters else y
        fitted = clone(model).set_params(device=str(device)).fit(x, y)
        return np.r_[
            fitted.out_of_fold(x, y, np.arange(items) % 5).probabilities, fitted.predict_proba(x)
        ]

    check.__name__ = name
    return check


def gp_check(name, **settings):
    def check(device):
        x, ratings, _, _ = grades(400, 20)
        traits = {"first": ratings, "second": ratings.mean().numpy() + x[:, 0]}
        model = MultiTaskGP(**settings, device=str(device)).fit(x, traits)
        found = model.out_of_fold(x, traits, np.arange(400) % 5), model.forecast(x), model.belief_
        return np.column_stack(
            [part for each in found for part in (each["first"].expected, each["first"].sd)]
        )

    check.__name__ = name
    return check


def discriminant(device):
    rng = np.random.default_rng(0)
    y = np.arange(5000) % 10
    x = rng.normal(size=(5000, 1000)) + 0.1 * rng.normal(size=(10, 1000))[y]
    return CrowdDiscriminant(device=str(device)).fit(x, y).predict_proba(x)


def discriminant_fit(device):
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    for items, features in (300, 40), (5000, 1000):
        lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1)
        peer = CalibratedClassifierCV(lda, method="temperature", ensemble=False)
        ours, name = (
            CrowdDiscriminant(device=str(device)),
            f"CrowdDiscriminant, {items} x {features}",
        )
        yield race(
            name, ours, peer, "scikit-learn", classes(items, features, 8), quick=items < 1000
        )


CASES = [
    discriminant_fit,
    em_softmax,
    plain_softmax,
    klr_grid,
    klr_single,
    gp_against_means,
    gp_gradient,
    large_defaults,
]
DEVICE_CHECKS = [
    discriminant,
    classifier_check(
        "batched_em", CrowdSoftmax([1.0, 10.0, 100.0], class_weight="balanced"), 4000, raters=5
    ),
    classifier_check("batched_klr", KernelLogistic(), 1200, raters=0),
    classifier_check(
        "pairwise_nystrom",
        KernelLogistic("polynomial", multiclass="pairwise", max_centres=200),
        600,
        3,
    ),
    gp_check("exact_gp"),
    gp_check("inducing_gp", kernel="matern", ard=True, input_noise=True, max_points=300),
]
