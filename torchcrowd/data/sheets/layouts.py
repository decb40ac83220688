"""Which columns hold ratings, and whose: in any layout, in one table or in a table per rater."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import compress, filterfalse
from pathlib import Path

import numpy as np

from torchcrowd.data import names
from torchcrowd.data.cells import Table
from torchcrowd.data.options import LabelOptions, as_list, as_texts
from torchcrowd.data.paths import compose, item_of, unpacked_name
from torchcrowd.data.sheets import spellings, wide
from torchcrowd.errors import InputError, listing

Reserved = Collection[str | None]  # the columns of flags such as --by, which hold no ratings

ONLY_TRAIT = "label"
MAX_TRAITS = 200

# `Subject 3` may well be a listener, so numbered names pass.
_NOT_A_RATER = re.compile(
    r"(?is)(?<![a-z])(age|sex|gender|date|duration|diagnosis|speaker|patient|subject|mean|average"
    r"|avg|median|mode|sd|total|sum|summary|consensus|majority|gold|truth)(?![a-z])(?!.*\d$)"
    r"|^(grade|score|label|rating|site|cent(re|er)|clinic|location|batch|cohort|condition|visit"
    r"|year)([ _]?(id|no|code))?$"
)
_DESCRIPTIVE = names.BOOKKEEPING + names.SITTING
_ABOUT_ITEMS = (*names.SPEAKER, "sentence")
_NUMBERINGS = (*_DESCRIPTIVE, *_ABOUT_ITEMS, "id", "index", "row", "trial", "take")
# jsPsych and Gorilla log every screen. Each has a column that says which kind a row is, and a mark.
_ROW_KINDS = {"trialtype": "timeelapsed", "zonetype": "eventindex", "responsetype": "eventindex"}


@dataclass(frozen=True, eq=False)
class RatingColumn:
    """A column of labels, or of vote counts for the class that heads it.

    With neither a `rater` nor a `rater_column` it is anonymous. Where a `trait_column` names the
    traits, `rows` is the mask of this one's.
    """

    table: Table
    column: str
    trait: str = ONLY_TRAIT
    rater: str | None = None
    rater_column: str | None = None
    layout: str = "long"
    trait_column: str | None = None
    rows: np.ndarray | bool = True

    @property
    def counts(self) -> bool:
        return self.layout == "counts"

    @property
    def names_raters(self) -> bool:
        return bool(self.rater or self.rater_column)


def find_rating_columns(
    tables: list[Table], source: Path, options: LabelOptions, reserved: Reserved
) -> list[RatingColumn]:
    """Every column of ratings. Among several plain tables, each is one rater's."""
    chosen = set(chosen_raters(options))
    several = len(tables) > 1
    rater_of = {
        table: compose(table.sheet or source.stem)
        if table.path == source
        else item_of(unpacked_name(table.path), source)
        for table in tables
    }
    offered = sorted(set(rater_of.values()))
    if (several or source.is_dir()) and chosen and chosen.issubset(offered):
        several = True
        tables = [table for table in tables if rater_of[table] in chosen]
    columns = []
    for table in tables:
        columns += _columns_of_table(table, options, reserved, several)
    layouts = {rated.layout for rated in columns}
    if len(layouts) > 1 or (several and layouts == {"wide"} and options.layout == "auto"):
        raise InputError(
            f"{source}: {listing(offered)} are not one rater's labels each. Choose with "
            "--sheet or --raters, name the labels with --label_column or --traits, pass --layout "
            "wide to pool sheets that have a column per rater, or list the files in --labels."
        )
    if layouts != {"plain"} or not several:
        return columns
    unlikely = list(filter(_NOT_A_RATER.search, offered))
    if unlikely and options.raters is None:
        raise InputError(
            f"{source}: going by their names, these are not raters: {listing(unlikely)}. "
            "List the raters in --raters, or move the others away."
        )
    return [
        replace(rated, rater=rater_of[rated.table], layout="table per rater") for rated in columns
    ]


def chosen_raters(options: LabelOptions) -> list[str]:
    return list(map(compose, as_texts(options.raters)))


def choose_raters(source: object, raters: Collection[str], options: LabelOptions) -> list[str]:
    """Those that --raters names, each of whom must be among `raters`."""
    chosen = chosen_raters(options)
    if unknown := [rater for rater in chosen if rater not in raters]:
        raise InputError(
            f"{source}: no rater is called {listing(unknown)}. Choose --raters from: "
            f"{listing(dict.fromkeys(raters))}."
        )
    return chosen


