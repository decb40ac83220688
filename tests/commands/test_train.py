import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

import torchcrowd
from torchcrowd.data.audio import write_wav
from torchcrowd.data.voices import RATE, graded_vowel

SHARED_COLUMNS = ["item", "label", "confidence", "p_0", "p_1", "p_2", "p_3", "expected", "sd"]


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def score(run, metric, of="model"):
    return metrics(run)["scores"][of][metric]["value"]


def saved(tmp_path, name, frame):
    frame.to_csv(tmp_path / name, index=False)
    return tmp_path / name


def blobs(tmp_path, signal=2.0, items=90, features=5):
    """Three classes in groups of five items, as flags for `train`."""
    rng = np.random.default_rng(0)
    ids, label = [f"i{k:03d}" for k in range(items)], np.arange(items) % 3
    x = pd.DataFrame(
        rng.normal(size=(items, features)) + signal * np.eye(3, features)[label]
    ).add_prefix("f")
    labels = pd.DataFrame(
        {"item": ids, "label": np.array(list("abc"))[label], "group": np.arange(items) // 5}
    )
    table = x.assign(item=ids).sample(frac=1, random_state=0)
    return {
        "labels": saved(tmp_path, "labels.csv", labels),
        "features": saved(tmp_path, "features.csv", table),
    }


@pytest.fixture(scope="module")
def voices(study, tmp_path_factory):
    flags = {
        "audio": study / "audio",
        "labels": study / "ratings.csv",
        "scale": "ordinal",
        "folds": 3,
    }
    return torchcrowd.run("train", out=tmp_path_factory.mktemp("voices") / "run", **flags)


def test_the_default_compares_models_and_sets_and_beats_the_baselines(voices, study):
    leaderboard, held = (pd.read_csv(voices / name) for name in ("leaderboard.csv", "held_out.csv"))
    assert leaderboard.model[0] == "gp" and leaderboard.features.nunique() > 2
    assert list(held)[:14] == [
        *SHARED_COLUMNS,
        "low",
        "high",
        "fold",
        "reference",
        "reference_mean",
    ]
    assert list(pd.read_csv(voices / "consensus.csv")) == SHARED_COLUMNS
    mean = pd.read_csv(study / "ratings.csv").groupby("item").label.mean()
    assert score(voices, "correlation") == pytest.approx(
        held.set_index("item").expected.corr(mean), abs=1e-4
    )
    assert score(voices, "correlation") > 0.8
    assert score(voices, "log_likelihood") > score(voices, "log_likelihood", of="control")
    assert metrics(voices)["scored_against"] == "the raters' plain median and mean"
    assert (
        "assuming independent items" in metrics(voices)["method"]
        and not metrics(voices)["warnings"]
    )


def test_the_planted_raters_are_named(voices):
    raters = pd.read_csv(voices / "annotators.csv", index_col="annotator")
    assert (raters.verdict["strict"], raters.verdict["mild"], raters.noise.idxmax()) == (
        "high",
        "low",
        "erratic",
    )


def test_a_saved_model_predicts_the_same_in_a_new_process(voices, study, tmp_path):
    here = torchcrowd.load(voices).predict(audio=study / "audio/voice001.wav")
    moved = shutil.copytree(voices / "model", tmp_path / "moved")
    words = ["predict", moved, "--audio", study / "audio", "--out", tmp_path / "new"]
    subprocess.run([sys.executable, "-m", "torchcrowd", *words], check=True, capture_output=True)
    there = pd.read_csv(tmp_path / "new/predictions.csv")
    np.testing.assert_allclose(
        there.loc[[1], SHARED_COLUMNS[1:]], here[SHARED_COLUMNS[1:]].astype(float), atol=1e-5
    )
    assert sorted(path.name for path in moved.iterdir()) == ["model.json", "weights.safetensors"]
    assert "voice001" not in (moved / "model.json").read_text()


def test_recordings_unlike_the_training_data_are_marked(voices, tmp_path, command):
    rng = np.random.default_rng(1)
    (tmp_path / "new").mkdir()
    for number in range(10):
        write_wav(tmp_path / f"new/usual{number}.wav", graded_vowel(rng, number / 3), RATE)
    write_wav(tmp_path / "new/long.wav", np.tile(graded_vowel(rng, 1.0), 8), RATE)
    write_wav(tmp_path / "new/hiss.wav", rng.normal(0, 0.1, RATE), RATE)
    run = command("predict", voices, audio=tmp_path / "new")
    marks = pd.read_csv(run / "predictions.csv", index_col="item").unfamiliar
    assert (
        "duration" in marks["long"]
        and marks["hiss"] == "noise and features"
        and marks.filter(like="usual").count() <= 1
    )
    assert "unlike the training data" in metrics(run)["warnings"][0]


def test_audio_of_another_rate_is_resampled_and_lost_bandwidth_is_named(voices, study, tmp_path):
    from scipy.signal import resample_poly

    samples, model = soundfile.read(study / "audio/voice002.wav")[0], torchcrowd.load(voices)
    soundfile.write(tmp_path / "fast.wav", resample_poly(samples, 3, 1), 48000, "FLOAT")
    soundfile.write(tmp_path / "slow.wav", resample_poly(samples, 1, 2), 8000)
    wanted = model.predict(audio=study / "audio/voice002.wav").expected[0]
    assert model.predict(audio=tmp_path / "fast.wav").expected[0] == pytest.approx(wanted, abs=0.2)
    with pytest.warns(UserWarning) as caught:
        model.predict(audio=tmp_path / "slow.wav")
    assert "8000 Hz" in str(caught[0].message)


def test_a_model_that_learns_the_recording_site_is_exposed(study, tmp_path, command):
    gold = pd.read_csv(study / "gold.csv")
    sites = np.where(gold.label > 1, "clinic", "school")
    for item, site in zip(gold.item, sites, strict=True):
        (tmp_path / site).mkdir(exist_ok=True)
        shutil.copy(study / f"audio/{item}.wav", tmp_path / site)
    manifest = gold.assign(path=sites + "/" + gold.item + ".wav", label=gold.label > 1)
    run = command(
        "train",
        audio=saved(tmp_path, "manifest.csv", manifest),
        sets="mfcc",
        model="softmax",
        folds=3,
    )
    assert (
        score(run, "accuracy", of="circumstances") == 1
        and "folder alone" in metrics(run)["warnings"][0]
    )


@pytest.mark.parametrize("flags", [{}, {"model": "softmax", "select": "pca"}], ids=str)
def test_noise_scores_at_chance_and_groups_stay_whole(tmp_path, command, flags):
    inputs = blobs(tmp_path, signal=0, features=200)
    run = command("train", **inputs, **flags, folds=3)
    joined = pd.read_csv(run / "held_out.csv")[["item", "fold"]].merge(
        pd.read_csv(inputs["labels"]), on="item"
    )
    assert score(run, "accuracy") < 0.47 and joined.groupby("group").fold.nunique().max() == 1


@pytest.mark.parametrize(
    "flags", [{}, {"model": "softmax", "select": "genetic", "generations": 3}], ids=str
)
def test_a_folds_own_items_do_not_touch_its_model(tmp_path, command, flags, monkeypatch):
    """Corrupt the labels of one fold and the features of one of its items: its other predictions
    must not move.
    """
    monkeypatch.setattr(
        "torchcrowd.grading.training.assign_folds", lambda *given, at_most: np.arange(90) // 45
    )
    inputs = blobs(tmp_path)
    before = pd.read_csv(command("train", **inputs, **flags) / "held_out.csv")
    labels, table = (pd.read_csv(inputs[name], index_col="item") for name in ("labels", "features"))
    labels.iloc[:45, 0], table.loc["i000"] = list("bca") * 15, 1000.0
    labels.to_csv(inputs["labels"])
    table.to_csv(inputs["features"])
    after = pd.read_csv(command("train", **inputs, **flags) / "held_out.csv")
    pd.testing.assert_frame_equal(before.loc[1:44, :"fold"], after.loc[1:44, :"fold"])
    assert not np.allclose(before.p_a[45:], after.p_a[45:], atol=0.05)


def test_gold_only_scores_and_anchors_stay_fixed(study, tmp_path, command):
    flags = {
        "audio": study / "audio",
        "labels": study / "ratings.csv",
        "sets": "mfcc",
        "model": "softmax",
        "folds": 2,
    }
    wrong = pd.read_csv(study / "gold.csv").assign(label=lambda gold: 3 - gold.label)
    plain, scored = (
        command("train", **flags),
        command("train", **flags, gold=saved(tmp_path, "wrong.csv", wrong)),
    )
    assert pd.read_csv(plain / "held_out.csv").p_0.equals(pd.read_csv(scored / "held_out.csv").p_0)
    for name in ("consensus.csv", "model/weights.safetensors"):
        assert (plain / name).read_bytes() == (scored / name).read_bytes()
    assert (
        metrics(scored)["scored_against"] == "gold"
        and score(scored, "accuracy") < score(plain, "accuracy") - 0.15
    )
    anchored = command("train", **flags, anchors=saved(tmp_path, "anchors.csv", wrong[:3]))
    assert list(pd.read_csv(anchored / "consensus.csv").label[:3]) == list(wrong.label[:3])


def test_the_resolved_config_reruns_the_run(tmp_path, command):
    first = command("train", **blobs(tmp_path), model="klr", folds=2, seed=3)
    second = command("run", first / "config.yaml")
    assert (first / "held_out.csv").read_bytes() == (second / "held_out.csv").read_bytes()


@pytest.mark.parametrize(("group", "folds", "reused"), [("none", 40, True), ("group", 8, False)])
def test_leave_one_out_says_when_it_reuses_hyperparameters(tmp_path, command, group, folds, reused):
    run = command("train", **blobs(tmp_path, items=40), model="softmax", folds="loo", group=group)
    assert (
        pd.read_csv(run / "held_out.csv").fold.nunique() == folds and score(run, "accuracy") > 0.7
    )
    assert ("reuses" in metrics(run)["method"]) == reused


def test_predict_finds_columns_by_name(study, tmp_path, command):
    inputs = blobs(tmp_path)
    run, table = (
        command("train", **inputs, model="softmax", folds=0),
        pd.read_csv(inputs["features"]),
    )
    assert not (run / "held_out.csv").exists()
    model, shuffled = torchcrowd.load(run), table[table.columns[::-1]].assign(comment="any text")
    wanted = model.predict(features=inputs["features"])
    pd.testing.assert_frame_equal(
        model.predict(features=saved(tmp_path, "shuffled.csv", shuffled)), wanted
    )
    pd.testing.assert_frame_equal(model.predict(features=table.set_index("item")), wanted)
    assert "f2" in command(
        "predict", run, features=saved(tmp_path, "less.csv", table.drop(columns="f2")), refused=True
    )
    assert "--features" in command("predict", run, audio=study / "audio", refused=True)


@pytest.mark.parametrize(("scale", "model"), [("continuous", "gp"), ("ordinal", "auto")])
def test_several_traits_share_one_run(tmp_path, command, scale, model):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"item": range(50), "f": rng.uniform(0, 3, 50), "g": rng.normal(size=50)})
    sheet = x.merge(pd.DataFrame({"annotator": list("abc")}), how="cross")
    sheet = sheet.assign(G=sheet.f, R=3 - sheet.f)[["item", "annotator", "G", "R"]]
    sheet[["G", "R"]] = (
        (sheet[["G", "R"]] + rng.normal(0, 0.3, (150, 2))).round().clip(0, 3).astype(int)
    )
    inputs = {
        "labels": saved(tmp_path, "sheet.csv", sheet),
        "features": saved(tmp_path, "x.csv", x),
    }
    run = command("train", **inputs, traits="[G,R]", scale=scale, model=model, folds=2)
    assert all(
        found["scores"]["model"]["correlation"]["value"] > 0.85
        for found in metrics(run)["traits"].values()
    )
    tried = metrics(run)["traits"]["G"]["leaderboard" if model == "auto" else "model"]
    assert "multitask gp" in str(tried)
    assert list(pd.read_csv(run / "annotators.csv"))[:3] == ["annotator", "ratings", "trait"]
    expected = (
        torchcrowd.load(run)
        .predict(features=x)
        .pivot(index="item", columns="trait", values="expected")
    )
    assert expected.G.corr(expected.R) < -0.9


