"""Fitted estimators with their inputs, and the blend of them that makes a model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import compress, product
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import torchcrowd
from torchcrowd.data.ratings import Ratings, class_levels
from torchcrowd.evaluation.folds import is_clear_gain
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.grading.denoising import Denoiser
from torchcrowd.models.preprocess import Combination, Examples, Inputs, as_float64, feature_name

Predictions = dict[str, Prediction]  # by trait

MULTITASK = "multitask gp"
# A saved model gives one of these names, so it can import nothing else.
ESTIMATORS = {
    "softmax": "CrowdSoftmax",
    "klr": "KernelLogistic",
    "majority": "MajorityLogistic",
    "lda": "CrowdDiscriminant",
    "gp": "CrowdGP",
    MULTITASK: "MultiTaskGP",
    "ensemble": "ParetoEnsemble",
}


def estimator_class(model: str) -> Any:
    """Through the package's lazy names, which import only the family that is asked for."""
    return getattr(torchcrowd, ESTIMATORS[model])


@dataclass(frozen=True, eq=False)
class Component:
    """A fitted estimator of one trait, or the multi-task GP of several, with its inputs.

    The `denoiser` acts on the inputs of new items only.
    """

    model: str
    sets: Combination
    traits: tuple[str, ...]
    inputs: Inputs
    estimator: Any
    denoiser: Denoiser | None = None

    @property
    def features(self) -> str:
        return feature_name(self.sets, ranked=self.inputs.knots is not None)

    def fit(self, examples: Examples, **options: Any) -> Self:
        x, y = self.inputs(examples.table), self._pick(examples.traits)
        self.estimator.fit(x, y, examples.groups, self._pick(examples.anchors), **options)
        return self

    def prepare(self, x: Tensor) -> Tensor:
        """What the estimator takes, from the features [items, `inputs.columns`] of new items."""
        x = self.inputs.transform(x)
        return x - self.denoiser.change(x) if self.denoiser and self.denoiser.is_active else x

    def read(self, table: pd.DataFrame) -> Tensor:
        return self.prepare(as_float64(table[self.inputs.columns]))

    def belief(self) -> Predictions:
        return self._by_trait(self.estimator.belief_)

    def forecast(self, table: pd.DataFrame, traits: dict[str, Ratings]) -> Predictions:
        return self._by_trait(self.estimator.forecast(self.read(table).numpy(), self._pick(traits)))

    def out_of_fold(self, examples: Examples, fold: np.ndarray) -> Predictions:
        x, y = self.inputs(examples.table), self._pick(examples.traits)
        return self._by_trait(self.estimator.out_of_fold(x, y, fold, self._pick(examples.anchors)))

    def differentiable(self, x: Tensor) -> dict[str, Tensor]:
        """`Blend.differentiable` of this component alone."""
        predictor = self.estimator.predictor_
        scales = self._by_trait(self.estimator.scale_)
        classes = self._by_trait(self.estimator.declared_classes_)
        levels = {
            trait: x.new_tensor(class_levels(classes[trait]))
            for trait in self.traits
            if scales[trait] == "ordinal"
        }
        if self.model in ("gp", MULTITASK):
            expected = dict(zip(self.traits, predictor.expected(x).T, strict=True))
            for trait, grades in levels.items():
                expected[trait] = expected[trait].clamp(grades[0], grades[-1])
            return expected
        (trait,) = self.traits
        if not levels:
            return {trait: predictor(x).double().log_softmax(1)}
        # Class weights move the label, not the expected grade.
        logits = getattr(predictor, "unweighted", predictor)(x)
        return {trait: logits.double().softmax(1) @ levels[trait]}

    def export_state(self) -> dict[str, Any]:
        parameters = self.estimator.get_params(deep=False)
        for of_the_run in ("device", "checkpoint"):
            parameters.pop(of_the_run, None)
        return {
            "model": self.model,
            "sets": self.sets,
            "traits": self.traits,
            "inputs": asdict(self.inputs),
            "denoiser": self.denoiser and asdict(self.denoiser),
            "parameters": parameters,
            "state": self.estimator.export_state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], device: str) -> Self:
        estimator = estimator_class(state["model"])(**state["parameters"], device=device)
        estimator.load_state(state["state"])
        inputs = Inputs.from_state(state["inputs"])
        denoiser = state.get("denoiser") and Denoiser(**state["denoiser"])  # since format 3
        sets, traits = tuple(state["sets"]), tuple(state["traits"])
        return cls(state["model"], sets, traits, inputs, estimator, denoiser)

    def _pick(self, by_trait: dict[str, Any]) -> Any:
        """What the estimator takes of ratings or anchors: its trait's, or a dict of its traits'."""
        if self.model != MULTITASK:
            return by_trait.get(self.traits[0])
        return {trait: by_trait[trait] for trait in self.traits if trait in by_trait} or None

    def _by_trait(self, result: Any) -> dict[str, Any]:
        return result if self.model == MULTITASK else {self.traits[0]: result}


