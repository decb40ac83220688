"""Praat's TextGrid, in its long, short and chronological text forms.

Praat reads them all as one stream of numbers and quoted texts: other words, and the rest of a line
after `!`, are comments. So do we.
"""

import re
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchcrowd.data.annotations import marks
from torchcrowd.data.annotations.marks import Annotation, Export, Row, UnusableError
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import read_bytes, read_text

_TOKEN = re.compile(
    r'"(?P<text>(?:[^"]+|"")*+)"|!.*|(?P<number>[-+]?\.?[0-9][^\s"!]*)|\[[^\]\n"]*\]|[^\s="\[]+'
)
_CHRONOLOGICAL = "Praat chronological TextGrid text file"
_INTERVALS, _POINTS = "IntervalTier", "TextTier"
_DECIMALS = 6
_ROUNDING = 0.001  # seconds; a span that passes the grid's end by less is taken to end with it


class _Tier(NamedTuple):
    kind: str
    name: str
    spans: list[Row]


class _Stream(deque):
    """The values that are left. Taking one of the wrong kind, or none, raises `ValueError`."""

    def __init__(self, text: str) -> None:
        for token in _TOKEN.finditer(text):
            if token["text"] is not None:
                self.append(token["text"].replace('""', '"'))
            elif token["number"]:
                numerator, _, denominator = token["number"].partition("/")
                self.append(float(numerator) / float(denominator or 1))

    def at_number(self) -> bool:
        return bool(self) and isinstance(self[0], float)

    def number(self) -> float:
        if not self.at_number():
            raise ValueError("a number is missing")
        return self.popleft()

    def text(self) -> str:
        if not self or self.at_number():
            raise ValueError("a text in double quotes is missing")
        return self.popleft()

    def tier(self) -> _Tier:
        kind, name, _start, _end = self.text(), self.text(), self.number(), self.number()
        if kind not in (_INTERVALS, _POINTS):
            raise ValueError(f"{kind} is no kind of tier")
        return _Tier(kind, name, [])

    def entry(self, tier: _Tier) -> None:
        start = self.number()
        end = self.number() if tier.kind == _INTERVALS else start
        tier.spans.append({"start": start, "end": end, "label": self.text()})


def read(path: Path, options: AudioOptions) -> Annotation:
    """The labelled intervals or the points of one tier. Beside intervals, points must be named."""
    domain, tiers = load(path, options.encoding)
    tiers = [tier for tier in tiers if not marks.DETAIL_TIER.fullmatch(tier.name)]
    offered = [
        tier for tier in tiers if tier.kind == _INTERVALS or tier.name == options.tier
    ] or tiers
    chosen = marks.choose_tiers(path, [tier.name for tier in offered], options.tier)
    spans = [
        span | {"label": span["label"].strip(), "channel": marks.tier_channel(tier.name)}
        for tier in offered
        if tier.name in chosen
        for span in tier.spans
        if span["label"].strip() or span["start"] == span["end"]
    ]
    notes = marks.tier_note(chosen, [tier.name for tier in tiers])
    return Annotation(sorted(spans, key=marks.time_order), notes, domain=domain)


def write(export: Export) -> list[Path]:
    """The long text form. A grid of the user's is extended where spans lie beyond its ends."""
    if export.base:
        (first, last), tiers = load(export.base.path, export.base.encoding)
    else:
        first, last = 0.0, max(max(span["seconds"], span["end"]) for span in export.spans)
        tiers = []
    spans = []
    for span in export.spans:
        start, end = round(span["start"], _DECIMALS), round(span["end"], _DECIMALS)
        first = start if start < first - _ROUNDING else first
        last = end if end > last + _ROUNDING else last
        start, end = max(start, first), min(end, last)
        if start < end:
            spans.append(span | {"start": start, "end": end})
    for name, members in marks.spread_over_tiers(spans, [tier.name for tier in tiers]).items():
        tiers.append(_Tier(_INTERVALS, name, members))
        for heading, texts in marks.detail_tiers(name, members).items():
            details = [span | {"label": text} for span, text in zip(members, texts, strict=True)]
            tiers.append(_Tier(_INTERVALS, heading, details))
    if points := [span for span in export.spans if span["start"] == span["end"]]:
        tiers.append(_Tier(_POINTS, f"{marks.TIER} points", points))
    text = (
        'File type = "ooTextFile"\nObject class = "TextGrid"\n\n'
        f"xmin = {_time(first)} \nxmax = {_time(last)} \n"
        f"tiers? <exists> \nsize = {len(tiers)} \nitem []: \n"
    )
    for number, tier in enumerate(tiers, 1):
        text += _tier_text(number, tier, first, last)
    export.path.write_text(text, "utf-8")
    return [export.path]


