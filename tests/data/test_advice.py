"""A doubtful table stops the run, and the message's flags lead to the right ratings."""

import json
import re
import shlex

import pandas as pd
import pytest

from torchcrowd.cli import parse_request
from torchcrowd.data.options import as_list
from torchcrowd.data.sheets.labels import read_labels
from torchcrowd.data.tables import read_table
from torchcrowd.errors import InputError
from torchcrowd.runs.config import build_config

MOODS = [("a", "Ann", "calm"), ("a", "Ben", "calm"), ("b", "Ann", "tense"), ("b", "Ben", "calm")]
FRAME = pd.DataFrame(MOODS, columns=["item", "annotator", "label"])
LONG = FRAME.to_csv(index=False)


def configured(*words):
    request = parse_request(list(map(str, words)))
    return build_config(request.command, request.flags)


def rows(config):
    (ratings,) = read_labels(config.labels, config).traits.values()
    return sorted(ratings.to_frame().itertuples(index=False, name=None))


def read(path, flags=""):
    return rows(configured("aggregate", "--labels", path, *shlex.split(flags)))


def advice(flag, path, flags=""):
    """The flag with its value, as the refusal spells them."""
    with pytest.raises(InputError) as refusal:
        read(path, flags)
    return re.search(rf"""{flag} ("\[.*?\]"|'.*?')""", str(refusal.value))[0]


@pytest.mark.parametrize("word", ["null", "NULL", "NA", "undefined", "NaN", "#N/A"])
def test_a_programs_word_for_no_answer_is_never_a_class_unasked(word, save):
    path = save(f"{LONG}c,Ann,{word}\n")
    flag = advice("--missing", path)
    assert read(path, flag) == read(path, f"--missing '{word}'") == MOODS
    config = save(
        f"job: aggregate\nlabels: ratings.csv\nmissing: {shlex.split(flag)[1]}\n", "a.yaml"
    )
    assert rows(configured("run", config)) == MOODS
    assert ("c", "Ann", word) in read(path, f"--classes {as_list(['calm', 'tense', word])}")
    assert len(read(save(f"item,label\na,1\nb,{word}\nc,2\n"))) == 2


def test_none_is_a_grade_only_beside_others(save):
    assert len(read(save("item,label\na,None\nb,Mild\n"))) == 2
    for flags in ("", "--ticks true"):
        assert advice("--missing", save(f"{LONG}c,Ann,None\n"), flags) == '--missing "[None]"'


def test_a_surveys_item_is_not_dropped_for_its_name(save):
    path = save("listener,bat,note,comments\nx,1,2,fine\ny,2,1,\n")
    with pytest.raises(InputError, match="the column note holds answers"):
        read(path, "--layout by_rater")
    assert len(read(path, "--items bat,note")) == 4
    assert len(read(path, "--layout by_rater --ignore_columns note")) == 2


def test_null_unsets_a_config_key_but_is_a_word_in_a_list(save):
    text = (
        "job: aggregate\n"
        "labels: a.csv\n"
        "sweep:\n"
        "missing: null\n"
        "classes: [null, Null, ~]\n"
        "merge: {null: [x]}\n"
    )
    config = configured("run", save(text, "a.yaml"))
    assert (config.missing, config.classes, config.merge) == (
        None,
        ["null", "Null", "~"],
        {"null": ["x"]},
    )
    assert {type(word) for word in (*config.classes, *config.merge)} == {str}


@pytest.mark.parametrize(
    "name", ["Spreadsheet: audio", "Rough? [a]", "it's, $5", 'a "b"', "-9", "*", "a\\b"]
)
def test_advised_names_survive_the_shell(name):
    words = shlex.split(f"aggregate --ignore_columns {as_list([name, 'x'])}")
    assert configured(*words).ignore_columns == [name, "x"]


def test_advice_keeps_what_the_flag_already_had(save):
    path = save("item,label\na,1\nb,2\nc,1\nd,2\ne,?\nf,skip\n")
    assert len(read(path, advice("--missing", path, "--missing ?"))) == 4
    path = save("item,label\na,mild\nb,Mild\nc,bad\nd,BAD\n")
    both = advice("--merge", path, advice("--merge", path))
    assert [label for _, label, _ in read(path, both)] == ["mild", "mild", "bad", "bad"]


@pytest.mark.parametrize(
    "cell",
    [
        "[1, 2]",
        "[1.5 2.5]",
        "['u', 'v']",
        "['u']",
        "(1, 2)",
        "c(1, 2)",
        '{"Q0": 3}',
        "1;2",
        "1,2,3",
        "1 2 3",
        "u|v",
    ],
)
def test_a_list_in_a_cell_is_no_class(cell, save):
    path = save(pd.DataFrame({"item": ["a", "b"], "label": [cell, "u"]}).to_csv(index=False))
    with pytest.raises(InputError, match=r"row 2, column label.*a list"):
        read(path)
    assert read(path, "--ticks false")[0] == ("a", cell, 1)


