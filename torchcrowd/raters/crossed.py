"""Means of ratings by system, when both the listeners and the sentences are samples.

The means are those of the mixed model `rating ~ 0 + system + (1 | listener) + (1 | sentence)`, so a
system is no worse for having drawn strict listeners or hard sentences. That model only sets the
weights. The covariance is the two-way cluster-robust one, V(listeners) + V(sentences) - V(their
cells), which also counts a listener's taste for a system, a system's luck with a sentence, and the
smaller spread at a scale's ends.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import cg

VARIANCE_ROUNDS = 15
# Bounds on noise variance / a factor's variance. They keep the equations well conditioned.
MIN_RIDGE, MAX_RIDGE = 1e-2, 1e6
TOLERANCE = 1e-7


@dataclass(frozen=True)
class Estimates:
    """Each is [estimates, outcomes].

    `freedom` is Student's t's; it and `error` are NaN without a sample.
    """

    value: np.ndarray
    error: np.ndarray
    freedom: np.ndarray


@dataclass(frozen=True)
class CrossedFit:
    """`means` is [systems, outcomes], and `freedom` [factors, systems].

    `by_factor` [factors, outcomes, systems, systems] holds the means' covariance with each factor's
    levels as the clusters, and `by_cell` [outcomes, systems, systems] the part that both of those
    count.
    """

    means: np.ndarray
    by_factor: np.ndarray
    by_cell: np.ndarray
    freedom: np.ndarray

    def each(self) -> Estimates:
        own = np.arange(len(self.means))
        return _combine(
            self.means, self.by_factor[..., own, own], self.by_cell[..., own, own], self.freedom
        )

    def differences(self, first: np.ndarray, second: np.ndarray) -> Estimates:
        def variance(covariance: np.ndarray) -> np.ndarray:
            apart = covariance[..., first, first] + covariance[..., second, second]
            return (apart - 2 * covariance[..., first, second]).clip(0)

        freedom = np.minimum(self.freedom[:, first], self.freedom[:, second])
        difference = self.means[first] - self.means[second]
        return _combine(difference, variance(self.by_factor), variance(self.by_cell), freedom)


def fit_crossed(
    outcomes: np.ndarray, weight: np.ndarray, system: np.ndarray, factors: list[np.ndarray]
) -> CrossedFit:
    """`outcomes` is [ratings, outcomes], and the rest [ratings]. `factors` holds one or two vectors
    of levels.

    Systems and levels count from 0 without gaps. The outcomes share their weights, so shares of
    classes sum to 1.
    """
    ridges, effects = _random_effects(outcomes, weight, system, factors)
    influence = _influence(weight, system, factors, ridges)
    means = influence.T @ outcomes
    residuals = outcomes - means[system] - sum(effects)

    by_factor, freedom = [], []
    for level, effect in zip(factors, effects, strict=True):
        by_factor.append(_cluster_covariance(influence, residuals + effect, weight, system, level))
        freedom.append(_effective_clusters(weight, system, level) - 1)
    by_cell = np.zeros_like(by_factor[0])
    if len(factors) == 2:
        by_cell = _cluster_covariance(influence, residuals, weight, system, _cells(*factors))
    return CrossedFit(means, np.stack(by_factor), by_cell, np.stack(freedom))


def _combine(
    value: np.ndarray, by_factor: np.ndarray, by_cell: np.ndarray, freedom: np.ndarray
) -> Estimates:
    """Satterthwaite's approximation.

    The variances end in [outcomes, estimates]; `freedom` is [factors, estimates].
    """
    # A factor's own share of the variance cannot be negative.
    variance = np.maximum(by_factor.sum(0) - by_cell, by_factor.max(0))
    sampled = freedom.min(0) > 1e-9
    freedom = freedom.clip(1)[:, None]
    # A factor that adds nothing to the noise costs no freedom. With Satterthwaite's plain squares,
    # such tests of a few listeners cover 99%.
    own = (by_factor - by_cell).clip(0)
    doubt = (by_factor * own / freedom).sum(0) + by_cell**2 / freedom.prod(0)
    pooled = np.divide(variance**2, doubt, out=np.ones_like(doubt), where=doubt > 0)
    pooled = np.maximum(pooled, freedom.min(0))
    return Estimates(
        value, np.where(sampled, np.sqrt(variance), np.nan).T, np.where(sampled, pooled, np.nan).T
    )


def _random_effects(
    outcomes: np.ndarray, weight: np.ndarray, system: np.ndarray, factors: list[np.ndarray]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each factor's ridge (the noise's variance over its own), and its shrunk effects as
    [ratings, outcomes].

    This is backfitting with Schall's updates of the variances, which approach REML's.
    """
    levels = [system, *factors]
    totals = [_summing(level, weight) for level in levels]
    sizes = [np.bincount(level, weight) for level in levels]
    effects = [np.zeros((len(size), outcomes.shape[1])) for size in sizes]
    ridges = np.array([0.0] + [1.0] * len(factors))
    residuals = outcomes.copy()
    for _ in range(VARIANCE_ROUNDS):
        for k, level in enumerate(levels):
            step = (totals[k] @ residuals - ridges[k] * effects[k]) / (sizes[k] + ridges[k])[
                :, None
            ]
            effects[k] += step
            residuals -= step[level]
        spent = np.array(
            [(size / (size + ridge)).sum() for size, ridge in zip(sizes, ridges, strict=True)]
        )
        spent[1:] *= [1 - 1 / len(size) for size in sizes[1:]]  # the systems hold the overall mean
        noise = (weight @ residuals**2).sum() / max(weight.sum() - spent.sum(), 1)
        spread = np.array([np.square(effect).sum() for effect in effects]) / spent
        ridges[1:] = (noise / spread[1:].clip(1e-100)).clip(MIN_RIDGE, MAX_RIDGE)
    return ridges[1:], [effect[level] for effect, level in zip(effects[1:], factors, strict=True)]


