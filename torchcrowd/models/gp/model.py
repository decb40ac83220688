"""The GP prior over the truths of one or more traits: its kernel, and the evidence under it."""

import math
from collections.abc import Callable
from typing import Any, Self

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from linear_operator import to_linear_operator
from torch import Tensor, nn

from torchcrowd.models.gp.kernels import (
    LOG_SCALE_SD,
    check_kernel,
    kernel_log_prior,
    kernel_matrix,
    kernel_of_distances,
    new_kernel,
    start_length_scales,
)
from torchcrowd.models.predictors import held_out_errors, squared_distances
from torchcrowd.raters.gaussian import Normal, Pooled

JITTER = 1e-9
# Relative to the truths'; it stands in for 0, so that all items have one shape.
UNRATED_PRECISION = 1e-10


class PriorGP(gpytorch.models.GP):
    """Cov(truth of item i, trait s; item j, trait t) = k(x_i, x_j) signal[s, t] + [i = j]
    residual[s, t].

    `kernel` is `rbf`, `matern`, or a GPyTorch kernel, which is copied. `ard_num_dims` gives a named
    kernel that many length scales. It is in float64. Call `start_from` before training it.
    """

    def __init__(
        self,
        kernel: str | Kernel = "rbf",
        *,
        traits: int = 1,
        ard_num_dims: int | None = None,
        residual: bool = True,
    ) -> None:
        super().__init__()
        self.kernel = new_kernel(kernel, ard_num_dims)
        self.mean = nn.Parameter(torch.zeros(traits))
        self.signal = TraitCovariance(traits)
        self.residual = TraitCovariance(traits) if residual else None
        self.register_buffer("unit", torch.ones(traits))
        self.register_buffer("typical_length", torch.ones(()))
        # A given kernel is divided by its mean k(x, x) at the start, so that the signal's start and
        # prior suit it too.
        self.register_buffer("kernel_unit", None if isinstance(kernel, str) else torch.ones(()))
        self.double()

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The truths of `x` [items, features], before any rating."""
        x = x.to(self.mean)
        return joint_normal(self.mean.expand(len(x), -1), self.covariance(self.similarity(x, x)))

    @torch.no_grad()
    def start_from(self, x: Tensor, consensus: Normal) -> Self:
        """Take the scales of `x` [items, features] and of a first consensus [items, traits]."""
        self.mean.copy_(consensus.mean.mean(0))
        covariance = (
            torch.atleast_2d(consensus.mean.T.cov(correction=0)) + consensus.variance.mean(0).diag()
        )
        self.unit.copy_(covariance.diagonal().sqrt())
        covariance = 0.95 * covariance + 0.05 * covariance.diagonal().diag()
        self.signal.assign(covariance)
        if self.residual is not None:
            self.residual.assign(covariance / 3)

        x = x.to(self.mean)
        spread = (x - x[0]).var(0, correction=0).sum().sqrt()
        self.typical_length.copy_(spread.where(spread > 0, 1.0))
        start_length_scales(self.kernel, self.typical_length)
        if self.kernel_unit is not None:
            check_kernel(self.kernel, x)
            size = self.kernel(x, diag=True).mean()
            self.kernel_unit.copy_(size.where(size > 0, 1.0))
        return self

    @property
    def isotropic(self) -> bool:
        """Whether the kernel is a named one with one length scale, and so depends on distances
        alone.
        """
        return self.kernel_unit is None and self.kernel.ard_num_dims is None

    def similarity(self, left: Tensor, right: Tensor) -> Tensor:
        """[left, right]: the kernel."""
        matrix = kernel_matrix(self.kernel, left, right)
        return matrix if self.kernel_unit is None else matrix / self.kernel_unit

    def similarity_among(self, x: Tensor) -> Callable[[], Tensor]:
        """`similarity(x, x)` as a function of the kernel's current parameters."""
        if not self.isotropic:
            return lambda: self.similarity(x, x)
        squared = squared_distances(x, x).fill_diagonal_(0)
        return lambda: kernel_of_distances(self.kernel, squared)

    def self_similarity(self, x: Tensor) -> Tensor | float:
        """[items]: the diagonal of `similarity(x, x)`, which is 1 for the named kernels."""
        return 1.0 if self.kernel_unit is None else self.kernel(x, diag=True) / self.kernel_unit

    def unexplained(self) -> Tensor:
        """[traits, traits]: the covariance of the truth that the features cannot predict."""
        jitter = JITTER * self.signal()
        return jitter if self.residual is None else jitter + self.residual()

    def covariance(self, similarity: Tensor) -> Tensor:
        """Of the flattened truths [items, traits], given the items' `similarity` [items, items]."""
        return _kronecker_plus_blocks(similarity, self.signal(), self.unexplained()[None])

    def observe(self, pooled: Pooled) -> Normal:
        """Pooled ratings [items, traits] as noisy readings of the truth, less its prior mean."""
        reading = (pooled.mean - self.mean).where(pooled.precision > 0, 0.0)
        return Normal(reading, 1 / pooled.precision.maximum(UNRATED_PRECISION / self.unit**2))

    def log_evidence(self, similarity: Tensor, pooled: Pooled) -> Tensor:
        """The log density of all the ratings that were pooled, exactly, at the cost of one row per
        item and trait.
        """
        reading = self.observe(pooled)
        blocks = self.unexplained() + reading.variance.diag_embed()
        density = _LogDensity.apply(reading.mean, similarity, self.signal(), blocks)
        return density + pooled.log_scatter(reading.variance).sum()

    def held_out_errors(self, similarity: Tensor, pooled: Pooled, folds: list[Tensor]) -> Normal:
        """[items, traits]: each pooled rating's error, and its expected variance, given the items
        outside its fold.

        `folds` has each fold's positions.
        """
        reading = self.observe(pooled)
        blocks = self.unexplained() + reading.variance.diag_embed()
        covariance = _kronecker_plus_blocks(similarity, self.signal(), blocks)
        cells = torch.arange(len(covariance), device=covariance.device).view_as(reading.mean)
        found = held_out_errors(
            covariance, reading.mean.reshape(-1, 1), (cells[rows].flatten() for rows in folds)
        )
        return Normal(*(part.view_as(reading.mean) for part in found))

    def log_prior(self) -> Tensor:
        """Weak priors, which stop the length scale and the signal from growing together without
        end.
        """
        log_sizes = (self.signal().diagonal() / self.unit**2).log() / 2
        return (
            kernel_log_prior(self.kernel, self.typical_length)
            - (log_sizes / LOG_SCALE_SD).square().sum() / 2
        )


