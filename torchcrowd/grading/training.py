"""Training a grader, and scoring it on items that nothing in its fit has seen."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, replace
from functools import partial
from operator import call
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.audio import keeping_samples
from torchcrowd.data.copies import fingerprints
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.storage import Checkpoint
from torchcrowd.devices import CPU
from torchcrowd.errors import InputError, Say, listing, number_of
from torchcrowd.evaluation.folds import (
    NEVER_HELD_OUT,
    assign_folds,
    fold_rows,
    group_count,
    leaves_enough,
    own_folds,
)
from torchcrowd.evaluation.metrics import Reference, Scores, score_prediction, take
from torchcrowd.evaluation.prediction import Prediction, fit_intervals
from torchcrowd.events.marks import with_matched_marks
from torchcrowd.features.options import FeatureOptions
from torchcrowd.grading.auto import Learner, usable_folds
from torchcrowd.grading.blend import Blend, Predictions
from torchcrowd.grading.denoising import measure_copies
from torchcrowd.grading.explain import Clusters, Explainer, Explanation, find_clusters
from torchcrowd.grading.extraction import Extraction, plan_features
from torchcrowd.grading.grader import Grader
from torchcrowd.grading.leakage import (
    TrainedOn,
    evolved_on,
    group_copies,
    no_score_warning,
    refuse_copied_gold,
)
from torchcrowd.grading.options import ModelOptions, TrainOptions
from torchcrowd.grading.scores import MAX_REFITTED_FOLDS, Evaluation, fit_baselines
from torchcrowd.models.consensus import consensus_with_forecast, fit_consensus
from torchcrowd.models.inputs import anchor_tensor
from torchcrowd.models.preferences import with_scores
from torchcrowd.models.preprocess import Examples, normalise_groups
from torchcrowd.options import refuse_unused, subset
from torchcrowd.parallel import (
    PLAIN_RUNTIME,
    Progress,
    Runtime,
    map_tasks,
    no_progress,
    one_blas_thread,
    side_by_side,
)
from torchcrowd.raters.audit import Audit, audit_raters
from torchcrowd.raters.dependence import find_retests
from torchcrowd.raters.priority import label_posterior

MIN_FOLDS_TO_TUNE_ON = 4  # of the user's own, so that three are left inside each


@dataclass(frozen=True)
class AuditedConsensus:
    """One trait's `belief` given its ratings and features, and the `audit` of its raters."""

    belief: Prediction
    audit: Audit
    against_gold: Scores | None


@dataclass(frozen=True)
class Training:
    """What `train` gives. The dicts are by trait.

    Without folds there are no `evaluations`. `explanations` and each fold's genetic `selections`
    need a model for each fold, which a leave-one-out with `reused_fit` does not have.
    """

    grader: Grader
    evaluations: dict[str, Evaluation]
    explanations: dict[str, Explanation]
    consensus: dict[str, AuditedConsensus]
    selections: list[dict[str, np.ndarray]]
    reused_fit: bool
    dataset: Dataset
    extraction: Extraction
    examples: Examples
    trained_on: TrainedOn


