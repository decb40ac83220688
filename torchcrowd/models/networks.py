"""One-hidden-layer sigmoid networks of different sizes and settings, trained side by side."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchcrowd.devices import reduced_precision

# The first layer has many inputs, so its steps must be the smaller ones.
HIDDEN_RATE, OUTPUT_RATE = 0.02, 0.1
MOMENTUM = (0.8, 0.99)
FIRST_WEIGHT_NORM = 0.3


class Architecture(NamedTuple):
    """A network and its training. It reads the first `inputs` columns, or all of them.

    `learning_rate` multiplies each layer's own rate. `input_noise` is the SD of the noise added in
    each step.
    """

    neurons: int
    weight_decay: float
    iterations: int
    learning_rate: float = 1.0
    input_noise: float = 0.0
    inputs: int | None = None


class PackedNetworks(nn.Module):
    """Independent networks whose hidden layers are one matrix product.

    Smaller networks are padded with weights that are zero and stay so. A network's first weights
    depend only on `seed` and its size, so it learns the same in any pack.
    """

    def __init__(
        self, members: Sequence[Architecture], inputs: int, classes: int, seed: int = 0
    ) -> None:
        super().__init__()
        self.members = list(members)
        widths = torch.tensor([member.neurons for member in members])
        widest = int(widths.max())
        hidden = torch.zeros(len(members), widest, inputs)
        output = torch.zeros(len(members), classes, widest)
        for network, member in enumerate(members):
            width = member.neurons
            fan_in = member.inputs or inputs
            rng = torch.Generator().manual_seed(seed + width)
            draws = torch.randn(width, fan_in, generator=rng)
            hidden[network, :width, :fan_in] = draws * FIRST_WEIGHT_NORM / fan_in**0.5
            output[network, :, :width] = torch.randn(classes, width, generator=rng) / width**0.5
        self.hidden = nn.Parameter(hidden)
        self.hidden_bias = nn.Parameter(torch.zeros(len(members), widest, 1))
        self.output = nn.Parameter(output)
        self.output_bias = nn.Parameter(torch.zeros(len(members), classes, 1))
        self.present = nn.Buffer(torch.arange(widest) < widths[:, None, None])

    def forward(self, x: Tensor, noise_sd: Tensor | None = None) -> Tensor:
        """Logits [networks, classes, items] from `x` [items, inputs].

        If `x` is [folds, items, inputs], each fold feeds an equal run of the networks. With
        `noise_sd` [networks, 1, 1], `x` has as many columns again of unit noise, which each network
        adds at its own SD.
        """
        x = x.reshape(-1, *x.shape[-2:])
        hidden: Tensor = self.hidden
        if noise_sd is not None:
            hidden = torch.cat([hidden, noise_sd * hidden], 2)
        hidden_bias = self.hidden_bias.view(len(x), -1, 1)
        activity = torch.baddbmm(hidden_bias, hidden.view(len(x), -1, x.shape[2]), x.mT).sigmoid_()
        output = self.output * self.present
        # Activities count from 1/2, their resting value; otherwise the output bias would have to
        # chase the weights.
        output_bias = self.output_bias - output.sum(2, keepdim=True) / 2
        return torch.baddbmm(output_bias, output, activity.view(*self.hidden.shape[:2], -1))


def train_networks(
    networks: PackedNetworks, x: Tensor, targets: Tensor, noise: Tensor
) -> Iterator[int]:
    """Full-batch Adam on the summed cross-entropy + decay / 2 |W|². Yields the steps so far.

    `x` is [folds, items, inputs] and `targets` [folds, items, classes] probabilities, zero for an
    item that only pads its fold. `noise` is [items + steps, inputs] of unit variance; each step
    reads it from one row further on. Adam treats every weight alone, so the networks do not affect
    each other, and each stops after its own iterations.
    """
    folds, items, inputs = x.shape
    members = [member._replace(inputs=member.inputs or inputs) for member in networks.members]
    # Each is [networks, 1, 1].
    _, decay, iterations, rate, noise_sd, fan_in = x.new_tensor(members).T[..., None, None]
    is_read = torch.arange(inputs, device=x.device) < fan_in
    is_noisy = any(member.input_noise for member in members)
    wanted = targets.mT[:, None].contiguous()
    is_item = wanted.sum(2, keepdim=True)

    hidden, *others = weights = list(networks.parameters())
    layers = [{"params": [hidden], "lr": HIDDEN_RATE}, {"params": others, "lr": OUTPUT_RATE}]
    optimizer = torch.optim.Adam(layers, betas=MOMENTUM, fused=True)
    previous = [weight.detach().clone() for weight in weights]
    for step in range(max(member.iterations for member in members)):
        optimizer.zero_grad()
        with torch.enable_grad(), reduced_precision(x.device):
            if is_noisy:
                step_noise = noise[step : step + items].expand_as(x)
                logits = networks(torch.cat([x, step_noise], 2), noise_sd)
            else:
                logits = networks(x)
            probabilities = logits.detach().softmax(1).unflatten(0, (folds, -1))
            loss_gradient = probabilities.sub_(wanted).mul_(is_item)
            logits.backward(loss_gradient.flatten(0, 1))
        with torch.no_grad():
            assert hidden.grad is not None and networks.output.grad is not None
            hidden.grad.mul_(is_read).addcmul_(hidden, decay)
            networks.output.grad.addcmul_(networks.output, decay)
            optimizer.step()
            # Adam has one rate for all: rescale its step.
            step_rate = rate * (step < iterations)
            for weight, before in zip(weights, previous, strict=True):
                weight.copy_(before.lerp_(weight, step_rate))
        yield step + 1
