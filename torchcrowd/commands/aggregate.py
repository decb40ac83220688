"""`aggregate`: a consensus and an audit of the raters, from a ratings sheet alone."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

import torchcrowd
from torchcrowd.data.annotations.writing import Exporter
from torchcrowd.data.audio import probe
from torchcrowd.data.groups import Source, by_file_name, find_pairing, find_systems
from torchcrowd.data.manifest import are_clips, read_annotators
from torchcrowd.data.options import OTHER_ANSWERS, DatasetOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.labels import Labels, labels_in, read_answers, read_known
from torchcrowd.data.sheets.long_table import LongTable, read_long_table, tables_of
from torchcrowd.data.spans import as_manifest, span_clips
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.errors import Finding, InputError, listing, number_of
from torchcrowd.evaluation.metrics import (
    Reference,
    calibration_scores,
    reliability_table,
    score_prediction,
)
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.events.marks import TimeMarks
from torchcrowd.models.aggregator import Aggregator
from torchcrowd.models.consensus import (
    GAUSSIAN,
    MAJORITY,
    ORDINAL,
    Consensus,
    consensus_device,
    fit_consensus,
    resolve_model,
)
from torchcrowd.models.inputs import anchor_tensor
from torchcrowd.options import changed_flags, subset
from torchcrowd.raters.audit import FAULTS, AnswerAudit, Audit, describe_screening
from torchcrowd.raters.systems import compare_systems
from torchcrowd.report.page import Outcome
from torchcrowd.report.raters import (
    LEADING_SCORES,
    answer_sections,
    describe_comparison,
    describe_pairing,
    gold_section,
    marks_sections,
    rater_sections,
    systems_section,
)
from torchcrowd.review.study import add_expected_gain, save_study
from torchcrowd.runs.context import Context, join_traits
from torchcrowd.runs.schema import AggregateConfig

MODEL_FILE = "raters.safetensors"
FORMAT = 3
TITLE = "Consensus and rater audit"
# By name, since torchcrowd imports each on first use, and numba with it.
AGGREGATORS = {"pairs": "BradleyTerry", "text": "WordVote"}
MARKS_FLAGS = "audio tier media rename skip_bad min_samples export add_to"
RATINGS_FLAGS = "model by fitted calibrate max_iter tol higher_is_better classes merge ticks"
SHEET_FLAGS = "scale traits trait_column items missing sheet columns min_samples raters"

Design = tuple[pd.Series, Any]  # the `systems` and `groups` of `compare_systems`


class _Trait(NamedTuple):
    """`gold` and `anchors` are [items], NaN where unknown. `fitted` is the model of --fitted."""

    name: str
    ratings: Ratings
    fitted: Consensus | None
    gold: np.ndarray | None
    anchors: np.ndarray | None


def run(config: AggregateConfig, context: Context) -> Outcome:
    if config.labels is None:
        raise InputError("aggregate needs --labels, a table of ratings.")
    reading, notes = subset(config, DatasetOptions), list[str]()
    marks = None if config.scale in AGGREGATORS else read_annotators(config.labels, reading, notes)
    if marks is not None and not ("item" in marks and are_clips(marks)):
        _refuse(config, f"{RATINGS_FLAGS} {SHEET_FLAGS}", "time marks, unless --layout is long")
        context.say_all(notes)
        return _run_marks(marks, TimeMarks(reading), config, context)
    _refuse(config, MARKS_FLAGS, "anything but time marks")
    fitted = _load_fitted(config.fitted) if config.fitted else {}
    options = _with_implied_scale(config, list(fitted.values()))
    table = read_long_table(config.labels, options, [config.group, config.by])
    if table.scale in AGGREGATORS:
        context.say_all(table.notes)
        results = {name: _of_answers(table, name, config, context) for name in table.traits}
        return join_traits(results, TITLE)
    labels = labels_in(table, options)
    context.say_all(labels.notes)
    traits = [_read_trait(name, labels, fitted, options, context) for name in labels.traits]
    design = _read_design(labels, config.by, config) if config.by else None
    # Arrow would keep the table's memory, which a large fit needs.
    del table, labels
    pa.default_memory_pool().release_unused()
    save_study({trait.name: trait.ratings for trait in traits}, config, context.folder)

    results, states = {}, {}
    for trait in traits:
        results[trait.name], states[trait.name] = _of_ratings(trait, design, config, context)
    save_bundle({"format": FORMAT, "traits": states}, context.folder / MODEL_FILE)
    return join_traits(results, TITLE)


def _of_answers(table: LongTable, trait: str, config: AggregateConfig, context: Context) -> Outcome:
    """For a trait whose answers are no ratings."""
    model = getattr(torchcrowd, AGGREGATORS[str(table.scale)])()
    _refuse(config, RATINGS_FLAGS, OTHER_ANSWERS[model.scale])
    gold, anchors = (
        path and read_known(path, trait, config, context.say)
        for path in (config.gold, config.anchors)
    )
    answers = table.answers(trait)
    try:
        audit = model.fit(answers, anchors=anchors).audit()
    except InputError as error:
        raise InputError(f"{config.labels_name}: {error}") from error
    for note in audit.notes:
        context.warn(note)
    results = _audited(model, model.consensus_, audit, len(answers))
    results.sections += answer_sections(audit)
    if gold is not None:
        _add_gold(results, model.score(gold))
    return results


def _audited(
    model: Consensus | Aggregator, consensus: pd.DataFrame, audit: Audit | AnswerAudit, answers: int
) -> Outcome:
    """The tables and metrics that answers of every kind have."""
    raters = audit.annotators
    flagged = raters[raters.verdict.isin(FAULTS)].sort_values("ratings", ascending=False)
    tables = {"consensus.csv": consensus, "annotators.csv": raters, "review.csv": audit.review}
    metrics = {
        "model": model.model,
        "scale": model.scale,
        "items": len(consensus),
        "ratings": answers,
        "retests": int(np.sum(raters.get("retests", 0))),
        "raters": len(raters),
        "agreement": audit.agreement,
        "verdicts": raters.verdict.value_counts().to_dict(),
        "flagged": dict(zip(flagged.annotator.astype(str), flagged.verdict, strict=True)),
    }
    alpha = audit.agreement["krippendorff_alpha"]["value"]
    return Outcome(TITLE, tables, metrics, headline={"krippendorff_alpha": alpha})


def _add_gold(
    results: Outcome, gold: dict[str, Any], reliability: pd.DataFrame | None = None
) -> None:
    results.metrics["gold"], scores = gold, gold["scores"]
    results.sections.insert(0, gold_section(gold, reliability))
    results.headline |= {name: scores[name]["value"] for name in LEADING_SCORES if name in scores}


def _refuse(config: AggregateConfig, flags: str, kind: str) -> None:
    if unused := changed_flags(config).keys() & flags.split():
        raise InputError(f"--{min(unused)} does not apply to {kind}. Drop the flag.")


def _run_marks(
    marks: pd.DataFrame, fit: TimeMarks, config: AggregateConfig, context: Context
) -> Outcome:
    exporter = Exporter(config, span_clips(marks.drop_duplicates("path")), context.warn)
    audit = fit.fit_rows(marks, config.anchors).audit()
    for note in audit.notes:
        context.warn(note)
    events = fit.consensus_
    tables = {
        "consensus.csv": as_manifest(events),
        "rejected.csv": as_manifest(fit.rejected_),
        "review.csv": as_manifest(audit.review),
        "annotators.csv": audit.annotators,
        "confusions.csv": fit.confusions_,
    }
    if "textgrid" in config.export:
        seconds = {path: probe(Path(path)).seconds for path in events.path.unique()}
        events = events.assign(seconds=events.path.map(seconds))
    exporter.write(events, context.folder, config.out)
    headline: dict[str, Any] = {"events": len(events), "rejected": len(fit.rejected_)}
    if config.gold:
        headline |= fit.score(config.gold)
        scores = "event F is {event_f:.3f}, and {labelled_event_f:.3f} with the labels"
        context.say(Finding(f"Against --gold, {scores.format(**headline)}."))
    metrics = {
        "scale": "nominal",
        "marks": len(fit.marks_),
        "raters": len(audit.annotators),
        "agreement": audit.agreement,
        "instant_width": fit.width_ if (marks.start == marks.end).any() else None,
    }
    return Outcome(
        "Consensus of time marks", tables, metrics | headline, marks_sections(fit), headline
    )


def _load_fitted(run: Path) -> dict[str, Consensus]:
    path = run / MODEL_FILE
    if not path.is_file():
        raise InputError(
            f"{run} holds no {MODEL_FILE}. Give --fitted the folder of an aggregate run."
        )
    saved = load_bundle(path)
    try:
        if saved["format"] not in range(1, FORMAT + 1):
            raise ValueError(f"its format is {saved['format']}, not {FORMAT}")
        return {name: Consensus.from_state(state) for name, state in saved["traits"].items()}
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} cannot be used by this version ({error}). Run aggregate again."
        ) from error


def _with_implied_scale(config: AggregateConfig, fitted: list[Consensus]) -> AggregateConfig:
    """A fitted model or an ordered one settles the scale, where no flag does."""
    regrouped = config.classes or config.merge
    scale: Any = None
    if len({model.scale for model in fitted}) == 1:
        scale = fitted[0].scale
    elif config.model == GAUSSIAN and not regrouped:
        scale = "continuous"
    elif config.model in (ORDINAL, GAUSSIAN):
        scale = "ordinal"
    config = replace(config, scale=config.scale or scale)

    classes = fitted[0].classes if fitted else None
    if classes is None or regrouped or not all(classes.equals(model.classes) for model in fitted):
        return config
    return replace(config, classes=list(map(str, classes)))


def _read_trait(
    name: str,
    labels: Labels,
    fitted: dict[str, Consensus],
    config: AggregateConfig,
    context: Context,
) -> _Trait:
    """Checked against the model now, so that no trait is fitted before another is refused."""
    if fitted and name not in fitted:
        raise InputError(
            f"{config.fitted} was fitted on {listing(fitted)}, not {name}. Correct --traits."
        )
    ratings, model = labels.traits[name], fitted.get(name)
    try:
        resolve_model(config.model, ratings)
        ratings = model.with_classes(ratings) if model else ratings
    except InputError as error:
        raise InputError(f"{config.labels_name}: {error}") from error
    gold, anchors = (
        read_answers(path, ratings, name, config, context.say).numpy() if path else None
        for path in (config.gold, config.anchors)
    )
    return _Trait(name, ratings, model, gold, anchors)


def _read_design(labels: Labels, by: str, config: AggregateConfig) -> Design:
    ignored = config.ignore_columns or []
    source = Source([*tables_of(labels.columns)], labels.items, ignored, labels.columns)
    systems = find_systems(by, source)
    groups = find_pairing(config.group, systems, source)
    return systems, "none" if groups is None else groups


def _of_ratings(
    trait: _Trait, design: Design | None, config: AggregateConfig, context: Context
) -> tuple[Outcome, dict[str, Any]]:
    """The results, and the model's state."""
    ratings = trait.ratings.to(consensus_device(context.device, trait.ratings))
    anchors = anchor_tensor(trait.anchors, ratings)
    if anchors is not None:
        context.say(f"{number_of(int(anchors.isfinite().sum()), 'items are', 'item is')} anchored.")
    if model := trait.fitted:
        belief = model.predict(ratings, anchors)
        if len(new := ratings.annotators.difference(model.annotators, sort=False)):
            context.say(
                f"{number_of(len(new), 'new raters get', 'new rater gets')} the crowd's prior: "
                f"{listing(new)}."
            )
    else:
        model, belief = fit_consensus(
            ratings,
            config.model,
            anchors=anchors,
            calibrate=config.calibrate,
            max_iter=config.max_iter,
            tol=config.tol,
            progress=context.progress,
        )

    ratings = model.with_classes(trait.ratings)
    audit = model.audit(
        ratings,
        belief,
        anchors=trait.anchors,
        seed=config.seed,
        higher_is_better=config.higher_is_better,
    )
    context.say_all(audit.notes)
    consensus = belief.to_frame(ratings.items, ratings.classes)
    results = _audited(model, consensus, audit, round(ratings.count.sum().item()))
    results.sections += rater_sections(audit, ratings)
    if trait.gold is not None:
        reference = Reference.of_gold(trait.gold, ratings, trait.anchors)
        results.metrics["gold"] = {"items": 0, "scores": {}, "plain": {}}
        if reference.known.any():
            _add_gold(results, *_score(belief, reference, ratings))
        else:
            context.warn("Nothing is scored: --gold answers no item that --anchors leaves open.")
    add_expected_gain(results, audit.posterior, config.seed)
    if design:
        _add_comparison(results, audit, design, config, context)
    return results, model.export_state()


