"""Finding the sounds in a recording of any length, by their level above a moving noise floor.

Every length is a multiple of one time scale, the duration of a typical sound. Every threshold is
relative to the floor or to nearby peaks, so gain changes nothing.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from torchcrowd.data.audio import Clip, probe, stream_clip
from torchcrowd.data.dataset import Dataset
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.spans import BOX_COLUMNS, span_table
from torchcrowd.errors import InputError, listing
from torchcrowd.parallel import Progress, counter, map_tasks, read_ahead

Band = tuple[float, float]

HOP_SECONDS = 0.002
HOP_SAMPLES = (16, 256)
MIN_FRAME, MIN_BINS = 64, 8  # samples; bins within --band
BANDS = 20
# Lengths in time scales.
SMOOTHING = 1 / 7
MIN_GAP = 1 / 16
MIN_SOUND = 0.3
PEAK_WINDOW = 2
FLOOR_WINDOW = 12
# The floor. What lasts a whole window is noise.
FLOOR_SECONDS, SURVEY_FLOOR_SECONDS = 10.0, 30.0
FLOOR_QUANTILE = 0.08
FLOOR_POINTS, FLOOR_STEPS = 1024, 16  # of a window
SILENT = 1e-9  # an amplitude under any recorder's noise
# Levels in dB. The threshold lies BELOW_PEAK, but within ABOVE_FLOOR and MAX_DEPTH of the peak.
BELOW_PEAK, ABOVE_FLOOR, MAX_DEPTH = 14.0, (4.0, 14.0), 40.0
MIN_PEAK = 8.0  # above the floor
BOX_DEPTH = 20.0  # a sound's box holds the bands this near its strongest
# Choosing the time scale.
FIRST_GUESS, ROUNDS = 0.04, 3
SURVEYED_RECORDINGS, SURVEYED_SOUNDS, SURVEYED_PIECES = 40, 400, 2

PIECE_SECONDS = 120.0
PARTS = 4  # of a sound, each with a spectrum
NO_SPANS = np.zeros((0, 2), int)


@dataclass(frozen=True)
class Sounds:
    """One recording's sounds.

    `spans` is [sounds, 2] in the file's seconds, and `boxes` [sounds, 2] in Hz. `spectra` is
    [sounds, PARTS, bands] in dB, at the frequencies `hertz`.
    """

    spans: np.ndarray
    boxes: np.ndarray
    spectra: np.ndarray
    hertz: np.ndarray


class FilterBank:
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
        in_band = (bins >= edges[:-1]) & (bins < edges[1:])
        self.pooling = (in_band / np.diff(edges)).astype(np.float32)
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
            if rest is None:
                rest = np.pad(block, (lead, 0), "reflect")
            else:
                rest = np.concatenate([rest, block])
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


def audible_clips(dataset: Dataset) -> list[Clip]:
    mute = dataset.items[[not info.rate for info in dataset.infos or []]]
    if len(mute):
        raise InputError(
            f"{len(mute):,} videos have no soundtrack to scan ({listing(mute, 5)}). Leave them out."
        )
    return dataset.clips or []


def scan(
    clips: Sequence[Clip],
    time_scale: float,
    band: Band | None,
    shortest: float | None,
    executor: Executor | None,
    progress: Progress,
) -> list[Sounds]:
    find = partial(find_sounds, time_scale=time_scale, band=band, shortest=shortest)
    advance = counter(progress, "Finding sounds", len(clips))
    recordings = []
    for sounds in map_tasks(find, clips, executor):
        recordings.append(sounds)
        advance()
    return recordings


def as_span_table(recordings: Sequence[Sounds], dataset: Dataset) -> pd.DataFrame:
    """A row per sound, whose own id is `event`.

    `recording` is the position of its `item` in `dataset`, and `seconds` the length of its file.
    """
    clips = span_table(dataset.clips or []).rename_axis("recording")
    clips["seconds"] = [info.seconds for info in dataset.infos or []]
    counts = [len(sounds.spans) for sounds in recordings]
    spans = clips.loc[clips.index.repeat(counts)].reset_index()
    spans[["start", "end"]] = np.concatenate([sounds.spans for sounds in recordings])
    spans[BOX_COLUMNS] = np.concatenate([sounds.boxes for sounds in recordings]).round()
    numbers = spans.groupby("recording").cumcount() + 1
    return spans.assign(event=spans["item"] + "_" + numbers.astype(str).str.zfill(4))


def sound_groups(spans: pd.DataFrame, dataset: Dataset) -> np.ndarray:
    """The group of each sound's recording, or else the recording."""
    groups = dataset.items.to_numpy() if dataset.groups is None else dataset.groups
    return groups[spans.recording]


