"""An encoder's frames, and the `encoder` set that pools them."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchcrowd.devices import memory_budget
from torchcrowd.errors import InputError
from torchcrowd.features.analysis import FrameAnalysis, PooledFrames
from torchcrowd.features.frontend import POWER_FLOOR, PRE_EMPHASIS, Framing, FrontEnd, resample
from torchcrowd.features.options import FeatureOptions, FrameOptions
from torchcrowd.features.pretrained import load_encoder, read_config
from torchcrowd.features.ragged import Ragged, moments
from torchcrowd.parallel import side_by_side

# Default layers, as shares of the depth: voice quality is clearest early, and phones mid-way.
POOLED_DEPTH, FRAME_DEPTH = 1 / 6, 1 / 2
# Unpadded, the frames of Whisper's lower layers mostly tell their position.
WHISPER_FRAME_LAYERS = 3
SPEECH_RMS = 0.05  # -26 dB, the usual level of speech
SILENT_POWER = 1e-16
WINDOW_SECONDS, CONTEXT_SECONDS, SHORTEST_SECONDS = 16, 1, 0.1
BYTES_PER_SAMPLE = 4096
# In Whisper, a frame takes these bytes for each value that it gives, and for a few layers more.
BYTES_PER_STATE, WORKING_LAYERS = 32, 3
CPU_BATCH_SAMPLES = 2**19  # larger batches fall out of the cache
# On a GPU, windows are padded to one of this many lengths an octave. cuDNN plans anew for each
# length that it meets.
LENGTHS_PER_OCTAVE = 4
NARROWEST_FOR_BFLOAT16 = 256  # smaller products gain nothing by it
# What one CPU core does in a second.
MULTIPLICATIONS_PER_SECOND = 3e10


class Window(NamedTuple):
    """Part of `wave`. After `lead` frames of context, its states fill `rows` rows from `top`."""

    wave: int
    samples: Tensor
    lead: int
    top: int
    rows: int


Batch = tuple[list[Window], int]
"""Windows, and the samples to which they are padded; 0 if they lie end to end."""


class EncoderFrames(FrameAnalysis):
    """Each clip's [frames, 1 + dims]: the log energy, then the states.

    A long clip is heard in overlapping windows.
    """

    first_value = 1
    differentiable = True
    is_levelled = False
    piece_samples = 2**22  # a window at a cut lacks its context
    max_samples = 2**25  # clips of like length must be many, to fill a GPU

    def __init__(self, settings: FrameOptions, *, pooled: bool = False) -> None:
        super().__init__(settings)
        layers = chosen_layers(settings, pooled=pooled)
        self.encoder = load_encoder(settings.encoder or "auto", layers)
        self.pads = settings.pad_whisper
        self.is_packed = self.encoder.is_whisper and not self.pads
        self.per_second = self.encoder.per_second
        self.hop = round(self.encoder.rate / self.per_second)
        self.framing = Framing(self.rate // 50, self.rate)  # cut at whole seconds
        self.reach = 1
        self.key = ("encoder", self.rate, self.encoder.identity, layers, self.is_packed)
        self.names = ["energy", *_state_names(layers, self.encoder.dims)]
        # A frame meets each weight about once, and those of the convolutions several times.
        weights = sum(part.numel() for part in self.encoder.parameters())
        self.sample_seconds = 2 * weights * self.per_second / self.rate / MULTIPLICATIONS_PER_SECOND
        self.gains_by_bfloat16 = (
            self.is_packed and self.encoder.model.config.d_model >= NARROWEST_FOR_BFLOAT16
        )

    @property
    def layers(self) -> nn.ModuleList:
        """The transformer layers that are run, lowest first.

        To train some: `layers[-2:].requires_grad_()`. Dropout stays off. A hook fires once for each
        batch of clips; in Whisper it sees [frames, dims], with the clips end to end.
        """
        return self.encoder.layers

    def measure(self, front: FrontEnd) -> Ragged:
        waves, counts = self.waves_and_counts(front)
        rows = Ragged(front.signal.new_empty(sum(counts), len(self.names)), counts)
        rows.values[:, 0] = _log_energy(waves, counts, self.hop)
        if self.is_levelled:
            waves = [_at_speech_level(wave - wave.mean()) for wave in waves]
        for windows, states in self.encode(waves, counts, attrgetter("values"), self.autocast):
            filled = np.concatenate([window.top + np.arange(window.rows) for window in windows])
            rows.values[torch.as_tensor(filled, device=states.device), 1:] = states
        return rows

    def waves_and_counts(self, front: FrontEnd) -> tuple[list[Tensor], list[int]]:
        """The waves at the encoder's rate, and how many frames each gives."""
        waves = [
            resample(wave, self.rate, self.encoder.rate) if len(wave) else wave
            for wave in front.waves
        ]
        return waves, [max(round(len(wave) / self.hop), 1) for wave in waves]

    def encode(
        self,
        waves: list[Tensor],
        counts: list[int],
        reduce: Callable[[Ragged], Tensor],
        autocast: torch.dtype | None,
    ) -> Iterator[tuple[list[Window], Tensor]]:
        """Each batch's windows, with what `reduce` makes of their states."""
        device = waves[0].device
        batches = self._batches(self._windows(waves, counts), device)

        def run(batch: Batch) -> tuple[list[Window], Tensor]:
            with torch.autocast(device.type, autocast, enabled=autocast is not None):
                states = self._states(*batch)
            return batch[0], reduce(states)

        return side_by_side(run, batches, device) if device.type == "cpu" else map(run, batches)

    def _windows(self, waves: list[Tensor], counts: list[int]) -> Iterator[Window]:
        hop = self.encoder.rate / self.per_second
        shortest = round(SHORTEST_SECONDS * self.encoder.rate)
        size = round(WINDOW_SECONDS * self.per_second)
        context = round(CONTEXT_SECONDS * self.per_second)
        top = 0
        for number, (wave, count) in enumerate(zip(waves, counts, strict=True)):
            if len(wave) < shortest:
                wave = pad(wave, (0, shortest - len(wave)))
            for first in range(0, count, size):
                lead = min(first, context)
                samples = wave[round((first - lead) * hop) : round((first + size + context) * hop)]
                yield Window(number, samples, lead, top + first, min(size, count - first))
            top += count

    def _batches(self, windows: Iterable[Window], device: torch.device) -> Iterator[Batch]:
        """The longest first. Each counts as long as the first, to which a GPU's attention pads."""
        encoder, on_cpu = self.encoder, device.type == "cpu"

        def padded_length(window: Window) -> int:
            if encoder.is_whisper:
                return encoder.extractor.n_samples if self.pads else 0
            length = len(window.samples)
            if on_cpu or not encoder.masks:  # a CPU would pay for padding
                return length
            step = 2 ** (length.bit_length() - 1) // LENGTHS_PER_OCTAVE
            return -(-length // step) * step

        bytes_each: float = BYTES_PER_SAMPLE
        if encoder.is_whisper:
            values = encoder.dims + WORKING_LAYERS * encoder.model.config.d_model
            bytes_each = BYTES_PER_STATE * values / self.hop
        room = min(memory_budget(device) / bytes_each, CPU_BATCH_SAMPLES if on_cpu else np.inf)
        longest_first = sorted(windows, key=lambda window: -len(window.samples))
        for length, alike in groupby(longest_first, padded_length):
            waiting = list(alike)
            while waiting:
                count = max(int(room / (length or len(waiting[0].samples))), 1)
                yield waiting[:count], length
                del waiting[:count]

    def _states(self, windows: list[Window], length: int) -> Ragged:
        """The rows that each window fills. A window's last frame covers any shortfall."""
        states = self.encoder([window.samples for window in windows], length)
        parts = []
        for window, frames in zip(windows, states, strict=True):
            own = frames[window.lead :][: window.rows]
            parts += [own, frames[-1:].expand(window.rows - len(own), -1)]
        return Ragged(torch.cat(parts), [window.rows for window in windows])


class LevelledFrames(EncoderFrames):
    """The frames of each clip at one volume, since most encoders' states vary with it.

    The log energy stays the recording's, so that the pieces of a long one join without a step.
    """

    is_levelled = True

    def __init__(self, settings: FrameOptions) -> None:
        super().__init__(settings)
        self.key += (SPEECH_RMS,)
        if not settings.posteriorgram:  # whose smallest probabilities matter
            self.cached_type = "<f2"

    def summarise(self, rows: Ragged) -> list[Tensor]:
        return rows.like(rows.values.half() if self.cached_type == "<f2" else rows.values).split()


class PooledEncoder(PooledFrames):
    """The `encoder` set."""

    frames: EncoderFrames

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings, EncoderFrames(settings, pooled=True))
        is_whisper = self.frames.is_packed
        self.gains_by_bfloat16 = self.frames.gains_by_bfloat16
        # Whisper learnt from whole utterances, and its upper layers tell fluency by their pauses.
        self.keep_inner_pauses = is_whisper
        # Its states follow the gain, which says more of the microphone than of the speaker.
        self.is_levelled = is_whisper
        self.key += (self.band, is_whisper, SPEECH_RMS if is_whisper else None)

    @property
    def layers(self) -> nn.ModuleList:
        return self.frames.layers

    def measure(self, front: FrontEnd) -> Ragged:
        """One row for each wave: its count of frames, their sums and their sums of squares."""
        waves, counts = self.frames.waves_and_counts(front)
        if self.is_levelled:
            waves = list(map(_at_speech_level, waves))
        width = 1 + 2 * self.frames.encoder.dims
        sums = front.signal.new_zeros(len(waves), width, dtype=torch.float64)
        for windows, by_window in self.frames.encode(waves, counts, _count_and_sums, self.autocast):
            owners = torch.tensor([window.wave for window in windows], device=sums.device)
            sums.index_add_(0, owners, by_window)
        return Ragged(sums, [1] * len(waves))

    def summarise(self, rows: Ragged) -> Tensor:
        dims = self.frames.encoder.dims
        mean, sd = moments(*rows.sum().split([1, dims, dims], dim=1))
        return self.pooled(mean, sd).to(self.frames.encoder.model.dtype)


