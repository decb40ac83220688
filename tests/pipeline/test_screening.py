"""The ridge regression that ranks an encoder's feature combinations."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from torchcrowd.data.ratings import Ratings
from torchcrowd.pipeline.preprocess import Examples
from torchcrowd.pipeline.screening import held_out_error, promising


def test_one_inverse_gives_the_error_of_a_refit_for_each_fold():
    rng = np.random.default_rng(0)
    x, y, fold = rng.normal(size=(20, 50)), rng.normal(size=(20, 2)), np.arange(20) % 3
    refitted = cross_val_predict(Ridge(7.0, fit_intercept=False), x, y, cv=PredefinedSplit(fold))
    error = held_out_error(torch.tensor(x @ x.T), torch.tensor(y), torch.tensor(fold), 7.0)
    assert error == pytest.approx(((refitted - y) ** 2).sum())


@pytest.mark.parametrize("scale", ["nominal", "ordinal"])
def test_the_telling_part_comes_first_though_some_items_are_unrated(scale):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 30))).add_prefix("f")
    labels = np.where(np.arange(90) % 9, table.iloc[:, :10].sum(axis=1) > 0, np.nan)
    names = list(table)
    sets = {"voice": names[20:], "encoder": names[:20], "encoder low": names[:10], "encoder high": names[10:20]}
    examples = Examples(table, sets, {"label": Ratings.coerce(labels, scale=scale)})
    ranking = promising(examples, [("voice",), ("encoder",)], np.arange(90) % 5, 0)
    assert ranking[:2] == [("encoder low",), ("encoder",)]
