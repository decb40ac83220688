import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torchcrowd
from torchcrowd import InputError, next_items, simulate_ratings

STORED = Path(__file__).parents[1] / "stored" / "v1"
TRUTH = np.arange(120) % 3


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def save(frame, path):
    frame.to_csv(path, index=False)
    return path


@pytest.fixture
def sheet():
    frame = simulate_ratings(TRUTH, accuracy=[0.7] * 4, per_item=2).to_frame()
    return frame.assign(
        item="=clip" + frame.item.astype(str), annotator=np.take(list("abcd"), frame.annotator)
    )


@pytest.fixture(scope="module")
def half_rated(study, tmp_path_factory):
    """The ratings of half of the voices, and a folder with all of them and a damaged file."""
    folder = tmp_path_factory.mktemp("half")
    shutil.copytree(study / "audio", folder / "audio")
    (folder / "audio" / "broken.wav").write_bytes(b"RIFF")
    frame = pd.read_csv(study / "ratings.csv")
    frame = frame[frame.item.isin(frame.item.unique()[::2])]
    return frame, {"audio": folder / "audio", "labels": save(frame, folder / "ratings.csv")}


@pytest.mark.parametrize("flags", [{}, {"scale": "ordinal"}, {"model": "gaussian"}])
def test_a_new_rater_gets_the_top_of_the_review(command, sheet, tmp_path, flags):
    anchors = save(
        pd.DataFrame({"item": [f"=clip{k}" for k in range(60)], "label": TRUTH[:60]}),
        tmp_path / "a.csv",
    )
    run = command("aggregate", labels=save(sheet, tmp_path / "r.csv"), anchors=anchors, **flags)
    queue = next_items(run, None, 20).table
    assert list(queue.priority) == pytest.approx(
        list(pd.read_csv(run / "review.csv").priority[:20])
    )
    assert queue.item.isin([f"=clip{k}" for k in range(60, 120)]).all()
    assert 0 < metrics(run)["doubt"]["in_doubt"] <= 60
    assert "Another 100 ratings" in (run / "report.html").read_text()


def test_a_rater_hears_nothing_twice_but_retests(command, sheet, tmp_path):
    run = command("aggregate", labels=save(sheet, tmp_path / "r.csv"), ignore_case="true")
    heard = set(sheet.item[sheet.annotator == "a"])
    queue = next_items(run, "A", 20, retests=3).table
    assert (
        list(queue.item.isin(heard)) == list(queue.reason == "retest") == [False] * 17 + [True] * 3
    )
    assert queue.item[0] not in set(next_items(run, "a", 20, exclude=[queue.item[0]]).table.item)
    said = []
    assert set(next_items(run, "a", 500, say=said.append).table.item) == set(sheet.item) - heard
    assert "are left" in said[0]
    with pytest.raises(InputError, match="no item left"):
        next_items(run, "a", 5, exclude=set(sheet.item))


def test_a_panel_shares_out_the_work(command, sheet, tmp_path):
    run = command("aggregate", labels=save(sheet, tmp_path / "r.csv"))
    x, y = (set(next_items(run, name, 20, panel=["y", "x"]).table.item) for name in "xy")
    assert len(x | y) >= 35
    with pytest.raises(InputError, match="one of the --panel"):
        next_items(run, "z", 20, panel=["y", "x"])


def test_any_trait_can_put_an_item_in_doubt(command, tmp_path):
    frame = pd.DataFrame({"item": np.repeat(np.arange(40), 3), "annotator": list("abc") * 40})
    frame["kind"] = np.where(frame.item % 2, "low", "high")
    frame["size"] = frame.item + np.random.default_rng(0).normal(0, 0.3, 120)
    frame.loc[[0, 1], "kind"] = ["low", None]
    frame.loc[[30, 31], "size"] += [9, -9]
    run = command("aggregate", labels=save(frame, tmp_path / "r.csv"), traits="[kind,size]")
    assert set(next_items(run, "new", 2).table.item) == {"0", "10"}
    assert [
        set(trait["doubt"]) & {"wrong", "rmse"} for trait in metrics(run)["traits"].values()
    ] == [
        {"wrong"},
        {"rmse"},
    ]


def test_unrated_recordings_come_first_with_some_shared(command, half_rated):
    frame, flags = half_rated
    queue = next_items(
        command("aggregate", labels=flags["labels"]), "new", 20, audio=flags["audio"]
    )
    assert list(queue.table.reason) == ["unrated"] * 16 + ["shared"] * 4
    assert list(queue.table.item.isin(frame.item)) == [False] * 16 + [True] * 4
    assert [clip.path.stem for clip in queue.clips] == list(queue.table.item)


@pytest.mark.parametrize(
    "extra", [{"folds": 2}, {"folds": 0, "clip_seconds": 0.4, "scale": "continuous"}]
)
def test_a_trained_model_ranks_the_unrated_recordings(half_rated, tmp_path, extra):
    frame, flags = half_rated
    model = "gp" if "scale" in extra else "lda"
    torchcrowd.run("train", sets=["mfcc"], model=model, out=tmp_path / "run", **flags, **extra)
    assert metrics(tmp_path / "run")["doubt"]["labels"] == 30
    said = []
    queue = next_items(tmp_path / "run", "new", 100, say=said.append).table
    assert sorted(queue.item) == sorted(
        path.stem for path in flags["audio"].iterdir() if path.stem != "broken"
    )
    assert "broken" in said[0]
    unrated = queue[~queue.item.isin(frame.item)]
    assert (unrated.reason == "unrated").all() and unrated.priority.nunique() > 15


def test_features_tell_which_unrated_items_are_unclear(command, tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, 300)
    features = save(pd.DataFrame({"item": range(300), "x": x}), tmp_path / "x.csv")
    ratings = simulate_ratings((x[:200] > 0).astype(int), accuracy=[0.9] * 3).to_frame()
    run = command(
        "train",
        features=features,
        labels=save(ratings, tmp_path / "r.csv"),
        model="softmax",
        folds=3,
    )
    queue = next_items(run, "0", 15).table
    chosen = queue.item[queue.priority < 1].astype(int)
    assert (chosen >= 200).all() and len(chosen) > 8 and np.abs(x[chosen]).max() < 0.3
    review = pd.read_csv(run / "review.csv", dtype={"item": str}).set_index("item")
    rated = next_items(run, None, 300).table.query("ratings > 0")
    assert np.corrcoef(rated.priority, review.priority[rated.item])[0, 1] > 0.99


def test_a_run_of_format_1_gives_a_queue():
    assert (
        next_items(STORED / "run", "new", 3).table.item[0]
        == pd.read_csv(STORED / "run" / "review.csv").item[0]
    )


def test_changed_or_missing_inputs_are_named(command, sheet, tmp_path):
    labels = save(sheet, tmp_path / "r.csv")
    run = command("aggregate", labels=labels)
    best = next_items(run, "e", 1).table.item[0]
    later = pd.DataFrame({"item": [best, "late"], "annotator": "e", "label": 0})
    save(pd.concat([sheet, later]), labels)
    assert not {best, "late"} & set(next_items(run, "e", 200).table.item)
    save(pd.concat([sheet, later.assign(label=3)]), labels)
    with pytest.raises(InputError, match="gained a class"):
        next_items(run, "e", 5)
    labels.unlink()
    with pytest.raises(InputError, match="cannot be read again"):
        next_items(run, "e", 5)
    with pytest.raises(InputError, match="holds no consensus"):
        next_items(tmp_path, "e", 5)
