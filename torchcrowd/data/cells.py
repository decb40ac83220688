"""A table as text, with its numbers and the place of each cell in its file."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchcrowd.data import names
from torchcrowd.data.options import TableOptions
from torchcrowd.data.paths import compose
from torchcrowd.errors import InputError, listing

Column: TypeAlias = pa.Array | pa.ChunkedArray

# What R, pandas, Excel, SQL and JavaScript write for a missing value.
NOT_A_NUMBER = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "null", "NULL", "undefined")

_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_GROUPED = r"[+-]?[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+(?:{mark}[0-9]*)?"
_THOUSANDS = {"point": ",", "comma": "."}
_MARK = {"point": ".", "comma": ","}

_INVISIBLE = "\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"
_SUMMARIES = ("total", "totals", "sum", "mean", "average")
_BLANKS = pa.array(["", *NOT_A_NUMBER])


@dataclass(frozen=True)
class Table:
    """`rows` holds each row's number in its file, as a spreadsheet shows it. An unnamed column is
    called ''.

    `notes` say how it was read. If it was reshaped, `headings` are the file's own.
    """

    path: Path
    cells: pa.Table
    rows: np.ndarray
    options: TableOptions
    sheet: str | None = None
    notes: tuple[str, ...] = ()
    headings: tuple[str, ...] = ()

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, path: Path, options: TableOptions) -> "Table":
        """For rows that another kind of file gave."""
        return cls(
            path,
            pa.Table.from_pandas(frame, preserve_index=False),
            np.arange(1, len(frame) + 1),
            options,
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return str(self.path) if self.sheet is None else f"{self.path}, sheet {self.sheet}"

    @property
    def columns(self) -> list[str]:
        return list(self.cells.column_names)

    def place(self, position: int, column: str | None = None) -> str:
        return f"{self}, row {self.rows[position]}" + (
            f", column {column}" if column and not self.headings else ""
        )

    def keep(self, mask: np.ndarray) -> "Table":
        return (
            self
            if mask.all()
            else replace(self, cells=self.cells.filter(pa.array(mask)), rows=self.rows[mask])
        )

    def with_text(self, column: str, cells: pd.Series | np.ndarray | Column) -> "Table":
        position, text = self.columns.index(column), pa.array(cells, pa.string())
        return replace(self, cells=self.cells.set_column(position, column, text))

    def head(self, count: int) -> "Table":
        return replace(self, cells=self.cells[:count], rows=self.rows[:count])

    def describe_roles(self, form: str, roles: dict[str, list[str]]) -> str:
        """The columns of each role, and those that have none."""
        used = {column for columns in roles.values() for column in columns}
        used |= {self.find([part]) or part for part in self.options.item_columns}
        unused = [column or "the unnamed one" for column in self.columns if column not in used]
        named = {
            role: [column or "the first column" for column in columns]
            for role, columns in roles.items()
        }
        given = "; ".join(
            f"{role}: {listing(columns)}" for role, columns in named.items() if columns
        )
        return f"{self}: {form} ({given})." + (
            f" Other columns, not used for this: {listing(unused, 40)}." * bool(unused)
        )

    def find(self, usual: Sequence[str], besides: Sequence[str | None] = ()) -> str | None:
        """The column that has the earliest of the `usual` names, in any case."""
        passed_over = set(besides)
        columns = [column for column in self.columns if column not in passed_over]
        keys = [names.name_key(column) for column in columns]
        for name in usual:
            if name in columns:
                return name
            if names.name_key(name) in keys:
                return columns[keys.index(names.name_key(name))]
        return None

    def require(self, name: str, flag: str) -> str:
        if (column := self.find([name])) is None:
            raise InputError(
                f"{self}: no column is called {name}. Choose {flag} from: {listing(self.columns)}."
            )
        return column

    def choose(self, patterns: Sequence[str], flag: str) -> list[str]:
        """The columns that a flag names, in the table's order. In a name, * stands for any text."""
        chosen = set()
        for pattern in map(str, patterns):
            form = re.compile(
                ".*".join(map(re.escape, re.split(r"\*+", pattern))), re.IGNORECASE | re.DOTALL
            )
            matches = (
                [column for column in self.columns if form.fullmatch(column)]
                if "*" in pattern
                else []
            )
            chosen.update(matches or [self.require(pattern, flag)])
        return [column for column in self.columns if column in chosen]

    def with_joined_ids(self) -> "Table":
        """With a column for an id of several, as `song1/A`, if the table has them all."""
        parts = [self.find([name]) for name in self.options.item_columns]
        if len(parts) < 2 or None in parts:
            return self
        cells = [clean(self._raw(part)) for part in parts if part is not None]
        joined = pc.binary_join_element_wise(*cells, "/")
        for part in cells:
            joined = pc.if_else(pc.equal(part, ""), "", joined)
        return replace(self, cells=self.cells.append_column(self.options.item_heading, joined))

    def find_item_column(self) -> str | None:
        if self.options.item_heading is not None:
            return self.find([self.options.item_heading, "item"])
        if (column := self.find(names.ITEM)) is not None:
            return column
        # R and pandas write row names under an empty heading.
        return self.columns[0] if names.is_index(self.columns[0]) else None

    def item_column(self) -> str:
        if (column := self.find_item_column()) is None:
            raise InputError(
                f"{self}: no column is called {self.options.item_heading or 'item'}; the header "
                f"reads {listing(self.columns)}. Name the column of ids with --item_column, or "
                "pass --layout by_rater if each row is a rater. If that row is data, add a header "
                'row or, for ratings, pass one like --columns "[item,annotator,label]". Pairwise '
                "preferences are not read."
            )
        return column

    @cached_property
    def ids(self) -> pd.Series:
        return self.text(self.item_column())

    def refuse_summary_row(self, column: str | None = None) -> None:
        ids = self.ids if column is None else self.text(column)
        last = ids.iloc[-1]
        if last.casefold().rstrip(":") in _SUMMARIES and (ids == last).sum() == 1:
            raise InputError(
                f"{self.place(-1)}: '{last}' looks like a summary. Delete it or, if it is an "
                "item, move it up."
            )

    def data_columns(self, besides: Collection[str]) -> list[str]:
        """The columns other than `besides` and a leading index. Each must have a name."""
        columns = self.columns[1:] if names.is_index(self.columns[0]) else self.columns
        if "" in columns:
            raise InputError(
                f"{self}: the column after {columns[columns.index('') - 1]} has no heading. Name "
                "it."
            )
        return [column for column in columns if column not in besides]

    def text(self, column: str) -> pd.Series:
        """The cleaned cells, indexed by position."""
        try:
            return pd.Series(pd.array(clean(self._raw(column)), dtype="str"), name=column)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
            raise InputError(
                f"{self}: column {column} holds neither text nor numbers. Remove it."
            ) from error

    def frame(self, columns: Sequence[str]) -> pd.DataFrame:
        return pd.DataFrame({column: self.text(column) for column in columns})

    def filled(self, column: str) -> pd.Series:
        """As `text`, for a column that may not have a blank."""
        cells = self.text(column)
        self.refuse_blanks(column, np.flatnonzero(cells == ""))
        return cells

    def refuse_blanks(self, column: str, positions: np.ndarray) -> None:
        if len(positions):
            raise InputError(
                f"{self.place(positions[0], column)}: the cell is blank. Fill it in, or delete "
                "the row."
            )

    def unique_ids(self, column: str, remedy: str = "Keep one row for each.") -> pd.Index:
        ids = pd.Index(self.filled(column), name="item")
        if not ids.is_unique:
            repeats = np.flatnonzero(ids.duplicated())
            raise InputError(
                f"{self.place(repeats[0])}: duplicate items ({listing(ids[repeats].unique())}). "
                f"{remedy}"
            )
        return ids

    def blanked(self, words: Sequence[str]) -> "Table":
        """With a blank in place of each of these words."""
        cells = self.cells.columns
        markers = pa.array(words, pa.string())
        for position, column in enumerate(cells):
            if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
                cells[position] = pc.if_else(pc.is_in(clean(column), markers), None, column)
        return replace(self, cells=pa.table(cells, self.columns))

    def numbers(self, columns: Sequence[str]) -> np.ndarray:
        """[rows, columns] float64; NaN for a blank or NA. Anything else that is not a finite number
        is refused.
        """
        values = np.empty((len(self), len(columns)), order="F")
        for position, column in enumerate(columns):
            if (plain := self._plain_numbers(column)) is None:
                # One odd cell can change what 1.234 means in every column.
                return self._local_numbers(columns)
            values[:, position] = plain
        return values

    def numbers_or_nan(self, column: str | None) -> np.ndarray:
        """[rows] float64, for a column that `find` may not have found."""
        return self.numbers([column])[:, 0] if column else np.full(len(self), np.nan)

    def _raw(self, column: str) -> Column:
        positions = self.cells.schema.get_all_field_indices(column)
        if len(positions) > 1 and column:
            raise InputError(
                f"{self}: {len(positions)} columns are called {column}. Give each its own heading, "
                "such as Ann_G, in a single header row."
            )
        return self.cells.column(positions[0])

    def _plain_numbers(self, column: str) -> np.ndarray | None:
        """One cast reads the usual column."""
        cells = self._raw(column)
        if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
            if self.options.decimal == "comma":
                return None
            cells = pc.if_else(pc.is_in(cells, _BLANKS), None, cells)
        try:
            values: np.ndarray = cells.cast(pa.float64(), safe=False).to_numpy()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return None
        return None if np.isinf(values).any() else values

    def _local_numbers(self, columns: Sequence[str]) -> np.ndarray:
        cells = pd.concat([self.text(column) for column in columns], ignore_index=True)
        values = parse_numbers(cells, self.options.decimal, self)
        if len(
            typos := np.flatnonzero(np.isnan(values) & ~cells.isin(["", *NOT_A_NUMBER]).to_numpy())
        ):
            column, position = divmod(int(typos[0]), len(self))
            raise InputError(
                f"{self.place(position, columns[column])}: '{cells.iloc[typos[0]]}' is not a "
                "finite number. Correct it, leave the cell blank, or remove the column (in "
                "training, with --ignore_columns)."
            )
        return values.reshape(len(columns), len(self)).T


