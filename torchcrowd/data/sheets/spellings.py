"""What a typed cell means: a number, a spelling of a class, or missing, perhaps by a code such as
999.
"""

import json
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchcrowd.data.cells import NOT_A_NUMBER, parse_numbers
from torchcrowd.data.options import LabelOptions, as_list
from torchcrowd.data.paths import compose
from torchcrowd.errors import InputError, listing

# What SPSS, Stata and REDCap code books use for "missing", "refused" and "not applicable".
_NINES = [float("9" * digits) for digits in range(2, 10)]
_LARGE = [*_NINES, 99.9, 99.99, 999.9, 999.99, 9999.9, 777, 888, 997, 998, 7777, 8888, 9997, 9998]
FEATURE_CODES = (*_LARGE, *(-code for code in _LARGE), -9, -1)
RATING_CODES = (*FEATURE_CODES, 9, 77, 88, 97, 98, -7, -8, -77, -88, -97, -98)

MIN_VALUES = 10  # to show a column's range

# Two spellings are one label when their keys are equal: a number's value, or else the text.
Key = float | str
Locate = Callable[[str], str]  # gives the place of a spelling's first use


@dataclass(frozen=True)
class Vocabulary:
    """`labels` has one entry per spelling, missing (NaN or None) for "not rated". `classes` is
    their order, if set.
    """

    labels: pd.Series
    classes: list[Key] | None


def read_vocabulary(
    spellings: pd.Index, uses: np.ndarray, options: LabelOptions, source: object, locate: Locate
) -> Vocabulary:
    """`uses` counts each spelling."""
    missing, numbers = missing_and_numbers(spellings, options, source)
    words = np.isnan(numbers) & ~missing
    if options.scale == "continuous" and (options.classes or options.merge):
        raise InputError(
            "A continuous scale has no classes. Drop --classes and --merge, or change --scale."
        )
    named = options.classes is not None or options.merge is not None
    mostly_numbers = uses[words].sum() < uses[~missing & ~words].sum()
    needs_numbers = options.scale == "continuous" or (
        mostly_numbers and not named and options.scale != "nominal"
    )
    markers = missing_markers(options, spellings)
    if words.any() and needs_numbers:
        word = spellings[words][0]
        raise InputError(
            f"{locate(word)}: '{word}' is not a number. Correct it, or pass --missing "
            f"{as_list([*markers, word])} if it means `not rated`, "
            "or --scale nominal if it is a class."
        )
    refuse_missing_words(spellings[words], options, locate)
    if options.classes is None and options.missing != [] and not words.any():
        usual = [code for code in RATING_CODES if code not in _renames(options)]
        if options.scale == "nominal":  # classes may be numbered in any way
            usual = [code for code in usual if code <= -9 or code >= 99]
        codes = likely_codes(numbers, uses[~missing].sum(), usual)
        refuse_codes(codes, lambda code: locate(spellings[numbers == code][0]), markers)
    padded = spellings.str.match("0[0-9]") & ~missing & (options.scale != "continuous")
    padded_codes = padded.any() and not np.nan_to_num(numbers % 1).any()  # such as 007
    if not (named or words.any() or padded_codes):
        return Vocabulary(pd.Series(numbers), None)
    keys = merged_keys(spellings, numbers, options)
    present = {
        key: spelling
        for key, spelling, absent in zip(keys, spellings, missing, strict=True)
        if not absent
    }
    classes = _class_order(numbers, list(present), options)
    if classes is None or options.classes is None:
        _refuse_twins(present, options, locate)
    elif unknown := [key for key in present if key not in classes]:
        raise InputError(
            f"{locate(present[unknown[0]])}: '{present[unknown[0]]}' is not among --classes "
            f"({listing(map(_spell, classes))}). Correct it, add it there, or name it in "
            "--missing or --merge."
        )
    names = _names(classes or list(present), spellings[padded], numbers[padded])
    labels = [None if absent else names[key] for key, absent in zip(keys, missing, strict=True)]
    return Vocabulary(pd.Series(labels, dtype=object), classes and [names[key] for key in classes])


