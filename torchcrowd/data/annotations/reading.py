"""Time spans from annotation files and tables: as clips, and as the alignments that score search
and discovery.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data import paths
from torchcrowd.data.annotations import audacity, elan, praat, raven
from torchcrowd.data.annotations.marks import Annotation, Span, UnusableError
from torchcrowd.data.audio import AudioInfo, Clip, probe
from torchcrowd.data.cells import Table
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.ids import match_ids, near_matches
from torchcrowd.data.locating import expected_place, find_recording, refuse_shared
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import plain_suffix, read_bytes, read_text
from torchcrowd.data.span_columns import names_times, read_times, refuse_headerless
from torchcrowd.data.tables import WORKBOOK_SUFFIXES, open_table
from torchcrowd.errors import InputError, listing

Reader = Callable[[Path, AudioOptions], Annotation]

TIMIT_RATE = 16_000
# A grid may miss its recording's length by so many seconds, or by such a share: codecs pad, and
# films outlast sound.
GRID_TOLERANCE, GRID_SHARE = 0.1, 0.01

_HEAD_BYTES = 1 << 14
_COLUMNS = ["item", "start", "end", "label"]
_BY_SUFFIX: dict[str, Reader] = {".textgrid": praat.read, ".eaf": elan.read}
_TEXT_SUFFIXES = (".txt", ".tsv", ".csv")
_TIMIT_SUFFIXES = {"word": ".wrd", "phone": ".phn"}


def find_reader(path: Path, options: AudioOptions) -> Reader | None:
    """Raven and Audacity share .txt with tables and frames, so their first lines tell."""
    suffix = plain_suffix(path)
    if suffix in WORKBOOK_SUFFIXES:
        return raven.read if raven.is_header(open_table(path, options).columns) else None
    if suffix not in (*_TEXT_SUFFIXES, *_TIMIT_SUFFIXES.values()):
        return _BY_SUFFIX.get(suffix)
    first, *others = _first_lines(path) or [""]
    if suffix not in _TEXT_SUFFIXES:
        return audacity.read_timit if audacity.TIMIT_LINE.fullmatch(first) else None
    if any(raven.is_header(_cells(line)) for line in (first, *others)):
        return raven.read
    if not audacity.LABEL_LINE.fullmatch(first):
        return None
    # Labels that are numbers look like frames of three values, unless their recording lies beside
    # them.
    only_numbers = is_frame_file(path) and not any(
        re.search(r"[\\f-mo-z]", line, re.IGNORECASE) for line in others
    )
    return audacity.read if not only_numbers or find_recording(path, (), options) else None


def is_blank(path: Path) -> bool:
    """For a recording without marks, Audacity exports an empty file, and others only a header."""
    if plain_suffix(path) not in _TEXT_SUFFIXES:
        return False
    headers = [names_times(_cells(line)) for line in _first_lines(path) if any(_cells(line))]
    only_header = sum(headers) == 1 and headers[-1] and path.stat().st_size < _HEAD_BYTES
    return only_header or not headers


def read_annotations(
    files: Sequence[Path], stems: Sequence[str], options: AudioOptions
) -> tuple[list[tuple[Clip, str]], list[str]]:
    """The marked spans as the clips `stem#1`, `stem#2`, ..., with their labels; and notes.

    A recording that was checked and found empty is a clip without times, and its label is blank.
    """
    notes: list[str] = []
    marked, faults, found = [], [], []
    annotations = {}
    for path, stem in zip(files, stems, strict=True):
        try:
            annotation = _read(path, options)
            recordings = _recordings(path, annotation, options)
            spans = _in_recording(path, annotation, next(iter(recordings.values()), None), notes)
        except UnusableError as error:
            faults.append(str(error))
            continue
        annotations[path] = annotation
        notes += annotation.notes
        found += [
            (path, max(written, key=len), place) for written, place in recordings.items() if written
        ]
        regions = [span for span in spans if span.start != span.end]
        if points := len(spans) - len(regions):
            notes.append(f"{path}: {points:,} points have no length, so give no clip.")
        for number, span in enumerate(regions, 1):
            where = (
                recordings[span.recording],
                span.start,
                span.end,
                span.channel,
                span.low,
                span.high,
            )
            marked.append((Clip(f"{stem}#{number}", *where), span.label))
        unmarked = dict.fromkeys(w for w in annotation.checked or [()] if w not in recordings)
        for number, written in enumerate(unmarked, len(regions) + 1):
            if recording := find_recording(path, written, options):
                marked.append((Clip(f"{stem}#{number}", recording.absolute()), ""))
            else:
                notes.append(f"{path} marks nothing in a recording that was not found.")
    if faults and not (options.skip_bad and marked):
        skip = "\nOr pass --skip_bad true to go on with the other files." if marked else ""
        raise InputError("\n".join(faults[:100]) + skip)
    refuse_shared(found)
    _refuse_mixed_guesses(annotations)
    notes = brief(notes)
    if faults:
        notes.append("\n  ".join([f"{len(faults):,} annotation files are left out:", *faults]))
    return marked, notes


def brief(notes: list[str]) -> list[str]:
    """The first few of many files' notes."""
    notes = list(dict.fromkeys(notes))
    if len(notes) <= 10:
        return notes
    return [*notes[:10], f"{len(notes) - 10:,} more such notes are left out."]


