"""The discovery methods: seeds grown by local alignment, and the three published tracers.

Each returns boxes (first row, end row, first column, end column), some of which may overlap.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.kernels.jit import kernel
from torchcrowd.dtw.matches import Criteria, Matches
from torchcrowd.dtw.overlaps import rank_in_group
from torchcrowd.dtw.packed import BLOCK, UNREACHABLE, WALL, Tape
from torchcrowd.dtw.searching import block_minima, query_batches
from torchcrowd.parallel import side_by_side

Box = tuple[int, int, int, int]

OUTWARDS = np.array([-1, 1, -1, 1])
MAX_STRAIGHT_STEPS = 2
# A band of segmental DTW runs through walls, at a price that spoils any stretch that holds one.
WALL_PRICE = 1e6


def find_seeds(
    down: Tape,
    across: Tape,
    speakers: tuple[np.ndarray, np.ndarray],
    shift: int,
    height: int,
    criteria: Criteria,
) -> Matches:
    """For windows that start in the first `height` frames of `down`, their best later matches in
    `across` under T2.

    `across` starts `shift` frames after `down`. A seed's box assumes that both sides run at one
    speed. `speakers` has one for each frame of each tape: a window's best matches with other
    speakers are kept as well.
    """
    size, rules = criteria.window, criteria.rules
    tops = _window_starts(down, size)
    tops = tops[tops < height]
    rows, columns = down.rows(rules.distance), across.columns(rules.distance)
    device = rows.device
    if not len(tops):
        return Matches.join([])
    firsts = torch.as_tensor(tops, device=device)
    voices = speakers[0][tops], speakers[1][BLOCK // 2 :: BLOCK].copy()
    several = np.ptp(np.concatenate(voices)) > 0
    of_window, of_block = (torch.as_tensor(voice, device=device) for voice in voices)

    def best_ends(batch: slice) -> tuple[Tensor, Tensor, Tensor]:
        # A match starts after its window ends, which also keeps every frame from matching itself.
        earliest = tops[batch] + 2 * size - 1 - shift
        skipped = (
            int(np.clip(earliest[0] - rules.reach(size), 0, len(columns) - BLOCK)) // BLOCK * BLOCK
        )
        first = firsts[batch]
        windows = rows[first[:, None] + torch.arange(size, device=device)]
        costs = dispatch.end_costs(windows, torch.full_like(first, size), columns[skipped:], rules)
        near = costs[:, : max(int(earliest[-1]) - skipped, 0)]
        too_early = first[:, None] + (2 * size - 1 - shift - skipped)
        near.masked_fill_(torch.arange(near.shape[1], device=device) < too_early, WALL)

        lowest = block_minima(costs)
        blocks = cheapest_blocks(lowest, criteria.candidates)
        if several:
            lowest.masked_fill_(of_window[batch, None] == of_block[skipped // BLOCK :], WALL)
            blocks = torch.cat([blocks, cheapest_blocks(lowest, criteria.candidates)], 1)
        ends, best = cheapest_ends(costs, blocks)
        return (
            first[:, None].expand_as(ends).flatten(),
            ends.flatten() + skipped,
            best.flatten() / size,
        )

    found = side_by_side(best_ends, query_batches(len(tops), columns), device)
    top, end, means = (torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True))
    close = np.flatnonzero(means <= criteria.extend)
    _, once = np.unique(top[close] * (len(columns) + 1) + end[close], return_index=True)
    return Matches(np.stack([top, top + size, end - size, end], 1), means)[close[once]]


def cheapest_blocks(lowest: Tensor, count: int) -> Tensor:
    return lowest.topk(min(count, lowest.shape[1]), largest=False).indices


def cheapest_ends(costs: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The end, one past its last column, and the cost of the best match in each of `blocks`
    [queries, blocks].
    """
    inside = costs.unflatten(1, (-1, BLOCK)).gather(1, blocks[:, :, None].expand(-1, -1, BLOCK))
    best, offset = inside.min(2)
    return blocks * BLOCK + offset + 1, best


