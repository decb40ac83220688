import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchcrowd import InputError, Ratings
from torchcrowd.evaluation.folds import assign_folds


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 11)), min_size=2, max_size=60),
    st.integers(2, 5),
)
def test_groups_stay_whole_and_no_fold_is_empty(rows, folds):
    labels, groups = np.array(rows).T
    ratings = Ratings.coerce(labels)
    if len(set(groups)) < folds:
        with pytest.raises(InputError, match="groups cannot be split"):
            assign_folds(ratings, folds, groups)
        return
    fold = assign_folds(ratings, folds, groups)
    assert set(fold) == set(range(folds))
    assert all(len(set(fold[groups == group])) == 1 for group in groups)


def test_classes_are_spread_evenly_even_when_one_is_rarer_than_the_folds():
    labels = np.repeat([0, 1, 2], [50, 23, 1])
    fold = assign_folds(Ratings.coerce(labels), 5)
    assert all(np.ptp(np.bincount(fold[labels == label], minlength=5)) <= 1 for label in range(3))


def test_groups_of_one_class_each_are_spread_evenly():
    groups = np.arange(100) // 5
    fold = assign_folds(Ratings.coerce(groups % 2), 5, groups)
    assert all((groups[fold == k] % 2).mean() == 0.5 for k in range(5))


def test_the_seed_decides_the_split_and_loo_leaves_out_groups():
    ratings = Ratings.coerce(np.linspace(0, 1, 30))
    first, again, other = (assign_folds(ratings, 3, seed=seed) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()
    for fold in first, other:  # each seed deals every fifth of the scale evenly
        assert (np.sort(fold.reshape(5, 6)) == [0, 0, 1, 1, 2, 2]).all()
    assert list(assign_folds(ratings, "loo", list("abc") * 10)) == [0, 1, 2] * 10
