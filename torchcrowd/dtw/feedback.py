"""Relevance feedback without a listener: a query averaged with its best hits is less tied to its
own speaker.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.devices import CPU
from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.overlaps import rank_in_group
from torchcrowd.dtw.packed import Tape, origin_for

# A hit that costs under this share of its query's last is the query itself.
COPY_SHARE = 0.01


@dataclass(frozen=True)
class Feedback:
    """The averaged `queries`, the `hits` that went into them, and each hit's cost under the average
    of the others.
    """

    queries: list[Tensor]
    hits: np.ndarray
    held_out: np.ndarray

    @classmethod
    def average(
        cls, queries: Sequence[Tensor], hits: np.ndarray, found: Sequence[Tensor], rules: Rules
    ) -> Feedback:
        """Average each query, frame by frame along the DTW paths, with the frames `found` at its
        hits; on the CPU.
        """
        if not len(hits):
            return cls(list(queries), hits, np.zeros(0))
        if rules.distance == "cosine":  # Long vectors must not outweigh the others.
            queries = [normalize(frames, dim=1) for frames in queries]
            found = [normalize(frames, dim=1) for frames in found]
        owners = hits["query"]
        _, warped = warp([queries[k] for k in owners], found, rules)
        sums = [frames.clone() for frames in queries]
        for owner, frames in zip(owners, warped, strict=True):
            sums[owner] += frames
        counts = np.bincount(owners, minlength=len(queries)).tolist()
        others = [(sums[k] - frames) / counts[k] for k, frames in zip(owners, warped, strict=True)]
        held_out, _ = warp(others, found, rules)
        return cls(
            [total / (count + 1) for total, count in zip(sums, counts, strict=True)], hits, held_out
        )

    def hold_out(self, hits: np.ndarray) -> None:
        """Correct the averages' hits in place: one that went into an average matches it, whether
        right or wrong.
        """
        order = np.argsort(hits["query"], kind="stable")
        edges = np.searchsorted(hits["query"][order], np.arange(len(self.queries) + 1))
        for used, cost in zip(self.hits, self.held_out, strict=True):
            rows = order[edges[used["query"]] : edges[used["query"] + 1]]
            same = rows[(hits["start"][rows] < used["end"]) & (used["start"] < hits["end"][rows])]
            hits["cost"][same] = np.maximum(hits["cost"][same], cost)


def best_others(hits: np.ndarray, count: int) -> np.ndarray:
    """The first `count` hits of each query, its own place aside.

    `hits` are in order of query, then cost.
    """
    dearest = np.zeros(hits["query"].max(initial=0) + 1)
    np.maximum.at(dearest, hits["query"], hits["cost"])
    others = hits[hits["cost"] > COPY_SHARE * dearest[hits["query"]]]
    return others[rank_in_group(others["query"]) < count]


def warp(
    queries: Sequence[Tensor], hits: Sequence[Tensor], rules: Rules
) -> tuple[np.ndarray, list[Tensor]]:
    """For each pair, the cost per query frame, and the mean of the hit's frames that meet each
    query frame.
    """
    origin = origin_for(queries[0], rules.distance)
    down, across = Tape.join(queries, origin, CPU), Tape.join(hits, origin, CPU)
    boxes = np.column_stack([down.starts, down.ends, across.starts, across.ends])
    traced = list(
        dispatch.trace(down.rows(rules.distance), across.columns(rules.distance), boxes, rules)
    )
    rows, columns = torch.cat([paths[paths[:, :, 0] >= 0] for _, paths in traced]).long().T
    sums = torch.zeros_like(down.frames).index_add_(0, rows, across.frames[columns])
    means = sums / torch.bincount(rows, minlength=len(down)).clamp_min(1)[:, None]
    if origin is not None:
        means += origin
    costs = torch.cat([costs for costs, _ in traced]).numpy() / (down.ends - down.starts)
    return costs, [means[start:end] for start, end in zip(down.starts, down.ends, strict=True)]
