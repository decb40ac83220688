"""Files of a span to a line: Audacity's labels, which BirdNET writes too, and TIMIT's words."""

import re
from collections import defaultdict
from math import isnan
from pathlib import Path

from torchcrowd.data.annotations.marks import NO_CALL, Annotation, Export, Row, UnusableError
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import read_text

_NUMBER = r" *(-?[0-9]+(?:[.,][0-9]*)?(?:[eE][-+]?[0-9]+)?) *"
# BirdNET puts its confidence after the species. Four numbers are a frame, not a label.
LABEL_LINE = re.compile(
    rf"{_NUMBER}\t{_NUMBER}(?:\t([^\t]*)|\t(?!{_NUMBER}\t)([^\t]+)\t{_NUMBER})?"
)
FREQUENCY_LINE = re.compile(rf"\\\t{_NUMBER}\t{_NUMBER}")
TIMIT_LINE = re.compile(r"([0-9]+)\s+([0-9]+)\s+(\S+)")
_OUR_SCORE = re.compile(r" ?\(score -?[0-9][-+.e0-9]*\)$")
_CHANNEL = re.compile(r".+\.channel([1-9][0-9]*)")


def read(path: Path, options: AudioOptions) -> Annotation:
    named = _CHANNEL.fullmatch(path.stem)
    channel = int(named[1]) - 1 if named else None
    spans: list[Row] = []
    notes = []
    for number, line in _lines(path, options):
        if match := LABEL_LINE.fullmatch(line):
            start, end, text, _, species, confidence = match.groups()
            label = _OUR_SCORE.sub("", (text or species or "").strip())
            if species != NO_CALL:
                times = {"start": _number(start), "end": _number(end)}
                spans.append(times | {"label": label, "channel": channel})
            if confidence:
                notes = ["The number after each label, BirdNET's confidence, is unused."]
        elif spans and (match := FREQUENCY_LINE.fullmatch(line)):
            spans[-1].update(low_hz=_number(match[1]), high_hz=_number(match[2]))
        else:
            raise UnusableError(
                f"{path}, line {number}: expected start, end and label between tabs. Correct the "
                "line."
            )
    return Annotation(spans, notes)


def read_timit(path: Path, options: AudioOptions) -> Annotation:
    spans = []
    for number, line in _lines(path, options):
        if not (match := TIMIT_LINE.fullmatch(line)):
            raise UnusableError(
                f"{path}, line {number}: expected first sample, last sample and label. Correct it."
            )
        spans.append({"start": int(match[1]), "end": int(match[2]), "label": match[3]})
    return Annotation(spans, in_samples=True)


def write(export: Export) -> list[Path]:
    """Labels have no channel, so each channel gets a label track: `name.channel2.txt`."""
    tracks: dict[Path, list[str]] = defaultdict(list)
    for span in export.spans:
        suffix = f".channel{span['channel']}.txt" if span["channel"] else ".txt"
        lines = tracks[export.path.with_suffix(suffix)]
        score = "" if isnan(span["score"]) else f" (score {span['score']:.3g})"
        lines.append(f"{span['start']:.6f}\t{span['end']:.6f}\t{span['label']}{score}\n")
        if span["high_hz"]:
            lines.append(f"\\\t{span['low_hz']:.6f}\t{span['high_hz']:.6f}\n")
    for path, lines in tracks.items():
        path.write_text("".join(lines), "utf-8")
    return list(tracks)


def _lines(path: Path, options: AudioOptions) -> list[tuple[int, str]]:
    lines = re.split(r"\r\n?|\n", read_text(path, options.encoding))
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def _number(text: str) -> float:
    return float(text.replace(",", "."))
