"""Report sections for genetic feature selection and for the network ensemble."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from torchcrowd.errors import listing
from torchcrowd.report.figures import Picture, new_figure
from torchcrowd.report.page import Section

if TYPE_CHECKING:
    from torchcrowd.evolve.ensemble import ParetoEnsemble
    from torchcrowd.evolve.selector import GeneticSelector

BASELINES = {"pca": ("PCA, 95% of the variance", "s"), "all": ("all features", "^")}
SCORE_NAMES = {"accuracy": "accuracy", "r2": "R²"}
FUSIONS = {
    "vote": "by vote",
    "mean": "by mean probability",
    "svm": "by an SVM trained on their held-out outputs",
}
OPTIMISM = (
    "These are the scores that the search maximised, so they are optimistic. Quote the held-out "
    "score instead."
)


def selection_sections(
    selector: GeneticSelector, fold_supports: Sequence[np.ndarray], feature_names: Sequence[str]
) -> list[Section]:
    """The front of the selector fitted on all items, and what the outer folds' searches kept."""
    front = selector.front_
    score = next(name for name in SCORE_NAMES if name in front)
    rule = (
        f"{selector.optimizer} scored {selector.evaluations_:,} subsets and kept "
        f"{selector.support_.sum():,} of {len(feature_names):,} features: the subset with the "
        f"best inner cross-validated {SCORE_NAMES[score]}, and the smallest of those that tie."
    )
    folds = sum(fold_supports, np.zeros(len(feature_names), dtype=int))
    table = pd.DataFrame({"feature": feature_names, "selected": selector.support_, "folds": folds})
    kept = table[selector.support_ | (folds > 0)]
    kept = kept.sort_values(["folds", "selected"], ascending=False)
    blocks = [kept[["feature"]]]
    if fold_supports:
        sizes = listing(support.sum() for support in fold_supports)
        steady = (folds == len(fold_supports)).sum()
        legend = (
            f"Each of the {len(fold_supports)} folds ran its own search (subsets of {sizes} "
            f"features), and {steady} features were kept by all. One that few folds keep is "
            "either noise or has a close substitute."
        )
        blocks = [legend, kept]
    return [
        Section("Feature selection", [rule, OPTIMISM, _selection_picture(front, score), front]),
        Section("Features kept", blocks),
    ]


def ensemble_sections(ensemble: ParetoEnsemble) -> list[Section]:
    front = ensemble.front_
    figure, axes = new_figure()
    axes.plot(front["neurons"], front["accuracy"], "o-", markersize=4)
    axes.set(xlabel="hidden neurons", ylabel="inner accuracy")
    outcome = "kept the most accurate"
    if len(front) > 1:
        outcome = (
            f"kept {len(front)}, each the best of its width, joined {FUSIONS[ensemble.fusion]}"
        )
    summary = f"{ensemble.optimizer} compared {ensemble.evaluations_:,} networks and {outcome}."
    picture = Picture(figure, "The networks kept")
    return [Section("Network ensemble", [summary, OPTIMISM, picture, front])]


def _selection_picture(front: pd.DataFrame, score: str) -> Picture:
    figure, axes = new_figure()
    genetic = front[front["method"] == "genetic"]
    chosen = front[front["chosen"]]
    axes.step(
        genetic["features"], genetic[score], "o-", where="post", markersize=3, label="Pareto front"
    )
    axes.plot(chosen["features"], chosen[score], "*", markersize=13, label="chosen")
    for method, (label, marker) in BASELINES.items():
        baseline = front[front["method"] == method]
        axes.plot(baseline["features"], baseline[score], marker, label=label)
    axes.set(xscale="log", xlabel="features", ylabel=f"inner {SCORE_NAMES[score]}")
    axes.legend(frameon=False, fontsize=8)
    return Picture(
        figure, "The baselines use the same model and inner folds, but no search has flattered them"
    )
