"""Finding a corpus's repeats, by comparing its packed frames with themselves a block at a time."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.storage import Checkpoint
from torchcrowd.devices import CPU, resolve_device
from torchcrowd.dtw.kernels.dispatch import path_cells, sweep_seconds, trace_boxes
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.options import DiscoveryOptions, Distance
from torchcrowd.dtw.overlaps import keep_capped, rank_in_group
from torchcrowd.dtw.packed import BLOCK, INFINITE, UNREACHABLE, PackedFrames, choose_distance, link
from torchcrowd.dtw.tracers import (
    TRACERS,
    Criteria,
    as_matches,
    choose_thresholds,
    find_seeds,
    grow_seeds,
    penalise_common_frames,
)
from torchcrowd.errors import InputError
from torchcrowd.parallel import Runtime, map_tasks, side_by_side

BLOCK_FRAMES = 2**15
TILE_FRAMES = 2**10

MAX_FRAME_PAIRS = 10**14
MAX_MATCH_FRAMES = 3000
STEADINESS_PROBES = 8
# What a published tracer adds for each pair of frames, in multiplications.
TRACER_WORK = {"local": 0, "two_threshold": 100, "segmental": 400, "locally_normalised": 700}


class Repeats(NamedTuple):
    """A corpus's `matches`, best first, with the frames, their factors and the criteria used."""

    matches: np.ndarray
    packed: PackedFrames
    rows: Tensor
    columns: Tensor
    criteria: Criteria
    device: torch.device  # that compared the frames

    def path_cells(self, boxes: np.ndarray) -> Tensor:
        """[2, cells]: the frames that these matches pair, from last to first."""
        return path_cells(self.rows, self.columns, boxes, self.criteria.rules)


class BlockTask(NamedTuple):
    """Two sections of a packed corpus, `shift` frames apart.

    Each runs on past `BLOCK_FRAMES`, for matches that begin late.
    """

    down: PackedFrames
    across: PackedFrames
    shift: int
    criteria: Criteria
    device: torch.device


def find_repeats(
    packed: PackedFrames,
    options: DiscoveryOptions,
    frames_per_second: float,
    seed: int,
    runtime: Runtime,
    checkpoint: Path | str | None = None,
) -> Repeats:
    """Compare all frames on the device. The CPU traces the few candidates, and holds the result.

    Room is kept for matches between two speakers.
    """
    # The published methods spend their time in tracers that run on the CPU.
    length, width = packed.frames.shape
    seconds = scan_seconds(length, width, options) if options.method == "local" else 0.0
    device = resolve_device(runtime.device, seconds)
    packed = packed.to(device)
    distance = choose_distance(options.distance, [packed.frames])
    shortest, longest = frame_limits(options, frames_per_second)
    rng = np.random.default_rng(seed)
    if options.thresholds is None and distance == "cosine":
        packed = penalise_common_frames(packed, rng)
    thresholds = options.thresholds or choose_thresholds(packed, distance, shortest, options, rng)
    rules = Rules(distance, options.steps)
    criteria = Criteria(options.method, rules, *thresholds, shortest, longest, options.matches)

    packed = packed.to(CPU)
    boxes = scan_corpus(packed, criteria, device, runtime, checkpoint)
    rows, columns = packed.rows(distance), packed.columns(distance)
    max_cost = np.inf
    if options.method == "local":
        boxes = grow_seeds(packed, rows, columns, boxes, criteria)
        # The shortest match must average T1, and a longer one may come nearer to T2.
        max_cost = criteria.cost(criteria.seed, shortest)
    matches = _score_boxes(rows, columns, boxes[boxes[:, 1] <= boxes[:, 2]], criteria)
    matches = matches[matches["cost"] <= max_cost]
    if not options.keep_steady:
        misaligned = _misaligned_means(rows, columns, matches["box"], distance)
        matches = matches[misaligned > criteria.extend]
    matches = matches[np.lexsort((*matches["box"].T[::-1], matches["cost"]))]
    matches = _within_cap(matches, packed, criteria.cap)
    return Repeats(matches, packed, rows, columns, criteria, device)


