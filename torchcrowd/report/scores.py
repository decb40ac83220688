"""The scores of `train` and `predict`, in tables, words and plots, and between a sweep's runs."""

from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import auc, confusion_matrix, roc_curve

from torchcrowd.data.groups import by_file_name, heading_of
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.layouts import ONLY_TRAIT
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.errors import Say, number_of
from torchcrowd.evaluation.metrics import (
    Jackknife,
    Scores,
    format_score,
    mean_scores,
    reliability_table,
    take,
)
from torchcrowd.evaluation.prediction import stack_traits
from torchcrowd.grading.explain import Explanation
from torchcrowd.grading.scores import (
    CLUSTERS,
    CONSTANT,
    CONTROL,
    METADATA,
    MODEL,
    Evaluation,
    control_is_ridge,
)
from torchcrowd.report.figures import Picture, calibration_picture, new_figure, short_label
from torchcrowd.report.page import Block, Card, Heatmap, Outcome, Section

JACKKNIFE = "jackknife.safetensors"  # what a sweep needs to pair its runs
DIFFERENCES = "differences.csv"
METRIC_NAMES = {
    "accuracy": "accuracy",
    "macro_f": "macro-F",
    "auc": "AUC",
    "weighted_kappa": "weighted kappa",
    "rmse": "RMSE",
    "correlation": "correlation",
    "coverage": "within low to high (aim 0.9)",
    "log_likelihood": "log likelihood per rating",
}
CLUSTER_CAVEAT = (
    "The labels were given to clusters of similar sounds, not to each sound. So the scores show "
    "how well the model reproduces the clustering; its agreement with an expert may be far lower."
)
MAX_RUNS_PAIRED = 20  # with more, each is compared with the first only
MAX_PLOTTED_CLASSES = 20
MAX_POINTS = 5000
MAX_BINS, MIN_PER_BIN = 10, 15
MAX_BARS, MAX_DOTTED_FOLDS = 12, 10
MAX_LINES = 3  # classes in an effect curve


def score_results(
    evaluation: Evaluation, trait: str, heading: str, design: str, by: str | None, warn: Say
) -> Outcome:
    """`heading` says what the items are, and `design` how they were kept from the model."""
    reference, scores = evaluation.reference, evaluation.scores
    method = _describe_method(evaluation, design)
    if reference.name == CLUSTERS:
        warn(
            f"{CLUSTER_CAVEAT} To measure that, label a random sample one by one, and pass it as "
            "--gold."
        )
        method += f" {CLUSTER_CAVEAT}"
        heading = "agreement with clusters"
    if evaluation.metadata_predicts():
        target = "the label" if trait == ONLY_TRAIT else trait
        warn(
            f"Duration, sample rate and folder alone predict much of {target}. Unless they are "
            "meant to, the model may have learnt how or where the classes were recorded."
        )
    titles = _titles(evaluation.ratings)
    table = _metric_rows(heading, {titles[name]: formatted(scores[name]) for name in scores})
    blocks: list[Block] = [table, method]
    results = Outcome(
        tables={"held_out.csv": evaluation.to_frame()},
        metrics={"scored_against": reference.name, "method": method, "scores": scores},
        sections=[Section("Result", blocks)],
        headline={
            metric: scores[MODEL][metric]["value"]
            for metric in sorted(scores[MODEL], key=lambda metric: metric != "rmse")
        },
    )
    if reference.known.any():
        blocks += _plots(evaluation)
        results.sections[0] = Section("Result", blocks, _finding(evaluation))
        _add_comparisons(results, evaluation)
        if by is not None:
            values, held_out = evaluation.parts["by"], results.tables["held_out.csv"]
            add_subsets(results, by, held_out, values, evaluation.groups, evaluation)
    return results


def save_jackknives(evaluations: dict[str, Evaluation], folder: Path) -> None:
    """For `add_differences`."""
    stored = {
        trait: {"digest": evaluation.digest(), "jackknife": asdict(evaluation.jackknives[MODEL])}
        for trait, evaluation in evaluations.items()
        if evaluation.reference.known.any()
    }
    if stored:
        save_bundle(stored, folder / JACKKNIFE)


