"""Answers that tick several tags, in one cell (`angry;sad`) or in a row per tick."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from torchcrowd.data.formats.table import parse_numbers
from torchcrowd.data.options import LabelOptions
from torchcrowd.data.sheets.spellings import Locate, missing_markers
from torchcrowd.errors import InputError

CLASSES = ["no", "yes"]
MAX_TAGS = 200
_SAMPLE_ITEMS = 2000
_MIN_REPEATS = 3
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[\d.,' ]+(?:[eE][-+]?\d+)?")
# As Python, JSON, R and NumPy print one, or as numbers with spaces between. `[noise]` is a class.
_LIST = re.compile(r"""(?s)c?[\[({](?:\s*[-\d'"].*|.*,.*)[\])}]|\[\]|[-\d.]+(?: +[-\d.]+)+""")


def find_separator(answers: pd.Index) -> str | None:
    return next((mark for mark in ";|," if answers.str.contains(mark, regex=False).any()), None)


def split(answer: str, separator: str | None) -> list[str]:
    padding = " "
    if _LIST.fullmatch(answer):
        answer, padding = answer.removeprefix("c"), " []()'\""
    tags = [tag.strip(padding) for tag in (answer.split(separator) if separator else [answer])]
    return list(filter(None, tags))


def refuse_lists(answers: pd.Index, options: LabelOptions, locate: Locate) -> None:
    """Stop at a cell that seems to hold several answers. `answers` are the distinct cells."""
    merged = [old for olds in (options.merge or {}).values() for old in olds]
    declared = list(map(str, [*(options.classes or []), *merged]))
    declared += missing_markers(options, answers)
    doubtful = answers[answers.str.contains(r"[,;| \])}]")].difference(declared, sort=False)
    words = doubtful[np.isnan(parse_numbers(pd.Series(doubtful), "point", "labels"))]
    pairs = doubtful[doubtful.str.fullmatch(r"\d,\d")]
    # Qualtrics writes two ticks as `1,3`. Decimals would not always ascend, unless they are halves.
    ascending = all(pair[0] < pair[2] and pair[2] in answers for pair in pairs)
    if ascending and options.decimal == "auto":
        words = words.append(pairs[~pairs.str.endswith("5")])
    uses = Counter(tag for answer in words for tag in split(answer, ","))
    for answer in words:
        # "Yes, clearly" has a comma, but what follows it is part of no other answer.
        rest = split(answer, ",")[1:]
        is_joined = any(uses[tag] > 1 or tag in answers or _NUMBER.fullmatch(tag) for tag in rest)
        if _LIST.fullmatch(answer) or is_joined or re.search(r".[;|].", answer):
            raise InputError(
                f"{locate(answer)}: '{answer[:60]}' seems to hold a list. Give several raters' "
                "answers a row or a column each. Pass --ticks true if these are one rater's tags, "
                "or --ticks false if it is one answer."
            )


def refuse_row_per_tick(
    item: np.ndarray, annotator: np.ndarray, answer: np.ndarray, answers: pd.Index, source: object
) -> None:
    """Stop if raters answer again and never alike, as retests would. The arrays are codes."""
    rows = pd.DataFrame({"item": item, "annotator": annotator, "answer": answer})
    rows = rows[item < _SAMPLE_ITEMS]
    if all(map(_NUMBER.fullmatch, answers[rows["answer"].unique()[:MAX_TAGS]])):
        return
    repeats = rows.duplicated(["item", "annotator"]).sum()
    if repeats >= _MIN_REPEATS and not rows.duplicated().any():
        raise InputError(
            f"{source}: raters answer an item again {repeats} times, and never alike. Pass "
            "--ticks true if each row is one of several ticks, or --ticks false if they are "
            "retests."
        )


def tag_table(answers: pd.Index, options: LabelOptions, source: object) -> pd.DataFrame:
    """[answers, tags]: whether each answer ticks each tag. --merge joins tags, and --classes
    chooses among them.
    """
    renames = {str(old): new for new, olds in (options.merge or {}).items() for old in olds}
    missing = missing_markers(options, answers)
    separator = find_separator(answers[~answers.isin(missing)])
    ticked = [
        {renames.get(tag, tag) for tag in split(answer, separator) if tag not in missing}
        for answer in answers
    ]
    tags = sorted(set().union(*ticked))
    if options.classes and list(options.classes) != CLASSES:
        tags = [str(tag) for tag in options.classes]
    if len(tags) > MAX_TAGS:
        raise InputError(
            f"{source}: the answers tick {len(tags):,} different tags, and the limit is "
            f"{MAX_TAGS}. Choose some with --classes, or pass --ticks false if each answer is one "
            "class."
        )
    return pd.DataFrame([[tag in own for tag in tags] for own in ticked], columns=tags, dtype=bool)
