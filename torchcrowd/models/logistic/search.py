"""Choosing the penalty and kernel width by cross-validation.

Folds, widths and penalties are one batch of fits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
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
MIN_GAIN = 1e-3  # nats per rating
SEARCH_TOLERANCE = 1e-4
LIVE_ARRAYS = 16  # that a fit holds at once, each of items x classes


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
) -> tuple[dict[str, Any], np.ndarray]:
    """scikit-learn's `cv_results_`, and the position in `bases` of each candidate's width.

    The score is the held-out log probability per rating. A range of `penalties` is the grid steps
    from which `climb_penalties` starts.
    """
    problem = replace(problem, tol=max(problem.tol, SEARCH_TOLERANCE))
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