def missing_and_numbers(
    spellings: pd.Index, options: LabelOptions, source: object
) -> tuple[np.ndarray, np.ndarray]:
    """Which spellings mean "not rated", and the value of each that is a number."""
    numbers = parse_numbers(pd.Series(spellings), options.decimal, source)
    missing = marks_missing(spellings, numbers, options)
    # Among words NA may be a label; among numbers it is R's blank.
    blank = spellings.isin(NOT_A_NUMBER) & ~spellings.isin(
        [str(label) for label in options.classes or []]
    )
    is_number = ~np.isnan(numbers) & ~missing
    if is_number.any() and ((is_number | missing | blank).all() or options.scale == "continuous"):
        missing = missing | blank
    return missing, np.where(missing, np.nan, numbers)


def marks_missing(spellings: pd.Index, numbers: np.ndarray, options: LabelOptions) -> np.ndarray:
    markers = keys_of(missing_markers(options, spellings))
    by_value = np.isin(numbers, [marker for marker in markers if isinstance(marker, float)])
    return by_value | spellings.isin(
        ["", *(marker for marker in markers if isinstance(marker, str))]
    )


def missing_markers(options: LabelOptions, spellings: Collection[str] = ()) -> list[str]:
    """What --missing names.

    `9,99` is two markers, unless it is one of the `spellings` in the file.
    """
    if options.missing is None:
        return []
    if isinstance(options.missing, list | tuple):
        return list(map(str, options.missing))
    written = str(options.missing)
    return [written] if written in spellings else [part.strip() for part in written.split(",")]


def keys_of(written: Sequence[object]) -> list[Key]:
    """The keys of labels that a flag or a `Ratings` names."""
    texts = [compose(str(label)).strip() for label in written]
    return _keys(texts, parse_numbers(pd.Series(texts, dtype="str"), "point", "labels"))


def plain_spelling(word: str) -> str:
    """Without differences of case, spacing, width or a final period."""
    return " ".join(unicodedata.normalize("NFKC", word).casefold().split()).removesuffix(".")


def merged_keys(spellings: pd.Index, numbers: np.ndarray, options: LabelOptions) -> list[Key]:
    renames = _renames(options)
    return [renames.get(key, key) for key in _keys(spellings, numbers)]


def likely_codes(values: np.ndarray, count: int, usual: Collection[float]) -> list[float]:
    """The `usual` codes that lie off the scale of the other values, which fill `count` cells."""
    distinct = np.unique(values[~np.isnan(values)])
    is_usual = np.isin(distinct, list(usual))
    codes, others = distinct[is_usual], distinct[~is_usual]
    if count < MIN_VALUES or len(others) < 2:
        codes = codes[_is_unmistakable(codes)]
    if not len(others) or not len(codes):
        return list(codes)
    low, high = others[0], others[-1]
    far = (codes < low - (high - low)) | (codes > high + (high - low))
    only_negative = (codes < 0) & (low >= 0) & (high >= 3)
    is_graded = low in (0, 1) and np.array_equal(others, np.arange(low, low + len(others)))
    skips_a_grade = is_graded & (codes > high + 1)
    return list(codes[far | only_negative | skips_a_grade])


def codes_in_feature(column: np.ndarray, named: Collection[float]) -> list[float]:
    """The usual codes, and the `named` ones, that do not belong with a feature's other values.

    A named marker may be meant for the ratings: --missing 9 must not blank a count of nine.
    """
    values = column[~np.isnan(column)]
    is_count = not (values % 1).any()
    # A difference of counts may well be -1.
    usual = [code for code in FEATURE_CODES if code != -1 or not is_count]
    codes = likely_codes(values, len(values), usual)
    distinct, uses = np.unique(values, return_counts=True)
    is_named, plain = np.isin(distinct, list(named)), _is_unmistakable(distinct)
    marked = is_named & plain
    if not is_count:  # a measurement seldom comes to a whole number, let alone again and again
        marked |= is_named & (distinct != 0)
        marked |= np.isin(distinct, usual) & plain & (uses > 2)
    apart = likely_codes(values, MIN_VALUES, [*named, *codes])
    return sorted({*codes, *apart, *distinct[marked]})


def refuse_codes(
    codes: list[float], locate: Callable[[float], str], named: Collection[object]
) -> None:
    """`locate` gives the place of a code's first use; `named` are the markers that --missing has
    already.
    """
    if codes:
        spelt = [f"{code:.12g}" for code in codes]
        raise InputError(
            f"{locate(codes[0])}: {spelt[0]} does not fit the other values, and looks like a code "
            f"for `missing`. If it is, pass --missing {as_list([*named, *spelt])}; if every value "
            'is real, pass --missing "[]".'
        )


