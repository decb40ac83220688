"""Which columns hold ratings, and whose: in any layout, in one table or in a table per rater."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np

from torchcrowd.data import names
from torchcrowd.data.cells import Table
from torchcrowd.data.options import LabelOptions, as_list
from torchcrowd.data.paths import COMPRESSED_SUFFIXES, compose, item_of
from torchcrowd.data.sheets import structure, wide
from torchcrowd.data.sheets.spellings import keys_of, missing_markers
from torchcrowd.errors import InputError, listing

ONLY_TRAIT = "label"
MAX_TRAITS = 200

_NOT_A_RATER = re.compile(
    r"(?<![a-z])(age|sex|gender|date|duration|diagnosis|speaker|patient|subject|mean|average|avg|median|mode|sd|total"
    r"|sum|summary|consensus|majority|gold|truth)(?![a-z])",
    re.IGNORECASE,
)
_DESCRIPTIVE = (*names.BOOKKEEPING, *names.SITTING)
_REPEATED_VOTES = (
    "Keep one row for each, or name the raters' column with --annotator_column. "
    "Pass --layout long if the rows are votes by unknown raters, "
    "or --ticks true if each is one of an item's tags."
)
_REPEATED_ROWS = (
    "If each row is one rating, name its columns with --annotator_column and --label_column. "
    "If each column is a rater and the rows are retests, pass --layout wide."
)


@dataclass(frozen=True)
class RatingColumn:
    """A column of labels, or of vote counts for the class that heads it. With no rater it is
    anonymous.

    Where a `trait_column` names the traits, `rows` is the mask of this one's.
    """

    table: Table
    column: str
    trait: str = ONLY_TRAIT
    rater: str | None = None
    rater_column: str | None = None
    layout: str = "long"
    trait_column: str | None = None
    rows: np.ndarray | None = field(default=None, compare=False)

    @property
    def counts(self) -> bool:
        return self.layout == "counts"


def find_rating_columns(
    tables: list[Table], source: Path, options: LabelOptions
) -> list[RatingColumn]:
    """Every column of ratings. Among several plain tables, each is one rater's."""
    chosen = None if options.raters is None else {compose(str(rater)) for rater in options.raters}
    several = len(tables) > 1
    offered = {_table_rater(table, source) for table in tables}
    if (several or source.is_dir()) and chosen and chosen <= offered:
        several = True
        tables = [table for table in tables if _table_rater(table, source) in chosen]
    columns = [rated for table in tables for rated in _columns_of_table(table, options, several)]
    layouts = list(dict.fromkeys(rated.layout for rated in columns))
    if len(layouts) > 1 or (several and layouts == ["wide"] and options.layout == "auto"):
        raise InputError(
            f"{source}: {listing(sorted(offered))} are not one rater's labels each. Choose with "
            "--sheet or --raters, name the labels with --label_column or --traits, pass --layout "
            "wide to pool sheets that have a column per rater, or list the files in --labels."
        )
    if layouts == ["plain"] and several:
        if chosen is None and (unlikely := _unlikely_raters(sorted(offered))):
            raise InputError(
                f"{source}: going by their names, these are not raters: {listing(unlikely)}. "
                "List the raters in --raters, or move the others away."
            )
        return [
            replace(rated, rater=_table_rater(rated.table, source), layout="table per rater")
            for rated in columns
        ]
    return columns


def describe_columns(columns: list[RatingColumn]) -> list[str]:
    """The role of each column of one table."""
    first = columns[0]
    table = first.table
    if table.headings:
        return list(table.notes)
    roles = {
        "item": [table.item_column()],
        "rater": [first.rater_column] if first.rater_column else [],
        "trait": [first.trait_column] if first.trait_column else [],
        {"wide": "raters", "counts": "classes"}.get(first.layout, "label"): list(
            {r.column: r for r in columns}
        ),
    }
    return [*table.notes, table.describe_roles(f"ratings in the {first.layout} layout", roles)]


def choose_raters(source: object, raters: Collection[str], options: LabelOptions) -> list[str]:
    """Those that --raters names, each of whom must be among `raters`."""
    chosen = [compose(str(rater)) for rater in options.raters or []]
    if unknown := [rater for rater in chosen if rater not in raters]:
        known = listing(dict.fromkeys(raters))
        raise InputError(
            f"{source}: no rater is called {listing(unknown)}. Choose --raters from: {known}."
        )
    return chosen


def rater_of_file(path: Path, folder: Path) -> str:
    is_compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
    return item_of(path.with_suffix("") if is_compressed else path, folder)


