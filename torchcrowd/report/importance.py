"""Why this grade: the measures that a model relies on, and how they move its predictions."""

import numpy as np
import pandas as pd

from torchcrowd.grading.importance import Explanation
from torchcrowd.report.figures import Picture, literal, new_figure
from torchcrowd.report.page import Block, Section

TITLE = "Why this grade"
MAX_BARS = 12
MAX_DOTTED_FOLDS = 10
MAX_LINES = 3  # classes in a panel
LONGEST_NAME = 32
CAUTION = (
    "This shows what the model uses, not what causes a grade. Measures that share information "
    "cover for one another, so a low importance does not mean that a measure is unrelated. "
    "importance.csv has the rest, and the column drivers of held_out.csv has each item's own."
)
WITHOUT_FOLDS = Section(
    TITLE,
    [
        "Importance needs a model for each fold, and this leave-one-out reuses one. Pass --folds "
        "10 to get it."
    ],
)


def importance_section(
    explanation: Explanation, curves: list[pd.DataFrame], classes: pd.Index | None
) -> Section:
    """`classes` are those of a nominal scale."""
    blocks: list[Block] = [_bars(explanation)]
    if curves:
        blocks.append(_effects(curves, classes))
    return Section(TITLE, [*blocks, CAUTION])


def _bars(explanation: Explanation) -> Picture:
    top = explanation.table.head(MAX_BARS)
    rows = np.arange(len(top))
    figure, axes = new_figure(4.5, 1 + 0.18 * len(top))
    axes.barh(rows, top.importance, color="#9dbfe3")
    caption = (
        "Held-out R² lost when a measure is taken from another item. A bracket counts its columns."
    )
    by_fold = explanation.by_fold.head(MAX_BARS).to_numpy()
    if by_fold.shape[1] <= MAX_DOTTED_FOLDS:
        axes.plot(
            by_fold.ravel(), rows.repeat(by_fold.shape[1]), ".", color="#1d2733", markersize=3
        )
        caption += " Dots are folds."
    counts = [f" ({count})" if count > 1 else "" for count in top["columns"]]
    axes.set_yticks(
        rows, [_short(name) + count for name, count in zip(top.feature, counts, strict=True)]
    )
    axes.set(xlabel="importance", ylim=(len(top) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=4)
    return Picture(figure, caption, name="importance")


def _effects(curves: list[pd.DataFrame], classes: pd.Index | None) -> Picture:
    figure, _ = new_figure(0.7 + 2 * len(curves), 3.1, columns=len(curves), sharey=True)
    colours: dict[int, str] = {}
    for panel, curve in zip(figure.axes, curves, strict=True):
        for output in _most_moved(curve):
            colour = colours.setdefault(output, f"C{len(colours)}")
            panel.plot(
                curve.index,
                curve[output],
                ".-",
                color=colour,
                label="" if classes is None else _short(classes[output]),
            )
        panel.set_xlabel(_short(curve.index.name), fontsize=8)
        panel.locator_params(nbins=4)
        if classes is not None:
            panel.legend(
                fontsize=7, frameon=False, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0
            )
    figure.axes[0].set_ylabel("mean prediction" if classes is None else "mean probability")
    caption = (
        "The final model's predictions as a measure goes from low to high, and all others stay as "
        "they are."
    )
    if curves[0].shape[1] > MAX_LINES:
        caption += " Each panel has the classes that move most."
    return Picture(figure, caption, name="effects")


def _most_moved(curve: pd.DataFrame) -> list[int]:
    if curve.shape[1] == 2:  # the first class mirrors the second
        return [1]
    return (curve.max() - curve.min()).nlargest(MAX_LINES).index.tolist()


def _short(name: object) -> str:
    text = str(name)
    return literal(
        text if len(text) <= LONGEST_NAME else f"{text[: LONGEST_NAME - 11]}…{text[-10:]}"
    )
