"""Spectral centroid, bandwidth and the energy shares of 22 critical bands."""

import torch
from torch import Tensor

from torchcrowd.features.base import FeatureSet, pooled, pooled_names
from torchcrowd.features.frontend import (
    POWER_FLOOR,
    Framing,
    FrontEnd,
    SpectralSums,
    by_blocks,
    frequencies,
    padded,
)
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.ragged import Ragged

BARK_EDGES = [0, 100, 200, 300, 400, 510, 630, 770, 920, 1080, 1270, 1480, 1720, 2000, 2320, 2700, 3150, 3700, 4400]
BARK_EDGES += [5300, 6400, 7700, 9500]
FRAME_SECONDS, HOP_SECONDS = 512 / 22050, 384 / 22050
SHARE_FLOOR = 1e-12


class Subband(FeatureSet):
    """The `subband` set: means, then SDs, of 24 contours.

    Silent frames are left out. A critical band that the analysis band or the frame's resolution leaves empty is NaN.
    """

    window: Tensor
    empty: Tensor

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.framing = Framing.of(settings, FRAME_SECONDS, HOP_SECONDS)
        self.reach = self.framing.fft_size
        rate, (low, high) = self.rate, self.band
        self.key = ("subband", rate, self.framing, low, high)
        self.names = pooled_names(["centroid", "bandwidth", *(f"band{k + 1}" for k in range(22))], "mean_sd")

        hertz, edges = frequencies(self.reach, rate)[:, None], torch.tensor(BARK_EDGES)
        in_band = (hertz >= low) & (hertz <= high)
        critical = (hertz >= edges[:-1]) & (hertz < edges[1:]) & in_band
        moments = hertz ** torch.arange(3) * in_band
        self.register_buffer("window", padded(torch.hann_window(self.framing.size), self.reach))
        self.sums = SpectralSums(torch.cat([moments, critical], dim=1))
        self.register_buffer("empty", ~critical.any(0))

    def measure(self, front: FrontEnd) -> Ragged:
        def sums(starts: Tensor) -> Tensor:
            return self.sums(front.frames(starts, self.reach).mul_(self.window))

        rows = by_blocks(sums, front.starts(self.framing), self.reach)
        energy = rows.values[:, :1]
        shares = rows.values[:, 1:] / energy.where(energy > POWER_FLOOR, torch.nan)
        centroid, bands = shares[:, 0], shares[:, 2:].clamp_min(SHARE_FLOOR).log()
        bandwidth = (shares[:, 1] - centroid.square()).clamp_min(0).sqrt()
        return rows.like(torch.column_stack([centroid, bandwidth, bands.masked_fill(self.empty, torch.nan)]))

    def summarise(self, rows: Ragged) -> Tensor:
        return pooled(*rows.known_mean_and_sd(), "mean_sd")
