"""Cross-validation with folds, widths and penalties as one batch, cut to the memory budget."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.devices import batch_slices
from torchcrowd.evaluation.folds import assign_folds, group_count
from torchcrowd.models.logistic.em import Task, rating_log_likelihood, solve
from torchcrowd.raters.choose import RATER_MODELS
from torchcrowd.raters.confusion import MatrixRaters

# The default penalties are those at which the logits' prior variance is STEP to the power of a rung.
STEP = 4.0
LOWEST_RUNG, HIGHEST_RUNG = -4, 7
RUNGS_ADDED = 2
WORTH_CLIMBING = 1e-3  # nats per rating
LIVE_ARRAYS = 16


@dataclass(frozen=True)
class Scores:
    """`penalty` is [widths, penalties]; `by_fold` [widths, penalties, folds] sums the held-out log probabilities."""

    penalty: Tensor
    by_fold: Tensor

    def join(self, other: "Scores") -> "Scores":
        return Scores(torch.cat([self.penalty, other.penalty], 1), torch.cat([self.by_fold, other.by_fold], 1))


def inner_folds(ratings: Ratings, folds: int, groups: np.ndarray | None, seed: int | None) -> np.ndarray:
    """[items]: as many of `folds` as the groups allow. A lone group is split, since these folds only tune."""
    groups = groups if group_count(ratings, groups) > 1 else None
    return assign_folds(ratings, min(folds, group_count(ratings, groups)), groups, seed)


def score_grid(task: Task, design: Tensor, penalty: Tensor, fold: Tensor) -> Scores:
    """Score each of `penalty` [widths, penalties] on `design` [widths, items, rank]; `fold` is [items]."""
    parts = [(scores * held).sum(-1) for held, _, scores in _refits(task, design, penalty, fold, task.ratings)]
    return Scores(penalty, torch.cat(parts, 1).unflatten(1, (penalty.shape[1], -1)))


def climb_penalties(task: Task, design: Tensor, fold: Tensor, rungs: range) -> Scores:
    """Score a ladder of penalties that suits the design's scale, extended for as long as one of its ends is best."""
    variance = torch.linalg.vector_norm(design[..., 1:], dim=(1, 2)).double().square() / design.shape[1]
    variance = variance.where(variance > 0, 1.0)[:, None]

    def score(chosen: range) -> Scores:
        return score_grid(task, design, variance / STEP ** variance.new_tensor(chosen), fold)

    scores = score(rungs)
    while True:
        best = (scores.by_fold.sum(-1).amax(0) / task.ratings.count.sum()).tolist()
        if best[0] == max(best) > best[1] + WORTH_CLIMBING and rungs.start > LOWEST_RUNG:
            scores = score(range(rungs.start - RUNGS_ADDED, rungs.start)).join(scores)
            rungs = range(rungs.start - RUNGS_ADDED, rungs.stop)
        elif best[-1] == max(best) > best[-2] + WORTH_CLIMBING and rungs.stop <= HIGHEST_RUNG:
            scores = scores.join(score(range(rungs.stop, rungs.stop + RUNGS_ADDED)))
            rungs = range(rungs.start, rungs.stop + RUNGS_ADDED)
        else:
            return scores


def hold_out(task: Task, design: Tensor, penalty: float, fold: Tensor, scored: Ratings) -> tuple[Tensor, Tensor]:
    """From the fit without each item's fold: its chances [items, classes], and the log probability of its `scored`
    ratings [items]. `design` is [1, items, rank].
    """
    chances = design.new_empty(len(fold), task.ratings.class_count, dtype=torch.float64)
    log_likelihood = chances.new_empty(len(fold))
    for held, log_chances, scores in _refits(task, design, chances.new_full((1, 1), penalty), fold, scored):
        fits, items = held.nonzero().T
        chances[items], log_likelihood[items] = log_chances[fits, items].exp(), scores[0, fits, items]
    return chances, log_likelihood


def _refits(
    task: Task, design: Tensor, penalty: Tensor, fold: Tensor, scored: Ratings
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each batch of (penalty, fold) fits: the held-out items [fits, items], the log chances
    [widths x fits, items, classes], and the ratings' log probabilities [widths, fits, items].
    """
    folds = int(fold.max()) + 1
    fits = torch.arange(penalty.shape[1] * folds, device=fold.device)
    for batch in batch_slices(len(fits), len(design) * _bytes_per_fit(task, design), fold.device):
        held = fold == fits[batch, None] % folds
        solution = solve(task, design, penalty[:, fits[batch] // folds], ~held)
        with torch.no_grad():
            scores = rating_log_likelihood(solution.raters, scored, solution.log_chances)
        yield held, solution.log_chances, scores.unflatten(0, (len(design), -1))


def _bytes_per_fit(task: Task, design: Tensor) -> int:
    classes, model = task.ratings.class_count, RATER_MODELS[task.raters]
    cells = max(design.shape[1:]) * classes * (classes if task.pairwise else 1)
    if not model.fixed:
        cells += len(task.ratings.item) * classes // 4
    if issubclass(model, MatrixRaters):
        cells += len(task.ratings.annotators) * classes**2
    return 8 * LIVE_ARRAYS * cells
