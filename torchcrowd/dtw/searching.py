"""Search by example: the best non-overlapping matches of each query in many recordings.

The scan carries costs only. Starts are traced afterwards, for the few ends that can become hits.

Costs do not compare between queries: a short word, or one of common sounds, is near to much of any
corpus. With `chance` the query's median cost anywhere in speech, and `distant` that of a hit far
down its list,

    score = ((chance + distant) / 2 - cost) / chance

`distant` alone tells more of a rare word, but for a frequent one it is itself a right hit.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from torchcrowd.data.spans import overlaps
from torchcrowd.devices import CPU, Device, batch_slices, memory_budget, resolve_device
from torchcrowd.dtw.feedback import rocchio
from torchcrowd.dtw.kernels import cpu, dispatch
from torchcrowd.dtw.kernels.reference import Rules, window_costs
from torchcrowd.dtw.options import DEFAULT_PER_GROUP, DEFAULT_TOP_K, SearchOptions
from torchcrowd.dtw.overlaps import keep_disjoint, rank_in_group
from torchcrowd.dtw.packed import (
    BLOCK,
    INFINITE,
    UNREACHABLE,
    PackedFrames,
    as_sequences,
    choose_distance,
    common_width,
    is_finite,
    left_factors,
    on_host,
    origin_for,
)
from torchcrowd.dtw.tracks import frames_and_tracks, in_seconds
from torchcrowd.errors import InputError, listing
from torchcrowd.parallel import (
    Progress,
    counted,
    map_tasks,
    no_progress,
    on_one_thread,
    side_by_side,
)

MAX_QUERY_FRAMES = 6000
NEIGHBOUR_RADIUS = 3
# A hit that costs under this share of its query's last is the query itself.
COPY_SHARE = 0.01
# Each costs a scan. A list that is short after the last lies almost wholly in judged places.
DEEPENING = (1, 4, 16)

# Values in a shard: on a CPU they stay in cache, and on a GPU they fill it.
CPU_SHARD_VALUES, GPU_SHARD_VALUES = 800_000, 160_000_000
# Queries with so few frames in all read the corpus in place, in large shards that threads share.
FEW_FRAMES, IN_PLACE_VALUES = 500, 2**25
# A shard's value takes this many bytes on a GPU, with its factors. Workers share smaller ones.
BYTES_PER_VALUE, WORKER_SHARD_VALUES = 16, 40_000_000
# Frames count as within these widths, since each also brings costs, and each shard an overhead.
MIN_WIDTH, MAX_WIDTH = 40, 128
# Counting a patch this many times allows for its factors, and keeps the batches small.
PATCH_COPIES = 120

# The sample of the corpus in which a query's median cost is taken.
SAMPLE_PIECES, PIECE_FRAMES = 30, 100
# The distant hit's rank grows with the corpus, as a word's tokens do: by about two for each minute.
FRAMES_PER_RANK, DISTANT_RANKS = 1000, (20, 300)
MIN_COST = 1e-6

HIT = np.dtype(
    [*((name, int) for name in ("example", "word", "item", "start", "end")), ("cost", float)]
)
"""A match of one example of a word, in frames of the recording `item`."""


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
    """Find each query in the recordings. Both are lists of [frames, dims] arrays, or of tracks.

    Returns `query, item, start, end, cost`, best first for each query: list positions, seconds for
    tracks or else a half-open frame range, and the mean frame distance. Queries that share a label
    are examples of one word, and their hits are pooled under it. With `groups`, one for each
    recording, `top_k` counts within each group. `score` adds a column that compares between
    queries, and `chance`, the query's median cost. `options` are `SearchOptions`.
    """
    settings = SearchOptions(top_k=top_k, **options)
    searcher = Searcher(queries, recordings, labels, settings, score, device, executor, progress)
    hits = searcher.rank(top_k, settings.threshold, groups)
    return searcher.scored(hits) if score else hits


class Searcher:
    """Ranks the matches of one set of examples in one corpus, as often as needed.

    The arguments are those of `search`. The labels in `without_feedback` get no second pass.
    """

    def __init__(
        self,
        queries: Iterable[Any],
        recordings: Iterable[Any],
        labels: Sequence[Hashable] | None,
        options: SearchOptions,
        score: bool,
        device: Device,
        executor: Executor | None,
        progress: Progress,
        without_feedback: Collection[Hashable] = (),
    ) -> None:
        self.examples = examples = on_host(frames_and_tracks(queries, "query")[0])
        # A shard is checked where it is scanned.
        self.corpus, self.tracks = frames_and_tracks(recordings, "recording", check=False)
        self.sizes = np.array([frames.shape[0] for frames in self.corpus], int)
        self.offsets = self.sizes.cumsum() - self.sizes
        sequences = examples + self.corpus
        width = common_width(sequences)
        unfit = [k for k, frames in enumerate(examples) if not 0 < len(frames) <= MAX_QUERY_FRAMES]
        if unfit:
            raise InputError(
                f"A query must have 1 to {MAX_QUERY_FRAMES} frames. Cut or remove query "
                f"{listing(unfit)}."
            )
        self.words, self.labels = _numbered(labels, len(examples), "labels", "queries")
        self.rules = Rules(choose_distance(options.distance, sequences), options.steps)
        self.origin = origin_for(examples[0], self.rules.distance) if examples else None
        self.fixed_window = options.method == "window"

        # Each cell lies in as many fixed windows as its query has frames.
        power = 2 if self.fixed_window else 1
        cells = sum(len(frames) ** power for frames in examples) * int(self.sizes.sum())
        self.device = resolve_device(device, dispatch.sweep_seconds(cells, width))
        self.executor, self.progress = executor, progress

        self.distant_rank = int(np.clip(self.sizes.sum() // FRAMES_PER_RANK, *DISTANT_RANKS))
        # The deepest ranking so far is kept, so that one scan serves the hits and their scores.
        self._min_depth = self.distant_rank if score else 0
        self._depth, self._deepest = 0, np.zeros(0, HIT)
        self.averaged = np.zeros(0, HIT)
        if options.feedback:
            self._apply_feedback(options.feedback, ~self.labels.isin(without_feedback)[self.words])

    def rank(
        self,
        top_k: int | None,
        threshold: float | pd.Series | None = None,
        groups: Sequence[Hashable] | None = None,
        is_judged: Callable[[pd.DataFrame], np.ndarray] | None = None,
        max_judged: int = 0,
    ) -> pd.DataFrame:
        """The hits, as `search` gives them. `threshold` may be given by label.

        The hits that `is_judged` marks do not count towards `top_k`. A word is expected to have up
        to `max_judged` of them, and a list that they leave short is ranked again, deeper.
        """
        if top_k is None and threshold is not None:
            return self._table(self._candidates(None, threshold, groups))
        # Examples taken from the recordings find themselves, and would otherwise fill the list.
        usual = DEFAULT_TOP_K + np.bincount(self.words) - 1 if groups is None else DEFAULT_PER_GROUP
        quotas = np.full(len(self.labels), top_k or usual)
        for factor in DEEPENING:
            depth = factor * int(quotas.max(initial=1) + max_judged)
            if threshold is None and groups is None:
                hits = self._leading(depth)
            else:
                hits = self._candidates(depth, np.inf if threshold is None else threshold, groups)
            table, quota = self._table(hits), quotas[hits["word"]]
            if (len(hits) <= quota).all():
                return table
            lists = [hits["word"]]
            if groups is not None:
                lists.append(np.array(groups, object)[hits["item"]])
            is_new = pd.Series(True if is_judged is None else ~is_judged(table), table.index)
            by_list = is_new.groupby(lists, dropna=False)
            ranks = by_list.cumsum()
            is_last = by_list.cumcount() == depth - 1
            if (ranks >= quota)[is_last].all():
                break
        return table[ranks <= quota].reset_index(drop=True)

    def _table(self, hits: np.ndarray) -> pd.DataFrame:
        spans = {name: hits[name] for name in ("item", "start", "end")}
        columns = {"query": self.labels[hits["word"]], **spans, "cost": hits["cost"].clip(0)}
        return in_seconds(pd.DataFrame(columns), self.tracks)

    @cached_property
    def scales(self) -> pd.DataFrame:
        """By label: `chance`, the median cost, and `zero`, the cost that scores 0."""
        hits = self._leading(self.distant_rank)
        hits = hits[rank_in_group(hits["word"]) < self.distant_rank]
        distant = np.zeros(len(self.labels))
        np.maximum.at(distant, hits["word"], hits["cost"])
        # With room for few matches, the last may be worse than the median, or none fit the sample.
        chance = np.fmax(self._median_costs() if len(hits) else 0, distant).clip(MIN_COST)
        return pd.DataFrame({"chance": chance, "zero": (chance + distant) / 2}, self.labels)

    def scored(self, hits: pd.DataFrame) -> pd.DataFrame:
        """With `score` and `chance`, which do not depend on how many hits were kept."""
        chance, zero = self.scales.reindex(hits["query"]).to_numpy().T
        return hits.assign(score=(zero - hits.cost) / chance, chance=chance)

    def _apply_feedback(self, count: int, chosen: np.ndarray) -> None:
        """Average the chosen examples with their best hits, which ties them less to one speaker.

        `averaged` keeps those hits, each at its cost under the average of the others.
        """
        each_alone = np.arange(len(chosen))
        thresholds = np.where(chosen, np.inf, -np.inf)
        hits = self._best(each_alone, count + 1, thresholds, self.sizes, self.progress)
        dearest = np.zeros(len(chosen))
        np.maximum.at(dearest, hits["word"], hits["cost"])
        hits = _by_word_and_cost(hits[hits["cost"] > COPY_SHARE * dearest[hits["word"]]])
        self.averaged = hits = hits[rank_in_group(hits["word"]) < count]
        frames = on_host(self._frames(hits["item"], hits["start"], hits["end"]))
        self.examples, hits["cost"] = rocchio(
            self.examples, frames, hits["example"], np.ones(len(hits), bool), self.rules
        )

    def _leading(self, depth: int) -> np.ndarray:
        if depth > self._depth:
            self._depth = max(depth, self._min_depth)
            self._deepest = self._candidates(self._depth, np.inf, None)
        return self._deepest

    def _candidates(
        self, depth: int | None, threshold: float | pd.Series, groups: Sequence[Hashable] | None
    ) -> np.ndarray:
        """At least the best `depth` hits of each word, or of each in each group, in order."""
        thresholds = pd.Series(threshold, self.labels).to_numpy(float)
        # The hits that were averaged may lose their ranks to others.
        depth = depth and depth + np.bincount(self.words[self.averaged["example"]]).max(initial=0)
        if groups is None:
            hits = self._best(self.words, depth, thresholds, self.sizes, self.progress)
        else:
            group_of, names = _numbered(groups, len(self.corpus), "groups", "recordings")
            parts = [np.zeros(0, HIT)]
            for group in range(len(names)):
                sizes = np.where(group_of == group, self.sizes, 0)
                parts.append(self._best(self.words, depth, thresholds, sizes))
                self.progress("Searching", group + 1, len(names))
            hits = np.concatenate(parts)
        if len(self.averaged):
            # A hit that went into an average would match it, whether right or wrong.
            pairs = overlaps(pd.DataFrame(hits), pd.DataFrame(self.averaged), ["example", "item"])
            np.fmax.at(hits["cost"], pairs["first"], self.averaged["cost"][pairs.second])
        return _by_word_and_cost(hits[hits["cost"] <= thresholds[hits["word"]]])

    def _best(
        self,
        words: np.ndarray,
        top_k: int | None,
        thresholds: np.ndarray,
        sizes: np.ndarray,
        progress: Progress = no_progress,
    ) -> np.ndarray:
        """The best hits up to each word's threshold, in the recordings whose `sizes` are not 0.

        Some candidates are lost to overlaps, so a word left short is searched again for more.
        """
        wanted = top_k and top_k + top_k // 2 + 4
        pending = np.flatnonzero(thresholds[words] > -np.inf)
        finished = [np.zeros(0, HIT)]
        while len(pending) and sizes.any():
            queries, lengths = self._factors(pending)
            limits = thresholds[words[pending]]
            try:
                hits, bounds = self._scan(queries, lengths, limits, wanted, sizes, progress)
            except FloatingPointError:
                as_sequences(self.corpus, "recording")  # names the frame
                raise
            word_bounds = np.full(len(thresholds), np.inf)
            np.minimum.at(word_bounds, words[pending], bounds)
            hits["word"] = words[pending][hits["example"]]
            hits = hits[hits["cost"] <= word_bounds[hits["word"]]]
            hits = self._best_disjoint(hits, queries, lengths.numpy(), top_k or np.inf)
            hits["example"] = pending[hits["example"]]

            counts = np.bincount(hits["word"], minlength=len(thresholds))
            short = np.isfinite(word_bounds) & (counts < (top_k or 0))
            finished.append(hits[~short[hits["word"]]])
            pending = np.flatnonzero(short[words])
            wanted = wanted and 4 * wanted
        return np.concatenate(finished)

    def _best_disjoint(
        self, hits: np.ndarray, queries: Tensor, lengths: np.ndarray, top_k: float
    ) -> np.ndarray:
        """The best `top_k` of each word that overlap no better one.

        A candidate is taken to be as short as a hit may be until it ranks among them. Only then is
        its start traced.
        """
        shortest = np.maximum((lengths + 1) // 2, lengths.clip(max=2))
        if self.fixed_window:
            shortest = lengths
        hits["start"] = hits["end"] - shortest[hits["example"]]
        hits = _by_word_and_cost(hits[hits["start"] >= 0])
        traced = np.full(len(hits), self.fixed_window)
        while True:
            offsets = self.offsets[hits["item"]]
            disjoint = keep_disjoint(hits["word"], offsets + hits["start"], offsets + hits["end"])
            kept = np.flatnonzero(disjoint)
            kept = kept[rank_in_group(hits["word"][kept]) < top_k]
            untraced = kept[~traced[kept]]
            if not len(untraced):
                return hits[kept]
            hits["start"][untraced], hits["cost"][untraced] = self._realign(
                hits[untraced], queries, lengths
            ).T
            traced[untraced] = True
            long_enough = hits["end"] - hits["start"] >= shortest[hits["example"]]
            hits, traced = hits[long_enough], traced[long_enough]

    def _scan(
        self,
        queries: Tensor,
        lengths: Tensor,
        thresholds: np.ndarray,
        wanted: int | None,
        sizes: np.ndarray,
        progress: Progress,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ends for about `wanted` matches of each query, and the cost up to which none is lost."""
        _, height, width = queries.shape
        reach = self.rules.reach(height)
        is_local = self.device == CPU and not self.executor
        is_plain = self.rules.distance == "cosine" and not self.fixed_window
        in_place = is_local and is_plain and lengths.sum() <= FEW_FRAMES
        size = IN_PLACE_VALUES // width if in_place else self._shard_frames(width)
        plan = _plan_shards(sizes, max(size, 8 * reach), reach)
        # The valley around a good match spreads over blocks, the more so for a long query.
        blocks = wanted and wanted * (2 + height // (4 * BLOCK))
        limits = torch.from_numpy(thresholds).float() * lengths
        scan = partial(
            _scan_shard,
            queries,
            lengths,
            limits,
            blocks,
            self.rules,
            self.fixed_window,
            self.device,
        )

        def pack(cuts: np.ndarray) -> PackedFrames | cpu.InPlace:
            recording, first, _, _, last = cuts.T
            frames = self._frames(recording, first, last)
            if in_place:
                return cpu.InPlace(on_host(frames))
            shard = PackedFrames.join(frames, self.origin, CPU if self.executor else self.device)
            if not is_finite(shard.frames):
                raise FloatingPointError
            return shard

        if is_local and not in_place:
            results = side_by_side(lambda cuts: scan(pack(cuts)), plan, CPU)
        else:
            results = map_tasks(scan, map(pack, plan), self.executor)
        kept = np.zeros(0, HIT)
        bounds = np.full(len(lengths), np.inf)
        shards = counted(plan, progress, "Searching", len(plan))
        for cuts, (query, segment, frame, cost, shard_bounds) in zip(shards, results, strict=True):
            recording, first, start, stop, _ = cuts[segment].T
            frame += first
            hits = np.zeros(len(frame), HIT)
            hits["example"], hits["cost"] = query, cost
            hits["item"], hits["end"] = recording, frame + 1
            bounds = np.minimum(bounds, shard_bounds)
            kept = np.r_[kept, hits[(start <= frame) & (frame < stop) & (cost <= bounds[query])]]
            # Each shard offers its own best, which would add up to most of a long corpus.
            if blocks and len(kept) > 4 * blocks * len(lengths):
                kept = kept[np.lexsort((kept["cost"], kept["example"]))]
                last = kept[rank_in_group(kept["example"]) == 2 * blocks]
                np.minimum.at(bounds, last["example"], last["cost"])
                kept = kept[kept["cost"] <= bounds[kept["example"]]]
        return kept, bounds

    def _shard_frames(self, width: int) -> int:
        width = max(width, MIN_WIDTH)
        if self.device == CPU:
            return CPU_SHARD_VALUES // min(width, MAX_WIDTH)
        if self.executor:
            return WORKER_SHARD_VALUES // width
        return min(GPU_SHARD_VALUES, memory_budget(self.device) // BYTES_PER_VALUE) // width

    def _realign(self, hits: np.ndarray, queries: Tensor, lengths: np.ndarray) -> np.ndarray:
        """[hits, 2]: the start, and the cost in float32, which a GPU's scan only approximates.

        Each query is aligned again with the frames that lead up to its end.
        """
        rules = replace(self.rules, free_start=True)
        rows, height = queries.flatten(0, 1), queries.shape[1]

        def trace(batch: slice) -> np.ndarray:
            query, recording, stops = (hits[name][batch] for name in ("example", "item", "end"))
            firsts = (stops - rules.reach(1) * lengths[query]).clip(0)
            frames = self._frames(recording, firsts, stops)
            with on_one_thread():
                patches = PackedFrames.join(frames, self.origin, CPU)
                columns = patches.columns(rules.distance)
            tops = query * height
            boxes = np.column_stack([tops, tops + lengths[query], patches.starts, patches.ends])
            totals, paths = cpu.trace(rows, columns, boxes, rules)
            starts = paths[:, :, 1].numpy().view("u4").min(1)  # unsigned, the padding is greatest
            means = totals.numpy() / lengths[query]
            return np.column_stack([firsts + starts - patches.starts, means])

        batches = batch_slices(len(hits), rules.reach(1) * queries[0].nbytes * PATCH_COPIES, CPU)
        return np.concatenate(list(side_by_side(trace, batches, self.corpus[0].device)))

    def _median_costs(self) -> np.ndarray:
        """[words]: over the matches that end in a sample of the speech. NaN if none fits."""
        size = max(PIECE_FRAMES, 4 * max(map(len, self.examples)))
        recording, _, starts, ends, _ = _cut(self.sizes, size, 0).T
        speech = np.ones(self.sizes.sum(), bool)
        if self.tracks:
            speech = np.concatenate([track.speech for track in self.tracks])
        masks = np.split(speech, self.offsets[recording] + ends)[:-1]
        pieces = [k for k, mask in enumerate(masks) if mask.any()] or range(len(masks))
        pieces = pieces[:: max(len(pieces) // SAMPLE_PIECES, 1)]
        frames = self._frames(recording[pieces], starts[pieces], ends[pieces])
        sample = PackedFrames.join(frames, self.origin, CPU)
        columns = sample.columns(self.rules.distance)
        spoken = sample.positions()[np.concatenate([masks[k] for k in pieces])]

        medians = []
        for word in range(len(self.labels)):
            queries, lengths = self._factors(np.flatnonzero(self.words == word))
            totals = dispatch.end_costs(queries, lengths, columns, self.rules)
            means = torch.where(totals < UNREACHABLE, totals / lengths[:, None], torch.nan)
            medians.append(pd.Series(np.fmin.reduce(means.numpy())[spoken]).median())
        return np.array(medians)

    def _factors(self, chosen: np.ndarray) -> tuple[Tensor, Tensor]:
        """The padded left factors of some examples, and their lengths."""
        examples = [self.examples[k] for k in chosen]
        padded = pad_sequence(examples, batch_first=True)
        if self.origin is not None:
            padded -= self.origin
        lengths = torch.tensor(list(map(len, examples)), device=CPU)
        return left_factors(padded, self.rules.distance), lengths

    def _frames(self, recording: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> list[Tensor]:
        """Whole recordings are taken as they are, since a slice of each would delay a GPU."""
        frames = [self.corpus[k] for k in recording.tolist()]
        for k in np.flatnonzero(ends - starts < self.sizes[recording]).tolist():
            frames[k] = frames[k][starts[k] : ends[k]]
        return frames


def _numbered(
    names: Sequence[Hashable] | None, count: int, kind: str, owners: str
) -> tuple[np.ndarray, pd.Index]:
    if names is None:
        names = range(count)
    if len(names) != count:
        raise InputError(f"There are {len(names)} {kind} for {count} {owners}. Give one for each.")
    return pd.factorize(pd.Series(names), use_na_sentinel=False)


def _by_word_and_cost(hits: np.ndarray) -> np.ndarray:
    return hits[np.lexsort((hits["end"], hits["item"], hits["cost"], hits["word"]))]


def _cut(lengths: np.ndarray, size: int, context: int) -> np.ndarray:
    """[cuts, 5]: a recording, and its frames first, start, stop and last.

    Of `first:last`, the up to `size` frames of `start:stop` are searched, and the rest is context.
    """
    recording = np.repeat(np.arange(len(lengths)), -(-lengths // size))
    start = rank_in_group(recording) * size
    stop = np.minimum(start + size, lengths[recording])
    first = np.maximum(start - context - NEIGHBOUR_RADIUS, 0)
    last = np.minimum(stop + NEIGHBOUR_RADIUS, lengths[recording])
    return np.column_stack([recording, first, start, stop, last])


def _plan_shards(lengths: np.ndarray, size: int, context: int) -> list[np.ndarray]:
    """The cuts of the recordings, in shards that each search up to `size` frames."""
    cuts = _cut(lengths, size, context)
    searched = np.r_[0, np.cumsum(cuts[:, 3] - cuts[:, 2])]
    edges = [0]
    while edges[-1] < len(cuts):
        edges.append(searched.searchsorted(searched[edges[-1]] + size, "right") - 1)
    return np.split(cuts, edges[1:-1])


def _scan_shard(
    queries: Tensor,
    lengths: Tensor,
    limits: Tensor,
    blocks: int | None,
    rules: Rules,
    fixed_window: bool,
    device: torch.device,
    shard: PackedFrames | cpu.InPlace,
) -> tuple[np.ndarray, ...]:
    """The local minima of the mean cost over a match's last frame: query, segment, frame and cost.

    Each query keeps those in its cheapest `blocks` blocks whose total is within its limit. The last
    result is each query's mean cost up to which none is left out.
    """
    columns: Any = shard
    if isinstance(shard, PackedFrames):
        columns = shard.to(device).columns(rules.distance)
    queries, lengths = queries.to(device), lengths.to(device)
    limits = limits.clamp_max(UNREACHABLE).to(device)
    results = []
    for batch in dispatch.query_batches(queries, len(columns)):
        if fixed_window:
            costs = window_costs(queries[batch], lengths[batch], columns, rules)
            costs = drop_lone_hits(costs, limits[batch])
        else:
            costs = dispatch.end_costs(queries[batch], lengths[batch], columns, rules)
        query, position, bounds = _local_minima(costs, limits[batch], blocks)
        means = costs[query, position] / lengths[batch][query]
        results.append((query + batch.start, position, means, bounds / lengths[batch]))
    queried, positions, *means_and_bounds = dispatch.join_batches(results)
    segment = shard.starts.searchsorted(positions, "right") - 1
    return queried, segment, positions - shard.starts[segment], *means_and_bounds


def drop_lone_hits(costs: Tensor, limits: Tensor) -> Tensor:
    """The neighbour filter: a cost within its query's limit counts only if one nearby is too."""
    within = pad((costs <= limits[:, None]).byte(), (NEIGHBOUR_RADIUS, NEIGHBOUR_RADIUS))
    nearby = within.unfold(1, 2 * NEIGHBOUR_RADIUS + 1, 1).sum(2)  # counts the cost itself
    return costs.masked_fill(nearby < 2, INFINITE)


@on_one_thread()
def _local_minima(
    costs: Tensor, limits: Tensor, blocks: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each minimum's query and position, and each query's cost up to which none is missed."""
    lowest = dispatch.block_minima(costs)
    bounds = torch.full_like(limits, torch.inf)
    if blocks is not None and blocks < lowest.shape[1]:
        cheapest, chosen = lowest.topk(blocks, largest=False)
        bounds = torch.where(cheapest[:, -1] <= limits, cheapest[:, -1], bounds)
        lowest = torch.full_like(lowest, INFINITE).scatter_(1, chosen, cheapest)
    limits = limits.minimum(bounds)
    query, block = (lowest <= limits[:, None]).nonzero(as_tuple=True)
    positions = block[:, None] * BLOCK + torch.arange(-1, BLOCK + 1, device=costs.device)
    around = costs[query[:, None], positions.clamp(0, costs.shape[1] - 1)]
    ceiling = around[:, :-2].minimum(around[:, 2:]).minimum(limits[query, None])
    which, offset = (around[:, 1:-1] <= ceiling).nonzero(as_tuple=True)
    return query[which], block[which] * BLOCK + offset, bounds
