"""An encoder's frames, and the `encoder` set that pools them."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, pad
from torchaudio.functional import preemphasis, resample

from torchcrowd.devices import batch_slices
from torchcrowd.errors import InputError
from torchcrowd.features.base import Analysis, FrameAnalysis, pooled, pooled_names
from torchcrowd.features.encoder.files import model_depth
from torchcrowd.features.encoder.model import load_encoder
from torchcrowd.features.frontend import POWER_FLOOR, PRE_EMPHASIS, Framing, FrontEnd, analysis_rate
from torchcrowd.features.options import DEFAULT_ENCODER, FeatureOptions, FrameOptions
from torchcrowd.features.ragged import Ragged, moments
from torchcrowd.threads import side_by_side

# Default layers, as shares of the model's depth: voice quality is clearest early, and phones near the middle.
POOLED_DEPTH, FRAME_DEPTH = 1 / 6, 1 / 2
WINDOW_SECONDS, CONTEXT_SECONDS, SHORTEST_SECONDS = 16, 1, 0.1
BYTES_PER_SAMPLE = 4096


class EncoderFrames(FrameAnalysis):
    """Each clip's [frames, 1 + dims]: the log energy, then the states. A long clip is heard in overlapping windows."""

    first_value = 1
    piece_samples = 2**22  # a window at a cut lacks its context

    def __init__(self, settings: FrameOptions, default_depth: float = FRAME_DEPTH) -> None:
        super().__init__()
        name = settings.encoder or DEFAULT_ENCODER
        layer = _layer(name, settings, default_depth)
        self.encoder, self.rate = load_encoder(name, layer), analysis_rate(settings)
        self.per_second = float(self.encoder.per_second)
        self.framing, self.reach = Framing(self.rate // 50, self.rate), 1  # cut at whole seconds
        self.key = ("encoder", self.rate, self.encoder.identity, layer)
        self.names = ["energy", *(f"{'p' if layer is None else 'h'}{k}" for k in range(self.encoder.dims))]

    def measure(self, front: FrontEnd) -> Ragged:
        waves = [resample(wave, self.rate, self.encoder.rate) if len(wave) else wave for wave in front.waves()]
        hop = self.encoder.rate / self.per_second
        counts = [max(round(len(wave) / hop), 1) for wave in waves]
        rows = Ragged(front.signal.new_empty(sum(counts), len(self.names)), counts)
        window, context = round(WINDOW_SECONDS * self.per_second), round(CONTEXT_SECONDS * self.per_second)

        # Padding would change most models' states, so only windows of equal length share a batch.
        by_length = defaultdict(list)
        for wave, frames in zip(waves, rows.split(), strict=True):
            wave = pad(wave, (0, max(round(SHORTEST_SECONDS * self.encoder.rate) - len(wave), 0)))
            power = preemphasis(wave[: round(len(frames) * hop)], PRE_EMPHASIS).square()
            frames[:, 0] = (adaptive_avg_pool1d(power[None], len(frames))[0] * hop).clamp_min(POWER_FLOOR).log()
            for first in range(0, len(frames), window):
                lead = min(first, context)
                heard = wave[round((first - lead) * hop) : round((first + window + context) * hop)]
                by_length[len(heard)].append((heard, lead, frames[first : first + window, 1:]))
        device = front.signal.device
        batches = [
            windows[batch]
            for length, windows in by_length.items()
            for batch in batch_slices(len(windows), self._bytes(length), device)
        ]
        for windows, states in zip(batches, side_by_side(self._encode, batches, device), strict=True):
            for frames, (_, lead, destination) in zip(states, windows, strict=True):
                index = torch.arange(lead, lead + len(destination), device=device)
                destination.copy_(frames[index.clamp_max(len(frames) - 1)])  # the last frame covers any shortfall
        return rows

    def summarise(self, rows: Ragged) -> list[Tensor]:
        return rows.split()

    def _bytes(self, samples: int) -> int:
        return max(samples * BYTES_PER_SAMPLE, getattr(self.encoder.extractor, "n_samples", 0) * BYTES_PER_SAMPLE // 8)

    @torch.no_grad()
    def _encode(self, windows: list[tuple[Tensor, int, Tensor]]) -> Tensor:
        """The states of each (samples, frames of context before, destination)."""
        return self.encoder(list(torch.stack([heard for heard, _, _ in windows]).cpu().numpy()))


class PooledEncoder(Analysis):
    """The `encoder` set: the frames' means, then their SDs."""

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__()
        self.frames, self.pooling = EncoderFrames(settings, POOLED_DEPTH), settings.pooling
        self.framing, self.reach, self.piece_samples = self.frames.framing, self.frames.reach, self.frames.piece_samples
        self.key = (*self.frames.key, self.pooling)
        self.names = pooled_names(self.frames.names[1:], self.pooling)

    def measure(self, front: FrontEnd) -> Ragged:
        """One row for each clip: its count of frames, their sums and their sums of squares."""
        frames = self.frames.measure(front)
        states = frames.values[:, 1:].double()
        sums = [frames.lengths[:, None], frames.like(states).sum(), frames.like(states.square()).sum()]
        return Ragged(torch.cat(sums, dim=1), [1] * len(frames.counts))

    def summarise(self, rows: Ragged) -> Tensor:
        dims = self.frames.encoder.dims
        return pooled(*moments(*rows.sum().split([1, dims, dims], dim=1)), self.pooling)


def _layer(name: str, settings: FrameOptions, default_depth: float) -> int | None:
    """None stands for the posteriorgram."""
    if settings.posteriorgram:
        if settings.layer is not None:
            raise InputError("--posteriorgram is the model's last output, so it has no --layer. Drop one of them.")
        return None
    depth = model_depth(name)
    if settings.layer is not None and not 0 <= settings.layer <= depth:
        raise InputError(f"--layer {settings.layer}: the layers of {name} are 0 to {depth}.")
    return round(default_depth * depth) if settings.layer is None else settings.layer
