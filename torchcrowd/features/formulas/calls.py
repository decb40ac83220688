"""Reading calls as formulas see them: at one rate, and limited to each selection's frequency box."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchcrowd.data.audio import Clip, read_clips
from torchcrowd.errors import InputError
from torchcrowd.features.formulas.operators.filters import band_pass, high_pass, low_pass
from torchcrowd.features.formulas.series import Series


def read_calls(clips: Sequence[Clip], rate: int) -> Iterator[tuple[int, Tensor]]:
    """(position in `clips`, float32 samples on the CPU), file by file."""
    for position, samples in read_clips(clips, rate):
        clip = clips[position]
        if not len(samples):
            raise InputError(f"{clip.path}: the span of {clip.item} holds no samples. Correct its start and end.")
        yield position, _inside_box(torch.from_numpy(samples), clip, rate)


def call_list(clips: Sequence[Clip], rate: int) -> list[Tensor]:
    """Every call at once, in the order of `clips`."""
    calls = dict(read_calls(clips, rate))
    return [calls[position] for position in range(len(clips))]


def _inside_box(samples: Tensor, clip: Clip, rate: int) -> Tensor:
    low, high = clip.low or 0.0, min(clip.high or rate, rate / 2)
    if low >= high:
        raise InputError(
            f"{clip.path}: the box of {clip.item} starts at {low:g} Hz, which is not below {high:g} Hz, its top at a "
            f"rate of {rate} Hz. Correct the selection, or evolve formulas at a higher --rate."
        )
    if not low and high == rate / 2:
        return samples
    signal = Series.from_signals([samples], rate)
    if high == rate / 2:
        return high_pass(signal, low).values[0]
    return (band_pass(signal, low, high) if low else low_pass(signal, high)).values[0].clone()
