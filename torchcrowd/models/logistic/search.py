"""Choosing the penalty and kernel width by cross-validation: folds, widths and penalties are one
batch of fits.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.devices import batch_slices
from torchcrowd.evaluation.folds import assign_folds, group_count
from torchcrowd.models.logistic.em import SoftmaxProblem, rating_log_likelihood, solve
from torchcrowd.models.logistic.solver import Basis
from torchcrowd.raters.categorical import RATER_MODELS
from torchcrowd.raters.confusion import MatrixRaters

# The default penalties are those at which the logits' prior variance is GRID_RATIO to the power of
# a grid step.
GRID_RATIO = 4.0
LOWEST_STEP, HIGHEST_STEP = -4, 7
STEPS_ADDED = 2
WORTH_CLIMBING = 1e-3  # nats per rating
SEARCH_TOLERANCE = 1e-4
LIVE_ARRAYS = 16  # that a fit holds at once, each of items x classes


@dataclass(frozen=True)
class GridScores:
    """`penalty` is [widths, penalties]; `by_fold` [widths, penalties, folds] sums the held-out log
    probabilities.
    """

    penalty: Tensor
    by_fold: Tensor

    def join(self, other: "GridScores") -> "GridScores":
        return GridScores(
            torch.cat([self.penalty, other.penalty], 1), torch.cat([self.by_fold, other.by_fold], 1)
        )


def inner_folds(
    ratings: Ratings, folds: int, groups: np.ndarray | None, seed: int | None
) -> np.ndarray:
    """[items]: as many of `folds` as the groups allow.

    A lone group is split, since these folds only tune.
    """
    groups = groups if group_count(ratings, groups) > 1 else None
    return assign_folds(ratings, folds, groups, seed, at_most=True)


def cross_validate(
    problem: SoftmaxProblem, x: Tensor, bases: Basis, fold: Tensor, penalties: list[float] | range
) -> pd.DataFrame:
    """A row per `width` (a position in `bases`) and `penalty`, with the held-out log probability
    per rating.

    A range of `penalties` is the grid steps from which `climb_penalties` starts.
    """
    problem = replace(problem, tol=max(problem.tol, SEARCH_TOLERANCE))
    fold_sizes = fold.bincount(problem.ratings.totals()).clamp_min(1).cpu().numpy()
    tables = []
    for widths in batch_slices(len(bases), 8 * len(x) * bases.axes.shape[2], x.device):
        design = bases[widths].design(x, torch.float32)  # twice as fast, and ample for ranking
        if isinstance(penalties, range):
            scores = climb_penalties(problem, design, fold, penalties)
        else:
            scores = _score_grid(
                problem, design, x.new_tensor(penalties).expand(len(design), -1), fold
            )
        tables.append(_tabulate(scores, widths, fold_sizes))
    return pd.concat(tables, ignore_index=True)


def as_cv_results(table: pd.DataFrame, bases: Basis) -> dict[str, Any]:
    """The table of `cross_validate` in scikit-learn's form."""
    tried = table[["penalty"]]
    if bases.kernel is not None:
        tried = tried.assign(gamma=bases.kernel.gamma.cpu().numpy()[table["width"]])
    columns = tried.add_prefix("param_").join(table.filter(like="test_score"))
    columns["rank_test_score"] = (
        table["mean_test_score"].rank(method="min", ascending=False).astype(int)
    )
    return {name: column.to_numpy() for name, column in columns.items()} | {
        "params": tried.to_dict("records")
    }


