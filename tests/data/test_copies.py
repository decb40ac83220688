from dataclasses import replace

import av
import numpy as np
import pandas as pd
import pytest
import soundfile
from scipy.signal import lfilter

from torchcrowd.data.copies import fingerprints, same_rows, same_sounds
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions

RATE = 16000


def vowel(seed, seconds=0.8):
    """One voice at one pitch: takes differ only in their jitter and breath."""
    rng, count = np.random.default_rng(seed), round(seconds * RATE)
    pulses = np.zeros(count)
    onsets = np.cumsum(rng.normal(100, 1.5, count)).astype(int)
    pulses[onsets[onsets < count]] = 1
    sound = lfilter([1], [1, -1.7, 0.85], pulses + rng.normal(0, 0.02, count))
    return 0.5 * sound / np.abs(sound).max()


def encode(path, samples, codec, rate, layout):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        stream.codec_context.bit_rate = 64_000
        frame = av.AudioFrame.from_ndarray(samples[None].astype("f4"), format="fltp", layout="mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])


def originals(folder, sounds):
    """Each file's first copy, with `sounds` added to the folder as WAV files that sort first."""
    for number, samples in enumerate(sounds):
        soundfile.write(folder / f"a{number:03}.wav", samples, RATE, "FLOAT")
    dataset = load_dataset(DatasetOptions(audio=folder), labelled=False)
    return same_sounds(fingerprints(dataset), dataset).tolist()


@pytest.mark.parametrize(
    ("suffix", "codec", "rate", "layout"),
    [
        ("mp3", "mp3", 44100, "stereo"),
        ("aac", "aac", 22050, "mono"),
        ("opus", "libopus", 48000, "mono"),
        ("flac", "flac", 8000, "stereo"),
    ],
)
def test_a_quieter_padded_copy_in_another_format_is_found(suffix, codec, rate, layout, tmp_path):
    takes = [vowel(seed) for seed in range(8)]
    for number, take in enumerate(takes):
        encode(
            tmp_path / f"b{number}.{suffix}", 0.3 * np.pad(take, (700, 3000)), codec, rate, layout
        )
    assert originals(tmp_path, takes) == [*range(8), *range(8)]


def test_different_sounds_stay_apart(tmp_path):
    rng, time = np.random.default_rng(0), np.arange(1600) / RATE
    whistle = 0.5 * np.hanning(1600) * np.sin(2 * np.pi * (3000 + 9000 * time) * time)
    room = rng.normal(0, 0.003, round(0.8 * RATE))
    sounds = [vowel(seed) for seed in range(20)]
    sounds += [vowel(seed, 0.05) for seed in range(20, 40)]
    sounds += [vowel(seed) + room for seed in range(40, 50)]
    sounds += [whistle + rng.normal(0, 0.003, 1600) for _ in range(20)]
    sounds += [0.2 + rng.normal(0, 0.001, 1600).cumsum() for _ in range(20)]  # an offset and rumble
    assert originals(tmp_path, sounds) == list(range(len(sounds)))


def test_trills_with_like_spectra_stay_apart(tmp_path):
    rng, time = np.random.default_rng(0), np.linspace(0, 1, 8000)
    pitches = rng.uniform(200, 400, (60, 1)) * (1 + 0.16 * np.sin(30 * time))
    trills = 0.5 * np.sin(2 * np.pi * pitches.cumsum(1) / RATE) + rng.normal(0, 0.02, (60, 8000))
    assert originals(tmp_path, trills) == list(range(60))


def test_a_lossless_copy_is_found_however_brief_or_far_down_the_list(tmp_path):
    sounds = list(np.random.default_rng(1).normal(0, 0.1, (560, 128)))
    assert originals(tmp_path, [*sounds, sounds[3], sounds[555]]) == [*range(560), 3, 555]


def test_silences_are_no_copies(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.r_[vowel(0), np.zeros(RATE)], RATE)
    dataset = load_dataset(DatasetOptions(audio=tmp_path), labelled=False)
    silences = [replace(dataset.clips[0], start=start, end=start + 0.3) for start in (1, 1.3)]
    dataset = replace(dataset, clips=silences, infos=dataset.infos * 2)
    sounds = fingerprints(dataset)
    assert same_sounds(sounds, dataset).tolist() == [0, 1]


def test_copied_rows_are_found_through_rounding_and_gaps():
    rng = np.random.default_rng(2)
    rows, source = rng.normal(size=(50, 6)), rng.integers(50, size=200)
    rows[::7, 1] = np.nan
    found = same_rows(pd.DataFrame(rows[source] + rng.normal(0, 1e-6, (200, 6))))
    assert found.tolist() == [source.tolist().index(row) for row in source]


def test_rows_that_match_by_chance_are_no_copies():
    rng = np.random.default_rng(3)
    symptoms = (rng.normal(size=(300, 1)) + rng.normal(0, 0.3, (300, 20))).round().clip(0, 1)
    for values in (
        rng.integers(3, size=(300, 4)),
        rng.normal(size=(300, 1)),
        np.full((300, 5), np.nan),
    ):
        assert same_rows(pd.DataFrame(values, dtype=float)).tolist() == list(range(300))
    assert np.bincount(same_rows(pd.DataFrame(symptoms))).max() <= 15
