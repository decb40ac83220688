"""A table as a list of clips: the role of each of its columns, and each row's id."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import pyarrow as pa

from torchcrowd.data import names, paths
from torchcrowd.data.audio import Clip, probe
from torchcrowd.data.files import read_text
from torchcrowd.data.locating import find_moved, find_recording, refuse_shared
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.spans import read_boxes, read_channels, read_times
from torchcrowd.data.table import Table
from torchcrowd.errors import InputError, listing

_PATH_NAMES = (*names.PATH, "audiofilepath", "audiofile", "wavpath", "wavfile", "wavfilename", "audiourl")


def table_clips(table: Table, options: AudioOptions) -> tuple[list[Clip], Table, list[str]]:
    """The clips; the table, with their ids in a column `item`; and notes. Several raters' rows may share a clip."""
    table = _renamed(table, options.rename or {})
    notes = list(table.notes)
    path_column = table.find(_PATH_NAMES)
    written = table.filled(path_column).tolist() if path_column else _own_recording(table, options)
    local = _locate(table, written, path_column, notes)
    files = [local[name] for name in written]
    places, part_roles = _places(table, files)

    id_column = _id_column(table, path_column)
    rater = table.find([getattr(options, "annotator_column", None) or "annotator", *names.ANNOTATOR])
    if id_column is None:
        ids = _ids_from_paths(written, places, rated=rater is not None)
    else:
        ids = table.filled(id_column).tolist()
    named = {"item": id_column, "path": path_column} | {role: column for column, role in part_roles.items()}
    named |= {"label": label_column(table), "annotator": rater, "group": table.find(names.GROUP)}
    notes.insert(0, table.describe_roles("a manifest", {role: [column] for role, column in named.items() if column}))
    others = [column for column in table.columns if column and column not in named.values()]
    if all(start is None for _, start, *_ in places):
        _check_shared_files(table, ids if id_column or rater else list(range(len(ids))), places, others, options, notes)

    kept = [position for position, column in enumerate(table.columns) if column not in (id_column, "item")]
    table = replace(table, cells=table.cells.select(kept).append_column("item", pa.array(ids, pa.string())))
    rows = list(zip(ids, places, strict=True))
    distinct = ~pd.Series(rows).duplicated().to_numpy() if rater else np.ones(len(rows), bool)
    table.keep(distinct).unique_ids("item", "Give each row its own id, or name several columns with --item_column.")
    return [Clip(item, *place) for (item, place), first in zip(rows, distinct, strict=True) if first], table, notes


def label_column(table: Table) -> str | None:
    return table.find([getattr(table.options, "label_column", None) or "label", *names.MANIFEST_LABEL])


def read_kaldi_list(path: Path, options: AudioOptions) -> Table:
    """A wav.scp: an id and a path to a line."""
    lines = [line.strip().split(maxsplit=1) for line in read_text(path, options.encoding).splitlines() if line.strip()]
    if not lines or any(len(line) < 2 or line[1].endswith("|") for line in lines):
        raise InputError(
            f"{path}: a Kaldi list needs an id and a file on each line; its commands are never run. "
            "Write a manifest with the columns item and path."
        )
    return Table.from_frame(pd.DataFrame(lines, columns=["item", "path"]), path, options)


def _renamed(table: Table, renaming: dict[str, str]) -> Table:
    """One flag serves --audio and --queries, so a name that this table lacks is no fault; the printed roles show it."""
    found = {column: new for old, new in renaming.items() if (column := table.find([old]))}
    taken = {names.name_key(new) for new in found.values()}
    headings = [
        found.get(column) or (f"old {column}" if names.name_key(column) in taken else column)
        for column in table.columns
    ]
    return replace(table, cells=table.cells.rename_columns(headings)) if found else table


def _own_recording(table: Table, options: AudioOptions) -> list[str]:
    """A table of spans without paths describes the recording that it is named after, as annotation files do."""
    recording = find_recording(table.path, (), options)
    if recording is None or not read_times(table, lambda: _rates([recording])).roles:
        raise InputError(
            f"{table}: a manifest needs a column called path; the header reads {listing(table.columns)}. "
            "Name it with --rename '{its_name: path}', or give the folder of recordings instead."
        )
    beside = recording.parent == table.path.absolute().parent
    return [recording.name if beside else str(recording.absolute())] * len(table)


