"""Comma-, semicolon-, tab- and bar-separated text. Python's csv looks at the first rows; Arrow reads the rest."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchcrowd.data.options import TableOptions
from torchcrowd.data.tabular.header import SAMPLE_ROWS, build_table, find_header, id_position, reach
from torchcrowd.data.tabular.table import Table
from torchcrowd.data.text import read_text
from torchcrowd.errors import InputError

_DELIMITERS = "\t;,|"
_SAMPLE_CHARACTERS = 1 << 22
_BLOCK_BYTES = 1 << 24
_UNCLOSED = "a double quote is opened and never closed. Close or remove it, or restore the file if it was cut short."


def read_delimited(path: Path, options: TableOptions, header: Sequence[str] | None) -> Table:
    """`header` names the columns of a file that has no header row."""
    text = read_text(path, options.encoding)
    delimiter, sample = _sample(path, text[:_SAMPLE_CHARACTERS], options)
    if any(cell.startswith(' "') for row in sample for cell in row):
        text = _without_padding(text, delimiter)
        delimiter, sample = _sample(path, text[:_SAMPLE_CHARACTERS], options)
    header, skipped = find_header(sample, options) if header is None else (list(header), 0)
    body = [row for row in sample[skipped:] if reach(row)]
    if delimiter != "," and body and all(len(row) == reach(row) == len(header) + 1 for row in body):
        header = ["", *header]  # R's write.table gives row names no heading at all.
    width = max(len(header), Counter(map(len, body)).most_common(1)[0][0] if body else 0)
    ends_in_newline = text.endswith(("\n", "\r"))
    # The added blank row comes back as one unless an open quote swallows it.
    text += "\n" if text.endswith("\n") else "\n\n"
    content = text.encode()
    del text
    cells, rows, ragged = _parse(path, content, delimiter, width)
    del content
    ragged = {number: row for number, row in ragged.items() if number > skipped}
    last = max([*rows[-1:], *ragged], default=0)
    if last <= skipped or last in ragged or any(cell[-1].as_py() for cell in cells.columns):
        raise InputError(f"{path}, row {last}: {_UNCLOSED}")
    if not ends_in_newline and reach(cut := ragged.get(last - 1, [])) > 0 and len(cut) < reach(header):
        raise InputError(f"{path}, row {last - 1}: the file ends in the middle of this row. Restore or complete it.")
    first = int(np.searchsorted(rows, skipped + 1))
    cells, rows = _with_ragged(path, cells[first:-1], rows[first:-1], ragged)
    _refuse_overflow(path, cells, rows, len(header))
    return build_table(path, header, cells.columns, rows, options)


def _sample(path: Path, text: str, options: TableOptions) -> tuple[str, list[list[str]]]:
    """The delimiter that reveals a column of ids, or else splits the rows most evenly; and the first rows."""

    def merit(rows: list[list[str]]) -> tuple[bool, int, int]:
        split = [row for row in rows if len(row) > 1]
        width, count = max(Counter(map(len, split)).items(), key=lambda pair: pair[::-1], default=(1, 0))
        return any(id_position(row, options) is not None for row in split[:10]), count, width

    samples = {}
    for delimiter in _DELIMITERS:
        try:
            samples[delimiter] = list(
                islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), SAMPLE_ROWS)
            )
        except csv.Error:  # A field beyond csv's size limit: the wrong delimiter, or an open quote.
            continue
    if not samples:
        raise InputError(f"{path}: this is not a table, or {_UNCLOSED}")
    delimiter = max(samples, key=lambda candidate: merit(samples[candidate]))
    if not any(map(reach, samples[delimiter])):
        raise InputError(f"{path}: the file is empty. It needs a header row and data.")
    return delimiter, samples[delimiter]


def _without_padding(text: str, delimiter: str) -> str:
    """Arrow does not see the quotes in `a, "b, c"`; csv does."""
    rewritten = io.StringIO()
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    csv.writer(rewritten, delimiter=delimiter).writerows(rows)
    return rewritten.getvalue()


def _parse(path: Path, content: bytes, delimiter: str, width: int) -> tuple[pa.Table, np.ndarray, dict[int, list[str]]]:
    """The rows of `width` cells, their numbers, and the other rows by number."""
    ragged = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number] = row.text
        return "skip"

    columns = [str(position) for position in range(width)]
    try:
        cells = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            # With threads, Arrow does not know an invalid row's number.
            pyarrow.csv.ReadOptions(column_names=columns, use_threads=False, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string()), check_utf8=False),
        )
        split = {number: next(csv.reader([row], delimiter=delimiter), []) for number, row in ragged.items()}
    except (pa.ArrowInvalid, csv.Error) as error:
        raise InputError(f"{path}: a row never ends: most likely {_UNCLOSED}") from error
    numbers = np.arange(1, len(cells) + len(ragged) + 1, dtype=np.int32)
    return cells, np.delete(numbers, np.array(list(ragged), int) - 1), split


def _with_ragged(
    path: Path, cells: pa.Table, rows: np.ndarray, ragged: dict[int, list[str]]
) -> tuple[pa.Table, np.ndarray]:
    """Put back rows that omit trailing blanks or add some."""
    if not ragged:
        return cells, rows
    width = cells.num_columns
    for number, row in ragged.items():
        if reach(row) > width:
            raise _too_many_cells(path, number)
    padded = [[*row, *[""] * width][:width] for row in ragged.values()]
    extra = pa.table([pa.array(column, pa.string()) for column in zip(*padded, strict=True)], cells.column_names)
    rows = np.concatenate([rows, list(ragged)])
    order = np.argsort(rows, kind="stable")
    return pa.concat_tables([cells, extra]).take(order), rows[order]


def _refuse_overflow(path: Path, cells: pa.Table, rows: np.ndarray, width: int) -> None:
    for column in cells.columns[width:]:
        if (position := pc.index(pc.not_equal(pc.utf8_trim_whitespace(column), ""), True).as_py()) >= 0:
            raise _too_many_cells(path, rows[position])


def _too_many_cells(path: Path, row: int) -> InputError:
    return InputError(
        f"{path}, row {row}: there are more cells than the header has. "
        "Put double quotes around any value that contains the separator, such as a decimal comma."
    )
