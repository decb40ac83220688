"""Copies of calls as another recordist would have them: noisier, and cut at other points."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchcrowd.evaluation.tree_protocol import first_of_each_class

SNR_DB = (20, 30)
LARGEST_SHIFT = 0.1  # of the call's length, at each end
COPIED_SHARE, MIN_COPIES = 1 / 3, 10  # of each class


def rows_to_copy(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A share of each class, since every copy costs the search as much as a call; all of a small
    class.
    """
    counts = np.maximum(np.rint(COPIED_SHARE * np.bincount(labels)).astype(int), MIN_COPIES)
    return first_of_each_class(labels, rng.permutation(len(labels)), counts)


def degraded(signals: Sequence[Tensor], rng: np.random.Generator) -> list[Tensor]:
    """Each call with its two ends moved in or out, under white noise."""
    copies = []
    for signal in signals:
        samples = signal.cpu().numpy()
        margin = int(LARGEST_SHIFT * len(samples))
        start, stop = rng.integers(2 * margin + 1, size=2) + np.array([0, len(samples)])
        shifted = np.pad(samples, margin)[start:stop]
        noise_rms = samples.std() * 10 ** (-rng.uniform(*SNR_DB) / 20)
        copies.append(torch.from_numpy(shifted + rng.normal(0, noise_rms, len(shifted))).to(signal))
    return copies
