"""A table as a list of clips: the role of each of its columns, and each row's id."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchcrowd.data import names, paths
from torchcrowd.data.annotations.marks import NO_CALL
from torchcrowd.data.audio import Clip, probe
from torchcrowd.data.cells import NOT_A_NUMBER, Table
from torchcrowd.data.locating import find_recording, is_foreign, refuse_shared, served_names
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import read_text
from torchcrowd.data.span_columns import (
    names_times,
    read_boxes,
    read_channels,
    read_times,
    refuse_headerless,
)
from torchcrowd.errors import InputError, listing

_PATH_NAMES = (
    *names.PATH,
    "audiofilepath",
    "audiofile",
    "wavpath",
    "wavfile",
    "wavfilename",
    "audiourl",
)


def table_clips(
    table: Table,
    options: AudioOptions,
) -> tuple[list[Clip], Table, list[str], list[bool]]:
    """The clips; the table, with their ids in a column `item`; notes; and which rows are blank.

    Several raters' rows may share a clip. A row without times and label is blank: it says that its
    recording was checked and found empty.
    """
    table = _renamed(table, options.rename or {})
    if table.find(_PATH_NAMES) is None:
        table = _with_own_recording(table, options)
    table = _labelled_by(table, ["event_label"])
    notes = list(table.notes)
    path_column = table.find(_PATH_NAMES) or "path"
    written = table.filled(path_column).tolist()
    local = _locate(table, written, path_column, options, notes)
    files = [local[name] for name in written]
    places, part_roles = _places(table, files)

    label = label_column(table)
    untimed = np.array([start is None for _, start, *_ in places], bool)
    blank = np.zeros(len(table), bool)
    if label and any(role.startswith("start") for role in part_roles.values()):
        blank = untimed & table.text(label).isin(["", *NOT_A_NUMBER]).to_numpy()

    id_column = _id_column(table, [path_column, label])
    rater = annotator_column(table)
    given = table.text(id_column) if id_column is not None else pd.Series([""] * len(table))
    if id_column is not None:
        table.refuse_blanks(id_column, np.flatnonzero((given == "") & ~blank))
    if (given == "").any():
        from_paths = _ids_from_paths(written, places, rated=rater is not None)
        given = given.mask(given == "", pd.Series(from_paths))
    ids = given.tolist()
    named = {"item": id_column, "path": path_column} | {
        role: column for column, role in part_roles.items()
    }
    named |= {"label": label, "annotator": rater, "group": table.find(names.GROUP)}
    notes.insert(
        0,
        table.describe_roles(
            "a manifest", {role: [column] for role, column in named.items() if column}
        ),
    )
    others = [column for column in table.columns if column and column not in named.values()]
    if untimed.all():
        _check_shared_files(
            table,
            ids if id_column or rater else list(range(len(ids))),
            places,
            others,
            options,
            notes,
        )

    kept = [
        position
        for position, column in enumerate(table.columns)
        if column not in (id_column, "item")
    ]
    table = replace(
        table, cells=table.cells.select(kept).append_column("item", pa.array(ids, pa.string()))
    )
    rows = list(zip(ids, places, strict=True))
    distinct = ~pd.Series(rows).duplicated().to_numpy() if rater else np.ones(len(rows), bool)
    remedy = (
        "Give each row its own id, or name several columns with --item_column. "
        "If these are labels, name their column with --label_column."
    )
    table.keep(distinct).unique_ids("item", remedy)
    clips = [Clip(item, *place) for item, place in compress(rows, distinct)]
    return clips, table, notes, blank.tolist()


def label_column(table: Table) -> str | None:
    return table.find(
        [getattr(table.options, "label_column", None) or "label", *names.MANIFEST_LABEL]
    )


def annotator_column(table: Table) -> str | None:
    chosen = getattr(table.options, "annotator_column", None)
    return table.find([chosen or "annotator", *names.ANNOTATOR])


def read_kaldi_list(path: Path, options: AudioOptions) -> Table:
    """A wav.scp: an id and a path to a line."""
    lines = [
        line.strip().split(maxsplit=1)
        for line in read_text(path, options.encoding).splitlines()
        if line.strip()
    ]
    if not lines or any(len(line) < 2 or line[1].endswith("|") for line in lines):
        raise InputError(
            f"{path}: a Kaldi list needs an id and a file on each line; its commands are never "
            "run. Write a manifest with the columns item and path."
        )
    return Table.from_frame(pd.DataFrame(lines, columns=["item", "path"]), path, options)


def _renamed(table: Table, renaming: dict[str, str]) -> Table:
    """One flag serves --audio and --queries, so a name that this table lacks is no fault; the
    printed roles show it.
    """
    found = {column: new for old, new in renaming.items() if (column := table.find([old]))}
    taken = {names.name_key(new) for new in found.values()}
    headings = [
        found.get(column) or (f"old {column}" if names.name_key(column) in taken else column)
        for column in table.columns
    ]
    return replace(table, cells=table.cells.rename_columns(headings)) if found else table


def _labelled_by(table: Table, headings: list[str]) -> Table:
    """With one of these columns as its labels, if it has no other."""
    column = None if label_column(table) else table.find(headings)
    if column is None or column in table.options.item_columns:
        return table
    notes = (*table.notes, f"{table}: the labels are in the column {column}.")
    return replace(_renamed(table, {column: "label"}), notes=notes)


def _with_own_recording(table: Table, options: AudioOptions) -> Table:
    """A table of spans without paths describes the recording that it is named after, as annotation
    files do.
    """
    recording = find_recording(table.path, (), options)
    if recording is None or not names_times(table.columns):
        refuse_headerless(table)
        raise InputError(
            f"{table}: a manifest needs a column called path; the header reads "
            f"{listing(table.columns)}. Name it with --rename '{{its_name: path}}', or give the "
            "folder of recordings instead. If it lists the spans of one recording, put that "
            "beside it, under the same name."
        )
    times = read_times(table, lambda: _rates([recording]), points=True)
    # DAS lists each `name` that was not heard, without times, and BirdNET's species may be nocall.
    unheard = ~(times.ends > 0) & ~(times.starts > 0) & bool(table.find(["name"]))
    if species := table.find(["Common name"]):
        unheard |= (table.text(species) == NO_CALL).to_numpy()
    points = (times.starts == times.ends) & ~unheard
    cells = [pc.if_else(unheard, None, column) for column in table.cells.columns]
    beside = recording.parent == table.path.absolute().parent
    written = pa.repeat(recording.name if beside else str(recording.absolute()), len(table))
    table = replace(table, cells=pa.table([*cells, written], [*table.columns, "path"]))
    if points.any():
        note = f"{table}: {points.sum():,} points have no length, so give no clip."
        table = replace(table.keep(~points), notes=(*table.notes, note))
    return _labelled_by(table, ["name", "cluster"])  # as DAS and WhisperSeg call them


def _locate(
    table: Table,
    written: list[str],
    column: str,
    options: AudioOptions,
    notes: list[str],
) -> dict[str, Path]:
    folder = table.path.absolute().parent
    local, moved = {}, {}
    for name in dict.fromkeys(written):
        here = paths.local_path(folder, name) if paths.is_local(name) else None
        found = is_foreign(name, folder) and find_recording(table.path, served_names(name), options)
        if found:
            here = moved[name] = found.absolute()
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
        notes.append(
            f"{len(moved):,} recordings are not where {table.path.name} says, but near it: {name} "
            f"is {place}."
        )
    return local


def _places(table: Table, files: list[Path]) -> tuple[list[tuple], dict[str, str]]:
    """Each row's file, start, end, channel, low and high, as a `Clip` has them; and the columns'
    roles.
    """
    ignored = {table.find([name]) for name in getattr(table.options, "ignore_columns", None) or []}
    table = replace(
        table,
        cells=table.cells.select(
            [k for k, name in enumerate(table.columns) if name not in ignored]
        ),
    )
    times = read_times(table, lambda: _rates(files))
    channels, channel_role = read_channels(table)
    lows, highs, box_roles = read_boxes(table)
    columns = (
        files,
        _optional(times.starts),
        _optional(times.ends),
        channels,
        _optional(lows),
        _optional(highs),
    )
    return list(zip(*columns, strict=True)), times.roles | channel_role | box_roles


def _rates(files: list[Path]) -> np.ndarray:
    rates = dict.fromkeys(files, 1)
    for file in rates:
        with suppress(InputError):  # the check of the clips names a bad recording
            rates[file] = probe(file).rate
    return np.array([rates[file] for file in files])


def _optional(numbers: np.ndarray) -> list[float | None]:
    return [None if math.isnan(number) else number for number in numbers.tolist()]


def _id_column(table: Table, taken: list[str | None]) -> str | None:
    """A manifest may have none: its paths, its labels and R's row numbers are not one."""
    item = table.find_item_column()
    if item is None or item in taken:
        return None
    return None if names.is_index(item) and table.text(item).str.isdigit().all() else item


