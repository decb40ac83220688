"""Conditioning the GP on pooled ratings through inducing points. If they are the rated items, this is exact.

f(x) is linear in weights with a standard normal prior, [points x traits] of them. The variance that the points cannot
carry joins each item's residual, as in FITC (Snelson and Ghahramani 2006).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchcrowd.devices import batch_slices
from torchcrowd.models.gp.prior import JITTER, TruthPrior
from torchcrowd.raters.gaussian import Normal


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