def test_lists_in_json_and_parquet_are_no_classes(tmp_path):
    frame = pd.DataFrame({"item": ["a", "b"], "rating": [[1, 2], [3, 4]], "system": ["u", "v"]})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.json", orient="records")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="a list"):
            read(path)


def test_brackets_and_commas_may_be_part_of_a_class(save):
    labels = ["[noise]", "[door slam]", "(unsure)", "Child speech, kid speaking", "3 (fair)", "1,5"]
    path = save(pd.DataFrame({"item": range(6), "label": labels}).to_csv(index=False))
    assert len(read(path)) == 6


def test_numbered_ticks_do_not_pass_for_decimals(save, rows_in):
    path = save('item,label\na,1\nb,"1,3"\nc,3\nd,2\n')
    with pytest.raises(InputError, match="'1,3' seems to hold a list"):
        read(path)
    assert [label for _, label, _ in rows_in(path, "3", ticks=True)] == ["no", "yes", "yes", "no"]
    assert ("b", 1.5, 1) in read(save('item,label\na,1\nb,"1,5"\nc,5\n'), "--scale continuous")


@pytest.mark.parametrize("twin", ["ANN", "Ann.", "\uff21nn"])
def test_a_rater_is_not_split_by_typing(twin, save):
    path = save(LONG.replace("b,Ann", f"b,{twin}"))
    with pytest.raises(InputError, match="--ignore_case true"):
        read(path)
    assert read(path, "--ignore_case true") == MOODS
    assert ("b", twin, "tense") in read(path, f"--raters Ann,Ben,{twin}")


def test_an_item_is_not_split_by_a_no_break_space(save):
    path = save("item,rater,label\ntake 1,Ann,u\ntake\xa01,Ben,v\n")
    assert read(path) == [("take 1", "Ann", "u"), ("take 1", "Ben", "v")]


def test_a_typo_does_not_turn_counts_into_remarks(save):
    with pytest.raises(InputError, match="column note: '9x'"):
        read(save("item,note,trill\na,9x,1\nb,2,8\n"), "--layout counts")


def test_a_printed_list_can_be_ticks(save, rows_in):
    path = save("item,label\na,\"['u', 'v']\"\nb,['v']\nc,[]\n")
    assert rows_in(path, "u", ticks=True) == [("a", "yes", 1), ("b", "no", 1), ("c", "no", 1)]


def test_votes_do_not_lose_their_raters_unasked(save):
    path = save(LONG.replace("annotator", "who"))
    for flags in ("", "--layout long"):
        with pytest.raises(InputError, match=r"differ in who.*--annotator_column"):
            read(path, flags)
    assert read(path, "--annotator_column who") == MOODS
    assert len(read(path, f"--layout long {advice('--ignore_columns', path)}")) == 4


def test_the_columns_of_a_long_table_are_not_raters(save):
    path = save("participant,item,pitch,loudness\nx,a,1,2\nx,b,3,3\ny,a,1,1\ny,b,4,3\n")
    for flags in ("", "--ignore_columns participant"):
        with pytest.raises(InputError, match=r"differ in participant|--label_column"):
            read(path, flags)


def test_trials_do_not_pass_for_retests_in_a_table_per_rater(save, tmp_path):
    for rater in ("Ann", "Ben"):
        save("song,stimulus,rating\nx,A,1\nx,B,2\ny,A,3\ny,B,4\n", f"data/{rater}.csv")
    rows = read(tmp_path / "data", advice("--item_column", tmp_path / "data"))
    assert rows[::2] == [
        ("x/A", "Ann", 1),
        ("x/B", "Ann", 2),
        ("y/A", "Ann", 3),
        ("y/B", "Ann", 4),
    ]


def test_a_sheets_sentence_and_speaker_are_not_raters(save):
    assert (
        read(save("item,sentence,speaker_id,Ann,Ben\na,1,7,calm,calm\nb,2,8,tense,calm\n")) == MOODS
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Cy.json", '[{"item": "a", "label": "calm"}, {"it'),
        ("Cy.json", '[{"sound": "a", "mood": "calm"}]'),
        ("Cy.jsonl", ""),
        ("Cy.zip", "PK"),
        ("Cy.numbers", "PK"),
    ],
)
def test_no_rater_in_a_folder_is_passed_over(name, content, save, tmp_path):
    for rater, rows in FRAME.groupby("annotator"):
        save(rows[["item", "label"]].to_json(orient="records"), f"raters/{rater}.json")
    save("Listen twice.", "raters/instructions.pdf")
    assert read(tmp_path / "raters") == MOODS
    save(content, f"raters/{name}")
    with pytest.raises(InputError, match=name):
        read(tmp_path / "raters")
    assert read(tmp_path / "raters", "--raters Ann,Ben") == MOODS
    assert read(tmp_path / "raters", "--raters Ann") == MOODS[::2]


