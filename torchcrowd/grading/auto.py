"""Learning a model from examples: the estimators by name, fitting one, and the choice among them
that `auto` makes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.folds import assign_folds, group_count, leaves_enough
from torchcrowd.evolve.options import EvolutionOptions
from torchcrowd.grading.blend import MULTITASK, Blend, Member, stack_members
from torchcrowd.grading.options import GP_SEARCH_POINTS, ModelOptions
from torchcrowd.grading.screening import Choice, Screen
from torchcrowd.models.preprocess import Combination, Examples, Inputs, principal_axes
from torchcrowd.options import changed_flags, subset
from torchcrowd.parallel import Progress, counter, no_progress

Candidate = tuple[str, tuple[str, ...]]  # a model and its traits

INNER_FOLDS = 5
# What `auto` compares. The first of each is the first-pass model, which tries every finalist of the
# screen.
CONTENDERS: dict[Scale, tuple[str, ...]] = {
    "nominal": ("lda", "softmax", "klr"),
    "ordinal": ("gp", "softmax"),
    "continuous": ("gp",),
}
# With more classes, tuning a softmax takes from minutes to hours. With more grades it adds nothing
# to the GP.
MAX_TUNED_CLASSES = {"nominal": 50, "ordinal": 5}
# Over more columns than this, and than half the items, a tuned softmax is slow.
MANY_COLUMNS = 300
# With few items, fits are cheap and the screen is unsure.
FEW_ITEMS, FINALISTS_OF_FEW_ITEMS = 500, 3
OWN_FLAGS = {
    "softmax": ("penalty", "rater_model"),
    "majority": ("penalty",),
    "lda": (),
    "klr": ("penalty", "rater_model", "kernel", "gamma", "multiclass"),
    "gp": ("kernel", "ard", "bias", "residual", "input_noise", "search_points"),
}
PARAMETER_NAMES = {"rater_model": "raters"}  # as a flag, --raters picks columns of the sheet


@dataclass(frozen=True)
class Learner:
    """A recipe for a model. Only `auto` takes more than one of the feature `combinations`."""

    options: ModelOptions
    combinations: list[Combination]
    device: str
    seed: int = 0

    def fit(
        self, examples: Examples, checkpoints: Path | None = None, progress: Progress = no_progress
    ) -> Blend:
        """Everything is learnt from `examples` alone.

        Evolutionary searches resume from the folder `checkpoints`.
        """
        fitting = _Fitting(self, examples, checkpoints, progress)
        fold = self._inner_folds(examples) if self.options.model == "auto" else None
        blend = fitting.single_model() if fold is None else fitting.best_blend(fold)
        return replace(blend, selectors=fitting.selectors, limits=examples.limits)

    def make_estimator(self, model: str) -> Any:
        """An unfitted estimator, with the flags as its parameters."""
        if model == "ensemble":
            ensemble = estimator_class(model).from_options(
                self.options, device=self.device, random_state=self.seed
            )
            return ensemble.set_params(class_weight=self.options.class_weight)
        parameters = {}
        for flag in ("class_weight", *OWN_FLAGS["gp" if model == MULTITASK else model]):
            value = getattr(self.options, flag)
            if isinstance(value, list) and len(value) == 1:
                value = value[0]
            if value is not None:
                parameters[PARAMETER_NAMES.get(flag, flag)] = value
        if self.options.model == "auto" and model in ("gp", MULTITASK):
            parameters["search_points"] = GP_SEARCH_POINTS
        return estimator_class(model)(**parameters, device=self.device, random_state=self.seed)

    def models(self, ratings: Ratings) -> tuple[str, ...]:
        if self.options.model != "auto":
            return (self.options.model,)
        contenders = CONTENDERS[ratings.scale]
        return contenders if is_worth_tuning(ratings) else contenders[:1]

    def _inner_folds(self, examples: Examples) -> np.ndarray | None:
        """None if there are too few groups or ratings to compare models on."""
        if group_count(examples.leading, examples.groups) < 2:
            return None
        fold = assign_folds(examples.leading, INNER_FOLDS, examples.groups, self.seed, at_most=True)
        return (
            fold
            if all(leaves_enough(ratings, fold) for ratings in examples.traits.values())
            else None
        )


def is_worth_tuning(ratings: Ratings) -> bool:
    """Whether these ratings have classes, and few enough to tune a softmax over."""
    return ratings.classes is not None and ratings.class_count <= MAX_TUNED_CLASSES[ratings.scale]


def estimator_class(model: str) -> Any:
    """Imports only the family that is asked for.

    A saved model gives one of these names, so can import nothing else.
    """
    if model in ("softmax", "klr", "majority"):
        from torchcrowd.models.logistic.estimators import (
            CrowdSoftmax,
            KernelLogistic,
            MajorityLogistic,
        )

        return {"softmax": CrowdSoftmax, "klr": KernelLogistic, "majority": MajorityLogistic}[model]
    if model in ("gp", MULTITASK):
        from torchcrowd.models.gp.estimators import CrowdGP, MultiTaskGP

        return CrowdGP if model == "gp" else MultiTaskGP
    if model == "lda":
        from torchcrowd.models.lda import CrowdDiscriminant

        return CrowdDiscriminant
    if model == "ensemble":
        from torchcrowd.evolve.ensemble import ParetoEnsemble

        return ParetoEnsemble
    raise KeyError(model)


def refuse_unsuitable(options: ModelOptions, scales: Iterable[Scale]) -> None:
    """Refuse a model that does not suit the scale, and flags that it would ignore."""
    scales = set(scales)
    if options.model == "gp" and "nominal" in scales:
        raise InputError(
            "--model gp needs numbers or ordered grades. Pass --scale ordinal or continuous."
        )
    if options.model not in ("auto", "gp") and "continuous" in scales:
        raise InputError(
            f"--model {options.model} needs classes. Pass --model gp, or --scale ordinal or "
            "nominal."
        )
    for flag in changed_flags(options):
        takers = [model for model, own in OWN_FLAGS.items() if flag in own]
        if takers and options.model not in takers:
            raise InputError(
                f"--{flag} is a flag of --model {' or '.join(takers)}. Name that model, or drop "
                "the flag."
            )
    if options.max_features is not None and options.select is None:
        raise InputError(
            "--max_features caps a selection. Pass --select genetic or --select pca too."
        )
    search_flags = [f"--{flag}" for flag in changed_flags(subset(options, EvolutionOptions))]
    if search_flags and options.select is None and options.model != "ensemble":
        raise InputError(
            f"{listing(search_flags)} would go unused. Pass --select genetic or --model ensemble "
            "too."
        )


@dataclass
class _Fitting:
    """One call of `Learner.fit`, whose candidates share their prepared inputs."""

    learner: Learner
    examples: Examples
    checkpoints: Path | None
    progress: Progress
    selectors: dict[str, Any] = field(default_factory=dict)
    prepared: dict[tuple[Combination, str | None, bool], Inputs] = field(default_factory=dict)

    def single_model(self) -> Blend:
        """The named model, or else the first-pass one, for each trait."""
        candidates = self._first_pass()
        if joint := self._multitask():
            candidates = joint + [(model, traits) for model, traits in candidates if model != "gp"]
        members = self._fit_all(
            [(candidate, Choice(self.learner.combinations[0])) for candidate in candidates]
        )
        weights = {
            trait: [float(trait in member.traits) for member in members]
            for trait in self.examples.traits
        }
        return Blend(members, weights)

    def best_blend(self, fold: np.ndarray) -> Blend:
        """Screen the features, fit the models on the finalists, and stack them."""
        learner, examples = self.learner, self.examples
        screen = Screen(examples, fold, learner.seed)
        finalists = [Choice(learner.combinations[0])]
        if learner.options.select is None:
            most = FINALISTS_OF_FEW_ITEMS if len(examples) <= FEW_ITEMS else 1
            finalists = screen.finalists(learner.combinations, most, self.progress)

        plan = [(candidate, choice) for choice in finalists for candidate in self._first_pass()]
        plan += [
            (candidate, finalists[0])
            for candidate in self._multitask() + self._second_pass(finalists[0])
        ]
        blend = stack_members(self._fit_all(plan), examples, fold, self.progress)
        return replace(blend, leaderboard=_with_screen_scores(blend.leaderboard, screen))

    def _fit_all(self, plan: list[tuple[Candidate, Choice]]) -> list[Member]:
        advance = counter(self.progress, "Fitting models", len(plan))
        members = []
        for candidate, choice in plan:
            members.append(self._fit(*candidate, *choice))
            advance()
        return members

    def _fit(self, model: str, traits: tuple[str, ...], sets: Combination, ranked: bool) -> Member:
        examples = self.examples
        estimator = self.learner.make_estimator(model)
        member = Member(model, sets, traits, self._inputs(sets, traits[0], ranked), estimator)
        extras = {}
        if model == "ensemble":
            estimator.set_params(checkpoint=self._checkpoint("ensemble", traits[0]))
            extras["progress"] = self.progress
        x = member.inputs(examples.table)
        y = member.own(examples.traits)
        estimator.fit(x, y, groups=examples.groups, anchors=member.own(examples.anchors), **extras)
        return member

    def _first_pass(self) -> list[Candidate]:
        return [
            (self.learner.models(ratings)[0], (trait,))
            for trait, ratings in self.examples.traits.items()
        ]

    def _second_pass(self, choice: Choice) -> list[Candidate]:
        traits = self.examples.traits
        columns = sum(len(self.examples.sets[name]) for name in choice.sets)
        is_narrow = columns <= max(MANY_COLUMNS, len(self.examples) / 2)
        savings = [is_narrow or self.learner.options.select, len(self.examples) <= FEW_ITEMS]
        # The GP makes good use of the grades' order, so is rivalled only where that is quickest.
        is_rivalled = {"nominal": any(savings), "ordinal": all(savings), "continuous": False}
        rivalled = [trait for trait, ratings in traits.items() if is_rivalled[ratings.scale]]
        return [
            (model, (trait,))
            for trait in rivalled
            for model in self.learner.models(traits[trait])[1:]
        ]

    def _multitask(self) -> list[Candidate]:
        """One GP for all the traits that have one, if there are several and they share their
        features.
        """
        options = self.learner.options
        traits = tuple(trait for model, (trait,) in self._first_pass() if model == "gp")
        return (
            [(MULTITASK, traits)]
            if len(traits) > 1 and options.multitask and options.select != "genetic"
            else []
        )

    def _inputs(self, sets: Combination, trait: str, ranked: bool) -> Inputs:
        options = self.learner.options
        key = (sets, trait if options.select == "genetic" else None, ranked)
        if key not in self.prepared:
            table = self.examples.table
            inputs = Inputs.fit(self.examples, sets)
            if options.select == "pca":
                inputs = replace(
                    inputs,
                    axes=principal_axes(inputs(table), options.pca_variance, options.max_features),
                )
            elif options.select == "genetic":
                self.selectors[trait] = self._select(inputs(table), trait)
                inputs = inputs.keep(self.selectors[trait].get_support())
            self.prepared[key] = inputs.ranked(table) if ranked else inputs
        return self.prepared[key]

    def _select(self, x: np.ndarray, trait: str) -> Any:
        from torchcrowd.evolve.selector import GeneticSelector  # pymoo is slow to import

        learner, examples = self.learner, self.examples
        selector = GeneticSelector.from_options(
            learner.options, device=learner.device, random_state=learner.seed
        )
        selector.set_params(checkpoint=self._checkpoint("selection", trait))
        anchors = examples.anchors.get(trait)
        return selector.fit(
            x,
            examples.traits[trait],
            groups=examples.groups,
            anchors=anchors,
            progress=self.progress,
        )

    def _checkpoint(self, search: str, trait: str) -> Path | None:
        number = list(self.examples.traits).index(trait)  # a trait's name must not steer a path
        return (
            None
            if self.checkpoints is None
            else self.checkpoints / f"{search}-{number}.safetensors"
        )


def _with_screen_scores(leaderboard: pd.DataFrame | None, screen: Screen) -> pd.DataFrame | None:
    """With the column `screen_r2`, and a row without a model for the features that went no further."""
    if leaderboard is None or not screen.tried:
        return leaderboard
    scores = pd.Series({choice.name: found.r_squared for choice, found in screen.tried.items()})
    dropped = (
        scores.drop(leaderboard["features"], errors="ignore").sort_values(ascending=False).index
    )
    rows = [(trait, "", name, np.nan, 0.0) for trait in screen.examples.traits for name in dropped]
    table = pd.DataFrame(
        [*leaderboard.itertuples(index=False, name=None), *rows], columns=leaderboard.columns
    )
    return table.assign(screen_r2=table["features"].map(scores))
