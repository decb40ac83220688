"""How often the commands decode a recording."""

import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from torchcrowd.data import audio
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.grading.options import TrainOptions
from torchcrowd.grading.training import train

RATE = 16000


@pytest.fixture
def decodes(monkeypatch):
    counts, stream = Counter(), audio.stream_audio

    def counted(path, *args):
        counts[path.name] += 1
        yield from stream(path, *args)

    monkeypatch.setattr(audio, "stream_audio", counted)
    return counts


@pytest.fixture
def manifest(tmp_path, monkeypatch):
    """Four recordings, each of eight calls."""
    monkeypatch.setenv("TORCHCROWD_CACHE", str(tmp_path / "cache"))
    rng, rows = np.random.default_rng(0), []
    for take in range(4):
        hertz = np.tile([400, 900], 4) + rng.uniform(0, 50, 8)
        calls = np.sin(2 * np.pi * hertz[:, None] * np.arange(RATE // 4) / RATE) / 2
        audio.write_wav(
            tmp_path / f"{take}.wav", calls.ravel() + rng.normal(0, 0.01, calls.size), RATE
        )
        rows += [(f"{take}_{k}", f"{take}.wav", k / 4, (k + 1) / 4, "ab"[k % 2]) for k in range(8)]
    pd.DataFrame(rows, columns=["item", "path", "start", "end", "label"]).to_csv(
        tmp_path / "calls.csv", index=False
    )
    return tmp_path / "calls.csv"


def test_the_spans_of_a_file_are_decoded_together(manifest, decodes):
    clips = read_manifest(manifest, AudioOptions()).clips
    assert len(dict(audio.read_clips(clips[::-1]))) == 32
    assert list(decodes.values()) == [1] * 4


def test_clips_that_keep_their_samples_are_decoded_once_at_each_rate(manifest, decodes):
    clips = read_manifest(manifest, AudioOptions()).clips[:8]
    kept = audio.keeping_samples(clips)
    for rate in RATE, RATE // 2:
        expected = dict(audio.read_clips(clips, rate))
        decodes.clear()
        for _ in range(3):
            for position, samples in audio.read_clips(kept, rate):
                np.testing.assert_array_equal(samples, expected[position])
                samples.fill(0)  # a reader may change what it is given
        assert decodes == {"0.wav": 1}
    assert len(audio.read_audio(replace(kept[0], end=0.1))) == RATE // 10


def test_samples_beyond_the_limit_are_decoded_again(manifest, decodes, monkeypatch):
    monkeypatch.setattr(audio._KeptSamples, "free_bytes", 8 * RATE)  # one recording
    clips = audio.keeping_samples(read_manifest(manifest, AudioOptions()).clips[:16])
    for _ in range(2):
        assert len(dict(audio.read_clips(clips, RATE))) == 16
    assert decodes == {"0.wav": 1, "1.wav": 2}


def test_only_a_reading_that_names_its_rate_keeps_samples(manifest, decodes):
    (clip,) = audio.keeping_samples(read_manifest(manifest, AudioOptions()).clips[:1])
    for rate, count in (None, 1), (None, 2), (RATE, 3), (None, 3):
        audio.read_audio(clip, rate)
        assert decodes == {"0.wav": count}


def test_a_clip_goes_to_a_worker_without_the_samples_that_were_kept(manifest):
    clips = audio.keeping_samples(read_manifest(manifest, AudioOptions()).clips)
    waves = dict(audio.read_clips(clips))
    sent = pickle.dumps(clips[3])
    assert len(sent) < waves[3].nbytes
    np.testing.assert_array_equal(audio.read_audio(pickle.loads(sent)), waves[3])


def test_features_fingerprints_and_noisy_copies_share_one_decoding(manifest, decodes):
    manifest.write_text("path,label\n0.wav,a\n1.wav,b\n2.wav,a\n3.wav,b\n")
    options = TrainOptions(audio=manifest, sets=["mfcc"], model="lda", denoise=True, folds=0)
    dataset = load_dataset(options, labelled=True)
    decodes.clear()
    train(options, dataset=dataset)
    assert [decodes[f"{take}.wav"] for take in range(4)] == [1] * 4


def test_evolve_decodes_each_recording_once(command, manifest, decodes):
    command("evolve", audio=manifest, count=2, rounds=1, generations=1, population=8, repeats=2)
    assert list(decodes.values()) == [1] * 4


def test_cached_segments_are_not_decoded_until_their_file_changes(command, manifest, decodes):
    # Its band is checked.
    audio.write_wav(manifest.with_name("3.wav"), np.sin(np.arange(6 * RATE) / 9) / 2, 3 * RATE)
    command("features", audio=manifest, sets="mfcc")
    decodes.clear()
    command("features", audio=manifest, sets="mfcc")
    assert not decodes
    audio.write_wav(manifest.with_name("0.wav"), np.zeros(2 * RATE), RATE)
    for _ in range(2):
        assert "it is silent" in command("features", audio=manifest, sets="mfcc", refused=True)
    assert decodes == {"0.wav": 1}
