"""`segment` as a library call: the sounds in recordings, under the names that earlier runs gave."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.in_memory import audio_path
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.paths import as_paths
from torchcrowd.events.repertoire import find_segments, segment_manifest
from torchcrowd.events.segmenter import Band
from torchcrowd.options import subset
from torchcrowd.parallel import Runtime
from torchcrowd.review.clusters import carry_over, recall_clusters
from torchcrowd.runs.schema import SegmentConfig


def segment(
    audio: Any,
    *,
    rate: int | None = None,
    time_scale: float | None = None,
    band: Band | None = None,
    clusters: int | None = None,
    names: Any = None,
    seed: int = 0,
    **flags: Any,
) -> pd.DataFrame:
    """The table of segments.csv. `flags` say how to read `audio`, as `skip_bad` does.

    `audio` is what `--audio` takes, a list of paths or `Clip`s, or waveforms sampled at `rate`,
    which have no `path`. `names` is an earlier run, or a list with files that `listen` saved.
    Unlike the command, this call does not take over that run's settings, such as its `band`.
    """
    with audio_path(audio, rate) as path:
        reading = DatasetOptions(audio=path, **flags)
        config = replace(
            subset(reading, SegmentConfig),
            time_scale=time_scale,
            band=band,
            clusters=clusters,
            names=as_paths(names),
            seed=seed,
        )
        sounds, _ = segment_dataset(load_dataset(reading, labelled=False), config, None, Runtime())
    manifest = segment_manifest(sounds)
    return manifest if rate is None else manifest.drop(columns="path")


def segment_dataset(
    dataset: Dataset, config: SegmentConfig, folder: Path | None, runtime: Runtime
) -> tuple[pd.DataFrame, float]:
    """As `find_segments`, with `config.names` carried over. members.csv goes into `folder`."""
    known = recall_clusters("segment", config, dataset.clips)
    sounds, time_scale = find_segments(dataset, config, config.seed, runtime)
    return carry_over(sounds, known, "segment", folder, runtime), time_scale
