"""Screening raters by their answers to anchors, as MUSHRA does by its hidden reference."""

import numpy as np
import pandas as pd
import torch
from scipy.special import bdtrc
from torch import Tensor

from torchcrowd.data.ratings import Ratings

# MUSHRA excludes a listener who rates the hidden reference below 90 of 100 in more than 15% of the trials.
TOLERANCE, MOST_MISSED = 0.1, 0.15
FALSE_ALARMS = 0.01


def steering_anchors(ratings: Ratings, anchors: Tensor) -> Tensor:
    """`anchors` [items], less those at the ends of a continuous scale.

    Raters can err only one way there, which would pass for a bias that they all share and shift every other item.
    """
    if ratings.classes is not None:
        return anchors
    return anchors.where((anchors > ratings.value.min()) & (anchors < ratings.value.max()), torch.nan)


def screen_raters(ratings: Ratings, anchors: np.ndarray) -> pd.DataFrame:
    """By rater: `anchors` answered, `anchors_missed`, and `screened_out`. `anchors` is [items], coded as the ratings.

    A reference is an anchor at an end of an ordered scale that most raters get right. To miss over 15% of those fails.
    Other anchors may be hard, so there a rater must also miss clearly more than the others do.
    """
    answered = np.isfinite(anchors[ratings.item.numpy()])
    item, annotator = ratings.item.numpy()[answered], ratings.annotator.numpy()[answered]
    if ratings.scale == "nominal":
        missed = ratings.value.numpy()[answered] != anchors[item]
        reference = np.zeros_like(missed)
    else:
        missed, at_end = _ordered_misses(ratings, answered, anchors[item])
        reference = at_end & (np.bincount(item, missed)[item] <= np.bincount(item)[item] / 2)

    def count(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(annotator[chosen], minlength=len(ratings.annotators))

    tests, misses = count(np.ones_like(missed)), count(missed)
    rate_of_others = (misses.sum() - misses + 0.5) / (tests.sum() - tests + 1)
    stands_out = (misses > MOST_MISSED * tests) & (bdtrc(misses - 1, tests, rate_of_others) < FALSE_ALARMS)
    fails = stands_out | (count(missed & reference) > MOST_MISSED * count(reference))
    return pd.DataFrame({"anchors": tests, "anchors_missed": misses, "screened_out": fails})


def _ordered_misses(ratings: Ratings, answered: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each answer to an anchor: whether it is too far from the `known` one, and whether that is a scale's end."""
    value = ratings.value.numpy()
    error = value[answered] - known
    if ratings.classes is not None:
        top = ratings.class_count - 1
        allowed = max(TOLERANCE * top, 1) if top > 2 else 0
        return np.abs(error) > allowed, (known == 0) | (known == top)
    at_end = (known <= value.min()) | (known >= value.max())
    # Inside the scale, a steady offset is the model's to correct.
    inside = pd.Series(error).mask(at_end).groupby(ratings.annotator.numpy()[answered])
    error -= np.where(at_end, 0, inside.transform("median"))
    span = np.ptp(np.r_[0, value.min(), value.max(), known])
    return np.abs(error) > TOLERANCE * span, at_end
