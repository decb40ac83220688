"""Logistic regression from several raters (Raykar et al. 2010)."""

import numpy as np
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Scale
from torchcrowd.models.logistic.basis import Readout, linear_basis
from torchcrowd.models.logistic.estimator import Grid, LogisticEstimator
from torchcrowd.models.target import ClassWeight


class CrowdSoftmax(LogisticEstimator):
    """A linear softmax and a model of each rater, fitted by EM to minimise the summed loss + `penalty` / 2 |W|².

    `penalty` is a number, a list to choose from, or None for a ladder that suits the data. The choice is by `cv` inner
    folds, on the held-out probability of the ratings. `raters` names a rater model; by default it follows the labels,
    and plain labels give plain logistic regression. `class_weight` (`balanced`, or a weight by class) reweighs the
    forecasts. `scale` overrides that of `y`. EM stops when a round gains under `tol` of the loss.

    After `fit`: `coef_`, `intercept_`, `penalty_`; `cv_results_` and `best_params_` if there was a choice; `raters_`
    with its `confusion_`, `sensitivity_` and `specificity_`; and `objective_`, EM's objective by round.
    """

    first_rungs = range(0, 4)

    def __init__(
        self,
        penalty: Grid = None,
        *,
        cv: int = 5,
        raters: str | None = None,
        class_weight: ClassWeight = None,
        scale: Scale | None = None,
        max_iter: int = 200,
        tol: float = 1e-6,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.penalty = penalty
        self.cv = cv
        self.raters = raters
        self.class_weight = class_weight
        self.scale = scale
        self.max_iter = max_iter
        self.tol = tol
        self.device = device
        self.random_state = random_state

    @property
    def coef_(self) -> np.ndarray:
        """[classes, features]; for two classes [1, features], in favour of the second."""
        check_is_fitted(self, "classes_")
        return _by_class(self._readout.slope[0])

    @property
    def intercept_(self) -> np.ndarray:
        check_is_fitted(self, "classes_")
        return _by_class(self._readout.intercept[0])[:, 0]

    def _core_seconds(self, items: int, features: int) -> float:
        return features**2 * (items + 5 * min(items, features)) / 2e10 + items * features / 1e7

    def _make_basis(self, x: Tensor) -> Readout:
        return linear_basis(x)


def _by_class(weights: Tensor) -> np.ndarray:
    return (weights.diff() if weights.shape[1] == 2 else weights).T.cpu().numpy()
