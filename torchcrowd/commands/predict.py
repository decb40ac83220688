"""`predict`: grade new recordings with a trained run, and score the grades if there are labels."""

from dataclasses import replace

import pandas as pd

from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError
from torchcrowd.grading.grader import load, with_places
from torchcrowd.options import subset
from torchcrowd.report.page import Section, Tabular
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.schema import PredictConfig

MAX_PLAYED = 30


def run(config: PredictConfig, context: Context) -> Outcome:
    if config.run is None:
        raise InputError("Name the trained run: torchcrowd predict RUN --audio FOLDER.")
    grader = load(config.run, context.device)
    if config.detect:
        from torchcrowd.commands.segment import run_detection

        return run_detection(grader, config, context)
    dataset = grader.read(subset(config, DatasetOptions))
    for note in [*dataset.notes, *grader.extraction.notes()]:
        context.say(note)
    test_set = None
    if config.labels is not None or config.gold is not None:
        # The baselines and plots are slow to import.
        from torchcrowd.commands.external import ExternalTest

        test_set = ExternalTest.read(grader, dataset, config, context)
    table = grader.extraction.measure(
        dataset,
        device=grader.device,
        executor=context.executor,
        progress=context.progress,
        warn=context.warn,
    )
    predictions = with_places(grader.grade_table(table, dataset, context.warn), dataset)
    write_table(predictions, context.folder / "predictions.csv")

    doubtful = _most_doubtful(predictions)
    if dataset.clips is not None:
        doubtful = doubtful.assign(
            listen=doubtful["item"].map({clip.item: clip for clip in dataset.clips})
        )
    summary = _summary(predictions)
    counts = {
        "items": len(dataset.items),
        "unfamiliar": predictions.loc[predictions.unfamiliar != "", "item"].nunique(),
    }
    outcome = Outcome(
        title=f"Predictions for {len(dataset.items):,} items",
        metrics=counts,
        sections=[
            Section("Summary", [Tabular(summary)]),
            Section(
                "Worth checking",
                ["Unfamiliar items first, then the least certain.", Tabular(doubtful)],
            ),
        ],
        summary=summary,
        headline=counts,
    )
    if test_set is None:
        return outcome
    scored = test_set.score(table)
    return replace(
        outcome,
        metrics=outcome.metrics | scored.metrics,
        sections=scored.sections + outcome.sections,
        summary=scored.summary,
        headline=outcome.headline | scored.headline,
    )


def _most_doubtful(predictions: pd.DataFrame) -> pd.DataFrame:
    doubt = -predictions["confidence"] if "confidence" in predictions else predictions["sd"]
    keys = pd.DataFrame({"unfamiliar": predictions.unfamiliar != "", "doubt": doubt})
    order = keys.sort_values(["unfamiliar", "doubt"], ascending=False, kind="stable").index
    return predictions.loc[order[:MAX_PLAYED], ~predictions.columns.str.match("p_|path$")]


def _summary(predictions: pd.DataFrame) -> pd.DataFrame:
    """Items per class; a continuous trait has one row."""
    classified = predictions["confidence"].notna() if "confidence" in predictions else False
    marked = predictions.assign(unfamiliar=predictions.unfamiliar != "")
    marked["label"] = marked.label.astype(str).where(pd.Series(classified, marked.index), "any")
    means = {
        f"mean {name}": (name, "mean")
        for name in ("confidence", "expected", "sd")
        if name in marked
    }
    by_class = marked.groupby([name for name in ("trait", "label") if name in marked])
    return by_class.agg(
        items=("item", "size"), unfamiliar=("unfamiliar", "sum"), **means
    ).reset_index()
