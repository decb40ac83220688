import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from scipy import signal
from tiny_birdnet import write_tiny_birdnet

import torchcrowd
from torchcrowd.data.audio import write_wav
from torchcrowd.data.spans import overlaps
from torchcrowd.data.storage import load_bundle, save_bundle
from torchcrowd.events import fitting, learning, network
from torchcrowd.events.detector import Probe, join_candidates, name_candidates
from torchcrowd.events.scoring import score_events
from torchcrowd.nn import CallDetector, CrowdLoss

RATE = 8000
SWEEPS = {"rise": (600, 1200), "fall": (2400, 1600), "unwanted": (900, 905)}


def record(path, seed, count=24, scale=1.0):
    """Writes calls in noise, and gives the marks of the two wanted kinds. `scale` slows it down."""
    rng = np.random.default_rng(seed)
    samples, marks = rng.normal(0, 0.01, round((count + 1) * 0.3 * RATE)), []
    for k in range(count):
        start, seconds = 0.3 * k + rng.uniform(0.1, 0.2), rng.uniform(0.08, 0.12)
        label = list(SWEEPS)[k % 3]
        times = np.arange(round(seconds * RATE)) / RATE
        call = signal.chirp(times, SWEEPS[label][0], seconds, SWEEPS[label][1])
        samples[round(start * RATE) :][: len(call)] += rng.uniform(0.05, 0.2) * call
        marks.append((str(path), scale * start, scale * (start + seconds), label))
    write_wav(path, samples, round(RATE / scale))
    return pd.DataFrame(marks, columns=["path", "start", "end", "label"]).query(
        "label != 'unwanted'"
    )


def saved(folder, *marks):
    pd.concat(marks).to_csv(folder / "marks.csv", index=False)
    return folder / "marks.csv"


def train(folder, *marks, **flags):
    return torchcrowd.train_detector(saved(folder, *marks), **{"steps": 1, "device": "cpu"} | flags)


def weights(training):
    return torch.cat([part.flatten() for part in training.detector.network.state_dict().values()])