@dataclass(frozen=True)
class Blend:
    """A mixture of components, with an entry for each in `weights[trait]`.

    A continuous trait's expected values stay within its `limits`. The `leaderboard` and the genetic
    `selectors` (by trait) tell how the components were chosen, and are not saved.
    """

    components: list[Component]
    weights: dict[str, list[float]]
    leaderboard: pd.DataFrame | None = None
    selectors: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, list[float]] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.components for name in part.inputs.columns))

    @property
    def sets(self) -> Combination:
        return tuple(dict.fromkeys(name for part in self.components for name in part.sets))

    def components_of(self, trait: str) -> list[tuple[Component, float]]:
        """Those that count for a trait, with their weights, the weightiest first."""
        pairs = zip(self.components, self.weights[trait], strict=True)
        return sorted((pair for pair in pairs if pair[1]), key=lambda pair: -pair[1])

    def is_noisy(self, table: pd.DataFrame) -> np.ndarray:
        """[items]: whether a room seems to have changed each more than the training clips."""
        is_noisy = np.zeros(len(table), bool)
        for part in self.components:
            if part.denoiser:
                change = part.denoiser.change(torch.from_numpy(part.inputs(table)))
                is_noisy |= change.norm(dim=1).numpy() > part.denoiser.limit
        return is_noisy

    def belief(self) -> Predictions:
        """The consensus on the training items."""
        return self._predictions([part.belief() for part in self.components], {})

    def forecast(
        self, table: pd.DataFrame, traits: dict[str, Ratings] | None = None
    ) -> Predictions:
        """From features alone. The ratings in `traits` are only scored."""
        traits = traits or {}
        return self._predictions([part.forecast(table, traits) for part in self.components], traits)

    def out_of_fold(self, examples: Examples, fold: np.ndarray) -> Predictions:
        """From refits without each fold, which keep every choice made on all the `examples`."""
        results = [part.out_of_fold(examples, fold) for part in self.components]
        return self._predictions(results, examples.traits)

    def differentiable(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """By trait, from each component's transformed `inputs`, and without the `limits`.

        A nominal trait has log probabilities [items, classes], and others expected values [items].
        """
        results = [part.differentiable(x) for part, x in zip(self.components, inputs, strict=True)]
        mixed = {}
        for trait in self.weights:
            outputs, weights = self._used(results, trait)
            mixed[trait] = mix(outputs, weights, log=outputs[0].ndim == 2)
        return mixed

    def export_state(self) -> dict[str, Any]:
        components = [part.export_state() for part in self.components]
        return {"weights": self.weights, "members": components, "limits": self.limits}

    @classmethod
    def from_state(cls, state: dict[str, Any], device: str) -> Self:
        components = [Component.from_state(part, device) for part in state["members"]]
        return cls(components, state["weights"], limits=state.get("limits", {}))  # not in format 1

    def _used(self, results: list[dict[str, Any]], trait: str) -> tuple[list[Any], list[float]]:
        weights = self.weights[trait]
        return [each[trait] for each in compress(results, weights)], [*filter(None, weights)]

    def _predictions(self, results: list[Predictions], traits: dict[str, Ratings]) -> Predictions:
        mixed = {}
        for trait in self.weights:
            counts = traits[trait].totals().numpy() if trait in traits else None
            mixed[trait] = mix_predictions(*self._used(results, trait), counts)
        for trait, (low, high) in self.limits.items():
            expected = np.asarray(mixed[trait].expected).clip(low, high)
            mixed[trait] = replace(mixed[trait], expected=expected)
        return mixed


def mix(parts: Any, weights: Any, *, log: bool = False) -> Tensor:
    """The weighted sum of arrays or tensors. With `log`, they and the result are logarithms."""
    parts = [torch.as_tensor(part) for part in parts]
    stacked = torch.stack([part.to(parts[0].device) for part in parts], dim=-1)
    shares = stacked.new_tensor(weights)
    return (stacked + shares.log()).logsumexp(-1) if log else stacked @ shares


def mix_predictions(
    parts: Sequence[Any], weights: Sequence[float], counts: np.ndarray | None = None
) -> Prediction:
    """The mixture's probabilities, moments and, given each item's rating `counts`, likelihood."""
    if len(parts) == 1:
        return parts[0]
    mixed: dict[str, Any] = {}
    if parts[0].probabilities is not None:
        mixed["probabilities"] = mix([part.probabilities for part in parts], weights).numpy()
    if parts[0].expected is not None:
        mixed["expected"] = mean = mix([part.expected for part in parts], weights).numpy()
        variances = [part.sd**2 + (part.expected - mean) ** 2 for part in parts]
        mixed["sd"] = mix(variances, weights).sqrt().numpy()
    if counts is not None:
        log_likelihoods = np.stack([part.log_likelihood for part in parts])
        mixed["log_likelihood"] = _mixed_log_likelihood(log_likelihoods, weights, counts)
    return Prediction(**mixed)


def blend_or_best(
    log_likelihoods: np.ndarray, counts: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """[models]: `stacking_weights` if they clearly beat the best model alone, which is simpler."""
    weights = stacking_weights(log_likelihoods, counts)
    best = log_likelihoods.sum(1).argmax()
    gains = _mixed_log_likelihood(log_likelihoods, weights, counts) - log_likelihoods[best]
    return weights if is_clear_gain(gains, groups) else np.eye(len(weights))[best]


def stacking_weights(log_likelihoods: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[models]: the mixture, in tenths, that makes the held-out ratings likeliest.

    `log_likelihoods` [models, items] is summed over each item's `counts` ratings.
    """
    mixtures = [
        parts for parts in product(range(11), repeat=len(log_likelihoods)) if sum(parts) == 10
    ]
    return max(
        np.divide(mixtures, 10),
        key=lambda weights: _mixed_log_likelihood(log_likelihoods, weights, counts).sum(),
    )


def _mixed_log_likelihood(
    log_likelihoods: np.ndarray, weights: Any, counts: np.ndarray
) -> np.ndarray:
    """[items]. It mixes each item's mean over its `counts` ratings.

    That is exact for one rating an item, and otherwise a lower bound (by Hölder's inequality), so
    it never flatters a blend.
    """
    per_rating = log_likelihoods / np.where(counts > 0, counts, 1)
    return counts * mix(per_rating, weights, log=True).numpy()
