"""`emotion_tables`: the emotion paper's tables 2 and 4, scored on items that no search has seen."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from torchcrowd.data.storage import Checkpoint
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.evaluation.metrics import Reference, score_prediction
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.evolve.ensemble import ParetoEnsemble
from torchcrowd.evolve.options import Fusion, Optimizer
from torchcrowd.evolve.selector import PCA_VARIANCE, GeneticSelector
from torchcrowd.models.logistic.estimators import CrowdSoftmax
from torchcrowd.models.preprocess import Examples, Inputs, principal_axes
from torchcrowd.papers import load_classes, measure_examples, run_all
from torchcrowd.report.page import Outcome, Section
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import EmotionTablesConfig

SELECTION, NETWORKS = "selection", "networks"
TABLES = {
    SELECTION: ("Feature selection", "table2.csv", "features kept"),
    NETWORKS: ("Network ensembles", "table4.csv", "networks fused"),
}
# `size` counts the features or networks kept; `inner` is the accuracy that was maximised.
COLUMNS = ("set", "table", "method", "probabilities", "size", "inner")
CAPTION = (
    "low to high is a 95% interval. inner_accuracy is what each search maximised, and is "
    "optimistic."
)


def run(config: EmotionTablesConfig, context: Context) -> Outcome:
    dataset, ratings = load_classes(config)
    fold = assign_folds(ratings, config.folds, dataset.groups, config.seed)
    examples, recorded = measure_examples(dataset, config, "emobase", context)
    names = list(examples.sets)
    if len(names) > 1:
        names.append("fused")
    outer_folds = [
        partial(
            _compare,
            examples,
            name,
            fold == number,
            config,
            context.scratch / f"{name}-{number}",
            context.device,
        )
        for name in names
        for number in range(config.folds)
    ]
    results = run_all(outer_folds, "Comparing methods", context).set_axis(COLUMNS, axis=1)

    reference = replace(Reference.of_raters(ratings), numbers=None)
    position = fold.argsort(kind="stable").argsort()  # of each item, once the folds are joined

    def accuracy(by_fold: pd.DataFrame) -> pd.Series:
        held_out = Prediction(probabilities=np.vstack(by_fold["probabilities"])[position])
        scores = score_prediction(held_out, reference, groups=dataset.groups)
        return pd.Series(scores["accuracy"]).rename({"value": "accuracy"})

    by_method = results.groupby(["set", "table", "method"], sort=False)
    scores = by_method.apply(accuracy)
    scores[["size", "inner_accuracy"]] = by_method[["size", "inner"]].mean()
    return _outcome(scores.reset_index(), recorded)


def _compare(
    examples: Examples,
    name: str,
    held: np.ndarray,
    config: EmotionTablesConfig,
    folder: Path,
    device: str,
) -> list[tuple]:
    """A row of `COLUMNS` per method, on the feature set of this `name`, or on all of them.

    `held` is a mask of the examples; `folder` has checkpoints.
    """
    finished = Checkpoint(folder / "rows.safetensors")
    if rows := finished.load():
        return rows
    training = examples[np.flatnonzero(~held)]
    inputs = Inputs.fit(training, tuple(training.sets) if name == "fused" else (name,))
    x, held_x = inputs(training.table), inputs(examples.table[held])
    targets = training.leading, training.groups
    shared: dict[str, Any] = {"device": device, "random_state": config.seed}

    def search(estimator: Any, optimizer: Optimizer, checkpoint: str) -> Any:
        model = estimator.from_options(config, **shared)
        path = folder / f"{checkpoint}.safetensors"
        return model.set_params(optimizer=optimizer, checkpoint=path).fit(x, *targets)

    def classify(method: str, reduce: Callable, inner: float = np.nan) -> tuple:
        """Every reduction feeds the same classifier, a softmax with its penalty tuned."""
        reduced = reduce(x)
        forecast = CrowdSoftmax(**shared).fit(reduced, *targets).forecast(reduce(held_x))
        return name, SELECTION, method, forecast.probabilities, reduced.shape[1], inner

    axes = principal_axes(x, PCA_VARIANCE, None)
    rows = [classify("all features", np.asarray), classify("pca", lambda features: features @ axes)]
    for optimizer in dict.fromkeys(config.selectors):
        selector = search(GeneticSelector, optimizer, optimizer)
        inner = selector.front_.query("chosen").accuracy.item()
        rows.append(classify(optimizer, selector.transform, inner))

    for optimizer in dict.fromkeys(config.optimizers):
        # The algorithms share one checkpoint, so that no network is trained twice.
        ensemble = search(ParetoEnsemble, optimizer, NETWORKS)
        if optimizer == "coevolution":
            rules = {"one network": ensemble}
        else:
            rules = {fusion: ensemble.with_fusion(fusion) for fusion in get_args(Fusion)}
        for rule, fused in rules.items():
            method, front = f"{optimizer}, {rule}", fused.front_
            held_out = fused.forecast(held_x).probabilities
            rows.append((name, NETWORKS, method, held_out, len(front), front.accuracy.max()))
    finished.save(rows)
    return rows


def _outcome(scores: pd.DataFrame, recorded: dict[str, Any]) -> Outcome:
    tables = {"scores.csv": scores}
    cells = [f"{row.accuracy:.3f} ({row.size:.0f})" for row in scores.itertuples()]
    sections = []
    for table, rows in scores.assign(cell=cells).groupby("table", sort=False):
        title, file, size = TABLES[table]
        grid = rows.pivot_table("cell", "method", "set", aggfunc="first", sort=False).reset_index()
        tables[file] = grid
        sections.append(Section(title, [f"Held-out accuracy (mean number of {size}).", grid]))
    best = scores.loc[scores["accuracy"].idxmax(), ["accuracy", "method", "set"]]
    all_scores = Section(
        "All scores",
        [CAPTION, scores],
        finding=f"The best held-out accuracy is {best.accuracy:.2f}, by {best.method} on "
        f"{best['set']}.",
        advice="The best of many is a little optimistic, so confirm it with `train` on new "
        "recordings.",
    )
    return Outcome(
        "Selection and ensembles by feature set",
        tables,
        metrics={"scores": scores.to_dict("records")} | recorded,
        sections=[*sections, all_scores],
        headline=best.add_prefix("best_").to_dict(),
    )