def load(path: Path, encoding: str) -> tuple[tuple[float, float], list[_Tier]]:
    """The grid's time domain, and its tiers."""
    if read_bytes(path, 12) == b"ooBinaryFile":
        raise UnusableError(
            f"{path}: binary TextGrids are not read. Open it in Praat and save it as a text file."
        )
    text = re.sub(r"\r\n?", "\n", read_text(path, encoding))
    try:
        return _parse(_Stream(text))
    except (ValueError, ZeroDivisionError) as error:
        raise UnusableError(
            f"{path}: not a complete TextGrid: {error}. Restore the file."
        ) from error


def _gapless(spans: list[Row], first: float, last: float) -> list[Row]:
    """Blank intervals fill the time around the spans."""
    intervals = []
    reached = first
    for span in [*spans, {"start": last, "end": last}]:
        if reached < span["start"]:
            intervals.append({"start": reached, "end": span["start"], "label": ""})
        intervals.append(span)
        reached = span["end"]
    return intervals[:-1]


def _tier_text(number: int, tier: _Tier, first: float, last: float) -> str:
    entries, spans = "points", tier.spans
    if tier.kind == _INTERVALS:
        entries, spans = "intervals", _gapless(spans, first, last)
    text = (
        f"    item [{number}]:\n"
        f"        class = {_quoted(tier.kind)} \n"
        f"        name = {_quoted(tier.name)} \n"
        f"        xmin = {_time(first)} \n"
        f"        xmax = {_time(last)} \n"
        f"        {entries}: size = {len(spans)} \n"
    )
    for position, span in enumerate(spans, 1):
        start, end, label = _time(span["start"]), _time(span["end"]), _quoted(span["label"])
        text += f"        {entries} [{position}]:\n"
        if tier.kind == _INTERVALS:
            text += f"            xmin = {start} \n            xmax = {end} \n"
            text += f"            text = {label} \n"
        else:
            text += f"            number = {start} \n            mark = {label} \n"
    return text


def _time(seconds: float) -> str:
    """Without an exponent, which praatio's users could not read."""
    return np.format_float_positional(seconds, trim="-")


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _parse(stream: _Stream) -> tuple[tuple[float, float], list[_Tier]]:
    chronological = stream.text() == _CHRONOLOGICAL
    if not chronological and not (kind := stream.text()).startswith("TextGrid"):
        raise ValueError(f"it holds Praat's {kind}")
    domain = stream.number(), stream.number()
    count = int(stream.number()) if stream or chronological else 0  # `tiers? <absent>`
    if chronological:
        tiers = [stream.tier() for _ in range(count)]
        while stream:
            number = int(stream.number())
            if not 1 <= number <= count:
                raise ValueError(f"there is no tier {number}")
            stream.entry(tiers[number - 1])
        return domain, tiers
    tiers = []
    while stream or len(tiers) < count:
        tier = stream.tier()
        tiers.append(tier)
        size = stream.number()
        try:
            # Scripts miscount, so the size only serves to tell a file that was cut.
            while stream.at_number():
                stream.entry(tier)
        except ValueError:
            if stream:
                raise
        reached = tier.spans[-1]["end"] if tier.spans else domain[0]
        if len(tier.spans) < size and not stream and reached < domain[1]:
            raise ValueError(f"the tier {tier.name} breaks off at {reached:g} s")
    return domain, tiers