@pytest.mark.parametrize("name", ["note", "comment", "start", "repeat", "group", "finished"])
def test_a_class_of_counts_is_not_dropped_for_its_name(name, save):
    path = save(f"item,{name},trill,remarks\na,9,1,faint\nb,0,8,\n")
    expected = sorted([("a", name, 9), ("a", "trill", 1), ("b", "trill", 8)])
    if name in ("note", "comment"):
        assert read(path, "--layout counts") == expected
    else:
        assert advice("--classes", path, "--layout counts") == '--classes "[trill]"'
        assert read(path, f"--layout counts --classes {name},trill") == expected


@pytest.mark.parametrize("name", ["speaker", "sentence", "Age", "id", "duration_s", "room"])
def test_a_column_of_other_numbers_is_no_class_of_counts(name, save):
    panels = [5] * 10 if name == "room" else range(5, 15)  # only even panels give `room` away
    lines = [f"v{k},{20 + k // 2},{k % 4},{size - k % 4}" for k, size in enumerate(panels)]
    path = save("\n".join([f"item,{name},happy,sad", *lines]))
    assert advice("--classes", path, "--layout counts") == '--classes "[happy,sad]"'


def test_a_rater_is_not_dropped_for_their_initials(save):
    def raters(header, flags=""):
        return {rater for _, rater, _ in read(save(f"{header}\na,1,1\nb,2,3\nc,3,3\n"), flags)}

    assert raters("item,AB,RT") == {"AB", "RT"}
    assert raters("item,Singer,Start", "--raters Singer,Start") == {"Singer", "Start"}
    timed = save("item,mood,RT\na,calm,512\nb,tense,730\nc,calm,644\n")
    with pytest.raises(InputError, match=r"not raters: .*RT.*--label_column"):
        read(timed)


def test_a_raters_sheet_is_not_taken_for_notes(tmp_path):
    def book(other):
        with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
            FRAME[::2].drop(columns="annotator").to_excel(writer, sheet_name="Ann", index=False)
            pd.DataFrame(other).to_excel(writer, sheet_name="Ben", index=False)
        return tmp_path / "a.xlsx"

    assert len(read(book({"Instructions": ["Listen twice."]}))) == 2
    with pytest.raises(InputError, match="sheet Ben: no column is called item"):
        read(book({"Voice": ["a", "b"], "label": ["calm", "calm"]}))


@pytest.mark.parametrize("last", ["Grand Total", "All", "SD", "Median:"])
def test_a_summary_row_is_no_item(last, save):
    with pytest.raises(InputError, match="looks like a summary"):
        read(save(f"item,happy,sad\na,3,0\nb,1,2\n{last},4,2\n"), "--layout counts")


def test_a_trait_is_not_split_by_typing(save):
    path = save("item,annotator,trait,label\na,1,G,1\na,1,R,2\nb,1,g,0\nb,1,R,1\nc,1,G,2\n")
    with pytest.raises(InputError, match="the traits G and g differ only in case"):
        read(path)


def test_a_class_of_counts_is_not_taken_for_the_ids(save):
    path = save("file,statement,question\na,3,1\nb,0,4\n")
    for flags in ("--layout counts", "--layout counts --classes statement,question"):
        with pytest.raises(InputError, match="--item_column"):
            read(path, flags)
    assert ("b", "question", 4) in read(path, "--layout counts --item_column file")


@pytest.mark.parametrize("header", ["audio,label", "wav,act", "x,y", "Site,Oslo\nclip,label"])
@pytest.mark.parametrize("word", ["question", "name", "sample", "answer"])
def test_a_cell_with_a_usual_name_is_not_the_header(header, word, save):
    table = read_table(save(f"{header}\na.wav,u\nb.wav,{word}\nc.wav,v\n"))
    assert table.to_numpy().tolist() == [["a.wav", "u"], ["b.wav", word], ["c.wav", "v"]]


def test_json_of_columns_keeps_its_own_names(save):
    table = read_table(
        save(json.dumps({"t0": [0.5, 1], "kind": ["u", "v"], "rate": 8000}), "a.txt")
    )
    assert table.to_dict("list") == {"t0": ["0.5", "1"], "kind": ["u", "v"], "rate": ["8000"] * 2}


