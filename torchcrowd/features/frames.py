"""Whole recordings as frames, for search and discovery."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.audio import Clip, probe, read_clips
from torchcrowd.data.cache import FeatureCache
from torchcrowd.devices import Device
from torchcrowd.features.analysis import FrameAnalysis
from torchcrowd.features.engine import analyse_clips
from torchcrowd.features.frontend import FrontEnd, LogMel, analysis_rate
from torchcrowd.features.options import FrameOptions
from torchcrowd.features.sets import search_analysis
from torchcrowd.parallel import Runtime

# A long recording is read in pieces of so many seconds. The last takes in a remainder that is too
# short to stand alone.
PIECE_SECONDS, MIN_REMAINDER = 256, 6


@dataclass(frozen=True)
class Frames:
    """`values` is [frames, dims] and `log_energy` [frames], on the CPU.

    Frame k starts at k / `per_second` seconds.
    """

    values: Tensor
    log_energy: Tensor
    per_second: float


def frames_of_files(
    paths: Sequence[Path | Clip], settings: FrameOptions, runtime: Runtime
) -> list[Frames]:
    """MFCC frames, or the encoder's if `settings` name one. They are cached, and not normalised.

    A `Clip` in place of a path selects a channel or a span.
    """
    clips = as_clips(paths)
    builders = {"frames": partial(search_analysis, settings)}
    values = dict(analyse_clips(clips, builders, runtime, FeatureCache()))
    analysis = search_analysis(settings)
    return [_as_frames(values["frames", clip], analysis) for clip in clips]


def frames_in_pieces(
    clips: Sequence[Clip], settings: FrameOptions, runtime: Runtime
) -> Callable[[Clip], Iterator[Frames]]:
    """For more frames than memory holds: a function that gives a clip's, a few minutes at a time.

    They are computed now, and read from the cache. What it could not keep is computed again.
    """
    analysis, cache = search_analysis(settings), FeatureCache()
    pieces = chain(*map(_pieces, clips))
    for _ in analyse_clips(pieces, {"frames": partial(search_analysis, settings)}, runtime, cache):
        pass

    def pieces_of(clip: Clip) -> Iterator[Frames]:
        quietly = Runtime(device=runtime.device)
        for piece in _pieces(clip):
            ((_, values),) = analyse_clips([piece], {"frames": lambda: analysis}, quietly, cache)
            yield _as_frames(values, analysis)

    return pieces_of


def frame_features(path: Path, settings: FrameOptions, device: Device) -> Frames:
    """One file's frames; `frames_of_files` is faster for many."""
    return frames_of_files([path], settings, Runtime(device=device))[0]


def log_mel_spectra(clips: Sequence[Clip], settings: FrameOptions) -> list[np.ndarray]:
    """Each short clip's [frames, mel bands], computed on the CPU."""
    log_mel = LogMel(settings)
    waves = dict(read_clips(clips, analysis_rate(settings)))
    in_order = [torch.from_numpy(waves[k]) for k in range(len(clips))]
    spectra = log_mel(FrontEnd(in_order, log_mel.framing.fft_size))
    return [frames[:, :-1].numpy() for frames in spectra.split()]


def as_clips(paths: Sequence[str | Path | Clip]) -> list[Clip]:
    return [path if isinstance(path, Clip) else Clip(str(path), Path(path)) for path in paths]


def _as_frames(values: np.ndarray, analysis: FrameAnalysis) -> Frames:
    frames = torch.from_numpy(values).view(-1, len(analysis.names)).float()
    # A view of the energy would keep all the values alive.
    return Frames(frames[:, analysis.first_value :], frames[:, 0].clone(), analysis.per_second)


def _pieces(clip: Clip) -> list[Clip]:
    seconds = clip.seconds(probe(clip.path))
    elapsed = range(PIECE_SECONDS, int(seconds) - MIN_REMAINDER + 1, PIECE_SECONDS)
    cuts = [clip.offset + time for time in elapsed]
    spans = zip([clip.start, *cuts], [*cuts, clip.end], strict=True)
    return [replace(clip, start=start, end=end) for start, end in spans]
