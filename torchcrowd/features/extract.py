"""A table of features, a row per clip."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.cache import FeatureCache
from torchcrowd.data.checks import probe_audio_or_video
from torchcrowd.data.dataset import Dataset
from torchcrowd.data.media import is_video
from torchcrowd.devices import Device
from torchcrowd.errors import InputError, listing, number_of
from torchcrowd.features.engine import analyse_clips
from torchcrowd.features.formulas.formula_set import FormulaSet
from torchcrowd.features.options import VISUAL_SETS, FeatureOptions
from torchcrowd.features.sets import feature_set
from torchcrowd.features.visual import NAMES, measure_faces
from torchcrowd.parallel import Progress, Runtime, no_progress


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
    runtime = Runtime(device=device, executor=executor, progress=progress)
    builders = {
        name: partial(feature_set, name, settings, shared=True)
        for name in settings.sets
        if name not in VISUAL_SETS
    }
    visual_sets = [name for name in settings.sets if name in VISUAL_SETS]
    heard = filter(_has_soundtrack, clips)
    values = dict(analyse_clips(heard, builders, runtime, FeatureCache()))
    if visual_sets:
        values |= measure_faces(clips, visual_sets, runtime)

    items = pd.Index([clip.item for clip in clips], name="item")
    tables = []
    for name in settings.sets:
        columns = builders[name]().names if name in builders else NAMES[name]
        blank = np.full(len(columns), np.nan)
        rows = np.array([values.get((name, clip), blank) for clip in clips], np.float32)
        table = pd.DataFrame(rows.reshape(-1, len(columns)), items, columns)
        tables.append(table.add_prefix(f"{name}."))
    return pd.concat(tables, axis=1)


def assemble_features(
    dataset: Dataset, settings: FeatureOptions | None, formulas: FormulaSet | None, runtime: Runtime
) -> pd.DataFrame:
    """A row per item: the columns of `settings.sets`, the formulas, then the data set's table."""
    tables = []
    if settings and settings.sets:
        sets = extract_features(dataset.clips, settings, **runtime.for_tasks)
        tables.append(sets)
        visual = sets.filter(regex=rf"^({'|'.join(VISUAL_SETS)})\.")
        faceless = visual.index[visual.isna().all(axis=1)]
        if not visual.empty and len(faceless):
            runtime.warn(
                f"{number_of(len(faceless), 'clips show', 'clip shows')} no face, and so "
                f"no visual features ({listing(faceless, 5)})."
            )
    if formulas:
        heard = list(filter(_has_soundtrack, dataset.clips))
        values = formulas.evaluate(
            heard, device=runtime.device, progress=runtime.progress, warn=runtime.warn
        )
        tables.append(values.reindex(dataset.items))
    tables.append(dataset.features)
    table = pd.concat([part.set_axis(dataset.items) for part in tables], axis=1).rename_axis("item")
    if table.columns.empty:
        raise InputError("There are no features. Pass --sets, --formulas or --features.")
    if len(twice := table.columns[table.columns.duplicated()]):
        raise InputError(
            f"--features has {number_of(len(twice), 'columns that are', 'column that is')} also "
            f"being measured ({listing(twice, 3)}). Leave their set out of --sets, or rename them."
        )
    return table


def _has_soundtrack(clip: Clip) -> bool:
    return not is_video(clip.path) or probe_audio_or_video(clip.path).rate > 0
