"""`torchcrowd features`: recordings to a table."""

from dataclasses import asdict, replace

import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError, listing
from torchcrowd.features.extract import assemble_features
from torchcrowd.features.options import AUDIO_SETS, FeatureOptions
from torchcrowd.features.settings import (
    analysis_of,
    describe_settings,
    narrowing_notes,
    resolve_settings,
)
from torchcrowd.grading.leakage import write_record
from torchcrowd.options import subset
from torchcrowd.report.page import Section, Tabular
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.schema import FeaturesConfig

DEFAULT_SETS = ["mfcc", "voice"]
CLIPS_TO_HEAR = 10


def run(config: FeaturesConfig, context: Context) -> Outcome:
    if config.audio is None:
        raise InputError("There are no recordings. Pass --audio: a file, a folder or a manifest.")
    formulas = None
    if config.formulas is not None:
        from torchcrowd.features.formulas.formula_set import FormulaSet

        formulas = FormulaSet.read(config.formulas)
    dataset = load_dataset(subset(config, DatasetOptions), labelled=False)
    for note in dataset.notes:
        context.say(note)

    options = replace(subset(config, FeatureOptions), sets=_sets(config))
    settings = resolve_settings(options, dataset.clips or [], dataset.infos or [])
    if set(settings.sets or []) & set(AUDIO_SETS):
        context.say(describe_settings(settings))
        for note in narrowing_notes(options, settings, dataset.clips or [], dataset.infos or []):
            context.warn(note)
    table = assemble_features(
        dataset,
        settings,
        formulas,
        device=context.device,
        executor=context.executor,
        progress=context.progress,
        warn=context.warn,
    )
    write_table(table, context.folder / "features.csv")
    if formulas is not None:
        write_record(formulas, dataset, context.folder)
    if config.clip_seconds is not None:
        write_table(_manifest(dataset), context.folder / "clips.csv")
    always_blank = table.columns[table.isna().all() & (len(table) > 1)]
    if len(always_blank):
        context.say(
            f"{len(always_blank):,} features are blank for every clip ({listing(always_blank, 5)})."
        )
    gaps = table.drop(columns=always_blank).isna()
    if len(incomplete := table.index[gaps.any(axis=1)]):
        context.say(
            f"{len(incomplete):,} clips have undefined values, left blank "
            f"({listing(incomplete, 5)})."
        )
    return _outcome(table, settings, _incomplete_clips(gaps, dataset.clips or []))


def _sets(config: FeaturesConfig) -> list[str]:
    if config.sets is not None:
        return config.sets
    if config.encoder is not None:
        return ["encoder"]
    return [] if config.formulas else DEFAULT_SETS


def _manifest(dataset: Dataset) -> pd.DataFrame:
    spans = [(clip.item, str(clip.path), clip.start, clip.end) for clip in dataset.clips or []]
    manifest = pd.DataFrame(spans, columns=["item", "path", "start", "end"])
    channels = pd.array([clip.channel for clip in dataset.clips or []], "Int64")
    if not channels.isna().all():
        manifest["channel"] = channels + 1
    return manifest.assign(group=dataset.groups)


def _incomplete_clips(gaps: pd.DataFrame, clips: list[Clip]) -> list[Section]:
    """The clips with the most undefined values, to listen to."""
    counts = gaps.sum(axis=1).reset_index(drop=True).nlargest(CLIPS_TO_HEAR)
    rows = [
        (clips[k].item, count, listing(gaps.columns[gaps.iloc[k]], 3), clips[k])
        for k, count in zip(counts.index, counts, strict=True)
        if count
    ]
    table = Tabular(pd.DataFrame(rows, columns=["item", "undefined", "features", "listen"]))
    return [Section("Most undefined values", [table])] if rows else []


def _outcome(table: pd.DataFrame, settings: FeatureOptions, incomplete: list[Section]) -> Outcome:
    missing = table.isna().sum()
    measured = [*(settings.sets or []), "formula"]
    origin = [
        name if (name := str(column).split(".")[0]) in measured else "table" for column in table
    ]
    by_set = (
        missing.groupby(origin, sort=False)
        .agg(features="size", missing="sum")
        .reset_index(names="set")
    )
    columns = {
        "mean": table.mean(),
        "SD": table.std(),
        "min": table.min(),
        "max": table.max(),
        "missing": missing,
    }
    ranges = (
        pd.DataFrame(columns).reset_index(names="feature").groupby(pd.Series(origin), sort=False)
    )
    counts: dict = {
        "items": len(table),
        "features": table.shape[1],
        "missing_values": int(missing.sum()),
    }
    metrics = counts | {"settings": asdict(settings)}
    if set(settings.sets or []) & set(AUDIO_SETS):
        metrics["analysis"] = analysis_of(settings)
    return Outcome(
        title=f"Features of {len(table):,} clips",
        metrics=metrics,
        sections=[
            Section("Sets", [Tabular(by_set)]),
            *incomplete,
            *(Section(str(name), [Tabular(features)]) for name, features in ranges),
        ],
        summary=by_set,
        headline=counts,
    )
