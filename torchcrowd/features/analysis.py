"""What every analysis of audio provides, and running several on a batch or a stream of samples."""

import sys
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product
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

HALF_TYPES = torch.float16, torch.bfloat16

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
    cached_type = "<f4"  # NumPy's name for the type of the result
    gains_by_bfloat16 = False
    # The type in which an encoder multiplies, which `forward` and the engine set before they
    # measure. All else ignores autocast, since a spectrum needs its digits.
    autocast: torch.dtype | None = None

    def __init__(self, settings: FrameOptions) -> None:
        super().__init__()
        self.rate = analysis_rate(settings)
        self.band = analysis_band(settings)

    def forward(self, waves: Sequence[Tensor]) -> Results:
        """The results for mono clips of any lengths, at the analysis rate."""
        if torch.compiler.is_compiling():  # every batch has other shapes, so would compile anew
            return torch.compiler.disable(Analysis.forward)(self, waves)
        # Under autocast, an earlier network gives waves in half precision, which no FFT takes.
        waves = [wave.float() if wave.dtype in HALF_TYPES else wave for wave in waves]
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
        is_cast = torch.is_autocast_enabled(device.type)
        self.autocast = torch.get_autocast_dtype(device.type) if is_cast else None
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


class Piece(NamedTuple):
    """Of a long clip's `segment`. Unless it `opens` that, it counts only if it holds a frame."""

    analysis: Analysis
    segment: int
    first: int
    opens: bool


def cut_into_pieces(
    analyses: Sequence[Analysis], segments: Segments, samples: int
) -> dict[Piece, tuple[int, int]]:
    """Each piece's first sample and end. Nothing is lost if the clip has more than `samples`."""
    spans = {}
    for analysis, (segment, (first, end)) in product(analyses, enumerate(segments)):
        last = max(min(end, samples) - analysis.framing.size, first)
        for start in range(first, last + 1, analysis.piece_step):
            stop = end if start + analysis.piece_step > last else start + analysis.piece_length
            spans[Piece(analysis, segment, start, start == first)] = start, stop
    return spans


def analyse_batch(
    analyses: Sequence[Analysis], waves: Sequence[Tensor], on_host: Iterable
) -> Sequence[Results]:
    """Each analysis's results. A wave that is longer than a piece must come alone.

    The analyses must agree on whether they keep pauses. `on_host` has the same waves as arrays, and
    is read only to find pauses.
    """
    segments = [analyses[0].segments([samples]) for samples in on_host]
    if any(len(waves[0]) > analysis.piece_length for analysis in analyses):
        pieces = cut_into_pieces(analyses, segments[0], len(waves[0]))
        cut = ((piece, waves[0][first:end]) for piece, (first, end) in pieces.items())
        return analyse_pieces(analyses, cut, waves[0].device)
    parts = [
        wave[first:end] for wave, spans in zip(waves, segments, strict=True) for first, end in spans
    ]
    reach = max(analysis.reach for analysis in analyses)
    front = FrontEnd(parts, reach, list(map(len, segments)))
    with torch.autocast(waves[0].device.type, enabled=False):
        return [analysis.summarise(front.by_clip(analysis.measure(front))) for analysis in analyses]


def analyse_pieces(
    analyses: Sequence[Analysis], pieces: Iterable[tuple[Piece, Tensor]], device: torch.device
) -> list[Results]:
    """As `analyse_batch`, for one clip. Its samples are never all held."""

    def groups() -> Iterator[dict[Piece, Tensor]]:
        """Short pieces are measured together."""
        waiting = defaultdict[Analysis, dict](dict)
        for piece, wave in pieces:
            analysis = piece.analysis
            if piece.opens or len(wave) >= analysis.framing.size:
                waiting[analysis][piece] = wave
                if sum(map(len, waiting[analysis].values())) >= analysis.piece_step:
                    yield waiting.pop(analysis)
        yield from waiting.values()

    def measure(group: dict[Piece, Tensor]) -> Iterable[tuple[Piece, Tensor]]:
        analysis = next(iter(group)).analysis
        front = FrontEnd([wave.to(device) for wave in group.values()], analysis.reach, [len(group)])
        return zip(group, analysis.measure(front).split(), strict=True)

    results = []
    with torch.autocast(device.type, enabled=False):
        measured = dict(chain.from_iterable(side_by_side(measure, groups(), device)))
        for analysis in analyses:
            own = [piece for piece in measured if piece.analysis is analysis]
            counts = Counter[int]()
            for piece in own:
                counts[piece.segment] += len(measured[piece])
            values = torch.cat(list(map(measured.pop, own)))
            results.append(analysis.summarise(Ragged(values, [len(values)], [*counts.values()])))
    return results


def to_host(tensors: Results) -> list[np.ndarray]:
    if not tensors[0].is_cpu:  # one copy, and one wait for it
        tensors = torch.cat(list(tensors)).cpu().split([len(tensor) for tensor in tensors])
    return [tensor.detach().numpy() for tensor in tensors]


def pooled_names(names: Sequence[str], pooling: str) -> list[str]:
    return [f"{name}_{statistic}" for statistic in pooling.split("_") for name in names]
