"""Plain dynamic time warping of pairs of sequences, in float64 on the CPU. Results go to the
inputs' device.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcrowd.devices import CPU
from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.options import Distance, Steps, WarpOptions
from torchcrowd.dtw.packed import (
    UNREACHABLE,
    Tape,
    as_frames,
    check_finite,
    choose_distance,
    common_width,
    on_host,
    origin_for,
)
from torchcrowd.errors import InputError
from torchcrowd.parallel import side_by_side

# Three float64 tables of this many cells take 2.4 GB.
MAX_CELLS = 10**8
# Few enough for their frames to stay in cache.
PAIRS_PER_TASK = 64


class Alignment(NamedTuple):
    """`cost` is the sum of the frame distances along `path`, which lists (frame of x, frame of y)
    in order.

    For a batch they are [pairs] and [pairs, cells, 2], padded with -1. Where slope-limited steps
    allow no path, the cost is infinite and the path empty.
    """

    cost: Tensor
    path: Tensor


def align(
    x: Any,
    y: Any,
    *,
    distance: Distance = "euclidean",
    steps: Steps = "classic",
    subsequence: bool = False,
) -> Alignment:
    """Align x [n, dims] with y [m, dims], or with the stretch of y that suits it best if
    `subsequence`.
    """
    costs, paths = align_batch([x], [y], distance=distance, steps=steps, subsequence=subsequence)
    return Alignment(costs[0], paths[0][paths[0, :, 0] >= 0])


def align_batch(
    x: Iterable[Any],
    y: Iterable[Any],
    x_lengths: Iterable[int] | None = None,
    y_lengths: Iterable[int] | None = None,
    *,
    distance: Distance = "euclidean",
    steps: Steps = "classic",
    subsequence: bool = False,
) -> Alignment:
    """Align x[k] with y[k] for every k.

    Each is a list of sequences, or a padded batch with its lengths.
    """
    first, down, device = _distinct(x, x_lengths, "x")
    second, across, _ = _distinct(y, y_lengths, "y")
    if len(down) != len(across):
        raise InputError(
            f"x has {len(down)} sequences and y has {len(across)}. Pass one of each for every pair."
        )
    rules = Rules(distance, steps, free_start=subsequence, free_end=subsequence)
    common_width([*first, *second])

    def trace_some(start: int) -> list[tuple[Tensor, Tensor]]:
        xs, x_of = np.unique(down[start : start + PAIRS_PER_TASK], return_inverse=True)
        ys, y_of = np.unique(across[start : start + PAIRS_PER_TASK], return_inverse=True)
        rows, columns, boxes = _lay_out(
            [first[k] for k in xs], [second[k] for k in ys], x_of, y_of, rules
        )
        traced = list(dispatch.trace(rows, columns, boxes, rules))
        corners = torch.as_tensor(boxes[:, None, ::2], device=CPU).split(
            [len(costs) for costs, _ in traced]
        )
        return [
            (costs, (paths - at).clamp_min_(-1))
            for (costs, paths), at in zip(traced, corners, strict=True)
        ]

    tasks = range(0, len(down), PAIRS_PER_TASK)
    batches = [batch for traced in side_by_side(trace_some, tasks, CPU) for batch in traced]
    longest = max(paths.shape[1] for _, paths in batches)
    backwards = torch.cat(
        [pad(paths, (0, 0, 0, longest - paths.shape[1]), value=-1) for _, paths in batches]
    )
    costs = torch.cat([costs for costs, _ in batches])
    costs.masked_fill_(costs > UNREACHABLE, torch.inf)

    order = (backwards[:, :, 0] >= 0).sum(1, keepdim=True) - torch.arange(
        1, longest + 1, device=CPU
    )
    paths = backwards.gather(1, order.clamp_min(0)[:, :, None].expand(-1, -1, 2))
    paths.masked_fill_(((order < 0) | costs.isinf()[:, None])[:, :, None], -1)
    return Alignment(costs.to(device), paths.to(device))


def cost_matrix(sequences: Iterable[Any], *, distance: Distance = "euclidean") -> Tensor:
    """The cost [sequences, sequences] of aligning every pair in full, with classic steps."""
    frames, which, device = _distinct(sequences, None, "sequence")
    rules = Rules(distance, "classic")
    first, second = np.triu_indices(len(which), 0 if distance == "log_dot" else 1)
    rows, columns, boxes = _lay_out(frames, frames, which[first], which[second], rules)
    costs = torch.cat(
        [rows.new_zeros(0), *(costs for costs, _ in dispatch.trace(rows, columns, boxes, rules))]
    )
    matrix = rows.new_zeros(len(which), len(which))
    above, below = torch.as_tensor(np.stack([first, second]), device=rows.device)
    matrix[above, below] = matrix[below, above] = costs
    return matrix.to(device)


def _distinct(
    batch: Iterable[Any], lengths: Iterable[int] | None, role: str
) -> tuple[list[Tensor], np.ndarray, torch.device]:
    """The sequences on the CPU without their padding, which is at each position, and the device
    that they came from.

    Pairs often share a sequence, which is kept once.
    """
    batch = list(batch)
    if lengths is not None:
        lengths = list(lengths)
        if len(lengths) != len(batch) or any(
            not 0 <= n <= len(x) for x, n in zip(batch, lengths, strict=True)
        ):
            raise InputError(
                f"{role}_lengths must give one length for each sequence, within its padded length."
            )
        batch = [padded[:length] for padded, length in zip(batch, lengths, strict=True)]
    _, firsts, which = np.unique(
        [id(array) for array in batch], return_index=True, return_inverse=True
    )
    sequences = [as_frames(batch[k], f"{role} {k}", torch.float64) for k in firsts]
    if not sequences or not all(frames.shape[0] for frames in sequences):
        raise InputError(f"Every {role} needs at least one frame to be aligned.")
    device, sequences = sequences[0].device, on_host(sequences)
    for position, frames in zip(firsts, sequences, strict=True):
        check_finite(frames, f"{role} {position}")
    return sequences, which, device


def _lay_out(
    first: Sequence[Tensor],
    second: Sequence[Tensor],
    down: np.ndarray,
    across: np.ndarray,
    rules: Rules,
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Factors of both lists, and the boxes in which `first[down[k]]` meets `second[across[k]]`."""
    WarpOptions(distance=rules.distance, steps=rules.steps)  # refuses an unknown choice
    common_width([*first, *second])
    origin = origin_for(
        first[down[0] if len(down) else 0], choose_distance(rules.distance, [*first, *second])
    )
    left, right = Tape.join(first, origin), Tape.join(second, origin)
    boxes = np.stack(
        [left.starts[down], left.ends[down], right.starts[across], right.ends[across]], 1
    )
    if ((boxes[:, 1] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 2]) > MAX_CELLS).any():
        raise InputError(
            f"An alignment may have {MAX_CELLS:,} frame pairs. Cut the sequences, or use `search`."
        )
    return left.rows(rules.distance), right.columns(rules.distance), boxes
