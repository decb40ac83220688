"""Small charts as SVG text.

`aggregate` draws on every run, and importing matplotlib would slow it down.
"""

from collections.abc import Sequence
from html import escape

import numpy as np
import pandas as pd

from torchcrowd.report.figures import text_width

BLUE, RED, GREY = "#2f6fb0", "#c0392b", "#d5dce4"
FONT, ROW, PANEL, GAP, FOOT = 12, 20, 280, 30, 42
# Beyond this many rows they are packed together, and only the first few are named.
MAX_NAMED_ROWS, PACKED_HEIGHT, PACKED_NAMES = 40, 540, 12
MAX_ROWS, MAX_LETTERS = 2000, 32


def interval_chart(
    table: pd.DataFrame, names: Sequence[object], panels: Sequence[str], red: Sequence[bool]
) -> str:
    """A row per row of `table`. Each of `panels` is a column, beside its `_low` and `_high`."""
    step = -(-len(table) // MAX_ROWS)
    table, marked = table.iloc[::step], np.asarray(red)[::step]
    packed = len(table) > MAX_NAMED_ROWS
    pitch = PACKED_HEIGHT / len(table) if packed else ROW
    heights = ROW / 2 + pitch * (np.arange(len(table)) + 0.5)
    bottom = ROW / 2 + pitch * len(table)
    labels = [_shortened(name) for name in list(names)[::step][: PACKED_NAMES if packed else None]]
    edge = FONT * max(map(text_width, labels)) + GAP / 2
    parts = []
    for row, label in enumerate(labels):
        height = ROW * (row + 1)
        parts.append(_text(edge, height + 4, label, "end", RED if marked[row] else "black"))
        if packed:
            parts.append(_line(edge + 3, height, edge + GAP, heights[row], GREY))
    for number, name in enumerate(panels):
        left = edge + GAP + number * (PANEL + GAP)
        values = table[[name, f"{name}_low", f"{name}_high"]].to_numpy(float)
        low, high = _limits(values)
        parts += _axis(left, bottom, low, high, name)
        places = left + PANEL * ((values - low) / (high - low)).clip(0, 1)
        for (centre, start, end), height, alert in zip(places, heights, marked, strict=True):
            colour = RED if alert else BLUE
            if np.isfinite(start):
                parts.append(_line(start, height, end, height, colour, 0.6 if packed else 1.6))
            if np.isfinite(centre):
                parts.append(_dot(centre, height, 1.3 if packed else 3.5, colour))
    return _document(edge + GAP + len(panels) * (PANEL + GAP), bottom + FOOT, parts)


def calibration_chart(reliability: pd.DataFrame) -> str:
    """Accuracy against confidence, from `reliability_table`.

    A dot's area follows its number of items.
    """
    left, bottom = 2 * GAP, PANEL + ROW / 2
    parts = _axis(left, bottom, 0, 1, "confidence")
    for tick in _ticks(0, 1):
        height = bottom - PANEL * tick
        parts += [
            _line(left, height, left + PANEL, height, GREY),
            _text(left - 8, height + 4, f"{tick:g}", "end"),
        ]
    parts.append(
        f'<g transform="rotate(-90)">{_text(PANEL / 2 - bottom, FONT + 4, "accuracy")}</g>'
    )
    parts.append(_line(left, bottom, left + PANEL, bottom - PANEL, "grey"))
    radii = 2 + 7 * np.sqrt(reliability["items"] / reliability["items"].max())
    for confidence, accuracy, radius in zip(
        reliability["confidence"], reliability["accuracy"], radii, strict=True
    ):
        parts.append(_dot(left + PANEL * confidence, bottom - PANEL * accuracy, radius, BLUE))
    return _document(left + PANEL + GAP, bottom + FOOT, parts)


def _limits(values: np.ndarray) -> tuple[float, float]:
    """All the estimates, and their intervals, unless a few wide ones would squeeze the rest."""
    finite = np.isfinite(values)
    if not finite[:, 0].any():
        return 0, 1
    centres, widths = values[finite[:, 0], 0], (values[:, 2] - values[:, 1])[finite.all(1)]
    reach = 2 * np.median(widths) if len(widths) else 0
    low = max(values[finite].min(), centres.min() - reach)
    high = min(values[finite].max(), centres.max() + reach)
    margin = (high - low) / 25 or 0.5
    return low - margin, high + margin


def _ticks(low: float, high: float) -> np.ndarray:
    steps = 10 ** np.floor(np.log10((high - low) / 6)) * np.array([1, 2, 5, 10])
    step = steps[np.argmax(steps >= (high - low) / 6)]
    return step * np.arange(np.ceil(low / step), np.floor(high / step) + 1)


def _axis(left: float, bottom: float, low: float, high: float, title: str) -> list[str]:
    parts = [
        _line(left, bottom, left + PANEL, bottom, "grey"),
        _text(left + PANEL / 2, bottom + 34, title),
    ]
    for tick in _ticks(low, high):
        place = left + PANEL * (tick - low) / (high - low)
        parts += [
            _line(place, ROW / 2, place, bottom, GREY),
            _text(place, bottom + 16, f"{tick:zg}"),
        ]
    return parts


def _shortened(name: object) -> str:
    text = str(name)
    return (
        text
        if len(text) <= MAX_LETTERS
        else f"{text[: MAX_LETTERS // 2]}…{text[1 - MAX_LETTERS // 2 :]}"
    )


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, width: float = 1) -> str:
    return (
        f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}" stroke-width="{width}"/>'
    )


def _dot(x: float, y: float, radius: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "black") -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" '
        f'fill="{colour}">{escape(text)}</text>'
    )


def _document(width: float, height: float, parts: list[str]) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    font = f'font-family="sans-serif" font-size="{FONT}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>'
