"""JSON and JSON Lines as a table of text."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from torchcrowd.data import names
from torchcrowd.data.formats import label_studio
from torchcrowd.data.formats.delimited import build_table
from torchcrowd.data.formats.files import plain_suffix, read_text
from torchcrowd.data.formats.table import Table
from torchcrowd.data.options import TableOptions
from torchcrowd.errors import InputError

_LINE_SUFFIXES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (".json", *_LINE_SUFFIXES)


def read_records(path: Path, options: TableOptions) -> Table:
    """A row per record. Nested keys are joined by dots, and a list of values by semicolons."""
    try:
        documents = _parse(path, read_text(path, options.encoding))
        has_lines = plain_suffix(path) in _LINE_SUFFIXES
        is_whole = len(documents) == 1 and (not has_lines or isinstance(documents[0], list))
        records = _records(documents[0] if is_whole else documents, path, options)
        if label_studio.are_tasks(records):
            records = label_studio.annotation_records(records)
        elif ratings := _beaqle_ratings(records):
            records = ratings
        elif not label_studio.is_export(list(records[0]) if records else []):
            records = _with_inner_records(records)
        frame = pd.DataFrame([_flattened(record) for record in records], dtype=object).fillna("")
        columns = [pa.chunked_array([cells.tolist()], pa.string()) for _, cells in frame.items()]
    except (RecursionError, UnicodeEncodeError) as error:
        raise InputError(
            f"{path}: the JSON is nested too deeply, or is not Unicode. Export it as CSV."
        ) from error
    return build_table(path, list(frame.columns), columns, np.arange(1, len(frame) + 1), options)


def _parse(path: Path, text: str) -> list[Any]:
    """The documents that follow one another. Numbers keep their spelling."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None)
    documents: list[Any] = []
    position = 0
    while True:
        while text[position : position + 1].isspace():
            position += 1
        if position == len(text):
            return documents
        try:
            document, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Export it again, or "
                "correct its suffix."
            ) from error
        documents.append(document)


def _records(document: Any, path: Path, options: TableOptions) -> list[dict[str, Any]]:
    """From records, one record, `{id: label}`, or the other forms of pandas' `to_json`."""
    if isinstance(document, list):
        document = [record for record in document if record is not None]
    if document == [] or _are_records(document):
        return list(document)
    if not isinstance(document, dict) or not document:
        raise InputError(
            f'{path}: the JSON is not a table. Give records, as in [{{"item": "a", "label": "x"}}].'
        )
    values = list(document.values())
    has_headings = _names_columns(document, options)
    nested = sum(map(_are_records, values))
    try:
        if label_studio.are_tasks([document]) or (nested and has_headings):
            return [document]
        if nested == 1:
            return list(next(filter(_are_records, values)))
        if {"columns", "data"} <= set(document):
            frame = pd.DataFrame(
                document["data"], document.get("index"), document["columns"], dtype=object
            )
            frame = frame.reset_index(names="")
        elif all(isinstance(value, dict) for value in values):
            is_named = has_headings or _names_columns(values[0], options)
            if not is_named and getattr(options, "layout", None) == "auto":
                raise InputError(
                    f"{path}: the outer keys, such as {next(iter(document))}, may be items or "
                    "raters. Pass --layout wide or counts if they are items, or --layout by_rater "
                    "if they are raters."
                )
            orient = "columns" if has_headings else "index"
            frame = pd.DataFrame.from_dict(document, orient, dtype=object).reset_index(names="")
        elif not nested and any(isinstance(value, list) for value in values):
            frame = pd.DataFrame(document, dtype=object)
        elif has_headings:
            return [document]
        else:
            return [{"item": key, "label": value} for key, value in document.items()]
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{path}: the JSON is not a table ({error}). Give a list of records."
        ) from error
    return list(frame.where(frame.notna(), None).rename(columns=str).to_dict("records"))


def _names_columns(mapping: dict[str, Any], options: TableOptions) -> bool:
    return bool(names.among(mapping, [*names.HEADINGS, *options.item_columns]))


def _beaqle_ratings(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """BeaqleJS saves a record for each trial, with the rating of each system under its name."""
    return [
        {
            "item": f"{trial['TestID']}/{system}",
            "group": trial["TestID"],
            "system": system,
            "label": score,
        }
        for trial in records
        if "TestID" in trial and isinstance(trial.get("rating"), dict)
        for system, score in trial["rating"].items()
    ]


def _are_records(value: Any) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(isinstance(entry, dict) for entry in value)
    )


def _with_inner_records(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where one key holds a list of records, such as an item's ratings, a row for each of those."""
    nested = {
        key
        for record in records
        for key, value in record.items()
        if type(value) is list and _are_records(value)
    }
    if len(nested) != 1:
        return records
    key = nested.pop()
    rows = []
    for record in records:
        outer = {name: value for name, value in record.items() if name != key}
        for inner in record[key] if _are_records(record.get(key)) else [{}]:
            rows.append(
                outer
                | {
                    f"{key}.{name}" if name in outer else name: value
                    for name, value in inner.items()
                }
            )
    return rows


def _flattened(record: dict[str, Any], prefix: str = "") -> dict[str, str]:
    cells = {}
    for key, value in record.items():
        if isinstance(value, str):
            cells[prefix + key] = value
        elif isinstance(value, dict) and "choices" not in value:
            cells |= _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, list) and all(isinstance(entry, str) for entry in value):
            cells[prefix + key] = ";".join(value)
        else:
            cells[prefix + key] = "" if value is None else json.dumps(value, ensure_ascii=False)
    return cells
