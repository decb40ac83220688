"""What a listener said, through whole commands: it counts, on the right sound, until withdrawn."""

import itertools
import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.signal import chirp

from torchcrowd.data.audio import write_wav

RATE = 16_000
QUIET = {"report_audio": False}
SEGMENT = {"clusters": 2, "time_scale": 0.1, **QUIET}
CLOCK = (f"2030-01-01T10:00:00.{tick:03d}Z" for tick in itertools.count())


def record(folder, seed, takes=2):
    """Each take has a rising and a falling call, three times, at the same times in any folder."""
    folder.mkdir(parents=True)
    rng, times = np.random.default_rng(seed), np.arange(1600) / RATE
    for take in range(takes):
        slots = rng.normal(0, 1e-3, (6, 8000))
        slots[::2, 3000:4600] += 0.3 * chirp(times, 1000, 0.1, 2000)
        slots[1::2, 3000:4600] += 0.3 * chirp(times, 5000, 0.1, 3000)
        write_wav(folder / f"ZOOM{take}.wav", slots.ravel(), RATE)
    return folder


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def form_of(run):
    page = (run / "listen.html").read_text("utf-8")
    return json.loads(re.search(r'id="form">(.*?)</script>', page)[1])


def next_step(run):
    return json.loads((run / "metrics.json").read_bytes())["next_step"].partition("\n")[2]


def notes_of(run, kind="notes"):
    return "\n".join(json.loads((run / "metrics.json").read_bytes())[kind])


def save(page, answers, name="saved.csv"):
    """As the page would. `answers` has the cells that each card's answer fills."""
    form = form_of(page)
    common = {"listen_page": form["id"], "annotator": form["annotator"], "seconds_heard": 1.5}
    common |= {"scale": form["questions"][0].get("scale"), "instructions": form.get("instructions")}
    rows = [
        row | common | {"timestamp": next(CLOCK)} | answer
        for card, answer in zip(form["cards"], answers, strict=False)
        for row in card["rows"]
    ]
    pd.DataFrame(rows).reindex(columns=form["columns"]).to_csv(page / name, index=False)
    return page / name


def named(*names):
    return [{"label": name, "verdict": "yes"} for name in names]


def verdicts(*words):
    return [{"verdict": word} | ({} if word == "yes" else {"label": ""}) for word in words]


def judged(run):
    hits = read(run / "hits.csv")
    return hits[hits.verdict == "yes"]


@pytest.fixture
def may(tmp_path):
    return record(tmp_path / "project/may", 5)


@pytest.fixture
def search(command, may):
    record(may.parent / "examples", 0, 1)
    example = may.parent / "examples.csv"
    example.write_text("path,start,end,label\nexamples/ZOOM0.wav,0.18,0.29,rise\n")

    def run(*queries, audio=may, **flags):
        words = "--queries", *(queries or [example])
        return command("search", *words, audio=audio, top_k=5, **QUIET, **flags)

    return run


def test_every_run_is_a_page_of_its_own_and_records_the_time_listened(command, may, search):
    flags = {"audio": may, "classes": "[a,b]"}
    pages = [command("listen", **flags) for _ in range(2)]
    pages += [command("listen", **flags, instructions="Rough?"), command("listen", search())]
    assert len({form_of(page)["id"] for page in pages}) == 4
    assert all("seconds_heard" in form_of(page)["columns"] for page in pages)


def test_a_later_file_withdraws_a_rating_which_is_then_asked_for_again(command, study):
    flags = {"audio": study / "audio", "annotator": "ann"}
    page = command("listen", **flags, classes="[a,b]", count=4)
    answers = [{"label": label} for label in "abab"]
    early = save(page, answers, "early.csv")
    late = save(page, [{"undone": "yes"}, {}, *answers[2:]], "late.csv")
    run = command("aggregate", "--labels", late, early, model="majority")
    undone, could_not_tell, *rated = read(early)["item"]
    assert set(read(run / "consensus.csv")["item"]) == set(rated)
    asked = set(read(command("listen", run, **flags, count=60) / "queue.csv")["item"])
    assert undone in asked and could_not_tell not in asked