def test_vote_counts_train_as_soft_labels(tmp_path, command):
    inputs = blobs(tmp_path)
    labels = pd.read_csv(inputs["labels"], index_col="item").label
    counts = (pd.get_dummies(labels) * 6 + 1).reset_index()
    run = command(
        "train",
        features=inputs["features"],
        labels=saved(tmp_path, "n.csv", counts),
        layout="counts",
        folds=2,
    )
    assert (
        score(run, "accuracy") > 0.75 and pd.read_csv(run / "held_out.csv").confidence.mean() < 0.8
    )


def test_normalising_by_group_removes_each_speakers_offset(tmp_path, command):
    inputs = blobs(tmp_path, signal=3)
    table = pd.read_csv(inputs["features"], index_col="item").sort_index()
    table += np.random.default_rng(1).normal(0, 30, (18, 5)).repeat(5, 0)
    table.assign(group=np.arange(90) // 5).to_csv(inputs["features"])
    plain, within = (
        command("train", **inputs, model="softmax", folds=3, normalise_groups=on)
        for on in (False, True)
    )
    assert score(within, "accuracy") > 0.8 > score(plain, "accuracy") + 0.2
    assert "needs several" in (within / "report.html").read_text()
    lone = saved(tmp_path, "lone.csv", table[:1].assign(group="x").reset_index())
    assert "3 or more clips" in command("predict", within, features=lone, refused=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"folds": 19}, "18 groups cannot be split"),
        ({"folds": 1}, "--folds"),
        ({"seed": -1}, "--seed"),
        ({"model": "gp"}, "ordered grades"),
        ({"ard": True}, "needs --model gp"),
        ({"sets": "[mfcc]"}, "Pass --audio"),
        ({"max_features": 3}, "--select"),
        ({"optimizer": "vega"}, "unused"),
    ],
    ids=str,
)
def test_flags_that_cannot_work_are_refused(tmp_path, command, flags, cause):
    assert cause in command("train", **blobs(tmp_path), **flags, refused=True)


