"""What a table's values and headings show about its columns, whatever they are called."""

import re
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.options import LabelOptions
from torchcrowd.data.spellings import marks_missing
from torchcrowd.data.table import NOT_A_NUMBER, Table, parse_numbers
from torchcrowd.errors import InputError, listing

_SEPARATORS = r"[\s_.:/\-]"
_SAMPLE_ROWS = 2000
_SAMPLE_ITEMS = 500
_MOST_TRAITS = 20
_SIDES = [("a", "b"), ("1", "2"), ("left", "right"), ("first", "second"), ("winner", "loser"), ("chosen", "rejected")]
_CHOICES = {*(side for pair in _SIDES for side in pair), "0", "-1", "tie", "same", "equal", "both", "neither", "none"}


@dataclass(frozen=True)
class ColumnSample:
    """The first rows of some columns. The arrays are [columns, rows]; `values` is NaN where there is no number."""

    columns: list[str]
    codes: np.ndarray
    rated: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, table: Table, columns: list[str], options: LabelOptions) -> "ColumnSample":
        sample = table.head(_SAMPLE_ROWS)
        codes, spellings = pd.factorize(pd.concat([sample.text(column) for column in columns], ignore_index=True))
        numbers = parse_numbers(pd.Series(spellings), options.decimal, table)
        absent = spellings.isin(["", *NOT_A_NUMBER]) | marks_missing(spellings, numbers, options)
        codes = codes.reshape(len(columns), -1)
        return cls(columns, codes, ~absent[codes], np.where(absent, np.nan, numbers)[codes])

    def whole_columns(self) -> list[str]:
        """Those that could be counts."""
        whole = ~self.rated | ((self.values >= 0) & (self.values % 1 == 0))
        return [self.columns[k] for k in np.flatnonzero(whole.all(1))]

    def looks_like_counts(self) -> bool:
        return len(self.whole_columns()) == len(self.columns) and _look_like_counts(self.values, self.columns)

    def odd_columns(self) -> list[str]:
        return [self.columns[k] for k in _odd_columns(self.codes, self.rated, self.values)]

    def summary_columns(self, *, means: bool) -> list[str]:
        """Those that hold the sum of the others or, with `means`, their mean, to as many decimals as they show."""
        values = np.nan_to_num(self.values)
        present = ~np.isnan(self.values)
        sums, counts, nonzero = values.sum(0), present.sum(0), (values != 0).sum(0)
        found = []
        for column, own, rows in zip(self.columns, values, present, strict=True):
            rows = rows & (counts > 1)
            own, rest = own[rows], (sums - own)[rows]
            decimals = next((places for places in range(1, 7) if np.allclose(own.round(places), own, 0, 1e-9)), 7)
            rounding = 0.51 * 10.0**-decimals
            is_sum = (np.abs(own - rest) <= rounding).all() and (nonzero[rows] > 2).sum() >= 2
            is_mean = means and (np.abs(own - rest / (counts[rows] - 1)) <= rounding).all()
            # Raters who agree are each other's mean, and a few whole grades fall midway by chance.
            if is_mean:
                apart = (np.nan_to_num(np.abs(self.values[:, rows] - own)).max(0, initial=0) > 4 * rounding).sum()
                is_mean = apart >= (3 if (own % 1).any() else 8)
            if is_sum or is_mean:
                found.append(column)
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
    """Two columns that name what was compared, and a choice between them."""
    keys = {names.name_key(column): column for column in table.columns if table.columns.count(column) == 1}
    pairs = [
        (column, keys[partner], left in ("winner", "chosen"))
        for key, column in keys.items()
        for left, right in _SIDES
        if key.endswith(left) and (partner := key.removesuffix(left) + right) in keys
        if key.removesuffix(left) not in names.ANNOTATOR
    ]
    pairs += [
        (column, keys[partner], False)
        for key, column in keys.items()
        if key.startswith("left") and (partner := "right" + key.removeprefix("left")) in keys
    ]
    sample = table.head(_SAMPLE_ROWS)
    for first, second, is_ranked in pairs:
        if {first, second} <= {table.find([name]) for name in table.options.item_columns}:
            continue
        left, right = sample.text(first), sample.text(second)
        if (left == right).mean() > 0.1 or left.str.fullmatch(r"[-\d.,]*").all() or len({*left, *right}) < 3:
            continue
        sides = {*_CHOICES, names.name_key(first), names.name_key(second), ""}
        for column in [None] if is_ranked else [column for column in keys.values() if column not in (first, second)]:
            if column is not None:
                cells = sample.text(column)
                chooses = (cells == left) | (cells == right) | cells.map(names.name_key).isin(sides)
                if names.name_key(column) not in (*names.LABEL, *names.PREFERENCE) or not chooses.all():
                    continue
            raise InputError(
                f"{table}: these are pairwise preferences between {first} and {second}. torchcrowd models ratings of "
                "single items, and cannot rank items from comparisons. Fit a Bradley-Terry model elsewhere, and pass "
                "its scores as --labels."
            )


