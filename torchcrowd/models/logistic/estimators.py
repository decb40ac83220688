"""The linear and kernel softmax estimators.

`fit` rotates the features, or their kernel, to a `Basis`, chooses the penalty, and calls
`em.solve`, which alternates the raters' M-step with the Newton steps of `solver.SoftmaxBatch`. The
weights found become the module `predictor_`.
"""

from collections.abc import Sequence
from dataclasses import field, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings, class_order
from torchcrowd.devices import batch_slices
from torchcrowd.errors import InputError
from torchcrowd.evaluation.folds import inner_folds
from torchcrowd.models.base import CrowdClassifier, estimator
from torchcrowd.models.inputs import anchor_tensor, fold_tensor, group_array
from torchcrowd.models.logistic.em import (
    SoftmaxProblem,
    cross_validate,
    hold_out,
    rating_log_likelihood,
    solve,
)
from torchcrowd.models.logistic.solver import Basis
from torchcrowd.models.predictors import Kernel, LinearSoftmax, fitted_softmax, squared_distances
from torchcrowd.options import check_choice, check_range
from torchcrowd.raters.base import is_labelled
from torchcrowd.raters.categorical import RATER_MODELS, ExactLabels, default_name

Grid = float | Sequence[float] | None

SEARCH_ITEMS = 5000
KERNELS = ("linear", "polynomial", "rbf")
MULTICLASS = ("multinomial", "pairwise")
MAX_PAIRWISE_CLASSES = 100
GAMMA_GRID = (1 / 8, 1 / 2, 2, 8)  # times 1 / the features' total variance
NEIGHBOUR = 5  # an RBF must be wide enough to reach an item's fifth nearest neighbour


@estimator
class LogisticEstimator(CrowdClassifier):
    """`CrowdSoftmax` describes the parameters and the fitted attributes.

    A subclass defines `first_grid_steps`, where the search for a penalty starts, and
    `_make_basis(x)`: a basis for each width to try, from the training items in a random order.
    """

    penalty: Grid = None
    cv: int = 5
    raters: str | None = None
    max_iter: int = 200
    tol: float = 1e-6

    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None) -> Self:
        x, ratings = self._start_fit(X, y)
        problem = self._problem(ratings, anchors)
        groups = group_array(groups, ratings)

        labelled = is_labelled(problem.ratings, problem.anchors)
        rng = np.random.default_rng(self.random_state)
        shuffled = rng.permutation(np.flatnonzero(labelled.cpu()))
        bases = self._make_basis(x[shuffled])
        self._basis, self.penalty_ = self._choose(problem, x, bases, shuffled, groups)
        penalty = x.new_full((1, 1), self.penalty_)
        solution = solve(problem, self._basis.design(x), penalty, labelled[None])

        self.raters_ = solution.raters
        self.n_iter_ = solution.rounds
        self.objective_ = solution.objective[:, 0].cpu().numpy()
        class_sizes = solution.sizes[0] if problem.pairwise else None
        predictor = self._basis.predictor(solution.weights[0], class_sizes)
        return self._finish_fit(predictor, solution.log_probs[0].exp(), solution.consensus[0])

    @property
    def confusion_(self) -> np.ndarray:
        """[annotators, truth, observed]: each answer's probability, as in `declared_classes_`."""
        check_is_fitted(self, "raters_")
        return self.raters_.confusion()[0].detach().cpu().numpy()

    @property
    def sensitivity_(self) -> np.ndarray:
        """[annotators, classes]: how often a true class is named.

        Of two classes, the second declared.
        """
        return self._per_class(self.confusion_.diagonal(axis1=1, axis2=2))

    @property
    def specificity_(self) -> np.ndarray:
        """[annotators, classes]: how often a false class is not named.

        Of two classes, the second declared.
        """
        confusion = self.confusion_
        share = np.asarray(self.belief_.probabilities).mean(0) + 1e-12
        negatives = share[:, None] * (1 - np.eye(len(share)))
        false_positive_rate = (confusion * negatives).sum(1) / negatives.sum(0)
        return self._per_class(1 - false_positive_rate)

    def _logits(self, x: Tensor) -> Tensor:
        batches = batch_slices(len(x), 32 * max(self.predictor_.slope.shape), x.device)
        return torch.cat([self.predictor_.unweighted(x[rows]) for rows in batches])

    def _log_likelihood(self, ratings: Ratings, log_probs: Tensor) -> Tensor:
        return rating_log_likelihood(self.raters_, ratings, log_probs[None])[0]

    def _hold_out(
        self, x: Tensor, ratings: Ratings, fold: Tensor, anchors: Any
    ) -> tuple[Tensor, Tensor]:
        problem = self._problem(ratings, anchors)
        return hold_out(problem, self._basis.design(x), self.penalty_, fold, ratings)

    def _export_predictor(self) -> dict[str, Any]:
        """The stored tensors lead with an axis of one kernel width."""
        predictor, kernel = self.predictor_, self.predictor_.kernel
        expansion: dict[str, Any] = {"kernel": "linear"}
        if isinstance(kernel, Kernel):
            expansion = {
                "kernel": kernel.name,
                "centres": kernel.centres,
                "gamma": kernel.gamma[None],
                "degree": kernel.degree,
            }
        return {
            "expansion": expansion,
            "slope": predictor.slope.detach()[None],
            "intercept": predictor.intercept.detach()[None, None],
            "pair_sizes": predictor.class_sizes,
        }

    def _load_predictor(self, state: dict[str, Any]) -> LinearSoftmax:
        stored = state["expansion"]
        kernel = None
        if stored["kernel"] != "linear":
            kernel = Kernel(stored["kernel"], stored["centres"], stored["gamma"], stored["degree"])
        return fitted_softmax(
            state["slope"][0], state["intercept"][0, 0], state["pair_sizes"], kernel
        )

    def _problem(self, ratings: Ratings, anchors: Any) -> SoftmaxProblem:
        check_range("max_iter", self.max_iter, 1)
        check_range("cv", self.cv, 2)
        raters = self.raters or default_name(
            len(ratings.annotators), ratings.class_count, ratings.scale
        )
        check_choice("raters", raters, RATER_MODELS)
        return SoftmaxProblem(
            ratings=ratings,
            anchors=anchor_tensor(anchors, ratings),
            raters=raters,
            tol=self.tol,
            max_iter=self.max_iter,
        )

    def _choose(
        self, problem: SoftmaxProblem, x: Tensor, bases: Basis, shuffled: np.ndarray, groups: Any
    ) -> tuple[Basis, float]:
        """The width and penalty under which the held-out ratings are likeliest.

        `shuffled` has the rows of the labelled items, in a random order.
        """
        penalties = _grid_values("penalty", self.penalty) or self.first_grid_steps
        if len(bases) == 1 and isinstance(self.penalty, Real):
            return bases, float(self.penalty)
        rows = np.sort(shuffled[:SEARCH_ITEMS])
        if len(rows) < len(shuffled):
            self.notes_.append(
                f"The penalty and any kernel width were chosen on {len(rows):,} random items."
            )
        ratings = problem.ratings[rows]
        anchors = None if problem.anchors is None else problem.anchors[rows]
        groups = None if groups is None else groups[rows]
        fold = fold_tensor(inner_folds(ratings, self.cv, groups, self.random_state), ratings)
        sample = replace(problem, ratings=ratings, anchors=anchors)

        self.cv_results_, widths = cross_validate(sample, x[rows], bases, fold, penalties)
        best = np.nanargmax(self.cv_results_["mean_test_score"])
        self.best_params_ = self.cv_results_["params"][best]
        width = widths[best]
        return bases[width : width + 1], self.best_params_["penalty"]

    def _per_class(self, rates: np.ndarray) -> np.ndarray:
        return rates[:, 1] if len(self.classes_) == 2 else rates


