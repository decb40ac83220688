"""Survey tools' exports: their extra rows, and a row per rater turned into a row per rating."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from torchcrowd.data import names
from torchcrowd.data.cells import Table, clean
from torchcrowd.data.options import LabelOptions, as_list
from torchcrowd.data.paths import RECORDING_SUFFIXES
from torchcrowd.data.sheets import structure
from torchcrowd.errors import InputError, listing

_RECORDING = re.compile(
    rf"[^\s\[\]()\"]+(?:{'|'.join(map(re.escape, RECORDING_SUFFIXES))})(?![a-z0-9])", re.IGNORECASE
)
# A question, then one of its rows.
_GRID = re.compile(r"(?P<trait>.*?)\s*\[(?P<item>.+)\]", re.DOTALL)
_CHECKBOX = re.compile(r"(?P<item>.+?)___(?P<trait>.+)")
# A REDCap form's status, and Qualtrics' own fields, display orders and timers.
_TOOLS_OWN = re.compile(
    r"_(complete|timestamp|DO|DO_.*|(First|Last) Click|Page Submit|Click Count)$"
    r"|^Q_(Recaptcha|Relevant|Total|Ballot|Duplicate|Language|URL)"
)
_IMPORT_ID = '{"ImportId"'
_QUALTRICS = ("responseid", "startdate", "recordeddate")
# By column, the values that mark a row as nobody's answer. Qualtrics' Status is a word or its code.
_VOID = {
    "status": r".*(preview|survey test|spam).*|1|2|8|9|12|17|40",
    "distributionchannel": "preview|test",
    "assignmentstatus": "rejected",  # Mechanical Turk
}


def without_question_rows(table: Table) -> Table:
    """Qualtrics follows the header with each question's wording, and in CSV with its id in JSON."""
    if len(table) < 2:
        return table
    column = table.find(_QUALTRICS) or table.columns[0]
    first, second = clean(table.cells.column(table.columns.index(column))[:2]).to_pylist()
    # In an export of another language, the wording still differs from a response's id.
    precedes_ids = second.startswith("R_") and not first.startswith("R_")
    is_wording = names.among([first], [column]) or precedes_ids
    if second.startswith(_IMPORT_ID):
        count = 2
    elif first.startswith(_IMPORT_ID) or (is_wording and table.find(_QUALTRICS)):
        count = 1
    else:
        return table
    note = f"{table}: skipped as part of the header: row {listing(table.rows[:count])}."
    return replace(table.keep(np.arange(len(table)) >= count), notes=(*table.notes, note))


def without_void_rows(table: Table, options: LabelOptions) -> Table:
    """Leave out what the tool marked as a preview, a test, spam or rejected."""
    for column in names.without(names.among(table.columns, _VOID), options.ignore_columns or []):
        key, cells = names.name_key(column), table.text(column)
        void = cells.str.fullmatch(_VOID[key], case=False).to_numpy(bool)
        if void.any() and (key != "status" or _is_qualtrics(table, cells)):
            note = (
                f"{table}: {column} marks {void.sum():,} of {len(table):,} rows as previews, "
                f"tests, spam or rejected. They are left out, unless you pass "
                f"{options.also_ignoring([column])}."
            )
            if void.all():
                raise InputError(note)
            table = replace(table.keep(~void), notes=(*table.notes, note))
    return table


def _is_qualtrics(table: Table, status: pd.Series) -> bool:
    """Another table's Status may be anything."""
    ids = table.find(["responseid"])
    has_own_ids = ids is not None and table.text(ids).str.startswith("R_").any()
    return bool(has_own_ids or table.find(["recordeddate"]) or (status == "Survey Preview").any())


def has_item_headings(table: Table) -> bool:
    return sum(bool(_RECORDING.search(column)) for column in table.columns) > 1


def looks_like_survey(table: Table) -> bool:
    """Whether rows seem to be sittings or people, not items."""
    ids = table.item_column()
    people = (*names.ANNOTATOR, *names.RESPONDENT)
    vague = names.is_index(ids) or names.among([ids], names.VAGUE_ITEM)
    return bool(names.among([ids], people) or (vague and table.find([*people, *names.SITTING])))


