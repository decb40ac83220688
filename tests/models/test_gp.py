import copy
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from scipy import linalg
from scipy.spatial.distance import cdist
from sklearn.base import clone

from torchcrowd import CrowdGP, InputError, MultiTaskGP, Ratings, simulate_ratings
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.models.gp.fit import fit_gp
from torchcrowd.models.gp.likelihood import (
    CrowdMarginalLogLikelihood,
    Observations,
    RaterLikelihood,
)
from torchcrowd.models.gp.model import PriorGP
from torchcrowd.models.gp.posterior import PosteriorGP
from torchcrowd.raters.dependence import discount_retests
from torchcrowd.raters.gaussian import GaussianRaters


def curve(items, seed=0, residual=0.2):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (items, 2))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] / 2 + rng.normal(0, residual, items)


def related_traits(items=30):
    x, truth = curve(items)
    rate = {"noise": [0.2, 0.5], "missing": 0.4}
    return x, {
        "G": simulate_ratings(truth, **rate),
        "B": simulate_ratings(5 - 10 * truth, **rate, seed=1),
    }


class DenseGaussian:
    """The textbook GP over a row per rating, in NumPy, with a fitted model's hyperparameters."""

    def __init__(self, prior, raters, x, sheets, kernel="rbf"):
        def array(values):
            return values.detach().cpu().numpy()

        self.x, self.kernel, self.length = x, kernel, array(prior.kernel.lengthscale)
        self.mean, self.signal = array(prior.mean), array(prior.signal())
        self.residual = 0 * self.signal if prior.residual is None else array(prior.residual())
        self.item = np.concatenate([sheet.item for sheet in sheets])
        self.trait = np.repeat(range(len(sheets)), [len(sheet.item) for sheet in sheets])
        pairs = list(zip(raters, sheets, strict=True))
        noise = np.concatenate(
            [array(rater.variance)[sheet.annotator] / sheet.count.numpy() for rater, sheet in pairs]
        )
        answers = np.concatenate(
            [sheet.numbers.numpy() - array(rater.bias)[sheet.annotator] for rater, sheet in pairs]
        )
        self.slope = np.concatenate([array(rater.slope)[sheet.annotator] for rater, sheet in pairs])
        centre = np.array([rater.centre.item() for rater in raters])[self.trait]
        self.answers = answers - centre - self.slope * (self.mean[self.trait] - centre)
        shared = self.slope[:, None] * self.against_ratings(x[self.item], self.trait, self.item)
        covariance = shared + np.diag(noise)
        self.root = linalg.cho_factor(covariance)

    def against_ratings(self, x, trait, item):
        r = cdist(x / self.length, self.x[self.item] / self.length)
        k = (
            np.exp(-(r**2) / 2)
            if self.kernel == "rbf"
            else (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r)
        )
        same = item[:, None] == self.item
        return self.slope * (
            k * self.signal[trait][:, self.trait] + same * self.residual[trait][:, self.trait]
        )

    def evidence(self):
        fit = self.answers @ linalg.cho_solve(self.root, self.answers)
        return (
            -(fit + len(self.answers) * np.log(2 * np.pi)) / 2
            - np.log(self.root[0].diagonal()).sum()
        )

    def check(self, prediction, x, trait=0, trained=False, atol=1e-5):
        cross = self.against_ratings(
            x, np.full(len(x), trait), np.arange(len(x)) if trained else np.full(len(x), -1)
        )
        gain = linalg.cho_solve(self.root, cross.T).T
        variance = (self.signal + self.residual)[trait, trait] - (gain * cross).sum(1)
        np.testing.assert_allclose(
            prediction.expected, self.mean[trait] + gain @ self.answers, atol=atol
        )
        np.testing.assert_allclose(prediction.sd, np.sqrt(variance), atol=atol)


def evidence(prior, raters, x, sheets):
    x = prior.mean.new_tensor(x)
    observed = Observations([sheet.to(x.device) for sheet in sheets], [None] * len(sheets))
    return prior.log_evidence(prior.similarity(x, x), RaterLikelihood(raters).pool(observed))


