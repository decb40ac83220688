"""Finding the recording that a file names, though it may have been written on another computer."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from torchcrowd.data import paths
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError

_SUFFIXES = [suffix for lower in paths.RECORDING_SUFFIXES for suffix in (lower, lower.upper())]
_HOMES = ("users", "home")


def find_recording(path: Path, written: Sequence[str], options: AudioOptions) -> Path | None:
    """The recording of an annotation file: where it says, or moved, or else under the file's own name.

    It is sought around the file, and then in the folder of --audio. A named recording may have changed its format,
    but is never swapped for another.
    """
    folders = [path.absolute().parent, *([options.audio] if options.audio and options.audio.is_dir() else [])]

    def candidates() -> Iterator[Path]:
        yield from (paths.local_path(path.parent, name) for name in written if paths.is_local(name))
        places = list(_places(written, folders))
        yield from places
        if written:
            yield from (place.with_suffix(suffix) for place in places for suffix in _SUFFIXES)
            return
        for folder in folders:  # `song.Table.1.selections.txt` describes `song.wav`.
            for stem in _shortened(path.stem):
                endings = ["", *_SUFFIXES] if Path(stem).suffix in _SUFFIXES else _SUFFIXES
                yield from (paths.local_path(folder, stem + ending) for ending in endings)

    return _first_file(candidates())


def find_moved(written: str, folder: Path) -> Path | None:
    """Where a full path or a URL of another computer lies around `folder`."""
    if paths.is_local(written):
        folder_exists = os.path.isdir(paths.local_path(folder, written).parent)  # noqa: PTH112 (never raises)
        if folder_exists or not PureWindowsPath(written).root:  # it is simply missing
            return None
    # Label Studio serves local files as `?d=path`, and puts a random code before the name of an upload.
    name = written.partition("?d=")[2] or written.partition("?")[0]
    original = re.sub(r"(/upload/(?:[0-9]+/)?)[0-9a-f]{8}-", r"\1", name)
    return _first_file(_places([name, unquote(name), unquote(original)], [folder]))


def refuse_shared(found: Iterable[tuple[Path, str, Path]]) -> None:
    """Recorders name files by the time, so sites share names. `found` has (listing file, written path, recording).

    Between files, a recording's path may differ with the computer; it may not differ in just one folder's name.
    """
    claims: dict[str, dict[tuple[str, ...], tuple[Path, str]]] = {}
    for source, written, recording in found:
        parts = PureWindowsPath(paths.compose(written).casefold()).with_suffix("").parts
        claims.setdefault(os.path.normpath(recording), {}).setdefault(parts, (source, written))
    for place, named in claims.items():
        for one, other in combinations(named, 2):
            (source, first), (other_source, second) = named[one], named[other]
            differing = [k for k, (a, b) in enumerate(zip(one[::-1], other[::-1], strict=False)) if a != b]
            if not differing:
                continue
            depth = differing[0] + 1
            sites = len(one) == len(other) > depth and len(differing) == 1 and one[-depth - 1] not in _HOMES
            if sites or source == other_source:
                wanted = " and ".join("/".join(PureWindowsPath(name).parts[-depth:]) for name in (first, second))
                raise InputError(
                    f"{source}: {first} and {second} would both be read from {place}. "
                    f"Keep each recording in its own folder, as {wanted}, under {source.absolute().parent}."
                )


def expected_place(path: Path, written: Sequence[str]) -> str:
    """Where to put a lost recording. Its own folder keeps it apart from namesakes."""
    if not written:
        return f"{path.name.partition('.')[0]}.wav"
    return "/".join(_below_root(max(written, key=len))[-2:])


def _places(written: Sequence[str], folders: Sequence[Path]) -> Iterator[Path]:
    """The ends of the paths, longest first, below each folder; and beside it, if they keep a folder's name."""
    split = [_below_root(name) for name in dict.fromkeys(written)]
    for length in range(max(map(len, split), default=0), 0, -1):
        for parts in split:
            if len(parts) >= length:
                for folder in folders:
                    for base in (folder, *folder.parents)[:length]:
                        yield paths.local_path(base, "/".join(parts[-length:]))


def _below_root(name: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", name) if part not in ("", ".", "..") and not part.endswith(":")]


def _first_file(candidates: Iterable[Path]) -> Path | None:
    return next((candidate for candidate in candidates if os.path.isfile(candidate)), None)  # noqa: PTH113 (never raises)


def _shortened(stem: str) -> list[str]:
    parts = stem.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