def test_labels_that_one_group_has_to_itself_are_named(tmp_path, command):
    inputs = blobs(tmp_path)
    labels = pd.read_csv(inputs["labels"])
    labels.assign(
        label=labels.label.mask(labels.group == 0, "d"), R=labels.label.where(labels.group == 0)
    ).to_csv(inputs["labels"], index=False)
    assert (
        "classes d each occur in only one fold"
        in metrics(command("train", **inputs, model="lda"))["warnings"][0]
    )
    assert "rating of R" in command("train", **inputs, traits="[label,R]", refused=True)


def test_with_many_classes_auto_keeps_to_the_closed_form(tmp_path, command):
    rng, label = np.random.default_rng(0), np.arange(360) % 60
    x = pd.DataFrame(rng.normal(size=(60, 8))[label] + rng.normal(0, 0.2, (360, 8))).add_prefix("f")
    table = saved(tmp_path, "x.csv", x.assign(item=range(360), label=[f"word{k}" for k in label]))
    run = command("train", features=table, folds=2)
    assert set(pd.read_csv(run / "leaderboard.csv").model.dropna()) == {"lda"}
    assert score(run, "accuracy") > 0.9 and score(run, "accuracy", of="control") > 0.8


def test_the_demo_says_that_it_is_synthetic(command):
    run = command("demo", voices=40)
    assert "synthetic" in metrics(run)["warnings"][0] and score(run, "correlation") > 0.7
    assert len(list((run / "data/audio").iterdir())) == 40


