"""Run the numba kernels on as many threads as torch is allowed."""

import numpy as np
import torch
from torch import Tensor

from torchcrowd.dtw.kernels import compiled
from torchcrowd.dtw.kernels.rules import Rules
from torchcrowd.threads import share_out

# Rows and columns of distances that stay in cache. The columns must be whole strips of the product.
TILE = (48, 512)


def end_costs(queries: Tensor, lengths: Tensor, columns: Tensor, rules: Rules) -> Tensor:
    """See `reference.end_costs`. Each thread takes a stretch of columns, and warms up on those just before it."""
    counts, right = lengths.numpy(), columns.contiguous().numpy()
    query, depths = np.divmod(np.flatnonzero(np.arange(queries.shape[1]) < counts[:, None]), queries.shape[1])
    rows, owners = queries.numpy()[query, depths], np.where(depths == counts[query] - 1, query, -1)
    costs = columns.new_empty(len(queries), len(columns))
    reach = rules.reach(queries.shape[1])

    def fill(start: int, stop: int) -> None:
        span = (max(start - reach, 0), start, stop)
        compiled.sweep(rows, depths, owners, right, costs.numpy(), span, TILE, rules.link, rules.classic)

    share_out(fill, len(columns), rows.size * len(columns))
    return costs


def trace(rows: Tensor, columns: Tensor, boxes: Tensor, rules: Rules) -> tuple[Tensor, Tensor]:
    """The best path in each box of the distance matrix between left factors `rows` and right factors `columns`.

    `boxes` is [boxes, 4]: first row, end row, first column, end column. Returns costs [boxes] and paths
    [boxes, cells, 2], which list (row, column) from the last cell back to the first and are padded with -1.
    """
    left, right, corners = (tensor.contiguous().numpy() for tensor in (rows, columns, boxes))
    heights, widths = corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 2]
    costs = np.empty(len(boxes), left.dtype)
    paths = np.full((len(boxes), rules.longest_path(heights.max(), widths.max()), 2), -1, np.int32)
    settings = (rules.link, rules.classic, (rules.free_start, rules.free_end, rules.any_row), float(rules.reward))

    def fill(start: int, stop: int) -> None:
        compiled.trace(left, right, corners[start:stop], costs[start:stop], paths[start:stop], *settings)

    # A cell of the tables costs about as much as 100 multiplications.
    share_out(fill, len(boxes), int(heights @ widths) * (left.shape[1] + 100))
    return torch.from_numpy(costs), torch.from_numpy(paths)