def test_the_two_item_example_worked_by_hand():
    ratings = Ratings.coerce([[1.0, 2.0], [3.0, np.nan]], scale="continuous")
    x, raters = torch.tensor([[0.0], [1.0]]).double(), GaussianRaters(2)
    raters.log_excess.data = (torch.tensor([0.5, 2.0]).double() - raters.floor).log()
    prior = PriorGP(residual=False)
    pooled = RaterLikelihood([raters]).pool(ratings)
    assert -prior.log_evidence(prior.similarity(x, x), pooled).item() == pytest.approx(
        6.689708, abs=1e-6
    )
    with torch.no_grad():
        means = PosteriorGP(prior, x).condition(x, pooled).predict(x).mean
    np.testing.assert_allclose(means[:, 0], [1.204524, 1.997713], atol=1e-6)


@pytest.mark.parametrize(
    "settings", [{}, {"kernel": "matern", "ard": True}, {"bias": False, "residual": False}]
)
def test_evidence_and_predictions_equal_the_dense_gaussian(settings, device):
    x, truth = curve(40)
    ratings = simulate_ratings(
        truth, noise=[0.2, 0.4, 0.8], bias=[0.3, 0, -0.3], missing=0.5, retest=0.3
    )
    model = CrowdGP(**settings, device=str(device)).fit(x, ratings)
    dense = DenseGaussian(model.prior_, [model.raters_], x, [ratings], model.kernel)
    assert (ratings.totals() == 0).any()
    assert evidence(model.prior_, [model.raters_], x, [ratings]).item() == pytest.approx(
        dense.evidence(), abs=1e-5
    )
    dense = DenseGaussian(
        model.prior_, [model.raters_], x, [discount_retests(ratings)], model.kernel
    )
    dense.check(model.forecast(x[:9] + 0.3), x[:9] + 0.3)
    dense.check(model.belief_, x, trained=True)
    assert (model.annotators_.bias == 0).all() == (not model.bias)
    assert (model.annotators_.slope == 1).all() == (not model.bias)


def test_a_lone_raters_error_is_blank_but_forecasts_have_one():
    x, truth = curve(40)
    ratings = simulate_ratings(truth, noise=[0.3], missing=0.2, retest=0.3)
    model = CrowdGP().fit(x, ratings)
    is_rated = ratings.totals().numpy() > 0
    np.testing.assert_array_equal(np.isnan(model.belief_.sd), is_rated)
    np.testing.assert_allclose(model.belief_.expected[is_rated], ratings.mean()[is_rated])
    assert model.annotators_.drop(columns="annotator").isna().all(axis=None)
    assert (model.forecast(x).sd > 0.1).all()


def test_several_traits_equal_the_dense_gaussian(device):
    x, sheets = related_traits()
    model = MultiTaskGP(device=str(device)).fit(x, sheets)
    fitted = model.prior_, list(model.raters_.values()), x, list(sheets.values())
    dense = DenseGaussian(*fitted)
    assert evidence(*fitted).item() == pytest.approx(dense.evidence(), abs=1e-5)
    loaded = MultiTaskGP().load_state(model.export_state())
    for column, name in enumerate(sheets):
        dense.check(loaded.forecast(x + 0.3)[name], x + 0.3, column)
        dense.check(model.belief_[name], x, column, trained=True)
    assert model.correlation_.loc["G", "B"] < -0.9


@pytest.mark.parametrize(
    "fold", [np.arange(30), np.arange(30) % 4, np.arange(30) // 27], ids=["loo", "four", "uneven"]
)
def test_out_of_fold_equals_conditioning_without_the_fold(fold):
    x, sheets = related_traits()
    model = MultiTaskGP().fit(x, sheets)
    held_out = model.out_of_fold(x, sheets, fold)
    for left in np.unique(fold):
        rest = [sheet[fold != left] for sheet in sheets.values()]
        dense = DenseGaussian(model.prior_, list(model.raters_.values()), x[fold != left], rest)
        for column, name in enumerate(sheets):
            dense.check(held_out[name][fold == left], x[fold == left], column)


def test_out_of_fold_through_inducing_points_equals_conditioning_without_the_fold():
    x, truth = curve(120)
    ratings, fold = simulate_ratings(truth, noise=[0.2, 0.5]), np.arange(120) % 3
    model = CrowdGP(max_points=20).fit(x, ratings)
    posterior = PosteriorGP(model.prior_, model.predictor_.points)
    posterior.condition(torch.tensor(x[fold > 0]), model.likelihood_.pool(ratings[fold > 0]))
    with torch.no_grad():
        alone = posterior.predict(torch.tensor(x[fold == 0]))
    held_out = model.out_of_fold(x, ratings, fold)[fold == 0]
    np.testing.assert_allclose(
        [held_out.expected, held_out.sd**2], torch.cat(alone, 1).T, atol=1e-8
    )


def test_the_gradient_of_the_evidence_is_gpytorchs():
    x, sheets = related_traits(12)
    model = MultiTaskGP(ard=True, max_iter=2).fit(x, sheets)
    prior, likelihood, x, traits = (
        model.prior_,
        model.likelihood_,
        torch.tensor(x),
        list(sheets.values()),
    )
    numbers = torch.cat([ratings.numbers for ratings in traits])
    theirs = 24 * gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, prior)(
        prior(x), numbers, traits
    )
    ours = prior.log_evidence(prior.similarity(x, x), likelihood.pool(traits))
    pooled = 24 * CrowdMarginalLogLikelihood(likelihood, prior)(prior(x), traits)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(pooled, theirs + prior.log_prior() + likelihood.log_prior())
    parameters = [*prior.parameters(), model.raters_["G"].bias, model.raters_["B"].log_excess]
    torch.testing.assert_close(
        torch.autograd.grad(ours, parameters), torch.autograd.grad(theirs, parameters)
    )


