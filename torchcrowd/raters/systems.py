"""A listening test's results: each system's mean rating, and the differences between systems.

Both the listeners and the sentences are samples. The means are those of the mixed model
`rating ~ 0 + system + (1 | listener) + (1 | sentence)`, so a system is no worse for having drawn
strict listeners or hard sentences. That model only sets the weights. The covariance is the two-way
cluster-robust one, V(listeners) + V(sentences) - V(their cells), which also counts a listener's
taste for a system, a system's luck with a sentence, and the smaller spread at a scale's ends.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.sparse.linalg import cg
from scipy.special import stdtr, stdtrit

from torchcrowd.data.groups import pairing_in
from torchcrowd.data.ids import match_ids
from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.errors import InputError, listing
from torchcrowd.raters.dependence import discount_retests
from torchcrowd.raters.skill import Z, interval, proportion

MAX_SYSTEMS = 300
# Ratings x (systems + classes). The fit holds about three arrays of this size.
MAX_CELLS = 100_000_000
OTHER_COLUMNS = ("trait", "class", "other", "ratings", "items", "raters", "p", "p_holm")
ESTIMATES = ("mean", "share", "difference")

VARIANCE_ROUNDS = 15
# Bounds on noise variance / a factor's variance. They keep the equations well conditioned.
MIN_RIDGE, MAX_RIDGE = 1e-2, 1e6
TOLERANCE = 1e-7


class Estimates(NamedTuple):
    """Each is [estimates, outcomes].

    `freedom` is Student's t's. `error` is NaN without a sample.
    """

    value: np.ndarray
    error: np.ndarray
    freedom: np.ndarray

    @property
    def margin(self) -> np.ndarray:
        return stdtrit(self.freedom, 0.975) * self.error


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
    """Each system's mean, best first, and every pair's difference.

    The 95% intervals are over raters and items.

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
    ratings = _without(ratings, pd.Index(list(without)))
    # A rater counts once for an item.
    counted = discount_retests(ratings, np.ones(len(ratings.annotators)))
    item, rater, value, weight = counted.arrays()
    system, names = of_item.iloc[item].factorize()
    names.name = _heading(of_item.name)
    if len(names) > MAX_SYSTEMS or len(item) * (len(names) + ratings.class_count) > MAX_CELLS:
        raise InputError(
            f"{names.name} has {len(names):,} values ({listing(names, 3)}), too many to compare "
            f"over {len(item):,} ratings. Choose a column with fewer, or split the table."
        )

    unit, group, group_name = "items", item, None
    if grouping is not None:
        unit, group = "groups", grouping.factorize()[0][item]
        group_name = str(grouping.name or "group")
    factors = {"raters": rater, unit: group}
    factors = {name: pd.factorize(level)[0] for name, level in factors.items() if np.ptp(level)}
    if not factors:
        raise InputError(
            "One rater and one item or group give no interval. Add the ratings of more."
        )
    by_system = pd.DataFrame({"items": item, "raters": rater}).groupby(system)
    counts = by_system.nunique().set_axis(names)
    counts.insert(0, "ratings", np.bincount(system, ratings.count).round().astype(int))
    if ratings.anonymous:
        del counts["raters"]
    classes = ratings.classes if ratings.scale == "nominal" else None
    answers = ratings.numbers.numpy()[:, None] if classes is None else np.eye(len(classes))[value]
    fit = CrossedFit(answers, weight, system, list(factors.values()))

    # A continuous scale's ends are not stated, so the extreme ratings stand for them.
    levels = ratings.levels.numpy() if ratings.scale == "ordinal" else answers
    order, each = np.arange(len(names)), fit.each()
    if classes is None:
        order = np.argsort(-each.value[:, 0], kind="stable")
        means = pd.DataFrame(interval("mean", each.value[:, 0], each.margin[:, 0]), names)
        means = means.iloc[order].clip(levels.min(), levels.max())
    else:
        means = _shares(each, counts, classes)
    first, second = order.take(np.triu_indices(len(names), 1))
    pairs = pd.DataFrame({names.name: names[first], "other": names[second]})
    contrasts = _contrasts(fit.differences(first, second), pairs, classes, np.ptp(levels))
    samples = {name: int(level.max()) + 1 for name, level in factors.items()}
    paired = int((pd.Series(system).groupby(group).nunique() > 1).sum())
    return Comparison(means.join(counts).reset_index(), contrasts, samples, group_name, paired)


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's step-down adjustment, which holds the chance of any false difference.

    NaN is no test.
    """
    order = p.argsort()
    remaining = np.isfinite(p).sum() - np.arange(len(p))
    return np.maximum.accumulate(p[order] * remaining).clip(max=1)[order.argsort()]


def _of_items(what: str, values: Mapping | pd.Series, items: pd.Index) -> pd.Series:
    """A column of a table of ratings repeats each item, which is fine while its values agree."""
    given = pd.Series(values).dropna()
    given = given[~pd.MultiIndex.from_arrays([given.index, given]).duplicated()]
    mixed = given.index[given.index.duplicated()].unique()
    if len(mixed):
        raise InputError(
            f"The items {listing(mixed)} have several {what}. Make the system a part of the "
            "item's id."
        )
    rows = match_ids(items, given.index)
    if (rows < 0).any():
        raise InputError(
            f"The {what} lack the items {listing(items[rows < 0])}. Give them as {{item: name}}."
        )
    return given.iloc[rows].set_axis(items)


def _heading(name: object) -> str:
    """The user's name for the systems, unless the tables have a column of that name."""
    heading = "system" if name is None else str(name)
    stem = heading.removesuffix("_low").removesuffix("_high")
    return f"by_{heading}" if heading in OTHER_COLUMNS or stem in ESTIMATES else heading