@pytest.fixture(scope="module", autouse=True)
def small_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "CROPS", 4)
        patch.setattr(fitting, "CROP_FRAMES", 96)
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Only the first quarter of the longest recording is marked."""
    folder = tmp_path_factory.mktemp("marked")
    marks = [record(folder / f"{seed}.wav", seed) for seed in range(3)]
    begun = record(folder / "long.wav", 3, count=96).head(16)
    audio = saved(folder, *marks, begun)
    return torchcrowd.run("train", audio=audio, detect=True, steps=80, out=folder / "run")


def test_it_finds_and_names_the_marked_kinds_alone(run, command, tmp_path):
    (tmp_path / "new").mkdir()
    truth = record(tmp_path / "new/song.wav", 9, count=120).assign(item="song")  # two windows
    write_wav(tmp_path / "new/noise.wav", np.random.default_rng(0).normal(0, 0.01, 40_000), RATE)
    out = command("predict", run, audio=tmp_path / "new", detect=True, export="raven")

    events = pd.read_csv(out / "events.csv")
    assert score_events(events, truth, labelled=True)["event_f"] > 0.95
    chances = pd.read_csv(out / "recordings.csv", index_col="item")[["p_fall", "p_rise"]]
    assert chances.loc["song"].min() > 0.6 and chances.loc["noise"].max() < 0.3
    detector = torchcrowd.load(run)
    assert detector.detect(tmp_path / "new").start.tolist() == events.start.tolist()
    assert detector.detect(tmp_path / "new", threshold=1).empty
    assert "--detect true" in command("predict", run, audio=tmp_path / "new", refused=True)


def test_a_span_of_a_recording_keeps_the_recordings_times(run, tmp_path):
    truth = record(tmp_path / "song.wav", 9).assign(item="part").query("start > 3")
    (tmp_path / "part.csv").write_text("item,path,start,end\npart,song.wav,3,7.4\n")
    assert score_events(torchcrowd.load(run).detect(tmp_path / "part.csv"), truth)["event_f"] > 0.9


def test_the_run_says_what_was_used_and_how_well_it_does(run):
    stretches = pd.read_csv(run / "stretches.csv")
    assert stretches.end.tolist() == pytest.approx([7.5, 7.5, 7.5, 6.85], abs=0.1)
    assert stretches.held_out.sum() == 2
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["labelled_event_f"] > 0.9 and "long.wav 0.0-6." in " ".join(metrics["notes"])
    assert pd.read_csv(run / "classes.csv").marks.tolist() == [16, 16]
    assert "false alarms an hour" in (run / "report.html").read_text(encoding="utf-8")


def test_the_report_draws_misses_and_false_alarms(command, tmp_path):
    marks = record(tmp_path / "a.wav", 0).assign(label="<i>$")
    brief = marks.index[::3]  # an untrained detector's events are far too long for these
    marks.loc[brief, "end"] = marks.start[brief] + 0.005
    out = command("train", audio=saved(tmp_path, marks), detect=True, steps=1)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "Misses" in page and "<i>$" not in page and "parts of it are held out" in page


def test_what_is_known_of_a_recording(tmp_path):
    late = record(tmp_path / "late.wav", 0, count=60).query("start > 9")
    checked = record(tmp_path / "checked.wav", 1, count=60).head(4)
    record(tmp_path / "empty.wav", 2, count=0)
    blanks = pd.DataFrame({"path": [tmp_path / "checked.wav", tmp_path / "empty.wav"]})
    judged = record(tmp_path / "survey.wav", 3).head(2).assign(verdict=["yes", "no"])
    overruled = checked[:1].assign(verdict="no")
    training = train(
        tmp_path, late, checked, blanks, verdicts=pd.concat([judged, overruled]), folds=2
    )

    expected = [(late.start.min(), 18.3), (0, 18.3), (0, 0.3)]
    expected += pd.concat([judged, overruled])[["start", "end"]].values.tolist()
    assert np.allclose(training.known[["start", "end"]], expected)
    calls = [*late.start, *checked.start[1:], judged.start.iloc[0]]
    assert sorted(training.marks.start) == pytest.approx(sorted(calls))


@pytest.mark.parametrize(
    ("unheard", "heard"),
    [
        ({"ann": (3, 5)}, [(0, 3), (5, 7.5)]),
        ({"ann": (3, 5), "ben": (4, 99)}, [(0, 4), (5, 7.5)]),
        ({"ann": (3, 5), "ben": (5, 6)}, [(0, 7.5)]),
    ],
)
def test_what_nobody_heard_is_neither_background_nor_a_class(unheard, heard, tmp_path):
    calls, marks = record(tmp_path / "a.wav", 0), []
    for name, (start, end) in unheard.items():
        skipped = calls[:1].assign(start=start, end=end, label="unheard")
        own = pd.concat([calls[(calls.end < start) | (calls.start > end)], skipped])
        marks.append(own.assign(annotator=name))
    training = train(tmp_path, *marks)
    starts, ends = set(training.known.start), set(training.known.end)
    assert list(zip(sorted(starts - ends), sorted(ends - starts), strict=True)) == heard
    assert training.detector.labels == ["fall", "rise"]


def test_one_recordings_channels_and_verdicts_are_held_out_with_its_parts(tmp_path):
    path = tmp_path / "a.wav"
    marks = record(path, 0)
    samples, _ = soundfile.read(path)
    soundfile.write(path, np.c_[samples, samples / 2], RATE)
    channels = marks.assign(channel=1), marks.assign(channel=2)
    known = train(tmp_path, *channels, verdicts=marks.assign(channel=0, verdict="yes")).known
    pairs = overlaps(known, known, ["path"])
    assert known.fold[pairs["first"]].tolist() == known.fold[pairs.second].tolist()
    assert known.fold.nunique() > 1


def test_a_second_round_keeps_the_band_of_the_drawn_marks(tmp_path):
    drawn = record(tmp_path / "drawn.wav", 0).assign(low_hz=600, high_hz=2400)
    confirmed = record(tmp_path / "survey.wav", 1).assign(verdict="yes")
    network = train(tmp_path, drawn, verdicts=confirmed).detector.network
    assert network.settings["band"] == pytest.approx([0.8 * 600, 1.25 * 2400])


def test_nothing_is_learnt_from_unknown_or_held_out_frames(tmp_path):
    marks = record(tmp_path / "a.wav", 0).assign(kind=1)
    known = pd.DataFrame({"start": [0, 2], "end": [2, 4], "fold": [0, 1]})

    def fitted(marks):
        with fitting.seeded(0, torch.device("cpu")):
            module = CallDetector(1, RATE, 0.1, (100, 4000), width=12)
            frames = fitting.Frames(tmp_path / f"levels{len(marks)}")
            frames.add(
                module, learning.span_clips(marks[["path"]].assign(item="0"))[0], marks, known
            )
            frames.finish(torch.device("cpu"))
            fit = fitting.Fit(module, frames, 1, 10)
            for _ in range(4):
                fit.step()
        return module.head.weight

    assert torch.equal(fitted(marks), fitted(marks.query("start < 2")))
    assert not torch.equal(fitted(marks.query("start < 2.2")), fitted(marks.query("start < 1")))


@pytest.mark.parametrize("scale", [1 / 48, 1, 32])
def test_its_scales_come_from_the_marks(scale, tmp_path):
    module = train(tmp_path, record(tmp_path / "a.wav", 0, scale=scale)).detector.network
    low, high = module.settings["band"]
    assert module.rate == round(RATE / scale) and 100 < low * scale < 600 < 2400 < high * scale
    assert 7.5 < module.typical_frames < 50


def test_a_recording_that_does_not_reach_the_band_is_warned_of(tmp_path):
    marks, empty = record(tmp_path / "a.wav", 0), tmp_path / "empty.wav"
    write_wav(empty, np.random.default_rng(0).normal(0, 0.01, RATE), RATE // 2)
    blank, warnings = pd.DataFrame({"path": [empty]}), []
    train(tmp_path, marks, blank, band=(300, RATE / 5), warn=warnings.append)
    assert not warnings
    train(tmp_path, marks, blank, band=(300, RATE / 2), warn=warnings.append)
    assert len(warnings) == 1 and f"do not reach ({empty})" in warnings[0]


def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "SAVING_SECONDS", 0)
    monkeypatch.setattr(fitting, "ROUND_STEPS", 2)
    marks, seen = record(tmp_path / "a.wav", 0), []

    def die(stage, done, total):
        if (stage, done) == ("Training", 4):
            raise KeyboardInterrupt

    flags = {"steps": 6, "checkpoints": tmp_path / "scratch"}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, marks, progress=die, **flags)
    state = torch.get_rng_state()
    resumed = train(tmp_path, marks, progress=lambda *step: seen.append(step), **flags)
    assert [done for stage, done, _ in seen if stage == "Training"] == [4, 6]
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(weights(resumed), weights(train(tmp_path, marks, steps=6)))
    assert not torch.equal(weights(resumed), weights(train(tmp_path, marks, steps=6, seed=1)))


def test_groups_and_copies_are_held_out_whole(tmp_path):
    marks = [record(tmp_path / f"{k}.wav", k, count=6).assign(site="ab"[k % 2]) for k in range(4)]
    known = train(tmp_path, *marks, group="site").known
    assert known.fold[0] == known.fold[2] != known.fold[1] == known.fold[3]
    copy = marks[0].assign(path=shutil.copy(tmp_path / "0.wav", tmp_path / "copy.wav"))
    assert len(train(tmp_path, *marks, copy).marks) < 16


@pytest.mark.parametrize("link", ["recording", "copy"])
def test_speakers_who_share_a_recording_are_held_out_together(link, tmp_path):
    marks = [record(tmp_path / f"{k}.wav", k, 6).assign(speaker=f"s{k}") for k in range(5)]
    both = record(tmp_path / "both.wav", 5, 6).assign(speaker=["s0", "s0", "s1", "s1"])
    if link == "copy":
        copy = shutil.copy(tmp_path / "both.wav", tmp_path / "copy.wav")
        both["path"] = both.path.mask(both.speaker == "s1", str(copy))
    fold = train(tmp_path, *marks, both, group="speaker").known.fold
    assert fold[0] == fold[1] == fold[5]
    assert fold.nunique() == 4


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda marks: marks[:1], {}, "at least 2"),
        (lambda marks: marks.assign(label="noise"), {}, "at least 2"),
        (lambda marks: marks.assign(verdict="no"), {}, "--labels"),
        (lambda marks: marks.assign(end=marks.end + 60), {}, "outside the file"),
        (lambda marks: marks[["path", "label"]][:1], {}, "no start or end"),
        (lambda marks: marks, {"band": "[5000,6000]"}, "--band"),
        (lambda marks: marks, {"model": "lda"}, "--detect false"),
        (lambda marks: marks, {"folds": "loo"}, "--folds"),
        (lambda marks: marks, {"encoder": "nowhere.tflite"}, "nowhere.tflite"),
    ],
)
def test_bad_input_is_refused(change, flags, cause, command, tmp_path):
    audio = saved(tmp_path, change(record(tmp_path / "a.wav", 0, count=6)))
    assert cause in command("train", audio=audio, detect=True, refused=True, **flags)
    assert "--audio" in command("train", detect=True, refused=True)


@pytest.mark.parametrize("seed", range(20))
def test_each_frame_is_owned_once_however_the_samples_arrive(seed, monkeypatch):
    monkeypatch.setattr(network, "BLOCK", 8)
    monkeypatch.setattr(network, "CONTEXT", 2)
    rng, module = np.random.default_rng(seed), CallDetector(1, 100, 0.1, (0, 50), width=6)
    wave = rng.normal(size=rng.choice([1, 47, 48, 49, 80, 81, 300])).astype("f4")
    blocks = np.split(wave, np.sort(rng.integers(len(wave), size=3)))
    owned = [
        frames[0][mask.expand_as(frames)[0]]
        for _, frames, mask in network.stream_levels(module, blocks)
    ]
    assert torch.cat(owned).tolist() == list(range(len(wave) // module.hop + 1))
    batches = network.windows(blocks, 48, 32, 3, torch.device("cpu"))
    for k, window in enumerate(row for batch in batches for row in batch):
        assert np.array_equal(window, wave[32 * k :][:48])


def test_joining_equals_a_loop():
    rng = np.random.default_rng(0)
    spans = pd.DataFrame({"item": rng.choice(["a", "b"], 80), "start": rng.uniform(0, 20, 80)})
    spans = spans.assign(end=spans.start + rng.uniform(0.1, 2, 80), confidence=rng.random(80))
    rows = list(spans.itertuples())

    def outvotes(a, b):
        shared, union = (
            min(a.end, b.end) - max(a.start, b.start),
            max(a.end, b.end) - min(a.start, b.start),
        )
        return a.item == b.item and a.confidence > b.confidence and shared / union > 0.2

    kept = {b.start for b in rows if not any(outvotes(a, b) for a in rows)}
    assert set(join_candidates(spans, 0.2).start) == kept


def test_the_module_ignores_gain_and_exports_compiles_and_trains_on_raw_ratings():
    torch.manual_seed(0)
    module, waves = CallDetector(2, RATE, 0.1, (100, 4000), width=12).eval(), torch.randn(2, 4000)
    outputs = module(waves)
    assert torch.allclose(outputs[0].exp().sum(-1), torch.ones(2, 4000 // module.hop + 1))
    torch.testing.assert_close(module(waves[1:] / 1000), tuple(part[1:] for part in outputs))
    torch.testing.assert_close(torch.export.export(module, (waves,)).module()(waves), outputs)
    compiled = torch.compile(module, backend="aot_eager")
    with torch.no_grad():
        torch.testing.assert_close(compiled(waves), outputs)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(module(waves), outputs, atol=0.05, rtol=0.05)

    scores = outputs[0][0]
    votes = [(frame, rater, frame % 3) for frame in range(len(scores)) for rater in "ab"]
    frame = pd.DataFrame(votes, columns=["item", "annotator", "label"])
    ratings = torchcrowd.Ratings.from_frame(frame, scale="nominal")
    CrowdLoss(ratings)(scores, ratings).backward()
    assert module.spectral[0][0].weight.grad.abs().sum() > 0


def test_the_probe_learns_from_known_windows_and_changes_the_label(tmp_path):
    (tmp_path / "model").write_text("any")
    embeddings = {0: 5 * torch.eye(1024)[[0, 0, 1, 1, 2, 2, 0, 0, 0, 0]]}
    calls = pd.DataFrame({"item": 0, "start": [2.2, 6.2], "end": [2.4, 6.4], "kind": [1, 2]})
    known = pd.DataFrame({"item": [0], "start": 0, "end": 12})
    heard = Probe.fit(tmp_path / "model", embeddings, calls, known, 2)(embeddings[0])
    assert heard[[0, 2, 4]].round().tolist() == [[1, 1, 0], [1, 0, 1], [0, 0, 0]]
    proposed = torch.tensor([[5.4, 5.6, 0.8, 0.6, 0.4]]).double()
    labels = [name_candidates(proposed, ["a", "b"], given)[0].label[0] for given in (None, heard)]
    assert labels == ["a", "b"]


def test_a_detector_with_birdnet_finds_the_file_again(command, tmp_path):
    write_tiny_birdnet(model := tmp_path / "tiny.tflite")
    audio = saved(tmp_path, record(tmp_path / "a.wav", 0))
    run = command("train", audio=audio, detect=True, steps=1, folds=0, encoder=model)
    flags = {"audio": tmp_path / "a.wav", "detect": True}
    before = command("predict", run, **flags) / "recordings.csv"
    model = model.rename(tmp_path / "moved")
    assert "tiny.tflite" in command("predict", run, refused=True, **flags)
    model.rename(run / "model/tiny.tflite")
    assert (command("predict", run, **flags) / "recordings.csv").read_text() == before.read_text()


def test_a_later_or_damaged_file_is_refused(run, tmp_path):
    file = tmp_path / "detector.safetensors"
    save_bundle(load_bundle(run / "model" / file.name) | {"format": 99}, file)
    with pytest.raises(torchcrowd.InputError, match="later"):
        torchcrowd.load(tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(torchcrowd.InputError, match="damaged"):
        torchcrowd.load(tmp_path)


def test_it_trains_and_scans_on_any_device(device, run, tmp_path, monkeypatch):
    if not torch.cuda.is_available():  # the stand-in has no generator
        monkeypatch.setattr(torch.random, "fork_rng", lambda _: nullcontext())
    marks = record(tmp_path / "a.wav", 0, count=240)
    training = train(tmp_path, marks[:20], device=device)
    assert training.known.held_out.all() == (device.type == "cuda")
    found, wanted = (torchcrowd.load(run, on).detect(tmp_path / "a.wav") for on in (device, "cpu"))
    assert np.allclose(found[["start", "end"]], wanted[["start", "end"]], atol=0.01)


def test_a_stored_detector_of_format_1_finds_what_it_found():
    folder = Path(__file__).parents[1] / "stored/detector_v1"
    found = torchcrowd.load(folder).detect(folder / "song.wav")
    expected = pd.read_csv(folder / "events.csv")
    pd.testing.assert_frame_equal(found[expected.columns], expected, atol=2e-3)
