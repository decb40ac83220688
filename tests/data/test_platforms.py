"""The tables that rating platforms write, each made from ratings that are known beforehand."""

import bz2
import gzip
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest

from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions, LabelOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.labels import read_answers, read_labels
from torchcrowd.data.tables import read_table
from torchcrowd.errors import InputError
from torchcrowd.runs.config import build_config

RATED = [
    ("a", "Ann", 1),
    ("a", "Ben", 2),
    ("b", "Ann", 4),
    ("b", "Ben", 4),
    ("c", "Ann", 3),
    ("c", "Ben", 2),
]
FRAME = pd.DataFrame(RATED, columns=["item", "annotator", "label"])
LONG = FRAME.to_csv(index=False)
SURVEY = "Ann,1,4,3\nBen,2,4,2\n"


def notes(path, **options):
    return " ".join(read_labels(path, LabelOptions(**options)).notes)


def r_table(separator, row_names):
    rows = [
        [f'"{k}"'] * row_names + [f'"{i}"', f'"{r}"', str(v)]
        for k, (i, r, v) in enumerate(RATED, 1)
    ]
    return "".join(
        separator.join(row) + "\n" for row in [['"item"', '"annotator"', '"label"'], *rows]
    )


NESTED = [
    {"item": i, "ratings": rows[["annotator", "label"]].to_dict("records")}
    for i, rows in FRAME.groupby("item")
]
FORMATS = {
    **{
        f"{orient}.json": FRAME.to_json(orient=orient)
        for orient in ("records", "columns", "index", "split")
    },
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "wrapped.json": json.dumps({"version": 2, "data": FRAME.to_dict("records")}, indent=2),
    "nested.json": json.dumps(NESTED),
    "lines.jsonl": FRAME.to_json(orient="records", lines=True)
    .replace("\n", "\r\n\r\n")
    .encode("utf-8-sig"),
    "lines.jsonl.gz": gzip.compress(FRAME.to_json(orient="records", lines=True).encode()),
    "a.CSV.GZ": gzip.compress(LONG.encode()),
    "a.csv.bz2": bz2.compress(LONG.encode()),
    "a.tsv.xz": lzma.compress(LONG.replace(",", "\t").encode()),
    "r.txt": r_table(" ", True),
    "r_padded.txt": r_table(" ", True).replace("\n", " \r\n"),
    "r_unnamed.txt": r_table(" ", False),
    "r_bare.txt": r_table(" ", True).replace('"', ""),
    "r_commas.txt": r_table(",", True),
    "short_rows.csv": LONG.replace("label", "label,Approve,Reject").rstrip(),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_ratings(name, save, rows_in):
    assert rows_in(save(FORMATS[name], name)) == RATED


def test_a_zip_must_hold_one_table(tmp_path, rows_in):
    with zipfile.ZipFile(path := tmp_path / "export.zip", "w") as archive:
        archive.writestr("survey/ratings.csv", LONG)
        archive.writestr("__MACOSX/._ratings.csv", "x")
    assert rows_in(path) == RATED
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.csv", LONG)
    with pytest.raises(InputError, match="holds 2 files"):
        rows_in(path)


def test_a_first_row_of_zeros_is_data(tmp_path):
    pd.DataFrame({"item": [0, 1], "label": [0, 1]}).to_parquet(tmp_path / "a.parquet")
    assert len(Ratings.read(tmp_path / "a.parquet")) == 2


def test_a_single_json_line_is_a_record(save):
    assert read_table(save('{"source": "a.wav", "offset": 0.50}', "a.jsonl")).values.tolist() == [
        ["a.wav", "0.50"]
    ]


def test_json_keyed_twice_needs_a_layout(save, rows_in):
    by_rater = FRAME.pivot(index="item", columns="annotator", values="label").to_json()
    with pytest.raises(InputError, match="--layout by_rater if they are raters"):
        rows_in(save(by_rater, "a.json"))
    assert rows_in(save(by_rater, "a.json"), layout="by_rater") == RATED


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"$FL2\xff\0", "a.csv", "an SPSS file"),
        (gzip.compress(b"X\n\0"), "a.rds", "an R data file"),
        (gzip.compress(b"item"), "a.csv", r"Add \.gz"),
        (gzip.compress(LONG.encode())[:-12], "a.csv.gz", "cannot be unpacked"),
        ('[{"item": "a",\n?}]', "a.json", "line 2: not valid JSON"),
        ("[1, 2]", "a.json", "not a table"),
        ("[]", "a.json", "empty"),
        ("rater,left,right,choice\nx,a,b,a\nx,b,c,c\ny,a,c,tie\n", "a.csv", "holds preferences"),
        ("rater,clip_left,clip_right,label\nx,p,q,A\nx,q,r,B\n", "a.csv", "holds preferences"),
        ("winner,loser\na,b\nb,c\n", "a.csv", "holds preferences"),
        (
            "item,x,y,z\na,1,2,1.5\nb,3,2,2.5\nc,4,3,3.5\n",
            "a.csv",
            r'mean.*--ignore_columns "\[z\]"',
        ),
        ("item,x,y,z\na,1,2,3\nb,3,3,6\nc,4,3,7\n", "a.csv", r'sum.*--ignore_columns "\[z\]"'),
        (
            "Timestamp,Name,a,b,c\n1/2/31,Ann,1,4,3\n1/3/31,Ben,2,4,2\n",
            "a.csv",
            "--layout by_rater",
        ),
        (
            "listener,a.wav,b.wav,c.wav\n" + SURVEY + "Mean,1.5,4,2.5\n",
            "a.csv",
            "looks like a summary",
        ),
        ("listener,a,b,c\n" + SURVEY, "a.csv", "--layout by_rater"),
        ("item,label\na,1;2\nb,2\nc,1\n", "a.csv", "--ticks true"),
        ("item,rater,label\na,x,u\na,x,v\nb,x,u\nb,x,w\nb,x,v\n", "a.csv", "--ticks true"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(content, name, message, save, rows_in):
    with pytest.raises(InputError, match=message):
        rows_in(save(content, name))


QUALTRICS = (
    "StartDate,Status,Progress,ResponseId,a,b,c\n"
    "Start Date,Response Type,Progress,Response ID,How rough?,How rough?,How rough?\n"
    "{ids}2031-01-02 10:00:00,0,100,Ann,1,4,3\n2031-01-03 10:00:00,0,100,Ben,2,4,2\n"
)
SURVEYS = {
    "bare": "listener,a,b,c\n" + SURVEY,
    "Qualtrics": QUALTRICS.format(ids=",".join(['"{""ImportId"":""x""}"'] * 7) + "\n"),
    "Qualtrics, two rows": QUALTRICS.format(ids=""),
    "REDCap": "record_id,a,b,c,voices_complete\nAnn,1,4,3,2\nBen,2,4,2,2\n",
    "a grid": (
        "Zeitstempel,Name,Age,Rough? [a],Rough? [b],Rough? [c]\n"
        "1.2.2031,Ann,30,1,4,3\n"
        "1.3.2031,Ben,41,2,4,2\n"
    ),
}


@pytest.mark.parametrize("content", SURVEYS.values(), ids=SURVEYS)
@pytest.mark.parametrize("separator", ",;\t")
def test_a_row_per_rater(content, separator, save, rows_in):
    path = save(content.replace(",", separator).replace("\n", "\r\n\r\n"))
    assert rows_in(path, layout="by_rater") == RATED


def test_headings_that_name_recordings_are_items_and_other_columns_are_listed(save, rows_in):
    path = save(
        "Name,1. Rate a.wav,2. Rate b.wav,3. Rate c.wav,Headphones\nAnn,1,4,3,yes\nBen,2,4,2,no\n"
    )
    assert rows_in(path) == [(f"{item}.wav", rater, label) for item, rater, label in RATED]
    assert "rater: Name" in notes(path)
    assert "Other columns: Headphones" in notes(path)


def test_another_question_in_a_survey_is_refused_and_the_advice_is_right(save, rows_in):
    path = save("rater,Q1,Q2,Q3,years\nx,1,4,3,31\ny,2,4,2,45\nz,1,3,3,62\n")
    with pytest.raises(InputError, match=r'--ignore_columns "\[years\]"'):
        rows_in(path, layout="by_rater")
    assert rows_in(path, layout="by_rater", ignore_columns=["years"]) == rows_in(path, items=["Q*"])
    assert len(rows_in(path, items=["Q*"])) == 9


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("G [a],G [b],R [a],R [b]", {}),
        ("a___G,b___G,a___R,b___R", {}),
        ("a_G,b_G,a_R,b_R", {"traits": ["G", "R"]}),
    ],
)
def test_survey_headings_may_cross_items_with_traits(header, options, save, rows_in):
    path = save(f"rater,{header}\nx,0,1,1,0\n")
    assert rows_in(path, "G", layout="by_rater", **options) == [("a", "x", 0), ("b", "x", 1)]
    assert rows_in(path, "R", layout="by_rater", **options) == [("a", "x", 1), ("b", "x", 0)]


