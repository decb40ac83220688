"""The listening page for ratings: after `train` or `aggregate`, or to start a study.

It is blind.
"""

import json
import math
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions, DatasetOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets import answers
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import stack_traits
from torchcrowd.options import changed_flags, subset
from torchcrowd.report.listening.form import NEXT_RUN, SAVED, Card, Form, Question, choice, slider
from torchcrowd.report.listening.sounds import Excerpt
from torchcrowd.review.places import as_list
from torchcrowd.review.queue import first_items, next_items
from torchcrowd.runs.config import build_config, read_request
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import ListenConfig

EARLIER = "earlier.csv"


def new_study(config: ListenConfig, context: Context) -> Form:
    if config.audio is None or (config.classes is None) == (config.range is None):
        raise InputError(
            "Name a finished run: torchcrowd listen RUN. Or start a study with --audio, and either "
            '--classes "[calm,angry]" or --range "[0,100]".'
        )
    manifest = read_manifest(config.audio, config)
    for note in manifest.notes:
        context.say(note)
    queue = first_items(
        manifest.items, config.annotator, config.count, panel=config.panel, seed=config.seed
    )
    clips = {clip.item: clip for clip in manifest.clips}
    questions = [
        _question(trait, config.classes, config.range) for trait in config.traits or [ONLY_TRAIT]
    ]

    flags = {flag: getattr(config, flag) for flag in changed_flags(subset(config, AudioOptions))}
    flags |= {"scale": "continuous"} if config.classes is None else {"classes": config.classes}
    next_step = ["train", "--labels", SAVED]
    for flag, value in flags.items():
        next_step += [
            f"--{flag}",
            str(value) if isinstance(value, str | Path) else json.dumps(value, ensure_ascii=False),
        ]
    return _form(queue, [clips[item] for item in queue["item"]], questions, next_step, config)


def after_run(config: ListenConfig, context: Context) -> Form:
    assert config.run is not None and config.out is not None
    request = read_request(config.run / "config.yaml")
    earlier = subset(build_config(request.command, request.flags), DatasetOptions)
    if (config.audio or earlier.audio) is None:
        raise InputError(f"{config.run} was run without recordings. Pass them with --audio.")
    queue = next_items(
        config.run,
        config.annotator,
        config.count,
        audio=subset(config, AudioOptions),
        retests=config.retests,
        panel=config.panel,
        seed=config.seed,
        device=context.device,
        say=context.say,
    )
    assert queue.clips is not None
    _check_scale_flags(queue.traits, config)
    questions = [_question_like(trait, ratings, config) for trait, ratings in queue.traits.items()]

    labels: list[Path] = as_list(earlier.labels)
    if not labels:  # They were in the manifest or the features, which --labels would set aside.
        _write_ratings(queue.traits, context.folder / EARLIER)
        labels = [config.out / EARLIER]
    elif config.out / EARLIER in labels:  # It must outlive the run that this one replaces.
        shutil.copy(config.out / EARLIER, context.folder)
    next_step = ["run", config.run / "config.yaml", "--labels", *labels, SAVED, "--out", NEXT_RUN]
    if earlier.raters and config.annotator not in earlier.raters:
        next_step += ["--raters", *earlier.raters, config.annotator or "NAME"]
    return _form(queue.table, queue.clips, questions, next_step, config)


def _form(
    queue: pd.DataFrame,
    clips: Sequence[Clip],
    questions: list[Question],
    next_step: Sequence[object],
    config: ListenConfig,
) -> Form:
    """Each rater has an order of their own, so that tiredness and contrast do not fall on the same
    items.
    """
    rng = np.random.default_rng([config.seed, zlib.crc32((config.annotator or "").encode())])
    rows = queue.to_dict("records")
    cards = [
        Card([Excerpt(clips[row])], [{"item": rows[row]["item"]}], rows[row])
        for row in rng.permutation(len(rows))
    ]
    has_traits = [question.trait for question in questions] != [ONLY_TRAIT]
    return Form(
        mode="ratings",
        title="Listen and rate",
        instructions=config.instructions or "",
        questions=questions,
        cards=cards,
        columns=[column for column in answers.COLUMNS if has_traits or column != "trait"],
        next_step=next_step,
        annotator=config.annotator,
    )


def _question(
    trait: str, classes: Sequence[str] | None, limits: tuple[float, float] | None
) -> Question:
    text = "Your answer" if trait == ONLY_TRAIT else trait
    if classes is not None:
        return choice(text, trait, classes)
    assert limits is not None
    return slider(text, trait, *limits)


def _question_like(trait: str, ratings: Ratings, config: ListenConfig) -> Question:
    """The run's classes, or a slider over the round numbers around its ratings."""
    if ratings.classes is not None:
        return _question(trait, config.classes or list(map(str, ratings.classes)), None)
    low, high = float(ratings.value.min()), float(ratings.value.max())
    digits = -math.floor(math.log10(high - low or 1))
    unit = 10.0**-digits
    around = (
        round(math.floor(low / unit + 1e-9) * unit, digits),
        round(math.ceil(high / unit - 1e-9) * unit, digits),
    )
    return _question(trait, None, config.range or around)


def _check_scale_flags(traits: dict[str, Ratings], config: ListenConfig) -> None:
    classes = [
        str(name)
        for ratings in traits.values()
        if ratings.classes is not None
        for name in ratings.classes
    ]
    if config.range and all(ratings.classes is not None for ratings in traits.values()):
        raise InputError(
            f"--range would go unused: the ratings of {config.run} are classes. Drop it."
        )
    if config.classes and not classes:
        raise InputError(
            f"--classes would go unused: the ratings of {config.run} are continuous. Drop it."
        )
    if config.classes and (absent := sorted(set(classes) - set(config.classes))):
        raise InputError(
            f"--classes lacks {listing(absent)}, which earlier raters could choose. List every "
            "class."
        )


def _write_ratings(traits: dict[str, Ratings], path: Path) -> None:
    frames = {trait: ratings.to_frame() for trait, ratings in traits.items()}
    write_table(stack_traits(frames).drop(columns="count", errors="ignore"), path)
