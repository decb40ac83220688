"""An ensemble of the networks that best trade accuracy against width."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.evolve.checkpoint import Checkpoint
from torchcrowd.evolve.committee import Committee, Projection
from torchcrowd.evolve.fusion import Fuser
from torchcrowd.evolve.network_space import NetworkFold, NetworkSpace, score_space, search_space
from torchcrowd.evolve.options import Fusion, Optimizer
from torchcrowd.evolve.parameters import EvolvedEstimator
from torchcrowd.execution import Progress, no_progress
from torchcrowd.models.target import ClassWeight, Target
from torchcrowd.models.two_stage import TwoStageClassifier


class ParetoEnsemble(TwoStageClassifier, EvolvedEstimator):
    """Searches one-hidden-layer networks by inner cross-validation, and fuses those on the Pareto front.

    The search's parameters are described in `EvolutionOptions`, and `class_weight` and `scale` in `CrowdSoftmax`. With
    a `checkpoint` file, an interrupted `fit` goes on from its last pack of networks, and fits that differ only in
    their genetic algorithm or fusion share the training.

    After `fit`: `front_` has a row per member, with the columns `neurons`, `weight_decay`, `iterations` and `accuracy`.
    The search maximised that accuracy, so it is optimistic. `evaluations_` counts the candidates that it met.
    """

    def __init__(
        self,
        *,
        optimizer: Optimizer = "nsga2",
        fusion: Fusion = "mean",
        population: int = 50,
        generations: int = 50,
        search_folds: int = 3,
        max_neurons: int = 50,
        max_iterations: int = 200,
        max_inputs: int = 128,
        weight_decays: Sequence[float] = (1.0, 16.0),
        operators: dict[str, float] | None = None,
        class_weight: ClassWeight = None,
        scale: Scale | None = None,
        checkpoint: str | Path | None = None,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.optimizer, self.fusion, self.population, self.generations = optimizer, fusion, population, generations
        self.search_folds, self.max_neurons, self.max_iterations = search_folds, max_neurons, max_iterations
        self.max_inputs, self.weight_decays, self.operators = max_inputs, weight_decays, operators
        self.class_weight, self.scale = class_weight, scale
        self.checkpoint, self.device, self.random_state = checkpoint, device, random_state

    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None, *, progress: Progress = no_progress) -> Self:
        options, x, seed = self._checked_options(), self._learn_features(X).float(), self._seed()
        truth = self._learn_truth(X, y, anchors, x.device)
        splits = truth.inner_splits(options.search_folds, groups, seed)
        folds = [NetworkFold(x, split, options.max_inputs) for split in splits]

        space = NetworkSpace(options.max_neurons, tuple(map(float, options.weight_decays)), options.max_iterations)
        contents = (part for split in splits for part in split.contents)
        checkpoint = Checkpoint(self.checkpoint, x, space, options.max_inputs, seed, *contents)
        accuracy = score_space(space, folds, seed, checkpoint, progress)
        members, scores, self.evaluations_ = search_space(space, accuracy, options, seed, progress)
        self.front_ = pd.DataFrame(members).assign(accuracy=scores)

        projection = Projection.fit(x[truth.rated], truth.targets, options.max_inputs)
        self._committee = Committee.train(members, projection, x[truth.rated], truth.targets, seed)
        self._held_outputs = self._committee(x)  # right for unrated items; the others are replaced
        for fold in folds:
            self._held_outputs[..., fold.split.held] = fold.held_outputs(members, seed)
        return self._fuse()

    def with_fusion(self, fusion: Fusion) -> Self:
        """A fitted copy that joins the same networks by another rule. Nothing is searched or trained again."""
        check_is_fitted(self, "belief_")
        return copy.copy(self).set_params(fusion=fusion)._fuse()

    def forecast(self, X: Any, ratings: Ratings | None = None) -> Prediction:
        x = self._known_features(X).float()
        return self._forecast_of(X, self._fuser(self._committee(x)), ratings)

    def out_of_fold(self, X: Any, y: Any, fold: np.ndarray, anchors: Any = None) -> Prediction:
        def refit(x: Tensor, rows: Tensor, targets: Tensor, held: Tensor) -> Tensor:
            seen, members = x[rows].float(), self._committee.members
            projection = Projection.fit(seen, targets, self.max_inputs)
            committee = Committee.train(members, projection, seen, targets, self._committee.seed)
            return Fuser.fit(self.fusion, self._held_outputs[..., rows], targets)(committee(x[held].float()))

        return self._hold_out(refit, X, y, fold, anchors)

    def export_state(self) -> dict[str, Any]:
        return {
            "features": self._export_features(),
            "target": self._target.export(),
            "committee": self._committee.export(),
            "fuser": vars(self._fuser).copy(),
        }

    def load_state(self, state: dict[str, Any]) -> Self:
        self._load_features(state["features"])
        self._target, self._fuser = Target.load(state["target"]), Fuser(**state["fuser"])
        self._committee = Committee.load(state["committee"], self.device_)
        return self._name_classes()

    def _core_seconds(self, items: int, features: int) -> float:
        steps = len(self.weight_decays) * self.search_folds * self.max_iterations
        return steps * self.max_neurons**2 * items * (min(features, self.max_inputs) + 50) / 2e10

    def _fuse(self) -> Self:
        truth, rule = self._truth, self._checked_options().fusion
        self._fuser = Fuser.fit(rule, self._held_outputs[..., truth.rated], truth.targets)
        return self._finish(self._fuser(self._held_outputs))
