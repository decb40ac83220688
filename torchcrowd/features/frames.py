"""Whole recordings as frames, for search and discovery."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from torchcrowd.data.audio import Clip
from torchcrowd.devices import Device
from torchcrowd.execution import Progress, no_progress
from torchcrowd.features.engine import analyse_clips
from torchcrowd.features.frontend import analysis_rate
from torchcrowd.features.options import FrameOptions
from torchcrowd.features.sets import frame_analysis


@dataclass(frozen=True)
class Frames:
    """`values` is [frames, dims] and `log_energy` [frames], on the CPU. Frame k starts at k / `per_second` seconds."""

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
    """MFCC frames, or the encoder's if `settings` name one, computed on `device` and cached. Nothing is normalised.

    A `Clip` in place of a path selects a channel or a span.
    """
    clips = [path if isinstance(path, Clip) else Clip(str(path), path) for path in paths]
    analysis, build = frame_analysis(settings), partial(frame_analysis, settings)
    (arrays,) = analyse_clips(
        clips, [build], analysis_rate(settings), device=device, executor=executor, progress=progress
    )
    tensors = map(torch.from_numpy, arrays)
    return [Frames(frames[:, analysis.first_value :], frames[:, 0], analysis.per_second) for frames in tensors]


def frame_features(path: Path, settings: FrameOptions, device: Device) -> Frames:
    """One file's frames; `frames_of_files` is faster for many."""
    return frames_of_files([path], settings, device=device)[0]
