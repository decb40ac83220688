"""The `voice` set."""

import numpy as np
import torch
from torch import Tensor

from torchcrowd.errors import InputError
from torchcrowd.features.base import FeatureSet
from torchcrowd.features.frontend import Framing, FrontEnd, analysis_band, analysis_rate, block_samples, by_blocks
from torchcrowd.features.options import SAMPLES_PER_LONGEST_PERIOD, FeatureOptions
from torchcrowd.features.ragged import Ragged
from torchcrowd.features.voice.cycles import PERTURBATIONS, find_pulses, perturbation_sums, perturbations
from torchcrowd.features.voice.periodicity import PERIODS_PER_FRAME, Harmonicity, PitchTracker, decibels, relative_level
from torchcrowd.features.voice.spectrum import MEASURES, SpectralMeasures

CONTOURS = ("f0", "semitones", "voiced_share", "level", "hnr", *MEASURES)
PLAIN = ("f0_mean", "f0_sd", "voiced_share", "jitter_local", "shimmer_local", "hnr", *MEASURES)
# These span orders of magnitude between healthy and disordered voices, so a model does better with their logarithms.
LOGGED = ("jitter_ppq5", "shimmer_apq5", "semitone_sd", "semitone_iqr", "semitone_step", "level_sd")
LOG_FLOOR = 1e-5
HNR_SILENCE = 0.1  # Praat's default, as a share of the clip's peak
LONGEST_CYCLE = 1.5  # periods of the pitch floor
BIAS_STRIDE = 13
SPECTRAL_STRIDE = 2  # the spectral window is ten frames long, so every frame would add nothing


