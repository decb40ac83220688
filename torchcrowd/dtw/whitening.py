"""The few directions in which an encoder's wide frames vary within an utterance, learnt from the
corpus.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcrowd.dtw.options import WHITENED_DIMS
from torchcrowd.pca import principal_axes

# With about as many axes as frames, whitening would make every frame equally unlike every other.
FRAMES_PER_DIM, MIN_DIMS = 10, 16
# The axes are learnt from up to this much of the corpus, in stretches of up to this length.
SAMPLE_SECONDS, STRETCH_SECONDS = 900, 16


def sample_stretches(
    pieces: Iterable[tuple[Tensor, Any]], seconds: float, frames_per_second: float
) -> Iterator[tuple[Tensor, Any]]:
    """Copies of stretches spread evenly over `pieces`, each frames and their log energies, which
    last `seconds`.
    """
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
                yield (
                    block[taken : taken + len(stretch)].copy_(stretch),
                    log_energy[start : start + size],
                )
                taken += len(stretch)
            seen += len(stretch)


def leading_axes(normalised: Sequence[Tensor], speech: Sequence[np.ndarray]) -> Tensor:
    """[dims, fewer dims]: the principal axes of the speech among these centred frames."""
    # Neighbouring frames are much alike, so half of them will do.
    places = [
        torch.as_tensor(np.flatnonzero(mask)[::2], device=normalised[0].device) for mask in speech
    ]
    spoken = torch.cat([frames[kept] for frames, kept in zip(normalised, places, strict=True)])
    if len(spoken) <= MIN_DIMS:
        return torch.eye(spoken.shape[1], WHITENED_DIMS, device=spoken.device)
    _, axes = principal_axes(spoken)
    return axes[:, : np.clip(len(spoken) // FRAMES_PER_DIM, MIN_DIMS, WHITENED_DIMS)].contiguous()
