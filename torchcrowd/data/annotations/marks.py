"""What every kind of annotation file holds: labelled spans, often in tiers.

Readers and writers pass spans as the rows of a span table, each a dict. A corpus has thousands of
small files, and a DataFrame for each would cost more than parsing it.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from math import isnan
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from torchcrowd.data.names import name_key
from torchcrowd.data.paths import compose
from torchcrowd.errors import InputError, listing

Row = dict[str, Any]
Link = tuple[str, ...]
"""The paths that a file gives for a recording, best first; none if it is named after it."""

TIER = "torchcrowd"
NO_CALL = "nocall"  # BirdNET's species for a recording in which it found nothing
_OUR_TIER = re.compile(
    rf"(?P<family>{TIER}(?: [0-9]+)?)(?: channel (?P<channel>[1-9][0-9]*))?(?: \([0-9]+\))?"
)
DETAIL_TIER = re.compile(rf"{_OUR_TIER.pattern} (?:score|Hz)")
time_order = itemgetter("start", "end", "label")


class UnusableError(InputError):
    """A fault of one annotation file, which --skip_bad may pass over.

    A choice that is still open is not one.
    """


class Annotation(NamedTuple):
    """One file's spans, with `start`, `end`, `label`, and any of `link`, `channel` and the box.

    `checked` are the recordings that the file describes, even if it marks nothing in them.
    `flag` picks among the `offered` tiers or columns, and `guess` is the one taken without it.
    `domain` is the time that the file says it covers. With `in_samples`, times count samples.
    """

    spans: list[Row]
    notes: Sequence[str] = ()
    checked: Sequence[Link] = ()
    offered: Sequence[str] = ()
    guess: str | None = None
    flag: str = "--tier"
    domain: tuple[float, float] | None = None
    in_samples: bool = False


class OwnFile(NamedTuple):
    """A user's TextGrid or ELAN file. `origin` is its time in seconds as the recording begins.

    `starts` has the start and the label of each span in any of its tiers.
    """

    path: Path
    recording: Path
    origin: float
    encoding: str
    starts: list[tuple[float, str]]

    def has(self, span: Row) -> bool:
        return any(
            abs(start - span["start"]) < 1e-3 and compose(label.strip()) == span["label"]
            for start, label in self.starts
        )


class Export(NamedTuple):
    """One recording's spans, to be written to `path` and opened from the folder `home`.

    They are in time order, and as files have them: `channel` counts from 1, and 0 stands for the
    mix or for no frequency limit. `base` is the user's file, whose tiers are copied before ours.
    """

    spans: list[Row]
    recording: Path
    path: Path
    home: Path
    base: OwnFile | None = None


def tier_choices(tiers: Iterable[str]) -> list[str]:
    """The tiers of our own exports count as one."""
    return list(dict.fromkeys(map(_family, tiers)))


def choose_tiers(path: Path, tiers: Collection[str], wanted: str | None) -> list[str]:
    """The tier called `wanted`, in any case or in the plural, or else the only one."""
    choices = tier_choices(tiers)
    if wanted is None:
        if len(choices) > 1:
            raise InputError(
                f"{path}: there are several tiers ({listing(choices)}). Choose one with --tier."
            )
        return list(tiers)
    keys = name_key(wanted), name_key(f"{wanted}s")
    alike = [wanted] if wanted in choices else [name for name in choices if name_key(name) in keys]
    if len(alike) != 1:
        raise UnusableError(
            f"{path}: no tier of intervals is called {wanted}. Its tiers are "
            f"{listing(choices) or 'none'}; see --tier."
        )
    return [tier for tier in tiers if _family(tier) in alike]


def tier_note(chosen: Collection[str], tiers: Iterable[str]) -> list[str]:
    unused = tier_choices(tier for tier in tiers if tier not in chosen)
    rest = f" Unused tiers: {listing(unused)}." if unused else ""
    return [f"Spans come from the tier {listing(tier_choices(chosen))}.{rest}"] if chosen else []


def tier_channel(tier: str) -> int | None:
    match = _OUR_TIER.fullmatch(tier)
    return int(match["channel"]) - 1 if match and match["channel"] else None


def spread_over_tiers(spans: Iterable[Row], taken: Iterable[str]) -> dict[str, list[Row]]:
    """A tier for each channel. Intervals that overlap in it go to `torchcrowd (2)` and so on.

    If the `taken` names hold an earlier export, which the user may have corrected, this one is
    `torchcrowd 2`.
    """
    families = tier_choices(taken)
    family, number = TIER, 1
    while family in families:
        number += 1
        family = f"{TIER} {number}"
    tiers: dict[str, list[Row]] = {}
    for span in sorted(spans, key=itemgetter("channel", "start", "end", "label")):
        name = f"{family} channel {span['channel']}" if span["channel"] else family
        for number in count(1):
            tier = tiers.setdefault(name if number == 1 else f"{name} ({number})", [])
            if not tier or tier[-1]["end"] <= span["start"]:
                tier.append(span)
                break
    return tiers


def detail_tiers(name: str, spans: Sequence[Row]) -> dict[str, list[str]]:
    """A text for each span in the tiers that go with `name`: an interval holds no numbers."""
    scores = ["" if isnan(span["score"]) else f"{span['score']:.3g}" for span in spans]
    bands = [f"{s['low_hz']:.0f}-{s['high_hz']:.0f}" if s["high_hz"] else "" for s in spans]
    tiers = {f"{name} score": scores, f"{name} Hz": bands}
    return {heading: texts for heading, texts in tiers.items() if any(texts)}


def _family(tier: str) -> str:
    match = _OUR_TIER.fullmatch(tier) or DETAIL_TIER.fullmatch(tier)
    return match["family"] if match else tier
