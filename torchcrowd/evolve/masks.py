"""Feature masks as genomes: the first generation, and keeping every child within the cap."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pymoo.core.problem import Problem
from pymoo.core.repair import Repair
from torch import Tensor

from torchcrowd.evolve.subsets import standardise
from torchcrowd.models.discriminant import Discriminant

KEPT_PER_ROUND = 0.8


def screen_features(x: Tensor, targets: Tensor, most: int) -> Tensor:
    """The columns, in order, of the `most` features that each alone go most closely with `targets` [items, outputs]."""
    z, outputs = standardise(x, x[:0])[0], standardise(targets.double(), targets[:0])[0]
    return (z.T @ outputs).square().sum(1).argsort(descending=True, stable=True)[:most].sort().values


def rank_features(model: Discriminant) -> np.ndarray:
    """[features], best first, by recursive elimination: refit, drop the smallest weights, repeat."""
    order = torch.arange(model.features, device=model.cross.device)
    size = model.features
    while size > 1:
        weights = model.weights(order[None, :size])[0]
        order[:size] = order[:size][weights.square().sum(1).argsort(descending=True, stable=True)]
        size = int(size * KEPT_PER_ROUND)
    return order.cpu().numpy()


def ranked_masks(rankings: Sequence[np.ndarray], population: int, cap: int) -> np.ndarray:
    """[population, features]: the best features of each ranking in turn, from 1 to `cap` of them."""
    sizes = np.linspace(1, np.sqrt(cap), population) ** 2  # denser where one feature more matters more
    places = [ranking.argsort() for ranking in rankings]
    return np.array([places[member % len(places)] < round(size) for member, size in enumerate(sizes)])


class CountRepair(Repair):
    """Drops random features from a mask over the cap, and gives an empty mask one."""

    def __init__(self, cap: int) -> None:
        super().__init__()
        self.cap = cap

    def _do(self, problem: Problem, X: np.ndarray, *, random_state: Any, **_: Any) -> np.ndarray:
        counts = X.sum(1)
        for member in np.flatnonzero(counts > self.cap):
            surplus = random_state.choice(np.flatnonzero(X[member]), counts[member] - self.cap, replace=False)
            X[member, surplus] = False
        empty = np.flatnonzero(counts == 0)
        X[empty, random_state.integers(X.shape[1], size=len(empty))] = True
        return X