def listening_test():
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 10, (3, 4))
    rows = [
        (r, t, s, truth[t, s] + rng.normal()) for r in "xyz" for t in range(3) for s in range(4)
    ]
    return pd.DataFrame(rows, columns=["rater", "trial", "stimulus", "score"])


def test_trials_do_not_pass_for_retests(save, rows_in):
    frame = listening_test()
    path = save(frame.to_csv(index=False))
    with pytest.raises(InputError, match=r'--item_column "\[trial,stimulus\]".*--trait_column'):
        rows_in(path)
    assert rows_in(path, item_column=["trial", "stimulus"]) == sorted(
        (f"{trial}/{stimulus}", rater, score)
        for rater, trial, stimulus, score in frame.itertuples(index=False)
    )
    assert [len(rows_in(path, trait, trait_column="trial")) for trait in "012"] == [12, 12, 12]
    assert len(rows_in(path, ignore_columns=["trial"])) == 36


def test_sessions_and_other_answers_are_no_part_of_the_item(save, rows_in):
    twice = pd.concat([listening_test().assign(session=session) for session in (1, 2)])
    with pytest.raises(InputError, match=r'--item_column "\[trial,stimulus\]"'):
        rows_in(save(twice.to_csv(index=False)))
    retests = pd.concat([FRAME.assign(session=k, rt=k, sure=k) for k in (1, 2)])
    assert rows_in(save(retests.to_csv(index=False))) == sorted(RATED * 2)
    assert rows_in(save(retests.drop(columns=["session", "sure"]).to_csv(index=False))) == sorted(
        RATED * 2
    )


