from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import dtw as oracle

from torchcrowd import InputError, devices, search
from torchcrowd.dtw import searching
from torchcrowd.dtw.kernels import cpu
from torchcrowd.dtw.searching import drop_lone_hits
from torchcrowd.parallel import on_one_thread


def noise(seed, *lengths, dims=6):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(length, dims)).astype(np.float32) for length in lengths]


def places(hits):
    return hits[["item", "start", "end"]].to_numpy().tolist()


@settings(max_examples=100)
@given(
    seed=st.integers(0, 10**6),
    length=st.integers(1, 12),
    lengths=st.lists(st.integers(0, 150), min_size=1, max_size=4),
    distance=st.sampled_from(["cosine", "euclidean"]),
    steps=st.sampled_from(["slope", "classic"]),
    top_k=st.integers(1, 12),
)
def test_hits_are_those_of_a_plain_loop(seed, length, lengths, distance, steps, top_k):
    query, *recordings = noise(seed, length, *lengths)
    expected = oracle.search(query, recordings, distance, steps)[:top_k]
    hits = search([query], recordings, top_k, distance=distance, steps=steps)
    assert places(hits) == [list(hit[:3]) for hit in expected]
    np.testing.assert_allclose(hits.cost, [hit[3] for hit in expected], atol=1e-4)


def test_the_best_hit_is_librosas(device):
    librosa = pytest.importorskip("librosa")
    query, recording = noise(0, 25, 3000, dims=13)
    recording[100:125] = query + noise(1, 25, dims=13)[0] / 2
    totals, path = librosa.sequence.dtw(query.T, recording.T, metric="cosine", subseq=True)
    hit = search([query], [recording], 1, steps="classic", device=device).iloc[0]
    assert (hit.start, hit.end - 1, hit.cost) == (
        path[-1, 1],
        path[0, 1],
        pytest.approx(totals[-1].min() / 25, 1e-4),
    )


@pytest.mark.parametrize("steps", ["slope", "classic"])
def test_the_edge_cases(steps):
    query, *recordings = noise(2, 10, 0, 2, 50)
    hits = search([query], recordings, 10, steps=steps)
    assert set(hits["item"]) == {2} and hits.end.max() <= 50
    assert search([query], [query[:4], query[4:8], query[8:]], steps=steps).empty

    hits = search([[1, 2, 3]], [[9, 1, 2, 3, 9, 9, 1, 2, 3]], 5, steps=steps)
    assert places(hits)[:2] == [[0, 1, 4], [0, 6, 9]] and hits.cost[:2].tolist() == [0, 0]
    ordered = hits.sort_values("start")
    assert (hits.end - hits.start > 1).all() and (
        ordered.start[1:].to_numpy() >= ordered.end[:-1].to_numpy()
    ).all()

    recordings[2][7] = 0
    assert np.isfinite(search([np.zeros((4, 6))], recordings, steps=steps).cost).all()


def test_nothing_to_search_gives_the_columns_and_no_rows():
    for hits in (search([], noise(0, 9)), search(noise(0, 9), []), search(noise(0, 9), [[]])):
        assert hits.empty and list(hits) == ["query", "item", "start", "end", "cost"]


@pytest.mark.parametrize(
    "options", [{}, {"steps": "classic"}, {"method": "window"}, {"threshold": 0.55}]
)
def test_tiles_shards_batches_and_an_executor_change_nothing(options, monkeypatch):
    queries, recordings = noise(3, 9, 14, 5), noise(4, 700, 3, 230, 40)
    for start in range(60, 660, 37):
        recordings[0][start : start + 9] = queries[0] + 0.3 * noise(start, 9)[0]
    expected = search(queries, recordings, **options)
    monkeypatch.setattr(cpu, "TILE", (5, 64))
    monkeypatch.setattr(searching, "CPU_SHARD_VALUES", 1)
    monkeypatch.setattr(searching, "GPU_SHARD_VALUES", 1)
    monkeypatch.setattr(devices, "CPU_BUDGET", 1)
    with ThreadPoolExecutor(2) as executor:
        pd.testing.assert_frame_equal(
            search(queries, recordings, executor=executor, **options), expected, atol=1e-5
        )
    assert len(expected) >= 30


