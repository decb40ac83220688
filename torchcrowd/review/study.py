"""A rating study: what `train` and `aggregate` store of it, and its state when it is read back."""

import json
import shlex
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.audio import Clip
from torchcrowd.data.dataset import load_dataset, recordings_of
from torchcrowd.data.ids import match_ids, near_matches
from torchcrowd.data.manifest import Manifest, read_manifest
from torchcrowd.data.options import OTHER_ANSWERS, AudioOptions, DatasetOptions, Scale, TableOptions
from torchcrowd.data.paths import moved_with_run
from torchcrowd.data.ratings import VECTORS, Ratings
from torchcrowd.data.sheets.answers import what_pages_say
from torchcrowd.data.sheets.labels import read_answers, read_labels
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.sheets.spellings import TAG_CLASSES
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, Say, listing
from torchcrowd.events.marks import MATCHED_FILE
from torchcrowd.options import changed_flags, subset
from torchcrowd.raters.priority import IN_DOUBT, LabelPosterior, label_posterior
from torchcrowd.report.page import Outcome, Section
from torchcrowd.runs.config import read_config
from torchcrowd.runs.schema import AggregateConfig, TrainConfig

STUDY_FILE = "study.safetensors"
FORMAT = 1
AS_THEY_ARE = *VECTORS, "scale", "anonymous"  # the fields of `Ratings` that need no conversion
NO_FORECASTS = pd.DataFrame(columns=["item", "trait"], dtype="str")
NO_SYSTEMS = pd.Series(dtype="str")


@dataclass(frozen=True)
class Study:
    """Each trait's posterior covers all `items`, the rated ones first.

    `clips` has those with a recording, and is empty for a study without any. `undecided`
    lists each item and rater whose answer was "cannot tell". `scales` and `instructions` are
    those of the last page, and `systems` are by item.
    """

    items: pd.Index
    posteriors: dict[str, LabelPosterior]
    clips: dict[str, Clip]
    undecided: list[list[str]]
    scales: dict[str, dict]
    instructions: str
    systems: pd.Series
    ignore_case: bool


def save_study(
    traits: dict[str, Ratings], config: TrainConfig | AggregateConfig, folder: Path
) -> None:
    """Store the clean ratings, the anchors and where the audio is, for `read_study`.

    `traits` are of whole recordings, before any is cut or left out.
    """
    rated = next(iter(traits.values())).items
    clips, _ = _find_clips(rated, subset(config, DatasetOptions))
    save_bundle(_pack(traits, config, clips), folder / STUDY_FILE)


def read_study(run: Path, audio: AudioOptions, device: str, say: Say) -> Study:
    """What is set in `audio` replaces the run's flags."""
    if not (run / "consensus.csv").is_file():
        raise InputError(
            f"{run} holds no consensus. Give the --out folder of one `train` or `aggregate` run."
        )
    config = read_config(run)
    metrics = json.loads((run / "metrics.json").read_bytes())
    traits = metrics.get("traits", {ONLY_TRAIT: metrics}).values()
    scales = [trait["scale"] for trait in traits]
    if "marks" in metrics or metrics.get("preferences") or scales[0] in OTHER_ANSWERS:
        raise InputError(
            f"{run} holds no ratings, and a page cannot ask for preferences, transcripts or time "
            "marks. Collect those in your own tool. To check marks, use --export."
        )
    if metrics.get("units"):
        raise InputError(
            f"In {run}, several recordings share each rating, and a page plays one at a time. "
            "Have the top of its review.csv rated in your own tool, and add that to --labels."
        )
    if (run / MATCHED_FILE).exists():  # the items are the events that the marks were matched into
        config = replace(config, audio=run / MATCHED_FILE)
    path = run / STUDY_FILE
    stored = load_bundle(path) if path.exists() else _migrate(run, config, scales)
    if stored["format"] != FORMAT:
        raise InputError(f"{run} was written by a later release. Upgrade torchcrowd.")
    lists = json.loads(stored["lists"].tobytes())
    rated = pd.Index(lists["items"], name="item")

    changes = changed_flags(audio)
    options = replace(subset(config, DatasetOptions), **changes)
    try:
        clips, systems = _find_clips(rated, options)  # anew, since --audio may have grown
    except InputError as error:
        if changes or not lists["clips"]:
            raise
        say(f"The recordings are sought where the run found them. {error}")
        clips = {
            item: Clip(item, Path(moved_with_run(run, file)), *span)
            for item, file, *span in lists["clips"]
        }
        systems = NO_SYSTEMS
    unrated = pd.Index(list(clips), dtype="str").difference(rated, sort=False)
    absent = rated[~rated.isin(clips)]
    if clips and len(absent):
        say(
            f"{len(absent):,} of {len(rated):,} rated items are not in {options.audio} "
            f"({listing(absent, 5)}).{near_matches(absent, unrated)}"
        )
    forecasts = NO_FORECASTS
    if (run / "model").is_dir() and (len(unrated) or not clips):
        forecasts, unrated = _forecast_unrated(run, rated, unrated, options, device, say)
    items = rated.append(unrated)

    consensus = pd.concat([_read_predictions(run / "consensus.csv", options), forecasts])
    if (run / "held_out.csv").exists():
        forecasts = pd.concat([_read_predictions(run / "held_out.csv", options), forecasts])
    posteriors = {}
    for trait, packed in stored["traits"].items():
        ratings = _unpack(packed, items, lists["annotators"])
        posteriors[trait] = label_posterior(
            ratings,
            **_belief(ratings, trait, consensus),
            forecast=_predictions_for(ratings, trait, forecasts).to_numpy(),
            anchors=pd.Series(packed["anchors"], dtype=float).reindex(range(len(items))).to_numpy(),
        )
    undecided, asked, instructions = lists["pages"]
    return Study(
        items, posteriors, clips, undecided, asked, instructions, systems, config.ignore_case
    )