class Voice(FeatureSet):
    """A measure that a clip does not define, such as the jitter of a whisper, is NaN."""

    sample_seconds = 1e-7
    piece_samples = 2**22  # silence is judged against the loudest moment of a piece, so it should hold some speech

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        floor, ceiling = _pitch_range(settings)
        self.framing = Framing(round(PERIODS_PER_FRAME * self.rate / floor), Framing.of(settings).hop)
        self.pitch = PitchTracker(self.rate, floor, ceiling, self.framing)
        self.harmonicity = Harmonicity(self.rate, floor, ceiling)
        self.spectrum = SpectralMeasures(self.rate, floor, ceiling, self.band)
        self.reach = max(self.pitch.width, self.harmonicity.width, self.spectrum.width)
        self.key = ("voice", self.rate, self.framing, floor, ceiling, self.band)
        self.names = [*PLAIN, *(f"log_{name}" for name in LOGGED)]

    def measure(self, front: FrontEnd) -> Ragged:
        """For each frame: CONTOURS, then the perturbation sums of the cycles in it."""
        starts = front.starts(self.framing)
        periods, peaks = self.pitch(front, starts)
        centres = starts.values - starts.spread(starts.values[starts.firsts]) + self.framing.size // 2
        f0 = self.rate / periods
        contours = [f0, 12 * f0.log2(), periods.isfinite().float(), 20 * peaks.log10(), self._hnr(front, starts, peaks)]
        signal, ends = front.signal.cpu(), _clip_ends(front)
        bias = torch.stack([_bias(signal[first:end]) for first, end in ends.tolist()])
        spectral = self._spectral(front, starts, centres, periods, starts.spread(bias.to(peaks.device)) * (peaks > 0))
        cycles = self._cycles(signal, ends, starts, centres, periods, bias)
        return starts.like(torch.column_stack([*contours, spectral, cycles]))

    def summarise(self, rows: Ragged) -> Tensor:
        contours = rows.like(rows.values[:, : len(CONTOURS)])
        mean, sd = (dict(zip(CONTOURS, part.unbind(1), strict=True)) for part in contours.known_mean_and_sd())
        sums = rows.like(rows.values[:, len(CONTOURS) :]).sum()
        iqr, step = _robust_spread(rows.like(rows.values[:, CONTOURS.index("semitones"), None]))
        found = mean | dict(zip(PERTURBATIONS, perturbations(sums).unbind(1), strict=True))
        found |= {"f0_mean": mean["f0"], "f0_sd": sd["f0"], "level_sd": sd["level"]}
        found |= {"semitone_sd": sd["semitones"], "semitone_iqr": iqr, "semitone_step": step}
        columns = [found[name] for name in PLAIN] + [found[name].clamp_min(LOG_FLOOR).log10() for name in LOGGED]
        return torch.stack(columns, dim=1).float()

    def _hnr(self, front: FrontEnd, starts: Ragged, peaks: Tensor) -> Tensor:
        """A frame counts if its correlation outweighs its quietness, voiced or not."""
        offset, width = (self.framing.size - self.harmonicity.span) // 2, self.harmonicity.width
        found = by_blocks(lambda block: self.harmonicity(front.frames(block + offset, width)), starts, width).values
        quietness = (2 - relative_level(front.by_clip(starts.like(peaks))) / HNR_SILENCE).clamp_min(0)
        return decibels(found).where(found > quietness, torch.nan)

    def _spectral(self, front: FrontEnd, starts: Ragged, centres: Tensor, periods: Tensor, bias: Tensor) -> Tensor:
        """NaN for the frames that are skipped, and where the window does not fit in the clip."""
        width, shift = self.spectrum.width, self.spectrum.width // 40
        sizes = starts.spread(torch.tensor(front.sizes, device=centres.device))
        room_before = centres - width // 2 - shift
        fits = (room_before >= 0) & (centres + width // 2 + shift <= sizes)
        chosen = (fits & (room_before // self.framing.hop % SPECTRAL_STRIDE == 0)).nonzero()[:, 0]
        offsets = torch.tensor([-shift, shift], device=centres.device) + self.framing.size // 2 - width // 2

        def measure(frames: Tensor) -> Tensor:
            pairs = front.frames((starts.values[frames, None] + offsets).flatten(), width)
            return self.spectrum(pairs.view(-1, 2, width).sub_(bias[frames, None, None]), periods[frames])

        result = periods.new_full((len(periods), len(MEASURES)), torch.nan)
        if len(chosen):
            result[chosen] = by_blocks(measure, Ragged(chosen, [len(chosen)]), 2 * width).values
        return result

    def _cycles(
        self, signal: Tensor, ends: np.ndarray, starts: Ragged, centres: Tensor, periods: Tensor, bias: Tensor
    ) -> Tensor:
        """Walking from cycle to cycle is sequential, so it runs on the CPU."""
        contours = (values.cpu().numpy() for values in (bias, centres, periods))
        pulses = find_pulses(signal.numpy(), ends, *contours, np.array(starts.counts), self.framing.hop)
        frame, lengths, amplitudes = torch.from_numpy(pulses).to(periods.device).unbind(1)
        sums = perturbation_sums(lengths.where(lengths <= LONGEST_CYCLE * self.pitch.longest, torch.nan), amplitudes)
        return sums.new_zeros(len(periods), sums.shape[1]).index_add_(0, frame.long(), sums).float()


def _clip_ends(front: FrontEnd) -> np.ndarray:
    """[clips, 2]: where each starts and ends in the signal."""
    origins = np.cumsum([0, *front.spans[:-1]])
    return np.column_stack([origins, origins + front.sizes])


def _bias(wave: Tensor) -> Tensor:
    """A recorder's constant offset, which would hide shimmer and raise the CPPS.

    It moves both the mean and the median; a lopsided cycle moves only one. So this is the nearer of them to zero.
    """
    zero = wave.new_zeros(())
    return torch.stack([zero, wave.mean(), wave[::BIAS_STRIDE].median()]).median() if len(wave) else zero


def _robust_spread(contour: Ragged) -> tuple[Tensor, Tensor]:
    """Each clip's interquartile range, and its median change between frames; an octave error moves neither."""
    device = contour.values.device
    spread = contour.values.new_empty(2, len(contour.counts))
    semitones = contour.values[:, 0]
    changes = (semitones - semitones.roll(1)).abs().where(contour.places() > 0, torch.nan)
    for clips, block, lengths in contour.like(torch.column_stack([semitones, changes])).buckets(block_samples(device)):
        inside = torch.arange(block.shape[2], device=device) < lengths[:, None, None]
        values, steps = block.where(inside, torch.nan).unbind(1)
        quartiles = values.nanquantile(values.new_tensor([0.25, 0.75]), dim=1)
        spread[:, clips] = torch.stack([quartiles[1] - quartiles[0], steps.nanmedian(1).values])
    return spread[0], spread[1]


def _pitch_range(settings: FeatureOptions) -> tuple[float, float]:
    (floor, ceiling), rate = map(float, settings.pitch_range), analysis_rate(settings)
    least, most, top = rate / 10_000, rate / SAMPLES_PER_LONGEST_PERIOD, analysis_band(settings)[1] / 2
    if not (least <= floor <= most and 1.6 * floor <= ceiling <= top):
        raise InputError(
            f"--pitch_range [{floor:g},{ceiling:g}] cannot be tracked at {rate} Hz. The floor must be from "
            f"{least:g} to {most:g} Hz, and the ceiling from 1.6 times the floor to {top:g} Hz (half the --band)."
        )
    return floor, ceiling
