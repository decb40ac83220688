import itertools
import json
import math
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

from torchcrowd import InputError, Ratings, TimeMarks, TrainOptions, train
from torchcrowd.cli import main
from torchcrowd.data.annotations.writing import write_annotations
from torchcrowd.nn import MarkRaters
from torchcrowd.raters.confusion import PLACE_SHARES

RATE = 8000
PITCH = {"low": 500, "high": 2000}
# Recall, false marks a call, the share mislabelled, and lateness in seconds.
HABITS = {
    "ann": (0.9, 0.0, 0.0, 0.0),
    "ben": (0.5, 0.0, 0.0, 0.0),
    "cy": (0.7, 0.3, 0.0, 0.04),
    "dee": (0.6, 0.0, 0.3, 0.0),
}
COLUMNS = ["path", "start", "end", "label", "annotator"]


def calls(recordings, each):
    rng = np.random.default_rng(0)
    rows = [
        (f"r{k}.wav", start, start + 0.2, rng.choice(list(PITCH)))
        for k in range(recordings)
        for start in np.arange(each) + 0.5
    ]
    return pd.DataFrame(rows, columns=COLUMNS[:4])


def marked_by(truth, names=HABITS, panel=3):
    rng, rows = np.random.default_rng(1), []
    for path, own in truth.groupby("path"):
        for name in rng.choice(list(names), panel, replace=False):
            recall, false, slips, late = HABITS[name]
            for _, start, end, label in own.itertuples(index=False):
                edges = np.array([start, end]) + rng.normal(late, 0.01, 2)
                if rng.random() < recall:
                    slip = "high" if label == "low" else "low"
                    rows.append((path, *edges, slip if rng.random() < slips else label, name))
                if rng.random() < false:
                    rows.append((path, start + 0.4, end + 0.4, label, name))
    return pd.DataFrame(rows, columns=COLUMNS).round(3)


