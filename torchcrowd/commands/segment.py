"""`segment` and `predict --detect`: the sounds in whole recordings."""

from os.path import commonpath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from torchcrowd.data.annotations.writing import Exporter
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.groups import by_file_name
from torchcrowd.data.locating import with_digests
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.spans import span_table, with_times
from torchcrowd.errors import InputError, Say, listing, number_of
from torchcrowd.events.detector import Detector, event_table
from torchcrowd.events.repertoire import segment_manifest
from torchcrowd.events.scoring import Gold
from torchcrowd.options import subset
from torchcrowd.report import spans as pages
from torchcrowd.report.page import Outcome, Section
from torchcrowd.review.segmenting import segment_dataset
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import EventOptions, PredictConfig, SegmentConfig

if TYPE_CHECKING:
    from torchcrowd.grading.grader import Grader


def run(config: SegmentConfig, context: Context) -> Outcome:
    dataset, gold, exporter = _read(config, context)
    sounds, time_scale = segment_dataset(dataset, config, context.folder, context)
    if config.time_scale is None and len(sounds):
        context.say(
            f"A typical sound lasts {time_scale:.3g} s. For longer or shorter units, "
            "pass --time_scale."
        )
    if len(empty := dataset.items.difference(sounds["item"])):
        tell = context.say if len(sounds) else context.warn
        tell(
            f"Nothing stands out from the noise in {number_of(len(empty), 'recordings')} "
            f"({listing(empty, 5)}). For faint sounds, pass their --band."
        )

    exporter.write(sounds, context.folder, config.out)
    scores = gold.score(sounds) if gold else {}
    headline = {"sounds": len(sounds), "clusters": sounds.label.nunique()} | scores
    return Outcome(
        f"{number_of(len(sounds), 'sounds')} in {number_of(len(dataset.items), 'recordings')}",
        {"segments.csv": with_digests(segment_manifest(sounds))},
        metrics=headline | {"recordings": len(dataset.items), "time_scale": time_scale},
        sections=pages.repertoire_sections(sounds),
        headline=headline,
    )


def run_detection(model: "Grader | Detector", config: PredictConfig, context: Context) -> Outcome:
    dataset, gold, exporter = _read(config, context, config.by)
    metrics: dict[str, Any] = {"recordings": len(dataset.items)}
    flags: dict[str, Any] = {"threshold": config.threshold}
    if isinstance(model, Detector):
        if config.time_scale or not config.reject:
            raise InputError(
                f"{config.run} holds a detector, which has no --time_scale or --reject. For more "
                "calls, lower --threshold."
            )
        metrics["threshold"] = model.threshold if config.threshold is None else config.threshold
    else:
        flags |= {"time_scale": config.time_scale, "reject": config.reject}
        context.say_all(model.extraction.notes())
        metrics |= model.extraction.analysis()

    detections = model.scan(dataset, runtime=context, **flags)
    by = config.by and Path(by_file_name(config.by)).stem
    scanned = _scanned(dataset, by, config.by == "folder")
    sites = scanned.filter(items=[by])
    sounds = detections.sounds.join(sites, on="item")
    recordings = detections.recordings.join(scanned.filter([by, "recorded_at"]), on="item")
    rejected = detections.rejected.drop_duplicates("event")

    tables = {"recordings.csv": recordings}
    for name, events in ("events.csv", detections.events), ("rejected.csv", detections.rejected):
        tables[name] = with_digests(event_table(events).join(sites, on="item"))
    exporter.write(sounds, context.folder, config.out)
    scales = list(detections.scales.values())
    labelled = scales in (["nominal"], ["ordinal"])  # a mark has one label, and it is a class
    scores = gold.score(sounds, labelled=labelled) if gold else {}
    headline = {"sounds": len(sounds), "rejected": len(rejected)} | scores
    sections = pages.detection_sections(sounds, rejected, recordings)
    counted = sounds.assign(label="sounds") if "continuous" in scales else sounds
    activity = _activity(with_times(counted), scanned, by, context.warn)
    if activity and len(sounds):
        *_, finest = activity.values()
        sections.insert(1, Section("Activity", pages.activity_pictures(finest, by)))
    title = f"{number_of(len(sounds), 'sounds')} in {number_of(len(dataset.items), 'recordings')}"
    return Outcome(title, tables | activity, headline | metrics, sections, headline)


def _scanned(dataset: Dataset, by: str | None, is_folder: bool) -> pd.DataFrame:
    """A span table of the recordings, by item, with the values of --by in the column `by`."""
    scanned = with_times(span_table(dataset.clips)).set_index("item").fillna({"start": 0})
    scanned["end"] = scanned.start + dataset.seconds
    if by:
        scanned[by] = sites = dataset.parts["by"]
        if is_folder and all(Path(site).is_absolute() for site in sites):
            root = commonpath([Path(site).parent for site in sites])
            scanned[by] = [Path(site).relative_to(root).as_posix() for site in sites]
    return scanned


def _activity(
    sounds: pd.DataFrame, scanned: pd.DataFrame, by: str | None, warn: Say
) -> dict[str, pd.DataFrame]:
    """By file name: the counts by site and then by hour, where these are known."""
    keys = [by] if by else []
    files = {f"{by}.csv": keys} if by else {}
    if "recorded_at" in sounds:
        files["hourly.csv"] = [*keys, "hour"]
        if len(untimed := scanned.index[scanned.recorded_at.isna()]):
            warn(
                f"{number_of(len(untimed), 'recordings have', 'recording has')} no time stamp in "
                f"the name, and so no place in hourly.csv ({listing(untimed, 5)})."
            )
    return {name: pages.activity_table(sounds, scanned, keys) for name, keys in files.items()}


def _read(
    config: EventOptions, context: Context, by: str | None = None
) -> tuple[Dataset, Gold | None, Exporter]:
    """Every input is checked before the work starts."""
    if config.audio is None:
        raise InputError("There are no recordings. Pass --audio: a file, a folder or a manifest.")
    parts = {"by": by} if by else {}
    dataset = load_dataset(subset(config, DatasetOptions), labelled=False, parts=parts)
    context.say_all(dataset.notes)
    gold = None
    if config.gold:
        gold = Gold(config.gold, dataset.clips, dataset.infos, config, config.background, context)
    return dataset, gold, Exporter(config, dataset.clips, context.warn)
