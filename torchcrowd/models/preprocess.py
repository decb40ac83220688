"""Training examples, and how features become inputs: imputing, scaling, ranks and PCA."""

from dataclasses import astuple, dataclass, field, replace
from itertools import compress, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtr
from torch import Tensor

from torchcrowd import pca
from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError, listing

Combination = tuple[str, ...]  # the names of some feature sets
RANKS = "ranks of "

MAX_Z = 4.0  # or one wild value of a long-tailed feature would dominate every distance to its item
MIN_GROUP_SIZE = 3
NORMAL_SCORES = np.linspace(-2.5, 2.5, 21)


@dataclass(frozen=True)
class Examples:
    """`table` is items x features, with NaN for gaps. `traits` and `anchors` have the same rows.

    `sets` names the columns by feature set.
    """

    table: pd.DataFrame
    sets: dict[str, list[str]]
    traits: dict[str, Ratings]
    groups: np.ndarray | None = None
    anchors: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            table=self.table.iloc[rows],
            traits={trait: ratings[rows] for trait, ratings in self.traits.items()},
            groups=None if self.groups is None else self.groups[rows],
            anchors={trait: answers[rows] for trait, answers in self.anchors.items()},
        )

    def columns_of(self, sets: Combination) -> list[str]:
        return [column for name in sets for column in self.sets[name]]

    @property
    def leading(self) -> Ratings:
        """The first trait's ratings, by which folds are stratified."""
        return next(iter(self.traits.values()))

    @property
    def limits(self) -> dict[str, list[float]]:
        """The lowest and highest answer on each continuous scale."""
        limits = {}
        for trait, ratings in self.traits.items():
            if ratings.classes is None:
                answers = np.r_[ratings.value.numpy(), self.anchors.get(trait, [])]
                limits[trait] = [float(np.nanmin(answers)), float(np.nanmax(answers))]
        return limits


