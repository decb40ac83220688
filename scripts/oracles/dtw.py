"""Dynamic time warping as plain loops, sharing no code with the library."""

import math

import numpy as np


def distances(x, y, kind):
    def between(a, b):
        if kind == "euclidean":
            return math.dist(a, b)
        if kind == "log_dot":
            return -math.log(max(float(a @ b), 1e-10))
        return 1 - float(a @ b) / (math.hypot(*a) * math.hypot(*b) or 1)

    x, y = (np.asarray(frames, float).reshape(len(frames), -1) for frames in (x, y))
    return np.array([[between(a, b) for b in y] for a in x]).reshape(len(x), len(y))


def best_paths(table, steps, free_start=False):
    """For each last-row cell, the (cost, first column) of the cheapest path to it.

    The state says "just stayed".
    """
    best = {}
    for (i, j), distance in np.ndenumerate(table):
        if steps == "classic":
            before = [(i - 1, j - 1, False), (i - 1, j, False), (i, j - 1, False)]
        else:
            before = [(i - 1, j - back, stayed) for back in (1, 2) for stayed in (False, True)]
        options = [best[cell] for cell in before if cell in best]
        if i == 0 and (free_start or j == 0):
            options.append((0.0, j))
        if options:
            cost, first = min(options)
            best[i, j, False] = (cost + distance, first)
        if steps == "slope" and (i - 1, j, False) in best:
            cost, first = best[i - 1, j, False]
            best[i, j, True] = (cost + distance, first)
    last, none = len(table) - 1, (math.inf, -1)
    return [
        min(best.get((last, j, stayed), none) for stayed in (False, True))
        for j in range(table.shape[1])
    ]


def end_costs(table, steps, free_start=False):
    return np.array([cost for cost, _ in best_paths(table, steps, free_start)])


def search(query, recordings, kind, steps):
    """Every hit as (item, start, end, cost), best first: local minima that are long enough and
    overlap no better.
    """
    candidates, hits = [], []
    for item, recording in enumerate(recordings):
        ends = (
            best_paths(distances(query, recording, kind), steps, free_start=True)
            if len(recording)
            else []
        )
        for j, (cost, first) in enumerate(ends):
            if cost < math.inf and cost == min(ends[max(j - 1, 0) : j + 2])[0]:
                candidates.append((cost / len(query), item, first, j + 1))
    for cost, item, start, end in sorted(candidates):
        long_enough = end - start >= max(len(query) / 2, min(len(query), 2))
        if long_enough and not any(
            item == other and start < stop and begin < end for other, begin, stop, _ in hits
        ):
            hits.append((item, start, end, cost))
    return hits
