"""The ratings of every trait in a file, and known answers, coded as those ratings are."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from torchcrowd.data import names
from torchcrowd.data.cells import Table
from torchcrowd.data.ids import match_ids, near_matches
from torchcrowd.data.options import LabelOptions
from torchcrowd.data.ratings import Ratings, ratings_by_trait
from torchcrowd.data.sheets import long_table, spellings
from torchcrowd.data.sheets.layouts import ONLY_TRAIT, RatingColumn, Reserved
from torchcrowd.data.sheets.spellings import TAG_CLASSES, missing_markers
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, Say, listing, number_of

Coding = Callable[[long_table.LongTable], dict[str, Ratings]]


@dataclass(frozen=True)
class Labels:
    """Every trait has the same items (those rated at all) and annotators.

    `notes` say what was inferred, and `columns` where the ratings came from.
    """

    traits: dict[str, Ratings]
    notes: list[str]
    columns: list[RatingColumn]

    @property
    def items(self) -> pd.Index:
        return next(iter(self.traits.values())).items


def read_labels(
    path: Path | list[Path],
    options: LabelOptions,
    reserved: Reserved = (),
    *,
    code: Coding = ratings_by_trait,
) -> Labels:
    """Ratings that go with other inputs, whose columns a flag may name. See `read_long_table`."""
    table = long_table.read_long_table(path, options, reserved, other_inputs=True)
    return labels_in(table, options, code)


def read_answers(
    path: Path,
    ratings: Ratings,
    trait: str,
    options: LabelOptions,
    say: Say = lambda _: None,
) -> torch.Tensor:
    """[items] float64: each item's known answer as a class position or a value, or NaN."""
    table, column, ids = _open_answers(path, trait, ratings.classes, options, say)
    rows = match_ids(ratings.items, ids, options, table)
    if (rows < 0).all():
        hint = near_matches(ratings.items.unique(), ids)
        raise InputError(f"{table}: none of its items is rated. Check its ids.{hint}")

    codes, typed = table.text(column).factorize()
    on_scale = replace(options, scale=ratings.scale)
    missing, values = spellings.missing_and_numbers(typed, on_scale, table)
    expected = "a number"
    if ratings.classes is not None:
        expected = f"one of the classes ({listing(ratings.classes)})"
        positions = {key: k for k, key in enumerate(spellings.keys_of(ratings.classes))}
        values = np.array(list(map(positions.get, spellings.merged_keys(typed, values, options))))
    answers = np.where(missing, np.nan, values.astype(float))[codes]
    is_unknown = np.isnan(answers) & ~missing[codes]
    if len(unknown := rows[(rows >= 0) & is_unknown[rows]]):
        row = unknown[0]
        raise InputError(
            f"{table.place(row, column)}: '{typed[codes[row]]}' is not {expected}. "
            "Correct it, or list all classes in --classes. Name it in --missing only if it means "
            "no answer."
        )
    if ratings.classes is None and options.missing != []:
        pooled = np.r_[answers, ratings.value.cpu()]  # a few answers do not show the scale
        likely = spellings.likely_codes(pooled, len(pooled), spellings.RATING_CODES)
        if missing_codes := [code for code in likely if code in answers]:
            place = table.place((answers == missing_codes[0]).argmax(), column)
            spellings.refuse_codes(missing_codes, place, missing_markers(options))
    return torch.from_numpy(np.append(answers, np.nan)[rows])


def read_known(path: Path, trait: str, options: LabelOptions, say: Say) -> pd.Series:
    """By item: the known transcripts, or the known scores of items that were compared."""
    if options.scale == "pairs":  # --item_column names the two sides
        options = replace(options, item_column=None)
    table, column, ids = _open_answers(path, trait, None, options, say)
    if options.scale == "text":
        return table.text(column).set_axis(ids).replace("", None)
    return pd.Series(table.numbers_or_nan(column), ids)


def labels_in(
    table: long_table.LongTable, options: LabelOptions, code: Coding = ratings_by_trait
) -> Labels:
    traits = code(table)
    descriptions = [_describe(trait, ratings, options) for trait, ratings in traits.items()]
    return Labels(traits, table.notes + descriptions, table.columns)


def _describe(trait: str, ratings: Ratings, options: LabelOptions) -> str:
    prefix = "" if trait == ONLY_TRAIT else f"{trait}: "
    raters = "" if ratings.anonymous else f" by {number_of(len(ratings.annotators), 'raters')}"
    note = (
        f"{prefix}{number_of(int(ratings.count.sum()), 'ratings')} of "
        f"{number_of(len(ratings), 'items')}{raters}; {ratings.scale} scale"
    )
    classes = ratings.classes
    if classes is None:
        return f"{note}."
    note += f" with the classes {listing(classes)}."
    consecutive = classes.dtype.kind == "i" and (np.diff(classes) == 1).all()
    if options.scale is None and len(classes) > 2 and (consecutive or options.classes):
        note += " If they are ordered, pass --scale ordinal."
    return note


def _open_answers(
    path: Path,
    trait: str,
    classes: pd.Index | None,
    options: LabelOptions,
    say: Say,
) -> tuple[Table, str, pd.Index]:
    """The trait's rows, the column named after it or else the label column, and the items."""
    table = open_table(path, options)
    item = table.item_column()
    trait_column = table.find([options.trait_column, *names.TRAIT], [trait])
    is_named = trait != ONLY_TRAIT
    if trait_column and is_named:
        table = table.keep(table.text(trait_column) == trait)
    is_yes_or_no = is_named and pd.Index(TAG_CLASSES).equals(classes)
    is_tag = is_yes_or_no and not (trait_column or options.traits or trait in table)
    usual: names.Names = [trait]
    if trait_column or is_tag or not is_named or len(options.traits or []) == 1:
        others = [
            column for column in table.columns if column not in (item, trait_column, *names.INDEX)
        ]
        only_other = others if len(others) == 1 else []
        usual = [*names.GOLD, options.label_column, trait, *names.LABEL, *only_other]
    column = table.find(usual, [item])
    if column is None:
        raise InputError(
            f"{table}: no column is called {trait} (there are {listing(table.columns)}). "
            "Rename one."
        )
    if is_tag:
        table = _tag_answers(table, column, trait, options)
    say(table.describe_roles("known answers", {"item": item, trait: column}))
    return table, column, table.unique_ids()


def _tag_answers(table: Table, column: str, tag: str, options: LabelOptions) -> Table:
    """With yes or no in place of each list of tags."""
    codes, answers = table.text(column).factorize()
    if answers.isin(["", *TAG_CLASSES]).all():
        raise InputError(
            f"{table}: no column is called {tag}. Give each trait a column of its own."
        )
    has_tag = spellings.tag_table(answers, replace(options, classes=[tag]), table)[tag]
    words = np.take(TAG_CLASSES, has_tag.astype(int))
    words[answers.isin(["", *missing_markers(options)])] = ""
    return table.with_text(column, words[codes])
