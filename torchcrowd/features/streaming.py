"""Feeding recordings to analyses: short clips in batches, long ones in pieces, while threads decode ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.audio import Clip, read_clips, stream_clip
from torchcrowd.features.base import Analysis
from torchcrowd.features.frontend import Framing, FrontEnd, block_samples
from torchcrowd.features.ragged import Ragged

Item = TypeVar("Item")

MIN_BATCH_SAMPLES, MAX_BATCH_SAMPLES = 2**20, 2**25
MAX_DECODERS = 4


@torch.inference_mode()
def analyse_short(
    clips: Sequence[Clip], analyses: Sequence[Analysis], rate: int, device: torch.device
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """(position in `clips`, each analysis's result), in no fixed order, for clips that fit in memory."""
    batch_samples = min(max(block_samples(device), MIN_BATCH_SAMPLES), MAX_BATCH_SAMPLES)
    shares = _shares_by_file(clips, min(torch.get_num_threads(), MAX_DECODERS))
    for positions, waves in read_ahead([_batches(clips, share, rate, batch_samples) for share in shares]):
        on_device = torch.from_numpy(np.concatenate(waves)).to(device).split([len(wave) for wave in waves])
        front = FrontEnd(on_device, max(analysis.reach for analysis in analyses))
        results = [_to_host(analysis.summarise(analysis.measure(front))) for analysis in analyses]
        yield from zip(positions, map(list, zip(*results, strict=True)), strict=True)


@torch.inference_mode()
def analyse_long(
    clip: Clip, analyses: Sequence[Analysis], rate: int, device: torch.device, advance: Callable[[float], None]
) -> list[np.ndarray]:
    """Each analysis's result for one clip. Only its frames' measurements are kept, never all its samples.

    `advance` is told the seconds of each block that has been read.
    """
    cutters = [Cutter(analysis.framing) for analysis in analyses]
    measured: list[list[Tensor]] = [[] for _ in analyses]

    def measure(pieces: Iterable[list[np.ndarray]]) -> None:
        for analysis, rows, ready in zip(analyses, measured, pieces, strict=True):
            for piece in ready:
                rows.append(analysis.measure(FrontEnd([torch.from_numpy(piece).to(device)], analysis.reach)).values)

    for block in read_ahead([stream_clip(clip, rate)]):
        measure(cutter.push(block) for cutter in cutters)
        advance(len(block) / rate)
    measure(cutter.finish() for cutter in cutters)

    results = []
    for analysis, rows in zip(analyses, measured, strict=True):
        joined = torch.cat(rows)
        rows.clear()
        results += _to_host(analysis.summarise(Ragged(joined, [len(joined)])))
    return results


class Cutter:
    """Cuts a stream of blocks into the pieces of `Framing.piece`."""

    def __init__(self, framing: Framing) -> None:
        self.frame_size = framing.size
        self.step, self.length = framing.piece()
        self.blocks = [np.zeros(0, np.float32)]
        self.has_cut = False

    def push(self, block: np.ndarray) -> list[np.ndarray]:
        self.blocks.append(block)
        pieces = []
        while sum(map(len, self.blocks)) >= self.length:
            samples = np.concatenate(self.blocks)
            pieces.append(samples[: self.length])
            self.blocks, self.has_cut = [samples[self.step :]], True
        return pieces

    def finish(self) -> list[np.ndarray]:
        rest = np.concatenate(self.blocks)
        return [rest] if len(rest) >= self.frame_size or not self.has_cut else []


def read_ahead(sources: Sequence[Iterator[Item]]) -> Iterator[Item]:
    """The sources' items in turn. Each source has a thread that makes its next item while the last is in use."""
    with ThreadPoolExecutor(max(len(sources), 1)) as threads:
        pending = deque((source, threads.submit(next, source, None)) for source in sources)
        while pending:
            source, future = pending.popleft()
            if (item := future.result()) is not None:
                pending.append((source, threads.submit(next, source, None)))
                yield item


def _shares_by_file(clips: Sequence[Clip], count: int) -> list[list[int]]:
    """Deal the clips' positions out so that no file is decoded twice."""
    share_of = {path: k % count for k, path in enumerate(dict.fromkeys(clip.path for clip in clips))}
    return [[k for k, clip in enumerate(clips) if share_of[clip.path] == share] for share in range(count)]


def _batches(
    clips: Sequence[Clip], share: list[int], rate: int, batch_samples: int
) -> Iterator[tuple[list[int], list[np.ndarray]]]:
    positions, waves, held = [], [], 0
    for k, wave in read_clips([clips[position] for position in share], rate):
        positions.append(share[k])
        waves.append(wave)
        held += len(wave)
        if held >= batch_samples:
            yield positions, waves
            positions, waves, held = [], [], 0
    if waves:
        yield positions, waves


def _to_host(results: Sequence[Tensor] | Tensor) -> list[np.ndarray]:
    """Each clip's result as [rows, names]; a feature set's has one row."""
    if isinstance(results, Tensor):
        return list(results.cpu().numpy()[:, None])
    return [frames.cpu().numpy() for frames in results]
