"""Gaussian processes that learn from raters: for one trait, and for several."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from torchcrowd.data.ratings import Ratings, may_be_row_numbers
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.base import CrowdEstimator
from torchcrowd.models.gp.base import GaussianEstimator
from torchcrowd.models.inputs import align_ratings, per_item

Value = TypeVar("Value")


def _has_grades(model: "CrowdGP") -> bool:
    """Before `fit` it may have: `Ratings` bring their own scale."""
    if getattr(model, "scale_", None) == "continuous":
        raise InputError(
            'A continuous scale has no class probabilities. For grades, fit with scale="ordinal".'
        )
    return True


class CrowdGP(RegressorMixin, GaussianEstimator, CrowdEstimator):
    """The truth is f(x) + the item's residual. Each rater sees it with their own slope, bias and
    noise.

    `kernel` is `rbf`, `matern` (5/2) or any GPyTorch kernel, of which a copy is fitted. `ard` gives
    a named kernel a length scale per feature. `bias` switches the biases and slopes, and `residual`
    the residual. `input_noise` lets each rater's noise depend on the item. `scale` is that of a `y`
    that is not `Ratings`: `ordinal` adds class probabilities, which `class_weight` (`balanced`, or
    a weight by class) reweighs. Above `max_points` rated items, that many become inducing points.
    With `search_points`, the evidence is maximised on at most that many of them, which is quicker.
    `max_iter` caps L-BFGS.

    After `fit`: `predictor_` is the posterior GP, over `prior_`. `likelihood_` holds `raters_`, and
    `annotators_` has each rater's bias, noise SD and slope. With one rater these are NaN, as is the
    consensus' `sd`.
    """

    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None) -> Self:
        """With `groups`, the sizes of signal and residual are those that best forecast held-out
        groups.
        """
        (self.belief_,) = self._fit_traits(X, [y], groups, [anchors])
        (self.raters_,) = self.likelihood_.raters
        return self._name_classes()

    def forecast(self, X: Any, ratings: Ratings | None = None) -> Prediction:
        return self._forecast_traits(
            X, None if ratings is None else [align_ratings(X, ratings, self.scale)]
        )[0]

    def out_of_fold(self, X: Any, y: Any, fold: np.ndarray, anchors: Any = None) -> Prediction:
        return self._hold_out_traits(X, [y], fold, [anchors])[0]

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """[items]: the expected truth and, on request, its standard deviation."""
        forecast = self.forecast(X)
        return (forecast.expected, forecast.sd) if return_std else forecast.expected

    @available_if(_has_grades)
    def predict_proba(self, X: Any) -> np.ndarray:
        """[items, classes]: the truth's probability of lying between the crowd's cut points for
        each grade.
        """
        return self._sorted_probabilities(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² against the labels, or against the raters' plain mean."""
        ratings = align_ratings(X, y, self.scale)
        mean = ratings.mean().cpu().numpy()
        weights = ~np.isnan(mean) * (
            1.0 if sample_weight is None else per_item("weights", sample_weight, ratings)
        )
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
        (target,) = self._targets
        self.classes_ = target.sorted_classes
        self.declared_classes_, self.scale_ = target.classes, target.scale
        return self


