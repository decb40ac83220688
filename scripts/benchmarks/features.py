"""The audio feature sets beside librosa, openSMILE, Praat and transformers, on generated vowels,
short and long.
"""

import os
import tempfile
from copy import deepcopy
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from scipy.stats import spearmanr

from benchmarks.harness import Measurement, timed
from torchcrowd.data.audio import Clip, write_wav
from torchcrowd.data.media import read_header
from torchcrowd.data.voices import RATE, synthesise_vowel
from torchcrowd.features.encoder import SPEECH_RMS
from torchcrowd.features.extract import extract_features
from torchcrowd.features.options import RECOMMENDED_ENCODER, FeatureOptions
from torchcrowd.features.sets import feature_set, frame_analysis

WAV2VEC2 = "facebook/wav2vec2-base-960h"
PRAAT_MEASURES = ["jitter_local", "shimmer_local", "hnr", "cpps"]


@cache
def vowels(count):
    """Clips of 0.5 to 3 s, from healthy to hoarse."""
    rng = np.random.default_rng(0)

    def vowel(severity):
        faults = {"jitter": 0.015 * severity, "shimmer": 0.1 * severity, "noise": 0.2 * severity}
        return synthesise_vowel(
            rng, pitch=rng.uniform(100, 250), seconds=rng.integers(2, 13) / 4, **faults
        )

    return [vowel(severity).astype("f4") for severity in rng.uniform(0.1, 1, count)]


def workloads(clips, minutes):
    long = np.resize(np.concatenate(vowels(clips)), minutes * 60 * RATE)
    return {f"{clips} short clips": vowels(clips), f"one clip of {minutes} min": [long]}


def ours(name, waves, device, repeats=7, **options):
    """The seconds taken and the table, from samples in the host's memory."""
    analysis = feature_set(name, FeatureOptions(rate=RATE, **options)).to(device)
    seconds, values = timed(
        lambda: analysis([torch.from_numpy(wave).to(device) for wave in waves]).cpu().numpy(),
        repeats,
    )
    return seconds, values, analysis.names


def librosa_mfcc(wave):
    """The same 78 statistics, except that librosa has c0 for the energy."""
    import librosa

    # librosa centres a 400-sample window in 512, so 56 samples on each side line its frames up with
    # ours.
    emphasised = np.pad(librosa.effects.preemphasis(wave, zi=0), 56)
    framing = {
        "n_fft": 512,
        "win_length": 400,
        "hop_length": 160,
        "window": np.hamming(400),
        "center": False,
    }
    mel = librosa.feature.melspectrogram(
        y=emphasised, sr=RATE, n_mels=26, htk=True, norm=None, **framing
    )
    static = librosa.feature.mfcc(S=np.log(mel + 1e-14), n_mfcc=13)
    deltas = librosa.feature.delta(static, width=5, mode="nearest")
    frames = np.vstack([static, deltas, librosa.feature.delta(deltas, width=5, mode="nearest")])
    return np.r_[frames.mean(1), frames.std(1)]


def praat_voice(wave):
    """PRAAT_MEASURES, with Praat's defaults and its faster, least-squares trend line."""
    from parselmouth import Sound
    from parselmouth.praat import call

    sound, limits = Sound(wave.astype(float), RATE), (0, 0, 1e-4, 0.02, 1.3)
    pulses = call(sound, "To PointProcess (periodic, cc)", 75, 600)
    cepstrogram = call(sound, "To PowerCepstrogram", 60, 0.002, 5000, 50)
    prominence = (
        "no",
        0.01,
        0.001,
        60,
        330,
        0.05,
        "Parabolic",
        0.001,
        0,
        "Straight",
        "Least squares",
    )
    return [
        call(pulses, "Get jitter (local)", *limits),
        call([sound, pulses], "Get shimmer (local)", *limits, 1.6),
        call(sound.to_harmonicity_cc(), "Get mean", 0, 0),
        call(cepstrogram, "Get CPPS", *prominence),
    ]


def assert_same_cepstra(values, theirs):
    cepstral = np.arange(78) % 13 > 0
    # Not exact: a frame's first sample is pre-emphasised here as in HTK.
    assert np.abs(np.asarray(values) - theirs)[:, cepstral].mean() < 0.02


def mfcc(device):
    for label, waves in workloads(200, 10).items():
        seconds, values, _ = ours("mfcc", waves, device)
        peer_seconds, theirs = timed(lambda waves=waves: [librosa_mfcc(wave) for wave in waves], 7)
        assert_same_cepstra(values, theirs)
        yield Measurement(f"mfcc, {label}", seconds, peer_seconds, "librosa")


