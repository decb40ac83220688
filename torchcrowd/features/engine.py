"""Running analyses over many clips: what the cache lacks is computed, here or on an executor."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.audio import Clip, cut_spans, probe, read_clips, stream_clip
from torchcrowd.data.cache import FeatureCache
from torchcrowd.devices import CPU, Device, resolve_device, thread_count
from torchcrowd.errors import InputError
from torchcrowd.features.analysis import (
    Analysis,
    Piece,
    analyse_batch,
    analyse_pieces,
    cut_into_pieces,
    to_host,
)
from torchcrowd.features.frontend import MIN_BATCH_SAMPLES, batch_samples
from torchcrowd.features.ragged import batches
from torchcrowd.parallel import Runtime, map_tasks, read_ahead, side_by_side

Builder = Callable[[], Analysis]
"""Workers build their own analyses, so that no model is sent to them."""
Result = tuple[Clip, Sequence[np.ndarray]]  # with each analysis's values
Report = Callable[[float], None]
"""Is told how many seconds of a long clip have been read."""

LONG_SAMPLES = 2**24  # a longer clip is streamed
SHARD_SAMPLES = 2**22


def analyse_clips(
    clips: Iterable[Clip],
    builders: Mapping[str, Builder],
    runtime: Runtime,
    cache: FeatureCache,
) -> Iterator[tuple[tuple[str, Clip], np.ndarray]]:
    """((a builder's name, clip), flat values), in no fixed order. The analyses share one rate.

    Each is cached at once, so a stopped run loses little.
    """
    reduced = _has_bfloat16(runtime.device)
    builders = {name: partial(_built, build, reduced) for name, build in builders.items()}
    analyses = {name: build() for name, build in builders.items()}
    keys = {name: (*each.key, each.keep_pauses, each.autocast) for name, each in analyses.items()}
    # The seconds of each clip that lacks these analyses, which hear the same segments.
    passes: dict = defaultdict(dict)
    for clip in dict.fromkeys(clips):
        lacking = defaultdict(list)
        for name, analysis in analyses.items():
            values = cache.read(clip, keys[name], analysis.cached_type)
            if values is None:
                lacking[analysis.keep_pauses, analysis.keep_inner_pauses].append(name)
            else:
                yield (name, clip), values
        for together in lacking.values():
            passes[tuple(together)][clip] = clip.seconds(probe(clip.path))

    total = max(round(sum(sum(work.values()) for work in passes.values())), 1)
    done = 0.0

    def report(unfinished: float = 0.0) -> None:
        runtime.progress("Measuring seconds of audio", min(int(done + unfinished), total), total)

    for names, work in passes.items():
        report()
        rate = analyses[names[0]].rate
        sample_seconds = sum(analyses[name].sample_seconds for name in names)
        pass_device = resolve_device(runtime.device, rate * sum(work.values()) * sample_seconds)
        analyse = partial(_analyse, [builders[name] for name in names], pass_device)
        if runtime.executor is None:
            results = analyse(work, report)
        else:
            shards = map_tasks(partial(_run_shard, analyse), _shards(work, rate), runtime.executor)
            results = chain.from_iterable(shards)
        try:
            for clip, computed in results:
                for name, values in zip(names, computed, strict=True):
                    cache.write(clip, keys[name], values, analyses[name].cached_type)
                    yield (name, clip), values.ravel()
                done += work[clip]
                report()
        except InputError as error:  # damage inside a file shows only now
            raise InputError(
                f"{error}\nTo find all such files and leave them out, pass --skip_bad true."
            ) from error
    if passes:
        report(total)


def _has_bfloat16(device: Device) -> bool:
    """Whether the work is sure to run on a CPU that multiplies that type three times as fast."""
    on_cpu = str(device) == "cpu" or not torch.cuda.device_count()
    return on_cpu and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def _built(build: Builder, reduced: bool) -> Analysis:
    analysis = build()
    analysis.autocast = torch.bfloat16 if reduced and analysis.gains_by_bfloat16 else None
    return analysis


def _analyse(
    builders: list[Builder], device: torch.device, seconds: dict[Clip, float], report: Report
) -> Iterator[Result]:
    analyses = [build().to(device) for build in builders]
    longest = LONG_SAMPLES / analyses[0].rate
    short = [clip for clip in seconds if seconds[clip] <= longest]
    yield from analyse_short(short, analyses, device)
    for clip in seconds:
        if seconds[clip] > longest:
            yield clip, analyse_long(clip, analyses, device, report)


def _run_shard(analyse: Callable, seconds: dict[Clip, float]) -> list[Result]:
    return list(analyse(seconds, lambda read: None))


def _shards(seconds: dict[Clip, float], rate: int) -> Iterator[dict[Clip, float]]:
    """A file's clips stay together, so that it is decoded once."""
    shard: dict[Clip, float] = {}
    for clips in _by_file(seconds):
        if sum(shard.values()) * rate >= SHARD_SAMPLES:
            yield shard
            shard = {}
        shard |= {clip: seconds[clip] for clip in clips}
    yield shard


def analyse_short(
    clips: list[Clip], analyses: list[Analysis], device: torch.device
) -> Iterator[Result]:
    """In no fixed order, for clips that fit in memory.

    Threads decode while others measure, so that one long file can keep every core or a GPU busy.
    On a CPU, short files are measured by the thread that decodes them, which is a tenth faster.
    """
    rate = analyses[0].rate
    uncut = min(analysis.piece_length for analysis in analyses)
    full = batch_samples(device, max(analysis.max_samples for analysis in analyses))

    def decode(files: Iterable[tuple[Clip, ...]]) -> Iterator[dict[Clip, np.ndarray]]:
        share = list(chain(*files))
        waves = ((share[k], wave) for k, wave in read_clips(share, rate))
        return batches(waves, uncut, MIN_BATCH_SAMPLES)

    @torch.inference_mode()
    def analyse(batch: dict[Clip, np.ndarray]) -> Iterable[Result]:
        on_host = list(batch.values())
        joined = np.concatenate(on_host)
        waves = torch.from_numpy(joined).to(device).split(list(map(len, on_host)))  # in one copy
        results = analyse_batch(analyses, waves, on_host)
        by_clip = zip(*map(to_host, results), strict=True)
        return zip(batch, by_clip, strict=True)

    def decode_and_analyse(files: Iterable[tuple[Clip, ...]]) -> list[Result]:
        return list(chain(*map(analyse, decode(files))))

    short, long = [], []
    for file in _by_file(clips):
        samples = range(round(probe(file[0].path).seconds * rate))
        if device == CPU and len(samples) <= full:
            short.append((file, samples))
        else:
            long.append(file)
    yield from chain.from_iterable(
        side_by_side(decode_and_analyse, batches(short, full, full), device)
    )
    threads = thread_count()
    decoded = read_ahead([decode(long[k::threads]) for k in range(threads)])
    gathered = batches(chain.from_iterable(map(dict.items, decoded)), uncut, full)
    yield from chain.from_iterable(side_by_side(analyse, gathered, device))


@torch.inference_mode()
def analyse_long(
    clip: Clip, analyses: list[Analysis], device: torch.device, report: Report
) -> list[np.ndarray]:
    """Each analysis's values for one clip, which is streamed."""
    rate = analyses[0].rate
    # What is a pause depends on the whole clip's level, so finding pauses takes a pass of its own.
    segments = analyses[0].segments(stream_clip(clip, rate))
    spans = cut_into_pieces(analyses, segments, round(clip.seconds(probe(clip.path)) * rate))

    def pieces() -> Iterator[tuple[Piece, Tensor]]:
        for piece, samples in cut_spans(read_ahead([stream_clip(clip, rate)]), spans):
            yield piece, torch.from_numpy(samples)
            report((piece.first + len(samples)) / rate)

    results = analyse_pieces(analyses, pieces(), device)
    return [values.cpu().numpy() for (values,) in results]


def _by_file(clips: Iterable[Clip]) -> list:
    by_path = defaultdict(list)
    for clip in clips:
        by_path[clip.path].append(clip)
    return list(map(tuple, by_path.values()))
