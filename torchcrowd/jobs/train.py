"""`train`: learn a grader from labels or disagreeing raters, and score it on items that it has not seen."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.dataset import Dataset, groups_with_copies, load_dataset, same_rows
from torchcrowd.data.feature_leaks import copies_of
from torchcrowd.data.labels import read_answers
from torchcrowd.data.names import name_key
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.folds import group_count
from torchcrowd.features.options import FeatureOptions
from torchcrowd.jobs.context import Context, Outcome
from torchcrowd.jobs.schema import TrainConfig
from torchcrowd.jobs.train_results import write_results
from torchcrowd.options import subset
from torchcrowd.pipeline.auto import Learner
from torchcrowd.pipeline.catalogue import check_model_options
from torchcrowd.pipeline.extraction import plan_features
from torchcrowd.pipeline.grader import Familiarity, Grader
from torchcrowd.pipeline.options import ModelOptions
from torchcrowd.pipeline.preprocess import Examples, normalise_groups
from torchcrowd.pipeline.provenance import REMEDY, searched_items
from torchcrowd.pipeline.validation import check_folds, outer_folds, train


def run(config: TrainConfig, context: Context) -> Outcome:
    dataset = load_dataset(config, labelled=True)
    options = subset(config, ModelOptions)
    check_model_options(options, [ratings.scale for ratings in dataset.traits.values()])
    measuring, views = plan_features(dataset, subset(config, FeatureOptions), config.formulas, options)
    measuring = replace(measuring, clip_seconds=config.clip_seconds, normalise_groups=config.normalise_groups)
    for note in [*dataset.notes, *measuring.notes()]:
        context.say(note)
    gold, anchors = (_answers(path, dataset, config) for path in (config.gold, config.anchors))
    _refuse_copied_answers(dataset, gold, config)
    seen = (
        np.zeros(len(dataset.items), bool) if config.folds == 0 else searched_items(dataset, config, measuring.formulas)
    )
    _folds(dataset, dataset.groups, seen, config, _unsaid, _unsaid)  # folds that cannot work need not wait for features

    # Copies in two groups are alike only until each group is normalised.
    table = replace(measuring, normalise_groups=False).measure(
        dataset, device=context.device, executor=context.executor, progress=context.progress, warn=context.warn
    )
    copies = [same_rows(table[measuring.given]), same_rows(table.drop(columns=measuring.given))]
    groups = groups_with_copies(dataset, copies, context.say)
    fold = _folds(dataset, groups, seen, config, context.say, context.warn)
    if config.normalise_groups:
        table = normalise_groups(table, dataset.groups)
    if gaps := int(table.isna().any(axis=1).sum()):
        context.say(f"{gaps:,} items have undefined features, which take the median of each fold's training items.")
    examples = Examples(table, measuring.columns_by_set(table), dataset.traits, groups, anchors)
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
        familiarity=Familiarity.fit(table[used], *measuring.extent(dataset, device=context.device)),
        classes={trait: None if r.classes is None else r.classes.tolist() for trait, r in dataset.traits.items()},
        scales={trait: ratings.scale for trait, ratings in dataset.traits.items()},
        device=context.device,
    ).save(context.folder / "model")
    return write_results(training, examples, dataset, gold, config, context)


def _answers(path: Path | None, dataset: Dataset, config: TrainConfig) -> dict[str, np.ndarray]:
    if path is None:
        return {}
    return {trait: read_answers(path, ratings, trait, config).numpy() for trait, ratings in dataset.traits.items()}


def _refuse_copied_answers(dataset: Dataset, gold: dict[str, np.ndarray], config: TrainConfig) -> None:
    """Gold may stop a run but never steer one, so a column that repeats it is not quietly left out."""
    if dataset.features is None:
        return
    kept = set(map(name_key, config.keep_features or []))
    for trait, answers in gold.items():
        found = copies_of(dataset.features, answers, ordered=dataset.traits[trait].classes is None)
        if copies := [column for column in found if name_key(column) not in kept]:
            raise InputError(
                f"{config.features}: {listing(copies)} repeats the answers in {config.gold}. Name it in "
                "--ignore_columns, or in --keep_features if it is a real measurement."
            )


def _unsaid(message: str) -> None:
    pass


def _folds(
    dataset: Dataset,
    groups: np.ndarray | None,
    seen: np.ndarray,
    config: TrainConfig,
    say: Callable[[str], None],
    warn: Callable[[str], None],
) -> np.ndarray | None:
    """Formulas have already learnt from the items that they have `seen`, so those are never held out."""
    if config.folds == 0:
        return None
    unseen = ~seen if groups is None else ~pd.Index(groups).isin(groups[seen])
    ratings, folds = next(iter(dataset.traits.values())), config.folds
    available = group_count(ratings[unseen], None if groups is None else groups[unseen])
    if not unseen.all():
        if available < 2:
            warn(f"There is no held-out score: the formulas were evolved on these items or their groups. {REMEDY}")
            return None
        searched = (~unseen).sum()
        say(f"The formulas were evolved on {searched:,} of these items; only the other {unseen.sum():,} are scored.")
    # Three speakers make three folds, unless another number was asked for.
    may_lower = not unseen.all() or (groups is not None and folds == TrainConfig.folds)
    if folds != "loo" and may_lower and available >= 2:
        folds = min(folds, available)
    fold = outer_folds(ratings, folds, groups, config.seed, unseen)
    check_folds(dataset.traits, fold, warn)
    return fold
