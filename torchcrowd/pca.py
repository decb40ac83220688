"""Principal component analysis."""

import torch
from torch import Tensor

NEGLIGIBLE = 1e-12  # an eigenvalue's share of the largest, below which it is rounding error


def principal_axes(centred: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of squares [axes] along the principal axes [features, axes] of `centred`
    [items, features].

    The largest come first. With fewer items than features, only the axes that the items span are
    given. An axis's sign is arbitrary and would differ between devices, so its largest entry is
    made positive.
    """
    values = centred.double()
    if values.shape[1] <= len(values):
        squares, axes = torch.linalg.eigh(values.T @ values)
    else:
        squares, weights = torch.linalg.eigh(values @ values.T)
        spanned = squares > (NEGLIGIBLE * squares[-1]).clamp_min(NEGLIGIBLE**2)
        squares, axes = (
            squares[spanned],
            values.T @ (weights[:, spanned] * squares[spanned].rsqrt()),
        )
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    return squares.flip(0).clamp_min(0).to(centred.dtype), (axes * signs).flip(1).to(centred.dtype)


def axes_explaining(squares: Tensor, share: float) -> int:
    """How many leading axes hold this share of the variance."""
    return min(int((squares.cumsum(0) < share * squares.sum()).sum()) + 1, len(squares))
