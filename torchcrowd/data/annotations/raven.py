"""Raven selection tables."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from torchcrowd.data.annotations.span import Span
from torchcrowd.data.audio import probe
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.tables import open_table
from torchcrowd.data.tabular.escaping import escape
from torchcrowd.data.tabular.table import Table
from torchcrowd.errors import InputError, listing

BEGIN, END, OFFSET = "Begin Time (s)", "End Time (s)", "File Offset (s)"
_LOW, _HIGH = "Low Freq (Hz)", "High Freq (Hz)"
_FILES = ("Begin Path", "Begin File")
_BUILT_IN = ("Selection", "View", "Channel", *_FILES, "End Path", "End File", "Begin Date", "Begin Clock Time")


def read_raven(path: Path, options: AudioOptions) -> list[Span]:
    """One span per selection and channel, timed within its own file."""
    table = _one_row_per_selection(open_table(path, options))
    begin, end, offset, low, high, channel = (_numbers(table, c) for c in (BEGIN, END, OFFSET, _LOW, _HIGH, "Channel"))
    if len(untimed := np.flatnonzero(np.isnan(begin + end) | (channel < 1))):
        raise InputError(f"{table.place(untimed[0])}: give {BEGIN}, {END}, and a Channel of 1 or more.")
    files = [table.text(column).tolist() for name in _FILES if (column := table.find([name]))]
    recordings = [tuple(name for name in names if name) for names in zip(*files, strict=True)] or [()] * len(table)
    if len(set(recordings)) > 1 and np.isnan(offset).any():
        raise InputError(
            f"{path}: times run on through several files. Add Raven's measurement {OFFSET} and save again."
        )
    start = np.where(np.isnan(offset), begin, offset)
    return [
        Span(
            float(start[row]),
            float(end[row] + (start[row] - begin[row])),
            label,
            recordings[row],
            None if np.isnan(channel[row]) else int(channel[row]) - 1,
            float(low[row]) if low[row] > 0 else None,
            float(high[row]) if high[row] > 0 else None,
        )
        for row, label in enumerate(_labels(table, options))
        if end[row] != begin[row]
    ]


def _numbers(table: Table, name: str) -> np.ndarray:
    column = table.find([name])
    return np.full(len(table), np.nan) if column is None else table.numbers([column])[:, 0]


def _one_row_per_selection(table: Table) -> Table:
    """Raven repeats a selection for each open view; the spectrogram's row has the frequencies."""
    if (view := table.find(["View"])) is None or table.find(["Selection"]) is None:
        return table
    same = [column for name in ("Selection", "Channel", BEGIN, *_FILES) if (column := table.find([name]))]
    rows = pd.DataFrame({column: table.text(column) for column in same})
    preferred = rows.iloc[np.argsort(~table.text(view).str.startswith("Spectrogram").to_numpy(), kind="stable")]
    return table.keep(~preferred.duplicated().sort_index().to_numpy())


def _labels(table: Table, options: AudioOptions) -> list[str]:
    if options.label_column is not None:
        return table.text(table.require(options.label_column, "--label_column")).tolist()
    # Raven's own measurements end in their unit.
    added = [column for column in table.columns if column not in _BUILT_IN and not column.endswith(")")]
    added = [column for column in added if (table.text(column) != "").any()]
    usual = table.find(["Annotation", "label"])
    if usual not in added and len(added) > 1:
        raise InputError(f"{table}: any of {listing(added)} could hold the labels. Choose with --label_column.")
    return table.text(usual if usual and usual in added else added[0]).tolist() if added else [""] * len(table)


def write_raven(spans: Sequence[Span], path: Path, recording: Path, seconds: float) -> None:
    """A span without a frequency box covers the recording's whole band. Ready-made frames have none."""
    top = 0 if is_frame_file(recording) else probe(recording).rate / 2
    spans = sorted(spans)
    *labels, name = escape(pa.array([*(span.label for span in spans), recording.name])).to_pylist()
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(["Selection", "View", "Channel", BEGIN, END, _LOW, _HIGH, *_FILES, OFFSET, "Annotation"])
        for number, (span, label) in enumerate(zip(spans, labels, strict=True), 1):
            start, end = f"{span.start:.6f}", f"{span.end:.6f}"
            box = [int(span.channel or 0) + 1, start, end, span.low or 0, span.high or top]
            writer.writerow([number, "Spectrogram 1", *box, recording, name, start, label])