def test_many_shards_keep_few_candidates_and_give_the_best_of_all_matches(monkeypatch):
    queries, recordings = noise(7, 9, 14), noise(8, *[500] * 40)
    everything = search(queries, recordings, threshold=2)
    monkeypatch.setattr(searching, "CPU_SHARD_VALUES", 1)
    monkeypatch.setattr(searching, "FEW_FRAMES", 0)
    scan, counts = searching.Searcher._scan, []

    def counted_scan(*arguments):
        hits, bounds = scan(*arguments)
        counts.append(len(hits))
        return hits, bounds

    monkeypatch.setattr(searching.Searcher, "_scan", counted_scan)
    hits = search(queries, recordings, top_k=10)
    assert places(hits) == places(everything.groupby("query").head(10))
    assert max(counts) < 400 < len(everything)


@pytest.mark.parametrize("dims", [2, 8, 39])
@pytest.mark.parametrize("steps", ["slope", "classic"])
def test_frames_read_in_place_give_the_hits_of_a_packed_copy(dims, steps, monkeypatch):
    queries = noise(5, 9, 14, dims=dims)
    long, wide, *clips = noise(6, 1500, 300, *range(40), dims=dims)
    long[100:103] = 0
    strided = torch.tensor(np.c_[wide, wide])[:, :dims], torch.tensor(wide[::-1].T.copy()).T
    recordings = [*clips, 1000 * long, *strided]
    with monkeypatch.context() as packing:
        packing.setattr(searching, "FEW_FRAMES", 0)
        expected = search(queries, recordings, 30, steps=steps)
    monkeypatch.setattr(cpu, "TILE", (5, 64))
    monkeypatch.setattr(searching, "IN_PLACE_VALUES", 700 * dims)
    monkeypatch.setattr("torchcrowd.parallel.WORK_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr("torchcrowd.parallel.thread_count", lambda: 1)
    pd.testing.assert_frame_equal(search(queries, recordings, 30, steps=steps), expected)


@pytest.mark.parametrize("fails", [False, True])
def test_a_brief_operation_has_one_thread_and_gives_the_others_back(fails):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with suppress(ValueError), on_one_thread():
            inside = torch.get_num_threads()
            if fails:
                raise ValueError
        search(noise(0, 9), noise(1, 500))
        assert (inside, torch.get_num_threads()) == (1, 3)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("few_frames", [0, 500])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_frame_that_is_not_finite_is_named_however_it_is_read(value, few_frames, monkeypatch):
    monkeypatch.setattr(searching, "FEW_FRAMES", few_frames)
    query, *recordings = noise(7, 10, 50, 900, dims=39)
    recordings[1][899, 38] = value
    with pytest.raises(InputError, match="recording 1: frame 899 is NaN, infinite or too large"):
        search([query], recordings)


@pytest.mark.parametrize("dims", [1, 6])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_reversed_views_give_the_hits_of_their_copies(dims, dtype):
    views = [np.flip(frames.astype(dtype)) for frames in noise(0, 1, 1, 0, 40, dims=dims)]
    copies = [view.copy() for view in views]
    pd.testing.assert_frame_equal(search(views[:1], views[1:]), search(copies[:1], copies[1:]))


def test_a_threshold_keeps_every_hit_under_it():
    query, *recordings = noise(5, 6, 900, 400)
    expected = [
        list(hit[:3])
        for hit in oracle.search(query, recordings, "cosine", "slope")
        if hit[3] <= 0.6
    ]
    assert len(expected) > 20 and places(search([query], recordings, threshold=0.6)) == expected
    assert places(search([query], recordings, 3, threshold=0.6)) == expected[:3]


def test_a_word_is_found_at_half_and_twice_its_speed():
    query, recording = noise(6, 10, 200)
    query = query.repeat(2, 0)
    recording[20:30], recording[100:140] = query[::2], query.repeat(2, 0)
    first, second = search([query], [recording], 2).sort_values("start").itertuples()
    assert (
        (first.start, first.end) == (20, 30)
        and 100 <= second.start < 104
        and 136 < second.end <= 140
    )
    assert max(first.cost, second.cost) < 1e-5


def test_examples_with_one_label_pool_their_hits():
    *examples, recording = noise(7, 8, 8, 8, 600)
    recording[10:18], recording[50:58] = examples[:2]
    hits = search([*examples, examples[0]], [recording], labels=["cat", "cat", "007", "cat"])
    cats = hits[hits["query"] == "cat"]
    assert sorted(places(cats)[:2]) == [[0, 10, 18], [0, 50, 58]] and cats.cost.iloc[2] > 0.1
    assert len(cats) == 12 and set(hits["query"]) == {"cat", "007"}


@pytest.mark.parametrize("steps", ["classic", "slope"])
def test_fixed_windows_cost_their_full_alignment(steps, device, monkeypatch):
    monkeypatch.setattr("torchcrowd.devices.memory_budget", lambda device: 8000)
    query, recording = noise(8, 7, 90)
    hits = search([query], [recording], 4, method="window", steps=steps, device=device)
    tables = (
        oracle.distances(query, recording[start : start + 7], "cosine") for start in range(84)
    )
    costs = np.array([oracle.end_costs(table, steps)[-1] / 7 for table in tables])
    assert (hits.end - hits.start == 7).all() and hits.start[0] == costs.argmin()
    np.testing.assert_allclose(hits.cost, costs[hits.start], atol=1e-5)


def test_the_neighbour_filter_keeps_the_thesiss_two_detections_and_drops_a_lone_one():
    costs = torch.tensor(
        [[2.4, 3, 2.5, 2, 1.5, 0.8, 0.5, 1.4, 1.6, 0.6, 0.4, 1.2, 2, 2, 2, 0.1, 2]]
    )
    assert (drop_lone_hits(costs, torch.tensor([1.0]))[0] < 1).nonzero().flatten().tolist() == [
        5,
        6,
        9,
        10,
    ]


@pytest.mark.parametrize("options", [{"distance": "euclidean"}, {"method": "window"}, {}])
def test_arguments_are_unchanged_and_tensors_follow_the_device(options, meta_default):
    arrays = [torch.tensor(frames + 5) for frames in noise(9, 8, 100)]
    copies = [frames.clone() for frames in arrays]
    with meta_default:
        hits = search(arrays[:1], arrays[1:], 3, device="cpu", **options)
    assert len(hits) == 3 and all(map(torch.equal, arrays, copies))


@pytest.mark.parametrize(
    ("queries", "recordings", "options", "message"),
    [
        (
            noise(0, 3),
            [np.ones((4, 6)), np.r_[np.ones((2, 6)), np.full((1, 6), np.nan)]],
            {},
            "recording 1: frame 2",
        ),
        (noise(0, 3), [np.full((4, 6), 1e25)], {}, "too large"),
        (noise(0, 3)[0], noise(0, 9), {}, "Put a single array in a list"),
        (noise(0, 3, 0), noise(0, 9), {}, "query 1"),
        (noise(0, 3), noise(0, 9, dims=2), {}, "differ in width"),
        (noise(0, 3), noise(0, 9), {"top_k": 0}, "at least 1"),
        (noise(0, 3), noise(0, 9), {"threshold": np.nan}, "threshold nan is out of range"),
        (noise(0, 3), noise(0, 9), {"labels": "ab"}, "2 labels for 1"),
        (noise(0, 3), noise(0, 9), {"distance": "log_dot"}, "probabilities"),
    ],
)
def test_bad_input_is_refused(queries, recordings, options, message):
    with pytest.raises(InputError, match=message):
        search(queries, recordings, **options)