def climb_penalties(
    problem: SoftmaxProblem, design: Tensor, fold: Tensor, steps: range
) -> GridScores:
    """Score a grid of penalties that suits the design's scale, extended for as long as one of its
    ends is best.
    """
    variance = (
        torch.linalg.vector_norm(design[..., 1:], dim=(1, 2)).double().square() / design.shape[1]
    )
    variance = variance.where(variance > 0, 1.0)[:, None]

    def score(chosen: range) -> GridScores:
        return _score_grid(
            problem, design, variance / GRID_RATIO ** variance.new_tensor(chosen), fold
        )

    scores = score(steps)
    while True:
        best = (scores.by_fold.sum(-1).amax(0) / problem.ratings.count.sum()).tolist()
        if best[0] == max(best) > best[1] + WORTH_CLIMBING and steps.start > LOWEST_STEP:
            scores = score(range(steps.start - STEPS_ADDED, steps.start)).join(scores)
            steps = range(steps.start - STEPS_ADDED, steps.stop)
        elif best[-1] == max(best) > best[-2] + WORTH_CLIMBING and steps.stop <= HIGHEST_STEP:
            scores = scores.join(score(range(steps.stop, steps.stop + STEPS_ADDED)))
            steps = range(steps.start, steps.stop + STEPS_ADDED)
        else:
            return scores


def hold_out(
    problem: SoftmaxProblem, design: Tensor, penalty: float, fold: Tensor, scored: Ratings
) -> tuple[Tensor, Tensor]:
    """From the fit without each item's fold: its probabilities [items, classes], and the log
    probability of its `scored` ratings [items]. `design` is [1, items, rank].
    """
    probabilities = design.new_empty(len(fold), problem.ratings.class_count, dtype=torch.float64)
    log_likelihood = probabilities.new_empty(len(fold))
    for held, log_probs, scores in _refits(
        problem, design, probabilities.new_full((1, 1), penalty), fold, scored
    ):
        fits, items = held.nonzero().T
        probabilities[items] = log_probs[fits, items].exp()
        log_likelihood[items] = scores[0, fits, items]
    return probabilities, log_likelihood


def _score_grid(
    problem: SoftmaxProblem, design: Tensor, penalty: Tensor, fold: Tensor
) -> GridScores:
    """Score each of `penalty` [widths, penalties] on `design` [widths, items, rank]; `fold` is
    [items].
    """
    parts = [
        (scores * held).sum(-1)
        for held, _, scores in _refits(problem, design, penalty, fold, problem.ratings)
    ]
    return GridScores(penalty, torch.cat(parts, 1).unflatten(1, (penalty.shape[1], -1)))


def _tabulate(scores: GridScores, widths: slice, fold_sizes: np.ndarray) -> pd.DataFrame:
    sums = scores.by_fold.flatten(0, 1).cpu().numpy()
    means = sums / fold_sizes
    table = pd.DataFrame(
        means, columns=[f"split{fold}_test_score" for fold in range(len(fold_sizes))]
    )
    return table.assign(
        mean_test_score=sums.sum(1) / fold_sizes.sum(),
        std_test_score=means.std(1),
        width=np.arange(widths.start, widths.stop).repeat(scores.penalty.shape[1]),
        penalty=scores.penalty.flatten().cpu().numpy(),
    )


def _refits(
    problem: SoftmaxProblem, design: Tensor, penalty: Tensor, fold: Tensor, scored: Ratings
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each batch of (penalty, fold) fits: the held-out items [fits, items], the log
    probabilities [widths x fits, items, classes], and the ratings' log probabilities
    [widths, fits, items].
    """
    folds = int(fold.max()) + 1
    fits = torch.arange(penalty.shape[1] * folds, device=fold.device)
    for batch in batch_slices(
        len(fits), len(design) * _bytes_per_fit(problem, design), fold.device
    ):
        held = fold == fits[batch, None] % folds
        solution = solve(problem, design, penalty[:, fits[batch] // folds], ~held)
        with torch.no_grad():
            scores = rating_log_likelihood(solution.raters, scored, solution.log_probs)
        yield held, solution.log_probs, scores.unflatten(0, (len(design), -1))


def _bytes_per_fit(problem: SoftmaxProblem, design: Tensor) -> int:
    classes = problem.ratings.class_count
    model = RATER_MODELS[problem.raters]
    cells = max(design.shape[1:]) * classes * (classes if problem.pairwise else 1)
    if not model.fixed:
        cells += len(problem.ratings.item) * classes // 4
    if issubclass(model, MatrixRaters):
        cells += len(problem.ratings.annotators) * classes**2
    return 8 * LIVE_ARRAYS * cells
