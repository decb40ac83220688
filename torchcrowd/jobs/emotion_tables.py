"""`emotion_tables`: the emotion paper's tables 2 and 4, scored on items that no search has seen."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.tables import write_table
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.evaluation.metrics import Reference, score_prediction
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.evolve.options import SearchOptions
from torchcrowd.execution import map_tasks
from torchcrowd.features.options import FeatureOptions
from torchcrowd.jobs.context import Context, Outcome
from torchcrowd.jobs.schema.emotion_tables import EmotionTablesConfig
from torchcrowd.jobs.studies import load_classes, measure_examples
from torchcrowd.options import subset
from torchcrowd.pipeline.emotion_study import NETWORKS, SELECTION, Result, Trial, run_trial
from torchcrowd.pipeline.examples import Examples
from torchcrowd.report.page import Section, Table

STAGE = "Comparing methods"
TABLES = {
    SELECTION: ("Feature selection", "table2.csv", "features kept"),
    NETWORKS: ("Network ensembles", "table4.csv", "networks fused"),
}


def run(config: EmotionTablesConfig, context: Context) -> Outcome:
    config.check_evolution()
    dataset, ratings = load_classes(config)
    fold = assign_folds(ratings, config.folds, dataset.groups, config.seed)
    examples = measure_examples(dataset, subset(config, FeatureOptions), "emobase", context)
    views: dict[str, tuple[str, ...]] = {name: (name,) for name in examples.sets}
    if len(views) > 1:
        views["fused"] = tuple(examples.sets)
    trials = [
        Trial(
            examples=examples,
            sets=sets,
            held=fold == number,
            selectors=list(dict.fromkeys(config.selectors)),
            optimizers=list(dict.fromkeys(config.optimizers)),
            options=subset(config, SearchOptions),
            folder=context.scratch / f"{name}-{number}",
            device=context.device,
            seed=config.seed,
        )
        for (name, sets), number in product(views.items(), range(config.folds))
    ]
    results = []
    context.progress(STAGE, 0, len(trials))
    for result in map_tasks(run_trial, trials, context.executor):
        results.append(result)
        context.progress(STAGE, len(results), len(trials))

    scores = pd.DataFrame(
        {"set": name} | _score(by_fold, examples, fold, config.seed)
        for position, name in enumerate(views)
        for by_fold in zip(*results[position * config.folds : (position + 1) * config.folds], strict=True)
    )
    return _write(scores, context)


def _score(by_fold: Sequence[Result], examples: Examples, fold: np.ndarray, seed: int) -> dict[str, Any]:
    """One method's row: held-out accuracy over all folds with its interval, and the folds' mean size and fitness."""
    parts = [Prediction(probabilities=result["probabilities"]) for result in by_fold]
    prediction = Prediction.merge(parts, [np.flatnonzero(fold == number) for number in range(len(parts))])
    reference = replace(Reference.of_raters(examples.leading), numbers=None)
    accuracy = score_prediction(prediction, reference, groups=examples.groups, seed=seed)["accuracy"]
    return {
        "table": by_fold[0]["table"],
        "method": by_fold[0]["method"],
        "accuracy": accuracy["value"],
        "low": accuracy["low"],
        "high": accuracy["high"],
        "size": np.mean([result["size"] for result in by_fold]),
        "inner_accuracy": np.mean([result["inner"] for result in by_fold]),
    }


def _write(scores: pd.DataFrame, context: Context) -> Outcome:
    write_table(scores, context.folder / "scores.csv")
    cells = scores.assign(cell=[f"{row.accuracy:.3f} ({row.size:.0f})" for row in scores.itertuples()])
    sections, grids = [], []
    for table, rows in cells.groupby("table", sort=False):
        title, file, size = TABLES[str(table)]
        grids.append(rows.pivot_table("cell", "method", "set", aggfunc="first", sort=False).reset_index())
        write_table(grids[-1], context.folder / file)
        sections.append(Section(title, [Table(grids[-1], f"Held-out accuracy (mean number of {size})")]))
    caption = "low to high is a 95% interval. inner_accuracy is what each search maximised, and is optimistic."
    best = scores.loc[scores["accuracy"].idxmax()]
    return Outcome(
        title="Selection and ensembles by feature set",
        metrics={"scores": scores.to_dict("records")},
        sections=[*sections, Section("All scores", [Table(scores, caption)])],
        summary=pd.concat(grids, ignore_index=True),
        headline={"best_accuracy": best["accuracy"], "best_method": best["method"], "best_set": best["set"]},
    )
