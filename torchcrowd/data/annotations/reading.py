"""Spans from annotation files, and the alignments that score search and discovery."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data import paths
from torchcrowd.data.annotations import audacity, elan, praat, raven
from torchcrowd.data.annotations.marks import Annotation, Link, Row, UnusableError
from torchcrowd.data.audio import probe
from torchcrowd.data.cells import Table
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.ids import match_ids, near_matches
from torchcrowd.data.locating import expected_place, find_recording, refuse_shared
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.spans import (
    BOX_COLUMNS,
    SPAN_COLUMNS,
    names_times,
    read_times,
    refuse_headerless,
)
from torchcrowd.data.tables import WORKBOOK_SUFFIXES, open_table, read_spaced
from torchcrowd.errors import InputError, listing, number_of

TIMIT_RATE = 16_000
# A grid may miss its recording's length by so many seconds, or by such a share: codecs pad, and
# films outlast sound.
GRID_TOLERANCE, GRID_SHARE = 0.1, 0.01

TIERED_SUFFIXES = (".textgrid", ".eaf")
_COLUMNS = ["item", "start", "end", "label"]
_TEXT_SUFFIXES = (".txt", ".tsv", ".csv")
_TIMIT_SUFFIXES = {"word": ".wrd", "phone": ".phn"}


def find_reader(path: Path, options: AudioOptions) -> Callable[..., Annotation] | None:
    """What reads the file, given these same arguments, if it is an annotation file.

    Raven and Audacity share .txt with tables and frames, so their first lines tell.
    """
    suffix = paths.plain_suffix(path)
    if suffix == ".textgrid":
        return praat.read
    if suffix == ".eaf":
        return elan.read
    if suffix in WORKBOOK_SUFFIXES and raven.is_header(open_table(path, options).columns):
        return raven.read
    if suffix in _TIMIT_SUFFIXES.values():
        is_timit = audacity.TIMIT_LINE.fullmatch(paths.first_lines(path)[0])
        return audacity.read_timit if is_timit else None
    if suffix not in _TEXT_SUFFIXES:
        return None
    lines = paths.first_lines(path)
    if any(raven.is_header(_cells(line)) for line in lines):
        return raven.read
    if not audacity.LABEL_LINE.fullmatch(lines[0]):
        return None
    # Labels that are numbers look like frames of three values, unless their recording is near.
    has_words = re.search(r"[\\f-mo-z]", "".join(lines[1:]), re.IGNORECASE)
    if has_words or not is_frame_file(path) or find_recording(path, (), options.audio):
        return audacity.read
    return None


def is_blank(path: Path) -> bool:
    """For a recording without marks, Audacity exports an empty file, and others only a header."""
    if paths.plain_suffix(path) not in _TEXT_SUFFIXES:
        return False
    headers = [names_times(_cells(line)) for line in paths.first_lines(path) if any(_cells(line))]
    only_header = sum(headers) == 1 and headers[-1] and path.stat().st_size < paths.HEAD_BYTES
    return only_header or not headers


def lacks_times(path: Path) -> bool:
    """Whether a text table's first lines show that, which spares reading a large one."""
    is_text = paths.plain_suffix(path) in _TEXT_SUFFIXES
    return is_text and not any(names_times(_cells(line)) for line in paths.first_lines(path))


