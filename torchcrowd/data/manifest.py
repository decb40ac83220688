"""Which recordings to use: folders, manifests and annotation files as clips."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import filterfalse
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data import names, paths, spans
from torchcrowd.data.annotations import reading
from torchcrowd.data.annotations.marks import NO_CALL
from torchcrowd.data.audio import Clip
from torchcrowd.data.cells import NOT_A_NUMBER, Table
from torchcrowd.data.checks import probe_audio_or_video
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.locating import (
    digest_of,
    find_moved,
    find_recording,
    refuse_changed,
    refuse_shared,
)
from torchcrowd.data.options import AudioOptions, DatasetOptions
from torchcrowd.data.tables import TABLE_SUFFIXES, open_table, read_sheets, read_spaced
from torchcrowd.errors import InputError, listing, number_of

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


@dataclass(frozen=True)
class Manifest:
    """Clips, with the table or annotations that listed them, if any, as `source`.

    That has the column `item`, and a row per clip, or per clip and rater. `notes` say how it was
    read. `blank` marks the rows that only say that a recording was checked and found empty.
    """

    clips: list[Clip]
    source: Table | None = None
    notes: list[str] = field(default_factory=list)
    blank: list[bool] = field(default_factory=list)

    @property
    def items(self) -> pd.Index:
        return pd.Index([clip.item for clip in self.clips], dtype="str", name="item")

    @property
    def rows(self) -> pd.DataFrame:
        """The source as text ('' for a blank). `label` and `group` have those very names."""
        if self.source is None:
            return self.items.to_frame(index=False)
        renamed = {label_column(self.source): "label", self.source.find(names.GROUP): "group"}
        # A chosen label column comes last, and so wins over one called label.
        columns = sorted(self.source.distinct_columns, key=lambda column: column in renamed)
        return pd.DataFrame({renamed.get(name, name): self.source.text(name) for name in columns})

    @property
    def table(self) -> pd.DataFrame:
        """The other columns of each item's first row, indexed by item."""
        return self.rows.drop_duplicates("item").set_index("item").reindex(self.items)


LISTED: dict[Path, list[Clip]] = {}
"""Clips that were given in Python, under a path that is no file. See `in_memory`."""


def read_manifest(path: Path, options: AudioOptions) -> Manifest:
    """List the clips of a file, folder, manifest, annotation file or wildcard.

    A recording that was checked and found empty gives no clip.
    """
    manifest = read_listing(path, options)
    marked = manifest
    if manifest.source and any(manifest.blank):
        source = manifest.source.keep(np.logical_not(manifest.blank))
        items = set(source.text("item"))
        marked = Manifest([c for c in manifest.clips if c.item in items], source, manifest.notes)
    if not marked.clips:
        raise InputError(
            f"{path}: no interval is marked. Mark some, or choose another --tier. "
            "For whole recordings, give their folder, or a manifest without start and end."
        )
    if empty := {clip.path for clip in manifest.clips} - {clip.path for clip in marked.clips}:
        stems = listing(sorted(file.stem for file in empty))
        marked.notes.append(
            f"{number_of(len(empty), 'recordings are', 'recording is')} marked as empty: no clip "
            f"({stems})."
        )
    return marked


def read_marks(path: Path, options: AudioOptions) -> tuple[pd.DataFrame, list[str]]:
    """A span table with `label` and `annotator` but no `item`; and notes.

    A recording that was checked and found empty has a row without times.
    """
    manifest = read_listing(path, options)
    rater = manifest.source.find(names.ANNOTATOR) if manifest.source else None
    rows = manifest.rows.reindex(columns=["item", "label", rater], fill_value="")
    marks = rows.set_axis(["item", "label", "annotator"], axis=1)
    marks = marks.merge(spans.span_table(manifest.clips), on="item")
    # A table of times alone has no label to leave blank.
    has_times = any(manifest.blank) or marks.start.notna().any()
    blank = has_times & marks.start.isna() & marks.label.isin(NO_LABEL)
    if len(untimed := marks["item"][marks.end.isna() & ~blank]):
        raise InputError(
            f"{path}: {number_of(len(untimed), 'items have', 'item has')} no start or end "
            f"({listing(untimed, 5)}). Give a manifest with times, or annotation files, such as "
            "'marks/*.TextGrid'."
        )
    return marks.drop(columns="item"), manifest.notes