def test_the_thesis_config_runs_on_any_rated_folder(study, command):
    config = Path(__file__).parents[2] / "configs/voice_thesis.yaml"
    run = command(
        "run", config, audio=study / "audio", labels=study / "ratings.csv", mfcc_count=3, folds=2
    )
    comparison = pd.read_csv(run / "comparison.csv")
    assert (
        list(comparison.model) == ["softmax", "gp", "majority"] * 2 and (comparison.auc > 0.6).all()
    )


def test_the_consensus_is_as_sure_as_it_is_right(tmp_path, command):
    rng = np.random.default_rng(0)
    truth, skill = rng.integers(3, size=400), np.linspace(0.6, 0.75, 6)
    rows = [
        (item, rater, (answer + (rng.random() > skill[rater]) * rng.integers(1, 3)) % 3)
        for item, answer in enumerate(truth)
        for rater in rng.choice(6, 2, replace=False)
    ]
    labels = saved(tmp_path, "labels.csv", pd.DataFrame(rows, columns=["item", "rater", "label"]))
    table = pd.DataFrame(rng.normal(size=(400, 30)) + 0.7 * np.eye(3, 30)[truth]).add_prefix("f")
    features = saved(tmp_path, "features.csv", table.reset_index(names="item"))
    run = command(
        "train", labels=labels, features=features, model="softmax", scale="nominal", folds=3
    )
    consensus = pd.read_csv(run / "consensus.csv", index_col="item")
    accuracy = (consensus.label == truth[consensus.index]).mean()
    assert consensus.confidence.mean() == pytest.approx(accuracy, abs=0.08)
    review = pd.read_csv(run / "review.csv", index_col="item")
    np.testing.assert_allclose(review.doubt, 1 - consensus.confidence[review.index], atol=1e-3)


def test_flags_reproduce_the_gp_of_auto(tmp_path, command):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(450, 3))).add_prefix("f").reset_index(names="item")
    table["label"] = table.f0 + table.f1 + rng.normal(0, 0.1, 450)
    flags = {"features": saved(tmp_path, "table.csv", table), "scale": "continuous", "folds": 0}
    runs = (
        command("train", **flags),
        command("train", **flags, model="gp", search_points=400, robust="true"),
    )
    by_auto, by_flags = (torchcrowd.load(run).predict(features=table).expected for run in runs)
    np.testing.assert_allclose(by_auto, by_flags, atol=1e-6)


def test_auto_tries_its_baselines_model_on_a_small_wide_table(tmp_path, command):
    run = command("train", **blobs(tmp_path, items=45, features=400), folds=0)
    assert {"lda", "softmax"} <= set(pd.read_csv(run / "leaderboard.csv").model)
