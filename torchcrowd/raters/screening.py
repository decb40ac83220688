"""Screening raters by their answers to anchors."""

import numpy as np
import pandas as pd
import torch
from scipy.special import bdtrc
from torch import Tensor

from torchcrowd.data.ratings import Ratings

MAX_MISSED = 0.15
# MUSHRA's post-screening (ITU-R BS.1534-3), on its scale of 0 to 100.
REFERENCE, NEAR_REFERENCE = 100, 90
MAX_LOW_ANCHOR = 20  # the top of the scale's lowest fifth, "bad"
# Of the listeners; if more mistake a mid anchor for the reference, it tests nobody.
MAX_FOOLED = 0.25
# Any other test.
TOLERANCE = 0.1  # of the scale
FALSE_ALARMS = 0.01


def steering_anchors(ratings: Ratings, anchors: Tensor) -> Tensor:
    """`anchors` [items], less those at the ends of a continuous scale.

    Raters can err only one way there, which would pass for a bias that they all share and shift
    every other item.
    """
    if ratings.classes is not None:
        return anchors
    return anchors.where(
        (anchors > ratings.value.min()) & (anchors < ratings.value.max()), torch.nan
    )


def screen_raters(ratings: Ratings, anchors: np.ndarray) -> pd.DataFrame:
    """By rater: `anchors` that test them, `anchors_missed`, and `screened_out`.

    `anchors` is [items], coded as the ratings.
    """
    screen = _screen_mushra if _is_mushra(ratings, anchors) else _screen_outliers
    tests, misses, fails = screen(ratings, anchors)
    return pd.DataFrame({"anchors": tests, "anchors_missed": misses, "screened_out": fails})


def describe_screening(ratings: Ratings, anchors: np.ndarray) -> str:
    if _is_mushra(ratings, anchors):
        return (
            "Listeners are screened as in ITU-R BS.1534-3: they fail if they rate the hidden "
            "reference below 90, or the mid anchor above 90, in over 15% of the trials."
        )
    return (
        "Raters fail the anchors if they miss over 15% of them, and clearly more than the other "
        "raters do."
    )


def _is_mushra(ratings: Ratings, anchors: np.ndarray) -> bool:
    """Whether the scale is 0 to 100, with a hidden reference among the anchors."""
    if ratings.scale == "nominal" or ratings.numbers.min() < 0 or ratings.numbers.max() > REFERENCE:
        return False
    return bool((_as_numbers(ratings, anchors) == REFERENCE).any())


def _screen_mushra(
    ratings: Ratings, anchors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The reference and the mid anchor each have a rule of their own. The low anchor has none."""
    item, rating = ratings.item.numpy(), ratings.numbers.numpy()
    known = _as_numbers(ratings, anchors)[item]
    fooled = rating > NEAR_REFERENCE
    share_fooled = pd.Series(fooled).groupby(item).transform("mean").to_numpy()
    reference = known == REFERENCE
    mid = (known > MAX_LOW_ANCHOR) & (known < NEAR_REFERENCE)
    tests = _by_rater(ratings, reference), _by_rater(ratings, mid)
    misses = (
        _by_rater(ratings, reference & (rating < NEAR_REFERENCE)),
        _by_rater(ratings, mid & fooled & (share_fooled <= MAX_FOOLED)),
    )
    fails = (np.array(misses) > MAX_MISSED * np.array(tests)).any(0)
    return np.sum(tests, 0), np.sum(misses, 0), fails


def _screen_outliers(
    ratings: Ratings, anchors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Anchors may be hard, so a rater must also miss clearly more than the others do."""
    known = anchors[ratings.item.numpy()]
    tests = _by_rater(ratings, np.isfinite(known))
    misses = _by_rater(ratings, _missed(ratings, known))
    rate_of_others = (misses.sum() - misses + 0.5) / (tests.sum() - tests + 1)
    stands_out = bdtrc(misses - 1, tests, rate_of_others) < FALSE_ALARMS
    return tests, misses, stands_out & (misses > MAX_MISSED * tests)


def _missed(ratings: Ratings, known: np.ndarray) -> np.ndarray:
    """[ratings]: whether each is too far from its `known` answer, if it has one."""
    value = ratings.value.numpy()
    error = value - known
    if ratings.classes is not None:
        top = ratings.class_count - 1
        allowed = max(TOLERANCE * top, 1) if ratings.scale == "ordinal" and top > 2 else 0
        return np.abs(error) > allowed
    at_end = (known <= value.min()) | (known >= value.max())
    # Inside the scale, a steady offset is the model's to correct.
    inside = pd.Series(error).mask(at_end).groupby(ratings.annotator.numpy())
    error -= np.where(at_end, 0, inside.transform("median"))
    span = np.ptp(np.r_[0, value, known[np.isfinite(known)]])
    return np.abs(error) > TOLERANCE * span


def _as_numbers(ratings: Ratings, anchors: np.ndarray) -> np.ndarray:
    if ratings.classes is None:
        return anchors
    return pd.Series(ratings.levels.numpy()).reindex(anchors).to_numpy()


def _by_rater(ratings: Ratings, chosen: np.ndarray) -> np.ndarray:
    return np.bincount(ratings.annotator.numpy()[chosen], minlength=len(ratings.annotators))
