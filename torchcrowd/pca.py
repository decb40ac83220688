"""Fewer coordinates for the same items: principal components, and the space that the rows span."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

NEGLIGIBLE = 1e-12  # an eigenvalue's share of the largest, below which it is rounding error
WIDE = 2  # with more features per item than this, working in the row space pays for itself
GRAM_JITTER = 1e-13  # of the trace


def principal_axes(centred: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of squares [axes] along the principal axes [features, axes], largest first.

    `centred` is [items, features]. With fewer items than features, only the axes that the items
    span are given. An axis's sign is arbitrary and would differ between devices, so its largest
    entry is made positive.
    """
    values = centred.double()
    if values.shape[1] <= len(values):
        squares, axes = torch.linalg.eigh(values.T @ values)
    else:
        squares, weights = torch.linalg.eigh(values @ values.T)
        spanned = above_rounding(squares)
        squares = squares[spanned]
        axes = values.T @ (weights[:, spanned] * squares.rsqrt())
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    return squares.flip(0).clamp_min(0).to(centred), (axes * signs).flip(1).to(centred)


def above_rounding(eigenvalues: Tensor) -> Tensor:
    """Which of the rising `eigenvalues` [..., axes] are more than rounding error."""
    return eigenvalues > (NEGLIGIBLE * eigenvalues[..., -1:]).clamp_min(NEGLIGIBLE**2)


def axes_explaining(squares: Tensor, share: float) -> int:
    """How many leading axes hold this share of the variance."""
    return min(int((squares.cumsum(0) < share * squares.sum()).sum()) + 1, len(squares))


class RowSpace(NamedTuple):
    """`coordinates` has a row per item, and the items are as far apart in it as in their features.

    For wide features it is the Cholesky factor of the Gram matrix of `centred` [items, features].
    Otherwise it is the features themselves, and `centred` is None.
    """

    coordinates: Tensor
    centred: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """`x` is [items, features], in float64."""
        if x.shape[1] <= WIDE * len(x):
            return cls(x)
        centred = x - x.mean(0)
        gram = centred @ centred.T
        gram.diagonal().add_(GRAM_JITTER * gram.trace())
        root, failed = torch.linalg.cholesky_ex(gram)
        return cls(x) if failed else cls(root, centred)

    def on_features(self, slope: Tensor) -> Tensor:
        """[features, outputs]: the map `slope` [coordinates, outputs], up to a constant."""
        if self.centred is None:
            return slope
        return self.centred.T @ torch.linalg.solve_triangular(self.coordinates.T, slope, upper=True)
