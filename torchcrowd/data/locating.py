"""Finding the recording that a file names, though it may have been written on another computer."""

import filecmp
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from torchcrowd.data import paths
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError

_SUFFIXES = [suffix for lower in paths.RECORDING_SUFFIXES for suffix in (lower, lower.upper())]
_HOMES = ("users", "home")
# Label Studio keeps an upload as `upload/<project>/<random code>-<name>`.
UPLOAD = re.compile(r"(?<![^/])(upload/(?:[0-9]+/|(?=[0-9a-f]{8}-)))(?:[0-9a-f]{8}-)?([^/]+)$")
_MARKS_ENDING = re.compile(r"[_ -](annotations?|annot|labels?|marks|selections)$", re.IGNORECASE)


class Recordings:
    """A run's recordings, to tell which of them another file's paths mean."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.by_name = defaultdict(set)
        for file in set(files):
            self.by_name[paths.compose(file.stem)].add(file.resolve())
        self.files = set().union(*self.by_name.values())

    def match(self, listed: Iterable[Path]) -> dict[Path, Path]:
        """Each path's recording, resolved: the file itself, its copy, or where it was moved to.

        Recorders name files by the time, so sites share names. A file that is gone must therefore
        keep its folder's name, unless nothing else in the list has its name or that new folder.
        """
        listed = set(listed)
        names = Counter(path.stem for path in listed)
        folders = {path.parent.name for path in listed}
        matches = {}
        for path in listed:
            namesakes = self.by_name[paths.compose(path.stem)]
            if path.resolve() in self.files:
                found = [path.resolve()]
            elif path.is_file():
                found = [file for file in namesakes if filecmp.cmp(path, file, shallow=False)]
            else:
                found = [file for file in namesakes if file.parent.name == path.parent.name]
                if not found and names[path.stem] == 1:
                    found = [file for file in namesakes if file.parent.name not in folders]
            if len(found) == 1:
                matches[path] = found[0]
        return matches


def find_recording(path: Path, written: Sequence[str], options: AudioOptions) -> Path | None:
    """The recording of an annotation file: where it says, or moved, or else under the file's own
    name.

    It is sought around the file, and then in the folder of --audio. A named recording may have
    changed its format, but is never swapped for another.
    """
    folders = [
        path.absolute().parent,
        *([options.audio] if options.audio and options.audio.is_dir() else []),
    ]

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


def is_foreign(written: str, folder: Path) -> bool:
    """A URL, an upload or another computer's path. Any other file that is not there is missing."""
    if not paths.is_local(written):
        return True
    here = paths.local_path(folder, written)
    rooted = PureWindowsPath(written).root or UPLOAD.search(served_path(written))
    return bool(rooted) and not os.path.isdir(here.parent)  # noqa: PTH112 (never raises)


def served_names(address: str) -> list[str]:
    """What a served file may be called here: also without the code before an upload's name."""
    name = served_path(address)
    return [address.partition("?")[0], name, UPLOAD.sub(r"\1\2", name)]


def served_path(address: str) -> str:
    """The file that a URL stands for. Label Studio may name it in the query, and omit the host."""
    if query := re.search(r"\?(?:d|filepath)=([^&]+)", address):
        address = query[1]
    elif paths.is_local(address) and not UPLOAD.search(address):
        return address
    name = unquote(address.partition("?")[0])
    return upload[0] if (upload := UPLOAD.search(name)) else name


def refuse_shared(found: Iterable[tuple[Path, str, Path]]) -> None:
    """Recorders name files by the time, so sites share names. `found` has (listing file, written
    path, recording).

    Between files, a recording's path may differ with the computer; it may not differ in just one
    folder's name.
    """
    claims: dict[str, dict[tuple[str, ...], tuple[Path, str]]] = {}
    for source, written, recording in found:
        name = paths.compose(served_path(written)).casefold()
        parts = PureWindowsPath(name).with_suffix("").parts
        claims.setdefault(os.path.normpath(recording), {}).setdefault(parts, (source, written))
    for place, named in claims.items():
        for one, other in combinations(named, 2):
            (source, first), (other_source, second) = named[one], named[other]
            differing = [
                k for k, (a, b) in enumerate(zip(one[::-1], other[::-1], strict=False)) if a != b
            ]
            if not differing:
                continue
            depth = differing[0] + 1
            sites = (
                len(one) == len(other) > depth
                and len(differing) == 1
                and one[-depth - 1] not in _HOMES
            )
            if sites or source == other_source:
                wanted = " and ".join(
                    "/".join(PureWindowsPath(name).parts[-depth:]) for name in (first, second)
                )
                raise InputError(
                    f"{source}: {first} and {second} would both be read from {place}. Keep each "
                    f"recording in its own folder, as {wanted}, under {source.absolute().parent}."
                )


def expected_place(path: Path, written: Sequence[str]) -> str:
    """Where to put a lost recording. Its own folder keeps it apart from namesakes."""
    if not written:
        return f"{path.name.partition('.')[0]}.wav"
    return "/".join(_below_root(max(written, key=len))[-2:])


def _places(written: Sequence[str], folders: Sequence[Path]) -> Iterator[Path]:
    """The ends of the paths, longest first, below each folder; and beside it, if they keep a
    folder's name.
    """
    split = [_below_root(name) for name in dict.fromkeys(written)]
    for length in range(max(map(len, split), default=0), 0, -1):
        for parts in split:
            if len(parts) >= length:
                for folder in folders:
                    for base in (folder, *folder.parents)[:length]:
                        yield paths.local_path(base, "/".join(parts[-length:]))


def _below_root(name: str) -> list[str]:
    return [
        part
        for part in re.split(r"[\\/]", name)
        if part not in ("", ".", "..") and not part.endswith(":")
    ]


def _first_file(candidates: Iterable[Path]) -> Path | None:
    return next((candidate for candidate in candidates if os.path.isfile(candidate)), None)  # noqa: PTH113 (never raises)


def _shortened(stem: str) -> list[str]:
    parts = stem.split(".")
    stems = [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
    return [name for stem in stems for name in (stem, _MARKS_ENDING.sub("", stem))]
