"""The flags of `predict`."""

from dataclasses import dataclass
from pathlib import Path

from torchcrowd.data.options import AudioOptions
from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.options import option


@dataclass(frozen=True, kw_only=True)
class PredictConfig(AudioOptions, RunOptions):
    run: Path | None = option(None, "The folder of a `train` run. It may also come first, without the flag.")
    features: Path | None = option(None, "Table of features, for a model that was trained on one.")
    group: str | None = option(None, "The groups, as for `train`, for a model that normalises within them.")
    missing: list[str] | str | None = option(None, "Markers of a missing value in --features; [] if there is none.")
    skip_missing: bool = option(False, "Leave out recordings that --features lacks instead of stopping.")
    clip_seconds: float | None = option(None, "Cut each recording into clips of this length. Default: as in training.")
