"""Running analyses over many clips: what the cache lacks is computed, here or on an executor."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np
import torch

from torchcrowd.data.audio import Clip, probe
from torchcrowd.devices import Device, own_device, resolve_device
from torchcrowd.errors import InputError
from torchcrowd.execution import Progress, map_tasks
from torchcrowd.features.base import Analysis
from torchcrowd.features.cache import FeatureCache
from torchcrowd.features.streaming import Result, analyse_long, analyse_short

LONG_SAMPLES = 2**24  # a longer clip is streamed
SHARD_SAMPLES = 2**22
STAGE = "Measuring seconds of audio"


@dataclass(frozen=True)
class Task:
    """Clips and their seconds, by position. Workers build the analyses, so no model is sent to them."""

    builders: list[Callable[[], Analysis]]
    rate: int
    device: torch.device
    clips: dict[int, Clip]
    seconds: dict[int, float]

    def results(self, advance: Callable[[float], None], executor: Executor | None = None) -> Iterator[Result]:
        """Each clip's, in no fixed order. `advance` is told of the seconds of audio as they are done."""
        if executor is not None:
            for results in map_tasks(_run_shard, self._shards(), executor):
                advance(sum(self.seconds[position] for position, _ in results))
                yield from results
            return
        device = own_device(self.device)
        analyses = [build().to(device) for build in self.builders]
        short = [position for position in self.clips if self.seconds[position] * self.rate <= LONG_SAMPLES]
        for k, result in analyse_short([self.clips[position] for position in short], analyses, self.rate, device):
            advance(self.seconds[short[k]])
            yield short[k], result
        for position in sorted(self.clips.keys() - short):
            yield position, analyse_long(self.clips[position], analyses, self.rate, device, advance)

    def _shards(self) -> Iterator["Task"]:
        """A file's clips stay together, so that it is decoded once."""
        by_file = defaultdict(list)
        for position, clip in self.clips.items():
            by_file[clip.path].append(position)
        seconds: dict[int, float] = {}
        for number, positions in enumerate(by_file.values(), 1):
            seconds |= {position: self.seconds[position] for position in positions}
            if sum(seconds.values()) * self.rate >= SHARD_SAMPLES or number == len(by_file):
                yield replace(self, clips={position: self.clips[position] for position in seconds}, seconds=seconds)
                seconds = {}


def analyse_clips(
    clips: Sequence[Clip],
    builders: Sequence[Callable[[], Analysis]],
    rate: int,
    *,
    device: Device,
    executor: Executor | None,
    progress: Progress,
) -> list[list[np.ndarray]]:
    """`[analysis][clip]` gives [rows, names]. Each result is cached as it arrives, so a stopped run loses little."""
    analyses, cache = [build() for build in builders], FeatureCache()
    keys = [(*analysis.key, analysis.keep_pauses) for analysis in analyses]
    results = [[cache.read(clip, key) for clip in clips] for key in keys]
    wanted: dict[tuple[int, ...], dict[int, Clip]] = defaultdict(dict)
    for position, clip in enumerate(clips):
        if missing := tuple(k for k, found in enumerate(results) if found[position] is None):
            wanted[missing][position] = clip

    to_do = {position: clip for group in wanted.values() for position, clip in group.items()}
    infos = {path: probe(path) for path in dict.fromkeys(clip.path for clip in to_do.values())}
    seconds = {position: clip.seconds(infos[clip.path]) for position, clip in to_do.items()}
    done, total = 0.0, max(round(sum(seconds.values())), 1)

    def advance(step: float) -> None:
        nonlocal done
        done += step
        progress(STAGE, min(int(done), total), total)

    for missing, group in wanted.items():
        advance(0)
        samples = rate * sum(seconds[position] for position in group)
        chosen = resolve_device(device, samples * sum(analyses[k].sample_seconds for k in missing))
        task = Task([builders[k] for k in missing], rate, chosen, group, seconds)
        try:
            for position, computed in task.results(advance, executor):
                for k, values in zip(missing, computed, strict=True):
                    results[k][position] = values
                    cache.write(clips[position], keys[k], values)
        except InputError as error:  # damage inside a file shows only now
            raise InputError(f"{error}\nTo find all such files and leave them out, pass --skip_bad true.") from error
    if wanted:
        advance(total)
    return [
        [np.asarray(values).reshape(-1, len(analysis.names)) for values in found]
        for analysis, found in zip(analyses, results, strict=True)
    ]


def _run_shard(task: Task) -> list[Result]:
    return list(task.results(lambda seconds: None))
