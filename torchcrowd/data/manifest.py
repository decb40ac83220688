"""What `--audio` and `--queries` name, as a list of clips."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import pyarrow as pa

from torchcrowd.data import media
from torchcrowd.data.annotations.reading import find_reader, read_annotation
from torchcrowd.data.audio import Clip
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.tables import TABLE_SUFFIXES, open_table
from torchcrowd.data.tabular import names
from torchcrowd.data.tabular.table import Table
from torchcrowd.errors import InputError, listing

BOX_COLUMNS = ["low_hz", "high_hz"]
_LOW_NAMES = (BOX_COLUMNS[0], "lowfreq", "lowfreq(hz)", "lowfreqhz", "lowfrequency", "freqlow")
_HIGH_NAMES = (BOX_COLUMNS[1], "highfreq", "highfreq(hz)", "highfreqhz", "highfrequency", "freqhigh")


@dataclass(frozen=True)
class Manifest:
    """`source` is the table or annotations that listed the clips, with an `item` column; None for plain files."""

    clips: list[Clip]
    source: Table | None = None

    @property
    def items(self) -> pd.Index:
        return pd.Index([clip.item for clip in self.clips], dtype="str", name="item")

    @property
    def table(self) -> pd.DataFrame:
        """The other columns as text ('' for a blank), indexed by item. `label` and `group` have those very names."""
        if self.source is None:
            return pd.DataFrame(index=self.items)
        chosen = getattr(self.source.options, "label_column", None)
        label = self.source.find([chosen or "label", *names.MANIFEST_LABEL])
        renamed = {label: "label", self.source.find(names.GROUP): "group"}
        columns = [column for column in self.source.columns if self.source.columns.count(column) == 1]
        columns.sort(key=lambda column: column in renamed)  # A chosen label column wins over one called label.
        cells = {renamed.get(column, column): self.source.text(column) for column in columns}
        return pd.DataFrame(cells).set_index("item")


def read_manifest(path: Path, options: AudioOptions) -> Manifest:
    """List the clips of a file, folder, manifest, annotation file or wildcard. No recording is opened."""
    if path.is_dir():
        return _from_files(_folder_contents(path), path)
    if not path.exists():
        return _from_wildcard(path, options)
    if find_reader(path, options):
        return _from_annotations([path], path.parent, path, options)
    if path.suffix.lower() in TABLE_SUFFIXES and not is_frame_file(path):
        return _from_table(open_table(path, options))
    return _from_files([path], path.parent)


def _folder_contents(folder: Path) -> list[Path]:
    """Recordings; failing those, files of frames; failing those, folders of video frames."""
    files = media.visible_files(folder)
    images = media.with_suffixes(files, media.IMAGE_SUFFIXES)
    found = (
        media.with_suffixes(files, media.RECORDING_SUFFIXES)
        or [file for file in files if is_frame_file(file)]
        or list(dict.fromkeys(image.parent for image in images))
    )
    if not found:
        raise InputError(
            f"{folder}: the folder holds no recording ({listing(media.AUDIO_SUFFIXES, 4)}). "
            "Check the path, or list files with other suffixes in a manifest."
        )
    return found


def _from_wildcard(pattern: Path, options: AudioOptions) -> Manifest:
    files, folder = media.expand_wildcard(pattern)
    if find_reader(files[0], options):
        return _from_annotations(files, folder, pattern, options)
    return _from_files(files, folder)


def _from_files(files: list[Path], folder: Path) -> Manifest:
    manifest = Manifest([Clip(media.item_of(file, folder), file.absolute()) for file in files])
    if (twins := manifest.items.duplicated(keep=False)).any():
        raise InputError(
            f"{folder}: duplicate items: {listing(files[k].name for k in np.flatnonzero(twins))} differ only in suffix "
            "or in the encoding of an accent. Keep one file for each, or list them under their own ids in a manifest."
        )
    return manifest


def _from_annotations(files: list[Path], folder: Path, source: Path, options: AudioOptions) -> Manifest:
    stems = _from_files(files, folder).items
    marked = [pair for file, name in zip(files, stems, strict=True) for pair in read_annotation(file, name, options)]
    clips, labels = [clip for clip, _ in marked], [label for _, label in marked]
    if not clips:
        raise InputError(f"{source}: no interval is marked. Mark some, or choose another --tier.")
    frame = pd.DataFrame({"item": [clip.item for clip in clips], options.label_column or "label": labels})
    return Manifest(clips, Table.from_frame(frame, source, options))


def _from_table(table: Table) -> Manifest:
    if (path_column := table.find(names.PATH)) is None:
        raise InputError(
            f"{table}: a manifest needs a column called path; the header reads {listing(table.columns)}. "
            "Add or rename one, or give the folder of recordings instead."
        )
    written = table.filled(path_column).tolist()
    for position, path in enumerate(written):
        if not media.is_local(path):
            raise InputError(
                f"{table.place(position, path_column)}: {path} is not a local file. "
                "Download it, and give its path relative to the manifest."
            )
    starts, ends = map(_optional, read_times(table))
    lows, highs = map(_optional, _read_boxes(table))
    if (item := _id_column(table, path_column)) is None:
        ids = _ids_from_paths(written, segments=any(start is not None for start in starts))
    else:
        ids = table.text(item).tolist()
    kept = [position for position, column in enumerate(table.columns) if column != item]
    table = replace(table, cells=table.cells.select(kept).append_column("item", pa.array(ids, pa.string())))
    ids = table.unique_ids("item", "Give each row its own id.").tolist()
    paths = {path: media.local_path(table.path.absolute().parent, path) for path in set(written)}
    rows = zip(ids, written, starts, ends, lows, highs, strict=True)
    clips = [Clip(name, paths[path], start, end, low=low, high=high) for name, path, start, end, low, high in rows]
    return Manifest(clips, table)


def _optional(numbers: np.ndarray) -> list[float | None]:
    return [None if math.isnan(number) else number for number in numbers.tolist()]


def _read_boxes(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest frequency of each row in Hz; NaN for no limit."""
    columns = [table.find(_LOW_NAMES), table.find(_HIGH_NAMES)]
    if not any(columns) and all(bare := [table.find(["low"]), table.find(["high"])]):
        with suppress(InputError):  # without their unit, these may be anything, so they are never refused
            return _checked_boxes(table, bare)
    return _checked_boxes(table, columns)


