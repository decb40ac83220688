"""Reading a table in any format, and writing one that is safe to open in a spreadsheet."""

import csv
import io
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import python_calamine as calamine
from pyarrow.csv import WriteOptions, write_csv

from torchcrowd.data import names, paths
from torchcrowd.data.annotations import label_studio
from torchcrowd.data.cells import Table, clean, escape
from torchcrowd.data.delimited import (
    Row,
    as_columns,
    build_table,
    find_header,
    reach,
    read_delimited,
    usual_headings,
)
from torchcrowd.data.options import TableOptions
from torchcrowd.errors import InputError, listing

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_JSON_SUFFIXES = (".json", *_JSON_LINES_SUFFIXES)
_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_JSON_SUFFIXES)
TABLE_SUFFIXES = _TEXT_SUFFIXES + _PARQUET_SUFFIXES + WORKBOOK_SUFFIXES + paths.COMPRESSED_SUFFIXES

MAX_CELLS = 20_000_000

_JSON_START = re.compile(r'\[\s*(\{|null|$)|\{\s*("|$)')
_NOT_SPACE = re.compile(r"\S")
_IMPORT_ID = '{"ImportId"'

Record = dict[str, Any]


def read_table(path: Path, options: TableOptions | None = None) -> pd.DataFrame:
    """Every cell as text, '' where blank, indexed by row number in the file."""
    table = open_table(path, options or TableOptions())
    return table.frame(table.columns).set_axis(table.rows)


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write UTF-8 CSV, with the index if it has a name.

    NaN is a blank; text cannot run as a formula.
    """
    if set(frame.index.names) != {None}:
        frame = frame.reset_index()
    is_numeric = pd.api.types.is_any_real_numeric_dtype
    columns = [
        pa.array(cells)
        if is_numeric(cells)
        else escape(pa.array(cells.astype("str"), "large_string"))
        for _, cells in frame.items()
    ]
    texts = [cells for cells in columns if cells.type == "large_string"]
    # Arrow quotes either all text or none.
    quoted = any(pc.any(pc.match_substring_regex(cells, '[,"\r\n]')).as_py() for cells in texts)
    style = WriteOptions(include_header=False, quoting_style="needed" if quoted else "none")
    headings = escape(pa.array(map(str, frame), "string")).to_pylist()
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(headings)
        file.flush()
        # Arrow writes stray bytes for a first chunk that is empty, as `pd.concat` may leave one.
        write_csv(pa.table(columns, headings).combine_chunks(), file.buffer, style)


def read_spaced(path: Path, columns: Row, options: TableOptions) -> Table:
    """Lines without a header, in which spaces part the cells. The last cell may hold spaces."""
    lines = paths.read_text(path, options.encoding).splitlines()
    rows = [line.split(maxsplit=len(columns) - 1) for line in lines if line.strip()]
    if not rows:
        raise InputError(f"{path}: the file is empty. Each line needs {listing(columns)}.")
    cells = pd.DataFrame(rows).reindex(columns=range(len(columns)))
    return Table.from_frame(cells.set_axis(columns, axis=1), path, options)


def open_table(path: Path, options: TableOptions) -> Table:
    """The one table in a file."""
    tables = sheets_with_items(read_sheets(path, options))
    if len(tables) > 1:
        raise InputError(
            f"{path}: several sheets hold data ({listing(table.sheet for table in tables)}). "
            "Save the right one as a file of its own."
        )
    return tables[0]


def read_sheets(
    path: Path, options: TableOptions, header: Row | None = None, ask_layout: bool = False
) -> list[Table]:
    """Every table in a file that has rows: one, except in a workbook.

    `header` is for a file that has none. With `ask_layout`, JSON whose outer keys could be items or
    raters is refused.
    """
    suffix = paths.plain_suffix(path)
    if suffix in WORKBOOK_SUFFIXES:
        tables = _read_workbook(path, options, header)
    elif suffix in _JSON_SUFFIXES or _JSON_START.match(paths.first_lines(path)[0]):
        tables = [_read_json(path, options, ask_layout)]
    elif suffix in _PARQUET_SUFFIXES:
        tables = [_read_parquet(path, replace(options, decimal="auto"), header)]
    else:
        tables = [read_delimited(path, options, header)]
    tables = list(filter(len, map(_without_question_rows, tables)))
    if not tables:
        raise InputError(f"{path}: the table is empty. It needs a header row and data below it.")
    return [label_studio.unpacked(table).with_joined_ids() for table in tables]


def sheets_with_items(tables: list[Table]) -> list[Table]:
    """A workbook's only sheet with a column of ids is its table, and the others are notes.

    One that begins with the same ids under another heading is no note.
    """
    with_items = [table for table in tables if table.find_item_column() is not None]
    if len(with_items) != 1:
        return tables
    return [
        table
        for table in tables
        if table in with_items or table.text(table.columns[0]).isin(with_items[0].ids).mean() > 0.5
    ]


def _without_question_rows(table: Table) -> Table:
    """Qualtrics follows the header with each question's wording, and in CSV with its id in JSON."""
    if len(table) < 2:
        return table
    column = table.find(["responseid", "startdate", "recordeddate"])
    first, second = clean(table.cells[table.columns.index(column) if column else 0][:2]).to_pylist()
    # In an export of another language, the wording still differs from a response's id.
    precedes_ids = second.startswith("R_") and not first.startswith("R_")
    is_wording = column and (names.among([first], [column]) or precedes_ids)
    if second.startswith(_IMPORT_ID):
        count = 2
    elif first.startswith(_IMPORT_ID) or is_wording:
        count = 1
    else:
        return table
    note = f"{table}: skipped as part of the header: row {listing(table.rows[:count])}."
    return table.keep(np.arange(len(table)) >= count).with_note(note)