@estimator
class CrowdSoftmax(LogisticEstimator):
    """A linear softmax and a model of each rater, fitted together by EM.

    It minimises the summed loss + `penalty` / 2 |W|². `penalty` is a number, a list to choose from,
    or None for a grid that suits the data. The choice is by `cv` inner folds, on the held-out
    probability of the ratings. `raters` names a rater model; by default it follows the labels, and
    plain labels give plain logistic regression.
    `class_weight` (`balanced`, or a weight by class) reweighs the forecasts. `scale` overrides that
    of `y`. EM stops when a round gains under `tol` of the loss.

    After `fit`: `predictor_`, the torch module, with its `coef_` and `intercept_`; `penalty_`, and
    `cv_results_` and `best_params_` if there was a choice; `raters_` with its `confusion_`,
    `sensitivity_` and `specificity_`; and `objective_`, EM's objective by round.
    """

    penalty: Grid = field(default=None, kw_only=False)

    first_grid_steps = range(0, 4)

    @property
    def coef_(self) -> np.ndarray:
        """[classes, features], as in `classes_`; for two classes [1, features], for the second."""
        check_is_fitted(self, "classes_")
        return self._by_class(self.predictor_.slope)

    @property
    def intercept_(self) -> np.ndarray:
        check_is_fitted(self, "classes_")
        return self._by_class(self.predictor_.intercept[None])[:, 0]

    def _by_class(self, weights: Tensor) -> np.ndarray:
        rows = weights.T.detach().cpu().numpy()[class_order(self.declared_classes_)]
        return np.diff(rows, axis=0) if len(rows) == 2 else rows

    def _core_seconds(self, items: int, features: int) -> float:
        return features**2 * (items + 5 * min(items, features)) / 2e10 + items * features / 1e7

    def _make_basis(self, x: Tensor) -> Basis:
        return Basis.of_features(x)


