"""The parts of a report, and the one page that they make. All text is escaped."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip, encode_excerpt
from torchcrowd.errors import InputError
from torchcrowd.report.spectrogram import Spectrogram, draw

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
    """A `matplotlib.figure.Figure`; `new_figure` makes one in the page's style."""

    figure: Figure
    caption: str = ""


@dataclass(frozen=True)
class Preformatted:
    text: str


@dataclass(frozen=True)
class Card:
    """A titled box; neighbouring cards and pictures sit side by side. An `alert` badge is shown in red."""

    title: str
    blocks: Sequence[Block] = ()
    badge: str = ""
    alert: bool = False


Block = str | Tabular | Heatmap | Picture | Preformatted | Card | Clip | Spectrogram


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
) -> str:
    """`audio` is whether to embed the clips, or a folder beside the page to write them to and play them from."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchcrowd.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("page.html").render(
        title=title,
        sections=sections,
        notes=notes,
        warnings=warnings,
        kind=lambda block: type(block).__name__,
        cell=format_cell,
        is_number=lambda value: isinstance(value, int | float | np.number),
        image=_image_uri,
        draw=draw if audio else lambda _: None,  # a spectrogram is the recording too
        data_uri=_data_uri,
        sound=_Sounds(MAX_AUDIO_BYTES if audio else 0, audio if isinstance(audio, Path) else None),
        max_rows=MAX_TABLE_ROWS,
    )


def format_cell(value: Any) -> str:
    """A value as tables show it, on the page and in the terminal."""
    if value is None or value is pd.NA or (isinstance(value, float | np.floating) and np.isnan(value)):
        return ""
    if isinstance(value, float | np.floating):
        number = float(value)
        return f"{number:.0f}" if number.is_integer() or abs(number) >= 1000 else f"{number:#.3g}".rstrip(".")
    return str(value)


def new_figure(width: float = 4.6, height: float = 3.6, *, rows: int = 1, columns: int = 1) -> tuple[Figure, Any]:
    """A figure of this size in inches, and its axes: one, or an array of them."""
    from matplotlib.figure import Figure  # slow to import, and most of `aggregate` draws nothing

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


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _image_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, pil_kwargs={"compress_level": 3})
    return _data_uri("image/png", image.getvalue())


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
