"""Rows of text as a table: finding the separator, the header and the rows that hold no data."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from torchcrowd.data import names
from torchcrowd.data.cells import Column, Table, clean
from torchcrowd.data.options import TableOptions
from torchcrowd.data.paths import read_text
from torchcrowd.errors import InputError

Row = list[str]

_SAMPLE_ROWS = 100
_SAMPLE_CHARACTERS = 2**22
_BLOCK_BYTES = 2**24
_END_MARKS = ("```", "END OF FILE")  # after a table pasted from Markdown, or exported by Gorilla
_TOO_LONG = "a cell, such as a transcript, is too long (the limit is 131,072 characters)"
_UNCLOSED = (
    "a double quote is opened and never closed. Close or remove it, or restore the file if it was "
    "cut short."
)


def read_delimited(path: Path, options: TableOptions, header: Row | None) -> Table:
    """`header` names the columns of a file that has no header row."""
    text = read_text(path, options.encoding)
    delimiter, sample = _find_delimiter(path, text[:_SAMPLE_CHARACTERS], header, options)
    header, skipped = find_header(sample, options, header)
    if delimiter == " ":
        header = header[: reach(header)]
    body = list(filter(reach, sample[skipped:]))
    # R's write.table gives row names no heading. With commas, one cell too many may be a decimal
    # comma instead, so the names must be quoted and distinct.
    is_named = re.match(r'"[^\n]*\n"[^"]*",', text) and len({row[0] for row in body}) == len(body)
    if (delimiter != "," or is_named) and set(map(reach, body)) == {len(header) + 1}:
        header = ["", *header]

    # The added blank row comes back as one unless an open quote swallows it.
    is_unfinished = not text.endswith(("\n", "\r"))
    text += "\n" if text.endswith("\n") else "\n\n"
    columns = _even_columns(text, delimiter, skipped, max(map(len, [header, *body])))
    if columns is None:
        lines = _all_rows(path, text, delimiter)
        last = lines[-1]
        # Some writers leave the same last cells off every row.
        whole = min(reach(header), max(map(len, body[:-1] or [header])))
        if is_unfinished and reach(last) and len(last) < whole and last[0] not in _END_MARKS:
            raise InputError(
                f"{path}, row {len(lines)}: the file ends in the middle of this row. Restore or "
                "complete it."
            )
        columns = as_columns([*lines[skipped:], [""] * len(header)])
    rows = np.arange(len(columns[0]), dtype=np.int32) + skipped + 1
    for column in columns[len(header) :]:
        if len(long := rows[_is_filled(column)]):
            raise InputError(
                f"{path}, row {long[0]}: there are more cells than the header has. "
                "Put double quotes around any value that contains the separator, "
                "such as a decimal comma."
            )
    return build_table(path, header, columns, rows, options)


def find_header(rows: list[Row], options: TableOptions, given: Row | None) -> tuple[Row, int]:
    """The column names, and how many rows precede the data. At least one of `rows` is not blank."""
    if given is not None:
        return given, 0
    rows = [[cell.strip() for cell in row] for row in rows[:_SAMPLE_ROWS]]
    filled = [sum(map(bool, row)) for row in rows]
    usual = [len(usual_headings(row, options)) for row in rows]
    # A title has one cell, or stops short of the table's usual right edge.
    candidates = [n for n, count in enumerate(filled) if count >= min(2, max(filled))]
    edge = statistics.median_high(reach(rows[n]) for n in candidates)
    full = next(n for n in candidates if reach(rows[n]) >= edge)
    # The header stops short too, if it leaves row names or the last columns without a heading.
    above = [
        n for n in candidates if n < full and usual[n] > usual[full] and _has_ids(rows[n], options)
    ]
    # Over a narrow table, a title such as `Date, 3 May` is a full row.
    below = [n for n in candidates if not usual[full] and usual[n] == filled[n] > 1]
    top = [*above[-1:], *below, full][0]
    return rows[top], top + 1


def usual_headings(row: Iterable[str], options: TableOptions) -> Row:
    return names.among(row, [*names.HEADINGS, *options.item_columns])


def build_table(
    path: Path, header: Row, columns: list[Column], rows: np.ndarray, options: TableOptions
) -> Table:
    """Drop empty unnamed columns, empty rows, and repeats of the header from joined files."""
    padded = [*header, *[""] * len(columns)]
    headings, kept = [], []
    for heading, cells in zip(clean(pa.array(padded)).to_pylist(), columns, strict=False):
        if heading or _is_filled(cells).any():
            headings.append(heading)
            kept.append(cells)
    table = Table(path, pa.table(kept, headings), rows, options)
    if not kept:
        return table

    blanks = [""] * (len(kept) - 1)
    unwanted = [[mark, *blanks] for mark in ("", *_END_MARKS)]
    if blanks:
        unwanted.append(headings)
    first = clean(kept[0])
    is_data = np.ones(len(rows), bool)
    for row in unwanted:
        positions = np.flatnonzero(pc.equal(first, row[0]))
        for expected, cells in zip(row[1:], kept[1:], strict=True):
            if len(positions):
                positions = positions[pc.equal(clean(cells.take(positions)), expected)]
        is_data[positions] = False
    table = table.keep(is_data)

    ids = first.filter(is_data)
    if pc.all(pc.match_substring_regex(ids, "^'.+'$")).as_py():  # as openSMILE and Weka write them
        return table.with_text(headings[0], pc.utf8_slice_codeunits(ids, 1, -1))
    return table


def as_columns(rows: Iterable[Row]) -> list[Column]:
    return [pa.chunked_array([cells], "string") for cells in zip_longest(*rows, fillvalue="")]


def reach(row: Row) -> int:
    """The number of cells up to the last that is filled."""
    return max((number for number, cell in enumerate(row, 1) if cell.strip()), default=0)


def _is_filled(cells: Column) -> np.ndarray:
    return np.array(pc.not_equal(clean(cells), ""))


def _has_ids(row: Row, options: TableOptions) -> bool:
    return bool(names.among(row, [*names.ITEM, *names.PATH, *options.item_columns]))


def _find_delimiter(
    path: Path, text: str, header: Row | None, options: TableOptions
) -> tuple[str, list[Row]]:
    """The one that reveals a column of ids, or else splits most evenly; and the first rows."""
    samples = {}
    for delimiter in "\t;,| ":
        with suppress(csv.Error):  # a cell beyond csv's limit: the wrong delimiter or an open quote
            samples[delimiter] = list(islice(_rows(text, delimiter), _SAMPLE_ROWS))
    spaced = samples.pop(" ", [])
    if not samples:
        raise InputError(f"{path}: this is not a table, {_TOO_LONG}, or {_UNCLOSED}")

    def merit(delimiter: str) -> tuple[bool, tuple[int, int]]:
        split = [row for row in samples[delimiter] if len(row) > 1]
        widths = list(map(len, split))
        commonest = max(((widths.count(width), width) for width in widths), default=(0, 1))
        return any(_has_ids(row, options) for row in split[:10]), commonest

    delimiter = max(samples, key=merit)
    filled = list(filter(reach, samples[delimiter]))
    if not filled:
        raise InputError(f"{path}: the file is empty. It needs a header row and data.")

    # R's write.table and Kaldi part cells by spaces.
    is_quoted = text.lstrip().startswith('"')
    is_split = any(len(row) > 1 for row in filled[: 1 if is_quoted else 2])
    first, *body = list(filter(reach, spaced)) or [[]]
    is_even = set(map(reach, body)) in ({reach(first)}, {reach(first) + 1})
    has_header = is_quoted or _has_ids(first, options) or len(header or []) > 1
    if not is_split and is_even and reach(body[0]) > 1 and has_header:
        return " ", spaced
    return delimiter, samples[delimiter]


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _even_columns(text: str, delimiter: str, skipped: int, width: int) -> list[Column] | None:
    """Arrow is fast, but reads neither rows of different lengths nor the quotes in `a, "b, c"`."""
    if delimiter == " " or re.search(re.escape(delimiter) + ' "[^"]', text):
        return None
    headings = list(map(str, range(width)))
    try:
        cells = read_csv(
            pa.BufferReader(text.encode()),
            ReadOptions(
                column_names=headings,
                skip_rows_after_names=skipped,
                block_size=_BLOCK_BYTES,
                use_threads=False,
            ),
            ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
            ConvertOptions(column_types=dict.fromkeys(headings, "string")),
        )
    except pa.ArrowInvalid:
        return None
    ends_blank = len(cells) and not cells[-1][-1].as_py()
    return cells.columns if ends_blank else None


def _all_rows(path: Path, text: str, delimiter: str) -> list[Row]:
    """But for the blank one at the end."""
    rows: list[Row] = []
    try:
        rows.extend(_rows(text, delimiter))
    except csv.Error as error:  # a cell beyond csv's limit of size
        raise InputError(f"{path}, row {len(rows) + 1}: {_TOO_LONG}, or {_UNCLOSED}") from error
    if rows.pop():
        raise InputError(f"{path}, row {len(rows) + 1}: {_UNCLOSED}")
    return rows