def _read_parquet(path: Path, options: TableOptions, header: Row | None) -> Table:
    from pyarrow.parquet import ParquetFile  # 0.07 s, which other formats need not wait

    index = "__index_level_0__"  # pandas' unnamed index, which it stores last
    try:
        cells = ParquetFile(pa.BufferReader(paths.read_bytes(path))).read()
        if index in cells.column_names:
            cells = cells.drop_columns(index).add_column(0, "", cells[index])
        for position, field in enumerate(cells.schema):
            if pa.types.is_list(field.type) and not pa.types.is_nested(field.type.value_type):
                joined = pc.binary_join(cells[position].cast(pa.list_(pa.string())), ";")
                cells = cells.set_column(position, field.name, joined)
        nested = [field.name for field in cells.schema if pa.types.is_nested(field.type)]
        cells = cells.drop_columns(nested)
        rows = np.arange(len(cells)) + 1
        table = build_table(path, header or cells.column_names, cells.columns, rows, options)
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{path}: not a readable Parquet file ({error}). Write it again."
        ) from error
    if nested:
        return table.with_note(f"{path}: not read, since they hold records: {listing(nested)}.")
    return table


def _read_workbook(path: Path, options: TableOptions, header: Row | None) -> list[Table]:
    """One table for each visible sheet that is not empty."""
    try:
        workbook = calamine.load_workbook(io.BytesIO(paths.read_bytes(path)))
        sheets = {
            sheet.name: _values(
                path, workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
            )
            for sheet in workbook.sheets_metadata
            if sheet.visible == calamine.SheetVisibleEnum.Visible
        }
    except calamine.CalamineError as error:
        raise InputError(
            f"{path}: not a readable workbook ({error}). Save it again, with no password "
            "and no stray cell far from the table, or correct its suffix."
        ) from error
    tables = []
    for name, values in sheets.items():
        rows = [[_spell(value, options) for value in row] for row in values]
        numbers = np.flatnonzero(list(map(reach, rows))) + 1
        if rows := list(filter(reach, rows)):
            headings, skipped = find_header(rows, options, header)
            columns = as_columns(rows[skipped:])
            table = build_table(path, headings, columns, numbers[skipped:], options)
            tables.append(replace(table, sheet=name))
    return tables


def _values(path: Path, sheet: calamine.CalamineSheet) -> list:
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
    if isinstance(value, calamine.CellError):
        return value.value
    if not isinstance(value, float):
        return str(value)
    text = str(int(value) if value.is_integer() else value)
    return text.replace(".", ",") if options.decimal == "comma" else text