def fit(*rows, **options):
    return TimeMarks().fit(pd.DataFrame(rows, columns=COLUMNS), **options)


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Recordings of tones, with marks.csv and gold.csv."""
    monkeypatch.chdir(tmp_path)
    truth = calls(6, 8)
    time = np.arange(9 * RATE) / RATE
    for seed, (path, own) in enumerate(truth.groupby("path")):
        sound = np.random.default_rng(seed).normal(0, 0.01, len(time))
        for _, start, end, label in own.itertuples(index=False):
            sound += 0.3 * np.sin(2 * np.pi * PITCH[label] * time) * (time > start) * (time < end)
        soundfile.write(path, sound, RATE)
    truth.to_csv("gold.csv", index=False)
    marks = marked_by(truth)
    marks.to_csv("marks.csv", index=False)
    return marks


def test_the_likelihood_is_that_of_each_pattern_among_those_that_are_seen():
    torch.manual_seed(0)
    patterns = list(itertools.product([0, 1], repeat=3))[1:]
    raters = MarkRaters(3)
    raters.logits.data.normal_()
    chance = raters.confusion()[0, :, :, 1].tolist()
    joint = np.array(
        [
            [
                PLACE_SHARES[truth]
                * math.prod(
                    p[truth] if y else 1 - p[truth] for p, y in zip(chance, ys, strict=True)
                )
                for truth in (0, 1)
            ]
            for ys in patterns
        ]
    )
    prior = torch.tensor(PLACE_SHARES, dtype=torch.float64).log()
    posterior, evidence = raters.infer(Ratings.coerce(np.array(patterns)), prior)
    assert np.allclose(evidence[0].detach().exp(), joint.sum(1) / joint.sum())
    assert np.allclose(posterior[0].detach(), joint / joint.sum(1, keepdims=True))


def test_em_climbs_to_where_autograd_finds_no_slope():
    rng = np.random.default_rng(0)
    answers = rng.random((3000, 4)) < np.where(rng.random((3000, 1)) < 0.1, 0.6, 0.02)
    answers = np.where(rng.random(answers.shape) < 0.2, np.nan, answers)
    ratings = Ratings.coerce(answers[np.nansum(answers, 1) > 0], classes=[0, 1])
    raters, climb = MarkRaters(4), []
    for _ in range(400):
        posterior, evidence = raters.infer(ratings, raters.logits.new_tensor(PLACE_SHARES).log())
        objective = evidence.sum() + raters.log_prior().sum()
        (slope,) = torch.autograd.grad(objective, raters.logits)
        climb.append(objective.item())
        raters.update(ratings, posterior.detach())
    assert np.diff(climb).min() > -1e-9 and slope.abs().max() < 1e-4


def test_each_annotators_habits_are_recovered():
    truth = calls(60, 30)
    model = TimeMarks().fit(marked_by(truth))
    found = model.audit().annotators.set_index("annotator")
    recall, false, slips, late = np.array(list(HABITS.values())).T
    assert np.allclose(found.recall, recall, atol=0.04)
    assert np.allclose(found.precision, recall / (recall + false), atol=0.04)
    assert np.allclose(found.label_accuracy, 1 - slips, atol=0.04)
    assert np.allclose(found[["start_offset", "end_offset"]], late[:, None], atol=0.003)
    mistakes = model.confusions_.query("truth != label").groupby("annotator")["count"].sum()
    assert mistakes.idxmax() == "dee"
    assert model.score(truth)["labelled_event_f"] > 0.92
    assert len(model.marks_) == model.consensus_.marks.sum() + model.rejected_.marks.sum()


def test_one_who_is_later_than_a_call_is_long_is_still_matched():
    marks = marked_by(calls(10, 20), ["ann", "ben", "dee"])
    marks["start"] += 0.25 * (marks.annotator == "ann")
    marks["end"] = marks.start + 0.2
    ann = TimeMarks().fit(marks).audit().annotators.iloc[0]
    assert ann.start_offset == pytest.approx(0.25, abs=0.01)
    assert ann.recall == pytest.approx(0.9, abs=0.06)


def test_a_few_true_marks_do_not_move_every_edge():
    truth = calls(10, 20)
    marks = marked_by(truth)
    ours = marks[marks.path == "r0.wav"]
    anchor = ours[:1].eval("end = end + 0.08").drop(columns="annotator")
    plain, anchored = (TimeMarks().fit(marks, anchors=known) for known in (None, anchor))
    assert anchored.audit().annotators.end_offset.abs().median() < 0.005
    assert plain.audit().review.doubt.is_monotonic_decreasing


def test_recall_allows_for_events_that_everyone_missed():
    model = TimeMarks().fit(marked_by(calls(60, 30), ["ben", "dee"], 2))
    assert np.allclose(
        model.audit().annotators.recall, [0.5, 0.6], atol=0.04
    )  # naively 0.62 and 0.75
    assert "two annotators" in model.audit().notes[0]


def test_only_those_who_listened_say_no():
    shared = [("a.wav", 1, 2, "x", name) for name in ("ann", "ben")]
    lone = ("b.wav", 1, 2, "x", "ann")
    said_nothing = fit(*shared, lone)
    said_no = fit(*shared, lone, ("b.wav", None, None, "", "ben"))
    skipped = fit(*shared, lone, ("b.wav", 0, 5, "unheard", "ben"))
    panels = [model.consensus_.annotators.tolist() for model in (said_nothing, said_no, skipped)]
    assert panels == [[2, 1], [2, 2], [2, 1]]
    assert said_no.audit().annotators.recall[1] < said_nothing.audit().annotators.recall[1] - 0.05
    assert said_no.audit().agreement["pairwise_event_f"]["value"] == pytest.approx(2 / 3)


def test_a_lone_annotators_marks_are_kept_and_not_judged():
    model = fit(("a.wav", 1, 2, "x", "ann"), ("a.wav", 1.1, 2.1, "y", "ann"))
    assert model.consensus_[["start", "end", "label"]].values.tolist() == [
        [1, 2, "x"],
        [1.1, 2.1, "y"],
    ]
    assert model.audit().annotators.recall.isna().all()


def test_one_who_stops_early_is_named():
    marks = marked_by(calls(8, 40), ["ann", "ben", "dee"])
    stopped = marks.query("not (annotator == 'ann' and path == 'r2.wav' and start > 15)")
    assert not TimeMarks().fit(marks).audit().notes
    assert "ann in r2.wav" in TimeMarks().fit(stopped).audit().notes[0]


@pytest.mark.parametrize(
    "apart", [{"channel": [1, 2]}, {"low_hz": [1, 900], "high_hz": [500, 999]}]
)
def test_marks_in_other_channels_or_bands_are_other_events(apart):
    marks = pd.DataFrame([("a.wav", 1, 2, "x", name) for name in "ab"], columns=COLUMNS)
    assert len(set(TimeMarks().fit(marks).marks_["item"])) == 1
    assert len(set(TimeMarks().fit(marks.assign(**apart)).marks_["item"])) == 2


def test_anchors_stay_fixed_and_show_a_lateness_that_all_share():
    truth = calls(12, 20)
    marks = marked_by(truth)
    marks[["start", "end"]] += 0.03
    anchors = truth[truth.path.isin(["r0.wav", "r1.wav", "r2.wav"])]
    model = TimeMarks().fit(marks, anchors=anchors)
    kept = model.consensus_[model.consensus_.path.isin(anchors.path)]
    assert kept[COLUMNS[:4]].values.tolist() == anchors.values.tolist()
    assert np.allclose(model.audit().annotators.start_offset, [0.03, 0.03, 0.07, 0.03], atol=0.006)
    assert np.isnan(model.score(anchors)["event_f"])
    with pytest.raises(InputError, match="one set"):
        model.score(marks)


def test_an_anchors_label_in_another_case_is_no_new_class():
    truth = calls(4, 5)
    marks, anchors = marked_by(truth), truth[:5].assign(label=truth.label.str.title())
    with pytest.raises(InputError, match="differ only in case"):
        TimeMarks().fit(marks, anchors=anchors)
    assert set(TimeMarks(ignore_case=True).fit_predict(marks, anchors=anchors).label) == set(PITCH)


@pytest.mark.parametrize("tool", ["raven", "textgrid", "elan", "audacity"])
def test_a_folder_for_each_annotator_gives_what_the_table_does(tool, study, command, tmp_path):
    for name, own in study.groupby("annotator"):
        files = write_annotations(own.assign(seconds=9.0), tmp_path / "students" / name, [tool])
        for path in set(own.path):
            shutil.copy(path, files[0].parent)
    of_table = pd.read_csv(command("aggregate", labels="marks.csv") / "consensus.csv")
    found = pd.read_csv(command("aggregate", labels="students") / "consensus.csv")
    found = found.sort_values(["item", "start"]).set_index("item").loc[of_table["item"]]
    columns = ["start", "end", "confidence", "marks", "annotators"]
    assert np.allclose(found[columns], of_table[columns], atol=1e-3)
    (tmp_path / "students/plan.csv").write_text("who,when\nann,May\n")
    assert "plan.csv" in command("aggregate", labels="students", refused=True)


@pytest.mark.parametrize("second", [1.0, 1.2])
def test_label_studios_spans_need_no_audio(second, command, tmp_path):
    def annotation(author, *starts):
        values = [{"start": start, "end": start + 1, "labels": ["x"]} for start in starts]
        return {"completed_by": author, "result": [{"from_name": "l", "value": v} for v in values]}

    annotations = [annotation(1, 1.0), annotation(2, second), annotation(3)]
    task = {"id": 1, "data": {"audio": "/data/upload/1/a.wav"}, "annotations": annotations}
    (tmp_path / "export.json").write_text(json.dumps([task]))
    found = pd.read_csv(command("aggregate", labels=tmp_path / "export.json") / "consensus.csv")
    assert found[["start", "marks", "annotators"]].values.tolist() == [[(1 + second) / 2, 2, 3]]


def test_the_command_scores_draws_and_exports_instants(study, command):
    for name in "marks.csv", "gold.csv":
        pd.read_csv(name).eval("end = start").to_csv(name, index=False)
    out = command("aggregate", labels="marks.csv", gold="gold.csv", export="textgrid")
    events = pd.read_csv(out / "consensus.csv")
    assert (events.start == events.end).all()
    assert json.loads((out / "metrics.json").read_text())["event_f"] > 0.9
    assert "An instant is matched" in (out / "methods.txt").read_text()
    assert (out / "report.html").read_text().count("data:image/png") >= 9
    back = TimeMarks(audio=events.path.map(type(out)).iloc[0].parent).fit(out / "annotations")
    assert back.consensus_.start.tolist() == events.start.tolist()
    assert "time marks" in command("listen", str(out), refused=True)

    detector = command("train", audio=out / "consensus.csv", detect="true", steps=2, folds=0)
    widened = pd.read_csv(detector / "matched.csv")
    np.testing.assert_allclose((widened.start + widened.end) / 2, events.start, atol=1e-3)


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ("a.wav,2,1,x,ben", {}, "row 3: the span from 2 to 1"),
        ("a.wav,2,,x,ben", {}, "row 3: the mark has no end"),
        ("a.wav,1,2,x,", {}, "row 3, column annotator"),
        ("a.wav,3,4,x,Ann", {}, "Ann, ann differ only in case"),
        ("a.wav,1,2,x,ben", {"by": "system"}, "--by"),
    ],
)
def test_bad_input_is_refused(row, flags, message, command, tmp_path):
    (tmp_path / "marks.csv").write_text(f"{','.join(COLUMNS)}\na.wav,1,2,x,ann\n{row}\n")
    assert message in command("aggregate", labels=tmp_path / "marks.csv", refused=True, **flags)


def test_ratings_of_given_clips_stay_ratings(study, command):
    clips = pd.read_csv("gold.csv").reset_index(names="item")
    pd.concat([clips.assign(annotator=name) for name in "ab"]).to_csv("clips.csv", index=False)
    assert (command("aggregate", labels="clips.csv") / "review.csv").exists()
    assert "--export" in command("aggregate", labels="clips.csv", export="raven", refused=True)


def test_graders_and_detectors_learn_from_raw_marks(study, command, tmp_path):
    events = TimeMarks().fit("marks.csv").consensus_
    flags = {"sets": ["mfcc"], "model": "softmax", "folds": 0}
    (ratings,) = train(TrainOptions(audio=tmp_path / "marks.csv", **flags)).dataset.traits.values()
    assert (len(ratings), len(ratings.item)) == (len(events), events.marks.sum())

    assert "to aggregate" in command("train", labels="marks.csv", gold="marks.csv", refused=True)
    grader = command("train", labels="marks.csv", **flags | {"sets": "mfcc"})
    assert pd.read_csv(grader / "consensus.csv")["item"].tolist() == events["item"].tolist()
    assert "time marks are matched" in (grader / "methods.txt").read_text()
    notes = " ".join(json.loads((grader / "metrics.json").read_text())["notes"])
    assert " matched.csv" in notes and ".partial" not in notes
    page = command("listen", str(grader), count=2)
    pd.DataFrame({"item": events["item"][:2], "annotator": "eve", "label": "low"}).to_csv(
        "SAVED.csv", index=False
    )
    step = json.loads((page / "metrics.json").read_text())["next_step"].partition("torchcrowd ")[2]
    assert main(shlex.split(step)) == 0
    assert "eve" in pd.read_csv("NEW_FOLDER/annotators.csv").annotator.array
    detector = command("train", audio="marks.csv", detect="true", steps=2, folds=0)
    assert "time marks are matched" in (detector / "methods.txt").read_text()
    assert pd.read_csv(detector / "matched.csv").start.tolist() == events.start.tolist()


def test_the_two_annotators_of_fly_song_agree(shared_data):
    model = TimeMarks().fit(shared_data / "flies/marks.csv")
    assert model.audit().agreement["pairwise_event_f"]["value"] == pytest.approx(
        2 * 433 / (435 + 478)
    )


def test_a_stray_mark_does_not_split_an_event_among_many_annotators():
    """The first annotator marks each call twice, and the others' edges lie between the two."""
    rng = np.random.default_rng(0)
    rows = [
        ("r.wav", k + late, k + late + 0.3, "a", "a00") for k in range(20) for late in (0, 0.04)
    ]
    for name in range(1, 30):
        starts = np.arange(20) + 0.02 + rng.uniform(-0.02, 0.02, 20)
        rows += [("r.wav", start, start + 0.3, "a", f"a{name:02}") for start in starts]
    consensus = fit(*rows).consensus_
    assert consensus.start.round().tolist() == list(range(20)) and consensus.marks.min() > 20


def test_a_data_frame_may_hold_paths_and_labels_of_mixed_types():
    rows = [
        (Path("r.wav"), k, k + 0.3, label, name)
        for k, label in enumerate([1, "a"])
        for name in "xy"
    ]
    consensus = fit(*rows, (Path("quiet.wav"), None, None, None, "x")).consensus_
    assert consensus.label.tolist() == ["1", "a"] and consensus.marks.tolist() == [2, 2]
