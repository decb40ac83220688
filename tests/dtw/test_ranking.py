"""Whitening, the second pass, scores and groups."""

import numpy as np
import pandas as pd
import pytest
import torch

from torchcrowd import dtw, search
from torchcrowd.dtw import preprocess
from torchcrowd.errors import InputError


def planted(seed, noise=0.8, recordings=12, width=16):
    """A noisy token of a word at frames 100 to 120 of each recording, and one as the query."""
    rng = np.random.default_rng(seed)
    word = rng.normal(size=(20, width))
    corpus = rng.normal(size=(recordings, 300, width))
    corpus[:, 100:120] = word + noise * rng.normal(size=(recordings, 20, width))
    return (word + noise * rng.normal(size=word.shape)).astype(np.float32), list(
        corpus.astype(np.float32)
    )


def unit(frames):
    return frames / np.linalg.norm(frames, axis=1, keepdims=True)


def test_wide_frames_become_white_whatever_each_recordings_offset(device):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(160, 160)) * np.geomspace(30, 0.1, 160)[:, None]
    recordings = [
        rng.normal(size=(300, 160)) @ mixing + 5 * rng.normal(size=160) for _ in range(30)
    ]
    tensors = [torch.tensor(frames, device=device) for frames in recordings]
    flags = {"frames_per_second": 50, "project": False, "merge_frames": False}
    frames = np.concatenate([track.frames.cpu() for track in dtw.prepare(tensors, **flags)])
    assert np.abs(np.cov(frames.T) - np.eye(128)).max() < 0.15
    assert dtw.prepare(tensors, normalise=False, **flags)[0].frames.shape == (300, 160)


@pytest.mark.parametrize("frames", [5, 150])
def test_a_tiny_corpus_is_not_whitened_into_noise(frames):
    recording = np.random.default_rng(0).normal(size=(frames, 400))
    (track,) = dtw.prepare([recording], frames_per_second=50, project=False)
    assert track.frames.isfinite().all() and track.frames.shape[1] == (128 if frames == 5 else 16)


def test_the_sample_spans_a_long_recording_and_is_bounded():
    clock = torch.arange(36_000.0)[:, None]
    sample = torch.cat(
        [part for part, _ in preprocess.sample_stretches([(clock, clock[:, 0])], 36_000, 1)]
    )
    assert len(sample) == pytest.approx(preprocess.SAMPLE_SECONDS, abs=20)
    assert np.diff(np.r_[0, sample[:, 0], 36_000]).max() < 700


def test_merging_in_chunks_changes_nothing(monkeypatch):
    recordings = planted(0)[1][:2]
    whole = dtw.prepare(recordings, project=False, normalise=False)
    monkeypatch.setattr(preprocess, "CHUNK_FRAMES", 20)
    for chunked, track in zip(
        dtw.prepare(recordings, project=False, normalise=False), whole, strict=True
    ):
        torch.testing.assert_close(chunked.frames, track.frames)


def test_the_second_pass_is_a_search_with_the_average_and_no_hit_vouches_for_itself(device):
    query, corpus = planted(0, noise=0.3)
    tokens = [unit(frames[100:120]) for frames in corpus]
    best = search([query], corpus, 2)["item"].tolist()
    hits = search(
        [query], [torch.tensor(x, device=device) for x in corpus], 12, feedback=2, device=device
    )
    assert hits.cost.is_monotonic_increasing and sorted(hits["item"]) == list(range(12))
    for hit in hits.itertuples():
        average = unit(unit(query) + sum(tokens[k] for k in best if k != hit.item))
        assert hit.cost == pytest.approx(1 - (average * tokens[hit.item]).sum(1).mean(), abs=1e-4)


@pytest.mark.parametrize(
    "flags", [{}, {"steps": "classic"}, {"distance": "euclidean"}, {"method": "window"}]
)
def test_the_second_pass_brings_the_tokens_nearer_than_the_rest(flags):
    query, corpus = planted(1)

    def contrast(feedback):
        costs = search([query], corpus, 24, feedback=feedback, **flags).cost
        return costs[:12].mean() / costs[12:].mean()

    assert contrast(3) < 0.97 * contrast(0)


def test_a_query_is_not_averaged_with_itself():
    _, corpus = planted(2)
    query = corpus[0][100:120]
    hits = search([query], corpus, 12, feedback=1).set_index("item").drop(0)
    without = search([query], corpus[1:], 11, feedback=1)
    np.testing.assert_allclose(hits.cost, without.cost, atol=1e-5)


@pytest.mark.parametrize("feedback", [0, 2])
def test_groups_keep_the_best_few_of_each_and_scores_ignore_how_many_are_kept(feedback):
    query, corpus = planted(3)
    queries, groups = [query, corpus[5][10:25]], [*"abc" * 4, "empty"]
    corpus.append(corpus[0][:0])
    flags = {"feedback": feedback, "score": True}
    everything = search(queries, corpus, 300, **flags)
    by_group = everything.groupby(["query", everything["item"].map(dict(enumerate(groups)))])
    expected = [
        (search(queries, corpus, groups=groups, **flags), by_group.head(3)),
        (search(queries, corpus, 2, **flags), everything.groupby("query").head(2)),
        (search(queries, corpus, threshold=0.45, **flags), everything[everything.cost <= 0.45]),
    ]
    for found, wanted in expected:
        pd.testing.assert_frame_equal(found, wanted.reset_index(drop=True), atol=1e-5)
    with pytest.raises(InputError, match="2 groups for 13 recordings"):
        search(queries, corpus, groups=["a", "b"])


def test_scores_tell_a_present_word_from_an_absent_one_that_costs_less():
    query, corpus = planted(4)
    # Most of the corpus shares an offset with the absent word, which is then near to all of it.
    offset = np.full(16, 2, np.float32)
    for frames in corpus:
        frames[120:] += offset
    hits = search([query, planted(5)[0] + offset], corpus, 10, score=True)
    present, absent = (group for _, group in hits.groupby("query"))
    assert absent.cost.max() < present.cost.min() and absent.score.max() < present.score.min()
    assert present.score.is_monotonic_decreasing


def test_scoring_and_feedback_survive_a_corpus_with_no_room():
    query, _ = planted(0)
    assert search([query], [query[:3]], feedback=3, score=True).empty
    assert np.isfinite(search([query], [query], feedback=3, score=True).score).all()
