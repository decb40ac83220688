"""A sheet with a row per rater and a column per item, as survey tools write, turned into a row per rating."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from torchcrowd.data import names, structure
from torchcrowd.data.options import LabelOptions
from torchcrowd.data.paths import RECORDING_SUFFIXES
from torchcrowd.data.table import Table, clean
from torchcrowd.errors import InputError, listing

_RECORDING = re.compile(rf"[^\s\[\]()\"]+(?:{'|'.join(map(re.escape, RECORDING_SUFFIXES))})(?![a-z0-9])", re.IGNORECASE)
_GRID = re.compile(r"(?P<trait>.*?)\s*\[(?P<item>.+)\]", re.DOTALL)  # a question, then one of its rows
_CHECKBOX = re.compile(r"(?P<item>.+?)___(?P<trait>.+)")
_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}\b"
_FORM_STATUS = ("_complete", "_timestamp")


def has_item_headings(table: Table) -> bool:
    return sum(bool(_RECORDING.search(column)) for column in table.columns) > 1


def looks_like_survey(table: Table) -> bool:
    """Whether rows seem to be sittings or people, not items."""
    ids = table.find_item_column()
    keys = set(map(names.name_key, table.columns))
    if ids is not None and names.name_key(ids) in (*names.ANNOTATOR, *names.RESPONDENT):
        return True
    vague = ids is None or names.is_index(ids) or names.name_key(ids) in names.VAGUE_ITEM
    return vague and bool(keys & {*names.ANNOTATOR, *names.RESPONDENT, *names.SITTING})


def as_long_table(table: Table, options: LabelOptions) -> Table:
    """The columns `item`, `annotator`, `label` and, if the headings name several, `trait`."""
    rater = _rater_column(table, options)
    columns = _item_columns(table, rater, options)
    if misnamed := [name for name in options.raters or [] if name in columns]:
        raise InputError(f"{table}: each row is a rater, and {listing(misnamed, 3)} are items. Drop --raters.")
    for column in {table.columns[0], rater or table.columns[0]} - set(columns):
        table.refuse_summary_row(column)
    headings = _split_headings(table, columns, options)
    traits = list(dict.fromkeys(trait for _, trait in headings.values()))
    for trait in traits if options.items is None else []:
        _refuse_other_questions(table, [column for column in headings if headings[column][1] == trait], options)

    raters = np.array([f"{table.path.stem} row {row}" for row in table.rows], object)
    if rater is not None:
        raters = np.where(table.text(rater) == "", raters, table.text(rater))
    cells = {
        "item": np.repeat([item for item, _ in headings.values()], len(table)),
        "annotator": np.tile(raters, len(headings)),
        "label": pa.chunked_array([clean(pa.array(table.text(column))) for column in headings]),
    }
    if len(traits) > 1 or options.traits:
        cells["trait"] = np.repeat([trait for _, trait in headings.values()], len(table))
    roles = {"rater": [rater or "the row"], "items": list(headings)}
    return replace(
        table,
        cells=pa.table(cells),
        rows=np.tile(table.rows, len(headings)),
        options=replace(table.options, item_column="item"),
        notes=(*table.notes, table.describe_roles("by_rater layout", roles)),
        headings=tuple(table.columns),
    )


def _rater_column(table: Table, options: LabelOptions) -> str | None:
    if options.annotator_column is not None:
        return table.require(options.annotator_column, "--annotator_column")
    found = table.find([*names.ANNOTATOR, *names.RESPONDENT, *names.PARTICIPANT, "email", "emailaddress", "name", "id"])
    return table.columns[0] if found is None and names.is_index(table.columns[0]) else found


def _item_columns(table: Table, rater: str | None, options: LabelOptions) -> list[str]:
    ignored = set(map(names.name_key, options.ignore_columns or []))
    columns = [column for column in table.data_columns([rater or ""]) if names.name_key(column) not in ignored]
    if options.items is not None:
        return [column for column in table.choose(options.items, "--items") if column in columns]
    if has_item_headings(table):
        return [column for column in columns if _RECORDING.search(column)]
    about_rater = {*names.SITTING, *names.RESPONDENT, *names.PARTICIPANT, *names.PERSONAL, *names.BOOKKEEPING}
    found = []
    for column in columns:
        if names.name_key(column) in about_rater or column.lower().endswith(_FORM_STATUS):
            continue
        cells = table.text(column)
        if not cells[cells != ""].str.match(_DATE).all():  # nor is an empty column an item
            found.append(column)
    if not found:
        raise InputError(f"{table}: no column holds ratings. Choose --items from: {listing(table.columns, 30)}.")
    return found


def _split_headings(table: Table, columns: list[str], options: LabelOptions) -> dict[str, tuple[str, str]]:
    """The item and the trait of each column."""
    for form in (_GRID, _CHECKBOX):
        found = {column: match for column in columns if (match := form.fullmatch(column))}
        if len(found) < 2 or (options.items is not None and len(found) < len(columns)):
            continue
        parts = {column: (match["item"], match["trait"]) for column, match in found.items()}
        if not any(_RECORDING.search(trait) for _, trait in parts.values()):
            return parts
        return {column: _around_recording(column, item) for column, (item, _) in parts.items()}
    if options.traits:
        return {
            column: (rest, trait)
            for trait in options.traits
            for column, rest in structure.trait_headings(table, columns, trait).items()
        }
    if all(map(_RECORDING.search, columns)):
        parts = {column: _around_recording(column) for column in columns}
        items = {item for item, _ in parts.values()}
        # With one question for each recording, its wording or number names no trait.
        return parts if len(items) < len(parts) else {column: (item, "") for column, (item, _) in parts.items()}
    if options.items is None and (traits := structure.repeated_traits(columns)):
        raise InputError(
            f"{table}: the headings {listing(columns, 4)} seem to cross items with traits. Name the traits, "
            f'perhaps --traits "[{",".join(traits)}]", or pass --items "[{",".join(columns[:3])},...]" if each is '
            "an item; * stands for any text."
        )
    return {column: (column, "") for column in columns}


def _around_recording(heading: str, trait: str | None = None) -> tuple[str, str]:
    match = _RECORDING.search(heading)
    rest = _RECORDING.sub("", heading).strip(" _-:()[]")
    return (match[0] if match else heading), trait or rest


def _refuse_other_questions(table: Table, columns: list[str], options: LabelOptions) -> None:
    if any(map(_RECORDING.search, columns)):
        return
    if odd := structure.ColumnSample.of(table, columns, options).odd_columns():
        raise InputError(
            f"{table}: going by their values, these are not rated like the other items: {listing(odd)}. "
            f'Pass --ignore_columns "[{",".join(odd)}]", or choose the columns with --items, as in --items "Q*".'
        )
