"""Plain dynamic time warping, in float64 on the CPU. Results go to the inputs' device."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchcrowd.devices import CPU
from torchcrowd.dtw.kernels import cpu, dispatch
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.options import Distance, Steps, WarpOptions
from torchcrowd.dtw.packed import (
    UNREACHABLE,
    PackedFrames,
    as_frames,
    check_finite,
    choose_distance,
    common_width,
    on_host,
    origin_for,
)
from torchcrowd.errors import InputError
from torchcrowd.parallel import on_one_thread, side_by_side

# Three float64 tables of this many cells take 2.4 GB.
MAX_CELLS = 10**8
# Few enough for their frames to stay in cache.
PAIRS_PER_TASK = 64


class Alignment(NamedTuple):
    """`cost` sums the frame distances along `path`, which lists (frame of x, frame of y) in order.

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
    """Align x [n, dims] with y [m, dims], or with the best part of y if `subsequence`."""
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
    first, device = _sequences(x, x_lengths, "x")
    second, _ = _sequences(y, y_lengths, "y")
    if len(first) != len(second):
        raise InputError(
            f"x has {len(first)} sequences and y has {len(second)}. Pass one of each for every "
            "pair."
        )
    rules = Rules(distance, steps, free_start=subsequence, free_end=subsequence)
    common_width([*first, *second])

    def trace_some(start: int) -> tuple[Tensor, Tensor]:
        some = slice(start, start + PAIRS_PER_TASK)
        rows, columns, boxes = _lay_out(first[some], second[some], rules)
        costs, backwards = cpu.trace(rows, columns, boxes, rules)
        costs[costs > UNREACHABLE] = torch.inf
        cells = (backwards[:, :, :1] >= 0).sum(1, keepdim=True)
        order = cells - 1 - torch.arange(backwards.shape[1], device=CPU)[:, None]
        corners = torch.from_numpy(boxes[:, None, ::2])
        paths = backwards.take_along_dim(order.clamp_min(0), 1) - corners
        return costs, paths.masked_fill_((order < 0) | costs.isinf()[:, None, None], -1)

    tasks = range(0, len(first), PAIRS_PER_TASK)
    costs, parts = zip(*side_by_side(trace_some, tasks, CPU), strict=True)
    with on_one_thread():
        paths = pad_sequence([*chain(*parts)], batch_first=True, padding_value=-1)
    return Alignment(torch.cat(costs).to(device), paths.to(device))


def cost_matrix(sequences: Iterable[Any], *, distance: Distance = "euclidean") -> Tensor:
    """The cost [sequences, sequences] of aligning every pair in full, with classic steps."""
    frames, device = _sequences(sequences, None, "sequence")
    common_width(frames)
    rules = Rules(distance, "classic")
    first, second = np.triu_indices(len(frames), 0 if distance == "log_dot" else 1)
    rows, columns, boxes = _lay_out(frames, frames, rules, first, second)
    costs = [
        cost for part, _ in dispatch.trace(rows, columns, boxes, rules) for cost in part.tolist()
    ]
    matrix = np.zeros((len(frames), len(frames)))
    matrix[first, second] = matrix[second, first] = costs
    return torch.as_tensor(matrix, device=device)


def _sequences(
    batch: Iterable[Any], lengths: Iterable[int] | None, role: str
) -> tuple[list[Tensor], torch.device]:
    """The unpadded sequences on the CPU, and their former device."""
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
    sequences = [as_frames(array, f"{role} {k}", torch.float64) for k, array in enumerate(batch)]
    if not sequences or not all(map(len, sequences)):
        raise InputError(f"Every {role} needs at least one frame to be aligned.")
    device, sequences = sequences[0].device, on_host(sequences)
    for position, frames in enumerate(sequences):
        check_finite(frames, f"{role} {position}")
    return sequences, device


def _lay_out(
    first: Sequence[Tensor],
    second: Sequence[Tensor],
    rules: Rules,
    down: Any = ...,
    across: Any = ...,
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Factors of both lists, and the boxes in which `first[down[k]]` meets `second[across[k]]`.

    By default, they meet in order.
    """
    WarpOptions(distance=rules.distance, steps=rules.steps)  # refuses an unknown choice
    choose_distance(rules.distance, [*first, *second])  # refuses log_dot of negative values
    origin = origin_for(first[0], rules.distance)
    left, right = PackedFrames.join(first, origin), PackedFrames.join(second, origin)
    boxes = np.c_[left.starts[down], left.ends[down], right.starts[across], right.ends[across]]
    if (np.diff(boxes)[:, ::2].prod(1) > MAX_CELLS).any():
        raise InputError(
            f"An alignment may have {MAX_CELLS:,} frame pairs. Cut the sequences, or use `search`."
        )
    return left.rows(rules.distance), right.columns(rules.distance), boxes