def systems_of(manifest: Manifest) -> pd.Series:
    """By item: the manifest's column `system` or `condition`, or else the recording's folder."""
    table = manifest.table
    if column := names.find(list(table), ["system", "condition"]):
        return table[column]
    return pd.Series([str(clip.path.parent) for clip in manifest.clips], table.index)


def add_expected_gain(results: Outcome, posterior: LabelPosterior, seed: int) -> None:
    """Say what more ratings would gain, in the terminal, the report and metrics.json."""
    gain = posterior.expected_gain(seed)
    if gain is not None:
        paragraphs = [
            _describe_gain(**gain),
            "These estimates come from how the raters disagree. An error that they all share does "
            "not show.",
        ]
    elif posterior.ratings.anonymous:  # plain labels are taken as they are
        return
    else:
        paragraphs = [
            "No item has two raters, so it is unknown how many labels are wrong. Have some items "
            "rated by two."
        ]
    results.metrics["doubt"] = gain
    results.sections.append(Section("Labels in doubt", paragraphs, paragraphs[0]))


def _describe_gain(labels: int, more_ratings: int, in_doubt: int, **errors: float) -> str:
    count = f"{in_doubt:,} of {labels:,} labels are in doubt"
    more = f"Another {more_ratings:,} ratings, from the top of review.csv,"
    if "rmse" in errors:
        return (
            f"{count} (reliability under {1 - IN_DOUBT:g}). {more} should take their RMS error "
            f"from roughly {errors['rmse']:.3g} to {errors['rmse_after']:.3g}."
        )
    corrected = errors["wrong"] - errors["wrong_after"]
    return (
        f"{count} (under {1 - IN_DOUBT:.0%} sure); expect {_roughly(errors['wrong'])} to be wrong. "
        f"{more} should put {_roughly(corrected)} right."
    )


def _roughly(count: float) -> str:
    """To two digits."""
    return "hardly any" if count < 1 else f"roughly {float(f'{count:.2g}'):,.0f}"


def _pack(traits: dict[str, Ratings], config: Any, clips: dict[str, Clip]) -> dict:
    """A study's file. Its long lists are bytes, since the size of its header is limited."""
    packed = {}
    for trait, ratings in traits.items():
        packed[trait] = {
            **{name: getattr(ratings, name) for name in AS_THEY_ARE},
            "classes": None if ratings.classes is None else ratings.classes.tolist(),
            "anchors": config.anchors and read_answers(config.anchors, ratings, trait, config),
        }
    # All traits have the same items and raters.
    lists = {
        "items": ratings.items.tolist(),
        "annotators": ratings.annotators.tolist(),
        "pages": what_pages_say(config),
        "clips": [astuple(clip) for clip in clips.values()],
    }
    text = json.dumps(lists, default=str).encode()
    return {"format": FORMAT, "lists": np.frombuffer(text, np.uint8), "traits": packed}


def _unpack(packed: dict, items: pd.Index, annotators: list[str]) -> Ratings:
    """`items` begin with the rated ones."""
    classes = packed["classes"]
    return Ratings(
        **{name: packed[name] for name in AS_THEY_ARE},
        items=items,
        annotators=pd.Index(annotators),
        classes=classes and pd.Index(classes),
    )


