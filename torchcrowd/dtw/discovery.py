"""Term discovery: the spans that recur in a set of recordings, as pairs and as terms.

The occurrences that pairs join are clustered by average linkage, and the terms are then sought. A
term's template is the mean of its occurrences' factors, warped onto one of them. Distances are
products of factors, so one alignment of two templates gives the mean distance between all the
occurrences of the two terms.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcrowd.devices import Device
from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.options import DiscoveryOptions
from torchcrowd.dtw.overlaps import keep_capped, keep_disjoint, merge_similar, rank_in_group
from torchcrowd.dtw.packed import (
    PackedFrames,
    choose_distance,
    common_width,
    link,
    origin_for,
    ranges,
)
from torchcrowd.dtw.scan import Repeats, check_frame_pairs, find_repeats, frame_limits
from torchcrowd.dtw.tracers import OUTWARDS, cheapest_ends
from torchcrowd.dtw.tracks import frames_and_tracks, in_seconds, speech_once, speech_segments
from torchcrowd.errors import InputError
from torchcrowd.parallel import Progress, Runtime, no_progress
from torchcrowd.pca import principal_axes

# A passage is up to this much of one recording's speech, and is taken to have one speaker.
PASSAGE_SECONDS = 4.0
PROBE_FRAMES, MIN_PASSAGES = 512, 40
# The count need not be right: the room is kept for passages that sound unlike one another.
VOICES = 4

# Mean distances, as shares of T2, under which two terms merge, and a hit joins a term.
MERGE_SHARE, JOIN_SHARE = 0.82, 0.68
MAX_ROUNDS = 50
# The templates that are sought may have this share of the corpus's frames, to cost under a scan.
SOUGHT_SHARE, SOUGHT_FRAMES = 1 / 4, (2**12, 2**15)
HITS_PER_TERM = 256


class PairView(NamedTuple):
    """The distances around a pair, and its path [cells, 2] through them.

    `shown` has the item, start and end of the distances' rows, and then of their columns.
    """

    distances: np.ndarray
    path: np.ndarray
    shown: pd.DataFrame


@dataclass(frozen=True)
class Discovery:
    """Items are list positions, and times are seconds for tracks, or else half-open frame ranges.

    `pairs` has `item_a, start_a, end_a, item_b, start_b, end_b, cost`, best first. `terms` has
    `item, start, end, label`: terms are numbered from the most frequent, and each begins with its
    most typical occurrence. `thresholds` are T1 and T2 as distances, and `view(pair, margin)` gives
    the `PairView` within `margin` frames of a pair. Both are None if no sound was long enough.
    """

    pairs: pd.DataFrame
    terms: pd.DataFrame
    thresholds: tuple[float, float] | None = None
    view: Any = field(default=None, repr=False)


def discover(
    recordings: Iterable[Any],
    *,
    groups: Sequence[Any] | None = None,
    speech: Sequence[Any] | None = None,
    frames_per_second: float = 100.0,
    seed: int = 0,
    device: Device = "auto",
    executor: Executor | None = None,
    progress: Progress = no_progress,
    checkpoint: Path | str | None = None,
    **options: Any,
) -> Discovery:
    """Find what recurs within and across `recordings`: [frames, dims] arrays, or tracks.

    `options` are `DiscoveryOptions`. `speech` has a boolean mask for each recording: other frames
    are left out. Tracks bring their own masks and frame rate. Given a `checkpoint` folder, an
    interrupted call resumes where it stopped.

    `groups` names each recording's speaker. Where it is missing or blank, speakers are guessed from
    the frames.
    """
    settings = DiscoveryOptions(**options)
    corpus, tracks = frames_and_tracks(recordings, "recording")
    common_width(corpus)  # refuses frames of different widths
    numbers = number_groups(groups, len(corpus))
    if tracks:
        rate, *other_rates = {track.per_second for track in tracks}
        if rate is None or other_rates:
            raise InputError(
                "Discovery needs frames at one even rate. Prepare the tracks together, with "
                'task="discover".'
            )
        frames_per_second = rate
        speech = speech_once(tracks) if speech is None else speech
    shortest, _ = frame_limits(settings, frames_per_second)
    segments = speech_segments(corpus, speech, shortest)
    items, starts, ends = segments.T
    check_frame_pairs(int((ends - starts).sum()))

    def locate(recording: np.ndarray, spans: np.ndarray) -> pd.DataFrame:
        table = pd.DataFrame(np.c_[recording, spans], columns=["item", "start", "end"])
        return in_seconds(table, tracks)

    if not len(segments):
        empty = locate(items, segments[:, 1:])
        return Discovery(pair_table(empty, empty, items), empty.assign(label=items))

    parts = [corpus[item][start:end] for item, start, end in segments.tolist()]
    origin = origin_for(parts[0], choose_distance(settings.distance, parts))
    packed = PackedFrames.join(parts, origin)
    speakers = frame_speakers(packed, items, numbers, frames_per_second, seed)
    packed = replace(packed, speakers=speakers)
    runtime = Runtime(device=device, executor=executor, progress=progress)
    repeats = find_repeats(packed, settings, frames_per_second, seed, runtime, checkpoint)
    boxes, criteria = repeats.matches["box"], repeats.criteria

    def unpack(spans: np.ndarray) -> pd.DataFrame:
        segment = packed.segment_at(spans[:, 0])
        return locate(items[segment], spans + (starts - packed.starts)[segment, None])

    def view(pair: int, margin: int) -> PairView:
        sides = boxes[pair].reshape(2, 2)
        segment = packed.segment_at(sides[:, :1])
        shown = np.clip(sides + margin * OUTWARDS[:2], packed.starts[segment], packed.ends[segment])
        down, across = map(slice, *shown.T)
        distances = link(repeats.rows[down] @ repeats.columns[across].T, criteria.rules.distance)
        path = repeats.path_cells(boxes[[pair]]).numpy().T[::-1] - shown[:, 0]
        return PairView(distances.numpy(), path, unpack(shown))

    pairs = pair_table(unpack(boxes[:, :2]), unpack(boxes[:, 2:]), repeats.matches["cost"])
    occurrences, labels = _find_terms(repeats)
    terms = unpack(occurrences).assign(label=labels)
    return Discovery(pairs, terms, (criteria.seed, criteria.extend), view)


def pair_table(first: pd.DataFrame, second: pd.DataFrame, costs: np.ndarray) -> pd.DataFrame:
    return first.add_suffix("_a").join(second.add_suffix("_b")).assign(cost=costs.astype(float))


def number_groups(groups: Sequence[Any] | None, recordings: int) -> np.ndarray:
    """A number from 0 for each recording's group, and -1 where it is blank or not given."""
    if groups is None:
        return np.full(recordings, -1)
    if isinstance(groups, str) or len(groups) != recordings:
        raise InputError(f"groups must name the speaker of each of the {recordings:,} recordings.")
    named = pd.Series(list(groups), dtype=object)
    return pd.factorize(named.mask(named == ""))[0]