def _table_rater(table: Table, source: Path) -> str:
    if table.path == source:
        return compose(table.sheet or source.stem)
    return rater_of_file(table.path, source)


def _is_by_rater(table: Table, options: LabelOptions) -> bool:
    if options.items is not None and options.layout not in ("auto", "by_rater"):
        raise InputError(
            f"--items belongs to --layout by_rater, not to --layout {options.layout}. Drop one."
        )
    if options.layout == "by_rater" or options.items is not None:
        if options.label_column or options.trait_column:
            raise InputError(
                "Where a row is a rater, --items chooses the columns. Drop --label_column and "
                "--trait_column."
            )
        return True
    return (
        options.layout == "auto" and options.label_column is None and wide.has_item_headings(table)
    )


def _columns_of_table(table: Table, options: LabelOptions, several: bool) -> list[RatingColumn]:
    """`several` says whether other tables are read with it, as one for each rater."""
    if _is_by_rater(table, options):
        table = wide.as_long_table(table, options)
        rated = RatingColumn(table, "label", rater_column="annotator", layout="by_rater")
        return _by_trait([rated], table.find(["trait"]), options)
    item = table.item_column()
    table.refuse_summary_row()
    rater_column = _rater_column(table, options, item)
    spare = [column for column in table.columns if column not in (item, rater_column)]
    spare = names.without(spare, [*(options.ignore_columns or []), *options.item_columns])
    flagged = filter(None, [getattr(options, "group", None), getattr(options, "by", None)])
    others = names.without(spare, [*flagged, *(() if options.layout == "counts" else _DESCRIPTIVE)])
    trait_column = _trait_column(table, options, others)
    others = [column for column in others if column != trait_column]
    # Beside a column of traits, --traits chooses among its values.
    within = options if trait_column is None else replace(options, traits=None)
    found = _columns_in_layout(table, within, rater_column, others)
    columns = _by_trait(found, trait_column, options)
    if options.layout != "counts" and not options.ticks:
        _check_rows(columns, spare, options, several)
    return columns


def _check_rows(
    columns: list[RatingColumn],
    spare: list[str],
    options: LabelOptions,
    several: bool,
) -> None:
    """Stop where an item's rows may not be what the layout takes them for: retests, or votes."""
    first, table = columns[0], columns[0].table
    labels = list(dict.fromkeys(rated.column for rated in columns))
    ids = [table.item_column(), *filter(None, [first.rater_column, first.trait_column])]
    spare = [c for c in spare if not names.is_index(c) and table.columns.count(c) == 1]
    spare = names.without(spare, [*ids, *labels])
    if not spare and (first.layout == "long" or table.ids.is_unique):
        return
    rows = structure.answered_rows(table, labels, options) & (table.ids != "").to_numpy()
    if masks := [rated.rows for rated in columns if rated.rows is not None]:
        rows &= np.any(masks, axis=0)
    anonymous = first.layout != "wide" and first.rater_column is None and not several
    remedy = None
    if anonymous and first.layout == "plain":
        remedy = _REPEATED_VOTES
    elif first.layout == "wide" and options.layout == "auto":
        remedy = _REPEATED_ROWS
    table = table.keep(rows)
    structure.refuse_mixed_rows(table, spare)
    structure.check_repeats(table, ids, spare, options, anonymous=anonymous, remedy=remedy)


def _columns_in_layout(
    table: Table, options: LabelOptions, rater_column: str | None, others: list[str]
) -> list[RatingColumn]:
    """`others` are the columns that may hold ratings."""
    if options.layout == "counts":
        return [
            RatingColumn(table, column, layout="counts")
            for column in _count_columns(table, options, others)
        ]
    # Who spoke, or what was said, is the label only if nothing else can be.
    others = names.without(others, [*names.SPEAKER, "sentence"]) or others
    labels = {} if options.layout == "wide" else _label_columns(table, options, others)
    if labels:
        _refuse_doubtful_ids(table, [column for column in others if column not in labels.values()])
        layout = "long" if rater_column or options.layout == "long" else "plain"
        return [
            RatingColumn(table, labels[trait], trait, None, rater_column, layout)
            for trait in labels
        ]
    row_per_rater = rater_column is None or (
        table.text(rater_column).is_unique and not table.find(["annotation_id"])
    )
    if options.layout == "auto" and others and row_per_rater and wide.looks_like_survey(table):
        raise InputError(
            f"{table}: each row may be a rater or an item. Pass --layout by_rater if "
            f"{listing(others, 3)} are items, or --layout wide if they are raters; or name the "
            "labels with --label_column or --traits."
        )
    if rater_column or options.layout in ("long", "plain") or not _named(table, others):
        raise InputError(
            f"{table}: no column is called {listing(options.traits or ['label'])}. "
            f"Choose --label_column or --traits from: {listing(table.columns, 30)}."
        )
    return _wide_columns(table, options, _named(table, others))


