"""Ridge softmax regression for a batch of fits: Newton's method, and a basis that suits it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcrowd.devices import batch_slices, reduced_precision
from torchcrowd.models.predictors import Kernel, LinearSoftmax, fitted_softmax
from torchcrowd.pca import above_rounding, principal_axes

INTERCEPT_RIDGE = 1e-8  # keeps the problem strictly convex when EM empties a class
FORCING = 0.1  # conjugate gradients stop once they have cut the squared residual to this share
MAX_INNER, MAX_HALVINGS = 50, 30
MIN_PROBABILITY = 1e-15  # smaller ones would turn into denormal numbers, which are slow


class SoftmaxBatch:
    """Minimises the cross-entropy + `penalty` / 2 |weights|², for each width and fit.

    `design` is [widths, items, rank], a constant 1 (the intercept) and then roughly orthogonal
    columns. `penalty` is [widths, fits]. A `target` is [widths or 1, fits, classes, items]: class
    shares times the item's weight in the fit. `weights` is [widths, fits, classes, rank], and
    `logits` [widths, fits, classes, items].

    Two classes are penalised as one weight vector, their difference, as in binary logistic
    regression.
    """

    def __init__(self, design: Tensor, penalty: Tensor, classes: int) -> None:
        self.design = design
        self.design32 = design.float()
        self.spectrum = torch.linalg.vector_norm(self.design32, dim=1).square()[:, None, None]
        self.ridge = penalty.to(design.dtype)[..., None, None].repeat(1, 1, 1, design.shape[2])
        self.ridge[..., 0] = INTERCEPT_RIDGE
        if classes == 2:
            self.ridge *= 2
        self.weights = design.new_zeros(*penalty.shape, classes, design.shape[2])
        self.logits = design.new_zeros(*penalty.shape, classes, design.shape[1])

    def shrinkage(self) -> Tensor:
        """[widths, fits]: the penalty's term of the loss."""
        return _dot(self.ridge * self.weights, self.weights)[..., 0, 0] / 2

    def solve(self, target: Tensor, *, tol: float, max_iter: int) -> int:
        """Step until no fit can gain `tol` of its loss; returns the steps taken.

        Finished fits leave the batch.
        """
        fits = torch.arange(target.shape[1], device=target.device)
        for done in range(1, max_iter + 1):
            fits = fits[self.step(target[:, fits], fits, tol=tol).any(0)]
            if not len(fits):
                return done
        return max_iter

    def step(
        self,
        target: Tensor,
        fits: Tensor | slice = slice(None),
        *,
        tol: float,
        inner: int = MAX_INNER,
    ) -> Tensor:
        """One Newton step of at most `inner` iterations, halved until the loss falls.

        Returns [widths, fits]: whether it promised to gain more than `tol` of the loss.
        """
        weights, logits, ridge = self.weights[:, fits], self.logits[:, fits], self.ridge[:, fits]
        log_probs = logits.log_softmax(2)
        loss = _dot(ridge * weights, weights) / 2 - _dot(target, log_probs)
        probabilities = log_probs.exp_().clamp_min_(MIN_PROBABILITY)
        expected = probabilities * target.sum(2, keepdim=True)
        descent = _multiply(target - expected, self.design) - ridge * weights
        # Below this gain, rounding decides whether the loss falls.
        min_gain = loss * max(tol, 10 * torch.finfo(loss.dtype).eps)
        # The direction takes most of the time, and float32 is enough for it: the gradient decides
        # where the steps end.
        terms = descent, probabilities, expected, ridge, min_gain * FORCING**2
        with reduced_precision(weights.device):
            move = self._newton_direction(*map(Tensor.float, terms), inner=inner).to(weights)
        logit_move = _multiply(move, self.design.mT)

        gain = _dot(descent, move) / 2
        size = torch.ones_like(loss)
        for _ in range(MAX_HALVINGS):
            trial = weights.addcmul(size, move)
            trial_logits = logits.addcmul(size, logit_move)
            trial_loss = _dot(ridge * trial, trial) / 2 - _dot(target, trial_logits.log_softmax(2))
            fell = trial_loss <= loss
            halve = ~fell & (size * gain > min_gain)
            if not halve.any():
                break
            size = size.where(~halve, size / 2)
        self.weights[:, fits] = trial.where(fell, weights)
        self.logits[:, fits] = trial_logits.where(fell, logits)
        return (fell & (gain > min_gain))[..., 0, 0]

    def _newton_direction(
        self,
        descent: Tensor,
        probabilities: Tensor,
        expected: Tensor,
        ridge: Tensor,
        negligible: Tensor,
        *,
        inner: int,
    ) -> Tensor:
        """The move of the weights, by conjugate gradients in float32.

        The preconditioner is the Hessian that there would be if all items had their class's mean
        curvature. It is diagonal in this basis, so that an iteration costs two matrix products for
        the whole batch.
        """
        classes = probabilities.shape[2]
        variance = (expected * (1 - probabilities)).mean(3, keepdim=True)
        curvature = variance * (classes / (classes - 1))
        inverse = (curvature * self.spectrum).add_(ridge).reciprocal_()
        share = inverse / inverse.sum(2, keepdim=True)

        def precondition(residual: Tensor) -> Tensor:
            scaled = inverse * residual
            # Moving all classes alike changes no probability, so that direction is left out.
            return scaled.addcmul_(share, scaled.sum(2, keepdim=True), value=-1)

        move = torch.zeros_like(descent)
        residual = descent - descent.mean(2, keepdim=True)
        direction = precondition(residual)
        error = _dot(residual, direction)
        goal = torch.maximum(FORCING * error, negligible)
        active = error > 0
        for _ in range(inner):
            shift = _multiply(direction, self.design32.mT)
            shift.sub_((probabilities * shift).sum(2, keepdim=True)).mul_(expected)
            hessian_product = _multiply(shift, self.design32).addcmul_(ridge, direction)
            step_curvature = _dot(direction, hessian_product)
            active &= step_curvature > 0
            length = (error / step_curvature).where(active, 0.0)
            move.addcmul_(length, direction)
            scaled = precondition(residual.addcmul_(length, hessian_product, value=-1))
            previous, error = error, _dot(residual, scaled)
            active &= error > goal
            if not active.any():
                break
            direction = scaled.addcmul_((error / previous).where(active, 0.0), direction)
        return move


