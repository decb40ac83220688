"""Working in the span of the items, which is cheaper where they have more features than there are
items.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

WIDE = 2  # with more features per item than this, the change of coordinates pays for itself
GRAM_JITTER = 1e-13  # of the trace


@dataclass(frozen=True)
class Span:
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
        """[features, outputs]: the same linear map as `slope` [coordinates, outputs], but for a
        constant.
        """
        if self.centred is None:
            return slope
        return self.centred.T @ torch.linalg.solve_triangular(self.coordinates.T, slope, upper=True)
