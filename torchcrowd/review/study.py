"""A finished `train` or `aggregate` run, read back: its items, rated or not, and the doubt about
each.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.commands.doubt import doubt_about, recordings_of
from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.ids import match_ids, near_matches
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions, DatasetOptions, Scale, TableOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.labels import read_answers, read_labels
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.options import changed_flags, subset
from torchcrowd.raters.priority import Doubt
from torchcrowd.runs.config import build_config, read_request

Say = Callable[[str], None]
# By trait: the `p_`, `expected` and `sd` columns of a table of predictions, with a row for each
# recording.
Beliefs = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Study:
    """Each trait's doubt covers all `items`, the rated ones first.

    `clips` has those with a recording, by item, and is None for a study without recordings.
    `options` are the run's.
    """

    items: pd.Index
    doubts: dict[str, Doubt]
    clips: dict[str, Clip] | None
    options: DatasetOptions


def read_study(run: Path, audio: AudioOptions, device: str, say: Say) -> Study:
    """The ratings are read again from the run's inputs.

    What is set in `audio` replaces the run's flags.
    """
    if not (run / "config.yaml").is_file() or not (run / "consensus.csv").is_file():
        raise InputError(
            f"{run} holds no consensus. Give the --out folder of one `train` or `aggregate` run."
        )
    request = read_request(run / "config.yaml")
    config = build_config(request.command, request.flags)
    options = subset(config, DatasetOptions)
    consensus = _read_beliefs(run / "consensus.csv")
    traits = _read_ratings(run, options, consensus)
    rated = next(iter(traits.values())).items

    changes = {flag: getattr(audio, flag) for flag in changed_flags(subset(audio, AudioOptions))}
    hearing = replace(options, **changes)
    clips = None if hearing.audio is None else _find_clips(rated, hearing, say)
    unrated = pd.Index(list(clips or []), dtype="str").difference(rated, sort=False)
    forecasts: Beliefs = {}
    if (run / "model").is_dir() and (len(unrated) or clips is None):
        forecasts, unrated = _forecast_unrated(run, rated, unrated, hearing, device, say)
    items = rated.append(unrated)

    held_out = _read_beliefs(run / "held_out.csv") if (run / "held_out.csv").is_file() else {}
    if options.clip_seconds is not None:
        consensus, held_out = _by_recording(consensus), _by_recording(held_out)
    doubts = {}
    for trait, ratings in traits.items():
        ratings = ratings.reindex(items)
        anchors = getattr(config, "anchors", None)
        answers = (
            None
            if anchors is None
            else read_answers(anchors, traits[trait], trait, options).numpy()
        )
        answers = None if answers is None else np.r_[answers, np.full(len(unrated), np.nan)]
        new = forecasts.get(trait)
        belief = _filled(_prediction([consensus[trait], new], ratings), ratings)
        forecast = _prediction([held_out.get(trait), new], ratings)
        doubts[trait] = doubt_about(ratings, belief, forecast=forecast, anchors=answers)
    return Study(items, doubts, clips, options)


def _read_beliefs(path: Path) -> Beliefs:
    table = open_table(path, TableOptions(item_column="item", decimal="point"))
    frame = pd.DataFrame({name: table.text(name) for name in table.columns})
    return _split_traits(frame)


def _split_traits(frame: pd.DataFrame) -> Beliefs:
    numbers = (
        frame.set_index("item")
        .filter(regex="^(p_|expected$|sd$)")
        .apply(pd.to_numeric, errors="coerce")
    )
    traits = frame["trait"].to_numpy() if "trait" in frame else np.full(len(frame), ONLY_TRAIT)
    return {
        trait: numbers[traits == trait].dropna(axis=1, how="all") for trait in pd.unique(traits)
    }


def _by_recording(beliefs: Beliefs) -> Beliefs:
    """Ratings are given to whole recordings, so the clips that were cut from one are averaged."""
    return {
        trait: frame.groupby(recordings_of(frame.index), sort=False).mean()
        for trait, frame in beliefs.items()
    }


def _classes_of(frame: pd.DataFrame) -> list[str]:
    return [column.removeprefix("p_") for column in frame if column.startswith("p_")]


def _scale_of(frame: pd.DataFrame) -> Scale:
    if not _classes_of(frame):
        return "continuous"
    return "ordinal" if "expected" in frame else "nominal"


def _read_ratings(run: Path, options: DatasetOptions, consensus: Beliefs) -> dict[str, Ratings]:
    """On the scale that the run settled on, which its flags may leave open."""
    frames = list(consensus.values())
    if len({_scale_of(frame) for frame in frames}) == 1:
        options = replace(options, scale=_scale_of(frames[0]))
    if len(frames) == 1 and options.scale == "ordinal" and not (options.classes or options.merge):
        options = replace(options, classes=_classes_of(frames[0]))
    try:
        if options.labels is None:
            traits = load_dataset(
                replace(options, clip_seconds=None, group="none"), labelled=True
            ).traits
        else:
            traits = read_labels(options.labels, options).traits
    except InputError as error:
        raise InputError(
            f"The ratings of {run} cannot be read again. Restore them, or rerun it.\n{error}"
        ) from error
    for trait, ratings in traits.items():
        classes = [] if ratings.classes is None else ratings.classes.astype("str")
        if trait not in consensus or not set(classes) <= set(_classes_of(consensus[trait])):
            raise InputError(
                f"The ratings of {run} have gained a class or a trait since it was made. Rerun it."
            )
    return traits


def _under_rated_ids(ids: pd.Index, rated: pd.Index, options: DatasetOptions) -> pd.Index:
    """The same items, called what the ratings call them."""
    rows = match_ids(rated, ids, options, options.audio or options.features)
    names = ids.to_numpy(object, copy=True)
    names[rows[rows >= 0]] = rated[rows >= 0]
    return pd.Index(names, dtype="str", name="item")


def _find_clips(rated: pd.Index, options: DatasetOptions, say: Say) -> dict[str, Clip]:
    assert options.audio is not None
    manifest = read_manifest(options.audio, options)
    items = _under_rated_ids(manifest.items, rated, options)
    if len(absent := rated.difference(items, sort=False)):
        hint = near_matches(absent, items.difference(rated, sort=False), options)
        say(
            f"{len(absent):,} of {len(rated):,} rated items are not in {options.audio} "
            f"({listing(absent, 5)}).{hint}"
        )
    return {
        item: replace(clip, item=item) for item, clip in zip(items, manifest.clips, strict=True)
    }


def _forecast_unrated(
    run: Path, rated: pd.Index, unrated: pd.Index, options: DatasetOptions, device: str, say: Say
) -> tuple[Beliefs, pd.Index]:
    """The forecasts that can be trusted, and the `unrated` recordings less the unusable ones.

    Without recordings, the unrated items are those of the feature table.
    """
    # An aggregate run has no use for the models' imports.
    from torchcrowd.grading.grader import load

    grader = load(run, device)
    extraction = grader.extraction
    reading = replace(
        options,
        audio=options.audio if extraction.needs_audio or extraction.clip_seconds else None,
        group=options.group if extraction.normalise_groups else "none",
        skip_bad=True,
        skip_missing=True,
    )
    try:
        table = grader.grade(grader.read(reading), warn=lambda _: None)
    except InputError as error:
        say(f"The model cannot grade the unrated items, so they come first, in no order. {error}")
        return {}, unrated
    if options.clip_seconds is not None:
        table["item"] = recordings_of(pd.Index(table["item"]))
    position, ids = pd.factorize(table["item"])
    table["item"] = _under_rated_ids(pd.Index(ids), rated, options)[position]
    table = table[~table["item"].isin(rated)]
    familiar = _split_traits(table[table["unfamiliar"] == ""])
    forecasts = {
        trait: frame.groupby(level=0, sort=False).mean() for trait, frame in familiar.items()
    }
    graded = pd.Index(table["item"].unique(), dtype="str")
    # A recording that the table lacks can still be heard.
    if options.audio is not None and extraction.given:
        return forecasts, unrated
    if len(unusable := unrated.difference(graded, sort=False)):
        say(
            f"{len(unusable):,} unreadable, silent or too short recordings are left out "
            f"({listing(unusable, 5)})."
        )
    return forecasts, graded


def _prediction(frames: list[pd.DataFrame | None], ratings: Ratings) -> Prediction:
    """For the items of `ratings`, from the first frame that has each. NaN where none does."""
    found = [frame for frame in frames if frame is not None]
    table = pd.concat(found) if found else pd.DataFrame()
    columns = (
        ["expected", "sd"] if ratings.classes is None else [f"p_{name}" for name in ratings.classes]
    )
    values = (
        table[~table.index.duplicated()]
        .reindex(ratings.items, columns=columns)
        .to_numpy(np.float64)
    )
    if ratings.classes is None:
        return Prediction(expected=values[:, 0], sd=values[:, 1])
    return Prediction.of_classes(
        values / values.sum(1, keepdims=True), ratings.classes, ratings.scale
    )


def _filled(belief: Prediction, ratings: Ratings) -> Prediction:
    """An item that the run knows nothing of is taken to be like any other."""
    if ratings.classes is not None and belief.probabilities is not None:
        shares = np.nanmean(belief.probabilities, axis=0)
        probabilities = np.where(np.isnan(belief.probabilities), shares, belief.probabilities)
        return Prediction.of_classes(probabilities, ratings.classes, ratings.scale)
    assert belief.expected is not None and belief.sd is not None
    expected = np.nan_to_num(belief.expected, nan=np.nanmean(belief.expected))
    return Prediction(
        expected=expected, sd=np.nan_to_num(belief.sd, nan=np.nanstd(belief.expected))
    )
