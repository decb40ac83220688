import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import torchcrowd
from torchcrowd import InputError, Ratings, next_items, simulate_ratings
from torchcrowd.cli import main
from torchcrowd.review.study import STUDY_FILE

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
    notes = []
    assert set(next_items(run, "a", 500, say=notes.append).table.item) == set(sheet.item) - heard
    assert "are left" in notes[0]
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
    assert list(queue.table.reason) == ["unrated"] * 12 + ["shared"] * 8
    assert list(queue.table.item.isin(frame.item)) == [False] * 12 + [True] * 8
    assert [clip.path.stem for clip in queue.clips] == list(queue.table.item)


@pytest.mark.parametrize(
    "extra", [{"folds": 2}, {"folds": 0, "clip_seconds": 0.4, "scale": "continuous"}]
)
def test_a_trained_model_ranks_the_unrated_recordings(half_rated, tmp_path, extra):
    frame, flags = half_rated
    model = "gp" if "scale" in extra else "lda"
    torchcrowd.run("train", sets=["mfcc"], model=model, out=tmp_path / "run", **flags, **extra)
    assert metrics(tmp_path / "run")["doubt"]["labels"] == 30
    notes = []
    queue = next_items(tmp_path / "run", "new", 100, say=notes.append).table
    assert sorted(queue.item) == sorted(
        path.stem for path in flags["audio"].iterdir() if path.stem != "broken"
    )
    assert "broken" in notes[0]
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


def as_of_release_2(run, **flags):
    """Without the stored ratings, and with these flags in its config."""
    (run / STUDY_FILE).unlink()
    config = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump(config | flags))
    return run


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("item,annotator,label\n007,1,b\n7,01,a\n=é,1,a\n7,01,b\n", {"classes": ["b", "c", "a"]}),
        ("item,annotator,label\nb,x,3\na,x,1\na,y,2\n", {"scale": "ordinal"}),
        ("item,annotator,label\nb,x,0.1\na,x,1e-12\na,y,3\n", {"scale": "continuous"}),
        ("item,annotator,label\nb,x,-3\na,x,300\na,y,4\n", {"scale": "continuous"}),
        ("item,y,x\na,70000,0\nb,256,1\n", {"layout": "counts"}),
    ],
)
def test_a_run_keeps_its_ratings_exactly(tmp_path, text, flags):
    labels = tmp_path / "r.csv"
    labels.write_text(text, "utf-8")
    given = Ratings.read(labels, **flags)
    run = torchcrowd.run("aggregate", labels=labels, out=tmp_path / "run", **flags)
    labels.unlink()
    kept = next_items(run, None, 1).traits["label"]
    for name, value in vars(given).items():
        if isinstance(value, pd.Index):
            pd.testing.assert_index_equal(getattr(kept, name), value, check_names=False)
        elif isinstance(value, torch.Tensor):
            torch.testing.assert_close(getattr(kept, name), value, rtol=0, atol=0)
        elif not name.startswith("_"):
            assert getattr(kept, name) == value


def test_the_queue_outlasts_its_ratings_and_anchors(command, sheet, tmp_path):
    labels = save(sheet, tmp_path / "r.csv")
    anchors = save(sheet[["item", "label"]].drop_duplicates("item")[:60], tmp_path / "a.csv")
    run = command("aggregate", labels=labels, anchors=anchors)
    before = next_items(run, "a", 30).table
    save(sheet.assign(annotator="a", label=7), labels)
    anchors.unlink()
    pd.testing.assert_frame_equal(next_items(run, "a", 30).table, before)


def test_recordings_are_found_without_the_manifest_that_held_the_labels(command, study, tmp_path):
    voices = pd.read_csv(study / "gold.csv").head(22).assign(label=["x", "y"] * 10 + [""] * 2)
    voices["path"] = f"{study}/audio/" + voices["item"] + ".wav"
    manifest = save(voices, tmp_path / "clips.csv")
    run = command("train", audio=manifest, sets="mfcc", model="lda", folds=0)
    manifest.unlink()
    queue = next_items(run, "new", 30)
    assert sorted(str(clip.path) for clip in queue.clips) == sorted(voices.path)
    with pytest.raises(InputError, match=r"other\.csv"):
        next_items(run, "new", 30, audio=tmp_path / "other.csv")


def test_an_item_that_training_left_out_is_still_rated(command, sheet, tmp_path):
    items = sheet.item.unique()
    features = save(pd.DataFrame({"item": items, "x": np.sin(range(120))})[5:], tmp_path / "x.csv")
    labels = save(sheet, tmp_path / "r.csv")
    flags = {"model": "lda", "folds": 0, "skip_missing": "true"}
    run = command("train", labels=labels, features=features, **flags)
    assert list(next_items(run, None, 1).traits["label"].items) == list(items)


@pytest.mark.parametrize("flags", [{}, {"model": "gaussian"}, {"model": "ordinal"}])
def test_an_older_run_gives_the_same_queue_from_its_inputs(command, sheet, tmp_path, flags):
    anchors = save(sheet[["item", "label"]].drop_duplicates("item")[:60], tmp_path / "a.csv")
    run = command("aggregate", labels=save(sheet, tmp_path / "r.csv"), anchors=anchors, **flags)
    before = next_items(run, "a", 30).table
    pd.testing.assert_frame_equal(next_items(as_of_release_2(run), "a", 30).table, before)


def test_an_older_run_opens_with_the_tags_that_it_inferred(command, sheet, tmp_path):
    tags = sheet.assign(label=np.take(["angry", "sad", "angry;sad"], sheet.label))
    run = command("aggregate", labels=save(tags, tmp_path / "r.csv"), ticks="true")
    assert list(next_items(as_of_release_2(run, ticks=None), "new", 5).traits) == ["angry", "sad"]


def test_an_older_run_whose_sheet_now_needs_a_flag_names_the_way_on(command, sheet, tmp_path):
    words = sheet.assign(label=np.take(["angry", "sad", "NA"], sheet.label))
    run = command("aggregate", labels=save(words, tmp_path / "r.csv"), missing="NA")
    with pytest.raises(InputError, match="--missing") as refusal:
        next_items(as_of_release_2(run, missing=None), "new", 5)
    words = shlex.split(str(refusal.value).rpartition(": torchcrowd ")[2])
    assert main([*words[:-1], tmp_path / "again", "--missing", "NA"]) == 0
    assert len(next_items(tmp_path / "again", "new", 5).table) == 5


def test_changed_or_missing_inputs_of_an_older_run_are_named(command, sheet, tmp_path):
    labels = save(sheet, tmp_path / "r.csv")
    run = as_of_release_2(command("aggregate", labels=labels))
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
