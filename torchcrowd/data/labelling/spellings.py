"""From the distinct spellings in a column to labels: missing markers, numbers, merged classes and typos."""

import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchcrowd.data.media import compose
from torchcrowd.data.missing_codes import codes_among_ratings, refuse_codes
from torchcrowd.data.options import LabelOptions
from torchcrowd.data.tabular.numbers import NOT_A_NUMBER, parse_numbers
from torchcrowd.errors import InputError, listing

# Two spellings are one label when their keys are equal: a number's value, or else the text.
Key = float | str


@dataclass(frozen=True)
class Vocabulary:
    """`labels` has one entry per spelling, missing (NaN or None) for "not rated". `classes` is their order, if set."""

    labels: pd.Series
    classes: list[Key] | None


def keys_of(given: Sequence[object]) -> list[Key]:
    """The keys of labels that a flag or a `Ratings` names."""
    texts = [compose(str(label)).strip() for label in given]
    return _keys(texts, parse_numbers(pd.Series(texts, dtype="str"), "point", "labels"))


def _keys(texts: Sequence[str] | pd.Index, numbers: np.ndarray) -> list[Key]:
    return [text if np.isnan(number) else number for text, number in zip(texts, numbers.tolist(), strict=True)]


def missing_markers(options: LabelOptions, spellings: Collection[str] = ()) -> list[str]:
    """What --missing names. `9,99` is two markers, unless it is one of the `spellings` in the file."""
    if options.missing is None:
        return []
    if isinstance(options.missing, list | tuple):
        return list(map(str, options.missing))
    given = str(options.missing)
    return [given] if given in spellings else [part.strip() for part in given.split(",")]


def marks_missing(spellings: pd.Index, numbers: np.ndarray, options: LabelOptions) -> np.ndarray:
    markers = keys_of(missing_markers(options, spellings))
    by_value = np.isin(numbers, [marker for marker in markers if isinstance(marker, float)])
    return by_value | spellings.isin(["", *(marker for marker in markers if isinstance(marker, str))])


def missing_and_numbers(spellings: pd.Index, options: LabelOptions, source: object) -> tuple[np.ndarray, np.ndarray]:
    """Which spellings mean "not rated", and the value of each that is a number."""
    numbers = parse_numbers(pd.Series(spellings), options.decimal, source)
    missing = marks_missing(spellings, numbers, options)
    # Among words NA is a label; among numbers it is R's blank.
    blank = spellings.isin(NOT_A_NUMBER) & ~spellings.isin([str(label) for label in options.classes or []])
    is_number = ~np.isnan(numbers) & ~missing
    if is_number.any() and ((is_number | missing | blank).all() or options.scale == "continuous"):
        missing = missing | blank
    return missing, np.where(missing, np.nan, numbers)


def merged_keys(spellings: pd.Index, numbers: np.ndarray, options: LabelOptions) -> list[Key]:
    renames = _renames(options)
    return [renames.get(key, key) for key in _keys(spellings, numbers)]


def _renames(options: LabelOptions) -> dict[Key, Key]:
    renames: dict[Key, Key] = {}
    for new, replaced in (options.merge or {}).items():
        for old in keys_of(replaced):
            if old in renames:
                raise InputError(f"--merge puts the label {_spell(old)} in two classes. Keep it in one.")
            renames[old] = keys_of([new])[0]
    return renames


def read_vocabulary(
    spellings: pd.Index, uses: np.ndarray, options: LabelOptions, source: object, locate: Callable[[str], str]
) -> Vocabulary:
    """`uses` counts each spelling; `locate` gives the place of its first use."""
    missing, numbers = missing_and_numbers(spellings, options, source)
    words = np.isnan(numbers) & ~missing
    if options.scale == "continuous" and (options.classes or options.merge):
        raise InputError("A continuous scale has no classes. Drop --classes and --merge, or change --scale.")
    named = options.classes is not None or options.merge is not None
    mostly_numbers = uses[words].sum() < uses[~missing & ~words].sum()
    if words.any() and (options.scale == "continuous" or (mostly_numbers and not named and options.scale != "nominal")):
        word = spellings[words][0]
        raise InputError(
            f"{locate(word)}: '{word}' is not a number. Correct it, or pass --missing '{word}' if it means "
            "`not rated`, or --scale nominal if it is a class."
        )
    if options.classes is None and options.missing != [] and not words.any():
        codes = codes_among_ratings(numbers, uses, nominal=options.scale == "nominal")
        codes = [code for code in codes if code not in _renames(options)]
        refuse_codes(codes, lambda code: locate(spellings[numbers == code][0]), missing_markers(options, spellings))
    padded = spellings.str.match("0[0-9]") & ~missing & (options.scale != "continuous")
    if not named and not words.any() and not (padded.any() and not np.nan_to_num(numbers % 1).any()):
        return Vocabulary(pd.Series(numbers), None)
    keys = merged_keys(spellings, numbers, options)
    present = {key: spelling for key, spelling, absent in zip(keys, spellings, missing, strict=True) if not absent}
    classes = _class_order(numbers, list(present), options)
    if classes is None or options.classes is None:
        _refuse_twins(present, locate)
    elif unknown := [key for key in present if key not in classes]:
        raise InputError(
            f"{locate(present[unknown[0]])}: '{present[unknown[0]]}' is not among --classes "
            f"({listing(map(_spell, classes))}). Correct it, add it there, or name it in --missing or --merge."
        )
    names = _names(classes or list(present), spellings[padded], numbers[padded])
    labels = pd.Series(
        [None if absent else names[key] for key, absent in zip(keys, missing, strict=True)], dtype=object
    )
    return Vocabulary(labels, classes and [names[key] for key in classes])


def _class_order(numbers: np.ndarray, present: list[Key], options: LabelOptions) -> list[Key] | None:
    """--classes may list the labels before or after merging. Without it, --merge's order or the numbers' holds."""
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
    ascending = list(dict.fromkeys(renames.get(key, key) for key in np.unique(numbers[~np.isnan(numbers)]).tolist()))
    for order in (list(dict.fromkeys(renames.values())), ascending):
        if set(order) >= set(present):
            return order
    return None


def _refuse_twins(present: dict[Key, str], locate: Callable[[str], str]) -> None:
    first: dict[str, str] = {}
    for word in (key for key in present if isinstance(key, str)):
        plain = " ".join(unicodedata.normalize("NFKC", word).casefold().split()).removesuffix(".")
        if (twin := first.setdefault(plain, word)) != word:
            raise InputError(
                f"{locate(present[word])}: '{word}' differs from '{twin}' only in case or typing. Join them with "
                f"--merge '{{{twin}: [{word}]}}', or keep both by listing every class in --classes."
            )


def _names(keys: list[Key], padded: pd.Index, padded_numbers: np.ndarray) -> dict[Key, Key]:
    """Numbers stay numbers, unless words or codes such as 007 are among them."""
    if not len(padded) and all(isinstance(key, float) for key in keys):
        return {key: key for key in keys}
    codes = dict(zip(padded_numbers.tolist(), padded, strict=True))
    return {key: codes.get(key) or _spell(key) for key in keys}


def _spell(key: Key) -> str:
    return key if isinstance(key, str) else str(int(key) if key.is_integer() else key)
