"""The few directions in which an encoder's wide frames vary within an utterance, learnt from the corpus."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchcrowd.dtw.options import WHITENED_DIMS
from torchcrowd.pca import principal_axes

# With about as many axes as frames, whitening would make every frame equally unlike every other.
FRAMES_PER_DIM, FEWEST_DIMS = 20, 16
# The axes are learnt from this much of the corpus, in pieces of at most this length.
SAMPLE_SECONDS, PIECE_SECONDS = 600, 60


def sample_pieces(seconds: Sequence[float]) -> np.ndarray:
    """The positions, in order, of random pieces that last `SAMPLE_SECONDS` in all. The choice is always the same."""
    order = np.random.default_rng(0).permutation(len(seconds))
    lengths = np.asarray(seconds)[order]
    return np.sort(order[lengths.cumsum() - lengths < SAMPLE_SECONDS])


def leading_axes(normalised: Sequence[Tensor], speech: Sequence[np.ndarray]) -> Tensor:
    """[dims, fewer dims]: the principal axes of the speech among these centred frames."""
    masks = [torch.as_tensor(mask, device=normalised[0].device) for mask in speech]
    spoken = torch.cat([frames[mask] for frames, mask in zip(normalised, masks, strict=True)])
    if len(spoken) <= FEWEST_DIMS:
        return torch.eye(spoken.shape[1], WHITENED_DIMS, device=spoken.device)
    _, axes = principal_axes(spoken)
    return axes[:, : np.clip(len(spoken) // FRAMES_PER_DIM, FEWEST_DIMS, WHITENED_DIMS)].contiguous()
