"""Running analyses over many clips: what the cache lacks is computed, here or on an executor."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.audio import Clip, probe, read_clips, stream_clip
from torchcrowd.data.cache import FeatureCache
from torchcrowd.devices import Device, own_device, resolve_device
from torchcrowd.errors import InputError
from torchcrowd.features.analysis import Analysis, front_of_stretches, to_host
from torchcrowd.features.frontend import MIN_BATCH_SAMPLES, batch_samples, batches
from torchcrowd.features.ragged import Ragged
from torchcrowd.parallel import Progress, map_tasks, read_ahead, side_by_side, thread_count

Result = tuple[int, list[np.ndarray]]
Pieces = list[tuple[int, np.ndarray]]  # each with the number of its stretch

LONG_SAMPLES = 2**24  # a longer clip is streamed
SHARD_SAMPLES = 2**22
STAGE = "Measuring seconds of audio"


def analyse_clips(
    clips: Sequence[Clip],
    builders: Sequence[Callable[[], Analysis]],
    rate: int,
    *,
    device: Device,
    executor: Executor | None,
    progress: Progress,
) -> list[list[np.ndarray]]:
    """`[analysis][clip]` gives [rows, names]."""
    found = dict(
        analyse_each(clips, builders, rate, device=device, executor=executor, progress=progress)
    )
    return [[found[k, position] for position in range(len(clips))] for k in range(len(builders))]


def analyse_each(
    clips: Sequence[Clip],
    builders: Sequence[Callable[[], Analysis]],
    rate: int,
    *,
    device: Device,
    executor: Executor | None,
    progress: Progress,
    cache: FeatureCache | None = None,
) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """((analysis, clip), [rows, names]) in no fixed order, each cached at once, so a stopped run
    loses little.
    """
    analyses, cache = [build() for build in builders], cache or FeatureCache()
    keys = [(*analysis.key, analysis.keep_pauses) for analysis in analyses]
    wanted: dict[tuple[int, ...], dict[int, Clip]] = defaultdict(dict)
    for position, clip in enumerate(clips):
        lacking = defaultdict(list)  # analyses share a pass if they hear the same stretches
        for k, analysis in enumerate(analyses):
            if (values := cache.read(clip, keys[k], half=analysis.half_precision)) is None:
                lacking[analysis.keep_pauses, analysis.keep_inner_pauses].append(k)
            else:
                yield (k, position), values.reshape(-1, len(analysis.names))
        for together in lacking.values():
            wanted[tuple(together)][position] = clip

    to_do = {position: clip for group in wanted.values() for position, clip in group.items()}
    infos = {path: probe(path) for path in dict.fromkeys(clip.path for clip in to_do.values())}
    seconds = {position: clip.seconds(infos[clip.path]) for position, clip in to_do.items()}
    done, total = (
        0.0,
        max(round(sum(seconds[position] for group in wanted.values() for position in group)), 1),
    )

    def advance(step: float) -> None:
        nonlocal done
        done += step
        progress(STAGE, min(int(done), total), total)

    for missing, group in wanted.items():
        advance(0)
        samples = rate * sum(seconds[position] for position in group)
        chosen = resolve_device(device, samples * sum(analyses[k].sample_seconds for k in missing))
        workload = _Workload([builders[k] for k in missing], rate, chosen, group, seconds)
        try:
            for position, computed in workload.results(advance, executor):
                for k, values in zip(missing, computed, strict=True):
                    cache.write(clips[position], keys[k], values, half=analyses[k].half_precision)
                    yield (k, position), values.reshape(-1, len(analyses[k].names))
        except InputError as error:  # damage inside a file shows only now
            raise InputError(
                f"{error}\nTo find all such files and leave them out, pass --skip_bad true."
            ) from error
    if wanted:
        advance(total)


@dataclass(frozen=True)
class _Workload:
    """Clips and their seconds, by position.

    Workers build the analyses, so no model is sent to them.
    """

    builders: list[Callable[[], Analysis]]
    rate: int
    device: torch.device
    clips: dict[int, Clip]
    seconds: dict[int, float]

    def results(
        self, advance: Callable[[float], None], executor: Executor | None = None
    ) -> Iterator[Result]:
        """Each clip's, in no fixed order.

        `advance` is told of the seconds of audio as they are done.
        """
        if executor is not None:
            for results in map_tasks(_run_shard, self._shards(), executor):
                advance(sum(self.seconds[position] for position, _ in results))
                yield from results
            return
        device = own_device(self.device)
        analyses = [build().to(device) for build in self.builders]
        short = [
            position
            for position in self.clips
            if self.seconds[position] * self.rate <= LONG_SAMPLES
        ]
        for k, result in analyse_short(
            [self.clips[position] for position in short], analyses, self.rate, device
        ):
            advance(self.seconds[short[k]])
            yield short[k], result
        for position in sorted(self.clips.keys() - short):
            yield position, analyse_long(self.clips[position], analyses, self.rate, device, advance)

    def _shards(self) -> Iterator["_Workload"]:
        """A file's clips stay together, so that it is decoded once."""
        by_file = defaultdict(list)
        for position, clip in self.clips.items():
            by_file[clip.path].append(position)
        seconds: dict[int, float] = {}
        for number, positions in enumerate(by_file.values(), 1):
            seconds |= {position: self.seconds[position] for position in positions}
            if sum(seconds.values()) * self.rate >= SHARD_SAMPLES or number == len(by_file):
                yield replace(
                    self,
                    clips={position: self.clips[position] for position in seconds},
                    seconds=seconds,
                )
                seconds = {}


