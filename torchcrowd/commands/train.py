"""`train`: learn a grader from labels or disagreeing raters, and score it on items that it has not
seen.
"""

from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from torchcrowd.commands.explain import add_explanation, with_features
from torchcrowd.commands.scores import Scoring, Trial
from torchcrowd.data.copies import (
    Fingerprints,
    fingerprints,
    groups_with_copies,
    same_rows,
    same_sounds,
)
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.feature_table import copies_of, refuse_columns
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.labels import read_answers
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.folds import NEVER_HELD_OUT, assign_folds, group_count, own_folds
from torchcrowd.evaluation.metrics import Reference, score_prediction
from torchcrowd.evaluation.prediction import Prediction, of_trait
from torchcrowd.features.options import FeatureOptions
from torchcrowd.grading.auto import Learner, refuse_unsuitable
from torchcrowd.grading.baselines import baseline_predictions
from torchcrowd.grading.blend import Blend, Predictions
from torchcrowd.grading.extraction import Extraction, plan_features
from torchcrowd.grading.grader import Detector, Grader
from torchcrowd.grading.importance import find_measures
from torchcrowd.grading.leakage import no_score_warning, searched_items
from torchcrowd.grading.measures import Measures
from torchcrowd.grading.options import ModelOptions
from torchcrowd.grading.trained_on import TrainedOn
from torchcrowd.grading.validation import (
    HeldOut,
    check_folds,
    cross_validate,
    may_reuse_fit,
    reuse_fit,
)
from torchcrowd.models.consensus import consensus_with_forecast, fit_consensus
from torchcrowd.models.inputs import anchor_tensor
from torchcrowd.models.ood import TrainingRange
from torchcrowd.models.preprocess import Examples, normalise_groups
from torchcrowd.options import subset
from torchcrowd.parallel import once
from torchcrowd.raters.audit import Audit, audit_raters
from torchcrowd.raters.dependence import find_retests
from torchcrowd.raters.priority import label_posterior
from torchcrowd.report import training as pages
from torchcrowd.report.raters import rater_sections
from torchcrowd.review.study import add_expected_gain, recordings_of, save_study
from torchcrowd.runs.context import Context, Outcome, TraitResults, write_traits
from torchcrowd.runs.schema import TrainConfig

MIN_OWN_FOLDS_TO_TUNE_ON = 4  # so that three are left inside each


def run(config: TrainConfig, context: Context) -> Outcome:
    columns = {"folds": None if config.folds == "loo" else config.folds, "by": config.by}
    parts = {flag: column for flag, column in columns.items() if isinstance(column, str)}
    dataset = load_dataset(config, labelled=True, parts=parts)
    options = subset(config, ModelOptions)
    refuse_unsuitable(options, [ratings.scale for ratings in dataset.traits.values()])
    extraction, combinations = plan_features(
        dataset, subset(config, FeatureOptions), config.formulas, options
    )
    extraction = replace(
        extraction, clip_seconds=config.clip_seconds, normalise_groups=config.normalise_groups
    )
    for note in [*dataset.notes, *extraction.notes()]:
        context.say(note)
    gold = _answers(config.gold, dataset, config, context)
    _refuse_copied_answers(dataset, gold, config)
    save_study(dataset.rated, config, context.folder)
    sounds = fingerprints(dataset)
    examples, fold = _examples_and_folds(dataset, extraction, sounds, config, context)
    groups = examples.groups
    examples = _tuned_across_folds(examples, dataset, fold, context)

    learner = Learner(options, combinations, context.device, config.seed)
    leave_one_out = config.folds == "loo"

    @once
    def trained() -> "_Report":
        blend = learner.fit(examples, context.scratch, context.progress)
        measures = find_measures(blend, examples.table, config.seed)
        _save(blend, measures, extraction, examples, dataset, context)
        record = TrainedOn.of(examples.table[blend.columns], sounds, dataset.groups, config.group)
        record.save(context.folder)
        return _Report(
            blend,
            measures,
            extraction,
            replace(examples, groups=groups),
            dataset,
            gold,
            config,
            context,
        )

    if fold is None:
        return trained().write(None, {})

    @once
    def baselines() -> dict[str, Predictions]:
        sets = trained().blend.sets
        return baseline_predictions(
            learner,
            examples,
            dataset,
            sets,
            fold,
            leave_one_out=leave_one_out,
            progress=context.progress,
        )

    if leave_one_out and may_reuse_fit(learner, fold):
        held_out = reuse_fit(trained().blend, examples, fold)
    else:
        held_out = cross_validate(
            learner,
            examples,
            fold,
            measures=lambda: trained().measures,
            checkpoints=context.scratch,
            executor=context.executor,
            progress=context.progress,
            early=[partial(import_module, "matplotlib.figure")],
            late=[baselines],
        )
    return trained().write(held_out, baselines())


