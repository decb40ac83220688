"""Whisper on each clip's own length, against transformers' forward pass with its positions cut to
fit.
"""

from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from torchcrowd import InputError
from torchcrowd.data.audio import probe
from torchcrowd.features import frames as frames_module
from torchcrowd.features.extract import extract_features
from torchcrowd.features.frames import frames_in_pieces, frames_of_files
from torchcrowd.features.options import FeatureOptions, FrameOptions
from torchcrowd.features.sets import feature_set, frame_analysis
from torchcrowd.features.settings import analysis_of, resolve_settings
from torchcrowd.grading.extraction import Extraction
from torchcrowd.parallel import Runtime

transformers = pytest.importorskip("transformers")


def save_whisper(folder, width=8):
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": 2
        for side in ("encoder", "decoder")
        for name in ("attention_heads", "ffn_dim")
    }
    tokens = dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0
    )
    config = transformers.WhisperConfig(
        d_model=width,
        encoder_layers=4,
        decoder_layers=1,
        vocab_size=4,
        init_std=width**-0.5,
        **sizes,
        **tokens,
    )
    model = transformers.WhisperModel(config).eval()
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    return str(folder), model.encoder


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@torch.no_grad()
def their_states(encoder, wave, frames):
    """Every layer's [frames, dims]."""
    mel = transformers.WhisperFeatureExtractor()(
        wave.numpy(), sampling_rate=16000, return_tensors="pt"
    ).input_features
    encoder = deepcopy(encoder)
    encoder.config.max_source_positions = frames
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[:frames]
    )
    return [
        states[0]
        for states in encoder(mel[..., : 2 * frames], output_hidden_states=True).hidden_states
    ]


@pytest.mark.parametrize(("layer", "expected"), [(None, [2, 3, 4]), (0, [0]), ([3, 1], [1, 3])])
def test_clips_of_any_length_and_level_get_their_own_states(
    whisper, speech_like, layer, expected, device
):
    waves = [speech_like(0.3), 0.001 * speech_like(1.3, seed=1), speech_like(0.715, seed=2)]
    analysis = frame_analysis(FrameOptions(rate=16000, encoder=whisper[0], layer=layer)).to(device)
    found = analysis([wave.to(device) for wave in waves])
    for frames, wave, count in zip(found, waves, (15, 65, 36), strict=True):
        states = their_states(whisper[1], wave, count)
        np.testing.assert_allclose(
            frames[:, 1:].cpu(), torch.cat([states[k] for k in expected], 1), atol=1e-3
        )


@pytest.mark.parametrize(
    "kind", ["WhisperForAudioClassification", "WhisperForConditionalGeneration", "encoder"]
)
def test_a_checkpoint_needs_the_whole_encoder_and_no_more(whisper, kind, tmp_path, speech_like):
    encoder = whisper[1]
    model = encoder if kind == "encoder" else getattr(transformers, kind)(encoder.config)
    own = next(part for part in model.modules() if isinstance(part, type(encoder)))
    own.load_state_dict(encoder.state_dict())
    model.save_pretrained(tmp_path)
    transformers.WhisperFeatureExtractor().save_pretrained(tmp_path)
    options = FrameOptions(rate=16000, encoder=str(tmp_path), layer=4)
    (frames,) = frame_analysis(options)([speech_like()])
    np.testing.assert_allclose(
        frames[:, 1:], their_states(encoder, speech_like(), 50)[4], atol=1e-3
    )

    weights = load_file(tmp_path / "model.safetensors")
    damaged = {key: value.clone() for key, value in weights.items() if "layers.3.fc1" not in key}
    (tmp_path / "model.safetensors").rename(tmp_path / "whole")
    save_file(damaged, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"no weights for layers\.3\.fc1"):
        frame_analysis(options)


def test_a_clip_has_statistics_of_every_layer_and_passes_gradients(whisper, speech_like, device):
    pool = feature_set(
        "encoder", FeatureOptions(rate=16000, encoder=whisper[0], keep_pauses=True)
    ).to(device)
    wave = speech_like().to(device).requires_grad_()
    values = pool([wave, torch.zeros(3, device=device)])
    found = dict(zip(pool.names, values[0].tolist(), strict=True))
    levelled = speech_like() * 0.05 / speech_like().square().mean().sqrt()
    for layer, states in enumerate(their_states(whisper[1], levelled, 50)):
        assert found[f"layer{layer}.h5_mean"] == pytest.approx(states[:, 5].mean().item(), abs=1e-3)
        assert found[f"layer{layer}.h5_sd"] == pytest.approx(
            states[:, 5].std(correction=0).item(), abs=1e-3
        )
    torch.testing.assert_close(pool([wave * 0.03])[0], values[0], atol=2e-3, rtol=2e-3)
    values.sum().backward()
    assert values.isfinite().all() and wave.grad.isfinite().all() and wave.grad.any()


