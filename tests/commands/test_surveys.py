"""`predict --detect` over sites and hours."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import chirp

import torchcrowd
from torchcrowd.data.audio import write_wav
from torchcrowd.data.spans import with_times
from torchcrowd.report.spans import activity_pictures, activity_table

RATE, SLOT = 16_000, 0.5
SWEEPS = {"a": (1000, 2500), "b": (5000, 3000), "-": None}


def record(path, calls):
    """A call of 0.1 s in each slot, or none for `-`. Gives their manifest."""
    rng = np.random.default_rng(list(path.name.encode()))
    slots = rng.normal(0, 2e-3, (len(calls), round(SLOT * RATE)))
    rows = []
    for number, (slot, call) in enumerate(zip(slots, calls, strict=True)):
        if SWEEPS[call]:
            first, last = np.array(SWEEPS[call]) * rng.uniform(0.97, 1.03)
            slot[3200:4800] += 0.2 * chirp(np.arange(1600) / RATE, first, 0.1, last)
            rows.append((path, number * SLOT + 0.2, number * SLOT + 0.3, call))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_wav(path, slots.ravel(), RATE)
    return pd.DataFrame(rows, columns=["path", "start", "end", "label"])


@pytest.fixture(scope="module")
def marks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marks")
    calls = pd.concat([record(folder / f"{k}.wav", "ab" * 6) for k in range(4)])
    calls.to_csv(folder / "marks.csv", index=False)
    return folder / "marks.csv"


@pytest.fixture(scope="module")
def grader(marks):
    flags = {"folds": 0, "model": "lda", "sets": ["mfcc"]}
    return torchcrowd.run("train", audio=marks, out=marks.parent / "grader", **flags)


@pytest.fixture
def survey(tmp_path):
    record(tmp_path / "survey/pond/20240501_055958.wav", "a-b-aaa-")  # it runs past six o'clock
    record(tmp_path / "survey/wood/20240502_053000.wav", "bb--")
    record(tmp_path / "survey/wood/20240502_230000.wav", "----")
    return tmp_path / "survey"


@pytest.mark.parametrize(
    ("name", "time"),
    [
        ("20240501_053000.WAV", "2024-05-01 05:30:01"),
        ("S4A01234_0+1_20240501$053000.wav", "2024-05-01 05:30:01"),
        ("pond_20240501T053000+1000_20240501T063000.flac", "2024-05-01 05:30:01"),
        ("2024-05-01T05-30-00Z.wav", "2024-05-01 05:30:01"),
        ("20241231235959.wav", "2025-01-01 00:00:00"),
        ("20240501_053000/take.wav", None),
        ("19700101_000000.WAV", None),
        ("20240231_053000.wav", None),
        ("20240501_253000.wav", None),
        ("120240501_0530001.wav", None),
    ],
)
def test_a_time_stamp_is_read_from_a_files_name(name, time):
    spans = pd.DataFrame({"path": [name, "19991231_120000.wav"], "start": [1.5, np.nan]})
    expected = [pd.Timestamp(time), pd.Timestamp("1999-12-31 12:00")]
    assert with_times(spans).recorded_at.tolist() == expected
    assert ("recorded_at" in with_times(spans[:1])) == bool(time)


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(1, 3000)), min_size=1, max_size=3))
def test_each_minute_of_recording_counts_in_its_hour_of_the_day(recordings):
    starts, lengths = np.array(recordings).T
    clock = pd.Timestamp("2024-05-01") + pd.to_timedelta(starts, "min")
    scanned = pd.DataFrame({"start": 0, "end": 60.0 * lengths, "recorded_at": clock})
    table = activity_table(scanned.assign(label="a"), scanned, ["hour"]).set_index("hour")
    minutes = np.concatenate([start + np.arange(length) for start, length in recordings])
    table = table[["hours", "sounds"]].reindex(range(24), fill_value=0)
    np.testing.assert_allclose(table.hours * 60, np.bincount(minutes // 60 % 24, minlength=24))
    assert table.sounds.tolist() == np.bincount(starts // 60 % 24, minlength=24).tolist()


def test_sounds_are_counted_and_plotted_by_folder_and_hour(command, grader, survey):
    run = command("predict", grader, audio=survey, detect=True, reject=False, by="folder")
    events, recordings, sites, hourly = (
        pd.read_csv(run / f"{name}.csv") for name in ("events", "recordings", "by_folder", "hourly")
    )
    assert events.by_folder.tolist() == ["pond"] * 5 + ["wood"] * 2
    assert events.recorded_at[[0, 2]].tolist() == ["2024-05-01 05:59:58", "2024-05-01 06:00:00"]
    assert recordings.recorded_at[2] == "2024-05-02 23:00:00"
    assert recordings.p_a.round().tolist() == [1, 0, 0]
    assert sites.sounds.tolist() == [4, 1, 0, 2]
    assert sites.per_hour.tolist() == pytest.approx([3600, 900, 0, 1800])
    counts = hourly[hourly.label == "a"].set_index(["by_folder", "hour"]).sounds.to_dict()
    assert counts == {("pond", 5): 1, ("pond", 6): 3, ("wood", 5): 0, ("wood", 23): 0}
    assert len(list(run.glob("figures/activity*"))) == 2

    rates = activity_pictures(hourly, "by_folder")[0].figure.axes[0].collections[0].get_array()
    assert rates[0, 6] == pytest.approx(5400) and rates[1, 5] == 0 and rates.count() == 4


def test_a_column_names_the_sites_of_recordings_without_stamps(command, grader, tmp_path):
    for name, calls in {"x": "aa", "y": "b-", "20240501_053000": "a-"}.items():
        record(tmp_path / f"{name}.wav", calls)
    manifest = tmp_path / "sites.csv"
    manifest.write_text("path,site\nx.wav,$1$\ny.wav,\n")
    flags = {"audio": manifest, "detect": True, "reject": False}
    run = command("predict", grader, by="site", **flags)
    assert pd.read_csv(run / "by_site.csv").sounds.tolist() == [0, 1, 2, 0]
    assert "recorded_at" not in pd.read_csv(run / "events.csv")
    assert len(list(run.glob("figures/activity*"))) == 2
    assert "not a column" in command("predict", grader, by="place", refused=True, **flags)

    manifest.write_text("path\nx.wav\n20240501_053000.wav\n")
    run = command("predict", grader, **flags)
    assert pd.read_csv(run / "hourly.csv").sounds.tolist() == [1]
    assert "1 recording has no time stamp" in (run / "metrics.json").read_text()


def test_a_threshold_rejects_a_graders_unsure_sounds(command, marks, survey, tmp_path):
    calls = pd.read_csv(marks)
    calls.loc[::4, "label"] = "c"  # half of the a's, so that it cannot be sure of them
    calls.to_csv(tmp_path / "marks.csv", index=False)
    flags = {"folds": 0, "model": "softmax", "penalty": 10, "sets": "mfcc"}
    model = command("train", audio=tmp_path / "marks.csv", **flags)
    everything = torchcrowd.load(model).detect(survey, reject=False)
    threshold = everything.confidence.median()
    run = command("predict", model, audio=survey, detect=True, reject=False, threshold=threshold)
    kept, rejected = (pd.read_csv(run / f"{name}.csv") for name in ("events", "rejected"))
    assert kept.event.tolist() == everything.event[everything.confidence >= threshold].tolist()
    assert (len(kept), len(rejected)) == (4, 3)
    assert "--detect true" in command("predict", model, audio=survey, threshold=0.5, refused=True)


def test_a_detector_takes_a_threshold_and_sites(command, marks, survey):
    model = command("train", audio=marks, detect=True, steps=10, folds=0)
    flags = {"audio": survey, "detect": True, "by": "folder"}
    loose, strict = (command("predict", model, threshold=t, **flags) for t in (0.01, 1))
    events = pd.read_csv(loose / "events.csv")
    assert len(events) == pd.read_csv(loose / "hourly.csv").sounds.sum() > 0
    assert {"p_a", "p_b", "by_folder", "recorded_at"} < set(pd.read_csv(strict / "recordings.csv"))
    assert pd.read_csv(strict / "events.csv").empty
    assert json.loads((strict / "metrics.json").read_text())["threshold"] == 1
    assert "holds a detector" in command("predict", model, time_scale=1, refused=True, **flags)
