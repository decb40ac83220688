import numpy as np
import pytest
import torch

from torchcrowd.data.audio import Clip, read_audio
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.voice import Voice

RATE = 16000


def measure(wave, **options):
    voice = Voice(FeatureOptions(rate=RATE, **options))
    return dict(
        zip(
            voice.names,
            voice([torch.as_tensor(wave, dtype=torch.float32)])[0].tolist(),
            strict=True,
        )
    )


def pulses(periods, amplitudes):
    """Short rings at exact times, between samples too."""
    onsets = np.cumsum(periods)
    since = np.arange(int(onsets[-1] * RATE))[:, None] / RATE - onsets
    return 0.5 * (np.exp(-((since / 0.0006) ** 2)) * np.cos(2 * np.pi * 700 * since)) @ amplitudes


def harmonics(pitch, levels):
    return sum(
        level * np.sin(2 * np.pi * k * pitch * np.arange(RATE) / RATE + k * k)
        for k, level in enumerate(levels, 1)
    )


def test_alternating_pulses_have_ten_and_a_half_percent_shimmer():
    found = measure(pulses(np.full(100, 0.01), np.tile([1.0, 0.9], 50)))
    assert found["shimmer_local"] == pytest.approx(0.1 / 0.95, abs=0.002)
    assert found["f0_mean"] == pytest.approx(100, abs=0.1) and found["jitter_local"] < 1e-4


def test_bare_impulses_read_the_same():
    wave = np.zeros(RATE)
    wave[::160] = np.tile([1.0, 0.9], 50)
    assert measure(wave)["shimmer_local"] == pytest.approx(0.1 / 0.95, abs=0.002)


def test_a_recorders_offset_changes_nothing(speech_like):
    wave = speech_like() - speech_like().mean()
    plain, offset = measure(wave), measure(wave + 0.2)
    assert offset == pytest.approx(plain, rel=0.03, abs=1e-4)


def test_silence_is_undefined_not_zero():
    found = measure(np.zeros(RATE))
    assert found.pop("voiced_share") == 0 and np.isnan(list(found.values())).all()


def test_a_whisper_has_no_pitch_but_a_low_harmonicity():
    found = measure(np.random.default_rng(0).normal(size=RATE))
    assert found["voiced_share"] == 0 and np.isnan([found["f0_mean"], found["jitter_local"]]).all()
    assert found["hnr"] < 0 and found["cpps"] < 5 and abs(found["tilt"]) < 0.2
    assert found["high_ratio"] == pytest.approx(0, abs=0.5) and found[
        "alpha_ratio"
    ] == pytest.approx(6.3, abs=0.7)


@pytest.mark.parametrize(
    ("pitch", "jitter", "shimmer"), [(90, 0.003, 0.02), (140, 0.01, 0.08), (230, 0.015, 0.04)]
)
def test_known_jitter_and_shimmer_read_true(pitch, jitter, shimmer):
    rng = np.random.default_rng(pitch)
    periods, amplitudes = (
        (1 + jitter * rng.normal(size=200)) / pitch,
        1 + shimmer * rng.normal(size=200),
    )
    found = measure(pulses(periods, amplitudes))
    assert found["f0_mean"] == pytest.approx(pitch, rel=0.01)
    for name, quotient, values in [("jitter", "ppq5", periods), ("shimmer", "apq5", amplitudes)]:
        five_point = (
            np.abs(values[2:-2] - np.convolve(values, np.ones(5) / 5, "valid")).mean()
            / values.mean()
        )
        assert found[f"{name}_local"] == pytest.approx(
            np.abs(np.diff(values)).mean() / values.mean(), rel=0.06
        )
        assert 10 ** found[f"log_{name}_{quotient}"] == pytest.approx(five_point, rel=0.06)


@pytest.mark.parametrize("ratio", [10, 20, 35])
def test_known_noise_reads_true(ratio):
    tone = harmonics(137.3, 1 / np.arange(1, 20))
    noise = tone.std() * 10 ** (-ratio / 20) * np.random.default_rng(0).normal(size=RATE)
    assert measure(tone + noise)["hnr"] == pytest.approx(ratio, abs=1)


def test_first_harmonics_and_low_share():
    found = measure(harmonics(200, [1, 0.5]))
    assert found["h1_h2"] == pytest.approx(6.02, abs=0.1) and found["low_share"] == pytest.approx(
        -0.97, abs=0.1
    )


def test_pitch_spread_of_a_glide():
    semitones = 4 * np.arange(2 * RATE) / (2 * RATE)
    found = measure(np.sin(2 * np.pi * np.cumsum(150 * 2 ** (semitones / 12)) / RATE))
    spread = [10 ** found[f"log_semitone_{name}"] for name in ("sd", "iqr", "step")]
    assert spread == pytest.approx([4 / 12**0.5, 2, 0.02], rel=0.06)


def test_the_pitch_range_decides_what_is_found():
    whistle = harmonics(1500, [1, 0.3])
    assert measure(whistle, pitch_range=(800, 3000))["f0_mean"] == pytest.approx(1500, rel=0.01)
    assert measure(whistle)["f0_mean"] <= 600


def test_a_bat_call_of_five_milliseconds_has_a_pitch():
    call = np.sin(2 * np.pi * 40_000 * np.arange(1920) / 384_000) * np.hanning(1920)
    voice = Voice(FeatureOptions(rate=384_000, pitch_range=(20_000, 60_000), hop=0.0005))
    assert voice([torch.tensor(np.pad(call, 4000), dtype=torch.float32)])[0, 0] == pytest.approx(
        40_000, rel=0.01
    )


def test_real_voices_agree_with_praat(shared_data):
    parselmouth = pytest.importorskip("parselmouth")
    call, ours, theirs = parselmouth.praat.call, [], []
    for path in sorted((shared_data / "pvqd/audio").iterdir())[:12]:
        wave = read_audio(Clip("", path), RATE)
        sound = parselmouth.Sound(wave.astype(float), RATE)
        marks, limits = (
            call(sound, "To PointProcess (periodic, cc)", 75, 600),
            (0, 0, 1e-4, 0.02, 1.3),
        )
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
        theirs.append(
            [
                call(marks, "Get jitter (local)", *limits),
                call([sound, marks], "Get shimmer (local)", *limits, 1.6),
                call(sound.to_harmonicity_cc(), "Get mean", 0, 0),
                call(cepstrogram, "Get CPPS", *prominence),
            ]
        )
        found = measure(wave)
        ours.append([found[name] for name in ("jitter_local", "shimmer_local", "hnr", "cpps")])
    ours, theirs = np.array(ours), np.array(theirs)
    assert (np.corrcoef(ours.T, theirs.T).diagonal(4) > 0.97).all()
    assert (np.median(np.abs(ours - theirs), axis=0) < [2e-4, 2e-3, 0.4, 2]).all()
