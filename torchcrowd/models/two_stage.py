"""Learning from the raters' consensus: as a target, in inner folds, and in classifiers."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError
from torchcrowd.evaluation.folds import assign_folds, group_count
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.base import CrowdClassifier
from torchcrowd.models.consensus import fit_consensus
from torchcrowd.models.inputs import anchor_tensor, group_array
from torchcrowd.models.logistic.em import rating_log_likelihood
from torchcrowd.raters.base import finite_log, is_labelled, pin_anchors_


class Split(NamedTuple):
    """`train` and `held` are rows.

    `targets` [train, outputs] and `held_targets` [held, outputs] are class probabilities, or one
    column of numbers with unit variance. `total` counts the held items of all folds.
    """

    train: Tensor
    held: Tensor
    targets: Tensor
    held_targets: Tensor
    total: int

    def credit(self, outputs: Tensor, tie_margin: float = 0.0) -> Tensor:
        """[candidates]: this fold's part of the expected accuracy, or of R².

        `outputs` is [candidates, outputs, held]. A class that leads by less than `tie_margin`
        shares the answer with the runner-up, equally if they tie.
        """
        if outputs.shape[1] == 1:
            return (1 - (outputs[:, 0] - self.held_targets[:, 0]).square()).sum(1) / self.total
        best, leader = outputs.max(1)
        right = self.held_targets.T.gather(0, leader)
        if tie_margin:
            second, runner_up = outputs.scatter(1, leader[:, None], -torch.inf).max(1)
            share = (0.5 + (best - second) / (2 * tie_margin)).clamp(max=1)
            right = self.held_targets.T.gather(0, runner_up).lerp(right, share)
        return right.sum(1) / self.total


class Truth:
    """The raters' consensus as a training target.

    `targets` [rated items, outputs] belongs to the rows `rated`. `anchors` is [items]: known class
    positions or values, else NaN.
    """

    def __init__(self, ratings: Ratings, anchors: Any = None) -> None:
        self.ratings = ratings
        self.anchors = anchor_tensor(anchors, ratings)
        self.rated = is_labelled(ratings, self.anchors).nonzero()[:, 0]
        self.consensus, belief = fit_consensus(ratings, anchors=self.anchors)
        self.belief = belief[self.rated.cpu().numpy()]
        self.targets = self._as_targets(self.belief)

    def of_rows(self, rows: Tensor) -> "Truth":
        """What these items alone say of the raters and of themselves."""
        return Truth(*self._labels(rows))

    def rated_groups(self, groups: Any) -> np.ndarray | None:
        groups = group_array(groups, self.ratings)
        return None if groups is None else groups[self.rated.cpu().numpy()]

    def inner_splits(self, folds: int, groups: Any, seed: int | None) -> list[Split]:
        """At most `folds` folds of the rated items, with no group in two."""
        if (self.targets == self.targets[0]).all():
            raise InputError(
                "All items have one class or value, so there is nothing to learn. Check the labels."
            )
        ratings = self.ratings[self.rated]
        groups = self.rated_groups(groups)
        if group_count(ratings, groups) < 2:
            raise InputError(
                "The search scores candidates on groups that they were not trained on, and there "
                "is only one. Add groups, or pass another --group."
            )
        fold = assign_folds(ratings, folds, groups, seed, at_most=True)
        return [self._split(fold == number) for number in np.unique(fold)]

    @torch.no_grad()
    def posterior(self, probabilities: Tensor) -> Tensor:
        """[items, classes], given the ratings, the anchors, and `probabilities` from features."""
        ratings = self.consensus.recode(self.ratings)
        posterior, _ = self.consensus.raters.infer(ratings, finite_log(probabilities)[None])
        return pin_anchors_(posterior[0], self.anchors)

    def log_likelihood(self, ratings: Ratings, probabilities: Tensor) -> Tensor:
        """[items]: of other ratings by the same raters, under `probabilities` [items, classes]."""
        ratings = self.consensus.recode(ratings)
        log_probs = finite_log(probabilities)[None]
        return rating_log_likelihood(self.consensus.raters, ratings, log_probs)[0]

    def _labels(self, rows: Tensor) -> tuple[Ratings, Tensor | None]:
        return self.ratings[rows], None if self.anchors is None else self.anchors[rows]

    def _split(self, is_held: np.ndarray) -> Split:
        """The raters are fitted on the `train` rows alone, and then weigh their `held` ratings."""
        train, held = self.rated[~is_held], self.rated[is_held]
        inside = self.of_rows(train)
        held_targets = self._as_targets(inside.consensus.predict(*self._labels(held)))
        return Split(train, held, self._as_targets(inside.belief), held_targets, len(self.rated))

    def _as_targets(self, belief: Prediction) -> Tensor:
        values = belief.probabilities
        if values is None:
            overall = np.asarray(self.belief.expected)
            values = ((belief.expected - overall.mean()) / (overall.std() or 1.0))[:, None]
        return torch.tensor(values, dtype=torch.float32, device=self.rated.device)


class TwoStageClassifier(CrowdClassifier):
    """A classifier that learns from `_truth`, the consensus of the ratings alone.

    A subclass's `fit` sets `_truth` and ends with `_finish`. Its `_refit(x, rows, targets, held)`
    trains on `rows` and gives the probabilities of the items in the mask `held`.
    """

    _truth: Truth

    def _finish(self, predictor: Any, logits: Tensor) -> Self:
        """`logits` [items, classes] is the forecast for the training items."""
        forecast = logits.detach().softmax(1)
        return self._finish_fit(predictor, forecast, self._truth.posterior(forecast))

    def _log_likelihood(self, ratings: Ratings, log_probs: Tensor) -> Tensor:
        return self._truth.log_likelihood(ratings, log_probs.exp())

    def _hold_out(
        self, x: Tensor, ratings: Ratings, fold: Tensor, anchors: Any
    ) -> tuple[Tensor, Tensor]:
        """Each fold finds its own consensus."""
        truth = Truth(ratings, anchors)
        probabilities = x.new_empty(len(x), len(self.classes_))
        scores = x.new_empty(len(x))
        for left_out in fold.unique():
            held = fold == left_out
            training = truth.of_rows(~held)
            rows = (~held).nonzero()[training.rated, 0]
            probabilities[held] = self._refit(x, rows, training.targets, held)
            scores[held] = training.log_likelihood(ratings[held], probabilities[held])
        return probabilities, scores


def as_error(scores: np.ndarray) -> np.ndarray:
    """Rounded, so that float32 noise cannot favour a larger candidate of equal accuracy."""
    return (1 - scores).round(5)
