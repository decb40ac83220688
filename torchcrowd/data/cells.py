"""A table's cells as text or numbers, and the place of each in its file."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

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
_FORMULA = r"'*\s*[=+\-@]"
_INVISIBLE = "\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"
_SUMMARY = re.compile(r"(?i)((grand )?totals?|all|sum|mean|average|median|sd|std|stdev):?")


@dataclass(frozen=True, eq=False)
class Table:
    """The cells of one file or sheet. An unnamed column is called ''.

    `rows` holds each row's number in the file, as a spreadsheet shows it. `notes` say how it was
    read. If it was reshaped, `headings` are the file's own.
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
        cells = pa.Table.from_pandas(frame, preserve_index=False)
        return cls(path, cells, np.arange(len(frame)) + 1, options)

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return str(self.path) if self.sheet is None else f"{self.path}, sheet {self.sheet}"

    def __contains__(self, name: str) -> bool:
        """Whether a column has this name, in any case."""
        return bool(self.find([name]))

    @property
    def columns(self) -> list[str]:
        return self.cells.column_names

    @property
    def distinct_columns(self) -> list[str]:
        """Those whose heading no other has, and so can be read."""
        return pd.Index(self.columns).drop_duplicates(keep=False).tolist()

    def place(self, position: int, column: str | None = None) -> str:
        row = f"{self}, row {self.rows[position]}"
        return f"{row}, column {column}" if column and not self.headings else row

    def keep(self, mask: np.ndarray | pd.Series) -> "Table":
        if mask.all():
            return self
        return replace(self, cells=self.cells.filter(pa.array(mask)), rows=self.rows[mask])

    def without(self, columns: names.Names) -> "Table":
        """Without the columns that have these names, in any case."""
        others = names.without(self.columns, columns)
        kept = [position for position, name in enumerate(self.columns) if name in others]
        return replace(self, cells=self.cells.select(kept))

    def renamed(self, headings: dict) -> "Table":
        columns = [headings.get(column, column) for column in self.columns]
        return replace(self, cells=self.cells.rename_columns(columns))

    def with_text(self, column: str, cells: pd.Series | np.ndarray | Column) -> "Table":
        """The column is replaced, or else added."""
        text = pa.array(cells, "string")
        if column not in self.columns:
            return replace(self, cells=self.cells.append_column(column, text))
        return replace(self, cells=self.cells.set_column(self.columns.index(column), column, text))

    def with_note(self, note: str) -> "Table":
        return replace(self, notes=(*self.notes, note))

    def describe_roles(self, form: str, roles: Mapping[str, Any]) -> str:
        """The column or columns of each role, if it has any; and the others.

        Those are not called unused, since a flag such as --by may use them later.
        """
        used = names.among(self.columns, self.options.item_columns)
        given = []
        for role, columns in roles.items():
            if columns := [columns] if isinstance(columns, str) else columns:
                used += columns
                shown = [name or "the first column" for name in columns]
                given.append(f"{role}: {listing(shown, 10 if role == 'items' else 40)}")
        rest = [column or "the unnamed one" for column in self.columns if column not in used]
        others = f" Other columns: {listing(rest, 40)}." if rest else ""
        return f"{self}: {form} ({'; '.join(given)}).{others}"

    def find(self, usual: names.Names, besides: Collection[str | None] = ()) -> str | None:
        """The column that has the earliest of the `usual` names, in any case."""
        return names.find([column for column in self.columns if column not in besides], usual)

    def require(self, name: str, flag: str) -> str:
        column = self.find([name])
        if column is None:
            raise InputError(
                f"{self}: no column is called {name}. Choose {flag} from: {listing(self.columns)}."
            )
        return column

    def choose(self, patterns: Sequence[str], flag: str) -> list[str]:
        """The columns that a flag names, in the table's order. In a name, * stands for any text."""
        chosen = set()
        for pattern in map(str, patterns):
            form = re.compile("(?is)" + re.sub(r"(\\\*)+", ".*", re.escape(pattern)))
            matches = list(filter(form.fullmatch, self.columns)) if "*" in pattern else []
            chosen.update(matches or [self.require(pattern, flag)])
        return [column for column in self.columns if column in chosen]

    def with_joined_ids(self) -> "Table":
        """With a column for an id of several, as `song1/A`, if the table has them all."""
        columns: list = [self.find([name]) for name in self.options.item_columns]
        if len(columns) < 2 or None in columns:
            return self
        ids, *others = (self.text(column).replace("", None) for column in columns)
        for part in others:
            ids += "/" + part
        return self.with_text(self.options.item_heading, ids)

    def find_item_column(self) -> str | None:
        if self.options.item_heading:
            return self.find([self.options.item_heading, "item"])
        first = self.columns[0]  # R and pandas write row names under an empty heading
        return self.find(names.ITEM) or (first if first in names.INDEX else None)

    def item_column(self) -> str:
        column = self.find_item_column()
        if column is None:
            if any(len(names.among(self.columns, sides)) == 2 for sides in names.SIDES):
                raise InputError(
                    f"{self} seems to hold preferences, and a label for each item is needed here. "
                    "Give it to aggregate, without --scale, and pass the consensus.csv of that "
                    "run instead. If it holds ratings, name its ids with --item_column."
                )
            raise InputError(
                f"{self}: no column is called {self.options.item_heading or 'item'}; the header "
                f"reads {listing(self.columns)}. Name the column of ids with --item_column, or "
                "with --unit if several recordings share each id, or "
                "pass --layout by_rater if each row is a rater. If that row is data, add a header "
                'row or, for ratings, pass one like --columns "[item,annotator,label]". Pairwise '
                "preferences need the columns left, right and label, or winner and loser."
            )
        return column

    @cached_property
    def ids(self) -> pd.Series:
        return self.text(self.item_column())

    def refuse_summary_row(self, ids: pd.Series) -> None:
        last = ids.iloc[-1]
        if _SUMMARY.fullmatch(last) and (ids == last).sum() == 1:
            raise InputError(
                f"{self.place(-1)}: '{last}' looks like a summary. Delete it or, if it is an "
                "item, move it up."
            )

    def refuse_unnamed(self) -> None:
        """Only the first column, which may hold row names, can do without a heading."""
        for previous, column in pairwise(self.columns):
            if not column:
                raise InputError(
                    f"{self}: the column after {previous or 'the first'} has no heading. Name it."
                )

    def data_columns(self, besides: str | None) -> list[str]:
        """The columns other than `besides` and a leading index. Each must have a name."""
        self.refuse_unnamed()
        columns = self.columns[1:] if self.columns[0] in names.INDEX else self.columns
        return [column for column in columns if column != besides]

    def text(self, column: str) -> pd.Series:
        """The cleaned cells, indexed by position."""
        try:
            return pd.Series(pd.array(clean(self._raw(column)), dtype="str"), name=column)
        except pa.ArrowException as error:
            raise InputError(
                f"{self}: column {column} holds neither text nor numbers. Remove it."
            ) from error

    def stacked(self, columns: Iterable[str]) -> pd.Series:
        """The cleaned cells of one column after those of another."""
        return pd.concat(map(self.text, columns), ignore_index=True)

    def frame(self, columns: Sequence[str]) -> pd.DataFrame:
        return pd.DataFrame({column: self.text(column) for column in columns})

    def filled(self, column: str) -> pd.Series:
        """As `text`, for a column that may not have a blank."""
        cells = self.text(column)
        self.refuse_blanks(column, cells == "")
        return cells

    def refuse(self, is_wrong: Any, fault: str, column: str | None = None) -> None:
        """Stop at the first row that the mask marks, if any."""
        if is_wrong.any():
            raise InputError(f"{self.place(is_wrong.argmax(), column)}: {fault}")

    def refuse_blanks(self, column: str, is_blank: Any) -> None:
        self.refuse(is_blank, "the cell is blank. Fill it in, or delete the row.", column)

    def unique_ids(self) -> pd.Index:
        ids = self.filled(self.item_column())
        self.refuse_repeats(ids, ids.duplicated(), "Keep one row for each.")
        return pd.Index(ids, name="item")

    def refuse_repeats(self, ids: pd.Series, repeats: Any, remedy: str) -> None:
        self.refuse(repeats, f"duplicate items ({listing(ids[repeats].unique())}). {remedy}")

    def numbers(self, columns: Sequence[str], missing: Iterable[str] = ()) -> np.ndarray:
        """[rows, columns] float64: NaN for a blank, NA or a `missing` word.

        Any other cell must be a finite number.
        """
        blanks = pa.array(["", *NOT_A_NUMBER, *missing])
        values = np.full((len(columns), len(self)), np.inf)
        # One cast reads a plain column, but one odd cell can change what 1.234 means in them all.
        with suppress(pa.ArrowException):
            for position, cells in enumerate(map(self._raw, columns)):
                if cells.type in ("string", "large_string"):
                    if self.options.decimal == "comma":
                        break
                    cells = pc.if_else(pc.is_in(cells, blanks), None, cells)
                values[position] = cells.cast("float64", safe=False)
        if not np.isinf(values).any():
            return values.T

        text = self.stacked(columns)
        parsed = parse_numbers(text, self.options.decimal, self)
        if len(typos := text[np.isnan(parsed) & ~text.isin(blanks.tolist())]):
            column, position = divmod(typos.index[0], len(self))
            raise InputError(
                f"{self.place(position, columns[column])}: '{typos.iloc[0]}' is not a finite "
                "number. Correct it, leave the cell blank, or remove the column (in training, "
                "with --ignore_columns)."
            )
        return parsed.reshape(values.shape).T

    def numbers_or_nan(self, column: str | None) -> np.ndarray:
        """[rows] float64, for a column that `find` may not have found."""
        return self.numbers([column]).ravel() if column else np.full(len(self), np.nan)

    def _raw(self, column: str) -> Column:
        positions = self.cells.schema.get_all_field_indices(column)
        if len(positions) > 1 and column:
            raise InputError(
                f"{self}: {len(positions)} columns are called {column}. Give each its own heading, "
                "such as Ann_G, in a single header row."
            )
        return self.cells[positions[0]]


