import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import signal
from scipy.io import wavfile

import torchcrowd
from torchcrowd.data.annotations.writing import write_annotations
from torchcrowd.data.audio import Clip, write_wav
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.events import segmenter
from torchcrowd.events.detector import event_table
from torchcrowd.events.repertoire import find_segments
from torchcrowd.events.scoring import Gold, score_events
from torchcrowd.features.options import SegmentOptions
from torchcrowd.grading.detection import Segmentation, detect

RATE = 16_000
SWEEPS = {"rise": (1000, 2500), "fall": (5000, 3000), "flat": (3500, 3550)}


def song(seed, count=30, length=0.1, noise=0.002):
    """Samples, and the table of their calls."""
    rng = np.random.default_rng(seed)
    samples, calls = rng.normal(0, noise, round((3 * count + 1) * length * RATE)), []
    for k in range(count):
        start, seconds = (3 * k + rng.uniform(1, 1.5)) * length, length * rng.uniform(0.8, 1.2)
        label = list(SWEEPS)[k % 3]
        times = np.arange(round(seconds * RATE)) / RATE
        first, last = np.array(SWEEPS[label]) * rng.uniform(0.97, 1.03)
        call = signal.chirp(times, first, seconds, last) * signal.windows.tukey(len(times), 0.1)
        samples[round(start * RATE) :][: len(call)] += rng.uniform(0.1, 0.3) * call
        calls.append(("0", start, start + seconds, label))
    return samples, pd.DataFrame(calls, columns=["item", "start", "end", "label"])


def saved(path, samples, calls):
    write_wav(path, samples, RATE)
    return calls.drop(columns="item").assign(path=path)


