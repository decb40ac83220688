"""`train`: learn a grader from labels or disagreeing raters, and score it on unseen items.

With --detect, learn a detector from marks.
"""

from dataclasses import asdict
from typing import Any

import pandas as pd

from torchcrowd.data.dataset import load_dataset, recordings_of
from torchcrowd.data.manifest import read_listing
from torchcrowd.data.options import AudioOptions, as_list
from torchcrowd.data.spans import as_manifest
from torchcrowd.errors import InputError, number_of
from torchcrowd.evaluation.prediction import of_trait
from torchcrowd.events.learning import train_detector
from torchcrowd.events.marks import MATCHED_FILE, with_matched_marks
from torchcrowd.features.options import TIMING
from torchcrowd.grading.auto import MAX_SCREENED_ITEMS
from torchcrowd.grading.options import GP_SEARCH_POINTS
from torchcrowd.grading.scores import MAX_REFITTED_FOLDS, Evaluation
from torchcrowd.grading.training import Training, train
from torchcrowd.models.preferences import PreferenceScores, with_scores
from torchcrowd.models.preprocess import RANKS
from torchcrowd.options import subset, values_of
from torchcrowd.report.evolution import ensemble_sections, selection_sections
from torchcrowd.report.page import Block, Outcome, Section
from torchcrowd.report.raters import rater_sections
from torchcrowd.report.scores import (
    METRIC_NAMES,
    explanation_pictures,
    formatted,
    save_jackknives,
    score_results,
)
from torchcrowd.report.spans import detector_sections
from torchcrowd.review.answers import recall_verdicts
from torchcrowd.review.study import add_expected_gain, save_study
from torchcrowd.runs.context import Context, join_traits
from torchcrowd.runs.schema import TrainConfig

LISTED = 10  # clusters in metrics.json
DENOISING = {
    True: "discounts a room's noise, echo and rumble.",
    False: (
        "marks noisy recordings, but does not discount the noise: that lowers the held-out "
        "score, as when noise is what is rated. To discount it anyway, pass --denoise true."
    ),
}


def run(config: TrainConfig, context: Context) -> Outcome:
    config = with_matched_marks(config, context.folder, context.say, detect=config.detect)
    outcome = _run_detector(config, context) if config.detect else _run_grader(config, context)
    outcome.metrics["matched_marks"] = config.audio == context.folder / MATCHED_FILE
    return outcome


def _run_grader(config: TrainConfig, context: Context) -> Outcome:
    dataset = load_dataset(config, labelled=True, parts=config.parts, code=with_scores)
    if dataset.units is None:  # a page plays single recordings
        save_study(dataset.rated, config, context.folder)  # now: it reads the user's files again
    training = train(
        config,
        dataset=dataset,
        seed=config.seed,
        checkpoints=context.scratch,
        say=context.say,
        warn=context.warn,
        **context.for_tasks,
    )
    folder, blend = context.folder, training.grader.blend
    training.grader.save(folder / "model")
    training.trained_on.save(folder)
    save_jackknives(training.evaluations, folder)
    if config.select is not None:
        names = blend.columns
        if config.select == "pca":
            count = blend.components[0].estimator.n_features_in_
            names = [f"component.{k + 1}" for k in range(count)]
        (folder / "selected.txt").write_text("\n".join(names) + "\n", encoding="utf-8")

    results = {trait: _results(training, trait, config, context) for trait in dataset.traits}
    outcome = join_traits(results, "A trained grader")
    outcome.metrics |= _method(training, config)
    return outcome


def _results(training: Training, trait: str, config: TrainConfig, context: Context) -> Outcome:
    """One trait's scores, model, what that relies on, and consensus."""
    results = Outcome()
    if evaluation := training.evaluations.get(trait):
        design = _describe_folds(evaluation, config.parts.get("folds"), training.reused_fit)
        results = score_results(evaluation, trait, "held out", design, config.by, context.warn)
        _add_explanation(results, training, trait)
    _add_model(results, training, trait, config)
    if results.metrics.get("denoises") is False:
        context.say(of_trait(trait, f"The model {DENOISING[False]}"))
    audit = training.consensus[trait].audit
    for note in audit.notes:
        context.say(of_trait(trait, note))
    leading = len(results.sections)
    _add_consensus(results, training, trait)

    posterior: Any = audit.posterior
    if config.clip_seconds:  # a recording's clips share its ratings, so one counts
        posterior = posterior[~recordings_of(training.dataset.by_unit().items).duplicated()]
    add_expected_gain(results, posterior, config.seed)
    # The result is the model's score, so what is found of the ratings stays in their sections.
    results.sections[leading:] = [part._replace(finding="") for part in results.sections[leading:]]
    return results


