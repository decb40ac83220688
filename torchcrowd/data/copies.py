"""Finding the items that are copies of others, by their sound or by their row of features.

Each search gives [items] positions: the first item of which each is a copy, or else its own.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy.fft import irfft, next_fast_len, rfft
from scipy.ndimage import uniform_filter1d
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from torchcrowd.data.audio import Clip, read_audio, read_clips
from torchcrowd.data.dataset import Dataset
from torchcrowd.devices import CPU
from torchcrowd.errors import Say, listing, number_of
from torchcrowd.parallel import side_by_side

# Whole numbers of Hz, spaced as mels are. Stored runs hold fingerprints at these frequencies.
FREQUENCIES = (np.geomspace(560, 128_500, 2048) - 500).round().astype(int)
MAX_SECONDS = 120
ENVELOPE_BINS = 5
LEVEL_EXPONENT = 0.2  # quiet bands tell two takes apart, but a codec keeps them less well
FADE = 0.15  # of a clip's sound, at each end
SLOPE_RATE = 8000
# The correlation that makes a copy, by the number of cycles in the briefer sound. Few cycles leave
# little detail in which to differ. Each lies above what different real sounds were seen to reach.
CYCLES = (10, 20, 50, 100, 250, 400)
MIN_LIKENESS = (0.99999, 0.87, 0.8, 0.62, 0.6, 0.55)
MIN_LOUD_LIKENESS = 0.5
PHASE_EXPONENT = 0.15
MIN_COHERENCE = 0.45  # lossy copies were seen from 0.55 up, and like trills up to 0.31
BLOCK_ROWS = 512
TOLERANCE = 1e-3  # of a feature's interquartile range; batches and file formats round differently
GAP = 1e6  # in those ranges, far from any value


class Fingerprints(NamedTuple):
    """Each clip's magnitudes [items, FREQUENCIES], and how many `cycles` [items] it lasts.

    The magnitudes are those of one Fourier transform of the whole clip, which a delay or padding
    leaves alone. Their detail differs between two takes, and survives a codec or a change of rate.
    """

    spectra: np.ndarray
    cycles: np.ndarray


def fingerprints(dataset: Dataset) -> Fingerprints:
    """All zero for silence, and for a video without a soundtrack."""
    clips, infos = _beginnings(dataset), dataset.infos
    spectra = np.zeros((len(clips), len(FREQUENCIES)), np.float16)
    cycles = np.zeros(len(clips))

    def fill(rows: np.ndarray) -> None:
        if rate := infos[rows[0]].rate:
            for position, samples in read_clips([clips[row] for row in rows]):
                spectra[rows[position]], cycles[rows[position]] = _fingerprint(samples, rate)

    paths = pd.Series([str(clip.path) for clip in clips])
    list(side_by_side(fill, paths.groupby(paths).indices.values(), CPU))
    return Fingerprints(spectra, cycles)


def alike_sounds(one: Fingerprints, other: Fingerprints) -> np.ndarray:
    """[pairs, 2]: positions in `one` and `other` whose spectra have the same fine detail.

    It must agree over all bands, which two steady vowels of one pitch do not; and in the loud
    bands, which two sounds over the same background noise do not.
    """
    all_bands, loud_bands = _details(other.spectra)
    pairs = []
    for start in range(0, len(one.cycles) + 1, BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        block_all, block_loud = _details(one.spectra[block])
        cycles = np.minimum.outer(one.cycles[block], other.cycles)
        is_alike = block_all @ all_bands.T >= np.interp(cycles, CYCLES, MIN_LIKENESS)
        suspects = is_alike.any(0)
        is_alike[:, suspects] &= block_loud @ loud_bands[suspects].T >= MIN_LOUD_LIKENESS
        pairs.append(np.argwhere(is_alike) + np.array([start, 0]))
    return np.concatenate(pairs)


def same_sounds(sounds: Fingerprints, dataset: Dataset) -> np.ndarray:
    """Two trills can have like spectra by chance, so the waveforms must confirm each pair."""
    clips, infos = _beginnings(dataset), dataset.infos
    first = np.arange(len(clips))
    for one, other in alike_sounds(sounds, sounds):
        if one >= other or first[one] == first[other]:
            continue
        rate = min(infos[one].rate, infos[other].rate)
        waveforms = [_faded(read_audio(clips[row], rate), rate)[0] for row in (one, other)]
        if _coherence(*waveforms) > MIN_COHERENCE:
            earlier, later = sorted(first[[one, other]])
            first[first == later] = earlier
    return first


def same_rows(features: pd.DataFrame) -> np.ndarray:
    """Equal rows are copies if either half of the columns would do to tell them from all others.

    Rows that are equal by chance, as yes-or-no answers are, have near neighbours as well.
    """
    rows = np.arange(len(features))
    varying = features.loc[:, features.max() > features.min()]
    if varying.shape[1] < 2:
        return rows
    first = _equal_rows(varying.to_numpy())
    originals, position = np.unique(first, return_inverse=True)
    if len(originals) == len(rows):
        return rows
    even, odd = (varying.iloc[originals, half::2].duplicated(keep=False) for half in (0, 1))
    return np.where((even | odd).iloc[position], rows, first)


def groups_with_copies(dataset: Dataset, searches: list[np.ndarray], say: Say) -> np.ndarray | None:
    """The data set's groups, joined wherever one of the `searches` found copies in two."""
    items = dataset.items
    rows = np.arange(len(items))
    groups = items.to_numpy(object) if dataset.groups is None else dataset.groups
    pairs = [np.c_[first, rows][groups[first] != groups] for first in searches]
    apart = np.unique(np.concatenate(pairs), axis=0)
    if not len(apart):
        return dataset.groups
    joined = joined_groups(groups, *searches)
    examples = listing((f"{items[copy]} = {items[first]}" for first, copy in apart), 5)
    say(
        f"{number_of(len(set(apart[:, 1])), 'items are copies', 'item is a copy')} of others "
        f"({examples}). Copies are held out together, which makes "
        f"{number_of(len(set(joined)), 'groups')}."
    )
    return joined


