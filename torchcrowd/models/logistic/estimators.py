"""The linear and kernel softmax estimators."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.devices import batch_slices
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.alignment import align_ratings
from torchcrowd.models.base import ClassWeight, CrowdClassifier, Target, anchor_tensor, fold_tensor, group_array
from torchcrowd.models.logistic.em import Task, rating_log_likelihood, solve
from torchcrowd.models.logistic.search import Scores, climb_penalties, hold_out, inner_folds, score_grid
from torchcrowd.models.logistic.solver import (
    KERNELS,
    Expansion,
    Readout,
    couple,
    kernel_basis,
    linear_basis,
    squared_distances,
)
from torchcrowd.raters.choose import RATER_MODELS, GivenLabels, default_name

Grid = float | Sequence[float] | None

SEARCH_ITEMS = 5000
SEARCH_TOLERANCE = 1e-4

MULTICLASS = ("multinomial", "pairwise")
MAX_PAIRWISE_CLASSES = 100
WIDTH_LADDER = (1 / 8, 1 / 2, 2, 8)  # times 1 / the features' total variance
NEIGHBOUR = 5


class LogisticEstimator(CrowdClassifier):
    """A subclass supplies the basis. `CrowdSoftmax` describes the parameters and the fitted attributes."""

    first_rungs: ClassVar[range]
    penalty: Grid
    cv: int
    raters: str | None
    max_iter: int
    tol: float
    random_state: int | None

    @abstractmethod
    def _make_basis(self, x: Tensor) -> Readout:
        """A basis for each width to try, from the training items in a random order."""

    def fit(self, X: Any, y: Any, groups: Any = None, anchors: Any = None) -> Self:
        x = self._learn_features(X)
        ratings = self._read(X, y, x.device)
        self._target, self._annotators = Target.of(ratings, self.class_weight), ratings.annotators
        self.items_, self.notes_ = ratings.items, []
        task, groups = self._task(ratings, anchors), group_array(groups, ratings)

        shuffled = np.random.default_rng(self.random_state).permutation(task.taught().nonzero()[:, 0].cpu().numpy())
        bases = self._make_basis(x[shuffled])
        self._basis, self.penalty_ = self._choose(task, x, bases, np.sort(shuffled[:SEARCH_ITEMS]), groups)
        everything = x.new_ones(1, len(x), dtype=torch.bool)
        solution = solve(task, self._basis(x), x.new_full((1, 1), self.penalty_), everything)

        self._readout = self._basis.then(solution.weights[0].T)
        self._pair_sizes = solution.sizes[0] if task.pairwise else None
        self.raters_, self.n_iter_ = solution.raters, solution.rounds
        self.objective_ = solution.objective[:, 0].cpu().numpy()
        self.belief_ = self._describe(solution.consensus[0])
        if self.class_weight == "balanced":
            self._target = self._target.balance(solution.log_chances[0].exp().cpu().numpy())
        return self._name_classes()

    @torch.no_grad()
    def forecast(self, X: Any, ratings: Ratings | None = None) -> Prediction:
        x = self._known_features(X)
        logits = self._readout(x)[0]
        log_chances = logits.log_softmax(1) if self._pair_sizes is None else couple(logits.T, self._pair_sizes).T.log()
        scores = None
        if ratings is not None:
            self._require_raters()
            ratings = align_ratings(X, ratings, None)
            self._target.check(ratings, len(x), self._annotators)
            scores = rating_log_likelihood(self.raters_, ratings.to(x.device), log_chances[None])[0]
        return self._target.weigh(self._describe(log_chances.exp(), scores))

    def out_of_fold(self, X: Any, y: Any, fold: np.ndarray, anchors: Any = None) -> Prediction:
        check_is_fitted(self, "belief_")
        x = self._known_features(X)
        ratings = self._read(X, y, x.device)
        task = self._task(ratings, anchors)
        chances, scores = hold_out(task, self._basis(x), self.penalty_, fold_tensor(fold, ratings), ratings)
        return self._target.weigh(self._describe(chances, scores))

    @property
    def confusion_(self) -> np.ndarray:
        """[annotators, truth, said]: the chance of each answer."""
        check_is_fitted(self, "raters_")
        return self.raters_.confusion()[0].detach().cpu().numpy()

    @property
    def sensitivity_(self) -> np.ndarray:
        """[annotators, classes]: the chance of naming a class that is true. Of two classes, the second's only."""
        return self._per_class(self.confusion_.diagonal(axis1=1, axis2=2))

    @property
    def specificity_(self) -> np.ndarray:
        """[annotators, classes]: the chance of not naming a class that is false. Of two classes, the second's only."""
        confusion, share = self.confusion_, np.asarray(self.belief_.probabilities).mean(0) + 1e-12
        other = share[:, None] * (1 - np.eye(len(share)))
        return self._per_class(1 - (confusion * other).sum(1) / other.sum(0))

    def export_state(self) -> dict[str, Any]:
        return {
            "features": self._export_features(),
            "target": self._target.export(),
            "expansion": vars(self._readout.expansion).copy(),
            "slope": self._readout.slope,
            "intercept": self._readout.intercept,
            "pair_sizes": self._pair_sizes,
        }

    def load_state(self, state: dict[str, Any]) -> Self:
        def moved(value: Any) -> Any:
            return value.to(self.device_) if isinstance(value, Tensor) else value

        self._load_features(state["features"])
        self._target, self._pair_sizes = Target.load(state["target"]), moved(state["pair_sizes"])
        expansion = Expansion(**{name: moved(value) for name, value in state["expansion"].items()})
        self._readout = Readout(expansion, moved(state["slope"]), moved(state["intercept"]))
        return self._name_classes()

    def _task(self, ratings: Ratings, anchors: Any) -> Task:
        if self.max_iter < 1 or self.cv < 2:
            raise InputError(f"max_iter is {self.max_iter} and cv is {self.cv}. Give at least 1 and 2.")
        raters = self.raters or default_name(len(ratings.annotators), ratings.class_count, ratings.scale)
        if raters not in RATER_MODELS:
            raise InputError(f"There is no rater model {raters!r}. Choose from {listing(RATER_MODELS)}.")
        known = anchor_tensor(anchors, ratings)
        return Task(ratings=ratings, anchors=known, raters=raters, pairwise=False, tol=self.tol, max_iter=self.max_iter)

    def _choose(self, task: Task, x: Tensor, bases: Readout, rows: np.ndarray, groups: Any) -> tuple[Readout, float]:
        """The width and penalty under which the held-out ratings of the items at `rows` are likeliest."""
        penalties, widths = grid_values("penalty", self.penalty), len(bases.slope)
        if widths == 1 and isinstance(self.penalty, int | float | np.number):
            return bases, float(self.penalty)
        if len(rows) < task.taught().sum():
            self.notes_.append(f"The penalty and any kernel width were chosen on {len(rows):,} random items.")
        anchors = None if task.anchors is None else task.anchors[rows]
        task = replace(task, ratings=task.ratings[rows], anchors=anchors, tol=max(self.tol, SEARCH_TOLERANCE))
        groups = None if groups is None else groups[rows]
        fold = fold_tensor(inner_folds(task.ratings, self.cv, groups, self.random_state), task.ratings)

        results = []
        for batch in batch_slices(widths, 8 * len(rows) * bases.slope.shape[2], x.device):
            design = bases[batch](x[rows], torch.float32)  # twice as fast, and ample for ranking
            if penalties is None:
                scores = climb_penalties(task, design, fold, self.first_rungs)
            else:
                scores = score_grid(task, design, x.new_tensor(penalties).expand(len(design), -1), fold)
            results.append(_tabulate(scores, batch, fold.bincount(task.ratings.totals())))
        table = pd.concat(results, ignore_index=True)
        best = table.loc[table["mean_test_score"].idxmax()]
        self._report(table, bases.expansion)
        return bases[int(best["width"]) : int(best["width"]) + 1], float(best["penalty"])

    def _report(self, table: pd.DataFrame, expansion: Expansion) -> None:
        """The search's results, in scikit-learn's form."""
        tried = table[["penalty"]]
        if expansion.kernel != "linear":
            tried = tried.assign(gamma=expansion.gamma.cpu().numpy()[table["width"]])
        rank = table["mean_test_score"].rank(method="min", ascending=False).astype(int)
        columns = tried.add_prefix("param_").join(table.filter(like="test_score")).assign(rank_test_score=rank)
        self.cv_results_: dict[str, Any] = {name: column.to_numpy() for name, column in columns.items()}
        self.cv_results_["params"] = tried.to_dict("records")
        self.best_params_ = self.cv_results_["params"][rank.argmin()]

    def _per_class(self, rates: np.ndarray) -> np.ndarray:
        return rates[:, 1] if len(self.classes_) == 2 else rates


