"""`train`: learn a grader from labels or disagreeing raters, and score it on unseen items."""

from dataclasses import asdict, replace
from typing import Any

from torchcrowd.data.dataset import load_dataset
from torchcrowd.features.options import TIMING
from torchcrowd.grading.auto import MAX_SCREENED_ITEMS
from torchcrowd.grading.options import GP_SEARCH_POINTS
from torchcrowd.grading.training import Training, train
from torchcrowd.models.preprocess import PART, RANKS
from torchcrowd.report.scores import save_jackknives
from torchcrowd.report.training import training_results
from torchcrowd.review.study import add_expected_gain, recordings_of, save_study
from torchcrowd.runs.context import Context, Outcome, write_traits
from torchcrowd.runs.schema import TrainConfig


def run(config: TrainConfig, context: Context) -> Outcome:
    dataset = load_dataset(config, labelled=True, parts=config.parts)
    save_study(dataset.rated, config, context.folder)  # now, since it reads the user's files again
    training = train(
        config,
        dataset=dataset,
        device=context.device,
        seed=config.seed,
        executor=context.executor,
        checkpoints=context.scratch,
        progress=context.progress,
        say=context.say,
        warn=context.warn,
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

    results = {}
    for trait, consensus in training.consensus.items():
        results[trait] = training_results(training, trait, config, context.say, context.warn)
        posterior: Any = consensus.audit.posterior
        if config.clip_seconds:  # a recording's clips share its ratings, so one counts
            posterior = posterior[~recordings_of(dataset.items).duplicated()]
        add_expected_gain(results[trait], trait, posterior, config.seed, context)
    outcome = write_traits(results, "A trained grader", folder)
    return replace(outcome, metrics=outcome.metrics | _method(training, config))


def _method(training: Training, config: TrainConfig) -> dict[str, Any]:
    """How the features were measured and the model chosen, for metrics.json and methods.txt."""
    sets, settings = training.examples.sets, training.extraction.settings
    leaderboard = training.grader.blend.leaderboard
    search_points, screening = config.search_points, None
    if leaderboard is not None and leaderboard.model.str.endswith("gp").any():
        search_points = GP_SEARCH_POINTS
    if leaderboard is not None and "screen_r2" in leaderboard:
        screening = {
            "items": MAX_SCREENED_ITEMS,
            "ranks": leaderboard.features.str.startswith(RANKS).any(),
            "timing": leaderboard.features.str.endswith(f" + {TIMING}").any(),
        }
    return training.extraction.analysis() | {
        "columns": {name: len(sets[name]) for name in sets if PART not in name},
        "settings": settings and asdict(settings),
        "search_points": search_points,
        "screening": screening,
    }
