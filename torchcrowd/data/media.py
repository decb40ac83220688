"""Telling recordings from the other files in a folder."""

import glob
import os
import re
import unicodedata
from pathlib import Path

from torchcrowd.errors import InputError

AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".aif", ".aiff", ".aifc", ".w64", ".rf64", ".bwf", ".caf", ".au", ".nsp", ".sph"),
    *(".wv", ".ape", ".ogg", ".oga", ".opus", ".mp3", ".m4a", ".aac", ".wma", ".amr", ".mka", ".ac3"),
)
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv", ".3gp", ".mts")
RECORDING_SUFFIXES = (*AUDIO_SUFFIXES, *VIDEO_SUFFIXES)
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm")
HTK_SUFFIXES = (".htk", ".mfc", ".mfcc", ".plp", ".fea")
FRAME_SUFFIXES = (".npy", *HTK_SUFFIXES, ".txt")


def is_litter(name: str) -> bool:
    """`.DS_Store`, `._a.wav`, a Mac's zip metadata and Excel's lock files."""
    return name.startswith((".", "~$")) or name == "__MACOSX"


def visible_files(folder: Path) -> list[Path]:
    """Every file below a folder, sorted. Links are followed, but no folder is entered twice."""
    files, entered = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        entered.add(Path(parent).resolve())
        folders[:] = sorted(n for n in folders if not is_litter(n) and Path(parent, n).resolve() not in entered)
        files += [Path(parent, name) for name in names if not is_litter(name)]
    return sorted(files)


def expand_wildcard(pattern: Path) -> tuple[list[Path], Path]:
    """The files that match, and the folder where the wildcard begins."""
    folder = next(parent for parent in pattern.parents if not re.search(r"[*?]", str(parent)))
    matches = glob.glob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    files = sorted(folder / match for match in matches if not any(map(is_litter, Path(match).parts)))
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
    """A Mac stores é as e plus an accent; spreadsheets store it as one character."""
    return unicodedata.normalize("NFC", name)


def is_local(written: str) -> bool:
    """Not a URL, an FFmpeg protocol or a network share."""
    return not re.match(
        r"[A-Za-z][\w+.\-]+://|(?:concatf?|subfile|pipe|file|data|cache|crypto|async|fd)[:,]|[\\/]{2}", written
    )


def local_path(folder: Path, written: str) -> Path:
    """A path as a table or annotation spells it, with either separator and in either Unicode form."""
    path = folder / written.replace("\\", "/")
    if written.isascii() or os.path.exists(path):  # noqa: PTH110 (unlike Path.exists, it never raises)
        return path
    found = Path()
    for part in path.parts:
        names = os.listdir(found) if os.path.isdir(found) else []  # noqa: PTH112, PTH208
        found /= part if part in names else next((name for name in names if compose(name) == compose(part)), part)
    return found
