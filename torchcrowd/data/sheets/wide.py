"""Sheets with a column per rater or class, and surveys, which have a column per item.

The checks of their values and headings may stop a run, and never change how a sheet is read.
"""

import re
from dataclasses import replace
from itertools import compress

import numpy as np
import pyarrow as pa

from torchcrowd.data import names
from torchcrowd.data.cells import NOT_A_NUMBER, Table
from torchcrowd.data.options import LabelOptions, as_list
from torchcrowd.data.paths import RECORDING_SUFFIXES
from torchcrowd.data.sheets.spellings import MIN_VALUES, missing_and_numbers
from torchcrowd.errors import InputError, listing

_SAMPLE_ROWS = 2000
_SEPARATOR = r"[\s_.:/\-]"
_RECORDING = re.compile(
    rf"(?i)[^\s\[\]()\"]+(?:{'|'.join(map(re.escape, RECORDING_SUFFIXES))})(?![a-z0-9])"
)
# A question, then one of its rows.
_GRID = re.compile(r"(?s)(?P<trait>.*?)\s*\[(?P<item>.+)\]")
_CHECKBOX = re.compile(r"(?P<item>.+?)___(?P<trait>.+)")
# A REDCap form's status, and Qualtrics' own fields, display orders and timers.
_TOOL_FIELD = re.compile(
    r"_(complete|timestamp|DO|DO_.*|(First|Last) Click|Page Submit|Click Count)$"
    r"|^Q_(Recaptcha|Relevant|Total|Ballot|Duplicate|Language|URL)"
)
_TALLY = re.compile(r"^n($|[_ .])|(?i:^(num|number|no)[_ .]|(^|[_ .])(counts?|votes)$)")
_PEOPLE = names.ANNOTATOR + names.RESPONDENT
_RATER_IDS = (*_PEOPLE, *names.PARTICIPANT, "email", "emailaddress", "name", "id")
_ABOUT_RATER = (
    names.SITTING + names.RESPONDENT + names.PARTICIPANT + names.PERSONAL + names.BOOKKEEPING
)

Headings = dict[str, tuple[str, str]]  # the item and the trait of each column


class ColumnSample:
    """The first rows of some columns.

    The arrays are [columns, rows]; `values` is NaN where there is no number.
    """

    def __init__(self, table: Table, columns: list[str], options: LabelOptions) -> None:
        cells = replace(table, cells=table.cells[:_SAMPLE_ROWS]).stacked(columns)
        codes, spellings = cells.factorize()
        missing, numbers = missing_and_numbers(spellings, options, table)
        absent = missing | spellings.isin(NOT_A_NUMBER)
        self.columns = columns
        self.codes = codes.reshape(len(columns), -1)
        self.rated = ~absent[self.codes]
        self.values = numbers[self.codes]

    def whole_columns(self) -> list[str]:
        """Those that could be counts."""
        whole = ~self.rated | ((self.values >= 0) & (self.values % 1 == 0))
        return list(compress(self.columns, whole.all(1)))

    def looks_like_counts(self) -> bool:
        """Raters rise and fall together; a vote for one class is a vote less for another."""
        numbered = all(re.fullmatch(r"\D+[0-9]+", column) for column in self.columns)
        blanks_are_unrated = not self.rated.all() and (numbered or 0 in self.values)
        if blanks_are_unrated or self.whole_columns() != self.columns:
            return False
        counts = np.nan_to_num(self.values)
        return counts.sum(0).var() < counts.var(1).sum() * (0.5 if numbered else 1)

    def stray_counts(self) -> list[str]:
        """Where items differ in their numbers of votes, the columns that may be no classes.

        Without such a one the numbers are equal; or else it is never 0, as some classes are.
        """
        counts = np.nan_to_num(self.values)
        totals = counts.sum(0)
        if len(counts) < 3 or len(totals) < MIN_VALUES or totals.std() == 0:
            return []
        is_stray = (totals - counts).std(1) == 0
        if not (is_stray.any() or counts.all()):
            is_stray = counts.all(1)
        return list(compress(self.columns, is_stray))

    def odd_columns(self) -> list[str]:
        """Those that mostly hold words of their own, or numbers far from the other columns'."""
        if self.rated.any(1).sum() < 2:
            return []
        used = [np.unique(self.codes[k, rated]) for k, rated in enumerate(self.rated)]
        users = np.bincount(np.concatenate(used))
        lows, highs = np.fmin.reduce(self.values, 1), np.fmax.reduce(self.values, 1)
        odd = []
        for k, rated in enumerate(self.rated):
            low, high = np.fmin.reduce(np.delete(lows, k)), np.fmax.reduce(np.delete(highs, k))
            near = abs(self.values[k, rated] - (low + high) / 2) <= (high - low or 2)
            unshared = (users[self.codes[k, rated]] == 1) & ~near
            if len(used[k]) > 1 and len(unshared) > 2 and unshared.mean() > 0.7:
                odd.append(self.columns[k])
        return odd

    def tallies(self) -> list[str]:
        """Those that are headed like a count, unless all are; or else one that alone is often 0."""
        zeros = (self.values == 0).sum(1)
        has_all_zeros = (zeros == zeros.sum()) & (zeros > (self.rated.sum(1) / 5).clip(2))
        headed = list(filter(_TALLY.search, self.columns))
        if 0 < len(headed) < len(self.columns):
            return headed
        return list(compress(self.columns, has_all_zeros & (len(zeros) > 2)))

    def summary_columns(self, *, means: bool) -> list[str]:
        """Those that hold the sum of the others or, with `means`, their mean to one decimal."""
        values = self.values[:, np.isfinite(self.values).sum(0) > 2]
        filled = np.isfinite(values)
        rest = np.nansum(values, 0) - values
        # Rows of zeros are their own sum, and raters who agree are each other's mean.
        can_add = filled & ((abs(values) > 0).sum(0) > 2)
        differ = filled & (np.fmax.reduce(values) - np.fmin.reduce(values) > 0.5)
        is_sum = ~(abs(values - rest) > 1e-6).any(1) & (can_add.sum(1) >= 2)
        enough = np.where((values % 1 > 0).any(1), 3, 8)  # a few whole grades fall midway by chance
        off_mean = abs(values - rest / (filled.sum(0) - 1)) > 0.051
        is_mean = ~off_mean.any(1) & (differ.sum(1) >= enough)
        return list(compress(self.columns, is_sum | (is_mean & means)))


