from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import dtw as oracle

from torchcrowd import InputError, discover
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.dtw import scan, tracers
from torchcrowd.dtw.kernels import dispatch

METHODS = ["local", "two_threshold", "segmental", "locally_normalised"]


def planted(words=3, recordings=4, seed=0, stretch=0.15, noise=0.2):
    """Recordings that each say every word once, in any order and at some other speed, and where
    they say them.
    """
    rng = np.random.default_rng(seed)
    lexicon, corpus, truth = rng.normal(size=(words, 25, 20)), [], []
    for item in range(recordings):
        parts = [rng.normal(size=(40, 20))]
        for word in rng.permutation(words):
            times = np.linspace(0, 24, round(50 * rng.uniform(1 - stretch, 1 + stretch)))
            said = np.stack(
                [np.interp(times, np.arange(25), values) for values in lexicon[word].T], 1
            )
            start = sum(map(len, parts))
            truth.append((item, start, start + len(said), word))
            parts += [
                said + noise * rng.normal(size=said.shape),
                rng.normal(size=(rng.integers(40, 90), 20)),
            ]
        corpus.append(np.concatenate(parts).astype(np.float32))
    return corpus, truth


def token_at(truth, item, start, end):
    """The planted word that shares half of its union with the span, if any."""
    for token in truth:
        shared, union = (
            min(end, token[2]) - max(start, token[1]),
            max(end, token[2]) - min(start, token[1]),
        )
        if token[0] == item and shared >= union / 2:
            return token
    return None


def matched(pairs, truth):
    sides = pairs.iloc[:, :6].to_numpy().reshape(-1, 2, 3)
    return [(token_at(truth, *a), token_at(truth, *b)) for a, b in sides]


@pytest.mark.parametrize(
    "options", [*({"method": method} for method in METHODS), {"steps": "classic"}]
)
def test_planted_words_become_pairs_and_terms(options, device):
    corpus, truth = planted()
    found = discover(corpus, device=device, **options)
    pairs = matched(found.pairs, truth)
    assert all(a and b and a != b and a[3] == b[3] for a, b in pairs)
    assert len(set(pairs)) == len(pairs) >= 0.8 * 18 and found.pairs.cost.is_monotonic_increasing
    tokens = [token_at(truth, *row) for row in found.terms[["item", "start", "end"]].to_numpy()]
    assert sorted(tokens) == sorted(truth)
    assert len(set(zip(found.terms.label, (token[3] for token in tokens), strict=True))) == 3


@pytest.mark.parametrize("method", METHODS)
def test_repeats_within_one_recording_are_found_and_noise_has_none(method):
    corpus, _ = planted(words=1, recordings=2)
    pairs = discover([np.concatenate(corpus)], method=method).pairs
    assert len(pairs) == 1 and pairs.end_a[0] <= len(corpus[0]) <= pairs.start_b[0]
    assert discover([np.random.default_rng(0).normal(size=(900, 20))], method=method).pairs.empty


@pytest.mark.parametrize("method", METHODS)
def test_absolute_thresholds_are_distances(method):
    corpus, truth = planted(words=2, recordings=2)
    found = discover(
        corpus, method=method, distance="euclidean", seed_threshold=2.2, extend_threshold=3.5
    )
    assert found.thresholds == (2.2, 3.5) and [
        a[3] == b[3] for a, b in matched(found.pairs, truth)
    ] == [True, True]
    assert discover(
        corpus, method=method, distance="euclidean", seed_threshold=0.3, extend_threshold=0.5
    ).pairs.empty


def test_quantiles_are_those_of_the_datas_distances():
    frames = np.random.default_rng(1).normal(size=(300, 4))
    table = oracle.distances(frames, frames, "euclidean")[np.triu_indices(300, 30)]
    found = discover([frames], distance="euclidean", seed_quantile=0.05, extend_quantile=0.2)
    np.testing.assert_allclose(found.thresholds, np.quantile(table, [0.05, 0.2]), rtol=0.02)


def test_a_word_that_fills_half_the_corpus_is_one_term_with_few_pairs():
    corpus, truth = planted(words=1, recordings=40)
    found = discover(corpus, matches=4)
    uses = pd.Series(
        [token for pair in matched(found.pairs, truth) for token in pair]
    ).value_counts()
    assert uses.max() <= 4 and len(uses) >= 38
    assert found.terms.label.value_counts().max() >= 30


def test_hum_makes_no_term_and_the_mask_hides_what_is_not_speech():
    corpus, truth = planted()
    rng = np.random.default_rng(2)
    hum = rng.normal(size=20) + 0.05 * rng.normal(size=(len(corpus), 120, 20))
    corpus = [np.r_[frames, tail] for frames, tail in zip(corpus, hum, strict=True)]
    assert all(a and b for a, b in matched(discover(corpus).pairs, truth))
    assert not all(a for a, _ in matched(discover(corpus, keep_steady=True).pairs, truth))
    speech = [np.arange(len(frames)) < len(frames) - 120 for frames in corpus]
    assert all(
        a and b for a, b in matched(discover(corpus, speech=speech, keep_steady=True).pairs, truth)
    )


