import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchcrowd import InputError, Ratings

FRAME = pd.DataFrame(
    {"item": ["b", "a", "b", "b", "c"], "annotator": [7, 7, 3, 7, 3], "label": list("xyyxy")}
)


def test_ids_keep_their_types_and_a_retest_counts():
    ratings = Ratings.from_frame(FRAME)
    assert list(ratings.items) == ["b", "a", "c"] and list(ratings.annotators) == [3, 7]
    assert ratings.votes().tolist() == [[2, 1], [0, 1], [0, 1]]
    pd.testing.assert_frame_equal(ratings.to_frame(), FRAME)


@pytest.mark.parametrize("gap", [None, np.nan, "", " "])
def test_a_gap_is_no_rating(gap):
    ratings = Ratings.coerce(np.array([[1, gap], [2, 1]], dtype=object))
    assert list(ratings.classes) == [1, 2] and ratings.totals().tolist() == [1, 2]


@given(st.lists(st.integers(0, 5), max_size=12, min_size=1))
def test_rows_of_ratings_are_rows_of_the_wide_table(rows):
    wide = np.random.default_rng(0).choice([0, 1, 2, np.nan], size=(6, 4))
    votes = (wide[rows][..., None] == np.arange(3)).sum(1)
    assert Ratings.coerce(wide)[rows].votes().tolist() == votes.tolist()


def test_reindexing_adds_unrated_items():
    assert Ratings.from_frame(FRAME).reindex(["c", "new", "b"]).totals().tolist() == [1, 0, 3]


@pytest.mark.parametrize(
    ("labels", "scale"),
    [([0.1, 0.5, 1.0], "continuous"), (["1", "x"], "nominal"), (range(20), "nominal")],
)
def test_the_scale_is_inferred(labels, scale):
    assert Ratings.coerce(list(labels)).scale == scale


@pytest.mark.parametrize(
    ("labels", "options", "remedy"),
    [
        (range(21), {}, "--scale"),
        (["mild", "severe"], {"scale": "ordinal"}, "--classes"),
        (["mild", "severe"], {"classes": ["mild"]}, "severe are not among"),
        (["1", "x"], {"scale": "continuous"}, "needs numbers, not x"),
        (range(10_001), {"scale": "nominal"}, "limit is 10,000"),
        ([None, None], {}, "no ratings"),
    ],
)
def test_unclear_labels_are_refused(labels, options, remedy):
    with pytest.raises(InputError, match=remedy):
        Ratings.coerce(list(labels), **options)


def test_declared_grades_keep_their_order_and_count_as_ranks():
    ratings = Ratings.coerce(
        ["severe", "mild"], scale="ordinal", classes=["mild", "moderate", "severe"]
    )
    assert ratings.numbers.tolist() == [2, 0] and ratings.votes().shape == (2, 3)


@pytest.mark.parametrize("shift", [0, 3, -5, 10**12])
def test_whole_number_ids_and_labels_come_back_as_given(shift):
    frame = pd.DataFrame(np.random.default_rng(0).integers(9, size=(40, 3)) * 2 + shift)
    frame = frame.set_axis(["item", "annotator", "label"], axis=1)
    ratings = Ratings.from_frame(frame)
    pd.testing.assert_frame_equal(ratings.to_frame(), frame)
    assert list(ratings.items) == sorted(set(frame["item"])) and list(ratings.classes) == sorted(
        set(frame.label)
    )


LABELS = [[0, 1, 2, 5], [-1.5, 0.25, 3.75, 40.5], ["calm", "tense", "é, or so"]]
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


def random_table(rng, layout):
    """With gaps and, in the long layout, retests. Every item has a rating."""
    labels = LABELS[rng.integers(len(LABELS))]
    items = [f"clip{number}" for number in rng.permutation(rng.integers(12, 30))]
    raters = {name: rng.choice(labels, len(items)).tolist() for name in ("di", "bo", "cy")}
    for name in "bo", "cy":
        for row in rng.choice(len(items), 3):
            raters[name][row] = None
    wide = pd.DataFrame({"item": items, **raters})
    if layout == "wide":
        return wide
    if layout == "plain":
        return wide[["item", "di"]].rename(columns={"di": "label"})
    long = wide.melt("item", var_name="annotator", value_name="label")
    long = pd.concat([long, long.head(4)]).sample(frac=1, random_state=rng)
    headings = [["item", "annotator", "label"], ["Task ID", "worker", "Rating"]][rng.integers(2)]
    return long.set_axis(headings, axis=1)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("layout", ["long", "wide", "plain"])
@pytest.mark.parametrize("seed", range(8))
def test_a_frame_and_the_same_table_in_a_file_give_the_same_ratings(seed, layout, suffix, tmp_path):
    frame = random_table(np.random.default_rng(seed), layout)
    path = tmp_path / f"ratings.{suffix}"
    WRITERS[suffix](frame, path)
    # With the layout named, no guess about the values can stop the reader.
    from_file = Ratings.read(path, layout=layout, ticks=False)
    from_frame = Ratings.coerce(frame)
    assert from_file.scale == from_frame.scale
    for name in "items", "annotators", "classes":
        np.testing.assert_array_equal(getattr(from_file, name), getattr(from_frame, name))
    assert sorted(from_file.to_frame().to_numpy().tolist()) == sorted(
        from_frame.to_frame().to_numpy().tolist()
    )


def test_rows_of_ratings_stay_on_their_device(device):
    rows = Ratings.from_frame(FRAME).to(device)[[2, 0, 0]]
    assert rows.item.device == rows.value.device == rows.to(device).device
    assert rows.votes().tolist() == [[0, 1], [2, 1], [2, 1]]