def frame_speakers(
    packed: PackedFrames, items: np.ndarray, groups: np.ndarray, rate: float, seed: int
) -> np.ndarray:
    """A speaker's number for each frame.

    `items` is each segment's recording, and `groups` each recording's number, or -1. The voices of
    those without one are guessed, and count as further speakers.
    """
    recording = items[packed.segment_at(np.arange(len(packed)))]
    speakers = np.where(groups < 0, groups.max() + 1, groups)[recording]
    spoken = packed.positions()
    unknown = spoken[groups[recording[spoken]] < 0]
    turn = rank_in_group(recording[unknown]) // (PASSAGE_SECONDS * rate)
    passages, distinct = pd.factorize(recording[unknown] * len(packed) + turn)
    if len(distinct) >= MIN_PASSAGES:
        speakers[unknown] += _guess_voices(packed.frames.cpu(), unknown, passages, seed)[passages]
    return speakers


def _guess_voices(
    frames: Tensor, positions: np.ndarray, passages: np.ndarray, seed: int
) -> np.ndarray:
    """A voice for each passage, by spectral clustering.

    A passage is described by how near it comes to each of some random frames. Whatever the words,
    it comes nearest to its own speaker's, even after its mean has been removed.
    """
    from scipy.cluster.vq import kmeans, vq  # 0.1 s, which a corpus with speakers need not spend

    probes = normalize(frames[np.random.default_rng(seed).choice(positions, PROBE_FRAMES)])
    parts = np.split(positions, np.flatnonzero(np.diff(passages)) + 1)
    nearness = np.stack([(normalize(frames[part]) @ probes.T).amax(0).numpy() for part in parts])
    table = torch.from_numpy(nearness - nearness.mean(0))
    table -= table.mean(1, keepdim=True)
    _, axes = principal_axes(table)
    directions = normalize(table @ axes[:, : VOICES - 1]).numpy()
    centres, _ = kmeans(directions, VOICES, seed=seed)
    return vq(directions, centres)[0]


def _find_terms(repeats: Repeats) -> tuple[np.ndarray, np.ndarray]:
    """Occurrences [occurrences, 2] in the packed frames, and their terms.

    Terms are numbered by falling size. Each has at least two occurrences, the most typical first.
    """
    sides = repeats.matches["box"].reshape(-1, 2)
    if not len(sides):
        return sides, np.zeros(0, np.int64)
    firsts, occurrences = np.unique(merge_similar(sides), return_inverse=True)
    links = occurrences.reshape(-1, 2)
    clusters = _Clusters(repeats, sides[firsts])
    clusters.merge(links)
    clusters.merge(np.r_[links, clusters.seek()])

    spans, terms = clusters.spans, clusters.terms
    boxes = np.c_[clusters.templates[terms], spans]
    _, to_template = dispatch.trace_boxes(clusters.rows, repeats.columns, boxes, clusters.rules)
    order = np.lexsort((to_template, terms))
    order = order[keep_disjoint(terms[order], spans[order, 0], spans[order, 1])]
    sizes = np.bincount(terms[order])[terms[order]]
    order = order[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > 1)]]
    return spans[order], pd.factorize(terms[order])[0]


