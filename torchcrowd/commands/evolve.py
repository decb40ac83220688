"""`torchcrowd evolve`: labelled calls to readable formulas, scored on calls that the search never
saw.
"""

from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.copies import fingerprints, groups_with_copies, same_sounds
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.folds import assign_folds
from torchcrowd.evolve.formulas.protocol import (
    FEATURE_COUNTS,
    TreeScores,
    mfcc_statistics,
    one_tree,
    readable_tree,
    tree_protocol,
)
from torchcrowd.evolve.formulas.transformer import FormulaEvolver, call_types
from torchcrowd.evolve.options import FormulaSearchOptions
from torchcrowd.features.formulas.formula_set import call_list
from torchcrowd.features.options import FeatureOptions
from torchcrowd.grading.auto import Learner
from torchcrowd.grading.extraction import plan_features
from torchcrowd.grading.leakage import write_record
from torchcrowd.grading.options import ModelOptions
from torchcrowd.models.preprocess import Examples
from torchcrowd.options import subset
from torchcrowd.report.formulas import (
    DEFAULT_TRAIN,
    TREE,
    comparison_table,
    example_section,
    formula_section,
    score_sections,
    tree_section,
    tree_text,
)
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.schema import EvolveConfig

FEW_TRAINING_CALLS = 3  # of each type


def run(config: EvolveConfig, context: Context) -> Outcome:
    dataset = _read_calls(config, context)
    clips = dataset.clips or []
    (ratings,) = dataset.traits.values()
    labels, classes = call_types(ratings), ratings.classes
    assert classes is not None
    first_copy = same_sounds(fingerprints(dataset), dataset)
    fold_groups = groups_with_copies(dataset, [first_copy], context.say)
    held_out = _hold_out(ratings, labels, fold_groups, first_copy, config)
    context.say(
        f"The search gets {(~held_out).sum():,} calls; {held_out.sum():,} are kept out to score "
        "its formulas."
    )

    evolver = FormulaEvolver(
        **asdict(subset(config, FormulaSearchOptions)),
        rate=config.rate,
        checkpoint=context.scratch / "search.safetensors",
        device=context.device,
        random_state=config.seed,
    )
    searched = np.flatnonzero(~held_out)
    searched_groups = None if dataset.groups is None else dataset.groups[searched]
    evolver.fit(
        [clips[row] for row in searched],
        ratings[searched],
        searched_groups,
        progress=context.progress,
    )
    formulas = evolver.formulas_
    _tell_of_search(evolver, config, context)
    formulas.write(context.folder / "formulas.json")

    values = formulas.evaluate(
        clips, device=context.device, progress=context.progress, warn=context.warn
    )
    calls = pd.DataFrame({"label": classes[labels], "held_out": held_out}, index=values.index)
    write_table(calls.join(values), context.folder / "calls.csv")
    write_record(formulas, dataset, context.folder)
    tree = readable_tree(
        values.iloc[:, : FEATURE_COUNTS[0]], labels, classes, held_out, config.seed
    )
    (context.folder / "tree.txt").write_text(tree_text(tree, evolver.scores_), encoding="utf-8")
    models = {}
    if tree.scores is not None:
        models[TREE] = tree.scores
        try:
            said = _default_train(
                replace(dataset, groups=fold_groups), held_out, config.seed, context
            )
            models[DEFAULT_TRAIN] = TreeScores.of(labels[held_out], said, len(classes))
        # Formulas work on calls that the standard features cannot measure.
        except InputError as error:
            context.say(
                "The default `train` is left out of the report, since it refuses these calls: "
                f"{error}"
            )

    sets = _feature_sets(values.to_numpy(), clips, formulas.rate) if held_out.any() else {}
    protocol = partial(
        tree_protocol, train_share=config.train_share, repeats=config.repeats, seed=config.seed
    )
    scored = _once(held_out, first_copy)
    scores = {
        name: protocol(columns[scored], labels[scored], len(classes))
        for name, columns in sets.items()
    }
    fuller = {
        name: one_tree(columns, labels, len(classes), held_out, config.seed)
        for name, columns in sets.items()
    }
    if (
        sets
        and (each := config.train_share * scored.sum() / len(set(labels[held_out])))
        < FEW_TRAINING_CALLS
    ):
        context.say(
            f"The paper's trees get only about {max(1, round(each))} of each call type, so they "
            "score low."
        )
    shown = held_out if held_out.any() else ~held_out
    return Outcome(
        title=f"{len(formulas)} formulas for {len(classes)} call types",
        metrics=_metrics(evolver, scores, fuller, classes, held_out) | _model_metrics(models),
        sections=[
            tree_section(tree, models, evolver.scores_, classes),
            example_section(clips, values, labels, classes),
            formula_section(
                evolver.scores_,
                values[shown],
                labels[shown],
                classes,
                are_held_out=bool(held_out.any()),
            ),
            *score_sections(scores, fuller, classes, config.train_share),
        ],
        summary=comparison_table(models)
        if models
        else evolver.scores_[["name", "formula", "meaning"]],
        headline={f"macro-F, {name}": score.macro_f.mean() for name, score in scores.items()},
    )


