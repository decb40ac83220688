"""The harmonics-to-noise ratio, from how well one longest period of the signal repeats."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchcrowd.features.frontend import power_of_two

SINC_REACH, SUBSTEPS = 12, 8
HIGHEST_CORRELATION = 1 - 1e-6  # 60 dB, the limit of float32


class Harmonicity(nn.Module):
    """[frames, width] samples to [frames]: the highest normalised cross-correlation at a lag in the pitch range."""

    interpolator: Tensor

    def __init__(self, rate: int, floor: float, ceiling: float) -> None:
        super().__init__()
        self.size, self.shortest = math.ceil(rate / floor), max(int(rate / ceiling), 2)
        self.lags = self.size + SINC_REACH + 2
        self.span = self.size + self.lags - 1
        self.width = power_of_two(self.span)
        # A parabola through whole lags is too coarse for a clean voice, whose correlation is 0.999.
        distance = torch.arange(-SINC_REACH, SINC_REACH + 1)[:, None] - torch.linspace(-1, 1, 2 * SUBSTEPS + 1)
        kernel = distance.sinc() * torch.cos(math.pi / 2 * distance / (SINC_REACH + 1)) ** 4
        self.register_buffer("interpolator", kernel / kernel.sum(0))

    def forward(self, frames: Tensor) -> Tensor:
        frames -= frames[:, : self.span].mean(1, keepdim=True)
        frames[:, self.span :] = 0
        spectra = torch.fft.rfft(frames).mul_(torch.fft.rfft(frames[:, : self.size], self.width).conj_physical_())
        running = pad(frames[:, : self.span].square(), (1, 0)).cumsum_(1)
        norms = (running[:, self.size :] - running[:, : self.lags]).clamp_min_(1e-6 * running[:, -1:] + 1e-30).sqrt_()
        correlation = torch.fft.irfft(spectra)[:, : self.lags].div_(norms).div_(norms[:, :1])

        near = correlation[:, self.shortest - 1 : self.size + 2]
        best = self.shortest + _peak_heights(near).argmax(1, keepdim=True)
        around = (best + torch.arange(-SINC_REACH, SINC_REACH + 1, device=frames.device)).abs()
        return _peak_heights(correlation.gather(1, around) @ self.interpolator).amax(1)


def _peak_heights(values: Tensor) -> Tensor:
    """For each inner column, the top of the parabola through it and its neighbours if it is a peak, else 0."""
    before, middle, after = values[:, :-2], values[:, 1:-1], values[:, 2:]
    rise, fall = middle - before, middle - after
    heights = (rise - fall).square_().div_((rise + fall).clamp_min_(1e-12).mul_(8)).add_(middle)
    return heights.mul_(torch.minimum(rise, fall).sign_().add_(1).clamp_max_(1))


def decibels(correlation: Tensor) -> Tensor:
    """The ratio of the periodic share of the power to the rest. A correlation over 1 is reflected below it."""
    share = torch.minimum(correlation, 1 / correlation).clamp(1 - HIGHEST_CORRELATION, HIGHEST_CORRELATION)
    return 10 * (share / (1 - share)).log10()
