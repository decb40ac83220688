"""Classifiers that first find the raters' consensus, and then learn that from the features."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.alignment import align_ratings
from torchcrowd.models.base import CrowdClassifier, fold_tensor
from torchcrowd.models.splits import Truth
from torchcrowd.models.target import Target

Refit = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From all the features, the rows to train on, their consensus and the held-out mask, to the held-out chances."""


class TwoStageClassifier(CrowdClassifier):
    """A subclass's `fit` starts with `_learn_truth` and ends with `_finish`."""

    def _learn_truth(self, X: Any, y: Any, anchors: Any, device: torch.device) -> Truth:
        self._truth = Truth(self._read(X, y, device), anchors)
        return self._truth

    def _finish(self, chances: Tensor) -> Self:
        """`chances` [items, classes] is the forecast for the training items."""
        ratings = self._truth.ratings
        self._target = Target.of(ratings, self.class_weight)
        if self.class_weight == "balanced":
            self._target = self._target.balance(chances.cpu().numpy())
        self.belief_, self.items_, self.notes_ = self._describe(self._truth.posterior(chances)), ratings.items, []
        return self._name_classes()

    def _forecast_of(self, X: Any, chances: Tensor, ratings: Ratings | None) -> Prediction:
        scores = None
        if ratings is not None:
            self._require_raters()
            ratings = align_ratings(X, ratings, None)
            self._target.check(ratings, len(chances), self._truth.ratings.annotators)
            scores = self._truth.log_likelihood(ratings.to(chances.device), chances)
        return self._target.weigh(self._describe(chances, scores))

    def _hold_out(self, refit: Refit, X: Any, y: Any, fold: np.ndarray, anchors: Any) -> Prediction:
        """Each fold finds its own consensus."""
        check_is_fitted(self, "belief_")
        x = self._known_features(X)
        truth = Truth(self._read(X, y, x.device), anchors)
        number = fold_tensor(fold, truth.ratings)
        chances, scores = x.new_empty(len(x), len(self.classes_)), x.new_empty(len(x))
        for held in (number == left_out for left_out in number.unique()):
            inside = truth.of_rows(~held)
            chances[held] = refit(x, (~held).nonzero()[inside.rated, 0], inside.targets, held)
            scores[held] = inside.log_likelihood(truth.ratings[held], chances[held])
        return self._target.weigh(self._describe(chances, scores))
