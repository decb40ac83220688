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
