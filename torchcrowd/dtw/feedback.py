"""Relevance feedback: better queries from judged hits, and how low a score can be trusted."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.dtw.alignment import Alignment, align_batch
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.options import Distance, Steps
from torchcrowd.dtw.packed import choose_distance, common_width, on_host
from torchcrowd.dtw.tracks import frames_and_tracks
from torchcrowd.errors import InputError

# Rocchio's weight of the wrong hits, of which HALF_TRUSTED give half. 0.5 to 0.75 does as well.
REPULSION, HALF_TRUSTED = 0.6, 2
# The priors' SDs in log odds: of what a score of 1 adds, the intercept, and a query's offset.
SLOPE_SD, INTERCEPT_SD, OFFSET_SD = 20.0, 3.0, 1.0
NEWTON_STEPS = 30


class UpdatedQueries(NamedTuple):
    """The new `queries`, and each hit's cost under those learnt without it (NaN without a path)."""

    queries: list[Any]
    held_out: np.ndarray


def learn_verdicts(
    examples: Iterable[Any],
    hits: Iterable[Any],
    right: Iterable[bool],
    *,
    distance: Distance | None = None,
    steps: Steps = "slope",
) -> UpdatedQueries:
    """Rocchio's method along DTW paths, for one word's examples and judged hits: arrays or tracks.

    Each example is averaged, frame by frame, with the hits that are `right`, and moved away from
    the mean of the wrong ones. Search with the new queries, and without `feedback`.
    """
    queries, tracks = frames_and_tracks(examples, "query")
    queries, judged = on_host(queries), on_host(frames_and_tracks(hits, "hit")[0])
    is_right = np.fromiter(right, bool)
    if len(is_right) != len(judged):
        raise InputError(
            f"There are {len(is_right)} verdicts for {len(judged)} hits. Give one for each."
        )
    common_width(queries + judged)
    rules = Rules(choose_distance(distance, queries + judged), steps)
    count = len(queries)
    owners = np.arange(count).repeat(len(judged))
    learnt, costs = rocchio(queries, judged * count, owners, np.tile(is_right, count), rules)
    new_tracks = [
        replace(track, frames=frames) for track, frames in zip(tracks, learnt, strict=False)
    ]
    return UpdatedQueries(new_tracks or learnt, np.fmin.reduce(costs.reshape(count, -1)))


def rocchio(
    queries: list[Tensor], hits: list[Tensor], owners: np.ndarray, right: np.ndarray, rules: Rules
) -> tuple[list[Tensor], np.ndarray]:
    """The updated queries, and each hit's held-out cost. Hit k is one of query `owners[k]`."""
    if rules.distance == "cosine":  # Long vectors must not outweigh the others.
        queries, hits = list(map(normalize, queries)), list(map(normalize, hits))
    held_out = np.full(len(hits), np.nan)

    def align(targets: list[Tensor], numbers: list[int]) -> Alignment:
        partners = [hits[k] for k in numbers]
        return align_batch(targets, partners, distance=rules.distance, steps=rules.steps)

    def aligned(targets: list[Tensor], chosen: np.ndarray) -> list[dict[Any, Tensor]]:
        """For each target, by number, its chosen hits that a path joins to it, warped onto it."""
        by_owner: list[dict] = [{} for _ in targets]
        numbers = [k for k in np.flatnonzero(chosen).tolist() if len(hits[k])]
        if numbers:
            costs, paths = align([targets[owner] for owner in owners[numbers]], numbers)
            for k, cost, path in zip(numbers, costs, paths, strict=True):
                if cost.isfinite():
                    by_owner[owners[k]][k] = _warp(hits[k], path)
        return by_owner

    positives = aligned(queries, right)
    sums = [sum(positives[k].values(), query) for k, query in enumerate(queries)]
    negatives = aligned([total / (1 + len(positives[k])) for k, total in enumerate(sums)], ~right)
    negative_sums = [sum(warped.values()) for warped in negatives]

    def updated(query: int, left_out: int | None = None) -> Tensor:
        right_hits, wrong_hits = positives[query], negatives[query]
        count = 1 + len(right_hits) - (left_out in right_hits)
        mean = (sums[query] - right_hits.get(left_out, 0)) / count
        wrong_count = len(wrong_hits) - (left_out in wrong_hits)
        if not wrong_count:
            return mean
        wrong_mean = (negative_sums[query] - wrong_hits.get(left_out, 0)) / wrong_count
        weight = REPULSION * wrong_count / (wrong_count + HALF_TRUSTED)
        # Only a cosine ignores length, so its query can move further without leaving all frames.
        if rules.distance == "cosine":
            return mean - weight * wrong_mean
        moved = mean + weight * (mean - wrong_mean)
        return normalize(moved.clamp_min(0), p=1) if rules.distance == "log_dot" else moved

    used = [k for warped in positives + negatives for k in warped]
    if used:
        others = list(map(updated, owners[used], used))
        held_out[used] = align(others, used).cost.numpy() / list(map(len, others))
    return list(map(updated, range(len(queries)))), held_out


def _warp(hit: Tensor, path: Tensor) -> Tensor:
    """The mean of the hit's frames at each query frame of a padded path."""
    rows, columns = path[path[:, 0] >= 0].T
    return torch.segment_reduce(hit[columns], "mean", lengths=rows.bincount())


def least_scores(judged: pd.DataFrame, queries: Iterable[str], precision: float) -> pd.Series:
    """By query, the score from which a hit is right with this probability; infinite if none is.

    `judged` has `query`, `score` and `right`. The model is logistic, with one slope, and an offset
    for each query that is shrunk towards 0. Nothing is claimed for a score below those of all
    confirmed hits.
    """
    names = pd.Index(list(queries))
    judged = judged.dropna(subset="score")
    if precision == 1 or not judged.right.any():
        return pd.Series(np.inf, names)
    centre = judged.score.mean()
    offsets = judged["query"].to_numpy()[:, None] == names.to_numpy()
    design = np.column_stack([judged.score - centre, np.ones(len(judged)), offsets])
    penalty = np.r_[SLOPE_SD, INTERCEPT_SD, np.full(len(names), OFFSET_SD)] ** -2
    weights = np.zeros(len(penalty))
    # Importing scikit-learn for this would take 0.8 s.
    for _ in range(NEWTON_STEPS):
        fitted = (1 + np.tanh(design @ weights / 2)) / 2
        gradient = design.T @ (judged.right.to_numpy() - fitted) - penalty * weights
        curvature = (design.T * fitted * (1 - fitted)) @ design + np.diag(penalty)
        weights += np.linalg.solve(curvature, gradient)
    slope, intercepts = max(weights[0], 1e-6), weights[1] + weights[2:]
    least = centre + (np.log(precision / (1 - precision)) - intercepts) / slope
    return pd.Series(least, names).clip(lower=judged.score[judged.right].min())
