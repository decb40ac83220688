"""From a feature table to the matrix that an estimator sees."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from torchcrowd.pipeline.examples import Examples
from torchcrowd.pipeline.preparation import Scaler, normal_scores, rank_knots, set_balance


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
