"""Scoring discovered terms against alignments.

Both tables have the columns item, start, end and label.
"""

from collections import Counter

import numpy as np
import pandas as pd

from torchcrowd.evaluation.terms import GOOD_DISTANCE, PAUSES, PHONE_SECONDS, edit_distance

# A pair is half pure by definition, so terms of at least this many occurrences are also scored
# apart.
LARGE_TERM = 5
# A term's phones are the best of this many of its commonest transcriptions.
TRANSCRIPTIONS_TRIED = 10


def word_purity(terms: pd.DataFrame, words: pd.DataFrame) -> pd.DataFrame:
    """By term: its commonest `word`, how many occurrences are `scored`, and how many of them are
    that word (`pure`).

    An occurrence is the word that overlaps it most. Those in a recording with no alignment are not
    scored.
    """
    scored, overlaps = _overlaps(terms, words)
    said = overlaps.sort_values("overlap", ascending=False, kind="stable").drop_duplicates(
        "occurrence"
    )
    counts = said.groupby(["term", "label"]).size().sort_values(ascending=False, kind="stable")
    commonest = counts.reset_index(name="pure").drop_duplicates("term").set_index("term")
    table = scored.to_frame().join(commonest.rename(columns={"label": "word"}))
    return table.fillna({"word": "", "pure": 0})


def phone_purity(terms: pd.DataFrame, phones: pd.DataFrame) -> pd.DataFrame:
    """By term: its `phones`, how many occurrences are `scored`, and how many are within distance
    0.5 (`pure`).
    """
    scored, overlaps = _overlaps(terms, phones)
    inside = overlaps[
        overlaps.overlap >= np.minimum(PHONE_SECONDS, (overlaps.end - overlaps.start) / 2)
    ]
    transcriptions = inside.sort_values("start").groupby(["term", "occurrence"]).label.agg(tuple)
    best = {term: _central(Counter(said)) for term, said in transcriptions.groupby("term")}
    table = scored.to_frame().join(pd.DataFrame(best.values(), list(best), ["phones", "pure"]))
    return table.fillna({"phones": "", "pure": 0})


def purity_figures(by_term: pd.DataFrame, name: str) -> dict[str, float]:
    """The share of occurrences that are pure: in all terms, and in the large ones."""
    parts = {name: by_term, f"large_{name}": by_term[by_term.scored >= LARGE_TERM]}
    return {
        key: float(part.pure.sum() / part.scored.sum()) if len(part) else np.nan
        for key, part in parts.items()
    }


def _overlaps(terms: pd.DataFrame, units: pd.DataFrame) -> tuple[pd.Series, pd.DataFrame]:
    """Each term's number of aligned occurrences; and the units, pauses aside, beside each
    occurrence they overlap.
    """
    terms = terms[terms["item"].isin(units["item"])]
    units = units[~units.label.astype(str).str.lower().isin(PAUSES)].reset_index(drop=True)
    by_item = units.groupby("item").indices
    starts, ends = units.start.to_numpy(), units.end.to_numpy()
    found = []
    for occurrence, (item, start, end) in enumerate(
        terms[["item", "start", "end"]].itertuples(index=False)
    ):
        rows = np.asarray(by_item.get(item, []), int)
        shared = np.minimum(ends[rows], end) - np.maximum(starts[rows], start)
        found += [(occurrence, rows[k], shared[k]) for k in np.flatnonzero(shared > 0)]
    table = pd.DataFrame(found, columns=["occurrence", "unit", "overlap"]).astype(
        {"occurrence": int, "unit": int}
    )
    table["term"] = terms.label.to_numpy()[table.occurrence]
    return terms.groupby("label", sort=False).size().rename("scored"), table.join(units, on="unit")


def _central(counts: Counter[tuple]) -> tuple[str, int]:
    """The transcription that the most occurrences are near, and their number."""

    def near(phones: tuple) -> int:
        return sum(
            count
            for other, count in counts.items()
            if edit_distance(phones, other) <= GOOD_DISTANCE * max(len(phones), len(other))
        )

    support = {phones: near(phones) for phones, _ in counts.most_common(TRANSCRIPTIONS_TRIED)}
    best = max(support, key=support.__getitem__)
    return " ".join(map(str, best)), support[best]
