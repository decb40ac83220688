"""Time spans in the files of Audacity, Praat, Raven and ELAN."""

import csv
import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import pandas as pd
import pyarrow as pa
from praatio import textgrid
from praatio.utilities.errors import PraatioException
from praatio.utilities.textgrid_io import parseTextgridStr
from pympi.Elan import Eaf

from torchcrowd.data.audio import probe
from torchcrowd.data.delimited import read_text
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.names import name_key
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.table import Table, escape
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing

TIER = "torchcrowd"

_NUMBER = r" *(-?[0-9]+(?:[.,][0-9]*)?(?:e-?[0-9]+)?) *"
LABEL_LINE = re.compile(rf"{_NUMBER}\t{_NUMBER}(?:\t([^\t]*))?")
_FREQUENCY_LINE = re.compile(rf"\\\t{_NUMBER}\t{_NUMBER}")

_DECIMALS = 4  # Any finer and a time near 0 is written with an exponent, which praatio cannot read.

BEGIN, END, OFFSET = "Begin Time (s)", "End Time (s)", "File Offset (s)"
_LOW, _HIGH = "Low Freq (Hz)", "High Freq (Hz)"
_FILES = ("Begin Path", "Begin File")
_BUILT_IN = ("Selection", "View", "Channel", *_FILES, "End Path", "End File", "Begin Date", "Begin Clock Time")


@dataclass(frozen=True)
class Span:
    """Seconds in a recording. `recording` lists the paths that the file gives for it, best first, if it gives any."""

    start: float
    end: float
    label: str
    recording: tuple[str, ...] = ()
    channel: int | None = None
    low: float | None = None
    high: float | None = None

    def __lt__(self, other: "Span") -> bool:
        return (self.start, self.end, self.label) < (other.start, other.end, other.label)


def read_audacity(path: Path, options: AudioOptions) -> list[Span]:
    """The region labels. A point label has no length, so it is no clip."""
    spans: list[Span] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path, options.encoding)), 1):
        if match := LABEL_LINE.fullmatch(line.rstrip()):
            spans.append(Span(_audacity_number(match[1]), _audacity_number(match[2]), (match[3] or "").strip()))
        elif spans and (match := _FREQUENCY_LINE.fullmatch(line.rstrip())):
            low, high = _audacity_number(match[1]), _audacity_number(match[2])  # -1 is Audacity's "no limit"
            spans[-1] = replace(spans[-1], low=low if low > 0 else None, high=high if high > 0 else None)
        elif line.strip():
            raise InputError(f"{path}, line {number}: expected start, end and label between tabs. Correct the line.")
    return [span for span in spans if span.start != span.end]


def write_audacity(spans: Sequence[Span], path: Path, recording: Path, seconds: float) -> None:
    lines = []
    for span in sorted(spans):
        lines.append(f"{span.start:.6f}\t{span.end:.6f}\t{span.label}\n")
        if span.high is not None:
            lines.append(f"\\\t{span.low or 0:.6f}\t{span.high:.6f}\n")
    path.write_text("".join(lines), "utf-8")


def read_textgrid(path: Path, options: AudioOptions) -> list[Span]:
    """The labelled intervals of one tier."""
    text = read_text(path, options.encoding).rstrip() + "\n"
    if re.search(r"^\s*xmin ?= ?-[0.]*[1-9]", text, re.MULTILINE):  # praatio would drop the sign
        raise InputError(f"{path}: some times are negative. Shift the TextGrid in Praat to start at 0.")
    try:
        tiers = [tier for tier in parseTextgridStr(text, True)["tiers"] if tier["class"] == "IntervalTier"]
        intervals = [[Span(float(start), float(end), label) for start, end, label in tier["entries"]] for tier in tiers]
    except (PraatioException, ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"{path}: not a complete TextGrid. Open it in Praat and save it as a text file.") from error
    chosen = _choose_tiers(path, [tier["name"] for tier in tiers], options.tier)
    spans = []
    for tier, found in zip(tiers, intervals, strict=True):
        if tier["name"] not in chosen:
            continue
        # Praat fills a tier with blank intervals up to its end; praatio reads a cut file without complaint.
        if any(not span.label for span in found) and found[-1].end < tier["xmax"] - 0.01 and tier is tiers[-1]:
            raise InputError(f"{path}: the tier {tier['name']} breaks off at {found[-1].end:g} s. Restore the file.")
        spans += [span for span in found if span.label]
    return sorted(spans)


