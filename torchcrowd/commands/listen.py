"""`listen`: one page on which a person hears what a run is least sure of, and answers."""

import shlex

import pandas as pd

from torchcrowd.errors import InputError, length_of, listing, number_of
from torchcrowd.report.listening import prepare_sounds, write_form
from torchcrowd.report.page import Outcome, Section
from torchcrowd.review.forms import make_form
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import ListenConfig

MAX_MAILED_MB = 18  # attachments grow by a third, and 25 MB is a usual limit


def run(config: ListenConfig, context: Context) -> Outcome:
    form = make_form(config, context)
    form = form._replace(instructions=config.instructions or form.instructions)
    sounds, faults = prepare_sounds(form.excerpts(), context.progress)
    form = form.with_only(sounds)
    if faults:
        fact = (
            f"{len(faults):,} of {len(sounds) + len(faults):,} sounds cannot be played: "
            f"{listing(dict.fromkeys(faults), 3)}"
        )
        if not form.cards:
            raise InputError(f"{fact}\nMend them.")
        if not config.skip_bad:
            raise InputError(f"{fact}\nMend them, or pass --skip_bad true to leave them out.")
        context.warn(f"{fact} They are left out.")

    page = context.folder / "listen.html"
    write_form(form, sounds, config.annotator, page, context.progress)
    queue = pd.DataFrame(card.about for card in form.cards)

    seconds = sum(sound.seconds for sound in sounds.values())
    megabytes = page.stat().st_size / 1e6
    if megabytes > MAX_MAILED_MB:
        context.warn(
            "listen.html is too large for most e-mail. Share it in another way, or lower --count."
        )
    command = shlex.join(map(str, form.next_step))
    finding = (
        f"listen.html holds {number_of(len(queue), 'items')}, with {length_of(seconds)} of "
        f"sound ({megabytes:,.1f} MB), and needs no other file. It holds the recordings "
        "themselves, so send it only to those who may hear them."
    )
    advice = (
        "Open or send $RUN/listen.html. With the file that it saves as SAVED.csv, "
        f"go on with:\n  torchcrowd {command}"
    )
    legend = "In the page's order. Keep this from the raters."
    figures = {"items": len(queue), "minutes": seconds / 60, "megabytes": megabytes}
    return Outcome(
        f"{len(queue):,} to listen to, in listen.html",
        {"queue.csv": queue},
        metrics=figures,
        sections=[Section("Queue", [legend, queue], finding, advice)],
        headline=figures,
    )
