"""A form, which says what is asked about which sounds, as one HTML file that needs no network.

The page holds each clip as an MP3 and a spectrogram, with how far to slow it. Its markup, style and
scripts are in listening_page/.
"""

import hashlib
import json
import math
import secrets
from base64 import b64encode
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2
import numpy as np

from torchcrowd.data.audio import Clip, probe, seek_blocks
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.devices import CPU
from torchcrowd.errors import InputError
from torchcrowd.parallel import Progress, counted, side_by_side
from torchcrowd.report.excerpts import (
    HIGHEST_AUDIBLE_RATE,
    PLAYBACK_RATE,
    draw_samples,
    encode_mp3,
    grey_image,
)

MAX_BYTES = 300e6
BYTES_A_SECOND, BYTES_A_COLUMN = 10_700, 25  # of an MP3 and of a picture, in base64
MAX_SAMPLES = 600 * 48_000  # a browser holds a sound decoded, and a phone has little memory
MAX_DRAWN_SAMPLES = 2**21  # drawing needs them all at once
MAX_MARGIN = 1.0  # seconds
PITCH_BANDS = 256

# Sounds above SHRILL Hz are slowed down to COMFORTABLE. Brief ones are slowed up to BRIEF seconds,
# but not to a rumble.
SHRILL, COMFORTABLE, RUMBLE = 10_000, 6_000, 500
BRIEF, MAX_SLOWED_FOR_BREVITY = 0.15, 4
MAX_SLOWED = 32

SCRIPTS = "answers.js", "player.js", "questions.js", "cards.js", "main.js"
LETTERS = "abcdefghijklmnopqrstuvwxyz"
KEYS = "1234567890" + LETTERS
MIN_SLIDER_STEPS = 40


class Excerpt(NamedTuple):
    """A clip to be heard.

    Its `margin` on each side is a multiple of its length. Without a `width`, it has no picture.
    """

    clip: Clip
    margin: float = 0.0
    width: int = 0


class Sound(NamedTuple):
    """An excerpt, measured. `span` is its clip within the `seconds` that are `held`."""

    held: Clip
    rate: int
    seconds: float
    span: tuple[float, float]
    pitch: float
    peak: float

    @property
    def stretch(self) -> int:
        """How many times longer its MP3 is, to hold ultrasound."""
        return _power_of_two(self.rate / PLAYBACK_RATE) if self.pitch > SHRILL else 1


def prepare_sounds(
    excerpts: list[Excerpt], progress: Progress
) -> tuple[dict[Excerpt, Sound], list[str]]:
    """Those that can be played, and what is wrong with each of the others. Nothing is encoded."""
    faults = {}

    def attempt(stage: Callable[[Excerpt], Sound], excerpt: Excerpt) -> Sound | None:
        try:
            return stage(excerpt)
        except InputError as error:
            faults[excerpt] = str(error)
            return None

    # Headers refuse most oversized pages at once. Only samples show which sounds are stretched.
    for stage, name in (_outline, "Finding sounds"), (_measure, "Measuring sounds"):
        results = side_by_side(partial(attempt, stage), excerpts, CPU)
        pairs = counted(zip(excerpts, results, strict=True), progress, name, len(excerpts))
        sounds = {excerpt: sound for excerpt, sound in pairs if sound}
        _check_size(sounds)
    return sounds, [faults[excerpt] for excerpt in excerpts if excerpt in faults]


def _outline(excerpt: Excerpt) -> Sound:
    """As the file's header has it, without a pitch or a peak."""
    clip = excerpt.clip
    info = probe(clip.path)
    start, length = clip.offset, clip.seconds(info)
    if length * info.rate > MAX_SAMPLES:
        raise InputError(
            f"{clip.path}: {length:,.0f} s is too long for one item; the limit at this rate is "
            f"{MAX_SAMPLES / info.rate:,.0f} s. `features --clip_seconds` lists shorter clips in "
            "clips.csv."
        )
    margin = min(excerpt.margin * length, MAX_MARGIN)
    first, last = max(start - margin, 0.0), start + length + margin
    held = replace(clip, start=first, end=last)
    return Sound(held, info.rate, last - first, (start - first, start - first + length), 0.0, 0.0)