@pytest.mark.parametrize(("word", "asked_again"), [("", True), ("?", False)])
def test_an_undo_or_cannot_tell_withdraws_a_verdict(word, asked_again, command, search):
    first = search()
    page = command("listen", first, count=2)
    early = save(page, verdicts("yes", "yes"), "early.csv")
    second = search(first, early)
    third = search(second, save(page, verdicts(word), "late.csv"), early)
    assert len(judged(second)) == 2 and len(judged(third)) == 1
    queue, hit = read(command("listen", third) / "queue.csv"), read(early).iloc[0]
    is_hit = (queue.path == hit.path) & (abs(queue.start.astype(float) - float(hit.start)) < 0.05)
    assert is_hit.any() == asked_again


def test_a_verdict_is_withdrawn_in_the_table_too(command, search):
    first = search()
    second = search(first, save(command("listen", first), verdicts("yes", "yes", "yes")))
    hits = read(second / "hits.csv")
    hits.loc[judged(second).index[:2], "verdict"] = "", "?"
    hits.to_csv(second / "hits.csv", index=False)
    assert len(judged(search(second))) == 1


def test_a_no_beside_an_example_takes_it_back(search, may):
    marks = may.parent / "marks.csv"
    marks.write_text("path,start,end,label\nmay/ZOOM0.wav,0.18,0.29,a\nmay/ZOOM0.wav,0.68,0.79,a")
    first = search(marks)
    hits = read(first / "hits.csv")
    hits.loc[(hits.own == "True") & (hits.start == "0.68"), "verdict"] = "no"
    hits.to_csv(first / "hits.csv", index=False)
    assert list(read(search(first) / "examples.csv").start) == ["0.18"]


def test_with_more_queries_than_room_the_best_hits_are_asked_about(command, search):
    first = search()
    hits = read(first / "review.csv").assign(label=list("abcde"), score=[0.1, 0.9, 0.2, 0.8, 0.3])
    hits.to_csv(first / "review.csv", index=False)
    assert set(read(command("listen", first, count=2) / "queue.csv").label) == {"b", "d"}


def test_a_rejected_hit_is_not_trained_on(command, search):
    review = search() / "review.csv"
    read(review).assign(label=list("aabbb"), verdict=["", "y", "yes", "No", "?"]).to_csv(review)
    run = command("aggregate", labels=review)
    assert list(read(run / "consensus.csv").label) == list("aab")


def test_a_hit_given_another_label_is_sought_under_it_until_that_is_withdrawn(command, search):
    first = search()
    page = command("listen", first)
    second = search(first, save(page, [{"verdict": "no", "label": "sweep"}]))
    hit, events = read(page / "saved.csv").iloc[0], read(second / "events.csv")
    assert list(events.label[(events.path == hit.path) & (events.start == hit.start)]) == ["sweep"]
    assert form_of(command("listen", second))["labels"] == ["rise", "sweep"]
    third = search(second, save(page, verdicts("yes")))
    assert set(read(third / "hits.csv")["query"]) == {"rise"} and len(judged(third)) == 1


def test_a_name_is_withdrawn_and_a_cluster_dropped(command, may):
    first = command("segment", audio=may, **SEGMENT)
    page = command("listen", first)
    second = command("segment", "--names", first, save(page, named("a", "b")), audio=may, **SEGMENT)
    page = command("listen", second)
    third = command(
        "segment", "--names", second, save(page, verdicts("?", "no")), audio=may, **SEGMENT
    )
    for run in third, command("segment", names=third, audio=may, **SEGMENT):
        left = read(run / "segments.csv")
        assert len(left) == 6 and (left.label == left.cluster).all()
    assert form_of(page)["labels"] == ["a", "b"]


@pytest.fixture
def answered(command, may, search):
    """A search with two hits confirmed and two rejected, and segments with names."""
    runs = may.parent / "runs"
    hits = search(out=runs / "hits")
    read(hits / "hits.csv").assign(verdict=["yes", "no", "yes", "no", ""]).to_csv(
        hits / "hits.csv", index=False
    )
    segments = command("segment", audio=may, **SEGMENT, out=runs / "segments")
    return hits, segments, save(command("listen", segments, out=runs / "page"), named("a", "b"))


