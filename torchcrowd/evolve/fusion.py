"""Joining the class probabilities of several networks into one forecast."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from scipy.optimize import minimize_scalar
from sklearn.svm import SVC
from torch import Tensor

from torchcrowd.devices import batch_slices
from torchcrowd.evolve.options import Fusion

SHARPNESS_RANGE = (0.05, 100.0)
LEAST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Fuser:
    """A rule that scores each class; the forecast is the softmax of `sharpness` times the scores.

    Throughout, `outputs` is [members, classes, items] probabilities. Only `svm` has the other fields: one RBF machine
    per class, against the rest, with `support` [vectors, members x classes], `dual` [vectors, classes] and `intercept`
    [classes].
    """

    rule: Fusion
    sharpness: float = 1.0
    gamma: float | None = None
    support: Tensor | None = None
    dual: Tensor | None = None
    intercept: Tensor | None = None

    @classmethod
    def fit(cls, rule: Fusion, outputs: Tensor, targets: Tensor) -> Self:
        """From outputs for items that the members were not trained on, and their `targets` [items, classes].

        Sharpness leaves every label as it is. It is there because narrow members blur the mean, and votes and margins
        are not probabilities.
        """
        fuser = cls._fit_svm(outputs, targets.argmax(1)) if rule == "svm" else cls(rule)
        scores, (items, classes) = fuser.scores(outputs).cpu(), targets.shape
        smoothed = (items * targets.double().cpu() + 1) / (items + classes)  # or a perfect score would be certainty

        def loss(log_sharpness: float) -> float:
            return -float((smoothed * (math.exp(log_sharpness) * scores).log_softmax(1)).sum())

        best = minimize_scalar(loss, bounds=[math.log(bound) for bound in SHARPNESS_RANGE], method="bounded")
        return replace(fuser, sharpness=math.exp(best.x))

    def __call__(self, outputs: Tensor) -> Tensor:
        """Probabilities [items, classes], in float64."""
        return (self.sharpness * self.scores(outputs)).softmax(1)

    def scores(self, outputs: Tensor) -> Tensor:
        """[items, classes]"""
        mean = outputs.double().mean(0).T
        if self.rule == "mean":
            return mean.clamp_min(LEAST_PROBABILITY).log()
        if self.rule == "vote":
            votes = torch.zeros_like(outputs).scatter_(1, outputs.argmax(1, keepdim=True), 1).sum(0).T
            return (votes + mean) / (len(outputs) + 1)  # the mean is under one vote, so it only breaks ties
        assert self.gamma and self.support is not None and self.dual is not None and self.intercept is not None
        support, dual, intercept = (part.to(mean.device) for part in (self.support, self.dual, self.intercept))
        inputs = _svm_inputs(outputs)
        batches = batch_slices(len(inputs), 24 * len(support), inputs.device)
        kernels = ((-self.gamma * torch.cdist(inputs[rows], support).square()).exp() for rows in batches)
        return torch.cat([kernel @ dual for kernel in kernels]) + intercept

    @classmethod
    def _fit_svm(cls, outputs: Tensor, labels: Tensor) -> Self:
        inputs, labels, classes = _svm_inputs(outputs).cpu(), labels.cpu(), outputs.shape[1]
        gamma = 1 / (inputs.shape[1] * float(inputs.var(correction=0)) or 1.0)
        dual, intercept = inputs.new_zeros(len(inputs), classes), inputs.new_zeros(classes)
        for label in range(classes):
            members = labels == label
            if members.all() or not members.any():
                intercept[label] = 2 if members.all() else -2  # beyond the margin
                continue
            machine = SVC(gamma=gamma).fit(inputs.numpy(), members.numpy())
            dual[machine.support_.tolist(), label] = inputs.new_tensor(machine.dual_coef_[0])
            intercept[label] = machine.intercept_[0]
        used = dual.any(1)
        return cls("svm", gamma=gamma, support=inputs[used], dual=dual[used], intercept=intercept)


def _svm_inputs(outputs: Tensor) -> Tensor:
    return outputs.flatten(0, 1).T.double()