def _read_json(path: Path, options: TableOptions, ask_layout: bool) -> Table:
    """A row per record. Nested keys are joined by dots, and a list of values by semicolons."""
    try:
        records = _records(_parse_json(path, options), path, options, ask_layout)
        if all(map(label_studio.is_task, records)):
            records = label_studio.annotation_records(records)
        elif not label_studio.is_export(records[0]):
            records = _beaqle_ratings(records) or _with_inner_records(records)
        frame = pd.DataFrame(map(_flattened, records), dtype=object)
        columns = pa.table(frame).columns
    except (RecursionError, UnicodeEncodeError) as error:
        raise InputError(
            f"{path}: the JSON is nested too deeply, or is not Unicode. Export it as CSV."
        ) from error
    return build_table(path, list(frame), columns, np.arange(len(frame)) + 1, options)


def _parse_json(path: Path, options: TableOptions) -> Any:
    """The document, or a list of those that follow one another. Numbers keep their spelling."""
    text = paths.read_text(path, options.encoding)
    constants = {"Infinity": "inf", "-Infinity": "-inf"}  # and NaN is a blank
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=constants.get)
    documents = []
    end = 0
    try:
        while following := _NOT_SPACE.search(text, end):
            document, end = decoder.raw_decode(text, following.start())
            documents.append(document)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Export it again, or "
            "correct its suffix."
        ) from error
    has_lines = paths.plain_suffix(path) in _JSON_LINES_SUFFIXES
    is_whole = len(documents) == 1 and (not has_lines or isinstance(document, list))
    return document if is_whole else documents


def _records(document: Any, path: Path, options: TableOptions, ask_layout: bool) -> list[Record]:
    """From records, one record, `{id: label}`, or the other forms of pandas' `to_json`."""
    if isinstance(document, list):
        document = [record for record in document if record is not None]
        if not document or _are_records(document):
            return document
    if not isinstance(document, dict) or not document:
        raise InputError(
            f'{path}: the JSON is not a table. Give records, as in [{{"item": "a", "label": "x"}}].'
        )
    values = list(document.values())
    has_headings = usual_headings(document, options)
    nested = list(filter(_are_records, values))
    if label_studio.is_task(document) or (nested and has_headings):
        return [document]
    if len(nested) == 1:
        return nested[0]
    is_split = {"columns", "data"} <= set(document)
    is_keyed = not is_split and _are_records(values)
    if is_keyed and ask_layout and not has_headings and not usual_headings(values[0], options):
        raise InputError(
            f"{path}: the outer keys, such as {next(iter(document))}, may be items or raters. Pass "
            "--layout wide or counts if they are items, or --layout by_rater if they are raters."
        )
    try:
        if is_split:
            parts = map(document.get, ["data", "index", "columns"])
            frame = pd.DataFrame(*parts, dtype=object).reset_index(names="")
        elif is_keyed:
            orient = "columns" if has_headings else "index"
            frame = pd.DataFrame.from_dict(document, orient, dtype=object).reset_index(names="")
        elif not nested and list in map(type, values):
            frame = pd.DataFrame(document, dtype=object)
        elif has_headings:
            return [document]
        else:
            return [{"item": key, "label": value} for key, value in document.items()]
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{path}: the JSON is not a table ({error}). Give a list of records."
        ) from error
    return frame.where(frame.notna(), None).rename(columns=str).to_dict("records")


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {dict}


def _beaqle_ratings(records: list[Record]) -> list[Record]:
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


def _with_inner_records(records: list[Record]) -> list[Record]:
    """Where one key holds a list of records, such as an item's ratings, a row for each of those."""
    nested = {key for record in records for key, value in record.items() if _are_records(value)}
    if len(nested) != 1:
        return records
    key = nested.pop()
    rows = []
    for record in records:
        inner_records = record.pop(key, None)
        for inner in inner_records if _are_records(inner_records) else [{}]:
            renamed = {f"{key}.{name}" if name in record else name: inner[name] for name in inner}
            rows.append(record | renamed)
    return rows


def _flattened(record: Record, prefix: str = "") -> dict[str, str]:
    cells = {}
    for key, value in record.items():
        heading = prefix + key
        if isinstance(value, str):
            cells[heading] = value
        elif isinstance(value, dict) and "choices" not in value:
            cells |= _flattened(value, f"{heading}.")
        elif isinstance(value, list) and set(map(type, value)) <= {str}:
            cells[heading] = ";".join(value)
        else:
            cells[heading] = "" if value is None else json.dumps(value, ensure_ascii=False)
    return cells
