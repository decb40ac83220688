"""`learning_curve`: KLR, logistic regression and an SVM, as the training set grows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC

from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.folds import INNER_FOLDS, assign_folds, inner_folds
from torchcrowd.models.logistic.estimators import CrowdSoftmax, KernelLogistic
from torchcrowd.models.preprocess import Examples
from torchcrowd.papers import load_classes, measure_examples, run_all
from torchcrowd.report.figures import Picture, new_figure
from torchcrowd.report.page import Outcome, Section
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import LearningCurveConfig

TEST_FOLDS = 4
SVM_KERNELS = {"linear": "linear", "polynomial": "poly", "rbf": "rbf"}
SVM_ITERATIONS = 10**6
NAMES = {"klr": "KLR", "svm": "SVM", "logistic": "logistic regression"}


def run(config: LearningCurveConfig, context: Context) -> Outcome:
    dataset, ratings = load_classes(config)
    labels = ratings.votes().argmax(1).numpy()
    seeds = range(config.seed, config.seed + config.repeats)
    splits = [nested_split(labels, dataset.groups, seed) for seed in seeds]
    sizes = _possible_sizes(config.sizes, splits, np.asarray(ratings.classes)[labels], context)
    examples, recorded = measure_examples(dataset, config, "subband", context)
    classifiers = Classifiers(examples, labels, sizes, config, context.device)
    scores = run_all(
        [partial(classifiers.score, split) for split in splits], "Comparing classifiers", context
    )

    by_point = scores.groupby(["model", "kernel", "size"])["accuracy"]
    curve = pd.DataFrame({"accuracy": by_point.mean(), "sd": by_point.std(ddof=0)}).reset_index()
    grid = by_point.mean().unstack().rename(columns=str).reset_index()
    picture = _plot(curve)
    picture.figure.savefig(context.folder / "curve.png", dpi=150)
    caption = (
        "Mean test accuracy against the labels, or the raters' plain vote, by items per class. "
    )
    if dataset.groups is None:
        caption += "The splits assume independent items."
    else:
        caption += "No group is on both sides of a split."
    best = grid.groupby("model")[str(sizes[-1])].max()
    section = Section(
        "Accuracy by training size",
        [picture, caption, grid],
        finding=f"With {sizes[-1]:,} training items a class, {NAMES[best.idxmax()]} is the most "
        f"accurate, at {best.max():.2f}.",
        advice="Where a curve in the report still rises, more labelled items would help.",
    )
    return Outcome(
        "Learning curves",
        {"curve.csv": curve},
        metrics={"curve": curve.to_dict("records")} | recorded,
        sections=[section],
        headline=best.add_suffix("_accuracy").to_dict(),
    )


def nested_split(labels: np.ndarray, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """[items]: a random rank within the class, so that sizes are nested. A test item's is inf."""
    ratings = Ratings.coerce(labels, scale="nominal")
    is_training = assign_folds(ratings, TEST_FOLDS, groups, seed, at_most=True) > 0
    rank = np.full(len(labels), np.inf)
    rng = np.random.default_rng(seed)
    for label in np.unique(labels):
        members = (labels == label) & is_training
        rank[members] = rng.permutation(members.sum())
    return rank


@dataclass(frozen=True)
class Classifiers:
    """Those to compare, at each of the `sizes`. `labels` [items] holds the raters' plain vote."""

    examples: Examples
    labels: np.ndarray
    sizes: list[int]
    config: LearningCurveConfig
    device: str

    def score(self, split: np.ndarray) -> list[dict[str, Any]]:
        """A row per size, model and kernel, with the accuracy on the split's test items."""
        features, groups = self.examples.table.to_numpy(), self.examples.groups
        # The paper's width suits features from 0 to 1: between 48 z-scores, its kernel is about 0.
        imputer = SimpleImputer(strategy="median", keep_empty_features=True)
        scaler = make_pipeline(imputer, MinMaxScaler())
        test, rows = np.isinf(split), []
        for size in self.sizes:
            training = split < size
            x = scaler.fit_transform(features[training])
            test_x = scaler.transform(features[test])
            training_groups = None if groups is None else groups[training]
            for model, kernel, fitted in self._fit_all(x, self.labels[training], training_groups):
                accuracy = (fitted.predict(test_x) == self.labels[test]).mean()
                rows.append({"model": model, "kernel": kernel, "size": size, "accuracy": accuracy})
        return rows

    def _fit_all(self, x: np.ndarray, y: np.ndarray, groups: Any) -> Iterator[tuple[str, str, Any]]:
        config = self.config
        penalty: Any = config.penalty
        if penalty and len(penalty) == 1:
            penalty = penalty[0]
        shared = {"penalty": penalty, "device": self.device, "random_state": config.seed}
        yield "logistic", "linear", CrowdSoftmax(**shared).fit(x, y, groups)

        # The SVM's cost is tuned on the folds that the logistic models use.
        fold = inner_folds(Ratings.coerce(y, scale="nominal"), INNER_FOLDS, groups, config.seed)
        splits = [fold != number for number in set(fold) if len(set(y[fold != number])) > 1]

        def inner_hits(svm: SVC) -> int:
            return sum(
                (svm.fit(x[kept], y[kept]).predict(x[~kept]) == y[~kept]).sum() for kept in splits
            )

        gammas = {"linear": None, "polynomial": 1.0, "rbf": 1 / (2 * config.sigma**2)}
        for kernel in dict.fromkeys(config.kernels):
            gamma = gammas[kernel]
            klr = KernelLogistic(kernel, gamma=gamma, multiclass=config.multiclass, **shared)
            yield "klr", kernel, klr.fit(x, y, groups)
            svms = [
                SVC(
                    C=cost,
                    kernel=SVM_KERNELS[kernel],
                    gamma=gamma or 1,
                    degree=2,
                    coef0=1,
                    max_iter=SVM_ITERATIONS,
                )
                for cost in config.svm_costs
            ]
            yield "svm", kernel, max(svms, key=inner_hits).fit(x, y)


def _possible_sizes(
    sizes: list[int], splits: list[np.ndarray], labels: np.ndarray, context: Context
) -> list[int]:
    """Those that the rarest class can fill in every split."""
    in_training = pd.DataFrame(np.isfinite(splits).T)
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


def _plot(curve: pd.DataFrame) -> Picture:
    """A panel per kernel, with logistic regression in each.

    `curve` has model, kernel, size, accuracy and sd.
    """
    kernels = curve.loc[curve["model"] == "klr", "kernel"].unique()
    figure, _ = new_figure(3.6, 2.4 * len(kernels), rows=len(kernels))
    for panel, kernel in zip(figure.axes, kernels, strict=True):
        shown = curve[(curve["kernel"] == kernel) | (curve["model"] == "logistic")]
        for model, name in NAMES.items():
            line = shown[shown["model"] == model]
            size, accuracy, sd = line[["size", "accuracy", "sd"]].to_numpy().T
            panel.plot(size, accuracy, ".-", label=name, linewidth=1.3)
            panel.fill_between(size, accuracy - sd, accuracy + sd, alpha=0.12)
        panel.set(title=kernel, xlabel="training items per class", ylabel="test accuracy")
    figure.axes[-1].legend(fontsize=8, frameon=False, loc="lower right")
    return Picture(
        figure, "Lines are means over the splits; bands are one standard deviation either way."
    )
