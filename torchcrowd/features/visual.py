"""Texture of the face in a video: LBP, LBP-TOP and QLZM.

The crops of `faces.py` are described by local binary patterns and quantised local Zernike moments.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torchcrowd.data.audio import Clip
from torchcrowd.data.media import stream_pictures
from torchcrowd.features.faces import SIDE, FaceRun, crop_faces

BINS = 59
DIAGONAL = 0.70711  # scikit-image rounds cos 45° to this

PATCH = 7
CELL = 4  # patches along a side of a histogram's cell
GRID = SIDE // (PATCH * CELL)
CODES = 16
CELLS = GRID**2 + (GRID - 1) ** 2
SIGMA = 8.0  # patches

NAMES = {
    "lbp": [f"bin{k}" for k in range(BINS)],
    "lbp_top": [f"{plane}_bin{k}" for plane in ("xy", "xt", "yt") for k in range(BINS)],
    "qlzm": [f"cell{cell}_code{code}" for cell in range(CELLS) for code in range(CODES)],
}


def visual_vectors(
    clip: Clip, sets: Sequence[str], device: torch.device, recover: bool
) -> dict[str, np.ndarray]:
    """Each set's values, in the order of its NAMES. All are NaN for a clip that shows no face, or
    has no pictures.
    """
    vectors = describe_faces(crop_faces(lambda: stream_pictures(clip), recover), sets, device)
    return {name: values.float().cpu().numpy() for name, values in vectors.items()}


def describe_faces(
    runs: Iterable[FaceRun], sets: Sequence[str], device: torch.device
) -> dict[str, Tensor]:
    """Each set's vector, pooled over all frames; NaN where there were too few.

    Only one run is in memory at a time.
    """
    planes = torch.zeros(3, BINS, dtype=torch.float64, device=device)
    moments = torch.zeros(CELLS, CODES, dtype=torch.float64, device=device)
    frames, first, recent = 0, 0, None
    for run in runs:
        faces = torch.from_numpy(run.faces).to(device)
        frames += len(faces)
        if "lbp" in sets or "lbp_top" in sets:
            planes[0] += _lbp_counts(faces)
        if "lbp_top" in sets:
            # Two frames of overlap give every frame its neighbours in time exactly once.
            if run.continues and recent is not None:
                first = first + len(recent[:-2])
                recent = torch.cat([recent[-2:], faces])
            else:
                first, recent = 0, faces
            planes[1:] += _temporal_counts(recent, first)
        if "qlzm" in sets:
            moments += qlzm_histograms(faces).sum(0)
    shares = planes / planes.sum(1, keepdim=True)
    vectors = {"lbp": shares[0], "lbp_top": shares.flatten(), "qlzm": moments.flatten() / frames}
    return {name: vectors[name] for name in sets}


def _uniform_bins() -> list[int]:
    """Each 8-bit code's bin: no bit set, then runs of 1 to 7 set bits in each rotation, all set,
    and the rest.
    """
    bins = [BINS - 1] * 256
    bins[0], bins[255] = 0, BINS - 2
    for length in range(1, 8):
        for rotation in range(8):
            code = sum(1 << (bit - rotation) % 8 for bit in range(length))
            bins[code] = 1 + 8 * (length - 1) + rotation
    return bins


_BIN_OF_CODE = _uniform_bins()


def lbp_codes(images: Tensor, first_row: int = 0) -> Tensor:
    """[..., height, width] grey levels to [..., height - 2, width - 2] uint8 codes; bit 0 is east,
    bit 2 north.

    A diagonal neighbour often ties with the centre, and rounding then decides its bit.
    Interpolating in float64 at absolute coordinates, columns first, decides it as scikit-image
    does. So a slice gives its `first_row`.
    """
    grey = images.to(torch.float64)
    east, west = (_shifted(grey, -1, step, 0) for step in (DIAGONAL, -DIAGONAL))
    north_east, north_west, south_west, south_east = (
        _shifted(side, -2, step, first_row) >= grey[..., 1:-1, 1:-1]
        for side, step in ((east, -DIAGONAL), (west, -DIAGONAL), (west, DIAGONAL), (east, DIAGONAL))
    )
    centre = images[..., 1:-1, 1:-1]
    bits = (
        *(
            images[..., 1:-1, 2:] >= centre,
            north_east,
            images[..., :-2, 1:-1] >= centre,
            north_west,
        ),
        *(
            images[..., 1:-1, :-2] >= centre,
            south_west,
            images[..., 2:, 1:-1] >= centre,
            south_east,
        ),
    )
    codes = torch.zeros_like(centre, dtype=torch.uint8)
    for position, bit in enumerate(bits):
        codes.add_(bit.view(torch.uint8), alpha=1 << position)
    return codes


def _shifted(grey: Tensor, axis: int, step: float, first: int) -> Tensor:
    """The values `step` (under one pixel) away along `axis`, which is -1 or -2 and loses both of
    its ends.
    """
    inner = grey.shape[axis] - 2
    place = (
        torch.arange(first + 1, first + 1 + inner, dtype=torch.float64, device=grey.device) + step
    )
    share = (place - place.floor()).view(-1, *[1] * (-axis - 1))
    lower = int(step > 0)
    return (grey.narrow(axis, lower, inner) * (1 - share)).add_(
        grey.narrow(axis, lower + 1, inner) * share
    )


def _lbp_counts(images: Tensor, first_row: int = 0) -> Tensor:
    """[59] int64: how many inner pixels of all `images` ([..., height, width]) fall in each bin."""
    counts = torch.zeros(BINS, dtype=torch.int64, device=images.device)
    if min(images.shape[-2:]) < 3:
        return counts
    per_code = torch.bincount(lbp_codes(images, first_row).flatten(), minlength=256)
    return counts.index_add_(0, torch.tensor(_BIN_OF_CODE, device=images.device), per_code)


def _temporal_counts(frames: Tensor, first_frame: int = 0) -> Tensor:
    """[2, 59]: the counts in the XT and YT planes of `frames` ([time, height, width]); time runs
    down each plane.
    """
    planes = (frames.permute(1, 0, 2), frames.permute(2, 0, 1).contiguous())
    return torch.stack([_lbp_counts(plane, first_frame) for plane in planes])


def _qlzm_codes(faces: Tensor) -> Tensor:
    """[frames, 140, 140] grey levels to [frames, 20, 20] codes: the signs of two complex moments of
    each patch.

    The conjugate bases are x - iy and (x - iy)². Their scale cannot change a sign, and with whole
    coordinates the sums are exact, so a flat patch has the code 0 on any device.
    """
    steps = torch.arange(1 - PATCH, PATCH, 2, dtype=torch.float32, device=faces.device)
    y, x = torch.meshgrid(steps, steps, indexing="ij")
    bases = torch.stack([x, -y, x * x - y * y, -2 * x * y], -1).view(PATCH**2, 4)
    patches = faces.unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH).flatten(-2).float()
    return ((patches @ bases > 0) * 2 ** torch.arange(4, device=faces.device)).sum(-1)


def qlzm_histograms(faces: Tensor) -> Tensor:
    """[frames, 140, 140] to [frames, 41, 16]: a unit-length histogram for each cell of a 5x5 and a
    shifted 4x4 grid.
    """
    codes = _qlzm_codes(faces)
    bell = torch.exp(
        -((torch.arange(CELL, device=faces.device) - (CELL - 1) / 2) ** 2) / (2 * SIGMA**2)
    )
    grids = (codes, codes[:, CELL // 2 : -CELL // 2, CELL // 2 : -CELL // 2])
    cells = torch.cat(
        [
            grid.unfold(1, CELL, CELL).unfold(2, CELL, CELL).flatten(3).flatten(1, 2)
            for grid in grids
        ],
        1,
    )
    weights = torch.outer(bell, bell).flatten().expand(cells.shape)
    return functional.normalize(
        weights.new_zeros(len(faces), CELLS, CODES).scatter_add_(2, cells, weights), dim=2
    )