def _answers(
    path: Path | None, dataset: Dataset, config: TrainConfig, context: Context
) -> dict[str, np.ndarray]:
    if path is None:
        return {}
    return {
        trait: read_answers(path, ratings, trait, config, context.say).numpy()
        for trait, ratings in dataset.traits.items()
    }


def _refuse_copied_answers(
    dataset: Dataset, gold: dict[str, np.ndarray], config: TrainConfig
) -> None:
    """Gold may stop a run, but never steer one."""
    if dataset.features is None:
        return
    for trait, answers in gold.items():
        copies = copies_of(dataset.features, answers, ordered=dataset.traits[trait].classes is None)
        refuse_columns(dict.fromkeys(copies, f"repeats the answers in {config.gold}"), config)


def _examples_and_folds(
    dataset: Dataset,
    extraction: Extraction,
    sounds: Fingerprints,
    config: TrainConfig,
    context: Context,
) -> tuple[Examples, np.ndarray | None]:
    anchors = _answers(config.anchors, dataset, config, context)
    seen = None if config.folds == 0 else searched_items(dataset, config, extraction.formulas)
    if seen is not None:  # folds that cannot work need not wait for the features
        _folds(
            dataset,
            dataset.groups,
            seen,
            config,
            replace(context, say=lambda _: None, warn=lambda _: None),
        )

    # Copies in two groups are alike only until each group is normalised.
    table = replace(extraction, normalise_groups=False).measure(
        dataset,
        device=context.device,
        executor=context.executor,
        progress=context.progress,
        warn=context.warn,
    )
    copies = [same_rows(table[extraction.given]), same_rows(table.drop(columns=extraction.given))]
    # Versions of a recording may be what is rated, with a fold for each codec or system.
    keeps_versions_apart = "folds" in dataset.parts and config.group == "none"
    if dataset.clips is not None and not keeps_versions_apart:
        copies.append(same_sounds(sounds, dataset))
    groups = groups_with_copies(dataset, copies, context.say)
    if "folds" in dataset.parts:
        _refuse_split_copies(dataset, copies, config)
    fold = None if seen is None else _folds(dataset, groups, seen, config, context)
    if config.normalise_groups:
        table = normalise_groups(table, dataset.groups)
    if gaps := int(table.isna().any(axis=1).sum()):
        context.say(
            f"{gaps:,} items have undefined features, which take the median of each fold's "
            "training items."
        )
    return Examples(table, extraction.columns_by_set(table), dataset.traits, groups, anchors), fold


