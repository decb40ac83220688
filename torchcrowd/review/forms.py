"""What `listen` asks: ratings of items, verdicts on hits, or names for clusters."""

import json
import math
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.locating import span_digest
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import as_paths
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.answers import COLUMNS, LATER_COLUMNS, NO, YES
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.spans import as_manifest, span_clips
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError, listing, number_of
from torchcrowd.evaluation.prediction import stack_traits
from torchcrowd.events.marks import MATCHED_FILE
from torchcrowd.options import changed_flags, subset
from torchcrowd.report.listening import Card, Excerpt, Form, choice, slider
from torchcrowd.review.answers import (
    EXAMPLE,
    FILE_SPAN,
    ORIGIN,
    follow_moves,
    is_among,
    is_found,
    is_own,
    only_found,
    read_run_table,
    read_search,
    standing,
    with_first_hits,
)
from torchcrowd.review.clusters import read_members
from torchcrowd.review.queue import first_items, next_items
from torchcrowd.review.study import systems_of
from torchcrowd.runs.config import read_config
from torchcrowd.runs.context import Context
from torchcrowd.runs.folder import VERDICTS, command_of
from torchcrowd.runs.schema import ListenConfig, TrainConfig

COMMANDS = "train", "aggregate", "search", "discover", "segment", "predict"
RATING_FLAGS = "classes", "range", "traits", "panel", "retests"
SAVED = "SAVED.csv"  # stands for the file that the page saves
EARLIER = "earlier.csv"
ANSWER_COLUMNS = ["verdict", *ORIGIN, "seconds_heard"]
# An excerpt's margin, and the width of its picture.
HIT_VIEW, MEMBER_VIEW = (3.0, 480), (0.25, 200)
# A cluster's most typical members show what it is, and its least typical are the likely outliers.
TYPICAL, UNTYPICAL = 4, 8


def make_form(config: ListenConfig, context: Context) -> Form:
    if config.run is None:
        return _new_study(config, context)
    command = command_of(config.run)
    if command not in COMMANDS:
        raise InputError(
            f"{config.run} is not a finished run of {listing(COMMANDS)}. Name one or, to start a "
            "study, pass --audio."
        )
    if command in ("train", "aggregate"):
        return _next_ratings(config.run, config, context)
    for flag in changed_flags(config):
        if flag in RATING_FLAGS:
            raise InputError(
                f"--{flag} would go unused: it is for ratings, not for a run of {command}. Drop it."
            )
    if command == "predict":
        return _detections(config.run, config, context)
    form = (_hits if command == "search" else _names)(config.run, config, context)
    if config.audio:
        form.next_step.extend(["--audio", config.audio])
    return form


def _rerun(run: Path, *flags: object) -> list:
    return ["run", run / "config.yaml", *flags, SAVED, "--out", "NEW_FOLDER"]


def _new_study(config: ListenConfig, context: Context) -> Form:
    if config.audio is None or (config.classes is None) == (config.range is None):
        raise InputError(
            "Name a finished run: torchcrowd listen RUN. Or start a study with --audio, and either "
            '--classes "[calm,angry]" or --range "[0,100]".'
        )
    manifest = read_manifest(config.audio, config)
    context.say_all(manifest.notes)
    queue = first_items(
        manifest.items,
        config.annotator,
        config.count,
        panel=config.panel,
        systems=systems_of(manifest),
        seed=config.seed,
    )
    clips = [manifest.clips[row] for row in manifest.items.get_indexer(queue["item"])]
    questions = [
        choice(trait, config.classes) if config.classes else slider(trait, config.range)
        for trait in config.traits or [ONLY_TRAIT]
    ]

    flags = changed_flags(subset(config, AudioOptions))
    flags |= {"classes": config.classes} if config.classes else {"scale": "continuous"}
    next_step: list = ["train", "--labels", SAVED]
    for flag, value in flags.items():
        is_text = isinstance(value, str | Path)
        next_step += f"--{flag}", value if is_text else json.dumps(value, ensure_ascii=False)
    return _ratings(queue, clips, questions, next_step, config)


def _next_ratings(run: Path, config: ListenConfig, context: Context) -> Form:
    earlier = read_config(run)
    queue = next_items(
        run,
        config.annotator,
        config.count,
        audio=subset(config, AudioOptions),
        retests=config.retests,
        panel=config.panel,
        seed=config.seed,
        device=context.device,
        say=context.say,
    )
    if queue.clips is None:
        raise InputError(f"{run} was run without recordings. Pass them with --audio.")
    questions = _questions_like(queue.traits, queue.scales, config)

    assert config.out
    labels, copy = as_paths(earlier.labels), config.out / EARLIER
    audio: list = []
    if (run / MATCHED_FILE).exists():  # the ratings are of the events, not of the raw marks
        labels, audio = [], ["--audio", run / MATCHED_FILE]
    if not labels:  # They were in the manifest or the features, which --labels would set aside.
        table = stack_traits({trait: ratings.to_frame() for trait, ratings in queue.traits.items()})
        write_table(table.drop(columns="count", errors="ignore"), context.folder / EARLIER)
    elif copy in labels:  # It must outlive the run that this one replaces.
        shutil.copy(copy, context.folder)
    next_step = _rerun(run, *audio, "--labels", *labels or [copy])
    if earlier.raters and config.annotator not in earlier.raters:
        next_step += "--raters", *earlier.raters, config.annotator or "NAME"
    form = _ratings(queue.table, queue.clips, questions, next_step, config)
    return form._replace(instructions=queue.instructions)


