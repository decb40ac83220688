"""Answers that tick several tags, in one cell (`angry;sad`) or in a row per tick."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from torchcrowd.data.options import LabelOptions
from torchcrowd.data.spellings import missing_markers
from torchcrowd.errors import InputError

CLASSES = ["no", "yes"]
MAX_TAGS = 200
_SAMPLE_ITEMS = 2000
# Repeated answers, none alike. A rater who is worth asking repeats half, so ten are odds of 1,000 against retests.
_DOUBTFUL_REPEATS, _TELLING_REPEATS = 3, 10
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[\d.,' ]+(?:[eE][-+]?\d+)?")


def find_separator(answers: pd.Index, options: LabelOptions, source: object) -> str | None:
    """What parts the tags in these distinct answers, if some hold several."""
    if options.ticks is False or (options.scale == "continuous" and not options.ticks):
        return None
    declared = {*(options.classes or []), *(old for olds in (options.merge or {}).values() for old in olds)}
    answers = answers[~answers.isin([*map(str, declared), *missing_markers(options, answers)])]
    for separator in ";|,":
        joined = answers[answers.str.contains(separator, regex=False)]
        if options.ticks and len(joined):
            return separator
        tagged = [split(answer, separator) for answer in joined if not _NUMBER.fullmatch(answer)]
        if not tagged:
            continue
        uses = Counter(tag for answer in answers for tag in set(split(answer, separator)))
        # "Yes, clearly" and "Yes, a little" share a word, but are not made of other answers.
        alone = {*answers, *declared}
        if separator == "," and not any(len(tags) > 1 and alone.issuperset(tags) for tags in tagged):
            continue
        if not any(uses[tag] > 1 or tag in declared for tags in tagged for tag in tags):
            continue
        if doubtful := [tags for tags in tagged if len(set(tags)) < len(tags) or all(map(_NUMBER.fullmatch, tags))]:
            raise InputError(
                f"{source}: '{separator.join(doubtful[0])}' holds several answers. Pass --ticks true if they are one "
                "rater's ticks, or --ticks false if it is one class. Several raters' answers need a row or column each."
            )
        return separator
    return None


def split(answer: str, separator: str | None) -> list[str]:
    return [answer] if separator is None else [tag.strip() for tag in answer.split(separator) if tag.strip()]


def has_row_per_tick(
    item: np.ndarray, annotator: np.ndarray, answer: np.ndarray, answers: pd.Index, source: object
) -> bool:
    """Whether raters often answer an item again, and never alike, as retests would. The arrays are [ratings] codes."""
    if all(map(_NUMBER.fullmatch, answers[:MAX_TAGS])):
        return False
    sample = item < _SAMPLE_ITEMS
    rows = pd.DataFrame({"item": item[sample], "annotator": annotator[sample], "answer": answer[sample]})
    repeats = rows.duplicated(["item", "annotator"]).sum()
    if repeats < _DOUBTFUL_REPEATS or rows.duplicated().any():
        return False
    if repeats < _TELLING_REPEATS:
        raise InputError(
            f"{source}: raters answer an item again {repeats} times, and never alike. Pass --ticks true if each row "
            "is one of several ticks, or --ticks false if they are retests."
        )
    return True


def tag_table(answers: pd.Index, separator: str | None, options: LabelOptions, source: object) -> pd.DataFrame:
    """[answers, tags]: whether each answer ticks each tag. --merge joins tags, and --classes chooses among them."""
    renames = {str(old): new for new, olds in (options.merge or {}).items() for old in olds}
    missing = missing_markers(options, answers)
    ticked = [{renames.get(tag, tag) for tag in split(answer, separator) if tag not in missing} for answer in answers]
    tags = sorted(set().union(*ticked))
    if options.classes and list(options.classes) != CLASSES:
        tags = [str(tag) for tag in options.classes]
    if len(tags) > MAX_TAGS:
        raise InputError(
            f"{source}: the answers tick {len(tags):,} different tags, and the limit is {MAX_TAGS}. "
            "Choose some with --classes, or pass --ticks false if each answer is one class."
        )
    return pd.DataFrame([[tag in own for tag in tags] for own in ticked], columns=tags, dtype=bool)