@pytest.mark.parametrize("stock", [False, True], ids=["pooled", "gpytorch's"])
def test_autograd_on_a_marginal_likelihood_reaches_the_estimators_optimum(stock):
    x, truth = curve(50)
    ratings = simulate_ratings(
        truth, noise=[0.2, 0.4, 0.8], bias=[0.3, 0, -0.3], missing=0.2, retest=0.2 * (not stock)
    )
    estimator = CrowdGP(device="cpu").fit(x, ratings)
    x = torch.tensor(x[ratings.totals() > 0])
    ratings = ratings[ratings.totals() > 0]
    likelihood = RaterLikelihood.for_ratings(ratings)
    model = PriorGP(kernels.RBFKernel()).start_from(x, likelihood.estimate(ratings))
    mll = (gpytorch.mlls.ExactMarginalLogLikelihood if stock else CrowdMarginalLogLikelihood)(
        likelihood, model
    )
    optimizer = torch.optim.LBFGS(mll.parameters(), max_iter=60, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        if stock:
            value = -mll(model(x), ratings.numbers, ratings) - (
                model.log_prior() + likelihood.log_prior()
            ) / len(x)
        else:
            value = -mll(model(x), ratings)
        value.backward()
        return value

    optimizer.step(loss)
    optimum = CrowdMarginalLogLikelihood(estimator.likelihood_, estimator.prior_)(
        estimator.prior_(x), ratings
    )
    assert -loss().item() == pytest.approx(optimum.item(), abs=1e-4)
    belief = PosteriorGP(model, x).condition(x, likelihood.pool(ratings))(x + 0.2)
    np.testing.assert_allclose(
        [belief.mean.detach(), belief.stddev.detach()], estimator.predict(x + 0.2, True), atol=5e-3
    )


def test_the_likelihood_given_truths_averages_to_its_expected_log_prob():
    x, sheets = related_traits(6)
    traits = list(sheets.values())
    model = MultiTaskGP(max_iter=2, device="cpu").fit(x, sheets)
    numbers = torch.cat([ratings.numbers for ratings in traits])
    torch.manual_seed(0)
    belief = model.predictor_(torch.tensor(x))
    sampled = (
        model.likelihood_(belief.sample(torch.Size([20_000])), traits).log_prob(numbers).mean(0)
    )
    torch.testing.assert_close(
        sampled, model.likelihood_.expected_log_prob(numbers, belief, traits), atol=0.02, rtol=0.03
    )


def test_the_marginal_likelihood_is_exact_above_800_items():
    x, truth = curve(810)
    x, ratings = torch.tensor(x), simulate_ratings(truth, noise=[0.1, 1.0])
    likelihood = RaterLikelihood.for_ratings(ratings)
    model = PriorGP().start_from(x, likelihood.estimate(ratings))
    exact = (
        model.log_evidence(model.similarity(x, x), likelihood.pool(ratings))
        + model.log_prior()
        + likelihood.log_prior()
    )
    torch.testing.assert_close(
        810 * CrowdMarginalLogLikelihood(likelihood, model)(model(x), ratings), exact
    )


def test_the_predictor_is_the_joint_posterior_and_passes_gradients(device):
    x, sheets = related_traits()
    model = MultiTaskGP(device=str(device)).fit(x, sheets)
    dense = DenseGaussian(model.prior_, list(model.raters_.values()), x, list(sheets.values()))
    new = x[:4] + 0.3
    rows, trait = new.repeat(2, 0), np.tile([0, 1], 4)
    cross = dense.against_ratings(rows, trait, np.full(8, -1))
    prior = np.kron(np.exp(-(cdist(new / dense.length, new / dense.length) ** 2) / 2), dense.signal)
    covariance = (
        prior + np.kron(np.eye(4), dense.residual) - cross @ linalg.cho_solve(dense.root, cross.T)
    )
    for fitted in (model, MultiTaskGP(device=str(device)).load_state(model.export_state())):
        assert isinstance(fitted.predictor_, gpytorch.models.GP)
        belief = fitted.predictor_(torch.tensor(new, device=device))
        np.testing.assert_allclose(
            belief.mean.detach().cpu(), pd.DataFrame(model.predict(new)), atol=1e-8
        )
        np.testing.assert_allclose(belief.covariance_matrix.detach().cpu(), covariance, atol=1e-5)


@pytest.mark.parametrize("kernel", ["rbf", "matern"])
def test_the_predictors_gradients_are_right(kernel):
    x, truth = curve(20)
    predictor = CrowdGP(kernel=kernel, device="cpu").fit(x, truth).predictor_
    inputs = torch.tensor(x[:3] + 0.1, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: (predictor(x).mean, predictor(x).covariance_matrix), inputs, atol=1e-4
    )


def test_a_trained_predictor_changes_the_estimators_predictions():
    x, truth = curve(20)
    model = CrowdGP(device="cpu").fit(x, truth)
    model.predictor_(torch.tensor(x)).mean.square().sum().backward()
    with torch.no_grad():
        model.prior_.kernel.raw_lengthscale -= 0.1 * model.prior_.kernel.raw_lengthscale.grad.sign()
    np.testing.assert_allclose(
        model.predict(x), model.predictor_(torch.tensor(x)).mean.detach(), atol=1e-9
    )


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.ScaleKernel(kernels.RQKernel(ard_num_dims=2)),
        kernels.PeriodicKernel(active_dims=[0]) * kernels.RBFKernel()
        + kernels.LinearKernel(active_dims=[1]),
        kernels.MaternKernel(1.5, lengthscale_prior=gpytorch.priors.GammaPrior(3, 2)),
        kernels.PolynomialKernel(5),
        kernels.RFFKernel(50),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_any_gpytorch_kernel_is_fitted_on_a_copy_and_stored(kernel, tmp_path):
    torch.manual_seed(0)
    (x, truth), (new_x, new_truth) = curve(80), curve(50, 1)
    before = copy.deepcopy(kernel.state_dict())
    unfitted = CrowdGP(kernel=kernel, device="cpu")
    clone(unfitted)
    model = unfitted.fit(x, simulate_ratings(truth, noise=[0.2, 0.4]))
    torch.testing.assert_close(kernel.state_dict(), before, rtol=0, atol=0)
    assert model.score(new_x, new_truth) > 0.75
    mean, sd = model.predict(new_x, return_std=True)
    np.testing.assert_allclose(model.predictor_(torch.tensor(new_x)).stddev.detach(), sd, atol=1e-6)
    save_bundle(model.export_state(), tmp_path / "gp.safetensors")
    state = load_bundle(tmp_path / "gp.safetensors")
    for loaded in (clone(model).load_state(state), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(loaded.predict(new_x), mean, atol=1e-8)
    for other in (
        "rbf",
        kernels.MaternKernel(0.5, lengthscale_prior=gpytorch.priors.GammaPrior(3, 2)),
    ):
        with pytest.raises(InputError, match="another kernel"):
            CrowdGP(kernel=other).load_state(state)


def test_a_kernel_instance_starts_at_the_scale_of_the_features(device):
    x, truth = curve(60)
    named, instance = (
        CrowdGP(kernel=k, device=str(device)).fit(1e3 * x, truth)
        for k in ("rbf", kernels.RBFKernel())
    )
    np.testing.assert_allclose(instance.predict(900 * x), named.predict(900 * x), atol=5e-3)


def test_a_linear_kernel_is_bayesian_linear_regression():
    x, truth = curve(40)
    model = CrowdGP(kernel=kernels.LinearKernel(), device="cpu").fit(100 * x, truth)
    prior, x = model.prior_.requires_grad_(False), 100 * x
    slope_variance, noise = (
        (prior.signal() * prior.kernel.variance / prior.kernel_unit).item(),
        prior.residual().item(),
    )
    covariance = np.linalg.inv(x.T @ x / noise + np.eye(2) / slope_variance)
    mean = prior.mean.item() + 3 * x @ covariance @ x.T @ (truth - prior.mean.item()) / noise
    sd = np.sqrt(9 * (x @ covariance * x).sum(1) + noise)
    np.testing.assert_allclose(model.predict(3 * x, return_std=True), [mean, sd], atol=1e-4)


@pytest.mark.parametrize("items", [800, 801, 900])
def test_it_is_exact_and_repeatable_past_the_size_where_gpytorch_approximates(items):
    x, truth = curve(items, residual=0)
    ratings = simulate_ratings(truth, noise=[0.01, 1.0])
    model = CrowdGP(residual=False, max_iter=30 if items == 900 else 1).fit(x, ratings)
    DenseGaussian(model.prior_, [model.raters_], x, [ratings]).check(
        model.forecast(x[:9] + 0.1), x[:9] + 0.1
    )
    if items == 900:
        np.testing.assert_allclose(model.annotators_.noise, [0.01, 1], rtol=0.15)
    else:
        np.testing.assert_array_equal(copy.copy(model).fit(x, ratings).predict(x), model.predict(x))


@pytest.mark.parametrize("residual", [True, False])
def test_identical_rows_and_raters_who_agree_exactly(residual):
    same = np.ones((20, 3), np.float32)
    grades = np.repeat(np.arange(20)[:, None] % 4, 3, axis=1)
    mean, sd = CrowdGP(residual=residual).fit(same, grades).predict(same, return_std=True)
    assert abs(mean - 1.5).max() < 0.1 and np.isfinite(sd).all()
    np.testing.assert_allclose(
        CrowdGP(residual=residual).fit(same, np.full((20, 3), 2.0)).predict(same), 2
    )
    x, truth = curve(20)
    agreed = CrowdGP(residual=residual).fit(x, np.c_[truth, truth])
    np.testing.assert_allclose(agreed.belief_.expected, truth, atol=1e-2)


def test_five_items_then_four_and_five_predictions():
    x, truth = curve(5)
    model = CrowdGP().fit(x, np.c_[truth, truth + 0.1 * x[:, 0]])
    np.testing.assert_allclose(
        model.predict(x[:4], True), np.array(model.predict(x, True))[:, :4], atol=1e-9
    )


@pytest.mark.parametrize(("items", "max_points"), [(400, 1500), (3000, 150)])
def test_raters_are_recovered_and_the_sd_is_calibrated(items, max_points):
    (x, truth), (new_x, new_truth) = curve(items, residual=0.3), curve(1000, 1, residual=0.3)
    noise, bias = [0.2, 0.3, 0.6, 1.0], [0.4, -0.4, 0.2, -0.2]
    model = CrowdGP(max_points=max_points).fit(
        x, simulate_ratings(truth, noise=noise, bias=bias, per_item=3, seed=2)
    )
    np.testing.assert_allclose(model.annotators_.noise, noise, rtol=0.2)
    np.testing.assert_allclose(model.annotators_.bias, bias, atol=0.1)
    for belief, actual in ((model.belief_, truth), (model.forecast(new_x), new_truth)):
        assert 0.9 < (abs(belief.expected - actual) < 1.96 * belief.sd).mean() < 0.99
    assert (model.predict(new_x) - new_truth).std() < 0.34
    assert ["inducing points" in note for note in model.notes_] == [True] * (items > max_points)


def test_noise_that_grows_with_severity_is_found_and_used():
    x, truth = curve(400)
    noise = 0.4 * np.exp(np.outer(truth / truth.std(), [0.8, -0.8, 0]))
    answers = truth[:, None] + np.random.default_rng(3).normal(0, noise)
    steady, varying = (CrowdGP(input_noise=option).fit(x, answers) for option in (False, True))
    np.testing.assert_allclose(np.log(varying.annotators_.noise_growth), [0.8, -0.8, 0], atol=0.25)
    assert (varying.belief_.expected - truth).std() < 0.9 * (steady.belief_.expected - truth).std()


def test_ard_ignores_features_that_carry_nothing():
    x, truth = curve(150)
    lengths = CrowdGP(ard=True).fit(np.c_[x, curve(150, 1)[0]], truth).prior_.kernel.lengthscale[0]
    assert lengths[2:].min() > 5 * lengths[0]


def test_units_do_not_matter():
    x, truth = curve(60)
    answers = truth[:, None] + np.random.default_rng(1).normal(0, [0.2, 0.6], (60, 2))
    plain, rescaled = CrowdGP().fit(x, answers), CrowdGP().fit(1e-3 * x + 5, 1e4 * answers - 7)
    np.testing.assert_allclose(
        (rescaled.predict(1e-3 * x + 5) + 7) / 1e4, plain.predict(x), atol=1e-4
    )


def test_plain_labels_are_their_own_consensus():
    x, truth = curve(60)
    model = CrowdGP().fit(x, pd.Series(truth))
    np.testing.assert_allclose(model.consensus_.expected, truth, atol=1e-3)
    assert model.score(*curve(200, 1)) > 0.85


def test_a_seldom_rated_trait_borrows_from_a_related_one():
    (x, truth), (new_x, new_truth) = curve(100, residual=0.1), curve(200, 1, residual=0)
    scarce = np.where(np.arange(100) < 8, 2 * truth + curve(100, 2)[0][:, 0] / 10, np.nan)
    together, alone = MultiTaskGP().fit(x, {"G": truth, "B": scarce}), CrowdGP().fit(x, scarce)
    assert (together.predict(new_x)["B"] - 2 * new_truth).std() < (
        alone.predict(new_x) - 2 * new_truth
    ).std() / 2
    assert together.consensus_["B"].expected.notna().sum() == 100


def test_tensors_follow_the_input_device(meta_default):
    x, sheets = related_traits()
    x, prior = torch.tensor(x), PriorGP("matern", traits=2, ard_num_dims=2)
    observed = Observations.of(list(sheets.values()))
    likelihood = RaterLikelihood.for_ratings(observed, covariates=3)
    inducing, fold = torch.arange(20), torch.arange(30) % 2
    with meta_default, torch.no_grad():
        posterior, inputs = fit_gp(
            prior,
            likelihood,
            x,
            observed,
            inducing,
            searched=inducing,
            input_noise=True,
            max_iter=2,
        )
        pooled = likelihood.pool(observed, inputs.covariates(x))
        results = (
            posterior.predict(x),
            posterior.consensus(x, pooled),
            posterior.held_out(x, pooled, fold),
        )
    assert all(result.mean.isfinite().all() and (result.variance > 0).all() for result in results)


def test_what_it_cannot_model_is_refused():
    x, truth = curve(12)
    with pytest.raises(AttributeError) as absent:
        CrowdGP().fit(x, truth).predict_proba(x)
    assert 'scale="ordinal"' in str(absent.value.__cause__)
    for work, message in [
        (lambda: CrowdGP().fit(x, Ratings.coerce(["cat", "dog", "owl"] * 4)), "ordered grades"),
        (lambda: CrowdGP(kernel="cosine").fit(x, truth), "rbf, matern"),
        (lambda: CrowdGP(kernel=kernels.RBFKernel).fit(x, truth), "kernel instance"),
        (lambda: CrowdGP(kernel=kernels.RBFKernel(), ard=True).fit(x, truth), "ard_num_dims"),
        (
            lambda: CrowdGP(kernel=kernels.RBFKernel(ard_num_dims=3)).fit(x, truth),
            "fails on 2 features",
        ),
        (
            lambda: CrowdGP(kernel=kernels.RBFKernel(batch_shape=torch.Size([2]))).fit(x, truth),
            "batch shape",
        ),
        (lambda: CrowdGP(kernel=kernels.CosineKernel()).fit(x, truth), "positive definite"),
        (lambda: CrowdGP(class_weight="balanced").fit(x, truth), "need classes"),
        (lambda: CrowdGP(input_noise=True).fit(x, truth), "plain labels"),
        (lambda: MultiTaskGP().fit(x, truth), "each trait"),
        (lambda: MultiTaskGP().fit(x, {"G": truth}, anchors={"R": truth}), "anchors for R"),
    ]:
        with pytest.raises(InputError, match=message):
            work()


@pytest.mark.parametrize("kernel", ["rbf", "matern"])
def test_features_that_far_outnumber_the_items_give_the_fit_of_their_distances(kernel):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 3))
    y = np.sin(x[:, 0]) + 0.1 * rng.normal(size=40)
    rotation = np.linalg.qr(rng.normal(size=(200, 3)))[0].T
    narrow, wide = (
        CrowdGP(kernel=kernel).fit(each[:30], y[:30]).predict(each[30:])
        for each in (x, x @ rotation)
    )
    np.testing.assert_allclose(wide, narrow, atol=1e-4)
