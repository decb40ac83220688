"""A listening test's results: each system's mean rating, and the differences between systems."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.sparse.linalg import cg
from scipy.special import stdtr, stdtrit

from torchcrowd.data.ids import find_ids
from torchcrowd.data.pairing import pairing_in
from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.errors import InputError, listing
from torchcrowd.raters.dependence import find_retests
from torchcrowd.raters.skill import Z, proportion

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
    """[systems]: Kish's count, lower where a few clusters hold most of a system's ratings."""
    sizes = sparse.csr_array((weight, (system, cluster)))
    return sizes.sum(1) ** 2 / sizes.power(2).sum(1)


def _cells(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return pd.factorize(first * (second.max() + 1) + second)[0]


def _summing(level: np.ndarray, weight: np.ndarray) -> sparse.csc_array:
    """[levels, ratings]: the matrix that gives weighted sums by level."""
    return sparse.csc_array((weight, level, np.arange(len(level) + 1)))


MAX_SYSTEMS = 300
# Ratings x (systems + classes). The fit holds about three arrays of this size.
MAX_CELLS = 100_000_000
OWN_COLUMNS = ("trait", "class", "other", "ratings", "items", "raters", "p", "p_holm")
ESTIMATES = ("mean", "share", "difference")


@dataclass(frozen=True)
class Comparison:
    """`means` and `contrasts` are the tables by_<column>.csv and contrasts_<column>.csv.

    `samples` counts the `raters` and the `groups` or `items`. One that is missing was too small to
    be a sample. `group` names what the items are grouped by, and `paired` counts the groups that
    several systems share.
    """

    means: pd.DataFrame
    contrasts: pd.DataFrame
    samples: dict[str, int]
    group: str | None
    paired: int


def compare_systems(
    ratings: Any,
    systems: Mapping | pd.Series,
    *,
    groups: Mapping | pd.Series | Literal["none"] | None = None,
    without: Collection[Any] = (),
    scale: Scale | None = None,
) -> Comparison:
    """Each system's mean, best first, and every pair's difference, with 95% intervals over raters
    and items.

    `systems` and `groups` go by item id. Items of one group, such as a patient or a sentence, are
    paired. `groups` is `aggregate`'s --group: by default a DataFrame's column with a usual name,
    and "none" for unrelated items. `without` names raters to leave out. On a nominal scale, each
    system has a row per class, with its `share` of the answers. `p_holm` is `p` adjusted for all
    the contrasts.
    """
    given = ratings
    ratings = Ratings.coerce(given, scale=scale).with_scale(scale).to("cpu")
    of_item = _of_items("systems", systems, ratings.items)
    if groups is None:
        grouping = pairing_in(given, of_item)
    elif not isinstance(groups, str):
        grouping = _of_items("groups", groups, ratings.items)
    elif groups == "none":
        grouping = None
    else:
        raise InputError(f'`groups` is {groups!r}. Give it as {{item: group}}, or as "none".')
    ratings = _without(ratings, without)
    item = ratings.item.numpy()
    system, names = pd.factorize(pd.factorize(of_item)[0][item])
    names = pd.Index(of_item.unique(), name=_heading(of_item.name))[names]
    _check_size(ratings, names)

    group = item if grouping is None else pd.factorize(grouping)[0][item]
    factors = {
        "raters": ratings.annotator.numpy(),
        "items" if grouping is None else "groups": group,
    }
    factors = {name: pd.factorize(level)[0] for name, level in factors.items() if np.ptp(level)}
    if not factors:
        raise InputError(
            "One rater and one item or group give no interval. Add the ratings of more."
        )
    nominal = ratings.scale == "nominal"
    outcomes = (
        np.eye(ratings.class_count)[ratings.value.numpy()]
        if nominal
        else ratings.numbers.numpy()[:, None]
    )
    weight = ratings.count.numpy() / find_retests(ratings).times  # a rater counts once for an item
    fit = fit_crossed(outcomes, weight, system, list(factors.values()))

    order = np.arange(len(names)) if nominal else np.argsort(-fit.means[:, 0], kind="stable")
    counts = _counts(ratings, system).set_axis(names)
    means = (
        _shares(fit.each(), counts, ratings)
        if nominal
        else _means(fit.each(), counts, ratings).iloc[order]
    )
    first, second = (order[side] for side in np.triu_indices(len(names), 1))
    pairs = pd.DataFrame({names.name: names[first], "other": names[second]})
    contrasts = _contrasts(
        fit.differences(first, second), pairs, ratings.classes if nominal else None
    )
    samples = {name: int(level.max()) + 1 for name, level in factors.items()}
    group_name = None if grouping is None else str(grouping.name or "group")
    paired = int((pd.Series(system).groupby(group).nunique() > 1).sum())
    return Comparison(means.reset_index(drop=True), contrasts, samples, group_name, paired)


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's step-down adjustment, which holds the chance of any false difference.

    NaN is no test.
    """
    order = np.argsort(p)
    remaining = np.isfinite(p).sum() - np.arange(len(p))
    adjusted = np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * remaining).clip(max=1)
    return adjusted


