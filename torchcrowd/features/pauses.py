"""Finding the segments of sound between a clip's pauses, from its level alone.

Every threshold is relative to the clip, so its gain changes nothing. The level is taken every
millisecond, so quiet around a sound does not move the sound's frames.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import numba
import numpy as np

STEP_SECONDS = 0.001
# Lengths in steps.
WINDOW = 10  # of one level
LOUDEST_WINDOW = 200  # so that a click does not set the threshold
SHORTEST_PAUSE = 150  # longer than the closure of a stop
CLICK = 50
EDGE = 90  # room tone at both ends of a clip is known by this much
# Ratios of power.
QUIET = 10 ** (-30 / 10)  # of the loudest window
LOUDEST_ROOM = 10 ** (-20 / 10)  # of the loudest window; louder noise may be a break in the voice
LOUDEST_AT_ENDS = 10 ** (-12 / 10)  # noise that is alike at both ends of a clip is surely the room
STEADY = 10 ** (5 / 10)  # the most that room tone rises above its mean
ABOVE_ROOM = 10 ** (6 / 10)
# Of white noise's power at low frequencies; a sibilant has less, and a room does not.
LOW_SHARE = 0.3
# A soft held note is steady too, but unlike a room it repeats itself.
LONGEST_PERIOD, PERIODIC = 14, 0.5  # steps; correlation
# A band that ends above this share of half the rate needs no filter.
FILTER_ORDER, WHOLE_BAND = 8, 0.85

# Only the loops are compiled. The rest would add seconds to a first run, and save little.
compiled = partial(numba.njit, cache=True, nogil=True)


def find_segments(
    blocks: Iterable[np.ndarray], rate: int, band: tuple[float, float]
) -> list[list[int]]:
    """[first sample, end] of each segment, from a clip's consecutive blocks.

    A silent clip is one segment.
    """
    step = max(round(STEP_SECONDS * rate), 1)
    sums, rest, samples = [], np.zeros(0, np.float32), 0
    for block in _within_band(blocks, rate, *band):
        samples += len(block)
        joined = np.concatenate([rest, block])
        whole = len(joined) - len(joined) % step
        sums.append(_step_sums(joined[:whole].reshape(-1, step)))
        rest = joined[whole:]
    if samples < WINDOW * step:
        return [[0, samples]]
    return _segments(np.concatenate(sums), step, samples).tolist()


def _within_band(
    blocks: Iterable[np.ndarray], rate: int, low: float, high: float
) -> Iterator[np.ndarray]:
    """Otherwise a gust of wind below the band would make a pause of a bird's song within it."""
    edges = {}
    if low > 0:
        edges["highpass"] = low
    if high < WHOLE_BAND * rate / 2:
        edges["lowpass"] = high
    if not edges:
        yield from blocks
        return
    from scipy.signal import butter, sosfilt  # takes 0.9 s

    filters = [butter(FILTER_ORDER, edges[kind], kind, fs=rate, output="sos") for kind in edges]
    sections = np.vstack(filters)
    state = np.zeros((len(sections), 2))
    for block in filter(len, blocks):
        filtered, state = sosfilt(sections, block, zi=state)
        yield filtered.astype(np.float32)


@compiled(fastmath=True)
def _step_sums(steps: np.ndarray) -> np.ndarray:
    """[steps, samples] to [steps, 2]: their mean, and their mean square."""
    count, size = steps.shape
    sums = np.empty((count, 2))
    for k in range(count):
        total = squares = 0.0
        for sample in range(size):
            value = np.float64(steps[k, sample])
            total += value
            squares += value * value
        sums[k, 0], sums[k, 1] = total / size, squares / size
    return sums


def _segments(sums: np.ndarray, step: int, samples: int) -> np.ndarray:
    power = _window_power(sums)
    running = power.cumsum()
    running[LOUDEST_WINDOW:] -= running[:-LOUDEST_WINDOW]
    loudest = running.max() / LOUDEST_WINDOW
    spans = _spans_above(power, QUIET * loudest)
    if len(spans):
        # The room is also looked for between the sound's ends, where padding that is quieter still
        # cannot hide it.
        room = max(
            _room_power(power, sums[:, 0], step, first, end, loudest)
            for first, end in [(0, len(sums)), (spans[0, 0], spans[-1, 1])]
        )
        if STEADY * room > QUIET * loudest:
            spans = _spans_above(power, ABOVE_ROOM * room)
    if not len(spans):
        return np.array([[0, samples]])
    lengths = spans[:, 1] - spans[:, 0]
    kept = spans[lengths >= min(CLICK, lengths.max() / 4)]
    return np.where(kept < len(sums), kept * step, samples)


def _window_power(sums: np.ndarray) -> np.ndarray:
    """Of the window that ends with each step, until one has left the clip.

    An offset or a rumble does not count.
    """
    total, squares, held = (
        np.convolve(values, np.ones(WINDOW)) for values in (*sums.T, np.ones(len(sums)))
    )
    return (squares - total * total / held) / WINDOW


def _room_power(
    power: np.ndarray, means: np.ndarray, step: int, first: int, end: int, loudest: float
) -> float:
    """The room tone's power in steps `first` to `end`: at both ends, or where quietest; or 0."""
    noise = partial(_quietest_noise, power, means, step)
    head = noise(first, min(first + EDGE + WINDOW, end), EDGE)
    tail = noise(max(end - EDGE - WINDOW, first), end, EDGE)
    if max(head, tail) < min(STEADY * min(head, tail), LOUDEST_AT_ENDS * loudest):
        return max(head, tail)
    quietest = noise(first, end, SHORTEST_PAUSE)
    return quietest if quietest < LOUDEST_ROOM * loudest else 0.0


@compiled
def _quietest_noise(
    power: np.ndarray, means: np.ndarray, step: int, first: int, end: int, length: int
) -> float:
    """The power of the quietest `length` steps from `first` to `end`, if steady noise; or 0."""
    levels = power[first + WINDOW - 1 : end : WINDOW]
    width = length // WINDOW
    peak, quietest = np.inf, 0
    for start in range(len(levels) - width + 1):
        run = levels[start : start + width]
        if run[-1] < peak and run.max() < peak:  # the first test spares most of the second
            peak, quietest = run.max(), start
    mean = levels[quietest : quietest + width].sum() / width
    if peak >= STEADY * mean:
        return 0.0
    low = means[first + quietest * WINDOW :][:length]  # a step's mean has the low frequencies
    return mean if low.var() * step > LOW_SHARE * mean and not _repeats(low) else 0.0


@compiled
def _repeats(means: np.ndarray) -> bool:
    """Differences are compared, since a rumble resembles itself at any short lag."""
    changes = means[1:] - means[:-1]
    products = [(changes[lag:] * changes[:-lag]).sum() for lag in range(2, LONGEST_PERIOD + 1)]
    return max(products) > PERIODIC * (changes * changes).sum()


def _spans_above(power: np.ndarray, threshold: float) -> np.ndarray:
    """[spans, 2]: from the step that lifts a window above `threshold` to the last to keep it."""
    loud = np.flatnonzero(power > threshold)
    firsts = loud[np.diff(loud, prepend=-np.inf) > SHORTEST_PAUSE].clip(max=len(power) - WINDOW)
    lasts = loud[np.diff(loud, append=np.inf) > SHORTEST_PAUSE]
    return np.column_stack([firsts, np.maximum(lasts - WINDOW + 2, firsts + 1)])
