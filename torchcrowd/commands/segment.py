"""`segment` and `predict --detect`: the sounds in whole recordings."""

from typing import TYPE_CHECKING, Any

from torchcrowd.data.annotations.writing import Exporter
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.locating import with_digests
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError, listing
from torchcrowd.events.detector import Detector, event_table
from torchcrowd.events.repertoire import segment_manifest
from torchcrowd.events.scoring import Gold
from torchcrowd.options import subset
from torchcrowd.report import spans as pages
from torchcrowd.review.segmenting import segment_dataset
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.schema import EventOptions, PredictConfig, SegmentConfig

if TYPE_CHECKING:
    from torchcrowd.grading.grader import Grader


def run(config: SegmentConfig, context: Context) -> Outcome:
    dataset, gold, exporter = _read(config, context)
    sounds, time_scale = segment_dataset(
        dataset,
        config,
        context.folder,
        executor=context.executor,
        progress=context.progress,
        say=context.say,
        warn=context.warn,
    )
    if config.time_scale is None and len(sounds):
        context.say(
            f"A typical sound lasts {time_scale:.3g} s. For longer or shorter units, "
            "pass --time_scale."
        )
    if len(empty := dataset.items.difference(sounds["item"])):
        tell = context.say if len(sounds) else context.warn
        tell(
            f"Nothing stands out from the noise in {len(empty):,} recordings "
            f"({listing(empty, 5)}). For faint sounds, pass their --band."
        )

    write_table(with_digests(segment_manifest(sounds)), context.folder / "segments.csv")
    exporter.write(sounds, context.folder, config.out)
    scores = gold.score(sounds) if gold else {}
    headline = {"sounds": len(sounds), "clusters": sounds.label.nunique()} | scores
    return Outcome(
        title=f"{len(sounds):,} sounds in {len(dataset.items):,} recordings",
        metrics=headline | {"recordings": len(dataset.items), "time_scale": time_scale},
        sections=pages.repertoire_sections(sounds),
        summary=pages.label_table(sounds) if len(sounds) else None,
        headline=headline,
    )


def run_detection(model: "Grader | Detector", config: PredictConfig, context: Context) -> Outcome:
    dataset, gold, exporter = _read(config, context)
    metrics: dict[str, Any] = {"recordings": len(dataset.items)}
    flags: dict[str, Any] = {}
    if isinstance(model, Detector):
        metrics["threshold"], reason = model.threshold, "just under the threshold"
    else:
        from torchcrowd.features.settings import analysis_of  # 0.5 s that others can do without

        flags = {"time_scale": config.time_scale, "reject": config.reject}
        reason = "unlike every class"
        for note in model.extraction.notes():
            context.say(note)
        if settings := model.extraction.settings:
            metrics["analysis"] = analysis_of(settings)

    detections = model.scan(
        dataset, executor=context.executor, progress=context.progress, warn=context.warn, **flags
    )
    sounds, recordings = detections.sounds, detections.recordings
    rejected = detections.rejected.drop_duplicates("event")

    write_table(with_digests(event_table(detections.events)), context.folder / "events.csv")
    write_table(with_digests(event_table(detections.rejected)), context.folder / "rejected.csv")
    write_table(recordings, context.folder / "recordings.csv")
    exporter.write(sounds, context.folder, config.out)
    scales = list(detections.scales.values())
    labelled = scales in (["nominal"], ["ordinal"])  # a mark has one label, and it is a class
    scores = gold.score(sounds, labelled=labelled) if gold else {}
    if len(rejected):
        context.say(f"{len(rejected):,} sounds are {reason}; they are in rejected.csv.")
    headline = {"sounds": len(sounds), "rejected": len(rejected)} | scores
    summary = recordings.head(20)
    if set(scales) == {"nominal"}:
        summary = pages.label_table(detections.events)
    return Outcome(
        title=f"{len(sounds):,} sounds in {len(dataset.items):,} recordings",
        metrics=headline | metrics,
        sections=pages.detection_sections(sounds, rejected, recordings),
        summary=summary if len(sounds) else None,
        headline=headline,
    )


def _read(config: EventOptions, context: Context) -> tuple[Dataset, Gold | None, Exporter]:
    """Every input is checked before the work starts."""
    if config.audio is None:
        raise InputError("There are no recordings. Pass --audio: a file, a folder or a manifest.")
    dataset = load_dataset(subset(config, DatasetOptions), labelled=False)
    for note in dataset.notes:
        context.say(note)
    clips, infos = dataset.clips or [], dataset.infos or []
    gold = None
    if config.gold:
        gold = Gold(
            config.gold,
            clips,
            infos,
            config,
            background=config.background,
            say=context.say,
            warn=context.warn,
        )
    return dataset, gold, Exporter(config, clips, context.warn)
