"""The user's own evaluation: folds, test sets, subsets, paired differences and the limits of the
scale.
"""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score

import torchcrowd


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


@pytest.fixture
def table():
    """120 items by 24 speakers at 4 sites, with two features and a label."""
    rng, row = np.random.default_rng(0), np.arange(120)
    label = row % 3
    features = pd.DataFrame(rng.normal(size=(120, 2)) + 2 * np.eye(3, 2)[label], columns=["f", "g"])
    ids = pd.DataFrame(
        {"item": [f"{'ABCD'[k // 30]}{k}" for k in row], "speaker": [f"s{k // 5}" for k in row]}
    )
    return ids.join(features).assign(label=np.array(list("abc"))[label])


@pytest.fixture
def trained(command, save, table):
    return command("train", features=save("train", table[:60]), model="lda", folds=0)


def test_own_folds_are_kept_are_no_feature_and_guide_the_tuning(command, save, table, monkeypatch):
    from torchcrowd.grading.auto import Learner

    fit, tuned_on = Learner.fit, []
    monkeypatch.setattr(
        Learner, "fit", lambda self, e, *a: tuned_on.append(set(e.groups)) or fit(self, e, *a)
    )
    run = command(
        "train",
        features=save("x", table.assign(site=np.arange(120) // 30)),
        model="lda",
        folds="site",
    )
    held = pd.read_csv(run / "held_out.csv")
    assert list(held.fold) == list(np.arange(120) // 30) and list(held.group) == list(table.speaker)
    assert (
        torchcrowd.load(run).columns == ["f", "g"]
        and "over the 24 groups" in metrics(run)["method"]
    )
    assert tuned_on[:2] == [set("0123"), set("123")]


def test_a_part_called_train_only_trains_and_folds_may_be_a_pattern(command, save, table):
    split = save("x", table.assign(split=["train"] * 90 + ["test"] * 30))
    held = pd.read_csv(
        command("train", features=split, model="lda", folds="split") / "held_out.csv"
    )
    assert list(held["item"]) == list(table["item"][90:])
    held = pd.read_csv(
        command("train", features=save("y", table), model="lda", folds="^[A-Z]") / "held_out.csv"
    )
    assert list(held.fold) == list(table["item"].str[0])


def test_folds_that_would_leak_or_cannot_work_are_refused(command, save, table):
    def refusal(site, **flags):
        return command(
            "train",
            features=save("x", table.assign(site=site)),
            folds="site",
            refused=True,
            **flags,
        )

    site = np.arange(120) // 30
    assert "splits 24 groups" in refusal(np.arange(120) % 4)
    assert "does not part" in refusal("x")
    assert "blank for A0" in refusal([None, *site[1:]])
    assert "cannot be a feature" in refusal(site, keep_features="site")
    table.loc[117, ["f", "g"]] = table.loc[0, ["f", "g"]]
    assert "D117 = A0" in refusal(site)
    assert "--folds stie is not a column" in command(
        "train", features=save("x", table), folds="stie", refused=True
    )


def test_subsets_and_differences_can_be_recomputed_from_held_out(command, save, table):
    sex = np.where(np.arange(120) % 2, "=f", "m").astype(object)
    sex[:4] = None
    run = command(
        "train",
        features=save("x", table.assign(**{"../sex": sex})),
        model="lda",
        folds=3,
        by="../sex",
    )
    held, by = pd.read_csv(run / "held_out.csv"), pd.read_csv(run / "by_sex.csv")
    right = held.label == held.reference
    assert list(held.reference) == list(table.label) and list(by["items"]) == [4, 58, 58]
    np.testing.assert_allclose(by.accuracy, right.groupby(pd.Series(sex).fillna("")).mean())
    assert (by.accuracy_low < by.accuracy).all() and not by["../sex"][1].startswith("=")
    gaps = pd.read_csv(run / "differences.csv").set_index(["against", "metric"]).difference
    for baseline in ("control", "constant"):
        expected = right.mean() - (held[f"{baseline}_label"] == held.reference).mean()
        assert gaps[baseline, "accuracy"] == pytest.approx(expected)


def test_by_changes_neither_the_groups_nor_the_raters(command, save, table):
    wide = save(
        "wide", table[["item"]].assign(ann=table.label, ben=table.label, ward=["a", "b"] * 60)
    )
    flags = {
        "features": save("x", table.drop(columns="label")),
        "labels": wide,
        "model": "lda",
        "folds": 2,
    }
    by_ward, by_speaker = (
        command("train", **flags, by="ward"),
        command("train", **flags, by="speaker", raters="ann,ben"),
    )
    assert list(pd.read_csv(by_ward / "annotators.csv").annotator) == ["ann", "ben"]
    assert (by_ward / "held_out.csv").read_text() == (by_speaker / "held_out.csv").read_text()
    assert metrics(by_ward)["ceiling"]["rater"]["accuracy"]["value"] == 1


@pytest.mark.parametrize("flag", ["labels", "gold"])
def test_a_test_set_is_scored_though_it_lacks_a_class(command, save, table, trained, flag):
    test = table[60:]
    answers = test[test.label != "a"][::-1].assign(site=lambda rows: rows["item"].str[0])
    given = {flag: save("answers", answers[["item", "label", "site"]])}
    run = command(
        "predict", trained, features=save("test", test.drop(columns="label")), by="site", **given
    )
    predicted = pd.read_csv(run / "predictions.csv", index_col="item").label
    said, scores = predicted[answers["item"]], metrics(run)["scores"]["model"]
    assert len(predicted) == 60 and list(pd.read_csv(run / "by_site.csv").site) == ["C", "D"]
    assert scores["accuracy"]["value"] == pytest.approx(accuracy_score(answers.label, said))
    assert scores["macro_f"]["value"] == pytest.approx(
        f1_score(answers.label, said, average="macro")
    )
    assert "over the 12 groups" in metrics(run)["method"]


def test_a_test_set_scores_as_the_same_split_does_in_train(command, save, table, trained):
    split = save("x", table.assign(split=["train"] * 60 + ["test"] * 60))
    inside = metrics(command("train", features=split, model="lda", folds="split"))["scores"][
        "model"
    ]
    test = save("test", table[60:])
    outside = metrics(command("predict", trained, features=test, labels=test))["scores"]["model"]
    for metric in ("accuracy", "macro_f", "auc"):
        assert outside[metric] == pytest.approx(inside[metric])


def test_what_was_trained_on_is_not_scored(command, save, table, trained, tmp_path):
    def predict(rows, model=trained, **flags):
        return command(
            "predict", model, features=save("test", rows), gold=save("gold", rows), **flags
        )

    test = table[60:].assign(item=table["item"][:60].to_numpy())  # new items under the training ids
    renamed_copy = table[:1].assign(item="copy", speaker="new")
    same_speaker = table[1:2].assign(item="again", f=0.123)
    run = predict(pd.concat([test, renamed_copy, same_speaker]))
    assert list(pd.read_csv(run / "held_out.csv")["item"]) == list(test["item"])
    assert "(copy)" in metrics(run)["warnings"][-1] and "(s0)" in metrics(run)["warnings"][-1]
    assert "nothing to score" in predict(table[:60], trained / "model", refused=True)
    moved = shutil.copytree(trained / "model", tmp_path / "moved")
    assert "check yourself" in metrics(predict(test, moved))["warnings"][-1]
    ungrouped = predict(test.drop(columns="speaker"))
    assert "test items name none" in metrics(ungrouped)["warnings"][-1]
    odd = save("odd", test.assign(label="z"))
    assert "classes are a, b, c" in command(
        "predict", trained, features=odd, labels=odd, refused=True
    )


def test_cut_recordings_are_scored_by_their_raters_and_grouped_by_recording(command, study, save):
    ratings = pd.read_csv(study / "ratings.csv")
    early, late = (
        save("early", ratings[ratings["item"] < "voice040"]),
        save("late", ratings[ratings["item"] > "voice034"]),
    )
    flags = {"scale": "ordinal", "sets": "mfcc", "model": "lda", "folds": 0, "clip_seconds": 0.4}
    model = command("train", audio=study / "audio", labels=early, **flags)
    run = command("predict", model, audio=study / "audio", labels=late)
    held = pd.read_csv(run / "held_out.csv")
    predicted = pd.read_csv(run / "predictions.csv", index_col="item").expected
    assert set(held.group) == {f"voice0{number}" for number in range(40, 60)}
    np.testing.assert_allclose(held.expected, predicted[held["item"]], atol=1e-5)
    np.testing.assert_allclose(
        held.reference_mean, ratings.groupby("item").label.mean()[held.group]
    )
    assert metrics(run)["ceiling"]["rater"]["correlation"]["low"] > 0.5


def test_a_sweep_pairs_the_runs_that_score_the_same_thing(command, save, table, tmp_path):
    save("x", table)
    sweep = "sweep: {group: [speaker, none], feature_columns: [[f], [f, g]]}"
    (tmp_path / "sweep.yaml").write_text(
        f"job: train\nfeatures: x.csv\nmodel: majority\nfolds: 2\n{sweep}"
    )
    run = command("run", tmp_path / "sweep.yaml")
    accuracy = pd.read_csv(run / "comparison.csv", index_col="run").accuracy
    gaps = pd.read_csv(run / "differences.csv").query("metric == 'accuracy'")
    assert [(a[:3], b[:3]) for a, b in zip(gaps.run, gaps.against, strict=True)] == [
        ("002", "001"),
        ("004", "003"),
    ]
    np.testing.assert_allclose(
        gaps.difference, accuracy[gaps.run].to_numpy() - accuracy[gaps.against].to_numpy()
    )
    assert (gaps.low > 0).all()


def test_several_traits_stay_within_their_scales(command, save, table):
    rated = table.drop(columns="label").assign(
        G=(50 + 45 * table.f).clip(0, 100), R=(table.g + table.f).clip(-1, 2)
    )
    flags = {
        "traits": "[G,R]",
        "scale": "continuous",
        "model": "gp",
        "folds": 2,
        "keep_features": "[f,g]",
    }
    run = command("train", features=save("x", rated[:80]), **flags)
    test = save("test", rated[80:])
    scored = command("predict", run, features=test, labels=test)
    held, predicted = pd.read_csv(run / "held_out.csv"), pd.read_csv(scored / "predictions.csv")
    for trait, limits in {"G": (0, 100), "R": (-1, 2)}.items():
        for values in (
            held.expected[held.trait == trait],
            held.control_expected[held.trait == trait],
        ):
            assert values.between(*limits).all() and values.max() == limits[1]
        expected = predicted.expected[predicted.trait == trait].to_numpy()
        found = torchcrowd.load(run)(torch.tensor(rated[["f", "g"]][80:].to_numpy()))[trait]
        np.testing.assert_allclose(found.detach(), expected, atol=1e-3)
        assert expected.max() == limits[1]
        error = np.sqrt(np.mean((expected - rated[trait][80:]) ** 2))
        assert metrics(scored)["traits"][trait]["scores"]["model"]["rmse"][
            "value"
        ] == pytest.approx(error)


def test_a_score_against_named_clusters_says_so(tmp_path, command):
    rng, cluster = np.random.default_rng(0), np.arange(60) % 3
    table = pd.DataFrame(rng.normal(size=(60, 3)) + 3 * np.eye(3)[cluster]).add_prefix("f")
    table.to_csv(tmp_path / "features.csv", index_label="item")
    named = pd.DataFrame(
        {"cluster": [f"type0{k}" for k in cluster], "label": np.array(list("aab"))[cluster]}
    )
    expert = named.assign(label=rng.choice(list("ab"), 60))
    expert[["label"]].to_csv(tmp_path / "gold.csv", index_label="item")

    def train(labels, **flags):
        labels.to_csv(tmp_path / "labels.csv", index_label="item")
        inputs = {"labels": tmp_path / "labels.csv", "features": tmp_path / "features.csv"}
        run = command("train", **inputs, model="lda", folds=2, **flags)
        files = ("metrics.json", "methods.txt", "report.html")
        return ["reproduces the clustering" in (run / name).read_text("utf-8") for name in files]

    assert all(train(named))
    assert not any(train(named, gold=tmp_path / "gold.csv"))
    assert not any(train(expert))
    assert not any(train(named.assign(cluster=cluster)))  # such as the clinics of a trial