def _without(ratings: Ratings, unwanted: pd.Index) -> Ratings:
    positions = match_ids(unwanted, ratings.annotators)
    if (positions < 0).any():
        raise InputError(
            f"No rater is called {listing(unwanted[positions < 0])}. Correct `without`."
        )
    kept = ~np.isin(ratings.annotator, positions)
    if not kept.any():
        raise InputError(
            "Every rater is screened out, so no rating is left to compare. Check the anchors' "
            "answers."
        )
    return ratings.where(torch.from_numpy(kept))


def _shares(shares: Estimates, counts: pd.DataFrame, classes: pd.Index) -> pd.DataFrame:
    """Wilson's interval, for as many independent answers as would give this margin, at most all."""
    share, margin = shares.value.clip(0, 1), shares.margin
    answers = counts[["ratings"]].to_numpy()
    spread = share * (1 - share)
    trials = np.where(spread > 1e-9, spread * (Z / margin.clip(1e-12)) ** 2, answers)
    trials = np.where(np.isnan(margin), np.nan, trials.clip(max=answers))
    rows = pd.MultiIndex.from_product([counts.index, classes.rename("class")])
    return pd.DataFrame(proportion("share", share.ravel(), trials.ravel()), rows)


def _contrasts(
    contrasts: Estimates, pairs: pd.DataFrame, classes: pd.Index | None, width: float
) -> pd.DataFrame:
    """No difference can exceed the scale's `width`."""
    first_tested = int(contrasts.value.shape[1] == 2)  # of two classes, one says it all
    if classes is not None:
        pairs = pairs.merge(classes[first_tested:].to_frame(name="class"), how="cross")
    tested = Estimates(*(values[:, first_tested:].ravel() for values in contrasts))
    size = np.abs(tested.value)
    # Systems that were always rated alike differ by rounding error alone.
    p = 2 * stdtr(tested.freedom, -size / tested.error.clip(1e-6 * size.max(initial=1)))
    differences = pd.DataFrame(interval("difference", tested.value, tested.margin))
    return pairs.assign(**differences.clip(-width, width), p=p, p_holm=holm(p))


class CrossedFit:
    """The systems' `means` [systems, outcomes], and their covariance.

    `outcomes` is [ratings, outcomes], and the rest [ratings]. `factors` holds one or two vectors of
    levels. Systems and levels count from 0 without gaps. The outcomes share their weights, so
    shares of classes sum to 1.

    `covariances` [factors + 1, outcomes, systems, systems] takes each factor's levels in turn as
    the clusters. Its last entry is the part that both of those count.
    """

    def __init__(
        self,
        outcomes: np.ndarray,
        weight: np.ndarray,
        system: np.ndarray,
        factors: list[np.ndarray],
    ) -> None:
        ridges, effects = _random_effects(outcomes, weight, [system, *factors])
        influence = _influence(weight, system, factors, ridges)
        self.means = influence.T @ outcomes
        residuals = outcomes - self.means[system] - sum(effects)

        def covariance(errors: np.ndarray, cluster: np.ndarray) -> np.ndarray:
            """A cluster pulls its system's mean toward itself, so its errors are scaled up."""
            cell = _cells(cluster, system)
            leverage = np.bincount(cell, weight)[cell] / np.bincount(system, weight)[system]
            scaled = errors.T / np.sqrt((1 - leverage).clip(1e-9))
            scores = (_summing(cluster, outcome) @ influence for outcome in scaled)
            return np.stack([score.T @ score for score in scores])

        clusters = zip(effects, factors, strict=True)
        by_factor = [covariance(residuals + effect, level) for effect, level in clusters]
        by_cell = covariance(residuals, _cells(*factors)) if len(factors) == 2 else 0 * by_factor[0]
        self.covariances = np.stack([*by_factor, by_cell])
        # Kish's count of clusters is lower where a few hold most of a system's ratings.
        sizes = [sparse.csr_array((weight, (system, level))) for level in factors]
        self.freedom = np.stack([size.sum(1) ** 2 / size.power(2).sum(1) - 1 for size in sizes])

    def each(self) -> Estimates:
        return _satterthwaite(self.means, self.covariances.diagonal(0, -2, -1), self.freedom)

    def differences(self, first: np.ndarray, second: np.ndarray) -> Estimates:
        apart = self.covariances[..., first, first] + self.covariances[..., second, second]
        variances = (apart - 2 * self.covariances[..., first, second]).clip(0)
        freedom = np.minimum(self.freedom[:, first], self.freedom[:, second])
        return _satterthwaite(self.means[first] - self.means[second], variances, freedom)


