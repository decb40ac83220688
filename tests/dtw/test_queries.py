"""Silence around a query, the volume of any recording, and frequency boxes."""

import numpy as np
import pandas as pd
import pytest
import soundfile

from torchcrowd.data.audio import AudioInfo, Clip
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.voices import RATE, synthesise_vowel
from torchcrowd.dtw.tracks import sound_extent
from torchcrowd.errors import InputError
from torchcrowd.features.frames import frames_of_files, log_mel_spectra
from torchcrowd.features.options import FrameOptions
from torchcrowd.features.spectral import MfccFrames
from torchcrowd.parallel import Runtime
from torchcrowd.retrieval.bands import choose_frames, share_bands

RAVEN = (
    "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq "
    "(Hz)\tAnnotation\n"
)
BOXES = {"high": (8500, 11500), "low": (1000, 3000)}
CALL_SECONDS = 0.25


def save(path, samples, rate=RATE):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, samples, rate, "FLOAT")
    return path


def word(rng, number):
    tracts = np.exp(np.random.default_rng(number).permutation(np.linspace(-0.7, 0.7, 7)))
    return np.concatenate(
        [synthesise_vowel(rng, pitch=130, tract=tract, seconds=0.08, noise=0.1) for tract in tracts]
    )


def pad(kind, seconds, rng):
    samples = rng.normal(0, {"zeros": 0, "hiss": 3e-3}.get(kind, 3e-4), round(seconds * RATE))
    if kind == "click":
        samples[len(samples) // 2] = 1
    if kind == "tone in zeros":
        samples[: len(samples) // 2] = 0
    return samples


def utterances(folder, gains):
    """Each has word 0 at 0.5 s, then word 1."""
    rng = np.random.default_rng(0)
    for k, gain in enumerate(gains):
        parts = [
            pad("tone", 0.5, rng),
            word(rng, 0),
            pad("tone", 0.5, rng),
            word(rng, 1),
            pad("tone", 0.5, rng),
        ]
        save(folder / f"u{k}.wav", gain * np.concatenate(parts))
    return folder


@pytest.mark.parametrize("kind", ["tone", "hiss", "zeros", "click", "tone in zeros"])
@pytest.mark.parametrize("seconds", [0, 0.3, 2])
def test_trimming_finds_the_words_edges(kind, seconds, tmp_path):
    rng = np.random.default_rng(1)
    silence = pad(kind, seconds, rng) if seconds else []
    path = save(tmp_path / "q.wav", 0.01 * np.r_[silence, word(rng, 0), silence[::-1]])
    (spectrum,) = log_mel_spectra([Clip("q", path)], FrameOptions(rate=RATE))
    assert np.array(sound_extent(spectrum)) / 100 == pytest.approx(
        [seconds, seconds + 0.56], abs=0.035
    )


def test_steady_sounds_and_trains_of_clicks_are_kept_whole():
    steady = np.random.default_rng(0).normal(0, 0.3, (200, 26))
    assert sound_extent(steady) == (0, 200) and sound_extent(steady[:1]) == (0, 1)
    assert sound_extent(np.zeros((9, 26))) == (0, 9)
    for start in range(50, 150, 10):
        steady[start : start + 3] += 8
    assert sound_extent(steady) == (50, 143)


def test_a_padded_quiet_query_finds_what_a_tight_one_does(command, tmp_path):
    rng = np.random.default_rng(1)
    spoken, audio = word(rng, 0), utterances(tmp_path / "audio", [1] * 4)
    save(tmp_path / "queries/tight.wav", spoken)
    for kind in ("click", "zeros"):
        # Longer than a query may be, until it is trimmed.
        save(
            tmp_path / f"queries/{kind}.wav",
            0.03 * np.r_[pad(kind, 0.5, rng), spoken, pad(kind, 61, rng)],
        )
    hits = pd.read_csv(
        command("search", queries=tmp_path / "queries", audio=audio, top_k=4) / "hits.csv"
    )
    assert hits.groupby("query")["item"].nunique().tolist() == [4, 4, 4]
    np.testing.assert_allclose(hits[["start", "end"]], [[0.5, 1.06]] * 12, atol=0.06)


@pytest.mark.parametrize(("job", "table"), [("search", "hits.csv"), ("discover", "pairs.csv")])
def test_results_do_not_depend_on_the_recordings_volumes(job, table, command, tmp_path):
    found = []
    for name, gains in {"even": [1, 1, 1, 1], "uneven": [0.03, 1, 0.01, 2]}.items():
        audio = utterances(tmp_path / name, gains)
        flags = {"queries": audio / "u0.wav"} if job == "search" else {}
        found.append(pd.read_csv(command(job, audio=audio, report_audio=False, **flags) / table))
    assert len(found[0]) >= 4
    pd.testing.assert_frame_equal(
        *(each.drop(columns=["path", "digest"], errors="ignore") for each in found), atol=1e-3
    )


def test_an_encoder_hears_every_recording_at_one_volume(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHCROWD_CACHE", str(tmp_path))
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    front = {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, **front)).save_pretrained(
        tmp_path / "tiny"
    )
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path / "tiny")
    spoken = word(np.random.default_rng(0), 0)
    paths = [save(tmp_path / f"{gain}.wav", gain * spoken) for gain in (1, 0.001)]
    loud, quiet = frames_of_files(
        paths, FrameOptions(rate=RATE, encoder=str(tmp_path / "tiny")), Runtime(device=device)
    )
    np.testing.assert_allclose(loud.values, quiet.values, atol=1e-3)
    # Kept in half precision.
    np.testing.assert_allclose(loud.log_energy - quiet.log_energy, np.log(1e6), atol=1e-2)


@pytest.fixture(scope="module")
def birds(tmp_path_factory):
    """Songs in which two birds each sweep up and down their own band, over one another.

    The upward calls' times.
    """
    folder, rng, rate, rows = tmp_path_factory.mktemp("birds"), np.random.default_rng(0), 44100, []
    size = round(CALL_SECONDS * rate)
    for song in range(3):
        samples = rng.normal(0, 2e-3, 4 * rate)
        for label, (low, high) in BOXES.items():
            for k, upward in enumerate(rng.permutation([True, True, False, False])):
                start, hertz = (
                    0.2 + 0.9 * k + rng.uniform(0, 0.3),
                    np.linspace(low + 200, high - 200, size),
                )
                call = (
                    np.sin(2 * np.pi * np.cumsum(hertz if upward else hertz[::-1]) / rate)
                    * np.hanning(size) ** 0.3
                )
                samples[round(start * rate) :][:size] += call * (0.02 if label == "high" else 0.3)
                rows += [(f"song{song}", label, start)] if upward else []
        save(folder / f"audio/song{song}.wav", samples, rate)
    calls = pd.DataFrame(rows, columns=["item", "query", "start"])
    boxes = [
        f"{k}\tSpectrogram "
        f"1\t1\t{start}\t{start + CALL_SECONDS}\t{BOXES[label][0]}\t{BOXES[label][1]}\t{label}\n"
        for k, (label, start) in enumerate(calls.groupby("query").start.first().items(), 1)
    ]
    (folder / "song0.selections.txt").write_text(RAVEN + "".join(boxes))
    return folder, calls


def assert_finds(hits, calls):
    found, expected = (table.sort_values(["query", "item", "start"]) for table in (hits, calls))
    assert found["item"].tolist() == expected["item"].tolist()
    np.testing.assert_allclose(found.start, expected.start, atol=0.06)


def test_each_box_sets_its_band_and_the_results_carry_it(birds, command, tmp_path):
    folder, calls = birds
    flags = {"audio": folder / "audio", "top_k": 6, "report_audio": False}
    run = command(
        "search", queries=folder / "song0.selections.txt", export="[raven,audacity]", **flags
    )
    hits = pd.read_csv(run / "hits.csv")
    assert_finds(hits, calls)
    assert list(zip(hits.low_hz, hits.high_hz, strict=True)) == [
        BOXES[query] for query in hits["query"]
    ]
    for name in ("review.csv", "annotations/raven/*.txt", "annotations/audacity/*.txt"):
        manifest = read_manifest(run / name, AudioOptions(audio=folder / "audio"))
        assert [(clip.low, clip.high) for clip in manifest.clips] == [
            BOXES[label] for label in manifest.table.label
        ]

    review = pd.read_csv(run / "review.csv").query("label == 'high'")[1:2].assign(verdict="yes")
    review.to_csv(tmp_path / "judged.csv", index=False)
    again = command("search", queries=tmp_path / "judged.csv", **flags)
    assert_finds(pd.read_csv(again / "hits.csv"), calls.query("query == 'high'"))


def test_discovery_listens_within_its_clips_boxes(birds, command, tmp_path):
    folder, calls = birds
    songs = pd.DataFrame(
        {"path": sorted((folder / "audio").iterdir()), "low_hz": 8500, "high_hz": 11500}
    )
    songs.assign(item=[path.stem for path in songs.path]).to_csv(
        tmp_path / "songs.csv", index=False
    )
    terms = pd.read_csv(
        command("discover", audio=tmp_path / "songs.csv", min_seconds=0.15) / "terms.csv"
    )
    both = terms.merge(calls.query("query == 'high'"), left_on="recording", right_on="item")
    upward = both[(both.start_x - both.start_y).abs() < 0.1]
    assert len(upward) == 6 and upward.label.nunique() == 1 and set(terms.low_hz) == {8500}


def test_a_box_that_cannot_be_heard_is_refused_with_its_cause(birds, command, tmp_path):
    folder, _ = birds
    flags = {"queries": folder / "song0.selections.txt", "audio": folder / "audio", "refused": True}
    assert "--rate is too low" in command("search", rate=16000, **flags)
    save(tmp_path / "phone.wav", np.random.default_rng(0).normal(0, 0.1, 8000), 8000)
    (tmp_path / "mixed.csv").write_text(f"item,path\na,{folder}/audio/song0.wav\nphone,phone.wav\n")
    (tmp_path / "q.csv").write_text(
        f"path,start,end,low_hz,high_hz\n{folder}/audio/song0.wav,0,1,8500,11500\n"
    )
    flags |= {"queries": tmp_path / "q.csv", "audio": tmp_path / "mixed.csv"}
    assert "the rate of phone is too low" in command("search", **flags)
    assert "Drop --encoder" in command("search", encoder=tmp_path, **flags)


def test_ultrasound_is_heard_at_its_own_rate_and_in_short_frames(command, tmp_path):
    rate, rng = 192_000, np.random.default_rng(0)
    sweep = 0.3 * np.sin(2 * np.pi * np.cumsum(np.linspace(70e3, 30e3, rate // 100)) / rate)
    night = rng.normal(0, 1e-3, rate)
    for start, call in {0.1: sweep, 0.3: sweep[::-1], 0.5: sweep, 0.7: sweep[::-1]}.items():
        night[round(start * rate) :][: len(call)] += call
    query = rng.normal(0, 1e-3, rate // 10)
    query[rate // 20 :][: len(sweep)] += sweep
    flags = {
        "queries": save(tmp_path / "q.wav", query, rate),
        "audio": save(tmp_path / "night.wav", night, rate),
    }
    hits = pd.read_csv(command("search", top_k=2, **flags) / "hits.csv")
    np.testing.assert_allclose(sorted(hits.start), [0.1, 0.5], atol=0.005)


def test_the_chosen_frames_resolve_any_band():
    rng = np.random.default_rng(0)
    for rate in rng.choice([8000, 22050, 48000, 250_000], 100).tolist():
        low = rng.uniform(0, 0.3) * rate
        options = FrameOptions(rate=rate, band=(low, low + rate * 10 ** rng.uniform(-2.7, -0.7)))
        chosen = choose_frames(
            options, 10 ** rng.uniform(-0.3, 1) * 8000 / rate, [AudioInfo(rate, 1, 1.0)]
        )
        assert len(MfccFrames(chosen).names) >= 12  # it refuses empty mel bands
    with pytest.raises(InputError, match="in Hz, not kHz"):
        choose_frames(FrameOptions(band=(8.5, 11.5)), 0.3, [AudioInfo(44100, 1, 1.0)])
    assert choose_frames(FrameOptions(), 0.3, [AudioInfo(44100, 1, 1.0)]) == FrameOptions()


def test_only_like_boxes_share_an_analysis():
    boxes = {"a": (2000, 4000), "b": (8000, 9000), "c": None, "d": (2200, 4500), "e": (0, 12000)}
    assert sorted(share_bands(boxes)) == [["a", "d"], ["b"], ["c"], ["e"]]


def test_a_manifests_frequency_bounds(tmp_path):
    def boxes(text):
        (tmp_path / "m.csv").write_text(text)
        return [
            (clip.low, clip.high)
            for clip in read_manifest(tmp_path / "m.csv", AudioOptions()).clips
        ]

    assert boxes("path,Low Freq (Hz),High Freq (Hz)\na.wav,0,900\nb.wav,,\n") == [
        (None, 900),
        (None, None),
    ]
    assert boxes("path,low,high\na.wav,yes,no\n") == [(None, None)]
    with pytest.raises(InputError, match="900 to 100 Hz is impossible"):
        boxes("path,low_hz,high_hz\na.wav,900,100\n")
