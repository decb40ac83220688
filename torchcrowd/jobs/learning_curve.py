"""`learning_curve`: KLR, logistic regression and an SVM under three kernels, as the training set grows."""

import numpy as np
import pandas as pd

from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError, listing
from torchcrowd.execution import map_tasks
from torchcrowd.features.options import FeatureOptions
from torchcrowd.jobs.context import Context, Outcome
from torchcrowd.jobs.schema.learning_curve import LearningCurveConfig
from torchcrowd.jobs.studies import load_classes, measure_examples
from torchcrowd.options import subset
from torchcrowd.pipeline.kernel_study import Comparison, Split
from torchcrowd.report.learning_curve import learning_curves
from torchcrowd.report.page import Section, Table

STAGE = "Comparing classifiers"


def run(config: LearningCurveConfig, context: Context) -> Outcome:
    _check(config)
    dataset, ratings = load_classes(config)
    labels = ratings.votes().argmax(1).numpy()
    splits = [Split.draw(labels, dataset.groups, config.seed + repeat) for repeat in range(config.repeats)]
    sizes = _possible_sizes(config.sizes, splits, np.asarray(ratings.classes)[labels], context)
    examples = measure_examples(dataset, subset(config, FeatureOptions), "subband", context)

    widths = {"linear": None, "polynomial": 1.0, "rbf": 1 / (2 * config.sigma**2)}
    comparison = Comparison(
        x=examples.table.to_numpy(),
        labels=labels,
        groups=dataset.groups,
        sizes=sizes,
        gammas={kernel: widths[kernel] for kernel in config.kernels},
        penalty=config.penalty[0] if config.penalty and len(config.penalty) == 1 else config.penalty,
        svm_costs=config.svm_costs,
        multiclass=config.multiclass,
        device=context.device,
        seed=config.seed,
    )
    rows = []
    for done, scores in enumerate(map_tasks(comparison.score, splits, context.executor), 1):
        rows += scores
        context.progress(STAGE, done, len(splits))
    return _write(pd.DataFrame(rows), dataset.groups is not None, context)


def _check(config: LearningCurveConfig) -> None:
    for flag in ("sizes", "repeats", "sigma", "svm_costs", "penalty"):
        if (value := getattr(config, flag)) is not None and not (np.size(value) and np.min(value) > 0):
            raise InputError(f"--{flag} is {value}. Give values above 0.")
    if not config.kernels:
        raise InputError("--kernels is empty. Name linear, polynomial or rbf.")


def _possible_sizes(sizes: list[int], splits: list[Split], labels: np.ndarray, context: Context) -> list[int]:
    """Those that the rarest class can fill in every split."""
    supply = pd.DataFrame([~split.test for split in splits]).T.groupby(labels).sum().min(axis=1)
    limit = f"{supply.min()} training items, the fewest that class {supply.idxmin()} has in a split"
    possible = sorted({size for size in sizes if size <= supply.min()})
    if not possible:
        raise InputError(f"All of --sizes are above {limit}. Pass smaller sizes, or add items in more groups.")
    if left_out := sorted(set(sizes) - set(possible)):
        context.warn(f"The sizes {listing(left_out)} are left out: they are above {limit}.")
    return possible


def _write(scores: pd.DataFrame, grouped: bool, context: Context) -> Outcome:
    by_point = scores.groupby(["model", "kernel", "size"])["accuracy"]
    curve = pd.DataFrame({"accuracy": by_point.mean(), "sd": by_point.std(ddof=0)}).reset_index()
    grid = curve.pivot_table("accuracy", ["model", "kernel"], "size").rename(columns=str).reset_index()
    picture = learning_curves(curve)
    write_table(curve, context.folder / "curve.csv")
    picture.figure.savefig(context.folder / "curve.png", dpi=150)
    split = "No group is on both sides of a split." if grouped else "The splits assume independent items."
    caption = f"Mean test accuracy against the labels, or the raters' plain vote, by items per class. {split}"
    largest = curve[curve["size"] == curve["size"].max()]
    return Outcome(
        title="Learning curves",
        metrics={"curve": curve.to_dict("records")},
        sections=[Section("Accuracy by training size", [picture, Table(grid, caption)])],
        summary=grid,
        headline=largest.groupby("model")["accuracy"].max().add_suffix("_accuracy").to_dict(),
    )
