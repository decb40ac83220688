"""The contract of every estimator that learns from features and ratings."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ids import find_ids
from torchcrowd.data.ratings import Ratings, Scale, class_order
from torchcrowd.devices import resolve_device
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.inputs import align_ratings, feature_tensor, per_item
from torchcrowd.models.predictors import LinearSoftmax

ClassWeight = str | dict[Any, float] | None


@dataclass(frozen=True)
class Target:
    """What is predicted. `classes` is None on a continuous scale. `weights` is [classes], or None
    if all are equal.

    Weights multiply the forecast class probabilities. That is what a weighted loss converges to,
    but it leaves the raters, the consensus and the likelihood undistorted.
    """

    scale: Scale
    classes: pd.Index | None
    weights: np.ndarray | None = None

    @classmethod
    def of(cls, ratings: Ratings, class_weight: ClassWeight = None) -> Self:
        """`balanced` weights depend on the fit, and wait for `balance`."""
        if class_weight is None:
            return cls(ratings.scale, ratings.classes)
        if ratings.classes is None:
            raise InputError(
                f"class_weight is {class_weight!r}, but class weights need classes. Drop it, or "
                "pass --scale ordinal."
            )
        if class_weight == "balanced":
            return cls(ratings.scale, ratings.classes)
        return cls(ratings.scale, ratings.classes, _listed_weights(class_weight, ratings.classes))

    @property
    def sorted_classes(self) -> np.ndarray | None:
        return None if self.classes is None else self.classes.to_numpy()[class_order(self.classes)]

    def balance(self, probabilities: np.ndarray) -> Self:
        """Weigh each class against its share of the training items' forecasts, taking it to hold at
        least one item.
        """
        return replace(self, weights=1 / probabilities.sum(0).clip(1))

    def weigh(self, prediction: Prediction) -> Prediction:
        if self.weights is None or prediction.probabilities is None:
            return prediction
        weighted = prediction.probabilities * self.weights
        return replace(prediction, probabilities=weighted / weighted.sum(1, keepdims=True))

    def weigh_predictor(self, predictor: LinearSoftmax) -> LinearSoftmax:
        """`weigh` as part of the module, so that the softmax of its logits is the forecast."""
        if self.weights is not None:
            predictor.log_class_weights = predictor.slope.new_tensor(np.log(self.weights))
        return predictor

    def check(self, ratings: Ratings, items: int, annotators: pd.Index) -> None:
        """Refuse to score ratings that are coded otherwise than the training ratings."""
        same_classes = (
            ratings.classes is None
            if self.classes is None
            else self.classes.equals(ratings.classes)
        )
        if len(ratings) != items or not same_classes or not annotators.equals(ratings.annotators):
            raise InputError(
                "The ratings to score need an item per row of X, and the training annotators and "
                "classes. Take both sets from one Ratings, as ratings[rows]."
            )

    def export(self) -> dict[str, Any]:
        classes = None if self.classes is None else self.classes.tolist()
        return {"scale": self.scale, "classes": classes, "weights": self.weights}

    @classmethod
    def load(cls, state: dict[str, Any]) -> Self:
        return cls(
            state["scale"],
            None if state["classes"] is None else pd.Index(state["classes"]),
            state["weights"],
        )


class FeatureEstimator(BaseEstimator):
    """Reads `X` onto the estimator's device, and checks later inputs against the one that it was
    fitted on.

    `device_` is where the fitted tensors are, and so where it predicts.
    """

    device: str
    _mostly_float64 = False
    _is_clone = False
    _may_be_misread = False

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        clone._is_clone = True
        return clone

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not getattr(self, "_feature_names", None):
            raise AttributeError("feature_names_in_ needs a fit on named columns.")
        return np.array(self._feature_names, dtype=object)

    def _core_seconds(self, items: int, features: int) -> float:
        """About how long one CPU core takes for a fit, if a GPU can shorten it."""
        return 0.0

    def _learn_features(self, X: Any) -> Tensor:
        x = feature_tensor(X)
        self.device_ = resolve_device(
            self.device, self._core_seconds(*x.shape), float64=self._mostly_float64
        )
        self.n_features_in_ = x.shape[1]
        self._feature_names = _column_names(X)
        return x.to(self.device_)

    def _known_features(self, X: Any) -> Tensor:
        check_is_fitted(self, "n_features_in_")
        if self._feature_names and (given := _column_names(X)):
            if absent := sorted(set(self._feature_names) - set(given)):
                raise InputError(
                    f"X lacks the features {listing(absent)}, which the model was fitted on. Add "
                    "them."
                )
            X = X[self._feature_names]
        x = feature_tensor(X).to(self.device_)
        check_width(x, self)
        return x

    def _note_full_table(self, y: Any, ratings: Ratings) -> None:
        """scikit-learn's tools, which fit clones, take a table without gaps for a column per class.

        `cross_val_predict` even makes one, by recoding each rater's labels and gaps by themselves.
        """
        shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
        is_full = len(shape) == 2 and len(ratings) < len(ratings.value) == np.prod(shape)
        self._may_be_misread = self._is_clone and is_full

    def _require_raters(self) -> None:
        check_is_fitted(
            self, "belief_", msg="A loaded %(name)s has no raters, so it cannot score ratings."
        )

    def _export_features(self) -> dict[str, Any]:
        check_is_fitted(self, "n_features_in_")
        return {"count": self.n_features_in_, "names": self._feature_names}

    def _load_features(self, state: dict[str, Any]) -> None:
        self.n_features_in_, self._feature_names = state["count"], state["names"]
        self.device_ = resolve_device(self.device)


class CrowdEstimator(FeatureEstimator, ABC):
    """A predictor times a rater model.

    Constructors take `device="auto"` and `random_state=0`. Their parameters are JSON values, so
    that `type(model)(**model.get_params()).load_state(model.export_state())` predicts as `model`
    does.

    After `fit`: `belief_` is the consensus on the training items, given features and ratings;
    `scale_` and `items_` come from the ratings; `notes_` lists what a user should be told, such as
    a switch to an approximation.

    `classes_` is sorted, as scikit-learn's scorers assume, and orders `predict_proba` and `coef_`.
    All else follows `declared_classes_`, the ratings' order. Both are None on a continuous scale.
    """

    belief_: Prediction
    classes_: np.ndarray | None
    declared_classes_: pd.Index | None
    scale_: Scale
    items_: pd.Index
    notes_: list[str]

    @abstractmethod
    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None) -> Self:
        """`groups` never straddle an inner split.

        `anchors` is {item: known answer}, or [items]: known class positions or values, else NaN.
        `models.inputs` says how these and `y` are paired with the rows of `X`.
        """

    @abstractmethod
    def forecast(self, X: Any, ratings: Ratings | None = None) -> Prediction:
        """The belief from features alone, a column for every class.

        `ratings` of the same items, with the training annotators and classes, are only scored, into
        `log_likelihood`.
        """

    @abstractmethod
    def out_of_fold(self, X: Any, y: Any, fold: np.ndarray, anchors: Any = None) -> Prediction:
        """Each item's forecast, with `log_likelihood`, from a refit that leaves its fold out.

        `X` and `y` are what `fit` got. The hyperparameters that `fit` chose are kept, so the refits
        are one cheap batch, also when every item is its own fold. The estimator is left unchanged.
        """

    @abstractmethod
    def export_state(self) -> dict[str, Any]:
        """All that `forecast(X)` needs, as a tree for `data.storage`. It holds no item ids."""

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> Self:
        """The inverse of `export_state`."""

    @property
    def consensus_(self) -> pd.DataFrame:
        check_is_fitted(self, "belief_")
        return self.belief_.to_frame(self.items_, self.declared_classes_)

    def _sorted_probabilities(self, X: Any) -> np.ndarray:
        if self._may_be_misread:
            raise InputError(
                "scikit-learn's tools take the raters in a table for classes, and misread its "
                "probabilities. Pass Ratings.coerce(y) in place of y."
            )
        return np.asarray(self.forecast(X).probabilities)[:, class_order(self.declared_classes_)]


class CrowdClassifier(ClassifierMixin, CrowdEstimator):
    """scikit-learn's classifier methods, over `forecast`."""

    class_weight: ClassWeight
    scale: Scale | None
    classes_: np.ndarray
    _target: Target
    _annotators: pd.Index

    def predict_proba(self, X: Any) -> np.ndarray:
        """[items, classes], in the order of `classes_`."""
        return self._sorted_probabilities(X)

    def predict(self, X: Any) -> np.ndarray:
        """[items]: the likeliest class, or on an ordinal scale the median grade."""
        labels = self.forecast(X).labels()
        return np.asarray(self.declared_classes_)[labels]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy against the labels, or against the raters' plain vote.

        Classes that tie share the credit.
        """
        ratings = align_ratings(X, y, "nominal")
        ratings = ratings.with_scale("nominal") if ratings.classes is None else ratings
        predicted = find_ids(pd.Index(self.predict(X)), ratings.classes)
        votes = ratings.votes().cpu().numpy()
        leaders = votes == votes.max(1, keepdims=True)
        credit = np.where(
            predicted >= 0, leaders[np.arange(len(predicted)), predicted] / leaders.sum(1), 0
        )
        weights = 1.0 if sample_weight is None else per_item("weights", sample_weight, ratings)
        return float(np.average(credit, weights=votes.any(1) * weights))

    def _read(self, X: Any, y: Any, device: torch.device) -> Ratings:
        ratings = align_ratings(X, y, self.scale, as_classes=True).with_scale(self.scale)
        self._note_full_table(y, ratings)
        if ratings.class_count < 2:
            found = (
                "a continuous scale"
                if ratings.classes is None
                else f"only one class, {ratings.classes[0]}"
            )
            raise InputError(
                f"{type(self).__name__} needs at least two classes, and the labels have {found}. "
                "Check the labels and --scale; for measurements, use --model gp."
            )
        return ratings.to(device)

    def _ratings_to_score(self, X: Any, ratings: Ratings, forecast: Tensor) -> Ratings:
        """`ratings` with an item per row of `X`, checked against the training ones, on the
        forecast's device.
        """
        self._require_raters()
        ratings = align_ratings(X, ratings, None)
        self._target.check(ratings, len(forecast), self._annotators)
        return ratings.to(forecast.device)

    def _describe(self, probabilities: Tensor, scores: Tensor | None = None) -> Prediction:
        log_likelihood = None if scores is None else scores.cpu().numpy()
        target = self._target
        return Prediction.of_classes(
            probabilities.cpu().numpy(), target.classes, target.scale, log_likelihood
        )

    def _name_classes(self) -> Self:
        self.classes_ = np.asarray(self._target.sorted_classes)
        self.declared_classes_, self.scale_ = self._target.classes, self._target.scale
        return self


def check_width(x: Tensor, fitted: Any) -> None:
    if x.shape[-1] != fitted.n_features_in_:
        name = type(fitted).__name__
        raise InputError(
            f"X has {x.shape[-1]} features, but {name} is expecting {fitted.n_features_in_} "
            "features as input."
        )


def _column_names(X: Any) -> list[str]:
    named = (
        isinstance(X, pd.DataFrame)
        and X.columns.is_unique
        and all(isinstance(name, str) for name in X.columns)
    )
    return [name for name in X.columns if name != "item"] if named else []


def _listed_weights(class_weight: ClassWeight, classes: pd.Index) -> np.ndarray:
    if not isinstance(class_weight, dict):
        raise InputError(
            f"class_weight is {class_weight!r}. Give `balanced`, or a weight for each class by "
            "name."
        )
    weights = np.ones(len(classes))
    for name, weight in class_weight.items():
        # JSON keys are text.
        named = np.array([name == own or str(name) == str(own) for own in classes])
        if not named.any() or not 0 < weight < np.inf:
            raise InputError(
                f"class_weight has {name}: {weight}. Give weights above 0 for any of "
                f"{listing(classes)}."
            )
        weights[named] = weight
    return weights
