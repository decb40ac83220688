"""The store's one rule, and the names of members that overlap."""

import numpy as np
import pandas as pd
import pytest

from torchcrowd.data.audio import Clip
from torchcrowd.review.answers import answer_table, merge_answers
from torchcrowd.review.clusters import recall_clusters
from torchcrowd.runs.schema import DiscoverConfig


@pytest.mark.parametrize("seed", range(5))
def test_each_listeners_latest_answer_about_a_span_wins_and_a_blank_withdraws(seed, tmp_path):
    rng = np.random.default_rng(seed)
    choices = {
        "listener": ["ann", "ben"],
        "label": ["word", "other"],
        "file": ["a.wav", "b.wav"],
        "channel": [0, 1],
        "second": [0, 1, 2],
        "answer": ["yes", "no", ""],
    }
    given = pd.DataFrame({name: rng.choice(values, 150) for name, values in choices.items()})
    clips, expected = [], {}
    for listener, label, file, channel, second, answer in given.itertuples(index=False):
        # Neither the id, the spelling of the path nor a slight shift makes it another span.
        path = tmp_path / rng.choice([".", "folder/.."]) / file
        start = second + rng.uniform(0, 0.2)
        clips.append(Clip(str(len(clips)), path, start, start + 0.9, channel))
        expected[listener, label, file, channel, second] = answer

    merged = merge_answers(answer_table(clips, **given))
    assert len(merged) == sum(map(bool, expected.values()))
    assert merged.set_index(list(choices)[:-1]).answer.to_dict() == {
        key: answer for key, answer in expected.items() if answer
    }


def test_members_that_overlap_keep_their_own_latest_names(tmp_path):
    spans = {"path": tmp_path / "a.wav", "start": [1.0, 1.1], "end": [2.0, 2.1]}
    first = pd.DataFrame(spans).assign(cluster=["term0001", "term0002"], label=["cat", "cats"])
    first.to_csv(tmp_path / "first.csv", index=False)
    first[:1].assign(label="hat").to_csv(tmp_path / "second.csv", index=False)
    first[1:].assign(label="", verdict="no").to_csv(tmp_path / "third.csv", index=False)
    pages = [tmp_path / f"{name}.csv" for name in ("first", "second", "third")]
    known = recall_clusters("discover", DiscoverConfig(names=pages), [])
    assert list(known.label) == ["hat", "cats"]
    assert list(known.answer) == ["", "no"]
