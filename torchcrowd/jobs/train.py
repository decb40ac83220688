"""`train`: learn a grader from labels or disagreeing raters, and score it on items that it has not seen."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.labels import read_answers
from torchcrowd.evaluation.folds import group_count
from torchcrowd.features.options import FeatureOptions
from torchcrowd.jobs.context import Context, Outcome
from torchcrowd.jobs.schema.train import TrainConfig
from torchcrowd.jobs.train_results import write_results
from torchcrowd.options import subset
from torchcrowd.pipeline.catalogue import check_model_options
from torchcrowd.pipeline.examples import Examples
from torchcrowd.pipeline.familiarity import Familiarity
from torchcrowd.pipeline.grader import Grader
from torchcrowd.pipeline.learner import Learner
from torchcrowd.pipeline.measuring import Measuring, clip_seconds
from torchcrowd.pipeline.options import ModelOptions
from torchcrowd.pipeline.planning import plan_features
from torchcrowd.pipeline.searched import REMEDY, searched_items
from torchcrowd.pipeline.training import train
from torchcrowd.pipeline.validation import check_folds, outer_folds


def run(config: TrainConfig, context: Context) -> Outcome:
    dataset = load_dataset(config, labelled=True)
    options = subset(config, ModelOptions)
    check_model_options(options, [ratings.scale for ratings in dataset.traits.values()])
    measuring, views = plan_features(dataset, subset(config, FeatureOptions), config.formulas, options)
    measuring = replace(measuring, clip_seconds=config.clip_seconds, normalise_groups=config.normalise_groups)
    for note in [*dataset.notes, *measuring.notes()]:
        context.say(note)
    gold, anchors = (_answers(path, dataset, config) for path in (config.gold, config.anchors))
    fold = _folds(dataset, measuring, config, context)
    if fold is not None:
        check_folds(dataset.traits, fold, context.warn)

    table = measuring.measure(
        dataset, device=context.device, executor=context.executor, progress=context.progress, warn=context.warn
    )
    if gaps := int(table.isna().any(axis=1).sum()):
        context.say(f"{gaps:,} items have undefined features, which take the median of each fold's training items.")
    examples = Examples(table, measuring.columns_by_set(table), dataset.traits, dataset.groups, anchors)
    training = train(
        Learner(options, views, context.device, config.seed),
        examples,
        dataset,
        fold,
        leave_one_out=config.folds == "loo",
        checkpoints=context.scratch,
        executor=context.executor,
        progress=context.progress,
    )

    used = training.blend.columns
    Grader(
        blend=training.blend,
        measuring=measuring.only(used),
        familiarity=Familiarity.fit(table[used], clip_seconds(dataset)),
        classes={trait: None if r.classes is None else r.classes.tolist() for trait, r in dataset.traits.items()},
        scales={trait: ratings.scale for trait, ratings in dataset.traits.items()},
        device=context.device,
    ).save(context.folder / "model")
    return write_results(training, examples, dataset, gold, config, context)


def _answers(path: Path | None, dataset: Dataset, config: TrainConfig) -> dict[str, np.ndarray]:
    if path is None:
        return {}
    return {trait: read_answers(path, ratings, trait, config).numpy() for trait, ratings in dataset.traits.items()}


def _folds(dataset: Dataset, measuring: Measuring, config: TrainConfig, context: Context) -> np.ndarray | None:
    """Formulas have already learnt from the items that they were evolved on, so those are never held out."""
    if config.folds == 0:
        return None
    ratings, unseen = next(iter(dataset.traits.values())), ~searched_items(dataset, config, measuring.formulas)
    if unseen.all():
        return outer_folds(ratings, config.folds, dataset.groups, config.seed, unseen)
    available = group_count(ratings[unseen], None if dataset.groups is None else dataset.groups[unseen])
    if available < 2:
        context.warn(f"There is no held-out score: the formulas were evolved on these items or their groups. {REMEDY}")
        return None
    context.say(
        f"The formulas were evolved on {(~unseen).sum():,} of these items; only the other {unseen.sum():,} are scored."
    )
    folds = config.folds if config.folds == "loo" else min(config.folds, available)
    return outer_folds(ratings, folds, dataset.groups, config.seed, unseen)
