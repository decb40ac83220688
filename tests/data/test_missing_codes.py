import numpy as np
import pandas as pd
import pytest

from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions, LabelOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.labels import read_answers
from torchcrowd.errors import InputError

RNG = np.random.default_rng(0)
GRADES, VAS = np.arange(120) % 4, RNG.integers(0, 101, 120)


@pytest.fixture
def sheet(save):
    def sheet(values, name="ratings.csv", column="label"):
        return save(
            f"item,{column}\n" + "".join(f"i{k},{value}\n" for k, value in enumerate(values)), name
        )

    return sheet


def features(path, **options):
    return load_dataset(DatasetOptions(features=path, **options), labelled=False).features


@pytest.mark.parametrize(
    ("values", "codes", "scale"),
    [
        (GRADES, [-99], "ordinal"),
        (GRADES, [9], None),
        (GRADES, [99], "nominal"),
        (GRADES, [-1] * 5, "ordinal"),
        (GRADES, [88, 99], "ordinal"),
        (GRADES + 1, [-9], "ordinal"),
        (np.arange(140) % 7 + 1, [9] * 6, "ordinal"),
        (VAS, [999], "continuous"),
        (VAS, [-99], "continuous"),
        (RNG.normal(size=50).round(2), [-999], None),
    ],
)
def test_a_code_among_ratings_is_refused_until_it_is_named(values, codes, scale, sheet):
    path = sheet([*values, *codes])
    with pytest.raises(
        InputError, match=rf"row {len(values) + 2}, column label: {codes[0]}.*--missing"
    ):
        Ratings.read(path, scale=scale)
    assert len(Ratings.read(path, scale=scale, missing=",".join(map(str, codes)))) == len(values)
    assert len(Ratings.read(path, scale=scale, missing=[])) == len(values) + len(codes)


@pytest.mark.parametrize(
    "values",
    [
        [*VAS, 99, 98, 97, 88],
        [0, 5, 20, 60, 88, 99] * 3,
        [1, 3, 5, 7, 9] * 9,
        [-1, 0, 1] * 9,
        [-1, 1] * 9,
        range(-9, 10),
    ],
)
def test_scales_that_reach_a_usual_code_are_read(values, sheet):
    assert Ratings.read(sheet(values), scale="continuous").value.tolist() == list(values)


def test_a_declared_or_merged_class_is_no_code(sheet):
    path = sheet([*GRADES, 9])
    assert 9 in Ratings.read(path, classes=[0, 1, 2, 3, 9]).classes
    assert "other" in Ratings.read(path, merge={"other": [9]}).classes


def test_a_marker_with_a_comma_in_it_stays_whole(sheet):
    path = sheet(["a", "b", '"no, skipped"', "no"])
    assert list(Ratings.read(path, missing="no, skipped").classes) == ["a", "b", "no"]


def test_a_code_among_known_answers_is_refused(sheet):
    ratings, gold = Ratings.read(sheet(VAS), scale="continuous"), sheet([99, 999], "gold.csv")
    with pytest.raises(InputError, match=r"gold.csv, row 3, column label: 999 .*--missing"):
        read_answers(gold, ratings, "label", LabelOptions())
    np.testing.assert_array_equal(
        read_answers(gold, ratings, "label", LabelOptions(missing="999"))[:2], [99, np.nan]
    )


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (RNG.normal(size=60), [-99]),
        (RNG.normal(size=60), [999]),
        (RNG.uniform(100, 400, 60), [-99]),
        (RNG.uniform(100, 400, 60), [-1] * 4),
        (RNG.uniform(300, 1200, 60), [999] * 6),
        (RNG.integers(18, 90, 60), [999]),
        (GRADES, [99]),
        ([], [-999]),
    ],
)
def test_a_code_among_features_is_refused_until_it_is_named(values, codes, sheet):
    path = sheet([*values, *codes], column="f")
    with pytest.raises(InputError, match=rf"column f: {codes[0]} .*--missing"):
        features(path)
    np.testing.assert_allclose(
        features(path, missing=str(codes[0])).f, [*values, *[np.nan] * len(codes)]
    )
    np.testing.assert_allclose(features(path, missing=[]).f, [*values, *codes])


def test_markers_meant_for_the_ratings_spare_real_measurements(sheet):
    counts = [*range(-3, 120)]
    assert features(sheet(counts, column="f"), missing="-1,0,9,99").f.tolist() == counts
    assert features(sheet([1, "?", 2], column="f"), missing="?").f.isna().tolist() == [
        False,
        True,
        False,
    ]


def test_skewed_and_whole_features_are_read(save):
    rng = np.random.default_rng(1)
    draws = [
        rng.lognormal(2, 1, (100, 300)),
        rng.poisson(2, (100, 50)),
        rng.normal(-70, 15, (100, 50)),
    ]
    table = pd.DataFrame(np.hstack([*draws, rng.normal(3, 2, (100, 50))]).round()).rename_axis(
        "item"
    )
    np.testing.assert_array_equal(features(save(table.to_csv())), table)
