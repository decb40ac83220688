"""The recurrence in Triton, fused with the distances, which never leave the registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from torchcrowd.dtw import distances
from torchcrowd.dtw.kernels import rules as links
from torchcrowd.dtw.kernels.rules import Rules

# A tile is one row of each of QUERIES queries, by COLUMNS columns. Its product runs over DEPTH values at a time.
QUERIES, COLUMNS, DEPTH = 16, 128, 16
# Enough programs to fill the largest GPU several times over.
PROGRAMS = 2048

WALL = tl.constexpr(distances.WALL)
UNREACHABLE = tl.constexpr(distances.UNREACHABLE)
SMALLEST_DOT = tl.constexpr(distances.SMALLEST_DOT)
EUCLIDEAN, LOG_DOT = tl.constexpr(links.EUCLIDEAN), tl.constexpr(links.LOG_DOT)


def end_costs(queries: Tensor, lengths: Tensor, columns: Tensor, rules: Rules) -> Tensor:
    """See `reference.end_costs`; float32 only. Each program takes a group of queries along a stretch of columns."""
    count, rows, width = queries.shape
    groups, reach = triton.cdiv(count, QUERIES), triton.cdiv(rules.reach(rows), COLUMNS) * COLUMNS
    stretch = max(triton.cdiv(len(columns) * groups, PROGRAMS * COLUMNS) * COLUMNS, 4 * reach)
    grid = (groups, triton.cdiv(len(columns), stretch))
    # Queries of like length share a group, so that little of its work is padding.
    order = lengths.argsort()
    left = pad(queries[order], (0, -width % DEPTH)).contiguous()
    right = pad(columns, (0, -width % DEPTH)).contiguous()
    carry = columns.new_full((*grid, 2, rows, QUERIES, 2), distances.WALL)
    costs = columns.new_empty(count, len(columns))
    # Triton launches on the current GPU, which may not be the one that holds the tensors.
    with torch.cuda.device_of(columns):
        sweep[grid](
            *(left, lengths[order].int(), order, right, carry, costs, count, rows, len(columns), stretch, reach),
            **constants(left.shape[2], rules),
        )
    return costs


def constants(width: int, rules: Rules) -> dict[str, int]:
    """The arguments that `sweep` is compiled for."""
    tile = {"QUERIES": QUERIES, "COLUMNS": COLUMNS, "DEPTH": DEPTH}
    return {"WIDTH": width, "LINK": rules.link, "CLASSIC": rules.classic, **tile}


@triton.jit
def _continue_run(run, total, next_run, next_total):  # type: ignore[no-untyped-def]
    """Join two stretches of a row, each given as the sum of its distances and the best cost of ending it."""
    return run + next_run, tl.minimum(total + next_run, next_total)


@triton.jit
def sweep(  # type: ignore[no-untyped-def]
    queries,
    lengths,
    order,
    columns,
    carry,
    costs,
    count,
    rows,
    length,
    stretch,
    reach,
    WIDTH: tl.constexpr,
    LINK: tl.constexpr,
    CLASSIC: tl.constexpr,
    QUERIES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Tiles run left to right. The last two columns of each row of D wait in `carry`, whose halves take turns."""
    member, lane, depth = tl.arange(0, QUERIES)[:, None], tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    query = tl.program_id(0).to(tl.int64) * QUERIES + member
    present = query < count
    heights = tl.load(lengths + query, present, other=0)
    results = costs + tl.load(order + query, present, other=0) * length
    one_back = tl.broadcast_to(tl.maximum(lane - 1, 0), (QUERIES, COLUMNS))
    two_back = tl.broadcast_to(tl.maximum(lane - 2, 0), (QUERIES, COLUMNS))
    half = rows * QUERIES * 2
    carry += (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * 2 * half + member * 2
    start = tl.program_id(1) * stretch
    stop = tl.minimum(start + stretch, length)

    for left in range(tl.maximum(start - reach, 0), stop, COLUMNS):
        column, turn = left + lane, (left // COLUMNS) % 2
        read, write = carry + turn * half, carry + (1 - turn) * half
        total = tl.full((QUERIES, COLUMNS), WALL, tl.float32)
        moved = tl.full((QUERIES, COLUMNS), WALL, tl.float32)
        for row in range(tl.max(heights)):
            distance = tl.zeros((QUERIES, COLUMNS), tl.float32)
            for k in range(0, WIDTH, DEPTH):
                down = tl.load(queries + (query * rows + row) * WIDTH + k + depth[None, :], present, other=0.0)
                across = tl.load(columns + column.to(tl.int64) * WIDTH + k + depth[:, None], column < stop, other=0.0)
                distance = tl.dot(down, across, distance, input_precision="tf32x3")
            if LINK == EUCLIDEAN:
                distance = tl.where(distance > UNREACHABLE, distance, tl.sqrt(tl.maximum(distance, 0.0)))
            elif LINK == LOG_DOT:
                distance = tl.where(distance > UNREACHABLE, distance, -tl.log(tl.maximum(distance, SMALLEST_DOT)))

            above = read + (row - 1) * QUERIES * 2
            last = tl.load(above + 1, present & (row > 0), other=WALL)
            diagonal = tl.where(row == 0, 0.0, tl.where(lane == 0, last, tl.gather(total, one_back, 1)))
            if CLASSIC:
                entered = tl.minimum(diagonal, total)
                entered = tl.where(lane == 0, tl.minimum(entered, tl.load(above + QUERIES * 2 + 1)), entered)
                _, total = tl.associative_scan((distance, distance + entered), 1, _continue_run)
            else:
                edge = tl.where(lane == 0, tl.load(above, present & (row > 0), other=WALL), last)
                arrived = distance + tl.minimum(diagonal, tl.where(lane < 2, edge, tl.gather(total, two_back, 1)))
                total = tl.minimum(arrived, distance + moved)
                moved = arrived
            tl.store(write + row * QUERIES * 2 + (lane - (COLUMNS - 2)), total, lane >= COLUMNS - 2)
            tl.store(results + column, total, (heights == row + 1) & (column >= start) & (column < stop))
        tl.debug_barrier()
