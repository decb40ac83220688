"""A finished `train` or `aggregate` run, read back: its items, rated or not, and what it believes about each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.labels import read_labels
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.paths import match_ids
from torchcrowd.data.ratings import Ratings
from torchcrowd.jobs.config import build_config, read_request
from torchcrowd.options import subset


@dataclass(frozen=True)
class Study:
    items: pd.Index
    traits: dict[str, Ratings]
    clips: list[Clip] | None


def read_study(run: Path, audio: Path | None, say: Callable[[str], None]) -> Study:
    request = read_request(run / "config.yaml")
    options = subset(build_config(request.command, request.flags), DatasetOptions)
    options = replace(options, audio=audio or options.audio, clip_seconds=None)
    if request.command == "train":
        traits = load_dataset(options, labelled=True).traits
    else:
        traits = read_labels(options.labels, options).traits
    rated = next(iter(traits.values())).items
    if options.audio is None:
        return Study(rated, traits, None)
    manifest = read_manifest(options.audio, options)
    rows = match_ids(rated, manifest.items, options, options.audio)
    items = manifest.items.to_numpy(object)
    items[rows[rows >= 0]] = rated[rows >= 0]
    items = pd.Index(items, dtype="str", name="item")
    clips = [replace(clip, item=item) for clip, item in zip(manifest.clips, items, strict=True)]
    return Study(items, {trait: ratings.reindex(items) for trait, ratings in traits.items()}, clips)
