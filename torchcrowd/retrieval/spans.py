"""Hits and relevance judgements as spans of files, since ids change from one run to the next."""

from collections.abc import Sequence
from os.path import realpath

import numpy as np
import pandas as pd

from torchcrowd.data.spans import BOX_COLUMNS, as_manifest, overlaps

YES, NO, UNSURE = "yes", "no", "?"


def file_overlaps(
    first: pd.DataFrame, second: pd.DataFrame, on: Sequence[str] = ()
) -> pd.DataFrame:
    """`overlaps` within a channel of a file, however its path is spelt."""
    real = {path: realpath(path) for path in {*first.path, *second.path}}
    first, second = (spans.assign(path=spans.path.map(real)) for spans in (first, second))
    return overlaps(first, second, ["path", "channel", *on])


def same_spans(first: pd.DataFrame, second: pd.DataFrame, on: Sequence[str] = ()) -> pd.DataFrame:
    """The `file_overlaps` that share half of the shorter span, by falling `share` of the longer."""
    return sharing_half(file_overlaps(first, second, on), "shorter")


def sharing_half(pairs: pd.DataFrame, of: str) -> pd.DataFrame:
    """The `overlaps` that share half `of` the shorter or the longer span, by falling `share`."""
    pairs = pairs.assign(share=pairs.shared / pairs.longer)[pairs.shared >= pairs[of] / 2]
    return pairs.sort_values("share", ascending=False, kind="stable", ignore_index=True)


def is_among(spans: pd.DataFrame, others: pd.DataFrame, on: Sequence[str] = ()) -> np.ndarray:
    """Which spans are one of the others, perhaps slightly shifted."""
    return np.isin(np.arange(len(spans)), same_spans(spans, others, on)["first"])


def labelled_manifest(spans: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Hits or terms as a manifest with these further columns: each span has an id of its own."""
    number = spans.groupby("label").cumcount() + 1
    spans = spans.assign(recording=spans["item"], item=spans.label + "#" + number.astype(str))
    usual = ["item", "path", "start", "end", "label", "channel", *BOX_COLUMNS, "recording", "group"]
    return as_manifest(spans.filter([*usual, *columns]))
