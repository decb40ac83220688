"""Learning a blend from examples: fitting a named model, or the choice that `auto` makes.

`auto` screens the ways to prepare the features by kernel ridge regression, stacks the models of
each finalist, and averages the finalists.
"""

from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import torchcrowd
from torchcrowd.data.ratings import Ratings
from torchcrowd.devices import CPU
from torchcrowd.evaluation.folds import assign_folds, group_count, leaves_enough
from torchcrowd.features.options import TIMING
from torchcrowd.grading.blend import (
    MULTITASK,
    Blend,
    Component,
    blend_or_best,
    estimator_class,
    is_clear_gain,
)
from torchcrowd.grading.options import GP_SEARCH_POINTS, ModelOptions
from torchcrowd.models.predictors import best_ridge, squared_distances
from torchcrowd.models.preprocess import (
    Combination,
    Examples,
    Inputs,
    feature_name,
    plain_target,
    principal_axes,
)
from torchcrowd.parallel import Progress, counter, no_progress

Candidate = tuple[str, tuple[str, ...]]  # a model and its traits

INNER_FOLDS = 5
# What `auto` compares. The first of each is the quickest, and is always fitted.
CONTENDERS = {
    "nominal": ["lda", "softmax", "klr"],
    "ordinal": ["gp", "softmax"],
    "continuous": ["gp"],
}
# With more classes, tuning a softmax takes minutes or hours. With more grades the GP is as good.
MAX_TUNED_CLASSES = {"nominal": 50, "ordinal": 5}
MANY_COLUMNS = 300  # over more than this, and than half the items, a tuned softmax is slow
FEW_ITEMS = 500  # fits are then cheap
# The flags that are parameters of the same name, for each estimator that has one.
MODEL_FLAGS = ("class_weight", "penalty", "kernel", "gamma", "multiclass")
GP_FLAGS = ("ard", "bias", "residual", "input_noise", "robust", "search_points")

MAX_SCREENED_ITEMS = 600
DECISIVE = 2.0  # standard errors
GAMMA = 0.25  # the kernel is exp(-GAMMA x the mean squared difference of two items' z-scores)
PENALTIES = (0.1, 1.0)
MAX_RANKED_CELLS = 3_000_000  # items x columns; beyond, ranks cost more than the fit
# With fewer clips that pause, they are held sounds or calls, whose length the recordist chose.
MIN_PAUSING_SHARE = 0.25


class Choice(NamedTuple):
    """Feature sets, as z-scores or `ranked`."""

    sets: Combination
    ranked: bool = False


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
        """Learn from `examples` alone. Evolution resumes from the folder `checkpoints`."""
        fitting = _Fitting(self, examples, checkpoints, progress)
        fold = self._inner_folds(examples)
        blend = fitting.single_model() if fold is None else fitting.best_blend(fold)
        return replace(blend, selectors=fitting.selectors, limits=examples.limits)

    def make_estimator(self, model: str) -> Any:
        """An unfitted estimator, with the flags that were given as its parameters."""
        common = {"device": self.device, "random_state": self.seed}
        if model == "ensemble":
            estimator = estimator_class(model).from_options(self.options, **common)
        else:
            estimator = estimator_class(model)(**common)
        flags = {flag: getattr(self.options, flag) for flag in MODEL_FLAGS + GP_FLAGS}
        flags["raters"] = self.options.rater_model  # as a flag, --raters picks columns of the sheet
        if self.options.model == "auto":
            flags.update(search_points=GP_SEARCH_POINTS, robust=True)
        for name in estimator.get_params(deep=False):
            value = flags.get(name)
            if isinstance(value, list) and len(value) == 1:
                value = value[0]
            if value is not None:
                setattr(estimator, name, value)
        return estimator

    def models(self, ratings: Ratings) -> list[str]:
        if self.options.model != "auto":
            return [self.options.model]
        contenders = CONTENDERS[ratings.scale]
        return contenders if is_worth_tuning(ratings) else contenders[:1]

    def uses_gpu(self, examples: Examples) -> bool:
        """Whether one was named, or `auto` would give it any of the models."""
        estimators = map(self.make_estimator, self.models(examples.leading))
        return any(each.device_for(*examples.table.shape) != CPU for each in estimators)

    def _inner_folds(self, examples: Examples) -> np.ndarray | None:
        """None for a named model, or if there are too few groups or ratings to compare models."""
        if self.options.model != "auto" or group_count(examples.leading, examples.groups) < 2:
            return None
        fold = assign_folds(examples.leading, INNER_FOLDS, examples.groups, self.seed, at_most=True)
        is_usable = all(leaves_enough(ratings, fold) for ratings in examples.traits.values())
        return fold if is_usable else None


