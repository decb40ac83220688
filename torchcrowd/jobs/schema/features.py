"""The flags of `torchcrowd features`."""

from dataclasses import dataclass
from pathlib import Path

from torchcrowd.data.options import AudioOptions
from torchcrowd.features.options import FeatureOptions
from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.options import option


@dataclass(frozen=True, kw_only=True)
class FeaturesConfig(RunOptions, FeatureOptions, AudioOptions):
    formulas: Path | None = option(None, "A formulas.json from `evolve`. Without --sets, they are the only columns.")
    features: Path | None = option(None, "A table of further features to join on `item`.")
    missing: list[str] | str | None = option(None, "Markers of a missing value in --features; [] if there is none.")
    skip_missing: bool = option(False, "Leave out recordings that --features lacks instead of stopping.")
    clip_seconds: float | None = option(None, "Cut each recording into clips of this length, listed in clips.csv.")
