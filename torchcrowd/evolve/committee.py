"""A few chosen networks, trained, with the projection that feeds them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchcrowd.devices import batch_slices
from torchcrowd.models.networks import PackedNetworks, train_networks

CLASS_MEAN_EMPHASIS = 10


class Member(NamedTuple):
    neurons: int
    weight_decay: float
    iterations: int


@dataclass(frozen=True)
class Projection:
    """The networks' inputs: features less `mean` [features], along `axes` [features, inputs]."""

    mean: Tensor
    axes: Tensor

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor, components: int) -> Self:
        """Principal axes, with the class means stressed so that a faint but telling direction is kept too."""
        mean = x.mean(0)
        class_means = targets.T @ (x - mean) / targets.sum(0).clamp_min(1e-12).sqrt()[:, None]
        axes = torch.linalg.svd(torch.cat([x - mean, CLASS_MEAN_EMPHASIS * class_means]), full_matrices=False).Vh
        axes = axes[: min(components + targets.shape[1], len(x) - 1) or 1]
        # An axis's sign is arbitrary, and differs between devices; the first weights would meet it differently.
        return cls(mean, (axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()).T.contiguous())

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.mean) @ self.axes


@dataclass(frozen=True)
class Committee:
    members: list[Member]
    projection: Projection
    networks: PackedNetworks
    seed: int

    @classmethod
    def train(cls, members: list[Member], projection: Projection, x: Tensor, targets: Tensor, seed: int) -> Self:
        """One run trains all members; each keeps the weights that it had after its own number of iterations."""
        networks, steps = start_training(members, projection(x), targets, seed)
        live = networks.state_dict()
        kept = {name: weights.clone() for name, weights in live.items()}
        for step in steps:
            for position, member in enumerate(members):
                if member.iterations == step:
                    for name, weights in live.items():
                        kept[name][position] = weights[position]
        networks.load_state_dict(kept)
        return cls(members, projection, networks.requires_grad_(False), seed)

    def __call__(self, x: Tensor) -> Tensor:
        """Probabilities [members, classes, items] from features [items, features]."""
        batches = batch_slices(len(x), 8 * self.networks.hidden_bias.numel(), x.device)
        return torch.cat([self.networks(self.projection(x[rows])).softmax(1) for rows in batches], 2)

    def export(self) -> dict[str, Any]:
        weights = dict(self.networks.state_dict())
        return {"members": self.members, "weights": weights, "seed": self.seed, **vars(self.projection)}

    @classmethod
    def load(cls, state: dict[str, Any], device: torch.device) -> Self:
        members, weights = [Member(*member) for member in state["members"]], state["weights"]
        widths = weights["present"].sum((1, 2)).tolist()
        networks = PackedNetworks(widths, weights["hidden"].shape[2], weights["output"].shape[1])
        networks.load_state_dict(weights)
        projection = Projection(state["mean"].to(device), state["axes"].to(device))
        return cls(members, projection, networks.requires_grad_(False).to(device), state["seed"])


def start_training(
    members: Sequence[Member], x: Tensor, targets: Tensor, seed: int
) -> tuple[PackedNetworks, Iterator[int]]:
    """Fresh networks, and the steps that train them for as long as any member needs."""
    widths, decays, iterations = zip(*members, strict=True)
    with torch.device("cpu"):  # the same first weights on every device
        networks = PackedNetworks(widths, x.shape[1], targets.shape[1], seed).to(x.device)
    return networks, train_networks(networks, x, targets, x.new_tensor(decays), max(iterations))