def _is_unmistakable(codes: np.ndarray) -> np.ndarray:
    """Few measurements come to exactly these, whereas 9, 99 and -1 are everyday values."""
    return (codes <= -99) | (codes >= 999)


def refuse_missing_words(words: pd.Index, options: LabelOptions, locate: Locate) -> None:
    """Stop at a word that programs write for no answer, unless a flag says what it is."""
    # Python and PsychoPy write None, which beside Mild and Severe is the lowest grade.
    is_psychopy = (options.label_column or "").endswith((".keys", ".response", ".rating"))
    is_grade = words.str.match("[A-Z]").sum() > 1 and not is_psychopy
    usual = NOT_A_NUMBER if is_grade else (*NOT_A_NUMBER, "None")
    markers = missing_markers(options, words)
    found = words[words.isin(usual) & ~words.isin([*markers, *_renames(options)])]
    if len(found) and options.classes is None and options.missing != []:
        raise InputError(
            f"{locate(found[0])}: '{found[0]}' may mean `not rated`. If it does, pass --missing "
            f"{as_list([*markers, *found])}, in a config too. "
            "If it is a class, list every class in --classes."
        )


def _keys(texts: Sequence[str] | pd.Index, numbers: np.ndarray) -> list[Key]:
    return [
        text if np.isnan(number) else number
        for text, number in zip(texts, numbers.tolist(), strict=True)
    ]


def _renames(options: LabelOptions) -> dict[Key, Key]:
    renames: dict[Key, Key] = {}
    for new, replaced in (options.merge or {}).items():
        for old in keys_of(replaced):
            if old in renames:
                raise InputError(
                    f"--merge puts the label {_spell(old)} in two classes. Keep it in one."
                )
            renames[old] = keys_of([new])[0]
    return renames


def _class_order(
    numbers: np.ndarray, present: list[Key], options: LabelOptions
) -> list[Key] | None:
    """--classes may list the labels before or after merging.

    Without it, --merge's order or the numbers' holds.
    """
    renames = _renames(options)
    if options.classes is not None:
        declared = keys_of(options.classes)
        if len(set(declared)) < len(declared):
            raise InputError(f"--classes names a class twice: {listing(options.classes)}.")
        if set(declared) >= set(renames.values()) and not set(declared) >= set(renames):
            return declared
        return list(dict.fromkeys(renames.get(key, key) for key in declared))
    if not renames:
        return None
    distinct = np.unique(numbers[~np.isnan(numbers)]).tolist()
    ascending = list(dict.fromkeys(renames.get(key, key) for key in distinct))
    for order in (list(dict.fromkeys(renames.values())), ascending):
        if set(order) >= set(present):
            return order
    return None


def _refuse_twins(present: dict[Key, str], options: LabelOptions, locate: Locate) -> None:
    first: dict[str, str] = {}
    for word in (key for key in present if isinstance(key, str)):
        if (twin := first.setdefault(plain_spelling(word), word)) != word:
            merge = dict(options.merge or {})
            merge[twin] = [*merge.get(twin, []), word]
            raise InputError(
                f"{locate(present[word])}: '{word}' differs from '{twin}' only in case or typing. "
                f"Join them with --merge {shlex.quote(json.dumps(merge, ensure_ascii=False))}, or "
                "keep both by listing every class in --classes."
            )


def _names(keys: list[Key], padded: pd.Index, padded_numbers: np.ndarray) -> dict[Key, Key]:
    """Numbers stay numbers, unless words or codes such as 007 are among them."""
    if not len(padded) and all(isinstance(key, float) for key in keys):
        return {key: key for key in keys}
    codes = dict(zip(padded_numbers.tolist(), padded, strict=True))
    return {key: codes.get(key) or _spell(key) for key in keys}


def _spell(key: Key) -> str:
    return key if isinstance(key, str) else str(int(key) if key.is_integer() else key)


TAG_CLASSES = ["no", "yes"]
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
    if options.classes and list(options.classes) != TAG_CLASSES:
        tags = [str(tag) for tag in options.classes]
    if len(tags) > MAX_TAGS:
        raise InputError(
            f"{source}: the answers tick {len(tags):,} different tags, and the limit is "
            f"{MAX_TAGS}. Choose some with --classes, or pass --ticks false if each answer is one "
            "class."
        )
    return pd.DataFrame([[tag in own for tag in tags] for own in ticked], columns=tags, dtype=bool)
