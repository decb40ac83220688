"""Praat's TextGrid, in its long, short and chronological text forms.

Praat reads them all as one stream of numbers and quoted texts: other words, and the rest of a line
after `!`, are comments. So do we.
"""

import re
from collections import deque
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from torchcrowd.data.annotations import marks
from torchcrowd.data.annotations.marks import Annotation, Export, Span, UnusableError
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import read_bytes, read_text

_TOKEN = re.compile(
    r'"(?P<text>(?:[^"]+|"")*+)"|!.*|(?P<number>[-+]?\.?[0-9][^\s"!]*)|\[[^\]\n"]*\]|[^\s="\[]+'
)
_CHRONOLOGICAL = "Praat chronological TextGrid text file"
_TIMES = {"IntervalTier": 2, "TextTier": 1}  # in each entry
_DECIMALS = 6


@dataclass
class _Tier:
    kind: str
    name: str
    domain: tuple[float, float]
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
        tier = _Tier(self.text(), self.text(), (self.number(), self.number()))
        if tier.kind not in _TIMES:
            raise ValueError(f"{tier.kind} is no kind of tier")
        return tier

    def entry(self, tier: _Tier) -> None:
        times = [self.number() for _ in range(_TIMES[tier.kind])]
        tier.spans.append(
            Span(times[0], times[-1], self.text(), channel=marks.tier_channel(tier.name))
        )


def read(path: Path, options: AudioOptions) -> Annotation:
    """The labelled intervals of one tier."""
    domain, tiers = _load(path, options.encoding)
    tiers = [tier for tier in tiers if not marks.is_detail(tier.name)]
    intervals = [tier for tier in tiers if tier.kind == "IntervalTier"] or tiers
    chosen = marks.choose_tiers(path, [tier.name for tier in intervals], options.tier)
    spans = [
        replace(span, label=span.label.strip())
        for tier in intervals
        if tier.name in chosen
        for span in tier.spans
    ]
    labelled = sorted(span for span in spans if span.label or span.start == span.end)
    return Annotation(
        labelled, marks.tier_note(chosen, [tier.name for tier in tiers]), domain=domain
    )


def read_domain(path: Path, options: AudioOptions) -> tuple[float, float]:
    return _load(path, options.encoding)[0]


def write(export: Export) -> list[Path]:
    """The long text form. A grid of the user's keeps its domain, so spans are cut at its ends."""
    if export.base:
        (first, last), tiers = _load(export.base.path, export.base.encoding)
    else:
        first, last, tiers = 0.0, max(export.seconds, *(span.end for span in export.spans)), []
    origin = export.base.origin if export.base else 0.0
    spans = []
    for span in export.spans:
        start, end = (
            min(max(round(time + origin, _DECIMALS), first), last)
            for time in (span.start, span.end)
        )
        if start < end:
            spans.append(replace(span, start=start, end=end))
    for name, members in marks.spread_over_tiers(spans, [tier.name for tier in tiers]).items():
        for heading, texts in {
            name: [span.label for span in members],
            **marks.detail_tiers(name, members),
        }.items():
            marked = [replace(span, label=text) for span, text in zip(members, texts, strict=True)]
            tiers.append(
                _Tier("IntervalTier", heading, (first, last), _with_blanks(marked, first, last))
            )
    lines = [
        'File type = "ooTextFile"',
        'Object class = "TextGrid"',
        "",
        *_fields(0, xmin=first, xmax=last),
    ]
    lines += ["tiers? <exists> ", f"size = {len(tiers)} ", "item []: "]
    for number, tier in enumerate(tiers, 1):
        lines += [f"    item [{number}]:", *_tier_lines(tier)]
    export.path.write_text("\n".join(lines) + "\n", "utf-8")
    return [export.path]


def _with_blanks(spans: list[Span], first: float, last: float) -> list[Span]:
    """An interval tier has no gaps."""
    gaps = zip(
        [first, *(span.end for span in spans)], [*(span.start for span in spans), last], strict=True
    )
    return sorted([*spans, *(Span(start, end, "") for start, end in gaps if start < end)])


def _tier_lines(tier: _Tier) -> list[str]:
    entries = "intervals" if tier.kind == "IntervalTier" else "points"
    lines = _fields(
        2, **{"class": tier.kind}, name=tier.name, xmin=tier.domain[0], xmax=tier.domain[1]
    )
    lines.append(f"        {entries}: size = {len(tier.spans)} ")
    for number, span in enumerate(tier.spans, 1):
        lines.append(f"        {entries} [{number}]:")
        if entries == "intervals":
            lines += _fields(3, xmin=span.start, xmax=span.end, text=span.label)
        else:
            lines += _fields(3, number=span.start, mark=span.label)
    return lines


def _fields(depth: int, **values: str | float) -> list[str]:
    return [f"{'    ' * depth}{name} = {_written(value)} " for name, value in values.items()]


def _written(value: str | float) -> str:
    """Times have no exponent, which praatio's users could not read."""
    if isinstance(value, str):
        return '"' + value.replace('"', '""') + '"'
    return np.format_float_positional(value, trim="-")


def _load(path: Path, encoding: str) -> tuple[tuple[float, float], list[_Tier]]:
    if read_bytes(path, 12) == b"ooBinaryFile":
        raise UnusableError(
            f"{path}: binary TextGrids are not read. Open it in Praat and save it as a text file."
        )
    text = read_text(path, encoding)
    try:
        return _parse(_Stream(re.sub(r"\r\n?", "\n", text)))
    except (ValueError, ZeroDivisionError) as error:
        raise UnusableError(
            f"{path}: not a complete TextGrid: {error}. Restore the file."
        ) from error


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
            # Scripts miscount, so the size only serves to tell a file that was cut.
            while stream.at_number():
                stream.entry(tier)
        except ValueError:
            if stream.values:
                raise
        reached = tier.spans[-1].end if tier.spans else domain[0]
        if len(tier.spans) < size and not stream.values and reached < domain[1]:
            raise ValueError(f"the tier {tier.name} breaks off at {reached:g} s")
    return domain, tiers
