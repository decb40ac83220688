import pandas as pd
import pytest

from torchcrowd import InputError
from torchcrowd.data.ids import match_ids
from torchcrowd.data.options import TableOptions


def match(wanted, offered, **options):
    return match_ids(pd.Index(wanted), pd.Index(offered), TableOptions(**options)).tolist()


@pytest.mark.parametrize(
    ("wanted", "offered", "positions"),
    [
        (["007", "8"], ["7", "8"], [-1, 1]),
        ([7, 8], ["008", "007"], [1, 0]),
        (["007.wav"], [7.0], [0]),
        (["a.wav", "b", "a.wav"], ["b.flac", "a"], [1, 0, 1]),
        (["a.wav", "a"], ["a", "a.wav"], [1, 0]),
        (["A"], ["a"], [-1]),
    ],
)
def test_an_id_matches_itself_or_else_its_key(wanted, offered, positions):
    assert match(wanted, offered) == positions


def test_flags_loosen_the_key():
    assert match(
        ["bl01"], ["x", "BL01 ENSS.wav"], id_pattern="^[A-Z]+[0-9]+", ignore_case=True
    ) == [1]


@pytest.mark.parametrize(
    ("wanted", "offered"),
    [(["a", "a.wav"], ["a"]), (["a"], ["a.wav", "a.mp3"]), ([1], ["1", "01"])],
)
def test_two_ids_never_match_one(wanted, offered):
    with pytest.raises(InputError, match="cannot be told apart"):
        match(wanted, offered)
