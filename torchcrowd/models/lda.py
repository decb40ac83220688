"""Shrunk linear discriminant analysis of the raters' consensus, with calibrated probabilities."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.base import ClassWeight, Target
from torchcrowd.models.inputs import fold_tensor
from torchcrowd.models.logistic.em import UNSEEN_ITEMS
from torchcrowd.models.logistic.search import inner_folds
from torchcrowd.models.predictors import LinearSoftmax
from torchcrowd.models.two_stage import TwoStageClassifier
from torchcrowd.pca import RowSpace

# The ridge grows with features per item, as the noise in a covariance does.
MIN_RIDGE, RIDGE_PER_RATIO = 0.02, 0.6
TRACE_COLUMNS = 200
INVERSE_TEMPERATURES = np.geomspace(1e-3, 4, 40).tolist()


class CrowdDiscriminant(TwoStageClassifier):
    """Gaussian classes with one covariance, shrunk toward a sphere by the number of features per
    item.

    With many features it often beats logistic regression, but it is overconfident, so its logits
    are multiplied by the inverse temperature `sharpness_`, which `cv` inner folds choose. It learns
    from the consensus of the ratings alone. `predictor_` is the fitted torch module.
    """

    def __init__(
        self,
        *,
        cv: int = 5,
        class_weight: ClassWeight = None,
        scale: Scale | None = None,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.cv = cv
        self.class_weight = class_weight
        self.scale = scale
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None) -> Self:
        x = self._learn_features(X)
        truth = self._learn_truth(X, y, anchors, x.device)
        rated = truth.ratings[truth.rated]
        targets = truth.targets.double()
        fold = fold_tensor(
            inner_folds(rated, self.cv, truth.rated_groups(groups), self.random_state), rated
        )
        rated_x = x[truth.rated]
        span = RowSpace.of(rated_x)
        self.sharpness_ = _best_inverse_temperature(span.coordinates, targets, fold, x.shape[1])
        slope, intercept = self._tempered(span.coordinates, targets)
        full_slope = span.on_features(slope)
        intercept = intercept + span.coordinates.mean(0) @ slope - rated_x.mean(0) @ full_slope
        predictor = LinearSoftmax(*full_slope.shape).set_weights(full_slope, intercept)
        self._finish(_probabilities(predictor, x))
        self.predictor_ = self._target.weigh_predictor(predictor)
        return self

    def forecast(self, X: Any, ratings: Ratings | None = None) -> Prediction:
        x = self._known_features(X)
        return self._forecast_of(X, _probabilities(self.predictor_, x), ratings)

    def out_of_fold(self, X: Any, y: Any, fold: np.ndarray, anchors: Any = None) -> Prediction:
        coordinates = RowSpace.of(self._known_features(X)).coordinates

        def refit(_: Tensor, rows: Tensor, targets: Tensor, held: Tensor) -> Tensor:
            slope, intercept = self._tempered(coordinates[rows], targets.double())
            return (coordinates[held] @ slope + intercept).softmax(1)

        return self._hold_out(refit, X, y, fold, anchors)

    def export_state(self) -> dict[str, Any]:
        features = self._export_features()
        affine = [self.predictor_.slope.detach(), self.predictor_.intercept.detach()]
        return {"features": features, "target": self._target.export(), "affine": affine}

    def load_state(self, state: dict[str, Any]) -> Self:
        self._load_features(state["features"])
        slope, intercept = (part.to(self.device_) for part in state["affine"])
        self._target = Target.load(state["target"])
        self.predictor_ = self._target.weigh_predictor(
            LinearSoftmax(*slope.shape).set_weights(slope, intercept)
        )
        return self._name_classes()

    def _tempered(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The slope and intercept of the logits, on `x`: the features, or coordinates in their
        span.
        """
        slope, intercept = _discriminants(x, targets, self.n_features_in_)
        return self.sharpness_ * slope, self.sharpness_ * intercept + _log_shares(targets)

    def _core_seconds(self, items: int, features: int) -> float:
        return self.cv * items * features * min(items, features) / 3e10


