"""Learning a blend from examples: fitting a named model, or the choice that `auto` makes.

`auto` screens the ways to prepare the features by kernel ridge regression, and tries the slower
models on a sample. It then stacks the models of each finalist, and averages the finalists.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import torchcrowd
from torchcrowd.data.ratings import Ratings
from torchcrowd.devices import CPU
from torchcrowd.evaluation.folds import (
    INNER_FOLDS,
    group_count,
    inner_folds,
    is_clear_gain,
    leaves_enough,
)
from torchcrowd.features.options import TIMING
from torchcrowd.grading.blend import MULTITASK, Blend, Component, blend_or_best, estimator_class
from torchcrowd.grading.denoising import GAMMA, Denoiser, learn_denoiser
from torchcrowd.grading.options import GP_SEARCH_POINTS, ModelOptions
from torchcrowd.models.predictors import best_ridge, squared_distances
from torchcrowd.models.preprocess import (
    Combination,
    Examples,
    Inputs,
    feature_name,
    principal_axes,
    scaled_target,
)
from torchcrowd.parallel import Progress, counted, no_progress

Candidate = tuple[str, tuple[str, ...]]  # a model and its traits

BOARD = ["trait", "component", "model", "features", "log_likelihood", "weight"]
# What `auto` compares. The first of each is the quickest, and is always fitted.
CONTENDERS = {
    "nominal": ["lda", "softmax", "klr"],
    "ordinal": ["gp", "softmax"],
    "continuous": ["gp"],
}
# With more classes, tuning a softmax takes minutes or hours. With more grades the GP is as good.
MAX_TUNED_CLASSES = {"nominal": 50, "ordinal": 5}
# Over more columns than this, and than half the items, a rival is slow and no better. A sample
# would not show that, so only a nominal scale with few items gets them.
MANY_COLUMNS, FEW_ITEMS = 300, 500
# A rival's trial is a rough fit to a sample. It must come within a standard error of this gain.
WORTHWHILE = 0.02  # nats per rating
ROUGH = {"cv": 2, "max_centres": 200, "tol": 0.1}
TRIAL_ITEMS, TRIAL_ITEMS_PER_CLASS = 400, 20
MIN_TRIAL_CELLS = 1500  # items x classes; with fewer, a trial saves no time
# The flags that are parameters of the same name, for each estimator that has one.
MODEL_FLAGS = ("class_weight", "penalty", "kernel", "gamma", "multiclass")
GP_FLAGS = ("ard", "bias", "residual", "input_noise", "robust", "search_points")

MAX_SCREENED_ITEMS = 600
DECISIVE = 2.0  # standard errors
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
    """A recipe for a model. Only `auto` takes more than one of the feature `combinations`.

    `copies` are those of `measure_copies`, from which it learns to denoise.
    """

    options: ModelOptions
    combinations: list[Combination]
    device: str
    seed: int = 0
    copies: pd.DataFrame = field(default_factory=pd.DataFrame)

    def fit(
        self, examples: Examples, checkpoints: Path | None = None, progress: Progress = no_progress
    ) -> Blend:
        """Learn from `examples` alone. Evolution resumes from the folder `checkpoints`."""
        fold = usable_folds(examples, self.seed) if self.options.model == "auto" else None
        return _Fitting(self, examples, fold, checkpoints, progress).blend()

    def make_estimator(self, model: str, **parameters: Any) -> Any:
        """An unfitted estimator, with those of the flags and `parameters` that it takes."""
        kind = estimator_class(model)
        estimator = kind.from_options(self.options) if model == "ensemble" else kind()
        flags = {flag: getattr(self.options, flag) for flag in MODEL_FLAGS + GP_FLAGS}
        flags.update(parameters, device=self.device, random_state=self.seed)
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


def usable_folds(examples: Examples, seed: int) -> np.ndarray | None:
    """[items]: inner folds, or None if there are too few groups or ratings to compare models."""
    if group_count(examples.leading, examples.groups) < 2:
        return None
    fold = inner_folds(examples.leading, INNER_FOLDS, examples.groups, seed)
    return fold if all(leaves_enough(each, fold) for each in examples.traits.values()) else None


def is_worth_tuning(ratings: Ratings) -> bool:
    """Whether these ratings have classes, and few enough to tune a softmax over."""
    return ratings.classes is not None and ratings.class_count <= MAX_TUNED_CLASSES[ratings.scale]


@dataclass
class _Fitting:
    """One call of `Learner.fit`, whose candidates share their inputs and genetic selections."""

    learner: Learner
    examples: Examples
    fold: Any  # the inner folds [items], or None if no models are compared
    checkpoints: Path | None
    progress: Progress
    selectors: dict[str, Any] = field(default_factory=dict)
    prepared: dict[Any, tuple] = field(default_factory=dict)

    def blend(self) -> Blend:
        """The mean, over the screen's finalists, of the best model or stack of models on each.

        Without inner folds, each trait gets the named model, or else the first contender.
        """
        learner, examples, fold = self.learner, self.examples, self.fold
        finalists, screen = [Choice(learner.combinations[0])], None
        if fold is not None and learner.options.select is None:
            screen = Screen(examples, fold, learner.seed)
            finalists = screen.finalists(learner.combinations)

        rows = [row for choice in finalists for row in self._stack(self._fit_all(choice))]
        board = pd.DataFrame(rows, columns=BOARD)
        board["weight"] /= len(finalists)

        is_used = board.weight > 0
        position, components = board.pop("component")[is_used].factorize()
        weights = {
            trait: np.bincount(position, (board.weight * (board.trait == trait))[is_used]).tolist()
            for trait in examples.traits
        }
        if screen:
            board = screen.annotate(board)
        leaderboard = None if fold is None else board
        return Blend(list(components), weights, leaderboard, self.selectors, examples.limits)

    def _stack(self, components: list[Component]) -> Iterator[tuple]:
        """Rows of the `BOARD`, each trait's best first. Only rivals are scored."""
        examples = self.examples
        held_out = cache(lambda part: part.out_of_fold(examples, self.fold))
        for trait, ratings in examples.traits.items():
            rivals = [part for part in components if trait in part.traits]
            scores, shares = np.full(1, np.nan), np.ones(1)
            if len(rivals) > 1:
                log_likelihoods = np.array(
                    [held_out(part)[trait].log_likelihood for part in rivals]
                )
                counts = ratings.totals().numpy()
                scores = log_likelihoods.sum(1) / counts.sum()
                shares = blend_or_best(log_likelihoods, counts, examples.groups)
            for k in np.argsort(-scores):
                yield trait, rivals[k], rivals[k].model, rivals[k].features, scores[k], shares[k]

    def _fit_all(self, choice: Choice) -> list[Component]:
        candidates = self._candidates(choice)
        components = []
        for model, traits in counted(candidates, self.progress, "Fitting models", len(candidates)):
            estimator = self.learner.make_estimator(model)
            options = {}
            if model == "ensemble":
                estimator.checkpoint = self._checkpoint("ensemble", traits[0])
                options["progress"] = self.progress
            inputs, denoiser = self._prepare(choice, traits[0])
            part = Component(model, choice.sets, traits, inputs, estimator, denoiser)
            components.append(part.fit(self.examples, **options))
        return components

    def _candidates(self, choice: Choice) -> list[Candidate]:
        """Each trait's promising models, and the multi-task GP if several have a GP."""
        options = self.learner.options
        candidates: list[Candidate] = [
            (model, (trait,))
            for trait in self.examples.traits
            for model in self._promising(trait, choice)
        ]
        joint = tuple(trait for model, (trait,) in candidates if model == "gp")
        if len(joint) < 2 or not options.multitask or options.select == "genetic":
            return candidates
        others = [each for each in candidates if self.fold is not None or each[0] != "gp"]
        return [(MULTITASK, joint), *others]

    def _promising(self, trait: str, choice: Choice) -> list[str]:
        """The first model, and those that may beat it in a trial on a sample of the items."""
        learner, examples, ratings = self.learner, self.examples, self.examples.traits[trait]
        first, *rivals = models = learner.models(ratings)
        if self.fold is None or not rivals:
            return [first]
        inputs, _ = self._prepare(choice, trait)
        is_wide = inputs(examples.table[:1]).size > max(MANY_COLUMNS, len(examples) / 2)
        if is_wide and (len(examples) > FEW_ITEMS or ratings.scale == "ordinal"):
            return [first]
        counts, is_held = ratings.totals().numpy(), self.fold % 2 == 1
        pool = np.random.default_rng(learner.seed).permutation(np.flatnonzero(counts * ~is_held))
        if len(pool) * ratings.class_count < MIN_TRIAL_CELLS:
            return models
        sample = examples[pool[: max(TRIAL_ITEMS, TRIAL_ITEMS_PER_CLASS * ratings.class_count)]]
        held = examples[is_held]

        def trial(model: str, **parameters: Any) -> Any:
            estimator = learner.make_estimator(model, **parameters)
            part = Component(model, choice.sets, (trait,), inputs, estimator).fit(sample)
            return part.forecast(held.table, held.traits)[trait].log_likelihood

        to_beat = trial(first) + WORTHWHILE * counts[is_held]
        return [first] + [
            model
            for model in rivals
            if not is_clear_gain(to_beat - trial(model, **ROUGH), held.groups)
        ]

    def _prepare(self, choice: Choice, trait: str) -> tuple[Inputs, Denoiser | None]:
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
            copies, seed = self.learner.copies, self.learner.seed
            denoiser = learn_denoiser(copies, self.examples, inputs, seed, options.denoise)
            self.prepared[key] = inputs, denoiser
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
        self.fold = fold
        self._errors: dict[Choice, np.ndarray] = {}
        self._distances = cache(partial(_mean_squared_distances, examples))

    def finalists(self, combinations: list[Combination]) -> list[Choice]:
        """The best hand-made features and the encoder, less either if it is clearly the worse.

        With hundreds of items, the higher of two close scores is mostly the luckier. The two kinds
        err differently, so their mean beats a pick.
        """
        plain = [Choice(sets) for sets in combinations if sets != (TIMING,)] or [Choice((TIMING,))]
        best_of_kind: dict[bool, Choice] = {}
        for choice in sorted(plain, key=self.r_squared, reverse=True):
            best_of_kind.setdefault("encoder" in choice.sets, choice)
        best, *others = best_of_kind.values()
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

    def annotate(self, board: pd.DataFrame) -> pd.DataFrame:
        """Add `screen_r2`, and a row without a model for each choice that went no further."""
        scores = pd.Series({feature_name(*tried): self.r_squared(tried) for tried in self._errors})
        dropped = scores.drop(board.features, errors="ignore").sort_values(ascending=False)
        rows = pd.DataFrame(
            product(self.examples.traits, dropped.index), columns=["trait", "features"]
        )
        board = pd.concat([board, rows.assign(model="", weight=0.0)], ignore_index=True)
        return board.assign(screen_r2=board.features.map(scores))

    def _refined(self, choice: Choice, may_add_timing: bool) -> Choice:
        """With timing, and as ranks, where those score better."""
        if may_add_timing:
            has_pauses = self.examples.table[f"{TIMING}.log_stretches"] > 0
            timed = Choice((*choice.sets, TIMING))
            if has_pauses.mean() >= MIN_PAUSING_SHARE and self._beats(timed, choice, 1):
                choice = timed
        if len(self.examples.columns_of(choice.sets)) * self.items > MAX_RANKED_CELLS:
            return choice
        return max(choice, Choice(choice.sets, ranked=True), key=self.r_squared)

    def _beats(self, choice: Choice, other: Choice, margin: float) -> bool:
        gains = self.errors(other) - self.errors(choice)
        return is_clear_gain(gains, self.examples.groups, margin)

    def _ridge(self, kernel: Tensor, ratings: Ratings) -> Tensor:
        """`errors` of one trait, at its better penalty. An unrated item has none."""
        errors = kernel.new_zeros(len(kernel))
        rated = ratings.totals() > 0
        target, fold = scaled_target(ratings)[rated], self.fold[rated.numpy()]
        errors[rated], _ = best_ridge(kernel[rated][:, rated], target, fold, PENALTIES)
        return errors


def _mean_squared_distances(examples: Examples, name: str, ranked: bool) -> Tensor:
    """[items, items], over the columns of one set."""
    inputs = Inputs.fit(examples, (name,), ranked)
    x = torch.from_numpy(inputs(examples.table)).float()
    return squared_distances(x, x) / x.shape[1]
