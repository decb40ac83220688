"""Checks of a table's values and headings. They may stop a run, and never change how it is read."""

import re
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.cells import NOT_A_NUMBER, Table, parse_numbers
from torchcrowd.data.options import LabelOptions, as_list
from torchcrowd.data.sheets.spellings import marks_missing, missing_and_numbers
from torchcrowd.errors import InputError, listing

_SEPARATORS = r"[\s_.:/\-]"
_SAMPLE_ROWS = 2000
# jsPsych and Gorilla log every screen. Each has a column that says which kind a row is, and a mark.
_ROW_KINDS = {"trialtype": "timeelapsed", "zonetype": "eventindex", "responsetype": "eventindex"}


@dataclass(frozen=True)
class ColumnSample:
    """The first rows of some columns.

    The arrays are [columns, rows]; `values` is NaN where there is no number.
    """

    columns: list[str]
    codes: np.ndarray
    rated: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, table: Table, columns: list[str], options: LabelOptions) -> "ColumnSample":
        sample = table.head(_SAMPLE_ROWS)
        codes, spellings = pd.factorize(
            pd.concat([sample.text(column) for column in columns], ignore_index=True)
        )
        numbers = parse_numbers(pd.Series(spellings), options.decimal, table)
        absent = spellings.isin(NOT_A_NUMBER) | marks_missing(spellings, numbers, options)
        codes = codes.reshape(len(columns), -1)
        return cls(columns, codes, ~absent[codes], np.where(absent, np.nan, numbers)[codes])

    def whole_columns(self) -> list[str]:
        """Those that could be counts."""
        whole = ~self.rated | ((self.values >= 0) & (self.values % 1 == 0))
        return list(compress(self.columns, whole.all(1)))

    def looks_like_counts(self) -> bool:
        """Raters rise and fall together; a vote for one class is a vote less for another."""
        numbered = all(re.fullmatch(r"\D+[0-9]+", column) for column in self.columns)
        blanks_are_unrated = not self.rated.all() and (numbered or (self.values == 0).any())
        if blanks_are_unrated or self.whole_columns() != self.columns:
            return False
        counts = np.nan_to_num(self.values)
        return bool(counts.sum(0).var() < counts.var(1).sum() * (0.5 if numbered else 1))

    def odd_columns(self) -> list[str]:
        """Those that mostly hold words of their own, or numbers far from the other columns'."""
        used = [np.unique(self.codes[k, rated]) for k, rated in enumerate(self.rated)]
        users = np.bincount(np.concatenate(used))
        lows, highs = np.fmin.reduce(self.values, 1), np.fmax.reduce(self.values, 1)
        odd = []
        for k, rated in enumerate(self.rated if self.rated.any(1).sum() > 1 else []):
            low, high = np.fmin.reduce(np.delete(lows, k)), np.fmax.reduce(np.delete(highs, k))
            near = np.abs(self.values[k, rated] - (low + high) / 2) <= (high - low or 2)
            foreign = (users[self.codes[k, rated]] == 1) & ~near
            if len(used[k]) > 1 and len(foreign) > 2 and foreign.mean() > 0.7:
                odd.append(self.columns[k])
        return odd

    def summary_columns(self, *, means: bool) -> list[str]:
        """Those that hold the sum of the others or, with `means`, their mean to one decimal."""
        values = self.values[:, np.isfinite(self.values).sum(0) > 2]
        filled = np.isfinite(values)
        rest = np.nansum(values, 0) - values
        # Rows of zeros are their own sum, and raters who agree are each other's mean.
        can_add = filled & ((np.abs(values) > 0).sum(0) > 2)
        differ = filled & (np.fmax.reduce(values) - np.fmin.reduce(values) > 0.5)
        is_sum = ~(np.abs(values - rest) > 1e-6).any(1) & (can_add.sum(1) >= 2)
        enough = np.where((values % 1 > 0).any(1), 3, 8)  # a few whole grades fall midway by chance
        off_mean = np.abs(values - rest / (filled.sum(0) - 1)) > 0.051
        is_mean = ~off_mean.any(1) & (differ.sum(1) >= enough)
        return list(compress(self.columns, is_sum | (is_mean & means)))