def read_alignments(path: Path, unit: str, items: pd.Index, options: AudioOptions) -> pd.DataFrame:
    """The columns item, start, end and label, for those of `items` that are aligned, under those
    ids.

    `unit` is "word" or "phone": the column of a table, or the tier (also in the plural) of TextGrid
    or ELAN files.
    """
    if path.is_dir():
        files = paths.visible_files(path)
        files = paths.with_suffixes(files, tuple(_BY_SUFFIX)) or paths.with_suffixes(
            files, (_TIMIT_SUFFIXES[unit],)
        )
        rows = _aligned_tiers(files, path, unit, options)
    elif not path.exists():
        rows = _aligned_tiers(*paths.expand_wildcard(path), unit, options)
    elif find_reader(path, options):
        rows = _aligned_tiers([path], path.parent, unit, options)
    else:
        rows = _aligned_rows(_open_alignments(path, options), unit)
    codes, ids = pd.factorize(rows["item"])
    positions = match_ids(ids, items, options, path)[codes]
    if not (positions >= 0).any():
        hint = near_matches(ids, items, options)
        raise InputError(f"{path}: no {unit} belongs to a recording. Check the ids.{hint}")
    return rows[positions >= 0].assign(item=items[positions[positions >= 0]]).reset_index(drop=True)


def _first_lines(path: Path) -> list[str]:
    """The ASCII characters of a few lines that are not blank: enough to tell a format, whatever the
    encoding.
    """
    head = read_bytes(path, _HEAD_BYTES).replace(b"\0", b"").lstrip(b"\xff\xfe\xef\xbb\xbf")
    lines = head.lstrip().splitlines()[:20]
    return [line.strip().decode("ascii", "replace") for line in lines if line.strip()]


def _cells(line: str) -> list[str]:
    return re.split(r'["\t,;|]', line)


def _read(path: Path, options: AudioOptions, *, linked: bool = True) -> Annotation:
    if is_blank(path):
        return Annotation([])
    if (reader := find_reader(path, options)) is None:
        raise InputError(f"{path}: not a Praat, ELAN, Audacity or Raven file. Narrow the wildcard.")
    return elan.read(path, options, linked=linked) if reader is elan.read else reader(path, options)


def _recordings(
    path: Path, annotation: Annotation, options: AudioOptions
) -> dict[tuple[str, ...], Path]:
    recordings = {}
    for written in dict.fromkeys(span.recording for span in annotation.spans):
        if (found := find_recording(path, written, options)) is None:
            place = expected_place(path, written)
            raise UnusableError(
                f"{path}: its recording was not found. Put it in the same folder, as {place}."
            )
        recordings[written] = found.absolute()
    return recordings


