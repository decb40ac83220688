"""Linear maps of frames that are learnt from the corpus, without labels.

A discriminant projection keeps what two tokens of a word have in common. Whitening keeps the few
directions in which an encoder's wide frames vary within an utterance.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcrowd.devices import CPU, Device
from torchcrowd.dtw.options import WHITENED_DIMS, DiscoveryOptions
from torchcrowd.dtw.packed import PackedFrames, as_sequences
from torchcrowd.dtw.scan import find_repeats, frame_limits
from torchcrowd.dtw.tracks import even_edges, merge_frames, speech_segments
from torchcrowd.pca import principal_axes

SAMPLE_FRAMES, MAX_SEGMENT = 30_000, 3000
# Frames up to this wide are taken with their neighbours. Wider ones, an encoder's, already hold
# their context.
MAX_NARROW_WIDTH, CONTEXT_FRAMES = 64, 2
NARROW_DIMS, WIDE_DIMS = 24, 94
# Looser thresholds than discovery's own: the harder pairs are the ones to learn from.
SEED_QUANTILE, EXTEND_QUANTILE = 0.005, 0.01
MIN_PAIRS_PER_DIM = 10
RIDGE = 0.05
CHUNK_FRAMES = 2**15


# With about as many axes as frames, whitening would make every frame equally unlike every other.
FRAMES_PER_DIM, MIN_DIMS = 10, 16
# The axes are learnt from up to this much of the corpus, in stretches of up to this length.
SAMPLE_SECONDS, STRETCH_SECONDS = 900, 16


@dataclass(frozen=True)
class FrameProjection:
    """Maps frames [frames, dims], each joined with its neighbours at `offsets`, to fewer dims."""

    offsets: tuple[int, ...]
    mean: Tensor
    matrix: Tensor

    def __call__(self, frames: Tensor) -> Tensor:
        mean, matrix = self.mean.to(frames.device), self.matrix.to(frames.device)
        projected = frames.new_empty(len(frames), matrix.shape[1])
        for start in range(0, len(frames), CHUNK_FRAMES):
            stop = min(start + CHUNK_FRAMES, len(frames))
            stacked = _with_context(frames, start, stop, self.offsets)
            projected[start:stop] = (stacked - mean) @ matrix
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
    """Discover repeats in a sample of the normalised recordings, and fit discriminants to them.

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
    segments = speech_segments(corpus, speech, shortest * stride)
    if not len(segments):
        return None
    width = corpus[segments[0, 0]].shape[1]
    narrow = width <= MAX_NARROW_WIDTH
    offsets = (-CONTEXT_FRAMES * stride, 0, CONTEXT_FRAMES * stride) if narrow else (0,)
    parts = [
        _with_context(corpus[item], start, end, offsets)
        for item, start, end in _sample(segments, stride, seed)
    ]
    stacked = PackedFrames.join(
        [merge_frames(part, even_edges(len(part), stride)) for part in parts], device=CPU
    )

    if narrow:
        compared = stacked.frames[:, width : 2 * width].contiguous()
    else:
        _, axes = principal_axes(stacked.frames)
        compared = stacked.frames @ axes[:, :WIDE_DIMS]
    repeats = find_repeats(replace(stacked, frames=compared), options, rate, seed, device)
    boxes = repeats.matches["box"]
    # A slope-limited path has one cell in each of its rows.
    if (boxes[:, 1] - boxes[:, 0]).sum() < MIN_PAIRS_PER_DIM * stacked.frames.shape[1]:
        return None
    mean, directions = _discriminants(*stacked.frames[repeats.path_cells(boxes)])
    return FrameProjection(offsets, mean, directions[:, : projected_width(width)].contiguous())


def projected_width(width: int) -> int:
    return min(NARROW_DIMS if width <= MAX_NARROW_WIDTH else WIDE_DIMS, width)


def _discriminants(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of paired frames [pairs, dims], and directions by falling share of common variance.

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
    size = MAX_SEGMENT * stride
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
    positions = np.arange(start, stop)[:, None] + offsets
    return frames[
        torch.as_tensor(positions.clip(0, len(frames) - 1), device=frames.device)
    ].flatten(1)


def sample_stretches(
    pieces: Iterable[tuple[Tensor, Any]], seconds: float, frames_per_second: float
) -> Iterator[tuple[Tensor, Any]]:
    """Copies of even samples of `pieces`, which are frames and log energies lasting `seconds`."""
    size = math.ceil(STRETCH_SECONDS * frames_per_second)
    share = SAMPLE_SECONDS / max(seconds, SAMPLE_SECONDS)
    seen = taken = 0
    # The copies share one block, which is handed back whole. The allocator would keep many small
    # ones.
    room, block = math.ceil(SAMPLE_SECONDS * frames_per_second) + size, None
    for frames, log_energy in pieces:
        if block is None:
            block = frames.new_empty(room, frames.shape[1])
        for start in range(0, len(frames), size):
            stretch = frames[start : start + size]
            if taken <= min(share * seen, room - len(stretch)):
                copy = block[taken : taken + len(stretch)].copy_(stretch)
                yield copy, log_energy[start : start + size]
                taken += len(stretch)
            seen += len(stretch)


def leading_axes(normalised: Sequence[Tensor], speech: Sequence[np.ndarray]) -> Tensor:
    """[dims, fewer dims]: the principal axes of the speech among these centred frames."""
    # Neighbouring frames are much alike, so half of them will do.
    spoken = torch.cat(
        [frames[np.flatnonzero(mask)[::2]] for frames, mask in zip(normalised, speech, strict=True)]
    )
    if len(spoken) <= MIN_DIMS:
        return torch.eye(spoken.shape[1], WHITENED_DIMS, device=spoken.device)
    _, axes = principal_axes(spoken)
    return axes[:, : np.clip(len(spoken) // FRAMES_PER_DIM, MIN_DIMS, WHITENED_DIMS)].contiguous()