def as_long_table(table: Table, options: LabelOptions) -> Table:
    """The columns `item`, `annotator`, `label` and, if the headings name several, `trait`."""
    rater = _rater_column(table, options)
    columns = _item_columns(table, rater, options)
    if misnamed := [name for name in options.raters or [] if name in columns]:
        raise InputError(
            f"{table}: each row is a rater, and {listing(misnamed, 3)} are items. Drop --raters."
        )
    for column in {table.columns[0], rater or table.columns[0]} - set(columns):
        table.refuse_summary_row(column)
    headings = _split_headings(table, columns, options)
    traits = list(dict.fromkeys(trait for _, trait in headings.values()))
    for trait in traits if options.items is None else []:
        _refuse_other_questions(
            table, [column for column in headings if headings[column][1] == trait], options
        )

    table = _without_unopened_forms(table, headings)
    raters = np.array([f"{table.path.stem} row {row}" for row in table.rows], object)
    if rater is not None:
        raters = np.where(table.text(rater) == "", raters, table.text(rater))
    cells = {
        "item": np.repeat([item for item, _ in headings.values()], len(table)),
        "annotator": np.tile(raters, len(headings)),
        "label": pd.concat(map(table.text, headings), ignore_index=True),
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


def _without_unopened_forms(table: Table, headings: dict[str, tuple[str, str]]) -> Table:
    """For a form that nobody opened, REDCap writes 0 in each checkbox and in its `_complete`."""
    boxes: list[str] = []
    for column in table.columns:
        if column in headings and _CHECKBOX.fullmatch(column):
            boxes.append(column)
        elif column.endswith("_complete"):
            unopened = np.all([table.text(name) == "0" for name in (column, *boxes)], axis=0)
            for box in boxes:
                table = table.with_text(box, table.text(box).mask(unopened, ""))
            boxes = []
    return table


def _rater_column(table: Table, options: LabelOptions) -> str | None:
    if options.annotator_column is not None:
        return table.require(options.annotator_column, "--annotator_column")
    found = table.find(
        [
            *names.ANNOTATOR,
            *names.RESPONDENT,
            *names.PARTICIPANT,
            "email",
            "emailaddress",
            "name",
            "id",
        ]
    )
    return table.columns[0] if found is None and names.is_index(table.columns[0]) else found


def _item_columns(table: Table, rater: str | None, options: LabelOptions) -> list[str]:
    columns = names.without(table.data_columns([rater or ""]), options.ignore_columns or [])
    columns = [c for c in columns if c in (options.items or []) or not _TOOLS_OWN.search(c)]
    if options.items is not None:
        return [column for column in table.choose(options.items, "--items") if column in columns]
    if has_item_headings(table):
        return [column for column in columns if _RECORDING.search(column)]
    about_rater = {
        *names.SITTING,
        *names.RESPONDENT,
        *names.PARTICIPANT,
        *names.PERSONAL,
        *names.BOOKKEEPING,
    }
    found = names.without(columns, about_rater)
    if not found:
        raise InputError(
            f"{table}: no column holds ratings. Choose --items from: {listing(table.columns, 30)}."
        )
    # A listener may be asked to rate such a word.
    for column in names.among(columns, [*names.REMARKS, "start", "end"]):
        own = set(table.text(column)) - {""}
        if own and own <= set(table.frame(found).to_numpy().flat):
            raise InputError(
                f"{table}: the column {column} holds answers like those of the items. "
                "List the items in --items, or add it to --ignore_columns."
            )
    return found


def _split_headings(
    table: Table, columns: list[str], options: LabelOptions
) -> dict[str, tuple[str, str]]:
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
        return (
            parts
            if len(items) < len(parts)
            else {column: (item, "") for column, (item, _) in parts.items()}
        )
    if options.items is None and (traits := structure.repeated_traits(columns)):
        raise InputError(
            f"{table}: the headings {listing(columns, 4)} seem to cross items with traits. Name "
            f"the traits, perhaps --traits {as_list(traits)}, or list the columns in --items if "
            "each is an item; * stands for any text."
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
            f"{table}: going by their values, these are not rated like the other items: "
            f"{listing(odd)}. Pass {options.also_ignoring(odd)} if they are no items, or choose "
            'the columns with --items, as in --items "Q*".'
        )
