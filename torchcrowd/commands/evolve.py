"""`torchcrowd evolve`: labelled calls to readable formulas, scored on held-out calls."""

from dataclasses import replace

import numpy as np
import pandas as pd

from torchcrowd.data.copies import fingerprints, groups_with_copies, same_sounds
from torchcrowd.data.dataset import Dataset, load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.errors import Detail, InputError, listing, number_of
from torchcrowd.evolve.formulas.fitness import TEAM
from torchcrowd.evolve.formulas.protocol import (
    CallSplit,
    ProtocolScores,
    TreeScores,
    mfcc_statistics,
    readable_tree,
    score_formulas,
    split_calls,
)
from torchcrowd.evolve.formulas.transformer import FormulaEvolver
from torchcrowd.evolve.options import FormulaSearchOptions
from torchcrowd.features.formulas.formula_set import call_list
from torchcrowd.features.options import FeatureOptions
from torchcrowd.grading.auto import Learner
from torchcrowd.grading.extraction import plan_features
from torchcrowd.grading.leakage import write_evolved_on
from torchcrowd.grading.options import ModelOptions
from torchcrowd.options import subset
from torchcrowd.report.formulas import (
    MODELS,
    example_section,
    formula_section,
    score_sections,
    tree_section,
    tree_text,
)
from torchcrowd.report.page import Outcome
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import EvolveConfig


def run(config: EvolveConfig, context: Context) -> Outcome:
    dataset = _read_calls(config, context)
    clips = dataset.clips
    first_copy = same_sounds(fingerprints(dataset), dataset)
    fold_groups = groups_with_copies(dataset, [first_copy], context.say)
    regrouped = replace(dataset, groups=fold_groups)
    source = config.labels_name if config.labels else config.audio
    split = split_calls(regrouped, first_copy, config.holdout, config.seed, source)
    labels, classes, held_out, _ = split

    evolver = _search(dataset, held_out, config, context)
    formulas, described = evolver.formulas_, evolver.scores_
    formulas.write(context.folder / "formulas.json")
    values = formulas.evaluate(
        clips, device=context.device, progress=context.progress, warn=context.warn
    )
    calls = pd.DataFrame({"label": classes[labels], "held_out": held_out}, values.index)
    write_evolved_on(formulas, dataset, context.folder)
    tree = readable_tree(values.iloc[:, :TEAM], labels, classes, held_out, config.seed)
    (context.folder / "tree.txt").write_text(tree_text(tree, described), encoding="utf-8")

    models, scores = {}, {}
    if tree.scores:
        models["tree"] = tree.scores
        try:
            predicted = _default_train(regrouped, held_out, config.seed, context)
            models["default_train"] = TreeScores.of(labels[held_out], predicted, len(classes))
        except InputError as error:  # formulas work on calls that the standard features cannot
            context.say(
                "The default `train` is left out of the report, since it refuses these calls: "
                f"{error}"
            )
        baseline = mfcc_statistics(call_list(clips, formulas.rate), formulas.rate)
        scores = score_formulas(
            values.to_numpy(), baseline, split, config.train_share, config.repeats, config.seed
        )
    return Outcome(
        f"{len(formulas)} formulas for {len(classes)} call types",
        {"calls.csv": calls.join(values)},
        metrics=_metrics(evolver, split, scores, models),
        sections=[
            tree_section(tree, models, described, classes),
            example_section(clips, values, split),
            formula_section(described, values, split),
            *score_sections(scores, classes, config.train_share),
        ],
        headline={f"macro-F, {name}": score.macro_f.mean() for name, score in scores.items()},
    )


def _read_calls(config: EvolveConfig, context: Context) -> Dataset:
    if config.audio is None:
        raise InputError(
            "There are no calls. Pass --audio: a manifest, a Raven table, or a folder with "
            "--labels."
        )
    # The checks, the search, the scores and the baselines all read the same calls.
    dataset = load_dataset(subset(config, DatasetOptions), labelled=True, keep_samples=True)
    if len(dataset.traits) > 1:
        raise InputError(
            f"evolve separates the classes of one trait, not {listing(dataset.traits)}. Run it on "
            "each."
        )
    context.say_all(dataset.notes)
    if boxed := sum(clip.low is not None or clip.high is not None for clip in dataset.clips):
        context.say(
            f"{number_of(boxed, 'calls are filtered to their', 'call is filtered to its')} "
            "selection's frequency box."
        )
    if dataset.groups is not None and len(set(dataset.groups)) == 1:
        context.warn(
            "All calls are in one group, so the scores do not show how the formulas do on another."
        )
        return replace(dataset, groups=None)
    return dataset


def _search(
    dataset: Dataset, held_out: np.ndarray, config: EvolveConfig, context: Context
) -> FormulaEvolver:
    evolver = FormulaEvolver(
        **vars(subset(config, FormulaSearchOptions)),
        rate=config.rate,
        checkpoint=context.scratch / "search.safetensors",
        device=context.device,
        random_state=config.seed,
    )
    searched = dataset[~held_out]
    (ratings,) = searched.traits.values()
    evolver.fit(searched.clips, ratings, searched.groups, progress=context.progress)

    context.say(
        Detail(
            f"{evolver.evaluations_:,} formulas were tried on {len(ratings):,} calls, at "
            f"{evolver.formulas_.rate} Hz. The other {held_out.sum():,} calls were kept out."
        )
    )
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
    return evolver


def _default_train(
    dataset: Dataset, held_out: np.ndarray, seed: int, context: Context
) -> np.ndarray:
    """[held-out calls]: the class positions from `train` with no flags, fitted to the others."""
    options = ModelOptions()
    extraction, combinations = plan_features(dataset, FeatureOptions(), None, options)
    examples = extraction.examples(dataset, replace(context, warn=context.say))
    learner = Learner(options, combinations, context.device, seed)
    model = learner.fit(examples[np.flatnonzero(~held_out)])
    (prediction,) = model.forecast(examples.table[held_out]).values()
    return prediction.labels()


def _metrics(
    evolver: FormulaEvolver,
    split: CallSplit,
    scores: dict[str, ProtocolScores],
    models: dict[str, TreeScores],
) -> dict:
    metrics = {
        "rate": evolver.formulas_.rate,
        "classes": split.classes.tolist(),
        "search_calls": (~split.held_out).sum(),
        "held_out_calls": split.held_out.sum(),
        "evaluations": evolver.evaluations_,
        "cut_short": evolver.cut_short_,
        "formulas": evolver.scores_.to_dict("records"),
        "held_out": {name: score.metrics(split.classes) for name, score in scores.items()},
    }
    for key in MODELS:
        metrics[f"{key}_accuracy"] = models[key].accuracy if key in models else np.nan
        metrics[f"{key}_macro_f"] = models[key].macro_f[0] if key in models else np.nan
    return metrics
