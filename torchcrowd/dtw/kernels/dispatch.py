"""The kernel for a tensor's device, and the usual ways to read its results."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcrowd.devices import CPU, batch_slices
from torchcrowd.dtw.kernels import cpu, reference
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.packed import BLOCK, UNREACHABLE
from torchcrowd.errors import DeviceWarning, first_line

# A path's cells, and the copies that callers make of them, in bytes.
BYTES_PER_PATH_CELL = 64
# Counting each cost this many times keeps a batch small enough for the allocator to reuse it.
COST_COPIES = {"cpu": 20, "cuda": 2}
# On one core a cell takes as long as this many multiplications, beyond those of its distance.
CELL_OVERHEAD, MULTIPLICATIONS_PER_SECOND = 12, 4e10


def sweep_seconds(cells: float, width: int) -> float:
    """About how long one CPU core takes for `end_costs` over this many pairs of frames."""
    return cells * (width + CELL_OVERHEAD) / MULTIPLICATIONS_PER_SECOND


def end_costs(queries: Tensor, lengths: Tensor, columns: Any, rules: Rules) -> Tensor:
    """See `reference.end_costs`. On a CPU, `columns` may also be `cpu.InPlace`.

    A kernel may miss classic paths that span more than `rules.reach` columns.
    """
    kernels = cpu if queries.is_cpu else triton_kernels(queries.device) or reference
    return kernels.end_costs(queries, lengths, columns, rules)


@cache
def triton_kernels(device: torch.device) -> Any:
    """The module `cuda` if a trial launch works, and else None.

    Triton is absent on Windows, and needs a C compiler and a card that it knows.
    """
    frames = torch.ones(1, 1, 2, device=device)
    try:
        from torchcrowd.dtw.kernels import cuda  # Triton is optional

        cuda.end_costs(
            frames, frames.new_ones(1, dtype=torch.int64), frames[0], Rules("cosine", "slope")
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compiler's failures have no common class
        message = (
            f"Triton cannot run ({first_line(error)}), so frames are compared by slower GPU "
            "operations."
        )
        warnings.warn(message, DeviceWarning, stacklevel=2)
        return None
    return cuda


def trace(
    rows: Tensor, columns: Tensor, boxes: np.ndarray, rules: Rules
) -> Iterator[tuple[Tensor, Tensor]]:
    """See `cpu.trace`. Yields the costs and paths of one batch of boxes after another, on the CPU.

    Walking a path back is serial, and would take a GPU several launches a cell.
    """
    height, width = np.diff(boxes)[:, ::2].max(0, initial=1).tolist()
    path_bytes = rules.longest_path(height, width) * BYTES_PER_PATH_CELL
    rows, columns = rows.cpu(), columns.cpu()
    for batch in batch_slices(len(boxes), path_bytes, CPU):
        yield cpu.trace(rows, columns, boxes[batch], rules)


def path_cells(rows: Tensor, columns: Tensor, boxes: np.ndarray, rules: Rules) -> Tensor:
    """[2, cells]: the rows and the columns of all the best paths, each from last to first."""
    traced = trace(rows, columns, boxes, rules)
    return torch.cat([paths[paths[:, :, 0] >= 0] for _, paths in traced]).long().T


def trace_boxes(
    rows: Tensor, columns: Tensor, boxes: np.ndarray, rules: Rules
) -> tuple[np.ndarray, np.ndarray]:
    """The box [boxes, 4] around each best path, and the path's mean distance per cell."""
    traced, means = [np.zeros((0, 4), np.int64)], [np.zeros(0, np.float32)]
    for costs, paths in trace(rows, columns, boxes, rules):
        cells = (paths[:, :, 0] >= 0).sum(1)
        first, last = paths[np.arange(len(paths)), cells - 1], paths[:, 0] + 1
        traced.append(torch.stack([first, last], 2).flatten(1).numpy())
        means.append(torch.where(costs > UNREACHABLE, costs, costs / cells + rules.reward).numpy())
    return np.concatenate(traced), np.concatenate(means)


def query_batches(queries: Tensor, columns: int) -> list[slice]:
    """Batches of queries whose end costs fit the device's memory."""
    row_bytes = columns * queries.itemsize * COST_COPIES[queries.device.type]
    return batch_slices(len(queries), row_bytes, queries.device)


def join_batches(results: Iterable[tuple[Tensor, ...]]) -> list[np.ndarray]:
    return [torch.cat(parts).cpu().numpy() for parts in zip(*results, strict=True)]


def block_minima(costs: Tensor) -> Tensor:
    """[queries, blocks]: the one pass over all costs. Later steps read only the cheapest blocks."""
    return costs.unflatten(1, (-1, BLOCK)).amin(2)
