"""Exporting spans for other tools."""

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import pandas as pd

from torchcrowd.data.annotations import audacity, elan, praat, raven
from torchcrowd.data.annotations.marks import Export, Span
from torchcrowd.data.options import AnnotationFormat

_WRITERS = {
    "textgrid": (praat.write, ".TextGrid"),
    "elan": (elan.write, ".eaf"),
    "audacity": (audacity.write, ".txt"),
    "raven": (raven.write, ".Table.1.selections.txt"),
}


def write_annotations(
    spans: pd.DataFrame, folder: Path, formats: Sequence[AnnotationFormat], *, home: Path | None = None
) -> list[Path]:
    """Write `folder/<format>/<recording>.<suffix>` for each recording, and `folder/zerospeech.txt`; return the files.

    `spans` has the columns path, item, start, end (seconds in the file) and label, and may have `seconds`, the file's
    length, `channel` (from 0), and a frequency box as `low_hz` and `high_hz`.
    Files are named after recordings, never after ids. If `folder` is yet to be moved, links are made from `home`.
    """
    spans = spans.assign(label=spans.label.astype(str).str.replace(r"[\x00-\x1f]", " ", regex=True))
    written = []
    if "zerospeech" in formats:
        folder.mkdir(parents=True, exist_ok=True)
        written.append(folder / "zerospeech.txt")
        _write_classes(spans, written[-1])
    by_recording: dict[Path, list[Span]] = {}
    lengths = {}
    for row in spans.itertuples():
        recording = Path(os.path.abspath(row.path))  # noqa: PTH100 (removes `..` but keeps a link's own name)
        channel, low, high = (_optional(row, name) for name in ("channel", "low_hz", "high_hz"))
        span = Span(
            float(row.start), float(row.end), row.label, (), None if channel is None else int(channel), low, high
        )
        by_recording.setdefault(recording, []).append(span)
        lengths[recording] = getattr(row, "seconds", 0.0)
    for recording, stem in _stems(list(by_recording)).items():
        for name in dict.fromkeys(name for name in formats if name != "zerospeech"):
            write, suffix = _WRITERS[name]
            path = folder / name / f"{stem}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            opened_in = ((home or folder) / path.relative_to(folder)).parent.resolve()
            written += write(Export(by_recording[recording], recording, lengths[recording], path, opened_in))
    return written


def _optional(row: tuple, name: str) -> Any:
    value = getattr(row, name, None)
    return None if pd.isna(value) else value


def _stems(recordings: list[Path]) -> dict[Path, str]:
    """Paths below the recordings' common folder. `a.wav` beside `a.flac` keep their suffixes."""
    if not recordings:
        return {}
    names = _below_common_folder(recordings)
    shared = pd.Index([name.with_suffix("") for name in names]).duplicated(keep=False)
    return {
        recording: (name if twin else name.with_suffix("")).as_posix()
        for recording, name, twin in zip(recordings, names, shared, strict=True)
    }


def _below_common_folder(paths: Sequence[PurePath]) -> list[PurePath]:
    """Files on several Windows drives have no common folder, so each drive becomes one."""
    rooted = [PurePosixPath("/", re.sub(r"\W+", "_", path.drive).strip("_"), *path.parts[1:]) for path in paths]
    common = posixpath.commonpath([path.parent for path in rooted])
    return [path.relative_to(common) for path in rooted]


def _write_classes(spans: pd.DataFrame, path: Path) -> None:
    """The ZeroSpeech class file: a numbered class per label, then its members. Its fields cannot hold spaces."""
    with path.open("w", encoding="utf-8") as file:
        for number, (_, members) in enumerate(spans.groupby("label", sort=False)):
            file.write(f"Class {number}\n")
            for item, start, end in zip(members["item"], members.start, members.end, strict=True):
                name = re.sub(r"\s", "_", str(item))
                file.write(f"{name} {start:.4f} {end:.4f}\n")
            file.write("\n")