def _method(training: Training, config: TrainConfig) -> dict[str, Any]:
    """How the features were measured and the model chosen, for metrics.json and methods.txt."""
    sets, settings = training.examples.sets, training.extraction.settings
    leaderboard = training.grader.blend.leaderboard
    search_points, robust, screening = config.search_points, config.robust, None
    if leaderboard is not None and leaderboard.model.str.endswith("gp").any():
        search_points, robust = GP_SEARCH_POINTS, True
    if leaderboard is not None and "screen_r2" in leaderboard:
        screening = {
            "items": MAX_SCREENED_ITEMS,
            "ranks": leaderboard.features.str.startswith(RANKS).any(),
            "timing": leaderboard.features.str.endswith(f" + {TIMING}").any(),
        }
    return training.extraction.analysis() | {
        "columns": {name: len(sets[name]) for name in sets},
        "settings": settings and asdict(settings),
        "search_points": search_points,
        "winsorised": bool(robust),
        "screening": screening,
        "units": training.dataset.units is not None,
        "preferences": PreferenceScores in map(type, training.dataset.rated.values()),
    }


def _describe_folds(evaluation: Evaluation, column: str | None, reused_fit: bool) -> str:
    """`column` names the user's own folds."""
    count = len(set(evaluation.parts["folds"]))
    folds = number_of(count, "folds")
    if column:
        folds += f" given by {column}"
    if evaluation.groups is not None:
        folds += ", with each group kept whole"
    text = f"They are held out in {folds}."
    if reused_fit:
        text += (
            " Leave-one-out reuses the scaling, hyperparameters and choice of model fitted on all "
            "items, so it is a little optimistic; --folds 10 reuses nothing."
        )
    if count > MAX_REFITTED_FOLDS:
        text += " The baselines pool these folds."
    return text


def _add_explanation(results: Outcome, training: Training, trait: str) -> None:
    blocks: list[Block] = []
    results.sections.append(Section("Why this grade", blocks))
    if training.reused_fit:
        blocks.append(
            "Importance needs a model for each fold, and this leave-one-out reuses one. Pass "
            "--folds 10 to get it."
        )
        return
    explanation = training.explanations[trait]
    results.tables["importance.csv"] = table = explanation.table
    if training.dataset.units is None:  # they are of single recordings
        results.tables["held_out.csv"]["drivers"] = explanation.drivers
    results.metrics["importance"] = table.head(LISTED).set_index("feature").importance.to_dict()
    blocks += explanation_pictures(explanation, training.examples.traits[trait])
    blocks.append(
        "This shows what the model uses, not what causes a grade. Features that share information "
        "cover for one another, so a low importance does not mean that a feature is unrelated. "
        "importance.csv has the rest, and the column drivers of held_out.csv has each item's own."
    )


