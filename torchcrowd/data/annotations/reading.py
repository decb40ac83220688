"""Annotation files as clips: which format a file has, and which recording it describes."""

from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath

from torchcrowd.data import paths as media
from torchcrowd.data.annotations.formats import (
    BEGIN,
    LABEL_LINE,
    Span,
    read_audacity,
    read_elan,
    read_raven,
    read_textgrid,
)
from torchcrowd.data.audio import Clip
from torchcrowd.data.delimited import first_line
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError

Reader = Callable[[Path, AudioOptions], list[Span]]

_BY_SUFFIX: dict[str, Reader] = {".textgrid": read_textgrid, ".eaf": read_elan}
_SUFFIXES = [suffix for lower in media.RECORDING_SUFFIXES for suffix in (lower, lower.upper())]


def find_reader(path: Path, options: AudioOptions) -> Reader | None:
    """Raven and Audacity share .txt with tables and frames, so their first line tells."""
    if path.suffix.lower() not in (".txt", ".tsv", ".csv"):
        return _BY_SUFFIX.get(path.suffix.lower())
    line = first_line(path)
    if BEGIN.casefold() in line.casefold():
        return read_raven
    # Labels that are numbers look like frames of three values, unless their recording lies beside them.
    if LABEL_LINE.fullmatch(line) and (not is_frame_file(path) or _find_recording(path, (), options)):
        return read_audacity
    return None


def read_spans(path: Path, options: AudioOptions) -> list[Span]:
    if (reader := find_reader(path, options)) is None:
        raise InputError(f"{path}: not a Praat, ELAN, Audacity or Raven file. Narrow the wildcard.")
    spans = reader(path, options)
    if wrong := [span for span in spans if not 0 <= span.start < span.end]:
        span = wrong[0]
        raise InputError(f"{path}: the span '{span.label}' runs from {span.start:g} to {span.end:g} s. Correct it.")
    return spans


def read_annotation(path: Path, name: str, options: AudioOptions) -> list[tuple[Clip, str]]:
    """The marked spans as the clips `name#1`, `name#2`, ..., each with its label."""
    spans = read_spans(path, options)
    recordings = {}
    for written in dict.fromkeys(span.recording for span in spans):
        if (found := _find_recording(path, written, options)) is None:
            expected = PureWindowsPath(written[0]).name if written else f"{path.name.partition('.')[0]}.wav"
            raise InputError(f"{path}: its recording was not found. Put it in the same folder, as {expected}.")
        recordings[written] = found.absolute()
    return [
        (
            Clip(f"{name}#{k}", recordings[span.recording], span.start, span.end, span.channel, span.low, span.high),
            span.label,
        )
        for k, span in enumerate(spans, 1)
    ]


def _find_recording(path: Path, written: tuple[str, ...], options: AudioOptions) -> Path | None:
    """Where the file says; else by that name, or by the file's own, beside it or in the folder of --audio."""
    folders = [path.parent, *([options.audio] if options.audio and options.audio.is_dir() else [])]

    def candidates() -> Iterator[Path]:
        yield from (media.local_path(path.parent, name) for name in written if media.is_local(name))
        for folder in folders:
            yield from (media.local_path(folder, PureWindowsPath(name).name) for name in written)
            # `song.Table.1.selections.txt` describes `song.wav`. A named recording is never swapped for another.
            stems = [PureWindowsPath(name).stem for name in written] or _shortened(path.stem)
            yield from (media.local_path(folder, stem + suffix) for stem in stems for suffix in ("", *_SUFFIXES))

    playable = (candidate for candidate in candidates() if written or candidate.suffix in _SUFFIXES)
    return next((candidate for candidate in playable if candidate.is_file()), None)


def _shortened(stem: str) -> list[str]:
    parts = stem.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