def read_annotations(
    files: list[Path], stems: Iterable, options: AudioOptions, *, instants: bool = False
) -> tuple[pd.DataFrame, list[str]]:
    """A span table with `label`, whose items are `stem#1`, `stem#2` and so on; and notes.

    A recording that was checked and found empty has a row without times or label.
    """
    notes: list[str] = []
    rows, faults, claims = [], [], []
    annotations = {}
    for path, stem in zip(files, stems, strict=True):
        try:
            annotation = _read(path, options)
            links = dict.fromkeys(span.get("link", ()) for span in annotation.spans)
            recordings = {link: _recording(path, link, options.audio) for link in links}
            spans = _in_seconds(path, annotation, recordings.get(()), notes)
        except UnusableError as error:
            faults.append(str(error))
            continue
        annotations[path] = annotation
        notes += annotation.notes
        claims += [(path, max(link, key=len), file) for link, file in recordings.items() if link]
        marks = [
            span | {"path": recordings[span.get("link", ())]}
            for span in spans
            if instants or span["start"] != span["end"]
        ]
        if points := len(spans) - len(marks):
            notes.append(
                f"{path}: {number_of(points, 'points have', 'point has')} no length, and so no "
                "clip."
            )
        for link in dict.fromkeys(annotation.checked or [()]):
            if link in links:
                continue
            if recording := find_recording(path, link, options.audio):
                marks.append({"path": recording, "label": ""})
            else:
                notes.append(f"{path} marks nothing in a recording that was not found.")
        rows += [mark | {"item": f"{stem}#{number}"} for number, mark in enumerate(marks, 1)]
    if faults and not (options.skip_bad and rows):
        skip = "\nOr pass --skip_bad true to go on with the other files." if rows else ""
        raise InputError("\n".join(faults[:100]) + skip)
    refuse_shared(claims)
    _refuse_mixed_guesses(annotations)
    notes = brief(notes)
    if faults:
        notes.append("\n  ".join(["Annotation files that are left out:", *faults]))
    table = pd.DataFrame(rows, columns=[*SPAN_COLUMNS, "label"])
    # Raven writes 0 for no limit, and Audacity -1.
    table[BOX_COLUMNS] = table[BOX_COLUMNS].where(table[BOX_COLUMNS] > 0)
    return table, notes


def brief(notes: list[str]) -> list[str]:
    """The first few of many files' notes."""
    notes = list(dict.fromkeys(notes))
    if len(notes) > 10:
        notes[10:] = [f"{len(notes) - 10:,} more such notes are left out."]
    return notes


def read_alignments(path: Path, unit: str, items: pd.Index, options: AudioOptions) -> pd.DataFrame:
    """A span table with `label`, for those of `items` that are aligned.

    `unit` is "word" or "phone": the column of a table, or the tier (also in the plural) of TextGrid
    or ELAN files.
    """
    files, folder = paths.list_files(path)
    if path.is_dir():
        tiered = paths.with_suffixes(files, TIERED_SUFFIXES)
        files = tiered or paths.with_suffixes(files, (_TIMIT_SUFFIXES[unit],))
    if path.is_file() and not find_reader(path, options):
        # ZeroSpeech's .wrd and .phn files have our four columns, and no header.
        is_spaced = path.suffix.lower() in _TIMIT_SUFFIXES.values()
        table = read_spaced(path, _COLUMNS, options) if is_spaced else open_table(path, options)
        rows = _aligned_rows(table, unit)
    else:
        rows = _aligned_tiers(files, folder, replace(options, tier=unit, label_column=None))
    codes, ids = pd.factorize(rows["item"])
    positions = match_ids(ids, items, options, path)[codes]
    matched = positions >= 0
    if not matched.any():
        hint = near_matches(ids, items)
        raise InputError(f"{path}: no {unit} belongs to a recording. Check the ids.{hint}")
    return rows[matched].assign(item=items[positions[matched]]).reset_index(drop=True)


def _cells(line: str) -> list[str]:
    return re.split(r'["\t,;|]', line)


def _read(path: Path, options: AudioOptions) -> Annotation:
    if is_blank(path):
        return Annotation([])
    if read := find_reader(path, options):
        return read(path, options)
    raise InputError(f"{path}: not a Praat, ELAN, Audacity or Raven file. Narrow the wildcard.")


def _recording(path: Path, link: Link, audio: Path | None) -> Path:
    if recording := find_recording(path, link, audio):
        return recording
    raise UnusableError(
        f"{path}: its recording was not found. Put it in the same folder, as "
        f"{expected_place(path, link)}."
    )


