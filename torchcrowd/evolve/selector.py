"""Feature selection as a search for the best trade between accuracy and feature count."""

from collections.abc import Sequence
from dataclasses import field
from itertools import cycle
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pymoo.core.problem import Problem
from pymoo.core.repair import Repair
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.devices import batch_slices
from torchcrowd.evolve.ga import EvolvedEstimator, History, run_search
from torchcrowd.evolve.options import EvolutionOptions, Seeding
from torchcrowd.models.base import estimator
from torchcrowd.models.inputs import align_ratings, without_ids
from torchcrowd.models.lda import Discriminant
from torchcrowd.models.two_stage import Split, Truth, as_error
from torchcrowd.parallel import Progress, no_progress
from torchcrowd.pca import axes_explaining, principal_axes

DEFAULT_CAP = 500
MAX_SEARCHED = 4096  # each fold holds a covariance matrix of the features searched
SIZE_BUCKET = 24  # subsets are padded to the largest of their batch; this bounds the waste
KEPT_PER_ROUND = 0.8  # of recursive elimination
PCA_VARIANCE = 0.95


@estimator
class GeneticSelector(SelectorMixin, EvolvedEstimator):
    """Keeps the subset with the best inner cross-validated accuracy; of a tie, the smallest.

    The parameters are described in `EvolutionOptions`. With a `checkpoint` file, an interrupted
    `fit` goes on from its last generation. `scale` overrides that of `y`.

    After `fit`: `front_` has a row per Pareto-optimal subset, then one each for PCA and for all
    features, with the columns `method`, `features`, `accuracy` (`r2` on a continuous scale) and
    `chosen`. The search maximised these scores, so they are optimistic. `masks_`
    [subsets, features] holds the subsets in that order, and `evaluations_` counts all that were
    scored.
    """

    max_features: int | None = field(default=None, kw_only=False)
    seeding: Seeding = EvolutionOptions.seeding
    tie_margin: float = EvolutionOptions.tie_margin

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        anchors: Any = None,
        *,
        progress: Progress = no_progress,
    ) -> Self:
        """`groups` and `anchors` are as in `CrowdEstimator`."""
        options = self._checked_options()
        seed = self._seed()
        x = self._learn_features(X)
        ratings = align_ratings(X, y, self.scale).with_scale(self.scale)
        truth = Truth(ratings.to(x.device), anchors)
        splits = truth.inner_splits(self.search_folds, groups, seed)
        searched = _screen_features(x[truth.rated], truth.targets)
        if len(searched) < x.shape[1]:
            self.notes_.append(
                f"Selection searched the {len(searched):,} of {x.shape[1]:,} features that tell "
                "most alone."
            )
        history = self._search(x[:, searched], truth, splits, options, seed, progress)

        front = history.front[::-1]
        self.masks_ = np.zeros((len(front), x.shape[1]), dtype=bool)
        self.masks_[:, searched.cpu().numpy()] = history.genomes[front]
        self.support_ = self.masks_[-1]
        self.evaluations_ = len(history.genomes)
        rows = [("genetic", history.genomes[row].sum(), 1 - history.costs[row, 0]) for row in front]
        rows += score_baselines(x, splits, self.tie_margin)
        score = "r2" if ratings.classes is None else "accuracy"
        self.front_ = pd.DataFrame(rows, columns=["method", "features", score])
        self.front_["chosen"] = self.front_.index == len(front) - 1
        return self

    def transform(self, X: Any) -> Any:
        """The chosen columns of `X`. A tensor stays a tensor."""
        if isinstance(X, Tensor):
            support = self.get_support()
            self._check_width(X)
            return X[:, torch.from_numpy(support)]
        return super().transform(without_ids(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self, "support_")
        return self.support_

    def _cap(self, features: int) -> int:
        return min(self.max_features or DEFAULT_CAP, features)

    def _core_seconds(self, items: int, features: int) -> float:
        """Each subset costs a factorisation in each fold, and a product with the items."""
        size = self._cap(features) / 2
        work = size * (self.search_folds * size**2 + 100 * items)
        return self.population * self.generations * work / 1.5e10

    def _search(
        self,
        x: Tensor,
        truth: Truth,
        splits: list[Split],
        options: EvolutionOptions,
        seed: int,
        progress: Progress,
    ) -> History:
        cap = self._cap(x.shape[1])
        scorer = SubsetScorer(x, splits, self.tie_margin)

        def objective(masks: np.ndarray) -> np.ndarray:
            scores = scorer(torch.from_numpy(masks)).double().cpu().numpy()
            return np.column_stack([as_error(scores), masks.sum(1) / cap])

        if options.seeding == "random":
            first = np.random.default_rng(seed).random((options.population, x.shape[1])) < 0.5
        else:
            overall = Discriminant(_z_scores(x[truth.rated]), truth.targets)
            rankings = [_rank_features(model) for model in (overall, *scorer.models)]
            first = _ranked_masks(rankings, options.population, cap)
        return run_search(
            objective,
            first,
            options,
            seed=seed,
            repair=CountRepair(cap),
            checkpoint=self._checkpoint(splits, x, cap, self.tie_margin),
            progress=progress,
        )


class SubsetScorer:
    """Cross-validated accuracy (R² for numbers) of many feature subsets at once.

    `x` is [items, features].
    """

    def __init__(self, x: Tensor, splits: Sequence[Split], tie_margin: float = 0.0) -> None:
        self.splits = splits
        self.tie_margin = tie_margin
        self.models, self.held = [], []
        for split in splits:
            z = _z_scores(x, split.train)
            self.models.append(Discriminant(z[split.train], split.targets))
            self.held.append(z[split.held])

    def __call__(self, masks: Tensor) -> Tensor:
        """[subsets] from `masks` [subsets, features] on the CPU, where the batches are planned."""
        device = self.held[0].device
        counts = masks.sum(1)
        padding = masks.shape[1]
        columns = torch.arange(padding, device="cpu").where(masks, padding).sort(1).values
        held_outputs = max(split.held_targets.numel() for split in self.splits)
        outputs = held_outputs + self.models[0].cross.numel()
        scores = self.held[0].new_empty(len(masks))
        buckets = counts // SIZE_BUCKET
        for bucket in buckets.unique():
            rows = (buckets == bucket).nonzero()[:, 0]
            size = int(counts[rows].max())
            for batch in batch_slices(len(rows), 12 * size**2 + 12 * outputs, device):
                chosen = columns[rows[batch], :size].to(device)
                folds = zip(self.splits, self.models, self.held, strict=True)
                credits = [
                    split.credit(model.predict(chosen, held), self.tie_margin)
                    for split, model, held in folds
                ]
                scores[rows[batch]] = torch.stack(credits).sum(0)
        return scores


def _z_scores(x: Tensor, training: Tensor | slice = slice(None)) -> Tensor:
    """In float32, by the `training` rows. A feature that is constant there becomes zero."""
    sd, mean = torch.std_mean(x[training], 0, correction=0)
    scale = torch.where(sd > 1e-9 * mean.abs(), 1 / sd, 0)
    return ((x - mean) * scale).float()


def score_baselines(x: Tensor, splits: Sequence[Split], tie_margin: float = 0.0) -> list[tuple]:
    """The name, feature count and score of PCA and of all features, by the subsets' model.

    The model ignores rotations, so all features are scored as all principal components: at most one
    per item.
    """
    scores = x.new_zeros(2)
    kept = []
    for split in splits:
        z = _z_scores(x, split.train)
        train, held = z[split.train], z[split.held]
        squares, axes = principal_axes(train)
        kept.append(axes_explaining(squares, PCA_VARIANCE))
        model = Discriminant(train @ axes, split.targets)
        for baseline, size in enumerate((kept[-1], len(squares))):
            columns = torch.arange(size, device=x.device)[None]
            scores[baseline] += split.credit(model.predict(columns, held @ axes), tie_margin)[0]
    of_pca, of_all = scores.tolist()
    return [("pca", round(np.mean(kept)), of_pca), ("all", x.shape[1], of_all)]


def _screen_features(x: Tensor, targets: Tensor) -> Tensor:
    """The columns, in order, that each alone correlate most with `targets` [items, outputs]."""
    correlations = _z_scores(x).T @ _z_scores(targets.double())
    best_first = correlations.square().sum(1).argsort(descending=True, stable=True)
    return best_first[:MAX_SEARCHED].sort().values


def _rank_features(model: Discriminant) -> np.ndarray:
    """[features], best first, by recursive elimination of the smallest weights."""
    order = torch.arange(model.features, device=model.cross.device)
    size = model.features
    while size > 1:
        weights = model.weights(order[None, :size])[0]
        largest_first = weights.square().sum(1).argsort(descending=True, stable=True)
        order[:size] = order[largest_first]
        size = int(size * KEPT_PER_ROUND)
    return order.cpu().numpy()


def _ranked_masks(rankings: Sequence[np.ndarray], population: int, cap: int) -> np.ndarray:
    """[population, features]: the top 1 to `cap` features of each ranking in turn."""
    # Denser where one feature more matters more.
    sizes = np.linspace(1, np.sqrt(cap), population) ** 2
    ranks = cycle(ranking.argsort() for ranking in rankings)
    return np.array([next(ranks) < round(size) for size in sizes])


class CountRepair(Repair):
    """Drops random features from a mask over the cap, and gives an empty mask one."""

    def __init__(self, cap: int) -> None:
        super().__init__()
        self.cap = cap

    def _do(self, problem: Problem, X: np.ndarray, *, random_state: Any, **_: Any) -> np.ndarray:
        counts = X.sum(1)
        for row in np.flatnonzero(counts > self.cap):
            surplus = counts[row] - self.cap
            dropped = random_state.choice(np.flatnonzero(X[row]), surplus, replace=False)
            X[row, dropped] = False
        empty = np.flatnonzero(counts == 0)
        X[empty, random_state.integers(X.shape[1], size=len(empty))] = True
        return X
