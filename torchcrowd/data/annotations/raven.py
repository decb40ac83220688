"""Raven's selection tables, which BirdNET and other detectors write too."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from torchcrowd.data import names
from torchcrowd.data.annotations.marks import NO_CALL, Annotation, Export, UnusableError
from torchcrowd.data.audio import probe
from torchcrowd.data.cells import Table, escape
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.options import TableOptions
from torchcrowd.data.spans import refuse_thousands
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing

BEGIN, END, OFFSET = "Begin Time (s)", "End Time (s)", "File Offset (s)"
_LOW, _HIGH = "Low Freq (Hz)", "High Freq (Hz)"
_FILES = ("Begin Path", "Begin File")
_NUMBERS = (BEGIN, END, OFFSET, _LOW, _HIGH, "Channel")
_READ = ("Selection", "View", *_NUMBERS, *_FILES)
_LABELS = ("Annotation", "label", "Common Name")
# Raven's measurements end in a unit. The others are of the file and the clock, relative, or a
# detector's score.
_MEASUREMENT = re.compile(
    r".*\((s|ms|k?hz|hz/ms|db.*|u|bits|frames|samples|%|.*pa.?)\)"
    r"|(begin|end)(path|file|date|clocktime|datetime|hour)"
    r"|.*rel(ative)?|pfcnuminfpts|score|confidence|occupancy"
)


def is_header(cells: Sequence[str]) -> bool:
    """With a column called path, it is a manifest's."""
    keys = set(map(_key, cells))
    return _key(BEGIN) in keys and "path" not in keys


def read(path: Path, options: TableOptions) -> Annotation:
    """One span per selection and channel, timed within its own file."""
    table = open_table(path, options)
    spelling = {_key(name): name for name in _READ}
    table = table.renamed({column: spelling.get(_key(column), column) for column in table.columns})
    table = _one_row_per_selection(table)
    begin, end, offset, low, high, channel = (
        table.numbers_or_nan(table.find([name])) for name in _NUMBERS
    )
    if len(untimed := np.flatnonzero(np.isnan(begin + end) | (channel < 1))):
        raise UnusableError(
            f"{table.place(untimed[0])}: give {BEGIN}, {END}, and a Channel of 1 or more."
        )
    if not table.text(BEGIN).str.contains(".", regex=False).any():
        refuse_thousands(table, names.among(table.columns, [_LOW, _HIGH]))
    if len(inverted := np.flatnonzero((high > 0) & (high < low))):
        raise UnusableError(
            f"{table.place(inverted[0])}: {_HIGH} is below {_LOW}. Correct it, or see --decimal."
        )
    files = [table.text(name).tolist() for name in _FILES if name in table]
    links = [tuple(filter(None, row)) for row in zip(*files, strict=True)] or [()] * len(table)
    unplaced = len(set(links)) > 1 and np.isnan(offset).any()
    unnamed = not files and (np.abs(begin - offset) > 0.01).any()
    if unplaced or unnamed:
        lacking = OFFSET if unplaced else _FILES[0]
        raise UnusableError(
            f"{path}: times run on through several files. Add Raven's measurement {lacking} and "
            "save again."
        )

    others = names.without(table.columns, ["", *_READ])
    offered = names.without(others, names.REMARKS + names.ANNOTATOR)
    offered = [column for column in offered if _may_be_labels(table, column)]
    label = _label_column(table, offered)
    note = "No column holds labels; see --label_column."
    if label:
        note = f"Labels come from the column {label}."
    if unused := [column for column in others if column != label]:
        note += f" Unused columns: {listing(unused, 30)}."

    start = np.where(np.isnan(offset), begin, offset)
    spans = pd.DataFrame(
        {
            "start": start,
            "end": end + (start - begin),
            "label": table.text(label) if label else "",
            "link": links,
            "channel": np.floor(channel) - 1,
            "low_hz": low,
            "high_hz": high,
        }
    )
    if species := table.find(["Species Code", "Common Name"]):
        spans = spans[table.text(species) != NO_CALL]
    guess = None if options.label_column else label
    return Annotation(spans.to_dict("records"), [note], links, offered, guess, "--label_column")


def write(export: Export) -> list[Path]:
    """A span without a box covers the recording's whole band. Ready-made frames have none."""
    recording = export.recording
    top = 0 if is_frame_file(recording) else probe(recording).rate / 2
    rows = [
        {
            "Selection": number,
            "View": "Spectrogram 1",
            "Channel": span["channel"] or 1,
            BEGIN: f"{span['start']:.6f}",
            END: f"{span['end']:.6f}",
            _LOW: span["low_hz"] or 0,
            _HIGH: span["high_hz"] or top,
            "Begin Path": recording,
            "Begin File": recording.name,
            OFFSET: f"{span['start']:.6f}",
            "Score": "" if np.isnan(span["score"]) else f"{span['score']:.6g}",
            "Annotation": span["label"],
        }
        for number, span in enumerate(export.spans, 1)
    ]
    if not any(row["Score"] for row in rows):
        for row in rows:
            del row["Score"]
    lines = ["\t".join(map(_cell, cells)) + "\n" for cells in (rows[0], *map(dict.values, rows))]
    export.path.write_text("".join(lines), "utf-8", newline="")
    return [export.path]


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _cell(value: object) -> str:
    """Raven shows a cell as it stands, so only what would run in a spreadsheet is escaped.

    A signed word, such as -ing, runs nothing. Only what would break the row is quoted.
    """
    text = str(value)
    if re.match(r"['\s=+@-]", text) and not re.fullmatch(r"[+@-][^\W\d]*", text):
        text = escape(pa.array([text]))[0].as_py()
    return '"' + text.replace('"', '""') + '"' if re.search(r'^"|[\t\r\n]', text) else text


def _one_row_per_selection(table: Table) -> Table:
    """Raven repeats a selection for each open view; the spectrogram's row has the frequencies."""
    if "View" not in table or "Selection" not in table:
        return table
    keys = names.among(table.columns, ["Selection", "Channel", BEGIN, *_FILES])
    is_spectrogram = table.text("View").str.lower().str.startswith("spectrogram")
    rows = table.frame(keys).iloc[(~is_spectrogram).argsort(kind="stable")]
    return table.keep(~rows.duplicated().sort_index())


def _may_be_labels(table: Table, column: str) -> bool:
    if _MEASUREMENT.fullmatch(re.sub(r"[\s_]", "", column.casefold())):
        return False
    cells = table.text(column)
    numbers = cells.str.fullmatch(r"(-?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?)?").all()
    return not (numbers and cells.str.contains("[.,][0-9]*[1-9]").any())


def _label_column(table: Table, offered: list[str]) -> str | None:
    if table.options.label_column is not None:
        return table.require(table.options.label_column, "--label_column")
    filled = [column for column in offered if table.text(column).any()]
    if usual := names.find(filled, _LABELS):
        return usual
    if len(filled) > 1:
        raise InputError(
            f"{table}: any of {listing(filled)} could hold the labels. Choose with --label_column."
        )
    return filled[0] if filled else None
