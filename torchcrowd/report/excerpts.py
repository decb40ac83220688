"""A stretch of a recording as a page holds it: an MP3, and a spectrogram with labelled spans.

Only the spectrogram's shading is an image: the page draws spans, labels and axes.
"""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from torchcrowd.data.audio import Clip, probe, seek_audio
from torchcrowd.errors import InputError
from torchcrowd.report.figures import text_width

MAX_PLAYED_SECONDS, MAX_DRAWN_SECONDS = 10.0, 60.0
PLAYBACK_RATE = 32_000
HIGHEST_AUDIBLE_RATE = 96_000
TIME_EXPANSION = 10

ROWS, GREYS, JPEG_QUALITY = 128, 32, 50
# In pixels. With its axis and its card, the narrowest picture fills a phone.
MIN_WIDTH, MAX_WIDTH = 302, 1040
LABEL_SIZE, LABEL_PADDING, MAX_LABEL_WIDTH = 11, 6, 120
MIN_RANGE_DB, MAX_RANGE_DB = 25.0, 60.0
FRAMES_PER_CALL, MAX_FRAME_SECONDS, MIN_SAMPLES = 8, 0.02, 64
ROOM_ABOVE_BOX = 1.15
# Without a box, the picture holds every frequency that comes this near to the loudest.
SOUNDING_DB = 40.0


class Spectrogram(NamedTuple):
    """A block of a report, which shows at most a minute of `clip`, `width` pixels wide.

    `marks` are the spans to outline. Their `item` is the label, which has one colour in a report.
    """

    clip: Clip
    marks: Sequence[Clip]
    caption: str = ""
    width: int = MAX_WIDTH


class Outline(NamedTuple):
    """A mark's box, in per cent of the picture."""

    left: float
    width: float
    bottom: float
    height: float
    label: str


class DrawnSpectrogram(NamedTuple):
    """Each axis has its ticks as (per cent, text). `top` is the highest frequency, in Hz."""

    width: int
    shades: np.ndarray
    boxes: list[Outline]
    times: list[tuple[float, str]]
    frequencies: list[tuple[float, str]]
    top: float

    @property
    def png(self) -> bytes:
        return grey_image(self.shades)

    def labels(self) -> list[tuple[str, int, int, int]]:
        """Each box's label, with its left and width in pixels, and the lowest line that is free."""
        placed = []
        ends = [0] * len(self.boxes)  # of each line's last label
        for box in sorted(self.boxes):
            width = min(round(LABEL_SIZE * text_width(box.label)) + LABEL_PADDING, MAX_LABEL_WIDTH)
            left = min(round(box.left * self.width / 100), self.width - width)
            line = next(line for line, end in enumerate(ends) if end <= left)
            ends[line] = left + width
            placed.append((box.label, left, width, line))
        return placed


def encode_excerpt(clip: Clip) -> tuple[bytes, str]:
    """The clip's first seconds as MP3, and a note if they are cut short or slowed to be heard."""
    info = probe(clip.path)
    slowdown = TIME_EXPANSION if info.rate > HIGHEST_AUDIBLE_RATE else 1
    limit = MAX_PLAYED_SECONDS / slowdown
    notes = []
    if slowdown > 1:
        notes.append(f"slowed {slowdown} times")
    if clip.seconds(info) > limit:
        notes.append(f"the first {limit:g} s")
        clip = replace(clip, end=clip.offset + limit)
    samples = seek_audio(clip, PLAYBACK_RATE * slowdown)
    peak = float(np.abs(samples).max(initial=0))
    return encode_mp3([samples], PLAYBACK_RATE, peak), ", ".join(notes)


def encode_mp3(blocks: Iterable[np.ndarray], rate: int, peak: float) -> bytes:
    """Samples that are to be played at `rate`, scaled so that `peak` is at full volume.

    The encoder resamples them to `PLAYBACK_RATE`.
    """
    gain = 0.9 / max(peak, 1e-6)
    encoded = io.BytesIO()
    with av.open(encoded, "w", format="mp3") as container:
        options = {"b": "64000", "compression_level": "9"}  # bits a second, and the fastest search
        stream = container.add_stream("mp3", rate=PLAYBACK_RATE, layout="mono", options=options)
        stream.metadata["encoder"] = "Lavc"  # or Firefox does not trim the encoder's delay
        # A frame cannot be empty, and a file needs one.
        for block in chain(filter(len, blocks), [np.zeros(1, np.float32)]):
            frame = av.AudioFrame.from_ndarray(block[None] * gain, format="fltp", layout="mono")
            frame.sample_rate = rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return encoded.getvalue()


def grey_image(shades: np.ndarray, kind: str = "PNG") -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(shades).save(encoded, kind, compress_level=3, quality=JPEG_QUALITY)
    return encoded.getvalue()