def _random_effects(
    outcomes: np.ndarray, weight: np.ndarray, levels: list[np.ndarray]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each factor's ridge (noise variance / its own), and its effects as [ratings, outcomes].

    `levels` begin with the systems. This is backfitting with Schall's updates of the variances,
    which approach REML's.
    """
    totals = [_summing(level, weight) for level in levels]
    sizes = [total.sum(1)[:, None] for total in totals]
    effects = [np.zeros((len(size), outcomes.shape[1])) for size in sizes]
    ridges, spent = np.ones((2, len(levels)))
    ridges[0] = 0  # the systems' effects are fixed
    residuals = outcomes.copy()
    for _ in range(VARIANCE_ROUNDS):
        for k, level in enumerate(levels):
            precision = sizes[k] + ridges[k]
            step = (totals[k] @ residuals - ridges[k] * effects[k]) / precision
            effects[k] += step
            residuals -= step[level]
            spent[k] = (sizes[k] / precision).sum()
        spent[1:] *= [1 - 1 / len(size) for size in sizes[1:]]  # the systems hold the mean
        noise = (weight @ residuals**2).sum() / max(weight.sum() - spent.sum(), 1)
        spread = [np.square(effect).sum() for effect in effects] / spent
        ridges[1:] = (noise / spread[1:].clip(1e-100)).clip(MIN_RIDGE, MAX_RIDGE)
    return ridges[1:], [effects[k][levels[k]] for k in range(1, len(levels))]


def _influence(
    weight: np.ndarray, system: np.ndarray, factors: list[np.ndarray], ridges: np.ndarray
) -> np.ndarray:
    """[ratings, systems]: each rating's weight in each mean, by generalised least squares."""
    ones = np.ones_like(weight)
    fixed = _summing(system, ones)
    random = sparse.vstack([_summing(level, ones) for level in factors], "csr")
    weighted = random * weight
    ridge = np.repeat(ridges, [level.max() + 1 for level in factors])
    normal = weighted @ random.T + sparse.diags_array(ridge)
    jacobi = sparse.diags_array(1 / normal.diagonal())
    targets = (fixed @ weighted.T).toarray()
    absorbed = [cg(normal, target, rtol=TOLERANCE, M=jacobi)[0] for target in targets]
    whitened = weighted.T @ -np.column_stack(absorbed)
    whitened[np.arange(len(ones)), system] += weight
    return whitened @ np.linalg.inv(fixed @ whitened)


def _satterthwaite(value: np.ndarray, variances: np.ndarray, freedom: np.ndarray) -> Estimates:
    """`variances` is [factors + 1, outcomes, estimates], and `freedom` [factors, estimates]."""
    by_factor, by_cell = variances[:-1], variances[-1]
    # A factor's share of the variance cannot be negative.
    variance = np.maximum(by_factor.sum(0) - by_cell, by_factor.max(0))
    variance[:, freedom.min(0) < 1e-9] = np.nan
    freedom = freedom.clip(1)[:, None]
    # A factor that adds nothing to the noise costs no freedom. With Satterthwaite's plain squares,
    # such tests of a few listeners cover 99%.
    added = (by_factor - by_cell).clip(0)
    squares = (by_factor * added / freedom).sum(0) + by_cell**2 / freedom.prod(0)
    pooled = variance**2 / np.where(squares > 0, squares, np.inf)
    return Estimates(value, np.sqrt(variance).T, np.maximum(pooled, freedom.min(0)).T)


def _cells(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return pd.factorize(first * (second.max() + 1) + second)[0]


def _summing(level: np.ndarray, weight: np.ndarray) -> sparse.csc_array:
    """[levels, ratings]: the matrix that gives weighted sums by level."""
    return sparse.csc_array((weight, level, np.arange(len(level) + 1)))
