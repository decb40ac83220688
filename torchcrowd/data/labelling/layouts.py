"""Which columns of a table hold ratings, of which trait, and by whom."""

import re
from dataclasses import dataclass

from torchcrowd.data.labelling.lookalikes import SEPARATORS, refuse_lookalikes, refuse_unlikely_raters
from torchcrowd.data.options import LabelOptions
from torchcrowd.data.tabular import names
from torchcrowd.data.tabular.table import Table
from torchcrowd.errors import InputError, listing

ONLY_TRAIT = "label"


@dataclass(frozen=True)
class RatingColumn:
    """A column of labels, or of vote counts for the class that heads it. With no rater it is anonymous."""

    table: Table
    column: str
    trait: str = ONLY_TRAIT
    rater: str | None = None
    rater_column: str | None = None
    counts: bool = False


def find_ratings(table: Table, options: LabelOptions, group: str | None) -> tuple[str, list[RatingColumn]]:
    """The layout's name, and the columns that hold ratings. `group` may name a column that does not."""
    item = table.item_column()
    rater_column = _rater_column(table, options, item)
    passed_over = {names.name_key(name) for name in (*names.BOOKKEEPING, group or "group")}
    others = [
        column
        for column in table.columns
        if column not in (item, rater_column) and names.name_key(column) not in passed_over
    ]
    if options.layout == "counts":
        if options.traits:
            raise InputError(f"{table}: a table of vote counts holds one trait. Drop --traits or --layout counts.")
        return "counts", [RatingColumn(table, column, counts=True) for column in _named(table, others)]
    labels = {} if options.layout == "wide" else _label_columns(table, options, others)
    if labels:
        layout = "long" if rater_column or options.layout == "long" else "plain"
        return layout, [RatingColumn(table, labels[trait], trait, rater_column=rater_column) for trait in labels]
    if rater_column or options.layout in ("long", "plain") or not others:
        raise InputError(
            f"{table}: no column is called {listing(options.traits or ['label'])}. "
            f"Choose --label_column or --traits from: {listing(table.columns)}."
        )
    return "wide", _wide_columns(table, options, _named(table, others))


def _named(table: Table, columns: list[str]) -> list[str]:
    return [column for column in table.data_columns(besides=()) if column in columns]


def _rater_column(table: Table, options: LabelOptions, item: str) -> str | None:
    if options.annotator_column is not None:
        if options.layout not in ("auto", "long"):
            raise InputError(f"--annotator_column belongs to the long layout, not to --layout {options.layout}.")
        return table.require(options.annotator_column, "--annotator_column")
    return table.find(names.ANNOTATOR, [item]) if options.layout in ("auto", "long") else None


def _label_columns(table: Table, options: LabelOptions, others: list[str]) -> dict[str, str]:
    """The column of each trait; empty if the table has no such columns, and so may be wide."""
    if options.traits:
        if not any(table.find([trait]) for trait in options.traits):
            return {}
        return {trait: table.require(trait, "--traits") for trait in options.traits}
    if options.label_column is not None:
        return {ONLY_TRAIT: table.require(options.label_column, "--label_column")}
    candidates = [column for column in others if not names.is_index(column)]
    usual = [column for column in candidates if names.name_key(column) in names.ANSWER]
    if (column := table.find(["label"])) is None and len(usual) > 1:
        raise InputError(f"{table}: any of {listing(usual)} could hold the labels. Choose with --label_column.")
    if column is None and len(usual) == 1 and (len(candidates) == 1 or names.name_key(usual[0]) in names.LABEL):
        column = usual[0]
    if column is None and len(candidates) == 1:
        column = candidates[0]
    return {} if column is None else {ONLY_TRAIT: column}


def _wide_columns(table: Table, options: LabelOptions, columns: list[str]) -> list[RatingColumn]:
    if not options.traits:
        found = [RatingColumn(table, column, rater=column) for column in columns]
    else:
        found = [rated for trait in options.traits for rated in _trait_columns(table, columns, trait)]
    if options.raters is None:
        refuse_unlikely_raters(table, [rated.rater or "" for rated in found])
        for trait in options.traits or [ONLY_TRAIT]:
            refuse_lookalikes(table, [rated.column for rated in found if rated.trait == trait], options)
    return found


def _trait_columns(table: Table, columns: list[str], trait: str) -> list[RatingColumn]:
    """Headings such as `Anna G`, `G_rater1` or `G1`."""
    name = re.escape(trait)
    forms = re.compile(f"{name}{SEPARATORS}+(.+)|(.+?){SEPARATORS}+{name}|{name}([0-9]+)", re.IGNORECASE)
    matches = [match for column in columns if (match := forms.fullmatch(column))]
    if not matches:
        raise InputError(
            f"{table}: no heading is {trait}, or joins it to a rater as in rater1_{trait}. "
            f"Correct --traits; the headings are {listing(columns)}."
        )
    return [RatingColumn(table, match.string, trait, rater=match[match.lastindex or 0]) for match in matches]