def test_shorter_products_stay_close_and_are_cached_apart(
    tmp_path, speech_like, saved_clip, empty_cache, monkeypatch
):
    encoder = save_whisper(tmp_path, 256)[0]
    settings = FeatureOptions(rate=16000, sets=["encoder"], encoder=encoder)
    clips, found = [saved_clip("a", speech_like())], []
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    for is_fast in (True, False):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda fast=is_fast: fast)
        with torch.autocast("cpu", torch.bfloat16):  # a caller's must not reach the cache
            found.append(torch.tensor(extract_features(clips, settings, device="cpu").to_numpy()))
    with torch.inference_mode():
        exact = feature_set("encoder", settings)([speech_like()])
    torch.testing.assert_close(found[1], exact)
    assert 1e-4 < (found[0] - exact).norm() / exact.norm() < 0.01


def test_a_model_of_the_first_release_still_hears_30_seconds(whisper, speech_like):
    stored = {
        "rate": 16000,
        "sets": ["encoder"],
        "encoder": whisper[0],
        "layer": None,
        "pooling": "mean",
    }
    settings = Extraction.from_state({"settings": stored, "formulas": None, "given": []}).settings
    pool = feature_set("encoder", settings)
    assert pool.names[0] == "h0_mean"
    expected = their_states(whisper[1], speech_like(), 1500)[1][:50].mean(0)
    np.testing.assert_allclose(pool([speech_like()])[0], expected, atol=1e-4)


def test_resolved_settings_spell_out_the_layers(whisper, saved_clip, speech_like):
    clip = saved_clip("a", speech_like())
    for options, layers in (FrameOptions, [2, 3, 4]), (FeatureOptions, [0, 1, 2, 3, 4]):
        assert (
            resolve_settings(options(encoder=whisper[0]), [clip], [probe(clip.path)]).layer
            == layers
        )


def test_the_record_of_an_analysis_says_what_became_of_pauses(whisper):
    analysis = analysis_of(FeatureOptions(rate=16000, sets=["encoder"], encoder=whisper[0]))
    assert analysis == {
        "rate": 16000,
        "band": [0, 8000],
        "encoder": whisper[0],
        "pauses": "trimmed",
    }
    assert analysis_of(FeatureOptions(rate=16000, sets=["mfcc"]))["pauses"] == "dropped"
    assert analysis_of(FrameOptions(rate=16000))["pauses"] == "kept"


@pytest.mark.parametrize("writable", [True, False])
def test_pieces_cover_each_file_in_order(
    whisper, saved_clip, speech_like, empty_cache, monkeypatch, writable
):
    monkeypatch.setattr(frames_module, "PIECE_SECONDS", 8)
    if not writable:
        empty_cache.write_text("a file in the folder's place")
    clips = [saved_clip("long", speech_like(25)), saved_clip("short", speech_like())]
    settings = FrameOptions(rate=16000, encoder=whisper[0])
    pieces_of = frames_in_pieces(clips, settings, Runtime(device="cpu"))
    long, short = frames_of_files(clips, settings, Runtime(device="cpu"))
    assert [len(piece.values) for piece in pieces_of(clips[0])] == [400, 400, 450]
    np.testing.assert_allclose(
        torch.cat([piece.log_energy for piece in pieces_of(clips[0])]), long.log_energy, atol=0.01
    )
    assert torch.equal(next(pieces_of(clips[1])).values, short.values)


def test_only_the_quiet_at_the_ends_is_left_out(whisper, saved_clip, speech_like, empty_cache):
    quiet = torch.zeros(16000)
    waves = {
        "plain": [speech_like(), quiet, speech_like()],
        "padded": [quiet, speech_like(), quiet, speech_like(), quiet],
        "hesitant": [speech_like(), quiet, quiet, speech_like()],
    }
    clips = [saved_clip(name, torch.cat(parts)) for name, parts in waves.items()]
    table = extract_features(
        clips, FeatureOptions(rate=16000, sets=["mfcc", "encoder"], encoder=whisper[0])
    )
    moved = (table - table.loc["plain"]).abs()
    assert moved.filter(like="mfcc.").mean(axis=1).max() < 0.02
    by_clip = moved.filter(like="encoder.").mean(axis=1)
    assert by_clip["padded"] < 0.1 * by_clip["hesitant"]
