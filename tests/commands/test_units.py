"""Ratings that several recordings share, and a prediction for each group."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import torchcrowd
from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions

FLAGS = {"scale": "continuous", "model": "gp", "folds": 3}


@pytest.fixture
def clinic():
    """Three recordings at each of two visits of 20 patients, and two ratings of each visit."""
    rng = np.random.default_rng(0)
    visits = pd.DataFrame({"patient": np.repeat([f"P{k}" for k in range(20)], 2)})
    visits = visits.assign(visit=["before", "after"] * 20, f=rng.uniform(0, 3, 40))
    recordings = visits.merge(pd.DataFrame({"task": ["vowel", "reading", "talk"]}), how="cross")
    recordings = recordings.assign(f=recordings.f + rng.normal(0, 0.5, 120)).sample(
        frac=1, random_state=0
    )
    ratings = visits.merge(pd.DataFrame({"annotator": ["a", "b"]}), how="cross")
    ratings["label"] = ratings.pop("f") + rng.normal(0, 0.2, 80)
    return recordings.assign(item=[f"r{k}" for k in range(120)]), ratings


def next_step(run):
    return json.loads((run / "metrics.json").read_text())["next_step"]


def test_a_visit_is_scored_once_and_a_patient_stays_in_one_fold(clinic, command, save):
    recordings, ratings = clinic
    inputs = {"unit": "[patient,visit]", "features": save("x", recordings)}
    known = (ratings.patient < "P4", recordings.patient < "P4")
    run = command(
        "train",
        labels=save("y", ratings[known[0]]),
        ignore_columns="task",
        feature_columns="f",
        **inputs,
        **FLAGS,
    )
    held = pd.read_csv(run / "held_out.csv", index_col="item")
    mean = ratings.label.groupby(ratings.patient + "/" + ratings.visit).mean()
    assert len(held) == 28 and (held.fold.groupby(held.group).nunique() == 1).all()
    assert held.group.nunique() == 14 and held.expected.corr(mean) > 0.8
    np.testing.assert_allclose(held.reference, mean[held.index], atol=1e-4)
    assert list(pd.read_csv(run / "consensus.csv")["item"]) == list(held.index)
    assert json.loads((run / "metrics.json").read_text())["ratings"] == 56
    assert next_step(run).endswith('--unit "[patient,visit]"')

    scored = command("predict", run, labels=save("z", ratings[~known[0]]), **inputs)
    assert "grades from groups.csv" in next_step(scored)
    single = pd.read_csv(scored / "predictions.csv", index_col="item").expected[recordings["item"]]
    wanted = single.groupby((recordings.patient + "/" + recordings.visit).to_numpy()).mean()
    groups = pd.read_csv(scored / "groups.csv", index_col="item")
    test = pd.read_csv(scored / "held_out.csv", index_col="item")
    in_python = torchcrowd.load(run).predict(features=inputs["features"], unit=["patient", "visit"])
    assert (len(groups), len(test), set(groups.recordings)) == (40, 12, {3})
    for table in (groups, test, in_python.set_index("item")):
        np.testing.assert_allclose(table.expected, wanted[table.index], atol=1e-4)


def test_ratings_that_name_the_groups_need_no_flag(study, command, save):
    paths = sorted((study / "audio").iterdir())[:40]
    manifest = pd.DataFrame({"path": paths, "patient": [f"P{k // 2}" for k in range(40)]})
    ratings = pd.DataFrame({"item": [f"P{k}" for k in range(21)], "label": np.arange(21) % 2})
    inputs = {"audio": save("manifest", manifest), "sets": "mfcc", "model": "lda", "folds": 2}
    assert "(P20)" in command("train", labels=save("y", ratings), **inputs, refused=True)
    gold = save("gold", ratings[:20])
    run = command("train", labels=save("y", ratings[:20]), gold=gold, **inputs)
    assert list(pd.read_csv(run / "held_out.csv").reference) == list(ratings.label[:20])
    groups = pd.read_csv(command("predict", run, audio=inputs["audio"]) / "groups.csv")
    assert list(groups["item"]) == list(ratings["item"][:20])


@pytest.mark.parametrize("flag", ["group", "by"])
def test_nothing_may_part_a_unit(flag, clinic, command, save):
    inputs = {"features": save("x", clinic[0]), "labels": save("y", clinic[1]), flag: "task"}
    error = command(
        "train", **inputs, unit="[patient,visit]", feature_columns="f", **FLAGS, refused=True
    )
    assert f"--{flag} parts the recordings of P" in error


def test_a_patient_must_be_named_lest_their_visits_be_parted(clinic, command, save):
    x, y = (frame.rename(columns={"patient": "mrn"}) for frame in clinic)
    inputs = {"features": save("x", x), "labels": save("y", y), "feature_columns": "f", **FLAGS}
    assert "--group" in command("train", **inputs, unit="[mrn,visit]", refused=True)


def test_the_grades_of_two_sessions_are_not_pooled_as_retests(clinic, command, save):
    x, y = (frame.rename(columns={"visit": "session"}) for frame in clinic)
    y = y.rename(columns={"patient": "item"})
    inputs = {"features": save("x", x), "labels": save("y", y), "feature_columns": "f", **FLAGS}
    assert '--unit "[patient,session]"' in command("train", **inputs, refused=True)
    run = command("train", **inputs, ignore_columns="session")
    assert len(pd.read_csv(run / "consensus.csv")) == 20


def test_a_numbered_visit_is_no_feature_anchors_hold_and_listen_refuses(clinic, command, save):
    x, y = (frame.assign(visit=1 * (frame.visit == "after")) for frame in clinic)
    run = command(
        "train",
        features=save("x", x.drop(columns="task")),
        labels=save("y", y),
        anchors=save("anchors", pd.DataFrame({"patient": ["P3"], "visit": 1, "label": 2.5})),
        unit="[patient,visit]",
        **FLAGS,
    )
    assert torchcrowd.load(run).columns == ["f"]
    consensus = pd.read_csv(run / "consensus.csv", index_col="item")
    assert consensus.expected["P3/1"] == pytest.approx(2.5, abs=0.01)
    assert "share each rating" in command("listen", run, annotator="c", refused=True)


def test_a_folder_is_named_as_it_is_seen_from_audio(study, tmp_path, save):
    for k, path in enumerate(sorted((study / "audio").iterdir())[:8]):
        folder = tmp_path / "clips" / f"P{k // 4}" / f"visit{k % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    visits = ["P0/visit0", "P0/visit1", "P1/visit0", "P1/visit1"]
    labels = save("y", pd.DataFrame({"item": visits, "label": list("abba")}))
    options = DatasetOptions(audio=tmp_path / "clips", labels=labels, unit="folder", group=r"P\d")
    dataset = load_dataset(options, labelled=True)
    assert list(dataset.units) == list(np.repeat(visits, 2))
    assert dataset.traits["label"].votes().argmax(1).tolist() == [0, 0, 1, 1, 1, 1, 0, 0]


def test_a_mistyped_visit_does_not_lose_its_recording(clinic, command, save):
    x, y = clinic
    x.loc[0, "visit"] = "Before"
    inputs = {"features": save("x", x), "labels": save("y", y), "feature_columns": "f", **FLAGS}
    assert "P0/Before" in command("train", **inputs, unit="[patient,visit]", refused=True)
