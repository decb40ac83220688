from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchcrowd.data.audio import Clip
from torchcrowd.data.manifest import read_annotators
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.spans import as_manifest, overlaps, span_clips, span_table


@st.composite
def clips(draw):
    start = draw(st.none() | st.integers(0, 8))
    end = None if start is None else start + draw(st.integers(1, 5))
    item = draw(st.sampled_from("ab"))
    return Clip(item, Path(f"{item}.wav"), start, end, draw(st.sampled_from([None, 0, 1])))


def seconds_of(clip):
    return set(range(100) if clip.start is None else range(clip.start, clip.end))


@given(st.lists(clips(), max_size=8), st.lists(clips(), max_size=8), st.booleans())
def test_the_join_finds_the_pairs_that_a_loop_does(first, second, by_channel):
    expected = {}
    for row, one in enumerate(first):
        for column, other in enumerate(second):
            shared = seconds_of(one) & seconds_of(other)
            apart = by_channel and {one.channel, other.channel} == {0, 1}
            if shared and one.item == other.item and not apart:
                lengths = sorted(len(seconds_of(clip)) for clip in (one, other))
                union = seconds_of(one) | seconds_of(other)
                expected[row, column] = [len(shared), *lengths, len(union)]
    on = ["item", "channel"] if by_channel else ["item"]
    pairs = overlaps(span_table(first), span_table(second), on).set_index(["first", "second"])
    assert list(pairs.index) == list(expected)
    assert pairs.clip(upper=100).to_numpy().tolist() == list(expected.values())


@given(st.lists(clips(), max_size=8))
def test_clips_survive_the_table(given_clips):
    assert span_clips(span_table(given_clips)) == given_clips


def test_a_manifest_counts_channels_from_one_and_has_no_empty_box():
    spans = span_table([Clip("a", Path("a.wav"), 1, 2, 0), Clip("b", Path("b.wav"))])
    manifest = as_manifest(spans)
    assert list(manifest) == ["item", "path", "start", "end", "channel"]
    assert manifest.channel.tolist() == [1, pd.NA]


def test_many_spans_of_one_recording_are_joined_without_comparing_all():
    spans = pd.DataFrame({"item": "a", "start": np.arange(200_000.0)})
    spans["end"] = spans.start + 1.5
    assert len(overlaps(spans, spans)) == 3 * len(spans) - 2


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_timedeltas_are_read_as_seconds_not_as_their_ticks(unit, tmp_path):
    times = pd.to_timedelta([1, 2, 3, 5], "s").as_unit(unit)
    frame = pd.DataFrame({"path": "a.wav", "start": times[:2], "end": times[2:], "annotator": "b"})
    frame.to_parquet(tmp_path / "marks.parquet")
    for source in frame, tmp_path / "marks.parquet":
        marks = read_annotators(source, DatasetOptions(), [])
        assert marks[["start", "end"]].to_numpy().tolist() == [[1, 3], [2, 5]]
