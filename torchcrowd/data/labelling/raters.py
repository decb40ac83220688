"""Putting the ratings of several sheets or files under their raters."""

from dataclasses import replace
from pathlib import Path

from torchcrowd.data.labelling.layouts import RatingColumn, find_ratings
from torchcrowd.data.labelling.lookalikes import refuse_unlikely_raters
from torchcrowd.data.media import compose, item_of
from torchcrowd.data.options import DatasetOptions, LabelOptions
from torchcrowd.data.tabular.table import Table
from torchcrowd.errors import InputError, listing


def find_raters(tables: list[Table], source: Path, options: LabelOptions) -> tuple[str, list[RatingColumn]]:
    """The layout, and every column of ratings. Among several plain tables, each is one rater's."""
    besides = [options.group or "group", *(options.ignore_columns or [])] if isinstance(options, DatasetOptions) else []
    chosen = None if options.raters is None else {compose(str(rater)) for rater in options.raters}
    several = len(tables) > 1
    if several and chosen and chosen <= {_owner(table, source) for table in tables}:
        tables = [table for table in tables if _owner(table, source) in chosen]
    if several and (strays := [str(table) for table in tables if table.find_item_column() is None]):
        raise InputError(f"{strays[0]}: no column of item ids. Add one, or leave it out with --raters or --sheet.")
    found = [find_ratings(table, options, besides) for table in tables]
    layouts = list(dict.fromkeys(layout for layout, _ in found))
    if len(layouts) > 1 or (several and layouts == ["wide"] and options.layout == "auto"):
        raise InputError(
            f"{source}: {listing(_owner(table, source) for table in tables)} are not one rater's labels each. "
            "Choose with --sheet or --raters, name the labels with --label_column or --traits, "
            "or pass --layout wide to pool sheets that have a column per rater."
        )
    columns = [rated for _, table_columns in found for rated in table_columns]
    if layouts == ["plain"] and not several:
        _refuse_repeats(tables[0])
    for table in tables:
        table.refuse_summary_row()
    if layouts == ["plain"] and several:
        if chosen is None:
            refuse_unlikely_raters(source, [_owner(table, source) for table in tables])
        return "table per rater", [replace(rated, rater=_owner(rated.table, source)) for rated in columns]
    return layouts[0], columns


def _owner(table: Table, source: Path) -> str:
    if table.path == source:
        return compose(table.sheet or source.stem)
    return item_of(table.path, source)


def _refuse_repeats(table: Table) -> None:
    table.keep((table.ids != "").to_numpy()).unique_ids(
        table.item_column(),
        "Keep one row for each, or name the raters' column with --annotator_column, "
        "or pass --layout long if the rows are votes by unknown raters.",
    )
