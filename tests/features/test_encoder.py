import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from torchcrowd import InputError
from torchcrowd.cli import main
from torchcrowd.features import engine
from torchcrowd.features.frames import frame_features
from torchcrowd.features.options import FeatureOptions, StoredSettings
from torchcrowd.features.sets import feature_set, frame_analysis

transformers = pytest.importorskip("transformers")


def save_tiny(folder, kind, **changes):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 6,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    front = {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = kind(kind.config_class(vocab_size=5, **sizes, **front, **changes)).eval()
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny(folder, transformers.Wav2Vec2ForCTC)


def settings(folder, **options):
    return FeatureOptions(**{"rate": 16000, "encoder": str(folder)} | options)


@torch.no_grad()
def whole_model(model, wave):
    return model(
        ((wave - wave.mean()) / (wave.var(correction=0) + 1e-7).sqrt())[None],
        output_hidden_states=True,
    )


@pytest.mark.parametrize(("layer", "expected"), [(0, 0), (None, 3), (6, 6)])
def test_frames_are_the_models_own_states(tiny, speech_like, layer, expected, device):
    (folder, model), waves = (
        tiny,
        [speech_like(), speech_like(0.6, seed=1), 0.01 * speech_like(seed=2)],
    )
    found = frame_analysis(settings(folder, layer=layer)).to(device)(
        [wave.to(device) for wave in waves]
    )
    assert [len(frames) for frames in found] == [50, 30, 50]
    for frames, wave in zip(found, waves, strict=True):
        np.testing.assert_allclose(
            frames[:-1, 1:].cpu(), whole_model(model, wave).hidden_states[expected][0], atol=2e-3
        )


@pytest.mark.parametrize("layers", [[0, 2], [1, 3, 6]])
def test_several_layers_come_from_one_pass(tiny, speech_like, layers):
    (frames,) = frame_analysis(settings(tiny[0], layer=layers))([speech_like()])
    states = whole_model(tiny[1], speech_like()).hidden_states
    np.testing.assert_allclose(
        frames[:-1, 1:], torch.cat([states[k][0] for k in layers], dim=1), atol=2e-3
    )


def test_other_architectures_stop_before_their_last_norm(tmp_path, speech_like):
    model = save_tiny(tmp_path, transformers.WavLMModel, do_stable_layer_norm=True)
    (frames,) = frame_analysis(settings(tmp_path, layer=2))([speech_like()])
    np.testing.assert_allclose(
        frames[:-1, 1:], whole_model(model, speech_like()).hidden_states[2][0], atol=1e-4
    )


def test_a_last_layer_with_another_frame_rate_keeps_time_and_is_not_mixed(tmp_path):
    model = save_tiny(tmp_path, transformers.Wav2Vec2Model, add_adapter=True)
    wave = torch.randn(8 * 16000, generator=torch.Generator().manual_seed(0))
    analysis = frame_analysis(settings(tmp_path, layer=6))
    assert analysis.per_second == 50 / 2**3
    theirs = whole_model(model, wave).last_hidden_state[0]
    np.testing.assert_allclose(analysis([wave])[0][:, 1:], theirs, atol=1e-4)
    with pytest.raises(InputError, match=r"another frame rate.*--layer 6 alone"):
        frame_analysis(settings(tmp_path, layer=[1, 6]))


def test_upper_layers_are_dropped(tiny):
    assert len(frame_analysis(settings(tiny[0], layer=1)).encoder.model.encoder.layers) == 2


def test_a_posteriorgram_is_the_ctc_output(tiny, speech_like):
    (frames,) = frame_analysis(settings(tiny[0], posteriorgram=True))([speech_like()])
    np.testing.assert_allclose(
        frames[:-1, 1:], whole_model(tiny[1], speech_like()).logits[0].softmax(1), atol=1e-5
    )


def test_pooling_and_the_device_test(tiny, speech_like, meta_default):
    options, waves = settings(tiny[0], layer=2), [speech_like(), torch.ones(3)]
    frames, pool = frame_analysis(options)(waves)[0][:, 1:], feature_set("encoder", options)
    with meta_default:
        found = pool(waves)
    np.testing.assert_allclose(
        found[0], torch.cat([frames.mean(0), frames.std(0, correction=0)]), atol=1e-5
    )
    assert found.isfinite().all()


@pytest.mark.parametrize("rate", [16000, 22050])
def test_windows_and_pieces_of_a_long_file_keep_time(tiny, saved_clip, speech_like, rate):
    wave = torch.zeros(40 * 16000)
    for second in (5, 17, 33):
        wave[second * 16000 : (second + 1) * 16000] = speech_like()
    analysis = frame_analysis(settings(tiny[0], layer=0, rate=rate))
    analysis.piece_samples = 20 * rate
    (frames,) = engine.analyse_long(
        saved_clip("long", wave), [analysis], torch.device("cpu"), lambda _: None
    )
    assert len(frames) == 2000
    for second in (5, 17, 33):
        around = frames[50 * second - 20 : 50 * second + 20]
        assert np.argmax(around[:, 0] > -10) == 20
        assert abs(np.argmax(np.abs(around[:, 1:] - around[0, 1:]).max(1) > 0.1) - 19) <= 2


def test_the_command_and_a_changed_model(tmp_path, saved_clip, speech_like):
    path = saved_clip("a", speech_like()).path
    save_tiny(tmp_path / "one", transformers.Wav2Vec2Model)
    save_tiny(tmp_path / "two", transformers.Wav2Vec2Model, initializer_range=0.5)
    assert (
        main(
            [
                "features",
                "--audio",
                str(path),
                "--encoder",
                str(tmp_path / "one"),
                "--out",
                str(tmp_path / "o"),
            ]
        )
        == 0
    )
    assert list(pd.read_csv(tmp_path / "o/features.csv").columns[[1, -1]]) == [
        "encoder.h0_mean",
        "encoder.h15_sd",
    ]
    one, two = (
        frame_features(path, settings(tmp_path / name), torch.device("cpu"))
        for name in ("one", "two")
    )
    assert (
        one.values.shape == (50, 16)
        and one.per_second == 50
        and not torch.equal(one.values, two.values)
    )
    with pytest.raises(InputError, match="trained with CTC"):
        frame_analysis(settings(tmp_path / "one", posteriorgram=True))


def test_a_folder_saved_again_is_loaded_again(tmp_path, speech_like):
    for spread in (0.02, 0.5):
        model = save_tiny(tmp_path, transformers.Wav2Vec2Model, initializer_range=spread)
        (frames,) = frame_analysis(settings(tmp_path, layer=3))([speech_like()])
        states = whole_model(model, speech_like()).hidden_states[3][0]
        np.testing.assert_allclose(frames[:-1, 1:], states, atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"layer": 7}, "are 0 to 6"), ({"layer": 1, "posteriorgram": True}, "Drop one")],
)
def test_impossible_layers(tiny, options, message):
    with pytest.raises(InputError, match=message):
        frame_analysis(settings(tiny[0], **options))