def write_textgrid(spans: Sequence[Span], path: Path, recording: Path, seconds: float) -> None:
    spans = [replace(span, start=round(span.start, _DECIMALS), end=round(span.end, _DECIMALS)) for span in spans]
    seconds = max(seconds, *(span.end for span in spans))
    grid = textgrid.Textgrid()
    for name, tier in _spread_over_tiers(spans).items():
        grid.addTier(textgrid.IntervalTier(name, [(span.start, span.end, span.label) for span in tier], 0, seconds))
    grid.save(str(path), "long_textgrid", includeBlankSpaces=True)


def read_raven(path: Path, options: AudioOptions) -> list[Span]:
    """One span per selection and channel, timed within its own file."""
    table = _one_row_per_selection(open_table(path, options))
    columns = (BEGIN, END, OFFSET, _LOW, _HIGH, "Channel")
    begin, end, offset, low, high, channel = (table.numbers_or_nan(table.find([name])) for name in columns)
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
        for row, label in enumerate(_raven_labels(table, options))
        if end[row] != begin[row]
    ]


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


def read_elan(path: Path, options: AudioOptions) -> list[Span]:
    """The annotations of one tier. Those of a dependent tier take their times from their parents."""
    try:
        document = Eaf(path, suppress_version_warning=True)
        times = _annotation_times(document)
        # A project with a film and its sound links both; the sound is what we analyse.
        links: list[dict[str, str]] = [*document.media_descriptors, {}]
        linked = min(links, key=lambda link: "audio" not in link.get("MIME_TYPE", ""))
        origin = int(linked.get("TIME_ORIGIN", 0))
    except Exception as error:  # pympi raises a bare Exception for bad XML.
        raise InputError(f"{path}: not a complete ELAN document. Open it in ELAN and save it again.") from error
    urls = (linked.get(key) for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL"))
    recording = tuple(name for url in urls if url for name in _local_names(url))
    used = [name for name, (aligned, referring, *_) in document.tiers.items() if aligned or referring]
    spans = []
    for tier in _choose_tiers(path, used, options.tier):
        aligned, referring, *_ = document.tiers[tier]
        labels = {key: entry[2] for key, entry in aligned.items()} | {key: entry[1] for key, entry in referring.items()}
        for key, label in labels.items():
            start, end = times[key]
            spans.append(Span((start + origin) / 1000, (end + origin) / 1000, label.strip(), recording))
    return sorted(spans)


def write_elan(spans: Sequence[Span], path: Path, recording: Path, seconds: float) -> None:
    document = Eaf(author="torchcrowd")
    document.remove_tier("default")
    relative = None
    if recording.drive.lower() == path.absolute().drive.lower():  # no relative path crosses Windows drives
        relative = Path(os.path.relpath(recording, path.parent)).as_posix()
    document.add_linked_file(recording.as_uri(), relative, mimetypes.guess_type(recording.name)[0] or "audio/*")
    for name, tier in _spread_over_tiers(spans).items():
        document.add_tier(name)
        for span in tier:
            start = round(span.start * 1000)
            document.add_annotation(name, start, max(round(span.end * 1000), start + 1), span.label)
    document.to_file(str(path))


def _spread_over_tiers(spans: Sequence[Span]) -> dict[str, list[Span]]:
    """A tier cannot hold overlapping intervals, so they go to `torchcrowd (2)`, `torchcrowd (3)` and so on."""
    tiers: list[list[Span]] = []
    for span in sorted(spans):
        if (free := next((tier for tier in tiers if tier[-1].end <= span.start), None)) is None:
            tiers.append([span])
        else:
            free.append(span)
    return {TIER if number == 1 else f"{TIER} ({number})": tier for number, tier in enumerate(tiers, 1)}


def _choose_tiers(path: Path, tiers: Collection[str], wanted: str | None) -> list[str]:
    """The tier called `wanted`, in any case or in the plural, or else the only one. Our overflow tiers count as one."""
    families = {tier: re.sub(rf"^{TIER} \([0-9]+\)$", TIER, tier) for tier in tiers}
    choices = list(dict.fromkeys(families.values()))
    if wanted is None:
        if len(choices) > 1:
            raise InputError(f"{path}: there are several tiers ({listing(choices)}). Choose one with --tier.")
        return list(tiers)
    alike = [name for name in choices if name_key(name) in (name_key(wanted), name_key(f"{wanted}s"))]
    if wanted not in choices and len(alike) != 1:
        raise InputError(
            f"{path}: no tier of intervals is called {wanted}. Its tiers are {listing(choices)}; see --tier."
        )
    return [tier for tier in tiers if families[tier] == (wanted if wanted in choices else alike[0])]


def _audacity_number(text: str) -> float:
    return float(text.replace(",", "."))


def _one_row_per_selection(table: Table) -> Table:
    """Raven repeats a selection for each open view; the spectrogram's row has the frequencies."""
    if (view := table.find(["View"])) is None or table.find(["Selection"]) is None:
        return table
    same = [column for name in ("Selection", "Channel", BEGIN, *_FILES) if (column := table.find([name]))]
    rows = pd.DataFrame({column: table.text(column) for column in same})
    preferred = rows.iloc[np.argsort(~table.text(view).str.startswith("Spectrogram").to_numpy(), kind="stable")]
    return table.keep(~preferred.duplicated().sort_index().to_numpy())


def _raven_labels(table: Table, options: AudioOptions) -> list[str]:
    if options.label_column is not None:
        return table.text(table.require(options.label_column, "--label_column")).tolist()
    # Raven's own measurements end in their unit.
    added = [column for column in table.columns if column not in _BUILT_IN and not column.endswith(")")]
    added = [column for column in added if (table.text(column) != "").any()]
    usual = table.find(["Annotation", "label"])
    if usual not in added and len(added) > 1:
        raise InputError(f"{table}: any of {listing(added)} could hold the labels. Choose with --label_column.")
    return table.text(usual if usual and usual in added else added[0]).tolist() if added else [""] * len(table)


def _local_names(url: str) -> list[str]:
    """ELAN writes some links percent-encoded and some not. Of a remote link, only the file's name is used."""
    scheme, _, rest = url.partition(":")
    name = rest.lstrip("/") if scheme == "file" and rest.startswith("/.") else url.removeprefix("file://")
    if urlsplit(url).scheme not in ("", "file"):
        name = name.rpartition("/")[2]
    return [name, unquote(name)]


def _annotation_times(document: Eaf) -> dict[str, tuple[float, float]]:
    slots = dict(document.timeslots)
    times: dict[str, tuple[float, float]] = {}
    for aligned, referring, *_ in sorted(document.tiers.values(), key=lambda tier: _tier_depth(document, tier)):
        _interpolate_slots(slots, {entry[0]: entry[1] for entry in aligned.values()})
        times |= {key: (float(slots[entry[0]]), float(slots[entry[1]])) for key, entry in aligned.items()}
        # A symbolic subdivision has no times of its own: ELAN shows equal parts, each linked to the one before.
        children: dict[str, dict[str | None, str]] = defaultdict(dict)
        for key, (parent, _, previous, _) in referring.items():
            children[parent][previous] = key
        for parent, after in children.items():
            edges = np.linspace(*times[parent], len(after) + 1).tolist()
            key = None
            for start, end in pairwise(edges):
                key = after[key]
                times[key] = (start, end)
    if len(times) < len(document.annotations):
        raise ValueError("an annotation hangs from no parent")
    return times


def _tier_depth(document: Eaf, tier: Any) -> int:
    parent = tier[2].get("PARENT_REF")
    return 0 if parent is None else 1 + _tier_depth(document, document.tiers[parent])


def _interpolate_slots(slots: dict[str, float | None], following: dict[str, str]) -> None:
    """Boundaries inside a time subdivision may have no time. Space them evenly between those that have one."""
    for first in [slot for slot in following if slots[slot] is not None]:
        chain = [first, following[first]]
        while slots[chain[-1]] is None and len(chain) <= len(following):
            chain.append(following[chain[-1]])
        times = np.linspace(slots[first], slots[chain[-1]], len(chain))  # type: ignore[arg-type]
        slots.update(zip(chain, times.tolist(), strict=True))
