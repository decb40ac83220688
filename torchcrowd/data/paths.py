"""Files on disk: which ones a folder holds, and their bytes or text, unpacked if need be."""

import bz2
import glob
import gzip
import json
import lzma
import os
import posixpath
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import webencodings

from torchcrowd.errors import InputError, listing
from torchcrowd.options import values_of

# fmt: off
AUDIO_SUFFIXES = (
    ".wav", ".wave", ".flac", ".aif", ".aiff", ".aifc", ".w64", ".rf64", ".bwf", ".caf", ".au",
    ".nsp", ".sph", ".wv", ".ape", ".ogg", ".oga", ".opus", ".mp3", ".m4a", ".aac", ".wma", ".amr",
    ".mka", ".ac3",
)
VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv", ".3gp",
    ".mts",
)
# fmt: on
RECORDING_SUFFIXES = AUDIO_SUFFIXES + VIDEO_SUFFIXES
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm")
HTK_SUFFIXES = (".htk", ".mfc", ".mfcc", ".plp", ".fea")
FRAME_SUFFIXES = (".npy", *HTK_SUFFIXES, ".txt")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
MAX_UNPACKED_BYTES = 2**30
HEAD_BYTES = 2**14
RECEIPT = ".torchcrowd.json"  # marks a finished run, and says what was written, and where

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_AS_CSV = "Export the table as CSV."
# Formats that are not read: what each is called, its suffixes, how it begins, and the remedy.
_UNREAD = [
    ("an SPSS file", ".sav .zsav .por", (b"$FL2", b"$FL3"), _AS_CSV),
    ("a Stata file", ".dta", b"<stata_dta>", _AS_CSV),
    ("a SAS file", ".sas7bdat .xpt", (), _AS_CSV),
    ("an R data file", ".rds .rda .rdata", (), "Save the table with write.csv."),
    ("a MATLAB file", ".mat", (b"MATLAB 5", b"MATLAB 7"), "Save the table with writetable."),
    ("an HDF5 file", ".h5 .hdf5", b"\x89HDF", _AS_CSV),
    ("an Arrow file", ".feather .arrow", b"ARROW1\0", "Save the table as Parquet or CSV."),
    ("a NumPy file", ".npz", b"\x93NUMPY", _AS_CSV),
    ("a pickle", ".pkl .pickle", (), _AS_CSV),
    ("a database", ".sqlite .db .mdb .accdb", b"SQLite format 3", _AS_CSV),
    ("a Weka file", ".arff", (), _AS_CSV),
    ("a Numbers document", ".numbers", (), _AS_CSV),
    ("a document", ".pdf .doc .docx .odt .rtf .html .htm", b"%PDF-", _AS_CSV),
    ("XML", ".xml", (), _AS_CSV),
    ("an archive", ".7z .rar .zst .tar .tgz", (), "Unpack it."),
    ("a binary Praat file", "", b"ooBinaryFile", "In Praat, choose Save as text file."),
    ("a misnamed gzip file", "", b"\x1f\x8b", "Add .gz to its name."),
    (
        "a misnamed workbook, archive or Parquet file",
        "",
        (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"),
        "Give it its true suffix.",
    ),
]
# In a folder these may be a rater's. Documents are more likely instructions.
UNREAD_TABLE_SUFFIXES = tuple(
    suffix for name, suffixes, *_ in _UNREAD if name != "a document" for suffix in suffixes.split()
)


def as_paths(given: object) -> list[Path]:
    return list(map(Path, values_of(given)))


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
            name
            for name in folders
            if not is_litter(name) and Path(parent, name).resolve() not in entered
        )
        files += [Path(parent, name) for name in names if not is_litter(name)]
    return sorted(files)


def list_files(source: Path) -> tuple[list[Path], Path]:
    """The files of a folder, a file or a wildcard, and the folder below which they are named."""
    if source.is_dir():
        return visible_files(source), source
    if source.exists():
        return [source], source.parent
    folder = next(parent for parent in source.parents if not re.search(r"[*?]", str(parent)))
    wildcard = str(source.relative_to(folder))
    matches = glob.glob(wildcard, root_dir=folder, recursive=True)  # noqa: PTH207
    files = [folder / match for match in matches if _is_visible(match)]
    files = sorted(filter(Path.is_file, files))
    if not files:
        raise InputError(f"{source}: no such file or folder. Check the path.")
    return files, folder