def test_traits_in_a_column_of_their_own(save, rows_in):
    frame = pd.concat([FRAME.assign(trait="G"), FRAME.assign(trait="R", label=5 - FRAME.label)])
    wide = frame.pivot(index=["item", "trait"], columns="annotator", values="label")
    for path, layout in (
        (save(frame.to_csv(index=False)), "auto"),
        (save(wide.to_csv(), "wide.csv"), "wide"),
    ):
        assert rows_in(path, "G", layout=layout) == RATED
        assert rows_in(path, "R", layout=layout, traits=["R"]) == [
            (item, rater, 5 - v) for item, rater, v in RATED
        ]
    ratings = Ratings.read(path, layout="wide", traits=["R"])
    with pytest.raises(InputError, match="no column is called R"):
        read_answers(save("item,label\na,1\n", "gold.csv"), ratings, "R", LabelOptions())


def test_a_class_may_be_called_anything_and_a_total_is_none(save, rows_in):
    path = save("item,start,total,share\na,3,1,0.75\nb,0,4,1\n")
    expected = [("a", "start", 3), ("a", "total", 1), ("b", "total", 4)]
    assert rows_in(path, layout="counts", classes=["start", "total"]) == expected
    votes = "item,u,v,{}\na,3,1,4\nb,2,4,6\n"
    assert {row[1] for row in rows_in(save(votes.format("Total")), layout="counts")} == {"u", "v"}
    with pytest.raises(InputError, match=r'--classes "\[u,v\]"'):
        rows_in(save(votes.format("Summe")), layout="counts")
    with pytest.raises(InputError, match="no column is called w"):
        rows_in(save(votes.format("Summe")), layout="counts", classes=["u", "w"])


def test_files_of_different_layouts_are_merged(save, rows_in):
    long = save("item,rater,grade\na,Ann,1\nb,Ann,4\n", "long.csv")
    survey = save("listener,a,b\nBen,2,4\n", "survey.csv")
    plain = save("item,label\nc,3\n", "Ann.csv")
    wide = save("item,Ben,Cy\nc,2,\n", "wide.csv")
    config = build_config(
        "aggregate", {"labels": f"[{long},{survey},{plain},{wide}]", "layout": "by_rater"}
    )
    assert (
        sorted(
            read_labels(config.labels, config).traits["label"].to_frame().itertuples(False, None)
        )
        == RATED
    )
    votes = Ratings.read([long, save("item,1,4\na,2,0\n", "votes.csv")], layout="counts").votes()
    assert votes.tolist() == [[3, 0], [0, 1]]


TICKED = {
    (item, rater): ["angry", "sad", "calm"][k % 3 :][:2]
    for k, (item, rater) in enumerate(np.ndindex(9, 2))
}


