"""A page's saved ratings are read beside files of any layout, under the flags that those need."""

import pandas as pd
import pytest

from torchcrowd.data.options import LabelOptions
from torchcrowd.data.sheets.answers import what_pages_say
from torchcrowd.data.sheets.labels import read_labels
from torchcrowd.errors import InputError


def save(path, rows, page="page-1", time="2030-01-01T10:00:00.000Z"):
    """`rows` are item, annotator, perhaps a trait, and label."""
    columns = ["item", "annotator", *["trait"] * (len(rows[0]) == 4), "label"]
    frame = pd.DataFrame(rows, columns=columns).assign(listen_page=page, timestamp=time)
    frame.to_csv(path, index=False, encoding="utf-8-sig")
    return path


def read(paths, **flags):
    traits = read_labels(paths, LabelOptions(**flags)).traits
    frames = {trait: ratings.to_frame().astype(str) for trait, ratings in traits.items()}
    return {trait: sorted(map(tuple, frame.to_numpy())) for trait, frame in frames.items()}


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("item,annotator,label\na,ann,1\nb,ann,2\n", {}),
        (
            "take,who,G\na,ann,1\nb,ann,2\n",
            {"item_column": "take", "annotator_column": "who", "label_column": "G"},
        ),
        ("item,ann\na,1\nb,2\n", {"layout": "wide"}),
        ("rater,a,b\nann,1,2\n", {"layout": "by_rater"}),
        ("a,ann,1\nb,ann,2\n", {"columns": ["item", "annotator", "label"]}),
        ("item;annotator;label\na;ann;1\nb;ann;2\n", {"encoding": "windows-1252"}),
    ],
)
def test_answers_join_any_layout(text, flags, tmp_path):
    (tmp_path / "old.csv").write_text(text)
    saved = save(tmp_path / "new.csv", [("a", "Zoë", "2"), ("b", "Zoë", ""), ("c", "Zoë", "1")])
    expected = [("a", "Zoë", "2"), ("a", "ann", "1"), ("b", "ann", "2"), ("c", "Zoë", "1")]
    assert read([tmp_path / "old.csv", saved], **flags) == {"label": expected}


def test_a_folder_may_hold_both_and_a_decimal_comma_is_followed(tmp_path):
    (tmp_path / "old.csv").write_text("item;annotator;label\na;ann;1,5\nb;ann;2,25\n")
    save(tmp_path / "new.csv", [("a", "ben", "1.125")])
    for decimal in ("auto", "comma"):
        ratings = read(tmp_path, decimal=decimal)["label"]
        assert ratings == [("a", "ann", "1.5"), ("a", "ben", "1.125"), ("b", "ann", "2.25")]


def test_traits_join_columns_of_traits_and_need_no_flag_alone(tmp_path):
    (tmp_path / "old.csv").write_text("item,ann_G,ann_R\na,1,2\nb,2,3\n")
    rows = [
        ("a", "ben", "G", "3"),
        ("a", "ben", "R", "1"),
        ("b", "ben", "G", "1"),
        ("b", "ben", "R", "2"),
    ]
    saved = save(tmp_path / "new.csv", rows)
    both = read([tmp_path / "old.csv", saved], traits=["G", "R"], layout="wide")
    assert both["R"] == [("a", "ann", "2"), ("a", "ben", "1"), ("b", "ann", "3"), ("b", "ben", "2")]
    assert list(read(saved)) == ["G", "R"] and list(read(saved, traits=["R"])) == ["R"]
    with pytest.raises(InputError, match="about G, R"):
        read(saved, traits=["B"])


@pytest.mark.parametrize("flags", [{"ticks": True}, {"ticks": True, "classes": ["angry", "sad"]}])
def test_yes_or_no_for_a_tag_adds_to_the_ticks(flags, tmp_path):
    (tmp_path / "old.csv").write_text(
        "item,annotator,label\na,ann,angry;sad\nb,ann,sad\nc,ann,angry\n"
    )
    saved = save(tmp_path / "new.csv", [("b", "ben", "angry", "yes"), ("b", "ben", "sad", "")])
    tags = read([tmp_path / "old.csv", saved], **flags)
    assert tags["angry"] == [
        ("a", "ann", "yes"),
        ("b", "ann", "no"),
        ("b", "ben", "yes"),
        ("c", "ann", "yes"),
    ]
    assert len(tags["sad"]) == 3


@pytest.mark.parametrize(
    ("text", "layout"),
    [("item,x,y\na,2,0\nb,0,1\n", "counts"), ("item,label\na,x\na,x\nb,y\n", "long")],
)
def test_beside_votes_without_raters_an_answer_is_a_vote(text, layout, tmp_path):
    (tmp_path / "old.csv").write_text(text)
    paths = [tmp_path / "old.csv", save(tmp_path / "new.csv", [("b", "ben", "x")])]
    assert read_labels(paths, LabelOptions(layout=layout)).traits["label"].votes().tolist() == [
        [2, 0],
        [1, 1],
    ]


def test_a_page_saved_twice_counts_once_and_another_page_is_a_retest(tmp_path):
    save(
        tmp_path / "b early.csv",
        [("a", "ann", "x"), ("b", "ann", "x"), ("c", "ann", ""), ("d", "ann", "y")],
    )
    late = [("a", "ann", "y"), ("b", "ann", ""), ("c", "ann", "x"), ("a", "ben", "x")]
    save(tmp_path / "a late.csv", late, time="2030-01-01T11:00:00.000Z")
    save(tmp_path / "c copy.csv", late, time="2030-01-01T11:00:00.000Z")
    save(tmp_path / "d next round.csv", [("d", "ann", "y")], page="page-2")
    expected = [
        ("a", "ann", "y"),
        ("a", "ben", "x"),
        ("c", "ann", "x"),
        ("d", "ann", "y"),
        ("d", "ann", "y"),
    ]
    assert read(tmp_path)["label"] == expected
    assert what_pages_say(LabelOptions(labels=tmp_path))[0] == [("b", "ann")]


def test_nothing_but_cannot_tell_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot tell"):
        read(save(tmp_path / "new.csv", [("a", "ann", "")]))


def test_a_copy_from_a_spreadsheet_is_still_the_same_page(tmp_path):
    text = save(tmp_path / "a.csv", [("a", "ann", "x"), ("b", "ann", "y")]).read_text("utf-8-sig")
    (tmp_path / "b.csv").write_text(
        "sep=;\n" + text.replace(",", ";").replace("listen_page", "Listen Page")
    )
    assert read(tmp_path)["label"] == [("a", "ann", "x"), ("b", "ann", "y")]
    (tmp_path / "b.csv").write_text(text.replace("annotator", "who"))
    with pytest.raises(InputError, match="lacks annotator"):
        read(tmp_path)
