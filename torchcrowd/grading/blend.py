"""Fitted estimators with their inputs, and the blend of them that makes a model."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.special import logsumexp, softmax
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.grading.screening import is_clear_gain
from torchcrowd.models.preprocess import PART, Combination, Examples, Inputs, feature_name
from torchcrowd.parallel import Progress, counter

Predictions = dict[str, Prediction]  # by trait

MULTITASK = "multitask gp"
RUN_PARAMETERS = ("device", "checkpoint")  # these belong to a run, not to the model
STACKING_ROUNDS = 200
MIN_WEIGHT = 0.1  # a model with less would cost more time in `predict` than it adds


@dataclass(frozen=True)
class Member:
    """A fitted estimator for one trait, or the multi-task GP for several, with the inputs that it
    reads.
    """

    model: str
    sets: Combination
    traits: tuple[str, ...]
    inputs: Inputs
    estimator: Any

    @property
    def features(self) -> str:
        return feature_name(self.sets, ranked=self.inputs.knots is not None)

    @property
    def name(self) -> str:
        return f"{self.model} on {self.features}"

    def own(self, by_trait: dict[str, Any]) -> Any:
        """What the estimator takes of ratings or anchors: its trait's, or a dict of its traits'."""
        own = {trait: by_trait[trait] for trait in self.traits if trait in by_trait}
        return (own or None) if self.model == MULTITASK else own.get(self.traits[0])

    def belief(self) -> Predictions:
        return self._by_trait(self.estimator.belief_)

    def forecast(self, table: pd.DataFrame, traits: dict[str, Ratings]) -> Predictions:
        return self._by_trait(self.estimator.forecast(self.inputs(table), self.own(traits)))

    def out_of_fold(self, examples: Examples, fold: np.ndarray) -> Predictions:
        x = self.inputs(examples.table)
        y = self.own(examples.traits)
        return self._by_trait(
            self.estimator.out_of_fold(x, y, fold, anchors=self.own(examples.anchors))
        )

    def differentiable(self, x: Tensor, levels: dict[str, Tensor | None]) -> dict[str, Tensor]:
        """`Blend.differentiable` for one member, from `x` [items, inputs.columns]."""
        predictor = self.estimator.predictor_
        x = self.inputs.transform(x)
        if self.model in ("gp", MULTITASK):
            expected = dict(zip(self.traits, predictor.expected(x).T, strict=True))
            for trait in self.traits:
                if (grades := levels[trait]) is not None:
                    expected[trait] = expected[trait].clamp(grades[0], grades[-1])
            return expected
        (trait,) = self.traits
        if (grades := levels[trait]) is None:
            return {trait: predictor(x).double().log_softmax(1)}
        # Class weights move the label, not the expected grade.
        logits = getattr(predictor, "unweighted", predictor)(x)
        return {trait: logits.double().softmax(1) @ grades}

    def export_state(self) -> dict[str, Any]:
        parameters = self.estimator.get_params(deep=False)
        return {
            "model": self.model,
            "sets": self.sets,
            "traits": self.traits,
            "inputs": asdict(self.inputs),
            "parameters": {
                name: value for name, value in parameters.items() if name not in RUN_PARAMETERS
            },
            "state": self.estimator.export_state(),
        }

    @classmethod
    def from_state(
        cls, state: dict[str, Any], estimator_class: Callable[[str], Any], device: str
    ) -> Self:
        parameters = dict(state["parameters"])
        parameters.pop("robust", None)  # format 2 stored this of the GP, and only fitting used it
        estimator = estimator_class(state["model"])(**parameters, device=device)
        estimator.load_state(state["state"])
        inputs = Inputs.from_state(state["inputs"])
        return cls(state["model"], tuple(state["sets"]), tuple(state["traits"]), inputs, estimator)

    def _by_trait(self, result: Any) -> Predictions:
        return result if self.model == MULTITASK else {self.traits[0]: result}


@dataclass(frozen=True)
class Blend:
    """`weights[trait]` has an entry per member.

    The `leaderboard` and the genetic `selectors` (by trait) tell how the members were chosen, and
    are not saved. A continuous trait's expected values stay within its `limits`.
    """

    members: list[Member]
    weights: dict[str, list[float]]
    leaderboard: pd.DataFrame | None = None
    selectors: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, list[float]] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return list(
            dict.fromkeys(column for member in self.members for column in member.inputs.columns)
        )

    @property
    def sets(self) -> Combination:
        """The sets that the members read, wholly or in part."""
        return tuple(
            dict.fromkeys(
                name.partition(PART)[0] for member in self.members for name in member.sets
            )
        )

    def members_of(self, trait: str) -> list[tuple[Member, float]]:
        """The members that count for a trait, the weightiest first."""
        used = [pair for pair in zip(self.members, self.weights[trait], strict=True) if pair[1] > 0]
        return sorted(used, key=lambda pair: -pair[1])

    def belief(self) -> Predictions:
        """The consensus on the training items."""
        return self._mix(Member.belief, {})

    def forecast(
        self, table: pd.DataFrame, traits: dict[str, Ratings] | None = None
    ) -> Predictions:
        """From features alone. The ratings in `traits` are only scored."""
        return self._mix(lambda member: member.forecast(table, traits or {}), traits or {})

    def out_of_fold(self, examples: Examples, fold: np.ndarray) -> Predictions:
        """Refits without each fold that keep every choice made on all of `examples`."""
        return self._mix(lambda member: member.out_of_fold(examples, fold), examples.traits)

    def differentiable(
        self, x: Tensor, columns: pd.Index, levels: dict[str, Tensor | None]
    ) -> dict[str, Tensor]:
        """`forecast` of `x` [items, columns] through the predictors: log probabilities, or else
        expected values.

        `levels` has the values [classes] of each ordinal trait's grades, and None for the other
        traits.
        """
        outputs = [
            member.differentiable(x[:, columns.get_indexer(member.inputs.columns).tolist()], levels)
            for member in self.members
        ]
        mixed = {}
        for trait, weights in self.weights.items():
            used = np.flatnonzero(weights)
            parts = torch.stack([outputs[k][trait] for k in used], dim=-1)
            share = parts.new_tensor([weights[k] for k in used])
            is_nominal = parts.ndim == 3
            mixed[trait] = (parts + share.log()).logsumexp(-1) if is_nominal else parts @ share
        return mixed | {trait: mixed[trait].clamp(*limits) for trait, limits in self.limits.items()}

    def export_state(self) -> dict[str, Any]:
        members = [member.export_state() for member in self.members]
        return {"weights": self.weights, "members": members, "limits": self.limits}

    @classmethod
    def from_state(
        cls, state: dict[str, Any], estimator_class: Callable[[str], Any], device: str
    ) -> Self:
        members = [
            Member.from_state(member, estimator_class, device) for member in state["members"]
        ]
        return cls(members, state["weights"], limits=state.get("limits", {}))  # format 1 had none

    def _mix(
        self, predict: Callable[[Member], Predictions], traits: dict[str, Ratings]
    ) -> Predictions:
        parts = [predict(member) for member in self.members]
        mixed = {}
        for trait, weights in self.weights.items():
            used = np.flatnonzero(weights)
            counts = traits[trait].totals().numpy() if trait in traits else None
            mixed[trait] = blend(
                [parts[k][trait] for k in used], [weights[k] for k in used], counts
            )
        for trait, (low, high) in self.limits.items():
            mixed[trait] = replace(
                mixed[trait], expected=np.asarray(mixed[trait].expected).clip(low, high)
            )
        return mixed


def stack_members(
    members: list[Member], examples: Examples, fold: np.ndarray, progress: Progress
) -> Blend:
    """Weigh the members by their predictions out of `fold`, and keep those that count for some
    trait.

    A member without a rival is not scored.
    """
    entrants = {
        trait: [k for k, member in enumerate(members) if trait in member.traits]
        for trait in examples.traits
    }
    advance = counter(progress, "Comparing models", len(members))
    held_out = {}
    for k, member in enumerate(members):
        if any(len(entrants[trait]) > 1 for trait in member.traits):
            held_out[k] = member.out_of_fold(examples, fold)
        advance()

    weights = {trait: np.zeros(len(members)) for trait in examples.traits}
    rows = []
    for trait, rivals in entrants.items():
        scores, shares = np.full(1, np.nan), np.ones(1)
        if len(rivals) > 1:
            log_likelihoods = np.stack(
                [np.asarray(held_out[k][trait].log_likelihood) for k in rivals]
            )
            counts = examples.traits[trait].totals().numpy()
            scores = log_likelihoods.sum(1) / counts.sum()
            shares = blend_or_best(log_likelihoods, counts, examples.groups)
        weights[trait][rivals] = shares
        for place in np.argsort(-scores):
            member = members[rivals[place]]
            rows.append((trait, member.model, member.features, scores[place], shares[place]))
    leaderboard = pd.DataFrame(
        rows, columns=["trait", "model", "features", "log_likelihood", "weight"]
    )
    kept = np.flatnonzero(sum(weights.values()))
    return Blend(
        [members[k] for k in kept],
        {trait: weights[trait][kept].tolist() for trait in weights},
        leaderboard,
    )


def blend_or_best(
    log_likelihoods: np.ndarray, counts: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """[models]: `stacking_weights`, if they clearly beat the best model alone, which is easier to
    describe.
    """
    weights = stacking_weights(log_likelihoods, counts)
    best = log_likelihoods.sum(1).argmax()
    gains = _mixed_log_likelihood(log_likelihoods, weights, counts) - log_likelihoods[best]
    return weights if is_clear_gain(gains, groups) else np.eye(len(weights))[best]


def stacking_weights(log_likelihoods: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[models]: the mixture that gives held-out ratings the highest probability, without its
    slightest members.

    `log_likelihoods` [models, items] is summed over each item's `counts` ratings.
    """
    rated = counts > 0
    counts = counts[rated]
    per_rating = log_likelihoods[:, rated] / counts
    weights = np.full(len(per_rating), 1 / len(per_rating))
    for _ in range(STACKING_ROUNDS):
        responsibility = softmax(np.log(weights.clip(1e-12))[:, None] + per_rating, axis=0)
        weights = responsibility @ counts / counts.sum()
    weights[weights < min(MIN_WEIGHT, weights.max())] = 0
    return weights / weights.sum()