def _in_recording(
    path: Path, annotation: Annotation, recording: Path | None, notes: list[str]
) -> list[Span]:
    """The spans in seconds from the recording's beginning."""
    info = None
    if recording and (annotation.domain or annotation.in_samples):
        with suppress(InputError):  # the check of the clips names a bad recording
            info = probe(recording)
    spans = annotation.spans
    if annotation.in_samples:
        rate = info.rate if info else TIMIT_RATE
        spans = [replace(span, start=span.start / rate, end=span.end / rate) for span in spans]
    elif (
        info and annotation.domain and (origin := grid_origin(path, annotation.domain, info, notes))
    ):
        spans = [
            replace(span, start=round(span.start - origin, 9), end=round(span.end - origin, 9))
            for span in spans
        ]
    if wrong := [span for span in spans if not 0 <= span.start <= span.end]:
        span = wrong[0]
        raise UnusableError(
            f"{path}: the span '{span.label}' runs from {span.start:g} to {span.end:g} s. Correct "
            "it."
        )
    return spans


def grid_origin(
    path: Path, domain: tuple[float, float], info: AudioInfo, notes: list[str]
) -> float:
    """The grid's time at the first sample.

    Praat's "Extract part" keeps the old times, which a WAV file cannot.
    """
    first, last = domain
    tolerance = max(GRID_TOLERANCE, GRID_SHARE * info.seconds)
    misfit_kept, misfit_shifted = abs(last - info.seconds), abs(last - first - info.seconds)
    sizes = (
        f"{path}: the grid runs from {first:g} to {last:g} s, and its recording lasts "
        f"{info.seconds:g} s"
    )
    if misfit_shifted < min(misfit_kept, GRID_TOLERANCE):
        notes.append(f"{sizes}, so times are counted from {first:g} s.")
        return first
    if first < -tolerance or last > info.seconds + tolerance:
        raise UnusableError(
            f"{sizes}, so its times are not this recording's. Put the recording that it was made "
            "for beside it, or cut the grid to the same part with Praat's Extract part."
        )
    if misfit_kept > tolerance:
        notes.append(f"{sizes}. Its times are taken as the recording's.")
    return 0.0


def _refuse_mixed_guesses(annotations: dict[Path, Annotation]) -> None:
    """Where the calls are left blank, the only filled tier or column is something else."""
    guesses = {
        found.guess: path for path, found in annotations.items() if found.guess and found.spans
    }
    for path, found in annotations.items():
        if found.guess and (
            rivals := [name for name in found.offered if name in guesses and name != found.guess]
        ):
            raise InputError(
                f"{path} has its labels in {found.guess}, but {guesses[rivals[0]]} in {rivals[0]}. "
                f"Choose one with {found.flag}."
            )


def _aligned_tiers(
    files: list[Path], folder: Path, unit: str, options: AudioOptions
) -> pd.DataFrame:
    rows = []
    for file in files:
        annotation = _read(file, replace(options, tier=unit, label_column=None), linked=False)
        own_clock = annotation.in_samples or (annotation.domain and annotation.domain[0])
        recording = find_recording(file, (), options) if own_clock else None
        item = paths.item_of(file, folder)
        spans = _in_recording(file, annotation, recording, [])
        rows += [(item, span.start, span.end, paths.compose(span.label)) for span in spans]
    return pd.DataFrame(rows, columns=_COLUMNS).query("start < end")


def _open_alignments(path: Path, options: AudioOptions) -> Table:
    """ZeroSpeech's .wrd and .phn files have our four columns between spaces, and no header."""
    if path.suffix.lower() not in _TIMIT_SUFFIXES.values():
        return open_table(path, options)
    lines = [
        line.split(maxsplit=3)
        for line in read_text(path, options.encoding).splitlines()
        if line.strip()
    ]
    return Table.from_frame(
        pd.DataFrame([[*line, "", "", ""][:4] for line in lines], columns=_COLUMNS), path, options
    )


def _aligned_rows(table: Table, unit: str) -> pd.DataFrame:
    if label := table.find([unit, f"{unit}s", "label", "text"]):
        table = table.keep((table.text(label) != "").to_numpy())
    if label is None or not (times := read_times(table)).roles:
        refuse_headerless(table)
        raise InputError(
            f"{table}: it needs the columns item, start, end and {unit}, not "
            f"{listing(table.columns)}."
        )
    if len(untimed := np.flatnonzero(np.isnan(times.ends))):
        raise InputError(
            f"{table.place(untimed[0])}: the {unit} has no end. Give its times, or delete the row."
        )
    cells = (table.filled(table.item_column()), times.starts, times.ends, table.text(label))
    return pd.DataFrame(dict(zip(_COLUMNS, cells, strict=True)))