@pytest.mark.parametrize("folder", ["june", "may"])
def test_answers_do_not_reach_other_recordings_of_the_same_names(
    folder, answered, command, may, search
):
    hits, segments, names = answered
    archive = may.rename(may.with_name("archive"))
    june = record(may.with_name(folder), 6)
    later = search(hits, audio=june)
    assert judged(later).empty and "gone, or have changed" in notes_of(later, "warnings")
    unnamed = command("segment", "--names", segments, names, audio=june, **SEGMENT)
    assert set(read(unnamed / "segments.csv").label).isdisjoint("ab")
    assert "ZOOM0" in command("train", audio=names, refused=True)
    assert "--audio" in command("listen", segments, refused=True)

    assert len(judged(search(later, audio=archive))) == 2
    again = command("segment", names=unnamed, audio=archive, **SEGMENT)
    assert set(read(again / "segments.csv").label) == set("ab")
    page = command("listen", segments, audio=archive)
    assert len(form_of(page)["cards"]) == 2 and f"--audio {archive}" in next_step(page)


def test_answers_reach_a_copy_under_other_names(answered, command, may, search):
    hits, segments, names = answered
    copy = shutil.copytree(may, may.with_name("copy"))
    (copy / "ZOOM0.wav").rename(copy / "dawn.wav")
    later = read(search(hits, audio=copy) / "hits.csv")
    assert sorted(later.verdict[later.score.astype(float) > 0.8]).count("yes") == 2
    rejected = read(hits / "hits.csv").query("verdict == 'no'").replace("ZOOM0", "dawn")
    pairs = later.merge(rejected, on="item")
    assert (abs(pairs.start_x.astype(float) - pairs.start_y.astype(float)) > 0.05).all()
    named_copy = command("segment", "--names", segments, names, audio=copy, **SEGMENT)
    assert set(read(named_copy / "segments.csv").label) == set("ab")


def test_ratings_follow_a_rename_and_refuse_another_sound(command, tmp_path):
    may, june = record(tmp_path / "may", 5, 6), record(tmp_path / "june", 6, 6)
    pages = [
        command("listen", audio=audio, classes="[a,b]", annotator="ann") for audio in (may, june)
    ]
    saved, of_june = (save(page, [{"label": label} for label in "ababab"]) for page in pages)
    flags = {"labels": saved, "sets": "mfcc", "model": "lda", "folds": 0, **QUIET}
    assert "not the sounds that were" in command("train", audio=june, **flags, refused=True)
    assert "different sounds" in command("aggregate", "--labels", saved, of_june, refused=True)
    for path in sorted(may.iterdir()):
        path.rename(path.with_stem(f"new {path.stem}"))
    labels = read(command("train", audio=may, **flags) / "consensus.csv").set_index("item").label
    assert list(labels["new " + read(saved)["item"]]) == list("ababab")


def test_a_project_works_where_it_has_been_moved_to(answered, command, may, tmp_path):
    flags = {"sets": "mfcc", "model": "lda", "folds": 0, **QUIET}
    command("train", audio=answered[2], **flags, out=may.parent / "runs/deep/model")
    command("segment", audio=may, **SEGMENT, out=may.parent / "runs/deep/er/segments")
    (tmp_path / "disk").mkdir()
    runs = may.parent.rename(tmp_path / "disk/elsewhere") / "runs"
    for run in "hits", "segments", "deep/model":
        command("listen", runs / run)
        command("run", runs / run / "config.yaml")
    trained = command("train", audio=runs / "deep/er/segments/segments.csv", **flags)
    assert "12 items" in notes_of(trained)


@pytest.mark.parametrize(
    ("flag", "scale", "labels", "key", "offered"),
    [
        ("range", "[0,100]", [12, 47, 30], "limits", [0, 100, 1]),
        ("classes", "[0,1,2,3]", [0, 1, 3], "options", [[grade, grade] for grade in "0123"]),
    ],
)
def test_the_scale_and_the_question_travel_with_the_saved_file(
    flag, scale, labels, key, offered, command, study
):
    flags = {"audio": study / "audio", "annotator": "ann", "count": 6}
    page = command("listen", **flags, **{flag: scale}, instructions='As heard by you;\n"ŋ", too')
    run = command("aggregate", labels=save(page, [{"label": label} for label in labels * 2]))
    (page / "saved.csv").unlink()
    form = form_of(command("listen", run, **flags))
    assert (
        form["questions"][0][key] == offered
        and form["instructions"] == 'As heard by you;\n"ŋ", too'
    )
    assert ("continuous scale" in notes_of(run)) == (flag == "range")