def train(
    options: TrainOptions,
    *,
    dataset: Dataset | None = None,
    device: str = "auto",
    seed: int = 0,
    executor: Executor | None = None,
    checkpoints: Path | None = None,
    progress: Progress = no_progress,
    say: Say = PLAIN_RUNTIME.say,
    warn: Say = warnings.warn,
) -> Training:
    """Do the work of the `train` command, and write nothing but `checkpoints`, if given.

    `dataset` is what `options` name, if the caller has already loaded it.
    """
    refuse_unused(options)
    if dataset is None:
        with TemporaryDirectory() as scratch:
            matched = with_matched_marks(options, Path(scratch), say)
            dataset = load_dataset(matched, labelled=True, parts=options.parts, code=with_scores)
    for ratings in dataset.traits.values():
        options.check_scale(ratings.scale)
    features = subset(options, FeatureOptions)
    extraction, combinations = plan_features(dataset, features, options.formulas, options)
    extraction = replace(
        extraction, clip_seconds=options.clip_seconds, normalise_groups=options.normalise_groups
    )
    for note in [*dataset.notes, *extraction.notes()]:
        say(note)
    gold = dataset.read_answers(options.gold, options, say)
    refuse_copied_gold(dataset, gold, options)
    anchors = dataset.read_answers(options.anchors, options, say)
    # Formulas know a group by its name, which it may lose when it is joined to its copies.
    seen = evolved_on(dataset, options, extraction.formulas) if options.folds else None
    split = partial(_split, dataset, seen, options, seed)
    # Folds that cannot work need not wait for the features.
    split(dataset.groups, PLAIN_RUNTIME.say, PLAIN_RUNTIME.say)

    runtime = Runtime(device=device, executor=executor, progress=progress, warn=warn)
    decoded = replace(dataset, clips=keeping_samples(dataset.clips))
    # Copies in two groups are alike only until each group is normalised.
    table = replace(extraction, normalise_groups=False).measure(decoded, runtime)
    sounds = fingerprints(decoded)
    groups = group_copies(decoded, table, sounds, options, say)
    fold = split(groups, say, warn)
    if options.normalise_groups:
        table = normalise_groups(table, dataset.groups)
    if gaps := table.isna().any(axis=1).sum():
        say(
            f"{number_of(gaps, 'items have', 'item has')} undefined features, which take the "
            "median of each fold's training items."
        )
    examples = Examples(table, extraction.columns_by_set(table), dataset.traits, groups, anchors)
    rows = fold_rows(fold)
    is_scored = fold != NEVER_HELD_OUT
    if "folds" in dataset.parts and is_scored.all() and len(rows) >= MIN_FOLDS_TO_TUNE_ON:
        # A model that is scored on a new site should be chosen for new sites.
        say("Models and hyperparameters are also chosen by holding out whole folds of yours.")
        examples = replace(examples, groups=dataset.parts["folds"])

    # A genetic search makes too many choices to be reused without flattering the score.
    reuses_fit = options.folds == "loo" and len(rows) > MAX_REFITTED_FOLDS and not options.evolves
    learner = Learner(subset(options, ModelOptions), combinations, device, seed)
    if options.can_denoise and (
        options.model == "auto" if options.denoise is None else options.denoise
    ):
        learner = replace(learner, copies=measure_copies(extraction, decoded, table, runtime, seed))
    del decoded  # the fits need its memory
    refitted = [] if reuses_fit else rows
    blend = learner.fit(examples, checkpoints, progress)
    clusters = find_clusters(blend, table, seed)
    fit_the_baselines = partial(
        fit_baselines, learner, examples, dataset, fold, options.folds == "loo", blend.sets
    )
    baselines, *results = _test_folds(
        fit_the_baselines, learner, examples, clusters, refitted, checkpoints, runtime
    )
    for fitted in [*blend.selectors.values(), *(part.estimator for part in blend.components)]:
        for note in fitted.notes_:
            say(note)

    held_out: Predictions = {}
    explanations = {}
    if reuses_fit:
        refits = blend.out_of_fold(examples, fold)
        held_out = {trait: prediction[is_scored] for trait, prediction in refits.items()}
    elif rows:
        explainer = Explainer(blend, clusters)
        for trait in dataset.traits:
            parts = [Prediction(**result["predictions"][trait]) for result in results]
            held_out[trait] = Prediction.merge(parts, rows)
            explained = [result["explained"][trait] for result in results]
            explanations[trait] = explainer.join_folds(explained, rows, examples, trait, seed)

    intervals = _add_intervals(held_out, blend, examples, fold, seed)
    grader = Grader.of(blend, clusters, intervals, extraction, table, dataset, device)

    grouped = replace(dataset, groups=groups, parts={"folds": fold} | dataset.parts)
    evaluations = {
        trait: Evaluation.of(prediction, baselines[trait], grouped, trait, gold, is_scored)
        for trait, prediction in held_out.items()
    }

    examples = replace(examples, groups=groups)
    first = dataset.leaders
    rated = replace(examples[first], traits=dataset.by_unit().traits)
    consensus = {}
    for trait, belief in blend.belief().items():
        forecast = evaluations[trait].prediction if evaluations else None
        consensus[trait] = _consensus(
            blend,
            belief.pooled(dataset.units),
            rated,
            trait,
            forecast,
            is_scored[first],
            take(gold.get(trait), first),
            options,
            seed,
        )
    return Training(
        grader,
        evaluations,
        explanations,
        consensus,
        [result["selections"] for result in results],
        reuses_fit,
        dataset,
        extraction,
        examples,
        TrainedOn.of(table[blend.columns], sounds, dataset.groups, options.group),
    )