def _in_seconds(
    path: Path, annotation: Annotation, recording: Path | None, notes: list[str]
) -> list[Row]:
    """The spans in seconds from the recording's beginning. They are changed in place."""
    info = None
    if recording and (annotation.domain or annotation.in_samples):
        with suppress(InputError):  # the check of the clips names a bad recording
            info = probe(recording)
    origin = 0.0
    if info and annotation.domain:
        origin = grid_origin(path, annotation.domain, info.seconds, notes)
    for span in annotation.spans:
        for edge in "start", "end":
            if annotation.in_samples:
                span[edge] /= info.rate if info else TIMIT_RATE
            elif origin:
                span[edge] = round(span[edge] - origin, 9)
        if not 0 <= span["start"] <= span["end"]:
            raise UnusableError(
                f"{path}: the span '{span['label']}' runs from {span['start']:g} to "
                f"{span['end']:g} s. Correct it."
            )
    return annotation.spans


def grid_origin(path: Path, domain: tuple[float, float], seconds: float, notes: list[str]) -> float:
    """The grid's time at the first sample of a recording of so many `seconds`.

    Praat's "Extract part" keeps the old times, which a WAV file cannot.
    """
    first, last = domain
    tolerance = max(GRID_TOLERANCE, GRID_SHARE * seconds)
    misfit_kept, misfit_shifted = abs(last - seconds), abs(last - first - seconds)
    sizes = (
        f"{path}: the grid runs from {first:g} to {last:g} s, and its recording lasts {seconds:g} s"
    )
    if misfit_shifted < min(misfit_kept, GRID_TOLERANCE):
        notes.append(f"{sizes}, so times are counted from {first:g} s.")
        return first
    if first < -tolerance or last > seconds + tolerance:
        raise UnusableError(
            f"{sizes}, so its times are not this recording's. Put the recording that it was made "
            "for beside it, or cut the grid to the same part with Praat's Extract part."
        )
    if misfit_kept > tolerance:
        notes.append(f"{sizes}. Its times are taken as the recording's.")
    return 0.0


def _refuse_mixed_guesses(annotations: dict[Path, Annotation]) -> None:
    """Where the calls are left blank, the only filled tier or column is something else."""
    guesses = {file.guess: path for path, file in annotations.items() if file.spans}
    for path, file in annotations.items():
        for rival in file.offered:
            if rival in guesses and file.guess not in (None, rival):
                raise InputError(
                    f"{path} has its labels in {file.guess}, but {guesses[rival]} in {rival}. "
                    f"Choose one with {file.flag}."
                )


def _aligned_tiers(files: list[Path], folder: Path, options: AudioOptions) -> pd.DataFrame:
    rows = []
    for file in files:
        is_elan = paths.plain_suffix(file) == ".eaf"
        annotation = elan.read(file, options, linked=False) if is_elan else _read(file, options)
        has_own_clock = annotation.in_samples or (annotation.domain and annotation.domain[0])
        recording = find_recording(file, (), options.audio) if has_own_clock else None
        item = paths.item_of(file, folder)
        for span in _in_seconds(file, annotation, recording, []):
            rows.append(span | {"item": item, "label": paths.compose(span["label"])})
    return pd.DataFrame(rows, columns=_COLUMNS).query("start < end")


def _aligned_rows(table: Table, unit: str) -> pd.DataFrame:
    if label := table.find([unit, f"{unit}s", "label", "text"]):
        table = table.keep(table.text(label) != "")
        starts, ends, roles = read_times(table)
    if not (label and roles):
        refuse_headerless(table)
        raise InputError(
            f"{table}: it needs the columns item, start, end and {unit}, not "
            f"{listing(table.columns)}."
        )
    table.refuse(np.isnan(ends), f"the {unit} has no end. Give its times, or delete the row.")
    items = table.filled(table.item_column())
    return pd.DataFrame({"item": items, "start": starts, "end": ends, "label": table.text(label)})