class _Clusters:
    """Occurrence k is `spans[k]`, and belongs to `terms[k]`. At first, each is a term of its own.

    Term k's template is `templates[k]` of `rows` and of `columns`, and the mean of `weights[k]`
    occurrences.
    """

    def __init__(self, repeats: Repeats, spans: np.ndarray) -> None:
        self.repeats, self.spans, self.extend = repeats, spans, repeats.criteria.extend
        self.terms, self.weights = np.arange(len(spans)), np.ones(len(spans))
        # Slope-limited steps pair each frame of a template with exactly one other.
        self.rules = replace(repeats.criteria.rules, steps="slope")
        self.lengths = np.diff(spans).ravel()
        ends = self.lengths.cumsum()
        self.templates = np.c_[ends - self.lengths, ends]
        frames = ranges(*spans.T)
        self.rows, self.columns = repeats.rows[frames], repeats.columns[frames]

    def merge(self, links: np.ndarray) -> None:
        """Merge the terms of linked occurrences [links, 2], nearest first, while they match."""
        for _ in range(MAX_ROUNDS):
            pairs = np.unique(np.sort(self.terms[links], 1), axis=0)
            pairs = pairs[pairs[:, 0] != pairs[:, 1]]
            boxes = self.templates[pairs].reshape(-1, 4)
            _, means = dispatch.trace_boxes(self.rows, self.columns, boxes, self.rules)
            close = np.flatnonzero(means <= MERGE_SHARE * self.extend)
            if not len(close):
                return
            pairs = pairs[close[np.argsort(means[close], kind="stable")]]
            # As a span of one frame, each term is kept in only its nearest pair.
            self._absorb(pairs[keep_capped(pairs.repeat(2, 1) + np.tile([0, 1], 2), 1)])

    def seek(self) -> np.ndarray:
        """Search the corpus for the most frequent terms. Close hits become occurrences.

        Returns links [links, 2] from a term to the occurrences of other terms that it hit: the same
        word, perhaps, by another speaker.
        """
        terms, spans, means = self._hits()
        known = len(self.spans)
        every = np.r_[self.spans, spans]
        occurrences = merge_similar(every)[known:]
        new = (means <= JOIN_SHARE * self.extend) & (occurrences == np.arange(known, len(every)))
        # A span goes to the term that it matches best, and not to those that it half matches.
        cores = spans + np.diff(spans) // 6 * [1, -1]  # the edges are uncertain
        new[new] = keep_disjoint(np.zeros(new.sum(), np.int64), *cores[new].T)
        self.spans = np.r_[self.spans, spans[new]]
        self.terms = np.r_[self.terms, terms[new]]
        return np.column_stack([terms, occurrences])[occurrences < known]

    def _absorb(self, pairs: np.ndarray) -> None:
        """The first term of each pair takes in the second, and their templates are averaged."""
        hosts, guests = pairs.T
        boxes = self.templates[pairs].reshape(-1, 4)
        into, taken = dispatch.path_cells(self.rows, self.columns, boxes, self.rules)
        self.weights[hosts] += self.weights[guests]
        shares = np.repeat(self.weights[guests] / self.weights[hosts], self.lengths[hosts])
        guest_weights = torch.from_numpy(shares).float()[:, None]
        for factors in (self.rows, self.columns):
            factors[into] = factors[into].lerp(factors[taken], guest_weights)
        renamed = np.arange(len(self.weights))
        renamed[guests], self.weights[guests] = hosts, 0
        self.terms = renamed[self.terms]

    def _hits(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The term, span and mean distance of each hit that is near enough to merge, best first.

        `Searcher` takes frames, not means of penalised factors, and 4 to 30 times as long here.
        """
        packed, device = self.repeats.packed, self.repeats.device
        # Of two terms that are equally frequent so far, the shorter is likelier to recur.
        sought = np.lexsort((self.lengths, -self.weights))[: np.count_nonzero(self.weights > 1)]
        max_frames = np.clip(SOUGHT_SHARE * len(packed), *SOUGHT_FRAMES)
        sought = sought[self.lengths[sought].cumsum() <= max_frames]
        if not len(sought):
            return sought, self.spans[:0], np.zeros(0)
        columns = self.repeats.columns.to(device)
        anywhere = np.ones((len(sought), 1, 1), bool)
        ends, means = cheapest_ends(
            self.rows,
            self.templates[sought],
            columns,
            0 * sought,
            anywhere,
            self.rules,
            HITS_PER_TERM,
        )
        close = np.count_nonzero(means <= MERGE_SHARE * self.extend)
        best = np.unravel_index(means.argsort(None, "stable")[:close], means.shape)
        terms, ends, means = sought[best[0]], ends[best], means[best]

        earliest = (ends - 2 * self.lengths[terms]).clip(packed.starts[packed.segment_at(ends - 1)])
        boxes = np.column_stack([self.templates[terms], earliest, ends])
        rules = replace(self.rules, free_start=True)
        spans = dispatch.trace_boxes(self.rows, self.repeats.columns, boxes, rules)[0][:, 2:]
        return terms, spans, means
