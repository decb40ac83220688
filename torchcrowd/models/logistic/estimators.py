"""The linear and kernel softmax estimators.

`fit` rotates the features, or their kernel, to a `Basis`, chooses the penalty, and calls
`em.solve`, which alternates the raters' M-step with the Newton steps of `solver.SoftmaxBatch`. The
weights found become the module `predictor_`.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings, Scale, class_order
from torchcrowd.devices import batch_slices
from torchcrowd.errors import InputError
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.base import ClassWeight, CrowdClassifier, Target
from torchcrowd.models.inputs import anchor_tensor, fold_tensor, group_array
from torchcrowd.models.logistic.em import SoftmaxProblem, rating_log_likelihood, solve
from torchcrowd.models.logistic.search import as_cv_results, cross_validate, hold_out, inner_folds
from torchcrowd.models.logistic.solver import Basis
from torchcrowd.models.predictors import Kernel, KernelSoftmax, LinearSoftmax, squared_distances
from torchcrowd.options import check_choice, check_range
from torchcrowd.raters.categorical import RATER_MODELS, ExactLabels, default_name

Grid = float | Sequence[float] | None

SEARCH_ITEMS = 5000
KERNELS = ("linear", "polynomial", "rbf")
MULTICLASS = ("multinomial", "pairwise")
MAX_PAIRWISE_CLASSES = 100
GAMMA_GRID = (1 / 8, 1 / 2, 2, 8)  # times 1 / the features' total variance
NEIGHBOUR = 5  # an RBF must be wide enough to reach an item's fifth nearest neighbour


class LogisticEstimator(CrowdClassifier):
    """A subclass supplies the basis.

    `CrowdSoftmax` describes the parameters and the fitted attributes.
    """

    first_grid_steps: ClassVar[range]
    predictor_: LinearSoftmax
    penalty: Grid
    cv: int
    raters: str | None
    max_iter: int
    tol: float
    random_state: int | None

    @abstractmethod
    def _make_basis(self, x: Tensor) -> Basis:
        """A basis for each width to try, from the training items in a random order."""

    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None) -> Self:
        x = self._learn_features(X)
        ratings = self._read(X, y, x.device)
        self._target = Target.of(ratings, self.class_weight)
        self._annotators = ratings.annotators
        self.items_ = ratings.items
        self.notes_ = []
        problem = self._problem(ratings, anchors)
        groups = group_array(groups, ratings)

        labelled = problem.labelled().nonzero()[:, 0].cpu().numpy()
        shuffled = np.random.default_rng(self.random_state).permutation(labelled)
        bases = self._make_basis(x[shuffled])
        self._basis, self.penalty_ = self._choose(
            problem, x, bases, np.sort(shuffled[:SEARCH_ITEMS]), groups
        )
        everything = x.new_ones(1, len(x), dtype=torch.bool)
        solution = solve(
            problem, self._basis.design(x), x.new_full((1, 1), self.penalty_), everything
        )

        self.raters_ = solution.raters
        self.n_iter_ = solution.rounds
        self.objective_ = solution.objective[:, 0].cpu().numpy()
        self.belief_ = self._describe(solution.consensus[0])
        if self.class_weight == "balanced":
            self._target = self._target.balance(solution.log_probs[0].exp().cpu().numpy())
        class_sizes = solution.sizes[0] if problem.pairwise else None
        self.predictor_ = self._target.weigh_predictor(
            self._basis.predictor(solution.weights[0], class_sizes)
        )
        return self._name_classes()

    @torch.no_grad()
    def forecast(self, X: Any, ratings: Ratings | None = None) -> Prediction:
        x = self._known_features(X)
        batches = batch_slices(len(x), 32 * max(self.predictor_.slope.shape), x.device)
        log_probs = torch.cat(
            [self.predictor_.unweighted(x[rows]) for rows in batches]
        ).log_softmax(1)
        scores = None
        if ratings is not None:
            ratings = self._ratings_to_score(X, ratings, log_probs)
            scores = rating_log_likelihood(self.raters_, ratings, log_probs[None])[0]
        return self._target.weigh(self._describe(log_probs.exp(), scores))

    def out_of_fold(self, X: Any, y: Any, fold: np.ndarray, anchors: Any = None) -> Prediction:
        check_is_fitted(self, "belief_")
        x = self._known_features(X)
        ratings = self._read(X, y, x.device)
        problem = self._problem(ratings, anchors)
        design = self._basis.design(x)
        probabilities, scores = hold_out(
            problem, design, self.penalty_, fold_tensor(fold, ratings), ratings
        )
        return self._target.weigh(self._describe(probabilities, scores))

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
        other = share[:, None] * (1 - np.eye(len(share)))
        return self._per_class(1 - (confusion * other).sum(1) / other.sum(0))

    def export_state(self) -> dict[str, Any]:
        """The stored tensors lead with an axis of one kernel width."""
        features = self._export_features()
        slope = self.predictor_.slope.detach()
        expansion = {
            "kernel": "linear",
            "centres": slope.T[:0],
            "gamma": slope.new_ones(1),
            "degree": 2,
        }
        if isinstance(self.predictor_, KernelSoftmax):
            kernel = self.predictor_.kernel
            expansion.update(
                kernel=kernel.name,
                centres=kernel.centres,
                gamma=kernel.gamma[None],
                degree=kernel.degree,
            )
        return {
            "features": features,
            "target": self._target.export(),
            "expansion": expansion,
            "slope": slope[None],
            "intercept": self.predictor_.intercept.detach()[None, None],
            "pair_sizes": self.predictor_.class_sizes,
        }

    def load_state(self, state: dict[str, Any]) -> Self:
        self._load_features(state["features"])
        self._target = Target.load(state["target"])
        expansion = state["expansion"]
        slope = state["slope"][0]
        if expansion["kernel"] == "linear":
            predictor = LinearSoftmax(*slope.shape)
        else:
            shape = {"gamma": float(expansion["gamma"][0]), "degree": expansion["degree"]}
            predictor = KernelSoftmax(
                expansion["centres"], slope.shape[1], expansion["kernel"], **shape
            )
        predictor.set_weights(slope, state["intercept"][0, 0], state["pair_sizes"])
        self.predictor_ = self._target.weigh_predictor(predictor.to(self.device_))
        return self._name_classes()

    def _problem(self, ratings: Ratings, anchors: Any) -> SoftmaxProblem:
        check_range("max_iter", self.max_iter, 1)
        check_range("cv", self.cv, 2)
        raters = self.raters or default_name(
            len(ratings.annotators), ratings.class_count, ratings.scale
        )
        check_choice("raters", raters, RATER_MODELS)
        known = anchor_tensor(anchors, ratings)
        return SoftmaxProblem(
            ratings=ratings, anchors=known, raters=raters, tol=self.tol, max_iter=self.max_iter
        )

    def _choose(
        self, problem: SoftmaxProblem, x: Tensor, bases: Basis, rows: np.ndarray, groups: Any
    ) -> tuple[Basis, float]:
        """The width and penalty under which the held-out ratings of the items at `rows` are
        likeliest.
        """
        penalties = _grid_values("penalty", self.penalty) or self.first_grid_steps
        if len(bases) == 1 and isinstance(self.penalty, int | float | np.number):
            return bases, float(self.penalty)
        if len(rows) < problem.labelled().sum():
            self.notes_.append(
                f"The penalty and any kernel width were chosen on {len(rows):,} random items."
            )
        anchors = None if problem.anchors is None else problem.anchors[rows]
        problem = replace(problem, ratings=problem.ratings[rows], anchors=anchors)
        fold = inner_folds(
            problem.ratings, self.cv, None if groups is None else groups[rows], self.random_state
        )

        table = cross_validate(
            problem, x[rows], bases, fold_tensor(fold, problem.ratings), penalties
        )
        best = int(table["mean_test_score"].argmax())
        self.cv_results_ = as_cv_results(table, bases)
        self.best_params_ = self.cv_results_["params"][best]
        width = int(table["width"][best])
        return bases[width : width + 1], self.best_params_["penalty"]

    def _per_class(self, rates: np.ndarray) -> np.ndarray:
        return rates[:, 1] if len(self.classes_) == 2 else rates


class CrowdSoftmax(LogisticEstimator):
    """A linear softmax and a model of each rater, fitted by EM to minimise the summed loss +
    `penalty` / 2 |W|².

    `penalty` is a number, a list to choose from, or None for a grid that suits the data. The choice
    is by `cv` inner folds, on the held-out probability of the ratings. `raters` names a rater
    model; by default it follows the labels, and plain labels give plain logistic regression.
    `class_weight` (`balanced`, or a weight by class) reweighs the forecasts. `scale` overrides that
    of `y`. EM stops when a round gains under `tol` of the loss.

    After `fit`: `predictor_`, the torch module, with its `coef_` and `intercept_`; `penalty_`, and
    `cv_results_` and `best_params_` if there was a choice; `raters_` with its `confusion_`,
    `sensitivity_` and `specificity_`; and `objective_`, EM's objective by round.
    """

    first_grid_steps = range(0, 4)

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


class KernelLogistic(LogisticEstimator):
    """`CrowdSoftmax` over a kernel: the summed loss + `penalty` / 2 |f|², with an intercept.

    `kernel` is `rbf`, exp(-gamma |x - x'|²); `polynomial`, (gamma x·x' + 1)^`degree`; or `linear`.
    Like `penalty`, `gamma` is a number, a list to choose from, or None for values that suit the
    data. `multiclass` is `multinomial`, or `pairwise` for a binary model per pair of classes,
    coupled. Above `max_centres` items, that many random ones serve as Nyström centres. The other
    parameters and the fitted attributes are `CrowdSoftmax`'s, with `gamma_` for `coef_`.
    """

    first_grid_steps = range(1, 4)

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
        return (
            float(self.predictor_.kernel.gamma)
            if isinstance(self.predictor_, KernelSoftmax)
            else None
        )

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
        """For the RBF kernel, no width so narrow that an item hardly resembles its nearest
        neighbours.
        """
        variance = float((centres - centres[0]).var(0, correction=0).sum()) or 1.0
        if self.kernel == "polynomial":
            return [1 / variance]
        distances = squared_distances(centres, centres)
        near = float(distances.kthvalue(min(NEIGHBOUR + 1, len(centres))).values.median())
        return [step / variance for step in GAMMA_GRID if step < 1 or step * near <= variance]


class MajorityLogistic(CrowdSoftmax):
    """`CrowdSoftmax` on each item's plain vote, which classes that tie share."""

    def __init__(
        self,
        penalty: Grid = None,
        *,
        cv: int = 5,
        class_weight: ClassWeight = None,
        scale: Scale | None = None,
        max_iter: int = 200,
        tol: float = 1e-6,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        super().__init__(
            penalty,
            cv=cv,
            raters=ExactLabels.name,
            class_weight=class_weight,
            scale=scale,
            max_iter=max_iter,
            tol=tol,
            device=device,
            random_state=random_state,
        )

    def _problem(self, ratings: Ratings, anchors: Any) -> SoftmaxProblem:
        votes = ratings.votes()
        leaders = (votes == votes.amax(1, keepdim=True)) & (votes > 0)
        item, vote = leaders.nonzero().unbind(1)
        share = 1 / leaders.sum(1).double()[item]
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
