"""Reading delimited text: its encoding, its separator and its header row."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchcrowd.data import names
from torchcrowd.data.cells import Column, Table, clean
from torchcrowd.data.options import TableOptions
from torchcrowd.data.paths import read_text
from torchcrowd.errors import InputError

SAMPLE_ROWS = 100
END_MARKS = ("```", "END OF FILE")  # after a table pasted from Markdown, or exported by Gorilla

Row = Sequence[str]

_DELIMITERS = "\t;,|"
_SAMPLE_CHARACTERS = 1 << 22
_BLOCK_BYTES = 1 << 24
_CUT_SHORT = "the file ends in the middle of this row. Restore or complete it."
_UNCLOSED = (
    "a double quote is opened and never closed. Close or remove it, or restore the file if it was "
    "cut short."
)


def read_delimited(path: Path, options: TableOptions, header: Sequence[str] | None) -> Table:
    """`header` names the columns of a file that has no header row."""
    text = read_text(path, options.encoding)
    delimiter, sample = _sample(path, text[:_SAMPLE_CHARACTERS], options)
    quotes_row_names = re.match(r'"[^\n]*\n"[^"]*",', text) is not None
    if _is_spaced(text[:_SAMPLE_CHARACTERS], sample, header, options):
        delimiter = " "
        sample = _first_rows(text[:_SAMPLE_CHARACTERS], delimiter)
    header, skipped = find_header(sample, options) if header is None else (list(header), 0)
    if delimiter == " ":
        header = header[: reach(header)]
    body = [row for row in sample[skipped:] if reach(row)]
    # With commas, one cell too many may be a decimal comma instead.
    has_row_names = delimiter != "," or (
        quotes_row_names and len({row[0] for row in body}) == len(body)
    )
    if has_row_names and body and all(reach(row) == len(header) + 1 for row in body):
        header = ["", *header]  # R's write.table gives row names no heading at all.
    ends_in_newline = text.endswith(("\n", "\r"))
    # The added blank row comes back as one unless an open quote swallows it.
    text += "\n" if text.endswith("\n") else "\n\n"
    columns = _even_columns(text, delimiter, skipped, max(map(len, [header, *body])))
    if columns is None:
        lines = _all_rows(path, text, delimiter)
        last = lines[-1]
        # Some writers leave the same last cells off every row.
        whole = min(reach(header), max(map(len, body[:-1] or [header])))
        if not ends_in_newline and reach(last) and len(last) < whole and last[0] not in END_MARKS:
            raise InputError(f"{path}, row {len(lines)}: {_CUT_SHORT}")
        columns = as_columns([*lines[skipped:], [""] * len(header)])
    rows = np.arange(len(columns[0]), dtype=np.int32) + skipped + 1
    for column in columns[len(header) :]:
        if len(filled := np.flatnonzero(pc.not_equal(clean(column), ""))):
            raise InputError(
                f"{path}, row {rows[filled[0]]}: there are more cells than the header has. "
                "Put double quotes around any value that contains the separator, "
                "such as a decimal comma."
            )
    return build_table(path, header, columns, rows, options)


def find_header(rows: Sequence[Row], options: TableOptions) -> tuple[list[str], int]:
    """The column names, and how many rows precede the data. At least one of `rows` is not blank."""
    rows = [[cell.strip() for cell in row] for row in rows]
    filled = [sum(map(bool, row)) for row in rows]
    # A title has one cell, or stops short of the table's usual right edge.
    candidates = [number for number, count in enumerate(filled) if count >= min(2, max(filled))]
    edge = statistics.median_high(reach(rows[number]) for number in candidates)
    full = next(number for number in candidates if reach(rows[number]) >= edge)
    usual = [len(names.among(row, (*names.HEADINGS, *options.item_columns))) for row in rows]
    # The header stops short too, if it leaves row names or the last columns without a heading.
    above = [n for n in candidates if n < full and usual[n] > usual[full]]
    above = [n for n in above if _names_ids(rows[n], options)]
    # Over a narrow table, a title such as `Date, 3 May` is a full row.
    below = [n for n in candidates if not usual[full] and usual[n] == filled[n] > 1]
    top = [*above[-1:], *below, full][0]
    return list(rows[top]), top + 1


def build_table(
    path: Path,
    header: Row,
    columns: Sequence[Column],
    rows: np.ndarray,
    options: TableOptions,
) -> Table:
    """Name the columns.

    Drop empty unnamed columns, empty rows, and repeats of the header from joined files.
    """
    headings = clean(
        pa.array([*header, *[""] * (len(columns) - len(header))], pa.string())
    ).to_pylist()
    named = [
        (heading, cells)
        for heading, cells in zip(headings, columns, strict=False)
        if heading or pc.any(pc.not_equal(clean(cells), "")).as_py()
    ]
    table = Table(
        path,
        pa.table([cells for _, cells in named], [heading for heading, _ in named]),
        rows,
        options,
    )
    if not named:
        return table
    keep = np.ones(len(rows), bool)
    first = clean(table.cells.column(0))
    blanks = [""] * (len(named) - 1)
    empty_rows = [[mark, *blanks] for mark in ("", *END_MARKS)]
    for unwanted in [*empty_rows, table.columns] if blanks else empty_rows:
        positions = np.flatnonzero(pc.equal(first, unwanted[0]))
        for expected, cells in zip(unwanted[1:], table.cells.columns[1:], strict=True):
            if len(positions):
                positions = positions[
                    np.asarray(pc.equal(clean(cells.take(positions)), expected), bool)
                ]
        keep[positions] = False
    return _without_single_quotes(table.keep(keep))


def as_columns(rows: Sequence[Row]) -> list[Column]:
    return [pa.chunked_array([cells], pa.string()) for cells in zip_longest(*rows, fillvalue="")]


def reach(row: Row) -> int:
    """The number of cells up to the last that is filled."""
    return max((position + 1 for position, cell in enumerate(row) if cell.strip()), default=0)


def _without_single_quotes(table: Table) -> Table:
    """openSMILE and Weka put them around the ids."""
    ids = clean(table.cells.column(0))
    if not pc.all(pc.match_substring_regex(ids, "^'.+'$")).as_py():
        return table
    return table.with_text(table.columns[0], pc.utf8_slice_codeunits(ids, 1, -1))


def _names_ids(row: Row, options: TableOptions) -> bool:
    return bool(names.among(row, (*names.ITEM, *names.PATH, *options.item_columns)))


def _sample(path: Path, text: str, options: TableOptions) -> tuple[str, list[list[str]]]:
    """The delimiter that reveals a column of ids, or else splits the rows most evenly; and the
    first rows.
    """

    def merit(rows: list[list[str]]) -> tuple[bool, int, int]:
        split = [row for row in rows if len(row) > 1]
        width, count = max(
            Counter(map(len, split)).items(), key=lambda pair: pair[::-1], default=(1, 0)
        )
        return any(_names_ids(row, options) for row in split[:10]), count, width

    samples = {}
    for delimiter in _DELIMITERS:
        try:
            samples[delimiter] = _first_rows(text, delimiter)
        except csv.Error:  # A field beyond csv's size limit: the wrong delimiter, or an open quote.
            continue
    if not samples:
        raise InputError(f"{path}: this is not a table, or {_UNCLOSED}")
    delimiter = max(samples, key=lambda candidate: merit(samples[candidate]))
    if not any(map(reach, samples[delimiter])):
        raise InputError(f"{path}: the file is empty. It needs a header row and data.")
    return delimiter, samples[delimiter]


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _first_rows(text: str, delimiter: str) -> list[list[str]]:
    return list(islice(_rows(text, delimiter), SAMPLE_ROWS))


def _is_spaced(
    text: str, sample: list[list[str]], header: Row | None, options: TableOptions
) -> bool:
    """R's write.table and Kaldi part cells by spaces.

    `sample` is the best that the other separators made of it.
    """
    filled = [row for row in sample if reach(row)]
    if len(filled[0]) > 1 or (
        len(filled) > 1 and len(filled[1]) > 1 and not text.lstrip().startswith('"')
    ):
        return False
    try:
        first, *body = [row for row in _first_rows(text, " ") if reach(row)] or [[]]
    except csv.Error:
        return False
    is_header = text.lstrip().startswith('"') or _names_ids(first, options)
    is_even = {reach(row) for row in body} in ({reach(first)}, {reach(first) + 1})
    return is_even and reach(body[0]) > 1 and (is_header or len(header or []) > 1)


def _even_columns(text: str, delimiter: str, skipped: int, width: int) -> list[Column] | None:
    """Arrow is fast, but reads neither rows of different lengths nor the quotes in `a, "b, c"`."""
    if delimiter == " " or re.search(re.escape(delimiter) + ' "[^"]', text):
        return None
    headings = list(map(str, range(width)))
    try:
        cells = pyarrow.csv.read_csv(
            pa.BufferReader(text.encode()),
            pyarrow.csv.ReadOptions(
                column_names=headings,
                skip_rows_after_names=skipped,
                block_size=_BLOCK_BYTES,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(headings, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    ends_blank = len(cells) and not cells.columns[-1][-1].as_py()
    return cells.columns if ends_blank else None


def _all_rows(path: Path, text: str, delimiter: str) -> list[list[str]]:
    """But for the blank one at the end."""
    rows: list[list[str]] = []
    try:
        rows.extend(_rows(text, delimiter))
    except csv.Error as error:  # a cell beyond csv's limit of size
        raise InputError(f"{path}, row {len(rows) + 1}: most likely {_UNCLOSED}") from error
    if rows.pop():
        raise InputError(f"{path}, row {len(rows) + 1}: {_UNCLOSED}")
    return rows
