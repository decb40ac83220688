"""The default discovery method: short windows find seeds, and local alignment grows them into whole matches."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcrowd.dtw.distances import WALL
from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.matches import Criteria, Matches
from torchcrowd.dtw.overlaps import rank_in_group
from torchcrowd.dtw.shards import block_minima, query_batches
from torchcrowd.dtw.tape import BLOCK, Tape

OUTWARDS = np.array([-1, 1, -1, 1])


def find_seeds(down: Tape, across: Tape, shift: int, height: int, criteria: Criteria) -> Matches:
    """For windows that start in the first `height` frames of `down`, their best later matches in `across` under T2.

    `across` starts `shift` frames after `down`. A seed's box assumes that both sides run at one speed.
    """
    size, rules = criteria.window, criteria.rules
    tops = _window_starts(down, size)
    tops = tops[tops < height]
    rows, columns = down.rows(rules.distance), across.columns(rules.distance)
    device, inside = rows.device, torch.arange(BLOCK, device=rows.device)
    found = []
    for batch in query_batches(len(tops), columns):
        # A match starts after its window ends, which also keeps every frame from matching itself.
        earliest = tops[batch] + 2 * size - 1 - shift
        skipped = int(np.clip(earliest[0] - rules.reach(size), 0, len(columns) - BLOCK)) // BLOCK * BLOCK
        first = torch.as_tensor(tops[batch], device=device)
        windows = rows[first[:, None] + torch.arange(size, device=device)]
        costs = dispatch.end_costs(windows, torch.full_like(first, size), columns[skipped:], rules)
        near = costs[:, : max(int(earliest[-1]) - skipped, 0)]
        too_early = torch.as_tensor(earliest - skipped, device=device)[:, None]
        near.masked_fill_(torch.arange(near.shape[1], device=device) < too_early, WALL)

        lowest = block_minima(costs)
        cheapest, block = lowest.topk(min(criteria.candidates, lowest.shape[1]), largest=False)
        window, rank = (cheapest <= criteria.extend * size).nonzero(as_tuple=True)
        places = block[window, rank, None] * BLOCK + inside
        best, offset = costs[window[:, None], places].min(1)
        top, right = first[window], places[:, 0] + offset + skipped + 1
        boxes = torch.stack([top, top + size, right - size, right], 1)
        found.append(Matches(boxes.cpu().numpy(), (best / size).cpu().numpy()))
    return Matches.join(found)


def grow_seeds(tape: Tape, rows: Tensor, columns: Tensor, seeds: np.ndarray, criteria: Criteria) -> np.ndarray:
    """Boxes of the best local alignments around the seeds: each frame pair earns T2 less its distance.

    Most matches are short, so the search starts in a small box, and widens only while a match reaches its edge.
    """
    rules = replace(criteria.rules, free_start=True, free_end=True, any_row=True, reward=criteria.extend)
    boxes, margin, grown = seeds, criteria.window, []
    while len(boxes):
        room = _surroundings(tape, boxes, margin, criteria.longest)
        boxes, _ = dispatch.trace_boxes(rows, columns, room, rules)
        wider = _surroundings(tape, boxes, margin, criteria.longest)
        cramped = (np.abs(boxes - room) <= criteria.window // 4) & ((wider - room) * OUTWARDS > 0)
        again = cramped.any(1) & (margin < criteria.longest)
        grown.append(boxes[~again])
        boxes, margin = np.unique(boxes[again], axis=0), 2 * margin
    return np.unique(np.concatenate([seeds[:0], *grown]), axis=0)


def _window_starts(tape: Tape, size: int) -> np.ndarray:
    """Windows tile each piece, spread evenly so that the last ends with it."""
    spare = tape.ends - tape.starts - size
    counts = np.where(spare < 0, 0, -(-spare // size) + 1)
    piece = np.repeat(np.arange(len(counts)), counts)
    return tape.starts[piece] + rank_in_group(piece) * spare[piece] // np.maximum(counts[piece] - 1, 1)


def _surroundings(tape: Tape, boxes: np.ndarray, margin: int, longest: int) -> np.ndarray:
    """Widen both spans of each box, within their pieces and `longest`, and without the two meeting."""
    starts, ends = boxes[:, ::2], boxes[:, 1::2]
    piece, extra = tape.piece_at(ends - 1), ((longest - (ends - starts)) // 2).clip(0, margin)
    room = np.stack([np.maximum(starts - extra, tape.starts[piece]), np.minimum(ends + extra, tape.ends[piece])], 2)
    room = room.reshape(-1, 4)
    meet = room[:, 1] > room[:, 2]
    between = ((boxes[:, 1] + boxes[:, 2]) // 2).clip(room[:, 2], room[:, 1].clip(room[:, 2]))
    room[meet, 1] = room[meet, 2] = between[meet]
    return room
