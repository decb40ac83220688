import numpy as np
import pandas as pd
import pytest

from torchcrowd.data.options import LabelOptions
from torchcrowd.data.ratings import MAX_CLASSES, Ratings
from torchcrowd.data.sheets.labels import read_answers, read_labels
from torchcrowd.errors import InputError

WIDE = "item,Ann,Ben\na,1,1\nb,2,\nc,0,0\nd,3,2\n"
RATED = [
    ("a", "Ann", 1),
    ("a", "Ben", 1),
    ("b", "Ann", 2),
    ("c", "Ann", 0),
    ("c", "Ben", 0),
    ("d", "Ann", 3),
    ("d", "Ben", 2),
]
LONG = "item,annotator,label\n" + "".join(
    f"{item},{rater},{label}\n" for item, rater, label in RATED
)


def plain(*labels):
    return "item;label\n" + "".join(f"i{k};{label}\n" for k, label in enumerate(labels))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (LONG, {}),
        (WIDE, {}),
        (WIDE.replace("item", '""'), {}),
        (WIDE.replace("2,\n", "2\n"), {}),
        (WIDE.replace("2,\n", "2,NA\n"), {}),
        (WIDE.replace("2,\n", "2,-1.0\n"), {"missing": "-1"}),
        (WIDE.replace("2,\n", "2,?\n") + "e,99,?\n", {"missing": ["?", 99]}),
        ("item,group,Ann,Ben,Notes\na,p,1,1,hoarse\nb,p,2,,\nc,q,0,0,\nd,q,3,2,\n", {}),
        ("item,Age,Ann,Ben\na,31,1,1\nb,64,2,\nc,45,0,0\nd,70,3,2\n", {"raters": ["Ann", "Ben"]}),
        (LONG + "a,Cy,3\n", {"raters": ["Ann", "Ben"]}),
        (LONG.replace("d,Ben", "d,BEN"), {"ignore_case": True}),
        (LONG.partition("\n")[2], {"columns": ["item", "annotator", "label"]}),
        (
            LONG.replace("item,annotator,label", "Stimme,Hörer,Note"),
            {"item_column": "stimme", "annotator_column": "Hörer", "label_column": "Note"},
        ),
    ],
)
def test_layouts_give_the_same_ratings(content, options, save, rows_in):
    assert rows_in(save(content), **options) == RATED


def test_a_retest_counts_and_other_columns_are_ignored(save, rows_in):
    path = save("item,annotator,label,session,room\na,Ann,1,1,x\na,Ann,2,2,y\n")
    assert rows_in(path) == [("a", "Ann", 1), ("a", "Ann", 2)]


def test_an_empty_rater_column_is_a_rater_and_an_unrated_item_is_counted(save):
    labels = read_labels(save("item,r1,r2,r3\na,x,x,\nb,,,\nc,y,y,\n"), LabelOptions())
    assert list(labels.traits["label"].annotators) == ["r1", "r2", "r3"]
    assert list(labels.items) == ["a", "c"]
    assert any("1 item is left out for lack of a rating" in note for note in labels.notes)


def test_vote_counts(save):
    ratings = Ratings.read(
        save("item,sad,happy,never\na,3,0,0\nb,,5,0\nc,1,2,0\n"), layout="counts"
    )
    assert ratings.anonymous
    assert pd.DataFrame(ratings.votes().numpy(), columns=ratings.classes)[
        ["sad", "happy"]
    ].values.tolist() == [
        [3, 0],
        [0, 5],
        [1, 2],
    ]


