"""Finding the stretches of a tape that repeat one another, by comparing it with itself a block at a
time.
"""

import time
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.storage import Checkpoint
from torchcrowd.devices import CPU, Device, batch_slices, resolve_device
from torchcrowd.dtw.kernels.dispatch import sweep_seconds, trace_boxes
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.matches import Criteria, Matches, choose_thresholds, penalise_common_frames
from torchcrowd.dtw.methods import (
    find_seeds,
    grow_seeds,
    locally_normalised,
    segmental,
    two_threshold,
)
from torchcrowd.dtw.options import DiscoveryOptions
from torchcrowd.dtw.overlaps import keep_capped
from torchcrowd.dtw.packed import BLOCK, WALL, Tape, choose_distance, link
from torchcrowd.errors import InputError
from torchcrowd.parallel import Progress, map_tasks, no_progress, side_by_side

BLOCK_FRAMES = 2**15
TILE_FRAMES = 2**10

MAX_FRAME_PAIRS = 10**14
MAX_MATCH_FRAMES = 3000
STEADINESS_PROBES = 8
TIMING_FRAMES = {"cpu": 4090, "cuda": 32_000}


@dataclass(frozen=True)
class Repeats:
    """Matches, best first, with the tape, each frame's speaker and the criteria that they were
    found by.
    """

    tape: Tape
    speakers: np.ndarray
    criteria: Criteria
    matches: Matches
    device: torch.device  # that compared the frames


@dataclass(frozen=True)
class BlockTask:
    """Two sections of a tape, `shift` frames apart.

    Each runs on past `BLOCK_FRAMES`, for matches that begin late.
    """

    down: Tape
    across: Tape
    speakers: tuple[np.ndarray, np.ndarray]  # of each frame of the two
    shift: int
    criteria: Criteria
    device: torch.device


def find_repeats(
    tape: Tape,
    options: DiscoveryOptions,
    frames_per_second: float,
    *,
    seed: int,
    device: Device,
    speakers: np.ndarray | None = None,
    executor: Executor | None = None,
    progress: Progress = no_progress,
    checkpoint: Path | None = None,
) -> Repeats:
    """`device` compares all the frames. The CPU then traces the few candidates, and holds the
    result.

    Given the speaker of each frame, room is kept for matches between two of them.
    """
    speakers = np.zeros(len(tape), np.int64) if speakers is None else speakers
    device = _scanning_device(device, len(tape), tape.frames.shape[1], options)
    tape, criteria = _calibrate(tape.to(device), options, frames_per_second, seed)
    tape = tape.to(CPU)
    boxes = scan_corpus(tape, speakers, criteria, device, executor, progress, checkpoint).boxes
    rows, columns = tape.rows(criteria.rules.distance), tape.columns(criteria.rules.distance)
    if criteria.method == "local":
        boxes = grow_seeds(tape, rows, columns, boxes, criteria)
    found = _score_boxes(rows, columns, boxes[boxes[:, 1] <= boxes[:, 2]], criteria)
    if criteria.method == "local":
        # The shortest match must average T1, and a longer one may come nearer to T2.
        found = found[found.costs <= criteria.cost(np.array(criteria.seed), criteria.shortest)]
    if not options.keep_steady:
        found = found[_misaligned_means(rows, columns, found.boxes, criteria) > criteria.extend]
    found = found[np.lexsort((*found.boxes.T[::-1], found.costs))]
    return Repeats(
        tape, speakers, criteria, found[_share_cap(found, speakers, criteria.cap)], device
    )


def frame_limits(options: DiscoveryOptions, frames_per_second: float) -> tuple[int, int]:
    """The least and most frames in a side of a pair."""
    shortest, longest = (
        round(seconds * frames_per_second) for seconds in (options.min_seconds, options.max_seconds)
    )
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


def scan_seconds(
    frames: float, width: int, options: DiscoveryOptions, rate: float, device: Device
) -> float:
    """How long this machine takes to compare that many frames, timed on a block of noise."""
    device = _scanning_device(device, frames, width, options)
    most = TIMING_FRAMES[device.type if options.method == "local" else "cpu"]
    timed = int(np.clip(frames, TIMING_FRAMES["cpu"], most))
    noise = np.random.default_rng(0).random((timed, width), np.float32)
    tape = Tape.join([torch.as_tensor(noise)]).to(device)
    rules = Rules(choose_distance(options.distance, [tape.frames]), options.steps)
    nothing_matches = Criteria(
        options.method, rules, -np.inf, -np.inf, *frame_limits(options, rate), options.matches
    )
    speakers = np.zeros(len(tape), np.int64)
    block = BlockTask(tape, tape, (speakers, speakers), len(tape), nothing_matches, device)
    seconds = []
    for _ in range(2):  # The first run loads the kernels.
        start = time.perf_counter()
        scan_block(block)
        seconds.append(time.perf_counter() - start)
    return min(seconds) * frames**2 / 2 / timed**2


