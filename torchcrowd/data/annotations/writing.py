"""Exporting spans for other tools, and for other commands."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import pandas as pd

from torchcrowd.data.annotations import audacity, elan, praat, raven
from torchcrowd.data.annotations.marks import TIER, Export, OwnFile, time_order
from torchcrowd.data.annotations.own_files import find_own_files
from torchcrowd.data.audio import Clip
from torchcrowd.data.locating import with_digests
from torchcrowd.data.options import AnnotationFormat, ExportOptions
from torchcrowd.data.spans import BOX_COLUMNS, SPAN_COLUMNS, as_manifest
from torchcrowd.errors import InputError, Say, listing

_WRITERS = {
    "textgrid": (praat.write, ".TextGrid"),
    "elan": (elan.write, ".eaf"),
    "audacity": (audacity.write, ".txt"),
    "raven": (raven.write, ".selections.txt"),
}


class Exporter:
    """`--export` and `--add_to`. Make it before the work, to refuse a wrong file at once."""

    def __init__(self, options: ExportOptions, clips: Sequence[Clip], warn: Say) -> None:
        self.formats = options.export
        self.add_to: list[OwnFile] = []
        if options.add_to:
            recordings = [clip.path for clip in clips]
            self.add_to, others = find_own_files(options.add_to, recordings, options)
            if others:
                warn(f"These files of --add_to belong to no recording: {listing(others)}.")
        if late := [
            file.path
            for file in self.add_to
            if file.origin < 0 and file.path.suffix.lower() == ".eaf"
        ]:
            warn(
                f"An offset makes {listing(late)} begin after the recording does, and ELAN has no "
                "times below 0. Earlier spans are only in the run's tables."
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
    """Write `folder/<format>/<recording>.torchcrowd.<suffix>` and `folder/zerospeech.txt`.

    `spans` is a span table with a `label`, which may lack the channel and the box. It may have
    `seconds` (the file's length), and `confidence` or `score`. Files are named after recordings,
    never after ids. If `folder` is yet to be moved, links are made from `home`. The export of a
    recording that has a file in `add_to` (see `find_own_files`) is a copy of that, with new tiers.
    They leave out the `own` spans, a search's examples, that it has already. Returns the files.
    """
    rows = spans.reindex(columns=[*SPAN_COLUMNS, "seconds", "score"])
    rows["label"] = spans.label.astype(str).str.replace(r"[\x00-\x1f]", " ", regex=True)
    rows["score"] = spans.get("confidence", rows.score)
    rows["own"] = spans.get("own", False)
    rows["channel"] = rows.channel.astype("Int64") + 1
    rows = rows.astype({"start": float, "end": float, "score": float})
    rows = rows.fillna({"channel": 0, "low_hz": 0, "high_hz": 0, "seconds": 0})
    if unknown := set(formats) - {*_WRITERS, "zerospeech"}:
        raise InputError(f"{listing(unknown)}: no such format. Choose from {listing(_WRITERS)}.")
    written = []
    if "zerospeech" in formats:
        folder.mkdir(parents=True, exist_ok=True)
        written.append(_write_classes(rows, folder / "zerospeech.txt"))

    by_recording = defaultdict(list)
    for row in sorted(rows.to_dict("records"), key=time_order):
        # This removes `..`, but keeps a link's own name.
        by_recording[Path(os.path.abspath(row["path"]))].append(row)  # noqa: PTH100
    bases = {(file.recording, file.path.suffix.lower()): file for file in add_to}
    for recording, stem in _stems(list(by_recording)).items():
        for name, (write, suffix) in _WRITERS.items():
            base = bases.get((recording.resolve(), suffix.lower()))
            if not base and name not in formats:
                continue
            path = Path(name, f"{stem}.{TIER}{suffix}")
            marks = by_recording[recording]
            if base:
                if path.name.casefold() == base.path.name.casefold():  # theirs began as an export
                    path = path.with_suffix(f".2{suffix}")
                marks = [
                    row | {edge: row[edge] + base.origin for edge in ("start", "end")}
                    for row in marks
                ]
                marks = [row for row in marks if not (row["own"] and base.has(row))]
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            opened_in = ((home or folder) / path).parent.resolve()
            written += write(Export(marks, recording, folder / path, opened_in, base))
    return written


def labelled_manifest(spans: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Hits or terms as a manifest with these further columns: each span has an id of its own."""
    number = spans.groupby("label").cumcount() + 1
    spans = spans.assign(recording=spans["item"], item=spans.label + "#" + number.astype(str))
    usual = ["item", "path", "start", "end", "label", "channel", *BOX_COLUMNS, "recording", "group"]
    return with_digests(as_manifest(spans.filter([*usual, *columns])))


def _stems(recordings: list[Path]) -> dict[Path, str]:
    """Paths below the recordings' common folder. `a.wav` beside `a.flac` keep their suffixes."""
    # Files on several Windows drives have no common folder, so each drive becomes one.
    rooted = [
        PurePosixPath("/", re.sub(r"\W+", "_", path.drive).strip("_"), *path.parts[1:])
        for path in recordings
    ]
    common = posixpath.commonpath([str(path.parent) for path in rooted] or ["/"])
    stems = [path.with_suffix("") for path in rooted]
    counts = Counter(stems)
    return {
        recording: str((stem if counts[stem] == 1 else path).relative_to(common))
        for recording, path, stem in zip(recordings, rooted, stems, strict=True)
    }


def _write_classes(spans: pd.DataFrame, path: Path) -> Path:
    """The ZeroSpeech class file: a numbered class per label, then its members.

    Its fields cannot hold spaces.
    """
    with path.open("w", encoding="utf-8") as file:
        for number, (_, members) in enumerate(spans.groupby("label", sort=False)):
            file.write(f"Class {number}\n")
            for span in members.itertuples():
                name = re.sub(r"\s", "_", str(span.item))
                file.write(f"{name} {span.start:.4f} {span.end:.4f}\n")
            file.write("\n")
    return path
