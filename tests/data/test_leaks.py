import numpy as np
import pandas as pd
import pytest

from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.errors import InputError

RNG = np.random.default_rng(0)
ITEMS = pd.Index([f"i{k}x{k % 7}" for k in range(120)], name="item")
NOISE = pd.DataFrame(RNG.normal(size=(120, 3)), ITEMS, list("abc"))
GRADE = np.repeat(np.arange(4), 30)
PLAIN = pd.DataFrame({"severity": GRADE}, ITEMS)
PANEL = pd.DataFrame(
    (GRADE[:, None] + RNG.normal(0, 0.6, (120, 3))).round().clip(0, 3), ITEMS, ["r1", "r2", "r3"]
)
MEAN = PANEL.mean(axis=1)
SPEAKER = np.arange(120) // 5


@pytest.fixture
def load(save):
    def load(labels, features=NOISE, **options):
        paths = {
            "labels": save(labels.to_csv()),
            "features": save(features.to_csv(), "features.csv"),
        }
        return load_dataset(DatasetOptions(**paths, **options), labelled=True)

    return load


LEAKS = {
    "recoded label": (PLAIN, np.array([7.5, -2, 40, 3])[GRADE]),
    "one class": (PLAIN, (GRADE == 2) * 1),
    "label with gaps": (PLAIN, np.where(np.arange(120) % 3, GRADE, np.nan)),
    "rescaled mean": (PANEL, 100 - MEAN * 33.3),
    "rounded mean": (PANEL, MEAN.round()),
    "log of the mean": (PANEL, np.log1p(MEAN)),
    "median": (PANEL, PANEL.median(axis=1)),
    "one rater": (PANEL, PANEL.r2),
    "share of votes": (PANEL, (PANEL == 1).mean(axis=1)),
    "row numbers": (PLAIN, np.arange(120) + 1),
    "row numbers in tens": (PLAIN, np.arange(120) * 10 + 1000),
    "shuffled row numbers": (PLAIN, GRADE * 30 + np.tile(RNG.permutation(30), 4)),
    "row numbers with holes": (PLAIN, np.sort(RNG.choice(300, 120, replace=False))),
    "some of the row numbers": (PLAIN, np.sort(RNG.choice(170, 120, replace=False))),
    "ranks of the mean": (PANEL, MEAN.rank()),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_column_that_gives_the_answer_away_stops_the_run_until_a_flag_settles_it(leak, load):
    labels, column = LEAKS[leak]
    table = NOISE.assign(z=column)
    if "holes" not in leak:
        table = table.sample(frac=1, random_state=0)
    with pytest.raises(
        InputError, match=r"(?s)z (repeats|may number).*--ignore_columns.*--keep_features"
    ):
        load(labels, table, scale="ordinal")
    assert list(load(labels, table, scale="ordinal", ignore_columns=["z"]).features) == list("abc")
    assert list(load(labels, table, scale="ordinal", keep_features=["z"]).features) == list("abcz")


def test_the_label_column_is_left_out_by_its_name_and_others_on_request(load):
    table = NOISE.assign(
        Severity=GRADE + RNG.integers(2, size=120), start=0.5, Index=range(120), site="north"
    )
    assert list(load(PLAIN, table, ignore_columns=["site", "c"]).features) == ["a", "b"]
    with pytest.raises(InputError, match="No input has a column called d"):
        load(PLAIN, ignore_columns=["d"])


@pytest.mark.parametrize("labels", [PLAIN, PANEL])
def test_honest_features_stay_however_strong(labels, load):
    rng = np.random.default_rng(1)
    table = NOISE.assign(
        strong=GRADE + rng.normal(0, 0.03, 120),
        count=rng.poisson(3 + 20 * GRADE),
        hertz=rng.choice(8000, 120, replace=False),
        skewed=np.exp(3 * GRADE + rng.normal(size=120)),
        rare=np.arange(120) == 119,
        level=1,
    ).astype(float)
    assert list(load(labels, table.sort_values("strong"), scale="ordinal").features) == list(table)


def test_sparse_columns_and_classes_of_one_item_are_no_leak(load):
    words = pd.DataFrame(np.eye(120), ITEMS).add_prefix("word")
    assert load(NOISE[["a"]], words, scale="continuous").features.shape == (120, 120)
    assert list(load(pd.DataFrame({"label": ITEMS}, ITEMS)).features) == list("abc")


@pytest.mark.parametrize(
    "name", ["speaker", "Patient ID", "subject", "participant_id", "individual"]
)
@pytest.mark.parametrize("place", ["labels", "features"])
def test_a_speaker_column_is_the_group(name, place, load):
    tables = {"labels": PLAIN.rename(columns={"severity": "label"}), "features": NOISE}
    dataset = load(**tables | {place: tables[place].assign(**{name: SPEAKER})})
    assert dataset.groups.tolist() == list(map(str, SPEAKER)) and list(dataset.features) == list(
        "abc"
    )


def test_a_column_that_may_be_a_count_or_a_speaker_is_asked_about(load):
    table = NOISE.assign(Bird=SPEAKER)
    with pytest.raises(InputError, match=r"--group 'Bird'.*--keep_features"):
        load(PLAIN, table)
    counted = load(
        PLAIN.assign(Bird=SPEAKER), table, keep_features=["Bird"], label_column="severity"
    )
    assert counted.groups is None
    assert list(counted.features) == [*"abc", "Bird"]
    grouped = load(PLAIN, table, group="Bird")
    assert len(set(grouped.groups)) == 24
    assert list(grouped.features) == list("abc")
    assert "Bird" in load(PLAIN, NOISE.rename(columns={"a": "Bird"})).features


def test_columns_that_only_look_like_speakers_are_no_group(load):
    long = PANEL.melt(ignore_index=False, var_name="subject", value_name="label")
    assert load(long, annotator_column="subject").groups is None
    assert load(long, layout="long", ignore_columns=["subject"]).groups is None
    who = pd.DataFrame({"speaker": np.array(list("wxyz"))[GRADE]}, ITEMS)
    assert load(who).groups is None and load(who, NOISE.join(who)).groups is None
    assert load(PLAIN, NOISE.assign(speaker="ann")).groups is None
    with pytest.raises(InputError, match="Each class has a single speaker"):
        load(PLAIN, NOISE.join(who))


@pytest.mark.parametrize(
    ("name", "parts"), [("split", ["a", "b"]), ("Fold", [1, 2]), ("usage", ["Training", "test"])]
)
def test_a_split_column_stops_the_run_until_it_is_settled(name, parts, load):
    labels = pd.DataFrame({"label": GRADE, name: parts * 60}, ITEMS)
    with pytest.raises(InputError, match=f"the column {name} splits the items"):
        load(labels)
    assert (
        load(labels, ignore_columns=[name]).groups is None
        and len(set(load(labels, group=name).groups)) == 2
    )
    assert len(load(labels[::2]).items) == 60


def test_a_split_in_the_features_stops_too_but_a_vocal_fold_does_not(load):
    with pytest.raises(InputError, match="the column fold splits the items"):
        load(PLAIN, NOISE.assign(fold=np.arange(120) % 5))
    assert load(PLAIN, NOISE.assign(fold=["left", "right"] * 60)).groups is None
