import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from torchcrowd.data.audio import Clip, write_wav


@pytest.fixture(scope="session")
def speech_like():
    """A gliding, swelling vowel in noise, at 16 kHz, on the 16-bit grid."""

    def make(seconds=1.0, seed=0):
        rng, time = np.random.default_rng(seed), np.arange(round(seconds * 16000)) / 16000
        pitch = rng.uniform(110, 200) * (1 + 0.1 * np.sin(5 * time))
        source = np.cumsum(pitch) / 16000 % 1 - 0.5 + 0.03 * rng.normal(size=len(time))
        wave = lfilter([1], [1, -1.7, 0.85], source) * (1.2 + np.sin(9 * time + seed))
        return torch.tensor(
            np.round(wave / np.abs(wave).max() * 16000) / 32768, dtype=torch.float32
        )

    return make


@pytest.fixture
def saved_clip(tmp_path):
    def save(name, samples, rate=16000):
        path = tmp_path / "audio" / f"{name}.wav"
        path.parent.mkdir(exist_ok=True)
        write_wav(path, np.asarray(samples), rate)
        return Clip(name, path)

    return save


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCROWD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def small_encoder(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 6,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    front = {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model, random = (
        transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, **front)),
        np.random.RandomState(0),
    )
    for _, values in sorted(model.state_dict().items()):
        values.copy_(torch.from_numpy(random.normal(0, 0.5, values.shape)))
    model.save_pretrained(tmp_path / "encoder")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "encoder")
    return str(tmp_path / "encoder")
