"""Reading delimited text: its encoding, its separator and its header row."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchcrowd.data import names
from torchcrowd.data.files import read_text
from torchcrowd.data.options import TableOptions
from torchcrowd.data.table import Table, clean
from torchcrowd.errors import InputError

SAMPLE_ROWS = 100
END_MARKS = ("```", "END OF FILE")  # after a table pasted from Markdown, or exported by Gorilla

Row = Sequence[str]

_DELIMITERS = "\t;,|"
_SAMPLE_CHARACTERS = 1 << 22
_BLOCK_BYTES = 1 << 24
_UNCLOSED = "a double quote is opened and never closed. Close or remove it, or restore the file if it was cut short."


def read_delimited(path: Path, options: TableOptions, header: Sequence[str] | None) -> Table:
    """`header` names the columns of a file that has no header row."""
    text = read_text(path, options.encoding)
    delimiter, sample = _sample(path, text[:_SAMPLE_CHARACTERS], options)
    quotes_row_names = re.match(r'"[^\n]*\n"[^"]*",', text) is not None
    if _is_spaced(text[:_SAMPLE_CHARACTERS], sample, header, options):
        delimiter = " "
    if delimiter == " " or any(cell.startswith(' "') for row in sample for cell in row):
        text = _without_padding(text, delimiter)
        sample = _first_rows(text[:_SAMPLE_CHARACTERS], delimiter)
    header, skipped = find_header(sample, options) if header is None else (list(header), 0)
    body = [row for row in sample[skipped:] if reach(row)]
    # With commas, one cell too many may be a decimal comma instead.
    has_row_names = delimiter != "," or (quotes_row_names and len({row[0] for row in body}) == len(body))
    if has_row_names and body and all(len(row) == reach(row) == len(header) + 1 for row in body):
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
    # Some writers leave the same last cells off every row.
    whole = min(reach(header), max(map(len, body[:-1]), default=width))
    cut = ragged.get(last - 1, [])
    if not ends_in_newline and reach(cut) > 0 and len(cut) < whole and cut[0] not in END_MARKS:
        raise InputError(f"{path}, row {last - 1}: the file ends in the middle of this row. Restore or complete it.")
    first = int(np.searchsorted(rows, skipped + 1))
    cells, rows = _with_ragged(path, cells[first:-1], rows[first:-1], ragged)
    _refuse_overflow(path, cells, rows, len(header))
    return build_table(path, header, cells.columns, rows, options)


def find_header(rows: Sequence[Row], options: TableOptions) -> tuple[list[str], int]:
    """The column names, and how many rows precede the data. At least one of `rows` is not blank."""
    rows = [[cell.strip() for cell in row] for row in rows]
    filled = [sum(map(bool, row)) for row in rows]
    # A title has one cell, or stops short of the table's usual right edge.
    candidates = [number for number, count in enumerate(filled) if count >= min(2, max(filled))]
    edge = statistics.median_high(reach(rows[number]) for number in candidates)
    full = next(number for number in candidates if reach(rows[number]) >= edge)
    usual = [_usual_names(row, options) for row in rows]
    # The header stops short too, if it leaves row names or the last columns without a heading.
    above = [n for n in candidates if n < full and usual[n] > usual[full] and _names_ids(rows[n], options)]
    # Over a narrow table, a title such as `Date, 3 May` is a full row.
    below = [n for n in candidates if not usual[full] and usual[n] == filled[n] > 1]
    top = [*above[-1:], *below, full][0]
    return list(rows[top]), top + 1


def build_table(
    path: Path, header: Row, columns: Sequence[pa.ChunkedArray], rows: np.ndarray, options: TableOptions
) -> Table:
    """Name the columns. Drop empty unnamed columns, empty rows, and repeats of the header from joined files."""
    headings = clean(pa.array([*header, *[""] * (len(columns) - len(header))], pa.string())).to_pylist()
    named = [
        (heading, cells)
        for heading, cells in zip(headings, columns, strict=False)
        if heading or pc.any(pc.not_equal(clean(cells), "")).as_py()
    ]
    table = Table(path, pa.table([cells for _, cells in named], [heading for heading, _ in named]), rows, options)
    if not named:
        return table
    keep = np.ones(len(rows), bool)
    first = clean(table.cells.column(0))
    blanks = [""] * (len(named) - 1)
    for unwanted in (["", *blanks], *([mark, *blanks] for mark in END_MARKS), *([table.columns] if blanks else [])):
        positions = np.flatnonzero(pc.equal(first, unwanted[0]))
        for expected, cells in zip(unwanted[1:], table.cells.columns[1:], strict=True):
            if len(positions):
                positions = positions[np.asarray(pc.equal(clean(cells.take(positions)), expected), bool)]
        keep[positions] = False
    return _without_single_quotes(table.keep(keep))


def reach(row: Row) -> int:
    """The number of cells up to the last that is filled."""
    return max((position + 1 for position, cell in enumerate(row) if cell.strip()), default=0)


def _without_single_quotes(table: Table) -> Table:
    """openSMILE and Weka put them around the ids."""
    first = table.cells.column(0)
    if not len(first) or not str(first[0].as_py()).startswith("'"):
        return table
    first = clean(first)
    if not pc.all(pc.match_substring_regex(first, "^'.+'$")).as_py():
        return table
    return replace(table, cells=table.cells.set_column(0, table.columns[0], pc.utf8_slice_codeunits(first, 1, -1)))


def _names_ids(row: Row, options: TableOptions) -> bool:
    known = {names.name_key(name) for name in (*names.ITEM, *names.PATH, *options.item_columns)}
    return not known.isdisjoint(map(names.name_key, row))


def _usual_names(row: Row, options: TableOptions) -> int:
    known = names.HEADINGS | set(map(names.name_key, options.item_columns))
    return sum(names.name_key(cell) in known for cell in row)


def _sample(path: Path, text: str, options: TableOptions) -> tuple[str, list[list[str]]]:
    """The delimiter that reveals a column of ids, or else splits the rows most evenly; and the first rows."""

    def merit(rows: list[list[str]]) -> tuple[bool, int, int]:
        split = [row for row in rows if len(row) > 1]
        width, count = max(Counter(map(len, split)).items(), key=lambda pair: pair[::-1], default=(1, 0))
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


def _first_rows(text: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter == " ")
    return list(islice(reader, SAMPLE_ROWS))


def _is_spaced(text: str, sample: list[list[str]], header: Row | None, options: TableOptions) -> bool:
    """R's write.table and Kaldi part cells by spaces. `sample` is the best that the other separators made of it."""
    filled = [row for row in sample if reach(row)]
    if len(filled[0]) > 1 or (len(filled) > 1 and len(filled[1]) > 1 and not text.lstrip().startswith('"')):
        return False
    try:
        first, *body = [row for row in _first_rows(text, " ") if reach(row)] or [[]]
    except csv.Error:
        return False
    is_header = text.lstrip().startswith('"') or _names_ids(first, options)
    is_even = {reach(row) for row in body} in ({reach(first)}, {reach(first) + 1})
    return is_even and reach(body[0]) > 1 and (is_header or len(header or []) > 1)


def _without_padding(text: str, delimiter: str) -> str:
    """Arrow does not see the quotes in `a, "b, c"`; csv does."""
    rewritten = io.StringIO()
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    trimmed = (row[: reach(row)] for row in rows)
    csv.writer(rewritten, delimiter=delimiter).writerows(trimmed if delimiter == " " else rows)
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
