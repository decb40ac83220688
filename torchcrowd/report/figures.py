"""Charts, which matplotlib draws, and their SVG files.

Their text stays text, so the viewer shapes it, in any script that it has a font for.
"""

from __future__ import annotations

import io
import re
import sys
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, RED = "#2f6fb0", "#c0392b"
PHONE_WIDTH = 3.6  # inches: a wider chart must be scrolled there
MAX_ROWS, MAX_NAMED_ROWS, MAX_LETTERS = 2000, 40, 32
MIN_JOINED = 5  # the share correct of fewer items is mostly noise
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
MAX_NAME_PART = 48  # bytes of a file's name, for each of its section, card and subject
# A fixed salt and no date make a run's files the same each time.
SVG_SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "torchcrowd",
    "font.sans-serif": ["DejaVu Sans", "Arial"],
}


class Picture(NamedTuple):
    """A chart from `new_figure`. Its file is called `name`, or else after its axes."""

    figure: Figure
    caption: str = ""
    name: str = ""

    def subject(self) -> str:
        axes = self.figure.axes[0]
        labels = filter(None, [axes.get_ylabel(), axes.get_xlabel()])
        return self.name or " by ".join(labels) or "plot"

    def svg(self) -> str:
        import matplotlib  # as in `new_figure`
        from matplotlib.backends.backend_svg import FigureCanvasSVG

        text = io.StringIO()
        with matplotlib.rc_context(SVG_SETTINGS), warnings.catch_warnings():
            # matplotlib's font only measures the text.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            # `savefig` would draw it twice.
            FigureCanvasSVG(self.figure).print_svg(text, metadata={"Date": None})
        return text.getvalue()


def new_figure(
    width: float = PHONE_WIDTH, height: float = 3.2, rows: int = 1
) -> tuple[Figure, Any]:
    """A figure of this size in inches, and its axes: one, or an array that shares a y axis."""
    from matplotlib.figure import Figure  # 0.3 s, which `features` and `listen` are spared

    figure = Figure(figsize=(width, height), layout="tight")
    axes = figure.subplots(rows, sharey=True)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
    return figure, axes


def short_label(text: object) -> str:
    """A user's text, without its middle if it is long.

    It is made safe too: matplotlib reads `$...$` as maths, and hides a leading `_`.
    """
    label, half = str(text), MAX_LETTERS // 2
    if len(label) > MAX_LETTERS:
        label = f"{label[:half]}…{label[1 - half :]}"
    label = label.replace("$", r"\$")
    return f" {label}" if label.startswith("_") else label


def interval_figure(table: pd.DataFrame, names: pd.Series, column: str) -> Figure:
    """Each row's value of `column`, which `table` has beside its `_low` and `_high`.

    Rows are red where `table` has a true `flagged`. Of many rows, evenly spaced ones are named.
    """
    shown = table.assign(name=names).iloc[:: len(table) // MAX_ROWS + 1]
    rows = np.arange(len(shown))
    step = len(shown) // MAX_NAMED_ROWS + 1
    colours = [RED if flag else BLUE for flag in shown.get("flagged", [False])]
    figure, axes = new_figure(height=0.9 + 0.18 * len(rows[::step]))
    low, high = shown[f"{column}_low"], shown[f"{column}_high"]
    axes.scatter(shown[column], rows, s=20 / step, color=colours)
    # A few wide intervals must not squeeze the rest.
    reach = 2 * (high - low).median()
    limits = shown[column].min() - reach, shown[column].max() + reach
    axes.hlines(rows, low.clip(*limits), high.clip(*limits), colours, linewidth=1.5 / step**0.5)
    axes.set(xlabel=column, ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(rows[::step], shown["name"][::step].map(short_label))
    return figure


def calibration_picture(reliability: pd.DataFrame, name: str = "") -> Picture:
    """Accuracy against confidence, from `reliability_table`."""
    figure, axes = new_figure()
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.8)
    items = reliability["items"]
    joined = reliability[items >= MIN_JOINED]
    axes.plot(joined.confidence, joined.accuracy, linewidth=1)
    axes.scatter(reliability.confidence, reliability.accuracy, s=6 + 250 * items / items.sum())
    axes.set(xlabel="confidence", ylabel="share correct")
    caption = "Calibration. Below the diagonal, the model is too sure. Larger dots hold more items."
    return Picture(figure, caption, name)


def text_width(text: object) -> float:
    """About how many ems a line of text takes."""
    return sum(
        1 if letter in "mwMW" or unicodedata.east_asian_width(letter) in "WF" else 0.68
        for letter in str(text)
        if not unicodedata.combining(letter)
    )


def save_figure(folder: Path | None, svg: str, titles: Sequence[object]) -> bytes:
    """The SVG's bytes. A `folder` gets them as a file, named after their place in the report."""
    content = NOT_IN_XML.sub("\ufffd", svg).encode()
    if folder:
        parts = dict.fromkeys(map(_slug, titles))
        name = "-".join(filter(None, parts)) or "figure"
        folder.mkdir(exist_ok=True)
        file, number = folder / f"{name}.svg", 1
        while file.exists():
            number += 1
            file = folder / f"{name}.{number}.svg"
        file.write_bytes(content)
    return content


def _slug(title: object) -> str:
    """Only letters, their marks and digits are kept, so a user's label cannot steer a path."""
    letters = unicodedata.normalize("NFKC", str(title).casefold())
    kept = [letter if unicodedata.category(letter)[0] in "LMN" else " " for letter in letters]
    slug = "-".join("".join(kept).split())
    encoding = sys.getfilesystemencoding()  # a cluster's locale may lack the user's letters
    return slug.encode(encoding, "ignore")[:MAX_NAME_PART].decode(encoding, "ignore").strip("-")
