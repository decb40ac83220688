"""Greedy choices among overlapping spans. Spans are half-open, and are offered best first."""

import numpy as np

from torchcrowd.dtw.kernels import kernel


def keep_disjoint(groups: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Which spans overlap no span kept before them in their group.

    A group's spans must be adjacent.
    """
    # Only the order of the edges matters, and there are far fewer of them than frames.
    edges, ranks = np.unique(np.r_[starts, ends], return_inverse=True)
    starts, ends = ranks.reshape(2, -1)
    return _keep_disjoint(np.ascontiguousarray(groups), starts, ends, len(edges))


@kernel
def _keep_disjoint(
    groups: np.ndarray, starts: np.ndarray, ends: np.ndarray, length: int
) -> np.ndarray:
    keep, taken = np.zeros(len(groups), np.bool_), np.zeros(length, np.int32)
    for k in range(len(groups)):
        span, mark = taken[starts[k] : ends[k]], groups[k] + 1
        if mark not in span:
            keep[k] = True
            span[:] = mark
    return keep


@kernel
def keep_capped(boxes: np.ndarray, cap: int) -> np.ndarray:
    """Which pairs of spans [pairs, 4] to keep, so that no frame is in more than `cap` pairs.

    A pair that overlaps a kept pair on both sides is the same match again, and is dropped.
    """
    keep = np.zeros(len(boxes), np.bool_)
    length = boxes.max() if len(boxes) else 0
    load, members = np.zeros(length, np.int32), np.empty((length, cap), np.int32)
    for k in range(len(boxes)):
        top, bottom, left, right = boxes[k]
        fits = max(load[top:bottom].max(), load[left:right].max()) < cap
        for position in range(top, bottom if fits else top):
            for slot in range(load[position]):
                other = members[position, slot]
                side = 2 if boxes[other, 0] <= position < boxes[other, 1] else 0
                fits &= boxes[other, side] >= right or boxes[other, side + 1] <= left
        if fits:
            keep[k] = True
            for side in (0, 2):
                for position in range(boxes[k, side], boxes[k, side + 1]):
                    members[position, load[position]] = k
                    load[position] += 1
    return keep


@kernel
def merge_similar(spans: np.ndarray) -> np.ndarray:
    """For each span [spans, 2], the first that shares 2/3 of their union, or else itself.

    Only such first spans are joined, so they cannot chain.
    """
    by_start = np.argsort(spans[:, 0])
    starts = spans[by_start, 0]
    first = np.arange(len(spans))
    for k, (start, end) in enumerate(spans):
        # A span that starts a whole length earlier or later shares too little.
        low, high = np.searchsorted(starts, (2 * start - end, end))
        for other in by_start[low:high]:
            other_start, other_end = spans[other]
            shared = min(end, other_end) - max(start, other_start)
            union = max(end, other_end) - min(start, other_start)
            if other < first[k] and first[other] == other and 3 * shared >= 2 * union:
                first[k] = other
    return first


def rank_in_group(groups: np.ndarray) -> np.ndarray:
    """Each entry's position, from 0, among the entries of its group. `groups` must be sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)
