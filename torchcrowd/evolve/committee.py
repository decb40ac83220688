"""The chosen networks as one predictor: their inputs, and the rule that fuses their outputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from sklearn.svm import SVC
from torch import Tensor, nn
from torch.nn.functional import pad

from torchcrowd.devices import batch_slices
from torchcrowd.evolve.options import Fusion
from torchcrowd.models.lda import Discriminant
from torchcrowd.models.networks import Architecture, PackedNetworks, train_networks
from torchcrowd.pca import principal_axes

NEGLIGIBLE_SEPARATION = 1e-5  # as a share of the first discriminant's; less is rounding error
INVERSE_TEMPERATURES = (0.05, 100.0)
MIN_PROBABILITY = 1e-12


class NetworkInputs(nn.Module):
    """Features less `mean` [features], along `axes` [features, inputs]."""

    def __init__(self, mean: Tensor, axes: Tensor) -> None:
        super().__init__()
        self.mean = nn.Buffer(mean)
        self.axes = nn.Buffer(axes)

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor, inputs: int) -> Self:
        """The classes - 1 linear discriminants, then principal components.

        Axes that the data lack are zero. The discriminants hold what is spread thinly over many
        features: on speech emotion they are worth two points.
        """
        mean = x.mean(0)
        spread = float((x - mean).square().mean().sqrt())
        if not spread:
            return cls(mean, x.new_zeros(x.shape[1], inputs))
        centred = (x - mean) / spread
        squares, axes = principal_axes(centred)
        discriminants = axes @ _discriminant_axes(centred @ axes, targets, x.shape[1])
        count = inputs - discriminants.shape[1]
        # Of variance 1 on average.
        components = axes[:, :count] / (squares[:count].mean() / len(x)).sqrt()
        kept = torch.cat([discriminants, components], 1) / spread
        return cls(mean, pad(kept, (0, inputs - kept.shape[1])))

    def forward(self, x: Tensor) -> Tensor:
        return (x.to(self.mean) - self.mean) @ self.axes


class Committee(nn.Module):
    """Trained networks: probabilities [members, classes, items] from features [items, features]."""

    def __init__(self, projection: NetworkInputs, networks: PackedNetworks, seed: int) -> None:
        super().__init__()
        self.projection = projection
        self.networks = networks
        self.seed = seed

    @classmethod
    def fit(
        cls, members: Sequence[Architecture], x: Tensor, targets: Tensor, inputs: int, seed: int
    ) -> Self:
        """Project `x` [items, features] to that many `inputs`, and train the members on them."""
        projection = NetworkInputs.fit(x, targets, inputs)
        projected = projection(x)
        noise = training_noise(projected, max(member.iterations for member in members), seed)
        networks, steps = start_training(members, projected[None], targets[None], noise, seed)
        for _ in steps:
            pass
        networks.zero_grad()
        # It predicts in float64, since in float32 an item's row would sway its rounding.
        return cls(projection, networks, seed).double()

    def forward(self, x: Tensor) -> Tensor:
        batches = batch_slices(x.shape[0], 16 * self.networks.hidden_bias.numel(), x.device)
        return torch.cat(
            [self.networks(self.projection(x[rows])).softmax(1) for rows in batches], 2
        )

    def export(self) -> dict[str, Any]:
        return {
            "members": self.networks.members,
            "weights": dict(self.networks.state_dict()),
            "seed": self.seed,
            **self.projection.state_dict(),
        }

    @classmethod
    def load(cls, state: dict[str, Any]) -> Self:
        members = [Architecture(*member) for member in state["members"]]
        weights = state["weights"]
        networks = PackedNetworks(members, weights["hidden"].shape[2], weights["output"].shape[1])
        networks.load_state_dict(weights, assign=True)  # in their stored precision
        return cls(NetworkInputs(state["mean"], state["axes"]), networks, state["seed"])


@dataclass(frozen=True)
class Fuser:
    """A rule that scores each class; the logits are the scores times `sharpness`.

    That is an inverse temperature. Throughout, `outputs` is [members, classes, items]
    probabilities. Only `svm` has the other fields: one RBF machine per class,
    against the rest, with `support` [vectors, members x classes], `dual` [vectors, classes] and
    `intercept` [classes].
    """

    rule: Fusion
    sharpness: float = 1.0
    gamma: Any = None
    support: Any = None
    dual: Any = None
    intercept: Any = None

    @classmethod
    def fit(cls, rule: Fusion, outputs: Tensor, targets: Tensor) -> Self:
        """From the members' held-out outputs, and those items' `targets` [items, classes].

        The temperature changes no label. It is there because narrow members blur the mean, and
        votes and margins are not probabilities.
        """
        fuser = cls._fit_svm(outputs, targets.argmax(1)) if rule == "svm" else cls(rule)
        scores = fuser.scores(outputs).cpu()
        items, classes = targets.shape
        # Or a perfect score would be certainty.
        smoothed = (items * targets.double().cpu() + 1) / (items + classes)

        def loss(log_factor: float) -> float:
            log_probs = (math.exp(log_factor) * scores).log_softmax(1)
            return -float((smoothed * log_probs).sum())

        best = minimize_scalar(loss, bounds=np.log(INVERSE_TEMPERATURES), method="bounded")
        return replace(fuser, sharpness=math.exp(best.x))

    def __call__(self, outputs: Tensor) -> Tensor:
        """Logits [items, classes], in float64."""
        return self.sharpness * self.scores(outputs)

    def scores(self, outputs: Tensor) -> Tensor:
        """[items, classes]"""
        mean = outputs.double().mean(0).T
        if self.rule == "mean":
            return mean.clamp_min(MIN_PROBABILITY).log()
        if self.rule == "vote":
            choices = outputs.argmax(1, keepdim=True)
            votes = torch.zeros_like(outputs).scatter_(1, choices, 1).sum(0).T
            # The mean is under one vote, so it only breaks ties.
            return (votes + mean) / (len(outputs) + 1)
        inputs = _svm_inputs(outputs)
        support = self.support.to(inputs)
        margins = []
        for rows in batch_slices(inputs.shape[0], 24 * len(support), inputs.device):
            kernel = (-self.gamma * torch.cdist(inputs[rows], support).square()).exp()
            margins.append(kernel @ self.dual.to(inputs))
        return torch.cat(margins) + self.intercept.to(inputs)

    @classmethod
    def _fit_svm(cls, outputs: Tensor, labels: Tensor) -> Self:
        inputs = _svm_inputs(outputs).cpu()
        classes = outputs.shape[1]
        gamma = 1 / (inputs.shape[1] * float(inputs.var(correction=0)) or 1.0)
        dual = inputs.new_zeros(len(inputs), classes)
        intercept = inputs.new_zeros(classes)
        for label in range(classes):
            in_class = labels.cpu() == label
            if in_class.all() or not in_class.any():
                intercept[label] = 2 if in_class.all() else -2  # beyond the margin
                continue
            machine = SVC(gamma=gamma).fit(inputs.numpy(), in_class.numpy())
            dual[machine.support_.tolist(), label] = inputs.new_tensor(machine.dual_coef_[0])
            intercept[label] = machine.intercept_[0]
        used = dual.any(1)
        return cls("svm", gamma=gamma, support=inputs[used], dual=dual[used], intercept=intercept)


class FusedCommittee(nn.Module):
    """Logits [items, classes] from features [items, features].

    Of a vote, only the tie-break has a gradient.
    """

    def __init__(self, committee: Committee, fuser: Fuser) -> None:
        super().__init__()
        self.committee = committee
        self.fuser = fuser
        self.log_class_weights = nn.Buffer(committee.projection.mean.new_zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return self.unweighted(x) + self.log_class_weights

    def unweighted(self, x: Tensor) -> Tensor:
        return self.fuser(self.committee(x))


def training_noise(x: Tensor, steps: int, seed: int) -> Tensor:
    """Unit noise [items + steps, inputs] for `x` [..., items, inputs], the same on every device."""
    rng = torch.Generator().manual_seed(seed)
    return torch.randn(x.shape[-2] + steps, x.shape[-1], generator=rng, device="cpu").to(x.device)


def start_training(
    members: Sequence[Architecture], x: Tensor, targets: Tensor, noise: Tensor, seed: int
) -> tuple[PackedNetworks, Iterator[int]]:
    """Fresh networks, all the members once for each fold, and the steps that train them.

    See `train_networks`.
    """
    with torch.device("cpu"):  # the same first weights on every device
        networks = PackedNetworks([*members] * len(x), x.shape[2], targets.shape[2], seed)
    networks.to(x.device)
    return networks, train_networks(networks, x, targets, noise)


def _discriminant_axes(x: Tensor, targets: Tensor, features: int) -> Tensor:
    """[columns, classes - 1], along which the shrunk within-class variance is 1.

    `x` [items, columns] is a rotation of `features`.
    """
    model = Discriminant(x, targets)
    weights = model.all_weights(features)
    squares, rotation = principal_axes(model.cross[:-1].T @ weights)
    separation = squares.sqrt()
    separates = separation > NEGLIGIBLE_SEPARATION * separation[0].clamp_min(1)
    scale = separation.rsqrt().where(separates, 0)
    return (weights @ rotation * scale)[:, :-1]


def _svm_inputs(outputs: Tensor) -> Tensor:
    return outputs.flatten(0, 1).T.double()