def read_annotators(
    source: Any, options: DatasetOptions, notes: list[str], *, named: bool = True
) -> pd.DataFrame | None:
    """Annotators' time marks as a span table, instants included; None if they are something else.

    `source` is a DataFrame, a file, a folder or a list. Where no column names the annotators, each
    entry of the folder or the list is one. With `named`, a lone file must have that column.
    """
    if isinstance(source, pd.DataFrame):
        objects = source.columns[source.dtypes == "object"]  # Arrow takes no paths or mixed types
        frame = source.astype(dict.fromkeys(objects, "str"))
        return _table_marks(Table.from_frame(frame, Path("marks"), options), "", options, notes)
    if options.layout != "auto" or options.columns:
        return None
    sources = paths.as_paths(source)
    authors = {}
    for path in sources:
        files, folder = paths.list_files(path)
        for file in paths.with_suffixes(files, TABLE_SUFFIXES + reading.TIERED_SUFFIXES):
            authors[file] = path.stem if sources[1:] else paths.item_of(file, folder).split("/")[0]
    is_lone = named and list(authors) == sources[:1]
    drawn = [file for file in authors if reading.find_reader(file, options)]
    tables = sorted(filterfalse(reading.is_blank, authors.keys() - drawn))
    parts, said = [], list[str]()
    for file in tables:
        rows = None
        if options.rename or not reading.lacks_times(file):
            table, *others = read_sheets(file, options)
            author = None if is_lone else authors[file]
            rows = None if others else _table_marks(table, author, options, said, locate=True)
        if rows is None and drawn:
            raise InputError(f"{file}: it holds no time marks, unlike {drawn[0]}. Move it away.")
        if rows is None:
            return None
        parts.append(rows)
    if not parts and (is_lone or not drawn):
        return None
    if drawn := sorted(authors.keys() - tables):
        raters = map(authors.get, drawn)
        rows, more = reading.read_annotations(drawn, raters, options, instants=True)
        said += more
        rows["annotator"] = rows.pop("item").str.replace("#[0-9]+$", "", regex=True)
        parts.append(rows)
    notes += reading.brief(said)
    rows = pd.concat(parts, ignore_index=True).astype({"path": "str", "channel": float})
    # Each annotator may have their own copy of a recording.
    written = rows.path.unique()
    files = pd.Series(map(os.path.normpath, written), written)
    digests = files[files.map(os.path.basename).duplicated(keep=False)].map(digest_of)
    content = digests[digests != ""].combine_first(files)
    return rows.assign(path=rows.path.map(files.groupby(content).transform("first")))