def _split(
    dataset: Dataset,
    seen: np.ndarray | None,
    options: TrainOptions,
    seed: int,
    groups: np.ndarray | None,
    say: Say,
    warn: Say,
) -> np.ndarray:
    """[items]: each one's fold. Those `seen` by the formulas only train, as all do for None."""
    fold = np.full(len(dataset.items), NEVER_HELD_OUT)
    if seen is None:
        return fold
    if groups is not None:
        seen = pd.Index(groups).isin(groups[seen])
        groups = groups[~seen]
    unseen = ~seen
    ratings = next(iter(dataset.traits.values()))[unseen]
    can_split = group_count(ratings, groups) >= 2
    if seen.any():
        if not can_split:
            warn(no_score_warning(unseen))
            return fold
        say(
            f"The formulas were evolved on {seen.sum():,} of these items; only the other "
            f"{unseen.sum():,} are scored."
        )
    folds: Any = options.folds
    if "folds" in dataset.parts:
        fold = own_folds(dataset.parts["folds"], dataset.groups, unseen, folds)
        if only_train := (fold[unseen] == NEVER_HELD_OUT).sum():
            say(
                f"The {number_of(only_train, 'items marked train are', 'item marked train is')} "
                "not scored. The saved model learns from all items."
            )
    else:
        # Three speakers make three folds, unless another number was asked for.
        may_lower = seen.any() or (groups is not None and folds == TrainOptions.folds)
        fold[unseen] = assign_folds(ratings, folds, groups, seed, at_most=may_lower and can_split)
    _check_folds(dataset, fold, warn)
    return fold


def _check_folds(dataset: Dataset, fold: np.ndarray, warn: Say) -> None:
    """Refuse folds that leave nothing to train on, and name the classes that lie in one fold."""
    for trait, ratings in dataset.traits.items():
        of_trait = "" if trait == ONLY_TRAIT else f" of {trait}"
        if not leaves_enough(ratings, fold):
            raise InputError(
                f"Holding out one of the folds leaves fewer than 2 items with a rating{of_trait} "
                "to train on. Rate items of more groups, pass more --folds, or pass --folds 0 to "
                "train without a score."
            )
        if ratings.classes is None:
            continue
        folds_by_class = pd.Series(fold[ratings.item.numpy()]).groupby(ratings.value.numpy())
        in_one_fold = (folds_by_class.nunique() == 1) & (folds_by_class.min() != NEVER_HELD_OUT)
        if in_one_fold.any():
            classes = ratings.classes[in_one_fold.index[in_one_fold]]
            warn(
                f"The classes {listing(classes)}{of_trait} each occur in only one fold, so they "
                "are unknown to the model that is scored on them. Add examples from other groups, "
                "or check --group."
            )


def _test_fold(
    learner: Learner,
    examples: Examples,
    clusters: Clusters,
    held: np.ndarray,
    folder: Path | None,
    progress: Progress,
) -> dict[str, Any]:
    """Predict and explain the items at `held` by a model of the others, as plain data."""
    checkpoint = Checkpoint(folder and folder / "held-out.safetensors", held.tolist())
    if result := checkpoint.load():
        return result
    others, test = examples[np.delete(range(len(examples)), held)], examples[held]
    traits = {trait: ratings.alone() for trait, ratings in others.traits.items()}
    blend = learner.fit(replace(others, traits=traits), folder, progress)
    predictions = blend.forecast(test.table, test.traits)
    result = {
        "predictions": {trait: asdict(predictions[trait]) for trait in predictions},
        "selections": {trait: each.get_support() for trait, each in blend.selectors.items()},
        "explained": Explainer(blend, clusters).explain_fold(examples, held, learner.seed),
    }
    checkpoint.save(result)
    return result


