"""What a rater should hear next: after a run, or at the start of a study."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import compose
from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError, listing
from torchcrowd.options import check_range
from torchcrowd.raters.assignment import first_round, linking_items, next_round, rated_by
from torchcrowd.review.study import Say, Study, read_study

UNRATED, DOUBT, SHARED, RETEST, OWN = "unrated", "doubt", "shared", "retest", "own"


@dataclass(frozen=True)
class Queue:
    """`table` has the columns `item`, `reason`, `ratings` and `priority`: the best item first, and
    any retests last.

    `clips` are in its order, or None for a study without recordings. `traits` holds all the ratings
    so far.
    """

    table: pd.DataFrame
    clips: list[Clip] | None
    traits: dict[str, Ratings]


def next_items(
    run: str | Path,
    annotator: str | None,
    count: int,
    *,
    audio: str | Path | AudioOptions | None = None,
    retests: int = 0,
    panel: Sequence[str] | None = None,
    exclude: Collection[str] = (),
    seed: int = 0,
    device: str = "auto",
    say: Say = lambda _: None,
) -> Queue:
    """The `count` items where this rater's answer is worth most, after a `train` or `aggregate`
    run.

    `annotator` may be new, or None for anyone new. Of the items, `retests` are drawn from those
    that they have rated, and a fifth of the rest have other raters. `panel` names all who rate in
    this round, so that they get different items. `audio` replaces the run's recordings, and the ids
    in `exclude` are never offered.
    """
    check_range("count", count, 1)
    check_range("retests", retests, 0, count)
    names = _ordered_panel(panel, annotator)
    if not isinstance(audio, AudioOptions):
        audio = AudioOptions(audio=None if audio is None else Path(audio))
    study = read_study(Path(run), audio, device, say)
    traits = {trait: doubt.ratings for trait, doubt in study.doubts.items()}
    playable = (
        np.ones(len(study.items), dtype=bool)
        if study.clips is None
        else study.items.isin(list(study.clips))
    )

    # Each rater's command works out the queues of the colleagues before them, so that no file need
    # be shared.
    asked = np.zeros(len(study.items))
    for name in names[: names.index(_spelt(annotator))]:
        colleague = _Rater.of(study, name)
        rows, _ = next_round(
            colleague.priority,
            playable & ~colleague.heard,
            colleague.links,
            asked,
            count - retests,
            seed,
        )
        asked[rows] += 1

    rater = _Rater.of(study, _spelt(annotator))
    if annotator is not None and not rater.heard.any():
        known = next(iter(traits.values()))
        say(
            f"{annotator} is a new rater"
            + ("." if known.anonymous else f", beside {listing(known.annotators)}.")
        )
    playable = playable & ~study.items.isin(list(exclude))
    repeats = np.random.default_rng(seed).permutation(np.flatnonzero(playable & rater.heard))[
        :retests
    ]
    if len(repeats) < retests:
        say(f"There are only {len(repeats):,} rated items to retest, not {retests:,}.")
    fresh, only_links = next_round(
        rater.priority, playable & ~rater.heard, rater.links, asked, count - len(repeats), seed
    )
    rows = np.r_[fresh, repeats]
    if not len(rows):
        raise InputError(
            f"{annotator or 'A new rater'} has no item left to rate. Add recordings, or pass "
            "--retests."
        )
    if len(rows) < count:
        say(f"Only {len(rows):,} items are left for this rater, not {count:,}.")

    totals = np.max([ratings.totals().numpy() for ratings in traits.values()], axis=0)
    reasons = np.select([only_links, totals[fresh] == 0], [SHARED, UNRATED], DOUBT)
    table = pd.DataFrame(
        {
            "item": study.items[rows],
            "reason": [*reasons, *[RETEST] * len(repeats)],
            "ratings": totals[rows].round().astype(np.int64),
            "priority": rater.priority[rows],
        }
    )
    return Queue(
        table,
        None if study.clips is None else [study.clips[item] for item in table["item"]],
        traits,
    )


def first_items(
    items: Sequence[str] | pd.Index,
    annotator: str | None,
    count: int,
    *,
    panel: Sequence[str] | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """A rater's `count` items in a new study, with the `reason`: a fifth are `shared` by all, and
    the rest `own`.

    The raters named in `panel` cover as many items as they can. Without it, their own items overlap
    by chance.
    """
    check_range("count", count, 1)
    names = _ordered_panel(panel, annotator)
    ids = pd.Index(items).unique().sort_values()
    rows, shared = first_round(len(ids), _spelt(annotator), count, names if panel else [], seed)
    return pd.DataFrame(
        {"item": ids[rows], "reason": np.where(np.arange(len(rows)) < shared, SHARED, OWN)}
    )


@dataclass(frozen=True)
class _Rater:
    """All are [items]: the priority, as a mean over the traits; what they have rated; and what
    would link them.
    """

    priority: np.ndarray
    heard: np.ndarray
    links: np.ndarray

    @classmethod
    def of(cls, study: Study, name: str) -> "_Rater":
        priorities, heard, links = [], [], []
        for doubt in study.doubts.values():
            ratings = doubt.ratings
            ids = ratings.annotators.astype("str")
            is_own = (
                ids.str.casefold() == name.casefold() if study.options.ignore_case else ids == name
            )
            is_own = is_own & (not ratings.anonymous)
            priorities.append(doubt.priority(int(is_own.argmax()) if is_own.any() else None))
            heard.append(rated_by(ratings, is_own))
            links.append(linking_items(ratings, is_own))
        return cls(np.mean(priorities, axis=0), np.any(heard, axis=0), np.any(links, axis=0))


def _spelt(name: str | None) -> str:
    """As a table's cell would be read."""
    return "" if name is None else compose(str(name)).strip()


def _ordered_panel(panel: Sequence[str] | None, annotator: str | None) -> list[str]:
    """Sorted, so that every rater's command finds the same order.

    Without a panel, the rater alone.
    """
    names = sorted(set(map(_spelt, panel))) if panel else [_spelt(annotator)]
    if _spelt(annotator) not in names:
        raise InputError(
            f"--annotator must be one of the --panel ({listing(names)}). Correct it, or add the "
            "name."
        )
    return names
