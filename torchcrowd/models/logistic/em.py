"""EM for a softmax predictor times a rater model (Raykar et al. 2010).

It fits a batch of widths, folds and penalties at once.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.models.logistic.solver import SoftmaxBatch
from torchcrowd.models.predictors import class_pairs, couple
from torchcrowd.raters.base import RaterModel, vote_shares
from torchcrowd.raters.categorical import make_raters
from torchcrowd.raters.dependence import discount_retests
from torchcrowd.raters.panels import PRIOR_ITEMS, Panels, unlike_panels

ADAPTING_ROUNDS = 10
# The next E-step moves the target anyway, so a more exact Newton step would be wasted.
INNER_PER_ROUND = 6
RULED_OUT = -1e4  # the log probability of a class that an anchor excludes
# What a class counts for in a fold that lacks it, so that it is unlikely and not impossible.
UNSEEN_ITEMS = 0.1
# As a share of EM's: Newton's last steps are cheap, so on its own it goes further.
NEWTON_TOLERANCE = 1e-2


@dataclass(frozen=True, kw_only=True)
class SoftmaxProblem:
    """What is learnt, and how.

    `anchors` is [items]: a class position, or NaN. `raters` names the rater model.
    """

    ratings: Ratings
    anchors: Tensor | None
    raters: str
    tol: float
    max_iter: int
    pairwise: bool = False

    def labelled(self) -> Tensor:
        """[items]: whether an item has a rating or an anchor."""
        rated = self.ratings.totals() > 0
        return rated if self.anchors is None else rated | ~self.anchors.isnan()

    def or_anchors(self, probabilities: Tensor) -> Tensor:
        """`probabilities` [items, classes], but for the anchored items, whose class is certain."""
        if self.anchors is None:
            return probabilities
        anchors = self.anchors[:, None]
        classes = torch.arange(probabilities.shape[1], device=anchors.device)
        return probabilities.where(anchors.isnan(), anchors == classes)


class Solution(NamedTuple):
    """The leading axis is widths x fits, flattened.

    `weights` is [fits, outputs, rank], an output being a class or a pair. `log_probs` (from the
    features alone) and `consensus` are [fits, items, classes]. `sizes` [fits, classes] sums the
    consensus over the training items. `objective` is [rounds, fits]: EM's penalised log-likelihood,
    from the round in which the raters' prior is final.
    """

    weights: Tensor
    log_probs: Tensor
    consensus: Tensor
    sizes: Tensor
    raters: RaterModel
    objective: Tensor
    rounds: int


@torch.no_grad()
def solve(problem: SoftmaxProblem, design: Tensor, penalty: Tensor, training: Tensor) -> Solution:
    """Fit each width with each penalty, on the items that `training` marks.

    `design` is [widths, items, rank], `penalty` [widths, fits] and `training` [fits, items].
    """
    problem = replace(problem, ratings=discount_retests(problem.ratings))
    with design.device:
        raters = make_raters(problem.raters, problem.ratings, penalty.numel())
    weight = (training & problem.labelled()).repeat(len(design), 1)[..., None]
    batch = SoftmaxBatch(design, penalty, problem.ratings.class_count)
    consensus = problem.or_anchors(vote_shares(problem.ratings)).expand(penalty.numel(), -1, -1)
    objective = penalty.new_zeros(0, penalty.numel())
    rounds = 0
    if not raters.fixed:
        consensus, objective, rounds = _run_em(problem, batch, raters, consensus, weight)

    counts = consensus * weight
    unseen = counts.sum(1, keepdim=True) == 0
    counts += unseen * (UNSEEN_ITEMS * weight / weight.sum(1, keepdim=True).clamp_min(1))
    target = _as_target(counts, batch)
    sizes = counts.sum(1)
    if problem.pairwise:
        weights, logits, steps = _solve_pairs(problem, design, penalty, target)
        log_probs = couple(logits.double(), sizes).log().mT
    else:
        steps = _solve_exactly(problem, batch, target) if raters.fixed else 0
        weights = batch.weights.flatten(0, 1)
        log_probs = _log_probs(batch)
    return Solution(
        weights=weights,
        log_probs=log_probs,
        consensus=consensus.where(problem.labelled()[:, None], log_probs.exp()),
        sizes=sizes,
        raters=raters,
        objective=objective,
        rounds=max(rounds, steps),
    )


def rating_log_likelihood(raters: RaterModel, ratings: Ratings, log_probs: Tensor) -> Tensor:
    """[fits, items]: the summed log probability of the ratings, each taken alone.

    `log_probs` is [fits, items, classes].
    """
    if raters.fixed:
        single = log_probs[:, ratings.item, ratings.value]
    else:
        likelihood = raters.rating_terms(ratings.annotator, ratings.value)
        single = (likelihood + log_probs[:, ratings.item]).logsumexp(-1)
    # Otherwise a count is a retest's worth as evidence, which is no matter for a score.
    if ratings.anonymous:
        single = single * ratings.count
    return single.new_zeros(log_probs.shape[:2]).index_add_(1, ratings.item, single)


def _run_em(
    problem: SoftmaxProblem,
    batch: SoftmaxBatch,
    raters: RaterModel,
    consensus: Tensor,
    weight: Tensor,
) -> tuple[Tensor, Tensor, int]:
    """Each round takes one Newton step and one M-step of the raters. Neither lowers the objective.

    Where panels see different cases, the E-step's prior is tilted to each panel's mix. That step
    has no such guarantee.
    """
    panels = unlike_panels(problem.ratings)
    case_mix = None if panels is None else _CaseMix(panels, consensus, weight)
    is_allowed = problem.or_anchors(torch.ones_like(consensus[0]))
    anchored = (1 - is_allowed) * RULED_OUT
    adapting = min(ADAPTING_ROUNDS, problem.max_iter)
    objective = []
    for done in range(1, problem.max_iter + 1):
        counts = consensus * weight
        batch.step(_as_target(counts, batch), tol=problem.tol, inner=INNER_PER_ROUND)
        raters.update(problem.ratings, counts, adapt=done <= adapting)
        prior = _log_probs(batch)
        if case_mix is not None:
            prior = case_mix.tilt(prior, counts)
        consensus, evidence = raters.infer(problem.ratings, prior + anchored)
        likelihood = (evidence * weight[..., 0]).sum(1)
        if done >= adapting:
            objective.append(likelihood + raters.log_prior() - batch.shrinkage().flatten())
        if done > adapting:
            gain = (objective[-1] - objective[-2]).abs()
            if (gain < problem.tol * (1 + likelihood.abs())).all():
                break
    return consensus, torch.stack(objective), done


class _CaseMix:
    """What the features leave unexplained of each panel's mix of classes.

    Otherwise its raters would be blamed for it.
    """

    def __init__(self, panels: Panels, consensus: Tensor, weight: Tensor) -> None:
        self.panels = panels
        self.weight = weight
        self.log_ratio = torch.zeros_like(panels.case_totals(consensus))

    def tilt(self, log_probs: Tensor, counts: Tensor) -> Tensor:
        """One step of iterative scaling, toward the panels' totals of `counts`.

        All are [fits, items, classes].
        """
        pseudo = PRIOR_ITEMS / log_probs.shape[2]
        observed = self.panels.case_totals(counts) + pseudo
        forecast = self.panels.case_totals(self._tilted(log_probs).exp() * self.weight)
        self.log_ratio += (observed / (forecast + pseudo * self.log_ratio.exp())).log()
        return self._tilted(log_probs)

    def _tilted(self, log_probs: Tensor) -> Tensor:
        return (log_probs + self.panels.for_items(self.log_ratio)).log_softmax(2)


def _solve_pairs(
    problem: SoftmaxProblem, design: Tensor, penalty: Tensor, target: Tensor
) -> tuple[Tensor, Tensor, int]:
    """A binary fit per pair of classes, on their shares of the consensus.

    Returns the weights [fits, pairs, rank], the logits [fits, pairs, items] and the steps taken.
    """
    pairs = class_pairs(target.shape[2], target.device)
    batch = SoftmaxBatch(design, penalty.repeat_interleave(len(pairs), 1), 2)
    steps = _solve_exactly(problem, batch, target[:, :, pairs].flatten(1, 2))
    # Each pair's first class, less its second.
    weights = -batch.weights.diff(dim=2)
    logits = -batch.logits.diff(dim=2)
    shape = (penalty.numel(), len(pairs), -1)
    return weights.view(shape), logits.view(shape), steps


def _solve_exactly(problem: SoftmaxProblem, batch: SoftmaxBatch, target: Tensor) -> int:
    return batch.solve(target, tol=problem.tol * NEWTON_TOLERANCE, max_iter=problem.max_iter)


def _as_target(counts: Tensor, batch: SoftmaxBatch) -> Tensor:
    return counts.mT.to(batch.logits.dtype).contiguous().view_as(batch.logits)


def _log_probs(batch: SoftmaxBatch) -> Tensor:
    return batch.logits.log_softmax(2).flatten(0, 1).mT.double()
