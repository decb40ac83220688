"""Ids, names and outliers outlast a new run of `segment` or `discover`."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile
from scipy.signal import chirp

import torchcrowd
from torchcrowd.data.audio import write_wav
from torchcrowd.review.forms import members_to_name

RATE, SLOT = 16_000, 0.6
SWEEPS = {"a": (1000, 2000), "b": (5000, 3000), "c": (6500, 7000)}
# Each added recording changes which sound is the commonest, and so the ids that a fresh run would
# give.
EARLIER, ADDED = ["aabab", "abaab"], ["bcbcb", "cbcbc", "bccbc"]


def record(command, folder, sounds):
    """A recording with a sound in each slot, which is named after them."""
    rng = np.random.default_rng(list(sounds.encode()))
    if command == "segment":
        slots, times = (
            rng.normal(0, 1e-3, (len(sounds), round(SLOT * RATE))),
            np.arange(1600) / RATE,
        )
        for slot, sound in zip(slots, sounds, strict=True):
            slot[3000:4600] += 0.3 * chirp(times, SWEEPS[sound][0], 0.1, SWEEPS[sound][1])
        write_wav(folder / f"{sounds}.wav", slots.ravel(), RATE)
    else:
        slots = rng.normal(size=(len(sounds), 120, 20))
        for slot, sound in zip(slots, sounds, strict=True):
            slot[30:90] = 0.2 * slot[30:90] + np.random.default_rng(ord(sound)).normal(
                size=(60, 20)
            )
        np.save(folder / f"{sounds}.npy", slots.reshape(-1, 20).astype(np.float32))


class Study:
    def __init__(self, job, command, folder):
        self.job, self.command, self.folder = job, command, folder
        self.table = {"segment": "segments.csv", "discover": "terms.csv"}[job]
        self.slot = SLOT if job == "segment" else 1.2
        folder.mkdir()

    def run(self, added=(), names=(), **flags):
        for sounds in added:
            record(self.job, self.folder, sounds)
        kinds = len(set("".join(path.stem for path in self.folder.iterdir())))
        flags |= (
            {"clusters": kinds, "time_scale": 0.1} if self.job == "segment" else {"frame_rate": 100}
        )
        flags |= {"names": json.dumps(list(map(str, names)))} if names else {}
        return self.command(self.job, audio=self.folder, report_audio=False, **flags)

    def read(self, run):
        """The manifest, with each row's true `sound` and its `place`."""
        rows = pd.read_csv(run / self.table)
        slots = [
            (path[-9:-4], int(end // self.slot))
            for path, end in zip(rows.path, rows.end, strict=True)
        ]
        return rows.assign(
            sound=[sounds[slot] for sounds, slot in slots], place=[f"{a}{b}" for a, b in slots]
        )


@pytest.fixture
def study(request, command, tmp_path):
    return Study(request.param, command, tmp_path / "audio")


def by_sound(rows, column):
    return rows.groupby("sound")[column].agg(set).to_dict()


@pytest.mark.parametrize(
    ("study", "overwrite"), [("segment", False), ("discover", True)], indirect=["study"]
)
def test_edits_of_the_manifest_outlast_added_recordings(study, overwrite):
    run = study.run(EARLIER)
    before = study.read(run)
    edited = before.assign(label=before.label.mask(before.sound == "a", "ŋá"))
    edited.loc[edited.place == "abaab0", "label"] = "odd one"
    edited[edited.place != "aabab2"].to_csv(run / study.table, index=False)
    for added in (ADDED, []):
        run = study.run(added, out=run, overwrite=True) if overwrite else study.run(added, [run])
        after = study.read(run)
        ids = by_sound(after, "cluster")
        assert len(after) == 24 and "aabab2" not in set(after.place)
        assert by_sound(before, "cluster").items() <= ids.items() and ids["c"].isdisjoint(
            before.cluster
        )
        assert by_sound(after, "label") == {"a": {"ŋá", "odd one"}, "b": ids["b"], "c": ids["c"]}
        assert list(after.place[after.label == "odd one"]) == ["abaab0"]


@pytest.mark.parametrize("study", ["segment"], indirect=True)
def test_python_carries_names_over_as_the_command_does(study):
    run = study.run(EARLIER)
    rows = study.read(run)
    rows.assign(label=rows.sound)[1:].to_csv(run / study.table, index=False)
    written = pd.read_csv(study.run(ADDED, [run]) / study.table).drop(columns="digest")
    found = torchcrowd.segment(study.folder, names=str(run), clusters=3, time_scale=0.1)
    assert len(found) == 24 and set(found.label) == {"a", "b", "type03"}
    pd.testing.assert_frame_equal(found.reset_index(drop=True), written)


@pytest.mark.parametrize("study", ["segment"], indirect=True)
def test_a_saved_page_names_the_members_that_it_did_not_show(study, tmp_path):
    run = study.run(EARLIER)
    members = members_to_name(run)
    assert (
        list(members.groupby("cluster", sort=False).size()) == [6, 4]
        and (members.label == "").all()
    )
    shown = (
        members[["path", "start", "end", "cluster"]]
        .tail(3)
        .assign(label=["bee", "bee", ""], verdict=["", "", "no"])
    )
    shown.to_csv(tmp_path / "saved.csv", index=False)
    later = study.run(ADDED, [run, tmp_path / "saved.csv"])
    after = study.read(later)
    assert by_sound(after, "label")["b"] == {"bee"} and (after.label == "bee").sum() == 10
    assert members_to_name(later).label[0] == "bee"


@pytest.mark.parametrize("study", ["segment"], indirect=True)
def test_a_name_waits_for_its_sound_to_come_back(study):
    run = study.run(EARLIER + ADDED)
    before = study.read(run)
    before.assign(label=before.sound).to_csv(run / study.table, index=False)
    for path in study.folder.glob("*c*"):
        path.unlink()
    with_fewer = study.run(names=[run / study.table])
    assert "Nothing was found again of c" in (with_fewer / "metrics.json").read_text()
    after = study.read(study.run(ADDED, [with_fewer]))
    assert (after.label == after.sound).all() and by_sound(after, "cluster") == by_sound(
        before, "cluster"
    )


def test_terms_of_the_first_release_keep_their_ids_and_names(command, tmp_path):
    study = Study("discover", command, tmp_path / "audio")
    run = study.run(EARLIER)
    before = study.read(run)
    (run / "members.csv").unlink()
    before.assign(label=before.label.mask(before.sound == "b", "bee")).drop(
        columns="cluster"
    ).to_csv(run / "terms.csv", index=False)
    labels = by_sound(study.read(study.run(ADDED, [run])), "label")
    assert labels == {"a": {"term0001"}, "b": {"bee"}, "c": {"term0003"}}
    assert "neither a run" in study.run(names=[tmp_path / "audio"], refused=True)


def test_a_name_stays_on_its_channel(command, tmp_path):
    record("segment", tmp_path, "aaaaa")
    rate, samples = wavfile.read(tmp_path / "aaaaa.wav")
    wavfile.write(tmp_path / "both.wav", rate, np.c_[samples, samples])
    (tmp_path / "sides.csv").write_text("item,path,channel\nleft,both.wav,1\nright,both.wav,2\n")
    flags = {"audio": tmp_path / "sides.csv", "clusters": 1, "time_scale": 0.1}
    run = command("segment", **flags, report_audio=False)
    rows = pd.read_csv(run / "segments.csv")
    named = rows.assign(label=rows.channel.map({1: "left", 2: "right"}))
    named.to_csv(run / "segments.csv", index=False)
    later = command("segment", **flags, names=run, report_audio=False)
    for table in "segments.csv", "members.csv":
        labels = pd.read_csv(later / table).groupby("channel").label.agg(list)
        assert labels.to_dict() == {1: ["left"] * 5, 2: ["right"] * 5}
