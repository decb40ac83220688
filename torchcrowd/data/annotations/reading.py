"""Time spans from annotation files and tables: as clips, and as the alignments that score search and discovery."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd

from torchcrowd.data import names, paths
from torchcrowd.data.annotations import formats
from torchcrowd.data.audio import Clip
from torchcrowd.data.delimited import first_line, read_text
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.table import Table
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing

Reader = Callable[[Path, AudioOptions], list[formats.Span]]

_COLUMNS = ["item", "start", "end", "label"]
_BY_SUFFIX: dict[str, Reader] = {".textgrid": formats.read_textgrid, ".eaf": formats.read_elan}
_SUFFIXES = [suffix for lower in paths.RECORDING_SUFFIXES for suffix in (lower, lower.upper())]


def find_reader(path: Path, options: AudioOptions) -> Reader | None:
    """Raven and Audacity share .txt with tables and frames, so their first line tells."""
    if path.suffix.lower() not in (".txt", ".tsv", ".csv"):
        return _BY_SUFFIX.get(path.suffix.lower())
    line = first_line(path)
    if formats.BEGIN.casefold() in line.casefold():
        return formats.read_raven
    # Labels that are numbers look like frames of three values, unless their recording lies beside them.
    if formats.LABEL_LINE.fullmatch(line) and (not is_frame_file(path) or _find_recording(path, (), options)):
        return formats.read_audacity
    return None


def read_annotation(path: Path, name: str, options: AudioOptions) -> list[tuple[Clip, str]]:
    """The marked spans as the clips `name#1`, `name#2`, ..., each with its label."""
    spans = _read_spans(path, options)
    recordings = {}
    for written in dict.fromkeys(span.recording for span in spans):
        if (found := _find_recording(path, written, options)) is None:
            expected = PureWindowsPath(written[0]).name if written else f"{path.name.partition('.')[0]}.wav"
            raise InputError(f"{path}: its recording was not found. Put it in the same folder, as {expected}.")
        recordings[written] = found.absolute()
    marked = []
    for number, span in enumerate(spans, 1):
        recording = recordings[span.recording]
        clip = Clip(f"{name}#{number}", recording, span.start, span.end, span.channel, span.low, span.high)
        marked.append((clip, span.label))
    return marked


def read_alignments(path: Path, unit: str, items: pd.Index, options: AudioOptions) -> pd.DataFrame:
    """The columns item, start, end and label, for those of `items` that are aligned, under those ids.

    `unit` is "word" or "phone": the column of a table, or the tier (also in the plural) of TextGrid or ELAN files.
    """
    if path.is_dir():
        files = paths.with_suffixes(paths.visible_files(path), (".textgrid", ".eaf"))
        rows = _aligned_tiers(files, path, unit, options)
    elif not path.exists():
        rows = _aligned_tiers(*paths.expand_wildcard(path), unit, options)
    elif find_reader(path, options):
        rows = _aligned_tiers([path], path.parent, unit, options)
    else:
        rows = _aligned_rows(_open_alignments(path, options), unit)
    codes, ids = pd.factorize(rows["item"])
    positions = paths.match_ids(ids, items, options, path)[codes]
    if not (positions >= 0).any():
        hint = paths.near_matches(ids, items, options)
        raise InputError(f"{path}: no {unit} belongs to a recording. Check the ids.{hint}")
    return rows[positions >= 0].assign(item=items[positions[positions >= 0]]).reset_index(drop=True)


def read_times(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The start and end of each row in seconds: both NaN for a whole file, the end NaN for "to the end"."""
    start, end = table.find(names.START), table.find(names.END)
    if start is None and end is None:
        return np.full(len(table), np.nan), np.full(len(table), np.nan)
    if start is None or end is None:
        raise InputError(
            f"{table}: there is a column {start or end}, but spans need both start and end. Add the other."
        )
    starts, ends = table.numbers([start, end]).T
    starts = np.where(np.isnan(starts) & ~np.isnan(ends), 0.0, starts)
    if len(wrong := np.flatnonzero((starts < 0) | (ends <= starts))):
        raise InputError(
            f"{table.place(wrong[0])}: the span from {starts[wrong[0]]:g} to {ends[wrong[0]]:g} s is impossible. "
            f"Give 0 <= start < end in rows {listing(table.rows[wrong])}."
        )
    return starts, ends


def _read_spans(path: Path, options: AudioOptions) -> list[formats.Span]:
    if (reader := find_reader(path, options)) is None:
        raise InputError(f"{path}: not a Praat, ELAN, Audacity or Raven file. Narrow the wildcard.")
    spans = reader(path, options)
    if wrong := [span for span in spans if not 0 <= span.start < span.end]:
        span = wrong[0]
        raise InputError(f"{path}: the span '{span.label}' runs from {span.start:g} to {span.end:g} s. Correct it.")
    return spans


def _find_recording(path: Path, written: tuple[str, ...], options: AudioOptions) -> Path | None:
    """Where the file says; else by that name, or by the file's own, beside it or in the folder of --audio."""
    folders = [path.parent, *([options.audio] if options.audio and options.audio.is_dir() else [])]

    def candidates() -> Iterator[Path]:
        yield from (paths.local_path(path.parent, name) for name in written if paths.is_local(name))
        for folder in folders:
            yield from (paths.local_path(folder, PureWindowsPath(name).name) for name in written)
            # `song.Table.1.selections.txt` describes `song.wav`. A named recording is never swapped for another.
            stems = [PureWindowsPath(name).stem for name in written] or _shortened(path.stem)
            yield from (paths.local_path(folder, stem + suffix) for stem in stems for suffix in ("", *_SUFFIXES))

    playable = (candidate for candidate in candidates() if written or candidate.suffix in _SUFFIXES)
    return next((candidate for candidate in playable if candidate.is_file()), None)


def _shortened(stem: str) -> list[str]:
    parts = stem.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _aligned_tiers(files: list[Path], folder: Path, unit: str, options: AudioOptions) -> pd.DataFrame:
    rows = [
        (paths.item_of(file, folder), span.start, span.end, paths.compose(span.label))
        for file in files
        for span in _read_spans(file, replace(options, tier=unit, label_column=None))
    ]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _open_alignments(path: Path, options: AudioOptions) -> Table:
    """ZeroSpeech's .wrd and .phn files have our four columns between spaces, and no header."""
    if path.suffix.lower() not in (".wrd", ".phn"):
        return open_table(path, options)
    lines = [line.split(maxsplit=3) for line in read_text(path, options.encoding).splitlines() if line.strip()]
    return Table.from_frame(pd.DataFrame([[*line, "", "", ""][:4] for line in lines], columns=_COLUMNS), path, options)


def _aligned_rows(table: Table, unit: str) -> pd.DataFrame:
    label = table.find([unit, f"{unit}s", "label", "text"])
    if label is None or table.find(names.START) is None:
        raise InputError(f"{table}: it needs the columns item, start, end and {unit}, not {listing(table.columns)}.")
    table = table.keep((table.text(label) != "").to_numpy())
    starts, ends = read_times(table)
    if len(untimed := np.flatnonzero(np.isnan(ends))):
        raise InputError(f"{table.place(untimed[0])}: the {unit} has no end. Give its times, or delete the row.")
    cells = (table.filled(table.item_column()), starts, ends, table.text(label))
    return pd.DataFrame(dict(zip(_COLUMNS, cells, strict=True)))
