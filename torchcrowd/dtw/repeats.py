"""Finding the stretches of a tape that repeat one another."""

import time
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchcrowd.devices import CPU, Device, batch_slices, resolve_device
from torchcrowd.dtw.blocks import Block, scan_block, scan_corpus, score_boxes
from torchcrowd.dtw.distances import link
from torchcrowd.dtw.kernels.dispatch import sweep_seconds
from torchcrowd.dtw.kernels.rules import Rules
from torchcrowd.dtw.matches import Criteria, Matches
from torchcrowd.dtw.options import DiscoveryOptions
from torchcrowd.dtw.overlaps import keep_capped
from torchcrowd.dtw.seeds import grow_seeds
from torchcrowd.dtw.sequences import choose_distance
from torchcrowd.dtw.tape import Tape
from torchcrowd.dtw.thresholds import choose_thresholds, penalise_common_frames
from torchcrowd.errors import InputError
from torchcrowd.execution import Progress, no_progress

MAX_FRAME_PAIRS = 10**14
MAX_MATCH_FRAMES = 3000
STEADINESS_PROBES = 8
TIMING_FRAMES = {"cpu": 4090, "cuda": 32_000}


@dataclass(frozen=True)
class Repeats:
    """Matches, best first, with the tape and criteria that they were found by."""

    tape: Tape
    criteria: Criteria
    matches: Matches


def frame_limits(options: DiscoveryOptions, frames_per_second: float) -> tuple[int, int]:
    """The least and most frames in a side of a pair."""
    shortest, longest = (round(seconds * frames_per_second) for seconds in (options.min_seconds, options.max_seconds))
    if shortest < 3 or longest > MAX_MATCH_FRAMES:
        raise InputError(
            f"At {frames_per_second:g} frames a second, min_seconds must be at least {3 / frames_per_second:.3g} "
            f"and max_seconds at most {MAX_MATCH_FRAMES / frames_per_second:.3g}."
        )
    return shortest, longest


def check_frame_pairs(frames: float) -> None:
    if frames**2 / 2 > MAX_FRAME_PAIRS:
        raise InputError(
            f"{frames:,.0f} frames make {frames**2 / 2:.1e} frame pairs; one discovery may have {MAX_FRAME_PAIRS:.0e}. "
            "Split the corpus, then `search` the other parts for the terms of one."
        )


def find_repeats(
    tape: Tape,
    options: DiscoveryOptions,
    frames_per_second: float,
    *,
    seed: int,
    device: Device,
    executor: Executor | None = None,
    progress: Progress = no_progress,
    checkpoint: Path | None = None,
) -> Repeats:
    """`device` compares all the frames. The CPU then traces the few candidates, and holds the result."""
    device = _scanning_device(device, len(tape), tape.frames.shape[1], options)
    tape, criteria = _calibrate(tape.to(device), options, frames_per_second, seed)
    tape = tape.to(CPU)
    boxes = scan_corpus(tape, criteria, device, executor, progress, checkpoint).boxes
    rows, columns = tape.rows(criteria.rules.distance), tape.columns(criteria.rules.distance)
    if criteria.method == "local":
        boxes = grow_seeds(tape, rows, columns, boxes, criteria)
    found = score_boxes(rows, columns, boxes[boxes[:, 1] <= boxes[:, 2]], criteria)
    if criteria.method == "local":
        # The shortest match must average T1, and a longer one may come nearer to T2.
        found = found[found.costs <= criteria.cost(np.array(criteria.seed), criteria.shortest)]
    if not options.keep_steady:
        found = found[_misaligned_means(rows, columns, found.boxes, criteria) > criteria.extend]
    found = found[np.lexsort((*found.boxes.T[::-1], found.costs))]
    return Repeats(tape, criteria, found[keep_capped(found.boxes, criteria.cap)])


def scan_seconds(frames: float, width: int, options: DiscoveryOptions, rate: float, device: Device) -> float:
    """How long this machine takes to compare that many frames, timed on a block of noise."""
    device = _scanning_device(device, frames, width, options)
    timed = TIMING_FRAMES[device.type if options.method == "local" else "cpu"]
    tape = Tape.join([torch.as_tensor(np.random.default_rng(0).random((timed, width), np.float32))]).to(device)
    rules = Rules(choose_distance(options.distance, [tape.frames]), options.steps)
    nothing_matches = Criteria(options.method, rules, -np.inf, -np.inf, *frame_limits(options, rate), options.matches)
    block, seconds = Block(tape, tape, len(tape), nothing_matches, device), []
    for _ in range(2):  # The first run loads the kernels.
        start = time.perf_counter()
        scan_block(block)
        seconds.append(time.perf_counter() - start)
    return min(seconds) * frames**2 / 2 / timed**2


def _scanning_device(device: Device, frames: float, width: int, options: DiscoveryOptions) -> torch.device:
    """The published methods spend their time in tracers that run on the CPU."""
    return resolve_device(device, sweep_seconds(frames**2 / 2, width) if options.method == "local" else 0.0)


def _calibrate(tape: Tape, options: DiscoveryOptions, frames_per_second: float, seed: int) -> tuple[Tape, Criteria]:
    rules, rng = Rules(choose_distance(options.distance, [tape.frames]), options.steps), np.random.default_rng(seed)
    shortest, longest = frame_limits(options, frames_per_second)
    if options.thresholds is None and rules.distance == "cosine":
        tape = penalise_common_frames(tape, rng)
    thresholds = options.thresholds or choose_thresholds(tape, rules.distance, shortest, options, rng)
    return tape, Criteria(options.method, rules, *thresholds, shortest, longest, options.matches)


def _misaligned_means(rows: Tensor, columns: Tensor, boxes: np.ndarray, criteria: Criteria) -> np.ndarray:
    """Each pair's mean distance when one side is turned round by a third: a steady sound matches just as well."""
    shares = np.arange(STEADINESS_PROBES) / STEADINESS_PROBES
    means = np.empty(len(boxes))
    for batch in batch_slices(len(boxes), 3 * STEADINESS_PROBES * rows[0].nbytes, rows.device):
        top, bottom, left, right = boxes[batch].T[:, :, None]
        places = np.stack([top + shares * (bottom - top), left + (shares + 1 / 3) % 1 * (right - left)])
        down, across = torch.as_tensor(places.astype(np.int64), device=rows.device)
        means[batch] = link((rows[down] * columns[across]).sum(2), criteria.rules.distance).mean(1).cpu().numpy()
    return means
