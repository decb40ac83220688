"""Search by example: the best non-overlapping matches of each query in many recordings."""

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad
from torch.nn.utils.rnn import pad_sequence

from torchcrowd.devices import CPU, Device, batch_slices, memory_budget, resolve_device
from torchcrowd.dtw.feedback import Feedback, best_others
from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.kernels.dispatch import sweep_seconds, trace_boxes
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.options import SearchOptions
from torchcrowd.dtw.overlaps import keep_disjoint, rank_in_group
from torchcrowd.dtw.packed import (
    BLOCK,
    UNREACHABLE,
    WALL,
    Tape,
    as_sequences,
    choose_distance,
    common_width,
    is_finite,
    left_factors,
    on_host,
    origin_for,
)
from torchcrowd.dtw.scores import chance_costs, distant_rank, hit_scores
from torchcrowd.dtw.tracks import frames_and_tracks, in_seconds
from torchcrowd.errors import InputError, listing
from torchcrowd.parallel import Progress, map_tasks, no_progress, side_by_side

NEIGHBOUR_RADIUS = 3
# Counting each cost this many times keeps a batch small enough for the CPU's allocator to reuse its
# memory.
COST_COPIES = {"cpu": 20, "cuda": 2}

MAX_QUERY_FRAMES = 6000
# Values in a shard: on a CPU they stay in cache, and on a GPU they fill it.
SHARD_VALUES = {"cpu": 800_000, "cuda": 160_000_000}
# A shard's value takes this many bytes on a GPU, with its factors. Workers share smaller ones.
BYTES_PER_VALUE, WORKER_SHARD_VALUES = 16, 40_000_000
# Frames count as no narrower or wider than this, since each also brings costs, and each shard an
# overhead.
SHARD_WIDTHS = (40, 128)
# Counting a patch this many times allows for its factors, and keeps the batches small.
PATCH_COPIES = 120

HIT = np.dtype(
    [
        ("query", np.int64),
        ("word", np.int64),
        ("start", np.int64),
        ("end", np.int64),
        ("cost", np.float64),
    ]
)
"""A match of one example of a word, placed among all the recordings' frames counted together."""


def search(
    queries: Iterable[Any],
    recordings: Iterable[Any],
    top_k: int | None = None,
    *,
    labels: Sequence[Hashable] | None = None,
    groups: Sequence[Hashable] | None = None,
    score: bool = False,
    device: Device = "auto",
    executor: Executor | None = None,
    progress: Progress = no_progress,
    **options: Any,
) -> pd.DataFrame:
    """Find each query in the recordings. Both are lists of [frames, dims] arrays, or of tracks from
    `dtw.prepare`.

    Returns `query, item, start, end, cost`, best first for each query: list positions, seconds for
    tracks or else a half-open frame range, and the mean frame distance. Queries that share a label
    are examples of one word, and their hits are pooled under it. With `groups`, one for each
    recording, `top_k` counts within each group. `score` adds a column that compares between
    queries, and `chance`, the query's median cost. `options` are `SearchOptions`.
    """
    settings = SearchOptions(top_k=top_k, **options)
    examples = on_host(frames_and_tracks(queries, "query")[0])
    # A shard is checked where it is scanned.
    corpus, tracks = frames_and_tracks(recordings, "recording", check=False)
    width = common_width([*examples, *corpus])
    if unfit := [k for k, frames in enumerate(examples) if not 0 < len(frames) <= MAX_QUERY_FRAMES]:
        raise InputError(
            f"A query must have 1 to {MAX_QUERY_FRAMES} frames. Cut or remove query "
            f"{listing(unfit)}."
        )
    if labels is not None and len(labels) != len(examples):
        raise InputError(
            f"There are {len(labels)} labels for {len(examples)} queries. Give one for each."
        )
    named = pd.Series(range(len(examples)) if labels is None else labels)
    words, names = pd.factorize(named, use_na_sentinel=False)
    if groups is not None and len(groups) != len(corpus):
        raise InputError(
            f"There are {len(groups)} groups for {len(corpus)} recordings. Give one for each."
        )
    settings = settings.with_top_k(
        int(np.bincount(words, minlength=1).max(initial=1)), grouped=groups is not None
    )

    offsets = np.cumsum([0, *(frames.shape[0] for frames in corpus)])
    hits, scores = np.zeros(0, HIT), {"score": np.zeros(0), "chance": np.zeros(0)}
    if examples and offsets[-1]:
        rules = Rules(choose_distance(settings.distance, [*examples, *corpus]), settings.steps)
        origin = origin_for(examples[0], rules.distance)
        chosen = resolve_device(
            device, sweep_seconds(sum(map(len, examples)) * int(offsets[-1]), width)
        )
        if settings.method == "window":
            chosen = CPU  # each window is traced in full, which only the CPU does
        searcher = _Search(corpus, offsets, rules, origin, settings, chosen, executor, progress)
        group_of = (
            None if groups is None else pd.factorize(pd.Series(groups), use_na_sentinel=False)[0]
        )
        feedback = searcher.feedback(examples)
        if score:
            speech = [track.speech for track in tracks] or [
                np.ones(len(frames), bool) for frames in corpus
            ]
            hits, scores = searcher.rank_and_score(feedback, words, group_of, speech)
        else:
            hits = searcher.rank(feedback, words, group_of)
    item = np.searchsorted(offsets, hits["start"], side="right") - 1
    places = {"start": hits["start"] - offsets[item], "end": hits["end"] - offsets[item]}
    table = pd.DataFrame(
        {"query": names[hits["word"]], "item": item, **places, "cost": hits["cost"].clip(0)}
    )
    return in_seconds(table.assign(**scores) if score else table, tracks)


