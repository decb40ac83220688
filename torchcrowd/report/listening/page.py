"""A form, which says what is asked about which sounds, as one HTML file that needs no network."""

import base64
import hashlib
import json
import math
import string
from collections.abc import Collection, Sequence
from importlib.resources import files
from typing import Any, Literal, NamedTuple

import jinja2

from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.report.listening.sounds import Excerpt, Sound, slowdowns

SCRIPTS = "answers.js", "player.js", "questions.js", "cards.js", "main.js"
KEYS = "1234567890" + string.ascii_lowercase
MIN_SLIDER_STEPS = 40


class Question(NamedTuple):
    """A `choice` has a button for each of its `options`, (key, answer); a `list` has too many.

    A `slider` has `limits`: its lowest value, its highest and its step.
    """

    kind: Literal["choice", "list", "slider", "name"]
    text: str
    trait: str = ""
    options: Sequence = ()
    limits: tuple | None = None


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

    `next_step` is the command that reads the saved table, and stays off the page.
    """

    mode: Literal["ratings", "verdicts", "names"]
    questions: list[Question]
    cards: list[Card]
    columns: list[str]
    next_step: list
    other_rows: Sequence[dict] = ()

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


def choice(trait: str, classes: Sequence[str], text: str = "") -> Question:
    """Classes are numbered in order, unless some are numbers or letters: 3 must answer only 3."""
    text = text or _heading(trait)
    if len(classes) > len(KEYS):
        return Question("list", text, trait, [("", name) for name in classes])
    names = [name.lower() for name in classes]
    if sorted(names) == ["no", "yes"]:
        names = [name[0] for name in names]
    spelt = {name for name in names if names.count(name) == 1} & set(KEYS)
    has_numbers = any(name.lstrip("+-").replace(".", "").isdigit() for name in names)
    spare = (key for key in (string.ascii_lowercase if has_numbers else KEYS) if key not in spelt)
    keys = [name if name in spelt else next(spare, "") for name in names]
    return Question("choice", text, trait, list(zip(keys, classes, strict=True)))


def slider(trait: str, ends: Any) -> Question:
    low, high = ends
    step = 10.0 ** math.floor(math.log10((high - low) / MIN_SLIDER_STEPS))
    return Question("slider", _heading(trait), trait, limits=(low, high, step))


def _heading(trait: str) -> str:
    return "Your answer" if trait == ONLY_TRAIT else trait


def render_form(
    form: Form,
    sounds: dict[Excerpt, Sound],
    annotator: str | None,
    instructions: str | None,
    origin: str,
) -> str:
    """A browser files answers under the page's id, a digest of its data, sounds and `origin`."""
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
    data = {
        "mode": form.mode,
        "annotator": annotator,
        "questions": [question._asdict() for question in form.questions],
        "cards": cards,
        "columns": form.columns,
        "other_rows": form.other_rows,
    }
    digest = hashlib.sha256(json.dumps([origin, data]).encode())
    for sound in sounds.values():
        digest.update(sound.mp3)

    script = "\n".join(map(_asset, SCRIPTS))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(_asset("page.html")).render(
        form=form,
        instructions=instructions,
        data=data | {"id": f"page-{digest.hexdigest()[:12]}"},
        sounds=map(_sound_data, sounds.values(), slowdowns(sounds.values())),
        style=_asset("page.css"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _sound_data(sound: Sound, slowdown: int) -> dict:
    data = sound._asdict() | {"mp3": _base64(sound.mp3), "jpeg": _base64(sound.jpeg)}
    del data["pitch"]
    return data | {"slowdown": slowdown}


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
