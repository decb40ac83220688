"""`torchcrowd features`: recordings to a table."""

from dataclasses import asdict, replace

import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.spans import BOX_COLUMNS, as_manifest, span_table
from torchcrowd.errors import Finding, InputError, listing, number_of
from torchcrowd.features.extract import assemble_features
from torchcrowd.features.formulas.formula_set import FormulaSet
from torchcrowd.features.options import AUDIO_SETS, FeatureOptions
from torchcrowd.features.settings import (
    analysis_of,
    describe_settings,
    narrowing_notes,
    resolve_settings,
)
from torchcrowd.options import subset
from torchcrowd.report.page import Outcome, Section
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import FeaturesConfig

DEFAULT_SETS = ["mfcc", "voice"]
CLIPS_TO_HEAR = 10


def run(config: FeaturesConfig, context: Context) -> Outcome:
    if config.audio is None:
        raise InputError("There are no recordings. Pass --audio: a file, a folder or a manifest.")
    formulas = FormulaSet.read(config.formulas) if config.formulas else None
    dataset = load_dataset(subset(config, DatasetOptions), labelled=False)
    context.say_all(dataset.notes)

    clips, infos = dataset.clips, dataset.infos
    sets = _sets(config)
    options = replace(subset(config, FeatureOptions), sets=sets)
    settings = resolve_settings(options, clips, infos)
    recorded = {"settings": asdict(settings)}
    if set(sets) & set(AUDIO_SETS):
        recorded["analysis"] = analysis_of(settings)
        context.say(describe_settings(settings))
        for note in narrowing_notes(options, settings, clips, infos):
            context.warn(note)
    table = assemble_features(dataset, settings, formulas, context)
    tables = {"features.csv": table}
    if formulas:
        from torchcrowd.grading.leakage import write_evolved_on  # SciPy: 0.4 s

        write_evolved_on(formulas, dataset, context.folder)
    if config.clip_seconds:
        manifest = as_manifest(span_table(clips).drop(columns=BOX_COLUMNS))
        tables["clips.csv"] = manifest.assign(group=dataset.groups)

    always_blank = table.columns[table.isna().all() & (len(table) > 1)]
    if len(always_blank):
        context.say(
            f"{number_of(len(always_blank), 'features are', 'feature is')} blank for every clip "
            f"({listing(always_blank, 5)})."
        )
    gaps = table.drop(columns=always_blank).isna()
    if len(incomplete := table.index[gaps.any(axis=1)]):
        context.say(
            Finding(
                f"{number_of(len(incomplete), 'clips have', 'clip has')} undefined values, left "
                f"blank ({listing(incomplete, 5)})."
            )
        )

    statistics = _statistics(table, sets)
    by_set = statistics.missing.groupby("set", sort=False).agg(features="size", missing="sum")
    finding = f"{table.shape[1]:,} features were measured on {number_of(len(table), 'clips')}."
    advice = (
        "Analyse features.csv, or learn from it:\n"
        "  torchcrowd train --features $RUN/features.csv --labels LABELS.csv"
    )
    sections = [Section("Sets", [by_set.reset_index()], finding, advice)]
    if len(incomplete):
        sections.append(Section("Most undefined values", [_incomplete_clips(gaps, clips)]))
    for name in by_set.index:
        sections.append(Section(name, [statistics.loc[name].reset_index()]))
    missing = by_set.missing.sum()
    counts = {"items": len(table), "features": table.shape[1], "missing_values": missing}
    return Outcome(
        f"Features of {number_of(len(table), 'clips')}",
        tables,
        metrics=counts | recorded,
        sections=sections,
        headline=counts,
    )


def _sets(config: FeaturesConfig) -> list[str]:
    if config.sets is not None:
        return config.sets
    if config.encoder:
        return ["encoder"]
    return [] if config.formulas else DEFAULT_SETS


def _incomplete_clips(gaps: pd.DataFrame, clips: list[Clip]) -> pd.DataFrame:
    """The clips with the most undefined values, to listen to."""
    counts = gaps.sum(axis=1).reset_index(drop=True).nlargest(CLIPS_TO_HEAR)
    rows = [
        (clips[k].item, count, listing(gaps.columns[gaps.iloc[k]], 3), clips[k])
        for k, count in counts.items()
        if count
    ]
    return pd.DataFrame(rows, columns=["item", "undefined", "features", "listen"])


def _statistics(table: pd.DataFrame, sets: list[str]) -> pd.DataFrame:
    """A row for each feature, indexed by its set and its name."""
    prefixes = table.columns.astype(str).str.split(".").str[0]
    origins = prefixes.where(prefixes.isin([*sets, "formula"]), "table")
    columns = {"mean": table.mean(), "SD": table.std(), "min": table.min(), "max": table.max()}
    statistics = pd.DataFrame(columns).assign(missing=table.isna().sum())
    return statistics.set_index([origins, table.columns]).rename_axis(["set", "feature"])
