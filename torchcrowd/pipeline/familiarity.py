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
BAND_MARGIN = 8.0  # dB


@dataclass(frozen=True)
class Familiarity:
    """Limits on an item's duration, on its features' RMS z-score, and on the share of them that is missing.

    `least_treble` has, for each band, the least level in dB that it or a higher band reaches, against the loudest.
    """

    columns: list[str]
    scaler: Scaler
    max_distance: float
    max_gaps: float
    seconds: list[float] | None
    least_treble: list[float] | None = None

    @classmethod
    def fit(cls, table: pd.DataFrame, seconds: np.ndarray | None, levels: np.ndarray | None = None) -> Self:
        """`seconds` and `levels` are those of `Measuring.extent`."""
        values = table.to_numpy(np.float64)
        scaler, count = Scaler.fit(values), len(values)
        # A training item pulls the mean and SD toward itself; these are the z-scores it would get if left out.
        own = scaler.z_scores(values)
        left_out = own * np.sqrt(count / (count - 1 - own**2).clip(1))
        durations = least_treble = None
        if seconds is not None and np.isfinite(seconds).any():  # a video without sound has NaN
            durations = (np.nanquantile(seconds, USUAL) * [1 / DURATION_MARGIN, DURATION_MARGIN]).tolist()
        if levels is not None and np.isfinite(levels).any():
            least_treble = (np.nanquantile(_treble(levels), USUAL[0], axis=0) - BAND_MARGIN).tolist()
        return cls(
            columns=list(table.columns),
            scaler=scaler,
            max_distance=float(np.quantile(_root_mean_square(left_out), USUAL[1]) * DISTANCE_MARGIN),
            max_gaps=float(np.quantile(np.isnan(values).mean(1), USUAL[1]) + GAPS_MARGIN),
            seconds=durations,
            least_treble=least_treble,
        )

    def reasons(self, table: pd.DataFrame, seconds: np.ndarray | None, levels: np.ndarray | None = None) -> np.ndarray:
        """[items]: those of `band`, `duration` and `features` that apply, or blank for a familiar item."""
        values = table[self.columns].to_numpy(np.float64)
        odd_features = _root_mean_square(self.scaler.z_scores(values)) > self.max_distance
        odd_features |= np.isnan(values).mean(1) > self.max_gaps
        odd_duration = np.zeros(len(values), dtype=bool)
        if seconds is not None and self.seconds is not None:
            odd_duration = (seconds < self.seconds[0]) | (seconds > self.seconds[1])
        odd_band = np.zeros(len(values), dtype=bool)
        if levels is not None and self.least_treble is not None:
            odd_band |= (_treble(levels) < self.least_treble).any(1)
        names = np.array(["band", "duration", "features"])
        return np.array([" and ".join(names[odd]) for odd in np.column_stack([odd_band, odd_duration, odd_features])])

    def export_state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return replace(cls(**state), scaler=Scaler(**state["scaler"]))


def _treble(levels: np.ndarray) -> np.ndarray:
    """[items, bands]: the highest level from each band upwards, against the item's highest."""
    upwards = np.maximum.accumulate(levels[:, ::-1], axis=1)[:, ::-1]
    return upwards - upwards[:, :1]


def _root_mean_square(z: np.ndarray) -> np.ndarray:
    return np.sqrt((z**2).mean(1))