def grid_values(name: str, grid: Grid) -> list[float] | None:
    """A hyperparameter's values to try, checked."""
    if grid is None:
        return None
    values = np.atleast_1d(np.asarray(grid))
    if (
        values.dtype.kind not in "iuf"
        or values.ndim != 1
        or not len(values)
        or not (np.isfinite(values) & (values > 0)).all()
    ):
        raise InputError(f"{name} is {grid!r}. Give a number above 0, a list of them, or None to have it chosen.")
    return values.astype(float).tolist()


def _tabulate(scores: Scores, widths: slice, counts: Tensor) -> pd.DataFrame:
    """A row per width and penalty. Scores are log probabilities per rating; `counts` has the ratings of each fold."""
    by_fold, ratings = scores.by_fold.flatten(0, 1).cpu().numpy(), counts.clamp_min(1).cpu().numpy()
    table = pd.DataFrame(by_fold / ratings, columns=[f"split{fold}_test_score" for fold in range(len(ratings))])
    return table.assign(
        mean_test_score=by_fold.sum(1) / ratings.sum(),
        std_test_score=(by_fold / ratings).std(1),
        width=np.arange(widths.start, widths.stop).repeat(scores.penalty.shape[1]),
        penalty=scores.penalty.flatten().cpu().numpy(),
    )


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
            raters=GivenLabels.name,
            class_weight=class_weight,
            scale=scale,
            max_iter=max_iter,
            tol=tol,
            device=device,
            random_state=random_state,
        )

    def _task(self, ratings: Ratings, anchors: Any) -> Task:
        votes = ratings.votes()
        leaders = (votes == votes.amax(1, keepdim=True)) & (votes > 0)
        item, vote = leaders.nonzero().unbind(1)
        share = 1 / leaders.sum(1).double()[item]
        return super()._task(replace(ratings, item=item, annotator=item * 0, value=vote, count=share), anchors)
