"""A form and its sounds as one HTML file, which needs no server and no network."""

import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib.resources import files
from typing import Any

import jinja2

from torchcrowd.report.listening.form import Form
from torchcrowd.report.listening.sounds import Excerpt, Sound, slowdowns

SCRIPTS = ("answers.js", "player.js", "questions.js", "cards.js", "main.js")


def render_form(form: Form, sounds: Mapping[Excerpt, Sound], origin: str) -> str:
    """A browser files answers under the page's id, so that differs if anything does, `origin`
    included.
    """
    data = _form_data(form, {excerpt: number for number, excerpt in enumerate(sounds)})
    held = list(sounds.values())
    digest = hashlib.sha256(json.dumps([origin, data]).encode())
    for sound in held:
        digest.update(sound.mp3)

    script = "\n".join(map(_asset, SCRIPTS))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(_asset("page.html")).render(
        form=form,
        data=data | {"id": f"page-{digest.hexdigest()[:12]}"},
        sounds=map(_sound_data, held, slowdowns(held)),
        style=_asset("page.css"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _asset(name: str) -> str:
    return files("torchcrowd.report.listening").joinpath(name).read_text("utf-8")


def _form_data(form: Form, numbers: Mapping[Excerpt, int]) -> dict[str, Any]:
    cards = [
        {
            "title": card.title,
            "rows": card.rows,
            "sounds": [numbers[excerpt] for excerpt in card.sounds],
            "example": None if card.example is None else numbers[card.example],
        }
        for card in form.cards
    ]
    return {
        "mode": form.mode,
        "annotator": form.annotator,
        "questions": [asdict(question) for question in form.questions],
        "cards": cards,
        "columns": form.columns,
        "other_rows": form.other_rows,
    }


def _sound_data(sound: Sound, slowdown: int) -> dict[str, Any]:
    return {
        "mp3": _base64(sound.mp3),
        "jpeg": _base64(sound.jpeg),
        "seconds": sound.seconds,
        "span": sound.span,
        "stretch": sound.stretch,
        "slowdown": slowdown,
        "box": sound.drawing.boxes[0]._asdict(),
        "top": sound.drawing.top,
        "times": sound.drawing.times,
        "frequencies": sound.drawing.frequencies,
    }


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
