"""The report of a training run: its scores beside the baselines, where it errs, and how the model was chosen."""

import numpy as np
import pandas as pd
from sklearn.metrics import confusion_matrix, roc_curve

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.evaluation.metrics import Reference, format_score
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.pipeline.baselines import CONSTANT, CONTROL, METADATA
from torchcrowd.pipeline.validation import MODEL, MOST_REFITTED_FOLDS
from torchcrowd.report.page import Block, Card, Heatmap, Picture, Section, Tabular, literal, new_figure

Scores = dict[str, dict[str, float]]

METRIC_NAMES = {
    "accuracy": "accuracy",
    "macro_f": "macro-F",
    "auc": "AUC",
    "weighted_kappa": "weighted kappa",
    "rmse": "RMSE",
    "correlation": "correlation",
    "log_likelihood": "log likelihood per rating",
}
MOST_PLOTTED_CLASSES = 20
MOST_POINTS = 5000


def describe_scoring(reference: Reference, fold: np.ndarray, groups: np.ndarray | None, reused: bool) -> str:
    kept_whole = "with no groups, so assuming independent items" if groups is None else "with each group kept whole"
    sentences = [
        f"{reference.known.sum():,} items are scored against {reference.name}, held out in {fold.max() + 1:,} folds "
        f"{kept_whole}. Brackets hold 95% bootstrap intervals."
    ]
    if reference.tied is not None and (ties := (reference.tied[reference.known].sum(1) > 1).sum()):
        sentences.append(f"On {ties:,} items the raters tie, and the tied answers share the credit.")
    if reused:
        sentences.append(
            "Leave-one-out reuses the scaling, hyperparameters and choice of model fitted on all items, so it is "
            "a little optimistic; --folds 10 reuses nothing."
        )
    if fold.max() >= MOST_REFITTED_FOLDS:
        sentences.append("The baselines pool these folds.")
    return " ".join(sentences)


def describe_members(members: list[tuple[str, float]]) -> str:
    if len(members) == 1:
        return f"The model is {members[0][0]}."
    return f"The model is a blend of {', '.join(f'{name} ({weight:.0%})' for name, weight in members)}."


def score_table(scores: dict[str, Scores], scale: Scale) -> pd.DataFrame:
    """A row per metric; a column for the model and for each baseline."""
    continuous = scale == "continuous"
    titles = {
        MODEL: "model",
        CONTROL: "mean + ridge" if continuous else "vote + logistic",
        METADATA: "duration, rate, folder",
        CONSTANT: "overall mean" if continuous else "commonest class",
    }
    columns = {
        titles[name]: [format_score(found[metric]) if metric in found else "" for metric in scores[MODEL]]
        for name, found in scores.items()
    }
    return pd.DataFrame({"held out": [METRIC_NAMES[metric] for metric in scores[MODEL]]} | columns)


def result_section(
    table: pd.DataFrame, method: str, held: Prediction, reference: Reference, ratings: Ratings
) -> Section:
    blocks: list[Block] = [Tabular(table), method]
    known = reference.known
    if not known.any():
        return Section("Result", blocks)
    if reference.numbers is not None and held.expected is not None:
        blocks.append(_scatter(reference.numbers[known], held.expected[known]))
    if reference.labels is not None and held.probabilities is not None and ratings.class_count <= MOST_PLOTTED_CLASSES:
        item, truth, credit = reference.answers()
        probabilities = held.probabilities[known][item]
        predicted = held.labels()[known][item]
        counts = confusion_matrix(truth, predicted, labels=range(ratings.class_count), sample_weight=credit)
        confusion = Heatmap(pd.DataFrame(counts, ratings.classes, ratings.classes), "reference", "predicted")
        blocks += [_roc(truth, credit, probabilities, pd.Index(ratings.classes)), Card("Confusion", [confusion])]
    return Section("Result", blocks)


def model_section(description: str, leaderboard: pd.DataFrame | None) -> Section:
    if leaderboard is None:
        return Section("Model", [description])
    how = (
        "Candidates are ranked by the log likelihood per rating in an inner cross-validation. Each outer fold made "
        "this choice afresh, so the result does not depend on this table."
    )
    return Section("Model", [description, Tabular(leaderboard.rename(columns=METRIC_NAMES)), how])


def consensus_section(scores: Scores) -> Section:
    table = pd.DataFrame([{METRIC_NAMES[metric]: format_score(score) for metric, score in scores.items()}])
    legend = "The consensus of ratings and features, against gold. Anchors are left out."
    return Section("Consensus", [legend, Tabular(table)])


def _scatter(truth: np.ndarray, expected: np.ndarray) -> Picture:
    figure, axes = new_figure(3.7, 3.3)
    step = -(-len(truth) // MOST_POINTS)
    axes.plot(truth[::step], expected[::step], ".", alpha=0.45, markersize=6, markeredgewidth=0)
    axes.axline((truth.mean(), truth.mean()), slope=1, color="grey", linewidth=0.8)
    axes.set(xlabel="reference", ylabel="expected, held out")
    return Picture(figure, "Each point is an item.")


def _roc(truth: np.ndarray, credit: np.ndarray, probabilities: np.ndarray, classes: pd.Index) -> Picture:
    figure, axes = new_figure(3.7, 3.3)
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.8)
    drawn = [own for own in np.unique(truth) if (truth != own).any()]
    for own in drawn[-1:] if len(classes) == 2 else drawn:
        false_alarms, hits, _ = roc_curve(truth == own, probabilities[:, own], sample_weight=credit)
        axes.plot(false_alarms, hits, label=literal(classes[own]), linewidth=1.3)
    if drawn:
        axes.legend(fontsize=7, frameon=False, loc="lower right", ncols=1 + (len(drawn) > 10))
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    return Picture(figure, "ROC of each class against the rest.")