def is_worth_tuning(ratings: Ratings) -> bool:
    """Whether these ratings have classes, and few enough to tune a softmax over."""
    return ratings.classes is not None and ratings.class_count <= MAX_TUNED_CLASSES[ratings.scale]


@dataclass
class _Fitting:
    """One call of `Learner.fit`, whose candidates share their inputs and genetic selections."""

    learner: Learner
    examples: Examples
    checkpoints: Path | None
    progress: Progress
    selectors: dict[str, Any] = field(default_factory=dict)
    prepared: dict[Any, Inputs] = field(default_factory=dict)

    def single_model(self) -> Blend:
        """The named model, or else the first contender, for each trait."""
        candidates = self._first_pass()
        if joint := self._multitask():
            candidates = joint + [(model, traits) for model, traits in candidates if model != "gp"]
        components = self._fit_all(candidates, Choice(self.learner.combinations[0]))
        weights = {
            trait: [float(trait in part.traits) for part in components]
            for trait in self.examples.traits
        }
        return Blend(components, weights)

    def best_blend(self, fold: np.ndarray) -> Blend:
        """The mean, over the screen's finalists, of the best model or stack of models on each."""
        learner = self.learner
        screen = Screen(self.examples, fold, learner.seed)
        finalists = [Choice(learner.combinations[0])]
        if learner.options.select is None:
            finalists = screen.finalists(learner.combinations, self.progress)

        components, stacks, leaderboards = [], [], []
        for choice in finalists:
            candidates = self._first_pass() + self._multitask() + self._second_pass(choice)
            rivals = self._fit_all(candidates, choice)
            stack, leaderboard = self._stack(rivals, fold)
            components += rivals
            stacks.append(stack)
            leaderboards.append(leaderboard)
        weights = pd.concat(stacks) / len(finalists)
        leaderboard = pd.concat(leaderboards)
        leaderboard["weight"] /= len(finalists)
        kept = np.flatnonzero(weights.any(axis=1))
        kept_weights = weights.iloc[kept].to_dict("list")
        return Blend([components[k] for k in kept], kept_weights, screen.annotate(leaderboard))

    def _stack(
        self, components: list[Component], fold: np.ndarray
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The weights (components x traits) and the leaderboard. Only rivals are scored."""
        examples = self.examples
        rivals_of = {
            trait: [k for k, part in enumerate(components) if trait in part.traits]
            for trait in examples.traits
        }
        advance = counter(self.progress, "Comparing models", len(components))
        held_out: dict[int, Any] = {}
        for k, part in enumerate(components):
            if any(len(rivals_of[trait]) > 1 for trait in part.traits):
                held_out[k] = part.out_of_fold(examples, fold)
            advance()

        weights = pd.DataFrame(0.0, range(len(components)), list(rivals_of))
        rows = []
        for trait, rivals in rivals_of.items():
            scores, shares = np.full(1, np.nan), np.ones(1)
            if len(rivals) > 1:
                log_likelihoods = np.stack([held_out[k][trait].log_likelihood for k in rivals])
                counts = examples.traits[trait].totals().numpy()
                scores = log_likelihoods.sum(1) / counts.sum()
                shares = blend_or_best(log_likelihoods, counts, examples.groups)
            weights.loc[rivals, trait] = shares
            for k in np.argsort(-scores):
                part = components[rivals[k]]
                rows.append((trait, part.model, part.features, scores[k], shares[k]))
        columns = ["trait", "model", "features", "log_likelihood", "weight"]
        return weights, pd.DataFrame(rows, columns=columns)

    def _fit_all(self, candidates: list[Candidate], choice: Choice) -> list[Component]:
        advance = counter(self.progress, "Fitting models", len(candidates))
        components = []
        for model, traits in candidates:
            estimator = self.learner.make_estimator(model)
            options = {}
            if model == "ensemble":
                estimator.checkpoint = self._checkpoint("ensemble", traits[0])
                options["progress"] = self.progress
            part = Component(model, choice.sets, traits, self._inputs(choice, traits[0]), estimator)
            components.append(part.fit(self.examples, **options))
            advance()
        return components

    def _first_pass(self) -> list[Candidate]:
        traits = self.examples.traits.items()
        return [(self.learner.models(ratings)[0], (trait,)) for trait, ratings in traits]

    def _second_pass(self, choice: Choice) -> list[Candidate]:
        """The other contenders, where they are quick enough."""
        items, columns = len(self.examples), len(self.examples.columns_of(choice.sets))
        is_narrow = self.learner.options.select or columns <= max(MANY_COLUMNS, items / 2)
        is_short = items <= FEW_ITEMS
        # The GP makes good use of the grades' order, so is rivalled only where that is quickest.
        is_rivalled = {"nominal": is_narrow or is_short, "ordinal": is_narrow and is_short}
        return [
            (model, (trait,))
            for trait, ratings in self.examples.traits.items()
            for model in self.learner.models(ratings)[1:]
            if is_rivalled[ratings.scale]
        ]

    def _multitask(self) -> list[Candidate]:
        """One GP for all the traits that have one, if they are several and share their features."""
        options = self.learner.options
        traits = tuple(trait for model, (trait,) in self._first_pass() if model == "gp")
        is_possible = len(traits) > 1 and options.multitask and options.select != "genetic"
        return [(MULTITASK, traits)] if is_possible else []

    def _inputs(self, choice: Choice, trait: str) -> Inputs:
        options, table = self.learner.options, self.examples.table
        key = (choice, trait if options.select == "genetic" else None)
        if key not in self.prepared:
            inputs = Inputs.fit(self.examples, *choice)
            if options.select == "pca":
                axes = principal_axes(inputs(table), options.pca_variance, options.max_features)
                inputs = replace(inputs, axes=axes)
            elif options.select == "genetic":
                self.selectors[trait] = self._select(inputs(table), trait)
                inputs = inputs.keep(self.selectors[trait].get_support())
            self.prepared[key] = inputs
        return self.prepared[key]

    def _select(self, x: np.ndarray, trait: str) -> Any:
        learner, examples = self.learner, self.examples
        selector = torchcrowd.GeneticSelector.from_options(
            learner.options, device=learner.device, random_state=learner.seed
        )
        selector.checkpoint = self._checkpoint("selection", trait)
        y, anchors = examples.traits[trait], examples.anchors.get(trait)
        return selector.fit(x, y, groups=examples.groups, anchors=anchors, progress=self.progress)

    def _checkpoint(self, search: str, trait: str) -> Path | None:
        number = list(self.examples.traits).index(trait)  # a trait's name must not steer a path
        return self.checkpoints and self.checkpoints / f"{search}-{number}.safetensors"


class Screen:
    """Scores choices of features by kernel ridge regression, on the inner folds `fold` [items]."""

    def __init__(self, examples: Examples, fold: np.ndarray, seed: int) -> None:
        self.items = len(examples)
        if self.items > MAX_SCREENED_ITEMS:
            rows = np.random.default_rng(seed).permutation(self.items)[:MAX_SCREENED_ITEMS]
            examples, fold = examples[rows], fold[rows]
        self.examples = examples
        self.fold = torch.from_numpy(fold)
        self._errors: dict[Choice, np.ndarray] = {}
        self._distances = cache(partial(_mean_squared_distances, examples))

    def finalists(
        self, combinations: list[Combination], progress: Progress = no_progress
    ) -> list[Choice]:
        """The best hand-made features and the encoder, less either if it is clearly the worse.

        With hundreds of items, the higher of two close scores is mostly the luckier. The two kinds
        err differently, so their mean beats a pick. For the same reason, the encoder keeps all its
        layers unless some of them are clearly better.
        """
        plain = [Choice(sets) for sets in combinations if sets != (TIMING,)] or [Choice((TIMING,))]
        advance = counter(progress, "Screening features", len(plain))
        best_of_kind: dict[bool, Choice] = {}
        for choice in plain:
            kind = "encoder" in choice.sets
            narrowed = [Choice(sets) for sets in self.examples.narrowed(choice.sets)]
            entrant = self._challenged(choice, narrowed, DECISIVE)
            best_of_kind[kind] = max(best_of_kind.get(kind, entrant), entrant, key=self.r_squared)
            advance()
        best, *others = sorted(best_of_kind.values(), key=self.r_squared, reverse=True)
        close = [other for other in others if not self._beats(best, other, DECISIVE)]
        may_add_timing = (TIMING,) in combinations[1:]
        return [self._refined(choice, may_add_timing) for choice in (best, *close)]

    def errors(self, choice: Choice) -> np.ndarray:
        """[items]: held-out squared errors of the plain vote or mean, as shares of its variance."""
        if choice not in self._errors:
            # Sets weigh alike, as they do in a model's inputs.
            distances = [self._distances(name, choice.ranked) for name in choice.sets]
            kernel = torch.stack(distances).mean(0).mul_(-GAMMA).exp_()
            errors = [self._ridge(kernel, ratings) for ratings in self.examples.traits.values()]
            self._errors[choice] = torch.stack(errors).mean(0).numpy()
        return self._errors[choice]

    def r_squared(self, choice: Choice) -> float:
        return 1 - float(self.errors(choice).sum())

    def annotate(self, leaderboard: pd.DataFrame) -> pd.DataFrame:
        """Add `screen_r2`, and a row without a model for each choice that went no further."""
        if not self._errors:
            return leaderboard
        scores = pd.Series({feature_name(*tried): self.r_squared(tried) for tried in self._errors})
        dropped = scores.drop(leaderboard.features, errors="ignore").sort_values(ascending=False)
        rows = [
            {"trait": trait, "model": "", "features": name, "weight": 0.0}
            for trait in self.examples.traits
            for name in dropped.index
        ]
        table = pd.DataFrame(leaderboard.to_dict("records") + rows)
        return table.assign(screen_r2=table.features.map(scores))

    def _refined(self, choice: Choice, may_add_timing: bool) -> Choice:
        """With timing, and as ranks, where those score better."""
        if may_add_timing:
            has_pauses = self.examples.table[f"{TIMING}.log_stretches"] > 0
            if has_pauses.mean() >= MIN_PAUSING_SHARE:
                choice = self._challenged(choice, [Choice((*choice.sets, TIMING))], 1)
        if len(self.examples.columns_of(choice.sets)) * self.items > MAX_RANKED_CELLS:
            return choice
        return max(choice, Choice(choice.sets, ranked=True), key=self.r_squared)

    def _challenged(self, favourite: Choice, challengers: list[Choice], margin: float) -> Choice:
        best = max([favourite, *challengers], key=self.r_squared)
        return best if self._beats(best, favourite, margin) else favourite

    def _beats(self, choice: Choice, other: Choice, margin: float) -> bool:
        gains = self.errors(other) - self.errors(choice)
        return is_clear_gain(gains, self.examples.groups, margin)

    def _ridge(self, kernel: Tensor, ratings: Ratings) -> Tensor:
        """`errors` of one trait, at its better penalty. An unrated item has none."""
        errors = kernel.new_zeros(len(kernel))
        rated = ratings.totals() > 0
        target = plain_target(ratings)[rated]
        centred = target - target.mean(0)
        scaled = (centred / (centred.norm() or 1)).float()
        errors[rated], _ = best_ridge(kernel[rated][:, rated], scaled, self.fold[rated], PENALTIES)
        return errors


def _mean_squared_distances(examples: Examples, name: str, ranked: bool) -> Tensor:
    """[items, items], over the columns of one set."""
    inputs = Inputs.fit(examples, (name,), ranked)
    x = torch.from_numpy(inputs(examples.table)).float()
    return squared_distances(x, x) / x.shape[1]
