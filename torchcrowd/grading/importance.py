"""Permutation importance: how much worse held-out predictions get when a measure is taken from
another item.

The loss is the squared error against the raters' plain mean, or against their vote shares (Brier's
score).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.grading.attribution import (
    ROWS,
    Response,
    column_influence,
    effect_curve,
    find_drivers,
    slope,
    sum_by,
)
from torchcrowd.grading.blend import Blend, Predictions
from torchcrowd.grading.measures import EMBEDDING, Measures
from torchcrowd.models.preprocess import Examples

MAX_MEASURES = 20  # that one fold permutes: those that move its predictions most
MAX_ITEMS = 2000  # over all the folds
# Items that lend their values to a fold, or rank the columns; twice as many trace a curve.
SAMPLE = 100
# A measure's exchanges, over all the folds. A kernel model's time for one grows with its columns
# and its items.
MIN_TRIALS, MAX_TRIALS = 100, 1000
LEADING, LEADING_FACTOR = 3, 6  # the strongest measures scatter most, so they get more
WORK = 4e7
COLUMNS_PER_KERNEL = 100  # an entry of the kernel costs about as much as this many more columns
CURVES = 3

Explained = dict[str, dict[str, Any]]  # a fold's result, by trait, as a tree for a checkpoint


@dataclass(frozen=True)
class Explanation:
    """Of one trait. `by_fold` is measures x folds, in the order of `table`; `drivers` is
    [held-out items].
    """

    table: pd.DataFrame
    by_fold: pd.DataFrame
    drivers: np.ndarray


def find_measures(blend: Blend, table: pd.DataFrame, seed: int) -> Measures:
    """The model of all the items decides only which column names each measure, and so which columns
    it gathers.
    """
    return Measures.fit(table, column_influence(blend, _sample(table, seed)), seed)


def explain_fold(
    blend: Blend,
    examples: Examples,
    held: np.ndarray,
    predictions: Predictions,
    measures: Measures,
    seed: int,
) -> Explained:
    """`blend` has not seen the items at the positions `held`, and made these `predictions` for
    them.

    Any item may lend its values: within a fold of one speaker or site, they would vary too little.
    """
    rng = np.random.default_rng([seed, held[0]])
    response = Response(blend)
    batches = list(response.batches(examples.table.iloc[held]))
    drivers = find_drivers(response, batches, predictions, measures)
    share = len(held) / len(examples)
    scored = rng.permutation(len(held))[: min(int(share * MAX_ITEMS) + 1, ROWS)]
    x = torch.cat(batches)[torch.from_numpy(scored)]
    targets = {trait: _target(ratings[held[scored]]) for trait, ratings in examples.traits.items()}
    columns = sum(len(member.inputs.columns) + COLUMNS_PER_KERNEL for member in blend.members)
    trials = int(share * np.clip(WORK / columns / len(examples), MIN_TRIALS, MAX_TRIALS)) + 1

    position, names = response.grouping(measures)
    permuted = drivers.influence.nlargest(MAX_MEASURES).index
    donors = response.prepare(_sample(examples.table, rng))
    chosen = torch.from_numpy(names.get_indexer(permuted))
    rises = _rises(response, x, targets, donors, position, chosen, trials, rng)
    return {
        trait: {
            "measures": permuted.tolist(),
            "rise": rises[trait],
            "drivers": drivers.texts[trait],
        }
        for trait in predictions
    }


def join_folds(
    folds: Sequence[Explained],
    rows: Sequence[np.ndarray],
    examples: Examples,
    trait: str,
    measures: Measures,
) -> Explanation:
    """Importance is the rise in the loss as a share of the target's variance: the R² that is lost.

    A measure counts as 0 in a fold whose model does not read it, or hardly responds to it.
    """
    found = [fold[trait] for fold in folds]
    target = _target(examples.traits[trait])
    rated = ~target.isnan().any(1).numpy()
    variance = float(target[rated].var(0, correction=0).sum()) or 1.0
    sizes = np.array([rated[held].sum() for held in rows])
    by_fold = (
        pd.concat([pd.Series(np.asarray(fold["rise"]), fold["measures"]) for fold in found], axis=1)
        / variance
    )
    by_fold, sizes = by_fold.loc[:, sizes > 0], sizes[sizes > 0]
    permuted_in = by_fold.notna().sum(axis=1)
    by_fold = by_fold.fillna(0.0)
    members = measures.columns_of(examples.table.columns)
    table = pd.DataFrame(
        {
            "importance": by_fold @ sizes / max(sizes.sum(), 1),
            "sd": by_fold.std(axis=1),
            "folds": permuted_in,
            "columns": [len(members[name]) for name in by_fold.index],
            "with": [_gathered(name, members[name]) for name in by_fold.index],
        }
    ).sort_values("importance", ascending=False, kind="stable")
    texts = np.array([text for fold in found for text in fold["drivers"]], dtype=object)
    drivers = texts[np.argsort(np.concatenate(rows))]
    return Explanation(table.reset_index(names="feature"), by_fold.loc[table.index], drivers)


def effect_curves(
    blend: Blend,
    table: pd.DataFrame,
    trait: str,
    ranked: Sequence[str],
    measures: Measures,
    seed: int,
) -> list[pd.DataFrame]:
    """For the first of the `ranked` measures that the model reads, and that have a scale to draw
    them on.
    """
    read = measures.columns_of(
        column for member, _ in blend.members_of(trait) for column in member.inputs.columns
    )
    drawn = [name for name in ranked if name in read and not EMBEDDING.match(read[name][0])][
        :CURVES
    ]
    if not drawn:
        return []
    response = Response(blend)
    sample = _sample(table, seed, 2 * SAMPLE)
    x = response.prepare(sample)
    leaders = [measures.leaders.get(read[name][0], read[name][0]) for name in drawn]
    curves = [
        effect_curve(response, x, sample[leader], read[name], trait)
        for name, leader in zip(drawn, leaders, strict=True)
    ]
    return [curve for curve in curves if len(curve) > 1]


def _rises(
    response: Response,
    x: Tensor,
    targets: dict[str, Tensor],
    donors: Tensor,
    position: Tensor,
    chosen: Tensor,
    trials: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """By trait, [chosen]: the mean rise in the loss over all pairs of an item of `x` and a donor.

    Only some pairs are tried. Most of their scatter is in the rise's first-order term, whose mean
    over all the pairs takes just one gradient, so that term is their control variate.
    """
    x = x.requires_grad_()
    with torch.enable_grad():
        losses = {trait: _loss(output, targets[trait]) for trait, output in response(x).items()}
        slopes = {trait: slope(loss, x) for trait, loss in losses.items()}
    x = x.detach()
    rises: dict[str, list[Tensor]] = {trait: [] for trait in targets}
    for measures, count in (
        (chosen[:LEADING], LEADING_FACTOR * trials),
        (chosen[LEADING:], trials),
    ):
        if not len(measures):
            continue
        items = _evenly(len(x), count, rng)
        own, lent = x[items], donors[_evenly(len(donors), count, rng)]
        with torch.no_grad():
            batches = [
                response(torch.where(position == batch[:, None, None], lent, own).flatten(0, 1))
                for batch in measures.split(max(ROWS // count, 1))
            ]
        for trait, target in targets.items():
            outputs = torch.cat([batch[trait] for batch in batches]).unflatten(
                0, (len(measures), count)
            )
            tried = _loss(outputs, target[items]) - losses[trait].detach()[items]
            linear = sum_by(slopes[trait][items] * (lent - own), position).T[measures]
            linear_mean = sum_by(slopes[trait] * (donors.mean(0) - x), position).mean(0)[measures]
            rise = tried.mean(1) - _weight(tried, linear) * (linear.mean(1) - linear_mean)
            rated_share = float((~target.isnan().any(1)).double().mean())
            rises[trait].append(rise / (rated_share or 1))
    return {trait: torch.cat(parts).numpy() for trait, parts in rises.items()}


def _gathered(name: str, columns: list[str]) -> str:
    """The columns that correlate with the one that names the measure.

    A layer's or a contour's need no listing.
    """
    return " ".join(column for column in columns if column != name) if name in columns else ""


def _weight(tried: Tensor, linear: Tensor) -> float:
    """The control variate's coefficient, from [measures, trials].

    It is low where the model is far from linear.
    """
    centred = linear - linear.mean(1, keepdim=True)
    return float(((tried * centred).sum() / centred.square().sum()).nan_to_num(0).clamp(0, 1))


def _loss(outputs: Tensor, target: Tensor) -> Tensor:
    """[..., items], from `outputs` [..., items, outputs]; 0 for an item without ratings."""
    error = (outputs - target.nan_to_num()) * ~target.isnan()
    return error.square().sum(-1)


def _target(ratings: Ratings) -> Tensor:
    """[items, outputs], NaN for an item without ratings."""
    if ratings.scale == "nominal":
        return (ratings.votes() / ratings.totals()[:, None]).double()
    return ratings.mean()[:, None].double()


def _evenly(count: int, draws: int, rng: np.random.Generator) -> Tensor:
    """Positions below `count` in random order, each as often as any other."""
    return torch.from_numpy(
        np.concatenate([rng.permutation(count) for _ in range(draws // count + 1)])[:draws]
    )


def _sample(
    table: pd.DataFrame, seed: int | np.random.Generator, size: int = SAMPLE
) -> pd.DataFrame:
    return table.iloc[np.random.default_rng(seed).permutation(len(table))[:size]]
