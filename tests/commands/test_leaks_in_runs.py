import json

import numpy as np
import pandas as pd
import pytest
import soundfile

import torchcrowd
from torchcrowd.data.options import DatasetOptions
from torchcrowd.papers import load_classes


def saved(tmp_path, name, frame):
    frame.rename_axis("item").to_csv(tmp_path / name)
    return tmp_path / name


def noise(tmp_path, labels, **columns):
    table = (
        pd.DataFrame(np.random.default_rng(0).normal(size=(len(labels), 4)))
        .add_prefix("f")
        .assign(**columns)
    )
    labels = pd.DataFrame({"label": labels})
    return {
        "features": saved(tmp_path, "features.csv", table),
        "labels": saved(tmp_path, "labels.csv", labels),
    }


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


@pytest.fixture
def copied(tmp_path):
    """A manifest of 24 sounds, each as a WAV and as a FLAC file.

    Items 2k and 2k + 1 are one sound.
    """
    rng, paths = np.random.default_rng(0), []
    for _ in range(24):
        samples = rng.integers(-3000, 3000, 2000).astype(np.int16)
        for suffix in ("wav", "flac"):
            paths.append(f"{len(paths)}.{suffix}")
            soundfile.write(tmp_path / paths[-1], samples, 16000)
    return pd.DataFrame({"path": paths, "label": list("aabb") * 12})


@pytest.mark.parametrize("groups", [None, np.arange(1, 49) // 4 + np.arange(48) // 8 * 20])
def test_reencoded_recordings_share_a_fold(copied, groups, tmp_path, command):
    flags = {} if groups is None else {"group": groups}
    manifest = saved(tmp_path, "manifest.csv", copied.assign(**flags))
    fold = pd.read_csv(
        command("train", audio=manifest, sets="[mfcc]", model="lda") / "held_out.csv"
    ).fold
    assert fold[::2].tolist() == fold[1::2].tolist() and fold.nunique() == 5
    assert groups is None or fold.groupby(groups).nunique().max() == 1


def test_lossy_copies_are_never_scored_on_their_originals(tmp_path, command):
    sounds = np.random.default_rng(0).normal(0, 0.1, (24, 8000))
    for number, samples in enumerate(sounds):
        for suffix in ("wav", "ogg"):
            soundfile.write(tmp_path / f"{number}.{suffix}", samples, 16000)
    rows = [(f"{k}.{suffix}", "ab"[k % 2], suffix) for suffix in ("wav", "ogg") for k in range(24)]
    table = pd.DataFrame(rows, columns=["path", "label", "codec"])
    both = {"audio": saved(tmp_path, "both.csv", table), "sets": "[mfcc]", "model": "lda"}
    fold = pd.read_csv(command("train", **both) / "held_out.csv").fold
    assert fold[:24].tolist() == fold[24:].tolist()
    assert "from their copies" in command("train", **both, folds="codec", refused=True)
    command("train", **both, folds="codec", group="none")

    run = command("train", **both | {"audio": saved(tmp_path, "some.csv", table[:16])}, folds=0)
    test_set = saved(tmp_path, "test.csv", table[24:])
    scored = pd.read_csv(command("predict", run, audio=test_set, labels=test_set) / "held_out.csv")
    assert scored["item"].tolist() == list(range(40, 48))


def test_evolve_and_the_studies_keep_copies_together(copied, tmp_path, command):
    manifest = saved(tmp_path, "manifest.csv", copied)
    run = command("evolve", audio=manifest, count=1, rounds=1, population=8, repeats=2)
    held = pd.read_csv(run / "calls.csv").held_out
    assert held[::2].tolist() == held[1::2].tolist() and held.any()
    scores = metrics(run)["held_out"]["20 MFCC statistics"]
    assert np.sum(scores["confusion"]["mean_calls"]) == pytest.approx(held.sum() / 2 - 2)
    groups = load_classes(DatasetOptions(audio=manifest))[0].groups
    assert pd.factorize(groups)[0].tolist() == (np.arange(48) // 2).tolist()


def test_a_manifests_three_speakers_make_three_folds(copied, tmp_path, command):
    speaker = np.arange(48) // 16
    manifest = saved(tmp_path, "manifest.csv", copied.assign(speaker=speaker))
    fold = pd.read_csv(
        command("train", audio=manifest, sets="[mfcc]", model="lda") / "held_out.csv"
    ).fold
    assert fold.nunique() == 3 and fold.groupby(speaker).nunique().max() == 1


def test_a_copy_of_the_gold_is_refused(tmp_path, command):
    truth = np.arange(60) % 3
    inputs = noise(tmp_path, np.where(np.arange(60) % 7, truth, 0), code=truth * 2)
    gold = saved(tmp_path, "gold.csv", pd.DataFrame({"label": truth}))
    assert "code repeats the answers" in command("train", **inputs, gold=gold, refused=True)


@pytest.mark.parametrize(("items", "classes"), [(24, 2), (45, 3), (60, 3)])
def test_under_leave_one_out_the_baselines_score_at_chance(items, classes, tmp_path, command):
    run = command("train", **noise(tmp_path, np.arange(items) % classes), model="lda", folds="loo")
    scores = {name: found["accuracy"]["value"] for name, found in metrics(run)["scores"].items()}
    assert scores["constant"] == pytest.approx(1 / classes, abs=1e-4)
    assert scores["control"] > 1 / classes - 0.17


def test_predict_refuses_a_missing_code_until_it_is_named(tmp_path, command):
    inputs = noise(tmp_path, list("ab") * 10)
    run, table = (
        command("train", **inputs, model="lda", folds=0),
        pd.read_csv(inputs["features"], index_col=0)[:1],
    )
    coded = saved(tmp_path, "new.csv", table.assign(f1=-99))
    assert "--missing" in command("predict", run, features=coded, refused=True)
    found = pd.read_csv(command("predict", run, features=coded, missing=-99) / "predictions.csv")
    assert found.p_a[0] == pytest.approx(
        torchcrowd.load(run).predict(features=table.assign(f1=np.nan)).p_a[0], 1e-4
    )