@pytest.mark.parametrize("separator", [";", ", ", "|", None])
def test_each_tag_is_a_trait(separator, save, rows_in):
    frame = pd.DataFrame([(*key, tags) for key, tags in TICKED.items()], columns=FRAME.columns)
    frame = (
        frame.explode("label")
        if separator is None
        else frame.assign(label=frame.label.str.join(separator))
    )
    path = save(frame.to_csv(index=False) + "9,0,sad\n")
    with pytest.raises(InputError, match="--ticks true"):
        rows_in(path)
    for tag in ("angry", "sad", "calm"):
        expected = [
            (str(item), str(rater), "yes" if tag in tags else "no")
            for (item, rater), tags in TICKED.items()
        ]
        assert rows_in(path, tag, ticks=True)[:-1] == expected
    assert list(read_labels(path, LabelOptions(ticks=False)).traits) == ["label"]
    sad = Ratings.read(path, classes=["sad"], ticks=True)
    gold = read_answers(
        save("item,label\n0,angry;sad\n1,calm\n", "gold.csv"), sad, "sad", LabelOptions()
    )
    np.testing.assert_array_equal(gold[:3], [1, 0, np.nan])


def test_commas_in_answers_are_not_ticks(save):
    path = save('item,label\na,"Yes, clearly"\nb,"Yes, a little"\nc,No\nd,Yes\n')
    assert Ratings.read(path).class_count == 4


def studio_exports(save, answer_of, flat):
    """The JSON and the CSV export of RATED."""
    tasks, rows = [], []
    for number, (item, ratings) in enumerate(FRAME.groupby("item")):
        data = {"audio": f"/data/upload/1/0a1b2c3d-{item}.wav"}
        annotations = [{"completed_by": "Cy", "was_cancelled": True, "result": []}]
        for _, rater, label in ratings.itertuples(index=False):
            result = [{"from_name": "quality", "value": answer_of(label)}]
            annotations.append(
                {"id": len(rows), "completed_by": {"email": rater}, "result": result}
            )
            rows.append(
                {
                    **data,
                    "id": number,
                    "annotator": rater,
                    "annotation_id": len(rows),
                    "quality": flat(label),
                }
            )
        tasks.append({"id": number, "data": data, "annotations": annotations})
    return save(json.dumps(tasks), "studio.json"), save(
        pd.DataFrame(rows).assign(lead_time=2.5).to_csv(index=False)
    )


def test_label_studio_choices_and_ratings(save, rows_in):
    for path in studio_exports(save, lambda v: {"choices": [str(v)]}, str):
        assert rows_in(path) == RATED
    for path in studio_exports(
        save, lambda v: {"rating": v}, lambda v: json.dumps([{"rating": v}])
    ):
        assert rows_in(path) == RATED


def test_label_studio_spans_are_a_manifest_with_ratings(save, record):
    def span(value):
        return {
            "start": value / 10,
            "end": 0.5,
            "channel": 0,
            "labels": ["odd" if value % 2 else "even"],
        }

    for item in "abc":
        record(f"{item}.wav", seconds=0.6)
    for path in studio_exports(save, span, lambda v: json.dumps([span(v)])):
        table = read_table(path)
        assert table["item"].tolist() == ["a#1", "a#2", "b#1", "b#1", "c#1", "c#2"]
        assert table.annotator.tolist() == FRAME.annotator.tolist()
        dataset = load_dataset(DatasetOptions(audio=path), labelled=True)
        assert [(clip.path.stem, clip.start) for clip in dataset.clips] == list(
            zip("aabcc", [0.1, 0.2, 0.4, 0.3, 0.2], strict=True)
        )
        assert dataset.traits["label"].votes().tolist() == [[0, 1], [1, 0], [2, 0], [0, 1], [1, 0]]


def test_features_are_chosen_by_name_and_joined_on_several_columns(save):
    features = save(
        "site,clip,f1,f2,age\np,1,0.1,3.5,30\np,2,0.7,2.5,41\nq,1,0.4,1.5,52\n", "features.csv"
    )
    labels = save("item,label\nq/1,u\np/2,v\n")
    options = DatasetOptions(
        features=features, labels=labels, item_column=["site", "clip"], feature_columns=["f*"]
    )
    dataset = load_dataset(options, labelled=True)
    assert dataset.features.to_dict("list") == {"f1": [0.4, 0.7], "f2": [1.5, 2.5]}
    assert "not used as features: site, clip, age" in " ".join(dataset.notes)


def test_json_has_a_blank_for_nan_but_not_for_infinity(save, rows_in):
    def ratings(last):
        return rows_in(save(json.dumps({"a": 1, "b": 2, "c": 1, "d": last}), "a.json"))

    assert len(ratings(np.nan)) == 3
    with pytest.raises(InputError, match="row 4, column label: 'inf' is not a number"):
        ratings(np.inf)