def _columns_of_table(
    table: Table, options: LabelOptions, reserved: Reserved, several: bool
) -> list[RatingColumn]:
    """`several` says whether other tables are read with it, as one for each rater."""
    if _is_by_rater(table, options):
        table = wide.melt_survey(table, options, reserved)
        rated = RatingColumn(table, "label", rater_column="annotator", layout="by_rater")
        return _by_trait([rated], table.find(["trait"]), options)
    item = table.item_column()
    table.refuse_summary_row(table.ids)
    rater_column = _rater_column(table, options)
    spare = [column for column in table.columns if column not in (item, rater_column, *names.INDEX)]
    spare = names.without(spare, as_texts(options.ignore_columns) + options.item_columns)
    candidates = names.without(spare, reserved)
    if options.layout != "counts":
        # In capitals, RT may as well be a rater's initials as a reaction time.
        descriptive = set(names.among(candidates, _DESCRIPTIVE)) - {"RT", *chosen_raters(options)}
        candidates = names.without(candidates, descriptive)
    trait_column = _trait_column(table, options, candidates)
    candidates = names.without(candidates, [trait_column])
    # Beside a column of traits, --traits chooses among its values.
    within = options if trait_column is None else replace(options, traits=None)
    if options.layout == "counts":
        classes = _count_columns(table, within, candidates)
        columns = [RatingColumn(table, column, layout="counts") for column in classes]
        return _by_trait(columns, trait_column, options)
    columns = _columns_of_labels(table, within, rater_column, candidates)
    columns = _by_trait(columns, trait_column, options)
    if not options.ticks and options.scale != "pairs":  # a pair comes up again and again
        _check_rows(columns, spare, options, several)
    return columns


def _is_by_rater(table: Table, options: LabelOptions) -> bool:
    if options.layout != "by_rater" and options.items is None:
        is_open = options.layout == "auto" and options.label_column is None
        return is_open and wide.has_item_headings(table)
    if options.layout not in ("auto", "by_rater"):
        raise InputError(
            f"--items belongs to --layout by_rater, not to --layout {options.layout}. Drop one."
        )
    if options.label_column or options.trait_column:
        raise InputError(
            "Where a row is a rater, --items chooses the columns. Drop --label_column and "
            "--trait_column."
        )
    return True


def _rater_column(table: Table, options: LabelOptions) -> str | None:
    may_be_long = options.layout in ("auto", "long")
    if options.annotator_column is None:
        return table.find(names.ANNOTATOR, [table.item_column()]) if may_be_long else None
    if not may_be_long:
        raise InputError(
            f"--annotator_column belongs to the long layout, not to --layout {options.layout}."
        )
    return table.require(options.annotator_column, "--annotator_column")


def _trait_column(table: Table, options: LabelOptions, candidates: list[str]) -> str | None:
    """A usual name counts only if an item has several of its values."""
    if options.trait_column is not None:
        return table.require(options.trait_column, "--trait_column")
    column = table.find(names.TRAIT, [options.label_column, *(options.traits or [])])
    if column not in candidates or len(candidates) < 2:
        return None
    return column if table.text(column).groupby(table.ids).nunique().max() > 1 else None


def _by_trait(
    columns: list[RatingColumn], trait_column: str | None, options: LabelOptions
) -> list[RatingColumn]:
    if trait_column is None:
        return columns
    table = columns[0].table
    cells = table.text(trait_column) if options.traits else table.filled(trait_column)
    offered = dict.fromkeys(cells.unique())
    traits = options.traits or offered
    if unknown := [trait for trait in traits if trait not in offered]:
        raise InputError(
            f"{table}: no trait is called {listing(unknown)}. Choose --traits from: "
            f"{listing(offered)}."
        )
    for twin, trait in spellings.twins_among([] if options.traits else traits).items():
        raise InputError(
            f"{table}: the traits {trait} and {twin} differ only in case or typing. Correct one, "
            "or keep both by listing every trait in --traits."
        )
    if len(traits) > MAX_TRAITS:
        raise InputError(
            f"{table}: {trait_column} names {len(offered):,} traits, and the limit is "
            f"{MAX_TRAITS}. Choose some with --traits, or add the column to --item_column."
        )
    masks = {trait: (cells == trait).to_numpy() for trait in traits}
    return [
        replace(rated, trait=trait, trait_column=trait_column, rows=masks[trait])
        for trait in masks
        for rated in columns
    ]


