"""What a listening page asks, about which sounds, and the table that its answers complete."""

import math
import string
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torchcrowd.report.listening.sounds import Excerpt

KEYS = "1234567890" + string.ascii_lowercase
SLIDER_STEPS = 40  # at least
SAVED, NEXT_RUN = "SAVED.csv", "NEW_FOLDER"  # what the user fills in, in a `next_step`

Row = dict[str, str]


@dataclass(frozen=True)
class Question:
    """A `choice` has a button for each of its `options`, which are (key, answer); a `list` has too
    many for that.

    A `slider` has `limits`: its lowest value, its highest and its step.
    """

    kind: Literal["choice", "list", "slider", "name"]
    text: str
    trait: str = ""
    options: Sequence[tuple[str, str]] = ()
    limits: tuple[float, float, float] | None = None


@dataclass(frozen=True)
class Card:
    """One screen. Answers complete its `rows`, which begin with one for each sound.

    `about` stays off the page.
    """

    sounds: Sequence[Excerpt]
    rows: Sequence[Row]
    about: Mapping[Any, Any]
    title: str = ""
    example: Excerpt | None = None

    def with_only(self, playable: Collection[Excerpt]) -> "Card":
        lost = [place for place, sound in enumerate(self.sounds) if sound not in playable]
        order = [place for place in range(len(self.rows)) if place not in lost] + lost
        return replace(
            self,
            sounds=[sound for sound in self.sounds if sound in playable],
            rows=[self.rows[place] for place in order],
            example=self.example if self.example in playable else None,
        )


@dataclass(frozen=True, kw_only=True)
class Form:
    """`mode` says how answers become rows (see answers.js); `other_rows` are saved as they are.

    `next_step` is the command that reads the saved table, and stays off the page.
    """

    mode: Literal["ratings", "verdicts", "names"]
    title: str
    instructions: str
    questions: Sequence[Question]
    cards: Sequence[Card]
    columns: Sequence[str]
    next_step: Sequence[object] = ()
    annotator: str | None = None
    other_rows: Sequence[Row] = ()

    def excerpts(self) -> list[Excerpt]:
        """Each once, though many cards may share an example."""
        used = (excerpt for card in self.cards for excerpt in (*card.sounds, card.example))
        return [excerpt for excerpt in dict.fromkeys(used) if excerpt is not None]

    def with_only(self, playable: Collection[Excerpt]) -> "Form":
        cards = [card.with_only(playable) for card in self.cards]
        return replace(self, cards=[card for card in cards if card.sounds])


def choice(text: str, trait: str, classes: Sequence[str]) -> Question:
    if len(classes) > len(KEYS):
        return Question("list", text, trait, [("", name) for name in classes])
    return Question("choice", text, trait, list(zip(_keys(classes), classes, strict=True)))


def slider(text: str, trait: str, low: float, high: float) -> Question:
    step = 10.0 ** math.floor(math.log10((high - low) / SLIDER_STEPS))
    return Question("slider", text, trait, limits=(low, high, step))


def _keys(classes: Sequence[str]) -> list[str]:
    """Classes are numbered in order, unless some are numbers or letters: the key 3 must not answer
    anything but 3.
    """
    names = [name.lower() for name in classes]
    if sorted(names) == ["no", "yes"]:
        return [name[0] for name in names]
    own = {name for name in names if len(name) == 1 and name in KEYS and names.count(name) == 1}
    has_numbers = any(name.lstrip("+-").replace(".", "").isdigit() for name in names)
    spare = (key for key in (string.ascii_lowercase if has_numbers else KEYS) if key not in own)
    return [name if name in own else next(spare, "") for name in names]