def _read_calls(config: EvolveConfig, context: Context) -> Dataset:
    if config.audio is None:
        raise InputError(
            "There are no calls. Pass --audio: a manifest, a Raven table, or a folder with "
            "--labels."
        )
    dataset = load_dataset(subset(config, DatasetOptions), labelled=True)
    if len(dataset.traits) > 1:
        raise InputError(
            f"evolve separates the classes of one trait, not {listing(dataset.traits)}. Run it on "
            "each."
        )
    for note in dataset.notes:
        context.say(note)
    if boxed := sum(clip.low is not None or clip.high is not None for clip in dataset.clips or []):
        context.say(f"{boxed:,} calls are filtered to their selection's frequency box.")
    if dataset.groups is not None and len(set(dataset.groups)) == 1:
        context.warn(
            "All calls are in one group, so the scores do not show how the formulas do on another."
        )
        return replace(dataset, groups=None)
    return dataset


def _once(calls: np.ndarray, first_copy: np.ndarray) -> np.ndarray:
    """The mask `calls` without copies: the paper's trees split calls at random, and would be tested
    on their own.
    """
    return calls & (first_copy == np.arange(len(calls)))


def _hold_out(
    ratings: Ratings,
    labels: np.ndarray,
    groups: np.ndarray | None,
    first_copy: np.ndarray,
    config: EvolveConfig,
) -> np.ndarray:
    """[calls] bool: the first fold that leaves the search every class, and has two to train and
    test a tree on.
    """
    if not config.holdout:
        return np.zeros(len(labels), dtype=bool)
    folds = assign_folds(ratings, round(1 / config.holdout), groups, config.seed, at_most=True)
    for fold in np.unique(folds):
        held_out = folds == fold
        sizes = np.bincount(labels[_once(held_out, first_copy)])
        if np.isin(labels, labels[~held_out]).all() and (sizes >= 2).sum() >= 2:
            return held_out
    source = config.labels_name if config.labels else config.audio
    raise InputError(
        f"{source}: no groups can be kept out that hold two calls of two types, and leave the "
        "search every type. Label more calls, choose another --group (or none), or pass --holdout "
        "0 for no score."
    )


def _tell_of_search(evolver: FormulaEvolver, config: EvolveConfig, context: Context) -> None:
    context.say(f"{evolver.evaluations_:,} formulas were tried, at {evolver.formulas_.rate} Hz.")
    if evolver.cut_short_ == "work_budget":
        context.say(
            f"The search was shortened to fit --work_budget {config.work_budget:g}. For a fuller "
            "one raise that, or lower --rate or --calls_per_class."
        )
    if evolver.cut_short_ == "time_budget":
        context.warn(
            f"The search was cut short to fit --time_budget {config.time_budget:g}, so the same "
            "seed may give other formulas. Raise it, or lower --rate or --calls_per_class."
        )
    if len(evolver.formulas_) < config.count:
        context.warn(
            f"Only {len(evolver.formulas_)} usable formulas were found. Raise --rounds or "
            "--population."
        )


def _default_train(
    dataset: Dataset, held_out: np.ndarray, seed: int, context: Context
) -> np.ndarray:
    """[held-out calls]: the class positions that `train` gives with no flags, when it learns from
    the other calls.
    """
    options = ModelOptions()
    extraction, combinations = plan_features(dataset, FeatureOptions(), None, options)
    table = extraction.measure(
        dataset, device=context.device, progress=context.progress, warn=context.say
    )
    examples = Examples(table, extraction.columns_by_set(table), dataset.traits, dataset.groups)
    learner = Learner(options, combinations, context.device, seed)
    (prediction,) = (
        learner.fit(examples[np.flatnonzero(~held_out)]).forecast(table[held_out]).values()
    )
    return prediction.labels()


def _model_metrics(models: dict[str, TreeScores]) -> dict[str, float]:
    metrics = {}
    for key, name in [("tree", TREE), ("default_train", DEFAULT_TRAIN)]:
        metrics[f"{key}_accuracy"] = models[name].accuracy if name in models else np.nan
        metrics[f"{key}_macro_f"] = models[name].macro_f[0] if name in models else np.nan
    return metrics


def _feature_sets(values: np.ndarray, clips: list[Clip], rate: int) -> dict[str, np.ndarray]:
    """The first 4, 5, 10 and 20 formulas, all of them, and then the baseline."""
    counts = [*(count for count in FEATURE_COUNTS if count < values.shape[1]), values.shape[1]]
    sets = {f"{count} formula{'s' * (count > 1)}": values[:, :count] for count in counts}
    return sets | {"20 MFCC statistics": mfcc_statistics(call_list(clips, rate), rate)}


def _metrics(
    evolver: FormulaEvolver,
    scores: dict[str, TreeScores],
    fuller: dict[str, TreeScores],
    classes: pd.Index,
    held_out: np.ndarray,
) -> dict:
    protocol = {
        name: {
            "macro_f": score.macro_f.mean(),
            "macro_f_sd": score.macro_f.std(),
            "accuracy": score.accuracy,
            "macro_f_trained_on_searched": fuller[name].macro_f[0],
            "by_class": score.by_class(classes).to_dict("records"),
            "confusion": {
                "rows": "labelled",
                "columns": "predicted",
                "mean_calls": score.confusion,
            },
        }
        for name, score in scores.items()
    }
    return {
        "rate": evolver.formulas_.rate,
        "classes": classes.tolist(),
        "search_calls": (~held_out).sum(),
        "held_out_calls": held_out.sum(),
        "evaluations": evolver.evaluations_,
        "cut_short": evolver.cut_short_,
        "formulas": evolver.scores_.to_dict("records"),
        "held_out": protocol,
    }
