"""Pairing the user's own TextGrid and ELAN files with their recordings, so that an export can be
added to copies.
"""

from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from torchcrowd.data import paths
from torchcrowd.data.annotations import elan, praat
from torchcrowd.data.annotations.marks import OwnFile
from torchcrowd.data.annotations.reading import grid_origin
from torchcrowd.data.audio import probe
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.locating import Recordings, find_recording
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError, listing

OWN_FORMATS = {".textgrid": "textgrid", ".eaf": "elan"}


def find_own_files(
    source: Path, recordings: Iterable[Path], options: AudioOptions
) -> tuple[list[OwnFile], list[Path]]:
    """The files of `source` (a file, a folder or a wildcard) that annotate one of `recordings`, and
    the others.
    """
    if source.is_dir():
        files = paths.visible_files(source)
    else:
        files = [source] if source.exists() else paths.expand_wildcard(source)[0]
    if not (files := paths.with_suffixes(files, tuple(OWN_FORMATS))):
        raise InputError(
            f"--add_to {source}: there is no TextGrid or ELAN file. For other formats, use "
            "--export."
        )
    known = Recordings(recordings)
    paired: dict[tuple[Path, str], OwnFile] = {}
    strays = []
    for path in files:
        suffix = path.suffix.lower()
        pair = _pair_elan if suffix == ".eaf" else _pair_grid
        if (own := pair(path, known, options)) is None:
            strays.append(path)
        elif (rival := paired.setdefault((own.recording, suffix), own)) is not own:
            raise InputError(
                f"--add_to: {rival.path} and {path} both annotate {own.recording}. Pass only one "
                "of them."
            )
    if not paired:
        raise InputError(
            f"--add_to: no recording of --audio belongs to {listing(strays)}. Name each file "
            "after its recording."
        )
    return list(paired.values()), strays


def _recording(
    path: Path,
    link: tuple[str, ...],
    known: Recordings,
    options: AudioOptions,
) -> Path | None:
    """The recording that reading the file would find, or else the one of its name."""
    expected = PureWindowsPath(link[-1]).name if link else f"{path.stem}.wav"
    named = find_recording(path, link, options) or path.parent / expected
    return known.match([named]).get(named)


def _pair_grid(path: Path, known: Recordings, options: AudioOptions) -> OwnFile | None:
    if (recording := _recording(path, (), known, options)) is None:
        return None
    domain = praat.read_domain(path, options)
    origin = 0.0 if is_frame_file(recording) else grid_origin(path, domain, probe(recording), [])
    return OwnFile(path, recording, origin, options.encoding)


def _pair_elan(path: Path, known: Recordings, options: AudioOptions) -> OwnFile | None:
    """Of several linked recordings, the first that was analysed."""
    for link, milliseconds in (elan.read_links(path) or {(): 0.0}).items():
        if recording := _recording(path, link, known, options):
            return OwnFile(path, recording, -milliseconds / 1000)
    return None