def _migrate(run: Path, config: Any, scales: list[Scale]) -> dict:
    """Releases 0.1.0 and 0.2.0 stored no ratings, so they are read from the run's inputs.

    The flags may leave open the scale and the order of grades that the run settled on.
    """
    options = subset(config, DatasetOptions)
    consensus = _read_predictions(run / "consensus.csv", options)
    classes = consensus.filter(regex="^p_").columns.str.removeprefix("p_")
    if len(set(scales)) == 1:
        options = replace(options, scale=scales[0])
    if scales == ["ordinal"] and not options.merge:
        options = replace(options, classes=list(classes))
    try:
        if options.labels:
            reserved = [options.group, config.by]
            traits = read_labels(options.labels, options, reserved).traits
        else:
            traits = load_dataset(replace(options, group="none"), labelled=True).rated
        for trait, ratings in traits.items():
            known = ratings.classes is None or ratings.classes.astype("str").isin(classes).all()
            if not known or trait not in consensus.trait.array:
                raise InputError("They have gained a class or a trait since.")
        return _pack(traits, config, {})
    except InputError as error:
        if config.ticks is None:  # 0.2.0 inferred it, and the run's classes show how
            return _migrate(run, replace(config, ticks=set(classes) == set(TAG_CLASSES)), scales)
        raise InputError(
            f"{run} holds no copy of its ratings, and they cannot be read again. {error}\n"
            "Restore them; or run it again, with any flag named above, and listen to the new run: "
            f"torchcrowd run {shlex.quote(str(run / 'config.yaml'))} --out NEW_FOLDER"
        ) from error


def _find_clips(rated: pd.Index, options: DatasetOptions) -> tuple[dict[str, Clip], pd.Series]:
    """And their systems."""
    if options.audio is None:
        return {}, NO_SYSTEMS
    manifest = read_manifest(options.audio, options)
    items = _under_rated_ids(manifest.items, rated, options)
    clips = {
        item: replace(clip, item=item) for item, clip in zip(items, manifest.clips, strict=True)
    }
    return clips, systems_of(manifest).set_axis(items)


def _under_rated_ids(ids: pd.Index, rated: pd.Index, options: DatasetOptions) -> pd.Index:
    """The same items, called what the ratings call them."""
    rows = match_ids(rated, ids, options, options.audio or options.features)
    renamed = ids.array.copy()
    renamed[rows[rows >= 0]] = rated[rows >= 0]
    return pd.Index(renamed)


def _forecast_unrated(
    run: Path, rated: pd.Index, unrated: pd.Index, options: DatasetOptions, device: str, say: Say
) -> tuple[pd.DataFrame, pd.Index]:
    """The forecasts that can be trusted, and the `unrated` recordings less the unusable ones.

    Without recordings, the unrated items are those of the feature table.
    """
    # 0.05 s, which `aggregate` need not spend.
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
        table = _by_recording(grader.grade(grader.read(reading), warn=lambda _: None), options)
    except InputError as error:
        say(f"The model cannot grade the unrated items, so they come first, in no order. {error}")
        return NO_FORECASTS, unrated
    position, ids = table["item"].factorize()
    table["item"] = _under_rated_ids(ids, rated, options)[position]
    table = table[~table["item"].isin(rated)]
    trusted = table[table.unfamiliar == ""]
    # A recording that the feature table lacks can still be heard.
    if options.audio and extraction.given:
        return trusted, unrated
    graded = pd.Index(table["item"].unique())
    unusable = unrated.difference(graded, sort=False)
    if len(unusable):
        say(
            f"{len(unusable):,} unreadable, silent or too short recordings are left out "
            f"({listing(unusable, 5)})."
        )
    return trusted, graded


def _read_predictions(path: Path, options: DatasetOptions) -> pd.DataFrame:
    table = open_table(path, TableOptions(item_column="item", decimal="point"))
    return _by_recording(table.frame(table.columns), options)


def _by_recording(predictions: pd.DataFrame, options: DatasetOptions) -> pd.DataFrame:
    """With a `trait` in every row, and a cut clip under the id of its recording."""
    if options.clip_seconds:
        predictions["item"] = recordings_of(predictions["item"])
    return predictions.assign(trait=predictions.get("trait", ONLY_TRAIT))


def _predictions_for(ratings: Ratings, trait: str, predictions: pd.DataFrame) -> pd.DataFrame:
    """Each item's probabilities, or `expected` and `sd`: the mean over its clips, or NaN."""
    rows = predictions[predictions.trait == trait].set_index("item")
    columns = ["expected", "sd"] if ratings.classes is None else "p_" + ratings.classes.astype(str)
    numbers = rows.reindex(columns=columns).apply(pd.to_numeric, errors="coerce").astype(float)
    values = numbers.groupby("item").mean().reindex(ratings.items)
    return values if ratings.classes is None else values.div(values.sum(axis=1), axis=0)


def _belief(ratings: Ratings, trait: str, consensus: pd.DataFrame) -> dict:
    """The consensus, in which an item that the run knows nothing of is like any other."""
    belief = _predictions_for(ratings, trait, consensus)
    if ratings.classes is not None:
        return {"probabilities": belief.fillna(belief.mean()).to_numpy()}
    belief = belief.fillna({"expected": belief.expected.mean(), "sd": belief.expected.std(ddof=0)})
    return {name: column.to_numpy() for name, column in belief.items()}