def _columns_of_labels(
    table: Table, options: LabelOptions, rater_column: str | None, candidates: list[str]
) -> list[RatingColumn]:
    """In the long, plain or wide layout."""
    # Who spoke, or what was said, is the label only if nothing else can be.
    about_items = names.without(_ABOUT_ITEMS, chosen_raters(options))
    candidates = names.without(candidates, about_items) or candidates
    if options.layout != "wide" and (labels := _label_columns(table, options, candidates)):
        _refuse_doubtful_ids(table, names.without(candidates, labels.values()))
        layout = "long" if rater_column or options.layout == "long" else "plain"
        return [
            RatingColumn(table, column, trait, None, rater_column, layout)
            for trait, column in labels.items()
        ]
    row_per_rater = rater_column is None or (
        table.text(rater_column).is_unique and "annotation_id" not in table
    )
    if options.layout == "auto" and candidates and row_per_rater and wide.looks_like_survey(table):
        raise InputError(
            f"{table}: each row may be a rater or an item. Pass --layout by_rater if "
            f"{listing(candidates, 3)} are items, or --layout wide if they are raters; or name "
            "the labels with --label_column or --traits."
        )
    table.refuse_unnamed()
    if rater_column or options.layout in ("long", "plain") or not candidates:
        raise InputError(
            f"{table}: no column is called {listing(options.traits or ['label'])}. "
            f"Choose --label_column or --traits from: {listing(table.columns, 30)}."
        )
    return _wide_columns(table, options, candidates)


def _label_columns(table: Table, options: LabelOptions, candidates: list[str]) -> dict[str, str]:
    """The column of each trait; empty if the table has no such columns, and so may be wide."""
    if options.traits:
        if not table.find(options.traits):
            return {}
        return {trait: table.require(trait, "--traits") for trait in options.traits}
    if options.label_column is not None:
        return {ONLY_TRAIT: table.require(options.label_column, "--label_column")}
    wanted = names.CHOICE if options.scale == "pairs" else ["label"]
    named = table.find(wanted, as_texts(options.ignore_columns))
    if named and "confidence" in table:  # a run's table, whose other figures may well be 0 and 1
        return {ONLY_TRAIT: named}
    # An annotation tool's export, which also holds the task's own fields.
    if "annotation_id" in table:
        candidates = names.without(candidates, ["id", "agreement", *names.PATH])
    usual = [named] if named else names.among(candidates, names.ANSWER)
    if len(usual) > 1:
        raise InputError(
            f"{table}: any of {listing(usual)} could hold the labels. Choose with --label_column."
        )
    may_be_wide = options.layout == "auto" and len(candidates) > 2
    if usual and may_be_wide and not _rater_column(table, options):
        raters = filterfalse(_NOT_A_RATER.search, candidates)
        wide.refuse_raters_beside(table, usual[0], raters, options)
    candidates = names.among(usual, names.CHOICE) or candidates
    return {ONLY_TRAIT: candidates[0]} if len(candidates) == 1 else {}


def _refuse_doubtful_ids(table: Table, unused: list[str]) -> None:
    """Ids taken from the wrong column would silently pool or scatter the ratings."""
    item = table.item_column()
    if table.options.item_column is not None or names.name_key(item) == "item":
        return
    are_row_numbers = names.is_vague(item) and table.ids.str.isdigit().all() and table.ids.is_unique
    if rivals := unused if are_row_numbers else names.among(unused, names.CLEAR_ITEM):
        raise InputError(
            f"{table}: the items could be named by {item or 'the unnamed first column'} or by "
            f"{listing(rivals)}. Choose with --item_column."
        )


def _wide_columns(table: Table, options: LabelOptions, columns: list[str]) -> list[RatingColumn]:
    if options.traits:
        raters = {trait: wide.trait_headings(table, columns, trait) for trait in options.traits}
    else:
        raters = {ONLY_TRAIT: {column: column for column in columns}}
    rating_columns = [
        RatingColumn(table, column, trait, rater, layout="wide")
        for trait in raters
        for column, rater in raters[trait].items()
    ]
    if options.raters is not None:
        chosen = choose_raters(table, [str(rated.rater) for rated in rating_columns], options)
        return [rated for rated in rating_columns if rated.rater in chosen]

    def refuse(suspects: list[str], sign: str) -> None:
        """It lists no raters to pass, since that would vouch for the other columns unchecked."""
        if suspects:
            raise InputError(
                f"{table}: going by their {sign}, these are not raters: {listing(suspects)}. If "
                "each row is one rating, name its columns with --label_column and "
                "--annotator_column; if it is a rater, pass --layout by_rater. If the columns "
                "count votes, pass --layout counts. If the others are raters, pass "
                f"{options.also_ignoring(suspects)}, or list every rater in --raters."
            )

    unlikely = [rated.column for rated in rating_columns if _NOT_A_RATER.search(str(rated.rater))]
    refuse(unlikely, "names")
    for headings in raters.values():
        sample = wide.ColumnSample(table, list(headings), options)
        refuse(sample.summary_columns(means=True), "values, which are the others' sum or mean")
        if options.layout == "auto" and not options.traits:
            if sample.looks_like_counts():
                raise InputError(
                    f"{table}: the columns {listing(columns)} may be classes with vote counts, or "
                    "raters who disagree. Pass --layout counts or --layout wide."
                )
            otherwise = "pass --layout wide if each is a rater"
            wide.refuse_crossed_headings(table, columns, "raters", otherwise)
        if options.scale != "text":
            refuse(sample.odd_columns() or sample.tallies(), "values or names")
    return rating_columns


