"""A few chosen networks, trained, with the projection that feeds them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from scipy.optimize import minimize_scalar
from sklearn.svm import SVC
from torch import Tensor

from torchcrowd.devices import batch_slices
from torchcrowd.evolve.options import Fusion
from torchcrowd.models.networks import PackedNetworks, train_networks

CLASS_MEAN_EMPHASIS = 10

SHARPNESS_RANGE = (0.05, 100.0)
LEAST_PROBABILITY = 1e-12


class Architecture(NamedTuple):
    neurons: int
    weight_decay: float
    iterations: int


@dataclass(frozen=True)
class NetworkInputs:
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
    members: list[Architecture]
    projection: NetworkInputs
    networks: PackedNetworks
    seed: int

    @classmethod
    def train(
        cls, members: list[Architecture], projection: NetworkInputs, x: Tensor, targets: Tensor, seed: int
    ) -> Self:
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
        members, weights = [Architecture(*member) for member in state["members"]], state["weights"]
        widths = weights["present"].sum((1, 2)).tolist()
        networks = PackedNetworks(widths, weights["hidden"].shape[2], weights["output"].shape[1])
        networks.load_state_dict(weights)
        projection = NetworkInputs(state["mean"].to(device), state["axes"].to(device))
        return cls(members, projection, networks.requires_grad_(False).to(device), state["seed"])


def start_training(
    members: Sequence[Architecture], x: Tensor, targets: Tensor, seed: int
) -> tuple[PackedNetworks, Iterator[int]]:
    """Fresh networks, and the steps that train them for as long as any member needs."""
    widths, decays, iterations = zip(*members, strict=True)
    with torch.device("cpu"):  # the same first weights on every device
        networks = PackedNetworks(widths, x.shape[1], targets.shape[1], seed).to(x.device)
    return networks, train_networks(networks, x, targets, x.new_tensor(decays), max(iterations))


@dataclass(frozen=True)
class Fuser:
    """A rule that scores each class; the forecast is the softmax of `sharpness` times the scores.

    Throughout, `outputs` is [members, classes, items] probabilities. Only `svm` has the other fields: one RBF machine
    per class, against the rest, with `support` [vectors, members x classes], `dual` [vectors, classes] and `intercept`
    [classes].
    """

    rule: Fusion
    sharpness: float = 1.0
    gamma: float | None = None
    support: Tensor | None = None
    dual: Tensor | None = None
    intercept: Tensor | None = None

    @classmethod
    def fit(cls, rule: Fusion, outputs: Tensor, targets: Tensor) -> Self:
        """From outputs for items that the members were not trained on, and their `targets` [items, classes].

        Sharpness leaves every label as it is. It is there because narrow members blur the mean, and votes and margins
        are not probabilities.
        """
        fuser = cls._fit_svm(outputs, targets.argmax(1)) if rule == "svm" else cls(rule)
        scores, (items, classes) = fuser.scores(outputs).cpu(), targets.shape
        smoothed = (items * targets.double().cpu() + 1) / (items + classes)  # or a perfect score would be certainty

        def loss(log_sharpness: float) -> float:
            return -float((smoothed * (math.exp(log_sharpness) * scores).log_softmax(1)).sum())

        best = minimize_scalar(loss, bounds=[math.log(bound) for bound in SHARPNESS_RANGE], method="bounded")
        return replace(fuser, sharpness=math.exp(best.x))

    def __call__(self, outputs: Tensor) -> Tensor:
        """Probabilities [items, classes], in float64."""
        return (self.sharpness * self.scores(outputs)).softmax(1)

    def scores(self, outputs: Tensor) -> Tensor:
        """[items, classes]"""
        mean = outputs.double().mean(0).T
        if self.rule == "mean":
            return mean.clamp_min(LEAST_PROBABILITY).log()
        if self.rule == "vote":
            votes = torch.zeros_like(outputs).scatter_(1, outputs.argmax(1, keepdim=True), 1).sum(0).T
            return (votes + mean) / (len(outputs) + 1)  # the mean is under one vote, so it only breaks ties
        assert self.gamma and self.support is not None and self.dual is not None and self.intercept is not None
        support, dual, intercept = (part.to(mean.device) for part in (self.support, self.dual, self.intercept))
        inputs = _svm_inputs(outputs)
        batches = batch_slices(len(inputs), 24 * len(support), inputs.device)
        kernels = ((-self.gamma * torch.cdist(inputs[rows], support).square()).exp() for rows in batches)
        return torch.cat([kernel @ dual for kernel in kernels]) + intercept

    @classmethod
    def _fit_svm(cls, outputs: Tensor, labels: Tensor) -> Self:
        inputs, labels, classes = _svm_inputs(outputs).cpu(), labels.cpu(), outputs.shape[1]
        gamma = 1 / (inputs.shape[1] * float(inputs.var(correction=0)) or 1.0)
        dual, intercept = inputs.new_zeros(len(inputs), classes), inputs.new_zeros(classes)
        for label in range(classes):
            members = labels == label
            if members.all() or not members.any():
                intercept[label] = 2 if members.all() else -2  # beyond the margin
                continue
            machine = SVC(gamma=gamma).fit(inputs.numpy(), members.numpy())
            dual[machine.support_.tolist(), label] = inputs.new_tensor(machine.dual_coef_[0])
            intercept[label] = machine.intercept_[0]
        used = dual.any(1)
        return cls("svm", gamma=gamma, support=inputs[used], dual=dual[used], intercept=intercept)


def _svm_inputs(outputs: Tensor) -> Tensor:
    return outputs.flatten(0, 1).T.double()
