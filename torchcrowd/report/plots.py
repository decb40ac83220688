"""Figures in the report's style, made without pyplot's global state."""

from typing import Any

from matplotlib.figure import Figure


def new_figure(width: float = 4.6, height: float = 3.6, *, rows: int = 1, columns: int = 1) -> tuple[Figure, Any]:
    """A figure of this size in inches, and its axes: one, or an array of them."""
    figure = Figure(figsize=(width, height), layout="tight")
    axes = figure.subplots(rows, columns)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
    return figure, axes


def literal(text: object) -> str:
    """A user's id or label, made safe for a plot: matplotlib reads `$...$` as maths and hides a leading `_`."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped
