import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from torchcrowd import CrowdLoss, InputError, Ratings, simulate_ratings

X = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
TRUTH = X.argmax(1).numpy()


def train(loss, outputs, device):
    torch.manual_seed(0)
    network, x = nn.Linear(3, outputs).to(device), X.to(device)
    optimiser = torch.optim.Adam([*network.parameters(), *loss.to(device).parameters()], lr=0.05)
    for _ in range(20):
        for batch in torch.randperm(len(x)).split(100):
            optimiser.zero_grad()
            loss(network(x[batch]), batch).backward()
            optimiser.step()
    return network(x).detach().cpu()


def test_a_network_learns_the_truth_and_the_raters_from_one_rating_an_item(device):
    good = 0.85 * np.eye(3) + 0.05
    loss = CrowdLoss(simulate_ratings(TRUTH, confusion=[good, good, good[[1, 0, 2]]], per_item=1))
    assert (train(loss, 3, device).argmax(1).numpy() == TRUTH).mean() > 0.92
    assert loss.raters.confusion()[0].argmax(-1).tolist() == [[0, 1, 2], [0, 1, 2], [1, 0, 2]]


def test_a_network_learns_a_number_and_the_raters_are_not_blamed_for_what_it_cannot_see(device):
    truth = X[:, 0].numpy() + np.random.default_rng(1).normal(0, 0.4, len(X))
    loss = CrowdLoss(simulate_ratings(truth, noise=[0.3, 0.6, 2.0], missing=0.2))
    assert (train(loss, 1, device)[:, 0] - X[:, 0]).std() < 0.1
    np.testing.assert_allclose(
        loss.raters.variance.detach().cpu().sqrt(), [0.3, 0.6, 2.0], rtol=0.25
    )
    assert loss.log_residual.exp().sqrt().item() == pytest.approx(0.4, rel=0.25)


def test_plain_labels_and_vote_shares_give_the_cross_entropy():
    rows = torch.tensor([5, 0, 5, 17])
    wanted = cross_entropy(X[rows], torch.tensor(TRUTH)[rows])
    torch.testing.assert_close(CrowdLoss(TRUTH)(X[rows], rows), wanted)
    shares = CrowdLoss([[0, 0, 1, 2]], "majority")(X[:1], torch.tensor([0]))
    torch.testing.assert_close(shares, cross_entropy(X[:1], torch.tensor([[0.5, 0.25, 0.25]])))


@pytest.mark.parametrize("model", ["shrunk", "ordinal", "one_coin", "mace"])
def test_the_loss_is_the_marginal_likelihood(model, meta_default):
    ratings = simulate_ratings(TRUTH[:30], accuracy=[0.6, 0.8, 0.9], missing=0.5)
    ratings = ratings.where(torch.arange(len(ratings.item)).flip(0))
    loss, rows = CrowdLoss(ratings, model).eval(), torch.arange(29, 9, -1)
    joint, confusion = X[:30].double().softmax(1), loss.raters.confusion()[0]
    for item, annotator, answers in zip(
        ratings.item, ratings.annotator, ratings.value, strict=True
    ):
        joint[item] *= confusion[annotator, :, answers].detach()
    joint = joint[rows].float()
    torch.testing.assert_close(loss(X[rows], ratings[rows]), -joint.sum(1).log().mean())
    with meta_default:
        value, posterior = loss(X[rows], rows), loss.posterior(X[rows], rows)
    torch.testing.assert_close(value, -joint.sum(1).log().mean())
    torch.testing.assert_close(posterior, joint / joint.sum(1, keepdim=True))


def test_batches_average_to_the_whole_and_gradients_are_right():
    loss = CrowdLoss(simulate_ratings(TRUTH[:12], accuracy=[0.6, 0.9]))
    logits, rows = X[:12].double().requires_grad_(), torch.arange(12)
    torch.testing.assert_close(
        sum(loss(logits[batch], batch) for batch in rows.split(4)) / 3, loss(logits, rows)
    )
    assert torch.autograd.gradcheck(lambda values: loss(values, rows), logits)


@pytest.mark.parametrize("raters", [{"accuracy": [0.6, 0.9]}, {"noise": [0.3, 1.0]}])
def test_retests_count_the_same_in_a_slice_as_by_position(raters):
    ratings = simulate_ratings(TRUTH[:40], retest=0.5, **raters)
    loss, rows = CrowdLoss(ratings), torch.arange(5, 15)
    output = X[rows, : ratings.class_count or 1]
    torch.testing.assert_close(loss(output, ratings[rows]), loss(output, rows))


def test_mismatched_batches_are_refused():
    loss = CrowdLoss([[0, 1], [1, 1], [2, 0]])
    with pytest.raises(InputError, match=r"needs \(2, 3\)"):
        loss(X[:3], torch.arange(2))
    with pytest.raises(InputError, match="positions"):
        loss(X[:2], torch.zeros(2, 2))
    with pytest.raises(InputError, match="other raters or classes"):
        loss(X[:2], Ratings.coerce([[1, 2], [2, 2]]))
    with pytest.raises(InputError, match="glad"):
        CrowdLoss([[0, 1]], "glad")


@pytest.mark.parametrize("scale", ["continuous", "nominal"])
def test_an_empty_slice_of_ratings_is_refused(scale):
    ratings = Ratings.coerce(np.eye(3), scale=scale)
    with pytest.raises(InputError, match="no ratings"):
        CrowdLoss(ratings[:0])
