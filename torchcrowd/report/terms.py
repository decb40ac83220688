"""Report sections of search and discovery."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from torchcrowd.data.sheets.answers import YES
from torchcrowd.errors import number_of
from torchcrowd.report.page import Card, Section, Shading
from torchcrowd.report.spans import event_section, playable, span_card
from torchcrowd.retrieval.discovery import DiscoveryResults

QUERIES_PLAYED, EXAMPLES_PLAYED, HITS_PLAYED = 20, 2, 5
TERMS_PLAYED, OCCURRENCES_PLAYED = 12, 4
CARDS_DRAWN = 6  # each picture is decoded on its own


def hit_sections(
    summary: pd.DataFrame, examples: pd.DataFrame, hits: pd.DataFrame, *, exported: bool
) -> list[Section]:
    confirmed = hits[hits.verdict == YES]
    new = hits[~hits.own & (hits.verdict == "")]
    given = examples.groupby("query").head(EXAMPLES_PLAYED).assign(kind="example")
    found = pd.concat([new.assign(kind="new hit"), confirmed.assign(kind="confirmed")])
    best = found.groupby(["query", "kind"]).head(HITS_PLAYED)
    # One example leads each card, so that its pictures set that beside the best hits.
    is_second = given["query"].duplicated()
    played = pd.concat([given[~is_second], best, given[is_second]], ignore_index=True)
    played["label"] = played["query"]
    cards = [
        span_card(query, played[played.label == query], summary.hits[number], number < CARDS_DRAWN)
        for number, query in enumerate(summary["query"][:QUERIES_PLAYED])
    ]
    finding = (
        f"{number_of(len(hits), 'hits')} were found. Of these, {len(confirmed):,} are confirmed, "
        f"and {len(new):,} are new and not yet judged."
    )
    advice = (
        "Take the hits from hits.csv, or export them for Raven, Praat or ELAN:\n"
        "  torchcrowd run $RUN/config.yaml --export raven --out NEW_FOLDER"
    )
    if len(new):
        advice = (
            "Judge the new hits, and search again with this run as `--queries`. Write yes or no as "
            "their verdict in hits.csv, or judge them by ear:\n"
            "  torchcrowd listen $RUN --out $RUN-page"
        )
    elif confirmed.empty:
        advice = "Search again with more examples, or with a higher `--top_k` or `--threshold`."
    elif exported:
        advice = "Take the hits from hits.csv, or open the exports in $RUN/annotations."
    legend = (
        f"Each query (up to {QUERIES_PLAYED}) has its best hits. A higher score is a better match. "
        "hits.csv lists them all."
    )
    sections = [Section("Hits", [legend, *cards], finding, advice)]
    if len(confirmed):
        sections.append(Section("Confirmed hits", [confirmed[["query", "item", "start", "end"]]]))
    return [*sections, Section("Queries", [summary])]


def labelled_section(events: pd.DataFrame, figures: Mapping[str, float]) -> Section:
    legend = "Each sound has the label whose examples match it best. events.csv lists them all."
    return Section("Events", [pd.DataFrame([figures]), legend, *event_section(events).blocks])


def term_sections(results: DiscoveryResults) -> list[Section]:
    terms, summary = results.terms, results.summary
    cards = [
        span_card(term, terms[terms.label == term][:OCCURRENCES_PLAYED], count, row < CARDS_DRAWN)
        for row, (term, count) in enumerate(summary.occurrences.head(TERMS_PLAYED).items())
    ]
    finding = (
        f"{number_of(len(summary), 'words or other sounds recur', 'word or other sound recurs')}, "
        f"{len(terms):,} times in all."
    )
    advice = "Name these terms in terms.csv, or by ear:\n  torchcrowd listen $RUN --out $RUN-page"
    if terms.empty:
        advice = "Run again with more recordings, or with a higher `--seed_quantile`."
    legend = (
        "The most frequent terms, each from its most typical occurrence. terms.csv lists them "
        "all, as a manifest."
    )
    figures = pd.DataFrame([results.figures])
    sections = [Section("Terms", [figures, legend, *cards], finding, advice)]
    if results.pictures:
        sections.append(_pair_section(results))
    table = summary.reset_index(names="term").rename(columns={"seconds": "median_seconds"})
    return [*sections, Section("Terms by frequency", [table])]


def _pair_section(results: DiscoveryResults) -> Section:
    """Three pictures for each pair: distances, thresholded distances and the path."""
    cards = []
    for number, ((distances, cells, shown), spans) in enumerate(results.pictures, 1):
        levels = np.digitize(distances, results.details["thresholds"], right=True)
        path = np.ones(levels.shape)
        path[*cells.T] = 0
        spread = distances - distances.min()
        pictures = [
            Shading(spread / (spread.max() or 1), "Distances"),
            Shading(levels / 2, "Close enough to start (black) or go on (grey)"),
            Shading(path, "Path"),
        ]
        upwards, across = (
            f"{item}, {first:.2f}–{last:.2f} s"
            for item, first, last in zip(spans["item"], shown.start, shown.end, strict=True)
        )
        axes = f"Upwards: {upwards}. Across: {across}."
        cards.append(Card(f"Pair {number}", [*pictures, axes, playable(spans)]))
    return Section("Best pairs", ["A repeat is a dark diagonal line.", *cards])