def trait_headings(table: Table, columns: list[str], trait: str) -> dict[str, str]:
    """The headings such as `Anna G`, `G_rater1` or `G1`, and what each has beside the trait."""
    name = re.escape(trait)
    forms = re.compile(f"(?i){name}{_SEPARATOR}+(.+)|(.+?){_SEPARATOR}+{name}|{name}([0-9]+)")
    matches = list(filter(None, map(forms.fullmatch, columns)))
    if not matches:
        raise InputError(
            f"{table}: no heading is {trait}, or joins it to a rater as in rater1_{trait}. "
            f"Correct --traits; the headings are {listing(columns)}."
        )
    return {match.string: match.expand(r"\1\2\3") for match in matches}


def refuse_crossed_headings(table: Table, columns: list[str], what: str, otherwise: str) -> None:
    """Stop if two-part headings form a full grid of `what` (raters or items) and traits."""
    matches = [re.fullmatch(f"(.+){_SEPARATOR}(.+)", column) for column in columns]
    first, last = (dict.fromkeys(match[k] for match in matches if match) for k in (1, 2))
    if all(matches) and min(len(first), len(last)) > 1 and len(first) * len(last) == len(columns):
        traits = first if re.search(r"\d", "".join(last)) else last
        raise InputError(
            f"{table}: the headings {listing(columns, 4)} seem to cross {what} with traits. "
            f"Name the traits, perhaps --traits {as_list(traits)}, or {otherwise}."
        )


def refuse_raters_beside(
    table: Table, label: str, others: names.Names, options: LabelOptions
) -> None:
    """A column such as `grade` may only sum up raters among the `others`, who use its values."""
    cells = table.frame(names.among(table.distinct_columns, [label, *others])).replace("", None)
    shared = cells.isin(table.text(label).unique()).sum() / cells.count()
    if len(alike := shared.index[shared > 0.5]) > 2:
        raise InputError(
            f"{table}: the columns {listing(alike)} hold similar answers. Pass --label_column "
            f'"{label}" if it has the labels, or {options.also_ignoring([label])} if the others '
            "are raters."
        )


def has_item_headings(table: Table) -> bool:
    return len(list(filter(_RECORDING.search, table.columns))) > 1


def looks_like_survey(table: Table) -> bool:
    """Whether rows seem to be sittings or people, not items."""
    ids = table.item_column()
    has_people = names.is_vague(ids) and table.find(_PEOPLE + names.SITTING)
    return bool(has_people or names.among([ids], _PEOPLE))