def test_one_sheet_or_file_per_rater(tmp_path, save, rows_in):
    wide = pd.read_csv(save(WIDE), index_col="item")
    with pd.ExcelWriter(book := tmp_path / "book.xlsx") as writer:
        for rater in wide:
            wide[rater].rename("Grade").to_excel(writer, sheet_name=rater)
        wide.max(axis=1).rename("Grade").to_excel(writer, sheet_name="Consensus")
    with pytest.raises(InputError, match=r"Consensus.*--raters"):
        rows_in(book)
    assert rows_in(book, raters=["Ann", "Ben"]) == RATED
    assert rows_in(book, sheet="Ben") == [("a", 1, 1), ("c", 0, 1), ("d", 2, 1)]
    save("item,label\na,1\nb,2\nc,0\nd,3\n", "panel/Ann.csv")
    save("File;Rating\nd.wav;2\nc.wav;0\na.wav;1\n", "panel/Ben.csv")
    save(b"\0", "panel/._Ben.csv")
    assert rows_in(tmp_path / "panel") == RATED


@pytest.mark.parametrize("options", [{}, {"traits": ["G", "R"]}, {"layout": "wide"}])
@pytest.mark.parametrize(
    "header",
    [",r1,,r2,\nitem,G,R,G,R", "item,r1,,r2,\n,G,R,G,R", ",r1,r1,r2,r2\n,G,R,G,R\nitem,,,,"],
)
def test_a_header_of_two_rows_is_refused(header, options, save, rows_in):
    with pytest.raises(InputError, match="heading"):
        rows_in(save(f"{header}\na,0,1,0,2\nb,3,2,2,\n"), **options)


@pytest.mark.parametrize("header", ["item,r1_G,r1_R,r2_G,r2_R", "item,G r1,R r1,G r2,R r2"])
def test_rater_by_trait_headers(header, save, rows_in):
    path = save(f"{header}\na,0,1,0,2\nb,3,2,2,\n")
    assert rows_in(path, "G", traits=["G", "R"]) == [
        ("a", "r1", 0),
        ("a", "r2", 0),
        ("b", "r1", 3),
        ("b", "r2", 2),
    ]
    assert rows_in(path, "R", traits=["G", "R"]) == [("a", "r1", 1), ("a", "r2", 2), ("b", "r1", 2)]
    with pytest.raises(InputError, match=r'--traits "\[G,R\]"'):
        rows_in(path)


def test_traits_share_their_items_and_raters(save):
    path = save("item,rater,G,R\na,Ann,0,\nb,Ben,1,0.5\nc,Ann,,0.25\n")
    grade, roughness = read_labels(path, LabelOptions(traits=["G", "R"])).traits.values()
    assert list(grade.items) == list(roughness.items) == ["a", "b", "c"]
    assert (grade.totals().tolist(), roughness.totals().tolist()) == ([1, 1, 0], [0, 1, 1])
    assert (grade.scale, roughness.scale) == ("nominal", "continuous")


