"""Out-of-distribution checks: whether new items are like those that a model was trained on.

Both checks measure an item's root-mean-square distance from a centre, in z-scores. `TrainingRange`
marks the predictions to distrust, and `ClassRegions` rejects detected sounds that are of no class.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from torchcrowd.models.preprocess import Scaled, Scaler

QUANTILE = 0.99  # not the maximum, so that one odd training item does not admit everything
DURATION_MARGIN = 1.5
DISTANCE_MARGIN = 1.25
GAPS_MARGIN = 0.25
BAND_MARGIN = 8.0  # dB
REGION_MARGIN = 1.15
FOLDS = 5
POOLED_SHARE, PRIOR_ITEMS = 0.3, 5  # how far a class's spread leans on that of all classes
MIN_VARIANCE = 0.3  # or a feature that a few examples happen to share would decide alone
# These tell how far away a sound is, or how long it goes on, not what it is.
INCIDENTAL = r"mfcc\.energy_mean|emobase\.(?:intensity|loudness)|timing\."


@dataclass(frozen=True)
class TrainingRange(Scaled):
    """Limits on an item's distance, on the share of its features missing, and on its length.

    `least_treble` has, for each band, the least level in dB that it or a higher band reaches,
    against the loudest.
    """

    max_distance: float
    max_gaps: float
    seconds: list[float] | None
    least_treble: list[float] | None = None

    @classmethod
    def fit(
        cls, table: pd.DataFrame, seconds: np.ndarray | None, levels: np.ndarray | None = None
    ) -> Self:
        """From the items' features, `seconds` [items] and `levels` [items, bands] in dB."""
        scaler = Scaler.fit(table)
        z = scaler.transform(table, limit=np.inf)
        # A training item pulls the mean and SD toward itself, so take its z-scores if left out.
        left_out = z * np.sqrt(len(z) / (len(z) - 1 - z**2).clip(1))
        max_distance = np.quantile(_rms(left_out), QUANTILE) * DISTANCE_MARGIN
        max_gaps = table.isna().mean(axis=1).quantile(QUANTILE) + GAPS_MARGIN

        durations = least_treble = None
        if seconds is not None and np.isfinite(seconds).any():  # a video without sound has NaN
            shortest, longest = np.nanquantile(seconds, [1 - QUANTILE, QUANTILE]).tolist()
            durations = [shortest / DURATION_MARGIN, longest * DURATION_MARGIN]
        if levels is not None and np.isfinite(levels).any():
            treble = np.nanquantile(_treble(levels), 1 - QUANTILE, axis=0)
            least_treble = (treble - BAND_MARGIN).tolist()
        return cls(list(table), scaler, max_distance, max_gaps, durations, least_treble)

    def reasons(
        self,
        table: pd.DataFrame,
        seconds: np.ndarray | None,
        levels: np.ndarray | None = None,
        is_noisy: np.ndarray | None = None,
    ) -> np.ndarray:
        """[items]: which of `noise`, `band`, `duration` and `features` are out of range, if any."""
        outside: dict = {} if is_noisy is None else {"noise": is_noisy}
        if levels is not None and self.least_treble:
            outside["band"] = (_treble(levels) < self.least_treble).any(1)
        if seconds is not None and self.seconds:
            outside["duration"] = (seconds < self.seconds[0]) | (seconds > self.seconds[1])
        table = table[self.columns]
        is_far = _rms(self.scaler.transform(table, limit=np.inf)) > self.max_distance
        gaps = table.isna().to_numpy().mean(1)
        outside["features"] = is_far | (gaps > self.max_gaps)
        names = np.array(list(outside))
        return np.array([" and ".join(names[row]) for row in np.transpose([*outside.values()])])


@dataclass(frozen=True)
class ClassRegions(Scaled):
    """Where each class's examples lie: `centres` and `spreads` are [classes, columns], in z-scores.

    An item is in a region if its distance from the centre, in spreads, is under `limits` [classes].
    """

    centres: np.ndarray
    spreads: np.ndarray
    limits: np.ndarray

    @classmethod
    def fit(cls, table: pd.DataFrame, labels: np.ndarray) -> Self:
        """The limits come from held-out examples, since an example pulls its class toward it."""
        columns = list(table.columns[~table.columns.str.match(INCIDENTAL)]) or list(table)
        scaler = Scaler.fit(table[columns])
        z = scaler.transform(table[columns], limit=np.inf)
        _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        fold = np.argsort(np.argsort(labels, kind="stable")) % FOLDS
        distances = np.zeros(len(z))
        for number in range(FOLDS):
            held = fold == number
            centres, spreads = _moments(z[~held], labels[~held], len(sizes))
            distances[held] = _rms((z[held] - centres[labels[held]]) / spreads[labels[held]])
        is_alone = sizes[labels] == 1  # a class's only example had no centre to be near
        if not is_alone.all():
            distances[is_alone] = np.median(distances[~is_alone])

        medians = pd.Series(distances).groupby(labels).median().to_numpy()
        shrunk = (sizes * medians + PRIOR_ITEMS * np.median(distances)) / (sizes + PRIOR_ITEMS)
        typical = shrunk.clip(1e-6)
        limits = typical * np.quantile(distances / typical[labels], QUANTILE) * REGION_MARGIN
        return cls(columns, scaler, *_moments(z, labels, len(sizes)), limits)

    def outside(self, table: pd.DataFrame) -> np.ndarray:
        """[items]: whether each lies in no class's region."""
        z = self.scaler.transform(table[self.columns], limit=np.inf)
        regions = zip(self.centres, self.spreads, self.limits, strict=True)
        return np.all([_rms((z - centre) / spread) > limit for centre, spread, limit in regions], 0)


def _rms(z: np.ndarray) -> np.ndarray:
    return np.sqrt((z**2).mean(1))


def _treble(levels: np.ndarray) -> np.ndarray:
    """[items, bands]: the highest level from each band upwards, against the item's highest."""
    upwards = np.maximum.accumulate(levels[:, ::-1], axis=1)[:, ::-1]
    return upwards - upwards[:, :1]


def _moments(z: np.ndarray, labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each class's centre, and its spread shrunk toward that of all classes."""
    membership = np.eye(count)[labels].T
    sizes = membership.sum(1, keepdims=True)
    centres = membership @ z / sizes.clip(1)
    squares = membership @ (z - centres[labels]) ** 2
    pooled = squares.sum(0) / max(len(z), 1) + MIN_VARIANCE
    share = np.maximum(POOLED_SHARE, PRIOR_ITEMS / (sizes + PRIOR_ITEMS))
    return centres, np.sqrt((1 - share) * squares / sizes.clip(1) + share * pooled)
