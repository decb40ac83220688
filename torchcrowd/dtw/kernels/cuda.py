"""The recurrence in Triton.

A tile is one row of several queries, by some columns. Each lane of it holds `PHASES` neighbouring
columns, so most of a cell's predecessors are in its own registers, and only the last two columns of
a lane pass to the next.

For many queries of narrow frames, the tile's columns stay in shared memory and tensor cores make
its cosine distances from float16 factors; they never leave the registers. Otherwise a tile is one
query's, and reads the float32 products that cuBLAS made for it.
"""

# Triton takes no annotations, and its tuples grow.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from torchcrowd.devices import batch_slices, memory_budget
from torchcrowd.dtw import packed
from torchcrowd.dtw.kernels import reference
from torchcrowd.dtw.kernels.reference import Rules


class Tile(NamedTuple):
    queries: int
    lanes: int
    phases: int
    warps: int


# By the widest frames that each takes. Its columns fill at most 72 kB, which fits any shared memory
# since Ampere.
FUSED_TILES = {64: Tile(16, 32, 8, 4), 144: Tile(16, 32, 4, 4)}
SINGLE_TILE = Tile(1, 32, 4, 1)
SHALLOWEST = 16  # the fewest values that tensor cores multiply
# With fewer queries, most of a fused tile would be padding.
MIN_FUSED = 5
# Enough warps to fill the largest GPU several times over.
WARPS = 8192

INFINITE = tl.constexpr(packed.INFINITE)
UNREACHABLE = tl.constexpr(packed.UNREACHABLE)
SMALLEST_DOT = tl.constexpr(packed.SMALLEST_DOT)
EUCLIDEAN, LOG_DOT = tl.constexpr(reference.EUCLIDEAN), tl.constexpr(reference.LOG_DOT)
# A separator's distance in float16. No best path without one costs a quarter as much.
HALF_INFINITE = tl.constexpr(torch.finfo(torch.float16).max)


