"""From raw frames to tracks: whitened, normalised, projected and merged.

Whitening keeps the few directions in which an encoder's wide frames vary within an utterance. A
discriminant projection keeps what two tokens of a word have in common. Both are learnt from the
corpus, without labels.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchcrowd.devices import CPU, Device
from torchcrowd.dtw.options import WHITENED_DIMS, DiscoveryOptions, PreprocessOptions
from torchcrowd.dtw.packed import PackedFrames, as_sequences, common_width
from torchcrowd.dtw.scan import find_repeats, frame_limits
from torchcrowd.dtw.tracks import (
    Track,
    activity,
    activity_edges,
    even_edges,
    loudness,
    merge_frames,
    speech_mask,
    speech_segments,
)
from torchcrowd.errors import Detail, InputError, Say
from torchcrowd.options import POSITIVE, check_choice, check_range
from torchcrowd.parallel import Progress, Runtime, no_progress
from torchcrowd.pca import principal_axes

WORD_SECONDS = 0.3
MERGED_PER_SECOND = 50
# Frames are merged less where a word or call would be left with fewer than this.
FRAMES_PER_WORD = 14

# The sliding mean moves in steps of this many frames.
STEP = 10
CHUNK_FRAMES = 2**15
# The corpus's mean counts as this much speech, so that a clip of one word does not lose the word
# with its own mean.
PRIOR_SECONDS = 1.0
MIN_SD = 1e-6

SAMPLE_FRAMES, MAX_SEGMENT = 30_000, 3000
# Frames up to this wide are taken with their neighbours. Wider ones, an encoder's, already hold
# their context.
MAX_NARROW_WIDTH, CONTEXT_FRAMES = 64, 2
NARROW_DIMS, WIDE_DIMS = 24, 94
# Looser thresholds than discovery's own: the harder pairs are the ones to learn from.
SEED_QUANTILE, EXTEND_QUANTILE = 0.005, 0.01
MIN_PAIRS_PER_DIM = 10
RIDGE = 0.05

# With about as many axes as frames, whitening would make every frame equally unlike every other.
FRAMES_PER_DIM, MIN_DIMS = 10, 16
# The axes are learnt from up to this much of the corpus, in stretches of up to this length.
SAMPLE_SECONDS, STRETCH_SECONDS = 900, 16


def prepare(
    recordings: Iterable[Any],
    queries: Iterable[Any] = (),
    *,
    task: Literal["search", "discover"] = "search",
    frames_per_second: float = 100.0,
    word_seconds: float = WORD_SECONDS,
    mfcc: bool = False,
    log_energy: Sequence[Any] | None = None,
    overwrite: bool = False,
    seed: int = 0,
    device: Device = "auto",
    progress: Progress = no_progress,
    say: Say = lambda message: None,
    **options: Any,
) -> list[Track]:
    """A track for each recording and then each query, from [frames, dims] arrays.

    `options` are `PreprocessOptions`. Everything is learnt from the recordings alone. A query that
    lies in one of them is cut from its track instead. `word_seconds` is the length of what is
    sought: the median query's, or discovery's `min_seconds`. To search an encoder's frames, pass
    `project=False`.

    Pauses are found by `log_energy`, an array [frames] for each track. With `mfcc`, it is each
    frame's first value, which is then freed of its recording's volume. `overwrite` reuses the
    arrays' memory.
    """
    settings = PreprocessOptions(**options)
    check_choice("task", task, ("search", "discover"))
    check_range("frames_per_second", frames_per_second, *POSITIVE)
    check_range("word_seconds", word_seconds, *POSITIVE)
    rate = frames_per_second
    stride = merge_stride(settings, rate, word_seconds)

    frames = as_sequences(recordings, "recording")
    corpus = slice(len(frames))
    frames += as_sequences(queries, "query")
    width = common_width(frames)
    if not frames[corpus]:
        raise InputError(
            "There are no recordings to prepare. Pass a list of [frames, dims] arrays."
        )
    frames = [x if len(x) else x.new_zeros(0, width) for x in frames]
    if not overwrite:
        frames = [x.clone() for x in frames]

    energies = _take_energies(frames, rate, log_energy, mfcc)
    if settings.whitens(width) and any(map(len, frames[corpus])):
        seconds = sum(map(len, frames[corpus])) / rate
        pieces = zip(frames[corpus], energies, strict=False)
        axes = learn_axes(pieces, seconds, rate, settings)
        frames = [x @ axes.to(x.device) for x in frames]
    if not settings.skip_pauses:
        energies = [np.zeros_like(energy) for energy in energies]
    speech = [speech_mask(energy, rate) for energy in energies]

    if settings.normalises:
        _normalise_in_place(frames, speech, rate, settings.normalise_seconds, corpus)

    if settings.projects:
        progress("Learning a projection", 0, 1)
        shortest = max(min(word_seconds, WORD_SECONDS), 3 * stride / rate)
        projection = learn_projection(
            frames[corpus],
            speech[corpus],
            frames_per_second=rate,
            stride=stride,
            min_seconds=shortest,
            seed=seed,
            device=device,
        )
        progress("Learning a projection", 1, 1)
        if projection is None:
            say(Detail("The corpus has too few repeats to learn a projection from."))
        else:
            width = projection.matrix.shape[1]
            say(Detail(f"Frames are projected to {width} values, learnt from the corpus itself."))
            # In place, since the allocator would not reuse what many small files free.
            frames = [x[:, :width].copy_(projection(x)) for x in frames]

    # Discovery measures time by counting frames, so it needs them evenly spaced.
    if task == "discover" or not settings.merges:
        edges = [even_edges(len(x), stride) for x in frames]
        merged_rate = rate / stride
    else:
        activities = [activity(x, loudness(energies[k], rate)) for k, x in enumerate(frames)]
        spoken = np.concatenate(activities[corpus])[np.concatenate(speech[corpus])]
        typical = float(spoken.sum()) / max(len(spoken), 1)
        edges = [activity_edges(each, typical, stride) for each in activities]
        merged_rate = None
    return [
        Track(_merge_in_place(x, at), at / rate, mask[at[:-1]], merged_rate)
        for x, at, mask in zip(frames, edges, speech, strict=True)
    ]


def learn_axes(
    pieces: Iterable[tuple[Tensor, Any]],
    seconds: float,
    frames_per_second: float,
    options: PreprocessOptions,
) -> Tensor:
    """[dims, fewer dims]: frames times this matrix are white once they are normalised.

    `pieces` are the corpus's frames and log energies, which last `seconds`. Taking off the sliding
    mean commutes with the product, so a corpus can be narrowed first, a piece at a time.
    """
    copies, energies = zip(*sample_stretches(pieces, seconds, frames_per_second), strict=True)
    speech = [speech_mask(each, frames_per_second) | (not options.skip_pauses) for each in energies]
    sd = _normalise_in_place(copies, speech, frames_per_second, options.normalise_seconds)
    # Neighbouring frames are much alike, so half of them will do.
    spoken = torch.cat(
        [frames[np.flatnonzero(mask)[::2]] for frames, mask in zip(copies, speech, strict=True)]
    )
    if len(spoken) <= MIN_DIMS:
        return torch.eye(len(sd), WHITENED_DIMS, device=sd.device) / sd[:, None]
    _, axes = principal_axes(spoken)
    dims = np.clip(len(spoken) // FRAMES_PER_DIM, MIN_DIMS, WHITENED_DIMS)
    return axes[:, :dims].contiguous() / sd[:, None]


def sample_stretches(
    pieces: Iterable[tuple[Tensor, Any]], seconds: float, frames_per_second: float
) -> Iterator[tuple[Tensor, Any]]:
    """Copies of even samples of `pieces`, which are frames and log energies lasting `seconds`."""
    size = math.ceil(STRETCH_SECONDS * frames_per_second)
    share = SAMPLE_SECONDS / max(seconds, SAMPLE_SECONDS)
    seen = taken = 0
    for frames, log_energy in pieces:
        for start in range(0, len(frames), size):
            stretch = frames[start : start + size]
            if taken <= share * seen:
                yield stretch.clone(), log_energy[start : start + size]
                taken += len(stretch)
            seen += len(stretch)


def merge_stride(options: PreprocessOptions, frames_per_second: float, word_seconds: float) -> int:
    """How many frames are averaged into one."""
    usual = round(frames_per_second / MERGED_PER_SECOND)
    most = int(word_seconds * frames_per_second / FRAMES_PER_WORD)
    return max(min(usual, most), 1) if options.merges else 1


def normalise(
    recordings: Iterable[Any],
    speech: Sequence[np.ndarray] | None = None,
    *,
    frames_per_second: float = 100.0,
    seconds: float = 6.0,
) -> list[Tensor]:
    """Copies of the recordings, less the mean of the nearest `seconds` of speech, at variance 1."""
    copies = [frames.clone() for frames in as_sequences(recordings, "recording")]
    masks = [np.ones(len(frames), bool) for frames in copies] if speech is None else speech
    _normalise_in_place(copies, masks, frames_per_second, seconds)
    return copies


def _normalise_in_place(
    sequences: Sequence[Tensor],
    speech: Sequence[np.ndarray],
    frames_per_second: float,
    seconds: float,
    corpus: slice = slice(None),
) -> Tensor:
    """Subtract sliding means, and divide by the SD [dims] of those in `corpus`, which is returned.

    The sequences are overwritten, since a copy of ten hours would not fit the memory limit.
    """
    masked = list(zip(sequences, speech, strict=True))
    count = max(sum(map(np.count_nonzero, speech[corpus])), 1)

    def moment(power: int) -> Tensor:
        # A generator, since a list of the chunks' sums would pin the memory that the chunks free.
        parts = (
            frames[chunk]
            for frames, mask in masked[corpus]
            for chunk in np.array_split(np.flatnonzero(mask), len(mask) // CHUNK_FRAMES + 1)
        )
        total: Any = sum(part.pow_(power).sum(0).double() for part in parts)
        return (total / count).float()

    mean = moment(1)
    window, prior = seconds * frames_per_second, PRIOR_SECONDS * frames_per_second
    for frames, mask in masked:
        if len(frames):
            _subtract_sliding_mean(frames.sub_(mean), mask, window, prior)
    variance = moment(2)
    sd = torch.where(variance > MIN_SD**2, variance.sqrt(), 1)
    for frames in sequences:
        frames /= sd
    return sd


def _subtract_sliding_mean(frames: Tensor, speech: np.ndarray, window: float, prior: float) -> None:
    """That of the nearest `window` frames of speech, and `prior` frames of zeros.

    The frames must be centred, which also keeps their running sums precise in float32.
    """
    spoken = np.r_[0, speech.cumsum()][even_edges(len(speech), STEP)]
    lowest = ((spoken[:-1] + spoken[1:] - window) / 2).clip(0, max(spoken[-1] - window, 0))
    first = spoken.searchsorted(lowest, "right") - 1
    last = spoken.searchsorted(lowest + window).clip(max=len(spoken) - 1)

    steps = torch.as_tensor((np.arange(len(speech)) // STEP + 1) * speech, device=frames.device)
    sums = frames.new_zeros(len(spoken), frames.shape[1]).index_add_(0, steps, frames)
    sums[0] = 0  # it took the pauses
    sums.cumsum_(0)
    means = sums[last].sub_(sums[first])
    means /= frames.new_tensor(spoken[last] - spoken[first] + prior)[:, None]
    for offset in range(STEP):
        part = frames[offset::STEP]
        part -= means[: len(part)]


def _take_energies(
    frames: list[Tensor], rate: float, given: Sequence[Any] | None, mfcc: bool
) -> list[np.ndarray]:
    """Each sequence's log energies. If none are known they are level, so every frame is speech."""
    if given is None:
        given = [x[:, 0] if mfcc and len(x) else np.zeros(len(x)) for x in frames]
    energies = [
        np.array(each.detach().cpu().numpy() if isinstance(each, Tensor) else each)
        for each in given
    ]
    fitting = [energy.shape for energy in energies] == [(len(x),) for x in frames]
    if not fitting or not all(np.isfinite(energy).all() for energy in energies):
        raise InputError(
            "log_energy must hold an array for each recording and query, with a finite value a "
            "frame."
        )
    for x, energy in zip(frames, energies, strict=True):
        if mfcc and len(x):  # Of the MFCC values, only the first varies with a recording's volume.
            mask = speech_mask(energy, rate)
            x[:, 0] -= float(energy[mask].mean() if mask.any() else energy.max())
    return energies


