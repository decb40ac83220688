import copy

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import linalg
from scipy.spatial.distance import cdist

from torchcrowd import CrowdGP, InputError, MultiTaskGP, Ratings, simulate_ratings
from torchcrowd.models.gp.fit import Trait, fit_gp, pool_traits
from torchcrowd.models.gp.model import InducingBasis, Posterior, TruthPrior
from torchcrowd.raters.dependence import discount_retests
from torchcrowd.raters.gaussian import GaussianRaters


def curve(items, seed=0, residual=0.2):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (items, 2))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] / 2 + rng.normal(0, residual, items)


def related_traits(items=30):
    x, truth = curve(items)
    rate = {"noise": [0.2, 0.5], "missing": 0.4}
    return x, {"G": simulate_ratings(truth, **rate), "B": simulate_ratings(5 - 10 * truth, **rate, seed=1)}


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
        noise = np.concatenate([array(own.variance)[sheet.annotator] / sheet.count.numpy() for own, sheet in pairs])
        said = np.concatenate([sheet.numbers.numpy() - array(own.bias)[sheet.annotator] for own, sheet in pairs])
        self.said = said - self.mean[self.trait]
        covariance = self.against_ratings(x[self.item], self.trait, self.item) + np.diag(noise)
        self.root = linalg.cho_factor(covariance)

    def against_ratings(self, x, trait, item):
        r = cdist(x / self.length, self.x[self.item] / self.length)
        k = np.exp(-(r**2) / 2) if self.kernel == "rbf" else (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r)
        same = item[:, None] == self.item
        return k * self.signal[trait][:, self.trait] + same * self.residual[trait][:, self.trait]

    def evidence(self):
        fit = self.said @ linalg.cho_solve(self.root, self.said)
        return -(fit + len(self.said) * np.log(2 * np.pi)) / 2 - np.log(self.root[0].diagonal()).sum()

    def check(self, prediction, x, trait=0, trained=False, atol=1e-5):
        cross = self.against_ratings(x, np.full(len(x), trait), np.arange(len(x)) if trained else np.full(len(x), -1))
        gain = linalg.cho_solve(self.root, cross.T).T
        variance = (self.signal + self.residual)[trait, trait] - (gain * cross).sum(1)
        np.testing.assert_allclose(prediction.expected, self.mean[trait] + gain @ self.said, atol=atol)
        np.testing.assert_allclose(prediction.sd, np.sqrt(variance), atol=atol)


def evidence(prior, raters, x, sheets):
    x = prior.mean.new_tensor(x)
    traits = [Trait(sheet.to(x.device), own) for sheet, own in zip(sheets, raters, strict=True)]
    return prior.log_evidence(x, pool_traits(traits, x))


def test_the_two_item_example_worked_by_hand():
    ratings = Ratings.coerce([[1.0, 2.0], [3.0, np.nan]], scale="continuous")
    x, raters = torch.tensor([[0.0], [1.0]]).double(), GaussianRaters(2)
    raters.log_excess.data = (torch.tensor([0.5, 2.0]).double() - raters.floor).log()
    prior = TruthPrior(1, kernel="rbf", relevances=None, residual=False)
    pooled = pool_traits([Trait(ratings, raters)], x)
    assert -prior.log_evidence(x, pooled).item() == pytest.approx(6.689708, abs=1e-6)
    with torch.no_grad():
        means = Posterior.condition(InducingBasis(prior, x), x, prior.observe(pooled)).predict(x).mean
    np.testing.assert_allclose(means[:, 0], [1.204524, 1.997713], atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"kernel": "matern", "ard": True}, {"bias": False, "residual": False}])
def test_evidence_and_predictions_equal_the_dense_gaussian(settings, device):
    x, truth = curve(40)
    ratings = simulate_ratings(truth, noise=[0.2, 0.4, 0.8], bias=[0.3, 0, -0.3], missing=0.5, retest=0.3)
    model = CrowdGP(**settings, device=str(device)).fit(x, ratings)
    dense = DenseGaussian(model.prior_, [model.raters_], x, [ratings], model.kernel)
    assert (ratings.totals() == 0).any()
    assert evidence(model.prior_, [model.raters_], x, [ratings]).item() == pytest.approx(dense.evidence(), abs=1e-5)
    dense = DenseGaussian(model.prior_, [model.raters_], x, [discount_retests(ratings)], model.kernel)
    dense.check(model.forecast(x[:9] + 0.3), x[:9] + 0.3)
    dense.check(model.belief_, x, trained=True)
    assert (model.annotators_.bias == 0).all() == (not model.bias)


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


