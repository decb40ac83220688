"""Whole recordings as frames, for search and discovery."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.audio import Clip, probe, read_clips
from torchcrowd.data.cache import FeatureCache
from torchcrowd.devices import Device
from torchcrowd.features.analysis import FrameAnalysis
from torchcrowd.features.engine import analyse_clips, analyse_each
from torchcrowd.features.frontend import FrontEnd, LogMel, analysis_rate
from torchcrowd.features.options import FrameOptions
from torchcrowd.features.ragged import Ragged
from torchcrowd.features.sets import frame_analysis
from torchcrowd.parallel import Progress, no_progress

# Of full scale: that of ordinary recorded speech, and what is taken for digital silence.
ENCODER_RMS, MIN_RMS = 0.05, 1e-9
# A long recording is read in pieces of so many seconds. The last takes in a remainder that is too
# short to stand alone.
PIECE_SECONDS, MIN_REMAINDER = 256, 6


@dataclass(frozen=True)
class Frames:
    """`values` is [frames, dims] and `log_energy` [frames], on the CPU. Frame k starts at k /
    `per_second` seconds.
    """

    values: Tensor
    log_energy: Tensor
    per_second: float


def frames_of_files(
    paths: Sequence[Path | Clip],
    settings: FrameOptions,
    *,
    device: Device,
    executor: Executor | None = None,
    progress: Progress = no_progress,
) -> list[Frames]:
    """MFCC frames, or the encoder's if `settings` name one, computed on `device` and cached.
    Nothing is normalised.

    A `Clip` in place of a path selects a channel or a span.
    """
    clips, analysis = _as_clips(paths), _analysis(settings)
    builders = [partial(_analysis, settings)]
    rate = analysis_rate(settings)
    (arrays,) = analyse_clips(
        clips, builders, rate, device=device, executor=executor, progress=progress
    )
    return [_as_frames(rows, analysis) for rows in arrays]


class FramePieces:
    """An encoder's frames of more audio than memory holds.

    They are computed once, then read from the cache.
    """

    def __init__(
        self,
        paths: Sequence[Path | Clip],
        settings: FrameOptions,
        *,
        device: Device,
        executor: Executor | None = None,
        progress: Progress = no_progress,
    ) -> None:
        self._analysis = _analysis(settings)
        self._pieces = [_pieces(clip) for clip in _as_clips(paths)]
        self._analyse = partial(
            analyse_each, rate=analysis_rate(settings), device=device, cache=FeatureCache()
        )
        every = [piece for pieces in self._pieces for piece in pieces]
        for _ in self._analyse(
            every, [partial(_analysis, settings)], executor=executor, progress=progress
        ):
            pass

    def __len__(self) -> int:
        return len(self._pieces)

    def of(self, position: int) -> Iterator[Frames]:
        """One file's frames, a few minutes at a time.

        What the cache could not keep is computed again.
        """
        for piece in self._pieces[position]:
            ((_, rows),) = self._analyse(
                [piece], [lambda: self._analysis], executor=None, progress=no_progress
            )
            yield _as_frames(rows, self._analysis)


def frame_features(path: Path, settings: FrameOptions, device: Device) -> Frames:
    """One file's frames; `frames_of_files` is faster for many."""
    return frames_of_files([path], settings, device=device)[0]


def log_mel_spectra(clips: Sequence[Clip], settings: FrameOptions) -> list[np.ndarray]:
    """Each short clip's [frames, mel bands], computed on the CPU."""
    log_mel = LogMel(settings)
    waves = dict(read_clips(clips, analysis_rate(settings)))
    front = FrontEnd(
        [torch.from_numpy(waves[k]) for k in range(len(clips))], log_mel.framing.fft_size
    )
    return [frames[:, :-1].numpy() for frames in log_mel(front).split()]


def _as_clips(paths: Sequence[Path | Clip]) -> list[Clip]:
    return [path if isinstance(path, Clip) else Clip(str(path), path) for path in paths]


def _as_frames(rows: np.ndarray, analysis: FrameAnalysis) -> Frames:
    frames = torch.from_numpy(rows).float()
    # A view of the energy would keep all the values alive.
    return Frames(frames[:, analysis.first_value :], frames[:, 0].clone(), analysis.per_second)


def _pieces(clip: Clip) -> list[Clip]:
    seconds = clip.seconds(probe(clip.path))
    cuts = [
        (clip.start or 0.0) + cut
        for cut in range(PIECE_SECONDS, int(seconds) - MIN_REMAINDER + 1, PIECE_SECONDS)
    ]
    spans = zip([clip.start, *cuts], [*cuts, clip.end], strict=True)
    return [replace(clip, start=start, end=end) for start, end in spans]


def _analysis(settings: FrameOptions) -> FrameAnalysis:
    analysis = frame_analysis(settings, shared=True)
    return analysis if settings.encoder is None else _AtOneLevel(analysis, settings.posteriorgram)


class _AtOneLevel(FrameAnalysis):
    """An encoder's frames of each clip at one volume, since most encoders' states vary with it.

    The log energy stays the recording's own, so that the pieces of a long one join without a step.
    """

    def __init__(self, frames: FrameAnalysis, posteriorgram: bool) -> None:
        super().__init__()
        self.frames = frames
        self.key = (*frames.key, ENCODER_RMS)
        self.half_precision = not posteriorgram  # whose smallest probabilities matter
        self.names = frames.names
        self.framing, self.reach = frames.framing, frames.reach
        self.per_second = frames.per_second
        self.first_value = frames.first_value
        self.piece_samples = frames.piece_samples
        self.most_samples = frames.most_samples
        self.sample_seconds = frames.sample_seconds

    def measure(self, front: FrontEnd) -> Ragged:
        samples = Ragged(front.signal[: sum(front.spans), None], front.spans)
        gains = ENCODER_RMS / samples.mean_and_sd()[1].float().clamp_min(MIN_RMS)
        waves = (samples.values * samples.spread(gains))[:, 0].split(front.spans)
        rows = self.frames.measure(FrontEnd(waves, self.reach))
        rows.values[:, :1] -= rows.spread(2 * gains.log())
        return rows

    def summarise(self, rows: Ragged) -> Sequence[Tensor] | Tensor:
        return (rows.like(rows.values.half()) if self.half_precision else rows).split()
