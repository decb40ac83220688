"""What a typed cell means: a number, a class, several tags, or no answer (perhaps as 999)."""

import json
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from torchcrowd.data.cells import NOT_A_NUMBER, parse_numbers
from torchcrowd.data.options import LabelOptions, as_list, as_texts
from torchcrowd.data.paths import compose
from torchcrowd.errors import InputError, listing

# What SPSS, Stata and REDCap code books use for "missing", "refused" and "not applicable".
_NINES = [10**digits - 1 for digits in range(2, 10)]
_LARGE = [*_NINES, 99.9, 99.99, 999.9, 999.99, 9999.9, 777, 888, 997, 998, 7777, 8888, 9997, 9998]
FEATURE_CODES = (*_LARGE, *(-code for code in _LARGE), -9, -1)
RATING_CODES = (*FEATURE_CODES, 9, 77, 88, 97, 98, -7, -8, -77, -88, -97, -98)
MIN_VALUES = 10  # to show a column's range

TAG_CLASSES = ["no", "yes"]
MAX_TAGS = 200
LOOSE_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[\d.,' ]+(?:[eE][-+]?\d+)?")
# As Python, JSON, R and NumPy print one, or as numbers with spaces between. `[noise]` is a class.
_LIST = re.compile(r"""(?s)c?[\[({](?:\s*[-\d'"].*|.*,.*)[\])}]|\[\]|[-\d.]+(?: +[-\d.]+)+""")

# Two spellings are one label when their keys are equal: a number's value, or else the text.
Key = float | str
Locate = Callable[[str], str]  # gives the place where a spelling is first used


def read_vocabulary(
    spellings: pd.Index, uses: np.ndarray, options: LabelOptions, source: object, locate: Locate
) -> tuple[pd.Series, list[Key] | None]:
    """Each spelling's label (missing for "not rated"), and the classes if a flag orders them.

    `uses` counts each spelling.
    """
    missing, numbers = missing_and_numbers(spellings, options, source)
    is_word = np.isnan(numbers) & ~missing
    words = spellings[is_word]
    is_continuous = options.scale == "continuous"
    if is_continuous and (options.classes or options.merge):
        raise InputError(
            "A continuous scale has no classes. Drop --classes and --merge, or change --scale."
        )
    named = options.classes is not None or options.merge is not None
    answers = uses[~missing].sum()
    has_typos = uses[is_word].sum() < answers / 2 and not named and options.scale != "nominal"
    markers = missing_markers(options, spellings)
    if len(words) and (is_continuous or has_typos):
        raise InputError(
            f"{locate(words[0])}: '{words[0]}' is not a number. Correct it, or pass --missing "
            f"{as_list([*markers, words[0]])} if it means `not rated`, "
            "or --scale nominal if it is a class."
        )
    refuse_missing_words(words, options, locate)
    renames = _renames(options)
    if options.classes is None and options.missing != [] and words.empty:
        usual = [code for code in RATING_CODES if code not in renames]
        if options.scale == "nominal":  # classes may be numbered in any way
            usual = [code for code in usual if not -9 < code < 99]
        if codes := likely_codes(numbers, answers, usual):
            refuse_codes(codes, locate(spellings[numbers == codes[0]][0]), markers)

    padded = spellings.str.match("0[0-9]") & ~missing & (not is_continuous)  # such as 007
    if not (named or len(words) or (padded.any() and _are_whole(numbers))):
        return pd.Series(numbers, dtype="Int64" if _are_whole(numbers) else float), None
    keys = merged_keys(spellings, numbers, options)
    present = {keys[position]: spellings[position] for position in np.flatnonzero(~missing)}
    classes = _class_order(numbers, present, renames, options)
    if options.classes is None:
        _refuse_twins(present, options, locate)
    elif unknown := [present[key] for key in present if key not in classes]:
        raise InputError(
            f"{locate(unknown[0])}: '{unknown[0]}' is not among --classes "
            f"({listing(map(_spell, classes))}). Correct it, add it there, or name it in "
            "--missing or --merge."
        )
    paddings = dict(zip(numbers[padded], spellings[padded], strict=True))
    labels = _labels_of(classes or list(present), paddings)
    by_spelling = pd.Series(map(labels.get, keys), dtype=object).mask(missing)
    return by_spelling, [labels[key] for key in classes] or None


def missing_markers(options: LabelOptions, spellings: Collection[str] = ()) -> list[str]:
    """What --missing names. `9,99` is two markers, unless it is one of the file's `spellings`."""
    given = options.missing
    if isinstance(given, str) and given not in spellings:
        return [part.strip() for part in given.split(",")]
    return as_texts(given)


def missing_and_numbers(
    spellings: pd.Index, options: LabelOptions, source: object
) -> tuple[np.ndarray, np.ndarray]:
    """Which spellings mean "not rated", and the value of each that is a number."""
    numbers = parse_numbers(spellings, options.decimal, source)
    markers = missing_markers(options, spellings)
    missing = np.isin(numbers, parse_numbers(markers)) | spellings.isin(["", *keys_of(markers)])
    # Among words NA may be a label; among numbers it is R's blank.
    blank = spellings.isin(set(NOT_A_NUMBER).difference(options.classes or []))
    is_number = ~np.isnan(numbers) & ~missing
    if is_number.any() and ((is_number | missing | blank).all() or options.scale == "continuous"):
        missing |= blank
    return missing, np.where(missing, np.nan, numbers)


def keys_of(written: Iterable[object]) -> list[Key]:
    """The keys of labels that a flag or a `Ratings` names."""
    texts = [compose(str(label)).strip() for label in written]
    return _keys(texts, parse_numbers(texts))


def merged_keys(spellings: pd.Index, numbers: np.ndarray, options: LabelOptions) -> list[Key]:
    renames = _renames(options)
    return [renames.get(key, key) for key in _keys(spellings, numbers)]


def merged_labels(options: LabelOptions) -> dict[str, str]:
    """The class that --merge puts in place of each label, both as they are written."""
    return {str(old): new for new, olds in (options.merge or {}).items() for old in olds}


def twins_among(words: Iterable[str]) -> dict[str, str]:
    """Each word that differs from an earlier one only in case, spacing, width or a final period."""
    first: dict[str, str] = {}
    twins = {}
    for word in words:
        plain = " ".join(unicodedata.normalize("NFKC", word).casefold().split()).removesuffix(".")
        if first.setdefault(plain, word) != word:
            twins[word] = first[plain]
    return twins


def likely_codes(values: np.ndarray, count: int, usual: Sequence[float]) -> list[float]:
    """The `usual` codes that lie off the scale of the other values, which fill `count` cells."""
    distinct = np.unique(values[~np.isnan(values)])
    is_usual = np.isin(distinct, usual)
    codes, others = distinct[is_usual], distinct[~is_usual]
    if count < MIN_VALUES or len(others) < 2:
        codes = codes[_is_unmistakable(codes)]
    if not len(others):
        return list(codes)
    low, high = others[0], others[-1]
    far = (codes < 2 * low - high) | (codes > 2 * high - low)
    only_negative = (codes < 0) & (low >= 0 and high >= 3)
    is_graded = low in (0, 1) and (np.diff(others) == 1).all()
    skips_a_grade = is_graded & (codes > high + 1)
    return list(codes[far | only_negative | skips_a_grade])


def codes_in_feature(column: np.ndarray, named: np.ndarray) -> list[float]:
    """The usual codes, and the `named` ones, that do not belong with a feature's other values.

    A named marker may be meant for the ratings: --missing 9 must not blank a count of nine.
    """
    values = column[~np.isnan(column)]
    is_count = not (values % 1).any()
    # A difference of counts may well be -1.
    usual = [code for code in FEATURE_CODES if code != -1 or not is_count]
    codes = likely_codes(values, len(values), usual)
    distinct, uses = np.unique(values, return_counts=True)
    is_named = np.isin(distinct, named)
    unmistakable = _is_unmistakable(distinct)
    marked = is_named & unmistakable
    if not is_count:  # a measurement seldom comes to a whole number, let alone again and again
        marked |= is_named & (distinct != 0)
        marked |= np.isin(distinct, usual) & unmistakable & (uses > 2)
    apart = likely_codes(values, MIN_VALUES, [*named, *codes])
    return sorted({*codes, *apart, *distinct[marked]})


def refuse_codes(codes: list[float], place: str, named: list[str]) -> None:
    """The first code is at `place`. `named` are the markers that --missing has already."""
    spelt = [f"{code:.12g}" for code in codes]
    raise InputError(
        f"{place}: {spelt[0]} does not fit the other values, and looks like a code for `missing`. "
        f"If it is, pass --missing {as_list(named + spelt)}; if every value is real, pass "
        '--missing "[]".'
    )


def refuse_missing_words(words: pd.Index, options: LabelOptions, locate: Locate) -> None:
    """Stop at a word that programs write for no answer, unless a flag says what it is."""
    # Python and PsychoPy write None, which beside Mild and Severe is the lowest grade.
    is_psychopy = str(options.label_column).endswith((".keys", ".response", ".rating"))
    is_grade = words.str.match("[A-Z]").sum() > 1 and not is_psychopy
    usual = NOT_A_NUMBER if is_grade else (*NOT_A_NUMBER, "None")
    markers = missing_markers(options, words)
    doubtful = words[words.isin(set(usual).difference(markers, _renames(options)))]
    if len(doubtful) and options.classes is None and options.missing != []:
        raise InputError(
            f"{locate(doubtful[0])}: '{doubtful[0]}' may mean `not rated`. If it does, pass "
            f"--missing {as_list([*markers, *doubtful])}, in a config too. "
            "If it is a class, list every class in --classes."
        )


def refuse_lists(answers: pd.Index, options: LabelOptions, locate: Locate) -> None:
    """Stop at a cell that seems to hold several answers. `answers` are the distinct cells."""
    declared = as_texts(options.classes) + missing_markers(options, answers)
    declared += merged_labels(options)
    doubtful = answers[answers.str.contains(r"[,;| \])}]")].difference(declared, sort=False)
    words = doubtful[np.isnan(parse_numbers(doubtful))]
    pairs = doubtful[doubtful.str.fullmatch(r"\d,\d")]
    # Qualtrics writes two tags as `1,3`. Decimals would not always ascend, unless they are halves.
    ascending = all(first < second and second in answers for first, _, second in pairs)
    if ascending and options.decimal == "auto":
        words = words.append(pairs[~pairs.str.endswith("5")])
    uses = Counter(tag for answer in words for tag in _tags(answer, ","))
    for answer in words:
        # "Yes, clearly" has a comma, but what follows it is part of no other answer.
        is_joined = any(
            uses[tag] > 1 or tag in answers or LOOSE_NUMBER.fullmatch(tag)
            for tag in _tags(answer, ",")[1:]
        )
        if is_joined or _LIST.fullmatch(answer) or re.search(r".[;|].", answer):
            raise InputError(
                f"{locate(answer)}: '{answer[:60]}' seems to hold a list. Give several raters' "
                "answers a row or a column each. Pass --ticks true if these are one rater's tags, "
                "--ticks false if it is one answer, or --scale text if it is a transcript."
            )


def tag_separator(answers: pd.Index) -> str | None:
    return next((mark for mark in ";|," if answers.str.contains(mark, regex=False).any()), None)


def tag_table(answers: pd.Index, options: LabelOptions, source: object) -> pd.DataFrame:
    """[answers, tags]: which tags each multi-label answer holds.

    --merge joins tags, and --classes chooses among them.
    """
    renames = merged_labels(options)
    missing = missing_markers(options, answers)
    separator = tag_separator(answers.difference(missing))
    tag_sets = [
        {renames.get(tag, tag) for tag in _tags(answer, separator) if tag not in missing}
        for answer in answers
    ]
    tags = as_texts(options.classes)
    if tags in ([], TAG_CLASSES):
        tags = sorted(set().union(*tag_sets))
    if len(tags) > MAX_TAGS:
        raise InputError(
            f"{source}: the answers tick {len(tags):,} different tags, and the limit is "
            f"{MAX_TAGS}. Choose some with --classes, or pass --ticks false if each answer is one "
            "class."
        )
    return pd.DataFrame([[tag in held for tag in tags] for held in tag_sets], columns=tags)


def _tags(answer: str, separator: str | None) -> list[str]:
    padding = " "
    if _LIST.fullmatch(answer):
        answer, padding = answer.removeprefix("c"), " []()'\""
    parts = answer.split(separator) if separator else [answer]
    return [tag for part in parts if (tag := part.strip(padding))]


def _is_unmistakable(codes: np.ndarray) -> np.ndarray:
    """Few measurements come to exactly these, whereas 9, 99 and -1 are everyday values."""
    return (codes <= -99) | (codes >= 999)


def _are_whole(numbers: np.ndarray) -> bool:
    """But for any NaN, and small enough for a float to hold exactly."""
    return not ((numbers % 1 > 0) | (abs(numbers) >= 2**53)).any()


def _keys(texts: Iterable[str], numbers: np.ndarray) -> list[Key]:
    return np.where(np.isnan(numbers), np.array(texts, object), numbers).tolist()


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
    numbers: np.ndarray, present: Iterable[Key], renames: dict[Key, Key], options: LabelOptions
) -> list[Key]:
    """--classes may list the labels before or after merging.

    Without it, --merge's order or the numbers' holds. Empty if nothing sets an order.
    """

    def merged(keys: Iterable[Key]) -> list[Key]:
        return list(dict.fromkeys(renames.get(key, key) for key in keys))

    if options.classes is not None:
        declared = keys_of(options.classes)
        distinct = set(declared)
        is_merged = distinct.issuperset(renames.values()) and not distinct.issuperset(renames)
        return merged(declared) if renames and not is_merged else declared
    for order in merged(renames), merged(sorted(numbers[~np.isnan(numbers)])):
        if renames and set(order).issuperset(present):
            return order
    return []


def _refuse_twins(present: dict[Key, str], options: LabelOptions, locate: Locate) -> None:
    for word, twin in twins_among(key for key in present if isinstance(key, str)).items():
        merge = dict(options.merge or {})
        merge[twin] = [*merge.get(twin, []), word]
        raise InputError(
            f"{locate(present[word])}: '{word}' differs from '{twin}' only in case or typing. "
            f"Join them with --merge {shlex.quote(json.dumps(merge, ensure_ascii=False))}, or "
            "keep both by listing every class in --classes."
        )


def _labels_of(keys: list[Key], paddings: dict[Key, str]) -> dict[Key, Key]:
    """Numbers stay numbers, unless words or padded codes such as 007 are among them."""
    if paddings or str in map(type, keys):
        return {key: paddings.get(key) or _spell(key) for key in keys}
    kind = int if _are_whole(np.array(keys)) else float
    return {key: kind(key) for key in keys}


def _spell(key: Key) -> str:
    return key if isinstance(key, str) else str(int(key) if key.is_integer() else key)
