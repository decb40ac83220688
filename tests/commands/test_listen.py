"""What `listen` puts on a page. tests/report/test_listening_page.py works the page in a browser."""

import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

import torchcrowd
from torchcrowd.cli import main
from torchcrowd.commands import listen
from torchcrowd.report import listening as listening_page
from torchcrowd.report.listening import choice


def form_of(run):
    return json.loads(
        re.search(r'id="form">(.*?)</script>', (run / "listen.html").read_text("utf-8"))[1]
    )


def items_of(run):
    return [card["rows"][0]["item"] for card in form_of(run)["cards"]]


def notes_of(run, kind="notes"):
    return "\n".join(json.loads((run / "metrics.json").read_bytes())[kind])


def go_on(run, saved, out):
    """Runs the command that `listen` printed."""
    step = json.loads((run / "metrics.json").read_bytes())["next_step"]
    words = shlex.split(step.partition("\n  torchcrowd ")[2])
    assert main([{"SAVED.csv": saved, "NEW_FOLDER": out}.get(word, word) for word in words]) == 0
    return out


def answer(run, path, labels, annotator="new"):
    rows = {"item": items_of(run), "annotator": annotator, "label": labels}
    pd.DataFrame(rows).assign(listen_page=form_of(run)["id"], timestamp="2030").to_csv(
        path, index=False
    )
    return path


