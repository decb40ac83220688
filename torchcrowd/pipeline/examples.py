"""Items with their features and ratings: what a pipeline learns from, and what a fold is a part of."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Ratings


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
