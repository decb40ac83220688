"""The GP after the ratings: forecasts for new items, the consensus, and held-out forecasts without
refitting.

f(x) is linear in weights with a standard normal prior, [points x traits] of them. The variance that
the inducing points cannot carry joins each item's residual, as in FITC (Snelson and Ghahramani
2006). If every rated item is a point, this is the exact posterior.
"""

from typing import Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from torchcrowd.devices import batch_slices
from torchcrowd.errors import InputError
from torchcrowd.models.gp.kernels import kernel_of_distances
from torchcrowd.models.gp.model import JITTER, PriorGP, joint_normal
from torchcrowd.models.predictors import squared_distances
from torchcrowd.raters.gaussian import Normal, Pooled


class PosteriorGP(gpytorch.models.GP):
    """`prior`, through the inducing `points` [points, features], once `condition` has shown it the
    ratings.

    The weights have mean `weights` [points, traits], and `root` is the Cholesky factor of their
    precision. Pooled ratings and `Normal` results are [items, traits].
    """

    weights: Tensor
    root: Tensor
    _cached_kernel_root: Tensor | None
    _cached_coordinates: Tensor | None

    def __init__(self, prior: PriorGP, points: Tensor) -> None:
        super().__init__()
        points = points.detach().to(prior.mean)
        self.prior = prior
        self.register_buffer("points", points)
        self.register_buffer("weights", points.new_zeros(len(points), len(prior.mean)))
        self.register_buffer("root", points.new_ones(self.weights.numel()).diag())
        self.register_buffer("_cached_kernel_root", None, persistent=False)
        self.register_buffer("_cached_coordinates", None, persistent=False)

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The joint belief about the truths of new items `x` [items, features], in the ratings'
        units.
        """
        if x.ndim != 2 or x.shape[1] != self.points.shape[1]:
            raise InputError(
                f"x has shape {tuple(x.shape)}. Give items x {self.points.shape[1]} features."
            )
        x = x.to(self.points)
        coordinates = self._coordinates(x)
        mean, factor = self._latent(coordinates)
        factor = factor.flatten(0, 1)
        left_out = self.prior.covariance(self.prior.similarity(x, x) - coordinates @ coordinates.mT)
        return joint_normal(self.prior.mean + mean, factor @ factor.mT + left_out)

    def expected(self, x: Tensor) -> Tensor:
        """[items, traits]: the mean of `forward`, without the cost of its covariance."""
        on_points = torch.linalg.solve_triangular(self._kernel_root().mT, self.weights, upper=True)
        x = x.to(self.points)
        # GPyTorch centres the points on `x`, which doubles the work of a gradient.
        if self.prior.isotropic:
            similarity = kernel_of_distances(
                self.prior.kernel, squared_distances(x, self.points).clamp_min(1e-30)
            )
        else:
            similarity = self.prior.similarity(x, self.points)
        return self.prior.mean + similarity @ (on_points @ self.prior.signal.root().mT)

    @torch.no_grad()
    def condition(self, x: Tensor, pooled: Pooled) -> Self:
        """Take the ratings of the items `x`, in place of any earlier ones."""
        x = x.to(self.points)
        reading = self.prior.observe(pooled)
        signal_root = self.prior.signal.root()
        precision = x.new_ones(self.weights.numel()).diag()
        information = torch.zeros_like(self.weights)
        for rows in self._batches(len(x)):
            coordinates = self._coordinates(x[rows])
            noise = self._left_out(x[rows], coordinates) + reading.variance[rows].diag_embed()
            gain = signal_root.mT @ torch.linalg.inv(noise)
            weighted = coordinates[:, None, :, None] * (gain @ signal_root)[:, :, None, :]
            precision += (coordinates.mT @ weighted.flatten(1)).view_as(precision)
            information += coordinates.mT @ _times(gain, reading.mean[rows])
        self.root = torch.linalg.cholesky(precision)
        self.weights = torch.cholesky_solve(information.view(-1, 1), self.root).view_as(information)
        return self

    def moved_to(self, points: Tensor) -> Self:
        """The same posterior in other coordinates, in which its `points` are as similar to each
        other as before.
        """
        moved = type(self)(self.prior, points)
        moved.weights, moved.root = self.weights, self.root
        return moved

    def predict(self, x: Tensor) -> Normal:
        """The means and variances of `forward`, in memory that does not grow with the number of
        items.
        """
        truth = self._blank(x)
        for rows in self._batches(len(x)):
            mean, factor, left_out = self._marginals(x[rows])
            truth.mean[rows] += mean
            truth.variance[rows] = factor.square().sum(-1) + _diagonal(left_out)
        return truth

    def consensus(self, x: Tensor, pooled: Pooled) -> Normal:
        """The truth of the items that were conditioned on: their own ratings also speak of their
        residuals.
        """
        reading = self.prior.observe(pooled)
        truth = self._blank(x)
        for rows in self._batches(len(x)):
            mean, factor, left_out = self._marginals(x[rows])
            noise = reading.variance[rows].diag_embed()
            inverse = torch.linalg.inv(left_out + noise)
            kept = noise @ inverse
            truth.mean[rows] += mean + _times(left_out @ inverse, reading.mean[rows] - mean)
            truth.variance[rows] = (kept @ factor).square().sum(-1) + _diagonal(kept @ left_out)
        return truth

    def held_out(self, x: Tensor, pooled: Pooled, fold: Tensor | None = None) -> Normal:
        """The truth of the items that were conditioned on, as if without the ratings of their
        `fold` [items].

        By default each item is its own fold. At 1,000 items, refitting an `ExactGP` for each fold
        takes 6 times as long for ten folds, and 700 times for leave-one-out.
        """
        fold = torch.arange(len(x), device=x.device) if fold is None else fold
        reading = self.prior.observe(pooled)
        truth = self._blank(x)
        order = fold.argsort(stable=True)
        sizes = fold.unique(return_counts=True)[1]
        size_of_own_fold = sizes.repeat_interleave(sizes)
        for size in sizes.unique().tolist():
            folds = order[size_of_own_fold == size].view(-1, size)
            for batch in self._batches(len(folds), size):
                rows = folds[batch]
                belief = self._without(x[rows], Normal(reading.mean[rows], reading.variance[rows]))
                truth.mean[rows] += belief.mean
                truth.variance[rows] = belief.variance
        return truth

    def _without(self, x: Tensor, reading: Normal) -> Normal:
        """Take each fold's own readings back out of the posterior.

        All shapes start [folds, items].
        """
        mean, factor, left_out = (
            part.unflatten(0, x.shape[:2]) for part in self._marginals(x.flatten(0, 1))
        )
        if mean[0].numel() < len(self.root):  # a small fold touches few directions of the weights
            triangle = torch.linalg.qr(factor.flatten(1, 2).mT, mode="r").R
            factor = triangle.mT.unflatten(1, mean.shape[1:])
        whitening = torch.linalg.inv(
            torch.linalg.cholesky(left_out + reading.variance.diag_embed())
        )
        design = (whitening @ factor).flatten(1, 2)
        error = _times(whitening, reading.mean - mean).flatten(1)
        root = torch.linalg.cholesky(x.new_ones(factor.shape[-1]).diag() - design.mT @ design)
        shift = torch.cholesky_solve(design.mT @ error[..., None], root)
        widened = _divide(factor.flatten(1, 2), root)
        variance = widened.square().sum(-1).view_as(mean) + _diagonal(left_out)
        return Normal(mean - (factor.flatten(1, 2) @ shift).view_as(mean), variance)

    def _marginals(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        coordinates = self._coordinates(x)
        return *self._latent(coordinates), self._left_out(x, coordinates)

    def _latent(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """f(x)'s mean [items, traits], and a factor [items, traits, weights] of its covariance."""
        signal_root = self.prior.signal.root()
        design = (coordinates[:, None, :, None] * signal_root[:, None, :]).reshape(
            -1, len(self.root)
        )
        factor = _divide(design, self.root).unflatten(0, (len(coordinates), -1))
        return coordinates @ self.weights @ signal_root.mT, factor

    def _coordinates(self, x: Tensor) -> Tensor:
        """[items, points]: the whitened features in which f is linear."""
        # An exact fit asks for the points' own several times.
        is_points = not torch.is_grad_enabled() and torch.equal(x, self.points)
        if is_points and self._cached_coordinates is not None:
            return self._cached_coordinates
        coordinates = _divide(self.prior.similarity(x, self.points), self._kernel_root())
        self._cached_coordinates = coordinates if is_points else None
        return coordinates

    def _left_out(self, x: Tensor, coordinates: Tensor) -> Tensor:
        """[items, traits, traits]: the covariance of the part of the truth that the weights do not
        carry.
        """
        gap = (self.prior.self_similarity(x) - coordinates.square().sum(1)).clamp_min(0)
        return self.prior.unexplained() + gap[:, None, None] * self.prior.signal()

    def _kernel_root(self) -> Tensor:
        """The Cholesky factor of the points' kernel matrix.

        It is kept only while no gradient can change the kernel.
        """
        learning = torch.is_grad_enabled() and any(
            value.requires_grad for value in self.prior.kernel.parameters()
        )
        if self._cached_kernel_root is not None and not learning:
            return self._cached_kernel_root
        similarity = self.prior.similarity(self.points, self.points)
        jitter = JITTER * similarity.diagonal().mean()
        root, failure = torch.linalg.cholesky_ex(
            similarity.diagonal_scatter(similarity.diagonal() + jitter)
        )
        if failure:
            raise InputError(
                "The kernel is not positive definite on these features. Choose another."
            )
        self._cached_kernel_root = None if learning else root
        return root

    def _clear_cache(self) -> None:
        """GPyTorch calls this on `train()` and `load_state_dict`."""
        self._cached_kernel_root = self._cached_coordinates = None

    def _batches(self, count: int, items_each: int = 1) -> list[slice]:
        bytes_each = 64 * items_each * len(self.points) * len(self.prior.mean) ** 2
        return batch_slices(count, bytes_each, self.points.device)

    def _blank(self, x: Tensor) -> Normal:
        mean = self.prior.mean.repeat(len(x), 1)
        return Normal(mean, torch.empty_like(mean))


def _divide(rows: Tensor, root: Tensor) -> Tensor:
    """rows root⁻ᵀ, for a lower triangular `root`."""
    return torch.linalg.solve_triangular(root.mT, rows, upper=True, left=False)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)