def _folds(
    dataset: Dataset,
    groups: np.ndarray | None,
    seen: np.ndarray,
    config: TrainConfig,
    context: Context,
) -> np.ndarray | None:
    """[items]. Formulas have already learnt from the items that they have `seen`, so those are
    never held out.
    """
    unseen = ~seen if groups is None else ~pd.Index(groups).isin(groups[seen])
    ratings = next(iter(dataset.traits.values()))[unseen]
    groups = None if groups is None else groups[unseen]
    can_split = group_count(ratings, groups) >= 2
    if searched := (~unseen).sum():
        if not can_split:
            context.warn(no_score_warning(unseen))
            return None
        context.say(
            f"The formulas were evolved on {searched:,} of these items; only the other "
            f"{unseen.sum():,} are scored."
        )
    if "folds" in dataset.parts:
        fold = own_folds(dataset.parts["folds"], dataset.groups, unseen, str(config.folds))
        if only_train := (fold[unseen] == NEVER_HELD_OUT).sum():
            context.say(
                f"The {only_train:,} items marked train are not scored. The saved model learns "
                "from all items."
            )
    else:
        # Three speakers make three folds, unless another number was asked for.
        may_lower = searched > 0 or (groups is not None and config.folds == TrainConfig.folds)
        count: int | Literal["loo"] = config.folds if isinstance(config.folds, int) else "loo"
        fold = np.full(len(unseen), NEVER_HELD_OUT)
        fold[unseen] = assign_folds(
            ratings, count, groups, config.seed, at_most=may_lower and can_split
        )
    check_folds(dataset.traits, fold, context.warn)
    return fold


def _refuse_split_copies(dataset: Dataset, copies: list[np.ndarray], config: TrainConfig) -> None:
    for original in copies:
        apart = np.flatnonzero(dataset.parts["folds"] != dataset.parts["folds"][original])
        if len(apart):
            pairs = listing(
                (f"{dataset.items[copy]} = {dataset.items[original[copy]]}" for copy in apart), 5
            )
            raise InputError(
                f"--folds {config.folds} parts {len(apart):,} items from their copies ({pairs}), "
                "so the model would be scored on what it has learnt. Remove the copies, or put "
                "them in one fold. Only if they are versions that are rated for their "
                "differences, pass --group none."
            )


def _tuned_across_folds(
    examples: Examples, dataset: Dataset, fold: np.ndarray | None, context: Context
) -> Examples:
    """With the user's folds as the groups, so that a model which is scored on a new site is chosen
    for new sites.
    """
    if (
        "folds" not in dataset.parts
        or fold is None
        or fold.min() < 0
        or fold.max() + 1 < MIN_OWN_FOLDS_TO_TUNE_ON
    ):
        return examples
    context.say("Models and hyperparameters are also chosen by holding out whole folds of yours.")
    return replace(examples, groups=dataset.parts["folds"])


def _save(
    blend: Blend,
    measures: Measures,
    extraction: Extraction,
    examples: Examples,
    dataset: Dataset,
    context: Context,
) -> None:
    traits = dataset.traits.items()
    seconds, levels = extraction.extent(dataset, device=context.device)
    familiarity = TrainingRange.fit(examples.table[blend.columns], seconds, levels)
    extraction = extraction.only(blend.columns)
    detector = None
    if extraction.hears_only_sound and seconds is not None and (seconds > 0).any():
        detector = Detector.fit(blend, extraction, examples.table, dataset, seconds)
    Grader(
        blend=blend,
        extraction=extraction,
        familiarity=familiarity,
        detector=detector,
        measures=measures.only(blend.columns),
        classes={
            trait: None if ratings.classes is None else ratings.classes.tolist()
            for trait, ratings in traits
        },
        scales={trait: ratings.scale for trait, ratings in traits},
        device=context.device,
    ).save(context.folder / "model")


