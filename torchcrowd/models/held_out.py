"""Cross-validating a Gaussian process, or the equivalent kernel ridge regression, without refitting
it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


def held_out_errors(
    covariance: Tensor, target: Tensor, folds: Iterable[Tensor]
) -> tuple[Tensor, Tensor]:
    """The error [items, outputs] in forecasting `target` from the other folds, and its expected
    variance [items].

    `covariance` [items, items] includes the noise, or ridge. `folds` has each fold's positions. One
    inverse serves them all (Rasmussen and Williams 2006, 5.4.2).
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    weights = inverse @ target
    errors, variances = torch.empty_like(target), target.new_empty(len(target))
    for held in folds:
        among_held = torch.cholesky_inverse(
            torch.linalg.cholesky(inverse.mT.index_select(0, held).index_select(1, held))
        )
        errors[held], variances[held] = among_held @ weights[held], among_held.diagonal()
    return errors, variances
