"""What every kind of annotation file holds: labelled spans, often in tiers."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

from torchcrowd.data.names import name_key
from torchcrowd.errors import InputError, listing

TIER = "torchcrowd"
NO_CALL = "nocall"  # BirdNET's species for a recording in which it found nothing
_OUR_TIER = re.compile(
    rf"(?P<family>{TIER}(?: [0-9]+)?)(?: channel (?P<channel>[1-9][0-9]*))?(?: \([0-9]+\))?"
)
_DETAIL_TIER = re.compile(rf"{_OUR_TIER.pattern} (?:score|Hz)")


class UnusableError(InputError):
    """A fault of one annotation file, which --skip_bad may pass over.

    A choice that is still open is not one.
    """


@dataclass(frozen=True)
class Span:
    """Seconds in a recording.

    `recording` lists the paths that the file gives for it, best first, if it gives any.
    """

    start: float
    end: float
    label: str
    recording: tuple[str, ...] = ()
    channel: int | None = None
    low: float | None = None
    high: float | None = None
    score: float | None = None

    def __lt__(self, other: "Span") -> bool:
        return (self.start, self.end, self.label) < (other.start, other.end, other.label)


@dataclass(frozen=True)
class Annotation:
    """One file's spans. `flag` picks among the `offered` tiers or columns; `guess` is the one taken
    without it.

    `domain` is the time that the file says it covers. With `in_samples`, the spans' times count
    samples. `checked` has the paths of recordings that the file names without marking a span in
    them.
    """

    spans: list[Span]
    notes: list[str] = field(default_factory=list)
    offered: Sequence[str] = ()
    guess: str | None = None
    flag: str = "--tier"
    domain: tuple[float, float] | None = None
    in_samples: bool = False
    checked: Sequence[tuple[str, ...]] = ()


@dataclass(frozen=True)
class Export:
    """One recording's spans. They are written to `path`, and opened from the folder `home`.

    `base` is the user's own file, whose tiers are copied before ours.
    """

    spans: list[Span]
    recording: Path
    seconds: float
    path: Path
    home: Path
    base: "OwnFile | None" = None


@dataclass(frozen=True)
class OwnFile:
    """A user's TextGrid or ELAN file.

    `origin` is its time, in seconds, at the recording's first sample.
    """

    path: Path
    recording: Path
    origin: float = 0.0
    encoding: str = "utf-8"


def tier_choices(tiers: Collection[str]) -> list[str]:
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
    alike = [
        name for name in choices if name_key(name) in (name_key(wanted), name_key(f"{wanted}s"))
    ]
    if wanted not in choices and len(alike) != 1:
        raise UnusableError(
            f"{path}: no tier of intervals is called {wanted}. Its tiers are "
            f"{listing(choices) or 'none'}; see --tier."
        )
    return [tier for tier in tiers if _family(tier) == (wanted if wanted in choices else alike[0])]


def tier_note(chosen: Collection[str], tiers: Collection[str]) -> list[str]:
    unused = tier_choices([tier for tier in tiers if tier not in chosen])
    rest = f" Unused tiers: {listing(unused)}." if unused else ""
    return [f"Spans come from the tier {listing(tier_choices(chosen))}.{rest}"] if chosen else []


def tier_channel(tier: str) -> int | None:
    match = _OUR_TIER.fullmatch(tier)
    return int(match["channel"]) - 1 if match and match["channel"] else None


def by_channel(spans: Sequence[Span]) -> dict[int | None, list[Span]]:
    """Sorted spans, for formats that have no place for a channel."""
    channels = defaultdict(list)
    for span in sorted(spans):
        channels[span.channel].append(span)
    return dict(sorted(channels.items(), key=lambda pair: -1 if pair[0] is None else pair[0]))


def spread_over_tiers(spans: Sequence[Span], taken: Collection[str] = ()) -> dict[str, list[Span]]:
    """A tier for each channel. One cannot hold overlapping intervals, so they go to
    `torchcrowd (2)` and so on.

    If the `taken` names hold an earlier export, which the user may have corrected, this one is
    `torchcrowd 2`.
    """
    families = chain([TIER], (f"{TIER} {number}" for number in count(2)))
    family = next(name for name in families if not any(_family(tier) == name for tier in taken))
    named: dict[str, list[Span]] = {}
    for channel, members in by_channel(spans).items():
        tiers: list[list[Span]] = []
        for span in members:
            if (free := next((tier for tier in tiers if tier[-1].end <= span.start), None)) is None:
                tiers.append([span])
            else:
                free.append(span)
        name = family if channel is None else f"{family} channel {channel + 1}"
        named |= {
            name if number == 1 else f"{name} ({number})": tier
            for number, tier in enumerate(tiers, 1)
        }
    return named


def detail_tiers(name: str, spans: Sequence[Span]) -> dict[str, list[str]]:
    """A text for each span, in the tiers that go with the tier `name`: an interval has no place for
    numbers.
    """
    scores = ["" if span.score is None else f"{span.score:.3g}" for span in spans]
    bands = ["" if span.high is None else f"{span.low or 0:.0f}-{span.high:.0f}" for span in spans]
    return {
        f"{name} {detail}": texts
        for detail, texts in (("score", scores), ("Hz", bands))
        if any(texts)
    }


def is_detail(tier: str) -> bool:
    return bool(_DETAIL_TIER.fullmatch(tier))


def _family(tier: str) -> str:
    match = _OUR_TIER.fullmatch(tier) or _DETAIL_TIER.fullmatch(tier)
    return match["family"] if match else tier
