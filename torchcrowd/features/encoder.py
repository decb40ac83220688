"""An encoder's frames, and the `encoder` set that pools them."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchcrowd.devices import batch_slices, memory_budget
from torchcrowd.errors import InputError
from torchcrowd.features.frontend import POWER_FLOOR, PRE_EMPHASIS, Framing, FrontEnd, analysis_rate, resample
from torchcrowd.features.options import DEFAULT_ENCODER, FeatureOptions, FrameOptions
from torchcrowd.features.pretrained import is_whisper, load_encoder, model_depth
from torchcrowd.features.ragged import Ragged, moments
from torchcrowd.features.sets import FeatureSet, FrameAnalysis, map_threads, pooled, pooled_names

# Default layers, as shares of the model's depth: voice quality is clearest early, and phones near the middle.
POOLED_DEPTH, FRAME_DEPTH = 1 / 6, 1 / 2
# Unpadded, the frames of Whisper's lower layers mostly tell their position.
WHISPER_FRAME_LAYERS = 3
WINDOW_SECONDS, CONTEXT_SECONDS, SHORTEST_SECONDS = 16, 1, 0.1
BYTES_PER_SAMPLE = 4096
# An unpadded Whisper's batch takes this many bytes for each value of its states. On a CPU it should stay in the cache.
BYTES_PER_STATE, CPU_BATCH_SAMPLES = 160, 2**19
# On a GPU, windows are padded to one of this many lengths an octave. cuDNN plans anew for each length that it meets.
LENGTHS_PER_OCTAVE = 4
# What one CPU core does in a second.
MULTIPLICATIONS_PER_SECOND = 3e10


class Window(NamedTuple):
    """The states of `samples`, after `lead` frames of context, fill `rows` rows from row `top`."""

    samples: Tensor
    lead: int
    top: int
    rows: int


class EncoderFrames(FrameAnalysis):
    """Each clip's [frames, 1 + dims]: the log energy, then the states. A long clip is heard in overlapping windows."""

    first_value = 1
    differentiable = True
    piece_samples = 2**22  # a window at a cut lacks its context
    most_samples = 2**25  # clips of like length must be many, to fill a GPU

    def __init__(self, settings: FrameOptions, *, pooled: bool = False) -> None:
        super().__init__()
        name = settings.encoder or DEFAULT_ENCODER
        layers = chosen_layers(settings, pooled=pooled)
        self.encoder = load_encoder(name, layers, settings.pad_whisper)
        self.rate = analysis_rate(settings)
        self.per_second = float(self.encoder.per_second)
        self.framing = Framing(self.rate // 50, self.rate)  # cut at whole seconds
        self.reach = 1
        self.key = ("encoder", self.rate, self.encoder.identity, layers, self.encoder.own_length)
        self.names = ["energy", *_state_names(layers, self.encoder.dims)]
        # A frame meets each weight about once, and those of the convolutions several times.
        weights = sum(part.numel() for part in self.encoder.parameters())
        self.sample_seconds = 2 * weights * self.per_second / self.rate / MULTIPLICATIONS_PER_SECOND

    @property
    def layers(self) -> nn.ModuleList:
        """The transformer layers that are run, lowest first. To train some: `layers[-2:].requires_grad_()`."""
        return self.encoder.layers

    def measure(self, front: FrontEnd) -> Ragged:
        waves = [resample(wave, self.rate, self.encoder.rate) if len(wave) else wave for wave in front.waves()]
        hop = round(self.encoder.rate / self.per_second)
        counts = [max(round(len(wave) / hop), 1) for wave in waves]
        rows = Ragged(front.signal.new_empty(sum(counts), len(self.names)), counts)
        rows.values[:, 0] = _log_energy(waves, counts, hop)

        device = front.signal.device
        batches = list(self._batches(list(self._windows(waves, counts)), device))
        # Only the commands run in inference mode. A caller's own passes, with gradients or not, all keep float32.
        encode = partial(self._encode, rough=torch.is_inference_mode_enabled())
        encoded = map_threads(encode, batches, device) if device.type == "cpu" else map(encode, batches)
        for (windows, _), states in zip(batches, encoded, strict=True):
            places = np.concatenate([np.arange(window.top, window.top + window.rows) for window in windows])
            rows.values[torch.as_tensor(places, device=device), 1:] = states
        return rows

    def summarise(self, rows: Ragged) -> list[Tensor]:
        return rows.split()

    def _windows(self, waves: list[Tensor], counts: list[int]) -> Iterator[Window]:
        hop = self.encoder.rate / self.per_second
        shortest = round(SHORTEST_SECONDS * self.encoder.rate)
        size = round(WINDOW_SECONDS * self.per_second)
        context = round(CONTEXT_SECONDS * self.per_second)
        top = 0
        for wave, count in zip(waves, counts, strict=True):
            if len(wave) < shortest:
                wave = pad(wave, (0, shortest - len(wave)))
            for first in range(0, count, size):
                lead = min(first, context)
                samples = wave[round((first - lead) * hop) : round((first + size + context) * hop)]
                yield Window(samples, lead, top + first, min(size, count - first))
            top += count

    def _batches(self, windows: list[Window], device: torch.device) -> Iterator[tuple[list[Window], int]]:
        """Windows that share a batch, and its length in samples. A CPU would pay for padding, so it gets none."""
        if self.encoder.own_length:
            yield from self._unpadded_batches(windows, device)
            return
        fixed = getattr(self.encoder.extractor, "n_samples", 0)

        def padded_length(window: Window) -> int:
            length = len(window.samples)
            if device.type == "cpu" or not self.encoder.takes_padding:
                return length
            step = 2 ** (length.bit_length() - 1) // LENGTHS_PER_OCTAVE
            return fixed or -(-length // step) * step

        for length, group in groupby(sorted(windows, key=padded_length), padded_length):
            alike = list(group)
            bytes_each = (fixed // 8 or length) * BYTES_PER_SAMPLE
            yield from ((alike[batch], length) for batch in batch_slices(len(alike), bytes_each, device))

    def _unpadded_batches(self, windows: list[Window], device: torch.device) -> Iterator[tuple[list[Window], int]]:
        """The longest first. A GPU's attention pads a batch to its first window, so there each counts as that long."""
        bytes_each = BYTES_PER_STATE * self.encoder.model.config.d_model * self.per_second / self.encoder.rate
        room = CPU_BATCH_SAMPLES if device.type == "cpu" else memory_budget(device) / bytes_each
        batch: list[Window] = []
        taken = 0
        for window in sorted(windows, key=lambda window: -len(window.samples)):
            if batch and taken + len(window.samples) > room:
                yield batch, 0
                batch, taken = [], 0
            batch.append(window)
            taken += len((window if device.type == "cpu" else batch[0]).samples)
        yield batch, 0

    def _encode(self, batch: tuple[list[Window], int], *, rough: bool) -> Tensor:
        """[rows, dims]: the rows that the windows fill, in turn. A window's last frame covers any shortfall."""
        windows, length = batch
        states = self.encoder([window.samples for window in windows], length, rough=rough)
        sizes = np.array([len(frames) for frames in states])
        places = [
            first + np.arange(window.lead, window.lead + window.rows).clip(max=size - 1)
            for window, first, size in zip(windows, sizes.cumsum() - sizes, sizes, strict=True)
        ]
        return torch.cat(states)[torch.as_tensor(np.concatenate(places), device=states[0].device)]


class PooledEncoder(FeatureSet):
    """The `encoder` set: the frames' means, then their SDs."""

    differentiable = True
    piece_samples = EncoderFrames.piece_samples
    most_samples = EncoderFrames.most_samples

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.frames = EncoderFrames(settings, pooled=True)
        self.pooling = settings.pooling
        self.framing = self.frames.framing
        self.reach = self.frames.reach
        self.key = (*self.frames.key, self.pooling, self.band)
        self.sample_seconds = self.frames.sample_seconds
        self.names = pooled_names(self.frames.names[1:], self.pooling)

    @property
    def layers(self) -> nn.ModuleList:
        return self.frames.layers

    def measure(self, front: FrontEnd) -> Ragged:
        """One row for each wave: its count of frames, their sums and their sums of squares."""
        frames = self.frames.measure(front)
        states = frames.values[:, 1:].double()
        sums = [frames.lengths[:, None], frames.like(states).sum(), frames.like(states.square()).sum()]
        return Ragged(torch.cat(sums, dim=1), [1] * len(frames.counts))

    def summarise(self, rows: Ragged) -> Tensor:
        dims = self.frames.encoder.dims
        count, total, squares = rows.sum().split([1, dims, dims], dim=1)
        mean, sd = moments(count, total, squares)
        return pooled(mean, sd, self.pooling).to(self.frames.encoder.model.dtype)


def _log_energy(waves: list[Tensor], counts: list[int], hop: int) -> Tensor:
    """[frames]: of each `hop` pre-emphasised samples. Zeros fill a clip's last frame."""
    silence, parts = waves[0].new_zeros(hop), []
    for wave, count in zip(waves, counts, strict=True):
        parts += [wave[: count * hop], silence[: max(count * hop - len(wave), 0)]]
    frames = torch.cat(parts).view(-1, hop)
    power = (frames[:, 1:] - PRE_EMPHASIS * frames[:, :-1]).square().mean(1)
    return (power * hop).clamp_min(POWER_FLOOR).log()


def chosen_layers(settings: FrameOptions, *, pooled: bool) -> tuple[int, ...]:
    """The layers named, or the defaults for a clip's `pooled` statistics or for frames. A posteriorgram has none."""
    name = settings.encoder or DEFAULT_ENCODER
    if settings.posteriorgram:
        if settings.layer is not None:
            raise InputError("--posteriorgram is the model's last output, so it has no --layer. Drop one of them.")
        return ()
    depth = model_depth(name)
    if settings.layer is not None:
        layers = sorted({settings.layer} if isinstance(settings.layer, int) else set(settings.layer))
        if not layers or layers[0] < 0 or layers[-1] > depth:
            raise InputError(f"--layer {settings.layer}: the layers of {name} are 0 to {depth}.")
        return tuple(layers)
    if is_whisper(name) and not settings.pad_whisper:
        every = tuple(range(depth + 1))
        return every if pooled else every[-WHISPER_FRAME_LAYERS:]
    return (round((POOLED_DEPTH if pooled else FRAME_DEPTH) * depth),)


def _state_names(layers: tuple[int, ...], dims: int) -> list[str]:
    if len(layers) > 1:
        return [f"layer{layer}.h{k}" for layer in layers for k in range(dims // len(layers))]
    return [f"{'h' if layers else 'p'}{k}" for k in range(dims)]