def with_suffixes(files: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def item_of(path: Path, folder: Path) -> str:
    """A file's id: its path below the folder, without the suffix."""
    relative = Path(path.resolve().name) if path == folder else path.relative_to(folder)
    name = (relative if path.is_dir() else relative.with_suffix("")).as_posix()
    if re.search("[\ud800-\udfff]", name):
        raise InputError(f"{folder}: the file name {name!a} is not valid Unicode. Rename the file.")
    return compose(name).strip()


def compose(name: str) -> str:
    """A Mac stores é as e plus an accent; spreadsheets store it as one character.

    Text from a web page has no-break spaces, which look like any other.
    """
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")


def is_local(written: str) -> bool:
    """Not a URL, an FFmpeg protocol or a network share."""
    protocols = "concatf?|subfile|pipe|file|data|cache|crypto|async|fd"
    return not re.match(rf"[A-Za-z][\w+.\-]+://|(?:{protocols})[:,]|[\\/]{{2}}", written)


def local_path(folder: Path, written: str) -> Path:
    """A path as another file spells it, with either separator and in either Unicode form."""
    path = folder / written.replace("\\", "/")
    has_one_form = written.isascii() and " " not in written
    if has_one_form or os.path.exists(path):  # noqa: PTH110 (unlike Path.exists, it never raises)
        return path
    on_disk = Path()
    for part in path.parts:
        names = os.listdir(on_disk) if os.path.isdir(on_disk) else []  # noqa: PTH112, PTH208
        alike = (name for name in names if compose(name) == compose(part))
        on_disk /= part if part in names else next(alike, part)
    return on_disk


def moved_with_run(folder: Path, written: str) -> str:
    """A path that a file in a run's `folder` names. If it is gone, it may have moved along."""
    if not PureWindowsPath(written).root or _is_there(written):
        return written
    for run in folder.parent, folder:  # a sweep's runs lie inside it
        with suppress(OSError, KeyError):  # no run, or one of 0.2.0
            place = json.loads((run / RECEIPT).read_bytes())["place"]
            moved = os.path.normpath(run / posixpath.relpath(written.replace("\\", "/"), place))
            if _is_there(moved):
                return moved
    return written


def unpacked_name(path: Path) -> Path:
    """The path without a suffix of compression."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path


def plain_suffix(path: Path) -> str:
    """In lower case, and for a compressed file that of its content."""
    if path.suffix.lower() == ".zip":
        with _opened(path) as member:
            return Path(member.name).suffix.lower()
    return unpacked_name(path).suffix.lower()


def read_bytes(path: Path, size: int = -1) -> bytes:
    """The first `size` bytes of a file, or all of them."""
    is_limited = size < 0 and path.suffix.lower() in COMPRESSED_SUFFIXES
    with _opened(path) as file:
        content = file.read(MAX_UNPACKED_BYTES + 1 if is_limited else size)
    if is_limited and len(content) > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{path}: it unpacks to over {MAX_UNPACKED_BYTES:,} bytes, which is the limit. "
            "Unpack it."
        )
    return content


def read_text(path: Path, encoding: str) -> str:
    """A byte-order mark decides the encoding; `encoding` applies to files without one."""
    head, suffix = read_bytes(path, 16), plain_suffix(path)
    for name, suffixes, beginnings, remedy in _UNREAD:
        if head.startswith(beginnings) or suffix in suffixes.split():  # type: ignore[arg-type]
            raise InputError(f"{path}: this is {name}, which torchcrowd does not read. {remedy}")
    try:
        text, _ = webencodings.decode(read_bytes(path), encoding, errors="strict")
    except LookupError as error:
        raise InputError(
            f"--encoding {encoding} is not a known encoding. Try utf-8 or windows-1252."
        ) from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not {error.encoding} text. "
            "Save it as UTF-8, or name its encoding, as in --encoding windows-1252."
        ) from error
    if "\0" in text:
        raise InputError(
            f"{path}: this is binary data, or UTF-16 without a byte-order mark. "
            "Check the file's suffix, or pass --encoding utf-16le."
        )
    return text


def first_lines(path: Path) -> list[str]:
    """The ASCII of a few lines that are not blank: enough to tell a format in any encoding."""
    head = read_bytes(path, HEAD_BYTES).replace(b"\0", b"").lstrip(b"\xff\xfe\xef\xbb\xbf")
    lines = head.lstrip().splitlines()[:20]
    return [line.strip().decode("ascii", "replace") for line in lines if line.strip()] or [""]


def _is_there(pattern: str) -> bool:
    matches = glob.iglob(pattern, recursive=True)  # noqa: PTH207
    return os.path.exists(pattern) or any(matches)  # noqa: PTH110


def _is_visible(relative_path: str) -> bool:
    return not any(map(is_litter, Path(relative_path).parts))


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """The unpacked content. A failure to open or read it is the user's to mend."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    suffix = path.suffix.lower()
    opener = _only_member if suffix == ".zip" else _OPENERS.get(suffix, open)
    try:
        with opener(path, "rb") as file:
            yield file
    except (
        OSError,
        EOFError,
        RuntimeError,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
    ) as error:
        if isinstance(error, OSError) and error.strerror:
            fault = f"cannot be read ({error.strerror}). Check its permissions."
        else:
            fault = f"cannot be unpacked ({error}). Copy it again, or correct its suffix."
        raise InputError(f"{path}: {fault}") from error


def _only_member(path: Path, _mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # an open member outlives its archive
        members = [name for name in archive.namelist() if _is_visible(name) and name[-1:] != "/"]
        if len(members) != 1:
            raise InputError(
                f"{path}: the archive holds {len(members)} files ({listing(members)}). Unpack it."
            )
        return archive.open(members[0])
