"""Finding the sounds in a recording of any length, by their level above a moving noise floor.

`segment` follows the band that stands out most, so it finds faint sounds and parts overlapping
ones. A grader follows the level of all bands together, since its features hear them all.

Every length is a multiple of a time scale, the duration of a typical sound. Every threshold is
relative to the floor or to nearby peaks, so gain changes nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from torchcrowd.data.audio import Clip, probe, stream_clip
from torchcrowd.data.dataset import Dataset
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.spans import BOX_COLUMNS, span_table
from torchcrowd.devices import CPU
from torchcrowd.dtw.tracks import joined_runs, runs_of
from torchcrowd.errors import InputError, listing, number_of
from torchcrowd.parallel import Runtime, counted, map_tasks, on_one_thread, read_ahead, side_by_side

Band = tuple[float, float]

HOP_SECONDS = 0.002
HOP_SAMPLES = (16, 256)
MIN_BINS = 8  # within --band
MIN_GAP, PEAK_WINDOW, FLOOR_WINDOW = 1 / 16, 2, 12  # in time scales
# The floor is a low quantile of the level. What lasts a whole window is noise.
FLOOR_SECONDS, FIRST_FLOOR_SECONDS = 10.0, 30.0
FLOOR_POINTS, FLOOR_STEPS = 1024, 16  # of a window
SILENT = 1e-9  # an amplitude under any recorder's noise
BOX_DEPTH = 20.0  # a sound's box holds the bands within so many dB of its strongest

# For `segment`. Heights are dB above the floor.
FINE_FRAME, FINE_BANDS, FINE_QUANTILE = 128, 48, 0.15
BAND_FRAMES = 3  # over which each band is smoothed, before the strongest is chosen
WHITENING = 0.75  # a band loses this share of its noise's dB
# The time scale moves this share of the way, in octaves, from a guess to what that guess finds.
FIRST_GUESS, ADAPTATION = 0.08, 0.8
FINE_SMOOTHING, SHORTEST = 0.25, 0.2  # in time scales
EDGE_SHARE, EDGE_HEIGHTS = 0.3, (1.0, 20.0)  # a sound ends at this share of the nearby peak
MIN_HEIGHT, RIPPLE = 3.0, 14.0  # a peak must clear the sum; smoothing lessens the noise's ripple
PEAK_SHARE = 1 / 3  # of the highest peak in FLOOR_SECONDS; what is fainter is background
VOICE_SHARE = 2 / 3  # of a sound's height, which a second sound in other bands must reach
HARMONIC = 0.35  # the correlation at which two bands' levels are one sound's
MUTED = 0.01

# For graders, whose stored models rely on these values.
FRAME, BANDS, FLOOR_QUANTILE = 64, 20, 0.08
SMOOTHING, MIN_SOUND = 1 / 7, 0.3  # in time scales
# In dB. The threshold lies BELOW_PEAK, but within ABOVE_FLOOR and MAX_DEPTH of the peak.
BELOW_PEAK, ABOVE_FLOOR, MAX_DEPTH = 14.0, (4.0, 14.0), 40.0
MIN_PEAK = 8.0  # above the floor

PIECE_SECONDS = 120.0
PARTS = 4  # of a sound, each with a spectrum

Found = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A sound's first frame and end, its box's first band and end, and its [PARTS, bands] spectra."""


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

    def __init__(self, clip: Clip, band: Band | None, frame: int, bands: int) -> None:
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
        self.size = max(frame, self.hop, resolving)
        self.step = self.hop / rate
        self.readable = AudioOptions.min_samples / rate + self.step  # a shorter clip is refused

        first = min(max(round(low * self.size / rate), 1), self.size // 2)
        count = max(int(high * self.size / rate) + 1 - first, 1)
        edges = first + np.unique(np.geomspace(3, count + 3, bands + 1).round().astype(int) - 3)
        bins = np.arange(self.size // 2 + 1)[:, None]
        pooling = ((bins >= edges[:-1]) & (bins < edges[1:])) / np.diff(edges)
        self.pooling = torch.tensor(pooling, dtype=torch.float32)
        self.window = torch.hann_window(self.size + 2, periodic=False)[1:-1]
        self.edges = np.r_[low, (edges[1:-1] - 0.5) * rate / self.size, high].clip(low, high)
        self.samples = 0

    def blocks(self) -> Iterator[np.ndarray]:
        """[frames, bands]. Frame k is centred on the k-th hop."""
        return side_by_side(self._amplitudes, self._stretches(), CPU)

    def _stretches(self) -> Iterator[np.ndarray]:
        """The samples of each block's frames."""
        lead = (self.size - self.hop) // 2
        rest = None
        for block in filter(len, stream_clip(self.clip, self.rate)):
            self.samples += len(block)
            rest = np.pad(block, (lead, 0), "reflect") if rest is None else np.r_[rest, block]
            if len(rest) >= 2 * self.size:
                yield rest[: -self.hop]
                rest = rest[(len(rest) - self.size) // self.hop * self.hop :]
        if rest is not None:
            yield np.pad(rest, (0, self.size - lead - 1), "reflect")

    def _amplitudes(self, samples: np.ndarray) -> np.ndarray:
        frames = torch.from_numpy(samples).unfold(0, self.size, self.hop)
        centred = frames - frames.mean(1, keepdim=True)  # an offset would leak into the lowest band
        squares = torch.view_as_real(torch.fft.rfft(centred.mul_(self.window))).square_()
        return ((squares[..., 0] + squares[..., 1]) @ self.pooling).sqrt_().numpy()


def audible_clips(dataset: Dataset) -> list[Clip]:
    mute = dataset.items[[not info.rate for info in dataset.infos]]
    if len(mute):
        raise InputError(
            f"{number_of(len(mute), 'videos have', 'video has')} no soundtrack to scan "
            f"({listing(mute, 5)}). Leave them out."
        )
    return dataset.clips


def scan(
    clips: Sequence[Clip], find: Callable, runtime: Runtime, device: torch.device = CPU
) -> list:
    """`find` of each clip, by the executor's workers or else by this process's threads."""
    found = side_by_side(find, clips, device)
    if runtime.executor:
        found = map_tasks(find, clips, runtime.executor)
    return list(counted(found, runtime.progress, "Finding sounds", len(clips)))


def as_span_table(recordings: Sequence[Sounds], dataset: Dataset) -> pd.DataFrame:
    """A row per sound, as `with_sources` gives it."""
    counts = [len(sounds.spans) for sounds in recordings]
    spans = pd.DataFrame({"item": dataset.items.repeat(counts)})
    spans[["start", "end"]] = np.concatenate([sounds.spans for sounds in recordings])
    spans[BOX_COLUMNS] = np.concatenate([sounds.boxes for sounds in recordings]).round()
    return with_sources(spans, dataset)


def with_sources(spans: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    """With each span's `path` and `channel`, and `event`, an id of its own.

    `recording` is the position of its `item` in `dataset`, and `seconds` the length of its file.
    """
    clips = span_table(dataset.clips).reset_index(names="recording")
    clips["seconds"] = [info.seconds for info in dataset.infos]
    spans = spans.merge(clips.drop(columns=["start", "end", *BOX_COLUMNS]))
    numbers = spans.groupby("item").cumcount() + 1
    return spans.assign(event=spans["item"] + "_" + numbers.astype(str).str.zfill(4))


def sound_groups(spans: pd.DataFrame, dataset: Dataset) -> np.ndarray:
    """The group of each sound's recording, or else the recording."""
    groups = dataset.items.to_numpy() if dataset.groups is None else dataset.groups
    return groups[spans.recording]


def typical_duration(seconds: np.ndarray, weights: np.ndarray | float = 1.0) -> float:
    """A median that favours long sounds a little, since a sound in fragments counts many times."""
    median = np.quantile(seconds, 0.5, weights=weights * np.sqrt(seconds), method="inverted_cdf")
    return round(float(median), 6)


def find_by_band(clip: Clip, time_scale: float | None = None, band: Band | None = None) -> Sounds:
    """For `segment`. Without a `time_scale`, each few minutes of the clip have their own."""
    bank = FilterBank(clip, band, FINE_FRAME, FINE_BANDS)
    guess = Peaks(bank, time_scale or FIRST_GUESS, is_guess=time_scale is None)

    def find(amplitudes: np.ndarray, done: int, end: int) -> Iterator[Found]:
        levels, residue = _band_levels(amplitudes)
        strongest = _strongest(levels)
        audible = _strongest(amplitudes) > SILENT
        spans, heights, _ = guess.in_level(strongest, audible, FIRST_FLOOR_SECONDS)
        peaks = guess.adapted(spans, heights)
        spans, _, floor = peaks.in_level(strongest, audible, FLOOR_SECONDS)
        # A long sound may hide short ones.
        fine = Peaks(bank, min(peaks.time_scale, guess.time_scale), is_guess=guess.is_guess)
        for span in _between(spans, done, end):
            frames = slice(*span)
            for part, profile in fine.voices(levels[frames] - floor[frames, None]):
                top, clear = max(profile.max(), MIN_HEIGHT), profile - residue
                box = _extent(clear >= clear.max() - min(BOX_DEPTH, top / 2))
                # Noise and other sounds, in the bands where this one is low, must not sort it.
                spectra = _spectra(amplitudes[frames], part) * (profile / top).clip(MUTED)
                yield part + span[0], box, spectra

    return _gather(bank, find, _floor_frames(bank, time_scale or 0, FIRST_FLOOR_SECONDS))


def find_sounds(
    clip: Clip, time_scale: float, band: Band | None = None, shortest: float | None = None
) -> Sounds:
    """For graders. The sounds do not overlap."""
    bank = FilterBank(clip, band, FRAME, BANDS)
    scale = time_scale / bank.step
    floor_frames = _floor_frames(bank, time_scale, FLOOR_SECONDS)
    least = max(shortest or MIN_SOUND * time_scale, bank.readable) / bank.step

    def above(level: np.ndarray, floor: np.ndarray) -> np.ndarray:
        peak = maximum_filter1d(level, int(PEAK_WINDOW * scale) | 1)
        threshold = (peak - BELOW_PEAK).clip(floor + ABOVE_FLOOR[0], floor + ABOVE_FLOOR[1])
        spans = _spans(level > np.maximum(threshold, peak - MAX_DEPTH), scale, least)
        return spans[_highest(level - floor, spans) > MIN_PEAK]

    def find(amplitudes: np.ndarray, done: int, end: int) -> Iterator[Found]:
        # Bands that a codec emptied are raised, or rounding errors would pass for sound.
        noise = _noise_spectrum(amplitudes, FLOOR_QUANTILE)
        noise = noise.clip(max(float(np.median(noise)) / 10, SILENT))
        # Whitening by half the noise's dB mutes hum without making much of faint bands.
        weights = noise**-0.5
        envelope = amplitudes @ (weights / weights.sum())
        width = max(int(SMOOTHING * scale) | 1, 3)
        level = _decibels(uniform_filter1d(envelope.astype(np.float64) ** 2, width).clip(0) ** 0.5)
        spans, _ = _above_floor(above, level, envelope > SILENT, floor_frames, FLOOR_QUANTILE)
        for span in _between(spans, done, end):
            spectra = _spectra(amplitudes, span)
            # Take off twice the noise's mean amplitude, which is some three times its low quantile.
            excess = _decibels(spectra.max(0) - 6 * noise)
            yield span, _extent(excess >= excess.max() - BOX_DEPTH), spectra

    return _gather(bank, find, floor_frames)


class Peaks:
    """The rules by which `segment` finds sounds at one time scale."""

    def __init__(self, bank: FilterBank, time_scale: float, *, is_guess: bool = False) -> None:
        self.bank, self.time_scale, self.is_guess = bank, time_scale, is_guess
        self.scale = time_scale / bank.step
        self.width = int(FINE_SMOOTHING * self.scale) | 1
        independent = (self.width + BAND_FRAMES) * min(2 * bank.hop / bank.size, 1)
        self.min_height = MIN_HEIGHT + RIPPLE / np.sqrt(independent * np.log(len(bank.edges)))

    def adapted(self, spans: np.ndarray, heights: np.ndarray) -> "Peaks":
        """The rules for sounds like those that a guess found. A scale that was given stays."""
        if not self.is_guess or not len(spans):
            return self
        typical = typical_duration(np.diff(spans)[:, 0], heights.clip(max=MAX_DEPTH) ** 2)
        return Peaks(self.bank, self.time_scale * (typical / self.scale) ** ADAPTATION)

    def smoothed(self, levels: np.ndarray) -> np.ndarray:
        """In dB, so that a click counts for little and a short gap stays deep."""
        return uniform_filter1d(levels, self.width, axis=0)

    def in_level(
        self, level: np.ndarray, audible: np.ndarray, floor_seconds: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[sounds, 2] spans, their [sounds] heights, and the [frames] floor."""
        level = self.smoothed(level)
        window = _floor_frames(self.bank, self.time_scale, floor_seconds)
        spans, floor = _above_floor(self.above, level, audible, window, FINE_QUANTILE)
        return spans, _highest(level - floor, spans), floor

    def above(self, level: np.ndarray, floor: np.ndarray | float = 0.0) -> np.ndarray:
        height = level - floor
        nearby = maximum_filter1d(height, int(PEAK_WINDOW * self.scale) | 1)
        least = max(SHORTEST * self.scale, self.bank.readable / self.bank.step)
        spans = _spans(height > (EDGE_SHARE * nearby).clip(*EDGE_HEIGHTS), self.scale, least)
        highest = maximum_filter1d(height, int(FLOOR_SECONDS / self.bank.step) | 1)[spans[:, 0]]
        return spans[_highest(height, spans) > (PEAK_SHARE * highest).clip(self.min_height)]

    def voices(self, raw: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each sound's span and greatest height by band, from a stretch's [frames, bands] heights.

        Bands with quiet between them are separate sounds, unless they rise and fall together.
        """
        heights = self.smoothed(raw)
        profile = heights.max(0)
        ranges = runs_of(profile > max(EDGE_SHARE * profile.max(), EDGE_HEIGHTS[0]))
        if len(ranges) > 1:
            tops = _highest(profile, ranges)
            is_clear = tops > max(VOICE_SHARE * profile.max(), self.min_height)
            ranges = ranges[is_clear][np.argsort(-tops[is_clear])]
        leaders = np.zeros(len(ranges), int)
        if len(ranges) > 1:
            levels = np.array([heights[:, low:high].max(1) for low, high in ranges])
            together = np.corrcoef(np.pad(levels.clip(0), [(0, 0), (1, 1)])) > HARMONIC
            leaders = together.argmax(1)  # the strongest range that each follows
        if not leaders.any():
            yield np.array([0, len(heights)]), profile
            return
        for leader in np.unique(leaders):
            own = np.concatenate([np.arange(*bands) for bands in ranges[leaders == leader]])
            voice = np.zeros_like(heights)
            voice[:, own] = heights[:, own]
            spans = self.above(voice.max(1))
            rules = self.adapted(spans, _highest(voice.max(1), spans))
            for span in rules.above(rules.smoothed(raw[:, own].max(1))):
                yield span, voice[slice(*span)].max(0)


def _gather(bank: FilterBank, find: Callable[..., Iterator[Found]], context: int) -> Sounds:
    """The clip's sounds, by their start. Only a few minutes of its frames are held at a time."""
    frames, boxes, spectra = [], [], []
    done = 0
    for offset, end, amplitudes in read_ahead([_pieces(bank, context)]):
        found = sorted(find(amplitudes, done - offset, end), key=lambda sound: sound[0][0])
        for span, box, parts in found:
            if span.sum() / 2 + offset > done:  # one of overlapping sounds may be the last piece's
                frames.append((span + offset).clip(done))
                boxes.append(box)
                spectra.append(parts)
        done = max([done, *(offset + span[1] for span, _, _ in found)])
    edges = bank.edges
    seconds = np.minimum(np.reshape(frames, (-1, 2)) * bank.step, bank.samples / bank.rate)
    return Sounds(
        spans=(seconds + bank.clip.offset).round(6),
        boxes=edges[np.array(boxes, int).reshape(-1, 2)],
        spectra=_decibels(np.array(spectra, np.float32).reshape(-1, PARTS, len(edges) - 1)),
        hertz=(edges[:-1] + edges[1:]) / 2,
    )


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


def _between(spans: np.ndarray, done: int, end: int) -> np.ndarray:
    """Neighbouring pieces may place an edge a frame apart, so a sound goes by its middle."""
    return spans[(spans.mean(1) > done) & (spans[:, 0] < end)]


def _noise_spectrum(amplitudes: np.ndarray, quantile: float) -> np.ndarray:
    """[bands]."""
    sample = amplitudes[:: len(amplitudes) // (2 * FLOOR_POINTS) + 1]
    audible = sample[sample.max(1) > SILENT]
    if not len(audible):
        return np.full(amplitudes.shape[1], SILENT, np.float32)
    return np.quantile(audible, quantile, axis=0).astype(np.float32)


def _band_levels(amplitudes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[frames, bands] in dB, with noisy bands turned down; and the [bands] noise that this leaves.

    Quiet bands are not turned up, or what a codec left in them would pass for sound.
    """
    noise = _decibels(_noise_spectrum(amplitudes, FINE_QUANTILE))
    excess = (noise - np.median(noise)).clip(0)
    padded = np.pad(_decibels(amplitudes), [(1, 1), (0, 0)], "edge")
    levels = (padded[:-2] + padded[1:-1] + padded[2:]) / BAND_FRAMES
    levels -= WHITENING * excess
    return levels, (1 - WHITENING) * excess


@on_one_thread()
def _strongest(values: np.ndarray) -> np.ndarray:
    """[frames] from [frames, bands]. NumPy takes six times as long over rows so short."""
    return torch.from_numpy(values).amax(1).numpy()


def _floor_frames(bank: FilterBank, time_scale: float, seconds: float) -> int:
    return round(max(seconds, FLOOR_WINDOW * time_scale) / bank.step)


def _above_floor(
    above: Callable, level: np.ndarray, audible: np.ndarray, window: int, quantile: float
) -> tuple[np.ndarray, np.ndarray]:
    """The spans that `above(level, floor)` gives, and the [frames] floor."""
    if not audible.any():
        return np.zeros((0, 2), int), level
    # Digital silence around a recording is padding, and says nothing of its noise.
    first, end = _extent(audible)
    floor = np.pad(_floor(level[first:end], window, quantile), (first, len(level) - end), "edge")
    spans = above(level, floor)
    if not len(spans) and end - first < window and floor.max() - level.min() > ABOVE_FLOOR[1]:
        # One held sound, cut so closely that it was taken for the floor.
        floor = np.full_like(level, level.min())
        spans = above(level, floor)
    return spans, floor


def _floor(level: np.ndarray, window: int, quantile: float) -> np.ndarray:
    """[frames]: the highest low quantile of any window around the frame, so a step has no lag."""
    if len(level) <= window:
        return np.full_like(level, np.quantile(level, quantile))
    starts = np.linspace(0, len(level) - window, FLOOR_STEPS * len(level) // window).astype(int)
    points = level[starts[:, None] + np.linspace(0, window - 1, FLOOR_POINTS).astype(int)]
    rank = int(quantile * FLOOR_POINTS)
    floor = np.full_like(level, -np.inf)
    for start, low in zip(starts, np.partition(points, rank, axis=1)[:, rank], strict=True):
        covered = floor[start : start + window]
        np.maximum(covered, low, out=covered)
    return floor


def _spans(loud: np.ndarray, scale: float, shortest: float) -> np.ndarray:
    """[sounds, 2]: the runs of `loud` frames, joined across short gaps. Lengths are in frames."""
    return joined_runs(runs_of(loud), MIN_GAP * scale, max(shortest, 2))


def _extent(mask: np.ndarray) -> np.ndarray:
    """[2]: from the first run to the end of the last."""
    return np.array([mask.argmax(), len(mask) - mask[::-1].argmax()])


def _highest(values: np.ndarray, runs: np.ndarray) -> np.ndarray:
    return np.maximum.reduceat(np.append(values, 0), runs.ravel())[::2]


def _spectra(amplitudes: np.ndarray, span: np.ndarray) -> np.ndarray:
    """[PARTS, bands]: mean amplitudes. Of a sound with too few frames, some serve twice."""
    first, end = span
    cuts = np.minimum(first + (end - first) * np.arange(PARTS + 1) // PARTS, len(amplitudes) - 1)
    sums = np.add.reduceat(amplitudes[: cuts[-1] + 1], cuts)[:PARTS]
    return sums / np.maximum(cuts[1:] - cuts[:-1], 1)[:, None]


def _decibels(amplitudes: np.ndarray) -> np.ndarray:
    return 20 * np.log10(amplitudes.clip(SILENT))
