"""A safe step for many small concave problems at once."""

from collections.abc import Callable

import torch
from torch import Tensor

STEP_SIZES = (1.0, 0.4, 0.1, 0.01)


def best_step(objective: Callable[[Tensor], Tensor], point: Tensor, step: Tensor) -> Tensor:
    """The best of `point` [..., parameters] and a few points along `step`, by `objective` [...].

    Trying them all needs no synchronisation, unlike halving. A trial that scores NaN is never taken.
    """
    best, top = point, objective(point)
    for size in STEP_SIZES:
        trial = point + size * step
        score = objective(trial)
        better = score > top
        best, top = torch.where(better[..., None], trial, best), torch.where(better, score, top)
    return best
