"""Relevance feedback without a listener: a query averaged with its best hits is less tied to its own speaker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.devices import CPU
from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.packed import Tape, origin_for

# The query counts as this many hits, since they may be wrong.
QUERY_WEIGHT = 1.0


@dataclass(frozen=True)
class Averages:
    """`queries` are the averaged ones. `held_out` [hits] is each hit's cost under the average of the others."""

    queries: list[Tensor]
    held_out: np.ndarray


def average_with_hits(queries: Sequence[Tensor], hits: Sequence[Tensor], owners: np.ndarray, rules: Rules) -> Averages:
    """Average each query, frame by frame, with the hits that it owns, along their DTW paths. All are on the CPU."""
    if not len(hits):
        return Averages(list(queries), np.zeros(0))
    if rules.distance == "cosine":  # Loud frames must not outweigh the others.
        queries, hits = ([normalize(frames, dim=1) for frames in each] for each in (queries, hits))
    _, warped = _warp([queries[k] for k in owners], hits, rules)
    sums = [QUERY_WEIGHT * frames for frames in queries]
    for owner, frames in zip(owners, warped, strict=True):
        sums[owner] += frames
    weights = QUERY_WEIGHT + np.bincount(owners, minlength=len(queries))
    others = [(sums[k] - frames) / (weights[k] - 1) for k, frames in zip(owners, warped, strict=True)]
    held_out, _ = _warp(others, hits, rules)
    return Averages([total / weight for total, weight in zip(sums, weights, strict=True)], held_out)


def _warp(queries: Sequence[Tensor], hits: Sequence[Tensor], rules: Rules) -> tuple[np.ndarray, list[Tensor]]:
    """For each pair, the cost per query frame, and the mean of the hit's frames that meet each query frame."""
    origin = origin_for(queries[0], rules.distance)
    down, across = Tape.join(queries, origin, CPU), Tape.join(hits, origin, CPU)
    boxes = np.column_stack([down.starts, down.ends, across.starts, across.ends])
    traced = list(dispatch.trace(down.rows(rules.distance), across.columns(rules.distance), boxes, rules))
    rows, columns = torch.cat([paths[paths[:, :, 0] >= 0] for _, paths in traced]).long().T
    sums = torch.zeros_like(down.frames).index_add_(0, rows, across.frames[columns])
    means = sums / torch.bincount(rows, minlength=len(down)).clamp_min(1)[:, None]
    if origin is not None:
        means += origin
    costs = torch.cat([costs for costs, _ in traced]).numpy() / (down.ends - down.starts)
    return costs, [means[start:end] for start, end in zip(down.starts, down.ends, strict=True)]