def trait_headings(table: Table, columns: list[str], trait: str) -> dict[str, str]:
    """The headings such as `Anna G`, `G_rater1` or `G1`, and what each has beside the trait."""
    name = re.escape(trait)
    forms = re.compile(
        f"{name}{_SEPARATORS}+(.+)|(.+?){_SEPARATORS}+{name}|{name}([0-9]+)", re.IGNORECASE
    )
    matches = [match for column in columns if (match := forms.fullmatch(column))]
    if not matches:
        raise InputError(
            f"{table}: no heading is {trait}, or joins it to a rater as in rater1_{trait}. "
            f"Correct --traits; the headings are {listing(columns)}."
        )
    return {match.string: match[match.lastindex or 0] for match in matches}


def answered_rows(table: Table, labels: list[str], options: LabelOptions) -> np.ndarray:
    """[rows]: whether any of these columns holds an answer."""
    answered = np.zeros(len(table), bool)
    for label in labels:
        codes, spellings = pd.factorize(table.text(label))
        answered |= ~missing_and_numbers(spellings, options, table)[0][codes]
    return answered


def refuse_mixed_rows(table: Table, spare: list[str]) -> None:
    """Stop if an experiment's log has answers in several kinds of row, such as instructions."""
    for column in names.among(spare, _ROW_KINDS):
        kinds = table.text(column).unique()
        if len(kinds) > 1 and table.find([_ROW_KINDS[names.name_key(column)]]):
            raise InputError(
                f"{table}: the answers come from rows of several kinds ({listing(kinds)}). "
                f'Choose the ratings, as in --trait_column "{column}" --traits KIND. '
                f"If all are ratings, add {column} to --ignore_columns."
            )


def check_repeats(
    table: Table,
    ids: list[str],
    spare: list[str],
    options: LabelOptions,
    *,
    anonymous: bool,
    remedy: str | None,
) -> None:
    """Stop if rows with the same `ids` differ in a spare column, and so may not be retests.

    Where a layout allows no repeats at all, `remedy` says what to do about them.
    """
    expected = [*names.TIMING, *names.without(names.REMARKS, ["path"]), "ratingcomment"]
    if not anonymous:
        ids = [*ids, *names.among(spare, names.OCCASION)]
        expected += names.SITTING
    rows = table.frame(ids)
    repeats = rows.duplicated()
    if not repeats.any():
        return
    columns = names.without(spare, [*ids, *expected])
    left = {column: rows.join(table.text(column)).duplicated().sum() for column in columns}
    differing = [column for column in columns if left[column] < repeats.sum()]
    differing.sort(key=lambda column: (left[column], table.text(column).nunique()))
    if differing:
        whole_id = as_list([differing[0], *(options.item_columns or ids[:1])])
        as_raters = "--annotator_column with one that names the raters, " if anonymous else ""
        otherwise = "votes by unknown raters" if anonymous else "retests"
        raise InputError(
            f"{table}: rows with the same {' and '.join(ids)} differ in {listing(differing)}. "
            f"Pass {as_raters}--item_column {whole_id} if {differing[0]} is part of the item, "
            f"or --trait_column with one that says what was rated. If the rows are {otherwise}, "
            f"pass {options.also_ignoring(differing)}."
        )
    if remedy:
        items = listing(table.ids[repeats].unique())
        raise InputError(f"{table.place(repeats.argmax())}: duplicate items ({items}). {remedy}")


def repeated_traits(columns: list[str]) -> list[str]:
    """If two-part headings form a full grid, the part without digits, or else the last."""
    parts = [re.fullmatch(f"(.+){_SEPARATORS}(.+)", column) for column in columns]
    if not all(parts):
        return []
    first, last = (list(dict.fromkeys(part[k] for part in parts if part)) for k in (1, 2))
    if min(len(first), len(last)) < 2 or len(first) * len(last) != len(columns):
        return []
    return first if any(character.isdigit() for character in "".join(last)) else last
