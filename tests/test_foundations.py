"""The mechanisms that every package shares: options, PCA and checkpoints."""

from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from torchcrowd import InputError
from torchcrowd.data.storage import Checkpoint
from torchcrowd.options import POSITIVE, Options, option
from torchcrowd.pca import axes_explaining, principal_axes


class Example(Options):
    kinds: list[Literal["a", "b"]] | None = option(None, "")
    folds: int | Literal["loo"] = option(5, "")
    share: float = option(0.5, "", (0, 1))
    rates: list[float] = option([1.0], "", POSITIVE)
    labels: Path | list[Path] | None = option(None, "")


@pytest.mark.parametrize(
    "wrong", [{"kinds": ["a", "c"]}, {"share": 2}, {"share": np.nan}, {"rates": [1, 0]}], ids=str
)
def test_options_check_their_choices_and_limits(wrong):
    Example(kinds=["b"], folds=3, share=np.float32(1))
    with pytest.raises(InputError, match=next(iter(wrong))):
        Example(**wrong)


def test_options_take_a_path_as_text():
    assert Example(labels="a.csv").labels == Path("a.csv")
    assert Example(labels=["a.csv", Path("b.csv")]).labels == [Path("a.csv"), Path("b.csv")]


@pytest.mark.parametrize("shape", [(40, 6), (6, 40)])
def test_principal_axes_are_scikit_learns(shape, device):
    x = np.random.default_rng(0).normal(size=shape)
    squares, axes = principal_axes(torch.tensor(x - x.mean(0), device=device))
    wanted = PCA(5).fit(x)
    np.testing.assert_allclose(axes.cpu()[:, :5].T, wanted.components_, atol=1e-8)
    np.testing.assert_allclose(squares.cpu()[:5], wanted.singular_values_**2)
    assert axes_explaining(squares, 0.8) == PCA(0.8).fit(x).n_components_


def test_a_checkpoint_is_offered_only_whole_and_to_the_same_inputs(tmp_path):
    path = tmp_path / "work.safetensors"
    Checkpoint(path, torch.ones(2), "a").save({"done": np.arange(3)})
    assert Checkpoint(path, torch.ones(2), "a").load()["done"].tolist() == [0, 1, 2]
    assert Checkpoint(path, torch.zeros(2), "a").load() is None
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    assert Checkpoint(path, torch.ones(2), "a").load() is None