def _measure(excerpt: Excerpt) -> Sound:
    sound = _outline(excerpt)
    first, last = (round(time * sound.rate) for time in sound.span)
    count, peak, power = 0, 0.0, np.zeros(PITCH_BANDS + 1)
    for block in _blocks(sound):
        within = block[max(first - count, 0) : max(last - count, 0)]
        if len(within):
            power += _power(within)
        peak = float(np.abs(block).max(initial=peak))
        count += len(block)
    if min(count, last) <= first:
        raise InputError(f"{sound.held.path}: there is no sound at {excerpt.clip.offset:g} s.")
    seconds = count / sound.rate
    span = sound.span[0], min(sound.span[1], seconds)
    pitch = _pitch(power, sound.rate, excerpt.clip)
    return sound._replace(seconds=seconds, span=span, pitch=pitch, peak=peak)


def _check_size(sounds: dict[Excerpt, Sound]) -> None:
    sizes = np.cumsum(
        [
            BYTES_A_SECOND * sound.seconds * sound.stretch + BYTES_A_COLUMN * excerpt.width
            for excerpt, sound in sounds.items()
        ]
    )
    if (sizes > MAX_BYTES).any():
        raise InputError(
            f"These {len(sizes):,} sounds need {sizes[-1] / 1e6:,.0f} MB, and a page's limit of "
            f"{MAX_BYTES / 1e6:.0f} MB holds {(sizes <= MAX_BYTES).sum():,} of them. Lower --count."
        )


def sound_data(sounds: dict[Excerpt, Sound], progress: Progress) -> Iterator[dict]:
    """What player.js reads of each, encoded as it is asked for."""
    encoded = side_by_side(lambda excerpt: _encode(sounds[excerpt], excerpt.width), sounds, CPU)
    pairs = zip(encoded, slowdowns(sounds.values()), strict=True)
    for data, slowdown in counted(pairs, progress, "Writing the page", len(sounds)):
        yield data | {"slowdown": slowdown}


def _encode(sound: Sound, width: int) -> dict:
    """Times count from the excerpt's beginning, so nothing shows where it came from."""
    data: dict = {"seconds": sound.seconds, "span": sound.span, "stretch": sound.stretch}
    blocks: Iterable[np.ndarray] = _blocks(sound)
    if width and sound.seconds * sound.rate <= MAX_DRAWN_SAMPLES:
        blocks = list(blocks)
        mark = replace(sound.held, item="", start=sound.span[0], end=sound.span[1])
        drawing = draw_samples(np.concatenate(blocks), sound.rate, 0.0, [mark], width)
        picture = grey_image(drawing.shades, "JPEG")  # a fifth the size of a PNG
        data |= {
            "jpeg": b64encode(picture).decode(),
            "box": drawing.boxes[0]._asdict(),
            "top": drawing.top,
            "times": drawing.times,
            "frequencies": drawing.frequencies,
        }
    mp3 = encode_mp3(blocks, round(sound.rate / sound.stretch), sound.peak)
    return data | {"mp3": b64encode(mp3).decode()}


def _blocks(sound: Sound) -> Iterator[np.ndarray]:
    return map(np.nan_to_num, seek_blocks(sound.held, sound.rate))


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


def _power(samples: np.ndarray) -> np.ndarray:
    size = 2 * PITCH_BANDS
    frames = np.pad(samples - samples.mean(), (0, -len(samples) % size)).reshape(-1, size)
    return (np.abs(np.fft.rfft(frames * np.hanning(size).astype(np.float32))) ** 2).sum(0)


def _pitch(power: np.ndarray, rate: int, clip: Clip) -> float:
    """The middle of the clip's box, or else the peak of power per octave, which ignores rumble."""
    if clip.high:
        return ((clip.low or 0.0) + clip.high) / 2
    frequencies = np.fft.rfftfreq(2 * PITCH_BANDS, 1 / rate)
    # Hiss is loudest in the top octave, and must not slow a noisy voice.
    above_hiss = np.maximum(power - 2 * np.quantile(power, 0.25), 0)
    loudest = float(frequencies[np.argmax(above_hiss * frequencies)])
    # Such a rate is chosen for ultrasound, which may well be fainter than the audible noise.
    return max(loudest, rate / 8) if rate > HIGHEST_AUDIBLE_RATE else loudest


def _slowdown_to_hear(pitch: float) -> int:
    return min(_power_of_two(pitch / COMFORTABLE), MAX_SLOWED) if pitch > SHRILL else 1