def grow_seeds(
    tape: Tape, rows: Tensor, columns: Tensor, seeds: np.ndarray, criteria: Criteria
) -> np.ndarray:
    """Boxes of the best local alignments around the seeds: each frame pair earns T2 less its
    distance.

    Most matches are short, so the search starts in a small box, and widens only while a match
    reaches its edge.
    """
    rules = replace(
        criteria.rules, free_start=True, free_end=True, any_row=True, reward=criteria.extend
    )
    boxes = seeds
    margin = criteria.window
    grown = []
    while len(boxes):
        room = _surroundings(tape, boxes, margin, criteria.longest)
        boxes, _ = dispatch.trace_boxes(rows, columns, room, rules)
        wider = _surroundings(tape, boxes, margin, criteria.longest)
        cramped = (np.abs(boxes - room) <= criteria.window // 4) & ((wider - room) * OUTWARDS > 0)
        again = cramped.any(1) & (margin < criteria.longest)
        grown.append(boxes[~again])
        boxes = np.unique(boxes[again], axis=0)
        margin *= 2
    return np.unique(np.concatenate([seeds[:0], *grown]), axis=0)


def _window_starts(tape: Tape, size: int) -> np.ndarray:
    """Windows tile each segment, spread evenly so that the last ends with it."""
    spare = tape.ends - tape.starts - size
    counts = np.where(spare < 0, 0, -(-spare // size) + 1)
    segment = np.repeat(np.arange(len(counts)), counts)
    return tape.starts[segment] + rank_in_group(segment) * spare[segment] // np.maximum(
        counts[segment] - 1, 1
    )


def _surroundings(tape: Tape, boxes: np.ndarray, margin: int, longest: int) -> np.ndarray:
    """Widen both spans of each box, within their segments and `longest`, and without the two
    meeting.
    """
    starts, ends = boxes[:, ::2], boxes[:, 1::2]
    segment = tape.segment_at(ends - 1)
    extra = ((longest - (ends - starts)) // 2).clip(0, margin)
    earliest = np.maximum(starts - extra, tape.starts[segment])
    latest = np.minimum(ends + extra, tape.ends[segment])
    room = np.stack([earliest, latest], 2).reshape(-1, 4)
    meet = room[:, 1] > room[:, 2]
    between = ((boxes[:, 1] + boxes[:, 2]) // 2).clip(room[:, 2], room[:, 1].clip(room[:, 2]))
    room[meet, 1] = room[meet, 2] = between[meet]
    return room


@kernel
def two_threshold(
    distances: np.ndarray, seeds: np.ndarray, extend: float, shortest: int, longest: int
) -> list[Box]:
    """From each of the `seeds` [seeds, 2] that no path has used, follow the cheapest steps that
    stay under T2.
    """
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
def segmental(
    distances: np.ndarray, seed: float, extend: float, shortest: int, longest: int
) -> list[Box]:
    """Park and Glass: DTW inside each diagonal band, then the path's stretches of lowest mean, if
    under T1.
    """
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
                boxes.append(
                    (cells[first, 0], cells[end - 1, 0] + 1, cells[first, 1], cells[end - 1, 1] + 1)
                )
    return boxes


@kernel
def locally_normalised(
    distances: np.ndarray, seed: float, extend: float, shortest: int, longest: int
) -> list[Box]:
    """Muscariello: match each short window by `mean_paths`; extend those under T1 both ways while
    under T2.
    """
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
    """For each last-row cell, the mean distance and first column of a path that keeps its mean low
    at every step.
    """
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
    distances: np.ndarray,
    used: np.ndarray,
    top: int,
    left: int,
    direction: int,
    limit: float,
    longest: int,
) -> tuple[int, int]:
    """Take the cheapest step under `limit`, the diagonal on ties, until there is none.

    Returns the last cell.
    """
    row, column, straight = top, left, 0
    while max(abs(row - top), abs(column - left)) + 1 < longest:
        best, step = np.inf, (0, 0)
        for down, across in ((1, 1), (1, 0), (0, 1)):
            i, j = row + direction * down, column + direction * across
            inside = 0 <= i < distances.shape[0] and 0 <= j < distances.shape[1]
            if (
                inside
                and (down == across or straight < MAX_STRAIGHT_STEPS)
                and distances[i, j] < best
            ):
                best, step = distances[i, j], (down, across)
        if best > limit:
            break
        row, column = row + direction * step[0], column + direction * step[1]
        used[row, column], straight = True, 0 if step[0] == step[1] else straight + 1
    return row, column


@kernel
def _band_path(distances: np.ndarray, diagonal: int, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """The cells and distances of the best classic path within `radius` of column = row +
    `diagonal`.
    """
    top, bottom = max(-diagonal, 0), min(len(distances), distances.shape[1] - diagonal)
    # Cell (row, column) is at [row - top + 1, column - row - diagonal + radius + 1], inside a
    # border.
    prices = np.full((bottom - top + 1, 2 * radius + 3), np.inf)
    totals = prices.copy()
    totals[0, 1:-1] = 0
    for i in range(1, len(totals)):
        for k in range(1, 2 * radius + 2):
            row = top + i - 1
            column = row + diagonal + k - radius - 1
            if 0 <= column < distances.shape[1]:
                prices[i, k] = (
                    WALL_PRICE if distances[row, column] > UNREACHABLE else distances[row, column]
                )
                totals[i, k] = prices[i, k] + min(
                    totals[i - 1, k], totals[i - 1, k + 1], totals[i, k - 1]
                )
    cells, along = (
        np.empty((2 * len(totals) + 2 * radius, 2), np.int64),
        np.empty(2 * len(totals) + 2 * radius),
    )
    i, k, first = len(totals) - 1, totals[-1].argmin(), len(along)
    while i > 0:
        first -= 1
        cells[first, 0], cells[first, 1], along[first] = (
            top + i - 1,
            top + i + diagonal + k - radius - 2,
            prices[i, k],
        )
        if totals[i, k - 1] < min(totals[i - 1, k], totals[i - 1, k + 1]):
            k -= 1
        else:
            i, k = i - 1, k + (totals[i - 1, k + 1] < totals[i - 1, k])
    return cells[first:], along[first:]