def melt_survey(table: Table, options: LabelOptions, reserved: names.Names) -> Table:
    """The columns `item`, `annotator`, `label` and, if the headings name several, `trait`."""
    first = table.columns[0]
    rater = table.find(_RATER_IDS) or (first if first in names.INDEX else None)
    if options.annotator_column is not None:
        rater = table.require(options.annotator_column, "--annotator_column")
    columns = _item_columns(table, names.without(table.data_columns(rater), reserved), options)
    if misnamed := [name for name in options.raters or [] if name in columns]:
        raise InputError(
            f"{table}: each row is a rater, and {listing(misnamed, 3)} are items. Drop --raters."
        )
    for column in {first, rater or first}.difference(columns):
        table.refuse_summary_row(table.text(column))
    headings = _split_headings(table, columns, options)
    items, traits = zip(*headings.values(), strict=True)
    for trait in dict.fromkeys(traits):
        questions = [column for column in headings if headings[column][1] == trait]
        are_chosen = options.items is not None or any(map(_RECORDING.search, questions))
        if not are_chosen and (odd := ColumnSample(table, questions, options).odd_columns()):
            raise InputError(
                f"{table}: going by their values, these are not rated like the other items: "
                f"{listing(odd)}. Pass {options.also_ignoring(odd)} if they are no items, or "
                'choose the columns with --items, as in --items "Q*".'
            )

    table = _without_unopened_forms(table, headings)
    raters = np.array([f"{table.path.stem} row {row}" for row in table.rows], object)
    if rater is not None:
        raters = table.text(rater).mask(table.text(rater) == "", raters)
    cells = {
        "item": np.repeat(items, len(table)),
        "annotator": np.tile(raters, len(headings)),
        "label": table.stacked(headings),
    }
    if len(set(traits)) > 1 or options.traits:
        cells["trait"] = np.repeat(traits, len(table))
    roles = {"rater": rater or "the row", "items": headings}
    return replace(
        table.with_note(table.describe_roles("by_rater layout", roles)),
        cells=pa.table(cells),
        rows=np.tile(table.rows, len(headings)),
        options=replace(table.options, item_column="item"),
        headings=tuple(table.columns),
    )


def _item_columns(table: Table, candidates: list[str], options: LabelOptions) -> list[str]:
    columns = [
        column
        for column in names.without(candidates, options.ignore_columns or [])
        if column in (options.items or []) or not _TOOL_FIELD.search(column)
    ]
    if options.items is not None:
        return [column for column in table.choose(options.items, "--items") if column in columns]
    if has_item_headings(table):
        return list(filter(_RECORDING.search, columns))
    items = names.without(columns, _ABOUT_RATER)
    if not items:
        raise InputError(
            f"{table}: no column holds ratings. Choose --items from: {listing(table.columns, 30)}."
        )
    # A listener may be asked to rate such a word.
    for column in names.among(columns, [*names.REMARKS, "start", "end"]):
        answers = set(table.text(column)) - {""}
        if answers and answers.issubset(table.stacked(items)):
            raise InputError(
                f"{table}: the column {column} holds answers like those of the items. "
                "List the items in --items, or add it to --ignore_columns."
            )
    return items


def _split_headings(table: Table, columns: list[str], options: LabelOptions) -> Headings:
    for form in _GRID, _CHECKBOX:
        matches = filter(None, map(form.fullmatch, columns))
        parts = {match.string: (match["item"], match["trait"]) for match in matches}
        if len(parts) < 2 or (options.items is not None and len(parts) < len(columns)):
            continue
        if not any(_RECORDING.search(trait) for _, trait in parts.values()):
            return parts
        return {column: (_recording_in(column), row) for column, (row, _) in parts.items()}
    if options.traits:
        return {
            column: (item, trait)
            for trait in options.traits
            for column, item in trait_headings(table, columns, trait).items()
        }
    if all(map(_RECORDING.search, columns)):
        # With one question for each recording, its wording or number names no trait.
        has_traits = len(set(map(_recording_in, columns))) < len(columns)
        return {
            column: (_recording_in(column), _question_in(column) if has_traits else "")
            for column in columns
        }
    if options.items is None:
        otherwise = "list the columns in --items if each is an item; * stands for any text"
        refuse_crossed_headings(table, columns, "items", otherwise)
    return {column: (column, "") for column in columns}


def _recording_in(heading: str) -> str:
    match = _RECORDING.search(heading)
    return match[0] if match else heading


def _question_in(heading: str) -> str:
    """Without the recording, and without the marks and spaces that it leaves behind."""
    return " ".join(_RECORDING.sub("", heading).split()).strip(' _-:()[]"?')


def _without_unopened_forms(table: Table, headings: Headings) -> Table:
    """For a form that nobody opened, REDCap writes 0 in each checkbox and in its `_complete`."""
    boxes = []
    for column in table.columns:
        if column in headings and _CHECKBOX.fullmatch(column):
            boxes.append(column)
        elif column.endswith("_complete"):
            unopened = (table.frame([column, *boxes]) == "0").all(axis=1)
            for box in boxes:
                table = table.with_text(box, table.text(box).mask(unopened, ""))
            boxes = []
    return table
