"""Quantised local Zernike moments."""

import torch
from torch import Tensor
from torch.nn import functional

PATCH = 7
CELL = 4  # patches along a side of a histogram's cell
GRID = 5
SIDE = PATCH * CELL * GRID
CODES = 16
CELLS = GRID**2 + (GRID - 1) ** 2
_SIGMA = 8.0  # patches


def qlzm_codes(faces: Tensor) -> Tensor:
    """[frames, 140, 140] grey levels to [frames, 20, 20] codes: the signs of two complex moments of each patch.

    The conjugate bases are x - iy and (x - iy)². Their scale cannot change a sign, and with whole coordinates the
    sums are exact, so a flat patch has the code 0 on any device.
    """
    steps = torch.arange(1 - PATCH, PATCH, 2, dtype=torch.float32, device=faces.device)
    y, x = torch.meshgrid(steps, steps, indexing="ij")
    bases = torch.stack([x, -y, x * x - y * y, -2 * x * y], -1).view(PATCH**2, 4)
    patches = faces.unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH).flatten(-2).float()
    return ((patches @ bases > 0) * 2 ** torch.arange(4, device=faces.device)).sum(-1)


def qlzm_histograms(faces: Tensor) -> Tensor:
    """[frames, 140, 140] to [frames, 41, 16]: a unit-length histogram for each cell of a 5x5 and a shifted 4x4 grid."""
    codes = qlzm_codes(faces)
    bell = torch.exp(-((torch.arange(CELL, device=faces.device) - (CELL - 1) / 2) ** 2) / (2 * _SIGMA**2))
    grids = (codes, codes[:, CELL // 2 : -CELL // 2, CELL // 2 : -CELL // 2])
    cells = torch.cat([grid.unfold(1, CELL, CELL).unfold(2, CELL, CELL).flatten(3).flatten(1, 2) for grid in grids], 1)
    weights = torch.outer(bell, bell).flatten().expand(cells.shape)
    return functional.normalize(weights.new_zeros(len(faces), CELLS, CODES).scatter_add_(2, cells, weights), dim=2)
