import torch
from torch.nn.functional import cross_entropy

from torchcrowd.models.networks import HIDDEN_RATE, MOMENTUM, OUTPUT_RATE, PackedNetworks, train_networks


def train_alone(width, decay, x, targets, steps):
    start = PackedNetworks([width], x.shape[1], targets.shape[1]).double()
    hidden, bias, output, offset = (weights[0].detach().requires_grad_() for weights in start.parameters())
    layers = [{"params": [hidden], "lr": HIDDEN_RATE}, {"params": [bias, output, offset], "lr": OUTPUT_RATE}]
    optimizer = torch.optim.Adam(layers, betas=MOMENTUM)

    def logits():
        return output @ (torch.sigmoid(hidden @ x.T + bias) - 0.5) + offset

    for _ in range(steps):
        optimizer.zero_grad()
        shrinkage = decay / 2 * (hidden.square().sum() + output.square().sum())
        (cross_entropy(logits().T, targets, reduction="sum") + shrinkage).backward()
        optimizer.step()
    return logits()


def test_packed_networks_learn_as_each_does_alone(device, meta_default):
    rng = torch.Generator().manual_seed(0)
    x, targets = torch.randn(40, 6, generator=rng).double(), torch.randn(40, 3, generator=rng).double().softmax(1)
    widths, decays = [2, 7, 4], [0.0, 0.5, 3.0]
    networks, inputs = PackedNetworks(widths, 6, 3).double().to(device), x.to(device)
    wanted, decay = targets.to(device), inputs.new_tensor(decays)
    with meta_default:
        assert list(train_networks(networks, inputs, wanted, decay, 20)) == list(range(1, 21))
        logits = networks(inputs)
    alone = [train_alone(width, decay, x, targets, 20) for width, decay in zip(widths, decays, strict=True)]
    torch.testing.assert_close(logits.cpu(), torch.stack(alone))
    assert not networks.hidden[0, 2:].any() and not networks.output[0, :, 2:].any()
