"""On a GPU, clips of different lengths share a batch.

Each must get the states that it gets alone.
"""

import pytest
import torch
from simulated_gpu import some_gpu

from torchcrowd.features.options import FrameOptions
from torchcrowd.features.sets import frame_analysis

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
FRONT = {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("Wav2Vec2Model", {}),
        (
            "Wav2Vec2Model",
            {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True},
        ),
        *[(name, {}) for name in ("HubertModel", "WavLMModel", "Data2VecAudioModel")],
    ],
)
def test_padding_changes_no_state(kind, changes, tmp_path, speech_like):
    torch.manual_seed(0)
    model = getattr(transformers, kind)
    model(model.config_class(**SIZES, **FRONT, **changes)).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    analysis = frame_analysis(FrameOptions(rate=16000, encoder=str(tmp_path), layer=2))
    waves = [
        0.1 + speech_like(seconds, seed=k)
        for k, seconds in enumerate((0.52, 0.55, 0.61, 0.05, 1.0))
    ]
    alone = [analysis([wave])[0] for wave in waves]
    with some_gpu() as gpu:
        together = [frames.cpu() for frames in analysis.to(gpu)([wave.to(gpu) for wave in waves])]
    torch.testing.assert_close(together, alone, atol=2e-3, rtol=0)
