import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.metrics.pairwise import rbf_kernel

import torchcrowd
from torchcrowd import (
    CrowdDiscriminant,
    CrowdSoftmax,
    InputError,
    KernelLogistic,
    MajorityLogistic,
    simulate_ratings,
)
from torchcrowd.nn import CrowdLoss, KernelSoftmax, LinearSoftmax

ESTIMATORS = {
    "softmax": CrowdSoftmax(1.0),
    "majority": MajorityLogistic(1.0),
    "lda": CrowdDiscriminant(),
    "rbf": KernelLogistic(gamma=[0.1, 0.3], penalty=0.1),
    "nystrom": KernelLogistic(gamma=0.1, penalty=0.1, max_centres=10),
    "pairwise": KernelLogistic("polynomial", penalty=0.3, degree=3, multiclass="pairwise"),
    "linear pairs": KernelLogistic("linear", penalty=0.3, multiclass="pairwise"),
}


def rated_blobs(items, classes):
    x, truth = make_blobs(items, 3, centers=classes, center_box=(-2, 2), random_state=0)
    return x, simulate_ratings(truth, accuracy=[0.9, 0.8, 0.7], missing=0.1)


@pytest.mark.parametrize(
    "class_weight", [None, "balanced", {1: 5.0}], ids=["equal", "balanced", "listed"]
)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_predictor_gives_the_forecast_also_after_loading(name, class_weight, device):
    x, ratings = rated_blobs(40, 4)
    x = x * [0.5, 1, 2] + 3
    model = (
        clone(ESTIMATORS[name])
        .set_params(class_weight=class_weight, device=str(device))
        .fit(x, ratings)
    )
    for estimator in (model, clone(model).load_state(model.export_state())):
        logits = estimator.predictor_(torch.tensor(x + 0.1).to(device))
        np.testing.assert_allclose(
            logits.softmax(1).detach().cpu(), model.predict_proba(x + 0.1), atol=1e-9
        )


@pytest.mark.parametrize("name", ["lda", "rbf", "pairwise"])
def test_gradients_reach_the_features_and_a_step_changes_the_forecast(name):
    x, ratings = rated_blobs(40, 3)
    model = clone(ESTIMATORS[name]).set_params(device="cpu").fit(x, ratings)
    inputs, before = torch.tensor(x[:2], requires_grad=True), model.predict_proba(x[:1])
    assert torch.autograd.gradcheck(model.predictor_, inputs, fast_mode=True)
    loaded = clone(model).load_state(model.export_state())
    model.predictor_(inputs).log_softmax(1)[0, 0].backward()
    torch.optim.SGD(model.predictor_.parameters(), lr=1e-3, maximize=True).step()
    assert model.predict_proba(x[:1])[0, 0] > before[0, 0]
    np.testing.assert_allclose(loaded.predict_proba(x[:1]), before)


@pytest.mark.parametrize(
    ("kernel", "raters", "classes"),
    [
        ("linear", "majority", 3),
        ("linear", "one_coin", 2),
        ("linear", "shrunk", 3),
        ("linear", "ordinal", 3),
        ("rbf", "shrunk", 2),
        ("rbf", "mace", 3),
    ],
)
def test_autograd_from_zero_reaches_the_estimators_optimum(kernel, raters, classes):
    x, ratings = rated_blobs(30, classes)
    settings = {"penalty": 0.5, "raters": raters, "tol": 1e-13, "max_iter": 2000, "device": "cpu"}
    if kernel == "linear":
        model, predictor = CrowdSoftmax(**settings), LinearSoftmax(3, classes)
    else:
        model, predictor = (
            KernelLogistic(gamma=1.0, **settings),
            KernelSoftmax(x, classes, gamma=1.0),
        )
    model.fit(x, ratings)
    loss = CrowdLoss(ratings, raters)
    # The raters' prior is learnt by empirical Bayes, and is part of the objective.
    loss.raters.load_state_dict(dict(model.raters_.named_buffers()), strict=False)
    parameters = [*predictor.parameters(), *loss.parameters()]
    optimiser = torch.optim.LBFGS(
        parameters, max_iter=500, history_size=20, line_search_fn="strong_wolfe"
    )

    gram = torch.tensor(np.eye(3) if kernel == "linear" else rbf_kernel(x, gamma=1.0))

    def objective():
        optimiser.zero_grad()
        weights = predictor.slope.diff() if classes == 2 else predictor.slope
        squared_norm = (weights.T @ gram @ weights).trace()
        value = len(x) * loss(predictor(torch.tensor(x)), ratings) + 0.5 / 2 * squared_norm
        value.backward()
        return value

    optimiser.step(objective)
    with torch.no_grad():
        probabilities = predictor(torch.tensor(x + 0.2)).softmax(1)
        np.testing.assert_allclose(probabilities, model.predict_proba(x + 0.2), atol=2e-3)
        np.testing.assert_allclose(loss.raters.confusion()[0], model.confusion_, atol=2e-3)


def test_a_fresh_pairwise_predictor_learns_on_top_of_a_float32_network():
    x, ratings = rated_blobs(30, 4)
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Linear(3, 5), torchcrowd.nn.LinearSoftmax(5, 4, pairwise=True)
    )
    loss, x = CrowdLoss(ratings).eval(), torch.tensor(x).float()
    torch.testing.assert_close(network(x).softmax(1), torch.full((30, 4), 0.25).double())
    optimiser, start = (
        torch.optim.Adam(network.parameters(), lr=0.1),
        loss(network(x), ratings).item(),
    )
    for _ in range(10):
        optimiser.zero_grad()
        loss(network(x), ratings).backward()
        optimiser.step()
    assert loss(network(x), ratings).item() < start - 0.2


def test_bad_kernels_are_refused():
    with pytest.raises(InputError, match="polynomial, rbf"):
        KernelSoftmax(np.eye(2), 2, "sigmoid")
    with pytest.raises(InputError, match="above 0"):
        KernelSoftmax(np.eye(2), 2, gamma=0)
