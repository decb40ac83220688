"""What every analysis of audio provides."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence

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
    batches,
)
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.ragged import Ragged
from torchcrowd.parallel import side_by_side


class Analysis(nn.Module):
    """Waveforms to one tensor each, in two steps, so that a long recording can be measured piece by
    piece.

    `framing` says where it may be cut; `reach` is the most samples gathered for one frame; `key`
    holds every setting that the result depends on; `names` are the result's columns.
    `sample_seconds` is about the time of one CPU core that a GPU would save on each sample. A
    `differentiable` one passes gradients to the waveform.
    """

    framing: Framing
    reach: int
    key: tuple
    names: list[str]
    piece_samples = 2**20
    # In a batch on a GPU: more would leave too few batches to share the host's part among cores.
    most_samples = 2**22
    sample_seconds = 1e-8  # for a plain spectrum, decoding takes most of the time on any device
    keep_pauses = True
    keep_inner_pauses = False  # if so, only the quiet before and after the sound is left out
    differentiable = False
    half_precision = False  # of the result, and so of its entry in the cache

    def forward(self, waves: Sequence[Tensor]) -> Sequence[Tensor] | Tensor:
        """The results for mono clips of any lengths at the analysis rate: [clips, names] for a
        feature set.
        """
        if (
            not self.differentiable
            and torch.is_grad_enabled()
            and any(wave.requires_grad for wave in waves)
        ):
            raise InputError(
                f"The {self.key[0]} set cannot pass gradients to a waveform. "
                "Detach the waveforms, or use mfcc, subband or encoder."
            )
        device = waves[0].device
        grouped = batches(
            enumerate(waves), self.piece()[1], batch_samples(device, self.most_samples)
        )
        found: dict[int, Tensor] = {}
        for batch in side_by_side(self._analyse_batch, grouped, device):
            found |= batch
        results = [found[position] for position in range(len(waves))]
        return results if isinstance(self, FrameAnalysis) else torch.stack(results)

    def _analyse_batch(self, batch: dict[int, Tensor]) -> dict[int, Tensor]:
        waves = list(batch.values())
        if self.keep_pauses:
            spans = [self.stretches([]) for _ in waves]
        else:
            spans = [self.stretches([samples]) for samples in to_host(waves)]
        if len(waves[0]) > self.piece()[1]:
            return dict.fromkeys(batch, self.analyse_in_pieces(waves[0], spans[0]))
        results = self.analyse(front_of_stretches(waves, spans, self.reach))
        return dict(zip(batch, results, strict=True))

    def stretches(self, blocks: Iterable[np.ndarray]) -> list[list[int]]:
        """[first sample, end] of the parts of a clip that are measured, each apart.

        The clip comes in blocks.
        """
        return [[0, sys.maxsize]]

    def measure(self, front: FrontEnd) -> Ragged:
        """Rows for each wave, usually one per frame. Those of consecutive pieces may be joined."""
        raise NotImplementedError

    def summarise(self, rows: Ragged) -> Sequence[Tensor] | Tensor:
        """Each clip's result from all its rows: [names] for a feature set, [frames, names] for
        frames.
        """
        raise NotImplementedError

    def piece(self) -> tuple[int, int]:
        """The step and length of overlapping pieces of a long clip whose frames, in turn, are
        exactly the clip's.
        """
        size, hop = self.framing.size, self.framing.hop
        step = max(self.piece_samples // hop, 1) * hop
        return step, step + max(size - hop, 0)

    def measure_pieces(self, pieces: list[tuple[int, Tensor]]) -> tuple[list[int], Ragged]:
        """Some of one clip's pieces, each with the number of its stretch, to those numbers and the
        pieces' rows.
        """
        numbers, waves = zip(*pieces, strict=True)
        return list(numbers), self.measure(FrontEnd(waves, self.reach, [len(waves)]))

    def summarise_pieces(self, measured: Iterable[tuple[list[int], Ragged]]) -> Tensor:
        parts, counts = [], Counter[int]()
        for numbers, rows in measured:
            parts.append(rows.values)
            for number, count in zip(numbers, rows.counts, strict=True):
                counts[number] += count
        return self.summarise(Ragged(torch.cat(parts), [counts.total()], list(counts.values())))[0]

    def analyse(self, front: FrontEnd) -> Sequence[Tensor] | Tensor:
        return self.summarise(front.by_clip(self.measure(front)))

    def analyse_in_pieces(self, wave: Tensor, spans: list[list[int]]) -> Tensor:
        """The result for the stretches of one long clip."""
        step, length = self.piece()
        pieces = [
            (number, stretch[at : at + length])
            for number, stretch in enumerate(wave[first:end] for first, end in spans)
            for at in range(0, max(len(stretch) - self.framing.size, 0) + 1, step)
        ]
        grouped = batches(enumerate(piece for _, piece in pieces), length, step)
        groups = ([pieces[position] for position in group] for group in grouped)
        return self.summarise_pieces(side_by_side(self.measure_pieces, groups, wave.device))


class FeatureSet(Analysis):
    """One whose result is a vector for each clip.

    Pauses are left out, unless the settings keep them.
    """

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__()
        self.rate = analysis_rate(settings)
        self.band = analysis_band(settings)
        self.keep_pauses = settings.keep_pauses

    def stretches(self, blocks: Iterable[np.ndarray]) -> list[list[int]]:
        if self.keep_pauses:
            return super().stretches(blocks)
        from torchcrowd.features.pauses import find_stretches  # it loads numba

        spans = find_stretches(blocks, self.rate, self.band)
        return [[spans[0][0], spans[-1][1]]] if self.keep_inner_pauses else spans


class FrameAnalysis(Analysis):
    """One whose result is frames: column 0 is the log energy, and the features begin at column
    `first_value`.
    """

    per_second: float
    first_value: int


def front_of_stretches(
    waves: Sequence[Tensor], spans: Sequence[list[list[int]]], reach: int
) -> FrontEnd:
    """`spans` has each wave's stretches."""
    stretches = [
        wave[first:end] for wave, own in zip(waves, spans, strict=True) for first, end in own
    ]
    return FrontEnd(stretches, reach, [len(own) for own in spans])


def to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    if not tensors[0].is_cpu:  # one copy, and one wait for it
        tensors = torch.cat(list(tensors)).cpu().split([len(tensor) for tensor in tensors])
    return [tensor.detach().numpy() for tensor in tensors]


def pooled_names(names: Sequence[str], pooling: str) -> list[str]:
    return [f"{name}_{statistic}" for statistic in pooling.split("_") for name in names]


def pooled(mean: Tensor, sd: Tensor, pooling: str) -> Tensor:
    """The columns that `pooled_names` names: [clips, names]."""
    return mean if pooling == "mean" else torch.cat([mean, sd], dim=1)
