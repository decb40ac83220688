"""What an estimator predicts: a scale, its classes, and how much each class matters."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction

ClassWeight = str | dict[Any, float] | None


@dataclass(frozen=True)
class Target:
    """`classes` is None on a continuous scale. `weights` is [classes], or None if all classes weigh the same.

    Weights multiply the forecast class probabilities. That is what a weighted loss converges to, but it leaves the
    raters, the consensus and the likelihood undistorted.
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
                f"class_weight is {class_weight!r}, but class weights need classes. Drop it, or pass --scale ordinal."
            )
        if class_weight == "balanced":
            return cls(ratings.scale, ratings.classes)
        return cls(ratings.scale, ratings.classes, _listed_weights(class_weight, ratings.classes))

    @property
    def class_array(self) -> np.ndarray | None:
        return None if self.classes is None else self.classes.to_numpy()

    def balance(self, probabilities: np.ndarray) -> Self:
        """Weigh each class against its share of the training items' forecasts, taking it to hold at least one item."""
        return replace(self, weights=1 / probabilities.sum(0).clip(1))

    def weigh(self, prediction: Prediction) -> Prediction:
        if self.weights is None or prediction.probabilities is None:
            return prediction
        weighted = prediction.probabilities * self.weights
        return replace(prediction, probabilities=weighted / weighted.sum(1, keepdims=True))

    def check(self, ratings: Ratings, items: int, annotators: pd.Index) -> None:
        """Refuse to score ratings whose codes mean something else than the training ratings' did."""
        same_classes = ratings.classes is None if self.classes is None else self.classes.equals(ratings.classes)
        if len(ratings) != items or not same_classes or not annotators.equals(ratings.annotators):
            raise InputError(
                "The ratings to score need an item per row of X, and the training annotators and classes. "
                "Take both sets from one Ratings, as ratings[rows]."
            )

    def export(self) -> dict[str, Any]:
        classes = None if self.classes is None else self.classes.tolist()
        return {"scale": self.scale, "classes": classes, "weights": self.weights}

    @classmethod
    def load(cls, state: dict[str, Any]) -> Self:
        return cls(state["scale"], None if state["classes"] is None else pd.Index(state["classes"]), state["weights"])


def _listed_weights(class_weight: ClassWeight, classes: pd.Index) -> np.ndarray:
    if not isinstance(class_weight, dict):
        raise InputError(f"class_weight is {class_weight!r}. Give `balanced`, or a weight for each class by name.")
    weights = np.ones(len(classes))
    for name, weight in class_weight.items():
        named = np.array([name == own or str(name) == str(own) for own in classes])  # JSON keys are text
        if not named.any() or not 0 < weight < np.inf:
            raise InputError(f"class_weight has {name}: {weight}. Give weights above 0 for any of {listing(classes)}.")
        weights[named] = weight
    return weights