def find_sounds(
    clip: Clip, time_scale: float, band: Band | None = None, shortest: float | None = None
) -> Sounds:
    """The clip's sounds, in order. Only a few minutes of its spectrogram are held at a time."""
    bank = FilterBank(clip, band)
    step, edges = bank.step, bank.edges
    floor_frames = round(max(FLOOR_SECONDS, FLOOR_WINDOW * time_scale) / step)
    readable = AudioOptions.min_samples / bank.rate + step  # every command refuses a shorter clip
    shortest = max(shortest or MIN_SOUND * time_scale, readable)
    frames, boxes = [NO_SPANS], [NO_SPANS]
    spectra = [np.zeros((0, PARTS, len(edges) - 1), np.float32)]
    done = 0
    for offset, end, amplitudes in _pieces(bank, floor_frames):
        noise = _noise_spectrum(amplitudes)
        envelope = _envelope(amplitudes, noise)
        spans, _ = _spans(envelope, time_scale / step, shortest / step, floor_frames)
        # Neighbouring pieces may place an edge a frame apart, so a sound goes by its middle.
        spans = spans[(spans[:, 0] < end) & (spans.mean(1) + offset > done)]
        if len(spans):
            frames.append((spans + offset).clip(done))
            spectra.append(_spectra(amplitudes, spans))
            boxes.append(_boxes(spectra[-1], noise))
            done = frames[-1][-1, 1]
    seconds = np.minimum(np.concatenate(frames) * step, bank.samples / bank.rate)
    return Sounds(
        spans=(seconds + (clip.start or 0.0)).round(6),
        boxes=edges[np.concatenate(boxes)],
        spectra=_decibels(np.concatenate(spectra)),
        hertz=(edges[:-1] + edges[1:]) / 2,
    )


def choose_time_scale(clips: Sequence[Clip], band: Band | None) -> float:
    """The scale at which the typical sound of a sample of recordings is as long as the scale."""
    chosen = np.unique(np.linspace(0, len(clips) - 1, SURVEYED_RECORDINGS).round().astype(int))
    enough = SURVEYED_SOUNDS / len(chosen)
    pieces = [piece for k in chosen for piece in _survey(FilterBank(clips[k], band), enough)]
    scale = FIRST_GUESS
    for _ in range(ROUNDS):
        durations = [_durations(envelope, step, scale) for envelope, step in pieces]
        seconds, snr = np.hstack([NO_SPANS.T, *durations])
        if len(seconds):
            scale = typical_duration(seconds, snr.clip(max=MAX_DEPTH) ** 2)
    return scale


def typical_duration(seconds: np.ndarray, weights: np.ndarray | float = 1.0) -> float:
    """A median that favours long sounds a little, since a sound in fragments counts many times."""
    median = np.quantile(seconds, 0.5, weights=weights * np.sqrt(seconds), method="inverted_cdf")
    return round(float(median), 6)


def _survey(bank: FilterBank, enough: float) -> list[tuple[np.ndarray, float]]:
    """The envelopes of the busiest pieces, with their step. Reading stops at `enough` sounds."""
    busiest = []
    for _, _, amplitudes in _pieces(bank, 0):
        envelope = _envelope(amplitudes, _noise_spectrum(amplitudes))
        count = _durations(envelope, bank.step, FIRST_GUESS).shape[1]
        busiest.append((count, envelope))
        busiest.sort(key=lambda piece: -piece[0])
        del busiest[SURVEYED_PIECES:]
        enough -= count
        if enough <= 0:
            break
    return [(envelope, bank.step) for _, envelope in busiest]


