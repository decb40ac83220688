"""Finding the sounds in a recording of any length, by their level above a moving noise floor.

Every length is a multiple of one time scale, the duration of a typical sound. Every threshold is
relative to the floor or to nearby peaks, so gain changes nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from torchcrowd.data.audio import Clip, probe, stream_clip
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError
from torchcrowd.parallel import read_ahead

Band = tuple[float, float]

HOP_SECONDS = 0.002
HOP_SAMPLES = (16, 256)
MIN_FRAME, MIN_BINS = 64, 8  # samples; bins within --band
BANDS = 20
# Lengths in time scales.
SMOOTHING = 1 / 7
SHORTEST_GAP = 1 / 16
SHORTEST_SOUND = 0.3
PEAK_WINDOW = 2
FLOOR_WINDOW = 12
# The floor. What lasts a whole window is noise.
FLOOR_SECONDS, SURVEY_FLOOR_SECONDS = 10.0, 30.0
FLOOR_QUANTILE = 0.08
FLOOR_POINTS, FLOOR_STEPS = 1024, 16  # of a window
SILENT = 1e-9  # an amplitude under any recorder's noise
# Levels in dB. The threshold lies BELOW_PEAK, but within ABOVE_FLOOR, and never DEEPEST below the
# peak.
BELOW_PEAK, ABOVE_FLOOR, DEEPEST = 14.0, (4.0, 14.0), 40.0
MIN_PEAK = 8.0  # above the floor
BOX_DEPTH = 20.0  # a sound's box holds the bands this near its strongest
# Choosing the time scale.
FIRST_GUESS, ROUNDS = 0.04, 3
SURVEYED_RECORDINGS, SURVEYED_SOUNDS, SURVEYED_PIECES = 40, 400, 2

PIECE_SECONDS = 120.0
PARTS = 4  # of a sound, each with a spectrum


@dataclass(frozen=True)
class Sounds:
    """A row per sound. `spans` is [sounds, 2] in the file's seconds, `boxes` [sounds, 2] in Hz, and
    `snr` the peak in dB above the floor. `spectra` is [sounds, PARTS, bands] in dB, at the
    frequencies `hertz`.
    """

    spans: np.ndarray
    boxes: np.ndarray
    snr: np.ndarray
    spectra: np.ndarray
    hertz: np.ndarray


class Spectrogram:
    """A clip's amplitudes in a few bands, every two milliseconds or so."""

    def __init__(self, clip: Clip, band: Band | None) -> None:
        self.clip = clip
        self.rate = rate = probe(clip.path).rate
        low, high = band or (0.0, rate / 2)
        high = min(high, rate / 2)
        if not 0 <= low < high:
            raise InputError(
                f"{clip.path}: the band from {low:g} Hz is empty; the recording reaches "
                f"{rate / 2:g} Hz. Give a --band [low,high] within that."
            )
        resolving = min(round(MIN_BINS * rate / (high - low)), rate)
        self.hop = max(int(np.clip(round(rate * HOP_SECONDS), *HOP_SAMPLES)), resolving // 4)
        self.size = max(MIN_FRAME, self.hop, resolving)
        self.step = self.hop / rate

        first = min(max(round(low * self.size / rate), 1), self.size // 2)
        count = max(int(high * self.size / rate) + 1 - first, 1)
        edges = first + np.unique(np.geomspace(3, count + 3, BANDS + 1).round().astype(int) - 3)
        # For frames so short, one product with the band's own sinusoids is quicker than a window
        # and an FFT.
        kept = np.arange(first, first + count)
        phases = 2 * np.pi * np.outer(np.arange(self.size), kept) / self.size
        waves = np.hstack([np.cos(phases), np.sin(phases)]) * np.hanning(self.size + 2)[1:-1, None]
        # An offset would leak into the lowest band.
        self.transform = (waves - waves.mean(0)).astype(np.float32)
        bins = np.tile(kept, 2)[:, None]
        self.pooling = (((bins >= edges[:-1]) & (bins < edges[1:])) / np.diff(edges)).astype(
            np.float32
        )
        self.edges = np.r_[low, (edges[1:-1] - 0.5) * rate / self.size, high].clip(low, high)
        self.samples = 0

    def blocks(self) -> Iterator[np.ndarray]:
        """[frames, bands]. Frame k is centred on the k-th hop."""
        lead = (self.size - self.hop) // 2
        rest = None
        for block in read_ahead([stream_clip(self.clip, self.rate)]):
            if not len(block):
                continue
            self.samples += len(block)
            rest = (
                np.pad(block, (lead, 0), "reflect")
                if rest is None
                else np.concatenate([rest, block])
            )
            if len(rest) >= 2 * self.size:
                amplitudes = self._amplitudes(rest[: -self.hop])
                rest = rest[len(amplitudes) * self.hop :]
                yield amplitudes
        if rest is not None:
            yield self._amplitudes(np.pad(rest, (0, self.size - lead - 1), "reflect"))

    def _amplitudes(self, samples: np.ndarray) -> np.ndarray:
        frames = sliding_window_view(samples, self.size)[:: self.hop]
        parts = np.ascontiguousarray(frames) @ self.transform
        parts *= parts
        return np.sqrt(parts @ self.pooling)


def find_sounds(
    clip: Clip, time_scale: float, band: Band | None = None, shortest: float | None = None
) -> Sounds:
    """The clip's sounds, in order. Only a few minutes of its spectrogram are held at a time."""
    spectrogram = Spectrogram(clip, band)
    step = spectrogram.step
    floor_frames = round(max(FLOOR_SECONDS, FLOOR_WINDOW * time_scale) / step)
    shortest = SHORTEST_SOUND * time_scale if shortest is None else shortest
    # Or no command would read it.
    shortest = max(shortest, AudioOptions.min_samples / spectrogram.rate + step)
    bands = len(spectrogram.edges) - 1
    found = [
        (
            np.zeros((0, 2), int),
            np.zeros(0),
            np.zeros((0, PARTS, bands), np.float32),
            np.zeros((0, 2), int),
        )
    ]
    done = 0
    for offset, own, amplitudes in _pieces(
        spectrogram.blocks(), round(PIECE_SECONDS / step), floor_frames
    ):
        noise = _noise_spectrum(amplitudes)
        spans, snr = _spans(
            _envelope(amplitudes, noise), time_scale / step, shortest / step, floor_frames
        )
        # Neighbouring pieces may place an edge a frame apart, so a sound goes by its middle.
        new = (spans[:, 0] < own) & (spans.mean(1) + offset > done)
        if new.any():
            spectra = _spectra(amplitudes, spans[new])
            placed = (spans[new] + offset).clip(done)
            found.append((placed, snr[new], _decibels(spectra), _boxes(spectra, noise)))
            done = placed[-1, 1]
    frames, snr, spectra, boxes = (np.concatenate(parts) for parts in zip(*found, strict=True))
    seconds = (clip.start or 0.0) + np.minimum(
        frames * step, spectrogram.samples / spectrogram.rate
    )
    edges = spectrogram.edges
    return Sounds(seconds.round(6), edges[boxes], snr, spectra, (edges[:-1] + edges[1:]) / 2)


def choose_time_scale(clips: Sequence[Clip], band: Band | None = None) -> float:
    """The time scale at which the typical sound found is as long as the scale, from a sample of the
    recordings.
    """
    chosen = np.unique(np.linspace(0, len(clips) - 1, SURVEYED_RECORDINGS).round().astype(int))
    surveyed = [
        piece for k in chosen for piece in _survey(clips[k], band, SURVEYED_SOUNDS / len(chosen))
    ]
    scale = FIRST_GUESS
    for _ in range(ROUNDS):
        found = [_durations(envelope, step, scale) for envelope, step in surveyed]
        seconds, snr = np.hstack([np.zeros((2, 0)), *found])
        if len(seconds):
            scale = typical_duration(seconds, snr.clip(max=DEEPEST) ** 2)
    return scale


def typical_duration(seconds: np.ndarray, weights: np.ndarray | float = 1.0) -> float:
    """A median that favours long sounds a little, since a sound cut into fragments would count many
    times.
    """
    return round(
        float(np.quantile(seconds, 0.5, weights=weights * np.sqrt(seconds), method="inverted_cdf")),
        6,
    )


def _survey(clip: Clip, band: Band | None, enough: float) -> list[tuple[np.ndarray, float]]:
    """The envelopes of the busiest pieces, with their step. Reading stops at `enough` sounds."""
    spectrogram = Spectrogram(clip, band)
    step = spectrogram.step
    busiest: list[tuple[int, np.ndarray]] = []
    total = 0
    for _, _, amplitudes in _pieces(spectrogram.blocks(), round(PIECE_SECONDS / step), 0):
        envelope = _envelope(amplitudes, _noise_spectrum(amplitudes))
        count = _durations(envelope, step, FIRST_GUESS).shape[1]
        busiest = sorted([*busiest, (count, envelope)], key=lambda piece: -piece[0])[
            :SURVEYED_PIECES
        ]
        total += count
        if total >= enough:
            break
    return [(envelope, step) for _, envelope in busiest]


def _durations(envelope: np.ndarray, step: float, scale: float) -> np.ndarray:
    """[2, sounds]: seconds, and dB above the floor."""
    floor_frames = round(max(SURVEY_FLOOR_SECONDS, FLOOR_WINDOW * scale) / step)
    spans, snr = _spans(envelope, scale / step, SHORTEST_SOUND * scale / step, floor_frames)
    return np.stack([(spans[:, 1] - spans[:, 0]) * step, snr])


def _pieces(
    blocks: Iterable[np.ndarray], length: int, context: int
) -> Iterator[tuple[int, int, np.ndarray]]:
    """(first frame, end of its own frames, frames): overlapping pieces, with `context` frames
    around their own.
    """
    held: list[np.ndarray] = []
    offset = count = 0
    for block in chain(blocks, [None]):
        if block is None:
            if count:
                yield offset, count, np.concatenate(held)
        elif count < length + 3 * context:
            held, count = [*held, block], count + len(block)
        else:
            frames = np.concatenate(held)
            yield offset, count - context, frames
            offset += count - 2 * context
            held, count = [frames[count - 2 * context :], block], 2 * context + len(block)


def _noise_spectrum(amplitudes: np.ndarray) -> np.ndarray:
    """[bands]. Bands that a codec has emptied are raised, or their rounding errors would pass for
    sound.
    """
    sample = amplitudes[:: len(amplitudes) // (2 * FLOOR_POINTS) + 1]
    audible = sample[sample.max(1) > SILENT]
    if not len(audible):
        return np.full(amplitudes.shape[1], SILENT, np.float32)
    noise = np.quantile(audible, FLOOR_QUANTILE, axis=0).astype(np.float32)
    return noise.clip(max(float(np.median(noise)) / 10, SILENT))


def _envelope(amplitudes: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """[frames]. Whitening by half the noise's level in dB mutes hum without making much of faint
    bands.
    """
    weights = noise**-0.5
    return amplitudes @ (weights / weights.sum())


def _spans(
    envelope: np.ndarray, scale: float, shortest: float, floor_frames: int
) -> tuple[np.ndarray, np.ndarray]:
    """[sounds, 2] as first frame and end, and [sounds] dB above the floor.

    Lengths are in frames.
    """
    audible = np.flatnonzero(envelope > SILENT)
    if not len(audible):
        return np.zeros((0, 2), int), np.zeros(0)
    width = max(int(SMOOTHING * scale) | 1, 3)
    level = _decibels(uniform_filter1d(envelope.astype(np.float64) ** 2, width).clip(0) ** 0.5)
    # Digital silence around a recording is padding, and says nothing of its noise.
    first, end = audible[0], audible[-1] + 1
    floor = np.pad(_floor(level[first:end], floor_frames), (first, len(level) - end), "edge")
    spans, snr = _above(level, floor, scale, shortest)
    if not len(spans) and end - first < floor_frames and floor.max() - level.min() > ABOVE_FLOOR[1]:
        # One held sound, cut so closely that it was taken for the floor.
        spans, snr = _above(level, np.full_like(level, level.min()), scale, shortest)
    return spans, snr


def _floor(level: np.ndarray, window: int) -> np.ndarray:
    """[frames]: the highest low quantile of any window that holds the frame, which follows a step
    without lag.
    """
    if len(level) <= window:
        return np.full_like(level, np.quantile(level, FLOOR_QUANTILE))
    starts = np.linspace(0, len(level) - window, FLOOR_STEPS * len(level) // window).astype(int)
    points = level[starts[:, None] + np.linspace(0, window - 1, FLOOR_POINTS).astype(int)]
    rank = int(FLOOR_QUANTILE * FLOOR_POINTS)
    floor = np.full_like(level, -np.inf)
    for start, quantile in zip(starts, np.partition(points, rank, axis=1)[:, rank], strict=True):
        covered = floor[start : start + window]
        np.maximum(covered, quantile, out=covered)
    return floor


def _above(
    level: np.ndarray, floor: np.ndarray, scale: float, shortest: float
) -> tuple[np.ndarray, np.ndarray]:
    peak = maximum_filter1d(level, int(PEAK_WINDOW * scale) | 1)
    threshold = (peak - BELOW_PEAK).clip(floor + ABOVE_FLOOR[0], floor + ABOVE_FLOOR[1])
    loud = level > np.maximum(threshold, peak - DEEPEST)
    runs = np.flatnonzero(np.diff(loud, prepend=False, append=False)).reshape(-1, 2)
    if not len(runs):
        return runs, np.zeros(0)
    apart = runs[1:, 0] - runs[:-1, 1] > SHORTEST_GAP * scale
    spans = np.c_[runs[np.r_[True, apart], 0], runs[np.r_[apart, True], 1]]
    snr = np.maximum.reduceat(np.append(level - floor, 0), spans.ravel())[::2]
    kept = (spans[:, 1] - spans[:, 0] >= max(shortest, 2)) & (snr > MIN_PEAK)
    return spans[kept], snr[kept]


def _spectra(amplitudes: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """[sounds, PARTS, bands]: mean amplitudes.

    Of a sound with fewer frames than parts, some frames serve twice.
    """
    cuts = (
        np.linspace(spans[:, 0], spans[:, 1], PARTS + 1, axis=1)
        .astype(int)
        .clip(max=len(amplitudes) - 1)
    )
    sums = np.add.reduceat(amplitudes, cuts.ravel()).reshape(len(spans), PARTS + 1, -1)[:, :PARTS]
    return (sums / np.diff(cuts).clip(1)[..., None]).astype(np.float32)


def _boxes(spectra: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """[sounds, 2]: the range of bands that are near the strongest and clear of the noise."""
    loudest = spectra.max(1)
    # noise's mean amplitude is some three times its low quantile.
    excess = _decibels(loudest - 6 * noise)
    strong = excess >= excess.max(1, keepdims=True) - BOX_DEPTH
    return np.c_[strong.argmax(1), strong.shape[1] - strong[:, ::-1].argmax(1)]


def _decibels(amplitudes: np.ndarray) -> np.ndarray:
    return 20 * np.log10(amplitudes.clip(SILENT))