def blend(
    parts: Sequence[Prediction], weights: Sequence[float], counts: np.ndarray | None = None
) -> Prediction:
    """The mixture of the predictions.

    Its `log_likelihood` mixes each item's mean over its `counts` ratings. That is exact for one
    rating an item, and otherwise a lower bound (by Hölder's inequality), so it never flatters a
    blend.
    """
    if len(parts) == 1:
        return parts[0]
    share = np.asarray(weights)

    def stacked(name: str) -> np.ndarray:
        return np.stack([getattr(part, name) for part in parts])

    mixed = {}
    if parts[0].probabilities is not None:
        mixed["probabilities"] = np.tensordot(share, stacked("probabilities"), 1)
    if parts[0].expected is not None:
        mixed["expected"] = share @ stacked("expected")
        mixed["sd"] = np.sqrt(
            share @ (stacked("sd") ** 2 + (stacked("expected") - mixed["expected"]) ** 2)
        )
    if counts is not None and parts[0].log_likelihood is not None:
        mixed["log_likelihood"] = _mixed_log_likelihood(stacked("log_likelihood"), share, counts)
    return Prediction(**mixed)


def _mixed_log_likelihood(
    log_likelihoods: np.ndarray, weights: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    per_rating = log_likelihoods / np.where(counts > 0, counts, 1)
    return counts * logsumexp(per_rating, axis=0, b=weights[:, None])
