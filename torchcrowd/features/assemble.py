"""One table from a data set's feature sets, formulas and ready-made features."""

import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TYPE_CHECKING

import pandas as pd

from torchcrowd.data.dataset import Dataset
from torchcrowd.devices import Device
from torchcrowd.errors import InputError, listing
from torchcrowd.execution import Progress, no_progress
from torchcrowd.features.extract import extract_features
from torchcrowd.features.options import VISUAL_SETS, FeatureOptions

if TYPE_CHECKING:
    from torchcrowd.features.formulas.formula_set import FormulaSet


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
    """A row per item: the columns of `settings.sets`, then the formulas, then the data set's own table."""
    if dataset.clips is None and (formulas is not None or (settings and settings.sets)):
        raise InputError("Feature sets and formulas are measured on recordings. Pass --audio.")
    clips, tables = dataset.clips or [], []
    if settings and settings.sets:
        tables.append(extract_features(clips, settings, device=device, executor=executor, progress=progress))
        seen = tables[0].filter(regex=rf"^({'|'.join(VISUAL_SETS)})\.")
        if not seen.empty and len(faceless := seen.index[seen.isna().all(axis=1)]):
            warn(f"{len(faceless):,} clips show no face, so have no visual features ({listing(faceless, 5)}).")
    if formulas is not None:
        heard = [clip for clip, info in zip(clips, dataset.infos or [], strict=True) if info.rate]
        tables.append(formulas.evaluate(heard, device=device, progress=progress, warn=warn).reindex(dataset.items))
    if dataset.features is not None:
        tables.append(dataset.features)
    if not tables:
        raise InputError("There are no features. Pass --sets, --formulas or --features.")
    table = pd.concat([part.set_axis(dataset.items) for part in tables], axis=1).rename_axis("item")
    if len(twice := table.columns[table.columns.duplicated()]):
        raise InputError(
            f"--features has {len(twice):,} columns that are also being measured ({listing(twice, 3)}). "
            "Leave their set out of --sets, or rename them."
        )
    return table
