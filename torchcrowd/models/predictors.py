"""Linear and kernel predictors: the softmax modules, and the algebra that kernel models share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcrowd.options import POSITIVE, check_choice, check_range

MAX_PAIR_LOGIT = 30.0
COUPLING_ROUNDS = 100


class LinearSoftmax(nn.Module):
    """logits = x `slope` + `intercept`, from [items, features] to [items, classes].

    It starts at zero, in float64. With `pairwise`, each column of `slope` decides one pair of
    classes, and `couple` joins the pairs, weighing them by `class_sizes` [classes].
    `log_class_weights` [classes] is added last; an estimator's `class_weight` sets it.
    """

    class_sizes: Tensor | None

    def __init__(self, features: int, classes: int, *, pairwise: bool = False) -> None:
        super().__init__()
        outputs = classes * (classes - 1) // 2 if pairwise else classes
        self.kernel: Any = nn.Identity()
        self.slope = nn.Parameter(torch.zeros(features, outputs, dtype=torch.float64))
        self.intercept = nn.Parameter(self.slope.new_zeros(outputs))
        self.register_buffer("class_sizes", self.slope.new_ones(classes) if pairwise else None)
        self.log_class_weights: Tensor = nn.Buffer(self.slope.new_zeros(classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.unweighted(x) + self.log_class_weights

    def unweighted(self, x: Tensor) -> Tensor:
        """The logits without the class weights: the belief that a rater model should be given."""
        logits = self.kernel(x.to(self.slope)) @ self.slope + self.intercept
        if self.class_sizes is None:
            return logits
        return couple(logits.mT, self.class_sizes).mT.log()


class KernelSoftmax(LinearSoftmax):
    """A `LinearSoftmax` of the kernel between x and `centres` [centres, features].

    `slope` has a row per centre. `kernel` is `rbf`, exp(-gamma |x - c|²), or `polynomial`,
    (gamma x·c + 1)^degree.
    """

    def __init__(
        self,
        centres: Tensor,
        classes: int,
        kernel: str = "rbf",
        *,
        gamma: float = 1.0,
        degree: int = 2,
        pairwise: bool = False,
    ) -> None:
        super().__init__(len(centres), classes, pairwise=pairwise)
        check_range("gamma", gamma, *POSITIVE)
        centres = torch.as_tensor(centres).detach().double()
        self.kernel = Kernel(kernel, centres, centres.new_tensor(gamma), degree)
        self.to(centres.device)


class Kernel(nn.Module):
    """From [items, features] to [..., items, centres], for a batch of widths `gamma` [...]."""

    def __init__(self, name: str, centres: Tensor, gamma: Tensor, degree: int = 2) -> None:
        super().__init__()
        check_choice("kernel", name, ("polynomial", "rbf"))
        self.name = name
        self.degree = degree
        self.centres = nn.Buffer(centres)
        self.gamma = nn.Buffer(gamma)

    def forward(self, x: Tensor) -> Tensor:
        gamma = self.gamma[..., None, None]
        if self.name == "polynomial":
            return (gamma * (x @ self.centres.T)).add_(1).pow_(self.degree)
        return (-gamma * squared_distances(x, self.centres)).exp_()


def fitted_softmax(
    slope: Tensor,
    intercept: Tensor,
    class_sizes: Tensor | None = None,
    kernel: Kernel | None = None,
) -> LinearSoftmax:
    """A module with a copy of these weights, on their device.

    With `class_sizes`, the columns of `slope` are pairs of classes. `kernel` has one width.
    """
    if kernel is None:
        module = LinearSoftmax(*slope.shape)
    else:
        module = KernelSoftmax(
            kernel.centres,
            len(intercept),
            kernel.name,
            gamma=float(kernel.gamma),
            degree=kernel.degree,
        )
    module.slope = nn.Parameter(slope.clone())
    module.intercept = nn.Parameter(intercept.clone())
    module.class_sizes = class_sizes
    module.log_class_weights = torch.zeros_like(intercept if class_sizes is None else class_sizes)
    return module


def squared_distances(x: Tensor, centres: Tensor) -> Tensor:
    """[items, centres].

    Moving the origin among the centres keeps the digits of features that are far from 0.
    """
    x, centres = x - centres[0], centres - centres[0]
    squared_norms = x.square().sum(1, keepdim=True) + centres.square().sum(1)
    return torch.addmm(squared_norms, x, centres.T, alpha=-2).clamp_min_(0)


def held_out_errors(covariance: Tensor, target: Tensor, fold: np.ndarray) -> tuple[Tensor, Tensor]:
    """Cross-validate a Gaussian process, or kernel ridge regression, without refitting it.

    Returns the errors [items, outputs] in forecasting `target` from the other folds, and their
    expected variances [items]. `covariance` [items, items] includes the noise, or ridge. `fold` is
    [items]. One inverse serves all the folds (Rasmussen and Williams 2006, 5.4.2).
    """
    precision = torch.linalg.cholesky(covariance).cholesky_inverse()
    weights = precision @ target
    errors = torch.empty_like(target)
    variances = target.new_empty(len(target))
    for number in np.unique(fold):
        held = torch.tensor(np.flatnonzero(fold == number), device=target.device)
        block = precision.mT.index_select(0, held).index_select(1, held)
        held_covariance = torch.linalg.cholesky(block).cholesky_inverse()
        errors[held] = held_covariance @ weights[held]
        variances[held] = held_covariance.diagonal()
    return errors, variances


def best_ridge(
    kernel: Tensor, target: Tensor, fold: np.ndarray, penalties: Iterable[float]
) -> tuple[Tensor, float]:
    """The held-out squared errors [items] of kernel ridge regression, at its best penalty."""
    results = []
    for penalty in penalties:
        covariance = kernel.diagonal_scatter(kernel.diagonal() + penalty)
        errors, _ = held_out_errors(covariance, target, fold)
        results.append((errors.square().sum(1), penalty))
    return min(results, key=lambda result: result[0].sum())


def class_pairs(classes: int, device: torch.device) -> Tensor:
    """[pairs, 2], in the order that all pair axes follow."""
    return torch.triu_indices(classes, classes, 1, device=device).T


def couple(logits: Tensor, sizes: Tensor) -> Tensor:
    """The probabilities [..., classes, items] whose ratios agree best with the pairs'.

    This is Hastie and Tibshirani's coupling. `logits` [..., pairs, items] favour each pair's first
    class. `sizes` [..., classes] counts the training items of each class, which weigh the pairs.
    """
    classes = sizes.shape[-1]
    one_hot = torch.eye(classes, dtype=logits.dtype, device=logits.device)
    # Each [classes, pairs].
    first, second = one_hot[class_pairs(classes, logits.device)].permute(1, 2, 0)
    either = first + second
    logits = logits.clamp(-MAX_PAIR_LOGIT, MAX_PAIR_LOGIT)
    trials = either.T @ sizes[..., None]
    wins = first @ (trials * logits.sigmoid()) + second @ (trials * (-logits).sigmoid())
    # This start is exact for pairs that are consistent; from a uniform one, a sure pair is
    # approached slowly.
    probabilities = 1 / (1 + first @ (-logits).exp() + second @ logits.exp())
    for _ in range(COUPLING_ROUNDS):
        probabilities = wins / (either @ (trials / (either.T @ probabilities)))
    return probabilities / probabilities.sum(-2, keepdim=True)
