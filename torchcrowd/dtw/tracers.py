"""What counts as a match in discovery, and the methods that trace matches.

These are seeds grown by local alignment, and three published tracers. Each returns boxes (first
row, end row, first column, end column), some of which may overlap.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.devices import batch_slices
from torchcrowd.dtw.kernels import dispatch, kernel
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.options import DiscoveryMethod, DiscoveryOptions, Distance
from torchcrowd.dtw.packed import BLOCK, INFINITE, PackedFrames, link
from torchcrowd.parallel import side_by_side

WINDOW_SHARE = 0.8

# The sample falls into groups. The median of a frame's distances to each group's nearest is about
# its 1% quantile.
GROUPS, GROUP_FRAMES = 33, 64
SAMPLE_FRAMES = GROUPS * GROUP_FRAMES
# Without limits, rare frames would match anything, and a word that makes up much of the corpus
# nothing.
PENALTY_RANGE = (0.75, 2.2)
# In fewer frames than this, a frame's neighbours are its own repeats, so the penalty fades out.
FULL_PENALTY_FRAMES = 8000
MIN_DISTANCE = 1e-3
# Shares of the median distance. With few distinct sounds, as in birdsong, low quantiles lie among
# the true matches.
MIN_SEED, MIN_EXTEND = 0.18, 0.35
# Counting each distance this many times keeps a batch in cache.
DISTANCE_COPIES = 50

Box = tuple[int, int, int, int]
MATCH = np.dtype([("box", "i8", 4), ("cost", "f8")])
"""The box is the packed start and end of the earlier side, then of the later."""

OUTWARDS = np.array([-1, 1, -1, 1])
MAX_STRAIGHT_STEPS = 2
# A band of segmental DTW runs through separators, at a price that spoils any part that holds one.
SEPARATOR_PRICE = 1e6


@dataclass(frozen=True)
class Criteria:
    """`seed` and `extend` are T1 and T2. A match's sides last `shortest` to `longest` frames."""

    method: DiscoveryMethod
    rules: Rules
    seed: float
    extend: float
    shortest: int
    longest: int
    cap: int

    @property
    def window(self) -> int:
        """The length of a seed, and of the stretch of audio by which candidates are rationed."""
        return max(2, round(WINDOW_SHARE * self.shortest))

    @property
    def candidates(self) -> int:
        """How many are kept for each stretch. Not all of them become matches."""
        return 2 * self.cap

    def cost(self, means: Any, lengths: Any) -> Any:
        """A mean distance, moved towards T2 for short matches, which are often close by chance."""
        return self.extend - (self.extend - means) * np.sqrt(lengths / self.longest)


def as_matches(boxes: np.ndarray, costs: np.ndarray) -> np.ndarray:
    return np.rec.fromarrays([boxes, costs], MATCH)


def penalise_common_frames(packed: PackedFrames, rng: np.random.Generator) -> PackedFrames:
    """Scale a frame's cosine distances by how much nearer its neighbours are than is typical.

    Pauses, hum and open vowels are close to much of the corpus, and would otherwise make the best
    pairs.
    """
    positions = _sample(packed, rng)
    directions = normalize(packed.frames, dim=1)
    sample = directions[positions]
    room = packed.frames.new_empty(len(packed))
    for batch in batch_slices(len(packed), sample[:, 0].nbytes * DISTANCE_COPIES, sample.device):
        nearest = (directions[batch] @ sample.T).unflatten(1, (GROUPS, GROUP_FRAMES)).amax(2)
        room[batch] = (1 - nearest.median(1).values).clamp_min(MIN_DISTANCE)
    penalty = (room[positions].median() / room).clamp(*PENALTY_RANGE)
    return replace(packed, penalty=penalty ** min(len(packed) / FULL_PENALTY_FRAMES, 1))


