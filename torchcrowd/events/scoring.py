"""Scoring found events against annotated ones. Both are tables with the columns item, start and
end.

`item` is the recording. A found event is right if it shares half of their union with an annotated
one, claimed once.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

MIN_OVERLAP = 0.5


def score_events(
    found: pd.DataFrame, truth: pd.DataFrame, *, labelled: bool = False
) -> dict[str, float]:
    """`precision`, `recall` and `event_f`; NaN where there is nothing to count.

    If both tables have the column `annotator`, it must agree; with `labelled`, so must `label`.
    """
    keys = ["item", "annotator"] if "annotator" in found and "annotator" in truth else ["item"]
    right = int((match_events(found, truth, [*keys, "label"] if labelled else keys) >= 0).sum())
    return {
        "precision": right / len(found) if len(found) else np.nan,
        "recall": right / len(truth) if len(truth) else np.nan,
        "event_f": 2 * right / (len(found) + len(truth)) if len(found) + len(truth) else np.nan,
    }


def match_events(
    found: pd.DataFrame, truth: pd.DataFrame, keys: Sequence[str] = ("item",)
) -> np.ndarray:
    """[found]: the position in `truth` of each event's match, or -1. `keys` must agree as text;
    best overlaps first.
    """
    found_spans, true_spans = (
        table[["start", "end"]].to_numpy(np.float64) for table in (found, truth)
    )
    found_rows, true_rows = (
        table[list(keys)].astype(str).groupby(list(keys)).indices for table in (found, truth)
    )
    match = np.full(len(found), -1)
    claimed = np.zeros(len(truth), bool)
    for key in found_rows.keys() & true_rows.keys():
        ours, theirs = np.asarray(found_rows[key]), np.asarray(true_rows[key])
        first, second = _overlapping(found_spans[ours], true_spans[theirs])
        for event, annotation in zip(ours[first], theirs[second], strict=True):
            if match[event] < 0 and not claimed[annotation]:
                match[event], claimed[annotation] = annotation, True
    return match


def repeated_marks(marks: pd.DataFrame, keys: list[str]) -> pd.Series:
    """Which marks would be a match for the next one that has their `keys`."""
    following = marks.sort_values("start").groupby(keys, dropna=False)[["start", "end"]].shift(-1)
    following = following.reindex(marks.index)
    shared = np.minimum(marks.end, following.end) - following.start
    return shared >= MIN_OVERLAP * (np.maximum(marks.end, following.end) - marks.start)


def _overlapping(found: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each pair that overlaps enough, best first.

    Such an annotation holds the event's middle.
    """
    order = np.argsort(found.mean(1), kind="stable")
    middles = found.mean(1)[order]
    firsts = np.searchsorted(middles, truth[:, 0] - 1e-9)
    counts = (np.searchsorted(middles, truth[:, 1] + 1e-9) - firsts).clip(0)
    annotation = np.repeat(np.arange(len(truth)), counts)
    event = order[np.arange(counts.sum()) + np.repeat(firsts - (counts.cumsum() - counts), counts)]
    starts, ends = np.stack([found[event], truth[annotation]]).transpose(2, 0, 1)
    overlap = (ends.min(0) - starts.max(0)) / (ends.max(0) - starts.min(0)).clip(1e-12)
    best_first = np.argsort(-overlap, kind="stable")
    enough = best_first[overlap[best_first] >= MIN_OVERLAP]
    return event[enough], annotation[enough]
