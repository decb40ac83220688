"""A table as a list of clips: the role of each of its columns, and each row's id."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchcrowd.data import names, paths, spans
from torchcrowd.data.annotations.marks import NO_CALL
from torchcrowd.data.audio import Clip, probe
from torchcrowd.data.cells import NOT_A_NUMBER, Table
from torchcrowd.data.locating import find_moved, find_recording, refuse_shared
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError, listing
from torchcrowd.options import subset

NO_LABEL = ["", *NOT_A_NUMBER]
_PATH_NAMES = (
    *names.PATH,
    "audiofilepath",
    "audiofile",
    "wavpath",
    "wavfile",
    "wavfilename",
    "audiourl",
)


@dataclass(frozen=True, kw_only=True)
class ManifestOptions(AudioOptions):
    """With the two flags of ratings that also apply to a manifest, where a command has them."""

    annotator_column: str | None = None
    ignore_columns: list[str] | None = None


def table_clips(
    table: Table, options: AudioOptions
) -> tuple[list[Clip], Table, list[str], list[bool]]:
    """The clips; the table, with their ids in a column `item`; notes; and which rows are blank.

    Several raters' rows may share a clip. A row without times and label is blank: it says that its
    recording was checked and found empty.
    """
    flags = subset(options, ManifestOptions)
    table = _renamed(table, flags.rename or {})
    if table.find(_PATH_NAMES) is None:
        table = _with_own_recording(table, flags.audio)
    table = _labelled_by(table, ["event_label"])
    notes = list(table.notes)
    path_column = table.find(_PATH_NAMES) or "path"
    written = table.filled(path_column)
    files = written.map(_locate(table, written, flags.audio, notes))
    ignored = [table.find([name]) for name in flags.ignore_columns or []]
    rows, span_roles = spans.read_spans(_without(table, ignored), lambda: _rates(files))
    rows["path"] = files
    span_numbers = rows.groupby(list(rows), sort=False, dropna=False).ngroup()

    label = label_column(table)
    blank = np.zeros(len(table), bool)
    if label and any(role.startswith("start") for role in span_roles):
        blank = (rows.start.isna() & table.text(label).isin(NO_LABEL)).to_numpy()

    id_column = _id_column(table, [path_column, label])
    rater = table.find([flags.annotator_column or "annotator", *names.ANNOTATOR])
    ids = pd.Series("", rows.index)
    if id_column is not None:
        ids = table.text(id_column)
        table.refuse_blanks(id_column, np.flatnonzero((ids == "") & ~blank))
    row_numbers = rows.index.to_series()
    if not ids.all():
        stems = written.map({name: _without_suffix(name) for name in written.unique()})
        if rows.start.notna().any() or rows.channel.notna().any():
            # With raters, rows of the very same span are one item.
            stems = spans.numbered_ids(stems, span_numbers if rater else row_numbers)
        ids = ids.mask(ids == "", stems)
    rows["item"] = ids

    roles = {"item": id_column, "path": path_column, **span_roles}
    roles.update(label=label, annotator=rater, group=table.find(names.GROUP))
    described = {role: [column] for role, column in roles.items() if column}
    notes.insert(0, table.describe_roles("a manifest", described))
    if rows.start.isna().all():
        items = ids if id_column or rater else row_numbers
        item_files = pd.DataFrame({"item": items, "file": span_numbers}).drop_duplicates().file
        unread = _without(table, ["", *roles.values()])
        notes += _shared_files(unread, item_files, asked=flags.rename is not None)

    cells = _without(table, [id_column, "item"]).cells
    table = replace(table, cells=cells.append_column("item", pa.array(ids, pa.string())))
    distinct = ~rows.duplicated().to_numpy() if rater else np.ones(len(rows), bool)
    remedy = (
        "Give each row its own id, or name several columns with --item_column. "
        "If these are labels, name their column with --label_column."
    )
    table.keep(distinct).unique_ids("item", remedy)
    return spans.span_clips(rows[distinct]), table, notes, blank.tolist()


def label_column(table: Table) -> str | None:
    return table.find([table.options.label_column or "label", *names.MANIFEST_LABEL])


def read_kaldi_list(path: Path, options: AudioOptions) -> Table:
    """A wav.scp: an id and a path to a line."""
    lines = paths.read_text(path, options.encoding).splitlines()
    rows = [line.strip().split(maxsplit=1) for line in lines if line.strip()]
    if not rows or any(len(row) < 2 or row[1].endswith("|") for row in rows):
        raise InputError(
            f"{path}: a Kaldi list needs an id and a file on each line; its commands are never "
            "run. Write a manifest with the columns item and path."
        )
    return Table.from_frame(pd.DataFrame(rows, columns=["item", "path"]), path, options)


def _without(table: Table, columns: list[str | None]) -> Table:
    kept = [position for position, name in enumerate(table.columns) if name not in columns]
    return replace(table, cells=table.cells.select(kept))


def _renamed(table: Table, renaming: dict[str, str]) -> Table:
    """One flag serves --audio and --queries, so a name that this table lacks is no fault."""
    renamed = {column: new for old, new in renaming.items() if (column := table.find([old]))}
    displaced = {column: f"old {column}" for column in names.among(table.columns, renamed.values())}
    headings = [(displaced | renamed).get(column, column) for column in table.columns]
    return replace(table, cells=table.cells.rename_columns(headings))


def _labelled_by(table: Table, headings: list[str]) -> Table:
    """With one of these columns as its labels, if it has no other."""
    column = None if label_column(table) else table.find(headings)
    if column is None or column in table.options.item_columns:
        return table
    notes = (*table.notes, f"{table}: the labels are in the column {column}.")
    return replace(_renamed(table, {column: "label"}), notes=notes)


def _with_own_recording(table: Table, audio: Path | None) -> Table:
    """A table of spans without paths describes the recording that it is named after."""
    recording = find_recording(table.path, (), audio)
    if recording is None or not spans.names_times(table.columns):
        spans.refuse_headerless(table)
        raise InputError(
            f"{table}: a manifest needs a column called path; the header reads "
            f"{listing(table.columns)}. Name it with --rename '{{its_name: path}}', or give the "
            "folder of recordings instead. If it lists the spans of one recording, put that "
            "beside it, under the same name."
        )
    starts, ends, _ = spans.read_times(table, lambda: _rates(pd.Series([recording])), points=True)
    # DAS lists each `name` that was not heard, without times, and BirdNET's species may be nocall.
    unheard = ~(ends > 0) & ~(starts > 0) & bool(table.find(["name"]))
    if species := table.find(["Common name"]):
        unheard |= (table.text(species) == NO_CALL).to_numpy()
    points = (starts == ends) & ~unheard
    cells = [pc.if_else(unheard, None, column) for column in table.cells.columns]
    beside = recording.parent == table.path.absolute().parent
    written = pa.repeat(recording.name if beside else str(recording.absolute()), len(table))
    table = replace(table, cells=pa.table([*cells, written], [*table.columns, "path"]))
    if points.any():
        note = f"{table}: {points.sum():,} points have no length, so give no clip."
        table = replace(table.keep(~points), notes=(*table.notes, note))
    return _labelled_by(table, ["name", "cluster"])  # as DAS and WhisperSeg call them


def _locate(
    table: Table, written: pd.Series, audio: Path | None, notes: list[str]
) -> dict[str, str]:
    """The local file for each path of a column."""
    folder = table.path.absolute().parent
    local, moved = {}, {}
    for position, name in written.drop_duplicates().items():
        if file := find_moved(table.path, name, audio):
            local[name] = moved[name] = str(file.absolute())
        elif paths.is_local(name):
            local[name] = str(paths.local_path(folder, name))
        else:
            raise InputError(
                f"{table.place(position, written.name)}: {name} is not a local file. "
                "Download it, and give its path relative to the manifest."
            )
    if moved:
        files = set(moved.values())
        refuse_shared(
            (table.path, name, Path(file)) for name, file in local.items() if file in files
        )
        example = next(iter(moved))
        notes.append(
            f"{len(moved):,} recordings are not where {table.path.name} says, but near it: "
            f"{example} is {moved[example]}."
        )
    return local


def _rates(files: pd.Series) -> np.ndarray:
    rates = dict.fromkeys(files, 1)
    for file in rates:
        with suppress(InputError):  # the check of the clips names a bad recording
            rates[file] = probe(Path(file)).rate
    return files.map(rates).to_numpy()


def _id_column(table: Table, taken: list[str | None]) -> str | None:
    """A manifest may have none: its paths, its labels and R's row numbers are not one."""
    item = table.find_item_column()
    if item is None or item in taken:
        return None
    return None if names.is_index(item) and table.text(item).str.isdigit().all() else item


