"""Pauses, padding and level do not enter the measures, nor make a clip unfamiliar."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.signal import lfilter, resample_poly

from torchcrowd.data.audio import read_audio
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.features import engine
from torchcrowd.features.extract import extract_features
from torchcrowd.features.options import AUDIO_SETS, FeatureOptions
from torchcrowd.features.pauses import find_segments
from torchcrowd.features.sets import feature_set
from torchcrowd.grading.extraction import Extraction
from torchcrowd.models.ood import TrainingRange
from torchcrowd.parallel import Runtime

RATE = 16000
SETTINGS = FeatureOptions(rate=RATE, sets=["mfcc"])


def room(seconds, decibels=-70, seed=0):
    return np.random.default_rng(seed).normal(0, 10 ** (decibels / 20), round(seconds * RATE))


def note(seconds, level=0.1, hertz=220):
    return level * np.sin(2 * np.pi * hertz * np.arange(round(seconds * RATE)) / RATE)


def joined(*parts):
    return np.concatenate(parts).astype("f4")


def seconds_of_segments(wave, band=(0, RATE / 2)):
    return np.array(find_segments([wave], RATE, band)) / RATE


@pytest.fixture(params=[name for name in AUDIO_SETS if name != "timing"])
def analysis(request):
    encoder = request.getfixturevalue("small_encoder") if request.param == "encoder" else None
    return feature_set(request.param, replace(SETTINGS, encoder=encoder))


@pytest.mark.parametrize("decibels", [-np.inf, -70, -55, -42])
@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (1e-3, 0), (1, 0.05)])
def test_segments_are_found_at_any_gain_in_any_quiet_room(decibels, gain, offset):
    wave = joined(np.zeros(3333), note(0.5), np.zeros(RATE // 5), note(0.3), np.zeros(RATE))
    wave = joined(gain * (wave + room(len(wave) / RATE, decibels)) + offset)
    np.testing.assert_allclose(
        seconds_of_segments(wave) - 3333 / RATE, [[0, 0.5], [0.7, 1]], atol=0.005
    )


@pytest.mark.parametrize(
    "wave",
    [
        joined(note(0.3), room(0.1), note(0.3)),
        joined(note(0.3), note(0.5, 0.01), note(0.3)),
        joined(note(0.3), np.diff(room(0.3, -55), 3)),
        joined(room(1)),
        joined(np.zeros(RATE)),
        joined(note(0.003)),
    ],
    ids=["a stop's closure", "a soft note", "a sibilant", "noise alone", "silence", "a brief call"],
)
def test_what_is_no_pause_stays(wave):
    np.testing.assert_allclose(seconds_of_segments(wave), [[0, len(wave) / RATE]], atol=0.005)


def test_a_click_neither_counts_nor_hides_a_quiet_sound():
    wave = joined(room(0.2, -90), note(0.002, 0.9, 2000), room(0.298, -90), note(0.5, 0.01))
    np.testing.assert_allclose(seconds_of_segments(wave), [[0.5, 1]], atol=0.005)


def test_only_the_band_decides_what_is_a_pause():
    gust = note(0.5, 0.9, 200) * np.hanning(RATE // 2)
    wave = joined(gust, room(0.5, -90), note(0.5, 0.005, 5000))
    np.testing.assert_allclose(seconds_of_segments(wave, (4000, 6000)), [[1, 1.5]], atol=0.005)


@pytest.mark.parametrize("decibels", [-np.inf, -70])
def test_a_vowel_padded_or_said_three_times_measures_as_it_does_once(
    analysis, speech_like, decibels, device
):
    vowel, pause = speech_like(0.8).numpy(), room(0.3, decibels)
    waves = [
        vowel,
        joined(pause, vowel, pause, pause),
        joined(vowel, pause, vowel, pause[:3200], vowel),
    ]
    once, padded, thrice = (
        analysis.to(device)([torch.from_numpy(wave).to(device) for wave in waves]).cpu().numpy()
    )
    np.testing.assert_allclose(padded, once, rtol=2e-3, atol=2e-4)
    # Quartiles are interpolated between frames, so depend a little on how many there are.
    exact = np.array(["quartile" not in name and "iqr" not in name for name in analysis.names])
    np.testing.assert_allclose(thrice[exact], once[exact], rtol=2e-3, atol=2e-4)


def test_a_streamed_clip_leaves_out_pauses_longer_than_a_piece(analysis, speech_like, saved_clip):
    vowel = speech_like(0.8).numpy()
    clip = saved_clip("long", joined(room(17), vowel, room(0.5), vowel, room(2.5), vowel, room(1)))
    wave = torch.from_numpy(read_audio(clip))
    whole = analysis([wave])
    analysis.piece_samples = RATE
    (streamed,) = engine.analyse_long(clip, [analysis], torch.device("cpu"), lambda seconds: None)
    for found in (streamed[None], analysis([wave])):
        np.testing.assert_allclose(found, whole, rtol=2e-3, atol=2e-4)


def test_kept_pauses_are_cached_apart_and_old_models_keep_them(
    speech_like, saved_clip, empty_cache
):
    clips = [saved_clip("a", joined(room(0.5), speech_like().numpy()))]
    kept, left_out = (
        extract_features(clips, replace(SETTINGS, keep_pauses=keep)) for keep in (True, False)
    )
    assert kept["mfcc.energy_mean"].item() < left_out["mfcc.energy_mean"].item() - 1

    state = Extraction(SETTINGS, None, []).export_state()
    assert not Extraction.from_state(state).settings.keep_pauses
    del state["settings"]["keep_pauses"]
    assert Extraction.from_state(state).settings.keep_pauses


def test_a_lost_band_is_unfamiliar_and_padding_is_not(speech_like, saved_clip):
    vowels = [speech_like(0.8, seed).numpy() for seed in range(20)]
    pause, usual = room(2), vowels[3]
    new = {
        "padded": joined(pause, usual, pause),
        "thrice": joined(usual, pause, usual, pause, usual),
        "held": np.tile(usual, 3),
        "telephone": resample_poly(resample_poly(usual, 1, 2), 2, 1),
    }
    for name, wave in [*enumerate(vowels), *new.items()]:
        folder = saved_clip(str(name), wave).path.parent
    dataset, measuring = (
        load_dataset(DatasetOptions(audio=folder), labelled=False),
        Extraction(SETTINGS, None, []),
    )
    table = measuring.measure(dataset, Runtime(device="cpu"))
    seconds, levels = measuring.extent(dataset, device="cpu")
    old = ~table.index.isin(new)
    reasons = TrainingRange.fit(table[old], seconds[old], levels[old]).reasons(
        table, seconds, levels
    )
    marks = dict(zip(table.index, reasons, strict=True))
    assert table.shape[1] == 78 and not any(reasons[old])
    assert (
        marks["padded"] == marks["thrice"] == ""
        and "duration" in marks["held"]
        and "band" in marks["telephone"]
    )


@pytest.mark.parametrize("gain", [1, 0.01])
def test_timing_counts_the_sound_and_its_segments(gain):
    broken = joined(room(0.4), note(0.5), room(0.3), note(0.2), room(0.6), note(0.3), room(1))
    waves = [torch.from_numpy(gain * wave) for wave in (broken, joined(note(0.7)))]
    np.testing.assert_allclose(
        10 ** feature_set("timing", SETTINGS)(waves), [[1, 3], [0.7, 1]], atol=0.02
    )


@pytest.mark.parametrize("decibels", [-34, -30, -25])
def test_timing_ignores_padding_with_an_unsteady_rumble(decibels):
    rumble = lfilter([1], [1, -0.99], room(4))
    before, after = np.split(rumble * note(1).std() / rumble.std() * 10 ** (decibels / 20), 2)
    broken = joined(note(0.5), room(0.3), note(0.2), note(0.3, level=0.005), note(0.3))
    plain, padded = feature_set("timing", SETTINGS)(
        [torch.from_numpy(broken), torch.from_numpy(joined(before, broken, after))]
    )
    np.testing.assert_allclose(padded, plain, atol=0.01)
