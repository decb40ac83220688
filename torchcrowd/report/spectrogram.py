"""A spectrogram with labelled spans on it.

Only the shading is an image: the page draws spans, labels and axes.
"""

import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchcrowd.data.audio import Clip, probe, seek_audio
from torchcrowd.errors import InputError

LONGEST_SECONDS = 60.0
ROWS, MIN_WIDTH, GREYS = 128, 240, 32
RANGE_DB, MIN_RANGE_DB = 60.0, 25.0
FRAMES_PER_CALL, LONGEST_FRAME, MIN_SAMPLES = 8, 0.02, 64
ROOM_ABOVE_BOX = 1.15
# Without a box, the picture holds every frequency that comes this near to the loudest.
SOUNDING_DB = 40.0
GOLDEN_ANGLE = 137.5  # between successive hues, so that any number of labels stay apart


class Mark(NamedTuple):
    """Seconds in the file, and Hz. Marks of one `colour`, which counts from 0, look alike."""

    start: float
    end: float
    label: str = ""
    low: float | None = None
    high: float | None = None
    colour: int = 0


@dataclass(frozen=True)
class Spectrogram:
    """A block of a report: `clip` is the stretch that is shown, at most a minute of it.

    `width` is in pixels.
    """

    clip: Clip
    marks: Sequence[Mark] = ()
    caption: str = ""
    width: int = 1080


class Box(NamedTuple):
    """Per cent of the picture."""

    left: float
    width: float
    bottom: float
    height: float
    label: str
    hue: int


class Drawing(NamedTuple):
    """Each axis has its ticks as (per cent, text).

    A recording that ends early gives a narrower picture.
    """

    width: int
    shades: np.ndarray
    boxes: list[Box]
    times: list[tuple[float, str]]
    frequencies: list[tuple[float, str]]
    top: float  # Hz

    @property
    def png(self) -> bytes:
        return grey_png(self.shades)


def draw(picture: Spectrogram) -> Drawing | None:
    """None if there is no sound to draw, as with ready-made frames."""
    clip = picture.clip
    start = max(clip.start or 0.0, 0.0)
    try:
        info = probe(clip.path)
        end = min(clip.end or info.seconds, start + LONGEST_SECONDS)
        samples = seek_audio(Clip(clip.item, clip.path, start, end, clip.channel), info.rate)
    except InputError:
        return None
    if not len(samples):
        return None
    seconds = len(samples) / info.rate
    width = max(
        round(picture.width * min(seconds / (end - start), 1)), min(picture.width, MIN_WIDTH)
    )
    return draw_samples(samples, info.rate, start, picture.marks, width)


def draw_samples(
    samples: np.ndarray, rate: int, start: float, marks: Sequence[Mark], width: int
) -> Drawing:
    """`start` is the time of the first sample, on the marks' clock."""
    seconds = len(samples) / rate
    marks = [mark for mark in marks if mark.start < start + seconds and mark.end > start]
    call = float(np.median([mark.end - mark.start for mark in marks])) if marks else seconds
    highest_box = max((mark.high or 0.0 for mark in marks), default=0.0)
    frame = min(call / FRAMES_PER_CALL, LONGEST_FRAME)
    if highest_box:  # a rumble needs long frames, whatever the rate
        frame = max(frame, min(MIN_SAMPLES / 2 / highest_box, call / 2))
    decibels = _decibels(samples, max(round(frame * rate), MIN_SAMPLES), width)
    step = rate / 2 / len(decibels)
    rows = min(
        math.ceil(ROOM_ABOVE_BOX * highest_box / step) or _sounding_rows(decibels), len(decibels)
    )
    top = rows * step

    def box(mark: Mark) -> Box:
        left, right = (_per_cent(time - start, seconds) for time in (mark.start, mark.end))
        bottom, upper = _per_cent(mark.low or 0.0, top), _per_cent(mark.high or top, top)
        hue = round(210 + GOLDEN_ANGLE * mark.colour) % 360
        return Box(left, round(right - left, 2), bottom, round(upper - bottom, 2), mark.label, hue)

    times = _ticks(start, start + seconds, width // 90)
    unit, name = (1000, "kHz") if top > 2000 else (1, "Hz")
    return Drawing(
        width,
        _shades(decibels[:rows]),
        [box(mark) for mark in marks],
        [(_per_cent(time - start, seconds), f"{time:.10g} s") for time in times],
        [(_per_cent(hertz, top), f"{hertz / unit:g} {name}") for hertz in _ticks(0.0, top, 5)],
        top,
    )


def _decibels(samples: np.ndarray, size: int, width: int) -> np.ndarray:
    """[frequencies, columns].

    Frames overlap and a column keeps its loudest, so no click falls between two pixels.
    """
    per_column = math.ceil(2 * len(samples) / size / width)
    centres = ((np.arange(width * per_column) + 0.5) * len(samples) / (width * per_column)).astype(
        int
    )
    # Zeros would draw a click.
    padded = np.pad(np.nan_to_num(samples - samples.mean()), (size // 2, size), "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[centres] * np.hanning(
        size
    ).astype(np.float32)
    magnitudes = np.abs(np.fft.rfft(frames, max(2 ** math.ceil(math.log2(size)), 2 * ROWS))[:, :-1])
    return 20 * np.log10(magnitudes.reshape(width, per_column, -1).max(1).T + 1e-12)


def _sounding_rows(decibels: np.ndarray) -> int:
    """Empty octaves at the top are cut whole, so that pictures of like sounds share an axis."""
    peaks = decibels.max(1)
    highest = int(np.flatnonzero(peaks >= peaks.max() - SOUNDING_DB)[-1])
    return max(1 << highest.bit_length(), len(peaks) // 8)


def _shades(decibels: np.ndarray) -> np.ndarray:
    """Bytes, highest frequency first. The background is white, and the loudest sound black."""
    if len(decibels) > 2 * ROWS:
        decibels = np.maximum.reduceat(decibels, np.arange(ROWS) * len(decibels) // ROWS)
    loudest = decibels.max()
    shown = np.clip(loudest - np.median(decibels), MIN_RANGE_DB, RANGE_DB)
    lightness = (
        np.clip((loudest - decibels[::-1]) / shown, 0, 1)
        if np.ptp(decibels)
        else np.ones(decibels.shape)
    )
    return (np.round(lightness * (GREYS - 1)) * 255 / (GREYS - 1)).astype(np.uint8)


def grey_png(shades: np.ndarray) -> bytes:
    """An 8-bit grey image.

    Importing a plotting library would take longer than drawing a whole report's pictures.
    """
    height, width = shades.shape
    rows = np.pad(shades, ((0, 0), (1, 0)))  # each begins with its filter, 0 for none
    chunks = (
        b"IHDR" + struct.pack(">IIB4x", width, height, 8),
        b"IDAT" + zlib.compress(rows.tobytes(), 1),
        b"IEND",
    )
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _ticks(first: float, last: float, most: int) -> list[float]:
    """Round values, 1, 2 or 5 times a power of ten apart."""
    least = (last - first) / max(most, 3)
    power = 10 ** math.floor(math.log10(least))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    return [number * step for number in range(math.ceil(first / step), math.floor(last / step) + 1)]


def _per_cent(part: float, whole: float) -> float:
    return round(min(max(100 * float(part) / whole, 0.0), 100.0), 2)
