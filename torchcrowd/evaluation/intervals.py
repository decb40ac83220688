"""95% intervals of scores and of paired differences, by the delete-a-group jackknife.

With G groups, the variance is (G - 1) / G times the summed squared deviations of the scores that leave one group out,
and the quantile is Student's with G - 1 degrees of freedom. Unlike bootstrap percentiles, this holds its level with a
handful of groups, and with groups of unequal size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

MOST_BLOCKS, FEWEST_BLOCKS = 500, 100
CELLS_IN_ALL = 2_000_000  # blocks x rows x classes, which bounds the time
CELLS_AT_ONCE = 2_000_000  # blocks x rows, which bounds the memory
NEARLY_ONE = 1 - 1e-9

SHARES = ("accuracy", "macro_f", "auc")
CORRELATIONS = ("correlation", "weighted_kappa")

Metric = Callable[[np.ndarray], np.ndarray]  # from weights [samples, rows] to scores [samples]
Score = dict[str, float]  # `value`, `low` and `high`
Scores = dict[str, Score]


@dataclass(frozen=True)
class Jackknife:
    """By metric, [1 + blocks]: the score of all the `items`, then its value without each block of groups."""

    samples: dict[str, np.ndarray]
    items: int

    @classmethod
    def of(
        cls, metrics: dict[str, Metric], group: np.ndarray, weight: np.ndarray, *, classes: int = 1, seed: int = 0
    ) -> "Jackknife":
        """`group` numbers each row's group from 0. Very many groups are dealt at random into fewer blocks."""
        groups = group.max() + 1
        blocks = min(groups, int(np.clip(CELLS_IN_ALL // (len(group) * classes), FEWEST_BLOCKS, MOST_BLOCKS)))
        block = (np.random.default_rng(seed).permutation(groups) % blocks)[group]
        left_out = np.arange(-1, blocks)
        step = max(1, CELLS_AT_ONCE // len(group))
        batches: dict[str, list[np.ndarray]] = {name: [] for name in metrics}
        with np.errstate(divide="ignore", invalid="ignore"):
            for start in range(0, len(left_out), step):
                weights = (block != left_out[start : start + step, None]) * weight
                for name, metric in metrics.items():
                    batches[name].append(metric(weights))
        return cls({name: np.concatenate(found) for name, found in batches.items()}, math.ceil(weight.sum()))

    def without(self, *metrics: str) -> "Jackknife":
        return Jackknife({name: found for name, found in self.samples.items() if name not in metrics}, self.items)

    def scores(self) -> Scores:
        """Each interval stays within its metric's range. It is NaN if the score hangs on one group."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return {name: _score(found[0], self._interval(name, found)) for name, found in self.samples.items()}

    def minus(self, other: "Jackknife") -> Scores:
        """Paired differences from another prediction of the same items, on the metrics that both have."""
        with np.errstate(invalid="ignore"):
            gaps = {name: found - other.samples[name] for name, found in self.samples.items() if name in other.samples}
            return {name: _score(gap[0], _student(gap)) for name, gap in gaps.items()}

    def _interval(self, metric: str, samples: np.ndarray) -> np.ndarray:
        if metric in SHARES:
            return _wilson(samples, self.items)
        if metric in CORRELATIONS:
            return np.tanh(_student(np.arctanh(samples.clip(-NEARLY_ONE, NEARLY_ONE))))
        if metric == "rmse":
            return np.exp(_student(np.log(samples.clip(np.finfo(float).tiny))))
        return _student(samples)


def _score(value: float, interval: np.ndarray) -> Score:
    low, high = interval
    return {"value": float(value), "low": float(np.minimum(low, value)), "high": float(np.maximum(high, value))}


def _variance_and_quantile(samples: np.ndarray) -> tuple[float, float]:
    freedom = len(samples) - 2
    return freedom * samples[1:].var(), stdtrit(freedom, 0.975)


def _student(samples: np.ndarray) -> np.ndarray:
    variance, quantile = _variance_and_quantile(samples)
    return samples[0] + np.array([-1, 1]) * quantile * np.sqrt(variance)


def _wilson(samples: np.ndarray, items: int) -> np.ndarray:
    """Wilson's interval, for the number of independent trials that would give this variance."""
    share = samples[0]
    variance, quantile = _variance_and_quantile(samples)
    trials = items if variance < 1e-20 else share * (1 - share) / variance  # a perfect score does not vary
    pull = quantile**2 / np.float64(trials)
    half_width = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return ((share + pull / 2 + np.array([-1, 1]) * half_width) / (1 + pull)).clip(0, 1)
