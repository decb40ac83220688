"""EM for a softmax predictor times a rater model (Raykar et al. 2010).

It fits a batch of widths, folds and penalties at once, so a cross-validation is one such batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.devices import batch_slices
from torchcrowd.models.logistic.solver import Basis, SoftmaxBatch
from torchcrowd.models.predictors import class_pairs, couple
from torchcrowd.raters.base import RaterModel, is_labelled, pin_anchors_, vote_shares
from torchcrowd.raters.categorical import RATER_MODELS, make_raters
from torchcrowd.raters.confusion import MatrixRaters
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

# The default penalties are those at which the logits' prior variance is GRID_RATIO to the power of
# a grid step.
GRID_RATIO = 4.0
LOWEST_STEP, HIGHEST_STEP = -4, 7
STEPS_ADDED = 2
MIN_GAIN = 1e-3  # nats per rating
SEARCH_TOLERANCE = 1e-4
LIVE_ARRAYS = 16  # that a fit holds at once, each of items x classes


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
    labelled = is_labelled(problem.ratings, problem.anchors)
    weight = (training & labelled).repeat(len(design), 1)[..., None]
    batch = SoftmaxBatch(design, penalty, problem.ratings.class_count)
    consensus = pin_anchors_(vote_shares(problem.ratings), problem.anchors)
    consensus = consensus.expand(penalty.numel(), -1, -1)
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
    consensus = consensus.where(labelled[:, None], log_probs.exp())
    return Solution(weights, log_probs, consensus, sizes, raters, objective, max(rounds, steps))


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
    is_allowed = pin_anchors_(torch.ones_like(consensus[0]), problem.anchors)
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


def cross_validate(
    problem: SoftmaxProblem, x: Tensor, bases: Basis, fold: Tensor, penalties: list[float] | range
) -> tuple[dict[str, Any], np.ndarray]:
    """scikit-learn's `cv_results_`, and the position in `bases` of each candidate's width.

    The score is the held-out log probability per rating. A range of `penalties` is the grid steps
    from which `climb_penalties` starts.
    """
    has_em = not RATER_MODELS[problem.raters].fixed
    tolerance = SEARCH_TOLERANCE if has_em else SEARCH_TOLERANCE / NEWTON_TOLERANCE
    problem = replace(problem, tol=max(problem.tol, tolerance))
    tried = []  # the penalties of each width
    scores: list[Tensor] = []
    for widths in batch_slices(len(bases), 8 * len(x) * bases.axes.shape[2], x.device):
        design = bases[widths].design(x, torch.float32)  # twice as fast, and ample for ranking
        if isinstance(penalties, range):
            penalty, by_fold = climb_penalties(problem, design, fold, penalties)
        else:
            penalty = x.new_tensor(penalties).expand(len(design), -1)
            by_fold = _score_grid(problem, design, penalty, fold)
        tried += penalty.tolist()
        scores += by_fold

    params = pd.Series(tried).explode().astype(float).to_frame("penalty")
    width = params.index.to_numpy()
    if bases.kernel is not None:
        params["gamma"] = bases.kernel.gamma.cpu().numpy()[width]
    sums = torch.cat(scores).cpu().numpy()
    fold_sizes = fold.bincount(problem.ratings.totals()).clamp_min(1).cpu().numpy()
    means = sums / fold_sizes
    overall = sums.sum(1) / fold_sizes.sum()
    return {
        **{f"param_{name}": params[name].to_numpy() for name in params},
        **{f"split{number}_test_score": split for number, split in enumerate(means.T)},
        "mean_test_score": overall,
        "std_test_score": means.std(1),
        "rank_test_score": rankdata(-overall, "min"),
        "params": params.to_dict("records"),
    }, width


def climb_penalties(
    problem: SoftmaxProblem, design: Tensor, fold: Tensor, steps: range
) -> tuple[Tensor, Tensor]:
    """Score a grid that suits the design's scale, and extend it while one of its ends is best.

    Returns the penalties [widths, penalties] and their scores, as `_score_grid` gives them.
    """
    norm = torch.linalg.vector_norm(design[..., 1:], dim=(1, 2)).double()
    variance = (norm.square() / design.shape[1]).where(norm > 0, 1.0)

    def penalties(steps: Sequence[int]) -> Tensor:
        return variance[:, None] / GRID_RATIO ** variance.new_tensor(steps)

    by_step: dict[int, Tensor] = {}
    while True:
        new_scores = _score_grid(problem, design, penalties(steps), fold)
        by_step.update(zip(steps, new_scores.unbind(1), strict=True))
        tried = sorted(by_step)
        by_fold = torch.stack([by_step[step] for step in tried], 1)
        scores = (by_fold.sum(-1).amax(0) / problem.ratings.count.sum()).tolist()
        first, last = tried[0], tried[-1]
        if scores[0] == max(scores) > scores[1] + MIN_GAIN and first > LOWEST_STEP:
            steps = range(first - STEPS_ADDED, first)
        elif scores[-1] == max(scores) > scores[-2] + MIN_GAIN and last < HIGHEST_STEP:
            steps = range(last + 1, last + 1 + STEPS_ADDED)
        else:
            return penalties(tried), by_fold


def hold_out(
    problem: SoftmaxProblem, design: Tensor, penalty: float, fold: Tensor, scored: Ratings
) -> tuple[Tensor, Tensor]:
    """Each item's forecast from the fit without its fold, for a `design` of [1, items, rank].

    Returns the probabilities [items, classes], and the log probability of the `scored` ratings
    [items].
    """
    probabilities = design.new_empty(len(fold), problem.ratings.class_count)
    log_likelihood = design.new_empty(len(fold))
    penalties = design.new_full((1, 1), penalty)
    for held, log_probs, scores in _refits(problem, design, penalties, fold, scored):
        fits, items = held.nonzero().T
        probabilities[items] = log_probs[fits, items].exp()
        log_likelihood[items] = scores[0, fits, items]
    return probabilities, log_likelihood


def _score_grid(problem: SoftmaxProblem, design: Tensor, penalty: Tensor, fold: Tensor) -> Tensor:
    """[widths, penalties, folds]: the summed held-out log probability of the ratings.

    `design` is [widths, items, rank], `penalty` [widths, penalties] and `fold` [items].
    """
    refits = _refits(problem, design, penalty, fold, problem.ratings)
    sums = [(scores * held).sum(-1) for held, _, scores in refits]
    return torch.cat(sums, 1).view(*penalty.shape, -1)


@torch.no_grad()
def _refits(
    problem: SoftmaxProblem, design: Tensor, penalty: Tensor, fold: Tensor, scored: Ratings
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Fit every penalty without every fold, a batch at a time.

    Yields the held-out items [fits, items], the log probabilities [widths x fits, items, classes],
    and the log probability of the `scored` ratings [widths, fits, items].
    """
    folds = int(fold.max()) + 1
    fits = torch.arange(penalty.shape[1] * folds, device=fold.device)
    bytes_each = len(design) * _bytes_per_fit(problem, design)
    for batch in batch_slices(len(fits), bytes_each, fold.device):
        held = fold == fits[batch, None] % folds
        solution = solve(problem, design, penalty[:, fits[batch] // folds], ~held)
        scores = rating_log_likelihood(solution.raters, scored, solution.log_probs)
        yield held, solution.log_probs, scores.unflatten(0, (len(design), -1))


def _bytes_per_fit(problem: SoftmaxProblem, design: Tensor) -> int:
    classes = problem.ratings.class_count
    model = RATER_MODELS[problem.raters]
    cells = max(design.shape[1:]) * classes
    if problem.pairwise:
        cells *= classes
    if not model.fixed:
        cells += len(problem.ratings.item) * classes // 4
    if issubclass(model, MatrixRaters):
        cells += len(problem.ratings.annotators) * classes**2
    return 8 * LIVE_ARRAYS * cells
