"""A linear projection, learnt without labels, that keeps what two tokens of a word have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcrowd.devices import CPU, Device
from torchcrowd.dtw.kernels import dispatch
from torchcrowd.dtw.options import DiscoveryOptions
from torchcrowd.dtw.packed import Tape, as_sequences
from torchcrowd.dtw.scan import find_repeats, frame_limits
from torchcrowd.dtw.speech import speech_segments
from torchcrowd.dtw.tracks import even_edges, merge_frames
from torchcrowd.pca import principal_axes

SAMPLE_FRAMES, LONGEST_SEGMENT = 30_000, 3000
# Frames up to this wide are taken with their neighbours. Wider ones, an encoder's, already hold
# their context.
WIDEST_WITH_CONTEXT, CONTEXT_FRAMES = 64, 2
NARROW_DIMS, WIDE_DIMS = 24, 94
# Looser thresholds than discovery's own: the harder pairs are the ones to learn from.
SEED_QUANTILE, EXTEND_QUANTILE = 0.005, 0.01
MIN_PAIRS_PER_DIM = 10
RIDGE = 0.05
CHUNK_FRAMES = 2**15


@dataclass(frozen=True)
class FrameProjection:
    """Maps frames [frames, dims], each joined with its neighbours at `offsets`, to
    [frames, fewer dims].
    """

    offsets: tuple[int, ...]
    mean: Tensor
    matrix: Tensor

    def __call__(self, frames: Tensor) -> Tensor:
        mean, matrix = self.mean.to(frames.device), self.matrix.to(frames.device)
        projected = frames.new_empty(len(frames), matrix.shape[1])
        for start in range(0, len(frames), CHUNK_FRAMES):
            stop = min(start + CHUNK_FRAMES, len(frames))
            projected[start:stop] = (
                _with_context(frames, start, stop, self.offsets) - mean
            ) @ matrix
        return projected


def learn_projection(
    recordings: Iterable[Any],
    speech: Sequence[np.ndarray] | None = None,
    *,
    frames_per_second: float = 100.0,
    stride: int = 2,
    min_seconds: float = 0.3,
    seed: int = 0,
    device: Device = "auto",
) -> FrameProjection | None:
    """Discover repeats in a sample of the normalised recordings, then fit a discriminant analysis
    to their frames.

    Discovery sees the mean of every `stride` frames. Returns None if there are too few repeats to
    learn from.
    """
    corpus = as_sequences(recordings, "recording")
    rate = frames_per_second / stride
    options = DiscoveryOptions(
        min_seconds=min_seconds,
        max_seconds=5 * min_seconds,
        seed_quantile=SEED_QUANTILE,
        extend_quantile=EXTEND_QUANTILE,
    )
    shortest, _ = frame_limits(options, rate)
    segments = speech_segments([len(frames) for frames in corpus], speech, shortest * stride)
    if not len(segments):
        return None
    width = corpus[segments[0, 0]].shape[1]
    narrow = width <= WIDEST_WITH_CONTEXT
    offsets = (-CONTEXT_FRAMES * stride, 0, CONTEXT_FRAMES * stride) if narrow else (0,)
    parts = [
        _with_context(corpus[item], start, end, offsets)
        for item, start, end in _sample(segments, stride, seed)
    ]
    stacked = Tape.join(
        [merge_frames(part, even_edges(len(part), stride)) for part in parts], device=CPU
    )

    if narrow:
        compared = stacked.frames[:, width : 2 * width].contiguous()
    else:
        _, axes = principal_axes(stacked.frames)
        compared = stacked.frames @ axes[:, :WIDE_DIMS]
    repeats = find_repeats(
        Tape(compared, stacked.starts, stacked.ends), options, rate, seed=seed, device=device
    )
    rules = repeats.criteria.rules
    factors = repeats.tape.rows(rules.distance), repeats.tape.columns(rules.distance)
    cells = [
        paths[paths[:, :, 0] >= 0]
        for _, paths in dispatch.trace(*factors, repeats.matches.boxes, rules)
    ]
    if sum(map(len, cells)) < MIN_PAIRS_PER_DIM * stacked.frames.shape[1]:
        return None
    mean, directions = _discriminants(*stacked.frames[torch.cat(cells).T])
    return FrameProjection(offsets, mean, directions[:, : projected_width(width)].contiguous())


def projected_width(width: int) -> int:
    return min(NARROW_DIMS if width <= WIDEST_WITH_CONTEXT else WIDE_DIMS, width)


def _discriminants(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of paired frames [pairs, dims], and directions [dims, dims] by falling ratio of
    shared variance.

    Along them, the differences within pairs are uncorrelated and equally large.
    """
    mean = (first + second).mean(0) / 2
    sums, differences = first + second - 2 * mean, first - second
    between, within = ((part.T @ part).double() / (2 * len(part)) for part in (sums, differences))
    # Exact copies differ by nothing, so the ridge is measured against the spread between pairs as
    # well.
    within.diagonal().add_(RIDGE * within.diagonal().mean() + RIDGE**2 * between.diagonal().mean())
    whitening = torch.linalg.inv(torch.linalg.cholesky(within))
    _, directions = torch.linalg.eigh(whitening @ between @ whitening.T)
    return mean, (whitening.T @ directions.flip(1)).to(first.dtype)


def _sample(segments: np.ndarray, stride: int, seed: int) -> list[list[int]]:
    """Random segments, cut to a moderate length, up to `SAMPLE_FRAMES` merged frames in all."""
    size = LONGEST_SEGMENT * stride
    cut = np.array(
        [
            (item, k, min(k + size, end))
            for item, start, end in segments
            for k in range(start, end, size)
        ]
    )
    order = np.random.default_rng(seed).permutation(len(cut))
    fits = np.cumsum(cut[order, 2] - cut[order, 1]) <= SAMPLE_FRAMES * stride
    return cut[np.sort(order[fits])].tolist()


def _with_context(frames: Tensor, start: int, stop: int, offsets: tuple[int, ...]) -> Tensor:
    places = np.arange(start, stop)[:, None] + offsets
    return frames[torch.as_tensor(places.clip(0, len(frames) - 1), device=frames.device)].flatten(1)
