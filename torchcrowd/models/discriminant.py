"""A linear model in closed form: shrunk linear discriminants, or ridge regression."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# The ridge grows with features per item, as the noise in a covariance does.
LEAST_RIDGE, RIDGE_PER_RATIO = 0.02, 0.6


class Discriminant:
    """The moments of one training set, from which the model of any subset is one small solve.

    `x` is [items, features], centred. `targets` is [items, classes] probabilities, or [items, 1] numbers.
    """

    def __init__(self, x: Tensor, targets: Tensor) -> None:
        self.items, self.features = x.shape
        self.mean_target = targets.mean(0)
        self.regression = targets.shape[1] == 1
        scatter, self.cross = x.T @ x / len(x), x.T @ targets / len(x)
        if not self.regression:
            self.cross = self.cross / self.mean_target.clamp_min(1e-12)  # the class means
            scatter = scatter - (self.cross * self.mean_target) @ self.cross.T
        # One more feature, always zero, pads the smaller subsets of a batch.
        self.scatter, self.cross = pad(scatter, (0, 1, 0, 1)), pad(self.cross, (0, 0, 0, 1))

    def weights(self, columns: Tensor, width: int | None = None) -> Tensor:
        """[subsets, size, outputs] for `columns` [subsets, size], where the number of features marks padding.

        If the columns are a rotation of more features, `width` is their number.
        """
        scatter = self.scatter[columns[:, :, None], columns[:, None, :]]
        sizes = width or (columns < self.features).sum(1, keepdim=True)
        ridge = LEAST_RIDGE + RIDGE_PER_RATIO * sizes / self.items
        scatter.diagonal(dim1=1, dim2=2).add_(ridge)
        factor = torch.linalg.cholesky_ex(scatter.mT).L
        half = torch.linalg.solve_triangular(factor, self.cross[columns], upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True)

    def predict(self, columns: Tensor, x: Tensor) -> Tensor:
        """[subsets, outputs, items]: logits or numbers for `x` [items, features]."""
        weights = self.weights(columns)
        offset = self.mean_target
        if not self.regression:
            offset = self.mean_target.log() - (weights * self.cross[columns]).sum(1) / 2
        dense = weights.new_zeros(len(columns), weights.shape[2], self.features + 1)
        dense.scatter_(2, columns[:, None].expand_as(weights.mT), weights.mT)
        return dense[..., :-1] @ x.T + offset[..., None]
