"""The network that finds calls, and how it reads a recording of any length, a window at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, max_pool1d, pad

from torchcrowd.features.frontend import Spectrogram

BANDS = 64
MEL_BREAK = 700  # Hz
DYNAMIC_RANGE = 18.4  # 80 dB, as a natural logarithm of power
DILATIONS = (1, 3, 9, 27, 81, 2)
DROPOUT = 0.1
# In frames. A window has a block and its context, and a recording a margin of silence.
BLOCK, CONTEXT, MARGIN = 2048, 128, 16
GPU_WINDOWS = 32
MIN_CONFIDENCE = 0.05


class CallDetector(nn.Module):
    """From waveforms at `rate` to a score for each class and frame, and the edges of the calls.

    `seconds` is how long a typical call lasts, and `band` has the lowest and highest frequency that
    is heard. Frame k is centred on sample k x `hop`.
    """

    def __init__(
        self, classes: int, rate: int, seconds: float, band: Sequence[float], width: int = 96
    ) -> None:
        super().__init__()
        self.settings: dict[str, Any] = {
            "classes": classes,
            "rate": rate,
            "seconds": seconds,
            "band": band,
            "width": width,
        }
        # Eight frames to a call, and more to a long one, whose rhythm would be lost.
        step = min(seconds / 8, math.sqrt(seconds / 8 * 0.012))
        self.rate, self.hop = rate, max(round(step * rate), 4)
        self.typical_frames = seconds * rate / self.hop
        size = min(odd * 2 ** math.ceil(math.log2(2 * self.hop / odd)) for odd in (1, 3, 5))
        self.spectrogram = Spectrogram(
            size, 2 * self.hop, self.hop, power=None, pad_mode="constant"
        )
        self.filters = nn.Buffer(_mel_filters(rate, size, *band))

        depth = width // 6
        self.spectral = nn.Sequential(
            _unit(2, depth, (5, 3), (2, 1), (2, 1)),
            _unit(depth, depth, 3, (2, 1), 1),
            _unit(depth, 2 * depth, 3, (2, 1), 1),
            nn.Dropout(DROPOUT),
            _unit(2 * depth, width, (BANDS // 8, 1)),
        )
        # These have one row. As 1-D convolutions they would train a third slower on a CPU.
        self.temporal = nn.ModuleList(
            _unit(width, width, (1, 3), 1, (0, gap), (1, gap)).append(nn.Dropout(DROPOUT))
            for gap in DILATIONS
        )
        self.head = nn.Linear(width, 4 + classes)

    def forward(self, waves: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`read` of the `levels` of waves [batch, samples]."""
        return self.read(self.levels(waves))

    def levels(self, waves: Tensor) -> Tensor:
        """[batch, 2, bands, frames]: log power over its own band's noise, and over all bands'.

        The noise is a band's 30th percentile in that wave, so a recorder's gain does not matter.
        """
        with torch.autocast(waves.device.type, enabled=False):
            real, imaginary = torch.view_as_real(self.spectrogram(waves.float())).unbind(-1)
            level = (self.filters @ real.square().addcmul(imaginary, imaginary) + 1e-20).log()
        level = level.maximum(level.amax((1, 2), keepdim=True) - DYNAMIC_RANGE)
        sample = level[..., ::2]
        noise = sample.kthvalue(sample.shape[-1] * 3 // 10 + 1, keepdim=True).values
        return torch.stack([level - noise, level - noise.mean(1, keepdim=True)], 1)

    def read(self, levels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`scores`, `middle` and `reach`, for each frame.

        `scores` [batch, frames, 1 + classes] are the log probabilities of background and of each
        class. `middle` [batch, frames] is the logit of how central the frame is in a call, and
        `reach` [batch, frames, 2] the frames back to that call's start and on to its end.
        """
        framed = pad(levels / 4, (MARGIN, MARGIN)).contiguous(memory_format=torch.channels_last)
        hidden = self.spectral(framed)
        for layer in self.temporal:
            hidden = hidden + layer(hidden)
        outputs = self.head(hidden[:, :, 0, MARGIN:-MARGIN].mT).float()
        # All classes share what tells a call from background, so a rare class needs few marks.
        call, kinds = outputs[..., :1], outputs[..., 4:].log_softmax(-1)
        scores = torch.cat([logsigmoid(-call), logsigmoid(call) + kinds], -1)
        reach = outputs[..., 2:4].clamp(max=7).exp() * self.typical_frames / 2
        return scores, outputs[..., 1], reach


def windows(
    blocks: Iterable[np.ndarray | Tensor], size: int, step: int, count: int, device: torch.device
) -> Iterator[Tensor]:
    """A stream of samples as batches [up to `count`, `size`], a window every `step`.

    The last batch is the first window that reaches the end, cut short there.
    """
    held = [torch.zeros(0, device=device)]
    for block in chain(blocks, [None]):
        if block is not None:
            held.append(torch.as_tensor(block).to(device))
        if sum(map(len, held)) > size + (0 if block is None else (count - 1) * step):
            wave = torch.cat(held)
            whole = wave[:-1].unfold(0, size, step)
            yield from whole.split(count)
            held = [wave[len(whole) * step :]]
    yield torch.cat(held)[None]


def stream_levels(
    network: CallDetector, blocks: Iterable[np.ndarray | Tensor]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each batch of windows: its `levels`, each frame's number, and whether the frame is owned.

    Windows overlap, and one of them owns each frame. The last two are [batch, frames].
    """
    device, first = network.filters.device, 0
    step = BLOCK * network.hop
    size = step + 2 * CONTEXT * network.hop
    count = GPU_WINDOWS if device.type == "cuda" else 1
    batches = windows(blocks, size, step, count, device)
    for waves, following in pairwise(chain(batches, [None])):
        assert waves is not None
        levels = network.levels(waves)
        places = torch.arange(levels.shape[-1], device=device)
        frames = first + places + BLOCK * torch.arange(len(waves), device=device)[:, None]
        owned = (places >= CONTEXT) | (frames < CONTEXT)
        if following is not None:
            owned &= places < CONTEXT + BLOCK
        yield levels, frames, owned
        first += BLOCK * len(waves)


@torch.no_grad()
def propose(network: CallDetector, levels: Tensor, frames: Tensor, owned: Tensor) -> Tensor:
    """[candidates, 3 + classes]: start and end in seconds, confidence, and each class's share.

    A candidate is a frame that is surer than its neighbours to be the middle of a call.
    """
    scores, middle, reach = network.eval().read(levels)
    confidence = ((1 - scores[..., 0].exp()) * middle.sigmoid()).sqrt()
    is_peak = (confidence == max_pool1d(confidence, 3, 1, 1)) & (confidence > MIN_CONFIDENCE)
    peaks = (is_peak & owned).nonzero(as_tuple=True)
    before, after = reach[peaks].double().T
    edges = torch.stack([frames[peaks] - before, frames[peaks] + after], 1)
    edges = edges.clamp(min=0).minimum(frames.max())
    shares = scores[peaks][:, 1:].softmax(-1)
    return torch.hstack([edges * network.hop / network.rate, confidence[peaks][:, None], shares])


def _unit(inputs: int, outputs: int, *shape: Any) -> nn.Sequential:
    """`shape` has the kernel's size, and then any stride, padding and dilation."""
    convolution = nn.Conv2d(inputs, outputs, *shape, bias=False)  # type: ignore[misc]
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _mel_filters(rate: int, size: int, low: float, high: float) -> Tensor:
    """[bands, bins]. Unlike torchaudio's, none is narrower than a bin, so none is empty."""
    edges = torch.tensor(np.geomspace(low + MEL_BREAK, high + MEL_BREAK, BANDS + 2) - MEL_BREAK)
    widths = ((edges[2:] - edges[:-2]) / 2).clamp(min=rate / size)
    distances = (torch.fft.rfftfreq(size, 1 / rate) - edges[1:-1, None]).abs()
    filters = (1 - distances / widths[:, None]).clamp(min=0).float()
    return filters / filters.sum(1, keepdim=True)
