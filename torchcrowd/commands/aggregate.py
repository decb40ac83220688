"""`aggregate`: a consensus and an audit of the raters, from a ratings sheet alone."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from torchcrowd.data.groups import Source, by_file_name
from torchcrowd.data.names import name_key
from torchcrowd.data.pairing import find_pairing, find_systems
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.labels import Labels, read_answers, read_labels
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.sheets.long_table import tables_of
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.devices import resolve_device
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.metrics import (
    Reference,
    calibration_scores,
    reliability_table,
    score_prediction,
)
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.consensus import (
    GAUSSIAN,
    MAJORITY,
    ORDINAL,
    Consensus,
    consensus_device,
    fit_consensus,
    resolve_model,
)
from torchcrowd.raters.audit import describe_screening
from torchcrowd.raters.systems import compare_systems
from torchcrowd.report.page import Section, Tabular
from torchcrowd.report.raters import (
    LEADING_SCORES,
    describe_comparison,
    describe_pairing,
    gold_section,
    rater_sections,
    summary_table,
    systems_section,
)
from torchcrowd.review.study import add_expected_gain, save_study
from torchcrowd.runs.context import Context, Outcome, TraitResults, write_traits
from torchcrowd.runs.schema import AggregateConfig

MODEL_FILE = "raters.safetensors"
FORMAT = 3
FITTING_FLAGS = ("model", "calibrate", "max_iter", "tol")


@dataclass(frozen=True)
class _TraitInputs:
    """`gold` and `anchors` are [items], NaN where unknown.

    `systems` and `groups` are --by and --group.
    """

    ratings: Ratings
    gold: Tensor | None
    anchors: Tensor | None
    fitted: Consensus | None
    systems: pd.Series | None
    groups: pd.Series | None


def run(config: AggregateConfig, context: Context) -> Outcome:
    results = {}
    states = {}
    traits = _read_traits(config, context)
    save_study({name: trait.ratings for name, trait in traits.items()}, config, context.folder)
    for name, trait in traits.items():
        model, belief = _find_consensus(trait, config, context)
        results[name] = _results(name, trait, model, belief, config, context)
        states[name] = model.export_state()
    save_bundle({"format": FORMAT, "traits": states}, context.folder / MODEL_FILE)

    outcome = write_traits(results, "Consensus and rater audit", context.folder)
    summary = summary_table(
        {"value": outcome.metrics} if list(results) == [ONLY_TRAIT] else outcome.metrics["traits"]
    )
    printed = summary if outcome.summary is None else outcome.summary
    return replace(
        outcome,
        summary=printed,
        sections=[Section("Result", [Tabular(summary)]), *outcome.sections],
    )


def _read_traits(config: AggregateConfig, context: Context) -> dict[str, _TraitInputs]:
    """Everything is read and checked before any fit."""
    if config.labels is None:
        raise InputError("aggregate needs --labels, a table of ratings.")
    fitted = {} if config.fitted is None else _load_fitted(config.fitted, config, context)
    options = _with_implied_scale(config, list(fitted.values()))
    labels = read_labels(config.labels, options, keep_columns=config.by is not None)
    if fitted and (absent := [name for name in labels.traits if name not in fitted]):
        raise InputError(
            f"{config.fitted} was fitted on {listing(fitted)}, not {listing(absent)}. Correct "
            "--traits."
        )
    for note in labels.notes:
        context.say(note)

    systems, groups = _design(labels, config)
    traits = {}
    for name, ratings in labels.traits.items():
        try:
            resolve_model(config.model, ratings)
            ratings = fitted[name].with_classes(ratings) if fitted else ratings
        except InputError as error:
            raise InputError(f"{config.labels_name}: {error}") from error
        gold = (
            read_answers(config.gold, ratings, name, options, context.say) if config.gold else None
        )
        anchors = (
            read_answers(config.anchors, ratings, name, options, context.say)
            if config.anchors
            else None
        )
        traits[name] = _TraitInputs(ratings, gold, anchors, fitted.get(name), systems, groups)
    return traits


def _design(labels: Labels, config: AggregateConfig) -> tuple[pd.Series | None, pd.Series | None]:
    if config.by is None:
        return None, None
    roles = [
        name
        for rated in labels.columns
        for name in (rated.column, rated.rater_column, rated.trait_column)
    ]
    taken = {name_key(name) for name in (*roles, *(config.ignore_columns or [])) if name}
    source = Source(tables_of(labels.columns), labels.items, taken)
    systems = find_systems(config.by, source)
    return systems, find_pairing(config.group, systems, source)


def _with_implied_scale(config: AggregateConfig, fitted: list[Consensus]) -> AggregateConfig:
    """A fitted model or an ordered one settles the scale, where no flag does."""
    regrouped = bool(config.classes or config.merge)
    if config.scale is None and len({model.scale for model in fitted}) == 1:
        config = replace(config, scale=fitted[0].scale)
    elif config.scale is None and config.model in (ORDINAL, GAUSSIAN):
        config = replace(
            config, scale="ordinal" if config.model == ORDINAL or regrouped else "continuous"
        )
    classes = fitted[0].classes if fitted else None
    if (
        classes is not None
        and not regrouped
        and all(classes.equals(model.classes) for model in fitted)
    ):
        config = replace(config, classes=[str(name) for name in classes])
    return config


def _load_fitted(folder: Path, config: AggregateConfig, context: Context) -> dict[str, Consensus]:
    if changed := [
        f"--{flag}"
        for flag in FITTING_FLAGS
        if getattr(config, flag) != getattr(AggregateConfig, flag)
    ]:
        raise InputError(
            f"--fitted reuses a model as it is. Drop {listing(changed)}, or fit afresh."
        )
    path = folder / MODEL_FILE
    if not path.is_file():
        raise InputError(
            f"{folder} holds no {MODEL_FILE}. Give --fitted the folder of an aggregate run."
        )
    saved = load_bundle(path)
    try:
        if saved["format"] not in range(1, FORMAT + 1):
            raise ValueError(f"its format is {saved['format']}, not {FORMAT}")
        device = resolve_device(context.device)
        return {
            name: Consensus.from_state(state, device) for name, state in saved["traits"].items()
        }
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} cannot be used by this version ({error}). Run aggregate again."
        ) from error


def _find_consensus(
    trait: _TraitInputs, config: AggregateConfig, context: Context
) -> tuple[Consensus, Prediction]:
    device = (
        resolve_device(context.device)
        if trait.fitted
        else consensus_device(context.device, trait.ratings)
    )
    ratings = trait.ratings.to(device)
    anchors = None if trait.anchors is None else trait.anchors.to(device)
    if anchors is not None:
        context.say(f"{int(anchors.isfinite().sum()):,} items are anchored.")
    if trait.fitted is not None:
        if len(strangers := ratings.annotators.difference(trait.fitted.annotators, sort=False)):
            context.say(
                f"{len(strangers):,} raters are new, and get the crowd's prior: "
                f"{listing(strangers)}."
            )
        return trait.fitted, trait.fitted.predict(ratings, anchors)
    settings = {flag: getattr(config, flag) for flag in FITTING_FLAGS}
    return fit_consensus(ratings, anchors=anchors, progress=context.progress, **settings)


def _results(
    name: str,
    trait: _TraitInputs,
    model: Consensus,
    belief: Prediction,
    config: AggregateConfig,
    context: Context,
) -> TraitResults:
    ratings = model.with_classes(trait.ratings)
    anchors = None if trait.anchors is None else trait.anchors.numpy()
    audit = model.audit(
        ratings, belief, anchors=anchors, seed=config.seed, higher_is_better=config.higher_is_better
    )
    audit = replace(audit, posterior=replace(audit.posterior, anchors=anchors))
    for note in audit.notes:
        context.say(note)
    flagged = audit.annotators[audit.annotators["verdict"].isin(audit.alerts)].sort_values(
        "ratings", ascending=False
    )
    metrics: dict[str, Any] = {
        "model": model.model,
        "scale": model.scale,
        "items": len(ratings),
        "ratings": round(float(ratings.count.sum())),
        "retests": int(np.sum(audit.annotators.get("retests", 0))),
        "raters": len(audit.annotators),
        "agreement": audit.agreement,
        "verdicts": audit.annotators["verdict"].value_counts().to_dict(),
        "flagged": dict(zip(flagged["annotator"].astype(str), flagged["verdict"], strict=True)),
    }
    sections = rater_sections(audit, ratings)
    if trait.gold is not None:
        metrics["gold"], scored = _score(belief, model.median, ratings, trait, config.seed, context)
        sections = [*scored, *sections]
    consensus = belief.to_frame(ratings.items, ratings.classes, model.median)
    tables = {
        "consensus.csv": consensus,
        "annotators.csv": audit.annotators,
        "review.csv": audit.review,
    }
    figures = audit.agreement | metrics.get("gold", {}).get("scores", {})
    headline = {
        key: figures[key]["value"]
        for key in ("krippendorff_alpha", *LEADING_SCORES)
        if key in figures
    }
    results = TraitResults(tables, metrics, sections, headline=headline)
    add_expected_gain(results, name, audit.posterior, config.seed, context)
    if trait.systems is not None:
        _add_comparison(results, ratings, trait, audit.screened_out, config, context)
    return results


def _add_comparison(
    results: TraitResults,
    ratings: Ratings,
    trait: _TraitInputs,
    screened_out: list[Any],
    config: AggregateConfig,
    context: Context,
) -> None:
    """From the ratings and not the consensus, so that anchors only screen."""
    assert trait.systems is not None
    groups: Any = "none" if trait.groups is None else trait.groups
    found = compare_systems(ratings, trait.systems, groups=groups, without=screened_out)
    name = by_file_name(str(trait.systems.name))
    if found.group is None and config.group is None:
        context.warn(
            f"{describe_pairing(found)} If some share a sentence or a speaker, name that in "
            "--group."
        )
    else:
        context.say(describe_pairing(found))
    if "raters" not in found.samples:
        context.warn(
            f"The intervals in {name} do not allow for differences between raters, since the "
            "ratings name no two."
        )
    method = describe_comparison(found)
    if trait.anchors is not None and not ratings.anonymous:
        method += f" {describe_screening(ratings.to('cpu'), trait.anchors.numpy())}"
    if screened_out:
        context.say(f"{name} leaves out the raters who fail the anchors: {listing(screened_out)}.")
        method += f" Those who fail are left out ({len(screened_out):,}: {listing(screened_out)})."
    results.tables |= {name: found.means, f"contrasts_{name.removeprefix('by_')}": found.contrasts}
    results.metrics |= {"method": method, "paired_by": found.group, "screened_out": screened_out}
    results.sections.insert(0, systems_section(found, method))
    results.summary = found.means


def _score(
    belief: Prediction,
    median: bool,
    ratings: Ratings,
    trait: _TraitInputs,
    seed: int,
    context: Context,
) -> tuple[dict[str, Any], list[Section]]:
    """The consensus and the plain vote or mean, against the gold of the items that are not
    anchored.
    """
    reference = Reference.of_gold(trait.gold, ratings)
    if trait.anchors is not None:
        reference = reference.only(trait.anchors.isnan().numpy())
    known = reference.known
    if not known.any():
        context.warn("Nothing is scored: --gold answers no item that --anchors leaves open.")
        return {"items": 0, "scores": {}, "plain": {}}, []
    _, plain = fit_consensus(ratings, MAJORITY)
    scores: dict[str, Any] = {
        "items": int(known.sum()),
        "scores": score_prediction(belief, reference, seed=seed, median=median),
        "plain": score_prediction(plain, reference, seed=seed, median=median),
    }
    reliability = None
    if reference.labels is not None and belief.probabilities is not None:
        probabilities = belief.probabilities[known]
        truth = reference.labels[known].astype(int)
        predicted = belief.labels(median)[known]
        scores |= calibration_scores(probabilities, truth, predicted)
        reliability = reliability_table(probabilities, truth, predicted)
    return scores, [gold_section(scores, reliability)]