def _test_folds(
    baselines: Callable,
    learner: Learner,
    examples: Examples,
    clusters: Clusters,
    rows: list[np.ndarray],
    checkpoints: Path | None,
    runtime: Runtime,
) -> Iterator[Any]:
    """The `baselines`, and then the test of each of the `rows`. On a CPU, they run side by side."""
    # An evolutionary search is long, shows its own progress, and keeps every core busy by itself.
    in_turn = runtime.executor is None and learner.options.evolves
    # Fits on a GPU take turns too, since its precision is one setting of the whole process.
    shares_cores = not (runtime.executor or in_turn or learner.uses_gpu(examples))
    if shares_cores:
        learner = replace(learner, device="cpu")
    progress = runtime.progress if in_turn else no_progress
    tasks = [baselines]
    for k, held in enumerate(rows):
        folder = checkpoints and checkpoints / f"fold-{k}"
        tasks.append(partial(_test_fold, learner, examples, clusters, held, folder, progress))
    results = (
        side_by_side(call, tasks, CPU) if shares_cores else map_tasks(call, tasks, runtime.executor)
    )
    with one_blas_thread():
        for done, result in enumerate(results):
            if rows:
                runtime.progress("Cross-validating", done, len(rows))
            yield result


def _add_intervals(
    held_out: Predictions, blend: Blend, examples: Examples, fold: np.ndarray, seed: int
) -> dict[str, np.ndarray]:
    """Bound the `held_out` predictions, each by other groups' errors. Gives the final intervals."""
    ordered = [trait for trait, ratings in examples.traits.items() if ratings.scale != "nominal"]
    scored = examples[fold != NEVER_HELD_OUT] if held_out else examples
    if group_count(scored.leading, scored.groups) == 1:  # such as one test site
        scored = replace(scored, groups=None)
    if not ordered or (blocks := usable_folds(scored, seed)) is None:
        return {}
    held_out = held_out or blend.out_of_fold(examples, blocks)
    intervals, rows = {}, fold_rows(blocks)
    for trait in ordered:
        prediction, ratings = held_out[trait], scored.traits[trait]
        expected = np.asarray(prediction.expected)
        intervals[trait] = fit_intervals(expected, ratings)
        others = [blocks != number for number in range(len(rows))]
        parts = [
            prediction[~kept].bounded(fit_intervals(expected[kept], ratings[kept]))
            for kept in others
        ]
        held_out[trait] = Prediction.merge(parts, rows)
    return intervals


def _consensus(
    blend: Blend,
    belief: Prediction,
    examples: Examples,
    trait: str,
    held_out: Prediction | None,
    is_scored: np.ndarray,
    gold: np.ndarray | None,
    options: TrainOptions,
    seed: int,
) -> AuditedConsensus:
    ratings, anchors = examples.traits[trait], examples.anchors.get(trait)
    known = anchor_tensor(anchors, ratings)
    values = "expected" if ratings.classes is None else "probabilities"
    forecast = np.full_like(getattr(belief, values), np.nan)
    if held_out:
        forecast[is_scored] = getattr(held_out, values)

    # The audit is that of `aggregate`, unless only the features can judge the raters.
    flags: dict[str, Any] = {"seed": seed, "higher_is_better": options.higher_is_better}
    raters = np.bincount(ratings.item.numpy()[find_retests(ratings).first])
    if ratings.anonymous or (raters == 1).sum() > (raters > 1).sum():
        audit = audit_raters(ratings, anchors=belief.expected, **belief.as_keywords(), **flags)
    else:
        model, of_ratings = fit_consensus(ratings, anchors=known)
        audit = model.audit(ratings, of_ratings, anchors=anchors, **flags)

    if ratings.class_count and len(ratings.annotators) > 1:
        prior = forecast.copy()
        if not is_scored.all():  # the final model stands in where none was held out
            prior[~is_scored] = blend.forecast(examples.table[~is_scored])[trait].probabilities
        belief = consensus_with_forecast(ratings, prior, options.rater_model or "auto", known)
    posterior = label_posterior(
        ratings, **belief.as_keywords(), forecast=forecast if held_out else None, anchors=anchors
    )

    against_gold = None
    if gold is not None:
        reference = Reference.of_gold(gold, ratings, anchors)
        against_gold = score_prediction(belief, reference, groups=examples.groups)
    return AuditedConsensus(belief, replace(audit, posterior=posterior), against_gold)
