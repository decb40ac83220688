"""Audacity label tracks: start, end and label between tabs. A line led by a backslash gives a frequency range."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchcrowd.data.annotations.span import Span
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.text import read_text
from torchcrowd.errors import InputError

_NUMBER = r" *(-?[0-9]+(?:[.,][0-9]*)?(?:e-?[0-9]+)?) *"
LABEL_LINE = re.compile(rf"{_NUMBER}\t{_NUMBER}(?:\t([^\t]*))?")
_FREQUENCY_LINE = re.compile(rf"\\\t{_NUMBER}\t{_NUMBER}")


def read_audacity(path: Path, options: AudioOptions) -> list[Span]:
    """The region labels. A point label has no length, so it is no clip."""
    spans: list[Span] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path, options.encoding)), 1):
        if match := LABEL_LINE.fullmatch(line.rstrip()):
            spans.append(Span(_number(match[1]), _number(match[2]), (match[3] or "").strip()))
        elif spans and (match := _FREQUENCY_LINE.fullmatch(line.rstrip())):
            low, high = _number(match[1]), _number(match[2])  # -1 is Audacity's "no limit"
            spans[-1] = replace(spans[-1], low=low if low > 0 else None, high=high if high > 0 else None)
        elif line.strip():
            raise InputError(f"{path}, line {number}: expected start, end and label between tabs. Correct the line.")
    return [span for span in spans if span.start != span.end]


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def write_audacity(spans: Sequence[Span], path: Path, recording: Path, seconds: float) -> None:
    lines = []
    for span in sorted(spans):
        lines.append(f"{span.start:.6f}\t{span.end:.6f}\t{span.label}\n")
        if span.high is not None:
            lines.append(f"\\\t{span.low or 0:.6f}\t{span.high:.6f}\n")
    path.write_text("".join(lines), "utf-8")
