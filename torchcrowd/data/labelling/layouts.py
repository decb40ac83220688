"""Which columns of a table hold ratings, of which trait, and by whom."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from torchcrowd.data.labelling.lookalikes import SEPARATORS, refuse_lookalikes, refuse_unlikely_raters
from torchcrowd.data.media import compose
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


def find_ratings(table: Table, options: LabelOptions, besides: list[str]) -> tuple[str, list[RatingColumn]]:
    """The layout's name, and the columns that hold ratings. `besides` names columns that do not."""
    item = table.item_column()
    rater_column = _rater_column(table, options, item)
    passed_over = {names.name_key(name) for name in (*names.BOOKKEEPING, *besides)}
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
        _refuse_doubtful_ids(table, [column for column in others if column not in labels.values()])
        layout = "long" if rater_column or options.layout == "long" else "plain"
        return layout, [RatingColumn(table, labels[trait], trait, rater_column=rater_column) for trait in labels]
    if rater_column or options.layout in ("long", "plain") or not others:
        raise InputError(
            f"{table}: no column is called {listing(options.traits or ['label'])}. "
            f"Choose --label_column or --traits from: {listing(table.columns)}."
        )
    return "wide", _wide_columns(table, options, _named(table, others))


def _refuse_doubtful_ids(table: Table, unused: list[str]) -> None:
    """Ids taken from the wrong column would silently pool or scatter the ratings."""
    item = table.item_column()
    if table.options.item_column is not None or names.name_key(item) == "item":
        return
    rivals = [column for column in unused if not names.is_index(column)]
    vague = names.is_index(item) or names.name_key(item) in names.VAGUE_ITEM
    if not (vague and table.ids.str.isdigit().all() and table.ids.is_unique):  # not row numbers
        rivals = [column for column in rivals if names.name_key(column) in set(names.ITEM) - set(names.VAGUE_ITEM)]
    if rivals:
        raise InputError(
            f"{table}: the items could be named by {item or 'the unnamed first column'} or by {listing(rivals)}. "
            "Choose with --item_column."
        )


def _named(table: Table, columns: list[str]) -> list[str]:
    return table.data_columns(besides=set(table.columns) - set(columns))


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
    if options.raters is not None:
        chosen = choose_raters(table, [rated.rater or "" for rated in found], options)
        return [rated for rated in found if rated.rater in chosen]
    refuse_unlikely_raters(table, [rated.rater or "" for rated in found])
    for trait in options.traits or [ONLY_TRAIT]:
        refuse_lookalikes(table, [rated.column for rated in found if rated.trait == trait], options)
    return found


def choose_raters(source: object, raters: Collection[str], options: LabelOptions) -> list[str]:
    """Those that --raters names, each of whom must be among `raters`."""
    chosen = [compose(str(rater)) for rater in options.raters or []]
    if unknown := [rater for rater in chosen if rater not in raters]:
        known = listing(dict.fromkeys(raters))
        raise InputError(f"{source}: no rater is called {listing(unknown)}. Choose --raters from: {known}.")
    return chosen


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
