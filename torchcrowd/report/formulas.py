"""The report of `evolve`: the tree beside a baseline, the paper's scores, and each formula's
distribution.
"""

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip, probe
from torchcrowd.evolve.formulas.protocol import FEATURE_COUNTS, ReadableTree, TreeScores
from torchcrowd.report.figures import Picture, literal, new_figure
from torchcrowd.report.page import Block, Card, Heatmap, Preformatted, Section, Tabular
from torchcrowd.report.spans import close_ups

MAX_PLOTTED_CLASSES = 40
INK = "#2f6fb0"
TREE, DEFAULT_TRAIN = "the tree in tree.txt", "the default `train`"


def comparison_table(models: dict[str, TreeScores]) -> pd.DataFrame:
    rows = [(name, score.accuracy, score.macro_f[0]) for name, score in models.items()]
    return pd.DataFrame(rows, columns=["model", "held-out accuracy", "macro-F"])


def tree_text(tree: ReadableTree, formulas: pd.DataFrame) -> str:
    """The rules, then what each formula in them means."""
    legend = [
        f"{row.name} = {row.formula}\n    {row.meaning}" + (f" In {row.unit}." if row.unit else "")
        for row in formulas.head(FEATURE_COUNTS[0]).itertuples()
    ]
    return "\n".join([tree.text, "", *legend, ""])


def tree_section(
    tree: ReadableTree, models: dict[str, TreeScores], formulas: pd.DataFrame, classes: pd.Index
) -> Section:
    """`models` has the held-out scores of the `TREE` and of the `DEFAULT_TRAIN`, as far as there
    are any.
    """
    blocks: list[Block] = [
        "The tree is grown on the calls that the search had. None were kept out to score it."
    ]
    if tree.scores is not None:
        method = (
            "Each model learns from the searched calls, and names "
            f"{tree.scores.confusion.sum():,.0f} others. `train` uses many standard measurements, "
            "and gives no rules that you can read."
        )
        blocks = [method, Tabular(comparison_table(models))]
    blocks += [
        Tabular(formulas.head(FEATURE_COUNTS[0])[["name", "meaning", "unit", "formula"]]),
        Preformatted(tree.text),
    ]
    return Section(
        "Tree", [*blocks, *(_score_card(name, score, classes) for name, score in models.items())]
    )


def score_table(scores: dict[str, TreeScores], fuller: dict[str, TreeScores]) -> pd.DataFrame:
    """`scores` are the paper's protocol; `fuller` are of one tree that is trained on all the
    searched calls.
    """
    rows = [
        (name, score.macro_f.mean(), score.macro_f.std(), score.accuracy)
        for name, score in scores.items()
    ]
    table = pd.DataFrame(rows, columns=["features", "macro-F", "SD over trees", "accuracy"])
    return table.assign(
        **{"macro-F, trained on searched calls": [fuller[name].macro_f[0] for name in scores]}
    )


def score_sections(
    scores: dict[str, TreeScores],
    fuller: dict[str, TreeScores],
    classes: pd.Index,
    train_share: float,
) -> list[Section]:
    """`scores` ends with the largest set of formulas, then the baseline."""
    if not scores:
        return []
    first = next(iter(scores.values()))
    method = (
        f"The search saw none of these calls. Each of {len(first.confusions)} decision trees is "
        f"trained on {train_share:.0%} of them (at least one of each type) and tested on the "
        f"other {first.confusion.sum():.0f}. The last column is for one tree that is trained on "
        "the searched calls and tested on all of these."
    )
    names = list(scores)
    cards = [
        _score_card(name, scores[name], classes)
        for name in names
        if name in (names[0], *names[-2:])
    ]
    return [
        Section("The parrot paper's test", [method, Tabular(score_table(scores, fuller)), *cards])
    ]


def example_section(
    clips: list[Clip], values: pd.DataFrame, labels: np.ndarray, classes: pd.Index
) -> Section:
    """A spectrogram of each type's most typical call: the one nearest its median ranks on the
    tree's formulas.
    """
    ranks = values.iloc[:, : FEATURE_COUNTS[0]].reset_index(drop=True).rank(na_option="bottom")
    distances = (ranks - ranks.groupby(labels).transform("median")).abs().sum(axis=1)
    blocks: list[Block] = ["The call of each type that is most typical by the tree's formulas."]
    for colour, row in enumerate(distances.groupby(labels).idxmin().head(MAX_PLOTTED_CLASSES)):
        clip = clips[row]
        span = {
            "item": clip.item,
            "path": clip.path,
            "channel": clip.channel,
            "label": classes[labels[row]],
        }
        span |= {"start": clip.start or 0.0, "end": clip.end or probe(clip.path).seconds}
        blocks += close_ups(
            pd.DataFrame([span | {"low_hz": clip.low, "high_hz": clip.high}]), colour
        )
    return Section("Calls", blocks)


def formula_section(
    formulas: pd.DataFrame,
    values: pd.DataFrame,
    labels: np.ndarray,
    classes: pd.Index,
    *,
    are_held_out: bool,
) -> Section:
    """`formulas` is `FormulaEvolver.scores_`; `values` and `labels` are of the calls to plot."""
    method = (
        "Fitness is a small tree's macro-F on the searched calls, with the formula alone and "
        "together with those above it. The search maximised it, so it is optimistic. The plots "
        f"show the {'held-out' if are_held_out else 'searched'} calls, with each type's quartiles "
        "and median."
    )
    blocks: list[Block] = [method, Tabular(formulas)]
    for name, meaning, unit in formulas[["name", "meaning", "unit"]].itertuples(index=False):
        blocks.append(
            _distribution(values[name].to_numpy(), labels, classes, f"{name}: {meaning}", unit)
        )
    return Section("Formulas", blocks)


def _score_card(name: str, score: TreeScores, classes: pd.Index) -> Card:
    blocks: list[Block] = [
        Tabular(score.by_class(classes).rename(columns={"test_calls": "test calls", "f": "F"}))
    ]
    if len(classes) <= MAX_PLOTTED_CLASSES:
        confusion = pd.DataFrame(score.confusion, index=classes, columns=classes)
        caption = (
            "Test calls, averaged over the trees:" if len(score.confusions) > 1 else "Test calls:"
        )
        blocks += [caption, Heatmap(confusion, rows="labelled", columns="predicted")]
    return Card(name, blocks)


def _distribution(
    values: np.ndarray, labels: np.ndarray, classes: pd.Index, caption: str, unit: str
) -> Picture:
    defined = np.isfinite(values)
    sizes = np.bincount(labels[defined], minlength=len(classes))
    largest = np.argsort(-sizes, kind="stable")[:MAX_PLOTTED_CLASSES]
    shown = np.sort(largest[sizes[largest] > 0])
    figure, axes = new_figure(4.2, 0.9 + 0.2 * len(shown))
    for row, label in enumerate(shown):
        own = values[defined & (labels == label)]
        low, middle, high = np.percentile(own, [25, 50, 75])
        axes.plot(
            own, row + np.linspace(-0.25, 0.25, len(own)), ".", color=INK, alpha=0.35, markersize=4
        )
        axes.plot([low, middle, high], [row] * 3, "-|", color="black", linewidth=1)
    axes.set_yticks(range(len(shown)), [literal(classes[label]) for label in shown])
    axes.invert_yaxis()
    axes.set_xlabel(unit, fontsize=8)
    return Picture(figure, caption)
