"""Framing and spectra for a batch of clips, shared by the feature sets.

The clips lie end to end and frames are gathered from them by position, so nothing is padded to the
longest clip and no frame depends on its neighbours in the batch.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import Buffer

from torchcrowd.devices import MAX_THREADS, memory_budget
from torchcrowd.errors import InputError, first_line
from torchcrowd.features.options import FrameOptions
from torchcrowd.features.ragged import Ragged, power_of_two

PRE_EMPHASIS = 0.97
# Below the quantisation noise of 24-bit audio, so only digital silence meets it.
POWER_FLOOR = 1e-14
CPU_BLOCK_SAMPLES = 2**19  # a block of frames and its spectra stay in the processor's cache
WORK_BYTES_PER_SAMPLE = 64
MIN_BATCH_SAMPLES = 2**20
MIN_FRAME_SAMPLES, MAX_OVERLAP = 16, 64


def matching_install(version: str) -> str:
    """The command that mends torchaudio beside this release of PyTorch, such as `2.11.0+cu130`."""
    release, _, build = version.partition("+")
    wanted = "torchaudio==2.11.0" if release.startswith("2.11.") else "torchaudio>2.11.0"
    command = f'pip install --force-reinstall --no-deps "{wanted}"'
    if not build or build.startswith("cu13"):
        return command
    return f"{command} --index-url INDEX, with the index that PyTorch's {build} build came from"


# torchaudio loads only beside a PyTorch of the same build, so the features all take it from here.
try:
    from torchaudio.functional import create_dct, melscale_fbanks, resample  # noqa: F401
    from torchaudio.transforms import FrequencyMasking, Spectrogram  # noqa: F401
except (ImportError, OSError, RuntimeError) as error:
    raise InputError(
        f"torchaudio does not match PyTorch {torch.__version__} ({first_line(error)}).\n"
        f"Run: {matching_install(torch.__version__)}"
    ) from error


@dataclass(frozen=True)
class Framing:
    """Frames of `size` samples, one every `hop`, from the clip's first sample."""

    size: int
    hop: int

    @classmethod
    def of(cls, settings: FrameOptions, frame: float = 0.025, hop: float = 0.01) -> "Framing":
        """The user's frame and hop, or else the given ones (seconds)."""
        rate = analysis_rate(settings)
        framing = cls(round((settings.frame or frame) * rate), round((settings.hop or hop) * rate))
        if framing.size < MIN_FRAME_SAMPLES or framing.hop * MAX_OVERLAP < framing.size:
            raise InputError(
                f"At {rate} Hz a frame has {framing.size} samples and a hop {framing.hop}; a "
                f"frame needs {MIN_FRAME_SAMPLES}, and a hop 1/{MAX_OVERLAP} of a frame. Change "
                "--frame or --hop (both in seconds)."
            )
        return framing

    @property
    def fft_size(self) -> int:
        return power_of_two(self.size)


def analysis_rate(settings: FrameOptions) -> int:
    if settings.rate is None:
        raise InputError(
            "The feature settings have no rate: give one, or pass them through resolve_settings."
        )
    return settings.rate


def analysis_band(settings: FrameOptions) -> tuple[float, float]:
    return settings.band or (0.0, analysis_rate(settings) / 2)


def frequencies(fft_size: int, rate: int) -> Tensor:
    return torch.fft.rfftfreq(fft_size, 1 / rate)


def padded(window: Tensor, width: int) -> Tensor:
    """`window`, then zeros: multiplying `width` samples by it both tapers and pads them."""
    return nn.functional.pad(window, (0, width - len(window)))


def power_spectrum(frames: Tensor) -> Tensor:
    """[frames, samples] to [frames, bins]."""
    parts = torch.view_as_real(torch.fft.rfft(frames)).square_()
    return parts[..., 0] + parts[..., 1]


