"""Relevance feedback: better queries from judged hits, and how low a score can be trusted."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.options import Distance, Steps
from torchcrowd.dtw.packed import PackedFrames, choose_distance, common_width, on_host, origin_for
from torchcrowd.dtw.tracks import frames_and_tracks
from torchcrowd.errors import InputError

# Rocchio's weight of the wrong hits, of which HALF_TRUSTED give half. 0.5 to 0.75 does as well.
REPULSION, HALF_TRUSTED = 0.6, 2
# No frame distance is as high: the steps cannot stretch the one sound over the other.
NO_PATH = 1e6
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
    if rules.distance == "cosine":  # Long vectors must not outweigh the others.
        queries, judged = list(map(normalize, queries)), list(map(normalize, judged))
    learnt, costs = zip(
        *(_rocchio(query, judged, is_right, rules) for query in queries), strict=True
    )
    new_tracks = [
        replace(track, frames=frames) for track, frames in zip(tracks, learnt, strict=False)
    ]
    return UpdatedQueries(new_tracks or list(learnt), np.fmin.reduce(costs))


def _rocchio(
    query: Tensor, hits: list[Tensor], right: np.ndarray, rules: Rules
) -> tuple[Tensor, np.ndarray]:
    """The updated query, and each hit's held-out cost."""

    def aligned(frames: Tensor, chosen: np.ndarray) -> dict[Any, Tensor]:
        """By number, the chosen hits that a path joins to the frames, warped onto them."""
        numbers = [k for k in np.flatnonzero(chosen) if len(hits[k])]
        if not numbers:
            return {}
        costs, warped = _warp([frames] * len(numbers), [hits[k] for k in numbers], rules)
        return {numbers[k]: warped[k] for k in np.flatnonzero(costs < NO_PATH)}

    positives = aligned(query, right)
    positive_sum = sum(positives.values(), query)
    negatives = aligned(positive_sum / (1 + len(positives)), ~right)
    negative_sum = sum(negatives.values())

    def updated(left_out: int | None) -> Tensor:
        right_count = 1 + len(positives) - (left_out in positives)
        wrong_count = len(negatives) - (left_out in negatives)
        mean = (positive_sum - positives.get(left_out, 0)) / right_count
        wrong_mean = (negative_sum - negatives.get(left_out, 0)) / max(wrong_count, 1)
        weight = REPULSION * wrong_count / (wrong_count + HALF_TRUSTED)
        # Only a cosine ignores length, so its query can move further without leaving all frames.
        if rules.distance == "cosine":
            return mean - weight * wrong_mean
        moved = mean + weight * (mean - wrong_mean)
        return normalize(moved.clamp_min(0), p=1) if rules.distance == "log_dot" else moved

    held_out = np.full(len(hits), np.nan)
    used = [*positives, *negatives]
    if used:
        held_out[used], _ = _warp(list(map(updated, used)), [hits[k] for k in used], rules)
    return updated(None), held_out


def _warp(
    queries: list[Tensor], hits: list[Tensor], rules: Rules
) -> tuple[np.ndarray, list[Tensor]]:
    """Each pair's cost per query frame, and the mean of the hit's frames at each query frame."""
    origin = origin_for(queries[0], rules.distance)
    down, across = PackedFrames.join(queries, origin), PackedFrames.join(hits, origin)
    boxes = np.column_stack([down.starts, down.ends, across.starts, across.ends])
    factors = down.rows(rules.distance), across.columns(rules.distance)
    traced = list(dispatch.trace(*factors, boxes, rules))
    rows, columns = dispatch.path_cells(traced)
    sums = torch.zeros_like(down.frames).index_add_(0, rows, across.frames[columns])
    means = sums / rows.bincount(minlength=len(down)).clamp_min(1)[:, None]
    if origin is not None:
        means += origin
    costs = torch.cat([costs for costs, _ in traced]).numpy() / (down.ends - down.starts)
    return costs, [means[start:end] for start, end in boxes[:, :2]]


def least_scores(judged: pd.DataFrame, queries: Iterable[str], precision: float) -> pd.Series:
    """By query, the score from which a hit is right with this probability; infinite if none is.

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
    # Importing scikit-learn for this would take 0.8 s.
    for _ in range(NEWTON_STEPS):
        fitted = (1 + np.tanh(design @ weights / 2)) / 2
        gradient = design.T @ (judged.right.to_numpy() - fitted) - penalty * weights
        curvature = (design.T * fitted * (1 - fitted)) @ design + np.diag(penalty)
        weights += np.linalg.solve(curvature, gradient)
    slope, intercepts = max(weights[0], 1e-6), weights[1] + weights[2:]
    least = centre + (np.log(precision / (1 - precision)) - intercepts) / slope
    return pd.Series(least, names).clip(lower=judged.score[judged.right].min())
