"""The ratings of every trait in a file, described for the user; and known answers, coded as those
ratings are.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from torchcrowd.data import names
from torchcrowd.data.cells import Table
from torchcrowd.data.ids import match_ids, near_matches
from torchcrowd.data.options import DatasetOptions, LabelOptions
from torchcrowd.data.ratings import Ratings, ratings_by_trait
from torchcrowd.data.sheets.layouts import ONLY_TRAIT, RatingColumn, find_rating_columns
from torchcrowd.data.sheets.long_table import Responses, read_responses, responses_in
from torchcrowd.data.sheets.spellings import (
    RATING_CODES,
    TAG_CLASSES,
    keys_of,
    likely_codes,
    merged_keys,
    missing_and_numbers,
    missing_markers,
    refuse_codes,
    tag_table,
)
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing


@dataclass(frozen=True)
class Labels:
    """Every trait has the same items (those rated at all) and annotators.

    `notes` say what was inferred.
    """

    traits: dict[str, Ratings]
    notes: list[str]
    columns: list[RatingColumn] = field(default_factory=list)

    @property
    def items(self) -> pd.Index:
        return next(iter(self.traits.values())).items


def read_labels(
    path: Path | list[Path], options: LabelOptions, *, keep_columns: bool = False
) -> Labels:
    """Read a table, a workbook with a sheet per rater, a folder with a table per rater, or several
    of these.
    """
    labels = _labels_of(read_responses(path, options), options)
    if not keep_columns:
        labels = replace(labels, columns=[])
        # Arrow would keep the table's memory, which a large fit needs.
        pa.default_memory_pool().release_unused()
    return labels


def labels_from_table(table: Table, options: LabelOptions) -> Labels:
    columns = find_rating_columns([table], table.path, options)
    return _labels_of(responses_in(columns, table.path, options), options)


def read_answers(
    path: Path,
    ratings: Ratings,
    trait: str,
    options: LabelOptions,
    say: Callable[[str], None] = lambda _: None,
) -> Tensor:
    """[items] float64: each item's known answer as `ratings` codes it (a class position or a
    value), or NaN.
    """
    table, column = _answer_column(open_table(path, options), trait, ratings, options)
    ids = table.unique_ids(table.item_column())
    say(table.describe_roles("known answers", {"item": [table.item_column()], trait: [column]}))
    items = ratings.items
    if isinstance(options, DatasetOptions) and options.clip_seconds is not None:
        # A cut clip has its recording's answer.
        items = items.astype("str").str.replace("@[0-9]+$", "", regex=True)
    owner, items = pd.factorize(items)
    rows = match_ids(items, ids, options, table)[owner]
    if (rows < 0).all():
        raise InputError(
            f"{table}: none of its items is rated. Check its "
            f"ids.{near_matches(items, ids, options)}"
        )
    codes, spellings = pd.factorize(table.text(column))
    missing, values = missing_and_numbers(spellings, replace(options, scale=ratings.scale), table)
    if ratings.classes is not None:
        positions = {
            key: position for position, key in enumerate(keys_of(ratings.classes.tolist()))
        }
        values = np.array(
            [positions.get(key, np.nan) for key in merged_keys(spellings, values, options)], float
        )
    answers = np.where(missing, np.nan, values)[codes]
    if len(
        unknown := [
            row for row in rows[rows >= 0] if np.isnan(answers[row]) and not missing[codes[row]]
        ]
    ):
        fault = (
            "a number"
            if ratings.classes is None
            else f"one of the classes ({listing(ratings.classes)})"
        )
        raise InputError(
            f"{table.place(unknown[0], column)}: '{spellings[codes[unknown[0]]]}' is not {fault}. "
            "Correct it, or list all classes in --classes. Name it in --missing only if it means "
            "no answer."
        )
    if ratings.classes is None and options.missing != []:
        pooled = np.r_[answers, ratings.value.cpu().numpy()]  # a few answers do not show the scale
        found = likely_codes(pooled, len(pooled), RATING_CODES)
        found = [code for code in found if code in answers]
        refuse_codes(
            found,
            lambda code: table.place(int(np.argmax(answers == code)), column),
            missing_markers(options),
        )
    return torch.from_numpy(np.append(answers, np.nan)[rows])


def _labels_of(responses: Responses, options: LabelOptions) -> Labels:
    traits = ratings_by_trait(responses, responses.scale)
    descriptions = [_describe(trait, ratings, options) for trait, ratings in traits.items()]
    return Labels(traits, responses.notes + descriptions, responses.columns)


def _describe(trait: str, ratings: Ratings, options: LabelOptions) -> str:
    raters = "" if ratings.anonymous else f" by {len(ratings.annotators):,} raters"
    note = (
        f"{int(ratings.count.sum()):,} ratings of {len(ratings):,} items{raters}; {ratings.scale} "
        "scale"
    )
    note = note if trait == ONLY_TRAIT else f"{trait}: {note}"
    if ratings.classes is None:
        return f"{note}."
    note += f" with the classes {listing(ratings.classes)}."
    consecutive = (
        pd.api.types.is_integer_dtype(ratings.classes) and (np.diff(ratings.classes) == 1).all()
    )
    if options.scale is None and ratings.class_count > 2 and (consecutive or options.classes):
        note += " If they are ordered, pass --scale ordinal."
    return note


def _answer_column(
    table: Table, trait: str, ratings: Ratings, options: LabelOptions
) -> tuple[Table, str]:
    """A column named after the trait, or the label column, in the trait's rows if there is a
    `trait` column.
    """
    item = table.item_column()
    traits = table.find([options.trait_column or "trait", *names.TRAIT], [trait])
    if traits is not None and trait != ONLY_TRAIT:
        table = table.keep((table.text(traits) == trait).to_numpy())
    usual = [trait]
    is_tag = (
        ratings.classes is not None and list(ratings.classes) == TAG_CLASSES and trait != ONLY_TRAIT
    )
    is_tag = is_tag and traits is None and not options.traits and table.find([trait]) is None
    if traits is not None or is_tag or trait == ONLY_TRAIT or len(options.traits or []) == 1:
        others = [
            column
            for column in table.columns
            if column not in (item, traits) and not names.is_index(column)
        ]
        only_other = others if len(others) == 1 else []
        usual = [*names.GOLD, options.label_column or trait, trait, *names.LABEL, *only_other]
    if (column := table.find(usual, [item])) is None:
        raise InputError(
            f"{table}: no column is called {trait} (there are {listing(table.columns)}). Rename "
            "one."
        )
    if is_tag:
        return _tag_answers(table, column, trait, options), column
    return table, column


def _tag_answers(table: Table, column: str, tag: str, options: LabelOptions) -> Table:
    """With yes or no in place of each list of tags."""
    codes, answers = pd.factorize(table.text(column))
    if answers.isin(["", *TAG_CLASSES]).all():
        raise InputError(
            f"{table}: no column is called {tag}. Give each trait a column of its own."
        )
    options = replace(options, classes=[tag])
    ticked = tag_table(answers, options, table)[tag]
    spelt = np.where(
        answers.isin(["", *missing_markers(options)]),
        "",
        np.take(TAG_CLASSES, ticked.astype(int)),
    )
    return table.with_text(column, spelt[codes])
