"""Ridge softmax regression for a batch of fits: its basis, Newton's method, and pairwise coupling."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torchcrowd.devices import batch_slices, rough_products

INTERCEPT_RIDGE = 1e-8  # keeps the problem strictly convex when EM empties a class
FORCING = 0.1  # conjugate gradients stop once they have cut the squared residual to this share
MAX_INNER, MAX_HALVINGS = 50, 30
SMALLEST_CHANCE = 1e-15  # smaller ones would turn into denormal numbers, which are slow

KERNELS = ("linear", "polynomial", "rbf")
NEGLIGIBLE = 1e-12  # an eigenvalue's share of the largest, below which it is rounding error

MAX_LOGIT = 30.0
ROUNDS = 100


class SoftmaxBatch:
    """Minimises `-(target * log softmax(weights · design)).sum() + penalty / 2 |weights|²` for each width and fit.

    `design` is [widths, items, rank], a constant 1 (the intercept) and then roughly orthogonal columns. `penalty` is
    [widths, fits]. A `target` is [widths or 1, fits, classes, items]: class shares times the item's weight in the fit.
    `weights` is [widths, fits, classes, rank], and `logits` [widths, fits, classes, items].

    Two classes are penalised as one weight vector, their difference, as in binary logistic regression.
    """

    def __init__(self, design: Tensor, penalty: Tensor, classes: int) -> None:
        self.design, self.rough_design = design, design.float()
        self.spectrum = torch.linalg.vector_norm(self.rough_design, dim=1).square()[:, None, None]
        self.ridge = penalty.to(design.dtype)[..., None, None].repeat(1, 1, 1, design.shape[2])
        self.ridge[..., 0] = INTERCEPT_RIDGE
        self.ridge *= 2 if classes == 2 else 1
        self.weights = design.new_zeros(*penalty.shape, classes, design.shape[2])
        self.logits = design.new_zeros(*penalty.shape, classes, design.shape[1])

    def shrinkage(self) -> Tensor:
        """[widths, fits]: the penalty's term of the loss."""
        return _dot(self.ridge * self.weights, self.weights)[..., 0, 0] / 2

    def solve(self, target: Tensor, *, tol: float, max_iter: int) -> int:
        """Step until no fit can gain `tol` of its loss; returns the steps taken. Finished fits leave the batch."""
        fits = torch.arange(target.shape[1], device=target.device)
        for done in range(1, max_iter + 1):
            fits = fits[self.step(target[:, fits], fits, tol=tol).any(0)]
            if not len(fits):
                return done
        return max_iter

    def step(self, target: Tensor, fits: Tensor | slice = slice(None), *, tol: float, inner: int = MAX_INNER) -> Tensor:
        """One Newton step of at most `inner` iterations, halved until the loss falls.

        Returns [widths, fits]: whether it promised to gain more than `tol` of the loss.
        """
        weights, logits, ridge = self.weights[:, fits], self.logits[:, fits], self.ridge[:, fits]
        log_chances = logits.log_softmax(2)
        loss = _dot(ridge * weights, weights) / 2 - _dot(target, log_chances)
        chances = log_chances.exp_().clamp_min_(SMALLEST_CHANCE)
        expected = chances * target.sum(2, keepdim=True)
        descent = _multiply(target - expected, self.design) - ridge * weights
        # Below this gain, rounding decides whether the loss falls.
        least = loss * max(tol, 10 * torch.finfo(loss.dtype).eps)
        # The direction need only be rough, and takes most of the time. The gradient decides where the steps end.
        rough = (part.float() for part in (descent, chances, expected, ridge, least * FORCING**2))
        with rough_products(weights.device):
            move = self._newton_direction(*rough, inner=inner).to(weights.dtype)
        shift = _multiply(move, self.design.mT)

        gain, size = _dot(descent, move) / 2, torch.ones_like(loss)
        for _ in range(MAX_HALVINGS):
            trial, trial_logits = weights.addcmul(size, move), logits.addcmul(size, shift)
            fell = _dot(ridge * trial, trial) / 2 - _dot(target, trial_logits.log_softmax(2)) <= loss
            halve = ~fell & (size * gain > least)
            if not halve.any():
                break
            size = size.where(~halve, size / 2)
        self.weights[:, fits], self.logits[:, fits] = trial.where(fell, weights), trial_logits.where(fell, logits)
        return (fell & (gain > least))[..., 0, 0]

    def _newton_direction(
        self, descent: Tensor, chances: Tensor, expected: Tensor, ridge: Tensor, negligible: Tensor, *, inner: int
    ) -> Tensor:
        """The move of the weights, by conjugate gradients in float32.

        The preconditioner is the Hessian that there would be if all items had their class's mean curvature. It is
        diagonal in this basis, so that an iteration costs two matrix products for the whole batch.
        """
        classes = chances.shape[2]
        curvature = (expected * (1 - chances)).mean(3, keepdim=True) * (classes / (classes - 1))
        inverse = (curvature * self.spectrum).add_(ridge).reciprocal_()
        share = inverse / inverse.sum(2, keepdim=True)

        def precondition(residual: Tensor) -> Tensor:
            scaled = inverse * residual
            # Moving all classes alike changes no chance, so that direction is left out.
            return scaled.addcmul_(share, scaled.sum(2, keepdim=True), value=-1)

        move = torch.zeros_like(descent)
        residual = descent - descent.mean(2, keepdim=True)
        direction = precondition(residual)
        error = _dot(residual, direction)
        goal, going = torch.maximum(FORCING * error, negligible), error > 0
        for _ in range(inner):
            along = _multiply(direction, self.rough_design.mT)
            bent = _multiply(along.sub_((chances * along).sum(2, keepdim=True)).mul_(expected), self.rough_design)
            bend = _dot(direction, bent.addcmul_(ridge, direction))
            going &= bend > 0
            length = (error / bend).where(going, 0.0)
            move.addcmul_(length, direction)
            scaled = precondition(residual.addcmul_(length, bent, value=-1))
            previous, error = error, _dot(residual, scaled)
            going &= error > goal
            if not going.any():
                break
            direction = scaled.addcmul_((error / previous).where(going, 0.0), direction)
        return move