def test_a_grade_beside_raters_is_neither_the_label_nor_a_rater_unasked(save):
    path = save("item,Ann,Ben,grade\na,1,2,2\nb,3,3,3\nc,1,1,1\n")
    assert [rater for _, rater, _ in read(path, advice("--ignore_columns", path))].count("Ben") == 3
    assert read(path, "--label_column grade") == [("a", 2, 1), ("b", 3, 1), ("c", 1, 1)]
    assert advice("--ignore_columns", path, "--layout wide") == '--ignore_columns "[grade]"'
    assert len(read(save("item,grade,age,site,extra\na,1,30,1,\nb,2,41,2,\nc,2,52,1,\n"))) == 3


PANEL = pd.DataFrame(
    {"item": list("abcdefghijkl"), "Ann": [1, 2, 4] * 4, "Ben": [1, 3, 4] * 4, "Cy": [2, 2, 3] * 4}
)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("label", [1, 2, 4]),
        ("site", [1, 2, 3]),
        ("Centre ID", [1, 2, 3]),
        ("n_replays", [1, 2, 3]),
        ("Error count", [1, 2, 3]),
        ("dropouts", [0, 1, 2]),
    ],
)
def test_a_column_beside_raters_stops_the_run_until_it_is_ignored(name, values, save):
    path = save(PANEL.assign(**{name: values * 4}).to_csv(index=False))
    ignoring = advice("--ignore_columns", path)
    assert name in ignoring
    assert read(path, ignoring) == sorted(PANEL.melt("item").itertuples(index=False, name=None))


def test_raters_and_labels_that_only_resemble_stray_columns_are_read(save):
    def count(table, flags=""):
        return len(read(save(table.to_csv(index=False)), flags))

    assert count(PANEL.set_index("item").add_suffix("_count").reset_index()) == 36
    assert count(PANEL.assign(N=[1, 2, 4] * 4, site2=[2, 3, 4] * 4)) == 60
    assert count(PANEL.assign(Di=[0, 2, 4] * 4, Ed=[0, 3, 4] * 4)) == 60
    assert count(PANEL.assign(Di=[0, 2, 4] * 4), "--raters Ann,Ben,Cy,Di") == 48
    assert count(PANEL.assign(label=PANEL.Ann), "--label_column label") == 12
    assert count(PANEL.set_axis(["item", "label", "sex", "site"], axis=1)) == 12
    certain = PANEL[["item"]].assign(label=[0, 1] * 6, confidence=1, p_0=[1, 0] * 6, p_1=[0, 1] * 6)
    assert count(certain) == 12


def test_the_note_names_every_column_that_is_read_as_a_rater(save):
    panel = PANEL.assign(**{f"r{k}": PANEL.Ann for k in range(15)}, Ort=[1, 2, 3] * 4)
    path = save(panel.to_csv(index=False))
    note = read_labels(path, configured("aggregate", "--labels", path)).notes[0]
    assert f"raters: {', '.join(panel.columns[1:])})" in note


def test_a_stray_column_among_uneven_votes_is_no_class_unasked(save):
    votes = pd.DataFrame({"item": list("abcdefghijkl"), "cat": [0, 3, 1] * 4, "dog": [2, 0, 5] * 4})
    path = save(votes.assign(site=[1, 2] * 6, snr=range(10, 22)).to_csv(index=False))
    assert advice("--classes", path, "--layout counts") == '--classes "[cat,dog]"'
    from_zero = save(votes.assign(site=[0, 1] * 6).to_csv(index=False))
    assert advice("--classes", from_zero, "--layout counts") == '--classes "[cat,dog]"'
    even = save(votes.assign(bird=9 - votes.cat - votes.dog).to_csv(index=False))
    assert sum(count for *_, count in read(even, "--layout counts")) == 9 * 12


def test_an_id_with_and_without_its_suffix_is_not_two_items(save):
    with pytest.raises(InputError, match=r"with and without a suffix \(a\)"):
        read(save(f"{LONG}a.wav,Cy,calm\n"))
    assert len(read(save("item,label\na.wav,calm\na.mp4,tense\n"))) == 2


def test_a_surveys_trait_is_its_question_without_the_recordings_marks(save):
    questions = [f"How rough is {name}.wav?,Rate {name}.wav for strain" for name in "ab"]
    path = save(f"rater,{','.join(questions)}\nAnn,1,2,3,1\nBen,2,2,3,3\n")
    config = configured("aggregate", "--labels", path)
    assert list(read_labels(path, config).traits) == ["How rough is", "Rate for strain"]
