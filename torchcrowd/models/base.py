"""What the estimators share: their parameters, their inputs, their target and their state."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar, dataclass_transform

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ids import match_ids
from torchcrowd.data.ratings import Ratings, Scale, class_order
from torchcrowd.devices import resolve_device
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.inputs import align_ratings, feature_tensor, fold_tensor, per_item, shape_of

ClassWeight = str | dict[Any, float] | None
Model = TypeVar("Model")


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(field,))
def estimator(cls: type[Model]) -> type[Model]:
    """Make a class's fields, and those it inherits, the keywords of its constructor.

    scikit-learn reads the parameters from that constructor, and prints and compares in its own way.
    """
    return dataclass(eq=False, repr=False, kw_only=True)(cls)


@dataclass(frozen=True)
class Target:
    """What is predicted. `classes` is None on a continuous scale.

    `weights` [classes] multiply the forecast class probabilities. That is what a weighted loss
    converges to, but it leaves the raters, the consensus and the likelihood undistorted. They are
    None if all are equal. `annotators` are those of the training ratings, and are not stored.
    """

    scale: Scale
    classes: pd.Index | None
    weights: np.ndarray | None
    annotators: pd.Index | None = None

    @classmethod
    def of(cls, ratings: Ratings, class_weight: ClassWeight) -> Self:
        """`balanced` weights depend on the fit, and wait for `balance`."""
        weights = None
        if class_weight is not None:
            if ratings.classes is None:
                raise InputError(
                    f"class_weight is {class_weight!r}, but class weights need classes. Drop it, "
                    "or pass --scale ordinal."
                )
            if class_weight != "balanced":
                weights = _listed_weights(class_weight, ratings.classes)
        return cls(ratings.scale, ratings.classes, weights, ratings.annotators)

    @property
    def sorted_classes(self) -> np.ndarray | None:
        return None if self.classes is None else self.classes.to_numpy()[class_order(self.classes)]

    def balance(self, probabilities: np.ndarray) -> Self:
        """Weigh each class against its size, at least 1, in the training items' forecasts."""
        return replace(self, weights=1 / probabilities.sum(0).clip(1))

    def weigh(self, prediction: Prediction) -> Prediction:
        if self.weights is None:
            return prediction
        weighted = prediction.probabilities * self.weights
        return replace(prediction, probabilities=weighted / weighted.sum(1, keepdims=True))

    def check(self, ratings: Ratings, items: int) -> None:
        """Refuse to score ratings that are coded otherwise than the training ratings."""
        same_classes = np.array_equal(ratings.classes, self.classes)  # type: ignore[arg-type]
        same_annotators = ratings.annotators.equals(self.annotators)
        if len(ratings) != items or not same_classes or not same_annotators:
            raise InputError(
                "The ratings to score need an item per row of X, and the training annotators and "
                "classes. Take both sets from one Ratings, as ratings[rows]."
            )

    def export(self) -> dict[str, Any]:
        classes = None if self.classes is None else self.classes.tolist()
        return {"scale": self.scale, "classes": classes, "weights": self.weights}

    @classmethod
    def load(cls, state: dict[str, Any]) -> Self:
        classes = None if state["classes"] is None else pd.Index(state["classes"])
        return cls(state["scale"], classes, state["weights"])