def test_a_chain_of_pairs_is_not_one_term():
    rng = np.random.default_rng(3)
    word, corpus = rng.normal(size=(40, 40)), []
    for _ in range(30):  # Each saying is like the last, and unlike the first.
        word = 0.85 * word + 0.527 * rng.normal(size=word.shape)
        corpus.append(np.r_[rng.normal(size=(20, 40)), word, rng.normal(size=(20, 40))])
    found = discover(corpus, seed_threshold=0.25, extend_threshold=0.4)
    assert len(found.pairs) >= 29 and 2 <= found.terms.label.value_counts().max() <= 12


def test_one_frame_does_not_match_a_long_silence():
    table = np.full((60, 60), 9, np.float32)
    table[5, :] = 0
    assert not tracers.two_threshold(table, 1.0, 2.0, 10, 100)
    table[np.arange(20, 45), np.arange(30, 55)] = 1.5
    assert not tracers.two_threshold(table, 1.0, 2.0, 10, 100)
    table[20, 30] = 0
    assert tracers.two_threshold(table, 1.0, 2.0, 10, 100) == [(20, 45, 30, 55)]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_FRAMES", 512)
    monkeypatch.setattr(scan, "TILE_FRAMES", 256)


@pytest.mark.parametrize("method", METHODS)
def test_blocks_and_an_executor_find_the_same_pairs(method, request):
    corpus, truth = planted(recordings=4)
    expected = matched(discover(corpus, method=method).pairs, truth)
    request.getfixturevalue("small_blocks")
    alone = discover(corpus, method=method).pairs
    with ThreadPoolExecutor(2) as executor:
        pd.testing.assert_frame_equal(
            discover(corpus, method=method, executor=executor).pairs, alone
        )
    # The published tracers depend on where a tile begins, which changes the pairs that fill the
    # cap.
    assert len(set(matched(alone, truth)) ^ set(expected)) <= (0 if method == "local" else 3)


def test_batches_of_seeds_near_the_end_of_the_corpus_find_the_same_pairs(monkeypatch):
    corpus, _ = planted()
    expected = discover(corpus).pairs
    monkeypatch.setitem(dispatch.COST_COPIES, "cpu", 10**9)  # a batch for each window
    pd.testing.assert_frame_equal(discover(corpus).pairs, expected)


@pytest.mark.usefixtures("small_blocks")
def test_an_interrupted_discovery_resumes_and_trusts_only_its_own_checkpoints(tmp_path):
    corpus, steps = planted(recordings=5)[0], []
    expected = discover(corpus).pairs

    def interrupt(stage, done, total):
        if done == 7:
            raise KeyboardInterrupt

    def resumed(recordings=corpus):
        steps.clear()
        return discover(
            recordings, checkpoint=tmp_path, progress=lambda *step: steps.append(step)
        ).pairs

    with pytest.raises(KeyboardInterrupt):
        discover(corpus, checkpoint=tmp_path, progress=interrupt)
    pd.testing.assert_frame_equal(resumed(), expected)
    assert [step[1:] for step in steps] == [(done, 15) for done in range(6, 16)]

    first = tmp_path / "0.safetensors"
    saved = load_bundle(first)
    for change in (
        {"boxes": saved["state"]["boxes"] + 10**9},
        {"boxes": [1.0]},
        {"fingerprint": "text"},
        None,
    ):
        save_bundle(
            saved | {"state": saved["state"] | change}, first
        ) if change else first.write_bytes(b"damaged")
        pd.testing.assert_frame_equal(resumed(), expected)
        assert len(steps) == 5
    resumed([frames * (1 + 1e-6) for frames in corpus])  # as another device would round them
    assert not steps
    resumed([frames[::-1] for frames in corpus])
    assert len(steps) == 15


@pytest.mark.parametrize(
    "options", [{"distance": "euclidean"}, *({"method": method} for method in METHODS[:2])]
)
def test_arguments_are_unchanged_and_tensors_follow_the_device(options, meta_default):
    corpus = [torch.tensor(frames + 0.5) for frames in planted(recordings=2)[0]]
    copies = [frames.clone() for frames in corpus]
    with meta_default:
        found = discover(corpus, device="cpu", **options)
        view = found.view(0, 10)
    best = found.pairs.iloc[0]
    assert view.path[0].tolist() == list([best.start_a, best.start_b] - view.shown.start)
    assert all(map(torch.equal, corpus, copies))


@pytest.mark.parametrize(
    "recordings", [[], [np.ones((0, 3))], [np.ones((5, 3))], [np.zeros((200, 3))]]
)
def test_too_little_gives_empty_tables(recordings):
    found = discover(recordings)
    assert (
        found.pairs.empty
        and list(found.terms) == ["item", "start", "end", "label"]
        and found.terms.empty
    )


def test_too_many_frame_pairs_are_refused_before_any_is_compared(monkeypatch):
    monkeypatch.setattr(scan, "scan_corpus", None)
    with pytest.raises(InputError, match=r"15,000,000 frames make 1.1e\+14 frame pairs"):
        discover([np.ones((100_000, 1), np.float32)] * 150)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "hashing"}, "two_threshold"),
        ({"seed_quantile": 0.5}, "above T2"),
        ({"extend_quantile": 2}, "between 0 and 1"),
        ({"seed_threshold": 1.0}, "go together"),
        ({"min_seconds": 0.01}, "at least 0.03"),
        ({"max_seconds": np.inf}, "max_seconds"),
        ({"matches": 0}, "from 1 to"),
        ({"speech": [[True]]}, "one mask for each"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        discover([np.ones((99, 3))], **options)
