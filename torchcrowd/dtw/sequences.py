"""Checking the frame sequences that callers pass in."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcrowd.dtw.options import Distance
from torchcrowd.errors import InputError


def as_sequences(arrays: Iterable[Any], role: str, *, check: bool = True) -> list[Tensor]:
    """Arrays, tensors or lists as float32 [frames, dims] tensors, sharing memory where they can.

    Without `check`, the caller must see that they are finite.
    """
    if isinstance(arrays, np.ndarray | Tensor) and arrays.ndim < 3:
        raise InputError(f"Expected a list with one [frames, dims] array per {role}. Put a single array in a list.")
    sequences = [as_frames(array, f"{role} {position}") for position, array in enumerate(arrays)]
    if check:
        for position, frames in enumerate(sequences):
            check_finite(frames, f"{role} {position}")
    return sequences


def as_frames(array: Any, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """One sequence. A flat one is read as frames of one value."""
    try:
        frames = array if isinstance(array, Tensor) else torch.from_numpy(np.require(array, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers. Pass [frames, dims] values.") from error
    if frames.requires_grad or frames.dtype != dtype:
        frames = frames.detach().to(dtype)
    if frames.ndim not in (1, 2) or 0 in frames.shape[1:]:
        raise InputError(f"{name} has shape {tuple(frames.shape)}. Pass [frames, dims] values.")
    return frames[:, None] if frames.ndim == 1 else frames


def check_finite(frames: Tensor, name: str) -> None:
    if not is_finite(frames):
        place = int(frames.abs().amax(1).nan_to_num(torch.inf).argmax())
        raise InputError(f"{name}: frame {place} is NaN, infinite or too large to square. Remove or fill it.")


def on_host(sequences: list[Tensor]) -> list[Tensor]:
    """Sequences of one device on the CPU, by one copy."""
    if all(frames.is_cpu for frames in sequences):
        return sequences
    flat = torch.cat([frames.flatten() for frames in sequences]).cpu()
    parts = flat.split([frames.numel() for frames in sequences])
    return [part.view(frames.shape) for part, frames in zip(parts, sequences, strict=True)]


def common_width(sequences: Iterable[Tensor]) -> int:
    """The number of values in a frame, which every sequence that has frames must share."""
    widths = sorted({frames.shape[1] for frames in sequences if frames.shape[0]})
    if len(widths) > 1:
        raise InputError(f"Frames differ in width ({widths[0]} and {widths[-1]}). Each array must be [frames, dims].")
    return widths[0] if widths else 0


def choose_distance(distance: Distance | None, sequences: Sequence[Tensor]) -> Distance:
    """The one asked for, if it suits the frames. The default is cosine, unless frames have one value."""
    if distance == "log_dot" and any(bool(frames.min() < 0) for frames in sequences if len(frames)):
        raise InputError("log_dot compares probabilities, but some frames hold negative values. Use cosine.")
    return distance or ("euclidean" if common_width(sequences) == 1 else "cosine")


def origin_for(frames: Tensor, distance: Distance) -> Tensor | None:
    """A point to take from all frames: far from zero, Euclidean distances lose precision in a matrix product.

    It is rounded, so that whole numbers stay exact.
    """
    return frames.mean(0).round() if distance == "euclidean" else None


def is_finite(frames: Tensor) -> bool:
    """One pass that allocates nothing. On a CPU, torch would take longer to wake its threads than to add."""
    if frames.is_cpu:
        values = frames.numpy()
        return math.isfinite(np.einsum("ij,ij->", values, values))
    return math.isfinite(torch.linalg.vector_norm(frames))