class SpectralSums(nn.Module):
    """Sums of each windowed frame's power spectrum, by `weights` of [bins, sums].

    The frames have the FFT's size, and are overwritten.
    """

    def __init__(self, window: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.window = Buffer(padded(window, 2 * len(weights) - 2))
        self.weights = Buffer(weights.T.contiguous())  # the product is faster this way round

    def forward(self, frames: Tensor) -> Tensor:
        return (self.weights @ power_spectrum(frames.mul_(self.window)).T).T


class FrontEnd:
    """A batch of mono clips at one rate."""

    def __init__(
        self, waves: Sequence[Tensor], reach: int, segments: list[int] | None = None
    ) -> None:
        """`reach` is the most samples that will be gathered from one position.

        If clips were cut at their pauses, `segments` says how many of the `waves` each became.
        """
        self.segments = segments
        self.log_mels: dict[tuple, Ragged] = {}  # by their settings, since sets share them
        self.waves = waves
        self.sizes = [len(wave) for wave in waves]
        # Where each wave begins in `signal`.
        self.origins = np.cumsum([0, *(max(size, reach) for size in self.sizes[:-1])])
        silence = waves[0].new_zeros(reach)
        parts = []
        for wave in waves:
            parts += [wave, silence[len(wave) :]]
        self.signal = torch.cat([*parts, silence])

    def by_clip(self, rows: Ragged) -> Ragged:
        """Rows for each wave, as rows for each clip."""
        if self.segments is None:
            return rows
        counts = iter(rows.counts)
        by_clip = [sum(islice(counts, segments)) for segments in self.segments]
        return Ragged(rows.values, by_clip, rows.counts)

    def starts(self, framing: Framing) -> Ragged:
        """Where each frame begins in `signal`: [frames].

        Only whole frames count, but a clip shorter than a frame is filled with zeros to make one.
        """
        counts = [max(size - framing.size, 0) // framing.hop + 1 for size in self.sizes]
        frames = Ragged(self.signal.new_empty(sum(counts)), counts)
        origins = frames.spread(frames.lengths.new_tensor(self.origins))
        return frames.like(origins + frames.positions() * framing.hop)

    def frames(self, starts: Tensor, width: int) -> Tensor:
        """A copy of `width` samples from each start: [frames, width]."""
        return _gather_frames(self.signal, starts, width)

    def map_frames(self, measure: Callable, starts: Ragged, width: int) -> Ragged:
        """`measure` of the frames that begin at `starts`, a block at a time."""
        return by_blocks(lambda block: measure(self.frames(block, width)), starts, width)

    def emphasised_frames(self, starts: Tensor, width: int) -> Tensor:
        """As `frames`, pre-emphasised.

        A frame's first sample stands in for the one before it, as in HTK.
        """
        frames = _gather_frames(self._emphasised, starts, width)
        frames[:, 0] = (1 - PRE_EMPHASIS) * self.signal[starts]
        return frames

    @cached_property
    def _emphasised(self) -> Tensor:
        return self.signal.sub(self.signal.roll(1), alpha=PRE_EMPHASIS)


def _gather_frames(signal: Tensor, starts: Tensor, width: int) -> Tensor:
    if signal.requires_grad:  # the gradient of the faster way would hold a frame for every sample
        return signal[starts[:, None] + torch.arange(width, device=signal.device)]
    return signal.unfold(0, width, 1).index_select(0, starts)


def block_samples(device: torch.device) -> int:
    """How many values to work on at once."""
    if device.type == "cpu":
        return CPU_BLOCK_SAMPLES
    return memory_budget(device) // WORK_BYTES_PER_SAMPLE


def batch_samples(device: torch.device, most: int) -> int:
    """A front end's worth. Several are measured side by side."""
    return min(max(block_samples(device) // MAX_THREADS, MIN_BATCH_SAMPLES), most)


def by_blocks(measure: Callable[[Tensor], Tensor], starts: Ragged, width: int) -> Ragged:
    """`measure(starts)`, a block at a time, so that frames of `width` samples never all exist."""
    blocks = starts.values.split(max(1, block_samples(starts.values.device) // width))
    return starts.like(torch.cat([measure(block) for block in blocks]))


class LogMel(nn.Module):
    """[frames, bands + 1]: log energies of the mel bands, then of the whole band.

    The frames are pre-emphasised, under a Hamming window.
    """

    def __init__(self, settings: FrameOptions) -> None:
        super().__init__()
        self.framing = Framing.of(settings)
        bands = settings.mel_bands
        rate = analysis_rate(settings)
        low, high = analysis_band(settings)
        fft_size = self.framing.fft_size
        self.key = ("log_mel", self.framing, bands, low, high)
        # Its warning of empty bands is an error here.
        with warnings.catch_warnings(action="ignore"):
            filters = melscale_fbanks(fft_size // 2 + 1, low, high, bands, rate)
        if empty := int((filters.amax(0) == 0).sum()):
            raise InputError(
                f"{empty} of the {bands} mel bands are empty: frames of {self.framing.size} "
                f"samples at {rate} Hz cannot resolve so many between {low:g} and {high:g} Hz. "
                "Lower --mel_bands, or raise --frame."
            )
        hertz = frequencies(fft_size, rate)
        in_band = (hertz >= low) & (hertz <= high)
        window = torch.hamming_window(self.framing.size, periodic=False)
        self.filters = SpectralSums(window, torch.column_stack([filters, in_band]))

    def forward(self, front: FrontEnd) -> Ragged:
        width = self.framing.fft_size

        def measure(starts: Tensor) -> Tensor:
            energies = self.filters(front.emphasised_frames(starts, width))
            return energies.clamp_min_(POWER_FLOOR).log_()

        if self.key not in front.log_mels:
            front.log_mels[self.key] = by_blocks(measure, front.starts(self.framing), width)
        return front.log_mels[self.key]
