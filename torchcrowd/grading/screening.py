"""Ranking ways to prepare the features by kernel ridge regression, so that only the best are fitted
in full.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.features.options import TIMING
from torchcrowd.models.predictors import held_out_errors, squared_distances
from torchcrowd.models.preprocess import Combination, Examples, Inputs, feature_name
from torchcrowd.parallel import Progress, counter, no_progress

MAX_ITEMS = 600
GAMMA = 0.25  # the kernel is exp(-GAMMA x the mean squared difference of two items' z-scores)
PENALTIES = (0.1, 1.0)
CLEAR = 1.0  # standard errors
MAX_RANKED_CELLS = 3_000_000  # items x columns; beyond, ranks cost more than the fit
# Of the clips; with fewer they are held sounds or calls, whose length is the recordist's choice.
MIN_PAUSING = 0.25


class Choice(NamedTuple):
    """Feature sets, as z-scores or `ranked`."""

    sets: Combination
    ranked: bool = False

    @property
    def name(self) -> str:
        return feature_name(self.sets, self.ranked)


@dataclass(frozen=True)
class Screened:
    """`errors` [items] holds the held-out squared errors of the plain vote or mean, as shares of
    its total variance.
    """

    choice: Choice
    errors: np.ndarray

    @property
    def r_squared(self) -> float:
        return 1 - float(self.errors.sum())


class Screen:
    """Scores choices on the inner folds `fold` [items]. Each set's distances are computed once."""

    def __init__(self, examples: Examples, fold: np.ndarray, seed: int) -> None:
        self.items = len(examples)
        if self.items > MAX_ITEMS:
            rows = np.random.default_rng(seed).permutation(len(examples))[:MAX_ITEMS]
            examples, fold = examples[rows], fold[rows]
        self.examples = examples
        self.fold = torch.as_tensor(fold, device="cpu")
        self.targets = [_target(ratings) for ratings in examples.traits.values()]
        self.tried: dict[Choice, Screened] = {}
        self._distances: dict[tuple[str, bool], Tensor] = {}

    def finalists(
        self, combinations: list[Combination], most: int, progress: Progress = no_progress
    ) -> list[Choice]:
        """The best choice, then up to `most` - 1 that are not clearly worse.

        It starts from an encoder with all its layers, or else from the best combination. That is
        challenged in turn by the encoder's other combinations; by its lower, middle or upper
        layers, and the combinations without it; and by itself with timing, which is no rival alone.
        The scores are noisy, so the best of many would mostly be the luckiest: a challenger must
        gain clearly. Last, the winner is taken as ranks if they are any better.
        """
        plain = [Choice(sets) for sets in combinations if sets != (TIMING,)] or [Choice((TIMING,))]
        advance = counter(progress, "Screening features", len(plain) + 1)
        for choice in plain:
            self.score(choice)
            advance()
        layered = [choice for choice in plain if self.examples.narrowed(choice.sets)]
        best = self._challenged(layered[0], layered) if layered else self._best_first(plain)[0]
        rivals = [*(layered or plain), *map(Choice, self.examples.narrowed(best.sets))]
        best = self._challenged(best, rivals + plain)
        if (TIMING,) in combinations[1:] and self._has_pauses():
            best = self._challenged(best, [Choice((*best.sets, TIMING))])
        if (
            sum(len(self.examples.sets[name]) for name in best.sets) * self.items
            <= MAX_RANKED_CELLS
        ):
            best = self._best_first([best, Choice(best.sets, ranked=True)])[0]

        advance()
        others = [choice for choice in self._best_first(rivals) if choice.sets != best.sets]
        close = [
            choice._replace(ranked=best.ranked)
            for choice in others
            if not self._beats(best, choice)
        ]
        return [best, *close][:most]

    def score(self, choice: Choice) -> Screened:
        if choice not in self.tried:
            # Sets weigh alike, as they do in a model's inputs.
            distances = torch.stack(
                [self._distances_of(name, choice.ranked) for name in choice.sets]
            ).mean(0)
            kernel = distances.mul_(-GAMMA).exp_()
            errors = torch.stack([self._errors(kernel, *target) for target in self.targets]).mean(0)
            self.tried[choice] = Screened(choice, errors.numpy())
        return self.tried[choice]

    def _best_first(self, choices: list[Choice]) -> list[Choice]:
        return sorted(choices, key=lambda choice: -self.score(choice).r_squared)

    def _challenged(self, choice: Choice, challengers: list[Choice]) -> Choice:
        best = self._best_first([choice, *challengers])[0]
        return best if self._beats(best, choice) else choice

    def _beats(self, choice: Choice, other: Choice) -> bool:
        return is_clear_gain(
            self.score(other).errors - self.score(choice).errors, self.examples.groups
        )

    def _has_pauses(self) -> bool:
        return bool((self.examples.table[f"{TIMING}.log_stretches"] > 0).mean() >= MIN_PAUSING)

    def _distances_of(self, name: str, ranked: bool) -> Tensor:
        if (name, ranked) not in self._distances:
            table = self.examples.table
            inputs = Inputs.fit(self.examples, (name,))
            x = torch.from_numpy((inputs.ranked(table) if ranked else inputs)(table)).float()
            self._distances[name, ranked] = squared_distances(x, x) / x.shape[1]
        return self._distances[name, ranked]

    def _errors(self, kernel: Tensor, rated: Tensor, target: Tensor) -> Tensor:
        errors = kernel.new_zeros(len(kernel))
        if not rated.all():
            kernel = kernel[rated][:, rated]
        fold = self.fold[rated]
        folds = [(fold == number).nonzero()[:, 0] for number in fold.unique()]
        ridged = (kernel.diagonal_scatter(kernel.diagonal() + penalty) for penalty in PENALTIES)
        by_penalty = [
            held_out_errors(covariance, target, folds)[0].square().sum(1) for covariance in ridged
        ]
        errors[rated] = min(by_penalty, key=lambda found: float(found.sum()))
        return errors


def is_clear_gain(gains: np.ndarray, groups: np.ndarray | None) -> bool:
    """Whether the sum of `gains` [items] stands out from its standard error, which is taken over
    whole groups.
    """
    totals = (
        gains
        if groups is None
        else np.bincount(pd.factorize(groups, use_na_sentinel=False)[0], gains)
    )
    return len(totals) > 1 and bool(
        totals.sum() > CLEAR * totals.std(ddof=1) * np.sqrt(len(totals))
    )


def _target(ratings: Ratings) -> tuple[Tensor, Tensor]:
    """Which items are rated, and their plain vote or mean [rated, outputs], centred and of unit
    norm.
    """
    rated = ratings.totals() > 0
    plain = (
        ratings.votes() / ratings.totals()[:, None]
        if ratings.scale == "nominal"
        else ratings.mean()[:, None]
    )
    centred = plain[rated] - plain[rated].mean(0)
    size = centred.norm()
    return rated, (centred / size.where(size > 0, 1.0)).float()
