"""Who hears what: sharing items out among raters, so that the panel stays linked."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

SHARED, OWN = "shared", "own"
SHARED_SHARE = 0.2


def first_round(items: int, annotator: str, count: int, panel: Sequence[str], seed: int) -> tuple[np.ndarray, int]:
    """The positions of `count` items for a rater of a new study, and how many at their start every rater gets.

    The others lie on a ring. The raters of a `panel` take consecutive arcs; a lone name chooses where its arc begins.
    """
    order = np.random.default_rng(seed).permutation(items)
    count = min(count, items)
    shared = math.ceil(SHARED_SHARE * count)
    ring, own = order[shared:], count - shared
    start = panel.index(annotator) * own if panel else zlib.crc32(annotator.encode())
    arc = (start + np.arange(own)) % max(len(ring), 1)
    return np.r_[order[:shared], ring[arc]], shared
