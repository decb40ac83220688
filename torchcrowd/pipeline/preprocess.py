"""Training examples, and how their features become a model's inputs: imputing, scaling, ranks and PCA."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr

from torchcrowd.data.ratings import Ratings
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


@dataclass(frozen=True)
class Examples:
    """`table` is items x features, with NaN for gaps; `sets` names its columns by feature set. `traits` and
    `anchors` have a row per item, in the same order.
    """

    table: pd.DataFrame
    sets: dict[str, list[str]]
    traits: dict[str, Ratings]
    groups: np.ndarray | None = None
    anchors: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(
            table=self.table.iloc[rows],
            sets=self.sets,
            traits={trait: ratings[rows] for trait, ratings in self.traits.items()},
            groups=None if self.groups is None else self.groups[rows],
            anchors={trait: answers[rows] for trait, answers in self.anchors.items()},
        )

    @property
    def leading(self) -> Ratings:
        """The first trait's ratings, by which folds are stratified."""
        return next(iter(self.traits.values()))


@dataclass(frozen=True)
class Inputs:
    """The chosen columns, filled and scaled; ranked among `knots`, if any; weighted by `balance` [columns]; and
    projected on `axes`, if any.
    """

    columns: list[str]
    scaler: Scaler
    balance: np.ndarray
    knots: np.ndarray | None = None
    axes: np.ndarray | None = None

    @classmethod
    def fit(cls, examples: Examples, sets: tuple[str, ...]) -> Self:
        columns = [column for name in sets for column in examples.sets[name]]
        balance = set_balance([name for name in sets for _ in examples.sets[name]])
        return cls(columns, Scaler.fit(examples.table[columns].to_numpy(np.float64)), balance)

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        x = self._scaled(table)
        x = (x if self.knots is None else normal_scores(x, self.knots)) * self.balance
        return x if self.axes is None else x @ self.axes

    def ranked(self, table: pd.DataFrame) -> Self:
        return replace(self, knots=rank_knots(self._scaled(table)))

    def keep(self, mask: np.ndarray) -> Self:
        scaler = Scaler(**{name: values[mask] for name, values in asdict(self.scaler).items()})
        columns = [column for column, kept in zip(self.columns, mask, strict=True) if kept]
        return replace(self, columns=columns, scaler=scaler, balance=self.balance[mask])

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return replace(cls(**state), scaler=Scaler(**state["scaler"]))

    def _scaled(self, table: pd.DataFrame) -> np.ndarray:
        return self.scaler.transform(table[self.columns].to_numpy(np.float64))
