"""P(said <= k | truth c) = sigmoid(threshold_k - slope * c), for many raters at once.

A `point` is [..., classes]: the rising thresholds, then the slope. The log-likelihood is concave in it.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

DAMPING = 1e-9


def _ranks(point: Tensor) -> Tensor:
    return torch.arange(point.shape[-1], dtype=point.dtype, device=point.device)[:, None]


def _margins(point: Tensor) -> Tensor:
    """[..., truth, classes - 1]: the logit of saying at most each grade."""
    return point[..., None, :-1] - point[..., None, -1:] * _ranks(point)


def log_grade_chances(point: Tensor) -> Tensor:
    """[..., truth, said]."""
    # sigmoid(u) - sigmoid(l) = sigmoid(u) sigmoid(-l) (1 - exp(l - u)), which does not cancel in the tails.
    margins = _margins(point)
    at_most = logsigmoid(margins)
    width = torch.log(-torch.expm1(-point[..., None, :-1].diff()))
    return pad(at_most, (0, 1)) + pad(at_most - margins, (1, 0)) + pad(width, (1, 1))


def newton_step(point: Tensor, counts: Tensor) -> Tensor:
    """[..., classes]: toward the maximum of `(counts * log_grade_chances(point)).sum()`."""
    ranks, at_most = _ranks(point), _margins(point).sigmoid()
    beside = counts[..., :-1] + counts[..., 1:]
    pull, curve = counts[..., :-1] - beside * at_most, beside * at_most * (1 - at_most)

    odds = 1 / torch.expm1(point[..., :-1].diff())
    gap_pull = counts[..., 1:-1].sum(-2) * odds
    gap_curve = gap_pull * (1 + odds)

    threshold_gradient = pull.sum(-2) + pad(gap_pull, (1, 0)) - pad(gap_pull, (0, 1))
    gradient = torch.cat([threshold_gradient, -(ranks * pull).sum((-2, -1))[..., None]], -1)

    threshold_curve = curve.sum(-2) + pad(gap_curve, (1, 0)) + pad(gap_curve, (0, 1))
    diagonal = torch.cat([threshold_curve, (ranks**2 * curve).sum((-2, -1))[..., None]], -1)
    upper = torch.diag_embed(pad(-gap_curve, (0, 1)), 1)
    upper[..., :-1, -1] = -(ranks * curve).sum(-2)
    hessian = torch.diag_embed(diagonal + DAMPING) + upper + upper.mT
    return torch.linalg.solve_ex(hessian, gradient[..., None]).result[..., 0]