def _of_items(what: str, values: Mapping | pd.Series, items: pd.Index) -> pd.Series:
    """A column of a table of ratings repeats each item, which is fine while its values agree."""
    given = pd.Series(values).dropna()
    given = given[
        ~pd.DataFrame({"item": given.index, "value": given.to_numpy()}).duplicated().to_numpy()
    ]
    if len(mixed := given.index[given.index.duplicated()].unique()):
        raise InputError(
            f"The items {listing(mixed)} have several {what}. Make the system a part of the "
            "item's id."
        )
    rows = find_ids(items, given.index)
    if (rows < 0).any():
        raise InputError(
            f"The {what} lack the items {listing(items[rows < 0])}. Give them as {{item: name}}."
        )
    return given.iloc[rows].set_axis(items)


def _heading(name: object) -> str:
    """The user's name for the systems, unless the tables have a column of that name."""
    heading = "system" if name is None else str(name)
    taken = (
        heading in OWN_COLUMNS or heading.removesuffix("_low").removesuffix("_high") in ESTIMATES
    )
    return f"by_{heading}" if taken else heading


def _without(ratings: Ratings, raters: Collection[Any]) -> Ratings:
    unwanted = pd.Index(list(raters))
    positions = find_ids(unwanted, ratings.annotators)
    if (positions < 0).any():
        raise InputError(
            f"No rater is called {listing(unwanted[positions < 0])}. Correct `without`."
        )
    kept = ~np.isin(ratings.annotator.numpy(), positions)
    if not kept.any():
        raise InputError(
            "Every rater is screened out, so no rating is left to compare. Check the anchors' "
            "answers."
        )
    return ratings.where(torch.from_numpy(kept))


def _check_size(ratings: Ratings, names: pd.Index) -> None:
    width = len(names) + ratings.class_count
    if len(names) > MAX_SYSTEMS or len(ratings.item) * width > MAX_CELLS:
        raise InputError(
            f"{names.name} has {len(names):,} values ({listing(names, 3)}), too many to compare "
            f"over {len(ratings.item):,} ratings. Choose a column with fewer, or split the table."
        )


def _counts(ratings: Ratings, system: np.ndarray) -> pd.DataFrame:
    columns = {"ratings": ratings.count, "items": ratings.item, "raters": ratings.annotator}
    by_system = pd.DataFrame({name: values.numpy() for name, values in columns.items()}).groupby(
        system
    )
    counts = (
        by_system.agg({"ratings": "sum", "items": "nunique", "raters": "nunique"})
        .round()
        .astype(int)
    )
    return counts.drop(columns="raters") if ratings.anonymous else counts


def _margin(found: Estimates) -> np.ndarray:
    return stdtrit(found.freedom, 0.975) * found.error


def _means(found: Estimates, counts: pd.DataFrame, ratings: Ratings) -> pd.DataFrame:
    mean, margin = found.value[:, 0], _margin(found)[:, 0]
    table = pd.DataFrame(
        {"mean": mean, "mean_low": mean - margin, "mean_high": mean + margin}, counts.index
    )
    # A continuous scale's ends are not stated, so the lowest and highest ratings stand for them.
    scale = ratings.value if ratings.classes is None else ratings.levels
    table = table.clip(float(scale.min()), float(scale.max()))
    return table.join(counts).reset_index()


def _shares(found: Estimates, counts: pd.DataFrame, ratings: Ratings) -> pd.DataFrame:
    """Wilson's interval, for as many independent answers as would give this margin, and no more
    than there are.
    """
    share = found.value.clip(0, 1)
    margin = _margin(found)
    answers = counts["ratings"].to_numpy()[:, None]
    spread = share * (1 - share)
    trials = np.where(spread > 1e-9, spread * (Z / margin.clip(1e-12)) ** 2, answers).clip(
        max=answers
    )
    trials[np.isnan(margin)] = np.nan
    rows = pd.MultiIndex.from_product([counts.index, pd.Index(ratings.classes, name="class")])
    return (
        pd.DataFrame(proportion("share", share.ravel(), trials.ravel()), rows)
        .join(counts)
        .reset_index()
    )


def _contrasts(found: Estimates, pairs: pd.DataFrame, classes: pd.Index | None) -> pd.DataFrame:
    tested = slice(None)
    if classes is not None:
        tested = slice(int(len(classes) == 2), None)  # of two classes, one says it all
        pairs = pairs.merge(pd.DataFrame({"class": classes[tested]}), how="cross")
    difference, error, freedom, margin = (
        values[:, tested].ravel()
        for values in (found.value, found.error, found.freedom, _margin(found))
    )
    # Systems that were always rated alike differ by rounding error alone.
    p = 2 * stdtr(
        freedom, -np.abs(difference) / error.clip(1e-6 * np.abs(difference).max(initial=1))
    )
    return pairs.assign(
        difference=difference,
        difference_low=difference - margin,
        difference_high=difference + margin,
        p=p,
        p_holm=holm(p),
    )
