"""Matching the ids of one input with those of another."""

import difflib
import re

import numpy as np
import pandas as pd

from torchcrowd.data.options import TableOptions
from torchcrowd.data.paths import FRAME_SUFFIXES, RECORDING_SUFFIXES
from torchcrowd.errors import InputError, listing

_SUFFIX = "(?i)(?:" + "|".join(map(re.escape, (*RECORDING_SUFFIXES, *FRAME_SUFFIXES))) + ")$"
_MAX_COMPARED = 20_000


def compile_pattern(pattern: str, flag: str, *, ignore_case: bool = False) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.IGNORECASE if ignore_case else 0)
    except re.error as error:
        raise InputError(f"{flag} {pattern} is not a valid regular expression: {error}.") from error


def matched_part(pattern: re.Pattern[str], text: str) -> str | None:
    """The pattern's first named group, or else its first group, or else its whole match."""
    match = pattern.search(text)
    group = min(pattern.groupindex.values(), default=min(1, pattern.groups))
    return match.group(group) if match else None


def match_ids(
    wanted: pd.Index, offered: pd.Index, options: TableOptions, source: object
) -> np.ndarray:
    """Each wanted id's position in `offered` (the unique ids of `source`), or -1. A match is one to
    one.
    """
    wanted, offered = wanted.astype("str"), offered.astype("str")
    loose = options.id_pattern is not None or options.ignore_case
    positions = np.full(len(wanted), -1) if loose else offered.get_indexer(wanted)
    if (positions >= 0).all():
        return positions
    open_rows = np.flatnonzero(positions < 0)
    wanted_keys = _id_keys(wanted[open_rows], options)
    offered_keys = _id_keys(offered, options)
    candidates = np.flatnonzero(offered_keys.isin(wanted_keys))
    _refuse_collisions(offered[candidates], offered_keys[candidates], source)
    positions[open_rows] = np.append(candidates, -1)[
        offered_keys[candidates].get_indexer(wanted_keys)
    ]
    _refuse_collisions(wanted[positions >= 0], offered[positions[positions >= 0]], source)
    return positions


def find_ids(wanted: pd.Index, offered: pd.Index) -> np.ndarray:
    """Each wanted id's position in `offered`, or -1, for ids of any type. They are compared as
    text.

    What is left is compared without a media suffix and, against numbers, by value: pandas reads 007
    as 7.
    """
    if offered.has_duplicates:
        repeated = listing(offered[offered.duplicated()].unique())
        raise InputError(
            f"The ids {repeated} are repeated, so they cannot be looked up. Give each item once."
        )
    positions = offered.get_indexer(wanted)
    open_rows = np.flatnonzero(positions < 0)
    if not len(open_rows) or wanted.nlevels > 1 or offered.nlevels > 1:
        return positions
    unused = np.setdiff1d(np.arange(len(offered)), positions)
    by_value = any(pd.Index(ids.tolist()).inferred_type != "string" for ids in (wanted, offered))
    wanted_keys, keys = (_loose_keys(ids, by_value) for ids in (wanted[open_rows], offered[unused]))
    sought = keys.isin(wanted_keys)
    unused, keys = unused[sought], keys[sought]
    if keys.has_duplicates:
        alike = listing(offered[unused[keys.duplicated(keep=False)]])
        raise InputError(
            f"The ids {alike} cannot be told apart. Spell them in full, as text, on both sides."
        )
    positions[open_rows] = np.append(unused, -1)[keys.get_indexer(wanted_keys)]
    return positions


def refuse_no_overlap(positions: np.ndarray, rated: pd.Index, asked: pd.Index, remedy: str) -> None:
    """`positions` is what `find_ids` gave for the two."""
    if len(positions) and (positions < 0).all():
        raise InputError(
            f"None of the ids {listing(asked, 3)} is among the rated items ({listing(rated, 3)}). "
            f"{remedy}"
        )


def near_matches(missing: pd.Index, unused: pd.Index, options: TableOptions) -> str:
    """A sentence, led by a space, on unused ids that resemble missing ones."""
    missing, unused = missing[:_MAX_COMPARED], unused[:_MAX_COMPARED]
    folded = {str(name).casefold(): name for name in unused}
    pairs = []
    for name in map(str, missing[:3]):
        containing = [key for key in folded if name.casefold() in key]
        if close := sorted(containing, key=len) or difflib.get_close_matches(
            name.casefold(), folded, 1, 0.8
        ):
            pairs.append(f"{name} ~ {folded[close[0]]}")
    if not pairs:
        return ""
    remedy = "--ignore_case true or an --id_pattern such as '^[A-Za-z]+[0-9]+' can join them"
    return f" Near matches: {', '.join(pairs)}. If those are the same items, {remedy}."


def _id_keys(ids: pd.Index, options: TableOptions) -> pd.Index:
    """The id without a media suffix, then through --id_pattern and --ignore_case."""
    keys = ids.astype("str").str.replace("\\", "/").str.replace(_SUFFIX, "", regex=True)
    if options.id_pattern is not None:
        pattern = compile_pattern(
            options.id_pattern, "--id_pattern", ignore_case=options.ignore_case
        )
        keys = pd.Index([matched_part(pattern, key) or key for key in keys], dtype="str")
    return keys.str.casefold() if options.ignore_case else keys


def _loose_keys(ids: pd.Index, by_value: bool) -> pd.Index:
    keys = _id_keys(pd.Index(map(str, ids), dtype="str"), TableOptions())
    if not by_value:
        return keys
    return keys.str.replace(r"^0*(\d+)(?:\.0*|(\.\d*[1-9])0*)?$", r"\1\2", regex=True)


def _refuse_collisions(ids: pd.Index, keys: pd.Index, source: object) -> None:
    if keys.has_duplicates:
        key = keys[keys.duplicated()][0]
        raise InputError(
            f"{source}: the ids {listing(ids[keys == key])} all match {key}. "
            "Rename them, or change --id_pattern or --ignore_case so that they stay apart."
        )
