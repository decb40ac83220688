"""The flags that say where the input is and how to read it."""

import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from torchcrowd.options import Needs, Options, option, values_of

Scale = Literal["nominal", "ordinal", "continuous", "pairs", "text"]
# The scales of answers that are no ratings, and what those answers are called.
OTHER_ANSWERS = {"pairs": "preferences", "text": "transcripts"}
AnnotationFormat = Literal["textgrid", "elan", "audacity", "raven", "zerospeech"]
RECORDING_FLAGS = "tier media rename skip_bad min_samples clip_seconds"
GROUP_HELP = (
    "What never straddles a split: a column, `folder`, a regular expression on the id, or `none`."
)
UNIT_HELP = (
    "What one grade is of, if several recordings share it: a column, several such as "
    "[patient,visit], `folder`, or a regular expression on the id."
)


def as_texts(given: object) -> list[str]:
    return list(map(str, values_of(given)))


def as_list(values: Iterable[object]) -> str:
    """A flag's value for a message to advise, quoted so that it can be pasted into a shell."""
    texts = list(dict.fromkeys(map(str, values)))
    if all(re.fullmatch(r"[\w.\-][\w.\-/ ]*", text) for text in texts):
        return f'"[{",".join(texts)}]"'
    return shlex.quote(json.dumps(texts, ensure_ascii=False))


class TableOptions(Options):
    """How any table is read, and how its ids are matched with those of another input."""

    encoding: str = option(
        "utf-8", "Encoding of text files that have no byte-order mark, such as windows-1252."
    )
    decimal: Literal["auto", "point", "comma"] = option(
        "auto", "Decimal mark, for numbers as unclear as 1,234."
    )
    item_column: str | list[str] | None = option(
        None,
        "Column of item ids, where it is not `item` or a usual name; or several, such as "
        "[trial,stimulus].",
    )
    id_pattern: str | None = option(
        None, "Regular expression; ids are matched on its first group or whole match."
    )
    ignore_case: bool = option(False, "Match the ids of items and of raters whatever their case.")
    label_column: str | None = option(
        None, "Column of labels, where it is not `label` or another usual name."
    )

    @property
    def item_columns(self) -> list[str]:
        return as_texts(self.item_column)

    @property
    def item_heading(self) -> str:
        """An id of several columns is a column of its own, under this name."""
        return "+".join(self.item_columns)


class LabelOptions(TableOptions):
    """How ratings are laid out and coded."""

    labels: Path | list[Path] | None = option(
        None, "Table of ratings, a folder with one table per rater, or several of either to merge."
    )
    layout: Literal["auto", "long", "plain", "wide", "counts", "by_rater"] = option(
        "auto",
        "A row per rating (long), a label per item (plain), a column per rater (wide) or per "
        "class (counts), or a row per rater (by_rater).",
    )
    scale: Scale | None = option(
        None, "Kind of label; pairs are preferences, and text is transcripts. Default: inferred."
    )
    classes: list[str] | None = option(
        None,
        "Every class, in order, such as [mild,moderate,severe]. It chooses the columns of counts.",
    )
    merge: dict[str, list[str]] | None = option(
        None, "New classes and the labels that each replaces, such as '{low: [0,1], high: [2,3]}'."
    )
    traits: list[str] | None = option(None, "Several label columns, such as [G,R,B].")
    trait_column: str | None = option(
        None, "Column that says which trait a row rates, where it is not `trait`."
    )
    ticks: bool | None = option(None, "Whether an answer may tick several tags, as in angry;sad.")
    items: list[str] | None = option(
        None, "The columns that are items, where a row is a rater; * is any text."
    )
    ignore_columns: list[str] | None = option(None, "Columns to give no role, such as [split].")
    missing: list[str] | str | None = option(
        None,
        "Markers of a missing value, such as 9,99; [] if there is none. A feature column keeps a "
        "small marker that fits its other values, such as a count of 9.",
    )
    annotator_column: str | None = option(
        None, "Column of rater ids, where it is not `annotator` or a usual name."
    )
    raters: list[str] | None = option(None, "Use only these raters: columns, sheets or ids.")
    sheet: str | None = option(None, "The one sheet of a workbook that holds the ratings.")
    columns: list[str] | None = option(None, "Column names for ratings that have no header row.")

    def also_ignoring(self, columns: list[str]) -> str:
        """For a message to advise."""
        return f"--ignore_columns {as_list([*(self.ignore_columns or []), *columns])}"

    @property
    def labels_name(self) -> str:
        """For messages; empty without --labels."""
        return ", ".join(as_texts(self.labels))


class AudioOptions(TableOptions):
    """Which recordings to use, and what to do about bad ones."""

    audio: Path | None = option(
        None, "A recording, a folder, a manifest, an annotation file or a quoted wildcard."
    )
    tier: str | None = option(None, "Tier of a Praat or ELAN file whose intervals are the items.")
    media: str | None = option(
        None, "Which of an ELAN file's linked recordings: part of its name, or its number."
    )
    rename: dict[str, str] | None = option(
        None,
        "Read a manifest's columns under other names, such as '{wav: path, t0: start_ms, len: "
        "duration_ms}'.",
    )
    skip_bad: bool = option(
        False, "Leave out unreadable, truncated, silent and too-short clips instead of stopping."
    )
    min_samples: int = option(128, "A clip with fewer samples than this is too short.")


class ExportOptions(AudioOptions):
    """How the spans that a command finds are handed to other tools."""

    export: list[AnnotationFormat] = option(
        [], "Also write the results for other tools, such as [raven,textgrid]."
    )
    add_to: Path | None = option(
        None,
        "Your TextGrid or ELAN file, a folder or a wildcard. Copies get the results as a new tier.",
    )


class DatasetOptions(LabelOptions, AudioOptions):
    """Labels, recordings and features, joined by id."""

    features: Path | None = option(None, "Table of features: `item`, then numeric columns.")
    group: str | None = option(None, GROUP_HELP)
    unit: str | list[str] | None = option(None, UNIT_HELP)
    feature_columns: list[str] | None = option(
        None, "Use only these columns of --features; * is any text."
    )
    keep_features: list[str] | None = option(
        None, "Real features that look like a label, row number or speaker."
    )
    skip_missing: bool = option(
        False, "Leave out items that lack a recording or features instead of stopping."
    )
    clip_seconds: float | None = option(
        None, "Cut each recording into clips of this length, which share its group."
    )

    @property
    def of_units(self) -> Self:
        """For a table of answers, whose items may be named by the columns of --unit."""
        return replace(self, item_column=self.item_column or self.unit)

    def unmet_needs(self) -> Needs:
        if self.audio is None:
            yield RECORDING_FLAGS, "--audio"
        if self.features is None:
            yield "keep_features feature_columns", "--features"
