"""`emotion_tables`: the emotion paper's tables 2 and 4, scored on items that no search has seen."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from torchcrowd.data.storage import Checkpoint
from torchcrowd.data.tables import write_table
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.evaluation.metrics import Reference, score_prediction
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.evolve.ensemble import ParetoEnsemble
from torchcrowd.evolve.options import EvolutionOptions, Fusion, GeneticOptions, Optimizer
from torchcrowd.evolve.selector import PCA_VARIANCE, GeneticSelector
from torchcrowd.features.options import FeatureOptions
from torchcrowd.models.logistic.estimators import CrowdSoftmax
from torchcrowd.models.preprocess import Examples, Inputs, principal_axes
from torchcrowd.options import subset
from torchcrowd.papers.data import load_classes, measure_examples, run_all
from torchcrowd.report.page import Section, Tabular
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.schema import EmotionTablesConfig

SELECTION = "selection"
NETWORKS = "networks"
TABLES = {
    SELECTION: ("Feature selection", "table2.csv", "features kept"),
    NETWORKS: ("Network ensembles", "table4.csv", "networks fused"),
}

Result = dict[str, Any]
"""One method on one fold: its `table` and `method`, held-out `probabilities`, the `size` (features
or networks) that it kept, and the `inner` accuracy that its search maximised."""


def run(config: EmotionTablesConfig, context: Context) -> Outcome:
    dataset, ratings = load_classes(config)
    fold = assign_folds(ratings, config.folds, dataset.groups, config.seed)
    examples = measure_examples(dataset, subset(config, FeatureOptions), "emobase", context)
    combinations: dict[str, tuple[str, ...]] = {name: (name,) for name in examples.sets}
    if len(combinations) > 1:
        combinations["fused"] = tuple(examples.sets)
    outer_folds = [
        OuterFold(
            examples,
            sets,
            fold == number,
            config,
            context.scratch / f"{name}-{number}",
            context.device,
        )
        for name, sets in combinations.items()
        for number in range(config.folds)
    ]
    results = iter(run_all(OuterFold.compare, outer_folds, "Comparing methods", context))

    rows = []
    for name in combinations:
        by_fold = [next(results) for _ in range(config.folds)]
        for one_method in zip(*by_fold, strict=True):
            rows.append({"set": name} | _score(one_method, examples, fold, config.seed))
    return _write(pd.DataFrame(rows), context)


@dataclass(frozen=True)
class OuterFold:
    """Every method on one combination of feature `sets`.

    `held` is a mask of the examples; `folder` has checkpoints.
    """

    examples: Examples
    sets: tuple[str, ...]
    held: np.ndarray
    config: EmotionTablesConfig
    folder: Path
    device: str

    def compare(self) -> list[Result]:
        checkpoint = Checkpoint(self.folder / "results.safetensors")
        results = checkpoint.load()
        if results is None:
            training = self.examples[np.flatnonzero(~self.held)]
            inputs = Inputs.fit(training, self.sets)
            x = inputs(training.table)
            held_x = inputs(self.examples.table[self.held])
            results = [
                *self._selections(training, x, held_x),
                *self._ensembles(training, x, held_x),
            ]
            checkpoint.save(results)
        return results

    def _selections(
        self, training: Examples, x: np.ndarray, held_x: np.ndarray
    ) -> Iterator[Result]:
        """Every reduction feeds the same classifier, a softmax with its penalty tuned."""

        def result(
            method: str, kept: np.ndarray, held_kept: np.ndarray, inner: float = np.nan
        ) -> Result:
            model = CrowdSoftmax(device=self.device, random_state=self.config.seed)
            model.fit(kept, training.leading, training.groups)
            return _result(SELECTION, method, model.forecast(held_kept), kept.shape[1], inner)

        yield result("all features", x, held_x)
        axes = principal_axes(x, PCA_VARIANCE, None)
        yield result("pca", x @ axes, held_x @ axes)
        for optimizer in dict.fromkeys(self.config.selectors):
            selector = self._search(GeneticSelector, optimizer, optimizer).fit(
                x, training.leading, training.groups
            )
            inner = selector.front_["accuracy"][selector.front_["chosen"]].item()
            yield result(optimizer, selector.transform(x), selector.transform(held_x), inner)

    def _ensembles(self, training: Examples, x: np.ndarray, held_x: np.ndarray) -> Iterator[Result]:
        """The algorithms share one checkpoint, so that no network is trained twice."""
        for optimizer in dict.fromkeys(self.config.optimizers):
            ensemble = self._search(ParetoEnsemble, optimizer, NETWORKS).fit(
                x, training.leading, training.groups
            )
            rules = {f"{optimizer}, one network": ensemble}
            if optimizer != "coevolution":
                rules = {
                    f"{optimizer}, {fusion}": ensemble.with_fusion(fusion)
                    for fusion in get_args(Fusion)
                }
            for method, fused in rules.items():
                inner = fused.front_["accuracy"].max()
                yield _result(NETWORKS, method, fused.forecast(held_x), len(fused.front_), inner)

    def _search(self, estimator: Any, optimizer: Optimizer, checkpoint: str) -> Any:
        options = EvolutionOptions(
            **asdict(subset(self.config, GeneticOptions)), optimizer=optimizer
        )
        search = estimator.from_options(options, device=self.device, random_state=self.config.seed)
        return search.set_params(checkpoint=self.folder / f"{checkpoint}.safetensors")


def _result(table: str, method: str, forecast: Prediction, size: int, inner: float) -> Result:
    probabilities = forecast.probabilities
    return {
        "table": table,
        "method": method,
        "probabilities": probabilities,
        "size": size,
        "inner": inner,
    }


def _score(
    by_fold: Sequence[Result], examples: Examples, fold: np.ndarray, seed: int
) -> dict[str, Any]:
    """One method's row: held-out accuracy over all folds with its interval, and the folds' mean
    size and fitness.
    """
    parts = [Prediction(probabilities=result["probabilities"]) for result in by_fold]
    prediction = Prediction.merge(
        parts, [np.flatnonzero(fold == number) for number in range(len(parts))]
    )
    reference = replace(Reference.of_raters(examples.leading), numbers=None)
    accuracy = score_prediction(prediction, reference, groups=examples.groups, seed=seed)[
        "accuracy"
    ]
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
    cells = scores.assign(
        cell=[f"{row.accuracy:.3f} ({row.size:.0f})" for row in scores.itertuples()]
    )
    sections, grids = [], []
    for table, rows in cells.groupby("table", sort=False):
        title, file, size = TABLES[str(table)]
        grids.append(
            rows.pivot_table("cell", "method", "set", aggfunc="first", sort=False).reset_index()
        )
        write_table(grids[-1], context.folder / file)
        sections.append(
            Section(title, [Tabular(grids[-1], f"Held-out accuracy (mean number of {size})")])
        )
    caption = (
        "low to high is a 95% interval. inner_accuracy is what each search maximised, and is "
        "optimistic."
    )
    best = scores.loc[scores["accuracy"].idxmax()]
    return Outcome(
        title="Selection and ensembles by feature set",
        metrics={"scores": scores.to_dict("records")},
        sections=[*sections, Section("All scores", [Tabular(scores, caption)])],
        summary=pd.concat(grids, ignore_index=True),
        headline={
            "best_accuracy": best["accuracy"],
            "best_method": best["method"],
            "best_set": best["set"],
        },
    )