def draw(pictures: Iterable[Spectrogram]) -> Iterator[tuple[DrawnSpectrogram, str]]:
    """On one frequency axis, each with its caption. Those that have no sound are left out."""
    readable, top = [], 0.0
    for clip, marks, caption, width in pictures:
        start = clip.offset
        try:
            info = probe(clip.path)
            end = min(clip.end or info.seconds, start + MAX_DRAWN_SECONDS)
            samples = seek_audio(replace(clip, end=end), info.rate)
        except InputError:  # as with ready-made frames
            continue
        if len(samples):
            sound = samples, info.rate, start, marks
            top = max(top, draw_samples(*sound, width=1).top)  # one column is quick, and shows it
            filled = len(samples) / info.rate / (end - start)  # a recording may end early
            readable.append((sound, max(round(width * filled), MIN_WIDTH), caption))
    for sound, width, caption in readable:
        yield draw_samples(*sound, width, top), caption


def draw_samples(
    samples: np.ndarray, rate: int, start: float, marks: Iterable[Clip], width: int, top: float = 0
) -> DrawnSpectrogram:
    """`start` is the time of the first sample, on the marks' clock.

    The frequency axis ends at `top`, by default just above the boxes or the sound.
    """
    seconds = len(samples) / rate
    shown = {}
    for mark in marks:
        first, last = mark.offset, mark.end or 0.0
        if first < start + seconds and last > start:
            shown[mark] = first, last
    call = float(np.median([last - first for first, last in shown.values()] or seconds))
    highest_box = max((mark.high or 0.0 for mark in shown), default=0.0)
    frame = min(call / FRAMES_PER_CALL, MAX_FRAME_SECONDS)
    if highest_box:  # a rumble needs long frames, whatever the rate
        frame = max(frame, min(MIN_SAMPLES / highest_box, call) / 2)
    decibels = _decibels(samples, max(round(frame * rate), MIN_SAMPLES), width)
    row_hertz = rate / 2 / len(decibels)
    if not top:
        rows = math.ceil(ROOM_ABOVE_BOX * highest_box / row_hertz) or _sounding_rows(decibels)
        top = min(rows * row_hertz, rate / 2)
    rows = max(round(top / row_hertz), 1)
    background = np.full((rows, width), np.median(decibels))  # for what the rate cannot hold
    decibels = np.vstack([decibels, background])[:rows]

    boxes = []
    for mark, times in shown.items():
        left, right = (_per_cent(time - start, seconds) for time in times)
        bottom, upper = _per_cent(mark.low or 0.0, top), _per_cent(mark.high or top, top)
        height = round(upper - bottom, 2)
        boxes.append(Outline(left, round(right - left, 2), bottom, height, mark.item))
    ticks = _ticks(start, start + seconds, width // 60)
    unit, name = (1000, "kHz") if top > 2000 else (1, "Hz")
    return DrawnSpectrogram(
        width,
        _shades(decibels),
        boxes,
        [(_per_cent(time - start, seconds), f"{time:.10g} s") for time in ticks],
        [(_per_cent(hertz, top), f"{hertz / unit:g} {name}") for hertz in _ticks(0.0, top, 5)],
        top,
    )


def _decibels(samples: np.ndarray, size: int, width: int) -> np.ndarray:
    """[frequencies, columns].

    Frames overlap and a column keeps its loudest, so no click falls between two pixels.
    """
    per_column = math.ceil(2 * len(samples) / size / width)
    count = width * per_column
    centres = (np.arange(count) + 0.5) * len(samples) / count
    # Zeros would draw a click.
    padded = np.pad(np.nan_to_num(samples - samples.mean()), (size // 2, size), "reflect")
    frames = sliding_window_view(padded, size)[centres.astype(int)]
    frames *= np.hanning(size).astype(np.float32)
    points = max(2 ** math.ceil(math.log2(size)), 2 * ROWS)
    magnitudes = np.abs(np.fft.rfft(frames, points)[:, :-1])
    return 20 * np.log10(magnitudes.reshape(width, per_column, -1).max(1).T + 1e-12)


def _sounding_rows(decibels: np.ndarray) -> int:
    """Empty octaves at the top are cut whole."""
    peaks = decibels.max(1)
    highest = int(np.flatnonzero(peaks >= peaks.max() - SOUNDING_DB)[-1])
    return max(1 << highest.bit_length(), len(peaks) // 8)


def _shades(decibels: np.ndarray) -> np.ndarray:
    """Bytes, highest frequency first. The background is white, and the loudest sound black."""
    if len(decibels) > 2 * ROWS:
        decibels = np.maximum.reduceat(decibels, np.arange(ROWS) * len(decibels) // ROWS)
    loudest = decibels.max()
    depth = np.clip(loudest - np.median(decibels), MIN_RANGE_DB, MAX_RANGE_DB)
    lightness = np.clip((loudest - decibels[::-1]) / depth, 0, 1)
    if not np.ptp(decibels):  # silence
        lightness.fill(1)
    return (np.round(lightness * (GREYS - 1)) * 255 / (GREYS - 1)).astype(np.uint8)


def _ticks(first: float, last: float, most: int) -> list[float]:
    """Round values, 1, 2 or 5 times a power of ten apart.

    matplotlib would find them too, but takes longer to import than a report's pictures to draw.
    """
    least = (last - first) / max(most, 3)
    power = 10 ** math.floor(math.log10(least))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    return [number * step for number in range(math.ceil(first / step), math.floor(last / step) + 1)]


def _per_cent(part: float, whole: float) -> float:
    return round(min(max(100 * float(part) / whole, 0.0), 100.0), 2)
