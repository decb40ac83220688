import numpy as np
import pandas as pd
import pytest

from torchcrowd.events.scoring import match_events, score_events


def events(*rows):
    return pd.DataFrame(rows, columns=["item", "start", "end", "label"])


def test_an_annotation_is_claimed_once_and_labels_count_only_when_asked():
    truth = events(("a", 0, 1, "x"), ("a", 2, 3, "y"), ("b", 0, 1, "x"))
    found = events(("a", 0, 0.6, "x"), ("a", 0, 0.9, "x"), ("a", 2, 3, "x"), ("b", 0.6, 1, "x"))
    assert match_events(found, truth).tolist() == [-1, 0, 1, -1]
    assert score_events(found, truth) == pytest.approx(
        {"precision": 2 / 4, "recall": 2 / 3, "event_f": 4 / 7}
    )
    assert score_events(found, truth, labelled=True)["event_f"] == pytest.approx(2 / 7)
    assert score_events(found[:0], truth)["event_f"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_matches_are_those_of_comparing_every_pair(seed):
    rng = np.random.default_rng(seed)
    starts = rng.uniform(0, 10, (2, 60))
    found, truth = (
        events(*(("a", start, start + rng.uniform(0.1, 1), "") for start in row)) for row in starts
    )
    pairs = [
        (
            (min(f.end, t.end) - max(f.start, t.start))
            / (max(f.end, t.end) - min(f.start, t.start)),
            f.Index,
            t.Index,
        )
        for f in found.itertuples()
        for t in truth.itertuples()
    ]
    expected = [-1] * len(found)
    for overlap, event, annotation in sorted(pairs, reverse=True):
        if overlap >= 0.5 and expected[event] < 0 and annotation not in expected:
            expected[event] = annotation
    assert match_events(found, truth).tolist() == expected
