"""A clip as the listening page holds it: an MP3, a spectrogram, and how far to slow it."""

import base64
import io
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from torchcrowd.data.audio import Clip, probe, seek_audio
from torchcrowd.errors import InputError
from torchcrowd.parallel import Progress, side_by_side
from torchcrowd.report.excerpts import (
    HIGHEST_AUDIBLE_RATE,
    PLAYBACK_RATE,
    draw_samples,
    encode_mp3,
)

MAX_BYTES = 300e6
MAX_SAMPLES = 600 * 48_000  # a browser holds a sound decoded, and a phone has little memory
MAX_MARGIN = 1.0  # seconds
JPEG_QUALITY = 50
PITCH_BANDS = 256

# Sounds above SHRILL Hz are slowed down to COMFORTABLE. Brief ones are slowed up to BRIEF seconds,
# but not to a rumble.
SHRILL, COMFORTABLE, RUMBLE = 10_000, 6_000, 500
BRIEF, MAX_SLOWED_FOR_BREVITY = 0.15, 4
MAX_SLOWED = 32


class Excerpt(NamedTuple):
    """A clip to be heard.

    Its `margin` on each side is a multiple of its length; `width` is its picture's.
    """

    clip: Clip
    margin: float = 0.0
    width: int = 640


class Sound(NamedTuple):
    """`span` is the clip within the `seconds` that are held.

    The MP3 is `stretch` times longer, to hold ultrasound. The last four fields mark the picture.
    """

    mp3: bytes
    jpeg: bytes
    seconds: float
    span: tuple[float, float]
    stretch: int
    pitch: float
    box: dict
    top: float
    times: Any
    frequencies: Any


def prepare_sounds(
    excerpts: list[Excerpt], progress: Progress
) -> tuple[dict[Excerpt, Sound], list[str]]:
    """Those that can be played, and what is wrong with each of the others."""

    def attempt(excerpt: Excerpt) -> Sound | str:
        try:
            return prepare_sound(excerpt)
        except InputError as error:
            return str(error)

    sounds, faults, size = {}, [], 0
    for done, sound in enumerate(side_by_side(attempt, excerpts, torch.device("cpu"))):
        if isinstance(sound, str):
            faults.append(sound)
        else:
            sounds[excerpts[done]] = sound
            size += len(sound.mp3 + sound.jpeg) * 4 // 3
        if size > MAX_BYTES:
            raise InputError(
                f"The first {len(sounds):,} sounds pass a page's limit of {MAX_BYTES / 1e6:.0f} "
                "MB. Lower --count."
            )
        progress("Preparing sounds", done + 1, len(excerpts))
    return sounds, faults


def prepare_sound(excerpt: Excerpt) -> Sound:
    """Times count from the excerpt's beginning, so nothing shows where it came from."""
    clip = excerpt.clip
    info = probe(clip.path)
    start, length = clip.start or 0.0, clip.seconds(info)
    if length * info.rate > MAX_SAMPLES:
        raise InputError(
            f"{clip.path}: {length:,.0f} s is too long for one item; the limit at this rate is "
            f"{MAX_SAMPLES / info.rate:,.0f} s. `features --clip_seconds` lists shorter clips in "
            "clips.csv."
        )
    margin = min(excerpt.margin * length, MAX_MARGIN)
    first = max(start - margin, 0.0)
    samples = np.nan_to_num(
        seek_audio(replace(clip, start=first, end=start + length + margin), info.rate)
    )
    seconds = len(samples) / info.rate
    span = (start - first, min(start - first + length, seconds))
    within = samples[round(span[0] * info.rate) : round(span[1] * info.rate)]
    if not len(within):
        raise InputError(f"{clip.path}: there is no sound at {start:g} s.")

    pitch = _pitch(within, info.rate, clip)
    stretch = _power_of_two(info.rate / PLAYBACK_RATE) if pitch > SHRILL else 1
    mark = replace(clip, item="", start=span[0], end=span[1])
    drawing = draw_samples(samples, info.rate, 0.0, {mark: 0}, excerpt.width)
    picture = io.BytesIO()
    # A fifth the size of a PNG.
    Image.fromarray(drawing.shades).save(picture, "JPEG", quality=JPEG_QUALITY)
    mp3 = encode_mp3([samples], round(info.rate / stretch), float(np.abs(samples).max()))
    marks = drawing.boxes[0]._asdict(), drawing.top, drawing.times, drawing.frequencies
    return Sound(mp3, picture.getvalue(), seconds, span, stretch, pitch, *marks)


def sound_data(sounds: dict[Excerpt, Sound], progress: Progress) -> Iterator[dict]:
    """What player.js reads of each, as it is asked for."""
    for done, (sound, slowdown) in enumerate(
        zip(sounds.values(), slowdowns(sounds.values()), strict=True)
    ):
        encoded = {
            name: base64.b64encode(getattr(sound, name)).decode() for name in ("mp3", "jpeg")
        }
        yield sound._asdict() | encoded | {"slowdown": slowdown}
        progress("Writing the page", done + 1, len(sounds))


def slowdowns(sounds: Collection[Sound]) -> list[int]:
    """How many times slower to play each.

    They share a speed, to be compared, unless one would then be inaudible.
    """
    pitch = float(np.median([sound.pitch for sound in sounds]))
    seconds = float(np.median([sound.span[1] - sound.span[0] for sound in sounds]))
    shared = min(_power_of_two(BRIEF / seconds), MAX_SLOWED_FOR_BREVITY)
    while shared > 1 and pitch / shared < RUMBLE:
        shared //= 2
    shared = max(shared, _slowdown_to_hear(pitch))
    return [
        shared if sound.pitch / shared <= SHRILL else _slowdown_to_hear(sound.pitch)
        for sound in sounds
    ]


def _pitch(samples: np.ndarray, rate: int, clip: Clip) -> float:
    """The middle of the clip's box, or else the peak of power per octave, which ignores rumble."""
    if clip.high:
        return ((clip.low or 0.0) + clip.high) / 2
    size = 2 * PITCH_BANDS
    frames = np.pad(samples - samples.mean(), (0, -len(samples) % size)).reshape(-1, size)
    power = (np.abs(np.fft.rfft(frames * np.hanning(size).astype(np.float32))) ** 2).mean(0)
    frequencies = np.fft.rfftfreq(size, 1 / rate)
    loudest = float(frequencies[np.argmax(power * frequencies)])
    # Such a rate is chosen for ultrasound, which may well be fainter than the audible noise.
    return max(loudest, rate / 8) if rate > HIGHEST_AUDIBLE_RATE else loudest


def _slowdown_to_hear(pitch: float) -> int:
    return min(_power_of_two(pitch / COMFORTABLE), MAX_SLOWED) if pitch > SHRILL else 1


def _power_of_two(minimum: float) -> int:
    return 2 ** math.ceil(math.log2(max(minimum, 1)))
