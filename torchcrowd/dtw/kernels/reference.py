"""The recurrence in torch operations, for any device. The faster kernels are tested against it.

With d the frame distances and D the cost of the best path ending in a cell:

    classic        D[i,j] = d[i,j] + min(D[i-1,j-1], D[i-1,j], D[i,j-1])
    slope-limited  M[i,j] = d[i,j] + min(D[i-1,j-1], D[i-1,j-2])
                   D[i,j] = min(M[i,j], d[i,j] + M[i-1,j])

Slope-limited steps are Itakura's: each row is visited once, and the column moves on by 1 or 2, or
stays, but not twice running. Where a path may start, its `entry` cost of 0 joins the first minimum.
"""

from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcrowd.devices import batch_slices
from torchcrowd.dtw.options import Distance, Steps
from torchcrowd.dtw.packed import INFINITE, link

COSINE, EUCLIDEAN, LOG_DOT = range(3)
BYTES_PER_WINDOW_CELL = 40  # in a row of the recurrence, with its intermediate results


@dataclass(frozen=True)
class Rules:
    """By default a path runs from corner to corner. `end_costs` reads only `distance` and `steps`.

    `free_start` and `free_end` let it begin and end in any column, and `any_row` in any row too.
    `reward` is taken off every distance, so that with all three the cheapest path is the best local
    alignment.
    """

    distance: Distance
    steps: Steps
    free_start: bool = False
    free_end: bool = False
    any_row: bool = False
    reward: float = 0.0

    @property
    def classic(self) -> bool:
        return self.steps == "classic"

    @property
    def link(self) -> int:
        """The distance as a number, for compiled code."""
        return get_args(Distance).index(self.distance)

    def reach(self, rows: int) -> int:
        """How many columns a match of `rows` frames may span.

        Classic steps set no limit, so this one is ours.
        """
        return rows * (4 if self.classic else 2)

    def longest_path(self, rows: int, columns: int) -> int:
        return rows + columns - 1 if self.classic else rows


def advance(
    distances: Tensor, total: Tensor, moved: Tensor, entry: Tensor, rules: Rules
) -> tuple[Tensor, Tensor]:
    """One row of the recurrence: D and M [..., columns] from those of the row above."""
    diagonal = torch.minimum(_shift(total, 1), entry)
    if not rules.classic:
        arrived = distances + torch.minimum(diagonal, _shift(total, 2))
        return torch.minimum(arrived, distances + moved), arrived
    # Runs along the row are found by doubling. A cumulative sum would be shorter, but loses
    # precision on long rows.
    total, run, length = distances + torch.minimum(diagonal, total), distances, 1
    while length < total.shape[-1]:
        total = torch.minimum(total, _shift(total, length) + run)
        run, length = run + _shift(run, length), 2 * length
    return total, moved


def end_costs(queries: Tensor, lengths: Tensor, columns: Tensor, rules: Rules) -> Tensor:
    """Cost [queries, columns] of the best path that crosses a whole query and ends in each column.

    `queries` are padded left factors [queries, rows, width]; `columns` are right factors
    [columns, width].
    """
    costs = total = moved = columns.new_full((len(queries), len(columns)), INFINITE)
    for row in range(queries.shape[1]):
        distances = link(queries[:, row] @ columns.T, rules.distance)
        total, moved = advance(
            distances, total, moved, columns.new_full((), INFINITE if row else 0.0), rules
        )
        costs = torch.where((lengths == row + 1)[:, None], total, costs)
    return costs


def window_costs(queries: Tensor, lengths: Tensor, columns: Tensor, rules: Rules) -> Tensor:
    """As `end_costs`, but each path runs between the corners of a window of its query's length."""
    costs = columns.new_full((len(queries), len(columns)), INFINITE)
    for query, length in enumerate(lengths.tolist()):
        rows, ends = queries[query, :length], costs[query, length - 1 :]
        for batch in batch_slices(len(ends), length * BYTES_PER_WINDOW_CELL, columns.device):
            products = rows @ columns[batch.start : batch.stop + length - 1].T
            total = moved = nowhere = columns.new_full((length,), INFINITE)
            corner = pad(nowhere[1:], (1, 0))
            for row, distances in enumerate(link(products, rules.distance).unfold(1, length, 1)):
                total, moved = advance(distances, total, moved, nowhere if row else corner, rules)
            ends[batch] = total[:, -1]
    return costs


def _shift(values: Tensor, by: int) -> Tensor:
    return pad(values, (by, 0), value=INFINITE)[..., : values.shape[-1]]