def _at_speech_level(wave: Tensor) -> Tensor:
    """Silence stays silent."""
    power = wave.square().sum() / max(len(wave), 1)
    return wave * (SPEECH_RMS * power.clamp_min(SILENT_POWER).rsqrt())


def _count_and_sums(states: Ragged) -> Tensor:
    return torch.column_stack([states.lengths, *states.sums_and_squares()])


def _log_energy(waves: list[Tensor], counts: list[int], hop: int) -> Tensor:
    """[frames]: of each `hop` pre-emphasised samples. A clip is padded or cut to its count."""
    whole = [pad(wave, (0, n * hop - len(wave))) for wave, n in zip(waves, counts, strict=True)]
    frames = torch.cat(whole).view(-1, hop)
    power = (frames[:, 1:] - PRE_EMPHASIS * frames[:, :-1]).square().mean(1)
    return (power * hop).clamp_min(POWER_FLOOR).log()


def chosen_layers(settings: FrameOptions, *, pooled: bool) -> tuple[int, ...]:
    """The layers named, or the defaults for a clip's `pooled` statistics or for frames.

    A posteriorgram has none.
    """
    name = settings.encoder or "auto"
    if settings.posteriorgram:
        if settings.layer is not None:
            raise InputError(
                "--posteriorgram is the model's last output, so it has no --layer. Drop one of "
                "them."
            )
        return ()
    config = read_config(name)
    depth = config.num_hidden_layers
    if settings.layer is not None:
        layers = np.unique(settings.layer).tolist()
        if not layers or layers[0] < 0 or layers[-1] > depth:
            raise InputError(f"--layer {settings.layer}: the layers of {name} are 0 to {depth}.")
        return tuple(layers)
    if config.model_type == "whisper" and not settings.pad_whisper:
        every = tuple(range(depth + 1))
        return every if pooled else every[-WHISPER_FRAME_LAYERS:]
    return (round((POOLED_DEPTH if pooled else FRAME_DEPTH) * depth),)


def _state_names(layers: tuple[int, ...], dims: int) -> list[str]:
    if len(layers) > 1:
        return [f"layer{layer}.h{k}" for layer in layers for k in range(dims // len(layers))]
    return [f"{'h' if layers else 'p'}{k}" for k in range(dims)]
