"""What a rater should hear next: after a run, or at the start of a study.

Items are shared out so that the raters stay linked. Each rater's command works out the queues of
the others, so that no file need be shared.
"""

import math
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import compose
from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError, Say, listing, number_of
from torchcrowd.options import check_range
from torchcrowd.raters.panels import find_panels
from torchcrowd.review.study import Study, read_study

# A fifth of a page's items link its rater to the others, and up to two fifths until 30 do.
# With fewer, the audit takes each rater for a panel apart, and cannot tell their bias.
LINKING_SHARE, ENOUGH_LINKS = 0.2, 30
# What is left of an item's value for each colleague who is also asked about it.
LEFT_AFTER_ASKING = 0.25


@dataclass(frozen=True)
class Queue:
    """`table` has `item`, `reason`, `ratings` and `priority`: the best item first, retests last.

    `clips` are in its order, or None for a study without recordings. `traits` holds all the ratings
    so far. `scales` and `instructions` are those of the last page.
    """

    table: pd.DataFrame
    clips: list[Clip] | None
    traits: dict[str, Ratings]
    scales: dict[str, dict]
    instructions: str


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
    """The `count` items where this rater's answer has most value, after `train` or `aggregate`.

    `annotator` may be new, or None for anyone new. Of the items, `retests` are drawn from those
    that they have rated, and some of the rest have other raters. `panel` names all who rate in
    this round, so that they get different items. `audio` replaces the run's recordings. The ids in
    `exclude` are never offered, nor those to which this rater answered "cannot tell".
    """
    check_range("count", count, 1)
    check_range("retests", retests, 0, count)
    name, colleagues = _place_in_panel(annotator, panel)
    if not isinstance(audio, AudioOptions):
        audio = AudioOptions(audio=Path(audio) if audio else None)
    study = read_study(Path(run), audio, device, say)
    traits = {trait: posterior.ratings for trait, posterior in study.posteriors.items()}
    playable = study.items.isin(study.clips or study.items)

    asked = np.zeros(len(study.items))
    lots = _deal(study.systems.reindex(study.items, fill_value=""), seed).argsort()
    for colleague in colleagues:
        value, heard, links = _prospects(study, colleague)
        rows, _ = next_round(value, playable, links, asked, count - retests, lots, heard)
        asked[rows] += 1

    value, heard, links = _prospects(study, name)
    if name and not heard.any():
        ratings = next(iter(traits.values()))
        beside = "" if ratings.anonymous else f", beside {listing(ratings.annotators)}"
        say(f"{annotator} is a new rater{beside}.")
    undecided = [item for item, rater in study.undecided if rater == name]
    offered = playable & ~study.items.isin([*exclude, *undecided])
    repeats = np.random.default_rng(seed).permutation(np.flatnonzero(offered & heard))[:retests]
    if len(repeats) < retests:
        say(f"There are only {len(repeats):,} rated items to retest, not {retests:,}.")
    new, only_links = next_round(value, offered, links, asked, count - len(repeats), lots, heard)
    rows = np.r_[new, repeats]
    if not len(rows):
        raise InputError(
            f"{annotator or 'A new rater'} has no item left to rate. Add recordings, or pass "
            "--retests."
        )
    if len(rows) < count:
        say(
            f"Only {number_of(len(rows), 'items are', 'item is')} left for this rater, not "
            f"{count:,}."
        )

    totals = np.max([ratings.totals().numpy() for ratings in traits.values()], axis=0)
    reasons = np.select([only_links, totals[new] == 0], ["shared", "unrated"], "doubt")
    table = pd.DataFrame({"item": study.items[rows]}).assign(
        reason=reasons.tolist() + ["retest"] * len(repeats),
        ratings=totals[rows].round().astype(np.int64),
        priority=value[rows],
    )
    clips = [study.clips[item] for item in table["item"]] if study.clips else None
    return Queue(table, clips, traits, study.scales, study.instructions)


