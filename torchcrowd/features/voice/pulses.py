"""Glottal pulses, found by matching each cycle's waveform with the next, and the amplitude of each."""

import math

import numba
import numpy as np

from torchcrowd.features.voice.pitch import parabola_peak

SHORTEST_STEP, LONGEST_STEP = 0.8, 1.25  # as shares of the tracked period
LEAST_CORRELATION = 0.3
AMPLITUDE_REACH = 0.2  # of the period on either side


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