def check_retests(table: Table, ids: list[str], labels: list[str], spare: list[str], options: LabelOptions) -> None:
    """Stop if spare columns show that a rater's repeated ratings are of different things.

    `ids` names the columns of items and raters, then any of traits.
    """
    if not spare:
        return
    sample = table.keep(pd.factorize(table.ids)[0] < _SAMPLE_ITEMS)
    sample = sample.keep(np.any([sample.text(label) != "" for label in labels], axis=0))
    frame = pd.DataFrame({column: sample.text(column) for column in dict.fromkeys([*ids, *labels])})
    if not frame.duplicated(ids).any():
        return
    frame = frame.assign(**{column: sample.text(column) for column in spare})
    item = [ids[0], *ids[2:]]
    # Where each session itself has repeats, it is those that need explaining.
    sessions = [column for column in spare if names.name_key(column) in names.OCCASION]
    if frame.duplicated([*ids, *sessions]).any():
        ids = [*ids, *sessions]
    repeats = frame.duplicated(ids).sum()
    shared = [column for column in spare if column not in ids and 1 < frame[column].nunique() <= len(frame) / 2]
    choices = [*combinations(shared, 1), *combinations(shared[:_MOST_TRAITS], 2)]
    # A column of the design tells nearly all apart, where another answer, such as a confidence, tells only some.
    telling = [list(choice) for choice in choices if frame.duplicated([*ids, *choice]).sum() <= repeats / 10]
    by_occasion = any(_is_occasion(frame[columns[0]]) for columns in telling if len(columns) == 1)
    for columns in sorted(telling, key=lambda columns: (len(columns), frame.duplicated([*ids, *columns]).sum())):
        is_name = len(columns) == 1 and frame[columns[0]].nunique() <= _MOST_TRAITS and repeats >= len(frame) / 5
        explains = any(_explains(frame, label, item, columns, options) for label in labels)
        if explains or (is_name and not by_occasion):
            parts = ",".join([*columns, *(options.item_columns or ids[:1])])
            as_trait = f"--trait_column {columns[0]} if it names what was rated, " if len(columns) == 1 else ""
            raise InputError(
                f"{table}: raters rate an item more than once, and {listing(columns)} tells those ratings apart "
                f'({listing(frame[columns[0]].unique(), 3)}). Pass --item_column "[{parts}]" if it is part of the '
                f'item, {as_trait}or --ignore_columns "[{",".join(columns)}]" if they are retests.'
            )


def _is_occasion(cells: pd.Series) -> bool:
    """A count, a time, or what is named as a sitting."""
    return names.name_key(str(cells.name)) in names.OCCASION or bool(cells.str.fullmatch(r"[-\d.,:/ TZ+]*").all())


def _explains(frame: pd.DataFrame, label: str, item: list[str], columns: list[str], options: LabelOptions) -> bool:
    """Whether an item's ratings differ with these columns far more than with the rater: a nested F test."""
    frame = frame[frame[label] != ""]
    numbers = parse_numbers(frame[label], options.decimal, label)
    is_number = ~np.isnan(numbers)
    if is_number.sum() > len(frame) / 2:
        frame, answers = frame[is_number], pd.DataFrame(numbers[is_number])
    else:
        commonest = frame[label].value_counts().index[:_MOST_TRAITS]
        answers = pd.DataFrame(frame[label].to_numpy()[:, None] == commonest.to_numpy(), dtype=float)

    def scatter(keys: list[str]) -> tuple[float, int]:
        groups = answers.groupby(frame.groupby(keys).ngroup().to_numpy())
        return float(((answers - groups.transform("mean")) ** 2).sum().sum()), len(frame) - groups.ngroups

    total, total_freedom = scatter(item)
    within, freedom = scatter([*item, *columns])
    if not len(frame) / 3 <= freedom < total_freedom:  # raters share the cells of a design
        return False
    from scipy.special import fdtrc  # few tables get this far, and every command would pay for the import

    ratio = (total - within) / (total_freedom - freedom) / max(within / freedom, 1e-12)
    return bool(ratio > 2 and fdtrc(total_freedom - freedom, freedom, ratio) < 1e-3)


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


def repeated_traits(columns: list[str]) -> list[str]:
    """If two-part headings form a full grid, the part without digits, or else the last."""
    parts = [re.fullmatch(f"(.+){_SEPARATORS}(.+)", column) for column in columns]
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
    if rated.any(1).sum() < 2:
        return []
    odd = []
    for k in np.flatnonzero(rated.sum(1) >= 3):
        foreign = users[codes[k]] == 1
        low = np.fmin.reduce(np.delete(lows, k))
        high = np.fmax.reduce(np.delete(highs, k))
        # On a fine scale no two raters give the same number, so any within reach of the others' range is at home.
        margin = (high - low) / 2 if high > low else 2
        foreign &= ~((values[k] >= low - margin) & (values[k] <= high + margin))
        if len(used[k]) > 1 and foreign[rated[k]].mean() > 0.7:
            odd.append(int(k))
    return odd
