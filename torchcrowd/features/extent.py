"""How far a clip's sound reaches in time and in frequency, for telling whether a model has met its like."""

import torch
from torch import Tensor

from torchcrowd.features.base import FeatureSet
from torchcrowd.features.frontend import (
    POWER_FLOOR,
    Framing,
    FrontEnd,
    SpectralSums,
    by_blocks,
    frequencies,
)
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.ragged import Ragged

FRAME_SAMPLES, BANDS = 256, 32
KAISER_BETA = 12.0  # so that a strong band leaks nothing into an empty one


class Extent(FeatureSet):
    """The seconds of the longest stretch, then the level in dB of equal bands up to the top of the analysis band."""

    window: Tensor

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.framing, self.reach = Framing(FRAME_SAMPLES, FRAME_SAMPLES), FRAME_SAMPLES
        high = self.band[1]
        self.key = ("extent", self.rate, self.band)
        self.names = ["seconds", *(f"band{k + 1}" for k in range(BANDS))]
        centres = (torch.arange(BANDS) + 0.5) * high / BANDS
        reach = max(high / BANDS, self.rate / FRAME_SAMPLES) / 2
        in_band = (frequencies(FRAME_SAMPLES, self.rate)[:, None] - centres).abs() <= reach
        self.register_buffer("window", torch.kaiser_window(FRAME_SAMPLES, True, KAISER_BETA))
        self.bands = SpectralSums(in_band / in_band.sum(0).clamp_min(1))

    def measure(self, front: FrontEnd) -> Ragged:
        def power(starts: Tensor) -> Tensor:
            return self.bands(front.frames(starts, self.reach).mul_(self.window))

        return by_blocks(power, front.starts(self.framing), self.reach)

    def summarise(self, rows: Ragged) -> Tensor:
        frames = torch.segment_reduce(rows.places() + 1.0, "max", lengths=rows.lengths, unsafe=True)
        levels = 10 * (rows.sum() / rows.lengths[:, None]).clamp_min(POWER_FLOOR).log10()
        return torch.column_stack([frames * FRAME_SAMPLES / self.rate, levels.float()])