@dataclass(frozen=True)
class Basis:
    """The map from features to a design, for each kernel width.

    A design is a constant 1, then principal components. It is affine in the `kernel`'s values, or
    without one in the features. `axes` is [widths, terms, rank] and `offset` [widths, 1, rank]. A
    ridge on the design's weights equals one on the predictor's weights, or on its kernel norm.
    """

    kernel: Kernel | None
    axes: Tensor
    offset: Tensor

    @classmethod
    def of_features(cls, x: Tensor) -> Self:
        mean = x.mean(0, keepdim=True)
        _, axes = principal_axes(x - mean)
        return cls._with_constant(None, mean[None], axes[None])

    @classmethod
    def of_kernel(cls, kernel: Kernel) -> Self:
        """Exact if the centres include the training items, and otherwise as in Nyström."""
        gram = kernel(kernel.centres)
        mean = gram.mean(1, keepdim=True)
        gram -= mean
        gram -= gram.mean(2, keepdim=True)
        values, vectors = torch.linalg.eigh(gram)
        kept = above_rounding(values)
        whitening = values.rsqrt().where(kept, 0.0)  # a width of lower rank gets columns of zeros
        axes = (vectors * whitening[:, None])[..., kept.any(0)]
        return cls._with_constant(kernel, mean, axes - axes.mean(1, keepdim=True))

    def __len__(self) -> int:
        return len(self.axes)

    def __getitem__(self, widths: slice) -> Self:
        kernel = self.kernel
        if kernel is not None:
            kernel = Kernel(kernel.name, kernel.centres, kernel.gamma[widths], kernel.degree)
        return type(self)(kernel, self.axes[widths], self.offset[widths])

    def design(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """[widths, items, rank]."""
        widths, terms, rank = self.axes.shape
        design = x.new_empty(widths, len(x), rank, dtype=dtype)
        for rows in batch_slices(len(x), 32 * widths * max(terms, rank), x.device):
            expanded = x[None, rows] if self.kernel is None else self.kernel(x[rows])
            design[:, rows] = torch.baddbmm(self.offset, expanded, self.axes)
        return design

    def predictor(self, weights: Tensor, class_sizes: Tensor | None) -> LinearSoftmax:
        """The first width's module for the solver's `weights` [outputs, rank].

        `class_sizes` makes it pairwise.
        """
        slope = self.axes[0] @ weights.T
        intercept = weights @ self.offset[0, 0]
        return fitted_softmax(slope, intercept, class_sizes, self.kernel)

    @classmethod
    def _with_constant(cls, kernel: Kernel | None, mean: Tensor, axes: Tensor) -> Self:
        return cls(kernel, pad(axes, (1, 0)), pad(-mean @ axes, (1, 0), value=1.0))


def _multiply(rows: Tensor, matrix: Tensor) -> Tensor:
    """[widths, fits, classes, a] times [widths, a, b], as one product per width."""
    return torch.bmm(rows.flatten(1, 2), matrix).unflatten(1, rows.shape[1:3])


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((2, 3), keepdim=True)
