"""EM for a softmax predictor times a rater model (Raykar et al. 2010), for a batch of widths, folds and penalties."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.models.logistic.solver import SoftmaxBatch, class_pairs, couple
from torchcrowd.raters.base import RaterModel, vote_shares
from torchcrowd.raters.choose import make_raters
from torchcrowd.raters.dependence import discount_retests
from torchcrowd.raters.panels import PRIOR_ITEMS, Panels, unlike_panels

ADAPTING_ROUNDS = 10
INNER_PER_ROUND = 6  # the next E-step moves the target anyway, so a more exact Newton step would be wasted
RULED_OUT = -1e4  # the log chance of a class that an anchor excludes
UNSEEN_ITEMS = 0.1  # what a class counts for in a fold that lacks it, so that it is unlikely and not impossible
NEWTON_SHARPNESS = 1e-2  # Newton's last steps are cheap, so on its own it goes this much further than EM's tolerance


@dataclass(frozen=True, kw_only=True)
class Task:
    """What is learnt, and how. `anchors` is [items]: a class position, or NaN. `raters` names the rater model."""

    ratings: Ratings
    anchors: Tensor | None
    raters: str
    pairwise: bool
    tol: float
    max_iter: int

    def taught(self) -> Tensor:
        """[items]: whether an item has a rating or an anchor."""
        rated = self.ratings.totals() > 0
        return rated if self.anchors is None else rated | ~self.anchors.isnan()

    def allowed(self) -> Tensor:
        """[items, classes]: whether the anchors leave a class possible."""
        classes = torch.arange(self.ratings.class_count, device=self.ratings.device)
        if self.anchors is None:
            return (classes >= 0).expand(len(self.ratings), -1)
        return self.anchors.isnan()[:, None] | (self.anchors[:, None] == classes)

    def first_consensus(self) -> Tensor:
        """[items, classes]: the vote shares, or the anchor."""
        shares = vote_shares(self.ratings)
        return shares if self.anchors is None else shares.where(self.anchors.isnan()[:, None], self.allowed())


@dataclass(frozen=True, kw_only=True)
class Solution:
    """The leading axis is widths x fits, flattened.

    `weights` is [fits, outputs, rank], an output being a class or a pair. `log_chances` (from the features alone) and
    `consensus` are [fits, items, classes]. `sizes` [fits, classes] sums the consensus over the training items.
    `objective` is [rounds, fits]: EM's penalised log-likelihood, from the round in which the raters' prior is final.
    """

    weights: Tensor
    log_chances: Tensor
    consensus: Tensor
    sizes: Tensor
    raters: RaterModel
    objective: Tensor
    rounds: int


@torch.no_grad()
def solve(task: Task, design: Tensor, penalty: Tensor, training: Tensor) -> Solution:
    """`design` is [widths, items, rank] and `penalty` [widths, fits]; the mask `training` is [fits, items]."""
    task = replace(task, ratings=discount_retests(task.ratings))
    with design.device:
        raters = make_raters(task.raters, task.ratings, penalty.numel())
    weight = (training & task.taught()).repeat(len(design), 1)[..., None]
    batch = SoftmaxBatch(design, penalty, task.ratings.class_count)
    consensus = task.first_consensus().expand(penalty.numel(), -1, -1)
    if raters.fixed:
        objective, rounds = penalty.new_zeros(0, penalty.numel()), 0
    else:
        consensus, objective, rounds = _alternate(task, batch, raters, consensus, weight)

    taught = consensus * weight
    taught += (taught.sum(1, keepdim=True) == 0) * (UNSEEN_ITEMS * weight / weight.sum(1, keepdim=True).clamp_min(1))
    target, sizes = _as_target(taught, batch), taught.sum(1)
    if task.pairwise:
        weights, logits, steps = _solve_pairs(task, design, penalty, target)
        log_chances = couple(logits.double(), sizes).log().mT
    else:
        steps = batch.solve(target, tol=task.tol * NEWTON_SHARPNESS, max_iter=task.max_iter) if raters.fixed else 0
        weights, log_chances = batch.weights.flatten(0, 1), _log_chances(batch)
    return Solution(
        weights=weights,
        log_chances=log_chances,
        consensus=consensus.where(task.taught()[:, None], log_chances.exp()),
        sizes=sizes,
        raters=raters,
        objective=objective,
        rounds=max(rounds, steps),
    )


def rating_log_likelihood(raters: RaterModel, ratings: Ratings, log_chances: Tensor) -> Tensor:
    """[fits, items]: the summed log probability of the ratings, each taken alone, under [fits, items, classes]."""
    if raters.fixed:
        single = log_chances[:, ratings.item, ratings.value]
    else:
        single = (raters.rating_terms(ratings.annotator, ratings.value) + log_chances[:, ratings.item]).logsumexp(-1)
    if ratings.anonymous:  # otherwise a count is a retest's worth as evidence, which is no matter for a score
        single = single * ratings.count
    return single.new_zeros(log_chances.shape[:2]).index_add_(1, ratings.item, single)


def _alternate(
    task: Task, batch: SoftmaxBatch, raters: RaterModel, consensus: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, int]:
    """Each round takes one Newton step and one M-step of the raters. Neither lowers the objective.

    Where panels see different cases, the E-step's prior is tilted to each panel's mix. That step has no such guarantee.
    """
    panels = unlike_panels(task.ratings)
    case_mix = None if panels is None else _CaseMix(panels, weight)
    anchored = (~task.allowed()).double() * RULED_OUT
    adapting, objective, done = min(ADAPTING_ROUNDS, task.max_iter), [], 0
    for done in range(1, task.max_iter + 1):
        taught = consensus * weight
        batch.step(_as_target(taught, batch), tol=task.tol, inner=INNER_PER_ROUND)
        raters.update(task.ratings, taught, adapt=done <= adapting)
        prior = _log_chances(batch) if case_mix is None else case_mix.tilt(_log_chances(batch), taught)
        consensus, evidence = raters.infer(task.ratings, prior + anchored)
        likelihood = (evidence * weight[..., 0]).sum(1)
        if done >= adapting:
            objective.append(likelihood + raters.log_prior() - batch.shrinkage().flatten())
        if done > adapting and ((objective[-1] - objective[-2]).abs() < task.tol * (1 + likelihood.abs())).all():
            break
    return consensus, torch.stack(objective), done


class _CaseMix:
    """What the features leave unexplained of each panel's mix of classes, lest its raters be blamed for it."""

    def __init__(self, panels: Panels, weight: Tensor) -> None:
        self.panels, self.weight = panels, weight
        self.log_ratio = panels.ratings.count.new_zeros(len(weight), panels.count, panels.ratings.class_count)

    def tilt(self, log_chances: Tensor, taught: Tensor) -> Tensor:
        """One step of iterative scaling, toward the panels' totals of `taught`. All are [fits, items, classes]."""
        pseudo = PRIOR_ITEMS / log_chances.shape[2]
        found = self.panels.case_totals(taught) + pseudo
        forecast = self.panels.case_totals(self._tilted(log_chances).exp() * self.weight)
        self.log_ratio += (found / (forecast + pseudo * self.log_ratio.exp())).log()
        return self._tilted(log_chances)

    def _tilted(self, log_chances: Tensor) -> Tensor:
        return (log_chances + self.panels.for_items(self.log_ratio)).log_softmax(2)


def _solve_pairs(task: Task, design: Tensor, penalty: Tensor, target: Tensor) -> tuple[Tensor, Tensor, int]:
    """A binary fit per pair of classes, on their shares of the consensus: weights and logits, [fits, pairs, ...]."""
    pairs = class_pairs(target.shape[2], target.device)
    batch = SoftmaxBatch(design, penalty.repeat_interleave(len(pairs), 1), 2)
    steps = batch.solve(target[:, :, pairs].flatten(1, 2), tol=task.tol * NEWTON_SHARPNESS, max_iter=task.max_iter)
    weights, logits = (
        (both[:, :, 0] - both[:, :, 1]).view(penalty.numel(), len(pairs), -1) for both in (batch.weights, batch.logits)
    )
    return weights, logits, steps


def _as_target(taught: Tensor, batch: SoftmaxBatch) -> Tensor:
    return taught.mT.to(batch.logits.dtype).contiguous().view_as(batch.logits)


def _log_chances(batch: SoftmaxBatch) -> Tensor:
    return batch.logits.log_softmax(2).flatten(0, 1).mT.double()
