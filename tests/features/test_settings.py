import json
from dataclasses import asdict

import numpy as np
import pytest

from torchcrowd import InputError
from torchcrowd.data.audio import probe
from torchcrowd.features.extract import extract_features
from torchcrowd.features.options import FeatureOptions, FrameOptions
from torchcrowd.features.settings import bandwidth_warnings, narrowing_notes, resolve_settings


def resolve(clips, **options):
    return resolve_settings(
        FeatureOptions(**{"sets": ["mfcc"]} | options), clips, [probe(clip.path) for clip in clips]
    )


@pytest.fixture
def tone(saved_clip):
    return lambda rate, hertz=440: saved_clip(
        f"{rate}_{hertz}", np.sin(2 * np.pi * hertz * np.arange(rate // 4) / rate) / 2, rate
    )


@pytest.mark.parametrize(
    ("rates", "options", "rate", "high"),
    [
        ([44100], {}, 16000, 8000),
        ([44100, 48000], {}, 16000, 8000),
        ([8000], {}, 8000, 4000),
        ([8000, 44100], {}, 8000, 3600),
        ([8000], {"rate": 16000}, 16000, 4000),
        ([44100], {"sets": ["subband"]}, 22050, 11025),
    ],
)
def test_the_default_is_the_band_that_all_share(tone, rates, options, rate, high):
    settings = resolve([tone(each) for each in rates], **options)
    assert (settings.rate, settings.band) == (rate, (0, high))


def test_one_sound_at_two_rates_has_the_same_features(saved_clip):
    rng = np.random.default_rng(0)
    spectrum = rng.normal(size=22051) + 1j * rng.normal(size=22051)
    spectrum[4000:] *= 0.1
    clips = [
        saved_clip(str(rate), np.fft.irfft(spectrum, rate) * rate / 1500, rate)
        for rate in (8000, 44100)
    ]
    table = extract_features(clips, resolve(clips))
    assert table.diff().abs().max().max() < 0.02


def test_bat_calls_are_heard_at_their_own_rate_unless_the_rate_must_stay(tone):
    bats = [tone(384_000, 45_000)]
    with pytest.raises(InputError, match=r"384000_45000.wav.*100% of the energy.*--rate 384000"):
        resolve(bats, rate=16000)
    with pytest.raises(InputError, match="apart"):
        resolve([tone(16000), tone(44100), *bats])
    assert resolve(bats, sets=["mfcc", "voice", "emobase"]).rate == 384_000
    assert resolve([tone(250_000, 45_000), *bats]).rate == 250_000
    assert resolve_settings(FrameOptions(), bats, [probe(bats[0].path)]).rate == 384_000
    assert resolve(bats, rate=384_000).band == (0, 192_000)
    assert resolve(bats, band=(0, 8000)).rate == 16000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mel_bands": 128}, "mel bands are empty.*Lower --mel_bands, or raise --frame"),
        ({"mfcc_count": 30}, "Raise --mel_bands"),
        ({"sets": ["mfc"]}, "no set called mfc"),
        ({"sets": ["mfcc", "mfcc"]}, "twice"),
        ({"encoder": "some/model"}, r"--sets '\[mfcc,encoder\]'"),
        ({"layer": 3}, "need an encoder"),
        ({"rate": 0}, "--rate 0"),
        ({"frame": 25}, "in seconds"),
        ({"frame": 0.0001}, "--frame"),
        ({"hop": 0.0001}, "--hop"),
        ({"band": (500, 100)}, "low < high"),
        ({"band": (0, 12000), "rate": 16000}, "--rate 24000"),
        ({"band": (0, 30000)}, "lower it"),
        ({"sets": ["voice"], "pitch_range": (300, 200)}, "--pitch_range"),
        ({"sets": ["voice"], "pitch_range": (75, 7000), "rate": 16000}, "--pitch_range"),
    ],
)
def test_impossible_settings_say_what_to_change(tone, options, message):
    with pytest.raises(InputError, match=message):
        resolve([tone(44100)], **options)


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({"band": (8500, 11500)}, 26000),
        ({"band": (0, 22000)}, 44100),
        ({"sets": ["voice"], "pitch_range": (2000, 8000)}, 36000),
    ],
)
def test_the_rate_rises_to_what_the_band_or_the_pitch_needs(tone, options, rate):
    assert resolve([tone(44100)], **options).rate == rate


def test_the_file_that_narrows_the_band_is_named(tone):
    def notes(*rates, **options):
        clips = [tone(rate) for rate in rates]
        given = FeatureOptions(sets=["mfcc"], **options)
        return " ".join(
            narrowing_notes(
                given, resolve(clips, **options), clips, [probe(clip.path) for clip in clips]
            )
        )

    found = notes(44100, 8000, 16000)
    assert (
        "1 of 3" in found
        and "8000_440.wav" in found
        and "3600 Hz" in found
        and "16000_440" not in found
    )
    assert notes(8000) == notes(16000, 44100) == notes(8000, 44100, rate=8000) == ""


def test_settings_survive_json(tone):
    clips = [tone(16000)]
    settings = resolve(clips, sets=["mfcc", "voice"])
    loaded = FeatureOptions(**json.loads(json.dumps(asdict(settings))))
    assert extract_features(clips, loaded).equals(extract_features(clips, settings))


def test_new_audio_that_lacks_or_leaves_the_band_is_reported(tone):
    settings = resolve([tone(16000)])

    def warnings(clip):
        return " ".join(bandwidth_warnings(settings, [clip], [probe(clip.path)]))

    assert warnings(tone(44100)) == ""
    assert "up to 8000 Hz" in warnings(tone(8000)) and "--rate 8000" in warnings(tone(8000))
    assert "does not hear it" in warnings(tone(44100, 12000))