def mfcc_from_files(device):
    """We decode, hash and fill an empty cache; they call `librosa.load`."""
    import librosa

    def extract(clips, folder):
        read_header.cache_clear()
        with mock.patch.dict(os.environ, TORCHCROWD_CACHE=tempfile.mkdtemp(dir=folder)):
            return extract_features(clips, FeatureOptions(rate=RATE, sets=["mfcc"]), device=device)

    for label, waves in workloads(200, 30).items():
        with tempfile.TemporaryDirectory() as folder:
            clips = [Clip(str(k), Path(folder, f"{k}.wav")) for k in range(len(waves))]
            for clip, wave in zip(clips, waves, strict=True):
                write_wav(clip.path, wave, RATE)
            seconds, table = timed(lambda clips=clips: extract(clips, folder))
            peer_seconds, theirs = timed(
                lambda clips=clips: [librosa_mfcc(librosa.load(c.path, sr=None)[0]) for c in clips]
            )
        assert_same_cepstra(table, theirs)
        yield Measurement(f"mfcc from WAV files, {label}", seconds, peer_seconds, "librosa")


def emobase(device):
    import opensmile

    peer = opensmile.Smile(opensmile.FeatureSet.emobase, opensmile.FeatureLevel.Functionals)
    for label, waves in workloads(100, 5).items():
        seconds, values, names = ours("emobase", waves, device)
        peer_seconds, theirs = timed(
            lambda waves=waves: [peer(wave, RATE).ravel() for wave in waves], 1, warm=False
        )
        means = [k for k, name in enumerate(names[: 26 * 19]) if name.endswith("amean")][2:24]
        np.testing.assert_allclose(
            values[:, means], np.array(theirs)[:, means], rtol=0.03, atol=0.5
        )
        yield Measurement(f"emobase, {label}", seconds, peer_seconds, "openSMILE")


def voice(device):
    for label, waves in workloads(25, 1).items():
        seconds, values, names = ours("voice", waves, device)
        peer_seconds, theirs = timed(
            lambda waves=waves: np.array([praat_voice(wave) for wave in waves]), 1, warm=False
        )
        values = values[:, [names.index(name) for name in PRAAT_MEASURES]]
        np.testing.assert_allclose(np.median(values / theirs, axis=0), 1, atol=0.1)
        assert len(waves) == 1 or spearmanr(values, theirs).statistic.diagonal(4).min() > 0.9
        yield Measurement(f"voice, {label}", seconds, peer_seconds, "Praat")


def encoder(device):
    """The peer runs the whole model on each clip and pools the same layer."""
    from transformers import AutoFeatureExtractor, AutoModel

    name, layer = WAV2VEC2, 2
    extractor, model = (
        AutoFeatureExtractor.from_pretrained(name),
        AutoModel.from_pretrained(name).to(device),
    )

    @torch.inference_mode()
    def peer(wave):
        heard = extractor(wave, sampling_rate=RATE, return_tensors="pt").to(device)
        return (
            model(**heard, output_hidden_states=True).hidden_states[layer][0].mean(0).cpu().numpy()
        )

    peer(vowels(12)[0])
    for label, waves in workloads(12, 1).items():
        seconds, values, _ = ours(
            "encoder", waves, device, 1, encoder=name, layer=layer, pooling="mean"
        )
        peer_seconds, theirs = timed(
            lambda waves=waves: np.array([peer(wave) for wave in waves]), 1, warm=False
        )
        # A long clip is heard in windows.
        assert np.corrcoef(values.ravel(), theirs.ravel())[0, 1] > 0.99
        yield Measurement(f"encoder, {label}", seconds, peer_seconds, "transformers")