@pytest.mark.parametrize("names", [("007", "7"), ("up;fast", "up"), ("1.5", "1.50")])
def test_names_are_text(names, command, may):
    saved = save(command("listen", command("segment", audio=may, **SEGMENT)), named(*names))
    run = command("train", audio=saved, sets="mfcc", model="lda", folds=0, **QUIET)
    assert read(run / "consensus.csv").label.value_counts().to_dict() == dict.fromkeys(names, 6)


def test_a_panel_is_linked_and_hears_every_system_alike(command, study, tmp_path):
    items = pd.Index([f"clip{number}" for number in range(400)], name="item")
    system = pd.Series(np.repeat(list("ABCDE"), 80), items, name="system")
    spans = {"path": study / "audio/voice000.wav", "start": np.arange(400) / 2000, "end": 0.3}
    system.to_frame().assign(**spans).to_csv(tmp_path / "clips.csv")
    panel, files = ["ann", "ben", "cy"], []
    for name in panel:
        flags = {"classes": "[0,1]", "count": 25, "panel": json.dumps(panel), "annotator": name}
        page = command("listen", audio=tmp_path / "clips.csv", **flags)
        heard = read(page / "queue.csv")["item"]
        files.append(save(page, [{"label": items.get_loc(item) % 2} for item in heard]))
    run = command("aggregate", "--labels", *files)
    assert "panels of raters" not in notes_of(run) + notes_of(run, "warnings")
    assert all(list(system[read(file)["item"]].value_counts()) == [5] * 5 for file in files)

    flags = {"audio": tmp_path / "clips.csv", "annotator": panel[0], "count": 25}
    queue = read(command("listen", run, **flags) / "queue.csv")
    counts = system[queue["item"][queue.reason == "unrated"]].value_counts()
    assert len(counts) == 5 and counts.max() - counts.min() <= 2


def test_a_detectors_least_certain_events_are_asked_about(command, may, tmp_path):
    marks = command("segment", audio=may, **SEGMENT) / "segments.csv"
    model = command("train", audio=marks, sets="mfcc", model="lda", folds=0, **QUIET)
    run = command("predict", model, audio=may, detect=True, reject=False, **QUIET)
    events = read(run / "events.csv").assign(confidence=np.random.default_rng(0).random(12))
    events[3:].to_csv(run / "events.csv", index=False)
    events[:3].to_csv(run / "rejected.csv", index=False)
    page = command("listen", run, count=4)
    wanted = pd.concat(
        [events[3:].nsmallest(2, "confidence"), events[:3].nlargest(2, "confidence")]
    )
    places = [sorted(rows.path + rows.start) for rows in (read(page / "queue.csv"), wanted)]
    assert places[0] == places[1] and "--detect" in shlex.split(next_step(page))
    assert "predict --detect" in command(
        "listen", command("predict", model, audio=marks), refused=True
    )


def test_verdicts_on_detections_go_back_to_train_and_are_not_asked_again(command, may):
    marks = command("segment", audio=may, **SEGMENT) / "segments.csv"
    model = command("train", audio=marks, detect=True, steps=1, folds=0, **QUIET)
    flags = {"audio": record(may.with_name("june"), 6, 1), "detect": True, **QUIET}
    found = command("segment", audio=flags["audio"], **SEGMENT) / "segments.csv"

    def page_of(model):
        """One step of training finds nothing, so the segments stand in for the events."""
        run = command("predict", model, **flags)
        read(found).assign(confidence=0.5).to_csv(run / "events.csv", index=False)
        (run / "rejected.csv").unlink()
        return command("listen", run)

    page = page_of(model)
    saved = save(page, [*verdicts("yes", "no", "?"), {"verdict": "no", "label": "odd"}])
    assert f"run {model / 'config.yaml'} --labels SAVED.csv" in next_step(page)
    later = command("run", model / "config.yaml", labels=saved)
    assert "p_odd" in read(command("predict", later, **flags) / "recordings.csv")
    assert len(form_of(page_of(later))["cards"]) == 2
