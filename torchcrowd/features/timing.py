"""The `timing` set: what the other sets lose by leaving pauses out. Hesitant speech is long and broken."""

import torch
from torch import Tensor

from torchcrowd.features.frontend import Framing, FrontEnd
from torchcrowd.features.options import TIMING, FeatureOptions
from torchcrowd.features.ragged import Ragged
from torchcrowd.features.sets import FeatureSet

STEPS_PER_SECOND = 200


class Timing(FeatureSet):
    """log10 of a clip's seconds of sound, and of the number of stretches that its pauses break them into."""

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.reach = max(self.rate // STEPS_PER_SECOND, 1)
        self.framing = Framing(self.reach, self.reach)
        self.key = (TIMING, self.rate, self.band)
        self.names = ["log_seconds", "log_stretches"]

    def measure(self, front: FrontEnd) -> Ragged:
        """Each step's seconds."""
        steps = front.starts(self.framing)
        return steps.like(front.signal.new_full((len(steps.values), 1), self.reach / self.rate))

    def summarise(self, rows: Ragged) -> Tensor:
        stretches = rows.like((rows.places() == 0)[:, None]).sum()
        return torch.cat([rows.sum(), stretches], dim=1).log10().float()
