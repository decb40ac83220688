"""Praat's TextGrid, in its long, short and chronological text forms.

Praat reads them all as one stream of numbers and quoted texts: other words, and the rest of a line after `!`, are
comments. So do we.
"""

import re
from collections import deque
from dataclasses import dataclass, field, replace
from pathlib import Path

from praatio import textgrid

from torchcrowd.data.annotations import marks
from torchcrowd.data.annotations.marks import Annotation, Export, Span, UnusableError
from torchcrowd.data.files import read_bytes, read_text
from torchcrowd.data.options import AudioOptions

_TOKEN = re.compile(r'"(?P<text>(?:[^"]+|"")*+)"|!.*|(?P<number>[-+]?\.?[0-9][^\s"!]*)|\[[^\]\n"]*\]|[^\s="\[]+')
_CHRONOLOGICAL = "Praat chronological TextGrid text file"
_TIMES = {"IntervalTier": 2, "TextTier": 1}  # in each entry
_DECIMALS = 4  # Any finer and a time near 0 is written with an exponent, which praatio's users cannot read.


@dataclass
class _Tier:
    kind: str
    name: str
    spans: list[Span] = field(default_factory=list)


class _Stream:
    """A value of the wrong kind, or none, raises `ValueError`."""

    def __init__(self, text: str) -> None:
        self.values: deque[str | float] = deque()
        for token in _TOKEN.finditer(text):
            if token["text"] is not None:
                self.values.append(token["text"].replace('""', '"'))
            elif token["number"]:
                numerator, _, denominator = token["number"].partition("/")
                self.values.append(float(numerator) / float(denominator or 1))

    def at_number(self) -> bool:
        return bool(self.values) and isinstance(self.values[0], float)

    def number(self) -> float:
        if not self.at_number():
            raise ValueError("a number is missing")
        return float(self.values.popleft())

    def text(self) -> str:
        if not self.values or self.at_number():
            raise ValueError("a text in double quotes is missing")
        return str(self.values.popleft())

    def tier(self) -> _Tier:
        tier = _Tier(self.text(), self.text())
        if tier.kind not in _TIMES:
            raise ValueError(f"{tier.kind} is no kind of tier")
        self.number(), self.number()  # its own domain
        return tier

    def entry(self, tier: _Tier) -> None:
        times = [self.number() for _ in range(_TIMES[tier.kind])]
        tier.spans.append(Span(times[0], times[-1], self.text().strip(), channel=marks.tier_channel(tier.name)))


def read(path: Path, options: AudioOptions) -> Annotation:
    """The labelled intervals of one tier."""
    if read_bytes(path, 12) == b"ooBinaryFile":
        raise UnusableError(f"{path}: binary TextGrids are not read. Open it in Praat and save it as a text file.")
    text = read_text(path, options.encoding)
    try:
        domain, tiers = _parse(_Stream(re.sub(r"\r\n?", "\n", text)))
    except (ValueError, ZeroDivisionError) as error:
        raise UnusableError(f"{path}: not a complete TextGrid: {error}. Restore the file.") from error
    intervals = [tier for tier in tiers if tier.kind == "IntervalTier"]
    chosen = marks.choose_tiers(path, [tier.name for tier in intervals], options.tier)
    spans = [span for tier in intervals if tier.name in chosen for span in tier.spans if span.label]
    return Annotation(sorted(spans), marks.tier_note(chosen, [tier.name for tier in tiers]), domain=domain)


def write(export: Export) -> list[Path]:
    spans = [replace(span, start=round(span.start, _DECIMALS), end=round(span.end, _DECIMALS)) for span in export.spans]
    seconds = max(export.seconds, *(span.end for span in spans))
    grid = textgrid.Textgrid()
    for name, tier in marks.spread_over_tiers(spans).items():
        grid.addTier(textgrid.IntervalTier(name, [(span.start, span.end, span.label) for span in tier], 0, seconds))
    grid.save(str(export.path), "long_textgrid", includeBlankSpaces=True)
    return [export.path]


def _parse(stream: _Stream) -> tuple[tuple[float, float], list[_Tier]]:
    chronological = stream.text() == _CHRONOLOGICAL
    if not chronological and not (kind := stream.text()).startswith("TextGrid"):
        raise ValueError(f"it holds Praat's {kind}")
    domain = stream.number(), stream.number()
    count = int(stream.number()) if stream.values or chronological else 0  # `tiers? <absent>`
    if chronological:
        tiers = [stream.tier() for _ in range(count)]
        while stream.values:
            if not 1 <= (number := int(stream.number())) <= count:
                raise ValueError(f"there is no tier {number}")
            stream.entry(tiers[number - 1])
        return domain, tiers
    tiers = []
    while stream.values or len(tiers) < count:
        tiers.append(tier := stream.tier())
        size = stream.number()
        try:
            while stream.at_number():  # Scripts miscount, so the size only serves to tell a file that was cut.
                stream.entry(tier)
        except ValueError:
            if stream.values:
                raise
        reached = tier.spans[-1].end if tier.spans else domain[0]
        if len(tier.spans) < size and not stream.values and reached < domain[1]:
            raise ValueError(f"the tier {tier.name} breaks off at {reached:g} s")
    return domain, tiers
