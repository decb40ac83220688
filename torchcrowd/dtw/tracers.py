"""Three published ways of tracing repeats through one tile of frame distances, in numba.

Each returns boxes (first row, end row, first column, end column), some of which may overlap.
"""

import numpy as np

from torchcrowd.dtw.distances import UNREACHABLE
from torchcrowd.dtw.kernels.jit import kernel

Box = tuple[int, int, int, int]

MOST_STRAIGHT_STEPS = 2
# A band of segmental DTW runs through walls, at a price that spoils any stretch that holds one.
WALL_PRICE = 1e6


@kernel
def two_threshold(distances: np.ndarray, seeds: np.ndarray, extend: float, shortest: int, longest: int) -> list[Box]:
    """From each of the `seeds` [seeds, 2] that no path has used, follow the cheapest steps that stay under T2."""
    used = np.zeros(distances.shape, np.bool_)
    boxes = []
    for seed in seeds:
        top, left = seed[0], seed[1]
        if not used[top, left]:
            row, column = _follow(distances, used, top, left, 1, extend, longest)
            if min(row - top, column - left) + 1 >= shortest:
                boxes.append((top, row + 1, left, column + 1))
    return boxes


@kernel
def segmental(distances: np.ndarray, seed: float, extend: float, shortest: int, longest: int) -> list[Box]:
    """Park and Glass: DTW inside each diagonal band, then the path's stretches of lowest mean, if under T1."""
    radius = max(shortest // 5, 1)
    boxes = []
    for diagonal in range(radius + 1 - len(distances), distances.shape[1], 2 * radius + 1):
        cells, along = _band_path(distances, diagonal, radius)
        sums = np.cumsum(np.concatenate((np.zeros(1), along)))
        means, lengths = np.full(len(along), np.inf), np.zeros(len(along), np.int64)
        # A stretch of twice the least length or more has a half that is no worse.
        for length in range(shortest, 2 * shortest):
            for first in range(len(along) - length + 1):
                mean = (sums[first + length] - sums[first]) / length
                if mean < means[first]:
                    means[first], lengths[first] = mean, length
        taken, starts = np.zeros(len(along), np.bool_), np.flatnonzero(means <= seed)
        for first in starts[np.argsort(means[starts])]:
            end = first + lengths[first]
            if not taken[first:end].any():
                while first > 0 and along[first - 1] <= extend and end - first < longest:
                    first -= 1
                while end < len(along) and along[end] <= extend and end - first < longest:
                    end += 1
                taken[first:end] = True
                boxes.append((cells[first, 0], cells[end - 1, 0] + 1, cells[first, 1], cells[end - 1, 1] + 1))
    return boxes


@kernel
def locally_normalised(distances: np.ndarray, seed: float, extend: float, shortest: int, longest: int) -> list[Box]:
    """Muscariello: match each short window by `mean_paths`; extend those under T1 both ways while under T2."""
    used = np.zeros(distances.shape, np.bool_)
    boxes = []
    for top in range(0, len(distances) - shortest + 1, max(shortest // 2, 1)):
        means, starts = mean_paths(distances[top : top + shortest])
        for end in np.flatnonzero(means <= seed):
            if means[end] <= means[max(end - shortest // 2, 0) : end + shortest // 2 + 1].min():
                spare = (longest - max(shortest, end + 1 - starts[end])) // 2 + 1
                first_row, left = _follow(distances, used, top, starts[end], -1, extend, spare)
                row, column = _follow(distances, used, top + shortest - 1, end, 1, extend, spare)
                boxes.append((first_row, row + 1, left, column + 1))
    return boxes


@kernel
def mean_paths(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each last-row cell, the mean distance and first column of a path that keeps its mean low at every step."""
    width = distances.shape[1]
    total, length, start = distances[0].astype(np.float64), np.ones(width), np.arange(width)
    for line in distances[1:]:
        corner = left = (np.inf, 1.0, 0)
        for j in range(width):
            above = (total[j], length[j], start[j])
            best = corner
            for other in (above, left):
                if (other[0] + line[j]) * (best[1] + 1) < (best[0] + line[j]) * (other[1] + 1):
                    best = other
            corner, left = above, (best[0] + line[j], best[1] + 1, best[2])
            total[j], length[j], start[j] = left
    return total / length, start


@kernel
def _follow(
    distances: np.ndarray, used: np.ndarray, top: int, left: int, direction: int, limit: float, longest: int
) -> tuple[int, int]:
    """Take the cheapest step under `limit`, the diagonal on ties, until there is none. Returns the last cell."""
    row, column, straight = top, left, 0
    while max(abs(row - top), abs(column - left)) + 1 < longest:
        best, step = np.inf, (0, 0)
        for down, across in ((1, 1), (1, 0), (0, 1)):
            i, j = row + direction * down, column + direction * across
            inside = 0 <= i < distances.shape[0] and 0 <= j < distances.shape[1]
            if inside and (down == across or straight < MOST_STRAIGHT_STEPS) and distances[i, j] < best:
                best, step = distances[i, j], (down, across)
        if best > limit:
            break
        row, column = row + direction * step[0], column + direction * step[1]
        used[row, column], straight = True, 0 if step[0] == step[1] else straight + 1
    return row, column


@kernel
def _band_path(distances: np.ndarray, diagonal: int, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """The cells and distances of the best classic path within `radius` of column = row + `diagonal`."""
    top, bottom = max(-diagonal, 0), min(len(distances), distances.shape[1] - diagonal)
    # Cell (row, column) is at [row - top + 1, column - row - diagonal + radius + 1], inside a border.
    prices = np.full((bottom - top + 1, 2 * radius + 3), np.inf)
    totals = prices.copy()
    totals[0, 1:-1] = 0
    for i in range(1, len(totals)):
        for k in range(1, 2 * radius + 2):
            row = top + i - 1
            column = row + diagonal + k - radius - 1
            if 0 <= column < distances.shape[1]:
                prices[i, k] = WALL_PRICE if distances[row, column] > UNREACHABLE else distances[row, column]
                totals[i, k] = prices[i, k] + min(totals[i - 1, k], totals[i - 1, k + 1], totals[i, k - 1])
    cells, along = np.empty((2 * len(totals) + 2 * radius, 2), np.int64), np.empty(2 * len(totals) + 2 * radius)
    i, k, first = len(totals) - 1, totals[-1].argmin(), len(along)
    while i > 0:
        first -= 1
        cells[first, 0], cells[first, 1], along[first] = top + i - 1, top + i + diagonal + k - radius - 2, prices[i, k]
        if totals[i, k - 1] < min(totals[i - 1, k], totals[i - 1, k + 1]):
            k -= 1
        else:
            i, k = i - 1, k + (totals[i - 1, k + 1] < totals[i - 1, k])
    return cells[first:], along[first:]
