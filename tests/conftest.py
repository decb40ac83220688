import itertools
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from simulated_gpu import some_gpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    with some_gpu() if request.param == "gpu" else nullcontext(torch.device("cpu")) as chosen:
        yield chosen


@pytest.fixture
def meta_default():
    """Use as `with meta_default:` around CPU inputs: a tensor made without its input's device then
    fails.
    """
    return torch.device("meta")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHCROWD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A folder with synthetic voices in audio/, and ratings.csv and gold.csv.

    Tests must not change it.
    """
    from torchcrowd.commands.demo import write_study

    folder = tmp_path_factory.mktemp("study")
    write_study(folder, voices=60, seed=0)
    return folder


@pytest.fixture
def command(tmp_path, capsys):
    """Runs torchcrowd in this process.

    Returns the run folder or, with `refused=True`, the one-message error.
    """
    from torchcrowd.cli import main

    numbers = itertools.count()

    def run(*words, refused=False, **flags):
        flags.setdefault("out", tmp_path / f"run{next(numbers)}")
        existed = Path(flags["out"]).exists()
        capsys.readouterr()
        status = main(
            [*words, *(part for name, value in flags.items() for part in (f"--{name}", value))]
        )
        error = capsys.readouterr().err
        assert status == (2 if refused else 0), error
        assert Path(flags["out"]).exists() == (existed or not refused)
        return error if refused else flags["out"]

    return run


@pytest.fixture
def save(tmp_path):
    def write(name, frame):
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        return tmp_path / f"{name}.csv"

    return write
