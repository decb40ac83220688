import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import dtw as oracle

from torchcrowd import InputError, dtw

ALLOWED = {"classic": {(1, 1), (1, 0), (0, 1)}, "slope": {(1, 0), (1, 1), (1, 2)}}


@settings(max_examples=80)
@given(
    seed=st.integers(0, 10**6),
    lengths=st.tuples(st.integers(1, 14), st.integers(1, 40)),
    distance=st.sampled_from(["cosine", "euclidean", "log_dot"]),
    steps=st.sampled_from(["classic", "slope"]),
    subsequence=st.booleans(),
)
def test_the_path_is_legal_and_costs_what_the_loops_find(
    seed, lengths, distance, steps, subsequence
):
    x, y = (
        np.random.default_rng([seed, k]).dirichlet(np.ones(4), n) for k, n in enumerate(lengths)
    )
    table = oracle.distances(x, y, distance)
    ends = oracle.end_costs(table, steps, subsequence)
    cost, path = dtw.align(x, y, distance=distance, steps=steps, subsequence=subsequence)
    assert float(cost) == pytest.approx(ends.min() if subsequence else ends[-1])
    if not np.isfinite(float(cost)):
        assert not len(path)
        return
    assert table[path[:, 0], path[:, 1]].sum() == pytest.approx(float(cost))
    assert set(map(tuple, path.diff(dim=0).tolist())) <= ALLOWED[steps]
    assert path[[0, -1], 0].tolist() == [0, len(x) - 1]
    assert subsequence or path[[0, -1], 1].tolist() == [0, len(y) - 1]


@pytest.mark.parametrize("subsequence", [False, True])
@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
def test_a_padded_batch_gives_librosas_costs_and_paths(distance, subsequence, device, monkeypatch):
    monkeypatch.setattr("torchcrowd.dtw.alignment.PAIRS_PER_TASK", 4)
    librosa = pytest.importorskip("librosa")
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 30, 13)), rng.normal(size=(6, 90, 13))
    x_lengths, y_lengths = rng.integers(2, 31, 6), rng.integers(31, 91, 6)
    batches = (torch.tensor(batch, device=device) for batch in (x, y))
    costs, paths = dtw.align_batch(
        *batches, x_lengths, y_lengths, distance=distance, subsequence=subsequence
    )
    for k, (n, m) in enumerate(zip(x_lengths, y_lengths, strict=True)):
        totals, path = librosa.sequence.dtw(
            x[k, :n].T, y[k, :m].T, metric=distance, subseq=subsequence
        )
        assert float(costs[k]) == pytest.approx(totals[-1].min() if subsequence else totals[-1, -1])
        assert paths[k][paths[k, :, 0] >= 0].tolist() == path[::-1].tolist()


def test_a_short_sequence_aligns_corner_to_corner():
    cost, path = dtw.align([1, 2], [1, 1, 1, 2])
    assert cost == 0 and path.tolist() == [[0, 0], [0, 1], [0, 2], [1, 3]]


def test_the_cost_matrix_holds_every_pair():
    rng = np.random.default_rng(1)
    series = [rng.normal(1e6, 1, size=(n, 2)) for n in (5, 9, 1, 7)]
    expected = [
        [oracle.end_costs(oracle.distances(x, y, "euclidean"), "classic")[-1] for y in series]
        for x in series
    ]
    np.testing.assert_allclose(dtw.cost_matrix(series), expected, atol=1e-6)


def test_an_all_zero_frame_is_at_cosine_distance_one():
    x = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
    np.testing.assert_allclose(dtw.frame_distances(x, x), [[1, 1], [1, 0]], atol=1e-6)
    assert float(dtw.align(x, x, distance="cosine").cost) == pytest.approx(1)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        ([1, np.nan, 2], [1, 2], {}, "x 0: frame 1 is NaN"),
        ([], [1], {}, "at least one frame"),
        (np.ones((3, 2)), np.ones((3, 4)), {}, r"differ in width \(2 and 4\)"),
        (["a"], [1], {}, "not an array of numbers"),
        ([1], [1], {"steps": "any"}, "slope, classic"),
        ([[-1, 2]], [[1, 0]], {"distance": "log_dot"}, "negative values"),
        (np.ones(20_000), np.ones(20_000), {}, "100,000,000 frame pairs"),
    ],
)
def test_bad_input_is_refused(x, y, options, message):
    with pytest.raises(InputError, match=message):
        dtw.align(x, y, **options)
