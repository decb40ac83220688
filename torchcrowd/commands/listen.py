"""`listen`: one page on which a person hears what a run is least sure of, and answers."""

import shlex
from collections.abc import Callable

import pandas as pd
import torch

from torchcrowd.commands import listen_ratings, listen_spans
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError, listing
from torchcrowd.options import changed_flags
from torchcrowd.parallel import side_by_side
from torchcrowd.report.listening.form import Form
from torchcrowd.report.listening.page import render_form
from torchcrowd.report.listening.sounds import Excerpt, Sound, prepare_sound
from torchcrowd.report.page import Preformatted, Section, Tabular
from torchcrowd.review.places import command_of
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.folder import RECEIPT
from torchcrowd.runs.schema import ListenConfig

PAGE = "listen.html"
MAILED_BYTES = 18e6  # attachments grow by a third, and 25 MB is a usual limit
MAX_BYTES = 300e6
RATING_FLAGS = ("audio", "classes", "range", "traits", "panel", "retests")

FORMS: dict[str, Callable[[ListenConfig, Context], Form]] = {
    "train": listen_ratings.after_run,
    "aggregate": listen_ratings.after_run,
    "search": listen_spans.hits,
    "discover": listen_spans.clusters,
    "segment": listen_spans.clusters,
}


def run(config: ListenConfig, context: Context) -> Outcome:
    form = _form(config, context)
    sounds = _prepare_sounds(form, config.skip_bad, context)
    form = form.with_only(sounds)
    # A later round may ask the same rater about the same items, and must not show the earlier
    # answers.
    origin = "" if config.run is None else (config.run / RECEIPT).read_text("utf-8")
    page = render_form(form, sounds, origin).encode()
    (context.folder / PAGE).write_bytes(page)
    queue = pd.DataFrame([card.about for card in form.cards])
    write_table(queue, context.folder / "queue.csv")

    minutes = sum(sound.seconds for sound in sounds.values()) / 60
    context.say(
        f"{PAGE} holds the recordings themselves ({len(sounds):,} sounds, {minutes:,.1f} minutes, "
        f"{len(page) / 1e6:,.1f} MB): send it only to those who may hear them. It needs no other "
        "file."
    )
    if len(page) > MAILED_BYTES:
        context.warn(
            f"{PAGE} is too large for most e-mail. Share it in another way, or lower --count."
        )
    command = shlex.join(["torchcrowd", *map(str, form.next_step)])
    context.say(f"With the file that it saves as SAVED.csv, go on with: {command}")
    figures = {"items": len(queue), "minutes": minutes, "megabytes": len(page) / 1e6}
    return Outcome(
        title=f"{len(queue):,} to listen to, in {PAGE}",
        metrics=figures,
        sections=[
            Section(
                "Next",
                [f"Open or send {PAGE}. With the file that it saves:", Preformatted(command)],
            ),
            Section("Queue", ["In the page's order. Keep this from the raters.", Tabular(queue)]),
        ],
        headline=figures,
    )


def _form(config: ListenConfig, context: Context) -> Form:
    if config.run is None:
        return listen_ratings.new_study(config, context)
    command = command_of(config.run)
    if command not in FORMS:
        raise InputError(
            f"{config.run} is not a finished run of {listing(FORMS)}. Name one or, to start a "
            "study, pass --audio."
        )
    unused = [flag for flag in changed_flags(config) if flag in RATING_FLAGS]
    if unused and FORMS[command] is not listen_ratings.after_run:
        raise InputError(
            f"--{unused[0]} would go unused: it is for ratings, not for a run of {command}. Drop "
            "it."
        )
    return FORMS[command](config, context)


def _prepare_sounds(form: Form, skip_bad: bool, context: Context) -> dict[Excerpt, Sound]:
    def attempt(excerpt: Excerpt) -> Sound | str:
        try:
            return prepare_sound(excerpt)
        except InputError as error:
            return str(error)

    excerpts = form.excerpts()
    sounds, faults, size = {}, [], 0
    for excerpt, made in zip(
        excerpts, side_by_side(attempt, excerpts, torch.device("cpu")), strict=True
    ):
        if isinstance(made, str):
            faults.append(made)
        else:
            sounds[excerpt] = made
            size += (len(made.mp3) + len(made.jpeg)) * 4 // 3
        if size > MAX_BYTES:
            raise InputError(
                f"The first {len(sounds):,} sounds pass a page's limit of {MAX_BYTES / 1e6:.0f} "
                "MB. Lower --count."
            )
        context.progress("Preparing sounds", len(sounds) + len(faults), len(excerpts))
    if faults:
        fact = (
            f"{len(faults):,} of {len(excerpts):,} sounds cannot be played: "
            f"{listing(dict.fromkeys(faults), 3)}"
        )
        can_go_on = bool(form.with_only(sounds).cards)
        if not (skip_bad and can_go_on):
            raise InputError(
                f"{fact}\nMend them{', or pass --skip_bad true to leave them out' * can_go_on}."
            )
        context.warn(f"{fact} They are left out.")
    return sounds
