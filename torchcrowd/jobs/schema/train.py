"""The flags of `train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchcrowd.data.options import DatasetOptions
from torchcrowd.features.options import FeatureOptions
from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.options import option
from torchcrowd.pipeline.options import ModelOptions


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DatasetOptions, FeatureOptions, ModelOptions, RunOptions):
    folds: int | Literal["loo"] = option(5, "Folds of the held-out score; loo leaves one group out; 0 gives no score.")
    gold: Path | None = option(None, "Known answers (`item,label`) that only score the model.")
    anchors: Path | None = option(None, "Known answers (`item,label`) that stay fixed and steer the fit.")
    formulas: Path | None = option(None, "A formulas.json from `evolve`. Without --sets, they are the only features.")
    normalise_groups: bool = option(False, "Z-score features within each group. New groups then need several clips.")
    higher_is_better: bool = option(False, "High grades are praise, not severity: swaps `harsh` and `lenient`.")
