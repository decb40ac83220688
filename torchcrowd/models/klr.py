"""Kernel logistic regression, from plain labels or from several raters."""

from dataclasses import replace
from typing import Any

from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.errors import InputError, listing
from torchcrowd.models.logistic.basis import KERNELS, Expansion, Readout, kernel_basis, linear_basis, squared_distances
from torchcrowd.models.logistic.em import Task
from torchcrowd.models.logistic.estimator import Grid, LogisticEstimator, grid_values
from torchcrowd.models.target import ClassWeight

MULTICLASS = ("multinomial", "pairwise")
MAX_PAIRWISE_CLASSES = 100
WIDTH_LADDER = (1 / 8, 1 / 2, 2, 8)  # times 1 / the features' total variance
NEIGHBOUR = 5


class KernelLogistic(LogisticEstimator):
    """`CrowdSoftmax` over a kernel: the summed loss + `penalty` / 2 |f|², with an intercept.

    `kernel` is `rbf`, exp(-gamma |x - x'|²); `polynomial`, (gamma x·x' + 1)^`degree`; or `linear`. Like `penalty`,
    `gamma` is a number, a list to choose from, or None for values that suit the data. `multiclass` is `multinomial`, or
    `pairwise` for a binary model per pair of classes, coupled. Above `max_centres` items, that many random ones serve
    as Nyström centres. The other parameters and the fitted attributes are `CrowdSoftmax`'s, with `gamma_` for `coef_`.
    """

    first_rungs = range(1, 4)

    def __init__(
        self,
        kernel: str = "rbf",
        *,
        gamma: Grid = None,
        penalty: Grid = None,
        degree: int = 2,
        multiclass: str = "multinomial",
        max_centres: int = 1500,
        cv: int = 5,
        raters: str | None = None,
        class_weight: ClassWeight = None,
        scale: Scale | None = None,
        max_iter: int = 200,
        tol: float = 1e-6,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.kernel = kernel
        self.gamma = gamma
        self.penalty = penalty
        self.degree = degree
        self.multiclass = multiclass
        self.max_centres = max_centres
        self.cv = cv
        self.raters = raters
        self.class_weight = class_weight
        self.scale = scale
        self.max_iter = max_iter
        self.tol = tol
        self.device = device
        self.random_state = random_state

    @property
    def gamma_(self) -> float | None:
        """The width in use; None for the linear kernel."""
        check_is_fitted(self, "classes_")
        return None if self.kernel == "linear" else float(self._readout.expansion.gamma[0])

    def _core_seconds(self, items: int, features: int) -> float:
        centres = features if self.kernel == "linear" else min(items, self.max_centres)
        return centres**2 * (items + 10 * centres) / 1e10

    def _task(self, ratings: Ratings, anchors: Any) -> Task:
        if self.multiclass not in MULTICLASS:
            raise InputError(f"multiclass is {self.multiclass!r}. Choose from {listing(MULTICLASS)}.")
        pairwise = self.multiclass == "pairwise" and ratings.class_count > 2
        if pairwise and ratings.class_count > MAX_PAIRWISE_CLASSES:
            raise InputError(
                f"Pairwise coupling takes at most {MAX_PAIRWISE_CLASSES} classes, not {ratings.class_count}. "
                "Use multinomial."
            )
        return replace(super()._task(ratings, anchors), pairwise=pairwise)

    def _make_basis(self, x: Tensor) -> Readout:
        if self.kernel not in KERNELS:
            raise InputError(f"There is no kernel {self.kernel!r}. Choose from {listing(KERNELS)}.")
        if self.max_centres < 2 or self.degree < 1 or self.degree % 1:
            raise InputError("max_centres must be at least 2, and degree a whole number from 1.")
        if self.kernel == "linear":
            if self.gamma is not None:
                raise InputError("The linear kernel has no width. Drop gamma, or choose another kernel.")
            return linear_basis(x)
        centres = x[: self.max_centres].clone()
        if len(centres) < len(x):
            self.notes_.append(
                f"The kernel is exact up to {len(centres):,} items, and there are {len(x):,}. "
                f"{len(centres):,} random ones serve as Nyström centres."
            )
        gammas = grid_values("gamma", self.gamma) or self._default_gammas(centres)
        return kernel_basis(Expansion(self.kernel, centres, x.new_tensor(gammas), self.degree))

    def _default_gammas(self, centres: Tensor) -> list[float]:
        """For the RBF kernel, no width so narrow that an item hardly resembles its nearest neighbours."""
        variance = float((centres - centres[0]).var(0, correction=0).sum()) or 1.0
        if self.kernel == "polynomial":
            return [1 / variance]
        distances = squared_distances(centres, centres)
        near = float(distances.kthvalue(min(NEIGHBOUR + 1, len(centres))).values.median())
        return [step / variance for step in WIDTH_LADDER if step < 1 or step * near <= variance]