class MultiTaskGP(GaussianEstimator):
    """`CrowdGP` for traits that share a kernel, and whose functions and residuals have learnt
    correlations.

    It has `CrowdGP`'s parameters, methods and attributes, but whatever belongs to one trait (`y`,
    `anchors`, ratings, predictions, `belief_`, `classes_` and so on) is a dict by trait. Each trait
    has its own raters and scale, and may leave items unrated. `max_points` counts items times
    traits.
    """

    def fit(
        self,
        X: Any,
        y: Mapping[str, Any],
        groups: Any = None,
        anchors: Mapping[str, Any] | None = None,
    ) -> Self:
        """With `groups`, the sizes of signal and residual are those that best forecast held-out
        groups.
        """
        if not isinstance(y, Mapping) or not y:
            raise InputError(
                "y must map each trait's name to its labels or ratings. For one trait, use CrowdGP."
            )
        self.traits_ = list(y)
        self.belief_ = self._by_trait(
            self._fit_traits(X, self._aligned(X, y), groups, self._in_order(anchors))
        )
        self.raters_ = self._by_trait(self.likelihood_.raters)
        return self._name_classes()

    def forecast(
        self, X: Any, ratings: Mapping[str, Ratings] | None = None
    ) -> dict[str, Prediction]:
        check_is_fitted(self, "traits_")
        return self._by_trait(
            self._forecast_traits(X, None if ratings is None else self._aligned(X, ratings))
        )

    def out_of_fold(
        self,
        X: Any,
        y: Mapping[str, Any],
        fold: np.ndarray,
        anchors: Mapping[str, Any] | None = None,
    ) -> dict[str, Prediction]:
        """A held-out item loses the ratings of all its traits."""
        check_is_fitted(self, "traits_")
        return self._by_trait(
            self._hold_out_traits(X, self._aligned(X, y), fold, self._in_order(anchors))
        )

    def predict(self, X: Any, return_std: bool = False) -> Any:
        forecasts = self.forecast(X)
        expected = {name: forecast.expected for name, forecast in forecasts.items()}
        return (
            (expected, {name: forecast.sd for name, forecast in forecasts.items()})
            if return_std
            else expected
        )

    @property
    def consensus_(self) -> dict[str, pd.DataFrame]:
        check_is_fitted(self, "belief_")
        beliefs = zip(self.belief_.values(), self._targets, strict=True)
        return self._by_trait(
            [belief.to_frame(self.items_, target.classes) for belief, target in beliefs]
        )

    @property
    def annotators_(self) -> dict[str, pd.DataFrame]:
        return self._by_trait(self._rater_tables())

    @property
    def correlation_(self) -> pd.DataFrame:
        """Traits x traits: the correlation of the parts of the truths that the features explain."""
        check_is_fitted(self, "prior_")
        covariance = self.prior_.signal().detach().cpu().numpy()
        scale = np.sqrt(covariance.diagonal())
        return pd.DataFrame(covariance / np.outer(scale, scale), self.traits_, self.traits_)

    def export_state(self) -> dict[str, Any]:
        return self._export_traits() | {"traits": self.traits_}

    def load_state(self, state: dict[str, Any]) -> Self:
        self._load_traits(state)
        self.traits_ = state["traits"]
        return self._name_classes()

    def _name_classes(self) -> Self:
        self.classes_ = self._by_trait([target.sorted_classes for target in self._targets])
        self.declared_classes_ = self._by_trait([target.classes for target in self._targets])
        self.scale_ = self._by_trait([target.scale for target in self._targets])
        return self

    def _aligned(self, X: Any, y: Mapping[str, Any]) -> list[Ratings]:
        """Each trait's ratings, on the same items in the same order."""
        if set(y) != set(self.traits_):
            raise InputError(
                f"The traits are {listing(y)}, but the model has {listing(self.traits_)}. Give "
                "those."
            )
        traits = [align_ratings(X, y[name], self.scale) for name in self.traits_]
        with_ids = [each.items for each in traits if not may_be_row_numbers(each.items)]
        if not all(items.astype(str).equals(with_ids[0].astype(str)) for items in with_ids):
            raise InputError(
                "The traits list different items. Align them with Ratings.reindex, or give X with "
                "ids."
            )
        return traits

    def _in_order(self, anchors: Mapping[str, Any] | None) -> list[Any]:
        if unknown := set(anchors or {}) - set(self.traits_):
            raise InputError(
                f"There are anchors for {listing(unknown)}, but the traits are "
                f"{listing(self.traits_)}."
            )
        return [(anchors or {}).get(name) for name in self.traits_]

    def _by_trait(self, values: Sequence[Value]) -> dict[str, Value]:
        return dict(zip(self.traits_, values, strict=True))
