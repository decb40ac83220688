"""An ensemble of the networks that best trade accuracy against width."""

import copy
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.data.storage import Checkpoint
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.evolve.committee import Committee, FusedCommittee, Fuser, NetworkInputs
from torchcrowd.evolve.ga import EvolvedEstimator
from torchcrowd.evolve.network_search import (
    NEURON_WORK,
    NetworkScorer,
    NetworkSpace,
    search_networks,
)
from torchcrowd.evolve.options import Fusion, Optimizer, SpaceName
from torchcrowd.models.base import ClassWeight, Target
from torchcrowd.models.two_stage import TwoStageClassifier
from torchcrowd.parallel import Progress, no_progress

WORK_PER_SECOND = 7e9  # of one core, in weights times items times steps
STANDARD_ERRORS = 2  # that a member's accuracy may be below the best


class ParetoEnsemble(TwoStageClassifier, EvolvedEstimator):
    """Searches one-hidden-layer networks by inner cross-validation, and fuses those on the Pareto
    front.

    The search's parameters are described in `EvolutionOptions`, and `class_weight` and `scale` in
    `CrowdSoftmax`. With a `checkpoint` file, an interrupted `fit` goes on from its last generation,
    and fits that differ only in their genetic algorithm or fusion share the networks that both
    meet.

    After `fit`: `front_` has a row per member, with the fields of its `Architecture` and its
    `accuracy`. The search maximised that accuracy, so it is optimistic. `evaluations_` counts the
    candidates that it met. `predictor_` is the fused networks as a module that gives logits.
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
        network_space: SpaceName = "wide",
        max_networks: int = 150,
        operators: dict[str, float] | None = None,
        class_weight: ClassWeight = None,
        scale: Scale | None = None,
        checkpoint: str | Path | None = None,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.optimizer = optimizer
        self.fusion = fusion
        self.population = population
        self.generations = generations
        self.search_folds = search_folds
        self.max_neurons = max_neurons
        self.max_iterations = max_iterations
        self.max_inputs = max_inputs
        self.weight_decays = weight_decays
        self.network_space = network_space
        self.max_networks = max_networks
        self.operators = operators
        self.class_weight = class_weight
        self.scale = scale
        self.checkpoint = checkpoint
        self.device = device
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        anchors: Any = None,
        *,
        progress: Progress = no_progress,
    ) -> Self:
        options = self._checked_options()
        seed = self._seed()
        x = self._learn_features(X).float()
        truth = self._learn_truth(X, y, anchors, x.device)
        splits = truth.inner_splits(options.search_folds, groups, seed)

        space = NetworkSpace.of(options, min(x.shape), truth.targets.shape[1])
        contents = (part for split in splits for part in split.contents)
        scorer = NetworkScorer(
            x, splits, space, seed, Checkpoint(self.checkpoint, x, space, seed, *contents)
        )
        members, accuracy, self.evaluations_ = search_networks(
            space, scorer, options, seed, progress
        )
        if options.network_space == "wide":
            is_kept = _near_the_best(accuracy, len(truth.rated))
            members, accuracy = list(compress(members, is_kept)), accuracy[is_kept]
        self.front_ = pd.DataFrame(members).assign(accuracy=accuracy)

        projection = NetworkInputs.fit(x[truth.rated], truth.targets, space.inputs[-1])
        committee = Committee.fit(members, projection, x[truth.rated], truth.targets, seed)
        with torch.no_grad():
            self._held_outputs = committee(x)  # right for unrated items; the others are replaced
        for split, outputs in zip(splits, scorer.held_outputs(members), strict=True):
            self._held_outputs[..., split.held] = outputs.double()
        return self._fuse(committee)

    def with_fusion(self, fusion: Fusion) -> Self:
        """A fitted copy that joins the same networks by another rule.

        Nothing is searched or trained again.
        """
        check_is_fitted(self, "belief_")
        return copy.copy(self).set_params(fusion=fusion)._fuse(self.predictor_.committee)

    @torch.no_grad()
    def forecast(self, X: Any, ratings: Ratings | None = None) -> Prediction:
        x = self._known_features(X)
        return self._forecast_of(X, self.predictor_.unweighted(x).softmax(1), ratings)

    def out_of_fold(self, X: Any, y: Any, fold: np.ndarray, anchors: Any = None) -> Prediction:
        @torch.no_grad()
        def refit(x: Tensor, rows: Tensor, targets: Tensor, held: Tensor) -> Tensor:
            fitted = self.predictor_.committee
            seen = x[rows].float()
            projection = NetworkInputs.fit(seen, targets, fitted.projection.axes.shape[1])
            committee = Committee.fit(
                fitted.networks.members, projection, seen, targets, fitted.seed
            )
            fuser = Fuser.fit(self.fusion, self._held_outputs[..., rows], targets)
            return fuser(committee(x[held])).softmax(1)

        return self._hold_out(refit, X, y, fold, anchors)

    def export_state(self) -> dict[str, Any]:
        return {
            "features": self._export_features(),
            "target": self._target.export(),
            "committee": self.predictor_.committee.export(),
            "fuser": vars(self.predictor_.fuser).copy(),
        }

    def load_state(self, state: dict[str, Any]) -> Self:
        self._load_features(state["features"])
        self._target = Target.load(state["target"])
        self.predictor_ = FusedCommittee(
            Committee.load(state["committee"], self.device_),
            Fuser(**state["fuser"]),
            self._target.weights,
        )
        return self._name_classes()

    def _core_seconds(self, items: int, features: int) -> float:
        """The typical candidate has a third of the most neurons, and half of the most inputs and
        iterations.
        """
        steps = min(self.population * self.generations, self.max_networks) * self.max_iterations / 2
        work = self.max_neurons / 3 * (min(features, self.max_inputs) / 2 + NEURON_WORK)
        return steps * work * (self.search_folds - 1) * items / WORK_PER_SECOND

    def _fuse(self, committee: Committee) -> Self:
        truth = self._truth
        fuser = Fuser.fit(
            self._checked_options().fusion, self._held_outputs[..., truth.rated], truth.targets
        )
        self._finish(fuser(self._held_outputs).softmax(1))
        self.predictor_ = FusedCommittee(committee, fuser, self._target.weights)
        return self


def _near_the_best(accuracy: np.ndarray, items: int) -> np.ndarray:
    """A mask. The front starts with networks too narrow to tell the classes apart, which only blur
    the others.
    """
    best = accuracy.max()
    standard_error = np.sqrt(max(best * (1 - best), 0) / items)
    return accuracy >= best - STANDARD_ERRORS * standard_error
