"""Label Studio's exports as a plain table, with a row per annotation or per marked span.

Its CSV and JSON-MIN exports hold JSON in their cells. Its full JSON is first brought to that same
form.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from operator import itemgetter
from pathlib import PurePosixPath
from typing import Any

import pandas as pd
import pyarrow as pa

from torchcrowd.data import names
from torchcrowd.data.cells import Table
from torchcrowd.data.locating import UPLOAD, served_path
from torchcrowd.data.paths import RECORDING_SUFFIXES, is_local
from torchcrowd.data.spans import numbered_ids
from torchcrowd.options import values_of

Record = dict[str, Any]  # a JSON object

_ANSWER_KEYS = ("labels", "choices", "rating", "number", "taxonomy", "text")
_SPAN_KEYS = ["start", "end", "channel"]
_SpanAnswers = dict[tuple, dict[str, str]]  # by (row, start, end, channel), then by question


def is_task(record: Record) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def is_export(headings: Iterable[str]) -> bool:
    return {"id", "annotator"} <= set(map(names.name_key, headings))


def annotation_records(tasks: list[Record]) -> list[Record]:
    """A record per annotation that was submitted.

    A model's predictions and drafts are nobody's ratings.
    """
    records = []
    for number, task in enumerate(tasks, 1):
        # A label that was imported with the task is not the annotator's.
        data = {
            f"data.{key}" if names.name_key(key) in names.ANSWER else key: value
            for key, value in task["data"].items()
        }
        for annotation in _objects(task["annotations"]):
            if annotation.get("was_cancelled"):
                continue
            author = annotation.get("completed_by")
            if isinstance(author, dict):
                author = author.get("email") or author.get("id")
            answers: dict[str, list[Any]] = {}
            for result in _objects(annotation.get("result")):
                if "from_name" in result:
                    answers.setdefault(str(result["from_name"]), []).append(result.get("value"))
            ids = {
                "id": task.get("id", str(number)),
                "annotator": author,
                "annotation_id": annotation.get("id"),
            }
            records.append(data | ids | answers)
    return records


def unpacked(table: Table) -> Table:
    """With plain answers in its cells, and `item` and `path` from the recording.

    Any other table is left as it is.
    """
    if not is_export(table.columns) or table.distinct_columns != table.columns:
        return table
    frame = table.frame(table.columns)
    packed = [column for column in frame if frame[column].str.startswith(("[{", '{"')).any()]
    if not packed and "annotation_id" not in table:
        return table
    spans: _SpanAnswers = {}
    for column in packed:
        frame[column] = [
            _unpack(cell, row, column, spans) for row, cell in enumerate(frame[column])
        ]
    media = next((column for column in frame if _names_recordings(frame[column])), None)
    if spans:
        table = table.with_note(f"{table}: a row per marked span.")
        frame = _span_rows(frame, spans, table.options.label_column)
    if media is not None:
        frame = _with_recordings(frame, media, table, numbered=bool(spans))
        table = table.with_note(
            f"{table}: the recordings, and so the items, are named by the column {media}."
        )
    cells = pa.Table.from_pandas(frame.astype("str"), preserve_index=False)
    return replace(table, cells=cells, rows=table.rows[frame.index])


def _objects(value: Any) -> list[Record]:
    return [entry for entry in values_of(value) if isinstance(entry, dict)]


def _unpack(cell: str, row: int, column: str, spans: _SpanAnswers) -> str:
    """The cell's answer about the whole recording. Its answers about spans are added to `spans`."""
    try:
        values = _objects(json.loads(cell, parse_float=str, parse_int=str))
    except (ValueError, RecursionError):
        return cell
    answers = []
    for value in values:
        key = next((key for ending in _ANSWER_KEYS for key in value if key.endswith(ending)), "")
        # A taxonomy's answer is a list of paths through it.
        paths = map(values_of, values_of(value.get(key)))
        answer = ";".join("/".join(map(str, path)) for path in paths)
        if "start" in value and "end" in value:
            span = spans.setdefault((row, *(str(value.get(name) or 0) for name in _SPAN_KEYS)), {})
            span[column] = ";".join(filter(None, [span.get(column), answer]))
        elif not key:
            return cell
        else:
            answers.append(answer)
    return ";".join(answers) if values else cell


def _span_rows(frame: pd.DataFrame, spans: _SpanAnswers, chosen: str | None) -> pd.DataFrame:
    """Indexed by the annotation's row. A sole question about spans is their `label`.

    An annotation that marks nothing gets a row of blanks: its recording was checked.
    """
    marked = {key[0] for key in spans}
    spans = spans | {(row, "", "", "0"): {} for row in range(len(frame)) if row not in marked}
    keys = sorted(spans, key=itemgetter(0))
    times = pd.DataFrame(keys, columns=["row", *_SPAN_KEYS]).set_index("row")
    answers = pd.DataFrame(map(spans.get, keys), times.index).fillna("")
    others = frame.drop(columns=[*answers, *_SPAN_KEYS], errors="ignore").iloc[times.index]
    if answers.shape[1] == 1 and chosen not in answers:
        others = others.rename(columns={"label": "recording_label"})
        answers.columns = ["label"]
    # Channels count from 0, and 0 is also written for a recording that is shown as a mix.
    channel = pd.to_numeric(times.pop("channel"), errors="coerce").fillna(0).astype(int)
    if channel.any():
        # Beside other channels, 0 may be either: the manifest's reader stops at it, and asks.
        times["channel_from_0" if channel[times.start != ""].all() else "channel"] = channel
    return pd.concat([others, times, answers], axis=1)


def _names_recordings(cells: pd.Series) -> bool:
    return all(served_path(cell).lower().endswith(RECORDING_SUFFIXES) for cell in cells.unique())


def _recording_name(address: str) -> str:
    """As the file was called before it was served."""
    path = served_path(address)
    if upload := UPLOAD.search(path):
        return upload[2]
    return path if path == address and is_local(path) else PurePosixPath(path).name


def _with_recordings(
    frame: pd.DataFrame, media: str, table: Table, *, numbered: bool
) -> pd.DataFrame:
    """`path` takes the place of the column `media`.

    Spans are `name#1`, `name#2`; equal ones are one item.
    """
    recordings = frame[media].map(_recording_name)
    # Two recordings of one name must not become one item.
    written = frame[media].map(served_path)
    recordings = recordings.mask(written.groupby(recordings).transform("nunique") > 1, written)
    item = recordings.str.replace(r"\.\w+$", "", regex=True)
    if numbered:
        spans = frame.filter(regex="^(start|end|channel.*)$").assign(item=item)
        item = numbered_ids(item, spans.groupby(list(spans), sort=False).ngroup())
    elif column := table.find(["item"]):
        item = frame[column]
    return frame.drop(columns=media).assign(item=item, path=frame[media])
