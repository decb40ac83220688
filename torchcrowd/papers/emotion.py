"""`emotion_tables`: the emotion paper's tables 2 and 4, scored on items that no search has seen."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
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
from torchcrowd.report.page import Outcome, Section, Tabular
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
        OuterFold(
            examples,
            name,
            fold == number,
            config,
            context.scratch / f"{name}-{number}",
            context.device,
        ).compare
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


@dataclass(frozen=True)
class OuterFold:
    """Every method on the feature set of this `name`, or on all of them.

    `held` is a mask of the examples; `folder` has checkpoints.
    """

    examples: Examples
    name: str
    held: np.ndarray
    config: EmotionTablesConfig
    folder: Path
    device: str

    def compare(self) -> list[tuple]:
        """A row of `COLUMNS` per method."""
        checkpoint = Checkpoint(self.folder / "rows.safetensors")
        rows = checkpoint.load()
        if rows is None:
            rows = [(self.name, *row) for row in self._fit_all()]
            checkpoint.save(rows)
        return rows

    def _fit_all(self) -> Iterator[tuple]:
        training = self.examples[np.flatnonzero(~self.held)]
        sets = tuple(training.sets) if self.name == "fused" else (self.name,)
        inputs = Inputs.fit(training, sets)
        x, held_x = inputs(training.table), inputs(self.examples.table[self.held])
        targets = training.leading, training.groups
        shared: dict[str, Any] = {"device": self.device, "random_state": self.config.seed}

        def search(estimator: Any, optimizer: Optimizer, checkpoint: str) -> Any:
            model = estimator.from_options(self.config, **shared)
            path = self.folder / f"{checkpoint}.safetensors"
            return model.set_params(optimizer=optimizer, checkpoint=path).fit(x, *targets)

        def classify(method: str, reduce: Callable, inner: float = np.nan) -> tuple:
            """Every reduction feeds the same classifier, a softmax with its penalty tuned."""
            reduced = reduce(x)
            forecast = CrowdSoftmax(**shared).fit(reduced, *targets).forecast(reduce(held_x))
            return SELECTION, method, forecast.probabilities, reduced.shape[1], inner

        yield classify("all features", np.asarray)
        axes = principal_axes(x, PCA_VARIANCE, None)
        yield classify("pca", lambda features: features @ axes)
        for optimizer in dict.fromkeys(self.config.selectors):
            selector = search(GeneticSelector, optimizer, optimizer)
            inner = selector.front_["accuracy"][selector.front_["chosen"]].item()
            yield classify(optimizer, selector.transform, inner)

        for optimizer in dict.fromkeys(self.config.optimizers):
            # The algorithms share one checkpoint, so that no network is trained twice.
            ensemble = search(ParetoEnsemble, optimizer, NETWORKS)
            if optimizer == "coevolution":
                rules = {"one network": ensemble}
            else:
                rules = {fusion: ensemble.with_fusion(fusion) for fusion in get_args(Fusion)}
            for rule, fused in rules.items():
                method, front = f"{optimizer}, {rule}", fused.front_
                held_out = fused.forecast(held_x).probabilities
                yield NETWORKS, method, held_out, len(front), front["accuracy"].max()


def _outcome(scores: pd.DataFrame, recorded: dict[str, Any]) -> Outcome:
    tables = {"scores.csv": scores}
    cells = [f"{row.accuracy:.3f} ({row.size:.0f})" for row in scores.itertuples()]
    sections = []
    for table, rows in scores.assign(cell=cells).groupby("table", sort=False):
        title, file, size = TABLES[table]
        grid = rows.pivot_table("cell", "method", "set", aggfunc="first", sort=False).reset_index()
        tables[file] = grid
        sections.append(
            Section(title, [Tabular(grid, f"Held-out accuracy (mean number of {size})")])
        )
    best = scores.loc[scores["accuracy"].idxmax(), ["accuracy", "method", "set"]]
    all_scores = Section(
        "All scores",
        [Tabular(scores, CAPTION)],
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
