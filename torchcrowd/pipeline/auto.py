"""Learning a model from examples: preparing inputs, fitting, and choosing among candidates for `auto`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import torchcrowd
from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.folds import assign_folds, group_count, leaves_enough
from torchcrowd.parallel import Progress, no_progress
from torchcrowd.pipeline.blend import MULTITASK, Blend, Member, Predictions, stacking_weights
from torchcrowd.pipeline.catalogue import CONTENDERS, MOST_TUNED_CLASSES, make_estimator
from torchcrowd.pipeline.options import ModelOptions
from torchcrowd.pipeline.preprocess import Examples, Inputs, principal_axes

View = tuple[str, ...]
Entry = tuple[str, tuple[str, ...]]  # a model and its traits
INNER_FOLDS = 5
SCOUT, OTHERS = slice(1), slice(1, None)


@dataclass(frozen=True)
class Learner:
    """`views` are the combinations of feature sets to compare; only `auto` takes more than one."""

    options: ModelOptions
    views: list[View]
    device: str
    seed: int = 0

    def fit(self, examples: Examples, checkpoints: Path | None = None, progress: Progress = no_progress) -> Blend:
        """Everything is learnt from `examples` alone. Evolutionary searches resume from the folder `checkpoints`."""
        fitting = _Fitting(self, examples, checkpoints, progress)
        fold = self._inner_folds(examples) if self.options.model == "auto" else None
        blend = fitting.only_model() if fold is None else fitting.best_blend(fold)
        return replace(blend, selectors=fitting.selectors)

    def models(self, ratings: Ratings) -> tuple[str, ...]:
        if self.options.model != "auto":
            return (self.options.model,)
        return CONTENDERS[ratings.scale][SCOUT if ratings.class_count > MOST_TUNED_CLASSES else slice(None)]

    def _inner_folds(self, examples: Examples) -> np.ndarray | None:
        """None if there are too few groups or ratings to compare models on."""
        if (folds := min(INNER_FOLDS, group_count(examples.leading, examples.groups))) < 2:
            return None
        fold = assign_folds(examples.leading, folds, examples.groups, self.seed)
        return fold if all(leaves_enough(ratings, fold) for ratings in examples.traits.values()) else None


@dataclass
class _Fitting:
    learner: Learner
    examples: Examples
    checkpoints: Path | None
    progress: Progress
    selectors: dict[str, Any] = field(default_factory=dict)
    prepared: dict[tuple[View, str | None, bool], Inputs] = field(default_factory=dict)

    def only_model(self) -> Blend:
        joint = self._multitask()
        entries = [*joint, *(entry for entry in self._entries(SCOUT) if not (joint and entry[0] == "gp"))]
        members = [self._fit(model, self.learner.views[0], traits, ranked=False) for model, traits in entries]
        return Blend(members, {trait: [float(trait in m.traits) for m in members] for trait in self.examples.traits})

    def best_blend(self, fold: np.ndarray) -> Blend:
        """One model scouts the views and the best one's ranks; the rest try the winner; held-out ratings weigh all."""
        tried: list[tuple[Member, Predictions]] = []

        def attempt(entries: list[Entry], view: View, ranked: bool = False) -> float:
            members = [self._fit(model, view, traits, ranked) for model, traits in entries]
            results = [member.out_of_fold(self.examples, fold) for member in members]
            tried.extend(zip(members, results, strict=True))
            return sum(np.asarray(held.log_likelihood).sum() for by_trait in results for held in by_trait.values())

        scouts = self._entries(SCOUT)
        score, view = max((attempt(scouts, view), view) for view in self.learner.views)
        ranked = self.learner.options.select is None and attempt(scouts, view, ranked=True) > score
        attempt([*self._multitask(), *self._entries(OTHERS)], view, ranked)
        return _weigh(tried, self.examples)

    def _entries(self, part: slice) -> list[Entry]:
        """For each trait, this part of the models that suit it."""
        traits = self.examples.traits.items()
        return [(model, (trait,)) for trait, ratings in traits for model in self.learner.models(ratings)[part]]

    def _multitask(self) -> list[Entry]:
        """One GP for all the traits that have one, if there are several and they share their features."""
        options = self.learner.options
        traits = tuple(trait for model, (trait,) in self._entries(SCOUT) if model == "gp")
        return [(MULTITASK, traits)] if len(traits) > 1 and options.multitask and options.select != "genetic" else []

    def _fit(self, model: str, view: View, traits: tuple[str, ...], ranked: bool) -> Member:
        estimator = make_estimator(model, self.learner.options, self.learner.device, self.learner.seed)
        member = Member(model, view, traits, self._inputs(view, traits[0], ranked), estimator)
        if model != "ensemble":
            return member.fit(self.examples)
        estimator.set_params(checkpoint=self._checkpoint("ensemble", traits[0]))
        return member.fit(self.examples, progress=self.progress)

    def _inputs(self, view: View, trait: str, ranked: bool) -> Inputs:
        options, table = self.learner.options, self.examples.table
        key = (view, trait if options.select == "genetic" else None, ranked)
        if key not in self.prepared:
            inputs = Inputs.fit(self.examples, view)
            if options.select == "pca":
                inputs = replace(inputs, axes=principal_axes(inputs(table), options.pca_variance, options.max_features))
            elif options.select == "genetic":
                inputs = inputs.keep(self._select(inputs, trait).get_support())
            self.prepared[key] = inputs.ranked(table) if ranked else inputs
        return self.prepared[key]

    def _select(self, inputs: Inputs, trait: str) -> Any:
        learner, examples = self.learner, self.examples
        selector = torchcrowd.GeneticSelector.from_options(
            learner.options, device=learner.device, random_state=learner.seed
        )
        selector.set_params(checkpoint=self._checkpoint("selection", trait))
        x, anchors = inputs(examples.table), examples.anchors.get(trait)
        selector.fit(x, examples.traits[trait], groups=examples.groups, anchors=anchors, progress=self.progress)
        self.selectors[trait] = selector
        return selector

    def _checkpoint(self, search: str, trait: str) -> Path | None:
        number = list(self.examples.traits).index(trait)  # a trait's name must not steer a path
        return None if self.checkpoints is None else self.checkpoints / f"{search}-{number}.safetensors"


def _weigh(tried: list[tuple[Member, Predictions]], examples: Examples) -> Blend:
    weights, rows = {}, []
    for trait, ratings in examples.traits.items():
        entrants = [k for k, (_, held) in enumerate(tried) if trait in held]
        likelihoods = np.stack([np.asarray(tried[k][1][trait].log_likelihood) for k in entrants])
        counts = ratings.totals().numpy()
        weights[trait] = np.zeros(len(tried))
        weights[trait][entrants] = stacking_weights(likelihoods, counts)
        scores = likelihoods.sum(1) / counts.sum()
        rows += [
            (trait, tried[k][0].model, tried[k][0].features, score, weights[trait][k])
            for score, k in sorted(zip(scores, entrants, strict=True), reverse=True)
        ]
    kept = np.flatnonzero(sum(weights.values()))
    leaderboard = pd.DataFrame(rows, columns=["trait", "model", "features", "log_likelihood", "weight"])
    return Blend([tried[k][0] for k in kept], {trait: w[kept].tolist() for trait, w in weights.items()}, leaderboard)
