import pickle

import numpy as np
import pytest
import torch

from torchcrowd import InputError
from torchcrowd.data.storage import load_bundle, save_bundle


def test_a_tree_comes_back_with_its_types(tmp_path):
    weights = torch.arange(6.0).view(2, 3)
    tree = {
        "shared": [weights.T, weights],
        "mask": np.array([True, False]),
        "seed": 2**100,
        "names": np.array(["é"]),
    }
    save_bundle(tree, tmp_path / "state")
    back = load_bundle(tmp_path / "state")
    assert torch.equal(back["shared"][0], weights.T) and torch.equal(back["shared"][1], weights)
    assert back["mask"].dtype == bool and back["seed"] == 2**100 and back["names"] == ["é"]
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


def test_loaded_values_do_not_live_in_the_file(tmp_path):
    path = tmp_path / "state"
    save_bundle([torch.ones(100_000), np.ones(100_000)], path)
    tensor, array = load_bundle(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert tensor.min() == 1
    assert array.min() == 1


def test_a_pickle_is_refused_unread(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "state").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match="damaged"):
        load_bundle(tmp_path / "state")
    assert not (tmp_path / "ran").exists()
