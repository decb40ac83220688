"""Discovery across speakers, the clustering of its pairs into terms, and their purity."""

import json

import numpy as np
import pandas as pd
import pytest

from torchcrowd import InputError, discover, run
from torchcrowd.dtw.discovery import frame_speakers, number_groups
from torchcrowd.dtw.packed import PackedFrames, as_sequences
from torchcrowd.evaluation.purity import phone_purity, purity_figures, word_purity

LIMITS = {"seed_threshold": 0.3, "extend_threshold": 0.45}


def spoken(words, rng, noise=0.15):
    """A recording for each word, with noise before and after it."""
    said = (word + noise * rng.normal(size=word.shape) for word in words)
    return [np.r_[rng.normal(size=(30, 40)), word, rng.normal(size=(30, 40))] for word in said]


def two_speakers():
    """One word, said 16 times by each of two speakers in a way of their own."""
    rng = np.random.default_rng(0)
    accents = rng.normal(size=(40, 40)) + 0.5 * rng.normal(size=(2, 40, 40))
    groups = np.arange(32) % 2
    return spoken(accents[groups], rng), groups


def test_room_is_kept_for_other_speakers_and_their_terms_merge(device):
    corpus, groups = two_speakers()

    def share_across(found):
        return np.mean(groups[found.pairs.item_a] != groups[found.pairs.item_b])

    found = discover(corpus, groups=groups, device=device, **LIMITS)
    assert (
        share_across(found)
        > 0.2
        > 2 * share_across(discover(corpus, groups=["one"] * 32, **LIMITS))
    )
    assert np.bincount(found.pairs[["item_a", "item_b"]].to_numpy().ravel()).max() <= 5
    assert found.pairs.cost.is_monotonic_increasing
    assert sorted(found.terms["item"]) == list(range(32)) and found.terms.label.nunique() == 1


def test_a_term_gains_the_occurrences_that_no_pair_holds():
    rng = np.random.default_rng(1)
    found = discover(spoken([rng.normal(size=(40, 40))] * 15, rng), matches=1, **LIMITS)
    assert len(found.pairs) <= 7
    assert sorted(found.terms["item"]) == list(range(15)) and found.terms.label.nunique() == 1
    assert np.abs(found.terms[["start", "end"]] - [30, 70]).max(axis=None) <= 3


def test_words_that_share_a_stem_are_different_terms():
    rng = np.random.default_rng(2)
    stem, endings = rng.normal(size=(40, 40)), rng.normal(size=(2, 24, 40))
    found = discover(
        spoken([np.r_[stem, endings[k % 2]] for k in range(8)], rng),
        seed_threshold=0.2,
        extend_threshold=0.3,
    )
    whole = found.terms[found.terms.end - found.terms.start > 50]
    assert sorted(whole.groupby("label")["item"].agg(sorted)) == [[0, 2, 4, 6], [1, 3, 5, 7]]


@pytest.mark.parametrize("recordings", [1, 64])
def test_voices_are_guessed_from_frames_that_have_no_mean(recordings):
    rng = np.random.default_rng(3)
    sounds = rng.normal(size=(30, 20)) + 0.7 * rng.normal(size=(4, 30, 20))
    truth = rng.permutation(np.arange(64) % 4)
    turns = [
        sounds[speaker, rng.integers(30, size=100)] + 0.2 * rng.normal(size=(100, 20))
        for speaker in truth
    ]
    packed = PackedFrames.join(as_sequences([turn - turn.mean(0) for turn in turns], "turn"))
    guessed = frame_speakers(
        packed, np.arange(64) % recordings, np.full(recordings, -1), 25, seed=0
    )
    assert len(set(zip(truth, guessed[packed.starts], strict=True))) == len(set(guessed)) == 4


def test_silence_has_one_voice():
    assert discover([np.zeros((40, 3))] * 50).terms.empty


def test_groups_may_be_blank_but_not_too_few():
    assert number_groups(["b", "", None, "a", np.nan, "b"], 6).tolist() == [0, -1, -1, 1, -1, 0]
    with pytest.raises(InputError, match="each of the 2 recordings"):
        discover([np.ones((99, 3))] * 2, groups=["a"])


def spans(*rows):
    return pd.DataFrame(rows, columns=["item", "start", "end", "label"])


def test_purity_counts_the_commonest_word_or_phones():
    words = spans(
        *(("a", k, k + 1, word) for k, word in enumerate(["cat", "cat", "cap", "dog", "sil"]))
    )
    phones = spans(*(("a", k / 3, (k + 1) / 3, phone) for k, phone in enumerate("catcatcapdog")))
    terms = spans(
        *(("a", k + 0.1, k + 1.02, "large") for k in range(5)),
        ("a", 3, 4, "small"),
        ("unaligned", 0, 1, "small"),
        ("a", 8, 9, "silent"),
    )
    by_word, by_phones = word_purity(terms, words), phone_purity(terms, phones)
    assert by_word.word.to_dict() == {"large": "cat", "small": "dog", "silent": ""}
    assert purity_figures(by_word, "purity") == {"purity": 3 / 7, "large_purity": 2 / 5}
    assert by_phones.phones["large"] == "c a t"
    assert purity_figures(by_phones, "purity") == {"purity": 4 / 7, "large_purity": 3 / 5}
    assert np.isnan(purity_figures(word_purity(terms[:0], words), "purity")["purity"])
    assert np.isnan(purity_figures(phone_purity(terms[:0], phones), "purity")["purity"])


def test_the_command_uses_the_speakers_and_reports_purity(tmp_path):
    corpus, groups = two_speakers()
    items = [f"u{k}" for k in range(len(corpus))]
    for item, frames in zip(items, corpus, strict=True):
        np.save(tmp_path / f"{item}.npy", frames)
    manifest = pd.DataFrame(
        {"item": items, "path": [f"{item}.npy" for item in items], "speaker": groups}
    )
    manifest.to_csv(tmp_path / "manifest.csv", index=False)
    words = pd.DataFrame(
        {"item": items, "start": 0.3, "end": 0.7, "word": ["water"] * 24 + ["waiter"] * 8}
    )
    words.to_csv(tmp_path / "words.csv", index=False)
    inputs = {
        "audio": tmp_path / "manifest.csv",
        "words": tmp_path / "words.csv",
        "frame_rate": 100,
    }
    run("discover", **inputs, out=tmp_path / "run", **LIMITS)
    figures = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (figures["terms"], figures["terms_across_groups"], figures["large_purity"]) == (
        1,
        1,
        0.75,
    )
    assert figures["pairs"] == len(discover(corpus, groups=groups, **LIMITS).pairs)
    assert "water" in (tmp_path / "run/report.html").read_text()