def first_items(
    items: Sequence[str] | pd.Index,
    annotator: str | None,
    count: int,
    *,
    panel: Sequence[str] | None = None,
    systems: pd.Series | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """A rater's `count` items in a new study, with the `reason`: `shared` by all, or their `own`.

    Some are shared, and the others lie on a ring. The raters of a `panel` take consecutive arcs,
    so they cover as many items as they can. Without it, the name chooses where the arc begins.
    Any arc has its share of each of the `systems`, which are by item.
    """
    check_range("count", count, 1)
    name, colleagues = _place_in_panel(annotator, panel)
    ids = pd.Index(items).unique().sort_values()
    count = min(count, len(ids))
    order = _deal(pd.Series(systems, ids, "str").fillna(""), seed)
    shared, ring = np.split(order, [_link_count(count)])
    length = count - len(shared)
    start = len(colleagues) * length if panel else zlib.crc32(name.encode())
    arc = np.roll(ring, -start)[:length]
    reasons = ["shared"] * len(shared) + ["own"] * length
    return pd.DataFrame({"item": ids[np.r_[shared, arc]], "reason": reasons})


def next_round(
    value: np.ndarray,
    offered: np.ndarray,
    links: np.ndarray,
    asked: np.ndarray,
    count: int,
    lots: np.ndarray,
    heard: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the best `count` unheard items on offer, and which only link the rater.

    All arrays are [items]. A share of the choice comes from `links`. `asked` counts the colleagues
    who get each item, and `lots` break ties.
    """
    order = np.lexsort((lots, asked, -value * LEFT_AFTER_ASKING**asked))
    order = order[(offered & ~heard)[order]]
    linking = np.flatnonzero(links[order])[: _link_count(count, (links & heard).sum())]
    others = np.delete(np.arange(len(order)), linking)[: count - len(linking)]
    ranks = np.union1d(linking, others)
    return order[ranks], ranks >= count


def linking_items(ratings: Ratings, is_rater: np.ndarray) -> np.ndarray:
    """[items]: those rated in other panels than this rater's; with one panel, by anybody else."""
    panel = find_panels(ratings)
    elsewhere = _rated_by(ratings, ~np.isin(panel, panel[is_rater]))
    return elsewhere if elsewhere.any() else _rated_by(ratings, ~is_rater)


def _link_count(count: int, linked: int = 0) -> int:
    usual = LINKING_SHARE * count
    return math.ceil(max(usual, min(2 * usual, ENOUGH_LINKS - linked)))


def _deal(systems: pd.Series, seed: int) -> np.ndarray:
    """The items' positions in a random order, along which each system is spread evenly."""
    order = np.random.default_rng(seed).permutation(len(systems))
    system = pd.Series(systems.array[order].factorize()[0])
    turn = (system.groupby(system).cumcount() + 0.5) / system.map(system.value_counts())
    return order[np.lexsort((system, turn))]


def _rated_by(ratings: Ratings, raters: np.ndarray) -> np.ndarray:
    """[items]: whether any of the `raters`, a mask [annotators], has rated it."""
    return ratings.where(raters[ratings.annotator.numpy()]).totals().numpy() > 0


def _prospects(study: Study, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """[items] each: the value of a rater's answer, what they have heard, and what would link them.

    The value is the mean over the traits.
    """
    spelling = str.casefold if study.ignore_case else str
    values, heard, links = [], [], []
    for posterior in study.posteriors.values():
        ratings = posterior.ratings
        is_rater = ratings.annotators.map(spelling) == spelling(name)
        is_rater &= not ratings.anonymous
        values.append(posterior.value_of_information(is_rater.argmax() if is_rater.any() else None))
        heard.append(_rated_by(ratings, is_rater))
        links.append(linking_items(ratings, is_rater))
    return np.mean(values, axis=0), np.any(heard, axis=0), np.any(links, axis=0)


def _place_in_panel(annotator: str | None, panel: Sequence[str] | None) -> tuple[str, list[str]]:
    """The rater's name as a table's cell would be read, and the colleagues who sort before it."""
    name = "" if annotator is None else compose(str(annotator)).strip()
    names = sorted({compose(str(member)).strip() for member in panel or [name]})
    if name not in names:
        raise InputError(
            f"--annotator must be one of the --panel ({listing(names)}). Correct it, or add the "
            "name."
        )
    return name, names[: names.index(name)]
