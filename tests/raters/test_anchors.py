import numpy as np
import pandas as pd
import pytest

from torchcrowd import Ratings
from torchcrowd.raters.audit import screen_raters

KNOWN = {"reference": 100, "mid": 50, "low": 15}


def by_the_standard(frame):
    """ITU-R BS.1534-3's post-screening, a listener and a trial at a time."""
    scores = frame.set_index(["stimulus", "trial", "annotator"]).label.to_dict()
    trials, listeners = set(frame.trial), set(frame.annotator)
    too_good = {
        t
        for t in trials
        if sum(scores["mid", t, who] > 90 for who in listeners) > len(listeners) / 4
    }
    excluded = set()
    for who in listeners:
        reference_missed = sum(scores["reference", t, who] < 90 for t in trials)
        mid_missed = sum(scores["mid", t, who] > 90 for t in trials - too_good)
        if max(reference_missed, mid_missed) > 0.15 * len(trials):
            excluded.add(who)
    return excluded


def screened(frame, known, scale):
    ratings = Ratings.coerce(frame[["item", "annotator", "label"]], scale=scale)
    anchors = known.reindex(ratings.items).to_numpy(float)
    if ratings.classes is not None:
        anchors = np.where(np.isnan(anchors), np.nan, ratings.classes.get_indexer(anchors))
    return set(ratings.annotators[screen_raters(ratings, anchors).screened_out])


@pytest.mark.parametrize("scale", ["continuous", "ordinal"])
@pytest.mark.parametrize("seed", range(8))
def test_mushra_listeners_are_screened_as_the_standard_says(seed, scale):
    rng = np.random.default_rng(seed)
    levels = {"annotator": range(12), "trial": range(20), "stimulus": [*KNOWN, "codec"]}
    frame = pd.MultiIndex.from_product(levels.values(), names=list(levels)).to_frame(index=False)
    slips = rng.random(len(frame)) < rng.uniform(0, 0.3, 12)[frame.annotator]
    hard = (frame.trial < 3) & (rng.random(len(frame)) < 0.5)
    usual = frame.stimulus.map(KNOWN).fillna(70) - rng.choice([0, 0, 10], len(frame))
    slipped = np.where(frame.stimulus == "reference", 89, rng.choice([90, 91, 100], len(frame)))
    frame["label"] = usual.mask(slips | (hard & (frame.stimulus == "mid")), slipped).astype(int)
    frame["item"] = frame.stimulus + frame.trial.astype(str)
    known = frame.drop_duplicates("item").set_index("item").stimulus.map(KNOWN)
    expected = by_the_standard(frame)
    assert 0 < len(expected) < 12
    assert screened(frame, known, scale) == expected


@pytest.mark.parametrize(("scale", "step"), [("nominal", 1), ("ordinal", 1), ("continuous", 1.5)])
def test_on_other_scales_only_a_rater_who_stands_out_fails(scale, step):
    rng = np.random.default_rng(0)
    frame = pd.MultiIndex.from_product([range(40), range(8)], names=["item", "annotator"]).to_frame(
        index=False
    )
    truth = pd.Series(np.arange(40) % 5)
    guesses = rng.random(len(frame)) < np.where(frame.annotator == 3, 1, 0.1)
    frame["label"] = step * np.where(
        guesses, rng.integers(5, size=len(frame)), truth[frame["item"]]
    )
    assert screened(frame, step * truth, scale) == {3}
