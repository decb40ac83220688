"""Splitting items into folds that keep groups whole and classes balanced."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.sparse import coo_array

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError, listing, number_of

NEVER_HELD_OUT = -1  # the fold of an item that only ever trains
TRAINING_NAMES = ("train", "training")
CONTINUOUS_STRATA = 5
INNER_FOLDS = 5


def assign_folds(
    ratings: Ratings,
    folds: int | Literal["loo"] = 5,
    groups: Any = None,
    seed: int | None = 0,
    *,
    at_most: bool = False,
) -> np.ndarray:
    """[items]: each item's fold, from 0. `loo` leaves out one group, or without groups one item.

    Folds are stratified by the raters' plain vote, or by quantiles of their mean. No fold is empty.
    With `at_most`, there are fewer folds if there are fewer groups.
    """
    units = np.arange(len(ratings))
    if groups is not None:
        units = pd.factorize(np.asarray(groups), use_na_sentinel=False)[0]
    if len(units) != len(ratings):
        raise InputError(
            f"There are {len(units)} groups for {len(ratings)} items. Give one per item."
        )
    count = int(units.max()) + 1
    if at_most and folds != "loo":
        folds = min(folds, max(count, 2))
    needed = 2 if folds == "loo" else folds
    if count < needed or needed < 2:
        kind = "items" if groups is None else "groups"
        raise InputError(
            f"{count} {kind} cannot be split into {needed} folds. Pass --folds from 2 to the "
            f"number of {kind}, or 0 to train without a score; or choose another --group."
        )
    if folds == "loo":
        return units
    strata = _strata(ratings)
    rng = np.random.default_rng(seed)
    # scikit-learn's stratified splitters refuse classes rarer than the fold count, and can leave a
    # grouped fold empty.
    if count == len(ratings):
        return np.lexsort((rng.random(count), strata)).argsort() % folds
    return _deal_groups(units, strata, folds, rng)[units]


def inner_folds(
    ratings: Ratings, folds: int, groups: np.ndarray | None, seed: int | None
) -> np.ndarray:
    """[items]: as many of `folds` as the groups allow.

    A lone group is split, since these folds only tune.
    """
    groups = groups if group_count(ratings, groups) > 1 else None
    return assign_folds(ratings, folds, groups, seed, at_most=True)


def fold_rows(fold: np.ndarray) -> list[np.ndarray]:
    """The positions of the items that each fold holds out."""
    return [np.flatnonzero(fold == number) for number in range(fold.max() + 1)]


def own_folds(
    names: np.ndarray, groups: np.ndarray | None, may_hold_out: np.ndarray, column: str
) -> np.ndarray:
    """[items]: the user's folds, numbered from 0. A part called `train` only trains."""
    folds_per_group = pd.Series(names).groupby(names if groups is None else groups).nunique()
    torn = folds_per_group.index[folds_per_group > 1]
    if len(torn):
        raise InputError(
            f"--folds {column} splits {number_of(len(torn), 'groups')} ({listing(torn, 5)}), so "
            "the model would be scored on groups that it has learnt from. Put each group in one "
            "fold, or pass --group none if that is the design."
        )
    held = may_hold_out & ~pd.Index(names).str.lower().isin(TRAINING_NAMES)
    fold = np.full(len(names), NEVER_HELD_OUT)
    fold[held] = pd.factorize(names[held], sort=True)[0]
    if len(set(fold)) < 2:
        raise InputError(
            f"--folds {column} ({listing(pd.unique(names), 5)}) does not part the items into some "
            "to train on and some to score. Name a column with several values, or a number of "
            "folds."
        )
    return fold


def group_count(ratings: Ratings, groups: Any) -> int:
    """The most folds that these items allow."""
    return len(ratings) if groups is None else len(pd.unique(np.asarray(groups)))


def leaves_enough(ratings: Ratings, fold: np.ndarray) -> bool:
    """Whether two rated items are left to train on, whichever fold is held out.

    A negative fold never is.
    """
    rated = fold[ratings.totals().cpu().numpy() > 0]
    return bool(len(rated) - np.bincount(rated[rated >= 0], minlength=1).max() >= 2)


def _strata(ratings: Ratings) -> np.ndarray:
    if ratings.classes is not None:
        return ratings.votes().argmax(1).cpu().numpy()
    ranks = ratings.mean().cpu().numpy().argsort(kind="stable").argsort()
    return ranks * CONTINUOUS_STRATA // len(ranks)


def _deal_groups(
    units: np.ndarray, strata: np.ndarray, folds: int, rng: np.random.Generator
) -> np.ndarray:
    """[groups]: largest first, each group joins the fold that holds the least of its classes."""
    held = coo_array((np.ones(len(units)), (units, strata))).toarray()
    need = held / held.sum(0).clip(1)
    filled = np.zeros((folds, held.shape[1]))
    fold = np.empty(len(held), dtype=np.int64)
    for group in np.lexsort((rng.random(len(held)), -held.sum(1))):
        fold[group] = np.lexsort((filled.sum(1), filled @ need[group]))[0]
        filled[fold[group]] += held[group]
    return fold


def is_clear_gain(gains: np.ndarray, groups: np.ndarray | None, margin: float = 1) -> bool:
    """Whether the sum of `gains` [items] passes `margin` standard errors, taken over groups."""
    if groups is not None:
        gains = np.bincount(pd.factorize(groups, use_na_sentinel=False)[0], gains)
    return len(gains) > 1 and gains.sum() > margin * gains.std(ddof=1) * np.sqrt(len(gains))
