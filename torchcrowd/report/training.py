"""The report of a trained model: its scores beside the baselines, where it errs, and how the model
was chosen.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd
from sklearn.metrics import auc, confusion_matrix, roc_curve

from torchcrowd.data.ratings import Ratings
from torchcrowd.evaluation.metrics import Reference, Scores, format_score, reliability_table
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.grading.baselines import CONSTANT, CONTROL, METADATA, control_is_ridge
from torchcrowd.grading.validation import MAX_REFITTED_FOLDS, MODEL
from torchcrowd.report.figures import Picture, calibration_picture, literal, new_figure
from torchcrowd.report.page import Block, Card, Heatmap, Section, Tabular

METRIC_NAMES = {
    "accuracy": "accuracy",
    "macro_f": "macro-F",
    "auc": "AUC",
    "weighted_kappa": "weighted kappa",
    "rmse": "RMSE",
    "correlation": "correlation",
    "log_likelihood": "log likelihood per rating",
}
MAX_PLOTTED_CLASSES = 20
MAX_POINTS = 5000
MAX_BINS, MIN_PER_BIN = 10, 15
PLOT_SIZE = (3.5, 3.2)


def describe_folds(
    fold: np.ndarray, column: str | None, groups: np.ndarray | None, reused: bool
) -> str:
    """How the items were held out. `column` names the user's own folds."""
    count = fold.max() + 1
    folds = f"{count:,} fold{'s' * int(count > 1)}" + (f" given by {column}" if column else "")
    sentences = [
        f"They are held out in {folds}{'' if groups is None else ', with each group kept whole'}."
    ]
    if reused:
        sentences.append(
            "Leave-one-out reuses the scaling, hyperparameters and choice of model fitted on all "
            "items, so it is a little optimistic; --folds 10 reuses nothing."
        )
    if count > MAX_REFITTED_FOLDS:
        sentences.append("The baselines pool these folds.")
    return " ".join(sentences)


def describe_scoring(reference: Reference, groups: np.ndarray | None, design: str) -> str:
    known = reference.known
    count = 0 if groups is None else len(set(groups[known]))
    units = f"the {count:,} groups" if count > 1 else "the items, assuming independent items"
    sentences = [f"{known.sum():,} items are scored against {reference.name}.", design]
    if reference.tied is not None and (ties := (reference.tied[known].sum(1) > 1).sum()):
        sentences.append(
            f"On {ties:,} items the raters tie, and the tied answers share the credit."
        )
    return " ".join([*sentences, f"Brackets hold 95% jackknife intervals over {units}."])


def describe_differences(differences: dict[str, Scores], ratings: Ratings) -> str:
    """Against the first baseline, which is the strongest."""
    name, gaps = next(iter(differences.items()))
    metric = _leading_metric(gaps)
    gap = format_score(gaps[metric], signed=True)
    return f"The model's {METRIC_NAMES[metric]} minus that of '{_titles(ratings)[name]}' is {gap}."


def describe_ceiling(ceiling: dict[str, Scores], against: str) -> str:
    metric = _leading_metric(ceiling[MODEL])
    rater, model = (format_score(ceiling[name][metric]) or "undefined" for name in ("rater", MODEL))
    return (
        f"Against {against}, one rater's {METRIC_NAMES[metric]} is {rater}, and the model's "
        f"{model}."
    )


def describe_members(members: list[tuple[str, float]]) -> str:
    if len(members) == 1:
        return f"The model is {members[0][0]}."
    return (
        "The model is a blend of "
        f"{', '.join(f'{name} ({weight:.0%})' for name, weight in members)}."
    )


def score_table(scores: dict[str, Scores], ratings: Ratings, heading: str) -> pd.DataFrame:
    """A row per metric; a column for the model and for each baseline."""
    return _metric_rows({_titles(ratings)[name]: found for name, found in scores.items()}, heading)


def result_section(
    table: pd.DataFrame,
    method: str,
    held: Prediction,
    reference: Reference,
    ratings: Ratings,
    median: bool,
) -> Section:
    blocks: list[Block] = [Tabular(table), method]
    known = reference.known
    if not known.any():
        return Section("Result", blocks)
    if reference.numbers is not None and held.expected is not None:
        blocks.append(_scatter(reference.numbers[known], held.expected[known]))
    if reference.labels is not None and held.probabilities is not None:
        item, truth, credit = reference.answers()
        probabilities = held.probabilities[known][item]
        predicted = held.labels(median)[known][item]
        blocks.append(
            calibration_picture(reliability_table(probabilities, truth, predicted, credit))
        )
        if ratings.class_count <= MAX_PLOTTED_CLASSES:
            counts = confusion_matrix(
                truth, predicted, labels=range(ratings.class_count), sample_weight=credit
            )
            confusion = Heatmap(
                pd.DataFrame(counts, ratings.classes, ratings.classes), "reference", "predicted"
            )
            blocks += [
                _roc(truth, credit, probabilities, pd.Index(ratings.classes)),
                Card("Confusion", [confusion]),
            ]
    return Section("Result", blocks)