@pytest.mark.parametrize(
    ("labels", "options", "scale", "classes", "values"),
    [
        (["2", "2.0", " 2 ", "2,0", "10"], {}, "nominal", [2, 10], [0, 0, 0, 0, 1]),
        (["10", "-3"], {}, "nominal", [-3, 10], [1, 0]),
        (["007", "010", "7"], {}, "nominal", ["007", "010"], [0, 1, 0]),
        (["NA", "None", "EU"], {"missing": []}, "nominal", ["EU", "NA", "None"], [1, 2, 0]),
        (["True", "False"], {}, "nominal", ["False", "True"], [1, 0]),
        (["0.5", "0.25", "1"], {}, "continuous", None, [0.5, 0.25, 1]),
        (["0", "100", "-50"], {"scale": "continuous"}, "continuous", None, [0, 100, -50]),
        (["0", "0.5", "1"], {"scale": "ordinal"}, "ordinal", [0, 0.5, 1], [0, 1, 2]),
        (["1", "2.0", "2", "x"], {"scale": "nominal"}, "nominal", ["1", "2", "x"], [0, 1, 1, 2]),
        (
            ["severe", "mild"],
            {"scale": "ordinal", "classes": ["mild", "moderate", "severe"]},
            "ordinal",
            ["mild", "moderate", "severe"],
            [2, 0],
        ),
        (["2", "0"], {"classes": ["0", "1", "2"]}, "nominal", [0, 1, 2], [2, 0]),
        (["a", "A"], {"classes": ["a", "A"]}, "nominal", ["a", "A"], [0, 1]),
        (
            ["Mild", "mild", "bad"],
            {"merge": {"mild": ["Mild"]}},
            "nominal",
            ["bad", "mild"],
            [1, 1, 0],
        ),
        (
            ["3", "0", "1.0"],
            {"scale": "ordinal", "merge": {"low": ["0", "1"], "high": [2, 3]}},
            "ordinal",
            ["low", "high"],
            [1, 0, 0],
        ),
        (
            ["3", "0", "1", "2"],
            {"scale": "ordinal", "merge": {"bad": [2, 3]}},
            "ordinal",
            ["0", "1", "bad"],
            [2, 0, 1, 2],
        ),
        (
            ["c", "a", "b"],
            {"classes": ["c", "b", "a"], "merge": {"ab": ["a", "b"]}},
            "nominal",
            ["c", "ab"],
            [0, 1, 1],
        ),
        (
            ["c", "a", "b"],
            {"classes": ["c", "ab"], "merge": {"ab": ["a", "b"]}},
            "nominal",
            ["c", "ab"],
            [0, 1, 1],
        ),
    ],
)
def test_labels_keep_their_spelling_and_order(labels, options, scale, classes, values, save):
    ratings = Ratings.read(save(plain(*labels)), **options)
    assert ratings.scale == scale
    assert (None if ratings.classes is None else list(map(repr, ratings.classes.tolist()))) == (
        classes and list(map(repr, pd.Index(classes).tolist()))
    )
    assert ratings.value.tolist() == values


