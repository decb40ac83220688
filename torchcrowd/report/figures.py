"""Figures as SVG files.

Their text stays text, so the viewer shapes it, in any script that it has a font for.
"""

from __future__ import annotations

import io
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
LONGEST_PART = 48  # bytes of a file's name, for each of its section, card and subject
# A fixed salt and no date make a run's files the same each time.
SVG_SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "torchcrowd",
    "font.sans-serif": ["DejaVu Sans", "Arial"],
}


def plot_svg(figure: Figure) -> str:
    import matplotlib
    from matplotlib.backends.backend_svg import FigureCanvasSVG

    text = io.StringIO()
    with matplotlib.rc_context(SVG_SETTINGS), warnings.catch_warnings():
        # matplotlib's font only measures the text.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        # `savefig` would draw it twice.
        FigureCanvasSVG(figure).print_svg(text, metadata={"Date": None})
    return text.getvalue()


def axis_names(figure: Figure) -> str:
    """What a plot shows, as in `accuracy by features`."""
    labels = [
        label
        for panel in figure.axes[:1]
        for label in (panel.get_ylabel(), panel.get_xlabel())
        if label
    ]
    return " by ".join(labels) or "plot"


def text_width(text: object) -> float:
    """About how many ems a line of text takes."""
    letters = [letter for letter in str(text) if not unicodedata.combining(letter)]
    return sum(1.0 if unicodedata.east_asian_width(letter) in "WF" else 0.65 for letter in letters)


class FigureFiles:
    """Saves each figure in `folder`, if there is one, under a name that says where it is in the
    report.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.uses: Counter[str] = Counter()

    def save(self, svg: str, titles: Sequence[object]) -> bytes:
        content = NOT_IN_XML.sub("\ufffd", svg).encode()
        if self.folder is not None:
            name = "-".join(dict.fromkeys(filter(None, map(_slug, titles)))) or "figure"
            self.uses[name] += 1
            number = f".{self.uses[name]}" if self.uses[name] > 1 else ""
            self.folder.mkdir(exist_ok=True)
            (self.folder / f"{name}{number}.svg").write_bytes(content)
        return content


def _slug(title: object) -> str:
    """Only letters, their marks and digits are kept, so a user's label cannot steer a path."""
    letters = unicodedata.normalize("NFKC", str(title).casefold())
    words = "".join(
        letter if unicodedata.category(letter)[0] in "LMN" else " " for letter in letters
    ).split()
    return "-".join(words).encode()[:LONGEST_PART].decode(errors="ignore").rstrip("-")
