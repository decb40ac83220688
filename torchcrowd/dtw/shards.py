"""One shard of a search: where in a stretch of the corpus do the queries' best matches end?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from torchcrowd.devices import batch_slices
from torchcrowd.dtw.distances import UNREACHABLE, WALL
from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.kernels.rules import Rules
from torchcrowd.dtw.tape import BLOCK, Tape

NEIGHBOUR_RADIUS = 3
# Counting each cost this many times keeps a batch small enough for the CPU's allocator to reuse its memory.
COST_COPIES = {"cpu": 20, "cuda": 2}


class Cut(NamedTuple):
    """Frames `first:last` of a recording, of which `start:stop` are searched and the rest is context."""

    recording: int
    first: int
    start: int
    stop: int
    last: int

    def of(self, corpus: Sequence[Tensor]) -> Tensor:
        frames = corpus[self.recording]
        return frames if self.last - self.first == frames.shape[0] else frames[self.first : self.last]


@dataclass(frozen=True)
class Shard:
    """`queries` are padded left factors. Each keeps the ends in its cheapest `blocks` blocks, or in all if None."""

    queries: Tensor
    lengths: Tensor
    tape: Tape
    rules: Rules
    fixed_window: bool
    blocks: int | None
    threshold: float
    device: torch.device


class Ends(NamedTuple):
    """Local minima of the mean cost over a match's last frame. All that cost up to `bounds[query]` are listed."""

    query: np.ndarray
    piece: np.ndarray
    frame: np.ndarray
    cost: np.ndarray
    bounds: np.ndarray


def plan_shards(lengths: Sequence[int], size: int, context: int) -> list[list[Cut]]:
    """Pack short recordings together, and cut long ones, into shards that search about `size` frames."""
    shards: list[list[Cut]] = []
    room = 0
    for recording, length in enumerate(lengths):
        for start in range(0, length, size):
            stop = min(start + size, length)
            if stop - start > room:
                shards.append([])
                room = size
            first, last = max(start - context - NEIGHBOUR_RADIUS, 0), min(stop + NEIGHBOUR_RADIUS, length)
            shards[-1].append(Cut(recording, first, start, stop, last))
            room -= stop - start
    return shards


def scan_shard(shard: Shard) -> Ends:
    columns = shard.tape.to(shard.device).columns(shard.rules.distance)
    queries, lengths = shard.queries.to(shard.device), shard.lengths.to(shard.device)
    found = []
    for batch in query_batches(len(queries), columns):
        limits = shard.threshold * lengths[batch]
        if shard.fixed_window:
            costs = _window_costs(queries[batch], lengths[batch], columns, shard.rules)
            costs = drop_lone_hits(costs, limits)
        else:
            costs = dispatch.end_costs(queries[batch], lengths[batch], columns, shard.rules)
        query, position, bounds = _local_minima(costs, limits, shard.blocks)
        means = costs[query, position] / lengths[batch][query]
        found.append((query + batch.start, position, means, bounds / lengths[batch]))
    queried, positions, cost, bound = (torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True))
    piece = shard.tape.piece_at(positions)
    return Ends(queried, piece, positions - shard.tape.starts[piece], cost, bound)


def query_batches(count: int, columns: Tensor) -> list[slice]:
    """Batches of queries whose end costs fit the device's memory."""
    return batch_slices(count, len(columns) * columns.element_size() * COST_COPIES[columns.device.type], columns.device)


def block_minima(costs: Tensor) -> Tensor:
    """[queries, blocks]: the one pass over all the costs. Later steps look only inside the cheapest blocks."""
    return costs.unflatten(1, (-1, BLOCK)).amin(2)


def drop_lone_hits(costs: Tensor, limits: Tensor) -> Tensor:
    """The neighbour filter: a cost [queries, columns] under its limit counts only if another nearby is too."""
    hits = costs <= limits.clamp_max(UNREACHABLE)[:, None]
    nearby = max_pool1d(pad(hits.float(), (NEIGHBOUR_RADIUS, NEIGHBOUR_RADIUS)), NEIGHBOUR_RADIUS, stride=1)
    before, after = nearby[:, : costs.shape[1]], nearby[:, NEIGHBOUR_RADIUS + 1 :]
    return costs.masked_fill(before + after == 0, WALL)


def _local_minima(costs: Tensor, limits: Tensor, blocks: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """The query and position of the minima in each query's cheapest blocks, and the cost up to which none is missed."""
    lowest, limits = block_minima(costs), limits.clamp_max(UNREACHABLE)
    bounds = torch.full_like(limits, torch.inf)
    if blocks is not None and blocks < lowest.shape[1]:
        cheapest, chosen = lowest.topk(blocks, largest=False)
        bounds = torch.where(cheapest[:, -1] <= limits, cheapest[:, -1], bounds)
        lowest = torch.full_like(lowest, WALL).scatter_(1, chosen, cheapest)
    limits = torch.minimum(limits, bounds)
    query, block = (lowest <= limits[:, None]).nonzero(as_tuple=True)
    places = block[:, None] * BLOCK + torch.arange(-1, BLOCK + 1, device=costs.device)
    around = costs[query[:, None], places.clamp(0, costs.shape[1] - 1)]
    ceiling = torch.minimum(torch.minimum(around[:, :-2], around[:, 2:]), limits[query, None])
    which, offset = (around[:, 1:-1] <= ceiling).nonzero(as_tuple=True)
    return query[which], block[which] * BLOCK + offset, bounds


def _window_costs(queries: Tensor, lengths: Tensor, columns: Tensor, rules: Rules) -> Tensor:
    """The cost of aligning each query in full with the window of its own length that ends in each column."""
    costs = columns.new_full((len(queries), len(columns)), WALL)
    for query, length in enumerate(lengths.tolist()):
        starts = np.arange(len(columns) - length + 1)
        boxes = np.stack([np.zeros_like(starts), np.full_like(starts, length), starts, starts + length], 1)
        traced = [part for part, _ in dispatch.trace(queries[query], columns, boxes, rules)]
        costs[query, length - 1 :] = torch.cat([columns.new_zeros(0), *traced])
    return costs
