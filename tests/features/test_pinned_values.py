"""Saved models rely on each set's names and values, so `values_v1.csv` is never regenerated: add a
setting instead.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile
from scipy.signal import lfilter

from torchcrowd.data.audio import Clip, probe
from torchcrowd.features.extract import extract_features
from torchcrowd.features.options import AUDIO_SETS, VISUAL_SETS, FeatureOptions
from torchcrowd.features.settings import resolve_settings

pytestmark = pytest.mark.usefixtures("empty_cache")


def recording(folder):
    """A gliding vowel in noise, in stereo at 44.1 kHz, so that mixing and resampling are pinned
    too.
    """
    time, noise = np.arange(50_000) / 44100, np.random.RandomState(0).normal(size=(2, 50_000))
    source = np.cumsum(150 + 20 * np.sin(5 * time)) / 44100 % 1 - 0.5 + 0.05 * noise
    wave = lfilter([1], [1, -1.9, 0.91], source) * (1.2 + np.sin(9 * time))
    wavfile.write(
        folder / "a.wav", 44100, np.round(wave.T / np.abs(wave).max() * 16000).astype("i2")
    )
    return folder / "a.wav"


def frames(folder):
    from PIL import Image

    portrait = Image.fromarray(pytest.importorskip("skimage.data").astronaut()).convert("L")
    for k in range(4):
        portrait.crop((100 + k, 0, 356 + k, 256)).save(folder / f"{k}.png", compress_level=1)
    return folder


def measure(name, folder, encoder):
    clips = [Clip("a", frames(folder) if name in VISUAL_SETS else recording(folder))]
    options = FeatureOptions(sets=[name], encoder=encoder, keep_pauses=True)
    settings = resolve_settings(
        options, clips, [None if name in VISUAL_SETS else probe(clips[0].path)]
    )
    return extract_features(clips, settings, device="cpu").loc["a"]


@pytest.mark.parametrize("name", [name for name in AUDIO_SETS + VISUAL_SETS if name != "timing"])
def test_a_set_computes_what_saved_models_were_trained_on(name, tmp_path, request):
    pinned = pd.read_csv(Path(__file__).with_name("values_v1.csv"), index_col="feature").value
    encoder = request.getfixturevalue("small_encoder") if name == "encoder" else None
    found, pinned = measure(name, tmp_path, encoder), pinned.filter(regex=rf"^{name}\.")
    assert list(found.index) == list(pinned.index)
    steady = ~found.index.str.endswith("Pos")  # rounding may move the place of a maximum
    np.testing.assert_allclose(found[steady], pinned[steady], rtol=2e-3, atol=2e-4)
