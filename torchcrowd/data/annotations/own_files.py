"""Pairing the user's own TextGrid and ELAN files with their recordings, so that an export can be added to copies."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from torchcrowd.data import paths
from torchcrowd.data.annotations import elan, praat
from torchcrowd.data.annotations.marks import OwnFile
from torchcrowd.data.annotations.reading import grid_origin
from torchcrowd.data.audio import probe
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.locating import find_recording
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError, listing

OWN_FORMATS = {".textgrid": "textgrid", ".eaf": "elan"}


def find_own_files(source: Path, recordings: Iterable[Path], options: AudioOptions) -> tuple[list[OwnFile], list[Path]]:
    """The files of `source` (a file, a folder or a wildcard) that annotate one of `recordings`, and the others."""
    if source.is_dir():
        files = paths.visible_files(source)
    else:
        files = [source] if source.exists() else paths.expand_wildcard(source)[0]
    if not (files := paths.with_suffixes(files, tuple(OWN_FORMATS))):
        raise InputError(f"--add_to {source}: there is no TextGrid or ELAN file. For other formats, use --export.")
    known = _Recordings(recordings, options)
    paired: dict[tuple[Path, str], OwnFile] = {}
    strays = []
    for path in files:
        suffix = path.suffix.lower()
        if (own := _pair_elan(path, known) if suffix == ".eaf" else _pair_grid(path, known)) is None:
            strays.append(path)
        elif (rival := paired.setdefault((own.recording, suffix), own)) is not own:
            raise InputError(f"--add_to: {rival.path} and {path} both annotate {own.recording}. Pass only one of them.")
    if not paired:
        raise InputError(
            f"--add_to: no recording of --audio belongs to {listing(strays)}. Name each file after its recording."
        )
    return list(paired.values()), strays


class _Recordings:
    def __init__(self, recordings: Iterable[Path], options: AudioOptions) -> None:
        self.options = options
        self.by_stem: dict[str, set[Path]] = defaultdict(set)
        for recording in set(recordings):
            self.by_stem[paths.compose(recording.stem)].add(recording.resolve())
        self.files = set().union(*self.by_stem.values())

    def of(self, path: Path, link: tuple[str, ...]) -> Path | None:
        """The recording that reading the file would find, or else the only one of its name."""
        found = find_recording(path, link, self.options)
        if found and found.resolve() in self.files:
            return found.resolve()
        stem = found.stem if found else PureWindowsPath(link[-1]).stem if link else path.stem
        named = self.by_stem.get(paths.compose(stem), set())
        # A file of that name beside the annotation may be another speaker's, so only a copy of it will do.
        named = {file for file in named if found is None or file.stat().st_size == found.stat().st_size}
        return named.pop() if len(named) == 1 else None


def _pair_grid(path: Path, known: _Recordings) -> OwnFile | None:
    if (recording := known.of(path, ())) is None:
        return None
    domain = praat.read_domain(path, known.options)
    origin = 0.0 if is_frame_file(recording) else grid_origin(path, domain, probe(recording), [])
    return OwnFile(path, recording, origin, known.options.encoding)


def _pair_elan(path: Path, known: _Recordings) -> OwnFile | None:
    """Of several linked recordings, the first that was analysed."""
    for link, milliseconds in (elan.read_links(path) or {(): 0.0}).items():
        if recording := known.of(path, link):
            return OwnFile(path, recording, -milliseconds / 1000)
    return None