def _run_shard(workload: _Workload) -> list[Result]:
    return list(workload.results(lambda seconds: None))


def analyse_short(
    clips: Sequence[Clip], analyses: Sequence[Analysis], rate: int, device: torch.device
) -> Iterator[Result]:
    """(position in `clips`, each analysis's result), in no fixed order, for clips that fit in
    memory.

    Here and in `analyse_long`, the analyses must agree on whether they keep pauses.
    """
    uncut = min(analysis.piece()[1] for analysis in analyses)
    full = batch_samples(device, max(analysis.most_samples for analysis in analyses))
    reach = max(analysis.reach for analysis in analyses)

    def decode(share: list[int]) -> Iterator[dict[int, np.ndarray]]:
        waves = read_clips([clips[position] for position in share], rate)
        return batches(((share[k], wave) for k, wave in waves), uncut, MIN_BATCH_SAMPLES)

    @torch.inference_mode()
    def analyse(batch: dict[int, np.ndarray]) -> list[Result]:
        waves = _to_device(list(batch.values()), device)
        spans = [analyses[0].stretches([wave]) for wave in batch.values()]
        if len(waves[0]) > uncut:
            results: list[Sequence[Tensor] | Tensor] = [
                [torch.atleast_2d(analysis.analyse_in_pieces(waves[0], spans[0]))]
                for analysis in analyses
            ]
        else:
            front = front_of_stretches(waves, spans, reach)
            results = [analysis.analyse(front) for analysis in analyses]
        by_analysis = [_result_rows(result) for result in results]
        return [(position, [rows[k] for rows in by_analysis]) for k, position in enumerate(batch)]

    decoded = read_ahead([decode(share) for share in _shares_by_file(clips, thread_count())])
    gathered = batches((clip for batch in decoded for clip in batch.items()), uncut, full)
    for results in side_by_side(analyse, gathered, device):
        yield from results


