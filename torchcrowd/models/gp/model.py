"""The GP prior over the truths of one or more traits: its kernel, and the evidence under it."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Self

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import Positive
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel, MaternKernel, PeriodicKernel, RBFKernel
from linear_operator import to_linear_operator
from torch import Tensor, nn

from torchcrowd.errors import InputError, listing
from torchcrowd.models.predictors import held_out_errors, squared_distances
from torchcrowd.raters.gaussian import Normal, Pooled

KERNELS = {"rbf": RBFKernel, "matern": MaternKernel}
LOG_SCALE_SD = 2.0  # of the weak log-normal priors on the length scale and the signal's size
RELEVANCE_SD = 0.7  # of the log length scales of single features about their mean
LOG_SCALE_STEP = 0.2  # the rough standard error of a log scale
JITTER = 1e-9
# Relative to the truths'; it stands in for 0, so that all items have one shape.
UNRATED_PRECISION = 1e-10

Steps = dict[Tensor, Tensor | float]
"""The rough standard error of each parameter."""


class PriorGP(gpytorch.models.GP):
    """A Gaussian process over the truths of items and traits, in float64.

    Cov(item i, trait s; item j, trait t) = k(x_i, x_j) signal[s, t] + [i = j] residual[s, t].

    `kernel` is `rbf`, `matern`, or a GPyTorch kernel, which is copied. `ard_num_dims` gives a named
    kernel that many length scales. Call `start_from` before training it.
    """

    __call__ = nn.Module.__call__  # GPyTorch's skips the hooks

    def __init__(
        self,
        kernel: str | Kernel = "rbf",
        *,
        traits: int = 1,
        ard_num_dims: int | None = None,
        residual: bool = True,
    ) -> None:
        super().__init__()
        self.kernel = _new_kernel(kernel, ard_num_dims)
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
        covariance = torch.atleast_2d(consensus.mean.T.cov(correction=0))
        covariance += consensus.variance.mean(0).diag()
        self.unit.copy_(covariance.diagonal().sqrt())
        covariance = 0.95 * covariance + 0.05 * covariance.diagonal().diag()
        self.signal.assign(covariance)
        if self.residual is not None:
            self.residual.assign(covariance / 3)

        x = x.to(self.mean)
        spread = (x - x[0]).var(0, correction=0).sum().sqrt()
        self.typical_length.copy_(spread.where(spread > 0, 1.0))
        # At GPyTorch's default length of 0.69, items with many features are all unrelated.
        for part in self._with_length_scales():
            raw = part.raw_lengthscale
            start = part.raw_lengthscale_constraint.inverse_transform(self.typical_length)
            if raw.requires_grad and not raw.any() and start.isfinite():
                raw.fill_(start)
        if self.kernel_unit is not None:
            check_kernel(self.kernel, x)
            size = self.kernel(x, diag=True).mean()
            self.kernel_unit.copy_(size.where(size > 0, 1.0))
        return self

    def similarity(self, left: Tensor, right: Tensor) -> Tensor:
        """[left, right]: the kernel."""
        # GPyTorch's own distances double the work of a gradient, and cannot be exported.
        if self.kernel_unit is None:
            length = self.kernel.lengthscale
            return self._of_distances(squared_distances(left / length, right / length))
        columns = self.kernel.active_dims
        if columns is not None:
            left, right = left[:, columns], right[:, columns]
        # Calling the kernel would give a lazy operator, whose first use imports torch's compiler.
        return self.kernel.forward(left, right).to_dense() / self.kernel_unit

    def similarity_among(self, x: Tensor) -> Callable[[], Tensor]:
        """`similarity(x, x)` as a function of the kernel's current parameters."""
        # A named kernel with one length scale needs only the distances.
        if self.kernel_unit is not None or self.kernel.ard_num_dims:
            return lambda: self.similarity(x, x)
        squared = squared_distances(x, x).fill_diagonal_(0)
        return lambda: self._of_distances(squared, self.kernel.lengthscale[0, 0])

    def self_similarity(self, x: Tensor) -> Tensor | float:
        """[items]: the diagonal of `similarity(x, x)`, which is 1 for the named kernels."""
        return 1.0 if self.kernel_unit is None else self.kernel(x, diag=True) / self.kernel_unit

    def parts(self) -> tuple[Tensor, Tensor]:
        """[traits, traits] each: the covariance that features can explain, and the rest."""
        signal = self.signal()
        jitter = JITTER * signal
        return signal, jitter if self.residual is None else jitter + self.residual()

    def covariance(self, similarity: Tensor, noise: Tensor | None = None) -> Tensor:
        """Of the flattened truths [items, traits], given the items' `similarity` [items, items].

        With the variances of `noise` [items, traits], it is that of readings of them.
        """
        signal, unexplained = self.parts()
        blocks = unexplained[None] if noise is None else unexplained + noise.diag_embed()
        covariance = similarity[:, None, :, None] * signal[:, None, :]
        covariance.diagonal(dim1=0, dim2=2).add_(blocks.permute(1, 2, 0))
        return covariance.reshape(len(similarity) * len(signal), -1)

    def observe(self, pooled: Pooled) -> Normal:
        """Pooled ratings [items, traits] as noisy readings of the truth, less its prior mean."""
        reading = (pooled.mean - self.mean).where(pooled.precision > 0, 0.0)
        return Normal(reading, 1 / pooled.precision.maximum(UNRATED_PRECISION / self.unit**2))

    def log_evidence(self, similarity: Tensor, pooled: Pooled) -> Tensor:
        """The exact log density of all the pooled ratings, from one row per item and trait."""
        reading = self.observe(pooled)
        covariance = self.covariance(similarity, reading.variance)
        density = _log_density(reading.mean.flatten(), covariance)
        return density + pooled.log_scatter(reading.variance).sum()

    def held_out_errors(self, similarity: Tensor, pooled: Pooled, fold: np.ndarray) -> Normal:
        """[items, traits]: each pooled rating's error and its variance, given the other folds.

        `fold` is [items].
        """
        reading = self.observe(pooled)
        covariance = self.covariance(similarity, reading.variance)
        flat = held_out_errors(covariance, reading.mean.reshape(-1, 1), fold.repeat(len(self.mean)))
        return Normal(*(part.view_as(reading.mean) for part in flat))

    def log_prior(self) -> Tensor:
        """The kernel's own priors, and weak log-normal ones on the signal and other length scales.

        These stop the length scale and the signal from growing together without end.
        """
        log_sizes = (self.signal().diagonal() / self.unit**2).log() / 2
        total = log_normal(log_sizes, LOG_SCALE_SD)
        for _, owner, prior, value_of, _ in self.kernel.named_priors():
            total += prior.log_prob(value_of(owner)).sum()
        for part in self._with_length_scales():
            if not hasattr(part, "lengthscale_prior"):
                log_lengths = (part.lengthscale / self.typical_length).log()
                common = log_lengths.mean()
                total += log_normal(common, LOG_SCALE_SD)
                if part.ard_num_dims:
                    total += log_normal(log_lengths - common, RELEVANCE_SD)
        return total

    @torch.enable_grad()
    def standard_errors(self, items: int) -> Steps:
        """The rough standard error of each raw parameter, after a fit to `items`.

        A length scale's is a share of its size, whatever its constraint.
        """
        errors: Steps = dict.fromkeys(self.parameters(), LOG_SCALE_STEP)
        errors[self.mean] = self.unit / 3
        if self.residual is not None:
            errors |= dict.fromkeys(self.residual.parameters(), items**-0.5)
        for part in self._with_length_scales():
            raw = part.raw_lengthscale
            if raw.requires_grad:
                (slope,) = torch.autograd.grad(part.lengthscale.log().sum(), raw)
                errors[raw] = (LOG_SCALE_STEP if raw.numel() == 1 else RELEVANCE_SD / 2) / slope
        return errors

    def _with_length_scales(self) -> list[Kernel]:
        """The kernel's parts with a length scale in the features' units, so no periodic ones."""
        return [
            part
            for part in self.kernel.modules()
            if getattr(part, "has_lengthscale", False) and not isinstance(part, PeriodicKernel)
        ]

    def _of_distances(self, squared: Tensor, length: Tensor | float = 1.0) -> Tensor:
        """A named kernel, from `squared` distances."""
        if isinstance(self.kernel, RBFKernel):
            return (squared * (-0.5 / length**2)).exp_()
        scaled = squared.clamp_min(1e-30).sqrt() * (5**0.5 / length)  # the slope at 0 is infinite
        return (1 + scaled + scaled.square() / 3) * (-scaled).exp()