def _trait_column(table: Table, options: LabelOptions, others: list[str]) -> str | None:
    """A usual name counts only if an item has several of its values; otherwise it describes the
    item.
    """
    if options.trait_column is not None:
        return table.require(options.trait_column, "--trait_column")
    column = table.find(names.TRAIT, [options.label_column, *(options.traits or [])])
    if column not in others or len(others) < 2:
        return None
    return column if (table.text(column).groupby(table.ids).nunique() > 1).any() else None


def _by_trait(
    columns: list[RatingColumn], trait_column: str | None, options: LabelOptions
) -> list[RatingColumn]:
    if trait_column is None:
        return columns
    table = columns[0].table
    cells = table.text(trait_column) if options.traits else table.filled(trait_column)
    traits = cells.unique().tolist()
    if unknown := [trait for trait in options.traits or [] if trait not in traits]:
        raise InputError(
            f"{table}: no trait is called {listing(unknown)}. Choose --traits from: "
            f"{listing(traits)}."
        )
    if len(options.traits or traits) > MAX_TRAITS:
        raise InputError(
            f"{table}: {trait_column} names {len(traits):,} traits, and the limit is {MAX_TRAITS}. "
            "Choose some with --traits, or add the column to --item_column."
        )
    masks = {trait: (cells == trait).to_numpy() for trait in options.traits or traits}
    return [
        replace(rated, trait=trait, trait_column=trait_column, rows=masks[trait])
        for trait in masks
        for rated in columns
    ]


def _count_columns(table: Table, options: LabelOptions, others: list[str]) -> list[str]:
    """Those that --classes names, whatever they are called; or else all, but for a total."""
    if options.traits:
        raise InputError(
            f"{table}: a table of vote counts holds one trait. Drop --traits, or see "
            "--trait_column."
        )
    item = table.item_column()
    is_doubtful = options.item_column is None and item not in (table.columns[0], "item")
    if is_doubtful and table.ids.str.isdigit().all():
        raise InputError(f"{table}: {item} may be a class. Name the ids' column in --item_column.")
    others = [column for column in _named(table, others) if column not in missing_markers(options)]
    sample = structure.ColumnSample.of(table, others or [item], options)
    whole = [column for column in sample.whole_columns() if column in others]
    if options.classes is not None:
        merged = [old for olds in (options.merge or {}).values() for old in olds]
        wanted = keys_of([*options.classes, *merged])
        headings = dict(zip(keys_of(table.columns), table.columns, strict=True))
        chosen = [column for key, column in headings.items() if key in wanted and column != item]
        absent = [
            name for name, key in zip(options.classes, wanted, strict=False) if key not in headings
        ]
        absent = [name for name in absent if name not in (options.merge or {})]
        if not chosen or (absent and names.without(whole, [*chosen, *names.TOTAL])):
            raise InputError(
                f"{table}: no column is called {listing(absent)}. Choose --classes from: "
                f"{listing(table.columns, 30)}."
            )
        return chosen
    if not whole:
        raise InputError(
            f"{table}: no column holds vote counts. Check --layout, or name the columns with "
            "--classes."
        )
    sums = structure.ColumnSample.of(table, whole, options).summary_columns(means=False)
    totals = names.among(whole, names.TOTAL)
    numeric = list(compress(others, np.isfinite(sample.values).any(1)))
    # A column of numbers called `note` is a class, but one called `fold` holds numbers anyway.
    numbering = names.without(names.among(numeric, _DESCRIPTIVE), names.REMARKS)
    if doubtful := [*sorted(set(sums) ^ set(totals)), *numbering]:
        likely = as_list(c for c in whole if c in numeric and c not in (*doubtful, *totals))
        raise InputError(
            f"{table}: it is unclear whether these are classes: {listing(doubtful)}. "
            f"Pass --classes {likely} if they are not, and add to that list any that is."
        )
    classes = {*numeric, *names.without(others, _DESCRIPTIVE)} - {*totals}
    return [column for column in others if column in classes]