@estimator
class KernelLogistic(LogisticEstimator):
    """`CrowdSoftmax` over a kernel: the summed loss + `penalty` / 2 |f|², with an intercept.

    `kernel` is `rbf`, exp(-gamma |x - x'|²); `polynomial`, (gamma x·x' + 1)^`degree`; or `linear`.
    Like `penalty`, `gamma` is a number, a list to choose from, or None for values that suit the
    data. `multiclass` is `multinomial`, or `pairwise` for a binary model per pair of classes,
    coupled. Above `max_centres` items, that many random ones serve as Nyström centres. The other
    parameters and the fitted attributes are `CrowdSoftmax`'s, with `gamma_` for `coef_`.
    """

    kernel: str = field(default="rbf", kw_only=False)
    gamma: Grid = None
    degree: int = 2
    multiclass: str = "multinomial"
    max_centres: int = 1500

    first_grid_steps = range(1, 4)

    @property
    def gamma_(self) -> float | None:
        """The width in use; None for the linear kernel."""
        check_is_fitted(self, "classes_")
        kernel = self.predictor_.kernel
        return float(kernel.gamma) if isinstance(kernel, Kernel) else None

    def _core_seconds(self, items: int, features: int) -> float:
        centres = features if self.kernel == "linear" else min(items, self.max_centres)
        return centres**2 * (items + 10 * centres) / 1e10

    def _problem(self, ratings: Ratings, anchors: Any) -> SoftmaxProblem:
        check_choice("multiclass", self.multiclass, MULTICLASS)
        pairwise = self.multiclass == "pairwise" and ratings.class_count > 2
        if pairwise and ratings.class_count > MAX_PAIRWISE_CLASSES:
            raise InputError(
                f"Pairwise coupling takes at most {MAX_PAIRWISE_CLASSES} classes, not "
                f"{ratings.class_count}. Use multinomial."
            )
        return replace(super()._problem(ratings, anchors), pairwise=pairwise)

    def _make_basis(self, x: Tensor) -> Basis:
        check_choice("kernel", self.kernel, KERNELS)
        check_range("max_centres", self.max_centres, 2)
        if self.degree < 1 or self.degree % 1:
            raise InputError(f"degree is {self.degree}. Give a whole number from 1.")
        if self.kernel == "linear":
            if self.gamma is not None:
                raise InputError(
                    "The linear kernel has no width. Drop gamma, or choose another kernel."
                )
            return Basis.of_features(x)
        centres = x[: self.max_centres].clone()
        if len(centres) < len(x):
            self.notes_.append(
                f"The kernel is exact up to {len(centres):,} items, and there are {len(x):,}. "
                f"{len(centres):,} random ones serve as Nyström centres."
            )
        gammas = _grid_values("gamma", self.gamma) or self._default_gammas(centres)
        return Basis.of_kernel(Kernel(self.kernel, centres, x.new_tensor(gammas), self.degree))

    def _default_gammas(self, centres: Tensor) -> list[float]:
        """For the RBF kernel, none so narrow that an item hardly resembles its neighbours."""
        variance = float((centres - centres[0]).var(0, correction=0).sum()) or 1.0
        if self.kernel == "polynomial":
            return [1 / variance]
        distances = squared_distances(centres, centres)
        near = float(distances.kthvalue(min(NEIGHBOUR + 1, len(centres))).values.median())
        return [step / variance for step in GAMMA_GRID if step < 1 or step * near <= variance]


@estimator
class MajorityLogistic(CrowdSoftmax):
    """`CrowdSoftmax` on each item's plain vote, which classes that tie share."""

    raters: str = field(default=ExactLabels.name, init=False)

    def _problem(self, ratings: Ratings, anchors: Any) -> SoftmaxProblem:
        votes = ratings.votes()
        is_top = (votes == votes.amax(1, keepdim=True)) & (votes > 0)
        item, vote = is_top.nonzero().unbind(1)
        share = 1 / is_top.sum(1).double()[item]
        plain_vote = replace(ratings, item=item, annotator=item * 0, value=vote, count=share)
        return super()._problem(plain_vote, anchors)


def _grid_values(name: str, grid: Grid) -> list[float] | None:
    """A hyperparameter's values to try, checked."""
    if grid is None:
        return None
    values = np.atleast_1d(np.asarray(grid))
    are_numbers = values.dtype.kind in "iuf" and values.ndim == 1 and len(values) > 0
    if not (are_numbers and (np.isfinite(values) & (values > 0)).all()):
        raise InputError(
            f"{name} is {grid!r}. Give a number above 0, a list of them, or None to have it chosen."
        )
    return values.astype(float).tolist()
