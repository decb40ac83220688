"""Each recipe in docs/files.md runs, as written, on the columns that its tool writes."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from torchcrowd.cli import main, parse_request
from torchcrowd.data.sheets.labels import read_labels
from torchcrowd.errors import InputError
from torchcrowd.runs.config import build_config

PAGE = (Path(__file__).parents[2] / "docs/files.md").read_text(encoding="utf-8")
ANSWERS = {"p1": {"a.wav": "calm", "b.wav": "tense"}, "p2": {"a.wav": "calm", "b.wav": "calm"}}
EXPECTED = sorted(
    (item, rater, label) for rater, answers in ANSWERS.items() for item, label in answers.items()
)


def recipe(tool):
    cell = re.search(rf"^\| {tool} \|[^|]*\|([^|]*)\|", PAGE, re.MULTILINE)[1]
    return shlex.split(" ".join(re.findall("`(--[^`]*)`", cell)))


def read(path, flags):
    config = build_config(
        "aggregate", parse_request(["aggregate", "--labels", str(path), *flags]).flags
    )
    (ratings,) = read_labels(config.labels, config).traits.values()
    return sorted(ratings.to_frame().itertuples(index=False, name=None))


def test_webmushra(save, tmp_path):
    text = "session_test_id,name,age,session_uuid,trial_id,rating_stimulus,"
    text += "rating_score,rating_time,rating_comment\n"
    for listener in range(3):
        for trial in range(2):
            for system, score in (("reference", 100), ("C1", 40 + 10 * listener + 4 * trial)):
                text += f"test,Kim,30,u{listener},song{trial},{system},{score},5000,\n"
    assert (
        main(["aggregate", "--labels", save(text), *recipe("webMUSHRA"), "--out", tmp_path / "run"])
        == 0
    )
    means = pd.read_csv(tmp_path / "run/by_rating_stimulus.csv", index_col=0)
    assert means["mean"].to_dict() == pytest.approx({"C1": 52, "reference": 100})
    assert len(pd.read_csv(tmp_path / "run/annotators.csv")) == 3


def test_beaqlejs(save, tmp_path):
    for listener, score in (("p1", 40), ("p2", 50)):
        trials = [
            {"TestID": f"t{k}", "Runtime": 9, "rating": {"Reference": 100, "A": score + k}}
            for k in (0, 2)
        ]
        save(
            json.dumps([*trials, None, {"UserName": listener}], indent=1), f"results/{listener}.txt"
        )
    assert (
        main(
            [
                "aggregate",
                "--labels",
                tmp_path / "results",
                *recipe("BeaqleJS"),
                "--out",
                tmp_path / "run",
            ]
        )
        == 0
    )
    means = pd.read_csv(tmp_path / "run/by_system.csv", index_col=0)
    assert means["mean"].to_dict() == pytest.approx({"A": 46, "Reference": 100})


def test_gorilla(save):
    text = (
        "Event Index,Participant Public ID,Participant Private ID,Trial Number,Zone "
        "Type,Response,sound\n"
    )
    for rater, answers in ANSWERS.items():
        text += f"1,BLIND,{rater},BEGIN TASK,,,\n2,BLIND,{rater},1,continue_button,Next,\n"
        for item, label in answers.items():
            text += f"3,BLIND,{rater},1,content_web_audio,AUDIO PLAY REQUESTED,{item}\n"
            text += f"4,BLIND,{rater},1,response_button_text,{label},{item}\n"
    path = save(text + "END OF FILE")
    assert read(path, recipe("Gorilla")) == EXPECTED
    with pytest.raises(InputError, match="several kinds"):
        read(path, ["--item_column", "sound"])


def test_jspsych(save, tmp_path):
    for rater, answers in ANSWERS.items():
        text = "rt,stimulus,response,trial_type,trial_index,time_elapsed\n,,,preload,0,9\n"
        text += (
            "512,<p>Welcome</p>,enter,html-keyboard-response,1,530\n"
            "null,c.wav,null,audio-keyboard-response,2,700\n"
        )
        text += "".join(
            f"800,{item},{label},audio-keyboard-response,3,900\n" for item, label in answers.items()
        )
        save(text, f"data/{rater}.csv")
    assert read(tmp_path / "data", recipe("jsPsych")) == EXPECTED
    with pytest.raises(InputError, match="several kinds"):
        read(tmp_path / "data", ["--missing", "null"])


def test_psychopy(save, tmp_path):
    for rater, answers in ANSWERS.items():
        text = "sound,trials.thisN,intro.keys,key_resp.keys,key_resp.rt,participant,\n"
        text += f",,space,,,{rater},\nc.wav,0,,None,,{rater},\n"
        text += "".join(f"{item},1,,{label},0.8,{rater},\n" for item, label in answers.items())
        save(text, f"data/{rater}.csv", "utf-8-sig")
        save("0.1 EXP Created window", f"data/{rater}.log")
    assert read(tmp_path / "data", recipe("PsychoPy")) == EXPECTED
    with pytest.raises(InputError, match=r'--missing "\[None\]"'):
        read(tmp_path / "data", recipe("PsychoPy")[:-2])


def test_mechanical_turk(save):
    text = (
        "HITId,AssignmentId,WorkerId,AssignmentStatus,Input.audio_url,Answer.mood,Approve,Reject\n"
    )
    text += "".join(
        f"H{item},A{item}{rater},{rater},Approved,{item},{label}\n"
        for item, rater, label in EXPECTED
    )
    path = save(text + "Ha.wav,A9,p3,Rejected,a.wav,tense\n")
    assert read(path, recipe("Mechanical Turk")) == EXPECTED
    assert (
        len(read(path, [*recipe("Mechanical Turk"), "--ignore_columns", "AssignmentStatus"])) == 5
    )


def test_toloka(save):
    text = "INPUT:audio\tOUTPUT:result\tGOLDEN:result\tASSIGNMENT:worker_id\tASSIGNMENT:status\n"
    text += "".join(f"{item}\t{label}\t\t{rater}\tAPPROVED\n" for item, rater, label in EXPECTED)
    text += "a.wav\ttense\t\tp3\tREJECTED\n"
    assert read(save(text, "a.tsv"), recipe("Toloka")) == EXPECTED


@pytest.mark.parametrize(
    ("real", "void"),
    [
        ("IP Address", ["Survey Preview", "Survey Test", "Spam", "Imported Spam"]),
        (0, [1, 2, 8, 9, 12, 17]),
    ],
)
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_qualtrics(real, void, suffix, tmp_path):
    rows = [["Anfangsdatum", "Antworttyp", "Antwort-ID", "Wie klingt es?", "Und dies?"]]
    if suffix == ".csv":
        rows.append(['{"ImportId":"x"}'] * 5)
    rows += [["2031-01-02", status, f"R_v{k}", "odd", "odd"] for k, status in enumerate(void)]
    rows += [
        ["2031-01-03", real, f"R_{rater}", *answers.values()] for rater, answers in ANSWERS.items()
    ]
    frame = pd.DataFrame(rows, columns=["StartDate", "Status", "ResponseId", "Q1", "Q2"])
    frame = frame.assign(Q_RecaptchaScore=0.9, **{"Q3_Page Submit": 7.5})
    path = tmp_path / f"survey{suffix}"
    (frame.to_csv if suffix == ".csv" else frame.to_excel)(path, index=False)
    expected = [
        ({"a.wav": "Q1", "b.wav": "Q2"}[item], f"R_{rater}", label)
        for item, rater, label in EXPECTED
    ]
    assert read(path, recipe("Qualtrics")) == expected


def test_another_tables_status_drops_nothing(save, rows_in):
    assert len(rows_in(save("item,label,Status\na,u,1\nb,v,2\nc,v,spam\n"))) == 3


def test_google_forms(save):
    text = "Timestamp,Email Address,How does a.wav sound?,How does b.wav sound?,Any comments?\n"
    text += "".join(
        f"1/2/2031 10:00:00,{rater},{','.join(answers.values())},\n"
        for rater, answers in ANSWERS.items()
    )
    assert read(save(text), recipe("Google Forms")) == EXPECTED


def test_redcap_checkboxes_of_an_unopened_form_are_not_rated(save):
    path = save(
        "record_id,a___sad,one_complete,b___sad,two_complete\np1,1,0,0,2\np2,0,2,0,0\np3,0,0,1,2\n"
    )
    assert read(path, recipe("REDCap")) == [
        ("a", "p1", 1),
        ("a", "p2", 0),
        ("b", "p1", 0),
        ("b", "p3", 1),
    ]
