"""Principal components of the features or of a kernel. In these, every model is a linear softmax under a ridge."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torchcrowd.devices import batch_slices

KERNELS = ("linear", "polynomial", "rbf")
NEGLIGIBLE = 1e-12  # an eigenvalue's share of the largest, below which it is rounding error


@dataclass(frozen=True)
class Expansion:
    """x as its kernel values against `centres` [centres, features], for each width in `gamma` [widths].

    The kernels are exp(-gamma |x - c|²) and (gamma x·c + 1)^degree. A linear model has no centres, and keeps x.
    """

    kernel: str
    centres: Tensor
    gamma: Tensor
    degree: int = 2

    @classmethod
    def identity(cls, x: Tensor) -> Self:
        return cls("linear", x[:0], x.new_ones(1))

    def __call__(self, x: Tensor) -> Tensor:
        """[widths, items, terms]."""
        if self.kernel == "linear":
            return x[None]
        gamma = self.gamma[:, None, None]
        if self.kernel == "polynomial":
            return (gamma * (x @ self.centres.T)).add_(1).pow_(self.degree)
        return (-gamma * squared_distances(x, self.centres)).exp_()


@dataclass(frozen=True)
class Readout:
    """An affine map of an expansion: `slope` is [widths, terms, outputs] and `intercept` [widths, 1, outputs]."""

    expansion: Expansion
    slope: Tensor
    intercept: Tensor

    def __call__(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """[widths, items, outputs]."""
        widths, terms, outputs = self.slope.shape
        result = x.new_empty(widths, len(x), outputs, dtype=dtype)
        for rows in batch_slices(len(x), 32 * widths * max(terms, outputs), x.device):
            result[:, rows] = torch.baddbmm(self.intercept, self.expansion(x[rows]), self.slope)
        return result

    def __getitem__(self, widths: slice) -> Self:
        expansion = replace(self.expansion, gamma=self.expansion.gamma[widths])
        return type(self)(expansion, self.slope[widths], self.intercept[widths])

    def then(self, weights: Tensor) -> Self:
        """This map followed by `weights` [outputs, new outputs]."""
        return type(self)(self.expansion, self.slope @ weights, self.intercept @ weights)


def linear_basis(x: Tensor) -> Readout:
    """A constant 1, then the principal components of `x` [items, features]: a rotation, so the ridge is unchanged."""
    mean = x.mean(0, keepdim=True)
    centred = x - mean
    if x.shape[1] <= len(x):
        axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[None]
    else:
        axes = centred.T @ _dual_axes((centred @ centred.T)[None])
    return _with_constant(Expansion.identity(x), mean[None], axes)


def kernel_basis(expansion: Expansion) -> Readout:
    """A constant 1, then the kernel's principal components, whose ridge is the kernel's norm.

    This is exact if the centres include the training items, and otherwise Nyström's approximation.
    """
    gram = expansion(expansion.centres)
    mean = gram.mean(1, keepdim=True)
    gram -= mean
    gram -= gram.mean(2, keepdim=True)
    return _with_constant(expansion, mean, _dual_axes(gram))


def squared_distances(x: Tensor, centres: Tensor) -> Tensor:
    """[items, centres]. Moving the origin among the centres keeps the digits of features that are far from 0."""
    x, centres = x - centres[0], centres - centres[0]
    return torch.addmm(x.square().sum(1, keepdim=True) + centres.square().sum(1), x, centres.T, alpha=-2).clamp_min_(0)


def _dual_axes(gram: Tensor) -> Tensor:
    """[widths, centres, rank] from centred Gram matrices. A width of lower rank gets columns of zeros."""
    values, vectors = torch.linalg.eigh(gram)
    kept = values > (NEGLIGIBLE * values[:, -1:]).clamp_min(NEGLIGIBLE**2)
    axes = (vectors * values.rsqrt().where(kept, 0.0)[:, None])[..., kept.any(0)]
    return axes - axes.mean(1, keepdim=True)


def _with_constant(expansion: Expansion, mean: Tensor, axes: Tensor) -> Readout:
    pad = torch.nn.functional.pad
    return Readout(expansion, pad(axes, (1, 0)), pad(-mean @ axes, (1, 0), value=1.0))