def _rater_column(table: Table, options: LabelOptions, item: str) -> str | None:
    if options.annotator_column is not None:
        if options.layout not in ("auto", "long"):
            raise InputError(
                f"--annotator_column belongs to the long layout, not to --layout {options.layout}."
            )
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
    # An annotation tool's export, which also holds the task's own fields.
    if table.find(["annotation_id"]):
        candidates = names.without(candidates, ["id", "agreement", *names.PATH])
    usual = names.among(candidates, names.ANSWER)
    if (column := table.find(["label"])) is None and len(usual) > 1:
        raise InputError(
            f"{table}: any of {listing(usual)} could hold the labels. Choose with --label_column."
        )
    if (
        column is None
        and len(usual) == 1
        and (len(candidates) == 1 or names.name_key(usual[0]) in names.LABEL)
    ):
        column = usual[0]
    if column is None and len(candidates) == 1:
        column = candidates[0]
    return {} if column is None else {ONLY_TRAIT: column}


def _refuse_doubtful_ids(table: Table, unused: list[str]) -> None:
    """Ids taken from the wrong column would silently pool or scatter the ratings."""
    item = table.item_column()
    if table.options.item_column is not None or names.name_key(item) == "item":
        return
    rivals = [column for column in unused if not names.is_index(column)]
    vague = names.is_index(item) or names.name_key(item) in names.VAGUE_ITEM
    if not (vague and table.ids.str.isdigit().all() and table.ids.is_unique):  # not row numbers
        rivals = names.among(rivals, names.CLEAR_ITEM)
    if rivals:
        raise InputError(
            f"{table}: the items could be named by {item or 'the unnamed first column'} or by "
            f"{listing(rivals)}. Choose with --item_column."
        )


def _named(table: Table, columns: list[str]) -> list[str]:
    return table.data_columns(besides=set(table.columns) - set(columns))


def _wide_columns(table: Table, options: LabelOptions, columns: list[str]) -> list[RatingColumn]:
    if not options.traits:
        found = [RatingColumn(table, column, rater=column, layout="wide") for column in columns]
    else:
        found = [
            RatingColumn(table, column, trait, rater, layout="wide")
            for trait in options.traits
            for column, rater in structure.trait_headings(table, columns, trait).items()
        ]
    if options.raters is not None:
        chosen = choose_raters(table, [rated.rater or "" for rated in found], options)
        return [rated for rated in found if rated.rater in chosen]
    if unlikely := [rated.column for rated in found if _unlikely_raters([rated.rater or ""])]:
        raise _not_raters(table, unlikely, "names", options)
    for trait in options.traits or [ONLY_TRAIT]:
        _refuse_lookalikes(
            table, [rated.column for rated in found if rated.trait == trait], options
        )
    return found


def _unlikely_raters(raters: list[str]) -> list[str]:
    """`Subject 3` may well be a listener, so numbered names pass."""
    return [rater for rater in raters if not rater[-1:].isdigit() and _NOT_A_RATER.search(rater)]


def _not_raters(table: Table, columns: list[str], sign: str, options: LabelOptions) -> InputError:
    """It lists no raters to pass, since that would vouch for the other columns unchecked."""
    return InputError(
        f"{table}: going by their {sign}, these are not raters: {listing(columns)}. "
        "If each row is one rating, name its columns with --label_column and --annotator_column; "
        "if it is a rater, pass --layout by_rater. If the columns count votes, pass --layout "
        f"counts. If the others are raters, pass {options.also_ignoring(columns)}, "
        "or list every rater in --raters."
    )


def _refuse_lookalikes(table: Table, columns: list[str], options: LabelOptions) -> None:
    """Stop at vote counts, at a column of something else, and at traits taken for raters."""
    sample = structure.ColumnSample.of(table, columns, options)
    if summaries := sample.summary_columns(means=True):
        raise _not_raters(table, summaries, "values, which are the others' sum or mean", options)
    if options.layout == "auto" and not options.traits:
        if sample.looks_like_counts():
            raise InputError(
                f"{table}: the columns {listing(columns)} may be classes with vote counts, or "
                "raters who disagree. Pass --layout counts or --layout wide."
            )
        if traits := structure.repeated_traits(columns):
            raise InputError(
                f"{table}: the headings {listing(columns, 4)} seem to cross raters with traits. "
                f"Name the traits, perhaps --traits {as_list(traits)}, or pass --layout wide if "
                "each is a rater."
            )
    if odd := sample.odd_columns():
        raise _not_raters(table, odd, "values", options)
