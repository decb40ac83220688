"""`learning_curve`: KLR, logistic regression and an SVM under three kernels, as the training set
grows.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC

from torchcrowd.data.ratings import Ratings
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.features.options import FeatureOptions
from torchcrowd.models.logistic.estimators import CrowdSoftmax, KernelLogistic
from torchcrowd.models.logistic.search import inner_folds
from torchcrowd.options import subset
from torchcrowd.papers.data import load_classes, measure_examples, run_all
from torchcrowd.report.figures import Picture, new_figure
from torchcrowd.report.page import Section, Tabular
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.schema import LearningCurveConfig

TEST_FOLDS = 4
INNER_FOLDS = 5
SVM_KERNELS = {"linear": "linear", "polynomial": "poly", "rbf": "rbf"}
SVM_ITERATIONS = 10**6
NAMES = {"klr": "KLR", "svm": "SVM", "logistic": "logistic regression"}


def run(config: LearningCurveConfig, context: Context) -> Outcome:
    dataset, ratings = load_classes(config)
    labels = ratings.votes().argmax(1).numpy()
    splits = [
        NestedSplit.draw(labels, dataset.groups, config.seed + repeat)
        for repeat in range(config.repeats)
    ]
    sizes = _possible_sizes(config.sizes, splits, np.asarray(ratings.classes)[labels], context)
    examples = measure_examples(dataset, subset(config, FeatureOptions), "subband", context)

    widths = {"linear": None, "polynomial": 1.0, "rbf": 1 / (2 * config.sigma**2)}
    comparison = Comparison(
        x=examples.table.to_numpy(),
        labels=labels,
        groups=dataset.groups,
        sizes=sizes,
        gammas={kernel: widths[kernel] for kernel in config.kernels},
        penalty=config.penalty[0]
        if config.penalty and len(config.penalty) == 1
        else config.penalty,
        svm_costs=config.svm_costs,
        multiclass=config.multiclass,
        device=context.device,
        seed=config.seed,
    )
    by_split = run_all(comparison.score, splits, "Comparing classifiers", context)
    scores = pd.DataFrame([row for rows in by_split for row in rows])
    return _write(scores, dataset.groups is not None, context)


@dataclass(frozen=True)
class NestedSplit:
    """`test` is a mask.

    `rank` numbers the other items of each class in a random order, so sizes are nested.
    """

    test: np.ndarray
    rank: np.ndarray

    @classmethod
    def draw(cls, labels: np.ndarray, groups: np.ndarray | None, seed: int) -> "NestedSplit":
        ratings = Ratings.coerce(labels, scale="nominal")
        test = assign_folds(ratings, TEST_FOLDS, groups, seed, at_most=True) == 0
        rank = np.full(len(labels), len(labels))
        rng = np.random.default_rng(seed)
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

    def score(self, split: NestedSplit) -> list[dict[str, Any]]:
        """A row per size, model and kernel, with the accuracy on the split's test items."""
        rows = []
        for size in self.sizes:
            training = split.rank < size
            # The paper's width suits features from 0 to 1: between 48 z-scores, its kernel would be
            # all but 0.
            scaler = make_pipeline(
                SimpleImputer(strategy="median", keep_empty_features=True), MinMaxScaler()
            )
            x = scaler.fit_transform(self.x[training])
            test_x = scaler.transform(self.x[split.test])
            groups = None if self.groups is None else self.groups[training]
            for (model, kernel), fitted in self._fit_all(x, self.labels[training], groups).items():
                accuracy = (fitted.predict(test_x) == self.labels[split.test]).mean()
                rows.append({"model": model, "kernel": kernel, "size": size, "accuracy": accuracy})
        return rows

    def _fit_all(
        self, x: np.ndarray, y: np.ndarray, groups: np.ndarray | None
    ) -> dict[tuple[str, str], Any]:
        shared: dict[str, Any] = {
            "penalty": self.penalty,
            "device": self.device,
            "random_state": self.seed,
        }
        fitted = {("logistic", "linear"): CrowdSoftmax(**shared).fit(x, y, groups)}
        for kernel, gamma in self.gammas.items():
            klr = KernelLogistic(kernel, gamma=gamma, multiclass=self.multiclass, **shared)
            svm = SVC(
                kernel=SVM_KERNELS[kernel],
                gamma=gamma or 1,
                degree=2,
                coef0=1,
                max_iter=SVM_ITERATIONS,
            )
            fitted["klr", kernel] = klr.fit(x, y, groups)
            fitted["svm", kernel] = self._tune(svm, x, y, groups)
        return fitted

    def _tune(self, svm: SVC, x: np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> SVC:
        """The cost with the best inner accuracy, on the folds that the logistic models use."""
        fold = inner_folds(Ratings.coerce(y, scale="nominal"), INNER_FOLDS, groups, self.seed)
        splits = [
            fold != number for number in np.unique(fold) if len(np.unique(y[fold != number])) > 1
        ]

        def right(cost: float) -> int:
            svm.set_params(C=cost)
            return sum(
                (svm.fit(x[kept], y[kept]).predict(x[~kept]) == y[~kept]).sum() for kept in splits
            )

        return svm.set_params(C=max(self.svm_costs, key=right)).fit(x, y)


def _possible_sizes(
    sizes: list[int], splits: list[NestedSplit], labels: np.ndarray, context: Context
) -> list[int]:
    """Those that the rarest class can fill in every split."""
    in_training = pd.DataFrame([~split.test for split in splits]).T
    supply = in_training.groupby(labels).sum().min(axis=1)
    limit = f"{supply.min()} training items, the fewest that class {supply.idxmin()} has in a split"
    possible = sorted({size for size in sizes if size <= supply.min()})
    if not possible:
        raise InputError(
            f"All of --sizes are above {limit}. Pass smaller sizes, or add items in more groups."
        )
    if left_out := sorted(set(sizes) - set(possible)):
        context.warn(f"The sizes {listing(left_out)} are left out: they are above {limit}.")
    return possible


def _write(scores: pd.DataFrame, grouped: bool, context: Context) -> Outcome:
    by_point = scores.groupby(["model", "kernel", "size"])["accuracy"]
    curve = pd.DataFrame({"accuracy": by_point.mean(), "sd": by_point.std(ddof=0)}).reset_index()
    grid = (
        curve.pivot_table("accuracy", ["model", "kernel"], "size").rename(columns=str).reset_index()
    )
    picture = _plot(curve)
    write_table(curve, context.folder / "curve.csv")
    picture.figure.savefig(context.folder / "curve.png", dpi=150)
    split = (
        "No group is on both sides of a split."
        if grouped
        else "The splits assume independent items."
    )
    caption = (
        "Mean test accuracy against the labels, or the raters' plain vote, by items per class. "
        f"{split}"
    )
    largest = curve[curve["size"] == curve["size"].max()]
    return Outcome(
        title="Learning curves",
        metrics={"curve": curve.to_dict("records")},
        sections=[Section("Accuracy by training size", [picture, Tabular(grid, caption)])],
        summary=grid,
        headline=largest.groupby("model")["accuracy"].max().add_suffix("_accuracy").to_dict(),
    )


def _plot(curve: pd.DataFrame) -> Picture:
    """A panel per kernel, with logistic regression in each.

    `curve` has model, kernel, size, accuracy and sd.
    """
    kernels = curve.loc[curve["model"] == "klr", "kernel"].unique()
    figure, _ = new_figure(3.2 * len(kernels), 3.2, columns=len(kernels))
    for panel, kernel in zip(figure.axes, kernels, strict=True):
        for model, name in NAMES.items():
            line = curve[
                (curve["model"] == model) & ((curve["kernel"] == kernel) | (model == "logistic"))
            ]
            panel.plot(line["size"], line["accuracy"], ".-", label=name, linewidth=1.3)
            panel.fill_between(
                line["size"],
                line["accuracy"] - line["sd"],
                line["accuracy"] + line["sd"],
                alpha=0.12,
            )
        panel.set(title=kernel, xlabel="training items per class")
        if panel is not figure.axes[0]:
            panel.sharey(figure.axes[0])
    figure.axes[0].set(ylabel="test accuracy")
    figure.axes[-1].legend(fontsize=8, frameon=False, loc="lower right")
    return Picture(
        figure, "Lines are means over the splits; bands are one standard deviation either way."
    )
