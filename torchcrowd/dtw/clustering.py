"""From pairs to terms. Groups merge only if their exemplars match, so a chain of pairs is not one term."""

from dataclasses import replace

import numpy as np

from torchcrowd.dtw.kernels.dispatch import trace_boxes
from torchcrowd.dtw.matches import Criteria
from torchcrowd.dtw.overlaps import keep_disjoint, merge_similar
from torchcrowd.dtw.tape import Tape

# A member is at most this many matches away from its term's exemplar.
ROUNDS = 5
SHORTEST_SHARE = 0.6


def cluster_pairs(tape: Tape, boxes: np.ndarray, criteria: Criteria) -> tuple[np.ndarray, np.ndarray]:
    """Occurrences [occurrences, 2] and their terms, from pairs listed best first.

    Terms are numbered by falling size. Each has at least two occurrences, of which the first is its exemplar.
    """
    spans = boxes.reshape(-1, 2)
    places, ends = np.unique(merge_similar(spans, criteria.cap), return_inverse=True)
    spans, links = spans[places], ends.reshape(-1, 2)
    exemplar, degree = np.arange(len(spans)), np.bincount(ends, minlength=len(spans))
    rows, columns = tape.rows(criteria.rules.distance), tape.columns(criteria.rules.distance)
    rules = replace(criteria.rules, free_start=True, free_end=True)
    for _ in range(ROUNDS):
        linked = np.unique(np.sort(exemplar[links], 1), axis=0)
        lengths = np.diff(spans[linked], axis=2)[:, :, 0]
        alike = (linked[:, 0] != linked[:, 1]) & (lengths.min(1) >= SHORTEST_SHARE * lengths.max(1))
        shorter_first = np.take_along_axis(linked, lengths.argsort(1), 1)[alike]
        _, means = trace_boxes(rows, columns, spans[shorter_first].reshape(-1, 4), rules)
        strength = np.bincount(exemplar, degree, len(spans))
        exemplar = _absorb(shorter_first[means <= criteria.extend], strength)[exemplar]

    order = np.lexsort((exemplar != np.arange(len(spans)), exemplar))
    order = order[keep_disjoint(exemplar[order], spans[order, 0], spans[order, 1])]
    sizes = np.bincount(exemplar[order], minlength=len(spans))[exemplar[order]]
    order = order[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > 1)]]
    order = order[~_repeats_another(spans[order], _numbered(exemplar[order]), len(tape))]
    return spans[order], _numbered(exemplar[order])


def _numbered(runs: np.ndarray) -> np.ndarray:
    return np.cumsum(np.diff(runs, prepend=-1) != 0) - 1


def _repeats_another(spans: np.ndarray, terms: np.ndarray, length: int) -> np.ndarray:
    """Which occurrences belong to a term that lies wholly within those of one more frequent term."""
    owner = np.empty(length, np.int64)
    for (start, end), term in zip(spans[::-1].tolist(), terms[::-1].tolist(), strict=True):
        owner[start:end] = term
    slack = (spans[:, 1] - spans[:, 0]) // 6
    hosts = np.stack([owner[spans[:, 0] + slack], owner[spans[:, 1] - 1 - slack]], 1)
    first_host = hosts[np.searchsorted(terms, terms), :1]
    exceptions = (hosts != first_host).any(1) | (hosts[:, 0] == terms)
    return np.bincount(terms, exceptions)[terms] == 0


def _absorb(links: np.ndarray, strength: np.ndarray) -> np.ndarray:
    """The strongest groups take in their neighbours first. No group both takes in and is taken in."""
    host_of, has_guests = np.arange(len(strength)), np.zeros(len(strength), bool)
    both_ways = np.concatenate([links, links[:, ::-1]])
    for host, guest in both_ways[np.lexsort((both_ways[:, 0], -strength[both_ways[:, 0]]))].tolist():
        if host_of[host] == host and host_of[guest] == guest and not has_guests[guest]:
            host_of[guest], has_guests[host] = host, True
    return host_of
