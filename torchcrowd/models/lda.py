"""Shrunk linear discriminant analysis of the raters' consensus, with calibrated probabilities."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcrowd.evaluation.folds import inner_folds
from torchcrowd.models.base import estimator
from torchcrowd.models.logistic.em import UNSEEN_ITEMS
from torchcrowd.models.predictors import LinearSoftmax, fitted_softmax
from torchcrowd.models.two_stage import Truth, TwoStageClassifier
from torchcrowd.pca import RowSpace

MIN_RIDGE, RIDGE_PER_RATIO = 0.02, 0.6
TRACE_COLUMNS = 200
INVERSE_TEMPERATURES = np.geomspace(1e-3, 4, 40).tolist()


@estimator
class CrowdDiscriminant(TwoStageClassifier):
    """Gaussian classes with one covariance, shrunk toward a sphere by the features per item.

    With many features it often beats logistic regression, but it is overconfident, so its logits
    are multiplied by the inverse temperature `sharpness_`, which `cv` inner folds choose. It learns
    from the consensus of the ratings alone. `predictor_` is the fitted torch module.
    """

    cv: int = 5

    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None) -> Self:
        x, ratings = self._start_fit(X, y)
        self._truth = truth = Truth(ratings, anchors)
        rated_x = x[truth.rated]
        targets = truth.targets.double()
        groups = truth.rated_groups(groups)
        fold = inner_folds(ratings[truth.rated], self.cv, groups, self.random_state)

        space = RowSpace.of(rated_x)
        self.sharpness_ = _best_inverse_temperature(space.coordinates, targets, fold, x.shape[1])
        slope, intercept = self._tempered(space.coordinates, targets)
        mean_logits = intercept + space.coordinates.mean(0) @ slope
        slope = space.on_features(slope)
        predictor = fitted_softmax(slope, mean_logits - rated_x.mean(0) @ slope)
        return self._finish(predictor, predictor(x))

    def _hold_out(self, x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
        return super()._hold_out(RowSpace.of(x).coordinates, *args)

    def _refit(self, x: Tensor, rows: Tensor, targets: Tensor, held: Tensor) -> Tensor:
        slope, intercept = self._tempered(x[rows], targets.double())
        return (x[held] @ slope + intercept).softmax(1)

    def _export_predictor(self) -> dict[str, Any]:
        return {"affine": [self.predictor_.slope.detach(), self.predictor_.intercept.detach()]}

    def _load_predictor(self, state: dict[str, Any]) -> LinearSoftmax:
        return fitted_softmax(*state["affine"])

    def _tempered(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The logits' slope and intercept on `x`: the features, or their row space."""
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

    def ridge(self, width: Tensor | int) -> Tensor | float:
        """It grows with the features per item, as the noise in a covariance does."""
        return MIN_RIDGE + RIDGE_PER_RATIO * width / self.items

    def weights(self, columns: Tensor, width: int | None = None) -> Tensor:
        """[subsets, size, outputs] for `columns` [subsets, size], which `features` pads.

        If the columns are a rotation of more features, `width` is their number.
        """
        scatter = self.scatter[columns[:, :, None], columns[:, None, :]]
        sizes = width or (columns < self.features).sum(1, keepdim=True)
        scatter.diagonal(dim1=1, dim2=2).add_(self.ridge(sizes))
        factor = torch.linalg.cholesky_ex(scatter.mT).L
        whitened = torch.linalg.solve_triangular(factor, self.cross[columns], upper=False)
        return torch.linalg.solve_triangular(factor.mT, whitened, upper=True)

    def all_weights(self, width: int) -> Tensor:
        """[columns, outputs]: `weights` for the one subset that has every column."""
        columns = torch.arange(self.features, device=self.cross.device)
        return self.weights(columns[None], width)[0]

    def predict(self, columns: Tensor, x: Tensor) -> Tensor:
        """[subsets, outputs, items]: logits or numbers for `x` [items, features]."""
        weights = self.weights(columns)
        offset = self.mean_target
        if not self.regression:
            offset = self.mean_target.log() - (weights * self.cross[columns]).sum(1) / 2
        dense = weights.new_zeros(len(columns), weights.shape[2], self.features + 1)
        dense.scatter_(2, columns[:, None].expand_as(weights.mT), weights.mT)
        return dense[..., :-1] @ x.T + offset[..., None]


def _best_inverse_temperature(x: Tensor, targets: Tensor, fold: np.ndarray, width: int) -> float:
    """The factor on the logits under which the held-out consensus is likeliest."""
    scores = x.new_zeros(len(INVERSE_TEMPERATURES))
    # As if one item were wrong, lest a lucky few seem certain.
    smoothed = targets.lerp(targets.mean(0), 1 / len(x))
    for number in np.unique(fold):
        held = fold == number
        slope, intercept = _discriminants(x[~held], targets[~held], width)
        logits = x[held] @ slope + intercept
        log_prior = _log_shares(targets[~held])
        tempered = ((factor * logits + log_prior).log_softmax(1) for factor in INVERSE_TEMPERATURES)
        scores += torch.stack([(log_probs * smoothed[held]).sum() for log_probs in tempered])
    return INVERSE_TEMPERATURES[int(scores.argmax())]


def _discriminants(x: Tensor, targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The slope [columns, classes] and intercept [classes] of the classes' log densities.

    `x` [items, columns] holds `width` features, or coordinates in their row space.
    """
    mean = x.mean(0)
    spread = ((x - mean).square().sum() / (len(x) * width)).sqrt()
    spread = spread.where(spread > 0, 1.0)
    z = (x - mean).div_(spread).float()  # the ridge keeps the solve well within float32
    model = Discriminant(z, targets.float())
    weights = model.all_weights(width)
    slope = weights.double() / spread
    distances = (weights * model.cross[:-1]).sum(0) - _sampling_error(model, targets, width)
    return slope, -distances / 2 - mean @ slope


def _sampling_error(model: Discriminant, targets: Tensor, width: int) -> Tensor:
    """[classes]: how much farther an item lies from its class's mean because that is an estimate.

    With many features this squared distance would keep a rare class from ever being predicted.
    """
    ridge = model.ridge(width)
    scatter = model.scatter.diagonal_scatter(model.scatter.diagonal() + ridge)
    factor = torch.linalg.cholesky_ex(scatter).L
    # Some of the inverse's diagonal gives its mean well enough.
    probes = torch.eye(model.features + 1, model.features, device=factor.device)
    probes = probes[:, :: model.features // TRACE_COLUMNS + 1]
    precision = torch.linalg.solve_triangular(factor, probes, upper=False).square().sum(0).mean()
    degrees_of_freedom = model.features * (1 - ridge * precision)
    sizes = targets.sum(0)
    present = sizes >= 0.5
    residual_freedom = (model.items - present.sum() - degrees_of_freedom).clamp_min(1)
    # A new item's expected squared distance, as in generalised cross-validation.
    distance = model.items * degrees_of_freedom / residual_freedom
    return present * distance / sizes.clamp_min(1)


def _log_shares(targets: Tensor) -> Tensor:
    return targets.sum(0).clamp_min(UNSEEN_ITEMS).log()