def whisper(device):
    """Every layer's mean and SD. The peer pads each clip to 30 s, as it must, and cuts a long one
    into such parts.

    Unpadded states are other states, so the answers are compared with the peer's on positions that
    are cut to fit.
    """
    from transformers import AutoFeatureExtractor, AutoModel

    name, revision = RECOMMENDED_ENCODER.split("@")
    extractor = AutoFeatureExtractor.from_pretrained(name, revision=revision)
    model = AutoModel.from_pretrained(name, revision=revision).encoder.to(device)

    @torch.inference_mode()
    def peer(wave, model=model):
        frames = []
        for part in np.split(wave, range(30 * RATE, len(wave), 30 * RATE)):
            mel = extractor(part, sampling_rate=RATE, return_tensors="pt").input_features.to(device)
            states = model(
                mel[..., : 2 * model.config.max_source_positions], output_hidden_states=True
            ).hidden_states
            frames.append(torch.cat(states, dim=2)[0, : len(part) // 320])
        sd, mean = torch.std_mean(torch.cat(frames), 0, correction=0)
        return torch.cat([mean, sd]).cpu().numpy()

    def as_in_a_command(waves, repeats):
        with torch.inference_mode():
            return ours("encoder", waves, device, repeats, encoder="auto", keep_pauses=True)

    cut, second = deepcopy(model), np.resize(vowels(12)[0], RATE)
    second = second * (SPEECH_RMS / second.std())  # we level each clip, and the peer does not
    cut.config.max_source_positions = 50
    cut.embed_positions = torch.nn.Embedding.from_pretrained(model.embed_positions.weight[:50])
    assert np.corrcoef(as_in_a_command([second], 1)[1][0], peer(second, cut))[0, 1] > 0.999

    peer(second)
    for label, waves in workloads(12, 2).items():
        seconds, _, _ = as_in_a_command(waves, 3)
        peer_seconds, _ = timed(lambda waves=waves: [peer(wave) for wave in waves], 1, warm=False)
        yield Measurement(f"encoder auto, {label}", seconds, peer_seconds, "transformers")


@cache
def untrained_whisper():
    """whisper-base's encoder with random weights."""
    import transformers

    folder = tempfile.TemporaryDirectory()
    torch.manual_seed(0)
    sizes = {
        "d_model": 512,
        "encoder_layers": 6,
        "encoder_attention_heads": 8,
        "encoder_ffn_dim": 2048,
    }
    config = transformers.WhisperConfig(decoder_layers=1, decoder_attention_heads=8, **sizes)
    transformers.WhisperModel(config).save_pretrained(folder.name)
    transformers.WhisperFeatureExtractor().save_pretrained(folder.name)
    return folder


@cache
def untrained_encoder():
    """wav2vec 2.0 base with random weights, which does the same work and needs no download."""
    import transformers

    folder = tempfile.TemporaryDirectory()
    torch.manual_seed(0)
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()).save_pretrained(folder.name)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder.name)
    return folder


def _on(device, analysis, clips=100):
    """Short clips, and one of a minute: some CUDA kernels overflow only past 50 s."""
    waves = [*vowels(clips), np.resize(np.concatenate(vowels(clips)), 60 * RATE)]
    return analysis.to(device)([torch.from_numpy(wave).to(device) for wave in waves])


def mfcc_set(device):
    return _on(device, feature_set("mfcc", FeatureOptions(rate=RATE)))


def mfcc_frames(device):
    return torch.cat(_on(device, frame_analysis(FeatureOptions(rate=RATE))))


def subband_set(device):
    return _on(device, feature_set("subband", FeatureOptions(rate=RATE))).asinh()


def emobase_set(device):
    return _on(device, feature_set("emobase", FeatureOptions(rate=RATE)))


# On the CPU too, a change in the samples' last bit moves some extremes and the highest LPC roots by
# this much.
emobase_set.leeway = {"tolerance": 0.03, "outliers": 0.05}


def voice_set(device):
    return _on(device, feature_set("voice", FeatureOptions(rate=RATE))).asinh()


def encoder_set(device):
    return _on(
        device,
        feature_set("encoder", FeatureOptions(rate=RATE, encoder=untrained_encoder().name)),
        clips=8,
    )


def encoder_frames(device):
    settings = FeatureOptions(rate=RATE, encoder=untrained_encoder().name, layer=2)
    return torch.cat(_on(device, frame_analysis(settings), clips=8))


def whisper_set(device):
    return _on(
        device,
        feature_set("encoder", FeatureOptions(rate=RATE, encoder=untrained_whisper().name)),
        clips=8,
    )


def whisper_frames(device):
    return torch.cat(
        _on(
            device,
            frame_analysis(FeatureOptions(rate=RATE, encoder=untrained_whisper().name)),
            clips=8,
        )
    )


CASES = [mfcc, mfcc_from_files, emobase, voice, encoder, whisper]
DEVICE_CHECKS = [
    mfcc_set,
    mfcc_frames,
    subband_set,
    emobase_set,
    voice_set,
    encoder_set,
    encoder_frames,
    whisper_set,
    whisper_frames,
]
