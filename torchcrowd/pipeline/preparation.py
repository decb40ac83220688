"""What is learnt from features alone before a model sees them: filling gaps, scaling, ranks, principal components."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import ndtr

from torchcrowd.errors import InputError, listing

# Acoustic measures have long tails; unchecked, one wild value would dominate every distance to its item.
MAX_Z = 4.0
MIN_GROUP_SIZE = 3
NORMAL_SCORES = np.linspace(-2.5, 2.5, 21)


@dataclass(frozen=True)
class Scaler:
    """Z-scores, with a missing value taken as the column's median. All fields are [features]."""

    median: np.ndarray
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        median = pd.DataFrame(values).median().fillna(0.0).to_numpy()
        filled = np.where(np.isnan(values), median, values)
        sd = filled.std(0)
        return cls(median, filled.mean(0), np.where((filled.max(0) > filled.min(0)) & (sd > 0), sd, np.inf))

    def z_scores(self, values: np.ndarray) -> np.ndarray:
        """A column that was constant in training is 0 from then on."""
        return (np.where(np.isnan(values), self.median, values) - self.mean) / self.scale

    def transform(self, values: np.ndarray) -> np.ndarray:
        return self.z_scores(values).clip(-MAX_Z, MAX_Z)


def rank_knots(x: np.ndarray) -> np.ndarray:
    """[knots, features]: the values whose ranks stand for `NORMAL_SCORES`."""
    return np.quantile(x, ndtr(NORMAL_SCORES), axis=0)


def normal_scores(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Each value as the z-score that its rank would have in a Gaussian. Tied knots give their middle score."""
    scores = np.empty_like(x)
    for column, (values, own) in enumerate(zip(x.T, knots.T, strict=True)):
        scores[:, column] = np.interp(values, own, NORMAL_SCORES) - np.interp(-values, -own[::-1], NORMAL_SCORES)
    return scores / 2


def set_balance(sets: list[str]) -> np.ndarray:
    """[features]: factors that give each feature set the same total variance, so that a wide one drowns no other."""
    _, member, sizes = np.unique(sets, return_inverse=True, return_counts=True)
    return np.sqrt(len(sets) / (len(sizes) * sizes[member]))


def principal_axes(x: np.ndarray, variance: float, most: int | None) -> np.ndarray:
    """[features, components]: the fewest axes that hold this share of the variance."""
    _, singular, axes = np.linalg.svd(x - x.mean(0), full_matrices=False)
    held = np.cumsum(singular**2)
    return axes[: int(np.searchsorted(held, variance * held[-1])) + 1][:most].T


def normalise_groups(table: pd.DataFrame, groups: np.ndarray | None) -> pd.DataFrame:
    """Z-scores within each group. No label is used, and nothing crosses from one group to another."""
    if groups is None:
        raise InputError("Normalising by group needs groups. Add a `group` column, or pass --group.")
    sizes = pd.Series(groups).value_counts()
    if len(small := sizes.index[sizes < MIN_GROUP_SIZE]):
        raise InputError(
            f"Normalising by group needs {MIN_GROUP_SIZE} or more clips per group, and these have fewer: "
            f"{listing(small)}. Add clips, or train without --normalise_groups."
        )
    by_group = table.groupby(groups)
    spread = by_group.transform("std")
    return (table - by_group.transform("mean")) / spread.where(spread > 1e-12 * table.abs(), np.inf)