def _questions_like(traits: dict[str, Ratings], scales: dict, config: ListenConfig) -> list[dict]:
    """For each trait, the scale of its last page.

    Failing that, the run's classes, or a slider between round numbers around its ratings.
    """
    questions, offered = [], set()
    for trait, ratings in traits.items():
        scale = scales.get(trait, {})
        if ratings.classes is None or "range" in scale:
            ends = config.range or scale.get("range") or _round_limits(ratings.value.numpy())
            questions.append(slider(trait, ends))
        else:
            classes = ratings.classes.astype(str).tolist()
            if set(classes).issubset(scale.get("classes", [])):
                classes = scale["classes"]
            offered.update(classes)
            questions.append(choice(trait, config.classes or classes))
    if config.range and not any("limits" in question for question in questions):
        raise InputError(
            f"--range would go unused: the ratings of {config.run} are classes. Drop it."
        )
    if config.classes and not offered:
        raise InputError(
            f"--classes would go unused: the ratings of {config.run} are continuous. Drop it."
        )
    if absent := offered.difference(config.classes or offered):
        raise InputError(
            f"--classes lacks {listing(sorted(absent))}, which earlier raters could choose. List "
            "every class."
        )
    return questions


def _round_limits(values: np.ndarray) -> tuple[float, float]:
    digits = -math.floor(math.log10(np.ptp(values) or 1))
    unit = 10.0**-digits
    steps = (values / unit).round(9)
    low, high = math.floor(steps.min()), math.ceil(steps.max())
    return round(low * unit, digits), round(high * unit, digits)


def _ratings(
    queue: pd.DataFrame,
    clips: list[Clip],
    questions: list[dict],
    next_step: list,
    config: ListenConfig,
) -> Form:
    """A blind page. Each rater has their own order, so fatigue and contrast fall on other items."""
    rng = np.random.default_rng([config.seed, zlib.crc32((config.annotator or "").encode())])
    cards = [
        Card([Excerpt(clip)], [{"item": row["item"], "digest": span_digest(clip)}], row)
        for clip, row in zip(clips, queue.to_dict("records"), strict=True)
    ]
    rng.shuffle(cards)
    has_traits = [question["trait"] for question in questions] != [ONLY_TRAIT]
    columns = [column for column in (*COLUMNS, *LATER_COLUMNS) if has_traits or column != "trait"]
    return Form("ratings", questions, cards, columns, next_step)


def hits_to_judge(run: Path) -> pd.DataFrame:
    """A search's hits that have no verdict: every query's best, then its second, and so on.

    Within a rank the best score leads, since a page may hold fewer hits than there are queries.
    """
    hits = read_run_table(run / "review.csv")
    hits = hits[~is_own(hits) & ~is_among(hits, _examples_and_verdicts(run)[1])]
    rank = hits.groupby("question").cumcount() + 1
    hits = hits.assign(item=hits.label + "#" + rank.astype(str))
    score = pd.to_numeric(hits.score, errors="coerce")
    return hits.iloc[np.lexsort((-score, rank))].reset_index(drop=True)