def _durations(envelope: np.ndarray, step: float, scale: float) -> np.ndarray:
    """[2, sounds]: seconds, and dB above the floor."""
    floor_frames = round(max(SURVEY_FLOOR_SECONDS, FLOOR_WINDOW * scale) / step)
    spans, snr = _spans(envelope, scale / step, MIN_SOUND * scale / step, floor_frames)
    return np.stack([(spans[:, 1] - spans[:, 0]) * step, snr])


def _pieces(bank: FilterBank, context: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """(first frame, end of its own frames, frames), with `context` frames around its own."""
    held: list[np.ndarray] = []
    offset = 0
    for block in bank.blocks():
        count = sum(map(len, held))
        if count >= round(PIECE_SECONDS / bank.step) + 3 * context:
            frames = np.concatenate(held)
            yield offset, count - context, frames
            offset += count - 2 * context
            held = [frames[count - 2 * context :]]
        held.append(block)
    if held:
        yield offset, sum(map(len, held)), np.concatenate(held)


def _noise_spectrum(amplitudes: np.ndarray) -> np.ndarray:
    """[bands]. Those that a codec emptied are raised, or rounding errors would pass for sound."""
    sample = amplitudes[:: len(amplitudes) // (2 * FLOOR_POINTS) + 1]
    audible = sample[sample.max(1) > SILENT]
    if not len(audible):
        return np.full(amplitudes.shape[1], SILENT, np.float32)
    noise = np.quantile(audible, FLOOR_QUANTILE, axis=0).astype(np.float32)
    return noise.clip(max(float(np.median(noise)) / 10, SILENT))


def _envelope(amplitudes: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """[frames]. Whitening by half the noise's dB mutes hum without making much of faint bands."""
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
        return NO_SPANS, np.zeros(0)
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
    """[frames]: the highest low quantile of any window around the frame, so a step has no lag."""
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
    loud = level > np.maximum(threshold, peak - MAX_DEPTH)
    runs = np.flatnonzero(np.diff(loud, prepend=False, append=False)).reshape(-1, 2)
    if not len(runs):
        return runs, np.zeros(0)
    apart = runs[1:, 0] - runs[:-1, 1] > MIN_GAP * scale
    spans = np.c_[runs[np.r_[True, apart], 0], runs[np.r_[apart, True], 1]]
    snr = np.maximum.reduceat(np.append(level - floor, 0), spans.ravel())[::2]
    kept = (spans[:, 1] - spans[:, 0] >= max(shortest, 2)) & (snr > MIN_PEAK)
    return spans[kept], snr[kept]


def _spectra(amplitudes: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """[sounds, PARTS, bands]: mean amplitudes.

    Of a sound with fewer frames than parts, some frames serve twice.
    """
    starts, ends = spans.T
    cuts = np.linspace(starts, ends, PARTS + 1, axis=1, dtype=int).clip(max=len(amplitudes) - 1)
    sums = np.add.reduceat(amplitudes, cuts.ravel()).reshape(len(spans), PARTS + 1, -1)[:, :PARTS]
    return (sums / np.diff(cuts).clip(1)[..., None]).astype(np.float32)


def _boxes(spectra: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """[sounds, 2]: the range of bands that are near the strongest and clear of the noise."""
    loudest = spectra.max(1)
    # Take off twice the noise's mean amplitude, which is some three times its low quantile.
    excess = _decibels(loudest - 6 * noise)
    strong = excess >= excess.max(1, keepdims=True) - BOX_DEPTH
    return np.c_[strong.argmax(1), strong.shape[1] - strong[:, ::-1].argmax(1)]


def _decibels(amplitudes: np.ndarray) -> np.ndarray:
    return 20 * np.log10(amplitudes.clip(SILENT))