def _power_of_two(minimum: float) -> int:
    return 2 ** math.ceil(math.log2(max(minimum, 1)))


class Card(NamedTuple):
    """One screen. Answers complete its `rows`, which begin with one for each sound.

    `about` stays off the page.
    """

    sounds: list[Excerpt]
    rows: list[dict]
    about: dict
    title: str = ""
    example: Excerpt | None = None


class Form(NamedTuple):
    """`mode` says how answers become rows (see answers.js); `other_rows` are saved as they are.

    A question has a `kind` (see questions.js), a `text` and perhaps a `trait`.
    `next_step` is the command that reads the saved table, and stays off the page. `labels` are
    those in use, which the page offers.
    """

    mode: Literal["ratings", "verdicts", "names"]
    questions: list[dict]
    cards: list[Card]
    columns: list[str]
    next_step: list
    other_rows: Sequence[dict] = ()
    labels: Sequence[str] = ()
    instructions: str | None = None

    def excerpts(self) -> list[Excerpt]:
        """Each once, though many cards may share an example."""
        used = (excerpt for card in self.cards for excerpt in (*card.sounds, card.example))
        return list(dict.fromkeys(filter(None, used)))

    def with_only(self, playable: Collection[Excerpt]) -> "Form":
        """The row of a sound that cannot be played goes last, and a card with none is dropped."""
        cards = []
        for card in self.cards:
            lost = [k for k, sound in enumerate(card.sounds) if sound not in playable]
            order = sorted(range(len(card.rows)), key=lost.__contains__)
            sounds = [sound for sound in card.sounds if sound in playable]
            if sounds:
                cards.append(card._replace(sounds=sounds, rows=[card.rows[k] for k in order]))
        return self._replace(cards=cards)


def choice(trait: str, classes: Sequence[str]) -> dict:
    """A button with a key for each class, or a list if there are too many.

    Classes are numbered in order, unless some are numbers or letters: 3 must answer only 3.
    """
    names = [name.lower() for name in classes]
    if sorted(names) == ["no", "yes"]:
        names = [name[0] for name in names]
    spelt = {key for key in KEYS if names.count(key) == 1}
    has_numbers = any(name.lstrip("+-").replace(".", "").isdigit() for name in names)
    spare = (key for key in (LETTERS if has_numbers else KEYS) if key not in spelt)
    keys = [name if name in spelt else next(spare, "") for name in names]
    kind = "choice" if len(classes) <= len(KEYS) else "list"
    options = list(zip(keys, classes, strict=True))
    return _question(kind, trait, {"classes": classes}, options=options)


def slider(trait: str, ends: Any) -> dict:
    low, high = ends
    step = 10.0 ** math.floor(math.log10((high - low) / MIN_SLIDER_STEPS))
    return _question("slider", trait, {"range": ends}, limits=(low, high, step))


def _question(kind: str, trait: str, scale: dict, **details: object) -> dict:
    """The `scale` is saved with each rating, for the next round."""
    text = "Your answer" if trait == ONLY_TRAIT else trait
    saved = json.dumps(scale, ensure_ascii=False)
    return {"kind": kind, "text": text, "trait": trait, "scale": saved} | details


def write_form(
    form: Form, sounds: dict[Excerpt, Sound], annotator: str | None, path: Path, progress: Progress
) -> None:
    """A sound at a time. A browser files answers under the page's id, which no other page has."""
    numbers: dict = {excerpt: number for number, excerpt in enumerate(sounds)}
    cards = [
        {
            "title": card.title,
            "rows": card.rows,
            "sounds": [numbers[excerpt] for excerpt in card.sounds],
            "example": numbers.get(card.example),
        }
        for card in form.cards
    ]
    data = form._asdict()
    data.update(id=f"page-{secrets.token_hex(6)}", annotator=annotator, cards=cards)
    del data["next_step"]  # it names the sender's files
    script = "\n".join(map(_asset, SCRIPTS))
    template = jinja2.Template(
        _asset("page.html"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = template.stream(
        form=form,
        data=data,
        sounds=sound_data(sounds, progress),
        style=_asset("page.css"),
        script=script,
        script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    page.dump(str(path))


def _asset(name: str) -> str:
    return files(__package__).joinpath("listening_page", name).read_text("utf-8")
