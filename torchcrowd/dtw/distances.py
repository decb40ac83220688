"""Frame distances, each written as one matrix product followed by a pointwise link."""

import torch
from torch import Tensor

from torchcrowd.dtw.options import Distance

# The distance to a wall between recordings. Finite, so that kernels never meet inf - inf.
WALL = 1e30
# Any cost above this has crossed a wall or has no path.
UNREACHABLE = 1e29
SMALLEST_DOT = 1e-10
SMALLEST_NORM = 1e-12


def left_factors(frames: Tensor, distance: Distance) -> Tensor:
    """Turn [..., dims] frames into the rows of the product. The last column is 1, which picks up walls."""
    ones = frames.new_ones(*frames.shape[:-1], 1)
    if distance == "cosine":
        return torch.cat([frames / -_norms(frames), ones], -1)
    if distance == "euclidean":
        return torch.cat([-2 * frames, frames.square().sum(-1, keepdim=True), ones], -1)
    return torch.cat([frames, ones], -1)


def right_factors(frames: Tensor, distance: Distance) -> Tensor:
    """Turn [..., dims] frames into the columns of the product, still one frame a row."""
    ones = frames.new_ones(*frames.shape[:-1], 1)
    if distance == "cosine" and frames.requires_grad:
        return torch.cat([frames / _norms(frames), ones], -1)
    if distance == "cosine":  # one pass over a corpus, not two
        factors = frames.new_empty(*frames.shape[:-1], frames.shape[-1] + 1)
        torch.div(frames, _norms(frames), out=factors[..., :-1])
        factors[..., -1:] = ones
        return factors
    if distance == "euclidean":
        return torch.cat([frames, ones, frames.square().sum(-1, keepdim=True)], -1)
    return torch.cat([frames, torch.zeros_like(ones)], -1)


def link(products: Tensor, distance: Distance) -> Tensor:
    """Distances from products of left and right factors. Walls stay walls."""
    if distance == "cosine":
        return products
    finished = products.clamp_min(0).sqrt() if distance == "euclidean" else -products.clamp_min(SMALLEST_DOT).log()
    return torch.where(products > UNREACHABLE, products, finished)


def frame_distances(x: Tensor, y: Tensor, distance: Distance = "cosine") -> Tensor:
    """Distances [..., n, m] between frames [..., n, dims] and [..., m, dims].

    `log_dot` is -log(x . y), for posteriorgrams. Under `cosine` an all-zero frame is at distance 1 from everything.
    """
    return link(left_factors(x, distance) @ right_factors(y, distance).mT, distance)


def _norms(frames: Tensor) -> Tensor:
    return torch.linalg.vector_norm(frames, dim=-1, keepdim=True).clamp_min(SMALLEST_NORM)