def _count_columns(table: Table, options: LabelOptions, candidates: list[str]) -> list[str]:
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
    table.refuse_unnamed()
    markers = spellings.missing_markers(options)
    candidates = [column for column in candidates if column not in markers]
    sample = wide.ColumnSample(table, candidates or [item], options)
    whole = sample.whole_columns() if candidates else []
    if options.classes is not None:
        wanted = spellings.keys_of([*options.classes, *spellings.merged_labels(options)])
        headings = dict(zip(spellings.keys_of(table.columns), table.columns, strict=True))
        chosen = [column for key, column in headings.items() if key in wanted and column != item]
        absent = [
            name
            for name, key in zip(options.classes, wanted, strict=False)
            if key not in headings and name not in (options.merge or {})
        ]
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
    totals = set(names.among(whole, names.TOTAL))
    numeric = list(compress(candidates, np.isfinite(sample.values).any(1)))
    # A column of numbers called `note` is a class, but one called `fold` holds numbers anyway.
    doubtful = {*names.among(numeric, _NUMBERINGS), *filter(_NOT_A_RATER.search, numeric)}
    doubtful -= {*totals, *names.among(numeric, names.REMARKS)}
    counts = wide.ColumnSample(table, names.without(whole, doubtful) or whole, options)
    doubtful |= totals.symmetric_difference(counts.summary_columns(means=False))
    doubtful |= set(counts.stray_counts()) - totals
    if doubtful:
        likely = set(numeric).difference(doubtful, totals)
        raise InputError(
            f"{table}: it is unclear whether these are classes: {listing(sorted(doubtful))}. Pass "
            f"--classes {as_list(column for column in whole if column in likely)} if they are "
            "not, and add to that list any that is."
        )
    classes = {*numeric, *names.without(candidates, _DESCRIPTIVE)} - totals
    return [column for column in candidates if column in classes]


def _check_rows(
    columns: list[RatingColumn], spare: list[str], options: LabelOptions, several: bool
) -> None:
    """Stop where an item's rows may not be what the layout takes them for: retests, or votes."""
    first = columns[0]
    table = first.table
    labels = dict.fromkeys(rated.column for rated in columns)
    ids = [table.item_column(), *filter(None, [first.rater_column, first.trait_column])]
    spare = names.without(names.among(table.distinct_columns, spare), [*ids, *labels])
    if not spare and (first.layout == "long" or table.ids.is_unique):
        return
    answered = np.zeros(len(table), bool)
    for label in labels:
        codes, answers = table.text(label).factorize()
        missing, _ = spellings.missing_and_numbers(answers, options, table)
        answered |= ~missing[codes]
    in_some_trait = np.array([rated.rows for rated in columns]).any(0)
    table = table.keep(answered & in_some_trait & (table.ids != ""))
    _refuse_mixed_rows(table, spare)

    anonymous = not (first.names_raters or several)
    repeats = _check_repeats(table, ids, spare, options, anonymous)
    if anonymous and first.layout == "plain":
        remedy = (
            "Keep one row for each, or name the raters' column with --annotator_column. "
            "Pass --layout long if the rows are votes by unknown raters, "
            "or --ticks true if each is one of an item's tags."
        )
    elif first.layout == "wide" and options.layout == "auto":
        remedy = (
            "If each row is one rating, name its columns with --annotator_column and "
            "--label_column. If each column is a rater and the rows are retests, pass --layout "
            "wide."
        )
    else:
        return
    table.refuse_repeats(table.ids, repeats, remedy)


def _refuse_mixed_rows(table: Table, spare: list[str]) -> None:
    """Stop if an experiment's log has answers in several kinds of row, such as instructions."""
    for column in names.among(spare, _ROW_KINDS):
        kinds = table.text(column).unique()
        if len(kinds) > 1 and _ROW_KINDS[names.name_key(column)] in table:
            raise InputError(
                f"{table}: the answers come from rows of several kinds ({listing(kinds)}). "
                f'Choose the ratings, as in --trait_column "{column}" --traits KIND. '
                f"If all are ratings, add {column} to --ignore_columns."
            )


def _check_repeats(
    table: Table, ids: list[str], spare: list[str], options: LabelOptions, anonymous: bool
) -> np.ndarray:
    """[rows]: whether an earlier row has the same `ids`.

    Stop if such rows differ in a spare column, and so may not be retests.
    """
    expected = [*names.TIMING, *names.without(names.REMARKS, ["path"]), "ratingcomment"]
    if not anonymous:
        ids = ids + names.among(spare, names.OCCASION)
        expected += names.SITTING
    rows = table.frame(ids)
    repeats = rows.duplicated().to_numpy()
    if not repeats.any():
        return repeats
    columns = names.without(spare, ids + expected)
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
    return repeats
