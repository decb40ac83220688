"""Noticing recordings that are unlike the training data, on which a model's answer means little."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from torchcrowd.pipeline.preparation import Scaler

USUAL = (0.01, 0.99)  # quantiles, so that one odd training item does not make everything familiar
DURATION_MARGIN = 1.5
DISTANCE_MARGIN = 1.25
GAPS_MARGIN = 0.25


@dataclass(frozen=True)
class Familiarity:
    """Limits on an item's duration, on its features' RMS z-score, and on the share of them that is missing."""

    columns: list[str]
    scaler: Scaler
    max_distance: float
    max_gaps: float
    seconds: list[float] | None

    @classmethod
    def fit(cls, table: pd.DataFrame, seconds: np.ndarray | None) -> Self:
        values = table.to_numpy(np.float64)
        scaler, count = Scaler.fit(values), len(values)
        # A training item pulls the mean and SD toward itself; these are the z-scores it would get if left out.
        own = scaler.z_scores(values)
        left_out = own * np.sqrt(count / (count - 1 - own**2).clip(1))
        durations = None if seconds is None else np.quantile(seconds, USUAL) * [1 / DURATION_MARGIN, DURATION_MARGIN]
        return cls(
            columns=list(table.columns),
            scaler=scaler,
            max_distance=float(np.quantile(_root_mean_square(left_out), USUAL[1]) * DISTANCE_MARGIN),
            max_gaps=float(np.quantile(np.isnan(values).mean(1), USUAL[1]) + GAPS_MARGIN),
            seconds=None if durations is None else durations.tolist(),
        )

    def reasons(self, table: pd.DataFrame, seconds: np.ndarray | None) -> np.ndarray:
        """[items]: `duration`, `features`, both, or blank for an item like the training data."""
        values = table[self.columns].to_numpy(np.float64)
        odd_features = _root_mean_square(self.scaler.z_scores(values)) > self.max_distance
        odd_features |= np.isnan(values).mean(1) > self.max_gaps
        odd_duration = np.zeros(len(values), dtype=bool)
        if seconds is not None and self.seconds is not None:
            odd_duration = (seconds < self.seconds[0]) | (seconds > self.seconds[1])
        return np.array(["", "features", "duration", "duration and features"])[odd_features + 2 * odd_duration]

    def export_state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return replace(cls(**state), scaler=Scaler(**state["scaler"]))


def _root_mean_square(z: np.ndarray) -> np.ndarray:
    return np.sqrt((z**2).mean(1))
