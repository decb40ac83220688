"""Running analyses over many clips: what the cache lacks is computed, here or on an executor."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch

from torchcrowd.data.audio import Clip, probe
from torchcrowd.execution import Progress, map_tasks
from torchcrowd.features.base import Analysis
from torchcrowd.features.cache import FeatureCache
from torchcrowd.features.streaming import analyse_long, analyse_short

LONG_SAMPLES = 2**24  # a longer clip is streamed
TASK_SAMPLES = 2**22

Result = tuple[int, list[np.ndarray]]


@dataclass(frozen=True)
class Task:
    """Clips and their lengths in samples, by position. Workers build the analyses, so no model is sent to them."""

    builders: list[Callable[[], Analysis]]
    rate: int
    device: torch.device
    clips: dict[int, tuple[Clip, float]]

    def results(self) -> Iterator[Result]:
        analyses = [build().to(self.device) for build in self.builders]
        short = [position for position, (_, samples) in self.clips.items() if samples <= LONG_SAMPLES]
        for k, result in analyse_short(
            [self.clips[position][0] for position in short], analyses, self.rate, self.device
        ):
            yield short[k], result
        for position, (clip, samples) in self.clips.items():
            if samples > LONG_SAMPLES:
                yield position, analyse_long(clip, analyses, self.rate, self.device)

    def shards(self) -> Iterator["Task"]:
        """Smaller tasks for an executor. A file's clips stay together, so that it is decoded once."""
        by_file = defaultdict(list)
        for position, (clip, _) in self.clips.items():
            by_file[clip.path].append(position)
        shard: dict[int, tuple[Clip, float]] = {}
        for positions in by_file.values():
            shard |= {position: self.clips[position] for position in positions}
            if sum(samples for _, samples in shard.values()) >= TASK_SAMPLES:
                yield replace(self, clips=shard)
                shard = {}
        if shard:
            yield replace(self, clips=shard)


def analyse_clips(
    clips: Sequence[Clip],
    builders: Sequence[Callable[[], Analysis]],
    rate: int,
    *,
    device: torch.device,
    executor: Executor | None,
    progress: Progress,
) -> list[list[np.ndarray]]:
    """`[analysis][clip]` gives [rows, names]. Each result is cached as it arrives, so a stopped run loses little."""
    analyses, cache = [build() for build in builders], FeatureCache()
    results = [[cache.read(clip, analysis.key) for clip in clips] for analysis in analyses]
    wanted: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for position in range(len(clips)):
        wanted[tuple(k for k, found in enumerate(results) if found[position] is None)].append(position)

    done = len(wanted.pop((), []))
    progress("Extracting features", done, len(clips))
    for missing, positions in wanted.items():
        task = Task([builders[k] for k in missing], rate, device, _with_lengths(clips, positions, rate))
        arriving = task.results() if executor is None else chain.from_iterable(map_tasks(_run, task.shards(), executor))
        for position, computed in arriving:
            for k, values in zip(missing, computed, strict=True):
                results[k][position] = values
                cache.write(clips[position], analyses[k].key, values)
            done += 1
            progress("Extracting features", done, len(clips))
    return [
        [np.asarray(values).reshape(-1, len(analysis.names)) for values in found]
        for analysis, found in zip(analyses, results, strict=True)
    ]


def _with_lengths(clips: Sequence[Clip], positions: list[int], rate: int) -> dict[int, tuple[Clip, float]]:
    infos = {path: probe(path) for path in dict.fromkeys(clips[position].path for position in positions)}
    return {k: (clips[k], clips[k].seconds(infos[clips[k].path]) * rate) for k in positions}


def _run(task: Task) -> list[Result]:
    return list(task.results())
