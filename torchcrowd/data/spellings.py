"""What a typed cell means: a number, a spelling of a class, or missing, perhaps by a code such as 999."""

import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchcrowd.data.options import LabelOptions
from torchcrowd.data.paths import compose
from torchcrowd.data.table import NOT_A_NUMBER, parse_numbers
from torchcrowd.errors import InputError, listing

# What SPSS, Stata and REDCap code books use for "missing", "refused" and "not applicable".
_NINES = [float("9" * digits) for digits in range(2, 10)]
_LARGE = [*_NINES, 99.9, 99.99, 999.9, 999.99, 9999.9, 777, 888, 997, 998, 7777, 8888, 9997, 9998]
FEATURE_CODES = (*_LARGE, *(-code for code in _LARGE), -9, -1)
RATING_CODES = (*FEATURE_CODES, 9, 77, 88, 97, 98, -7, -8, -77, -88, -97, -98)

MANY_USES = 3  # uses of one value that are no accident
ENOUGH_VALUES = 10  # to show a column's range

# Two spellings are one label when their keys are equal: a number's value, or else the text.
Key = float | str


@dataclass(frozen=True)
class Vocabulary:
    """`labels` has one entry per spelling, missing (NaN or None) for "not rated". `classes` is their order, if set."""

    labels: pd.Series
    classes: list[Key] | None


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
    needs_numbers = options.scale == "continuous" or (mostly_numbers and not named and options.scale != "nominal")
    if words.any() and needs_numbers:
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
    padded_codes = padded.any() and not np.nan_to_num(numbers % 1).any()  # such as 007
    if not (named or words.any() or padded_codes):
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
    labels = [None if absent else names[key] for key, absent in zip(keys, missing, strict=True)]
    return Vocabulary(pd.Series(labels, dtype=object), classes and [names[key] for key in classes])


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


def marks_missing(spellings: pd.Index, numbers: np.ndarray, options: LabelOptions) -> np.ndarray:
    markers = keys_of(missing_markers(options, spellings))
    by_value = np.isin(numbers, [marker for marker in markers if isinstance(marker, float)])
    return by_value | spellings.isin(["", *(marker for marker in markers if isinstance(marker, str))])


def missing_markers(options: LabelOptions, spellings: Collection[str] = ()) -> list[str]:
    """What --missing names. `9,99` is two markers, unless it is one of the `spellings` in the file."""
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


def merged_keys(spellings: pd.Index, numbers: np.ndarray, options: LabelOptions) -> list[Key]:
    renames = _renames(options)
    return [renames.get(key, key) for key in _keys(spellings, numbers)]


def codes_among_ratings(values: np.ndarray, uses: np.ndarray, *, nominal: bool) -> list[float]:
    """The usual codes that lie off the scale of the other ratings. `uses` counts each of the `values`."""
    observed = ~np.isnan(values)
    values, position = np.unique(values[observed], return_inverse=True)
    uses = np.bincount(position, uses[observed])
    # Classes may be numbered in any way, so only the plainest codes count among them.
    usual = np.isin(values, [code for code in RATING_CODES if not nominal or code <= -9 or code >= 99])
    scale, scale_uses = values[~usual], uses[~usual]
    if len(scale) < 2:
        return []
    # Taken from the inside out, so that a real 88 brings a real 99 within reach.
    suspects = sorted(zip(values[usual], uses[usual], strict=True), key=lambda pair: _gap(pair[0], scale))
    codes = []
    for code, count in suspects:
        gap = _gap(code, scale)
        nearest = np.abs(scale - code).argmin()
        far = gap >= np.ptp(scale) and gap > np.diff(np.sort(scale)).max()
        # On a scale whose every grade is used, such as 1 to 7, a much-used 9 has skipped one.
        full = len(scale) == np.ptp(scale) + 1 and not (scale % 1).any()
        skips = full and gap > 1 and min(count, scale_uses[nearest]) > MANY_USES
        known_range = uses.sum() >= ENOUGH_VALUES or _unmistakable(code)
        # The uses of a scale from -3 to 3 may simply peter out at -1.
        zeros, ones = scale_uses[scale == 0].sum(), scale_uses[scale == 1].sum()
        peters_out = code == -1 and count < zeros < 0.8 * ones
        if known_range and (far or skips or (_lone_negative(code, count, scale) and not peters_out)):
            codes.append(float(code))
        else:
            scale = np.append(scale, code)
            scale_uses = np.append(scale_uses, count)
    return codes


