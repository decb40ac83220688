"""Who hears what: sharing items out among raters, so that they stay linked."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.panels import find_panels

SHARED_SHARE = 0.2
# What is left of an item's priority for each colleague who is also asked about it.
LEFT_AFTER_ASKING = 0.25


def first_round(
    items: int, annotator: str, count: int, panel: Sequence[str], seed: int
) -> tuple[np.ndarray, int]:
    """The positions of `count` items for a rater of a new study, and how many at their start every
    rater gets.

    The others lie on a ring. The raters of a `panel` take consecutive arcs; a lone name chooses
    where its arc begins.
    """
    order = np.random.default_rng(seed).permutation(items)
    count = min(count, items)
    shared = math.ceil(SHARED_SHARE * count)
    ring = order[shared:]
    own = count - shared
    start = panel.index(annotator) * own if panel else zlib.crc32(annotator.encode())
    arc = (start + np.arange(own)) % max(len(ring), 1)
    return np.r_[order[:shared], ring[arc]], shared


def next_round(
    priority: np.ndarray,
    offered: np.ndarray,
    links: np.ndarray,
    asked: np.ndarray,
    count: int,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the best `count` items on offer, best first, and which are there only to
    link the rater.

    All arrays are [items]. A share of the choice comes from `links`. `asked` counts the colleagues
    who get each item.
    """
    worth = priority * LEFT_AFTER_ASKING**asked
    lots = np.random.default_rng(seed).random(len(worth))
    order = np.lexsort((lots, asked, -worth))
    order = order[offered[order]]
    shared = np.flatnonzero(links[order])[: int(SHARED_SHARE * count + 0.5)]
    others = np.delete(np.arange(len(order)), shared)[: count - len(shared)]
    places = np.sort(np.r_[shared, others])
    return order[places], places >= count


def rated_by(ratings: Ratings, raters: np.ndarray) -> np.ndarray:
    """[items]: whether any of the `raters`, a mask [annotators], has rated it."""
    rated = np.zeros(len(ratings), dtype=bool)
    rated[ratings.item.numpy()[raters[ratings.annotator.numpy()]]] = True
    return rated


def linking_items(ratings: Ratings, is_own: np.ndarray) -> np.ndarray:
    """[items]: those rated in other panels than that of the rater marked in `is_own`; with one
    panel, by anybody.
    """
    panel = find_panels(ratings)
    elsewhere = rated_by(ratings, ~np.isin(panel, panel[is_own]))
    return elsewhere if elsewhere.any() else rated_by(ratings, ~is_own)
