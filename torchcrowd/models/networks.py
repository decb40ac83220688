"""One-hidden-layer sigmoid networks of different widths, trained side by side."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from torchcrowd.devices import rough_products

# The first layer's inputs are many and unscaled components, so its steps must be the smaller ones.
HIDDEN_RATE, OUTPUT_RATE = 0.02, 0.1
MOMENTUM = (0.8, 0.99)
FIRST_WEIGHT_NORM = 0.3


class PackedNetworks(nn.Module):
    """Independent networks over the same inputs. All hidden layers are one matrix product.

    Narrower networks are padded with neurons that have no weights and get no gradient. A network's first weights
    depend only on `seed` and its width, so it learns the same in any pack.
    """

    present: Tensor

    def __init__(self, widths: Sequence[int], inputs: int, classes: int, seed: int = 0) -> None:
        super().__init__()
        hidden, output = torch.zeros(len(widths), max(widths), inputs), torch.zeros(len(widths), classes, max(widths))
        for network, width in enumerate(widths):
            rng = torch.Generator().manual_seed(seed + width)
            hidden[network, :width] = torch.randn(width, inputs, generator=rng) * FIRST_WEIGHT_NORM / inputs**0.5
            output[network, :, :width] = torch.randn(classes, width, generator=rng) / width**0.5
        self.hidden, self.hidden_bias = nn.Parameter(hidden), nn.Parameter(torch.zeros(len(widths), max(widths), 1))
        self.output, self.output_bias = nn.Parameter(output), nn.Parameter(torch.zeros(len(widths), classes, 1))
        self.register_buffer("present", torch.arange(max(widths)) < torch.tensor(widths)[:, None, None])

    def forward(self, x: Tensor) -> Tensor:
        """Logits [networks, classes, items] from features [items, inputs]."""
        activity = torch.addmm(self.hidden_bias.flatten(0, 1), self.hidden.flatten(0, 1), x.T).sigmoid_()
        output = self.output * self.present
        # Activities count from 1/2, their resting value; otherwise the output bias would have to chase the weights.
        bias = self.output_bias - output.sum(2, keepdim=True) / 2
        return torch.baddbmm(bias, output, activity.view(*self.hidden.shape[:2], -1))


def train_networks(networks: PackedNetworks, x: Tensor, targets: Tensor, decay: Tensor, steps: int) -> Iterator[int]:
    """Full-batch Adam on cross-entropy, yielding the number of steps taken after each one.

    `x` is [items, inputs], `targets` [items, classes] probabilities and `decay` [networks]. Adam treats every weight
    alone, so the networks do not affect each other.
    """
    layers = [
        {"params": [networks.hidden], "lr": HIDDEN_RATE},
        {"params": [networks.hidden_bias, networks.output, networks.output_bias], "lr": OUTPUT_RATE},
    ]
    optimizer = torch.optim.Adam(layers, betas=MOMENTUM, fused=True)
    wanted = targets.T.contiguous()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        with torch.enable_grad(), rough_products(x.device):
            logits = networks(x)
            logits.backward(logits.detach().softmax(1).sub_(wanted))  # the gradient of the summed cross-entropy
        for weight in (networks.hidden, networks.output):
            assert weight.grad is not None
            weight.grad.addcmul_(weight.detach(), decay[:, None, None])
        optimizer.step()
        yield step
