"""The units in which a model is explained.

Columns that can stand in for one another count as one measure.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Self

import numpy as np
import pandas as pd

from torchcrowd.features.options import VISUAL_SETS
from torchcrowd.models.preprocess import Scaler

# An encoder's layer or a face's histogram, whose columns mean nothing one by one.
EMBEDDING = re.compile(rf"encoder\.layer\d+(?=\.)|(encoder|{'|'.join(VISUAL_SETS)})(?=\.)")
CONTOUR = re.compile(r"emobase\.[^_]+(?=_)")  # with its 38 statistics
CORRELATED = 0.7
# Standard errors of Fisher's z; among few items, unrelated columns correlate too.
BEYOND_CHANCE = 4.5
MAX_LEADERS = 200  # the less influential columns of a wider table stay single
MAX_ITEMS = 500


@dataclass(frozen=True)
class Measures:
    """`leaders` gives each column the most influential one of its measure.

    A column that it lacks leads itself.
    """

    leaders: dict[str, str] = field(default_factory=dict)

    @classmethod
    def fit(cls, table: pd.DataFrame, influence: pd.Series, seed: int) -> Self:
        """In order of `influence`, each column that is still free gathers the free ones that
        correlate with it.
        """
        columns = (
            influence.reindex(table.columns, fill_value=0)
            .sort_values(ascending=False, kind="stable")
            .index
        )
        families = {column: _family(column) for column in columns}
        first: dict[str, str] = {}
        leaders = {
            column: first.setdefault(family, column)
            for column, family in families.items()
            if family
        }
        loose = [column for column, family in families.items() if not family]
        rows = np.random.default_rng(seed).permutation(len(table))[:MAX_ITEMS]
        return cls(leaders | _gather_correlated(table.iloc[rows][loose]))

    def name_of(self, column: str) -> str:
        """A measure is called after its layer or contour, or else after its leader."""
        return _family(column) or self.leaders.get(column, column)

    def columns_of(self, columns: Iterable[str]) -> dict[str, list[str]]:
        """These columns, by measure."""
        members: dict[str, list[str]] = {}
        for column in columns:
            members.setdefault(self.name_of(column), []).append(column)
        return members

    def only(self, columns: Iterable[str]) -> Self:
        """Just enough to name these columns, for a saved model."""
        names = {column: self.name_of(column) for column in columns if not _family(column)}
        return type(self)({column: name for column, name in names.items() if name != column})


@cache
def _family(column: str) -> str | None:
    found = EMBEDDING.match(column) or CONTOUR.match(column)
    return found[0] if found else None


def _gather_correlated(table: pd.DataFrame) -> dict[str, str]:
    if len(table) <= 3 or table.empty:
        return {}
    values = table.to_numpy(np.float64)
    z = Scaler.fit(values).transform(values).T.astype(np.float32)
    z -= z.mean(1, keepdims=True)
    z /= np.linalg.norm(z, axis=1, keepdims=True).clip(1e-12)
    least = max(CORRELATED, np.tanh(BEYOND_CHANCE / np.sqrt(len(table) - 3)))
    free = np.ones(len(z), dtype=bool)
    leaders: dict[str, str] = {}
    for _ in range(MAX_LEADERS):
        if not free.any():
            break
        leader = free.argmax()
        gathered = free & (np.abs(z @ z[leader]) >= least)
        gathered[leader] = True  # even if it is constant
        leaders |= dict.fromkeys(table.columns[gathered], table.columns[leader])
        free &= ~gathered
    return leaders
