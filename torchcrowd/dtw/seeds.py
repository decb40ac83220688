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
from torchcrowd.threads import side_by_side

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
    if not len(tops):
        return Matches.join([])
    firsts = torch.as_tensor(tops, device=device)

    def best_ends(batch: slice) -> tuple[Tensor, Tensor, Tensor]:
        # A match starts after its window ends, which also keeps every frame from matching itself.
        earliest = tops[batch] + 2 * size - 1 - shift
        skipped = int(np.clip(earliest[0] - rules.reach(size), 0, len(columns) - BLOCK)) // BLOCK * BLOCK
        first = firsts[batch]
        windows = rows[first[:, None] + torch.arange(size, device=device)]
        costs = dispatch.end_costs(windows, torch.full_like(first, size), columns[skipped:], rules)
        near = costs[:, : max(int(earliest[-1]) - skipped, 0)]
        too_early = first[:, None] + (2 * size - 1 - shift - skipped)
        near.masked_fill_(torch.arange(near.shape[1], device=device) < too_early, WALL)

        lowest = block_minima(costs)
        _, blocks = lowest.topk(min(criteria.candidates, lowest.shape[1]), largest=False)
        places = blocks[:, :, None] * BLOCK + inside
        best, offset = costs.gather(1, places.flatten(1)).view_as(places).min(2)
        right = places[:, :, 0] + offset + skipped + 1
        return first[:, None].expand_as(right).flatten(), right.flatten(), best.flatten() / size

    found = side_by_side(best_ends, query_batches(len(tops), columns), device)
    top, end, means = (torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True))
    return Matches(np.stack([top, top + size, end - size, end], 1), means)[means <= criteria.extend]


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
