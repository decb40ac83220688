"""The recurrence in numba: a cache-sized product, then one SIMD loop a row.

It runs on as many threads as torch is allowed.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from torch import Tensor

from torchcrowd.dtw.kernels import inlined, inner, kernel
from torchcrowd.dtw.kernels.product import STRIP_BYTES, VECTOR_BYTES, multiply, pack
from torchcrowd.dtw.kernels.reference import EUCLIDEAN, LOG_DOT, Rules
from torchcrowd.dtw.packed import INFINITE, MIN_NORM, SMALLEST_DOT, UNREACHABLE, lay_out
from torchcrowd.parallel import share_out

# Rows and columns of distances that stay in cache. The columns must be whole strips of the product.
TILE = (48, 512)

# Rows of D start with two columns of left context.
MARGIN = 2
SEGMENT = [("address", int), ("start", int), ("end", int)]
# The floats ahead of a frame whose cache lines are fetched, and LLVM's flags for data to be read.
PREFETCHED, FOR_READING = (2048, 2064, 2080), list(map(ir.IntType(32), (0, 3, 1)))


class InPlace:
    """Float32 segments in the layout of `PackedFrames`, but left where they lie in memory.

    `end_costs` makes their cosine factors a tile at a time. For a few queries, a packed copy would
    take longer than the scan.
    """

    def __init__(self, segments: list[Tensor]) -> None:
        self.segments = list(map(Tensor.contiguous, segments))  # which must outlive the scan
        self.starts, ends, self.length = lay_out(segments)
        addresses = list(map(Tensor.data_ptr, self.segments))
        self.table = np.rec.fromarrays([addresses, self.starts, ends], SEGMENT)

    def __len__(self) -> int:
        return self.length


def end_costs(queries: Tensor, lengths: Tensor, columns: Tensor | InPlace, rules: Rules) -> Tensor:
    """See `reference.end_costs`. A frame `InPlace` that is not finite is a `FloatingPointError`.

    Each thread takes a stretch of columns, and warms up on those just before it.
    """
    counts = lengths.numpy()
    right = columns.table if isinstance(columns, InPlace) else columns.contiguous().numpy()
    query, depths = np.nonzero(np.arange(queries.shape[1]) < counts[:, None])
    rows = queries.numpy()[query, depths]
    owners = np.where(depths == counts[query] - 1, query, -1)
    costs = np.empty((len(queries), len(columns)), rows.dtype)
    settings = TILE, rules.link, rules.classic, rules.reach(queries.shape[1])
    fill = partial(sweep, rows, depths, owners, right, costs, *settings)
    share_out(fill, len(columns), rows.size * len(columns))
    return torch.from_numpy(costs)


def trace(rows: Tensor, columns: Tensor, boxes: Any, rules: Rules) -> tuple[Tensor, Tensor]:
    """The best path in each box of the distances between the factors `rows` and `columns`.

    `boxes` is [boxes, 4]: first row, end row, first column, end column. Returns costs [boxes] and
    paths [boxes, cells, 2], which list (row, column) from the last cell back to the first and are
    padded with -1.
    """
    left, right, boxes = map(np.ascontiguousarray, (rows, columns, boxes))
    heights, widths = np.diff(boxes)[:, ::2].T
    costs = np.empty(len(boxes), left.dtype)
    paths = np.full((len(boxes), rules.longest_path(heights.max(), widths.max()), 2), -1, np.int32)
    freedom = rules.free_start, rules.free_end, rules.any_row
    settings = rules.link, rules.classic, *freedom, left.dtype.type(rules.reward)
    fill = partial(fill_paths, left, right, boxes, costs, paths, *settings)
    # A cell of the tables costs about as much as 100 multiplications.
    share_out(fill, len(boxes), int(heights @ widths) * (left.shape[1] + 100))
    return torch.from_numpy(costs), torch.from_numpy(paths)


@kernel
def sweep(
    rows: np.ndarray,
    depths: np.ndarray,
    owners: np.ndarray,
    columns: Any,
    costs: np.ndarray,
    tile: tuple[int, int],
    link: int,
    classic: bool,
    reach: int,
    start: int,
    stop: int,
) -> None:
    """Fill `costs[:, start:stop]`, warming up on the `reach` columns before them.

    `rows` holds the queries end to end, and `depths` each row's position in its query. `owners`
    names the query on its last row, and is -1 elsewhere. Distances exist for one `tile` of (rows,
    columns) at a time, and only two columns of D a row are carried from one tile to the next.
    `columns` are factors, or the table of `InPlace`.
    """
    height, width = tile
    lanes, dims = STRIP_BYTES // rows.itemsize, rows.shape[1]
    strips = _aligned(width * dims, rows).reshape(width // lanes, dims, lanes)
    products, factors = _aligned(height * width, rows), np.zeros((width, dims), rows.dtype)
    carry = np.full((len(rows), MARGIN), INFINITE, rows.dtype)
    # Lines 0 and 1 take turns as this row and the one above; line 2 lies above a query's first
    # row, and is infinite. Each line's first cell, which follows its margin, starts a cache line.
    line = width + lanes
    totals = _aligned(4 * line, rows)[lanes - MARGIN :][: 3 * line].reshape(3, -1)
    moves = _aligned(3 * width, rows).reshape(3, -1)
    totals[:] = moves[:] = INFINITE
    for left in range(max(start - reach, 0), stop, width):
        right = min(left + width, stop)
        count = -(-(right - left) // lanes)
        if columns.ndim == 1:
            _cosine_factors(columns, left, factors)
            pack(factors, strips)
        else:
            pack(columns[left:right], strips)
        for top in range(0, len(rows), height):
            part = slice(top, min(top + height, len(rows)))
            distances = products[: (part.stop - top) * count * lanes].reshape(-1, count * lanes)
            multiply(rows[part], strips[:count], distances)
            _link(distances.reshape(-1), link)
            wanted = (left, max(start - left, 0), right - left)
            _sweep_tile(
                distances,
                depths[part],
                owners[part],
                carry[part],
                totals,
                moves,
                costs,
                wanted,
                classic,
            )


@kernel
def fill_paths(
    rows: np.ndarray,
    columns: np.ndarray,
    boxes: np.ndarray,
    costs: np.ndarray,
    paths: np.ndarray,
    link: int,
    classic: bool,
    free_start: bool,
    free_end: bool,
    any_row: bool,
    reward: float,
    start: int,
    stop: int,
) -> None:
    """Fill `start:stop` of `costs` and `paths` as `cpu.trace` describes."""
    lanes, dims = STRIP_BYTES // rows.itemsize, rows.shape[1]
    for b in range(start, stop):
        top, bottom, left, right = boxes[b]
        height, width, count = bottom - top, right - left, -(-(right - left) // lanes)
        strips = np.zeros((count, dims, lanes), rows.dtype)
        distances = np.empty((height, count * lanes), rows.dtype)
        totals = np.empty((height + 1, width + MARGIN), rows.dtype)
        moves = np.empty((height + 1, width), rows.dtype)
        pack(columns[left:right], strips)
        multiply(rows[top:bottom], strips, distances)
        _link(distances.reshape(-1), link)
        _fill_tables(distances, totals, moves, classic, free_start, any_row, reward)
        row = totals[1:].argmin() // totals.shape[1] if any_row else height - 1
        column = totals[row + 1, MARGIN:].argmin() if free_end else width - 1
        costs[b] = totals[row + 1, column + MARGIN]
        _walk_back(totals, moves, row, column, (top, left), paths[b], classic, free_start, any_row)


@inlined
def _aligned(size: int, like: np.ndarray) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    room = np.zeros(size + VECTOR_BYTES, like.dtype)
    first = -np.int64(room.ctypes.data) % VECTOR_BYTES // like.itemsize
    return room[first : first + size]


@intrinsic
def _floats_at(_: Any, address: Any) -> tuple[Any, Any]:
    """A pointer. Later frames are prefetched, since the CPU does not foresee them in time."""

    def generate(context: Any, builder: Any, signature: Any, arguments: list) -> Any:
        floats = builder.inttoptr(*arguments, ir.FloatType().as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [floats.type, *(flag.type for flag in FOR_READING)])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        for ahead in map(ir.IntType(32), PREFETCHED):
            builder.call(prefetch, [builder.gep(floats, [ahead]), *FOR_READING])
        return floats

    return types.CPointer(types.float32)(address), generate


@njit(_nrt=False, error_model="numpy", fastmath={"reassoc"})
def _cosine_factors(table: np.recarray, left: int, factors: np.ndarray) -> None:
    """Those of the columns from `left` on. `table` is that of `InPlace`."""
    dims, right = factors.shape[1] - 1, left + len(factors)
    size = dims * factors.itemsize
    factors[:, dims] = INFINITE
    for segment in table[np.searchsorted(table.end, left) : np.searchsorted(table.start, right)]:
        columns = range(max(segment.start - left, 0), min(segment.end, right) - left)
        address = segment.address + (left - segment.start) * size
        # In one loop, each frame would wait for its square root, and take 1.5 times as long.
        for j in columns:
            frame, squares = _floats_at(address + j * size), np.float32(MIN_NORM**2)
            for k in range(dims):
                squares += frame[k] * frame[k]
            if not math.isfinite(squares):
                raise FloatingPointError
            factors[j, dims] = np.float32(1) / math.sqrt(squares)
        for j in columns:
            frame, scale = _floats_at(address + j * size), factors[j, dims]
            for k in range(dims):
                factors[j, k] = frame[k] * scale
            factors[j, dims] = 1


@inner
def _link(products: np.ndarray, link: int) -> None:
    zero, smallest = products.dtype.type(0), products.dtype.type(SMALLEST_DOT)
    if link == EUCLIDEAN:
        for k in range(len(products)):
            product = products[k]
            products[k] = product if product > UNREACHABLE else math.sqrt(max(product, zero))
    elif link == LOG_DOT:
        for k in range(len(products)):
            product = products[k]
            products[k] = product if product > UNREACHABLE else -math.log(max(product, smallest))


@inlined
def _advance(
    distances: np.ndarray,
    totals: np.ndarray,
    moves: np.ndarray,
    above: int,
    here: int,
    entry: float,
    classic: bool,
) -> None:
    """Compute line `here` of both tables from line `above`."""
    before, total = totals[above], totals[here]
    if classic:
        left = total[1]
        for j in range(len(distances)):
            left = min(
                distances[j] + min(before[j + 1], before[j + MARGIN], entry), distances[j] + left
            )
            total[j + MARGIN] = left
    else:
        stay, moved = moves[above], moves[here]
        for j in range(len(distances)):
            arrived = distances[j] + min(before[j + 1], before[j], entry)
            total[j + MARGIN] = min(arrived, distances[j] + stay[j])
            moved[j] = arrived


@inner
def _sweep_tile(
    distances: np.ndarray,
    depths: np.ndarray,
    owners: np.ndarray,
    carry: np.ndarray,
    totals: np.ndarray,
    moves: np.ndarray,
    costs: np.ndarray,
    wanted: tuple[int, int, int],
    classic: bool,
) -> None:
    left, start, stop = wanted
    width = distances.shape[1]
    infinite, zero = totals.dtype.type(INFINITE), totals.dtype.type(0)
    for i in range(len(distances)):
        here = depths[i] & 1
        totals[here, 0], totals[here, 1] = carry[i, 0], carry[i, 1]
        above, entry = (1 - here, infinite) if depths[i] else (2, zero)
        _advance(distances[i], totals, moves, above, here, entry, classic)
        carry[i, 0], carry[i, 1] = totals[here, width], totals[here, width + 1]
        if owners[i] >= 0:
            source = totals[here, MARGIN + start : MARGIN + stop]
            target = costs[owners[i], left + start :]
            for j in range(len(source)):
                target[j] = source[j]


@inner
def _fill_tables(
    distances: np.ndarray,
    totals: np.ndarray,
    moves: np.ndarray,
    classic: bool,
    free_start: bool,
    any_row: bool,
    reward: float,
) -> None:
    """Line 0 of both tables lies above the box, and is infinite."""
    infinite, zero = totals.dtype.type(INFINITE), totals.dtype.type(0)
    totals[0] = moves[0] = infinite
    # A fixed start is entered through the corner, and slope-limited steps must not skip it.
    totals[0, 1] = zero
    if not (free_start or classic):
        distances[0, 1:] = infinite
    for i in range(len(distances)):
        line = distances[i, : moves.shape[1]]
        if reward:
            for j in range(len(line)):
                line[j] -= reward
        totals[i + 1, :MARGIN] = infinite
        entry = zero if any_row or (free_start and i == 0) else infinite
        _advance(line, totals, moves, i, i + 1, entry, classic)
    totals[0, 1] = infinite


@inner
def _walk_back(
    totals: np.ndarray,
    moves: np.ndarray,
    row: int,
    column: int,
    corner: tuple[int, int],
    path: np.ndarray,
    classic: bool,
    free_start: bool,
    any_row: bool,
) -> None:
    stayed = False
    for cell in range(len(path)):
        path[cell, 0], path[cell, 1] = corner[0] + row, corner[1] + column
        may_start = (any_row or row == 0) and (free_start or column == 0)
        best, up, back = totals.dtype.type(0 if may_start else INFINITE), 0, 0
        if totals[row, column + 1] < best:
            best, up, back = totals[row, column + 1], 1, 1
        if classic:
            if totals[row, column + MARGIN] < best:
                best, up, back = totals[row, column + MARGIN], 1, 0
            if totals[row + 1, column + 1] < best:
                up, back = 0, 1
        else:
            if totals[row, column] < best:
                best, up, back = totals[row, column], 1, 2
            if not stayed and moves[row, column] < best:
                up, back = 1, 0
        if up + back == 0:
            return
        row, column, stayed = row - up, column - back, back == 0