@torch.inference_mode()
def analyse_long(
    clip: Clip,
    analyses: Sequence[Analysis],
    rate: int,
    device: torch.device,
    advance: Callable[[float], None],
) -> list[np.ndarray]:
    """Each analysis's result for one clip. Only its frames' measurements are kept, never all its
    samples.

    `advance` is told the seconds of each block that has been read.
    """
    # What is a pause depends on the whole clip's level, so leaving them out takes a pass of its
    # own.
    spans = analyses[0].stretches(stream_clip(clip, rate))
    cutters = {analysis: Cutter(analysis.framing.size, *analysis.piece()) for analysis in analyses}

    def blocks() -> Iterator[np.ndarray]:
        for block in read_ahead([stream_clip(clip, rate)]):
            yield block
            advance(len(block) / rate)

    def groups() -> Iterator[tuple[Analysis, Pieces]]:
        for number, samples in _within_spans(blocks(), spans):
            for analysis, cutter in cutters.items():
                yield from ((analysis, group) for group in cutter.push(number, samples))
        yield from (
            (analysis, group) for analysis, cutter in cutters.items() for group in cutter.finish()
        )

    @torch.inference_mode()
    def measure(task: tuple[Analysis, Pieces]) -> tuple[Analysis, tuple[list[int], Ragged]]:
        analysis, group = task
        numbers, pieces = zip(*group, strict=True)
        waves = _to_device(pieces, device)
        return analysis, analysis.measure_pieces(list(zip(numbers, waves, strict=True)))

    measured: dict[Analysis, list[tuple[list[int], Ragged]]] = {
        analysis: [] for analysis in analyses
    }
    for analysis, rows in side_by_side(measure, groups(), device):
        measured[analysis].append(rows)
    return [
        np.atleast_2d(analysis.summarise_pieces(measured.pop(analysis)).cpu().numpy())
        for analysis in analyses
    ]


class Cutter:
    """Cuts a stream of stretches into the pieces of `Analysis.piece`, and gathers short pieces into
    groups.
    """

    def __init__(self, frame_size: int, step: int, length: int) -> None:
        self.frame_size = frame_size
        self.step = step
        self.length = length
        self.number, self.has_cut = 0, False
        self.blocks = [np.zeros(0, np.float32)]
        self.group: Pieces = []

    def push(self, number: int, block: np.ndarray) -> Iterator[Pieces]:
        """The groups that this block, of the stretch of that number, completes."""
        if number != self.number:
            yield from self._end_stretch()
            self.number, self.has_cut, self.blocks = number, False, []
        self.blocks.append(block)
        while sum(map(len, self.blocks)) >= self.length:
            samples = np.concatenate(self.blocks)
            self.blocks, self.has_cut = [samples[self.step :]], True
            yield from self._add(samples[: self.length])

    def finish(self) -> Iterator[Pieces]:
        yield from self._end_stretch()
        if self.group:
            yield self.group

    def _end_stretch(self) -> Iterator[Pieces]:
        rest = np.concatenate(self.blocks)
        if len(rest) >= self.frame_size or not self.has_cut:
            yield from self._add(rest)

    def _add(self, piece: np.ndarray) -> Iterator[Pieces]:
        self.group.append((self.number, piece))
        if sum(len(held) for _, held in self.group) >= self.step:
            yield self.group
            self.group = []


def _within_spans(
    blocks: Iterable[np.ndarray], spans: list[list[int]]
) -> Iterator[tuple[int, np.ndarray]]:
    """(the span's number, samples) for the parts of consecutive blocks that lie in the spans, which
    are in order.
    """
    number = offset = 0
    for block in blocks:
        while number < len(spans) and spans[number][0] < offset + len(block):
            first, end = spans[number]
            yield number, block[max(first - offset, 0) : end - offset]
            if end > offset + len(block):
                break
            number += 1
        offset += len(block)


def _shares_by_file(clips: Sequence[Clip], count: int) -> list[list[int]]:
    """Deal the clips' positions out so that no file is decoded twice."""
    share_of = {
        path: k % count for k, path in enumerate(dict.fromkeys(clip.path for clip in clips))
    }
    return [
        [k for k, clip in enumerate(clips) if share_of[clip.path] == share]
        for share in range(count)
    ]


def _to_device(waves: Sequence[np.ndarray], device: torch.device) -> Sequence[Tensor]:
    """In one copy."""
    joined = waves[0] if len(waves) == 1 else np.concatenate(waves)
    return torch.from_numpy(joined).to(device).split([len(wave) for wave in waves])


def _result_rows(results: Sequence[Tensor] | Tensor) -> list[np.ndarray]:
    """Each clip's result as [rows, names]; a feature set's has one row."""
    return list(results.cpu().numpy()[:, None]) if isinstance(results, Tensor) else to_host(results)
