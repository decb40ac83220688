"""A form, which says what is asked about which sounds, as one HTML file that needs no network."""

import base64
import hashlib
import json
import math
import secrets
from collections.abc import Collection, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2

from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.parallel import Progress
from torchcrowd.report.listening.sounds import Excerpt, Sound, sound_data

SCRIPTS = "answers.js", "player.js", "questions.js", "cards.js", "main.js"
LETTERS = "abcdefghijklmnopqrstuvwxyz"
KEYS = "1234567890" + LETTERS
MIN_SLIDER_STEPS = 40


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
    data = {
        "id": f"page-{secrets.token_hex(6)}",
        "instructions": form.instructions,
        "labels": form.labels,
        "mode": form.mode,
        "annotator": annotator,
        "questions": form.questions,
        "cards": cards,
        "columns": form.columns,
        "other_rows": form.other_rows,
    }
    script = "\n".join(map(_asset, SCRIPTS))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(_asset("page.html")).stream(
        form=form,
        data=data,
        sounds=sound_data(sounds, progress),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    page.dump(str(path))


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