def comparison_section(
    differences: dict[str, Scores],
    ceiling: dict[str, Scores] | None,
    against: str,
    ratings: Ratings,
) -> Section:
    """The model minus each baseline, and beside a single rater."""
    columns = {_titles(ratings)[name]: gaps for name, gaps in differences.items()}
    blocks: list[Block] = [
        Tabular(_metric_rows(columns, "model minus", signed=list(columns))),
        "Differences on the same items. Where an interval spans 0, these data do not tell the two "
        "apart. " + ("" if ratings.scale == "nominal" else "For RMSE, lower is better."),
    ]
    if ceiling is not None:
        columns = {
            "model": ceiling[MODEL],
            "one rater": ceiling["rater"],
            "model minus rater": ceiling["difference"],
        }
        blocks += [
            Tabular(_metric_rows(columns, f"against {against}", signed=["model minus rater"])),
            f"The human ceiling: each rating is scored against {against}, and so is the model in "
            "its place.",
        ]
    return Section("Is the model better?", blocks)


def subset_section(column: str, subsets: dict[str, Scores], items: list[int]) -> Section:
    rows = [
        {"items": count}
        | {METRIC_NAMES[metric]: format_score(score) for metric, score in scores.items()}
        for scores, count in zip(subsets.values(), items, strict=True)
    ]
    table = pd.DataFrame(rows, pd.Index(list(subsets), name=column)).reset_index(
        allow_duplicates=True
    )
    legend = (
        "Brackets hold 95% jackknife intervals over a row's groups, or over its items if it has "
        "under two groups."
    )
    return Section(f"By {column}", [Tabular(table), legend])


def sweep_section(differences: dict[tuple[str, str], dict[str, Scores]]) -> Section:
    """`differences` is by run and the run that it is compared with, then by trait."""
    rows = [
        {"run": run, "minus": against, "trait": trait}
        | {METRIC_NAMES[metric]: format_score(gap, signed=True) for metric, gap in gaps.items()}
        for (run, against), traits in differences.items()
        for trait, gaps in traits.items()
    ]
    table = pd.DataFrame(rows)
    table = table.drop(columns="trait") if table.trait.nunique() == 1 else table
    legend = (
        "Paired differences between runs that score the same items against the same answers, with "
        "95% jackknife intervals over groups. They are not corrected for the number of "
        "comparisons."
    )
    return Section("Differences", [Tabular(table), legend])


def model_section(description: str, leaderboard: pd.DataFrame | None) -> Section:
    if leaderboard is None:
        return Section("Model", [description])
    how = (
        "Kernel ridge regression screens the features by its R² in an inner cross-validation. "
        "Models on the finalists, if there are several, are ranked by the log likelihood per "
        "rating. Each outer fold made this choice afresh, so the result does not depend on this "
        "table."
    )
    table = leaderboard.dropna(axis=1, how="all").rename(
        columns=METRIC_NAMES | {"screen_r2": "screen R²"}
    )
    return Section("Model", [description, Tabular(table), how])


def consensus_section(scores: Scores) -> Section:
    table = pd.DataFrame(
        [{METRIC_NAMES[metric]: format_score(score) for metric, score in scores.items()}]
    )
    legend = "The consensus of ratings and features, against gold. Anchors are left out."
    return Section("Consensus", [legend, Tabular(table)])


def _titles(ratings: Ratings) -> dict[str, str]:
    continuous = ratings.scale == "continuous"
    return {
        MODEL: "model",
        CONTROL: "mean + ridge" if control_is_ridge(ratings) else "vote + logistic",
        METADATA: "duration, rate, folder",
        CONSTANT: "overall mean" if continuous else "commonest class",
    }


def _leading_metric(scores: Scores) -> str:
    return next(metric for metric in ("correlation", "rmse", "accuracy") if metric in scores)


def _metric_rows(
    columns: dict[str, Scores], heading: str, signed: Collection[str] = ()
) -> pd.DataFrame:
    metrics = list(next(iter(columns.values())))
    cells = {
        title: [
            format_score(found[metric], signed=title in signed) if metric in found else ""
            for metric in metrics
        ]
        for title, found in columns.items()
    }
    return pd.DataFrame({heading: [METRIC_NAMES[metric] for metric in metrics]} | cells)


def _scatter(truth: np.ndarray, expected: np.ndarray) -> Picture:
    figure, axes = new_figure(*PLOT_SIZE)
    step = -(-len(truth) // MAX_POINTS)
    axes.plot(expected[::step], truth[::step], ".", alpha=0.35, markersize=6, markeredgewidth=0)
    axes.axline((truth.mean(), truth.mean()), slope=1, color="grey", linewidth=0.8)
    bins = np.array_split(np.argsort(expected), np.clip(len(truth) // MIN_PER_BIN, 1, MAX_BINS))
    axes.plot(
        [expected[rows].mean() for rows in bins],
        [truth[rows].mean() for rows in bins],
        "o-",
        markersize=4,
    )
    axes.set(xlabel="expected", ylabel="reference")
    return Picture(
        figure,
        "Each dot is an item. The line joins their means, and follows the diagonal if calibrated.",
    )


def _roc(
    truth: np.ndarray, credit: np.ndarray, probabilities: np.ndarray, classes: pd.Index
) -> Picture:
    figure, axes = new_figure(*PLOT_SIZE)
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.8)
    drawn = [own for own in np.unique(truth) if (truth != own).any()]
    for own in drawn[-1:] if len(classes) == 2 else drawn:
        false_alarms, hits, _ = roc_curve(truth == own, probabilities[:, own], sample_weight=credit)
        label = f"{literal(classes[own])} (AUC {auc(false_alarms, hits):.2f})"
        axes.plot(false_alarms, hits, label=label, linewidth=1.3)
    if drawn:
        axes.legend(fontsize=7, edgecolor="none", loc="lower right", ncols=1 + (len(drawn) > 10))
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    return Picture(figure, "ROC of each class against the rest.")
