"""The GP after the ratings: forecasts, the consensus, and held-out forecasts without refitting.

f(x) is linear in weights with a standard normal prior, [points x traits] of them. The variance that
the inducing points cannot carry joins each item's residual, as in FITC (Snelson and Ghahramani
2006). If every rated item is a point, this is the exact posterior.
"""

from typing import Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor, nn
from torch.linalg import diagonal

from torchcrowd.devices import batch_slices
from torchcrowd.errors import InputError
from torchcrowd.models.gp.model import JITTER, PriorGP, joint_normal
from torchcrowd.raters.gaussian import Normal, Pooled


class PosteriorGP(gpytorch.models.GP):
    """`prior`, through the inducing `points` [points, features], once `condition` has run.

    The weights have mean `weights` [points, traits], and `root` is the Cholesky factor of their
    precision. Pooled ratings and `Normal` results are [items, traits].
    """

    weights: Tensor
    root: Tensor
    _cached_kernel_root: Tensor | None

    __call__ = nn.Module.__call__  # GPyTorch's skips the hooks

    def __init__(self, prior: PriorGP, points: Tensor) -> None:
        super().__init__()
        points = points.detach().to(prior.mean)
        self.prior = prior
        self.register_buffer("points", points)
        self.register_buffer("weights", points.new_zeros(len(points), len(prior.mean)))
        self.register_buffer("root", points.new_ones(self.weights.numel()).diag())
        self.register_buffer("_cached_kernel_root", None, persistent=False)

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The joint belief about the truths of new items `x` [items, features]."""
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
        similarity = self.prior.similarity(x.to(self.points), self.points)
        return self.prior.mean + similarity @ (on_points @ self.prior.signal.root().mT)

    @torch.no_grad()
    def condition(self, x: Tensor, pooled: Pooled, *, same_noise: bool = False) -> Self:
        """Take the ratings of the items `x`, in place of any earlier ones.

        With `same_noise`, only their means have changed, so `root` stays.
        """
        x = x.to(self.points)
        reading = self.prior.observe(pooled)
        signal_root = self.prior.signal.root()
        precision = x.new_ones(self.weights.numel()).diag()
        information = torch.zeros_like(self.weights)
        for rows in self._batches(len(x)):
            coordinates = self._coordinates(x[rows])
            noise = self._left_out(x[rows], coordinates) + reading.variance[rows].diag_embed()
            gain = signal_root.mT @ noise.inverse()
            information += coordinates.mT @ _times(gain, reading.mean[rows])
            if not same_noise:
                weighted = coordinates[:, None, :, None] * (gain @ signal_root)[:, :, None, :]
                precision += (coordinates.mT @ weighted.flatten(1)).view_as(precision)
        self.root = self.root if same_noise else torch.linalg.cholesky(precision)
        self.weights = torch.cholesky_solve(information.view(-1, 1), self.root).view_as(information)
        return self

    def predict(self, x: Tensor) -> Normal:
        """The means and variances of `forward`, in memory that does not grow with the items."""
        x = x.to(self.points)
        truth = self._blank(x)
        for rows in self._batches(len(x)):
            mean, factor, left_out = self._marginals(x[rows])
            truth.mean[rows] += mean
            truth.variance[rows] = factor.square().sum(-1) + diagonal(left_out)
        return truth

    def consensus(self, x: Tensor, pooled: Pooled) -> Normal:
        """The truth of the items that were conditioned on.

        Unlike a forecast, it has what their own ratings say of their residuals.
        """
        reading = self.prior.observe(pooled)
        truth = self._blank(x)
        for rows in self._batches(len(x)):
            mean, factor, left_out = self._marginals(x[rows])
            noise = reading.variance[rows].diag_embed()
            inverse = (left_out + noise).inverse()
            kept = noise @ inverse
            truth.mean[rows] += mean + _times(left_out @ inverse, reading.mean[rows] - mean)
            truth.variance[rows] = (kept @ factor).square().sum(-1) + diagonal(kept @ left_out)
        return truth

    def held_out(self, x: Tensor, pooled: Pooled, fold: Tensor | None = None) -> Normal:
        """The truth of the conditioning items, as if without the ratings of their `fold` [items].

        By default each item is its own fold. At 1,000 items, refitting an `ExactGP` for each fold
        takes 6 times as long for ten folds, and 700 times for leave-one-out.
        """
        fold = torch.arange(len(x), device=x.device) if fold is None else fold
        reading = self.prior.observe(pooled)
        truth = self._blank(x)
        order = fold.argsort(stable=True)
        sizes = fold.unique(return_counts=True)[1]
        fold_size = sizes.repeat_interleave(sizes)
        for size in sizes.unique().tolist():
            folds = order[fold_size == size].view(-1, size)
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
        marginals = self._marginals(x.flatten(0, 1))
        mean, factor, left_out = (part.unflatten(0, x.shape[:2]) for part in marginals)
        factor = factor.flatten(1, 2)
        if factor.shape[1] < len(self.root):  # a small fold touches few directions of the weights
            factor = torch.linalg.qr(factor.mT, mode="r").R.mT
        noise = left_out + reading.variance.diag_embed()
        whitening = torch.linalg.cholesky(noise).inverse()
        design = (whitening @ factor.unflatten(1, mean.shape[1:])).flatten(1, 2)
        error = _times(whitening, reading.mean - mean).flatten(1)
        identity = x.new_ones(factor.shape[-1]).diag()
        root = torch.linalg.cholesky(identity - design.mT @ design)
        shift = torch.cholesky_solve(design.mT @ error[..., None], root)
        variance = _divide(factor, root).square().sum(-1).view_as(mean) + diagonal(left_out)
        return Normal(mean - (factor @ shift).view_as(mean), variance)

    def _marginals(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        coordinates = self._coordinates(x)
        return *self._latent(coordinates), self._left_out(x, coordinates)

    def _latent(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """f(x)'s mean [items, traits], and a factor [items, traits, weights] of its covariance."""
        signal_root = self.prior.signal.root()
        design = coordinates[:, None, :, None] * signal_root[:, None, :]
        factor = _divide(design.reshape(-1, len(self.root)), self.root)
        return coordinates @ self.weights @ signal_root.mT, factor.unflatten(0, design.shape[:2])

    def _coordinates(self, x: Tensor) -> Tensor:
        """[items, points]: the whitened features in which f is linear."""
        if not torch.is_grad_enabled() and torch.equal(x, self.points):
            return self._kernel_root()  # the same, but for the jitter
        return _divide(self.prior.similarity(x, self.points), self._kernel_root())

    def _left_out(self, x: Tensor, coordinates: Tensor) -> Tensor:
        """[items, traits, traits]: the covariance of the truth that the weights do not carry."""
        gap = (self.prior.self_similarity(x) - coordinates.square().sum(1)).clamp_min(0)
        signal, unexplained = self.prior.parts()
        return unexplained + gap[:, None, None] * signal

    def _kernel_root(self) -> Tensor:
        """The Cholesky factor of the points' kernel matrix.

        It is kept only while no gradient can change the kernel.
        """
        parameters = self.prior.kernel.parameters()
        learning = torch.is_grad_enabled() and any(value.requires_grad for value in parameters)
        exporting = torch.compiler.is_exporting()
        if self._cached_kernel_root is not None and (exporting or not learning):
            return self._cached_kernel_root
        points = self.points.double()  # float32 would lose the jitter
        similarity = self.prior.similarity(points, points)
        variances = similarity.diagonal()
        jittered = similarity.diagonal_scatter(variances + JITTER * variances.mean())
        root, failure = torch.linalg.cholesky_ex(jittered)
        root = root.to(self.points).contiguous()
        if exporting:
            return root
        if failure:
            raise InputError(
                "The kernel is not positive definite on these features. Choose another."
            )
        self._cached_kernel_root = None if learning else root
        return root

    def _clear_cache(self) -> None:
        """GPyTorch calls this on `train()` and `load_state_dict`."""
        self._cached_kernel_root = None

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
