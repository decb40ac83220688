"""Files of a span to a line: Audacity's labels, which BirdNET writes too, and TIMIT's phones and
words.
"""

import re
from dataclasses import replace
from pathlib import Path

from torchcrowd.data.annotations.marks import (
    NO_CALL,
    Annotation,
    Export,
    Span,
    UnusableError,
    by_channel,
)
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
    channel = int(named[1]) - 1 if (named := _CHANNEL.fullmatch(path.stem)) else None
    spans: list[Span] = []
    scored = False
    for number, line in _lines(path, options):
        if match := LABEL_LINE.fullmatch(line):
            label = _OUR_SCORE.sub("", (match[3] or match[5] or "").strip())
            if match[5] != NO_CALL:
                spans.append(Span(_number(match[1]), _number(match[2]), label, channel=channel))
            scored |= match[6] is not None
        elif spans and (match := FREQUENCY_LINE.fullmatch(line)):
            low, high = _number(match[1]), _number(match[2])  # -1 is Audacity's "no limit"
            spans[-1] = replace(
                spans[-1], low=low if low > 0 else None, high=high if high > 0 else None
            )
        else:
            raise UnusableError(
                f"{path}, line {number}: expected start, end and label between tabs. Correct the "
                "line."
            )
    notes = ["The number after each label, BirdNET's confidence, is unused."] if scored else []
    return Annotation(spans, notes)


def read_timit(path: Path, options: AudioOptions) -> Annotation:
    spans = []
    for number, line in _lines(path, options):
        if not (match := TIMIT_LINE.fullmatch(line)):
            raise UnusableError(
                f"{path}, line {number}: expected first sample, last sample and label. Correct it."
            )
        spans.append(Span(int(match[1]), int(match[2]), match[3]))
    return Annotation(spans, in_samples=True)


def write(export: Export) -> list[Path]:
    """Labels have no channel, so each channel gets a label track: `name.channel2.txt`.

    A score follows its label.
    """
    written = []
    for channel, spans in by_channel(export.spans).items():
        lines = []
        for span in spans:
            score = "" if span.score is None else f" (score {span.score:.3g})"
            lines.append(f"{span.start:.6f}\t{span.end:.6f}\t{span.label}{score}\n")
            if span.high is not None:
                lines.append(f"\\\t{span.low or 0:.6f}\t{span.high:.6f}\n")
        written.append(
            export.path
            if channel is None
            else export.path.with_suffix(f".channel{channel + 1}.txt")
        )
        written[-1].write_text("".join(lines), "utf-8")
    return written


def _lines(path: Path, options: AudioOptions) -> list[tuple[int, str]]:
    lines = re.split(r"\r\n?|\n", read_text(path, options.encoding))
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def _number(text: str) -> float:
    return float(text.replace(",", "."))
