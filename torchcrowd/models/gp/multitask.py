"""One Gaussian process over several traits of the same items (Bonilla, Chai and Williams 2008)."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.alignment import align_ratings, may_be_row_numbers
from torchcrowd.models.gp.base import GaussianEstimator

Value = TypeVar("Value")


class MultiTaskGP(GaussianEstimator):
    """`CrowdGP` for traits that share a kernel, and whose functions and residuals have learnt correlations.

    It has `CrowdGP`'s parameters, methods and attributes, but whatever belongs to one trait (`y`, `anchors`, ratings,
    predictions, `belief_`, `classes_` and so on) is a dict by trait. Each trait has its own raters and scale, and may
    leave items unrated. `max_points` counts items times traits.
    """

    def fit(self, X: Any, y: Mapping[str, Any], groups: Any = None, anchors: Mapping[str, Any] | None = None) -> Self:
        """The evidence needs no inner split, so `groups` has nothing to keep whole."""
        if not isinstance(y, Mapping) or not y:
            raise InputError("y must map each trait's name to its labels or ratings. For one trait, use CrowdGP.")
        self.traits_ = list(y)
        self.belief_ = self._by_trait(self._fit_traits(X, self._aligned(X, y), self._in_order(anchors)))
        self.raters_ = self._by_trait(self._raters)
        return self._name_classes()

    def forecast(self, X: Any, ratings: Mapping[str, Ratings] | None = None) -> dict[str, Prediction]:
        check_is_fitted(self, "traits_")
        return self._by_trait(self._forecast_traits(X, None if ratings is None else self._aligned(X, ratings)))

    def out_of_fold(
        self, X: Any, y: Mapping[str, Any], fold: np.ndarray, anchors: Mapping[str, Any] | None = None
    ) -> dict[str, Prediction]:
        """A held-out item loses the ratings of all its traits."""
        check_is_fitted(self, "traits_")
        return self._by_trait(self._hold_out_traits(X, self._aligned(X, y), fold, self._in_order(anchors)))

    def predict(self, X: Any, return_std: bool = False) -> Any:
        forecasts = self.forecast(X)
        expected = {name: forecast.expected for name, forecast in forecasts.items()}
        return (expected, {name: forecast.sd for name, forecast in forecasts.items()}) if return_std else expected

    @property
    def consensus_(self) -> dict[str, pd.DataFrame]:
        check_is_fitted(self, "belief_")
        beliefs = zip(self.belief_.values(), self._targets, strict=True)
        return self._by_trait([belief.to_frame(self.items_, target.classes) for belief, target in beliefs])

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
        self.classes_ = self._by_trait([target.class_array for target in self._targets])
        self.scale_ = self._by_trait([target.scale for target in self._targets])
        return self

    def _aligned(self, X: Any, y: Mapping[str, Any]) -> list[Ratings]:
        """Each trait's ratings, on the same items in the same order."""
        if set(y) != set(self.traits_):
            raise InputError(f"The traits are {listing(y)}, but the model has {listing(self.traits_)}. Give those.")
        sheets = [align_ratings(X, y[name], self.scale) for name in self.traits_]
        with_ids = [each.items for each in sheets if not may_be_row_numbers(each.items) or not each.in_row_order]
        if not all(items.astype(str).equals(with_ids[0].astype(str)) for items in with_ids):
            raise InputError("The traits list different items. Align them with Ratings.reindex, or give X with ids.")
        return sheets

    def _in_order(self, anchors: Mapping[str, Any] | None) -> list[Any]:
        if unknown := set(anchors or {}) - set(self.traits_):
            raise InputError(f"There are anchors for {listing(unknown)}, but the traits are {listing(self.traits_)}.")
        return [(anchors or {}).get(name) for name in self.traits_]

    def _by_trait(self, values: Sequence[Value]) -> dict[str, Value]:
        return dict(zip(self.traits_, values, strict=True))
