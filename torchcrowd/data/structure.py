"""Checks of a table's values and headings. They may stop a run, and never change how it is read."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.options import LabelOptions, as_list
from torchcrowd.data.spellings import marks_missing, missing_and_numbers
from torchcrowd.data.table import NOT_A_NUMBER, Table, parse_numbers
from torchcrowd.errors import InputError, listing

_SEPARATORS = r"[\s_.:/\-]"
_SAMPLE_ROWS = 2000
_SIDES = [("winner", "loser"), ("chosen", "rejected"), ("left", "right"), ("first", "second")]
# jsPsych and Gorilla log every screen. Each has a column that says which kind a row is, and a mark.
_ROW_KINDS = {"trialtype": "timeelapsed", "zonetype": "eventindex", "responsetype": "eventindex"}


@dataclass(frozen=True)
class ColumnSample:
    """The first rows of some columns. `values` has NaN for a word; both have it for a blank."""

    cells: pd.DataFrame
    values: pd.DataFrame

    @classmethod
    def of(cls, table: Table, columns: list[str], options: LabelOptions) -> "ColumnSample":
        sample = table.head(_SAMPLE_ROWS)
        codes, spellings = pd.factorize(pd.concat([sample.text(column) for column in columns], ignore_index=True))
        numbers = parse_numbers(pd.Series(spellings), options.decimal, table)
        absent = spellings.isin(NOT_A_NUMBER) | marks_missing(spellings, numbers, options)
        codes = codes.reshape(len(columns), -1).T
        cells = pd.DataFrame(codes, columns=columns).mask(absent[codes])
        return cls(cells, pd.DataFrame(numbers[codes], columns=columns).mask(absent[codes]))

    def whole_columns(self) -> list[str]:
        """Those that could be counts."""
        whole = self.cells.isna() | ((self.values >= 0) & (self.values % 1 == 0))
        return list(self.cells.columns[whole.all()])

    def looks_like_counts(self) -> bool:
        """Raters rise and fall together; a vote for one class is a vote less for another."""
        columns = list(self.cells)
        numbered = all(re.fullmatch(r"\D+[0-9]+", column) for column in columns)
        blanks_are_unrated = self.cells.isna().any(axis=None) and (numbered or (self.values == 0).any(axis=None))
        if blanks_are_unrated or self.whole_columns() != columns:
            return False
        counts = self.values.fillna(0)
        return bool(counts.sum(axis=1).var() < counts.var().sum() * (0.5 if numbered else 1))

    def odd_columns(self) -> list[str]:
        """Those that mostly hold words of their own, or numbers far from those of the other columns."""
        users = self.cells.melt().drop_duplicates()["value"].value_counts()
        lows, highs = self.values.min(), self.values.max()
        if self.cells.count().gt(0).sum() < 2:
            return []
        odd = []
        for column in self.cells.columns[(self.cells.count() > 2) & (self.cells.nunique() > 1)]:
            low, high = lows.drop(column).min(), highs.drop(column).max()
            margin = (high - low) / 2 or 2
            near = self.values[column].between(low - margin, high + margin)
            foreign = (self.cells[column].map(users) == 1) & ~near
            if foreign.sum() > 0.7 * self.cells[column].count():
                odd.append(column)
        return odd

    def summary_columns(self, *, means: bool) -> list[str]:
        """Those that hold the sum of the others or, with `means`, their mean to one decimal."""
        values = self.values[self.values.count(axis=1) > 2]
        totals, others = values.sum(axis=1), values.count(axis=1) - 1
        # Rows of zeros are their own sum, and raters who agree are each other's mean.
        can_add = (values.fillna(0) != 0).sum(axis=1) > 2
        differ = values.max(axis=1) - values.min(axis=1) > 0.5
        found = []
        for column, own in values.items():
            rest, filled = totals - own, own.notna()
            is_sum = (own - rest).abs().max() < 1e-6 and can_add[filled].sum() >= 2
            enough = 3 if (own % 1).any() else 8  # a few whole grades fall midway by chance
            is_mean = (own - rest / others).abs().max() < 0.051 and differ[filled].sum() >= enough
            if is_sum or (means and is_mean):
                found.append(str(column))
        return found


def trait_headings(table: Table, columns: list[str], trait: str) -> dict[str, str]:
    """The headings such as `Anna G`, `G_rater1` or `G1`, and what each has beside the trait."""
    name = re.escape(trait)
    forms = re.compile(f"{name}{_SEPARATORS}+(.+)|(.+?){_SEPARATORS}+{name}|{name}([0-9]+)", re.IGNORECASE)
    matches = [match for column in columns if (match := forms.fullmatch(column))]
    if not matches:
        raise InputError(
            f"{table}: no heading is {trait}, or joins it to a rater as in rater1_{trait}. "
            f"Correct --traits; the headings are {listing(columns)}."
        )
    return {match.string: match[match.lastindex or 0] for match in matches}


def refuse_preferences(table: Table) -> None:
    """For a table without a column of ids, whose headings may name the two sides of a comparison."""
    keys = list(map(names.name_key, table.columns))
    for first, second in _SIDES:
        if any(first in key and key.replace(first, second) in keys for key in keys):
            raise InputError(
                f"{table}: these seem to be pairwise preferences, and torchcrowd models ratings of single items. "
                "Fit a Bradley-Terry model elsewhere, and pass its scores as --labels. "
                "To rate each pair as an item, name both of its columns in --item_column."
            )


def answered_rows(table: Table, labels: list[str], options: LabelOptions) -> np.ndarray:
    """[rows]: whether any of these columns holds an answer."""
    answered = np.zeros(len(table), bool)
    for label in labels:
        codes, spellings = pd.factorize(table.text(label))
        answered |= ~missing_and_numbers(spellings, options, table)[0][codes]
    return answered


def refuse_mixed_rows(table: Table, spare: list[str]) -> None:
    """Stop if the answered rows of an experiment's log are of several kinds, such as instructions and trials."""
    for column in spare:
        mark = _ROW_KINDS.get(names.name_key(column))
        if mark and table.find([mark]) and len(kinds := table.text(column).unique()) > 1:
            raise InputError(
                f"{table}: the answers come from rows of several kinds ({listing(kinds)}). Choose those that "
                f'are ratings, as in --trait_column "{column}" --traits KIND. If all are, add {column} to '
                "--ignore_columns."
            )