def _influence(
    weight: np.ndarray, system: np.ndarray, factors: list[np.ndarray], ridges: np.ndarray
) -> np.ndarray:
    """[ratings, systems]: each rating's weight in each mean, by generalised least squares."""
    ones = np.ones_like(weight)
    fixed = _summing(system, ones)
    random = sparse.vstack([_summing(level, ones) for level in factors], "csr")
    weighted = sparse.vstack([_summing(level, weight) for level in factors], "csr")
    ridge = np.repeat(ridges, [level.max() + 1 for level in factors])
    normal = weighted @ random.T + sparse.diags_array(ridge)
    jacobi = sparse.diags_array(1 / normal.diagonal())
    targets = (fixed @ weighted.T).toarray()
    absorbed = np.column_stack(
        [cg(normal, target, rtol=TOLERANCE, M=jacobi)[0] for target in targets]
    )
    whitened = weighted.T @ -absorbed
    whitened[np.arange(len(system)), system] += weight
    return whitened @ np.linalg.inv(fixed @ whitened)


def _cluster_covariance(
    influence: np.ndarray,
    residuals: np.ndarray,
    weight: np.ndarray,
    system: np.ndarray,
    cluster: np.ndarray,
) -> np.ndarray:
    """[outcomes, systems, systems].

    A cluster pulls its system's mean toward itself, so its residuals are scaled up.
    """
    cell = _cells(cluster, system)
    leverage = np.bincount(cell, weight)[cell] / np.bincount(system, weight)[system]
    scaled = residuals / np.sqrt((1 - leverage).clip(1e-9))[:, None]
    scores = (_summing(cluster, column) @ influence for column in scaled.T)
    return np.stack([score.T @ score for score in scores])


def _effective_clusters(weight: np.ndarray, system: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """[systems]: Kish's count, which is lower where a few clusters hold most of a system's ratings."""
    sizes = sparse.csr_array((weight, (system, cluster)))
    return sizes.sum(1) ** 2 / sizes.power(2).sum(1)


def _cells(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return pd.factorize(first * (second.max() + 1) + second)[0]


def _summing(level: np.ndarray, weight: np.ndarray) -> sparse.csc_array:
    """[levels, ratings]: the matrix that gives weighted sums by level."""
    return sparse.csc_array((weight, level, np.arange(len(level) + 1)))