class TraitCovariance(nn.Module):
    """A traits x traits covariance, stored as log scales and a unit triangle, so that it is free of
    units.
    """

    def __init__(self, traits: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(traits))
        self.mixing = nn.Parameter(torch.zeros(traits, traits))

    @torch.no_grad()
    def assign(self, covariance: Tensor) -> None:
        root = torch.linalg.cholesky(covariance)
        self.log_scale.copy_(root.diagonal().log())
        self.mixing.copy_((root / root.diagonal()[:, None]).tril(-1))

    @torch.no_grad()
    def resize(self, variances: Tensor) -> None:
        """Take these variances [traits], and keep the correlations."""
        self.log_scale.add_((variances / self().diagonal()).log() / 2)

    def root(self) -> Tensor:
        scale = self.log_scale.exp()
        return scale[:, None] * self.mixing.tril(-1) + scale.diag()

    def forward(self) -> Tensor:
        root = self.root()
        return root @ root.mT


def joint_normal(mean: Tensor, covariance: Tensor) -> MultivariateNormal:
    """Over a `mean` of [items, traits]. One trait gives a plain distribution over [items]."""
    lazy = to_linear_operator(covariance)  # a tensor would be factorised at once
    return (
        MultivariateNormal(mean[:, 0], lazy)
        if mean.shape[1] == 1
        else MultitaskMultivariateNormal(mean, lazy)
    )


def _kronecker_plus_blocks(similarity: Tensor, signal: Tensor, blocks: Tensor) -> Tensor:
    """similarity ⊗ signal, with `blocks` [items or 1, traits, traits] added along the diagonal."""
    covariance = similarity[:, None, :, None] * signal[:, None, :]
    covariance.diagonal(dim1=0, dim2=2).add_(blocks.permute(1, 2, 0))
    return covariance.reshape(len(similarity) * len(signal), -1)


class _LogDensity(torch.autograd.Function):
    """log N(reading | 0, similarity ⊗ signal + blocks on the diagonal), for a reading of
    [items, traits].

    Its gradient takes one inverse. GPyTorch's `log_prob`, which `CrowdMarginalLogLikelihood` uses,
    differentiates the Cholesky factor: at 1,000 items that takes 3.1 times as long.
    """

    @staticmethod
    def forward(
        context: Any, reading: Tensor, similarity: Tensor, signal: Tensor, blocks: Tensor
    ) -> Tensor:
        root, failure = torch.linalg.cholesky_ex(_kronecker_plus_blocks(similarity, signal, blocks))
        whitened = torch.linalg.solve_triangular(root, reading.reshape(-1, 1), upper=False)
        context.save_for_backward(root, whitened, similarity, signal)
        quadratic = whitened.square().sum()
        density = (
            -(quadratic + reading.numel() * math.log(2 * math.pi)) / 2 - root.diagonal().log().sum()
        )
        return density.where(failure == 0, math.nan)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        root, whitened, similarity, signal = context.saved_tensors
        items, traits = len(similarity), len(signal)
        weights = torch.linalg.solve_triangular(root.mT, whitened, upper=True)[:, 0]
        slope = torch.cholesky_inverse(root).mT.addr_(weights, weights, alpha=-1).mul_(-outer / 2)
        slope = slope.reshape(items, traits, items, traits).permute(1, 3, 0, 2)
        by_traits = slope.reshape(traits * traits, items * items)
        return (
            -outer * weights.view(items, traits),
            (signal.flatten() @ by_traits).view(items, items),
            (by_traits @ similarity.flatten()).view(traits, traits),
            slope.diagonal(dim1=2, dim2=3).permute(2, 0, 1),
        )