def test_the_notes_say_what_was_inferred(save):
    notes = " ".join(read_labels(save(WIDE), LabelOptions()).notes)
    for fact in ("wide layout", "7 ratings of 4 items by 2 raters", "nominal", "--scale ordinal"):
        assert fact in notes


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("1\t1\t3\n1\t2\t2\n1\t3\t2\n", {}, "--columns"),
        (
            "item,Age,Ann,Ben\na,31,1,1\nb,64,2,2\n",
            {},
            r'not raters: Age.*--ignore_columns "\[Age\]"',
        ),
        ("item,Alter,Ann,Ben\na,31,1,1\nb,64,2,2\nc,45,0,0\n", {}, "not raters: Alter"),
        ("item,Ort,Ann,Ben\na,Ulm,x,x\nb,Kiel,y,y\nc,Ulm,x,y\n", {}, "not raters: Ort"),
        ("item,sad,happy\na,3,0\nb,0,4\nc,1,2\n", {}, "--layout counts"),
        (
            "item,sad,happy\na,3,0\nb,0.5,4\n",
            {"layout": "counts"},
            "row 3, column sad: 0.5 is not a number of votes",
        ),
        (
            plain("mild", "Mild", "bad"),
            {},
            "row 3, column label: 'Mild' differs.*--merge.*--classes",
        ),
        (plain("very mild", "very  mild."), {}, "differs from 'very mild'"),
        (plain(1, 2, "2o"), {}, "row 4, column label: '2o' is not a number.*--missing"),
        (plain(1, 2, "None"), {}, "'None' is not a number"),
        (plain("a", "b"), {"scale": "continuous"}, "'a' is not a number"),
        (plain(*range(21)), {}, "--scale"),
        (plain("low", "high"), {"scale": "ordinal"}, "--classes"),
        (
            plain("low", "hihg"),
            {"classes": ["low", "high"]},
            "row 3, column label: 'hihg' is not among --classes",
        ),
        (plain("a", "a"), {}, "only one class"),
        (plain("", ""), {}, "blank"),
        ("item,label\na,1\nb,2\na,2\n", {}, r"row 4: duplicate items \(a\).*--annotator_column"),
        ("item,annotator,label\na,Ann,1\n,Ben,2\n", {}, "row 3, column item: the cell is blank"),
        ("item,annotator,label\na,Ann,1\na,,2\n", {}, "row 3, column annotator: the cell is blank"),
        ("item,rater,G,R\na,Ann,1,2\n", {}, "--label_column or --traits"),
        ("item,rater,G,R\na,Ann,1,2\n", {"traits": ["G", "B"]}, "no column is called B"),
        ("item,grade,score\na,1,2\n", {}, "--label_column"),
        ("id,voice,rater,label\n1,a,Ann,1\n2,a,Ben,2\n", {}, "id or by voice.*--item_column"),
        (
            "task,file,rater,label\nvowel,a,Ann,1\nvowel,b,Ann,2\n",
            {},
            "task or by file.*--item_column",
        ),
        (WIDE + "Mean,1.5,1\n", {}, "row 6: 'Mean' looks like a summary"),
        (WIDE, {"raters": ["Anne"]}, "no rater is called Anne"),
        ("item,Ann,,Ben\na,1,1,1\nb,2,2,2\n", {}, "the column after Ann has no heading"),
        (plain(*(f"c{k}" for k in range(MAX_CLASSES + 1))), {}, "the limit is 10,000 classes"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_an_ambiguous_or_bad_table_names_the_cause_and_the_flag(
    content, options, message, save, rows_in
):
    with pytest.raises(InputError, match=f"ratings.csv.*{message}"):
        rows_in(save(content), **options)


def test_answers_are_joined_by_id_and_coded_as_the_ratings_are(save):
    options = LabelOptions(merge={"low": ["0", "1"], "high": ["2", "3"]}, missing="-1")
    ratings = read_labels(save(WIDE), options).traits["label"]
    gold = save("File,Truth\nz,7\nd.wav,3.0\na.wav,low\nb,-1\n", "gold.csv")
    np.testing.assert_array_equal(
        read_answers(gold, ratings, "label", options), [0, np.nan, np.nan, 1]
    )
    with pytest.raises(InputError, match="row 2, column label: '9' is not one of the classes"):
        read_answers(save("item,label\na,9\n", "gold.csv"), ratings, "label", options)
    with pytest.raises(InputError, match=r"none of its items is rated.*--ignore_case"):
        read_answers(save("item,label\nA,1\n", "gold.csv"), ratings, "label", options)


@pytest.mark.parametrize("gold", ["item,G,R\nb,1,0.5\n", "item,trait,label\nb,G,1\nb,R,0.5\n"])
def test_each_trait_has_its_own_answers(gold, save):
    options = LabelOptions(traits=["G", "R"], scale="continuous")
    traits = read_labels(save("item,G,R\na,0,1\nb,2,3\n"), options).traits
    answers = [
        read_answers(save(gold, "gold.csv"), traits[trait], trait, options) for trait in traits
    ]
    np.testing.assert_array_equal(answers, [[np.nan, 1], [np.nan, 0.5]])


def test_files_as_their_authors_saved_them(shared_data):
    dogs = Ratings.read(
        shared_data / "files/dogs-1.merged.label.tsv", columns=["item", "annotator", "label"]
    )
    assert (len(dogs), len(dogs.annotators), len(dogs.value)) == (807, 109, 8070)
    grades = Ratings.read(shared_data / "files/all_PVQD_mode.xlsx", label_column="Mode_G")
    assert (
        grades.to_frame().label.tolist()
        == pd.read_csv(shared_data / "pvqd/grbas_means.csv").Mode_G.tolist()
    )
    with pytest.raises(InputError, match="--layout counts"):
        Ratings.read(shared_data / "cremad/counts.csv")


def test_a_scale_of_0_to_10_is_listed_whole(save):
    def note(top):
        return read_labels(save(plain(*range(top + 1))), LabelOptions(scale="ordinal")).notes[-1]

    assert note(10).endswith("8, 9, 10.") and note(11).endswith("8, 9 and 2 more.")
