"""What every annotation format holds."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchcrowd.data.tabular.names import name_key
from torchcrowd.errors import InputError, listing

TIER = "torchcrowd"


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


def spread_over_tiers(spans: Sequence[Span]) -> dict[str, list[Span]]:
    """A tier cannot hold overlapping intervals, so they go to `torchcrowd (2)`, `torchcrowd (3)` and so on."""
    tiers: list[list[Span]] = []
    for span in sorted(spans):
        if (free := next((tier for tier in tiers if tier[-1].end <= span.start), None)) is None:
            tiers.append([span])
        else:
            free.append(span)
    return {TIER if number == 1 else f"{TIER} ({number})": tier for number, tier in enumerate(tiers, 1)}


def choose_tiers(path: Path, tiers: Collection[str], wanted: str | None) -> list[str]:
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
