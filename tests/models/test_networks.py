import torch
from torch.nn.functional import cross_entropy

from torchcrowd.models.networks import (
    HIDDEN_RATE,
    MOMENTUM,
    OUTPUT_RATE,
    Architecture,
    PackedNetworks,
    train_networks,
)


def train_alone(member, x, targets, noise):
    x, noise = x[:, : member.inputs], noise[:, : member.inputs]
    start = PackedNetworks([member], x.shape[1], targets.shape[1]).double()
    hidden, bias, output, offset = (
        weights[0].detach().requires_grad_() for weights in start.parameters()
    )
    layers = [
        {"params": [hidden], "lr": HIDDEN_RATE * member.learning_rate},
        {"params": [bias, output, offset], "lr": OUTPUT_RATE * member.learning_rate},
    ]
    optimizer = torch.optim.Adam(layers, betas=MOMENTUM)

    def logits(inputs):
        return output @ (torch.sigmoid(hidden @ inputs.T + bias) - 0.5) + offset

    for step in range(member.iterations):
        optimizer.zero_grad()
        noisy = x + member.input_noise * noise[step : step + len(x)]
        shrinkage = member.weight_decay / 2 * (hidden.square().sum() + output.square().sum())
        (cross_entropy(logits(noisy).T, targets, reduction="sum") + shrinkage).backward()
        optimizer.step()
    return logits(x)


def test_packed_networks_learn_as_each_does_alone(device, meta_default):
    rng = torch.Generator().manual_seed(0)
    x, noise = (
        torch.randn(2, 40, 6, generator=rng).double(),
        torch.randn(60, 6, generator=rng).double(),
    )
    targets = torch.randn(2, 40, 3, generator=rng).double().softmax(2)
    targets[1, 30:] = 0  # the second fold is shorter
    members = [
        Architecture(2, 0.0, 20),
        Architecture(7, 0.5, 9, 2.0, 0.5, 4),
        Architecture(4, 3.0, 20, 0.5, 1.0),
    ]
    networks = PackedNetworks(members * 2, 6, 3).double().to(device)
    inputs, wanted, shared_noise = x.to(device), targets.to(device), noise.to(device)
    with meta_default:
        assert list(train_networks(networks, inputs, wanted, shared_noise)) == list(range(1, 21))
        logits = networks(inputs).cpu().split(3)
    for fold, items in enumerate((40, 30)):
        alone = [
            train_alone(member, x[fold, :items], targets[fold, :items], noise) for member in members
        ]
        torch.testing.assert_close(logits[fold][..., :items], torch.stack(alone))
    assert not networks.hidden[0, 2:].any() and not networks.output[0, :, 2:].any()
    assert not networks.hidden[1, :, 4:].any()
