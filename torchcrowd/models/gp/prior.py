"""The prior over the truths of several traits, f(x) + e, and the exact evidence for it."""

import math
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor, nn

from torchcrowd.raters.gaussian import Normal, Pooled

KERNELS = {"rbf": gpytorch.kernels.RBFKernel, "matern": gpytorch.kernels.MaternKernel}
JITTER = 1e-9
UNRATED_PRECISION = 1e-10  # relative to the truths'; it stands in for 0, so that all items have one shape
LOG_SCALE_SD = 2.0  # of the weak log-normal priors on the length scale and the signal's size
RELEVANCE_SD = 0.7  # of the log length scales of single features about their mean


class TraitCovariance(nn.Module):
    """A traits x traits covariance, stored as log scales and a unit triangle, so that it is free of units."""

    def __init__(self, traits: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(traits))
        self.mixing = nn.Parameter(torch.zeros(traits, traits))

    @torch.no_grad()
    def assign(self, covariance: Tensor) -> None:
        root = torch.linalg.cholesky(covariance)
        self.log_scale.copy_(root.diagonal().log())
        self.mixing.copy_((root / root.diagonal()[:, None]).tril(-1))

    def root(self) -> Tensor:
        scale = self.log_scale.exp()
        return scale[:, None] * self.mixing.tril(-1) + scale.diag()

    def forward(self) -> Tensor:
        root = self.root()
        return root @ root.mT


class TruthPrior(gpytorch.Module):
    """Cov(truth of item i, trait s; item j, trait t) = k(x_i, x_j) signal[s, t] + [i = j] residual[s, t].

    `relevances` is the number of features if each has its own length scale, else None.
    """

    def __init__(self, traits: int, *, kernel: str, relevances: int | None, residual: bool) -> None:
        super().__init__()
        logarithmic = gpytorch.constraints.Positive(transform=torch.exp, inv_transform=torch.log)
        self.kernel = KERNELS[kernel](ard_num_dims=relevances, lengthscale_constraint=logarithmic)
        self.mean = nn.Parameter(torch.zeros(traits))
        self.signal = TraitCovariance(traits)
        self.residual = TraitCovariance(traits) if residual else None
        self.register_buffer("unit", torch.ones(traits))
        self.register_buffer("typical_length", torch.ones(()))
        self.double()

    @torch.no_grad()
    def start_from(self, x: Tensor, consensus: Normal) -> Self:
        """Take the scales of `x` [items, features] and of a first consensus [items, traits]."""
        self.mean.copy_(consensus.mean.mean(0))
        covariance = torch.atleast_2d(consensus.mean.T.cov(correction=0)) + consensus.variance.mean(0).diag()
        self.unit.copy_(covariance.diagonal().sqrt())
        covariance = 0.95 * covariance + 0.05 * covariance.diagonal().diag()
        self.signal.assign(covariance)
        if self.residual is not None:
            self.residual.assign(covariance / 3)
        spread = (x - x[0]).var(0, correction=0).sum().sqrt()
        self.typical_length.copy_(spread.where(spread > 0, 1.0))
        self.kernel.raw_lengthscale.fill_(self.typical_length.log())
        return self

    def similarity(self, left: Tensor, right: Tensor) -> Tensor:
        """[left, right]: the kernel, which is 1 between an item and itself."""
        return self.kernel.forward(left, right)

    def unexplained(self) -> Tensor:
        """[traits, traits]: the covariance of the part of the truth that features cannot predict."""
        jitter = JITTER * self.signal()
        return jitter if self.residual is None else jitter + self.residual()

    def observe(self, pooled: Pooled) -> Normal:
        """Pooled ratings [items, traits] as noisy readings of the truth, less its prior mean."""
        reading = (pooled.mean - self.mean).where(pooled.precision > 0, 0.0)
        return Normal(reading, 1 / pooled.precision.maximum(UNRATED_PRECISION / self.unit**2))

    def log_evidence(self, x: Tensor, pooled: Pooled) -> Tensor:
        """The log density of all the ratings that were pooled, exactly, at the cost of one row per item and trait."""
        reading = self.observe(pooled)
        blocks = self.unexplained() + reading.variance.diag_embed()
        density = _LogDensity.apply(reading.mean, self.similarity(x, x), self.signal(), blocks)
        return density + (pooled.log_fit + (2 * math.pi * reading.variance).log() / 2).sum()

    def log_prior(self) -> Tensor:
        """Weak priors, which stop the length scale and the signal from growing together without end."""
        lengths = self.kernel.raw_lengthscale - self.typical_length.log()
        sizes = (self.signal().diagonal() / self.unit**2).log() / 2
        scales = (lengths.mean().square() + sizes.square().sum()) / LOG_SCALE_SD**2
        return -(scales + (lengths - lengths.mean()).square().sum() / RELEVANCE_SD**2) / 2


class _LogDensity(torch.autograd.Function):
    """log N(reading | 0, similarity ⊗ signal + blocks on the diagonal), for a reading of [items, traits].

    Its gradient takes one inverse. GPyTorch's own differentiates the Cholesky factor, which takes three times as long.
    """

    @staticmethod
    def forward(context: Any, reading: Tensor, similarity: Tensor, signal: Tensor, blocks: Tensor) -> Tensor:
        covariance = similarity[:, None, :, None] * signal[:, None, :]
        covariance.diagonal(dim1=0, dim2=2).add_(blocks.permute(1, 2, 0))
        root, failure = torch.linalg.cholesky_ex(covariance.reshape(reading.numel(), -1))
        whitened = torch.linalg.solve_triangular(root, reading.reshape(-1, 1), upper=False)
        context.save_for_backward(root, whitened, similarity, signal)
        density = -(whitened.square().sum() + reading.numel() * math.log(2 * math.pi)) / 2 - root.diagonal().log().sum()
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
