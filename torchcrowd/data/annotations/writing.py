"""Exporting spans for other tools."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import pandas as pd

from torchcrowd.data.annotations import audacity, elan, praat, raven
from torchcrowd.data.annotations.marks import TIER, Export, OwnFile, Span
from torchcrowd.data.annotations.own_files import OWN_FORMATS, find_own_files
from torchcrowd.data.audio import Clip
from torchcrowd.data.options import AnnotationFormat, ExportOptions
from torchcrowd.errors import listing

_WRITERS = {
    "textgrid": (praat.write, ".TextGrid"),
    "elan": (elan.write, ".eaf"),
    "audacity": (audacity.write, ".txt"),
    "raven": (raven.write, ".selections.txt"),
}


class Exporter:
    """`--export` and `--add_to`. Make it before the work, to refuse a wrong file at once."""

    def __init__(
        self, options: ExportOptions, clips: Sequence[Clip], warn: Callable[[str], None]
    ) -> None:
        self.formats = options.export
        self.add_to: list[OwnFile] = []
        if options.add_to:
            recordings = [clip.path for clip in clips]
            self.add_to, others = find_own_files(options.add_to, recordings, options)
            if others:
                warn(
                    f"{len(others):,} files of --add_to belong to no recording ({listing(others)})."
                )

    def write(self, spans: pd.DataFrame, folder: Path, out: Path | None) -> None:
        """The run's `folder` will be renamed to `out`, where ELAN's relative links must work."""
        if self.formats or self.add_to:
            home = out and out / "annotations"
            write_annotations(
                spans, folder / "annotations", self.formats, home=home, add_to=self.add_to
            )


def write_annotations(
    spans: pd.DataFrame,
    folder: Path,
    formats: Sequence[AnnotationFormat],
    *,
    home: Path | None = None,
    add_to: Sequence[OwnFile] = (),
) -> list[Path]:
    """Write `folder/<format>/<recording>.torchcrowd.<suffix>`, and `folder/zerospeech.txt`; return
    the files.

    `spans` has the columns path, item, start, end (seconds in the file) and label. It may have
    `seconds` (the file's length), `channel` (from 0), `confidence` or `score`, and a frequency box
    as `low_hz` and `high_hz`. Files are named after recordings, never after ids. If `folder` is yet
    to be moved, links are made from `home`. The export of a recording that has a file in `add_to`
    (see `find_own_files`) is a copy of that, with new tiers.
    """
    spans = spans.assign(label=spans.label.astype(str).str.replace(r"[\x00-\x1f]", " ", regex=True))
    written = []
    if "zerospeech" in formats:
        folder.mkdir(parents=True, exist_ok=True)
        written.append(folder / "zerospeech.txt")
        _write_classes(spans, written[-1])
    by_recording: dict[Path, list[Span]] = {}
    lengths = {}
    score_column = "confidence" if "confidence" in spans else "score"
    for row in spans.itertuples():
        recording = Path(os.path.abspath(row.path))  # noqa: PTH100 (removes `..` but keeps a link's own name)
        channel, *numbers = (
            _optional(row, name) for name in ("channel", "low_hz", "high_hz", score_column)
        )
        span = Span(
            float(row.start),
            float(row.end),
            row.label,
            (),
            None if channel is None else int(channel),
            *numbers,
        )
        by_recording.setdefault(recording, []).append(span)
        lengths[recording] = getattr(row, "seconds", 0.0)
    bases: dict[Path, dict[str, OwnFile]] = defaultdict(dict)
    for own in add_to:
        bases[own.recording.resolve()][OWN_FORMATS[own.path.suffix.lower()]] = own
    for recording, stem in _stems(list(by_recording)).items():
        wanted: dict[str, OwnFile | None] = {name: None for name in formats if name != "zerospeech"}
        for name, base in {**wanted, **bases[recording.resolve()]}.items():
            write, suffix = _WRITERS[name]
            path = folder / name / f"{stem}.{TIER}{suffix}"
            # Theirs began as an export.
            if base and path.name.casefold() == base.path.name.casefold():
                path = path.with_suffix(f".2{suffix}")
            path.parent.mkdir(parents=True, exist_ok=True)
            opened_in = ((home or folder) / path.relative_to(folder)).parent.resolve()
            written += write(
                Export(
                    by_recording[recording], recording, lengths[recording], path, opened_in, base
                )
            )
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
    rooted = [
        PurePosixPath("/", re.sub(r"\W+", "_", path.drive).strip("_"), *path.parts[1:])
        for path in paths
    ]
    common = posixpath.commonpath([path.parent for path in rooted])
    return [path.relative_to(common) for path in rooted]


def _write_classes(spans: pd.DataFrame, path: Path) -> None:
    """The ZeroSpeech class file: a numbered class per label, then its members.

    Its fields cannot hold spaces.
    """
    with path.open("w", encoding="utf-8") as file:
        for number, (_, members) in enumerate(spans.groupby("label", sort=False)):
            file.write(f"Class {number}\n")
            for item, start, end in zip(members["item"], members.start, members.end, strict=True):
                name = re.sub(r"\s", "_", str(item))
                file.write(f"{name} {start:.4f} {end:.4f}\n")
            file.write("\n")