@dataclass(frozen=True)
class Shard:
    """`queries` are padded left factors.

    Each keeps the ends in its cheapest `blocks` blocks, or in all if None.
    """

    queries: Tensor
    lengths: Tensor
    tape: Tape
    rules: Rules
    fixed_window: bool
    blocks: int | None
    threshold: float
    device: torch.device


class Ends(NamedTuple):
    """Local minima of the mean cost over a match's last frame.

    All that cost up to `bounds[query]` are listed.
    """

    query: np.ndarray
    segment: np.ndarray
    frame: np.ndarray
    cost: np.ndarray
    bounds: np.ndarray


@dataclass(frozen=True)
class _Search:
    """The scan carries costs only.

    Starts are recovered afterwards, for the few ends that can become hits.
    """

    corpus: list[Tensor]
    offsets: np.ndarray
    rules: Rules
    origin: Tensor | None
    settings: SearchOptions
    device: torch.device
    executor: Executor | None
    progress: Progress

    def feedback(self, examples: list[Tensor]) -> Feedback:
        """The examples, each averaged with as many of its best hits as the settings ask."""
        hits = np.zeros(0, HIT)
        if count := self.settings.feedback:
            first_pass = self._with(top_k=count + 1, threshold=None)
            hits = best_others(first_pass.run(examples, np.arange(len(examples))), count)
        recording = self._recording(hits)
        spans = np.column_stack([hits["start"], hits["end"]]) - self.offsets[recording, None]
        found = [
            self.corpus[k][start:end] for k, (start, end) in zip(recording, spans, strict=True)
        ]
        return Feedback.average(examples, hits, on_host(found), self.rules)

    def rank(
        self, feedback: Feedback, words: np.ndarray, group_of: np.ndarray | None
    ) -> np.ndarray:
        """Hits by word, the best first.

        Given each recording's group, `top_k` counts within each group.
        """
        top_k, threshold = self.settings.top_k, self.settings.threshold
        # The hits that were averaged may lose their places to these.
        spare = int(np.bincount(words[feedback.hits["query"]], minlength=1).max())
        deeper = self._with(top_k=top_k and top_k + spare)
        if group_of is None:
            hits = deeper.run(feedback.queries, words)
        else:
            hits = deeper._run_by_group(feedback.queries, words, group_of)
        if not spare:
            return hits
        feedback.hold_out(hits)
        hits = _by_word_and_cost(hits if threshold is None else hits[hits["cost"] <= threshold])
        within = (
            [hits["word"]] if group_of is None else [hits["word"], group_of[self._recording(hits)]]
        )
        ranks = pd.Series(hits["cost"]).groupby(within).cumcount().to_numpy()
        return hits[ranks < (top_k or np.inf)]

    def rank_and_score(
        self,
        feedback: Feedback,
        words: np.ndarray,
        group_of: np.ndarray | None,
        speech: list[np.ndarray],
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The hits and their scores, which do not depend on how many hits are kept."""
        top_k, depth = self.settings.top_k, distant_rank(int(self.offsets[-1]))
        if top_k and group_of is None and self.settings.threshold is None:  # One scan serves both.
            ranking = self._with(top_k=max(top_k, depth)).rank(feedback, words, None)
            hits = ranking[rank_in_group(ranking["word"]) < top_k]
        else:
            ranking = self._with(top_k=depth, threshold=None).rank(feedback, words, None)
            hits = self.rank(feedback, words, group_of)
        chance = chance_costs(feedback.queries, words, self.corpus, speech, self.rules)
        return hits, hit_scores(hits, ranking[rank_in_group(ranking["word"]) < depth], chance)

    def _run_by_group(
        self, examples: list[Tensor], words: np.ndarray, group_of: np.ndarray
    ) -> np.ndarray:
        lengths = np.diff(self.offsets)
        members = pd.Series(lengths).groupby(group_of).indices.values()
        members = [recordings for recordings in members if lengths[recordings].any()]
        found = []
        for recordings in members:
            offsets = np.r_[0, lengths[recordings].cumsum()]
            part = replace(
                self,
                corpus=[self.corpus[k] for k in recordings],
                offsets=offsets,
                progress=no_progress,
            )
            hits = part.run(examples, words)
            shifts = (self.offsets[recordings] - offsets[:-1])[part._recording(hits)]
            hits["start"] += shifts
            hits["end"] += shifts
            found.append(hits)
            self.progress("Searching", len(found), len(members))
        return _by_word_and_cost(np.concatenate(found))

    def _with(self, **settings: Any) -> "_Search":
        return replace(self, settings=replace(self.settings, **settings))

    def run(self, examples: list[Tensor], words: np.ndarray) -> np.ndarray:
        """Hits by word. Some candidates are lost to overlaps, so a word left short is searched
        again for more.
        """
        top_k = self.settings.top_k
        wanted = None if top_k is None else top_k + top_k // 2 + 4
        pending = np.arange(len(examples))
        finished = []
        while len(pending):
            lengths = np.array([len(examples[k]) for k in pending])
            padded = pad_sequence([examples[k] for k in pending], batch_first=True)
            queries = left_factors(
                padded if self.origin is None else padded - self.origin, self.rules.distance
            )
            hits, bounds = self._scan(queries, lengths, wanted)
            word_bounds = np.full(words.max() + 1, np.inf)
            np.minimum.at(word_bounds, words[pending], bounds)
            hits["word"] = words[pending][hits["query"]]
            hits = self._best_disjoint(
                hits[hits["cost"] <= word_bounds[hits["word"]]], queries, lengths
            )
            short = np.isfinite(word_bounds) & (
                np.bincount(hits["word"], minlength=len(word_bounds)) < (top_k or 0)
            )
            hits["query"] = pending[hits["query"]]
            finished.append(hits[~short[hits["word"]]])
            pending = np.flatnonzero(short[words])
            wanted = wanted and 4 * wanted
        hits = np.concatenate(finished)
        return hits[np.argsort(hits["word"], kind="stable")]

    def _best_disjoint(self, hits: np.ndarray, queries: Tensor, lengths: np.ndarray) -> np.ndarray:
        """The best `top_k` of each word that overlap no better one.

        A candidate is taken to be as short as a hit may be until it wins a place. Only then is its
        start traced.
        """
        fixed = self.settings.method == "window"
        top_k = self.settings.top_k or np.inf
        shortest = lengths if fixed else np.maximum((lengths + 1) // 2, lengths.clip(max=2))
        hits["start"] = hits["end"] - shortest[hits["query"]]
        hits = hits[hits["start"] >= self.offsets[self._recording(hits)]]
        hits = _by_word_and_cost(hits)
        traced = np.full(len(hits), fixed)
        while True:
            kept = np.flatnonzero(keep_disjoint(hits["word"], hits["start"], hits["end"]))
            kept = kept[rank_in_group(hits["word"][kept]) < top_k]
            if not len(new := kept[~traced[kept]]):
                return hits[kept]
            hits["start"][new] = self._starts(hits[new], queries, lengths)
            traced[new] = True
            long_enough = hits["end"] - hits["start"] >= shortest[hits["query"]]
            hits, traced = hits[long_enough], traced[long_enough]

    def _scan(
        self, queries: Tensor, lengths: np.ndarray, wanted: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ends for about `wanted` matches of each query, and the cost up to which none of its ends
        is left out.
        """
        reach = self.rules.reach(queries.shape[1])
        size = max(self._shard_frames(queries.shape[2]), 8 * reach)
        plan = _plan_shards(np.diff(self.offsets), size, reach)
        # The valley around a good match spreads over blocks, the more so for a long query.
        blocks = wanted and wanted * (2 + queries.shape[1] // (4 * BLOCK))
        threshold = np.inf if self.settings.threshold is None else self.settings.threshold
        shared = (self.rules, self.settings.method == "window", blocks, threshold, self.device)

        def shard(cuts: np.ndarray, device: torch.device) -> Shard:
            tape = Tape.join(self._frames_of(cuts), self.origin, device)
            if not is_finite(tape.frames):
                as_sequences(self.corpus, "recording")  # names the frame
            return Shard(queries, torch.from_numpy(lengths), tape, *shared)

        if self.executor is not None:
            results = map_tasks(_scan_shard, (shard(cuts, CPU) for cuts in plan), self.executor)
        elif self.device.type == "cuda":
            results = (_scan_shard(shard(cuts, self.device)) for cuts in plan)
        else:
            results = side_by_side(lambda cuts: _scan_shard(shard(cuts, CPU)), plan, CPU)
        found = []
        bounds = np.full(len(lengths), np.inf)
        for cuts, ends in zip(plan, results, strict=True):
            recording, first, start, stop, _ = cuts[ends.segment].T
            frame = first + ends.frame
            hits = np.zeros(len(frame), HIT)
            hits["query"], hits["end"], hits["cost"] = (
                ends.query,
                self.offsets[recording] + frame + 1,
                ends.cost,
            )
            bounds = np.minimum(bounds, ends.bounds)
            found.append(
                hits[(start <= frame) & (frame < stop) & (ends.cost <= bounds[ends.query])]
            )
            self.progress("Searching", len(found), len(plan))
        return np.concatenate(found), bounds

    def _frames_of(self, cuts: np.ndarray) -> list[Tensor]:
        """Most cuts are whole recordings, which are taken as they are: a slice of each would delay
        a GPU.
        """
        recording, first, _, _, last = cuts.T
        frames = [self.corpus[k] for k in recording.tolist()]
        for k in np.flatnonzero(
            last - first < self.offsets[recording + 1] - self.offsets[recording]
        ):
            frames[k] = frames[k][first[k] : last[k]]
        return frames

    def _shard_frames(self, width: int) -> int:
        values = SHARD_VALUES[self.device.type]
        if self.device.type == "cpu":
            return values // np.clip(width, *SHARD_WIDTHS).item()
        room = (
            WORKER_SHARD_VALUES if self.executor else memory_budget(self.device) // BYTES_PER_VALUE
        )
        return min(values, room) // max(width, SHARD_WIDTHS[0])

    def _starts(self, hits: np.ndarray, queries: Tensor, lengths: np.ndarray) -> np.ndarray:
        """Align each query again with the frames that lead up to its end."""
        rules = replace(self.rules, free_start=True)
        rows = queries.flatten(0, 1)

        def trace(batch: slice) -> np.ndarray:
            query, recording = hits["query"][batch], self._recording(hits[batch])
            stops = hits["end"][batch] - self.offsets[recording]
            firsts = (stops - rules.reach(1) * lengths[query]).clip(0)
            spans = np.column_stack([recording, firsts, stops]).tolist()
            tape = Tape.join(
                [self.corpus[k][first:stop] for k, first, stop in spans], self.origin, CPU
            )
            tops = query * queries.shape[1]
            boxes = np.stack([tops, tops + lengths[query], tape.starts, tape.ends], 1)
            found, _ = trace_boxes(rows, tape.columns(rules.distance), boxes, rules)
            return hits["end"][batch] - (tape.ends - found[:, 2])

        patch_bytes = rules.reach(queries.shape[1]) * queries.shape[2] * queries.element_size()
        batches = batch_slices(len(hits), patch_bytes * PATCH_COPIES, CPU)
        return np.concatenate(list(side_by_side(trace, batches, self.corpus[0].device)))

    def _recording(self, hits: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, hits["end"] - 1, side="right") - 1


def _by_word_and_cost(hits: np.ndarray) -> np.ndarray:
    return hits[np.lexsort((hits["end"], hits["cost"], hits["word"]))]


def _plan_shards(lengths: np.ndarray, size: int, context: int) -> list[np.ndarray]:
    """Pack short recordings together, and cut long ones, into shards that search about `size`
    frames.

    A shard is [cuts, 5]: a recording, and its frames first, start, stop and last. Of `first:last`,
    `start:stop` are searched and the rest is context.
    """
    recording = np.repeat(np.arange(len(lengths)), -(-lengths // size))
    start = rank_in_group(recording) * size
    stop = np.minimum(start + size, lengths[recording])
    first = np.maximum(start - context - NEIGHBOUR_RADIUS, 0)
    last = np.minimum(stop + NEIGHBOUR_RADIUS, lengths[recording])
    cuts = np.column_stack([recording, first, start, stop, last])
    searched = np.r_[0, np.cumsum(stop - start)]
    edges = [0]
    while edges[-1] < len(cuts):
        edges.append(int(np.searchsorted(searched, searched[edges[-1]] + size, side="right")) - 1)
    return np.split(cuts, edges[1:-1])


def _scan_shard(shard: Shard) -> Ends:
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
    queried, positions, cost, bound = (
        torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True)
    )
    segment = shard.tape.segment_at(positions)
    return Ends(queried, segment, positions - shard.tape.starts[segment], cost, bound)


def query_batches(count: int, columns: Tensor) -> list[slice]:
    """Batches of queries whose end costs fit the device's memory."""
    return batch_slices(
        count,
        len(columns) * columns.element_size() * COST_COPIES[columns.device.type],
        columns.device,
    )


def block_minima(costs: Tensor) -> Tensor:
    """[queries, blocks]: the one pass over all the costs.

    Later steps look only inside the cheapest blocks.
    """
    return costs.unflatten(1, (-1, BLOCK)).amin(2)


def drop_lone_hits(costs: Tensor, limits: Tensor) -> Tensor:
    """The neighbour filter: a cost [queries, columns] under its limit counts only if another nearby
    is too.
    """
    hits = costs <= limits.clamp_max(UNREACHABLE)[:, None]
    nearby = max_pool1d(
        pad(hits.float(), (NEIGHBOUR_RADIUS, NEIGHBOUR_RADIUS)), NEIGHBOUR_RADIUS, stride=1
    )
    before, after = nearby[:, : costs.shape[1]], nearby[:, NEIGHBOUR_RADIUS + 1 :]
    return costs.masked_fill(before + after == 0, WALL)


def _local_minima(
    costs: Tensor, limits: Tensor, blocks: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The query and position of the minima in each query's cheapest blocks, and the cost up to
    which none is missed.
    """
    lowest = block_minima(costs)
    limits = limits.clamp_max(UNREACHABLE)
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
    """The cost of aligning each query in full with the window of its own length that ends in each
    column.
    """
    costs = columns.new_full((len(queries), len(columns)), WALL)
    for query, length in enumerate(lengths.tolist()):
        starts = np.arange(len(columns) - length + 1)
        boxes = np.stack(
            [np.zeros_like(starts), np.full_like(starts, length), starts, starts + length], 1
        )
        traced = [part for part, _ in dispatch.trace(queries[query], columns, boxes, rules)]
        costs[query, length - 1 :] = torch.cat([columns.new_zeros(0), *traced])
    return costs