def _score(
    belief: Prediction, reference: Reference, ratings: Ratings
) -> tuple[dict[str, Any], pd.DataFrame | None]:
    """As `Aggregator.score`, with the plain vote or mean; and for classes, the reliability."""
    known = reference.known
    _, plain = fit_consensus(ratings, MAJORITY)
    gold = {
        "items": known.sum(),
        "scores": score_prediction(belief, reference),
        "plain": score_prediction(plain, reference),
    }
    if reference.labels is None or belief.probabilities is None:
        return gold, None
    truth = reference.labels[known].astype(int)
    outcomes = belief.probabilities[known], truth, belief.labels()[known]
    return gold | calibration_scores(*outcomes), reliability_table(*outcomes)


def _add_comparison(
    results: Outcome, audit: Audit, design: Design, config: AggregateConfig, context: Context
) -> None:
    """From the ratings and not the consensus, so that anchors only screen."""
    systems, groups = design
    ratings, screened_out = audit.posterior.ratings, audit.screened_out
    comparison = compare_systems(ratings, systems, groups=groups, without=screened_out)
    name = by_file_name(str(systems.name))
    pairing = describe_pairing(comparison)
    if comparison.group or config.group:
        context.say(pairing)
    else:
        context.warn(f"{pairing} If some share a sentence or a speaker, name that in --group.")
    if "raters" not in comparison.samples:
        context.warn(
            f"The intervals in {name} do not allow for differences between raters, since the "
            "ratings name no two."
        )
    method = describe_comparison(comparison)
    if "screened_out" in audit.annotators:
        method += f" {describe_screening(ratings, audit.posterior.anchors)}"
    if screened_out:
        context.say(f"{name} leaves out the raters who fail the anchors: {listing(screened_out)}.")
        method += f" Those who fail are left out ({len(screened_out):,}: {listing(screened_out)})."
    results.tables[name] = comparison.means
    results.tables[name.replace("by_", "contrasts_", 1)] = comparison.contrasts
    results.metrics.update(method=method, paired_by=comparison.group, screened_out=screened_out)
    results.sections.insert(0, systems_section(comparison, method))
