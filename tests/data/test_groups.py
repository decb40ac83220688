import numpy as np
import pandas as pd
import pytest

from torchcrowd.data.dataset import load_dataset
from torchcrowd.data.options import DatasetOptions
from torchcrowd.errors import InputError

ROW = np.arange(60)
SPEAKER = ROW // 5


@pytest.fixture
def groups_of(tmp_path):
    rng = np.random.default_rng(0)
    items = pd.DataFrame({"item": [f"i{k}" for k in ROW]})
    items.assign(a=rng.normal(size=60), b=rng.normal(size=60)).to_csv(
        tmp_path / "f.csv", index=False
    )

    def load(columns, **flags):
        items.assign(label=np.take(["x", "y"], ROW % 2), **columns).to_csv(
            tmp_path / "l.csv", index=False
        )
        options = DatasetOptions(labels=tmp_path / "l.csv", features=tmp_path / "f.csv", **flags)
        groups = load_dataset(options, labelled=True).groups
        return None if groups is None else list(map(int, groups))

    return load


def test_a_group_must_hold_each_speaker_whole_whatever_the_labels(groups_of):
    assert groups_of({"group": SPEAKER // 3, "speaker": SPEAKER}) == list(SPEAKER // 3)
    crossed = {"group": ROW % 5, "speaker": SPEAKER}
    with pytest.raises(InputError, match="--group speaker or --group group"):
        groups_of(crossed)
    assert groups_of(crossed, group="speaker") == list(SPEAKER)


def test_a_group_for_each_class_stops(groups_of):
    with pytest.raises(InputError, match="Each class has a single group"):
        groups_of({"group": ROW % 2})
    assert groups_of({"group": np.take(["x", "y"], ROW % 2), "patient": SPEAKER}) == list(SPEAKER)


@pytest.mark.parametrize("name", ["bird", "Child ID", "client_id"])
def test_a_column_that_may_name_speakers_is_asked_about(name, groups_of):
    with pytest.raises(InputError, match=f"pass --group {name}"):
        groups_of({name: SPEAKER})
    assert groups_of({name: SPEAKER}, group=name) == list(SPEAKER)
    assert groups_of({name: SPEAKER}, ignore_columns=[name]) is None
    assert groups_of({name: ROW}) is None