class TraitCovariance(nn.Module):
    """A traits x traits covariance, stored free of units as log scales and a unit triangle."""

    def __init__(self, traits: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(traits))
        self.mixing = nn.Parameter(torch.zeros(traits, traits))

    def assign(self, covariance: Tensor) -> None:
        root = torch.linalg.cholesky(covariance)
        self.log_scale.copy_(root.diagonal().log())
        self.mixing.copy_((root / root.diagonal()[:, None]).tril(-1))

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
    if mean.shape[1] == 1:
        return MultivariateNormal(mean[:, 0], lazy)
    return MultitaskMultivariateNormal(mean, lazy)


def _new_kernel(kernel: str | Kernel, ard_num_dims: int | None) -> Kernel:
    """The kernel of that name, or a copy of the one given."""
    if isinstance(kernel, Kernel):
        if ard_num_dims is not None:
            raise InputError(
                "ard applies to kernels given by name. Drop it, and give the kernel ard_num_dims."
            )
        return deepcopy(kernel)
    if not isinstance(kernel, str) or kernel not in KERNELS:
        raise InputError(
            f"The GP has no kernel {kernel!r}. Choose from {listing(KERNELS)}, or give a GPyTorch "
            "kernel instance."
        )
    logarithmic = Positive(transform=torch.exp, inv_transform=torch.log)
    return KERNELS[kernel](ard_num_dims=ard_num_dims, lengthscale_constraint=logarithmic)