def event_f(samples, calls):
    return score_events(torchcrowd.segment([samples], rate=RATE).assign(item="0"), calls)["event_f"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Trained on boxes that are 15 ms too wide."""
    folder = tmp_path_factory.mktemp("calls")
    calls = pd.concat([saved(folder / f"{seed}.wav", *song(seed)) for seed in (1, 2)])
    calls.assign(start=calls.start - 0.015, end=calls.end + 0.015).to_csv(
        folder / "calls.csv", index=False
    )
    torchcrowd.run(
        "train", audio=folder / "calls.csv", folds=0, model="lda", sets=["mfcc"], out=folder / "run"
    )
    return folder / "run"


@pytest.mark.parametrize("length", [0.015, 0.2, 3.0])
def test_the_time_scale_follows_the_sounds(length):
    assert event_f(*song(0, count=9, length=length)) == 1


def test_gain_padding_offset_and_hum_change_nothing():
    samples, calls = song(0)
    assert event_f(samples * 1e-3, calls) == 1
    assert (
        event_f(
            samples + 0.2 + 0.02 * np.sin(np.arange(len(samples)) * 2 * np.pi * 50 / RATE), calls
        )
        == 1
    )
    assert (
        event_f(np.pad(samples, 5 * RATE), calls.assign(start=calls.start + 5, end=calls.end + 5))
        == 1
    )


def test_the_threshold_follows_a_step_in_the_noise():
    samples, calls = song(0, count=150, noise=0.0005)
    samples[15 * RATE : 30 * RATE] += np.random.default_rng(1).normal(0, 0.01, 15 * RATE)
    assert event_f(samples, calls) > 0.99


def test_one_held_tone_between_silences_is_found():
    tone = 0.3 * np.sin(np.arange(2 * RATE))
    found = torchcrowd.segment([np.pad(tone, RATE // 10)], rate=RATE, time_scale=0.1)
    np.testing.assert_allclose(found[["start", "end"]], [[0.1, 2.1]], atol=0.02)


@pytest.mark.parametrize("find", [segmenter.find_sounds, segmenter.find_by_band])
def test_pieces_give_what_the_whole_gives(tmp_path, monkeypatch, find):
    samples, calls = song(0, count=400)
    write_wav(tmp_path / "long.wav", samples, RATE)
    whole = find(Clip("", tmp_path / "long.wav"), 0.1).spans
    monkeypatch.setattr(segmenter, "PIECE_SECONDS", 1.0)
    np.testing.assert_allclose(find(Clip("", tmp_path / "long.wav"), 0.1).spans, whole, atol=0.005)
    np.testing.assert_allclose(whole, calls[["start", "end"]], atol=0.012)


@pytest.mark.parametrize("band", [None, (2000, 2300)])
def test_the_filter_bank_is_scipys_spectrogram_pooled_into_bands(tmp_path, band):
    samples = song(0, count=70)[0] + 0.1  # more than one block, with an offset
    wavfile.write(tmp_path / "a.wav", RATE, samples.astype(np.float32))
    bank = segmenter.FilterBank(Clip("", tmp_path / "a.wav"), band, 128, 48)
    found = np.concatenate(list(bank.blocks()))
    lead = (bank.size - bank.hop) // 2
    padded = np.pad(samples, (lead, bank.size - lead - 1), "reflect")
    window = np.hanning(bank.size + 2)[1:-1]
    _, _, spectra = signal.spectrogram(
        padded, 1, window, noverlap=bank.size - bank.hop, scaling="spectrum", mode="magnitude"
    )
    expected = np.sqrt((window.sum() * spectra.T) ** 2 @ bank.pooling.numpy())
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


def test_threads_find_what_one_thread_does(monkeypatch):
    waves = [song(seed, count=70)[0] for seed in range(3)]
    expected = torchcrowd.segment(waves, rate=RATE), torchcrowd.segment(waves[:1], rate=RATE)
    monkeypatch.setattr("torchcrowd.parallel.thread_count", lambda: 2)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    for table, count in zip(expected, (3, 1), strict=True):
        pd.testing.assert_frame_equal(torchcrowd.segment(waves[:count], rate=RATE), table)


def whistles(*notes, seconds=3.0):
    """Each note is a start, an end, a frequency and an amplitude."""
    samples = np.random.default_rng(0).normal(0, 0.01, round(seconds * RATE))
    for start, end, hertz, amplitude in notes:
        times = np.arange(round((end - start) * RATE)) / RATE
        note = np.sin(2 * np.pi * hertz * times) * signal.windows.tukey(len(times), 0.1)
        samples[round(start * RATE) :][: len(note)] += amplitude * note
    return samples


@pytest.mark.parametrize(
    "notes",
    [
        [(1.0, 1.3, 1500, 0.2), (1.15, 1.45, 5000, 0.1)],
        [(0.5, 2.0, 6000, 0.1), (0.8, 0.95, 2000, 0.2), (1.4, 1.55, 2000, 0.05)],
    ],
)
def test_overlapping_sounds_in_different_bands_get_a_box_each(notes):
    found = torchcrowd.segment([whistles(*notes, (2.5, 2.7, 3000, 0.2))], rate=RATE)
    expected = np.array(notes)
    np.testing.assert_allclose(found[["start", "end"]][:-1], expected[:, :2], atol=0.04)
    assert (expected[:, 2] - found.low_hz[:-1]).between(0, 700).all()
    assert (found.high_hz[:-1] - expected[:, 2]).between(0, 700).all()
    assert found.low_hz.isna().tolist() == [False] * len(notes) + [True]


def test_harmonics_are_one_sound():
    samples = whistles((1, 1.3, 1500, 0.2), (1, 1.3, 3000, 0.2), (1.03, 1.27, 6000, 0.1))
    np.testing.assert_allclose(
        torchcrowd.segment([samples], rate=RATE)[["start", "end"]], [[1, 1.3]], atol=0.03
    )


def test_whistles_fainter_than_the_noise_are_found():
    notes = [(start, start + 0.15, 3000, 0.01) for start in (0.5, 1.5, 2.5)]
    found = torchcrowd.segment([whistles(*notes)], rate=RATE)
    np.testing.assert_allclose(found[["start", "end"]], np.array(notes)[:, :2], atol=0.04)


@pytest.mark.parametrize("flags", [{}, {"time_scale": 0.01}, {"band": (1000, 1500)}])
def test_noise_holds_no_sound(flags):
    assert torchcrowd.segment([whistles(seconds=60)], rate=RATE, **flags).empty


@pytest.mark.parametrize("seed", range(30))
def test_any_recording_gives_sounds_that_lie_in_it_and_can_be_read(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rate = rng.choice([500, 8000, 44_100, 384_000])
    samples = rng.normal(0, rng.choice([0, 1e-4, 0.05]), rng.choice([40, 700, 30_000]))
    for _ in range(rng.integers(6)):
        part = samples[slice(*np.sort(rng.integers(len(samples), size=2)))]
        part[:] = rng.integers(2) * (part + np.sin(rng.uniform(0, 3) * np.arange(len(part))) / 4)
    write_wav(tmp_path / "a.wav", samples, rate)
    band = [None, (rate / 10, rate / 8)][rng.integers(2)]
    sounds = segmenter.find_by_band(Clip("", tmp_path / "a.wav"), band=band)
    starts, ends = sounds.spans.T * rate
    assert (starts >= 0).all() and (ends <= len(samples) + 0.5).all()
    assert (ends - starts >= DatasetOptions.min_samples - 0.5).all()
    assert (np.diff(sounds.boxes) > 0).all() and np.isfinite(sounds.spectra).all()


def test_a_long_vowel_is_one_sound():
    found = torchcrowd.segment([whistles((8, 22, 300, 0.2), seconds=30)], rate=RATE)
    np.testing.assert_allclose(found[["start", "end"]], [[8, 22]], atol=0.6)


def test_other_recordings_do_not_change_a_recordings_sounds():
    quick, slow = song(0, length=0.02)[0], song(1, count=5, length=1.5)[0]
    alone = torchcrowd.segment([quick], rate=RATE)[["item", "start", "end"]]
    together = torchcrowd.segment([quick, slow], rate=RATE)[["item", "start", "end"]]
    assert len(together) == len(alone) + 5 == 35
    pd.testing.assert_frame_equal(together[:30], alone)


def test_a_band_leaves_out_other_sounds():
    samples, calls = song(0)
    found = torchcrowd.segment([samples], rate=RATE, band=(800, 2000)).assign(item="0")
    assert score_events(found, calls[calls.label == "rise"])["recall"] == 1
    with pytest.raises(torchcrowd.InputError, match="reaches 8000 Hz"):
        torchcrowd.segment([samples], rate=RATE, band=(9000, 12000))


def test_segments_are_clustered_scored_exported_and_train_a_model(tmp_path):
    calls = saved(tmp_path / "song.wav", *song(0))
    calls.to_csv(tmp_path / "marks.csv", index=False)
    out = tmp_path / "out"
    flags = {"gold": tmp_path / "marks.csv", "export": ["raven"], "clusters": 3}
    torchcrowd.run("segment", audio=tmp_path / "song.wav", out=out, **flags)
    segments = pd.read_csv(out / "segments.csv")
    assert list(segments) == ["item", "path", "start", "end", "label", "group", "cluster", "digest"]
    assert len(set(zip(segments.label, calls.label, strict=True))) == segments.label.nunique() == 3
    assert json.loads((out / "metrics.json").read_text())["event_f"] == 1
    boxes = pd.read_csv(next(out.glob("annotations/raven/*")), sep="\t")[calls.label == "flat"]
    assert boxes["Low Freq (Hz)"].between(2000, 3500).all()
    assert boxes["High Freq (Hz)"].between(3500, 5000).all()
    torchcrowd.run(
        "train", audio=out / "segments.csv", model="lda", sets=["mfcc"], out=tmp_path / "model"
    )
    predictions = torchcrowd.load(tmp_path / "model").predict(out / "segments.csv")
    pd.testing.assert_frame_equal(
        predictions[["item", "path", "start", "end", "label"]], segments.iloc[:, :5]
    )


def test_noise_alone_gives_empty_tables(tmp_path, model):
    write_wav(tmp_path / "noise.wav", np.random.default_rng(0).normal(0, 0.01, 5 * RATE), RATE)
    with pytest.warns(UserWarning, match="Nothing stands out"):
        torchcrowd.run(
            "segment", audio=tmp_path / "noise.wav", export=["raven"], out=tmp_path / "a"
        )
    torchcrowd.run(
        "predict", run=model, audio=tmp_path / "noise.wav", detect=True, out=tmp_path / "b"
    )
    assert pd.read_csv(tmp_path / "a/segments.csv").empty
    assert pd.read_csv(tmp_path / "b/events.csv").empty
    assert pd.read_csv(tmp_path / "b/recordings.csv").sounds.tolist() == [0]


def test_detection_labels_calls_as_they_were_drawn_and_rejects_a_stranger(tmp_path, model):
    samples, calls = song(3)
    buzz = 0.2 * signal.square(np.arange(1600) * 2 * np.pi * 200 / RATE)
    samples = np.r_[samples, buzz, samples[:1000]]
    saved(tmp_path / "new.wav", samples, calls).to_csv(tmp_path / "marks.csv", index=False)
    flags = {"gold": tmp_path / "marks.csv", "export": ["textgrid"], "out": tmp_path / "out"}
    torchcrowd.run("predict", run=model, audio=tmp_path / "new.wav", detect=True, **flags)
    events = pd.read_csv(tmp_path / "out/events.csv")
    assert list(events)[:5] == ["item", "start", "end", "label", "confidence"]
    assert events.label.tolist() == calls.label.tolist()
    np.testing.assert_allclose(events.start, calls.start - 0.015, atol=0.005)
    assert len(pd.read_csv(tmp_path / "out/rejected.csv")) == 1
    assert json.loads((tmp_path / "out/metrics.json").read_text())["labelled_event_f"] == 1
    assert pd.read_csv(tmp_path / "out/recordings.csv").n_rise.tolist() == [10]
    assert len(torchcrowd.load(model).detect([samples], rate=RATE, reject=False)) == 31

    page = torchcrowd.run("listen", run=tmp_path / "out", count=1, out=tmp_path / "page")
    step = json.loads((page / "metrics.json").read_text())["next_step"]
    assert step.endswith(f"--audio {model.parent / 'calls.csv'} --labels SAVED.csv")
    assert " seconds of sound" in (page / "report.html").read_text("utf-8")


def test_an_unheard_stretch_of_gold_is_not_scored(tmp_path):
    audio, marks = tmp_path / "new.wav", tmp_path / "marks.csv"
    calls = saved(audio, *song(3))
    skipped = calls[10:11].assign(end=calls.end[19], label="unheard")
    pd.concat([calls[:10], skipped, calls[21:]]).to_csv(marks, index=False)
    run = torchcrowd.run("segment", audio=audio, gold=marks, out=tmp_path / "run")
    metrics = json.loads((run / "metrics.json").read_text())
    assert (metrics["precision"], metrics["recall"]) == (19 / 20, 1)


def test_python_gives_all_that_the_commands_give(tmp_path, model):
    samples, calls = song(3)
    buzz = 0.2 * signal.square(np.arange(1600) * 2 * np.pi * 200 / RATE)
    audio, marks = tmp_path / "new.wav", tmp_path / "marks.csv"
    saved(audio, np.r_[samples, buzz, samples[:1000]], calls)[2:].to_csv(marks, index=False)
    flags = {"audio": audio, "gold": marks, "export": ["textgrid"]}
    segmented = torchcrowd.run("segment", out=tmp_path / "a", **flags)
    detected = torchcrowd.run("predict", run=model, detect=True, out=tmp_path / "b", **flags)

    dataset = load_dataset(DatasetOptions(audio=audio), labelled=False)
    gold = Gold(marks, dataset.clips, dataset.infos)
    segments, _ = find_segments(dataset, SegmentOptions())
    detections = torchcrowd.load(model).scan(dataset)
    for run, sounds, right in (
        (segmented, segments, 28 / 31),
        (detected, detections.sounds, 28 / 30),
    ):
        scores = gold.score(sounds, labelled=run == detected)
        assert scores["precision"] == right
        assert scores.items() <= json.loads((run / "metrics.json").read_text()).items()
        (grid,) = write_annotations(sounds, tmp_path / "python", ["textgrid"])
        assert grid.read_text() == (run / "annotations/textgrid" / grid.name).read_text()
    for name, table in {
        "events": event_table(detections.events),
        "rejected": event_table(detections.rejected),
        "recordings": detections.recordings,
    }.items():
        written = pd.read_csv(detected / f"{name}.csv", keep_default_na=False)
        pd.testing.assert_frame_equal(
            table, written.drop(columns="digest", errors="ignore"), check_dtype=False
        )


def test_any_classifier_can_label_the_sounds_of_one_channel(tmp_path):
    samples, calls = song(0, count=6)
    wavfile.write(tmp_path / "a.wav", RATE, np.c_[song(1, count=6, noise=0.2)[0], samples])
    (tmp_path / "m.csv").write_text("item,path,channel\na,a.wav,2\n")
    dataset = load_dataset(DatasetOptions(audio=tmp_path / "m.csv"), labelled=False)

    def classify(sounds):
        assert {clip.channel for clip in sounds.clips} == {1}
        return pd.DataFrame({"item": sounds.items, "label": calls.label}), np.arange(6) == 4

    events, rejected = detect(dataset, Segmentation(0.1, 0.03), classify)
    assert score_events(events, calls.assign(item="a"), labelled=True)["recall"] == 5 / 6
    assert rejected.event.tolist() == ["a_0005"]
    assert set(events.channel) == {1}
    assert set(event_table(events).channel) == {2}
    assert set(torchcrowd.segment(tmp_path / "m.csv").channel) == {2}


def test_a_stored_grader_gives_a_row_per_vowel_and_a_summary(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "v1"
    rate = 16_000
    vowels = [
        torchcrowd.data.audio.read_audio(Clip("", stored / f"audio/{n}.wav"), rate)
        for n in ("clear", "hoarse")
    ]
    session = np.concatenate([np.pad(vowel, rate) for vowel in vowels])
    write_wav(
        tmp_path / "visit.wav",
        session + np.random.default_rng(0).normal(0, 1e-4, len(session)),
        rate,
    )
    flags = {"detect": True, "reject": False, "out": tmp_path / "out"}
    torchcrowd.run("predict", run=stored / "models/voices", audio=tmp_path / "visit.wav", **flags)
    events, summary = (
        pd.read_csv(tmp_path / "out" / name) for name in ("events.csv", "recordings.csv")
    )
    assert len(events) == 2
    assert events.expected[0] < events.expected[1]
    assert summary.expected.tolist() == pytest.approx([events.expected.mean()])


def test_annotations_score_a_copy_of_their_recording_but_not_a_namesake(tmp_path):
    for folder in ("copy", "other"):
        (tmp_path / folder).mkdir()
    saved(tmp_path / "song.wav", *song(0)).to_csv(tmp_path / "marks.csv", index=False)
    saved(tmp_path / "copy/song.wav", *song(0))
    saved(tmp_path / "other/song.wav", *song(1, count=9))
    torchcrowd.run(
        "segment", audio=tmp_path / "copy", gold=tmp_path / "marks.csv", out=tmp_path / "out"
    )
    assert json.loads((tmp_path / "out/metrics.json").read_text())["event_f"] == 1
    with pytest.raises(torchcrowd.InputError, match="no span lies in a recording"):
        torchcrowd.run(
            "segment", audio=tmp_path / "other", gold=tmp_path / "marks.csv", out=tmp_path / "none"
        )


def scores_of(command, folder, gold, **flags):
    """Precision and recall."""
    if isinstance(gold, pd.DataFrame):
        gold.to_csv(folder / "gold.csv", index=False)
        gold = "gold.csv"
    out = folder / f"out{len(list(folder.glob('out*')))}"
    torchcrowd.run(command, audio=folder / "audio", gold=folder / gold, out=out, **flags)
    metrics = json.loads((out / "metrics.json").read_text())
    return metrics["precision"], metrics["recall"]


@pytest.fixture
def marks(tmp_path):
    """Of the 6 calls in a.wav. There are 3 more in b.wav, and 9 in c.wav."""
    (tmp_path / "audio").mkdir()
    counts = {"a": 6, "b": 3, "c": 9}
    tables = {
        name: saved(tmp_path / f"audio/{name}.wav", *song(count, count))
        for name, count in counts.items()
    }
    return tables["a"]


def test_a_recording_that_was_found_empty_counts_and_one_that_was_not_checked_does_not(
    tmp_path, marks
):
    empty = pd.DataFrame({"path": ["audio/b.wav"]})
    assert scores_of("segment", tmp_path, marks) == (1, 1)
    assert scores_of("segment", tmp_path, pd.concat([marks, empty])) == (6 / 9, 1)
    assert scores_of("segment", tmp_path, pd.concat([marks, empty]).drop(columns="label")) == (
        6 / 9,
        1,
    )
    assert scores_of("segment", tmp_path, empty.reindex(columns=marks.columns)) == (0, None)
    marks.drop(columns="path").to_csv(tmp_path / "a.txt", sep="\t", header=False, index=False)
    (tmp_path / "b.txt").touch()
    assert scores_of("segment", tmp_path, "*.txt") == (6 / 9, 1)
    for whole_files in (empty, pd.concat([marks, empty.assign(label="rise")])):
        with pytest.raises(torchcrowd.InputError, match="no start or end"):
            scores_of("segment", tmp_path, whole_files)


def test_marks_in_another_unit_are_refused(tmp_path, marks):
    with pytest.raises(torchcrowd.InputError, match="after their recording's end"):
        scores_of("segment", tmp_path, marks.assign(start=marks.start * 1000, end=marks.end * 1000))


def test_each_annotator_is_scored_against_on_the_recordings_they_checked(tmp_path, marks):
    later = marks.assign(start=marks.start + 0.005, end=marks.end + 0.005)
    both = pd.concat([marks.assign(annotator="ann"), later[:4].assign(annotator="bob")])
    assert scores_of("segment", tmp_path, both) == ((6 + 4) / (6 + 6), 1)
    empty = pd.DataFrame({"path": ["audio/b.wav"], "annotator": "bob"})
    assert scores_of("segment", tmp_path, pd.concat([both, empty])) == (10 / 15, 1)
    unnamed = both.rename(columns={"annotator": "who"})
    with pytest.raises(torchcrowd.InputError, match="4 sounds are marked twice"):
        scores_of("segment", tmp_path, unnamed)
    assert scores_of("segment", tmp_path, unnamed, rename={"who": "annotator"}) == (10 / 12, 1)
    for name, own in (("ann", marks), ("bob", later)):
        own.drop(columns="path").to_csv(
            tmp_path / f"a.{name}.txt", sep="\t", header=False, index=False
        )
    with pytest.raises(torchcrowd.InputError, match="one annotator's files"):
        scores_of("segment", tmp_path, "*.txt")


def test_a_background_class_is_no_false_alarm_but_another_unmarked_class_is(tmp_path, marks, model):
    calls = pd.read_csv(model.parent / "calls.csv").replace({"flat": "Noise"})
    calls.to_csv(tmp_path / "calls.csv", index=False)
    torchcrowd.run(
        "train",
        audio=tmp_path / "calls.csv",
        folds=0,
        model="lda",
        sets=["mfcc"],
        out=tmp_path / "run",
    )
    targets, flags = marks[marks.label != "flat"], {"detect": True, "reject": False}
    assert scores_of("predict", tmp_path, targets, run=tmp_path / "run", **flags) == (1, 1)
    with pytest.warns(UserWarning, match="marks no flat.*--background"):
        assert scores_of("predict", tmp_path, targets, run=model, **flags) == (4 / 6, 1)
    assert scores_of("predict", tmp_path, marks[:4], run=model, background=["flat"], **flags) == (
        3 / 4,
        1,
    )


def test_a_grader_of_vowels_rejects_a_sweep_and_keeps_a_long_vowel(tmp_path):
    rng = np.random.default_rng(0)

    def vowel(breath, seconds=0.6):
        times = np.arange(round(seconds * RATE)) / RATE
        return 0.1 * signal.sawtooth(2 * np.pi * rng.uniform(100, 200) * times) + rng.normal(
            0, breath, len(times)
        )

    grades = np.arange(36) % 3
    for k, grade in enumerate(grades):
        write_wav(tmp_path / f"{k}.wav", vowel(0.003 * 3**grade), RATE)
    pd.DataFrame({"path": [f"{k}.wav" for k in range(36)], "label": grades}).to_csv(
        tmp_path / "m.csv", index=False
    )
    flags = {"scale": "ordinal", "model": "lda", "sets": ["mfcc"], "folds": 0}
    torchcrowd.run("train", audio=tmp_path / "m.csv", out=tmp_path / "run", **flags)
    sweep = 0.1 * signal.chirp(np.arange(RATE) / RATE, 300, 1, 4000)
    visit = np.concatenate(
        [np.pad(sound, RATE) for sound in (vowel(0.003), sweep, vowel(0.027, seconds=4))]
    )
    events = torchcrowd.load(tmp_path / "run").detect(
        [visit + rng.normal(0, 1e-4, len(visit))], rate=RATE
    )
    assert events.label.tolist() == [0, 2]
    np.testing.assert_allclose(events.end - events.start, [0.6, 4], atol=0.15)
