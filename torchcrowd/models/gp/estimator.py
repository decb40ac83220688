"""Gaussian process regression from several raters (Groot, Birlutiu and Heskes 2011)."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.alignment import align_ratings, per_item
from torchcrowd.models.base import CrowdEstimator
from torchcrowd.models.gp.base import GaussianEstimator


def _has_grades(model: "CrowdGP") -> bool:
    """Before `fit` it may have: `Ratings` bring their own scale."""
    if getattr(model, "scale_", None) == "continuous":
        raise InputError('A continuous scale has no class probabilities. For grades, fit with scale="ordinal".')
    return True


class CrowdGP(RegressorMixin, GaussianEstimator, CrowdEstimator):
    """Each rating is f(x) + the item's residual + the rater's bias + the rater's noise. The truth is the first two.

    `kernel` is `rbf` or `matern` (5/2); `ard` gives each feature its own length scale. `bias` and `residual` switch
    those terms; `input_noise` lets each rater's noise depend on the item. `scale` is that of a `y` that is not
    `Ratings`: `ordinal` adds class probabilities, which `class_weight` (`balanced`, or a weight by class) reweighs.
    Above `max_points` rated items, that many become inducing points. `max_iter` caps L-BFGS.

    After `fit`: `prior_` and `raters_` are the fitted modules, and `annotators_` has each rater's bias and noise SD.
    """

    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None) -> Self:
        """The evidence needs no inner split, so `groups` has nothing to keep whole."""
        (self.belief_,) = self._fit_traits(X, [y], [anchors])
        (self.raters_,) = self._raters
        return self._name_classes()

    def forecast(self, X: Any, ratings: Ratings | None = None) -> Prediction:
        return self._forecast_traits(X, None if ratings is None else [align_ratings(X, ratings, self.scale)])[0]

    def out_of_fold(self, X: Any, y: Any, fold: np.ndarray, anchors: Any = None) -> Prediction:
        return self._hold_out_traits(X, [y], fold, [anchors])[0]

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """[items]: the expected truth and, on request, its standard deviation."""
        forecast = self.forecast(X)
        return (forecast.expected, forecast.sd) if return_std else forecast.expected

    @available_if(_has_grades)
    def predict_proba(self, X: Any) -> np.ndarray:
        """[items, classes]: the chance that the truth lies between each grade's cut points, which are the crowd's."""
        return np.asarray(self.forecast(X).probabilities)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² against the labels, or against the raters' plain mean."""
        ratings = align_ratings(X, y, self.scale)
        mean = ratings.mean().cpu().numpy()
        weights = ~np.isnan(mean) * (1.0 if sample_weight is None else per_item("weights", sample_weight, ratings))
        return float(r2_score(np.nan_to_num(mean), self.predict(X), sample_weight=weights))

    @property
    def annotators_(self) -> pd.DataFrame:
        return self._rater_tables()[0]

    def export_state(self) -> dict[str, Any]:
        return self._export_traits()

    def load_state(self, state: dict[str, Any]) -> Self:
        self._load_traits(state)
        return self._name_classes()

    def _name_classes(self) -> Self:
        self.classes_, self.scale_ = self._targets[0].class_array, self._targets[0].scale
        return self
