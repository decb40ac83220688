"""Finding the recording that a file names, though it may have been written on another computer."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import combinations, product, starmap
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

import pandas as pd

from torchcrowd.data import paths
from torchcrowd.data.audio import Clip
from torchcrowd.data.cache import file_digest
from torchcrowd.errors import InputError, listing, number_of

DIGEST_PREFIX = "sha256-"  # without which a spreadsheet may take one for a number
_SUFFIXES = [suffix for lower in paths.RECORDING_SUFFIXES for suffix in (lower, lower.upper())]
_HOMES = ("users", "home")
# Label Studio keeps an upload as `upload/<project>/<random code>-<name>`.
UPLOAD = re.compile(r"(?<![^/])(upload/(?:[0-9]+/|(?=[0-9a-f]{8}-)))(?:[0-9a-f]{8}-)?([^/]+)$")
_MARKS_ENDING = re.compile(r"(?i)[_ -](annotations?|annot|labels?|marks|selections)$")


def digest_of(path: str | Path) -> str:
    """What a recording is known by, whatever its name and place. Blank if it cannot be read."""
    try:
        status = Path(path).stat()
        return _digest(Path(path), status.st_size, status.st_ctime_ns, status.st_mtime_ns)
    except (OSError, InputError):
        return ""


def span_digest(clip: Clip) -> str:
    """As `digest_of`, with the clip's times and channel."""
    span = [f"{part:.3f}" if part else "" for part in (clip.start, clip.end)]
    channel = "" if clip.channel is None else clip.channel + 1
    return f"{digest_of(clip.path)}/{'/'.join(span)}/{channel}".rstrip("/")


def with_digests(spans: pd.DataFrame) -> pd.DataFrame:
    """With the column `digest`, by which an answer in a row follows its recording."""
    return spans.assign(digest=spans.path.map(cache(digest_of)).astype("str"))


def refuse_changed(source: Path, files: pd.Series, digests: pd.Series) -> None:
    """A table's spans and labels are not for another recording that has taken a file's place."""
    ours = digests.str.startswith(DIGEST_PREFIX)
    now = files[ours].map(cache(digest_of))
    if len(changed := files[ours][(now != "") & (now != digests[ours])].unique()):
        raise InputError(
            f"{source}: "
            f"{number_of(len(changed), 'recordings are not those', 'recording is not the one')} "
            f"that it was made for ({listing(changed, 3)}). Restore them, or correct the paths. "
            "If they were only converted or tagged, delete the column digest."
        )


@cache
def _digest(path: Path, *_version: int) -> str:
    return DIGEST_PREFIX + file_digest(path)[:16]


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
                candidates = [path.resolve()]
            elif path.is_file():
                candidates = [file for file in namesakes if digest_of(file) == digest_of(path)]
            else:
                candidates = [file for file in namesakes if file.parent.name == path.parent.name]
                if not candidates and names[path.stem] == 1:
                    candidates = [file for file in namesakes if file.parent.name not in folders]
            if len(candidates) == 1:
                matches[path] = candidates[0]
        return matches


def find_recording(path: Path, written: Sequence[str], audio: Path | None) -> Path | None:
    """The recording of an annotation file: where it is `written`, or moved, or else of its name.

    It is sought around the file, and then in the folder `audio`. A named recording may have changed
    its format, but is never swapped for another.
    """
    path = path.absolute()
    folders = [path.parent]
    if audio and audio.is_dir():
        folders.append(audio.absolute())
    candidates = _as_written(path, written, folders) if written else _namesakes(path, folders)
    return next(filter(os.path.isfile, candidates), None)