def _checked_boxes(table: Table, columns: list[str | None]) -> tuple[np.ndarray, np.ndarray]:
    lows, highs = (table.numbers([name])[:, 0] if name else np.full(len(table), np.nan) for name in columns)
    if len(wrong := np.flatnonzero((lows < 0) | (highs <= np.nan_to_num(lows)))):
        raise InputError(
            f"{table.place(wrong[0])}: the band from {lows[wrong[0]]:g} to {highs[wrong[0]]:g} Hz is impossible. "
            f"Give 0 <= low < high in rows {listing(table.rows[wrong])}."
        )
    return np.where(lows > 0, lows, np.nan), highs


def _id_column(table: Table, path_column: str) -> str | None:
    """A manifest may have none: its paths, or R's row numbers, are not one."""
    item = table.find_item_column()
    if item is None or item == path_column or (names.is_index(item) and table.text(item).str.isdigit().all()):
        return None
    return item


def _ids_from_paths(written: list[str], *, segments: bool) -> list[str]:
    paths = [PurePosixPath(path.replace("\\", "/")) for path in written]
    ids = pd.Series([str(path).removesuffix(path.suffix) for path in paths])
    return (ids + "#" + (ids.groupby(ids).cumcount() + 1).astype(str) if segments else ids).tolist()


def read_times(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The start and end of each row in seconds: both NaN for a whole file, the end NaN for "to the end"."""
    start, end = table.find(names.START), table.find(names.END)
    if start is None and end is None:
        return np.full(len(table), np.nan), np.full(len(table), np.nan)
    if start is None or end is None:
        raise InputError(
            f"{table}: there is a column {start or end}, but spans need both start and end. Add the other."
        )
    starts, ends = table.numbers([start, end]).T
    starts = np.where(np.isnan(starts) & ~np.isnan(ends), 0.0, starts)
    if len(wrong := np.flatnonzero((starts < 0) | (ends <= starts))):
        raise InputError(
            f"{table.place(wrong[0])}: the span from {starts[wrong[0]]:g} to {ends[wrong[0]]:g} s is impossible. "
            f"Give 0 <= start < end in rows {listing(table.rows[wrong])}."
        )
    return starts, ends