@pytest.fixture(scope="module")
def consensus(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("consensus")
    ratings = pd.read_csv(study / "ratings.csv")
    ratings[ratings["item"] < "voice056"].to_csv(folder / "ratings.csv", index=False)
    return torchcrowd.run(
        "aggregate", labels=folder / "ratings.csv", scale="ordinal", out=folder / "run"
    )


def test_a_page_holds_the_queue_in_random_order_and_says_that_it_holds_recordings(
    command, consensus, study
):
    ratings = pd.read_csv(consensus.parent / "ratings.csv")
    rated = set(ratings["item"][ratings.annotator == "careful"])
    run = command(
        "listen", consensus, audio=study / "audio", annotator="careful", count=7, retests=3
    )
    queue = pd.read_csv(run / "queue.csv")
    assert (
        list(queue["item"]) == items_of(run)
        and len(queue) == 7
        and queue["item"].isin(rated).sum() == 3
    )
    assert list(queue.reason[-3:]) != ["retest"] * 3
    assert form_of(run)["questions"][0]["options"] == [[grade, grade] for grade in "0123"]
    assert "holds the recordings" in (run / "report.html").read_text("utf-8")
    assert not re.search(
        "retest|unrated|priority|" + re.escape(str(study)), (run / "listen.html").read_text("utf-8")
    )


def test_the_next_round_asks_nothing_twice_not_even_what_could_not_be_told(
    command, consensus, study, tmp_path
):
    flags = {"audio": study / "audio", "annotator": "new"}
    first = command("listen", consensus, **flags, count=4)
    refitted = go_on(
        first, answer(first, tmp_path / "saved.csv", ["1", "", "2", ""]), tmp_path / "refitted"
    )
    rest = items_of(command("listen", refitted, **flags, count=60))
    assert len(rest) == 56 and not set(rest) & set(items_of(first))


def test_labels_that_were_in_the_manifest_stay_in_later_rounds(command, study, tmp_path):
    manifest = (
        pd.read_csv(study / "gold.csv")
        .head(24)
        .assign(path=lambda rows: f"{study}/audio/" + rows["item"] + ".wav")
    )
    manifest.assign(label=["x", "y"] * 10 + [""] * 4).to_csv(tmp_path / "clips.csv", index=False)
    trained = command("train", audio=tmp_path / "clips.csv", sets="mfcc", model="lda", folds=0)
    for round in (1, 2):
        page = command(
            "listen", trained, annotator="new", count=2, out=tmp_path / "page", overwrite="true"
        )
        trained = go_on(
            page, answer(page, tmp_path / f"{round}.csv", "x"), tmp_path / f"model{round}"
        )
        assert f"{20 + 2 * round} ratings" in notes_of(trained)


def test_a_panel_shares_some_items_of_a_new_study(command, study):
    flags = {"audio": study / "audio", "classes": "[a,b]", "count": 10, "panel": "[ann,ben]"}
    ann, ben = (command("listen", **flags, annotator=name) for name in ("ann", "ben"))
    assert len(set(items_of(ann)) & set(items_of(ben))) == 4
    assert form_of(ann)["id"] != form_of(ben)["id"]


def test_a_slider_covers_the_earlier_ratings_unless_a_range_is_given(command, study, tmp_path):
    values = np.random.default_rng(0).uniform(3, 97, 40).round(1)
    rows = {
        "item": [f"voice{k:03d}" for k in range(20)] * 2,
        "annotator": np.repeat(["a", "b"], 20),
        "label": values,
    }
    pd.DataFrame(rows).to_csv(tmp_path / "ratings.csv", index=False)
    run = command("aggregate", labels=tmp_path / "ratings.csv")
    pages = [
        command("listen", run, audio=study / "audio", count=1, **more)
        for more in ({}, {"range": "[-3,3]"})
    ]
    assert [form_of(page)["questions"][0]["limits"] for page in pages] == [
        [0, 100, 1],
        [-3, 3, 0.1],
    ]


def test_bad_requests_name_the_remedy(command, consensus, study):
    audio = study / "audio"
    for words, flags, remedy in [
        ([], {}, "start a study with --audio"),
        ([], {"audio": audio, "classes": "[a,b]", "range": "[0,1]"}, "either"),
        ([], {"audio": audio, "classes": "[a,a]"}, "none twice"),
        ([], {"audio": audio, "range": "[5,1]"}, "lower end first"),
        ([], {"audio": audio, "range": "[1,5]", "panel": "[a,b]"}, "--annotator"),
        ([study], {}, "not a finished run"),
        ([consensus], {}, "Pass them with --audio"),
        ([consensus], {"audio": audio, "range": "[0,1]"}, "are classes"),
        ([consensus], {"audio": audio, "classes": "[0,1,2]"}, "lacks 3"),
        ([consensus], {"audio": audio, "traits": "[G,R]"}, "a new study"),
    ]:
        assert remedy in command("listen", *words, **flags, refused=True)


def test_a_broken_recording_stops_the_page_unless_it_is_skipped(
    command, study, tmp_path, monkeypatch
):
    (audio := tmp_path / "audio").mkdir()
    shutil.copy(study / "audio/voice000.wav", audio)
    (audio / "broken.wav").write_bytes(b"RIFF")
    flags = {"audio": audio, "classes": "[a,b]"}
    assert "broken.wav" in command("listen", **flags, refused=True)
    monkeypatch.setattr(listen, "MAX_MAILED_MB", 0.001)
    run = command("listen", **flags, skip_bad="true")
    assert items_of(run) == ["voice000"] and re.search(
        "broken.wav.*e-mail", notes_of(run, "warnings"), re.S
    )
    monkeypatch.setattr(listening_page, "MAX_BYTES", 1000)
    assert "Lower --count" in command("listen", **flags, skip_bad="true", refused=True)


@pytest.mark.parametrize(
    ("classes", "keys"),
    [
        ("calm sad", "12"),
        ("3 2 1", "321"),
        ("-1 0 1 10", "a01b"),
        ("no yes", "ny"),
        ("B A other", "ba1"),
    ],
)
def test_a_key_never_answers_another_class_than_the_one_it_spells(classes, keys):
    assert "".join(key for key, _ in choice("", classes.split())["options"]) == keys


def test_newly_rated_items_without_a_speaker_are_named_with_remedies_that_work(
    command, study, tmp_path
):
    voices = (
        pd.read_csv(study / "gold.csv")
        .head(22)
        .assign(label=["x", "y"] * 11, speaker=np.arange(22) // 4)
    )
    voices[:20].assign(annotator="old").to_csv(tmp_path / "old.csv", index=False)
    answers = voices[19:].assign(annotator="new", listen_page="page", timestamp="2030")
    answers.drop(columns="speaker").to_csv(tmp_path / "saved.csv", index=False)
    flags = {
        "labels": f"[{tmp_path}/old.csv,{tmp_path}/saved.csv]",
        "sets": "mfcc",
        "model": "lda",
        "folds": 0,
    }
    error = " ".join(command("train", audio=study / "audio", **flags, refused=True).split())
    assert re.search(
        r"saved.csv has no column speaker, and 2 of its items .*old.csv \(voice020, voice021\)",
        error,
    )

    manifest = voices[["item", "speaker"]].assign(path=f"{study}/audio/" + voices["item"] + ".wav")
    manifest.to_csv(tmp_path / "clips.csv", index=False)
    assert "22 items in 6 groups" in notes_of(
        command("train", audio=tmp_path / "clips.csv", **flags)
    )
    answers.to_csv(tmp_path / "saved.csv", index=False)
    assert "22 items in 6 groups" in notes_of(command("train", audio=study / "audio", **flags))
