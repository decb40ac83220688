"""The `timing` set: what the other sets lose by leaving pauses out.

Hesitant speech is long and broken.
"""

import numpy as np
import torch
from torch import Tensor

from torchcrowd.features.frontend import Framing, FrontEnd, by_blocks
from torchcrowd.features.options import TIMING, FeatureOptions
from torchcrowd.features.ragged import Ragged
from torchcrowd.features.sets import FeatureSet

STEPS_PER_SECOND = 100
# Lengths in steps.
WINDOW, LOUDEST_WINDOW, SHORTEST_PAUSE, CLICK = 2, 20, 15, 7
# Of the loudest power. Room tone can flicker about the lower threshold of `pauses`, and so pass for
# many stretches.
FAINT = 10 ** (-18 / 10)


class Timing(FeatureSet):
    """log10 of a clip's seconds of loud sound, and of the number of stretches that its pauses break
    them into.
    """

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        step = max(self.rate // STEPS_PER_SECOND, 1)
        self.reach = WINDOW * step
        self.framing = Framing(self.reach, step)
        self.faint = 0.0 if self.keep_pauses else FAINT
        self.key = (TIMING, self.rate, self.band, self.faint)
        self.names = ["log_seconds", "log_stretches"]

    def measure(self, front: FrontEnd) -> Ragged:
        """Each step's power within the band."""
        window = torch.hann_window(self.reach, device=front.signal.device)
        low, high = (round(hertz * self.reach / self.rate) for hertz in self.band)

        def power(starts: Tensor) -> Tensor:
            frames = front.frames(starts, self.reach)
            spectrum = torch.fft.rfft((frames - frames.mean(1, keepdim=True)) * window)
            return torch.view_as_real(spectrum[:, low : high + 1]).square().sum((1, 2))[:, None]

        return by_blocks(power, front.starts(self.framing), self.reach)

    def summarise(self, rows: Ragged) -> Tensor:
        ends = np.cumsum(rows.counts)[:-1]
        powers = np.split(rows.values[:, 0].nan_to_num().cpu().numpy(), ends)
        beginnings = np.split((rows.places() == 0).cpu().numpy(), ends)
        counts = [
            self._seconds_and_stretches(*clip) for clip in zip(powers, beginnings, strict=True)
        ]
        return rows.values.new_tensor(counts).log10().float()

    def _seconds_and_stretches(self, power: np.ndarray, begins: np.ndarray) -> tuple[float, int]:
        """Of one clip. Both are [steps]; a pause was cut out before each step that `begins` a
        stretch.
        """
        width = min(LOUDEST_WINDOW, len(power))
        loudest = np.convolve(power, np.full(width, 1 / width), "valid").max()
        loud = np.flatnonzero(power >= self.faint * loudest)
        is_pause = (np.diff(loud) > SHORTEST_PAUSE) | (np.diff(begins.cumsum()[loud]) > 0)
        firsts, lasts = loud[np.r_[True, is_pause]], loud[np.r_[is_pause, True]]
        steps = lasts - firsts + WINDOW
        steps = steps[steps >= min(CLICK, steps.max())]
        return steps.sum() * self.framing.hop / self.rate, len(steps)