def frame_limits(options: DiscoveryOptions, frames_per_second: float) -> tuple[int, int]:
    """The least and most frames in a side of a pair."""
    shortest = round(options.min_seconds * frames_per_second)
    longest = round(options.max_seconds * frames_per_second)
    if shortest < 3 or longest > MAX_MATCH_FRAMES:
        raise InputError(
            f"At {frames_per_second:g} frames a second, min_seconds must be at least "
            f"{3 / frames_per_second:.3g} and max_seconds at most "
            f"{MAX_MATCH_FRAMES / frames_per_second:.3g}."
        )
    return shortest, longest


def check_frame_pairs(frames: float) -> None:
    if frames**2 / 2 > MAX_FRAME_PAIRS:
        raise InputError(
            f"{frames:,.0f} frames make {frames**2 / 2:.1e} frame pairs; one discovery may have "
            f"{MAX_FRAME_PAIRS:.0e}. Split the corpus, then `search` the other parts for the "
            "terms of one."
        )


def scan_seconds(frames: float, width: int, options: DiscoveryOptions) -> float:
    """About how long one CPU core takes to compare that many frames."""
    return sweep_seconds(frames**2 / 2, width + TRACER_WORK[options.method])


def scan_corpus(
    packed: PackedFrames,
    criteria: Criteria,
    device: torch.device,
    runtime: Runtime,
    folder: Path | str | None,
) -> np.ndarray:
    """Boxes in which frames may match later ones. Each row of blocks is saved in `folder`.

    `packed` is on the CPU. `device` goes to the workers as it is, so that a bare `cuda` is each
    one's own GPU.
    """
    starts = range(0, len(packed), BLOCK_FRAMES)
    size = BLOCK_FRAMES + -(-criteria.longest // BLOCK) * BLOCK
    # Frames and thresholds round differently on another device, so they are not in the key: a
    # fingerprint of them is saved with each row, and must be close.
    sums = [float(part.sum(0).norm()) for part in packed.frames.split(TILE_FRAMES) if folder]
    fingerprint = np.array([criteria.seed, criteria.extend, *sums])
    key = (
        replace(criteria, seed=0, extend=0),
        *map(torch.from_numpy, (packed.starts, packed.speakers)),
    )
    checkpoints, rows = {}, {}
    for top in starts:
        path = Path(folder, f"{top}.safetensors") if folder else None
        checkpoints[top] = Checkpoint(path, top, *key)
        # A checkpoint that is missing, foreign or damaged is computed again.
        with suppress(LookupError, TypeError, ValueError):
            rows[top] = _saved_row(checkpoints[top].load(), fingerprint, packed, criteria)

    @cache
    def section(start: int) -> PackedFrames:
        return packed.section(start, start + size).to(CPU if runtime.executor else device)

    corners = [(top, left) for top in starts if top not in rows for left in starts if left >= top]
    blocks = (
        BlockTask(section(top), section(left), left - top, criteria, device)
        for top, left in corners
    )
    results = zip(corners, map_tasks(scan_block, blocks, runtime.executor), strict=True)
    total = len(starts) * (len(starts) + 1) // 2
    for done, ((top, left), matches) in enumerate(results, total - len(corners) + 1):
        matches["box"] += top, top, left, left
        if left == top:  # the first block of its row
            row = matches[:0]
        row = _rationed(np.r_[row, matches], packed, criteria)
        if left == starts[-1]:
            rows[top] = row["box"].copy()
            checkpoints[top].save({"fingerprint": fingerprint, "boxes": rows[top]})
        runtime.progress("Comparing blocks", done, total)
    return np.concatenate([rows[top] for top in starts])


def _saved_row(
    saved: Any, fingerprint: np.ndarray, packed: PackedFrames, criteria: Criteria
) -> np.ndarray:
    """Raises unless the saved boxes are of these frames, since the kernels check no bounds."""
    boxes = np.asarray(saved["boxes"], np.int64).reshape(-1, 4)
    starts, ends = boxes[:, ::2], boxes[:, 1::2]
    segment = packed.segment_at(ends - 1)
    # A seed may start before its segment, but it ends inside.
    earliest = -criteria.window if criteria.method == "local" else 0
    inside = (
        (segment >= 0) & (ends <= packed.ends[segment]) & (earliest <= starts) & (starts < ends)
    )
    if not (inside.all() and np.allclose(saved["fingerprint"], fingerprint, rtol=1e-3)):
        raise ValueError("The checkpoint is of other frames.")
    return boxes


def scan_block(block: BlockTask) -> np.ndarray:
    down, across, shift, criteria, device = block
    down, across, distance = down.to(device), across.to(device), criteria.rules.distance
    if criteria.method == "local":
        seeds = find_seeds(down, across, shift, BLOCK_FRAMES, criteria)
        # The next block finds the rest, and here they would crowd out others as duplicates.
        return seeds[seeds["box"][:, 3] <= BLOCK_FRAMES + 2 * criteria.window]
    rows, columns = down.rows(distance), across.columns(distance)
    is_separator = down.columns(distance)[:, -1:] > UNREACHABLE
    size = TILE_FRAMES + criteria.longest
    limits = float(criteria.seed), float(criteria.extend), criteria.shortest, criteria.longest

    def trace_tile(corner: tuple[int, int]) -> np.ndarray:
        """Distances are computed on the device. The published tracers are serial, on the CPU."""
        top, left = corner
        distances = link(rows[top : top + size] @ columns[left : left + size].T, distance)
        diagonal = top - left - shift + criteria.shortest - 1
        too_near = torch.ones_like(distances, dtype=torch.bool).tril_(diagonal)
        distances.masked_fill_(too_near | is_separator[top : top + size], INFINITE)
        boxes = TRACERS[criteria.method](distances.cpu().numpy(), *limits)
        return np.array(boxes, np.int64).reshape(-1, 4) + np.repeat(corner, 2)

    corners = [
        (top, left)
        for top in range(0, min(len(rows), BLOCK_FRAMES), TILE_FRAMES)
        for left in range(0, min(len(columns), BLOCK_FRAMES), TILE_FRAMES)
        if left + shift >= top
    ]
    boxes = np.concatenate(list(side_by_side(trace_tile, corners, device)))
    return _score_boxes(rows, columns, boxes, criteria)


def _score_boxes(
    rows: Tensor, columns: Tensor, boxes: np.ndarray, criteria: Criteria
) -> np.ndarray:
    """The matches among the boxes: large enough, and under T2 on average if aligned in full."""
    sides = np.diff(boxes)[:, ::2]
    large = sides.min(1) >= criteria.shortest
    _, means = trace_boxes(rows, columns, boxes[large], criteria.rules)
    matches = as_matches(boxes[large], criteria.cost(means, sides[large].mean(1)))
    return matches[means <= criteria.extend]


def _across_speakers(boxes: np.ndarray, packed: PackedFrames) -> np.ndarray:
    return packed.speakers[boxes[:, 1] - 1] != packed.speakers[boxes[:, 3] - 1]


def _rationed(matches: np.ndarray, packed: PackedFrames, criteria: Criteria) -> np.ndarray:
    """The cheapest few that start in each stretch, so that their number grows linearly.

    Those across speakers have a ration of their own, since they are seldom the cheapest.
    """
    boxes = matches["box"]
    ration = 2 * (boxes[:, 0] // (criteria.window // 2)) + _across_speakers(boxes, packed)
    order = np.lexsort((matches["cost"], ration))
    return matches[order[rank_in_group(ration[order]) < criteria.candidates]]


def _within_cap(matches: np.ndarray, packed: PackedFrames, cap: int) -> np.ndarray:
    """The best matches that put no frame in more than `cap` of them.

    Those across speakers have first call on half of each frame's cap.
    """
    boxes = matches["box"]
    reserved = _across_speakers(boxes, packed)
    reserved[reserved] = keep_capped(boxes[reserved], cap // 2)
    order = np.argsort(~reserved, kind="stable")
    return matches[np.sort(order[keep_capped(boxes[order], cap)])]


def _misaligned_means(
    rows: Tensor, columns: Tensor, boxes: np.ndarray, distance: Distance
) -> np.ndarray:
    """Each pair's mean distance with one side rotated by a third. A steady sound still matches."""
    top, bottom, left, right = boxes.T
    total = np.zeros(len(boxes))
    for share in np.arange(STEADINESS_PROBES) / STEADINESS_PROBES:
        down = (top + share * (bottom - top)).astype(int)
        across = (left + (share + 1 / 3) % 1 * (right - left)).astype(int)
        total += link((rows[down] * columns[across]).sum(1), distance).numpy()
    return total / STEADINESS_PROBES
