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
        for position in range(starts[k], ends[k]):
            if taken[position] == groups[k] + 1:
                break
        else:
            keep[k] = True
            taken[starts[k] : ends[k]] = groups[k] + 1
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
def merge_similar(spans: np.ndarray, cap: int) -> np.ndarray:
    """For each span [spans, 2], the first that shares 2/3 of their union, or else itself.

    Only such first spans are joined, so they cannot chain. No frame may be in more than `cap`
    spans.
    """
    length = spans.max() if len(spans) else 0
    load, members = np.zeros(length, np.int32), np.empty((length, cap), np.int32)
    first = np.arange(len(spans))
    for k in range(len(spans)):
        start, end = spans[k]
        middle = (start + end) // 2
        for other in members[middle, : load[middle]]:
            other_start, other_end = spans[other]
            shared = min(end, other_end) - max(start, other_start)
            if 3 * shared >= 2 * (max(end, other_end) - min(start, other_start)):
                first[k] = other
                break
        else:
            for position in range(start, end):
                members[position, load[position]] = k
                load[position] += 1
    return first


def rank_in_group(groups: np.ndarray) -> np.ndarray:
    """Each entry's position, from 0, among the entries of its group. `groups` must be sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)