def clean(cells: Column) -> Column:
    """Cells as trimmed, NFC-composed, unescaped text; an empty cell is ''."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    cells = _unescape(pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null("")))
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    distinct = pc.unique(cells)
    composed = [compose(cell).strip(_INVISIBLE) for cell in distinct.to_pylist()]
    return pa.array(composed, pa.string()).take(pc.index_in(cells, distinct))


def escape(cells: Column) -> Column:
    """Put an apostrophe before text that a spreadsheet would run as a formula, or that looks
    escaped already.

    Numbers and a lone sign are left alone. `clean` takes the apostrophe off again.
    """
    risky = pc.match_substring_regex(cells, r"^'*\s*[=+\-@]")
    if not pc.any(risky).as_py():
        return cells
    harmless = pc.match_substring_regex(cells, f"^(?:{_NUMBER}|[+-])$")
    return pc.if_else(
        pc.and_not(risky, harmless), pc.replace_substring_regex(cells, r"(?s)^(.*)$", r"'\1"), cells
    )


def parse_numbers(cells: pd.Series, decimal: str, source: object) -> np.ndarray:
    """float64 values of text cells, NaN where a cell is not a finite number.

    `decimal` settles unclear cells.
    """
    cells = cells.astype("str").str.replace("\N{MINUS SIGN}", "-")
    point = _parse(cells, "point")
    has_comma = cells.str.contains(",", regex=False).to_numpy(bool)
    if decimal != "comma" and not has_comma.any():
        return point
    comma = _parse(cells, "comma")
    needs_point = np.isnan(comma) & ~np.isnan(point)
    needs_comma = np.isnan(point) & ~np.isnan(comma)
    unclear = np.abs(point - comma) > 0
    # Cells such as 0,5 show what the comma in 1,234 means; nothing shows what the point in 1.234
    # beside them means.
    if needs_comma.any() and not needs_point.any() and has_comma[unclear].all():
        decimal = "comma"
    elif needs_point.any() and not has_comma.any():
        decimal = "point"
    if decimal == "auto" and unclear.any():
        raise InputError(
            f"{source}: the mark in {cells[unclear].iloc[0]} may separate decimals or thousands. "
            "Pass --decimal comma or --decimal point."
        )
    return np.where(needs_comma | (unclear & (decimal == "comma")), comma, point)


def _parse(cells: pd.Series, decimal: str) -> np.ndarray:
    separator = f"[{_THOUSANDS[decimal]}' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
    grouped = cells.str.fullmatch(_GROUPED.format(separator=separator, mark=f"[{_MARK[decimal]}]"))
    if grouped.any():
        cells = cells.mask(grouped, cells.str.replace(separator, "", regex=True))
    valid = cells.str.fullmatch(_NUMBER.replace(r"\.", f"[{_MARK[decimal]}]")).to_numpy(bool)
    values = np.full(len(cells), np.nan)
    values[valid] = cells[valid].str.replace(",", ".").astype("float64[pyarrow]").to_numpy(float)
    return np.where(np.isfinite(values), values, np.nan)


def _unescape(cells: Column) -> Column:
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    return pc.if_else(
        pc.match_substring_regex(cells, r"^'+\s*[=+\-@]"), pc.utf8_slice_codeunits(cells, 1), cells
    )
