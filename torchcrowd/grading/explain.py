"""What a model relies on: attributions, permutation importance and effect curves.

All three are of feature clusters, since columns that can stand in for one another hide each other's
importance. A cluster is named after its layer or contour, or else after its representative, which
is its most influential column.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchcrowd.features.options import VISUAL_SETS
from torchcrowd.grading.blend import Blend
from torchcrowd.models.preprocess import Examples, Scaler, plain_target

Clusters = dict[str, str]  # the name of each column's cluster

# An encoder's layer or a face's histogram, whose columns mean nothing one by one.
EMBEDDING = re.compile(rf"encoder\.layer\d+(?=\.)|(encoder|{'|'.join(VISUAL_SETS)})(?=\.)")
CONTOUR = re.compile(r"emobase\.[^_]+(?=_)")  # with its 38 statistics
MIN_CORRELATION = 0.7
BEYOND_CHANCE = 4.5  # standard errors of Fisher's z; among few items, any columns correlate
MAX_REPRESENTATIVES = 200  # the less influential columns of a wider table stay single
CORRELATED_ITEMS = 500

BATCH = 1024  # rows that the model is given at once
SAMPLE = 100  # items that rank the columns
DRIVERS = 3
MAX_PERMUTED = 20  # the clusters that move a fold's predictions most
# Exchanges of each cluster, over all the folds. A kernel model's time for one grows with its items
# and its columns, and an entry of the kernel costs as much as 100 more columns.
MIN_TRIALS, MAX_TRIALS = 250, 4000
WORK, COLUMNS_PER_KERNEL = 7e7, 100
CURVES, CURVE_POINTS = 3, 7
CURVE_ITEMS = 100  # over which each point is averaged
TINY = 1e-300


@dataclass(frozen=True)
class Explanation:
    """Of one trait: the `table` of importance.csv, and its values `by_fold` (clusters x folds).

    `drivers` is [held-out items], and `curves` are those of `Explainer.effect_curves`.
    """

    table: pd.DataFrame
    by_fold: pd.DataFrame
    drivers: np.ndarray
    curves: list[pd.DataFrame]


class Explainer:
    """A blend as a function of `x` [items, `columns`]: its components' scaled inputs, side by side.

    There a typical value is 0, and an item is scaled only once, however often its values are
    exchanged. Without `clusters`, each column stands alone.
    """

    def __init__(self, blend: Blend, clusters: Clusters | None = None) -> None:
        self.blend = blend
        self.clusters = clusters or {}
        self.columns = [column for part in blend.components for column in part.inputs.columns]
        names = self.columns
        if clusters is not None:
            names = [_family(column) or clusters.get(column, column) for column in self.columns]
        position, self.names = pd.Index(names).factorize()
        self.position = torch.from_numpy(position)  # [columns], among the `names`

    def prepare(self, table: pd.DataFrame) -> Tensor:
        components = self.blend.components
        parts = [replace(part, inputs=replace(part.inputs, axes=None)) for part in components]
        return torch.hstack([part.read(table) for part in parts])

    def __call__(self, x: Tensor) -> dict[str, Tensor]:
        """By trait, [items, outputs]: a nominal scale's probabilities, or the expected value."""
        components = self.blend.components
        blocks = x.split([len(part.inputs.columns) for part in components], dim=1)
        inputs = [
            part.inputs.project(block).to(part.estimator.device_)
            for part, block in zip(components, blocks, strict=True)
        ]
        # A GP whose kernel takes no gradient need not factorise it again.
        predictors = torch.nn.ModuleList(part.estimator.predictor_ for part in components)
        learning = torch.nn.ParameterList(p for p in predictors.parameters() if p.requires_grad)
        learning.requires_grad_(False)
        outputs = self.blend.differentiable(inputs)
        learning.requires_grad_(True)
        return {
            trait: (output.exp() if output.ndim == 2 else output[:, None]).cpu()
            for trait, output in outputs.items()
        }

    @torch.enable_grad()
    def attributions(self, table: pd.DataFrame) -> dict[str, Tensor]:
        """By trait, [items, clusters]: how far each moves a prediction from a typical item's.

        That is the gradient half-way there times the distance, which is exact up to a quadratic.
        It is of the expected value, or of the log odds of the predicted class.
        """
        batches = defaultdict(list)
        for start in range(0, len(table), BATCH):
            x = self.prepare(table.iloc[start : start + BATCH])
            halfway = (x / 2).requires_grad_()
            for trait, output in self(halfway).items():
                if output.shape[1] > 1:
                    output = _log_odds(output, self(x)[trait].argmax(1, keepdim=True))
                # Unlike `grad_outputs`, a sum imports no SymPy.
                (slope,) = torch.autograd.grad(output.sum(), halfway, retain_graph=True)
                moves = slope.nan_to_num(0, 0, 0) * x
                sums = x.new_zeros(len(x), len(self.names))
                batches[trait].append(sums.index_add_(1, self.position, moves))
        return {trait: torch.cat(parts) for trait, parts in batches.items()}

    def drivers(self, attributions: Tensor) -> list[str]:
        """Each item's largest attributions, as in `voice.cpps (+0.42) voice.hnr (-0.13)`."""
        largest = attributions.abs().topk(min(DRIVERS, len(self.names))).indices
        names = self.names.to_numpy()[largest.numpy()].tolist()
        sizes = attributions.gather(1, largest).tolist()
        return [
            " ".join(f"{name} ({float(f'{size:.2g}'):+g})" for name, size in item if size)
            for item in map(zip, names, sizes)
        ]

    def influence(self, attributions: dict[str, Tensor]) -> pd.Series:
        """Each cluster's share of all the attributions, summed over the traits."""
        totals = [values.abs().sum(0).numpy() for values in attributions.values()]
        return pd.Series(sum(total / (total.sum() or 1) for total in totals), self.names)

    @torch.no_grad()
    def explain_fold(
        self, examples: Examples, held: np.ndarray, seed: int
    ) -> dict[str, tuple[dict[str, float], list[str]]]:
        """By trait: each cluster's rise in the loss when permuted, and each item's drivers.

        The blend has not seen the items at the positions `held`.
        Any item may lend its values: within one speaker or site they would vary too little.
        """
        attributions = self.attributions(examples.table.iloc[held])
        permuted = self.influence(attributions).nlargest(MAX_PERMUTED).index
        chosen = torch.from_numpy(self.names.get_indexer(permuted))

        rng = np.random.default_rng([seed, held[0]])
        share = len(held) / len(examples)
        cost = len(examples) * (len(self.columns) + COLUMNS_PER_KERNEL * len(self.blend.components))
        trials = int(share * np.clip(WORK / cost, MIN_TRIALS, MAX_TRIALS)) + 1
        scored = examples[np.resize(rng.permutation(held), trials)]
        kept = self.prepare(scored.table)
        donors = rng.permutation(np.resize(rng.permutation(len(examples)), trials))
        lent = self.prepare(examples.table.iloc[donors])
        exchanged = [
            self(torch.where(self.position == batch[:, None, None], lent, kept).flatten(0, 1))
            for batch in chosen.split(max(BATCH // trials, 1))
        ]

        results = {}
        for trait, output in self(kept).items():
            target = plain_target(scored.traits[trait])
            outputs = torch.cat([batch[trait] for batch in exchanged]).unflatten(0, (-1, trials))
            rises = ((outputs - target).square() - (output - target).square()).sum(-1)
            rise = rises.nanmean(1).nan_to_num()  # over the rated items
            by_cluster = dict(zip(permuted, rise.tolist(), strict=True))
            results[trait] = by_cluster, self.drivers(attributions[trait])
        return results

    def join_folds(
        self, folds: list[Any], rows: list[np.ndarray], examples: Examples, trait: str, seed: int
    ) -> Explanation:
        """From a trait's `explain_fold` on each of the `rows`. The curves are of this blend.

        Importance is the rise in the loss as a share of the target's variance: the R² that is lost.
        A cluster counts as 0 in a fold that did not permute it.
        """
        rises, drivers = zip(*folds, strict=True)
        target = plain_target(examples.traits[trait]).numpy()
        rated = np.isfinite(target[:, 0])
        sizes = np.array([rated[held].sum() for held in rows])
        by_fold = pd.DataFrame(rises)[sizes > 0].T / (target[rated].var(0).sum() or 1)
        permuted_in = by_fold.count(axis=1)
        by_fold = by_fold.fillna(0.0)
        members = examples.table.columns.groupby(examples.table.columns.map(self.clusters))
        table = pd.DataFrame(
            {
                "importance": by_fold @ sizes[sizes > 0] / max(sizes.sum(), 1),
                "sd": by_fold.std(axis=1),
                "folds": permuted_in,
                "columns": [len(members[name]) for name in by_fold.index],
                # A layer's or a contour's columns need no listing.
                "with": [
                    " ".join(members[name].drop(name)) if name in members[name] else ""
                    for name in by_fold.index
                ],
            }
        ).sort_values("importance", ascending=False, kind="stable")
        helpful = table.index[table.importance > 0]
        return Explanation(
            table.reset_index(names="feature"),
            by_fold.loc[table.index],
            np.concatenate(drivers)[np.concatenate(rows).argsort()],
            self.effect_curves(examples.table, trait, helpful, seed),
        )

    def effect_curves(
        self, table: pd.DataFrame, trait: str, ranked: pd.Index, seed: int
    ) -> list[pd.DataFrame]:
        """For the first `ranked` clusters that are read and have a scale: values x outputs.

        This is partial dependence, but a cluster's columns move together as they do in `table`.
        """
        scaled = [name for name in ranked if name in self.names and not EMBEDDING.match(f"{name}.")]
        sample = _sample(table, seed, BATCH).reset_index(drop=True)
        x = self.prepare(sample)
        # Items spread evenly over the predictions stand for all. Random ones may miss a class.
        largest, output = self(x)[trait].max(1)
        in_order = np.lexsort((largest.numpy(), output.numpy()))
        count = min(CURVE_ITEMS, len(x))
        averaged = x[in_order[(2 * np.arange(count) + 1) * len(x) // (2 * count)]]
        curves = []
        for name in scaled[:CURVES]:
            representative = next(
                column for column in self.clusters if self.clusters[column] == name
            )
            values = sample[representative].dropna()
            bins = values
            if values.nunique() > CURVE_POINTS:
                bins = (values.rank(method="min") - 1) * CURVE_POINTS // len(values)
            if bins.nunique() < 2:
                continue
            moved = self.position == self.names.get_loc(name)
            variants = []
            for rows in values.groupby(bins).groups.values():
                median = x[rows.tolist()][:, moved].quantile(0.5, dim=0)
                variants.append(averaged.masked_scatter(moved, median.repeat(count)))
            means = self(torch.cat(variants))[trait].unflatten(0, (-1, count)).mean(1)
            curves.append(pd.DataFrame(means.numpy(), values.groupby(bins).median()))
        return curves


def find_clusters(blend: Blend, table: pd.DataFrame, seed: int) -> Clusters:
    """Of every column, the most influential first. Each gathers the free ones like it."""
    explainer, sample = Explainer(blend), _sample(table, seed)
    influence = explainer.influence(explainer.attributions(sample))
    ranked = influence.reindex(table.columns, fill_value=0).sort_values(
        ascending=False, kind="stable"
    )
    clusters = {column: _family(column) or column for column in ranked.index}

    loose = [column for column in clusters if not _family(column)]
    sample = _sample(table, seed, CORRELATED_ITEMS)[loose]
    if len(sample) <= 3:
        return clusters
    z = Scaler.fit(sample).transform(sample, limit=np.inf).T.astype(np.float32)
    threshold = max(MIN_CORRELATION, np.tanh(BEYOND_CHANCE / np.sqrt(len(sample) - 3)))
    is_free = np.ones(len(z), dtype=bool)
    for _ in range(MAX_REPRESENTATIVES):
        if not is_free.any():
            break
        first = is_free.argmax()
        gathered = is_free & (np.abs(z @ z[first]) >= threshold * len(sample))
        gathered[first] = True  # even if it is constant
        clusters |= dict.fromkeys(sample.columns[gathered], loose[first])
        is_free &= ~gathered
    return clusters


@cache
def _family(column: str) -> str | None:
    match = EMBEDDING.match(column) or CONTOUR.match(column)
    return match[0] if match else None


def _log_odds(probabilities: Tensor, label: Tensor) -> Tensor:
    """[items]. The other classes are summed, since 1 - p has no digits left for a sure answer."""
    others = probabilities.scatter(1, label, 0).sum(1)
    return probabilities.gather(1, label)[:, 0].clamp_min(TINY).log() - others.clamp_min(TINY).log()


def _sample(table: pd.DataFrame, seed: Any, size: int = SAMPLE) -> pd.DataFrame:
    return table.iloc[np.random.default_rng(seed).permutation(len(table))[:size]]
