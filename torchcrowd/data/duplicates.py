"""Items that are copies of one another under different ids. A copy in training would give away the one held out.

Each finder gives [items]: the row of each item's first copy, which is its own row if it has none.
"""

import hashlib
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from torchcrowd.data.audio import read_clips
from torchcrowd.data.dataset import Dataset
from torchcrowd.errors import listing

TOLERANCE = 1e-3  # of a feature's interquartile range; batches and file formats round differently
NEIGHBOURS = 4
CHANCE_MATCHES = 0.1  # other rows expected to match a row, if the columns were independent
COMMON_SHARE, COMMON_ANSWER = 0.05, 0.2  # of the items, and of the distinct rows
MOST_WEIGHED_COLUMNS = 500


def same_samples(dataset: Dataset) -> np.ndarray:
    """Clips that sound the same at 16 bits, whatever their files' formats. Only those of one length are decoded."""
    clips, infos, first = dataset.clips or [], dataset.infos or [], np.arange(len(dataset.items))
    lengths = pd.Series([round(clip.seconds(info), 2) for clip, info in zip(clips, infos, strict=True)])
    rows = [row for row in np.flatnonzero(lengths.duplicated(keep=False)) if infos[row].rate]
    alike: dict[bytes, list[int]] = {}
    for position, samples in read_clips([clips[row] for row in rows]):
        if (steps := np.rint(samples * 2**15).astype(np.int32)).any():
            alike.setdefault(hashlib.sha256(steps.tobytes()).digest(), []).append(int(rows[position]))
    for copies in alike.values():
        first[copies] = min(copies)
    return first


def same_rows(features: pd.DataFrame) -> np.ndarray:
    """Rows that are equal, and too detailed to be so by chance, as rows of a few yes-or-no answers are."""
    values, own = features.to_numpy(), np.arange(len(features))
    if not values.size:
        return own
    first = _equal_rows(values)
    originals, position, sizes = np.unique(first, return_inverse=True, return_counts=True)
    if len(originals) == len(values):
        return own
    distinct = values[originals, :: values.shape[1] // MOST_WEIGHED_COLUMNS + 1]
    shares = np.column_stack([_shares(column) for column in distinct.T])
    by_chance = len(distinct) * shares.prod(1) > CHANCE_MATCHES
    # Answers that go together, such as no symptom at all, are commoner than their shares suggest.
    common = (sizes > max(3, COMMON_SHARE * len(values))) & (np.median(shares, 1) > COMMON_ANSWER)
    return np.where((by_chance | common)[position], own, first)


def _shares(column: np.ndarray) -> np.ndarray:
    """[rows]: the share of rows that have each row's value. A gap shows nothing, so it is 1."""
    _, position, uses = np.unique(column, return_inverse=True, return_counts=True)
    return np.where(np.isnan(column), 1, uses[position] / len(column))


def _equal_rows(values: np.ndarray) -> np.ndarray:
    """Equal rows are neighbours along any direction, so one sort replaces comparing every pair."""
    gaps = np.isnan(values)
    filled = np.where(gaps, 0, values)
    low, high = np.percentile(filled[:: len(values) // 1000 + 1], [25, 75], axis=0)
    scaled = (filled - low) / np.where(high > low, high - low, TOLERANCE)
    order = np.argsort(scaled @ np.random.default_rng(0).normal(size=values.shape[1]))
    pairs = np.concatenate([np.c_[order[:-step], order[step:]] for step in range(1, NEIGHBOURS + 1)])
    for columns in (slice(8), slice(None)):  # the first few rule out most pairs
        one, other = (scaled[side, columns] for side in pairs.T)
        pairs = pairs[(np.abs(one - other) <= TOLERANCE).all(1)]
    return _first_linked(len(values), pairs[(gaps[pairs[:, 0]] == gaps[pairs[:, 1]]).all(1)])


def _first_linked(count: int, pairs: np.ndarray) -> np.ndarray:
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count))
    return _first_alike(connected_components(links, directed=False)[1])


def _first_alike(keys: np.ndarray) -> np.ndarray:
    codes = pd.factorize(keys)[0]
    return np.unique(codes, return_index=True)[1][codes]


def groups_with_copies(dataset: Dataset, found: list[np.ndarray], say: Callable[[str], None]) -> np.ndarray | None:
    """The data set's groups, joined wherever a finder has `found` copies in two of them."""
    items, own = dataset.items, np.arange(len(dataset.items))
    groups = items.to_numpy(object) if dataset.groups is None else dataset.groups
    pairs = np.concatenate([np.c_[first, own] for first in found])
    apart = np.unique(pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]], axis=0)
    if not len(apart):
        return dataset.groups
    joined = groups[_first_linked(len(own), np.r_[apart, np.c_[_first_alike(groups), own]])]
    examples = listing((f"{items[copy]} = {items[first]}" for first, copy in apart), 5)
    say(
        f"{len(set(apart[:, 1])):,} items are copies of others ({examples}). Copies are held out together, "
        f"which makes {len(set(joined)):,} groups."
    )
    return joined
