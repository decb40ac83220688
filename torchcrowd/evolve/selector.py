"""Feature selection as a search for the best trade between accuracy and feature count."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from torchcrowd.data.ratings import Scale
from torchcrowd.devices import resolve_device
from torchcrowd.evolve.checkpoint import Checkpoint
from torchcrowd.evolve.masks import CountRepair, rank_features, ranked_masks, screen_features
from torchcrowd.evolve.options import EvolutionOptions, Optimizer, Seeding
from torchcrowd.evolve.parameters import EvolvedEstimator
from torchcrowd.evolve.search import History, run_search
from torchcrowd.evolve.subsets import SubsetScorer, score_baselines, standardise
from torchcrowd.execution import Progress, no_progress
from torchcrowd.models.alignment import align_ratings
from torchcrowd.models.base import check_width, feature_tensor
from torchcrowd.models.discriminant import Discriminant
from torchcrowd.models.splits import Split, Truth, as_error

DEFAULT_CAP = 500
# Each fold holds a covariance matrix of the features searched.
MAX_SEARCHED = 4096


class GeneticSelector(SelectorMixin, EvolvedEstimator):
    """Keeps the subset with the best inner cross-validated accuracy, and the smallest of those that tie.

    The parameters are described in `EvolutionOptions`. With a `checkpoint` file, an interrupted `fit` goes on from its
    last generation. `scale` overrides that of `y`.

    After `fit`: `front_` has a row per Pareto-optimal subset, then one each for PCA and for all features, with the
    columns `method`, `features`, `accuracy` (`r2` on a continuous scale) and `chosen`. The search maximised these
    scores, so they are optimistic. `masks_` [subsets, features] holds the subsets in that order, and `evaluations_`
    counts all that were scored.
    """

    def __init__(
        self,
        max_features: int | None = None,
        *,
        optimizer: Optimizer = "nsga2",
        population: int = 50,
        generations: int = 50,
        search_folds: int = 3,
        seeding: Seeding = "weights",
        tie_margin: float = 1.0,
        operators: dict[str, float] | None = None,
        scale: Scale | None = None,
        checkpoint: str | Path | None = None,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.max_features, self.optimizer, self.population = max_features, optimizer, population
        self.generations, self.search_folds = generations, search_folds
        self.seeding, self.tie_margin, self.scale = seeding, tie_margin, scale
        self.operators, self.checkpoint, self.device, self.random_state = operators, checkpoint, device, random_state

    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None, *, progress: Progress = no_progress) -> Self:
        """`groups` and `anchors` are as in `CrowdEstimator.fit`."""
        options, seed, x = self._checked_options(), self._seed(), feature_tensor(X)
        device = resolve_device(self.device, _core_seconds(len(x), x.shape[1], options))
        ratings = align_ratings(X, y, self.scale).with_scale(self.scale)
        x, truth = x.to(device), Truth(ratings.to(device), anchors)
        validate_data(self, _without_ids(X), skip_check_array=True)
        splits = truth.inner_splits(options.search_folds, groups, seed)
        searched = screen_features(x[truth.rated], truth.targets, MAX_SEARCHED)
        history = self._search(x[:, searched], truth, splits, options, seed, progress)

        front = history.front[::-1]
        self.masks_ = np.zeros((len(front), x.shape[1]), dtype=bool)
        self.masks_[:, searched.cpu().numpy()] = history.genomes[front]
        self.support_, self.evaluations_ = self.masks_[-1], len(history.genomes)
        rows = [
            ("genetic", mask.sum(), 1 - error) for mask, error in zip(self.masks_, history.costs[front, 0], strict=True)
        ]
        rows += [(name, *result) for name, result in score_baselines(x, splits, options.tie_margin).items()]
        score = "r2" if truth.ratings.classes is None else "accuracy"
        self.front_ = pd.DataFrame(rows, columns=["method", "features", score])
        self.front_["chosen"] = self.front_.index == len(front) - 1
        self.notes_ = []
        if len(searched) < x.shape[1]:
            self.notes_.append(
                f"Selection searched the {len(searched):,} of {x.shape[1]:,} features that tell most alone."
            )
        return self

    def transform(self, X: Any) -> Any:
        """The chosen columns of `X`. A tensor stays a tensor."""
        if isinstance(X, Tensor):
            support = self.get_support()
            check_width(X, self)
            return X[:, torch.from_numpy(support)]
        return super().transform(_without_ids(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self, "support_")
        return self.support_

    def _search(
        self, x: Tensor, truth: Truth, splits: list[Split], options: EvolutionOptions, seed: int, progress: Progress
    ) -> History:
        cap, scorer = min(options.max_features or DEFAULT_CAP, x.shape[1]), SubsetScorer(x, splits, self.tie_margin)

        def objective(masks: np.ndarray) -> np.ndarray:
            error = as_error(scorer(torch.from_numpy(masks)).double().cpu().numpy())
            return np.column_stack([error, masks.sum(1) / cap])

        if options.seeding == "random":
            first = np.random.default_rng(seed).random((options.population, x.shape[1])) < 0.5
        else:
            overall = Discriminant(standardise(x[truth.rated], x[:0])[0], truth.targets)
            first = ranked_masks([rank_features(model) for model in (overall, *scorer.models)], options.population, cap)
        contents = (part for split in splits for part in split.contents)
        checkpoint = Checkpoint(self.checkpoint, x, cap, self.tie_margin, *contents)
        return run_search(
            objective, first, options, seed=seed, repair=CountRepair(cap), checkpoint=checkpoint, progress=progress
        )


def _core_seconds(items: int, features: int, options: EvolutionOptions) -> float:
    """Each subset costs a factorisation in each fold, and a product with the items."""
    size = min(options.max_features or DEFAULT_CAP, features) / 2
    return options.population * options.generations * size * (options.search_folds * size**2 + 100 * items) / 1.5e10


def _without_ids(X: Any) -> Any:
    return X.drop(columns="item", errors="ignore") if isinstance(X, pd.DataFrame) else X
