"""Steps that torch does not vectorise on a CPU. NumPy does, on the same memory, and is 5 to 30 times as fast."""

import numpy as np
import torch
from torch import Tensor


def magnitude(spectrum: Tensor) -> Tensor:
    return torch.from_numpy(np.abs(spectrum.numpy())) if spectrum.is_cpu else spectrum.abs()


def ascending(values: Tensor) -> Tensor:
    """Sorted along the last axis, with NaN last."""
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort(-1).values


def first_greatest(values: Tensor) -> Tensor:
    """The index of the first maximum, or of the first NaN, along the last axis."""
    return torch.from_numpy(values.numpy().argmax(-1)) if values.is_cpu else values.max(-1).indices