def _examples_and_verdicts(run: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    rows = read_search(run).reset_index(drop=True)
    verdicts = standing(rows[rows.answer != EXAMPLE])
    return with_first_hits(rows[rows.answer == EXAMPLE], verdicts), verdicts


def _hits(run: Path, config: ListenConfig, context: Context) -> Form:
    hits = hits_to_judge(run)
    if hits.empty:
        raise InputError(
            f"{run} has no hit without a verdict. Search again, perhaps with a higher --top_k."
        )
    examples, _ = _examples_and_verdicts(run)
    form = _verdicts(hits, examples, config, context, _rerun(run, "--queries", run))
    return form._replace(labels=sorted(set(examples.question)))


def _detections(run: Path, config: ListenConfig, context: Context) -> Form:
    """In turn, the least confident of the events, and the most confident of the rejected."""
    events, rejected = (read_run_table(run / name) for name in ("events.csv", "rejected.csv"))
    found = pd.concat([events, rejected], keys=[1, -1]).query("confidence != ''")
    side = found.index.get_level_values(0)
    rank = (found.confidence.astype(float) * side).groupby(side).rank(method="first")
    found = found.iloc[np.argsort(rank, kind="stable")]
    model = read_config(run).run
    unjudged = found[~is_among(found, standing(read_run_table(model / VERDICTS)))]
    if unjudged.empty:
        raise InputError(
            f"{run} has no detection of a class without a verdict. Give a run of predict --detect "
            "true, perhaps with a lower --threshold."
        )
    trained = read_config(model) if command_of(model) == "train" else TrainConfig()
    # Without --labels, a grader's were in its manifest of marks.
    marks = trained.audio if trained.audio and not trained.labels else "FILE_OF_MARKED_CALLS"
    next_step = ["train", "--detect", "true", "--audio", marks, "--labels", SAVED]
    if trained.detect:
        next_step = _rerun(model, "--labels", *as_paths(trained.labels))
    form = _verdicts(unjudged, found[:0], config, context, next_step)
    return form._replace(labels=sorted(set(found.label)))


def _verdicts(
    unjudged: pd.DataFrame,
    examples: pd.DataFrame,
    config: ListenConfig,
    context: Context,
    next_step: list,
) -> Form:
    """A query's hits come together, for the ear's sake, but not by rank, which would sway it."""
    hits = _playable(unjudged.head(config.count), config, context)
    hits = hits.sample(frac=1, random_state=config.seed)
    hits = hits.iloc[np.argsort(hits.label.factorize()[0], kind="stable")]
    context.say(
        f"The page asks about {len(hits):,} of the {len(unjudged):,} hits that have no verdict."
    )
    examples = _relocated(examples.drop_duplicates("question"), config).loc[is_found]
    example_of = dict(zip(examples.question, span_clips(examples), strict=True))
    rows = _saved_rows(hits.assign(query=hits.question), "query")
    cards = []
    for row, clip in zip(rows, span_clips(hits), strict=True):
        example = example_of.get(row["query"])
        beside = Excerpt(example, *HIT_VIEW) if example else None
        about = {"item": clip.item} | row
        cards.append(Card([Excerpt(clip, *HIT_VIEW)], [row], about, row["query"], beside))
    question = choice("", [YES, NO]) | {"text": "Is the boxed sound what was sought?"}
    return Form("verdicts", [question], cards, [*rows[0], *ANSWER_COLUMNS], next_step)


def _relocated(rows: pd.DataFrame, config: ListenConfig) -> pd.DataFrame:
    """Recordings that are not where the run found them are sought in --audio, or in the run's."""
    if config.run and not is_found(rows).all():
        options: Any = config if config.audio else read_config(config.run)
        with suppress(InputError):
            return follow_moves(rows, read_manifest(options.audio, options).clips)
    return rows


def _playable(rows: pd.DataFrame, config: ListenConfig, context: Context) -> pd.DataFrame:
    rows = _relocated(rows, config)
    remedy = "Say with --audio where they are now, or leave them out with --skip_bad true."
    return only_found(rows, remedy, config.skip_bad and is_found(rows).any(), context.warn)


def members_to_name(run: Path) -> pd.DataFrame:
    """A run's members, less its outliers: the largest cluster first, its most typical first."""
    members = read_members(run).query("answer == '' and cluster != ''")
    cluster, _ = members.cluster.factorize()
    order = np.lexsort((cluster, -np.bincount(cluster)[cluster]))
    return members.iloc[order].reset_index(drop=True)


def _names(run: Path, config: ListenConfig, context: Context) -> Form:
    """Clusters without a name come first. The page saves every member, so `train` can read it."""
    members = members_to_name(run)
    if members.empty:
        raise InputError(f"{run} found nothing, so there is nothing to name.")
    members = _playable(members, config, context).reset_index(drop=True)
    rows, clips = _saved_rows(members, "cluster", "item", "group"), span_clips(members)
    unnamed_first = members.sort_values("label", key=lambda names: names != "", kind="stable")
    clusters = unnamed_first.groupby(["cluster", "label"], sort=False).label
    cards, other_rows = [], []
    for number, ((cluster, name), labels) in enumerate(clusters):
        if number < config.count:
            hidden = labels.index[TYPICAL:-UNTYPICAL]
            shown = labels.index.drop(hidden)
            sounds = [Excerpt(clips[k], *MEMBER_VIEW) for k in shown]
            about = {"item": cluster, "label": name, "members": len(labels), "shown": len(shown)}
            part = f", of which {len(shown)} are shown" if len(hidden) else ""
            title = f"{cluster}, {number_of(len(labels), 'sounds')}{part}"
            cards.append(Card(sounds, [rows[k] for k in (*shown, *hidden)], about, title))
        elif name:
            other_rows += [rows[k] for k in labels.index]
    context.say(f"The page asks about {len(cards):,} of the {clusters.ngroups:,} clusters.")
    question = {"kind": "name", "text": "Its name"}
    next_step = _rerun(run, "--names", run)
    names = sorted(set(members.label) - {""})
    return Form(
        "names", [question], cards, [*rows[0], *ANSWER_COLUMNS], next_step, other_rows, names
    )


def _saved_rows(spans: pd.DataFrame, *others: str) -> list[dict]:
    """As text, without the columns that no row has."""
    table = as_manifest(spans.filter([*FILE_SPAN, "label", *others]))
    return table.dropna(axis=1, how="all").astype("str").fillna("").to_dict("records")
