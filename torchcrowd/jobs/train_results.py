"""The files, scores and report of a finished training run."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.dataset import Dataset
from torchcrowd.data.layouts import ONLY_TRAIT
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.tables import write_table
from torchcrowd.evaluation.metrics import Reference, score_prediction
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.jobs.context import Context, Outcome
from torchcrowd.jobs.schema import TrainConfig
from torchcrowd.models.base import anchor_tensor
from torchcrowd.models.consensus import fit_consensus
from torchcrowd.pipeline.baselines import CIRCUMSTANCES, CONSTANT
from torchcrowd.pipeline.preprocess import Examples, Inputs
from torchcrowd.pipeline.traits import stack_traits
from torchcrowd.pipeline.validation import MODEL, NEVER_HELD_OUT, Training
from torchcrowd.raters.audit import Audit, audit_raters, rank_for_review
from torchcrowd.raters.dependence import find_retests
from torchcrowd.report import training as pages
from torchcrowd.report.page import Section
from torchcrowd.report.raters import rater_sections

# A constant cannot rank items; whatever it scored on these would be an artefact of the folds.
RANKING_METRICS = ("auc", "correlation")
# Warn when the files' circumstances give this share of the model's gain over a constant.
SUSPICIOUS_SHARE = 0.5


@dataclass
class _Results:
    """One trait's."""

    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    sections: list[Section] = field(default_factory=list)
    summary: pd.DataFrame | None = None


def write_results(
    training: Training,
    examples: Examples,
    dataset: Dataset,
    gold: dict[str, np.ndarray],
    config: TrainConfig,
    context: Context,
) -> Outcome:
    for fitted in [*training.blend.selectors.values(), *(member.estimator for member in training.blend.members)]:
        for note in fitted.notes_:
            context.say(note)
    beliefs, results = training.blend.belief(), {trait: _Results() for trait in examples.traits}
    for trait, found in results.items():
        _add_scores(found, training, examples, trait, gold.get(trait), config.seed, context)
        _add_model(found, training, examples, trait, context)
        _add_consensus(found, beliefs[trait], examples, dataset, trait, gold.get(trait), config, context)

    for name in dict.fromkeys(name for found in results.values() for name in found.tables):
        frames = {trait: found.tables[name] for trait, found in results.items() if name in found.tables}
        write_table(stack_traits(frames), context.folder / name)
    if config.select is not None:
        lines = "".join(f"{name}\n" for name in _selected(training, config))
        (context.folder / "selected.txt").write_text(lines, encoding="utf-8")
    return _outcome(results)


def _add_scores(
    found: _Results,
    training: Training,
    examples: Examples,
    trait: str,
    gold: np.ndarray | None,
    seed: int,
    context: Context,
) -> None:
    if training.fold is None:
        return
    scored = np.flatnonzero(training.fold != NEVER_HELD_OUT)
    ratings, fold = examples.traits[trait][scored], training.fold[scored]
    groups = None if examples.groups is None else examples.groups[scored]
    reference = Reference.of_raters(ratings) if gold is None else Reference.of_gold(gold[scored], ratings)
    counts, held_out = ratings.totals().numpy(), {name: held[trait] for name, held in training.held_out.items()}
    scores = {
        name: score_prediction(
            prediction, reference, rating_counts=counts, groups=groups, seed=seed, median=name != CONSTANT
        )
        for name, prediction in held_out.items()
    }
    scores[CONSTANT] = {name: score for name, score in scores[CONSTANT].items() if name not in RANKING_METRICS}
    method = pages.describe_scoring(reference, fold, groups, training.reused_hyperparameters)
    context.say(method if trait == ONLY_TRAIT else f"{trait}: {method}")
    if _circumstances_tell(scores):
        context.warn(
            f"Duration, sample rate and folder alone predict much of {'the label' if trait == ONLY_TRAIT else trait}. "
            "Unless they are meant to, the model may have learnt how or where the classes were recorded."
        )
    found.tables["held_out.csv"] = held_out[MODEL].to_frame(ratings.items, ratings.classes).assign(fold=fold)
    found.metrics |= {"scored_against": reference.name, "method": method, "scores": scores}
    found.summary = pages.score_table(scores, ratings.scale)
    found.sections.append(pages.result_section(found.summary, method, held_out[MODEL], reference, ratings))


def _circumstances_tell(scores: dict[str, dict[str, dict[str, float]]]) -> bool:
    if not scores.get(CIRCUMSTANCES):
        return False
    model, deaf, constant = (scores[name]["log_likelihood"]["value"] for name in (MODEL, CIRCUMSTANCES, CONSTANT))
    ranking = scores[CIRCUMSTANCES].get("auc")
    above_chance = ranking["low"] > 0.5 if ranking else scores[CIRCUMSTANCES]["correlation"]["low"] > 0
    return above_chance and deaf - constant > SUSPICIOUS_SHARE * max(model - constant, 0)