def clean(cells: Column) -> Column:
    """Cells as trimmed, NFC-composed, unescaped text; an empty cell is ''."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    cells = pc.utf8_trim_whitespace(cells.cast("string").fill_null(""))
    if pc.any(pc.starts_with(cells, "'")).as_py():
        cells = pc.replace_substring_regex(cells, f"^'({_FORMULA})", r"\1", max_replacements=1)
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    distinct = pc.unique(cells)
    composed = [compose(cell).strip(_INVISIBLE) for cell in distinct.to_pylist()]
    return pa.array(composed).take(pc.index_in(cells, distinct))


def escape(cells: Column) -> Column:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    Text that looks escaped already gets one too, since `clean` takes one off again. Numbers and a
    lone sign are left alone.
    """
    risky = pc.match_substring_regex(cells, f"^{_FORMULA}")
    if not pc.any(risky).as_py():
        return cells
    harmless = pc.match_substring_regex(cells, f"^(?:{_NUMBER}|[+-])$")
    return pc.if_else(pc.and_not(risky, harmless), pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def parse_numbers(
    cells: Collection[str], decimal: str = "point", source: object = None
) -> np.ndarray:
    """float64 values of text cells, NaN where a cell is not a finite number.

    `decimal` settles unclear cells. With `auto` they are refused, in the name of `source`.
    """
    text = pd.Series(cells, dtype="str").str.replace("\N{MINUS SIGN}", "-")
    point = _parse(text, mark=".", thousands=",")
    has_comma = text.str.contains(",", regex=False).to_numpy()
    if decimal != "comma" and not has_comma.any():
        return point
    comma = _parse(text, mark=",", thousands=".")
    needs_point = np.isnan(comma) & ~np.isnan(point)
    needs_comma = np.isnan(point) & ~np.isnan(comma)
    unclear = np.abs(point - comma) > 0
    # Cells such as 0,5 show what the comma in 1,234 means. Nothing shows what the point in 1.234
    # beside them means.
    if needs_comma.any() and not needs_point.any() and has_comma[unclear].all():
        decimal = "comma"
    elif needs_point.any() and not has_comma.any():
        decimal = "point"
    if decimal == "auto" and unclear.any():
        raise InputError(
            f"{source}: the mark in {text[unclear].iloc[0]} may separate decimals or thousands. "
            "Pass --decimal comma or --decimal point."
        )
    return np.where(needs_comma | (unclear & (decimal == "comma")), comma, point)


def _parse(text: pd.Series, mark: str, thousands: str) -> np.ndarray:
    separator = f"[{thousands}' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
    grouped = text.str.fullmatch(
        f"[+-]?[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+(?:[{mark}][0-9]*)?"
    )
    if grouped.any():
        text = text.mask(grouped, text.str.replace(separator, "", regex=True))
    valid = text.where(text.str.fullmatch(_NUMBER.replace(r"\.", f"[{mark}]")))
    values = valid.str.replace(",", ".").astype("float64[pyarrow]").to_numpy(float)
    return np.where(np.isfinite(values), values, np.nan)
