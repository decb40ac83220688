"""A table of features, a row per clip."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from torchcrowd.data.audio import Clip
from torchcrowd.data.cache import FeatureCache
from torchcrowd.data.dataset import Dataset
from torchcrowd.data.manifest import probe_audio_or_video
from torchcrowd.data.media import is_video
from torchcrowd.devices import Device, resolve_device
from torchcrowd.errors import InputError, listing
from torchcrowd.features.engine import analyse_clips
from torchcrowd.features.frontend import analysis_rate
from torchcrowd.features.options import AUDIO_SETS, EXTENT, VISUAL_SETS, FeatureOptions
from torchcrowd.features.sets import feature_set
from torchcrowd.parallel import Progress, map_tasks, no_progress

if TYPE_CHECKING:
    from torchcrowd.features.formulas.formula_set import FormulaSet


def extract_features(
    clips: Sequence[Clip],
    settings: FeatureOptions,
    *,
    device: Device = "auto",
    executor: Executor | None = None,
    progress: Progress = no_progress,
) -> pd.DataFrame:
    """Columns `<set>.<name>` in the order of `settings.sets`, indexed by item; NaN is undefined.

    `settings` come from `resolve_settings`. A video without a soundtrack has NaN in the audio sets.
    """
    if not settings.sets:
        raise InputError("No feature set is named. Give sets, such as [mfcc,voice].")
    audio_sets = [name for name in settings.sets if name in (*AUDIO_SETS, EXTENT)]
    visual_sets = [name for name in settings.sets if name in VISUAL_SETS]
    tables = []
    if audio_sets:
        heard = [k for k, clip in enumerate(clips) if _has_soundtrack(clip)]
        table = _audio_table(
            [clips[k] for k in heard], audio_sets, settings, device, executor, progress
        )
        tables.append(table.set_axis(heard).reindex(range(len(clips))))
    if visual_sets:
        recover = settings.recover_faces
        tables.append(
            _visual_table(clips, visual_sets, recover, resolve_device(device), executor, progress)
        )
    table = pd.concat(tables, axis=1)
    columns = [
        column for name in settings.sets for column in table if str(column).startswith(f"{name}.")
    ]
    return table[columns].set_axis(pd.Index([clip.item for clip in clips], name="item"))


def assemble_features(
    dataset: Dataset,
    settings: FeatureOptions | None,
    formulas: "FormulaSet | None",
    *,
    device: Device = "auto",
    executor: Executor | None = None,
    progress: Progress = no_progress,
    warn: Callable[[str], None] = warnings.warn,
) -> pd.DataFrame:
    """A row per item: the columns of `settings.sets`, then the formulas, then the data set's own
    table.
    """
    if dataset.clips is None and (formulas is not None or (settings and settings.sets)):
        raise InputError("Feature sets and formulas are measured on recordings. Pass --audio.")
    clips, tables = dataset.clips or [], []
    if settings and settings.sets:
        tables.append(
            extract_features(clips, settings, device=device, executor=executor, progress=progress)
        )
        visual = tables[0].filter(regex=rf"^({'|'.join(VISUAL_SETS)})\.")
        faceless = visual.index[visual.isna().all(axis=1)]
        if not visual.empty and len(faceless):
            warn(
                f"{len(faceless):,} clips show no face, so have no visual features "
                f"({listing(faceless, 5)})."
            )
    if formulas is not None:
        heard = [clip for clip, info in zip(clips, dataset.infos or [], strict=True) if info.rate]
        tables.append(
            formulas.evaluate(heard, device=device, progress=progress, warn=warn).reindex(
                dataset.items
            )
        )
    if dataset.features is not None:
        tables.append(dataset.features)
    if not tables:
        raise InputError("There are no features. Pass --sets, --formulas or --features.")
    table = pd.concat([part.set_axis(dataset.items) for part in tables], axis=1).rename_axis("item")
    if len(twice := table.columns[table.columns.duplicated()]):
        raise InputError(
            f"--features has {len(twice):,} columns that are also being measured "
            f"({listing(twice, 3)}). Leave their set out of --sets, or rename them."
        )
    return table


def _audio_table(
    clips: Sequence[Clip],
    sets: list[str],
    settings: FeatureOptions,
    device: Device,
    executor: Executor | None,
    progress: Progress,
) -> pd.DataFrame:
    builders = [partial(feature_set, name, settings, shared=True) for name in sets]
    results = analyse_clips(
        clips,
        builders,
        analysis_rate(settings),
        device=device,
        executor=executor,
        progress=progress,
    )
    columns = [
        f"{name}.{column}"
        for name, build in zip(sets, builders, strict=True)
        for column in build().names
    ]
    values = (
        np.hstack([np.vstack(rows) for rows in results])
        if clips
        else np.empty((0, len(columns)), np.float32)
    )
    return pd.DataFrame(values, columns=columns)


def _visual_table(
    clips: Sequence[Clip],
    sets: list[str],
    recover: bool,
    device: torch.device,
    executor: Executor | None,
    progress: Progress,
) -> pd.DataFrame:
    from torchcrowd.features.visual import NAMES, visual_vectors

    cache = FeatureCache()
    rows = [
        {name: found for name in sets if (found := cache.read(clip, (name, recover))) is not None}
        for clip in clips
    ]
    to_do = [k for k, row in enumerate(rows) if len(row) < len(sets)]
    measure = partial(visual_vectors, sets=sets, device=device, recover=recover)
    measured = map_tasks(measure, [clips[k] for k in to_do], executor)
    for done, (k, row) in enumerate(zip(to_do, measured, strict=True), 1):
        rows[k] = row
        for name, values in row.items():
            cache.write(clips[k], (name, recover), values)
        progress("Measuring faces", done, len(to_do))
    columns = [f"{name}.{column}" for name in sets for column in NAMES[name]]
    return pd.DataFrame(
        [np.hstack(list(row.values())) for row in rows], columns=columns, dtype=np.float32
    )


def _has_soundtrack(clip: Clip) -> bool:
    return not is_video(clip.path) or probe_audio_or_video(clip.path).rate > 0
