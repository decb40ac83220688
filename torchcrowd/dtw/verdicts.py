"""Learning from a listener's verdicts on hits: better queries, and how low a score can be trusted."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.dtw.feedback import warp
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.options import Distance, Steps
from torchcrowd.dtw.packed import choose_distance, common_width, on_host
from torchcrowd.dtw.tracks import frames_and_tracks
from torchcrowd.errors import InputError

# Rocchio's weight of the wrong hits, reached halfway with HALF_TRUSTED of them. From 0.5 to 0.75
# does as well.
REPULSION, HALF_TRUSTED = 0.6, 2
# No frame distance is as high: the steps cannot stretch the one sound over the other.
NO_PATH = 1e6
# Standard deviations of the priors, in log odds: of what a score of 1 adds, and of a query's offset
# from the rest.
SLOPE_SD, INTERCEPT_SD, OFFSET_SD = 20.0, 3.0, 1.0
NEWTON_STEPS = 30


class Taught(NamedTuple):
    """The new `queries`, and each judged hit's cost under those learnt without it: NaN if no path
    joins them.
    """

    queries: list[Any]
    held_out: np.ndarray


def learn_verdicts(
    examples: Iterable[Any],
    hits: Iterable[Any],
    right: Iterable[bool],
    *,
    distance: Distance | None = None,
    steps: Steps = "slope",
) -> Taught:
    """Rocchio's method along DTW paths, for the examples of one word and its judged `hits`: arrays,
    or tracks.

    Each example is averaged, frame by frame, with the hits that are `right`, and moved away from
    the mean of the wrong ones. Search with the new queries, and without `feedback`.
    """
    frames, tracks = frames_and_tracks(examples, "query")
    queries, found = on_host(frames), on_host(frames_and_tracks(hits, "hit")[0])
    is_right = np.array(list(right), bool)
    if len(is_right) != len(found):
        raise InputError(
            f"There are {len(is_right)} verdicts for {len(found)} hits. Give one for each."
        )
    common_width([*queries, *found])
    rules = Rules(choose_distance(distance, [*queries, *found]), steps)
    if rules.distance == "cosine":  # Long vectors must not outweigh the others.
        queries, found = (
            [normalize(frames, dim=1) for frames in side] for side in (queries, found)
        )
    learnt, costs = zip(*(_teach(query, found, is_right, rules) for query in queries), strict=True)
    new_tracks = [
        replace(track, frames=frames) for track, frames in zip(tracks, learnt, strict=False)
    ]
    return Taught(new_tracks or list(learnt), np.fmin.reduce(costs))


def _teach(
    query: Tensor, hits: list[Tensor], right: np.ndarray, rules: Rules
) -> tuple[Tensor, np.ndarray]:
    liked = _aligned(query, hits, np.flatnonzero(right), rules)
    liked_sum = sum(liked.values(), query)
    disliked = _aligned(liked_sum / (1 + len(liked)), hits, np.flatnonzero(~right), rules)
    disliked_sum = sum(disliked.values(), torch.zeros_like(query))

    def without(hit: int | None) -> Tensor:
        mean = (liked_sum - liked.get(hit, 0)) / (1 + len(liked) - (hit in liked))
        wrong = len(disliked) - (hit in disliked)
        return _repel(mean, (disliked_sum - disliked.get(hit, 0)) / max(wrong, 1), wrong, rules)

    held_out = np.full(len(hits), np.nan)
    if used := [*liked, *disliked]:
        held_out[used], _ = warp([without(hit) for hit in used], [hits[hit] for hit in used], rules)
    return without(None), held_out


def _aligned(
    query: Tensor, hits: list[Tensor], chosen: np.ndarray, rules: Rules
) -> dict[Any, Tensor]:
    """The chosen hits that a path joins to the query, each warped to the query's frames."""
    numbers = [k for k in chosen.tolist() if len(hits[k])]
    if not numbers:
        return {}
    costs, warped = warp([query] * len(numbers), [hits[k] for k in numbers], rules)
    return {
        k: frames for k, frames, cost in zip(numbers, warped, costs, strict=True) if cost < NO_PATH
    }


def _repel(mean: Tensor, wrong_mean: Tensor, count: int, rules: Rules) -> Tensor:
    weight = REPULSION * count / (count + HALF_TRUSTED)
    # Only a cosine ignores the length, which lets a query move further without leaving all frames
    # behind.
    if rules.distance == "cosine":
        return mean - weight * wrong_mean
    moved = mean + weight * (mean - wrong_mean)
    return normalize(moved.clamp_min(0), p=1, dim=1) if rules.distance == "log_dot" else moved


def least_scores(judged: pd.DataFrame, queries: Iterable[str], precision: float) -> pd.Series:
    """By query, the score from which a hit is right with this chance; infinite if the verdicts show
    none.

    `judged` has `query`, `score` and `right`. The model is logistic, with one slope, and an offset
    for each query that is shrunk towards 0. Nothing is claimed for a score below those of all
    confirmed hits.
    """
    names = pd.Index(list(queries))
    judged = judged.dropna(subset="score")
    if not judged.right.any():
        return pd.Series(np.inf, names)
    centre = judged.score.mean()
    offsets = judged["query"].to_numpy()[:, None] == names.to_numpy()
    design = np.column_stack([judged.score - centre, np.ones(len(judged)), offsets])
    penalty = np.r_[SLOPE_SD, INTERCEPT_SD, np.full(len(names), OFFSET_SD)] ** -2
    weights = np.zeros(len(penalty))
    for _ in range(NEWTON_STEPS):
        chances = (1 + np.tanh(design @ weights / 2)) / 2
        gradient = design.T @ (judged.right.to_numpy() - chances) - penalty * weights
        curvature = (design.T * chances * (1 - chances)) @ design + np.diag(penalty)
        weights += np.linalg.solve(curvature, gradient)
    slope, intercepts = max(weights[0], 1e-6), weights[1] + weights[2:]
    least = centre + (np.log(precision / (1 - precision)) - intercepts) / slope
    return pd.Series(least, names).clip(lower=judged.score[judged.right].min())
