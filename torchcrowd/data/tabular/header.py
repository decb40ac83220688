"""Finding the header among a table's first rows, and fitting it to the rows below."""

import statistics
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchcrowd.data.options import TableOptions
from torchcrowd.data.tabular import names
from torchcrowd.data.tabular.table import Table, clean

SAMPLE_ROWS = 100
CODE_FENCE = "```"  # ends a table that was pasted from Markdown

Row = Sequence[str]


def reach(row: Row) -> int:
    """The number of cells up to the last that is filled."""
    return max((position + 1 for position, cell in enumerate(row) if cell.strip()), default=0)


def id_position(row: Row, options: TableOptions) -> int | None:
    """Where a row names the column of ids, if it does."""
    known = {names.name_key(name) for name in (*names.ITEM, "path", options.item_column or "item")}
    return next((position for position, cell in enumerate(row) if names.name_key(cell) in known), None)


def find_header(rows: Sequence[Row], options: TableOptions) -> tuple[list[str], int]:
    """The column names, and how many rows precede the data. At least one of `rows` is not blank."""
    rows = [[cell.strip() for cell in row] for row in rows]
    filled = [sum(map(bool, row)) for row in rows]
    # A title has one cell, or stops short of the table's usual right edge.
    candidates = [number for number, count in enumerate(filled) if count >= min(2, max(filled))]
    edge = statistics.median_high(reach(rows[number]) for number in candidates)
    full = next(number for number in candidates if reach(rows[number]) >= edge)
    named = [number for number in candidates if id_position(rows[number], options) is not None]
    # Below the first full row, `name` or `sample` may be an id, so it counts as a heading only as a last resort.
    row_names = names.is_index(rows[full][0]) and all(rows[full][1:edge]) and not _repeats(rows[full])
    top = max((number for number in named if number <= full), default=named[0] if named and not row_names else full)
    if top - 1 in candidates and _repeats(rows[top]):
        return _join_levels(rows[top - 1], rows[top]), top + 1
    if top + 1 in candidates and _is_lower_level(rows[top], rows[top + 1], id_position(rows[top], options) or 0):
        return _join_levels(rows[top], rows[top + 1]), top + 2
    return list(rows[top]), top + 1


def _is_lower_level(upper: Row, lower: Row, ids: int) -> bool:
    """A row with no id that repeats its headings, below a row whose headings span several columns."""
    spans = _repeats(upper) or "" in upper[ids + 1 : reach(lower)]
    return spans and _repeats(lower) and not any(lower[: ids + 1])


def _repeats(row: Row) -> bool:
    cells = [cell for cell in row if cell]
    return len(set(cells)) < len(cells)


def _join_levels(upper: Row, lower: Row) -> list[str]:
    """Raters above traits, or the reverse. A merged cell is stored in its first column only."""
    joined, spanning = [], ""
    for above, below in zip_longest(upper, lower, fillvalue=""):
        spanning = above or spanning
        joined.append(f"{spanning} {below}".strip() if list(lower).count(below) > 1 and below else below or above)
    return joined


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
    keep, first = np.ones(len(rows), bool), clean(table.cells.column(0))
    blanks = [""] * (len(named) - 1)
    for unwanted in (["", *blanks], [CODE_FENCE, *blanks], *([table.columns] if blanks else [])):
        positions = np.flatnonzero(pc.equal(first, unwanted[0]))
        for expected, cells in zip(unwanted[1:], table.cells.columns[1:], strict=True):
            if len(positions):
                positions = positions[np.asarray(pc.equal(clean(cells.take(positions)), expected), bool)]
        keep[positions] = False
    return table.keep(keep)