def codes_in_feature(column: np.ndarray, named: Collection[float]) -> list[float]:
    """The usual codes, and the `named` ones, that do not belong with a feature's other values.

    A named marker may be meant for the ratings: --missing 9 must not blank a count of nine.
    """
    suspect = np.isin(column, [*FEATURE_CODES, *named])
    others = column[~suspect & ~np.isnan(column)]
    found = zip(*np.unique(column[suspect], return_counts=True), strict=True)
    return [float(code) for code, count in found if _is_feature_code(code, count, others, code in named)]


def refuse_codes(codes: list[float], locate: Callable[[float], str], named: Collection[object]) -> None:
    """`locate` gives the place of a code's first use; `named` are the markers that --missing has already."""
    if codes:
        spelt = [f"{code:.12g}" for code in codes]
        raise InputError(
            f"{locate(codes[0])}: {spelt[0]} does not fit the other values, and looks like a code for "
            f'`missing`. If it is, pass --missing "[{",".join([*map(str, named), *spelt])}]"; if every value is real, '
            'pass --missing "[]".'
        )


def _unmistakable(code: float) -> bool:
    """Few measurements come to exactly this, whereas 9, 99 and -1 are everyday values."""
    return code <= -99 or code >= 999


def _is_feature_code(code: float, count: int, others: np.ndarray, is_named: bool) -> bool:
    distinct, uses = np.unique(others, return_counts=True)
    if _unmistakable(code) and (is_named or len(distinct) < 2):
        return True
    if len(distinct) < 2 or (len(others) < ENOUGH_VALUES and not (is_named or _unmistakable(code))):
        return False
    gap = _gap(code, distinct)
    spread = np.ptp(distinct)
    fractional = (others % 1 != 0).mean() > 0.5
    if is_named:
        exact_hit = fractional and code != 0
        if exact_hit or gap > spread / 2:
            return True
    # Counts, and differences of them, may well dip to -1.
    if _lone_negative(code, count, distinct) and (code != -1 or fractional or is_named):
        return True
    if abs(code) < 99:
        return count >= MANY_USES and fractional and gap > spread
    if fractional:
        spike = abs(code) >= 999 and count >= MANY_USES * uses.max()
        return spike or gap > (spread / 4 if count >= MANY_USES else spread)
    # A long-tailed count can reach 99 or 999 by itself, though not several times.
    long_tailed = np.ptp(np.percentile(others, [5, 95])) < spread / 2
    return gap > spread if count >= MANY_USES else gap > spread * (20 if long_tailed else 2)


def _gap(code: float, values: np.ndarray) -> float:
    """How far outside the values' range the code lies."""
    return float(max(values.min() - code, code - values.max(), 0))


def _lone_negative(code: float, count: float, values: np.ndarray) -> bool:
    """A scale with two poles would have other negative values, or be as short as -1, 0, 1."""
    if code >= 0 or values.min() < 0:
        return False
    return code <= -99 or (count >= MANY_USES and values.max() >= 3)


def _keys(texts: Sequence[str] | pd.Index, numbers: np.ndarray) -> list[Key]:
    return [text if np.isnan(number) else number for text, number in zip(texts, numbers.tolist(), strict=True)]


def _renames(options: LabelOptions) -> dict[Key, Key]:
    renames: dict[Key, Key] = {}
    for new, replaced in (options.merge or {}).items():
        for old in keys_of(replaced):
            if old in renames:
                raise InputError(f"--merge puts the label {_spell(old)} in two classes. Keep it in one.")
            renames[old] = keys_of([new])[0]
    return renames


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
    distinct = np.unique(numbers[~np.isnan(numbers)]).tolist()
    ascending = list(dict.fromkeys(renames.get(key, key) for key in distinct))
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