def _ids_from_paths(written: list[str], places: list[tuple], *, rated: bool) -> list[str]:
    """The parts of a file are `path#1`, `path#2` and so on.

    With raters, rows of the very same part are one item.
    """
    files = [PurePosixPath(path.replace("\\", "/")) for path in written]
    ids = pd.Series([str(path).removesuffix(path.suffix) for path in files])
    if any(start is not None or channel is not None for _, start, _, channel, *_ in places):
        parts = pd.Series(pd.factorize(pd.Series(places))[0] if rated else range(len(ids)))
        ids += "#" + parts.groupby(ids).rank(method="dense").astype(int).astype(str)
    return ids.tolist()


def _check_shared_files(
    table: Table,
    ids: list,
    places: list[tuple],
    others: list[str],
    options: AudioOptions,
    notes: list[str],
) -> None:
    """Several items that are one whole file: most likely their spans stand in columns that were not
    read.
    """
    rows = pd.DataFrame({"id": ids, "place": pd.factorize(pd.Series(places))[0]}).drop_duplicates()
    if (shared := rows.place[rows.place.duplicated(keep=False)]).empty:
        return
    fact = f"{table}: {len(shared):,} items share a file with another, and have no span"
    suspects = []
    for column in (column for column in others if table.columns.count(column) == 1):
        cells = table.text(column)[shared.index]
        if (
            cells.str.fullmatch(r"[-0-9.,:eE ]*").all()
            and cells.groupby(shared).nunique().max() > 1
        ):
            suspects.append(column)
    if suspects and options.rename is None:
        first, second = [*suspects, "another"][:2]
        raise InputError(
            f"{fact}, though they differ in {listing(suspects)}. Say which columns place them, as "
            f"in --rename '{{{first}: start_s, {second}: end_s}}' (or duration_s, or channel; _ms "
            "or _samples for other units). If each item is the whole file, pass --rename '{}'."
        )
    notes.append(f"{fact}, so they are the same sound.")
