"""Choose the kernel for a tensor's device. numba and Triton are imported only when they are used."""

from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from torchcrowd.devices import batch_slices
from torchcrowd.dtw.distances import UNREACHABLE
from torchcrowd.dtw.kernels import reference
from torchcrowd.dtw.kernels.rules import Rules

# The torch version holds about this many [rows, columns] tables for each box.
TABLES = 6
# A path's cells, and the copies that callers make of them, in bytes.
BYTES_PER_PATH_CELL = 64


def end_costs(queries: Tensor, lengths: Tensor, columns: Tensor, rules: Rules) -> Tensor:
    """See `reference.end_costs`. A kernel may miss classic paths that span more than `rules.reach` columns."""
    if columns.is_cpu:
        from torchcrowd.dtw.kernels import cpu

        return cpu.end_costs(queries, lengths, columns, rules)
    # torch comes without Triton on Windows.
    if columns.is_cuda and find_spec("triton"):
        from torchcrowd.dtw.kernels import cuda

        return cuda.end_costs(queries, lengths, columns, rules)
    return reference.end_costs(queries, lengths, columns, rules)


def trace(rows: Tensor, columns: Tensor, boxes: np.ndarray, rules: Rules) -> Iterator[tuple[Tensor, Tensor]]:
    """See `reference.trace`. Yields the costs and paths of one batch of boxes after another."""
    if not len(boxes):
        return
    height, width = int((boxes[:, 1] - boxes[:, 0]).max()), int((boxes[:, 3] - boxes[:, 2]).max())
    bytes_each = rules.longest_path(height, width) * BYTES_PER_PATH_CELL
    if columns.is_cpu:
        from torchcrowd.dtw.kernels.cpu import trace as kernel
    else:
        kernel = reference.trace
        bytes_each += (TABLES * height * width + (height + width) * rows.shape[1]) * rows.element_size()
    corners = torch.as_tensor(boxes, dtype=torch.int64, device=rows.device)
    for batch in batch_slices(len(boxes), bytes_each, rows.device):
        yield kernel(rows, columns, corners[batch], rules)


def trace_boxes(rows: Tensor, columns: Tensor, boxes: np.ndarray, rules: Rules) -> tuple[np.ndarray, np.ndarray]:
    """The box [boxes, 4] around each best path, and the path's mean distance per cell."""
    found, means = [np.zeros((0, 4), np.int64)], [np.zeros(0, np.float32)]
    for costs, paths in trace(rows, columns, boxes, rules):
        cells = (paths[:, :, 0] >= 0).sum(1)
        first, last = paths[torch.arange(len(paths), device=paths.device), cells - 1], paths[:, 0] + 1
        found.append(torch.stack([first, last], 2).flatten(1).cpu().numpy())
        means.append(torch.where(costs > UNREACHABLE, costs, costs / cells + rules.reward).cpu().numpy())
    return np.concatenate(found), np.concatenate(means)