def _locate(table: Table, written: list[str], column: str | None, notes: list[str]) -> dict[str, Path]:
    folder = table.path.absolute().parent
    local, moved = {}, {}
    for name in dict.fromkeys(written):
        here = paths.local_path(folder, name) if paths.is_local(name) else None
        if not (here and os.path.exists(here)) and (found := find_moved(name, folder)):  # noqa: PTH110 (never raises)
            here = moved[name] = found
        if here is None:
            raise InputError(
                f"{table.place(written.index(name), column)}: {name} is not a local file. "
                "Download it, and give its path relative to the manifest."
            )
        local[name] = here
    if moved:
        places = set(moved.values())
        refuse_shared((table.path, name, place) for name, place in local.items() if place in places)
        name, place = next(iter(moved.items()))
        notes.append(f"{len(moved):,} recordings are not where {table.path.name} says, but near it: {name} is {place}.")
    return local


def _places(table: Table, files: list[Path]) -> tuple[list[tuple], dict[str, str]]:
    """Each row's file, start, end, channel, low and high, as a `Clip` has them; and the columns' roles."""
    ignored = {table.find([name]) for name in getattr(table.options, "ignore_columns", None) or []}
    table = replace(table, cells=table.cells.select([k for k, name in enumerate(table.columns) if name not in ignored]))
    times = read_times(table, lambda: _rates(files))
    channels, channel_role = read_channels(table)
    lows, highs, box_roles = read_boxes(table)
    columns = (files, _optional(times.starts), _optional(times.ends), channels, _optional(lows), _optional(highs))
    return list(zip(*columns, strict=True)), times.roles | channel_role | box_roles


def _rates(files: list[Path]) -> np.ndarray:
    rates = dict.fromkeys(files, 1)
    for file in rates:
        with suppress(InputError):  # the check of the clips names a bad recording
            rates[file] = probe(file).rate
    return np.array([rates[file] for file in files])


def _optional(numbers: np.ndarray) -> list[float | None]:
    return [None if math.isnan(number) else number for number in numbers.tolist()]


def _id_column(table: Table, path_column: str | None) -> str | None:
    """A manifest may have none: its paths, or R's row numbers, are not one."""
    item = table.find_item_column()
    if item is None or item == path_column or (names.is_index(item) and table.text(item).str.isdigit().all()):
        return None
    return item


def _ids_from_paths(written: list[str], places: list[tuple], *, rated: bool) -> list[str]:
    """The parts of a file are `path#1`, `path#2` and so on. With raters, rows of the very same part are one item."""
    files = [PurePosixPath(path.replace("\\", "/")) for path in written]
    ids = pd.Series([str(path).removesuffix(path.suffix) for path in files])
    if any(start is not None or channel is not None for _, start, _, channel, *_ in places):
        parts = pd.Series(pd.factorize(pd.Series(places))[0] if rated else range(len(ids)))
        ids += "#" + parts.groupby(ids).rank(method="dense").astype(int).astype(str)
    return ids.tolist()


def _check_shared_files(
    table: Table, ids: list, places: list[tuple], others: list[str], options: AudioOptions, notes: list[str]
) -> None:
    """Several items that are one whole file: most likely their spans stand in columns that were not read."""
    if len(set(places)) == len(places):
        return
    rows = pd.DataFrame({"id": ids, "place": pd.factorize(pd.Series(places))[0]}).drop_duplicates()
    if (shared := rows.place[rows.place.duplicated(keep=False)]).empty:
        return
    fact = f"{table}: {len(shared):,} items share a file with another, and have no span"
    suspects = []
    for column in (column for column in others if table.columns.count(column) == 1):
        cells = table.text(column)[shared.index]
        if cells.str.fullmatch(r"[-0-9.,:eE ]*").all() and cells.groupby(shared).nunique().max() > 1:
            suspects.append(column)
    if suspects and options.rename is None:
        first, second = [*suspects, "another"][:2]
        raise InputError(
            f"{fact}, though they differ in {listing(suspects)}. Say which columns place them, as in "
            f"--rename '{{{first}: start_s, {second}: end_s}}' (or duration_s, or channel; _ms or _samples for other "
            "units). If each item is the whole file, pass --rename '{}'."
        )
    notes.append(f"{fact}, so they are the same sound.")
