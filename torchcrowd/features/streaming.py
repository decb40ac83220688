"""Feeding recordings to analyses: short clips in batches, long ones in pieces, while threads decode ahead."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.audio import Clip, read_clips, stream_clip
from torchcrowd.features.base import Analysis
from torchcrowd.features.frontend import MIN_BATCH_SAMPLES, FrontEnd, batch_samples, batches
from torchcrowd.threads import read_ahead, side_by_side, thread_count

Result = tuple[int, list[np.ndarray]]


def analyse_short(
    clips: Sequence[Clip], analyses: Sequence[Analysis], rate: int, device: torch.device
) -> Iterator[Result]:
    """(position in `clips`, each analysis's result), in no fixed order, for clips that fit in memory."""
    uncut = min(analysis.piece()[1] for analysis in analyses)
    full = batch_samples(device, max(analysis.most_samples for analysis in analyses))

    def decode(share: list[int]) -> Iterator[dict[int, np.ndarray]]:
        waves = read_clips([clips[position] for position in share], rate)
        return batches(((share[k], wave) for k, wave in waves), uncut, MIN_BATCH_SAMPLES)

    @torch.inference_mode()
    def analyse(batch: dict[int, np.ndarray]) -> list[Result]:
        sizes = [len(wave) for wave in batch.values()]
        waves = torch.from_numpy(np.concatenate(list(batch.values()))).to(device).split(sizes)
        if sizes[0] > uncut:
            results = [analysis(waves) for analysis in analyses]
        else:
            front = FrontEnd(waves, max(analysis.reach for analysis in analyses))
            results = [analysis.summarise(analysis.measure(front)) for analysis in analyses]
        return list(zip(batch, map(list, zip(*map(_to_host, results), strict=True)), strict=True))

    decoded = read_ahead([decode(share) for share in _shares_by_file(clips, thread_count())])
    gathered = batches((clip for batch in decoded for clip in batch.items()), uncut, full)
    for results in side_by_side(analyse, gathered, device):
        yield from results


@torch.inference_mode()
def analyse_long(
    clip: Clip, analyses: Sequence[Analysis], rate: int, device: torch.device, advance: Callable[[float], None]
) -> list[np.ndarray]:
    """Each analysis's result for one clip. Only its frames' measurements are kept, never all its samples.

    `advance` is told the seconds of each block that has been read.
    """
    cutters = {analysis: Cutter(analysis.framing.size, *analysis.piece()) for analysis in analyses}

    def pieces() -> Iterator[tuple[Analysis, np.ndarray]]:
        for block in read_ahead([stream_clip(clip, rate)]):
            yield from ((analysis, piece) for analysis, cutter in cutters.items() for piece in cutter.push(block))
            advance(len(block) / rate)
        yield from ((analysis, piece) for analysis, cutter in cutters.items() for piece in cutter.finish())

    @torch.inference_mode()
    def measure(task: tuple[Analysis, np.ndarray]) -> tuple[Analysis, Tensor]:
        analysis, piece = task
        return analysis, analysis.measure_piece(torch.from_numpy(piece).to(device))

    measured: dict[Analysis, list[Tensor]] = {analysis: [] for analysis in analyses}
    for analysis, rows in side_by_side(measure, pieces(), device):
        measured[analysis].append(rows)
    return [np.atleast_2d(analysis.summarise_pieces(measured.pop(analysis)).cpu().numpy()) for analysis in analyses]


class Cutter:
    """Cuts a stream of blocks into the pieces of `Analysis.piece`."""

    def __init__(self, frame_size: int, step: int, length: int) -> None:
        self.frame_size, self.step, self.length = frame_size, step, length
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


def _shares_by_file(clips: Sequence[Clip], count: int) -> list[list[int]]:
    """Deal the clips' positions out so that no file is decoded twice."""
    share_of = {path: k % count for k, path in enumerate(dict.fromkeys(clip.path for clip in clips))}
    return [[k for k, clip in enumerate(clips) if share_of[clip.path] == share] for share in range(count)]


def _to_host(results: Sequence[Tensor] | Tensor) -> list[np.ndarray]:
    """Each clip's result as [rows, names]; a feature set's has one row."""
    if isinstance(results, Tensor):
        return list(results.cpu().numpy()[:, None])
    if not results[0].is_cpu:  # one copy, and one wait for it
        results = torch.cat(list(results)).cpu().split([len(frames) for frames in results])
    return [frames.numpy() for frames in results]
