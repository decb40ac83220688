"""The recurrence in torch operations, for any device. The accelerated kernels are tested against it.

With d the frame distances and D the cost of the best path ending in a cell:

    classic        D[i,j] = d[i,j] + min(D[i-1,j-1], D[i-1,j], D[i,j-1])
    slope-limited  M[i,j] = d[i,j] + min(D[i-1,j-1], D[i-1,j-2])
                   D[i,j] = min(M[i,j], d[i,j] + M[i-1,j])

Slope-limited steps are Itakura's: each row is visited once, and the column moves on by 1 or 2, or stays, but not
twice running. Where a path may start, its `entry` cost of 0 joins the first minimum.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcrowd.dtw.distances import WALL, link
from torchcrowd.dtw.kernels.rules import Rules


def advance(distances: Tensor, total: Tensor, moved: Tensor, entry: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """One row of the recurrence: D and M [..., columns] from those of the row above."""
    diagonal = torch.minimum(_shift(total, 1), entry)
    if not rules.classic:
        arrived = distances + torch.minimum(diagonal, _shift(total, 2))
        return torch.minimum(arrived, distances + moved), arrived
    # Runs along the row are found by doubling. A cumulative sum would be shorter, but loses precision on long rows.
    total, run, length = distances + torch.minimum(diagonal, total), distances, 1
    while length < total.shape[-1]:
        total = torch.minimum(total, _shift(total, length) + run)
        run, length = run + _shift(run, length), 2 * length
    return total, moved


def end_costs(queries: Tensor, lengths: Tensor, columns: Tensor, rules: Rules) -> Tensor:
    """Cost [queries, columns] of the best path that crosses a whole query and ends in each column.

    `queries` are padded left factors [queries, rows, width]; `columns` are right factors [columns, width].
    """
    costs = total = moved = columns.new_full((len(queries), len(columns)), WALL)
    for row in range(queries.shape[1]):
        distances = link(queries[:, row] @ columns.T, rules.distance)
        total, moved = advance(distances, total, moved, columns.new_full((), WALL if row else 0.0), rules)
        costs = torch.where((lengths == row + 1)[:, None], total, costs)
    return costs


def trace(rows: Tensor, columns: Tensor, boxes: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """The best path in each box of the distance matrix between left factors `rows` and right factors `columns`.

    `boxes` is [boxes, 4]: first row, end row, first column, end column. Returns costs [boxes] and paths
    [boxes, cells, 2], which list (row, column) from the last cell back to the first and are padded with -1.
    """
    heights, widths = boxes[:, 1] - boxes[:, 0], boxes[:, 3] - boxes[:, 2]
    down = torch.arange(int(heights.max()), device=rows.device)
    across = torch.arange(int(widths.max()), device=rows.device)
    left = rows[(boxes[:, :1] + down).clamp_max(len(rows) - 1)]
    right = columns[(boxes[:, 2:3] + across).clamp_max(len(columns) - 1)]
    outside = (down >= heights[:, None])[:, :, None] | (across >= widths[:, None])[:, None]
    distances = (link(left @ right.mT, rules.distance) - rules.reward).masked_fill(outside, WALL)

    entries = rows.new_full((len(down), len(across)), WALL)
    entries[: None if rules.any_row else 1, : None if rules.free_start else 1] = 0
    totals, moves = torch.empty_like(distances), torch.empty_like(distances)
    total = moved = torch.full_like(distances[:, 0], WALL)
    for row in range(len(down)):
        total, moved = advance(distances[:, row], total, moved, entries[row], rules)
        totals[:, row], moves[:, row] = total, moved

    may_end = ((down == heights[:, None] - 1) | rules.any_row)[:, :, None]
    may_end = may_end & ((across == widths[:, None] - 1) | rules.free_end)[:, None]
    costs, last = totals.masked_fill(~may_end, torch.inf).flatten(1).min(1)
    paths = _walk_back(totals, moves, entries, last // len(across), last % len(across), rules)
    return costs, torch.where(paths < 0, -1, paths + boxes[:, None, ::2]).int()


def _walk_back(totals: Tensor, moves: Tensor, entries: Tensor, row: Tensor, column: Tensor, rules: Rules) -> Tensor:
    """Follow each box's cheapest predecessors from (row, column). Ties go to starting, then to the diagonal."""
    box = torch.arange(len(totals), device=totals.device)
    row_steps = row.new_tensor([0, 1, 1, 0] if rules.classic else [0, 1, 1, 1])
    column_steps = row.new_tensor([0, 1, 0, 1] if rules.classic else [0, 1, 2, 0])

    def earlier(table: Tensor, up: int, back: int) -> Tensor:
        values = table[box, (row - up).clamp_min(0), (column - back).clamp_min(0)]
        return values.masked_fill((row < up) | (column < back), torch.inf)

    walking, stayed, cells = torch.ones_like(box, dtype=torch.bool), torch.zeros_like(box, dtype=torch.bool), []
    for _ in range(rules.longest_path(*totals.shape[1:])):
        cells.append(torch.stack([row, column], 1).masked_fill(~walking[:, None], -1))
        if rules.classic:
            others = [earlier(totals, 1, 0), earlier(totals, 0, 1)]
        else:
            others = [earlier(totals, 1, 2), earlier(moves, 1, 0).masked_fill(stayed, torch.inf)]
        step = torch.stack([entries[row, column], earlier(totals, 1, 1), *others], 1).argmin(1)
        row, column = row - row_steps[step], column - column_steps[step]
        walking, stayed = walking & (step > 0), step == 3
    return torch.stack(cells, 1)


def _shift(values: Tensor, by: int) -> Tensor:
    return pad(values, (by, 0), value=WALL)[..., : values.shape[-1]]
