"""What every analysis of audio provides, and running several on a batch or a stream of samples."""

import sys
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchcrowd.errors import InputError
from torchcrowd.features.frontend import (
    Framing,
    FrontEnd,
    analysis_band,
    analysis_rate,
    batch_samples,
)
from torchcrowd.features.options import FeatureOptions, FrameOptions
from torchcrowd.features.ragged import Ragged, batches
from torchcrowd.parallel import side_by_side

Results = Sequence[Tensor] | Tensor
"""For each clip, [names] from a feature set, or else [frames, names]."""
Segments = list[list[int]]
"""The [first sample, end] of each part of a clip that is measured on its own."""


class Analysis(nn.Module, ABC):
    """Waveforms to one tensor each, in two steps, so that a long one can be measured in pieces.

    `framing` says where it may be cut, and `reach` is the most samples gathered for one frame.
    `key` holds every setting that the result depends on, and `names` are the result's columns.
    """

    framing: Framing
    reach: int
    key: tuple
    names: list[str]
    piece_samples = 2**20
    # In a batch on a GPU: more would leave too few batches to share the host's part among cores.
    max_samples = 2**22
    sample_seconds = 1e-8  # about the time of one CPU core that a GPU saves on each sample
    keep_pauses = True
    keep_inner_pauses = False  # if so, only the quiet before and after the sound is left out
    differentiable = False  # with respect to the waveform
    half_precision = False  # of the result, and so of its entry in the cache

    def __init__(self, settings: FrameOptions) -> None:
        super().__init__()
        self.rate = analysis_rate(settings)
        self.band = analysis_band(settings)

    def forward(self, waves: Sequence[Tensor]) -> Results:
        """The results for mono clips of any lengths, at the analysis rate."""
        needs_gradient = torch.is_grad_enabled() and any(wave.requires_grad for wave in waves)
        if needs_gradient and not self.differentiable:
            raise InputError(
                f"The {self.key[0]} set cannot pass gradients to a waveform. "
                "Detach the waveforms, or use mfcc, subband or a speech encoder."
            )

        def analyse(batch: dict[int, Tensor]) -> Iterable[tuple[int, Tensor]]:
            clips = list(batch.values())
            on_host = clips if self.keep_pauses else to_host(clips)
            (results,) = analyse_batch([self], clips, on_host)
            return zip(batch, results, strict=True)

        device = waves[0].device
        full = batch_samples(device, self.max_samples)
        grouped = batches(enumerate(waves), self.piece_length, full)
        by_position = dict(chain.from_iterable(side_by_side(analyse, grouped, device)))
        return [by_position[position] for position in range(len(waves))]

    @abstractmethod
    def measure(self, front: FrontEnd) -> Ragged:
        """Rows for each wave, usually one per frame. Those of consecutive pieces may be joined."""

    def summarise(self, rows: Ragged) -> Results:
        """Each clip's result from all its rows."""
        return rows.split()

    def segments(self, blocks: Iterable[np.ndarray]) -> Segments:
        """Of the clip that comes in these consecutive blocks."""
        if self.keep_pauses:
            return [[0, sys.maxsize]]
        from torchcrowd.features.pauses import find_segments  # loads numba: 0.2 s

        segments = find_segments(blocks, self.rate, self.band)
        return [[segments[0][0], segments[-1][1]]] if self.keep_inner_pauses else segments

    @property
    def piece_step(self) -> int:
        """The samples from one piece of a long clip to the next: a whole number of hops."""
        return max(self.piece_samples // self.framing.hop, 1) * self.framing.hop

    @property
    def piece_length(self) -> int:
        """Pieces overlap, so that their frames, in turn, are exactly the clip's."""
        return self.piece_step + max(self.framing.size - self.framing.hop, 0)


class FeatureSet(Analysis):
    """An analysis that gives a vector for each clip, without its pauses unless they are kept."""

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.keep_pauses = settings.keep_pauses

    def forward(self, waves: Sequence[Tensor]) -> Tensor:
        """[clips, names]."""
        return torch.stack(list(super().forward(waves)))


class FrameAnalysis(Analysis):
    """An analysis that gives frames. Column 0 is the log energy; values begin at `first_value`."""

    per_second: float
    first_value: int


class PooledFrames(FeatureSet):
    """The means of some frames' values, and then their SDs if the settings ask for them."""

    differentiable = True

    def __init__(self, settings: FeatureOptions, frames: FrameAnalysis) -> None:
        super().__init__(settings)
        self.frames = frames
        self.framing, self.reach = frames.framing, frames.reach
        self.piece_samples, self.max_samples = frames.piece_samples, frames.max_samples
        self.sample_seconds = frames.sample_seconds
        self.pooling = settings.pooling
        self.key = (*frames.key, self.pooling)
        self.names = pooled_names(frames.names[frames.first_value :], self.pooling)

    def pooled(self, mean: Tensor, sd: Tensor) -> Tensor:
        return mean if self.pooling == "mean" else torch.hstack([mean, sd])


class Pieces(NamedTuple):
    """Parts of one clip that are measured together, each with the number of its segment."""

    analysis: Analysis
    segments: list[int]
    waves: list[Tensor]


class Cutter:
    """Cuts a stream of segments into an analysis's pieces, and gathers short pieces into groups."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.segment = self.group_samples = 0
        self.has_cut = False
        self.blocks: list[Tensor] = []
        self.group = Pieces(analysis, [], [])

    def push(self, segment: int, block: Tensor) -> Iterator[Pieces]:
        """The groups that this block, of the segment of that number, completes."""
        if segment != self.segment:
            yield from self._end_segment()
            self.segment, self.has_cut, self.blocks = segment, False, []
        self.blocks.append(block)
        length = self.analysis.piece_length
        if sum(map(len, self.blocks)) >= length:
            samples = torch.cat(self.blocks) if len(self.blocks) > 1 else block
            while len(samples) >= length:
                yield from self._add(samples[:length])
                samples = samples[self.analysis.piece_step :]
            self.blocks, self.has_cut = [samples], True

    def finish(self) -> Iterator[Pieces]:
        yield from self._end_segment()
        if self.group.waves:
            yield self.group

    def _end_segment(self) -> Iterator[Pieces]:
        rest = torch.cat(self.blocks or [torch.zeros(0)])
        if len(rest) >= self.analysis.framing.size or not self.has_cut:
            yield from self._add(rest)

    def _add(self, piece: Tensor) -> Iterator[Pieces]:
        self.group.segments.append(self.segment)
        self.group.waves.append(piece)
        self.group_samples += len(piece)
        if self.group_samples >= self.analysis.piece_step:
            yield self.group
            self.group, self.group_samples = Pieces(self.analysis, [], []), 0


def analyse_batch(
    analyses: Sequence[Analysis], waves: Sequence[Tensor], on_host: Iterable
) -> Sequence[Results]:
    """Each analysis's results. A wave that is longer than a piece must come alone.

    The analyses must agree on whether they keep pauses. `on_host` has the same waves as arrays, and
    is read only to find pauses.
    """
    segments = [analyses[0].segments([samples]) for samples in on_host]
    if any(len(waves[0]) > analysis.piece_length for analysis in analyses):
        return analyse_stream(analyses, waves, segments[0], waves[0].device)
    parts = [
        wave[first:end] for wave, spans in zip(waves, segments, strict=True) for first, end in spans
    ]
    reach = max(analysis.reach for analysis in analyses)
    front = FrontEnd(parts, reach, list(map(len, segments)))
    return [analysis.summarise(front.by_clip(analysis.measure(front))) for analysis in analyses]


def analyse_stream(
    analyses: Sequence[Analysis], blocks: Iterable[Tensor], segments: Segments, device: torch.device
) -> list[Results]:
    """As `analyse_batch`, for one clip in consecutive blocks. Its samples are never all held."""

    def groups() -> Iterator[Pieces]:
        cutters = [Cutter(analysis) for analysis in analyses]
        for segment, samples in _within_segments(blocks, segments):
            for cutter in cutters:
                yield from cutter.push(segment, samples)
        for cutter in cutters:
            yield from cutter.finish()

    def measure(group: Pieces) -> tuple[Pieces, Ragged]:
        waves = [wave.to(device) for wave in group.waves]
        return group, group.analysis.measure(FrontEnd(waves, group.analysis.reach, [len(waves)]))

    values = defaultdict(list)
    segment_counts = {analysis: Counter[int]() for analysis in analyses}
    for group, rows in side_by_side(measure, groups(), device):
        values[group.analysis].append(rows.values)
        for segment, count in zip(group.segments, rows.counts, strict=True):
            segment_counts[group.analysis][segment] += count

    results = []
    for analysis, counts in segment_counts.items():
        rows = Ragged(torch.cat(values.pop(analysis)), [counts.total()], list(counts.values()))
        results.append(analysis.summarise(rows))
    return results


def _within_segments(blocks: Iterable[Tensor], segments: Segments) -> Iterator[tuple[int, Tensor]]:
    """The parts of consecutive blocks that lie in the segments, each with its segment's number."""
    number = offset = 0
    for block in blocks:
        block_end = offset + len(block)
        while number < len(segments) and segments[number][0] < block_end:
            first, end = segments[number]
            yield number, block[max(first - offset, 0) : end - offset]
            if end > block_end:
                break
            number += 1
        offset = block_end


def to_host(tensors: Results) -> list[np.ndarray]:
    if not tensors[0].is_cpu:  # one copy, and one wait for it
        tensors = torch.cat(list(tensors)).cpu().split([len(tensor) for tensor in tensors])
    return [tensor.detach().numpy() for tensor in tensors]


def pooled_names(names: Sequence[str], pooling: str) -> list[str]:
    return [f"{name}_{statistic}" for statistic in pooling.split("_") for name in names]
