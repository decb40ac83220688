"""Files and ids: telling recordings from the other files in a folder, naming them, and matching
their ids.
"""

import difflib
import glob
import os
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.options import TableOptions
from torchcrowd.errors import InputError, listing

AUDIO_SUFFIXES = (
    *(
        ".wav",
        ".wave",
        ".flac",
        ".aif",
        ".aiff",
        ".aifc",
        ".w64",
        ".rf64",
        ".bwf",
        ".caf",
        ".au",
        ".nsp",
        ".sph",
    ),
    *(
        ".wv",
        ".ape",
        ".ogg",
        ".oga",
        ".opus",
        ".mp3",
        ".m4a",
        ".aac",
        ".wma",
        ".amr",
        ".mka",
        ".ac3",
    ),
)
VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".wmv",
    ".flv",
    ".3gp",
    ".mts",
)
RECORDING_SUFFIXES = (*AUDIO_SUFFIXES, *VIDEO_SUFFIXES)
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm")
HTK_SUFFIXES = (".htk", ".mfc", ".mfcc", ".plp", ".fea")
FRAME_SUFFIXES = (".npy", *HTK_SUFFIXES, ".txt")

_SUFFIX = "(?i)(?:" + "|".join(map(re.escape, (*RECORDING_SUFFIXES, *FRAME_SUFFIXES))) + ")$"
_MAX_COMPARED = 20_000


def is_litter(name: str) -> bool:
    """`.DS_Store`, `._a.wav`, a Mac's zip metadata and Excel's lock files."""
    return name.startswith((".", "~$")) or name == "__MACOSX"


def visible_files(folder: Path) -> list[Path]:
    """Every file below a folder, sorted. Links are followed, but no folder is entered twice."""
    files = []
    entered = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        entered.add(Path(parent).resolve())
        folders[:] = sorted(
            n for n in folders if not is_litter(n) and Path(parent, n).resolve() not in entered
        )
        files += [Path(parent, name) for name in names if not is_litter(name)]
    return sorted(files)


def expand_wildcard(pattern: Path) -> tuple[list[Path], Path]:
    """The files that match, and the folder where the wildcard begins."""
    folder = next(parent for parent in pattern.parents if not re.search(r"[*?]", str(parent)))
    matches = glob.glob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    files = sorted(
        folder / match for match in matches if not any(map(is_litter, Path(match).parts))
    )
    if not (files := [file for file in files if file.is_file()]):
        raise InputError(f"{pattern}: no such file or folder. Check the path.")
    return files, folder


def item_of(path: Path, folder: Path) -> str:
    """A file's id: its path below the folder, without the suffix."""
    relative = Path(path.resolve().name) if path == folder else path.relative_to(folder)
    name = (relative if path.is_dir() else relative.with_suffix("")).as_posix()
    if re.search("[\ud800-\udfff]", name):
        raise InputError(f"{folder}: the file name {name!a} is not valid Unicode. Rename the file.")
    return compose(name).strip()


def with_suffixes(files: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def compose(name: str) -> str:
    """A Mac stores é as e plus an accent; spreadsheets store it as one character.

    Text from a web page has no-break spaces, which look like any other.
    """
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")


def is_local(written: str) -> bool:
    """Not a URL, an FFmpeg protocol or a network share."""
    return not re.match(
        r"[A-Za-z][\w+.\-]+://|(?:concatf?|subfile|pipe|file|data|cache|crypto|async|fd)[:,]|[\\/]{2}",
        written,
    )


def local_path(folder: Path, written: str) -> Path:
    """A path as a table or annotation spells it, with either separator and in either Unicode form."""
    path = folder / written.replace("\\", "/")
    has_one_form = written.isascii() and " " not in written
    if has_one_form or os.path.exists(path):  # noqa: PTH110 (unlike Path.exists, it never raises)
        return path
    found = Path()
    for part in path.parts:
        names = os.listdir(found) if os.path.isdir(found) else []  # noqa: PTH112, PTH208
        found /= (
            part
            if part in names
            else next((name for name in names if compose(name) == compose(part)), part)
        )
    return found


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
    """What is compared: the id without a media suffix, then through --id_pattern and --ignore_case."""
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