def test_pickled_weights_are_refused(tiny, tmp_path):
    folder = shutil.copytree(
        tiny[0], tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors")
    )
    torch.save(tiny[1].state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        frame_analysis(settings(folder))


def test_a_models_own_code_is_not_run(tiny, tmp_path):
    folder = shutil.copytree(tiny[0], tmp_path / "custom")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    with pytest.raises(InputError, match="no code of its own"):
        frame_analysis(settings(folder))
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_choose_pickled_weights_or_kernels(tiny, tmp_path, speech_like):
    folder = shutil.copytree(tiny[0], tmp_path / "steered")
    torch.save(
        {key: 2 * value for key, value in tiny[1].state_dict().items()},
        folder / "adapter_model.bin",
    )
    choices = {"transformers_weights": "adapter_model.bin", "attn_implementation": "no_such_kernel"}
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | choices)
    )
    steered, plain = (
        frame_analysis(settings(each))([speech_like()])[0] for each in (folder, tiny[0])
    )
    assert torch.equal(steered, plain)


@pytest.mark.parametrize("config", ["", "[]", '{"model_type": "bert"}'])
def test_a_folder_without_a_speech_model_is_refused(tiny, tmp_path, config):
    folder = shutil.copytree(tiny[0], tmp_path / "other")
    (folder / "config.json").write_text(config)
    with pytest.raises(InputError, match="cannot be loaded"):
        frame_analysis(settings(folder))


def test_a_padded_whisper_gives_only_the_frames_of_the_clip(tmp_path, speech_like):
    sizes = {
        f"{side}_{name}": 2
        for side in ("encoder", "decoder")
        for name in ("layers", "attention_heads", "ffn_dim")
    }
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(d_model=8, **sizes)
    ).eval()
    extractor = transformers.WhisperFeatureExtractor()
    model.save_pretrained(tmp_path), extractor.save_pretrained(tmp_path)
    stored = StoredSettings(rate=16000, encoder=str(tmp_path), layer=1, pad_whisper=True)
    (frames,) = frame_analysis(stored)([speech_like()])
    with torch.no_grad():
        heard = extractor(
            speech_like().numpy(), sampling_rate=16000, return_tensors="pt"
        ).input_features
        states = model.model.encoder(heard, output_hidden_states=True).hidden_states[1][0]
    np.testing.assert_allclose(frames[:, 1:], states[:50], atol=1e-4)

    wave = torch.cat([speech_like(0.5), torch.zeros(4000)]).requires_grad_()
    frame_analysis(stored)([wave])[0][:, 1:].square().sum().backward()
    assert wave.grad.isfinite().all() and wave.grad.any()


def test_wav2vec2_finds_a_sound_again(speech_like):
    try:
        analysis = frame_analysis(settings("facebook/wav2vec2-base-960h"))
    except InputError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    hiss = 0.1 * torch.randn(8000, generator=torch.Generator().manual_seed(0))
    first, second = analysis(
        [torch.cat([speech_like(0.5), hiss]), torch.cat([hiss, speech_like(0.5)])]
    )
    assert first.shape == (50, 1 + 768)
    vowel, (noise, again) = (
        first[5:20, 1:].mean(0),
        (second[part, 1:].mean(0) for part in (slice(5, 20), slice(30, 45))),
    )
    assert (vowel - again).norm() < (vowel - noise).norm()
