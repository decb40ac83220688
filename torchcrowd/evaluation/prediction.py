"""A belief about each item's truth, from any model, and the table that users get of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from torchcrowd.data.ratings import Ratings, Scale, class_levels
from torchcrowd.data.sheets.layouts import ONLY_TRAIT

TIED = 1e-9
COVERAGE = 0.9
INTERVAL_KNOTS = 101


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """`probabilities` is [items, classes], or None on a continuous scale.

    `expected` and `sd` are [items], or None on a nominal scale. `log_likelihood` is [items]: the
    summed log probability (or density) of the item's ratings, each taken alone and given only the
    features; None if no ratings were given. With `median`, the label on an ordinal scale is the
    median grade, and otherwise the likeliest. `low` and `high` [items] are those of `bounded`.
    """

    probabilities: np.ndarray | None = None
    expected: np.ndarray | None = None
    sd: np.ndarray | None = None
    log_likelihood: np.ndarray | None = None
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    median: bool = True

    @classmethod
    def of_classes(
        cls,
        probabilities: np.ndarray,
        classes: pd.Index,
        scale: Scale,
        log_likelihood: np.ndarray | None = None,
    ) -> Prediction:
        """On an ordinal scale, `expected` and `sd` are the moments of the class probabilities."""
        prediction = cls(probabilities=probabilities, log_likelihood=log_likelihood)
        if scale != "ordinal":
            return prediction
        levels = class_levels(classes)
        expected = probabilities @ levels
        variance = (probabilities * (levels - expected[:, None]) ** 2).sum(1)
        return replace(prediction, expected=expected, sd=np.sqrt(variance))

    @classmethod
    def merge(cls, parts: Sequence[Prediction], rows: Sequence[np.ndarray]) -> Prediction:
        """Join predictions for disjoint `rows`, given as positions, in the order of those."""
        order = np.argsort(np.concatenate(rows))
        arrays = [part._arrays() for part in parts]
        joined: Any = {name: np.concatenate([part[name] for part in arrays]) for name in arrays[0]}
        return replace(parts[0], **joined)[order]

    def __getitem__(self, rows: np.ndarray | slice) -> Prediction:
        return replace(self, **{name: values[rows] for name, values in self._arrays().items()})

    def pooled(self, units: np.ndarray | None) -> Prediction:
        """The mean over each of the `units` [items], in the order in which they appear."""
        if units is None:
            return self
        position, _ = pd.factorize(units)
        shares = csr_array((1 / np.bincount(position)[position], (position, range(len(units)))))
        return replace(self, **{name: shares @ values for name, values in self._arrays().items()})

    def bounded(self, intervals: np.ndarray | None) -> Prediction:
        """With the `low` and `high` that the table of `fit_intervals` gives, if there is one."""
        if intervals is None or self.expected is None:
            return self
        low, high = (np.interp(self.expected, intervals[0], ends) for ends in intervals[1:])
        return replace(self, low=low.clip(max=self.expected), high=high.clip(self.expected))

    def labels(self) -> np.ndarray:
        """[items]: class positions."""
        probabilities = np.asarray(self.probabilities)
        if self.median and self.expected is not None:
            return median_grade(probabilities)
        return probabilities.argmax(1)

    def as_keywords(self) -> dict[str, Any]:
        """As the rater audit takes a consensus."""
        return {
            "probabilities": self.probabilities,
            "expected": self.expected,
            "sd": self.sd,
            "labels": None if self.probabilities is None else self.labels(),
        }

    def to_frame(self, items: pd.Index, classes: Sequence | None) -> pd.DataFrame:
        """The columns that consensus.csv, held_out.csv and predictions.csv share."""
        table = pd.DataFrame({"item": items})
        if classes is not None and self.probabilities is not None:
            best = self.labels()
            table["label"] = pd.Index(classes)[best]
            table["confidence"] = self.probabilities[np.arange(len(best)), best]
            names = [f"p_{name}" for name in classes]
            table = table.join(pd.DataFrame(self.probabilities, columns=names))
        else:
            table["label"] = self.expected
        if self.expected is not None:
            table = table.assign(expected=self.expected, sd=self.sd)
        return table if self.low is None else table.assign(low=self.low, high=self.high)

    def _arrays(self) -> dict[str, Any]:
        return {name: values for name, values in vars(self).items() if np.ndim(values)}


def fit_intervals(expected: np.ndarray, ratings: Ratings) -> np.ndarray:
    """[3, knots]: expected values, and the ends between which 90% of items' mean ratings lie.

    `expected` [items] are held-out predictions. The size of their errors is fitted by a parabola,
    since a scale's ends are often the easiest, and is widened by the conformal quantile. The ends
    are NaN if the items are too few to have that quantile.
    """
    errors = np.abs(ratings.mean().numpy() - expected)
    is_rated = np.isfinite(errors)
    expected, errors = expected[is_rated], errors[is_rated]
    rank = math.ceil(COVERAGE * (len(errors) + 1))
    if rank > len(errors):
        return np.full((3, 1), np.nan)
    lowest, highest = map(float, ratings.numbers.aminmax())
    knots = np.linspace(lowest, highest, INTERVAL_KNOTS)
    # A parabola is not to be trusted beyond the bulk of the items.
    bulk = np.r_[expected, knots].clip(*np.quantile(expected, [0.05, 0.95]))
    powers = np.vander(bulk - lowest, 3)
    parabola = np.linalg.lstsq(powers[: len(errors)], errors)[0]
    sizes, at_knots = np.split((powers @ parabola).clip(errors.mean() / 3 + TIED), [len(errors)])
    margins = np.sort(errors / sizes)[rank - 1] * at_knots
    return np.stack([knots, knots - margins, knots + margins]).clip(lowest, highest)


def median_grades(weights: np.ndarray) -> np.ndarray:
    """[items, classes]: the grades with at most half of the `weights` on either side.

    An even split has several.
    """
    up_to = weights.cumsum(1)
    half = up_to[:, -1:] / 2
    return (up_to >= half - TIED) & (up_to - weights <= half + TIED)


def median_grade(weights: np.ndarray) -> np.ndarray:
    """[items]: the median.

    Of several, the nearest to the mean, and then to the middle of the scale.
    """
    ranks = np.arange(weights.shape[1])
    mean = weights @ ranks / weights.sum(1).clip(TIED)
    distance = np.abs(ranks - mean[:, None]) + TIED * np.abs(ranks - ranks.mean())
    return np.where(median_grades(weights), distance, np.inf).argmin(1)


def stack_traits(frames: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """One table of all the traits, with `trait` after the columns that say whose row it is."""
    if list(frames) == [ONLY_TRAIT]:
        return frames[ONLY_TRAIT]
    # As objects, one trait's whole-number grades do not turn into floats beside another's numbers.
    parts = [
        frame.astype({"label": object}) if "label" in frame else frame for frame in frames.values()
    ]
    stacked = pd.concat(parts, ignore_index=True)
    position = 2 if {"ratings", "importance"} & set(stacked.columns[:2]) else 1
    stacked.insert(position, "trait", np.repeat(list(frames), list(map(len, parts))))
    return stacked


def of_trait(trait: str, text: str) -> str:
    return text if trait == ONLY_TRAIT else f"{trait}: {text}"
