"""The parts of a report, and the one page that they make. All text is escaped."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip, encode_excerpt
from torchcrowd.errors import InputError
from torchcrowd.report.figures import FigureFiles, axis_names, plot_svg, text_width
from torchcrowd.report.spectrogram import Spectrogram, draw, grey_png

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_AUDIO_BYTES = 8 * 2**20
MAX_TABLE_ROWS = 200


@dataclass(frozen=True)
class Tabular:
    """A cell that holds a `Clip` becomes an audio player. The index is not shown."""

    frame: pd.DataFrame
    caption: str = ""


@dataclass(frozen=True)
class Heatmap:
    """A small matrix, such as a confusion matrix, as a shaded table: it needs no plotting library."""

    frame: pd.DataFrame
    rows: str
    columns: str


@dataclass(frozen=True)
class Picture:
    """A `matplotlib.figure.Figure`; `new_figure` makes one in the page's style.

    `name` is a word or two for its file, which is otherwise called after its axes.
    """

    figure: Figure
    caption: str = ""
    name: str = ""

    def drawing(self) -> Drawing:
        return Drawing(plot_svg(self.figure), self.name or axis_names(self.figure), self.caption)


@dataclass(frozen=True)
class Drawing:
    """A whole SVG document, with its size and its text escaped.

    `name` is a word or two for its file.
    """

    svg: str
    name: str
    caption: str = ""


@dataclass(frozen=True)
class Shading:
    """A large matrix as a square image, from black at 0 to white at 1, with its first row at the
    bottom.
    """

    values: np.ndarray
    caption: str

    @property
    def png(self) -> bytes:
        return grey_png((255 * self.values[::-1].clip(0, 1)).astype(np.uint8))


@dataclass(frozen=True)
class Preformatted:
    text: str


@dataclass(frozen=True)
class Card:
    """A titled box; neighbouring cards and pictures sit side by side.

    An `alert` badge is shown in red.
    """

    title: str
    blocks: Sequence[Block] = ()
    badge: str = ""
    alert: bool = False


Block = (
    str | Tabular | Heatmap | Picture | Drawing | Shading | Preformatted | Card | Clip | Spectrogram
)


@dataclass(frozen=True)
class Section:
    """A heading and its blocks. A string is a paragraph; a `Clip` is an audio player."""

    title: str
    blocks: Sequence[Block] = ()


def render_page(
    title: str,
    sections: Sequence[Section],
    *,
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
    audio: bool | Path = False,
    figures: Path | None = None,
) -> str:
    """`audio` is whether to embed the clips, or a folder beside the page to write them to and play
    them from.

    The page holds its figures, and the folder `figures` gets each as an SVG file too.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchcrowd.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    environment.filters["text_width"] = text_width
    return environment.get_template("page.html").render(
        title=title,
        sections=sections,
        notes=notes,
        warnings=warnings,
        kind=lambda block: type(block).__name__,
        cell=format_cell,
        is_number=lambda value: isinstance(value, int | float | np.number),
        save=FigureFiles(figures).save,
        draw=draw if audio else lambda _: None,  # a spectrogram is the recording too
        data_uri=_data_uri,
        sound=_Sounds(MAX_AUDIO_BYTES if audio else 0, audio if isinstance(audio, Path) else None),
        max_rows=MAX_TABLE_ROWS,
    )


def format_cell(value: Any) -> str:
    """A value as tables show it, on the page and in the terminal."""
    if (
        value is None
        or value is pd.NA
        or (isinstance(value, float | np.floating) and np.isnan(value))
    ):
        return ""
    if isinstance(value, float | np.floating):
        number = float(value)
        return (
            f"{number:.0f}"
            if number.is_integer() or abs(number) >= 1000
            else f"{number:#.3g}".rstrip(".")
        )
    return str(value)


def new_figure(
    width: float = 4.6,
    height: float = 3.6,
    *,
    rows: int = 1,
    columns: int = 1,
    sharey: bool = False,
) -> tuple[Figure, Any]:
    """A figure of this size in inches, and its axes: one, or an array of them."""
    from matplotlib.figure import Figure  # slow to import, and most of `aggregate` draws nothing

    figure = Figure(figsize=(width, height), layout="tight")
    axes = figure.subplots(rows, columns, sharey=sharey)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
    return figure, axes


def literal(text: object) -> str:
    """A user's id or label, made safe for a plot: matplotlib reads `$...$` as maths and hides a
    leading `_`.
    """
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


class _Sounds:
    """Encodes clips until the page's allowance is spent: into `folder`, or else into the page."""

    def __init__(self, allowance: int, folder: Path | None) -> None:
        self.allowance = allowance
        self.folder = folder
        self.count = 0

    def __call__(self, clip: Clip) -> str | None:
        if self.allowance <= 0:
            return None
        try:
            excerpt = encode_excerpt(clip)
        except InputError:  # ready-made frames and silent films have nothing to play
            return None
        uri = _data_uri("audio/mpeg", excerpt)
        self.allowance -= len(uri)
        if self.folder is None:
            return uri
        self.count += 1
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"{self.count}.mp3").write_bytes(excerpt)
        return f"{self.folder.name}/{self.count}.mp3"
