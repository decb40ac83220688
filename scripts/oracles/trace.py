"""Best paths by whole-row torch operations, which the numba tracer must match cell for cell."""

import torch
from torch import Tensor

from torchcrowd.dtw.kernels.reference import Rules, advance
from torchcrowd.dtw.packed import INFINITE, link


def trace(rows: Tensor, columns: Tensor, boxes: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """See `cpu.trace`."""
    heights, widths = boxes[:, 1] - boxes[:, 0], boxes[:, 3] - boxes[:, 2]
    down = torch.arange(int(heights.max()), device=rows.device)
    across = torch.arange(int(widths.max()), device=rows.device)
    left = rows[(boxes[:, :1] + down).clamp_max(len(rows) - 1)]
    right = columns[(boxes[:, 2:3] + across).clamp_max(len(columns) - 1)]
    outside = (down >= heights[:, None])[:, :, None] | (across >= widths[:, None])[:, None]
    distances = (link(left @ right.mT, rules.distance) - rules.reward).masked_fill(
        outside, INFINITE
    )

    entries = rows.new_full((len(down), len(across)), INFINITE)
    entries[: None if rules.any_row else 1, : None if rules.free_start else 1] = 0
    totals, moves = torch.empty_like(distances), torch.empty_like(distances)
    total = moved = torch.full_like(distances[:, 0], INFINITE)
    for row in range(len(down)):
        total, moved = advance(distances[:, row], total, moved, entries[row], rules)
        totals[:, row], moves[:, row] = total, moved

    may_end = ((down == heights[:, None] - 1) | rules.any_row)[:, :, None]
    may_end = may_end & ((across == widths[:, None] - 1) | rules.free_end)[:, None]
    costs, last = totals.masked_fill(~may_end, torch.inf).flatten(1).min(1)
    paths = _walk_back(totals, moves, entries, last // len(across), last % len(across), rules)
    return costs, torch.where(paths < 0, -1, paths + boxes[:, None, ::2]).int()


def _walk_back(
    totals: Tensor, moves: Tensor, entries: Tensor, row: Tensor, column: Tensor, rules: Rules
) -> Tensor:
    """Follow each box's cheapest predecessors from (row, column).

    Ties go to starting, then to the diagonal.
    """
    box = torch.arange(len(totals), device=totals.device)
    row_steps = row.new_tensor([0, 1, 1, 0] if rules.classic else [0, 1, 1, 1])
    column_steps = row.new_tensor([0, 1, 0, 1] if rules.classic else [0, 1, 2, 0])

    def earlier(table: Tensor, up: int, back: int) -> Tensor:
        values = table[box, (row - up).clamp_min(0), (column - back).clamp_min(0)]
        return values.masked_fill((row < up) | (column < back), torch.inf)

    walking, stayed, cells = (
        torch.ones_like(box, dtype=torch.bool),
        torch.zeros_like(box, dtype=torch.bool),
        [],
    )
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
