"""The report of `evolve`: the tree beside a baseline, the paper's scores, and each formula."""

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip, probe
from torchcrowd.data.spans import span_table
from torchcrowd.evolve.formulas.fitness import TEAM
from torchcrowd.evolve.formulas.protocol import CallSplit, ProtocolScores, ReadableTree, TreeScores
from torchcrowd.report.figures import BLUE, Picture, new_figure, short_label
from torchcrowd.report.page import Block, Card, Heatmap, Preformatted, Section
from torchcrowd.report.spans import close_ups

MAX_PLOTTED_CLASSES = 40
MODELS = {"tree": "the tree in tree.txt", "default_train": "the default train"}


def tree_text(tree: ReadableTree, formulas: pd.DataFrame) -> str:
    """The rules, then what each formula in them means."""
    lines = [tree.text, ""]
    for row in formulas.head(TEAM).itertuples():
        unit = f" In {row.unit}." if row.unit else ""
        lines.append(f"{row.name} = {row.formula}\n    {row.meaning}{unit}")
    return "\n".join(lines) + "\n"


def tree_section(
    tree: ReadableTree, models: dict[str, TreeScores], formulas: pd.DataFrame, classes: pd.Index
) -> Section:
    """`models` has the held-out scores of those MODELS that have any."""
    finding = f"{len(formulas):,} formulas were found. No calls were kept out to score them."
    blocks: list[Block] = []
    if tree.scores:
        count = tree.scores.confusion.sum()
        finding = (
            f"A small tree of formulas tells {len(classes):,} call types apart, and is right on "
            f"{tree.scores.accuracy:.0%} of {count:,.0f} calls that the search never saw."
        )
        method = (
            f"Each model learns from the searched calls, and names {count:,.0f} others. `train` "
            "uses many standard measurements, and gives no rules that you can read."
        )
        if "default_train" in models:
            finding += f" The default `train` is right on {models['default_train'].accuracy:.0%}."
        rows = [(MODELS[key], score.accuracy, score.macro_f[0]) for key, score in models.items()]
        table = pd.DataFrame(rows, columns=["model", "held-out accuracy", "macro-F"])
        blocks = [method, table]
    blocks += [
        formulas.head(TEAM)[["name", "meaning", "unit", "formula"]],
        Preformatted(tree.text),
    ]
    blocks += [_score_card(MODELS[key], score, classes) for key, score in models.items()]
    advice = (
        "Read the tree's rules in tree.txt. `train` takes the formulas as `--formulas`. To measure "
        "calls with them:\n  torchcrowd features --formulas $RUN/formulas.json --audio CALLS"
    )
    return Section("Tree", blocks, finding, advice)


def score_sections(
    scores: dict[str, ProtocolScores], classes: pd.Index, train_share: float
) -> list[Section]:
    """`scores` ends with the largest set of formulas, then the baseline."""
    if not scores:
        return []
    first = next(iter(scores.values()))
    method = (
        f"The search saw none of these calls. Each of {len(first.confusions)} decision trees is "
        f"trained on {train_share:.0%} of them (at least one of each type) and tested on the "
        f"other {first.confusion.sum():.0f}. Trees that get only one or two calls of a type score "
        "low. The last column is for one tree that is trained on the searched calls and tested on "
        "all of these."
    )
    rows = [
        (name, s.macro_f.mean(), s.macro_f.std(), s.accuracy, s.macro_f_trained_on_searched)
        for name, s in scores.items()
    ]
    columns = ["features", "macro-F", "SD over trees", "accuracy"]
    table = pd.DataFrame(rows, columns=[*columns, "macro-F, trained on searched calls"])
    names = list(scores)
    shown = dict.fromkeys([names[0], *names[-2:]])
    cards = [_score_card(name, scores[name], classes) for name in shown]
    return [Section("The parrot paper's test", [method, table, *cards])]


def example_section(clips: list[Clip], values: pd.DataFrame, split: CallSplit) -> Section:
    """Each type's most typical call: the one nearest its median ranks on the tree's formulas."""
    labels = split.labels
    ranks = values.iloc[:, :TEAM].reset_index(drop=True).rank(na_option="bottom")
    distances = (ranks - ranks.groupby(labels).transform("median")).abs().sum(axis=1)
    pictures = []
    for row in distances.groupby(labels).idxmin().head(MAX_PLOTTED_CLASSES):
        span = span_table([clips[row]]).fillna({"start": 0, "end": probe(clips[row].path).seconds})
        pictures += close_ups(span.assign(label=split.classes[labels[row]]))
    return Section("Calls", [Card("Each type's most typical call, by the formulas", pictures)])


def formula_section(formulas: pd.DataFrame, values: pd.DataFrame, split: CallSplit) -> Section:
    """`formulas` is `FormulaEvolver.scores_`, and `values` has a row for each call."""
    kind, shown = "held-out", split.held_out
    if not shown.any():
        kind, shown = "searched", ~shown
    method = (
        "Fitness is a small tree's macro-F on the searched calls, with the formula alone and "
        "together with those above it. The search maximised it, so it is optimistic. The plots "
        f"show the {kind} calls, with each type's quartiles and median."
    )
    blocks: list[Block] = [method, formulas]
    for row in formulas.itertuples():
        column = values[row.name].to_numpy()[shown]
        caption = f"{row.name}: {row.meaning}"
        blocks.append(_distribution(column, split.labels[shown], split.classes, caption, row.unit))
    return Section("Formulas", blocks)


def _score_card(name: str, score: TreeScores, classes: pd.Index) -> Card:
    table = score.by_class(classes).rename(columns={"test_calls": "test calls", "f": "F"})
    blocks: list[Block] = [table]
    if len(classes) <= MAX_PLOTTED_CLASSES:
        caption = (
            "Test calls, averaged over the trees:" if len(score.confusions) > 1 else "Test calls:"
        )
        blocks += [caption, Heatmap(score.confusion, classes, "labelled", "predicted")]
    return Card(name, blocks)


def _distribution(
    values: np.ndarray, labels: np.ndarray, classes: pd.Index, caption: str, unit: str
) -> Picture:
    defined = np.isfinite(values)
    sizes = np.bincount(labels[defined], minlength=len(classes))
    largest = np.argsort(-sizes, kind="stable")[:MAX_PLOTTED_CLASSES]
    shown = np.sort(largest[sizes[largest] > 0])
    figure, axes = new_figure(height=0.9 + 0.2 * len(shown))
    for row, label in enumerate(shown):
        calls = values[defined & (labels == label)]
        low, middle, high = np.percentile(calls, [25, 50, 75])
        heights = row + np.linspace(-0.25, 0.25, len(calls))
        axes.plot(calls, heights, ".", color=BLUE, alpha=0.35, markersize=4)
        axes.plot([low, middle, high], [row] * 3, "-|", color="black", linewidth=1)
    axes.set_yticks(range(len(shown)), [short_label(classes[label]) for label in shown])
    axes.invert_yaxis()
    axes.set_xlabel(unit, fontsize=8)
    return Picture(figure, caption)
