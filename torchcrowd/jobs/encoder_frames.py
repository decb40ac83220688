"""An encoder's frames of a corpus, narrowed as they arrive: ten hours of them would fill 11 GB at their own width."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcrowd.data.audio import Clip, probe
from torchcrowd.dtw.options import PreprocessOptions
from torchcrowd.dtw.preprocess import learn_axes
from torchcrowd.dtw.whitening import PIECE_SECONDS, sample_pieces
from torchcrowd.features.frames import Frames, frames_of_files
from torchcrowd.features.options import FrameOptions
from torchcrowd.jobs.context import Context


def narrowed_frames(
    files: Sequence[Clip], searched: int, settings: FrameOptions, steps: PreprocessOptions, context: Context
) -> tuple[list[Tensor], list[Tensor]]:
    """Each file's frames on the principal axes of the first `searched` files, and their log energies."""
    by_file = [_pieces(file) for file in files]
    pieces = [piece for cut in by_file for piece, _ in cut]
    sampled = sample_pieces([seconds for cut in by_file[:searched] for _, seconds in cut]).tolist()

    def read(positions: Sequence[int], reduce: Callable[[Tensor], Tensor] | None = None) -> list[Frames]:
        clips = [pieces[k] for k in positions]
        found = frames_of_files(
            clips, settings, device=context.device, executor=context.executor, progress=context.progress
        )
        return (
            [replace(f, values=reduce(f.values), log_energy=f.log_energy.clone()) for f in found] if reduce else found
        )

    sample = read(sampled)
    axes = learn_axes(
        [each.values for each in sample], [each.log_energy for each in sample], sample[0].per_second, steps
    )
    narrow = {k: (each.values @ axes, each.log_energy.clone()) for k, each in zip(sampled, sample, strict=True)}
    del sample
    rest = [k for k in range(len(pieces)) if k not in narrow]
    for k, each in zip(rest, read(rest, lambda values: values @ axes), strict=True):
        narrow[k] = each.values, each.log_energy

    frames, log_energy = [], []
    for positions in np.split(np.arange(len(pieces)), np.cumsum([len(cut) for cut in by_file])[:-1]):
        values, energies = zip(*(narrow.pop(k) for k in positions.tolist()), strict=True)
        frames.append(values[0] if len(values) == 1 else torch.cat(values))
        log_energy.append(torch.cat(energies))
    return frames, log_energy


def _pieces(file: Clip) -> list[tuple[Clip, float]]:
    """A long file as spans of whole seconds, whose frames join without a gap; each with its length."""
    seconds = file.seconds(probe(file.path))
    count = round(seconds / PIECE_SECONDS)
    if count <= 1 or file.start is not None or file.end is not None:
        return [(file, seconds)]
    starts = [float(k * PIECE_SECONDS) for k in range(count)]
    full = [(replace(file, start=start, end=start + PIECE_SECONDS), float(PIECE_SECONDS)) for start in starts[:-1]]
    return [*full, (replace(file, start=starts[-1]), seconds - starts[-1])]
