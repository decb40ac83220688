"""The span table, and the one join that finds which spans overlap.

A span table is a DataFrame with a row for each span of a recording. `item` names the recording and
`path` its file. `start` and `end` are seconds, and NaN stands for the file's own ends. `channel`
counts from 0, and is NA for the mix. `low_hz` and `high_hz` are a frequency box, NaN for no limit.
Other columns, such as `label`, go along. Only users' files count channels from 1.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip

BOX_COLUMNS = ["low_hz", "high_hz"]
SPAN_COLUMNS = ["item", "path", "start", "end", "channel", *BOX_COLUMNS]


def span_table(clips: Iterable[Clip]) -> pd.DataFrame:
    rows = [
        (clip.item, str(clip.path), clip.start, clip.end, clip.channel, clip.low, clip.high)
        for clip in clips
    ]
    types = dict.fromkeys(SPAN_COLUMNS, "float64")
    types.update(item="str", path="str", channel="Int64")
    return pd.DataFrame(rows, columns=SPAN_COLUMNS).astype(types)


def span_clips(spans: pd.DataFrame) -> list[Clip]:
    values = spans.reindex(columns=SPAN_COLUMNS).astype({"channel": "Int64"}).astype(object)
    rows = values.where(values.notna(), None).itertuples(index=False)
    as_path = cache(Path)  # a file's clips share one, which parses and hashes it once
    return [Clip(item, as_path(path), *rest) for item, path, *rest in rows]


def as_manifest(spans: pd.DataFrame) -> pd.DataFrame:
    """For a user's file: channels count from 1, and a channel or box that no row has is dropped."""
    if "channel" in spans:
        spans = spans.assign(channel=spans.channel.astype("Int64") + 1)
    optional = spans.filter(["channel", *BOX_COLUMNS])
    return spans.drop(columns=optional.columns[optional.isna().all()])


def overlaps(
    first: pd.DataFrame, second: pd.DataFrame, on: Sequence[str] = ("item",)
) -> pd.DataFrame:
    """A row for each pair of spans that overlap and agree `on` these columns, in order of position.

    `first` and `second` are their positions. `shared`, `shorter`, `longer` and `union` are seconds,
    from which each caller makes its own rule for a match. On `channel`, the mix agrees with all.
    """
    keys = [column for column in on if column != "channel"]
    both = pd.concat([first[keys], second[keys]]).astype("str")
    group = both.groupby(keys, dropna=False).ngroup().to_numpy()
    left = _bounds(first, group[: len(first)])
    right = _bounds(second, group[len(first) :])

    # Of two spans that overlap, one starts within the other.
    outer_left, inner_right = _starting_within(left, right, "left")
    outer_right, inner_left = _starting_within(right, left, "right")
    rows = np.r_[outer_left, inner_left]
    others = np.r_[inner_right, outer_right]

    starts, ends = np.stack([left[:, rows].imag, right[:, others].imag], axis=1)
    pairs = pd.DataFrame({"first": rows, "second": others})
    pairs["shared"] = ends.min(0) - starts.max(0)
    pairs["shorter"], pairs["longer"] = np.sort(ends - starts, axis=0)
    pairs["union"] = ends.max(0) - starts.min(0)
    if "channel" in on:
        apart = _channels(first)[rows] - _channels(second)[others]
        pairs = pairs[np.nan_to_num(apart) == 0]
    return pairs.sort_values(["first", "second"], ignore_index=True)


def latest(spans: pd.DataFrame, on: Sequence[str], half_of: str = "shorter") -> pd.DataFrame:
    """The rows that no later row replaces, under their index, which must be unique.

    It does if they agree `on` these columns, and share half of the `shorter` or the `longer` span.
    """
    pairs = overlaps(spans, spans, on)
    is_replaced = (pairs["first"] < pairs.second) & (pairs.shared >= pairs[half_of] / 2)
    return spans.drop(index=spans.index[pairs["first"][is_replaced]])


def _bounds(spans: pd.DataFrame, group: np.ndarray) -> np.ndarray:
    """[2, spans]: starts and ends as `group + time * 1j`, which sort by group and then by time."""
    times = spans[["start", "end"]].astype(float).fillna({"start": 0, "end": np.finfo(float).max})
    return group + times.to_numpy().T * 1j


def _starting_within(
    outer: np.ndarray, inner: np.ndarray, side: Literal["left", "right"]
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of each pair. With `side="left"`, equal starts count as within."""
    order = np.argsort(inner[0], kind="stable")
    starts = inner[0, order]
    firsts = starts.searchsorted(outer[0], side)
    counts = (starts.searchsorted(outer[1]) - firsts).clip(0)
    offsets = np.repeat(firsts - (counts.cumsum() - counts), counts)
    return np.repeat(np.arange(len(counts)), counts), order[np.arange(counts.sum()) + offsets]


def _channels(spans: pd.DataFrame) -> np.ndarray:
    return spans.reindex(columns=["channel"]).channel.to_numpy(float, na_value=np.nan)