def find_moved(manifest: Path, written: str, audio: Path | None) -> Path | None:
    """The local file for a URL, an upload or another computer's path.

    Any other file that is not where the manifest says is simply missing.
    """
    name = served_path(written)
    if paths.is_local(written):
        if (moved := paths.moved_with_run(manifest.absolute().parent, written)) != written:
            return Path(moved)
        rooted = PureWindowsPath(written).root or UPLOAD.search(name)
        parent = paths.local_path(manifest.parent, written).parent
        # Unlike Path.is_dir, this never raises.
        if not rooted or os.path.isdir(parent):  # noqa: PTH112
            return None
    if (manifest.parent / paths.RECEIPT).exists():  # A run's recordings lie around its folder.
        audio = audio if audio and audio.is_dir() else manifest.absolute().parent.parent
    without_code = UPLOAD.sub(r"\1\2", name)
    return find_recording(manifest, [written.partition("?")[0], name, without_code], audio)


def served_path(address: str) -> str:
    """The file that a URL stands for. Label Studio may name it in the query, and omit the host."""
    if query := re.search(r"\?(?:d|filepath)=([^&]+)", address):
        address = query[1]
    elif paths.is_local(address) and not UPLOAD.search(address):
        return address
    name = unquote(address.partition("?")[0])
    return upload[0] if (upload := UPLOAD.search(name)) else name


def refuse_shared(claims: Iterable[tuple[Path, str, Path]]) -> None:
    """`claims` are (listing file, written path, recording). Two sites must not share a recording.

    Recorders name files by the time, so sites share names. Between files, a recording's path may
    differ with the computer; it may not differ in just one folder's name.
    """
    by_recording: dict[str, dict] = defaultdict(dict)
    for source, written, recording in claims:
        name = PureWindowsPath(paths.compose(served_path(written)).casefold())
        upwards = name.with_suffix("").parts[::-1]
        by_recording[os.path.normpath(recording)].setdefault(upwards, (upwards, source, written))
    for place, named in by_recording.items():
        for (one, source, first), (other, other_source, second) in combinations(named.values(), 2):
            levels = [k for k in range(min(len(one), len(other))) if one[k] != other[k]]
            if not levels:
                continue
            depth = levels[0] + 1
            is_one_folder = len(levels) == 1 and len(one) == len(other) > depth
            if source == other_source or (is_one_folder and one[depth] not in _HOMES):
                ends = ["/".join(PureWindowsPath(name).parts[-depth:]) for name in (first, second)]
                raise InputError(
                    f"{source}: {first} and {second} would both be read from {place}. Keep each "
                    f"recording in its own folder, as {ends[0]} and {ends[1]}, under "
                    f"{source.absolute().parent}."
                )


def expected_place(path: Path, written: Sequence[str]) -> str:
    """Where to put a lost recording. Its own folder keeps it apart from namesakes."""
    if not written:
        return f"{path.name.partition('.')[0]}.wav"
    return "/".join(_below_root(max(written, key=len))[-2:])


def _as_written(path: Path, written: Sequence[str], folders: list[Path]) -> Iterator[Path]:
    """The paths; then their ends, longest first; then those in other formats.

    An end is sought below each folder, and beside it if it keeps a folder's name.
    """
    yield from (paths.local_path(path.parent, name) for name in written if paths.is_local(name))
    split = [_below_root(name) for name in dict.fromkeys(written)]
    places = [
        paths.local_path(base, "/".join(parts[-length:]))
        for length in range(max(map(len, split)), 0, -1)
        for parts, folder in product(split, folders)
        if len(parts) >= length
        for base in (folder, *folder.parents)[:length]
    ]
    yield from places
    yield from starmap(Path.with_suffix, product(places, _SUFFIXES))


def _namesakes(path: Path, folders: list[Path]) -> Iterator[Path]:
    """`song.Table.1.selections.txt` and `song_labels.txt` describe `song.wav`."""
    for folder, dropped in product(folders, range(path.stem.count(".") + 1)):
        stem = path.stem.rsplit(".", dropped)[0]
        for name in stem, _MARKS_ENDING.sub("", stem):
            endings = ["", *_SUFFIXES] if Path(name).suffix in _SUFFIXES else _SUFFIXES
            yield from (paths.local_path(folder, name + ending) for ending in endings)


def _below_root(name: str) -> list[str]:
    parts = re.split(r"[\\/]", name)
    return [part for part in parts if part not in ("", ".", "..") and not part.endswith(":")]
