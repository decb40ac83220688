"""Comparing a corpus with itself, one block of frame pairs at a time, with checkpoints."""

from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.bundles import load_bundle, save_bundle
from torchcrowd.devices import CPU
from torchcrowd.dtw import tracers
from torchcrowd.dtw.distances import WALL, link
from torchcrowd.dtw.kernels.dispatch import trace_boxes
from torchcrowd.dtw.matches import Criteria, Matches
from torchcrowd.dtw.seeds import find_seeds
from torchcrowd.dtw.tape import BLOCK, Tape
from torchcrowd.errors import InputError
from torchcrowd.execution import Progress, map_tasks
from torchcrowd.threads import side_by_side

BLOCK_FRAMES = 2**15
TILE_FRAMES = 2**10


@dataclass(frozen=True)
class Block:
    """Two sections of a tape, `shift` frames apart. Each runs on past `BLOCK_FRAMES`, for matches that begin late."""

    down: Tape
    across: Tape
    shift: int
    criteria: Criteria
    device: torch.device


def scan_corpus(
    tape: Tape,
    criteria: Criteria,
    device: torch.device,
    executor: Executor | None,
    progress: Progress,
    checkpoint: Path | None,
) -> Matches:
    """Candidate matches of every stretch with what comes after it. Each finished row of blocks is saved.

    `tape` is on the CPU. `device` goes to the workers as it is, so that a bare `cuda` is each one's own GPU.
    """
    starts = range(0, len(tape), BLOCK_FRAMES)
    size = BLOCK_FRAMES + -(-criteria.longest // BLOCK) * BLOCK
    store = _Checkpoints(checkpoint, tape, criteria)
    rows = {top: saved for top in starts if (saved := store.read(top)) is not None}
    pending = [top for top in starts if top not in rows]

    @cache
    def section(start: int) -> Tape:
        return tape.section(start, start + size).to(device if executor is None else CPU)

    places = [(top, left) for top in pending for left in starts if left >= top]
    blocks = (Block(section(top), section(left), left - top, criteria, device) for top, left in places)
    results = zip(places, map_tasks(scan_block, blocks, executor), strict=True)
    total = len(starts) * (len(starts) + 1) // 2
    done = total - len(places)
    for top in pending:
        rows[top] = Matches.join([])
        for (_, left), found in islice(results, len(starts) - top // BLOCK_FRAMES):
            rows[top] = Matches.join([rows[top], found.moved(top, left)]).rationed(criteria)
            progress("Comparing blocks", done := done + 1, total)
        store.write(top, rows[top])
    return Matches.join(rows[top] for top in starts)


def scan_block(block: Block) -> Matches:
    down, across, criteria = block.down.to(block.device), block.across.to(block.device), block.criteria
    if criteria.method == "local":
        found = find_seeds(down, across, block.shift, BLOCK_FRAMES, criteria)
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
    tiles = side_by_side(lambda corner: _trace_tile(rows, columns, walls, *corner, block), corners, block.device)
    boxes = np.concatenate(list(tiles))
    return score_boxes(rows, columns, boxes, criteria).rationed(criteria)


def score_boxes(rows: Tensor, columns: Tensor, boxes: np.ndarray, criteria: Criteria) -> Matches:
    """Align the two sides of each box that is large enough in full. Those whose mean is over T2 are dropped."""
    sides = boxes[:, 1::2] - boxes[:, ::2]
    large = sides.min(1) >= criteria.shortest
    _, means = trace_boxes(rows, columns, boxes[large], criteria.rules)
    return Matches(boxes[large], criteria.cost(means, sides[large].mean(1)))[means <= criteria.extend]


def _trace_tile(rows: Tensor, columns: Tensor, walls: Tensor, top: int, left: int, block: Block) -> np.ndarray:
    """Distances and thresholding run on the device; the published tracers are serial, and run on the CPU."""
    criteria = block.criteria
    down, across = (slice(start, start + TILE_FRAMES + criteria.longest) for start in (top, left))
    distances = link(rows[down] @ columns[across].T, criteria.rules.distance)
    too_near = torch.ones_like(distances, dtype=torch.bool).tril_(top - left - block.shift + criteria.shortest - 1)
    distances.masked_fill_(too_near | walls[down, None], WALL)
    limits = (float(criteria.extend), criteria.shortest, criteria.longest)
    if criteria.method == "two_threshold":
        seeds = (distances <= criteria.seed).nonzero().contiguous()
        boxes = tracers.two_threshold(distances.cpu().numpy(), seeds.cpu().numpy(), *limits)
    else:
        tracer = tracers.segmental if criteria.method == "segmental" else tracers.locally_normalised
        boxes = tracer(distances.cpu().numpy(), float(criteria.seed), *limits)
    return np.array(boxes, np.int64).reshape(-1, 4) + np.array([top, top, left, left])


class _Checkpoints:
    """A row is read back only if it was found in the same frames, give or take rounding, by the same criteria.

    Any other row, or a damaged one, is computed again.
    """

    def __init__(self, folder: Path | None, tape: Tape, criteria: Criteria) -> None:
        self.folder, self.tape, rules = folder, tape, criteria.rules
        self.earliest = -criteria.window if criteria.method == "local" else 0
        self.settings = [criteria.method, rules.distance, rules.steps, criteria.shortest, criteria.longest]
        self.settings += [criteria.cap, len(tape), int(tape.starts.sum())]
        sums = [part.sum(0).norm() for part in tape.frames.split(TILE_FRAMES)] if folder else []
        self.summary = np.array([criteria.seed, criteria.extend, *map(float, sums)])

    def read(self, top: int) -> Matches | None:
        if self.folder is None or not (path := self.folder / f"{top}.safetensors").exists():
            return None
        with suppress(InputError, LookupError, TypeError, ValueError):
            saved = load_bundle(path)
            found = Matches(np.asarray(saved["boxes"], np.int64), np.asarray(saved["costs"], np.float32))
            same = saved["settings"] == self.settings and np.allclose(saved["summary"], self.summary, rtol=1e-3)
            if same and self._on_tape(found):
                return found
        return None

    def _on_tape(self, found: Matches) -> bool:
        """The kernels check no bounds. A seed may start before its piece, but it ends inside."""
        if found.boxes.shape != (*found.costs.shape, 4):
            return False
        starts, ends = found.boxes[:, ::2], found.boxes[:, 1::2]
        piece = self.tape.piece_at(ends - 1)
        inside = (piece >= 0) & (ends <= self.tape.ends[piece])
        return bool((inside & (starts < ends) & (starts >= self.earliest)).all())

    def write(self, top: int, found: Matches) -> None:
        if self.folder is not None:
            tree = {"settings": self.settings, "summary": self.summary, "boxes": found.boxes, "costs": found.costs}
            save_bundle(tree, self.folder / f"{top}.safetensors")
