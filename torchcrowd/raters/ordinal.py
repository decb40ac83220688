"""Raters of ordered grades: each perceives the true grade with noise, and cuts that scale at their own points."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad

from torchcrowd.raters.base import filled
from torchcrowd.raters.confusion import MatrixRaters
from torchcrowd.raters.newton import best_step

START_SLOPE = 3.0
DAMPING = 1e-9


class OrdinalRaters(MatrixRaters):
    """P(said <= k | truth c) = sigmoid(threshold_k - slope * c): a cumulative logit per rater.

    That is `classes` numbers a rater, where a confusion matrix has `classes * (classes - 1)`. The thresholds are stored
    as the first and the logs of the gaps, so any gradient step keeps them in order.
    """

    name = "ordinal"

    def __init__(self, annotators: int, classes: int, fits: int = 1) -> None:
        super().__init__(annotators, classes, fits)
        self.first = nn.Parameter(filled(START_SLOPE / 2, fits, annotators, 1))
        self.log_gaps = nn.Parameter(filled(math.log(START_SLOPE), fits, annotators, classes - 2))
        self.slope = nn.Parameter(filled(START_SLOPE, fits, annotators, 1))

    @property
    def cut_points(self) -> Tensor:
        """[fits, annotators, classes - 1], in ranks: a rater without bias cuts at 0.5, 1.5 and so on."""
        return self._packed()[..., :-1] / self.slope

    @property
    def noise(self) -> Tensor:
        """[fits, annotators]: the standard deviation of the perceived grade, in ranks."""
        return math.pi / math.sqrt(3) / self.slope[..., 0].abs()

    def log_confusion(self) -> Tensor:
        return _log_confusion(self._packed())

    def maximise(self, counts: Tensor) -> None:
        point = self._packed()
        step = _newton_step(point, counts)
        point = best_step(lambda trial: (counts * _log_confusion(trial)).sum((-2, -1)), point, step)
        self.first.copy_(point[..., :1])
        self.log_gaps.copy_(point[..., :-1].diff().log())
        self.slope.copy_(point[..., -1:])

    def _packed(self) -> Tensor:
        """[fits, annotators, classes]: the thresholds, then the slope. The log-likelihood is concave in these."""
        thresholds = torch.cat([self.first, self.log_gaps.exp()], -1).cumsum(-1)
        return torch.cat([thresholds, self.slope], -1)


def _ranks(point: Tensor) -> Tensor:
    return torch.arange(point.shape[-1], dtype=point.dtype, device=point.device)[:, None]


def _margins(point: Tensor) -> Tensor:
    """[..., truth, classes - 1]: the logit of saying at most each grade."""
    return point[..., None, :-1] - point[..., None, -1:] * _ranks(point)


def _log_confusion(point: Tensor) -> Tensor:
    # sigmoid(u) - sigmoid(l) = sigmoid(u) sigmoid(-l) (1 - exp(l - u)), which does not cancel in the tails.
    margins = _margins(point)
    at_most = logsigmoid(margins)
    width = torch.log(-torch.expm1(-point[..., None, :-1].diff()))
    return pad(at_most, (0, 1)) + pad(at_most - margins, (1, 0)) + pad(width, (1, 1))


def _newton_step(point: Tensor, counts: Tensor) -> Tensor:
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
