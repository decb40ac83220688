"""What a listener said about places in recordings, in the form that one run hands to the next.

A table of places has a row per stretch of a file: `path`, `start`, `end`, `channel` (from 1, NA for
the mix), `low_hz` and `high_hz`. Ids change from run to run, and places do not, so verdicts and
names are tied to places.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from torchcrowd.data.audio import Clip
from torchcrowd.data.cells import Table
from torchcrowd.data.locating import Recordings
from torchcrowd.data.manifest_table import label_column, table_clips
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.span_columns import BOX_COLUMNS
from torchcrowd.data.tables import open_table, write_table
from torchcrowd.errors import InputError
from torchcrowd.runs.folder import command_of as command_of

PLACE_COLUMNS = ["path", "start", "end", "channel", *BOX_COLUMNS]
YES, NO, UNSURE = "yes", "no", "?"
SPELLINGS = (
    dict.fromkeys(("yes", "y", "true", "1", "1.0", "x", "ok"), YES)
    | dict.fromkeys(("no", "n", "false", "0", "0.0"), NO)
    | {"?": UNSURE, "": ""}
)


def as_list(paths: Path | list[Path] | None) -> list[Path]:
    return [paths] if isinstance(paths, Path) else paths or []


def read_places(table: Table) -> pd.DataFrame:
    """A manifest's rows, which may repeat an id, as places with `label`, `cluster` and `verdict`
    ('' if absent).
    """
    kept = [position for position, column in enumerate(table.columns) if column != "item"]
    numbers = pa.array(map(str, range(len(table))), pa.string())
    numbered = replace(table, cells=table.cells.select(kept).append_column("item", numbers))
    clips, *_ = table_clips(numbered, AudioOptions(rename=getattr(table.options, "rename", None)))
    columns = {
        "label": table.find(["query"]) or label_column(table),
        "cluster": table.find(["cluster"]),
        "verdict": table.find(["verdict"]),
    }
    texts = {name: "" if column is None else table.text(column) for name, column in columns.items()}
    places = places_of(clips).assign(**texts)
    verdicts = places.verdict.str.lower().map(SPELLINGS)
    if len(unclear := np.flatnonzero(verdicts.isna())):
        raise InputError(
            f"{table.place(unclear[0], columns['verdict'])}: {places.verdict[unclear[0]]!r} is "
            "not a verdict. Write yes or no, or leave it blank."
        )
    return places.assign(verdict=verdicts)


def own_table(path: Path) -> Table | None:
    """One of a run's tables, or None if it is missing or has no rows."""
    if not path.is_file() or len(path.read_bytes().strip().splitlines()) < 2:
        return None
    return open_table(path, AudioOptions(decimal="point"))


def own_places(path: Path) -> pd.DataFrame:
    table = own_table(path)
    return no_places() if table is None else read_places(table)


def no_places() -> pd.DataFrame:
    return places_of([]).assign(label="", cluster="", verdict="")


def write_places(places: pd.DataFrame, path: Path) -> None:
    """As a manifest, without the channels or boxes that no row has."""
    unused = [column for column in ("channel", *BOX_COLUMNS) if places[column].isna().all()]
    write_table(places.drop(columns=unused), path)


def places_of(clips: Sequence[Clip]) -> pd.DataFrame:
    rows = [
        (str(clip.path), clip.start, clip.end, clip.channel, clip.low, clip.high) for clip in clips
    ]
    types = dict.fromkeys(PLACE_COLUMNS, "float64") | {"path": "str", "channel": "Int64"}
    places = pd.DataFrame(rows, columns=PLACE_COLUMNS).astype(types)
    return places.assign(channel=places.channel + 1)


def clips_of(places: pd.DataFrame, items: Iterable[str]) -> list[Clip]:
    values = places[PLACE_COLUMNS].assign(channel=places.channel - 1).astype(object)
    rows = values.where(values.notna(), None).itertuples(index=False)
    return [Clip(item, Path(path), *rest) for item, (path, *rest) in zip(items, rows, strict=True)]


def follow_moves(places: pd.DataFrame, clips: Sequence[Clip]) -> pd.DataFrame:
    """With each file that is gone replaced by the one among `clips` that it has become."""
    found = Recordings(clip.path for clip in clips).match(map(Path, places.path.unique()))
    moved = {str(old): str(new) for old, new in found.items() if not old.exists()}
    return places.assign(path=pd.array([moved.get(path, path) for path in places.path], "str"))


def same_places(first: pd.DataFrame, second: pd.DataFrame, on: Sequence[str] = ()) -> pd.DataFrame:
    """The pairs of rows, by position, that share half of the shorter span and agree `on` these
    columns.

    Returns `first`, `second` and `share`, which is that of the longer span; the best pairs come
    first.
    """
    left, right = _comparable(first, on), _comparable(second, on)
    rows_of_key = right.groupby(["path", *on]).indices
    starts, ends, channels = (right[column].to_numpy() for column in ("start", "end", "channel"))
    pairs = []
    for key, rows in left.groupby(["path", *on]).indices.items():
        others = rows_of_key.get(key, np.zeros(0, int))
        for row, (start, end, channel) in zip(
            rows, left[["start", "end", "channel"]].to_numpy()[rows], strict=True
        ):
            near = others[(starts[others] < end) & (start < ends[others])]
            for other in near:
                shared = min(end, ends[other]) - max(start, starts[other])
                shorter, longer = sorted([end - start, ends[other] - starts[other]])
                # With no channel named, all are heard.
                if shared >= shorter / 2 and (
                    channel == channels[other] or 0 in (channel, channels[other])
                ):
                    pairs.append((row, other, shared / longer))
    table = pd.DataFrame(pairs, columns=["first", "second", "share"]).astype(
        {"first": int, "second": int}
    )
    return table.sort_values(
        ["share", "first", "second"], ascending=[False, True, True], ignore_index=True
    )


def is_among(places: pd.DataFrame, others: pd.DataFrame, on: Sequence[str] = ()) -> np.ndarray:
    """Which places are one of the others, perhaps slightly shifted."""
    return np.isin(np.arange(len(places)), same_places(places, others, on)["first"])


def _comparable(places: pd.DataFrame, on: Sequence[str]) -> pd.DataFrame:
    real_paths = {path: str(Path(path).resolve()) for path in places.path.unique()}
    whole_file = {"start": 0.0, "end": np.finfo(float).max, "channel": 0.0}
    spans = places.reindex(columns=list(whole_file)).astype(float).fillna(whole_file)
    return spans.assign(
        path=places.path.map(real_paths), **{column: places[column] for column in on}
    )
