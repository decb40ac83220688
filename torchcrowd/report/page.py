"""The parts of a report, and the one page that they make. All text is escaped."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jinja2
import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.errors import Finding, InputError
from torchcrowd.report.excerpts import Spectrogram, draw, encode_excerpt, grey_image
from torchcrowd.report.figures import Picture, save_figure, text_width

RUN = "$RUN"  # stands for the run folder, in the command of the next step
MAX_AUDIO_BYTES = 8 * 2**20
MAX_TABLE_ROWS = 200
GOLDEN_ANGLE = 137.5  # between successive hues, so that any number of labels stay apart


class Heatmap(NamedTuple):
    """A confusion matrix [classes, classes], as a shaded table with these names on its axes."""

    counts: np.ndarray
    classes: pd.Index
    rows: str
    columns: str


class Shading(NamedTuple):
    """A large matrix as a square image: black is 0, white is 1, and the first row is lowest."""

    values: np.ndarray
    caption: str

    @property
    def png(self) -> bytes:
        return grey_image((255 * self.values[::-1].clip(0, 1)).astype(np.uint8))


class Preformatted(NamedTuple):
    text: str


class Card(NamedTuple):
    """A titled box; neighbouring cards and pictures sit side by side.

    Its spectrograms share a frequency axis. An `alert` badge is shown in red.
    """

    title: str
    blocks: Sequence[Block]
    badge: str = ""
    alert: bool = False


Block: TypeAlias = (
    str | pd.DataFrame | Heatmap | Picture | Shading | Preformatted | Card | Clip | Spectrogram
)


class Section(NamedTuple):
    """A heading and its blocks. A string is a paragraph, and a DataFrame a table without its index.

    A `Clip` is an audio player, as a block or in a cell.

    The report and the terminal open with each `finding`, and give the first `advice` as the next
    step. Both are sentences for someone who did not make the run. Advice may end with a command,
    on a line of its own.
    """

    title: str
    blocks: Sequence[Block]
    finding: str = ""
    advice: str = ""


@dataclass
class Outcome:
    """What a command found, or one trait's part of that. The runner writes it all.

    `tables` are by file name. `metrics` becomes metrics.json (NumPy values and NaN are fine), and
    `sections` the report and what the terminal shows. `headline` holds the few numbers by which a
    sweep compares its runs, the leading one first.
    """

    title: str = ""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    sections: list[Section] = field(default_factory=list)
    headline: dict[str, Any] = field(default_factory=dict)


def opening(sections: Sequence[Section], notes: Sequence[str] = ()) -> tuple[list[str], str]:
    """A run's findings, and its next step."""
    findings = [section.finding for section in sections if section.finding]
    findings += [note for note in notes if isinstance(note, Finding)]
    return findings, next((section.advice for section in sections if section.advice), "")


def render_page(
    title: str,
    sections: Sequence[Section],
    *,
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
    audio: bool | Path = False,
    figures: Path | None = None,
) -> str:
    """The page holds its figures, and the folder `figures` gets each as an SVG file too.

    `audio` is whether to embed the clips, or a folder beside the page to play them from.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchcrowd.report", "."),
        autoescape=True,
        optimized=False,  # which takes longer than it saves, for one page
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    environment.filters["text_width"] = text_width
    environment.tests["kind"] = lambda block, name: type(block).__name__ == name
    hues: dict[str, int] = {}
    return environment.get_template("page.html").render(
        title=title,
        sections=sections,
        notes=notes,
        warnings=warnings,
        cell=format_cell,
        opening=opening(sections, notes),
        save=partial(save_figure, figures),
        draw=draw if audio else lambda _: [],  # a spectrogram is the recording too
        hue=lambda label: hues.setdefault(label, round(210 + GOLDEN_ANGLE * len(hues)) % 360),
        data_uri=_data_uri,
        sound=_Sounds(MAX_AUDIO_BYTES if audio else 0, audio if isinstance(audio, Path) else None),
        max_rows=MAX_TABLE_ROWS,
    )


def format_cell(value: Any) -> str:
    """A value as tables show it."""
    if pd.isna(value) is True:
        return ""
    if not isinstance(value, float | np.floating):
        return str(value)
    if value.is_integer() or abs(float(value)) >= 1000:
        return f"{value:.0f}"
    return f"{value:#.3g}".rstrip(".")


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@dataclass
class _Sounds:
    """Encodes clips until the page's allowance is spent: into `folder`, or else into the page."""

    allowance: int
    folder: Path | None
    count: int = 0

    def __call__(self, clip: Clip) -> tuple[str, str]:
        """The address of the clip's sound, if it gets one, and a note to show beside it."""
        if self.allowance <= 0:
            return "", "no audio"
        try:
            excerpt, note = encode_excerpt(clip)
        except InputError:  # ready-made frames and silent films have nothing to play
            return "", "no audio"
        uri = _data_uri("audio/mpeg", excerpt)
        self.allowance -= len(uri)
        if self.folder is None:
            return uri, note
        self.count += 1
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"{self.count}.mp3").write_bytes(excerpt)
        return f"{self.folder.name}/{self.count}.mp3", note