@estimator
class FeatureEstimator(BaseEstimator):
    """Reads `X` onto `device_`, where the fitted tensors are, and checks later inputs against it.

    A subclass defines `_core_seconds(items, features)`: about how long one CPU core takes for a
    fit, by which `device="auto"` chooses.
    """

    scale: Scale | None = None
    device: str = "auto"
    random_state: int | None = 0

    _mostly_float64 = False

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not getattr(self, "_feature_names", None):
            raise AttributeError("feature_names_in_ needs a fit on named columns.")
        return np.array(self._feature_names, dtype=object)

    def device_for(self, items: int, features: int) -> torch.device:
        """Where a fit of that size would run."""
        seconds = self._core_seconds(items, features)
        return resolve_device(self.device, seconds, float64=self._mostly_float64)

    def _learn_features(self, X: Any) -> Tensor:
        x = feature_tensor(X)
        self.device_ = self.device_for(*x.shape)
        self.n_features_in_ = x.shape[1]
        self._feature_names = _column_names(X)
        self.notes_: list[str] = []
        return x.to(self.device_)

    def _known_features(self, X: Any) -> Tensor:
        check_is_fitted(self, "n_features_in_")
        names = _column_names(X)
        if self._feature_names and names:
            if absent := sorted(set(self._feature_names) - set(names)):
                raise InputError(
                    f"X lacks the features {listing(absent)}, which the model was fitted on. Add "
                    "them."
                )
            X = X[self._feature_names]
        x = feature_tensor(X).to(self.device_)
        self._check_width(x)
        return x

    def _check_width(self, x: Tensor) -> None:
        if x.shape[-1] != self.n_features_in_:
            raise InputError(
                f"X has {x.shape[-1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )


@estimator
class CrowdEstimator(FeatureEstimator):
    """A predictor times a rater model. Every subclass has these three methods:

    - `fit(X, y, groups=None, anchors=None)`. `groups` never straddle an inner split. `anchors` is
      {item: known answer}, or [items]: known class positions or values, else NaN. `models.inputs`
      says how these and `y` are paired with the rows of `X`.
    - `forecast(X, ratings=None)`: the belief from features alone, with a column for every class.
      `ratings` of the same items, by the training annotators, are scored into `log_likelihood`.
    - `out_of_fold(X, y, fold, anchors=None)`, given what `fit` got: each item's forecast, with
      `log_likelihood`, from a refit that leaves its fold out. The refits keep the hyperparameters
      that `fit` chose, and leave the estimator unchanged.

    The parameters are JSON values, so that
    `type(model)(**model.get_params()).load_state(model.export_state())` predicts as `model` does.

    After `fit`: `belief_` is the consensus on the training items, given features and ratings;
    `scale_` and `items_` come from the ratings; `notes_` lists what a user should be told, such as
    a switch to an approximation.

    `classes_` is sorted, as scikit-learn's scorers assume, and orders `predict_proba` and `coef_`.
    All else follows `declared_classes_`, the ratings' order. Both are None on a continuous scale.
    """

    class_weight: ClassWeight = None

    _is_clone = False
    _may_be_misread = False

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        clone._is_clone = True
        return clone

    @property
    def consensus_(self) -> Any:
        check_is_fitted(self, "belief_")
        return self.belief_.to_frame(self.items_, self.declared_classes_)

    def export_state(self) -> dict[str, Any]:
        """All that `forecast(X)` needs, as a tree for `data.storage`. It holds no item ids."""
        check_is_fitted(self, "n_features_in_")
        features = {"count": self.n_features_in_, "names": self._feature_names}
        return {"features": features} | self._export_model()

    def load_state(self, state: dict[str, Any]) -> Self:
        """The inverse of `export_state`."""
        self.n_features_in_ = state["features"]["count"]
        self._feature_names = state["features"]["names"]
        self.device_ = resolve_device(self.device)
        return self._load_model(state)

    def _align(self, X: Any, y: Any, as_classes: bool = False) -> Ratings:
        """`y` as ratings on the device, with an item per row of `X`."""
        ratings = align_ratings(X, y, self.scale, as_classes=as_classes)
        # scikit-learn's tools, which fit clones, take a table without gaps for a column per class.
        # `cross_val_predict` even makes one, by recoding each rater's labels and gaps separately.
        shape = shape_of(y)
        is_full_table = len(shape) == 2 and len(ratings) < len(ratings.value) == np.prod(shape)
        self._may_be_misread = self._is_clone and is_full_table
        return ratings.to(self.device_)

    def _shaped(self, by_trait: Sequence[Any]) -> Any:
        """What the user gets of a list with an entry per trait. Most estimators have one trait."""
        return by_trait[0]

    def _name_classes(self, targets: list[Target]) -> Self:
        self.classes_ = self._shaped([target.sorted_classes for target in targets])
        self.declared_classes_ = self._shaped([target.classes for target in targets])
        self.scale_ = self._shaped([target.scale for target in targets])
        return self

    def _require_raters(self) -> None:
        check_is_fitted(
            self, "belief_", msg="A loaded %(name)s has no raters, so it cannot score ratings."
        )

    def _sorted_probabilities(self, X: Any) -> np.ndarray:
        if self._may_be_misread:
            raise InputError(
                "scikit-learn's tools take the raters in a table for classes, and misread its "
                "probabilities. Pass Ratings.coerce(y) in place of y."
            )
        return self.forecast(X).probabilities[:, class_order(self.declared_classes_)]


class CrowdClassifier(ClassifierMixin, CrowdEstimator):
    """An estimator whose `predictor_` is a module from features to the logits of the classes.

    A subclass's `fit` begins with `_start_fit` and ends with `_finish_fit`. It also defines:

    - `_log_likelihood(ratings, log_probs)`: [items], from the forecast [items, classes].
    - `_hold_out(x, ratings, fold, anchors)`: the out-of-fold probabilities and log-likelihood.
    - `_export_predictor()` and `_load_predictor(state)`.
    """

    @torch.no_grad()
    def forecast(self, X: Any, ratings: Ratings | None = None) -> Prediction:
        x = self._known_features(X)
        log_probs = self._logits(x).log_softmax(1)
        log_likelihood = None
        if ratings is not None:
            self._require_raters()
            ratings = align_ratings(X, ratings, None)
            self._target.check(ratings, len(x))
            log_likelihood = self._log_likelihood(ratings.to(x.device), log_probs)
        return self._target.weigh(self._describe(log_probs.exp(), log_likelihood))

    @torch.no_grad()
    def out_of_fold(self, X: Any, y: Any, fold: np.ndarray, anchors: Any = None) -> Prediction:
        check_is_fitted(self, "belief_")
        x = self._known_features(X)
        ratings = self._read(X, y)
        held_out = self._hold_out(x, ratings, fold_tensor(fold, ratings), anchors)
        return self._target.weigh(self._describe(*held_out))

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
        ratings = align_ratings(X, y, "nominal").with_scale("nominal")
        predicted = match_ids(pd.Index(self.predict(X)), ratings.classes)
        votes = ratings.votes().cpu().numpy()
        is_top = votes == votes.max(1, keepdims=True)
        is_right = (predicted >= 0) & is_top[np.arange(len(votes)), predicted]
        weights = 1 if sample_weight is None else per_item("weights", sample_weight, ratings)
        return float(np.average(is_right / is_top.sum(1), weights=votes.any(1) * weights))

    def _read(self, X: Any, y: Any) -> Ratings:
        ratings = self._align(X, y, as_classes=True).with_scale(self.scale)
        if ratings.class_count < 2:
            fault = "a continuous scale"
            if ratings.classes is not None:
                fault = f"only one class, {ratings.classes[0]}"
            raise InputError(
                f"{type(self).__name__} needs at least two classes, and the labels have {fault}. "
                "Check the labels and --scale; for measurements, use --model gp."
            )
        return ratings

    def _start_fit(self, X: Any, y: Any) -> tuple[Tensor, Ratings]:
        x = self._learn_features(X)
        ratings = self._read(X, y)
        self._target = Target.of(ratings, self.class_weight)
        self.items_ = ratings.items
        return x, ratings

    def _finish_fit(self, predictor: Any, forecast: Tensor, consensus: Tensor) -> Self:
        """`forecast` and `consensus` are the training items' probabilities, [items, classes]."""
        self.belief_ = self._describe(consensus)
        if self.class_weight == "balanced":
            self._target = self._target.balance(forecast.cpu().numpy())
        return self._adopt(predictor)

    def _export_model(self) -> dict[str, Any]:
        return {"target": self._target.export()} | self._export_predictor()

    def _load_model(self, state: dict[str, Any]) -> Self:
        self._target = Target.load(state["target"])
        return self._adopt(self._load_predictor(state).to(self.device_))

    def _adopt(self, predictor: Any) -> Self:
        """Give the module the class weights, so that the softmax of its logits is the forecast."""
        weights = self._target.weights
        if weights is not None:
            predictor.log_class_weights = torch.tensor(weights, device=self.device_).log()
        self.predictor_ = predictor
        return self._name_classes([self._target])

    def _logits(self, x: Tensor) -> Tensor:
        """[items, classes], before the class weights."""
        return self.predictor_.unweighted(x)

    def _describe(self, probabilities: Tensor, log_likelihood: Tensor | None = None) -> Prediction:
        scores = None if log_likelihood is None else log_likelihood.cpu().numpy()
        target = self._target
        return Prediction.of_classes(
            probabilities.cpu().numpy(), target.classes, target.scale, scores
        )


def _column_names(X: Any) -> list[str]:
    is_named = (
        isinstance(X, pd.DataFrame)
        and X.columns.is_unique
        and all(isinstance(name, str) for name in X)
    )
    return [name for name in X if name != "item"] if is_named else []


def _listed_weights(class_weight: ClassWeight, classes: pd.Index) -> np.ndarray:
    if not isinstance(class_weight, dict):
        raise InputError(
            f"class_weight is {class_weight!r}. Give `balanced`, or a weight for each class by "
            "name."
        )
    weights = np.ones(len(classes))
    for name, weight in class_weight.items():
        # JSON keys are text.
        matches = [name == label or str(name) == str(label) for label in classes]
        if not any(matches) or not 0 < weight < np.inf:
            raise InputError(
                f"class_weight has {name}: {weight}. Give weights above 0 for any of "
                f"{listing(classes)}."
            )
        weights[matches] = weight
    return weights
