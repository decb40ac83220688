"""Reading a table in any format, and writing one that is safe to open in a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetVisibleEnum,
)

from torchcrowd.data import names
from torchcrowd.data.annotations import label_studio
from torchcrowd.data.cells import Column, Table, escape
from torchcrowd.data.delimited import (
    SAMPLE_ROWS,
    as_columns,
    build_table,
    find_header,
    reach,
    read_delimited,
)
from torchcrowd.data.options import TableOptions
from torchcrowd.data.paths import (
    COMPRESSED_SUFFIXES,
    first_line,
    plain_suffix,
    read_bytes,
    read_text,
    refuse_unread_format,
)
from torchcrowd.data.sheets import wide
from torchcrowd.errors import InputError, listing

_LINE_SUFFIXES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (".json", *_LINE_SUFFIXES)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
SHEET_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
TABLE_SUFFIXES = (*SHEET_SUFFIXES, *JSON_SUFFIXES, *COMPRESSED_SUFFIXES)

MAX_CELLS = 20_000_000

_JSON_START = re.compile(r'\[\s*(\{|null|$)|\{\s*("|$)')


def read_table(path: Path, options: TableOptions | None = None) -> pd.DataFrame:
    """Every cell as text, '' where blank, indexed by row number in the file."""
    table = open_table(path, options or TableOptions())
    return table.frame(table.columns).set_axis(table.rows)


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write UTF-8 CSV, with the index if it has a name.

    NaN is a blank; text cannot run as a formula.
    """
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index()
    columns = [_writable(cells) for _, cells in frame.items()]
    texts = [cells for cells in columns if pa.types.is_large_string(cells.type)]
    # Arrow quotes either all text or none.
    quoted = any(pc.any(pc.match_substring_regex(cells, '[,"\r\n]')).as_py() for cells in texts)
    header = io.StringIO()
    headings = escape(pa.array(map(str, frame.columns), pa.string())).to_pylist()
    csv.writer(header, lineterminator="\n").writerow(headings)
    style = pyarrow.csv.WriteOptions(
        include_header=False, quoting_style="needed" if quoted else "none"
    )
    with path.open("wb") as file:
        file.write(header.getvalue().encode())
        # Arrow writes stray bytes for a first chunk that is empty, as `pd.concat` may leave one.
        pyarrow.csv.write_csv(pa.table(columns, headings).combine_chunks(), file, style)


def open_table(path: Path, options: TableOptions) -> Table:
    """The one table in a file."""
    tables = sheets_with_items(read_sheets(path, options))
    if len(tables) > 1:
        sheets = listing([str(table.sheet) for table in tables])
        raise InputError(
            f"{path}: several sheets hold data ({sheets}). Save the right one as a file of its own."
        )
    return tables[0]


def read_sheets(
    path: Path, options: TableOptions, header: Sequence[str] | None = None
) -> list[Table]:
    """Every table in a file that has rows: one, except in a workbook.

    `header` is for a file that has none.
    """
    suffix = plain_suffix(path)
    refuse_unread_format(path, read_bytes(path, 16), suffix)
    if suffix in WORKBOOK_SUFFIXES:
        tables = _read_workbook(path, options, header)
    elif suffix in JSON_SUFFIXES or _JSON_START.match(first_line(path)):
        tables = [read_records(path, options)]
    elif suffix in PARQUET_SUFFIXES:
        tables = [_read_parquet(path, replace(options, decimal="auto"), header)]
    elif read_bytes(path, 4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"):
        raise InputError(
            f"{path}: this is a workbook, archive or Parquet file, not text. Give it its true "
            "suffix."
        )
    else:
        tables = [read_delimited(path, options, header)]
    tables = [wide.without_question_rows(table) for table in tables]
    if not any(map(len, tables)):
        raise InputError(f"{path}: the table is empty. It needs a header row and data below it.")
    return [label_studio.unpacked(table).with_joined_ids() for table in tables if len(table)]


def sheets_with_items(tables: list[Table]) -> list[Table]:
    """A workbook's only sheet with a column of ids is its table: the others are notes."""
    with_items = [table for table in tables if table.find_item_column() is not None]
    return with_items if len(with_items) == 1 else tables


def _read_parquet(path: Path, options: TableOptions, header: Sequence[str] | None) -> Table:
    from pyarrow.parquet import ParquetFile

    try:
        cells = ParquetFile(pa.BufferReader(read_bytes(path))).read()
        if "__index_level_0__" in cells.column_names:  # pandas' unnamed index, which it stores last
            cells = cells.drop_columns("__index_level_0__").add_column(
                0, "", cells["__index_level_0__"]
            )
        for position, field in enumerate(cells.schema):
            if pa.types.is_list(field.type) and not pa.types.is_nested(field.type.value_type):
                joined = pc.binary_join(cells[position].cast(pa.list_(pa.string())), ";")
                cells = cells.set_column(position, field.name, joined)
        nested = [field.name for field in cells.schema if pa.types.is_nested(field.type)]
        cells = cells.drop_columns(nested)
        table = build_table(
            path, header or cells.column_names, cells.columns, np.arange(1, len(cells) + 1), options
        )
        notes = [f"{path}: not read, since they hold records: {listing(nested)}."] * bool(nested)
        return replace(table, notes=(*table.notes, *notes))
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{path}: not a readable Parquet file ({error}). Write it again."
        ) from error


def _writable(cells: pd.Series) -> Column:
    if pd.api.types.is_numeric_dtype(cells) and not pd.api.types.is_bool_dtype(cells):
        return pa.array(cells, from_pandas=True)
    return escape(pa.array(cells.astype("str"), pa.large_string(), from_pandas=True))


def _read_workbook(path: Path, options: TableOptions, header: Sequence[str] | None) -> list[Table]:
    """One table for each visible sheet that is not empty."""
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path)))
        visible = [
            sheet.name
            for sheet in workbook.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible
        ]
        sheets = {
            name: _values(path, workbook.get_sheet_by_name(name, load_merged_cells=False))
            for name in visible
        }
    except CalamineError as error:
        raise InputError(
            f"{path}: not a readable workbook ({error}). Save it again, with no password "
            "and no stray cell far from the table, or correct its suffix."
        ) from error
    tables = []
    for name, values in sheets.items():
        rows = [[_spell(value, options) for value in row] for row in values]
        numbers = [number for number, row in enumerate(rows, 1) if reach(row)]
        if not numbers:
            continue
        rows = [rows[number - 1] for number in numbers]
        headings, skipped = (
            find_header(rows[:SAMPLE_ROWS], options) if header is None else (list(header), 0)
        )
        columns = as_columns(rows[skipped:])
        table = build_table(path, headings, columns, np.array(numbers[skipped:], int), options)
        tables.append(replace(table, sheet=name))
    return tables


def _values(path: Path, sheet: CalamineSheet) -> Sequence[Sequence[object]]:
    rows, columns = (last + 1 for last in sheet.end or (0, 0))
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{path}, sheet {sheet.name}: it spans {rows:,} rows and {columns:,} columns, and the "
            f"limit is {MAX_CELLS:,} cells. Delete stray cells far from the table, or save it as "
            "CSV."
        )
    return sheet.to_python(skip_empty_area=False, preserve_errors=True)


def _spell(value: object, options: TableOptions) -> str:
    """A workbook stores every number as a float, but the id 7 is not 7.0."""
    if isinstance(value, CellError):
        return value.value
    if not isinstance(value, float):
        return str(value)
    if value.is_integer():
        return str(int(value))
    return str(value).replace(".", ",") if options.decimal == "comma" else str(value)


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
