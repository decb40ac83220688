import os
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from tiny_birdnet import write_tiny_birdnet

import torchcrowd
from torchcrowd.data.audio import Clip, probe, read_audio
from torchcrowd.errors import InputError
from torchcrowd.features.birdnet import embed_windows
from torchcrowd.features.extract import extract_features
from torchcrowd.features.options import FeatureOptions, FrameOptions
from torchcrowd.features.settings import resolve_settings

RATE, WINDOW, DIMS = 48_000, 144_000, 1024


@pytest.fixture
def model(tmp_path):
    return write_tiny_birdnet(tmp_path / "model.tflite")


def noise(seconds, rate=RATE):
    """Low enough in pitch for BirdNET's band."""
    white = np.random.default_rng(0).normal(0, 0.02, round(seconds * rate))
    return np.convolve(white, np.ones(8), "same")


def measured(clips, model, **flags):
    options = FeatureOptions(sets=["encoder"], encoder=str(model), **flags)
    settings = resolve_settings(options, clips, [probe(clip.path) for clip in clips])
    return extract_features(clips, settings, device="cpu")


@pytest.mark.parametrize(("samples", "count"), [(0, 1), (500, 1), (WINDOW, 1), (WINDOW + 1, 2)])
def test_windows_follow_each_other_until_one_reaches_the_end(model, samples, count):
    wave = torch.arange(1.0, samples + 1)
    filled = torch.cat([wave, torch.zeros(WINDOW)])
    expected = [filled[k * WINDOW :][:DIMS] for k in range(count)]
    assert torch.equal(embed_windows(model, wave), torch.stack(expected))


@pytest.mark.parametrize("seconds", [0.5, 4, 21, 46])  # the last two are measured in pieces
def test_a_clips_windows_count_by_how_much_of_them_it_fills(model, saved_clip, seconds):
    clip = saved_clip("call", noise(seconds), RATE)
    wave = read_audio(clip)
    windows = [wave[first : first + WINDOW] for first in range(0, len(wave), WINDOW)]
    expected = np.average([part[:DIMS] for part in windows], 0, list(map(len, windows)))
    np.testing.assert_allclose(measured([clip], model).loc["call"], expected, atol=1e-6)


def test_a_slower_recording_is_brought_to_birdnets_rate(model, saved_clip):
    clip = saved_clip("tone", 0.5 * np.sin(2 * np.pi * 500 * np.arange(16000) / 16000), 16000)
    expected = 0.5 * np.sin(2 * np.pi * 500 * np.arange(DIMS) / RATE)
    np.testing.assert_allclose(measured([clip], model).iloc[0, 50:], expected[50:], atol=2e-3)


def test_what_birdnet_cannot_do_is_refused(model, saved_clip, tmp_path):
    clips = [saved_clip("call", noise(1), RATE)]
    (tmp_path / "text.tflite").write_text("not a model")
    other = write_tiny_birdnet(tmp_path / "other.tflite", dims=320)
    for path, cause in [("absent.tflite", "no such file"), ("text.tflite", "is not BirdNET")]:
        with pytest.raises(InputError, match=f"(?s){cause}.*zenodo.*non-commercial"):
            measured(clips, tmp_path / path)
    with pytest.raises(InputError, match="into 1024 values"):
        measured(clips, other)
    with pytest.raises(InputError, match="--layer"):
        measured(clips, model, layer=2)
    with pytest.raises(InputError, match="too few to align"):
        resolve_settings(FrameOptions(encoder=str(model)), clips, [probe(clips[0].path)])
    bat = saved_clip("bat", 0.5 * np.sin(np.arange(96_000)), 192_000)
    with pytest.raises(InputError, match="cannot hear it"):
        measured([bat], model)


def test_a_model_trains_on_a_linked_file_and_predicts_from_elsewhere(
    model, saved_clip, command, tmp_path, monkeypatch
):
    model.rename(tmp_path / "blob")
    model.symlink_to("blob")
    times = np.arange(4000) / RATE
    for k in range(12):
        saved_clip(f"call{k}", (0.2 + k / 100) * np.sin((3000 + 5000 * (k % 2)) * times), RATE)
    labels = pd.DataFrame({"item": [f"call{k}" for k in range(12)], "label": ["a", "b"] * 6})
    labels.to_csv(tmp_path / "labels.csv", index=False)
    monkeypatch.chdir(tmp_path)
    flags = {"labels": "labels.csv", "model": "lda", "folds": 0, "band": "[0,12000]"}
    run = command("train", audio="audio", encoder=model.name, **flags)
    assert "BirdNET" in (run / "methods.txt").read_text()
    monkeypatch.chdir(run)
    predicted = torchcrowd.load(run).predict(tmp_path / "audio").set_index("item").label
    assert predicted[labels["item"]].tolist() == labels.label.tolist()


def test_the_missing_extra_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(InputError, match=r"\[birdnet\]"):
        embed_windows(model, torch.zeros(10))


@pytest.mark.skipif("BIRDNET_MODEL" not in os.environ, reason="needs BirdNET's file")
def test_the_real_embeddings_tell_hummingbirds_songs_apart(shared_data):
    songs = pd.read_csv(shared_data / "hermit" / "manifest.csv")
    clips = [
        Clip(song.item, shared_data / "hermit" / song.path, song.start, song.end)
        for song in songs.itertuples()
    ]
    embeddings = torch.tensor(measured(clips, os.environ["BIRDNET_MODEL"]).to_numpy())
    nearest = torch.cdist(embeddings, embeddings).fill_diagonal_(torch.inf).argmin(1)
    assert np.mean(songs.label.to_numpy()[nearest] == songs.label) > 0.9