def refuse_unlike_repeats(
    table: Table, ids: list[str], spare: list[str], options: LabelOptions, *, anonymous: bool
) -> None:
    """Stop if rows with the same `ids` differ in a spare column. They may not be one rater's retests."""
    expected = {*names.TIMING, *names.REMARKS, "ratingcomment"} - {"path"}
    if not anonymous:
        ids = [*ids, *(column for column in spare if names.name_key(column) in names.OCCASION)]
        expected |= set(names.SITTING)
    spare = [column for column in spare if column not in ids and names.name_key(column) not in expected]
    if not spare:
        return
    keys = pd.DataFrame({column: table.text(column) for column in ids})
    repeated = keys.duplicated(keep=False).to_numpy()
    table, keys = table.keep(repeated), keys[repeated].reset_index(drop=True)
    left = {column: keys.join(table.text(column)).duplicated().sum() for column in spare}
    differing = [column for column in spare if left[column] < keys.duplicated().sum()]
    if not differing:
        return
    differing.sort(key=lambda column: (left[column], table.text(column).nunique()))
    whole_id = as_list([differing[0], *(options.item_columns or ids[:1])])
    as_raters = "--annotator_column with one that names the raters, " if anonymous else ""
    raise InputError(
        f"{table}: rows with the same {' and '.join(ids)} differ in {listing(differing)}. Pass {as_raters}"
        f"--item_column {whole_id} if {differing[0]} is part of the item, or --trait_column with one that says "
        f"what was rated. If the rows are {'votes by unknown raters' if anonymous else 'retests'}, pass "
        f"--ignore_columns {as_list([*(options.ignore_columns or []), *differing])}."
    )


def repeated_traits(columns: list[str]) -> list[str]:
    """If two-part headings form a full grid, the part without digits, or else the last."""
    parts = [re.fullmatch(f"(.+){_SEPARATORS}(.+)", column) for column in columns]
    if not all(parts):
        return []
    first, last = (list(dict.fromkeys(part[k] for part in parts if part)) for k in (1, 2))
    if min(len(first), len(last)) < 2 or len(first) * len(last) != len(columns):
        return []
    return first if any(character.isdigit() for character in "".join(last)) else last
