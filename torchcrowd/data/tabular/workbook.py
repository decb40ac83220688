"""Excel and OpenDocument workbooks."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetVisibleEnum

from torchcrowd.data.options import TableOptions
from torchcrowd.data.tabular.header import SAMPLE_ROWS, build_table, find_header, reach
from torchcrowd.data.tabular.table import Table
from torchcrowd.data.text import read_bytes
from torchcrowd.errors import InputError

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_CELLS = 20_000_000


def read_workbook(path: Path, options: TableOptions, header: Sequence[str] | None) -> list[Table]:
    """One table for each visible sheet that is not empty."""
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path)))
        visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = {name: _values(path, workbook.get_sheet_by_name(name, load_merged_cells=False)) for name in visible}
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
        headings, skipped = find_header(rows[:SAMPLE_ROWS], options) if header is None else (list(header), 0)
        columns = [pa.chunked_array([column[skipped:]], pa.string()) for column in zip(*rows, strict=True)]
        table = build_table(path, headings, columns, np.array(numbers[skipped:], int), options)
        tables.append(replace(table, sheet=name))
    return tables


def _values(path: Path, sheet: CalamineSheet) -> Sequence[Sequence[object]]:
    rows, columns = (last + 1 for last in sheet.end or (0, 0))
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{path}, sheet {sheet.name}: it spans {rows:,} rows and {columns:,} columns, and the limit is "
            f"{MAX_CELLS:,} cells. Delete stray cells far from the table, or save it as CSV."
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
