"""From the hits of labelled examples to events: each sound once, under the label that fits it best.

A hit's confidence is 1 - cost / chance, where `chance` is its query's median cost anywhere in
sound. Unlike its score, it does not fall when the label makes up much of the corpus, as a syllable
does of a song.
"""

import numpy as np
import pandas as pd

from torchcrowd.dtw.overlaps import keep_disjoint

# Event F changes little from 0.35 to 0.45, on birdsong and on spoken words.
MIN_CONFIDENCE = 0.4
LIKE_LIMITS = 1.1


def confidence(hits: pd.DataFrame) -> pd.Series:
    return (1 - hits.cost / hits.chance).clip(0, 1)


def like_limits(limits: pd.Series) -> list[tuple[list[str], float]]:
    """Groups of queries, each with a cost that none of their `limits` is above.

    One for all would admit far more.
    """
    alike = limits.groupby(np.floor(np.log(limits / limits.min()) / np.log(LIKE_LIMITS)))
    return [(list(group.index), float(group.max())) for _, group in alike]


def best_labels(hits: pd.DataFrame, cost: str = "cost") -> pd.DataFrame:
    """The hits that overlap no better one that is kept, by item and time.

    Sounds in separate bands may coincide.
    """
    if hits.empty:
        return hits
    items = pd.factorize(hits["item"], sort=True)[0]
    bands = _separate_bands(hits)
    rivals = items * (bands.max() + 1) + bands
    order = np.lexsort((hits[cost].to_numpy(), rivals))
    kept = order[
        keep_disjoint(rivals[order], hits.start.to_numpy()[order], hits.end.to_numpy()[order])
    ]
    return hits.iloc[kept].sort_values(["item", "start"], ignore_index=True)


def _separate_bands(hits: pd.DataFrame) -> np.ndarray:
    """A number for each hit, shared by those whose frequency boxes overlap.

    No box means every frequency.
    """
    boxes = (
        hits.reindex(columns=["low_hz", "high_hz"])
        .fillna({"low_hz": 0, "high_hz": np.inf})
        .to_numpy(float)
    )
    distinct, box_of_hit = np.unique(boxes, axis=0, return_inverse=True)
    lows, highs = distinct.T
    above_the_rest = lows[1:] >= np.maximum.accumulate(highs)[:-1]
    return np.r_[0, above_the_rest.cumsum()][box_of_hit.ravel()]
