"""The GP over the truth: its prior, and its posterior given the pooled ratings.

f(x) is linear in weights with a standard normal prior, [points x traits] of them. The variance that the points cannot
carry joins each item's residual, as in FITC (Snelson and Ghahramani 2006).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor, nn

from torchcrowd.devices import batch_slices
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


@dataclass(frozen=True)
class InducingBasis:
    """`points` is [points, features]."""

    prior: TruthPrior
    points: Tensor

    @cached_property
    def _root(self) -> Tensor:
        similarity = self.prior.similarity(self.points, self.points)
        similarity.diagonal().add_(JITTER)
        return torch.linalg.cholesky(similarity)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Coordinates [items, points], and the covariance [items, traits, traits] of the truth that they leave out."""
        similarity = self.prior.similarity(x, self.points)
        coordinates = torch.linalg.solve_triangular(self._root.mT, similarity, upper=True, left=False)
        gap = (1 - coordinates.square().sum(1)).clamp_min(0)
        return coordinates, self.prior.unexplained() + gap[:, None, None] * self.prior.signal()

    def batches(self, count: int, items_each: int = 1) -> list[slice]:
        return batch_slices(count, 64 * items_each * len(self.points) * len(self.prior.mean) ** 2, self.points.device)


@dataclass(frozen=True)
class Posterior:
    """The weights have mean `weights` [points, traits], and `root` is the Cholesky factor of their precision.

    A `reading` is what `TruthPrior.observe` makes of the ratings. Readings and results are [items, traits].
    """

    basis: InducingBasis
    weights: Tensor
    root: Tensor

    @classmethod
    def condition(cls, basis: InducingBasis, x: Tensor, reading: Normal) -> Self:
        signal_root = basis.prior.signal.root()
        points, traits = len(basis.points), len(signal_root)
        precision, pull = x.new_ones(points * traits).diag(), x.new_zeros(points, traits)
        for rows in basis.batches(len(x)):
            coordinates, left_out = basis(x[rows])
            gain = signal_root.mT @ torch.linalg.inv(left_out + reading.variance[rows].diag_embed())
            weighted = coordinates[:, None, :, None] * (gain @ signal_root)[:, :, None, :]
            precision += (coordinates.mT @ weighted.flatten(1)).view_as(precision)
            pull += coordinates.mT @ _times(gain, reading.mean[rows])
        root = torch.linalg.cholesky(precision)
        return cls(basis, torch.cholesky_solve(pull.view(-1, 1), root).view_as(pull), root)

    def predict(self, x: Tensor) -> Normal:
        """The truth of new items."""
        truth = self._blank(x)
        for rows in self.basis.batches(len(x)):
            mean, factor, left_out = self._latent(x[rows])
            truth.mean[rows] += mean
            truth.variance[rows] = factor.square().sum(-1) + _diagonal(left_out)
        return truth

    def consensus(self, x: Tensor, reading: Normal) -> Normal:
        """The truth of the items that were conditioned on: their own ratings also speak of their residuals."""
        truth = self._blank(x)
        for rows in self.basis.batches(len(x)):
            mean, factor, left_out = self._latent(x[rows])
            noise = reading.variance[rows].diag_embed()
            inverse = torch.linalg.inv(left_out + noise)
            kept = noise @ inverse
            truth.mean[rows] += mean + _times(left_out @ inverse, reading.mean[rows] - mean)
            truth.variance[rows] = (kept @ factor).square().sum(-1) + _diagonal(kept @ left_out)
        return truth

    def held_out(self, x: Tensor, reading: Normal, fold: Tensor) -> Normal:
        """The truth of the items that were conditioned on, as if without the ratings of their `fold` [items]."""
        truth, order, sizes = self._blank(x), fold.argsort(stable=True), fold.unique(return_counts=True)[1]
        size_of_own_fold = sizes.repeat_interleave(sizes)
        for size in sizes.unique().tolist():
            folds = order[size_of_own_fold == size].view(-1, size)
            for batch in self.basis.batches(len(folds), size):
                rows = folds[batch]
                mean, truth.variance[rows] = self._without(x[rows], Normal(reading.mean[rows], reading.variance[rows]))
                truth.mean[rows] += mean
        return truth

    def _without(self, x: Tensor, reading: Normal) -> Normal:
        """Take each fold's own readings back out of the posterior. All shapes start [folds, items]."""
        mean, factor, left_out = (part.unflatten(0, x.shape[:2]) for part in self._latent(x.flatten(0, 1)))
        if mean[0].numel() < len(self.root):  # a small fold touches few directions of the weights
            factor = torch.linalg.qr(factor.flatten(1, 2).mT, mode="r").R.mT.unflatten(1, mean.shape[1:])
        whitening = torch.linalg.inv(torch.linalg.cholesky(left_out + reading.variance.diag_embed()))
        taught, surprise = (whitening @ factor).flatten(1, 2), _times(whitening, reading.mean - mean).flatten(1)
        root = torch.linalg.cholesky(x.new_ones(factor.shape[-1]).diag() - taught.mT @ taught)
        shift = torch.cholesky_solve(taught.mT @ surprise[..., None], root)
        widened = torch.linalg.solve_triangular(root.mT, factor.flatten(1, 2), upper=True, left=False)
        variance = widened.square().sum(-1).view_as(mean) + _diagonal(left_out)
        return Normal(mean - (factor.flatten(1, 2) @ shift).view_as(mean), variance)

    def _latent(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """f(x)'s mean [items, traits], a factor [items, traits, weights] of its covariance, and what f leaves out."""
        coordinates, left_out = self.basis(x)
        signal_root = self.basis.prior.signal.root()
        design = (coordinates[:, None, :, None] * signal_root[:, None, :]).reshape(-1, len(self.root))
        factor = torch.linalg.solve_triangular(self.root.mT, design, upper=True, left=False)
        return coordinates @ self.weights @ signal_root.mT, factor.unflatten(0, (len(x), -1)), left_out

    def _blank(self, x: Tensor) -> Normal:
        mean = self.basis.prior.mean.repeat(len(x), 1)
        return Normal(mean, torch.empty_like(mean))


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)
