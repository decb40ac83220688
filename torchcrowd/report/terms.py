"""Report sections of search and discovery. Spans are tables with item, path, start, end and channel."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.report.page import Block, Card, Picture, Section, Tabular, literal, new_figure

QUERIES_PLAYED, EXAMPLES_PLAYED, HITS_PLAYED = 20, 2, 5
TERMS_PLAYED, OCCURRENCES_PLAYED = 12, 4
PAIRS_DRAWN = 3


class PairPicture(NamedTuple):
    """Frame distances around a pair, its path [cells, 2], each axis's first and last second, and its two spans."""

    distances: np.ndarray
    path: np.ndarray
    seconds: Sequence[np.ndarray]
    spans: pd.DataFrame


def hit_sections(summary: pd.DataFrame, examples: pd.DataFrame, hits: pd.DataFrame) -> list[Section]:
    cards = []
    for query, count in summary[["query", "hits"]].head(QUERIES_PLAYED).itertuples(index=False):
        best = hits[(hits["query"] == query) & ~hits.own].head(HITS_PLAYED)
        heard: list[Block] = [*_clips(examples[examples["query"] == query].head(EXAMPLES_PLAYED))]
        heard.append(Tabular(_playable(best).assign(cost=best.cost)) if len(best) else "No hit elsewhere.")
        cards.append(Card(str(query), heard, badge=f"{count:,} hits"))
    advice = (
        "Each query is followed by its best hits, leaving out its own place. A lower cost is a better match. To search "
        "again with the right ones, write yes in the verdict column of review.csv and pass it as --queries."
    )
    return [Section("Hits", [advice, *cards]), Section("Queries", [Tabular(summary)])]


def term_sections(
    terms: pd.DataFrame, listed: pd.DataFrame, figures: Mapping[str, float], best_pairs: Sequence[Section]
) -> list[Section]:
    """`listed` has a row for each term, with its number of occurrences."""
    by_term = terms.groupby("label", sort=False)
    cards = [
        Card(str(term), [Tabular(_playable(by_term.get_group(term).head(OCCURRENCES_PLAYED)))], badge=f"{count} times")
        for term, count in listed.occurrences.head(TERMS_PLAYED).items()
    ]
    advice = "The most frequent terms, each from its most typical occurrence. terms.csv lists them all, as a manifest."
    return [
        Section("Terms", [Tabular(pd.DataFrame([figures])), advice, *cards]),
        *best_pairs,
        Section("Terms by frequency", [Tabular(listed.reset_index(names="term"))]),
    ]


def pair_section(pairs: Sequence[PairPicture], thresholds: tuple[float, float] | None) -> Section:
    """A row of three pictures for each pair: distances, thresholded distances and the path."""
    figure, axes = new_figure(9.0, 2.8 * len(pairs), rows=len(pairs), columns=3)
    for pair, panels in zip(pairs, np.reshape(axes, (-1, 3)), strict=True):
        down, across = pair.seconds
        levels = np.digitize(pair.distances, thresholds or (), right=True)
        path = np.ones(levels.shape)
        path[pair.path[:, 0], pair.path[:, 1]] = 0
        drawn = {"Distances": pair.distances, "Under T1 (black) and T2 (grey)": levels / 2, "Path": path}
        for panel, (title, image) in zip(panels, drawn.items(), strict=True):
            scale = {"cmap": "viridis"} if image is pair.distances else {"cmap": "gray", "vmin": 0, "vmax": 1}
            panel.imshow(image, origin="lower", aspect="auto", extent=(*across, *down), **scale)
            panel.locator_params(nbins=4)
            panel.set_title(title, fontsize=9)
        panels[0].set_ylabel(f"{literal(pair.spans['item'].iloc[0])} (s)", fontsize=8)
        panels[1].set_xlabel(f"{literal(pair.spans['item'].iloc[1])} (s)", fontsize=8)
    cards = [Card(f"Pair {number}", [Tabular(_playable(pair.spans))]) for number, pair in enumerate(pairs, 1)]
    return Section("Best pairs", [*cards, Picture(figure, "One pair a row. A repeat is a dark diagonal line.")])


def _clips(spans: pd.DataFrame) -> list[Clip]:
    columns = spans[["item", "path", "start", "end", "channel"]].itertuples(index=False)
    return [Clip(item, Path(path), start, end, channel) for item, path, start, end, channel in columns]


def _playable(spans: pd.DataFrame) -> pd.DataFrame:
    times = [f"{start:.2f}–{end:.2f}" for start, end in zip(spans.start, spans.end, strict=True)]
    return spans[["item"]].assign(seconds=times, listen=pd.Series(_clips(spans), spans.index, object))