def _multiply(rows: Tensor, matrix: Tensor) -> Tensor:
    """[widths, fits, classes, a] times [widths, a, b], as one product per width."""
    return torch.bmm(rows.flatten(1, 2), matrix).unflatten(1, rows.shape[1:3])


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((2, 3), keepdim=True)


@dataclass(frozen=True)
class Expansion:
    """x as its kernel values against `centres` [centres, features], for each width in `gamma` [widths].

    The kernels are exp(-gamma |x - c|²) and (gamma x·c + 1)^degree. A linear model has no centres, and keeps x.
    """

    kernel: str
    centres: Tensor
    gamma: Tensor
    degree: int = 2

    @classmethod
    def identity(cls, x: Tensor) -> Self:
        return cls("linear", x[:0], x.new_ones(1))

    def __call__(self, x: Tensor) -> Tensor:
        """[widths, items, terms]."""
        if self.kernel == "linear":
            return x[None]
        gamma = self.gamma[:, None, None]
        if self.kernel == "polynomial":
            return (gamma * (x @ self.centres.T)).add_(1).pow_(self.degree)
        return (-gamma * squared_distances(x, self.centres)).exp_()


@dataclass(frozen=True)
class Readout:
    """An affine map of an expansion: `slope` is [widths, terms, outputs] and `intercept` [widths, 1, outputs]."""

    expansion: Expansion
    slope: Tensor
    intercept: Tensor

    def __call__(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """[widths, items, outputs]."""
        widths, terms, outputs = self.slope.shape
        result = x.new_empty(widths, len(x), outputs, dtype=dtype)
        for rows in batch_slices(len(x), 32 * widths * max(terms, outputs), x.device):
            result[:, rows] = torch.baddbmm(self.intercept, self.expansion(x[rows]), self.slope)
        return result

    def __getitem__(self, widths: slice) -> Self:
        expansion = replace(self.expansion, gamma=self.expansion.gamma[widths])
        return type(self)(expansion, self.slope[widths], self.intercept[widths])

    def then(self, weights: Tensor) -> Self:
        """This map followed by `weights` [outputs, new outputs]."""
        return type(self)(self.expansion, self.slope @ weights, self.intercept @ weights)


def linear_basis(x: Tensor) -> Readout:
    """A constant 1, then the principal components of `x` [items, features]: a rotation, so the ridge is unchanged."""
    mean = x.mean(0, keepdim=True)
    centred = x - mean
    if x.shape[1] <= len(x):
        axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[None]
    else:
        axes = centred.T @ _dual_axes((centred @ centred.T)[None])
    return _with_constant(Expansion.identity(x), mean[None], axes)


def kernel_basis(expansion: Expansion) -> Readout:
    """A constant 1, then the kernel's principal components, whose ridge is the kernel's norm.

    This is exact if the centres include the training items, and otherwise Nyström's approximation.
    """
    gram = expansion(expansion.centres)
    mean = gram.mean(1, keepdim=True)
    gram -= mean
    gram -= gram.mean(2, keepdim=True)
    return _with_constant(expansion, mean, _dual_axes(gram))


def squared_distances(x: Tensor, centres: Tensor) -> Tensor:
    """[items, centres]. Moving the origin among the centres keeps the digits of features that are far from 0."""
    x, centres = x - centres[0], centres - centres[0]
    return torch.addmm(x.square().sum(1, keepdim=True) + centres.square().sum(1), x, centres.T, alpha=-2).clamp_min_(0)


def _dual_axes(gram: Tensor) -> Tensor:
    """[widths, centres, rank] from centred Gram matrices. A width of lower rank gets columns of zeros."""
    values, vectors = torch.linalg.eigh(gram)
    kept = values > (NEGLIGIBLE * values[:, -1:]).clamp_min(NEGLIGIBLE**2)
    axes = (vectors * values.rsqrt().where(kept, 0.0)[:, None])[..., kept.any(0)]
    return axes - axes.mean(1, keepdim=True)


def _with_constant(expansion: Expansion, mean: Tensor, axes: Tensor) -> Readout:
    pad = torch.nn.functional.pad
    return Readout(expansion, pad(axes, (1, 0)), pad(-mean @ axes, (1, 0), value=1.0))


def class_pairs(classes: int, device: torch.device) -> Tensor:
    """[pairs, 2], in the order that all pair axes follow."""
    return torch.triu_indices(classes, classes, 1, device=device).T


def couple(logits: Tensor, sizes: Tensor) -> Tensor:
    """The probabilities [..., classes, items] whose ratios agree best with the pairs' verdicts.

    `logits` [..., pairs, items] favour each pair's first class. `sizes` [..., classes] counts the training items of
    each class, by which the pairs are weighted.
    """
    classes = sizes.shape[-1]
    member = torch.eye(classes, dtype=logits.dtype, device=logits.device)[class_pairs(classes, logits.device)]
    first, second, either = member[:, 0].T, member[:, 1].T, member.sum(1).T
    logits, trials = logits.clamp(-MAX_LOGIT, MAX_LOGIT), either.T @ sizes[..., None]
    wins = first @ (trials * logits.sigmoid()) + second @ (trials * (-logits).sigmoid())
    # This start is exact for verdicts that are consistent; from a uniform one, a sure verdict is approached slowly.
    chances = 1 / (1 + first @ (-logits).exp() + second @ logits.exp())
    for _ in range(ROUNDS):
        chances = wins / (either @ (trials / (either.T @ chances)))
    return chances / chances.sum(-2, keepdim=True)