def scan_corpus(
    tape: Tape,
    speakers: np.ndarray,
    criteria: Criteria,
    device: torch.device,
    executor: Executor | None,
    progress: Progress,
    checkpoint: Path | None,
) -> Matches:
    """Candidate matches of every stretch with what comes after it. Each finished row of blocks is
    saved.

    `tape` is on the CPU. `device` goes to the workers as it is, so that a bare `cuda` is each one's
    own GPU.
    """
    starts = range(0, len(tape), BLOCK_FRAMES)
    size = BLOCK_FRAMES + -(-criteria.longest // BLOCK) * BLOCK
    store = _RowCheckpoints(checkpoint, tape, speakers, criteria)
    rows = {top: saved for top in starts if (saved := store.read(top)) is not None}
    pending = [top for top in starts if top not in rows]

    @cache
    def section(start: int) -> Tape:
        return tape.section(start, start + size).to(device if executor is None else CPU)

    def block(top: int, left: int) -> BlockTask:
        voices = speakers[top : top + size], speakers[left : left + size]
        return BlockTask(section(top), section(left), voices, left - top, criteria, device)

    places = [(top, left) for top in pending for left in starts if left >= top]
    blocks = (block(top, left) for top, left in places)
    results = zip(places, map_tasks(scan_block, blocks, executor), strict=True)
    total = len(starts) * (len(starts) + 1) // 2
    done = total - len(places)
    for top in pending:
        rows[top] = Matches.join([])
        for (_, left), found in islice(results, len(starts) - top // BLOCK_FRAMES):
            joined = Matches.join([rows[top], found.moved(top, left)])
            rows[top] = joined.rationed(criteria, joined.across(speakers, speakers))
            done += 1
            progress("Comparing blocks", done, total)
        store.write(top, rows[top])
    return Matches.join(rows[top] for top in starts)


def scan_block(block: BlockTask) -> Matches:
    criteria = block.criteria
    down, across = block.down.to(block.device), block.across.to(block.device)
    if criteria.method == "local":
        found = find_seeds(down, across, block.speakers, block.shift, BLOCK_FRAMES, criteria)
        # The next block finds the rest, and here they would crowd out others as duplicates.
        return found[found.boxes[:, 3] <= BLOCK_FRAMES + 2 * criteria.window]
    rows, columns = down.rows(criteria.rules.distance), across.columns(criteria.rules.distance)
    walls = torch.as_tensor(down.is_wall(), device=block.device)
    corners = [
        (top, left)
        for top in range(0, min(len(rows), BLOCK_FRAMES), TILE_FRAMES)
        for left in range(0, min(len(columns), BLOCK_FRAMES), TILE_FRAMES)
        if left + block.shift >= top
    ]
    tiles = side_by_side(
        lambda corner: _trace_tile(rows, columns, walls, *corner, block), corners, block.device
    )
    found = _score_boxes(rows, columns, np.concatenate(list(tiles)), criteria)
    return found.rationed(criteria, found.across(*block.speakers))


def _score_boxes(rows: Tensor, columns: Tensor, boxes: np.ndarray, criteria: Criteria) -> Matches:
    """Align the two sides of each box that is large enough in full.

    Those whose mean is over T2 are dropped.
    """
    sides = boxes[:, 1::2] - boxes[:, ::2]
    large = sides.min(1) >= criteria.shortest
    _, means = trace_boxes(rows, columns, boxes[large], criteria.rules)
    return Matches(boxes[large], criteria.cost(means, sides[large].mean(1)))[
        means <= criteria.extend
    ]


def _share_cap(found: Matches, speakers: np.ndarray, cap: int) -> np.ndarray:
    """Which matches, listed best first, to keep.

    Those across speakers have first call on half of each frame's cap.
    """
    across = np.flatnonzero(found.across(speakers, speakers))
    reserved = across[keep_capped(found.boxes[across], cap // 2)]
    order = np.r_[reserved, np.setdiff1d(np.arange(len(found.boxes)), reserved)]
    return np.sort(order[keep_capped(found.boxes[order], cap)])


def _trace_tile(
    rows: Tensor, columns: Tensor, walls: Tensor, top: int, left: int, block: BlockTask
) -> np.ndarray:
    """Distances and thresholding run on the device; the published tracers are serial, and run on
    the CPU.
    """
    criteria = block.criteria
    down, across = (slice(start, start + TILE_FRAMES + criteria.longest) for start in (top, left))
    distances = link(rows[down] @ columns[across].T, criteria.rules.distance)
    too_near = torch.ones_like(distances, dtype=torch.bool).tril_(
        top - left - block.shift + criteria.shortest - 1
    )
    distances.masked_fill_(too_near | walls[down, None], WALL)
    limits = (float(criteria.extend), criteria.shortest, criteria.longest)
    if criteria.method == "two_threshold":
        seeds = (distances <= criteria.seed).nonzero().contiguous()
        boxes = two_threshold(distances.cpu().numpy(), seeds.cpu().numpy(), *limits)
    else:
        tracer = segmental if criteria.method == "segmental" else locally_normalised
        boxes = tracer(distances.cpu().numpy(), float(criteria.seed), *limits)
    return np.array(boxes, np.int64).reshape(-1, 4) + np.array([top, top, left, left])


def _scanning_device(
    device: Device, frames: float, width: int, options: DiscoveryOptions
) -> torch.device:
    """The published methods spend their time in tracers that run on the CPU."""
    return resolve_device(
        device, sweep_seconds(frames**2 / 2, width) if options.method == "local" else 0.0
    )


def _calibrate(
    tape: Tape, options: DiscoveryOptions, frames_per_second: float, seed: int
) -> tuple[Tape, Criteria]:
    rules = Rules(choose_distance(options.distance, [tape.frames]), options.steps)
    rng = np.random.default_rng(seed)
    shortest, longest = frame_limits(options, frames_per_second)
    if options.thresholds is None and rules.distance == "cosine":
        tape = penalise_common_frames(tape, rng)
    thresholds = options.thresholds or choose_thresholds(
        tape, rules.distance, shortest, options, rng
    )
    return tape, Criteria(options.method, rules, *thresholds, shortest, longest, options.matches)


def _misaligned_means(
    rows: Tensor, columns: Tensor, boxes: np.ndarray, criteria: Criteria
) -> np.ndarray:
    """Each pair's mean distance when one side is turned round by a third: a steady sound matches
    just as well.
    """
    shares = np.arange(STEADINESS_PROBES) / STEADINESS_PROBES
    means = np.empty(len(boxes))
    for batch in batch_slices(len(boxes), 3 * STEADINESS_PROBES * rows[0].nbytes, rows.device):
        top, bottom, left, right = boxes[batch].T[:, :, None]
        places = np.stack(
            [top + shares * (bottom - top), left + (shares + 1 / 3) % 1 * (right - left)]
        )
        down, across = torch.as_tensor(places.astype(np.int64), device=rows.device)
        means[batch] = (
            link((rows[down] * columns[across]).sum(2), criteria.rules.distance)
            .mean(1)
            .cpu()
            .numpy()
        )
    return means


class _RowCheckpoints:
    """A checkpoint for each row of blocks. Any that is foreign or damaged is computed again.

    Frames and thresholds round differently on another device, so they are not in the key: a
    fingerprint of them is saved with the row, and must be close.
    """

    def __init__(
        self, folder: Path | None, tape: Tape, speakers: np.ndarray, criteria: Criteria
    ) -> None:
        self.folder = folder
        self.tape = tape
        self.earliest = -criteria.window if criteria.method == "local" else 0
        limits = (criteria.shortest, criteria.longest, criteria.cap)
        layout = (len(tape), torch.from_numpy(tape.starts), torch.from_numpy(speakers))
        self.key = (criteria.method, criteria.rules, limits, *layout)
        sums = [part.sum(0).norm() for part in tape.frames.split(TILE_FRAMES)] if folder else []
        self.fingerprint = np.array([criteria.seed, criteria.extend, *map(float, sums)])

    def read(self, top: int) -> Matches | None:
        saved = self._checkpoint(top).load()
        if saved is None:
            return None
        with suppress(LookupError, TypeError, ValueError):
            found = Matches(
                np.asarray(saved["boxes"], np.int64), np.asarray(saved["costs"], np.float32)
            )
            if np.allclose(saved["fingerprint"], self.fingerprint, rtol=1e-3) and self._on_tape(
                found
            ):
                return found
        return None

    def write(self, top: int, found: Matches) -> None:
        self._checkpoint(top).save(
            {"fingerprint": self.fingerprint, "boxes": found.boxes, "costs": found.costs}
        )

    def _checkpoint(self, top: int) -> Checkpoint:
        return Checkpoint(self.folder and self.folder / f"{top}.safetensors", top, *self.key)

    def _on_tape(self, found: Matches) -> bool:
        """The kernels check no bounds. A seed may start before its segment, but it ends inside."""
        if found.boxes.shape != (*found.costs.shape, 4):
            return False
        starts, ends = found.boxes[:, ::2], found.boxes[:, 1::2]
        segment = self.tape.segment_at(ends - 1)
        inside = (segment >= 0) & (ends <= self.tape.ends[segment])
        return bool((inside & (starts < ends) & (starts >= self.earliest)).all())
