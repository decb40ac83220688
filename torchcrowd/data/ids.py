"""Matching the ids of one input with those of another."""

import difflib
import re

import numpy as np
import pandas as pd

from torchcrowd.data.options import TableOptions
from torchcrowd.data.paths import FRAME_SUFFIXES, RECORDING_SUFFIXES
from torchcrowd.errors import InputError, listing

_SUFFIX = f"(?i)(?:{'|'.join(map(re.escape, RECORDING_SUFFIXES + FRAME_SUFFIXES))})$"
_MAX_COMPARED = 20_000
_NO_FLAGS = TableOptions()


def match_ids(
    wanted: pd.Index,
    offered: pd.Index,
    options: TableOptions = _NO_FLAGS,
    source: object = "Joining by id",
) -> np.ndarray:
    """Each wanted id's position in `offered` (the ids of `source`), or -1.

    An id matches itself, or else the id with the same key (see `_keys`). Text is never read as a
    number, so `007` is not `7`, unless one side holds numbers already: pandas reads 007 as 7.
    Two different ids never match the same one.
    """
    if offered.has_duplicates:
        repeated = listing(offered[offered.duplicated()].unique())
        raise InputError(
            f"The ids {repeated} are repeated, so they cannot be looked up. Give each item once."
        )
    positions = offered.get_indexer(wanted)
    if options.id_pattern or options.ignore_case:
        positions[:] = -1
    unmatched = positions < 0
    if offered.empty or not unmatched.any() or wanted.nlevels > 1 or offered.nlevels > 1:
        return positions

    by_value = any(pd.Index(ids.tolist()).inferred_type != "string" for ids in (wanted, offered))
    wanted_keys = _keys(wanted[unmatched], options, by_value)
    offered_keys = _keys(offered, options, by_value)
    candidates = np.flatnonzero(offered_keys.isin(wanted_keys))
    _refuse_collisions(offered[candidates], offered_keys[candidates], source)
    among_candidates = offered_keys[candidates].get_indexer(wanted_keys)
    positions[unmatched] = np.append(candidates, -1)[among_candidates]
    matched = (positions >= 0) & ~wanted.duplicated()
    _refuse_collisions(wanted[matched], offered[positions[matched]], source)
    return positions


def refuse_no_overlap(positions: np.ndarray, rated: pd.Index, asked: pd.Index, remedy: str) -> None:
    """`positions` is what `match_ids` gave for the two."""
    if len(positions) and (positions < 0).all():
        raise InputError(
            f"None of the ids {listing(asked, 3)} is among the rated items ({listing(rated, 3)}). "
            f"{remedy}"
        )


def refuse_two_spellings(ids: pd.Index, source: object) -> None:
    """In one table, `a` and `a.wav` would be two items, each with some of the ratings."""
    bare = ids.str.replace(_SUFFIX, "", regex=True)
    if len(twice := ids.intersection(bare[bare != ids])):
        raise InputError(
            f"{source}: some ids are written both with and without a suffix ({listing(twice)}). "
            "Write each item in one way, or name another column of ids with --item_column."
        )


def near_matches(missing: pd.Index, unused: pd.Index) -> str:
    """A sentence, led by a space, on unused ids that resemble missing ones."""
    folded = {str(name).casefold(): name for name in unused[:_MAX_COMPARED]}
    pairs = []
    for name in missing[:3]:
        key = str(name).casefold()
        containing = sorted((other for other in folded if key in other), key=len)
        if close := containing or difflib.get_close_matches(key, folded, 1, 0.8):
            pairs.append(f"{name} ~ {folded[close[0]]}")
    if not pairs:
        return ""
    return (
        f" Near matches: {', '.join(pairs)}. If those are the same items, --ignore_case true or "
        "an --id_pattern such as '^[A-Za-z]+[0-9]+' can join them."
    )


def compile_pattern(pattern: str, flag: str, ignore_case: bool = False) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.IGNORECASE if ignore_case else 0)
    except re.error as error:
        raise InputError(f"{flag} {pattern} is not a valid regular expression: {error}.") from error


def matched_part(pattern: re.Pattern[str], text: str) -> str | None:
    """The pattern's first named group, or else its first group, or else its whole match."""
    match = pattern.search(text)
    group = min(pattern.groupindex.values(), default=min(1, pattern.groups))
    return match[group] if match else None


def _keys(ids: pd.Index, options: TableOptions, by_value: bool) -> pd.Index:
    """The ids as text without a media suffix, then through --id_pattern and --ignore_case."""
    keys = ids.astype("str").str.replace("\\", "/").str.replace(_SUFFIX, "", regex=True)
    if options.id_pattern:
        pattern = compile_pattern(options.id_pattern, "--id_pattern", options.ignore_case)
        keys = keys.map(lambda key: matched_part(pattern, key) or key)
    if by_value:  # without leading zeros, or zeros that end a fraction
        keys = keys.str.replace(r"^0*(\d+)(?:\.0*|(\.\d*[1-9])0*)?$", r"\1\2", regex=True)
    return keys.str.casefold() if options.ignore_case else keys


def _refuse_collisions(ids: pd.Index, keys: pd.Index, source: object) -> None:
    if keys.has_duplicates:
        key = keys[keys.duplicated()][0]
        raise InputError(
            f"{source}: the ids {listing(ids[keys == key])} all match {key}, and cannot be told "
            "apart. Spell them in full, as text, on both sides, or change any --id_pattern or "
            "--ignore_case so that they stay apart."
        )