def end_costs(queries: Tensor, lengths: Tensor, columns: Tensor, rules: Rules) -> Tensor:
    """See `reference.end_costs`; float32 only."""
    count, rows, width = queries.shape
    # Queries are padded at the top, so that all end in the last row. Those of like length share a
    # tile.
    firsts, order = (rows - lengths).sort()
    row = torch.arange(rows, device=queries.device) - firsts[:, None]
    queries = queries[order[:, None], row.clamp_min(0)] * (row >= 0)[:, :, None]
    costs = columns.new_empty(count, len(columns))

    tile = next((tile for widest, tile in FUSED_TILES.items() if width <= widest), None)
    # Float16 moves a mean cosine distance by about 0.00002. Near zero, a square root or a logarithm
    # would magnify that.
    if tile and count >= MIN_FUSED and rules.distance == "cosine":
        padded = pad(queries, (0, sum(_depths(width)) - width, 0, 0, 0, -count % tile.queries))
        _launch(padded.half(), columns.contiguous(), firsts, order, costs, rows, 0, rules, tile)
        return costs

    reach = rules.reach(rows)
    span = min(max(memory_budget(columns.device) // (4 * rows), 4 * reach), len(columns))
    for start in range(0, len(columns), span):
        context = min(reach, start)
        part = slice(start - context, start + span)
        for batch in batch_slices(count, 4 * rows * span, columns.device):
            products = queries[batch] @ columns[part].T
            _launch(
                products,
                None,
                firsts[batch],
                order[batch],
                costs[:, part],
                rows,
                context,
                rules,
                SINGLE_TILE,
            )
            del products  # before the next are made
    return costs


def _launch(
    queries: Tensor,
    columns: Tensor | None,
    firsts: Tensor,
    order: Tensor,
    costs: Tensor,
    rows: int,
    context: int,
    rules: Rules,
    tile: Tile,
) -> None:
    """Fill `costs[order, context:]`.

    Each program takes a tile's queries along one stretch of the columns.
    """
    length, step, reach = costs.shape[1], tile.lanes * tile.phases, rules.reach(rows)
    groups = triton.cdiv(len(order), tile.queries)
    wanted = max((length - context) * groups * tile.warps // WARPS, 2 * reach)
    stretch = triton.cdiv(wanted + reach, step) * step - reach
    grid = (groups, triton.cdiv(length - context, stretch))
    carry = costs.new_full((*grid, 2, rows + 1, 2, tile.queries), packed.INFINITE)
    sizes = (len(order), rows, length, costs.stride(0), context, stretch, reach)
    # Triton launches on the current GPU, which may not be the one that holds the tensors.
    with torch.cuda.device_of(costs):
        sweep[grid](
            *(queries, columns, firsts, order, carry, costs, *sizes),
            **constants(0 if columns is None else columns.shape[1], rules, tile),
            num_warps=tile.warps,
            enable_fp_fusion=True,
        )


def constants(width: int, rules: Rules, tile: Tile) -> dict[str, int]:
    """The arguments that `sweep` is compiled for. `width` is 0 if it is given products."""
    depth, rest = _depths(width)
    shape = {"QUERIES": tile.queries, "LANES": tile.lanes, "PHASES": tile.phases}
    return {
        "WIDTH": width,
        "DEPTH": depth,
        "REST": rest,
        "LINK": rules.link,
        "CLASSIC": rules.classic,
        **shape,
    }


def _depths(width: int) -> tuple[int, int]:
    """Two powers of two that hold a frame, since Triton knows no other sizes.

    The second may be 0.
    """
    whole = max(triton.next_power_of_2(width), SHALLOWEST)
    rest = max(triton.next_power_of_2(width - whole // 2), SHALLOWEST)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


@triton.jit
def _column_values(frames, inside, WIDTH: tl.constexpr, FIRST: tl.constexpr, DEPTH: tl.constexpr):
    """Values `FIRST:FIRST + DEPTH` of frames, in float16."""
    value = FIRST + tl.arange(0, DEPTH)[:, None]
    values = tl.load(frames + value, inside & (value < WIDTH), other=0.0)
    return tl.minimum(values, HALF_INFINITE).to(tl.float16)


@triton.jit
def _distances(products, padding, LINK: tl.constexpr):
    """The rows above a query's first cost nothing, which lets a path start in any column."""
    if LINK == EUCLIDEAN:
        products = tl.where(products > UNREACHABLE, products, tl.sqrt(tl.maximum(products, 0.0)))
    elif LINK == LOG_DOT:
        products = tl.where(
            products > UNREACHABLE, products, -tl.log(tl.maximum(products, SMALLEST_DOT))
        )
        products = tl.where(padding, 0.0, products)
    return products


@triton.jit
def _from_lane_before(values, carried, lane):
    """The first lane takes `carried`, from the tile before."""
    before = tl.broadcast_to(tl.maximum(lane - 1, 0), values.shape)
    return tl.where(lane == 0, carried, tl.gather(values, before, 1))


@triton.jit
def _slope_row(distance, total, moved, two_back, one_back, PHASES: tl.constexpr):
    """D and M by phase, from those of the row above and its two columns before each lane."""
    totals, moves = (), ()
    for phase in tl.static_range(PHASES):
        arrived = distance[phase] + tl.minimum(one_back, two_back)
        totals += (tl.minimum(arrived, distance[phase] + moved[phase]),)
        moves += (arrived,)
        two_back, one_back = one_back, total[phase]
    return totals, moves


@triton.jit
def _continue_run(run, total, next_run, next_total):
    """Join two parts of a row, each given as its total distance and the best cost of ending it."""
    return run + next_run, tl.minimum(total + next_run, next_total)


@triton.jit
def _classic_row(distance, total, one_back, carried, lane, PHASES: tl.constexpr):
    """D by phase. Each lane first ignores the runs that come from before it; a scan adds those."""
    runs, inside = (distance[0],), (distance[0] + tl.minimum(one_back, total[0]),)
    for phase in tl.static_range(1, PHASES):
        entered = tl.minimum(tl.minimum(total[phase - 1], total[phase]), inside[phase - 1])
        runs += (runs[phase - 1] + distance[phase],)
        inside += (distance[phase] + entered,)
    run, last = runs[PHASES - 1], inside[PHASES - 1]
    _, last = tl.associative_scan(
        (run, tl.where(lane == 0, tl.minimum(last, carried + run), last)), 1, _continue_run
    )
    incoming, totals = _from_lane_before(last, carried, lane), ()
    for phase in tl.static_range(PHASES):
        totals += (tl.minimum(inside[phase], incoming + runs[phase]),)
    return totals


@triton.jit(do_not_specialize=["count", "rows", "length", "pitch", "context", "stretch", "reach"])
def sweep(
    queries,
    columns,
    firsts,
    order,
    carry,
    costs,
    count,
    rows,
    length,
    pitch,
    context,
    stretch,
    reach,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    REST: tl.constexpr,
    LINK: tl.constexpr,
    CLASSIC: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    PHASES: tl.constexpr,
):
    """Tiles run left to right, and the last two columns of each row of D wait in `carry`.

    The halves of `carry` take turns. `queries` is [queries, rows, values]; without a
    `WIDTH` it holds the products [queries, rows, length]. `pitch` is the stride of the costs' rows.
    """
    member, lane = tl.arange(0, QUERIES)[:, None], tl.arange(0, LANES)[None, :]
    query = tl.program_id(0).to(tl.int64) * QUERIES + member
    present = query < count
    first = tl.load(firsts + query, present, other=rows).to(tl.int32)
    results = costs + tl.load(order + query, present, other=0) * pitch
    line, half = 2 * QUERIES, (rows + 1) * 2 * QUERIES
    carry += (
        tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    ) * 2 * half + member
    start = context + tl.program_id(1) * stretch
    stop = tl.minimum(start + stretch, length)

    turn = 0
    for left in range(tl.maximum(start - reach, 0), stop, LANES * PHASES):
        column = left + lane * PHASES
        read, write, turn = carry + turn * half, carry + (1 - turn) * half, 1 - turn
        across, across_rest, total = (), (), ()
        for phase in tl.static_range(PHASES):
            total += (tl.zeros((QUERIES, LANES), tl.float32),)
            if WIDTH:
                frames = columns + (column + phase).to(tl.int64) * WIDTH
                across += (_column_values(frames, column + phase < stop, WIDTH, 0, DEPTH),)
                if REST:
                    across_rest += (
                        _column_values(frames, column + phase < stop, WIDTH, DEPTH, REST),
                    )
        moved = total

        for row in range(tl.min(first), rows):
            if WIDTH:
                frame = queries + (query * rows + row) * (DEPTH + REST)
                down = tl.load(frame + tl.arange(0, DEPTH)[None, :])
                if REST:
                    down_rest = tl.load(frame + DEPTH + tl.arange(0, REST)[None, :])
            distance = ()
            for phase in tl.static_range(PHASES):
                if WIDTH:
                    products = tl.dot(down, across[phase])
                    if REST:
                        products = tl.dot(down_rest, across_rest[phase], products)
                else:
                    cells = queries + (query * rows + row) * length + column + phase
                    products = tl.load(cells, column + phase < stop, other=0.0)
                distance += (_distances(products, row < first, LINK),)

            above, here = read + row * line, write + (row + 1) * line + 0 * lane
            one_back = _from_lane_before(
                total[PHASES - 1], tl.load(above + QUERIES, row > first, other=0.0), lane
            )
            if CLASSIC:
                total = _classic_row(
                    distance, total, one_back, tl.load(above + line + QUERIES), lane, PHASES
                )
            else:
                two_back = _from_lane_before(
                    total[PHASES - 2], tl.load(above, row > first, other=0.0), lane
                )
                total, moved = _slope_row(distance, total, moved, two_back, one_back, PHASES)
                tl.store(here, total[PHASES - 2], lane == LANES - 1)
            tl.store(here + QUERIES, total[PHASES - 1], lane == LANES - 1)

        for phase in tl.static_range(PHASES):
            wanted = present & (column + phase >= start) & (column + phase < stop)
            cost = total[phase]
            if WIDTH:
                cost = tl.where(cost > HALF_INFINITE / 4, INFINITE, cost)
            tl.store(results + column + phase, cost, wanted)
        tl.debug_barrier()