def _merge_in_place(frames: Tensor, edges: np.ndarray) -> Tensor:
    """A chunk at a time, since one recording may be the whole corpus."""
    count = len(edges) - 1
    if count == len(frames):
        return frames
    for first in range(0, count, CHUNK_FRAMES):
        part = edges[first : first + CHUNK_FRAMES + 1]
        merged = merge_frames(frames[part[0] : part[-1]], part - part[0])
        frames[first : first + len(merged)] = merged
    return frames[:count]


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
    context = CONTEXT_FRAMES * stride
    offsets = (0, -context, context) if width <= MAX_NARROW_WIDTH else (0,)
    parts = [
        _with_context(corpus[item], start, end, offsets)
        for item, start, end in _sample(segments, stride, seed)
    ]
    stacked = PackedFrames.join(
        [merge_frames(part, even_edges(len(part), stride)) for part in parts], device=CPU
    )

    compared = stacked.frames[:, :width].contiguous()
    repeats = find_repeats(
        replace(stacked, frames=compared), options, rate, seed, Runtime(device=device)
    )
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
    # Exact copies differ by nothing, so the ridge also counts the spread between pairs.
    within.diagonal().add_(RIDGE * within.diagonal().mean() + RIDGE**2 * between.diagonal().mean())
    whitening = torch.linalg.cholesky(within).inverse()
    _, directions = torch.linalg.eigh(whitening @ between @ whitening.T)
    return mean, (whitening.T @ directions.flip(1)).float()


def _sample(segments: np.ndarray, stride: int, seed: int) -> np.ndarray:
    """Random segments, cut to a moderate length, up to `SAMPLE_FRAMES` merged frames in all."""
    size = MAX_SEGMENT * stride
    pieces = np.array(
        [
            (item, first, min(first + size, end))
            for item, start, end in segments
            for first in range(start, end, size)
        ]
    )
    order = np.random.default_rng(seed).permutation(len(pieces))
    fits = np.diff(pieces[order, 1:]).cumsum() <= SAMPLE_FRAMES * stride
    return pieces[np.sort(order[fits])]


def _with_context(frames: Tensor, start: int, stop: int, offsets: tuple[int, ...]) -> Tensor:
    positions = np.arange(start, stop)[:, None] + offsets
    return frames[positions.clip(0, len(frames) - 1)].flatten(1)