def add_differences(sweep: Outcome, runs: pd.Series, folder: Path, say: Say) -> None:
    """Add the paired differences between the `runs` in `folder` that score the same thing."""
    comparable: dict[tuple[str, str], dict[str, Jackknife]] = {}
    for run in runs:
        if (path := folder / run / JACKKNIFE).is_file():
            for trait, stored in load_bundle(path).items():
                jackknives = comparable.setdefault((trait, stored["digest"]), {})
                jackknives[run] = Jackknife(**stored["jackknife"])
    if len(comparable) > len({trait for trait, _ in comparable}):
        say(
            "Some runs differ in their items, groups or answers. Only those that share all three "
            "are paired."
        )
    rows: dict[str, list[dict[str, Any]]] = {}
    shown = []
    for (trait, _), jackknives in comparable.items():
        pairs = list(combinations(jackknives, 2))
        if len(jackknives) > MAX_RUNS_PAIRED:
            pairs = pairs[: len(jackknives) - 1]
        for earlier, later in pairs:
            gaps = jackknives[later].minus(jackknives[earlier])
            rows.setdefault(trait, []).extend(_difference_rows(gaps, run=later, against=earlier))
            shown.append(
                {"run": later, "minus": earlier, "trait": trait} | formatted(gaps, signed=True)
            )
    if not shown:
        return
    sweep.tables[DIFFERENCES] = stack_traits({trait: pd.DataFrame(rows[trait]) for trait in rows})
    table = pd.DataFrame(shown).drop(columns="trait" if len(rows) == 1 else [])
    legend = (
        "Paired differences between runs that score the same items against the same answers, with "
        "95% jackknife intervals over groups. They are not corrected for the number of comparisons."
    )
    sweep.sections.append(Section("Differences", [table, legend]))


def formatted(scores: Scores, signed: bool = False) -> dict[str, str]:
    """By the metric's name in words."""
    return {
        METRIC_NAMES.get(name, name): format_score(scores[name], signed=signed) for name in scores
    }


def explanation_pictures(explanation: Explanation, ratings: Ratings) -> list[Picture]:
    """The most important feature clusters, and the effect of the first few."""
    colours: dict[int, str] = {}  # by class, over all the curves
    pictures = [_bars(explanation)]
    for curve in explanation.curves:
        figure, axes = new_figure(height=2.6)
        most_moved = (curve.max() - curve.min()).nlargest(MAX_LINES).index
        # The first of two classes mirrors the second.
        drawn = [1] if curve.shape[1] == 2 else most_moved
        for output in drawn:
            axes.plot(curve[output], ".-", color=colours.setdefault(output, f"C{len(colours)}"))
        axes.set(xlabel=short_label(curve.index.name), ylabel="mean prediction")
        axes.locator_params(nbins=4)
        if len(pictures) > 1:
            axes.sharey(pictures[1].figure.axes[0])
        caption = (
            "The final model's predictions as only this cluster rises. Each dot is at the median "
            "of a range of its values."
        )
        if ratings.scale == "nominal":
            axes.legend(pd.Index(ratings.classes)[drawn].map(short_label), fontsize=8)
            axes.set(ylabel="mean probability")
        if curve.shape[1] > MAX_LINES:
            caption += " These classes move most."
        pictures.append(Picture(figure, caption, name="effects"))
    return pictures


def _finding(evaluation: Evaluation) -> str:
    """The leading score, beside those of a plain model and of one answer for all."""
    reference, scores = evaluation.reference, evaluation.scores
    gaps = evaluation.differences()[CONSTANT]
    if "rmse" in gaps:
        metric, name, is_better = "rmse", "typical error (RMSE)", gaps["rmse"]["high"] < 0
    else:
        metric, name, is_better = "accuracy", "accuracy", gaps["accuracy"]["low"] > 0
    finding = (
        f"Tested on {number_of(reference.known.sum(), 'items')} against {reference.name}, the "
        f"model's {name} is {format_score(scores[MODEL][metric])}"
    )
    if CONTROL in scores:
        finding += f", beside {scores[CONTROL][metric]['value']:.3f} for a plain linear model"
    constant = f"giving every item the same answer ({scores[CONSTANT][metric]['value']:.3f})"
    if is_better:
        return f"{finding}. That is clearly better than {constant}."
    return (
        f"{finding}. That is not clearly better than {constant}, so train it on more items or on "
        "other features before you rely on it."
    )


def _describe_method(evaluation: Evaluation, design: str) -> str:
    reference, known = evaluation.reference, evaluation.reference.known
    text = (
        f"{number_of(known.sum(), 'items are', 'item is')} scored against {reference.name}. "
        f"{design}"
    )
    if reference.tied is not None and (ties := (reference.tied[known].sum(1) > 1).sum()):
        text += (
            f" On {number_of(ties, 'items')} the raters tie, and the tied answers share the credit."
        )
    count = 0 if evaluation.groups is None else len(set(evaluation.groups[known]))
    units = f"the {count:,} groups" if count > 1 else "the items, assuming independent items"
    return f"{text} Brackets hold 95% jackknife intervals over {units}."