class Discriminant:
    """The moments of one training set, from which the model of any subset is one small solve.

    `x` is [items, features], centred. `targets` is [items, classes] probabilities, or [items, 1]
    numbers.
    """

    def __init__(self, x: Tensor, targets: Tensor) -> None:
        self.items, self.features = x.shape
        self.mean_target = targets.mean(0)
        self.regression = targets.shape[1] == 1
        scatter = x.T @ x / len(x)
        self.cross = x.T @ targets / len(x)
        if not self.regression:
            self.cross = self.cross / self.mean_target.clamp_min(1e-12)  # the class means
            scatter = scatter - (self.cross * self.mean_target) @ self.cross.T
        # One more feature, always zero, pads the smaller subsets of a batch.
        self.scatter, self.cross = pad(scatter, (0, 1, 0, 1)), pad(self.cross, (0, 0, 0, 1))

    def weights(self, columns: Tensor, width: int | None = None) -> Tensor:
        """[subsets, size, outputs] for `columns` [subsets, size], where the number of features
        marks padding.

        If the columns are a rotation of more features, `width` is their number.
        """
        scatter = self.scatter[columns[:, :, None], columns[:, None, :]]
        sizes = width or (columns < self.features).sum(1, keepdim=True)
        ridge = MIN_RIDGE + RIDGE_PER_RATIO * sizes / self.items
        scatter.diagonal(dim1=1, dim2=2).add_(ridge)
        factor = torch.linalg.cholesky_ex(scatter.mT).L
        half = torch.linalg.solve_triangular(factor, self.cross[columns], upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True)

    def predict(self, columns: Tensor, x: Tensor) -> Tensor:
        """[subsets, outputs, items]: logits or numbers for `x` [items, features]."""
        weights = self.weights(columns)
        offset = self.mean_target
        if not self.regression:
            offset = self.mean_target.log() - (weights * self.cross[columns]).sum(1) / 2
        dense = weights.new_zeros(len(columns), weights.shape[2], self.features + 1)
        dense.scatter_(2, columns[:, None].expand_as(weights.mT), weights.mT)
        return dense[..., :-1] @ x.T + offset[..., None]


def _best_inverse_temperature(x: Tensor, targets: Tensor, fold: Tensor, width: int) -> float:
    """The factor on the logits under which the held-out consensus is likeliest."""
    scores = x.new_zeros(len(INVERSE_TEMPERATURES))
    # As if one item were wrong, lest a lucky few seem certain.
    wanted = targets.lerp(targets.mean(0), 1 / len(x))
    for held in (fold == number for number in fold.unique()):
        slope, intercept = _discriminants(x[~held], targets[~held], width)
        logits = x[held] @ slope + intercept
        prior = _log_shares(targets[~held])
        tempered = ((factor * logits + prior).log_softmax(1) for factor in INVERSE_TEMPERATURES)
        scores += torch.stack([(log_probs * wanted[held]).sum() for log_probs in tempered])
    return INVERSE_TEMPERATURES[int(scores.argmax())]


def _discriminants(x: Tensor, targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The slope [columns, classes] and intercept [classes] of the classes' log densities.

    `x` [items, columns] holds `width` features, or coordinates in their span.
    """
    mean = x.mean(0)
    spread = ((x - mean).square().sum() / (len(x) * width)).sqrt()
    spread = spread.where(spread > 0, 1.0)
    z = (x - mean).div_(spread).float()  # the ridge keeps the solve well within float32
    model = Discriminant(z, targets.float())
    weights = model.weights(torch.arange(model.features, device=x.device)[None], width)[0]
    slope = weights.double() / spread
    distances = (weights * model.cross[:-1]).sum(0) - _sampling_error(model, targets, width)
    return slope, -distances / 2 - mean @ slope


def _sampling_error(model: Discriminant, targets: Tensor, width: int) -> Tensor:
    """[classes]: the squared distance that a new item lies from its class's mean only because that
    mean is an estimate. With many features it would keep a rare class from ever being predicted.
    """
    ridge = MIN_RIDGE + RIDGE_PER_RATIO * width / model.items
    scatter = model.scatter.diagonal_scatter(model.scatter.diagonal() + ridge)
    factor = torch.linalg.cholesky_ex(scatter).L
    # Some of the inverse's diagonal gives its mean well enough.
    probes = torch.eye(model.features + 1, model.features, device=factor.device)
    probes = probes[:, :: model.features // TRACE_COLUMNS + 1]
    precision = torch.linalg.solve_triangular(factor, probes, upper=False).square().sum(0).mean()
    used = model.features * (1 - ridge * precision)  # degrees of freedom
    sizes = targets.sum(0)
    present = sizes >= 0.5
    # A new item's expected squared distance, as in generalised cross-validation.
    distance = model.items * used / (model.items - present.sum() - used).clamp_min(1)
    return present * distance / sizes.clamp_min(1)


def _log_shares(targets: Tensor) -> Tensor:
    return targets.sum(0).clamp_min(UNSEEN_ITEMS).log()


@torch.no_grad()
def _probabilities(predictor: LinearSoftmax, x: Tensor) -> Tensor:
    return predictor.unweighted(x).softmax(1)