def _without_suffix(written: str) -> str:
    path = PurePosixPath(written.replace("\\", "/"))
    return str(path).removesuffix(path.suffix)


def _shared_files(table: Table, files: pd.Series, *, asked: bool) -> list[str]:
    """A note on items that are one whole file. `files` numbers each item's, under its row.

    Most likely their spans stand in the columns of `table`, which were not read. If those could
    hold times, this stops, unless the user `asked` for such a reading with --rename.
    """
    shared = files[files.duplicated(keep=False)]
    if shared.empty:
        return []
    fact = f"{table}: {len(shared):,} items share a file with another, and have no span"
    suspects = []
    for column in pd.Index(table.columns).drop_duplicates(keep=False):
        cells = table.text(column)[shared.index]
        is_numeric = cells.str.fullmatch(r"[-0-9.,:eE ]*").all()
        if is_numeric and cells.groupby(shared).nunique().max() > 1:
            suspects.append(column)
    if suspects and not asked:
        first, second = [*suspects, "another"][:2]
        raise InputError(
            f"{fact}, though they differ in {listing(suspects)}. Say which columns place them, as "
            f"in --rename '{{{first}: start_s, {second}: end_s}}' (or duration_s, or channel; _ms "
            "or _samples for other units). If each item is the whole file, pass --rename '{}'."
        )
    return [f"{fact}, so they are the same sound."]