def _add_model(found: _Results, training: Training, examples: Examples, trait: str, context: Context) -> None:
    blend, members = training.blend, training.blend.members_of(trait)
    description = pages.describe_members([(member.name, weight) for member, weight in members])
    context.say(description if trait == ONLY_TRAIT else f"{trait}: {description}")
    found.metrics["model"] = {member.name: weight for member, weight in members}
    leaderboard = None
    if blend.leaderboard is not None:
        leaderboard = blend.leaderboard[blend.leaderboard.trait == trait].drop(columns="trait")
        found.tables["leaderboard.csv"], found.metrics["leaderboard"] = leaderboard, leaderboard.to_dict("records")
    found.sections.append(pages.model_section(description, leaderboard))

    leader = members[0][0]
    if trait in blend.selectors:
        from torchcrowd.report.evolution import selection_sections

        selector, names = blend.selectors[trait], Inputs.fit(examples, leader.sets).columns
        supports = [selection[trait] for selection in training.selections]
        found.tables["front.csv"] = selector.front_
        found.metrics["features"] = int(selector.get_support().sum())
        found.sections += selection_sections(selector, supports, names)
    elif leader.inputs.axes is not None:
        found.metrics["features"] = leader.inputs.axes.shape[1]
    if leader.model == "ensemble":
        from torchcrowd.report.evolution import ensemble_sections

        found.tables["networks.csv"] = leader.estimator.front_
        found.sections += ensemble_sections(leader.estimator)


def _add_consensus(
    found: _Results,
    belief: Prediction,
    examples: Examples,
    dataset: Dataset,
    trait: str,
    gold: np.ndarray | None,
    config: TrainConfig,
    context: Context,
) -> None:
    ratings = examples.traits[trait]
    audit = _audit(ratings, belief, examples.anchors.get(trait), config)
    for note in audit.notes:
        context.say(note if trait == ONLY_TRAIT else f"{trait}: {note}")
    found.tables["consensus.csv"] = belief.to_frame(ratings.items, ratings.classes)
    found.tables |= {"annotators.csv": audit.annotators, "review.csv": audit.review}
    found.metrics["agreement"] = audit.agreement
    if gold is not None:
        reference = Reference.of_gold(gold, ratings)
        if trait in examples.anchors:
            reference = reference.only(np.isnan(examples.anchors[trait]))
        scores = score_prediction(belief, reference, groups=examples.groups, seed=config.seed)
        found.metrics["consensus_against_gold"] = scores
        found.sections.append(pages.consensus_section(scores))
    clips = None if dataset.clips is None else dict(zip(dataset.items, dataset.clips, strict=True))
    found.sections += rater_sections(audit, ratings, clips)


def _audit(ratings: Ratings, belief: Prediction, anchors: np.ndarray | None, config: TrainConfig) -> Audit:
    """The audit that `aggregate` gives, unless most items have one rater: then only the features can judge raters."""
    options: dict[str, Any] = {"seed": config.seed, "higher_is_better": config.higher_is_better}
    labels = None if belief.probabilities is None else belief.labels()
    raters = np.bincount(ratings.item.numpy()[find_retests(ratings).first], minlength=len(ratings))
    if ratings.anonymous or (raters == 1).sum() > (raters > 1).sum():
        options |= {"expected": belief.expected, "sd": belief.sd, "anchors": belief.expected}
        return audit_raters(ratings, probabilities=belief.probabilities, labels=labels, **options)
    model, consensus = fit_consensus(ratings, anchors=anchor_tensor(anchors, ratings))
    with np.errstate(divide="ignore", invalid="ignore"):  # an item without ratings gets NaN
        review = rank_for_review(ratings, belief.probabilities, belief.expected, belief.sd, labels)
    return replace(model.audit(ratings, consensus, **options), review=review)


def _selected(training: Training, config: TrainConfig) -> list[str]:
    if config.select == "genetic":
        return training.blend.columns
    return [f"component.{k + 1}" for k in range(training.blend.members[0].estimator.n_features_in_)]


def _outcome(results: dict[str, _Results]) -> Outcome:
    several = list(results) != [ONLY_TRAIT]
    sections: list[Section] = []
    headline: dict[str, Any] = {}
    for trait, found in results.items():
        prefix = f"{trait}: " * several
        sections += [replace(section, title=prefix + section.title) for section in found.sections]
        headline |= {prefix + name: s["value"] for name, s in found.metrics.get("scores", {}).get(MODEL, {}).items()}
        headline |= {prefix + "features": found.metrics["features"]} if "features" in found.metrics else {}
    summaries = {trait: found.summary for trait, found in results.items() if found.summary is not None}
    metrics = {trait: found.metrics for trait, found in results.items()}
    return Outcome(
        title="A trained grader",
        metrics={"traits": metrics} if several else metrics[ONLY_TRAIT],
        sections=sections,
        summary=stack_traits(summaries) if summaries else None,
        headline=headline,
    )
