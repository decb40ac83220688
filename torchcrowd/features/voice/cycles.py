"""Glottal cycles: finding the pulses, and their jitter and shimmer."""

import math

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcrowd.features.voice.periodicity import parabola_peak

SHORTEST_STEP, LONGEST_STEP = 0.8, 1.25  # as shares of the tracked period
LEAST_CORRELATION = 0.3
AMPLITUDE_REACH = 0.2  # of the period on either side

PERTURBATIONS = ("jitter_local", "jitter_ppq5", "shimmer_local", "shimmer_apq5")
# Neighbours that differ by more are a tracking fault or a break, not perturbation. Praat's defaults.
PERIOD_FACTOR, AMPLITUDE_FACTOR = 1.3, 1.6


@numba.njit(cache=True, nogil=True)
def find_pulses(
    signal: np.ndarray,
    ends: np.ndarray,
    bias: np.ndarray,
    centres: np.ndarray,
    periods: np.ndarray,
    counts: np.ndarray,
    hop: int,
) -> np.ndarray:
    """[pulses, 3]: the frame that holds the pulse, the samples since the pulse before, and the pulse's amplitude.

    Clip k is `signal[ends[k, 0] : ends[k, 1]] - bias[k]` and has `counts[k]` frames. A frame has its centre in its own
    clip and its period (NaN if unvoiced). Periods and amplitudes are NaN where a voiced stretch begins or ends.
    """
    rows = []
    first = 0
    for clip, count in enumerate(counts):
        wave, end = signal[ends[clip, 0] : ends[clip, 1]] - bias[clip], first + count
        while first < end:
            stop = first
            while stop < end and not math.isnan(periods[stop]):
                stop += 1
            if stop > first:
                times = _stretch_pulses(wave, centres[first], periods[first:stop], hop)
                for k, time in enumerate(times):
                    frame = min(max(first + round((time - centres[first]) / hop), first), stop - 1)
                    before = time - times[k - 1] if k else np.nan
                    after = times[k + 1] - time if k + 1 < len(times) else np.nan
                    rows.append((float(frame), before, _amplitude(wave, time, before, after)))
            first = max(stop, first + 1)
    return np.array(rows).reshape(-1, 3) if rows else np.empty((0, 3))


@numba.njit(cache=True, nogil=True)
def _stretch_pulses(wave: np.ndarray, centre: float, periods: np.ndarray, hop: int) -> np.ndarray:
    """Pulse times in one voiced stretch, walking both ways from the highest sample near its middle."""
    middle, half = centre + (len(periods) - 1) * hop / 2, periods[len(periods) // 2] / 2
    low, high = max(int(middle - half), 0), min(int(middle + half) + 2, len(wave))
    if low >= high:
        return np.empty(0)
    anchor = float(low + np.abs(wave[low:high]).argmax())
    times = [anchor]
    for direction in (-1, 1):
        time = anchor
        while True:
            place = min(max((time - centre) / hop, 0.0), len(periods) - 1.0)
            below = int(place)
            period = periods[below] + (place - below) * (periods[min(below + 1, len(periods) - 1)] - periods[below])
            step, correlation = _best_step(wave, round(time), period, direction)
            time += direction * step
            if not -0.5 <= (time - centre) / hop <= len(periods) - 0.5:
                break
            if correlation > LEAST_CORRELATION:
                times.append(time)
    return np.sort(np.array(times))


@numba.njit(cache=True, nogil=True)
def _best_step(wave: np.ndarray, sample: int, period: float, direction: int) -> tuple[float, float]:
    """How far away the cycle around `sample` best repeats, and how well; (period, -1) if nowhere."""
    half, nearest, furthest = round(period / 2), int(SHORTEST_STEP * period), math.ceil(LONGEST_STEP * period)
    best_step, best = period, -1.0
    far = sample + direction * furthest
    if min(sample, far) < half or max(sample, far) + half >= len(wave):
        return best_step, best
    cycle = wave[sample - half : sample + half + 1]
    before = middle = np.inf
    for step in range(nearest, furthest + 1):
        start = sample + direction * step - half
        after = _correlation(cycle, wave[start : start + len(cycle)])
        if before <= middle >= after and middle < np.inf:
            offset, height = parabola_peak(before, middle, after)
            if height > best:
                best_step, best = step - 1 + offset, height
        before, middle = middle, after
    return best_step, best


@numba.njit(cache=True, nogil=True, fastmath=True)
def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    ab = aa = bb = np.float32(0)
    for k in range(len(a)):
        ab += a[k] * b[k]
        aa += a[k] * a[k]
        bb += b[k] * b[k]
    return np.float64(ab) / math.sqrt(np.float64(aa) * bb) if aa > 0 and bb > 0 else 0.0


@numba.njit(cache=True, nogil=True)
def _amplitude(wave: np.ndarray, time: float, before: float, after: float) -> float:
    """The RMS under a Hann window around the pulse."""
    if math.isnan(before + after):
        return np.nan
    left, right = AMPLITUDE_REACH * before, AMPLITUDE_REACH * after
    energy = weight = 0.0
    for sample in range(max(math.ceil(time - left), 0), min(int(time + right) + 1, len(wave))):
        window = 0.5 + 0.5 * math.cos(math.pi * (sample - time) / (left if sample < time else right))
        energy += (window * wave[sample]) ** 2
        weight += window**2
    return math.sqrt(energy / weight) if energy > 0 else np.nan


def perturbation_sums(periods: Tensor, amplitudes: Tensor) -> Tensor:
    """[pulses, 12]: each pulse's share of the sums that `perturbations` takes.

    `periods[k]` ends at pulse k, and is NaN at the first pulse of a stretch.
    """
    before, after = pad(periods, (1, 0), value=torch.nan)[:-1], pad(periods, (0, 1), value=torch.nan)[1:]
    is_regular = _within(periods, after, PERIOD_FACTOR)
    periods = periods.where(is_regular | _within(periods, before, PERIOD_FACTOR), torch.nan)
    amplitudes = amplitudes.where(is_regular, torch.nan)
    terms = torch.stack(_terms(periods, PERIOD_FACTOR) + _terms(amplitudes, AMPLITUDE_FACTOR), dim=1)
    return torch.cat([terms.nan_to_num(0), terms.isfinite()], dim=1)


def perturbations(sums: Tensor) -> Tensor:
    """[clips, 12] to [clips, PERTURBATIONS]: mean differences as fractions of the mean size."""
    totals, counts = sums.chunk(2, dim=1)
    means = (totals / counts).view(-1, 2, 3)
    return (means[..., 1:] / means[..., :1]).flatten(1)


def _terms(values: Tensor, factor: float) -> list[Tensor]:
    """The values, the differences between neighbours, and each one's difference from the mean of five."""
    pairs, fives = _runs(values, 2, factor), _runs(values, 5, factor)
    return [values, (pairs[:, 1] - pairs[:, 0]).abs(), (fives[:, 2] - fives.mean(1)).abs()]


def _runs(values: Tensor, length: int, factor: float) -> Tensor:
    """[pulses, length]: the values that end at each pulse, or NaN if two neighbours among them differ too much."""
    runs = pad(values, (length, 0), value=torch.nan).unfold(0, length, 1)[1:]
    return runs.where(_within(runs[:, 1:], runs[:, :-1], factor).all(1, keepdim=True), torch.nan)


def _within(a: Tensor, b: Tensor, factor: float) -> Tensor:
    return (a <= factor * b) & (b <= factor * a)