def check_kernel(kernel: Kernel, x: Tensor) -> None:
    """Refuse a kernel that does not give one number for each pair of rows of `x`."""
    sample = x[:3]
    try:
        shape = kernel(sample).to_dense().shape
    except (RuntimeError, IndexError) as error:
        raise InputError(
            f"The kernel fails on {x.shape[1]} features: {error} Check its ard_num_dims and "
            "active_dims."
        ) from error
    if shape != (len(sample), len(sample)):
        raise InputError(
            "The kernel has a batch shape or several outputs. Give a plain one; MultiTaskGP adds "
            "traits."
        )


def log_normal(values: Tensor, sd: float) -> Tensor:
    """The summed log density of a normal about 0, up to a constant."""
    return values.square().sum() * (-0.5 / sd**2)


def _log_density(reading: Tensor, covariance: Tensor) -> Tensor:
    """log N(`reading` | 0, `covariance`), or NaN if that is not positive definite.

    Its gradient takes one inverse. GPyTorch's `log_prob`, which `CrowdMarginalLogLikelihood` uses,
    differentiates the Cholesky factor: at 1,000 items that takes three times as long.
    """
    root, failure = torch.linalg.cholesky_ex(covariance.detach().mT)  # the same, in LAPACK's order
    if failure:
        return reading.new_tensor(math.nan)
    fixed = reading.detach()
    inverse = root.cholesky_inverse().mT
    weights = inverse @ fixed
    log_determinant = 2 * root.diagonal().log().sum()
    density = -(weights @ fixed + log_determinant + len(fixed) * math.log(2 * math.pi)) / 2
    # A term that is linear in both arguments, and has the density's gradient.
    slope = inverse.addr_(weights, weights, beta=-0.5, alpha=0.5)
    tangent = slope.flatten() @ covariance.flatten() - weights @ reading
    return density + (tangent - tangent.detach())