def choose_thresholds(
    packed: PackedFrames,
    distance: Distance,
    shortest: int,
    options: DiscoveryOptions,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """T1 and T2 from the distances between frames too far apart in time to be one sound."""
    down, across = _sample(packed, rng), _sample(packed, rng)
    products = packed.rows(distance)[down] @ packed.columns(distance)[across].T
    gap = min(shortest, (down.max() - across.min()) // 2)
    distances = link(products, distance).cpu().numpy()[abs(down[:, None] - across) >= gap]
    distances.sort()
    seed, extend, median = (
        float(distances[int(share * len(distances))]) for share in (*options.quantiles, 0.5)
    )
    if options.seed_quantile is None and options.extend_quantile is None:
        return max(seed, MIN_SEED * median), max(extend, MIN_EXTEND * median)
    return seed, extend


def _sample(packed: PackedFrames, rng: np.random.Generator) -> np.ndarray:
    """One random frame from each of many equal stretches.

    Each run of `GROUP_FRAMES` of them spans the packed corpus.
    """
    frames = packed.positions()
    stretches = np.arange(SAMPLE_FRAMES) + rng.random(SAMPLE_FRAMES)
    chosen = (stretches * (len(frames) / SAMPLE_FRAMES)).astype(int)
    return frames[chosen.reshape(GROUP_FRAMES, GROUPS).T.ravel()]


def find_seeds(
    down: PackedFrames, across: PackedFrames, shift: int, height: int, criteria: Criteria
) -> np.ndarray:
    """The best later matches in `across`, under T2, of windows that start in `down[:height]`.

    `across` starts `shift` frames after `down`. Windows are spread evenly over each segment. A
    seed's box assumes that both sides run at one speed. Matches with other speakers are ranked
    apart, since they are seldom the best.
    """
    size, rules = criteria.window, criteria.rules
    tops = [
        top
        for start, end in zip(down.starts, down.ends, strict=True)
        if end - start >= size
        for top in np.linspace(start, end - size, math.ceil((end - start) / size), dtype=int)
        if top < height
    ]
    if not tops:
        return np.zeros(0, MATCH)
    windows = np.add.outer(tops, [0, size])
    rows, columns = down.rows(rules.distance), across.columns(rules.distance)
    # A match starts after its window ends, which also keeps every frame from matching itself.
    earliest = windows[:, 1] + size - shift
    same_speaker = down.speakers[tops, None] == across.speakers[BLOCK // 2 :: BLOCK]
    rankings = np.stack([same_speaker, ~same_speaker], 1)
    ends, means = cheapest_ends(
        rows, windows, columns, earliest, rankings, rules, criteria.candidates
    )
    close = means <= criteria.extend
    boxes = np.c_[windows[close.nonzero()[0]], ends[close] - size, ends[close]]
    return as_matches(boxes, means[close])


def cheapest_ends(
    rows: Tensor,
    spans: np.ndarray,
    columns: Tensor,
    earliest: np.ndarray,
    rankings: np.ndarray,
    rules: Rules,
    count: int,
) -> list[np.ndarray]:
    """The ends and mean distances [spans, rankings x count] of each span of rows' best matches.

    Each of the `rankings` [spans, rankings, blocks] marks the blocks of columns that compete in it.
    No two matches end in one block, nor any before the span's `earliest` end, which must be sorted.
    """
    device, lengths = columns.device, np.diff(spans)
    padded = spans[:, :1] + np.arange(lengths.max())
    queries = rows[padded.clip(max=len(rows) - 1)].to(device)
    heights, firsts, competing = (
        torch.as_tensor(each, device=device) for each in (lengths, earliest - 1, rankings)
    )

    def best_ends(batch: slice) -> tuple[Tensor, Tensor]:
        # Columns that are too early for the whole batch are skipped, but `count` blocks must stay.
        soonest, latest = earliest[batch][[0, -1]].tolist()
        skipped = min(soonest - rules.reach(padded.shape[1]) - 1, len(columns) - count * BLOCK)
        skipped = max(skipped, 0) // BLOCK * BLOCK
        costs = dispatch.end_costs(queries[batch], heights[batch, 0], columns[skipped:], rules)
        near = costs[:, : max(latest - skipped, 0)]
        positions = skipped + torch.arange(near.shape[1], device=device)
        near.masked_fill_(positions < firsts[batch, None], INFINITE)

        minima = dispatch.block_minima(costs)[:, None]
        minima = minima.where(competing[batch, :, skipped // BLOCK :], INFINITE)
        best, blocks = (
            each.flatten(1) for each in minima.topk(min(count, minima.shape[2]), largest=False)
        )
        offset = costs.unflatten(1, (-1, BLOCK)).take_along_dim(blocks[:, :, None], 1).argmin(2)
        return skipped + blocks * BLOCK + offset + 1, best / heights[batch]

    batches = dispatch.query_batches(queries, len(columns))
    return dispatch.join_batches(side_by_side(best_ends, batches, device))


def grow_seeds(
    packed: PackedFrames, rows: Tensor, columns: Tensor, seeds: np.ndarray, criteria: Criteria
) -> np.ndarray:
    """Boxes of the best local alignments around the seeds. A cell earns T2 less its distance.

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
        room = _surroundings(packed, boxes, margin, criteria.longest)
        boxes, _ = dispatch.trace_boxes(rows, columns, room, rules)
        wider = _surroundings(packed, boxes, margin, criteria.longest)
        cramped = (np.abs(boxes - room) <= criteria.window // 4) & ((wider - room) * OUTWARDS > 0)
        again = cramped.any(1) & (margin < criteria.longest)
        grown.append(boxes[~again])
        boxes = np.unique(boxes[again], axis=0)
        margin *= 2
    return np.unique(np.concatenate([seeds[:0], *grown]), axis=0)


def _surroundings(packed: PackedFrames, boxes: np.ndarray, margin: int, longest: int) -> np.ndarray:
    """Widen both spans of each box, within their segments and `longest`, keeping them apart."""
    starts, ends = boxes[:, ::2], boxes[:, 1::2]
    segment = packed.segment_at(ends - 1)
    extra = ((longest - (ends - starts)) // 2).clip(0, margin)
    earliest = np.maximum(starts - extra, packed.starts[segment])
    latest = np.minimum(ends + extra, packed.ends[segment])
    room = np.stack([earliest, latest], 2).reshape(-1, 4)
    meet = room[:, 1] > room[:, 2]
    between = ((boxes[:, 1] + boxes[:, 2]) // 2).clip(room[:, 2], room[:, 1].clip(room[:, 2]))
    room[meet, 1] = room[meet, 2] = between[meet]
    return room


@kernel
def two_threshold(
    distances: np.ndarray, seed: float, extend: float, shortest: int, longest: int
) -> list[Box]:
    """From each cell under T1 that is on no path yet, take the cheapest steps under T2."""
    used = np.zeros(distances.shape, np.bool_)
    boxes = []
    for (top, left), distance in np.ndenumerate(distances):
        if distance <= seed and not used[top, left]:
            row, column = _follow(distances, used, top, left, 1, extend, longest)
            if min(row - top, column - left) + 1 >= shortest:
                boxes.append((top, row + 1, left, column + 1))
    return boxes


@kernel
def segmental(
    distances: np.ndarray, seed: float, extend: float, shortest: int, longest: int
) -> list[Box]:
    """Park and Glass: DTW in each diagonal band, then the path's parts of lowest mean, under T1."""
    radius = max(shortest // 5, 1)
    boxes = []
    for diagonal in range(radius + 1 - len(distances), distances.shape[1], 2 * radius + 1):
        cells = _band_path(distances, diagonal, radius)
        along = [min(distances[cell], SEPARATOR_PRICE) for cell in cells]
        sums = np.append(0.0, along).cumsum()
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
                (top, left), (row, column) = cells[first], cells[end - 1]
                boxes.append((top, row + 1, left, column + 1))
    return boxes


@kernel
def locally_normalised(
    distances: np.ndarray, seed: float, extend: float, shortest: int, longest: int
) -> list[Box]:
    """Muscariello: match each window by `mean_paths`, and extend those under T1 while under T2."""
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


TRACERS = {
    "two_threshold": two_threshold,
    "segmental": segmental,
    "locally_normalised": locally_normalised,
}


@kernel
def mean_paths(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each last-row cell, the mean and first column of a path that keeps its mean low."""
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
def _band_path(distances: np.ndarray, diagonal: int, radius: int) -> list[tuple[int, int]]:
    """The cells of the best classic path within `radius` of a diagonal."""
    top, bottom = max(-diagonal, 0), min(len(distances), distances.shape[1] - diagonal)
    # Within a border, totals[i, k] is of the cell in row `top + i - 1` and column `left + i + k`.
    left = top + diagonal - radius - 2
    totals = np.full((bottom - top + 1, 2 * radius + 3), np.inf)
    totals[0, 1:-1] = 0
    for i in range(1, len(totals)):
        for k in range(1, 2 * radius + 2):
            if 0 <= left + i + k < distances.shape[1]:
                before = min(totals[i - 1, k], totals[i - 1, k + 1], totals[i, k - 1])
                totals[i, k] = before + min(distances[top + i - 1, left + i + k], SEPARATOR_PRICE)
    cells = []
    i, k = len(totals) - 1, totals[-1].argmin()
    while i > 0:
        cells.append((top + i - 1, left + i + k))
        if totals[i, k - 1] < min(totals[i - 1, k], totals[i - 1, k + 1]):
            k -= 1
        else:
            i, k = i - 1, k + (totals[i - 1, k + 1] < totals[i - 1, k])
    return cells[::-1]