def _add_model(results: Outcome, training: Training, trait: str, config: TrainConfig) -> None:
    blend = training.grader.blend
    components = blend.components_of(trait)
    weights = {f"{part.model} on {part.features}": weight for part, weight in components}
    shares = ", ".join(f"{name} ({weight:.0%})" for name, weight in weights.items())
    model = f"a blend of {shares}" if len(weights) > 1 else next(iter(weights))
    description = f"The model is {model}."
    main, _ = components[0]
    if main.denoiser:
        results.metrics["denoises"] = main.denoiser.is_active
        description += f" It {DENOISING[main.denoiser.is_active]}"
    blocks: list[Block] = [description]
    advice = "Grade new items with this model:\n  torchcrowd predict $RUN"
    if training.dataset.clips:
        advice = (
            "Grade new recordings. To label each sound within them instead, add `--detect true`:\n"
            "  torchcrowd predict $RUN --audio NEW_RECORDINGS"
        )
    if config.features:
        advice += " --features NEW_FEATURES.csv"
    if config.unit:
        advice += f" --unit {as_list(values_of(config.unit))}"
    finding = "" if results.sections else f"{description} It has no held-out score."
    results.sections.append(Section("Model", blocks, finding, advice))
    results.metrics |= {"model": weights, "estimators": [main.model]}
    if blend.leaderboard is not None:
        leaderboard = blend.leaderboard[blend.leaderboard.trait == trait].drop(columns="trait")
        results.tables["leaderboard.csv"] = leaderboard
        results.metrics["leaderboard"] = leaderboard.to_dict("records")
        results.metrics["estimators"] = list(filter(None, leaderboard.model.unique()))
        headings = METRIC_NAMES | {"screen_r2": "screen R²"}
        blocks += [
            leaderboard.dropna(axis=1, how="all").rename(columns=headings),
            "Kernel ridge regression screens the features by its R² in an inner cross-validation. "
            "Models on the finalists, if there are several, are ranked by the log likelihood per "
            "rating. Each outer fold made this choice afresh, so the result does not depend on "
            "this table.",
        ]

    selector = blend.selectors.get(trait)
    if selector is not None or main.inputs.axes is not None:
        results.metrics["features"] = results.headline["features"] = main.estimator.n_features_in_
    if selector is not None:
        by_fold = [selection[trait] for selection in training.selections]
        results.tables["front.csv"] = selector.front_
        names = training.examples.columns_of(main.sets)
        results.sections += selection_sections(selector, by_fold, names)
    if main.model == "ensemble":
        results.tables["networks.csv"] = main.estimator.front_
        results.sections += ensemble_sections(main.estimator)


def _add_consensus(results: Outcome, training: Training, trait: str) -> None:
    rated, consensus = training.dataset.by_unit(), training.consensus[trait]
    ratings = rated.traits[trait]
    audit = consensus.audit
    results.tables |= {
        "consensus.csv": consensus.belief.to_frame(ratings.items, ratings.classes),
        "annotators.csv": audit.annotators,
        "review.csv": audit.review,
    }
    results.metrics |= {
        "scale": ratings.scale,
        "items": len(ratings),
        "ratings": round(ratings.count.sum().item()),
        "annotators": len(ratings.annotators),
        "agreement": audit.agreement,
    }
    if (scores := consensus.against_gold) is not None:
        results.metrics["consensus_against_gold"] = scores
        legend = "The consensus of ratings and features, against gold. Anchors are left out."
        results.sections.append(Section("Consensus", [legend, pd.DataFrame([formatted(scores)])]))
    results.sections += rater_sections(audit, ratings, rated.clips)


def _run_detector(config: TrainConfig, context: Context) -> Outcome:
    if config.audio is None or isinstance(config.folds, str):
        raise InputError("--detect needs marks as --audio, and a number as --folds.")
    reading, verdicts = subset(config, AudioOptions), None
    if config.labels:
        verdicts = recall_verdicts(
            config.labels, read_listing(config.audio, reading).clips, context
        )
    flags = {name: vars(config)[name] for name in (*vars(reading), *config.DETECTOR_FLAGS, "seed")}
    training = train_detector(
        **flags,
        verdicts=verdicts,
        device=context.device,
        checkpoints=context.scratch,
        progress=context.progress,
        say=context.say,
        warn=context.warn,
    )
    detector = training.detector
    detector.save(context.folder / "model")
    stretches = as_manifest(training.known[["path", "start", "end", "channel", "held_out"]])

    tables, headline = {"stretches.csv": stretches}, {"threshold": detector.threshold}
    if config.folds:
        headline = training.scores | headline
        tables["classes.csv"] = training.classes
    return Outcome(
        "A trained detector",
        tables,
        metrics=headline | {"detector": detector.network.settings | {"steps": training.steps}},
        sections=detector_sections(training, stretches, scored=config.folds > 0),
        headline=headline,
    )
