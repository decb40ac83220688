"""`predict --detect`: label the sounds in whole recordings."""

import pandas as pd

from torchcrowd.commands.exports import Exporter
from torchcrowd.commands.gold import Gold
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError
from torchcrowd.events.detection import detect, event_table, summarise_recordings
from torchcrowd.events.segments import as_spans
from torchcrowd.grading.grader import Grader
from torchcrowd.options import subset
from torchcrowd.report import sounds as pages
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.schema import PredictConfig


def run_detection(grader: Grader, config: PredictConfig, context: Context) -> Outcome:
    if config.audio is None:
        raise InputError("--detect scans recordings. Pass --audio: a file, a folder or a manifest.")
    dataset = load_dataset(subset(config, DatasetOptions), labelled=False)
    for note in [*dataset.notes, *grader.extraction.notes()]:
        context.say(note)
    gold = config.gold and Gold(config, dataset.clips or [], dataset.infos or [], context)
    exporter = Exporter(config, context, dataset.clips or [])
    detections = detect(
        grader,
        dataset,
        time_scale=config.time_scale,
        reject=config.reject,
        executor=context.executor,
        progress=context.progress,
        warn=context.warn,
    )
    found, rejected = detections.found, detections.rejected
    recordings = summarise_recordings(found, grader, dataset.items)
    write_table(event_table(found), context.folder / "events.csv")
    write_table(event_table(rejected), context.folder / "rejected.csv")
    write_table(recordings, context.folder / "recordings.csv")
    sounds = _row_per_sound(found, grader)
    exporter.write(as_spans(sounds, dataset))

    labelled = [classes is not None for classes in grader.classes.values()] == [True]
    scores = gold.score(sounds, labelled=labelled) if gold else {}
    headline = {"sounds": len(sounds), "rejected": rejected.event.nunique()} | scores
    if len(rejected):
        context.say(
            f"{headline['rejected']:,} sounds are unlike every class; they are in rejected.csv."
        )
    summary = (
        pages.label_table(found)
        if set(grader.scales.values()) == {"nominal"}
        else recordings.head(20)
    )
    return Outcome(
        title=f"{len(sounds):,} sounds in {len(dataset.items):,} recordings",
        metrics=headline | {"recordings": len(dataset.items)},
        sections=pages.detection_sections(
            sounds, rejected.drop_duplicates("event"), recordings, dataset
        ),
        summary=summary if len(found) else None,
        headline=headline,
    )


def _row_per_sound(found: pd.DataFrame, grader: Grader) -> pd.DataFrame:
    """With `label` as text.

    Several traits share it, as in `G 2, R 1`, and the least `confidence`.
    """
    text = found.label.astype(str)
    if "trait" in found:
        measured = found.trait.isin(
            [trait for trait, classes in grader.classes.items() if classes is None]
        )
    else:
        measured = pd.Series(None in grader.classes.values(), found.index)
    text[measured] = [f"{value:.3g}" for value in found.label[measured]]
    if len(grader.classes) > 1 and len(found):
        text = (found.trait + " " + text).groupby(found.event).transform(", ".join)
    sounds = found.assign(label=text)
    if "confidence" in found:
        sounds["confidence"] = found.confidence.groupby(found.event).transform("min")
    return sounds.drop_duplicates("event").drop(columns="trait", errors="ignore")