@dataclass(frozen=True)
class Scaler:
    """Z-scores, with a missing value taken as the column's median. All fields are [features]."""

    median: np.ndarray
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, table: np.ndarray | pd.DataFrame) -> Self:
        values = np.asarray(table, np.float64)
        ordered = np.sort(values.T)  # several times faster than `np.median`; NaN goes last
        median = (ordered[:, (len(values) - 1) // 2] + ordered[:, len(values) // 2]) / 2
        gaps = np.isnan(ordered[:, -1])  # skipping NaN is slow, so it is done only where needed
        median[gaps] = pd.DataFrame(values[:, gaps]).median().fillna(0.0).to_numpy()
        filled = np.where(np.isnan(values), median, values)
        sd = filled.std(0)
        varies = (filled.max(0) > filled.min(0)) & (sd > 0)
        return cls(median, filled.mean(0), np.where(varies, sd, np.inf))

    def z_scores(self, x: Tensor) -> Tensor:
        """A column that was constant in training is 0 from then on."""
        filled = torch.where(x.isfinite(), x, x.new_tensor(self.median))
        return (filled - x.new_tensor(self.mean)) / x.new_tensor(self.scale)

    def transform(self, values: np.ndarray | pd.DataFrame, limit: float = MAX_Z) -> np.ndarray:
        return self.z_scores(as_float64(values)).clamp(-limit, limit).numpy()


@dataclass(frozen=True)
class Scaled:
    """Some `columns` and their `scaler`. A subclass's fields are the keys of its stored state."""

    columns: list[str]
    scaler: Scaler

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return replace(cls(**state), scaler=Scaler(**state["scaler"]))


@dataclass(frozen=True)
class Inputs(Scaled):
    """The chosen columns, filled and scaled, and weighted by `balance` [columns].

    They may be ranked among `knots` [knots, columns], and projected on `axes` [columns, axes].
    """

    balance: np.ndarray
    knots: np.ndarray | None = None
    axes: np.ndarray | None = None

    @classmethod
    def fit(cls, examples: Examples, sets: Combination, ranked: bool = False) -> Self:
        table = examples.table[examples.columns_of(sets)]
        scaler = Scaler.fit(table)
        balance = set_balance([len(examples.sets[name]) for name in sets])
        knots = rank_knots(scaler.transform(table)) if ranked else None
        return cls(list(table), scaler, balance, knots)

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        return self.transform(as_float64(table[self.columns])).numpy()

    def transform(self, x: Tensor) -> Tensor:
        """Differentiably, from `x` [items, columns]."""
        x = self.scaler.z_scores(x).clamp(-MAX_Z, MAX_Z)
        if self.knots is not None:
            x = normal_scores(x, x.new_tensor(self.knots))
        return self.project(x * x.new_tensor(self.balance))

    def project(self, x: Tensor) -> Tensor:
        return x if self.axes is None else x @ x.new_tensor(self.axes)

    def keep(self, mask: np.ndarray) -> Self:
        scaler = Scaler(*(values[mask] for values in astuple(self.scaler)))
        columns = list(compress(self.columns, mask))
        return replace(self, columns=columns, scaler=scaler, balance=self.balance[mask])


def as_float64(values: np.ndarray | pd.DataFrame) -> Tensor:
    """NumPy makes the copy, since torch refuses the view that pandas gives of reversed columns."""
    return torch.from_numpy(np.array(values, np.float64))


def plain_target(ratings: Ratings) -> Tensor:
    """[items, outputs]: the vote shares on a nominal scale, and else the mean. NaN if unrated."""
    if ratings.scale == "nominal":
        return ratings.votes() / ratings.totals()[:, None]
    return ratings.mean()[:, None]


def scaled_target(ratings: Ratings) -> Tensor:
    """[items, outputs]: the plain vote or mean, centred, and of norm 1. An unrated item has 0."""
    target = plain_target(ratings)
    centred = (target - target.nanmean(0)).nan_to_num()
    return (centred / (centred.norm() or 1)).float()


def feature_name(sets: Combination, ranked: bool) -> str:
    return (RANKS if ranked else "") + " + ".join(sets)


def normalise_groups(table: pd.DataFrame, groups: np.ndarray | None) -> pd.DataFrame:
    """Z-scores within each group.

    No label is used, and nothing crosses from one group to another.
    """
    if groups is None:
        raise InputError(
            "Normalising by group needs groups. Add a `group` column, or pass --group."
        )
    sizes = pd.Series(groups).value_counts()
    if len(small := sizes.index[sizes < MIN_GROUP_SIZE]):
        raise InputError(
            f"Normalising by group needs {MIN_GROUP_SIZE} or more clips per group, and these have "
            f"fewer: {listing(small)}. Add clips, or train without --normalise_groups."
        )
    by_group = table.groupby(groups)
    spread = by_group.transform("std")
    return (table - by_group.transform("mean")) / spread.where(spread > 1e-12 * table.abs(), np.inf)


def set_balance(sizes: list[int]) -> np.ndarray:
    """[features]: factors that give each set the same total variance, so a wide one drowns none."""
    return np.sqrt(sum(sizes) / (len(sizes) * np.repeat(sizes, sizes)))


def principal_axes(x: np.ndarray, variance: float, limit: int | None) -> np.ndarray:
    """[features, components]: the fewest axes that hold this share of the variance."""
    squares, axes = pca.principal_axes(torch.tensor(x - x.mean(0)))
    if not len(squares):  # every item is the same
        return np.eye(x.shape[1], 1)
    return axes[:, : pca.axes_explaining(squares, variance)][:, :limit].numpy()


def rank_knots(x: np.ndarray) -> np.ndarray:
    """[knots, features]: the values whose ranks stand for `NORMAL_SCORES`."""
    return np.quantile(np.sort(x.T), ndtr(NORMAL_SCORES), axis=1)  # faster once sorted


def normal_scores(x: Tensor, knots: Tensor) -> Tensor:
    """Each value as the z-score that its rank would have in a Gaussian.

    Tied knots give their middle score.
    """
    # Each gap between two knots adds a ramp. That takes half the time of searching the knots.
    scores = torch.zeros_like(x)
    for low, high in pairwise(knots):
        # Between tied knots the ramp is a step, which has no gradient.
        values = x.where(high > low, x.detach()) if x.requires_grad else x
        width = (high - low).clamp_min(torch.finfo(x.dtype).tiny)
        scores += (values - (low + high) / 2).div_(width).clamp_(-0.5, 0.5)
    return scores * (NORMAL_SCORES[1] - NORMAL_SCORES[0])