def _add_comparisons(results: Outcome, evaluation: Evaluation) -> None:
    """Add the model minus each baseline, and beside one rater."""
    titles = _titles(evaluation.ratings)
    results.metrics["differences"] = differences = evaluation.differences()
    columns = {titles[name]: formatted(gaps, signed=True) for name, gaps in differences.items()}
    legend = (
        "Differences on the same items. Where an interval spans 0, these data do not tell the two "
        "apart."
    )
    if evaluation.ratings.scale != "nominal":
        legend += " For RMSE, lower is better."
    blocks: list[Block] = [_metric_rows("model minus", columns), legend]

    if ceiling := evaluation.ceiling():
        results.metrics["ceiling"] = ceiling
        differences = differences | {"rater": ceiling["difference"]}
        against = "gold" if evaluation.reference.name == "gold" else "the other raters"
        columns = {
            "model": formatted(ceiling[MODEL]),
            "one rater": formatted(ceiling["rater"]),
            "model minus rater": formatted(ceiling["difference"], signed=True),
        }
        blocks += [
            _metric_rows(f"against {against}", columns),
            f"The human ceiling: each rating is scored against {against}, and so is the model in "
            "its place.",
        ]
    rows = [
        row for name in differences for row in _difference_rows(differences[name], against=name)
    ]
    results.tables[DIFFERENCES] = pd.DataFrame(rows)
    results.sections.append(Section("Is the model better?", blocks))


def add_subsets(
    results: Outcome,
    column: str,
    predictions: pd.DataFrame,
    values: np.ndarray,
    groups: np.ndarray | None,
    evaluation: Evaluation | None = None,
) -> None:
    """The mean of the `predictions` for each of the `values` [items] of --by, and any scores."""
    column = heading_of(column)
    averaged = predictions.filter(["expected"]).rename(columns={"expected": "mean"})
    known = np.arange(len(values))
    if evaluation:
        known = known[evaluation.reference.known]
        if "mean" in averaged:
            averaged["reference_mean"] = evaluation.reference.numbers
    elif averaged.empty:
        averaged = predictions.filter(regex="^p_")
    names = np.unique(values[known])
    names = names[pd.to_numeric(names, errors="coerce").argsort(kind="stable")]  # 2 before 10

    rows, shown = [], []
    for name in names:
        items = known[values[known] == name]
        scores = mean_scores(averaged.iloc[items], take(groups, items))
        if evaluation:
            scores |= evaluation.jackknife(rows=items).scores()
        row: dict[str, float] = {"items": len(items)}
        shown.append(row | formatted(scores))
        if groups is not None:
            row["groups"] = len(set(groups[items]))
        for metric, score in scores.items():
            row[metric] = score["value"]
            row[f"{metric}_low"], row[f"{metric}_high"] = score["low"], score["high"]
        rows.append(row)
    table, words = pd.DataFrame(rows), pd.DataFrame(shown)
    finding = f"{by_file_name(column)} describes {number_of(len(names), 'values')} of {column}."
    if "mean" in table:
        table["rank"] = words["rank"] = (
            table["mean"].rank(ascending=False, method="min").astype(int)
        )
        first, last = table["mean"].argmax(), table["mean"].argmin()
        if first != last:
            finding = (
                f"By {column}, the mean prediction is highest for {names[first]}, at "
                f"{words['mean'][first]}, and lowest for {names[last]}, at {words['mean'][last]}."
            )
    if "reference_mean" in table and len(table) > 2:
        correlation = table["rank"].corr(-table.reference_mean, method="spearman")
        results.metrics["rank_correlation"] = results.headline["rank_correlation"] = correlation
        finding += f" The rank correlation with the reference's means is {correlation:.3f}."
    table.insert(0, f"by_{column}" if column in (*table, "trait") else column, names)
    words.insert(0, column, names, allow_duplicates=True)
    legend = (
        "Brackets hold 95% jackknife intervals over a row's groups, or over its items if it has "
        "under two groups. A mean's interval leaves out any error that the model makes on the "
        "whole row."
    )
    results.tables[by_file_name(column)] = table
    results.sections.append(Section(f"By {column}", [words, legend], finding))


