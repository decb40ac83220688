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
from torch.nn.functional import one_hot, pad

from torchcrowd.devices import batch_slices
from torchcrowd.evolve.options import Fusion
from torchcrowd.models.lda import Discriminant
from torchcrowd.models.networks import Architecture, PackedNetworks, train_networks
from torchcrowd.pca import principal_axes

NEGLIGIBLE_SEPARATION = 1e-5  # as a share of the first discriminant's; less is rounding error
GAMMA = 0.7  # the kernel is 1 / (1 + GAMMA x squared distance / total variance)
RIDGE, JITTER = 0.1, 1e-4
MAX_CENTRES = 1500
# The kernel discriminants' SD, and a factor on the linear inputs, which would else drown them.
KERNEL_SD, LINEAR_WEIGHT = 2.0, 0.5
MIN_VARIANCE = 1e-10  # a discriminant with less is rounding error, and stays small
INVERSE_TEMPERATURES = (0.05, 100.0)
MIN_PROBABILITY = 1e-12


class NetworkInputs(nn.Module):
    """A linear map, `axes` [centres + features, inputs], of a kernel and the features.

    The features count from `mean` [features], as the `centres` do. Ensembles of 0.2.0 and before
    have no centres.
    """

    def __init__(self, mean: Tensor, axes: Tensor, centres: Tensor | None = None) -> None:
        super().__init__()
        self.mean = nn.Buffer(mean)
        self.axes = nn.Buffer(axes)
        self.centres = nn.Buffer(mean[None][:0] if centres is None else centres)

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor, inputs: int) -> Self:
        """Each class's kernel discriminant, classes - 1 linear ones, then principal components.

        Axes that the data lack are zero. The discriminants hold what is spread thinly over many
        features, or curved, which so small a network does not find by itself.
        """
        x, targets = x.double(), targets.double()
        mean = x.mean(0)
        centred = x - mean
        spread = centred.square().mean().sqrt()
        if not spread:
            return cls(mean, x.new_zeros(x.shape[1], inputs))
        centres = centred[np.random.default_rng(0).permutation(len(x))[:MAX_CENTRES]]
        curved = _kernel_discriminants(centred, centres, targets)
        squares, axes = principal_axes(centred / spread)
        axes = axes / spread
        straight = axes @ _discriminant_axes(centred @ axes, targets, x.shape[1])
        count = inputs - curved.shape[1] - straight.shape[1]
        # Of variance 1 on average.
        components = axes[:, :count] / (squares[:count].mean() / len(x)).sqrt()
        kept = torch.block_diag(curved, LINEAR_WEIGHT * torch.cat([straight, components], 1))
        return cls(mean, pad(kept, (0, inputs - kept.shape[1])), centres)

    def forward(self, x: Tensor) -> Tensor:
        inputs = []
        for rows in batch_slices(x.shape[0], 32 * len(self.axes), x.device):
            centred = x[rows].to(self.mean) - self.mean
            inputs.append(torch.cat([_kernel(centred, self.centres), centred], 1) @ self.axes)
        return torch.cat(inputs)


class Committee(nn.Module):
    """Trained networks: probabilities [members, classes, items] from features [items, features]."""

    def __init__(self, projection: NetworkInputs, networks: PackedNetworks) -> None:
        super().__init__()
        self.projection = projection
        self.networks = networks

    @classmethod
    def fit(
        cls, members: Sequence[Architecture], x: Tensor, targets: Tensor, inputs: int, seed: int
    ) -> Self:
        """Project `x` [items, features] to that many `inputs`, and train the members on them."""
        projection = NetworkInputs.fit(x, targets, inputs)
        projected = projection(x).float()
        noise = training_noise(projected, max(member.iterations for member in members), seed)
        networks, steps = start_training(members, projected[None], targets[None], noise, seed)
        for _ in steps:
            pass
        networks.zero_grad()
        # It predicts in float64, since in float32 an item's row would sway its rounding.
        return cls(projection, networks).double()

    def forward(self, x: Tensor) -> Tensor:
        batches = batch_slices(x.shape[0], 16 * self.networks.hidden_bias.numel(), x.device)
        return torch.cat(
            [self.networks(self.projection(x[rows])).softmax(1) for rows in batches], 2
        )

    def export(self) -> dict[str, Any]:
        return {
            "members": self.networks.members,
            "weights": dict(self.networks.state_dict()),
            **self.projection.state_dict(),
        }

    @classmethod
    def load(cls, state: dict[str, Any]) -> Self:
        members = [Architecture(*member) for member in state["members"]]
        weights = state["weights"]
        networks = PackedNetworks(members, weights["hidden"].shape[2], weights["output"].shape[1])
        networks.load_state_dict(weights, assign=True)  # in their stored precision
        projection = NetworkInputs(state["mean"], state["axes"], state.get("centres"))
        return cls(projection, networks)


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
        fuser = cls._fit_svm(outputs, targets.argmax(1).cpu()) if rule == "svm" else cls(rule)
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
            votes = one_hot(outputs.argmax(1), outputs.shape[1]).sum(0)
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
            in_class = labels == label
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


def _kernel(x: Tensor, centres: Tensor) -> Tensor:
    """[items, centres]: Cauchy's kernel, whose long tail spares it the RBF's search for a width."""
    variance = centres.square().sum(1).mean()
    return 1 / (1 + GAMMA / variance * torch.cdist(x, centres).square())


def _kernel_discriminants(x: Tensor, centres: Tensor, targets: Tensor) -> Tensor:
    """[centres, classes]: kernel ridge regression of the `targets`, scaled to `KERNEL_SD`.

    It is exact if every item is a centre, and otherwise as in Nyström.
    """
    targets = targets - targets.mean(0)
    scatter = x.new_zeros(len(centres), len(centres))
    cross = x.new_zeros(len(centres), targets.shape[1])
    for rows in batch_slices(len(x), 32 * len(centres), x.device):
        kernel = _kernel(x[rows], centres)
        scatter += kernel.T @ kernel
        cross += kernel.T @ targets[rows]
    penalty = RIDGE * _kernel(centres, centres)
    penalty.diagonal().add_(JITTER)
    weights = torch.linalg.solve(scatter + penalty, cross)
    variance = (weights * (scatter @ weights)).sum() / targets.numel()
    return weights * KERNEL_SD / variance.clamp_min(MIN_VARIANCE).sqrt()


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
