"""The KLR paper's comparison: KLR, logistic regression and an SVM, on nested training sets of one split."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.folds import assign_folds, group_count
from torchcrowd.models.klr import KernelLogistic
from torchcrowd.models.logistic.validation import inner_folds
from torchcrowd.models.softmax import CrowdSoftmax

TEST_FOLDS, INNER_FOLDS = 4, 5
SVM_KERNELS = {"linear": "linear", "polynomial": "poly", "rbf": "rbf"}
SVM_ITERATIONS = 10**6


@dataclass(frozen=True)
class Split:
    """`test` is a mask. `rank` numbers the other items of each class in a random order, so sizes are nested."""

    test: np.ndarray
    rank: np.ndarray

    @classmethod
    def draw(cls, labels: np.ndarray, groups: np.ndarray | None, seed: int) -> "Split":
        ratings = Ratings.coerce(labels, scale="nominal")
        test = assign_folds(ratings, max(2, min(TEST_FOLDS, group_count(ratings, groups))), groups, seed) == 0
        rank, rng = np.full(len(labels), len(labels)), np.random.default_rng(seed)
        for label in np.unique(labels):
            members = (labels == label) & ~test
            rank[members] = rng.permutation(members.sum())
        return cls(test, rank)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`x` [items, features] may have gaps. `gammas` maps each kernel to its width, or to None."""

    x: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None
    sizes: list[int]
    gammas: dict[str, float | None]
    penalty: float | list[float] | None
    svm_costs: list[float]
    multiclass: str
    device: str
    seed: int

    def score(self, split: Split) -> list[dict[str, Any]]:
        """A row per size, model and kernel, with the accuracy on the split's test items."""
        rows = []
        for size in self.sizes:
            training = split.rank < size
            # The paper's width suits features from 0 to 1: between 48 z-scores, its kernel would be all but 0.
            scaler = make_pipeline(SimpleImputer(strategy="median", keep_empty_features=True), MinMaxScaler())
            x, test_x = scaler.fit_transform(self.x[training]), scaler.transform(self.x[split.test])
            groups = None if self.groups is None else self.groups[training]
            for (model, kernel), fitted in self._fit_all(x, self.labels[training], groups).items():
                accuracy = (fitted.predict(test_x) == self.labels[split.test]).mean()
                rows.append({"model": model, "kernel": kernel, "size": size, "accuracy": accuracy})
        return rows

    def _fit_all(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> dict[tuple[str, str], Any]:
        shared: dict[str, Any] = {"penalty": self.penalty, "device": self.device, "random_state": self.seed}
        fitted = {("logistic", "linear"): CrowdSoftmax(**shared).fit(x, y, groups)}
        for kernel, gamma in self.gammas.items():
            klr = KernelLogistic(kernel, gamma=gamma, multiclass=self.multiclass, **shared)
            svm = SVC(kernel=SVM_KERNELS[kernel], gamma=gamma or 1, degree=2, coef0=1, max_iter=SVM_ITERATIONS)
            fitted |= {("klr", kernel): klr.fit(x, y, groups), ("svm", kernel): self._tune(svm, x, y, groups)}
        return fitted

    def _tune(self, svm: SVC, x: np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> SVC:
        """The cost with the best inner accuracy, on the folds that the logistic models use."""
        fold = inner_folds(Ratings.coerce(y, scale="nominal"), INNER_FOLDS, groups, self.seed)
        splits = [fold != number for number in np.unique(fold) if len(np.unique(y[fold != number])) > 1]

        def right(cost: float) -> int:
            svm.set_params(C=cost)
            return sum((svm.fit(x[kept], y[kept]).predict(x[~kept]) == y[~kept]).sum() for kept in splits)

        return svm.set_params(C=max(self.svm_costs, key=right)).fit(x, y)
