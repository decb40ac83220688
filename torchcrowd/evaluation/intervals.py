"""95% intervals of scores and of paired differences, by the delete-a-group jackknife.

With G groups, the variance is (G - 1) / G times the summed squared deviations of the scores that
leave one group out, and the quantile is Student's with G - 1 degrees of freedom. Unlike bootstrap
percentiles, this holds its level with a handful of groups, and with groups of unequal size.

Wilson's form keeps an interval within its metric's range. It is NaN if the score hangs on one
group. Except for shares, it is also NaN if the items are few or no group changes the score.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import stdtrit

MAX_BLOCKS, MIN_BLOCKS = 500, 100
CELLS_IN_ALL = 2_000_000  # blocks x rows x classes, which bounds the time
CELLS_AT_ONCE = 2_000_000  # blocks x rows, which bounds the memory
MIN_ITEMS = 5
ROUNDING = 1e-12
SIDES = np.array([-1, 1])

SHARES = ("accuracy", "macro_f", "auc")
RANGES = dict.fromkeys(SHARES, (0.0, 1.0)) | {
    "correlation": (-1.0, 1.0),
    "weighted_kappa": (-1.0, 1.0),
    "rmse": (0.0, math.inf),
    "log_likelihood": (-math.inf, math.inf),  # a density may pass 1
}

Metric = Callable[[np.ndarray], np.ndarray]  # from weights [samples, rows] to scores [samples]
Score = dict[str, float]  # `value`, `low` and `high`
Scores = dict[str, Score]


@dataclass(frozen=True)
class Jackknife:
    """By metric, [1 + blocks]: the score of all the `items`, then its value without each block of
    groups.

    `balanced_items` is the effective sample size of a mean over classes, which a rare class lowers.
    `ranges` holds each metric's lowest and highest possible value on this scale.
    """

    samples: dict[str, np.ndarray]
    items: int
    balanced_items: float = math.nan
    ranges: dict[str, tuple] = field(default_factory=RANGES.copy)

    @classmethod
    def of(
        cls,
        metrics: dict[str, Metric],
        group: np.ndarray,
        weight: np.ndarray,
        *,
        classes: int = 1,
        seed: int = 0,
    ) -> "Jackknife":
        """`group` numbers each row's group from 0. Very many groups are dealt at random into fewer
        blocks.
        """
        groups = group.max() + 1
        blocks = min(
            groups, int(np.clip(CELLS_IN_ALL // (len(group) * classes), MIN_BLOCKS, MAX_BLOCKS))
        )
        block = (np.random.default_rng(seed).permutation(groups) % blocks)[group]
        left_out = np.arange(-1, blocks)
        step = max(1, CELLS_AT_ONCE // len(group))
        batches: dict[str, list[np.ndarray]] = {name: [] for name in metrics}
        with np.errstate(divide="ignore", invalid="ignore"):
            for start in range(0, len(left_out), step):
                weights = (block != left_out[start : start + step, None]) * weight
                for name, metric in metrics.items():
                    batches[name].append(metric(weights))
        return cls(
            {name: np.concatenate(found) for name, found in batches.items()},
            math.ceil(weight.sum()),
        )

    def without(self, *metrics: str) -> "Jackknife":
        kept = {name: found for name, found in self.samples.items() if name not in metrics}
        return replace(self, samples=kept)

    def scores(self) -> Scores:
        with np.errstate(divide="ignore", invalid="ignore"):
            return {key: _score(own[0], self._interval(key)) for key, own in self.samples.items()}

    def minus(self, other: "Jackknife") -> Scores:
        """Paired differences from another prediction of the same items, on the metrics that both
        have.
        """
        differences = {}
        for name, own in self.samples.items():
            if name not in other.samples:
                continue
            widest = np.ptp(self.ranges[name])
            size = np.abs(own).max() if math.isinf(widest) else widest
            with np.errstate(invalid="ignore"):
                gaps = own - other.samples[name]
                margin = _margin(gaps, size) if self.items >= MIN_ITEMS else math.nan
            differences[name] = _score(gaps[0], (gaps[0] + SIDES * margin).clip(-widest, widest))
        return differences

    def _interval(self, metric: str) -> np.ndarray:
        samples = self.samples[metric]
        lowest, highest = self.ranges[metric]
        if metric in SHARES and np.ptp(samples[1:]) <= ROUNDING:  # such as a perfect score
            trials = self.items if metric == "accuracy" else self.balanced_items
            return _wilson(samples[0], _quantile(samples) ** 2 / trials, 1)
        if metric not in SHARES and self.items < MIN_ITEMS:
            return np.full(2, np.nan)
        if metric == "rmse":
            return np.sqrt(_bounded(samples**2, math.inf)).clip(max=highest)
        if math.isinf(highest):
            return samples[0] + SIDES * _margin(samples, np.abs(samples).max())
        return highest - _bounded(highest - samples, highest - lowest)[::-1]


def _score(value: float, interval: np.ndarray) -> Score:
    low, high = interval
    return {
        "value": float(value),
        "low": float(np.minimum(low, value)),
        "high": float(np.maximum(high, value)),
    }


def _quantile(samples: np.ndarray) -> float:
    return stdtrit(len(samples) - 2, 0.975)


def _margin(samples: np.ndarray, size: float) -> float:
    """Student's half-width. NaN if the samples differ only as numbers of this `size` round."""
    if np.ptp(samples[1:]) <= ROUNDING * size:
        return math.nan
    return _quantile(samples) * np.sqrt((len(samples) - 2) * samples[1:].var())


def _bounded(samples: np.ndarray, limit: float) -> np.ndarray:
    """Wilson's interval with the jackknife's variance, for a score from 0 to `limit`."""
    value = samples[0]
    margin = _margin(samples, value if math.isinf(limit) else limit)
    return _wilson(value, margin**2 / (value * (1 - value / limit)), limit)


def _wilson(value: float, pull: float, limit: float) -> np.ndarray:
    """The two roots of (x - value)² = pull x (1 - x / limit). `limit` may be infinite."""
    half_width = np.sqrt(pull * value * (1 - value / limit) + pull**2 / 4)
    return ((value + pull / 2 + SIDES * half_width) / (1 + pull / limit)).clip(0, limit)
