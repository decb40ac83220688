"""Pairing the user's TextGrid and ELAN files with their recordings, to add an export to copies."""

from collections.abc import Iterable
from pathlib import Path

from torchcrowd.data import paths
from torchcrowd.data.annotations import elan, praat
from torchcrowd.data.annotations.marks import OwnFile
from torchcrowd.data.annotations.reading import TIERED_SUFFIXES, grid_origin
from torchcrowd.data.audio import probe
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.locating import Recordings, find_recording
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError, listing


def find_own_files(
    source: Path, recordings: Iterable[Path], options: AudioOptions
) -> tuple[list[OwnFile], list[Path]]:
    """The files of `source` that annotate one of `recordings`, and the others.

    `source` is a file, a folder or a wildcard.
    """
    files = paths.with_suffixes(paths.list_files(source)[0], TIERED_SUFFIXES)
    if not files:
        raise InputError(
            f"--add_to {source}: there is no TextGrid or ELAN file. For other formats, use "
            "--export."
        )
    known = Recordings(recordings)
    paired: dict[tuple[Path, str], OwnFile] = {}
    others = []
    for path in files:
        file = _pair(path, known, options)
        if file is None:
            others.append(path)
            continue
        rival = paired.setdefault((file.recording, path.suffix.lower()), file)
        if rival is not file:
            raise InputError(
                f"--add_to: {rival.path} and {path} both annotate {file.recording}. Pass only "
                "one of them."
            )
    if not paired:
        raise InputError(
            f"--add_to: no recording of --audio belongs to {listing(others)}. Name each file "
            "after its recording."
        )
    return list(paired.values()), others


def _pair(path: Path, known: Recordings, options: AudioOptions) -> OwnFile | None:
    """With the recording that reading the file would find, or else the one of its name.

    Of several linked recordings, it is the first that was analysed.
    """
    is_elan = path.suffix.lower() == ".eaf"
    links, elan_tiers = elan.load(path) if is_elan else ({(): 0.0}, {})
    starts = [(start / 1000, label) for tier in elan_tiers.values() for start, _, label in tier]
    for link, milliseconds in links.items():
        name = elan.file_name(link) if link else f"{path.stem}.wav"
        listed = find_recording(path, link, options.audio) or path.parent / name
        if recording := known.match([listed]).get(listed):
            origin = -milliseconds / 1000
            if not is_elan:
                domain, tiers = praat.load(path, options.encoding)
                starts = [(span["start"], span["label"]) for tier in tiers for span in tier.spans]
                if not is_frame_file(recording):
                    origin = grid_origin(path, domain, probe(recording).seconds, [])
            return OwnFile(path, recording, origin, options.encoding, starts)
    return None