@dataclass(frozen=True)
class _Report:
    """The tables, scores and report sections of a trained model."""

    blend: Blend
    measures: Measures
    extraction: Extraction
    examples: Examples
    dataset: Dataset
    gold: dict[str, np.ndarray]
    config: TrainConfig
    context: Context

    def write(self, held_out: HeldOut | None, baselines: dict[str, Predictions]) -> Outcome:
        for fitted in [
            *self.blend.selectors.values(),
            *(member.estimator for member in self.blend.members),
        ]:
            for note in fitted.notes_:
                self.context.say(note)
        results = {}
        scoring = Scoring("held out", self.config.by, self.context)
        for trait, belief in self.blend.belief().items():
            results[trait] = found = TraitResults()
            if held_out is not None:
                self._add_scores(found, scoring, trait, held_out, baselines)
                add_explanation(
                    found,
                    trait,
                    held_out,
                    self.blend,
                    self.examples,
                    self.measures,
                    self.config.seed,
                )
            self._add_model(found, trait, held_out.selections if held_out else [])
            self._add_consensus(found, trait, belief, held_out)
        scoring.save()
        if self.config.select is not None:
            lines = "".join(f"{name}\n" for name in self._selected())
            (self.context.folder / "selected.txt").write_text(lines, encoding="utf-8")
        outcome = write_traits(results, "A trained grader", self.context.folder)
        return with_features(outcome, self.extraction, self.examples)

    def _add_scores(
        self,
        found: TraitResults,
        scoring: Scoring,
        trait: str,
        held_out: HeldOut,
        baselines: dict[str, Predictions],
    ) -> None:
        scored = np.flatnonzero(held_out.fold != NEVER_HELD_OUT)
        parts = {flag: values[scored] for flag, values in self.dataset.parts.items()}
        trial = Trial(
            prediction=held_out.predictions[trait],
            baselines={name: predictions[trait] for name, predictions in baselines.items()},
            ratings=self.examples.traits[trait][scored],
            gold=self.gold[trait][scored] if trait in self.gold else None,
            groups=None if self.examples.groups is None else self.examples.groups[scored],
            subsets=parts.get("by"),
            from_clusters=self.dataset.from_clusters,
        )
        fold = held_out.fold[scored]
        own = str(self.config.folds) if "folds" in parts else None
        design = pages.describe_folds(fold, own, trial.groups, held_out.reused_hyperparameters)
        scoring.add(found, trait, trial, design)
        found.tables["held_out.csv"] = trial.to_frame(fold=parts.get("folds", fold))

    def _add_model(
        self, found: TraitResults, trait: str, selections: list[dict[str, np.ndarray]]
    ) -> None:
        blend = self.blend
        members = blend.members_of(trait)
        weights = [(member.name, weight) for member, weight in members]
        description = pages.describe_members(weights)
        self.context.say(of_trait(trait, description))
        found.metrics["model"] = dict(weights)
        leaderboard = None
        if blend.leaderboard is not None:
            leaderboard = blend.leaderboard[blend.leaderboard.trait == trait].drop(columns="trait")
            found.tables["leaderboard.csv"] = leaderboard
            found.metrics["leaderboard"] = leaderboard.to_dict("records")
        found.sections.append(pages.model_section(description, leaderboard))

        leader, _ = members[0]
        if trait in blend.selectors:
            from torchcrowd.report.evolution import selection_sections

            selector = blend.selectors[trait]
            names = [column for name in leader.sets for column in self.examples.sets[name]]
            found.tables["front.csv"] = selector.front_
            found.metrics["features"] = found.headline["features"] = int(
                selector.get_support().sum()
            )
            found.sections += selection_sections(
                selector, [selection[trait] for selection in selections], names
            )
        elif leader.inputs.axes is not None:
            found.metrics["features"] = found.headline["features"] = leader.inputs.axes.shape[1]
        if leader.model == "ensemble":
            from torchcrowd.report.evolution import ensemble_sections

            found.tables["networks.csv"] = leader.estimator.front_
            found.sections += ensemble_sections(leader.estimator)

    def _add_consensus(
        self, found: TraitResults, trait: str, belief: Prediction, held_out: HeldOut | None
    ) -> None:
        ratings = self.examples.traits[trait]
        anchors = self.examples.anchors.get(trait)
        forecast = None
        if held_out is not None:
            scored = held_out.predictions[trait]
            values: Any = scored.expected if ratings.classes is None else scored.probabilities
            forecast = np.full((len(ratings), *values.shape[1:]), np.nan)
            forecast[held_out.fold != NEVER_HELD_OUT] = values
        audit = _audit(ratings, belief, anchors, self.config)
        if ratings.classes is not None and len(ratings.annotators) > 1:
            belief = self._calibrated_consensus(trait, forecast)
        posterior = label_posterior(
            ratings,
            probabilities=belief.probabilities,
            expected=belief.expected,
            sd=belief.sd,
            labels=None if ratings.classes is None else belief.labels(),
            forecast=forecast,
            anchors=anchors,
        )
        audit = replace(audit, posterior=posterior)
        for note in audit.notes:
            self.context.say(of_trait(trait, note))
        found.tables["consensus.csv"] = belief.to_frame(ratings.items, ratings.classes)
        found.tables |= {"annotators.csv": audit.annotators, "review.csv": audit.review}
        found.metrics |= {
            "scale": ratings.scale,
            "items": len(ratings),
            "ratings": round(float(ratings.count.sum())),
        }
        found.metrics |= {"annotators": len(ratings.annotators), "agreement": audit.agreement}
        if trait in self.gold:
            reference = Reference.of_gold(self.gold[trait], ratings)
            if anchors is not None:
                reference = reference.only(np.isnan(anchors))
            scores = score_prediction(
                belief, reference, groups=self.examples.groups, seed=self.config.seed
            )
            found.metrics["consensus_against_gold"] = scores
            found.sections.append(pages.consensus_section(scores))
        clips = (
            None if self.dataset.clips is None else {clip.item: clip for clip in self.dataset.clips}
        )
        found.sections += rater_sections(audit, ratings, clips)
        if self.config.clip_seconds:  # a recording's clips share its ratings, so one counts
            posterior = posterior[~recordings_of(ratings.items).duplicated()]
        add_expected_gain(found, trait, posterior, self.config.seed, self.context)

    def _calibrated_consensus(self, trait: str, held_out: np.ndarray | None) -> Prediction:
        """The final model's forecast stands in for the items that were never held out."""
        ratings = self.examples.traits[trait]
        forecast = np.full((len(ratings), ratings.class_count), np.nan)
        if held_out is not None:
            forecast[:] = held_out
        if (unscored := np.isnan(forecast[:, 0])).any():
            fitted = self.blend.forecast(self.examples.table[unscored])
            forecast[unscored] = fitted[trait].probabilities
        anchors = anchor_tensor(self.examples.anchors.get(trait), ratings)
        model = self.config.rater_model or "auto"
        return consensus_with_forecast(ratings, forecast, model, anchors)

    def _selected(self) -> list[str]:
        if self.config.select == "genetic":
            return self.blend.columns
        return [f"component.{k + 1}" for k in range(self.blend.members[0].estimator.n_features_in_)]


def _audit(
    ratings: Ratings, belief: Prediction, anchors: np.ndarray | None, config: TrainConfig
) -> Audit:
    """The audit that `aggregate` gives, unless most items have one rater: then only the features
    can judge raters.
    """
    options: dict[str, Any] = {"seed": config.seed, "higher_is_better": config.higher_is_better}
    labels = None if belief.probabilities is None else belief.labels()
    raters = np.bincount(ratings.item.numpy()[find_retests(ratings).first], minlength=len(ratings))
    if ratings.anonymous or (raters == 1).sum() > (raters > 1).sum():
        options |= {"expected": belief.expected, "sd": belief.sd, "anchors": belief.expected}
        return audit_raters(ratings, probabilities=belief.probabilities, labels=labels, **options)
    model, consensus = fit_consensus(ratings, anchors=anchor_tensor(anchors, ratings))
    return model.audit(ratings, consensus, anchors=anchors, **options)
