"""No flag is silently dropped or ignored, and no damaged weight silently used."""

import shutil
from dataclasses import fields

import pytest

import torchcrowd
from torchcrowd import InputError
from torchcrowd.cli import parse_request
from torchcrowd.runs.config import Request, config_class, read_request, refuse_unused_flags
from torchcrowd.runs.schema import RULES


@pytest.mark.parametrize(
    "words",
    [
        "aggregate --labels a.csv --labels b.csv",
        "train --skip-bad --skip_bad=false",
        "predict a --run b",
    ],
)
def test_a_flag_given_twice_is_refused(command, words):
    assert "is given twice" in command(*words.split(), refused=True)


@pytest.mark.parametrize(
    "words",
    [
        "features --audio a --sets mfcc --pitch_range [100,900]",
        "features --audio a --encoder some/model --hop 0.02",
        "features --audio a --formulas f.json --mfcc_count 3",
        "train --audio a --select genetic --pca_variance 0.5",
        "train --audio a --select pca --population 10",
        "train --audio a --select genetic --max_neurons 9",
        "train --audio a --model ensemble --island_floor 0.3",
        "train --features a.csv --skip_bad true",
        "search --audio a --encoder some/model --mel_bands 40",
        "aggregate --labels a.csv --model majority --max_iter 5",
        "aggregate --labels a.csv --cluster tcp://127.0.0.1:1",
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(command, words):
    assert f"{words.split()[-2]} would go unused" in command(*words.split(), refused=True)


def test_the_rules_name_real_flags_and_pass_every_shipped_config(request):
    for rule in RULES:
        for command in rule.commands.split():
            assert set(rule.flags.split()) <= {
                entry.name for entry in fields(config_class(command))
            }
    root = request.config.rootpath
    for path in [*root.glob("configs/*.yaml"), *root.glob("tests/stored/*/configs/*.yaml")]:
        refuse_unused_flags(read_request(path))


def test_in_a_sweep_one_run_that_uses_a_flag_is_enough():
    def sweep(*sets):
        return Request("features", {"mfcc_count": 3}, {"sets": [{"sets": [name]} for name in sets]})

    refuse_unused_flags(sweep("mfcc", "voice"))
    with pytest.raises(InputError, match="--mfcc_count"):
        refuse_unused_flags(sweep("subband", "voice"))


def overwrite_tail(path, content):
    path.write_bytes(path.read_bytes()[: -len(content)] + content)


def test_damaged_weights_are_refused(command, study, tmp_path, request):
    ratings = {"labels": study / "ratings.csv"}
    trained = command("train", **ratings, audio=study / "audio", sets="mfcc", model="lda", folds=0)
    fitted = command("aggregate", **ratings)
    for path in (trained / "model/weights.safetensors", fitted / "raters.safetensors"):
        overwrite_tail(path, bytes([path.read_bytes()[-1] ^ 1]))
    assert "damaged" in command("predict", trained, audio=study / "audio", refused=True)
    assert "damaged" in command("aggregate", **ratings, fitted=fitted, refused=True)

    released = shutil.copytree(
        request.config.rootpath / "tests/stored/v1/models/lda", tmp_path / "released"
    )
    overwrite_tail(released / "weights.safetensors", b"\xff" * 64)
    with pytest.raises(InputError, match="damaged"):
        torchcrowd.load(released)


def test_a_list_of_negative_markers_is_no_flag():
    assert parse_request(["aggregate", "--missing", "-9,-99"]).flags == {"missing": "[-9,-99]"}
