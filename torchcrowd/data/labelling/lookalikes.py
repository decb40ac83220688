"""Sheets that look like a column per rater but are not. Each refusal names the flag that settles it."""

import re

import numpy as np
import pandas as pd

from torchcrowd.data.labelling.spellings import marks_missing
from torchcrowd.data.options import LabelOptions
from torchcrowd.data.tabular.numbers import NOT_A_NUMBER, parse_numbers
from torchcrowd.data.tabular.table import Table
from torchcrowd.errors import InputError, listing

_NOT_A_RATER = re.compile(
    r"(?<![a-z])(age|sex|gender|date|duration|diagnosis|speaker|patient|subject|mean|average|avg|median|mode|sd|total"
    r"|sum|summary|consensus|majority|gold|truth)(?![a-z])",
    re.IGNORECASE,
)
SEPARATORS = r"[\s_.:/\-]"
_SAMPLE_ROWS = 2000


def refuse_unlikely_raters(source: object, raters: list[str]) -> None:
    """`Subject 3` may well be a listener, so numbered names pass."""
    unnumbered = [rater for rater in dict.fromkeys(raters) if not rater[-1:].isdigit()]
    if unlikely := [rater for rater in unnumbered if _NOT_A_RATER.search(rater)]:
        raise _not_raters(source, unlikely, "their names", raters)


def _not_raters(source: object, unlikely: list[str], reason: str, raters: list[str]) -> InputError:
    likely = [rater for rater in dict.fromkeys(raters) if rater not in unlikely] or ["Ann", "Ben"]
    example = ",".join(likely if len(likely) <= 20 else [*likely[:3], "..."])
    return InputError(
        f"{source}: going by {reason}, these are not raters: {listing(unlikely)}. List the raters, "
        f'as in --raters "[{example}]", or name the labels with --label_column or --traits.'
    )


def refuse_lookalikes(table: Table, columns: list[str], options: LabelOptions) -> None:
    """Stop at vote counts, at a column of something else, and at traits taken for raters."""
    sample = table.keep(np.arange(len(table)) < _SAMPLE_ROWS)
    cells = pd.concat([sample.text(column) for column in columns], ignore_index=True)
    codes, spellings = pd.factorize(cells)
    numbers = parse_numbers(pd.Series(spellings), options.decimal, table)
    absent = spellings.isin(["", *NOT_A_NUMBER]) | marks_missing(spellings, numbers, options)
    codes = codes.reshape(len(columns), -1)
    rated, values = ~absent[codes], np.where(absent, np.nan, numbers)[codes]
    if options.layout == "auto" and not options.traits:
        if np.array_equal(rated, ~np.isnan(values)) and _look_like_counts(values, columns):
            raise InputError(
                f"{table}: the columns {listing(columns)} may be classes with vote counts, or raters who disagree. "
                "Pass --layout counts or --layout wide."
            )
        if traits := _repeated_traits(columns):
            raise InputError(
                f"{table}: the headings {listing(columns, 4)} seem to cross raters with traits. Name the traits, "
                f'perhaps --traits "[{",".join(traits)}]", or pass --layout wide if each column is a rater.'
            )
    if odd := [columns[k] for k in _odd_columns(codes, rated, values)]:
        raise _not_raters(table, odd, "their values", columns)


def _look_like_counts(values: np.ndarray, columns: list[str]) -> bool:
    """Raters rise and fall together; a vote for one class is a vote less for another. `values` is [columns, rows]."""
    counts = np.nan_to_num(values)
    blanks_are_unrated = np.isnan(values).any() and (values == 0).any()
    if len(columns) < 2 or blanks_are_unrated or (counts < 0).any() or (counts % 1).any():
        return False
    numbered = all(re.fullmatch(r"\D+[0-9]+", column) for column in columns)
    if numbered and np.isnan(values).any():
        return False
    return bool(counts.sum(0).var() < (0.5 if numbered else 1) * counts.var(1).sum())


def _repeated_traits(columns: list[str]) -> list[str]:
    """If two-part headings form a full grid, the part without digits, or else the last."""
    parts = [re.fullmatch(f"(.+){SEPARATORS}(.+)", column) for column in columns]
    if not all(parts):
        return []
    first, last = (list(dict.fromkeys(part[k] for part in parts if part)) for k in (1, 2))
    if min(len(first), len(last)) < 2 or len(first) * len(last) != len(columns):
        return []
    return first if any(character.isdigit() for character in "".join(last)) else last


def _odd_columns(codes: np.ndarray, rated: np.ndarray, values: np.ndarray) -> list[int]:
    """Columns that vary, yet mostly hold what no other column does. All three are [columns, rows]."""
    used = [np.unique(column[mask]) for column, mask in zip(codes, rated, strict=True)]
    users = np.bincount(np.concatenate(used), minlength=codes.max() + 1)
    lows, highs = np.fmin.reduce(values, 1), np.fmax.reduce(values, 1)
    odd = []
    for k in np.flatnonzero(rated.sum(1) >= 3) if rated.any(1).sum() > 1 else []:
        foreign = users[codes[k]] == 1
        low, high = np.fmin.reduce(np.delete(lows, k)), np.fmax.reduce(np.delete(highs, k))
        # On a fine scale no two raters give the same number, so any within reach of the others' range is at home.
        margin = (high - low) / 2 if high > low else 2
        foreign &= ~((values[k] >= low - margin) & (values[k] <= high + margin))
        if len(used[k]) > 1 and foreign[rated[k]].mean() > 0.7:
            odd.append(int(k))
    return odd
