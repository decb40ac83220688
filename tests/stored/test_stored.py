"""What each release stored, which every later version must open. Never regenerate these: add a folder."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import torchcrowd
from torchcrowd.jobs.config import build_config, read_request

HERE = Path(__file__).parent


def stored(pattern):
    return pytest.mark.parametrize("path", sorted(HERE.glob(pattern)), ids=lambda path: str(path.relative_to(HERE)))


@pytest.mark.filterwarnings("ignore:.*unlike the training data")
@stored("v*/models/*")
def test_a_model_predicts_what_it_did(path, device, tmp_path):
    release = path.parents[1]
    inputs = {"audio": release / "audio"} if path.name == "voices" else {"features": release / "features.csv"}
    predictions = torchcrowd.load(path, device).predict(**inputs)
    assert predictions.pop("drivers").str.contains(r"^\S+ \([-+]").all()
    predictions.to_csv(tmp_path / "found.csv", index=False)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "found.csv"), pd.read_csv(path / "expected.csv"), atol=2e-3)


@stored("v*/configs/*.yaml")
def test_a_resolved_config_is_still_valid(path):
    request = read_request(path)
    assert request.command == path.stem and build_config(request.command, request.flags).seed == 0


@stored("v*/run")
def test_a_run_folder_is_rerun_and_replaced_without_losing_the_users_files(path, tmp_path, command):
    run = shutil.copytree(path, tmp_path / "run")
    shutil.copy(path.parent / "ratings.csv", tmp_path)
    (run / "notes.txt").write_text("mine")
    command("run", run / "config.yaml", out=run, overwrite=True)
    assert {file.name for file in run.iterdir()} >= {"notes.txt", *(file.name for file in path.iterdir())}
    assert (pd.read_csv(run / "consensus.csv").label == pd.read_csv(path / "consensus.csv").label).mean() > 0.9


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("model.json", b'"format": 1', b'"format": 99', "later torchcrowd"),
        ("model.json", b'"model": "lda"', b'"model": "os.system"', "damaged"),
        ("model.json", b"}", b"", "damaged"),
        ("weights.safetensors", b"F64", b"F32", "damaged"),
    ],
)
def test_a_model_that_cannot_be_read_is_refused(tmp_path, name, old, new, cause):
    model = shutil.copytree(HERE / "v1/models/lda", tmp_path / "model")
    (model / name).write_bytes((model / name).read_bytes().replace(old, new))
    with pytest.raises(torchcrowd.InputError, match=cause):
        torchcrowd.load(model)
