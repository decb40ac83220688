"""Raven's selection tables, which BirdNET and other detectors write too."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from torchcrowd.data import names
from torchcrowd.data.annotations.marks import NO_CALL, Annotation, Export, Span, UnusableError
from torchcrowd.data.audio import probe
from torchcrowd.data.cells import Table, escape
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.span_columns import refuse_thousands
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing

BEGIN, END, OFFSET = "Begin Time (s)", "End Time (s)", "File Offset (s)"
_LOW, _HIGH = "Low Freq (Hz)", "High Freq (Hz)"
_FILES = ("Begin Path", "Begin File")
_READ = ("Selection", "View", "Channel", BEGIN, END, OFFSET, _LOW, _HIGH, *_FILES)
_LABELS = ("Annotation", "label", "Common Name")
# Raven's measurements end in a unit. The others are of the file and the clock, relative, or a
# detector's score.
_MEASUREMENT = re.compile(
    r".*\((s|ms|k?hz|hz/ms|db.*|u|bits|frames|samples|%|.*pa.?)\)"
    r"|(begin|end)(path|file|date|clocktime|datetime|hour)|.*rel(ative)?|pfcnuminfpts|score|confidence|occupancy"
)


def is_header(cells: Sequence[str]) -> bool:
    """With a column called path, it is a manifest's."""
    keys = set(map(_key, cells))
    return _key(BEGIN) in keys and "path" not in keys


def read(path: Path, options: AudioOptions) -> Annotation:
    """One span per selection and channel, timed within its own file."""
    table = open_table(path, options)
    spelling = {_key(name): name for name in _READ}
    headings = [spelling.get(_key(column), column) for column in table.columns]
    table = _one_row_per_selection(replace(table, cells=table.cells.rename_columns(headings)))
    columns = (BEGIN, END, OFFSET, _LOW, _HIGH, "Channel")
    begin, end, offset, low, high, channel = (
        table.numbers_or_nan(table.find([name])) for name in columns
    )
    if len(untimed := np.flatnonzero(np.isnan(begin + end) | (channel < 1))):
        raise UnusableError(
            f"{table.place(untimed[0])}: give {BEGIN}, {END}, and a Channel of 1 or more."
        )
    if not table.text(BEGIN).str.contains(".", regex=False).any():
        refuse_thousands(table, {_LOW, _HIGH} & set(headings))
    if len(inverted := np.flatnonzero((high > 0) & (high < low))):
        raise UnusableError(
            f"{table.place(inverted[0])}: {_HIGH} is below {_LOW}. Correct it, or see --decimal."
        )
    files = [table.text(column).tolist() for name in _FILES if (column := table.find([name]))]
    recordings = [tuple(name for name in row if name) for row in zip(*files, strict=True)] or [
        ()
    ] * len(table)
    unplaced = len(set(recordings)) > 1 and np.isnan(offset).any()
    unnamed = not files and (np.abs(begin - offset) > 0.01).any()
    if unplaced or unnamed:
        lacking = OFFSET if unplaced else _FILES[0]
        raise UnusableError(
            f"{path}: times run on through several files. Add Raven's measurement {lacking} and "
            "save again."
        )
    start = np.where(np.isnan(offset), begin, offset)
    read_columns = {table.find([name]) for name in _READ}
    others = [column for column in table.columns if column and column not in read_columns]
    offered = [column for column in others if _may_be_labels(table, column)]
    label = _label_column(table, offered, options)
    species = table.find(["Species Code", "Common Name"])
    no_call = table.text(species) == NO_CALL if species else np.zeros(len(table), bool)
    spans = [
        Span(
            float(start[row]),
            float(end[row] + (start[row] - begin[row])),
            text,
            recordings[row],
            None if np.isnan(channel[row]) else int(channel[row]) - 1,
            float(low[row]) if low[row] > 0 else None,
            float(high[row]) if high[row] > 0 else None,
        )
        for row, text in enumerate(table.text(label) if label else [""] * len(table))
        if not no_call[row]
    ]
    note = (
        f"Labels come from the column {label}."
        if label
        else "No column holds labels; see --label_column."
    )
    if unused := [column for column in others if column != label]:
        note += f" Unused columns: {listing(unused, 30)}."
    guess = None if options.label_column else label
    return Annotation(spans, [note], offered, guess, "--label_column", checked=recordings)


def write(export: Export) -> list[Path]:
    """A span without a frequency box covers the recording's whole band.

    Ready-made frames have none.
    """
    recording = export.recording
    top = 0 if is_frame_file(recording) else probe(recording).rate / 2
    scored = any(span.score is not None for span in export.spans)
    headings = ["Selection", "View", "Channel", BEGIN, END, _LOW, _HIGH, *_FILES, OFFSET]
    rows: list[list[object]] = [[*headings, *(["Score"] if scored else []), "Annotation"]]
    for number, span in enumerate(sorted(export.spans), 1):
        start, end = f"{span.start:.6f}", f"{span.end:.6f}"
        box = [(span.channel or 0) + 1, start, end, span.low or 0, span.high or top]
        score = ["" if span.score is None else f"{span.score:.6g}"] if scored else []
        rows.append(
            [number, "Spectrogram 1", *box, recording, recording.name, start, *score, span.label]
        )
    export.path.write_text(
        "".join("\t".join(map(_cell, row)) + "\n" for row in rows), "utf-8", newline=""
    )
    return [export.path]


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _cell(value: object) -> str:
    """Raven shows a cell as it stands. Only what would run in a spreadsheet is escaped, and only
    what would break the row is quoted. A signed word, such as -ing, runs nothing.
    """
    text = str(value)
    if re.match(r"['\s=+@-]", text) and not re.fullmatch(r"[+@-][^\W\d]*", text):
        text = escape(pa.array([text]))[0].as_py()
    return '"' + text.replace('"', '""') + '"' if re.search(r'^"|[\t\r\n]', text) else text


def _one_row_per_selection(table: Table) -> Table:
    """Raven repeats a selection for each open view; the spectrogram's row has the frequencies."""
    if (view := table.find(["View"])) is None or table.find(["Selection"]) is None:
        return table
    same = [
        column
        for name in ("Selection", "Channel", BEGIN, *_FILES)
        if (column := table.find([name]))
    ]
    rows = pd.DataFrame({column: table.text(column) for column in same})
    spectrogram = table.text(view).str.lower().str.startswith("spectrogram").to_numpy()
    preferred = rows.iloc[np.argsort(~spectrogram, kind="stable")]
    return table.keep(~preferred.duplicated().sort_index().to_numpy())


def _may_be_labels(table: Table, column: str) -> bool:
    if names.name_key(column) in (*names.REMARKS, *names.ANNOTATOR):
        return False
    if _MEASUREMENT.fullmatch(re.sub(r"[\s_]", "", column.casefold())):
        return False
    cells = table.text(column)
    numbers = cells.str.fullmatch(r"(-?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?)?").all()
    return not (numbers and cells.str.contains("[.,][0-9]*[1-9]").any())


def _label_column(table: Table, offered: list[str], options: AudioOptions) -> str | None:
    if options.label_column is not None:
        return table.require(options.label_column, "--label_column")
    filled = [column for column in offered if (table.text(column) != "").any()]
    if usual := table.find(
        _LABELS, besides=[column for column in table.columns if column not in filled]
    ):
        return usual
    if len(filled) > 1:
        raise InputError(
            f"{table}: any of {listing(filled)} could hold the labels. Choose with --label_column."
        )
    return filled[0] if filled else None
