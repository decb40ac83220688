"""From matches to terms: the places that they join are clustered by average linkage, and the terms
then sought.

A term's template is the mean of its occurrences' factors, warped onto one of them. Distances are
products of factors, so one alignment of two templates gives the mean distance between all the
occurrences of the two terms.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.methods import cheapest_blocks, cheapest_ends
from torchcrowd.dtw.overlaps import keep_disjoint, merge_similar, rank_in_group
from torchcrowd.dtw.packed import BLOCK
from torchcrowd.dtw.scan import Repeats
from torchcrowd.dtw.searching import block_minima, query_batches
from torchcrowd.parallel import side_by_side

# Mean distances, as shares of T2, under which two terms merge, and a place that no pair found joins
# a term.
MERGE_SHARE, JOIN_SHARE = 0.78, 0.67
# Those shares are for the shortest match, and rise with this power of its length.
LENGTH_POWER = 0.15
SHORTEST_SHARE = 0.6
MAX_ROUNDS = 50
# The frames of the templates that are sought: a share of the tape's, so that this costs less than
# the scan.
SOUGHT_SHARE, SOUGHT_FRAMES = 1 / 4, (2**12, 2**15)
HITS_PER_TERM, HITS_PER_BLOCK = 256, 8


def find_terms(repeats: Repeats) -> tuple[np.ndarray, np.ndarray]:
    """Occurrences [occurrences, 2] on the tape, and their terms.

    Terms are numbered by falling size. Each has at least two occurrences, the most typical first.
    """
    sides = repeats.matches.boxes.reshape(-1, 2)
    if not len(sides):
        return sides, np.zeros(0, np.int64)
    firsts, places = np.unique(merge_similar(sides, repeats.criteria.cap), return_inverse=True)
    links = places.reshape(-1, 2)
    clusters = _Clusters(repeats, sides[firsts])
    clusters.merge(links)
    clusters.merge(np.concatenate([links, clusters.seek()]))

    spans, terms = clusters.spans, clusters.terms
    order = np.lexsort((clusters.distances(), terms))
    order = order[keep_disjoint(terms[order], spans[order, 0], spans[order, 1])]
    sizes = np.bincount(terms[order])[terms[order]]
    order = order[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > 1)]]
    order = order[~_repeats_another(spans[order], _numbered(terms[order]), len(repeats.tape))]
    return spans[order], _numbered(terms[order])


class _Clusters:
    """Place k is `spans[k]` on the tape, and belongs to `terms[k]`. At first, each is a term of its
    own.

    Term k's template is `templates[k]` of `rows` and of `columns`, and the mean of `weights[k]`
    occurrences.
    """

    def __init__(self, repeats: Repeats, spans: np.ndarray) -> None:
        self.repeats, self.spans = repeats, spans
        self.terms, self.weights = np.arange(len(spans)), np.ones(len(spans))
        # Slope-limited steps pair each frame of a template with exactly one other.
        self.rules = replace(repeats.criteria.rules, steps="slope")
        self.lengths = spans[:, 1] - spans[:, 0]
        self.templates = np.cumsum(self.lengths)[:, None] + self.lengths[:, None] * [-1, 0]
        owners = np.repeat(self.terms, self.lengths)
        frames = spans[owners, 0] + rank_in_group(owners)
        self.tape_columns = repeats.tape.columns(self.rules.distance)
        self.rows, self.columns = (
            repeats.tape.rows(self.rules.distance)[frames],
            self.tape_columns[frames],
        )

    def merge(self, links: np.ndarray) -> None:
        """Merge the terms of linked places [links, 2], the nearest first, while they match from end
        to end.
        """
        unsettled = np.ones(len(self.weights), bool)
        for _ in range(MAX_ROUNDS):
            pairs = np.unique(np.sort(self.terms[links], 1), axis=0)
            lengths = self.lengths[pairs]
            alike = lengths.min(1) >= SHORTEST_SHARE * lengths.max(1)
            pairs = pairs[alike & (pairs[:, 0] != pairs[:, 1]) & unsettled[pairs].any(1)]
            heavier_first = np.take_along_axis(
                pairs, np.argsort(-self.weights[pairs], 1, kind="stable"), 1
            )
            boxes = self.templates[heavier_first].reshape(-1, 4)
            _, means = dispatch.trace_boxes(self.rows, self.columns, boxes, self.rules)
            limits = self._limit(MERGE_SHARE, self.lengths[pairs].min(1))
            close = np.flatnonzero(means <= limits)
            if not len(close):
                return
            self._absorb(_one_each(heavier_first[close[np.argsort(means[close], kind="stable")]]))
            unsettled[:] = False
            unsettled[pairs[close]] = True

    def seek(self) -> np.ndarray:
        """Search the tape for the most frequent terms. Close hits become occurrences.

        Returns links [links, 2] from a term to the places of other terms that it hit: the same
        word, perhaps, by another speaker.
        """
        terms, spans, means = self._hits()
        known = len(self.spans)
        every = np.concatenate([self.spans, spans])
        edges = np.bincount(every.ravel(), np.tile([1, -1], len(every)))
        places = merge_similar(every, int(edges.cumsum().max()))[known:]
        close = means <= self._limit(JOIN_SHARE, self.lengths[terms])
        new = close & (places == known + np.arange(len(places)))
        # A stretch goes to the term that it matches best, and not to those that it half matches.
        new[new] = keep_disjoint(np.zeros(new.sum(), np.int64), *_cores(spans[new]).T)
        self.spans, self.terms = (
            np.concatenate([self.spans, spans[new]]),
            np.r_[self.terms, terms[new]],
        )
        return np.column_stack([terms, places])[places < known]

    def distances(self) -> np.ndarray:
        """From each place to its term's template."""
        boxes = np.column_stack([self.templates[self.terms], self.spans])
        return dispatch.trace_boxes(self.rows, self.tape_columns, boxes, self.rules)[1]

    def _limit(self, share: float, lengths: np.ndarray) -> np.ndarray:
        """The largest mean distance over so many frames.

        Short stretches are often close by chance.
        """
        criteria = self.repeats.criteria
        return criteria.extend * np.minimum(
            share * (lengths / criteria.shortest) ** LENGTH_POWER, 1
        )

    def _absorb(self, pairs: np.ndarray) -> None:
        """The first term of each pair takes in the second, and their templates are averaged."""
        hosts, guests = pairs.T
        traced = dispatch.trace(
            self.rows, self.columns, self.templates[pairs].reshape(-1, 4), self.rules
        )
        into, taken = torch.cat([paths[paths[:, :, 0] >= 0] for _, paths in traced]).long().T
        self.weights[hosts] += self.weights[guests]
        shares = np.repeat(self.weights[guests] / self.weights[hosts], self.lengths[hosts])
        for factors in (self.rows, self.columns):
            factors[into] = factors[into].lerp(
                factors[taken], torch.from_numpy(shares).float()[:, None]
            )
        renamed = np.arange(len(self.weights))
        renamed[guests], self.weights[guests] = hosts, 0
        self.terms = renamed[self.terms]

    def _hits(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The term, span and mean distance of each hit that is near enough to merge, best first."""
        tape, device = self.repeats.tape, self.repeats.device
        # Of two terms that are equally frequent so far, the shorter is likelier to recur.
        sought = np.lexsort((self.lengths, -self.weights))[: np.count_nonzero(self.weights > 1)]
        sought = sought[
            np.cumsum(self.lengths[sought]) <= np.clip(SOUGHT_SHARE * len(tape), *SOUGHT_FRAMES)
        ]
        if not len(sought):
            return sought, self.spans[:0], np.zeros(0)
        padded = self.templates[sought, :1] + np.arange(self.lengths[sought].max())
        queries = self.rows[padded.clip(max=len(self.rows) - 1)].to(device)
        lengths, columns = (
            torch.as_tensor(self.lengths[sought], device=device),
            self.tape_columns.to(device),
        )

        def best_ends(batch: slice) -> tuple[Tensor, Tensor]:
            costs = dispatch.end_costs(queries[batch], lengths[batch], columns, self.rules)
            return cheapest_ends(costs, cheapest_blocks(block_minima(costs), HITS_PER_TERM))

        found = side_by_side(best_ends, query_batches(len(sought), columns), device)
        ends, costs = (torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True))
        means = costs / self.lengths[sought, None]
        close = means <= self._limit(MERGE_SHARE, self.lengths[sought, None])
        terms, ends, means = sought[np.nonzero(close)[0]], ends[close], means[close]
        order = np.lexsort((means, ends // BLOCK))
        order = order[rank_in_group(ends[order] // BLOCK) < HITS_PER_BLOCK]
        order = order[np.argsort(means[order], kind="stable")]
        terms, ends, means = terms[order], ends[order], means[order]

        earliest = np.maximum(
            ends - 2 * self.lengths[terms], tape.starts[tape.segment_at(ends - 1)]
        )
        boxes = np.column_stack([self.templates[terms], earliest, ends])
        traced, _ = dispatch.trace_boxes(
            self.rows, self.tape_columns, boxes, replace(self.rules, free_start=True)
        )
        spans = traced[:, 2:]
        whole = spans[:, 1] - spans[:, 0] >= SHORTEST_SHARE * self.lengths[terms]
        return terms[whole], spans[whole], means[whole]


def _one_each(pairs: np.ndarray) -> np.ndarray:
    """The pairs, offered best first, that share no term with one that was taken before."""
    taken: set[int] = set()
    kept = []
    for pair in pairs.tolist():
        if taken.isdisjoint(pair):
            taken.update(pair)
            kept.append(pair)
    return np.array(kept)


def _cores(spans: np.ndarray) -> np.ndarray:
    """The spans less their edges, which are uncertain."""
    return spans + np.diff(spans) // 6 * [1, -1]


def _numbered(runs: np.ndarray) -> np.ndarray:
    return np.cumsum(np.diff(runs, prepend=-1) != 0) - 1


def _repeats_another(spans: np.ndarray, terms: np.ndarray, length: int) -> np.ndarray:
    """Which occurrences belong to a term that lies wholly within those of one more frequent term."""
    owner = np.empty(length, np.int64)
    for (start, end), term in zip(spans[::-1].tolist(), terms[::-1].tolist(), strict=True):
        owner[start:end] = term
    hosts = owner[_cores(spans) - [0, 1]]
    first_host = hosts[np.searchsorted(terms, terms), :1]
    exceptions = (hosts != first_host).any(1) | (hosts[:, 0] == terms)
    return np.bincount(terms, exceptions)[terms] == 0
