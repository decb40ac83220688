"""Scoring search hits against word alignments, and discovered pairs against phone alignments.

Alignments have the columns item, start, end and label.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

MIN_SHARE = 0.5
PHONE_SECONDS = 0.03
GOOD_DISTANCE = 0.5
PAUSES = ("sil", "sp", "spn", "pau", "h#", "<sil>")


def words_of_queries(
    queries: Iterable[Hashable], places: pd.DataFrame, words: pd.DataFrame
) -> dict:
    """Each query's word: its name if that is a word, else the word at its place (query, item,
    start, end), if any.
    """
    known = set(words.label)
    covering = _shared(places, words).drop_duplicates("query")
    aligned = dict(zip(covering["query"], covering.label, strict=True))
    return {query: query if query in known else aligned.get(query) for query in queries}


def average_precisions(
    hits: pd.DataFrame, sought: Mapping, places: pd.DataFrame, words: pd.DataFrame
) -> pd.Series:
    """By query; NaN where its word in `sought` occurs nowhere but at the query's own `places`.

    `hits` (query, item, start, end, cost) are ranked by cost. One is right if it shares half of the
    longer span with a token of the word that no better hit has found.
    """
    ranked = hits[["query", "item", "start", "end", "cost"]].sort_values("cost", kind="stable")
    ranked["rank"] = ranked.groupby("query").cumcount() + 1
    wanted = pd.DataFrame(list(sought.items()), columns=["query", "label"], dtype=object)
    tokens = wanted.merge(words.astype({"label": object})).rename_axis("token").reset_index()
    tokens = tokens[~tokens.token.isin(_shared(places, tokens).token)]

    best_matches = _shared(ranked, tokens).drop_duplicates(["query", "rank"])
    right = best_matches.sort_values("rank").drop_duplicates("token")
    precision = (right.groupby("query").cumcount() + 1) / right["rank"]
    found = precision.groupby(right["query"]).sum().reindex(list(sought), fill_value=0.0)
    return found / tokens["query"].value_counts().reindex(list(sought))


def score_pairs(pairs: pd.DataFrame, phones: pd.DataFrame) -> dict[str, float]:
    """`ned` is the mean normalised edit distance between the phones of a pair's sides; two pauses
    are at distance 1.

    `coverage` is the share of phones in any pair, and `good_coverage` in a pair at distance 0.5 or
    less. A phone is in a span that holds 30 ms or half of it. Pairs with a side in a recording that
    has no alignment are left out.
    """
    aligned = set(phones["item"])
    phones = phones[~phones.label.str.lower().isin(PAUSES)].sort_values(
        ["item", "start"], ignore_index=True
    )
    by_item = phones.groupby("item").indices
    labels = phones.label.to_numpy()
    starts, ends = phones.start.to_numpy(), phones.end.to_numpy()
    needed = np.minimum(PHONE_SECONDS, (ends - starts) / 2)

    def inside(item: Hashable, start: float, end: float) -> np.ndarray:
        rows = np.asarray(by_item.get(item, []), int)
        return rows[np.minimum(ends[rows], end) - np.maximum(starts[rows], start) >= needed[rows]]

    closest = np.full(len(phones), np.inf)
    distances = []
    sides = (
        pairs[[f"item_{side}", f"start_{side}", f"end_{side}"]].itertuples(index=False)
        for side in "ab"
    )
    for a, b in zip(*sides, strict=True):
        if a[0] in aligned and b[0] in aligned:
            first, second = inside(*a), inside(*b)
            longer = max(len(first), len(second))
            distances.append(
                edit_distance(list(labels[first]), list(labels[second])) / longer if longer else 1.0
            )
            np.minimum.at(closest, np.r_[first, second], distances[-1])
    return {
        "ned": float(np.mean(distances)) if distances else np.nan,
        "coverage": np.isfinite(closest).sum() / max(len(phones), 1),
        "good_coverage": (closest <= GOOD_DISTANCE).sum() / max(len(phones), 1),
    }


def edit_distance(first: Sequence, second: Sequence) -> int:
    """The fewest insertions, deletions and substitutions that turn one sequence into the other."""
    above = list(range(len(second) + 1))
    for count, symbol in enumerate(first, 1):
        costs = [count]
        for column, other in enumerate(second):
            costs.append(
                min(above[column] + (symbol != other), above[column + 1] + 1, costs[-1] + 1)
            )
        above = costs
    return above[-1]


def _shared(spans: pd.DataFrame, tokens: pd.DataFrame) -> pd.DataFrame:
    """Each span beside the tokens, of its query if they name one, that share half of the longer;
    best first.
    """
    both = spans.merge(tokens, on=["query", "item"] if "query" in tokens else ["item"])
    overlap = np.minimum(both.end_x, both.end_y) - np.maximum(both.start_x, both.start_y)
    both["share"] = overlap / np.maximum(both.end_x - both.start_x, both.end_y - both.start_y)
    return both[both.share >= MIN_SHARE].sort_values("share", ascending=False, kind="stable")
