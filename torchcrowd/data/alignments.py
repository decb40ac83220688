"""Word and phone alignments, which score search and discovery."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data import paths as media
from torchcrowd.data.annotations.reading import find_reader, read_spans
from torchcrowd.data.delimited import read_text
from torchcrowd.data.manifest import read_times
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import match_ids, near_matches
from torchcrowd.data.table import Table
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing

_COLUMNS = ["item", "start", "end", "label"]


def read_alignments(path: Path, unit: str, items: pd.Index, options: AudioOptions) -> pd.DataFrame:
    """The columns item, start, end and label, for those of `items` that are aligned, under those ids.

    `unit` is "word" or "phone": the column of a table, or the tier (also in the plural) of TextGrid or ELAN files.
    """
    if path.is_dir():
        files = media.with_suffixes(media.visible_files(path), (".textgrid", ".eaf"))
        rows = _from_annotations(files, path, unit, options)
    elif not path.exists():
        rows = _from_annotations(*media.expand_wildcard(path), unit, options)
    elif find_reader(path, options):
        rows = _from_annotations([path], path.parent, unit, options)
    else:
        rows = _from_table(_open(path, options), unit)
    codes, ids = pd.factorize(rows["item"])
    positions = match_ids(ids, items, options, path)[codes]
    if not (positions >= 0).any():
        raise InputError(f"{path}: no {unit} belongs to a recording. Check the ids.{near_matches(ids, items, options)}")
    return rows[positions >= 0].assign(item=items[positions[positions >= 0]]).reset_index(drop=True)


def _from_annotations(files: list[Path], folder: Path, unit: str, options: AudioOptions) -> pd.DataFrame:
    rows = [
        (media.item_of(file, folder), span.start, span.end, media.compose(span.label))
        for file in files
        for span in read_spans(file, replace(options, tier=unit, label_column=None))
    ]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _open(path: Path, options: AudioOptions) -> Table:
    """ZeroSpeech's .wrd and .phn files have our four columns between spaces, and no header."""
    if path.suffix.lower() not in (".wrd", ".phn"):
        return open_table(path, options)
    lines = [line.split(maxsplit=3) for line in read_text(path, options.encoding).splitlines() if line.strip()]
    return Table.from_frame(pd.DataFrame([[*line, "", "", ""][:4] for line in lines], columns=_COLUMNS), path, options)


def _from_table(table: Table, unit: str) -> pd.DataFrame:
    label = table.find([unit, f"{unit}s", "label", "text"])
    if label is None or table.find(names.START) is None:
        raise InputError(f"{table}: it needs the columns item, start, end and {unit}, not {listing(table.columns)}.")
    table = table.keep((table.text(label) != "").to_numpy())
    starts, ends = read_times(table)
    if len(untimed := np.flatnonzero(np.isnan(ends))):
        raise InputError(f"{table.place(untimed[0])}: the {unit} has no end. Give its times, or delete the row.")
    cells = (table.filled(table.item_column()), starts, ends, table.text(label))
    return pd.DataFrame(dict(zip(_COLUMNS, cells, strict=True)))
