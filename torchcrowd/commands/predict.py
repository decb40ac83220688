"""`predict`: grade new recordings with a trained run, and score the grades if there are labels."""

import numpy as np
import pandas as pd

from torchcrowd.commands.segment import run_detection
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.errors import InputError, number_of
from torchcrowd.events.detector import load_detector
from torchcrowd.options import subset
from torchcrowd.report.page import Outcome, Section
from torchcrowd.runs.context import Context, join_traits
from torchcrowd.runs.schema import PredictConfig

MAX_PLAYED = 30


def run(config: PredictConfig, context: Context) -> Outcome:
    if config.run is None:
        raise InputError("Name the trained run: torchcrowd predict RUN --audio FOLDER.")
    if detector := load_detector(config.run, context.device):
        if not config.detect:
            raise InputError(f"{config.run} holds a detector. Pass --detect true.")
        return run_detection(detector, config, context)
    from torchcrowd.grading.grader import load  # 2 s, which a detector is spared

    grader = load(config.run, context.device)
    if config.detect:
        return run_detection(grader, config, context)
    options = subset(config, DatasetOptions)
    is_scored = config.labels or config.gold
    # With answers, their table may be the one that has the column of --by.
    dataset = grader.read(options, by=None if is_scored else config.by)
    context.say_all([*dataset.notes, *grader.extraction.notes()])
    if is_scored:
        from torchcrowd.grading.external import ExternalTest  # with the baselines, 0.8 s

        test_set = ExternalTest.read(
            grader, config.run, options, config.gold, config.by, context.say
        )
    table = grader.extraction.measure(dataset, context)
    units = dataset.groups if dataset.units is None else dataset.units
    predictions, by_unit = grader.grade_table(table, dataset, context.warn, units)
    tables = {"predictions.csv": predictions}
    if by_unit is not None:
        tables["groups.csv"] = by_unit
        context.say(
            "groups.csv has the mean prediction of each group, or of each --unit if you give one, "
            'such as "[patient,visit]".'
        )

    results = {ONLY_TRAIT: Outcome()}
    if is_scored:
        from torchcrowd.report.scores import save_jackknives, score_results  # as above

        design = "They are an external test set"
        design += ", and none was trained on." if test_set.trained_on else "."
        evaluations = test_set.evaluate(dataset, table, context.warn)
        save_jackknives(evaluations, context.folder)
        results = {
            trait: score_results(scored, trait, "test set", design, config.by, context.warn)
            for trait, scored in evaluations.items()
        }
    elif config.by:
        from torchcrowd.report.scores import add_subsets  # as above

        results = {trait: Outcome() for trait in grader.scales}
        for trait, found in results.items():
            rows = (
                predictions[predictions.trait == trait] if "trait" in predictions else predictions
            )
            rows = rows.dropna(axis=1, how="all")  # the other traits' columns
            add_subsets(found, config.by, rows, dataset.parts["by"], dataset.groups)
    scored = join_traits(results, "")

    is_unfamiliar = predictions.unfamiliar != ""
    counts = {"items": len(table), "unfamiliar": predictions["item"][is_unfamiliar].nunique()}
    summary = _summary(predictions.assign(unfamiliar=is_unfamiliar))
    to_check = _least_certain(predictions, is_unfamiliar)
    if dataset.clips:
        to_check["listen"] = to_check["item"].map({clip.item: clip for clip in dataset.clips})
    finding = (
        f"{number_of(counts['items'], 'items were', 'item was')} graded, with "
        f"{counts['unfamiliar'] or 'none'} marked as unlike the training data."
    )
    grades = "groups.csv" if config.unit else "predictions.csv"
    advice = f"Take the grades from {grades}. The report lists those that are worth checking."
    legend = "First the unfamiliar items, whose grades are not to be trusted. Then the least sure."
    return Outcome(
        f"Predictions for {number_of(len(table), 'items')}",
        tables | scored.tables,
        metrics=counts | scored.metrics | grader.extraction.analysis(),
        sections=[
            *scored.sections,
            Section("Summary", [summary], finding, advice),
            Section("Worth checking", [legend, to_check]),
        ],
        headline=scored.headline | counts,
    )


def _least_certain(predictions: pd.DataFrame, is_unfamiliar: pd.Series) -> pd.DataFrame:
    certainty = predictions.confidence if "confidence" in predictions else -predictions.sd
    order = np.lexsort((certainty, ~is_unfamiliar))
    return predictions.iloc[order[:MAX_PLAYED], ~predictions.columns.str.match("p_|path$")]


def _summary(predictions: pd.DataFrame) -> pd.DataFrame:
    """Items per class; a continuous trait has one row."""
    has_class = predictions.reindex(columns=["confidence"]).confidence.notna()
    named = predictions.assign(label=predictions.label.astype(str).where(has_class, "any"))
    means = {
        f"mean {name}": (name, "mean") for name in named.filter(["confidence", "expected", "sd"])
    }
    by_class = named.groupby(list(named.filter(["trait", "label"])), as_index=False)
    return by_class.agg(items=("item", "size"), unfamiliar=("unfamiliar", "sum"), **means)