def _difference_rows(gaps: Scores, **names: str) -> list[dict[str, Any]]:
    return [
        dict(names, metric=metric, difference=gap["value"], low=gap["low"], high=gap["high"])
        for metric, gap in gaps.items()
    ]


def _titles(ratings: Ratings) -> dict[str, str]:
    return {
        MODEL: "model",
        CONTROL: "mean + ridge" if control_is_ridge(ratings) else "vote + logistic",
        METADATA: "duration, rate, folder",
        CONSTANT: "overall mean" if ratings.classes is None else "commonest class",
    }


def _metric_rows(heading: str, columns: dict[str, dict[str, str]]) -> pd.DataFrame:
    """A row for each metric of the first column."""
    metrics = list(next(iter(columns.values())))
    return pd.DataFrame(columns, metrics).fillna("").reset_index(names=heading)


def _plots(evaluation: Evaluation) -> list[Block]:
    reference = evaluation.reference
    prediction = evaluation.prediction[reference.known]
    blocks: list[Block] = []
    if reference.numbers is not None and prediction.expected is not None:
        blocks.append(_scatter(reference.numbers[reference.known], prediction.expected))
    if prediction.probabilities is not None:
        classes = pd.Index(evaluation.ratings.classes)
        item, truth, credit = reference.answers()
        probabilities = prediction.probabilities[item]
        predicted = prediction.labels()[item]
        blocks.append(
            calibration_picture(reliability_table(probabilities, truth, predicted, credit))
        )
        if len(classes) <= MAX_PLOTTED_CLASSES:
            counts = confusion_matrix(
                truth, predicted, labels=range(len(classes)), sample_weight=credit
            )
            confusion = Heatmap(counts, classes, "reference", "predicted")
            blocks += [_roc(truth, credit, probabilities, classes), Card("Confusion", [confusion])]
    return blocks


def _bars(explanation: Explanation) -> Picture:
    top = explanation.table.head(MAX_BARS)
    rows = np.arange(len(top))
    figure, axes = new_figure(height=1 + 0.18 * len(top))
    axes.barh(rows, top.importance, color="#9dbfe3")
    caption = (
        "Held-out R² lost when a feature cluster is taken from another item. A bracket counts its "
        "columns."
    )
    by_fold = explanation.by_fold.head(MAX_BARS).to_numpy()
    if by_fold.shape[1] <= MAX_DOTTED_FOLDS:
        axes.plot(by_fold, rows, ".", color="#1d2733", markersize=3)
        caption += " Dots are folds."
    counts = [f" ({count})" if count > 1 else "" for count in top["columns"]]
    axes.set_yticks(rows, top.feature.map(short_label) + counts)
    axes.set(xlabel="importance", ylim=(len(top) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=3)
    return Picture(figure, caption, name="importance")


def _scatter(truth: np.ndarray, expected: np.ndarray) -> Picture:
    figure, axes = new_figure()
    step = -(-len(truth) // MAX_POINTS)
    axes.plot(expected[::step], truth[::step], ".", alpha=0.35, markersize=6, markeredgewidth=0)
    axes.axline((truth.mean(), truth.mean()), slope=1, color="grey", linewidth=0.8)
    bins = np.array_split(np.argsort(expected), np.clip(len(truth) // MIN_PER_BIN, 1, MAX_BINS))
    means = [(expected[rows].mean(), truth[rows].mean()) for rows in bins]
    axes.plot(*np.transpose(means), "o-", markersize=4)
    axes.set(xlabel="expected", ylabel="reference")
    return Picture(
        figure,
        "Each dot is an item. The line joins their means, and follows the diagonal if calibrated.",
    )


def _roc(
    truth: np.ndarray, credit: np.ndarray, probabilities: np.ndarray, classes: pd.Index
) -> Picture:
    present = np.unique(truth)
    drawn = present[1:] if len(classes) == 2 else present
    figure, axes = new_figure(height=3.2 + 0.17 * len(drawn))
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.8)
    if len(present) > 1:
        for k in drawn:
            false_alarms, hits, _ = roc_curve(truth == k, probabilities[:, k], sample_weight=credit)
            label = f"{short_label(classes[k])} (AUC {auc(false_alarms, hits):.2f})"
            axes.plot(false_alarms, hits, label=label, linewidth=1.3)
        axes.legend(fontsize=8, frameon=False, loc="upper right", bbox_to_anchor=(1, -0.2))
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    return Picture(figure, "ROC of each class against the rest.")
