"""Scoring search hits, and discovered terms and pairs, against alignments.

Terms and alignments have the columns item, start, end and label.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from rapidfuzz.distance.Levenshtein import normalized_distance

from torchcrowd.data.spans import overlaps

SIDE = ["item", "start", "end"]
PAUSES = ("sil", "sp", "spn", "pau", "h#", "<sil>")
# A phone is in a span that holds this much or half of it.
PHONE_SECONDS = 0.03
GOOD_DISTANCE = 0.5
# A pair is half pure by definition, so terms of this many occurrences are also scored apart.
LARGE_TERM = 5
# A term's phones are the best of this many of its commonest transcriptions.
TRANSCRIPTIONS_TRIED = 10


def word_purity(terms: pd.DataFrame, words: pd.DataFrame) -> pd.DataFrame:
    """By term: its commonest `word`, and how many occurrences are `scored` and are it (`pure`).

    An occurrence is the word that overlaps it most. Those in a recording with no alignment are not
    scored.
    """
    pairs = _units_in(terms, words).sort_values("shared", ascending=False, kind="stable")
    spoken = pairs.drop_duplicates("first").set_index("first").label.sort_values()
    return _by_term(terms, words, spoken, "word", lambda counts: counts.most_common(1)[0])


def phone_purity(terms: pd.DataFrame, phones: pd.DataFrame) -> pd.DataFrame:
    """By term: its `phones`, and how many occurrences are `scored` and are within 0.5 (`pure`)."""
    spoken = _phones_in(terms, phones).groupby("first").label.agg(tuple)
    return _by_term(terms, phones, spoken, "phones", _central)


def purity_figures(by_term: pd.DataFrame, name: str) -> dict[str, float]:
    """The share of occurrences that are pure: in all terms, and in the large ones."""
    parts = {name: by_term, f"large_{name}": by_term[by_term.scored >= LARGE_TERM]}
    return {
        key: float(part.pure.sum() / part.scored.sum()) if len(part) else np.nan
        for key, part in parts.items()
    }


def score_pairs(pairs: pd.DataFrame, phones: pd.DataFrame) -> dict[str, float]:
    """`ned` is the mean normalised edit distance between the phones of a pair's sides.

    Two pauses are at distance 1. `coverage` is the share of phones in any pair, and `good_coverage`
    in a pair at distance 0.5 or less. Pairs with a side in a recording that has no alignment are
    left out.
    """
    pairs = pairs[pairs.item_a.isin(phones["item"]) & pairs.item_b.isin(phones["item"])]
    sides = [_phones_in(side, phones) for side in pair_sides(pairs)]
    first, second = (side.groupby("first").label.agg(tuple).to_dict() for side in sides)
    distances = pd.Series([_ned(first.get(k, ()), second.get(k, ())) for k in range(len(pairs))])
    covered = pd.concat(sides)
    well_covered = covered[covered["first"].map(distances) <= GOOD_DISTANCE]
    count = max(len(_without_pauses(phones)), 1)
    return {
        "ned": distances.mean(),
        "coverage": covered.second.nunique() / count,
        "good_coverage": well_covered.second.nunique() / count,
    }


def pair_sides(pairs: pd.DataFrame) -> list[pd.DataFrame]:
    return [pairs.filter(like=suffix).set_axis(SIDE, axis=1) for suffix in ("_a", "_b")]


def words_of_queries(
    queries: Iterable[Hashable], examples: pd.DataFrame, words: pd.DataFrame
) -> dict:
    """Each query's word: its name if that is a word, or else the word at its example, if any."""
    pairs = _token_matches(examples, words, ["item"])[::-1]  # so that the best is read last
    aligned = dict(
        zip(examples["query"].iloc[pairs["first"]], words.label.iloc[pairs.second], strict=True)
    )
    known = set(words.label)
    return {query: query if query in known else aligned.get(query) for query in queries}


def average_precisions(
    hits: pd.DataFrame, sought: Mapping, given: pd.DataFrame, words: pd.DataFrame
) -> pd.Series:
    """By query; NaN where its word in `sought` occurs nowhere but at its `given` spans.

    `hits` (query, item, start, end, cost) are ranked by cost. One is right if it shares half of the
    longer span with a token of the word that no better hit has found.
    """
    wanted = pd.DataFrame(sought.items(), columns=["query", "label"], dtype=object)
    tokens = wanted.merge(words.astype({"label": object}))
    tokens = tokens.drop(index=_token_matches(given, tokens).second)
    ranked = hits.sort_values("cost", kind="stable")
    ranked["rank"] = ranked.groupby("query").cumcount() + 1
    best = _token_matches(ranked, tokens).drop_duplicates("first").sort_values("first")
    right = ranked.iloc[best.drop_duplicates("second")["first"]]
    precision = (right.groupby("query").cumcount() + 1) / right["rank"]
    totals = precision.groupby(right["query"]).sum().reindex(wanted["query"], fill_value=0.0)
    return totals / tokens["query"].value_counts().reindex(totals.index)


def _token_matches(
    spans: pd.DataFrame, tokens: pd.DataFrame, on: Sequence[str] = ("query", "item")
) -> pd.DataFrame:
    """The `overlaps` that share half of the longer span, the closest first."""
    pairs = overlaps(spans, tokens, on)
    pairs["share"] = pairs.shared / pairs.longer
    return pairs[pairs.share >= 0.5].sort_values("share", ascending=False, kind="stable")


def _without_pauses(units: pd.DataFrame) -> pd.DataFrame:
    return units[~units.label.astype(str).str.lower().isin(PAUSES)].reset_index(drop=True)


def _units_in(spans: pd.DataFrame, units: pd.DataFrame) -> pd.DataFrame:
    """The `overlaps` of spans with words or phones, and those units' columns."""
    units = _without_pauses(units)
    return overlaps(spans, units).join(units, on="second")


def _phones_in(spans: pd.DataFrame, phones: pd.DataFrame) -> pd.DataFrame:
    pairs = _units_in(spans, phones).sort_values("start")
    return pairs[pairs.shared >= np.minimum(PHONE_SECONDS, (pairs.end - pairs.start) / 2)]


def _by_term(
    terms: pd.DataFrame, units: pd.DataFrame, spoken: pd.Series, column: str, choose: Callable
) -> pd.DataFrame:
    """`spoken` is what each occurrence says. From their counts, `choose` gives a term's row."""
    by_term = spoken.groupby(terms.label.to_numpy()[spoken.index])
    rows = {term: choose(Counter(occurrences)) for term, occurrences in by_term}
    best = pd.DataFrame(rows.values(), list(rows), [column, "pure"])
    scored = terms.label[terms["item"].isin(units["item"])].value_counts(sort=False)
    return scored.to_frame("scored").join(best).fillna({column: "", "pure": 0})


def _ned(first: tuple, second: tuple) -> float:
    return normalized_distance(first, second) if first else 1.0


def _central(counts: Counter[tuple]) -> tuple[str, int]:
    """The transcription that the most occurrences are near, and their number."""
    support = {
        phones: sum(
            count for other, count in counts.items() if _ned(phones, other) <= GOOD_DISTANCE
        )
        for phones, _ in counts.most_common(TRANSCRIPTIONS_TRIED)
    }
    best = max(support, key=support.__getitem__)
    return " ".join(map(str, best)), support[best]