def are_clips(marks: pd.DataFrame) -> bool:
    """Whether annotators rated given spans: where one's span overlaps another's, they are equal."""
    marks = marks.dropna(subset="end")
    own = marks.drop_duplicates(["path", "start", "end"], keep=False)
    own = own[:: len(own) // 1000 + 1]
    pairs = spans.overlaps(own, marks, ["path", "channel"])
    is_same = own.annotator.array[pairs["first"]] == marks.annotator.array[pairs.second]
    return is_same.all() and (marks.start < marks.end).all()


def _table_marks(
    table: Table,
    author: str | None,
    options: DatasetOptions,
    notes: list[str],
    locate: bool = False,
) -> pd.DataFrame | None:
    """The `author` made them, unless a column says otherwise. The other columns go along.

    A recording that was checked and found empty has a row without times.
    """
    table = _renamed(table.without(options.ignore_columns or []), options.rename or {})
    path, label = table.find(_PATH_NAMES), label_column(table)
    rater = table.find([options.annotator_column, *names.ANNOTATOR])
    is_timed = spans.names_times(table.columns) and "verdict" not in table
    if not (path and is_timed) or (author is None and not rater):
        return None
    files = table.filled(path)
    if locate:
        with suppress(InputError):  # marks can be matched without their recordings
            files = _locate(table, files, options.audio, notes)
    rows, roles = spans.read_spans(table, files, points=True)
    endless = rows.start.notna() & rows.end.isna()
    table.refuse(endless, "the mark has no end. For an instant, repeat its start.")
    named = roles | {"path": path, "label": label, "annotator": rater}
    notes += [*table.notes, table.describe_roles("time marks", named)]
    marks = table.frame(names.without(table.distinct_columns, ["", "item", *named.values()]))
    # Label Studio's spans have no ids but those that we gave them.
    if "annotation_id" not in table and (item := _id_column(table, [path, label])):
        marks["item"] = table.text(item)
    labels = table.text(label).replace(NO_LABEL, "") if label else ""
    raters = table.filled(rater) if rater else author
    return marks.assign(path=files, label=labels, annotator=raters, **rows)


def read_listing(path: Path, options: AudioOptions) -> Manifest:
    """As `read_manifest`, but a recording that was found empty has a clip too."""
    if path in LISTED:
        return Manifest(LISTED[path])
    files, folder = paths.list_files(path)
    if path.is_dir():
        return _from_files(_recordings_among(files, folder), folder)
    first = next((file for file in files if not reading.is_blank(file)), None)
    if first is None or reading.find_reader(first, options):
        return _from_annotations(files, folder, path, options)
    if first.suffix.lower() in (".scp", *TABLE_SUFFIXES) and not is_frame_file(first):
        if path.exists():
            return _from_table(path, options)
        return _from_tables(files, folder, path, options)
    _refuse_unread(first)
    return _from_files(files, folder)


def _refuse_unread(path: Path) -> None:
    """A recording may have any suffix, so FFmpeg is asked about those that we do not know."""
    if path.suffix.lower() in (*paths.RECORDING_SUFFIXES, *paths.FRAME_SUFFIXES):
        return
    try:
        probe_audio_or_video(path)
    except InputError as error:
        raise InputError(
            f"{path}: this is no recording, and {path.suffix or 'such'} files are not read. "
            "Save spans as a table with the columns path, start, end and label, or as a Praat, "
            "ELAN, Audacity or Raven file."
        ) from error


def _recordings_among(files: list[Path], folder: Path) -> list[Path]:
    """Recordings; failing those, files of frames; failing those, folders of video frames."""
    images = paths.with_suffixes(files, paths.IMAGE_SUFFIXES)
    recordings = (
        paths.with_suffixes(files, paths.RECORDING_SUFFIXES)
        or [file for file in files if is_frame_file(file)]
        or list(dict.fromkeys(image.parent for image in images))
    )
    if not recordings:
        raise InputError(
            f"{folder}: the folder holds no recording ({listing(paths.AUDIO_SUFFIXES, 4)}). "
            "Check the path, or list files with other suffixes in a manifest."
        )
    return recordings


def _from_table(path: Path, options: AudioOptions) -> Manifest:
    if reading.is_blank(path):
        return _from_annotations([path], path.parent, path, options)
    if path.suffix.lower() != ".scp":
        return table_manifest(open_table(path, options), options)
    table = read_spaced(path, ["item", "path"], options)
    table.refuse(
        table.filled("path").str.endswith("|"),
        "a Kaldi list's commands are never run. Write a manifest with the columns item and path.",
    )
    return table_manifest(table, options)


def _from_tables(files: list[Path], folder: Path, source: Path, options: AudioOptions) -> Manifest:
    """Several tables as one. An id begins with its table's name, as an annotation file's does."""
    clips, frames, notes, blank = [], [], [], []
    for file in files:
        part, prefix = _from_table(file, options), f"{paths.item_of(file, folder)}/"
        clips += [replace(clip, item=prefix + clip.item) for clip in part.clips]
        frames.append(part.rows.assign(item=prefix + part.rows["item"]))
        notes += part.notes
        blank += part.blank
    return Manifest(
        clips, _as_table(pd.concat(frames), source, options), reading.brief(notes), blank
    )


def _from_files(files: list[Path], folder: Path) -> Manifest:
    manifest = Manifest([Clip(paths.item_of(file, folder), file.absolute()) for file in files])
    if (twins := manifest.items.duplicated(keep=False)).any():
        raise InputError(
            f"{folder}: duplicate items: {listing(files[k].name for k in np.flatnonzero(twins))} "
            "differ only in suffix or in the encoding of an accent. Keep one file for each, or "
            "list them under their own ids in a manifest."
        )
    return manifest


def _from_annotations(
    files: list[Path], folder: Path, source: Path, options: AudioOptions
) -> Manifest:
    stems = _from_files(files, folder).items
    marks, notes = reading.read_annotations(files, stems, options)
    table = _as_table(marks[["item", "label"]].astype("str"), source, options)
    return Manifest(spans.span_clips(marks), table, notes, marks.start.isna().tolist())


def _as_table(rows: pd.DataFrame, source: Path, options: AudioOptions) -> Table:
    """With the labels under the heading that --label_column will look for."""
    rows = rows.rename(columns={"label": options.label_column or "label"})
    return Table.from_frame(rows, source, options)


def table_manifest(table: Table, options: AudioOptions) -> Manifest:
    """A table as clips, with their ids in its column `item`.

    Several raters' rows may share a clip. A row without times and label is blank: it says that its
    recording was checked and found empty.
    """
    table = _renamed(table, options.rename or {})
    path_column = table.find(_PATH_NAMES)
    if path_column is None:
        table, path_column = _with_own_recording(table, options.audio), "path"
    notes = list(table.notes)
    written = table.filled(path_column)
    files = _locate(table, written, options.audio, notes)
    if column := table.find(["digest"]):
        refuse_changed(table.path, files, table.text(column))
    # Two flags of ratings apply to a manifest too, where a command has them.
    ignored = getattr(options, "ignore_columns", None) or []
    rater = table.find([getattr(options, "annotator_column", None), *names.ANNOTATOR])
    rows, span_roles = spans.read_spans(table.without(ignored), files)
    rows["path"] = files
    span_numbers = rows.groupby(list(rows), sort=False, dropna=False).ngroup()

    label = label_column(table)
    blank = np.zeros(len(table), bool)
    if label and any(role.startswith("start") for role in span_roles):
        blank = rows.start.isna() & table.text(label).isin(NO_LABEL)

    id_column = _id_column(table, [path_column, label])
    ids = pd.Series("", rows.index)
    if id_column is not None:
        ids = table.text(id_column)
        table.refuse_blanks(id_column, (ids == "") & ~blank)
    if not ids.all():
        stems = written.map(cache(_without_suffix))
        if rows.start.notna().any() or rows.channel.notna().any():
            # With raters, rows of the very same span are one item.
            stems = spans.numbered_ids(stems, span_numbers if rater else rows.index.to_series())
        ids = ids.mask(ids == "", stems)
    rows["item"] = ids

    roles = {"item": id_column, "path": path_column, **span_roles}
    roles.update(label=label, annotator=rater, group=table.find(names.GROUP))
    notes.insert(0, table.describe_roles("a manifest", roles))
    if rows.start.isna().all():
        item_files = span_numbers[~rows.duplicated()] if id_column or rater else span_numbers
        unread = table.without(["", *roles.values()])
        notes += _shared_files(unread, item_files, asked=options.rename is not None)

    distinct = ~rows.duplicated() | (not rater)
    remedy = (
        "Give each row its own id, or name several columns with --item_column. "
        "If these are labels, name their column with --label_column."
    )
    table.refuse_repeats(ids, ids.duplicated() & distinct, remedy)
    table = table.without([id_column, "item"]).with_text("item", ids)
    return Manifest(spans.span_clips(rows[distinct]), table, notes, blank.tolist())


def label_column(table: Table) -> str | None:
    return table.find([table.options.label_column, *names.MANIFEST_LABEL])


def _renamed(table: Table, renaming: dict[str, str]) -> Table:
    """One flag serves --audio and --queries, so a name that this table lacks is no fault."""
    renamed = {column: new for old, new in renaming.items() if (column := table.find([old]))}
    displaced = {column: f"old {column}" for column in names.among(table.columns, renamed.values())}
    return table.renamed(displaced | renamed)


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
    starts, ends, _ = spans.read_times(table, pd.Series([recording]), points=True)
    # DAS lists each `name` that was not heard, without times, and BirdNET's species may be nocall.
    is_timed = (starts > 0) | (ends > 0)
    unheard = ~is_timed & ("name" in table)
    if species := table.find(["Common name"]):
        unheard |= (table.text(species) == NO_CALL).to_numpy()
    points = (starts == ends) & ~unheard
    blanked = table.cells.take(np.ma.array(range(len(table)), mask=unheard))
    beside = recording.parent == table.path.absolute().parent
    written = [recording.name if beside else str(recording)] * len(table)
    table = replace(table, cells=blanked).with_text("path", written)
    if points.any():
        note = (
            f"{table}: {number_of(points.sum(), 'points have', 'point has')} no length, and so no "
            "clip."
        )
        table = table.keep(~points).with_note(note)
    label = table.find(["name", "cluster"], table.options.item_columns)  # DAS and WhisperSeg
    if label is None or label_column(table):
        return table
    note = f"{table}: the labels are in the column {label}."
    return table.renamed({label: "label"}).with_note(note)


def _locate(table: Table, written: pd.Series, audio: Path | None, notes: list[str]) -> pd.Series:
    """The local file for each path of a column."""
    folder = table.path.absolute().parent
    local, moved = {}, {}
    for position, name in written.drop_duplicates().items():
        if file := find_moved(table.path, name, audio):
            local[name] = moved[name] = str(file)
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
            f"{number_of(len(moved), 'recordings are', 'recording is')} not where "
            f"{table.path.name} says, but near it: {example} is {moved[example]}."
        )
    return written.map(local)


def _id_column(table: Table, taken: list[str | None]) -> str | None:
    """A manifest may have none: its paths, its labels and R's row numbers are not one."""
    item = table.find_item_column()
    is_row_number = item in names.INDEX and table.text(item).str.isdigit().all()
    return None if is_row_number or item in taken else item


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
    for column in table.distinct_columns:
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