def joined_groups(groups: ArrayLike, *keys: ArrayLike) -> np.ndarray:
    """The `groups` [items], made one wherever items of two agree in any of the `keys`."""
    groups = np.asarray(groups)
    pairs = [np.c_[_first_alike(key), : len(groups)] for key in (groups, *keys)]
    return groups[_first_linked(len(groups), np.concatenate(pairs))]


def _beginnings(dataset: Dataset) -> list[Clip]:
    return [
        replace(clip, end=clip.offset + MAX_SECONDS) if clip.seconds(info) > MAX_SECONDS else clip
        for clip, info in zip(dataset.clips, dataset.infos, strict=True)
    ]


def _coherence(one: np.ndarray, other: np.ndarray) -> float:
    """How well the phases agree at the best delay, from 0 to 1. Loud bands count a little more."""
    size = next_fast_len(len(one) + len(other))
    cross = rfft(one, size) * rfft(other, size).conj()
    weights = np.abs(cross) ** PHASE_EXPONENT
    # A copy's delay may be a fraction of a sample.
    correlation = irfft(weights * np.exp(1j * np.angle(cross)), 4 * size)
    return float(np.abs(correlation).max() * 2 * size / weights.sum())


def _faded(samples: np.ndarray, rate: int) -> tuple[np.ndarray, float]:
    """The samples with soft edges, and how many seconds of sound they hold.

    Hard edges would ripple the spectra of all clips of one length alike. The fade advances with the
    sound, not with time, so that padding does not move it.
    """
    lag = max(1, round(rate / SLOPE_RATE))
    slopes = np.abs(samples[lag:] - samples[:-lag])
    if not slopes.any():
        return np.zeros(1), 0.0
    running = torch.from_numpy(slopes).cumsum(0).numpy()  # unlike NumPy, torch adds in float64
    from_edge = np.minimum(running, running[-1] - running) / (FADE * running[-1])
    window = np.sin(np.pi / 2 * from_edge.clip(1e-6, 1)) ** 2
    faded = window * (samples[lag:] - np.average(samples[lag:], weights=window))
    return faded, np.count_nonzero(slopes > slopes.max() / 100) / rate


def _fingerprint(samples: np.ndarray, rate: int) -> tuple[np.ndarray, float]:
    faded, seconds = _faded(samples, rate)
    # The transform of the sum of a clip's seconds is the clip's own, at whole numbers of Hz.
    folded = np.pad(faded, (0, -len(faded) % rate)).reshape(-1, rate).sum(0)
    magnitudes = np.append(np.abs(rfft(folded)), 0).take(FREQUENCIES, mode="clip")
    magnitudes *= 1e4 / max(magnitudes.max(), 1e-30)  # the best use of float16's range
    return magnitudes, seconds * np.average(FREQUENCIES, weights=magnitudes + 1e-9)


def _details(spectra: np.ndarray) -> list[np.ndarray]:
    """The spectra over their envelopes, as unit vectors: weighted a little by level, and fully."""
    spectra = spectra.astype(np.float32)
    envelope = uniform_filter1d(spectra, ENVELOPE_BINS).clip(1e-9)
    residual = np.where(spectra > 0, spectra - envelope, 0)
    details = [residual * envelope ** (LEVEL_EXPONENT - 1), residual]
    return [detail / np.linalg.norm(detail, axis=1, keepdims=True).clip(1e-9) for detail in details]


def _equal_rows(values: np.ndarray) -> np.ndarray:
    """Equal rows are neighbours along any direction, so one sort replaces comparing every pair."""
    filled = np.nan_to_num(values)
    low, high = np.percentile(filled, [25, 75], axis=0)
    scaled = filled / np.where(high > low, high - low, TOLERANCE) + np.isnan(values) * GAP
    order = np.argsort(scaled @ np.random.default_rng(0).normal(size=values.shape[1]))
    pairs = np.concatenate([np.c_[order[:-step], order[step:]] for step in (1, 2, 3, 4)])
    for column in scaled.T:
        pairs = pairs[np.ptp(column[pairs], axis=1) <= TOLERANCE]
    return _first_linked(len(values), pairs)


def _first_linked(count: int, pairs: np.ndarray) -> np.ndarray:
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count))
    return _first_alike(connected_components(links, directed=False)[1])


def _first_alike(keys: ArrayLike) -> np.ndarray:
    codes = pd.factorize(np.asarray(keys))[0]
    return np.unique(codes, return_index=True)[1][codes]