@pytest.mark.parametrize("fold", [np.arange(30), np.arange(30) % 4, np.arange(30) // 27], ids=["loo", "four", "uneven"])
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
    basis, rest = InducingBasis(model.prior_, model.export_state()["points"]), torch.tensor(x[fold > 0])
    with torch.no_grad():
        reading = model.prior_.observe(pool_traits([Trait(ratings[fold > 0], model.raters_)], rest))
        alone = Posterior.condition(basis, rest, reading).predict(torch.tensor(x[fold == 0]))
    held_out = model.out_of_fold(x, ratings, fold)[fold == 0]
    np.testing.assert_allclose([held_out.expected, held_out.sd**2], torch.cat(alone, 1).T, atol=1e-8)


def test_the_gradient_of_the_evidence_is_gpytorchs():
    x, sheets = related_traits(12)
    model = MultiTaskGP(ard=True, max_iter=2).fit(x, sheets)
    prior, x = model.prior_, torch.tensor(x)
    pooled = pool_traits([Trait(sheets[name], model.raters_[name]) for name in sheets], x)
    reading = prior.observe(pooled)
    covariance = torch.kron(prior.kernel(x).to_dense(), prior.signal()) + reading.variance.flatten().diag()
    covariance = covariance + torch.kron(torch.eye(12), prior.unexplained())
    normal = gpytorch.distributions.MultivariateNormal(torch.zeros(24).double(), covariance)
    theirs = normal.log_prob(reading.mean.flatten()) + (pooled.log_fit + reading.variance.log() / 2).sum()
    parameters = [*prior.parameters(), model.raters_["G"].bias, model.raters_["B"].log_excess]
    wanted = torch.autograd.grad(theirs, parameters, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(prior.log_evidence(x, pooled), parameters), wanted)


@pytest.mark.parametrize("items", [800, 801, 900])
def test_it_is_exact_and_repeatable_past_the_size_where_gpytorch_approximates(items):
    x, truth = curve(items, residual=0)
    ratings = simulate_ratings(truth, noise=[0.01, 1.0])
    model = CrowdGP(residual=False, max_iter=30 if items == 900 else 1).fit(x, ratings)
    DenseGaussian(model.prior_, [model.raters_], x, [ratings]).check(model.forecast(x[:9] + 0.1), x[:9] + 0.1)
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
    np.testing.assert_allclose(CrowdGP(residual=residual).fit(same, np.full((20, 3), 2.0)).predict(same), 2)
    x, truth = curve(20)
    agreed = CrowdGP(residual=residual).fit(x, np.c_[truth, truth])
    np.testing.assert_allclose(agreed.belief_.expected, truth, atol=1e-2)


def test_five_items_then_four_and_five_predictions():
    x, truth = curve(5)
    model = CrowdGP().fit(x, np.c_[truth, truth + 0.1 * x[:, 0]])
    np.testing.assert_allclose(model.predict(x[:4], True), np.array(model.predict(x, True))[:, :4], atol=1e-9)


@pytest.mark.parametrize(("items", "max_points"), [(400, 1500), (3000, 150)])
def test_raters_are_recovered_and_the_sd_is_calibrated(items, max_points):
    (x, truth), (new_x, new_truth) = curve(items, residual=0.3), curve(1000, 1, residual=0.3)
    noise, bias = [0.2, 0.3, 0.6, 1.0], [0.4, -0.4, 0.2, -0.2]
    model = CrowdGP(max_points=max_points).fit(x, simulate_ratings(truth, noise=noise, bias=bias, per_item=3, seed=2))
    np.testing.assert_allclose(model.annotators_.noise, noise, rtol=0.2)
    np.testing.assert_allclose(model.annotators_.bias, bias, atol=0.1)
    for belief, actual in ((model.belief_, truth), (model.forecast(new_x), new_truth)):
        assert 0.9 < (abs(belief.expected - actual) < 1.96 * belief.sd).mean() < 0.99
    assert (model.predict(new_x) - new_truth).std() < 0.34
    assert ["inducing points" in note for note in model.notes_] == [True] * (items > max_points)


def test_noise_that_grows_with_severity_is_found_and_used():
    x, truth = curve(400)
    noise = 0.4 * np.exp(np.outer(truth / truth.std(), [0.8, -0.8, 0]))
    said = truth[:, None] + np.random.default_rng(3).normal(0, noise)
    steady, varying = (CrowdGP(input_noise=option).fit(x, said) for option in (False, True))
    np.testing.assert_allclose(np.log(varying.annotators_.noise_growth), [0.8, -0.8, 0], atol=0.25)
    assert (varying.belief_.expected - truth).std() < 0.9 * (steady.belief_.expected - truth).std()


def test_ard_ignores_features_that_carry_nothing():
    x, truth = curve(150)
    lengths = CrowdGP(ard=True).fit(np.c_[x, curve(150, 1)[0]], truth).prior_.kernel.lengthscale[0]
    assert lengths[2:].min() > 5 * lengths[0]


def test_units_do_not_matter():
    x, truth = curve(60)
    said = truth[:, None] + np.random.default_rng(1).normal(0, [0.2, 0.6], (60, 2))
    plain, rescaled = CrowdGP().fit(x, said), CrowdGP().fit(1e-3 * x + 5, 1e4 * said - 7)
    np.testing.assert_allclose((rescaled.predict(1e-3 * x + 5) + 7) / 1e4, plain.predict(x), atol=1e-4)


def test_plain_labels_are_their_own_consensus():
    x, truth = curve(60)
    model = CrowdGP().fit(x, pd.Series(truth))
    np.testing.assert_allclose(model.consensus_.expected, truth, atol=1e-3)
    assert model.score(*curve(200, 1)) > 0.85


def test_a_seldom_rated_trait_borrows_from_a_related_one():
    (x, truth), (new_x, new_truth) = curve(100, residual=0.1), curve(200, 1, residual=0)
    scarce = np.where(np.arange(100) < 8, 2 * truth + curve(100, 2)[0][:, 0] / 10, np.nan)
    together, alone = MultiTaskGP().fit(x, {"G": truth, "B": scarce}), CrowdGP().fit(x, scarce)
    assert (together.predict(new_x)["B"] - 2 * new_truth).std() < (alone.predict(new_x) - 2 * new_truth).std() / 2
    assert len(together.consensus_["B"].dropna()) == 100


def test_tensors_follow_the_input_device(meta_default):
    x, sheets = related_traits()
    x, prior = torch.tensor(x), TruthPrior(2, kernel="matern", relevances=2, residual=True)
    traits = [Trait(sheet, GaussianRaters.for_ratings(sheet, covariates=3)) for sheet in sheets.values()]
    inducing, fold = torch.arange(20), torch.arange(30) % 2
    with meta_default, torch.no_grad():
        posterior, inputs = fit_gp(prior, x, traits, inducing, input_noise=True, max_iter=2)
        reading = prior.observe(pool_traits(traits, x, inputs))
        results = posterior.predict(x), posterior.consensus(x, reading), posterior.held_out(x, reading, fold)
    assert all(result.mean.isfinite().all() and (result.variance > 0).all() for result in results)


def test_what_it_cannot_model_is_refused():
    x, truth = curve(12)
    with pytest.raises(AttributeError) as absent:
        CrowdGP().fit(x, truth).predict_proba(x)
    assert 'scale="ordinal"' in str(absent.value.__cause__)
    for work, message in [
        (lambda: CrowdGP().fit(x, Ratings.coerce(["cat", "dog", "owl"] * 4)), "ordered grades"),
        (lambda: CrowdGP(kernel="cosine").fit(x, truth), "rbf, matern"),
        (lambda: CrowdGP(class_weight="balanced").fit(x, truth), "need classes"),
        (lambda: CrowdGP(input_noise=True).fit(x, truth), "plain labels"),
        (lambda: MultiTaskGP().fit(x, truth), "each trait"),
        (lambda: MultiTaskGP().fit(x, {"G": truth}, anchors={"R": truth}), "anchors for R"),
    ]:
        with pytest.raises(InputError, match=message):
            work()
