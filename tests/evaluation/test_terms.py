import numpy as np
import pandas as pd
import pytest

from torchcrowd.evaluation.purity import average_precisions, score_pairs, words_of_queries


def table(columns, *rows):
    return pd.DataFrame(rows, columns=columns.split())


def test_average_precision_counts_each_token_once_and_never_the_querys_own():
    words = table(
        "item start end label",
        *(("a", k, k + 1, word) for k, word in enumerate(["cat", "dog", *["cat"] * 3])),
    )
    places = table("query item start end", ("q", "a", 0.1, 1.0), ("lone", "a", 1.0, 2.0))
    hits = table(
        "query item start end cost",
        ("q", "a", 2.0, 2.9, 0.1),  # right
        ("q", "a", 1.0, 2.0, 0.2),  # another word
        ("q", "a", 2.2, 3.0, 0.3),  # found already
        ("q", "a", 3.0, 3.4, 0.4),  # too little of it
        ("q", "a", 4.0, 5.0, 0.5),  # right
    )
    sought = words_of_queries(["q", "lone", "dog", "unknown"], places, words)
    assert sought == {"q": "cat", "lone": "dog", "dog": "dog", "unknown": None}
    np.testing.assert_allclose(
        average_precisions(hits, sought, places, words), [(1 + 2 / 5) / 3, np.nan, 0, np.nan]
    )


def test_ned_and_coverage_by_hand():
    spoken = [("a", "k a t sil m"), ("b", "k o t s u")]
    phones = table(
        "item start end label",
        *((i, k, k + 1, p) for i, text in spoken for k, p in enumerate(text.split())),
    )
    pairs = table(
        "item_a start_a end_a item_b start_b end_b",
        ("a", 0, 3.02, "b", 0, 3.02),
        ("a", 3, 5, "b", 4, 5),
        ("a", 0, 3, "unaligned", 0, 3),
    )
    assert score_pairs(pairs, phones) == pytest.approx(
        {"ned": 2 / 3, "coverage": 8 / 9, "good_coverage": 6 / 9}
    )
    assert np.isnan(score_pairs(pairs[:0], phones)["ned"])
